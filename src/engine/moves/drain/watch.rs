//! Between Cutover and Drain: the target is the clients', and the source is listed now and then for a forgotten writer.

use std::time::Duration;

use tokio::time::Instant;

use super::handler::DrainHandler;
use super::missing::Mode;
use super::verifier::Verifier;
use crate::api::decommission::MovePhase;
use crate::api::reason::Reason;
use crate::api::switch::CutoverMode;
use crate::core::migration::claim::State;
use crate::engine::TaskError;
use crate::engine::blockers::Blockers;
use crate::engine::control::{self, Health};
use crate::engine::moves::pass::PassRunner;
use crate::engine::moves::pass::answers::{apply_answers, review_conflicts};
use crate::engine::moves::step::{IDLE, MIN_PAUSE, REST_FACTOR, stop_if_blocked};
use crate::engine::moves::{Route, Step, Stop, Task, fence};

/// The longest gap between two listings of a small source that is cut over.
const SOURCE_WATCH: Duration = Duration::from_secs(60);

pub async fn run(route: &Route<'_>, blockers: &mut Blockers) -> Result<Step, Stop> {
    let Task { job, tracker, .. } = route.task;
    let verifier = &Verifier::new(route);
    let runner = PassRunner { route, handler: &DrainHandler { route, verifier, mode: Mode::Inspect } };
    if fence::is_stopped(route) {
        fence::enter(route, blockers).await?;
    }
    apply_answers(&runner, blockers).await?;
    review_conflicts(&runner, blockers).await?;
    fence::leave(route);
    stop_if_blocked(blockers)?;
    if route.state == State::Done {
        let message = "These buckets have been cut over and drained before, and nothing written to the source since is copied. \
                           Set spec.stage to Drain to check the source, or run `sluice release` to begin a new move.";
        return Ok(Step::reached(MovePhase::CutOver, message, IDLE));
    }
    if route.terms.switched.is_some() && job.spec.mode() == CutoverMode::Gateway {
        let message = "The gateway sends clients to the target, and Drain has begun. Set spec.stage to Drain to go on.";
        return Ok(Step::reached(MovePhase::CutOver, message, IDLE));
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
    tracker.rest(MovePhase::CutOver, &Health::new(control::State::Ready, Reason::CutOver, message(known)));
    let began = Instant::now();
    let late_writes = match verifier.missing.checker.count_late_writes(blockers).await {
        // Clients have no use for the source now, so it may well be out of reach.
        Err(TaskError::Store(_)) => {
            tracker.update(|status| status.late_writes = 0);
            0
        }
        counted => counted?,
    };
    let wait = job.spec.catch_up_interval.duration().clamp(MIN_PAUSE, SOURCE_WATCH).max(began.elapsed() * REST_FACTOR);
    Ok(Step::reached(MovePhase::CutOver, message(late_writes), wait))
}
