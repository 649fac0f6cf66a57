//! What a PoolDecommission asks of each of its buckets.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use kube::ResourceExt;
use parking_lot::Mutex;
use sha2::{Digest, Sha256};

use super::cache::Table;
use super::conditions;
use crate::api::bucket_move::{BucketMove, BucketMoveSpec};
use crate::api::decommission::{DecommissionSpec, DecommissionStatus, PoolDecommission, Stage};
use crate::api::reason::Reason;
use crate::engine::control::{Health, State};

/// The spec as one bucket sees it: its own stage, and no word of the others. So an edit of another bucket's stage
/// restarts nothing here.
pub struct MoveSpec {
    common: DecommissionSpec,
    hash: i64,
    stages: BTreeMap<String, Stage>,
    rolled_back: BTreeSet<String>,
}

impl MoveSpec {
    pub fn of(spec: &DecommissionSpec) -> Self {
        let (buckets, bucket_stages, roll_back) = Default::default();
        let common = DecommissionSpec { buckets, bucket_stages, roll_back, ..spec.clone() };
        let text = serde_json::json!(DecommissionSpec { stage: Stage::Plan, ..common.clone() }).to_string();
        // 48 bits, which every reader of JSON holds exactly.
        let hash = Sha256::digest(text)[..6].iter().fold(0, |hash, byte| hash << 8 | i64::from(*byte));
        let stages = spec.bucket_stages.iter().map(|own| (own.name.clone(), own.stage)).collect();
        Self { common, hash, stages, rolled_back: spec.roll_back.iter().cloned().collect() }
    }

    fn stage(&self, bucket: &str) -> Stage {
        self.stages.get(bucket).copied().unwrap_or(self.common.stage)
    }

    pub fn for_bucket(&self, bucket: &str) -> DecommissionSpec {
        let roll_back = self.rolled_back.get(bucket).into_iter().cloned().collect();
        DecommissionSpec { stage: self.stage(bucket), roll_back, ..self.common.clone() }
    }

    /// It changes whenever `for_bucket` does.
    pub fn hash_for(&self, bucket: &str) -> i64 {
        (i64::from(self.rolled_back.contains(bucket)) << 50) + self.hash * 4 + self.stage(bucket) as i64
    }
}

/// Whether the source's buckets have been listed once, even if there were none.
pub fn was_listed(status: &DecommissionStatus) -> bool {
    let listed = Reason::BucketsListed.to_string();
    !status.buckets.is_empty() || status.conditions.iter().any(|condition| condition.type_ == listed)
}

pub fn note_listed(status: &mut DecommissionStatus, left_out: &str) {
    let message = format!(
        "A bucket that is found from now on, at stage Cutover or Drain, is only copied until it is accepted.{left_out}"
    );
    let (health, generation) =
        (Health::new(State::Ready, Reason::BucketsListed, message), status.observed_generation.max(0));
    conditions::set(&mut status.conditions, &health.reason.to_string(), true, &health, generation);
}

/// What all of a move's buckets share. It takes time in step with their number, so it is worked out once.
pub struct Outline {
    pub spec: MoveSpec,
    /// Every source bucket.
    pub buckets: Arc<[String]>,
    /// A name in `bucketStages` or `rollBack` that is none of them.
    pub unknown: Option<String>,
    /// The target's name for each bucket that the spec names.
    pub targets: Arc<BTreeMap<String, String>>,
}

impl Outline {
    /// `found` are the buckets that `allBuckets` has found.
    fn new(spec: &DecommissionSpec, found: BTreeSet<&String>) -> Self {
        let targets: BTreeMap<_, _> = spec.buckets.iter().map(|it| (it.name.clone(), it.target().into())).collect();
        let buckets = if spec.all_buckets { found } else { targets.keys().collect() };
        let spec = MoveSpec::of(spec);
        let unknown = spec.stages.keys().chain(&spec.rolled_back).find(|name| !buckets.contains(name)).cloned();
        Self { spec, unknown, buckets: buckets.into_iter().cloned().collect(), targets: Arc::new(targets) }
    }

    /// Whether the move itself would have made this BucketMove.
    pub fn asks_for(&self, one: &BucketMoveSpec) -> bool {
        let spec = &self.spec.common;
        let target = if spec.all_buckets { Some(&one.bucket) } else { self.targets.get(&one.bucket) };
        (&spec.source_pool_ref.name, &spec.target_pool_ref.name, target)
            == (&one.source_pool, &one.target_pool, Some(&one.target_name))
    }
}

