//! One batch of work: takes keys or their histories, sends what is due to the executor, and notes when to look again.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use futures::future::try_join_all;
use jiff::Timestamp;

use super::blockers::{MAX_OVERTAKEN, overtaken, shield_on_top};
use super::book::earliest;
use super::census::{count, toll, under, weigh};
use super::fence::PolicyFence;
use super::pending::Spot;
use super::runner::{Runner, Trouble};
use crate::api::policy_status::Backlog;
use crate::core::history::{Doubt, History, Upload};
use crate::core::lifecycle::{
    Action, ActionId, ActionKind, DAY, Newest, RuleAction, UploadVerdict, Verdict, Why, is_shield, later,
};
use crate::engine::executor::{Batch, Judge, Local, Noop, Order, Outcome, STAND_BACK, Target, is_unconditional};
use crate::store::MAX_BATCH;

/// Bounds on the wait before another look at something that is due but could not go yet.
const MIN_REVISIT: Duration = Duration::from_secs(2);
const MAX_REVISIT: Duration = Duration::from_secs(3600);
/// Keeps a store that confirms deletes without doing them from driving a tight loop.
const FOLLOW_UP_PAUSE: Duration = Duration::from_millis(500);
const PURGE_REVISIT: Duration = Duration::from_secs(60);

/// A key that must be tried again.
#[derive(Clone, Debug)]
pub struct Failed {
    pub outcome: Outcome,
    /// `None` if it failed before any rule was found due.
    pub order: Option<(Target, Arc<RuleAction>)>,
    /// What a person can do, where the cause is not the store's refusal.
    pub advice: Option<String>,
}

#[derive(Default)]
pub struct Findings {
    pub looked_at: BTreeSet<Spot>,
    pub failed: BTreeMap<Spot, Failed>,
    /// What is due under the failed keys.
    pub stuck: Backlog,
    pub due: Backlog,
    pub unconditional: Backlog,
    pub doubtful: i64,
    pub next_due: Option<Timestamp>,
}

impl Findings {
    fn absorb(&mut self, other: Self) {
        self.looked_at.extend(other.looked_at);
        self.failed.extend(other.failed);
        self.stuck += other.stuck;
        self.unconditional += other.unconditional;
    }
}

/// An order, with what the task needs to account for its outcome.
struct Sent {
    spot: Spot,
    order: Order,
    rule: Arc<RuleAction>,
    weight: Backlog,
    toll: i64,
}

impl Runner {
    /// Takes a fresh look at these spots and acts on them. After an error, they are still to be looked at.
    pub async fn look_at(&mut self, spots: BTreeSet<Spot>) -> Result<Findings, Trouble> {
        self.freshen_bucket().await?;
        let (store, bucket) = (self.store.clone(), self.bucket.clone());
        let keys = |uploads| spots.iter().filter(move |spot| spot.uploads == uploads).map(|spot| spot.key.clone());
        let mut findings = Findings::default();
        for keys in keys(false).collect::<Vec<_>>().chunks(MAX_BATCH) {
            let histories = store.histories(&bucket, keys).await?;
            findings.absorb(self.expire(histories, FOLLOW_UP_PAUSE).await?);
        }
        let keys: Vec<_> = keys(true).collect();
        let uploads = try_join_all(keys.iter().map(|key| Local::uploads_of(store.as_ref(), &bucket, key))).await?;
        findings.absorb(self.abort(uploads.concat()).await?);
        findings.looked_at.extend(spots);
        Ok(findings)
    }

