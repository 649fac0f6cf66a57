//! Reconciles a PoolRebalance: has its pools surveyed, then keeps a PoolDecommission for each planned move and sums them up.

use std::sync::Arc;

use kube::api::{Patch, PatchParams, PostParams};
use kube::runtime::controller::Action;
use kube::{Resource, ResourceExt};
use serde_json::json;

use super::{Context, Reconciled};
use crate::api::decommission::{DecommissionSpec, MovePhase, MovedBucket, PoolDecommission, Stage};
use crate::api::names;
use crate::api::reason::Reason;
use crate::api::rebalance::{PlannedMove, PoolRebalance, RebalancePhase, RebalanceStatus};
use crate::cancel::Cancellation;
use crate::engine::control::{Health, State};
use crate::operator::cache::{Change, Name};
use crate::operator::cluster::{ApiError, Cluster, Seen, metadata, owned_by, subject_of};
use crate::operator::status::{StatusWriter, under_lease};
use crate::operator::tasks::Task;
use crate::operator::tasks::survey::SurveyTask;
use crate::operator::world::World;
use crate::operator::{Operator, conditions};

pub async fn reconcile(name: Name, context: Arc<Context>) -> Reconciled {
    let operator = &context.operator;
    let seen = operator.caches.rebalances.get(&name);
    let is_planned = |it: &Arc<PoolRebalance>| it.status.as_ref().is_some_and(|status| status.planned_time.is_some());

    let unplanned = seen.iter().flatten().find(|it| !is_planned(it));
    let survey = unplanned.map(|it| Task::Survey(Box::new(SurveyTask::new(&World::of(operator), it))));
    operator.supervisor.want_of_leader(format!("PoolRebalance/{}/{}", name.0, name.1), survey);

    if let Some((rebalance, term)) = context.validate(seen).await?.filter(is_planned).zip(context.term()) {
        let follow = Follow::new(operator, rebalance);
        follow.run(operator, &term).await?;
        // A move of that name that is someone else's wakes nobody when it goes.
        if follow.moves.iter().any(|one| one.reason == Reason::NotOwned) {
            return Ok(Action::requeue(super::RETRY_WAIT));
        }
    }
    Ok(Action::await_change())
}

pub fn woken_by(change: &Change<PoolDecommission>) -> Vec<Name> {
    let owners = change.sides().flat_map(|seen| metadata(seen).owner_references.iter().flatten());
    let rebalances = owners.filter(|owner| owner.kind == PoolRebalance::kind(&()));
    rebalances.map(|owner| (change.name.0.clone(), owner.name.clone())).collect()
}

/// Where one planned move stands.
struct Standing {
    planned: PlannedMove,
    next: Next,
    started: bool,
    /// A finding that nobody has accepted will stop one of its stages.
    will_stop: bool,
    state: State,
    reason: Reason,
}

#[derive(Clone, Copy, PartialEq)]
enum Next {
    Nothing,
    Create,
    SetStage,
}

struct Follow {
    rebalance: Arc<PoolRebalance>,
    moves: Vec<Standing>,
}

/// A move follows the rebalance only while its stage is the one that the rebalance gave it.
fn needs_stage(owned: &PoolDecommission, stage: Stage) -> bool {
    let follows = owned.annotations().get(names::GIVEN_STAGE) == Some(&format!("{:?}", owned.spec.stage));
    follows && owned.spec.stage <= Stage::Copy && owned.spec.stage != stage
}

fn is_owned(other: &PoolDecommission, rebalance: &PoolRebalance) -> bool {
    other.owner_references().iter().any(|owner| Some(&owner.uid) == rebalance.metadata.uid.as_ref())
}

fn standing(rebalance: &PoolRebalance, planned: &PlannedMove, seen: Option<&Seen<PoolDecommission>>) -> Standing {
    let stage = Stage::from(rebalance.spec.stage);
    let pending = Standing {
        planned: planned.clone(),
        next: Next::Nothing,
        started: stage > Stage::Plan,
        will_stop: false,
        state: State::Reconciling,
        reason: Reason::Pending,
    };
    match seen {
        // Once Complete, its PoolDecommission may be deleted.
        _ if planned.phase == MovePhase::Complete => Standing { started: true, state: State::Ready, ..pending },
        None => Standing { next: Next::Create, ..pending },
        Some(Ok(owned)) if is_owned(owned, rebalance) => {
            let next = if needs_stage(owned, stage) { Next::SetStage } else { Next::Nothing };
            let current =
                owned.status.as_ref().filter(|status| Some(status.observed_generation) == owned.metadata.generation);
            let health =
                current.filter(|_| next == Next::Nothing).and_then(|status| conditions::health(&status.conditions));
            let (state, reason) =
                health.map_or((pending.state, pending.reason), |health| (health.state, health.reason));
            let phase = owned.status.as_ref().map(|status| status.phase).unwrap_or_default();
            let started = if next == Next::SetStage { pending.started } else { owned.spec.stage > Stage::Plan };
            let mut findings = owned.status.iter().flat_map(|status| &status.findings);
            let will_stop = findings.any(|one| one.stops.is_some() && !owned.spec.accepts(one.name, &one.bucket));
            Standing { planned: PlannedMove { phase, ..pending.planned }, next, started, will_stop, state, reason }
        }
        Some(Ok(_)) => Standing { state: State::Stalled, reason: Reason::NotOwned, ..pending },
        Some(Err(_)) => Standing { state: State::Stalled, reason: Reason::InvalidResource, ..pending },
    }
}

impl Follow {
    fn new(operator: &Operator, rebalance: Arc<PoolRebalance>) -> Self {
        let (namespace, cached) = (rebalance.namespace().unwrap_or_default(), operator.caches.moves.read());
        let seen = |planned: &PlannedMove| cached.get(&(namespace.clone(), planned.decommission.clone()));
        let planned = rebalance.status.iter().flat_map(|status| &status.moves);
        Self { moves: planned.map(|planned| standing(&rebalance, planned, seen(planned))).collect(), rebalance }
    }

