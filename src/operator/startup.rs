//! Why the operator cannot start or go on, with the fix for each cause.

use std::time::Duration;

use kube::api::ListParams;

use super::cluster::{ApiError, Cluster, Kind, selecting};
use crate::api::blocker::LifecycleBlocker;
use crate::api::policy::LifecyclePolicy;

const INSTALL_CRDS: &str = "sluice crds | kubectl apply --server-side -f -";

#[derive(Debug, thiserror::Error)]
pub enum RunError {
    #[error("the CustomResourceDefinition for {0} is not installed. Install the chart, or run: {INSTALL_CRDS}")]
    NoCrd(String),
    #[error(
        "the CustomResourceDefinition for {0} is out of date, or Kubernetes is older than 1.31. Upgrade the chart, or run: {INSTALL_CRDS}"
    )]
    OldCrd(String),
    #[error("{0}. Use the chart's ServiceAccount; if its rights cover one namespace, pass --namespace")]
    Forbidden(String),
    #[error("cannot reach the API server: {0}. Check the kubeconfig with: kubectl cluster-info")]
    Unreachable(ApiError),
    #[error(
        "cannot create a Lease in namespace {namespace}: {error}. Set POD_NAMESPACE to a namespace that exists, and check: kubectl auth can-i create leases -n {namespace}"
    )]
    Lease { namespace: String, error: ApiError },
    #[error("work did not stop within {0:?}. The Leases will run out, and other replicas will take over")]
    SlowShutdown(Duration),
    #[error("a background task ended; the log above says why")]
    Crashed,
}

pub async fn check_listable<K: Kind>(
    cluster: &Cluster,
    scope: Option<&str>,
    params: ListParams,
) -> Result<(), RunError> {
    let listed = cluster.call(cluster.raw::<K>(scope).list_metadata(&params.limit(1))).await;
    listed.map(drop).map_err(|error| match error {
        ApiError::Gone => RunError::NoCrd(K::kind(&()).into()),
        ApiError::Invalid(_) => RunError::OldCrd(K::kind(&()).into()),
        ApiError::Forbidden(message) => RunError::Forbidden(message),
        other => RunError::Unreachable(other),
    })
}

/// The fence and the blockers are read through field selectors.
pub async fn check_selectors(cluster: &Cluster, namespace: Option<&str>) -> Result<(), RunError> {
    check_listable::<LifecyclePolicy>(cluster, namespace, selecting(&[("spec.bucket", ""), ("status.bucket", "")]))
        .await?;
    check_listable::<LifecycleBlocker>(cluster, namespace, selecting(&[("spec.bucket", "")])).await
}
