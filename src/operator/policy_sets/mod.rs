//! What a LifecyclePolicySet means: which buckets it selects, which policies it should have, and how they add up.
//!
//! The commands and the executor select buckets with the same code as the operator.

pub(super) mod fleet;
mod selection;
mod selector;
pub(super) mod summary;
#[cfg(test)]
mod tests;

use kube::Resource;
use kube::api::ObjectMeta;

pub use self::selection::{LISTING_GAP, Selection};
pub use self::selector::Selector;
use crate::api::names;
use crate::api::policy_set::LifecyclePolicySet;

/// The set that a policy says it is from, by its label or else by its owner.
pub(super) fn set_of(policy: &ObjectMeta) -> Option<&str> {
    let mut owners = policy.owner_references.iter().flatten();
    let owner = owners.find(|owner| owner.kind == LifecyclePolicySet::kind(&())).map(|owner| &owner.name);
    policy.labels.as_ref().and_then(|labels| labels.get(names::POLICY_SET)).or(owner).map(String::as_str)
}
