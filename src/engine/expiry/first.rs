//! Expiry on behalf of a move: takes all the policies of a source bucket, and gives and runs what they have due.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use async_trait::async_trait;
use jiff::Timestamp;
use kube::ResourceExt;
use parking_lot::RwLock;
use tokio::sync::Mutex;

use super::Options;
use super::census::Count;
use super::key_error::losses;
use super::sender::Sent;
use crate::api::blocker::{LifecycleBlocker, Phase, Resolution, SubjectRef};
use crate::api::policy::PolicySpec;
use crate::api::policy_status::{Clearance, PolicyStatus};
use crate::core::history::{Entry, History};
use crate::core::lifecycle::{Action, Op, Permits, Policy, RuleHash, first_written};
use crate::core::migration::drain::TICK;
use crate::engine::TaskError;
use crate::engine::blockers::Blockers;
use crate::engine::control::Context;
use crate::engine::deleter::{FenceCheck, Pool};
use crate::engine::executor::{Batch, Executor, Interruption, Judge, Marks, Outcome, Ranking, is_unconditional};
use crate::engine::expiry_first::{DueEntry, ExpiryFirst};
use crate::store::{Bucket, ErrorKind, MAX_BATCH, StoreError};

pub struct SourcePolicy {
    pub subject: SubjectRef,
    pub generation: i64,
    pub spec: PolicySpec,
    pub status: PolicyStatus,
}

pub struct SourcePolicies {
    store: Pool,
    members: Vec<Member>,
    /// When an earlier move gave the source bucket to its clients; `None` until `prepare` has read that.
    cutover: RwLock<Option<Option<Timestamp>>>,
}

struct Member {
    /// The move's, with the policy as its subject.
    context: Context,
    store: Pool,
    source: SourcePolicy,
    /// As compiled, with no cutover time.
    plain: Policy,
    executor: Box<dyn Executor>,
    prepared: Mutex<Prepared>,
}

/// What `prepare` settles.
#[derive(Default)]
struct Prepared {
    policy: Policy,
    permits: Permits,
    /// The rules that failed a count or whose terms have run out. What they have due is moved: a bucket that the
    /// move has half emptied could pass a count that the whole one failed.
    spent: BTreeSet<RuleHash>,
    /// The guard's blockers whose Resume has been acted on.
    resumed: BTreeSet<String>,
    /// The rules that may delete.
    active: Policy,
    /// The keys that have a blocker, open or quarantined.
    set_aside: BTreeSet<String>,
    ranking: Ranking,
}

impl Prepared {
    fn heed(&mut self, blockers: &[LifecycleBlocker], generation: i64) {
        for rule in blockers.iter().filter_map(|blocker| blocker.held_rule(generation)?.parse().ok()) {
            self.permits.cleared.remove(&rule);
        }
        let unresolved = blockers.iter().filter(|blocker| blocker.phase() != Phase::Resolved);
        self.set_aside = unresolved.filter_map(|blocker| blocker.spec.key.clone()).collect();
        self.activate();
    }

    fn activate(&mut self) {
        let may_act = |rule| self.permits.cleared.contains(&rule) && !self.spent.contains(&rule);
        self.active = self.policy.only(|action| may_act(action.hash));
    }
}

