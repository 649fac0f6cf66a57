//! Requests that add an entry, or change a version's tags or lock.

use std::sync::Arc;

use aws_sdk_s3::primitives::DateTime;
use aws_sdk_s3::types::{
    CompletedMultipartUpload, CompletedPart, ObjectLockLegalHold, ObjectLockLegalHoldStatus, ObjectLockRetention,
};
use base64::prelude::{BASE64_STANDARD, Engine};
use futures::future::BoxFuture;
use jiff::{SignedDuration, Timestamp};
use md5::{Digest, Md5};

use super::attributes::{self, ENCRYPTION, KMS_KEY, LEGAL_HOLD, LOCK_MODE, LOCK_UNTIL, mode_name, round_up, unquote};
use super::client::sdk_key;
use super::exchange::{Call, Reply};
use super::failure::{CUSTOMER_KEY, rejected};
use super::{S3, minio};
use crate::api::Flavor;
use crate::core::history::{Encryption, Entry, NULL_ID, Retention, RetentionMode, Tags, Upload, Versioning};
use crate::store::{
    Body, Bucket, Content, ErrorKind, Expect, Identity, Part, Result, StoreError, Write, Written, flavor,
};

/// A store refuses a retention date that has passed by the time the request arrives.
const SHORTEST_RETENTION: SignedDuration = SignedDuration::from_secs(4);

/// Only MinIO can be told to skip a default retention. Elsewhere a copy gets the shortest one possible in its place.
pub fn hide_stand_in(flavor: Flavor, bucket: &Bucket, version: &mut Entry) {
    let written = version.written_by();
    let stands_in = |lock: Retention| {
        lock.mode == RetentionMode::Governance && lock.until.duration_since(written) <= SHORTEST_RETENTION
    };
    if let Some(attributes) =
        version.attributes.as_mut().filter(|_| flavor != Flavor::MinIO && bucket.default_retention)
        && attributes.retention.is_some_and(stands_in)
    {
        Arc::make_mut(attributes).retention = None;
    }
}

fn with_digest(call: Call, body: &Body) -> Call {
    let digest = body.md5.or(match &body.content {
        Content::Whole(whole) if body.md5.is_none() => Some(Md5::digest(whole).into()),
        _ => None,
    });
    match digest {
        Some(digest) => call.header("content-md5", BASE64_STANDARD.encode(digest)),
        None => call,
    }
}

fn written(reply: &Reply, etag: Option<&str>) -> Result<Written> {
    Ok(Written {
        id: reply.header("x-amz-version-id").unwrap_or(NULL_ID).to_owned(),
        etag: unquote(etag.ok_or_else(|| reply.garbled())?),
        encryption: attributes::encryption(reply.header(ENCRYPTION), reply.header(KMS_KEY)),
    })
}

