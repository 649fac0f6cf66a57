//! Takes orders, sends them to the executor in batches under the fence, and accounts for their outcomes.

use std::sync::Arc;

use super::census::{toll, weigh};
use super::error::TurnError;
use super::fence::PolicyFence;
use super::key_error::losses;
use super::pending::KeyRef;
use super::task::Task;
use crate::api::policy_status::Backlog;
use crate::core::history::History;
use crate::core::lifecycle::{Action, Newest, RuleAction, later};
use crate::engine::blockers::{Blockers, Failure};
use crate::engine::control::ControlError;
use crate::engine::executor::{Batch, Executor, Noop, Order, Outcome, STAND_BACK};
use crate::store::MAX_BATCH;

/// An order, with what the task needs to account for its outcome.
pub struct Sent {
    pub order: Order,
    pub rule: Arc<RuleAction>,
    pub weight: Backlog,
    pub toll: i64,
}

impl Sent {
    pub fn of(history: &History, action: &Action) -> Self {
        let (order, rule) = (Order::of(history, action), action.rule.clone());
        Self { order, rule, weight: weigh(history, action), toll: toll(history, action) }
    }

    pub fn key(&self) -> KeyRef {
        KeyRef::of(&self.order)
    }
}

pub struct Sender {
    executor: Box<dyn Executor>,
    unreported: Vec<Failure>,
}

impl Sender {
    pub fn new(executor: Box<dyn Executor>) -> Self {
        Self { executor, unreported: Vec::new() }
    }

    /// One outcome for each. Once a batch has failed, the orders after it share its fate without being sent.
    pub async fn send(
        &mut self,
        task: &mut Task,
        sent: &[Sent],
        newest: Option<&Newest>,
    ) -> Result<Vec<Outcome>, TurnError> {
        let mut outcomes: Vec<Outcome> = Vec::new();
        for batch in sent.chunks(MAX_BATCH) {
            if let Some(failure) = outcomes.iter().find(|outcome| outcome.is_failure()).cloned() {
                outcomes.resize(sent.len(), failure);
                break;
            }
            let orders: Vec<_> = batch.iter().map(|sent| sent.order.clone()).collect();
            let (bucket, policy, fence) = (&task.bucket.settings, &task.schedule.active, &PolicyFence(task));
            let bucket_lock = task.context.cancel.race(task.context.common.bucket_lock.lock()).await?;
            task.context.common.journal.note_expiry(orders.iter().map(|order| order.key.as_str()));
            let executed = self.executor.execute(Batch { bucket, policy, newest, orders: &orders, fence }).await;
            drop(bucket_lock);
            for (sent, outcome) in batch.iter().zip(&executed.outcomes) {
                if executed.interruption.is_none() || !outcome.is_failure() {
                    count_outcome(task, sent, outcome);
                }
            }
            let again = task.refusals.as_mut().map(|refusals| refusals.note(&orders, &executed.outcomes));
            for (index, wait) in again.unwrap_or_default() {
                task.look_again(batch[index].key(), later(task.bucket.now, wait), batch[index].rule.id());
            }
            self.unreported.extend(losses(batch.iter().map(|sent| (&sent.order, &*sent.rule)), &executed.outcomes));
            self.report_losses(&mut task.blockers).await?;
            if let Some(interruption) = executed.interruption {
                return Err(interruption.into());
            }
            outcomes.extend(executed.outcomes);
        }
        Ok(outcomes)
    }

    /// No later look can find these again, so each is kept until its blocker is stored.
    pub async fn report_losses(&mut self, blockers: &mut Blockers) -> Result<(), ControlError> {
        while let Some(loss) = self.unreported.last() {
            blockers.raise(loss.clone()).await?;
            self.unreported.pop();
        }
        Ok(())
    }
}

fn count_outcome(task: &mut Task, sent: &Sent, outcome: &Outcome) {
    let (id, now) = (sent.rule.id(), task.bucket.now);
    task.schedule.update(id, |action| match outcome {
        Outcome::Done => {
            action.status.expired += sent.weight.versions;
            action.status.expired_bytes = action.status.expired_bytes.saturating_add(sent.weight.bytes);
            action.status.size_bytes = action.status.size_bytes.map(|size| (size - sent.weight.bytes).max(0));
        }
        Outcome::SkippedObjectLock { .. } => action.status.skipped_object_lock += 1,
        Outcome::NoopResolved(Noop::ReplicationOwed) => action.status.skipped_replication += 1,
        Outcome::NoopResolved(_) => {}
        Outcome::RetryLater(_) | Outcome::Blocked { .. } | Outcome::Overtaken(_) => action.status.errors += 1,
    });
    match outcome {
        Outcome::Done => task.schedule.permits.spend(sent.rule.hash, sent.toll, now),
        Outcome::NoopResolved(Noop::Undeletes) => {
            task.look_again(sent.key(), later(now, STAND_BACK), id);
        }
        Outcome::SkippedObjectLock { until: Some(until) } => task.after_retention(sent.key(), *until, id),
        Outcome::NoopResolved(noop) if *noop != Noop::Gone => {
            task.revisit(sent.key(), sent.weight.oldest_due_time.unwrap_or(now), id);
        }
        _ => {}
    }
}
