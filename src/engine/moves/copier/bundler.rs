//! Gathers the small versions that different keys are about to write, and sends them in one request.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use bytes::Bytes;
use parking_lot::Mutex;
use tokio::sync::{Notify, oneshot};

use crate::store::{self, Bucket, ErrorKind, Store, StoreError, Write};

/// MinIO writes this many members at once, so none of a bundle lands later than a single write could.
pub const BUNDLE: usize = 16;
/// Failures in a row that end bundling, though each looked transient. A proxy's refusal does.
const MAX_FAILURES: usize = 3;
/// How long a bundle that is not full waits for more.
const LINGER: Duration = Duration::from_millis(100);

type Waiting = ((Write, Bytes), oneshot::Sender<store::Result<()>>);

/// A key waits for each version before it offers the next, so a bundle never holds two versions of one key.
/// Its callers must run in one task: the wake-up of a bundle's opener relies on that.
#[derive(Default)]
pub struct Bundler {
    waiting: Mutex<Vec<Waiting>>,
    /// Wakes the writer that opened the bundle, once another has sent it.
    taken: Notify,
    /// The keys of the batch that have yet to end.
    keys_left: AtomicUsize,
    /// Wakes that writer once the bundle holds a version of every key that is left.
    complete: Notify,
    failures: AtomicUsize,
}

impl Bundler {
    pub fn works(&self) -> bool {
        self.failures.load(Ordering::Relaxed) < MAX_FAILURES
    }

    /// Announces a batch's keys, so that its last bundles do not wait for more.
    pub fn expect(&self, keys: usize) {
        self.keys_left.store(keys, Ordering::Relaxed);
    }

    pub fn key_ended(&self) {
        let left = self.keys_left.fetch_sub(1, Ordering::Relaxed) - 1;
        if self.waiting.lock().len() >= left {
            self.complete.notify_waiters();
        }
    }

    /// Returns once the bundle that holds this version has been answered.
    pub async fn put(&self, store: &dyn Store, bucket: &Bucket, write: Write, body: Bytes) -> store::Result<()> {
        let (tell, told) = oneshot::channel();
        let (taken, complete) = (self.taken.notified(), self.complete.notified());
        let full = BUNDLE.min(self.keys_left.load(Ordering::Relaxed));
        let (opens, mut bundle) = {
            let mut waiting = self.waiting.lock();
            waiting.push(((write, body), tell));
            (waiting.len() == 1, if waiting.len() >= full { self.take(&mut waiting) } else { Vec::new() })
        };
        if opens {
            tokio::select! {
                biased;
                () = taken => {}
                _ = tokio::time::timeout(LINGER, complete) => bundle = self.take(&mut self.waiting.lock()),
            }
        }
        if !bundle.is_empty() {
            let (versions, listeners): (Vec<_>, Vec<_>) = bundle.into_iter().unzip();
            let result = store.put_bundle(bucket, &versions).await;
            match &result {
                Err(error) if error.is_transient() => drop(self.failures.fetch_add(1, Ordering::Relaxed)),
                Err(_) => self.failures.store(MAX_FAILURES, Ordering::Relaxed),
                Ok(()) if self.works() => self.failures.store(0, Ordering::Relaxed),
                Ok(()) => {}
            }
            listeners.into_iter().for_each(|listener| drop(listener.send(result.clone())));
        }
        told.await.unwrap_or_else(|_| {
            Err(StoreError { outcome_unknown: true, ..StoreError::new(ErrorKind::Unavailable, "a bundle was dropped") })
        })
    }

    fn take(&self, waiting: &mut Vec<Waiting>) -> Vec<Waiting> {
        self.taken.notify_waiters();
        std::mem::take(waiting)
    }
}

#[cfg(test)]
mod tests {
    use futures::future::join_all;
    use tokio::time::Instant;

    use super::*;
    use crate::api::Flavor;
    use crate::core::history::Versioning;
    use crate::store::memory::Memory;
    use crate::store::{Expect, Identity};

    /// When the last version is written, if each key writes so many and then ends after so much other work.
    async fn time_of(keys: &[(usize, Duration)]) -> Duration {
        let memory = Memory::new("target", Flavor::MinIO);
        let (store, bucket) = (memory.store(), memory.make_bucket("bucket", Versioning::Enabled));
        let (bundler, began) = (Bundler::default(), Instant::now());
        bundler.expect(keys.len());
        let copy = async |(key, &(versions, other_work)): (usize, &(usize, Duration))| {
            for _ in 0..versions {
                let write = Write {
                    key: key.to_string(),
                    attributes: Default::default(),
                    storage_class: None,
                    identity: Some(Identity { id: uuid::Uuid::new_v4().to_string(), time: memory.time() }),
                    expect: Expect::Anything,
                    checksum: None,
                };
                bundler.put(store.as_ref(), &bucket, write, "body".into()).await.unwrap();
            }
            let written = began.elapsed();
            tokio::time::sleep(other_work).await;
            bundler.key_ended();
            assert_eq!(memory.entries("bucket", &key.to_string()).len(), versions);
            written
        };
        join_all(keys.iter().enumerate().map(copy)).await.into_iter().max().unwrap()
    }

    #[tokio::test(start_paused = true)]
    async fn a_bundle_waits_only_while_another_key_may_join_it() {
        let (now, soon) = (Duration::ZERO, LINGER / 4);
        for keys in [1, BUNDLE - 1, BUNDLE, 2 * BUNDLE + 3] {
            let uneven: Vec<_> = (0..keys).map(|key| (1 + key % 5, now)).collect();
            assert_eq!(time_of(&uneven).await, now, "{keys} keys");
        }
        assert_eq!(time_of(&[(1, now), (0, soon)]).await, soon);
        assert_eq!(time_of(&[(1, now), (0, LINGER * 4)]).await, LINGER);
    }
}
