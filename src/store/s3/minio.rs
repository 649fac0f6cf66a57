//! MinIO's quirks: attributes in listings, free versions, copies that keep their identity, and pending purges.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use futures::{StreamExt, TryStreamExt, stream};
use jiff::Timestamp;
use parking_lot::Mutex;
use tokio::time::Instant;

use super::S3;
use super::attributes::{from_headers, tags_from_query};
use super::client::sdk_key;
use super::exchange::{Call, Reply};
use super::failure::rejected;
use super::listing::{Keys, Listed, ending_at_last};
use super::rows::{Query, Row};
use super::xml::Element;
use crate::api::Flavor;
use crate::core::history::{Attributes, Doubt, Entry, NULL_ID};
use crate::store::{Bucket, ErrorKind, Identity, KeyRange, MAX_BATCH, Result, StoreError, UploadPage, Written, flavor};

pub const SOURCE_TIME: &str = "x-minio-source-mtime";
/// Keeps a delete from the replica. `x-amz-replication-status: REPLICA` would too, but it switches object lock off.
pub const NOT_REPLICATED: &str = "x-minio-source-replication-request";
/// Without this, MinIO answers for a missing version with its replica's copy.
pub const NOT_PROXIED: &str = "x-minio-source-proxy-request";
pub const PURGE_STATUS: &str = "x-minio-replication-delete-status";
pub const MARKER_STATUS: &str = "x-minio-replication-deletemarker-status";
const CURSOR_TAG: &str = "[minio_cache:";
/// No entry has this id, so resuming below it starts at the marker key itself.
const NO_ENTRY: &str = "ffffffff-ffff-4fff-bfff-fffffffffffe";
const TAG_ACCESS_LIFE: Duration = Duration::from_secs(60);

/// MinIO takes a trailing tag of this form off a marker, so a key that has one needs a second.
pub fn key_marker(key: String) -> String {
    if key.contains(CURSOR_TAG) { format!("{key}{CURSOR_TAG}v2]") } else { key }
}

/// MinIO refuses a request with such a path in any parameter. No key has one, but a prefix or a bound may.
fn ends_in_dots(path: &str) -> bool {
    matches!(path.rsplit('/').next().map(str::trim), Some("." | ".."))
}

/// The same keys, under a prefix that MinIO takes.
pub fn askable(range: &KeyRange) -> Option<KeyRange> {
    let (prefix, end) = (&range.prefix, format!("{}{}", range.prefix, char::MAX));
    ends_in_dots(prefix).then(|| KeyRange {
        prefix: prefix[..prefix.rfind('/').map_or(0, |at| at + 1)].to_owned(),
        after: range.after.clone().max(Some(prefix.clone())),
        through: Some(range.through.clone().filter(|through| *through < end).unwrap_or(end)),
    })
}

/// A free version is listed as a marker whose storage class is its tier.
pub fn is_free_version(entry: &Entry) -> bool {
    entry.is_marker() && entry.storage_class.is_some()
}

/// `None` unless the row holds what HEAD and GetObjectTagging would give, `Expires` apart.
pub fn listed_attributes(version: &Element) -> Option<Attributes> {
    let items = &version.child("UserMetadata")?.children;
    // XML has replaced whatever it could not carry.
    if items.iter().any(|item| item.text.contains(char::REPLACEMENT_CHARACTER)) {
        return None;
    }
    let names: Vec<_> = items.iter().map(|item| item.name.to_ascii_lowercase()).collect();
    let headers =
        names.iter().zip(items).map(|(name, item)| (name.as_str(), item.text.trim_matches([' ', '\t']).as_bytes()));
    let mut attributes = from_headers(headers).ok().filter(|attributes| attributes.encryption.is_none())?;
    attributes.tags = tags_from_query(version.get("UserTags").unwrap_or_default())?;
    let repeated = names.iter().collect::<BTreeSet<_>>().len() < names.len();
    (!repeated && attributes.headers.contains_key("content-type")).then_some(attributes)
}

/// Which buckets' listings can stand in for a HEAD of each version.
#[derive(Default)]
pub struct ListingTrust {
    /// Listings leave `Expires` out, so they do not serve a bucket in which it has been seen.
    with_expires: Mutex<BTreeSet<String>>,
    /// To keys that may not read tags, a listing shows a version as untagged. That can differ from key to key,
    /// so a sample only spares work: a read confirms a copy's tags, and a delete needs `entry`.
    tag_access: Mutex<BTreeMap<String, (bool, Instant)>>,
}

impl ListingTrust {
    /// Listings also lack the replication status.
    pub fn worth_asking(&self, bucket: &Bucket) -> bool {
        !bucket.replicates && !self.with_expires.lock().contains(&bucket.name)
    }