impl Member {
    async fn settle(&self, bucket: &Bucket) -> Result<(), TaskError> {
        let (source, store) = (&self.source, self.store.as_ref());
        let blockers = self.context.control.blockers(&source.subject).await?;
        let Prepared { policy, permits, spent, resumed, ranking, .. } = &mut *self.prepared.lock().await;
        let held = blockers.iter().any(|blocker| blocker.held_rule(source.generation).is_some());
        let answered =
            blockers.iter().filter(|it| it.guards(source.generation) && it.resolution() == Resolution::Resume);
        for blocker in answered.filter(|blocker| !held && resumed.insert(blocker.name_any())) {
            let named = permits.terms.iter().filter(|(_, terms)| terms.blocker == blocker.name_any());
            // An old Resume is no answer to a later wave, whose own blocker may not be stored yet.
            let is_held_anew = |hash: &String| {
                let by_another = |it: &Clearance| it.rule_hash == *hash && it.blocker != blocker.name_any();
                !source.status.cleared_rules.contains(hash) && source.status.clearances.iter().any(by_another)
            };
            let first = blocker.spec.rule_hash.as_ref().filter(|hash| !is_held_anew(hash));
            let first = first.and_then(|hash| hash.parse().ok());
            for rule in named.map(|(rule, _)| *rule).chain(first) {
                permits.cleared.insert(rule);
                spent.remove(&rule);
            }
        }
        let now = store.now(&bucket.name).await?;
        spent.extend(permits.cleared.iter().filter(|rule| permits.has_lapsed(**rule, now)));
        let is_new = |rule| !(held || spent.contains(&rule) || permits.cleared.contains(&rule));
        if let Some(mut count) = Count::new(policy, &source.spec.guard, now, is_new) {
            let newest = ranking.fresh(policy, store, bucket).await?;
            while !count.step(store, bucket, newest.as_deref(), self.context.control.room_for_pages()).await? {}
            for ruling in count.rulings(permits, store.now(&bucket.name).await?) {
                permits.terms.insert(ruling.hash, ruling.terms);
                let rules = if ruling.excess.is_some() { &mut *spent } else { &mut permits.cleared };
                rules.insert(ruling.hash);
            }
        }
        Ok(())
    }

    /// Blockers are no part of the fence, and a pass can be long.
    async fn heed_blockers(&self) -> Result<(), TaskError> {
        let blockers = self.context.control.blockers(&self.source.subject).await?;
        self.prepared.lock().await.heed(&blockers, self.source.generation);
        Ok(())
    }

    /// For each history, the actions of the policy that nothing spares.
    async fn actions(&self, bucket: &Bucket, histories: &mut [History]) -> Result<Vec<Vec<Action>>, TaskError> {
        let (prepared, store) = (&mut *self.prepared.lock().await, self.store.as_ref());
        let newest = prepared.ranking.for_histories(&prepared.policy, store, bucket, histories).await?;
        let judge = Judge::new(store, bucket, store.now(&bucket.name).await?, newest.as_deref());
        let verdicts = judge.verdicts(&prepared.active, histories).await?;
        let allowed = self.source.spec.allow_unconditional_delete;
        let actions = histories.iter().zip(verdicts).map(|(history, (mut verdict, error))| {
            if let Some(error) = error.filter(StoreError::is_transient) {
                return Err(error.into());
            }
            verdict.actions.retain(|action| {
                !prepared.set_aside.contains(&history.key)
                    && (allowed || !is_unconditional(store.capabilities(), history, action))
            });
            Ok(verdict.actions)
        });
        actions.collect()
    }

