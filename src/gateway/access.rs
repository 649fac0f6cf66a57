//! Keeps access from widening because the store sees the gateway's connection and not the client's.

use std::net::IpAddr;
use std::time::Duration;

use http::{HeaderMap, HeaderValue};

use super::answer::Fault;
use super::links::Link;
use super::memo::Memo;
use super::switchboard::Place;
use crate::api::Flavor;
use crate::core::routing::{ConnectionTests, connection_tests};
use crate::store::{BucketConfig, ErrorKind};

const FORWARDED_FOR: &str = "x-forwarded-for";
const FORWARDED_PROTO: &str = "x-forwarded-proto";
const ADDRESSES: [&str; 3] = [FORWARDED_FOR, "x-real-ip", "forwarded"];
/// A policy that is written through this replica counts at once.
const POLICY_LIFE: Duration = Duration::from_secs(5);

/// A hold may be waiting for the write that asks.
const PATIENCE: Duration = Duration::from_secs(2);

/// The client's end of a connection.
#[derive(Clone)]
pub struct Peer {
    address: HeaderValue,
    /// Whether the client's address is on a private network, and whether the gateway's own is.
    is_private: [bool; 2],
    is_encrypted: bool,
}

fn is_private(address: IpAddr) -> bool {
    match address.to_canonical() {
        IpAddr::V4(address) => address.is_private() || address.is_loopback() || address.is_link_local(),
        IpAddr::V6(address) => address.is_unique_local() || address.is_loopback() || address.is_unicast_link_local(),
    }
}

impl Peer {
    /// The client's address, and the gateway's.
    pub fn new(ends: [IpAddr; 2], is_encrypted: bool) -> Self {
        let address = ends[0].to_canonical().to_string().try_into().expect("an address is plain text");
        Self { address, is_private: ends.map(is_private), is_encrypted }
    }

    /// Tells the store of the client, as any proxy does. What the peer says of a client of its own stands where the
    /// store would have believed it: MinIO believes anyone, and SeaweedFS a private network.
    pub fn introduce(&self, headers: &mut HeaderMap, flavor: Option<Flavor>) {
        if !self.is_private[0] && flavor != Some(Flavor::MinIO) {
            ADDRESSES.into_iter().chain([FORWARDED_PROTO]).for_each(|name| drop(headers.remove(name)));
        }
        if !ADDRESSES.into_iter().any(|name| headers.contains_key(name)) {
            headers.insert(FORWARDED_FOR, self.address.clone());
        }
        headers.entry(FORWARDED_PROTO).or_insert(HeaderValue::from_static(if self.is_encrypted {
            "https"
        } else {
            "http"
        }));
    }

    /// What this pool would get wrong about the connection, in the client's favour.
    pub fn misjudged_by(&self, link: &Link, flavor: Option<Flavor>) -> ConnectionTests {
        let is_believed = flavor.is_some_and(Flavor::takes_forwarded_address)
            && (self.is_private[1] || flavor == Some(Flavor::MinIO));
        ConnectionTests { address: !is_believed, encryption: link.upstream.is_encrypted() && !self.is_encrypted }
    }
}

pub struct Policies(Memo<(Place, String), ConnectionTests>);

impl Default for Policies {
    fn default() -> Self {
        Self(Memo::new(POLICY_LIFE))
    }
}

impl Policies {
    /// Refuses a bucket whose policy tests what this pool would misjudge.
    pub async fn check(
        &self,
        link: &Link,
        misjudged: ConnectionTests,
        place: &Place,
        bucket: &str,
    ) -> Result<(), Fault> {
        if bucket.is_empty() || misjudged == ConnectionTests::default() {
            return Ok(());
        }
        let key = (place.clone(), bucket.to_owned());
        let tests = match self.0.get(&key) {
            Some(tests) => tests,
            None => {
                let reading = async { link.store().await?.bucket_config(bucket, BucketConfig::Policy).await };
                let policy = match Box::pin(tokio::time::timeout(PATIENCE, reading))
                    .await
                    .map_err(|_| Fault::PolicyUnreadable)?
                {
                    // The second is for a name that no bucket can have, such as that of MinIO's own API.
                    Err(error) if matches!(error.kind, ErrorKind::NoSuchBucket | ErrorKind::Rejected) => None,
                    policy => policy.map_err(|_| Fault::PolicyUnreadable)?,
                };
                self.0.put(key, policy.as_deref().map(connection_tests).unwrap_or_default())
            }
        };
        let widens = (misjudged.address && tests.address) || (misjudged.encryption && tests.encryption);
        if widens { Err(Fault::PolicyTestsConnection) } else { Ok(()) }
    }

    pub fn forget(&self, place: &Place, bucket: &str) {
        self.0.forget(&(place.clone(), bucket.to_owned()));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_peer_speaks_for_another_client_only_where_the_store_would_have_believed_it() {
        for (peer, flavor, claimed, expected) in [
            ("203.0.113.9", Flavor::SeaweedFS, true, "203.0.113.9"),
            ("::ffff:203.0.113.9", Flavor::SeaweedFS, true, "203.0.113.9"),
            ("203.0.113.9", Flavor::MinIO, true, "10.1.1.1"),
            ("10.0.0.7", Flavor::SeaweedFS, true, "10.1.1.1"),
            ("10.0.0.7", Flavor::MinIO, false, "10.0.0.7"),
        ] {
            let mut headers = HeaderMap::new();
            headers.extend(
                claimed.then_some((
                    FORWARDED_FOR.parse::<http::HeaderName>().unwrap(),
                    HeaderValue::from_static("10.1.1.1"),
                )),
            );
            Peer::new([peer.parse().unwrap(); 2], false).introduce(&mut headers, Some(flavor));
            assert_eq!(headers[FORWARDED_FOR], expected, "{peer} {flavor}");
        }
    }
}
