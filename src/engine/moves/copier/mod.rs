//! Writes entries to the target: stamped, in order, and only if their bytes are the source's.

pub mod acls;
pub mod bundler;
pub mod describe;
pub mod edits;
pub mod encryption;
mod sender;
pub mod uploads;

use std::time::Duration;

use jiff::{SignedDuration, Timestamp};

use self::bundler::Bundler;
use self::describe::{describe, fitted, retention_to_carry};
use self::sender::send;
use super::{During, KeyError, KeyPair, Route};
use crate::api::blocker::BlockerReason;
use crate::api::decommission::Tally;
use crate::core::history::{Entry, History, NULL_ID, Versioning};
use crate::core::migration::drain::{Place, TICK};
use crate::core::migration::editable::Edit;
use crate::core::migration::pairing::copy_id;
use crate::core::migration::stamp::STAMP_NAME;
use crate::core::migration::verified::CutoverRecord;
use crate::engine::deleter::{Fenced, OwnCopy};
use crate::engine::transfer::expect_above;
use crate::store::{self, Hiding, Identity, Written};

/// What we know of a store's clock lags by up to a second, so a time this far ahead of it is waited for.
pub const CLOCK_SLACK: SignedDuration = SignedDuration::from_secs(2);

/// Copies the source's entries at these positions, in order. Their attributes must have been read.
/// With a `bundler`, versions travel with other keys' where the target can take them so.
pub async fn transfer(
    route: &Route<'_>,
    source: &History,
    places: &[(usize, Place)],
    target: &History,
    bundler: Option<&Bundler>,
) -> Result<Tally, KeyError> {
    let (to, key) = (route.to, source.key.as_str());
    if places.is_empty() {
        return Ok(Tally::default());
    }
    // Nothing of a key is written unless the target can hold all of it. A marker alone could land on another key.
    let now = route.target_now().await.during(to, "tell its time", "")?;
    let mut writes = Vec::with_capacity(places.len());
    for entry in places.iter().map(|&(index, _)| &source.entries[index]) {
        let (write, objection) = describe(route, key, entry, now)?;
        if let Some(objection) = objection {
            let message = format!(
                "Pool {} cannot hold this key as it is: {objection}. Change it on the source, then set resolution to Retry.",
                to.name()
            );
            return Err(KeyError::blocked(BlockerReason::Rejected, &entry.id, message));
        }
        writes.push(write);
    }
    let mut tally = Tally::default();
    let mut top = target.current().cloned();
    let null_is_free = target.entry(NULL_ID).is_none();
    for (&(index, place), mut write) in places.iter().zip(writes) {
        let entry = &source.entries[index];
        let identity = match route.terms.keeps_identity {
            false => None,
            true => {
                // On a versioned source, nothing can take the null slot again.
                let keeps_null =
                    entry.is_null() && !entry.is_marker() && source.versioning == Versioning::Enabled && null_is_free;
                let versioned = target.versioning == Versioning::Enabled;
                let id = if keeps_null || !versioned { NULL_ID.to_owned() } else { copy_id(key, entry) };
                let time = match place {
                    Place::At(time) => time,
                    Place::OnTop => time_above(route, entry, top.as_ref().filter(|_| versioned)).await?,
                };
                Some(Identity { id, time })
            }
        };
        let time = identity.as_ref().map(|identity| identity.time).unwrap_or_default();
        let written = if entry.is_marker() {
            mark(route, key, identity.as_ref(), top.as_ref()).await.during(to, "write this marker", &entry.id)?
        } else {
            // Its retention may have run out while the versions before it were copied.
            let now = route.target_now().await.during(to, "tell its time", "")?;
            write.attributes.retention = retention_to_carry(route, &write.attributes, now);
            (write.identity, write.expect) = (identity, expect_above(top.as_ref()));
            let own_encryption = write.attributes.encryption.take();
            if let Some(own) = &own_encryption {
                write.attributes.encryption = Box::pin(encryption::choose(route, own)).await?;
            }
            let acl = acls::wanted(route, key, entry).await?.filter(|acl| !acl.is_empty());
            let written = send(route, entry, &write, top.as_ref().filter(|top| !top.is_marker()), bundler).await?;
            if let Some(acl) = acl {
                // Cutover compares the two, and stops for a refusal.
                drop(route.tracker.wrote(to.put_acl(&route.target, key, &written.id, &acl).await));
            }
            if own_encryption.is_some() {
                Box::pin(encryption::confirm(route, key, entry, &written)).await?;
            }
            if !key.ends_with('/') && !write.attributes.metadata.contains_key(STAMP_NAME) {
                tally.newest_adopted_time = Some(Timestamp::MAX);
            }
            tally.copied_versions += 1;
            tally.copied_bytes += entry.size.cast_signed();
            if !route.terms.is_reversed() {
                route.tracker.count_one(|progress| {
                    progress.copied_versions += 1;
                    progress.copied_bytes += entry.size.cast_signed();
                });
            }
            written
        };
        if place == Place::OnTop {
            top = Some(Entry { id: written.id, kind: entry.kind, time, etag: written.etag, ..Entry::default() });
        }
    }
    Ok(tally)
}

