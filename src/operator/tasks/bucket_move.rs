//! The task of one BucketMove: moves its bucket, or says why it does not.

use std::sync::Arc;

use async_trait::async_trait;
use futures::FutureExt;
use jiff::Timestamp;
use kube::{Resource, ResourceExt};

use crate::api::PolicyVersion;
use crate::api::blocker::SubjectRef;
use crate::api::bucket_move::BucketMove;
use crate::api::decommission::{BucketStatus, DecommissionSpec, MovePhase, PoolDecommission, Stage};
use crate::api::policy::LifecyclePolicy;
use crate::api::pool::Tier;
use crate::api::reason::Reason;
use crate::api::rebalance::PoolRebalance;
use crate::engine::audit::Source;
use crate::engine::control::{Context, Fence, Health, State};
use crate::engine::expiry::{Options, SourcePolicies, SourcePolicy};
use crate::engine::moves;
use crate::engine::status_sink::{Record, Sink, WRITE_GAP};
use crate::engine::supervisor::{BucketId, TaskContext, TaskFailure};
use crate::operator::Operator;
use crate::operator::cache::{Name, name_of};
use crate::operator::caches::buckets_of;
use crate::operator::cluster::{ApiError, Cluster, subject_of};
use crate::operator::control::LiveControl;
use crate::operator::gateways::Place;
use crate::operator::move_spec::Outline;
use crate::operator::pools::Link;
use crate::operator::status::update_bucket;
use crate::operator::turns::Lane;
use crate::operator::world::{Pause, World, outside_window, unfit};

#[derive(Clone, PartialEq)]
pub struct MoveTask {
    /// The BucketMove's name and uid.
    resource: (Name, Option<String>),
    owner: SubjectRef,
    bucket: BucketId,
    pub spec: DecommissionSpec,
    spec_hash: i64,
    pub work: Result<Work, Pause>,
    /// What it takes to settle a switch while there is no work, if both pools can be reached.
    standby: Option<Work>,
}

#[derive(Clone, PartialEq)]
pub struct Work {
    source: Link,
    target: Link,
    report: Option<Link>,
    tiers: Vec<(Link, Tier)>,
    fence: Fence,
    target_has_policy: bool,
    /// The source's, and the target's.
    places: [Place; 2],
}

impl Work {
    /// The two pools and nothing else, which is enough to settle a switch.
    fn between(world: &World, from: &BucketId, to: &BucketId) -> Result<Self, Pause> {
        let (source, target) = (world.link(&from.namespace, &from.pool)?, world.link(&to.namespace, &to.pool)?);
        let places = [world.pool(&from.namespace, &from.pool)?, world.pool(&to.namespace, &to.pool)?].map(Place::of);
        let (report, tiers, fence, target_has_policy) = Default::default();
        Ok(Self { source, target, report, tiers, fence, target_has_policy, places })
    }
}

impl MoveTask {
    /// `policies` are the source bucket's.
    pub fn new(world: &World, one: &BucketMove, outline: &Outline, policies: &[PolicyVersion]) -> Self {
        let ([bucket, target_bucket], owner) = (buckets_of(one), one.spec.subject_ref.clone());
        let (spec, spec_hash) = (outline.spec.for_bucket(&bucket.bucket), outline.spec.hash_for(&bucket.bucket));
        let work = || {
            let namespace = &bucket.namespace;
            if spec.suspend {
                return Err(Pause::Suspended);
            }
            if !outline.asks_for(&one.spec) {
                let message = format!("The move does not ask for BucketMove {}. Delete it.", one.name_any());
                return Err(unfit(State::Stalled, Reason::InvalidResource, message));
            }
            // A name that is misspelt must not let the bucket that was meant go on with the rest.
            if let Some(name) = &outline.unknown {
                let message = format!(
                    "spec.bucketStages or spec.rollBack names {name:?}, which is not a bucket of this move. Correct or remove it."
                );
                return Err(unfit(State::Stalled, Reason::UnknownBucket, message));
            }
            let sides = Work::between(world, &bucket, &target_bucket)?;
            let report = spec.report.as_ref().map(|report| world.link(namespace, &report.pool_ref.name)).transpose()?;
            let tiers = world.pool(namespace, &bucket.pool)?.spec.tiers.iter();
            let tiers = tiers
                .map(|tier| Ok((world.link(namespace, &tier.pool_ref.name)?, tier.clone())))
                .collect::<Result<_, _>>()?;
            world.open(namespace, &[&bucket.pool, &target_bucket.pool])?;
            let pools = vec![sides.source.uid.clone(), sides.target.uid.clone()];
            let fence = Fence { policies: policies.to_vec(), pools, subject: Some((owner.uid.clone(), spec_hash)) };
            let target_has_policy = world.policies.count(&target_bucket.to_string()) > 0;
            Ok(Work { report, tiers, fence, target_has_policy, ..sides })
        };
        let work = work();
        let has_switch = one.state().is_some_and(|entry| entry.switch.is_some());
        let standby =
            (work.is_err() && has_switch).then(|| Work::between(world, &bucket, &target_bucket).ok()).flatten();
        Self { resource: (name_of(&one.metadata), one.uid()), owner, bucket, spec, spec_hash, work, standby }
    }

