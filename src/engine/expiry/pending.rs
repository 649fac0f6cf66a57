//! The keys that fall due soonest, in bounded lists.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;

use crate::core::lifecycle::ActionId;
use crate::engine::executor::{Order, Target};
use crate::store::MAX_BATCH;

pub const MAX_PENDING: usize = 10_000;
/// With `OVERHEAD`, this keeps the stored list well inside one ConfigMap.
const MAX_BYTES: usize = 768 * 1024;
const OVERHEAD: usize = 28;

/// Names a key's history, or its unfinished uploads.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct KeyRef {
    pub key: String,
    pub uploads: bool,
}

impl KeyRef {
    pub fn of(order: &Order) -> Self {
        Self { key: order.key.clone(), uploads: matches!(order.target, Target::Upload { .. }) }
    }

    pub fn history(key: &str) -> Self {
        Self { key: key.to_owned(), uploads: false }
    }

    pub fn uploads(key: &str) -> Self {
        Self { key: key.to_owned(), uploads: true }
    }

    pub fn both(key: &str) -> [Self; 2] {
        [Self::history(key), Self::uploads(key)]
    }

    /// An upper bound on its size in JSON, where a character can take six bytes.
    pub fn weight(&self) -> usize {
        let escaped = self.key.bytes().filter(|byte| matches!(byte, 0..0x20 | b'"' | b'\\')).count();
        self.key.len() + 5 * escaped + OVERHEAD
    }
}

#[derive(Default)]
pub struct Pending {
    /// A key that is dropped from here costs a scan.
    pub keys: DueList,
    /// Keys worth an early look, which a scan finds anyway if they are dropped.
    pub hints: DueList,
}

impl Pending {
    pub fn set_room(&mut self, room: usize) {
        (self.keys.room, self.hints.room) = (Some(room), Some(room));
    }

    pub fn earliest(&self) -> Option<Timestamp> {
        self.keys.earliest().into_iter().chain(self.hints.earliest()).min()
    }

    pub fn next_batch(&self, now: Timestamp) -> BTreeSet<KeyRef> {
        self.keys.due(now).chain(self.hints.due(now)).take(MAX_BATCH).cloned().collect()
    }

    /// Returns when the key was to be looked at, and for which action.
    pub fn remove(&mut self, key: &KeyRef) -> Option<(Timestamp, ActionId)> {
        self.keys.remove(key).into_iter().chain(self.hints.remove(key)).min()
    }
}

#[derive(Default)]
pub struct DueList {
    /// The policy's share of the keys that the process may hold.
    room: Option<usize>,
    by_time: BTreeSet<(Timestamp, KeyRef)>,
    by_key: BTreeMap<KeyRef, (Timestamp, ActionId)>,
    bytes: usize,
}

impl DueList {
    /// Keeps the earlier time of a key that is listed already. Returns what had to give way.
    pub fn add(&mut self, key: KeyRef, due: Timestamp, action: ActionId) -> Vec<(Timestamp, ActionId)> {
        if self.has_by(&key, due) {
            return Vec::new();
        }
        self.remove(&key);
        self.bytes += key.weight();
        self.by_time.insert((due, key.clone()));
        self.by_key.insert(key, (due, action));
        let mut dropped = Vec::new();
        while self.by_key.len() > self.room.map_or(MAX_PENDING, |room| room.min(MAX_PENDING)) || self.bytes > MAX_BYTES
        {
            let Some((_, latest)) = self.by_time.last().cloned() else { break };
            dropped.extend(self.remove(&latest));
        }
        dropped
    }

    pub fn has_by(&self, key: &KeyRef, time: Timestamp) -> bool {
        self.by_key.get(key).is_some_and(|(due, _)| *due <= time)
    }

    fn remove(&mut self, key: &KeyRef) -> Option<(Timestamp, ActionId)> {
        let (due, action) = self.by_key.remove(key)?;
        self.by_time.remove(&(due, key.clone()));
        self.bytes -= key.weight();
        Some((due, action))
    }

    pub fn earliest(&self) -> Option<Timestamp> {
        self.by_time.first().map(|(due, _)| *due)
    }

    pub fn all(&self) -> impl Iterator<Item = (&KeyRef, Timestamp, ActionId)> {
        self.by_key.iter().map(|(key, (due, action))| (key, *due, *action))
    }

    pub fn due(&self, now: Timestamp) -> impl Iterator<Item = &KeyRef> {
        self.by_time.iter().take_while(move |(due, _)| *due <= now).map(|(_, key)| key)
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
        let mut pending = DueList::default();
        for second in [5, 3, 9] {
            pending.add(KeyRef::history("a"), at(second), ACTION);
        }
        assert_eq!((pending.earliest(), pending.due(at(2)).count(), pending.due(at(9)).count()), (Some(at(3)), 0, 1));
    }

    #[test]
    fn the_latest_gives_way_when_the_list_is_full() {
        let mut pending = DueList::default();
        for second in 1..=MAX_PENDING {
            assert_eq!(pending.add(KeyRef::history(&second.to_string()), at(second), ACTION), []);
        }
        assert_eq!(pending.add(KeyRef::history("soon"), at(0), ACTION), [(at(MAX_PENDING), ACTION)]);
    }

    #[test]
    fn long_keys_fill_the_list_sooner() {
        let mut pending = DueList::default();
        for second in 0..1000 {
            pending.add(KeyRef::history(&format!("{second:\u{1}>1024}")), at(second), ACTION);
        }
        let keys: Vec<_> = pending.due(at(1000)).map(|key| &key.key).collect();
        assert!((MAX_BYTES / 2..MAX_BYTES).contains(&serde_json::to_string(&keys).unwrap().len()));
    }
}
