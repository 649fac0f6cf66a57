//! What a store holds under one exact key. Every layer speaks in these types.

use std::collections::BTreeMap;
use std::sync::Arc;

use jiff::{SignedDuration, Timestamp};
use litemap::LiteMap;

/// The version id of an entry written while versioning was off. It names a slot that a later write can reuse.
pub const NULL_ID: &str = "null";

pub type Tags = BTreeMap<String, String>;
/// Sorted by name. A page of copies has thousands with an entry or two, for which a B-tree takes ten times the memory.
pub type Headers = LiteMap<String, String>;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Versioning {
    #[default]
    Unversioned,
    Enabled,
    Suspended,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct History {
    pub key: String,
    /// Oldest first. The last one is what a client reads.
    pub entries: Vec<Entry>,
    /// The store's records of tier clean-up still owed. They are never entries.
    pub free_versions: usize,
    /// How the store treats this key, which can differ from the rest of its bucket.
    pub versioning: Versioning,
    pub doubt: Option<Doubt>,
}

/// Why a history may not be the whole truth. Nothing is deleted from a doubtful history.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Doubt {
    /// `entries` holds the current entry alone.
    #[error("the store serves this key but leaves it out of listings")]
    Unlisted,
    /// It passes by itself.
    #[error("a deleted version of this key is waiting for its replica to be purged")]
    PurgePending,
    #[error("{0}")]
    Inconsistent(String),
}

impl History {
    /// Whether it takes a store with versions to hold it.
    pub fn is_more_than_an_object(&self) -> bool {
        self.entries.len() > 1 || self.entries.iter().any(Entry::is_marker)
    }

    /// An empty `dir/`, whose loss to a racing write of the same thing loses nothing.
    pub fn is_folder_marker(&self) -> bool {
        self.key.ends_with('/') && self.entries.iter().all(|entry| entry.size == 0)
    }

    pub fn empty(key: &str, versioning: Versioning) -> Self {
        Self { key: key.to_owned(), versioning, ..Self::default() }
    }

    pub fn current(&self) -> Option<&Entry> {
        self.entries.last()
    }

    pub fn unread_versions(&self) -> impl Iterator<Item = usize> {
        (0..self.entries.len()).filter(|at| self.entries[*at].is_unread())
    }

    pub fn entry(&self, id: &str) -> Option<&Entry> {
        self.entries.iter().find(|entry| entry.id == id)
    }

    pub fn versions(&self) -> impl Iterator<Item = &Entry> + Clone {
        self.entries.iter().filter(|entry| !entry.is_marker())
    }

    /// Takes the versions that were listed without tags as not read. MinIO lists them so where the keys may not read
    /// their tags, and refuses when it is asked by id.
    pub fn distrust_untagged(&mut self) {
        for version in self.entries.iter_mut().filter(|entry| !entry.is_marker()) {
            version.attributes.take_if(|listed| listed.tags.is_empty());
        }
    }
}

pub fn entries_in(histories: &[History]) -> i64 {
    histories.iter().map(|history| history.entries.len() as i64).sum()
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum EntryKind {
    #[default]
    Version,
    Marker,
}

#[derive(Clone, Debug, Default, PartialEq, Hash)]
pub struct Entry {
    pub id: String,
    pub kind: EntryKind,
    /// The write's time as the store lists it. It is the same in every listing.
    pub time: Timestamp,
    /// True when the store cut `time` down to whole seconds.
    pub whole_seconds: bool,
    pub size: u64,
    /// Without quotes; empty for a marker.
    pub etag: String,
    /// `None` for the standard class. On MinIO, a transitioned version has its tier's name here.
    pub storage_class: Option<String>,
    /// `None` means not read, never "has none".
    pub attributes: Option<Arc<Attributes>>,
}

impl Entry {
    /// Whether it is a version whose attributes have not been read.
    pub fn is_unread(&self) -> bool {
        !self.is_marker() && self.attributes.is_none()
    }

    pub fn is_marker(&self) -> bool {
        self.kind == EntryKind::Marker
    }

    /// Whether it is known to have encrypted bytes. An empty version has none to lay bare, whatever its store says.
    pub fn has_encrypted_bytes(&self) -> bool {
        self.size > 0 && self.attributes.as_ref().is_some_and(|own| own.encryption.is_some())
    }

    pub fn is_null(&self) -> bool {
        self.id == NULL_ID
    }

    /// The latest moment at which the write can have happened.
    pub fn written_by(&self) -> Timestamp {
        let slack = SignedDuration::from_secs(self.whole_seconds.into());
        self.time.checked_add(slack).unwrap_or(Timestamp::MAX)
    }
}

/// Everything that a version carries beside its bytes.
///
/// A header's value is bytes in no known encoding, so `headers` and `metadata` hold one character for each byte.
#[derive(Clone, Debug, Default, PartialEq, Hash)]
pub struct Attributes {
    /// By lower-case name: `content-type`, `content-encoding`, `content-language`,
    /// `content-disposition`, `cache-control`, `expires` and `x-amz-website-redirect-location`.
    pub headers: Headers,
    /// User metadata by lower-case name, without `x-amz-meta-`.
    pub metadata: Headers,
    pub tags: Tags,
    pub retention: Option<Retention>,
    pub legal_hold: bool,
    /// The store has not yet delivered this version to a replica (`PENDING` or `FAILED`).
    pub replication_owed: bool,
    /// The store holds metadata that it cannot put in a header.
    pub unserved_metadata: bool,
    pub encryption: Option<Encryption>,
}

impl Attributes {
    /// The retention that still protects the version at `now`.
    pub fn retention_at(&self, now: Timestamp) -> Option<Retention> {
        self.retention.filter(|retention| retention.until >= now)
    }

    pub fn locked_at(&self, now: Timestamp) -> bool {
        self.legal_hold || self.retention_at(now).is_some()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Retention {
    pub mode: RetentionMode,
    pub until: Timestamp,
}

/// Ordered by strength.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, strum::Display, strum::EnumString)]
#[strum(serialize_all = "UPPERCASE", ascii_case_insensitive)]
pub enum RetentionMode {
    Governance,
    Compliance,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Encryption {
    /// SSE-S3.
    StoreKey,
    /// SSE-KMS.
    Kms { key_id: Option<String> },
    /// SSE-C: only the client has the key.
    CustomerKey,
}

/// A multipart upload that was begun and not finished.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Upload {
    pub key: String,
    pub id: String,
    /// When it began or, where the store does not say, a later time that it does give.
    pub initiated: Option<Timestamp>,
}
