//! One step of a move: finds out where it stands, and does the pass that comes next.

use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
use kube::ResourceExt;
use tokio::time::Instant;

use super::claiming::{Standing, Tag};
use super::completion::REST_FACTOR;
use super::cutover::Evidence;
use super::pass::Mode;
use super::preflight::Survey;
use super::report::Report;
use super::transfer::CLOCK_SLACK;
use super::{IDLE, Move, RECHECK, Stop, Task, terms};
use crate::api::blocker::{BlockerReason, BlockerSpec, LifecycleBlocker, Resolution, Stream};
use crate::api::decommission::{BucketStatus, LastPass, MovePhase, Pass, Stage, Tally};
use crate::api::reason::Reason;
use crate::core::migration::claim::{Claim, State};
use crate::core::migration::drain::TICK;
use crate::core::migration::verified::CutoverRecord;
use crate::engine::TaskError;
use crate::engine::blockers::{Blockers, Failure};
use crate::engine::control::{self, Health};
use crate::engine::deleter::FenceCheck;
use crate::store::{ErrorKind, StoreError};

/// The longest gap between two listings of a small source that is cut over.
const SOURCE_WATCH: Duration = Duration::from_secs(60);
/// The least gap between two passes, so that a bucket that never settles is not listed without pause.
pub const BREATH: Duration = Duration::from_secs(1);

pub async fn step(task: &Task, blockers: &mut Blockers) -> Result<(), Stop> {
    if task.tracker.read(|status| status.phase == MovePhase::Complete) {
        return Err(task.tracker.read(super::completion::complete));
    }
    task.context.cancel.race(blockers.refresh()).await??;
    // Cutover's tag may still be on its way, and until it has landed or never will, nobody knows whose the target is.
    if task.tracker.read(|status| status.claim.is_none() || is_about_to_cut_over(status)) {
        task.tracker.quiet(&task.context.cancel).await?;
    }
    let began = Instant::now();
    let mut moving = open(task, blockers).await?;
    let ended = match (moving.state, task.job.spec.stage) {
        (State::Copying, stage) => {
            moving.fit_target().await?;
            let copied_once = task.tracker.read(|status| status.last_pass.is_some());
            if stage >= Stage::Cutover && copied_once && task.may_begin(Stage::Cutover).is_ok() {
                moving.cut_over(blockers).await
            } else {
                moving.catch_up(blockers).await
            }
        }
        (_, Stage::Drain) => {
            task.may_begin(Stage::Drain)?;
            moving.drain(blockers).await
        }
        (_, _) => moving.watch_source(blockers).await,
    };
    match ended {
        // A blocker's cause may go away with no answer, so it is looked for, at a pace that the store hardly feels.
        Err(Stop::Rest(MovePhase::Blocked, health, IDLE)) if blockers.open().any(may_close_itself) => {
            Err(Stop::Rest(MovePhase::Blocked, health, RECHECK.max(began.elapsed() * REST_FACTOR).min(IDLE)))
        }
        ended => ended,
    }
}

fn is_about_to_cut_over(status: &BucketStatus) -> bool {
    let state = status.claim.as_deref().and_then(Claim::parse).map(|claim| claim.state);
    status.cutover_time.is_some() && state == Some(State::Copying)
}

fn may_close_itself(blocker: &LifecycleBlocker) -> bool {
    blocker.spec.reason == BlockerReason::TargetConflict || blocker.spec.key.is_none()
}

fn about(role: &str, pool: &str, bucket: &str) -> impl Fn(StoreError) -> StoreError {
    let place = format!("{role} bucket {bucket} on pool {pool}");
    move |error| StoreError { detail: format!("{place}: {}", error.detail), ..error }
}

