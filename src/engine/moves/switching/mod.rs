//! Cutover with the writers live: a gateway reports what its clients change, the other side follows, and the clients
//! change sides in one short hold. See docs/design/gateway.md.
//!
//! The route in the stores says whose each side is. The claim and the status only follow it.

mod audit;
mod check;
mod findings;
mod follower;
mod hold;
mod ledger;
mod pilot;
mod replicas;
mod routes;
mod uploads;

use std::sync::atomic::Ordering;

pub use self::findings::foresee;
use self::findings::has_way_back;
use self::pilot::Pilot;
use self::replicas::{Replicas, publish, retire};
use self::routes::Routes;
use super::claim::Claimant;
use super::step::MIN_PAUSE;
use super::{Route, Step, Stop, Task, fence, settings};
use crate::api::decommission::{MovePhase, Stage};
use crate::api::reason::Reason;
use crate::api::switch::{CutoverMode, Side};
use crate::core::history::Versioning;
use crate::core::migration::claim::State;
use crate::core::routing::{Routing, SwitchState};
use crate::engine::blockers::Blockers;
use crate::engine::control::Turn;
use crate::engine::deleter::FenceCheck;

/// The bucket's route, once any switch that was cut short has been finished or given up.
///
/// Every move reads it, whatever its mode: a resource that was made anew must not take a stale source for the clients'.
pub async fn settled_routing(task: &Task) -> Result<Option<Routing>, Stop> {
    let Some(gateways) = task.job.gateways.as_ref().filter(|_| !task.is_unrouted.load(Ordering::Relaxed)) else {
        return Ok(None);
    };
    let routes = Routes { task, gateways };
    let mut found = routes.read().await?;
    if found.as_ref().is_some_and(|(routing, _)| routing.state != SwitchState::Committed) && !task.tracker.is_quiet() {
        // A proposal or a commit may still be on its way.
        task.tracker.quiet().await?;
        found = routes.read().await?;
    }
    let Some((mut routing, is_in_both)) = found else {
        task.is_unrouted.store(true, Ordering::Relaxed);
        return Ok(None);
    };
    let leads_elsewhere =
        routing.target.pool != gateways.target.pool && routing.target.endpoint != gateways.target.endpoint;
    if leads_elsewhere || !task.may_take_over(&routing.move_id) {
        return Ok(Some(routing));
    }
    if routing.state != SwitchState::Settled {
        let mut replicas = Replicas::new(routes);
        replicas.list_afresh().await?;
        routing = hold::settle(&mut replicas, &routing).await?;
        routes.write(&routing).await?;
    } else if !is_in_both {
        routes.write(&routing).await?;
    }
    Ok(Some(routing))
}

/// The id of the move that has switched the clients between these two buckets, which holds even if a claim is lost.
pub fn move_id<'r>(task: &Task, routing: Option<&'r Routing>) -> Option<&'r str> {
    let (routing, target) = (routing?, &task.job.gateways.as_ref()?.target);
    (routing.tracked && routing.switches > 0 && routing.target.endpoint == target.endpoint).then_some(&routing.move_id)
}

/// `None` if the step is an ordinary one: a pass of Copy, Cutover with the writers stopped, or Drain.
pub async fn step(
    route: &mut Route<'_>,
    found: Option<Routing>,
    blockers: &mut Blockers,
    in_hand: &mut Option<Turn>,
) -> Result<Option<Step>, Stop> {
    let task @ Task { job, tracker, .. } = route.task;
    let Some(gateways) = &job.gateways else { return Ok(None) };
    let routes = Routes { task, gateways };
    let routing = match found {
        Some(routing) if routing.move_id == route.terms.move_id && !routing.is_void() => routing,
        Some(routing) if routing.clients == Side::Target || routing.state != SwitchState::Settled => {
            let message = format!(
                "Another move has switched this bucket's clients to pool {}, or is doing so. The source is stale, and is not moved again. \
                 If it has been filled anew, run `sluice release --route`.",
                routing.target.pool
            );
            return Err(Stop::stalled(Reason::BucketInAnotherMove, message));
        }
        other => return begin(route, routes, other).await,
    };
    if routes.show(&routing) {
        // The step's terms are from before that.
        return Ok(Some(Step::Next));
    }
    if let Some(amended) = amended(&routing, routes) {
        publish(routes, &amended).await?;
        return Ok(Some(Step::Next));
    }
    if routing.handover.as_ref().is_some_and(|handover| handover.verified.is_none()) {
        audit::run(route, routes, &routing).await?;
        return Ok(Some(Step::Next));
    }
    if follow_with_claim(route, &routing).await? {
        return Ok(Some(Step::Next));
    }
    if routing.clients == Side::Source {
        settings::fit_target(route).await?;
        return Pilot::run(route, routes, routing, blockers, in_hand).await.map(Some);
    }
    let can_go_back = routing.tracked && !routing.fenced && has_way_back(job, &route.source, Some(&route.target));
    if job.spec.rolls_back(&job.status.name) && !can_go_back {
        return Err(cannot_roll_back());
    }
    if routing.tracked && !routing.fenced {
        if can_go_back
            && route.target.versioning != Versioning::Unversioned
            && route.source.versioning != Versioning::Enabled
        {
            route.from.enable_versioning(&route.source).await?;
            return Ok(Some(Step::Next));
        }
        return Pilot::run(route, routes, routing, blockers, in_hand).await.map(Some);
    }
    if routing.tracked && job.spec.stage == Stage::Drain {
        task.may_begin(Stage::Drain)?;
        retire(routes, &routing).await?;
    }
    tracker.update(|status| status.findings.retain(|finding| !finding.name.is_of_clients()));
    Ok(None)
}

