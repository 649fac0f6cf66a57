//! Why a turn of the task ended early.

use jiff::Timestamp;

use crate::api::reason::Reason;
use crate::engine::TaskError;
use crate::engine::executor::Interruption;
use crate::store::StoreError;

#[derive(Debug)]
pub enum TurnError {
    Task(TaskError),
    HeldByMove(String),
    BucketChanged,
    /// With the time that it had.
    CutoverTagMissing(Timestamp),
    Executor(String),
    ExecutorUnusable(String),
    Unkept(Reason, StoreError),
    /// No fault: the guard counts before anything more is deleted.
    Recount,
}

impl<E: Into<TaskError>> From<E> for TurnError {
    fn from(error: E) -> Self {
        Self::Task(error.into())
    }
}

impl From<Interruption> for TurnError {
    fn from(interruption: Interruption) -> Self {
        match interruption {
            Interruption::Store(error) => error.into(),
            Interruption::Fence(error) => error.into(),
            Interruption::BucketChanged => Self::BucketChanged,
            Interruption::Executor(detail) => Self::Executor(detail),
            Interruption::Unusable(advice) => Self::ExecutorUnusable(advice),
            Interruption::Unkept(reason, error) => Self::Unkept(reason, error),
        }
    }
}
