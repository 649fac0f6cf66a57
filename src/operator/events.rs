//! Sends Events in the background, so that no work waits for one.

use jiff::Timestamp;
use k8s_openapi::api::core::v1::ObjectReference;
use k8s_openapi::api::events::v1::Event;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use kube::ResourceExt;
use kube::api::{ObjectMeta, PostParams};
use kube::runtime::events::EventType;
use tokio::sync::mpsc;
use tokio::task::JoinSet;

use super::cluster::{API_VERSION, Cluster};
use super::conditions::clip;
use crate::api::blocker::SubjectRef;

const MAX_QUEUED: usize = 2048;
/// The API server's limits.
const MAX_NOTE_BYTES: usize = 1024;
const MAX_INSTANCE_BYTES: usize = 128;
const MAX_NAME_STEM: usize = 200;

pub struct Events {
    queue: mpsc::Sender<Event>,
    instance: String,
}

impl Events {
    pub fn start(tasks: &mut JoinSet<()>, cluster: Cluster, instance: &str) -> Self {
        let (queue, mut queued) = mpsc::channel::<Event>(MAX_QUEUED);
        tasks.spawn(async move {
            while let Some(event) = queued.recv().await {
                let api = cluster.api(&event.namespace().unwrap_or_default());
                if let Err(error) = cluster.call(api.create(&PostParams::default(), &event)).await {
                    tracing::warn!(%error, "cannot write an Event");
                }
            }
        });
        Self { queue, instance: clip(instance, MAX_INSTANCE_BYTES).into() }
    }

    /// Also logs it.
    pub fn send(&self, namespace: &str, subject: &SubjectRef, severity: EventType, reason: &str, note: &str) {
        let SubjectRef { kind, name, uid } = subject.clone();
        match severity {
            EventType::Normal => tracing::info!(kind, namespace, name, reason, "{note}"),
            EventType::Warning => tracing::warn!(kind, namespace, name, reason, "{note}"),
        }
        let now = Timestamp::now();
        let stem = clip(&name, MAX_NAME_STEM).trim_end_matches(['-', '.']);
        let event = Event {
            metadata: ObjectMeta {
                namespace: Some(namespace.into()),
                name: Some(format!("{stem}.{:x}", now.as_nanosecond())),
                ..Default::default()
            },
            regarding: Some(ObjectReference {
                api_version: Some(API_VERSION.into()),
                kind: Some(kind),
                namespace: Some(namespace.into()),
                name: Some(name),
                uid: Some(uid),
                ..Default::default()
            }),
            type_: Some(format!("{severity:?}")),
            reason: Some(reason.into()),
            note: Some(clip(note, MAX_NOTE_BYTES).into()),
            action: Some("Reconcile".into()),
            event_time: Some(MicroTime(now)),
            reporting_controller: Some("sluice.dev/operator".into()),
            reporting_instance: Some(self.instance.clone()),
            ..Default::default()
        };
        if self.queue.try_send(event).is_err() {
            tracing::warn!("too many Events are waiting; dropped one");
        }
    }
}
