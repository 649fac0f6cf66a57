//! Puts a verified copy of a version in the archive, under a name that says for how long it is kept.

use std::time::Duration;

use sha2::{Digest, Sha256};

use super::copy::{self, described, is_copy};
use super::{CopyError, Shelf};
use crate::api::Span;
use crate::core::history::{Attributes, Encryption, Entry};
use crate::core::migration::encryption::of_copy;
use crate::core::migration::loss;
use crate::core::migration::stamp::STAMP_NAME;
use crate::core::undo::{ArchivedCopy, KeptAttributes};
use crate::engine::bytes::VersionBytes;
use crate::engine::deleter::{Deleter, FenceCheck, OwnCopy, Principal};
use crate::engine::executor::Local;
use crate::engine::moves::encryption_of;
use crate::engine::transfer::may_go_in_parts;
use crate::store::{self, Write};

pub const OBJECTS: &str = "objects/";
pub const RECORDS: &str = "records/";
/// With a span after it, the folder of what is kept for that long.
pub const KEEP: &str = "keep-";
const FOR_EVER: &str = "forever";
/// A copy that an earlier try made is used again until it has had this share of its time.
const REUSE_DIVISOR: u32 = 10;
const MAX_KEY_BYTES: usize = 1024;
/// Between slashes, with room for what SeaweedFS adds to a versioned key.
const MAX_NAME_BYTES: usize = 240;

const CUSTOMER_KEY: &str = "it is encrypted with a key that only its client has (SSE-C)";
const UNSERVED: &str = "it has metadata that the store does not serve";
const IN_CLEAR: &str = "it is encrypted, and the archive's store does not encrypt";

/// Each policy has folders of its own, which no other empties.
pub fn folder(kind: &str, policy: &str, keep_for: Option<Span>) -> String {
    format!("{kind}{policy}/{}/", keep_for.map_or_else(|| FOR_EVER.to_owned(), |span| format!("{KEEP}{span}")))
}

pub fn is_term(name: &str) -> bool {
    name == FOR_EVER || name.strip_prefix(KEEP).is_some_and(|span| span.parse::<Span>().is_ok())
}

pub(super) struct Archive<'a> {
    pub shelf: Shelf<'a>,
    pub policy: &'a str,
    pub keep_for: Option<Span>,
    pub principal: Principal,
    pub fence: &'a dyn FenceCheck,
}

impl Archive<'_> {
    pub async fn keep(&self, from: VersionBytes<'_>) -> Result<(ArchivedCopy, KeptAttributes), CopyError> {
        let Shelf { place, pool, bucket } = &self.shelf;
        let version = &described(from).await.map_err(CopyError::Source)?;
        let (from, attributes) = (VersionBytes { version, ..from }, version.attributes.clone().unwrap_or_default());
        let write = self.describe(from, &attributes).await?;
        let earlier = self.earlier_copy(&write.key).await.map_err(CopyError::Destination)?;
        let bytes_of = |version| VersionBytes { store: pool.as_ref(), bucket, key: &write.key, version };
        let is_sealed = |copy: &Entry| copy.has_encrypted_bytes() || !version.has_encrypted_bytes();
        let to = Deleter { pool, bucket, principal: &self.principal };
        let copy = match &earlier {
            Some(copy) if is_sealed(copy) && is_copy(from, bytes_of(copy)).await? => copy.clone(),
            _ => {
                self.abort_earlier_uploads(to, version, &write.key).await;
                copy::verified(from, to, self.fence, None, &write).await?
            }
        };
        if !is_sealed(&copy) {
            // The store has ignored what it was asked for.
            copy::discard(to, self.fence, OwnCopy::in_clear(&write.key, &copy)).await;
            return Err(CopyError::Impossible(IN_CLEAR));
        }
        let (pool, bucket) = (place.pool_name.clone(), bucket.name.clone());
        Ok((ArchivedCopy { pool, bucket, key: write.key.clone(), etag: copy.etag }, KeptAttributes::of(&attributes)))
    }

    /// The copy gets the key's name and the version's attributes as far as its store can hold them. The record has all.
    async fn describe(&self, from: VersionBytes<'_>, own: &Attributes) -> Result<Write, CopyError> {
        let (Shelf { place, pool, bucket }, VersionBytes { key, version, .. }) = (&self.shelf, from);
        let flavor = pool.capabilities().flavor;
        let encryption = match &own.encryption {
            Some(Encryption::CustomerKey) => return Err(CopyError::Impossible(CUSTOMER_KEY)),
            _ if own.unserved_metadata => return Err(CopyError::Impossible(UNSERVED)),
            Some(own) if version.has_encrypted_bytes() => {
                if pool.can_encrypt().await.map_err(CopyError::Destination)? == Some(false) {
                    return Err(CopyError::Impossible(IN_CLEAR));
                }
                of_copy(own, &encryption_of(pool.as_ref(), bucket).await.map_err(CopyError::Destination)?, flavor)
            }
            _ => None,
        };
        let identity = format!("{key}\0{}\0{}\0{}", version.id, version.time, version.etag);
        let (folder, digest) =
            (place.folder.clone() + &folder(OBJECTS, self.policy, self.keep_for), Sha256::digest(identity));
        let name = format!("{folder}{key}_{}_{}", version.time.strftime("%Y%m%dT%H%M%SZ"), hex::encode(&digest[..8]));
        let (mut attributes, _) = loss::fit(flavor, &name, &KeptAttributes::of(own).to_attributes());
        attributes.metadata.remove(STAMP_NAME);
        let write =
            Write { attributes: Attributes { encryption: encryption.clone(), ..attributes }, ..Write::of(&name) };
        let is_short = name.len() <= MAX_KEY_BYTES && name.split('/').all(|part| part.len() <= MAX_NAME_BYTES);
        if is_short && pool.objection(bucket, &write, version.size).is_none() {
            return Ok(write);
        }
        let attributes = Attributes { encryption, ..Attributes::default() };
        Ok(Write { attributes, ..Write::of(&format!("{folder}{}", hex::encode(digest))) })
    }

    async fn earlier_copy(&self, name: &str) -> store::Result<Option<Entry>> {
        let (store, bucket) = (self.shelf.pool.as_ref(), &self.shelf.bucket);
        let history = store.history(bucket, name).await?;
        let Some(version) = history.current().filter(|entry| !entry.is_marker()) else { return Ok(None) };
        let age = Duration::try_from(store.now(&bucket.name).await?.duration_since(version.time)).unwrap_or_default();
        if self.keep_for.is_some_and(|span| age > span.duration() / REUSE_DIVISOR) {
            return Ok(None);
        }
        described(VersionBytes { store, bucket, key: name, version }).await.map(Some)
    }

    /// Those that a crash left. Nobody else writes under a copy's name, and one that stays costs only space.
    async fn abort_earlier_uploads(&self, on: Deleter<'_>, version: &Entry, name: &str) {
        if !may_go_in_parts(version) {
            return;
        }
        for upload in Local::uploads_of(on.pool.as_ref(), on.bucket, name).await.unwrap_or_default() {
            copy::discard(on, self.fence, OwnCopy::upload(&upload)).await;
        }
    }
}
