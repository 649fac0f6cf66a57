//! Both sides of one key, and the reads that complete a history.

use super::{During, KeyError};
use crate::api::KeySpan;
use crate::api::blocker::BlockerReason;
use crate::core::history::{Doubt, Entry, History, NULL_ID, Versioning};
use crate::core::lifecycle::is_shield;
use crate::core::migration::encoded_word::is_plain;
use crate::core::migration::pairing::{Equal, copy_id};
use crate::engine::concurrently;
use crate::store::{self, Bucket, KeyRange, Store};

/// Requests at once for the versions of one key.
const READS_PER_KEY: usize = 8;

#[derive(Clone, Debug)]
pub struct KeyPair {
    pub source: History,
    pub target: History,
    /// It comes from asking for this one key, just now.
    pub exact: bool,
    /// The target serves the key and leaves it out of listings.
    pub is_unlisted: bool,
    /// The versions that only a reading showed to be the same.
    pub equal: Vec<Equal>,
    pub consent: Consent,
    /// The entries that `narrow` has taken out of `source`, oldest first.
    pub left_behind: Vec<Entry>,
}

/// A conflict's message has these words if Resume gives `Consent::Overrule`.
pub const MAY_UNDO: &str = "Resume may undo what a client did on the target";

/// What a person has agreed to by answering a key's conflict.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Consent {
    #[default]
    None,
    /// To carry the source's change, if that undoes nothing.
    Carry,
    /// To carry it, having been told that it may undo a client's change.
    Overrule,
}

impl KeyPair {
    pub fn listed(source: History, target: History) -> Self {
        let (equal, left_behind, consent) = Default::default();
        Self { source, target, exact: false, is_unlisted: false, equal, consent, left_behind }
    }

    /// For a target with no versions, leaves of the source only the object that clients read, if there is one.
    pub fn narrow(&mut self, to: &dyn Store) -> Result<(), KeyError> {
        if !to.capabilities().has_versions && self.source.is_more_than_an_object() {
            self.certain_source()?;
            self.left_behind = std::mem::take(&mut self.source.entries);
            self.source.entries.extend(self.left_behind.pop_if(|current| !current.is_marker()));
        }
        Ok(())
    }

    pub fn key(&self) -> &str {
        &self.source.key
    }

    /// Whether the source has the key, and the target has nothing of it.
    pub fn is_new(&self) -> bool {
        self.target.entries.is_empty() && !self.source.entries.is_empty()
    }

    /// Whether both sides have versions of the same sizes, and markers, in the same order.
    pub fn has_same_shape(&self) -> bool {
        let shape = |entry: &Entry| (entry.kind, entry.size);
        self.source.entries.iter().map(shape).eq(self.target.entries.iter().map(shape))
    }

    /// Fails unless both histories are the whole truth.
    pub fn certain(&self) -> Result<(), KeyError> {
        self.certain_source().and_then(|()| certain(&self.target, "target"))
    }

    fn certain_source(&self) -> Result<(), KeyError> {
        if let Some([version, shield]) = self.source.entries.last_chunk()
            && is_shield(shield)
            && !version.is_marker()
        {
            let message = format!(
                "A client undeleted this key while a shield of Sluice's lay on it, and a copy would read as deleted for \
                 good. On the source, delete marker {:?} by its id to make the key readable, or version {:?} to keep it \
                 deleted. Then set resolution to Retry.",
                shield.id, version.id
            );
            return Err(KeyError::blocked(BlockerReason::Rejected, &shield.id, message));
        }
        certain(&self.source, "source")
    }

    /// SeaweedFS can contradict itself on a key after a client has deleted a version of it by id.
    pub fn has_muddled_target(&self) -> bool {
        matches!(self.target.doubt, Some(Doubt::Inconsistent(_)))
    }

    /// What clients do to the target is their business. The copies that it lists can still be verified.
    pub fn certain_after_cutover(&self) -> Result<(), KeyError> {
        if self.has_muddled_target() { self.certain_source() } else { self.certain() }
    }
}

