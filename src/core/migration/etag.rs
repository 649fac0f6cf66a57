//! What an ETag says about a version's bytes.

use md5::{Digest, Md5};

use crate::api::Flavor;
use crate::core::history::{Encryption, Entry};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Proof {
    /// The MD5 of the bytes.
    Whole([u8; 16]),
    /// The MD5 of the MD5s of this many parts.
    Parts(usize),
    Nothing,
}

/// Encryption takes the meaning out of an ETag, apart from AWS's SSE-S3.
pub fn hides_md5(encryption: Option<&Encryption>, flavor: Flavor) -> bool {
    encryption.is_some_and(|encryption| (encryption, flavor) != (&Encryption::StoreKey, Flavor::Aws))
}

pub fn proof(version: &Entry, flavor: Flavor) -> Proof {
    match &version.attributes {
        Some(attributes) if !hides_md5(attributes.encryption.as_ref(), flavor) => shape(&version.etag),
        _ => Proof::Nothing,
    }
}

/// What the ETag would prove if the store computed it from the plain bytes.
pub fn shape(etag: &str) -> Proof {
    let (digits, count) = etag.split_once('-').map_or((etag, None), |(digits, count)| (digits, Some(count)));
    let mut md5 = [0; 16];
    match (hex::decode_to_slice(digits, &mut md5), count.map(str::parse)) {
        (Ok(()), None) => Proof::Whole(md5),
        (Ok(()), Some(Ok(count @ 1..))) => Proof::Parts(count),
        _ => Proof::Nothing,
    }
}

pub fn of_parts(parts: &[[u8; 16]]) -> String {
    format!("{}-{}", hex::encode(Md5::digest(parts.as_flattened())), parts.len())
}
