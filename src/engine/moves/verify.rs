//! Verifies a copy before its source entry goes, and says what a person can do where that fails.

use super::Move;
use super::trouble::Trouble;
use crate::api::blocker::BlockerReason;
use crate::api::decommission::FindingName;
use crate::core::history::Entry;
use crate::engine::bytes::VersionBytes;
use crate::engine::deleter::Verified;

impl Move<'_> {
    /// `None`: it is no copy, but what a client wrote with the copy's metadata.
    pub(super) async fn verify(&self, key: &str, entry: &Entry, copy: &Entry) -> Result<Option<Verified>, Trouble> {
        if !entry.is_marker() && (entry.attributes.is_none() || copy.attributes.is_none()) {
            return Err(Trouble::Stale("the version's attributes were not read".into()));
        }
        let encrypted = |entry: &Entry| entry.attributes.as_ref().is_some_and(|own| own.encryption.is_some());
        if encrypted(entry) && !encrypted(copy) && !self.task.accepts(FindingName::EncryptionNotSupported) {
            if self.terms.is_after_cutover(copy) && self.is_old(entry) {
                return Ok(None);
            }
            let message = format!(
                "Pool {} holds the copy {:?} without the encryption that was asked for, so the source is kept. To go on, \
                 list EncryptionNotSupported in spec.acceptFindings, then set resolution to Retry.",
                self.to().name(),
                copy.id
            );
            return Err(Trouble::blocked(BlockerReason::VerificationFailed, &entry.id, message));
        }
        let version = VersionBytes { store: self.from(), bucket: &self.source, key, version: entry };
        let reread = VersionBytes { store: self.to(), bucket: &self.target, key, version: copy };
        let agree = || Verified::by(version, reread, self.task.job.spec.verify);
        // A bit can flip on the way here, so one bad reading is no reason to call a person.
        for _ in 0..2 {
            if let Some(verified) = agree().await? {
                return Ok(Some(verified));
            }
        }
        if copy.etag != entry.etag && self.terms.is_after_cutover(copy) {
            return Ok(None);
        }
        self.distrust(key, entry).await?;
        let message = format!(
            "The copy {:?} on pool {} has other bytes than this version, so the source is kept. Set resolution to Retry to \
             check again. To replace the copy, delete it from the target if its ETag is still {:?}, Retry, and \
             Resume the conflict that then opens.",
            copy.id,
            self.to().name(),
            copy.etag
        );
        Err(Trouble::blocked(BlockerReason::VerificationFailed, &entry.id, message))
    }
}
