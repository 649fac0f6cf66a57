//! Small documents in a bucket of routes. They go past the pool's limits, since clients' writes may be waiting for them.

use async_trait::async_trait;
use bytes::Bytes;
use http::Method;

use super::S3;
use super::client::{Request, Resource};
use crate::api::pool::ROUTE_BUCKET;
use crate::store::{Documents, Result, optional, rejected, stuck};

const MAX_PAGES: usize = 100;

fn checked(bucket: &str) -> Result<&str> {
    Some(bucket).filter(|name| name.starts_with(ROUTE_BUCKET)).ok_or_else(|| rejected("that is no bucket of routes"))
}

#[async_trait]
impl Documents for S3 {
    async fn documents(&self, bucket: &str, prefix: &str) -> Result<Vec<(String, String)>> {
        let (client, mut found, mut token) = (self.view.client.outside_limits(), Vec::new(), None::<String>);
        for _ in 0..MAX_PAGES {
            let request = Request::get("ListObjectsV2", Resource::Bucket(checked(bucket)?)).query("list-type", "2");
            let request = request.query("prefix", prefix).query("continuation-token", token.as_deref());
            let page = client.send(request).await?.xml("ListBucketResult")?;
            for row in page.all("Contents") {
                found.push((row.need("Key")?.to_owned(), row.get("ETag").unwrap_or_default().to_owned()));
            }
            if !page.flag("IsTruncated") {
                return Ok(found);
            }
            token = Some(page.need("NextContinuationToken")?.to_owned());
        }
        Err(stuck())
    }

    async fn document(&self, bucket: &str, name: &str) -> Result<Option<Bytes>> {
        let request = Request::get("GetObject", Resource::Object(checked(bucket)?, name));
        Ok(optional(self.view.client.outside_limits().send(request).await)?.map(|reply| reply.body))
    }

    async fn put_document(&self, bucket: &str, name: &str, document: Bytes) -> Result<()> {
        let request = Request::new("PutObject", Method::PUT, Resource::Object(checked(bucket)?, name));
        self.view.client.outside_limits().send(request.document("application/json", document)).await.map(drop)
    }

    async fn remove_document(&self, bucket: &str, name: &str) -> Result<()> {
        let request = Request::new("DeleteObject", Method::DELETE, Resource::Object(checked(bucket)?, name));
        optional(self.view.client.outside_limits().send(request).await).map(drop)
    }
}
