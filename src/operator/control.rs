//! `Control` for real: one task's live view of the API server.

use std::collections::BTreeMap;
use std::sync::Arc;

use async_trait::async_trait;
use futures::future::try_join_all;
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::api::{ObjectMeta, PostParams};
use kube::{Resource, ResourceExt};

use super::cache::{Cache, Table, decoded};
use super::cluster::{ApiError, Seen, decode, is_live, metadata, selecting};
use super::crew::Shift;
use super::events::{API_VERSION, Severity};
use super::leases::BucketId;
use super::quarantines::Quarantines;
use super::turns::{Lane, Queue};
use super::{Operator, names};
use crate::api::PolicyVersion;
use crate::api::blocker::{LifecycleBlocker, Phase, SubjectRef};
use crate::api::decommission::PoolDecommission;
use crate::api::policy::LifecyclePolicy;
use crate::api::pool::StoragePool;
use crate::engine::audit::Source;
use crate::engine::control::{Context, Control, ControlError, Fence, Turn};

/// What all policies together may remember of the keys that fall due next, at a few hundred bytes each.
const REMEMBERED_KEYS: usize = 250_000;

/// Each blocker's resourceVersion, by name.
type Versions = BTreeMap<String, Option<String>>;

pub fn version_of(policy: &ObjectMeta) -> PolicyVersion {
    PolicyVersion {
        name: policy.name.clone().unwrap_or_default(),
        uid: policy.uid.clone().unwrap_or_default(),
        generation: policy.generation.unwrap_or_default(),
    }
}

/// It does not block the owner's deletion, which would need rights on its finalizers.
pub fn owned_by(owner: &SubjectRef) -> OwnerReference {
    let SubjectRef { kind, name, uid } = owner.clone();
    OwnerReference {
        api_version: API_VERSION.into(),
        kind,
        name,
        uid,
        controller: Some(true),
        block_owner_deletion: None,
    }
}

pub struct LiveControl {
    operator: Arc<Operator>,
    bucket: BucketId,
    subject: SubjectRef,
    /// The names of the pools in the fence.
    pools: Vec<String>,
    queue: Queue,
    watched: tokio::sync::Mutex<(Cache<LifecycleBlocker>, Versions)>,
    /// Each blocker's phase as last read or written, which tells a transition from any other write.
    phases: parking_lot::Mutex<BTreeMap<String, Phase>>,
}

impl LiveControl {
    /// For a policy.
    pub fn new(shift: &Shift, bucket: BucketId, subject: SubjectRef, pools: Vec<String>) -> Arc<Self> {
        Self::in_lane(Lane::Expiry, shift, bucket, subject, pools)
    }

    pub fn in_lane(lane: Lane, shift: &Shift, bucket: BucketId, subject: SubjectRef, pools: Vec<String>) -> Arc<Self> {
        let cache = shift.operator.caches.blockers.clone();
        let versions = versions(&cache.borrow(), &subject, &bucket);
        Arc::new(Self {
            operator: shift.operator.clone(),
            watched: tokio::sync::Mutex::new((cache, versions)),
            phases: Default::default(),
            queue: shift.operator.turns.queue(lane, format!("{}/{}", bucket.namespace, pools.join("/"))),
            bucket,
            subject,
            pools,
        })
    }

    pub fn context(self: &Arc<Self>, shift: &Shift, fence: &Fence, source: Source) -> Context {
        Context {
            namespace: self.bucket.namespace.clone(),
            subject: self.subject.clone(),
            source,
            fence: fence.clone(),
            control: self.clone(),
            audit: self.operator.audit.clone(),
            cancel: shift.cancel.clone(),
            bucket_lock: shift.bucket_lock.clone(),
            in_doubt: shift.in_doubt.clone(),
        }
    }

    /// The bucket's policies in order of name, read live.
    pub async fn policies(&self) -> Result<Vec<Seen<LifecyclePolicy>>, ApiError> {
        let (cluster, BucketId { namespace, pool, bucket }) = (&self.operator.cluster, &self.bucket);
        let selector = selecting(&[("spec.poolRef.name", pool), ("spec.bucket", bucket)]);
        let mut policies = cluster.call(cluster.raw::<LifecyclePolicy>(Some(namespace)).list(&selector)).await?.items;
        policies.sort_by_key(ResourceExt::name_any);
        Ok(policies.into_iter().filter(|policy| is_live(&policy.metadata)).map(decode).collect())
    }

    pub async fn read_fence(&self) -> Result<Fence, ApiError> {
        let (cluster, namespace) = (&self.operator.cluster, &self.bucket.namespace);
        let pools = try_join_all(self.pools.iter().map(|pool| cluster.metadata::<StoragePool>(namespace, pool)));
        let own_move = async {
            if self.subject.kind == PoolDecommission::kind(&()) {
                cluster.metadata::<PoolDecommission>(namespace, &self.subject.name).await
            } else {
                Ok(None)
            }
        };
        let (policies, pools, own_move) = tokio::try_join!(self.policies(), pools, own_move)?;
        let mut candidates = own_move.iter().chain(policies.iter().map(metadata)).map(version_of);
        Ok(Fence {
            subject: candidates.find(|one| one.uid == self.subject.uid).map(|own| (own.uid, own.generation)),
            policies: policies.iter().map(metadata).map(version_of).collect(),
            pools: pools.into_iter().map(|pool| pool.and_then(|pool| pool.uid).unwrap_or_default()).collect(),
        })
    }