fn cannot_roll_back() -> Stop {
    let message = "spec.rollBack names this bucket, and the source does not follow the target: Drain has begun, no gateway \
                   switched the clients, or the target cannot hold histories. Take it off, and move the bucket back once this move is Complete.";
    Stop::refused(Reason::CannotRollBack, message)
}

/// Has the gateway track the bucket, once Copy has done a pass and there is a gateway.
async fn begin(route: &Route<'_>, routes: Routes<'_>, found: Option<Routing>) -> Result<Option<Step>, Stop> {
    let Task { job, tracker, context, is_unrouted, .. } = route.task;
    if !route.is_before_cutover() {
        return if job.spec.rolls_back(&job.status.name) { Err(cannot_roll_back()) } else { Ok(None) };
    }
    if tracker.read(|status| status.has_switched()) {
        let message = "A gateway has switched this bucket's clients, and neither pool has its route any more, so nothing is done. \
                       Restore the bucket of routes.";
        return Err(Stop::stalled(Reason::ClaimLost, message));
    }
    if job.spec.mode() == CutoverMode::Stopped || tracker.read(|status| status.last_pass.is_none()) {
        tracker.update(|status| status.switch = None);
        return Ok(None);
    }
    let mut replicas = Replicas::new(routes);
    replicas.list_afresh().await?;
    if replicas.live().next().is_none() {
        if job.spec.stage < Stage::Cutover {
            return Ok(None);
        }
        fence::leave(route);
        return Ok(Some(Step::waiting(
            MovePhase::CuttingOver,
            Reason::WaitingForGateway,
            replicas.none(),
            2 * MIN_PAUSE,
        )));
    }
    let routing = Routing {
        revision: found.map_or(0, |routing| routing.revision) + 1,
        move_id: route.terms.move_id.clone(),
        target: routes.gateways.target.clone(),
        target_flavor: Some(route.terms.target),
        fenced: job.spec.mode() == CutoverMode::Fence,
        tracked: true,
        ..Routing::default()
    };
    is_unrouted.store(false, Ordering::Relaxed);
    context.common.journal.0.lock().take();
    routes.write(&routing).await?;
    Ok(Some(Step::Next))
}

/// The route as the spec and the target's pool now have it, if that differs.
fn amended(routing: &Routing, Routes { task, gateways }: Routes<'_>) -> Option<Routing> {
    let mut wanted = Routing { target: gateways.target.clone(), ..routing.clone() };
    match task.job.spec.mode() {
        _ if routing.clients == Side::Target => {}
        // Once clients have used the target, only the follower knows what it may lose.
        CutoverMode::Stopped => wanted.tracked = routing.switches > 0,
        mode => wanted.fenced = mode == CutoverMode::Fence,
    }
    (wanted != *routing).then(|| wanted.revised())
}

/// Gives the claim and the status what the last switch has decided. Returns whether they lacked it.
async fn follow_with_claim(route: &Route<'_>, routing: &Routing) -> Result<bool, Stop> {
    let (tracker, Some(handover)) = (route.tracker, &routing.handover) else { return Ok(false) };
    let claimant = Claimant::new(route.task);
    if (routing.clients == Side::Source) == route.is_before_cutover() {
        tracker.update(|status| status.verified = status.verified.take().or_else(|| handover.verified.clone()));
        return Ok(false);
    }
    let [at_source, at_target] = handover.times.map(|time| Some(time).filter(|_| routing.clients == Side::Target));
    tracker.update(|status| {
        (status.source_cutover_time, status.cutover_time) = (at_source, at_target);
        (status.verified, status.carried_edits) = (handover.verified.clone(), handover.carried_edits.clone());
        (status.source_check, status.report_parts) = (None, 0);
    });
    tracker.save().await?;
    route.check_fence().await?;
    match routing.clients {
        Side::Target => claimant.advance(&routing.move_id, State::CutOver).await?,
        Side::Source => claimant.take_back(&routing.move_id).await?,
    }
    Ok(true)
}
