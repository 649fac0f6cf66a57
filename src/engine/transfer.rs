//! The only code that copies a version's bytes: from one store to another, in its own parts, and only if they are whole.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};

use async_trait::async_trait;
use sha2::{Digest, Sha256};

use super::bytes::{Buffers, MAX_BUFFERED, ReadError, VersionBytes, ranges};
use super::{TaskError, concurrently};
use crate::api::Flavor;
use crate::core::history::{Entry, Upload};
use crate::core::migration::etag::{self, Proof};
use crate::store::{
    self, Body, Bucket, Checksum, ErrorKind, Excerpt, Expect, Md5, Part, Store, StoreError, Write, Written,
};

const MIB: u64 = 1 << 20;
// S3's limits on uploads.
pub const MAX_PUT: u64 = 5 * 1024 * MIB;
const MIN_PART: u64 = 5 * MIB;
const MAX_PARTS: u64 = 10_000;
/// The size of parts that we cut ourselves.
const OWN_PART: u64 = 64 * MIB;
/// A tenth of a version's parts go at once, within these bounds, so a crash wastes little.
const PARTS_AT_ONCE: (usize, usize) = (4, 16);
/// A smaller upload is begun anew, which saves a write of status for each.
const RESUMED_FROM: u64 = 64 * MIB;

/// Whether a transfer of this version can open an upload.
pub fn may_go_in_parts(version: &Entry) -> bool {
    version.size > MAX_PUT || matches!(etag::shape(&version.etag), Proof::Parts(_))
}

