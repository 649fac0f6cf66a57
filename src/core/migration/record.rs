//! One line of a move's report. The format is documented in docs/reference/formats.md.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::core::history::Entry;

pub const FORMAT: u32 = 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Outcome {
    Copied,
    Expired,
    /// Let go with no copy, which clients had deleted or replaced.
    Accepted,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Record {
    pub format: u32,
    pub outcome: Outcome,
    pub source: Source,
    pub key: String,
    pub marker: bool,
    pub version_id: String,
    pub last_modified: Timestamp,
    pub size: u64,
    /// The source's ETag.
    pub hash: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub target_version_id: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub target_hash: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rule: Option<String>,
}

impl Record {
    pub fn new(outcome: Outcome, source: Source, key: &str, entry: &Entry, copy: Option<&Entry>) -> Self {
        Self {
            format: FORMAT,
            outcome,
            source,
            key: key.to_owned(),
            marker: entry.is_marker(),
            version_id: entry.id.clone(),
            last_modified: entry.time,
            size: entry.size,
            hash: entry.etag.clone(),
            target_version_id: copy.map(|copy| copy.id.clone()),
            target_hash: copy.map(|copy| copy.etag.clone()),
            rule: None,
        }
    }

    /// Whether it is the record of this very write, and not of an earlier one in the same `null` slot.
    pub fn describes(&self, entry: &Entry) -> bool {
        (&self.version_id, &self.hash) == (&entry.id, &entry.etag)
            && (!entry.is_null() || self.last_modified == entry.time)
    }
}

/// On whose behalf an act was done.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Source {
    #[default]
    Lifecycle,
    Decommission,
    Rebalance,
}
