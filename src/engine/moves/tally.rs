//! Sums up what a pass has seen.

use crate::api::decommission::Tally;
use crate::core::history::History;

impl Tally {
    pub(super) fn add(&mut self, other: Self) {
        self.versions += other.versions;
        self.bytes += other.bytes;
        self.copied_versions += other.copied_versions;
        self.copied_bytes += other.copied_bytes;
        self.changed_keys += other.changed_keys;
        self.synced_keys += other.synced_keys;
        self.deferred_keys += other.deferred_keys;
        self.skipped_keys += other.skipped_keys;
        self.waiting_keys += other.waiting_keys;
        for cause in other.causes {
            self.causes.extend((!self.causes.contains(&cause)).then_some(cause));
        }
        self.foreign_keys += other.foreign_keys;
        self.adopted_versions += other.adopted_versions;
        self.newest_adopted_time = self.newest_adopted_time.max(other.newest_adopted_time);
        self.missing_keys += other.missing_keys;
        self.vanished_versions += other.vanished_versions;
        self.unrecorded_entries += other.unrecorded_entries;
        self.locked_keys += other.locked_keys;
        self.history_keys += other.history_keys;
        self.retained_versions += other.retained_versions;
        self.first_release_time = self.first_release_time.into_iter().chain(other.first_release_time).min();
        self.last_release_time = self.last_release_time.max(other.last_release_time);
        self.deferred_because = other.deferred_because.or(self.deferred_because.take());
    }

    /// Whether every key was seen to be equal on both sides, as it was listed or after it was changed.
    pub(super) fn is_conclusive(&self) -> bool {
        self.changed_keys == self.synced_keys
    }

    pub(super) fn log(&self, event: &str) {
        let Self { versions, copied_versions: copied, copied_bytes, changed_keys, deferred_keys, .. } = *self;
        let kept_keys = self.skipped_keys + self.locked_keys + self.history_keys + self.missing_keys;
        tracing::info!(versions, copied, copied_bytes, changed_keys, deferred_keys, kept_keys, "{event}");
    }

    pub(super) fn of(history: &History) -> Self {
        Self {
            versions: history.versions().count() as i64,
            bytes: history.versions().map(|version| version.size.cast_signed()).sum(),
            ..Self::default()
        }
    }
}
