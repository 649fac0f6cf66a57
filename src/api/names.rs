//! Every label and annotation that the operator reads or writes.

use sha2::{Digest, Sha256};

use super::blocker::SubjectRef;

pub const MANAGED_BY: (&str, &str) = ("app.kubernetes.io/managed-by", "sluice");

/// On a LifecyclePolicy: a new value asks for a scan. On a LifecyclePolicySet: for a listing of the buckets.
pub const REQUESTED_AT: &str = "sluice.dev/requested-at";

/// Label on a LifecyclePolicy: the name of the LifecyclePolicySet that wrote it.
pub const POLICY_SET: &str = "sluice.dev/policy-set";

/// Label on a Lease: `replica`, `bucket` or `range`.
pub const LEASE: &str = "sluice.dev/lease";
/// On a bucket's Lease: `namespace/pool/bucket`.
pub const BUCKET: &str = "sluice.dev/bucket";
/// On a bucket's or a range's Lease: an earlier holder's write may still be in flight.
pub const IN_DOUBT: &str = "sluice.dev/unsettled";
/// On a range's Lease: its bucket, the task that has lent it, and that task's replica.
pub const RANGE_OF: &str = "sluice.dev/range-of";
pub const TASK: &str = "sluice.dev/task";
pub const LENDER: &str = "sluice.dev/lender";
/// On a range's Lease: how the loan stands, what the helper is to do, and what it has done.
pub const STANDING: &str = "sluice.dev/standing";
pub const ORDER: &str = "sluice.dev/order";
pub const REPORT: &str = "sluice.dev/report";
/// On a replica's Lease: the one namespace that it watches. Replicas share work only with those that watch the same.
pub const SCOPE: &str = "sluice.dev/scope";
/// On a replica's Lease: it is over, and can never be renewed.
pub const ENDED: &str = "sluice.dev/ended";

/// Label on the ConfigMap that keeps a copy of a quarantined blocker: the uid of its subject.
pub const QUARANTINE_OF: &str = "sluice.dev/quarantine-of";

/// On a PoolDecommission: the stage that its PoolRebalance last gave it.
pub const GIVEN_STAGE: &str = "sluice.dev/given-stage";

pub fn replica_lease(suffix: &str) -> String {
    format!("sluice-replica-{suffix}")
}

pub fn range_lease(suffix: &str) -> String {
    format!("sluice-range-{suffix}")
}

/// A bucket's Lease in a namespace named `replica` starts alike, and has more hyphens.
pub fn is_replica_lease(name: &str) -> bool {
    name.strip_prefix(&replica_lease("")).is_some_and(|suffix| !suffix.contains('-'))
}

pub fn bucket_move(of: &SubjectRef, bucket: &str) -> String {
    hashed(&format!("{}/{bucket}", of.name), &format!("{}/{bucket}", of.uid))
}

/// The policy that a set gives a bucket. It has at most 63 characters.
pub fn set_policy(set: &str, bucket: &str) -> String {
    derived(&format!("{set}/{bucket}"))
}

/// A valid resource name that starts like `text` and differs wherever `text` does.
pub fn derived(text: &str) -> String {
    hashed(text, text)
}

fn hashed(text: &str, identity: &str) -> String {
    const MAX_STEM: usize = 46;
    let plain = |letter: char| if letter.is_ascii_alphanumeric() { letter.to_ascii_lowercase() } else { '-' };
    let stem: String = text.chars().map(plain).take(MAX_STEM).collect();
    format!("{}-{}", stem.trim_matches('-'), hex::encode(&Sha256::digest(identity)[..8]))
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_derived_name_is_a_stored_format() {
        assert_eq!(super::derived("sluice/storage/old/Logs_1"), "sluice-storage-old-logs-1-3617758dbc3b387e");
    }
}
