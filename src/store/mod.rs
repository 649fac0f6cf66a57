//! One S3 endpoint, with its quirks hidden behind honest histories.
//!
//! Every call is one attempt; retries belong to the tasks.

mod changes;
#[cfg(test)]
mod conformance;
mod dialect;
mod error;
pub mod filer;
mod latency;
mod level;
mod lifetime;
mod limiter;
#[cfg(test)]
pub mod memory;
pub mod s3;
mod types;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use futures::stream::BoxStream;
use jiff::Timestamp;

pub use self::changes::{Change, ChangeKind, ChangeLog, LogItem};
pub use self::error::{ErrorKind, StoreError, root_cause};
use self::error::{bad_response, lacking, optional, rejected, stuck, unreachable};
pub use self::filer::in_reserved_folder;
use self::filer::no_filer;
pub use self::lifetime::WRITE_TIMEOUT;
pub use self::limiter::{Limiter, Limits};
pub use self::types::*;
use crate::cancel::Cancellation;
use crate::core::access::acl::{Acl, Grant};
use crate::core::access::tenant::{self, Name, Tenant};
use crate::core::history::{Entry, History, Retention, Tags, Upload, Versioning};

pub type Result<T> = std::result::Result<T, StoreError>;

/// The most keys in one call to `histories` or `remove`.
pub const MAX_BATCH: usize = 1000;
/// With its headers, such a version fits one checksummed frame of a bundle. Larger ones gain little.
pub const MAX_BUNDLED_BYTES: u64 = 48 << 10;

const NO_ADMIN: &str = "API for users that Sluice knows";

/// All that a store does but destroy.
#[async_trait]
pub trait Store: Lister + Reader + Writer + Buckets + Documents + Identities {
    /// The pool's name, for messages and audit lines.
    fn name(&self) -> &str;

    fn capabilities(&self) -> Capabilities;

    /// Two pools with the same are one server.
    fn endpoint(&self) -> Option<&str> {
        None
    }

    /// How many requests the pool's limits let run at once, as of now.
    fn concurrency(&self) -> usize;

    /// The same for requests with long bodies, which each take memory and gain nothing from a higher level.
    fn streams(&self) -> usize {
        self.concurrency()
    }

    /// The same store. If `bare`, its listings may leave attributes out, which on MinIO saves most of their cost.
    fn bare_if(&self, bare: bool) -> Arc<dyn Store>;

    /// A time that the store's own clock has certainly reached. It rarely costs a request.
    async fn now(&self, bucket: &str) -> Result<Timestamp>;

    /// Why the store would refuse what a client signs with this access key for this region, whatever its secret.
    /// `None` also if the store does not tell.
    async fn objection_to_key(&self, _id: &str, _region: &str) -> Result<Option<&'static str>> {
        Ok(None)
    }
}

/// Lists whole histories, and unfinished uploads.
#[async_trait]
pub trait Lister: Send + Sync {
    /// How the store treats writes to this key.
    fn versioning(&self, bucket: &Bucket, key: &str) -> Versioning;

    /// The first page of `range`, about `MAX_BATCH` entries long. Attributes are there where the listing has them.
    /// MinIO lists a version as untagged if the pool's keys may not read its tags; `read` and `entry` then fail.
    async fn list(&self, bucket: &Bucket, range: &KeyRange) -> Result<Page>;

    /// The same for a range that is likely to be empty. A store fills a page with the keys beyond the range's end,
    /// so this asks for a few first.
    async fn list_sparse(&self, bucket: &Bucket, range: &KeyRange) -> Result<Page> {
        self.list(bucket, range).await
    }

    /// A fresh look at one exact key, which also finds a key that listings leave out.
    async fn history(&self, bucket: &Bucket, key: &str) -> Result<History>;

    /// A fresh listing of these keys, given in byte order, with one history for each, in as few requests as it takes.
    async fn histories(&self, bucket: &Bucket, keys: &[String]) -> Result<Vec<History>>;

    /// Whether `hiding_keys` will answer.
    async fn can_find_hiding_keys(&self, _bucket: &str) -> Result<bool> {
        Ok(true)
    }

