//! The switch itself: propose, hold, sync the rest, prepare, and then commit or give up.
//!
//! Until it is prepared, a replica ends a hold by itself, and the switch can then only be given up. Once all are
//! prepared, the first store to take the commit decides. A proposal is never given up after a commit has been sent,
//! until that has landed or never will.

use std::time::Duration;

use jiff::Timestamp;
use tokio::time::Instant;
use tracing::info;

use super::check::Check;
use super::follower::Follower;
use super::replicas::Replicas;
use crate::api::decommission::MovePhase;
use crate::api::reason::Reason;
use crate::api::switch::Side;
use crate::core::migration::verified::{CutoverRecord, Item};
use crate::core::routing::protocol::{Gate, Step};
use crate::core::routing::{Handover, Routing, SwitchState};
use crate::engine::TaskError;
use crate::engine::blockers::Blockers;
use crate::engine::control::{Health, State};
use crate::engine::deleter::FenceCheck;
use crate::engine::moves::Stop;
use crate::engine::moves::copier::CLOCK_SLACK;
use crate::engine::moves::copier::edits::MAX_CARRIED_EDITS;
use crate::engine::moves::pair::Consent;
use crate::engine::moves::pass::retrier::attempt;

/// Between two orders to a replica that has not answered.
const RETRY_GAP: Duration = Duration::from_millis(100);

/// The part of `maxHold` in which the rest must be synced. What is left is for the commit.
pub fn budget(max_hold: Duration) -> Duration {
    max_hold * 4 / 5
}

/// When writes began to be held.
struct Hold {
    began: Instant,
    /// The replicas end it by themselves after this long, unless they have been told to prepare.
    lapses_after: Duration,
}

/// Why the switch was given up, if it was. Either way the follower then has the route as it is settled.
pub async fn switch(
    follower: &mut Follower<'_>,
    check: &Check,
    blockers: &Blockers,
    is_fit: impl Fn(&Follower<'_>) -> bool,
) -> Result<Option<String>, Stop> {
    let (route, routes) = (follower.route, follower.replicas.routes);
    let context = &route.task.context;
    let _turn = context.cancel.race(context.control.admit()).await?;
    let _bucket_lock = context.cancel.race(context.common.bucket_lock.lock()).await?;
    follower.handler.prepare().await?;
    route.check_fence().await?;

    // Only a proposal that is stored may be given up: another holder of the Lease could make one of the same revision.
    let (proposed, mut hold) = (follower.routing.proposed(), None);
    routes.write(&proposed).await?;
    follower.routing = proposed.clone();
    let prepared = prepare(follower, check, blockers, is_fit, &mut hold).await;
    let settled = match &prepared {
        Ok(Ok(handover)) => {
            let committed = proposed.committed(handover.clone());
            routes
                .journal(|journal| (journal.era.1, journal.missed_deletes) = (committed.switches, Default::default()));
            let released = routes.commit(&committed, settle(&mut follower.replicas, &committed)).await;
            released.and_then(|released| released)?
        }
        _ => settle(&mut follower.replicas, &proposed).await?,
    };
    let held = hold.map_or(0, |hold| hold.began.elapsed().min(hold.lapses_after).as_millis() as i64);
    let is_committed = settled.switches > proposed.switches;
    info!(held_ms = held, is_committed, clients = settled.clients.name(), "hold ends");
    routes.update(|switch| {
        switch.longest_hold_milliseconds = switch.longest_hold_milliseconds.max(held);
        switch.given_up += i64::from(!is_committed);
    });
    routes.show(&settled);
    routes.write(&settled).await?;
    follower.routing = settled;
    Ok(prepared?.err())
}

/// Ends with every replica prepared and the two sides equal, or with why not.
async fn prepare(
    follower: &mut Follower<'_>,
    check: &Check,
    blockers: &Blockers,
    is_fit: impl Fn(&Follower<'_>) -> bool,
    hold: &mut Option<Hold>,
) -> Result<Result<Handover, String>, Stop> {
    let (route, routes, proposed) = (follower.route, follower.replicas.routes, follower.routing.clone());
    // A replica registers and then reads the routes. So it is in this list, or it has seen the proposal and waits.
    follower.poll(true).await?;
    sync(follower, blockers).await?;
    let stands = |follower: &Follower<'_>| check.stands(follower) && is_fit(follower) && route.tracker.is_quiet();
    if !stands(follower) || !follower.replicas.all(|report| report.revision == proposed.revision) {
        return Ok(Err(follower
            .replicas
            .silence()
            .unwrap_or_else(|| "Something changed just before the hold.".into())));
    }

    let budget = budget(route.task.job.spec.cutover.unwrap_or_default().max_hold.0);
    info!("hold begins");
    let hold = hold.insert(Hold { began: Instant::now(), lapses_after: budget });
    let is_at = |follower: &Follower<'_>, gate| {
        follower.replicas.all(|report| (report.revision, report.gate) == (proposed.revision, gate) && report.is_quiet)
    };
    follower.replicas.order(&proposed, Step::Hold(budget.as_millis() as u64)).await;
    if !is_at(follower, Gate::Held) {
        return Ok(Err("A write that was under way, or a replica, took longer than maxHold allows.".into()));
    }
    sync(follower, blockers).await?;
    let handover = handover(follower, check, blockers).await?;
    let is_equal = |follower: &Follower<'_>| {
        routes.journal(|journal| journal.pending.is_empty()) && follower.accounts.books.lock().kept.is_empty()
    };
    route.task.context.cancel.check()?;
    if hold.began.elapsed() < budget && is_equal(follower) && stands(follower) {
        hold.lapses_after = Duration::MAX;
        follower.replicas.order(&proposed, Step::Prepare).await;
        if is_at(follower, Gate::Prepared) && is_equal(follower) && stands(follower) {
            return Ok(Ok(handover));
        }
    }
    Ok(Err("The last changes could not be synced within maxHold.".into()))
}