/// Runs preflight and, if the spec goes beyond Plan and nothing stops it, claims both buckets.
async fn open<'a>(task: &'a Task, blockers: &mut Blockers) -> Result<Move<'a>, Stop> {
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
        Standing::Taken => return Err(claim_lost(task, blockers, &tags, None).await?),
        Standing::Lost(id, state) => return Err(claim_lost(task, blockers, &tags, Some((&id, state))).await?),
        Standing::Succeeded => {
            blockers.resolve(&blockers.name(&claim_failure(String::new()))).await?;
            let message = "Another move has had these buckets since, so this one does nothing more. It can be deleted.";
            return Err(Stop::reached(MovePhase::Retained, message, IDLE));
        }
    };
    blockers.resolve(&blockers.name(&claim_failure(String::new()))).await?;
    let is_cut_over = state > Some(State::Copying);
    let was_known = |status: &BucketStatus| {
        status.claim.as_deref().and_then(Claim::parse).is_some_and(|claim| claim.state > State::Copying)
    };
    if is_cut_over && !tracker.read(was_known) {
        task.adopt_cutover_record().await?;
    } else if !is_cut_over && tracker.read(|status| status.cutover_time.is_some()) {
        tracker
            .update(|status| (status.cutover_time, status.source_cutover_time, status.verified) = (None, None, None));
    }

    let native_rules = task.native_rules(&source, target.as_ref()).await?;
    let survey = Survey {
        source: &source,
        target: target.as_ref(),
        native_rules: &native_rules,
        has_tags: !tags.contains(&Tag::Unsupported),
        before_cutover: !is_cut_over,
        blind_pool: if is_cut_over { None } else { task.blind_pool().await? },
    };
    task.preflight(&survey).await?;
    let report = match (&job.spec.report, &job.report) {
        (Some(location), Some(store)) => {
            let opened = Report::open(store.clone(), location, &source.name, &id).await;
            Some(opened.map_err(about("Report", store.name(), &location.bucket))?.marking(&task.context.in_doubt))
        }
        _ => None,
    };
    let Some(target) = target else {
        task.create_target(&source).await?;
        return Err(Stop::waiting(
            MovePhase::Copying,
            Reason::Copying,
            "The target bucket is created.",
            Duration::ZERO,
        ));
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
    let (from, to) = ((job.source.as_ref(), &source), (job.target.as_ref(), &target));
    let terms = tracker.read(|status| terms(&id, from, to, &job.spec, status));
    let verified = tracker.read(|status| status.verified.as_deref().and_then(CutoverRecord::parse));
    let (expiry_prepared, bundler, vanished, counted) = Default::default();
    Ok(Move {
        task,
        source,
        target,
        id,
        state,
        terms,
        verified,
        native_rules,
        report,
        expiry_prepared,
        bundler,
        vanished,
        counted,
    })
}

fn claim_failure(message: String) -> Failure {
    let spec =
        BlockerSpec { stream: Stream::Migration, reason: BlockerReason::TargetConflict, ..BlockerSpec::default() };
    Failure { spec, salt: String::new(), message, last_error: String::new() }
}

/// Blocks the move. Resume writes the tags again, if no other move has them.
async fn claim_lost(
    task: &Task,
    blockers: &mut Blockers,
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
    let failure = claim_failure(format!("{found} That is not what this move wrote, so it has stopped. {advice}"));
    if let Some((id, state)) = ours
        && blockers
            .find(&failure)
            .is_some_and(|blocker| blocker.is_answered() && blocker.resolution() == Resolution::Resume)
    {
        task.advance(id, state).await?;
        return Ok(Stop::waiting(
            MovePhase::Pending,
            Reason::Resuming,
            "The claim tags are written again.",
            Duration::ZERO,
        ));
    }
    let name = blockers.raise(failure).await?;
    Ok(Stop::stalled(Reason::ClaimLost, format!("{found} See `kubectl edit lifecycleblocker {name}`.")))
}

/// How a move with open blockers shows, if it has any.
pub fn blocked_health(blockers: &Blockers) -> Option<Health> {
    let first = blockers.open().next()?;
    let message = format!(
        "Open blockers: {}. Their keys stay on the source. See `kubectl edit lifecycleblocker {}`.",
        blockers.open().count(),
        first.name_any()
    );
    Some(Health::new(control::State::Stalled, first.spec.reason.into(), message))
}

pub fn blocked(blockers: &Blockers) -> Result<(), Stop> {
    blocked_health(blockers).map_or(Ok(()), |health| Err(Stop::Rest(MovePhase::Blocked, health, IDLE)))
}

