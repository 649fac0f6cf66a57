//! What a copy is written with: its version's attributes as far as the target can hold them, and the stamp.

use jiff::{SignedDuration, Timestamp};

use super::Move;
use super::causes::Cause;
use super::trouble::Trouble;
use crate::api::blocker::BlockerReason;
use crate::api::decommission::FindingName;
use crate::core::history::{Attributes, Encryption, Entry, Retention};
use crate::core::migration::editable::Editable;
use crate::core::migration::etag::{self, Proof};
use crate::core::migration::loss;
use crate::core::migration::stamp::{Fingerprint, Original, STAMP_NAME, Stamp};
use crate::store::{Expect, Write};

/// Retention that ends this soon could be in the past on arrival, and stores refuse that.
const NEARLY_OVER: SignedDuration = SignedDuration::from_secs(2);

impl Move<'_> {
    pub(super) fn retention_to_carry(&self, attributes: &Attributes, now: Timestamp) -> Option<Retention> {
        attributes
            .retention
            .filter(|retention| self.target.object_lock && retention.until.duration_since(now) > NEARLY_OVER)
    }

    pub(super) fn describe(&self, key: &str, entry: &Entry, now: Timestamp) -> Result<Write, Trouble> {
        let mut write = Write {
            key: key.to_owned(),
            attributes: Attributes::default(),
            storage_class: None,
            identity: None,
            expect: Expect::Anything,
        };
        if entry.is_marker() {
            return Ok(write);
        }
        let original = (entry.attributes.as_deref())
            .ok_or_else(|| Trouble::Stale("the version's attributes were not read".into()))?;
        self.check_fit(key, entry)?;
        let own = &*self.terms.carried(key, original);
        let flavors = (self.from().capabilities().flavor, self.to().capabilities().flavor);
        let encryption = match &own.encryption {
            Some(Encryption::CustomerKey) => {
                let message = "This version is encrypted with a key that only its client has (SSE-C), so it cannot be read. \
                               Have the client copy it and delete it from the source, then set resolution to Retry.";
                return Err(Trouble::blocked(BlockerReason::Rejected, &entry.id, message.into()));
            }
            _ if self.task.accepts(FindingName::EncryptionNotSupported) => None,
            Some(Encryption::Kms { .. }) if flavors.0 != flavors.1 => Some(Encryption::Kms { key_id: None }),
            other => other.clone(),
        };
        let (retention, legal_hold) = (self.retention_to_carry(own, now), own.legal_hold && self.target.object_lock);
        write.attributes = Attributes { retention, legal_hold, encryption, replication_owed: false, ..own.clone() };
        let md5 = match etag::proof(entry, flavors.0) {
            Proof::Whole(md5) => Some(md5),
            _ => None,
        };
        let stamp = Stamp {
            move_id: self.id.clone(),
            fingerprint: Fingerprint::of(key, entry),
            first_written: self.task.job.expiry.first_written(key, entry),
            source_id: entry.id.clone(),
        };
        let stamp = stamp.with(Original { size: entry.size, md5, editable: Editable::of(original) });
        write.attributes.metadata.insert(STAMP_NAME.to_owned(), stamp);
        // With no room for the stamp, the copy is known by its bytes.
        if self.to().objection(&self.target, &write, entry.size).is_some() {
            write.attributes.metadata.remove(STAMP_NAME);
        }
        write.storage_class =
            entry.storage_class.clone().filter(|class| loss::keeps_class(flavors.0, flavors.1, class));
        Ok(write)
    }

    /// Fails if the copy would differ from the version in a way that nobody has accepted.
    pub(super) fn check_fit(&self, key: &str, version: &Entry) -> Result<(), Trouble> {
        let mut losses = version.attributes.iter().flat_map(|own| loss::fit(self.terms.target, key, own).1);
        let refused = losses.find(|loss| !self.terms.accepted.contains(loss));
        refused.map_or(Ok(()), |loss| Err(Trouble::Common(Cause::Difference(loss), String::new())))
    }

    pub(super) fn has_room_for_stamp(&self, key: &str, version: &Entry) -> bool {
        let write = self.describe(key, version, Timestamp::UNIX_EPOCH).ok();
        write.is_none_or(|write| write.attributes.metadata.contains_key(STAMP_NAME))
    }
}
