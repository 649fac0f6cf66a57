//! The work that should run on one bucket: its policies, its move, and how the move holds the policies.
//!
//! It is worked out whole, whichever resource changed. An edit of a policy so stops the bucket's move in the same step.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use kube::ResourceExt;
use parking_lot::Mutex;

use crate::api::PolicyVersion;
use crate::api::bucket_move::BucketMove;
use crate::api::decommission::{BucketStatus, MovePhase, PoolDecommission};
use crate::api::reason::Reason;
use crate::core::migration::claim::Side;
use crate::engine::control::State;
use crate::engine::moves::summary::{holds_policies, holds_without_tags};
use crate::engine::supervisor::{BucketId, Work};
use crate::operator::Operator;
use crate::operator::cache::Name;
use crate::operator::caches::{BY_CLAIM, arriving_at, buckets_of, listed_in};
use crate::operator::cluster::{metadata, version_of};
use crate::operator::tasks::Task;
use crate::operator::tasks::bucket_move::MoveTask;
use crate::operator::tasks::policy::PolicyTask;
use crate::operator::world::{Pause, World, unfit};

/// A kind and a name.
type Resource = (&'static str, Name);

/// The buckets that each resource bore on when it was last reconciled.
#[derive(Default)]
pub struct Declared(Mutex<BTreeMap<Resource, Vec<BucketId>>>);

impl Declared {
    /// Tells the supervisor the work of these buckets, and of those that the resource no longer bears on.
    pub fn update(&self, operator: &Operator, resource: Resource, buckets: Vec<BucketId>) {
        // Held throughout, so that an older view never lands on a newer one.
        let mut declared = self.0.lock();
        let before = declared.remove(&resource).unwrap_or_default();
        let world = World::of(operator);
        if world.policies.count(BY_CLAIM) > 0 {
            operator.cluster.heed_claims();
        }
        let mut concerned: BTreeSet<_> = before.into_iter().chain(buckets.iter().cloned()).collect();
        // A move tells whether its target has a policy.
        let arriving = concerned.iter().flat_map(|bucket| world.bucket_moves.under(&arriving_at(bucket)).flatten());
        let sources: Vec<_> = arriving.flat_map(|one| buckets_of(one)).collect();
        concerned.extend(sources);
        for bucket in &concerned {
            operator.supervisor.want(bucket, work_of(&world, bucket));
        }
        declared.extend((!buckets.is_empty()).then_some((resource, buckets)));
    }
}

/// A BucketMove that is under way.
struct Moving<'a> {
    one: &'a BucketMove,
    of: &'a PoolDecommission,
    entry: &'a BucketStatus,
}

fn moving<'a>(world: &'a World, key: &str) -> Vec<Moving<'a>> {
    let under_way = |one: &'a Arc<BucketMove>| {
        Some(Moving { one, of: world.owner_of(one)?, entry: one.state().filter(|it| it.phase != MovePhase::Complete)? })
    };
    world.bucket_moves.under(key).flatten().filter_map(under_way).collect()
}

fn work_of(world: &World, bucket: &BucketId) -> Work<Task> {
    let (key, namespace, mut work) = (bucket.to_string(), &bucket.namespace, Work::new());
    let versions: Vec<_> = world.policies.under(&key).map(metadata).map(version_of).collect();
    let mut rivals = moving(world, &key);
    // One that has claimed the bucket keeps it, even from an older allBuckets move that has only now found it.
    rivals.sort_by_key(|it| (it.entry.claim.is_none(), it.of.creation_timestamp(), it.of.name_any()));
    let mut hold = None;
    for (rank, rival) in rivals.iter().enumerate() {
        let Some(outline) = world.outline(rival.of) else { continue };
        let mut task = MoveTask::new(world, rival.one, &outline, &versions);
        match rank {
            0 => hold = hold_of(rival, &task, &versions),
            _ => task.work = Err(outranked(bucket, rivals[0].of)),
        }
        work.insert(format!("PoolDecommission/{namespace}/{}", rival.of.name_any()), Task::BucketMove(Box::new(task)));
    }
    let sides =
        [(rivals.into_iter().take(1).collect(), Side::Source), (moving(world, &arriving_at(bucket)), Side::Target)];
    let hold = hold.or_else(|| sides.iter().find_map(|(moves, side)| hold_without_tags(moves, *side)));
    let hold = hold.or_else(|| lacks_bucket_move(world, bucket).then_some(Pause::Starting));
    for policy in world.policies.under(&key) {
        let name = format!("LifecyclePolicy/{namespace}/{}", version_of(metadata(policy)).name);
        work.insert(name, Task::Policy(PolicyTask::new(world, bucket, policy, &versions, hold.as_ref())));
    }
    work
}

fn hold_of(first: &Moving, task: &MoveTask, policies: &[PolicyVersion]) -> Option<Pause> {
    let message = holds_policies(&task.spec, first.entry, policies)?;
    Some(Pause::HeldByMove { by: first.of.name_any(), message })
}

fn hold_without_tags(moves: &[Moving], side: Side) -> Option<Pause> {
    let holder = moves.iter().find(|it| holds_without_tags(it.entry).any(|held| held == side))?;
    let message = "The bucket's policies wait until the move is Complete or Retained.".to_owned();
    Some(Pause::HeldByMove { by: holder.of.name_any(), message })
}

/// Whether a move has the bucket in its status and no BucketMove for it yet. It may turn out to hold the policies.
fn lacks_bucket_move(world: &World, bucket: &BucketId) -> bool {
    world.moves.under(&bucket.to_string()).flatten().any(|of| {
        let is_its = |one: &Arc<BucketMove>| of.metadata.uid.as_ref() == Some(&one.spec.subject_ref.uid);
        let mut sources = listed_in(of).filter(|sides| sides.contains(bucket)).map(|[source, _]| source);
        sources.any(|source| !world.bucket_moves.under(&source.to_string()).flatten().any(is_its))
    })
}

fn outranked(bucket: &BucketId, first: &PoolDecommission) -> Pause {
    let message = format!(
        "PoolDecommission {} is already moving bucket {}. Let it complete, or delete one of the two.",
        first.name_any(),
        bucket.bucket
    );
    unfit(State::Stalled, Reason::BucketInAnotherMove, message)
}
