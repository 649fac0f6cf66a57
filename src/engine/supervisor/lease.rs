//! A bucket's Lease: claimed and released by resourceVersion, and valid for as long as its holder's replica Lease.

use std::collections::BTreeMap;
use std::fmt;

use async_trait::async_trait;
use jiff::Timestamp;
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{MicroTime, ObjectMeta};
use kube::ResourceExt;

use crate::api::names;
use crate::engine::api_error::ApiError;

/// The Leases of the operator's namespace. Each call is one live request.
#[async_trait]
pub trait LeaseApi: Send + Sync {
    /// For the times that a Lease shows. No decision compares them with a clock.
    fn now(&self) -> Timestamp;

    /// Hexadecimal digits that no other call, on any replica, gives.
    fn unique_suffix(&self) -> String;

    async fn get(&self, name: &str) -> Result<Option<Lease>, ApiError>;

    async fn list_replicas(&self) -> Result<Vec<Lease>, ApiError>;

    /// Creates the Lease or, if it has a resourceVersion, replaces exactly that version.
    async fn put(&self, lease: &Lease) -> Result<Lease, ApiError>;

    /// Deletes exactly this version.
    async fn delete(&self, lease: &Lease) -> Result<(), ApiError>;
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct BucketId {
    pub namespace: String,
    pub pool: String,
    pub bucket: String,
}

impl BucketId {
    pub fn new(namespace: &str, pool: &str, bucket: &str) -> Self {
        Self { namespace: namespace.into(), pool: pool.into(), bucket: bucket.into() }
    }

    pub fn of(lease: &Lease) -> Option<Self> {
        let (namespace, rest) = lease.annotations().get(names::BUCKET)?.split_once('/')?;
        rest.split_once('/').map(|(pool, bucket)| Self::new(namespace, pool, bucket))
    }

    pub fn lease_name(&self) -> String {
        names::derived(&format!("sluice/{self}"))
    }
}

impl fmt::Display for BucketId {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}/{}/{}", self.namespace, self.pool, self.bucket)
    }
}

pub fn lease_metadata(name: &str, role: &str, annotations: BTreeMap<String, String>) -> ObjectMeta {
    let labels = [names::MANAGED_BY, (names::LEASE, role)].map(|(key, value)| (key.into(), value.into()));
    ObjectMeta {
        name: Some(name.into()),
        labels: Some(labels.into()),
        annotations: Some(annotations),
        ..Default::default()
    }
}

pub fn holder_of(lease: &Lease) -> Option<&str> {
    lease.spec.as_ref()?.holder_identity.as_deref().filter(|holder| !holder.is_empty())
}

/// What becomes of a Lease that is given up.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Parting {
    Delete,
    Free,
    /// The next holder must allow for a write that is still in flight.
    InDoubt,
}

pub struct BucketLease<'a> {
    api: &'a dyn LeaseApi,
    name: String,
    identity: &'a str,
    /// An earlier holder did not release it.
    pub took_over: bool,
}

impl<'a> BucketLease<'a> {
    /// Takes the Lease if it is still exactly `seen`, which the caller has judged free or abandoned.
    pub async fn claim(
        api: &'a dyn LeaseApi,
        id: &BucketId,
        seen: Option<&Lease>,
        identity: &'a str,
    ) -> Result<Self, ApiError> {
        let name = id.lease_name();
        let mut lease = seen.cloned().unwrap_or_else(|| Lease {
            metadata: lease_metadata(&name, "bucket", [(names::BUCKET.into(), id.to_string())].into()),
            spec: None,
        });
        if holder_of(&lease).is_some_and(|holder| holder != identity) {
            lease.annotations_mut().insert(names::IN_DOUBT.into(), "true".into());
        }
        let spec = lease.spec.get_or_insert_default();
        spec.holder_identity = Some(identity.into());
        spec.acquire_time = Some(MicroTime(api.now()));
        spec.lease_transitions = Some(spec.lease_transitions.map_or(0, |count| count.saturating_add(1)));
        let took_over = api.put(&lease).await?.annotations().contains_key(names::IN_DOUBT);
        Ok(Self { api, name, identity, took_over })
    }

    /// A live read; `None` if the Lease is no longer ours.
    pub async fn read(&self) -> Result<Option<Lease>, ApiError> {
        Ok(self.api.get(&self.name).await?.filter(|lease| holder_of(lease) == Some(self.identity)))
    }

    pub async fn release(self, parting: Parting) -> Result<(), ApiError> {
        let Some(mut lease) = self.read().await? else { return Ok(()) };
        match parting {
            Parting::Delete => return self.api.delete(&lease).await,
            Parting::Free => lease.annotations_mut().remove(names::IN_DOUBT),
            Parting::InDoubt => lease.annotations_mut().insert(names::IN_DOUBT.into(), "true".into()),
        };
        lease.spec.get_or_insert_default().holder_identity = None;
        self.api.put(&lease).await.map(drop)
    }
}
