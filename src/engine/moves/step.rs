//! How a step ends, and how long the move then rests.

use std::time::Duration;

use kube::ResourceExt;

use crate::api::blocker::{BlockerReason, BlockerSpec, Stream};
use crate::api::decommission::MovePhase;
use crate::api::reason::Reason;
use crate::engine::TaskError;
use crate::engine::blockers::{Blockers, Failure};
use crate::engine::control::{Health, State};

/// How soon an error that is not one key's, or a wait for a person, is checked again.
pub const RECHECK: Duration = Duration::from_secs(15);
/// How long a move that has nothing to wait for rests.
pub const IDLE: Duration = Duration::from_secs(3600);
/// The least gap between two passes, so that a bucket that never settles is not listed without pause.
pub const MIN_PAUSE: Duration = Duration::from_secs(1);
/// A move that only polls rests this many times as long as a poll takes.
pub const REST_FACTOR: u32 = 10;

/// The progress that a step has made.
pub enum Step {
    /// The next step begins at once.
    Next,
    /// Show this, and go on after the time given or when a blocker changes.
    Rest(MovePhase, Health, Duration),
}

impl Step {
    pub fn reached(phase: MovePhase, message: impl Into<String>, wait: Duration) -> Self {
        Self::Rest(phase, Health::new(State::Ready, phase.into(), message), wait)
    }

    pub fn waiting(phase: MovePhase, reason: Reason, message: impl Into<String>, wait: Duration) -> Self {
        Self::Rest(phase, Health::new(State::Reconciling, reason, message), wait)
    }
}

/// Why a step could not go on.
pub enum Stop {
    Failed(TaskError),
    /// It needs a person. Show this, and check again after the time given or when a blocker changes.
    Blocked(Health, Duration),
    /// A person has accepted a finding, so the next step begins at once under new terms.
    TermsChanged,
}

impl<E: Into<TaskError>> From<E> for Stop {
    fn from(error: E) -> Self {
        Self::Failed(error.into())
    }
}

impl Stop {
    pub fn stalled(reason: Reason, message: impl Into<String>) -> Self {
        Self::Blocked(Health::new(State::Stalled, reason, message), RECHECK)
    }

    /// For what only an edit of a resource can fix, and that starts the task anew.
    pub fn refused(reason: Reason, message: impl Into<String>) -> Self {
        Self::Blocked(Health::new(State::Stalled, reason, message), IDLE)
    }
}

/// What a blocker says, where it names no key. `salt` tells apart those of one reason.
pub fn bucket_failure(reason: BlockerReason, salt: &str, message: String) -> Failure {
    let spec = BlockerSpec { stream: Stream::Migration, reason, ..BlockerSpec::default() };
    Failure { spec, salt: salt.to_owned(), message, last_error: String::new() }
}

/// How a move with open blockers shows, if it has any.
pub fn blocked_health(blockers: &Blockers) -> Option<Health> {
    let first = blockers.open().next()?;
    let message = format!(
        "Open blockers: {}. Their keys stay on the source. See `kubectl edit lifecycleblocker {}`.",
        blockers.open().count(),
        first.name_any()
    );
    Some(Health::new(State::Stalled, first.spec.reason.into(), message))
}

pub fn stop_if_blocked(blockers: &Blockers) -> Result<(), Stop> {
    blocked_health(blockers).map_or(Ok(()), |health| Err(Stop::Blocked(health, IDLE)))
}

/// Whether the cause of an open blocker can go away with no answer.
pub fn may_close_itself(blockers: &Blockers) -> bool {
    blockers.open().any(|blocker| blocker.spec.reason == BlockerReason::TargetConflict || blocker.spec.key.is_none())
}
