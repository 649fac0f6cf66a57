//! Signs requests with Signature Version 4.
//!
//! aws-sigv4's own signer derives the day's key anew for each request, and folds white space as only AWS does.
//! So the canonical request is written here, and that crate does the cryptography.

use std::fmt::Write;

use aws_sigv4::sign::v4::{calculate_signature, generate_signing_key};
use http::header::AUTHORIZATION;
use http::{HeaderValue, Request};
use jiff::Timestamp;
use parking_lot::Mutex;
use sha2::{Digest, Sha256};

use crate::store::dialect::Spaces;
use crate::store::s3::identity::Credentials;

pub const PAYLOAD_HASH: &str = "x-amz-content-sha256";
const ALGORITHM: &str = "AWS4-HMAC-SHA256";

pub struct Signer {
    credentials: Credentials,
    pub region: String,
    last_key: Mutex<Option<SigningKey>>,
}

struct SigningKey {
    secret: String,
    day: String,
    bytes: [u8; 32],
}

impl Signer {
    pub fn new(credentials: Credentials, region: &str) -> Self {
        let region = if region == "aws-global" { "us-east-1" } else { region };
        Self { credentials, region: region.to_owned(), last_key: Mutex::default() }
    }

    pub fn keys(&self) -> Option<(&str, &str)> {
        let Credentials::Keys { access_key_id, secret_access_key, .. } = &self.credentials else { return None };
        Some((access_key_id, secret_access_key))
    }

    /// Signs every header that is text, and changes none. The request must have its `Host` and its `PAYLOAD_HASH`,
    /// and a URL that is escaped as `encode` does. `None` if there are no keys, or no header can carry them.
    pub fn sign<B>(&self, request: &mut Request<B>, time: Timestamp, spaces: Spaces) -> Option<()> {
        let held;
        let (id, secret, token) = match &self.credentials {
            Credentials::Keys { access_key_id, secret_access_key, session_token } => {
                (access_key_id.as_str(), secret_access_key.as_str(), session_token.as_deref())
            }
            Credentials::Pod(identity) => {
                held = identity.keys()?;
                (held.access_key_id(), held.secret_access_key(), held.session_token())
            }
        };
        let stamp = time.strftime("%Y%m%dT%H%M%SZ").to_string();
        request.headers_mut().insert("x-amz-date", HeaderValue::from_str(&stamp).ok()?);
        if let Some(token) = token {
            request.headers_mut().insert("x-amz-security-token", sensitive(token)?);
        }
        let (canonical, names) = canonical(request, spaces)?;
        let (day, _) = stamp.split_once('T')?;
        let scope = format!("{day}/{}/s3/aws4_request", self.region);
        let text = format!("{ALGORITHM}\n{stamp}\n{scope}\n{}", hex::encode(Sha256::digest(canonical)));
        let signature = calculate_signature(self.key(secret, day, time)?, text.as_bytes());
        let value = format!("{ALGORITHM} Credential={id}/{scope}, SignedHeaders={names}, Signature={signature}");
        request.headers_mut().insert(AUTHORIZATION, sensitive(&value)?);
        Some(())
    }

    fn key(&self, secret: &str, day: &str, time: Timestamp) -> Option<[u8; 32]> {
        let mut last = self.last_key.lock();
        if last.as_ref().is_none_or(|key| key.day != day || key.secret != secret) {
            let bytes = generate_signing_key(secret, time.into(), &self.region, "s3").as_ref().try_into().ok()?;
            *last = Some(SigningKey { secret: secret.to_owned(), day: day.to_owned(), bytes });
        }
        last.as_ref().map(|key| key.bytes)
    }
}

fn sensitive(text: &str) -> Option<HeaderValue> {
    let mut value = HeaderValue::from_bytes(text.as_bytes()).ok()?;
    value.set_sensitive(true);
    Some(value)
}

/// A header's value, as the store will see it.
fn push_value(text: &mut String, value: &str, spaces: Spaces) {
    let is_space = |letter: char| {
        letter.is_whitespace() && (matches!(spaces, Spaces::UnicodeFolded | Spaces::Kept) || letter.is_ascii())
    };
    let mut in_run = false;
    for letter in value.trim_matches(is_space).chars() {
        match spaces {
            _ if !is_space(letter) => text.push(letter),
            Spaces::Kept => text.push(letter),
            _ if in_run => {}
            Spaces::FirstOfEachRun => text.push(letter),
            Spaces::Folded | Spaces::UnicodeFolded => text.push(' '),
        }
        in_run = is_space(letter);
    }
}

