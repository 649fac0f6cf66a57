//! What is known of a kind of store without asking it: what it can do, how it versions a key and what it cannot hold.
//!
//! Deletes rely on these answers. There is no default, so each vendor's file gives every one, and the probe corrects them.

use std::time::Duration;

use jiff::{RoundMode, Timestamp, TimestampRound, Unit};

use super::lifetime::WRITE_TIMEOUT;
use super::{Bucket, BucketConfig, Capabilities, Identity, Result, Write};
use crate::api::Flavor;
use crate::api::decommission::FindingName;
use crate::core::history::{Attributes, Encryption, Entry, Versioning};
use crate::core::migration::loss;

const MAX_KEY_BYTES: usize = 1024;
/// The longest file name, for stores that keep a key as a path.
pub const MAX_SEGMENT_BYTES: usize = 255;

#[derive(Clone, Copy)]
pub struct Dialect {
    pub flavor: Flavor,

    /// See `Capabilities`.
    pub has_versions: bool,
    /// Without them, Sluice keeps its own in the names of uploads.
    pub has_bucket_tags: bool,
    /// See `Capabilities`.
    pub repeats_markers: bool,
    pub delete_conditions: DeleteConditions,
    pub write_conditions: WriteConditions,
    /// See `Capabilities`.
    pub checks_md5: bool,
    pub replicas: Replicas,
    pub null_markers: NullMarkers,
    /// It takes `versionId=null` in a bucket that was never versioned.
    pub always_takes_null_id: bool,
    /// It refuses a locked version in other words than a missing permission.
    pub names_locks: bool,

    pub folders: Folders,
    /// Whether a request for this key would be refused, or would reach another key.
    pub is_aliased: fn(&str) -> bool,
    /// Whether listings can leave this key out although a read finds it.
    pub may_be_unlisted: fn(&str) -> bool,
    /// See `Capabilities`.
    pub lists_every_key: bool,
    /// Why it cannot hold this key with a body of this size, beyond S3's own limits.
    pub key_objection: fn(Capabilities, &Bucket, &str, u64) -> Option<&'static str>,

    /// A header that keeps it from answering for a missing version with its replica's copy.
    pub local_read: Option<(&'static str, &'static str)>,
    /// A HEAD with no count of tags means that there are none.
    pub counts_tags: bool,
    /// A HEAD shows a version's lock to whoever may read the version.
    pub shows_locks: bool,
    pub has_acls: bool,
    /// See `Capabilities`.
    pub keeps_checksums: bool,
    /// See `Capabilities`.
    pub more_configs: &'static [BucketConfig],
    /// GetObjectAttributes lists the parts of every multipart version.
    pub lists_parts: bool,
    /// A part's size is asked for with a HEAD. Otherwise it takes a GET.
    pub heads_parts: bool,
    /// When an entry was written, given the time that the store shows.
    pub written_at: fn(&Bucket, &Entry) -> Timestamp,

    /// `None` if it gives each entry an id and a time of its own choosing.
    pub identities: Option<Identities>,
    /// Whether `put_bundle` can write this version with nothing lost.
    pub fits_bundle: fn(&Bucket, &Write, u64) -> bool,
    /// It cuts a retention date down to this.
    pub retention_unit: Unit,
    /// A write that says its legal hold is off gets no default retention.
    pub skips_default_retention: bool,
    /// See `Capabilities`.
    pub lock_edits_retype: bool,
    /// See `Capabilities`.
    pub revives_versions: bool,
    /// Asked for server-side encryption, it stores the bytes in clear.
    pub ignores_encryption: bool,
    /// It decodes RFC 2047 words in metadata, and takes any other byte for a Latin-1 character.
    pub decodes_words: bool,
    /// A multipart upload may lose the tags and the lock that it was begun with.
    pub strips_uploads: bool,
    /// It says that a bucket lacks a configuration by a 404 with no body.
    pub bare_absences: bool,
    pub spaces: Spaces,
    /// It refuses a request that was signed longer ago than this.
    pub skew_window: Duration,
    /// CreateBucket must name any region but the default.
    pub needs_location: bool,
}

