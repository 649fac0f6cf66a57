//! Watches one kind, and keeps its live resources in an indexed table that others can wait on.

use std::collections::{BTreeMap, BTreeSet};
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use futures::channel::mpsc::{UnboundedReceiver, UnboundedSender, unbounded};
use kube::Api;
use kube::api::{DynamicObject, ListParams, ObjectMeta};
use kube::runtime::watcher::{self, Event};
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::task::JoinSet;

use super::cluster::{Cluster, Kind, Seen, decode, is_live, metadata};
use super::startup::{RunError, check_listable};

const REWATCH_WAIT: Duration = Duration::from_secs(1);
/// The server ends each watch after this long, so one that has gone silent is noticed soon after.
const WATCH_SECONDS: u32 = 60;

/// Namespace and name.
pub type Name = (String, String);

pub fn name_of(metadata: &ObjectMeta) -> Name {
    (metadata.namespace.clone().unwrap_or_default(), metadata.name.clone().unwrap_or_default())
}

/// A namespace and a label selector; `None` for all.
pub type Scope<'a> = (Option<&'a str>, Option<&'a str>);

pub struct Table<K> {
    by_name: BTreeMap<Name, Seen<K>>,
    index: BTreeMap<String, BTreeSet<Name>>,
}

impl<K> Table<K> {
    pub fn get(&self, name: &Name) -> Option<&Seen<K>> {
        self.by_name.get(name)
    }

    pub fn all(&self) -> impl ExactSizeIterator<Item = &Seen<K>> {
        self.by_name.values()
    }

    pub fn decoded(&self) -> impl Iterator<Item = &Arc<K>> {
        self.all().flatten()
    }

    /// In order of name.
    pub fn under(&self, key: &str) -> impl Iterator<Item = &Seen<K>> + use<'_, K> {
        self.index.get(key).into_iter().flatten().filter_map(|name| self.get(name))
    }

    pub fn count(&self, key: &str) -> usize {
        self.index.get(key).map_or(0, BTreeSet::len)
    }
}

pub struct Change<K> {
    pub name: Name,
    pub old: Option<Seen<K>>,
    pub new: Option<Seen<K>>,
}

pub struct Cache<K> {
    table: watch::Sender<Table<K>>,
    listeners: Mutex<Vec<UnboundedSender<Arc<Change<K>>>>>,
    /// Whether a change to status alone is passed on even if the keys stay the same. The table takes it either way.
    heeds_status: bool,
    /// The keys under which a resource can be looked up.
    keys: fn(&Seen<K>) -> Vec<String>,
}

impl<K: Kind> Cache<K> {
    /// Returns once it is filled.
    pub async fn start(
        tasks: &mut JoinSet<()>,
        cluster: &Cluster,
        (namespace, labels): Scope<'_>,
        heeds_status: bool,
        keys: fn(&Seen<K>) -> Vec<String>,
    ) -> Result<Arc<Self>, RunError> {
        check_listable::<K>(cluster, namespace, ListParams::default()).await?;
        let config = watcher::Config { label_selector: labels.map(Into::into), ..Default::default() };
        let table = watch::Sender::new(Table { by_name: BTreeMap::new(), index: BTreeMap::new() });
        let (filled, mut is_filled) = watch::channel(false);
        let cache = Arc::new(Self { table, listeners: Mutex::default(), heeds_status, keys });
        tasks.spawn(cache.clone().follow(cluster.raw::<K>(namespace), config.timeout(WATCH_SECONDS), filled));
        is_filled.wait_for(|filled| *filled).await.map(|_| cache).map_err(|_| RunError::Crashed)
    }

