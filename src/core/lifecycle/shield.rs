//! The shield: a marker of our own, just above a version that is being removed, so that no undelete can reach it.

use jiff::Timestamp;
use sha2::{Digest, Sha256};

use crate::core::history::Entry;

/// A stored format: it tells a shield that a crash left behind from a client's marker.
const ID_PREFIX: &str = "51c1ce00-5a1e-4d00-8000-";

/// Each attempt has its own id, since MinIO takes a repeated marker request for that marker's removal.
pub fn shield_id(version: &Entry, now: Timestamp) -> String {
    format!("{ID_PREFIX}{}", hex::encode(&Sha256::digest(format!("{} {now}", version.id))[..6]))
}

pub fn is_shield(entry: &Entry) -> bool {
    entry.is_marker() && is_shield_id(&entry.id)
}

pub fn is_shield_id(id: &str) -> bool {
    id.starts_with(ID_PREFIX)
}
