//! What is known to have changed on the clients' side of one bucket. It lasts as long as the bucket's Lease,
//! so an edit of the move costs no baseline.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use tokio::time::Instant;

use crate::core::routing::Routing;
use crate::core::routing::protocol::{Change, Report};
use crate::store::WRITE_TIMEOUT;

/// Past this, a baseline is the cheaper way to find them.
const MAX_PENDING: usize = 500_000;

/// `None` until a move tracks the bucket.
#[derive(Clone, Default)]
pub struct SharedJournal(pub Arc<parking_lot::Mutex<Option<Box<Journal>>>>);

impl SharedJournal {
    /// For Sluice's own deletes, which pass no gateway. The caller holds the bucket lock until they have been sent.
    pub fn note_expiry<'k>(&self, keys: impl Iterator<Item = &'k str>) {
        if let Some(journal) = &mut *self.0.lock() {
            keys.for_each(|key| journal.note(key.to_owned(), Change::Destroyed, Duration::ZERO));
        }
    }
}

#[derive(Default)]
pub struct Journal {
    /// The move and the number of its switches. What was reported before another switch is void.
    pub era: (String, u64),
    /// The keys that may differ.
    pub pending: BTreeMap<String, Pending>,
    /// No other key can: a baseline has ended, and nothing has been lost since it began.
    pub is_whole: bool,
    /// How often it has lost track.
    pub losses: u64,
    /// Until then, a write that nobody will report may still land.
    pub unsettled_until: Option<Instant>,
    /// When the replicas were last listed.
    pub listed: Option<Instant>,
    /// The keys that a baseline has found to lack a version on the clients' side. A lost report would explain that.
    pub missed_deletes: BTreeSet<String>,
    /// The bucket's settings may have been written since a step last carried them over.
    pub has_new_settings: bool,
    /// By id, whether or not they have answered.
    pub replicas: BTreeMap<String, Heard>,
}

#[derive(Clone, Copy)]
pub struct Pending {
    pub change: Change,
    pub since: Instant,
    /// It may hide other keys from listings.
    pub is_suspect: bool,
}

#[derive(Clone, Copy, Default)]
pub struct Heard {
    pub serial: u64,
    losses: u64,
    settings_writes: u64,
    /// When it was recorded as ended. One that was taken for dead registers again, and can then end again.
    ended: Option<Timestamp>,
}

impl Journal {
    pub fn note(&mut self, key: String, change: Change, age: Duration) {
        if self.pending.len() >= MAX_PENDING {
            self.pending.clear();
            self.lose_track();
        }
        let since = Instant::now().checked_sub(age).unwrap_or_else(Instant::now);
        let pending = self.pending.entry(key).or_insert(Pending { change, since, is_suspect: false });
        pending.change = pending.change.max(change);
    }

    /// For a key that hides others, or has had a blocker.
    pub fn suspect(&mut self, key: &str) {
        self.note(key.to_owned(), Change::Unreported, Duration::ZERO);
        self.pending.get_mut(key).into_iter().for_each(|pending| pending.is_suspect = true);
    }

    /// Forgets what was reported under another move, or before another switch.
    pub fn enter_era(&mut self, routing: &Routing) {
        if (&self.era.0, self.era.1) != (&routing.move_id, routing.switches) {
            self.era = (routing.move_id.clone(), routing.switches);
            (self.pending, self.missed_deletes) = Default::default();
            self.lose_track();
        }
    }

    pub fn lose_track(&mut self) {
        (self.is_whole, self.losses) = (false, self.losses + 1);
    }

    pub fn take(&mut self, id: &str, report: &Report) {
        let heard = Heard {
            serial: report.serial,
            losses: report.losses,
            settings_writes: report.settings_writes,
            ended: None,
        };
        let before = self.replicas.insert(id.to_owned(), heard).unwrap_or_default();
        if before.losses != report.losses || before.ended.is_some() {
            self.lose_track();
        }
        self.has_new_settings |= report.settings_writes > before.settings_writes;
        if report.switches == self.era.1 {
            for (key, change, age) in &report.changes {
                self.note(key.clone(), *change, Duration::from_millis(*age));
            }
        }
    }

    /// Takes a replica's last report, once. With none, its last writes may have been anywhere.
    pub fn end(&mut self, id: &str, time: Timestamp, last: Option<Option<&Report>>) {
        if self.replicas.get(id).is_some_and(|heard| heard.ended == Some(time)) {
            return;
        }
        last.flatten().into_iter().for_each(|report| self.take(id, report));
        if last.is_none_or(|last| last.is_some_and(|report| !report.is_quiet || report.backlog > 0)) {
            self.lose_track();
            (self.unsettled_until, self.has_new_settings) = (Some(Instant::now() + WRITE_TIMEOUT), true);
        }
        self.pass_over(id, time);
    }

    /// For a replica that ended long before anyone looked.
    pub fn pass_over(&mut self, id: &str, time: Timestamp) {
        self.replicas.entry(id.to_owned()).or_default().ended = Some(time);
    }

    /// A replica whose registration is gone has ended with no word.
    pub fn keep_only(&mut self, listed: &BTreeSet<&String>) {
        for id in self.replicas.keys().filter(|id| !listed.contains(id)).cloned().collect::<Vec<_>>() {
            self.end(&id, self.replicas[&id].ended.unwrap_or_default(), None);
            self.replicas.remove(&id);
        }
        for id in listed {
            self.replicas.entry((*id).clone()).or_default();
        }
    }
}
