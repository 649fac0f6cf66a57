//! Removes the versions that an undelete would make current: protect, look, fence, delete, and look again.
//!
//! No store has a delete on condition that the version is still noncurrent. So it gets a shield or a holding copy.

mod afterwards;

use std::collections::BTreeSet;
use std::sync::Arc;

use bytes::{Bytes, BytesMut};
use futures::{FutureExt, StreamExt, TryStreamExt, stream};
use jiff::Timestamp;
use md5::{Digest, Md5};
use tokio::sync::Semaphore;

use self::afterwards::look_afterwards;
use super::{Run, Step, cancelled, is_edited};
use crate::core::history::{Attributes, Entry, History, Versioning};
use crate::core::lifecycle::{is_shield, shield_id};
use crate::core::migration::drain::TICK;
use crate::core::migration::etag::{Proof, proof};
use crate::engine::executor::{Interruption, Noop, Outcome};
use crate::store::{self, Identity, Store, StoreError};

/// The largest version that gets a holding copy.
const MAX_HELD_BYTES: u64 = 1 << 20;
const ROUND_BYTES: u32 = 16 << 20;
/// The bytes of all holding copies in the process.
static MEMORY: Semaphore = Semaphore::const_new(2 * ROUND_BYTES as usize);

/// One version on its way out.
pub(super) struct Exposed {
    pub step: Step,
    /// As it was judged.
    history: History,
    copy: Option<(Bytes, Arc<Attributes>)>,
    /// The shield's id, and the answer to writing it.
    shield: Option<(String, store::Result<()>)>,
    removal: Option<store::Result<()>>,
    /// Two looks have shown that an undelete came first. A later write can take away the signs of it.
    was_overtaken: bool,
}

impl Exposed {
    pub fn new(step: Step, history: History) -> Self {
        Self { step, history, copy: None, shield: None, removal: None, was_overtaken: false }
    }

    /// The entries that keep the version from being read, oldest first.
    fn above(&self) -> &[Entry] {
        &self.history.entries[self.step.at + 1..]
    }

    /// How many of them still lie above it. SeaweedFS can make a version current from under a marker.
    fn covers_in(&self, live: &History) -> usize {
        let over = live.entries.iter().rev().take_while(|entry| entry.id != self.step.entry.id);
        let over: BTreeSet<_> = over.map(|entry| &entry.id).collect();
        self.above().iter().filter(|entry| over.contains(&entry.id)).count()
    }

    /// The time that puts a shield between the version and the next entry. On top, it could hide a racing write.
    fn shield_time(&self, store: &dyn Store) -> Option<Timestamp> {
        let placeable = store.capabilities().keeps_identity && self.history.versioning == Versioning::Enabled;
        self.above()[0].time.checked_sub(TICK).ok().filter(|time| placeable && *time > self.step.entry.time)
    }

    /// A marker that is left alone may be removed by the store's own rules, which a copy would take for an undelete.
    /// Under a version a copy is better: it is cheaper, and sends the bucket's listeners no event.
    fn wants_copy(&self, store: &dyn Store) -> bool {
        let version = &self.step.entry;
        let suits_shield = self.above()[0].is_marker() || version.storage_class.is_some();
        version.size <= MAX_HELD_BYTES && !(suits_shield && self.shield_time(store).is_some())
    }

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
        live.entry(&self.step.entry.id).is_none() && (self.was_overtaken || (uncovered && !replaced))
    }

    /// The current entry, if it was written since the key was judged.
    fn newer_in<'h>(&self, live: &'h History) -> Option<&'h Entry> {
        live.current().filter(|current| self.history.entry(&current.id).is_none())
    }
}

fn in_doubt(result: &store::Result<()>) -> bool {
    result.as_ref().is_err_and(|error| error.outcome_unknown)
}

/// The position of the newest version below the current entry.
pub fn exposed_in(history: &History) -> Option<usize> {
    history.entries.split_last()?.1.iter().rposition(|entry| !entry.is_marker())
}

pub(super) async fn remove(run: &mut Run<'_>, mut all: Vec<Exposed>, now: Timestamp) -> Result<(), Interruption> {
    all.retain(|it| run.outcomes[it.step.order].is_none());
    let undeletes = &run.local.undeletes;
    while !all.is_empty() {
        if undeletes.go_on(run.store(), run.batch.bucket).await? {
            for it in all {
                undeletes.watch(&it.history);
                run.outcomes[it.step.order] = Some(Outcome::NoopResolved(Noop::Undeletes));
            }
            break;
        }
        let mut bytes = 0;
        let fits = |it: &&Exposed| {
            let more = if it.wants_copy(run.store()) { it.step.entry.size as u32 } else { 0 };
            (bytes + more <= ROUND_BYTES).then(|| bytes += more).is_some()
        };
        let length = all.iter().take_while(fits).count();
        let mut round: Vec<_> = all.drain(..length).collect();
        let _memory = MEMORY.acquire_many(bytes).await;
        let result = protect_and_send(run, &mut round, now).await;
        look_afterwards(run, round).await;
        result?;
    }
    Ok(())
}

