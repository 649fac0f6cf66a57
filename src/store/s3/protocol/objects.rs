//! Requests that read one entry: what it is, its tags, its lock and its parts.

use http::Method;

use super::attributes::{from_headers, read_tag_set, retention, storage_class, unquote};
use super::{View, checksums};
use crate::core::history::{Attributes, Entry, EntryKind, NULL_ID, Tags, Versioning};
use crate::store::lifetime::WRITE_TIMEOUT;
use crate::store::s3::client::Reply;
use crate::store::{Bucket, Checksum, ErrorKind, Result, StoreError, optional};

/// MinIO's, and read from any store, since a proxy can hide what kind it is.
pub const PURGE_STATUS: &str = "x-minio-replication-delete-status";
const MAX_PARTS: usize = 10_000;

/// The answer, of any status, for the entry with this id or the current one.
pub async fn head(view: &View, bucket: &Bucket, key: &str, id: Option<&str>) -> Result<Reply> {
    view.client.ask(view.request("HeadObject", Method::HEAD, bucket, key, id)?).await
}

/// The entry that such an answer describes, without attributes.
pub fn described(reply: &Reply, id: Option<&str>) -> Result<Option<Entry>> {
    let modified = reply.date("last-modified");
    let mut entry = Entry {
        id: id.or(reply.header("x-amz-version-id")).unwrap_or(NULL_ID).to_owned(),
        time: modified.or_else(|| reply.date("date")).unwrap_or_default(),
        whole_seconds: true,
        ..Entry::default()
    };
    if reply.header(PURGE_STATUS).is_some() {
        return Ok(None);
    }
    if reply.status == 405 || (reply.status == 404 && reply.header("x-amz-delete-marker") == Some("true")) {
        return Ok(Some(Entry { kind: EntryKind::Marker, ..entry }));
    }
    match reply.check() {
        Err(error) if error.kind == ErrorKind::NotFound => return Ok(None),
        checked => checked?,
    }
    modified.ok_or_else(|| reply.garbled())?;
    entry.size = reply.content_length()?;
    entry.etag = unquote(reply.header("etag").unwrap_or_default());
    entry.storage_class = storage_class(reply.header("x-amz-storage-class"));
    Ok(Some(entry))
}

pub async fn tags(view: &View, bucket: &Bucket, key: &str, id: &str) -> Result<Tags> {
    let request = view.request("GetObjectTagging", Method::GET, bucket, key, Some(id))?;
    read_tag_set(&view.client.send(request.flag("tagging")).await?)
}

/// Asks for the parts of a lock that a HEAD did not show, since it leaves out what the keys may not read.
pub async fn complete_lock(view: &View, bucket: &Bucket, key: &str, id: &str, found: &mut Attributes) -> Result<()> {
    if bucket.object_lock && found.retention.is_none() {
        let request = view.request("GetObjectRetention", Method::GET, bucket, key, Some(id))?;
        if let Some(reply) = optional(view.client.send(request.flag("retention")).await)? {
            let lock = reply.any_xml()?;
            let set = lock.get("Mode").zip(lock.get("RetainUntilDate"));
            found.retention = set.map(|(mode, until)| retention(mode, until)).transpose()?;
        }
    }
    if bucket.object_lock && !found.legal_hold {
        let request = view.request("GetObjectLegalHold", Method::GET, bucket, key, Some(id))?;
        if let Some(reply) = optional(view.client.send(request.flag("legal-hold")).await)? {
            found.legal_hold = reply.any_xml()?.get("Status") == Some("ON");
        }
    }
    Ok(())
}

