//! A cluster in memory for one task's tests, whose status is an `S`.

use std::collections::BTreeMap;
use std::sync::Arc;

use async_trait::async_trait;
use jiff::Timestamp;
use kube::ResourceExt;
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::control::{Context, Control, ControlError, Fence, Health, StatusSink};
use super::expiry::CursorStore;
use crate::api::blocker::{LifecycleBlocker, Phase, Resolution, SubjectRef};
use crate::cancel::Cancellation;
use crate::engine::audit::{Act, Audit, Source};
use crate::store::memory::Memory;

#[derive(Default)]
pub struct Records<S> {
    pub generation: i64,
    pub blockers: BTreeMap<String, LifecycleBlocker>,
    pub status: S,
    pub health: Option<Health>,
    pub status_writes: usize,
    pub bookmark: Option<String>,
    /// Each line's kind and key.
    pub audit: Vec<String>,
    pub fence_is_down: bool,
}

pub struct Plane<S> {
    clock: Memory,
    pub records: Mutex<Records<S>>,
    pub changed: Notify,
}

impl<S: Default + Send + 'static> Plane<S> {
    pub fn new(clock: &Memory) -> Arc<Self> {
        Arc::new(Self { clock: clock.clone(), records: Mutex::default(), changed: Notify::new() })
    }

    pub fn context(self: &Arc<Self>, cancel: Cancellation) -> Context {
        Context {
            namespace: "test".into(),
            subject: SubjectRef { kind: "LifecyclePolicy".into(), name: "policy".into(), uid: "uid".into() },
            source: Source::Lifecycle,
            fence: self.current_fence(),
            control: self.clone(),
            audit: self.clone(),
            cancel,
            common: Default::default(),
            sharing: Default::default(),
        }
    }
}

impl<S> Plane<S> {
    pub fn open_blockers(&self) -> Vec<LifecycleBlocker> {
        self.records.lock().blockers.values().filter(|blocker| blocker.phase() == Phase::Open).cloned().collect()
    }

    pub fn answer(&self, blocker: &LifecycleBlocker, resolution: Resolution) {
        let name = blocker.name_any();
        self.records.lock().blockers.get_mut(&name).unwrap().status.as_mut().unwrap().resolution = resolution;
        self.changed.notify_one();
    }

    fn current_fence(&self) -> Fence {
        Fence { subject: Some(("uid".into(), self.records.lock().generation)), ..Fence::default() }
    }
}

#[async_trait]
impl<S: Send> Control for Plane<S> {
    fn now(&self) -> Timestamp {
        self.clock.time()
    }

    async fn fence(&self) -> Result<Fence, ControlError> {
        let down = self.records.lock().fence_is_down;
        if down { Err(ControlError::Unavailable("down".into())) } else { Ok(self.current_fence()) }
    }

    async fn blockers(&self, _: &SubjectRef) -> Result<Vec<LifecycleBlocker>, ControlError> {
        Ok(self.records.lock().blockers.values().cloned().collect())
    }

    async fn write_blocker(&self, blocker: &LifecycleBlocker) -> Result<LifecycleBlocker, ControlError> {
        self.records.lock().blockers.insert(blocker.name_any(), blocker.clone());
        self.changed.notify_one();
        Ok(blocker.clone())
    }

    async fn blockers_changed(&self) {
        self.changed.notified().await;
    }
}

#[async_trait]
impl<S: PartialEq + Send + 'static> StatusSink<S> for Plane<S> {
    fn publish(&self, status: S, health: Health) {
        let mut records = self.records.lock();
        records.status_writes += usize::from((&records.status, records.health.as_ref()) != (&status, Some(&health)));
        (records.status, records.health) = (status, Some(health));
    }

    async fn save(&self, status: S, health: Health) -> Result<(), ControlError> {
        self.publish(status, health);
        Ok(())
    }
}

#[async_trait]
impl<S: Send> CursorStore for Plane<S> {
    async fn load(&self) -> Result<Option<String>, ControlError> {
        Ok(self.records.lock().bookmark.clone())
    }

    async fn save(&self, bookmark: &str) -> Result<(), ControlError> {
        assert!(bookmark.len() < 1 << 20);
        self.records.lock().bookmark = Some(bookmark.to_owned());
        Ok(())
    }
}

impl<S: Send> Audit for Plane<S> {
    fn record(&self, act: &Act<'_>) {
        self.records.lock().audit.push(format!("{} {}", act.audit, act.key.unwrap_or_default()));
    }
}