    pub fn links(&self) -> Vec<&Link> {
        self.work.iter().flat_map(|work| [&work.source, &work.target].into_iter().chain(&work.report)).collect()
    }

    pub async fn run(&self, operator: &Arc<Operator>, task: &TaskContext) -> Result<(), TaskFailure> {
        let (cluster, ((namespace, name), uid)) = (&operator.cluster, &self.resource);
        let live = task.cancel.race(cluster.call(cluster.api::<BucketMove>(namespace).get(name))).await??;
        let status = live.status.clone().filter(|_| live.uid() == *uid).ok_or(TaskFailure::Behind)?;
        let (mut entry, is_new_spec) = (status.bucket, status.observed_spec != Some(self.spec_hash));
        // The last look may reopen the bucket before this replica has seen it Complete, so the task keeps asking.
        if entry.phase == MovePhase::Complete {
            return Err(TaskFailure::Behind);
        }
        if task.sharing.loan().is_some() {
            let work = self.work.as_ref().map_err(|_| TaskFailure::Behind)?;
            let (context, job) = self.begin(operator, task, work, entry).await?;
            return moves::help(context, job).boxed().await;
        }
        let recorder = Recorder {
            cluster: cluster.clone(),
            task: task.clone(),
            known: live.into(),
            follows: (self.spec.stage, self.spec_hash),
            links: self.links().into_iter().cloned().collect(),
        };
        let health = match &self.work {
            Ok(work) => return self.work(operator, task, work, recorder, entry, is_new_spec).await,
            Err(Pause::Starting | Pause::HeldByMove { .. }) => return Ok(()),
            Err(Pause::Suspended) => Health::new(State::Stalled, Reason::Suspended, "spec.suspend is true."),
            Err(Pause::OutsideWindow { until }) => outside_window(*until),
            Err(Pause::Unfit(health)) => health.clone(),
        };
        entry.set_health(&health);
        if let Some(progress) = &mut entry.progress {
            (progress.bytes_per_second, progress.rate, progress.estimated_completion_time) = (None, None, None);
        }
        recorder.record(&entry, &health).await?;
        if let Some(work) = &self.standby {
            let context = self.control(operator, task).context(task, &work.fence, Source::Decommission);
            moves::settle_switch(context.clone(), self.job(operator, task, &context, work, entry, Vec::new())?).await;
        }
        Ok(())
    }

    async fn work(
        &self,
        operator: &Arc<Operator>,
        task: &TaskContext,
        work: &Work,
        recorder: Recorder,
        mut entry: BucketStatus,
        is_new_spec: bool,
    ) -> Result<(), TaskFailure> {
        if is_new_spec {
            entry.set_health(&Health::starting());
        }
        let (context, job) = self.begin(operator, task, work, entry).await?;
        if is_new_spec {
            recorder.record(&job.status, &Health::starting()).await?;
        }
        let sink = Arc::new(Sink::new(recorder, WRITE_GAP));
        sink.drive(moves::run(context, job, sink.clone()).boxed()).await?;
        // If it was the recorder that stopped it, at Complete, the task is run again.
        task.ended().and(Err(TaskFailure::Behind))
    }

