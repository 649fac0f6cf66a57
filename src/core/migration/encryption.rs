//! The encryption that the copy of an encrypted version is written with.

use crate::api::Flavor;
use crate::core::history::Encryption;

/// What a bucket does to a write that asks for no encryption.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum DefaultEncryption {
    /// SSE-S3, or nothing.
    NoKms,
    Kms {
        key_id: Option<String>,
    },
    /// A kind that `Encryption` cannot name, such as AWS's two layers.
    Other,
    /// The pool's keys may not read it.
    Unknown,
}

/// It is never weaker than the version's own or the target bucket's default, and never names the source's key.
/// A default is asked for by name where it can be, so that its removal leaves no copy in clear.
pub fn of_copy(own: &Encryption, default: &DefaultEncryption, target: Flavor) -> Option<Encryption> {
    match (default, own) {
        (DefaultEncryption::Kms { key_id }, _) => Some(Encryption::Kms { key_id: key_id.clone() }),
        (DefaultEncryption::Other, _) => None,
        (_, Encryption::Kms { .. }) => Some(Encryption::Kms { key_id: None }),
        // Every bucket there has a default, and SSE-S3 is the least.
        (DefaultEncryption::Unknown, Encryption::StoreKey) if target == Flavor::Aws => None,
        _ => Some(own.clone()),
    }
}

#[cfg(test)]
mod tests {
    use super::DefaultEncryption::{NoKms, Other, Unknown};
    use super::*;
    use crate::api::Flavor::{Aws, MinIO};
    use crate::core::history::Encryption::StoreKey;

    #[test]
    fn a_copy_takes_the_stronger_kind_and_only_the_targets_key() {
        let kms = |key: Option<&str>| Encryption::Kms { key_id: key.map(Into::into) };
        let theirs = || DefaultEncryption::Kms { key_id: Some("theirs".into()) };
        for (own, default, target, expected) in [
            (StoreKey, theirs(), Aws, Some(kms(Some("theirs")))),
            (kms(Some("ours")), theirs(), MinIO, Some(kms(Some("theirs")))),
            (kms(Some("ours")), NoKms, Aws, Some(kms(None))),
            (kms(Some("ours")), Unknown, Aws, Some(kms(None))),
            (kms(Some("ours")), Other, Aws, None),
            (StoreKey, NoKms, MinIO, Some(StoreKey)),
            (StoreKey, Unknown, MinIO, Some(StoreKey)),
            (StoreKey, Unknown, Aws, None),
        ] {
            assert_eq!(of_copy(&own, &default, target), expected, "{own:?} {default:?} {target:?}");
        }
    }
}
