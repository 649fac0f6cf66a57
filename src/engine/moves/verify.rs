//! Decides that a source entry may go. Only this module can make a `Cleared`, and only a `Cleared` can be removed.

use super::Move;
use super::bytes::Reader;
use super::missing::Absence;
use super::trouble::{During, Trouble};
use crate::api::blocker::Reason;
use crate::api::decommission::{FindingName, Verify};
use crate::core::history::Entry;
use crate::core::migration::etag::{self, Proof};

/// A source entry whose removal loses nothing.
#[derive(Clone, Debug)]
pub struct Cleared {
    entry: Entry,
    has_copy: bool,
}

impl Cleared {
    fn copied(entry: &Entry) -> Self {
        Self { entry: entry.clone(), has_copy: true }
    }

    pub fn entry(&self) -> &Entry {
        &self.entry
    }

    pub fn has_copy(&self) -> bool {
        self.has_copy
    }
}

/// Whether two versions hold the same bytes. The attributes of both must have been read.
pub async fn same_bytes(version: Reader<'_>, copy: Reader<'_>, how: Verify) -> Result<bool, Trouble> {
    let id = &version.version.id;
    let proof = version.proof();
    if how == Verify::Checksum
        && proof != Proof::Nothing
        && copy.proof() == proof
        && version.version.etag == copy.version.etag
    {
        return Ok(true);
    }
    if let Proof::Parts(_) = proof
        && let Some(parts) = version.parts().await.during(version.store, "list this version's parts", id)?
    {
        let hashes = copy.hash(&parts).await.during(copy.store, "read the copy of this version", id)?;
        return Ok(etag::of_parts(&hashes).eq_ignore_ascii_case(&version.version.etag));
    }
    let found = copy.hash(&[copy.whole()]).await.during(copy.store, "read the copy of this version", id)?;
    let expected = match proof {
        Proof::Whole(md5) => vec![md5],
        _ => version.hash(&[version.whole()]).await.during(version.store, "read this version", id)?,
    };
    Ok(found == expected)
}

impl Move<'_> {
    /// `None`: it is no copy, but what a client wrote with the copy's metadata.
    pub(super) async fn verify(&self, key: &str, entry: &Entry, copy: &Entry) -> Result<Option<Cleared>, Trouble> {
        #[cfg(test)]
        if crate::sim::Sabotage::SkipVerification.is_on() {
            return Ok(Some(Cleared::copied(entry)));
        }
        if entry.is_marker() && copy.is_marker() {
            return Ok(Some(Cleared::copied(entry)));
        }
        if entry.attributes.is_none() || copy.attributes.is_none() {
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
            return Err(Trouble::blocked(Reason::VerificationFailed, &entry.id, message));
        }
        let version = Reader { store: self.from(), bucket: &self.source, key, version: entry };
        let reread = Reader { store: self.to(), bucket: &self.target, key, version: copy };
        let agree = || same_bytes(version, reread, self.task.job.spec.verify);
        // A bit can flip on the way here, so one bad reading is no reason to call a person.
        if agree().await? || agree().await? {
            return Ok(Some(Cleared::copied(entry)));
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
        Err(Trouble::blocked(Reason::VerificationFailed, &entry.id, message))
    }

    /// Clears an entry with no copy. `counted`: a whole pass has counted the missing copies, and found no cause to ask.
    pub(super) fn excuse(&self, entry: &Entry, absence: Absence, counted: bool) -> Option<Cleared> {
        let goes = match absence {
            Absence::Ruled => true,
            Absence::Verified => counted,
            Absence::Unrecorded => counted && self.task.tracker.read(|status| status.unrecorded_accepted),
            Absence::Late => false,
        };
        goes.then(|| Cleared { entry: entry.clone(), has_copy: false })
    }
}