    async fn begin(
        &self,
        operator: &Arc<Operator>,
        task: &TaskContext,
        work: &Work,
        entry: BucketStatus,
    ) -> Result<(Context, moves::Job), TaskFailure> {
        let control = self.control(operator, task);
        // Read before the fence is checked, so that they are the generations that it names.
        let policies = task.cancel.race(operator.cluster.policies_of(&self.bucket)).await??;
        // A move that started on an outdated fence would take it for a change of policy.
        if task.cancel.race(control.read_fence()).await?? != work.fence {
            return Err(TaskFailure::Behind);
        }
        let (_, source, _) = self.of_owner(operator).ok_or(TaskFailure::Behind)?;
        let context = control.context(task, &work.fence, source);
        let policies = policies.iter().flatten().map(|policy| source_policy(policy)).collect();
        let job = self.job(operator, task, &context, work, entry, policies)?;
        Ok((context, job))
    }

    fn control(&self, operator: &Arc<Operator>, task: &TaskContext) -> Arc<LiveControl> {
        let pools = vec![self.spec.source_pool_ref.name.clone(), self.spec.target_pool_ref.name.clone()];
        let lane = if self.spec.stage == Stage::Cutover { Lane::Cutover } else { Lane::Move };
        LiveControl::new(lane, operator, task, self.bucket.clone(), self.owner.clone(), pools)
    }

    fn job(
        &self,
        operator: &Operator,
        task: &TaskContext,
        context: &Context,
        work: &Work,
        entry: BucketStatus,
        policies: Vec<SourcePolicy>,
    ) -> Result<moves::Job, TaskFailure> {
        let (created, _, outline) = self.of_owner(operator).ok_or(TaskFailure::Behind)?;
        let store = |link: &Link| link.store.until(task.cancel.clone());
        let tier = |(link, tier): &(Link, Tier)| moves::Tier {
            store: store(link),
            bucket: tier.bucket.clone(),
            prefix: tier.prefix.clone(),
        };
        let options = Options { executor: work.source.executor.clone(), ..Options::default() };
        Ok(moves::Job {
            spec: self.spec.clone(),
            created,
            status: entry,
            source: store(&work.source),
            target: store(&work.target),
            report: work.report.as_ref().map(store),
            tiers: work.tiers.iter().map(tier).collect(),
            moved_buckets: outline.buckets.clone(),
            target_names: outline.targets.clone(),
            expiry: Arc::new(SourcePolicies::new(context, store(&work.source), policies, &options)),
            target_has_policy: work.target_has_policy,
            buffers: operator.buffers.clone(),
            gateways: Some(operator.fleets.gateways([&work.source, &work.target], &work.places, &task.lease)),
        })
    }

    /// When the move was made, on whose behalf it works, and all of its buckets.
    fn of_owner(&self, operator: &Operator) -> Option<(Timestamp, Source, Arc<Outline>)> {
        let world = World::of(operator);
        let of: &PoolDecommission = world.owner_of(world.bucket_moves.get(&self.resource.0)?.as_ref().ok()?)?;
        let rebalancing = of.owner_references().iter().any(|owner| owner.kind == PoolRebalance::kind(&()));
        let source = if rebalancing { Source::Rebalance } else { Source::Decommission };
        Some((of.creation_timestamp()?.0, source, world.outline(of)?))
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

struct Recorder {
    cluster: Cluster,
    task: TaskContext,
    known: tokio::sync::Mutex<BucketMove>,
    /// The stage, and the hash of the spec.
    follows: (Stage, i64),
    links: Vec<Link>,
}

#[async_trait]
impl Record for Recorder {
    type Status = BucketStatus;

    async fn record(&self, entry: &BucketStatus, _: &Health) -> Result<(), ApiError> {
        self.links.iter().for_each(|link| link.heed(&entry.health()));
        let (stage, hash) = self.follows;
        let known = &mut *self.known.lock().await;
        update_bucket(&self.cluster, &self.task.lease, known, |status| {
            (status.stage, status.observed_spec, status.bucket) = (Some(stage), Some(hash), entry.clone());
        })
        .await?;
        if entry.phase == MovePhase::Complete {
            self.task.cancel.cancel();
        }
        Ok(())
    }
}
