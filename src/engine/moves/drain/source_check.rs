//! Lists the source after cutover, and holds it against Cutover's record: for writers that were forgotten,
//! and to know which entries Drain may let go when clients have deleted their copies.

use std::collections::BTreeSet;
use std::time::Duration;

use jiff::{SignedDuration, Timestamp};

use crate::api::decommission::{RecordState, SourceCheck};
use crate::core::history::Entry;
use crate::core::migration::ranges;
use crate::core::migration::verified::{CutoverRecord, Item};
use crate::engine::TaskError;
use crate::engine::blockers::Blockers;
use crate::engine::moves::Route;
use crate::engine::walk::{Step, Walk};

/// A store that lists whole seconds can give a write of the next second's first instant the time before it.
const ROUNDING: SignedDuration = SignedDuration::from_secs(1);
/// Keeps status small. One that is forgotten and removed again shows as a difference, which only asks a person.
const MAX_IN_DOUBT: usize = 1000;

#[derive(Default)]
struct Listing {
    /// The entries that are no newer than Cutover's record. For a target with no versions, only each key's object.
    old: CutoverRecord,
    newer: i64,
}

pub struct SourceChecker<'a> {
    route: &'a Route<'a>,
    /// Cutover's record, if there is one.
    verified: Option<CutoverRecord>,
}

impl<'a> SourceChecker<'a> {
    pub fn new(route: &'a Route<'a>) -> Self {
        let verified = route.tracker.read(|status| status.verified.as_deref().and_then(CutoverRecord::parse));
        Self { route, verified }
    }

    /// Whether anything tells the true time of cutover.
    pub fn knows_cutover(&self) -> bool {
        self.verified.is_some() || self.route.terms.cutover_time.is_some()
    }

    pub fn is_old(&self, entry: &Entry) -> bool {
        self.horizon().is_some_and(|horizon| entry.time <= horizon)
    }

    /// No entry that is newer than this was on the source at cutover.
    fn horizon(&self) -> Option<Timestamp> {
        let recorded = self.verified.as_ref().map(CutoverRecord::newest);
        recorded.or_else(|| self.route.tracker.read(|status| status.source_cutover_time))
    }

    /// Of the entries that `counts`.
    async fn list_source(&self, counts: impl Fn(&str, &Entry) -> bool + Sync) -> Result<Listing, TaskError> {
        let (context, horizon) = (&self.route.task.context, self.horizon().unwrap_or(Timestamp::MAX));
        let (lister, holds_histories) = (self.route.from.bare_if(true), self.route.to.capabilities().has_versions);
        let _turn = context.cancel.race(context.control.admit()).await?;
        let spans = self.route.tracker.read(|status| ranges::between(&status.cuts, ranges::RANGES));
        let (mut listing, mut walk) = (Listing::default(), Walk::of_bucket().only(&spans));
        while !walk.is_done() {
            let round = || walk.round(&*lister, &self.route.source, context.control.room_for_pages());
            for Step { histories, rest, .. } in self.route.task.with_retries(round).await? {
                for history in &histories {
                    let was_read = history.entries.iter().rfind(|it| it.time <= horizon).filter(|it| !it.is_marker());
                    for entry in history.entries.iter().filter(|entry| counts(&history.key, entry)) {
                        match entry.time <= horizon {
                            true if holds_histories || was_read == Some(entry) => listing.old.add(&history.key, entry),
                            true => {}
                            false => listing.newer += 1,
                        }
                    }
                }
                walk = rest;
            }
        }
        Ok(listing)
    }

    /// Sets `status.lateWrites`, and returns it.
    pub async fn count_late_writes(&self, blockers: &Blockers) -> Result<i64, TaskError> {
        let Listing { old, newer } = self.list_source(|key, _| !blockers.is_quarantined(key)).await?;
        let is_whole =
            self.route.tracker.read(|status| status.source_check.is_none()) && blockers.unresolved().next().is_none();
        // A write can bear an old time, and a delete can leave nothing behind. An overwrite is counted already.
        let unseen =
            self.verified.as_ref().filter(|_| is_whole).map_or(0, |verified| {
                (old.entries - verified.entries).max(verified.entries - old.entries - newer).max(0)
            });
        self.route.tracker.update(|status| status.late_writes = newer + unseen);
        Ok(newer + unseen)
    }

