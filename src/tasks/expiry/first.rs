//! Expiry on behalf of a move: takes all the policies of a source bucket, and gives and runs what they have due.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use async_trait::async_trait;
use jiff::Timestamp;
use tokio::sync::Mutex;

use super::Options;
use super::blockers::guards;
use super::census::Count;
use crate::api::blocker::{LifecycleBlocker, Phase, Resolution, SubjectRef};
use crate::api::policy::PolicySpec;
use crate::api::policy_status::PolicyStatus;
use crate::executor::{
    Batch, Executor, FenceCheck, Interruption, Judge, Order, Outcome, Ranking, TICK, is_unconditional,
};
use crate::history::{Entry, History};
use crate::lifecycle::{Action, Op, Policy, RuleHash, cleared_rules};
use crate::store::{Bucket, ErrorKind, MAX_BATCH, Store, StoreError};
use crate::tasks::TaskError;
use crate::tasks::control::Context;
use crate::tasks::expiry_first::{Due, ExpiryFirst};

pub struct SourcePolicy {
    pub subject: SubjectRef,
    pub generation: i64,
    pub spec: PolicySpec,
    pub status: PolicyStatus,
}

pub struct SourcePolicies {
    context: Context,
    store: Arc<dyn Store>,
    members: Vec<Member>,
}

struct Member {
    source: SourcePolicy,
    policy: Policy,
    executor: Box<dyn Executor>,
    standing: Mutex<Standing>,
}

/// What `prepare` settles.
#[derive(Default)]
struct Standing {
    cleared: BTreeSet<RuleHash>,
    /// The rules that may delete; `None` for none.
    active: Option<Policy>,
    /// The keys that have a blocker, open or quarantined.
    set_aside: BTreeSet<String>,
    ranking: Ranking,
}

impl SourcePolicies {
    /// A policy that does not compile expires nothing.
    pub fn new(context: &Context, store: Arc<dyn Store>, policies: Vec<SourcePolicy>, options: &Options) -> Self {
        let store = store.until(context.halt.clone());
        let members = policies.into_iter().filter_map(|source| {
            let policy = Policy::compile(&source.spec).ok()?;
            let executor = options.executor(context, &store, &source.spec, &source.subject, source.generation);
            let cleared = cleared_rules(&source.spec, &source.status);
            Some(Member { source, policy, executor, standing: Mutex::new(Standing { cleared, ..Standing::default() }) })
        });
        Self { context: context.clone(), members: members.collect(), store }
    }

    async fn settle(&self, member: &Member, bucket: &Bucket) -> Result<(), TaskError> {
        let (source, store) = (&member.source, self.store.as_ref());
        let blockers = self.context.control.blockers(&source.subject).await?;
        let standing = &mut *member.standing.lock().await;
        let guard = blockers.iter().find(|blocker| guards(blocker, source.generation));
        if guard.is_some_and(|blocker| blocker.resolution() == Resolution::Resume) {
            standing.cleared.extend(member.policy.actions().iter().map(|action| action.hash));
        }
        if let Some(mut count) = Count::new(&member.policy, &standing.cleared, &source.spec.guard) {
            let newest = standing.ranking.fresh(&member.policy, store, bucket).await?;
            while !count.step(store, bucket, newest.as_deref()).await? {}
            // A bucket that the move has half emptied could pass a count that the whole one failed.
            let held = guard.filter(|blocker| blocker.phase() == Phase::Open).is_some();
            standing.cleared.extend(count.passed().filter(|_| !held));
        }
        standing.active = Some(member.policy.only(|action| standing.cleared.contains(&action.hash)));
        standing.set_aside = blocked_keys(&blockers);
        Ok(())
    }

    /// For each history, the actions of one policy that nothing spares.
    async fn actions(
        &self,
        member: &Member,
        bucket: &Bucket,
        histories: &mut [History],
    ) -> Result<Vec<Vec<Action>>, TaskError> {
        let (standing, store) = (&mut *member.standing.lock().await, self.store.as_ref());
        let Some(active) = &standing.active else { return Ok(Vec::new()) };
        let newest = standing.ranking.for_histories(&member.policy, store, bucket, histories).await?;
        let judge = Judge::new(store, bucket, store.now(&bucket.name).await?, newest.as_deref());
        let verdicts = judge.verdicts(active, histories).await?;
        let allowed = member.source.spec.allow_unconditional_delete;
        let actions = histories.iter().zip(verdicts).map(|(history, (mut verdict, error))| {
            if let Some(error) = error.filter(StoreError::is_transient) {
                return Err(error.into());
            }
            verdict.actions.retain(|action| {
                !standing.set_aside.contains(&history.key)
                    && (allowed || !is_unconditional(store.capabilities(), history, action))
            });
            Ok(verdict.actions)
        });
        actions.collect()
    }

