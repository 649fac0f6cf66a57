//! Supervises one bucket: claims its Lease, keeps its tasks in line with the work that is wanted, and releases it.

use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::coordination::v1::Lease;
use tokio::sync::watch;

use super::lease::{BucketId, BucketLease, Parting};
use super::tasks::{TaskContext, TaskSet};
use super::{Host, Work};
use crate::cancel::Cancellation;
use crate::engine::api_error::ApiError;

/// Longer than any store's write timeout.
const SETTLE_TIME: Duration = Duration::from_secs(30);
const RETRY_WAIT: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub struct Assignment<T> {
    pub work: Arc<Work<T>>,
    /// The bucket should go to another replica, or this one is stopping.
    pub leave: bool,
    /// The cache shows the Lease as this replica's.
    pub confirmed: bool,
}

pub struct BucketSupervisor<H: Host> {
    pub host: Arc<H>,
    pub identity: String,
    pub session: Cancellation,
    pub bucket: BucketId,
}

impl<H: Host> BucketSupervisor<H> {
    /// False if the Lease may still name this replica.
    pub async fn run(self, seen: Option<Arc<Lease>>, mut assigned: watch::Receiver<Assignment<H::Task>>) -> bool {
        let lease = match BucketLease::claim(self.host.as_ref(), &self.bucket, seen.as_deref(), &self.identity).await {
            Ok(lease) => lease,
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
        tracing::info!(bucket = %self.bucket, took_over = lease.took_over, "claimed");
        let context = TaskContext::under(self.session.child());
        if lease.took_over {
            context.in_doubt.mark();
        }
        let mut tasks = TaskSet::new(self.host.clone(), context.clone());
        self.follow(&mut assigned, &mut tasks, &context, &lease).await;
        tasks.stop_others(&Work::new()).await;
        if self.session.check().is_err() {
            return false;
        }
        let parting = match (context.in_doubt.within(SETTLE_TIME), assigned.borrow().work.is_empty()) {
            (true, _) => Parting::InDoubt,
            (false, true) => Parting::Delete,
            (false, false) => Parting::Free,
        };
        let released = lease.release(parting).await;
        match &released {
            Ok(()) => tracing::info!(bucket = %self.bucket, "released"),
            Err(error) => tracing::warn!(bucket = %self.bucket, %error, "cannot release the Lease"),
        }
        released.is_ok()
    }

    async fn follow(
        &self,
        assigned: &mut watch::Receiver<Assignment<H::Task>>,
        tasks: &mut TaskSet<H>,
        context: &TaskContext,
        lease: &BucketLease<'_>,
    ) {
        while context.lease.check().is_ok() {
            let Assignment { work, leave, confirmed } = assigned.borrow_and_update().clone();
            if leave {
                return;
            }
            // Nothing starts, and so no status shows a new generation, until every outdated task has ended.
            if tasks.stop_others(&work).await {
                continue;
            }
            if work.is_empty() && !context.in_doubt.within(SETTLE_TIME) {
                return;
            }
            tasks.start_missing(&work);
            tokio::select! {
                biased;
                () = context.lease.wait() => {}
                changed = assigned.changed() => if changed.is_err() { return },
                () = tokio::time::sleep(RETRY_WAIT), if !confirmed || work.is_empty() => {
                    if !confirmed && matches!(lease.read().await, Ok(None)) {
                        tracing::warn!(bucket = %self.bucket, "the Lease was deleted or taken; stopping its work");
                        context.lease.cancel();
                    }
                }
            }
        }
    }
}
