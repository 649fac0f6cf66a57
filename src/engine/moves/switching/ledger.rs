//! Keeps account, while clients write, of which keys are equal, and of what the other side may lose to become so.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use jiff::Timestamp;
use parking_lot::Mutex;

use super::routes::Routes;
use crate::core::history::{Entry, History, NULL_ID, Versioning};
use crate::core::migration::pairing::Pairing;
use crate::core::migration::sync::SyncPlan;
use crate::core::migration::verified::{CutoverRecord, Item};
use crate::core::routing::protocol::Change;
use crate::engine::moves::KeyPair;
use crate::engine::moves::copier::edits::MAX_CARRIED_EDITS;
use crate::engine::moves::cutover::handler::Ledger;

/// Bounds each list of keys.
const MAX_KEYS: usize = 250_000;
/// A write is reported long before a pass has gone this many pages further.
pub const MAX_PAGE_ENDS: usize = 1024;

pub struct Accounts<'a> {
    routes: Routes<'a>,
    /// A person has said that what is missing on the clients' side was deleted there.
    lets_go: bool,
    pub books: Mutex<Books>,
}

#[derive(Default)]
pub struct Books {
    /// The keys that have lost a version on the clients' side with no replica saying so. The other side
    /// keeps that many.
    pub kept: BTreeMap<String, usize>,
    /// The keys that had to be changed, and that no replica has reported.
    pub unreported: BTreeSet<String>,
    /// Set while a checking pass runs or counts: the entries that are newer than this are in `followed`.
    pub checked_time: Option<Timestamp>,
    pub followed: BTreeMap<String, Vec<(Item, Timestamp)>>,
    pub carried_edits: BTreeMap<String, Vec<String>>,
    /// The keys at which that pass's latest pages ended.
    page_ends: VecDeque<String>,
}

impl Books {
    pub fn note_page_ends(&mut self, ends: impl Iterator<Item = String>) {
        self.page_ends.extend(ends);
        self.page_ends.drain(..self.page_ends.len().saturating_sub(MAX_PAGE_ENDS));
    }

    pub fn is_full(&self) -> bool {
        self.kept.len() >= MAX_KEYS
    }
}

impl<'a> Accounts<'a> {
    pub fn new(routes: Routes<'a>, lets_go: bool) -> Self {
        Self { routes, lets_go, books: Mutex::default() }
    }

    /// Keeps `status.verified` true of the side that the clients left. Where a crash loses some of this, Drain asks.
    fn amend_record(&self, key: &str, before: &History, after: &History) {
        let tracker = &self.routes.task.tracker;
        let record =
            tracker.read(|status| CutoverRecord::parse(status.verified.as_deref().filter(|_| status.has_switched())?));
        let Some(mut record) = record else { return };
        let newest = record.newest();
        let old = |history: &History| -> BTreeSet<_> {
            history.entries.iter().filter(|entry| entry.time <= newest).map(|entry| Item::of(key, entry)).collect()
        };
        let (before, after) = (old(before), old(after));
        if before != after {
            before.difference(&after).for_each(|item| record.remove(*item));
            after.difference(&before).for_each(|item| record.add_item(*item, newest));
            tracker.update(|status| status.verified = Some(record.to_string()));
        }
    }
}

impl Ledger for Accounts<'_> {
    /// Before the first switch the other side has nothing but copies. After it, it may have the only one.
    fn permits(&self, pairing: &Pairing<'_>, plan: &SyncPlan) -> bool {
        let Pairing { source, target, terms, .. } = *pairing;
        let change = self.routes.journal(|journal| journal.pending.get(&source.key).map(|pending| pending.change));
        if terms.switched.is_none() || self.lets_go || change == Some(Change::Destroyed) {
            return true;
        }
        let is_replaced = target.versioning != Versioning::Enabled && !plan.writes.is_empty();
        // A plain write or delete takes only the `null` version, and only while versioning is off.
        let may_lose_null =
            source.versioning != Versioning::Enabled && (change == Some(Change::Written) || !source.entries.is_empty());
        let is_null = |held: &Entry| {
            held.is_null() || terms.stamp(&source.key, held).is_some_and(|stamp| stamp.source_id == NULL_ID)
        };
        let lost = pairing.unmatched().filter(|at| is_replaced || plan.extras.contains(at));
        let lost = lost.filter(|at| !(may_lose_null && is_null(&target.entries[*at]))).count();
        if lost == 0 {
            return true;
        }
        self.routes.journal(|journal| journal.pending.remove(&source.key));
        let mut books = self.books.lock();
        if !books.is_full() {
            books.kept.insert(source.key.clone(), lost);
        }
        false
    }

    /// A pass asks about every key that it lists, and whatever is written under one later is reported by name. That
    /// leaves a key that came after its own page was listed, and before the next page, of which it hid a part.
    fn suspects(&self, key: &str) -> bool {
        self.routes.journal(|journal| journal.pending.get(key).is_none_or(|pending| pending.is_suspect))
            || self.books.lock().page_ends.iter().any(|end| end.starts_with(key))
    }

    fn suspect(&self, key: &str) {
        self.routes.journal(|journal| journal.suspect(key));
    }

    fn was_reported(&self, key: &str) -> bool {
        self.routes.journal(|journal| journal.pending.get(key).is_some_and(|it| it.change != Change::Unreported))
    }

    fn note_equal(&self, pair: &KeyPair, before: Option<&History>, carried_edits: Vec<String>) {
        let key = pair.key();
        let pending = self.routes.journal(|journal| journal.pending.remove(key));
        before.into_iter().for_each(|before| self.amend_record(key, before, &pair.target));
        let mut books = self.books.lock();
        books.kept.remove(key);
        let Some(checked_time) = books.checked_time else { return };
        let is_unreported = before.is_some() && pending.is_some_and(|pending| pending.change == Change::Unreported);
        if is_unreported && books.unreported.len() < MAX_KEYS {
            books.unreported.insert(key.to_owned());
        }
        let newer = pair.source.entries.iter().chain(&pair.left_behind).filter(|entry| entry.time > checked_time);
        match newer.map(|entry| (Item::of(key, entry), entry.time)).collect::<Vec<_>>() {
            newer if newer.is_empty() => books.followed.remove(key),
            newer => books.followed.insert(key.to_owned(), newer),
        };
        books.carried_edits.remove(key);
        if !carried_edits.is_empty() && books.carried_edits.len() < MAX_CARRIED_EDITS {
            books.carried_edits.insert(key.to_owned(), carried_edits);
        }
    }
}