    /// Runs those of `due` that one policy asks for now.
    async fn expire_for(
        &self,
        member: &Member,
        bucket: &Bucket,
        due: &[&Due],
        fence: &dyn FenceCheck,
    ) -> Result<Vec<Due>, TaskError> {
        let keys = due.iter().map(|due| &due.key).filter(|key| member.policy.concerns(key));
        let keys: Vec<_> = keys.collect::<BTreeSet<_>>().into_iter().cloned().collect();
        if !keys.is_empty() {
            // A pass can be long, and blockers are no part of the fence.
            let blockers = self.context.control.blockers(&member.source.subject).await?;
            member.standing.lock().await.set_aside = blocked_keys(&blockers);
        }
        let asked: BTreeSet<_> = due.iter().map(|due| identity(due)).collect();
        let mut done = Vec::new();
        for keys in keys.chunks(MAX_BATCH) {
            let mut histories = self.store.histories(bucket, keys).await?;
            let actions = self.actions(member, bucket, &mut histories).await?;
            let mut work = Vec::new();
            for (history, actions) in histories.iter().zip(&actions) {
                let each = actions.iter().map(|action| (Order::of(history, action), dues(history, action)));
                work.extend(each.filter(|(_, dues)| dues.iter().all(|due| asked.contains(&identity(due)))));
            }
            for work in work.chunks(MAX_BATCH) {
                let orders: Vec<_> = work.iter().map(|(order, _)| order.clone()).collect();
                let standing = &mut *member.standing.lock().await;
                let newest =
                    standing.ranking.for_histories(&member.policy, self.store.as_ref(), bucket, &histories).await?;
                let Some(policy) = &standing.active else { break };
                let batch = Batch { bucket, policy, newest: newest.as_deref(), orders: &orders, fence };
                let executed = member.executor.execute(batch).await;
                match executed.interruption {
                    Some(Interruption::Store(error)) => return Err(error.into()),
                    Some(Interruption::Fence(error)) => return Err(error.into()),
                    Some(other) => return Err(passing(other.to_string())),
                    None => {}
                }
                for ((_, dues), outcome) in work.iter().zip(executed.outcomes) {
                    match outcome {
                        Outcome::Done => done.extend(dues.iter().cloned()),
                        Outcome::RetryLater(error) => return Err(passing(error)),
                        _ => {}
                    }
                }
            }
        }
        Ok(done)
    }

    fn acting(&self) -> impl Iterator<Item = &Member> {
        self.members.iter().filter(|member| !member.source.spec.dry_run && !member.source.spec.suspend)
    }
}

#[async_trait]
impl ExpiryFirst for SourcePolicies {
    async fn prepare(&self, bucket: &Bucket) -> Result<(), TaskError> {
        for member in self.acting() {
            self.settle(member, bucket).await?;
        }
        Ok(())
    }

    async fn due(&self, bucket: &Bucket, histories: &[History]) -> Result<Vec<Due>, TaskError> {
        if self.acting().next().is_none() {
            return Ok(Vec::new());
        }
        let mut histories = histories.to_vec();
        let mut found: BTreeMap<(usize, usize), Due> = BTreeMap::new();
        for member in self.acting() {
            for (index, actions) in self.actions(member, bucket, &mut histories).await?.iter().enumerate() {
                for action in actions {
                    for (at, due) in touched(action).zip(dues(&histories[index], action)) {
                        // Permanent deletion beats adding a marker.
                        if found.get(&(index, at)).is_none_or(|known| known.hidden && !due.hidden) {
                            found.insert((index, at), due);
                        }
                    }
                }
            }
        }
        Ok(found.into_values().collect())
    }

    async fn expire(&self, bucket: &Bucket, due: &[Due], fence: &dyn FenceCheck) -> Result<Vec<Due>, TaskError> {
        let mut done = Vec::new();
        for member in self.acting() {
            let finished: BTreeSet<_> = done.iter().map(identity).collect();
            let left: Vec<_> = due.iter().filter(|due| !finished.contains(&identity(due))).collect();
            let more = self.expire_for(member, bucket, &left, fence).await?;
            done.extend(more);
        }
        Ok(done)
    }

    async fn would_hide(&self, bucket: &Bucket, below: &History, at: Timestamp) -> Result<bool, TaskError> {
        let (store, mut histories) = (self.store.as_ref(), [below.clone()]);
        // The executor dates a marker one tick before its look.
        let at = at.checked_add(TICK).unwrap_or(at);
        for member in self.members.iter().filter(|member| !member.source.spec.dry_run) {
            let ranking = &mut member.standing.lock().await.ranking;
            let newest = ranking.for_histories(&member.policy, store, bucket, &histories).await?;
            let judge = Judge::new(store, bucket, at, newest.as_deref());
            for (verdict, error) in judge.verdicts(&member.policy, &mut histories).await? {
                if verdict.actions.iter().any(|action| matches!(action.op, Op::AddMarker { .. })) {
                    return Ok(true);
                }
                error.filter(StoreError::is_transient).map_or(Ok(()), Err)?;
            }
        }
        Ok(false)
    }

    fn first_written(&self, key: &str, version: &Entry) -> Timestamp {
        let times = self.members.iter().map(|member| member.policy.first_written(key, version));
        times.min().unwrap_or_else(|| version.written_by())
    }
}

fn blocked_keys(blockers: &[LifecycleBlocker]) -> BTreeSet<String> {
    let unresolved = blockers.iter().filter(|blocker| blocker.phase() != Phase::Resolved);
    unresolved.filter_map(|blocker| blocker.spec.key.clone()).collect()
}

/// The entries that an action removes or hides. A marker that takes the null version's place touches two.
fn touched(action: &Action) -> impl Iterator<Item = usize> {
    action.removed().chain(action.entries.clone()).collect::<BTreeSet<_>>().into_iter()
}

fn dues(history: &History, action: &Action) -> Vec<Due> {
    let due = |at| Due {
        key: history.key.clone(),
        entry: Entry::clone(&history.entries[at]),
        rule_id: action.rule.rule_id.clone(),
        hidden: !action.removed().contains(&at),
    };
    touched(action).map(due).collect()
}

fn identity(due: &Due) -> (&str, &str, Timestamp, &str, bool) {
    (&due.key, &due.entry.id, due.entry.time, &due.entry.etag, due.hidden)
}

fn passing(detail: String) -> TaskError {
    StoreError::new(ErrorKind::Unavailable, detail).into()
}
