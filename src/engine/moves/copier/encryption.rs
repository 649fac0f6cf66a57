//! Asks the target for a copy's encryption, and sees that it gave it.

use crate::api::decommission::{Finding, FindingName, Stage};
use crate::core::history::{Encryption, Entry};
use crate::core::migration::encryption::{DefaultEncryption, of_copy};
use crate::engine::moves::settings::protection::encryption_of;
use crate::engine::moves::{Cause, During, KeyError, Route};
use crate::store::Written;

/// What to write the copy of a version with, which has the encryption `own`.
pub async fn choose(route: &Route<'_>, own: &Encryption) -> Result<Option<Encryption>, KeyError> {
    let is_ignored =
        |finding: &Finding| finding.name == FindingName::EncryptionNotSupported && finding.stops == Some(Stage::Drain);
    if route.tracker.read(|status| status.findings.iter().any(is_ignored)) {
        return Err(KeyError::Common(Cause::Encryption, "it stores copies in clear".into()));
    }
    let default = route.default_encryption.get_or_try_init(|| encryption_of(route.to, &route.target)).await;
    let default = default.during(route.to, "give the bucket's default encryption", "")?;
    // The store's own key would drop this key's policy. A target that cannot use the key refuses the write.
    let keeps_key =
        matches!((own, default), (Encryption::Kms { .. }, DefaultEncryption::NoKms | DefaultEncryption::Unknown))
            && route.terms.source == route.terms.target
            && !route.accepts(FindingName::KmsKeyNotCopied);
    Ok(if keeps_key { Some(own.clone()) } else { of_copy(own, default, route.terms.target) })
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
             No more are copied, and their versions stay on the source. Accept this, or fix the target, delete those copies \
             and set spec.stage to Plan.",
            route.to.name()
        );
        route.tracker.note_stopping(FindingName::EncryptionNotSupported, Stage::Drain, message);
    }
    Ok(())
}
