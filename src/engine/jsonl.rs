//! Objects of JSON Lines, as reports, audit logs and archives keep their records in.

use bytes::Bytes;
use futures::TryStreamExt;
use md5::{Digest, Md5};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::bytes::VersionBytes;
use crate::core::history::Attributes;
use crate::store::{Body, Bucket, Content, ErrorKind, Result, Store, StoreError, Write, Written};

/// An object holds about a thousand records, or all of one key's.
const MAX_OBJECT: u64 = 256 << 20;

pub fn encode(records: &[impl Serialize]) -> Bytes {
    let line = |record| serde_json::to_string(record).unwrap_or_default() + "\n";
    records.iter().map(line).collect::<String>().into()
}

pub async fn put(store: &dyn Store, bucket: &Bucket, key: &str, lines: Bytes) -> Result<Written> {
    let headers = [("content-type".to_owned(), "application/jsonl".to_owned())].into_iter().collect();
    let write = Write { attributes: Attributes { headers, ..Attributes::default() }, ..Write::of(key) };
    let md5 = Md5::digest(&lines).into();
    store.put(bucket, &write, Body::new(Content::Whole(lines), Some(md5))).await
}

pub async fn read<T: DeserializeOwned>(
    VersionBytes { store, bucket, key, version }: VersionBytes<'_>,
) -> Result<Vec<T>> {
    if version.size == 0 {
        return Ok(Vec::new());
    }
    if version.size > MAX_OBJECT {
        return Err(StoreError::new(ErrorKind::Rejected, "it is too large to be ours"));
    }
    let fetch = || async {
        let chunks: Vec<Bytes> = store.read(bucket, key, version, None).await?.try_collect().await?;
        Ok::<_, StoreError>(chunks.concat())
    };
    let bytes = fetch().await?;
    // Encryption can take the meaning out of an ETag, and then two readings must agree.
    if !hex::encode(Md5::digest(&bytes)).eq_ignore_ascii_case(&version.etag) && fetch().await? != bytes {
        return Err(StoreError::new(ErrorKind::BadDigest, "two readings of it differ"));
    }
    let records: serde_json::Result<_> = serde_json::Deserializer::from_slice(&bytes).into_iter().collect();
    records.map_err(|error| StoreError::new(ErrorKind::BadResponse, format!("line {} is not a record", error.line())))
}

/// Fails unless each of the formats that were read is the one that this version knows.
pub fn check_formats(mut found: impl Iterator<Item = u32>, known: u32) -> Result<()> {
    found.find(|format| *format != known).map_or(Ok(()), |format| {
        let why = format!("it has format {format}, and this version of Sluice reads {known}");
        Err(StoreError::new(ErrorKind::Rejected, why))
    })
}
