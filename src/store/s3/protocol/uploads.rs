//! Unfinished multipart uploads: listing them, and finding when each began.

use std::collections::BTreeMap;

use jiff::{SignedDuration, Timestamp};
use parking_lot::Mutex;

use super::View;
use super::rows::read_key;
use crate::core::history::Upload;
use crate::store::s3::client::{Client, Request, Resource};
use crate::store::{Bucket, Result, UploadPage, optional, rejected, stuck};

const MAX_REMEMBERED: usize = 10_000;

/// Of one exact key, or of all.
pub async fn page(
    view: &View,
    bucket: &Bucket,
    key: Option<&str>,
    page: Option<&str>,
    encoding: Option<&str>,
    limit: usize,
) -> Result<UploadPage> {
    let mut found = under(view, bucket, key, page, encoding, limit).await?;
    found.uploads.retain(|upload| key.is_none_or(|key| key == upload.key));
    Ok(found)
}

/// A page token is the two markers, as JSON.
pub async fn under(
    view: &View,
    bucket: &Bucket,
    prefix: Option<&str>,
    page: Option<&str>,
    encoding: Option<&str>,
    limit: usize,
) -> Result<UploadPage> {
    let markers = page.map(serde_json::from_str::<(Option<String>, Option<String>)>).transpose();
    let (key_marker, id_marker) =
        markers.map_err(|_| rejected("the page token is not one of ours"))?.unwrap_or_default();
    let request = (Request::get("ListMultipartUploads", Resource::Bucket(&bucket.name)).long().flag("uploads"))
        .query("encoding-type", encoding)
        .query("key-marker", key_marker.as_deref())
        .query("max-uploads", &*limit.to_string())
        .query("prefix", prefix)
        .query("upload-id-marker", id_marker.as_deref());
    let answer = view.client.send(request).await?.xml("ListMultipartUploadsResult")?;
    let mut found = UploadPage::default();
    for upload in answer.all("Upload") {
        let key = read_key(&answer, upload.need("Key")?)?;
        let initiated = upload.value::<Timestamp>("Initiated").ok().filter(|time| time.as_second() > 0);
        found.uploads.push(Upload { key, id: upload.need("UploadId")?.to_owned(), initiated });
    }
    if answer.flag("IsTruncated") {
        let key_marker = answer.get("NextKeyMarker").map(|marker| read_key(&answer, marker)).transpose()?;
        let id_marker = answer.get("NextUploadIdMarker");
        let token = serde_json::json!([key_marker, id_marker]).to_string();
        if Some(token.as_str()) == page || (key_marker.is_none() && id_marker.is_none()) {
            return Err(stuck());
        }
        found.next = Some(token);
    }
    Ok(found)
}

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

    /// Where the store gives no start, the first part's time or our first sight of it is a safe, later one.
    /// `None` if the upload is gone.
    pub async fn dated(&self, client: &Client, bucket: &Bucket, mut upload: Upload) -> Result<Option<Upload>> {
        if upload.initiated.is_some() {
            return Ok(Some(upload));
        }
        let request = Request::get("ListParts", Resource::Object(&bucket.name, &upload.key));
        let reply = client.send(request.query("max-parts", "1").upload(&upload.id)).await;
        let Some(reply) = optional(reply)? else { return Ok(None) };
        let time = match reply.xml("ListPartsResult")?.child("Part") {
            Some(part) => Some(part.value::<Timestamp>("LastModified")?),
            None => reply.date("date").map(|now| self.at(&upload.id, now)),
        };
        // Both times are cut down to whole seconds.
        upload.initiated = time.and_then(|time| time.checked_add(SignedDuration::from_secs(1)).ok());
        Ok(Some(upload))
    }
}
