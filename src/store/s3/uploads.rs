//! Unfinished multipart uploads: listing them with a time, and aborting them.

use std::collections::BTreeMap;

use aws_sdk_s3::types::EncodingType;
use futures::{StreamExt, TryStreamExt, stream};
use jiff::{SignedDuration, Timestamp};
use parking_lot::Mutex;

use super::S3;
use super::client::sdk_key;
use super::exchange::Call;
use super::failure::{optional, rejected};
use super::rows::{read_key, stuck};
use crate::api::Flavor;
use crate::core::history::Upload;
use crate::store::{Bucket, ErrorKind, MAX_BATCH, Result, UploadPage, flavor};

const MAX_REMEMBERED: usize = 10_000;

/// When we first saw each upload for which the store has no time at all.
#[derive(Default)]
pub struct FirstSeen(Mutex<BTreeMap<String, Timestamp>>);

impl FirstSeen {
    fn at(&self, id: &str, now: Timestamp) -> Timestamp {
        let mut seen = self.0.lock();
        if seen.len() >= MAX_REMEMBERED && !seen.contains_key(id) {
            seen.pop_first();
        }
        *seen.entry(id.to_owned()).or_insert(now)
    }
}

impl S3 {
    pub(super) async fn list_uploads(
        &self,
        bucket: &Bucket,
        key: Option<&str>,
        page: Option<&str>,
    ) -> Result<UploadPage> {
        if key.is_some_and(|key| flavor::is_aliased(self.flavor, key)) {
            return Ok(UploadPage::default());
        }
        if self.flavor == Flavor::MinIO && key.is_none() {
            return self.minio_uploads(bucket, page).await;
        }
        let UploadPage { uploads, next } = self.upload_page(bucket, key, page).await?;
        let dating: Vec<_> = uploads.into_iter().map(|upload| self.dated(bucket, upload)).collect();
        let dated: Vec<_> = stream::iter(dating).buffered(self.fan_out()).try_collect().await?;
        Ok(UploadPage { uploads: dated.into_iter().flatten().collect(), next })
    }

    /// A page token is the two markers, as JSON.
    pub(super) async fn upload_page(
        &self,
        bucket: &Bucket,
        key: Option<&str>,
        page: Option<&str>,
    ) -> Result<UploadPage> {
        let markers = page.map(serde_json::from_str::<(Option<String>, Option<String>)>).transpose();
        let (key_marker, id_marker) =
            markers.map_err(|_| rejected("the page token is not one of ours"))?.unwrap_or_default();
        let request = (self.sdk.list_multipart_uploads().bucket(&bucket.name))
            .set_prefix(key.map(str::to_owned))
            .set_key_marker(key_marker)
            .set_upload_id_marker(id_marker)
            // SeaweedFS echoes the encoding without using it.
            .set_encoding_type((self.flavor != Flavor::SeaweedFS).then_some(EncodingType::Url))
            .max_uploads(if self.flavor == Flavor::MinIO { MAX_BATCH } else { self.page_size } as i32);
        let reply = self.send(Call::read("ListMultipartUploads").long(), request.send()).await?;
        let answer = reply.xml("ListMultipartUploadsResult")?;
        let mut found = UploadPage::default();
        for upload in answer.all("Upload") {
            let name = read_key(&answer, upload.need("Key")?)?;
            if key.is_none_or(|key| key == name) {
                let initiated = upload.time("Initiated").ok().filter(|time| time.as_second() > 0);
                found.uploads.push(Upload { key: name, id: upload.need("UploadId")?.to_owned(), initiated });
            }
        }
        if answer.flag("IsTruncated") {
            let key_marker = answer.get("NextKeyMarker").map(|marker| read_key(&answer, marker)).transpose()?;
            let token = serde_json::json!([key_marker, answer.need("NextUploadIdMarker")?]).to_string();
            if Some(token.as_str()) == page {
                return Err(stuck());
            }
            found.next = Some(token);
        }
        Ok(found)
    }

    /// Where the store gives no start, the first part's time or our first sight of it is a safe, later one.
    async fn dated(&self, bucket: &Bucket, mut upload: Upload) -> Result<Option<Upload>> {
        if upload.initiated.is_some() {
            return Ok(Some(upload));
        }
        if let Some(second) = self.via_filer(bucket, |tree| tree.upload_time(&upload.id)).await?.flatten() {
            return Ok(Some(Upload { initiated: Timestamp::from_second(second.saturating_add(1)).ok(), ..upload }));
        }
        let request =
            self.sdk.list_parts().bucket(&bucket.name).key(sdk_key(&upload.key)).upload_id(&upload.id).max_parts(1);
        let Some(reply) = optional(self.send(Call::read("ListParts"), request.send()).await)? else { return Ok(None) };
        let time = match reply.xml("ListPartsResult")?.child("Part") {
            Some(part) => Some(part.time("LastModified")?),
            None => reply.date("date").map(|now| self.learnt.uploads.at(&upload.id, now)),
        };
        // Both times are cut down to whole seconds.
        upload.initiated = time.and_then(|time| time.checked_add(SignedDuration::from_secs(1)).ok());
        Ok(Some(upload))
    }

    pub(super) async fn drop_upload(&self, bucket: &Bucket, upload: &Upload) -> Result<()> {
        if upload.id.is_empty() {
            return Err(rejected("an upload id cannot be empty: the request would delete the object"));
        }
        let request = self.sdk.abort_multipart_upload().bucket(&bucket.name).key(sdk_key(self.exact(&upload.key)?));
        match self.send(Call::write("AbortMultipartUpload"), request.upload_id(&upload.id).send()).await {
            Err(error) if error.kind != ErrorKind::NotFound => Err(error),
            _ => Ok(()),
        }
    }
}
