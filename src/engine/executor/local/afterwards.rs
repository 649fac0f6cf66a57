//! After exposed versions were removed: takes the shields away, and puts back what an undelete had just made current.
//!
//! It goes on after an order to stop, and ends with the Lease.

use std::collections::BTreeMap;
use std::time::Duration;

use tokio::time::Instant;

use super::Run;
use super::exposed::Exposed;
use crate::core::history::{Attributes, Entry, History, Versioning};
use crate::engine::audit::Act;
use crate::engine::deleter::{Deleter, Pool, Shield};
use crate::engine::executor::{Noop, Outcome};
use crate::store::{self, Body, Content, ErrorKind, Expect, Identity, Store, StoreError, Write};

const POLL: Duration = Duration::from_secs(1);
/// For how long it keeps trying once no request can land any more.
const PATIENCE: Duration = Duration::from_secs(5);

fn in_doubt(result: &store::Result<()>) -> bool {
    result.as_ref().is_err_and(|error| error.outcome_unknown)
}

impl Exposed {
    fn may_be_gone(&self) -> bool {
        self.removal.as_ref().is_some_and(|result| result.is_ok() || in_doubt(result))
    }

    /// A shield can come down unseen once every answer is certain.
    fn needs_look(&self) -> bool {
        self.shield.as_ref().is_none_or(|(_, raised)| in_doubt(raised) || self.removal.as_ref().is_some_and(in_doubt))
    }

    /// Whether a request that got no answer has yet to show its effect.
    fn may_land(&self, live: &History) -> bool {
        self.shield.as_ref().is_some_and(|(id, raised)| in_doubt(raised) && live.entry(id).is_none())
            || (self.removal.as_ref().is_some_and(in_doubt) && live.entry(&self.step.entry.id).is_some())
    }

    /// A script that removes every marker removes a shield too.
    fn is_shielded_in(&self, live: &History) -> bool {
        self.shield.as_ref().is_some_and(|(id, _)| !self.may_be_gone() || live.entry(id).is_some())
    }

    fn is_overtaken(&self, live: &History, store: &dyn Store) -> bool {
        // While versioning is off, an ordinary delete takes the null version's place.
        let replaced = self.history.versioning != Versioning::Enabled
            && self.above().iter().any(Entry::is_null)
            && self.newer_in(live).is_some();
        let lost_top = self.history.current().is_some_and(|top| live.entry(&top.id).is_none());
        let uncovered = self.covers_in(live) == 0 || (lost_top && store.capabilities().revives_versions);
        live.entry(&self.step.entry.id).is_none() && uncovered && !replaced
    }

    /// The current entry, if it was written since the key was judged.
    fn newer_in<'h>(&self, live: &'h History) -> Option<&'h Entry> {
        live.current().filter(|current| self.history.entry(&current.id).is_none())
    }
}

impl Run<'_> {
    pub(super) async fn look_afterwards(&mut self, mut open: Vec<Exposed>) {
        let lease = &self.local.mandate.lease;
        let pool = self.local.store.until(lease.clone());
        let (store, began) = (pool.bare_if(true), Instant::now());
        let landing = store.capabilities().write_timeout;
        open.retain(|it| it.shield.is_some() || it.may_be_gone());
        while !open.is_empty() {
            let (settled, last) = (began.elapsed() >= landing, began.elapsed() >= landing + PATIENCE);
            let live = self.look(store.as_ref(), &open).await;
            let (mut shielded, mut waiting) = (Vec::new(), Vec::new());
            for it in open {
                let live = live.get(&it.history.key).filter(|live| settled || !it.may_land(live));
                if live.is_some_and(|live| it.covers_in(live) < it.above().len()) {
                    self.local.mandate.undeletes.note();
                }
                match live {
                    None if it.needs_look() => waiting.push(it),
                    Some(live) if !it.is_shielded_in(live) => {
                        if !self.repair(store.as_ref(), &it, live, last).await {
                            waiting.push(it);
                        }
                    }
                    _ => shielded.push(it),
                }
            }
            waiting.extend(self.lower_shields(&pool, shielded).await);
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
                self.outcomes[it.step.order] = Some(unfinished);
            } else {
                self.local
                    .mandate
                    .principal
                    .audit
                    .record(&Act { audit: "Unchecked", ..self.deleter().act(&it.step.due) });
            }
        }
    }

    /// Empty if the store does not answer.
    async fn look(&self, store: &dyn Store, open: &[Exposed]) -> BTreeMap<String, History> {
        let mut keys: Vec<_> = open.iter().map(|it| it.history.key.clone()).collect();
        keys.sort();
        keys.dedup();
        let histories = store.histories(self.batch.bucket, &keys).await.unwrap_or_default();
        histories.into_iter().map(|history| (history.key.clone(), history)).collect()
    }

    /// Returns those whose shield may still be there.
    async fn lower_shields(&self, pool: &Pool, shielded: Vec<Exposed>) -> Vec<Exposed> {
        let shield = |it: &Exposed| Shield::of(&it.history.key, &it.shield.as_ref()?.0);
        let shields: Vec<_> = shielded.iter().filter_map(shield).collect();
        if shields.is_empty() {
            return Vec::new();
        }
        let results = Deleter { pool, ..self.deleter() }.lower(&shields).await;
        shielded.into_iter().zip(results).filter(|(_, result)| result.is_err()).map(|(it, _)| it).collect()
    }

    /// Returns false if it is worth another try.
    async fn repair(&mut self, store: &dyn Store, it: &Exposed, live: &History, last: bool) -> bool {
        let principal = &self.local.mandate.principal;
        if !it.is_overtaken(live, store) {
            return true;
        }
        let act = self.deleter().act(&it.step.due);
        self.outcomes[it.step.order] = Some(match self.put_back(store, it).await {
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

    async fn put_back(&self, store: &dyn Store, it: &Exposed) -> store::Result<()> {
        let (bucket, version) = (self.batch.bucket, &it.step.entry);
        let refusal = |detail| Err(StoreError::new(ErrorKind::Rejected, detail));
        // One listing that left an entry out must not bring deleted data back.
        let live = store.history(bucket, &it.history.key).await?;
        if !it.is_overtaken(&live, store) {
            return Ok(());
        }
        if let Some(doubt) = &live.doubt {
            return Err(StoreError::new(ErrorKind::Unavailable, doubt.to_string()));
        }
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
        };
        let (principal, act) =
            (&self.local.mandate.principal, Act { audit: "PutBack", ..self.deleter().act(&it.step.due) });
        principal.audit.intend(std::slice::from_ref(&act));
        let result = store.put(bucket, &write, Body { content: Content::Whole(bytes.clone()), md5: None }).await;
        principal.in_doubt.heed(&result);
        result.map(|_| principal.audit.record(&act))
    }
}
