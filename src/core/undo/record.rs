//! One line of an audit log or of an archive's records. docs/reference/formats.md describes it.

use std::collections::BTreeMap;
use std::sync::Arc;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::core::history::{Attributes, Encryption, Entry, EntryKind, Tags};

pub const FORMAT: u32 = 1;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Record {
    pub format: u32,
    /// The store's time just before the request was sent.
    pub time: Timestamp,
    /// As in an audit line.
    pub act: String,
    pub resource: String,
    pub generation: i64,
    pub rule_id: String,
    pub pool: String,
    pub bucket: String,
    pub key: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub upload_id: Option<String>,
    /// For `AddMarker`, the version that is hidden.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub version_id: Option<String>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_marker: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub written: Option<Timestamp>,
    #[serde(default)]
    pub size: u64,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub etag: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub copy: Option<ArchivedCopy>,
    /// Only in the archive's own records.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub attributes: Option<KeptAttributes>,
    /// It is stored apart, after the answer.
    #[serde(skip)]
    pub ending: Option<Ending>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ArchivedCopy {
    pub pool: String,
    pub bucket: String,
    pub key: String,
    pub etag: String,
}

/// All that a restored version gets back, whatever the archive's store could hold on the copy itself.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct KeptAttributes {
    headers: BTreeMap<String, String>,
    metadata: BTreeMap<String, String>,
    tags: Tags,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    encryption: Option<Cipher>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    kms_key_id: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
enum Cipher {
    #[serde(rename = "AES256")]
    StoreKey,
    #[serde(rename = "aws:kms")]
    Kms,
}

/// What came of a record's request.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Ending {
    /// The store's time after the answer.
    pub time: Timestamp,
    pub key: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub version_id: Option<String>,
    pub outcome: Fate,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Fate {
    Done,
    Skipped,
    Unconfirmed,
}

impl KeptAttributes {
    pub fn of(attributes: &Attributes) -> Self {
        let Attributes { headers, metadata, tags, encryption, .. } = attributes.clone();
        let (encryption, kms_key_id) = match encryption {
            Some(Encryption::Kms { key_id }) => (Some(Cipher::Kms), key_id),
            other => (other.map(|_| Cipher::StoreKey), None),
        };
        Self {
            headers: headers.into_iter().collect(),
            metadata: metadata.into_iter().collect(),
            tags,
            encryption,
            kms_key_id,
        }
    }

    pub fn to_attributes(&self) -> Attributes {
        let Self { headers, metadata, tags, encryption, kms_key_id } = self.clone();
        let encryption = encryption.map(|cipher| match cipher {
            Cipher::StoreKey => Encryption::StoreKey,
            Cipher::Kms => Encryption::Kms { key_id: kms_key_id },
        });
        Attributes {
            headers: headers.into_iter().collect(),
            metadata: metadata.into_iter().collect(),
            tags,
            encryption,
            ..Attributes::default()
        }
    }
}

impl Record {
    pub fn about(self, entry: &Entry) -> Self {
        let (version_id, written, etag) = (Some(entry.id.clone()), Some(entry.time), entry.etag.clone());
        Self { version_id, written, is_marker: entry.is_marker(), size: entry.size, etag, ..self }
    }

    /// `None` for an upload.
    pub fn entry(&self) -> Option<Entry> {
        Some(Entry {
            id: self.version_id.clone()?,
            kind: if self.is_marker { EntryKind::Marker } else { EntryKind::Version },
            time: self.written?,
            size: self.size,
            etag: self.etag.clone(),
            attributes: self.attributes.as_ref().map(|kept| Arc::new(kept.to_attributes())),
            ..Entry::default()
        })
    }

    pub fn describes(&self, entry: &Entry) -> bool {
        (self.version_id.as_ref(), self.written, &self.etag) == (Some(&entry.id), Some(entry.time), &entry.etag)
    }

    pub fn only_hides(&self) -> bool {
        self.act == "AddMarker"
    }

    pub fn fate(&self) -> Fate {
        self.ending.as_ref().map_or(Fate::Unconfirmed, |ending| ending.outcome)
    }

    /// Whether it names a copy, and has all that a restore needs beside the bytes.
    pub fn is_restorable(&self) -> bool {
        self.copy.is_some() && self.attributes.is_some()
    }
}
