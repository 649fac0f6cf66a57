//! The connections to one endpoint. No redirect is followed, and no proxy variable is read.

use std::sync::{Arc, LazyLock};
use std::time::Duration;

use bytes::Bytes;
use http::{Method, Request, Response};
use http_body_util::{Either, Full};
use hyper::body::Incoming;
use hyper_rustls::{HttpsConnector, HttpsConnectorBuilder};
use hyper_timeout::TimeoutConnector;
use hyper_util::client::legacy::connect::{HttpConnector, capture_connection};
use hyper_util::client::legacy::{self, Client};
use hyper_util::rt::{TokioExecutor, TokioTimer};
use rustls::pki_types::{CertificateDer, pem::PemObject};
use rustls::{ClientConfig, RootCertStore};

use super::body::Outgoing;
use crate::store::{Result, StoreError, rejected, root_cause, unreachable};

/// For TCP and TLS together.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// Shorter than any store's own idle limit, so that a write is not sent down a connection that is being closed.
const IDLE_TIMEOUT: Duration = Duration::from_secs(8);
/// Each entry of a version's metadata is a header, and 2 KiB of them can be some hundreds.
const MAX_HEADERS: usize = 512;
/// The most that is read at once, and so the longest head. A connection keeps the buffer of its longest read.
const BUFFER_BYTES: usize = 64 << 10;

static SYSTEM_ROOTS: LazyLock<Arc<RootCertStore>> = LazyLock::new(|| {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    Arc::new(roots)
});

/// A document, or an object's bytes.
pub type Payload = Either<Full<Bytes>, Outgoing>;

type Pool = Client<TimeoutConnector<HttpsConnector<HttpConnector>>, Payload>;

pub struct Connector {
    usual: Pool,
    /// For reads of large objects. Only these few connections get large buffers.
    bulk: Pool,
}

impl Connector {
    pub fn new(tls: bool, ca_bundle: Option<&[u8]>) -> Result<Self> {
        let config = tls_config(tls, ca_bundle)?;
        let mut tcp = HttpConnector::new();
        tcp.set_nodelay(true);
        tcp.enforce_http(false);
        let https = HttpsConnectorBuilder::new().with_tls_config(config).https_or_http().enable_all_versions();
        let mut connector = TimeoutConnector::new(https.wrap_connector(tcp));
        connector.set_connect_timeout(Some(CONNECT_TIMEOUT));
        let mut client = Client::builder(TokioExecutor::new());
        client.http1_max_headers(MAX_HEADERS).pool_timer(TokioTimer::new()).pool_idle_timeout(IDLE_TIMEOUT);
        let bulk = client.build(connector.clone());
        Ok(Self { usual: client.http1_max_buf_size(BUFFER_BYTES).build(connector), bulk })
    }

    /// The outcome of a failure is unknown unless there was no connection, without which nothing was sent.
    pub async fn send(
        &self,
        operation: &str,
        mut request: Request<Payload>,
        is_bulk: bool,
    ) -> Result<Response<Incoming>> {
        let used = matches!(*request.method(), Method::PUT | Method::POST).then(|| capture_connection(&mut request));
        let pool = if is_bulk { &self.bulk } else { &self.usual };
        let response = pool.request(request).await.map_err(|error| unanswered(operation, &error))?;
        // A store that refuses a body may hang up without saying so, which would break the next request.
        if let Some(used) = used.filter(|_| !response.status().is_success())
            && let Some(connection) = &*used.connection_metadata()
        {
            connection.poison();
        }
        Ok(response)
    }
}

/// It trusts the PEM certificates, or else the system's; and nothing unless `tls`.
pub fn tls_config(tls: bool, ca_bundle: Option<&[u8]>) -> Result<ClientConfig> {
    let roots = match ca_bundle {
        _ if !tls => Arc::new(RootCertStore::empty()),
        Some(bundle) => Arc::new(read_bundle(bundle)?),
        None => SYSTEM_ROOTS.clone(),
    };
    #[expect(deprecated, reason = "ring has no post-quantum key exchange, but is the provider of all our TLS")]
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    Ok(ClientConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()
        .map_err(|_| rejected("TLS could not be set up"))?
        .with_root_certificates(roots)
        .with_no_client_auth())
}

fn read_bundle(bundle: &[u8]) -> Result<RootCertStore> {
    let bundle = bundle.strip_prefix("\u{FEFF}".as_bytes()).unwrap_or(bundle);
    let mut roots = RootCertStore::empty();
    let readable =
        CertificateDer::pem_slice_iter(bundle).all(|found| found.is_ok_and(|found| roots.add(found).is_ok()));
    if readable && !roots.is_empty() {
        Ok(roots)
    } else {
        Err(rejected("the CA bundle is not a list of PEM certificates"))
    }
}

fn unanswered(operation: &str, error: &legacy::Error) -> StoreError {
    let root: String = root_cause(error).chars().filter(|letter| !letter.is_control()).take(200).collect();
    let connected = !error.is_connect();
    let what = if connected { "the connection broke" } else { "cannot connect" };
    StoreError { outcome_unknown: connected, ..unreachable(operation, &format!("{what}: {root}")) }
}
