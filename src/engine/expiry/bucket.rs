//! What the task last read of its bucket: the settings, the store's clock and the newest objects.

use std::time::Duration;

use jiff::Timestamp;
use tokio::time::Instant;

use super::census::Count;
use crate::core::lifecycle::Policy;
use crate::engine::deleter::Pool;
use crate::engine::executor::Ranking;
use crate::store::{self, Bucket};

/// How long the bucket's settings are used before they are read again. The executor checks them before it deletes.
pub const SETTINGS_LIFE: Duration = Duration::from_secs(30);

pub struct BucketView {
    pub store: Pool,
    pub name: String,
    pub settings: Bucket,
    /// `None` until the settings are read, and again after an error.
    pub read_at: Option<Instant>,
    /// The store's clock at the latest look.
    pub now: Timestamp,
    pub ranking: Ranking,
}

impl BucketView {
    pub fn new(store: Pool, name: String, now: Timestamp) -> Self {
        Self { store, name, settings: Bucket::default(), read_at: None, now, ranking: Ranking::default() }
    }

    pub fn is_stale(&self) -> bool {
        self.read_at.is_none_or(|read_at| read_at.elapsed() >= SETTINGS_LIFE)
    }

    pub async fn read_clock(&mut self) -> store::Result<()> {
        self.now = self.store.now(&self.name).await?;
        Ok(())
    }

    /// Returns whether the count is complete.
    pub async fn count_pages(&mut self, policy: &Policy, count: &mut Count, room: usize) -> store::Result<bool> {
        let newest = self.ranking.fresh(policy, self.store.as_ref(), &self.settings).await?;
        let complete = count.step(self.store.as_ref(), &self.settings, newest.as_deref(), room).await?;
        self.read_clock().await?;
        Ok(complete)
    }
}
