//! Keeps the work that a host wants running, with each bucket on one replica at a time.
//!
//! A replica holds a Lease of its own (`session`), takes its share of the buckets (`assignment`), and for each of
//! them holds that bucket's Lease and runs its tasks (`bucket`). A task can offer ranges of its bucket (`lender`) to
//! replicas that are idle (`helping`, `borrower`). The operator and the simulation both run this.

mod assignment;
mod borrower;
mod bucket;
mod helping;
mod lease;
mod lender;
mod range;
mod session;
mod sharing;
mod tasks;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use futures::future::BoxFuture;
use k8s_openapi::api::coordination::v1::Lease;
use parking_lot::Mutex;
use tokio::sync::{Notify, watch};
use tokio::task::JoinHandle;

pub use self::lease::{BucketId, LeaseApi, holder_of};
#[cfg(test)]
pub use self::range::RangeLease;
use self::session::Session;
pub use self::tasks::{TaskContext, TaskFailure};
use crate::cancel::Cancellation;

const REJOIN_WAIT: Duration = Duration::from_secs(1);

/// Tasks by name.
pub type Work<T> = BTreeMap<String, T>;
/// A pool's namespace and name.
pub type PoolName = (String, String);

/// It holds all that it depends on, so one that compares unequal is stopped and started again.
pub trait Task: Clone + PartialEq + Send + Sync + 'static {
    /// Buckets with such a task are shared out evenly on their own, or idle policies would outweigh them.
    fn is_move(&self) -> bool;

    /// The pools whose limits it draws on.
    fn pools(&self) -> Vec<&PoolName>;
}

/// The process that a supervisor runs in.
#[async_trait]
pub trait Host: LeaseApi + Sized + 'static {
    type Task: Task;

    fn spawn(self: &Arc<Self>, work: BoxFuture<'static, ()>) -> JoinHandle<()>;

    /// Returns when it is cancelled or has nothing more to do. After a failure it is run again.
    /// With a loan in the context it runs once, on those ranges only, and writes no status.
    async fn run(self: Arc<Self>, task: &Self::Task, context: &TaskContext) -> Result<(), TaskFailure>;

    fn task_failed(&self, task: &Self::Task, failure: &TaskFailure);

    /// The Leases of buckets and of ranges, from a cache that may lag. Call `Supervisor::wake` when it changes.
    fn cached_leases(&self) -> Vec<Arc<Lease>>;

    /// Whether none of its own tasks is working on keys just now.
    fn is_idle(&self) -> bool;

    /// Tells how many replicas work on each pool that is in use.
    fn share_pools(&self, replicas: BTreeMap<&PoolName, usize>);
}

#[derive(Clone)]
pub struct Membership {
    /// The pod's name.
    pub replica: String,
    /// The one namespace that it works in, or `None` for all. Replicas share work only with those of the same scope.
    pub scope: Option<String>,
    pub lease_duration: Duration,
    /// Work on more versions of one bucket than this is shared with other replicas.
    pub share_above: i64,
}

pub struct Supervisor<T> {
    membership: Membership,
    buckets: Mutex<BTreeMap<BucketId, Arc<Work<T>>>>,
    /// What the leader runs, under no bucket's Lease.
    of_leader: Mutex<Arc<Work<T>>>,
    leadership: watch::Sender<Option<Cancellation>>,
    changed: Notify,
}

impl<T: Task> Supervisor<T> {
    pub fn new(membership: Membership) -> Self {
        let (buckets, of_leader, leadership, changed) = Default::default();
        Self { membership, buckets, of_leader, leadership, changed }
    }

    /// All of a bucket's work at once, so that no task starts on a change while another still runs without it.
    pub fn want(&self, bucket: &BucketId, work: Work<T>) {
        let mut buckets = self.buckets.lock();
        if buckets.get(bucket).map_or(work.is_empty(), |wanted| **wanted == work) {
            return;
        }
        match work.is_empty() {
            true => buckets.remove(bucket),
            false => buckets.insert(bucket.clone(), Arc::new(work)),
        };
        self.wake();
    }

    pub fn want_of_leader(&self, name: String, task: Option<T>) {
        let mut work = self.of_leader.lock();
        if work.get(&name) != task.as_ref() {
            let work = Arc::make_mut(&mut work);
            work.remove(&name);
            work.extend(task.map(|task| (name, task)));
            self.wake();
        }
    }

    pub fn wake(&self) {
        self.changed.notify_one();
    }

    /// `Some` while this replica is the leader. It is cancelled when that ends.
    pub fn leadership(&self) -> watch::Receiver<Option<Cancellation>> {
        self.leadership.subscribe()
    }

    pub async fn join<H: Host>(&self, host: &Arc<H>) -> Result<Session<H>, super::api_error::ApiError> {
        Session::open(host, &self.membership).await
    }

    /// Runs until `stop` fires; then stops all work and releases the Leases. With no `session`, it joins first.
    pub async fn run<H: Host<Task = T>>(&self, host: &Arc<H>, mut session: Option<Session<H>>, stop: &Cancellation) {
        loop {
            if let Some(session) = session.take() {
                tracing::info!(identity = session.identity, "started");
                let released_all = assignment::follow(self, host, &session, stop).await;
                session.close(released_all).await;
                if stop.check().is_ok() {
                    tracing::warn!("this replica's Lease ran out, so it stopped all work; joining again");
                }
            }
            if stop.sleep(REJOIN_WAIT).await.is_err() {
                return;
            }
            let joined = self.join(host).await;
            session = joined.inspect_err(|error| tracing::warn!(%error, "cannot create this replica's Lease")).ok();
        }
    }
}