/// One attempt at each key, with no waiting. What fails stays in the journal.
async fn sync(follower: &Follower<'_>, blockers: &Blockers) -> Result<(), TaskError> {
    let due = follower.due(blockers);
    if !due.is_empty() && follower.route.tracker.is_quiet() {
        attempt(&follower.runner(), due, Consent::None).await?;
    }
    Ok(())
}

async fn handover(follower: &Follower<'_>, check: &Check, blockers: &Blockers) -> Result<Handover, TaskError> {
    let route = follower.route;
    let mut times = [route.source_now().await?, route.target_now().await?];
    // An entry that is dated in the future would make later writes look old.
    let latest = times[0].checked_add(CLOCK_SLACK).unwrap_or(Timestamp::MAX);
    if follower.routing.clients == Side::Target {
        times.reverse();
    }
    let (books, mut followed) = (follower.accounts.books.lock(), CutoverRecord::default());
    for &(item, time) in books.followed.values().flatten().filter(|(_, time)| *time <= latest) {
        followed.add_item(item, time);
    }
    let set_aside = blockers.keys();
    Ok(Handover {
        times,
        checked_time: check.time,
        checked_entries: check.entries,
        followed: followed.to_string(),
        carried_edits: books.carried_edits.values().flatten().take(MAX_CARRIED_EDITS).cloned().collect(),
        strangers: set_aside.map(|key| Item::of_key(key).to_string()).collect(),
        verified: None,
    })
}

/// Lets the writes go: to where they went before if the route is only proposed, and to the new side if it is committed.
/// Gives the route as it then is, which the caller stores.
pub async fn settle(replicas: &mut Replicas<'_>, routing: &Routing) -> Result<Routing, TaskError> {
    if routing.state == SwitchState::Committed {
        move_reads(replicas, routing).await?;
    }
    let settled = routing.settled();
    replicas.is_ready &= routing.state != SwitchState::Committed;
    replicas.order(&settled, Step::Report).await;
    Ok(settled)
}

/// A write that was released before this could be missed by a read on another replica.
async fn move_reads(replicas: &mut Replicas<'_>, committed: &Routing) -> Result<(), TaskError> {
    let task = replicas.routes.task;
    loop {
        replicas.order(committed, Step::Report).await;
        let Some(why) = replicas.silence() else { return Ok(()) };
        let why = format!("The switch is decided, and writes are refused until every replica knows. {why}");
        replicas.routes.update(|switch| switch.waiting_because = Some(why.clone()));
        let health = Health::new(State::Reconciling, Reason::WaitingForGateway, why);
        task.tracker.show(MovePhase::CuttingOver, &health);
        task.context.cancel.sleep(RETRY_GAP).await?;
        replicas.list_afresh().await?;
    }
}
