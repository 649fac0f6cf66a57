//! Removes the versions that an undelete would make current: protect, look, fence, delete, and look again.
//!
//! No store has a delete on condition that the version is still noncurrent. So it gets a shield or a holding copy.

use std::collections::BTreeSet;
use std::sync::Arc;

use bytes::{Bytes, BytesMut};
use futures::{FutureExt, StreamExt, TryStreamExt, stream};
use jiff::Timestamp;
use md5::{Digest, Md5};
use tokio::sync::Semaphore;

use super::{Run, Step, TICK, is_retagged};
use crate::executor::{Interruption, Noop, Outcome};
use crate::history::{Attributes, Entry, History, Versioning};
use crate::lifecycle::{is_shield, shield_id};
use crate::migration::etag::{Proof, proof};
use crate::store::{self, Identity, StoreError};

/// The largest version that gets a holding copy.
const MAX_HELD_BYTES: u64 = 1 << 20;
const ROUND_BYTES: u32 = 16 << 20;
/// The bytes of all holding copies in the process.
static MEMORY: Semaphore = Semaphore::const_new(2 * ROUND_BYTES as usize);

/// One version on its way out.
pub(super) struct Exposed {
    pub step: Step,
    /// As it was judged.
    pub history: History,
    pub copy: Option<(Bytes, Arc<Attributes>)>,
    /// The shield's id, and the answer to writing it.
    pub shield: Option<(String, store::Result<()>)>,
    pub removal: Option<store::Result<()>>,
}

impl Exposed {
    pub fn new(step: Step, history: History) -> Self {
        Self { step, history, copy: None, shield: None, removal: None }
    }

    /// The entries that keep the version from being read, oldest first.
    pub fn above(&self) -> &[Entry] {
        &self.history.entries[self.step.at + 1..]
    }

    /// How many of them still lie above it. SeaweedFS can make a version current from under a marker.
    pub fn covers_in(&self, live: &History) -> usize {
        let over = live.entries.iter().rev().take_while(|entry| entry.id != self.step.entry.id);
        let over: BTreeSet<_> = over.map(|entry| &entry.id).collect();
        self.above().iter().filter(|entry| over.contains(&entry.id)).count()
    }
}

/// The position of the newest version below the current entry.
pub fn exposed_in(history: &History) -> Option<usize> {
    history.entries.split_last()?.1.iter().rposition(|entry| !entry.is_marker())
}

