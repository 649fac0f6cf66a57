//! One operator process: it hosts the real supervisor, and can crash or be paused.

use std::collections::BTreeMap;
use std::panic::AssertUnwindSafe;
use std::pin::pin;
use std::sync::Arc;
use std::task::{Poll, Waker};
use std::time::Duration;

use async_trait::async_trait;
use futures::FutureExt;
use futures::future::BoxFuture;
use jiff::Timestamp;
use k8s_openapi::api::coordination::v1::Lease;
use kube::ResourceExt;
use parking_lot::Mutex;
use tokio::task::{AbortHandle, JoinHandle};
use tokio::time::sleep;

use super::check::{self, Promise};
use super::faults::ask_api;
use super::order::Order;
use super::tasks;
use super::world::{Side, World, note};
use crate::api::names;
use crate::cancel::Cancellation;
use crate::engine::api_error::ApiError;
use crate::engine::supervisor::{
    Host, LeaseApi, Membership, PoolName, RangeLease, Supervisor, TaskContext, TaskFailure, holder_of,
};

const LEASE_DURATION: Duration = Duration::from_secs(15);

pub struct Replica {
    pub world: Arc<World>,
    pub id: u64,
    /// SIGTERM fires it.
    leaving: Cancellation,
    threads: Mutex<Threads>,
    /// The buckets' Leases, as its cache has them.
    cached_leases: Mutex<Vec<Arc<Lease>>>,
}

#[derive(Default)]
struct Threads {
    all: Vec<AbortHandle>,
    paused: bool,
    asleep: Vec<Waker>,
}

impl Replica {
    pub fn start(world: &Arc<World>) -> Arc<Self> {
        let replica = Arc::new(Self {
            world: world.clone(),
            id: world.serial(),
            leaving: Cancellation::default(),
            threads: Mutex::default(),
            cached_leases: Mutex::default(),
        });
        note!(world, "replica r{} starts", replica.id);
        replica.spawn(Box::pin(replica.clone().serve()));
        replica
    }

    pub fn crash(&self) {
        self.threads.lock().all.drain(..).for_each(|thread| thread.abort());
    }

    pub fn terminate(&self) {
        self.leaving.cancel();
    }

    /// As SIGSTOP does. It takes hold once the stores have the writes that are on their way.
    pub fn pause(self: &Arc<Self>, time: Duration) {
        self.threads.lock().paused = true;
        let replica = self.clone();
        tokio::spawn(async move {
            sleep(time).await;
            note!(replica.world, "replica r{} wakes", replica.id);
            let mut threads = replica.threads.lock();
            threads.paused = false;
            threads.asleep.drain(..).for_each(Waker::wake);
        });
    }

    async fn serve(self: Arc<Self>) {
        let membership = Membership {
            replica: format!("r{}", self.id),
            scope: None,
            lease_duration: LEASE_DURATION,
            share_above: 0,
        };
        let supervisor = Supervisor::new(membership);
        let supervising = async { supervisor.run(&self, supervisor.join(&self).await.ok(), &self.leaving).await };
        tokio::select! {
            biased;
            () = self.follow_cluster(&supervisor) => {}
            () = supervising => {}
        }
    }

    /// It stands for the operator's caches and reconcilers.
    async fn follow_cluster(&self, supervisor: &Supervisor<Order>) {
        let world = &self.world;
        loop {
            let mut changed = pin!(world.cluster_changed.notified());
            changed.as_mut().enable();
            {
                let (cluster, mut cached) = (world.cluster.lock(), self.cached_leases.lock());
                for side in [Side::Source, Side::Target] {
                    supervisor.want(&side.bucket(), tasks::work_of(&cluster, side));
                }
                let leases = cluster.leases.iter().filter(|(name, _)| !names::is_replica_lease(name));
                let leases: Vec<_> = leases.map(|(_, lease)| lease.clone()).collect();
                if !leases.iter().map(Arc::as_ptr).eq(cached.iter().map(Arc::as_ptr)) {
                    *cached = leases;
                    supervisor.wake();
                }
            }
            changed.await;
            sleep(world.dice.millis(1..=world.scenario.weather.cache_lag)).await;
        }
    }

