//! Where a pool may try its store out, and what the store then did.

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// Where the probe writes its few small objects. It removes them again.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Scratch {
    /// With false the probe writes nothing, and every answer is Unknown.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub enabled: Option<bool>,
    /// A bucket that exists, has no default retention, and is in no move.
    /// Left out, the probe makes a bucket whose name starts with `sluice-probe-`, and deletes it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 255))]
    pub bucket: Option<String>,
    /// What the probe's keys start with.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    #[schemars(length(max = 256))]
    pub prefix: String,
}

/// Supported: the store does as S3 does. Differs: it takes the request and does something else.
/// Refused: it answers with an error. Unknown: it could not be tried.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema, strum::Display)]
pub enum Answer {
    Supported,
    Differs,
    Refused,
    #[default]
    Unknown,
}

impl Answer {
    pub fn of(holds: bool) -> Self {
        if holds { Self::Supported } else { Self::Differs }
    }

    /// Whether it was tried, and does not work.
    pub fn fails(self) -> bool {
        matches!(self, Self::Differs | Self::Refused)
    }
}

/// One answer for each thing that the probe tries.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct Answers {
    /// A write with If-Match or If-None-Match fails if the key is not as it expects.
    pub conditional_put: Answer,
    /// A delete with If-Match, alone or in a batch, spares an object with another ETag. Tried with versioning off.
    pub conditional_delete: Answer,
    /// The same with versioning on, where the delete adds a marker.
    pub conditional_marker: Answer,
    /// A listing goes on from just after its key marker, and leaves nothing out.
    pub paging: Answer,
    /// A listing is in the byte order of its keys.
    pub key_order: Answer,
    /// Sluice's own listing, with its corrections for this flavor, finds every key.
    pub listing: Answer,
    /// An overwrite keeps the old version.
    pub versions: Answer,
    /// A marker can be put on top of another.
    pub repeated_markers: Answer,
    /// A write can choose its version's id and time, as on MinIO.
    pub chosen_ids: Answer,
    /// A body that does not match its Content-MD5 is refused.
    pub checksums: Answer,
    /// User metadata comes back with the names and values that it was written with.
    pub metadata: Answer,
}

/// What the store did when it was last tried.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Probe {
    /// When that was.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub time: Option<Timestamp>,
    /// Why answers are Unknown, or what the probe could not remove.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub message: String,
    /// Sluice relies on nothing that the store fails.
    #[serde(default)]
    pub answers: Answers,
}

impl Answers {
    /// Why no work on this store could be trusted, if so.
    pub fn hazard(&self) -> Option<&'static str> {
        match (self.listing, self.chosen_ids) {
            _ if self.versions == Answer::Differs => Some("it says that versioning is on, and keeps no old version"),
            (Answer::Differs, _) => Some(
                "its listings leave keys out, repeat them or do not end. If it is a store that Sluice knows, name its flavor",
            ),
            (Answer::Refused, _) => Some("it does not list versions. If it is Garage, name that flavor"),
            (_, Answer::Differs) => Some(
                "it answers as MinIO and ignores MinIO's headers. Have any proxy pass x-minio-* on, or name the flavor Generic",
            ),
            _ => None,
        }
    }
}
