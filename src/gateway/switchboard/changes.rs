//! The keys of one bucket that have changed, until the move has said that it has them.

use std::collections::BTreeMap;
use std::sync::Arc;

use tokio::time::Instant;

use crate::core::routing::protocol::Change;

/// What a key costs beside its name.
const OVERHEAD: usize = 96;

/// What a write does, if the store takes it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Effect {
    Nothing,
    Keys(Arc<[(String, Change)]>),
    Settings,
    /// It may change any key of the bucket.
    Unknown,
}

#[derive(Default)]
pub struct Changes {
    /// With the time of the first change, and the serial of the latest report that has the last one, if any does.
    keys: BTreeMap<String, (Change, Instant, Option<u64>)>,
    pub bytes: usize,
    pub losses: u64,
    serial: u64,
}

impl Changes {
    pub fn count(&self) -> usize {
        self.keys.len()
    }

    pub fn note(&mut self, key: &str, change: Change) {
        match self.keys.get_mut(key) {
            Some((known, _, reported)) => (*known, *reported) = (change.max(*known), None),
            None => {
                self.bytes += key.len() + OVERHEAD;
                self.keys.insert(key.to_owned(), (change, Instant::now(), None));
            }
        }
    }

    pub fn clear(&mut self) {
        (self.keys, self.bytes) = Default::default();
    }

    pub fn lose_track(&mut self) {
        self.clear();
        self.losses += 1;
    }

    /// Only the latest report counts: an earlier one may have gone to a move that has since lost its Lease.
    pub fn forget_reported(&mut self, serial: u64) {
        for (key, _) in self.keys.extract_if(.., |_, (.., reported)| *reported == Some(serial)) {
            self.bytes -= key.len() + OVERHEAD;
        }
    }

    /// The report's serial, and its keys.
    pub fn report(&mut self, most: usize) -> (u64, Vec<(String, Change, u64)>) {
        self.serial += 1;
        let changes = self.keys.iter_mut().take(most).map(|(key, (change, since, reported))| {
            *reported = Some(self.serial);
            (key.clone(), *change, since.elapsed().as_millis() as u64)
        });
        let changes = changes.collect();
        (self.serial, changes)
    }
}
