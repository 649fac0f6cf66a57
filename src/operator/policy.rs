//! The job of one LifecyclePolicy: runs its task, or says why it gets none.

use std::convert::Infallible;
use std::sync::Arc;

use async_trait::async_trait;
use futures::FutureExt;
use jiff::Timestamp;
use tokio::sync::watch;

use super::agenda::{Generation, Job, Pause, World, fence, outside_window};
use super::cache::{Cache, Name, name_of, send_if_new};
use super::cluster::{ApiError, Seen, metadata};
use super::control::LiveControl;
use super::crew::{JobError, Shift};
use super::cursors::Cursors;
use super::duties::InvalidReport;
use super::leases::BucketId;
use super::pools::Link;
use super::sink::{Record, Sink, WRITE_GAP};
use super::status::{StatusWriter, starting, status_of, subject_of};
use super::{conditions, names};
use crate::api::policy::LifecyclePolicy;
use crate::api::policy_status::PolicyStatus;
use crate::engine::audit::Source;
use crate::engine::control::{Fence, Health, State, StatusSink};
use crate::engine::expiry::{self, Idle, Logged};

#[derive(Clone, PartialEq)]
pub struct Order {
    policy: Generation<LifecyclePolicy>,
    bucket: BucketId,
    work: Result<(Link, Fence), Pause>,
}

/// A policy that does not decode still belongs to its bucket's fence.
pub fn bucket_of(seen: &Seen<LifecyclePolicy>) -> BucketId {
    let (namespace, _) = name_of(metadata(seen));
    match seen {
        Ok(policy) => BucketId::new(&namespace, &policy.spec.pool_ref.name, &policy.spec.bucket),
        Err(undecodable) => {
            let text =
                |path| undecodable.object.data.pointer(path).and_then(|value| value.as_str()).unwrap_or_default();
            BucketId::new(&namespace, text("/spec/poolRef/name"), text("/spec/bucket"))
        }
    }
}

pub fn job(
    world: &World,
    bucket: &BucketId,
    seen: &Seen<LifecyclePolicy>,
    group: &[&Seen<LifecyclePolicy>],
    hold: Option<&Pause>,
) -> Job {
    let policy = match seen {
        Ok(policy) => Generation(policy.clone()),
        Err(undecodable) => return Job::Invalid(InvalidReport::new::<LifecyclePolicy>(undecodable)),
    };
    let work = || {
        if policy.spec.suspend {
            return Err(Pause::Suspended);
        }
        hold.cloned().map_or(Ok(()), Err)?;
        let link = world.link(&bucket.namespace, &bucket.pool)?;
        world.open(&bucket.namespace, &[&bucket.pool])?;
        let fence = fence(&policy, group, &[&link]);
        Ok((link, fence))
    };
    Job::Policy(Order { work: work(), bucket: bucket.clone(), policy })
}

impl Order {
    pub fn links(&self) -> Vec<&Link> {
        self.work.iter().map(|(link, _)| link).collect()
    }

    pub async fn run(&self, shift: &Shift) -> Result<(), JobError> {
        let (policy, generation) = (&self.policy, self.policy.number());
        let writer = StatusWriter::new::<LifecyclePolicy>(shift, &policy.metadata);
        let live = writer.read().await?;
        if live.metadata.generation != Some(generation) {
            return Err(JobError::Behind);
        }
        let status: PolicyStatus = status_of(&live)?;
        let recorder = Recorder { writer, generation, link: self.work.clone().ok().map(|(link, _)| link) };
        let (link, fence) = match &self.work {
            Ok(work) => work,
            Err(pause) => return Ok(self.rest(&recorder, &status, pause).await?),
        };

        let subject = subject_of::<LifecyclePolicy>(&policy.metadata);
        let control = LiveControl::new(shift, self.bucket.clone(), subject, vec![self.bucket.pool.clone()]);
        let context = control.context(shift, fence, Source::Lifecycle);
        let sink = Arc::new(Sink::new(recorder, WRITE_GAP));
        if status.observed_generation != generation {
            sink.publish(status.clone(), starting());
        }
        let (cache, name) = (shift.operator.caches.policies.clone(), name_of(&policy.metadata));
        let (requests, requested_at) = watch::channel(request(&cache, &name));
        let cursors = Arc::new(Cursors::new(&shift.operator.cluster, &context.namespace, &context.subject));
        let change_log = link.change_log.clone().map(|log| Logged { log, cursors });
        let job = expiry::Job {
            spec: policy.spec.clone(),
            status,
            store: link.store.clone(),
            requested_at,
            options: expiry::Options { executor: link.executor.clone(), change_log },
        };
        tokio::select! {
            outcome = sink.drive(expiry::run(context, job, sink.clone()).boxed()) => outcome?,
            never = forward_requests(cache, &name, &requests) => match never {},
        }
        shift.ended()
    }

    async fn rest(&self, recorder: &Recorder, last: &PolicyStatus, pause: &Pause) -> Result<(), ApiError> {
        let (why, message) = match pause {
            Pause::Probing => return Ok(()),
            Pause::Unfit(health) => return recorder.record(last, health).await,
            Pause::Suspended => (Idle::Suspended, None),
            Pause::OutsideWindow { until } => (Idle::OutsideWindow, Some(outside_window(*until))),
            Pause::HeldByMove { by, message } => {
                (Idle::HeldByMove { by: by.clone() }, Some(format!("Held by PoolDecommission {by}. {message}")))
            }
        };
        let (status, mut health) = expiry::idle(&self.policy.spec, last, &why, Timestamp::now());
        if let Some(message) = message.filter(|_| health.state != State::Stalled) {
            health.message = message;
        }
        recorder.record(&status, &health).await
    }
}

fn request(cache: &Cache<LifecyclePolicy>, name: &Name) -> String {
    let table = cache.borrow();
    let annotations = table.get(name).and_then(|seen| metadata(seen).annotations.as_ref());
    annotations.and_then(|all| all.get(names::REQUESTED_AT)).cloned().unwrap_or_default()
}

/// Hands each new value of the annotation to the running task, which need not restart for it.
async fn forward_requests(
    mut cache: Cache<LifecyclePolicy>,
    name: &Name,
    requests: &watch::Sender<String>,
) -> Infallible {
    while cache.changed().await.is_ok() {
        send_if_new(requests, request(&cache, name));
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
        let edit = |_: &_, status: &mut PolicyStatus| {
            let mut conditions = std::mem::take(&mut status.conditions);
            conditions::show(&mut conditions, health, self.generation, Timestamp::now());
            *status = PolicyStatus { observed_generation: self.generation, conditions, ..new.clone() };
            Ok(())
        };
        self.writer.update(edit).await
    }
}
