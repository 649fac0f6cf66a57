//! Routes each call of the `Store` trait to the file that does the work.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use futures::stream::BoxStream;
use jiff::Timestamp;

use super::S3;
use crate::api::Flavor;
use crate::cancel::Cancellation;
use crate::core::history::{Entry, History, Retention, Tags, Upload, Versioning};
use crate::store::*;

#[async_trait]
impl Store for S3 {
    fn name(&self) -> &str {
        &self.name
    }

    fn capabilities(&self) -> Capabilities {
        let can = flavor::capabilities(self.flavor);
        Capabilities { lists_every_key: can.lists_every_key || self.shortcut.is_some(), ..can }
    }

    fn concurrency(&self) -> usize {
        self.limiter.concurrency()
    }

    fn bare_if(&self, bare: bool) -> Arc<dyn Store> {
        Arc::new(Self { bare, ..self.clone() })
    }

    async fn now(&self, bucket: &str) -> Result<Timestamp> {
        self.read_clock(bucket).await
    }
}

#[async_trait]
impl Lister for S3 {
    fn versioning(&self, bucket: &Bucket, key: &str) -> Versioning {
        flavor::versioning(self.flavor, bucket, key)
    }

    async fn list(&self, bucket: &Bucket, range: &KeyRange) -> Result<Page> {
        self.page(bucket, range, self.page_size).await
    }

    async fn history(&self, bucket: &Bucket, key: &str) -> Result<History> {
        self.find_history(bucket, key).await
    }

    async fn histories(&self, bucket: &Bucket, keys: &[String]) -> Result<Vec<History>> {
        self.list_histories(bucket, keys).await
    }

    async fn can_find_hiding_keys(&self, bucket: &str) -> Result<bool> {
        Ok(self.flavor != Flavor::MinIO || self.can_inspect(bucket).await?)
    }

    async fn lists_all_tags(&self, bucket: &str) -> Result<bool> {
        Ok(self.flavor != Flavor::MinIO || self.may_read_all_tags(bucket).await?)
    }

    async fn hiding_keys(&self, bucket: &Bucket, keys: &[String]) -> Result<Option<Vec<String>>> {
        self.find_hiding_keys(bucket, keys).await
    }

    async fn uploads(&self, bucket: &Bucket, key: Option<&str>, page: Option<&str>) -> Result<UploadPage> {
        self.list_uploads(bucket, key, page).await
    }

    async fn purges_pending(&self, bucket: &Bucket) -> Result<bool> {
        self.find_pending_purges(bucket).await
    }

    fn hints(&self, bucket: &str) -> Option<BoxStream<'static, Result<Change>>> {
        (self.flavor == Flavor::MinIO).then(|| self.listen(bucket))
    }
}

#[async_trait]
impl Reader for S3 {
    async fn entry(&self, bucket: &Bucket, key: &str, id: &str) -> Result<Option<Entry>> {
        self.read_entry(bucket, key, id).await
    }

    async fn extras(&self, bucket: &Bucket, key: &str, version: &Entry) -> Result<Extras> {
        self.read_extras(bucket, key, version).await
    }

    async fn part_sizes(&self, bucket: &Bucket, key: &str, version: &Entry) -> Result<Option<Vec<u64>>> {
        self.read_part_sizes(bucket, key, version).await
    }

    async fn read(&self, bucket: &Bucket, key: &str, version: &Entry, range: Option<Range<u64>>) -> Result<ByteStream> {
        self.read_bytes(bucket, key, version, range).await
    }
}

#[async_trait]
impl Writer for S3 {
    fn write_lifetime(&self, size: u64) -> Duration {
        self.lifetime(size)
    }

    async fn can_encrypt(&self) -> Result<Option<bool>> {
        match self.flavor {
            Flavor::MinIO => self.minio_has_kms().await,
            Flavor::Aws => Ok(Some(true)),
            Flavor::SeaweedFS | Flavor::Generic => Ok(None),
        }
    }

    fn objection(&self, bucket: &Bucket, write: &Write, size: u64) -> Option<String> {
        flavor::objection(self.capabilities(), bucket, write, size)
    }

