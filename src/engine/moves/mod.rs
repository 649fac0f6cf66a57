//! Moves one bucket: Plan, Copy, Cutover and Drain, as far as the spec asks.
//!
//! Each step reads the buckets and their claim tags afresh (`open`), and then does one pass of the stage that is due:
//! `copy`, `cutover` or `drain`. So any step can be killed and repeated. Where a gateway has the clients,
//! `switching` takes the place of Cutover.

mod adoption;
mod claim;
mod copier;
mod copy;
mod cutover;
mod drain;
mod estimate;
mod expirer;
mod fence;
mod helper;
mod key_error;
mod listing;
mod open;
mod pair;
mod pass;
mod preflight;
mod reader;
pub mod report;
mod route;
mod settings;
mod step;
pub mod summary;
mod switching;
mod tally;
mod task;
#[cfg(test)]
mod tests;
mod tracker;

use std::collections::BTreeMap;
use std::ops::ControlFlow;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use tokio::time::Instant;
use tracing::{Instrument, info_span};

use self::claim::is_about_to_cut_over;
pub use self::claim::release;
pub use self::drain::completion::is_refilled;
pub use self::helper::help;
pub use self::key_error::KeyError;
use self::key_error::{Cause, During};
pub use self::listing::Listing;
use self::pair::KeyPair;
pub use self::pair::{histories, read_attributes, target_history};
use self::route::Route;
pub use self::route::terms;
pub use self::settings::protection::encryption_of;
use self::step::{IDLE, MIN_PAUSE, RECHECK, REST_FACTOR, Step, Stop, may_close_itself};
pub use self::task::STANDALONE_KIND;
use self::task::Task;
use self::tracker::Tracker;
use crate::api::decommission::{BucketStatus, DecommissionSpec, MovePhase, Stage};
use crate::api::reason::Reason;
use crate::api::switch::CutoverMode;
use crate::engine::blockers::Blockers;
use crate::engine::bytes::Buffers;
use crate::engine::control::{Context, ControlError, Health, State, StatusSink, Turn};
use crate::engine::deleter::Pool;
use crate::engine::expiry_first::ExpiryFirst;
use crate::engine::retry::backoff;
use crate::engine::routing::Gateways;
use crate::engine::status_sink::Unrecorded;
use crate::engine::{FenceError, TaskError};

/// How often a resting move makes sure that its blockers are still there.
const BLOCKER_POLL: Duration = Duration::from_secs(60);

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
    pub moved_buckets: Arc<[String]>,
    /// The target's name for each of them, at least where it differs.
    pub target_names: Arc<BTreeMap<String, String>>,
    pub expiry: Arc<dyn ExpiryFirst>,
    pub target_has_policy: bool,
    pub buffers: Buffers,
    /// `None` where the host has no gateway.
    pub gateways: Option<Gateways>,
}

/// Runs until the context's cancellation comes.
pub async fn run(context: Context, job: Job, sink: Arc<dyn StatusSink<BucketStatus>>) {
    let span = info_span!("move", resource = context.resource(), bucket = job.status.name);
    let mut blockers = Blockers::new(&context, job.source.name(), &job.status.name);
    let task = Task::new(context, job, sink);
    let (tracker, cancel) = (&task.tracker, &task.context.cancel);
    let (mut failures, mut in_hand) = (0, None);
    while cancel.check().is_ok() {
        if in_hand.is_none() {
            let Ok(place) = cancel.race(task.context.control.take_up()).await else { break };
            in_hand = place;
        }
        let ended = Box::pin(step(&task, &mut blockers, &mut in_hand)).instrument(span.clone()).await;
        failures = if matches!(ended, Err(Stop::Failed(_))) { failures + 1 } else { 0 };
        let (phase, health, wait) = match ended {
            Ok(Step::Next) | Err(Stop::TermsChanged) => continue,
            Ok(Step::Rest(phase, health, wait)) => (phase, Some(health), wait),
            Err(Stop::Blocked(health, wait)) => (MovePhase::Blocked, Some(health), wait),
            Err(Stop::Failed(error)) => {
                let health = explain(&error).inspect(|_| tracing::warn!(parent: &span, %error, "the move is held up"));
                (tracker.read(|status| status.phase), health, backoff(failures).min(RECHECK))
            }
        };
        in_hand = None;
        if let Some(health) = health {
            span.in_scope(|| tracker.rest(phase, &health));
        }
        drop(cancel.race(tokio::time::timeout(wait, blockers_change(&task, &blockers))).await);
    }
}

