//! One step of a move: finds out where it stands, and does the pass that comes next.

use std::time::Duration;

use kube::ResourceExt;

use super::claiming::{Standing, Tag};
use super::pass::Mode;
use super::preflight::Survey;
use super::report::Report;
use super::{IDLE, Move, RECHECK, Stop, Task};
use crate::api::blocker::{BlockerSpec, Reason, Resolution, Stream};
use crate::api::decommission::{LastPass, MovePhase, Pass, Stage, Tally};
use crate::migration::claim::State;
use crate::store::{ErrorKind, StoreError};
use crate::tasks::control::{self, Health};
use crate::tasks::ledger::{Failure, Ledger};

/// The least gap between two passes, so that a bucket that never settles is not listed without pause.
pub const BREATH: Duration = Duration::from_secs(1);

pub async fn step(task: &Task, ledger: &mut Ledger) -> Result<(), Stop> {
    if task.tracker.read(|status| status.phase == MovePhase::Complete) {
        return Err(task.tracker.read(super::completion::complete));
    }
    task.context.halt.race(ledger.refresh()).await??;
    let mut moving = open(task, ledger).await?;
    match (moving.state, task.job.spec.stage) {
        (State::Copying, stage) => {
            moving.fit_target().await?;
            let copied_once = task.tracker.read(|status| status.last_pass.is_some());
            if stage >= Stage::Cutover && copied_once {
                task.may_begin(Stage::Cutover)?;
                moving.cut_over(ledger).await
            } else {
                moving.catch_up(ledger).await
            }
        }
        (_, Stage::Drain) => {
            task.may_begin(Stage::Drain)?;
            moving.drain(ledger).await
        }
        (_, _) => {
            if task.is_stopped() {
                moving.enter_walk(ledger).await?;
            }
            moving.answer(Mode::Inspect, ledger).await?;
            task.end_walk();
            blocked(ledger)?;
            let message = match moving.state {
                State::Done => {
                    "These buckets have been cut over and drained before, and nothing written to the source since is copied. \
 Set spec.stage to Drain to check the source, or run `sluice release` to begin a new move."
                }
                _ => {
                    "Cutover has finished, and clients may use the target. Set spec.stage to Drain to empty the source."
                }
            };
            Err(Stop::reached(MovePhase::CutOver, message, IDLE))
        }
    }
}

fn about(role: &str, pool: &str, bucket: &str) -> impl Fn(StoreError) -> StoreError {
    let place = format!("{role} bucket {bucket} on pool {pool}");
    move |error| StoreError { detail: format!("{place}: {}", error.detail), ..error }
}

