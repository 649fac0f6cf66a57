//! The start of every step: reads both buckets and their claim tags, runs preflight, and claims the buckets.

use std::ops::ControlFlow;
use std::time::Duration;

use futures::future::OptionFuture;

use super::claim::{Claimant, Standing, Tag, recorded_state};
use super::copier::uploads;
use super::cutover::hidden::blind_pool;
use super::preflight::{Survey, preflight};
use super::report::Report;
use super::settings::create_target;
use super::step::{IDLE, bucket_failure};
use super::{Route, Step, Stop, Task};
use crate::api::blocker::{BlockerReason, Resolution};
use crate::api::decommission::MovePhase;
use crate::api::reason::Reason;
use crate::core::migration::claim::State;
use crate::engine::blockers::{Blockers, Failure};
use crate::engine::deleter::Pool;
use crate::store::{Bucket, BucketConfig, ErrorKind, StoreError};

fn about(role: &str, pool: &str, bucket: &str) -> impl Fn(StoreError) -> StoreError {
    let place = format!("{role} bucket {bucket} on pool {pool}");
    move |error| StoreError { detail: format!("{place}: {}", error.detail), ..error }
}

/// Runs preflight and, if the spec goes beyond Plan and nothing stops it, claims both buckets.
/// It breaks with the step's result if there is no pass to do. `routed` is the move's id, if a gateway's route has it.
pub async fn open<'a>(
    task: &'a Task,
    routed: Option<&str>,
    blockers: &mut Blockers,
) -> Result<ControlFlow<Step, Route<'a>>, Stop> {
    let names = [&task.job.status.name, &task.job.status.target_name];
    let unknown = names.map(|name| Bucket { name: name.clone(), ..Bucket::default() });
    let mut opening = open_or_create(task, routed, blockers, &unknown).await?;
    if let Opening::Created(expected) = opening {
        opening = open_or_create(task, routed, blockers, &expected).await?;
    }
    Ok(match opening {
        Opening::Open(route) => ControlFlow::Continue(*route),
        Opening::Ended(step) => ControlFlow::Break(step),
        // Not every node of a store may know of a new bucket at once.
        Opening::Created(_) => {
            let message = "The target bucket is created.";
            ControlFlow::Break(Step::waiting(MovePhase::Copying, Reason::Copying, message, Duration::ZERO))
        }
    })
}

enum Opening<'a> {
    Open(Box<Route<'a>>),
    Ended(Step),
    /// The target bucket had to be created. The next look should find these two.
    Created([Bucket; 2]),
}

