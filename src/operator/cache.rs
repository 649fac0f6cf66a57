//! Watches one kind, and keeps its live resources in a table that others can wait on.

use std::collections::BTreeMap;
use std::pin::pin;
use std::time::Duration;

use futures::StreamExt;
use kube::Api;
use kube::api::{DynamicObject, ObjectMeta};
use kube::runtime::watcher::{self, Event};
use tokio::sync::watch;
use tokio::task::JoinSet;

use super::cluster::{Kind, Seen, decode, is_live, metadata};

const REWATCH_WAIT: Duration = Duration::from_secs(1);
/// The server ends each watch after this long, so one that has gone silent is noticed soon after.
const WATCH_SECONDS: u32 = 60;

/// Namespace and name.
pub type Name = (String, String);
pub type Table<K> = BTreeMap<Name, Seen<K>>;
pub type Cache<K> = watch::Receiver<Table<K>>;

pub fn name_of(metadata: &ObjectMeta) -> Name {
    (metadata.namespace.clone().unwrap_or_default(), metadata.name.clone().unwrap_or_default())
}

/// Which updates wake those who wait. The table takes every update either way.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Wake {
    Always,
    NotForStatus,
}

/// The cache first changes when it has been filled.
pub fn start<K: Kind>(tasks: &mut JoinSet<()>, api: Api<DynamicObject>, labels: Option<&str>, wake: Wake) -> Cache<K> {
    let config = watcher::Config { label_selector: labels.map(Into::into), ..Default::default() };
    let (table, cache) = watch::channel(Table::new());
    tasks.spawn(async move {
        let mut events = pin!(watcher::watcher(api, config.timeout(WATCH_SECONDS)));
        let mut listed = Table::new();
        while let Some(event) = events.next().await {
            match event {
                Ok(Event::Init) => listed.clear(),
                Ok(Event::InitApply(object)) => drop(apply(&mut listed, object, wake)),
                Ok(Event::InitDone) => drop(table.send_replace(std::mem::take(&mut listed))),
                Ok(Event::Apply(object)) => drop(table.send_if_modified(|table| apply(table, object, wake))),
                Ok(Event::Delete(object)) => table.send_modify(|table| drop(table.remove(&name_of(&object.metadata)))),
                Err(error) => {
                    tracing::warn!(kind = %K::kind(&()), %error, "the watch failed; starting it again");
                    tokio::time::sleep(REWATCH_WAIT).await;
                }
            }
        }
    });
    cache
}

fn apply<K: Kind>(table: &mut Table<K>, object: DynamicObject, wake: Wake) -> bool {
    let name = name_of(&object.metadata);
    if !is_live(&object.metadata) {
        return table.remove(&name).is_some();
    }
    let new = decode::<K>(object);
    let only_status = table.get(&name).is_some_and(|old| {
        let (before, after) = (metadata(old), metadata(&new));
        (old.is_ok(), &before.uid, before.generation, &before.annotations)
            == (new.is_ok(), &after.uid, after.generation, &after.annotations)
    });
    table.insert(name, new);
    wake == Wake::Always || !only_status
}

/// The resources that decode.
pub fn decoded<K>(table: &Table<K>) -> impl Iterator<Item = &std::sync::Arc<K>> {
    table.values().filter_map(|seen| seen.as_ref().ok())
}

pub fn send_if_new<T: PartialEq>(sender: &watch::Sender<T>, new: T) {
    sender.send_if_modified(|old| {
        let differs = *old != new;
        *old = new;
        differs
    });
}
