//! What can be edited on a version after it is written: its tags and its lock.

use std::fmt;
use std::str::FromStr;

use hex::FromHex;
use jiff::Timestamp;
use sha2::{Digest, Sha256};

use crate::core::access::acl::Acl;
use crate::core::history::{Attributes, Retention, Tags};

/// A digest of a version's tags and lock. Against it, a later look tells which side has edited what.
/// The default is that of a version with neither.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Editable {
    tags: [u8; 4],
    retention: [u8; 3],
    legal_hold: bool,
}

fn digest<const N: usize>(value: Option<serde_json::Value>) -> [u8; N] {
    value.and_then(|value| Sha256::digest(value.to_string()).first_chunk().copied()).unwrap_or([0; N])
}

impl Editable {
    pub fn of(attributes: &Attributes) -> Self {
        let retention = |Retention { mode, until }| serde_json::json!([mode as u8, until.as_second()]);
        Self {
            tags: digest((!attributes.tags.is_empty()).then(|| serde_json::json!(attributes.tags))),
            retention: digest(attributes.retention.map(retention)),
            legal_hold: attributes.legal_hold,
        }
    }

    pub fn has_same_tags(self, other: Self) -> bool {
        self.tags == other.tags
    }

    /// Whether the edit carries something that a version has gained since it had this digest.
    /// A hold that is released on the source frees that version, and says nothing of its copy.
    pub fn is_behind(self, now: Self, edit: &Edit) -> bool {
        match edit {
            Edit::Tags(_) => self.tags != now.tags,
            Edit::Retention(_) => self.retention != now.retention,
            Edit::LegalHold(on) => *on && !self.legal_hold,
            Edit::Acl(_) => false,
        }
    }
}

impl fmt::Display for Editable {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}{}{:02x}", hex::encode(self.tags), hex::encode(self.retention), u8::from(self.legal_hold))
    }
}

impl FromStr for Editable {
    type Err = hex::FromHexError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let [a, b, c, d, e, f, g, hold] = <[u8; 8]>::from_hex(text)?;
        Ok(Self { tags: [a, b, c, d], retention: [e, f, g], legal_hold: hold != 0 })
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Edit {
    Tags(Tags),
    Retention(Retention),
    LegalHold(bool),
    /// No listing and no stamp has an ACL, so only Cutover compares them.
    Acl(Acl),
}

/// What gives a copy the tags and the lock that are `wanted`. Retention is only ever made stronger.
pub fn edits(wanted: &Attributes, copy: &Attributes, now: Timestamp) -> Vec<Edit> {
    let held = copy.retention_at(now);
    let retention = wanted.retention.map(|wanted| {
        held.map_or(wanted, |held| Retention { mode: held.mode.max(wanted.mode), until: held.until.max(wanted.until) })
    });
    [
        (wanted.tags != copy.tags).then(|| Edit::Tags(wanted.tags.clone())),
        retention.filter(|needed| held != Some(*needed)).map(Edit::Retention),
        (wanted.legal_hold != copy.legal_hold).then_some(Edit::LegalHold(wanted.legal_hold)),
    ]
    .into_iter()
    .flatten()
    .collect()
}
