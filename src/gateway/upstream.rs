//! Sends a client's request to one pool as it came: the same path, query and headers, `Host` included.

use std::error::Error;
use std::sync::Arc;
use std::time::Duration;

use http::request::Parts;
use http::uri::Scheme;
use http::{HeaderMap, HeaderValue, Request, Response, Uri, Version, header};
use hyper::client::conn::http1;
use hyper_rustls::{HttpsConnector, HttpsConnectorBuilder};
use hyper_util::client::legacy::connect::HttpConnector;
use thread_local::ThreadLocal;
use tower_service::Service;

use super::answer::Body;
use super::connections::{Connection, Idle, Reply};
use crate::store::s3::tls_config;
use crate::store::{self, ErrorKind, StoreError};

/// The most that a connection holds in either direction, and so the longest head. S3 allows half as much.
pub const BUFFER_BYTES: usize = 16 << 10;
/// hyper allocates 32 bytes for each, for every head. With 256 those blocks would share their pages with its buffers,
/// and the allocator would take and free a page for each request.
pub const MAX_HEADERS: usize = 320;
/// For TCP and TLS together.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
const KEEPALIVE: Duration = Duration::from_secs(60);

pub struct Upstream {
    endpoint: Uri,
    /// For a request that names no host.
    host: HeaderValue,
    connector: HttpsConnector<HttpConnector>,
    idle: ThreadLocal<Arc<Idle>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Failure {
    NotSent,
    NoAnswer,
}

/// Takes out what concerns only one connection.
fn end_to_end(headers: &mut HeaderMap) {
    let is_hop = |name: &&header::HeaderName| matches!(name.as_str(), "connection" | "upgrade" | "te" | "keep-alive");
    while let Some(name) = headers.keys().find(is_hop).cloned() {
        headers.remove(name);
    }
}

impl Upstream {
    pub fn new(endpoint: &str, ca_bundle: Option<&[u8]>) -> store::Result<Self> {
        let unusable = || StoreError::new(ErrorKind::Rejected, "the endpoint must be an http:// or https:// URL");
        let endpoint: Uri = endpoint.parse().ok().filter(|it: &Uri| it.scheme().is_some()).ok_or_else(unusable)?;
        let host = endpoint.authority().and_then(|it| it.as_str().try_into().ok()).ok_or_else(unusable)?;
        let mut tcp = HttpConnector::new();
        tcp.set_nodelay(true);
        tcp.set_keepalive(Some(KEEPALIVE));
        #[cfg(target_os = "linux")]
        tcp.set_tcp_user_timeout(Some(5 * KEEPALIVE));
        tcp.enforce_http(false);
        let tls = tls_config(endpoint.scheme() == Some(&Scheme::HTTPS), ca_bundle)?;
        let connector = HttpsConnectorBuilder::new().with_tls_config(tls).https_or_http().enable_http1();
        Ok(Self { endpoint, host, connector: connector.wrap_connector(tcp), idle: ThreadLocal::new() })
    }

    pub fn is_encrypted(&self) -> bool {
        self.endpoint.scheme() == Some(&Scheme::HTTPS)
    }

    async fn connect(&self) -> Result<Connection, Box<dyn Error + Send + Sync>> {
        let connecting = self.connector.clone().call(self.endpoint.clone());
        let stream = tokio::time::timeout(CONNECT_TIMEOUT, connecting).await??;
        let mut settings = http1::Builder::new();
        settings.preserve_header_case(true).max_buf_size(BUFFER_BYTES).max_headers(MAX_HEADERS);
        Ok(Connection::over(stream, &settings).await?)
    }

    /// Whatever host the request names, it goes to this pool.
    pub async fn send(&self, mut head: Parts, body: Body) -> Result<Response<Reply>, Failure> {
        head.uri = head.uri.into_parts().path_and_query.map(Uri::from).unwrap_or_default();
        head.version = Version::HTTP_11;
        head.headers.entry(header::HOST).or_insert_with(|| self.host.clone());
        end_to_end(&mut head.headers);
        let (mut request, idle) = (Request::from_parts(head, body), self.idle.get_or(Idle::start));
        loop {
            let (connection, is_new) = match idle.take() {
                Some(connection) => (connection, false),
                None => {
                    let made = Box::pin(self.connect()).await;
                    let made = made.inspect_err(|error| tracing::debug!(?error, "cannot connect to the pool"));
                    (made.map_err(|_| Failure::NotSent)?, true)
                }
            };
            let mut error = match connection.send(request, idle).await {
                Ok(mut answer) => {
                    end_to_end(answer.headers_mut());
                    return Ok(answer);
                }
                Err(error) => error,
            };
            tracing::debug!(error = ?error.error(), "the pool did not answer");
            request = match error.take_message() {
                Some(_) if is_new => return Err(Failure::NotSent),
                unsent => unsent.ok_or(Failure::NoAnswer)?,
            };
        }
    }
}

#[cfg(test)]
mod tests {
    use http_body_util::BodyExt;
    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    use tokio::net::{TcpListener, TcpStream};
    use tokio::time::timeout;

