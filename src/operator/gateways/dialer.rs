//! Sends an order to a replica of a gateway and, if it does not answer, finds out whether it is certainly dead.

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
use k8s_openapi::api::core::v1::Pod;
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::core::routing::protocol::{Order, Report};
use crate::core::routing::registration::Registration;
use crate::engine::routing::{Dialer, Silence};
use crate::gateway::{SERVER_NAME, host_id};
use crate::operator::cluster::Cluster;
use crate::store::s3::tls_config;

const MAX_REPORT_BYTES: usize = 64 << 20;
/// Past this many replicas, the connections are made anew.
const MAX_CLIENTS: usize = 256;
const IDLE_TIMEOUT: Duration = Duration::from_secs(30);
/// Between two looks at a silent replica's pod.
const POD_GAP: Duration = Duration::from_secs(2);

type Connections = Client<HttpsConnector<HttpConnector>, Full<Bytes>>;
type BoxError = Box<dyn Error + Send + Sync>;

pub struct LiveDialer {
    cluster: Cluster,
    host: String,
    /// By id, with when its pod was last found to exist.
    clients: Mutex<BTreeMap<String, (Connections, Option<Instant>)>>,
}

impl LiveDialer {
    pub fn new(cluster: Cluster) -> Self {
        Self { cluster, host: host_id(), clients: Mutex::default() }
    }

    fn client(&self, replica: &Registration) -> Result<Connections, BoxError> {
        let mut clients = self.clients.lock();
        if let Some((client, _)) = clients.get(&replica.id) {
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
        clients.insert(replica.id.clone(), (client.clone(), None));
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

    async fn has_lost_its_pod(&self, replica: &Registration) -> bool {
        let Some(pod) = &replica.pod else { return false };
        let last_seen = self.clients.lock().get(&replica.id).and_then(|(_, seen)| *seen);
        if last_seen.is_some_and(|seen| seen.elapsed() < POD_GAP) {
            return false;
        }
        let api = self.cluster.api::<Pod>(&pod.namespace);
        let is_over = |live: Pod| {
            let phase = live.status.and_then(|status| status.phase);
            live.metadata.uid.as_ref() != Some(&pod.uid) || matches!(phase.as_deref(), Some("Succeeded" | "Failed"))
        };
        let found = tokio::time::timeout(POD_GAP, self.cluster.call(api.get_opt(&pod.name))).await;
        let is_lost = found.ok().and_then(Result::ok).is_some_and(|live| live.is_none_or(is_over));
        if let Some((_, seen)) = self.clients.lock().get_mut(&replica.id).filter(|_| !is_lost) {
            *seen = Some(Instant::now());
        }
        is_lost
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
impl Dialer for LiveDialer {
    async fn call(&self, replica: &Registration, order: &Order, patience: Duration) -> Result<Report, Silence> {
        let error = match tokio::time::timeout(patience, self.send(replica, order)).await {
            Ok(Ok(report)) => return Ok(report),
            Ok(Err(error)) => error,
            Err(_) => "no answer in time".into(),
        };
        if self.has_left_its_port(replica, &*error) || self.has_lost_its_pod(replica).await {
            return Err(Silence::Dead);
        }
        Err(Silence::Unanswered(causes(&*error).last().map(ToString::to_string).unwrap_or_default()))
    }
}
