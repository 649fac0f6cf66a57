//! Adds versions and markers, and changes a version's tags or lock.

use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use http::Method;
use md5::{Digest, Md5};

use super::S3;
use super::client::{Request, Resource};
use super::protocol::attributes::{tag_set, unquote, written};
use super::protocol::writes::Draft;
use super::protocol::{View, acls, checksums, deletes, objects, parts};
use super::xml::Leaf;
use crate::core::access::acl::Grant;
use crate::core::history::{Attributes, Retention, Tags, Upload, Versioning};
use crate::core::migration::editable::{self, Edit};
use crate::store::{
    Body, Bucket, Content, ErrorKind, Excerpt, Expect, Hiding, Identity, Part, Reader, Result, Store, StoreError,
    Write, Writer, Written, rejected,
};

async fn carrying<'a>(view: &View, request: Request<'a>, body: Body) -> Result<Request<'a>> {
    let digest = body.md5.or_else(|| match &body.content {
        Content::Whole(whole) => Some(Md5::digest(whole).into()),
        Content::Streamed { .. } => None,
    });
    Ok(checksums::with_value(request, body.checksum.as_ref())
        .md5(digest)
        .body(view.client.outgoing(body.content).await?))
}

impl S3 {
    /// MinIO compares If-Match with an encrypted folder object's sealed ETag, which only a HEAD shows.
    async fn with_stored_etag(&self, bucket: &Bucket, write: &Write) -> Result<Option<Write>> {
        let (Expect::Etag(etag), key) = (&write.expect, &write.key) else { return Ok(None) };
        let reply = objects::head(&self.view, bucket, key, None).await?;
        let live = self.vendor.described(&self.view, bucket, key, None, &reply).await?;
        let stored = reply.header("etag").filter(|_| live.is_some_and(|live| live.etag == *etag));
        Ok(stored.map(|stored| Write { expect: Expect::Etag(unquote(stored)), ..write.clone() }))
    }

    fn without_false_condition(&self, bucket: &Bucket, write: &Write) -> Option<Write> {
        let is_false = write.expect == Expect::NoVersion && self.vendor.takes_folder_for_version(bucket, &write.key);
        is_false.then(|| Write { expect: Expect::Anything, ..write.clone() })
    }

    async fn refused(&self, bucket: &Bucket, write: &Write, error: StoreError) -> StoreError {
        if (error.kind, &write.expect) != (ErrorKind::PreconditionFailed, &Expect::NoVersion) {
            return error;
        }
        self.vendor.explain_conflict(&self.view, bucket, &write.key).await.err().unwrap_or(error)
    }

    /// Gives a version that has just been written what it lacks of its write's tags and lock.
    async fn restore_tags_and_lock(&self, bucket: &Bucket, write: &Write, id: &str) -> Result<()> {
        let (key, now) = (&write.key, self.view.client.now(&bucket.name).await?);
        let wanted = Attributes { retention: write.attributes.retention_at(now), ..write.attributes.clone() };
        if wanted.tags.is_empty() && wanted.retention.is_none() && !wanted.legal_hold {
            return Ok(());
        }
        let stored = self.entry(bucket, key, id).await?.and_then(|entry| entry.attributes).unwrap_or_default();
        for edit in editable::edits(&wanted, &stored, now) {
            match edit {
                Edit::Tags(tags) => self.put_tags(bucket, key, id, &tags).await?,
                Edit::Retention(retention) => self.put_retention(bucket, key, id, retention).await?,
                Edit::LegalHold(on) => self.put_legal_hold(bucket, key, id, on).await?,
                Edit::Acl(acl) => self.put_acl(bucket, key, id, &acl).await?,
            }
        }
        Ok(())
    }
}

#[async_trait]
impl Writer for S3 {
    fn write_lifetime(&self, size: u64) -> Duration {
        self.view.client.write_lifetime(size)
    }

    async fn can_encrypt(&self) -> Result<Option<bool>> {
        self.vendor.can_encrypt(&self.view).await
    }

