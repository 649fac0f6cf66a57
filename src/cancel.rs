//! The signal that ends a task: an order to stop, or a Lease that ran out.

use std::time::Duration;

use tokio::sync::watch;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the work was stopped")]
pub struct Cancelled;

#[derive(Clone, Debug, Default)]
pub struct Cancellation {
    token: CancellationToken,
    deadline: Option<watch::Receiver<Instant>>,
}

impl Cancellation {
    /// A cancellation that also counts as set once `deadline`, which each renewal moves on, has passed.
    pub fn with_deadline(deadline: watch::Receiver<Instant>) -> Self {
        Self { token: CancellationToken::new(), deadline: Some(deadline) }
    }

    /// A cancellation that follows this one and can also be set alone.
    pub fn child(&self) -> Self {
        Self { token: self.token.child_token(), deadline: self.deadline.clone() }
    }

    /// A cancellation that follows only the Lease, and no order to stop.
    pub fn lease_alone(&self) -> Self {
        Self { token: CancellationToken::new(), deadline: self.deadline.clone() }
    }

    pub fn cancel(&self) {
        self.token.cancel();
    }

    /// Reads the clock itself, so a process that wakes from a pause stops before any timer fires.
    pub fn check(&self) -> Result<(), Cancelled> {
        if self.deadline.as_ref().is_some_and(|deadline| Instant::now() >= *deadline.borrow()) {
            self.cancel();
        }
        if self.token.is_cancelled() { Err(Cancelled) } else { Ok(()) }
    }

    pub async fn wait(&self) {
        while self.check().is_ok() {
            match self.deadline.as_ref().map(|deadline| *deadline.borrow()) {
                Some(deadline) => drop(tokio::time::timeout_at(deadline, self.token.cancelled()).await),
                None => self.token.cancelled().await,
            }
        }
    }

    /// Abandons `work` on a cancellation. Not for writes, whose replies must be awaited.
    pub async fn race<T>(&self, work: impl Future<Output = T>) -> Result<T, Cancelled> {
        tokio::select! {
            biased;
            () = self.wait() => Err(Cancelled),
            value = work => Ok(value),
        }
    }

    pub async fn sleep(&self, duration: Duration) -> Result<(), Cancelled> {
        self.race(tokio::time::sleep(duration)).await
    }
}
