//! The origin stamp: the metadata that ties a copy to the one source version that it came from.

use hex::FromHex;
use jiff::Timestamp;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
use sha2::{Digest, Sha256};

use super::editable::Editable;
use super::etag::{self, Proof};
use crate::core::history::Entry;

/// The metadata name, without `x-amz-meta-`.
pub const STAMP_NAME: &str = "sluice-origin";

const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');
const KEY_BYTES: usize = 6;

/// Names one source entry. The first bytes depend on the key alone, so a stamp
/// that a client's CopyObject took to another key is known not to belong there.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Fingerprint(pub [u8; 16]);

impl Fingerprint {
    pub fn of(key: &str, entry: &Entry) -> Self {
        // Only `null` needs a time to tell its writes apart, and SeaweedFS moves a version's time when its lock is edited.
        let time = if entry.is_null() { entry.time.as_second().to_string() } else { String::new() };
        let mut hash = Sha256::new();
        for field in [key, &entry.id, &time, &entry.etag] {
            hash.update((field.len() as u64).to_be_bytes());
            hash.update(field);
        }
        let mut bytes = [0; 16];
        bytes[..KEY_BYTES].copy_from_slice(&Sha256::digest(key)[..KEY_BYTES]);
        bytes[KEY_BYTES..].copy_from_slice(&hash.finalize()[..16 - KEY_BYTES]);
        Self(bytes)
    }

    pub fn is_for(&self, key: &str) -> bool {
        self.0[..KEY_BYTES] == Sha256::digest(key)[..KEY_BYTES]
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Stamp {
    pub move_id: String,
    pub fingerprint: Fingerprint,
    pub first_written: Timestamp,
    /// Lets Cutover ask the source whether the version is really gone.
    pub source_id: String,
}

/// What a v2 stamp adds: the source version as it was when it was copied.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Original {
    pub size: u64,
    /// Where its ETag gave it.
    pub md5: Option<[u8; 16]>,
    pub editable: Editable,
}

impl Original {
    /// It says nothing of whose stamp that is.
    pub fn on(entry: &Entry) -> Option<Self> {
        fields(entry.attributes.as_ref()?.metadata.get(STAMP_NAME)?)?.1
    }

    /// False only if the entry is known to hold other bytes.
    fn may_be_in(&self, entry: &Entry) -> bool {
        let plain = entry.attributes.as_ref().is_some_and(|attributes| attributes.encryption.is_none());
        let other_md5 = matches!((self.md5, etag::shape(&entry.etag)), (Some(ours), Proof::Whole(md5)) if ours != md5);
        self.size == entry.size && !(plain && other_md5)
    }
}

impl Stamp {
    /// The stamp that an entry under `key` carries, if its attributes were read and the stamp was made for that key
    /// and those bytes. Clients take metadata along when they copy an object or write it back.
    pub fn on(key: &str, entry: &Entry) -> Option<Self> {
        let (stamp, original) = fields(entry.attributes.as_ref()?.metadata.get(STAMP_NAME)?)?;
        (stamp.fingerprint.is_for(key) && original.is_none_or(|original| original.may_be_in(entry))).then_some(stamp)
    }

    /// In format v2.
    pub fn with(&self, Original { size, md5, editable }: Original) -> String {
        format!("v2;{};{size};{};{editable}", self.shared_fields(), md5.map(hex::encode).unwrap_or_default())
    }

    fn shared_fields(&self) -> String {
        let (hash, source_id) = (hex::encode(self.fingerprint.0), utf8_percent_encode(&self.source_id, ESCAPED));
        format!("{};{hash};{};{source_id}", self.move_id, self.first_written)
    }
}

fn fields(text: &str) -> Option<(Stamp, Option<Original>)> {
    let fields: Vec<_> = text.split(';').collect();
    let (&[format, move_id, hash, time, source_id], rest) = fields.split_first_chunk()?;
    let original = match (format, rest) {
        ("v1", []) => None,
        ("v2", [size, md5, editable]) => Some(Original {
            size: size.parse().ok()?,
            md5: if md5.is_empty() { None } else { Some(FromHex::from_hex(md5).ok()?) },
            editable: editable.parse().ok()?,
        }),
        _ => return None,
    };
    let stamp = Stamp {
        move_id: move_id.to_owned(),
        fingerprint: Fingerprint(FromHex::from_hex(hash).ok()?),
        first_written: time.parse().ok()?,
        source_id: percent_decode_str(source_id).decode_utf8().ok()?.into_owned(),
    };
    Some((stamp, original))
}

#[cfg(test)]
mod tests {
    use super::*;

    impl Stamp {
        pub fn parse(text: &str) -> Option<Self> {
            Some(fields(text)?.0)
        }
    }

    /// In format v1, which is read and no longer written.
    impl std::fmt::Display for Stamp {
        fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
            write!(out, "v1;{}", self.shared_fields())
        }
    }
}
