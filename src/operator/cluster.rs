//! Calls to the API server, bounded in time and in number, and resources that may not decode.

use std::fmt::Debug;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use futures::{FutureExt, TryFutureExt};
use k8s_openapi::NamespaceResourceScope;
use k8s_openapi::api::core::v1::ConfigMap;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::api::{ApiResource, DeleteParams, DynamicObject, ListParams, ObjectMeta, Preconditions};
use kube::{Api, Client, Resource, ResourceExt};
use serde::de::DeserializeOwned;
use tokio::sync::Semaphore;
use tokio::time::Instant;

use super::Settings;
use super::claimed_bucket::with_claimed_bucket;
use crate::api::blocker::{LifecycleBlocker, SubjectRef};
use crate::api::bucket_move::BucketMove;
use crate::api::policy::LifecyclePolicy;
use crate::api::{PolicyVersion, names};
pub use crate::engine::api_error::ApiError;
use crate::engine::api_error::within;
use crate::engine::supervisor::BucketId;
use crate::store::root_cause;

const CALL_TIMEOUT: Duration = Duration::from_secs(20);
const MAX_CALLS: usize = 32;

pub trait Kind:
    Resource<DynamicType = (), Scope = NamespaceResourceScope> + Clone + Debug + DeserializeOwned + Send + Sync + 'static
{
}

impl<K> Kind for K where
    K: Resource<DynamicType = (), Scope = NamespaceResourceScope>
        + Clone
        + Debug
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
            other => Self::Unavailable(root_cause(&other)),
        }
    }
}

#[derive(Clone)]
pub struct Cluster {
    client: Client,
    slots: Arc<Semaphore>,
    answered: Arc<parking_lot::Mutex<Instant>>,
    /// The operator's, whose rights are granted by namespace. The commands have none.
    settings: Option<Arc<Settings>>,
    /// Whether policies that name a claim are looked for. That doubles the cost of a fence, so an operator waits for one.
    heeds_claims: Arc<AtomicBool>,
}

impl Cluster {
    pub fn new(client: Client) -> Self {
        let answered = Arc::new(Instant::now().into());
        Self {
            client,
            slots: Arc::new(Semaphore::new(MAX_CALLS)),
            answered,
            settings: None,
            heeds_claims: Arc::new(true.into()),
        }
    }

    pub(super) fn under(self, settings: Arc<Settings>) -> Self {
        Self { settings: Some(settings), heeds_claims: Arc::default(), ..self }
    }