impl Run<'_> {
    pub(super) async fn remove_exposed(&mut self, mut all: Vec<Exposed>, now: Timestamp) -> Result<(), Interruption> {
        all.retain(|it| self.outcomes[it.step.order].is_none());
        let undeletes = &self.local.principal.undeletes;
        while !all.is_empty() {
            if undeletes.go_on(self.store(), self.batch.bucket).await? {
                for it in all {
                    undeletes.watch(&it.history);
                    self.outcomes[it.step.order] = Some(Outcome::NoopResolved(Noop::Undeletes));
                }
                break;
            }
            let mut bytes = 0;
            let fits = |it: &&Exposed| {
                let more = if self.wants_copy(it) { it.step.entry.size as u32 } else { 0 };
                (bytes + more <= ROUND_BYTES).then(|| bytes += more).is_some()
            };
            let length = all.iter().take_while(fits).count();
            let mut round: Vec<_> = all.drain(..length).collect();
            let _memory = MEMORY.acquire_many(bytes).await;
            let result = self.round(&mut round, now).await;
            self.look_afterwards(round).await;
            result?;
        }
        Ok(())
    }

    async fn round(&mut self, round: &mut [Exposed], now: Timestamp) -> Result<(), Interruption> {
        self.take_copies(round).await?;
        self.raise_shields(round, now).await?;
        let mut open: Vec<_> = round.iter_mut().filter(|it| self.outcomes[it.step.order].is_none()).collect();
        let orders: Vec<_> = open.iter().map(|it| it.step.order).collect();
        let live = self.reread(orders.into_iter(), false).await?;
        for it in &open {
            self.outcomes[it.step.order] = self.objection(it, live.get(&it.history.key)).map(Outcome::NoopResolved);
        }
        open.retain(|it| self.outcomes[it.step.order].is_none());
        let steps: Vec<_> = open.iter().map(|it| &it.step).collect();
        let results = self.send_removals(&steps).await?;
        let settled = self.settle_steps(&steps, &results);
        open.into_iter().zip(results).for_each(|(it, result)| it.removal = Some(result));
        settled
    }

    /// Why the last look stops the removal.
    fn objection(&self, it: &Exposed, live: Option<&History>) -> Option<Noop> {
        let Some(live) = live.filter(|live| live.doubt.is_none()) else { return Some(Noop::Changed) };
        let uncovered = it.covers_in(live) < it.above().len();
        if uncovered {
            self.local.principal.undeletes.note();
        }
        let Some(version) = live.entry(&it.step.entry.id) else { return Some(Noop::Gone) };
        let differs = |judged: &Entry| {
            live.entry(&judged.id).is_some_and(|entry| entry.time != judged.time || is_retagged(judged, entry))
        };
        let changed = version.etag != it.step.entry.etag
            || it.history.entries.iter().any(differs)
            || it.shield.as_ref().is_some_and(|(id, _)| live.entry(id).is_none());
        // A whole history is due only until it is written to.
        let is_new = |entry: &Entry| it.history.entry(&entry.id).is_none() && !is_shield(entry);
        let outgrown = !it.step.last && live.entries.iter().any(is_new);
        (uncovered || changed || outgrown).then_some(Noop::Changed)
    }

    /// The time that puts a shield between the version and the next entry. On top, it could hide a racing write.
    fn shield_time(&self, it: &Exposed) -> Option<Timestamp> {
        let placeable = self.store().capabilities().keeps_identity && it.history.versioning == Versioning::Enabled;
        it.above()[0].time.checked_sub(TICK).ok().filter(|time| placeable && *time > it.step.entry.time)
    }

    /// A marker that is left alone may be removed by the store's own rules, which a copy would take for an undelete.
    /// Under a version a copy is better: it is cheaper, and sends the bucket's listeners no event.
    fn wants_copy(&self, it: &Exposed) -> bool {
        let version = &it.step.entry;
        let suits_shield = it.above()[0].is_marker() || version.storage_class.is_some();
        version.size <= MAX_HELD_BYTES && !(suits_shield && self.shield_time(it).is_some())
    }

    async fn take_copies(&mut self, round: &mut [Exposed]) -> Result<(), Interruption> {
        let wanted: Vec<_> = round.iter_mut().filter(|it| self.wants_copy(it)).collect();
        let reads: Vec<_> = wanted.iter().map(|it| self.copy_of(&it.history.key, &it.step.entry).boxed()).collect();
        let copies: Vec<_> = stream::iter(reads).buffered(self.store().concurrency().max(1)).collect().await;
        super::halted(&copies)?;
        for (it, copy) in wanted.into_iter().zip(copies) {
            match copy {
                Ok(copy) => it.copy = copy,
                Err(error) if error.is_transient() => self.outcomes[it.step.order] = Some((&error).into()),
                // Such as SSE-C or an archive: it goes as a large version does.
                Err(_) => {}
            }
        }
        Ok(())
    }

    /// `None` if the version is gone, or its bytes are not what its ETag says.
    async fn copy_of(&self, key: &str, version: &Entry) -> Result<Option<(Bytes, Arc<Attributes>)>, StoreError> {
        let (store, bucket, mut version) = (self.store(), self.batch.bucket, version.clone());
        if version.attributes.is_none() {
            version.attributes = store.entry(bucket, key, &version.id).await?.and_then(|live| live.attributes);
        }
        let Some(attributes) = version.attributes.clone() else { return Ok(None) };
        let mut bytes = BytesMut::with_capacity(version.size as usize);
        if version.size > 0 {
            let mut body = store.read(bucket, key, &version, None).await?;
            while let Some(chunk) = body.try_next().await? {
                if (bytes.len() + chunk.len()) as u64 > version.size {
                    return Ok(None);
                }
                bytes.extend_from_slice(&chunk);
            }
        }
        let damaged = matches!(proof(&version, store.capabilities().flavor), Proof::Whole(md5) if md5[..] != Md5::digest(&bytes)[..]);
        Ok((!damaged).then(|| (bytes.freeze(), attributes)))
    }

    async fn raise_shields(&mut self, round: &mut [Exposed], now: Timestamp) -> Result<(), Interruption> {
        let bare = round.iter_mut().filter(|it| it.copy.is_none() && self.outcomes[it.step.order].is_none());
        let identify =
            |it: &Exposed| Some(Identity { id: shield_id(&it.step.entry, now), time: self.shield_time(it)? });
        let wanted: Vec<_> = bare.filter_map(|it| Some((identify(it)?, it))).collect();
        if wanted.is_empty() {
            return Ok(());
        }
        self.batch.fence.check().await?;
        let (store, bucket) = (self.store(), self.batch.bucket);
        let writes: Vec<_> =
            wanted.iter().map(|(id, it)| store.put_marker(bucket, &it.history.key, Some(id))).collect();
        let results: Vec<_> = stream::iter(writes).buffered(store.concurrency().max(1)).collect().await;
        for ((identity, it), result) in wanted.into_iter().zip(&results) {
            self.local.principal.unsettled.heed(result);
            self.outcomes[it.step.order] = result.as_ref().err().map(Outcome::from);
            if result.as_ref().err().is_none_or(|error| error.outcome_unknown) {
                it.shield = Some((identity.id, result.clone().map(drop)));
            }
        }
        super::halted(&results)
    }
}
