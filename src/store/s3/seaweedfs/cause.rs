//! Finds out why SeaweedFS answered a write with 500, which it says alike for a quota, a missing KMS and an outage.

use base64::prelude::{BASE64_STANDARD, Engine};

use crate::core::history::{Encryption, NULL_ID};
use crate::store::s3::S3;
use crate::store::s3::attributes::{ENCRYPTION, KMS_KEY};
use crate::store::s3::exchange::Call;
use crate::store::{Bucket, ErrorKind, Removal, Replica, StoreError};

impl S3 {
    pub(in crate::store::s3) async fn seaweedfs_cause(
        &self,
        bucket: &Bucket,
        encryption: Option<&Encryption>,
        error: StoreError,
    ) -> StoreError {
        let explained =
            |kind, why: &str| StoreError { kind, detail: format!("{}: {why}", error.detail), ..error.clone() };
        if self.via_filer(bucket, |tree| tree.refuses_data()).await == Ok(Some(true)) {
            return explained(ErrorKind::QuotaExceeded, "the bucket is read-only, as it is once its quota is reached");
        }
        if let Some(Encryption::Kms { key_id }) = encryption {
            let mut encrypted = Call::write("PutObject").header(ENCRYPTION, "aws:kms");
            encrypted.extras.headers.extend(key_id.clone().map(|id| (KMS_KEY.to_owned(), id)));
            if self.try_writing(bucket, Call::write("PutObject")).await == Some(ErrorKind::BadDigest)
                && self.try_writing(bucket, encrypted).await == Some(ErrorKind::Unavailable)
            {
                return explained(ErrorKind::EncryptionUnavailable, "the store has no KMS, or cannot use the KMS key");
            }
        }
        explained(error.kind, "SeaweedFS answers so when a quota is reached, no volume has room or SSE-KMS has no KMS")
    }

    /// Sends a byte with a wrong Content-MD5, which the store finds only after it has done all else but keep it.
    async fn try_writing(&self, bucket: &Bucket, call: Call) -> Option<ErrorKind> {
        let key = format!("sluice-probe-{}", uuid::Uuid::new_v4());
        let request = self.sdk.put_object().bucket(&bucket.name).key(&key).body(vec![0].into());
        let reply = match self.send(call.header("content-md5", BASE64_STANDARD.encode([0; 16])), request.send()).await {
            Ok(reply) => reply,
            Err(error) => return Some(error.kind),
        };
        let id = reply.header("x-amz-version-id").unwrap_or(NULL_ID).to_owned();
        self.remove_entries(bucket, &[Removal { key, id, etag: String::new() }], Replica::Follows).await;
        None
    }
}
