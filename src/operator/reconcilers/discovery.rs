//! Finds a move's buckets, and gives each a BucketMove. It marks those that nobody had in view when the stage was set.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use kube::ResourceExt;
use kube::api::PostParams;
use parking_lot::Mutex;

use crate::api::bucket_move::{BucketMove, BucketMoveSpec, BucketMoveStatus};
use crate::api::decommission::{
    BucketStatus, DecommissionSpec, DecommissionStatus, MovePhase, PoolDecommission, Stage,
};
use crate::api::names;
use crate::api::reason::Reason;
use crate::cancel::Cancellation;
use crate::engine::concurrently;
use crate::engine::moves::Listing;
use crate::operator::cache::Name;
use crate::operator::cluster::{ApiError, Cluster, owned_by, subject_of, unchanged};
use crate::operator::move_spec::was_listed;
use crate::operator::status::under_lease;

pub const LISTING_GAP: Duration = Duration::from_secs(15);
const CREATES_AT_ONCE: usize = 8;

/// When each `allBuckets` move last listed its source, and under which generation.
#[derive(Default)]
pub struct Listings(Mutex<BTreeMap<Name, (Instant, Option<i64>)>>);

impl Listings {
    pub fn is_fresh(&self, name: &Name, of: &PoolDecommission) -> bool {
        let mut all = self.0.lock();
        all.retain(|_, (time, _)| time.elapsed() < LISTING_GAP);
        all.get(name).is_some_and(|(_, generation)| *generation == of.metadata.generation)
    }

    pub fn note(&self, name: Name, of: &PoolDecommission) {
        self.0.lock().insert(name, (Instant::now(), of.metadata.generation));
    }
}

/// Whether `allBuckets` found it, and it was deleted before the move claimed it.
fn has_vanished(spec: &DecommissionSpec, entry: &BucketStatus) -> bool {
    spec.all_buckets && entry.claim.is_none() && entry.health().reason == Reason::BucketNotFound
}

/// The state that each bucket starts with, of those that are not `known`. One that the move's status lists goes on from there.
fn missing(
    spec: &DecommissionSpec,
    status: &DecommissionStatus,
    listing: Option<&Listing>,
    known: &BTreeSet<&str>,
) -> Vec<BucketStatus> {
    let phase = if status.phase == MovePhase::Complete { status.phase } else { MovePhase::Pending };
    let named = spec.buckets.iter().filter(|named| !known.contains(&*named.name));
    let named = named.map(|named| BucketStatus { phase, ..BucketStatus::new(&named.name, named.target()) });
    let found = listing.into_iter().flat_map(|Listing { names, held_back, .. }| {
        names.iter().filter(|name| !known.contains(name.as_str())).map(|name| {
            let found_late = spec.stage_of(name) >= Stage::Cutover && (was_listed(status) || held_back.contains(name));
            BucketStatus { found_late, ..BucketStatus::new(name, name) }
        })
    });
    let listed = status.buckets.iter().filter(|entry| !known.contains(&*entry.name) && !has_vanished(spec, entry));
    let by_name: BTreeMap<_, _> =
        named.chain(found).chain(listed.cloned()).map(|entry| (entry.name.clone(), entry)).collect();
    by_name.into_values().collect()
}

/// Makes `buckets` whole, in the cluster too. Fails with `Conflict` where they were read from a cache that is behind.
pub async fn keep_bucket_moves(
    cluster: &Cluster,
    term: &Cancellation,
    of: &PoolDecommission,
    listing: Option<&Listing>,
    buckets: &mut Vec<BucketMove>,
) -> Result<(), ApiError> {
    let (api, params) = (cluster.api::<BucketMove>(&of.namespace().unwrap_or_default()), PostParams::default());
    // The listing may be a moment old, so the bucket's own task must agree.
    let is_gone = |one: &mut BucketMove| {
        one.state().is_some_and(|entry| has_vanished(&of.spec, entry))
            && listing.is_some_and(|it| !it.names.contains(&one.spec.bucket))
    };
    let gone: Vec<_> = buckets.extract_if(.., is_gone).collect();
    for one in &gone {
        under_lease(cluster, term, api.delete(&one.name_any(), &unchanged(&one.metadata))).await?;
    }
    let known = buckets.iter().chain(&gone).map(|one| &*one.spec.bucket).collect();
    let new = missing(&of.spec, &of.status.clone().unwrap_or_default(), listing, &known);
    let new: Vec<_> = new.into_iter().map(|entry| bucket_move(of, entry)).collect();
    let created = concurrently(0..new.len(), CREATES_AT_ONCE, |index| {
        under_lease(cluster, term, api.create(&params, &new[index]))
    });
    buckets.extend(created.await.into_iter().collect::<Result<Vec<_>, _>>()?);
    Ok(())
}

fn bucket_move(of: &PoolDecommission, bucket: BucketStatus) -> BucketMove {
    let owner = subject_of::<PoolDecommission>(&of.metadata);
    let spec = BucketMoveSpec {
        subject_ref: owner.clone(),
        source_pool: of.spec.source_pool_ref.name.clone(),
        bucket: bucket.name.clone(),
        target_pool: of.spec.target_pool_ref.name.clone(),
        target_name: bucket.target_name.clone(),
    };
    let new = owned_by(&owner, BucketMove::new(&names::bucket_move(&owner, &bucket.name), spec));
    BucketMove { status: Some(BucketMoveStatus { bucket, ..BucketMoveStatus::default() }), ..new }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The buckets that are late after these listings, each at its stage.
    fn late(listings: &[(Stage, &str)]) -> Vec<String> {
        let mut status = DecommissionStatus::default();
        for &(stage, names) in listings {
            let spec = DecommissionSpec { stage, all_buckets: true, ..DecommissionSpec::between("old", "new") };
            let listing = Listing { names: names.split_whitespace().map(Into::into).collect(), ..Listing::default() };
            let new = missing(&spec, &status, Some(&listing), &status.buckets.iter().map(|one| &*one.name).collect());
            status.buckets.extend(new);
            crate::operator::move_spec::note_listed(&mut status, "");
        }
        status.buckets.into_iter().filter(|entry| entry.found_late).map(|entry| entry.name).collect()
    }

    #[test]
    fn a_bucket_is_late_if_a_later_listing_finds_it_once_cutover_is_asked_for() {
        use Stage::{Copy, Cutover, Drain, Plan};
        assert_eq!(late(&[(Drain, "a"), (Drain, "a b")]), ["b"]);
        assert_eq!(late(&[(Plan, "a"), (Copy, "a b"), (Cutover, "a b c"), (Copy, "a b c")]), ["c"]);
        assert_eq!(late(&[(Drain, ""), (Drain, "a")]), ["a"]);
    }

    #[test]
    fn a_bucket_that_status_lists_goes_on_from_there() {
        let spec =
            DecommissionSpec { stage: Stage::Drain, all_buckets: true, ..DecommissionSpec::between("old", "new") };
        let entry = BucketStatus { phase: MovePhase::InSync, copied: true, ..BucketStatus::new("a", "a") };
        let status = DecommissionStatus { buckets: vec![entry.clone()], ..DecommissionStatus::default() };
        let listing = Listing { names: vec!["a".into()], ..Listing::default() };
        assert_eq!(missing(&spec, &status, Some(&listing), &BTreeSet::new()), [entry]);
    }
}
