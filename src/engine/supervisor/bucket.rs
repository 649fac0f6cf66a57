//! Supervises one bucket: claims its Lease, keeps its tasks in line with the work that is wanted, and releases it.
//! The Lease is written by resourceVersion, and is valid for as long as its holder's replica Lease.

use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use kube::ResourceExt;
use tokio::sync::watch;

use super::lease::{BucketId, holder_of, lease_metadata};
use super::lender::{Books, Loans};
use super::session::Roster;
use super::tasks::{TaskContext, TaskSet};
use super::{Host, Membership, Task, Work};
use crate::api::names;
use crate::cancel::Cancellation;
use crate::engine::api_error::ApiError;

/// Longer than any store's write timeout.
pub const SETTLE_TIME: Duration = Duration::from_secs(30);
const RETRY_WAIT: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub struct Assignment<T> {
    pub work: Arc<Work<T>>,
    /// The bucket should go to another replica, or this one is stopping.
    pub leave: bool,
    /// The cache shows the Lease as this replica's.
    pub confirmed: bool,
    /// The cache shows Leases on its ranges.
    pub has_lent: bool,
    /// Those of them whose task has gone.
    pub orphans: Vec<String>,
}

pub struct BucketSupervisor<H: Host> {
    pub host: Arc<H>,
    pub identity: String,
    pub session: Cancellation,
    pub bucket: BucketId,
    pub membership: Membership,
    pub roster: watch::Receiver<Roster>,
}

impl<H: Host> BucketSupervisor<H> {
    /// False if the Lease may still name this replica.
    pub async fn run(self, seen: Option<Arc<Lease>>, mut assigned: watch::Receiver<Assignment<H::Task>>) -> bool {
        let took_over = match self.claim(seen.as_deref()).await {
            Ok(claimed) => claimed.annotations().contains_key(names::IN_DOUBT),
            Err(error) => {
                let refused = matches!(error, ApiError::Conflict | ApiError::Gone);
                if !refused {
                    tracing::warn!(bucket = %self.bucket, %error, "cannot claim the Lease");
                }
                // Gives the cache time to catch up before the next claim.
                let _ = self.session.sleep(RETRY_WAIT).await;
                return refused;
            }
        };
        tracing::info!(bucket = %self.bucket, took_over, "claimed");
        let context = TaskContext::under(self.session.child());
        if took_over {
            context.common.in_doubt.mark();
        }
        let loans = Arc::new(self.loans(&context));
        let Assignment { work, has_lent, .. } = assigned.borrow().clone();
        // A holder that releases a bucket has taken back all that it lent.
        let mut has_all = !took_over && !has_lent;
        if !has_all && let Ok(ranges) = loans.take_over().await {
            // Only a move has use for what its helpers last reported.
            for range in ranges.iter().filter(|range| work.get(&range.task).is_some_and(|task| !task.is_move())) {
                loans.forget(&range.name).await;
            }
            has_all = true;
        }
        let mut tasks = TaskSet::new(self.host.clone(), context.clone(), Some(loans.clone()));
        self.follow(&mut assigned, &mut tasks, &context, &loans).await;
        tasks.stop_others(&Work::new()).await;
        if !has_all || loans.take_back_of(|_| true).await.is_err() {
            context.common.in_doubt.mark();
        }
        if self.session.check().is_err() {
            return false;
        }
        let is_wanted = !assigned.borrow().work.is_empty();
        let released = self.release(context.common.in_doubt.within(SETTLE_TIME), is_wanted).await;
        match &released {
            Ok(()) => tracing::info!(bucket = %self.bucket, "released"),
            Err(error) => tracing::warn!(bucket = %self.bucket, %error, "cannot release the Lease"),
        }
        released.is_ok()
    }

    fn loans(&self, context: &TaskContext) -> Loans {
        Loans {
            api: self.host.clone(),
            bucket: self.bucket.clone(),
            identity: self.identity.clone(),
            membership: self.membership.clone(),
            roster: self.roster.clone(),
            lease: context.lease.clone(),
            in_doubt: context.common.in_doubt.clone(),
            books: Books::default(),
        }
    }

    /// Takes the Lease if it is still exactly `seen`, which the caller has judged free or abandoned.
    async fn claim(&self, seen: Option<&Lease>) -> Result<Lease, ApiError> {
        let mut lease = seen.cloned().unwrap_or_else(|| {
            let annotations = [(names::BUCKET.into(), self.bucket.to_string())];
            Lease { metadata: lease_metadata(&self.bucket.lease_name(), "bucket", annotations.into()), spec: None }
        });
        if holder_of(&lease).is_some_and(|holder| holder != self.identity) {
            lease.annotations_mut().insert(names::IN_DOUBT.into(), "true".into());
        }
        let spec = lease.spec.get_or_insert_default();
        spec.holder_identity = Some(self.identity.clone());
        spec.acquire_time = Some(MicroTime(self.host.now()));
        spec.lease_transitions = Some(spec.lease_transitions.map_or(0, |count| count.saturating_add(1)));
        self.host.put(&lease).await
    }

    /// A live read; `None` if the Lease is no longer ours.
    async fn read(&self) -> Result<Option<Lease>, ApiError> {
        let lease = self.host.get(&self.bucket.lease_name()).await?;
        Ok(lease.filter(|lease| holder_of(lease) == Some(&self.identity)))
    }

    /// `in_doubt` tells the next holder to allow for a write that is still in flight.
    async fn release(&self, in_doubt: bool, is_wanted: bool) -> Result<(), ApiError> {
        let Some(mut lease) = self.read().await? else { return Ok(()) };
        match (in_doubt, is_wanted) {
            (true, _) => lease.annotations_mut().insert(names::IN_DOUBT.into(), "true".into()),
            (false, true) => lease.annotations_mut().remove(names::IN_DOUBT),
            (false, false) => return self.host.delete(&lease).await,
        };
        lease.spec.get_or_insert_default().holder_identity = None;
        self.host.put(&lease).await.map(drop)
    }

    async fn follow(
        &self,
        assigned: &mut watch::Receiver<Assignment<H::Task>>,
        tasks: &mut TaskSet<H>,
        context: &TaskContext,
        loans: &Loans,
    ) {
        while context.lease.check().is_ok() {
            let Assignment { work, leave, confirmed, orphans, .. } = assigned.borrow_and_update().clone();
            if leave {
                return;
            }
            // Nothing starts, and so no status shows a new generation, until every outdated task has ended.
            if tasks.stop_others(&work).await {
                continue;
            }
            // The bucket lock does not reach another replica, so a policy deletes there only while it is the one task.
            let lending = work.iter().filter(|(_, task)| task.is_move() || work.len() == 1);
            if loans.allow(lending.map(|(name, _)| name.clone()).collect()).await.is_err() {
                return;
            }
            for name in &orphans {
                if loans.take_back(name).await.is_ok() {
                    loans.forget(name).await;
                }
            }
            if assigned.has_changed().unwrap_or_default() {
                continue;
            }
            if work.is_empty() && !context.common.in_doubt.within(SETTLE_TIME) {
                return;
            }
            tasks.start_missing(&work);
            tokio::select! {
                biased;
                () = context.lease.wait() => {}
                changed = assigned.changed() => if changed.is_err() { return },
                () = tokio::time::sleep(RETRY_WAIT), if !confirmed || work.is_empty() => {
                    if !confirmed && matches!(self.read().await, Ok(None)) {
                        tracing::warn!(bucket = %self.bucket, "the Lease was deleted or taken; stopping its work");
                        context.lease.cancel();
                    }
                }
            }
        }
    }
}
