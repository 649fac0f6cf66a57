//! One store's record of a gateway: the routes of its buckets, and its replicas. The source's also has the heartbeats
//! of the moves that run with no cluster, and the target's the record of the identities that moves have made.

use std::collections::{BTreeMap, BTreeSet};

use futures::{StreamExt, TryStreamExt, stream};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::api::Flavor;
use crate::api::pool::ROUTE_BUCKET;
use crate::core::routing::Routing;
use crate::core::routing::heartbeat::Heartbeat;
use crate::core::routing::registration::Registration;
use crate::engine::deleter::Pool;
use crate::store::{self, ErrorKind, StoreError};

const ROUTES: &str = "routes/";
const REPLICAS: &str = "replicas/";
const HEARTBEATS: &str = "heartbeats/";
const IDENTITIES: &str = "identities/";
const READS_AT_ONCE: usize = 16;

#[derive(Clone)]
pub struct Book {
    pub store: Pool,
    /// `None` on AWS unless the pool names one: the usual name may be a stranger's bucket there.
    bucket: Option<String>,
    prefix: String,
}

/// The documents of one folder as last read, each with its ETag, by name.
pub type Shelf<T> = BTreeMap<String, (String, T)>;

impl Book {
    /// The book in the store that the gateway is in front of. It is the same whatever the pool is called.
    pub fn of_source(store: Pool, bucket: Option<&str>) -> Self {
        let usual = (store.capabilities().flavor != Flavor::Aws).then_some(ROUTE_BUCKET);
        Self { bucket: bucket.or(usual).map(str::to_owned), store, prefix: "own/".into() }
    }

    pub fn of_target(store: Pool, bucket: Option<&str>, namespace: &str, source: &str) -> Self {
        Self { prefix: format!("from/{namespace}/{source}/"), ..Self::of_source(store, bucket) }
    }

    fn bucket(&self) -> store::Result<&str> {
        let why = || format!("pool {} is on AWS, and needs spec.routeBucket for a gateway", self.store.name());
        self.bucket.as_deref().ok_or_else(|| StoreError::new(ErrorKind::Rejected, why()))
    }

    /// Where a person finds a replica's registration.
    pub fn place_of(&self, replica: &Registration) -> String {
        format!("{}/{}{REPLICAS}{}", self.bucket().unwrap_or(ROUTE_BUCKET), self.prefix, replica.id)
    }

    pub async fn routing(&self, bucket: &str) -> store::Result<Option<Routing>> {
        self.record(&format!("{ROUTES}{bucket}")).await
    }

    /// The routes that this store has for a bucket of this name, as any gateway's source or target.
    pub async fn routes_anywhere(&self, bucket: &str) -> store::Result<Vec<Routing>> {
        let (mut found, ending) = (Vec::new(), format!("/{ROUTES}{bucket}"));
        for (name, _) in self.list("").await?.iter().filter(|(name, _)| name.ends_with(&ending)) {
            found.extend(self.read::<Routing>(name).await?);
        }
        Ok(found)
    }

    pub async fn put_routing(&self, bucket: &str, routing: &Routing) -> store::Result<()> {
        self.write(&format!("{ROUTES}{bucket}"), routing).await
    }

    pub async fn read_routes(&self, known: &mut Shelf<Routing>) -> store::Result<()> {
        self.read_folder(ROUTES, known).await
    }

    pub async fn registration(&self, id: &str) -> store::Result<Option<Registration>> {
        self.record(&format!("{REPLICAS}{id}")).await
    }

    pub async fn register(&self, replica: &Registration) -> store::Result<()> {
        self.write(&format!("{REPLICAS}{}", replica.id), replica).await
    }

    pub async fn read_replicas(&self, known: &mut Shelf<Registration>) -> store::Result<()> {
        self.read_folder(REPLICAS, known).await
    }

    pub async fn forget_replica(&self, id: &str) -> store::Result<()> {
        self.forget(&format!("{REPLICAS}{id}")).await
    }

    pub async fn beat(&self, heartbeat: &Heartbeat) -> store::Result<()> {
        self.write(&format!("{HEARTBEATS}{}", heartbeat.id), heartbeat).await
    }

