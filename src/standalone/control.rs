//! `Control` over the state folder.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use jiff::Timestamp;
use kube::ResourceExt;
use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::Instant;

use super::Folder;
use super::blockers::BlockerFile;
use crate::api::blocker::{LifecycleBlocker, SubjectRef};
use crate::engine::audit::Source;
use crate::engine::control::{Context, Control, ControlError, Fence, Turn};
use crate::engine::supervisor::TaskContext;
use crate::engine::walk::PAGES_AT_ONCE;

/// It stands where audit lines and routes have a namespace.
pub const NAMESPACE: &str = "standalone";
const BLOCKER_POLL: Duration = Duration::from_secs(1);

/// Whether what the process was started on is still so. Nothing is deleted unless it is.
pub type IsCurrent = Arc<dyn Fn() -> bool + Send + Sync>;

/// What bounds the process's memory.
#[derive(Clone)]
pub struct Room {
    /// A place is for a move that has its bucket in hand, and not for a policy's turn at listing.
    is_for_buckets: bool,
    places: Arc<Semaphore>,
    size: usize,
}

impl Room {
    pub fn for_buckets(size: usize) -> Self {
        Self { is_for_buckets: true, ..Self::for_turns(size) }
    }

    pub fn for_turns(size: usize) -> Self {
        Self { is_for_buckets: false, places: Semaphore::new(size).into(), size }
    }
}

pub struct LocalControl {
    subject: SubjectRef,
    fence: Fence,
    is_current: IsCurrent,
    blockers: BlockerFile,
    /// Their versions when `blockers_changed` last returned.
    seen: Mutex<Vec<Option<String>>>,
    room: Room,
    /// When the task last gave up a turn. Each that it has, or waits for, holds a clone.
    rested: Arc<Mutex<Instant>>,
}

struct Busy {
    rested: Arc<Mutex<Instant>>,
    place: Option<OwnedSemaphorePermit>,
}

impl Drop for Busy {
    fn drop(&mut self) {
        *self.rested.lock() = Instant::now();
    }
}

fn unavailable(error: impl Into<anyhow::Error>) -> ControlError {
    ControlError::Folder(format!("{:#}", error.into()))
}

impl LocalControl {
    pub fn new(
        subject: SubjectRef,
        generation: i64,
        blockers: BlockerFile,
        room: Room,
        is_current: IsCurrent,
    ) -> Arc<Self> {
        let fence = Fence { subject: Some((subject.uid.clone(), generation)), ..Fence::default() };
        let (seen, rested) = (versions(&blockers).into(), Arc::new(Instant::now().into()));
        Arc::new(Self { subject, fence, is_current, blockers, seen, room, rested })
    }

    pub fn context(self: &Arc<Self>, folder: &Folder, task: &TaskContext, source: Source) -> Context {
        Context {
            namespace: NAMESPACE.to_owned(),
            subject: self.subject.clone(),
            source,
            fence: self.fence.clone(),
            control: self.clone(),
            audit: folder.audit.clone(),
            cancel: task.cancel.clone(),
            common: task.common.clone(),
            sharing: task.sharing.clone(),
        }
    }

    /// For how long the task has had nothing to do. `None` while it works.
    pub fn at_rest(&self) -> Option<Duration> {
        (Arc::strong_count(&self.rested) == 1).then(|| self.rested.lock().elapsed())
    }

    async fn turn(&self, places: Option<&Arc<Semaphore>>) -> Option<Turn> {
        let mut busy = Busy { rested: self.rested.clone(), place: None };
        if let Some(places) = places {
            busy.place = places.clone().acquire_owned().await.ok();
        }
        Some(Arc::new(busy))
    }
}

fn versions(file: &BlockerFile) -> Vec<Option<String>> {
    file.read().unwrap_or_default().iter().map(ResourceExt::resource_version).collect()
}

#[async_trait]
impl Control for LocalControl {
    fn now(&self) -> Timestamp {
        Timestamp::now()
    }

    async fn fence(&self) -> Result<Fence, ControlError> {
        Ok(if (self.is_current)() { self.fence.clone() } else { Fence::default() })
    }

    async fn blockers(&self, subject: &SubjectRef) -> Result<Vec<LifecycleBlocker>, ControlError> {
        let all = self.blockers.read().map_err(unavailable)?;
        Ok(all.into_iter().filter(|blocker| blocker.spec.subject_ref.uid == subject.uid).collect())
    }

    async fn write_blocker(&self, blocker: &LifecycleBlocker) -> Result<LifecycleBlocker, ControlError> {
        let (file, blocker) = (self.blockers.clone(), blocker.clone());
        let written = tokio::task::spawn_blocking(move || file.write(blocker)).await.map_err(unavailable)?;
        written.map_err(unavailable)?.ok_or(ControlError::Conflict)
    }

    async fn blockers_changed(&self) {
        loop {
            let current = versions(&self.blockers);
            if std::mem::replace(&mut *self.seen.lock(), current.clone()) != current {
                return;
            }
            tokio::time::sleep(BLOCKER_POLL).await;
        }
    }

    fn coordinates_with_moves(&self) -> bool {
        false
    }

    async fn admit(&self) -> Option<Turn> {
        self.turn((!self.room.is_for_buckets).then_some(&self.room.places)).await
    }

    async fn take_up(&self) -> Option<Turn> {
        self.turn(self.room.is_for_buckets.then_some(&self.room.places)).await
    }

    fn room_for_pages(&self) -> usize {
        PAGES_AT_ONCE / (self.room.size - self.room.places.available_permits()).max(1)
    }
}