impl Move<'_> {
    /// Copy: a pass, and another every `catchUpInterval`.
    async fn catch_up(&self, blockers: &mut Blockers) -> Result<(), Stop> {
        let Task { context, job, tracker, .. } = self.task;
        let interval = job.spec.catch_up_interval.duration().max(BREATH);
        let (last, under_way) = tracker.read(|status| (status.last_pass.clone(), status.pass.is_some()));
        let since = |last: &LastPass| {
            Duration::try_from(context.control.now().duration_since(last.completion_time)).unwrap_or_default()
        };
        let mut wait = last.as_ref().map_or(Duration::ZERO, |last| interval.saturating_sub(since(last)));
        let answered = blockers.unresolved().any(|blocker| blocker.is_answered());
        // What a finding stops Cutover for may have been put right, and only a pass shows that.
        let is_held = job.spec.stage > Stage::Copy || blockers.open().any(may_close_itself);
        if is_held {
            wait = wait.min(RECHECK.saturating_sub(last.as_ref().map_or(Duration::MAX, since)));
        }
        if under_way || wait.is_zero() || answered || self.task.is_stopped() {
            self.enter_walk(blockers).await?;
            if last.is_none() {
                tracker.working(MovePhase::Copying, "Copying; clients still use the source.");
            }
            self.review(Mode::Copy, blockers).await?;
            let began = Instant::now();
            let (mut pass, _) = self.pass(Mode::Copy, blockers).await?;
            if self.adopt(&pass) {
                context.cancel.sleep(2 * BREATH).await?;
                let first = std::mem::replace(&mut pass, self.pass(Mode::Copy, blockers).await?.0).tally;
                pass.tally.copied_versions += first.copied_versions;
                pass.tally.copied_bytes += first.copied_bytes;
                pass.tally.newest_adopted_time = pass.tally.newest_adopted_time.max(first.newest_adopted_time);
                self.adopt(&pass);
            }
            let Pass { start_time, tally, .. } = pass;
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
                status.waiting_because = tally.deferred_because.filter(|_| tally.waiting_keys > 0);
            });
            if job.spec.stage > Stage::Copy && self.task.may_begin(Stage::Cutover).is_ok() {
                return Ok(());
            }
            let is_held = job.spec.stage > Stage::Copy || blockers.open().any(may_close_itself);
            wait = if is_held { interval.min(RECHECK.max(began.elapsed() * REST_FACTOR)) } else { interval };
        }
        self.task.end_walk();
        if let Some(health) = blocked_health(blockers) {
            return Err(Stop::Rest(MovePhase::Blocked, health, wait));
        }
        if let Err(Stop::Rest(phase, health, _)) = self.task.may_begin(Stage::Cutover)
            && job.spec.stage > Stage::Copy
        {
            return Err(Stop::Rest(phase, health, wait));
        }
        let (last, waiting) = tracker.read(|status| (status.last_pass.clone(), status.waiting_because.clone()));
        if let Some(why) = waiting {
            return Err(Stop::waiting(MovePhase::Copying, Reason::WaitingForSource, why, wait));
        }
        let LastPass { behind_versions, deferred_keys, .. } = last.unwrap_or_default();
        let mut message = format!("The last pass copied {behind_versions} versions");
        if deferred_keys > 0 {
            message += &format!(", and left {deferred_keys} keys that are in use or must be put in order to Cutover");
        }
        Err(Stop::reached(
            MovePhase::InSync,
            format!("{message}. Stop the writers, then set spec.stage to Cutover."),
            wait,
        ))
    }

    /// Cutover: passes, until one changes nothing.
    async fn cut_over(&self, blockers: &mut Blockers) -> Result<(), Stop> {
        let Task { context, tracker, .. } = self.task;
        self.enter_walk(blockers).await?;
        let _turn = context.cancel.race(context.control.admit()).await?;
        self.answer(Mode::Cutover, blockers).await?;
        self.review(Mode::Cutover, blockers).await?;
        // Clients must not be sent to a target that lacks a key, unless a person has set that key aside.
        if blockers.open().any(|blocker| blocker.spec.key.is_some()) {
            blocked(blockers)?;
        }
        if blockers.open().next().is_none() {
            tracker
                .working(MovePhase::CuttingOver, "Making the target equal to the source; writers must have stopped.");
        }
        // Held to the end, so that no policy changes the source between the last look and the tag.
        let _bucket_lock = context.cancel.race(context.bucket_lock.lock()).await?;
        let (Pass { tally, .. }, evidence) = self.pass(Mode::Cutover, blockers).await?;
        blocked(blockers)?;
        self.note_target_only_keys(&tally);
        self.task.may_begin(Stage::Cutover)?;
        if let Some(why) = tally.deferred_because {
            return Err(Stop::waiting(MovePhase::CuttingOver, Reason::WaitingForSource, why, RECHECK));
        }
        if tally.changed_keys > 0 {
            let message =
                format!("The last pass changed {} keys. Cutover ends when one changes nothing.", tally.changed_keys);
            return Err(Stop::waiting(MovePhase::CuttingOver, Reason::CuttingOver, message, BREATH));
        }
        self.recount(&tally);
        self.abort_lost_uploads().await?;
        let (at_target, at_source) =
            (self.after_every_copy(&evidence).await?, self.from().now(&self.source.name).await?);
        tracker.update(|status| {
            status.copied = tally.skipped_keys == 0;
            (status.cutover_time, status.source_cutover_time) = (Some(at_target), Some(at_source));
            (status.verified, status.carried_edits) = (Some(evidence.verified.to_string()), evidence.carried_edits);
        });
        tracker.save().await?;
        self.check_fence().await?;
        let advanced = self.task.advance(&self.id, State::CutOver).await;
        if advanced.is_err() {
            // The tag may still land, so the policies must still wait at the bucket lock.
            tracker.quiet(&context.cancel).await?;
        }
        advanced
    }

    /// A time on the target's clock by which every copy was written, and which has passed when this returns.
    async fn after_every_copy(&self, evidence: &Evidence) -> Result<Timestamp, Stop> {
        let now = self.to().now(&self.target.name).await?;
        let ahead = evidence.newest_copy.map(|time| time.duration_since(now)).unwrap_or_default();
        let ahead = ahead.clamp(SignedDuration::ZERO, CLOCK_SLACK + CLOCK_SLACK);
        self.task.context.cancel.sleep((ahead + TICK + TICK).unsigned_abs()).await?;
        Ok(now.checked_add(ahead).unwrap_or(now))
    }

    /// CutOver: the target is the clients', and the source is listed now and then for a writer that was forgotten.
    async fn watch_source(&self, blockers: &mut Blockers) -> Result<(), Stop> {
        let Task { job, tracker, .. } = self.task;
        if self.task.is_stopped() {
            self.enter_walk(blockers).await?;
        }
        self.answer(Mode::Inspect, blockers).await?;
        self.review(Mode::Inspect, blockers).await?;
        self.task.end_walk();
        blocked(blockers)?;
        if self.state == State::Done {
            let message = "These buckets have been cut over and drained before, and nothing written to the source since is copied. \
                           Set spec.stage to Drain to check the source, or run `sluice release` to begin a new move.";
            return Err(Stop::reached(MovePhase::CutOver, message, IDLE));
        }
        let message = |late_writes| match late_writes {
            0 => "Cutover has finished, and clients may use the target. Set spec.stage to Drain to empty the source."
                .to_owned(),
            _ => format!(
                "Clients may use the target, but the source has had {late_writes} writes or deletes since cutover, which the \
                 target lacks. Find that writer and stop it. Drain then asks about each key that was written."
            ),
        };
        let known = tracker.read(|status| status.late_writes);
        tracker.rest(Some(MovePhase::CutOver), &Health::new(control::State::Ready, Reason::CutOver, message(known)));
        let began = Instant::now();
        let late_writes = match self.count_late_writes(blockers).await {
            // Clients have no use for the source now, so it may well be out of reach.
            Err(Stop::Error(TaskError::Store(_))) => {
                tracker.update(|status| status.late_writes = 0);
                0
            }
            counted => counted?,
        };
        let wait = job.spec.catch_up_interval.duration().clamp(BREATH, SOURCE_WATCH).max(began.elapsed() * REST_FACTOR);
        Err(Stop::reached(MovePhase::CutOver, message(late_writes), wait))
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