    /// Whether it is certain that no listing of the bucket leaves out tags that the pool's keys may not read.
    async fn lists_all_tags(&self, _bucket: &str) -> Result<bool> {
        Ok(true)
    }

    /// Which of these listed keys hide others from listings, as `data` hides `data/part-1` on MinIO even once deleted.
    /// `None` if the store cannot tell: on MinIO that takes `admin:InspectData`. A page of like keys costs three requests,
    /// and two more for each full folder. MinIO goes through all that lies between them.
    async fn hiding_keys(&self, _bucket: &Bucket, _keys: &[String]) -> Result<Option<Vec<String>>> {
        Ok(Some(Vec::new()))
    }

    /// This bucket's unfinished uploads and no other's: all of them, or those of one exact key.
    async fn uploads(&self, bucket: &Bucket, key: Option<&str>, page: Option<&str>) -> Result<UploadPage>;

    /// Whether deleted versions that no listing shows may still be waiting for their replica to be purged.
    /// It is meant for a bucket that lists as empty: beside listed entries, a pending purge can go unseen.
    async fn purges_pending(&self, bucket: &Bucket) -> Result<bool>;

    /// What a SeaweedFS filer holds for this entry. `None` if that is gone or differs from it,
    /// and `NotImplemented` if the pool has no filer to ask.
    async fn fingerprint(&self, _bucket: &Bucket, _key: &str, _entry: &Entry) -> Result<Option<Fingerprint>> {
        Err(no_filer())
    }

    /// The keys that change from now on, if the store has such a feed. It connects when first polled,
    /// has no replay, may drop events, and ends only with an error.
    fn hints(&self, _bucket: &str) -> Option<BoxStream<'static, Result<Change>>> {
        None
    }
}

/// Reads one version.
#[async_trait]
pub trait Reader: Send + Sync {
    /// Asks for one entry by id, with a version's attributes. `None` only if the store says that it does not exist.
    /// `AccessDenied` if the pool's keys may not see its tags or its lock.
    /// Its time may be coarser than a listing's. A marker has attributes only to say that it is owed to a replica.
    async fn entry(&self, bucket: &Bucket, key: &str, id: &str) -> Result<Option<Entry>>;

    /// `None` if the store has no ACLs, or the version is gone.
    async fn acl(&self, _bucket: &Bucket, _key: &str, _id: &str) -> Result<Option<Acl>> {
        Ok(None)
    }

    /// The additional checksum of a version, or of one of its parts.
    async fn checksum(&self, _: &Bucket, _key: &str, _version: &Entry, _part: Option<i32>) -> Result<Option<Checksum>> {
        Ok(None)
    }

    /// All of a version's bytes as `read` gives them, and its additional checksum from the same request.
    async fn read_with_checksum(
        &self,
        bucket: &Bucket,
        key: &str,
        version: &Entry,
    ) -> Result<(ByteStream, Option<Checksum>)> {
        Ok((self.read(bucket, key, version, None).await?, None))
    }

    /// The sizes of a multipart version's parts, if the store tells.
    async fn part_sizes(&self, bucket: &Bucket, key: &str, version: &Entry) -> Result<Option<Vec<u64>>>;

    /// The stored bytes, never decoded. `PreconditionFailed` if the id now holds another ETag; a short body is an error.
    async fn read(&self, bucket: &Bucket, key: &str, version: &Entry, range: Option<Range<u64>>) -> Result<ByteStream>;
}

/// Adds versions and markers, and edits tags and locks.
#[async_trait]
pub trait Writer: Send + Sync {
    /// How long after it is sent the store can still accept a write with a body of this size, or a delete.
    /// It grows when bodies prove slow to send, so ask once the write has failed.
    fn write_lifetime(&self, size: u64) -> Duration;

    /// Whether the store can encrypt what it is sent, if it tells without a write.
    async fn can_encrypt(&self) -> Result<Option<bool>> {
        Ok(None)
    }

    /// Why the store would refuse this version, or would keep it under another name or with less in it.
    fn objection(&self, bucket: &Bucket, write: &Write, size: u64) -> Option<String>;

