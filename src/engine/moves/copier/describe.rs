//! What a copy is written with: its version's attributes as far as the target can hold them, and the stamp.

use jiff::{SignedDuration, Timestamp};

use crate::api::blocker::BlockerReason;
use crate::api::decommission::FindingName;
use crate::core::history::{Attributes, Encryption, Entry, Retention};
use crate::core::migration::editable::Editable;
use crate::core::migration::etag::{self, Proof};
use crate::core::migration::loss;
use crate::core::migration::stamp::{Fingerprint, Original, STAMP_NAME, Stamp};
use crate::engine::moves::{Cause, KeyError, Route};
use crate::store::Write;

/// Retention that ends this soon could be in the past on arrival, and stores refuse that.
const NEARLY_OVER: SignedDuration = SignedDuration::from_secs(2);

pub fn retention_to_carry(route: &Route<'_>, attributes: &Attributes, now: Timestamp) -> Option<Retention> {
    attributes.retention.filter(|kept| route.target.object_lock && kept.until.duration_since(now) > NEARLY_OVER)
}

/// The version's attributes as the target can hold them. Fails if they differ in a way that nobody has accepted.
pub fn fitted(route: &Route<'_>, key: &str, version: &Entry) -> Result<Attributes, KeyError> {
    let (attributes, losses) = loss::fit(route.terms.target, key, attributes_of(version)?);
    let refused = losses.into_iter().find(|loss| !route.accepts(*loss));
    refused.map_or(Ok(attributes), |loss| Err(KeyError::Common(Cause::Difference(loss), String::new())))
}

pub fn attributes_of(version: &Entry) -> Result<&Attributes, KeyError> {
    version.attributes.as_deref().ok_or_else(|| KeyError::Stale("the version's attributes were not read".into()))
}

/// The write of an entry's copy, and why the target would not take it, if so.
pub fn describe(
    route: &Route<'_>,
    key: &str,
    entry: &Entry,
    now: Timestamp,
) -> Result<(Write, Option<String>), KeyError> {
    let Route { to, target, .. } = route;
    let mut write = if entry.is_marker() { Write::of(key) } else { stamped(route, key, entry, now)? };
    let mut objection = to.objection(target, &write, entry.size);
    // With no room for the stamp, the copy is known by its bytes.
    if objection.is_some() && write.attributes.metadata.remove(STAMP_NAME).is_some() {
        objection = to.objection(target, &write, entry.size);
    }
    Ok((write, objection))
}

pub fn has_room_for_stamp(route: &Route<'_>, key: &str, version: &Entry) -> bool {
    let described = describe(route, key, version, Timestamp::UNIX_EPOCH).ok();
    described.is_none_or(|(write, _)| write.attributes.metadata.contains_key(STAMP_NAME))
}

fn stamped(route: &Route<'_>, key: &str, version: &Entry, now: Timestamp) -> Result<Write, KeyError> {
    let terms = &route.terms;
    let mut attributes = fitted(route, key, version)?;
    attributes.encryption = match attributes.encryption.take() {
        Some(Encryption::CustomerKey) => {
            let message = "This version is encrypted with a key that only its client has (SSE-C), so it cannot be read. \
                           Have the client copy it and delete it from the source, then set resolution to Retry.";
            return Err(KeyError::blocked(BlockerReason::Rejected, &version.id, message.into()));
        }
        _ if route.accepts(FindingName::EncryptionNotSupported) => None,
        other => other,
    };
    attributes.retention = retention_to_carry(route, &attributes, now);
    attributes.legal_hold &= route.target.object_lock;
    attributes.replication_owed = false;
    let md5 = match etag::proof(version, terms.source) {
        Proof::Whole(md5) => Some(md5),
        _ => None,
    };
    let stamp = Stamp {
        move_id: terms.move_id.clone(),
        fingerprint: Fingerprint::of(key, version),
        first_written: route.task.job.expiry.first_written(key, version),
        source_id: version.id.clone(),
    };
    let original = Original { size: version.size, md5, editable: Editable::of(attributes_of(version)?) };
    attributes.metadata.insert(STAMP_NAME.to_owned(), stamp.with(original));
    let class = version.storage_class.clone().filter(|class| loss::keeps_class(terms.source, terms.target, class));
    Ok(Write { attributes, storage_class: class, ..Write::of(key) })
}
