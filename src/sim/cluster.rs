//! What the simulated API server holds.

use std::collections::BTreeMap;
use std::sync::Arc;

use jiff::Timestamp;
use k8s_openapi::api::coordination::v1::Lease;
use kube::ResourceExt;

use super::rules::Policy;
use super::world::Side;
use crate::api::blocker::{LifecycleBlocker, SubjectRef};
use crate::api::decommission::{BucketStatus, DecommissionSpec};
use crate::api::policy::PolicySpec;
use crate::api::policy_status::PolicyStatus;
use crate::api::{KeySpan, PolicyVersion, names};
use crate::engine::control::Fence;
use crate::engine::supervisor::{RangeLease, holder_of};

#[derive(Clone)]
pub struct PolicyResource {
    pub subject: SubjectRef,
    pub generation: i64,
    pub meaning: Arc<Policy>,
    pub spec: Arc<PolicySpec>,
    pub status: Arc<PolicyStatus>,
    /// The ConfigMap with the change log's cursors.
    pub bookmark: Option<String>,
}

#[derive(Clone)]
pub struct MoveResource {
    pub subject: SubjectRef,
    pub generation: i64,
    pub created: Timestamp,
    pub spec: DecommissionSpec,
    pub status: BucketStatus,
}

#[derive(Clone, Default)]
pub struct Cluster {
    /// In order of name.
    pub policies: Vec<PolicyResource>,
    pub moving: Option<MoveResource>,
    pub blockers: BTreeMap<String, LifecycleBlocker>,
    pub leases: BTreeMap<String, Arc<Lease>>,
}

pub fn replica_in(identity: &str) -> Option<u64> {
    identity.strip_prefix('r')?.split('_').next()?.parse().ok()
}

impl Cluster {
    /// The replica that the Lease of this side's bucket names.
    pub fn holder(&self, side: Side) -> Option<u64> {
        replica_in(holder_of(self.leases.get(&side.bucket().lease_name())?)?)
    }

    /// The Leases that helpers hold, each with the ranges that this annotation has left, or else its order.
    pub fn lent(&self, annotation: &str) -> Vec<(RangeLease, Vec<KeySpan>)> {
        let held = |lease: &Arc<Lease>| {
            let range = RangeLease::of(lease).filter(|range| range.holder.is_some())?;
            let left = |name: &str| {
                let said: serde_json::Value = serde_json::from_str(lease.annotations().get(name)?).ok()?;
                let left = said.get("pass").map_or(&said["left"], |pass| &pass["left"]);
                (said.get("left").or(said.get("pass")))
                    .map(|_| serde_json::from_value(left.clone()).unwrap_or_default())
            };
            Some((range, left(annotation).or_else(|| left(names::ORDER))?))
        };
        self.leases.values().filter_map(held).collect()
    }

    pub fn policies_on(&self, side: Side) -> impl Iterator<Item = &PolicyResource> {
        self.policies.iter().filter(move |policy| policy.meaning.side == side)
    }

    pub fn policy(&mut self, uid: &str) -> Option<&mut PolicyResource> {
        self.policies.iter_mut().find(|policy| policy.subject.uid == uid)
    }

    pub fn blockers_of<'a>(&'a self, uid: &'a str) -> impl Iterator<Item = &'a LifecycleBlocker> {
        self.blockers.values().filter(move |blocker| blocker.spec.subject_ref.uid == uid)
    }

    pub fn versions(&self, side: Side) -> Vec<PolicyVersion> {
        let version = |PolicyResource { subject, generation, .. }: &PolicyResource| PolicyVersion {
            name: subject.name.clone(),
            uid: subject.uid.clone(),
            generation: *generation,
        };
        self.policies_on(side).map(version).collect()
    }

    pub fn fence(&self, side: Side, uid: &str) -> Fence {
        let policies = self.policies.iter().map(|policy| (&policy.subject, policy.generation));
        let mut subjects = policies.chain(self.moving.iter().map(|moving| (&moving.subject, moving.generation)));
        let subject = subjects.find(|(subject, _)| subject.uid == uid).map(|(_, number)| (uid.to_owned(), number));
        Fence { policies: self.versions(side), pools: vec![side.pool().to_owned()], subject }
    }

    /// What the garbage collector does once a resource is deleted.
    pub fn drop_blockers_of(&mut self, uid: &str) {
        self.blockers.retain(|_, blocker| blocker.spec.subject_ref.uid != uid);
    }
}
