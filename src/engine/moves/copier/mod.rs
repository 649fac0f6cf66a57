//! Writes entries to the target: stamped, in order, and only if their bytes are the source's.

pub mod acls;
pub mod bundler;
mod checksums;
pub mod describe;
pub mod edits;
pub mod encryption;
pub mod uploads;

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use jiff::{SignedDuration, Timestamp};

use self::bundler::Bundler;
use self::describe::{describe, fitted, retention_to_carry};
use super::key_error::KeyFailure;
use super::{Cause, During, KeyError, KeyPair, Route, concurrently};
use crate::api::blocker::BlockerReason;
use crate::api::decommission::{OwnUpload, Tally};
use crate::core::history::{Entry, History, NULL_ID, Upload, Versioning};
use crate::core::migration::drain::{Place, TICK};
use crate::core::migration::editable::Edit;
use crate::core::migration::etag::{self, Proof};
use crate::core::migration::pairing::copy_id;
use crate::core::migration::stamp::STAMP_NAME;
use crate::engine::bytes::{MAX_BUFFERED, VersionBytes, ranges};
use crate::engine::deleter::{Fenced, OwnCopy};
use crate::store::{self, Body, Content, ErrorKind, Expect, Hiding, Identity, Md5, Part, Write, Written};

const MIB: u64 = 1 << 20;
// S3's limits on uploads.
const MAX_PUT: u64 = 5 * 1024 * MIB;
const MIN_PART: u64 = 5 * MIB;
const MAX_PARTS: u64 = 10_000;
/// The size of parts that we cut ourselves.
const OWN_PART: u64 = 64 * MIB;
const PARTS_AT_ONCE: usize = 4;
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
            let expect = match top.as_ref().filter(|top| !top.is_marker()) {
                Some(top) => Expect::Etag(top.etag.clone()),
                None => Expect::NoVersion,
            };
            // Its retention may have run out while the versions before it were copied.
            let now = route.target_now().await.during(to, "tell its time", "")?;
            write.attributes.retention = retention_to_carry(route, &write.attributes, now);
            (write.identity, write.expect) = (identity, expect);
            let own_encryption = write.attributes.encryption.take();
            if let Some(own) = &own_encryption {
                write.attributes.encryption = Box::pin(encryption::choose(route, own)).await?;
            }
            let acl = acls::wanted(route, key, entry).await?.filter(|acl| !acl.is_empty());
            let written = send(route, entry, &write, bundler).await?;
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
                route.tracker.count(|progress| {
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
    let time = top.and_then(|top| top.time.checked_add(TICK).ok()).map_or(own, |least| own.max(least));
    let ahead = time.duration_since(now);
    if ahead > CLOCK_SLACK {
        return Err(KeyError::Deferred("the target holds an entry of it that is dated in the future.".into()));
    }
    if let Ok(wait) = Duration::try_from(ahead) {
        route.task.context.cancel.sleep(wait).await?;
    }
    Ok(time)
}

async fn send(
    route: &Route<'_>,
    version: &Entry,
    write: &Write,
    bundler: Option<&Bundler>,
) -> Result<Written, KeyError> {
    let (from, to) = (route.from, route.to);
    let reader = route.source_bytes(&write.key, version);
    let legal = |parts: &Vec<Range<u64>>| parts.iter().rev().skip(1).all(|part| part.end - part.start >= MIN_PART);
    if let Some(parts) = reader.parts().await.during(from, "list this version's parts", &version.id)?.filter(legal) {
        return Box::pin(send_parts(route, reader, write, &parts, reader.proof() != Proof::Nothing)).await;
    }
    if version.size > MAX_PUT {
        let part = OWN_PART.max(version.size.div_ceil(MAX_PARTS));
        let sizes = (0..version.size.div_ceil(part)).map(|index| part.min(version.size - index * part));
        return Box::pin(send_parts(route, reader, write, &ranges(sizes), false)).await;
    }
    let md5 = match reader.proof() {
        Proof::Whole(md5) => Some(md5),
        _ => first_reading(reader, reader.whole()).await?,
    };
    route.tracker.expect_write(to.write_lifetime(version.size)).await?;
    let read = reader.body(reader.whole(), md5, checksums::may_carry(route, version), &route.task.job.buffers).await;
    let (mut body, _piece) = read.during(from, "read this version", &version.id)?;
    if body.checksum.take_if(|checksum| checksum.is_composite).is_some() {
        checksums::note_loss(route, &write.key);
    }
    let has_checksum = body.checksum.is_some();
    let bundler = bundler.filter(|bundler| bundler.works() && to.fits_bundle(&route.target, write, version.size));
    let written = match (bundler, &body, &write.identity) {
        (
            Some(bundler),
            Body { content: Content::Whole(bytes), md5: Some(md5), checksum: None },
            Some(Identity { id, .. }),
        ) => {
            let sent = bundler.put(to, &route.target, write.clone(), bytes.clone()).await;
            sent.map(|()| Written { id: id.clone(), etag: hex::encode(md5), ..Written::default() })
        }
        _ => to.put(&route.target, write, body).await,
    };
    if has_checksum && written.as_ref().is_ok_and(|written| !written.has_checksum) {
        checksums::note_loss(route, &write.key);
    }
    outcome(route, written, write, version)
}

/// With `by_etag`, the parts' MD5s must add up to the source's ETag before the upload is completed.
async fn send_parts(
    route: &Route<'_>,
    reader: VersionBytes<'_>,
    write: &Write,
    parts: &[Range<u64>],
    by_etag: bool,
) -> Result<Written, KeyError> {
    let (tracker, version) = (route.tracker, reader.version);
    let checksum = checksums::of_upload(route, reader, parts.len()).await.during(
        route.from,
        "read this version's checksum",
        &version.id,
    )?;
    let write = &Write { checksum, ..write.clone() };
    // Stored first, so that an upload left by a crash is found and aborted.
    tracker.update(|status| status.uploading.push(OwnUpload { key: write.key.clone(), id: None }));
    tracker.save().await?;
    let upload = outcome(route, route.to.create_upload(&route.target, write).await, write, version)?;
    tracker.update(|status| {
        let unnamed = status.uploading.iter_mut().rfind(|own| own.key == write.key);
        unnamed.into_iter().for_each(|own| own.id = Some(upload.id.clone()));
    });
    let failed = AtomicBool::new(false);
    let (upload, failed) = (&upload, &failed);
    let sent = concurrently(0..parts.len(), PARTS_AT_ONCE, |index| async move {
        if failed.load(Ordering::Relaxed) {
            return None;
        }
        let sent =
            send_part(route, reader, upload, index, parts[index].clone(), by_etag, write.checksum.is_some()).await;
        failed.fetch_or(sent.is_err(), Ordering::Relaxed);
        Some(sent)
    });
    let (parts, hashes): (Vec<Part>, Vec<Md5>) = sent.await.into_iter().flatten().collect::<Result<_, _>>()?;
    if by_etag && !etag::of_parts(&hashes).eq_ignore_ascii_case(&version.etag) {
        return Err(KeyError::corrupt(&version.id, "the parts read do not add up to its ETag".into()));
    }
    let completed = route.to.complete_upload(&route.target, write, upload, &parts).await;
    let written = outcome(route, completed, write, version)?;
    tracker.update(|status| status.uploading.retain(|own| own.id.as_ref() != Some(&upload.id)));
    Ok(written)
}

async fn send_part(
    route: &Route<'_>,
    reader: VersionBytes<'_>,
    upload: &Upload,
    index: usize,
    range: Range<u64>,
    by_etag: bool,
    has_checksum: bool,
) -> Result<(Part, Md5), KeyError> {
    let (to, id) = (route.to, &reader.version.id);
    // Under object lock AWS refuses a part with no Content-MD5, and one that is streamed has none from its own reading.
    let needs_md5 = route.target.object_lock && range.end - range.start > MAX_BUFFERED;
    let known = if by_etag && !needs_md5 { None } else { first_reading(reader, range.clone()).await? };
    let number = index as i32 + 1;
    let checksum = if has_checksum { reader.checksum(Some(number)).await } else { Ok(None) };
    let checksum = checksum.during(reader.store, "read this version's checksum", id)?;
    let read = reader.body(range, known, false, &route.task.job.buffers).await;
    let (body, piece) = read.during(reader.store, "read this version", id)?;
    let written = to.put_part(&route.target, upload, number, Body { checksum: checksum.clone(), ..body }).await;
    let written = written.during(to, "write a part of this version", id)?;
    if has_checksum && !written.has_checksum {
        checksums::note_loss(route, reader.key);
    }
    let md5 = known.unwrap_or_else(|| piece.md5());
    // A streamed part may have no Content-MD5, so the target's own hash of it stands in.
    let comparable = !etag::hides_md5(written.encryption.as_ref(), to.capabilities().flavor);
    if comparable && matches!(etag::shape(&written.etag), Proof::Whole(theirs) if theirs != md5) {
        return Err(KeyError::corrupt(id, format!("part {number} arrived with another MD5 than was sent")));
    }
    Ok((Part { number, etag: written.etag, checksum: checksum.filter(|_| written.has_checksum) }, md5))
}

/// What a write's result means for its key. A target that cannot encrypt is never sent the plain bytes
/// without a person's word.
fn outcome<T>(route: &Route<'_>, result: store::Result<T>, write: &Write, version: &Entry) -> Result<T, KeyError> {
    let error = match route.tracker.wrote(result) {
        Err(error) if write.attributes.encryption.is_some() => error,
        result => return result.during(route.to, "write this version", &version.id),
    };
    if matches!(error.kind, ErrorKind::NotImplemented | ErrorKind::EncryptionUnavailable) {
        return Err(KeyError::Common(Cause::Encryption, error.detail));
    }
    // A store with no KMS may only say that it has failed.
    let suspect = (error.kind == ErrorKind::Unavailable && error.outcome_unknown).then_some(Cause::Encryption);
    Err(match KeyError::from_store(error, route.to.name(), "write this encrypted version", Some(&version.id)) {
        KeyError::Transient(failure) => KeyError::Transient(Box::new(KeyFailure { suspect, ..*failure })),
        // Others call the request invalid.
        KeyError::Blocked(mut failure) if failure.reason == BlockerReason::Rejected => {
            failure.message +=
                " If it cannot encrypt, list EncryptionNotSupported in spec.acceptFindings for copies in clear.";
            KeyError::Blocked(failure)
        }
        error => error,
    })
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

/// Where the ETag proves nothing, the bytes are read twice: the first reading's MD5 goes with the second as its Content-MD5.
async fn first_reading(reader: VersionBytes<'_>, range: Range<u64>) -> Result<Option<Md5>, KeyError> {
    Ok(reader.hash(&[range]).await.during(reader.store, "read this version", &reader.version.id)?.pop())
}
