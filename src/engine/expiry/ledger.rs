//! Takes a scan through its keys a batch at a time, and keeps count. A policy's task and its helpers both use it.

use std::collections::BTreeSet;
use std::time::Duration;

use jiff::Timestamp;

use super::error::TurnError;
use super::pages::Pages;
use super::schedule::earliest;
use super::visit::{Visited, Visitor};
use crate::api::KeySpan;
use crate::api::policy_status::ScanProgress;
use crate::core::history::entries_in;
use crate::engine::executor::needs_attributes;

pub struct Ledger<'a> {
    pub pages: &'a mut Pages,
    pub progress: &'a mut ScanProgress,
    pub next_due: &'a mut Option<Timestamp>,
}

/// A batch that has been expired, and not yet passed.
pub struct Batch {
    pub visited: Visited,
    listed: i64,
    rest: Pages,
}

impl Ledger<'_> {
    pub async fn visit(&mut self, visitor: &mut Visitor<'_>) -> Result<Batch, TurnError> {
        let (task, settings) = (&*visitor.task, &visitor.task.bucket.settings);
        let (is_bare, room) =
            (!needs_attributes(settings, &task.schedule.policy), task.context.control.room_for_pages());
        let (histories, rest) = self.pages.next(&task.bucket.store.bare_if(is_bare), (settings, is_bare), room).await?;
        let listed = entries_in(&histories);
        let visited = visitor.expire(histories, Duration::ZERO, &BTreeSet::new()).await?;
        Ok(Batch { visited, listed, rest })
    }

    /// `lent` is what helpers have yet to do.
    pub fn pass(&mut self, Batch { visited, listed, rest }: Batch, lent: &[KeySpan]) {
        let (due, unconditional, doubtful_keys) = (visited.due, visited.unconditional, visited.doubtful);
        self.add(&ScanProgress { versions: listed, due, unconditional, doubtful_keys, ..ScanProgress::default() });
        *self.next_due = earliest([*self.next_due, visited.next_due]);
        *self.pages = rest;
        self.mark(lent);
    }

    pub fn add(&mut self, more: &ScanProgress) {
        self.progress.versions += more.versions;
        self.progress.due += more.due;
        self.progress.unconditional += more.unconditional;
        self.progress.doubtful_keys += more.doubtful_keys;
    }

    pub fn mark(&mut self, lent: &[KeySpan]) {
        (self.progress.checkpoint, self.progress.left) = self.pages.walk().place(lent);
    }
}
