//! Reconciles a LifecyclePolicy. Its status is written by its task, on the replica that holds its bucket.

use std::sync::Arc;

use kube::runtime::controller::Action;

use super::{Context, Reconciled, binding};
use crate::operator::cache::Name;
use crate::operator::caches::bucket_of;

pub async fn reconcile(name: Name, context: Arc<Context>) -> Reconciled {
    let seen = context.operator.caches.policies.get(&name);
    let bucket = seen.as_ref().map(bucket_of).filter(|id| !id.bucket.is_empty());
    context.declared.update(&context.operator, ("LifecyclePolicy", name), bucket.iter().cloned().collect());
    // One that has no bucket has no task to show that it does not decode.
    let policy = if bucket.is_some() { seen.and_then(Result::ok) } else { context.validate(seen).await? };
    let Some((policy, term)) = policy.zip(context.term()) else { return Ok(Action::await_change()) };
    match &policy.spec.bucket_claim_ref {
        Some(claim) => binding::bind(&context.operator, &term, &policy, &claim.name).await,
        None => Ok(Action::await_change()),
    }
}