/// The canonical request, and the names of the headers in it.
fn canonical<B>(request: &Request<B>, spaces: Spaces) -> Option<(String, String)> {
    let (mut text, mut names) = (String::with_capacity(1024), String::with_capacity(128));
    text.extend([request.method().as_str(), "\n", request.uri().path(), "\n"]);
    let pairs = request.uri().query().into_iter().flat_map(|query| query.split('&'));
    let mut pairs: Vec<_> = pairs.map(|pair| pair.split_once('=').unwrap_or((pair, ""))).collect();
    pairs.sort_unstable();
    for (index, (name, value)) in pairs.into_iter().enumerate() {
        text.extend([if index == 0 { "" } else { "&" }, name, "=", value]);
    }
    let headers = request.headers().iter();
    let mut headers: Vec<_> =
        headers.filter_map(|(name, value)| Some((name.as_str(), str::from_utf8(value.as_bytes()).ok()?))).collect();
    headers.sort_unstable();
    for (name, value) in headers {
        names.extend([if names.is_empty() { "" } else { ";" }, name]);
        text.extend(["\n", name, ":"]);
        push_value(&mut text, value, spaces);
    }
    write!(text, "\n\n{names}\n{}", request.headers().get(PAYLOAD_HASH)?.to_str().ok()?).ok()?;
    Some((text, names))
}

#[cfg(test)]
mod tests {
    use aws_sigv4::http_request::{self as aws, SignableBody, SignableRequest, SigningSettings};
    use aws_sigv4::sign::v4::SigningParams;

    use super::*;

    fn signed_by_aws(url: &str, headers: &[(&str, &str)], time: Timestamp) -> String {
        let mut settings = SigningSettings::default();
        settings.percent_encoding_mode = aws::PercentEncodingMode::Single;
        settings.uri_path_normalization_mode = aws::UriPathNormalizationMode::Disabled;
        let keys =
            aws_credential_types::Credentials::new("id", "secret", Some("token".to_owned()), None, "test").into();
        let params = SigningParams::builder().identity(&keys).region("eu-west-1").name("s3").time(time.into());
        let request = SignableRequest::new("PUT", url, headers.iter().copied(), SignableBody::UnsignedPayload).unwrap();
        let signed = aws::sign(request, &params.settings(settings).build().unwrap().into()).unwrap();
        signed.output().headers().find(|(name, _)| *name == "authorization").unwrap().1.to_owned()
    }

    #[test]
    fn signatures_equal_those_of_aws_sigv4_from_one_day_to_the_next() {
        let session_token = Some("token".to_owned());
        let keys = Credentials::Keys { access_key_id: "id".into(), secret_access_key: "secret".into(), session_token };
        let signer = Signer::new(keys, "eu-west-1");
        let headers = [
            ("x-amz-meta-a-b", " two  words\u{3000}é "),
            ("x-amz-meta-a", ""),
            ("host", "store.invalid:9000"),
            (PAYLOAD_HASH, "UNSIGNED-PAYLOAD"),
        ];
        for (path, time) in [
            ("/", "2026-01-01T23:59:59.9Z"),
            ("/b/../k//%20%2B?versionId=a%26b&tagging", "2026-01-02T00:00:00Z"),
            ("/b/?events=z&events=a&key-marker=%C3%A9&key=&versions", "2026-01-01T00:00:00Z"),
        ] {
            let (url, time) = (format!("http://store.invalid:9000{path}"), time.parse().unwrap());
            let request = headers
                .iter()
                .fold(Request::put(&url), |request, (name, value)| request.header(*name, value.as_bytes()));
            let mut request = request.header("x-amz-meta-not-text", &b"caf\xe9"[..]).body(()).unwrap();
            signer.sign(&mut request, time, Spaces::Folded).unwrap();
            assert_eq!(request.headers()[AUTHORIZATION].to_str().unwrap(), signed_by_aws(&url, &headers, time));
        }
    }
}
