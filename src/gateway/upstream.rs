//! Sends a client's request to one pool as it came: the same path, query and headers, `Host` included.

use std::time::Duration;

use http::request::Parts;
use http::uri::{Authority, Scheme};
use http::{HeaderMap, Request, Response, Uri, Version, header};
use hyper::body::Incoming;
use hyper_rustls::{HttpsConnector, HttpsConnectorBuilder};
use hyper_timeout::TimeoutConnector;
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::{HttpConnector, capture_connection};
use hyper_util::rt::{TokioExecutor, TokioTimer};
use thread_local::ThreadLocal;

use super::answer::Body;
use crate::store::s3::tls_config;
use crate::store::{self, ErrorKind, StoreError};

/// The most that a connection holds in either direction, and so the longest head. S3 allows half as much.
pub const BUFFER_BYTES: usize = 16 << 10;
pub const MAX_HEADERS: usize = 256;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// Shorter than any store's own idle limit, so that a write is not sent down a connection that is being closed.
const IDLE_TIMEOUT: Duration = Duration::from_secs(8);
const KEEPALIVE: Duration = Duration::from_secs(60);

type Connector = TimeoutConnector<HttpsConnector<HttpConnector>>;

pub struct Upstream {
    scheme: Scheme,
    authority: Authority,
    connector: Connector,
    /// Each thread has its own connections.
    clients: ThreadLocal<Client<Connector, Body>>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Failure {
    NotSent,
    NoAnswer,
}

/// Takes out what concerns only one connection.
fn end_to_end(headers: &mut HeaderMap) {
    for name in [header::CONNECTION, header::UPGRADE, header::TE] {
        headers.remove(name);
    }
    headers.remove("keep-alive");
}

impl Upstream {
    pub fn new(endpoint: &str, ca_bundle: Option<&[u8]>) -> store::Result<Self> {
        let parts = endpoint.parse().map(Uri::into_parts).unwrap_or_default();
        let unusable = || StoreError::new(ErrorKind::Rejected, "the endpoint must be an http:// or https:// URL");
        let (scheme, authority) = parts.scheme.zip(parts.authority).ok_or_else(unusable)?;
        let mut tcp = HttpConnector::new();
        tcp.set_nodelay(true);
        tcp.set_keepalive(Some(KEEPALIVE));
        #[cfg(target_os = "linux")]
        tcp.set_tcp_user_timeout(Some(5 * KEEPALIVE));
        tcp.enforce_http(false);
        let https = HttpsConnectorBuilder::new().with_tls_config(tls_config(scheme == Scheme::HTTPS, ca_bundle)?);
        let mut connector = TimeoutConnector::new(https.https_or_http().enable_http1().wrap_connector(tcp));
        connector.set_connect_timeout(Some(CONNECT_TIMEOUT));
        Ok(Self { scheme, authority, connector, clients: ThreadLocal::new() })
    }

    fn client(&self) -> &Client<Connector, Body> {
        self.clients.get_or(|| {
            let mut client = Client::builder(TokioExecutor::new());
            client.http1_preserve_header_case(true).http1_max_buf_size(BUFFER_BYTES).http1_max_headers(MAX_HEADERS);
            client.pool_timer(TokioTimer::new()).pool_idle_timeout(IDLE_TIMEOUT).build(self.connector.clone())
        })
    }

    pub fn is_encrypted(&self) -> bool {
        self.scheme == Scheme::HTTPS
    }

    /// Whatever host the request names, it goes to this pool.
    pub async fn send(&self, mut head: Parts, body: Body) -> Result<Response<Incoming>, Failure> {
        let mut uri = std::mem::take(&mut head.uri).into_parts();
        (uri.scheme, uri.authority) = (Some(self.scheme.clone()), Some(self.authority.clone()));
        (head.uri, head.version) = (Uri::from_parts(uri).map_err(|_| Failure::NotSent)?, Version::HTTP_11);
        end_to_end(&mut head.headers);
        let mut request = Request::from_parts(head, body);
        let used = (!http_body::Body::is_end_stream(request.body())).then(|| capture_connection(&mut request));
        let mut response = self.client().request(request).await.map_err(|error| {
            tracing::debug!(?error, "the pool did not answer");
            if error.is_connect() { Failure::NotSent } else { Failure::NoAnswer }
        })?;
        // A store that refuses a body may hang up without saying so, which would break the next request.
        if let Some(used) = used.filter(|_| !response.status().is_success())
            && let Some(connection) = &*used.connection_metadata()
        {
            connection.poison();
        }
        end_to_end(response.headers_mut());
        Ok(response)
    }
}
