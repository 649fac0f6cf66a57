//! The parts of an unfinished upload: listing them, and filling one from a version on the same store.

use http::Method;

use super::attributes::{unquote, written};
use super::{View, checksums};
use crate::core::history::Upload;
use crate::store::s3::client::{Request, Resource, encode};
use crate::store::{Bucket, Excerpt, Part, Result, Written, optional, stuck};

/// `None` if the upload is gone.
pub async fn list(view: &View, bucket: &Bucket, upload: &Upload) -> Result<Option<Vec<(Part, u64)>>> {
    let mut parts: Vec<(Part, u64)> = Vec::new();
    loop {
        let last = parts.last().map(|(part, _)| part.number);
        let request = (Request::get("ListParts", Resource::Object(&bucket.name, &upload.key)).long())
            .query("part-number-marker", last.map(|number| number.to_string()).as_deref());
        let Some(reply) = optional(view.client.send(request.upload(&upload.id)).await)? else { return Ok(None) };
        let answer = reply.xml("ListPartsResult")?;
        for part in answer.all("Part") {
            let (number, etag) = (part.value("PartNumber")?, unquote(part.need("ETag")?));
            parts.push((Part { number, etag, checksum: checksums::of_part(part) }, part.value("Size")?));
        }
        if !answer.flag("IsTruncated") {
            return Ok(Some(parts));
        } else if parts.last().map(|(part, _)| part.number) <= last {
            return Err(stuck());
        }
    }
}

pub async fn copy(view: &View, bucket: &Bucket, upload: &Upload, number: i32, from: Excerpt<'_>) -> Result<Written> {
    let path: Vec<_> = view.exact(from.key)?.split('/').map(|segment| encode(segment).to_string()).collect();
    let id = view.version_id(from.bucket, &from.version.id)?.map(|id| format!("?versionId={}", encode(id)));
    let source = format!("/{}/{}{}", encode(&from.bucket.name), path.join("/"), id.unwrap_or_default());
    let range =
        (from.range != (0..from.version.size)).then(|| format!("bytes={}-{}", from.range.start, from.range.end - 1));
    // The store reads the bytes and writes them, and both count against the pool's limit.
    view.client.cancel.race(view.client.limiter.pace(2 * (from.range.end - from.range.start) as usize)).await?;
    let request =
        (Request::new("UploadPartCopy", Method::PUT, Resource::Object(&bucket.name, &upload.key)).lasting().long())
            .query("partNumber", &*number.to_string())
            .header("x-amz-copy-source", &*source)
            .header("x-amz-copy-source-range", range.as_deref());
    let reply = view.client.send(request.upload(&upload.id)).await?;
    written(&view.dialect, &reply, reply.xml("CopyPartResult")?.get("ETag"))
}
