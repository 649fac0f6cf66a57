//! The executor that talks to the store: re-read, judge, fence, delete, audit.

mod exposed;
mod folders;
mod preview;
mod relayed;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use async_trait::async_trait;
use futures::future::join_all;
use jiff::Timestamp;

use self::exposed::{Exposed, exposed_in};
pub use self::preview::Doomed;
pub use self::relayed::{Deed, Relay};
use super::ranking::confirm;
use super::{
    Batch, Executed, Executor, Interruption, Judge, Noop, Order, Outcome, Target, Undeletes, is_unconditional,
    needs_attributes,
};
use crate::cancel::Cancellation;
use crate::core::history::{Entry, History, Upload};
use crate::core::lifecycle::{Action, ActionId, ActionKind, Op, Verdict, Why};
use crate::engine::deleter::{Deleter, Due, Pool, Principal};
use crate::store::{self, Bucket, ErrorKind, MAX_BATCH, Store, StoreError};

/// The most pages of unfinished uploads that are read for one key.
const MAX_UPLOAD_PAGES: usize = 1000;

type Histories = BTreeMap<String, History>;

#[derive(Clone)]
pub struct Local {
    pub store: Pool,
    pub principal: Principal,
    pub allow_unconditional: bool,
    pub undeletes: Arc<Undeletes>,
    /// Ends the clean-up after a delete, which an order to stop does not.
    pub lease: Cancellation,
}

#[async_trait]
impl Executor for Local {
    async fn execute(&self, batch: Batch<'_>) -> Executed {
        self.execute_newest_last(batch).await
    }
}

impl Local {
    async fn execute_together(&self, batch: Batch<'_>) -> Executed {
        let mut run = Run { local: self, batch, outcomes: vec![None; batch.orders.len()] };
        let interruption = run.carry_out().await.err();
        Executed::new(run.outcomes, interruption)
    }

    /// Every unfinished upload of one key.
    pub async fn uploads_of(store: &dyn Store, bucket: &Bucket, key: &str) -> store::Result<Vec<Upload>> {
        let (mut uploads, mut next) = (Vec::new(), None);
        for _ in 0..MAX_UPLOAD_PAGES {
            let page = store.uploads(bucket, Some(key), next.as_deref()).await?;
            uploads.extend(page.uploads);
            next = page.next;
            if next.is_none() {
                return Ok(uploads);
            }
        }
        Err(StoreError::new(ErrorKind::BadResponse, "the listing of one key's uploads does not end"))
    }
}

/// One request's worth of an order that was found due on the live key.
struct Step {
    order: usize,
    entry: Entry,
    /// Its position in its history.
    at: usize,
    due: Due,
    /// The order is done when this step is.
    last: bool,
    /// The null version whose place its marker takes.
    displaced: Option<Box<Entry>>,
}

#[derive(Default)]
struct Plan {
    hidings: Vec<Step>,
    removals: Vec<Step>,
    /// Versions that an undelete would make current.
    exposed: Vec<Exposed>,
    /// Current entries, which go only once all below them are seen to be gone.
    tops: Vec<Step>,
    aborts: Vec<(usize, Due)>,
}

struct Run<'a> {
    local: &'a Local,
    batch: Batch<'a>,
    outcomes: Vec<Option<Outcome>>,
}