    /// Runs those of `due` that the policy asks for now.
    async fn expire(
        &self,
        bucket: &Bucket,
        due: &[&DueEntry],
        fence: &dyn FenceCheck,
    ) -> Result<Vec<DueEntry>, TaskError> {
        let keys = due.iter().map(|due| &due.key).filter(|key| self.plain.concerns(key));
        let keys: Vec<_> = keys.collect::<BTreeSet<_>>().into_iter().cloned().collect();
        if !keys.is_empty() {
            self.heed_blockers().await?;
        }
        let asked: BTreeSet<_> = due.iter().map(|due| identity(due)).collect();
        let mut done = Vec::new();
        for keys in keys.chunks(MAX_BATCH) {
            let mut histories = self.store.histories(bucket, keys).await?;
            let actions = self.actions(bucket, &mut histories).await?;
            let mut work = Vec::new();
            for (history, actions) in histories.iter().zip(&actions) {
                let each = actions.iter().map(|action| (Sent::of(history, action), dues(history, action)));
                work.extend(each.filter(|(_, dues)| dues.iter().all(|due| asked.contains(&identity(due)))));
            }
            let now = self.store.now(&bucket.name).await?;
            let prepared = &mut *self.prepared.lock().await;
            let tolls = work.iter().map(|(sent, _)| (sent.rule.hash, sent.toll));
            prepared.spent.extend(prepared.permits.short_of(tolls, &self.source.spec.guard, now));
            prepared.activate();
            work.retain(|(sent, _)| !prepared.spent.contains(&sent.rule.hash));
            for work in work.chunks(MAX_BATCH) {
                let orders: Vec<_> = work.iter().map(|(sent, _)| sent.order.clone()).collect();
                let newest =
                    prepared.ranking.for_histories(&prepared.policy, self.store.as_ref(), bucket, &histories).await?;
                let batch =
                    Batch { bucket, policy: &prepared.active, newest: newest.as_deref(), orders: &orders, fence };
                let executed = self.executor.execute(batch).await;
                // What was deleted counts against the guard's terms, however the batch ended.
                for ((sent, dues), _) in work.iter().zip(&executed.outcomes).filter(|(_, it)| **it == Outcome::Done) {
                    prepared.permits.spend(sent.rule.hash, sent.toll, now);
                    done.extend(dues.iter().cloned());
                }
                self.report_losses(work, &executed.outcomes).await?;
                match executed.interruption {
                    Some(Interruption::Store(error)) => return Err(error.into()),
                    Some(Interruption::Fence(error)) => return Err(error.into()),
                    Some(other) => return Err(transient(other.to_string())),
                    None => {}
                }
                for outcome in executed.outcomes {
                    if let Outcome::RetryLater(error) = outcome {
                        return Err(transient(error));
                    }
                }
            }
        }
        Ok(done)
    }

    /// Opens the policy's blockers for the undeletes that its deletes overtook.
    async fn report_losses(&self, work: &[Work], outcomes: &[Outcome]) -> Result<(), TaskError> {
        for loss in losses(work.iter().map(|(sent, _)| (&sent.order, &*sent.rule)), outcomes) {
            let mut blockers = Blockers::new(&self.context, self.store.name(), &self.source.spec.bucket);
            // No later look can find the loss again, so nothing goes on until its blocker is stored.
            loop {
                // This can fail at another blocker once the Lease is lost. A stale view only makes the write conflict.
                drop(blockers.refresh().await);
                if blockers.raise(loss.clone()).await.is_ok() {
                    break;
                }
                self.context.cancel.sleep(Duration::from_secs(1)).await?;
            }
        }
        Ok(())
    }
}

impl SourcePolicies {
    /// A policy that does not compile expires nothing.
    pub fn new(context: &Context, store: Pool, policies: Vec<SourcePolicy>, options: &Options) -> Self {
        let store = store.until(context.cancel.clone());
        let members = policies.into_iter().filter_map(|source| {
            // A move sees a key at a time and only those not yet copied, so it could expire half of a folder. What
            // these rules would take is moved, with its age, for the target's policies to judge.
            let plain = Policy::compile(&source.spec).ok()?.only(|action| !action.retains());
            // So is all that a policy with an archive or an audit log would take: a move does not depend on a third pool.
            let plain = plain.only(|_| source.spec.locations().next().is_none());
            let context = Context { subject: source.subject.clone(), ..context.clone() };
            let executor = options.executor(&context, &store, &source.spec, source.generation);
            let prepared = Mutex::new(Prepared { policy: plain.clone(), ..Prepared::default() });
            Some(Member { context, store: store.clone(), source, plain, executor, prepared })
        });
        Self { members: members.collect(), store, cutover: RwLock::default() }
    }

    async fn read_cutover(&self, bucket: &Bucket) -> Result<(), TaskError> {
        let cutover = Marks::read(self.store.as_ref(), &bucket.name).await?.cutover;
        if *self.cutover.read() == Some(cutover) {
            return Ok(());
        }
        for Member { source, plain, prepared, .. } in &self.members {
            let permits = Permits::of(&source.spec, &source.status, cutover);
            *prepared.lock().await =
                Prepared { policy: plain.clone().with_cutover(cutover), permits, ..Prepared::default() };
        }
        *self.cutover.write() = Some(cutover);
        Ok(())
    }

