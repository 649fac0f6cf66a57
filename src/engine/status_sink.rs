//! Takes a task's status as often as it likes, and stores the latest at a bounded rate.

use std::panic::AssertUnwindSafe;
use std::time::Duration;

use async_trait::async_trait;
use futures::FutureExt;
use tokio::sync::Notify;

use super::api_error::ApiError;
use super::supervisor::TaskFailure;
use crate::cancel::Cancellation;
use crate::engine::control::{ControlError, Health, State, StatusSink};

pub const WRITE_GAP: Duration = Duration::from_secs(2);
/// A task reports several times as it starts, and one write will do for them all.
const FIRST_WAIT: Duration = Duration::from_millis(500);
/// The gap before the news that work has ended or is stuck.
const SHORTEST_GAP: Duration = Duration::from_millis(250);

/// Puts one task's share into its resource's status.
#[async_trait]
pub trait Record: Send + Sync {
    type Status: Clone + Send + Sync;

    async fn record(&self, status: &Self::Status, health: &Health) -> Result<(), ApiError>;
}

/// For a task whose status nobody needs.
pub struct Unrecorded;

#[async_trait]
impl<S: Send + 'static> StatusSink<S> for Unrecorded {
    fn publish(&self, _: S, _: Health) {}

    async fn save(&self, _: S, _: Health) -> Result<(), ControlError> {
        Ok(())
    }
}

pub struct Sink<R: Record> {
    record: R,
    gap: Duration,
    latest: parking_lot::Mutex<Option<(R::Status, Health)>>,
    /// Held while writing, so that an older status never lands on a newer one.
    writing: tokio::sync::Mutex<()>,
    published: Notify,
    /// The work has come to rest, which a person or a script may be waiting for.
    settled: Notify,
}

impl<R: Record> Sink<R> {
    pub fn new(record: R, gap: Duration) -> Self {
        let (latest, writing, published, settled) = Default::default();
        Self { record, gap, latest, writing, published, settled }
    }

    /// Runs the task to its end, and returns once its last status is stored or never can be.
    pub async fn drive(&self, task: impl Future<Output = ()>) -> Result<(), TaskFailure> {
        let ended = Cancellation::default();
        let task = async {
            let panicked = AssertUnwindSafe(task).catch_unwind().await.is_err();
            ended.cancel();
            panicked
        };
        let (panicked, ()) = tokio::join!(biased; task, self.pump(&ended));
        while self.try_flush().await.is_some() {
            tokio::time::sleep(WRITE_GAP).await;
        }
        if panicked { Err(TaskFailure::Panicked) } else { Ok(()) }
    }

    async fn pump(&self, ended: &Cancellation) {
        let _ = ended.sleep(FIRST_WAIT).await;
        while ended.race(self.published.notified()).await.is_ok() {
            if self.try_flush().await.is_some() {
                self.published.notify_one();
            }
            let _ = ended.sleep(SHORTEST_GAP.min(self.gap)).await;
            let rest = self.gap.saturating_sub(SHORTEST_GAP);
            let _ = ended.race(tokio::time::timeout(rest, self.settled.notified())).await;
        }
    }

    /// The failure, if it is worth another try.
    async fn try_flush(&self) -> Option<ApiError> {
        let error = self.flush().await.err()?;
        if error != ApiError::Gone {
            tracing::warn!(%error, "cannot write status");
        }
        (!error.is_final()).then_some(error)
    }

    async fn flush(&self) -> Result<(), ApiError> {
        let _turn = self.writing.lock().await;
        let Some((status, health)) = self.latest.lock().clone() else { return Ok(()) };
        self.record.record(&status, &health).await
    }
}

#[async_trait]
impl<R: Record> StatusSink<R::Status> for Sink<R> {
    fn publish(&self, status: R::Status, health: Health) {
        let state = health.state;
        let before = self.latest.lock().replace((status, health));
        if state != State::Reconciling && before.is_some_and(|(_, before)| before.state != state) {
            self.settled.notify_one();
        }
        self.published.notify_one();
    }

    async fn save(&self, status: R::Status, health: Health) -> Result<(), ControlError> {
        self.publish(status, health);
        Ok(self.flush().await?)
    }
}

#[cfg(test)]
mod tests {
    use parking_lot::Mutex;

    use super::*;

    #[derive(Default)]
    struct Log {
        written: Mutex<Vec<u32>>,
        failures: Mutex<Vec<ApiError>>,
    }

    #[async_trait]
    impl Record for Log {
        type Status = u32;

        async fn record(&self, status: &u32, _: &Health) -> Result<(), ApiError> {
            self.failures.lock().pop().map_or(Ok(()), Err)?;
            self.written.lock().push(*status);
            Ok(())
        }
    }

    #[tokio::test(start_paused = true)]
    async fn writes_at_most_once_a_gap_and_the_last_status_at_the_end() {
        let sink = Sink::new(Log::default(), WRITE_GAP);
        let task = async {
            for step in 0..10 {
                sink.publish(step, Health::starting());
                tokio::time::sleep(Duration::from_millis(440)).await;
            }
        };
        sink.drive(task).await.unwrap();
        assert_eq!(*sink.record.written.lock(), [1, 5, 9]);
    }

    #[tokio::test(start_paused = true)]
    async fn the_end_of_work_does_not_wait_out_the_gap() {
        let sink = Sink::new(Log::default(), WRITE_GAP);
        let task = async {
            sink.publish(1, Health::starting());
            tokio::time::sleep(FIRST_WAIT * 2).await;
            sink.publish(2, Health::new(State::Ready, crate::api::reason::Reason::Complete, ""));
            tokio::time::sleep(Duration::from_millis(10)).await;
            assert_eq!(*sink.record.written.lock(), [1, 2]);
        };
        sink.drive(task).await.unwrap();
    }

    #[tokio::test(start_paused = true)]
    async fn the_last_status_outlasts_a_panic_and_an_outage() {
        let sink = Sink::new(Log::default(), WRITE_GAP);
        *sink.record.failures.lock() = vec![ApiError::Unavailable("down".into()); 5];
        let task = async {
            sink.publish(7, Health::starting());
            panic!("on purpose");
        };
        assert!(matches!(sink.drive(task).await, Err(TaskFailure::Panicked)));
        assert_eq!(*sink.record.written.lock(), [7]);
    }

    #[tokio::test(start_paused = true)]
    async fn gives_up_once_the_lease_is_lost() {
        let sink = Sink::new(Log::default(), WRITE_GAP);
        *sink.record.failures.lock() = vec![ApiError::LeaseLost; 3];
        let task = async { assert!(sink.save(7, Health::starting()).await.is_err()) };
        sink.drive(task).await.unwrap();
        assert!(sink.record.written.lock().is_empty());
    }
}
