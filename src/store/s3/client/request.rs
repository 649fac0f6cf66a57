//! One request, before it is addressed and signed.

use std::fmt::Write;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use http::header::{CONTENT_LENGTH, HOST, USER_AGENT};
use http::{HeaderMap, HeaderName, HeaderValue, Method};
use http_body::Body;
use http_body_util::Full;
use jiff::Timestamp;
use md5::{Digest, Md5};
use sha2::Sha256;

use super::body::{LARGE_BYTES, Outgoing, STALL_TIMEOUT};
use super::connector::Payload;
use super::endpoint::{Endpoint, Resource, encode};
use super::signer::{PAYLOAD_HASH, Signer};
use crate::store::dialect::Spaces;
use crate::store::lifetime::WRITE_TIMEOUT;
use crate::store::limiter::Slot;
use crate::store::s3::identity::Credentials;

/// For listings, batches of deletes and the completion of an upload.
const LONG_TIMEOUT: Duration = Duration::from_secs(120);
/// Far more than any store takes, and fewer than would overflow a `HeaderMap`.
const MAX_HEADERS: usize = 10_000;
const AGENT: &str = concat!("sluice/", env!("CARGO_PKG_VERSION"));
const HASH_OF_NOTHING: &str = "e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855";

pub struct Request<'a> {
    /// S3's name for it, by which its errors are classed and shown.
    pub(super) operation: &'static str,
    method: Method,
    resource: Resource<'a>,
    query: String,
    headers: HeaderMap,
    pub(super) payload: Payload,
    /// It was given a value that it cannot carry, and is never sent.
    malformed: bool,
    /// The store is to refuse it once its lifetime is over.
    pub(super) expires: bool,
    pub(super) patience: Duration,
    /// Its answer is a large object's bytes.
    pub(super) is_bulk: bool,
    /// The time in the signature, where that is not the present.
    pub(super) signed_at: Option<Timestamp>,
    pub spaces: Spaces,
    /// In place of the pool's.
    signer: Option<Box<Signer>>,
    /// A slot taken beforehand, by a request whose headers depend on when it leaves.
    pub slot: Option<Slot>,
}

impl<'a> Request<'a> {
    pub fn new(operation: &'static str, method: Method, resource: Resource<'a>) -> Self {
        let write = !method.is_safe();
        Self {
            operation,
            method,
            resource,
            query: String::new(),
            headers: HeaderMap::with_capacity(12),
            payload: Payload::Left(Full::default()),
            malformed: false,
            expires: write,
            patience: if write { WRITE_TIMEOUT } else { STALL_TIMEOUT },
            is_bulk: false,
            signed_at: None,
            spaces: Spaces::Folded,
            signer: None,
            slot: None,
        }
    }

    pub fn get(operation: &'static str, resource: Resource<'a>) -> Self {
        Self::new(operation, Method::GET, resource)
    }

    /// AWS refuses it without a page size in an account whose quota is over 10,000 buckets.
    pub fn list_buckets(page_size: usize) -> Self {
        Self::get("ListBuckets", Resource::Path("/")).query("max-buckets", &*page_size.to_string())
    }

    pub(super) fn is_write(&self) -> bool {
        !self.method.is_safe()
    }

    /// For a write that can change nothing that a client sees, however late it lands.
    pub fn lasting(self) -> Self {
        Self { expires: false, ..self }
    }

    #[cfg(test)]
    pub fn signed_at(self, time: Timestamp) -> Self {
        Self { signed_at: Some(time), ..self }
    }

    /// Names someone else's access key. The secret is made up, so the store refuses it.
    pub fn in_name_of(self, id: &str, region: &str) -> Self {
        let secret_access_key = uuid::Uuid::new_v4().to_string();
        let keys = Credentials::Keys { access_key_id: id.to_owned(), secret_access_key, session_token: None };
        Self { signer: Some(Box::new(Signer::new(keys, region))), ..self }
    }

    pub fn long(self) -> Self {
        Self { patience: LONG_TIMEOUT, ..self }
    }

    /// For a read of so many of an object's bytes.
    pub fn expecting(self, size: u64) -> Self {
        Self { is_bulk: size > LARGE_BYTES, ..self }
    }

    /// A parameter with no value, such as `tagging`.
    pub fn flag(mut self, name: &str) -> Self {
        self.query.extend([if self.query.is_empty() { "" } else { "&" }, name]);
        self
    }

