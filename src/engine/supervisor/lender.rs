//! Offers ranges of a bucket to other replicas, and makes sure of them again. Only the bucket's holder does this.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use futures::future::join_all;
use parking_lot::Mutex;
use tokio::sync::watch;

use super::Membership;
use super::lease::{BucketId, LeaseApi, holder_of};
use super::range::{ROLE, RangeLease, loan_in, returned, standing_of, with_standing};
use super::session::{Roster, Strangers};
use crate::api::names;
use crate::cancel::{Cancellation, Cancelled};
use crate::engine::api_error::{ApiError, within};
use crate::engine::control::{ControlError, Lender, Loan, Standing};
use crate::engine::in_doubt::InDoubtWrites;

const RECALL_GAP: Duration = Duration::from_millis(250);

/// One bucket's loans, for as long as this replica holds it.
pub struct Loans {
    pub api: Arc<dyn LeaseApi>,
    pub bucket: BucketId,
    pub identity: String,
    pub membership: Membership,
    pub roster: watch::Receiver<Roster>,
    pub lease: Cancellation,
    pub in_doubt: InDoubtWrites,
    pub books: Books,
}

#[derive(Default)]
pub struct Books {
    /// The Leases that a helper may hold, each with its task.
    out: Mutex<BTreeMap<String, String>>,
    /// Those that went while they were out, until their tasks have taken that in.
    lost: Mutex<BTreeSet<String>>,
    /// The tasks that may lend. It is read for the whole of an offer.
    lending: tokio::sync::RwLock<Vec<String>>,
    strangers: Mutex<Strangers>,
}

impl Loans {
    /// Takes back what earlier holders have lent, and gives those Leases.
    pub async fn take_over(&self) -> Result<Vec<RangeLease>, Cancelled> {
        let leases = loop {
            match self.lease.race(within(self.membership.lease_duration, self.api.list(ROLE))).await? {
                Ok(leases) => break leases,
                Err(_) => self.lease.sleep(RECALL_GAP).await?,
            }
        };
        let ours: Vec<_> = leases.iter().filter_map(RangeLease::of).filter(|it| it.bucket == self.bucket).collect();
        self.books.out.lock().extend(ours.iter().map(|it| (it.name.clone(), it.task.clone())));
        self.take_back_of(|_| true).await?;
        Ok(ours)
    }

    /// From now on only these tasks have anything lent.
    pub async fn allow(&self, tasks: Vec<String>) -> Result<(), Cancelled> {
        self.books.lending.write().await.clone_from(&tasks);
        self.take_back_of(|task| !tasks.iter().any(|allowed| allowed == task)).await
    }

    pub async fn take_back_of(&self, is_meant: impl Fn(&str) -> bool) -> Result<(), Cancelled> {
        let mut out = self.books.out.lock().clone();
        out.retain(|_, task| is_meant(task));
        let taking: Vec<_> = out.keys().map(|name| self.take_back(name)).collect();
        join_all(taking).await.into_iter().try_for_each(|loan| loan.map(drop))
    }

    pub async fn take_back(&self, name: &str) -> Result<Loan, Cancelled> {
        loop {
            self.lease.check()?;
            match self.look(name, Standing::Recalled).await {
                Ok(loan) if loan.standing == Standing::Returned => return Ok(loan),
                _ => self.lease.sleep(RECALL_GAP).await?,
            }
        }
    }

    async fn look(&self, name: &str, at_least: Standing) -> Result<Loan, ApiError> {
        let Some(mut lease) = self.api.get(name).await? else {
            // Someone may have deleted it under a helper, which then stops within one duration.
            if self.books.out.lock().contains_key(name) {
                self.lease.sleep(self.membership.lease_duration).await.map_err(|_| ApiError::LeaseLost)?;
                self.books.lost.lock().insert(name.to_owned());
            }
            let is_lost = self.books.lost.lock().contains(name);
            return Ok(
                self.close(name, Loan { standing: Standing::Returned, is_in_doubt: true, is_lost, ..Loan::default() })
            );
        };
        let new = match (standing_of(&lease), holder_of(&lease)) {
            (Standing::Returned, _) => None,
            (_, Some(holder)) if self.has_ended(holder) => Some(returned(lease.clone(), true)),
            (Standing::Offered, None) if at_least < Standing::Wanted => None,
            (_, None) => Some(returned(lease.clone(), false)),
            (standing, Some(_)) => (standing < at_least).then(|| with_standing(lease.clone(), at_least)),
        };
        if let Some(new) = new {
            self.lease.check().map_err(|_| ApiError::LeaseLost)?;
            lease = self.api.put(&new).await?;
        }
        let loan = loan_in(&lease);
        Ok(if loan.standing == Standing::Returned { self.close(name, loan) } else { loan })
    }

    fn close(&self, name: &str, loan: Loan) -> Loan {
        if self.books.out.lock().remove(name).is_some() && loan.is_in_doubt {
            self.in_doubt.mark();
        }
        loan
    }

