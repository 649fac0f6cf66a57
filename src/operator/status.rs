//! The one exit for status: writes it only if it changed, only to the same resource and only under the Lease,
//! and sends an Event for each transition.

use std::sync::Arc;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use kube::api::{DynamicObject, ObjectMeta, PostParams};
use kube::runtime::events::EventType;
use kube::{Api, ResourceExt};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::cluster::{API_VERSION, ApiError, Cluster, Kind, Undecodable, is_live, subject_of};
use super::{Operator, conditions};
use crate::api::blocker::SubjectRef;
use crate::api::bucket_move::{BucketMove, BucketMoveStatus};
use crate::api::reason::Reason;
use crate::cancel::Cancellation;
use crate::engine::control::{Health, State};

const MAX_CONFLICTS: usize = 10;

/// Whether something is wrong, even if it may pass by itself.
fn is_fault(health: &Health) -> bool {
    match health.state {
        State::Ready => false,
        State::Reconciling => health.reason.is_fault(),
        State::Stalled => health.reason != Reason::Suspended,
    }
}

/// What the status of every kind has in common, with the rest left as it is.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
struct Outline {
    observed_generation: i64,
    conditions: Vec<Condition>,
    #[serde(flatten)]
    rest: Map<String, Value>,
}

pub fn status_of<S: DeserializeOwned + Default>(object: &DynamicObject) -> Result<S, ApiError> {
    Ok(object.data.get("status").map(S::deserialize).transpose()?.unwrap_or_default())
}

pub struct StatusWriter {
    operator: Arc<Operator>,
    api: Api<DynamicObject>,
    namespace: String,
    subject: SubjectRef,
    lease: Cancellation,
    /// As last read or written.
    last: tokio::sync::Mutex<Option<DynamicObject>>,
}

impl StatusWriter {
    /// `lease` is the bucket's Lease, or the leader's term.
    pub fn new<K: Kind>(operator: &Arc<Operator>, lease: &Cancellation, metadata: &ObjectMeta) -> Self {
        let (namespace, subject) = (metadata.namespace.clone().unwrap_or_default(), subject_of::<K>(metadata));
        let api = operator.cluster.raw::<K>(Some(&namespace));
        Self { operator: operator.clone(), api, lease: lease.clone(), last: Default::default(), namespace, subject }
    }

    /// A live read.
    pub async fn read(&self) -> Result<DynamicObject, ApiError> {
        let mut last = self.last.lock().await;
        Ok(last.insert(self.fetch().await?).clone())
    }

    async fn fetch(&self) -> Result<DynamicObject, ApiError> {
        let mut object = self.operator.cluster.call(self.api.get(&self.subject.name)).await?;
        object.metadata.managed_fields = None;
        let same = object.uid().as_ref() == Some(&self.subject.uid) && is_live(&object.metadata);
        same.then_some(object).ok_or(ApiError::Gone)
    }

    /// Reads, edits and writes by resourceVersion, so `edit` may run more than once.
    pub async fn update<S>(&self, edit: impl Fn(&mut S)) -> Result<(), ApiError>
    where
        S: Clone + Default + PartialEq + Serialize + DeserializeOwned,
    {
        let mut last = self.last.lock().await;
        for _ in 0..MAX_CONFLICTS {
            self.lease.check().map_err(|_| ApiError::LeaseLost)?;
            // Taken, because after a failed write nobody knows what is stored.
            let object = match last.take() {
                Some(object) => object,
                None => self.fetch().await?,
            };
            let old: S = status_of(&object)?;
            let mut new = old.clone();
            edit(&mut new);
            if new == old {
                *last = Some(object);
                return Ok(());
            }
            match self.replace(&object, serde_json::to_value(new)?).await {
                Ok(stored) => {
                    self.announce(status_of(&object).unwrap_or_default(), status_of(&stored).unwrap_or_default());
                    *last = Some(stored);
                    return Ok(());
                }
                Err(ApiError::Conflict) => {}
                Err(error) => return Err(error),
            }
        }
        Err(ApiError::Conflict)
    }