    use super::*;
    use crate::gateway::answer::whole;

    const OK: &str = "HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok";
    const PATIENCE: Duration = Duration::from_secs(60);

    async fn pool() -> (TcpListener, Upstream) {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let upstream = Upstream::new(&format!("http://{}", listener.local_addr().unwrap()), None).unwrap();
        (listener, upstream)
    }

    /// Sends a PUT, which must arrive on `open`, or else on a new connection. Gives what the store read, too.
    async fn exchange(
        (listener, upstream): &(TcpListener, Upstream),
        open: Option<TcpStream>,
        answer: &str,
    ) -> (Result<Response<Reply>, Failure>, TcpStream, String) {
        let head = Request::put("http://elsewhere/b/k?x").header("keep-alive", "1").header("te", "trailers");
        let serving = async {
            let mut stream = match open {
                Some(stream) => stream,
                None => listener.accept().await.unwrap().0,
            };
            let mut read = Vec::new();
            while !read.ends_with(b"body") {
                assert_ne!(stream.read_buf(&mut read).await.unwrap(), 0);
            }
            stream.write_all(answer.as_bytes()).await.unwrap();
            if answer.is_empty() {
                stream.shutdown().await.unwrap();
            }
            (stream, String::from_utf8(read).unwrap())
        };
        let both = futures::future::join(upstream.send(head.body(()).unwrap().into_parts().0, whole("body")), serving);
        let (sent, (stream, read)) = timeout(PATIENCE, both).await.unwrap();
        (sent, stream, read)
    }

    async fn text(sent: Result<Response<Reply>, Failure>) -> Vec<u8> {
        sent.unwrap().into_body().collect().await.unwrap().to_bytes().into()
    }

    async fn is_closed(mut stream: TcpStream) -> bool {
        timeout(PATIENCE, stream.read(&mut [0])).await.is_ok_and(|read| !matches!(read, Ok(1)))
    }

    #[tokio::test]
    async fn a_connection_serves_the_next_request_after_any_kind_of_answer_and_is_closed_when_long_idle() {
        let (pool, mut open) = (pool().await, None);
        for (answer, body) in [
            (OK, "ok"),
            ("HTTP/1.1 204 No Content\r\n\r\n", ""),
            ("HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n1\r\na\r\n1\r\nb\r\n0\r\n\r\n", "ab"),
            ("HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 200 OK\r\nContent-Length: 1\r\n\r\nc", "c"),
            (OK, "ok"),
        ] {
            let (sent, stream, read) = exchange(&pool, open, answer).await;
            let host = pool.0.local_addr().unwrap();
            assert_eq!(read, format!("PUT /b/k?x HTTP/1.1\r\nhost: {host}\r\ncontent-length: 4\r\n\r\nbody"));
            assert_eq!(text(sent).await, body.as_bytes());
            open = Some(stream);
        }
        tokio::time::pause();
        tokio::time::sleep(Duration::from_secs(9)).await;
        tokio::time::resume();
        assert!(is_closed(open.unwrap()).await);
    }

    #[tokio::test]
    async fn no_request_follows_a_refused_body_or_an_answer_that_was_left_unread() {
        let pool = pool().await;
        for answer in [
            "HTTP/1.1 403 Forbidden\r\nContent-Length: 0\r\n\r\n",
            "HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\npart",
            "HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Length: 0\r\n\r\n",
            "HTTP/1.1 200 OK\r\nContent-Length: 1\r\n\r\nmore than it said",
        ] {
            let (sent, _stream, _) = exchange(&pool, None, answer).await;
            drop(sent.unwrap());
            let (next, _stream, _) =
                exchange(&pool, None, "HTTP/1.1 400 Bad Request\r\nContent-Length: 0\r\n\r\n").await;
            assert_eq!(next.unwrap().status(), 400, "{answer}");
        }
    }

    #[tokio::test]
    async fn a_write_is_sent_again_only_if_none_of_it_was_sent() {
        let pool = pool().await;
        let (sent, stream, _) = exchange(&pool, None, OK).await;
        text(sent).await;
        drop(stream);
        // The runtime hears of the closing.
        tokio::time::sleep(Duration::from_millis(50)).await;
        let (sent, stream, _) = exchange(&pool, None, OK).await;
        assert_eq!(text(sent).await, b"ok");
        assert_eq!(exchange(&pool, Some(stream), "").await.0.err(), Some(Failure::NoAnswer));
        let (listener, upstream) = pool;
        drop(listener);
        assert_eq!(upstream.send(Request::new(()).into_parts().0, whole("body")).await.err(), Some(Failure::NotSent));
    }
}