    fn announce(&self, blocker: &LifecycleBlocker, created: bool) {
        let (name, phase) = (blocker.name_any(), blocker.phase());
        if self.phases.lock().insert(name.clone(), phase) == Some(phase) && !created {
            return;
        }
        let status = blocker.status.clone().unwrap_or_default();
        let (severity, reason, note) = match phase {
            Phase::Open => (Severity::Warning, "BlockerOpened", format!("{name} is open. {}", status.message)),
            Phase::Resolved => (Severity::Normal, "BlockerResolved", format!("{name} is resolved.")),
            Phase::Quarantined => {
                (Severity::Normal, "BlockerQuarantined", format!("{name} is quarantined: {}", status.resolution_reason))
            }
        };
        let note = format!("LifecycleBlocker {note}");
        self.operator.events.send(&self.bucket.namespace, &blocker.spec.subject_ref, severity, reason, &note);
    }
}

fn versions(table: &Table<LifecycleBlocker>, subject: &SubjectRef, bucket: &BucketId) -> Versions {
    decoded(table)
        .filter(|blocker| blocker.spec.subject_ref.uid == subject.uid && blocker.spec.bucket == bucket.bucket)
        .map(|blocker| (blocker.name_any(), blocker.resource_version()))
        .collect()
}

#[async_trait]
impl Control for LiveControl {
    fn now(&self) -> Timestamp {
        Timestamp::now()
    }

    async fn fence(&self) -> Result<Fence, ControlError> {
        Ok(self.read_fence().await?)
    }

    /// One that does not decode fails the call: it may be a quarantine.
    async fn blockers(&self, subject: &SubjectRef) -> Result<Vec<LifecycleBlocker>, ControlError> {
        let cluster = &self.operator.cluster;
        let selector = selecting(&[("spec.subjectRef.uid", &subject.uid), ("spec.bucket", &self.bucket.bucket)]);
        let mut blockers =
            cluster.call(cluster.api::<LifecycleBlocker>(&self.bucket.namespace).list(&selector)).await?.items;
        let quarantines = Quarantines::new(cluster, &self.bucket.namespace);
        for copy in quarantines.recall(subject, &self.bucket.bucket).await? {
            match blockers.iter().find(|live| live.metadata.name == copy.metadata.name).map(LifecycleBlocker::phase) {
                None => blockers.push(self.write_blocker(&copy).await?),
                Some(Phase::Resolved) => quarantines.forget(&copy).await?,
                Some(Phase::Open | Phase::Quarantined) => {}
            }
        }
        if subject.uid == self.subject.uid {
            *self.phases.lock() = blockers.iter().map(|blocker| (blocker.name_any(), blocker.phase())).collect();
        }
        Ok(blockers)
    }

    async fn write_blocker(&self, blocker: &LifecycleBlocker) -> Result<LifecycleBlocker, ControlError> {
        let (cluster, params) = (&self.operator.cluster, PostParams::default());
        let api = cluster.api::<LifecycleBlocker>(&self.bucket.namespace);
        let quarantines = Quarantines::new(cluster, &self.bucket.namespace);
        if blocker.phase() == Phase::Quarantined {
            quarantines.remember(blocker).await?;
        }
        let creating = blocker.resource_version().is_none();
        let stored = if creating {
            let mut new = blocker.clone();
            new.metadata.namespace = Some(self.bucket.namespace.clone());
            new.metadata.owner_references = Some(vec![owned_by(&blocker.spec.subject_ref)]);
            new.labels_mut().insert(names::MANAGED_BY.0.into(), names::MANAGED_BY.1.into());
            cluster.call(api.create(&params, &new)).await?
        } else {
            cluster.call(api.replace(&blocker.name_any(), &params, blocker)).await?
        };
        self.announce(&stored, creating);
        if stored.phase() == Phase::Resolved {
            // If this fails, the next read of the blockers does it.
            let _ = quarantines.forget(&stored).await;
        }
        Ok(stored)
    }

    async fn blockers_changed(&self) {
        let (cache, known) = &mut *self.watched.lock().await;
        let mut current = Versions::new();
        let changed = cache.wait_for(|table| {
            current = versions(table, &self.subject, &self.bucket);
            current != *known
        });
        if changed.await.is_err() {
            // The operator is exiting.
            std::future::pending::<()>().await;
        }
        *known = current;
    }

    async fn admit(&self) -> Option<Turn> {
        Some(self.queue.turn().await)
    }

    fn room_for_keys(&self) -> usize {
        (REMEMBERED_KEYS / self.operator.caches.policies.borrow().len().max(1)).max(1)
    }
}
