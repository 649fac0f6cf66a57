//! Calls a replica of a gateway, and takes one that does not answer for dead if its pod is gone.

use std::collections::BTreeMap;
use std::time::Duration;

use async_trait::async_trait;
use k8s_openapi::api::core::v1::Pod;
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::core::routing::protocol::{Order, Report};
use crate::core::routing::registration::Registration;
use crate::engine::routing::{Dialer, Silence};
use crate::gateway::HttpsDialer;
use crate::operator::cluster::Cluster;

/// Between two looks at a silent replica's pod.
const POD_GAP: Duration = Duration::from_secs(2);

pub struct LiveDialer {
    cluster: Cluster,
    https: HttpsDialer,
    /// When each silent replica's pod was last found to exist, by id.
    seen: Mutex<BTreeMap<String, Instant>>,
}

impl LiveDialer {
    pub fn new(cluster: Cluster) -> Self {
        Self { cluster, https: HttpsDialer::default(), seen: Mutex::default() }
    }

    async fn has_lost_its_pod(&self, replica: &Registration) -> bool {
        self.seen.lock().retain(|_, seen| seen.elapsed() < POD_GAP);
        let Some(pod) = replica.pod.as_ref().filter(|_| !self.seen.lock().contains_key(&replica.id)) else {
            return false;
        };
        let api = self.cluster.api::<Pod>(&pod.namespace);
        let is_over = |live: Pod| {
            let phase = live.status.and_then(|status| status.phase);
            live.metadata.uid.as_ref() != Some(&pod.uid) || matches!(phase.as_deref(), Some("Succeeded" | "Failed"))
        };
        let found = tokio::time::timeout(POD_GAP, self.cluster.call(api.get_opt(&pod.name))).await;
        let is_lost = found.ok().and_then(Result::ok).is_some_and(|live| live.is_none_or(is_over));
        if !is_lost {
            self.seen.lock().insert(replica.id.clone(), Instant::now());
        }
        is_lost
    }
}

#[async_trait]
impl Dialer for LiveDialer {
    async fn call(&self, replica: &Registration, order: &Order, patience: Duration) -> Result<Report, Silence> {
        match self.https.call(replica, order, patience).await {
            Err(Silence::Unanswered(_)) if self.has_lost_its_pod(replica).await => Err(Silence::Dead),
            called => called,
        }
    }
}