/// For a move that may do no work: finishes or gives up a switch that was cut short, since clients' writes wait for it.
pub async fn settle_switch(context: Context, job: Job) {
    // The next step takes all that it needs from the route.
    let task = Task::new(context, job, Arc::new(Unrecorded));
    while switching::settled_routing(&task).await.is_err() && task.context.cancel.sleep(MIN_PAUSE).await.is_ok() {}
}

/// Finds out where the move stands, and does the pass that comes next.
async fn step(task: &Task, blockers: &mut Blockers, in_hand: &mut Option<Turn>) -> Result<Step, Stop> {
    let Task { context, job, tracker, .. } = task;
    if tracker.read(|status| status.phase == MovePhase::Complete) {
        return Ok(tracker.read(drain::completion::complete));
    }
    // Clients may be waiting for this, so nothing that can fail comes before it.
    let routing = Box::pin(switching::settled_routing(task)).await?;
    pass::loans::collect_leftovers(task).await?;
    context.cancel.race(blockers.refresh()).await??;
    // Cutover's tag may still be on its way, and until it has landed or never will, nobody knows whose the target is.
    if tracker.read(|status| status.claim.is_none() || is_about_to_cut_over(status)) {
        tracker.quiet().await?;
    }
    let began = Instant::now();
    let mut route = match open::open(task, switching::move_id(task, routing.as_ref()), blockers).await? {
        ControlFlow::Continue(route) => route,
        ControlFlow::Break(step) => return Ok(step),
    };
    if let Some(step) = Box::pin(switching::step(&mut route, routing, blockers, in_hand)).await? {
        return Ok(step);
    }
    let span = |stage: Stage| info_span!("stage", ?stage);
    let ended = if route.is_before_cutover() {
        settings::fit_target(&mut route).await?;
        let copied_once = tracker.read(|status| status.last_pass.is_some());
        let is_asked = job.spec.stage >= Stage::Cutover && job.spec.mode() == CutoverMode::Stopped;
        if is_asked && copied_once && task.may_begin(Stage::Cutover).is_ok() {
            cutover::run(&route, blockers).instrument(span(Stage::Cutover)).await
        } else {
            copy::run(&route, blockers).instrument(span(Stage::Copy)).await
        }
    } else if job.spec.stage == Stage::Drain {
        task.may_begin(Stage::Drain)?;
        drain::run(&mut route, blockers).instrument(span(Stage::Drain)).await
    } else {
        drain::watch::run(&route, blockers).instrument(span(Stage::Cutover)).await
    };
    match ended {
        // A blocker's cause may go away with no answer, so it is looked for, at a pace that the store hardly feels.
        Err(Stop::Blocked(health, IDLE)) if may_close_itself(blockers) => {
            Err(Stop::Blocked(health, RECHECK.max(began.elapsed() * REST_FACTOR).min(IDLE)))
        }
        ended => ended,
    }
}

async fn blockers_change(task: &Task, blockers: &Blockers) {
    while tokio::time::timeout(BLOCKER_POLL, task.context.control.blockers_changed()).await.is_err()
        && !blockers.has_lost_one().await
    {}
}

/// `None` for what is no fault: the next step, or the next task, takes it from here.
fn explain(error: &TaskError) -> Option<Health> {
    let (state, reason) = match error {
        TaskError::Cancelled(_) | TaskError::Fence(FenceError::Changed) => return None,
        TaskError::Control(ControlError::Conflict) => return None,
        TaskError::Control(ControlError::Forbidden(_)) => (State::Stalled, Reason::ConfigMapUnreadable),
        TaskError::Control(ControlError::Folder(_)) => (State::Stalled, Reason::FenceUnreadable),
        TaskError::Store(error) if error.is_transient() => (State::Reconciling, error.reason()),
        TaskError::Store(error) => (State::Stalled, error.reason()),
        TaskError::Control(_) | TaskError::Fence(_) => (State::Reconciling, Reason::FenceUnreadable),
    };
    let message = format!("{error}. Nothing is removed meanwhile; the move goes on by itself once this is fixed.");
    Some(Health::new(state, reason, message))
}
