//! Calls to the API server, bounded in time and in number, and resources that may not decode.

use std::fmt::Debug;
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use k8s_openapi::NamespaceResourceScope;
use kube::api::{ApiResource, DynamicObject, ListParams, ObjectMeta};
use kube::{Api, Client, Resource};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::sync::Semaphore;

use super::access::Account;
use crate::engine::control::ControlError;

const CALL_TIMEOUT: Duration = Duration::from_secs(20);
const MAX_CALLS: usize = 32;
const MAX_CAUSES: usize = 8;

pub trait Kind:
    Resource<DynamicType = (), Scope = NamespaceResourceScope>
    + Clone
    + Debug
    + Serialize
    + DeserializeOwned
    + Send
    + Sync
    + 'static
{
}

impl<K> Kind for K where
    K: Resource<DynamicType = (), Scope = NamespaceResourceScope>
        + Clone
        + Debug
        + Serialize
        + DeserializeOwned
        + Send
        + Sync
        + 'static
{
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ApiError {
    #[error("the resource changed while it was being written")]
    Conflict,
    /// Deleted, or deleted and created again.
    #[error("the resource is gone")]
    Gone,
    #[error("this replica no longer holds the Lease")]
    LeaseLost,
    #[error("{0}")]
    Forbidden(String),
    /// The operator has no rights on a namespace's Secrets or ConfigMaps. The text says how to grant them.
    #[error("{0}")]
    NotGranted(String),
    /// The same request will never be taken.
    #[error("{0}")]
    Invalid(String),
    /// Not sent, because what it claims could not be confirmed. The next task finds it out again.
    #[error("{0}")]
    Skipped(String),
    #[error("{0}")]
    Unavailable(String),
}

impl ApiError {
    pub fn is_final(&self) -> bool {
        matches!(self, Self::Gone | Self::LeaseLost | Self::Invalid(_))
    }
}

impl From<kube::Error> for ApiError {
    fn from(error: kube::Error) -> Self {
        match error {
            kube::Error::Api(status) => match status.code {
                409 => Self::Conflict,
                404 => Self::Gone,
                401 | 403 => Self::Forbidden(status.message),
                400 | 413 | 422 => Self::Invalid(status.message),
                _ => Self::Unavailable(status.message),
            },
            other => {
                // The outer errors say only "client error"; the cause is at the bottom.
                let causes = std::iter::successors(Some(&other as &dyn std::error::Error), |error| error.source());
                Self::Unavailable(causes.take(MAX_CAUSES).last().map(ToString::to_string).unwrap_or_default())
            }
        }
    }
}

impl From<serde_json::Error> for ApiError {
    fn from(error: serde_json::Error) -> Self {
        Self::Invalid(error.to_string())
    }
}

impl From<ApiError> for ControlError {
    fn from(error: ApiError) -> Self {
        match error {
            ApiError::Conflict | ApiError::Gone => Self::Conflict,
            ApiError::NotGranted(message) => Self::Forbidden(message),
            other => Self::Unavailable(other.to_string()),
        }
    }
}

/// For calls that must not queue behind others.
pub async fn within<T>(limit: Duration, call: impl Future<Output = kube::Result<T>>) -> Result<T, ApiError> {
    let late = |_| ApiError::Unavailable(format!("no reply in {limit:?}"));
    Ok(tokio::time::timeout(limit, call).await.map_err(late)??)
}

#[derive(Clone)]
pub struct Cluster {
    client: Client,
    slots: Arc<Semaphore>,
    account: Option<Arc<Account>>,
}

impl Cluster {
    pub fn new(client: Client) -> Self {
        Self { client, slots: Arc::new(Semaphore::new(MAX_CALLS)), account: None }
    }

    /// For the operator, whose rights are granted by namespace.
    pub(super) fn under(self, account: Account) -> Self {
        Self { account: Some(Arc::new(account)), ..self }
    }

    pub fn client(&self) -> Client {
        self.client.clone()
    }

    pub fn api<K: Kind>(&self, namespace: &str) -> Api<K> {
        Api::namespaced(self.client.clone(), namespace)
    }

    /// Undecoded, in one namespace or in all.
    pub fn raw<K: Kind>(&self, namespace: Option<&str>) -> Api<DynamicObject> {
        let (client, kind) = (self.client.clone(), ApiResource::erase::<K>(&()));
        match namespace {
            Some(namespace) => Api::namespaced_with(client, namespace, &kind),
            None => Api::all_with(client, &kind),
        }
    }

    pub async fn call<T>(&self, call: impl Future<Output = kube::Result<T>>) -> Result<T, ApiError> {
        let queued = async {
            let _slot = self.slots.acquire().await;
            call.await
        };
        within(CALL_TIMEOUT, Box::pin(queued)).await
    }

    /// For a call on the Secrets or ConfigMaps of `namespace`.
    pub async fn call_in<T>(
        &self,
        namespace: &str,
        call: impl Future<Output = kube::Result<T>>,
    ) -> Result<T, ApiError> {
        let judged = call.map(|outcome| match (outcome, &self.account) {
            (Err(kube::Error::Api(status)), Some(account)) if status.code == 403 => {
                Ok(Err(ApiError::NotGranted(format!("{}. {}", status.message, account.how_to_grant(namespace)))))
            }
            (outcome, _) => outcome.map(Ok),
        });
        self.call(judged).await?
    }

    /// A live read of the metadata alone. A resource that is being deleted counts as gone.
    pub async fn metadata<K: Kind>(&self, namespace: &str, name: &str) -> Result<Option<ObjectMeta>, ApiError> {
        let found = self.call(self.api::<K>(namespace).get_metadata_opt(name)).await?;
        Ok(found.map(|found| found.metadata).filter(is_live))
    }
}

pub fn is_live(metadata: &ObjectMeta) -> bool {
    metadata.deletion_timestamp.is_none()
}

/// Selects by fields that the CRD declares as selectable.
pub fn selecting(fields: &[(&str, &str)]) -> ListParams {
    let escape = |value: &str| value.replace('\\', r"\\").replace(',', r"\,").replace('=', r"\=");
    let terms: Vec<_> = fields.iter().map(|(field, value)| format!("{field}={}", escape(value))).collect();
    ListParams::default().fields(&terms.join(","))
}

/// A resource that the schema let in and this version of Sluice cannot read.
#[derive(Debug)]
pub struct Undecodable {
    pub object: DynamicObject,
    pub error: String,
}

pub type Seen<K> = Result<Arc<K>, Arc<Undecodable>>;

pub fn decode<K: Kind>(mut object: DynamicObject) -> Seen<K> {
    // Both are large, and nothing here reads them.
    object.metadata.managed_fields = None;
    if let Some(annotations) = &mut object.metadata.annotations {
        annotations.remove("kubectl.kubernetes.io/last-applied-configuration");
    }
    match serde_json::to_value(&object).and_then(serde_json::from_value) {
        Ok(resource) => Ok(Arc::new(resource)),
        Err(error) => Err(Arc::new(Undecodable { object, error: error.to_string() })),
    }
}

pub fn metadata<K: Kind>(seen: &Seen<K>) -> &ObjectMeta {
    match seen {
        Ok(resource) => resource.meta(),
        Err(undecodable) => &undecodable.object.metadata,
    }
}