impl S3 {
    /// The id that the store is to give the version.
    fn kept_id<'a>(&self, bucket: &Bucket, write: &'a Write) -> Result<Option<&'a str>> {
        let versioned = flavor::versioning(self.flavor, bucket, &write.key) == Versioning::Enabled;
        write.identity.as_ref().filter(|_| self.flavor == Flavor::MinIO && versioned).map(minio::checked_id).transpose()
    }

    /// What a write says at its start: the id and the attributes.
    async fn describe(&self, mut call: Call, bucket: &Bucket, write: &Write) -> Result<Call> {
        let attributes = &write.attributes;
        attributes::add_headers(&mut call, self.flavor, attributes)?;
        if let Some(id) = self.kept_id(bucket, write)? {
            call = call.query("versionId", id);
        }
        if let Some(class) = &write.storage_class {
            call = call.header("x-amz-storage-class", class);
        }
        call = match &attributes.encryption {
            Some(Encryption::CustomerKey) => return Err(rejected(CUSTOMER_KEY)),

            None => call,
            Some(Encryption::StoreKey) => call.header(ENCRYPTION, "AES256"),
            Some(Encryption::Kms { key_id: None }) => call.header(ENCRYPTION, "aws:kms"),
            Some(Encryption::Kms { key_id: Some(id) }) => call.header(ENCRYPTION, "aws:kms").header(KMS_KEY, id),
        };
        if attributes.retention.is_none() && !attributes.legal_hold && !bucket.default_retention {
            return Ok(call);
        }
        let before_queueing = self.read_clock(&bucket.name).await?;
        call.slot = Some(self.admit().await?);
        self.lock(call, bucket, write, self.learnt.clock.now().unwrap_or(before_queueing))
    }

    fn lock(&self, mut call: Call, bucket: &Bucket, write: &Write, now: Timestamp) -> Result<Call> {
        let soonest = now.checked_add(SHORTEST_RETENTION).map_err(|_| rejected("the store's clock is out of range"))?;
        let mut retention = write.attributes.retention_at(now);
        let overridden = bucket.default_retention && retention.is_none();
        if overridden && self.flavor != Flavor::MinIO {
            retention = Some(Retention { mode: RetentionMode::Governance, until: soonest });
        }
        if let Some(Retention { mode, until }) = retention {
            let until = round_up(self.flavor, until.max(soonest));
            call = call.header(LOCK_MODE, mode_name(mode)).header(LOCK_UNTIL, format!("{until:.3}"));
        }
        Ok(match write.attributes.legal_hold {
            true => call.header(LEGAL_HOLD, "ON"),
            false if overridden && self.flavor == Flavor::MinIO => call.header(LEGAL_HOLD, "OFF"),
            false => call,
        })
    }

    /// What a write says at its end: the time and the condition.
    fn commit(&self, mut call: Call, bucket: &Bucket, write: &Write) -> Result<Call> {
        if let Some(identity) = write.identity.as_ref().filter(|_| self.flavor == Flavor::MinIO) {
            call = call.header(minio::SOURCE_TIME, minio::time_header(identity.time));
        }
        Ok(match &write.expect {
            _ if self.kept_id(bucket, write)?.is_some() => call.header("if-none-match", "*"),
            Expect::Anything => call,
            // SeaweedFS takes the directory that other keys imply for the folder object. That holds nothing to overwrite.
            _ if self.is_folder(&write.key) => call,
            Expect::NoVersion => call.header("if-none-match", "*"),
            Expect::Etag(etag) => call.header("if-match", format!("\"{etag}\"")),
        })
    }

    pub(super) async fn write_version(&self, bucket: &Bucket, write: &Write, body: Body) -> Result<Written> {
        let key = self.exact(&write.key)?;
        let call = with_digest(self.commit(Call::write("PutObject"), bucket, write)?, &body);
        let (content, size, progress) = self.outgoing(body.content).await?;
        let mut call = self.describe(call, bucket, write).await?;
        call.progress = Some(progress);
        let request =
            self.sdk.put_object().bucket(&bucket.name).key(sdk_key(key)).content_length(size as i64).body(content);
        match self.send_data(bucket, write.attributes.encryption.as_ref(), self.ask(call, request.send())).await {
            // Only a condition on the key's ETag can miss a key.
            Err(error) if error.kind == ErrorKind::NotFound && !matches!(write.expect, Expect::Etag(_)) => {
                Err(rejected(error.detail))
            }
            Err(error) => Err(error),
            Ok(reply) => written(&reply, reply.header("etag")),
        }
    }

    /// A successful reply to a write with a body.
    async fn send_data(
        &self,
        bucket: &Bucket,
        encryption: Option<&Encryption>,
        asking: BoxFuture<'_, Result<Reply>>,
    ) -> Result<Reply> {
        let reply = asking.await?;
        let vague =
            self.flavor == Flavor::SeaweedFS && reply.status == 500 && reply.header("x-amz-request-id").is_some();
        match reply.checked(self.identified) {
            Err(error) if vague => Err(Box::pin(self.seaweedfs_cause(bucket, encryption, error)).await),
            other => other,
        }
    }

    pub(super) async fn write_marker(
        &self,
        bucket: &Bucket,
        key: &str,
        identity: Option<&Identity>,
    ) -> Result<Written> {
        if flavor::versioning(self.flavor, bucket, self.exact(key)?) != Versioning::Enabled {
            return Err(rejected("a marker needs versioning on this key; without it, it would delete data"));
        }
        if self.flavor == Flavor::MinIO {
            return self.minio_marker(bucket, key, identity).await;
        }
        let request = self.sdk.delete_object().bucket(&bucket.name).key(sdk_key(key));
        written(&self.send(Call::write("DeleteObject"), request.send()).await?, Some(""))
    }

    pub(super) async fn begin_upload(&self, bucket: &Bucket, write: &Write) -> Result<Upload> {
        let request = self.sdk.create_multipart_upload().bucket(&bucket.name).key(sdk_key(self.exact(&write.key)?));
        let call = self.describe(Call::write("CreateMultipartUpload"), bucket, write).await?;
        let reply = self.send(call, request.send()).await?;
        let id = reply.xml("InitiateMultipartUploadResult")?.get("UploadId").ok_or_else(|| reply.garbled())?.to_owned();
        Ok(Upload { key: write.key.clone(), id, initiated: reply.date("date") })
    }

    pub(super) async fn write_part(
        &self,
        bucket: &Bucket,
        upload: &Upload,
        number: i32,
        body: Body,
    ) -> Result<Written> {
        let mut call = with_digest(Call::write("UploadPart").lasting(), &body);
        let (content, size, progress) = self.outgoing(body.content).await?;
        call.progress = Some(progress);
        let request = self.sdk.upload_part().bucket(&bucket.name).key(sdk_key(&upload.key)).upload_id(&upload.id);
        let request = request.part_number(number).content_length(size as i64).body(content);
        let reply = self.send_data(bucket, None, self.ask(call, request.send())).await?;
        written(&reply, reply.header("etag"))
    }

    pub(super) async fn finish_upload(
        &self,
        bucket: &Bucket,
        write: &Write,
        upload: &Upload,
        parts: &[Part],
    ) -> Result<Written> {
        let mut call = self.commit(Call::write("CompleteMultipartUpload").long(), bucket, write)?;
        if let Some(id) = self.kept_id(bucket, write)? {
            // MinIO reads no id here, so If-None-Match would be about the whole key.
            call.extras.headers.retain(|(name, _)| name != "if-none-match");
            if self.head(bucket, &upload.key, Some(id)).await?.is_some() {
                return Err(StoreError::new(ErrorKind::PreconditionFailed, "a version with this id exists already"));
            }
        }
        let listed = parts
            .iter()
            .map(|part| CompletedPart::builder().part_number(part.number).e_tag(format!("\"{}\"", part.etag)).build());
        let request =
            (self.sdk.complete_multipart_upload().bucket(&bucket.name).key(sdk_key(&upload.key)).upload_id(&upload.id))
                .multipart_upload(CompletedMultipartUpload::builder().set_parts(Some(listed.collect())).build());
        let reply = self.send(call, request.send()).await?;
        written(&reply, reply.xml("CompleteMultipartUploadResult")?.get("ETag"))
    }

    pub(super) async fn write_tags(&self, bucket: &Bucket, key: &str, id: &str, tags: &Tags) -> Result<()> {
        let (key, id) = (self.exact(key)?, self.version_id(bucket, id)?);
        let sending = if tags.is_empty() {
            let request = self.sdk.delete_object_tagging().bucket(&bucket.name).key(sdk_key(key)).set_version_id(id);
            self.send(Call::write("DeleteObjectTagging"), request.send())
        } else {
            let request = self.sdk.put_object_tagging().bucket(&bucket.name).key(sdk_key(key)).set_version_id(id);
            self.send(Call::write("PutObjectTagging"), request.tagging(attributes::tagging(tags)?).send())
        };
        sending.await.map(drop)
    }

    pub(super) async fn write_retention(
        &self,
        bucket: &Bucket,
        key: &str,
        id: &str,
        retention: Retention,
    ) -> Result<()> {
        let until = DateTime::from_millis(round_up(self.flavor, retention.until).as_millisecond());
        let lock =
            ObjectLockRetention::builder().mode(mode_name(retention.mode).into()).retain_until_date(until).build();
        let request =
            self.sdk.put_object_retention().bucket(&bucket.name).key(sdk_key(self.exact(key)?)).retention(lock);
        let request = request.set_version_id(self.version_id(bucket, id)?);
        match self.send(Call::write("PutObjectRetention"), request.send()).await {
            Err(error) => Err(self.blame_lock(bucket, key, id, error).await),
            Ok(_) => Ok(()),
        }
    }

    pub(super) async fn write_legal_hold(&self, bucket: &Bucket, key: &str, id: &str, on: bool) -> Result<()> {
        let status = if on { ObjectLockLegalHoldStatus::On } else { ObjectLockLegalHoldStatus::Off };
        let request = (self.sdk.put_object_legal_hold().bucket(&bucket.name).key(sdk_key(self.exact(key)?)))
            .set_version_id(self.version_id(bucket, id)?)
            .legal_hold(ObjectLockLegalHold::builder().status(status).build());
        self.send(Call::write("PutObjectLegalHold"), request.send()).await.map(drop)
    }
}
