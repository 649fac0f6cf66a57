//! Takes a policy that names an ObjectBucketClaim, and gives it with the bucket from its status in its spec.
//!
//! It has that bucket only while it is `Bound`, so all else treats it as any other policy, or does not see it.

use kube::api::DynamicObject;
use serde_json::Value;

/// The type of a policy's condition.
pub const BOUND: &str = "Bound";

/// Leaves every other resource as it is.
pub fn with_claimed_bucket(mut object: DynamicObject) -> DynamicObject {
    let (spec, status) = (&object.data["spec"], &object.data["status"]);
    let is_bound = |condition: &Value| condition["type"] == BOUND && condition["status"] == "True";
    if spec["bucketClaimRef"].is_object()
        && status["conditions"].as_array().is_some_and(|conditions| conditions.iter().any(is_bound))
        && let Some(bucket) = status["bucket"].as_str().map(Value::from)
    {
        object.data["spec"]["bucket"] = bucket;
    }
    object
}
