//! Reconciles a BucketMove. Its status is written by its task, on the replica that holds its source bucket.

use std::sync::Arc;
use std::time::Duration;

use kube::runtime::controller::Action;

use super::{Context, Reconciled};
use crate::api::decommission::PoolDecommission;
use crate::operator::Operator;
use crate::operator::cache::{Change, Name, name_of};
use crate::operator::caches::buckets_of;
use crate::operator::cluster::{Seen, metadata};
use crate::operator::move_spec::was_listed;
use crate::operator::world::World;

const UNKNOWN_BUCKET_GAP: Duration = Duration::from_secs(15);

pub async fn reconcile(name: Name, context: Arc<Context>) -> Reconciled {
    let operator = &context.operator;
    let one = operator.caches.bucket_moves.get(&name).and_then(Result::ok);
    // The target too, since a move can hold the policies of both.
    context.declared.update(operator, ("BucketMove", name), one.iter().flat_map(|one| buckets_of(one)).collect());
    let world = World::of(operator);
    let outline = one.and_then(|one| world.outline(world.owner_of(&one)?));
    // An `allBuckets` move may yet find the bucket that `bucketStages` names.
    let waits = outline.is_some_and(|outline| outline.unknown.is_some());
    Ok(if waits { Action::requeue(UNKNOWN_BUCKET_GAP) } else { Action::await_change() })
}

/// A move's buckets, when what it asks of them may have changed.
pub fn woken_by(operator: &Operator, change: &Change<PoolDecommission>) -> Vec<Name> {
    let is_listed = |seen: &Seen<PoolDecommission>| seen.iter().flat_map(|of| &of.status).any(was_listed);
    if change.is_of_status_alone() && change.old.iter().any(is_listed) == change.new.iter().any(is_listed) {
        return Vec::new();
    }
    let all = operator.caches.bucket_moves.read();
    let own = change.sides().filter_map(|seen| metadata(seen).uid.as_ref()).flat_map(|uid| all.under(uid));
    own.map(|one| name_of(metadata(one))).collect()
}
