//! Takes histories, reads the attributes that their verdicts turn on, and gives the verdicts.

use std::collections::BTreeMap;
use std::time::Duration;

use futures::{FutureExt, StreamExt, stream};
use jiff::Timestamp;

use crate::core::history::History;
use crate::core::lifecycle::{Circumstances, Newest, Policy, Verdict};
use crate::store::{Bucket, ErrorKind, Store, StoreError};

#[derive(Clone, Copy)]
pub struct Judge<'a> {
    pub store: &'a dyn Store,
    pub bucket: &'a Bucket,
    pub at: Circumstances<'a>,
}

impl<'a> Judge<'a> {
    pub fn new(store: &'a dyn Store, bucket: &'a Bucket, now: Timestamp, newest: Option<&'a Newest>) -> Self {
        let at = Circumstances {
            now,
            read_ahead: Duration::ZERO,
            object_lock: bucket.object_lock,
            replicates: bucket.replicates,
            newest,
        };
        Self { store, bucket, at }
    }

    /// For a verdict that the executor will check: it asks about locks and replication itself.
    pub fn provisional(mut self) -> Self {
        self.at.object_lock = false;
        self.at.replicates = false;
        self
    }

    /// One verdict for each history, with the error that left some of its attributes unread.
    pub async fn verdicts(
        &self,
        policy: &Policy,
        histories: &mut [History],
    ) -> Result<Vec<(Verdict, Option<StoreError>)>, StoreError> {
        let first: Vec<_> = histories.iter().map(|history| policy.evaluate(history, &self.at)).collect();
        let unread = first.iter().map(|verdict| verdict.unread.clone()).collect();
        let mut errors = read_attributes(self.store, self.bucket, histories, unread).await?;
        let verdicts = first.into_iter().zip(histories).enumerate().map(|(index, (verdict, history))| {
            let verdict = if verdict.unread.is_empty() { verdict } else { policy.evaluate(history, &self.at) };
            (verdict, errors.remove(&index))
        });
        Ok(verdicts.collect())
    }
}

/// Reads the entries that `unread` lists for each history. Returns the first error of each history that had one,
/// and fails as a whole only if the store is out of reach.
pub async fn read_attributes(
    store: &dyn Store,
    bucket: &Bucket,
    histories: &mut [History],
    unread: Vec<Vec<usize>>,
) -> Result<BTreeMap<usize, StoreError>, StoreError> {
    let mut wanted = Vec::new();
    for (index, (history, entries)) in histories.iter().zip(unread).enumerate() {
        wanted.extend(entries.into_iter().map(|at| (index, at, history.key.clone(), history.entries[at].id.clone())));
    }
    let mut answers = stream::iter(wanted)
        .map(|(index, at, key, id)| async move { (index, at, store.entry(bucket, &key, &id).await) }.boxed())
        .buffered(store.concurrency().max(1));
    let mut errors = BTreeMap::new();
    while let Some((index, at, answer)) = answers.next().await {
        let entry = &mut histories[index].entries[at];
        match answer {
            // The null id may have been reused since the listing.
            Ok(Some(live)) if !entry.is_null() || live.etag == entry.etag => entry.attributes = live.attributes,
            Ok(_) => {}
            Err(error) if matches!(error.kind, ErrorKind::Cancelled | ErrorKind::Unreachable) => return Err(error),
            Err(error) => drop(errors.entry(index).or_insert(error)),
        }
    }
    Ok(errors)
}
