//! What the parts of one policy's task have in common. Status and health are made from this alone.

use std::sync::Arc;

use super::bucket::BucketView;
use super::error::TurnError;
use super::holds::{Holds, StreamId};
use super::pending::Pending;
use super::revisits::Revisits;
use super::schedule::ScanSchedule;
use crate::api::policy::PolicySpec;
use crate::api::policy_status::PolicyStatus;
use crate::engine::blockers::Blockers;
use crate::engine::control::{Context, StatusSink};

pub struct Task {
    pub context: Context,
    pub spec: PolicySpec,
    pub sink: Arc<dyn StatusSink<PolicyStatus>>,
    pub bucket: BucketView,
    pub schedule: ScanSchedule,
    pub pending: Pending,
    pub holds: Holds,
    pub blockers: Blockers,
    /// What keeps the task from working, and how many turns in a row it has.
    pub failing: Option<(TurnError, i32)>,
}

impl Task {
    /// Whether the stream waits for a retry or for a person.
    pub fn is_held(&self, stream: &StreamId) -> bool {
        self.holds.get(stream).is_some() || stream.is_blocked(&self.blockers)
    }

    pub fn revisits(&mut self) -> Revisits<'_> {
        Revisits { pending: &mut self.pending, schedule: &mut self.schedule, now: self.bucket.now }
    }
}
