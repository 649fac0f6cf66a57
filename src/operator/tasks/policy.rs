//! The task of one LifecyclePolicy: expires its bucket, or says why it does not.

use std::convert::Infallible;
use std::sync::Arc;

use async_trait::async_trait;
use futures::FutureExt;
use jiff::Timestamp;
use tokio::sync::watch;

use crate::api::policy::LifecyclePolicy;
use crate::api::policy_status::PolicyStatus;
use crate::api::{PolicyVersion, names};
use crate::engine::audit::Source;
use crate::engine::control::{Fence, Health, State, StatusSink};
use crate::engine::expiry::{self, Idle, Logged};
use crate::engine::status_sink::{Record, Sink, WRITE_GAP};
use crate::engine::supervisor::{BucketId, TaskContext, TaskFailure};
use crate::operator::cache::{Name, Table, name_of};
use crate::operator::claimed_bucket::BOUND;
use crate::operator::cluster::{ApiError, Seen, metadata, subject_of, version_of};
use crate::operator::control::LiveControl;
use crate::operator::cursors::Cursors;
use crate::operator::pools::Link;
use crate::operator::status::{StatusWriter, status_of};
use crate::operator::turns::Lane;
use crate::operator::world::{Pause, World, outside_window};
use crate::operator::{Operator, conditions};

#[derive(Clone)]
pub struct PolicyTask {
    policy: Seen<LifecyclePolicy>,
    bucket: BucketId,
    /// The policy's own pool comes first.
    work: Result<(Vec<Link>, Fence), Pause>,
}

/// A change to the policy's status or labels restarts nothing.
impl PartialEq for PolicyTask {
    fn eq(&self, other: &Self) -> bool {
        let identity = |task: &Self| (version_of(metadata(&task.policy)), task.policy.is_ok());
        (identity(self), &self.work) == (identity(other), &other.work)
    }
}

impl PolicyTask {
    /// `all` are the bucket's policies, and `hold` is what a move puts on them.
    pub fn new(
        world: &World,
        bucket: &BucketId,
        policy: &Seen<LifecyclePolicy>,
        all: &[PolicyVersion],
        hold: Option<&Pause>,
    ) -> Self {
        let work = || {
            let spec = &policy.as_ref().map_err(|_| Pause::Starting)?.spec;
            if spec.suspend {
                return Err(Pause::Suspended);
            }
            hold.cloned().map_or(Ok(()), Err)?;
            let pools: Vec<_> = [bucket.pool.as_str()].into_iter().chain(spec.other_pools()).collect();
            let links = pools.iter().map(|pool| world.link(&bucket.namespace, pool)).collect::<Result<Vec<_>, _>>()?;
            world.open(&bucket.namespace, &pools)?;
            let (own, pools) = (version_of(metadata(policy)), links.iter().map(|link| link.uid.clone()).collect());
            Ok((links, Fence { policies: all.to_vec(), pools, subject: Some((own.uid, own.generation)) }))
        };
        Self { work: work(), bucket: bucket.clone(), policy: policy.clone() }
    }

    pub fn links(&self) -> Vec<&Link> {
        self.work.iter().flat_map(|(links, _)| links).collect()
    }

