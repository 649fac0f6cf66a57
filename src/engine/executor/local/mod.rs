//! The executor that talks to the store: re-read, judge, fence, delete, audit.

mod afterwards;
mod exposed;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use async_trait::async_trait;
use futures::future::join_all;
use jiff::{SignedDuration, Timestamp};

use self::exposed::{Exposed, exposed_in};
use super::listing::confirm;
use super::{
    Batch, Executed, Executor, Interruption, Judge, Noop, Order, Outcome, Target, Undeletes, is_unconditional,
    needs_attributes,
};
use crate::cancel::Cancellation;
use crate::core::history::{Entry, History, Upload};
use crate::core::lifecycle::{Action, ActionId, Op, RuleAction, UploadVerdict, Verdict, Why};
use crate::engine::audit::{Act, Audit, Source};
use crate::engine::in_doubt::InDoubtWrites;
use crate::store::{self, Bucket, ErrorKind, Hiding, MAX_BATCH, Removal, Replica, Store, StoreError};

/// The most pages of unfinished uploads that are read for one key.
const MAX_UPLOAD_PAGES: usize = 1000;
/// The finest step of the times that a listing shows.
pub const TICK: SignedDuration = SignedDuration::from_millis(1);

/// On whose behalf an executor deletes.
#[derive(Clone)]
pub struct Principal {
    pub audit: Arc<dyn Audit>,
    pub source: Source,
    /// `Kind/namespace/name`.
    pub resource: String,
    pub allow_unconditional: bool,
    pub in_doubt: InDoubtWrites,
    pub undeletes: Arc<Undeletes>,
    /// Ends the clean-up after a delete, which an order to stop does not.
    pub lease: Cancellation,
}

pub struct Local {
    store: Arc<dyn Store>,
    principal: Principal,
}

#[async_trait]
impl Executor for Local {
    async fn execute(&self, batch: Batch<'_>) -> Executed {
        let mut run = Run { local: self, batch, outcomes: vec![None; batch.orders.len()] };
        let interruption = run.carry_out().await.err();
        Executed::new(run.outcomes, interruption)
    }
}

impl Local {
    pub fn new(store: Arc<dyn Store>, principal: Principal) -> Self {
        Self { store, principal }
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
    rule: Arc<RuleAction>,
    audit: &'static str,
    /// The order is done when this step is.
    last: bool,
}

#[derive(Default)]
struct Plan {
    hidings: Vec<Step>,
    removals: Vec<Step>,
    /// Versions that an undelete would make current.
    exposed: Vec<Exposed>,
    /// Current entries, which go only once all below them are seen to be gone.
    tops: Vec<Step>,
    aborts: Vec<(usize, Upload, Arc<RuleAction>)>,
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

    async fn carry_out(&mut self) -> Result<(), Interruption> {
        let bucket = self.batch.bucket;
        // Taken before the re-read, so that a marker of this time sorts below any write that the re-read missed.
        let now = self.store().now(&bucket.name).await?;
        let mut plan = Plan::default();
        self.plan_entries(now, &mut plan).await?;
        self.plan_aborts(now, &mut plan).await?;
        // A refusal may rest on the bucket's settings too.
        if self.outcomes.iter().all(|outcome| outcome.as_ref().is_some_and(|outcome| !outcome.is_failure())) {
            return Ok(());
        }
        if self.store().bucket(&bucket.name).await? != *bucket {
            return Err(Interruption::BucketChanged);
        }
        self.hide(&plan.hidings, now).await?;
        plan.removals.sort_by_key(|step| step.order);
        // The markers above an exposed version wait for it, so that only a client can have taken them.
        let exposed: BTreeMap<_, _> = plan.exposed.iter().map(|it| (self.key(it.step.order), it.step.at)).collect();
        let is_above = |step: &Step| exposed.get(self.key(step.order)).is_some_and(|at| step.at > *at);
        let (above, below): (Vec<_>, Vec<_>) = plan.removals.into_iter().partition(is_above);
        let orders: BTreeMap<_, _> = plan.exposed.iter().map(|it| (self.key(it.step.order), it.step.order)).collect();
        self.remove(&below).await?;
        self.remove_exposed(plan.exposed, now).await?;
        for step in &above {
            let noop = match self.outcomes[orders[self.key(step.order)]] {
                None | Some(Outcome::Done) => continue,
                Some(Outcome::NoopResolved(Noop::Undeletes)) => Noop::Undeletes,
                Some(_) => Noop::Changed,
            };
            self.outcomes[step.order].get_or_insert(Outcome::NoopResolved(noop));
        }
        self.remove(&above).await?;
        let tops = self.uncovered(plan.tops).await?;
        self.remove(&tops).await?;
        self.abort(&plan.aborts).await
    }

