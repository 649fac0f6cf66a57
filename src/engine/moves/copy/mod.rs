//! The Copy stage: a pass, and another every `catchUpInterval`.

mod handler;

use std::time::Duration;

use tokio::time::Instant;

pub use self::handler::CopyHandler;
use super::cutover::rehearsal::Rehearsal;
use super::estimate::stop_of_few;
use super::pass::PassRunner;
use super::pass::answers::review_conflicts;
use super::step::{MIN_PAUSE, RECHECK, REST_FACTOR, blocked_health, may_close_itself};
use super::{Route, Step, Stop, Task, adoption, fence};
use crate::api::decommission::{LastPass, MovePhase, Pass, Stage};
use crate::api::reason::Reason;
use crate::api::switch::CutoverMode;
use crate::engine::blockers::Blockers;

pub async fn run(route: &Route<'_>, blockers: &mut Blockers) -> Result<Step, Stop> {
    let Task { context, job, tracker, .. } = route.task;
    let interval = job.spec.catch_up_interval.duration().max(MIN_PAUSE);
    let (last, under_way) = tracker.read(|status| (status.last_pass.clone(), status.pass.is_some()));
    let since = last.as_ref().map_or(Duration::MAX, |last| {
        Duration::try_from(context.control.now().duration_since(last.completion_time)).unwrap_or_default()
    });
    // What a finding stops Cutover for may have been put right, and only a pass shows that.
    let is_held = |blockers: &Blockers| job.spec.stage > Stage::Copy || may_close_itself(blockers);
    let is_rehearsed = job.spec.mode() == CutoverMode::Stopped && tracker.read(|status| !status.cuts.is_empty());
    // The first rehearsal does not wait for the interval, since the stop may be asked for at any time.
    let gap = || {
        if is_rehearsed && context.common.rehearsed.lock().pace.is_none() { interval.min(RECHECK) } else { interval }
    };
    let mut wait = if is_held(blockers) { interval.min(RECHECK) } else { gap() }.saturating_sub(since);
    let is_answered = blockers.unresolved().any(|blocker| blocker.is_answered());
    if under_way || wait.is_zero() || is_answered || fence::is_stopped(route) {
        fence::enter(route, blockers).await?;
        if last.is_none() {
            tracker.working(MovePhase::Copying, "Copying; clients still use the source.");
        }
        let handler = &CopyHandler::new(route);
        review_conflicts(&PassRunner { route, handler }, blockers).await?;
        let began = Instant::now();
        if is_rehearsed && last.is_some() {
            let handler = &Rehearsal::new(route, handler);
            catch_up(&PassRunner { route, handler }, blockers).await?;
            let estimate = handler.conclude(under_way);
            tracker.update(|status| status.estimated_stop = estimate.or(status.estimated_stop));
        } else {
            let versions = catch_up(&PassRunner { route, handler }, blockers).await?;
            let is_small = job.spec.mode() == CutoverMode::Stopped && !is_rehearsed;
            tracker.update(|status| status.estimated_stop = is_small.then(|| stop_of_few(versions)));
        }
        let may_follow = job.spec.mode() != CutoverMode::Stopped && last.is_none();
        if may_follow || (job.spec.stage > Stage::Copy && route.task.may_begin(Stage::Cutover).is_ok()) {
            return Ok(Step::Next);
        }
        wait = if is_held(blockers) { interval.min(RECHECK.max(began.elapsed() * REST_FACTOR)) } else { gap() };
    }
    fence::leave(route);
    if let Some(health) = blocked_health(blockers) {
        return Err(Stop::Blocked(health, wait));
    }
    if let Err(Stop::Blocked(health, _)) = route.task.may_begin(Stage::Cutover)
        && job.spec.stage > Stage::Copy
    {
        return Err(Stop::Blocked(health, wait));
    }
    let (last, waiting) = tracker.read(|status| (status.last_pass.clone(), status.waiting_because.clone()));
    if let Some(why) = waiting {
        return Ok(Step::waiting(MovePhase::Copying, Reason::WaitingForSource, why, wait));
    }
    let LastPass { behind_versions, deferred_keys, .. } = last.unwrap_or_default();
    let mut message = format!("The last pass copied {behind_versions} versions");
    if deferred_keys > 0 {
        message += &format!(", and left {deferred_keys} keys that are in use or must be put in order to Cutover");
    }
    if let Some(stop) = tracker.read(|status| status.estimated_stop) {
        message += &format!(". Cutover would take about {stop}");
    }
    let (advice, wait) = match job.spec.mode() {
        CutoverMode::Stopped => (". Stop the writers, then set spec.stage to Cutover.", wait),
        _ => (". The source pool has no gateway yet, which Cutover needs.", wait.min(RECHECK)),
    };
    Ok(Step::reached(MovePhase::InSync, message + advice, wait))
}

/// Does a pass, or two if the first leaves copies to adopt, and sets `status.lastPass`. Gives the versions that it saw.
async fn catch_up(runner: &PassRunner<'_>, blockers: &mut Blockers) -> Result<i64, Stop> {
    let Task { context, tracker, .. } = runner.route.task;
    let mut pass = runner.run(blockers).await?;
    if adoption::adopt(tracker, &pass) {
        context.cancel.sleep(2 * MIN_PAUSE).await?;
        let first = std::mem::replace(&mut pass, runner.run(blockers).await?).tally;
        pass.tally.copied_versions += first.copied_versions;
        pass.tally.copied_bytes += first.copied_bytes;
        pass.tally.newest_adopted_time = pass.tally.newest_adopted_time.max(first.newest_adopted_time);
        adoption::adopt(tracker, &pass);
    }
    let Pass { start_time, tally, .. } = pass;
    tracker.recount(&tally);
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
    Ok(tally.versions)
}
