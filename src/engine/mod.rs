//! Long, cancellable work on one bucket. A task sees Kubernetes only through `control`.

pub mod api_error;
pub mod audit;
pub mod blockers;
pub mod bytes;
pub mod comparison;
pub mod control;
pub mod deleter;
pub mod executor;
pub mod expiry;
pub mod expiry_first;
pub mod in_doubt;
pub mod jsonl;
pub mod moves;
#[cfg(test)]
pub mod plane;
pub mod rehearsed;
pub mod retry;
pub mod routing;
pub mod safekeeping;
pub mod sharing;
pub mod status_sink;
pub mod supervisor;
pub mod transfer;
pub mod walk;

use std::time::Duration;

use futures::StreamExt;
use futures::stream::FuturesUnordered;

use self::control::ControlError;
use crate::cancel::Cancelled;
use crate::store::{ErrorKind, StoreError};

/// A page that was listed ahead and has waited longer, as behind large objects, retries or a blocker, is listed again.
const SHELF_LIFE: Duration = Duration::from_secs(30);

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum FenceError {
    #[error("what the work was decided by has changed")]
    Changed,
    #[error("cannot confirm that the policies are unchanged: {0}")]
    Unreadable(String),
}

/// Why a piece of work ended early.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum TaskError {
    #[error(transparent)]
    Cancelled(#[from] Cancelled),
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
            ErrorKind::Cancelled => Self::Cancelled(Cancelled),
            _ => Self::Store(error),
        }
    }
}

/// Runs `work` on `limit` items at once, and gives the results in their order.
/// It never drops work that has begun: a write's reply must be awaited.
pub async fn concurrently<I, T, F: Future<Output = T>>(
    items: impl IntoIterator<Item = I>,
    limit: usize,
    work: impl Fn(I) -> F,
) -> Vec<T> {
    concurrently_within(items, || limit, work).await
}

/// The same under a limit that may change meanwhile.
pub async fn concurrently_within<I, T, F: Future<Output = T>>(
    items: impl IntoIterator<Item = I>,
    limit: impl Fn() -> usize,
    work: impl Fn(I) -> F,
) -> Vec<T> {
    let (mut running, mut results) = (FuturesUnordered::new(), Vec::new());
    for (index, item) in items.into_iter().enumerate() {
        while running.len() >= limit().max(1) {
            results.extend(running.next().await);
        }
        let work = work(item);
        running.push(async move { (index, work.await) });
    }
    results.extend(running.collect::<Vec<_>>().await);
    results.sort_by_key(|(index, _)| *index);
    results.into_iter().map(|(_, result)| result).collect()
}