    async fn run(&self, operator: &Arc<Operator>, term: &Cancellation) -> Result<(), ApiError> {
        let writer = StatusWriter::new::<PoolRebalance>(operator, term, &self.rebalance.metadata);
        let generation = self.rebalance.metadata.generation.unwrap_or_default();
        if writer.read().await?.metadata.generation != Some(generation) {
            return Err(ApiError::Conflict);
        }
        let mut failure = None;
        for one in &self.moves {
            term.check().map_err(|_| ApiError::LeaseLost)?;
            let done = match one.next {
                Next::Nothing => Ok(()),
                Next::Create => self.create(&operator.cluster, term, &one.planned).await,
                Next::SetStage => self.set_stage(&operator.cluster, term, &one.planned).await,
            };
            failure = failure.or(done.err().map(|error| (&one.planned.decommission, error)));
        }
        let edit = |status: &mut RebalanceStatus| {
            for (stored, one) in status.moves.iter_mut().zip(&self.moves) {
                stored.phase = one.planned.phase;
            }
            let (phase, mut health) = self.sum_up(status.within_tolerance == Some(true));
            if let Some((name, error @ (ApiError::Forbidden(_) | ApiError::Invalid(_)))) = &failure {
                let message = format!("Cannot write PoolDecommission {name}: {error}");
                health = Health::new(State::Stalled, Reason::MoveRefused, message);
            }
            (status.phase, status.observed_generation) = (phase, generation);
            conditions::show(&mut status.conditions, &health, generation);
        };
        writer.update(edit).await?;
        failure.map_or(Ok(()), |(_, error)| Err(error))
    }

    async fn create(&self, cluster: &Cluster, term: &Cancellation, planned: &PlannedMove) -> Result<(), ApiError> {
        let stage = Stage::from(self.rebalance.spec.stage);
        let buckets = vec![MovedBucket { name: planned.bucket.clone(), target_name: None }];
        let spec = DecommissionSpec { buckets, stage, ..DecommissionSpec::between(&planned.from, &planned.to) };
        let owner = subject_of::<PoolRebalance>(&self.rebalance.metadata);
        let mut new = owned_by(&owner, PoolDecommission::new(&planned.decommission, spec));
        new.annotations_mut().insert(names::GIVEN_STAGE.into(), format!("{stage:?}"));
        let api = cluster.api::<PoolDecommission>(&self.rebalance.namespace().unwrap_or_default());
        match under_lease(cluster, term, api.create(&PostParams::default(), &new)).await {
            // The cache will show it in a moment.
            Ok(_) | Err(ApiError::Conflict) => Ok(()),
            Err(error) => Err(error),
        }
    }

    /// Judged again on the live move and written by resourceVersion, so that a person's edit always wins.
    async fn set_stage(&self, cluster: &Cluster, term: &Cancellation, planned: &PlannedMove) -> Result<(), ApiError> {
        let stage = Stage::from(self.rebalance.spec.stage);
        let api = cluster.api::<PoolDecommission>(&self.rebalance.namespace().unwrap_or_default());
        let live = cluster.call(api.get(&planned.decommission)).await?;
        if is_owned(&live, &self.rebalance) && needs_stage(&live, stage) {
            let metadata =
                json!({"resourceVersion": live.resource_version(), "annotations": {names::GIVEN_STAGE: stage}});
            let patch = Patch::Merge(json!({"metadata": metadata, "spec": {"stage": stage}}));
            under_lease(cluster, term, api.patch(&planned.decommission, &PatchParams::default(), &patch)).await?;
        }
        Ok(())
    }

    fn sum_up(&self, within_tolerance: bool) -> (RebalancePhase, Health) {
        let shortfall =
            if within_tolerance { "" } else { " No choice of whole buckets was found that reaches the tolerance." };
        let stopped: Vec<_> =
            self.moves.iter().filter(|one| one.will_stop).map(|one| &*one.planned.decommission).collect();
        let findings = match stopped.join(", ") {
            names if names.is_empty() => names,
            names => format!(" Findings will stop these moves until they are fixed or accepted there: {names}."),
        };
        let ready =
            |reason, message: &str| Health::new(State::Ready, reason, format!("{message}{shortfall}{findings}"));
        let complete = self.moves.iter().filter(|one| one.planned.phase == MovePhase::Complete).count();
        let tally = format!("{complete} of {} moves are Complete.", self.moves.len());
        if self.moves.is_empty() {
            return (RebalancePhase::Complete, ready(Reason::NothingToMove, "There is nothing to move."));
        } else if complete == self.moves.len() {
            return (RebalancePhase::Complete, ready(Reason::Complete, &tally));
        }
        let phase =
            if self.moves.iter().any(|one| one.started) { RebalancePhase::Moving } else { RebalancePhase::Planned };
        let first = |state| self.moves.iter().find(|one| one.state == state);
        let health = match (first(State::Stalled).or_else(|| first(State::Reconciling)), phase) {
            (Some(one), _) => {
                let reason = if one.state == State::Stalled { Reason::MoveStalled } else { Reason::WaitingForMoves };
                let message = format!("{tally} PoolDecommission {}: {}.", one.planned.decommission, one.reason);
                Health::new(one.state, reason, message)
            }
            (None, RebalancePhase::Planned) => {
                ready(Reason::Planned, "The plan is in status.moves. Set spec.stage to Copy to start.")
            }
            (None, _) => ready(Reason::StageReached, &format!("{tally} Take each further as its clients are ready.")),
        };
        (phase, health)
    }
}