    pub async fn run(&self, operator: &Arc<Operator>, task: &TaskContext) -> Result<(), TaskFailure> {
        let writer = StatusWriter::new::<LifecyclePolicy>(operator, &task.lease, metadata(&self.policy));
        let is_helper = task.sharing.loan().is_some();
        if is_helper && self.work.is_err() {
            return Err(TaskFailure::Behind);
        }
        let policy = match &self.policy {
            Ok(policy) => policy,
            Err(undecodable) => return Ok(writer.show_undecodable(undecodable).await?),
        };
        let generation = policy.metadata.generation.unwrap_or_default();
        let live = writer.read().await?;
        if live.metadata.generation != Some(generation) {
            return Err(TaskFailure::Behind);
        }
        let status: PolicyStatus = status_of(&live)?;
        let recorder = Recorder { writer, generation, link: self.links().into_iter().next().cloned() };
        let (links, fence) = match &self.work {
            Ok(work) => work,
            Err(pause) => return Ok(rest(policy, &recorder, &status, pause).await?),
        };

        let subject = subject_of::<LifecyclePolicy>(&policy.metadata);
        let (link, pools) = (&links[0], links.iter().map(|link| link.pool.1.clone()).collect());
        let control = LiveControl::new(Lane::Expiry, operator, task, self.bucket.clone(), subject, pools);
        let context = control.context(task, fence, Source::Lifecycle);
        if is_helper {
            return expiry::help(context, policy.spec.clone(), status, link.store.clone()).boxed().await;
        }
        let sink = Arc::new(Sink::new(recorder, WRITE_GAP));
        if status.observed_generation != generation {
            sink.publish(status.clone(), Health::starting());
        }
        let (cache, name) = (operator.caches.policies.watch(), name_of(&policy.metadata));
        let (requests, requested_at) = watch::channel(request(&cache, &name));
        let namespace = context.namespace.clone();
        let cursors =
            Arc::new(Cursors { cluster: operator.cluster.clone(), namespace, policy: context.subject.clone() });
        let change_log = link.change_log.clone().map(|log| Logged { log, cursors });
        let other_pools = links[1..].iter().map(|other| (other.pool.1.clone(), other.store.clone())).collect();
        let job = expiry::Job {
            spec: policy.spec.clone(),
            status,
            store: link.store.clone(),
            requested_at,
            options: expiry::Options { executor: link.executor.clone(), change_log, other_pools },
        };
        tokio::select! {
            outcome = sink.drive(expiry::run(context, job, sink.clone()).boxed()) => outcome?,
            never = forward_requests(cache, &name, &requests) => match never {},
        }
        task.ended()
    }
}

async fn rest(
    policy: &LifecyclePolicy,
    recorder: &Recorder,
    last: &PolicyStatus,
    pause: &Pause,
) -> Result<(), ApiError> {
    let (why, message) = match pause {
        Pause::Starting => return Ok(()),
        Pause::Unfit(health) => return recorder.record(last, health).await,
        Pause::Suspended => (Idle::Suspended, None),
        Pause::OutsideWindow { until } => (Idle::OutsideWindow, Some(outside_window(*until).message)),
        Pause::HeldByMove { by, message } => {
            (Idle::HeldByMove { by: by.clone() }, Some(format!("Held by PoolDecommission {by}. {message}")))
        }
    };
    let (status, mut health) = expiry::idle(&policy.spec, last, &why, Timestamp::now());
    if let Some(message) = message.filter(|_| health.state != State::Stalled) {
        health.message = message;
    }
    recorder.record(&status, &health).await
}

fn request(cache: &watch::Receiver<Table<LifecyclePolicy>>, name: &Name) -> String {
    let table = cache.borrow();
    let annotations = table.get(name).and_then(|seen| metadata(seen).annotations.as_ref());
    annotations.and_then(|all| all.get(names::REQUESTED_AT)).cloned().unwrap_or_default()
}

/// Hands each new value of the annotation to the running task, which need not restart for it.
async fn forward_requests(
    mut cache: watch::Receiver<Table<LifecyclePolicy>>,
    name: &Name,
    requests: &watch::Sender<String>,
) -> Infallible {
    while cache.changed().await.is_ok() {
        let new = request(&cache, name);
        requests.send_if_modified(|old| std::mem::replace(old, new.clone()) != new);
    }
    std::future::pending().await
}

struct Recorder {
    writer: StatusWriter,
    generation: i64,
    link: Option<Link>,
}

#[async_trait]
impl Record for Recorder {
    type Status = PolicyStatus;

    async fn record(&self, new: &PolicyStatus, health: &Health) -> Result<(), ApiError> {
        self.link.iter().for_each(|link| link.heed(health));
        let edit = |status: &mut PolicyStatus| {
            // The claim is lost, and this task is about to be stopped. Its last word must not cover the cause.
            if status.conditions.iter().any(|it| it.type_ == BOUND && it.status != "True") {
                return;
            }
            let mut conditions = std::mem::take(&mut status.conditions);
            conditions::show(&mut conditions, health, self.generation);
            let bucket = std::mem::take(&mut status.bucket);
            *status = PolicyStatus { observed_generation: self.generation, conditions, bucket, ..new.clone() };
        };
        self.writer.update(edit).await
    }
}
