//! Whether clients have lately been undeleting in a bucket. While they are, what they could bring back is left alone.

use std::collections::BTreeMap;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

use crate::core::history::History;
use crate::store::{self, Bucket, MAX_BATCH, Store};

/// How long an undelete keeps the executor away.
pub const STAND_BACK: Duration = Duration::from_secs(30);

#[derive(Default)]
pub struct Undeletes {
    last_seen: Mutex<Option<Instant>>,
    /// The id of the current entry of some keys that were left alone. They show whether the undeletes go on.
    watched: Mutex<BTreeMap<String, String>>,
}

impl Undeletes {
    pub(super) fn note(&self) {
        *self.last_seen.lock() = Some(Instant::now());
    }

    pub(super) fn watch(&self, history: &History) {
        let watched = &mut *self.watched.lock();
        if let Some(current) = history.current().filter(|_| watched.len() < MAX_BATCH) {
            watched.insert(history.key.clone(), current.id.clone());
        }
    }

    pub(super) async fn go_on(&self, store: &dyn Store, bucket: &Bucket) -> store::Result<bool> {
        if self.last_seen.lock().is_some_and(|seen| seen.elapsed() < STAND_BACK) {
            return Ok(true);
        }
        let watched = std::mem::take(&mut *self.watched.lock());
        if watched.is_empty() {
            return Ok(false);
        }
        let live = store.bare_if(true).histories(bucket, &watched.keys().cloned().collect::<Vec<_>>()).await?;
        let undeleted = |history: &History| watched.get(&history.key).is_some_and(|id| history.entry(id).is_none());
        let more = live.iter().any(undeleted);
        if more {
            self.note();
        }
        Ok(more)
    }
}
