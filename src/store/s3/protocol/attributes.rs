//! A version's attributes as headers and tag sets, in both directions.

use std::sync::Arc;

use encoding_rs::mem::decode_latin1;
use http::{HeaderName, HeaderValue};
use jiff::{SignedDuration, Timestamp};
use percent_encoding::percent_decode_str;

use crate::core::history::{Attributes, Encryption, Entry, Headers, NULL_ID, Retention, RetentionMode, Tags};
use crate::store::dialect::Dialect;
use crate::store::s3::client::{Reply, Request, encode};
use crate::store::s3::failure::CUSTOMER_KEY;
use crate::store::s3::xml::Leaf;
use crate::store::{Bucket, Result, Written, bad_response, rejected};

/// A store refuses a retention date that has passed by the time the request arrives.
pub const SHORTEST_RETENTION: SignedDuration = SignedDuration::from_secs(4);
const METADATA_PREFIX: &str = "x-amz-meta-";
const CONTENT_HEADERS: [&str; 7] = [
    "content-type",
    "content-encoding",
    "content-language",
    "content-disposition",
    "cache-control",
    "expires",
    "x-amz-website-redirect-location",
];
pub const LOCK_MODE: &str = "x-amz-object-lock-mode";
pub const LOCK_UNTIL: &str = "x-amz-object-lock-retain-until-date";
pub const LEGAL_HOLD: &str = "x-amz-object-lock-legal-hold";
const ENCRYPTION: &str = "x-amz-server-side-encryption";
const KMS_KEY: &str = "x-amz-server-side-encryption-aws-kms-key-id";
const CUSTOMER_ALGORITHM: &str = "x-amz-server-side-encryption-customer-algorithm";

/// Everything but the tags. Names are in lower case.
pub fn from_headers<'a>(headers: impl Iterator<Item = (&'a str, &'a [u8])>) -> Result<Attributes> {
    let mut attributes =
        Attributes { headers: Headers::with_capacity(1), metadata: Headers::with_capacity(1), ..Attributes::default() };
    let (mut mode, mut until, mut cipher, mut key_id) = (None, None, None, None);
    for (name, value) in headers {
        let text = || std::str::from_utf8(value).map_err(|_| rejected("the version has a header that is not UTF-8"));
        let (map, name) = match name.strip_prefix(METADATA_PREFIX) {
            Some(name) => (&mut attributes.metadata, name),
            None if CONTENT_HEADERS.contains(&name) => (&mut attributes.headers, name),
            None => {
                match name {
                    _ if value.is_empty() => {}
                    LOCK_MODE => mode = Some(text()?),
                    LOCK_UNTIL => until = Some(text()?),
                    LEGAL_HOLD => attributes.legal_hold = !value.eq_ignore_ascii_case(b"OFF"),
                    ENCRYPTION => cipher = Some(text()?),
                    KMS_KEY => key_id = Some(text()?),
                    "x-amz-missing-meta" => attributes.unserved_metadata = value != b"0",
                    CUSTOMER_ALGORITHM => attributes.encryption = Some(Encryption::CustomerKey),
                    "x-amz-replication-status" | "x-minio-replication-deletemarker-status" => {
                        attributes.replication_owed = matches!(text()?, "PENDING" | "FAILED")
                    }
                    _ => {}
                }
                continue;
            }
        };
        let text = decode_latin1(value);
        map.entry(name.to_owned())
            .and_modify(|joined| *joined += &format!(",{text}"))
            .or_insert_with(|| text.to_string());
    }
    strip_transfer_encoding(&mut attributes);
    attributes.headers.retain(|_, value| !value.is_empty());
    attributes.encryption = attributes.encryption.take().or(encryption(cipher, key_id));
    attributes.retention = mode.zip(until).map(|(mode, until)| retention(mode, until)).transpose()?;
    Ok(attributes)
}

/// `aws-chunked` describes one upload, not the object, yet SeaweedFS stores it.
fn strip_transfer_encoding(attributes: &mut Attributes) {
    if let Some(codings) = attributes.headers.get_mut("content-encoding").filter(|text| text.contains("aws-chunked")) {
        let kept: Vec<_> = codings.split(',').filter(|coding| coding.trim() != "aws-chunked").collect();
        *codings = kept.join(",").trim_ascii().to_owned();
    }
}

pub fn encryption(cipher: Option<&str>, key_id: Option<&str>) -> Option<Encryption> {
    cipher.map(|cipher| match cipher {
        "AES256" => Encryption::StoreKey,
        _ => Encryption::Kms { key_id: key_id.map(str::to_owned) },
    })
}

