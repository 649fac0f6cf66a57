//! The operator's cache of each kind, and the keys that each is indexed by.

use std::sync::Arc;

use k8s_openapi::api::coordination::v1::Lease;
use kube::ResourceExt;
use tokio::task::JoinSet;

use super::Settings;
use super::cache::{Cache, Name, name_of};
use super::cluster::{Cluster, Seen, metadata};
use super::policy_sets::fleet::manager_of;
use super::startup::RunError;
use crate::api::blocker::LifecycleBlocker;
use crate::api::bucket_move::BucketMove;
use crate::api::decommission::PoolDecommission;
use crate::api::names;
use crate::api::policy::LifecyclePolicy;
use crate::api::policy_set::LifecyclePolicySet;
use crate::api::pool::StoragePool;
use crate::api::rebalance::PoolRebalance;
use crate::engine::supervisor::BucketId;

/// The key of every policy that names an ObjectBucketClaim.
pub const BY_CLAIM: &str = "claim";

pub struct Caches {
    pub pools: Arc<Cache<StoragePool>>,
    /// By bucket, `in_set` and `BY_CLAIM`.
    pub policies: Arc<Cache<LifecyclePolicy>>,
    pub policy_sets: Arc<Cache<LifecyclePolicySet>>,
    /// By each bucket that its status lists, on both pools.
    pub moves: Arc<Cache<PoolDecommission>>,
    /// By its move's uid, by its source bucket, and by `arriving_at` its target bucket.
    pub bucket_moves: Arc<Cache<BucketMove>>,
    pub rebalances: Arc<Cache<PoolRebalance>>,
    /// By its subject's uid.
    pub blockers: Arc<Cache<LifecycleBlocker>>,
    /// Those of buckets and of ranges.
    pub leases: Arc<Cache<Lease>>,
}

impl Caches {
    pub async fn fill(tasks: &mut JoinSet<()>, cluster: &Cluster, settings: &Settings) -> Result<Self, RunError> {
        let watched = (settings.watched_namespace.as_deref(), None);
        let of_buckets = format!("{} in (bucket,range)", names::LEASE);
        let own = (Some(&*settings.own_namespace), Some(&*of_buckets));
        Ok(Self {
            pools: Cache::start(tasks, cluster, watched, false, |_| Vec::new()).await?,
            policies: Cache::start(tasks, cluster, watched, false, policy_keys).await?,
            policy_sets: Cache::start(tasks, cluster, watched, false, |_| Vec::new()).await?,
            moves: Cache::start(tasks, cluster, watched, true, listed_buckets).await?,
            bucket_moves: Cache::start(tasks, cluster, watched, true, bucket_move_keys).await?,
            rebalances: Cache::start(tasks, cluster, watched, true, |_| Vec::new()).await?,
            blockers: Cache::start(tasks, cluster, watched, true, subject_uid).await?,
            leases: Cache::start(tasks, cluster, own, true, |_| Vec::new()).await?,
        })
    }
}

/// A resource that does not decode still says whose it is.
fn field<'a, K>(seen: &'a Seen<K>, decoded: impl FnOnce(&'a K) -> &'a String, path: &str) -> &'a str {
    match seen {
        Ok(resource) => decoded(resource),
        Err(undecodable) => undecodable.object.data.pointer(path).and_then(|value| value.as_str()).unwrap_or_default(),
    }
}

pub fn bucket_of(policy: &Seen<LifecyclePolicy>) -> BucketId {
    let pool = field(policy, |it| &it.spec.pool_ref.name, "/spec/poolRef/name");
    BucketId::new(&name_of(metadata(policy)).0, pool, field(policy, |it| &it.spec.bucket, "/spec/bucket"))
}

pub fn in_set((namespace, name): &Name) -> String {
    format!("@{namespace}/{name}")
}

fn policy_keys(seen: &Seen<LifecyclePolicy>) -> Vec<String> {
    let set = seen.iter().filter_map(|policy| Some(in_set(&(policy.namespace()?, manager_of(policy)?.clone()))));
    let by_claim = match seen {
        Ok(policy) => policy.spec.bucket_claim_ref.is_some(),
        Err(undecodable) => undecodable.object.data["spec"]["bucketClaimRef"].is_object(),
    };
    set.chain(by_claim.then(|| BY_CLAIM.to_owned())).chain([bucket_of(seen).to_string()]).collect()
}

/// The source bucket and the target bucket.
pub fn buckets_of(one: &BucketMove) -> [BucketId; 2] {
    let (namespace, spec) = (one.namespace().unwrap_or_default(), &one.spec);
    [(&spec.source_pool, &spec.bucket), (&spec.target_pool, &spec.target_name)]
        .map(|(pool, bucket)| BucketId::new(&namespace, pool, bucket))
}

pub fn arriving_at(target: &BucketId) -> String {
    format!(">{target}")
}

fn bucket_move_keys(seen: &Seen<BucketMove>) -> Vec<String> {
    let buckets = seen.iter().map(|one| buckets_of(one)).flat_map(|[from, to]| [from.to_string(), arriving_at(&to)]);
    buckets.chain([field(seen, |it| &it.spec.subject_ref.uid, "/spec/subjectRef/uid").to_owned()]).collect()
}

/// The source bucket and the target bucket of each entry in its status.
pub fn listed_in(of: &PoolDecommission) -> impl Iterator<Item = [BucketId; 2]> {
    let (namespace, spec) = (of.metadata.namespace.as_deref().unwrap_or_default(), &of.spec);
    of.status.iter().flat_map(|status| &status.buckets).map(move |entry| {
        [(&spec.source_pool_ref, &entry.name), (&spec.target_pool_ref, &entry.target_name)]
            .map(|(pool, bucket)| BucketId::new(namespace, &pool.name, bucket))
    })
}

fn listed_buckets(seen: &Seen<PoolDecommission>) -> Vec<String> {
    seen.iter().flat_map(|of| listed_in(of)).flatten().map(|bucket| bucket.to_string()).collect()
}

fn subject_uid(seen: &Seen<LifecycleBlocker>) -> Vec<String> {
    seen.iter().map(|blocker| blocker.spec.subject_ref.uid.clone()).collect()
}
