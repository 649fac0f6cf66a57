//! The keys that fall due soonest, in a bounded list.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;

use crate::core::lifecycle::ActionId;

pub const MAX_PENDING: usize = 10_000;
/// With `OVERHEAD`, this keeps the stored list well inside one ConfigMap.
const MAX_BYTES: usize = 768 * 1024;
const OVERHEAD: usize = 28;

/// Somewhere to look: a key's history, or its unfinished uploads.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Spot {
    pub key: String,
    pub uploads: bool,
}

impl Spot {
    pub fn history(key: &str) -> Self {
        Self { key: key.to_owned(), uploads: false }
    }

    pub fn uploads(key: &str) -> Self {
        Self { key: key.to_owned(), uploads: true }
    }

    /// An upper bound on its size in JSON, where a character can take six bytes.
    fn weight(&self) -> usize {
        let escaped = self.key.bytes().filter(|byte| matches!(byte, 0..0x20 | b'"' | b'\\')).count();
        self.key.len() + 5 * escaped + OVERHEAD
    }
}

#[derive(Default)]
pub struct Pending {
    /// The policy's share of the keys that the process may hold.
    pub room: Option<usize>,
    by_time: BTreeSet<(Timestamp, Spot)>,
    by_spot: BTreeMap<Spot, (Timestamp, ActionId)>,
    bytes: usize,
}

impl Pending {
    /// Keeps the earlier time of a spot that is listed already. Returns what had to give way.
    pub fn add(&mut self, spot: Spot, due: Timestamp, action: ActionId) -> Vec<(Timestamp, ActionId)> {
        if self.has_by(&spot, due) {
            return Vec::new();
        }
        self.remove(&spot);
        self.bytes += spot.weight();
        self.by_time.insert((due, spot.clone()));
        self.by_spot.insert(spot, (due, action));
        let mut dropped = Vec::new();
        while self.by_spot.len() > self.room.map_or(MAX_PENDING, |room| room.min(MAX_PENDING)) || self.bytes > MAX_BYTES
        {
            let Some((_, latest)) = self.by_time.last().cloned() else { break };
            dropped.extend(self.remove(&latest));
        }
        dropped
    }

    pub fn has_by(&self, spot: &Spot, time: Timestamp) -> bool {
        self.by_spot.get(spot).is_some_and(|(due, _)| *due <= time)
    }

    pub fn remove(&mut self, spot: &Spot) -> Option<(Timestamp, ActionId)> {
        let (due, action) = self.by_spot.remove(spot)?;
        self.by_time.remove(&(due, spot.clone()));
        self.bytes -= spot.weight();
        Some((due, action))
    }

    pub fn earliest(&self) -> Option<Timestamp> {
        self.by_time.first().map(|(due, _)| *due)
    }

    pub fn all(&self) -> impl Iterator<Item = (&Spot, Timestamp, ActionId)> {
        self.by_spot.iter().map(|(spot, (due, action))| (spot, *due, *action))
    }

    pub fn due(&self, now: Timestamp) -> impl Iterator<Item = &Spot> {
        self.by_time.iter().take_while(move |(due, _)| *due <= now).map(|(_, spot)| spot)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::api::policy_status::ActionKind;
    use crate::core::lifecycle::RuleHash;

    const ACTION: ActionId = (RuleHash([0; 8]), ActionKind::ExpirationDays);

    fn at(second: usize) -> Timestamp {
        Timestamp::from_second(second.try_into().unwrap()).unwrap()
    }

    #[test]
    fn a_key_keeps_its_earliest_time() {
        let mut pending = Pending::default();
        for second in [5, 3, 9] {
            pending.add(Spot::history("a"), at(second), ACTION);
        }
        assert_eq!((pending.earliest(), pending.due(at(2)).count(), pending.due(at(9)).count()), (Some(at(3)), 0, 1));
    }

    #[test]
    fn the_latest_gives_way_when_the_list_is_full() {
        let mut pending = Pending::default();
        for second in 1..=MAX_PENDING {
            assert_eq!(pending.add(Spot::history(&second.to_string()), at(second), ACTION), []);
        }
        assert_eq!(pending.add(Spot::history("soon"), at(0), ACTION), [(at(MAX_PENDING), ACTION)]);
    }

    #[test]
    fn long_keys_fill_the_list_sooner() {
        let mut pending = Pending::default();
        for second in 0..1000 {
            pending.add(Spot::history(&format!("{second:\u{1}>1024}")), at(second), ACTION);
        }
        let keys: Vec<_> = pending.due(at(1000)).map(|spot| &spot.key).collect();
        assert!((MAX_BYTES / 2..MAX_BYTES).contains(&serde_json::to_string(&keys).unwrap().len()));
    }
}