    /// `histories` are in key order. What their deletes make due is looked at after `pause`.
    pub async fn expire(&mut self, mut histories: Vec<History>, pause: Duration) -> Result<Findings, Trouble> {
        let mut findings = Findings::default();
        let set_aside = self.set_aside();
        histories.retain(|history| !set_aside.contains(&history.key));
        let (store, bucket) = (self.store.clone(), self.bucket.clone());
        let newest = self.ranking.for_histories(&self.policy, store.as_ref(), &bucket, &histories).await?;
        self.read_clock().await?;
        let mut judge = Judge::new(store.as_ref(), &bucket, self.now, newest.as_deref());
        judge.at.read_ahead = if self.edited.is_empty() { DAY } else { Duration::MAX };
        // A verdict to take a whole history hides the key's other actions, which are due if a lock forbids that one.
        let takes_whole = self.active.actions().iter().any(|action| {
            matches!(action.kind, ActionKind::ExpirationAllVersions | ActionKind::DeleteMarkerAllVersions)
        });
        let needs_locks = self.spec.dry_run || (takes_whole && bucket.object_lock);
        if !needs_locks {
            judge = judge.provisional();
        }
        let verdicts = judge.verdicts(&self.active, &mut histories).await?;
        self.count_evaluated(&histories);

        let (mut sent, mut origins) = (Vec::new(), Vec::new());
        for (index, (history, (verdict, error))) in histories.iter().zip(&verdicts).enumerate() {
            let spot = Spot::history(&history.key);
            findings.next_due = earliest([findings.next_due, verdict.next_due]);
            self.count_skipped(verdict);
            self.note_future(history, verdict);
            if let Some(doubt) = &history.doubt {
                tracing::warn!(bucket = %bucket.name, key = ?history.key, %doubt, "a key is left alone");
                findings.doubtful += 1;
            }
            if let Some(outcome) = error.as_ref().map(Outcome::from).filter(Outcome::is_failure) {
                findings.failed.insert(spot.clone(), Failed { outcome, order: None, advice: None });
            }
            if let Some(failed) = shield_on_top(history, verdict).filter(|_| !self.spec.dry_run) {
                findings.failed.insert(spot.clone(), failed);
            }
            for action in &verdict.actions {
                let weight = weigh(history, action);
                findings.due += weight;
                if self.spec.dry_run {
                    continue;
                }
                if !self.spec.allow_unconditional_delete && is_unconditional(store.capabilities(), history, action) {
                    findings.unconditional += weight;
                    continue;
                }
                sent.push(Sent {
                    spot: spot.clone(),
                    order: Order::of(history, action),
                    rule: action.rule.clone(),
                    weight,
                    toll: toll(history, action),
                });
                origins.push((index, action));
            }
            findings.looked_at.insert(spot);
        }

        self.check_terms(sent.iter().map(|sent| (sent.rule.hash, sent.toll)))?;
        let outcomes = self.send(&sent, newest.as_deref(), &mut findings).await?;
        let done: Vec<_> = origins.into_iter().zip(outcomes).filter(|(_, outcome)| *outcome == Outcome::Done).collect();
        for done in done.chunk_by(|((one, _), _), ((other, _), _)| one == other) {
            let ((index, _), _) = done[0];
            let actions = done.iter().map(|((_, action), _)| Action::clone(action)).collect();
            let left = Verdict { actions, ..Verdict::default() }.applied_to(&histories[index], self.now);
            let verdict = self.active.evaluate(&left, &judge.at);
            match verdict.actions.first() {
                Some(action) => self.look_again(Spot::history(&left.key), later(self.now, pause), action.rule.id()),
                None => self.note_future(&left, &verdict),
            }
        }
        Ok(findings)
    }

    pub async fn abort(&mut self, uploads: Vec<Upload>) -> Result<Findings, Trouble> {
        let (mut findings, mut sent) = (Findings::default(), Vec::new());
        let set_aside = self.set_aside();
        for upload in uploads.iter().filter(|upload| !set_aside.contains(&upload.key)) {
            let spot = Spot::uploads(&upload.key);
            let (rule, due) = match self.active.evaluate_upload(upload, self.now) {
                UploadVerdict::AbortUpload { rule, due } | UploadVerdict::NotDue { rule, due } => (rule, due),
                UploadVerdict::Stays => continue,
            };
            self.book.update(rule.id(), |action| action.status.evaluated += 1);
            findings.looked_at.insert(spot.clone());
            if due > self.now {
                findings.next_due = earliest([findings.next_due, Some(due)]);
                self.look_again(spot, due, rule.id());
            } else if !self.spec.dry_run {
                let weight = Backlog { versions: 1, bytes: 0, oldest_due_time: Some(due) };
                sent.push(Sent { spot, order: Order::abort(upload, &rule), rule, weight, toll: 0 });
            }
        }
        self.send(&sent, None, &mut findings).await?;
        Ok(findings)
    }

