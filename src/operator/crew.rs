//! Keeps a set of jobs running as an agenda says: stops those that no longer match, and restarts those that fail.

use std::collections::BTreeMap;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use tokio::task::JoinHandle;
use tokio::time::Instant;
use tracing::Instrument;

use super::Operator;
use super::agenda::{Agenda, Job};
use super::cluster::ApiError;
use crate::cancel::{Cancellation, Cancelled};
use crate::engine::in_doubt::InDoubtWrites;
use crate::engine::retry::backoff;

const LONGEST_RESTART_WAIT: Duration = Duration::from_secs(30);
/// A job that ran for this long before it failed starts its backoff afresh.
const HEALTHY_RUN: Duration = Duration::from_secs(60);

#[derive(Debug, thiserror::Error)]
pub enum JobError {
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

/// What a job runs under.
#[derive(Clone)]
pub struct Shift {
    pub operator: Arc<Operator>,
    /// Set when the Lease is lost. Status may be written until then.
    pub lease: Cancellation,
    /// Set when the job must end.
    pub cancel: Cancellation,
    pub bucket_lock: Arc<tokio::sync::Mutex<()>>,
    pub in_doubt: InDoubtWrites,
}

impl Shift {
    pub fn new(operator: &Arc<Operator>, lease: Cancellation) -> Self {
        Self {
            operator: operator.clone(),
            cancel: lease.clone(),
            lease,
            bucket_lock: Arc::default(),
            in_doubt: InDoubtWrites::default(),
        }
    }

    fn child(&self) -> Self {
        Self { cancel: self.cancel.child(), ..self.clone() }
    }

    /// For a job whose task has ended, which it should do only on a cancellation.
    pub fn ended(&self) -> Result<(), JobError> {
        if self.cancel.check().is_err() { Ok(()) } else { Err(JobError::Returned) }
    }
}

struct Worker {
    job: Job,
    cancel: Cancellation,
    handle: JoinHandle<()>,
}

pub struct Crew {
    shift: Shift,
    workers: BTreeMap<String, Worker>,
}

impl Crew {
    pub fn new(shift: Shift) -> Self {
        Self { shift, workers: BTreeMap::new() }
    }

    /// Cancels every job that is not on the agenda as it stands, and waits for all of them. True if there were any.
    pub async fn stop_others(&mut self, agenda: &Agenda) -> bool {
        let stale: Vec<_> = self.workers.extract_if(.., |name, worker| agenda.get(name) != Some(&worker.job)).collect();
        for (_, worker) in &stale {
            worker.cancel.cancel();
        }
        let any = !stale.is_empty();
        for (name, worker) in stale {
            if let Err(error) = worker.handle.await {
                tracing::error!(job = name, %error, "a job ended abnormally");
            }
        }
        any
    }

    pub fn start_missing(&mut self, agenda: &Agenda) {
        for (name, job) in agenda {
            self.workers.entry(name.clone()).or_insert_with(|| {
                let (shift, span) = (self.shift.child(), tracing::info_span!("job", job = name));
                let cancel = shift.cancel.clone();
                Worker {
                    job: job.clone(),
                    cancel,
                    handle: tokio::spawn(supervise(job.clone(), shift).instrument(span)),
                }
            });
        }
    }
}

async fn supervise(job: Job, shift: Shift) {
    let mut failures = 0_i32;
    while shift.cancel.check().is_ok() {
        let (attempt, started) = (shift.child(), Instant::now());
        let outcome = AssertUnwindSafe(job.run(&attempt)).catch_unwind().await;
        attempt.cancel.cancel();
        match outcome.unwrap_or(Err(JobError::Panicked)) {
            Ok(()) | Err(JobError::Cancelled(_) | JobError::Api(ApiError::LeaseLost)) => return,
            Err(error @ (JobError::Behind | JobError::Api(ApiError::Gone))) => tracing::debug!(%error, "waiting"),
            Err(error) => {
                if matches!(error, JobError::Panicked) {
                    shift.in_doubt.mark();
                }
                tracing::warn!(%error, "the job failed; it will start again");
            }
        }
        failures = if started.elapsed() > HEALTHY_RUN { 1 } else { failures.saturating_add(1) };
        let _ = shift.cancel.sleep(backoff(failures).min(LONGEST_RESTART_WAIT)).await;
    }
}
