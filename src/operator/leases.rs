//! A bucket's Lease: claimed and released by resourceVersion, and valid for as long as its holder's replica Lease.

use std::collections::BTreeMap;
use std::fmt;

use jiff::Timestamp;
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use kube::api::{DeleteParams, ObjectMeta, PostParams, Preconditions};
use kube::{Api, ResourceExt};

use super::cluster::{ApiError, Cluster};
use super::names;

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

    fn lease_name(&self) -> String {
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
    /// The next holder must allow for a write that is still on the way.
    InDoubt,
}

pub struct BucketLease {
    cluster: Cluster,
    api: Api<Lease>,
    name: String,
    identity: String,
    /// An earlier holder did not release it.
    pub took_over: bool,
}

impl BucketLease {
    /// Takes the Lease if it is still exactly `seen`, which the caller has judged free or abandoned.
    pub async fn claim(
        cluster: &Cluster,
        api: Api<Lease>,
        id: &BucketId,
        seen: Option<&Lease>,
        identity: &str,
    ) -> Result<Self, ApiError> {
        let name = id.lease_name();
        let mut lease = seen.cloned().unwrap_or_else(|| Lease {
            metadata: lease_metadata(&name, "bucket", [(names::BUCKET.into(), id.to_string())].into()),
            spec: None,
        });
        if holder_of(&lease).is_some_and(|holder| holder != identity) {
            lease.annotations_mut().insert(names::UNSETTLED.into(), "true".into());
        }
        let spec = lease.spec.get_or_insert_default();
        spec.holder_identity = Some(identity.into());
        spec.acquire_time = Some(MicroTime(Timestamp::now()));
        spec.lease_transitions = Some(spec.lease_transitions.map_or(0, |count| count.saturating_add(1)));
        let lease = match seen {
            Some(_) => cluster.call(api.replace(&name, &PostParams::default(), &lease)).await?,
            None => cluster.call(api.create(&PostParams::default(), &lease)).await?,
        };
        let took_over = lease.annotations().contains_key(names::UNSETTLED);
        Ok(Self { cluster: cluster.clone(), api, name, identity: identity.into(), took_over })
    }

    /// A live read; `None` if the Lease is no longer ours.
    pub async fn read(&self) -> Result<Option<Lease>, ApiError> {
        let lease = self.cluster.call(self.api.get_opt(&self.name)).await?;
        Ok(lease.filter(|lease| holder_of(lease) == Some(&self.identity)))
    }

    pub async fn release(self, parting: Parting) -> Result<(), ApiError> {
        let Some(mut lease) = self.read().await? else { return Ok(()) };
        match parting {
            Parting::Delete => {
                let unchanged = Preconditions { resource_version: lease.resource_version(), uid: lease.uid() };
                let params = DeleteParams::default().preconditions(unchanged);
                return self.cluster.call(self.api.delete(&self.name, &params)).await.map(drop);
            }
            Parting::Free => lease.annotations_mut().remove(names::UNSETTLED),
            Parting::InDoubt => lease.annotations_mut().insert(names::UNSETTLED.into(), "true".into()),
        };
        lease.spec.get_or_insert_default().holder_identity = None;
        self.cluster.call(self.api.replace(&self.name, &PostParams::default(), &lease)).await.map(drop)
    }
}