    /// One outcome for each. Once a batch has failed, the orders after it share its fate without being sent.
    async fn send(
        &mut self,
        sent: &[Sent],
        newest: Option<&Newest>,
        findings: &mut Findings,
    ) -> Result<Vec<Outcome>, Trouble> {
        let mut outcomes: Vec<Outcome> = Vec::new();
        for batch in sent.chunks(MAX_BATCH) {
            if let Some(failure) = outcomes.iter().find(|outcome| outcome.is_failure()).cloned() {
                outcomes.resize(sent.len(), failure);
                break;
            }
            let orders: Vec<_> = batch.iter().map(|sent| sent.order.clone()).collect();
            let fence = PolicyFence { context: &self.context, store: self.store.as_ref(), bucket: &self.spec.bucket };
            let bucket_lock = self.context.cancel.race(self.context.bucket_lock.lock()).await?;
            let work = Batch { bucket: &self.bucket, policy: &self.active, newest, orders: &orders, fence: &fence };
            let executed = self.executor.execute(work).await;
            drop(bucket_lock);
            for (sent, outcome) in batch.iter().zip(&executed.outcomes) {
                if executed.interruption.is_none() || !outcome.is_failure() {
                    self.count_outcome(sent, outcome);
                }
            }
            let losses = batch.iter().zip(&executed.outcomes).filter_map(|(sent, outcome)| match outcome {
                Outcome::Overtaken(why) => Some(overtaken(&sent.order, &sent.rule, why)),
                _ => None,
            });
            self.unreported.extend(losses.take(MAX_OVERTAKEN).collect::<Vec<_>>());
            self.report_losses().await?;
            if let Some(interruption) = executed.interruption {
                return Err(Trouble::of(interruption));
            }
            outcomes.extend(executed.outcomes);
        }
        for (sent, outcome) in sent.iter().zip(&outcomes).filter(|(_, outcome)| outcome.is_failure()) {
            let order = Some((sent.order.target.clone(), sent.rule.clone()));
            findings.failed.entry(sent.spot.clone()).or_insert_with(|| Failed {
                outcome: outcome.clone(),
                order,
                advice: None,
            });
            findings.stuck += sent.weight;
        }
        Ok(outcomes)
    }

    /// No later look can find these again, so each is kept until its blocker is stored.
    pub async fn report_losses(&mut self) -> Result<(), Trouble> {
        while let Some(loss) = self.unreported.last() {
            self.blockers.raise(loss.clone()).await?;
            self.unreported.pop();
        }
        Ok(())
    }

    fn count_outcome(&mut self, sent: &Sent, outcome: &Outcome) {
        let id = sent.rule.id();
        self.book.update(id, |action| match outcome {
            Outcome::Done => {
                action.status.expired += sent.weight.versions;
                action.status.expired_bytes = action.status.expired_bytes.saturating_add(sent.weight.bytes);
            }
            Outcome::SkippedObjectLock { .. } => action.status.skipped_object_lock += 1,
            Outcome::NoopResolved(Noop::ReplicationOwed) => action.status.skipped_replication += 1,
            Outcome::NoopResolved(_) => {}
            Outcome::RetryLater(_) | Outcome::Blocked { .. } | Outcome::Overtaken(_) => action.status.errors += 1,
        });
        match outcome {
            Outcome::Done => self.book.permits.spend(sent.rule.hash, sent.toll, self.now),
            Outcome::NoopResolved(Noop::Undeletes) => {
                self.look_again(sent.spot.clone(), later(self.now, STAND_BACK), id);
            }
            Outcome::SkippedObjectLock { until: Some(until) } => self.after_retention(sent.spot.clone(), *until, id),
            Outcome::NoopResolved(noop) if *noop != Noop::Gone => {
                self.revisit(sent.spot.clone(), sent.weight.oldest_due_time.unwrap_or(self.now), id);
            }
            _ => {}
        }
    }