    /// `whole`: with the attributes that the listing has, even if no verdict turns on them.
    async fn reread(
        &self,
        orders: impl Iterator<Item = usize>,
        whole: bool,
    ) -> store::Result<BTreeMap<String, History>> {
        let keys: Vec<_> = orders.map(|order| self.key(order)).collect::<BTreeSet<_>>().into_iter().cloned().collect();
        if keys.is_empty() {
            return Ok(BTreeMap::new());
        }
        let Batch { bucket, policy, orders, .. } = self.batch;
        let names_tags =
            |order: &Order| matches!(&order.target, Target::Entry { witness, .. } if witness.tags.is_some());
        let bare = !(whole || needs_attributes(bucket, policy) || orders.iter().any(names_tags));
        let histories = self.store().bare_if(bare).histories(bucket, &keys).await?;
        Ok(histories.into_iter().map(|history| (history.key.clone(), history)).collect())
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
        let mut live = self.reread(all.into_iter(), orders.iter().any(Order::is_for_noncurrent)).await?;
        if orders.iter().any(|order| live.get(&order.key).is_some_and(|history| is_undeleted(order, history))) {
            self.local.principal.undeletes.note();
        }
        if policy.excludes_by_tags() {
            live.values_mut().for_each(History::distrust_untagged);
        }
        let newest = match self.batch.newest {
            Some(newest) => {
                confirm(newest, &policy.only(|rule| by_action.contains_key(&rule.id())), self.store(), bucket).await?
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
            let mut histories: Vec<_> = keys.keys().filter_map(|key| live.remove(*key)).collect();
            let verdicts = judge.verdicts(&policy, &mut histories).await?;
            for (history, (verdict, error)) in histories.into_iter().zip(verdicts) {
                for &order in &keys[history.key.as_str()] {
                    match self.admit(&self.batch.orders[order], &history, &verdict, error.as_ref()) {
                        Ok(action) => plan.add(order, &history, action),
                        Err(outcome) => self.outcomes[order] = Some(outcome),
                    }
                }
                live.insert(history.key.clone(), history);
            }
        }
        let planned = plan.hidings.iter().chain(&plan.removals).chain(&plan.tops);
        let planned = planned.chain(plan.exposed.iter().map(|it| &it.step));
        let planned: BTreeSet<_> = planned.map(|step| step.order).collect();
        for (index, order) in self.batch.orders.iter().enumerate() {
            if matches!(order.target, Target::Entry { .. }) && !planned.contains(&index) {
                self.outcomes[index].get_or_insert_with(|| Outcome::RetryLater("the re-read left the key out".into()));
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
            let holds = |why: &&Why| matches!(why, Why::Locked { .. } | Why::ReplicationOwed { .. });
            let cause = match own {
                Some(Why::TiedToHeld { .. }) => verdict.stays.iter().map(|stay| &stay.why).find(holds),
                own => own,
            };
            return Err(match cause {
                Some(Why::Locked { until, .. }) => Outcome::SkippedObjectLock { until: *until },
                Some(Why::ReplicationOwed { .. }) => noop(Noop::ReplicationOwed),
                _ => noop(Noop::NotDue),
            });
        };
        if !self.local.principal.allow_unconditional && is_unconditional(self.store().capabilities(), history, action) {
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
                Some(upload) => match policy.evaluate_upload(upload, now) {
                    UploadVerdict::AbortUpload { rule, .. } => {
                        plan.aborts.push((index, upload.clone(), rule));
                        continue;
                    }
                    _ => Noop::NotDue,
                },
            };
            self.outcomes[index] = Some(Outcome::NoopResolved(noop));
        }
        Ok(())
    }

    async fn hide(&mut self, steps: &[Step], now: Timestamp) -> Result<(), Interruption> {
        if steps.is_empty() {
            return Ok(());
        }
        // A marker would win a tie with a write of the same millisecond.
        let before = now.checked_sub(TICK).unwrap_or(now);
        let hiding = |step: &Step| {
            let above = step.entry.time.checked_add(TICK).unwrap_or(Timestamp::MAX);
            Hiding { key: self.key(step.order).clone(), etag: step.entry.etag.clone(), time: before.max(above) }
        };
        let hidings: Vec<_> = steps.iter().map(hiding).collect();
        let steps: Vec<_> = steps.iter().collect();
        self.announce(steps.iter().map(|step| self.act(step)).collect()).await?;
        let results = self.store().hide(self.batch.bucket, &hidings).await;
        self.settle_steps(&steps, &results)
    }

    async fn remove(&mut self, steps: &[Step]) -> Result<(), Interruption> {
        for steps in steps.chunks(MAX_BATCH) {
            let steps: Vec<_> = steps.iter().filter(|step| self.outcomes[step.order].is_none()).collect();
            let results = self.send_removals(&steps).await?;
            self.settle_steps(&steps, &results)?;
        }
        Ok(())
    }

    async fn send_removals(&self, steps: &[&Step]) -> Result<Vec<store::Result<()>>, Interruption> {
        if steps.is_empty() {
            return Ok(Vec::new());
        }
        let removal = |step: &&Step| Removal {
            key: self.key(step.order).clone(),
            id: step.entry.id.clone(),
            etag: step.entry.etag.clone(),
        };
        let removals: Vec<_> = steps.iter().map(removal).collect();
        self.announce(steps.iter().map(|step| self.act(step)).collect()).await?;
        Ok(self.store().remove(self.batch.bucket, &removals, Replica::Follows).await)
    }

    /// The last thing before a request that deletes.
    async fn announce(&self, acts: Vec<Act<'_>>) -> Result<(), Interruption> {
        self.batch.fence.check().await?;
        self.local.principal.audit.intend(&acts);
        Ok(())
    }

    /// Keeps the entries that a fresh look shows alone in their history. Removing any other would bring back what lies below.
    async fn uncovered(&mut self, mut tops: Vec<Step>) -> Result<Vec<Step>, Interruption> {
        tops.retain(|step| self.outcomes[step.order].is_none());
        let orders: Vec<_> = tops.iter().map(|step| step.order).collect();
        let live = self.reread(orders.into_iter(), false).await?;
        for step in &tops {
            let history = live.get(self.key(step.order)).filter(|history| history.doubt.is_none());
            let same = |entry: &Entry| (&entry.id, entry.time) == (&step.entry.id, step.entry.time);
            self.outcomes[step.order] = match history.map(|history| &history.entries[..]) {
                Some([only]) if same(only) && is_retagged(&step.entry, only) => {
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

    async fn abort(&mut self, aborts: &[(usize, Upload, Arc<RuleAction>)]) -> Result<(), Interruption> {
        if aborts.is_empty() {
            return Ok(());
        }
        let acts: Vec<_> = (aborts.iter())
            .map(|(order, upload, rule)| Act {
                audit: "AbortUpload",
                upload_id: Some(&upload.id),
                rule_id: Some(&rule.rule_id),
                ..self.act_on(*order)
            })
            .collect();
        self.announce(acts.clone()).await?;
        let (store, bucket) = (self.store(), self.batch.bucket);
        let results = join_all(aborts.iter().map(|(_, upload, _)| store.abort_upload(bucket, upload))).await;
        for (((order, ..), act), result) in aborts.iter().zip(acts).zip(&results) {
            self.settle(*order, true, act, result);
        }
        cancelled(&results)
    }

    fn act_on(&self, order: usize) -> Act<'a> {
        let principal = &self.local.principal;
        Act {
            source: principal.source,
            resource: &principal.resource,
            pool: self.store().name(),
            bucket: &self.batch.bucket.name,
            key: Some(self.key(order)),
            ..Act::default()
        }
    }

    fn act<'s>(&self, step: &'s Step) -> Act<'s>
    where
        'a: 's,
    {
        Act {
            audit: step.audit,
            version_id: Some(&step.entry.id),
            size: Some(step.entry.size),
            rule_id: Some(&step.rule.rule_id),
            ..self.act_on(step.order)
        }
    }

    fn settle_steps(&mut self, steps: &[&Step], results: &[store::Result<()>]) -> Result<(), Interruption> {
        for (step, result) in steps.iter().zip(results) {
            self.settle(step.order, step.last, self.act(step), result);
        }
        cancelled(results)
    }

    fn settle(&mut self, order: usize, last: bool, act: Act<'_>, result: &store::Result<()>) {
        let principal = &self.local.principal;
        principal.in_doubt.heed(result);
        match result {
            Ok(()) => principal.audit.record(&act),
            // If it did take effect, the next look finds nothing to delete, and this line is the only record.
            Err(error) if error.outcome_unknown => {
                let reason = format!("{} was sent and may have taken effect: {error}", act.audit);
                principal.audit.record(&Act { audit: "Unconfirmed", reason: Some(&reason), ..act });
            }
            Err(_) => {}
        }
        match result {
            Ok(()) if last => self.outcomes[order] = Some(Outcome::Done),
            Ok(()) => {}
            Err(error) => drop(self.outcomes[order].get_or_insert_with(|| error.into())),
        }
    }
}

/// False unless both looks gave the tags.
fn is_retagged(judged: &Entry, live: &Entry) -> bool {
    judged.attributes.as_ref().zip(live.attributes.as_ref()).is_some_and(|(judged, live)| judged.tags != live.tags)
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
    fn add(&mut self, order: usize, history: &History, action: &Action) {
        let audit = match action.op {
            Op::AddMarker { .. } => "AddMarker",
            Op::DeleteVersion => "DeleteVersion",
            Op::DeleteObject => "DeleteObject",
            Op::DeleteAllVersions => "DeleteAllVersions",
        };
        let (several, exposed) = (action.entries.len() > 1, exposed_in(history));
        for at in action.entries.clone() {
            let (entry, last) = (history.entries[at].clone(), at + 1 == action.entries.end);
            let step = Step { order, entry, at, rule: action.rule.clone(), audit, last };
            match action.op {
                #[cfg(test)]
                Op::AddMarker { .. } if crate::sim::Sabotage::TreatAddMarkerAsGone.is_on() => self.removals.push(step),
                Op::AddMarker { .. } => self.hidings.push(step),
                _ if several && last => self.tops.push(step),
                _ if exposed == Some(at) => self.exposed.push(Exposed::new(step, history.clone())),
                _ => self.removals.push(step),
            }
        }
    }
}
