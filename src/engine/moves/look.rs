//! Reads both sides of a key: from listings for a whole page, or exactly for one key.

use std::collections::BTreeMap;

use super::late::Consent;
use super::trouble::{During, Trouble};
use super::{Move, concurrently};
use crate::api::blocker::BlockerReason;
use crate::api::decommission::KeySpan;
use crate::core::history::{Doubt, Entry, History, NULL_ID, Versioning};
use crate::core::migration::pairing::{Equal, copy_id};
use crate::store::{self, Bucket, KeyRange, MAX_BATCH, Store};

/// Requests at once for the versions of one key.
const READS_PER_KEY: usize = 8;

#[derive(Clone, Debug)]
pub struct Look {
    pub source: History,
    pub target: History,
    /// It comes from asking for this one key, just now.
    pub exact: bool,
    /// The target serves the key and leaves it out of listings.
    pub is_unlisted: bool,
    /// The versions that only a reading showed to be the same.
    pub equal: Vec<Equal>,
    pub consent: Consent,
}

impl Look {
    fn listed(source: History, target: History) -> Self {
        Self { source, target, exact: false, is_unlisted: false, equal: Vec::new(), consent: Consent::None }
    }

    pub fn key(&self) -> &str {
        &self.source.key
    }

    /// Whether the source has the key, and the target has nothing of it.
    pub fn is_new(&self) -> bool {
        self.target.entries.is_empty() && !self.source.entries.is_empty()
    }

    /// Fails unless both histories are the whole truth.
    pub fn certain(&self) -> Result<(), Trouble> {
        certain(&self.source, "source").and_then(|()| certain(&self.target, "target"))
    }

    /// SeaweedFS can contradict itself on a key after a client has deleted a version of it by id.
    pub fn has_muddled_target(&self) -> bool {
        matches!(self.target.doubt, Some(Doubt::Inconsistent(_)))
    }

    /// What clients do to the target is their business. The copies that it lists can still be verified.
    pub fn certain_after_cutover(&self) -> Result<(), Trouble> {
        if self.has_muddled_target() { certain(&self.source, "source") } else { self.certain() }
    }
}

fn certain(history: &History, side: &str) -> Result<(), Trouble> {
    match &history.doubt {
        None => Ok(()),
        // An unversioned key has no entry but its current one.
        Some(Doubt::Unlisted) if history.versioning == Versioning::Unversioned => Ok(()),
        Some(doubt @ Doubt::PurgePending) => Err(Trouble::Deferred(format!("On the {side}, {doubt}."))),
        Some(doubt) => {
            let id = history.current().map_or("", |entry| &entry.id);
            let message = format!(
                "The history of this key on the {side} is not certain: {doubt}. Fix that, then set resolution to Retry."
            );
            Err(Trouble::blocked(BlockerReason::Rejected, id, message))
        }
    }
}

/// Reads the attributes that the listing did not give, for the versions from position `first` up.
pub async fn read_attributes(
    store: &dyn Store,
    bucket: &Bucket,
    history: &mut History,
    first: usize,
) -> Result<(), Trouble> {
    let (key, entries) = (&history.key, &mut history.entries);
    let unread: Vec<usize> =
        (first..entries.len()).filter(|&at| !entries[at].is_marker() && entries[at].attributes.is_none()).collect();
    let found =
        concurrently(unread.len(), READS_PER_KEY, |index| store.entry(bucket, key, &entries[unread[index]].id)).await;
    for (at, found) in unread.into_iter().zip(found) {
        let entry = &mut entries[at];
        // A store may not give the ETag of a version that it cannot decrypt.
        let same =
            |live: &Entry| !live.is_marker() && (live.etag == entry.etag || live.etag.is_empty() || !entry.is_null());
        entry.attributes = found
            .during(store, "read this version's attributes", &entry.id)?
            .filter(same)
            .and_then(|live| live.attributes);
        if entry.attributes.is_none() {
            return Err(Trouble::Stale(format!(
                "pool {} lists version {:?} and does not serve it",
                store.name(),
                entry.id
            )));
        }
    }
    Ok(())
}

