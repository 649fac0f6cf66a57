//! One ListObjectVersions request, and its answer as rows in document order.

use std::sync::Arc;

use aws_sdk_s3::types::EncodingType;

use super::attributes::{decode, unquote};
use super::exchange::Call;
use super::failure::bad_response;
use super::xml::Element;
use super::{S3, minio};
use crate::api::Flavor;
use crate::core::history::{Entry, EntryKind, NULL_ID};
use crate::store::{Bucket, Result};

#[derive(Clone, Debug, PartialEq)]
pub struct Row {
    pub key: String,
    pub entry: Entry,
    /// What the store claims.
    pub latest: bool,
}

#[derive(Debug, Default)]
pub struct Rows {
    pub rows: Vec<Row>,
    pub folders: Vec<String>,
    pub truncated: bool,
}

#[derive(Clone, Copy, Default)]
pub struct Query<'a> {
    pub prefix: &'a str,
    pub after: Option<&'a str>,
    /// Resume inside the key `after`, below this entry.
    pub below: Option<&'a str>,
    pub delimiter: Option<char>,
    pub limit: usize,
}

/// A string just below `key`, to start a listing at it. No key in practice lies between the two.
pub fn just_before(key: &str) -> Option<String> {
    let mut text = key.to_owned();
    let last = text.pop()?;
    if let Some(previous) = ('\u{1}'..last).next_back() {
        text.extend([previous, char::MAX]);
    }
    Some(text).filter(|text| !text.is_empty())
}

/// A key as the store gave it. Only a store that echoes the encoding has used it.
pub fn read_key(answer: &Element, text: &str) -> Result<String> {
    if answer.get("EncodingType") != Some("url") {
        return Ok(text.to_owned());
    }
    decode(text).ok_or_else(|| bad_response("the store lists a key that is not UTF-8"))
}

pub fn storage_class(name: Option<&str>) -> Option<String> {
    name.filter(|name| *name != "STANDARD").map(str::to_owned)
}

pub fn parse(flavor: Flavor, answer: &Element) -> Result<Rows> {
    let mut page = Rows { truncated: answer.value("IsTruncated")?, ..Rows::default() };
    for element in &answer.children {
        let kind = match element.name.as_str() {
            "Version" => EntryKind::Version,
            "DeleteMarker" => EntryKind::Marker,
            "CommonPrefixes" => {
                page.folders.push(read_key(answer, element.need("Prefix")?)?);
                continue;
            }
            _ => continue,
        };
        // SeaweedFS lists what was put as `/` with no key. Only its filer can show that in its place.
        if flavor == Flavor::SeaweedFS && element.child("Key").is_some_and(|key| key.text.is_empty()) {
            continue;
        }
        let time = element.time("LastModified")?;
        let mut entry = Entry {
            id: element.get("VersionId").unwrap_or(NULL_ID).to_owned(),
            kind,
            time,
            whole_seconds: flavor != Flavor::MinIO && time.subsec_nanosecond() == 0,
            storage_class: storage_class(element.get("StorageClass")),
            ..Entry::default()
        };
        if kind == EntryKind::Version {
            entry.size = element.value("Size")?;
            entry.etag = unquote(element.get("ETag").unwrap_or_default());
            if flavor == Flavor::MinIO && entry.size > 0 {
                // Neighbours often have the same attributes, which are most of a row's memory.
                let before = page.rows.last().and_then(|row| row.entry.attributes.clone());
                entry.attributes = minio::listed_attributes(element)
                    .map(|own| before.filter(|before| **before == own).unwrap_or_else(|| Arc::new(own)));
            }
        }
        page.rows.push(Row { key: read_key(answer, element.need("Key")?)?, entry, latest: element.flag("IsLatest") });
    }
    Ok(page)
}

impl S3 {
    pub(super) async fn rows(&self, bucket: &Bucket, query: Query<'_>) -> Result<Rows> {
        let mut call = Call::read("ListObjectVersions").long();
        let mut marker = query.after.map(str::to_owned);
        if self.flavor == Flavor::MinIO {
            // MinIO lists nothing after a marker that lacks the prefix.
            marker = marker.filter(|marker| marker.starts_with(query.prefix)).map(minio::key_marker);
            if !self.bare && self.learnt.listings.worth_asking(bucket) {
                call = call.query("metadata", "true");
            }
        }
        let request = (self.sdk.list_object_versions().bucket(&bucket.name))
            .set_prefix(Some(query.prefix.to_owned()).filter(|prefix| !prefix.is_empty()))
            .set_key_marker(marker)
            .set_version_id_marker(query.below.map(str::to_owned))
            .set_delimiter(query.delimiter.map(String::from))
            .encoding_type(EncodingType::Url)
            .max_keys(query.limit as i32);
        let mut page = parse(self.flavor, &self.send(call, request.send()).await?.xml("ListVersionsResult")?)?;
        if page.truncated && page.rows.is_empty() && page.folders.is_empty() {
            return Err(stuck());
        }
        if self.flavor == Flavor::MinIO {
            self.vet_listed_attributes(bucket, &mut page.rows).await?;
        }
        Ok(page)
    }
}

pub fn stuck() -> crate::store::StoreError {
    bad_response("the store's listing does not move past its cursor")
}