/// The condition for a write that is to go above `top`, the key's current entry, and nothing else.
pub fn expect_above(top: Option<&Entry>) -> Expect {
    top.filter(|top| !top.is_marker()).map_or(Expect::NoVersion, |top| Expect::Etag(top.etag.clone()))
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

    /// The upload that was begun for this very copy, and whose completion was never asked for.
    fn unfinished(&self, _key: &str, _copy: &str) -> Option<Upload> {
        None
    }

    /// `copy` is a digest of what it is to become, if a later transfer may go on with it.
    async fn before_upload(&self, _key: &str, _copy: Option<&str>) -> Result<(), TaskError> {
        Ok(())
    }

    fn upload_began(&self, upload: &Upload);

    /// No later transfer may go on with the upload. It returns once that holds through a crash.
    async fn seal(&self, _upload: &Upload) -> Result<(), TaskError> {
        Ok(())
    }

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

/// A part that the upload has.
#[derive(Clone)]
struct Sent {
    part: Part,
    md5: Option<Md5>,
    /// This transfer has read its bytes. If not, `md5` is what the target's ETag says.
    was_read: bool,
}

impl Sent {
    fn unread(part: Part) -> Self {
        let md5 = if let Proof::Whole(md5) = etag::shape(&part.etag) { Some(md5) } else { None };
        Self { part, md5, was_read: false }
    }
}

fn is_refusal(error: &StoreError) -> bool {
    !error.is_transient() && error.kind != ErrorKind::Cancelled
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
        let (upload, mut held) = self.open_upload(write, parts, by_etag).await?;
        let (upload, version) = (&upload, self.from.version);
        let adds_up = |sent: &[Sent]| {
            let hashes = sent.iter().map(|sent| sent.md5).collect::<Option<Vec<_>>>();
            !by_etag || hashes.is_some_and(|hashes| etag::of_parts(&hashes).eq_ignore_ascii_case(&version.etag))
        };
        // Only the sum of the parts' ETags proves what the server has copied.
        let mut is_local = by_etag && self.may_copy_on_server(write);
        let sent = loop {
            let sent = self.send_missing(write, upload, parts, &held, (by_etag, is_local)).await?;
            if adds_up(&sent) {
                break Some(sent);
            } else if sent.iter().all(|sent| sent.was_read) {
                break None;
            }
            // The target's ETags may be no MD5s, so the parts that were taken on their word are sent after all.
            (held, is_local) = (sent.into_iter().filter(|sent| sent.was_read).collect(), false);
        };
        // A request to complete it can land at any later time, so only an abort can then make the key certain.
        self.sender.seal(upload).await.map_err(TransferError::Task)?;
        let sent = sent.ok_or_else(|| TransferError::Corrupt("the parts read do not add up to its ETag".into()))?;
        let parts: Vec<_> = sent.into_iter().map(|sent| sent.part).collect();
        self.sender.before_completion().await.map_err(TransferError::Task)?;
        let completed = self.to.complete_upload(self.bucket, write, upload, &parts).await;
        completed.map_err(TransferError::Write).inspect(|_| self.sender.upload_completed(upload))
    }

    /// The upload, and the parts that it has from an earlier transfer.
    async fn open_upload(
        self,
        write: &Write,
        parts: &[Range<u64>],
        by_etag: bool,
    ) -> Result<(Upload, Vec<Sent>), TransferError> {
        let version = self.from.version;
        // Where no ETag will prove them, parts are right only because the store refuses any that fail their MD5.
        let is_provable = by_etag || self.to.capabilities().checks_md5;
        let copy = (version.size >= RESUMED_FROM && is_provable).then(|| {
            let Write { key, attributes, storage_class, identity, expect, checksum } = write;
            let of = (key, &version.id, version.time, &version.etag, parts);
            let with = (attributes, storage_class, identity.as_ref().map(|it| &it.id), expect, checksum);
            hex::encode(&Sha256::digest(format!("{of:?} {with:?} {:?}", self.bucket))[..16])
        });
        if let Some(upload) = copy.as_ref().and_then(|copy| self.sender.unfinished(&write.key, copy)) {
            match self.to.uploaded_parts(self.bucket, &upload).await {
                Ok(Some(held)) => {
                    let size_of =
                        |number: i32| parts.get(usize::try_from(number - 1).ok()?).map(|it| it.end - it.start);
                    let whole = held.into_iter().filter(|(part, size)| size_of(part.number) == Some(*size));
                    return Ok((upload, whole.map(|(part, _)| Sent::unread(part)).collect()));
                }
                Err(error) if !is_refusal(&error) => return Err(self.failure(error, "list a copy's parts", true)),
                _ => self.sender.seal(&upload).await.map_err(TransferError::Task)?,
            }
        }
        self.sender.before_upload(&write.key, copy.as_deref()).await.map_err(TransferError::Task)?;
        let upload = self.to.create_upload(self.bucket, write).await.map_err(TransferError::Write)?;
        self.sender.upload_began(&upload);
        Ok((upload, Vec::new()))
    }

    fn may_copy_on_server(self, write: &Write) -> bool {
        self.to.endpoint().is_some_and(|endpoint| self.from.store.endpoint() == Some(endpoint))
            && write.attributes.encryption.is_none()
            && write.checksum.is_none()
    }

    /// All the parts in order: those that are `held`, and the rest once they are sent.
    async fn send_missing(
        self,
        write: &Write,
        upload: &Upload,
        parts: &[Range<u64>],
        held: &[Sent],
        (by_etag, is_local): (bool, bool),
    ) -> Result<Vec<Sent>, TransferError> {
        let held = &held.iter().map(|sent| (sent.part.number, sent)).collect::<BTreeMap<_, _>>();
        let (failed, is_local) = (&AtomicBool::new(false), &AtomicBool::new(is_local));
        let send = async |index: usize| {
            let (number, range) = (index as i32 + 1, parts[index].clone());
            if let Some(sent) = held.get(&number) {
                return Ok(Sent::clone(sent));
            }
            if is_local.load(Ordering::Relaxed) && !range.is_empty() {
                let VersionBytes { bucket, key, version, .. } = self.from;
                let from = Excerpt { bucket, key, version, range: range.clone() };
                match self.to.copy_part(self.bucket, upload, number, from).await {
                    Ok(Written { etag, .. }) => return Ok(Sent::unread(Part { number, etag, checksum: None })),
                    // The target's keys may not read the source, or the store does not copy in time.
                    Err(_) => is_local.store(false, Ordering::Relaxed),
                }
            }
            self.send_part(upload, number, range, by_etag, write.checksum.is_some()).await
        };
        // `Buffers` bounds the memory of parts that are held whole, and of no others.
        let is_light =
            is_local.load(Ordering::Relaxed) || (by_etag && parts.iter().all(|it| it.end - it.start <= MAX_BUFFERED));
        let (send, at_once) =
            (&send, if is_light { parts.len() / 10 } else { 0 }.clamp(PARTS_AT_ONCE.0, PARTS_AT_ONCE.1));
        let sent = concurrently(0..parts.len(), at_once, |index| async move {
            if failed.load(Ordering::Relaxed) {
                return None;
            }
            let sent = send(index).await;
            failed.fetch_or(sent.is_err(), Ordering::Relaxed);
            Some(sent)
        });
        sent.await.into_iter().flatten().collect()
    }

    async fn send_part(
        self,
        upload: &Upload,
        number: i32,
        range: Range<u64>,
        by_etag: bool,
        has_checksum: bool,
    ) -> Result<Sent, TransferError> {
        let Self { from, to, bucket, .. } = self;
        // Under object lock AWS refuses a part with no Content-MD5, and one that is streamed has none from its own reading.
        let needs_md5 = bucket.object_lock && range.end - range.start > MAX_BUFFERED;
        let known = if by_etag && !needs_md5 { None } else { self.first_reading(range.clone()).await? };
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
        let part = Part { number, etag: written.etag, checksum: checksum.filter(|_| written.has_checksum) };
        Ok(Sent { part, md5: Some(md5), was_read: true })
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
