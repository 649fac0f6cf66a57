//! The one exit for status: writes it only if it changed, only to the same resource and only under the Lease,
//! and sends an Event for each transition.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use kube::api::{DynamicObject, ObjectMeta, PostParams};
use kube::{Api, ResourceExt};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::cluster::{ApiError, Kind, is_live};
use super::crew::Shift;
use super::events::{API_VERSION, Severity};
use super::{Operator, conditions};
use crate::api::blocker::SubjectRef;
use crate::api::reason::Reason;
use crate::cancel::Cancellation;
use crate::engine::control::{Health, State};

const MAX_CONFLICTS: usize = 10;

/// Shown from the moment a new generation is taken up until its task first reports. It gets no Event.
pub fn starting() -> Health {
    Health::new(State::Reconciling, Reason::Starting, "Work on this generation is starting.")
}

/// Whether something is wrong, even if it may pass by itself.
fn is_fault(health: &Health) -> bool {
    match health.state {
        State::Ready => false,
        State::Reconciling => health.reason.is_fault(),
        State::Stalled => health.reason != Reason::Suspended,
    }
}

type Slot = tokio::sync::Mutex<Option<DynamicObject>>;

/// The last known state of each resource, by uid, shared so that a replica's writers never race one another.
#[derive(Default)]
pub struct Slots(parking_lot::Mutex<BTreeMap<String, Weak<Slot>>>);

impl Slots {
    fn get(&self, uid: &str) -> Arc<Slot> {
        let mut slots = self.0.lock();
        slots.get(uid).and_then(Weak::upgrade).unwrap_or_else(|| {
            slots.retain(|_, slot| slot.strong_count() > 0);
            let slot = Arc::default();
            slots.insert(uid.into(), Arc::downgrade(&slot));
            slot
        })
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

pub fn subject_of<K: Kind>(metadata: &ObjectMeta) -> SubjectRef {
    SubjectRef {
        kind: K::kind(&()).into(),
        name: metadata.name.clone().unwrap_or_default(),
        uid: metadata.uid.clone().unwrap_or_default(),
    }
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
    last: Arc<Slot>,
}

impl StatusWriter {
    pub fn new<K: Kind>(shift: &Shift, metadata: &ObjectMeta) -> Self {
        let (namespace, subject) = (metadata.namespace.clone().unwrap_or_default(), subject_of::<K>(metadata));
        Self {
            operator: shift.operator.clone(),
            api: shift.operator.cluster.raw::<K>(Some(&namespace)),
            lease: shift.lease.clone(),
            last: shift.operator.slots.get(&subject.uid),
            namespace,
            subject,
        }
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
    pub async fn update<S>(&self, edit: impl Fn(&DynamicObject, &mut S) -> Result<(), ApiError>) -> Result<(), ApiError>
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
            edit(&object, &mut new)?;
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

    /// Sets the conditions and the observed generation, and nothing else.
    pub async fn show(&self, health: &Health, generation: i64) -> Result<(), ApiError> {
        self.update(|_, status: &mut Outline| {
            if status.observed_generation <= generation {
                status.observed_generation = generation;
                conditions::show(&mut status.conditions, health, generation, Timestamp::now());
            }
            Ok(())
        })
        .await
    }

    async fn replace(&self, object: &DynamicObject, status: Value) -> Result<DynamicObject, ApiError> {
        let SubjectRef { kind, name, uid } = &self.subject;
        let metadata = json!({"name": name, "uid": uid, "resourceVersion": object.resource_version()});
        let body = json!({"apiVersion": API_VERSION, "kind": kind, "metadata": metadata, "status": status});
        // The Lease is checked after the wait for a free slot, and so just before the request is sent.
        let write = async {
            match self.lease.check() {
                Ok(()) => self.api.replace_subresource("status", name, &PostParams::default(), &body).await.map(Some),
                Err(_) => Ok(None),
            }
        };
        let mut stored = self.operator.cluster.call(write).await?.ok_or(ApiError::LeaseLost)?;
        stored.metadata.managed_fields = None;
        Ok(stored)
    }

    fn announce(&self, old: Outline, new: Outline) {
        let Some(health) = conditions::health(&new.conditions).filter(|health| health.reason != starting().reason)
        else {
            return;
        };
        let before = conditions::health(&old.conditions);
        if before.is_none_or(|before| (before.state, &before.reason) != (health.state, &health.reason)) {
            let severity = if is_fault(&health) { Severity::Warning } else { Severity::Normal };
            self.operator.events.send(
                &self.namespace,
                &self.subject,
                severity,
                &health.reason.to_string(),
                &health.message,
            );
        }
    }
}
