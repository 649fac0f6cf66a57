//! The requests and answers of the `Store` trait.

use std::time::Duration;

use bytes::Bytes;
use futures::stream::BoxStream;
use jiff::Timestamp;

use super::Result;
use crate::api::Flavor;
use crate::core::history::{Attributes, Encryption, Entry, History, Upload, Versioning};

pub type Md5 = [u8; 16];
pub type ByteStream = BoxStream<'static, Result<Bytes>>;

/// An entry as SeaweedFS's own `LifecycleDelete` server tells it from any other.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Fingerprint {
    pub mtime_ns: i64,
    pub size: i64,
    /// The id of its first chunk; empty if it has none.
    pub head_fid: String,
    /// Of all its extended attributes; empty if it has none.
    pub extended_hash: Vec<u8>,
}

/// What a store can be relied on to do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Capabilities {
    pub flavor: Flavor,
    /// False if it keeps one object for each key, and ignores a version id in a request.
    pub has_versions: bool,
    /// False if it is known to take no condition on a write to an unversioned key.
    pub conditional_write: bool,
    /// False if it is known to take a body that does not match its Content-MD5.
    pub checks_md5: bool,
    /// A marker can be put on top of another.
    pub repeats_markers: bool,
    /// It honours If-Match on a delete.
    pub conditional_delete: bool,
    /// It can place a marker below any write that races it.
    pub backdated_marker: bool,
    /// It takes a copy's version id and time from the writer, and orders entries by that time.
    pub keeps_identity: bool,
    /// It can remove a version without removing the replica's.
    pub spares_replica: bool,
    /// False for SeaweedFS with no filer named, whose gateway leaves out reserved folders and what it fails to read.
    pub lists_every_key: bool,
    /// A delete in a suspended bucket makes a marker with the id `null`.
    pub null_markers: bool,
    /// Setting a retention or a legal hold replaces a version's content type with a guess.
    pub lock_edits_retype: bool,
    /// Removing the current entry makes the newest version current, even from under a marker.
    pub revives_versions: bool,
    /// The kinds of configuration that it has, beyond those that every store is asked for.
    pub more_configs: &'static [BucketConfig],
    /// It is known to keep additional checksums.
    pub keeps_checksums: bool,
    /// How long after a failed write the store might still apply it.
    pub write_timeout: Duration,
}

impl Capabilities {
    pub fn may_have(self, which: BucketConfig) -> bool {
        which <= BucketConfig::ObjectLock || self.more_configs.contains(&which)
    }

    /// Whether removing this entry while versioning is off could take a write that has reused its id.
    /// A marker has no ETag to make a condition of.
    pub fn exposes(self, entry: &Entry) -> bool {
        entry.is_null() && (entry.is_marker() || !self.conditional_delete)
    }

    /// Whether a bucket in this state can hold such entries.
    pub fn can_expose(self, versioning: Versioning) -> bool {
        !self.conditional_delete || (versioning != Versioning::Unversioned && self.null_markers)
    }

    /// Whether an edit of a lock can have changed a version's content type in this bucket.
    pub fn types_drift_in(self, bucket: &Bucket) -> bool {
        self.lock_edits_retype && bucket.object_lock
    }
}

/// A bucket's settings at the time they were read.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Bucket {
    pub name: String,
    pub versioning: Versioning,
    /// MinIO's patterns for keys that stay unversioned.
    pub excluded_prefixes: Vec<String>,
    pub object_lock: bool,
    pub default_retention: bool,
    /// It has an enabled replication rule.
    pub replicates: bool,
    /// Removing a version takes a code from its owner's MFA device.
    pub mfa_delete: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum BucketConfig {
    /// Only the deleter writes it, since it arms the store's own.
    Lifecycle,
    Cors,
    Policy,
    /// The default encryption.
    Encryption,
    /// Whether object lock is on, with the default retention.
    ObjectLock,
    Website,
    /// A `Quota`, in JSON.
    Quota,
    /// An `Acl`, in JSON.
    Acl,
    PublicAccessBlock,
    /// There is one only if it turns ACLs off.
    OwnershipControls,
    Notification,
    Logging,
    RequestPayment,
    Accelerate,
    Inventory,
    Analytics,
    Metrics,
    IntelligentTiering,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Quota {
    pub bytes: Option<u64>,
    pub objects: Option<u64>,
}

impl Quota {
    /// Stores say "no limit" with 0 or less.
    pub fn of(bytes: i64, objects: i64) -> Self {
        let [bytes, objects] = [bytes, objects].map(|limit| u64::try_from(limit).ok().filter(|limit| *limit > 0));
        Self { bytes, objects }
    }
}

/// An additional checksum, beside the ETag.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Checksum {
    /// In capitals, such as `CRC32` or `SHA256`.
    pub algorithm: &'static str,
    /// In Base64, as the store gives it.
    pub value: String,
    /// It is made from the checksums of the parts, and not from the bytes.
    pub is_composite: bool,
}

