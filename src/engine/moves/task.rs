//! What stays the same for the life of a bucket's task.

use std::sync::atomic::AtomicBool;
use std::sync::{Arc, OnceLock};

use tokio::time::Instant;

use super::step::RECHECK;
use super::summary::{advice, outstanding};
use super::{Job, Stop, Tracker};
use crate::api::decommission::{BucketStatus, FindingName, Stage};
use crate::api::reason::Reason;
use crate::cancel::Cancelled;
use crate::core::migration::claim::STANDALONE_PREFIX;
use crate::engine::TaskError;
use crate::engine::control::{Context, StatusSink};
use crate::engine::deleter::Principal;
use crate::engine::retry::backoff;
use crate::store;

/// The subject of a move that runs with no cluster.
pub const STANDALONE_KIND: &str = "Move";
const ATTEMPTS_IN_PLACE: i32 = 5;

pub struct Task {
    pub context: Context,
    pub principal: Principal,
    pub job: Job,
    pub tracker: Tracker,
    /// The bucket has no route. Only this task could give it one.
    pub is_unrouted: AtomicBool,
    /// When this task's own Cutover ended.
    pub cut_over: OnceLock<Instant>,
    /// Drain's next pass is for the keys that are left. Only a replica that has counted missing copies may let them go.
    pub counts_alone: AtomicBool,
}

impl Task {
    pub fn new(context: Context, job: Job, sink: Arc<dyn StatusSink<BucketStatus>>) -> Self {
        let job = Job { source: job.source.strict(), target: job.target.strict(), ..job };
        Self {
            principal: context.principal(),
            tracker: Tracker::new(&context, &job, sink),
            is_unrouted: false.into(),
            cut_over: OnceLock::new(),
            counts_alone: false.into(),
            context,
            job,
        }
    }

    pub fn has_just_cut_over(&self) -> bool {
        self.cut_over.get().is_some_and(|time| time.elapsed() < RECHECK)
    }

    /// Whether it works on ranges that the bucket's own task has lent it.
    pub fn is_helper(&self) -> bool {
        self.context.sharing.loan().is_some()
    }

    /// Ends a helper's work at something that only its lender may do.
    pub fn give_back(&self) -> TaskError {
        self.context.cancel.cancel();
        Cancelled.into()
    }

    /// What the ids of this host's moves begin with.
    pub fn id_prefix(&self) -> &'static str {
        if self.context.subject.kind == STANDALONE_KIND { STANDALONE_PREFIX } else { "" }
    }

    pub fn may_take_over(&self, move_id: &str) -> bool {
        move_id.starts_with(STANDALONE_PREFIX) != self.id_prefix().is_empty()
    }

    pub fn accepts(&self, finding: FindingName) -> bool {
        self.job.spec.accepts(finding, &self.job.status.name)
            || self.tracker.read(|status| status.accepted_findings.contains(&finding))
    }

    /// Ends the step if a finding about the whole bucket, which nobody has accepted, stops this stage.
    pub fn may_begin(&self, stage: Stage) -> Result<(), Stop> {
        let advice = self
            .tracker
            .read(|status| advice(outstanding(&self.job.spec, status).filter(|finding| finding.bars(stage)), false));
        advice.map_or(Ok(()), |advice| Err(Stop::stalled(Reason::FindingsNotAccepted, advice)))
    }

    /// Rides out a transient error in place. Ending the step would void a Cutover pass, while clients wait for it.
    pub async fn with_retries<T, F: Future<Output = store::Result<T>>>(
        &self,
        call: impl Fn() -> F,
    ) -> store::Result<T> {
        for failures in 1..ATTEMPTS_IN_PLACE {
            match call().await {
                Err(error) if error.is_transient() => self.context.cancel.sleep(backoff(failures)).await?,
                result => return result,
            }
        }
        call().await
    }
}
