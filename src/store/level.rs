//! Finds how many requests at once a store takes without queueing them.
//!
//! To a distant store more requests take no longer each, so the level rises. Where the store or the link is the limit
//! they do take longer, and it stays.

use std::collections::BTreeMap;
use std::time::Duration;

/// Fewer replies of one operation in a round say nothing of its time.
const LEAST_SAMPLE: u32 = 16;
/// A round's time over the best round's, below which the level rises and above which it falls.
const RISES_BELOW: f64 = 1.2;
const FALLS_ABOVE: f64 = 1.6;
const STEP: f64 = 1.25;

#[derive(Debug, Default)]
struct Times {
    replies: u32,
    total: Duration,
    /// The lowest mean of any round.
    best: Option<Duration>,
}

#[derive(Debug, Default)]
pub struct Level {
    operations: BTreeMap<&'static str, Times>,
    replies: usize,
    /// A request has had to wait for a slot in this round.
    pub was_full: bool,
}

impl Level {
    /// Takes a good reply at the level `now`. At the end of a round it gives the factor by which that should change.
    pub fn observe(&mut self, operation: &'static str, took: Duration, now: usize) -> Option<f64> {
        let times = self.operations.entry(operation).or_default();
        (times.replies, times.total, self.replies) = (times.replies + 1, times.total + took, self.replies + 1);
        if self.replies < 2 * now {
            return None;
        }
        let (mut spent, mut least) = (Duration::ZERO, Duration::ZERO);
        for times in self.operations.values_mut().filter(|times| times.replies >= LEAST_SAMPLE) {
            let (replies, total) = (std::mem::take(&mut times.replies), std::mem::take(&mut times.total));
            let best = times.best.map_or(total / replies, |best| best.min(total / replies));
            (times.best, spent, least) = (Some(best), spent + total, least + best * replies);
        }
        self.replies = 0;
        match (std::mem::take(&mut self.was_full), spent.div_duration_f64(least)) {
            (true, ..RISES_BELOW) => Some(STEP),
            (_, FALLS_ABOVE..) => Some(1.0 / STEP),
            _ => None,
        }
    }
}
