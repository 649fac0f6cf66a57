//! The only code that copies a version's bytes: from one store to another, in its own parts, and only if they are whole.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};

use async_trait::async_trait;

use super::bytes::{Buffers, MAX_BUFFERED, ReadError, VersionBytes, ranges};
use super::{TaskError, concurrently};
use crate::api::Flavor;
use crate::core::history::{Entry, Upload};
use crate::core::migration::etag::{self, Proof};
use crate::store::{self, Body, Bucket, Checksum, Md5, Part, Store, StoreError, Write, Written};

const MIB: u64 = 1 << 20;
// S3's limits on uploads.
const MAX_PUT: u64 = 5 * 1024 * MIB;
const MIN_PART: u64 = 5 * MIB;
const MAX_PARTS: u64 = 10_000;
/// The size of parts that we cut ourselves.
const OWN_PART: u64 = 64 * MIB;
const PARTS_AT_ONCE: usize = 4;

/// Whether a transfer of this version can open an upload.
pub fn may_go_in_parts(version: &Entry) -> bool {
    version.size > MAX_PUT || matches!(etag::shape(&version.etag), Proof::Parts(_))
}

/// Whoever has to know of a transfer's writes, to tidy up after them.
#[async_trait]
pub trait Sender: Sync {
    async fn before_put(&self, _size: u64) -> Result<(), TaskError> {
        Ok(())
    }

    async fn put(&self, to: &dyn Store, bucket: &Bucket, write: &Write, body: Body) -> store::Result<Written> {
        to.put(bucket, write, body).await
    }

    async fn before_upload(&self, _key: &str) -> Result<(), TaskError> {
        Ok(())
    }

    fn upload_began(&self, upload: &Upload);

    async fn before_completion(&self) -> Result<(), TaskError> {
        Ok(())
    }

    fn upload_completed(&self, upload: &Upload);

    fn checksum_lost(&self, _key: &str) {}
}

pub enum TransferError {
    /// Nothing that a client could see was written.
    Request(ReadError),
    /// Of the request that was to begin or to make the copy.
    Write(StoreError),
    Corrupt(String),
    Task(TaskError),
}

#[derive(Clone, Copy)]
pub struct Transfer<'a> {
    pub from: VersionBytes<'a>,
    pub to: &'a dyn Store,
    pub bucket: &'a Bucket,
    pub buffers: &'a Buffers,
    pub sender: &'a dyn Sender,
}