    /// Do not hold it across an await.
    pub fn read(&self) -> watch::Ref<'_, Table<K>> {
        self.table.borrow()
    }

    pub fn get(&self, name: &Name) -> Option<Seen<K>> {
        self.read().get(name).cloned()
    }

    pub fn watch(&self) -> watch::Receiver<Table<K>> {
        self.table.subscribe()
    }

    /// Every resource that is there now, and then each change.
    pub fn changes(&self) -> UnboundedReceiver<Arc<Change<K>>> {
        let ((sender, changes), mut listeners) = (unbounded(), self.listeners.lock());
        for (name, seen) in &self.read().by_name {
            let _ = sender.unbounded_send(Arc::new(Change { name: name.clone(), old: None, new: Some(seen.clone()) }));
        }
        listeners.push(sender);
        changes
    }

    async fn follow(self: Arc<Self>, api: Api<DynamicObject>, config: watcher::Config, filled: watch::Sender<bool>) {
        let live =
            |object: DynamicObject| (name_of(&object.metadata), is_live(&object.metadata).then(|| decode(object)));
        let (mut events, mut listed) = (pin!(watcher::watcher(api, config)), BTreeMap::new());
        while let Some(event) = events.next().await {
            match event {
                // What the listing leaves out is gone.
                Ok(Event::Init) => listed = self.read().by_name.keys().map(|name| (name.clone(), None)).collect(),
                Ok(Event::InitApply(object)) => listed.extend([live(object)]),
                Ok(Event::InitDone) => {
                    self.apply(std::mem::take(&mut listed));
                    filled.send_replace(true);
                }
                Ok(Event::Apply(object)) => self.apply([live(object)]),
                Ok(Event::Delete(object)) => self.apply([(name_of(&object.metadata), None)]),
                Err(error) => {
                    tracing::warn!(kind = %K::kind(&()), %error, "the watch failed; starting it again");
                    tokio::time::sleep(REWATCH_WAIT).await;
                }
            }
        }
    }

    fn apply(&self, updates: impl IntoIterator<Item = (Name, Option<Seen<K>>)>) {
        let (listeners, mut changes) = (self.listeners.lock(), Vec::new());
        self.table.send_if_modified(|table| {
            changes.extend(updates.into_iter().map(|(name, new)| self.replace(table, name, new)));
            let is_refiled =
                |change: &Change<K>| change.old.as_ref().map(self.keys) != change.new.as_ref().map(self.keys);
            changes.retain(|change| self.heeds_status || !change.is_of_status_alone() || is_refiled(change));
            !changes.is_empty()
        });
        for change in changes.into_iter().map(Arc::new) {
            listeners.iter().for_each(|listener| drop(listener.unbounded_send(change.clone())));
        }
    }

    fn replace(&self, Table { by_name, index }: &mut Table<K>, name: Name, new: Option<Seen<K>>) -> Change<K> {
        let old = by_name.remove(&name);
        for key in old.iter().flat_map(self.keys) {
            if index.get_mut(&key).is_some_and(|names| names.remove(&name) && names.is_empty()) {
                index.remove(&key);
            }
        }
        for key in new.iter().flat_map(self.keys) {
            index.entry(key).or_default().insert(name.clone());
        }
        by_name.extend(new.clone().map(|new| (name.clone(), new)));
        Change { name, old, new }
    }
}

impl<K: Kind> Change<K> {
    pub fn is_of_status_alone(&self) -> bool {
        self.old.as_ref().zip(self.new.as_ref()).is_some_and(|(old, new)| {
            let (before, after) = (metadata(old), metadata(new));
            (old.is_ok(), &before.uid, before.generation, &before.annotations)
                == (new.is_ok(), &after.uid, after.generation, &after.annotations)
        })
    }

    /// The resource before and after.
    pub fn sides(&self) -> impl Iterator<Item = &Seen<K>> {
        self.old.iter().chain(&self.new)
    }
}

#[cfg(test)]
impl<K: Kind> Table<K> {
    /// These resources, all under one key.
    pub fn of(key: &str, all: impl IntoIterator<Item = K>) -> Self {
        let by_name: BTreeMap<_, _> = all.into_iter().map(|one| (name_of(one.meta()), Ok(Arc::new(one)))).collect();
        Self { index: [(key.to_owned(), by_name.keys().cloned().collect())].into(), by_name }
    }
}