    /// `None` deletes it.
    async fn write_lease(&self, seen: &Lease, new: Option<Lease>) -> Result<Option<Lease>, ApiError> {
        let (world, name) = (&self.world, seen.name_any());
        let write = || {
            let mut cluster = world.cluster.lock();
            match (
                cluster.leases.get(&name).map(|live| &live.metadata.resource_version),
                &seen.metadata.resource_version,
            ) {
                (None, Some(_)) => return Err(ApiError::Gone),
                (Some(live), seen) if live != seen => return Err(ApiError::Conflict),
                _ => cluster.leases.remove(&name),
            };
            let stored = new.map(|mut lease| {
                lease.metadata.resource_version = Some(world.serial().to_string());
                lease
            });
            cluster.leases.extend(stored.clone().map(|lease| (name.clone(), Arc::new(lease))));
            if !names::is_replica_lease(&name) {
                note!(
                    world,
                    "replica r{} gives {name} to {:?} {}",
                    self.id,
                    stored.as_ref().and_then(holder_of),
                    stored.as_ref().and_then(RangeLease::of).map_or(String::new(), |it| it.standing.to_string())
                );
                world.cluster_changed.notify_waiters();
            }
            Ok(stored)
        };
        ask_api(world, write).await?
    }
}

#[async_trait]
impl LeaseApi for Replica {
    fn now(&self) -> Timestamp {
        self.world.operator_time()
    }

    fn unique_suffix(&self) -> String {
        self.world.serial().to_string()
    }

    async fn get(&self, name: &str) -> Result<Option<Lease>, ApiError> {
        ask_api(&self.world, || self.world.cluster.lock().leases.get(name).map(|lease| Lease::clone(lease))).await
    }

    async fn list(&self, role: &str) -> Result<Vec<Lease>, ApiError> {
        let list = || {
            let leases = &self.world.cluster.lock().leases;
            leases
                .iter()
                .filter(|(_, lease)| lease.labels()[names::LEASE] == role)
                .map(|(_, lease)| Lease::clone(lease))
                .collect()
        };
        ask_api(&self.world, list).await
    }

    async fn put(&self, lease: &Lease) -> Result<Lease, ApiError> {
        self.write_lease(lease, Some(lease.clone())).await?.ok_or(ApiError::Gone)
    }

    async fn delete(&self, lease: &Lease) -> Result<(), ApiError> {
        self.write_lease(lease, None).await.map(drop)
    }
}

#[async_trait]
impl Host for Replica {
    type Task = Order;

    fn spawn(self: &Arc<Self>, work: BoxFuture<'static, ()>) -> JoinHandle<()> {
        let (replica, mut work) = (self.clone(), AssertUnwindSafe(work).catch_unwind());
        let handle = tokio::spawn(std::future::poll_fn(move |context| {
            if replica.threads.lock().paused && !replica.world.faults.lock().is_writing(replica.id) {
                replica.threads.lock().asleep.push(context.waker().clone());
                return Poll::Pending;
            }
            work.poll_unpin(context).map(|outcome| {
                if outcome.is_err() {
                    replica.world.fail(Promise::Finishes.broken("a task panicked"));
                }
            })
        }));
        self.threads.lock().all.push(handle.abort_handle());
        handle
    }

    async fn run(self: Arc<Self>, order: &Order, context: &TaskContext) -> Result<(), TaskFailure> {
        let outcome = tasks::run(&self.world, self.id, order, context).await;
        if context.lease.check().is_err() {
            note!(self.world, "replica r{} has lost the {:?} Lease", self.id, order.side);
            self.world.count("tasks that lost their Lease");
            check::on_interruption(&self.world);
        }
        outcome
    }

    fn task_failed(&self, _: &Order, failure: &TaskFailure) {
        if !matches!(failure, TaskFailure::Api(_)) {
            self.world.fail(Promise::Finishes.broken(failure.to_string()));
        }
    }

    fn cached_leases(&self) -> Vec<Arc<Lease>> {
        self.cached_leases.lock().clone()
    }

    fn is_idle(&self) -> bool {
        true
    }

    fn share_pools(&self, _: BTreeMap<&PoolName, usize>) {}
}
