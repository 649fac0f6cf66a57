//! Writes many small versions in one request, as a tar archive that MinIO unpacks.

use std::io::{self, Write as _};

use bytes::Bytes;
use jiff::Timestamp;

use super::attributes::to_headers;
use super::exchange::Call;
use super::failure::rejected;
use super::{S3, minio};
use crate::store::{Bucket, Content, ErrorKind, Removal, Replica, Result, StoreError, Write, flavor};

/// MinIO stores each member as it arrives, so a Content-MD5 of the whole would be checked too late.
/// Each member is a Snappy frame of its own, whose checksum is checked before a byte of it is used.
fn pack(versions: &[(Write, Bytes)]) -> io::Result<Vec<u8>> {
    let mut archive = tar::Builder::new(snap::write::FrameEncoder::new(Vec::new()));
    for (write, body) in versions {
        let identity = write.identity.as_ref().ok_or(io::ErrorKind::InvalidInput)?;
        let id = minio::checked_id(identity).map_err(io::Error::other)?;
        let own = [("path", write.key.clone()), ("mtime", seconds(identity.time)), ("minio.versionId", id.to_owned())];
        let headers = to_headers(&write.attributes).map_err(io::Error::other)?;
        let records: Vec<_> = (own.iter().map(|(name, value)| ((*name).to_owned(), value.as_bytes())))
            .chain(headers.iter().map(|(name, value)| (format!("minio.metadata.{name}"), value.as_bytes())))
            .collect();
        archive.append_pax_extensions(records.iter().map(|(name, value)| (name.as_str(), *value)))?;
        let mut header = tar::Header::new_ustar();
        header.set_size(body.len() as u64);
        header.set_entry_type(tar::EntryType::Regular);
        archive.append_data(&mut header, "version", &body[..])?;
        archive.get_mut().flush()?;
    }
    archive.into_inner()?.into_inner().map_err(snap::write::IntoInnerError::into_error)
}

fn seconds(time: Timestamp) -> String {
    format!("{}.{:09}", time.as_second(), time.subsec_nanosecond())
}

impl S3 {
    pub(super) async fn write_bundle(&self, bucket: &Bucket, versions: &[(Write, Bytes)]) -> Result<()> {
        let fits = |(write, body): &(Write, Bytes)| flavor::fits_bundle(self.flavor, bucket, write, body.len() as u64);
        let archive = versions.iter().all(fits).then(|| pack(versions).ok()).flatten();
        let archive = archive.ok_or_else(|| rejected("these versions cannot be sent in a bundle"))?;
        let (content, size, progress) = self.outgoing(Content::Whole(archive.into())).await?;
        let mut call =
            Call::write("PutObjectExtract").header(format!("x-amz-meta-{}", flavor::UNPACK_METADATA), "true");
        (call.progress, call.slot) = (Some(progress), Some(self.admit().await?));
        let name = format!("sluice-bundle-{}", uuid::Uuid::new_v4());
        let request = self.sdk.put_object().bucket(&bucket.name).key(&name).content_length(size as i64).body(content);
        // MinIO keeps the members before a fault, and can still be writing others when it answers with one.
        let reply =
            self.send(call, request.send()).await.map_err(|error| StoreError { outcome_unknown: true, ..error })?;
        let Some(id) = reply.header("x-amz-version-id") else { return Ok(()) };
        let stray = Removal { key: name, id: id.to_owned(), etag: String::new() };
        self.remove_entries(bucket, &[stray], Replica::Follows).await.into_iter().collect::<Result<()>>()?;
        Err(StoreError::new(ErrorKind::NotImplemented, "the store kept the bundle as an object and did not unpack it"))
    }
}
