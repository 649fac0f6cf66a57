//! Holds one bucket: claims its Lease, keeps its jobs in line with the agenda, and releases it.

use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::coordination::v1::Lease;
use tokio::sync::watch;

use super::Operator;
use super::agenda::Agenda;
use super::cluster::ApiError;
use super::crew::{Crew, Shift};
use super::leases::{BucketId, BucketLease, Parting};
use crate::cancel::Cancellation;

/// Longer than any store's write timeout.
const SETTLE_TIME: Duration = Duration::from_secs(30);
const RETRY_WAIT: Duration = Duration::from_secs(1);

#[derive(Clone, Default, PartialEq)]
pub struct Brief {
    pub agenda: Agenda,
    /// The bucket should go to another replica, or this one is stopping.
    pub leave: bool,
    /// The cache shows the Lease as this replica's.
    pub confirmed: bool,
}

pub struct Holder {
    pub operator: Arc<Operator>,
    pub identity: String,
    pub session: Cancellation,
    pub bucket: BucketId,
    pub briefs: watch::Receiver<Brief>,
}

impl Holder {
    /// False if the Lease may still name this replica.
    pub async fn hold(mut self, seen: Option<Arc<Lease>>) -> bool {
        let (cluster, api) = (&self.operator.cluster, self.operator.leases());
        let lease = match BucketLease::claim(cluster, api, &self.bucket, seen.as_deref(), &self.identity).await {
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
        let shift = Shift::new(&self.operator, self.session.child());
        if lease.took_over {
            shift.in_doubt.mark();
        }
        let mut crew = Crew::new(shift.clone());
        self.work(&mut crew, &shift, &lease).await;
        crew.stop_others(&Agenda::new()).await;
        if self.session.check().is_err() {
            return false;
        }
        let parting = match (shift.in_doubt.within(SETTLE_TIME), self.briefs.borrow().agenda.is_empty()) {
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

    async fn work(&mut self, crew: &mut Crew, shift: &Shift, lease: &BucketLease) {
        while shift.lease.check().is_ok() {
            let brief = self.briefs.borrow_and_update().clone();
            if brief.leave {
                return;
            }
            // Nothing starts, and so no status shows a new generation, until every outdated job has ended.
            if crew.stop_others(&brief.agenda).await {
                continue;
            }
            if brief.agenda.is_empty() && !shift.in_doubt.within(SETTLE_TIME) {
                return;
            }
            crew.start_missing(&brief.agenda);
            tokio::select! {
                biased;
                () = shift.lease.wait() => {}
                changed = self.briefs.changed() => if changed.is_err() { return },
                () = tokio::time::sleep(RETRY_WAIT), if !brief.confirmed || brief.agenda.is_empty() => {
                    if !brief.confirmed && matches!(lease.read().await, Ok(None)) {
                        tracing::warn!(bucket = %self.bucket, "the Lease was deleted or taken; stopping its work");
                        shift.lease.cancel();
                    }
                }
            }
        }
    }
}
