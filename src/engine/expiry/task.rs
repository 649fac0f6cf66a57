//! What the parts of one policy's task have in common. Status and health are made from this alone.
//! It also notes when a key needs its next look, in Pending or in the scan schedule.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;

use super::bucket::BucketView;
use super::census::count;
use super::error::TurnError;
use super::holds::{Hold, Holds, StreamId};
use super::pending::{KeyRef, Pending};
use super::refusals::Refusals;
use super::schedule::{ScanSchedule, earliest};
use crate::api::KeySpan;
use crate::api::policy::PolicySpec;
use crate::api::policy_status::PolicyStatus;
use crate::core::history::{Doubt, History};
use crate::core::lifecycle::{ActionId, Verdict, Why, is_shield, later};
use crate::engine::blockers::Blockers;
use crate::engine::control::{Context, StatusSink};
use crate::engine::status_sink::Unrecorded;

/// Bounds on the wait before another look at something that is due but could not go yet.
const MIN_REVISIT: Duration = Duration::from_secs(2);
const MAX_REVISIT: Duration = Duration::from_secs(3600);
const PURGE_REVISIT: Duration = Duration::from_secs(60);

pub struct Task {
    pub context: Context,
    pub spec: PolicySpec,
    pub sink: Arc<dyn StatusSink<PolicyStatus>>,
    pub bucket: BucketView,
    pub schedule: ScanSchedule,
    pub pending: Pending,
    pub holds: Holds,
    /// The ranges that helpers have yet to scan. No key in them is expired here.
    pub lent: Vec<KeySpan>,
    /// Those of them in which a key waits for its look.
    pub wanted_back: Vec<KeySpan>,
    pub blockers: Blockers,
    /// Kept only where the executor is remote.
    pub refusals: Option<Refusals>,
    /// What keeps the task from working, and how many turns in a row it has.
    pub failing: Option<(TurnError, i32)>,
}

impl Task {
    /// Its status goes nowhere until it is given a sink.
    pub fn new(context: Context, spec: PolicySpec, bucket: BucketView, schedule: ScanSchedule) -> Self {
        Self {
            blockers: Blockers::new(&context, bucket.store.name(), &spec.bucket),
            sink: Arc::new(Unrecorded),
            pending: Pending::default(),
            holds: Holds::default(),
            lent: Vec::new(),
            wanted_back: Vec::new(),
            refusals: None,
            failing: None,
            context,
            spec,
            bucket,
            schedule,
        }
    }

    /// Whether the stream waits for a retry or for a person.
    pub fn is_held(&self, stream: &StreamId) -> bool {
        self.holds.contains_key(stream) || stream.is_blocked(&self.blockers)
    }

    /// The held streams that wait for a retry and not for a person.
    pub fn retrying(&self) -> impl Iterator<Item = (&StreamId, &Hold)> {
        self.holds.iter().filter(|(stream, _)| !stream.is_blocked(&self.blockers))
    }

    /// Notes when the history next needs a look. `edited`: the log has just told of an edit of its tags or lock.
    pub fn note_future(&mut self, history: &History, verdict: &Verdict, edited: bool) {
        let key = || KeyRef::history(&history.key);
        // The log brings a key back when its write comes of age, unless a stamp makes it older than its write.
        // After an edit the key is listed all the same, since its write may lie before the log's start.
        let is_logged = !edited && !self.schedule.policy.backdates(history);
        // The shield may be another policy's, and gone before the executor looks.
        if let Some(action) = verdict.actions.first().filter(|_| history.entries.iter().any(is_shield)) {
            self.look_again(key(), later(self.bucket.now, MIN_REVISIT), action.rule.id());
        }
        for stay in &verdict.stays {
            match &stay.why {
                Why::NotDue { due, .. } if *due == Timestamp::MAX => {}
                Why::NotDue { rule, due } if is_logged && self.schedule.follows_log(rule.id()) => {
                    self.hint(key(), *due, rule.id());
                }
                Why::NotDue { rule, due } => self.look_again(key(), *due, rule.id()),
                Why::Locked { rule, until: Some(until) } => self.after_retention(key(), *until, rule.id()),
                Why::ReplicationOwed(rule) => self.revisit(key(), history.entries[stay.entry].time, rule.id()),
                _ => {}
            }
        }
        let purge = (history.doubt == Some(Doubt::PurgePending)).then(|| later(self.bucket.now, PURGE_REVISIT));
        if let (Some(time), Some(any)) = (earliest([purge, verdict.next_due]), self.schedule.active.actions().first()) {
            self.hint(key(), time, any.id());
        }
    }

    /// Shows in status what a new ranking has measured.
    pub fn note_sizes(&mut self) {
        for (id, bytes) in self.bucket.ranking.take_sizes() {
            self.schedule.update(id, |action| action.status.size_bytes = Some(count(bytes)));
        }
    }

    pub fn after_retention(&mut self, key: KeyRef, until: Timestamp, action: ActionId) {
        // Retention includes its last instant.
        self.look_again(key, later(until.max(self.bucket.now), Duration::from_secs(1)), action);
    }

    /// The longer something has been waiting, the less often it is looked at.
    pub fn revisit(&mut self, key: KeyRef, since: Timestamp, action: ActionId) {
        let waited = Duration::try_from(self.bucket.now.duration_since(since)).unwrap_or_default();
        self.hint(key, later(self.bucket.now, (waited / 2).clamp(MIN_REVISIT, MAX_REVISIT)), action);
    }

    pub fn hint(&mut self, key: KeyRef, time: Timestamp, action: ActionId) {
        if !self.schedule.dry_run && !self.pending.keys.has_by(&key, time) {
            self.pending.hints.add(key, time, action);
        }
    }

    /// The key is looked at by then: from Pending or, if that is full, by a scan.
    pub fn look_again(&mut self, key: KeyRef, time: Timestamp, action: ActionId) {
        if !self.schedule.dry_run {
            for (time, action) in self.pending.keys.add(key, time, action) {
                self.schedule.scan_by(action, time);
                self.schedule.update(action, |action| action.overflowed = true);
            }
        }
    }
}