    /// Fails a read that shows the version to have more than its listing said, so that no copy is made with less.
    pub fn confirm(&self, bucket: &Bucket, version: &Entry, reply: &Reply) -> Result<()> {
        let Some(listed) = &version.attributes else { return Ok(()) };
        let hidden_expires = reply.header("expires").is_some() && !listed.headers.contains_key("expires");
        let hidden_tags =
            reply.header("x-amz-tagging-count").is_some_and(|count| count != "0") && listed.tags.is_empty();
        if hidden_expires {
            self.with_expires.lock().insert(bucket.name.clone());
        }
        if hidden_tags {
            self.tag_access.lock().insert(bucket.name.clone(), (false, Instant::now()));
        }
        if hidden_expires || hidden_tags {
            let detail = "the version has a header or tags that its listing did not show; it must be listed again";
            return Err(StoreError::new(ErrorKind::PreconditionFailed, detail));
        }
        Ok(())
    }
}

pub fn time_header(time: Timestamp) -> String {
    format!("{time:.9}")
}

/// Any other id is accepted by some calls and leaves the version unreadable.
pub fn checked_id(identity: &Identity) -> Result<&str> {
    let canonical = uuid::Uuid::try_parse(&identity.id).is_ok_and(|id| !id.is_nil() && id.to_string() == identity.id);
    if canonical || identity.id == NULL_ID {
        Ok(&identity.id)
    } else {
        Err(rejected("a version id on MinIO must be null or a lower-case, dashed UUID"))
    }
}

impl S3 {
    /// MinIO reads a fixed number of keys for a page, and from a marker in `a/` it counts `a-b` and `a.b` among them,
    /// although they lie before it. It then skips the rest of `a/`, or calls a short page the last.
    /// So no marker lies deeper than its prefix: the listing climbs out of its directories one at a time.
    pub(super) async fn minio_keys(
        &self,
        bucket: &Bucket,
        range: &KeyRange,
        after: Option<&str>,
        limit: usize,
    ) -> Result<Keys> {
        let query = Query { prefix: &range.prefix, limit, ..Query::default() };
        let Some(after) = after else { return self.ordered_keys(bucket, query).await };
        let folders =
            after.rmatch_indices('/').filter(|(at, _)| *at >= range.prefix.len()).map(|(at, _)| &after[..=at]);
        let (mut keys, mut marker, mut below) = (Vec::<Listed>::new(), after.to_owned(), None);
        if ends_in_dots(after) {
            (marker, below) = (format!("{after}\u{1}"), Some(NO_ENTRY));
        }
        for prefix in folders.chain([range.prefix.as_str()]) {
            let room = limit.saturating_sub(keys.iter().map(|listed| listed.rows.len()).sum());
            if room * 2 < limit {
                return Ok(ending_at_last(keys));
            }
            if range.through.as_ref().is_some_and(|through| *through < marker) {
                break;
            }
            if !flavor::is_aliased(Flavor::MinIO, &format!("{prefix}x")) {
                let (more, next) =
                    self.minio_run(bucket, Query { prefix, after: Some(&marker), below, limit: room, ..query }).await?;
                keys.extend(more);
                if next.is_some() {
                    return Ok((keys, next));
                }
            }
            // `0` follows `/`.
            (marker, below) = (format!("{}0", prefix.strip_suffix('/').unwrap_or(prefix)), Some(NO_ENTRY));
        }
        Ok((keys, None))
    }

    /// Keys that are prefixes of the marker's own name can be counted too, so only as many are trusted as must have fitted.
    async fn minio_run(&self, bucket: &Bucket, query: Query<'_>) -> Result<Keys> {
        let name = query.after.and_then(|marker| marker.rsplit('/').next()).unwrap_or_default();
        let wasted = name.bytes().filter(|byte| *byte <= b'_').count() + 1;
        let limit = query.limit.max(wasted).min(MAX_BATCH);
        let (mut keys, next) = self.ordered_keys(bucket, Query { limit, ..query }).await?;
        let certain = (limit + 4 + limit / 16).saturating_sub(wasted).max(1);
        if keys.len() < certain {
            return Ok((keys, next));
        }
        keys.truncate(certain);
        Ok(ending_at_last(keys))
    }

