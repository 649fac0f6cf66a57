//! Every label and annotation that the operator reads or writes.

use sha2::{Digest, Sha256};

pub const MANAGED_BY: (&str, &str) = ("app.kubernetes.io/managed-by", "sluice");

/// On a LifecyclePolicy: a new value asks for a scan.
pub const REQUESTED_AT: &str = "sluice.dev/requested-at";

/// Label on a Lease: `replica` or `bucket`.
pub const LEASE: &str = "sluice.dev/lease";
/// On a bucket's Lease: `namespace/pool/bucket`.
pub const BUCKET: &str = "sluice.dev/bucket";
/// On a bucket's Lease: an earlier holder's write may still be on the way.
pub const UNSETTLED: &str = "sluice.dev/unsettled";
/// On a replica's Lease: the one namespace that it watches. Replicas share work only with those that watch the same.
pub const SCOPE: &str = "sluice.dev/scope";
/// On a replica's Lease: it is over, and can never be renewed.
pub const ENDED: &str = "sluice.dev/ended";

/// Label on the ConfigMap that keeps a copy of a quarantined blocker: the uid of its subject.
pub const QUARANTINE_OF: &str = "sluice.dev/quarantine-of";

/// On a PoolDecommission: the stage that its PoolRebalance last gave it.
pub const GIVEN_STAGE: &str = "sluice.dev/given-stage";

/// A valid resource name that starts like `text` and differs wherever `text` does.
pub fn derived(text: &str) -> String {
    const MAX_STEM: usize = 46;
    let plain = |letter: char| if letter.is_ascii_alphanumeric() { letter.to_ascii_lowercase() } else { '-' };
    let stem: String = text.chars().map(plain).take(MAX_STEM).collect();
    format!("{}-{}", stem.trim_matches('-'), hex::encode(&Sha256::digest(text)[..8]))
}
