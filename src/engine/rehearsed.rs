//! The keys whose copies were verified with the writers live, so that Cutover need not ask for each again.
//! It lasts as long as the bucket's Lease, and its loss only makes the stop longer.

use std::collections::BTreeSet;
use std::hash::{BuildHasher, DefaultHasher, Hash, Hasher, RandomState};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use parking_lot::Mutex;

/// For the whole process. They take about 7 MiB.
const MAX_DIGESTS: usize = 1 << 19;
/// A run that a page's end cuts is verified again, so longer ones would gain little.
const MAX_STRIDE: usize = 64;

static DIGESTS: AtomicUsize = AtomicUsize::new(0);

pub fn has_room() -> bool {
    DIGESTS.load(Ordering::Relaxed) < MAX_DIGESTS
}

pub type SharedRehearsed = Arc<Mutex<Rehearsed>>;

/// One digest stands for a run of keys, with all that both listings show of them. A run ends at a key that its own
/// name picks, so a key that comes or goes spoils no other run.
#[derive(Default)]
pub struct Rehearsed {
    /// Secret, so that no client can make two states of a key look alike.
    hasher: RandomState,
    /// The mean number of keys in a run. It is 1 unless memory is short.
    stride: usize,
    /// What the last whole pass met.
    earlier: BTreeSet<u64>,
    /// What has been met since.
    met: BTreeSet<u64>,
    /// The keys whose copies Cutover has changed, perhaps in what no listing shows.
    touched: BTreeSet<u64>,
    /// What the passes have timed. `None` until one has ended.
    pub pace: Option<Pace>,
}

/// In seconds.
#[derive(Clone, Copy, Default)]
pub struct Pace {
    /// To read one version's attributes, among as many at once as the pools allow.
    pub read: Option<f64>,
    /// To find out whether one key of a page hides others.
    pub inspection: Option<f64>,
}

impl Drop for Rehearsed {
    fn drop(&mut self) {
        DIGESTS.fetch_sub(self.earlier.len() + self.met.len(), Ordering::Relaxed);
    }
}

impl Rehearsed {
    /// Plans for half of the room that is left, since other buckets and changed keys need some too.
    pub fn begin_pass(&mut self, keys: usize) {
        if self.earlier.is_empty() && self.met.is_empty() {
            let room = MAX_DIGESTS.saturating_sub(DIGESTS.load(Ordering::Relaxed)) / 2;
            self.stride = keys.div_ceil(room.max(1)).min(MAX_STRIDE);
            self.touched.clear();
        }
    }

    /// Forgets what the pass has not met.
    pub fn end_pass(&mut self, pace: Pace) {
        DIGESTS.fetch_sub(self.earlier.len(), Ordering::Relaxed);
        (self.earlier, self.pace) = (std::mem::take(&mut self.met), Some(pace));
    }

    pub fn ends_run(&self, key: &str) -> bool {
        let mut hasher = DefaultHasher::new();
        key.hash(&mut hasher);
        hasher.finish().is_multiple_of(self.stride.max(1) as u64)
    }

    pub fn digest(&self, run: impl Hash) -> u64 {
        self.hasher.hash_one(run)
    }

    pub fn recalls(&mut self, digest: u64) -> bool {
        if self.earlier.remove(&digest) {
            self.met.insert(digest);
        }
        self.met.contains(&digest)
    }

    /// For a digest that it does not recall.
    pub fn remember(&mut self, digest: u64) {
        DIGESTS.fetch_add(self.met.insert(digest).into(), Ordering::Relaxed);
    }

    pub fn touch(&mut self, key: &str) {
        if self.touched.len() >= MAX_DIGESTS / 2 {
            *self = Self::default();
        } else if !self.earlier.is_empty() || !self.met.is_empty() {
            self.touched.insert(self.digest(key));
        }
    }

    pub fn is_touched(&self, key: &str) -> bool {
        !self.touched.is_empty() && self.touched.contains(&self.digest(key))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_digest_lasts_through_a_pass_that_is_cut_short_and_not_through_one_that_misses_it() {
        let mut rehearsed = Rehearsed::default();
        [1, 2].into_iter().for_each(|digest| rehearsed.remember(digest));
        rehearsed.end_pass(Pace::default());
        rehearsed.begin_pass(2);
        rehearsed.begin_pass(2);
        assert!(rehearsed.recalls(1));
        rehearsed.end_pass(Pace::default());
        assert_eq!([1, 2, 3].map(|digest| rehearsed.recalls(digest)), [true, false, false]);
    }

    #[test]
    fn runs_grow_with_the_bucket_so_that_its_digests_fit() {
        for (keys, ends) in [(200_000, 10_000..10_001), (4_000_000, 550..700), (1_000_000_000, 110..200)] {
            let mut rehearsed = Rehearsed::default();
            rehearsed.begin_pass(keys);
            let found = (0..10_000).filter(|number| rehearsed.ends_run(&format!("logs/{number}"))).count();
            assert!(ends.contains(&found), "{found} of {keys}");
        }
    }
}
