//! Keeps a copy of each quarantined blocker in a ConfigMap that its subject owns.
//!
//! Any other blocker is found again when its failure recurs. A quarantine is known from its blocker alone, so without
//! the copy, deleting that while no task runs would let the next scan take the key.

use k8s_openapi::api::core::v1::ConfigMap;
use kube::api::{DeleteParams, ListParams, ObjectMeta, PostParams};
use kube::{Api, ResourceExt};

use super::cluster::owned_by;
use super::cluster::{ApiError, Cluster};
use crate::api::blocker::{BlockerStatus, LifecycleBlocker, SubjectRef};
use crate::api::names;

const ENTRY: &str = "blocker.json";

pub struct Quarantines<'a> {
    cluster: &'a Cluster,
    namespace: &'a str,
    api: Api<ConfigMap>,
}

fn copy_name(blocker: &LifecycleBlocker) -> String {
    names::derived(&format!("sluice-quarantine/{}/{}", blocker.name_any(), blocker.spec.subject_ref.uid))
}

impl<'a> Quarantines<'a> {
    pub fn new(cluster: &'a Cluster, namespace: &'a str) -> Self {
        Self { cluster, namespace, api: cluster.api(namespace) }
    }

    /// The copy is of the blocker as it would come back: open, and waiting for an answer.
    pub async fn remember(&self, blocker: &LifecycleBlocker) -> Result<(), ApiError> {
        let mut open = LifecycleBlocker::new(&blocker.name_any(), blocker.spec.clone());
        let status = blocker.status.clone().unwrap_or_default();
        open.status = Some(BlockerStatus { phase: Default::default(), resolution: Default::default(), ..status });
        let labels = [names::MANAGED_BY, (names::QUARANTINE_OF, &blocker.spec.subject_ref.uid)];
        let copy = ConfigMap {
            metadata: ObjectMeta {
                name: Some(copy_name(blocker)),
                labels: Some(labels.map(|(key, value)| (key.into(), value.into())).into()),
                owner_references: Some(vec![owned_by(&blocker.spec.subject_ref)]),
                ..Default::default()
            },
            data: Some([(ENTRY.into(), serde_json::to_string(&open)?)].into()),
            immutable: Some(true),
            ..Default::default()
        };
        match self.cluster.call_in(self.namespace, self.api.create(&PostParams::default(), &copy)).await {
            Ok(_) | Err(ApiError::Conflict) => Ok(()),
            Err(error) => Err(error),
        }
    }

    pub async fn forget(&self, blocker: &LifecycleBlocker) -> Result<(), ApiError> {
        self.cluster
            .call_in(self.namespace, self.api.delete_opt(&copy_name(blocker), &DeleteParams::default()))
            .await
            .map(drop)
    }

    pub async fn recall(&self, subject: &SubjectRef, bucket: &str) -> Result<Vec<LifecycleBlocker>, ApiError> {
        let selector = ListParams::default().labels(&format!("{}={}", names::QUARANTINE_OF, subject.uid));
        let copies = self.cluster.call_in(self.namespace, self.api.list(&selector)).await?.items;
        let texts = copies.iter().filter_map(|copy| copy.data.as_ref()?.get(ENTRY));
        let mut blockers =
            texts.map(|text| serde_json::from_str(text)).collect::<Result<Vec<LifecycleBlocker>, _>>()?;
        blockers.retain(|blocker| blocker.spec.subject_ref == *subject && blocker.spec.bucket == bucket);
        Ok(blockers)
    }
}
