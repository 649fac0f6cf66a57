//! Values that the tasks with the same key share, each kept for as long as one of those tasks holds it.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

pub type Shared<K, V> = Mutex<BTreeMap<K, Weak<V>>>;

pub fn get_or_make<K: Ord, V>(shared: &Shared<K, V>, key: K, make: impl FnOnce() -> Arc<V>) -> Arc<V> {
    let mut all = shared.lock();
    all.get(&key).and_then(Weak::upgrade).unwrap_or_else(|| {
        all.retain(|_, value| value.strong_count() > 0);
        let new = make();
        all.insert(key, Arc::downgrade(&new));
        new
    })
}