    fn count_evaluated(&mut self, histories: &[History]) {
        for rule in self.active.actions().iter().filter(|rule| rule.kind != ActionKind::AbortMultipartUpload) {
            let matching = &histories[under(histories, &rule.filter.prefix)];
            let entries = count(matching.iter().map(|history| history.entries.len()).sum::<usize>());
            self.book.update(rule.id(), |action| action.status.evaluated += entries);
        }
    }

    fn count_skipped(&mut self, verdict: &Verdict) {
        for stay in &verdict.stays {
            match &stay.why {
                Why::Locked { rule, .. } => self.book.update(rule.id(), |state| state.status.skipped_object_lock += 1),
                Why::ReplicationOwed { rule } => {
                    self.book.update(rule.id(), |state| state.status.skipped_replication += 1);
                }
                _ => {}
            }
        }
    }

    /// Notes when the history next needs a look.
    fn note_future(&mut self, history: &History, verdict: &Verdict) {
        let (spot, backdated) = (|| Spot::history(&history.key), self.policy.backdates(history));
        // The shield may be another policy's, and gone before the executor looks.
        if let Some(action) = verdict.actions.first().filter(|_| history.entries.iter().any(is_shield)) {
            self.look_again(spot(), later(self.now, MIN_REVISIT), action.rule.id());
        }
        for stay in &verdict.stays {
            match &stay.why {
                Why::NotDue { rule, due } if *due < Timestamp::MAX => {
                    self.not_yet_due(spot(), *due, rule.id(), backdated)
                }
                Why::Locked { rule, until: Some(until) } => self.after_retention(spot(), *until, rule.id()),
                Why::ReplicationOwed { rule } => self.revisit(spot(), history.entries[stay.entry].time, rule.id()),
                _ => {}
            }
        }
        let purge = (history.doubt == Some(Doubt::PurgePending)).then(|| later(self.now, PURGE_REVISIT));
        if let (Some(time), Some(any)) = (earliest([purge, verdict.next_due]), self.active.actions().first()) {
            self.hint(spot(), time, any.id());
        }
    }

    /// The log brings a key back when its write comes of age, unless a stamp makes it older than its write.
    /// After an edit the key is listed all the same, since its write may lie before the log's start.
    fn not_yet_due(&mut self, spot: Spot, due: Timestamp, action: ActionId, backdated: bool) {
        if self.book.follows_log(action) && !backdated && !self.edited.contains(&spot.key) {
            self.hint(spot, due, action);
        } else {
            self.look_again(spot, due, action);
        }
    }

    fn after_retention(&mut self, spot: Spot, until: Timestamp, action: ActionId) {
        // Retention includes its last instant.
        self.look_again(spot, later(until.max(self.now), Duration::from_secs(1)), action);
    }

    /// The longer something has been waiting, the less often it is looked at.
    fn revisit(&mut self, spot: Spot, since: Timestamp, action: ActionId) {
        let waited = Duration::try_from(self.now.duration_since(since)).unwrap_or_default();
        self.hint(spot, later(self.now, (waited / 2).clamp(MIN_REVISIT, MAX_REVISIT)), action);
    }

    pub fn hint(&mut self, spot: Spot, time: Timestamp, action: ActionId) {
        if !self.spec.dry_run && !self.pending.has_by(&spot, time) {
            self.hints.add(spot, time, action);
        }
    }

    /// The spot is looked at by then: from Pending or, if that is full, by a scan.
    pub fn look_again(&mut self, spot: Spot, time: Timestamp, action: ActionId) {
        if !self.spec.dry_run {
            for (time, action) in self.pending.add(spot, time, action) {
                self.book.scan_by(action, time);
                self.book.update(action, |action| action.overflowed = true);
            }
        }
    }
}
