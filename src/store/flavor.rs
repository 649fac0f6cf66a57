//! What is known of each flavor without asking it: what it can do, how it versions a key and what it cannot hold.

use std::time::Duration;

use super::{Bucket, Capabilities, Write};
use crate::api::Flavor;
use crate::api::decommission::FindingName;
use crate::core::history::{Attributes, Encryption, NULL_ID, Versioning};
use crate::core::migration::loss;

/// How long a reply to a write is awaited once its body is sent.
pub const WRITE_TIMEOUT: Duration = Duration::from_secs(15);
/// S3 refuses a request that was signed longer ago than this.
pub const SKEW_WINDOW: Duration = Duration::from_secs(15 * 60);
/// One body is taken to move at least this many bytes a second, unless a limit or experience says less.
pub const BODY_RATE: u64 = 1 << 20;
const MAX_KEY_BYTES: usize = 1024;
const MAX_SEGMENT_BYTES: usize = 255;
/// With its headers, such a version fits one checksummed frame of a bundle. Larger ones gain little.
pub const MAX_BUNDLED_BYTES: u64 = 48 << 10;
pub const UNPACK_METADATA: &str = "snowball-auto-extract";
/// SeaweedFS keeps a key's versions in a directory named after it, with this ending.
pub const VERSIONS_SUFFIX: &str = ".versions";
pub const UPLOADS_FOLDER: &str = ".uploads";

pub fn capabilities(flavor: Flavor) -> Capabilities {
    let minio = flavor == Flavor::MinIO;
    Capabilities {
        flavor,
        conditional_delete: matches!(flavor, Flavor::SeaweedFS | Flavor::Aws),
        backdated_marker: minio,
        keeps_identity: minio,
        spares_replica: flavor != Flavor::Generic,
        lists_every_key: flavor != Flavor::SeaweedFS,
        write_timeout: WRITE_TIMEOUT,
    }
}

/// A proxy that buffers a request passes it on only once it has the body, which is given the time that it takes at this rate.
pub fn write_lifetime(size: u64, bytes_per_second: u64) -> Duration {
    WRITE_TIMEOUT.saturating_add(Duration::from_secs(size / bytes_per_second.max(1))).min(SKEW_WINDOW)
}

pub fn versioning(flavor: Flavor, bucket: &Bucket, key: &str) -> Versioning {
    let folder = key.ends_with('/') && matches!(flavor, Flavor::MinIO | Flavor::SeaweedFS);
    if folder || bucket.excluded_prefixes.iter().any(|pattern| starts_like(key, pattern)) {
        return Versioning::Unversioned;
    }
    bucket.versioning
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

/// Whether a request for this key would be refused, or would reach another key.
pub fn is_aliased(flavor: Flavor, key: &str) -> bool {
    let odd_path = || key.strip_suffix('/').unwrap_or(key).split('/').any(|segment| matches!(segment, "" | "." | ".."));
    match flavor {
        Flavor::MinIO => odd_path() || key.ends_with("__XLDIR__"),
        Flavor::SeaweedFS => odd_path() || key.contains('\\'),
        Flavor::Aws | Flavor::Generic => key.is_empty(),
    }
}

/// Whether the key lies under a directory that SeaweedFS takes for one of its own.
pub fn in_reserved_folder(key: &str) -> bool {
    key.rsplit('/').skip(1).any(|folder| folder.starts_with(UPLOADS_FOLDER) || folder.ends_with(VERSIONS_SUFFIX))
}

/// Whether XML 1.0 can carry the text.
pub fn fits_xml(text: &str) -> bool {
    text.chars().all(|letter| matches!(letter, '\t' | '\n' | '\r' | ' '..='\u{FFFD}' | '\u{10000}'..))
}

pub fn objection(can: Capabilities, bucket: &Bucket, write: &Write, size: u64) -> Option<String> {
    let (flavor, key, attributes) = (can.flavor, write.key.as_str(), &write.attributes);
    let longest = key.split('/').map(str::len).max().unwrap_or(0);
    let reason = match flavor {
        _ if key.len() > MAX_KEY_BYTES => Some("the key is longer than 1,024 bytes"),
        _ if is_aliased(flavor, key) => Some("the store would refuse this key or keep it under another name"),
        _ if attributes.encryption == Some(Encryption::CustomerKey) => {
            Some("only the client has the version's SSE-C key")
        }
        Flavor::MinIO | Flavor::SeaweedFS if longest > MAX_SEGMENT_BYTES => {
            Some("a part of the key between slashes is longer than 255 bytes")
        }
        Flavor::SeaweedFS => seaweedfs_objection(can, bucket, key, size),
        _ => None,
    };
    reason.or_else(|| attributes_objection(flavor, key, attributes)).map(str::to_owned)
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
        FindingName::TagsNotSupported => {
            Some("the store takes at most 10 tags, of letters, digits, spaces and + - = . _ : / @")
        }
        _ => None,
    })
}

/// MinIO unpacks archives, and keeps each member's id, time, headers, metadata and tags, but no lock or encryption.
/// It takes no condition on them, so only a version with an id of its own can go.
pub fn fits_bundle(flavor: Flavor, bucket: &Bucket, write: &Write, size: u64) -> bool {
    let attributes = &write.attributes;
    // MinIO replaces a time that is not after 1970 with its own.
    let named = write.identity.as_ref().is_some_and(|identity| identity.id != NULL_ID && identity.time.as_second() > 0);
    flavor == Flavor::MinIO
        && named
        && size <= MAX_BUNDLED_BYTES
        && versioning(flavor, bucket, &write.key) == Versioning::Enabled
        && !bucket.object_lock
        && (attributes.retention, attributes.legal_hold, &attributes.encryption) == (None, false, &None)
        && write.storage_class.is_none()
        && !write.key.contains(char::is_control)
        && !attributes.metadata.values().any(String::is_empty)
        && objection(capabilities(flavor), bucket, write, size).is_none()
}

fn seaweedfs_objection(can: Capabilities, bucket: &Bucket, key: &str, size: u64) -> Option<&'static str> {
    let name = key.rsplit('/').next().unwrap_or(key);
    let versioned = bucket.versioning != Versioning::Unversioned;
    if key.split_once('/').is_some_and(|(top, _)| top == UPLOADS_FOLDER) {
        Some("SeaweedFS keeps unfinished uploads in .uploads/, and its clean-up deletes what is there")
    } else if !can.lists_every_key && (in_reserved_folder(key) || (versioned && name.starts_with(UPLOADS_FOLDER))) {
        Some(
            "SeaweedFS lists keys under a folder named .uploads* or *.versions only through its filer; name it in the pool",
        )
    } else if !fits_xml(key) || key.contains(char::REPLACEMENT_CHARACTER) {
        Some("SeaweedFS cannot list a key with control characters under its own name")
    } else if key.ends_with('/') && size > 0 {
        Some("SeaweedFS drops the body of a key that ends in /")
    } else if versioned && name.len() + VERSIONS_SUFFIX.len() > MAX_SEGMENT_BYTES {
        Some("the last part of a versioned key on SeaweedFS can be at most 246 bytes")
    } else {
        None
    }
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