    async fn put(&self, bucket: &Bucket, write: &Write, body: Body) -> Result<Written>;

    /// Whether `put_bundle` can write this version with nothing lost.
    fn fits_bundle(&self, bucket: &Bucket, write: &Write, size: u64) -> bool;

    /// Writes versions of different keys in one request, in any order, and none with other bytes than were given.
    /// Each replaces a version with its id, whatever it expects. After an error, any of them may be written.
    async fn put_bundle(&self, bucket: &Bucket, versions: &[(Write, Bytes)]) -> Result<()>;

    /// Copies a marker: on top or, with an identity, at its time. One whose id is already there is left alone.
    async fn put_marker(&self, bucket: &Bucket, key: &str, identity: Option<&Identity>) -> Result<Written>;

    async fn create_upload(&self, bucket: &Bucket, write: &Write) -> Result<Upload>;

    async fn put_part(&self, bucket: &Bucket, upload: &Upload, number: i32, body: Body) -> Result<Written>;

    /// Has the store itself fill a part, from a version in one of its buckets.
    async fn copy_part(&self, _: &Bucket, _: &Upload, _number: i32, _: Excerpt<'_>) -> Result<Written> {
        Err(lacking("copy of a part"))
    }

    /// The parts that an upload has, each with its size. `None` if it is gone.
    async fn uploaded_parts(&self, _: &Bucket, _: &Upload) -> Result<Option<Vec<(Part, u64)>>> {
        Ok(None)
    }

    async fn complete_upload(&self, bucket: &Bucket, write: &Write, upload: &Upload, parts: &[Part])
    -> Result<Written>;

    async fn put_tags(&self, bucket: &Bucket, key: &str, id: &str, tags: &Tags) -> Result<()>;

    /// Replaces the grants to anyone but the owner.
    async fn put_acl(&self, _bucket: &Bucket, _key: &str, _id: &str, _acl: &[Grant]) -> Result<()> {
        Err(lacking("ACLs"))
    }

    /// Never bypasses governance.
    async fn put_retention(&self, bucket: &Bucket, key: &str, id: &str, retention: Retention) -> Result<()>;

    async fn put_legal_hold(&self, bucket: &Bucket, key: &str, id: &str, on: bool) -> Result<()>;

    /// Copies a marker onto one version and no other, on a store with conditional deletes.
    async fn put_marker_above(&self, bucket: &Bucket, version: Hiding) -> Result<()>;
}

/// Buckets and their settings.
#[async_trait]
pub trait Buckets: Send + Sync {
    /// The buckets that the pool's endpoint serves.
    async fn bucket_names(&self) -> Result<Vec<String>>;

    /// The same, and the account's other buckets by region.
    async fn buckets_by_region(&self) -> Result<(Vec<String>, BTreeMap<String, Vec<String>>)> {
        Ok((self.bucket_names().await?, BTreeMap::new()))
    }

    async fn bucket(&self, name: &str) -> Result<Bucket>;

    /// The same read, which is quicker if the bucket is as expected.
    async fn bucket_expecting(&self, expected: &Bucket) -> Result<Bucket> {
        self.bucket(&expected.name).await
    }

    /// Succeeds if the bucket is already ours.
    async fn create_bucket(&self, name: &str, object_lock: bool) -> Result<()>;

    /// Keeps the bucket's excluded prefixes.
    async fn enable_versioning(&self, bucket: &Bucket) -> Result<()>;

    /// Leaves a bucket alone unless versioning is on. The store refuses under object lock or replication.
    async fn suspend_versioning(&self, _bucket: &Bucket) -> Result<()> {
        Err(lacking("way to suspend versioning"))
    }

    async fn bucket_tags(&self, bucket: &str) -> Result<Tags>;

    /// The same read, for a caller that finds out by itself whether the bucket exists. If not, it may seem to have no tags.
    async fn existing_bucket_tags(&self, bucket: &str) -> Result<Tags> {
        self.bucket_tags(bucket).await
    }

