//! What a policy keeps of the log across restarts: cursors and Pending, in one document. Losing it only forces a scan.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use super::reader::Cursor;
use crate::engine::control::ControlError;
use crate::engine::expiry::holds::StreamId;
use crate::engine::expiry::pending::KeyRef;
use crate::engine::expiry::revisits::Revisits;
use crate::engine::expiry::task::Task;

const FORMAT: u32 = 1;
const SAVE_INTERVAL: Duration = Duration::from_secs(2);

/// Holds one policy's bookmark: a text of less than 1 MiB.
#[async_trait]
pub trait CursorStore: Send + Sync {
    async fn load(&self) -> Result<Option<String>, ControlError>;

    async fn save(&self, bookmark: &str) -> Result<(), ControlError>;
}

/// Actions are named by their place in the policy, which holds for one generation.
#[derive(Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Bookmark {
    format: u32,
    generation: i64,
    pub cursors: Vec<Cursor>,
    pub retired: Vec<String>,
    /// Action, and the time by which its prefix needs a scan.
    scans: Vec<(usize, Timestamp)>,
    /// The actions for which Pending overflowed.
    overflowed: Vec<usize>,
    /// Since when Pending has been held at keys that are not in `pending`.
    held_since: Option<Timestamp>,
    /// Due time in Unix seconds, action, whether it is an upload, and key.
    pending: Vec<(i64, usize, bool, String)>,
}

impl Bookmark {
    pub fn of(task: &Task, cursors: Vec<Cursor>, retired: Vec<String>) -> Self {
        let actions = || task.schedule.actions.iter().enumerate();
        let places: BTreeMap<_, _> = actions().map(|(at, action)| (action.rule.id(), at)).collect();
        let pending = task.pending.keys.all().filter_map(|(key, time, id)| {
            let second = time.as_second() + i64::from(time.subsec_nanosecond() > 0);
            Some((second, *places.get(&id)?, key.uploads, key.key.clone()))
        });
        Self {
            format: FORMAT,
            generation: task.schedule.generation,
            cursors,
            retired,
            scans: actions().filter_map(|(at, action)| Some((at, action.reach?))).collect(),
            overflowed: actions().filter(|(_, action)| action.overflowed).map(|(at, _)| at).collect(),
            held_since: task.holds.get(&StreamId::PENDING).map(|hold| hold.since),
            pending: pending.collect(),
        }
    }

    /// Puts back Pending, and the scans that it was owed.
    pub fn restore(&self, mut revisits: Revisits<'_>) {
        let schedule = &mut *revisits.schedule;
        // If no action followed the log, the policy may have run without it since this was written.
        if self.generation != schedule.generation || !schedule.actions.iter().any(|action| action.log.follows) {
            return;
        }
        let ids: Vec<_> = schedule.actions.iter().map(|action| action.rule.id()).collect();
        for (at, action) in schedule.actions.iter_mut().enumerate() {
            action.reach = self.held_since;
            action.overflowed = self.overflowed.contains(&at);
        }
        for (id, time) in self.scans.iter().filter_map(|(at, time)| Some((*ids.get(*at)?, *time))) {
            schedule.scan_by(id, time);
        }
        for (second, at, uploads, key) in self.pending.iter().cloned() {
            if let (Some(id), Ok(time)) = (ids.get(at), Timestamp::from_second(second)) {
                revisits.look_again(KeyRef { key, uploads }, time, *id);
            }
        }
    }
}

/// Writes a bookmark only if it differs from the stored one.
pub struct BookmarkWriter {
    store: Arc<dyn CursorStore>,
    /// `None` until it is loaded.
    stored: Option<String>,
    stored_at: Option<Instant>,
    /// There has been a turn since.
    pub unsaved: bool,
}

impl BookmarkWriter {
    pub fn new(store: Arc<dyn CursorStore>) -> Self {
        Self { store, stored: None, stored_at: None, unsaved: false }
    }

    pub fn is_loaded(&self) -> bool {
        self.stored.is_some()
    }

    /// `None` if it is loaded already. One that cannot be understood is empty.
    pub async fn load(&mut self) -> Result<Option<Bookmark>, ControlError> {
        if self.is_loaded() {
            return Ok(None);
        }
        let text = self.stored.insert(self.store.load().await?.unwrap_or_default());
        let bookmark = serde_json::from_str(text).ok().filter(|bookmark: &Bookmark| bookmark.format == FORMAT);
        Ok(Some(bookmark.unwrap_or_default()))
    }

    pub fn next_save(&self) -> Option<Instant> {
        self.stored_at.filter(|_| self.unsaved).map(|stored_at| stored_at + SAVE_INTERVAL)
    }

    pub async fn save(&mut self, bookmark: &Bookmark) -> Result<(), ControlError> {
        let text = serde_json::to_string(bookmark).map_err(|error| ControlError::Unavailable(error.to_string()))?;
        if self.stored.as_ref() != Some(&text) {
            self.store.save(&text).await?;
            (self.stored, self.stored_at) = (Some(text), Some(Instant::now()));
        }
        self.unsaved = false;
        Ok(())
    }
}
