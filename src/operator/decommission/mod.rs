//! The jobs of a PoolDecommission: one for each bucket, under that bucket's Lease, and the leader's: to find its
//! buckets, and to watch those that are complete.

mod bucket;
mod enrolment;
mod lookout;
mod record;
mod roll_call;

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::sync::Arc;

use kube::ResourceExt;

pub use self::bucket::Order;
use self::bucket::Work;
pub use self::lookout::Lookout;
pub use self::roll_call::RollCall;
use super::agenda::{Generation, Job, Pause, Plan, Policies, World, fence, job_name};
use super::cache::decoded;
use super::cluster::metadata;
use super::control::version_of;
use super::leases::BucketId;
use crate::api::decommission::{BucketStatus, MAX_BUCKETS, MovePhase, PoolDecommission};
use crate::api::reason::Reason;
use crate::core::migration::claim::Side;
use crate::engine::control::{Health, State};
use crate::engine::moves::summary::{holds_policies, holds_without_tags};

/// One bucket of one move.
struct Leg<'a> {
    of: &'a Arc<PoolDecommission>,
    /// The same without status. Each job keeps the one that it started with, and status grows with the buckets.
    outline: Generation<PoolDecommission>,
    entry: Cow<'a, BucketStatus>,
    index: usize,
}

/// Those in status, and those that the spec names and status does not have yet.
fn legs(of: &Arc<PoolDecommission>) -> Vec<Leg<'_>> {
    let known = of.status.as_ref().map_or(&[][..], |status| &status.buckets);
    let unknown = of.spec.buckets.iter().filter(|named| known.iter().all(|entry| entry.name != named.name));
    let unknown = unknown.map(|named| Cow::Owned(BucketStatus::new(&named.name, named.target())));
    let entries = known.iter().map(Cow::Borrowed).chain(unknown);
    let outline = PoolDecommission { metadata: of.metadata.clone(), spec: of.spec.clone(), status: None };
    let outline = Generation(Arc::new(outline));
    entries.enumerate().map(|(index, entry)| Leg { of, outline: outline.clone(), entry, index }).collect()
}

fn too_many_buckets() -> Health {
    let message = format!(
        "The source pool has more than {MAX_BUCKETS} buckets. Name them in several moves, in place of allBuckets."
    );
    Health::new(State::Stalled, Reason::TooManyBuckets, message)
}

/// Adds the moves' jobs to `plan`, and returns the holds that they put on their buckets' policies.
pub fn plan(world: &World, policies: &Policies, plan: &mut Plan) -> BTreeMap<BucketId, Pause> {
    let mut by_source = BTreeMap::<BucketId, Vec<Leg>>::new();
    for of in decoded(world.moves) {
        if let Some(roll_call) = RollCall::new(world, of) {
            plan.duties.insert(job_name(&Ok(of.clone())), Job::MoveBuckets(roll_call));
        }
        if let Some(lookout) = Lookout::new(world, of) {
            plan.duties.insert(format!("{}/source", job_name(&Ok(of.clone()))), Job::Lookout(lookout));
        }
        let namespace = of.namespace().unwrap_or_default();
        for leg in legs(of).into_iter().filter(|leg| leg.entry.phase != MovePhase::Complete) {
            by_source
                .entry(BucketId::new(&namespace, &of.spec.source_pool_ref.name, &leg.entry.name))
                .or_default()
                .push(leg);
        }
    }

    let mut holds = BTreeMap::new();
    for (bucket, mut rivals) in by_source {
        // One that has claimed the bucket keeps it, even from an older allBuckets move that has only now found it.
        rivals.sort_by_key(|leg| (leg.entry.claim.is_none(), leg.of.creation_timestamp(), leg.of.name_any()));
        let Some(first) = rivals.first() else { continue };
        let live: Vec<_> = policies.get(&bucket).into_iter().flatten().map(|seen| version_of(metadata(seen))).collect();
        if let Some(message) = holds_policies(&first.of.spec, &first.entry, &live) {
            holds.insert(bucket.clone(), Pause::HeldByMove { by: first.of.name_any(), message });
        }
        for side in holds_without_tags(&first.entry) {
            let held = match side {
                Side::Source => bucket.clone(),
                Side::Target => {
                    BucketId::new(&bucket.namespace, &first.of.spec.target_pool_ref.name, &first.entry.target_name)
                }
            };
            let message = "The bucket's policies wait until the move is Complete or Retained.".to_owned();
            holds.entry(held).or_insert(Pause::HeldByMove { by: first.of.name_any(), message });
        }
        for (rank, leg) in rivals.iter().enumerate() {
            let order = Order {
                of: leg.outline.clone(),
                bucket: bucket.clone(),
                found_late: leg.entry.found_late,
                work: if rank == 0 { work(world, policies, &bucket, leg) } else { Err(outranked(&bucket, first)) },
            };
            plan.buckets
                .entry(bucket.clone())
                .or_default()
                .insert(job_name(&Ok(leg.of.clone())), Job::Move(Box::new(order)));
        }
    }
    holds
}

fn outranked(bucket: &BucketId, first: &Leg) -> Pause {
    let message = format!(
        "PoolDecommission {} is already moving bucket {}. Let it complete, or delete one of the two.",
        first.of.name_any(),
        bucket.bucket
    );
    Pause::Unfit(Health::new(State::Stalled, Reason::BucketInAnotherMove, message))
}

fn work(world: &World, policies: &Policies, bucket: &BucketId, leg: &Leg) -> Result<Work, Pause> {
    let (spec, namespace) = (&leg.of.spec, &bucket.namespace);
    if spec.suspend {
        return Err(Pause::Suspended);
    }
    if leg.index >= MAX_BUCKETS {
        return Err(Pause::Unfit(too_many_buckets()));
    }
    let target_pool = &spec.target_pool_ref.name;
    let (source, target) = (world.link(namespace, &bucket.pool)?, world.link(namespace, target_pool)?);
    let report = spec.report.as_ref().map(|report| world.link(namespace, &report.pool_ref.name)).transpose()?;
    let tiers = world.pool(namespace, &bucket.pool)?.spec.tiers.iter();
    let tiers =
        tiers.map(|tier| Ok((world.link(namespace, &tier.pool_ref.name)?, tier.clone()))).collect::<Result<_, _>>()?;
    world.open(namespace, &[&bucket.pool, target_pool])?;
    let own_policies = policies.get(bucket).map_or(&[][..], Vec::as_slice);
    Ok(Work {
        fence: fence(&leg.outline, own_policies, &[&source, &target]),
        target_has_policy: policies.contains_key(&BucketId::new(namespace, target_pool, &leg.entry.target_name)),
        bucket_count: leg.of.status.as_ref().map_or(0, |status| status.buckets.len()).max(spec.buckets.len()),
        source,
        target,
        report,
        tiers,
    })
}
