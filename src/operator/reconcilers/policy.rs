//! Reconciles a LifecyclePolicy. Its status is written by its task, on the replica that holds its bucket.

use std::sync::Arc;

use kube::runtime::controller::Action;

use super::{Context, Reconciled};
use crate::operator::cache::Name;
use crate::operator::caches::{arriving_at, bucket_of, buckets_of};

pub async fn reconcile(name: Name, context: Arc<Context>) -> Reconciled {
    let caches = &context.operator.caches;
    let mut buckets: Vec<_> = caches.policies.get(&name).iter().map(bucket_of).collect();
    // A move tells whether its target has a policy.
    if let Some(key) = buckets.first().map(arriving_at) {
        buckets.extend(caches.bucket_moves.read().under(&key).flatten().flat_map(|one| buckets_of(one)));
    }
    context.declared.update(&context.operator, ("LifecyclePolicy", name), buckets);
    Ok(Action::await_change())
}
