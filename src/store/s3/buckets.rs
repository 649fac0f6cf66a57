//! Buckets and their settings, tags and configuration documents.

use std::collections::BTreeMap;

use async_trait::async_trait;
use http::Method;

use super::S3;
use super::client::{Request, Resource};
use super::probe::is_scratch_bucket;
use super::protocol::attributes::{read_tag_set, tag_set};
use super::protocol::buckets::{self, get, put, read_versioning};
use super::protocol::{View, acls, configs, regions, upload_tags};
use super::xml::Leaf;
use crate::api::pool::ROUTE_BUCKET;
use crate::core::access::acl::Acl;
use crate::core::history::{Tags, Versioning};
use crate::store::{Bucket, BucketConfig, Buckets, ErrorKind, Quota, Result, lacking, rejected};

const DEFAULT_REGION: &str = "us-east-1";

/// Excluded prefixes exist only while versioning is on, so leaving such a bucket alone keeps them.
async fn switch_versioning(view: &View, name: &str, on: bool) -> Result<()> {
    if (read_versioning(view, name).await?.versioning == Versioning::Enabled) == on {
        return Ok(());
    }
    let status = if on { "<Status>Enabled</Status>" } else { "<Status>Suspended</Status>" };
    let request = put("PutBucketVersioning", name, "versioning").xml("VersioningConfiguration", status);
    view.client.send(request).await.map(drop)
}

/// `None` if the store says that there are none. MinIO says the same of a bucket that does not exist.
async fn tags_if_any(view: &View, bucket: &str) -> Result<Option<Tags>> {
    if !view.dialect.has_bucket_tags {
        return upload_tags::read(view, bucket).await.map(Some);
    }
    match view.client.send(get("GetBucketTagging", bucket, "tagging")).await {
        Err(error) if error.kind == ErrorKind::NotFound => Ok(None),
        reply => read_tag_set(&reply?).map(Some),
    }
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
        buckets::read(&self.view, name, Versioning::Unversioned).await
    }

    async fn bucket_expecting(&self, expected: &Bucket) -> Result<Bucket> {
        buckets::read(&self.view, &expected.name, expected.versioning).await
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
        match tags_if_any(&self.view, bucket).await? {
            Some(tags) => Ok(tags),
            None => read_versioning(&self.view, bucket).await.map(|_| Tags::new()),
        }
    }

    async fn existing_bucket_tags(&self, bucket: &str) -> Result<Tags> {
        Ok(tags_if_any(&self.view, bucket).await?.unwrap_or_default())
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
        let Self { view, vendor, .. } = self;
        Ok(match which {
            _ if !view.dialect.capabilities().may_have(which) => None,
            BucketConfig::Quota => {
                let quota = self.admin()?.quota(view, bucket).await?;
                (quota != Quota::default()).then(|| serde_json::json!(quota).to_string())
            }
            BucketConfig::Acl => {
                let acl = vendor.bucket_acl(view, bucket).await?;
                (!acl.is_empty()).then(|| serde_json::json!(acl).to_string())
            }
            _ => configs::read(view, bucket, which).await?,
        })
    }

    async fn put_bucket_config(&self, bucket: &str, which: BucketConfig, document: &str) -> Result<()> {
        let malformed = |_| rejected("the setting is not in Sluice's form");
        match which {
            // A store that does not know the setting can take the request for one to create the bucket.
            _ if !self.view.dialect.capabilities().may_have(which) => Err(lacking("such setting")),
            BucketConfig::Quota => {
                self.admin()?.put_quota(&self.view, bucket, serde_json::from_str(document).map_err(malformed)?).await
            }
            BucketConfig::Acl => {
                acls::put_of_bucket(&self.view, bucket, &serde_json::from_str::<Acl>(document).map_err(malformed)?)
                    .await
            }
            _ => configs::write(&self.view, bucket, which, document).await,
        }
    }

    async fn remove_bucket_config(&self, bucket: &str, which: BucketConfig) -> Result<()> {
        match which {
            BucketConfig::Quota => self.put_bucket_config(bucket, which, "{}").await,
            BucketConfig::Acl => self.put_bucket_config(bucket, which, "[]").await,
            // It could take this request for one to delete the bucket, so it must have shown that it knows the setting.
            _ if self.bucket_config(bucket, which).await?.is_none() => Ok(()),
            _ => configs::remove(&self.view, bucket, which).await,
        }
    }
}