    /// Adds nothing for `None`.
    pub fn query<'v>(mut self, name: &str, value: impl Into<Option<&'v str>>) -> Self {
        if let Some(value) = value.into() {
            self = self.flag(name);
            self.malformed |= write!(self.query, "={}", encode(value)).is_err();
        }
        self
    }

    /// With an empty id, a request about an upload would be about the object.
    pub fn upload(mut self, id: &str) -> Self {
        self.malformed |= id.is_empty();
        self.query("uploadId", id)
    }

    /// Sets nothing for `None`. The name is in lower case.
    pub fn header<'v>(mut self, name: &'static str, value: impl Into<Option<&'v str>>) -> Self {
        match value.into().map(str::as_bytes).map(HeaderValue::from_bytes) {
            Some(Ok(value)) => return self.exact_header(HeaderName::from_static(name), value),
            Some(Err(_)) => self.malformed = true,
            None => {}
        }
        self
    }

    pub fn exact_header(mut self, name: HeaderName, value: HeaderValue) -> Self {
        self.malformed |= self.headers.len() >= MAX_HEADERS;
        if !self.malformed {
            self.headers.insert(name, value);
        }
        self
    }

    pub fn md5(self, digest: Option<[u8; 16]>) -> Self {
        self.header("content-md5", digest.map(|digest| BASE64_STANDARD.encode(digest)).as_deref())
    }

    /// A small body, which is signed. Most stores want its Content-MD5 too.
    pub fn document(self, content_type: &str, document: impl Into<Bytes>) -> Self {
        let document: Bytes = document.into();
        if document.is_empty() {
            return self;
        }
        let request = (self.header("content-type", content_type).md5(Some(Md5::digest(&document).into())))
            .header(PAYLOAD_HASH, &*hex::encode(Sha256::digest(&document)));
        Self { payload: Payload::Left(Full::new(document)), ..request }
    }

    /// `inner` is XML already.
    pub fn xml(self, root: &str, inner: &str) -> Self {
        let document = format!("<{root} xmlns=\"http://s3.amazonaws.com/doc/2006-03-01/\">{inner}</{root}>");
        self.document("application/xml", document)
    }

    /// An object's bytes. They go unsigned, which saves hashing each a second time.
    pub fn body(self, body: Outgoing) -> Self {
        Self { payload: Payload::Right(body), ..self.header(PAYLOAD_HASH, "UNSIGNED-PAYLOAD") }
    }

    /// `None` if it cannot be sent.
    pub(super) fn signed(self, endpoint: &Endpoint, signer: &Signer) -> Option<http::Request<Payload>> {
        let Self { method, mut headers, payload, .. } = self;
        let uri = endpoint.uri(self.resource, &self.query).filter(|_| !self.malformed)?;
        headers.insert(HOST, HeaderValue::from_str(uri.authority()?.as_str()).ok()?);
        headers.entry(PAYLOAD_HASH).or_insert(HeaderValue::from_static(HASH_OF_NOTHING));
        if matches!(method, Method::PUT | Method::POST) {
            headers.insert(CONTENT_LENGTH, payload.size_hint().exact()?.into());
        }
        let mut request = http::Request::new(payload);
        (*request.method_mut(), *request.uri_mut(), *request.headers_mut()) = (method, uri, headers);
        let signer = self.signer.as_deref().unwrap_or(signer);
        signer.sign(&mut request, self.signed_at.unwrap_or_else(Timestamp::now), self.spaces)?;
        // hyper adds it on HTTP/1. On HTTP/2 it would repeat `:authority`, which nginx refuses.
        request.headers_mut().remove(HOST);
        // Proxies rewrite this one, so it goes unsigned.
        request.headers_mut().insert(USER_AGENT, HeaderValue::from_static(AGENT));
        Some(request)
    }
}

#[cfg(test)]
mod tests {
    use http::header::AUTHORIZATION;

    use super::*;

    #[test]
    fn the_host_is_signed_but_left_for_the_connection_to_name() {
        let keys =
            Credentials::Keys { access_key_id: "id".into(), secret_access_key: "secret".into(), session_token: None };
        let endpoint = Endpoint::new("https://store.invalid", false).unwrap();
        let request = Request::get("ListBuckets", Resource::Path("/"));
        let signed = request.signed(&endpoint, &Signer::new(keys, "us-east-1")).unwrap();
        assert!(signed.headers()[AUTHORIZATION].to_str().unwrap().contains("SignedHeaders=host;"));
        assert!(!signed.headers().contains_key(HOST));
    }
}