    /// Those that name any of these buckets.
    pub async fn heartbeats(&self, buckets: &[String]) -> store::Result<Vec<Heartbeat>> {
        let (mut all, buckets) = (Shelf::<Heartbeat>::new(), BTreeSet::from_iter(buckets));
        self.read_folder(HEARTBEATS, &mut all).await?;
        let all = all.into_values().map(|(_, heartbeat)| heartbeat);
        Ok(all.filter(|heartbeat| heartbeat.buckets.iter().any(|name| buckets.contains(name))).collect())
    }

    pub async fn forget_heartbeat(&self, id: &str) -> store::Result<()> {
        self.forget(&format!("{HEARTBEATS}{id}")).await
    }

    /// The same store's record of the identities that came from one MinIO.
    pub fn of_identities(&self, deployment: &str) -> Self {
        Self { prefix: format!("{IDENTITIES}{deployment}/"), ..self.clone() }
    }

    pub async fn paths(&self) -> store::Result<Vec<String>> {
        let listed = self.list(&self.prefix).await?;
        Ok(listed.iter().filter_map(|(key, _)| key.strip_prefix(&self.prefix).map(str::to_owned)).collect())
    }

    pub async fn record<T: DeserializeOwned>(&self, path: &str) -> store::Result<Option<T>> {
        self.read(&format!("{}{path}", self.prefix)).await
    }

    pub async fn forget(&self, path: &str) -> store::Result<()> {
        self.store.remove_document(self.bucket()?, &format!("{}{path}", self.prefix)).await
    }

    fn about(&self, error: StoreError) -> StoreError {
        let bucket = self.bucket().unwrap_or(ROUTE_BUCKET);
        StoreError { detail: format!("Bucket {bucket} on pool {}: {}", self.store.name(), error.detail), ..error }
    }

    async fn read<T: DeserializeOwned>(&self, name: &str) -> store::Result<Option<T>> {
        let Some(bucket) = &self.bucket else { return Ok(None) };
        let document = match self.store.document(bucket, name).await {
            Err(error) if error.kind == ErrorKind::NoSuchBucket => None,
            read => read.map_err(|error| self.about(error))?,
        };
        // The parser's own message could quote a token.
        let unreadable = |_| self.about(StoreError::new(ErrorKind::BadResponse, format!("{name:?} is not Sluice's")));
        document.map(|document| serde_json::from_slice(&document).map_err(unreadable)).transpose()
    }

    pub async fn write(&self, name: &str, value: &impl Serialize) -> store::Result<()> {
        let (bucket, name) = (self.bucket()?, format!("{}{name}", self.prefix));
        let put = || self.store.put_document(bucket, &name, serde_json::json!(value).to_string().into());
        let written = match put().await {
            Err(error) if error.kind == ErrorKind::NoSuchBucket => {
                match self.store.create_bucket(bucket, false).await {
                    Ok(()) => put().await,
                    refused => refused,
                }
            }
            written => written,
        };
        written.map_err(|error| self.about(error))
    }

    async fn list(&self, prefix: &str) -> store::Result<Vec<(String, String)>> {
        let Some(bucket) = &self.bucket else { return Ok(Vec::new()) };
        match self.store.documents(bucket, prefix).await {
            Err(error) if error.kind == ErrorKind::NoSuchBucket => Ok(Vec::new()),
            listed => listed.map_err(|error| self.about(error)),
        }
    }

    /// Reads only what has changed. `known` stays as it was if anything fails.
    async fn read_folder<T: DeserializeOwned>(&self, folder: &str, known: &mut Shelf<T>) -> store::Result<()> {
        let prefix = format!("{}{folder}", self.prefix);
        let listed = self.list(&prefix).await?;
        let named = |(key, etag): (String, String)| Some((key.strip_prefix(&prefix)?.to_owned(), etag));
        let listed: BTreeMap<_, _> =
            listed.into_iter().filter_map(named).filter(|(name, _)| !name.is_empty()).collect();
        let mut reads = Vec::new();
        for (name, etag) in &listed {
            if etag.is_empty() || known.get(name).is_none_or(|(seen, _)| seen != etag) {
                let path = format!("{prefix}{name}");
                reads.push(
                    async move { Ok(self.read(&path).await?.map(|value| (name.clone(), (etag.clone(), value)))) },
                );
            }
        }
        let read: store::Result<Vec<_>> = stream::iter(reads).buffered(READS_AT_ONCE).try_collect().await;
        known.extend(read?.into_iter().flatten());
        known.retain(|name, _| listed.contains_key(name));
        Ok(())
    }
}
