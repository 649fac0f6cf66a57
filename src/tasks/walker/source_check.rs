//! Lists the source after cutover, and holds it against Cutover's record: for writers that were forgotten,
//! and to know which entries Drain may let go when clients have deleted their copies.

use std::time::Duration;

use futures::future::try_join_all;
use jiff::{SignedDuration, Timestamp};

use super::look::range_of;
use super::{Move, Stop};
use crate::api::decommission::{KeySpan, RecordState, SourceCheck};
use crate::migration::ranges;
use crate::migration::verified::Verified;
use crate::tasks::TaskError;
use crate::tasks::ledger::Ledger;

/// A store that lists whole seconds can give a write of the next second's first instant the time before it.
const ROUNDING: SignedDuration = SignedDuration::from_secs(1);

#[derive(Default)]
struct Listing {
    /// The entries that are no newer than Cutover's record.
    old: Verified,
    newer: i64,
}

impl Move<'_> {
    /// No entry that is newer than this was on the source at cutover.
    pub(super) fn horizon(&self) -> Option<Timestamp> {
        let recorded = self.verified.as_ref().map(Verified::newest);
        recorded.or_else(|| self.task.tracker.read(|status| status.source_cutover_time))
    }

    async fn list_source(&self, ledger: &Ledger) -> Result<Listing, TaskError> {
        let (context, horizon) = (&self.task.context, self.horizon().unwrap_or(Timestamp::MAX));
        let lister = self.from().bare_if(true);
        let list = async |span: &KeySpan| {
            let (mut listing, mut range) = (Listing::default(), range_of(span));
            loop {
                let page = self.task.patiently(|| lister.list(&self.source, &range)).await?;
                for history in &page.histories {
                    for entry in &history.entries {
                        match entry.time <= horizon {
                            true => listing.old.add(&history.key, entry),
                            false => listing.newer += i64::from(!ledger.is_quarantined(&history.key)),
                        }
                    }
                }
                range.after = page.next;
                if range.after.is_none() {
                    return Ok::<_, TaskError>(listing);
                }
            }
        };
        let _turn = context.halt.race(context.control.admit()).await?;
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
    pub(super) async fn count_late_writes(&self, ledger: &Ledger) -> Result<i64, Stop> {
        let Listing { old, newer } = self.list_source(ledger).await?;
        let is_whole =
            self.task.tracker.read(|status| status.source_check.is_none()) && ledger.unresolved().next().is_none();
        // A write can bear an old time, and a delete can leave nothing behind. An overwrite is counted already.
        let unseen =
            self.verified.as_ref().filter(|_| is_whole).map_or(0, |verified| {
                (old.entries - verified.entries).max(verified.entries - old.entries - newer).max(0)
            });
        self.task.tracker.update(|status| status.late_writes = newer + unseen);
        Ok(newer + unseen)
    }

    /// Once, before Drain removes anything.
    pub(super) async fn check_source(&self, ledger: &Ledger) -> Result<(), Stop> {
        let tracker = &self.task.tracker;
        if tracker.read(|status| status.source_check.is_some()) {
            return Ok(());
        }
        let mut check = SourceCheck::default();
        if let Some(verified) = &self.verified {
            // From then on, whatever is written is newer than the record.
            let ahead = verified.newest().duration_since(self.from().now(&self.source.name).await?) + ROUNDING;
            self.task.context.halt.sleep(Duration::try_from(ahead.min(ROUNDING * 4)).unwrap_or_default()).await?;
            let Listing { old, .. } = self.list_source(ledger).await?;
            check.entries = Some(old.entries);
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
}
