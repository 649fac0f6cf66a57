//! All that a task may know of, or ask from, the cluster.

mod loan;

use std::sync::Arc;

use async_trait::async_trait;
use jiff::Timestamp;

pub use self::loan::{Borrowed, Lender, Loan, Sharing, Standing};
use crate::api::PolicyVersion;
use crate::api::blocker::{LifecycleBlocker, SubjectRef};
use crate::api::reason::Reason;
use crate::cancel::Cancellation;
use crate::engine::api_error::ApiError;
use crate::engine::audit::{Audit, Source};
use crate::engine::deleter::Principal;
use crate::engine::in_doubt::InDoubtWrites;
use crate::engine::rehearsed::SharedRehearsed;
use crate::engine::routing::SharedJournal;
use crate::engine::walk::PAGES_AT_ONCE;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ControlError {
    /// Someone else wrote the resource first.
    #[error("the resource changed while it was being written")]
    Conflict,
    #[error("the API server did not answer: {0}")]
    Unavailable(String),
    /// With no cluster: the state folder cannot be read or written.
    #[error("{0}")]
    Folder(String),
    /// The operator lacks a right. The text says how to grant it.
    #[error("{0}")]
    Forbidden(String),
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

/// A task's turn at working, which lasts until the last clone is dropped.
pub type Turn = Arc<dyn Send + Sync>;

/// What a pass decides by, as far as the cluster knows it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Fence {
    /// Every policy that names the bucket, in order of name. One that is being deleted is left out.
    pub policies: Vec<PolicyVersion>,
    /// The uid of each pool that the task uses; empty for one that is gone.
    pub pools: Vec<String>,
    /// The uid of the task's own resource, and a policy's generation or a hash of what a move asks of this bucket.
    /// `None` once it is deleted.
    pub subject: Option<(String, i64)>,
}

#[async_trait]
pub trait Control: Send + Sync {
    /// The operator's clock, for status. Ages are judged by the store's.
    fn now(&self) -> Timestamp;

    /// Read from the API server, never from a cache.
    async fn fence(&self) -> Result<Fence, ControlError>;

    /// The blockers whose subject is this resource and whose bucket is the task's, read from the API server.
    async fn blockers(&self, subject: &SubjectRef) -> Result<Vec<LifecycleBlocker>, ControlError>;

    /// Creates the blocker or, if it has a resourceVersion, replaces exactly that version.
    /// A create adds the namespace, labels and owner. One that `needs_lease` is refused once the Lease is lost.
    async fn write_blocker(&self, blocker: &LifecycleBlocker) -> Result<LifecycleBlocker, ControlError>;

    /// Returns once one of the task's blockers has changed or gone since the last return.
    async fn blockers_changed(&self);

    /// Waits for a turn at listing and working on keys. Take it before the bucket lock, and never rest with it.
    /// Turns bound the process's memory, and are given in order of asking. `None`: there is no bound.
    async fn admit(&self) -> Option<Turn> {
        None
    }

    /// Waits until a move may take up its bucket. Until then the task holds little, so thousands can wait.
    /// Take it before any turn, and give it up to rest. `None`: there is no bound.
    async fn take_up(&self) -> Option<Turn> {
        None
    }

    /// Whether the host also runs the moves of a policy's bucket, and so can let the policy work during their Copy.
    fn coordinates_with_moves(&self) -> bool {
        true
    }

    /// How many pages the task may list at once in its turn. It is less, the more tasks have one.
    fn room_for_pages(&self) -> usize {
        PAGES_AT_ONCE
    }

    /// How many keys the task may keep in a list between turns. It is less, the more policies there are.
    fn room_for_keys(&self) -> usize {
        usize::MAX
    }
}

/// How the work stands. The controller turns it into conditions and Events.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Health {
    pub state: State,
    pub reason: Reason,
    pub message: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
pub enum State {
    /// What the spec asks for is reached.
    Ready,
    /// It is under way, or waits for something that passes by itself.
    Reconciling,
    /// It needs a person.
    Stalled,
}

impl Health {
    pub fn new(state: State, reason: Reason, message: impl Into<String>) -> Self {
        Self { state, reason, message: message.into() }
    }

    /// Shown from the moment a new spec is taken up until its task first reports. It gets no Event.
    pub fn starting() -> Self {
        Self::new(State::Reconciling, Reason::Starting, "Work on this generation is starting.")
    }
}

/// Takes a task's share of its resource's status, checkpoints included.
#[async_trait]
pub trait StatusSink<S>: Send + Sync {
    /// Written soon and only if it changed; progress at most every two seconds. The latest wins, and is written when the task ends.
    fn publish(&self, status: S, health: Health);

    /// Returns once this status is stored.
    async fn save(&self, status: S, health: Health) -> Result<(), ControlError>;
}

/// What the tasks under one Lease have in common.
#[derive(Clone, Default)]
pub struct Common {
    /// Held for a batch, so that they never work on one key at once.
    pub bucket_lock: Arc<tokio::sync::Mutex<()>>,
    /// It is also marked when the last holder did not release the Lease.
    pub in_doubt: InDoubtWrites,
    pub journal: SharedJournal,
    pub rehearsed: SharedRehearsed,
}

/// What every task is started with.
#[derive(Clone)]
pub struct Context {
    pub namespace: String,
    pub subject: SubjectRef,
    pub source: Source,
    /// The fence that the task's inputs were read at. The controller starts the task anew when it changes.
    pub fence: Fence,
    pub control: Arc<dyn Control>,
    pub audit: Arc<dyn Audit>,
    pub cancel: Cancellation,
    pub common: Common,
    pub sharing: Sharing,
}

impl Context {
    pub fn principal(&self) -> Principal {
        let (audit, in_doubt) = (self.audit.clone(), self.common.in_doubt.clone());
        Principal { audit, source: self.source, resource: self.resource(), in_doubt }
    }

    /// `Kind/namespace/name`, as audit lines give it.
    pub fn resource(&self) -> String {
        format!("{}/{}/{}", self.subject.kind, self.namespace, self.subject.name)
    }
}
