//! `Control` for real: one task's live view of the API server.

use std::collections::BTreeMap;
use std::sync::Arc;

use async_trait::async_trait;
use futures::future::try_join_all;
use jiff::Timestamp;
use kube::ResourceExt;
use kube::api::PostParams;
use kube::runtime::events::EventType;
use tokio::sync::watch;

use super::cache::Table;
use super::cluster::{ApiError, metadata, owned_by, version_of};
use super::live_spec::LiveSpec;
use super::status::under_lease;
use super::turns::{Lane, Queue};
use super::{Operator, quarantines};
use crate::api::blocker::{LifecycleBlocker, Phase, SubjectRef};
use crate::api::pool::StoragePool;
use crate::cancel::Cancellation;
use crate::engine::audit::Source;
use crate::engine::control::{Context, Control, ControlError, Fence, Turn};
use crate::engine::supervisor::{BucketId, TaskContext};
use crate::engine::walk::PAGES_AT_ONCE;

/// What all policies together may remember of the keys that fall due next, at a few hundred bytes each.
const REMEMBERED_KEYS: usize = 250_000;

/// Each blocker's resourceVersion, by name.
type Versions = BTreeMap<String, Option<String>>;

pub struct LiveControl {
    operator: Arc<Operator>,
    bucket: BucketId,
    subject: SubjectRef,
    /// The names of the pools in the fence.
    pools: Vec<String>,
    queue: Queue,
    /// `None` for a policy's task.
    own_move: Option<Arc<LiveSpec>>,
    lease: Cancellation,
    watched: tokio::sync::Mutex<(watch::Receiver<Table<LifecycleBlocker>>, Versions)>,
    /// Each blocker's phase as last read or written, which tells a transition from any other write.
    phases: parking_lot::Mutex<BTreeMap<String, Phase>>,
}

impl LiveControl {
    pub fn new(
        lane: Lane,
        operator: &Arc<Operator>,
        task: &TaskContext,
        bucket: BucketId,
        subject: SubjectRef,
        pools: Vec<String>,
    ) -> Arc<Self> {
        let cache = operator.caches.blockers.watch();
        let versions = versions(&cache.borrow(), &subject, &bucket);
        Arc::new(Self {
            operator: operator.clone(),
            watched: tokio::sync::Mutex::new((cache, versions)),
            phases: Default::default(),
            own_move: (lane != Lane::Expiry).then(|| operator.live_specs.of(&bucket.namespace, &subject)),
            lease: task.lease.clone(),
            queue: operator.turns.queue(lane, format!("{}/{}", bucket.namespace, pools.join("/"))),
            bucket,
            subject,
            pools,
        })
    }

    pub fn context(self: &Arc<Self>, task: &TaskContext, fence: &Fence, source: Source) -> Context {
        Context {
            namespace: self.bucket.namespace.clone(),
            subject: self.subject.clone(),
            source,
            fence: fence.clone(),
            control: self.clone(),
            audit: self.operator.audit.clone(),
            cancel: task.cancel.clone(),
            common: task.common.clone(),
            sharing: task.sharing.clone(),
        }
    }

    pub async fn read_fence(&self) -> Result<Fence, ApiError> {
        let (cluster, namespace) = (&self.operator.cluster, &self.bucket.namespace);
        let pools = try_join_all(self.pools.iter().map(|pool| cluster.metadata::<StoragePool>(namespace, pool)));
        let own_move = async {
            let Some(spec) = &self.own_move else { return Ok(None) };
            spec.hash_for(cluster, &self.bucket.bucket).await
        };
        let (policies, pools, own_move) = tokio::try_join!(cluster.policies_of(&self.bucket), pools, own_move)?;
        let own_policy = policies.iter().map(metadata).map(version_of).find(|one| one.uid == self.subject.uid);
        Ok(Fence {
            subject: own_move.or(own_policy.map(|own| own.generation)).map(|number| (self.subject.uid.clone(), number)),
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
            Phase::Open => (EventType::Warning, "BlockerOpened", format!("{name} is open. {}", status.message)),
            Phase::Resolved => (EventType::Normal, "BlockerResolved", format!("{name} is resolved.")),
            Phase::Quarantined => (
                EventType::Normal,
                "BlockerQuarantined",
                format!("{name} is quarantined: {}", status.resolution_reason),
            ),
        };
        let note = format!("LifecycleBlocker {note}");
        self.operator.events.send(&self.bucket.namespace, &blocker.spec.subject_ref, severity, reason, &note);
    }
}

fn versions(table: &Table<LifecycleBlocker>, subject: &SubjectRef, bucket: &BucketId) -> Versions {
    table
        .under(&subject.uid)
        .flatten()
        .filter(|blocker| blocker.spec.bucket == bucket.bucket)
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

    async fn blockers(&self, subject: &SubjectRef) -> Result<Vec<LifecycleBlocker>, ControlError> {
        let cluster = &self.operator.cluster;
        let mut blockers = cluster.blockers_of(&subject.uid, &self.bucket).await?;
        for copy in quarantines::recall(cluster, subject, &self.bucket).await? {
            match blockers.iter().find(|live| live.metadata.name == copy.metadata.name).map(LifecycleBlocker::phase) {
                None => blockers.push(self.write_blocker(&copy).await?),
                Some(Phase::Resolved) => quarantines::forget(cluster, &self.bucket.namespace, &copy).await?,
                Some(Phase::Open | Phase::Quarantined) => {}
            }
        }
        if subject.uid == self.subject.uid {
            *self.phases.lock() = blockers.iter().map(|blocker| (blocker.name_any(), blocker.phase())).collect();
        }
        Ok(blockers)
    }

    async fn write_blocker(&self, blocker: &LifecycleBlocker) -> Result<LifecycleBlocker, ControlError> {
        let (cluster, namespace) = (&self.operator.cluster, &self.bucket.namespace);
        if blocker.phase() == Phase::Quarantined {
            quarantines::remember(cluster, namespace, blocker).await?;
        }
        let creating = blocker.resource_version().is_none();
        let write = async {
            let (api, params) = (cluster.api::<LifecycleBlocker>(namespace), PostParams::default());
            if !creating {
                return api.replace(&blocker.name_any(), &params, blocker).await;
            }
            let mut new = owned_by(&blocker.spec.subject_ref, blocker.clone());
            new.metadata.namespace = Some(namespace.clone());
            api.create(&params, &new).await
        };
        let stored = match blocker.needs_lease() {
            true => under_lease(cluster, &self.lease, write).await?,
            false => cluster.call(write).await?,
        };
        self.announce(&stored, creating);
        if stored.phase() == Phase::Resolved {
            // If this fails, the next read of the blockers does it.
            let _ = quarantines::forget(cluster, namespace, &stored).await;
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

    async fn take_up(&self) -> Option<Turn> {
        Some(self.queue.take_up().await)
    }

    fn room_for_pages(&self) -> usize {
        PAGES_AT_ONCE / self.operator.turns.taken_in_all().max(1)
    }

    fn room_for_keys(&self) -> usize {
        (REMEMBERED_KEYS / self.operator.caches.policies.read().all().len().max(1)).max(1)
    }
}
