//! The supervisor's Leases, on the API server.

use async_trait::async_trait;
use jiff::Timestamp;
use k8s_openapi::api::coordination::v1::Lease;
use kube::api::{ListParams, PostParams};
use kube::{Api, ResourceExt};

use super::Operator;
use super::cluster::{ApiError, unchanged};
use crate::api::names;
use crate::engine::supervisor::LeaseApi;

/// A replica's own Lease must not queue behind other calls. The supervisor bounds those calls in time.
async fn send<T>(operator: &Operator, name: &str, call: impl Future<Output = kube::Result<T>>) -> Result<T, ApiError> {
    if names::is_replica_lease(name) { Ok(call.await?) } else { operator.cluster.call(call).await }
}

fn api(operator: &Operator) -> Api<Lease> {
    operator.cluster.api(&operator.settings.own_namespace)
}

#[async_trait]
impl LeaseApi for Operator {
    fn now(&self) -> Timestamp {
        Timestamp::now()
    }

    fn unique_suffix(&self) -> String {
        hex::encode(&uuid::Uuid::new_v4().as_bytes()[..6])
    }

    async fn get(&self, name: &str) -> Result<Option<Lease>, ApiError> {
        send(self, name, api(self).get_opt(name)).await
    }

    async fn list(&self, role: &str) -> Result<Vec<Lease>, ApiError> {
        Ok(api(self).list(&ListParams::default().labels(&format!("{}={role}", names::LEASE))).await?.items)
    }

    async fn put(&self, lease: &Lease) -> Result<Lease, ApiError> {
        let (name, api, params) = (lease.name_any(), api(self), PostParams::default());
        match lease.resource_version() {
            Some(_) => send(self, &name, api.replace(&name, &params, lease)).await,
            None => send(self, &name, api.create(&params, lease)).await,
        }
    }

    async fn delete(&self, lease: &Lease) -> Result<(), ApiError> {
        let name = lease.name_any();
        send(self, &name, api(self).delete(&name, &unchanged(&lease.metadata))).await.map(drop)
    }
}
