//! A store in memory, for simulations and unit tests, that behaves as each flavor does through the `Store` trait.
//!
//! `Memory` is the store, and also the door for simulated clients and checkers (`client.rs`): those calls take
//! no time, meet no faults and panic on a missing bucket. Everything runs on tokio's clock and nothing is random.

mod bucket;
mod client;
mod documents;
mod faults;
mod log;
mod store;

use std::collections::BTreeMap;
use std::sync::Arc;

use jiff::Timestamp;
use parking_lot::Mutex;
use tokio::time::Instant;

use self::bucket::Shelf;
pub use self::bucket::{Effect, Mutation, Stored};
pub use self::faults::{Call, Fault, Op, Phase, Reach};
use super::{ErrorKind, MAX_BATCH, Result, StoreError};
use crate::api::Flavor;
use crate::cancel::Cancellation;
use crate::store::Backend;

/// What a new store's clock reads: 2026-01-01T00:00:00Z.
pub const EPOCH: Timestamp = Timestamp::constant(1_767_225_600, 0);

type Hook = Arc<dyn Fn(&Call) -> Fault + Send + Sync>;
type Observer = Arc<dyn Fn(&Mutation) + Send + Sync>;

/// Clones share their contents.
#[derive(Clone)]
pub struct Memory {
    name: Arc<str>,
    flavor: Flavor,
    actor: Arc<str>,
    cancel: Cancellation,
    /// Listings leave attributes out.
    bare: bool,
    /// Set for the length of a listing.
    reach: Option<Arc<Reach>>,
    shared: Arc<Shared>,
}

struct Shared {
    state: Mutex<State>,
    hook: Mutex<Option<Hook>>,
    observer: Mutex<Option<Observer>>,
    log_changed: tokio::sync::Notify,
}

/// Ways to break the store's contract on purpose, to show that a checker notices.
#[derive(Clone, Copy, Default)]
pub struct Defects {
    /// A free version is listed as a marker.
    pub lists_free_versions: bool,
    /// A write is applied however late it arrives.
    pub takes_expired_writes: bool,
}

struct State {
    buckets: BTreeMap<String, Shelf>,
    documents: BTreeMap<String, bytes::Bytes>,
    /// The clock read this time at that instant.
    origin: (Timestamp, Instant),
    serial: u64,
    page_size: usize,
    concurrency: usize,
    lists_every_key: bool,
    can_encrypt: Option<bool>,
    may_inspect: bool,
    defects: Defects,
    calls: BTreeMap<Op, usize>,
    logs: log::Logs,
}

impl State {
    fn now(&self) -> Timestamp {
        self.origin.0 + self.origin.1.elapsed()
    }

    fn shelf(&mut self, name: &str) -> Result<&mut Shelf> {
        let now = self.now();
        let shelf = self.buckets.get_mut(name).ok_or_else(|| refusal(ErrorKind::NoSuchBucket))?;
        (shelf.now, shelf.lists_every_key, shelf.defects) = (now, self.lists_every_key, self.defects);
        Ok(shelf)
    }
}

fn refusal(kind: ErrorKind) -> StoreError {
    StoreError::new(kind, format!("the store answered {kind:?}"))
}

impl Memory {
    pub fn new(name: &str, flavor: Flavor) -> Self {
        let state = State {
            buckets: BTreeMap::new(),
            documents: BTreeMap::new(),
            origin: (EPOCH, Instant::now()),
            serial: name.bytes().fold(0, |sum: u64, byte| (sum * 31 + u64::from(byte)) % 0xffff) << 16,
            page_size: MAX_BATCH,
            concurrency: 8,
            lists_every_key: flavor != Flavor::SeaweedFS,
            can_encrypt: (flavor == Flavor::Garage).then_some(false),
            may_inspect: true,
            defects: Defects::default(),
            calls: BTreeMap::new(),
            logs: log::Logs::default(),
        };
        let shared = Shared {
            state: Mutex::new(state),
            hook: Mutex::default(),
            observer: Mutex::default(),
            log_changed: tokio::sync::Notify::new(),
        };
        Self {
            name: name.into(),
            flavor,
            actor: "client".into(),
            cancel: Cancellation::default(),
            bare: false,
            reach: None,
            shared: Arc::new(shared),
        }
    }