/// Runs preflight and, if the spec goes beyond Plan and nothing stops it, claims both buckets.
async fn open<'a>(task: &'a Task, ledger: &mut Ledger) -> Result<Move<'a>, Stop> {
    let Task { job, tracker, .. } = task;
    let names = &job.status;
    let source = async {
        let source = job.source.bucket(&names.name).await.map_err(about("Source", job.source.name(), &names.name))?;
        Ok::<_, StoreError>((source, Tag::read(job.source.as_ref(), &names.name).await?))
    };
    let target = async {
        match job.target.bucket(&names.target_name).await {
            Ok(target) => Ok((Some(target), Tag::read(job.target.as_ref(), &names.target_name).await?)),
            Err(error) if error.kind == ErrorKind::NoSuchBucket && tracker.read(|status| status.claim.is_none()) => {
                Ok((None, Tag::Absent))
            }
            Err(error) => Err(about("Target", job.target.name(), &names.target_name)(error)),
        }
    };
    // If both fail, the message is always the source's.
    let (source, target) = tokio::join!(biased; source, target);
    let ((source, source_tag), (target, target_tag)) = (source?, target?);
    let tags = [source_tag, target_tag];
    let (id, state) = match task.standing(&tags) {
        Standing::Unclaimed(id) => (id, None),
        Standing::Claimed(id, state) => (id, Some(state)),
        Standing::Taken if tracker.read(|status| status.claim.is_none()) => return Err(task.taken(&tags)),
        Standing::Taken => return Err(claim_lost(task, ledger, &tags, None).await?),
        Standing::Lost(id, state) => return Err(claim_lost(task, ledger, &tags, Some((&id, state))).await?),
    };
    let lost: Vec<_> = ledger
        .open()
        .filter(|blocker| blocker.spec.reason == Reason::TargetConflict && blocker.spec.key.is_none())
        .map(ResourceExt::name_any)
        .collect();
    for name in lost {
        ledger.resolve(&name).await?;
    }

    let native_rules = task.native_rules(&source, target.as_ref()).await?;
    let survey = Survey {
        source: &source,
        target: target.as_ref(),
        native_rules: &native_rules,
        has_tags: !tags.contains(&Tag::Unsupported),
        before_cutover: state <= Some(State::Copying),
    };
    task.preflight(&survey).await?;
    let report = match (&job.spec.report, &job.report) {
        (Some(location), Some(store)) => {
            let opened = Report::open(store.clone(), location, &source.name, &id).await;
            Some(opened.map_err(about("Report", store.name(), &location.bucket))?.marking(&task.context.unsettled))
        }
        _ => None,
    };
    let Some(target) = target else {
        task.create_target(&source).await?;
        return Err(Stop::waiting(MovePhase::Copying, "Copying", "The target bucket is created.", Duration::ZERO));
    };
    match state {
        None => task.claim(&id).await?,
        Some(state) => {
            if tracker.read(|status| status.claim.is_none()) {
                // Whoever ran the move before may have a write on the way.
                tracker.unsure_of_a_write();
            }
            task.advance(&id, state).await?;
        }
    }
    let state = state.unwrap_or(State::Copying);
    let (expiry_prepared, bundler) = Default::default();
    Ok(Move { task, source, target, id, state, native_rules, report, expiry_prepared, bundler })
}

/// Blocks the move. Resume writes the tags again, if no other move has them.
async fn claim_lost(
    task: &Task,
    ledger: &mut Ledger,
    tags: &[Tag; 2],
    ours: Option<(&str, State)>,
) -> Result<Stop, Stop> {
    let found = task.describe_tags(tags);
    let advice = match ours {
        Some(_) => {
            "If the tag was dropped by mistake, set resolution to Resume to write it again. If the move was given up, delete the PoolDecommission."
        }
        None => {
            "Another move has taken a bucket. Delete this PoolDecommission, or clear the other's tags with `sluice release` and then Resume."
        }
    };
    let failure = Failure {
        spec: BlockerSpec { stream: Stream::Migration, reason: Reason::TargetConflict, ..BlockerSpec::default() },
        salt: String::new(),
        message: format!("{found} That is not what this move wrote, so it has stopped. {advice}"),
        last_error: String::new(),
    };
    if let Some((id, state)) = ours
        && ledger
            .find(&failure)
            .is_some_and(|blocker| blocker.is_answered() && blocker.resolution() == Resolution::Resume)
    {
        task.advance(id, state).await?;
        return Ok(Stop::waiting(MovePhase::Pending, "Resuming", "The claim tags are written again.", Duration::ZERO));
    }
    let name = ledger.raise(failure).await?;
    Ok(Stop::stalled("ClaimLost", format!("{found} See `kubectl edit lifecycleblocker {name}`.")))
}

/// How a move with open blockers shows, if it has any.
pub fn blocked_health(ledger: &Ledger) -> Option<Health> {
    let first = ledger.open().next()?;
    let message = format!(
        "Open blockers: {}. Their keys stay on the source. See `kubectl edit lifecycleblocker {}`.",
        ledger.open().count(),
        first.name_any()
    );
    Some(Health::new(control::State::Stalled, format!("{:?}", first.spec.reason), message))
}

pub fn blocked(ledger: &Ledger) -> Result<(), Stop> {
    blocked_health(ledger).map_or(Ok(()), |health| Err(Stop::Rest(MovePhase::Blocked, health, IDLE)))
}

