//! Requests that read one entry: its attributes, its parts and its bytes.

use std::ops::Range;
use std::sync::Arc;

use aws_sdk_s3::types::ObjectAttributes;
use futures::{StreamExt, TryStreamExt, stream};
use http::Method;

use super::attributes::{from_headers, read_tag_set, unquote};
use super::client::sdk_key;
use super::exchange::{Call, Reply};
use super::failure::{CUSTOMER_KEY, bad_response, optional, rejected};
use super::rows::storage_class;
use super::xml::Element;
use super::{S3, minio, seaweedfs, writes};
use crate::api::Flavor;
use crate::core::history::{Attributes, Encryption, Entry, EntryKind, NULL_ID, Tags, Versioning};
use crate::store::{Bucket, ByteStream, ErrorKind, Result, StoreError, flavor};

const MAX_PARTS: usize = 10_000;

impl S3 {
    /// Refuses a key whose request would reach another key.
    pub(super) fn exact<'a>(&self, key: &'a str) -> Result<&'a str> {
        if flavor::is_aliased(self.flavor, key) {
            return Err(rejected("the store would refuse this key or take it for another"));
        }
        Ok(key)
    }

    /// The `versionId` that names an entry. An empty one would name the current entry, and turn a removal into a marker.
    pub(super) fn version_id(&self, bucket: &Bucket, id: &str) -> Result<Option<String>> {
        if id.is_empty() {
            return Err(rejected("a version id cannot be empty"));
        }
        let plain =
            matches!(self.flavor, Flavor::Aws | Flavor::Generic) && bucket.versioning == Versioning::Unversioned;
        Ok((!plain || id != NULL_ID).then(|| id.to_owned()))
    }

    pub(super) fn local_read(&self, operation: &'static str) -> Call {
        match self.flavor {
            Flavor::MinIO => Call::read(operation).header(minio::NOT_PROXIED, "false"),
            _ => Call::read(operation),
        }
    }

    /// A read of the entry with this id, or of the current one.
    pub(super) fn entry_read(&self, operation: &'static str, bucket: &Bucket, id: Option<&str>) -> Result<Call> {
        let id = id.map(|id| self.version_id(bucket, id)).transpose()?.flatten();
        let call = self.local_read(operation);
        Ok(match id {
            Some(id) => call.query("versionId", &id),
            None => call,
        })
    }

    pub(super) async fn ask_head(&self, bucket: &Bucket, key: &str, id: Option<&str>) -> Result<Reply> {
        let call = self.entry_read("HeadObject", bucket, id)?;
        self.ask(call, self.direct.send(Method::HEAD, &bucket.name, self.exact(key)?)).await
    }

    /// The entry with this id, or the current one, without attributes.
    pub(super) async fn head(&self, bucket: &Bucket, key: &str, id: Option<&str>) -> Result<Option<Entry>> {
        self.entry_from_head(bucket, key, self.ask_head(bucket, key, id).await?, id).await
    }

    pub(super) async fn entry_from_head(
        &self,
        bucket: &Bucket,
        key: &str,
        reply: Reply,
        id: Option<&str>,
    ) -> Result<Option<Entry>> {
        let mut entry = Entry {
            id: id.or(reply.header("x-amz-version-id")).unwrap_or(NULL_ID).to_owned(),
            time: reply.date("last-modified").or(reply.date("date")).unwrap_or_default(),
            whole_seconds: true,
            ..Entry::default()
        };
        if reply.header(minio::PURGE_STATUS).is_some() {
            return Ok(None);
        }
        if reply.status == 405 || (reply.status == 404 && reply.header("x-amz-delete-marker") == Some("true")) {
            return Ok(Some(Entry { kind: EntryKind::Marker, ..entry }));
        }
        let reply = match reply.checked(self.identified) {
            Err(error) if error.kind == ErrorKind::NotFound => return Ok(None),
            reply => reply?,
        };
        if self.flavor == Flavor::SeaweedFS && Box::pin(self.is_directory(bucket, key, &reply)).await? {
            return Ok(None);
        }
        let size = reply.header("content-length").and_then(|size| size.parse().ok());
        entry.size = size.filter(|_| reply.date("last-modified").is_some()).ok_or_else(|| reply.garbled())?;
        entry.etag = unquote(reply.header("etag").unwrap_or_default());
        entry.storage_class = storage_class(reply.header("x-amz-storage-class"));
        Ok(Some(entry))
    }

    pub(super) async fn read_entry(&self, bucket: &Bucket, key: &str, id: &str) -> Result<Option<Entry>> {
        if flavor::is_aliased(self.flavor, key) {
            return Ok(None);
        }
        let reply = self.ask_head(bucket, key, Some(id)).await?;
        if reply.status == 400 {
            return self.entry_refused_to_head(bucket, key, id).await;
        }
        let attributes = from_headers(reply.headers.iter_bytes());
        // Only these two are known to count a version's tags on HEAD.
        let counted = matches!(self.flavor, Flavor::MinIO | Flavor::SeaweedFS);
        let tagged = reply.header("x-amz-tagging-count").map_or(!counted, |count| count != "0");
        let mut entry = match self.entry_from_head(bucket, key, reply, Some(id)).await? {
            Some(entry) if !entry.is_marker() => entry,
            Some(marker) if attributes.as_ref().is_ok_and(|found| found.replication_owed) => {
                let owed = Attributes { replication_owed: true, ..Attributes::default() };
                return Ok(Some(Entry { attributes: Some(Arc::new(owed)), ..marker }));
            }
            None if self.flavor == Flavor::SeaweedFS && id != NULL_ID => {
                return self.seaweedfs_marker(bucket, key, id).await;
            }
            other => return Ok(other),
        };
        let mut attributes = attributes?;
        if tagged {
            attributes.tags = match self.read_tags(bucket, key, id).await {
                Err(error) if error.kind == ErrorKind::NotFound => return Ok(None),
                tags => optional(tags)?.unwrap_or_default(),
            };
        }
        // SeaweedFS shows a lock to whoever may read the version.
        if self.flavor != Flavor::SeaweedFS {
            self.complete_lock(bucket, key, id, &mut attributes).await?;
        }
        entry.attributes = Some(Arc::new(attributes));
        if self.flavor == Flavor::SeaweedFS {
            entry.time = seaweedfs::steady_time(bucket, &entry);
        }
        writes::hide_stand_in(self.flavor, bucket, &mut entry);
        Ok(Some(entry))
    }

    /// A HEAD has no body to say why it was refused: the id is not one of this store's, or the version has an SSE-C key.
    async fn entry_refused_to_head(&self, bucket: &Bucket, key: &str, id: &str) -> Result<Option<Entry>> {
        let Some(mut entry) = self.listed_history(bucket, key).await?.entry(id).cloned() else { return Ok(None) };
        match self.read_bytes(bucket, key, &entry, None).await {
            Err(error) if error.detail.ends_with(CUSTOMER_KEY) => {}
            Err(error) => return Err(error),
            Ok(_) => return Err(bad_response("the store serves the version but refuses to describe it")),
        }
        let tags = self.read_tags(bucket, key, id).await?;
        let mut attributes = Attributes { tags, encryption: Some(Encryption::CustomerKey), ..Attributes::default() };
        self.complete_lock(bucket, key, id, &mut attributes).await?;
        entry.attributes = Some(Arc::new(attributes));
        Ok(Some(entry))
    }

    pub(super) async fn read_tags(&self, bucket: &Bucket, key: &str, id: &str) -> Result<Tags> {
        let request = self.sdk.get_object_tagging().bucket(&bucket.name).key(sdk_key(self.exact(key)?));
        let request = request.set_version_id(self.version_id(bucket, id)?);
        read_tag_set(&self.send(self.local_read("GetObjectTagging"), request.send()).await?)
    }

    pub(super) async fn read_part_sizes(
        &self,
        bucket: &Bucket,
        key: &str,
        version: &Entry,
    ) -> Result<Option<Vec<u64>>> {
        let count = version.etag.rsplit_once('-').and_then(|(_, count)| count.parse::<usize>().ok());
        let Some(count) = count.filter(|count| (1..=MAX_PARTS).contains(count)) else { return Ok(None) };
        if count == 1 {
            return Ok(Some(vec![version.size]));
        }
        let adds_up = |sizes: &Vec<u64>| {
            sizes.len() == count
                && sizes.iter().try_fold(0, |sum: u64, size| sum.checked_add(*size)) == Some(version.size)
        };
        let usable = |sizes: Result<Vec<u64>>| match sizes {
            Err(error) if error.is_transient() => Err(error),
            sizes => Ok(sizes.ok().filter(adds_up)),
        };
        // AWS lists parts only if they have checksums, and a store that does not know the request answers with the object.
        if matches!(self.flavor, Flavor::MinIO | Flavor::SeaweedFS)
            && let Some(sizes) = usable(self.described_parts(bucket, key, &version.id, count).await)?
        {
            return Ok(Some(sizes));
        }
        let probes: Vec<_> = (1..=count).map(|number| self.part_size(bucket, key, &version.id, number)).collect();
        usable(stream::iter(probes).buffered(self.fan_out()).try_collect().await)
    }

    async fn described_parts(&self, bucket: &Bucket, key: &str, id: &str, count: usize) -> Result<Vec<u64>> {
        let (mut sizes, mut marker) = (Vec::new(), None);
        while sizes.len() < count {
            let request = (self.sdk.get_object_attributes().bucket(&bucket.name).key(sdk_key(self.exact(key)?)))
                .set_version_id(self.version_id(bucket, id)?)
                .object_attributes(ObjectAttributes::ObjectParts)
                .set_part_number_marker(marker.take());
            let reply = self.send(Call::read("GetObjectAttributes"), request.send()).await?;
            let answer = Element::parse(&reply.body).ok_or_else(|| reply.garbled())?;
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

    async fn part_size(&self, bucket: &Bucket, key: &str, id: &str, number: usize) -> Result<u64> {
        let key = self.exact(key)?;
        let call = |operation| {
            Result::Ok(self.entry_read(operation, bucket, Some(id))?.query("partNumber", &number.to_string()))
        };
        let reply = if self.flavor == Flavor::SeaweedFS {
            // Its HEAD of a part gives the size of the whole.
            self.open(call("GetObject")?, self.direct.send(Method::GET, &bucket.name, key)).await?.0
        } else {
            self.send(call("HeadObject")?, self.direct.send(Method::HEAD, &bucket.name, key)).await?
        };
        reply.header("content-length").and_then(|size| size.parse().ok()).ok_or_else(|| reply.garbled())
    }

    pub(super) async fn read_bytes(
        &self,
        bucket: &Bucket,
        key: &str,
        version: &Entry,
        range: Option<Range<u64>>,
    ) -> Result<ByteStream> {
        let range = range.filter(|range| *range != (0..version.size));
        let span = match &range {
            Some(range) if range.end > version.size => return Err(rejected("the range lies outside the version")),
            Some(range) if range.is_empty() => return Ok(stream::empty().boxed()),
            range => range.as_ref().map(|range| format!("{}-{}", range.start, range.end - 1)),
        };
        // No If-Match: SeaweedFS compares it with the current version, whichever one is asked for.
        let mut call = self.entry_read("GetObject", bucket, Some(&version.id))?.header("accept-encoding", "identity");
        if let Some(span) = &span {
            call = call.header("range", format!("bytes={span}"));
        }
        let (reply, body) = self.open(call, self.direct.send(Method::GET, &bucket.name, self.exact(key)?)).await?;
        match reply.header("etag").map(unquote) {
            Some(etag) if etag != version.etag => {
                return Err(StoreError::new(
                    ErrorKind::PreconditionFailed,
                    "the version was replaced after it was listed",
                ));
            }
            None if version.size > 0 => return Err(reply.garbled()),
            _ => {}
        }
        if reply.header("content-range").map(str::to_owned) != span.map(|span| format!("bytes {span}/{}", version.size))
        {
            return Err(bad_response("the store sent another range than the one asked for"));
        }
        if self.flavor == Flavor::MinIO {
            self.learnt.listings.confirm(bucket, version, &reply)?;
        }
        Ok(self.incoming(range.map_or(version.size, |range| range.end - range.start), body))
    }
}
