//! A version's attributes as headers and tag sets, in both directions.

use aws_sdk_s3::types::{Tag, Tagging};
use encoding_rs::mem::decode_latin1;
use http::{HeaderName, HeaderValue};
use jiff::{RoundMode, Timestamp, TimestampRound, Unit};
use percent_encoding::percent_decode_str;

use super::exchange::{Call, Reply, encode};
use super::failure::{bad_response, rejected};
use super::minio;
use crate::api::Flavor;
use crate::core::history::{Attributes, Encryption, Retention, RetentionMode, Tags};
use crate::store::Result;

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
pub const ENCRYPTION: &str = "x-amz-server-side-encryption";
pub const KMS_KEY: &str = "x-amz-server-side-encryption-aws-kms-key-id";
const CUSTOMER_ALGORITHM: &str = "x-amz-server-side-encryption-customer-algorithm";

/// Everything but the tags. Names are in lower case.
pub fn from_headers<'a>(headers: impl Iterator<Item = (&'a str, &'a [u8])>) -> Result<Attributes> {
    let mut attributes = Attributes::default();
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
                    CUSTOMER_ALGORITHM => attributes.encryption = Some(Encryption::CustomerKey),
                    "x-amz-replication-status" | minio::MARKER_STATUS => {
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

pub fn retention(mode: &str, until: &str) -> Result<Retention> {
    let modes = [RetentionMode::Governance, RetentionMode::Compliance];
    let mode = modes.into_iter().find(|known| mode.eq_ignore_ascii_case(mode_name(*known)));
    let retention = mode.zip(until.parse().ok()).map(|(mode, until)| Retention { mode, until });
    retention.ok_or_else(|| bad_response("the version's retention cannot be read"))
}

pub fn mode_name(mode: RetentionMode) -> &'static str {
    match mode {
        RetentionMode::Governance => "GOVERNANCE",
        RetentionMode::Compliance => "COMPLIANCE",
    }
}

/// Stores cut a date down to their own precision, which would shorten the retention.
pub fn round_up(flavor: Flavor, until: Timestamp) -> Timestamp {
    let unit = if matches!(flavor, Flavor::MinIO | Flavor::Aws) { Unit::Millisecond } else { Unit::Second };
    until.round(TimestampRound::new().smallest(unit).mode(RoundMode::Ceil)).unwrap_or(until)
}

/// Content headers, user metadata and tags.
pub fn to_headers(attributes: &Attributes) -> Result<Vec<(HeaderName, HeaderValue)>> {
    let content = attributes.headers.iter().filter(|(name, _)| CONTENT_HEADERS.contains(&name.as_str()));
    let metadata = attributes.metadata.iter().map(|(name, value)| (format!("{METADATA_PREFIX}{name}"), value));
    let pairs: Vec<_> =
        attributes.tags.iter().map(|(name, value)| format!("{}={}", encode(name), encode(value))).collect();
    let query = pairs.join("&");
    let tags = (!pairs.is_empty()).then(|| ("x-amz-tagging".to_owned(), &query));
    let headers =
        content.map(|(name, value)| (name.clone(), value)).chain(metadata).chain(tags).map(|(name, value)| {
            let bytes: Vec<u8> = value.chars().map(u8::try_from).collect::<std::result::Result<_, _>>().ok()?;
            Some((name.try_into().ok()?, bytes.try_into().ok()?))
        });
    headers.collect::<Option<_>>().ok_or_else(|| rejected("the version has a header that HTTP cannot carry"))
}

/// The SDK signs text with its runs of spaces folded. Stores fold tabs too, and those written in Go all of Unicode's
/// white space. So such a value is signed folded and sent as it is. One that is not text goes unsigned.
pub fn add_headers(call: &mut Call, flavor: Flavor, attributes: &Attributes) -> Result<()> {
    let is_go = matches!(flavor, Flavor::MinIO | Flavor::SeaweedFS);
    for (name, value) in to_headers(attributes)? {
        let folded = std::str::from_utf8(value.as_bytes()).ok().map(|text| {
            let words = text.split(|letter: char| letter.is_whitespace() && (is_go || letter.is_ascii()));
            words.filter(|word| !word.is_empty()).collect::<Vec<_>>().join(" ")
        });
        if folded.as_deref().map(str::as_bytes) != Some(value.as_bytes()) {
            call.extras.verbatim.push((name.clone(), value));
        }
        call.extras.headers.extend(folded.map(|folded| (name.to_string(), folded)));
    }
    Ok(())
}

/// Undoes form encoding, in which `+` is a space.
pub fn decode(text: &str) -> Option<String> {
    percent_decode_str(&text.replace('+', " ")).decode_utf8().ok().map(String::from)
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

pub fn tagging(tags: &Tags) -> Result<Tagging> {
    let set = tags.iter().map(|(name, value)| Tag::builder().key(name).value(value).build());
    set.collect::<std::result::Result<_, _>>()
        .and_then(|set| Tagging::builder().set_tag_set(Some(set)).build())
        .map_err(|_| rejected("the tags cannot be sent"))
}

pub fn unquote(etag: &str) -> String {
    etag.trim_matches('"').to_owned()
}