impl<'a> Run<'a> {
    fn store(&self) -> &'a dyn Store {
        self.local.store.as_ref()
    }

    fn key(&self, order: usize) -> &'a String {
        &self.batch.orders[order].key
    }

    /// What is due on the live keys, and the store's time before they were read. `None` if nothing is left to do.
    async fn plan(&mut self) -> Result<Option<(Plan, Timestamp)>, Interruption> {
        let bucket = self.batch.bucket;
        // Taken before the re-read, so that a marker of this time sorts below any write that the re-read missed.
        let now = self.store().now(&bucket.name).await?;
        let mut plan = Plan::default();
        self.plan_entries(now, &mut plan).await?;
        self.plan_aborts(now, &mut plan).await?;
        // A refusal may rest on the bucket's settings too.
        if self.outcomes.iter().all(|outcome| outcome.as_ref().is_some_and(|outcome| !outcome.is_failure())) {
            return Ok(None);
        }
        if self.store().bucket_expecting(bucket).await? != *bucket {
            return Err(Interruption::BucketChanged);
        }
        Ok(Some((plan, now)))
    }

    async fn carry_out(&mut self) -> Result<(), Interruption> {
        let Some((mut plan, now)) = self.plan().await? else { return Ok(()) };
        self.delete(&plan.hidings).await?;
        plan.removals.sort_by_key(|step| step.order);
        // The markers above an exposed version wait for it, so that only a client can have taken them.
        let exposed: BTreeMap<_, _> = plan.exposed.iter().map(|it| (self.key(it.step.order), it.step.at)).collect();
        let is_above = |step: &Step| exposed.get(self.key(step.order)).is_some_and(|at| step.at > *at);
        let (above, below): (Vec<_>, Vec<_>) = plan.removals.into_iter().partition(is_above);
        let orders: BTreeMap<_, _> = plan.exposed.iter().map(|it| (self.key(it.step.order), it.step.order)).collect();
        self.delete(&below).await?;
        exposed::remove(self, plan.exposed, now).await?;
        // They stay with any older version too, which they keep deleted.
        let stays = |step: &&Step| !matches!(self.outcomes[step.order], None | Some(Outcome::Done));
        let kept: BTreeSet<_> = below.iter().filter(stays).map(|step| self.key(step.order)).collect();
        for step in &above {
            let noop = match self.outcomes[orders[self.key(step.order)]] {
                None | Some(Outcome::Done) if !kept.contains(self.key(step.order)) => continue,
                Some(Outcome::NoopResolved(Noop::Undeletes)) => Noop::Undeletes,
                _ => Noop::Changed,
            };
            self.outcomes[step.order].get_or_insert(Outcome::NoopResolved(noop));
        }
        self.delete(&above).await?;
        let tops = self.uncovered(plan.tops).await?;
        self.delete(&tops).await?;
        self.abort(&plan.aborts).await
    }

    /// `whole`: with the attributes that the listing has, even if no verdict turns on them.
    async fn reread(&self, orders: &[usize], whole: bool) -> store::Result<Histories> {
        if orders.is_empty() {
            return Ok(BTreeMap::new());
        }
        let keys: BTreeSet<_> = orders.iter().map(|order| self.key(*order)).collect();
        let Batch { bucket, policy, orders, .. } = self.batch;
        let names_tags =
            |order: &Order| matches!(&order.target, Target::Entry { witness, .. } if witness.tags.is_some());
        let bare = !(whole || needs_attributes(bucket, policy) || orders.iter().any(names_tags));
        histories_by_key(self.store().bare_if(bare).as_ref(), bucket, keys).await
    }

    /// Each order is judged by its own action alone, so it can never do more than it named.
    async fn plan_entries(&mut self, now: Timestamp, plan: &mut Plan) -> Result<(), Interruption> {
        let mut by_action: BTreeMap<ActionId, BTreeMap<&str, Vec<usize>>> = BTreeMap::new();
        for (index, order) in self.batch.orders.iter().enumerate() {
            if matches!(order.target, Target::Entry { .. }) {
                by_action.entry(order.action).or_default().entry(&order.key).or_default().push(index);
            }
        }
        let all: Vec<_> = by_action.values().flat_map(BTreeMap::values).flatten().copied().collect();
        let Batch { bucket, policy, orders, .. } = self.batch;
        // A holding copy needs the attributes.
        let may_hold = |order: &Order| order.is_for_noncurrent() || order.action.1 == ActionKind::SizeLimit;
        let mut live = self.reread(&all, orders.iter().any(may_hold)).await?;
        if orders.iter().any(|order| live.get(&order.key).is_some_and(|history| is_undeleted(order, history))) {
            self.local.undeletes.note();
        }
        if policy.excludes_by_tags() {
            live.values_mut().for_each(History::distrust_untagged);
        }
        let newest = match self.batch.newest {
            Some(newest) => {
                let ordered = policy.only(|rule| by_action.contains_key(&rule.id()));
                Some(confirm(newest, &ordered, self.store(), bucket, now).await?)
            }
            None => None,
        };
        let judge = Judge::new(self.store(), bucket, now, newest.as_ref());
        for (action, keys) in by_action {
            let policy = self.batch.policy.only(|rule| rule.enabled && rule.id() == action);
            if policy.actions().is_empty() {
                for &order in keys.values().flatten() {
                    self.outcomes[order] = Some(Outcome::NoopResolved(Noop::PolicyChanged));
                }
                continue;
            }
            for &order in keys.iter().filter(|(key, _)| !live.contains_key(**key)).flat_map(|(_, orders)| orders) {
                self.outcomes[order] = Some(Outcome::RetryLater("the re-read left the key out".into()));
            }
            let mut histories: Vec<_> = keys.keys().filter_map(|key| live.remove(*key)).collect();
            let verdicts = judge.verdicts(&policy, &mut histories).await?;
            for (history, (verdict, error)) in histories.into_iter().zip(verdicts) {
                for &order in &keys[history.key.as_str()] {
                    match self.admit(&self.batch.orders[order], &history, &verdict, error.as_ref()) {
                        Ok(action) => plan.add(order, &history, action, now),
                        Err(outcome) => self.outcomes[order] = Some(outcome),
                    }
                }
                live.insert(history.key.clone(), history);
            }
        }
        Ok(())
    }

    /// The live action that the order asks for, or why there is none.
    fn admit<'v>(
        &self,
        order: &Order,
        history: &History,
        verdict: &'v Verdict,
        unread: Option<&StoreError>,
    ) -> Result<&'v Action, Outcome> {
        let noop = Outcome::NoopResolved;
        let Target::Entry { id, witness } = &order.target else { return Err(noop(Noop::Gone)) };
        let at = history.entries.iter().position(|entry| entry.id == *id).ok_or(noop(Noop::Gone))?;
        let action = verdict.actions.iter().find(|action| action.entries.end == at + 1);
        if let (None, Some(error)) = (action, unread) {
            return Err(error.into());
        }
        if !witness.matches(&history.entries[at]) {
            return Err(noop(Noop::Changed));
        }
        let Some(action) = action else {
            let own = verdict.stays.iter().find(|stay| stay.entry == at).map(|stay| &stay.why);
            let holds = |why: &&Why| matches!(why, Why::Locked { .. } | Why::ReplicationOwed(_));
            let cause = match own {
                Some(Why::TiedToHeld(_)) => verdict.stays.iter().map(|stay| &stay.why).find(holds),
                own => own,
            };
            return Err(match cause {
                Some(Why::Locked { until, .. }) => Outcome::SkippedObjectLock { until: *until },
                Some(Why::ReplicationOwed(_)) => noop(Noop::ReplicationOwed),
                _ => noop(Noop::NotDue),
            });
        };
        if !self.local.allow_unconditional && is_unconditional(self.store().capabilities(), history, action) {
            return Err(Outcome::refused(
                "this store cannot make the delete conditional, and allowUnconditionalDelete is not set",
            ));
        }
        Ok(action)
    }

    async fn plan_aborts(&mut self, now: Timestamp, plan: &mut Plan) -> Result<(), Interruption> {
        let (store, bucket, orders) = (self.store(), self.batch.bucket, self.batch.orders);
        let aborts = orders.iter().filter(|order| matches!(order.target, Target::Upload { .. }));
        let keys: BTreeSet<_> = aborts.map(|order| order.key.as_str()).collect();
        let listings = join_all(keys.iter().map(|key| Local::uploads_of(store, bucket, key))).await;
        let live: BTreeMap<_, _> = keys.into_iter().zip(listings).collect();
        for (index, order) in orders.iter().enumerate() {
            let Target::Upload { id } = &order.target else { continue };
            let uploads = live[order.key.as_str()].as_ref().map_err(Clone::clone)?;
            let policy = self.batch.policy.only(|rule| rule.enabled && rule.id() == order.action);
            let noop = match uploads.iter().find(|upload| upload.id == *id) {
                _ if policy.actions().is_empty() => Noop::PolicyChanged,
                None => Noop::Gone,
                Some(upload) => match Due::upload(&policy, upload, now) {
                    Some(due) => {
                        plan.aborts.push((index, due));
                        continue;
                    }
                    None => Noop::NotDue,
                },
            };
            self.outcomes[index] = Some(Outcome::NoopResolved(noop));
        }
        Ok(())
    }

    fn deleter(&self) -> Deleter<'a> {
        Deleter { pool: &self.local.store, bucket: self.batch.bucket, principal: &self.local.principal }
    }

    async fn delete(&mut self, steps: &[Step]) -> Result<(), Interruption> {
        for steps in steps.chunks(MAX_BATCH) {
            let steps: Vec<_> = steps.iter().filter(|step| self.outcomes[step.order].is_none()).collect();
            let results = self.send(steps.iter().map(|step| &step.due).collect()).await?;
            self.settle_steps(&steps, &results)?;
        }
        Ok(())
    }

    async fn send(&self, due: Vec<&Due>) -> Result<Vec<store::Result<()>>, Interruption> {
        if due.is_empty() {
            return Ok(Vec::new());
        }
        Ok(self.deleter().fenced(self.batch.fence).await?.delete(&due).await)
    }

    /// Keeps the entries that a fresh look shows alone in their history. Removing any other would bring back what lies below.
    async fn uncovered(&mut self, mut tops: Vec<Step>) -> Result<Vec<Step>, Interruption> {
        tops.retain(|step| self.outcomes[step.order].is_none());
        let orders: Vec<_> = tops.iter().map(|step| step.order).collect();
        let live = self.reread(&orders, false).await?;
        for step in &tops {
            let history = live.get(self.key(step.order)).filter(|history| history.doubt.is_none());
            let same = |entry: &Entry| (&entry.id, entry.time) == (&step.entry.id, step.entry.time);
            self.outcomes[step.order] = match history.map(|history| &history.entries[..]) {
                Some([only]) if same(only) && is_edited(&step.entry, only) => {
                    Some(Outcome::NoopResolved(Noop::Changed))
                }
                Some([only]) if same(only) => None,
                Some([]) => Some(Outcome::NoopResolved(Noop::Gone)),
                Some([.., top]) if same(top) => {
                    Some(Outcome::RetryLater("the store still lists versions that it said were deleted".into()))
                }
                _ => Some(Outcome::NoopResolved(Noop::Changed)),
            };
        }
        Ok(tops)
    }

    async fn abort(&mut self, aborts: &[(usize, Due)]) -> Result<(), Interruption> {
        let results = self.send(aborts.iter().map(|(_, due)| due).collect()).await?;
        aborts.iter().zip(&results).for_each(|((order, _), result)| self.settle(*order, true, result));
        cancelled(&results)
    }

    fn settle_steps(&mut self, steps: &[&Step], results: &[store::Result<()>]) -> Result<(), Interruption> {
        steps.iter().zip(results).for_each(|(step, result)| self.settle(step.order, step.last, result));
        cancelled(results)
    }

    fn settle(&mut self, order: usize, last: bool, result: &store::Result<()>) {
        match result {
            Ok(()) if last => self.outcomes[order] = Some(Outcome::Done),
            Ok(()) => {}
            Err(error) => drop(self.outcomes[order].get_or_insert_with(|| error.into())),
        }
    }
}

