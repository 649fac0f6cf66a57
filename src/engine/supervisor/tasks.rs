//! Keeps a set of tasks running: stops those that are no longer wanted as they are, and restarts those that fail.

use std::collections::BTreeMap;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use tokio::task::JoinHandle;
use tokio::time::Instant;
use tracing::Instrument;

use super::lender::{Loans, TaskLoans};
use super::{Host, Work};
use crate::cancel::{Cancellation, Cancelled};
use crate::engine::api_error::ApiError;
use crate::engine::control::{Common, Sharing};
use crate::engine::retry::backoff;

const LONGEST_RESTART_WAIT: Duration = Duration::from_secs(30);
/// A task that ran for this long before it failed starts its backoff afresh.
const HEALTHY_RUN: Duration = Duration::from_secs(60);

#[derive(Debug, thiserror::Error, strum::IntoStaticStr)]
pub enum TaskFailure {
    #[error(transparent)]
    Api(#[from] ApiError),
    #[error(transparent)]
    Cancelled(#[from] Cancelled),
    #[error("the cache is behind the API server")]
    Behind,
    #[error("the task returned without being stopped")]
    Returned,
    #[error("the task panicked")]
    Panicked,
}

/// What a task runs under.
#[derive(Clone)]
pub struct TaskContext {
    /// It fires when the Lease is lost. Status may be written until then.
    pub lease: Cancellation,
    /// It fires when the task must end.
    pub cancel: Cancellation,
    pub common: Common,
    pub sharing: Sharing,
}

impl TaskContext {
    pub fn under(lease: Cancellation) -> Self {
        Self { cancel: lease.clone(), lease, common: Common::default(), sharing: Sharing::None }
    }

    pub fn child(&self) -> Self {
        Self { cancel: self.cancel.child(), ..self.clone() }
    }

    /// For a task that should end only when it is cancelled.
    pub fn ended(&self) -> Result<(), TaskFailure> {
        if self.cancel.check().is_err() { Ok(()) } else { Err(TaskFailure::Returned) }
    }
}

struct Running<T> {
    task: T,
    cancel: Cancellation,
    handle: JoinHandle<()>,
}

pub struct TaskSet<H: Host> {
    host: Arc<H>,
    context: TaskContext,
    /// `None` for the leader's tasks, which have no bucket.
    loans: Option<Arc<Loans>>,
    running: BTreeMap<String, Running<H::Task>>,
}

impl<H: Host> TaskSet<H> {
    pub fn new(host: Arc<H>, context: TaskContext, loans: Option<Arc<Loans>>) -> Self {
        Self { host, context, loans, running: BTreeMap::new() }
    }

    /// Cancels every task that is not in `work` as it stands, and waits for all of them. True if there were any.
    pub async fn stop_others(&mut self, work: &Work<H::Task>) -> bool {
        let stale: Vec<_> = self.running.extract_if(.., |name, one| work.get(name) != Some(&one.task)).collect();
        stale.iter().for_each(|(_, one)| one.cancel.cancel());
        let any = !stale.is_empty();
        for (name, one) in stale {
            if let Err(error) = one.handle.await {
                tracing::error!(job = name, %error, "a task ended abnormally");
            }
        }
        any
    }

    pub fn start_missing(&mut self, work: &Work<H::Task>) {
        for (name, task) in work {
            self.running.entry(name.clone()).or_insert_with(|| {
                let (context, span) = (self.context.child(), tracing::info_span!("job", job = name));
                let cancel = context.cancel.clone();
                let loans = self.loans.clone().map(|loans| Arc::new(TaskLoans { loans, task: name.clone() }));
                let context =
                    TaskContext { sharing: loans.clone().map_or(Sharing::None, |it| Sharing::Lends(it)), ..context };
                let restarting = keep_running(self.host.clone(), task.clone(), context, loans).instrument(span);
                Running { task: task.clone(), cancel, handle: self.host.spawn(Box::pin(restarting)) }
            });
        }
    }
}

async fn keep_running<H: Host>(host: Arc<H>, task: H::Task, context: TaskContext, loans: Option<Arc<TaskLoans>>) {
    let mut failures = 0_i32;
    while context.cancel.check().is_ok() {
        let (attempt, started) = (context.child(), Instant::now());
        let outcome = AssertUnwindSafe(host.clone().run(&task, &attempt)).catch_unwind().await;
        attempt.cancel.cancel();
        if let Some(TaskLoans { loans, task }) = loans.as_deref()
            && loans.take_back_of(|lender| lender == task).await.is_err()
        {
            return;
        }
        match outcome.unwrap_or(Err(TaskFailure::Panicked)) {
            Ok(()) | Err(TaskFailure::Cancelled(_) | TaskFailure::Api(ApiError::LeaseLost)) => return,
            Err(error @ (TaskFailure::Behind | TaskFailure::Api(ApiError::Gone))) => tracing::debug!(%error, "waiting"),
            Err(error) => {
                if matches!(error, TaskFailure::Panicked) {
                    context.common.in_doubt.mark();
                }
                host.task_failed(&task, &error);
                tracing::warn!(%error, "the task failed; it will start again");
            }
        }
        failures = if started.elapsed() > HEALTHY_RUN { 1 } else { failures.saturating_add(1) };
        let _ = context.cancel.sleep(backoff(failures).min(LONGEST_RESTART_WAIT)).await;
    }
}
