//! A move's fence: recorded when work begins, read again before each batch, and approved by a person when it changes.
//! It is also the only way to the deleter of either bucket.

use async_trait::async_trait;
use jiff::SignedDuration;
use sha2::{Digest, Sha256};

use super::claim::Tag;
use super::step::bucket_failure;
use super::{Job, Route, Stop, Task};
use crate::api::blocker::{BlockerReason, LifecycleBlocker, Phase, Resolution};
use crate::api::decommission::{OnPolicyChange, Walk};
use crate::api::reason::Reason;
use crate::core::migration::claim::Side;
use crate::engine::blockers::Blockers;
use crate::engine::control::Fence;
use crate::engine::deleter::{Deleter, FenceCheck, Fenced};
use crate::engine::{FenceError, TaskError};
use crate::store::{self, Bucket, BucketConfig};

/// Policies that appear this soon after the move came with it, in one apply, and are no change of mind.
const APPLIED_TOGETHER: SignedDuration = SignedDuration::from_secs(3);

pub async fn native_rules(job: &Job, source: &Bucket, target: &Bucket) -> store::Result<[Option<String>; 2]> {
    let from = job.source.bucket_config(&source.name, BucketConfig::Lifecycle);
    let to = job.target.bucket_config(&target.name, BucketConfig::Lifecycle);
    Ok(tokio::try_join!(biased; from, to)?.into())
}

pub fn fence_hash(fence: &Fence, native_rules: &[Option<String>; 2]) -> String {
    hex::encode(&Sha256::digest(serde_json::json!([fence.policies, fence.pools, native_rules]).to_string())[..8])
}

/// Checks the fence for one batch of deletes on the source.
pub async fn on_source<'a>(route: &'a Route<'_>) -> Result<Fenced<'a>, TaskError> {
    let Task { job, principal, .. } = route.task;
    Deleter { pool: &job.source, bucket: &route.source, principal }.fenced(route).await
}

/// The same on the side that the route leads to.
pub async fn on_target<'a>(route: &'a Route<'_>) -> Result<Fenced<'a>, TaskError> {
    let Task { job, principal, .. } = route.task;
    let pool = if route.terms.is_reversed() { &job.source } else { &job.target };
    Deleter { pool, bucket: &route.target, principal }.fenced(route).await
}

/// The target's deleter outside the claim: before it for an upload that holds nothing, and after it for the source's rules.
pub async fn unclaimed<'a>(route: &'a Route<'_>) -> Result<Fenced<'a>, TaskError> {
    let Task { job, principal, .. } = route.task;
    Deleter { pool: &job.target, bucket: &route.target, principal }.fenced(route.task).await
}

#[async_trait]
impl FenceCheck for Task {
    async fn check_fence(&self) -> Result<(), TaskError> {
        let unchanged = self.context.cancel.race(self.context.control.fence()).await?? == self.context.fence;
        if unchanged { Ok(()) } else { Err(FenceError::Changed.into()) }
    }
}

/// Records the fence in `status.walk`, or goes on with the work in progress if it stands on the same one.
pub async fn enter(route: &Route<'_>, blockers: &mut Blockers) -> Result<(), Stop> {
    let Task { context, tracker, job, .. } = route.task;
    let hash = fence_hash(&context.fence, &route.native_rules);
    let live = &context.fence.policies;
    let (walk, recorded) = tracker.read(|status| (status.walk.clone(), status.policies.clone()));
    if walk.as_ref().is_some_and(|walk| walk.fence == hash && !walk.stopped) {
        return Ok(blockers.supersede(BlockerReason::PolicyChanged, None).await?);
    }
    let arrived_together = route.is_before_cutover()
        && context.control.now().duration_since(job.created) < APPLIED_TOGETHER
        && live.len() > recorded.len()
        && recorded.iter().all(|policy| live.contains(policy));
    if let Some(walk) = walk.filter(|_| job.spec.on_policy_change == OnPolicyChange::Block && !arrived_together) {
        let what =
            if recorded == *live { "A pool, or a bucket's own lifecycle configuration," } else { "A LifecyclePolicy" };
        let message = format!(
            "{what} changed while bucket {} was being moved, so the move has stopped and the source is kept. \
                 Check the change, then set resolution to Resume to go through the bucket again under it.",
            route.source.name
        );
        let mut failure = bucket_failure(BlockerReason::PolicyChanged, &format!("{}>{hash}", walk.fence), message);
        failure.spec.policies.clone_from(live);
        let approved =
            |blocker: &LifecycleBlocker| blocker.phase() == Phase::Open && blocker.resolution() == Resolution::Resume;
        if !blockers.find(&failure).is_some_and(approved) {
            // The policies must be held before anyone can see the blocker.
            if !walk.stopped {
                tracker.update(|status| status.walk = Some(Walk { stopped: true, ..walk }));
                tracker.save().await?;
            }
            let name = blockers.raise(failure).await?;
            blockers.supersede(BlockerReason::PolicyChanged, Some(&name)).await?;
            let message =
                format!("{what} changed in the middle of the move. See `kubectl edit lifecycleblocker {name}`.");
            return Err(Stop::stalled(Reason::PolicyChanged, message));
        }
        // No unanswered blocker may be open once the policies run again.
        let answered = blockers.name(&failure);
        blockers.supersede(BlockerReason::PolicyChanged, Some(&answered)).await?;
    }
    tracker.update(|status| {
        status.walk = Some(Walk { fence: hash, stopped: false });
        status.policies.clone_from(live);
        status.pass = None;
    });
    tracker.save().await?;
    Ok(blockers.supersede(BlockerReason::PolicyChanged, None).await?)
}

/// Whether a policy change has stopped the work. Only `enter` may end that, whatever the stage has become.
pub fn is_stopped(route: &Route<'_>) -> bool {
    route.tracker.read(|status| status.walk.as_ref().is_some_and(|walk| walk.stopped))
}

/// The work is at rest, so a change of policy stops nothing.
pub fn leave(route: &Route<'_>) {
    route.tracker.update(|status| (status.walk, status.pass) = (None, None));
}

#[async_trait]
impl FenceCheck for Route<'_> {
    /// Whether all that the step began with still holds. The cluster is asked last, nearest to the deletes.
    async fn check_fence(&self) -> Result<(), TaskError> {
        let job = &self.task.job;
        let (from, to) =
            if self.terms.is_reversed() { (&self.target, &self.source) } else { (&self.source, &self.target) };
        let (rules, source_tag, target_tag, source, target) = tokio::try_join!(
            biased;
            native_rules(job, from, to),
            Tag::read(job.source.as_ref(), &from.name),
            Tag::read(job.target.as_ref(), &to.name),
            job.source.bucket_expecting(from),
            job.target.bucket_expecting(to),
        )?;
        let ours =
            |tag: &Tag, side| *tag == Tag::Unsupported || tag.state_in(&self.terms.move_id, side) == Some(self.state);
        let unchanged = ours(&source_tag, Side::Source)
            && ours(&target_tag, Side::Target)
            && (&rules, &source, &target) == (&self.native_rules, from, to);
        if unchanged { self.task.check_fence().await } else { Err(FenceError::Changed.into()) }
    }
}
