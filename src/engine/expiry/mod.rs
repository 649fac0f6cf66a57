//! The task that runs one LifecyclePolicy: takes its spec and last status, expires what falls due, and reports.
//!
//! `runner` gives turns to the key sources (`scan`, `pending`, `log`), which only name keys. `visit` judges those,
//! `guard` bounds what may go, and `sender` hands it to the executor. `task` is the state that they have in common.
//! A scan can lend ranges (`loans`) to the same task on another replica (`helper`).

mod answers;
mod bucket;
pub mod census;
mod error;
mod feed;
mod fence;
mod first;
mod guard;
mod health;
mod helper;
mod holds;
mod key_error;
mod ledger;
mod loans;
mod log;
mod pages;
mod pending;
mod refusals;
mod runner;
mod scan;
mod schedule;
mod sender;
mod status;
mod task;
#[cfg(test)]
mod tests;
mod visit;

use std::sync::Arc;

use futures::future::OptionFuture;
use jiff::Timestamp;
use tokio::sync::watch;
use tracing::Instrument;

pub use self::first::{SourcePolicies, SourcePolicy};
pub use self::helper::help;
pub use self::log::{CursorStore, Logged};
use self::runner::Runner;
use self::schedule::ScanSchedule;
use super::control::{Context, Health, State, StatusSink};
use crate::api::blocker::SubjectRef;
use crate::api::policy::PolicySpec;
use crate::api::policy_status::{DegradedReason, PolicyStatus};
use crate::api::reason::Reason;
use crate::core::lifecycle::{Invalid, Policy};
use crate::engine::audit::Source;
use crate::engine::deleter::{Pool, Principal};
use crate::engine::executor::grpc::{PolicyRef, Remote};
use crate::engine::executor::{Executor, Local};
use crate::engine::safekeeping::{Keeper, Places, Pools, sweep};

pub struct Job {
    pub spec: PolicySpec,
    pub status: PolicyStatus,
    pub store: Pool,
    /// The annotation `sluice.dev/requested-at`; empty if there is none.
    pub requested_at: watch::Receiver<String>,
    pub options: Options,
}

/// What the pools may add to scanning and deleting in process.
#[derive(Clone, Default)]
pub struct Options {
    pub executor: Option<Remote>,
    pub change_log: Option<Logged>,
    pub other_pools: Pools,
}

impl Options {
    fn executor(&self, context: &Context, store: &Pool, spec: &PolicySpec, generation: i64) -> Box<dyn Executor> {
        let (namespace, SubjectRef { name, uid, .. }) = (context.namespace.clone(), context.subject.clone());
        let resource = format!("LifecyclePolicy/{namespace}/{name}");
        let local = Local {
            store: store.clone(),
            principal: Principal { source: Source::Lifecycle, resource, ..context.principal() },
            allow_unconditional: spec.allow_unconditional_delete,
            undeletes: Arc::default(),
            lease: context.cancel.lease_alone(),
        };
        let executor: Box<dyn Executor> = match &self.executor {
            Some(remote) => {
                let policy = PolicyRef { namespace, name, uid, generation, bucket: spec.bucket.clone() };
                remote.executor(policy, local.clone())
            }
            None => Box::new(local.clone()),
        };
        let places = self.places(context, store, spec);
        if places.is_empty() {
            executor
        } else {
            Box::new(Keeper { places, name: context.subject.name.clone(), generation, judge: local, executor })
        }
    }

    fn places(&self, context: &Context, store: &Pool, spec: &PolicySpec) -> Places {
        let for_task = |pool: &Pool| pool.until(context.cancel.clone());
        let others = self.other_pools.iter().map(|(name, pool)| (name.clone(), for_task(pool))).collect();
        Places::new(spec, &for_task(store), &others)
    }
}

/// Runs until it is cancelled. Errors are reported through `sink`, and retried.
pub async fn run(context: Context, job: Job, sink: Arc<dyn StatusSink<PolicyStatus>>) {
    match Policy::compile(&job.spec) {
        Ok(policy) => {
            let policy = policy.with_cutover(job.status.cutover_time);
            let (pool, bucket) = (job.store.name(), &job.spec.bucket);
            let span = tracing::info_span!("expiry", policy = context.resource(), pool, bucket);
            let places = job.options.places(&context, &job.store, &job.spec);
            let sweeps = !job.spec.dry_run && job.spec.archive.is_some();
            let sweeping = OptionFuture::from(sweeps.then(|| Box::pin(sweep(&context, &places))));
            let expiring = Runner::new(context.clone(), job, policy, sink).run();
            futures::future::join(expiring, sweeping).instrument(span).await;
        }
        Err(invalid) => {
            sink.publish(job.status, invalid_rule(&invalid));
            context.cancel.wait().await;
        }
    }
}

/// Why a policy has no task.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Idle {
    Suspended,
    OutsideWindow,
    HeldByMove { by: String },
}

/// The status of a policy that has no task. It keeps what the next task needs.
pub fn idle(spec: &PolicySpec, last: &PolicyStatus, why: &Idle, now: Timestamp) -> (PolicyStatus, Health) {
    let mut schedule = match Policy::compile(spec) {
        Ok(policy) => ScanSchedule::new(spec, policy, last.clone(), last.scanned_generation.unwrap_or_default()),
        Err(invalid) => return (last.clone(), invalid_rule(&invalid)),
    };
    let health = match why {
        Idle::Suspended => {
            schedule.degrade(now, |action| action.rule.enabled.then_some(DegradedReason::OperatorPaused));
            Health::new(State::Ready, Reason::Suspended, "spec.suspend is set; nothing is deleted")
        }
        Idle::OutsideWindow => Health::new(State::Ready, Reason::OutsideWindow, "Waiting for the pool's next window"),
        Idle::HeldByMove { by } => {
            schedule.owe_scan();
            health::held_by_move(by)
        }
    };
    (schedule.render(), health)
}

fn invalid_rule(invalid: &Invalid) -> Health {
    Health::new(State::Stalled, Reason::InvalidRule, invalid.to_string())
}
