//! A walk's fence: recorded when it begins, read again before each batch, and approved by a person when it changes.

use async_trait::async_trait;
use jiff::SignedDuration;
use sha2::{Digest, Sha256};

use super::claiming::Tag;
use super::{Move, Stop, Task};
use crate::api::blocker::{BlockerReason, BlockerSpec, Phase, Resolution, Stream};
use crate::api::decommission::{OnPolicyChange, Walk};
use crate::api::reason::Reason;
use crate::core::migration::claim::{Side, State};
use crate::engine::FenceError;
use crate::engine::TaskError;
use crate::engine::blockers::{Blockers, Failure};
use crate::engine::deleter::FenceCheck;
use crate::store::{self, Bucket, BucketConfig};

/// Policies that appear this soon after the move came with it, in one apply, and are no change of mind.
const APPLIED_TOGETHER: SignedDuration = SignedDuration::from_secs(3);

impl Task {
    pub(super) async fn native_rules(
        &self,
        source: &Bucket,
        target: Option<&Bucket>,
    ) -> store::Result<[Option<String>; 2]> {
        let from = self.job.source.bucket_config(&source.name, BucketConfig::Lifecycle);
        let to = async {
            let Some(target) = target else { return Ok(None) };
            self.job.target.bucket_config(&target.name, BucketConfig::Lifecycle).await
        };
        Ok(tokio::try_join!(biased; from, to)?.into())
    }

    pub(super) fn fence_hash(&self, native_rules: &[Option<String>; 2]) -> String {
        let fence = &self.context.fence;
        hex::encode(&Sha256::digest(serde_json::json!([fence.policies, fence.pools, native_rules]).to_string())[..8])
    }

    /// Whether a policy change has stopped the walk. Only `enter_walk` may end that, whatever the stage has become.
    pub(super) fn is_stopped(&self) -> bool {
        self.tracker.read(|status| status.walk.as_ref().is_some_and(|walk| walk.stopped))
    }

    pub(super) fn end_walk(&self) {
        self.tracker.update(|status| (status.walk, status.pass) = (None, None));
    }
}

impl Move<'_> {
    /// Begins a walk, or goes on with the one in progress if it still stands on the same fence.
    pub(super) async fn enter_walk(&self, blockers: &mut Blockers) -> Result<(), Stop> {
        let Task { context, tracker, job, .. } = self.task;
        let hash = self.task.fence_hash(&self.native_rules);
        let live = &context.fence.policies;
        let (walk, recorded) = tracker.read(|status| (status.walk.clone(), status.policies.clone()));
        if walk.as_ref().is_some_and(|walk| walk.fence == hash && !walk.stopped) {
            return Ok(blockers.supersede(BlockerReason::PolicyChanged, None).await?);
        }
        let arrived_together = self.state == State::Copying
            && context.control.now().duration_since(job.created) < APPLIED_TOGETHER
            && live.len() > recorded.len()
            && recorded.iter().all(|policy| live.contains(policy));
        if let Some(walk) = walk.filter(|_| job.spec.on_policy_change == OnPolicyChange::Block && !arrived_together) {
            let what = if recorded == *live {
                "A pool, or a bucket's own lifecycle configuration,"
            } else {
                "A LifecyclePolicy"
            };
            let failure = Failure {
                spec: BlockerSpec {
                    stream: Stream::Migration,
                    reason: BlockerReason::PolicyChanged,
                    policies: live.clone(),
                    ..BlockerSpec::default()
                },
                salt: format!("{}>{hash}", walk.fence),
                message: format!(
                    "{what} changed while bucket {} was being moved, so the move has stopped and the source is kept. \
                     Check the change, then set resolution to Resume to walk the bucket again under it.",
                    self.source.name
                ),
                last_error: String::new(),
            };
            let approved = |blocker: &crate::api::blocker::LifecycleBlocker| {
                blocker.phase() == Phase::Open && blocker.resolution() == Resolution::Resume
            };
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
}

#[async_trait]
impl FenceCheck for Move<'_> {
    /// Whether all that the step began with still holds. The cluster is asked last, nearest to the deletes.
    async fn check_fence(&self) -> Result<(), TaskError> {
        let (native_rules, source_tag, target_tag, source, target) = tokio::try_join!(
            biased;
            self.task.native_rules(&self.source, Some(&self.target)),
            Tag::read(self.from(), &self.source.name),
            Tag::read(self.to(), &self.target.name),
            self.from().bucket(&self.source.name),
            self.to().bucket(&self.target.name),
        )?;
        let ours = |tag: &Tag, side| *tag == Tag::Unsupported || tag.state_in(&self.id, side) == Some(self.state);
        let context = &self.task.context;
        let unchanged = ours(&source_tag, Side::Source)
            && ours(&target_tag, Side::Target)
            && (&native_rules, &source, &target) == (&self.native_rules, &self.source, &self.target)
            && context.cancel.race(context.control.fence()).await?? == context.fence;
        if unchanged { Ok(()) } else { Err(FenceError::Changed.into()) }
    }
}
