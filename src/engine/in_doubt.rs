//! Notes that a store may still apply a write that was given up on. The tasks under one Lease share the note.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use crate::store;

/// Since when a write that nobody awaits may have been on its way.
#[derive(Clone, Default)]
pub struct InDoubtWrites(Arc<parking_lot::Mutex<Option<Instant>>>);

impl InDoubtWrites {
    pub fn mark(&self) {
        self.mark_after(Duration::ZERO);
    }

    /// For a write that another process may still send within `delay`.
    pub fn mark_after(&self, delay: Duration) {
        let since = &mut *self.0.lock();
        *since = Some(Instant::now() + delay).max(*since);
    }

    /// Marks a write whose outcome is unknown.
    pub fn heed<T>(&self, result: &store::Result<T>) {
        if result.as_ref().is_err_and(|error| error.outcome_unknown) {
            self.mark();
        }
    }

    pub fn within(&self, limit: Duration) -> bool {
        !self.left_of(limit).is_zero()
    }

    /// How long until `limit` has passed since the last mark.
    pub fn left_of(&self, limit: Duration) -> Duration {
        self.0.lock().map_or(Duration::ZERO, |since| (since + limit).saturating_duration_since(Instant::now()))
    }
}
