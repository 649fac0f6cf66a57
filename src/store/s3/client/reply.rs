//! A store's answer, and whether it is a success, a refusal or not S3's at all.

use bytes::Bytes;
use http::HeaderMap;
use jiff::Timestamp;
use jiff::fmt::rfc2822::DateTimeParser;

use crate::store::s3::failure::{Refusal, is_region};
use crate::store::s3::xml::Element;
use crate::store::{Result, StoreError, bad_response, rejected};

pub struct Reply {
    pub(super) operation: &'static str,
    pub(super) write: bool,
    /// This store puts a request id on its replies, so one with none is some proxy's.
    pub(super) identified: bool,
    pub(super) headers: HeaderMap,
    pub status: u16,
    pub body: Bytes,
}

impl Reply {
    /// `None` if it is missing, empty or not text.
    pub fn header(&self, name: &str) -> Option<&str> {
        str::from_utf8(self.headers.get(name)?.as_bytes()).ok().filter(|value| !value.is_empty())
    }

    pub fn headers(&self) -> impl Iterator<Item = (&str, &[u8])> {
        self.headers.iter().map(|(name, value)| (name.as_str(), value.as_bytes()))
    }

    pub fn date(&self, name: &str) -> Option<Timestamp> {
        DateTimeParser::new().parse_timestamp(self.header(name)?).ok()
    }

    pub fn content_length(&self) -> Result<u64> {
        self.header("content-length").and_then(|size| size.parse().ok()).ok_or_else(|| self.garbled())
    }

    pub fn is_success(&self) -> bool {
        (200..300).contains(&self.status)
    }

    pub fn request_id(&self) -> Option<&str> {
        self.header("x-amz-request-id")
    }

    pub(super) fn may_be_the_stores(&self) -> bool {
        !self.identified || self.request_id().is_some()
    }

    /// The store has refused the request for the time in its signature.
    pub(super) fn is_skewed(&self) -> bool {
        !self.is_success()
            && Element::parse(&self.body).is_some_and(|error| Refusal::from_element(self.status, &error).is_skewed())
    }

    /// The bucket's region, if the store has refused the request because that is not the pool's.
    pub fn other_region(&self) -> Option<&str> {
        let says_so = |error: Element| {
            matches!(error.get("Code"), Some("AuthorizationHeaderMalformed" | "IllegalLocationConstraintException"))
        };
        let refused = self.status == 301 || (self.status == 400 && Element::parse(&self.body).is_some_and(says_so));
        if !refused || self.operation == "ListBuckets" {
            return None;
        }
        self.header("x-amz-bucket-region").filter(|name| is_region(name))
    }

    /// The reply claims success but cannot be understood, so a write's outcome is open.
    pub fn garbled(&self) -> StoreError {
        let detail = format!("{} got HTTP {} with an answer that is not S3's", self.operation, self.status);
        StoreError { outcome_unknown: self.write && self.is_success(), ..bad_response(detail) }
    }

    /// The document, whose root must be `root`. A store can also put an error inside a 200.
    pub fn xml(&self, root: &str) -> Result<Element> {
        match self.any_xml()? {
            document if document.name == root => Ok(document),
            document if document.name == "Error" => Err(self.refused(Refusal::from_element(500, &document))),
            _ => Err(self.garbled()),
        }
    }

    /// For documents whose root stores name differently.
    pub fn any_xml(&self) -> Result<Element> {
        Element::parse(&self.body).ok_or_else(|| self.garbled())
    }

    fn refused(&self, refusal: Refusal) -> StoreError {
        let mut error = refusal.into_error(self.operation, self.write);
        if self.is_success() {
            error.detail += &format!(" (inside an HTTP {})", self.status);
        }
        error
    }

    /// The code in a refusal of an admin API, which answers in JSON.
    pub fn admin_code(&self) -> Option<String> {
        let error: serde_json::Value = serde_json::from_slice(&self.body).ok().filter(|_| !self.is_success())?;
        error["Code"].as_str().map(str::to_owned)
    }

    /// Fails unless it is an admin API's success. A proxy that keeps that API from us is no passing fault.
    pub fn check_admin(&self) -> Result<()> {
        match self.admin_code() {
            _ if (300..400).contains(&self.status) => Err(rejected(format!("{} was redirected", self.operation))),
            None if self.is_success() || self.status >= 500 => self.check(),
            code => Err(self.refused(Refusal { status: self.status, code: code.as_deref(), message: "" })),
        }
    }

    pub fn json<T: serde::de::DeserializeOwned>(&self) -> Result<T> {
        self.check_admin()?;
        // The parser's own message could quote a secret.
        serde_json::from_slice(&self.body)
            .map_err(|_| rejected(format!("{} got an answer in an unknown form", self.operation)))
    }

    /// Fails unless it is a success. A proxy's bare 404 proves nothing, so it is never `NotFound`.
    pub fn check(&self) -> Result<()> {
        if let Some(region) = self.other_region() {
            let (operation, status) = (self.operation, self.status);
            return Err(rejected(format!(
                "{operation} got HTTP {status}: the bucket is in region {region}, and needs a pool with that region and its endpoint"
            )));
        }
        let suspect = !self.is_success() || self.body.windows(7).take(256).any(|text| text == b"<Error>");
        let document = suspect.then(|| Element::parse(&self.body)).flatten().filter(|root| root.name == "Error");
        let status = if self.is_success() { 500 } else { self.status };
        let bodiless = || self.body.is_empty() && self.may_be_the_stores();
        match &document {
            Some(error) => Err(self.refused(Refusal::from_element(status, error))),
            None if self.is_success() => Ok(()),
            None if bodiless() || !(400..500).contains(&status) || matches!(status, 408 | 413 | 429) => {
                let message = self.header("x-minio-error-desc").unwrap_or_default();
                Err(self.refused(Refusal { status, code: self.header("x-minio-error-code"), message }))
            }
            None => Err(self.garbled()),
        }
    }
}
