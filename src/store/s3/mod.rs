//! The `Store` trait over S3. `connect` takes an endpoint and keys, and finds out what kind of store is there.

mod account;
mod attributes;
mod body;
mod buckets;
mod bundle;
mod client;
mod clock;
mod detect;
mod direct;
mod exchange;
mod extras;
mod failure;
mod hidden;
mod hints;
mod identity;
mod lifetime;
mod listing;
mod locks;
mod minio;
#[cfg(test)]
mod mock_tests;
#[cfg(test)]
mod parser_tests;
mod reads;
#[cfg(test)]
pub(super) mod real;
mod removal;
mod rows;
mod seaweedfs;
mod store;
mod uploads;
mod writes;
mod xml;

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use self::exchange::Call;
pub use self::identity::{IdentityError, PodIdentity};
use super::{Backend, ErrorKind, Limiter, MAX_BATCH, Result, Store};
use crate::api::Flavor;
use crate::cancel::Cancellation;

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

#[derive(Clone, PartialEq, Eq)]
pub enum Credentials {
    Keys { access_key_id: String, secret_access_key: String, session_token: Option<String> },
    Pod(PodIdentity),
}

impl fmt::Debug for Credentials {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str("Credentials")
    }
}

/// The SeaweedFS filers behind the endpoint.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Filers {
    /// Each is `host:port`, with the gRPC port.
    pub addresses: Vec<String>,
    pub tls: Option<FilerTls>,
}

#[derive(Clone, PartialEq, Eq)]
pub struct FilerTls {
    /// PEM certificates, trusted in place of the system's.
    pub ca: Option<Vec<u8>>,
    /// Our certificate and key, in PEM.
    pub identity: Option<(Vec<u8>, Vec<u8>)>,
}

impl fmt::Debug for FilerTls {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str("FilerTls")
    }
}

#[derive(Clone)]
struct S3 {
    name: Arc<str>,
    flavor: Flavor,
    region: Arc<str>,
    sdk: aws_sdk_s3::Client,
    direct: Arc<direct::Direct>,
    limiter: Arc<Limiter>,
    cancel: Cancellation,
    /// Listings need not carry attributes.
    bare: bool,
    /// The gateway never stands in for a named filer.
    strict: bool,
    /// The store puts `x-amz-request-id` on its replies.
    identified: bool,
    /// The most entries asked for in one listing request.
    page_size: usize,
    shortcut: Option<Arc<seaweedfs::Shortcut>>,
    learnt: Arc<Learnt>,
}

/// What replies have shown, shared by every task's view of the store.
#[derive(Default)]
struct Learnt {
    account: account::Account,
    clock: clock::Clock,
    /// MinIO answered the last inspect call.
    inspects: AtomicBool,
    lifetimes: lifetime::Lifetimes,
    listings: minio::ListingTrust,
    uploads: uploads::FirstSeen,
}

/// Fails with `InvalidCredentials` for wrong keys, `Unreachable` for an endpoint that is down,
/// `BadResponse` for one that is not S3, and `Rejected` for a URL or CA bundle that cannot be used.
pub async fn connect(connection: Connection, limiter: Arc<Limiter>) -> Result<Arc<dyn Backend>> {
    Ok(Arc::new(S3::connect(connection, limiter).await?))
}

impl S3 {
    async fn connect(connection: Connection, limiter: Arc<Limiter>) -> Result<Self> {
        let (sdk, direct) = client::build(&connection)?;
        let mut store = Self {
            name: connection.name.as_str().into(),
            flavor: Flavor::Generic,
            region: connection.region.as_str().into(),
            sdk,
            direct: Arc::new(direct),
            // The probe must not queue behind the pool's running work.
            limiter: Limiter::new(super::Limits::default()),
            cancel: Cancellation::default(),
            bare: false,
            strict: false,
            identified: false,
            page_size: MAX_BATCH,
            shortcut: connection.filers.as_ref().map(seaweedfs::Shortcut::new).transpose()?.flatten().map(Arc::new),
            learnt: Arc::new(Learnt { account: account::Account::of(&connection.credentials), ..Learnt::default() }),
        };
        let reply = store.ask(Call::read("ListBuckets"), store.sdk.list_buckets().send()).await?;
        store.identified = reply.header("x-amz-request-id").is_some();
        let known = connection.flavor.or_else(|| detect::from_bucket_list(&reply));
        if reply.body.is_empty() && (400..500).contains(&reply.status) {
            return Err(reply.garbled());
        }
        match reply.checked(true).and_then(|reply| reply.xml("ListAllMyBucketsResult")) {
            Err(error) if error.kind != ErrorKind::AccessDenied => return Err(error),
            _ => {}
        }
        let flavor = match known {
            Some(flavor) => flavor,
            None => store.flavor_from_error().await?,
        };
        Ok(Self { flavor, limiter, ..store })
    }

    /// How many requests one call may have waiting or running.
    fn fan_out(&self) -> usize {
        self.limiter.concurrency()
    }
}
