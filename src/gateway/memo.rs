//! Answers that are worth keeping for a while, in bounded memory.

use std::borrow::Borrow;
use std::collections::BTreeMap;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

/// Clients choose the keys, so when it is full it starts afresh.
const MAX_ENTRIES: usize = 4096;

pub struct Memo<K, V> {
    life: Duration,
    entries: Mutex<BTreeMap<K, (V, Instant)>>,
}

impl<K: Ord, V: Clone> Memo<K, V> {
    pub fn new(life: Duration) -> Self {
        Self { life, entries: Mutex::default() }
    }

    pub fn get<Q: Ord + ?Sized>(&self, key: &Q) -> Option<V>
    where
        K: Borrow<Q>,
    {
        self.entries.lock().get(key).filter(|(_, time)| time.elapsed() < self.life).map(|(value, _)| value.clone())
    }

    pub fn put(&self, key: K, value: V) -> V {
        let mut entries = self.entries.lock();
        if entries.len() >= MAX_ENTRIES {
            entries.clear();
        }
        entries.insert(key, (value.clone(), Instant::now()));
        value
    }

    pub fn forget(&self, key: &K) {
        self.entries.lock().remove(key);
    }
}
