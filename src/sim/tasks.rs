//! Takes the cluster, gives the work that is wanted on a bucket, and runs the real task for each part.

use std::sync::Arc;

use tokio::sync::watch;

use super::check;
use super::cluster::Cluster;
use super::control::Access;
use super::faults::ask_api;
use super::order::{Order, Role};
use super::world::{BUCKET, REPORTS, Side, World, note};
use crate::api::blocker::SubjectRef;
use crate::api::decommission::{MovePhase, OnTargetChange};
use crate::engine::audit::Source;
use crate::engine::control::Context;
use crate::engine::deleter::Pool;
use crate::engine::expiry::{self, Idle, SourcePolicies, SourcePolicy};
use crate::engine::moves;
use crate::engine::supervisor::{TaskContext, TaskFailure, Work};
use crate::store::memory::Memory;

pub fn work_of(cluster: &Cluster, side: Side) -> Work<Order> {
    let order = |subject: &SubjectRef, generation, role, idle: Option<Idle>| {
        let work = idle.map_or_else(|| Ok(cluster.fence(side, &subject.uid)), Err);
        Order { subject: subject.clone(), generation, role, side, on_target_change: OnTargetChange::Block, work }
    };
    let moving = cluster.moving.as_ref().filter(|it| side == Side::Source && it.status.phase != MovePhase::Complete);
    let held = moving
        .and_then(|moving| moves::summary::holds_policies(&moving.spec, &moving.status, &cluster.versions(side)))
        .map(|_| Idle::HeldByMove { by: "move".into() });
    let policies = cluster.policies_on(side).map(|policy| {
        let idle = policy.spec.suspend.then_some(Idle::Suspended).or(held.clone());
        order(&policy.subject, policy.generation, Role::Policy, idle)
    });
    let moves = moving.map(|it| Order {
        on_target_change: it.spec.on_target_change,
        ..order(&it.subject, it.generation, Role::Move, it.spec.suspend.then_some(Idle::Suspended))
    });
    policies.chain(moves).map(|order| (order.subject.name.clone(), order)).collect()
}

pub async fn run(world: &Arc<World>, replica: u64, order: &Order, task: &TaskContext) -> Result<(), TaskFailure> {
    let (uid, cancel) = (&order.subject.uid, &task.cancel);
    let mut live = ask_api(world, || world.cluster.lock().clone()).await?;
    let fence = live.fence(order.side, uid);
    if fence.subject != Some((uid.clone(), order.generation)) || order.work.as_ref().is_ok_and(|ours| *ours != fence) {
        return Err(TaskFailure::Behind);
    }
    let actor = format!("r{}/{}#{}", replica, order.subject.name, world.serial());
    let access = Access::new(world, &task.lease, order, &actor);
    let policy = live.policy(uid).cloned();
    let loan = task.sharing.loan();
    if loan.is_some() && order.work.is_err() {
        return Err(TaskFailure::Behind);
    }
    if let Err(why) = &order.work {
        return Ok(match (policy, live.moving) {
            (Some(policy), _) => {
                access.record(&expiry::idle(&policy.spec, &policy.status, why, world.operator_time()).0).await
            }
            (None, moving) => access.record(&moving.expect("the subject exists").status).await,
        }?);
    }
    note!(world, "{actor} starts at generation {}", order.generation);
    check::on_start(world, &actor, replica, order, &fence);
    if let Some(loan) = loan {
        note!(world, "{actor} helps under {} with {}", loan.name(), loan.order());
        check::on_help(world, &actor, loan.name());
    }
    let context = Context {
        namespace: "default".into(),
        subject: order.subject.clone(),
        source: if policy.is_some() { Source::Lifecycle } else { Source::Decommission },
        fence,
        control: access.clone(),
        audit: access.clone(),
        cancel: cancel.clone(),
        common: task.common.clone(),
        sharing: task.sharing.clone(),
    };
    let store = |memory: &Memory| Pool::new(memory.store_for(&actor)).until(cancel.clone());
    if let Some(policy) = policy {
        if loan.is_some() {
            let (spec, status) = ((*policy.spec).clone(), (*policy.status).clone());
            return Box::pin(expiry::help(context, spec, status, store(world.store(order.side)))).await;
        }
        if policy.status.observed_generation != order.generation {
            access.record(&*policy.status).await?;
        }
        let filers = Some(world.scenario.filers).filter(|filers| order.side == Side::Source && !filers.is_empty());
        let change_log = filers.map(|filers| expiry::Logged {
            log: world.store(Side::Source).change_log(filers, None),
            cursors: access.clone(),
        });
        let (_annotation, requested_at) = watch::channel(String::new());
        let job = expiry::Job {
            spec: (*policy.spec).clone(),
            status: (*policy.status).clone(),
            store: store(world.store(order.side)),
            requested_at,
            options: expiry::Options {
                change_log,
                other_pools: [(REPORTS.to_owned(), store(&world.reports))].into(),
                executor: None,
            },
        };
        let sink = access.sink();
        sink.drive(Box::pin(expiry::run(context, job, sink.clone()))).await?;
    } else {
        let moving = live.moving.take().expect("the subject exists");
        if moving.status.observed_generation != order.generation && loan.is_none() {
            access.record(&moving.status).await?;
        }
        let policies = live.policies_on(Side::Source).map(|policy| SourcePolicy {
            subject: policy.subject.clone(),
            generation: policy.generation,
            spec: (*policy.spec).clone(),
            status: (*policy.status).clone(),
        });
        let source = store(world.store(Side::Source));
        let job = moves::Job {
            gateways: None,
            report: moving.spec.report.as_ref().map(|_| store(&world.reports)),
            spec: moving.spec,
            created: moving.created,
            status: moving.status,
            expiry: Arc::new(SourcePolicies::new(&context, source.clone(), policies.collect(), &Default::default())),
            source,
            target: store(world.store(Side::Target)),
            tiers: Vec::new(),
            moved_buckets: [BUCKET.into()].into(),
            target_names: Default::default(),
            target_has_policy: world.scenario.target_policy,
            buffers: crate::engine::bytes::Buffers::default(),
        };
        if loan.is_some() {
            return Box::pin(moves::help(context, job)).await;
        }
        let sink = access.sink();
        sink.drive(Box::pin(moves::run(context, job, sink.clone()))).await?;
    }
    note!(world, "{actor} ends");
    task.ended()
}
