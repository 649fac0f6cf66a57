//! What a PoolDecommission asks of each of its buckets.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use kube::ResourceExt;
use parking_lot::Mutex;
use sha2::{Digest, Sha256};

use super::cache::Table;
use super::conditions;
use crate::api::bucket_move::BucketMove;
use crate::api::decommission::{DecommissionSpec, DecommissionStatus, PoolDecommission, Stage};
use crate::api::reason::Reason;
use crate::engine::control::{Health, State};

/// The spec as one bucket sees it: its own stage, and no word of the others. So an edit of another bucket's stage
/// restarts nothing here.
pub struct MoveSpec {
    common: DecommissionSpec,
    hash: i64,
    stages: BTreeMap<String, Stage>,
}

impl MoveSpec {
    pub fn of(spec: &DecommissionSpec) -> Self {
        let (buckets, bucket_stages) = Default::default();
        let common = DecommissionSpec { buckets, bucket_stages, ..spec.clone() };
        let text = serde_json::json!(DecommissionSpec { stage: Stage::Plan, ..common.clone() }).to_string();
        // 48 bits, which every reader of JSON holds exactly.
        let hash = Sha256::digest(text)[..6].iter().fold(0, |hash, byte| hash << 8 | i64::from(*byte));
        Self { common, hash, stages: spec.bucket_stages.iter().map(|own| (own.name.clone(), own.stage)).collect() }
    }

    fn stage(&self, bucket: &str) -> Stage {
        self.stages.get(bucket).copied().unwrap_or(self.common.stage)
    }

    pub fn for_bucket(&self, bucket: &str) -> DecommissionSpec {
        DecommissionSpec { stage: self.stage(bucket), ..self.common.clone() }
    }

    /// It changes whenever `for_bucket` does.
    pub fn hash_for(&self, bucket: &str) -> i64 {
        self.hash * 4 + self.stage(bucket) as i64
    }
}

/// Whether the source's buckets have been listed once, even if there were none.
pub fn was_listed(status: &DecommissionStatus) -> bool {
    let listed = Reason::BucketsListed.to_string();
    !status.buckets.is_empty() || status.conditions.iter().any(|condition| condition.type_ == listed)
}

pub fn note_listed(status: &mut DecommissionStatus) {
    let message = "A bucket that is found from now on, at stage Cutover or Drain, is only copied until it is accepted.";
    let (health, generation) =
        (Health::new(State::Ready, Reason::BucketsListed, message), status.observed_generation.max(0));
    conditions::set(&mut status.conditions, &health.reason.to_string(), true, &health, generation);
}

/// What all of a move's buckets share. It takes time in step with their number, so it is worked out once.
pub struct Outline {
    pub spec: MoveSpec,
    /// Every source bucket.
    pub buckets: Arc<[String]>,
    /// A name in `bucketStages` that is none of them.
    pub unknown: Option<String>,
}

#[derive(Default)]
pub struct Outlines(Mutex<BTreeMap<String, (Revision, Arc<Outline>)>>);

/// The move's generation, and how many buckets it has found.
type Revision = (Option<i64>, usize);

impl Outlines {
    /// `None` while an `allBuckets` move has yet to find its buckets.
    pub fn get(&self, of: &PoolDecommission, bucket_moves: &Table<BucketMove>) -> Option<Arc<Outline>> {
        if of.spec.all_buckets && !of.status.as_ref().is_some_and(was_listed) {
            return None;
        }
        let (uid, mut outlines) = (of.uid().unwrap_or_default(), self.0.lock());
        let revision = (of.metadata.generation, if of.spec.all_buckets { bucket_moves.count(&uid) } else { 0 });
        if outlines.get(&uid).is_none_or(|(known, _)| *known != revision) {
            let found = bucket_moves.under(&uid).flatten().map(|one| &one.spec.bucket);
            let buckets: BTreeSet<_> = of.spec.buckets.iter().map(|named| &named.name).chain(found).collect();
            let spec = MoveSpec::of(&of.spec);
            let unknown = spec.stages.keys().find(|name| !buckets.contains(name)).cloned();
            let outline = Outline { spec, unknown, buckets: buckets.into_iter().cloned().collect() };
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
    use crate::api::decommission::BucketStage;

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
        assert_eq!(changed(DecommissionSpec { suspend: true, ..before.clone() }), [true, true]);
    }
}
