//! Sends an order to a replica of a gateway and, if one on this host does not answer, finds out whether it is certainly dead.

use std::collections::BTreeMap;
use std::error::Error;
use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use http::{Request, header};
use http_body_util::{BodyExt, Full, Limited};
use hyper_rustls::{FixedServerNameResolver, HttpsConnector, HttpsConnectorBuilder};
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::{TokioExecutor, TokioTimer};
use parking_lot::Mutex;

use super::control::{SERVER_NAME, host_id};
use crate::core::routing::protocol::{Order, Report};
use crate::core::routing::registration::Registration;
use crate::engine::routing::{Dialer, Silence};
use crate::store::s3::tls_config;

const MAX_REPORT_BYTES: usize = 64 << 20;
/// Past this many replicas, the connections are made anew.
const MAX_CLIENTS: usize = 256;
const IDLE_TIMEOUT: Duration = Duration::from_secs(30);

type Connections = Client<HttpsConnector<HttpConnector>, Full<Bytes>>;
type BoxError = Box<dyn Error + Send + Sync>;

pub struct HttpsDialer {
    host: String,
    /// By id.
    clients: Mutex<BTreeMap<String, Connections>>,
}

impl Default for HttpsDialer {
    fn default() -> Self {
        Self { host: host_id(), clients: Mutex::default() }
    }
}

impl HttpsDialer {
    fn client(&self, replica: &Registration) -> Result<Connections, BoxError> {
        let mut clients = self.clients.lock();
        if let Some(client) = clients.get(&replica.id) {
            return Ok(client.clone());
        }
        let mut tcp = HttpConnector::new();
        tcp.set_nodelay(true);
        tcp.enforce_http(false);
        let https =
            HttpsConnectorBuilder::new().with_tls_config(tls_config(true, Some(replica.certificate.as_bytes()))?);
        let https = https.https_only().with_server_name_resolver(FixedServerNameResolver::new(SERVER_NAME.try_into()?));
        let mut client = Client::builder(TokioExecutor::new());
        let client = client
            .pool_timer(TokioTimer::new())
            .pool_idle_timeout(IDLE_TIMEOUT)
            .build(https.enable_http1().wrap_connector(tcp));
        if clients.len() >= MAX_CLIENTS {
            clients.clear();
        }
        clients.insert(replica.id.clone(), client.clone());
        Ok(client)
    }

    async fn send(&self, replica: &Registration, order: &Order) -> Result<Report, BoxError> {
        let request = Request::post(format!("https://{}/", replica.address));
        let request = request.header(header::AUTHORIZATION, format!("Bearer {}", replica.token));
        let reply = self.client(replica)?.request(request.body(serde_json::to_vec(order)?.into())?).await?;
        if !reply.status().is_success() {
            return Err(format!("HTTP {}", reply.status()).into());
        }
        let body = Limited::new(reply.into_body(), MAX_REPORT_BYTES).collect().await?.to_bytes();
        Ok(serde_json::from_slice(&body).map_err(|_| "its report cannot be read")?)
    }

    /// On this host's own loopback, no firewall can be what refuses, and no other process can share the port.
    fn has_left_its_port(&self, replica: &Registration, error: &(dyn Error + 'static)) -> bool {
        let is_local = replica.address.parse::<SocketAddr>().is_ok_and(|address| address.ip().is_loopback());
        let is_gone = |cause: &(dyn Error + 'static)| {
            cause.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::ConnectionRefused)
                || matches!(cause.downcast_ref(), Some(rustls::Error::InvalidCertificate(_)))
        };
        is_local && replica.host == self.host && causes(error).any(is_gone)
    }
}

/// An `io::Error` does not give what it wraps as its source.
fn causes<'e>(error: &'e (dyn Error + 'static)) -> impl Iterator<Item = &'e (dyn Error + 'static)> {
    std::iter::successors(Some(error), |&cause| match cause.downcast_ref::<io::Error>() {
        Some(error) => error.get_ref().map(|inner| inner as &(dyn Error + 'static)),
        None => cause.source(),
    })
}

#[async_trait]
impl Dialer for HttpsDialer {
    async fn call(&self, replica: &Registration, order: &Order, patience: Duration) -> Result<Report, Silence> {
        let error = match tokio::time::timeout(patience, self.send(replica, order)).await {
            Ok(Ok(report)) => return Ok(report),
            Ok(Err(error)) => error,
            Err(_) => "no answer in time".into(),
        };
        if self.has_left_its_port(replica, &*error) {
            return Err(Silence::Dead);
        }
        Err(Silence::Unanswered(causes(&*error).last().map(ToString::to_string).unwrap_or_default()))
    }
}
