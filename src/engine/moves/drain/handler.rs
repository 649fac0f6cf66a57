//! The Drain stage for a batch of keys: verify every copy, check the fence, then remove from the source, oldest first.

use std::collections::BTreeSet;
use std::sync::atomic::Ordering;

use async_trait::async_trait;

use super::missing::Mode;
use super::verifier::{Draining, Verifier};
use crate::api::decommission::{Pass, Stage, Tally};
use crate::core::history::{Entry, Versioning};
use crate::core::migration::claim::State;
use crate::core::migration::verified::Item;
use crate::engine::TaskError;
use crate::engine::deleter::Verified;
use crate::engine::moves::pass::{Handler, Outcome};
use crate::engine::moves::{KeyError, KeyPair, Route, fence};
use crate::store::{ErrorKind, MAX_BATCH};

type Keys = [Result<Draining, KeyError>];

/// Whether the current entry must wait for a fresh read: others lie below it, or a later write could have taken its id.
fn last_waits(Draining { source, going, .. }: &Draining) -> bool {
    !going.is_empty()
        && going.len() == source.entries.len()
        && (going.len() > 1 || source.versioning != Versioning::Enabled)
}

pub struct DrainHandler<'a> {
    pub route: &'a Route<'a>,
    pub verifier: &'a Verifier<'a>,
    pub mode: Mode,
}

#[async_trait]
impl Handler for DrainHandler<'_> {
    fn stage(&self) -> Stage {
        Stage::Drain
    }

    /// A move that is Retained only looks at the few keys that stay.
    fn may_lend(&self) -> bool {
        self.mode == Mode::Drain
            && self.route.state == State::CutOver
            && !self.route.task.counts_alone.load(Ordering::Relaxed)
    }

    fn absorb(&self, helpers: &Tally) {
        self.verifier.missing.vanished.fetch_add(helpers.vanished_versions, Ordering::Relaxed);
        self.verifier.missing.is_counted_elsewhere.fetch_or(helpers.missing_keys > 0, Ordering::Relaxed);
    }

    async fn begin(&self, pass: &Pass) -> Result<(), TaskError> {
        self.verifier.missing.vanished.store(pass.tally.vanished_versions, Ordering::Relaxed);
        Ok(())
    }

    async fn handle(&self, mut pairs: Vec<KeyPair>) -> Result<Vec<Outcome>, TaskError> {
        let (route, context) = (self.route, &self.route.task.context);
        let _bucket_lock = context.cancel.race(context.common.bucket_lock.lock()).await?;
        let now = (route.source_now().await?, route.target_now().await?);
        if !route.from.lists_all_tags(&route.source.name).await? {
            pairs.iter_mut().for_each(|pair| pair.source.distrust_untagged());
        }
        let mut keys = route.each(pairs, |pair| self.verifier.verify_key(pair, now, self.mode)).await;
        let vanished = keys.iter().flatten().map(|key| key.tally.vanished_versions).sum();
        self.verifier.missing.vanished.fetch_add(vanished, Ordering::Relaxed);
        if self.mode == Mode::Inspect || self.verifier.missing.suspects_loss() {
            keys.iter_mut().flatten().for_each(|key| key.going.clear());
        } else {
            if let Some(report) = &self.route.report {
                let records = keys.iter_mut().flatten().flat_map(|key| std::mem::take(&mut key.records)).collect();
                report.amend(records).await?;
            }
            self.remove(&mut keys, |key| &key.going[..key.going.len() - usize::from(last_waits(key))]).await?;
            self.reread(&mut keys).await?;
            self.remove(&mut keys, |key| &key.going[key.going.len() - usize::from(last_waits(key))..]).await?;
        }
        let outcome = |Draining { going, tally, .. }| Tally { changed_keys: i64::from(!going.is_empty()), ..tally };
        Ok(keys.into_iter().map(|key| key.map(outcome)).collect())
    }

    fn must_stop(&self) -> bool {
        self.verifier.missing.suspects_loss()
    }
}

impl DrainHandler<'_> {
    /// Checks that each waiting current entry is now its key's only one, and is still the one that was verified.
    async fn reread(&self, keys: &mut Keys) -> Result<(), TaskError> {
        let waits =
            |index: usize| Some((keys[index].as_ref().ok().filter(|key| last_waits(key))?.source.key.clone(), index));
        let mut waiting: Vec<(String, usize)> = (0..keys.len()).filter_map(waits).collect();
        waiting.sort();
        let bare = self.route.from.bare_if(true);
        for waiting in waiting.chunks(MAX_BATCH) {
            let names: Vec<_> = waiting.iter().map(|(name, _)| name.clone()).collect();
            for ((name, index), mut live) in waiting.iter().zip(bare.histories(&self.route.source, &names).await?) {
                let Ok(Draining { source, .. }) = &keys[*index] else { continue };
                if source.doubt.is_some() {
                    live = self.route.from.history(&self.route.source, name).await?;
                }
                let identity = |entry: &Entry| (entry.id.clone(), entry.kind, entry.time, entry.etag.clone());
                if live.doubt != source.doubt || !live.entries.iter().map(identity).eq(source.current().map(identity)) {
                    keys[*index] = Err(KeyError::Stale("the key changed while it was being drained".into()));
                }
            }
        }
        Ok(())
    }

    /// Removes the picked entries of each key that has had no error, and checks the fence before each request.
    async fn remove(&self, keys: &mut Keys, pick: fn(&Draining) -> &[Verified]) -> Result<(), TaskError> {
        let (from, checker) = (self.route.from, &self.verifier.missing.checker);
        let mut queue: Vec<(usize, Verified, Option<Item>)> = Vec::new();
        for (index, key) in keys.iter().enumerate() {
            let Ok(key) = key else { continue };
            let item = |verified: &Verified| checker.old_item(&key.source.key, verified.entry());
            queue.extend(pick(key).iter().map(|verified| (index, verified.clone(), item(verified))));
        }
        for batch in queue.chunks(MAX_BATCH) {
            let batch: Vec<_> = batch.iter().filter(|(index, ..)| keys[*index].is_ok()).collect();
            let items = batch.iter().filter_map(|(.., item)| *item).collect();
            checker.expect_removal(items).await?;
            let proofs: Vec<_> = batch.iter().map(|(_, verified, _)| verified).collect();
            let results = fence::on_source(self.route).await?.delete(&proofs).await;
            let (mut gone, mut versions, mut bytes, mut accepted) = (BTreeSet::new(), 0, 0, 0);
            for ((index, verified, item), result) in batch.into_iter().zip(results) {
                let entry = verified.entry();
                match result {
                    Ok(()) => {
                        gone.extend(item.map(|item| item.to_string()));
                        versions += i64::from(!entry.is_marker());
                        bytes += entry.size.cast_signed();
                        accepted += i64::from(!entry.is_marker() && !verified.has_copy());
                    }
                    Err(error) if error.kind == ErrorKind::Locked => {
                        keys[*index] = Err(KeyError::Stale(format!("the version is locked: {error}")));
                    }
                    Err(error) => {
                        keys[*index] =
                            Err(KeyError::from_store(error, from.name(), "remove this version", Some(&entry.id)));
                    }
                }
            }
            checker.note_removal(&gone);
            self.route.tracker.count(|progress| {
                progress.removed_versions += versions;
                progress.removed_bytes += bytes;
                progress.accepted_versions += accepted;
            });
        }
        Ok(())
    }
}