async fn histories_by_key(store: &dyn Store, bucket: &Bucket, keys: BTreeSet<&String>) -> store::Result<Histories> {
    let histories = store.histories(bucket, &keys.into_iter().cloned().collect::<Vec<_>>()).await?;
    Ok(histories.into_iter().map(|history| (history.key.clone(), history)).collect())
}

/// Whether its tags differ, or it is now owed to a replica. False unless both looks gave its attributes.
fn is_edited(judged: &Entry, live: &Entry) -> bool {
    let both = judged.attributes.as_ref().zip(live.attributes.as_ref());
    both.is_some_and(|(judged, live)| judged.tags != live.tags || (live.replication_owed && !judged.replication_owed))
}

/// Whether a version that lay below the current entry when the order was decided is now current.
fn is_undeleted(order: &Order, live: &History) -> bool {
    let Target::Entry { id, witness } = &order.target else { return false };
    let is_back = |current: &Entry| match live.entry(id) {
        Some(_) => current.id == *id && order.is_for_noncurrent(),
        None => current.time < witness.time,
    };
    live.current().is_some_and(|current| !current.is_marker() && is_back(current))
}

fn cancelled<T>(results: &[store::Result<T>]) -> Result<(), Interruption> {
    let cancel =
        results.iter().filter_map(|result| result.as_ref().err()).find(|error| error.kind == ErrorKind::Cancelled);
    cancel.map_or(Ok(()), |error| Err(error.clone().into()))
}

impl Plan {
    fn add(&mut self, order: usize, history: &History, action: &Action, now: Timestamp) {
        let (several, exposed) = (action.entries.len() > 1, exposed_in(history));
        for (at, due) in action.entries.clone().zip(Due::entries(history, action, now)) {
            let (entry, last) = (history.entries[at].clone(), at + 1 == action.entries.end);
            let displaced = match action.op {
                Op::AddMarker { destroys } => destroys.map(|null| Box::new(history.entries[null].clone())),
                _ => None,
            };
            let step = Step { order, entry, at, due, last, displaced };
            match action.op {
                Op::AddMarker { .. } => self.hidings.push(step),
                _ if several && last => self.tops.push(step),
                _ if exposed == Some(at) => self.exposed.push(Exposed::new(step, history.clone())),
                _ => self.removals.push(step),
            }
        }
    }
}
