//! The requests that destroy, and what their refusals mean.

use async_trait::async_trait;
use futures::{StreamExt, stream};
use http::Method;

use super::S3;
use super::protocol::buckets::put;
use super::protocol::{deletes, objects};
use crate::core::history::{NULL_ID, Upload, Versioning};
use crate::store::{Bucket, ErrorKind, Hiding, Removal, Remover, Replica, Result, rejected};

#[async_trait]
impl Remover for S3 {
    async fn abort_upload(&self, bucket: &Bucket, upload: &Upload) -> Result<()> {
        if upload.id.is_empty() {
            return Err(rejected("an upload id cannot be empty: the request would delete the object"));
        }
        let request = self.view.request("AbortMultipartUpload", Method::DELETE, bucket, &upload.key, None)?;
        deletes::unless_gone(self.view.client.send(request.upload(&upload.id)).await.map(drop))
    }

    async fn remove(&self, bucket: &Bucket, removals: &[Removal], replica: Replica) -> Vec<Result<()>> {
        let replaceable = removals.iter().find(|it| it.id == NULL_ID && bucket.versioning != Versioning::Enabled);
        if let Err(error) = self.canary.check(self, bucket, replaceable.map(|it| it.key.as_str())).await {
            return vec![Err(error); removals.len()];
        }
        let outcomes = deletes::remove(&self.view, bucket, removals, replica).await;
        let reviews: Vec<_> =
            removals.iter().zip(outcomes).map(|(removal, outcome)| review(self, bucket, removal, outcome)).collect();
        stream::iter(reviews).buffered(self.view.client.fan_out()).collect().await
    }

    async fn hide(&self, bucket: &Bucket, hidings: &[Hiding]) -> Vec<Result<()>> {
        let versioned = hidings.first().filter(|_| bucket.versioning != Versioning::Unversioned);
        match self.canary.check(self, bucket, versioned.map(|it| it.key.as_str())).await {
            Ok(()) => deletes::hide(&self.view, bucket, hidings).await,
            Err(error) => vec![Err(error); hidings.len()],
        }
    }

    async fn put_lifecycle(&self, bucket: &Bucket, rules: &str) -> Result<()> {
        let request = put("PutBucketLifecycleConfiguration", &bucket.name, "lifecycle");
        self.view.client.send(request.xml("LifecycleConfiguration", rules)).await.map(drop)
    }
}

async fn review(store: &S3, bucket: &Bucket, Removal { key, id, .. }: &Removal, outcome: Result<()>) -> Result<()> {
    match deletes::unless_gone(outcome) {
        Ok(()) => Ok(()),
        // A condition also fails on an entry that is gone.
        Err(error) if error.kind == ErrorKind::PreconditionFailed => {
            store.head(bucket, key, Some(id)).await?.map_or(Ok(()), |_| Err(error))
        }
        Err(error) if error.kind == ErrorKind::AccessDenied && bucket.mfa_delete => {
            Err(rejected("the bucket has MFA delete, so no version can be removed until its owner turns that off"))
        }
        Err(error) => Err(objects::blame_lock(&store.view, bucket, key, id, error).await),
    }
}
