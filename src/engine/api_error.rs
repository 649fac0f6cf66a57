//! How a call to the API server can fail.

use std::time::Duration;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ApiError {
    #[error("the resource changed while it was being written")]
    Conflict,
    /// Deleted, or deleted and created again.
    #[error("the resource is gone")]
    Gone,
    #[error("this replica no longer holds the Lease")]
    LeaseLost,
    #[error("{0}")]
    Forbidden(String),
    /// The operator has no rights on a namespace's Secrets or ConfigMaps. The text says how to grant them.
    #[error("{0}")]
    NotGranted(String),
    /// The same request will never be taken.
    #[error("{0}")]
    Invalid(String),
    #[error("{0}")]
    Unavailable(String),
}

impl ApiError {
    pub fn is_final(&self) -> bool {
        matches!(self, Self::Gone | Self::LeaseLost | Self::Invalid(_))
    }
}

impl From<serde_json::Error> for ApiError {
    fn from(error: serde_json::Error) -> Self {
        Self::Invalid(error.to_string())
    }
}

pub async fn within<T>(limit: Duration, call: impl Future<Output = Result<T, ApiError>>) -> Result<T, ApiError> {
    tokio::time::timeout(limit, call).await.map_err(|_| ApiError::Unavailable(format!("no reply in {limit:?}")))?
}