/// MinIO does not list `a/b` while `a` exists. There we chose the copies' ids, so we can ask for each.
pub async fn target_history(to: &dyn Store, bucket: &Bucket, source: &History) -> Result<History, Trouble> {
    let listed = to.history(bucket, &source.key).await.during(to, "list this key", "")?;
    with_unlisted_copies(to, bucket, source, listed).await
}

async fn with_unlisted_copies(
    to: &dyn Store,
    bucket: &Bucket,
    source: &History,
    mut target: History,
) -> Result<History, Trouble> {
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
                target.entries.extend(to.entry(bucket, key, &id).await.during(
                    to,
                    "read a copy's attributes",
                    &entry.id,
                )?);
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

impl Move<'_> {
    /// The first page of the source's keys in a range, and the key that it ends at unless it covers the range.
    pub(super) async fn source_page(&self, span: &KeySpan) -> store::Result<(Vec<Look>, Option<String>)> {
        let page = self.from().list(&self.source, &range_of(span)).await?;
        let sources: Vec<_> = page
            .histories
            .into_iter()
            .filter(|history| !history.entries.is_empty() || history.doubt.is_some())
            .collect();
        let keys: Vec<_> = sources.iter().map(|history| history.key.clone()).collect();
        let mut targets = Vec::with_capacity(keys.len());
        for keys in keys.chunks(MAX_BATCH) {
            targets.extend(self.to().histories(&self.target, keys).await?);
        }
        Ok((sources.into_iter().zip(targets).map(|(source, target)| Look::listed(source, target)).collect(), page.next))
    }

    /// The same for the keys that either side has.
    pub(super) async fn joint_page(&self, span: &KeySpan) -> store::Result<(Vec<Look>, Option<String>)> {
        let mut range = range_of(span);
        let sources = self.from().list(&self.source, &range).await?;
        range.through = sources.next.clone().or(range.through);
        let targets = self.to().list(&self.target, &range).await?;
        let end = targets.next.or(sources.next);
        let mut targets: BTreeMap<_, _> =
            targets.histories.into_iter().map(|history| (history.key.clone(), history)).collect();
        let mut looks = Vec::new();
        for source in sources.histories.into_iter().filter(|history| end.as_ref().is_none_or(|end| history.key <= *end))
        {
            let absent = || History::empty(&source.key, self.to().versioning(&self.target, &source.key));
            let target = targets.remove(&source.key).unwrap_or_else(absent);
            looks.push(Look::listed(source, target));
        }
        let target_only = targets.into_iter();
        looks.extend(target_only.map(|(key, target)| {
            Look::listed(History::empty(&key, self.from().versioning(&self.source, &key)), target)
        }));
        looks.sort_by(|a, b| a.key().cmp(b.key()));
        Ok((looks, end))
    }

    pub(super) async fn look(&self, key: &str) -> Result<Look, Trouble> {
        let source = self.from().history(&self.source, key).await.during(self.from(), "list this key", "")?;
        let listed = self.to().history(&self.target, key).await.during(self.to(), "list this key", "")?;
        let is_unlisted = listed.doubt == Some(Doubt::Unlisted);
        let target = with_unlisted_copies(self.to(), &self.target, &source, listed).await?;
        Ok(Look { exact: true, is_unlisted, ..Look::listed(source, target) })
    }

    /// Before cutover: whether the target contradicts itself on a key of which it has only our copies. SeaweedFS does
    /// if it dies between storing a version and making it current. Such a key is copied anew.
    pub(super) async fn is_torn(&self, look: &mut Look) -> Result<bool, Trouble> {
        if !look.has_muddled_target() || look.source.doubt.is_some() || look.target.entries.len() > MAX_BATCH {
            return Ok(false);
        }
        let is_read = read_attributes(self.to(), &self.target, &mut look.target, 0).await;
        if let Err(Trouble::Stale(_)) = is_read {
            return Ok(false);
        }
        is_read?;
        let is_ours = |held: &Entry| held.is_marker() || self.terms.stamp(look.key(), held).is_some();
        Ok(look.target.entries.iter().all(is_ours))
    }

    pub(super) async fn read_all_attributes(&self, look: &mut Look) -> Result<(), Trouble> {
        read_attributes(self.from(), &self.source, &mut look.source, 0).await?;
        read_attributes(self.to(), &self.target, &mut look.target, 0).await?;
        self.compare_unstamped(look).await
    }
}
