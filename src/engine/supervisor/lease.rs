//! Leases: how a host reaches them, and what they are named and labelled.

use std::collections::BTreeMap;
use std::fmt;

use async_trait::async_trait;
use jiff::Timestamp;
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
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

    /// Those with this value of the label `LEASE`.
    async fn list(&self, role: &str) -> Result<Vec<Lease>, ApiError>;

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
        Self::parse(lease.annotations().get(names::BUCKET)?)
    }

    pub fn parse(text: &str) -> Option<Self> {
        let (namespace, rest) = text.split_once('/')?;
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
