//! The `Store` traits over S3. `connect` takes an endpoint and keys, and finds out what kind of store is there.
//!
//! Imports point down: the traits, one file each; `vendor`, which corrects a store's answers; `protocol`, which is
//! plain S3; and `client`, which signs and sends one request.

mod admin;
mod buckets;
mod client;
mod documents;
mod failure;
mod identity;
mod lister;
#[cfg(test)]
mod mock_tests;
#[cfg(test)]
mod parser_tests;
mod probe;
mod protocol;
mod reader;
#[cfg(test)]
pub(super) mod real;
mod remover;
mod vendor;
mod writer;
mod xml;

use std::sync::Arc;

use async_trait::async_trait;
use jiff::Timestamp;

pub use self::client::tls_config;
use self::client::{Client, Request};
pub use self::identity::{Credentials, IdentityError, PodIdentity};
pub use self::probe::probe;
use self::probe::{Canary, adapt};
use self::protocol::uploads::FirstSeen;
use self::protocol::{View, objects};
use self::vendor::{Kind, Vendor};
pub use self::xml::Element;
use super::filer::Filer;
pub use super::filer::{FilerTls, Filers};
use super::{Backend, Bucket, Capabilities, Limiter, MAX_BATCH, Result, Store};
use crate::api::Flavor;
use crate::api::probe::Answers;
use crate::cancel::Cancellation;
use crate::core::history::Entry;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Connection {
    /// The pool's name.
    pub name: String,
    pub endpoint: String,
    pub region: String,
    pub virtual_host: bool,
    /// `None`: find it out.
    pub flavor: Option<Flavor>,
    pub credentials: Credentials,
    /// PEM certificates, trusted in place of the system's.
    pub ca_bundle: Option<Vec<u8>>,
    pub filers: Option<Filers>,
}

#[derive(Clone)]
struct S3 {
    name: Arc<str>,
    endpoint: Arc<str>,
    view: View,
    vendor: Arc<dyn Vendor>,
    first_seen: Arc<FirstSeen>,
    canary: Arc<Canary>,
}

/// Fails with `InvalidCredentials` for wrong keys, `Unreachable` for an endpoint that is down,
/// `BadResponse` for one that is not S3, and `Rejected` for a URL or CA bundle that cannot be used.
/// The store is relied on only as far as the `answers` of its probe allow.
pub async fn connect(connection: Connection, answers: &Answers, limiter: Arc<Limiter>) -> Result<Arc<dyn Backend>> {
    Ok(Arc::new(S3::connect(connection, limiter).await?.knowing(answers)))
}

#[cfg(test)]
pub(super) fn dialect(flavor: crate::api::Flavor) -> &'static super::dialect::Dialect {
    vendor::kind(flavor).dialect
}

impl S3 {
    async fn connect(connection: Connection, limiter: Arc<Limiter>) -> Result<Self> {
        let first = |filers: &Filers| Some(Filer::new(filers.addresses.first()?, filers.tls.as_ref()));
        let filer = connection.filers.as_ref().and_then(first).transpose()?;
        let (mut client, reply) = Client::connect(&connection).await?;
        let Kind { dialect, new, .. } = match connection.flavor {
            Some(flavor) => vendor::kind(flavor),
            None => vendor::detect(&client, &reply).await?,
        };
        (client.limiter, client.skew_window) = (limiter, dialect.skew_window);
        Ok(Self {
            name: connection.name.as_str().into(),
            endpoint: connection.endpoint.trim_end_matches('/').into(),
            view: View { client, dialect: **dialect, page_size: MAX_BATCH, bare: false, strict: false },
            vendor: new(&connection, filer),
            first_seen: Arc::default(),
            canary: Arc::new(Canary::new(&Answers::default())),
        })
    }

    fn knowing(mut self, answers: &Answers) -> Self {
        (self.view.dialect, self.canary) = (adapt(self.view.dialect, answers), Arc::new(Canary::new(answers)));
        self
    }

    fn with(&self, change: impl FnOnce(&mut View)) -> Arc<Self> {
        let mut store = self.clone();
        change(&mut store.view);
        Arc::new(store)
    }

    /// The entry with this id, or the current one, without attributes.
    async fn head(&self, bucket: &Bucket, key: &str, id: Option<&str>) -> Result<Option<Entry>> {
        let reply = objects::head(&self.view, bucket, key, id).await?;
        self.vendor.described(&self.view, bucket, key, id, &reply).await
    }
}

#[async_trait]
impl Store for S3 {
    fn name(&self) -> &str {
        &self.name
    }

    fn capabilities(&self) -> Capabilities {
        let can = self.view.dialect.capabilities();
        Capabilities { lists_every_key: can.lists_every_key || self.vendor.has_filer(), ..can }
    }

    fn endpoint(&self) -> Option<&str> {
        Some(&self.endpoint)
    }

    fn concurrency(&self) -> usize {
        self.view.client.fan_out()
    }

    fn streams(&self) -> usize {
        self.view.client.limiter.streams()
    }

    fn bare_if(&self, bare: bool) -> Arc<dyn Store> {
        self.with(|view| view.bare = bare)
    }

    async fn now(&self, bucket: &str) -> Result<Timestamp> {
        self.view.client.now(bucket).await
    }

    /// A store looks the key up before it checks the signature, so it tells this of a request with no true secret.
    async fn objection_to_key(&self, id: &str, region: &str) -> Result<Option<&'static str>> {
        let reply = self.view.client.ask(Request::list_buckets(1).in_name_of(id, region)).await?;
        if reply.status >= 500 {
            reply.check()?;
        }
        let Ok(error) = reply.any_xml() else { return Ok(None) };
        Ok(match error.get("Code") {
            Some("InvalidAccessKeyId") => Some("is unknown there"),
            Some("AccessDenied") if error.get("Message").is_some_and(|text| text.contains("No such key")) => {
                Some("is unknown there")
            }
            Some("AuthorizationHeaderMalformed") => Some("signs for another region"),
            _ => None,
        })
    }
}

impl Backend for S3 {
    fn until(&self, cancel: Cancellation) -> Arc<dyn Backend> {
        self.with(|view| view.client.cancel = cancel)
    }

    fn strict(&self) -> Arc<dyn Backend> {
        self.with(|view| view.strict = true)
    }
}
