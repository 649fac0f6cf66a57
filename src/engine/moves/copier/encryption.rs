//! Asks the target for a copy's encryption, and sees that it gave it.

use crate::api::decommission::{FindingName, Stage};
use crate::core::history::{Encryption, Entry};
use crate::core::migration::encryption::of_copy;
use crate::engine::moves::settings::protection::encryption_of;
use crate::engine::moves::{During, KeyError, Route};
use crate::store::Written;

/// What to write the copy of a version with, which has the encryption `own`.
pub async fn choose(route: &Route<'_>, own: &Encryption) -> Result<Option<Encryption>, KeyError> {
    let default = route.default_encryption.get_or_try_init(|| encryption_of(route.to, &route.target)).await;
    Ok(of_copy(own, default.during(route.to, "give the bucket's default encryption", "")?, route.terms.target))
}

/// A store may ignore the request. One that only leaves it out of its answer shows it when asked.
pub async fn confirm(route: &Route<'_>, key: &str, version: &Entry, written: &Written) -> Result<(), KeyError> {
    if written.encryption.is_some() || !version.has_encrypted_bytes() {
        return Ok(());
    }
    let copy = route.to.entry(&route.target, key, &written.id).await;
    let copy = copy.during(route.to, "describe the copy of this version", &version.id)?;
    if copy.is_some_and(|copy| !copy.has_encrypted_bytes()) {
        let message = format!(
            "Pool {} ignores the encryption that it is asked for, and holds copies in clear, such as that of key {key:?}. \
             Their versions stay on the source until this is accepted.",
            route.to.name()
        );
        route.tracker.note_stopping(FindingName::EncryptionNotSupported, Stage::Drain, message);
    }
    Ok(())
}