pub fn with_encryption<'a>(request: Request<'a>, encryption: Option<&Encryption>) -> Result<Request<'a>> {
    match encryption {
        None => Ok(request),
        Some(Encryption::StoreKey) => Ok(request.header(ENCRYPTION, "AES256")),
        Some(Encryption::Kms { key_id }) => {
            Ok(request.header(ENCRYPTION, "aws:kms").header(KMS_KEY, key_id.as_deref()))
        }
        Some(Encryption::CustomerKey) => Err(rejected(CUSTOMER_KEY)),
    }
}

pub fn retention(mode: &str, until: &str) -> Result<Retention> {
    let retention = mode.parse().ok().zip(until.parse().ok()).map(|(mode, until)| Retention { mode, until });
    retention.ok_or_else(|| bad_response("the version's retention cannot be read"))
}

/// Where a default retention cannot be skipped, a copy gets the shortest one possible in its place.
pub fn hide_stand_in(dialect: &Dialect, bucket: &Bucket, version: &mut Entry) {
    let written = version.written_by();
    let stands_in = |lock: Retention| {
        lock.mode == RetentionMode::Governance && lock.until.duration_since(written) <= SHORTEST_RETENTION
    };
    if let Some(attributes) =
        version.attributes.as_mut().filter(|_| !dialect.skips_default_retention && bucket.default_retention)
        && attributes.retention.is_some_and(stands_in)
    {
        Arc::make_mut(attributes).retention = None;
    }
}

/// Content headers, user metadata and tags.
pub fn to_headers(attributes: &Attributes) -> Result<Vec<(HeaderName, HeaderValue)>> {
    let content = attributes.headers.iter().filter(|(name, _)| CONTENT_HEADERS.contains(&name.as_str()));
    let metadata = attributes.metadata.iter().map(|(name, value)| (format!("{METADATA_PREFIX}{name}"), value));
    let query = tags_to_query(&attributes.tags);
    let tags = (!query.is_empty()).then(|| ("x-amz-tagging".to_owned(), &query));
    let headers =
        content.map(|(name, value)| (name.clone(), value)).chain(metadata).chain(tags).map(|(name, value)| {
            let bytes: Vec<u8> = value.chars().map(u8::try_from).collect::<std::result::Result<_, _>>().ok()?;
            Some((name.try_into().ok()?, bytes.try_into().ok()?))
        });
    headers.collect::<Option<_>>().ok_or_else(|| rejected("the version has a header that HTTP cannot carry"))
}

/// Undoes form encoding, in which `+` is a space.
pub fn decode(text: &str) -> Option<String> {
    percent_decode_str(&text.replace('+', " ")).decode_utf8().ok().map(String::from)
}

pub fn tags_to_query(tags: &Tags) -> String {
    tags.iter().map(|(name, value)| format!("{}={}", encode(name), encode(value))).collect::<Vec<_>>().join("&")
}

pub fn tags_from_query(query: &str) -> Option<Tags> {
    let pairs = query.split('&').filter(|pair| !pair.is_empty()).map(|pair| pair.split_once('=').unwrap_or((pair, "")));
    pairs.map(|(name, value)| decode(name).zip(decode(value))).collect()
}

pub fn read_tag_set(reply: &Reply) -> Result<Tags> {
    let answer = reply.xml("Tagging")?;
    let tags = answer.all("TagSet").flat_map(|set| set.all("Tag"));
    tags.map(|tag| Ok((tag.need("Key")?.to_owned(), tag.get("Value").unwrap_or_default().to_owned()))).collect()
}

pub fn tag_set(tags: &Tags) -> String {
    let mut set = String::from("<TagSet>");
    for (name, value) in tags {
        set += &format!("<Tag>{}{}</Tag>", Leaf("Key", Some(name)), Leaf("Value", Some(value)));
    }
    set + "</TagSet>"
}

/// What the answer to a write says of the new entry.
pub fn written(dialect: &Dialect, reply: &Reply, etag: Option<&str>) -> Result<Written> {
    Ok(Written {
        id: reply.header("x-amz-version-id").filter(|_| dialect.has_versions).unwrap_or(NULL_ID).to_owned(),
        etag: unquote(etag.ok_or_else(|| reply.garbled())?),
        encryption: encryption(reply.header(ENCRYPTION), reply.header(KMS_KEY)),
        has_checksum: super::checksums::named_in(reply, false).is_some(),
    })
}

pub fn storage_class(name: Option<&str>) -> Option<String> {
    name.filter(|name| *name != "STANDARD").map(str::to_owned)
}

pub fn time_header(time: Timestamp) -> String {
    format!("{time:.9}")
}

pub fn unquote(etag: &str) -> String {
    etag.trim_matches('"').to_owned()
}
