//! How a task gets help from other replicas: it lends them ranges of keys, each under a Lease of its own.
//!
//! A helper does only what needs no person and no retry budget, and returns its ranges at the first key that does.
//! The lender alone writes status and blockers, and touches no key that is lent.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use serde::Serialize;
use serde::de::DeserializeOwned;
use sha2::{Digest, Sha256};
use tokio::time::Instant;

use super::api_error::ApiError;
use super::control::{ControlError, Health};
use super::status_sink::{Record, Sink, WRITE_GAP};
use crate::cancel::Cancelled;

/// How often a lender reads its helpers' reports.
pub const LOOK_GAP: Duration = Duration::from_millis(500);
/// After a helper has met trouble, nothing more is lent for this long.
const PAUSE: Duration = Duration::from_secs(10);

#[derive(Clone, Default)]
pub enum Sharing {
    #[default]
    None,
    Lends(Arc<dyn Lender>),
    Borrows(Arc<dyn Borrowed>),
}

impl Sharing {
    pub fn lender(&self) -> Option<&Arc<dyn Lender>> {
        if let Self::Lends(lender) = self { Some(lender) } else { None }
    }

    pub fn loan(&self) -> Option<&Arc<dyn Borrowed>> {
        if let Self::Borrows(loan) = self { Some(loan) } else { None }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, strum::Display, strum::EnumString)]
pub enum Standing {
    /// Nobody may claim it. A request to create a Lease can land late, so it is offered only by a later write.
    #[default]
    Draft,
    /// Any replica may claim it, and then holds it.
    Offered,
    /// The helper is to return it at its next checkpoint.
    Wanted,
    /// The helper is to stop at once.
    Recalled,
    /// Nobody works on it, or ever will.
    Returned,
}

/// Ranges that were lent, as of one live read.
#[derive(Default)]
pub struct Loan {
    pub standing: Standing,
    pub is_held: bool,
    pub report: Option<String>,
    /// A write of the helper's may still land.
    pub is_in_doubt: bool,
    /// Its Lease was deleted while a helper may have held it, so nobody knows what that has sent.
    pub is_lost: bool,
}

impl Loan {
    pub fn report<R: DeserializeOwned>(&self) -> Option<R> {
        serde_json::from_str(self.report.as_deref()?).ok()
    }
}

/// The bucket's holder's side. Whatever a task has lent is taken back before any other task starts.
#[async_trait]
pub trait Lender: Send + Sync {
    /// How many other replicas may help with work on this many versions.
    fn helpers(&self, versions: i64) -> usize;

    fn new_name(&self) -> String;

    /// After an error the offer may stand, so it must be taken back like any other.
    async fn offer(&self, name: &str, order: String) -> Result<(), ControlError>;

    /// Reads the loan, and brings it to at least this standing if that is `Wanted` or `Recalled`.
    async fn look(&self, name: &str, at_least: Standing) -> Result<Loan, ControlError>;

    /// Returns once no helper can send anything more. It fails only if the bucket's Lease is lost.
    async fn take_back(&self, name: &str) -> Result<Loan, Cancelled>;

    /// Deletes a returned loan, if it can.
    async fn forget(&self, name: &str);
}

/// A helper's side.
#[async_trait]
pub trait Borrowed: Send + Sync {
    fn name(&self) -> &str;

    fn order(&self) -> &str;

    fn is_wanted(&self) -> bool;

    /// Returns once the lender can read it.
    async fn report(&self, report: String) -> Result<(), ApiError>;
}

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

/// When a lender next reads its reports, and when it may lend again.
#[derive(Default)]
pub struct Pacing {
    looked: Option<Instant>,
    troubled: Option<Instant>,
}

impl Pacing {
    /// Whether it is time for a look, which it then counts as taken.
    pub fn takes_look(&mut self) -> bool {
        let is_due = self.looked.is_none_or(|time| time.elapsed() >= LOOK_GAP);
        self.looked = if is_due { Some(Instant::now()) } else { self.looked };
        is_due
    }

    pub fn note_trouble(&mut self) {
        self.troubled = Some(Instant::now());
    }

    pub fn may_lend(&self) -> bool {
        self.troubled.is_none_or(|time| time.elapsed() >= PAUSE)
    }
}
