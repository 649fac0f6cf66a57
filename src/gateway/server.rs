//! Accepts connections, with or without TLS, and serves HTTP/1.1 on them within fixed limits.

use std::convert::Infallible;
use std::net::IpAddr;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use http::Request;
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use rustls::ServerConfig;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Semaphore, watch};
use tokio_rustls::TlsAcceptor;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::answer::Answer;
use super::crowding::Rationed;
use super::upstream::{BUFFER_BYTES, MAX_HEADERS};
use super::workers::Workers;

/// Further ones wait in the kernel's queue.
const MAX_CONNECTIONS: usize = 8192;
/// For a request's head, and so also for an idle connection.
const HEAD_TIMEOUT: Duration = Duration::from_secs(75);
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// After an error such as too many open files.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

/// `None` for plain HTTP. A new certificate counts from the next connection.
pub type Tls = watch::Receiver<Option<Arc<ServerConfig>>>;

/// From a PEM chain and its key.
pub fn tls_config(chain: &[u8], key: &[u8]) -> Result<Arc<ServerConfig>, String> {
    let chain =
        CertificateDer::pem_slice_iter(chain).collect::<Result<_, _>>().map_err(|_| "the certificate is not PEM")?;
    let key = PrivateKeyDer::from_pem_slice(key).map_err(|_| "the key is not PEM")?;
    #[expect(deprecated, reason = "ring has no post-quantum key exchange, but is the provider of all our TLS")]
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    let builder = ServerConfig::builder_with_provider(provider).with_safe_default_protocol_versions();
    let config = builder.and_then(|builder| builder.with_no_client_auth().with_single_cert(chain, key));
    config.map(Arc::new).map_err(|error| format!("the certificate and key cannot be used: {error}"))
}

/// Serves the requests of one connection.
pub trait Session: Send + Sync + 'static {
    fn serve(&self, request: Request<Incoming>) -> impl Future<Output = Answer> + Send;
}

/// Returns once `stop` has fired and every request under way has been answered, or has been cut off after `limit`.
pub async fn run<S: Session>(
    listener: TcpListener,
    tls: Tls,
    workers: Workers,
    (stop, limit): (CancellationToken, Duration),
    session: impl Fn([IpAddr; 2], bool) -> S,
) {
    let (connections, room) = (TaskTracker::new(), Arc::new(Semaphore::new(MAX_CONNECTIONS)));
    let cut = CancellationToken::new();
    let accepting = async {
        while let Ok(place) = room.clone().acquire_owned().await {
            let Ok((stream, peer)) =
                listener.accept().await.inspect_err(|error| tracing::warn!(%error, "cannot accept"))
            else {
                tokio::time::sleep(ACCEPT_PAUSE).await;
                continue;
            };
            let (tls, stop) = (tls.borrow().clone(), stop.child_token());
            let session = session([peer.ip(), stream.local_addr().unwrap_or(peer).ip()], tls.is_some());
            tune(&stream);
            let (stream, worker) = (stream.into_std(), workers.least_busy());
            let held = (place, worker.clone());
            let serving = async move {
                let (Ok(stream), _held) = (stream.and_then(TcpStream::from_std), held) else { return };
                let Some(tls) = tls else { return converse(stream, &session, &stop).await };
                let shaken = Box::pin(tokio::time::timeout(HANDSHAKE_TIMEOUT, TlsAcceptor::from(tls).accept(stream)));
                if let Ok(Ok(stream)) = shaken.await {
                    Box::pin(converse(stream, &session, &stop)).await;
                }
            };
            connections.spawn_on(cut.child_token().run_until_cancelled_owned(serving), &worker);
        }
    };
    stop.run_until_cancelled(accepting).await;
    drop(listener);
    connections.close();
    if tokio::time::timeout(limit, connections.wait()).await.is_err() {
        tracing::warn!(connections = connections.len(), "cutting off the requests that are still under way");
        cut.cancel();
        connections.wait().await;
    }
}

/// These only make it quicker, and end a connection whose client reads nothing.
fn tune(stream: &TcpStream) {
    drop(stream.set_nodelay(true));
    #[cfg(target_os = "linux")]
    drop(socket2::SockRef::from(stream).set_tcp_user_timeout(Some(4 * HEAD_TIMEOUT)));
}

async fn converse(stream: impl AsyncRead + AsyncWrite + Unpin, session: &impl Session, stop: &CancellationToken) {
    let mut http = http1::Builder::new();
    // With `half_close`, a write whose client has gone is still seen to its end.
    http.timer(TokioTimer::new()).header_read_timeout(HEAD_TIMEOUT).half_close(true);
    http.preserve_header_case(true).max_buf_size(BUFFER_BYTES).max_header_size(BUFFER_BYTES).max_headers(MAX_HEADERS);
    let service = service_fn(|request| async move { Ok::<_, Infallible>(session.serve(request).await) });
    let mut connection = pin!(http.serve_connection(TokioIo::new(Rationed(stream)), service));
    if stop.run_until_cancelled(connection.as_mut()).await.is_none() {
        connection.as_mut().graceful_shutdown();
        drop(connection.await);
    }
}