async fn protect_and_send(run: &mut Run<'_>, round: &mut [Exposed], now: Timestamp) -> Result<(), Interruption> {
    take_copies(run, round).await?;
    raise_shields(run, round, now).await?;
    let mut open: Vec<_> = round.iter_mut().filter(|it| run.outcomes[it.step.order].is_none()).collect();
    let orders: Vec<_> = open.iter().map(|it| it.step.order).collect();
    let live = run.reread(&orders, false).await?;
    for it in &open {
        run.outcomes[it.step.order] = objection(run, it, live.get(&it.history.key)).map(Outcome::NoopResolved);
    }
    open.retain(|it| run.outcomes[it.step.order].is_none());
    let steps: Vec<_> = open.iter().map(|it| &it.step).collect();
    let results = run.send(steps.iter().map(|step| &step.due).collect()).await?;
    let settled = run.settle_steps(&steps, &results);
    open.into_iter().zip(results).for_each(|(it, result)| it.removal = Some(result));
    settled
}

/// Why the last look stops the removal.
fn objection(run: &Run<'_>, it: &Exposed, live: Option<&History>) -> Option<Noop> {
    let Some(live) = live.filter(|live| live.doubt.is_none()) else { return Some(Noop::Changed) };
    let uncovered = it.covers_in(live) < it.above().len();
    if uncovered {
        run.local.undeletes.note();
    }
    let Some(version) = live.entry(&it.step.entry.id) else { return Some(Noop::Gone) };
    let differs = |judged: &Entry| {
        live.entry(&judged.id).is_some_and(|entry| entry.time != judged.time || is_edited(judged, entry))
    };
    let changed = version.etag != it.step.entry.etag
        || it.history.entries.iter().any(differs)
        || it.shield.as_ref().is_some_and(|(id, _)| live.entry(id).is_none());
    // A new entry can end what made it due: the age of a whole history, or a key that no tag spares.
    let is_new = |entry: &Entry| it.history.entry(&entry.id).is_none() && !is_shield(entry);
    let outgrown = live.entries.iter().any(is_new);
    (uncovered || changed || outgrown).then_some(Noop::Changed)
}

async fn take_copies(run: &mut Run<'_>, round: &mut [Exposed]) -> Result<(), Interruption> {
    let wanted: Vec<_> = round.iter_mut().filter(|it| it.wants_copy(run.store())).collect();
    let reads: Vec<_> = wanted.iter().map(|it| copy_of(run, &it.history.key, &it.step.entry).boxed()).collect();
    let copies: Vec<_> = stream::iter(reads).buffered(run.store().concurrency().max(1)).collect().await;
    cancelled(&copies)?;
    for (it, copy) in wanted.into_iter().zip(copies) {
        match copy {
            Ok(copy) => it.copy = copy,
            Err(error) if error.is_transient() => run.outcomes[it.step.order] = Some((&error).into()),
            // Such as SSE-C or an archive: it goes as a large version does.
            Err(_) => {}
        }
    }
    Ok(())
}

/// `None` if the version is gone, or its bytes are not what its ETag, or else a second reading, says.
async fn copy_of(run: &Run<'_>, key: &str, version: &Entry) -> Result<Option<(Bytes, Arc<Attributes>)>, StoreError> {
    let (store, bucket, mut version) = (run.store(), run.batch.bucket, version.clone());
    if version.attributes.is_none() {
        version.attributes = store.entry(bucket, key, &version.id).await?.and_then(|live| live.attributes);
    }
    let Some(attributes) = version.attributes.clone() else { return Ok(None) };
    let read = async || {
        let mut bytes = BytesMut::with_capacity(version.size as usize);
        if version.size > 0 {
            let mut body = store.read(bucket, key, &version, None).await?;
            while let Some(chunk) = body.try_next().await?.filter(|_| bytes.len() as u64 <= version.size) {
                bytes.extend_from_slice(&chunk);
            }
        }
        Ok::<_, StoreError>(bytes.freeze())
    };
    let bytes = read().await?;
    let is_sound = match proof(&version, store.capabilities().flavor) {
        Proof::Whole(md5) => md5[..] == Md5::digest(&bytes)[..],
        _ => bytes.len() as u64 == version.size && bytes == read().await?,
    };
    Ok(is_sound.then_some((bytes, attributes)))
}

async fn raise_shields(run: &mut Run<'_>, round: &mut [Exposed], now: Timestamp) -> Result<(), Interruption> {
    let bare = round.iter_mut().filter(|it| it.copy.is_none() && run.outcomes[it.step.order].is_none());
    let identify =
        |it: &Exposed| Some(Identity { id: shield_id(&it.step.entry, now), time: it.shield_time(run.store())? });
    let wanted: Vec<_> = bare.filter_map(|it| Some((identify(it)?, it))).collect();
    if wanted.is_empty() {
        return Ok(());
    }
    run.batch.fence.check_fence().await?;
    let (store, bucket) = (run.store(), run.batch.bucket);
    let writes: Vec<_> = wanted.iter().map(|(id, it)| store.put_marker(bucket, &it.history.key, Some(id))).collect();
    let results: Vec<_> = stream::iter(writes).buffered(store.concurrency().max(1)).collect().await;
    for ((identity, it), result) in wanted.into_iter().zip(&results) {
        run.local.principal.in_doubt.heed(result);
        run.outcomes[it.step.order] = result.as_ref().err().map(Outcome::from);
        if result.as_ref().err().is_none_or(|error| error.outcome_unknown) {
            it.shield = Some((identity.id, result.clone().map(drop)));
        }
    }
    cancelled(&results)
}
