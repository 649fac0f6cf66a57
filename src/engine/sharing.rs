//! What moves and expiry have in common when they lend or borrow ranges of keys.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use serde::Serialize;
use sha2::{Digest, Sha256};
use tokio::time::Instant;

use super::api_error::ApiError;
use super::control::{Borrowed, Health};
use super::status_sink::{Record, Sink, WRITE_GAP};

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