/// Most stores refuse a locked version with the same 403 as a missing permission. The version itself tells.
pub async fn blame_lock(view: &View, bucket: &Bucket, key: &str, id: &str, error: StoreError) -> StoreError {
    if error.kind != ErrorKind::AccessDenied || view.dialect.names_locks || bucket.versioning == Versioning::Unversioned
    {
        return error;
    }
    let reply = match head(view, bucket, key, Some(id)).await.and_then(|reply| reply.check().map(|()| reply)) {
        Ok(reply) => reply,
        Err(failure) if failure.is_transient() => return failure,
        Err(_) => return error,
    };
    // A lock that ended since the refusal was still its cause.
    let then = reply.date("date").and_then(|now| now.checked_sub(WRITE_TIMEOUT).ok()).unwrap_or_default();
    let locks = reply.headers().filter(|(name, _)| name.starts_with("x-amz-object-lock-"));
    match from_headers(locks) {
        Ok(attributes) if attributes.locked_at(then) => {
            StoreError::new(ErrorKind::Locked, "the version is under retention or a legal hold")
        }
        _ => error,
    }
}

/// `None` for a failure that a retry will not fix.
fn if_told<T>(answer: Result<T>) -> Result<Option<T>> {
    match answer {
        Err(error) if error.is_transient() => Err(error),
        answer => Ok(answer.ok()),
    }
}

pub async fn checksum(
    view: &View,
    bucket: &Bucket,
    key: &str,
    version: &Entry,
    part: Option<i32>,
) -> Result<Option<Checksum>> {
    let request = view.request("HeadObject", Method::HEAD, bucket, key, Some(&version.id))?;
    let request = checksums::asking(request).query("partNumber", part.map(|number| number.to_string()).as_deref());
    let reply = if_told(view.client.send(request).await)?;
    Ok(reply.and_then(|reply| checksums::named_in(&reply, part.is_none() && version.etag.contains('-'))))
}

pub async fn part_sizes(view: &View, bucket: &Bucket, key: &str, version: &Entry) -> Result<Option<Vec<u64>>> {
    let count = version.etag.rsplit_once('-').and_then(|(_, count)| count.parse::<usize>().ok());
    let Some(count) = count.filter(|count| (1..=MAX_PARTS).contains(count)) else { return Ok(None) };
    if count == 1 {
        return Ok(Some(vec![version.size]));
    }
    let adds_up = |sizes: &Vec<u64>| {
        sizes.len() == count && sizes.iter().try_fold(0, |sum: u64, size| sum.checked_add(*size)) == Some(version.size)
    };
    if view.dialect.lists_parts
        && let Some(sizes) = if_told(listed_parts(view, bucket, key, &version.id, count).await)?.filter(adds_up)
    {
        return Ok(Some(sizes));
    }
    let probes = (1..=count).map(|number| part_size(view, bucket, key, &version.id, number)).collect();
    Ok(if_told(view.client.gather(probes).await)?.filter(adds_up))
}

async fn listed_parts(view: &View, bucket: &Bucket, key: &str, id: &str, count: usize) -> Result<Vec<u64>> {
    let (mut sizes, mut marker) = (Vec::new(), None::<String>);
    while sizes.len() < count {
        let request = (view.request("GetObjectAttributes", Method::GET, bucket, key, Some(id))?.flag("attributes"))
            .header("x-amz-object-attributes", "ObjectParts")
            .header("x-amz-part-number-marker", marker.take().as_deref());
        let answer = view.client.send(request).await?.any_xml()?;
        for part in answer.all("ObjectParts").flat_map(|parts| parts.all("Part")) {
            sizes.push(part.value("Size")?);
            marker = Some(part.need("PartNumber")?.to_owned());
        }
        if marker.is_none() {
            break;
        }
    }
    Ok(sizes)
}

async fn part_size(view: &View, bucket: &Bucket, key: &str, id: &str, number: usize) -> Result<u64> {
    let (operation, method) =
        if view.dialect.heads_parts { ("HeadObject", Method::HEAD) } else { ("GetObject", Method::GET) };
    let request = view.request(operation, method, bucket, key, Some(id))?.query("partNumber", &*number.to_string());
    view.client.open(request).await?.0.content_length()
}
