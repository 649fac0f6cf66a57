//! Reads a version's bytes in bounded memory: to hash them, or as the body of a write.

use std::ops::Range;
use std::sync::Arc;

use bytes::BytesMut;
use futures::{StreamExt, TryStreamExt};
use md5::{Digest, Md5};
use parking_lot::Mutex;
use tokio::sync::{Semaphore, SemaphorePermit};

use crate::api::decommission::Verify;
use crate::core::history::Entry;
use crate::core::migration::etag::{self, Proof};
use crate::store::{self, Body, Bucket, ByteStream, Checksum, Content, Store, StoreError};

const KIB: u64 = 1024;
/// The memory that all of a process's moves may hold object bytes in.
const BUFFER_KIB: usize = 64 * 1024;
/// The largest piece that is held whole in order to learn its MD5 before it is sent.
pub const MAX_BUFFERED: u64 = 16 * KIB * KIB;
/// Below this, holding a piece whole is cheaper than streaming it.
pub const SMALL: u64 = 256 * KIB;

/// A budget for buffered bytes, shared by its clones.
#[derive(Clone)]
pub struct Buffers(Arc<Semaphore>);

impl Default for Buffers {
    fn default() -> Self {
        Self(Arc::new(Semaphore::new(BUFFER_KIB)))
    }
}

/// One version's bytes on one store.
#[derive(Clone, Copy)]
pub struct VersionBytes<'a> {
    pub store: &'a dyn Store,
    pub bucket: &'a Bucket,
    pub key: &'a str,
    pub version: &'a Entry,
}

/// A range of a version on its way to the target.
pub struct Piece<'a> {
    hash: Arc<Mutex<Md5>>,
    _memory: Option<SemaphorePermit<'a>>,
}

impl Piece<'_> {
    /// The MD5 of the bytes that were sent, for a body that was given none.
    pub fn md5(&self) -> store::Md5 {
        self.hash.lock().clone().finalize().into()
    }
}

impl VersionBytes<'_> {
    pub fn whole(&self) -> Range<u64> {
        0..self.version.size
    }

    pub fn proof(&self) -> Proof {
        etag::proof(self.version, self.store.capabilities().flavor)
    }

    /// The ranges of the version's parts, if the store gives ones that fit its ETag and its size.
    pub async fn parts(&self) -> store::Result<Option<Vec<Range<u64>>>> {
        let Proof::Parts(count) = etag::shape(&self.version.etag) else { return Ok(None) };
        let sizes = self.store.part_sizes(self.bucket, self.key, self.version).await?;
        let total = |sizes: &[u64]| sizes.iter().try_fold(0_u64, |sum, size| sum.checked_add(*size));
        Ok(sizes.filter(|sizes| sizes.len() == count && total(sizes) == Some(self.version.size)).map(ranges))
    }

    async fn open(&self, range: Range<u64>) -> store::Result<ByteStream> {
        if range.is_empty() {
            return Ok(futures::stream::empty().boxed());
        }
        let range = (range != self.whole()).then_some(range);
        self.store.read(self.bucket, self.key, self.version, range).await
    }

    /// The MD5 of each of these adjoining ranges, from one read.
    pub async fn hash(&self, ranges: &[Range<u64>]) -> store::Result<Vec<store::Md5>> {
        let (Some(first), Some(last)) = (ranges.first(), ranges.last()) else { return Ok(Vec::new()) };
        let mut stream = self.open(first.start..last.end).await?;
        let (mut hashes, mut chunk) = (Vec::with_capacity(ranges.len()), bytes::Bytes::new());
        for range in ranges {
            let (mut hash, mut left) = (Md5::new(), range.end - range.start);
            while left > 0 {
                if chunk.is_empty() {
                    chunk = stream.try_next().await?.ok_or_else(|| wrong_length(self.store))?;
                }
                let taken = chunk.split_to(left.min(chunk.len() as u64) as usize);
                hash.update(&taken);
                left -= taken.len() as u64;
            }
            hashes.push(hash.finalize().into());
        }
        // Reading to the end also lets the connection be used again.
        while chunk.is_empty() {
            match stream.try_next().await? {
                Some(more) => chunk = more,
                None => return Ok(hashes),
            }
        }
        Err(wrong_length(self.store))
    }

    /// With `wants_checksum` the range must be the whole version, and its additional checksum comes too.
    async fn open_with(
        &self,
        range: Range<u64>,
        wants_checksum: bool,
    ) -> store::Result<(ByteStream, Option<Checksum>)> {
        if wants_checksum && !range.is_empty() {
            return self.store.read_with_checksum(self.bucket, self.key, self.version).await;
        }
        let checksum = if wants_checksum { self.checksum(None).await? } else { None };
        Ok((self.open(range).await?, checksum))
    }

    pub async fn checksum(&self, part: Option<i32>) -> store::Result<Option<Checksum>> {
        self.store.checksum(self.bucket, self.key, self.version, part).await
    }

    /// A body with these bytes. It carries `md5` if that is known, so that the target refuses any other bytes.
    pub async fn body<'b>(
        &self,
        range: Range<u64>,
        md5: Option<store::Md5>,
        wants_checksum: bool,
        buffers: &'b Buffers,
    ) -> store::Result<(Body, Piece<'b>)> {
        let size = range.end - range.start;
        let hash = Arc::new(Mutex::new(Md5::new()));
        if size > if md5.is_some() { SMALL } else { MAX_BUFFERED } {
            let ((mut stream, checksum), running) = (self.open_with(range, wants_checksum).await?, hash.clone());
            if md5.is_none() {
                stream = stream.inspect_ok(move |chunk| running.lock().update(chunk)).boxed();
            }
            return Ok((
                Body { content: Content::Streamed { size, stream }, md5, checksum },
                Piece { hash, _memory: None },
            ));
        }
        let memory = buffers.0.acquire_many(size.div_ceil(KIB) as u32).await.ok();
        let (mut stream, checksum) = self.open_with(range, wants_checksum).await?;
        let mut whole = BytesMut::with_capacity(size as usize);
        while let Some(chunk) = stream.try_next().await? {
            if (whole.len() + chunk.len()) as u64 > size {
                return Err(wrong_length(self.store));
            }
            whole.extend_from_slice(&chunk);
        }
        if whole.len() as u64 != size {
            return Err(wrong_length(self.store));
        }
        hash.lock().update(&whole);
        let piece = Piece { hash, _memory: memory };
        if md5.is_some_and(|md5| md5 != piece.md5()) {
            return Err(StoreError::new(store::ErrorKind::BadDigest, "the bytes read do not match their MD5"));
        }
        Ok((Body { content: Content::Whole(whole.freeze()), md5: Some(piece.md5()), checksum }, piece))
    }
}

