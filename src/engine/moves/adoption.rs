//! A target that another tool has filled: which of its objects are the source's, and what to say of the rest.

use jiff::Timestamp;

use super::Move;
use super::look::Look;
use super::trouble::Trouble;
use crate::api::decommission::{FindingName, Pass, Stage, Tally, Verify};
use crate::core::history::Entry;
use crate::core::migration::pairing::{Equal, is_bare_folder};
use crate::engine::bytes::VersionBytes;
use crate::engine::bytes::same_bytes;

impl Move<'_> {
    /// Reads the versions that have no stamp and may hold a source version's bytes, where the ETags cannot tell.
    pub(super) async fn compare_unstamped(&self, look: &mut Look) -> Result<(), Trouble> {
        let (key, pairing) = (look.key(), self.pairing(look));
        let mut equal = Vec::new();
        for &position in pairing.foreign.iter().chain(&pairing.mirrored) {
            let held = &look.target.entries[position];
            let is_open = |version: &&Entry| {
                !version.is_marker()
                    && version.attributes.is_some()
                    && self.terms.same_bytes(version, held).is_none()
                    && pairing.copy_of(version).is_none()
            };
            for version in look.source.entries.iter().filter(is_open) {
                let stays = !self.has_room_for_stamp(key, version);
                let is_wanted = stays || (self.is_before_cutover() && pairing.foreign.contains(&position));
                let ours = VersionBytes { store: self.from(), bucket: &self.source, key, version };
                let theirs = VersionBytes { store: self.to(), bucket: &self.target, key, version: held };
                if is_wanted && same_bytes(ours, theirs, Verify::ReadBack).await? {
                    equal.push(Equal { version_id: version.id.clone(), held_id: held.id.clone(), stays });
                }
            }
        }
        look.equal = equal;
        Ok(())
    }

    /// What a key shows of how the target was filled. A version whose attributes were not read may be anyone's.
    pub(super) fn provenance(&self, look: &Look) -> Tally {
        let pairing = self.pairing(look);
        let mirrored = pairing.mirrored.iter().map(|&position| &look.target.entries[position]);
        let unstamped = mirrored.filter(|held| held.attributes.is_some() && !is_bare_folder(look.key(), held));
        Tally {
            foreign_keys: i64::from(look.source.entries.is_empty() && !pairing.foreign.is_empty()),
            adopted_versions: unstamped.clone().count() as i64,
            newest_adopted_time: unstamped.map(Entry::written_by).max(),
            ..Tally::default()
        }
    }

    /// Once a pass has found nothing on the target but copies, all that is as old can be replaced when the source changes.
    /// Returns whether that leaves out some copies with no stamp, which another pass would take in.
    pub(super) fn adopt(&self, Pass { tally, target_time, .. }: &Pass) -> bool {
        let is_clean = tally.foreign_keys + tally.skipped_keys + tally.deferred_keys == 0;
        let time = target_time.filter(|_| is_clean);
        let reach = time.map(|time| time.min(tally.newest_adopted_time.unwrap_or(Timestamp::UNIX_EPOCH)));
        self.task.tracker.update(|status| status.adopted_time = status.adopted_time.max(reach));
        self.note_target_only_keys(tally);
        time.is_some() && tally.newest_adopted_time > time
    }

    /// For the tally of a whole pass.
    pub(super) fn note_target_only_keys(&self, tally: &Tally) {
        let (adopted, is_settled) = self.task.tracker.update(|status| {
            status.adopted_versions = status.adopted_versions.max(tally.adopted_versions);
            (status.adopted_versions, status.adopted_time.is_some())
        });
        if adopted > 0 && tally.foreign_keys > 0 && !is_settled {
            let message = format!(
                "The target was filled from the source before, and has {} keys that the source does not. If they were deleted \
                 on the source since, clients would see them again. Delete them from the target, or accept this to keep them.",
                tally.foreign_keys
            );
            self.task.note_stopping(FindingName::TargetOnlyKeys, Stage::Cutover, message);
        } else {
            self.task.forget(FindingName::TargetOnlyKeys);
        }
    }
}