    async fn put(&self, bucket: &Bucket, write: &Write, body: Body) -> Result<Written> {
        self.write_version(bucket, write, body).await
    }

    async fn put_bundle(&self, bucket: &Bucket, versions: &[(Write, Bytes)]) -> Result<()> {
        self.write_bundle(bucket, versions).await
    }

    async fn put_marker(&self, bucket: &Bucket, key: &str, identity: Option<&Identity>) -> Result<Written> {
        self.write_marker(bucket, key, identity).await
    }

    async fn create_upload(&self, bucket: &Bucket, write: &Write) -> Result<Upload> {
        self.begin_upload(bucket, write).await
    }

    async fn put_part(&self, bucket: &Bucket, upload: &Upload, number: i32, body: Body) -> Result<Written> {
        self.write_part(bucket, upload, number, body).await
    }

    async fn complete_upload(
        &self,
        bucket: &Bucket,
        write: &Write,
        upload: &Upload,
        parts: &[Part],
    ) -> Result<Written> {
        self.finish_upload(bucket, write, upload, parts).await
    }

    async fn put_tags(&self, bucket: &Bucket, key: &str, id: &str, tags: &Tags) -> Result<()> {
        self.write_tags(bucket, key, id, tags).await
    }

    async fn put_retention(&self, bucket: &Bucket, key: &str, id: &str, retention: Retention) -> Result<()> {
        self.write_retention(bucket, key, id, retention).await
    }

    async fn put_legal_hold(&self, bucket: &Bucket, key: &str, id: &str, on: bool) -> Result<()> {
        self.write_legal_hold(bucket, key, id, on).await
    }

    async fn put_marker_above(&self, bucket: &Bucket, version: Hiding) -> Result<()> {
        self.hide(bucket, &[version]).await.into_iter().collect()
    }

    fn fits_bundle(&self, bucket: &Bucket, write: &Write, size: u64) -> bool {
        flavor::fits_bundle(self.flavor, bucket, write, size)
    }
}

#[async_trait]
impl Buckets for S3 {
    async fn bucket_names(&self) -> Result<Vec<String>> {
        self.list_buckets().await
    }

    async fn bucket(&self, name: &str) -> Result<Bucket> {
        self.read_bucket(name).await
    }

    async fn create_bucket(&self, name: &str, object_lock: bool) -> Result<()> {
        self.make_bucket(name, object_lock).await
    }

    async fn enable_versioning(&self, bucket: &Bucket) -> Result<()> {
        self.switch_versioning(&bucket.name, true).await
    }

    async fn suspend_versioning(&self, bucket: &Bucket) -> Result<()> {
        self.switch_versioning(&bucket.name, false).await
    }

    async fn bucket_tags(&self, bucket: &str) -> Result<Tags> {
        self.read_bucket_tags(bucket).await
    }

    async fn put_bucket_tags(&self, bucket: &str, tags: &Tags) -> Result<()> {
        self.write_bucket_tags(bucket, tags).await
    }

    async fn bucket_config(&self, bucket: &str, which: BucketConfig) -> Result<Option<String>> {
        self.read_config(bucket, which).await
    }

    async fn put_bucket_config(&self, bucket: &str, which: BucketConfig, document: &str) -> Result<()> {
        self.write_config(bucket, which, document).await
    }
}

#[async_trait]
impl Remover for S3 {
    async fn abort_upload(&self, bucket: &Bucket, upload: &Upload) -> Result<()> {
        self.drop_upload(bucket, upload).await
    }

    async fn remove(&self, bucket: &Bucket, removals: &[Removal], replica: Replica) -> Vec<Result<()>> {
        self.remove_entries(bucket, removals, replica).await
    }

    async fn hide(&self, bucket: &Bucket, hidings: &[Hiding]) -> Vec<Result<()>> {
        self.hide_versions(bucket, hidings).await
    }
}

impl Backend for S3 {
    fn until(&self, cancel: Cancellation) -> Arc<dyn Backend> {
        Arc::new(Self { cancel, ..self.clone() })
    }

    fn strict(&self) -> Arc<dyn Backend> {
        Arc::new(Self { strict: true, ..self.clone() })
    }
}
