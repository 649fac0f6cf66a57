//! What an S3 request is about, from its head. Nothing here changes the request.
//!
//! Where stores differ in how they read one, it counts as whichever changes more.

pub mod bodies;
#[cfg(test)]
mod tests;

use std::borrow::Cow;

use http::request::Parts;
use http::{HeaderMap, Method, header};
use percent_encoding::percent_decode;

use super::switchboard::Effect;
use crate::core::history::NULL_ID;
use crate::core::routing::protocol::Change;

/// Each makes a request about one key reach others.
const WIDENING: [&str; 4] =
    ["x-amz-meta-snowball-auto-extract", "x-minio-force-delete", "x-amz-rename-source", "renameobject"];
const BUCKET_SETTINGS: [&str; 5] = ["cors", "encryption", "lifecycle", "policy", "tagging"];
const OBJECT_SETTINGS: [&str; 4] = ["tagging", "retention", "legal-hold", "acl"];

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Operation {
    /// Empty if it names none.
    pub bucket: String,
    pub key: String,
    pub kind: Kind,
    /// The bucket and the key.
    pub copies_from: Option<(String, String)>,
    pub names_version: bool,
    /// The access key id, and the region if the signature has one.
    pub signer: Option<(String, String)>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Kind {
    #[default]
    Read,
    /// A later page of a listing.
    Page(Cursor),
    /// It concerns an unfinished upload, with this id, and no object.
    Upload(String),
    CompleteUpload(String),
    CreateBucket,
    /// Its keys are in its body.
    DeleteObjects,
    /// The same.
    Form,
    Write(Effect),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Cursor {
    /// Only the store that gave it knows what it means.
    Token(String),
    /// A key, with a version id if there is one. A store may have added to the key.
    Marker(String, Option<String>),
}

struct Query<'a>(Vec<(Cow<'a, str>, Cow<'a, str>)>);

impl Query<'_> {
    fn get(&self, name: &str) -> Option<&str> {
        self.0.iter().find(|(own, _)| own == name).map(|(_, value)| &**value)
    }

    fn filled(&self, name: &str) -> Option<String> {
        self.get(name).filter(|value| !value.is_empty()).map(str::to_owned)
    }

    fn has(&self, name: &str) -> bool {
        self.get(name).is_some()
    }

    /// A presigned URL can carry a header as a parameter.
    fn or_header<'h>(&'h self, headers: &'h HeaderMap, name: &str) -> Option<&'h [u8]> {
        let own = || self.0.iter().find(|(own, _)| own.eq_ignore_ascii_case(name)).map(|(_, value)| value.as_bytes());
        headers.get(name).map(|value| value.as_bytes()).or_else(own)
    }

    /// Whether it has nothing but a signature and these.
    fn has_only(&self, names: &[&str]) -> bool {
        self.0.iter().all(|(name, _)| {
            names.contains(&&**name)
                || matches!(&**name, "x-id" | "AWSAccessKeyId" | "Signature" | "Expires")
                || name.get(..6).is_some_and(|start| start.eq_ignore_ascii_case("x-amz-"))
        })
    }
}

/// The bucket and the key in a path, and whether they are text.
fn split(path: &[u8], bucket: Option<&str>) -> (String, String, bool) {
    let bytes = Cow::from(percent_decode(path));
    let text = String::from_utf8_lossy(&bytes);
    let (bucket, key) = match bucket {
        Some(bucket) => (bucket, text.strip_prefix('/').unwrap_or(&text)),
        // To Ceph, `:name` is the bucket of the caller's own tenant.
        None => {
            let path = text.trim_start_matches('/');
            let (bucket, key) = path.split_once('/').unwrap_or((path, ""));
            (bucket.trim_start_matches(':'), key)
        }
    };
    (bucket.to_owned(), key.to_owned(), matches!(text, Cow::Borrowed(_)))
}

impl Operation {
    /// `host_bucket` is the bucket that the store finds in the `Host` header, if any.
    pub fn of(head: &Parts, host_bucket: Option<&str>) -> Self {
        let query = Query(form_urlencoded::parse(head.uri.query().unwrap_or_default().as_bytes()).collect());
        let (bucket, key, is_text) = split(head.uri.path().as_bytes(), host_bucket);
        let copy_source = query.or_header(&head.headers, "x-amz-copy-source").filter(|_| head.method == Method::PUT);
        let copies_from = copy_source.map(|source| split(source, None)).map(|(bucket, key, _)| (bucket, key));
        let is_id = |id: &str| !id.is_empty() && id != NULL_ID;
        let copied_id = copies_from.as_ref().and_then(|(_, key)| Some(key.rsplit_once("?versionId=")?.1));
        let names_version = query.get("versionId").into_iter().chain(copied_id).any(is_id);
        let is_wide = !is_text || WIDENING.iter().any(|name| query.or_header(&head.headers, name).is_some());
        let kind = match head.method {
            Method::GET | Method::HEAD | Method::OPTIONS => read(&key, &query),
            _ if is_wide => Kind::Write(Effect::Unknown),
            _ if key.is_empty() => bucket_write(head, &query),
            // SeaweedFS takes a form on any path, whatever the query.
            Method::POST if bodies::boundary(&head.headers).is_some() && !query.has("uploads") => {
                Kind::Write(Effect::Unknown)
            }
            _ => object_write(&head.method, &key, &query),
        };
        Self { signer: signer(&head.headers, &query), bucket, key, kind, copies_from, names_version }
    }

    /// Whether a store that keeps keys as paths would take it out of its bucket.
    pub fn climbs(&self) -> bool {
        let places = self.copies_from.iter().map(|(bucket, key)| (bucket, key)).chain([(&self.bucket, &self.key)]);
        places
            .into_iter()
            .any(|(bucket, key)| matches!(&**bucket, "." | "..") || bucket.contains('\\') || as_path(key).is_none())
    }
}

fn read(key: &str, query: &Query<'_>) -> Kind {
    if !key.is_empty() {
        return query.filled("uploadId").map_or(Kind::Read, Kind::Upload);
    }
    let marker = query.filled("key-marker").or_else(|| query.filled("marker"));
    let marker = marker.map(|key| Cursor::Marker(key, query.filled("version-id-marker")));
    query.filled("continuation-token").map(Cursor::Token).or(marker).map_or(Kind::Read, Kind::Page)
}

fn bucket_write(head: &Parts, query: &Query<'_>) -> Kind {
    let is_form = bodies::boundary(&head.headers).is_some();
    match head.method {
        Method::PUT if query.has_only(&[]) => Kind::CreateBucket,
        Method::PUT => Kind::Write(Effect::Settings),
        // SeaweedFS takes one for a setting that it does not know for DeleteBucket.
        Method::DELETE if BUCKET_SETTINGS.iter().any(|name| query.has(name)) => Kind::Write(Effect::Settings),
        Method::POST if query.has("delete") && query.has_only(&["delete"]) && !is_form => Kind::DeleteObjects,
        Method::POST if is_form && query.has_only(&[]) => Kind::Form,
        _ => Kind::Write(Effect::Unknown),
    }
}

fn object_write(method: &Method, key: &str, query: &Query<'_>) -> Kind {
    let is_number = |text: &str| !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit());
    let upload = query.filled("uploadId").filter(|_| query.has_only(&["uploadId", "partNumber"]));
    let is_edit = OBJECT_SETTINGS.iter().any(|name| query.has(name) && query.has_only(&[name, "versionId"]));
    let change = if query.has("versionId") && !is_edit { Change::Destroyed } else { Change::Written };
    match (method.clone(), upload) {
        // With no part number, MinIO takes it for a PutObject.
        (Method::PUT, Some(id)) if query.get("partNumber").is_some_and(is_number) => Kind::Upload(id),
        (Method::DELETE, Some(id)) => Kind::Upload(id),
        (Method::POST, Some(id)) => Kind::CompleteUpload(id),
        (Method::POST, _) if query.has("uploads") && query.has_only(&["uploads"]) => Kind::Write(Effect::Nothing),
        (Method::POST, _) if query.has("select") && query.has_only(&["select", "select-type"]) => Kind::Read,
        (Method::POST, _) if query.has("restore") => Kind::Write(effect_on([(key, Change::Written)])),
        (Method::PUT | Method::DELETE, _) => Kind::Write(effect_on([(key, change)])),
        _ => Kind::Write(Effect::Unknown),
    }
}