async fn open_or_create<'a>(
    task: &'a Task,
    routed: Option<&str>,
    blockers: &mut Blockers,
    expected: &[Bucket; 2],
) -> Result<Opening<'a>, Stop> {
    let Task { job, tracker, .. } = task;
    let (names, claimant) = (&job.status, Claimant::new(task));
    let look = async |store: &Pool, expected: &Bucket| {
        let name = &expected.name;
        let (rules, tag) = (store.bucket_config(name, BucketConfig::Lifecycle), Tag::read(store.as_ref(), name));
        tokio::join!(biased; store.bucket_expecting(expected), tag, rules)
    };
    let may_precede_cutover = tracker.read(recorded_state) <= Some(State::Copying);
    let ((source, source_tag, source_rules), (target, target_tag, target_rules), blind) = tokio::join!(
        biased;
        look(&job.source, &expected[0]),
        look(&job.target, &expected[1]),
        OptionFuture::from(may_precede_cutover.then(|| blind_pool(task))),
    );
    // If both fail, the message is always the source's.
    let (source, source_tag) = (source.map_err(about("Source", job.source.name(), &names.name))?, source_tag?);
    let (target, target_tag, target_rules) = match target {
        Ok(target) => (Some(target), target_tag?, target_rules),
        Err(error) if error.kind == ErrorKind::NoSuchBucket && tracker.read(|status| status.claim.is_none()) => {
            (None, Tag::Absent, Ok(None))
        }
        Err(error) => return Err(about("Target", job.target.name(), &names.target_name)(error).into()),
    };
    let tags = [source_tag, target_tag];
    let (id, state) = match claimant.standing(&tags, routed) {
        Standing::Unclaimed(id) => (id, None),
        Standing::Claimed(id, state) => (id, Some(state)),
        Standing::Taken if tracker.read(|status| status.claim.is_none()) => return Err(claimant.taken(&tags)),
        Standing::Taken => return claim_lost(&claimant, blockers, &tags, None).await.map(Opening::Ended),
        Standing::Lost(id, state) => {
            return claim_lost(&claimant, blockers, &tags, Some((&id, state))).await.map(Opening::Ended);
        }
        Standing::Succeeded => {
            blockers.resolve(&blockers.name(&claim_failure(String::new()))).await?;
            let message = "Another move has had these buckets since, so this one does nothing more. It can be deleted.";
            return Ok(Opening::Ended(Step::reached(MovePhase::Retained, message, IDLE)));
        }
    };
    blockers.resolve(&blockers.name(&claim_failure(String::new()))).await?;
    let is_cut_over = state > Some(State::Copying);
    if is_cut_over && may_precede_cutover {
        claimant.adopt_cutover_record().await?;
    } else if !is_cut_over && tracker.read(|status| status.cutover_time.is_some()) {
        tracker
            .update(|status| (status.cutover_time, status.source_cutover_time, status.verified) = (None, None, None));
    }

    let native_rules = [source_rules?, target_rules?];
    let survey = Survey {
        source: &source,
        target: target.as_ref(),
        native_rules: &native_rules,
        has_tags: !tags.contains(&Tag::Unsupported),
        before_cutover: !is_cut_over,
        blind_pool: blind.filter(|_| !is_cut_over).transpose()?.flatten(),
    };
    if let Some(planned) = preflight(task, &survey).await? {
        return Ok(Opening::Ended(planned));
    }
    let report = open_report(task, &id).await?;
    let Some(target) = target else {
        let created = create_target(job, &source).await?;
        return Ok(Opening::Created([source, created]));
    };
    let (reached, state) = (state, state.unwrap_or(State::Copying));
    let route = Route::new(task, (&id, state), [source, target], native_rules, report);
    if reached.is_none() {
        if tags.contains(&Tag::Unsupported) && uploads::show_on_source(&route).await? {
            return Err(claimant.same_bucket());
        }
        claimant.claim(&id).await?;
    } else {
        if tracker.read(|status| status.claim.is_none()) {
            // Whoever ran the move before may have a write on the way.
            tracker.mark_in_doubt();
        }
        claimant.advance(&id, state).await?;
    }
    Ok(Opening::Open(Box::new(route)))
}

pub async fn open_report(Task { context, job, .. }: &Task, id: &str) -> Result<Option<Report>, StoreError> {
    let (Some(location), Some(store)) = (&job.spec.report, &job.report) else { return Ok(None) };
    let opened = Report::open(store.clone(), location, &job.status.name, id).await;
    Ok(Some(opened.map_err(about("Report", store.name(), &location.bucket))?.marking(&context.common.in_doubt)))
}

fn claim_failure(message: String) -> Failure {
    bucket_failure(BlockerReason::TargetConflict, "", message)
}

/// Blocks the move. Resume writes the tags again, if no other move has them.
async fn claim_lost(
    claimant: &Claimant<'_>,
    blockers: &mut Blockers,
    tags: &[Tag; 2],
    ours: Option<(&str, State)>,
) -> Result<Step, Stop> {
    let found = claimant.describe_tags(tags);
    let advice = match ours {
        Some(_) => {
            "If the tag was dropped by mistake, set resolution to Resume to write it again. If the move was given up, delete the PoolDecommission."
        }
        None => {
            "Another move has taken a bucket. Delete this PoolDecommission, or clear the other's tags with `sluice release` and then Resume."
        }
    };
    let failure = claim_failure(format!("{found} That is not what this move wrote, so it has stopped. {advice}"));
    if let Some((id, state)) = ours
        && blockers
            .find(&failure)
            .is_some_and(|blocker| blocker.is_answered() && blocker.resolution() == Resolution::Resume)
    {
        claimant.advance(id, state).await?;
        let message = "The claim tags are written again.";
        return Ok(Step::waiting(MovePhase::Pending, Reason::Resuming, message, Duration::ZERO));
    }
    let name = blockers.raise(failure).await?;
    Err(Stop::stalled(Reason::ClaimLost, format!("{found} See `kubectl edit lifecycleblocker {name}`.")))
}