    /// Once, before Drain removes anything.
    pub async fn check(&self, blockers: &Blockers) -> Result<(), TaskError> {
        let tracker = self.route.tracker;
        let quarantined = blockers.keys().filter(|key| blockers.is_quarantined(key));
        let skipped_keys = quarantined.map(|key| Item::of_key(key).to_string()).collect();
        let mut check = SourceCheck { skipped_keys, ..SourceCheck::default() };
        if let Some(verified) = &self.verified {
            // From then on, whatever is written is newer than the record.
            let ahead = verified.newest().duration_since(self.route.source_now().await?) + ROUNDING;
            let wait = Duration::try_from(ahead.min(ROUNDING * 4)).unwrap_or_default();
            self.route.task.context.cancel.sleep(wait).await?;
            // A store that takes times from the writer can gain an entry that looks old. And an old version that
            // a target with no versions never got can become its key's object.
            let may_gain = self.route.from.capabilities().keeps_identity || !self.route.to.capabilities().has_versions;
            // There `check_again` lists before anything goes without a copy, so a listing that has just ended will do.
            let old = match may_gain && self.route.task.has_just_cut_over() && check.skipped_keys.is_empty() {
                true => verified.clone(),
                false => self.list_source(|key, _| !blockers.is_quarantined(key)).await?.old,
            };
            check.left = may_gain.then(|| old.to_string());
            check.record = RecordState::Holds;
            compare(&mut check, verified, &old);
        }
        tracker.update(|status| (status.source_check, status.late_writes) = (Some(check), 0));
        Ok(tracker.save().await?)
    }

    /// Before entries go without a copy: finds those that have come since the last check and look as old as the rest.
    pub async fn check_again(&self) -> Result<(), TaskError> {
        let tracker = self.route.tracker;
        let SourceCheck { left, removing, .. } = tracker.read(|status| status.source_check.clone()).unwrap_or_default();
        let Some(left) = left.as_deref().and_then(CutoverRecord::parse) else { return Ok(()) };
        let is_left = |key: &str, entry: &Entry| {
            self.old_item(key, entry).is_some_and(|item| removing.binary_search(&item.to_string()).is_err())
        };
        let Listing { old, .. } = self.list_source(is_left).await?;
        tracker.update(|status| {
            let check = status.source_check.get_or_insert_default();
            check.left = Some(old.to_string());
            status.unrecorded_accepted &= compare(check, &left, &old);
        });
        Ok(tracker.save().await?)
    }

    pub fn was_skipped(&self, key: &str) -> bool {
        self.route.tracker.read(|status| {
            let skipped = status.source_check.as_ref().map_or(&[][..], |check| &check.skipped_keys);
            !skipped.is_empty() && skipped.contains(&Item::of_key(key).to_string())
        })
    }

    /// The entry's digest, if `SourceCheck::left` covers it.
    pub fn old_item(&self, key: &str, entry: &Entry) -> Option<Item> {
        let is_kept = self.route.tracker.read(|status| status.source_check.iter().any(|check| check.left.is_some()));
        (is_kept && self.is_old(entry) && !self.was_skipped(key)).then(|| Item::of(key, entry))
    }

    /// Takes entries out of `SourceCheck::left` before their removal is sent, so that it holds after a crash or a lost reply.
    pub async fn expect_removal(&self, mut items: Vec<Item>) -> Result<(), TaskError> {
        if items.is_empty() {
            return Ok(());
        }
        self.route.tracker.update(|status| {
            let check = status.source_check.get_or_insert_default();
            items.retain(|item| check.removing.binary_search(&item.to_string()).is_err());
            let mut left = check.left.as_deref().and_then(CutoverRecord::parse).unwrap_or_default();
            items.iter().for_each(|item| left.remove(*item));
            check.left = Some(left.to_string());
            check.removing.truncate(MAX_IN_DOUBT);
            check.removing.extend(items.iter().map(ToString::to_string));
            check.removing.sort();
        });
        Ok(self.route.tracker.save().await?)
    }

    pub fn note_removal(&self, gone: &BTreeSet<String>) {
        self.route.tracker.update(|status| {
            status.source_check.iter_mut().for_each(|check| check.removing.retain(|item| !gone.contains(item)));
        });
    }
}

/// Notes how the source's old entries differ from those expected. Returns whether each difference can be named.
fn compare(check: &mut SourceCheck, expected: &CutoverRecord, found: &CutoverRecord) -> bool {
    let named = expected.difference(found);
    match &named {
        Some(items) => check.exceptions.extend(items.iter().map(ToString::to_string)),
        None if found.entries > expected.entries => check.record = RecordState::Incomplete,
        None if check.record == RecordState::Holds => check.record = RecordState::Unknown,
        None => {}
    }
    named.is_some()
}
