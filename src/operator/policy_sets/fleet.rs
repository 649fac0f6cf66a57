//! Takes a set, what is known of its pool's buckets and the policies that exist, and gives the next step for each bucket.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use kube::ResourceExt;

use super::{Selection, Selector};
use crate::api::names;
use crate::api::policy::{LifecyclePolicy, PolicySpec};
use crate::api::policy_set::{LifecyclePolicySet, SpareReason};
use crate::engine::control::Health;

/// What is known of the pool's buckets. A listing counts only for the generation under which it was begun: a person who
/// untags a bucket and then tightens the rules does not mean the new ones for it.
#[derive(Clone, Debug, PartialEq)]
pub enum Listing {
    Awaited,
    Failed(Health),
    Done(Selection),
}

/// In the order in which they are taken: what stops deletes comes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Step {
    Delete,
    /// An edit cannot be left waiting for an answer, with the old rules at work.
    Suspend,
    Update,
    Create,
    Keep,
    /// The policy's name is someone else's.
    Yield,
}

pub struct Member {
    pub bucket: String,
    pub policy: Option<Arc<LifecyclePolicy>>,
    pub step: Step,
}

pub struct Fleet {
    /// In order of bucket.
    pub members: Vec<Member>,
    pub skipped: BTreeMap<String, SpareReason>,
}

pub struct Facts<'a> {
    pub set: &'a LifecyclePolicySet,
    pub selector: &'a Selector,
    pub listing: &'a Listing,
    /// The set's policies, by bucket.
    pub policies: BTreeMap<String, Arc<LifecyclePolicy>>,
    /// The pool's buckets that hold data for other resources.
    pub reserved: BTreeMap<String, SpareReason>,
    /// Whether any policy has this name.
    pub exists: &'a dyn Fn(&str) -> bool,
}

/// The set that may change a policy. It goes by names and not by uid, so that a restored set finds its policies again,
/// and a copy that someone has made of one is left alone.
pub fn manager_of(policy: &LifecyclePolicy) -> Option<&String> {
    let set = policy.labels().get(names::POLICY_SET)?;
    (policy.name_any() == names::set_policy(set, &policy.spec.bucket)).then_some(set)
}

impl Facts<'_> {
    pub fn fleet(&self) -> Fleet {
        let (mut buckets, mut skipped) = (self.policies.keys().collect::<BTreeSet<_>>(), BTreeMap::new());
        if let Listing::Done(selection) = self.listing {
            buckets.extend(&selection.matching);
            skipped.extend(selection.misnamed.iter().map(|name| (name.clone(), SpareReason::InvalidName)));
            let reserved = self.reserved.iter().filter(|(name, _)| selection.matching.contains(*name));
            skipped.extend(reserved.map(|(name, reason)| (name.clone(), *reason)));
        }
        let member = |bucket: &String| {
            Some(Member {
                step: self.step(bucket)?,
                bucket: bucket.clone(),
                policy: self.policies.get(bucket).cloned(),
            })
        };
        Fleet { members: buckets.into_iter().filter_map(member).collect(), skipped }
    }

    /// `None` if that is unknown.
    fn is_selected(&self, bucket: &str) -> Option<bool> {
        match self.listing {
            _ if self.reserved.contains_key(bucket) || !self.selector.matches_name(bucket) => Some(false),
            Listing::Done(selection) if selection.unread.contains_key(bucket) => None,
            Listing::Done(selection) => Some(selection.matching.contains(bucket)),
            // Only buckets that have a policy are asked about, and one whose bucket is gone does no harm.
            Listing::Awaited | Listing::Failed(_) => (!self.selector.reads_tags()).then_some(true),
        }
    }

    fn step(&self, bucket: &str) -> Option<Step> {
        let (set, is_selected) = (self.set, self.is_selected(bucket));
        let Some(policy) = self.policies.get(bucket) else {
            let is_taken = (self.exists)(&names::set_policy(&set.name_any(), bucket));
            return (is_selected == Some(true)).then_some(if is_taken { Step::Yield } else { Step::Create });
        };
        let is_owned = policy.owner_references().iter().any(|owner| Some(&owner.uid) == set.metadata.uid.as_ref());
        let unless_it_is = |spec: PolicySpec, step| if is_owned && policy.spec == spec { Step::Keep } else { step };
        let wanted = set.spec.policy_for(bucket);
        let is_edited = set.status.as_ref().map(|status| status.observed_generation) != set.metadata.generation;
        Some(match is_selected {
            // An earlier set of this name has left it, and a policy's pool cannot be changed.
            _ if policy.spec.pool_ref != wanted.pool_ref => Step::Delete,
            Some(false) => Step::Delete,
            Some(true) => unless_it_is(wanted, Step::Update),
            None if wanted.idle_because().is_some() => unless_it_is(wanted, Step::Update),
            None if is_edited && *self.listing != Listing::Awaited && !policy.spec.suspend => Step::Suspend,
            None => Step::Keep,
        })
    }
}

impl Member {
    pub fn needs_write(&self) -> bool {
        self.step < Step::Keep
    }

    /// Whether no delete that was decided under an earlier spec can be sent. A new policy has had none.
    pub fn is_in_force(&self) -> bool {
        self.policy.as_ref().is_none_or(|policy| {
            self.step == Step::Keep && (policy.metadata.generation == Some(1) || is_observed(policy))
        })
    }
}

pub fn is_observed(policy: &LifecyclePolicy) -> bool {
    policy.status.as_ref().map(|status| status.observed_generation) == policy.metadata.generation
}
