//! One task's way to the simulated API server: its fence, its blockers, its audit lines, and a status that a crash can lose.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use jiff::Timestamp;
use kube::ResourceExt;
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::check;
use super::faults::ask_api;
use super::jobs::{Order, Shift};
use super::world::{World, note};
use crate::api::blocker::{LifecycleBlocker, SubjectRef};
use crate::api::decommission::BucketStatus;
use crate::api::policy_status::PolicyStatus;
use crate::cancel::Cancellation;
use crate::engine::audit::{Act, Audit};
use crate::engine::control::{Control, ControlError, Fence, Health, StatusSink};
use crate::engine::expiry::CursorStore;

const WRITE_GAP: Duration = Duration::from_secs(2);

pub struct Access {
    shift: Shift,
    order: Order,
    actor: String,
    /// The blockers' resourceVersions when the task was last told of a change.
    told: Mutex<Vec<Option<String>>>,
}

/// A task's share of its resource's status.
pub trait Status: Clone + Send + Sync + 'static {
    fn store(&self, access: &Access);
}

impl Access {
    pub fn new(shift: &Shift, order: &Order, actor: &str) -> Arc<Self> {
        let access = Self { shift: shift.clone(), order: order.clone(), actor: actor.into(), told: Mutex::default() };
        *access.told.lock() = access.blocker_versions();
        Arc::new(access)
    }

    fn world(&self) -> &World {
        &self.shift.replica.world
    }

    fn blocker_versions(&self) -> Vec<Option<String>> {
        self.world().cluster.lock().blockers_of(&self.order.subject.uid).map(ResourceExt::resource_version).collect()
    }

    /// Only the Lease's holder writes status.
    async fn write(&self, write: impl FnOnce()) -> Result<(), ControlError> {
        let written = ask_api(self.world(), || self.shift.lease.check().map(|()| write())).await?;
        written.map_err(|_| ControlError::Unavailable("the Lease is lost".into()))
    }

    pub async fn record(&self, status: &impl Status) -> Result<(), ControlError> {
        self.write(|| status.store(self)).await
    }
}

impl Status for PolicyStatus {
    fn store(&self, access: &Access) {
        let status = Self { observed_generation: access.order.generation, ..self.clone() };
        if let Some(policy) = access.world().cluster.lock().policy(&access.order.subject.uid) {
            policy.status = Arc::new(status);
        }
    }
}

impl Status for BucketStatus {
    fn store(&self, access: &Access) {
        let (world, status) = (access.world(), Self { observed_generation: access.order.generation, ..self.clone() });
        let replaced = world.edit_cluster(|cluster| {
            let moving = cluster.moving.as_mut().filter(|moving| moving.subject == access.order.subject)?;
            Some(std::mem::replace(&mut moving.status, status))
        });
        if replaced.is_some_and(|old| (old.phase, &old.reason) != (self.phase, &self.reason)) {
            note!(world, "{} shows {:?}/{}: {}", access.actor, self.phase, self.reason, self.message);
            check::on_phase(world, &access.actor, self);
        }
    }
}

#[async_trait]
impl Control for Access {
    fn now(&self) -> Timestamp {
        self.world().operator_time()
    }

    async fn fence(&self) -> Result<Fence, ControlError> {
        let world = self.world();
        let read = || {
            check::on_fence_read(world, &self.actor);
            world.cluster.lock().fence(self.shift.side, &self.order.subject.uid)
        };
        ask_api(world, read).await
    }

    async fn blockers(&self, subject: &SubjectRef) -> Result<Vec<LifecycleBlocker>, ControlError> {
        ask_api(self.world(), || self.world().cluster.lock().blockers_of(&subject.uid).cloned().collect()).await
    }

