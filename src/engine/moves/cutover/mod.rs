//! The Cutover stage: passes, until one has seen every key equal and no sign of a writer. The claim then gives the
//! target to the clients.

pub mod evidence;
pub mod handler;
pub mod hidden;
mod recall;
pub mod rehearsal;
mod writers;

use jiff::{SignedDuration, Timestamp};

use self::handler::CutoverHandler;
use super::claim::Claimant;
use super::copier::{CLOCK_SLACK, uploads};
use super::pass::PassRunner;
use super::pass::answers::{apply_answers, review_conflicts};
use super::step::{MIN_PAUSE, RECHECK, stop_if_blocked};
use super::{Route, Step, Stop, Task, adoption, fence, settings};
use crate::api::decommission::{MovePhase, Stage};
use crate::api::reason::Reason;
use crate::core::migration::claim::State;
use crate::core::migration::drain::TICK;
use crate::engine::blockers::Blockers;
use crate::engine::deleter::FenceCheck;

pub async fn run(route: &Route<'_>, blockers: &mut Blockers) -> Result<Step, Stop> {
    let Task { context, tracker, .. } = route.task;
    let (handler, fitted) = (CutoverHandler::new(route, None), tokio::time::Instant::now());
    let runner = PassRunner { route, handler: &handler };
    fence::enter(route, blockers).await?;
    let _turn = context.cancel.race(context.control.admit()).await?;
    apply_answers(&runner, blockers).await?;
    review_conflicts(&runner, blockers).await?;
    // Clients must not be sent to a target that lacks a key, unless a person has set that key aside.
    if blockers.open().any(|blocker| blocker.spec.key.is_some()) {
        stop_if_blocked(blockers)?;
    }
    if blockers.open().next().is_none() {
        tracker.working(MovePhase::CuttingOver, "Making the target equal to the source; writers must have stopped.");
    }
    // Held to the end, so that no policy changes the source between the last read and the tag.
    let _bucket_lock = context.cancel.race(context.common.bucket_lock.lock()).await?;
    let began = route.source_now().await?;
    let tally = runner.run(blockers).await?.tally;
    stop_if_blocked(blockers)?;
    adoption::note_target_only_keys(tracker, &tally);
    route.task.may_begin(Stage::Cutover)?;
    if let Some(why) = tally.deferred_because {
        return Ok(Step::waiting(MovePhase::CuttingOver, Reason::WaitingForSource, why, RECHECK));
    }
    let evidence = handler.take_evidence();
    let (changes, newest) = (&evidence.changes, evidence.verified.newest());
    if tally.changed_keys > 0
        && !(tally.is_conclusive() && writers::have_stopped(route, changes, began, newest).await?)
    {
        let message = format!(
            "The last pass changed {} keys, so another makes sure that the writers have stopped.",
            tally.changed_keys
        );
        return Ok(Step::waiting(MovePhase::CuttingOver, Reason::CuttingOver, message, MIN_PAUSE));
    }
    if !route.task.job.spec.identities.are_skipped() || fitted.elapsed() > RECHECK / 3 {
        settings::catch_up(route).await?;
        route.task.may_begin(Stage::Cutover)?;
    }
    tracker.recount(&tally);
    uploads::abort_lost(route).await?;
    let (at_target, at_source) = (after_every_copy(route, evidence.newest_copy).await?, route.source_now().await?);
    rehearsal::forget(route);
    tracker.update(|status| {
        status.copied = tally.skipped_keys == 0;
        (status.cutover_time, status.source_cutover_time) = (Some(at_target), Some(at_source));
        (status.verified, status.carried_edits) = (Some(evidence.verified.to_string()), evidence.carried_edits);
    });
    tracker.save().await?;
    route.check_fence().await?;
    let advanced = Claimant::new(route.task).advance(&route.terms.move_id, State::CutOver).await;
    if advanced.is_err() {
        // The tag may still land, so the policies must still wait at the bucket lock.
        tracker.quiet().await?;
    }
    advanced?;
    route.task.cut_over.get_or_init(tokio::time::Instant::now);
    tally.log("cut over");
    Ok(Step::Next)
}

/// A time on the target's clock by which every copy was written, and which has passed when this returns.
async fn after_every_copy(route: &Route<'_>, newest: Option<Timestamp>) -> Result<Timestamp, Stop> {
    let now = route.target_now().await?;
    let ahead = newest.map(|time| time.duration_since(now)).unwrap_or_default();
    let ahead = ahead.clamp(SignedDuration::ZERO, CLOCK_SLACK + CLOCK_SLACK);
    route.task.context.cancel.sleep((ahead + TICK + TICK).unsigned_abs()).await?;
    Ok(now.checked_add(ahead).unwrap_or(now))
}