    /// The same, with no request if `edit` leaves the cached status as it is.
    pub async fn update_unless<S>(&self, cached: &Option<S>, edit: impl Fn(&mut S)) -> Result<(), ApiError>
    where
        S: Clone + Default + PartialEq + Serialize + DeserializeOwned,
    {
        let mut edited = cached.clone();
        edit(edited.get_or_insert_default());
        if edited == *cached { Ok(()) } else { self.update(edit).await }
    }

    /// Sets the conditions and the observed generation, and nothing else.
    pub async fn show(&self, health: &Health, generation: i64) -> Result<(), ApiError> {
        self.update(|status: &mut Outline| {
            if status.observed_generation <= generation {
                status.observed_generation = generation;
                conditions::show(&mut status.conditions, health, generation);
            }
        })
        .await
    }

    pub async fn show_undecodable(&self, Undecodable { object, error }: &Undecodable) -> Result<(), ApiError> {
        let message = format!("Sluice cannot read this resource, so it does nothing for it: {error}");
        let health = Health::new(State::Stalled, Reason::InvalidResource, message);
        self.show(&health, object.metadata.generation.unwrap_or_default()).await
    }

    async fn replace(&self, object: &DynamicObject, status: Value) -> Result<DynamicObject, ApiError> {
        let SubjectRef { kind, name, uid } = &self.subject;
        let metadata = json!({"name": name, "uid": uid, "resourceVersion": object.resource_version()});
        let body = json!({"apiVersion": API_VERSION, "kind": kind, "metadata": metadata, "status": status});
        let params = PostParams::default();
        let write = self.api.replace_subresource("status", name, &params, &body);
        let mut stored: DynamicObject = under_lease(&self.operator.cluster, &self.lease, write).await?;
        stored.metadata.managed_fields = None;
        Ok(stored)
    }

    fn announce(&self, old: Outline, new: Outline) {
        let Some(health) = conditions::health(&new.conditions).filter(|health| health.reason != Reason::Starting)
        else {
            return;
        };
        let before = conditions::health(&old.conditions);
        if before.is_none_or(|before| (before.state, &before.reason) != (health.state, &health.reason)) {
            let severity = if is_fault(&health) { EventType::Warning } else { EventType::Normal };
            let reason = health.reason.to_string();
            self.operator.events.send(&self.namespace, &self.subject, severity, &reason, &health.message);
        }
    }
}

/// The Lease is checked after the wait for a free slot, and so just before the request is sent.
pub async fn under_lease<T>(
    cluster: &Cluster,
    lease: &Cancellation,
    write: impl Future<Output = kube::Result<T>>,
) -> Result<T, ApiError> {
    let checked = async { if lease.check().is_ok() { write.await.map(Some) } else { Ok(None) } };
    cluster.call(checked).await?.ok_or(ApiError::LeaseLost)
}

/// The same for a BucketMove, which has no status subresource and gets no Events. `known` becomes what is stored.
pub async fn update_bucket(
    cluster: &Cluster,
    lease: &Cancellation,
    known: &mut BucketMove,
    edit: impl Fn(&mut BucketMoveStatus),
) -> Result<(), ApiError> {
    let (api, name) = (cluster.api::<BucketMove>(&known.namespace().unwrap_or_default()), known.name_any());
    for _ in 0..MAX_CONFLICTS {
        if known.metadata.resource_version.is_none() {
            let live = cluster.call(api.get(&name)).await?;
            *known = Some(live).filter(|live| live.uid() == known.uid()).ok_or(ApiError::Gone)?;
        }
        known.metadata.managed_fields = None;
        let mut new = known.clone();
        let status = new.status.get_or_insert_default();
        edit(status);
        // Every write is a new generation, so the status names none.
        status.bucket.observed_generation = 0;
        conditions::show(&mut status.conditions, &status.bucket.health(), 0);
        status.conditions.iter_mut().for_each(|condition| condition.observed_generation = None);
        if new == *known {
            return Ok(());
        }
        // After a failed write nobody knows what is stored.
        known.metadata.resource_version = None;
        // This turns field tracking off for it. It has one writer, and tracking is much of a write's cost.
        new.metadata.managed_fields = Some(vec![Default::default()]);
        match under_lease(cluster, lease, api.replace(&name, &PostParams::default(), &new)).await {
            Err(ApiError::Conflict) => {}
            stored => {
                *known = stored?;
                return Ok(());
            }
        }
    }
    Err(ApiError::Conflict)
}