/// Where the target takes a condition, the marker goes above `top` and nothing else.
async fn mark(
    route: &Route<'_>,
    key: &str,
    identity: Option<&Identity>,
    top: Option<&Entry>,
) -> store::Result<Written> {
    let to = route.to;
    let Some(top) = top.filter(|top| !top.is_marker() && identity.is_none() && to.capabilities().conditional_delete)
    else {
        return route.tracker.wrote(to.put_marker(&route.target, key, identity).await);
    };
    let hiding = Hiding { key: key.to_owned(), etag: top.etag.clone(), time: top.time };
    route.tracker.wrote(to.put_marker_above(&route.target, hiding).await)?;
    Ok(Written::default())
}

/// The entry's own time, if that is above `top` and not in the future: a future time would stay current over clients' writes.
async fn time_above(route: &Route<'_>, entry: &Entry, top: Option<&Entry>) -> Result<Timestamp, KeyError> {
    let now = route.target_now().await.during(route.to, "tell its time", "")?;
    let own = if entry.time.duration_since(now) > CLOCK_SLACK { now } else { entry.time };
    // What is written back to the source must not look as old as Cutover's record, which a crash could leave without it.
    let recorded = route.tracker.read(|status| {
        Some(CutoverRecord::parse(status.verified.as_deref().filter(|_| route.terms.is_reversed())?)?.newest())
    });
    let below = top.map(|top| top.time).max(recorded.filter(|newest| *newest <= now));
    let time = below.and_then(|below| below.checked_add(TICK).ok()).map_or(own, |least| own.max(least));
    let ahead = time.duration_since(now);
    if ahead > CLOCK_SLACK {
        return Err(KeyError::Deferred("the target holds an entry of it that is dated in the future.".into()));
    }
    if let Ok(wait) = Duration::try_from(ahead) {
        route.task.context.cancel.sleep(wait).await?;
    }
    Ok(time)
}

pub async fn edit(route: &Route<'_>, key: &str, version: &Entry, copy: &Entry, edit: &Edit) -> Result<(), KeyError> {
    let (to, bucket) = (route.to, &route.target);
    fitted(route, key, version)?;
    let edited = match edit {
        Edit::Tags(tags) => to.put_tags(bucket, key, &copy.id, tags).await,
        Edit::Retention(retention) => to.put_retention(bucket, key, &copy.id, *retention).await,
        Edit::LegalHold(on) => to.put_legal_hold(bucket, key, &copy.id, *on).await,
        Edit::Acl(acl) => to.put_acl(bucket, key, &copy.id, acl).await,
    };
    route.tracker.wrote(edited).during(to, "bring a copy's tags, lock or ACL up to date", &copy.id)
}

/// For a marker, or a copy that the source has no use for.
pub async fn remove_spare(
    route: &Route<'_>,
    target: Fenced<'_>,
    pair: &KeyPair,
    position: usize,
) -> Result<(), KeyError> {
    let (to, spare) = (route.to, &pair.target.entries[position]);
    let own = OwnCopy::at(&route.pairing(pair), position);
    let own = own.ok_or_else(|| KeyError::Stale(format!("the target's version {:?} is not a copy", spare.id)))?;
    if spare.attributes.as_ref().is_some_and(|attributes| attributes.legal_hold) {
        let released = to.put_legal_hold(&route.target, pair.key(), &spare.id, false).await;
        route.tracker.wrote(released).during(to, "release a spare copy's legal hold", &spare.id)?;
    }
    route.tracker.wrote(target.delete_one(&own).await).during(to, "remove a spare copy", &spare.id)
}
