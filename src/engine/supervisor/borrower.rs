//! Claims ranges that another replica has offered, runs its task on them once, and returns them.

use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use futures::FutureExt;
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use kube::ResourceExt;
use tokio::sync::{Mutex, watch};
use tracing::Instrument;

use super::Host;
use super::bucket::SETTLE_TIME;
use super::lease::{LeaseApi, holder_of};
use super::range::{RangeLease, returned, standing_of};
use super::tasks::{TaskContext, TaskFailure};
use crate::api::names;
use crate::cancel::Cancellation;
use crate::engine::api_error::ApiError;
use crate::engine::control::{Borrowed, Sharing, Standing};

const RETRY_WAIT: Duration = Duration::from_millis(250);

struct Held {
    api: Arc<dyn LeaseApi>,
    name: String,
    order: String,
    identity: String,
    context: TaskContext,
    standing: watch::Receiver<Standing>,
    /// As last written. `None` after a write that failed.
    lease: Mutex<Option<Lease>>,
}

impl Held {
    /// `LeaseLost` once it is not this replica's.
    async fn write(&self, edit: impl Fn(Lease) -> Lease) -> Result<(), ApiError> {
        let mut known = self.lease.lock().await;
        loop {
            let live = match known.take() {
                Some(lease) => Some(lease),
                None => self.api.get(&self.name).await?,
            };
            let ours =
                live.filter(|live| holder_of(live) == Some(&self.identity) && self.context.lease.check().is_ok());
            let Some(live) = ours else {
                self.context.lease.cancel();
                return Err(ApiError::LeaseLost);
            };
            if standing_of(&live) >= Standing::Recalled {
                self.context.cancel.cancel();
            }
            match self.api.put(&edit(live)).await {
                Err(ApiError::Conflict | ApiError::Gone) => {}
                stored => return stored.map(|stored| *known = Some(stored)),
            }
        }
    }
}

#[async_trait]
impl Borrowed for Held {
    fn name(&self) -> &str {
        &self.name
    }

    fn order(&self) -> &str {
        &self.order
    }

    fn is_wanted(&self) -> bool {
        *self.standing.borrow() >= Standing::Wanted
    }

    async fn report(&self, report: String) -> Result<(), ApiError> {
        self.write(|mut lease| {
            lease.annotations_mut().insert(names::REPORT.into(), report.clone());
            lease
        })
        .await
    }
}

pub struct Borrower<H: Host> {
    pub host: Arc<H>,
    pub identity: String,
    pub session: Cancellation,
    pub range: RangeLease,
    /// `None` for a Lease that names this replica and that it has no use for.
    pub task: Option<H::Task>,
}

impl<H: Host> Borrower<H> {
    /// `standing` is as far as the caches know. Returns false if the Lease may still name this replica.
    pub async fn run(self, seen: Arc<Lease>, mut standing: watch::Receiver<Standing>) -> bool {
        let context = TaskContext::under(self.session.child()).child();
        let held = Arc::new(Held {
            api: self.host.clone(),
            name: self.range.name.clone(),
            order: seen.annotations().get(names::ORDER).cloned().unwrap_or_default(),
            identity: self.identity.clone(),
            context: context.clone(),
            standing: standing.clone(),
            lease: Mutex::default(),
        });
        if let Some(task) = &self.task
            && let Ok(claimed) = self.claim(Lease::clone(&seen)).await
        {
            *held.lease.lock().await = Some(claimed);
            let context = TaskContext { sharing: Sharing::Borrows(held.clone()), ..context.clone() };
            let span = tracing::info_span!("help", job = self.range.task, lease = self.range.name);
            tracing::info!(parent: &span, bucket = %self.range.bucket, "ranges borrowed");
            let helping = AssertUnwindSafe(self.host.clone().run(task, &context)).catch_unwind().instrument(span);
            let stopping = async {
                drop(standing.wait_for(|standing| *standing >= Standing::Recalled).await);
                context.cancel.cancel();
                std::future::pending().await
            };
            let outcome = tokio::select! { biased; never = stopping => never, outcome = helping => outcome };
            if let Err(failure @ TaskFailure::Panicked) = outcome.unwrap_or(Err(TaskFailure::Panicked)) {
                context.common.in_doubt.mark();
                self.host.task_failed(task, &failure);
            }
            context.cancel.cancel();
        }
        // A claim whose answer was lost may have been made.
        loop {
            match held.write(|lease| returned(lease, context.common.in_doubt.within(SETTLE_TIME))).await {
                Ok(()) => return true,
                Err(ApiError::LeaseLost) => return self.session.sleep(RETRY_WAIT).await.is_ok(),
                Err(_) if self.session.sleep(RETRY_WAIT).await.is_err() => return false,
                Err(_) => {}
            }
        }
    }

    async fn claim(&self, mut lease: Lease) -> Result<Lease, ApiError> {
        let spec = lease.spec.get_or_insert_default();
        (spec.holder_identity, spec.acquire_time) = (Some(self.identity.clone()), Some(MicroTime(self.host.now())));
        self.host.put(&lease).await
    }
}