    pub(super) async fn vet_listed_attributes(&self, bucket: &Bucket, rows: &mut [Row]) -> Result<()> {
        let Some(sample) = rows.iter().find(|row| row.entry.attributes.is_some()) else { return Ok(()) };
        let access = &self.learnt.listings.tag_access;
        let known = access.lock().get(&bucket.name).filter(|(_, seen)| seen.elapsed() < TAG_ACCESS_LIFE).copied();
        let readable = match known {
            Some((readable, _)) => readable,
            None => {
                let readable = match self.read_tags(bucket, &sample.key, &sample.entry.id).await {
                    Err(error) if error.kind == ErrorKind::AccessDenied => false,
                    Err(error) if error.is_transient() => return Err(error),
                    _ => true,
                };
                access.lock().insert(bucket.name.clone(), (readable, Instant::now()));
                readable
            }
        };
        if !readable {
            rows.iter_mut().for_each(|row| row.entry.attributes = None);
        }
        Ok(())
    }

    /// `None` unless the pool's keys have `kms:Status`.
    pub(super) async fn minio_has_kms(&self) -> Result<Option<bool>> {
        let reply =
            self.ask(Call::read("KMSStatus"), self.direct.send_at(http::Method::GET, "/minio/kms/v1/status")).await?;
        Ok(match reply.status {
            200 => Some(true),
            501 => Some(false),
            _ => None,
        })
    }

    /// The request that writes a marker deletes whatever already has its id, so it looks first.
    pub(super) async fn minio_marker(
        &self,
        bucket: &Bucket,
        key: &str,
        identity: Option<&Identity>,
    ) -> Result<Written> {
        let mut call =
            Call::write("DeleteObject").header("x-minio-source-deletemarker", "true").header(NOT_REPLICATED, "true");
        let written = |id: &str| Written { id: id.to_owned(), etag: String::new(), encryption: None };
        let id = match identity {
            // A plain DELETE adds nothing to an absent key or above another marker.
            None => uuid::Uuid::new_v4().to_string(),
            Some(identity) => {
                let id = checked_id(identity)?;
                let reply = self.ask_head(bucket, key, Some(id)).await?;
                if reply.header(PURGE_STATUS).is_some() {
                    return Err(StoreError::new(
                        ErrorKind::Unavailable,
                        "an entry with the marker's id is being purged",
                    ));
                }
                match self.entry_from_head(bucket, key, reply, Some(id)).await? {
                    Some(entry) if entry.is_marker() => return Ok(written(id)),
                    Some(_) => {
                        return Err(StoreError::new(ErrorKind::PreconditionFailed, "a version has the marker's id"));
                    }
                    None => call = call.header(SOURCE_TIME, time_header(identity.time)),
                }
                id.to_owned()
            }
        };
        self.send(call, self.sdk.delete_object().bucket(&bucket.name).key(sdk_key(key)).version_id(&id).send()).await?;
        Ok(written(&id))
    }

    /// Without a key MinIO lists the uploads of every bucket at once, so each key found is asked for again by name.
    pub(super) async fn minio_uploads(&self, bucket: &Bucket, after: Option<&str>) -> Result<UploadPage> {
        let everywhere = self.upload_page(bucket, None, None).await?.uploads;
        let keys: BTreeSet<_> =
            everywhere.iter().map(|upload| upload.key.as_str()).filter(|key| Some(*key) > after).collect();
        let next = keys.iter().nth(MAX_BATCH - 1).map(|key| (*key).to_owned());
        let looks: Vec<_> =
            keys.into_iter().take(MAX_BATCH).map(|key| self.upload_page(bucket, Some(key), None)).collect();
        let pages: Vec<_> = stream::iter(looks).buffered(self.fan_out()).try_collect().await?;
        Ok(UploadPage { uploads: pages.into_iter().flat_map(|page| page.uploads).collect(), next })
    }

    /// No listing has a row for a version that waits to be purged. But a key is rolled up at a delimiter before
    /// its versions are looked at, so trying every printable character as the delimiter shows that the key is there.
    pub(super) async fn find_pending_purges(&self, bucket: &Bucket) -> Result<bool> {
        if self.flavor != Flavor::MinIO || !bucket.replicates {
            return Ok(false);
        }
        let page = self.page(bucket, &KeyRange::default(), MAX_BATCH).await?;
        let doubted = page.histories.iter().any(|history| history.doubt == Some(Doubt::PurgePending));
        if doubted || page.next.is_some() {
            return Ok(doubted);
        }
        let listed = |start: &String| page.histories.iter().any(|history| history.key.starts_with(start));
        let query = |delimiter| Query { delimiter: Some(delimiter), limit: MAX_BATCH, ..Query::default() };
        let looks: Vec<_> = (' '..='~').map(|delimiter| self.rows(bucket, query(delimiter))).collect();
        stream::iter(looks)
            .buffer_unordered(self.fan_out())
            .try_any(async |rows| !rows.folders.iter().all(listed))
            .await
    }
}
