//! Binds a LifecyclePolicy to the bucket of its ObjectBucketClaim. It is bound to one bucket in its life.

use std::sync::Arc;
use std::time::Duration;

use kube::ResourceExt;
use kube::runtime::controller::Action;

use super::Reconciled;
use crate::api::policy::LifecyclePolicy;
use crate::api::policy_status::PolicyStatus;
use crate::api::reason::Reason;
use crate::cancel::Cancellation;
use crate::engine::control::{Health, State};
use crate::operator::claimed_bucket::BOUND;
use crate::operator::cluster::ApiError;
use crate::operator::status::StatusWriter;
use crate::operator::{Operator, claims, conditions};

/// Claims are polled, because their CRD may be absent or come later.
const BOUND_GAP: Duration = Duration::from_secs(15);
const UNBOUND_GAP: Duration = Duration::from_secs(3);

pub async fn bind(operator: &Arc<Operator>, term: &Cancellation, policy: &LifecyclePolicy, claim: &str) -> Reconciled {
    let (was_bound, generation) = (!policy.spec.bucket.is_empty(), policy.metadata.generation.unwrap_or_default());
    let about = |state, reason, rest: &str| Health::new(state, reason, format!("ObjectBucketClaim {claim} {rest}."));
    let found = match claims::bucket_of(&operator.cluster, &policy.namespace().unwrap_or_default(), claim).await {
        Ok(found) => found.map_err(|why| about(State::Reconciling, Reason::ClaimNotBound, &why)),
        // A failed read changes nothing.
        Err(error) if was_bound => return Err(error),
        Err(error) => {
            let is_refused = matches!(error, ApiError::Forbidden(_) | ApiError::NotGranted(_));
            let state = if is_refused { State::Stalled } else { State::Reconciling };
            Err(about(state, Reason::ClaimUnreadable, &format!("cannot be read: {error}")))
        }
    };
    let edit = |status: &mut PolicyStatus| {
        let health = match &found {
            Ok(bucket) if status.bucket.is_empty() || status.bucket == *bucket => {
                status.bucket.clone_from(bucket);
                let bound = about(State::Ready, Reason::ClaimBound, &format!("has bucket {bucket}"));
                return conditions::set(&mut status.conditions, BOUND, true, &bound, generation);
            }
            Ok(bucket) => {
                let rest = format!(
                    "now has bucket {bucket}, and this policy is for {}. If that is meant, create the policy anew",
                    status.bucket
                );
                about(State::Stalled, Reason::ClaimChanged, &rest)
            }
            Err(health) => health.clone(),
        };
        // With no bucket it has no task to write its status.
        status.observed_generation = status.observed_generation.max(generation);
        conditions::set(&mut status.conditions, BOUND, false, &health, generation);
        conditions::show(&mut status.conditions, &health, generation);
    };
    StatusWriter::new::<LifecyclePolicy>(operator, term, &policy.metadata).update_unless(&policy.status, edit).await?;
    Ok(Action::requeue(if was_bound { BOUND_GAP } else { UNBOUND_GAP }))
}
