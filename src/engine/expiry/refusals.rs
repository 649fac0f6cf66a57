//! Takes a remote executor's answers, and tells one that turns every order down from one that loses a few races.
//!
//! After a race the next look finds another entry, or nothing due. Only a refusal brings the very same order again.

use std::collections::BTreeSet;
use std::time::Duration;

use super::pending::KeyRef;
use crate::engine::executor::{Noop, Order, Outcome};
use crate::engine::retry::backoff;

/// How many refused orders are followed.
const SAMPLE: usize = 16;
/// How often one must be refused, with no delete done since the first time.
const PATIENCE: i32 = 4;
const LONGEST_WAIT: Duration = Duration::from_secs(60);

struct Refused {
    order: Order,
    why: &'static str,
    times: i32,
    /// The batch in which it was last refused.
    round: u64,
}

#[derive(Default)]
pub struct Refusals {
    sample: Vec<Refused>,
    round: u64,
}

/// `None` for an outcome that is no refusal, or that has a cause which status shows in another way.
fn refusal(outcome: &Outcome) -> Option<&'static str> {
    let Outcome::NoopResolved(noop) = outcome else { return None };
    match noop {
        Noop::Gone => Some("it does not find the entry"),
        Noop::Changed => Some("it does not find the entry as it is listed"),
        Noop::PolicyChanged => Some("it does not take the rule to be in force"),
        Noop::NotDue => Some("it does not find the entry due"),
        Noop::SetAside => Some("it takes the key to be set aside"),
        Noop::ReplicationOwed | Noop::Undeletes => None,
    }
}

impl Refusals {
    pub fn round(&self) -> u64 {
        self.round
    }

    /// Gives the position of each order that is to be tried again soon, and how soon.
    pub fn note(&mut self, orders: &[Order], outcomes: &[Outcome]) -> Vec<(usize, Duration)> {
        self.round += 1;
        if outcomes.contains(&Outcome::Done) {
            self.sample.clear();
            return Vec::new();
        }
        // A marker rightly stays above a version that is locked or owed to a replica.
        let explained = orders.iter().zip(outcomes).filter(|(_, outcome)| refusal(outcome).is_none());
        let explained: BTreeSet<_> = explained.map(|(order, _)| &order.key).collect();
        let mut again = Vec::new();
        for (index, (order, outcome)) in orders.iter().zip(outcomes).enumerate() {
            let Some(why) = refusal(outcome).filter(|_| !explained.contains(&order.key)) else { continue };
            let known = self.sample.iter().position(|refused| refused.order == *order);
            let times = known.map_or(1, |at| self.sample.remove(at).times.saturating_add(1));
            if self.sample.len() < SAMPLE {
                self.sample.push(Refused { order: order.clone(), why, times, round: self.round });
                again.push((index, backoff(times).min(LONGEST_WAIT)));
            }
        }
        again
    }

    /// For keys that were looked at afresh after `round`. What was not refused again is no longer asked for.
    pub fn forget(&mut self, keys: &BTreeSet<KeyRef>, round: u64) {
        self.sample.retain(|refused| refused.round > round || !keys.contains(&KeyRef::of(&refused.order)));
    }

    pub fn complaint(&self) -> Option<String> {
        let stuck = self.sample.iter().filter(|refused| refused.times >= PATIENCE);
        let Refused { order, why, .. } = stuck.min_by_key(|refused| &refused.order.key)?;
        Some(format!(
            "The pool's executor deletes nothing. It keeps refusing key {:?}, which is due and has not changed: {why}. \
             Check that it serves the same store and cluster as the pool. Sluice goes on trying.",
            order.key
        ))
    }
}