/// What a store does with If-Match on a delete.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum DeleteConditions {
    /// It ignores it, or is not known not to.
    Untrusted,
    /// It compares with the current version, and refuses a delete that also names a version.
    OnCurrent,
    OnNamed,
}

/// How If-Match is sent with a write.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum WriteConditions {
    Standard,
    /// The store refuses an ETag in quotes, and any ETag once the bucket is versioned.
    BareWhileUnversioned,
    /// As the standard has it, though the store takes no notice.
    Ignored,
    /// Neither it nor If-None-Match is sent, since the store would fail the write.
    Refused,
}

/// What a store makes of the white space inside a header's value, when it checks a signature.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Spaces {
    /// Each run of ASCII's becomes one space.
    Folded,
    /// The same for all of Unicode's, as in stores that are written in Go.
    UnicodeFolded,
    FirstOfEachRun,
    /// All but Unicode's at either end.
    Kept,
}

/// What the removal of a version does to its replica.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Replicas {
    /// The store has no replication rules, and is not asked for them.
    Absent,
    Untouched,
    /// It goes too, unless a single DELETE sets this header to `true`.
    SparedBy(&'static str),
    /// It may go too.
    Exposed,
}

/// How a marker with the id `null` is removed while versioning is on.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum NullMarkers {
    /// Every marker has an id of its own.
    Absent,
    /// In a batch where one can name it, since a proxy can make MinIO look like this store.
    BatchFirst,
    /// A single DELETE would move it to the top of its history.
    BatchOnly,
}

/// What a key that ends in `/` is.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Folders {
    Ordinary,
    Unversioned,
    /// An unversioned directory, which has no bytes and no ETag to compare.
    Directories,
}

/// How a store takes an entry's id and time from the writer. It must order a history by that time.
#[derive(Clone, Copy)]
pub struct Identities {
    /// The header for the time, on a write and on a single DELETE.
    pub time_header: &'static str,
    /// The id, which is sent as `versionId`, unless the store would mishandle it.
    pub checked_id: fn(&Identity) -> Result<&str>,
}

impl Dialect {
    /// How it is sent a condition on a delete, if it turns out to take one.
    pub fn trusted_delete_conditions(&self) -> DeleteConditions {
        match self.delete_conditions {
            DeleteConditions::Untrusted if self.always_takes_null_id => DeleteConditions::OnNamed,
            DeleteConditions::Untrusted => DeleteConditions::OnCurrent,
            known => known,
        }
    }

    pub fn capabilities(&self) -> Capabilities {
        Capabilities {
            flavor: self.flavor,
            has_versions: self.has_versions,
            conditional_write: !matches!(self.write_conditions, WriteConditions::Ignored | WriteConditions::Refused),
            checks_md5: self.checks_md5,
            repeats_markers: self.repeats_markers,
            conditional_delete: matches!(
                self.delete_conditions,
                DeleteConditions::OnCurrent | DeleteConditions::OnNamed
            ),
            backdated_marker: self.identities.is_some(),
            keeps_identity: self.identities.is_some(),
            spares_replica: matches!(self.replicas, Replicas::Absent | Replicas::Untouched | Replicas::SparedBy(_)),
            lists_every_key: self.lists_every_key,
            null_markers: self.null_markers != NullMarkers::Absent,
            lock_edits_retype: self.lock_edits_retype,
            revives_versions: self.revives_versions,
            more_configs: self.more_configs,
            keeps_checksums: self.keeps_checksums,
            write_timeout: WRITE_TIMEOUT,
        }
    }

    pub fn versioning(&self, bucket: &Bucket, key: &str) -> Versioning {
        let folder = key.ends_with('/') && self.folders != Folders::Ordinary;
        if folder || !self.has_versions || bucket.excluded_prefixes.iter().any(|pattern| starts_like(key, pattern)) {
            return Versioning::Unversioned;
        }
        bucket.versioning
    }