fn certain(history: &History, side: &str) -> Result<(), KeyError> {
    match &history.doubt {
        None => Ok(()),
        // An unversioned key has no entry but its current one.
        Some(Doubt::Unlisted) if history.versioning == Versioning::Unversioned => Ok(()),
        Some(doubt @ Doubt::PurgePending) => Err(KeyError::Deferred(format!("On the {side}, {doubt}."))),
        Some(doubt) => {
            let id = history.current().map_or("", |entry| &entry.id);
            let message = format!(
                "The history of this key on the {side} is not certain: {doubt}. Fix that, then set resolution to Retry."
            );
            Err(KeyError::blocked(BlockerReason::Rejected, id, message))
        }
    }
}

/// A fresh listing of any number of keys, given in byte order, with one history for each.
pub async fn histories(store: &dyn Store, bucket: &Bucket, keys: &[String]) -> store::Result<Vec<History>> {
    let mut histories = Vec::with_capacity(keys.len());
    for keys in keys.chunks(store::MAX_BATCH) {
        histories.extend(store.histories(bucket, keys).await?);
    }
    Ok(histories)
}

/// Reads the attributes that the listing did not give, for the versions from position `first` up.
pub async fn read_attributes(
    store: &dyn Store,
    bucket: &Bucket,
    history: &mut History,
    first: usize,
) -> Result<(), KeyError> {
    // MinIO lists such a value raw, and from 2025-05-24 serves it as encoded words. A copy gets what is served.
    let may_differ = |entry: &Entry| {
        entry.attributes.as_ref().is_some_and(|listed| !listed.metadata.values().all(|value| is_plain(value)))
    };
    let is_wanted = |at: &usize| history.entries[*at].is_unread() || may_differ(&history.entries[*at]);
    let unread: Vec<usize> = (first..history.entries.len()).filter(is_wanted).collect();
    let (key, entries) = (&history.key, &mut history.entries);
    let found =
        concurrently(0..unread.len(), READS_PER_KEY, |index| store.entry(bucket, key, &entries[unread[index]].id))
            .await;
    for (at, found) in unread.into_iter().zip(found) {
        let entry = &mut entries[at];
        // A store may not give the ETag of a version that it cannot decrypt.
        let same =
            |live: &Entry| !live.is_marker() && (live.etag == entry.etag || live.etag.is_empty() || !entry.is_null());
        let live = found.during(store, "read this version's attributes", &entry.id)?.filter(same);
        entry.attributes = live.and_then(|live| live.attributes);
        if entry.attributes.is_none() {
            let why = format!("pool {} lists version {:?} and does not serve it", store.name(), entry.id);
            return Err(KeyError::Stale(why));
        }
    }
    Ok(())
}

/// MinIO does not list `a/b` while `a` exists. There we chose the copies' ids, so we can ask for each.
pub async fn target_history(to: &dyn Store, bucket: &Bucket, source: &History) -> Result<History, KeyError> {
    let listed = to.history(bucket, &source.key).await.during(to, "list this key", "")?;
    with_unlisted_copies(to, bucket, source, listed).await
}

pub async fn with_unlisted_copies(
    to: &dyn Store,
    bucket: &Bucket,
    source: &History,
    mut target: History,
) -> Result<History, KeyError> {
    let key = &source.key;
    if target.doubt != Some(Doubt::Unlisted)
        || !to.capabilities().keeps_identity
        || target.versioning != Versioning::Enabled
    {
        return Ok(target);
    }
    let current = target.entries.pop();
    for entry in &source.entries {
        for id in [copy_id(key, entry)].into_iter().chain(entry.is_null().then(|| NULL_ID.to_owned())) {
            if current.as_ref().is_none_or(|current| current.id != id) {
                let copy = to.entry(bucket, key, &id).await.during(to, "read a copy's attributes", &entry.id)?;
                target.entries.extend(copy);
            }
        }
    }
    target.entries.extend(current);
    target.doubt = None;
    Ok(target)
}

pub fn range_of(span: &KeySpan) -> KeyRange {
    KeyRange { prefix: String::new(), after: span.after.clone(), through: span.through.clone() }
}
