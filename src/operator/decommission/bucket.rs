//! The job of one bucket of a move: runs its walker, or says why it gets none.

use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use jiff::Timestamp;
use kube::{Resource, ResourceExt};

use super::enrolment::enrol_named;
use super::record::Recorder;
use crate::api::decommission::{BucketStatus, DecommissionStatus, MovePhase, PoolDecommission, Stage};
use crate::api::policy::LifecyclePolicy;
use crate::api::pool::Tier;
use crate::api::reason::Reason;
use crate::api::rebalance::PoolRebalance;
use crate::engine::audit::Source;
use crate::engine::control::{Fence, Health, State};
use crate::engine::expiry::{Options, SourcePolicies, SourcePolicy};
use crate::engine::moves;
use crate::operator::agenda::{Generation, Pause, outside_window};
use crate::operator::control::LiveControl;
use crate::operator::crew::{JobError, Shift};
use crate::operator::leases::BucketId;
use crate::operator::pools::Link;
use crate::operator::sink::{Record, Sink, WRITE_GAP};
use crate::operator::status::{StatusWriter, starting, status_of, subject_of};
use crate::operator::turns::Lane;

/// A move's buckets share one resource, so the more there are, the less often each writes.
const GAP_FOR_EACH_BUCKET: Duration = Duration::from_millis(250);
const LONGEST_GAP: Duration = Duration::from_secs(30);

#[derive(Clone, PartialEq)]
pub struct Order {
    pub(super) of: Generation<PoolDecommission>,
    pub(super) bucket: BucketId,
    pub(super) found_late: bool,
    pub(super) work: Result<Work, Pause>,
}

#[derive(Clone, PartialEq)]
pub(super) struct Work {
    pub source: Link,
    pub target: Link,
    pub report: Option<Link>,
    pub tiers: Vec<(Link, Tier)>,
    pub fence: Fence,
    pub target_has_policy: bool,
    pub bucket_count: usize,
}

impl Order {
    pub fn links(&self) -> Vec<&Link> {
        self.work.iter().flat_map(|work| [&work.source, &work.target].into_iter().chain(&work.report)).collect()
    }

    pub async fn run(&self, shift: &Shift) -> Result<(), JobError> {
        let generation = self.of.number();
        let writer = StatusWriter::new::<PoolDecommission>(shift, &self.of.metadata);
        let (mut entry, moved_buckets) = self.read(&writer).await?;
        if entry.phase == MovePhase::Complete {
            return Ok(());
        }
        let recorder = Recorder {
            writer,
            generation,
            found_late: entry.found_late,
            links: self.links().into_iter().cloned().collect(),
            source: self.work.as_ref().ok().map(|work| work.source.store.until(shift.lease.clone())),
        };
        let health = match &self.work {
            Ok(work) => return self.walk(shift, work, recorder, entry, moved_buckets).await,
            Err(Pause::Probing | Pause::HeldByMove { .. }) => return Ok(()),
            Err(Pause::Suspended) => Health::new(State::Stalled, Reason::Suspended, "spec.suspend is true."),
            Err(Pause::OutsideWindow { until }) => {
                Health::new(State::Reconciling, Reason::OutsideWindow, outside_window(*until))
            }
            Err(Pause::Unfit(health)) => health.clone(),
        };
        entry.set_health(&health);
        if let Some(progress) = &mut entry.progress {
            (progress.bytes_per_second, progress.rate, progress.estimated_completion_time) = (None, None, None);
        }
        Ok(recorder.record(&entry, &health).await?)
    }

    /// This bucket's entry, and the names of all. The rest is let go: hundreds of jobs cannot each keep a whole status.
    async fn read(&self, writer: &StatusWriter) -> Result<(BucketStatus, Vec<String>), JobError> {
        let live = writer.read().await?;
        if live.metadata.generation != Some(self.of.number()) {
            return Err(JobError::Behind);
        }
        let mut status: DecommissionStatus = status_of(&live)?;
        enrol_named(&self.of.spec, &mut status);
        let names = status.buckets.iter().map(|entry| entry.name.clone()).collect();
        let entry = status.buckets.into_iter().find(|entry| entry.name == self.bucket.bucket);
        Ok((entry.ok_or(JobError::Behind)?, names))
    }

    async fn walk(
        &self,
        shift: &Shift,
        work: &Work,
        recorder: Recorder,
        mut entry: BucketStatus,
        moved_buckets: Vec<String>,
    ) -> Result<(), JobError> {
        let spec = &self.of.spec;
        let pools = vec![spec.source_pool_ref.name.clone(), spec.target_pool_ref.name.clone()];
        let lane = if spec.stage == Stage::Cutover { Lane::Cutover } else { Lane::Move };
        let control = LiveControl::in_lane(
            lane,
            shift,
            self.bucket.clone(),
            subject_of::<PoolDecommission>(&self.of.metadata),
            pools,
        );
        // Read before the fence is confirmed, so that they are the generations that it names.
        let policies = control.policies().await?;
        let rebalancing = self.of.owner_references().iter().any(|owner| owner.kind == PoolRebalance::kind(&()));
        // A walker that started on an outdated fence would take it for a change of policy.
        if control.read_fence().await? != work.fence {
            return Err(JobError::Behind);
        }
        let context =
            control.context(shift, &work.fence, if rebalancing { Source::Rebalance } else { Source::Decommission });
        if entry.observed_generation != self.of.number() {
            entry.observed_generation = self.of.number();
            entry.set_health(&starting());
            recorder.record(&entry, &starting()).await?;
        }

        let store = |link: &Link| link.store.until(shift.cancel.clone());
        let policies = policies.iter().flatten().map(|policy| source_policy(policy)).collect();
        let tier = |(link, tier): &(Link, Tier)| moves::Tier {
            store: store(link),
            bucket: tier.bucket.clone(),
            prefix: tier.prefix.clone(),
        };
        let options = Options { executor: work.source.executor.clone(), change_log: None };
        let job = moves::Job {
            spec: spec.clone(),
            created: self.of.creation_timestamp().map_or_else(Timestamp::now, |time| time.0),
            status: entry,
            source: store(&work.source),
            target: store(&work.target),
            report: work.report.as_ref().map(store),
            tiers: work.tiers.iter().map(tier).collect(),
            moved_buckets: moved_buckets.into(),
            expiry: Arc::new(SourcePolicies::new(&context, store(&work.source), policies, &options)),
            target_has_policy: work.target_has_policy,
            buffers: shift.operator.buffers.clone(),
        };
        let gap = GAP_FOR_EACH_BUCKET.saturating_mul(work.bucket_count.try_into().unwrap_or(u32::MAX));
        let sink = Arc::new(Sink::new(recorder, gap.clamp(WRITE_GAP, LONGEST_GAP)));
        sink.drive(moves::run(context, job, sink.clone()).boxed()).await?;
        shift.ended()
    }
}

fn source_policy(policy: &LifecyclePolicy) -> SourcePolicy {
    SourcePolicy {
        subject: subject_of::<LifecyclePolicy>(&policy.metadata),
        generation: policy.metadata.generation.unwrap_or_default(),
        spec: policy.spec.clone(),
        status: policy.status.clone().unwrap_or_default(),
    }
}