/// The keys that start with `prefix`, above `after` and up to `through`, in byte order.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct KeyRange {
    pub prefix: String,
    pub after: Option<String>,
    pub through: Option<String>,
}

#[derive(Clone, Debug, Default)]
pub struct Page {
    /// Whole histories in strict byte order, with none left out.
    pub histories: Vec<History>,
    /// The page covers the range up to and including this key. `None`: it covers all of it.
    pub next: Option<String>,
}

#[derive(Clone, Debug, Default)]
pub struct UploadPage {
    pub uploads: Vec<Upload>,
    /// Opaque; pass it back for the next page.
    pub next: Option<String>,
}

/// Removes one entry for good.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Removal {
    pub key: String,
    pub id: String,
    /// Sent as If-Match for the `null` id, on stores that honour it.
    pub etag: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Replica {
    /// An ordinary delete, which the store replicates if it is set up to.
    Follows,
    Spared,
}

/// Puts a marker above one version, and never above a write that came after it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Hiding {
    pub key: String,
    /// The version's ETag, for stores with conditional deletes.
    pub etag: String,
    /// The marker's time, for stores with backdated markers.
    pub time: Timestamp,
}

/// The id and time for a copy, on a store that keeps identity. The id is `null` or a lower-case, dashed UUID.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Identity {
    pub id: String,
    pub time: Timestamp,
}

/// What the writer saw as the key's current entry. The store refuses the write, as far as it can, if that has changed.
/// A write with an identity on a versioned key is instead refused if that id exists.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Expect {
    Anything,
    /// No entry, or a marker.
    NoVersion,
    Etag(String),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Write {
    pub key: String,
    /// The version gets exactly this retention: a bucket's default retention is kept off it.
    pub attributes: Attributes,
    pub storage_class: Option<String>,
    pub identity: Option<Identity>,
    pub expect: Expect,
    /// For an upload, whose parts then each need theirs.
    pub checksum: Option<Checksum>,
}

impl Write {
    /// With no attributes and no condition.
    pub fn of(key: &str) -> Self {
        let (key, attributes) = (key.to_owned(), Attributes::default());
        Self { key, attributes, storage_class: None, identity: None, expect: Expect::Anything, checksum: None }
    }
}

pub struct Body {
    pub content: Content,
    /// Sent as Content-MD5.
    pub md5: Option<Md5>,
    /// The store checks it, and keeps it.
    pub checksum: Option<Checksum>,
}

impl Body {
    pub fn new(content: Content, md5: Option<Md5>) -> Self {
        Self { content, md5, checksum: None }
    }
}

pub enum Content {
    Whole(Bytes),
    /// An error in the stream ends the request unfinished, and is what the call returns.
    Streamed {
        size: u64,
        stream: ByteStream,
    },
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Written {
    pub id: String,
    pub etag: String,
    pub encryption: Option<Encryption>,
    /// The answer names an additional checksum.
    pub has_checksum: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Part {
    /// From 1.
    pub number: i32,
    pub etag: String,
    pub checksum: Option<Checksum>,
}

/// Some of a version's bytes.
pub struct Excerpt<'a> {
    pub bucket: &'a Bucket,
    pub key: &'a str,
    pub version: &'a Entry,
    pub range: std::ops::Range<u64>,
}