    async fn write_blocker(&self, blocker: &LifecycleBlocker) -> Result<LifecycleBlocker, ControlError> {
        let (world, name) = (self.world(), blocker.name_any());
        let write = || {
            let old = world.cluster.lock().blockers.get(&name).cloned();
            if old.as_ref().and_then(ResourceExt::resource_version) != blocker.resource_version() {
                return Err(ControlError::Conflict);
            }
            let mut stored = blocker.clone();
            stored.metadata.resource_version = Some(world.serial().to_string());
            let (spec, status) = (&stored.spec, stored.status.clone().unwrap_or_default());
            let (actor, phase, reason) = (&self.actor, status.phase, spec.reason);
            note!(
                world,
                "{actor} writes {name} {phase:?} {reason:?} {:?}: {} {}",
                spec.key,
                status.message,
                status.last_error
            );
            check::on_blocker(world, old.as_ref(), &stored);
            world.edit_cluster(|cluster| {
                // One whose owner is gone is collected at once.
                if cluster.fence(self.shift.side, &spec.subject_ref.uid).subject.is_some() {
                    cluster.blockers.insert(name.clone(), stored.clone());
                }
            });
            Ok(stored)
        };
        ask_api(world, write).await?
    }

    async fn blockers_changed(&self) {
        loop {
            let changed = self.world().cluster_changed.notified();
            let versions = self.blocker_versions();
            if std::mem::replace(&mut *self.told.lock(), versions.clone()) != versions {
                return;
            }
            changed.await;
        }
    }
}

#[async_trait]
impl CursorStore for Access {
    async fn load(&self) -> Result<Option<String>, ControlError> {
        ask_api(self.world(), || self.world().cluster.lock().policy(&self.order.subject.uid)?.bookmark.clone()).await
    }

    async fn save(&self, bookmark: &str) -> Result<(), ControlError> {
        self.write(|| {
            if let Some(policy) = self.world().cluster.lock().policy(&self.order.subject.uid) {
                policy.bookmark = Some(bookmark.to_owned());
            }
        })
        .await
    }
}

impl Audit for Access {
    fn record(&self, act: &Act<'_>) {
        check::on_audit(self.world(), &self.actor, act);
    }

    fn intend(&self, acts: &[Act<'_>]) {
        acts.iter().for_each(|act| check::on_intent(self.world(), &self.actor, act));
    }
}

pub struct Sink<S> {
    access: Arc<Access>,
    unwritten: Mutex<Option<S>>,
    writing: tokio::sync::Mutex<()>,
    published: Notify,
}

impl<S: Status> Sink<S> {
    pub fn new(access: &Arc<Access>) -> Arc<Self> {
        let (unwritten, writing) = Default::default();
        Arc::new(Self { access: access.clone(), unwritten, writing, published: Notify::new() })
    }

    /// Runs the task to its end, and returns once its last status is stored or never can be.
    pub async fn drive(&self, task: impl Future<Output = ()>) {
        let ended = Cancellation::default();
        let task = async {
            task.await;
            ended.cancel();
        };
        let pump = async {
            while ended.race(self.published.notified()).await.is_ok() {
                let _ = self.flush().await;
                let _ = ended.sleep(WRITE_GAP).await;
            }
        };
        tokio::join!(biased; task, pump);
        while self.flush().await.is_err() && self.access.shift.lease.check().is_ok() {
            tokio::time::sleep(WRITE_GAP).await;
        }
    }

    async fn flush(&self) -> Result<(), ControlError> {
        let _turn = self.writing.lock().await;
        let Some(status) = self.unwritten.lock().take() else { return Ok(()) };
        Access::record(&self.access, &status).await.inspect_err(|_| {
            self.unwritten.lock().get_or_insert(status);
            self.published.notify_one();
        })
    }
}

#[async_trait]
impl<S: Status> StatusSink<S> for Sink<S> {
    fn publish(&self, status: S, _: Health) {
        *self.unwritten.lock() = Some(status);
        self.published.notify_one();
    }

    async fn save(&self, status: S, health: Health) -> Result<(), ControlError> {
        self.publish(status, health);
        self.flush().await
    }
}
