//! Lists the source after cutover, and holds it against Cutover's record: for writers that were forgotten,
//! and to know which entries Drain may let go when clients have deleted their copies.

use std::collections::BTreeSet;
use std::time::Duration;

use futures::future::try_join_all;
use jiff::{SignedDuration, Timestamp};

use super::look::range_of;
use super::{Move, Stop};
use crate::api::decommission::{KeySpan, RecordState, SourceCheck, Tally};
use crate::core::history::Entry;
use crate::core::migration::ranges;
use crate::core::migration::verified::{CutoverRecord, Item};
use crate::engine::TaskError;
use crate::engine::blockers::Blockers;

/// A store that lists whole seconds can give a write of the next second's first instant the time before it.
const ROUNDING: SignedDuration = SignedDuration::from_secs(1);
/// Keeps status small. One that is forgotten and removed again makes the count too low, which only asks a person.
const MAX_UNCONFIRMED: usize = 1000;

#[derive(Default)]
struct Listing {
    /// The entries that are no newer than Cutover's record.
    old: CutoverRecord,
    newer: i64,
}

impl Move<'_> {
    /// No entry that is newer than this was on the source at cutover.
    pub(super) fn horizon(&self) -> Option<Timestamp> {
        let recorded = self.verified.as_ref().map(CutoverRecord::newest);
        recorded.or_else(|| self.task.tracker.read(|status| status.source_cutover_time))
    }

    async fn list_source(&self, blockers: &Blockers) -> Result<Listing, TaskError> {
        let (context, horizon) = (&self.task.context, self.horizon().unwrap_or(Timestamp::MAX));
        let lister = self.from().bare_if(true);
        let list = async |span: &KeySpan| {
            let (mut listing, mut range) = (Listing::default(), range_of(span));
            loop {
                let page = self.task.patiently(|| lister.list(&self.source, &range)).await?;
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
        let spans = self.task.tracker.read(|status| ranges::between(&status.cuts));
        let lists: Vec<_> = spans.iter().map(|span| futures::FutureExt::boxed(list(span))).collect();
        let mut whole = Listing::default();
        for part in try_join_all(lists).await? {
            whole.old.join(&part.old);
            whole.newer += part.newer;
        }
        Ok(whole)
    }

    /// Sets `status.lateWrites`, and returns it.
    pub(super) async fn count_late_writes(&self, blockers: &Blockers) -> Result<i64, Stop> {
        let Listing { old, newer } = self.list_source(blockers).await?;
        let is_whole =
            self.task.tracker.read(|status| status.source_check.is_none()) && blockers.unresolved().next().is_none();
        // A write can bear an old time, and a delete can leave nothing behind. An overwrite is counted already.
        let unseen =
            self.verified.as_ref().filter(|_| is_whole).map_or(0, |verified| {
                (old.entries - verified.entries).max(verified.entries - old.entries - newer).max(0)
            });
        self.task.tracker.update(|status| status.late_writes = newer + unseen);
        Ok(newer + unseen)
    }

    /// Once, before Drain removes anything.
    pub(super) async fn check_source(&self, blockers: &Blockers) -> Result<(), Stop> {
        let tracker = &self.task.tracker;
        if tracker.read(|status| status.source_check.is_some()) {
            return Ok(());
        }
        let quarantined = blockers.unresolved().filter_map(|blocker| blocker.spec.key.as_deref());
        let quarantined = quarantined.filter(|key| blockers.is_quarantined(key));
        let skipped_keys = quarantined.map(|key| Item::of_key(key).to_string()).collect();
        let mut check = SourceCheck { skipped_keys, ..SourceCheck::default() };
        if let Some(verified) = &self.verified {
            // From then on, whatever is written is newer than the record.
            let ahead = verified.newest().duration_since(self.from().now(&self.source.name).await?) + ROUNDING;
            self.task.context.cancel.sleep(Duration::try_from(ahead.min(ROUNDING * 4)).unwrap_or_default()).await?;
            let Listing { old, .. } = self.list_source(blockers).await?;
            // Only a store that takes times from the writer can gain an entry that looks old.
            check.entries = self.from().capabilities().keeps_identity.then_some(old.entries);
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

    pub(super) fn was_skipped(&self, key: &str) -> bool {
        self.task.tracker.read(|status| {
            let mut skipped = status.source_check.iter().flat_map(|check| &check.skipped_keys);
            skipped.any(|skipped| *skipped == Item::of_key(key).to_string())
        })
    }

    /// Those of these entries that `SourceCheck::entries` is about, by their digests.
    fn old_items<'e>(&self, entries: impl IntoIterator<Item = (&'e str, &'e Entry)>) -> Vec<String> {
        let is_kept = self.task.tracker.read(|status| status.source_check.iter().any(|check| check.entries.is_some()));
        let Some(horizon) = self.horizon().filter(|_| is_kept) else { return Vec::new() };
        let old =
            entries.into_iter().filter(|(_, entry)| entry.time <= horizon).filter(|(key, _)| !self.was_skipped(key));
        old.map(|(key, entry)| Item::of(key, entry).to_string()).collect()
    }

    /// For `Tally::old_entries`.
    pub(super) fn count_old(&self, key: &str, entries: &[Entry]) -> i64 {
        let items = self.old_items(entries.iter().map(|entry| (key, entry)));
        self.task.tracker.read(|status| {
            let removing = status.source_check.as_ref().map_or(&[][..], |check| &check.removing);
            items.iter().filter(|item| removing.binary_search(item).is_err()).count() as i64
        })
    }

    /// Takes entries off the count before their removal is sent, so that neither a crash nor a lost reply leaves it too high.
    pub(super) async fn expect_removal(&self, entries: &[(&str, &Entry)]) -> Result<(), TaskError> {
        let items = self.old_items(entries.iter().copied());
        if items.is_empty() {
            return Ok(());
        }
        self.task.tracker.update(|status| {
            let check = status.source_check.get_or_insert_default();
            let new: Vec<_> = items.into_iter().filter(|item| check.removing.binary_search(item).is_err()).collect();
            check.entries = check.entries.map(|entries| entries - new.len() as i64);
            check.removing.truncate(MAX_UNCONFIRMED);
            check.removing.extend(new);
            check.removing.sort();
        });
        Ok(self.task.tracker.save().await?)
    }

    pub(super) fn confirm_removal(&self, entries: &[(&str, &Entry)]) {
        let gone: BTreeSet<_> = self.old_items(entries.iter().copied()).into_iter().collect();
        self.task.tracker.update(|status| {
            status.source_check.iter_mut().for_each(|check| check.removing.retain(|item| !gone.contains(item)));
        });
    }

    /// For a pass that has counted all that stays. Returns false, once, if the source holds more entries from before
    /// cutover than it should: some have come since it was checked, and no entry's age says any more that Cutover saw it.
    pub(super) fn record_still_holds(&self, tally: &Tally) -> bool {
        self.task.tracker.update(|status| {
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