/// The key as SeaweedFS keeps it. `None` if it leads out of its bucket.
fn as_path(key: &str) -> Option<String> {
    let mut kept = Vec::new();
    for segment in key.split(['/', '\\']) {
        match segment {
            "" | "." => {}
            ".." => drop(kept.pop()?),
            name => kept.push(name),
        }
    }
    Some(kept.join("/") + if key.ends_with(['/', '\\']) && !kept.is_empty() { "/" } else { "" })
}

/// With each other name that a store may keep one of these keys under.
pub fn effect_on<'k>(keys: impl IntoIterator<Item = (&'k str, Change)>) -> Effect {
    let mut changed = Vec::new();
    for (key, change) in keys {
        let Some(path) = as_path(key) else { return Effect::Unknown };
        let mut names = vec![key, key.trim_start_matches('/'), &path];
        names.dedup();
        changed.extend(names.into_iter().filter(|name| !name.is_empty()).map(|name| (name.to_owned(), change)));
    }
    Effect::Keys(changed.into())
}

fn signer(headers: &HeaderMap, query: &Query<'_>) -> Option<(String, String)> {
    let Some(authorization) = headers.get(header::AUTHORIZATION) else {
        return query
            .get("X-Amz-Credential")
            .and_then(scoped)
            .or_else(|| Some((query.filled("AWSAccessKeyId")?, String::new())));
    };
    let authorization = authorization.to_str().ok()?;
    match authorization.split_once("Credential=") {
        Some((_, rest)) => scoped(rest.split(',').next()?.trim()),
        None => Some((authorization.strip_prefix("AWS ")?.rsplit_once(':')?.0.to_owned(), String::new())),
    }
}

/// From `id/day/region/s3/aws4_request`. The id can have slashes.
fn scoped(credential: &str) -> Option<(String, String)> {
    let mut fields = credential.rsplitn(5, '/').skip(2);
    let (region, id) = (fields.next()?, fields.nth(1)?);
    Some((id.to_owned(), region.to_owned()))
}
