//! What a policy keeps of the log across restarts: cursors and Pending, in one document. Losing it only forces a scan.

use std::collections::BTreeMap;

use async_trait::async_trait;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::reader::Cursor;
use crate::engine::control::ControlError;
use crate::engine::expiry::holds::StreamId;
use crate::engine::expiry::pending::KeyRef;
use crate::engine::expiry::task::Task;

const FORMAT: u32 = 1;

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
    /// One that cannot be understood is empty.
    pub fn parse(text: &str) -> Self {
        serde_json::from_str(text).ok().filter(|bookmark: &Self| bookmark.format == FORMAT).unwrap_or_default()
    }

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
    pub fn restore(&self, task: &mut Task) {
        let schedule = &mut task.schedule;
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
                task.look_again(KeyRef { key, uploads }, time, *id);
            }
        }
    }
}
