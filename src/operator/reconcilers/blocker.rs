//! Reconciles a LifecycleBlocker: deletes it a day after it was resolved. Its answers are for its subject's task.

use std::sync::Arc;
use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
use kube::runtime::controller::Action;

use super::{Context, Reconciled};
use crate::api::blocker::{LifecycleBlocker, Phase};
use crate::operator::cache::Name;
use crate::operator::cluster::unchanged;

const KEEP_RESOLVED: SignedDuration = SignedDuration::from_hours(24);

pub async fn reconcile(name: Name, context: Arc<Context>) -> Reconciled {
    let (cluster, seen) = (&context.operator.cluster, context.operator.caches.blockers.get(&name));
    let resolved = seen.and_then(Result::ok).filter(|blocker| blocker.phase() == Phase::Resolved);
    let Some((blocker, _)) = resolved.zip(context.term()) else { return Ok(Action::await_change()) };
    let Some(since) = blocker.status.as_ref().and_then(|status| status.resolved_time) else {
        return Ok(Action::await_change());
    };
    let left = KEEP_RESOLVED - Timestamp::now().duration_since(since).max(SignedDuration::ZERO);
    if let Ok(left) = Duration::try_from(left) {
        return Ok(Action::requeue(left));
    }
    cluster.call(cluster.api::<LifecycleBlocker>(&name.0).delete(&name.1, &unchanged(&blocker.metadata))).await?;
    Ok(Action::await_change())
}