    fn has_ended(&self, holder: &str) -> bool {
        let (roster, mut strangers) = (self.roster.borrow(), self.books.strangers.lock());
        strangers.note(holder, &roster);
        strangers.has_ended(holder, &roster, self.membership.lease_duration)
    }

    pub async fn forget(&self, name: &str) {
        self.books.lost.lock().remove(name);
        if let Ok(Some(lease)) = self.api.get(name).await
            && standing_of(&lease) == Standing::Returned
        {
            // One that stays is deleted with its task.
            let _ = self.api.delete(&lease).await;
        }
    }
}

/// One task's share of them.
pub struct TaskLoans {
    pub loans: Arc<Loans>,
    pub task: String,
}

#[async_trait]
impl Lender for TaskLoans {
    fn helpers(&self, versions: i64) -> usize {
        let Loans { membership, roster, books, .. } = &*self.loans;
        let may_lend = books.lending.try_read().is_ok_and(|tasks| tasks.contains(&self.task));
        if may_lend && versions > membership.share_above { roster.borrow().peers.len().saturating_sub(1) } else { 0 }
    }

    fn new_name(&self) -> String {
        names::range_lease(&self.loans.api.unique_suffix())
    }

    async fn offer(&self, name: &str, order: String) -> Result<(), ControlError> {
        let (Loans { api, bucket, identity, lease, books, .. }, task) = (&*self.loans, self.task.clone());
        let lending = books.lending.read().await;
        if !lending.contains(&task) || lease.check().is_err() {
            return Err(ControlError::Conflict);
        }
        let (name, bucket, lender) = (name.to_owned(), bucket.clone(), identity.clone());
        let range = RangeLease { name, bucket, task, lender, holder: None, standing: Standing::Draft };
        let draft = api.put(&range.draft(order)).await?;
        lease.check().map_err(|_| ApiError::LeaseLost)?;
        books.out.lock().insert(range.name, range.task);
        Ok(api.put(&with_standing(draft, Standing::Offered)).await.map(drop)?)
    }

    async fn look(&self, name: &str, at_least: Standing) -> Result<Loan, ControlError> {
        Ok(self.loans.look(name, at_least).await?)
    }

    async fn take_back(&self, name: &str) -> Result<Loan, Cancelled> {
        self.loans.take_back(name).await
    }

    async fn forget(&self, name: &str) {
        self.loans.forget(name).await;
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicBool, Ordering};

    use jiff::Timestamp;
    use k8s_openapi::api::coordination::v1::Lease;
    use tokio::time::{Instant, timeout};

    use super::*;

    const DURATION: Duration = Duration::from_secs(15);

    /// Each Lease is deleted as soon as it is written, and the first listing gets no answer.
    #[derive(Default)]
    struct Forgetful(AtomicBool);

    #[async_trait]
    impl LeaseApi for Forgetful {
        fn now(&self) -> Timestamp {
            Timestamp::UNIX_EPOCH
        }

        fn unique_suffix(&self) -> String {
            "0".into()
        }

        async fn get(&self, _: &str) -> Result<Option<Lease>, ApiError> {
            Ok(None)
        }

        async fn list(&self, _: &str) -> Result<Vec<Lease>, ApiError> {
            if self.0.swap(true, Ordering::Relaxed) { Ok(Vec::new()) } else { std::future::pending().await }
        }

        async fn put(&self, lease: &Lease) -> Result<Lease, ApiError> {
            Ok(lease.clone())
        }

        async fn delete(&self, _: &Lease) -> Result<(), ApiError> {
            Ok(())
        }
    }

    fn loans() -> Arc<Loans> {
        let roster =
            Roster { peers: Vec::new(), alive: BTreeSet::new(), ended: BTreeSet::new(), as_of: Instant::now() };
        Arc::new(Loans {
            api: Arc::new(Forgetful::default()),
            bucket: BucketId::new("ns", "old", "logs"),
            identity: "a".into(),
            membership: Membership { replica: "a".into(), scope: None, lease_duration: DURATION, share_above: 0 },
            roster: watch::channel(roster).1,
            lease: Cancellation::default(),
            in_doubt: InDoubtWrites::default(),
            books: Books::default(),
        })
    }

    #[tokio::test(start_paused = true)]
    async fn a_takeover_asks_again_when_a_listing_gets_no_answer() {
        assert!(timeout(2 * DURATION, loans().take_over()).await.unwrap().unwrap().is_empty());
    }

    #[tokio::test(start_paused = true)]
    async fn a_lost_loan_is_waited_out_once_and_shows_as_lost_until_it_is_forgotten() {
        let (lender, began) = (TaskLoans { loans: loans(), task: "move".into() }, Instant::now());
        lender.loans.allow(vec!["move".into()]).await.unwrap();
        assert!(lender.offer("range", String::new()).await.is_ok());
        for _ in 0..2 {
            assert!(lender.take_back("range").await.unwrap().is_lost);
            assert_eq!(began.elapsed(), DURATION);
        }
        lender.forget("range").await;
        assert!(!lender.take_back("range").await.unwrap().is_lost);
    }
}
