//! Reads one version: its attributes, its parts and its bytes.

use std::ops::Range;
use std::sync::Arc;

use async_trait::async_trait;
use futures::{StreamExt, stream};
use http::Method;

use super::S3;
use super::failure::CUSTOMER_KEY;
use super::protocol::attributes::{from_headers, hide_stand_in, unquote};
use super::protocol::{acls, checksums, objects};
use crate::core::access::acl::Acl;
use crate::core::history::{Attributes, Encryption, Entry, NULL_ID};
use crate::store::{
    Bucket, ByteStream, Checksum, ErrorKind, Reader, Result, StoreError, bad_response, optional, rejected,
};

#[async_trait]
impl Reader for S3 {
    async fn entry(&self, bucket: &Bucket, key: &str, id: &str) -> Result<Option<Entry>> {
        let Self { view, vendor, .. } = self;
        if view.dialect.is_aliased(key) || (!view.dialect.has_versions && id != NULL_ID) {
            return Ok(None);
        }
        let reply = objects::head(view, bucket, key, Some(id)).await?;
        if reply.status == 400 {
            return refused_to_head(self, bucket, key, id).await;
        }
        let attributes = from_headers(reply.headers());
        let mut entry = match vendor.described(view, bucket, key, Some(id), &reply).await? {
            Some(entry) if !entry.is_marker() => entry,
            Some(marker) if attributes.as_ref().is_ok_and(|found| found.replication_owed) => {
                let owed = Attributes { replication_owed: true, ..Attributes::default() };
                return Ok(Some(Entry { attributes: Some(Arc::new(owed)), ..marker }));
            }
            None => return vendor.unseen_marker(view, bucket, key, id).await,
            marker => return Ok(marker),
        };
        let mut attributes = attributes?;
        if reply.header("x-amz-tagging-count").map_or(!view.dialect.counts_tags, |count| count != "0") {
            attributes.tags = match objects::tags(view, bucket, key, id).await {
                Err(error) if error.kind == ErrorKind::NotFound => return Ok(None),
                tags => optional(tags)?.unwrap_or_default(),
            };
        }
        if !view.dialect.shows_locks {
            objects::complete_lock(view, bucket, key, id, &mut attributes).await?;
        }
        entry.attributes = Some(Arc::new(attributes));
        entry.time = (view.dialect.written_at)(bucket, &entry);
        hide_stand_in(&view.dialect, bucket, &mut entry);
        Ok(Some(entry))
    }

    async fn acl(&self, bucket: &Bucket, key: &str, id: &str) -> Result<Option<Acl>> {
        let dialect = &self.view.dialect;
        if !dialect.has_acls || dialect.is_aliased(key) || dialect.is_directory(key) {
            return Ok(None);
        }
        acls::of_version(&self.view, bucket, key, id).await
    }

    async fn checksum(
        &self,
        bucket: &Bucket,
        key: &str,
        version: &Entry,
        part: Option<i32>,
    ) -> Result<Option<Checksum>> {
        objects::checksum(&self.view, bucket, key, version, part).await
    }

    async fn read_with_checksum(
        &self,
        bucket: &Bucket,
        key: &str,
        version: &Entry,
    ) -> Result<(ByteStream, Option<Checksum>)> {
        self.get(bucket, key, version, None, true).await
    }

    async fn part_sizes(&self, bucket: &Bucket, key: &str, version: &Entry) -> Result<Option<Vec<u64>>> {
        objects::part_sizes(&self.view, bucket, key, version).await
    }

    async fn read(&self, bucket: &Bucket, key: &str, version: &Entry, range: Option<Range<u64>>) -> Result<ByteStream> {
        Ok(self.get(bucket, key, version, range, false).await?.0)
    }
}

impl S3 {
    async fn get(
        &self,
        bucket: &Bucket,
        key: &str,
        version: &Entry,
        range: Option<Range<u64>>,
        with_checksum: bool,
    ) -> Result<(ByteStream, Option<Checksum>)> {
        let range = range.filter(|range| *range != (0..version.size));
        let span = match &range {
            Some(range) if range.end > version.size => return Err(rejected("the range lies outside the version")),
            Some(range) if range.is_empty() => return Ok((stream::empty().boxed(), None)),
            range => range.as_ref().map(|range| format!("{}-{}", range.start, range.end - 1)),
        };
        let size = range.map_or(version.size, |range| range.end - range.start);
        // No If-Match: SeaweedFS compares it with the current version, whichever one is asked for.
        let request = (self.view.request("GetObject", Method::GET, bucket, key, Some(&version.id))?)
            .expecting(size)
            .header("accept-encoding", "identity")
            .header("range", span.as_ref().map(|span| format!("bytes={span}")).as_deref());
        let (reply, body) =
            self.view.client.open(if with_checksum { checksums::asking(request) } else { request }).await?;
        match reply.header("etag").map(unquote) {
            Some(etag) if etag != version.etag => {
                let detail = "the version was replaced after it was listed";
                return Err(StoreError::new(ErrorKind::PreconditionFailed, detail));
            }
            None if version.size > 0 => return Err(reply.garbled()),
            _ => {}
        }
        if reply.header("content-range").map(str::to_owned) != span.map(|span| format!("bytes {span}/{}", version.size))
        {
            return Err(bad_response("the store sent another range than the one asked for"));
        }
        self.vendor.confirm_listed(bucket, version, &reply)?;
        let bytes = self.view.client.incoming(size, body);
        Ok((bytes, checksums::named_in(&reply, version.etag.contains('-'))))
    }
}

/// A HEAD has no body to say why it was refused: the id is not one of this store's, or the version has an SSE-C key.
async fn refused_to_head(store: &S3, bucket: &Bucket, key: &str, id: &str) -> Result<Option<Entry>> {
    let Some(mut entry) = store.vendor.listed_history(&store.view, bucket, key).await?.entry(id).cloned() else {
        return Ok(None);
    };
    match store.read(bucket, key, &entry, None).await {
        Err(error) if error.detail.ends_with(CUSTOMER_KEY) => {}
        Err(error) => return Err(error),
        // MinIO serves an empty folder object without its key.
        Ok(_) if entry.size == 0 && key.ends_with('/') => {}
        Ok(_) => return Err(bad_response("the store serves the version but refuses to describe it")),
    }
    let tags = objects::tags(&store.view, bucket, key, id).await?;
    let mut attributes = Attributes { tags, encryption: Some(Encryption::CustomerKey), ..Attributes::default() };
    objects::complete_lock(&store.view, bucket, key, id, &mut attributes).await?;
    entry.attributes = Some(Arc::new(attributes));
    Ok(Some(entry))
}
