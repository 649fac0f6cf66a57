//! After exposed versions were removed: takes the shields away, and puts back what an undelete had just made current.
//!
//! It goes on after an order to stop, and ends with the Lease.

use std::time::Duration;

use tokio::time::Instant;

use super::Exposed;
use crate::core::history::{Attributes, Entry, History, Versioning};
use crate::engine::audit::Act;
use crate::engine::deleter::{Deleter, Pool, Shield};
use crate::engine::executor::local::{Run, histories_by_key};
use crate::engine::executor::{Noop, Outcome};
use crate::store::{self, Body, Content, ErrorKind, Expect, Identity, Store, StoreError, Write};

const POLL: Duration = Duration::from_secs(1);
/// For how long it keeps trying once no request can land any more.
const PATIENCE: Duration = Duration::from_secs(5);

pub(super) async fn look_afterwards(run: &mut Run<'_>, mut open: Vec<Exposed>) {
    let lease = &run.local.lease;
    let pool = run.local.store.until(lease.clone());
    let (store, began) = (pool.bare_if(true), Instant::now());
    let landing = store.capabilities().write_timeout;
    open.retain(|it| it.shield.is_some() || it.may_be_gone());
    while !open.is_empty() {
        let (settled, last) = (began.elapsed() >= landing, began.elapsed() >= landing + PATIENCE);
        let keys = open.iter().map(|it| &it.history.key).collect();
        let live = histories_by_key(store.as_ref(), run.batch.bucket, keys).await.unwrap_or_default();
        let (mut shielded, mut waiting) = (Vec::new(), Vec::new());
        for mut it in open {
            let live = live.get(&it.history.key).filter(|live| settled || !it.may_land(live));
            if live.is_some_and(|live| it.covers_in(live) < it.above().len()) {
                run.local.undeletes.note();
            }
            match live {
                None if it.needs_look() => waiting.push(it),
                Some(live) if !it.is_shielded_in(live) => {
                    if !repair(run, store.as_ref(), &mut it, live, last).await {
                        waiting.push(it);
                    }
                }
                _ => shielded.push(it),
            }
        }
        waiting.extend(lower_shields(run, &pool, shielded).await);
        open = waiting;
        if open.is_empty() || last || lease.sleep(POLL).await.is_err() {
            break;
        }
    }
    for it in open {
        tracing::warn!(key = ?it.history.key, "cannot look at a key after removing one of its versions");
        if it.shield.is_some() {
            // The next look at the key takes its shield away.
            let unfinished = Outcome::RetryLater("the store stopped answering while a version was removed".into());
            run.outcomes[it.step.order] = Some(unfinished);
        } else {
            run.local.principal.audit.record(&Act { audit: "Unchecked", ..run.deleter().act(&it.step.due) });
        }
    }
}

/// Returns those whose shield may still be there.
async fn lower_shields(run: &Run<'_>, pool: &Pool, shielded: Vec<Exposed>) -> Vec<Exposed> {
    let shield = |it: &Exposed| Shield::of(&it.history.key, &it.shield.as_ref()?.0);
    let shields: Vec<_> = shielded.iter().filter_map(shield).collect();
    if shields.is_empty() {
        return Vec::new();
    }
    let results = Deleter { pool, ..run.deleter() }.lower(&shields).await;
    shielded.into_iter().zip(results).filter(|(_, result)| result.is_err()).map(|(it, _)| it).collect()
}

/// Returns false if it is worth another try.
async fn repair(run: &mut Run<'_>, store: &dyn Store, it: &mut Exposed, live: &History, last: bool) -> bool {
    let principal = &run.local.principal;
    if !it.is_overtaken(live, store) {
        return true;
    }
    let result = put_back(run, store, it).await;
    let act = run.deleter().act(&it.step.due);
    run.outcomes[it.step.order] = Some(match result {
        Ok(()) => Outcome::NoopResolved(Noop::Changed),
        Err(error) if !last && (error.is_transient() || error.kind == ErrorKind::PreconditionFailed) => {
            return false;
        }
        Err(error) => {
            principal.audit.record(&Act { audit: "Overtaken", reason: Some(&error.detail), ..act });
            Outcome::Overtaken(error.detail)
        }
    });
    true
}

async fn put_back(run: &Run<'_>, store: &dyn Store, it: &mut Exposed) -> store::Result<()> {
    let bucket = run.batch.bucket;
    let refusal = |detail| Err(StoreError::new(ErrorKind::Rejected, detail));
    // One listing that left an entry out must not bring deleted data back.
    let live = store.history(bucket, &it.history.key).await?;
    if !it.is_overtaken(&live, store) {
        return Ok(());
    }
    if let Some(doubt) = &live.doubt {
        return Err(StoreError::new(ErrorKind::Unavailable, doubt.to_string()));
    }
    it.was_overtaken = true;
    let version = &it.step.entry;
    let Some((bytes, attributes)) = &it.copy else {
        return refusal("Sluice held no copy of it");
    };
    let in_place = store.capabilities().keeps_identity && live.versioning == Versioning::Enabled;
    let takes_slot = live.versioning != Versioning::Enabled && live.entries.iter().any(Entry::is_null);
    match it.newer_in(&live).filter(|_| !in_place) {
        // An earlier try whose answer was lost, or the client's own write of what it read.
        Some(newer) if newer.etag == version.etag => return Ok(()),
        Some(_) => return refusal("the key has been written or deleted since, and its copy would land on top"),
        None if takes_slot => return refusal("its copy would replace the key's null version"),
        None => {}
    }
    let current = live.current().filter(|current| !current.is_marker());
    let write = Write {
        key: it.history.key.clone(),
        attributes: Attributes { replication_owed: false, ..Attributes::clone(attributes) },
        storage_class: version.storage_class.clone(),
        identity: in_place.then(|| Identity { id: version.id.clone(), time: version.time }),
        expect: current.map_or(Expect::NoVersion, |current| Expect::Etag(current.etag.clone())),
        checksum: None,
    };
    let (principal, act) = (&run.local.principal, Act { audit: "PutBack", ..run.deleter().act(&it.step.due) });
    principal.audit.intend(std::slice::from_ref(&act));
    let result = store.put(bucket, &write, Body::new(Content::Whole(bytes.clone()), None)).await;
    principal.in_doubt.heed(&result);
    result.map(|_| principal.audit.record(&act))
}
