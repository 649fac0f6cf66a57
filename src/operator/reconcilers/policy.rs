//! Reconciles a LifecyclePolicy. Its status is written by its task, on the replica that holds its bucket.

use std::sync::Arc;

use kube::runtime::controller::Action;

use super::{Context, Reconciled};
use crate::operator::cache::Name;
use crate::operator::caches::bucket_of;

pub async fn reconcile(name: Name, context: Arc<Context>) -> Reconciled {
    let buckets = context.operator.caches.policies.get(&name).iter().map(bucket_of).collect();
    context.declared.update(&context.operator, ("LifecyclePolicy", name), buckets);
    Ok(Action::await_change())
}
