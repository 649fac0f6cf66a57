//! Buckets and their settings, tags and configuration documents.

use std::collections::BTreeMap;

use async_trait::async_trait;
use http::Method;

use super::S3;
use super::client::{Request, Resource};
use super::probe::is_scratch_bucket;
use super::protocol::attributes::{read_tag_set, tag_set};
use super::protocol::buckets::{self, get, read_versioning};
use super::protocol::{View, regions, upload_tags};
use super::xml::Leaf;
use crate::api::pool::ROUTE_BUCKET;
use crate::core::history::{Tags, Versioning};
use crate::store::{Bucket, BucketConfig, Buckets, ErrorKind, Result, optional, rejected};

const DEFAULT_REGION: &str = "us-east-1";

fn put<'a>(operation: &'static str, bucket: &'a str, setting: &str) -> Request<'a> {
    Request::new(operation, Method::PUT, Resource::Bucket(bucket)).flag(setting)
}

/// Excluded prefixes exist only while versioning is on, so leaving such a bucket alone keeps them.
async fn switch_versioning(view: &View, name: &str, on: bool) -> Result<()> {
    if (read_versioning(view, name).await?.versioning == Versioning::Enabled) == on {
        return Ok(());
    }
    let status = if on { "<Status>Enabled</Status>" } else { "<Status>Suspended</Status>" };
    let request = put("PutBucketVersioning", name, "versioning").xml("VersioningConfiguration", status);
    view.client.send(request).await.map(drop)
}

#[async_trait]
impl Buckets for S3 {
    async fn bucket_names(&self) -> Result<Vec<String>> {
        Ok(self.buckets_by_region().await?.0)
    }

    async fn buckets_by_region(&self) -> Result<(Vec<String>, BTreeMap<String, Vec<String>>)> {
        let (mut own, elsewhere) = regions::list(&self.view).await?;
        own.retain(|name| !is_scratch_bucket(name) && !name.starts_with(ROUTE_BUCKET));
        Ok((own, elsewhere))
    }

    async fn bucket(&self, name: &str) -> Result<Bucket> {
        buckets::read(&self.view, name).await
    }

    async fn create_bucket(&self, name: &str, object_lock: bool) -> Result<()> {
        let mut request = Request::new("CreateBucket", Method::PUT, Resource::Bucket(name))
            .header("x-amz-bucket-object-lock-enabled", object_lock.then_some("true"));
        let region = self.view.client.region();
        if self.view.dialect.needs_location && region != DEFAULT_REGION {
            request = request.xml("CreateBucketConfiguration", &Leaf("LocationConstraint", Some(region)).to_string());
        }
        let reply = self.view.client.ask(request).await?;
        // Stores differ in the code for "you have it already", so being able to use it decides.
        if reply.status == 409 && read_versioning(&self.view, name).await.is_ok() {
            return Ok(());
        }
        reply.check()
    }

    async fn enable_versioning(&self, bucket: &Bucket) -> Result<()> {
        switch_versioning(&self.view, &bucket.name, true).await
    }

    async fn suspend_versioning(&self, bucket: &Bucket) -> Result<()> {
        switch_versioning(&self.view, &bucket.name, false).await
    }

    async fn bucket_tags(&self, bucket: &str) -> Result<Tags> {
        if !self.view.dialect.has_bucket_tags {
            return upload_tags::read(&self.view, bucket).await;
        }
        match self.view.client.send(get("GetBucketTagging", bucket, "tagging")).await {
            // MinIO says the same of a bucket that does not exist.
            Err(error) if error.kind == ErrorKind::NotFound => {
                read_versioning(&self.view, bucket).await.map(|_| Tags::new())
            }
            reply => read_tag_set(&reply?),
        }
    }

    async fn put_bucket_tags(&self, bucket: &str, tags: &Tags) -> Result<()> {
        if !self.view.dialect.has_bucket_tags {
            return upload_tags::write(self, &self.view, bucket, tags).await;
        }
        let request = match tags.is_empty() {
            true => Request::new("DeleteBucketTagging", Method::DELETE, Resource::Bucket(bucket)).flag("tagging"),
            false => put("PutBucketTagging", bucket, "tagging").xml("Tagging", &tag_set(tags)),
        };
        self.view.client.send(request).await.map(drop)
    }

    async fn bucket_config(&self, bucket: &str, which: BucketConfig) -> Result<Option<String>> {
        let (operation, setting, root) = match which {
            BucketConfig::Lifecycle => ("GetBucketLifecycleConfiguration", "lifecycle", Some("LifecycleConfiguration")),
            BucketConfig::Cors => ("GetBucketCors", "cors", Some("CORSConfiguration")),
            BucketConfig::Policy => ("GetBucketPolicy", "policy", None),
            BucketConfig::Encryption => {
                ("GetBucketEncryption", "encryption", Some("ServerSideEncryptionConfiguration"))
            }
            BucketConfig::ObjectLock => ("GetObjectLockConfiguration", "object-lock", Some("ObjectLockConfiguration")),
        };
        let reply = self.view.client.ask(get(operation, bucket, setting)).await?;
        let is_bare = self.view.dialect.bare_absences && reply.status == 404 && reply.body.is_empty();
        // A store that does not know the setting can take the request for a listing.
        if is_bare || optional(reply.check())?.is_none() || reply.xml("ListBucketResult").is_ok() {
            return Ok(None);
        }
        if let Some(root) = root {
            reply.xml(root)?;
        }
        String::from_utf8(reply.body.to_vec()).map(Some).map_err(|_| reply.garbled())
    }

    async fn put_bucket_config(&self, bucket: &str, which: BucketConfig, document: &str) -> Result<()> {
        let (operation, setting, content_type) = match which {
            BucketConfig::Lifecycle => {
                return Err(rejected("Sluice never writes a store's own lifecycle configuration"));
            }
            BucketConfig::Cors => ("PutBucketCors", "cors", "application/xml"),
            BucketConfig::Policy => ("PutBucketPolicy", "policy", "text/plain"),
            BucketConfig::Encryption => ("PutBucketEncryption", "encryption", "application/xml"),
            BucketConfig::ObjectLock => ("PutObjectLockConfiguration", "object-lock", "application/xml"),
        };
        let request = put(operation, bucket, setting).document(content_type, document.to_owned());
        self.view.client.send(request).await.map(drop)
    }
}
