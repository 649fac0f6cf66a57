//! The tasks that the operator has its supervisor run: a policy's or a move's work on one bucket, and the leader's listings.

pub mod bucket_move;
pub mod late_writes;
mod measure;
pub mod policy;
pub mod selection;
pub mod survey;

use std::collections::BTreeMap;
use std::sync::Arc;

use async_trait::async_trait;
use futures::FutureExt;
use futures::future::BoxFuture;
use k8s_openapi::api::coordination::v1::Lease;
use tokio::task::JoinHandle;

use super::Operator;
use crate::engine::supervisor::{self, Host, PoolName, TaskContext, TaskFailure};

#[derive(Clone, PartialEq, strum::IntoStaticStr, strum::VariantNames)]
pub enum Task {
    Policy(policy::PolicyTask),
    BucketMove(Box<bucket_move::MoveTask>),
    LateWrites(late_writes::LateWritesTask),
    Selection(selection::SelectionTask),
    Survey(Box<survey::SurveyTask>),
}

impl supervisor::Task for Task {
    fn is_move(&self) -> bool {
        matches!(self, Self::BucketMove(_))
    }

    fn pools(&self) -> Vec<&PoolName> {
        let links = match self {
            Self::Policy(task) => task.links(),
            Self::BucketMove(task) => task.links(),
            Self::Survey(task) => task.links(),
            Self::Selection(task) => vec![&task.link],
            Self::LateWrites(_) => Vec::new(),
        };
        links.into_iter().map(|link| &link.pool).collect()
    }
}

#[async_trait]
impl Host for Operator {
    type Task = Task;

    fn spawn(self: &Arc<Self>, work: BoxFuture<'static, ()>) -> JoinHandle<()> {
        tokio::spawn(work)
    }

    async fn run(self: Arc<Self>, task: &Task, context: &TaskContext) -> Result<(), TaskFailure> {
        let running = match task {
            Task::Policy(task) => task.run(&self, context).boxed(),
            Task::BucketMove(task) => task.run(&self, context).boxed(),
            Task::LateWrites(task) => task.run(&self, context).boxed(),
            Task::Selection(task) => task.run(&self, context).boxed(),
            Task::Survey(task) => task.run(&self, context).boxed(),
        };
        running.await
    }

    fn task_failed(&self, task: &Task, failure: &TaskFailure) {
        self.counters.task_failed(task.into(), failure.into());
    }

    fn cached_leases(&self) -> Vec<Arc<Lease>> {
        self.caches.leases.read().decoded().cloned().collect()
    }

    fn is_idle(&self) -> bool {
        self.turns.taken_in_all() == 0
    }

    fn share_pools(&self, replicas: BTreeMap<&PoolName, usize>) {
        self.pools.divide_limits(|pool| replicas.get(pool).copied().unwrap_or(1));
    }
}
