//! Store failures, classed by what the caller must do next.

use crate::api::reason::Reason;
use crate::cancel::Cancelled;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorKind {
    Cancelled,
    /// No connection, a reset, a stall or a body cut short.
    Unreachable,
    /// 5xx, throttling, or a tier that is down.
    Unavailable,
    /// The answer is not S3's, is a redirect, is too large, or contradicts itself.
    BadResponse,
    InvalidCredentials,
    AccessDenied,
    NoSuchBucket,
    /// No such key, version or upload.
    NotFound,
    PreconditionFailed,
    /// The bytes that arrived do not match their Content-MD5.
    BadDigest,
    /// Retention or a legal hold.
    Locked,
    /// The version must be restored before it can be read.
    Archived,
    NotImplemented,
    /// The bucket's quota is reached, or the store is full.
    QuotaExceeded,
    /// The store has no KMS, or cannot use the KMS key.
    EncryptionUnavailable,
    /// Any other refusal that a repeat will not cure.
    Rejected,
}

/// `detail` is safe to show: a status, an error code and our own words, never a body or a secret.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{detail}")]
pub struct StoreError {
    pub kind: ErrorKind,
    pub detail: String,
    /// A write was sent and may have taken effect, or may still.
    pub outcome_unknown: bool,
}

impl StoreError {
    pub fn new(kind: ErrorKind, detail: impl Into<String>) -> Self {
        Self { kind, detail: detail.into(), outcome_unknown: false }
    }

    /// Whether the same request can succeed later with no change by a person.
    pub fn is_transient(&self) -> bool {
        use ErrorKind::{BadDigest, BadResponse, Cancelled, Unavailable, Unreachable};
        matches!(self.kind, Cancelled | Unreachable | Unavailable | BadResponse | BadDigest)
    }

    /// The reason shown in conditions, Events and metrics.
    pub fn reason(&self) -> Reason {
        match self.kind {
            ErrorKind::Cancelled => Reason::Stopped,
            ErrorKind::Unreachable => Reason::EndpointUnreachable,
            ErrorKind::Unavailable => Reason::StoreUnavailable,
            ErrorKind::BadResponse => Reason::NotS3,
            ErrorKind::InvalidCredentials => Reason::InvalidCredentials,
            ErrorKind::AccessDenied => Reason::AccessDenied,
            ErrorKind::NoSuchBucket => Reason::BucketNotFound,
            ErrorKind::NotFound => Reason::NotFound,
            ErrorKind::PreconditionFailed => Reason::PreconditionFailed,
            ErrorKind::BadDigest => Reason::BadDigest,
            ErrorKind::Locked => Reason::ObjectLocked,
            ErrorKind::Archived => Reason::Archived,
            ErrorKind::NotImplemented => Reason::NotImplemented,
            ErrorKind::QuotaExceeded => Reason::QuotaExceeded,
            ErrorKind::EncryptionUnavailable => Reason::EncryptionUnavailable,
            ErrorKind::Rejected => Reason::Rejected,
        }
    }
}

impl From<Cancelled> for StoreError {
    fn from(cancelled: Cancelled) -> Self {
        Self::new(ErrorKind::Cancelled, cancelled.to_string())
    }
}

pub fn bad_response(detail: impl Into<String>) -> StoreError {
    StoreError::new(ErrorKind::BadResponse, detail)
}

pub fn rejected(detail: impl Into<String>) -> StoreError {
    StoreError::new(ErrorKind::Rejected, detail)
}

pub fn lacking(what: &str) -> StoreError {
    StoreError::new(ErrorKind::NotImplemented, format!("the store has no {what}"))
}

pub fn unreachable(operation: &str, why: &str) -> StoreError {
    StoreError::new(ErrorKind::Unreachable, format!("{operation} failed: {why}"))
}

pub fn stuck() -> StoreError {
    bad_response("the store's listing does not move past its cursor")
}

/// `None` in place of "there is none" and "this store has no such thing".
pub fn optional<T>(result: Result<T, StoreError>) -> Result<Option<T>, StoreError> {
    match result {
        Err(error) if matches!(error.kind, ErrorKind::NotFound | ErrorKind::NotImplemented) => Ok(None),
        other => other.map(Some),
    }
}

/// The outer errors say only "transport error" or "client error".
pub fn root_cause(error: &(dyn std::error::Error + 'static)) -> String {
    const MAX_CAUSES: usize = 8;
    let causes = std::iter::successors(Some(error), |error| error.source());
    causes.take(MAX_CAUSES).last().unwrap_or(error).to_string()
}