#[derive(Default)]
pub struct Outlines(Mutex<BTreeMap<String, (Revision, Arc<Outline>)>>);

/// The move's generation and, with `allBuckets`, how many BucketMoves and entries in status it has.
type Revision = (Option<i64>, Option<[usize; 2]>);

impl Outlines {
    /// `None` while an `allBuckets` move has yet to find its buckets.
    pub fn get(&self, of: &PoolDecommission, bucket_moves: &Table<BucketMove>) -> Option<Arc<Outline>> {
        if of.spec.all_buckets && !of.status.as_ref().is_some_and(was_listed) {
            return None;
        }
        let (uid, mut outlines) = (of.uid().unwrap_or_default(), self.0.lock());
        // A move that was stored with no BucketMoves has all of its buckets in status, and gets them one by one.
        let listed = of.status.as_ref().map_or(&[][..], |status| &status.buckets);
        let revision = (of.metadata.generation, of.spec.all_buckets.then(|| [bucket_moves.count(&uid), listed.len()]));
        if outlines.get(&uid).is_none_or(|(known, _)| *known != revision) {
            let found = bucket_moves.under(&uid).flatten().map(|one| &one.spec.bucket);
            let outline = Outline::new(&of.spec, found.chain(listed.iter().map(|entry| &entry.name)).collect());
            outlines.insert(uid.clone(), (revision, Arc::new(outline)));
        }
        outlines.get(&uid).map(|(_, outline)| outline.clone())
    }

    pub fn keep_only(&self, moves: &Table<PoolDecommission>) {
        let live: BTreeSet<_> = moves.decoded().filter_map(|of| of.metadata.uid.as_ref()).collect();
        self.0.lock().retain(|uid, _| live.contains(uid));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::api::blocker::SubjectRef;
    use crate::api::decommission::{BucketStage, MovedBucket};

    #[test]
    fn a_move_asks_only_for_its_own_buckets_between_its_own_pools() {
        let buckets = vec![MovedBucket { name: "a".into(), target_name: Some("z".into()) }];
        let named = DecommissionSpec { buckets, ..DecommissionSpec::between("old", "new") };
        let all = DecommissionSpec { all_buckets: true, ..DecommissionSpec::between("old", "new") };
        for (places, expected) in [
            (["old", "a", "new", "z"], [true, false]),
            (["old", "a", "new", "a"], [false, true]),
            (["old", "b", "new", "b"], [false, true]),
            (["old", "b", "new", "z"], [false, false]),
            (["other", "a", "new", "z"], [false, false]),
            (["old", "a", "other", "a"], [false, false]),
        ] {
            let [source_pool, bucket, target_pool, target_name] = places.map(String::from);
            let subject_ref = SubjectRef { kind: "PoolDecommission".into(), name: "retire".into(), uid: "1".into() };
            let one = BucketMoveSpec { subject_ref, source_pool, bucket, target_pool, target_name };
            let asked = [&named, &all].map(|spec| Outline::new(spec, [&one.bucket].into()).asks_for(&one));
            assert_eq!(asked, expected, "{places:?}");
        }
    }

    #[test]
    fn an_edit_changes_the_hash_of_the_buckets_that_it_concerns() {
        let before = DecommissionSpec { stage: Stage::Copy, ..DecommissionSpec::between("old", "new") };
        let changed = |after: DecommissionSpec| {
            ["a", "b"].map(|bucket| MoveSpec::of(&before).hash_for(bucket) != MoveSpec::of(&after).hash_for(bucket))
        };
        let own = |stage| vec![BucketStage { name: "a".into(), stage }];
        assert_eq!(changed(DecommissionSpec { bucket_stages: own(Stage::Drain), ..before.clone() }), [true, false]);
        let held_back = DecommissionSpec { stage: Stage::Drain, bucket_stages: own(Stage::Copy), ..before.clone() };
        assert_eq!(changed(held_back), [false, true]);
        assert_eq!(changed(DecommissionSpec { roll_back: vec!["b".into()], ..before.clone() }), [false, true]);
        assert_eq!(changed(DecommissionSpec { suspend: true, ..before.clone() }), [true, true]);
    }
}