    /// The store as the code under test gets it. Its calls and mutations carry the actor `sluice`.
    pub fn store(&self) -> Arc<dyn Backend> {
        self.store_for("sluice")
    }

    /// The same, under another actor's name, such as one for each replica.
    pub fn store_for(&self, actor: &str) -> Arc<dyn Backend> {
        Arc::new(Self { actor: actor.into(), ..self.clone() })
    }

    /// The store's clock.
    pub fn time(&self) -> Timestamp {
        self.shared.state.lock().now()
    }

    pub fn set_time(&self, now: Timestamp) {
        self.shared.state.lock().origin = (now, Instant::now());
    }

    /// Entries in a page of a listing.
    pub fn set_page_size(&self, entries: usize) {
        self.shared.state.lock().page_size = entries.max(1);
    }

    pub fn set_concurrency(&self, requests: usize) {
        self.shared.state.lock().concurrency = requests.max(1);
    }

    /// Whether SeaweedFS has its filer named, and so lists reserved folders.
    pub fn set_lists_every_key(&self, all: bool) {
        self.shared.state.lock().lists_every_key = all;
    }

    /// With `Some(false)` it also refuses encrypted versions and a default encryption.
    pub fn set_can_encrypt(&self, answer: Option<bool>) {
        self.shared.state.lock().can_encrypt = answer;
    }

    pub fn set_defects(&self, defects: Defects) {
        self.shared.state.lock().defects = defects;
    }

    /// Whether MinIO answers `hiding_keys`.
    pub fn set_may_inspect(&self, allowed: bool) {
        self.shared.state.lock().may_inspect = allowed;
    }

    /// Asked before and after every call of the trait, and every item of a batch. It may use this store's client calls.
    pub fn set_hook(&self, hook: impl Fn(&Call) -> Fault + Send + Sync + 'static) {
        *self.shared.hook.lock() = Some(Arc::new(hook));
    }

    /// Told of every change to an entry, by anyone, as soon as it is made. It may inspect this store.
    pub fn set_observer(&self, observer: impl Fn(&Mutation) + Send + Sync + 'static) {
        *self.shared.observer.lock() = Some(Arc::new(observer));
    }

    /// Drops the hook and the observer, which may hold clones of this store and so keep it alive.
    pub fn clear_hooks(&self) {
        (*self.shared.hook.lock(), *self.shared.observer.lock()) = (None, None);
    }

    /// How often the trait has been asked for this; a batch of deletes counts each item.
    pub fn calls(&self, op: Op) -> usize {
        self.shared.state.lock().calls.get(&op).copied().unwrap_or(0)
    }

    /// Runs `work` on a bucket, then tells the logs and the observer what it changed.
    fn with_shelf<T>(&self, bucket: &str, work: impl FnOnce(&mut Shelf) -> Result<T>) -> Result<T> {
        let mut state = self.shared.state.lock();
        let shelf = state.shelf(bucket)?;
        let (result, time) = (work(shelf), shelf.now);
        let (changes, begun) = (std::mem::take(&mut shelf.changes), std::mem::take(&mut shelf.begun));
        if changes.is_empty() && begun.is_empty() {
            return result;
        }
        let mutations: Vec<_> = (changes.into_iter())
            .map(|(key, effect, stored)| Mutation { time, actor: self.actor.clone(), key, effect, stored })
            .collect();
        state.logs.record(bucket, time, &mutations, begun);
        drop(state);
        self.shared.log_changed.notify_waiters();
        let observer = self.shared.observer.lock().clone();
        if let Some(observer) = observer {
            mutations.iter().for_each(|mutation| observer(mutation));
        }
        result
    }

    fn add_bucket(&self, name: &str, object_lock: bool) {
        let mut state = self.shared.state.lock();
        state.serial += 1;
        let shelf = Shelf::new(self.flavor, name, object_lock, state.serial);
        state.buckets.entry(name.to_owned()).or_insert(shelf);
    }
}
