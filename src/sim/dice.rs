//! The simulation's only source of chance. It is SplitMix64, written out so that no upgrade can change what a seed means.

use std::ops::RangeInclusive;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

const STRIDE: u64 = 0x9e37_79b9_7f4a_7c15;

pub struct Dice(AtomicU64);

fn mix(mut bits: u64) -> u64 {
    bits = (bits ^ (bits >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    bits = (bits ^ (bits >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    bits ^ (bits >> 31)
}

impl Dice {
    pub fn new(seed: u64) -> Self {
        Self(AtomicU64::new(mix(seed.wrapping_add(STRIDE))))
    }

    pub fn below(&self, bound: u64) -> u64 {
        mix(self.0.fetch_add(STRIDE, Ordering::Relaxed)) % bound
    }

    pub fn percent(&self, chance: u64) -> bool {
        self.below(100) < chance
    }

    pub fn within(&self, range: RangeInclusive<u64>) -> u64 {
        range.start() + self.below(range.end() - range.start() + 1)
    }

    pub fn millis(&self, range: RangeInclusive<u64>) -> Duration {
        Duration::from_millis(self.within(range))
    }

    pub fn pick<T: Clone>(&self, items: &[T]) -> T {
        self.any(items).expect("there is something to pick")
    }

    pub fn any<T: Clone>(&self, items: &[T]) -> Option<T> {
        items.get(self.below(items.len().max(1) as u64) as usize).cloned()
    }
}