impl Transfer<'_> {
    /// The version's attributes must have been read.
    pub async fn send(self, write: &Write) -> Result<Written, TransferError> {
        let (from, size) = (self.from, self.from.version.size);
        let legal = |parts: &Vec<Range<u64>>| parts.iter().rev().skip(1).all(|part| part.end - part.start >= MIN_PART);
        let parts = from.parts().await.map_err(self.unread("list this version's parts"))?;
        if let Some(parts) = parts.filter(legal) {
            return Box::pin(self.send_parts(write, &parts, from.proof() != Proof::Nothing)).await;
        }
        if size > MAX_PUT {
            let part = OWN_PART.max(size.div_ceil(MAX_PARTS));
            let sizes = (0..size.div_ceil(part)).map(|index| part.min(size - index * part));
            return Box::pin(self.send_parts(write, &ranges(sizes), false)).await;
        }
        let md5 = match from.proof() {
            Proof::Whole(md5) => Some(md5),
            _ => self.first_reading(from.whole()).await?,
        };
        self.sender.before_put(size).await.map_err(TransferError::Task)?;
        let read = from.body(from.whole(), md5, self.may_carry_checksum(), self.buffers).await;
        let (mut body, _piece) = read.map_err(self.unread("read this version"))?;
        if body.checksum.take_if(|checksum| checksum.is_composite).is_some() {
            self.sender.checksum_lost(from.key);
        }
        let has_checksum = body.checksum.is_some();
        let written = self.sender.put(self.to, self.bucket, write, body).await.map_err(TransferError::Write)?;
        if has_checksum && !written.has_checksum {
            self.sender.checksum_lost(from.key);
        }
        Ok(written)
    }

    /// With `by_etag`, the parts' MD5s must add up to the source's ETag before the upload is completed.
    async fn send_parts(self, write: &Write, parts: &[Range<u64>], by_etag: bool) -> Result<Written, TransferError> {
        let checksum = self.checksum_of_upload(parts.len()).await;
        let checksum = checksum.map_err(self.unread("read this version's checksum"))?;
        let write = &Write { checksum, ..write.clone() };
        self.sender.before_upload(&write.key).await.map_err(TransferError::Task)?;
        let upload = &self.to.create_upload(self.bucket, write).await.map_err(TransferError::Write)?;
        self.sender.upload_began(upload);
        let failed = &AtomicBool::new(false);
        let sent = concurrently(0..parts.len(), PARTS_AT_ONCE, |index| async move {
            if failed.load(Ordering::Relaxed) {
                return None;
            }
            let sent = self.send_part(upload, index, parts[index].clone(), by_etag, write.checksum.is_some()).await;
            failed.fetch_or(sent.is_err(), Ordering::Relaxed);
            Some(sent)
        });
        let (parts, hashes): (Vec<Part>, Vec<Md5>) = sent.await.into_iter().flatten().collect::<Result<_, _>>()?;
        if by_etag && !etag::of_parts(&hashes).eq_ignore_ascii_case(&self.from.version.etag) {
            return Err(TransferError::Corrupt("the parts read do not add up to its ETag".into()));
        }
        self.sender.before_completion().await.map_err(TransferError::Task)?;
        let completed = self.to.complete_upload(self.bucket, write, upload, &parts).await;
        completed.map_err(TransferError::Write).inspect(|_| self.sender.upload_completed(upload))
    }

    async fn send_part(
        self,
        upload: &Upload,
        index: usize,
        range: Range<u64>,
        by_etag: bool,
        has_checksum: bool,
    ) -> Result<(Part, Md5), TransferError> {
        let Self { from, to, bucket, .. } = self;
        // Under object lock AWS refuses a part with no Content-MD5, and one that is streamed has none from its own reading.
        let needs_md5 = bucket.object_lock && range.end - range.start > MAX_BUFFERED;
        let known = if by_etag && !needs_md5 { None } else { self.first_reading(range.clone()).await? };
        let number = index as i32 + 1;
        let checksum = if has_checksum { from.checksum(Some(number)).await } else { Ok(None) };
        let checksum = checksum.map_err(self.unread("read this version's checksum"))?;
        let read = from.body(range, known, false, self.buffers).await;
        let (body, piece) = read.map_err(self.unread("read this version"))?;
        let written = to.put_part(bucket, upload, number, Body { checksum: checksum.clone(), ..body }).await;
        let written = written.map_err(|error| self.failure(error, "write a part of this version", true))?;
        if has_checksum && !written.has_checksum {
            self.sender.checksum_lost(from.key);
        }
        let md5 = known.unwrap_or_else(|| piece.md5());
        // A streamed part may have no Content-MD5, so the target's own hash of it stands in.
        let comparable = !etag::hides_md5(written.encryption.as_ref(), to.capabilities().flavor);
        if comparable && matches!(etag::shape(&written.etag), Proof::Whole(theirs) if theirs != md5) {
            return Err(TransferError::Corrupt(format!("part {number} arrived with another MD5 than was sent")));
        }
        Ok((Part { number, etag: written.etag, checksum: checksum.filter(|_| written.has_checksum) }, md5))
    }

    /// Where the ETag proves nothing, the bytes are read twice: the first reading's MD5 goes with the second as its Content-MD5.
    async fn first_reading(self, range: Range<u64>) -> Result<Option<Md5>, TransferError> {
        Ok(self.from.hash(&[range]).await.map_err(self.unread("read this version"))?.pop())
    }

    /// Later releases of SeaweedFS and Ceph keep additional checksums, and earlier ones take no notice. An unknown store
    /// might refuse them.
    fn may_carry_checksum(self) -> bool {
        let are_known = [self.from.store, self.to].iter().all(|store| store.capabilities().keeps_checksums);
        // Only the read of its bytes gives a version's for nothing.
        self.to.capabilities().flavor != Flavor::Generic && (are_known || self.from.version.size > 0)
    }

    /// The target wants each part's checksum with that part, so the source must tell them.
    async fn checksum_of_upload(self, parts: usize) -> store::Result<Option<Checksum>> {
        let from = self.from;
        let Some(whole) = (if self.may_carry_checksum() { from.checksum(None).await? } else { None }) else {
            return Ok(None);
        };
        let has_its_parts = etag::shape(&from.version.etag) == Proof::Parts(parts)
            && from.parts().await?.is_some_and(|own| own.len() == parts);
        let first = if has_its_parts { from.checksum(Some(1)).await? } else { None };
        if first.is_some_and(|first| !first.is_composite && (parts == 1 || first.value != whole.value)) {
            return Ok(Some(whole));
        }
        self.sender.checksum_lost(from.key);
        Ok(None)
    }

    fn unread(self, doing: &'static str) -> impl FnOnce(StoreError) -> TransferError {
        move |error| self.failure(error, doing, false)
    }

    fn failure(self, error: StoreError, doing: &'static str, is_of_copy: bool) -> TransferError {
        let pool = if is_of_copy { self.to } else { self.from.store }.name().to_owned();
        TransferError::Request(ReadError { error, pool, doing, version_id: self.from.version.id.clone(), is_of_copy })
    }
}
