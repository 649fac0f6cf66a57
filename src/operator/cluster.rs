//! Calls to the API server, bounded in time and in number, and resources that may not decode.

use std::fmt::Debug;
use std::sync::Arc;
use std::time::Duration;

use futures::{FutureExt, TryFutureExt};
use k8s_openapi::NamespaceResourceScope;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::api::{ApiResource, DeleteParams, DynamicObject, ListParams, ObjectMeta, Preconditions};
use kube::{Api, Client, Resource};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::sync::Semaphore;
use tokio::time::Instant;

use super::access::Account;
use crate::api::PolicyVersion;
use crate::api::blocker::SubjectRef;
use crate::api::bucket_move::BucketMove;
pub use crate::engine::api_error::ApiError;
use crate::engine::api_error::within;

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

#[derive(Clone)]
pub struct Cluster {
    client: Client,
    slots: Arc<Semaphore>,
    answered: Arc<parking_lot::Mutex<Instant>>,
    account: Option<Arc<Account>>,
}

impl Cluster {
    pub fn new(client: Client) -> Self {
        let answered = Arc::new(Instant::now().into());
        Self { client, slots: Arc::new(Semaphore::new(MAX_CALLS)), answered, account: None }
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
        let mut queued = std::pin::pin!(self.slots.acquire());
        // A long queue is no fault for as long as it moves.
        let _slot = loop {
            match tokio::time::timeout(CALL_TIMEOUT, &mut queued).await {
                Ok(slot) => break slot,
                Err(_) if self.answered.lock().elapsed() < CALL_TIMEOUT => {}
                Err(_) => return Err(ApiError::Unavailable(format!("no reply in {CALL_TIMEOUT:?}"))),
            }
        };
        let answer = within(CALL_TIMEOUT, Box::pin(call.err_into())).await;
        if !matches!(answer, Err(ApiError::Unavailable(_))) {
            *self.answered.lock() = Instant::now();
        }
        answer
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

/// A move's BucketMoves in order of bucket, read live.
pub async fn bucket_moves_of(cluster: &Cluster, of: &ObjectMeta) -> Result<Vec<BucketMove>, ApiError> {
    let (namespace, uid) = (of.namespace.as_deref().unwrap_or_default(), of.uid.as_deref().unwrap_or_default());
    let mut all = cluster
        .call(cluster.api::<BucketMove>(namespace).list(&selecting(&[("spec.subjectRef.uid", uid)])))
        .await?
        .items;
    all.sort_by(|one, other| one.spec.bucket.cmp(&other.spec.bucket));
    Ok(all)
}

pub fn is_live(metadata: &ObjectMeta) -> bool {
    metadata.deletion_timestamp.is_none()
}

/// For a delete of exactly the version that was seen.
pub fn unchanged(seen: &ObjectMeta) -> DeleteParams {
    let preconditions = Preconditions { resource_version: seen.resource_version.clone(), uid: seen.uid.clone() };
    DeleteParams::default().preconditions(preconditions)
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

pub const API_VERSION: &str = "sluice.dev/v1alpha1";

pub fn version_of(policy: &ObjectMeta) -> PolicyVersion {
    PolicyVersion {
        name: policy.name.clone().unwrap_or_default(),
        uid: policy.uid.clone().unwrap_or_default(),
        generation: policy.generation.unwrap_or_default(),
    }
}

/// It does not block the owner's deletion, which would need rights on its finalizers.
pub fn owned_by(owner: &SubjectRef) -> OwnerReference {
    let SubjectRef { kind, name, uid } = owner.clone();
    OwnerReference {
        api_version: API_VERSION.into(),
        kind,
        name,
        uid,
        controller: Some(true),
        block_owner_deletion: None,
    }
}

pub fn subject_of<K: Kind>(metadata: &ObjectMeta) -> SubjectRef {
    SubjectRef {
        kind: K::kind(&()).into(),
        name: metadata.name.clone().unwrap_or_default(),
        uid: metadata.uid.clone().unwrap_or_default(),
    }
}
