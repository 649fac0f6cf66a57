//! Lists the source after cutover, and holds it against Cutover's record: for writers that were forgotten,
//! and to know which entries Drain may let go when clients have deleted their copies.

use std::collections::BTreeSet;
use std::time::Duration;

use futures::FutureExt;
use futures::future::try_join_all;
use jiff::{SignedDuration, Timestamp};

use crate::api::decommission::{KeySpan, RecordState, SourceCheck, Tally};
use crate::core::history::Entry;
use crate::core::migration::ranges;
use crate::core::migration::verified::{CutoverRecord, Item};
use crate::engine::TaskError;
use crate::engine::blockers::Blockers;
use crate::engine::moves::Route;
use crate::engine::moves::pair::range_of;

/// A store that lists whole seconds can give a write of the next second's first instant the time before it.
const ROUNDING: SignedDuration = SignedDuration::from_secs(1);
/// Keeps status small. One that is forgotten and removed again makes the count too low, which only asks a person.
const MAX_IN_DOUBT: usize = 1000;

#[derive(Default)]
struct Listing {
    /// The entries that are no newer than Cutover's record.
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

    async fn list_source(&self, blockers: &Blockers) -> Result<Listing, TaskError> {
        let (context, horizon) = (&self.route.task.context, self.horizon().unwrap_or(Timestamp::MAX));
        let lister = self.route.from.bare_if(true);
        let list = async |span: &KeySpan| {
            let (mut listing, mut range) = (Listing::default(), range_of(span));
            loop {
                let page = self.route.task.with_retries(|| lister.list(&self.route.source, &range)).await?;
                for history in page.histories.iter().filter(|history| !blockers.is_quarantined(&history.key)) {
                    for entry in &history.entries {
                        match entry.time <= horizon {
                            true => listing.old.add(&history.key, entry),
                            false => listing.newer += 1,
                        }
                    }
                }
                range.after = page.next;
                if range.after.is_none() {
                    return Ok::<_, TaskError>(listing);
                }
            }
        };
        let _turn = context.cancel.race(context.control.admit()).await?;
        let spans = self.route.tracker.read(|status| ranges::between(&status.cuts));
        let lists: Vec<_> = spans.iter().map(|span| list(span).boxed()).collect();
        let mut whole = Listing::default();
        for part in try_join_all(lists).await? {
            whole.old.join(&part.old);
            whole.newer += part.newer;
        }
        Ok(whole)
    }

    /// Sets `status.lateWrites`, and returns it.
    pub async fn count_late_writes(&self, blockers: &Blockers) -> Result<i64, TaskError> {
        let Listing { old, newer } = self.list_source(blockers).await?;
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
        let quarantined = blockers.unresolved().filter_map(|blocker| blocker.spec.key.as_deref());
        let quarantined = quarantined.filter(|key| blockers.is_quarantined(key));
        let skipped_keys = quarantined.map(|key| Item::of_key(key).to_string()).collect();
        let mut check = SourceCheck { skipped_keys, ..SourceCheck::default() };
        if let Some(verified) = &self.verified {
            // From then on, whatever is written is newer than the record.
            let ahead = verified.newest().duration_since(self.route.source_now().await?) + ROUNDING;
            let wait = Duration::try_from(ahead.min(ROUNDING * 4)).unwrap_or_default();
            self.route.task.context.cancel.sleep(wait).await?;
            let Listing { old, .. } = self.list_source(blockers).await?;
            // Only a store that takes times from the writer can gain an entry that looks old.
            check.entries = self.route.from.capabilities().keeps_identity.then_some(old.entries);
            match verified.difference(&old) {
                Some(items) => {
                    check.record = RecordState::Holds;
                    check.exceptions = items.iter().map(ToString::to_string).collect();
                }
                None if old.entries > verified.entries => check.record = RecordState::Incomplete,
                None => {}
            }
        }
        tracker.update(|status| (status.source_check, status.late_writes) = (Some(check), 0));
        Ok(tracker.save().await?)
    }

    pub fn was_skipped(&self, key: &str) -> bool {
        self.route.tracker.read(|status| {
            let skipped = status.source_check.as_ref().map_or(&[][..], |check| &check.skipped_keys);
            !skipped.is_empty() && skipped.contains(&Item::of_key(key).to_string())
        })
    }

    /// The entry's digest, if `SourceCheck::entries` counts it.
    pub fn old_item(&self, key: &str, entry: &Entry) -> Option<String> {
        let is_kept = self.route.tracker.read(|status| status.source_check.iter().any(|check| check.entries.is_some()));
        (is_kept && self.is_old(entry) && !self.was_skipped(key)).then(|| Item::of(key, entry).to_string())
    }

    /// For `Tally::old_entries`.
    pub fn count_old(&self, key: &str, entries: &[Entry]) -> i64 {
        let items: Vec<_> = entries.iter().filter_map(|entry| self.old_item(key, entry)).collect();
        self.route.tracker.read(|status| {
            let removing = status.source_check.as_ref().map_or(&[][..], |check| &check.removing);
            items.iter().filter(|item| removing.binary_search(item).is_err()).count() as i64
        })
    }

    /// Takes entries off the count before their removal is sent, so that neither a crash nor a lost reply leaves it too high.
    pub async fn expect_removal(&self, items: Vec<String>) -> Result<(), TaskError> {
        if items.is_empty() {
            return Ok(());
        }
        self.route.tracker.update(|status| {
            let check = status.source_check.get_or_insert_default();
            let new: Vec<_> = items.into_iter().filter(|item| check.removing.binary_search(item).is_err()).collect();
            check.entries = check.entries.map(|entries| entries - new.len() as i64);
            check.removing.truncate(MAX_IN_DOUBT);
            check.removing.extend(new);
            check.removing.sort();
        });
        Ok(self.route.tracker.save().await?)
    }

    pub fn note_removal(&self, gone: &BTreeSet<String>) {
        self.route.tracker.update(|status| {
            status.source_check.iter_mut().for_each(|check| check.removing.retain(|item| !gone.contains(item)));
        });
    }

    /// For a pass that has counted all that stays. Returns false, once, if the source holds more entries from before
    /// cutover than it should: some have come since it was checked, and no entry's age says any more that Cutover saw it.
    pub fn record_still_holds(&self, tally: &Tally) -> bool {
        self.route.tracker.update(|status| {
            let check = status.source_check.get_or_insert_default();
            let has_grown = check.entries.is_some_and(|entries| tally.old_entries > entries);
            check.entries = check.entries.map(|_| tally.old_entries).filter(|_| !has_grown);
            if has_grown {
                (check.record, check.removing) = (RecordState::Incomplete, Vec::new());
            }
            !has_grown
        })
    }
}
