//! One task's way to the simulated API server: its fence, its blockers, its audit lines, and a status that a crash can lose.

use std::marker::PhantomData;
use std::sync::Arc;

use async_trait::async_trait;
use jiff::Timestamp;
use kube::ResourceExt;
use parking_lot::Mutex;

use super::check;
use super::faults::ask_api;
use super::order::Order;
use super::world::{World, note};
use crate::api::blocker::{LifecycleBlocker, SubjectRef};
use crate::api::decommission::BucketStatus;
use crate::api::policy_status::PolicyStatus;
use crate::cancel::Cancellation;
use crate::engine::api_error::ApiError;
use crate::engine::audit::{Act, Audit};
use crate::engine::control::{Control, ControlError, Fence, Health};
use crate::engine::expiry::CursorStore;
use crate::engine::status_sink::{Record, Sink, WRITE_GAP};

pub struct Access {
    world: Arc<World>,
    lease: Cancellation,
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
    pub fn new(world: &Arc<World>, lease: &Cancellation, order: &Order, actor: &str) -> Arc<Self> {
        let access = Self {
            world: world.clone(),
            lease: lease.clone(),
            order: order.clone(),
            actor: actor.into(),
            told: Mutex::default(),
        };
        *access.told.lock() = access.blocker_versions();
        Arc::new(access)
    }

    pub fn sink<S: Status>(self: &Arc<Self>) -> Arc<Sink<Recorder<S>>> {
        Arc::new(Sink::new(Recorder(self.clone(), PhantomData), WRITE_GAP))
    }

    fn world(&self) -> &World {
        &self.world
    }

    fn blocker_versions(&self) -> Vec<Option<String>> {
        self.world().cluster.lock().blockers_of(&self.order.subject.uid).map(ResourceExt::resource_version).collect()
    }

    /// Only the Lease's holder writes status.
    async fn write(&self, write: impl FnOnce()) -> Result<(), ApiError> {
        let written = ask_api(self.world(), || self.lease.check().map(|()| write())).await?;
        written.map_err(|_| ApiError::LeaseLost)
    }

    pub async fn record(&self, status: &impl Status) -> Result<(), ApiError> {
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
            world.cluster.lock().fence(self.order.side, &self.order.subject.uid)
        };
        Ok(ask_api(world, read).await?)
    }

    async fn blockers(&self, subject: &SubjectRef) -> Result<Vec<LifecycleBlocker>, ControlError> {
        Ok(ask_api(self.world(), || self.world().cluster.lock().blockers_of(&subject.uid).cloned().collect()).await?)
    }

    async fn write_blocker(&self, blocker: &LifecycleBlocker) -> Result<LifecycleBlocker, ControlError> {
        let (world, name) = (self.world(), blocker.name_any());
        let write = || {
            if blocker.needs_lease() && self.lease.check().is_err() {
                return Err(ApiError::LeaseLost.into());
            }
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
                if cluster.fence(self.order.side, &spec.subject_ref.uid).subject.is_some() {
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
        Ok(ask_api(self.world(), || self.world().cluster.lock().policy(&self.order.subject.uid)?.bookmark.clone())
            .await?)
    }

    async fn save(&self, bookmark: &str) -> Result<(), ControlError> {
        self.write(|| {
            if let Some(policy) = self.world().cluster.lock().policy(&self.order.subject.uid) {
                policy.bookmark = Some(bookmark.to_owned());
            }
        })
        .await
        .map_err(Into::into)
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

pub struct Recorder<S>(Arc<Access>, PhantomData<S>);

#[async_trait]
impl<S: Status> Record for Recorder<S> {
    type Status = S;

    async fn record(&self, status: &S, _: &Health) -> Result<(), ApiError> {
        Access::record(&self.0, status).await
    }
}
