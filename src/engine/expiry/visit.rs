//! The visitor, which every key source feeds: judges keys, has what is due sent, and holds a stream whose keys fail.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use futures::future::try_join_all;
use jiff::Timestamp;
use tokio::time::Instant;

use super::census::{under, weigh};
use super::error::TurnError;
use super::guard::Guard;
use super::holds::{Hold, Positions, StreamId};
use super::key_error::{KeyError, shield_on_top};
use super::pending::KeyRef;
use super::refusals::Refusals;
use super::schedule::{ScanSchedule, earliest};
use super::sender::{Sender, Sent};
use super::task::Task;
use crate::api::KeySpan;
use crate::api::blocker::LifecycleBlocker;
use crate::api::policy_status::Backlog;
use crate::core::history::{History, Upload, Versioning, entries_in};
use crate::core::lifecycle::{Action, ActionKind, DAY, UploadVerdict, Verdict, Why, later};
use crate::engine::blockers::Blockers;
use crate::engine::executor::{Judge, Local, Marks, Order, Outcome, is_unconditional};
use crate::engine::retry;
use crate::store::MAX_BATCH;

/// Keeps a store that confirms deletes without doing them from driving a tight loop.
const FOLLOW_UP_PAUSE: Duration = Duration::from_millis(500);
/// How long a key waits for a helper to return its range.
const WHILE_LENT: Duration = Duration::from_secs(2);

/// A batch of keys to look at, with what the change log told of them.
#[derive(Default)]
pub struct Keys {
    pub keys: BTreeSet<KeyRef>,
    pub positions: Positions,
    /// Those whose tags or lock were edited.
    pub edited: BTreeSet<String>,
}

impl Keys {
    pub fn of(keys: BTreeSet<KeyRef>) -> Self {
        Self { keys, ..Self::default() }
    }
}

/// What came of a visit.
#[derive(Default)]
pub struct Visited {
    looked_at: BTreeSet<KeyRef>,
    pub failed: BTreeMap<KeyRef, KeyError>,
    /// What is due under the failed keys.
    stuck: Backlog,
    pub due: Backlog,
    pub unconditional: Backlog,
    pub doubtful: i64,
    pub next_due: Option<Timestamp>,
}

impl Visited {
    fn absorb(&mut self, other: Self) {
        self.looked_at.extend(other.looked_at);
        self.failed.extend(other.failed);
        self.stuck += other.stuck;
        self.unconditional += other.unconditional;
    }

    fn note_failures(&mut self, sent: &[Sent], outcomes: &[Outcome]) {
        for (sent, outcome) in sent.iter().zip(outcomes).filter(|(_, outcome)| outcome.is_failure()) {
            let order = Some((sent.order.target.clone(), sent.rule.clone()));
            self.failed.entry(sent.key()).or_insert(KeyError { outcome: outcome.clone(), order, advice: None });
            self.stuck += sent.weight;
        }
    }
}

pub struct Visitor<'a> {
    pub task: &'a mut Task,
    pub guard: &'a mut Guard,
    pub sender: &'a mut Sender,
}

