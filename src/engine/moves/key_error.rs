//! What can go wrong with one key, classed by what the pass does about it.

use super::step::bucket_failure;
use crate::api::blocker::BlockerReason;
use crate::api::decommission::FindingName;
use crate::engine::TaskError;
use crate::engine::blockers::Failure;
use crate::engine::bytes::ReadError;
use crate::store::{ErrorKind, Store, StoreError};

/// What holds up many keys alike.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    /// The target has no room.
    Full,
    /// The target does not take encrypted versions.
    Encryption,
    /// The keys can be moved only with this difference, which Resume accepts.
    Difference(FindingName),
}

#[derive(Clone, Debug, thiserror::Error)]
pub enum KeyError {
    /// It is not this key's fault: the pass ends.
    #[error(transparent)]
    Abort(TaskError),
    /// What was read no longer holds, or a listing is not enough to act on. A fresh read decides.
    #[error("{0}")]
    Stale(String),
    /// It clears by itself, and a later pass takes the key.
    #[error("{0}")]
    Deferred(String),
    /// The key is in use, or needs what only Cutover may do. A later pass takes it.
    #[error("{0}")]
    Behind(String),
    /// It holds up many keys alike. With the store's error, if there was one.
    #[error("{0:?} {1}")]
    Common(Cause, String),
    /// Retried within the budget; then it blocks.
    #[error("{}", .0.last_error)]
    Transient(Box<KeyFailure>),
    #[error("{} {}", .0.message, .0.last_error)]
    Blocked(Box<KeyFailure>),
}

#[derive(Clone, Debug)]
pub struct KeyFailure {
    pub reason: BlockerReason,
    pub version_id: Option<String>,
    /// What happened, and what to do.
    pub message: String,
    pub last_error: String,
    /// What is to blame if it goes on failing.
    pub suspect: Option<Cause>,
}

impl KeyFailure {
    fn new(reason: BlockerReason, version_id: Option<&str>, message: String, last_error: String) -> Box<Self> {
        Box::new(Self { reason, version_id: version_id.map(str::to_owned), message, last_error, suspect: None })
    }

    pub fn out_of_retries(version_id: Option<&str>, last_error: String) -> Box<Self> {
        let message = "Moving this key failed until the retry budget ran out. Fix the cause in lastError, then set resolution to Retry.";
        Self::new(BlockerReason::RetryBudgetExhausted, version_id, message.into(), last_error)
    }

    /// What its blocker says.
    pub fn of_key(self, key: &str) -> Failure {
        let message = format!("{} Quarantine leaves the key on the source and goes past it.", self.message);
        let mut failure = Failure { last_error: self.last_error, ..bucket_failure(self.reason, "", message) };
        (failure.spec.key, failure.spec.version_id) = (Some(key.to_owned()), self.version_id);
        failure
    }
}

impl KeyError {
    pub fn blocked(reason: BlockerReason, version_id: &str, message: String) -> Self {
        Self::Blocked(KeyFailure::new(reason, Some(version_id), message, String::new()))
    }

    /// Bytes or attributes that came out wrong, which a second try may get right.
    pub fn corrupt(version_id: &str, what: String) -> Self {
        let message = format!(
            "No good copy of this version could be made: {what}. Check the version and the path between the pools, then set resolution to Retry."
        );
        Self::Transient(KeyFailure::new(BlockerReason::VerificationFailed, Some(version_id), message, what))
    }

    /// For an error that no retry is left for.
    pub fn into_failure(self) -> Box<KeyFailure> {
        match self {
            Self::Transient(failure) | Self::Blocked(failure) => failure,
            other => KeyFailure::out_of_retries(None, other.to_string()),
        }
    }

    /// `doing` completes "Pool X could not ...".
    pub fn from_store(error: StoreError, pool: &str, doing: &str, version_id: Option<&str>) -> Self {
        let last_error = format!("pool {pool} could not {doing}: {error}");
        let (reason, advice) = match error.kind {
            ErrorKind::Cancelled | ErrorKind::NoSuchBucket | ErrorKind::InvalidCredentials => {
                return Self::Abort(error.into());
            }
            ErrorKind::NotFound | ErrorKind::PreconditionFailed => return Self::Stale(last_error),
            ErrorKind::QuotaExceeded => return Self::Common(Cause::Full, error.detail),
            ErrorKind::BadDigest => {
                return Self::corrupt(version_id.unwrap_or_default(), "the bytes read do not match their MD5".into());
            }
            _ if error.is_transient() => return Self::Transient(KeyFailure::out_of_retries(version_id, last_error)),
            ErrorKind::AccessDenied => (BlockerReason::AccessDenied, "Grant its keys the right to do so"),
            ErrorKind::Archived => (BlockerReason::Rejected, "The version is archived and cannot be read. Restore it"),
            ErrorKind::Locked => {
                (BlockerReason::Rejected, "The version is under retention there. Wait until that ends")
            }
            _ => (BlockerReason::Rejected, "Fix the cause in lastError"),
        };
        let message = format!("Pool {pool} refused to {doing}. {advice}, then set resolution to Retry.");
        Self::Blocked(KeyFailure::new(reason, version_id, message, error.detail))
    }
}

impl<E: Into<TaskError>> From<E> for KeyError {
    fn from(error: E) -> Self {
        Self::Abort(error.into())
    }
}

/// Turns a store's failure on one entry into that key's error.
pub trait During<T> {
    fn during(self, pool: &dyn Store, doing: &str, version_id: &str) -> Result<T, KeyError>;
}

impl<T> During<T> for Result<T, StoreError> {
    fn during(self, pool: &dyn Store, doing: &str, version_id: &str) -> Result<T, KeyError> {
        self.map_err(|error| {
            KeyError::from_store(error, pool.name(), doing, Some(version_id).filter(|id| !id.is_empty()))
        })
    }
}

impl From<ReadError> for KeyError {
    fn from(ReadError { error, pool, doing, version_id, .. }: ReadError) -> Self {
        Self::from_store(error, &pool, doing, Some(&version_id))
    }
}
