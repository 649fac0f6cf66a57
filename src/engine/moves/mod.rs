//! Moves one bucket: Plan, Copy, Cutover and Drain, as far as the spec asks.
//!
//! Each step looks afresh at the buckets and their claim tags, and then does one pass. So any step can be killed and repeated.

mod adoption;
mod answers;
mod bundler;
mod causes;
mod claiming;
mod completion;
mod copy;
mod cutover;
mod describe;
mod drain;
mod edits;
mod fence;
mod hidden;
mod late;
mod look;
mod missing;
mod pages;
mod pass;
mod preflight;
mod progress;
mod removal;
pub mod report;
mod settings;
mod source_check;
mod stages;
pub mod summary;
mod tally;
#[cfg(test)]
mod tests;
mod transfer;
mod trouble;
mod verify;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::AtomicI64;
use std::time::Duration;

use futures::{StreamExt, stream};
use jiff::Timestamp;

use self::bundler::Bundler;
pub use self::claiming::release;
use self::look::Look;
pub use self::look::{read_attributes, target_history};
use self::progress::Tracker;
use self::report::Report;
pub use self::trouble::Trouble;
use super::TaskError;
use super::blockers::Blockers;
use super::bytes::Buffers;
use super::control::{Context, Health, State, StatusSink};
use super::expiry_first::ExpiryFirst;
use super::retry::backoff;
use crate::api::decommission::{BucketStatus, DecommissionSpec, FindingName, MovePhase};
use crate::api::reason::Reason;
use crate::core::migration::claim;
use crate::core::migration::pairing::{Pairing, Terms};
use crate::core::migration::verified::{CutoverRecord, Item};
use crate::engine::FenceError;
use crate::engine::deleter::Pool;
use crate::engine::deleter::Principal;
use crate::store::{self, Bucket, Store};

/// How soon a fault that is not one key's, or a wait for a person, is looked at again.
const RECHECK: Duration = Duration::from_secs(15);
const ATTEMPTS_IN_PLACE: i32 = 5;
/// How often a resting move makes sure that its blockers are still there.
const ROLL_CALL: Duration = Duration::from_secs(60);
/// How long a move that has nothing to wait for rests.
const IDLE: Duration = Duration::from_secs(3600);

/// Where the source pool keeps transitioned data.
#[derive(Clone)]
pub struct Tier {
    pub store: Pool,
    pub bucket: String,
    pub prefix: String,
}

pub struct Job {
    pub spec: DecommissionSpec,
    /// When the resource was created.
    pub created: Timestamp,
    pub status: BucketStatus,
    pub source: Pool,
    pub target: Pool,
    pub report: Option<Pool>,
    pub tiers: Vec<Tier>,
    /// Every source bucket of the move.
    pub moved_buckets: Vec<String>,
    pub expiry: Arc<dyn ExpiryFirst>,
    pub target_has_policy: bool,
    pub buffers: Buffers,
}

/// What stays the same for the life of the task.
struct Task {
    context: Context,
    principal: Principal,
    job: Job,
    tracker: Tracker,
}

impl Task {
    fn accepts(&self, finding: FindingName) -> bool {
        self.job.spec.accepts(finding, &self.job.status.name)
            || self.tracker.read(|status| status.accepted_findings.contains(&finding))
    }

    /// Rides out a transient error in place. Ending the step would void a Cutover pass, while clients wait for it.
    async fn patiently<T, F: Future<Output = store::Result<T>>>(&self, call: impl Fn() -> F) -> store::Result<T> {
        for failures in 1..ATTEMPTS_IN_PLACE {
            match call().await {
                Err(error) if error.is_transient() => self.context.cancel.sleep(backoff(failures)).await?,
                result => return result,
            }
        }
        call().await
    }
}

/// One step's view of the move: both buckets, as claimed.
struct Move<'a> {
    task: &'a Task,
    source: Bucket,
    target: Bucket,
    id: String,
    state: claim::State,
    terms: Terms,
    /// Cutover's record, once it has finished.
    verified: Option<CutoverRecord>,
    /// The buckets' own lifecycle configurations.
    native_rules: [Option<String>; 2],
    report: Option<Report>,
    /// Whether the policies have been made ready for this pass.
    expiry_prepared: tokio::sync::OnceCell<()>,
    bundler: Bundler,
    /// The versions whose copies this pass of Drain has found gone without trace.
    vanished: AtomicI64,
    /// The entries that this step has counted as missing. No other may go without a copy.
    counted: parking_lot::Mutex<BTreeSet<Item>>,
}

/// What is fixed for every key of the move `id` from one bucket to another.
pub fn terms(
    id: &str,
    (from, source): (&dyn Store, &Bucket),
    (to, target): (&dyn Store, &Bucket),
    spec: &DecommissionSpec,
    status: &BucketStatus,
) -> Terms {
    let (from, to) = (from.capabilities(), to.capabilities());
    let listed = spec.accept_findings.iter().map(|accepted| accepted.name);
    let listed = listed.filter(|name| spec.accepts(*name, &status.name));
    Terms {
        move_id: id.to_owned(),
        source: from.flavor,
        target: to.flavor,
        keeps_identity: to.keeps_identity,
        types_drift: from.types_drift_in(source) || to.types_drift_in(target),
        accepted: listed.chain(status.accepted_findings.iter().copied()).collect(),
        adopted_time: status.adopted_time,
        cutover_time: status.cutover_time,
    }
}

