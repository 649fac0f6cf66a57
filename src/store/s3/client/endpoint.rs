//! Turns a bucket and a key into a URL. A key is escaped and never normalised, so `b/../k` stays itself.

use std::fmt::Write;
use std::net::IpAddr;

use http::Uri;
use http::uri::Authority;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, PercentEncode, utf8_percent_encode};

use crate::store::{Result, rejected};

const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.').remove(b'~');
const RESERVED_IN_KEYS: &AsciiSet = &RESERVED.remove(b'/');

/// The escaping that a signature calls for.
pub fn encode(text: &str) -> PercentEncode<'_> {
    utf8_percent_encode(text, RESERVED)
}

/// What a request is about.
#[derive(Clone, Copy)]
pub enum Resource<'a> {
    /// A path on the endpoint itself, from its first `/`.
    Path(&'a str),
    Bucket(&'a str),
    /// A bucket and a key.
    Object(&'a str, &'a str),
}

pub struct Endpoint {
    pub tls: bool,
    /// Without the scheme's default port, as the `Host` header has it.
    authority: String,
    /// With no `/` at its end.
    base: String,
    virtual_host: bool,
}

impl Endpoint {
    pub fn new(url: &str, virtual_host: bool) -> Result<Self> {
        let endpoint = url.parse().ok().and_then(|uri| Self::of(&uri, virtual_host));
        endpoint
            .ok_or_else(|| rejected("the endpoint must be an http:// or https:// URL with no user name and no query"))
    }

    fn of(uri: &Uri, virtual_host: bool) -> Option<Self> {
        let (tls, default_port) = match uri.scheme_str()? {
            "http" => (false, 80),
            "https" => (true, 443),
            _ => return None,
        };
        let plain = |authority: &&Authority| !authority.as_str().contains('@') && !authority.host().is_empty();
        let given = uri.authority().filter(plain).filter(|_| uri.query().is_none())?;
        let host = given.host();
        let port: u16 = match given.as_str().strip_prefix(host)? {
            "" | ":" => default_port,
            rest => rest.strip_prefix(':')?.parse().ok()?,
        };
        Some(Self {
            tls,
            authority: if port == default_port { host.to_owned() } else { format!("{host}:{port}") },
            base: uri.path().trim_end_matches('/').to_owned(),
            virtual_host: virtual_host && host.trim_matches(['[', ']']).parse::<IpAddr>().is_err(),
        })
    }

    /// `None` if a name is missing, since the request would then be about the bucket or the whole store.
    pub fn uri(&self, resource: Resource, query: &str) -> Option<Uri> {
        let Self { authority, base, .. } = self;
        let mut url = String::with_capacity(256);
        url.push_str(if self.tls { "https://" } else { "http://" });
        let mut in_bucket = |bucket: &str, key: &str| {
            let key = utf8_percent_encode(key, RESERVED_IN_KEYS);
            match bucket.trim() {
                "" => None,
                _ if self.fits_host(bucket) => write!(url, "{bucket}.{authority}{base}/{key}").ok(),
                _ => write!(url, "{authority}{base}/{}/{key}", encode(bucket)).ok(),
            }
        };
        match resource {
            Resource::Object(_, "") => return None,
            Resource::Object(bucket, key) => in_bucket(bucket, key)?,
            Resource::Bucket(bucket) => in_bucket(bucket, "")?,
            Resource::Path(path) => url.extend([authority.as_str(), base, path]),
        }
        if !query.is_empty() {
            url.extend(["?", query]);
        }
        url.try_into().ok()
    }

    /// A wildcard certificate covers one label, so under TLS a name with dots goes in the path.
    fn fits_host(&self, bucket: &str) -> bool {
        let is_label = |label: &str| {
            (3..=63).contains(&label.len())
                && label.trim_matches('-') == label
                && label.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-'))
        };
        self.virtual_host && if self.tls { is_label(bucket) } else { bucket.split('.').all(is_label) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_bucket_is_in_the_host_only_where_the_pool_asks_for_that_and_a_host_can_hold_it() {
        for (endpoint, virtual_host, bucket, expected) in [
            ("http://store.invalid:9000", false, "logs", "http://store.invalid:9000/logs"),
            ("http://store.invalid:9000", true, "logs", "http://logs.store.invalid:9000"),
            ("https://store.invalid:443/s3/", true, "logs", "https://logs.store.invalid/s3"),
            ("http://store.invalid:443/s3", false, "logs", "http://store.invalid:443/s3/logs"),
            ("http://store.invalid", true, "old.logs", "http://old.logs.store.invalid"),
            ("https://store.invalid", true, "old.logs", "https://store.invalid/old.logs"),
            ("http://store.invalid", true, "Old/logs", "http://store.invalid/Old%2Flogs"),
            ("http://127.0.0.1:9000", true, "logs", "http://127.0.0.1:9000/logs"),
            ("http://[::1]:9000", true, "logs", "http://[::1]:9000/logs"),
        ] {
            let endpoint = Endpoint::new(endpoint, virtual_host).unwrap();
            let url = |resource, query| endpoint.uri(resource, query).unwrap().to_string();
            assert_eq!(url(Resource::Object(bucket, "a/b c"), ""), format!("{expected}/a/b%20c"));
            assert_eq!(url(Resource::Bucket(bucket), "versions"), format!("{expected}/?versions"));
        }
    }

    #[test]
    fn a_missing_name_or_a_bad_port_gives_no_url() {
        let endpoint = Endpoint::new("http://store.invalid", false).unwrap();
        for resource in [Resource::Object("logs", ""), Resource::Object("", "k"), Resource::Bucket(" ")] {
            assert_eq!(endpoint.uri(resource, ""), None);
        }
        for url in ["http://store.invalid:99999", "http://store.invalid:x", "http://:9000", "http://store.invalid?a"] {
            assert!(Endpoint::new(url, false).is_err(), "{url}");
        }
    }
}