    fn objection(&self, bucket: &Bucket, write: &Write, size: u64) -> Option<String> {
        self.view.dialect.objection(self.capabilities(), bucket, write, size)
    }

    async fn put(&self, bucket: &Bucket, write: &Write, body: Body) -> Result<Written> {
        let Self { view, vendor, .. } = self;
        let request = view.request("PutObject", Method::PUT, bucket, &write.key, None)?;
        let sealed =
            if write.key.ends_with('/') { Box::pin(self.with_stored_etag(bucket, write)).await? } else { None };
        let sent = sealed.or_else(|| self.without_false_condition(bucket, write));
        let draft = Draft::new(view, bucket, sent.as_ref().unwrap_or(write))?;
        let request = carrying(view, draft.guard(draft.date(request)), body).await?;
        let reply = view.client.ask(draft.describe(request).await?).await?;
        match vendor.check_put(view, bucket, write.attributes.encryption.as_ref(), &reply).await {
            // Only a condition on the key's ETag can miss a key.
            Err(error) if error.kind == ErrorKind::NotFound && !matches!(write.expect, Expect::Etag(_)) => {
                Err(rejected(error.detail))
            }
            Err(error) => Err(self.refused(bucket, write, error).await),
            Ok(()) => written(&self.view.dialect, &reply, reply.header("etag")),
        }
    }

    fn fits_bundle(&self, bucket: &Bucket, write: &Write, size: u64) -> bool {
        (self.view.dialect.fits_bundle)(bucket, write, size)
    }

    async fn put_bundle(&self, bucket: &Bucket, versions: &[(Write, Bytes)]) -> Result<()> {
        self.vendor.put_bundle(&self.view, bucket, versions).await
    }

    async fn put_marker(&self, bucket: &Bucket, key: &str, identity: Option<&Identity>) -> Result<Written> {
        if self.view.dialect.versioning(bucket, self.view.exact(key)?) != Versioning::Enabled {
            return Err(rejected("a marker needs versioning on this key; without it, it would delete data"));
        }
        self.vendor.put_marker(&self.view, bucket, key, identity).await
    }

    async fn put_marker_above(&self, bucket: &Bucket, version: Hiding) -> Result<()> {
        deletes::hide(&self.view, bucket, &[version]).await.into_iter().collect()
    }

    async fn create_upload(&self, bucket: &Bucket, write: &Write) -> Result<Upload> {
        let request = self.view.request("CreateMultipartUpload", Method::POST, bucket, &write.key, None)?;
        let request = Draft::new(&self.view, bucket, write)?
            .describe(checksums::beginning(request.flag("uploads"), write.checksum.as_ref()))
            .await?;
        let reply = self.view.client.send(request).await?;
        let id = reply.xml("InitiateMultipartUploadResult")?.get("UploadId").ok_or_else(|| reply.garbled())?.to_owned();
        Ok(Upload { key: write.key.clone(), id, initiated: reply.date("date") })
    }

    async fn put_part(&self, bucket: &Bucket, upload: &Upload, number: i32, body: Body) -> Result<Written> {
        let request = Request::new("UploadPart", Method::PUT, Resource::Object(&bucket.name, &upload.key));
        let request = request.lasting().query("partNumber", &*number.to_string()).upload(&upload.id);
        let reply = self.view.client.ask(carrying(&self.view, request, body).await?).await?;
        self.vendor.check_put(&self.view, bucket, None, &reply).await?;
        written(&self.view.dialect, &reply, reply.header("etag"))
    }

    async fn copy_part(&self, bucket: &Bucket, upload: &Upload, number: i32, from: Excerpt<'_>) -> Result<Written> {
        parts::copy(&self.view, bucket, upload, number, from).await
    }

    async fn uploaded_parts(&self, bucket: &Bucket, upload: &Upload) -> Result<Option<Vec<(Part, u64)>>> {
        parts::list(&self.view, bucket, upload).await
    }