impl Move<'_> {
    fn from(&self) -> &dyn Store {
        self.task.job.source.as_ref()
    }

    fn to(&self) -> &dyn Store {
        self.task.job.target.as_ref()
    }

    fn is_before_cutover(&self) -> bool {
        self.state == claim::State::Copying
    }

    fn pairing<'l>(&'l self, look: &'l Look) -> Pairing<'l> {
        Pairing::new(&look.source, &look.target, &look.equal, &self.terms)
    }

    /// Every write to the target passes its result through here.
    fn wrote<T>(&self, result: store::Result<T>) -> store::Result<T> {
        result.inspect_err(|error| {
            if error.outcome_unknown {
                self.task.tracker.unsure_of_a_write();
            }
        })
    }

    /// Runs `work` for `0..count`, as many at once as the pools allow, and gives the results in order.
    async fn each<T, F: Future<Output = T>>(&self, count: usize, work: impl Fn(usize) -> F) -> Vec<T> {
        concurrently(count, self.concurrency(), work).await
    }

    fn concurrency(&self) -> usize {
        self.from().concurrency().max(self.to().concurrency())
    }
}

/// Never drops work that has begun: a write's reply must be awaited.
pub async fn concurrently<T, F: Future<Output = T>>(count: usize, limit: usize, work: impl Fn(usize) -> F) -> Vec<T> {
    let numbered = stream::iter(0..count).map(|index| {
        let work = work(index);
        async move { (index, work.await) }
    });
    let mut results: Vec<_> = numbered.buffer_unordered(limit.max(1)).collect().await;
    results.sort_by_key(|(index, _)| *index);
    results.into_iter().map(|(_, result)| result).collect()
}

/// Why a step ended short of a finished pass.
enum Stop {
    Error(TaskError),
    /// What the step began with has changed, so the next begins at once.
    Again,
    /// Show this, and look again after the time given or when a blocker changes.
    Rest(MovePhase, Health, Duration),
}

impl<E: Into<TaskError>> From<E> for Stop {
    fn from(error: E) -> Self {
        Self::Error(error.into())
    }
}

impl Stop {
    fn stalled(reason: Reason, message: impl Into<String>) -> Self {
        Self::Rest(MovePhase::Blocked, Health::new(State::Stalled, reason, message), RECHECK)
    }

    /// For what only an edit of a resource can fix, and that starts the task anew.
    fn refused(reason: Reason, message: impl Into<String>) -> Self {
        Self::Rest(MovePhase::Blocked, Health::new(State::Stalled, reason, message), IDLE)
    }

    fn reached(phase: MovePhase, message: impl Into<String>, wait: Duration) -> Self {
        Self::Rest(phase, Health::new(State::Ready, phase.into(), message), wait)
    }

    fn waiting(phase: MovePhase, reason: Reason, message: impl Into<String>, wait: Duration) -> Self {
        Self::Rest(phase, Health::new(State::Reconciling, reason, message), wait)
    }
}

/// Runs until the context's cancellation comes.
pub async fn run(context: Context, job: Job, sink: Arc<dyn StatusSink<BucketStatus>>) {
    let job = Job { source: job.source.strict(), target: job.target.strict(), ..job };
    let tracker = Tracker::new(&context, &job, sink);
    let mut blockers = Blockers::new(&context, job.source.name(), &job.status.name);
    let task = Task { principal: context.principal(), context, job, tracker };
    let cancel = &task.context.cancel;
    let mut failures = 0;
    while cancel.check().is_ok() {
        let ended = Box::pin(stages::step(&task, &mut blockers)).await;
        failures = if matches!(ended, Err(Stop::Error(_))) { failures + 1 } else { 0 };
        let wait = match ended {
            Ok(()) | Err(Stop::Again) => continue,
            Err(Stop::Rest(phase, health, wait)) => {
                task.tracker.rest(Some(phase), &health);
                wait
            }
            Err(Stop::Error(error)) => {
                if let Some(health) = explain(&error) {
                    tracing::warn!(resource = task.context.resource(), bucket = task.job.status.name, %error, "the move is held up");
                    task.tracker.rest(None, &health);
                }
                backoff(failures).min(RECHECK)
            }
        };
        drop(cancel.race(tokio::time::timeout(wait, blockers_change(&task, &blockers))).await);
    }
}

async fn blockers_change(task: &Task, blockers: &Blockers) {
    while tokio::time::timeout(ROLL_CALL, task.context.control.blockers_changed()).await.is_err()
        && !blockers.has_lost_one().await
    {}
}

/// `None` for what is no fault: the next step, or the next task, takes it from here.
fn explain(error: &TaskError) -> Option<Health> {
    let (state, reason) = match error {
        TaskError::Cancelled(_) | TaskError::Fence(FenceError::Changed) => return None,
        TaskError::Control(super::control::ControlError::Conflict) => return None,
        TaskError::Control(super::control::ControlError::Forbidden(_)) => (State::Stalled, Reason::ConfigMapUnreadable),
        TaskError::Store(error) if error.is_transient() => (State::Reconciling, error.reason()),
        TaskError::Store(error) => (State::Stalled, error.reason()),
        TaskError::Control(_) | TaskError::Fence(_) => (State::Reconciling, Reason::FenceUnreadable),
    };
    Some(Health::new(
        state,
        reason,
        format!("{error}. Nothing is removed meanwhile; the move goes on by itself once this is fixed."),
    ))
}
