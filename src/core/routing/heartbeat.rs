//! What a running `sluice move` keeps writing in the source, so that nothing else takes up its buckets.

use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};

/// A heartbeat that has not been written for this long is that of a process which has stopped sending.
pub const TAKEOVER: SignedDuration = SignedDuration::from_secs(15);

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Heartbeat {
    pub id: String,
    /// For people.
    pub name: String,
    /// Equal for two processes only if they lock the same file, so that they cannot run at once.
    pub seat: String,
    pub buckets: Vec<String>,
    /// By the store's clock.
    pub time: Timestamp,
}

impl Heartbeat {
    pub fn is_live(&self, now: Timestamp) -> bool {
        now.duration_since(self.time) < TAKEOVER
    }
}
