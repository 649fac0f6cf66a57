//! Long, cancellable work on one bucket. A task sees Kubernetes only through `control`.

pub mod comparison;
pub mod control;
pub mod expiry;
pub mod expiry_first;
pub mod ledger;
#[cfg(test)]
mod plane;
pub mod retry;
pub mod walker;

use std::time::Duration;

use self::control::ControlError;
use crate::executor::FenceError;
use crate::halt::Halted;
use crate::store::{ErrorKind, StoreError};

/// A page that was listed ahead and has waited longer, as behind large objects, retries or a blocker, is listed again.
const SHELF_LIFE: Duration = Duration::from_secs(30);

/// Why a piece of work ended early.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum TaskError {
    #[error(transparent)]
    Halted(#[from] Halted),
    #[error(transparent)]
    Store(StoreError),
    #[error(transparent)]
    Control(#[from] ControlError),
    #[error(transparent)]
    Fence(#[from] FenceError),
}

impl From<StoreError> for TaskError {
    fn from(error: StoreError) -> Self {
        match error.kind {
            ErrorKind::Halted => Self::Halted(Halted),
            _ => Self::Store(error),
        }
    }
}