impl Move<'_> {
    /// Copy: a pass, and another every `catchUpInterval`.
    async fn catch_up(&self, ledger: &mut Ledger) -> Result<(), Stop> {
        let Task { context, job, tracker } = self.task;
        let interval = job.spec.catch_up_interval.duration().max(BREATH);
        let (last, under_way) = tracker.read(|status| (status.last_pass.clone(), status.pass.is_some()));
        let since = |last: &LastPass| {
            Duration::try_from(context.control.now().duration_since(last.completion_time)).unwrap_or_default()
        };
        let mut wait = last.as_ref().map_or(Duration::ZERO, |last| interval.saturating_sub(since(last)));
        let answered = ledger.unresolved().any(|blocker| blocker.is_answered());
        if under_way || wait.is_zero() || answered || self.task.is_stopped() {
            self.enter_walk(ledger).await?;
            if last.is_none() {
                tracker.working(MovePhase::Copying, "Copying; clients still use the source.");
            }
            let Pass { start_time, tally, .. } = self.pass(Mode::Copy, ledger).await?;
            self.recount(&tally);
            tracker.update(|status| {
                status.copied = tally.deferred_keys + tally.skipped_keys == 0;
                status.last_pass = Some(LastPass {
                    start_time,
                    completion_time: context.control.now(),
                    behind_versions: tally.copied_versions,
                    behind_bytes: tally.copied_bytes,
                    deferred_keys: tally.deferred_keys,
                });
            });
            if job.spec.stage > Stage::Copy {
                return Ok(());
            }
            wait = interval;
        }
        self.task.end_walk();
        if let Some(health) = blocked_health(ledger) {
            return Err(Stop::Rest(MovePhase::Blocked, health, wait));
        }
        let behind = tracker.read(|status| status.last_pass.as_ref().map_or(0, |last| last.behind_versions));
        let message =
            format!("The last pass copied {behind} versions. Stop the writers, then set spec.stage to Cutover.");
        Err(Stop::reached(MovePhase::InSync, message, wait))
    }

    /// Cutover: passes, until one changes nothing.
    async fn cut_over(&self, ledger: &mut Ledger) -> Result<(), Stop> {
        let Task { context, tracker, .. } = self.task;
        self.enter_walk(ledger).await?;
        self.answer(Mode::Cutover, ledger).await?;
        // Clients must not be sent to a target that lacks a key, unless a person has set that key aside.
        blocked(ledger)?;
        tracker.working(MovePhase::CuttingOver, "Making the target equal to the source; writers must have stopped.");
        // Held to the end, so that no policy changes the source between the last look and the tag.
        let _gate = context.halt.race(context.gate.lock()).await?;
        let Pass { tally, .. } = self.pass(Mode::Cutover, ledger).await?;
        blocked(ledger)?;
        if let Some(why) = tally.deferred_because {
            return Err(Stop::waiting(MovePhase::CuttingOver, "WaitingForSource", why, RECHECK));
        }
        if tally.changed_keys > 0 {
            let message =
                format!("The last pass changed {} keys. Cutover ends when one changes nothing.", tally.changed_keys);
            return Err(Stop::waiting(MovePhase::CuttingOver, "CuttingOver", message, BREATH));
        }
        self.recount(&tally);
        let (at_target, at_source) =
            (self.to().now(&self.target.name).await?, self.from().now(&self.source.name).await?);
        self.confirm().await?;
        tracker.update(|status| {
            status.copied = tally.skipped_keys == 0;
            (status.cutover_time, status.source_cutover_time) = (Some(at_target), Some(at_source));
        });
        let advanced = self.task.advance(&self.id, State::CutOver).await;
        if advanced.is_err() {
            // The tag may still land, so the policies must still wait at the gate.
            tracker.quiet(&context.halt).await?;
        }
        advanced
    }

    /// A whole pass has seen every version, so it replaces the running counts, which drift with crashes and with clients' deletes.
    fn recount(&self, tally: &Tally) {
        if tally.deferred_keys + tally.skipped_keys == 0 {
            self.task.tracker.count(|progress| {
                (progress.copied_versions, progress.copied_bytes) = (tally.versions, tally.bytes);
                progress.total_versions = tally.versions + progress.expired_versions;
                progress.total_bytes = tally.bytes + progress.expired_bytes;
            });
        }
    }
}
