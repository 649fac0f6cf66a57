//! What clients would see if there were one store: every write, in the order in which a store applied it.

use std::collections::BTreeMap;

use bytes::Bytes;

use crate::store::memory::Stored;

#[derive(Default)]
pub struct Register(BTreeMap<String, Key>);

#[derive(Default)]
struct Key {
    /// Every value that it has had; `None` after a delete.
    values: Vec<Option<Bytes>>,
    /// The versions that are left of them.
    versions: Vec<Bytes>,
}

pub fn bodies(entries: &[Stored]) -> Vec<Bytes> {
    entries.iter().filter(|stored| !stored.entry.is_marker()).map(|stored| stored.body.clone()).collect()
}

impl Register {
    pub fn set(&mut self, key: &str, value: Option<Bytes>, versioned: bool) {
        let key = self.0.entry(key.to_owned()).or_default();
        key.versions.retain(|_| versioned);
        key.versions.extend(value.clone());
        key.values.push(value);
    }

    pub fn destroy(&mut self, key: &str, version: &Bytes) {
        self.0.entry(key.to_owned()).or_default().versions.retain(|body| body != version);
    }

    /// Take it when a read begins.
    pub fn position(&self, key: &str) -> usize {
        self.0.get(key).map_or(0, |key| key.values.len())
    }

    /// Whether the key had this value at some moment since.
    pub fn had(&self, key: &str, position: usize, value: &Option<Bytes>) -> bool {
        let values = self.0.get(key).map_or(&[][..], |key| &key.values);
        (position == 0 && value.is_none()) || values[position.saturating_sub(1)..].contains(value)
    }

    pub fn keys(&self) -> Vec<String> {
        self.0.keys().cloned().collect()
    }

    /// What clients read, and the versions.
    pub fn state(&self, key: &str) -> (Option<Bytes>, Vec<Bytes>) {
        self.0.get(key).map(|key| (key.values.last().cloned().flatten(), key.versions.clone())).unwrap_or_default()
    }
}
