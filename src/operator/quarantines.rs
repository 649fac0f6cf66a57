//! Keeps a copy of each quarantined blocker in a ConfigMap that its subject owns.
//!
//! Any other blocker is found again when its failure recurs. A quarantine is known from its blocker alone, so without
//! the copy, deleting that while no task runs would let the next scan take the key.

use k8s_openapi::api::core::v1::ConfigMap;
use kube::ResourceExt;
use kube::api::{DeleteParams, ListParams, PostParams};

use super::cluster::{ApiError, Cluster, config_map};
use crate::api::blocker::{BlockerStatus, LifecycleBlocker, SubjectRef};
use crate::api::names;
use crate::engine::supervisor::BucketId;

const ENTRY: &str = "blocker.json";

fn copy_name(blocker: &LifecycleBlocker) -> String {
    names::derived(&format!("sluice-quarantine/{}/{}", blocker.name_any(), blocker.spec.subject_ref.uid))
}

/// The copy is of the blocker as it would come back: open, and waiting for an answer.
pub async fn remember(cluster: &Cluster, namespace: &str, blocker: &LifecycleBlocker) -> Result<(), ApiError> {
    let mut open = LifecycleBlocker::new(&blocker.name_any(), blocker.spec.clone());
    let (subject, status) = (&blocker.spec.subject_ref, blocker.status.clone().unwrap_or_default());
    open.status = Some(BlockerStatus { phase: Default::default(), resolution: Default::default(), ..status });
    let mut copy = config_map(subject, copy_name(blocker), ENTRY, serde_json::to_string(&open)?);
    copy.labels_mut().insert(names::QUARANTINE_OF.into(), subject.uid.clone());
    copy.immutable = Some(true);
    match cluster.call_in(namespace, cluster.api::<ConfigMap>(namespace).create(&PostParams::default(), &copy)).await {
        Ok(_) | Err(ApiError::Conflict) => Ok(()),
        Err(error) => Err(error),
    }
}

pub async fn forget(cluster: &Cluster, namespace: &str, blocker: &LifecycleBlocker) -> Result<(), ApiError> {
    let api = cluster.api::<ConfigMap>(namespace);
    cluster.call_in(namespace, api.delete_opt(&copy_name(blocker), &DeleteParams::default())).await.map(drop)
}

pub async fn recall(cluster: &Cluster, subject: &SubjectRef, on: &BucketId) -> Result<Vec<LifecycleBlocker>, ApiError> {
    let selector = ListParams::default().labels(&format!("{}={}", names::QUARANTINE_OF, subject.uid));
    let copies = cluster.call_in(&on.namespace, cluster.api::<ConfigMap>(&on.namespace).list(&selector)).await?.items;
    let texts = copies.iter().filter_map(|copy| copy.data.as_ref()?.get(ENTRY));
    let mut blockers = texts.map(|text| serde_json::from_str(text)).collect::<Result<Vec<LifecycleBlocker>, _>>()?;
    blockers.retain(|blocker| blocker.spec.subject_ref == *subject && blocker.spec.bucket == on.bucket);
    Ok(blockers)
}
