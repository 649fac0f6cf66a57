//! What can go wrong with one key, classed by what the walk does about it.

use super::causes::Cause;
use crate::api::blocker::{BlockerReason, BlockerSpec, Stream};
use crate::engine::TaskError;
use crate::engine::blockers::Failure;
use crate::engine::bytes::ReadError;
use crate::store::{ErrorKind, StoreError};

#[derive(Clone, Debug, thiserror::Error)]
pub enum Trouble {
    /// It is not this key's fault: the pass ends.
    #[error(transparent)]
    Abort(TaskError),
    /// What was read no longer holds, or a listing is not enough to act on. A fresh look decides.
    #[error("{0}")]
    Stale(String),
    /// It passes by itself, and a later pass takes the key.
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
    Passing(Box<Snag>),
    #[error("{} {}", .0.message, .0.last_error)]
    Blocked(Box<Snag>),
}

#[derive(Clone, Debug)]
pub struct Snag {
    pub reason: BlockerReason,
    pub version_id: Option<String>,
    /// What happened, and what to do.
    pub message: String,
    pub last_error: String,
    /// What is to blame if it goes on failing.
    pub suspect: Option<Cause>,
}

impl Snag {
    pub fn failure(&self, key: &str) -> Failure {
        let spec = BlockerSpec {
            stream: Stream::Migration,
            reason: self.reason,
            key: Some(key.to_owned()),
            version_id: self.version_id.clone(),
            ..BlockerSpec::default()
        };
        let message = format!("{} Quarantine leaves the key on the source and goes past it.", self.message);
        Failure { spec, salt: String::new(), message, last_error: self.last_error.clone() }
    }
}

impl Trouble {
    pub fn blocked(reason: BlockerReason, version_id: &str, message: String) -> Self {
        Self::Blocked(Box::new(Snag {
            reason,
            version_id: Some(version_id.to_owned()),
            message,
            last_error: String::new(),
            suspect: None,
        }))
    }

    /// Bytes or attributes that came out wrong, which a second try may get right.
    pub fn garbled(version_id: &str, what: String) -> Self {
        let message = format!(
            "No good copy of this version could be made: {what}. Check the version and the path between the pools, then set resolution to Retry."
        );
        Self::Passing(Box::new(Snag {
            reason: BlockerReason::VerificationFailed,
            version_id: Some(version_id.to_owned()),
            message,
            last_error: what,
            suspect: None,
        }))
    }

    pub fn kept_failing(version_id: Option<&str>, last_error: String) -> Box<Snag> {
        let message = "Moving this key failed until the retry budget ran out. Fix the cause in lastError, then set resolution to Retry.";
        Box::new(Snag {
            reason: BlockerReason::RetryBudgetExhausted,
            version_id: version_id.map(str::to_owned),
            message: message.into(),
            last_error,
            suspect: None,
        })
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
                return Self::garbled(version_id.unwrap_or_default(), "the bytes read do not match their MD5".into());
            }
            _ if error.is_transient() => return Self::Passing(Self::kept_failing(version_id, last_error)),
            ErrorKind::AccessDenied => (BlockerReason::AccessDenied, "Grant its keys the right to do so"),
            ErrorKind::Archived => (BlockerReason::Rejected, "The version is archived and cannot be read. Restore it"),
            ErrorKind::Locked => {
                (BlockerReason::Rejected, "The version is under retention there. Wait until that ends")
            }
            _ => (BlockerReason::Rejected, "Fix the cause in lastError"),
        };
        let message = format!("Pool {pool} refused to {doing}. {advice}, then set resolution to Retry.");
        Self::Blocked(Box::new(Snag {
            reason,
            version_id: version_id.map(str::to_owned),
            message,
            last_error: error.detail,
            suspect: None,
        }))
    }
}

impl<E: Into<TaskError>> From<E> for Trouble {
    fn from(error: E) -> Self {
        Self::Abort(error.into())
    }
}

/// Turns a store's failure on one entry into that key's trouble.
pub trait During<T> {
    fn during(self, pool: &dyn crate::store::Store, doing: &str, version_id: &str) -> Result<T, Trouble>;
}

impl<T> During<T> for Result<T, StoreError> {
    fn during(self, pool: &dyn crate::store::Store, doing: &str, version_id: &str) -> Result<T, Trouble> {
        self.map_err(|error| {
            Trouble::from_store(error, pool.name(), doing, Some(version_id).filter(|id| !id.is_empty()))
        })
    }
}

impl From<ReadError> for Trouble {
    fn from(ReadError { error, pool, doing, version_id }: ReadError) -> Self {
        Self::from_store(error, &pool, doing, Some(&version_id))
    }
}
