//! Takes the moves' orders, over TLS.
//!
//! Each process makes a certificate and a token, and puts both in its registration. So a move knows the replica by the
//! one and the replica knows a move by the other, and either takes keys that can read the bucket of routes.

use std::sync::Arc;
use std::time::Duration;

use http::{Request, Response, StatusCode, header};
use http_body_util::{BodyExt, Limited};
use hyper::body::Incoming;
use rustls::ServerConfig;
use sha2::{Digest, Sha256};

use super::answer::{Answer, whole};
use super::proxy::Proxy;
use super::server::{Session, tls_config};
use crate::core::routing::SwitchState;
use crate::core::routing::protocol::{Order, Report};
use crate::core::routing::registration::Registration;

/// The name in every replica's certificate. It is never looked up.
pub const SERVER_NAME: &str = "replica.sluice.invalid";
const MAX_ORDER_BYTES: usize = 1 << 20;
/// For the first connection to a target. An order that comes meanwhile is told that it is not ready.
const PATIENCE: Duration = Duration::from_secs(1);

/// Equal for two processes only if they have the same loopback.
pub fn host_id() -> String {
    let boot = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
    let network = std::fs::read_link("/proc/self/ns/net").unwrap_or_default();
    hex::encode(&Sha256::digest(format!("{:?} {boot} {network:?}", gethostname::gethostname()))[..12])
}

/// Gives the registration its certificate and token.
pub fn secure(registration: &mut Registration) -> Result<Arc<ServerConfig>, String> {
    let made = rcgen::generate_simple_self_signed([SERVER_NAME.to_owned()]).map_err(|error| error.to_string())?;
    (registration.certificate, registration.token) = (made.cert.pem(), uuid::Uuid::new_v4().simple().to_string());
    tls_config(registration.certificate.as_bytes(), made.signing_key.serialize_pem().as_bytes())
}

#[derive(Clone)]
pub struct Control {
    pub proxy: Arc<Proxy>,
    pub token: Arc<str>,
}

impl Session for Control {
    async fn serve(&self, request: Request<Incoming>) -> Answer {
        let reported = self.obey(request).await;
        let mut answer = Response::new(whole(
            reported.as_ref().map(|report| serde_json::json!(report).to_string()).unwrap_or_default(),
        ));
        *answer.status_mut() = reported.err().unwrap_or(StatusCode::OK);
        answer
    }
}

impl Control {
    async fn obey(&self, request: Request<Incoming>) -> Result<Report, StatusCode> {
        let given =
            request.headers().get(header::AUTHORIZATION).and_then(|value| value.as_bytes().strip_prefix(b"Bearer "));
        // Digests, so that the time it takes says nothing of the token.
        if given.map(Sha256::digest) != Some(Sha256::digest(&*self.token)) {
            return Err(StatusCode::UNAUTHORIZED);
        }
        let body =
            Limited::new(request.into_body(), MAX_ORDER_BYTES).collect().await.map_err(|_| StatusCode::BAD_REQUEST)?;
        let order: Order = serde_json::from_slice(&body.to_bytes()).map_err(|_| StatusCode::BAD_REQUEST)?;
        let Proxy { board, .. } = &*self.proxy;
        let before = board.view(&order.bucket).clients;
        let mut report = board.obey(&order).await;
        if before != board.view(&order.bucket).clients {
            let proxy = self.proxy.clone();
            tokio::spawn(async move { proxy.keeper.review_the_rest().await });
        }
        if !order.routing.fenced && order.routing.tracked && order.routing.state == SwitchState::Settled {
            let (links, place) = (self.proxy.links.clone(), Some(Arc::new(order.routing.target)));
            let connecting = tokio::spawn(async move { links.get(&place).await?.store().await.map(drop) });
            report.obstacle = match tokio::time::timeout(PATIENCE, connecting).await {
                Ok(Ok(connected)) => connected.err().map(|error| error.to_string()),
                _ => Some("it has yet to connect".into()),
            };
        }
        Ok(report)
    }
}