    /// Replaces the whole set, which may be empty.
    async fn put_bucket_tags(&self, bucket: &str, tags: &Tags) -> Result<()>;

    /// The document as the store gives it; `None` if there is none or the store has no such thing.
    async fn bucket_config(&self, bucket: &str, which: BucketConfig) -> Result<Option<String>>;

    async fn put_bucket_config(&self, bucket: &str, which: BucketConfig, document: &str) -> Result<()>;

    async fn remove_bucket_config(&self, _bucket: &str, _which: BucketConfig) -> Result<()> {
        Err(lacking("way to remove it"))
    }
}

/// Users, their keys and their rights. All of it takes an administrator's keys.
#[async_trait]
pub trait Identities: Send + Sync {
    /// All that MinIO has. Of another store: the users that a move has made for these access keys, under those keys.
    async fn tenant(&self, _keys: &[&str]) -> Result<Tenant> {
        Err(lacking(NO_ADMIN))
    }

    /// What tells this store from any other, under whatever address.
    async fn deployment(&self) -> Result<String> {
        Err(lacking(NO_ADMIN))
    }

    /// Whether a request with this access key would get as far as its signature.
    async fn knows_key(&self, _key: &str) -> Result<bool> {
        Ok(true)
    }

    /// Creates it, or changes it from what is `present`.
    async fn put_identity(
        &self,
        _: &Name,
        _wanted: &tenant::Identity,
        _present: Option<&tenant::Identity>,
    ) -> Result<()> {
        Err(lacking(NO_ADMIN))
    }

    /// Replaces a key's own actions on one bucket of SeaweedFS.
    async fn put_coarse_rights(&self, _key: &str, _bucket: &str, _actions: &BTreeSet<String>) -> Result<()> {
        Err(lacking(NO_ADMIN))
    }

    /// The user that owns the bucket, where that matters to its policy.
    async fn owner(&self, _bucket: &str) -> Result<Option<String>> {
        Ok(None)
    }

    /// A digest under the pool's secret key, so that it gives away no secret in the text.
    fn seal(&self, _text: &str) -> Option<String> {
        None
    }
}

/// Sluice's own small documents. They are only ever in a bucket of routes: any other is refused.
#[async_trait]
pub trait Documents: Send + Sync {
    /// The name and ETag of each document under the prefix.
    async fn documents(&self, bucket: &str, prefix: &str) -> Result<Vec<(String, String)>>;

    async fn document(&self, bucket: &str, name: &str) -> Result<Option<Bytes>>;

    async fn put_document(&self, bucket: &str, name: &str, document: Bytes) -> Result<()>;

    async fn remove_document(&self, bucket: &str, name: &str) -> Result<()>;
}

/// The requests that destroy. It is no part of `Store`: only the engine's `Deleter` can reach it.
#[async_trait]
pub trait Remover: Send + Sync {
    /// Succeeds if the upload is gone already.
    async fn abort_upload(&self, bucket: &Bucket, upload: &Upload) -> Result<()>;

    /// One result for each removal, in their order; they may be applied in any order. An entry that is gone already is a success.
    /// Governance is never bypassed.
    async fn remove(&self, bucket: &Bucket, removals: &[Removal], replica: Replica) -> Vec<Result<()>>;

    /// One result for each, in their order. On a store with neither safeguard, these are plain deletes.
    async fn hide(&self, bucket: &Bucket, hidings: &[Hiding]) -> Vec<Result<()>>;

    /// Replaces the bucket's own lifecycle configuration with these `Rule` elements.
    async fn put_lifecycle(&self, _bucket: &Bucket, _rules: &str) -> Result<()> {
        Err(lacking("lifecycle configuration"))
    }
}

/// A whole store, as a host connects to it.
pub trait Backend: Store + Remover {
    /// The same store for one task. Once `cancel` fires it sends nothing more and abandons reads.
    /// A write that is already sent is awaited.
    fn until(&self, cancel: Cancellation) -> Arc<dyn Backend>;

    /// The same store, which fails where a named filer does. The gateway's listings leave keys out without a word.
    fn strict(&self) -> Arc<dyn Backend>;
}