/// Adjoining ranges of these sizes, from 0.
pub fn ranges(sizes: impl IntoIterator<Item = u64>) -> Vec<Range<u64>> {
    let next = |end: &mut u64, size: u64| {
        *end += size;
        Some(*end - size..*end)
    };
    sizes.into_iter().scan(0, next).collect()
}

fn wrong_length(store: &dyn Store) -> StoreError {
    StoreError::new(store::ErrorKind::BadResponse, format!("pool {} sent another length than it lists", store.name()))
}

pub struct ReadError {
    pub error: StoreError,
    pub pool: String,
    /// It completes "Pool X could not ...".
    pub doing: &'static str,
    pub version_id: String,
    /// It is the store of the copy that failed, and not that of the version.
    pub is_of_copy: bool,
}

/// Whether two versions hold the same bytes. The attributes of both must have been read.
pub async fn same_bytes(version: VersionBytes<'_>, copy: VersionBytes<'_>, how: Verify) -> Result<bool, ReadError> {
    let failed = |on: VersionBytes<'_>, doing| {
        let (pool, version_id) = (on.store.name().to_owned(), version.version.id.clone());
        let is_of_copy = std::ptr::eq(on.version, copy.version);
        move |error| ReadError { error, pool, doing, version_id, is_of_copy }
    };
    if version.version.size != copy.version.size {
        return Ok(false);
    }
    let proof = version.proof();
    if how == Verify::Checksum
        && proof != Proof::Nothing
        && copy.proof() == proof
        && version.version.etag == copy.version.etag
    {
        return Ok(true);
    }
    if let Proof::Parts(_) = proof
        && let Some(parts) = version.parts().await.map_err(failed(version, "list this version's parts"))?
    {
        let hashes = copy.hash(&parts).await.map_err(failed(copy, "read the copy of this version"))?;
        return Ok(etag::of_parts(&hashes).eq_ignore_ascii_case(&version.version.etag));
    }
    let found = copy.hash(&[copy.whole()]).await.map_err(failed(copy, "read the copy of this version"))?;
    let expected = match proof {
        Proof::Whole(md5) => vec![md5],
        _ => version.hash(&[version.whole()]).await.map_err(failed(version, "read this version"))?,
    };
    Ok(found == expected)
}