    pub fn is_aliased(&self, key: &str) -> bool {
        (self.is_aliased)(key)
    }

    pub fn is_directory(&self, key: &str) -> bool {
        self.folders == Folders::Directories && key.ends_with('/')
    }

    /// A date that the store can cut down without shortening the retention.
    pub fn round_up(&self, until: Timestamp) -> Timestamp {
        until.round(TimestampRound::new().smallest(self.retention_unit).mode(RoundMode::Ceil)).unwrap_or(until)
    }

    pub fn objection(&self, can: Capabilities, bucket: &Bucket, write: &Write, size: u64) -> Option<String> {
        let (key, attributes) = (write.key.as_str(), &write.attributes);
        let reason = if key.len() > MAX_KEY_BYTES {
            Some("the key is longer than 1,024 bytes")
        } else if self.is_aliased(key) {
            Some("the store would refuse this key or keep it under another name")
        } else if attributes.encryption == Some(Encryption::CustomerKey) {
            Some("only the client has the version's SSE-C key")
        } else {
            (self.key_objection)(can, bucket, key, size)
        };
        reason.or_else(|| attributes_objection(self.flavor, key, attributes)).map(str::to_owned)
    }
}

/// Whether a store that keeps a key as a path would clean this one.
pub fn is_odd_path(key: &str) -> bool {
    key.strip_suffix('/').unwrap_or(key).split('/').any(|segment| matches!(segment, "" | "." | ".."))
}

/// Why such a store cannot hold this key.
pub fn path_objection(key: &str) -> Option<&'static str> {
    let too_long = key.split('/').any(|segment| segment.len() > MAX_SEGMENT_BYTES);
    too_long.then_some("a part of the key between slashes is longer than 255 bytes")
}

/// MinIO's patterns: `*` is any run of bytes and `?` is one byte.
fn starts_like(key: &str, pattern: &str) -> bool {
    let mut rest = key.as_bytes();
    pattern.split('*').enumerate().all(|(index, piece)| {
        let fits = |at: &usize| {
            let text = rest.get(*at..at + piece.len());
            text.is_some_and(|text| piece.bytes().zip(text).all(|(want, got)| want == b'?' || want == *got))
        };
        let last_start = if index == 0 { 0 } else { rest.len() };
        (0..=last_start).find(fits).map(|at| rest = &rest[at + piece.len()..]).is_some()
    })
}

fn attributes_objection(flavor: Flavor, key: &str, attributes: &Attributes) -> Option<&'static str> {
    if !loss::metadata_fits(flavor, attributes) {
        return Some("the user metadata, with the origin stamp, is over the store's limit of 2 KiB");
    }
    loss::fit(flavor, key, attributes).1.into_iter().find_map(|kind| match kind {
        FindingName::FolderMetadata => Some("SeaweedFS keeps only the content type of a key that ends in /"),
        FindingName::EmptyMetadata => Some("SeaweedFS drops user metadata with an empty value"),
        FindingName::ReservedMetadata => {
            Some("MinIO would unpack a version with the metadata snowball-auto-extract, and not store it")
        }
        FindingName::TagsNotSupported if flavor == Flavor::Garage => Some("Garage has no tags"),
        FindingName::TagsNotSupported => {
            Some("the store takes at most 10 tags, of letters, digits, spaces and + - = . _ : / @")
        }
        _ => None,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn excluded_prefixes_match_as_minio_matches_them() {
        for (pattern, key, excluded) in [
            ("tmp/", "tmp/a", true),
            ("tmp/", "a/tmp/a", false),
            ("*/_temporary/", "job/1/_temporary/x", true),
            ("*/_temporary/", "_temporary/x", false),
            ("a?c/*x", "abc/--x-", true),
            ("a?c/*x", "ac/x", false),
        ] {
            assert_eq!(starts_like(key, pattern), excluded, "{pattern} {key}");
        }
    }
}
