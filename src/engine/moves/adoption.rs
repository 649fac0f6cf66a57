//! A target that another tool has filled: which of its objects are the source's, and what to say of the rest.

use jiff::Timestamp;

use super::Tracker;
use crate::api::decommission::{FindingName, Pass, Stage, Tally};
use crate::core::history::Entry;
use crate::core::migration::pairing::{Pairing, is_bare_folder};

/// A key's versions, and what it shows of how the target was filled. A version whose attributes were not read may be anyone's.
pub fn tally(pairing: &Pairing<'_>) -> Tally {
    let Pairing { source, target, .. } = *pairing;
    let mirrored = pairing.mirrored.iter().map(|&position| &target.entries[position]);
    let unstamped = mirrored.filter(|held| held.attributes.is_some() && !is_bare_folder(&source.key, held));
    Tally {
        foreign_keys: i64::from(source.entries.is_empty() && !pairing.foreign.is_empty()),
        adopted_versions: unstamped.clone().count() as i64,
        newest_adopted_time: unstamped.map(Entry::written_by).max(),
        ..Tally::of(source)
    }
}

/// Once a pass has found nothing on the target but copies, all that is as old can be replaced when the source changes.
/// Returns whether that leaves out some copies with no stamp, which another pass would take in.
pub fn adopt(tracker: &Tracker, Pass { tally, target_time, .. }: &Pass) -> bool {
    let is_clean = tally.foreign_keys + tally.skipped_keys + tally.deferred_keys == 0;
    let time = target_time.filter(|_| is_clean);
    let reach = time.map(|time| time.min(tally.newest_adopted_time.unwrap_or(Timestamp::UNIX_EPOCH)));
    tracker.update(|status| status.adopted_time = status.adopted_time.max(reach));
    note_target_only_keys(tracker, tally);
    time.is_some() && tally.newest_adopted_time > time
}

/// For the tally of a whole pass.
pub fn note_target_only_keys(tracker: &Tracker, tally: &Tally) {
    let (adopted, is_settled) = tracker.update(|status| {
        status.adopted_versions = status.adopted_versions.max(tally.adopted_versions);
        status.target_has_own_keys = tally.foreign_keys > 0;
        (status.adopted_versions, status.adopted_time.is_some())
    });
    if adopted > 0 && tally.foreign_keys > 0 && !is_settled {
        let message = format!(
            "The target was filled from the source before, and has {} keys that the source does not. If they were deleted \
                 on the source since, clients would see them again. Delete them from the target, or accept this to keep them.",
            tally.foreign_keys
        );
        tracker.note_stopping(FindingName::TargetOnlyKeys, Stage::Cutover, message);
    } else {
        tracker.forget(FindingName::TargetOnlyKeys);
    }
}