    pub(super) fn heed_claims(&self) {
        self.heeds_claims.store(true, Ordering::SeqCst);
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
        let judged = call.map(|outcome| match (outcome, &self.settings) {
            (Err(kube::Error::Api(status)), Some(settings)) if status.code == 403 => {
                Ok(Err(ApiError::NotGranted(format!("{}. {}", status.message, how_to_grant(settings, namespace)))))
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

    /// The bucket's policies in order of name, read live.
    pub async fn policies_of(&self, bucket: &BucketId) -> Result<Vec<Seen<LifecyclePolicy>>, ApiError> {
        let mut policies = self.policies_on(Some(&bucket.namespace), Some(&bucket.pool), &bucket.bucket).await?;
        policies.sort_by_key(ResourceExt::name_any);
        Ok(policies.into_iter().filter(|policy| is_live(&policy.metadata)).map(decode).collect())
    }

    /// Those that name a bucket themselves or by a claim, in one namespace and pool or in all.
    pub async fn policies_on(
        &self,
        namespace: Option<&str>,
        pool: Option<&str>,
        bucket: &str,
    ) -> Result<Vec<DynamicObject>, ApiError> {
        let (api, mut policies) = (self.raw::<LifecyclePolicy>(namespace), Vec::new());
        let by_claim = self.heeds_claims.load(Ordering::SeqCst).then_some("status.bucket");
        for field in [Some("spec.bucket"), by_claim].into_iter().flatten() {
            let terms: Vec<_> =
                pool.map(|pool| ("spec.poolRef.name", pool)).into_iter().chain([(field, bucket)]).collect();
            let listed = self.call(api.list(&selecting(&terms))).await?.items.into_iter();
            let is_by_field = |it: &DynamicObject| it.data["spec"]["bucket"].is_string() == (field == "spec.bucket");
            policies.extend(listed.filter(is_by_field).map(with_claimed_bucket));
        }
        policies.retain(|policy| policy.data["spec"]["bucket"] == bucket);
        Ok(policies)
    }

    /// A live read, in which a policy has the bucket of its claim.
    pub async fn find<K: Kind>(&self, namespace: &str, name: &str) -> Result<Option<K>, ApiError> {
        let found = self.call(self.raw::<K>(Some(namespace)).get_opt(name)).await?.map(with_claimed_bucket);
        Ok(found.map(|object| serde_json::to_value(object).and_then(serde_json::from_value)).transpose()?)
    }

    /// A live read. One that does not decode fails the call: it may be a quarantine.
    pub async fn blockers_of(&self, uid: &str, bucket: &BucketId) -> Result<Vec<LifecycleBlocker>, ApiError> {
        let selector = selecting(&[("spec.subjectRef.uid", uid), ("spec.bucket", &bucket.bucket)]);
        Ok(self.call(self.api::<LifecycleBlocker>(&bucket.namespace).list(&selector)).await?.items)
    }
}

/// How to give the operator its rights on the Secrets and ConfigMaps of a namespace.
fn how_to_grant(settings: &Settings, namespace: &str) -> String {
    let Some(name) = &settings.service_account else {
        return format!(
            "Let the operator get Secrets, and get, list, create, update and delete ConfigMaps, in namespace {namespace}"
        );
    };
    // For one namespace, the chart makes Roles in place of ClusterRoles.
    let (value, role) = match settings.watched_namespace {
        Some(_) => ("Upgrade the release".to_owned(), "role"),
        None => (format!("Add {namespace} to the chart's poolNamespaces"), "clusterrole"),
    };
    format!(
        "{value}, or run `kubectl create rolebinding {name}-pool-access --namespace={namespace} \
         --{role}={name}-pools --serviceaccount={}:{name}`",
        settings.own_namespace
    )
}

/// A move's BucketMoves in order of bucket, read live.
pub async fn bucket_moves_of(cluster: &Cluster, of: &ObjectMeta) -> Result<Vec<BucketMove>, ApiError> {
    let (namespace, uid) = (of.namespace.as_deref().unwrap_or_default(), of.uid.as_deref().unwrap_or_default());
    let selector = selecting(&[("spec.subjectRef.uid", uid)]);
    let mut all = cluster.call(cluster.api::<BucketMove>(namespace).list(&selector)).await?.items;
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

pub fn decode<K: Kind>(object: DynamicObject) -> Seen<K> {
    let mut object = with_claimed_bucket(object);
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

/// Marks a new resource as Sluice's. It does not block the owner's deletion, which would need rights on its finalizers.
pub fn owned_by<K: Kind>(owner: &SubjectRef, mut new: K) -> K {
    let (SubjectRef { kind, name, uid }, api_version) = (owner.clone(), API_VERSION.into());
    let owner = OwnerReference { api_version, kind, name, uid, controller: Some(true), block_owner_deletion: None };
    new.meta_mut().owner_references = Some(vec![owner]);
    new.labels_mut().insert(names::MANAGED_BY.0.into(), names::MANAGED_BY.1.into());
    new
}

/// A new ConfigMap with one entry.
pub fn config_map(owner: &SubjectRef, name: String, key: &str, text: String) -> ConfigMap {
    let metadata = ObjectMeta { name: Some(name), ..Default::default() };
    owned_by(owner, ConfigMap { metadata, data: Some([(key.into(), text)].into()), ..Default::default() })
}

pub fn subject_of<K: Kind>(metadata: &ObjectMeta) -> SubjectRef {
    SubjectRef {
        kind: K::kind(&()).into(),
        name: metadata.name.clone().unwrap_or_default(),
        uid: metadata.uid.clone().unwrap_or_default(),
    }
}