    async fn complete_upload(
        &self,
        bucket: &Bucket,
        write: &Write,
        upload: &Upload,
        parts: &[Part],
    ) -> Result<Written> {
        let sent = self.without_false_condition(bucket, write);
        let draft = Draft::new(&self.view, bucket, sent.as_ref().unwrap_or(write))?;
        let request =
            Request::new("CompleteMultipartUpload", Method::POST, Resource::Object(&bucket.name, &upload.key));
        let mut request = draft.date(checksums::completing(request.long().upload(&upload.id), write.checksum.as_ref()));
        // The store reads no id here, so If-None-Match would be about the whole key.
        if draft.kept_id.is_none() {
            request = draft.guard(request);
        } else if self.head(bucket, &upload.key, draft.kept_id).await?.is_some() {
            return Err(StoreError::new(ErrorKind::PreconditionFailed, "a version with this id exists already"));
        }
        let mut listed = String::new();
        for Part { number, etag, checksum } in parts {
            let etag = format!("\"{etag}\"");
            let checksum = checksum.iter().map(|it| {
                format!("<Checksum{0}>{1}</Checksum{0}>", it.algorithm, quick_xml::escape::escape(&it.value))
            });
            let checksum: String = checksum.collect();
            listed += &format!("<Part>{checksum}{}<PartNumber>{number}</PartNumber></Part>", Leaf("ETag", Some(&etag)));
        }
        let reply = match self.view.client.send(request.xml("CompleteMultipartUpload", &listed)).await {
            Err(error) => return Err(self.refused(bucket, write, error).await),
            Ok(reply) => reply,
        };
        let answer = reply.xml("CompleteMultipartUploadResult")?;
        let mut written = written(&self.view.dialect, &reply, Some(answer.get("ETag").unwrap_or_default()))?;
        // Ceph 16 leaves the ETag out.
        if written.etag.is_empty() {
            let stored = self.head(bucket, &upload.key, Some(&written.id)).await;
            written.etag = stored.ok().flatten().ok_or_else(|| reply.garbled())?.etag;
        }
        if self.view.dialect.strips_uploads {
            let restored = self.restore_tags_and_lock(bucket, write, &written.id).await;
            restored.map_err(|error| StoreError { outcome_unknown: true, ..error })?;
        }
        Ok(written)
    }

    async fn put_tags(&self, bucket: &Bucket, key: &str, id: &str, tags: &Tags) -> Result<()> {
        let request = |operation, method| self.view.request(operation, method, bucket, key, Some(id));
        let request = match tags.is_empty() {
            true => request("DeleteObjectTagging", Method::DELETE)?,
            false => request("PutObjectTagging", Method::PUT)?.xml("Tagging", &tag_set(tags)),
        };
        self.view.client.send(request.flag("tagging")).await.map(drop)
    }

    async fn put_acl(&self, bucket: &Bucket, key: &str, id: &str, acl: &[Grant]) -> Result<()> {
        acls::put_of_version(&self.view, bucket, key, id, acl).await
    }

    async fn put_retention(&self, bucket: &Bucket, key: &str, id: &str, retention: Retention) -> Result<()> {
        let (mode, until) = (retention.mode, self.view.dialect.round_up(retention.until));
        let request = (self.view.request("PutObjectRetention", Method::PUT, bucket, key, Some(id))?.flag("retention"))
            .xml("Retention", &format!("<Mode>{mode}</Mode><RetainUntilDate>{until}</RetainUntilDate>"));
        match self.view.client.send(request).await {
            Err(error) => Err(objects::blame_lock(&self.view, bucket, key, id, error).await),
            Ok(_) => Ok(()),
        }
    }

    async fn put_legal_hold(&self, bucket: &Bucket, key: &str, id: &str, on: bool) -> Result<()> {
        let request = (self.view.request("PutObjectLegalHold", Method::PUT, bucket, key, Some(id))?.flag("legal-hold"))
            .xml("LegalHold", if on { "<Status>ON</Status>" } else { "<Status>OFF</Status>" });
        self.view.client.send(request).await.map(drop)
    }
}