    fn acting(&self) -> impl Iterator<Item = &Member> {
        self.members.iter().filter(|member| !member.source.spec.dry_run && !member.source.spec.suspend)
    }
}

#[async_trait]
impl ExpiryFirst for SourcePolicies {
    async fn prepare(&self, bucket: &Bucket) -> Result<(), TaskError> {
        self.read_cutover(bucket).await?;
        for member in self.acting() {
            member.settle(bucket).await?;
            member.heed_blockers().await?;
        }
        Ok(())
    }

    async fn due(&self, bucket: &Bucket, histories: &[History]) -> Result<Vec<DueEntry>, TaskError> {
        if self.acting().next().is_none() {
            return Ok(Vec::new());
        }
        let mut histories = histories.to_vec();
        let mut found: BTreeMap<(usize, usize), DueEntry> = BTreeMap::new();
        for member in self.acting() {
            for (index, actions) in member.actions(bucket, &mut histories).await?.iter().enumerate() {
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

    async fn expire(
        &self,
        bucket: &Bucket,
        due: &[DueEntry],
        fence: &dyn FenceCheck,
    ) -> Result<Vec<DueEntry>, TaskError> {
        let mut done = Vec::new();
        for member in self.acting() {
            let finished: BTreeSet<_> = done.iter().map(identity).collect();
            let left: Vec<_> = due.iter().filter(|due| !finished.contains(&identity(due))).collect();
            let more = member.expire(bucket, &left, fence).await?;
            done.extend(more);
        }
        Ok(done)
    }

    async fn would_hide(&self, bucket: &Bucket, below: &History, at: Timestamp) -> Result<bool, TaskError> {
        let (store, mut histories) = (self.store.as_ref(), [below.clone()]);
        // The executor dates a marker one tick before its look.
        let at = at.checked_add(TICK).unwrap_or(at);
        for member in self.acting() {
            let Prepared { policy, ranking, .. } = &mut *member.prepared.lock().await;
            let newest = ranking.for_histories(policy, store, bucket, &histories).await?;
            let judge = Judge::new(store, bucket, at, newest.as_deref());
            for (verdict, error) in judge.verdicts(policy, &mut histories).await? {
                if verdict.actions.iter().any(|action| matches!(action.op, Op::AddMarker { .. })) {
                    return Ok(true);
                }
                error.filter(StoreError::is_transient).map_or(Ok(()), Err)?;
            }
        }
        Ok(false)
    }

    fn first_written(&self, key: &str, version: &Entry) -> Timestamp {
        let cutover = self.cutover.read().flatten();
        let limits = self.members.iter().map(|member| member.source.spec.use_origin_time_before.or(cutover));
        first_written(key, version, limits.max().unwrap_or(cutover))
    }
}

/// An order, and the entries that it takes.
type Work = (Sent, Vec<DueEntry>);

/// The entries that an action removes or hides. A marker that takes the null version's place touches two.
fn touched(action: &Action) -> impl Iterator<Item = usize> {
    action.removed().chain(action.entries.clone()).collect::<BTreeSet<_>>().into_iter()
}

fn dues(history: &History, action: &Action) -> Vec<DueEntry> {
    let due = |at| DueEntry {
        key: history.key.clone(),
        entry: Entry::clone(&history.entries[at]),
        rule_id: action.rule.rule_id.clone(),
        hidden: !action.removed().contains(&at),
    };
    touched(action).map(due).collect()
}

fn identity(due: &DueEntry) -> (&str, &str, Timestamp, &str, bool) {
    (&due.key, &due.entry.id, due.entry.time, &due.entry.etag, due.hidden)
}

fn transient(detail: String) -> TaskError {
    StoreError::new(ErrorKind::Unavailable, detail).into()
}