impl Visitor<'_> {
    /// Reads the bucket's settings and what moves have left in its tags, unless they are fresh.
    pub async fn refresh_bucket(&mut self) -> Result<(), TurnError> {
        let task = &mut *self.task;
        if !task.bucket.is_stale() {
            return Ok(());
        }
        let settings = task.bucket.store.bucket(&task.bucket.name).await?;
        let has_changed = match task.bucket.settings.name.is_empty() {
            // A new task does not know what the last one saw, only that versioning would have let its markers through.
            true => settings.versioning == Versioning::Enabled && task.bucket.store.capabilities().backdated_marker,
            false => task.bucket.settings.versioning != settings.versioning,
        };
        if has_changed && !task.schedule.status.held_as_unconditional.is_empty() {
            task.schedule.status.held_as_unconditional = Default::default();
            task.schedule.owe_scan();
        }
        task.bucket.settings = settings;
        let marks = Marks::read(task.bucket.store.as_ref(), &task.bucket.name).await?;
        if let Some(holder) = marks.holder_for(&*task.context.control) {
            // The move writes and removes keys, so nothing that was known of the bucket outlasts it.
            self.guard.start_over(&mut task.schedule);
            return Err(TurnError::HeldByMove(holder));
        }
        // With no tag all copies have the move's date. That makes a rule by age take less, and one that ranks them more.
        let ranks = task.spec.use_origin_time_before.is_none() && task.schedule.policy.enabled().any(|it| it.retains());
        if let Some(cutover) = task.schedule.status.cutover_time.filter(|_| ranks && marks.cutover.is_none()) {
            return Err(TurnError::CutoverTagMissing(cutover));
        }
        if marks.cutover != task.schedule.status.cutover_time {
            self.guard.adopt_cutover(task, marks.cutover).await?;
        }
        task.bucket.read_at = Some(Instant::now());
        Ok(())
    }

    /// Looks at these keys for a stream, and holds the stream at those that fail.
    pub async fn visit(&mut self, stream: &StreamId, batch: Keys) -> Result<(), TurnError> {
        if batch.keys.is_empty() {
            return Ok(());
        }
        // The look notes afresh when each must be seen again.
        let listed: Vec<_> = batch.keys.iter().filter_map(|key| Some((key, self.task.pending.remove(key)?))).collect();
        let result = match self.look_at(&batch).await {
            Ok(visited) => self.conclude(stream, &visited, batch.positions).await,
            Err(error) => Err(error),
        };
        if result.is_err() {
            for (key, (time, action)) in listed {
                self.task.look_again(key.clone(), time, action);
            }
        }
        result
    }

    /// Visits the keys of each held stream whose wait is over.
    pub async fn retry_holds(&mut self) -> Result<(), TurnError> {
        let batch = |hold: &Hold| Keys { positions: hold.positions.clone(), ..Keys::of(hold.keys.clone()) };
        let ready = self.task.retrying().filter(|(_, hold)| hold.until <= self.task.bucket.now);
        let ready: Vec<_> = ready.map(|(stream, hold)| (stream.clone(), batch(hold))).collect();
        for (stream, batch) in ready {
            self.visit(&stream, batch).await?;
        }
        Ok(())
    }

    /// Takes a fresh look at these keys and acts on them. After an error, they are still to be looked at.
    pub async fn look_at(&mut self, batch: &Keys) -> Result<Visited, TurnError> {
        self.refresh_bucket().await?;
        let round = self.task.refusals.as_ref().map_or(0, Refusals::round);
        let (store, bucket) = (self.task.bucket.store.clone(), self.task.bucket.settings.clone());
        let keys = |uploads| -> Vec<_> {
            batch.keys.iter().filter(|key| key.uploads == uploads).map(|key| key.key.clone()).collect()
        };
        let mut visited = Visited { looked_at: batch.keys.clone(), ..Visited::default() };
        for keys in keys(false).chunks(MAX_BATCH) {
            let histories = store.histories(&bucket, keys).await?;
            visited.absorb(self.expire(histories, FOLLOW_UP_PAUSE, &batch.edited).await?);
        }
        let keys = keys(true);
        let uploads = try_join_all(keys.iter().map(|key| Local::uploads_of(store.as_ref(), &bucket, key))).await?;
        visited.absorb(self.abort(uploads.concat()).await?);
        if let Some(refusals) = &mut self.task.refusals {
            refusals.forget(&batch.keys, round);
        }
        Ok(visited)
    }

    /// `histories` are in key order. What their deletes make due is looked at after `pause`.
    pub async fn expire(
        &mut self,
        mut histories: Vec<History>,
        pause: Duration,
        edited: &BTreeSet<String>,
    ) -> Result<Visited, TurnError> {
        let (task, mut visited) = (&mut *self.task, Visited::default());
        let set_aside = set_aside(&task.blockers);
        histories.retain(|history| !set_aside.contains(&history.key));
        let lent: Vec<_> = histories.extract_if(.., |it| task.lent.iter().any(|span| span.holds(&it.key))).collect();
        let is_wanted = |span: &&KeySpan| lent.iter().any(|it| span.holds(&it.key)) && !task.wanted_back.contains(span);
        task.wanted_back.extend(task.lent.iter().filter(is_wanted).cloned().collect::<Vec<_>>());
        for history in lent {
            let Some(action) = task.schedule.active.for_key(&history.key).next().map(|action| action.id()) else {
                continue;
            };
            task.look_again(KeyRef::history(&history.key), later(task.bucket.now, WHILE_LENT), action);
        }
        let (store, bucket) = (task.bucket.store.clone(), task.bucket.settings.clone());
        let newest =
            task.bucket.ranking.for_histories(&task.schedule.policy, store.as_ref(), &bucket, &histories).await?;
        task.note_sizes();
        task.bucket.read_clock().await?;
        let mut judge = Judge::new(store.as_ref(), &bucket, task.bucket.now, newest.as_deref());
        judge.at.read_ahead = if edited.is_empty() { DAY } else { Duration::MAX };
        // A verdict to take a whole history hides the key's other actions, which are due if a lock forbids that one.
        let takes_whole = task.schedule.active.actions().iter().any(|action| {
            matches!(
                action.kind,
                ActionKind::ExpirationAllVersions | ActionKind::DeleteMarkerAllVersions | ActionKind::SizeLimit
            )
        });
        let needs_locks = task.spec.dry_run || (takes_whole && bucket.object_lock);
        if !needs_locks {
            judge = judge.provisional();
        }
        let verdicts = judge.verdicts(&task.schedule.active, &mut histories).await?;
        count_evaluated(&mut task.schedule, &histories);

        let (mut sent, mut origins) = (Vec::new(), Vec::new());
        for (index, (history, (verdict, error))) in histories.iter().zip(&verdicts).enumerate() {
            let key = KeyRef::history(&history.key);
            visited.next_due = earliest([visited.next_due, verdict.next_due]);
            count_skipped(&mut task.schedule, verdict);
            task.note_future(history, verdict, edited.contains(&history.key));
            if let Some(doubt) = &history.doubt {
                tracing::warn!(key = ?history.key, %doubt, "a key is left alone");
                visited.doubtful += 1;
            }
            if let Some(outcome) = error.as_ref().map(Outcome::from).filter(Outcome::is_failure) {
                visited.failed.insert(key.clone(), KeyError { outcome, order: None, advice: None });
            }
            if let Some(failed) = shield_on_top(history, verdict).filter(|_| !task.spec.dry_run) {
                visited.failed.insert(key.clone(), failed);
            }
            for action in &verdict.actions {
                let weight = weigh(history, action);
                visited.due += weight;
                if task.spec.dry_run {
                    continue;
                }
                if !task.spec.allow_unconditional_delete && is_unconditional(store.capabilities(), history, action) {
                    visited.unconditional += weight;
                    continue;
                }
                sent.push(Sent::of(history, action));
                origins.push((index, action));
            }
            visited.looked_at.insert(key);
        }

        self.guard.check_terms(task, sent.iter().map(|sent| (sent.rule.hash, sent.toll)))?;
        let outcomes = self.sender.send(task, &sent, newest.as_deref()).await?;
        visited.note_failures(&sent, &outcomes);
        let now = task.bucket.now;
        let done: Vec<_> = origins.into_iter().zip(outcomes).filter(|(_, outcome)| *outcome == Outcome::Done).collect();
        for done in done.chunk_by(|((one, _), _), ((other, _), _)| one == other) {
            let ((index, _), _) = done[0];
            let actions = done.iter().map(|((_, action), _)| Action::clone(action)).collect();
            let left = Verdict { actions, ..Verdict::default() }.applied_to(&histories[index], now);
            let verdict = task.schedule.active.evaluate(&left, &judge.at);
            match verdict.actions.first() {
                Some(action) => task.look_again(KeyRef::history(&left.key), later(now, pause), action.rule.id()),
                None => task.note_future(&left, &verdict, edited.contains(&left.key)),
            }
        }
        Ok(visited)
    }

    pub async fn abort(&mut self, uploads: Vec<Upload>) -> Result<Visited, TurnError> {
        let (task, mut visited, mut sent) = (&mut *self.task, Visited::default(), Vec::new());
        let set_aside = set_aside(&task.blockers);
        for upload in uploads.iter().filter(|upload| !set_aside.contains(&upload.key)) {
            let key = KeyRef::uploads(&upload.key);
            let (rule, due) = match task.schedule.active.evaluate_upload(upload, task.bucket.now) {
                UploadVerdict::AbortUpload { rule, due } | UploadVerdict::NotDue { rule, due } => (rule, due),
                UploadVerdict::Stays => continue,
            };
            task.schedule.update(rule.id(), |action| action.status.evaluated += 1);
            visited.looked_at.insert(key.clone());
            if due > task.bucket.now {
                visited.next_due = earliest([visited.next_due, Some(due)]);
                task.look_again(key, due, rule.id());
            } else if !task.spec.dry_run {
                let weight = Backlog { versions: 1, bytes: 0, oldest_due_time: Some(due) };
                sent.push(Sent { order: Order::abort(upload, &rule), rule, weight, toll: 0 });
            }
        }
        visited.note_failures(&sent, &self.sender.send(task, &sent, None).await?);
        Ok(visited)
    }

    /// Frees the stream, or holds it for a retry, or opens a blocker.
    pub async fn conclude(&mut self, id: &StreamId, visited: &Visited, positions: Positions) -> Result<(), TurnError> {
        let Task { context, spec, bucket, schedule: ScanSchedule { status, .. }, holds, blockers, .. } =
            &mut *self.task;
        if status.held_as_unconditional.is_empty() {
            status.held_as_unconditional = visited.unconditional;
        }
        status.retries.retain(|retry| {
            let keys = KeyRef::both(&retry.key);
            retry.stream != id.stream
                || !keys.iter().any(|key| visited.looked_at.contains(key))
                || keys.iter().any(|key| visited.failed.contains_key(key))
        });
        let Some((KeyRef { key, .. }, error)) = visited.failed.first_key_value() else {
            holds.remove(id);
            return Ok(());
        };
        let wait = match error.outcome {
            Outcome::RetryLater(_) => {
                retry::charge(&mut status.retries, id.stream, key, &spec.retry_budget, context.control.now())
            }
            _ => None,
        };
        if wait.is_none() {
            blockers.raise(error.blocker(bucket, id, key, positions.get(key).copied())).await?;
            retry::clear(&mut status.retries, id.stream, key);
        }
        let earlier = holds.remove(id);
        let hold = Hold {
            keys: visited.failed.keys().cloned().collect(),
            positions,
            since: earlier.as_ref().map_or(bucket.now, |hold| hold.since),
            until: later(bucket.now, wait.unwrap_or_default()),
            attempts: earlier.filter(|_| wait.is_some()).map_or(1, |hold| hold.attempts.saturating_add(1)),
            error: error.detail().to_owned(),
            action: error.order.as_ref().map(|(_, rule)| rule.id()),
            backlog: visited.stuck,
        };
        holds.insert(id.clone(), hold);
        Ok(())
    }
}

/// The keys that have a blocker. Only its answer brings such a key back.
fn set_aside(blockers: &Blockers) -> BTreeSet<String> {
    blockers.unresolved().filter_map(LifecycleBlocker::held_key).map(str::to_owned).collect()
}

fn count_evaluated(schedule: &mut ScanSchedule, histories: &[History]) {
    let rules = schedule.active.actions().to_vec();
    for rule in rules.iter().filter(|rule| rule.kind != ActionKind::AbortMultipartUpload) {
        let entries = entries_in(&histories[under(histories, &rule.filter.prefix)]);
        schedule.update(rule.id(), |action| action.status.evaluated += entries);
    }
}

fn count_skipped(schedule: &mut ScanSchedule, verdict: &Verdict) {
    for stay in &verdict.stays {
        match &stay.why {
            Why::Locked { rule, .. } => schedule.update(rule.id(), |state| state.status.skipped_object_lock += 1),
            Why::ReplicationOwed(rule) => {
                schedule.update(rule.id(), |state| state.status.skipped_replication += 1);
            }
            _ => {}
        }
    }
}
