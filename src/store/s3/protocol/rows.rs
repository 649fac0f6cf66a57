//! One listing request, and its answer as rows in document order.

use jiff::Timestamp;

use super::View;
use super::attributes::{decode, storage_class, unquote};
use crate::core::history::{Entry, EntryKind, NULL_ID};
use crate::store::s3::client::{Request, Resource};
use crate::store::s3::xml::Element;
use crate::store::{Bucket, Result, bad_response, stuck};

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

impl Rows {
    pub fn is_empty(&self) -> bool {
        self.rows.is_empty() && self.folders.is_empty()
    }
}

#[derive(Clone, Copy, Default)]
pub struct Query<'a> {
    pub prefix: &'a str,
    pub after: Option<&'a str>,
    /// Resume inside the key `after`, below this entry.
    pub below: Option<&'a str>,
    /// The entry that was listed before that one.
    pub previous: Option<&'a str>,
    pub delimiter: Option<char>,
    pub limit: usize,
}

impl<'a> Query<'a> {
    /// What lies below a further `/` comes as folders.
    pub fn shallow(prefix: &'a str, after: Option<&'a str>, limit: usize) -> Self {
        Self { prefix, after, below: None, previous: None, delimiter: Some('/'), limit }
    }

    pub fn request(self, bucket: &Bucket) -> Request<'_> {
        (Request::get("ListObjectVersions", Resource::Bucket(&bucket.name)).long().flag("versions"))
            .query("delimiter", self.delimiter.map(String::from).as_deref())
            .query("encoding-type", "url")
            .query("key-marker", self.after)
            .query("max-keys", &*self.limit.to_string())
            .query("prefix", Some(self.prefix).filter(|prefix| !prefix.is_empty()))
            .query("version-id-marker", self.below)
    }
}

pub async fn fetch(view: &View, request: Request<'_>) -> Result<Element> {
    view.client.send(request).await?.xml("ListVersionsResult")
}

/// ListObjectVersions as S3 defines it or, on a store with no versions, ListObjectsV2.
pub async fn list(view: &View, bucket: &Bucket, query: Query<'_>) -> Result<Rows> {
    if !view.dialect.has_versions {
        return objects(view, bucket, query).await;
    }
    parse(&fetch(view, query.request(bucket)).await?, |_, _| {})
}

/// ListObjectsV2, whose every object is the `null` version of its key.
async fn objects(view: &View, bucket: &Bucket, query: Query<'_>) -> Result<Rows> {
    let request = (Request::get("ListObjectsV2", Resource::Bucket(&bucket.name)).long().query("list-type", "2"))
        .query("delimiter", query.delimiter.map(String::from).as_deref())
        .query("encoding-type", "url")
        .query("max-keys", &*query.limit.to_string())
        .query("prefix", Some(query.prefix).filter(|prefix| !prefix.is_empty()))
        .query("start-after", query.after);
    parse(&view.client.send(request).await?.xml("ListBucketResult")?, |_, _| {})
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

/// `amend` adds to each entry what only this vendor lists.
pub fn parse(answer: &Element, mut amend: impl FnMut(&Element, &mut Entry)) -> Result<Rows> {
    let mut page = Rows { truncated: answer.value("IsTruncated")?, ..Rows::default() };
    for element in &answer.children {
        let kind = match element.name.as_str() {
            "Version" | "Contents" => EntryKind::Version,
            "DeleteMarker" => EntryKind::Marker,
            "CommonPrefixes" => {
                page.folders.push(read_key(answer, element.need("Prefix")?)?);
                continue;
            }
            _ => continue,
        };
        let time: Timestamp = element.value("LastModified")?;
        let mut entry = Entry {
            id: element.get("VersionId").unwrap_or(NULL_ID).to_owned(),
            kind,
            time,
            whole_seconds: time.subsec_nanosecond() == 0,
            storage_class: storage_class(element.get("StorageClass")),
            ..Entry::default()
        };
        if kind == EntryKind::Version {
            entry.size = element.value("Size")?;
            entry.etag = unquote(element.get("ETag").unwrap_or_default());
        }
        amend(element, &mut entry);
        let latest = element.name == "Contents" || element.flag("IsLatest");
        page.rows.push(Row { key: read_key(answer, element.need("Key")?)?, entry, latest });
    }
    if page.truncated && page.is_empty() {
        return Err(stuck());
    }
    Ok(page)
}
