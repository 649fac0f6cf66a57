//! What moves and expiry have in common when they lend or borrow ranges of keys.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use serde::Serialize;
use sha2::{Digest, Sha256};
use tokio::time::Instant;

use super::api_error::ApiError;
use super::control::{Borrowed, Health, Lender, Loan, Standing};
use super::status_sink::{Record, Sink, WRITE_GAP};
use crate::cancel::Cancelled;

/// How often a lender reads its helpers' reports.
pub const LOOK_GAP: Duration = Duration::from_millis(500);
/// After a helper has met trouble, nothing more is lent for this long.
const PAUSE: Duration = Duration::from_secs(10);

/// Stores a helper's status as its report.
pub struct Reporter<S, R> {
    loan: Arc<dyn Borrowed>,
    abridge: Box<dyn Fn(&S) -> R + Send + Sync>,
}

impl<S: Clone + Send + Sync, R: Serialize> Reporter<S, R> {
    pub fn sink(loan: &Arc<dyn Borrowed>, abridge: impl Fn(&S) -> R + Send + Sync + 'static) -> Arc<Sink<Self>> {
        Arc::new(Sink::new(Self { loan: loan.clone(), abridge: Box::new(abridge) }, WRITE_GAP))
    }
}

#[async_trait]
impl<S: Clone + Send + Sync, R: Serialize> Record for Reporter<S, R> {
    type Status = S;

    async fn record(&self, status: &S, _: &Health) -> Result<(), ApiError> {
        let report = serde_json::to_string(&(self.abridge)(status))?;
        self.loan.report(report).await
    }
}

/// A digest of all that a helper must see as its lender does. Replicas of different releases never agree.
pub fn basis(of: impl std::fmt::Debug) -> String {
    hex::encode(&Sha256::digest(format!("{} {of:?}", env!("CARGO_PKG_VERSION")))[..16])
}

/// One loan, as of the lender's last look.
pub struct Lent<T> {
    pub name: String,
    pub offered: Instant,
    pub is_held: bool,
    /// The next look asks for it back.
    pub is_wanted: bool,
    /// What the helper has reported.
    pub work: T,
}

/// What a task has lent, when it next reads the reports, and when it may lend again.
#[derive(Default)]
pub struct Lending<T> {
    pub out: Vec<Lent<T>>,
    looked: Option<Instant>,
    troubled: Option<Instant>,
}

impl<T> Lending<T> {
    pub async fn offer(&mut self, lender: &dyn Lender, name: String, order: String, work: T) {
        // What has become of an offer that failed shows at the next look.
        drop(lender.offer(&name, order).await);
        self.out.push(Lent { name, offered: Instant::now(), is_held: false, is_wanted: false, work });
    }

    /// Whether it is time for a look, which it then counts as taken.
    pub fn takes_look(&mut self) -> bool {
        let is_due = self.looked.is_none_or(|time| time.elapsed() >= LOOK_GAP);
        self.looked = if is_due { Some(Instant::now()) } else { self.looked };
        is_due
    }

    /// The loans by their positions, last first so that each can be closed. One that cannot be read waits for the next look.
    pub async fn look(&mut self, lender: &dyn Lender) -> Vec<(usize, Loan)> {
        let mut loans = Vec::new();
        for (at, lent) in self.out.iter_mut().enumerate().rev() {
            let at_least = if lent.is_wanted { Standing::Wanted } else { Standing::Offered };
            if let Ok(loan) = lender.look(&lent.name, at_least).await {
                lent.is_held = loan.is_held;
                loans.push((at, loan));
            }
        }
        loans
    }

    /// The same, once no helper can send anything more.
    pub async fn take_back(&mut self, lender: &dyn Lender) -> Vec<(usize, Result<Loan, Cancelled>)> {
        let taking: Vec<_> = self.out.iter().map(|lent| lender.take_back(&lent.name)).collect();
        futures::future::join_all(taking).await.into_iter().enumerate().rev().collect()
    }

    /// For a loan that is returned. A helper that leaves work unasked has met trouble.
    pub fn close(&mut self, at: usize, is_done: bool) -> Lent<T> {
        if !is_done && !self.out[at].is_wanted {
            self.troubled = Some(Instant::now());
        }
        self.out.remove(at)
    }

    /// Has the next look ask for these loans, and lends nothing for a while if there are any.
    pub fn want_back(&mut self, is_meant: impl Fn(&T) -> bool) {
        for lent in self.out.iter_mut().filter(|lent| is_meant(&lent.work)) {
            (lent.is_wanted, self.troubled) = (true, Some(Instant::now()));
        }
    }

    pub fn may_lend(&self) -> bool {
        self.troubled.is_none_or(|time| time.elapsed() >= PAUSE)
    }
}
