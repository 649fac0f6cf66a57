//! What a pass of Cutover has seen of the keys that are equal on both sides.

use jiff::Timestamp;

use super::writers::LastChanges;
use crate::core::history::Entry;
use crate::core::migration::record::{Outcome, Record};
use crate::core::migration::verified::CutoverRecord;
use crate::engine::moves::copier::CLOCK_SLACK;
use crate::engine::moves::copier::edits::{self, MAX_CARRIED_EDITS};
use crate::engine::moves::{KeyPair, Route};

#[derive(Debug, Default)]
pub struct Evidence {
    pub verified: CutoverRecord,
    /// By the target's clock.
    pub newest_copy: Option<Timestamp>,
    pub carried_edits: Vec<String>,
    pub changes: LastChanges,
    /// The target may list keys now that it hid when its page was listed.
    pub has_uncovered: bool,
    /// For the report, of the page in hand.
    pub records: Vec<Record>,
}

/// A copy is left unread only if a rehearsal has shown that it carries no edit.
pub fn carried_edit(route: &Route<'_>, key: &str, entry: &Entry, copy: &Entry) -> Option<String> {
    edits::carried(route, key, entry, copy).filter(|_| !copy.is_unread())
}

impl Evidence {
    /// `copies` has the position of each source entry's copy, and `here` is the source's time.
    pub fn of(route: &Route<'_>, pair: &KeyPair, copies: impl IntoIterator<Item = usize>, here: Timestamp) -> Self {
        let (key, source, mut evidence) = (pair.key(), route.task.context.source, Self::default());
        for (entry, copy) in pair.source.entries.iter().zip(copies.into_iter().map(|at| &pair.target.entries[at])) {
            // An entry that is dated in the future would make later writes look old.
            if entry.time.duration_since(here) <= CLOCK_SLACK {
                evidence.verified.add(key, entry);
            }
            evidence.newest_copy = evidence.newest_copy.max(Some(copy.written_by()));
            evidence.carried_edits.extend(carried_edit(route, key, entry, copy));
            if route.report.is_some() {
                evidence.records.push(Record::new(Outcome::Copied, source, key, entry, Some(copy)));
            }
        }
        for entry in pair.left_behind.iter().filter(|entry| entry.time.duration_since(here) <= CLOCK_SLACK) {
            evidence.verified.reach(entry);
        }
        evidence
    }

    pub fn add(&mut self, other: Self) {
        self.records.extend(other.records);
        self.verified.join(&other.verified);
        self.newest_copy = self.newest_copy.max(other.newest_copy);
        self.carried_edits.extend(other.carried_edits);
        self.carried_edits.truncate(MAX_CARRIED_EDITS);
    }
}
