//! One pass over a bucket: pages, checkpoints, retries, and the blockers of single keys.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use jiff::Timestamp;
use kube::ResourceExt;

use super::look::Look;
use super::pages::Pages;
use super::stages::{blocked, blocked_health};
use super::trouble::{Snag, Trouble};
use super::{Move, Stop, Task};
use crate::api::blocker::{Reason, Resolution, Stream};
use crate::api::decommission::{Pass, Stage, Tally};
use crate::migration::ranges;
use crate::migration::record::Record;
use crate::tasks::control::{Health, State};
use crate::tasks::ledger::Ledger;
use crate::tasks::{TaskError, retry};

/// The walk stops at this many open blockers: by then the cause is not the keys'.
const MAX_OPEN_BLOCKERS: usize = 20;
/// Keys that get a second look together.
const RETRY_BATCH: usize = 32;
/// A batch ends once it has this many bytes and enough keys to fill the pools, so that checkpoints keep coming.
const BATCH_BYTES: u64 = 1 << 30;
/// Fresh looks in a row at a key that keeps changing, before that counts as a failure.
const MAX_STALE_LOOKS: usize = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    Copy,
    Cutover,
    /// Drain's checks, with nothing removed.
    Inspect,
    Drain,
}

/// What became of one key.
#[derive(Debug, Default)]
pub struct Handled {
    pub tally: Tally,
    /// Cutover's record of its copies.
    pub records: Vec<Record>,
}

pub type Outcome = Result<Handled, Trouble>;

impl Tally {
    pub(super) fn add(&mut self, other: Self) {
        self.versions += other.versions;
        self.bytes += other.bytes;
        self.copied_versions += other.copied_versions;
        self.copied_bytes += other.copied_bytes;
        self.changed_keys += other.changed_keys;
        self.deferred_keys += other.deferred_keys;
        self.skipped_keys += other.skipped_keys;
        self.locked_keys += other.locked_keys;
        self.retained_versions += other.retained_versions;
        self.first_release_time = earliest(self.first_release_time, other.first_release_time);
        self.last_release_time = self.last_release_time.max(other.last_release_time);
        self.deferred_because = other.deferred_because.or(self.deferred_because.take());
    }

    pub(super) fn of(history: &crate::history::History) -> Self {
        let versions = || history.entries.iter().filter(|entry| !entry.is_marker());
        Self {
            versions: versions().count() as i64,
            bytes: versions().map(|version| version.size.cast_signed()).sum(),
            ..Self::default()
        }
    }
}

fn earliest(a: Option<Timestamp>, b: Option<Timestamp>) -> Option<Timestamp> {
    a.into_iter().chain(b).min()
}

impl Handled {
    fn add(&mut self, other: Self) {
        self.tally.add(other.tally);
        self.records.extend(other.records);
    }
}

impl From<Tally> for Handled {
    fn from(tally: Tally) -> Self {
        Self { tally, records: Vec::new() }
    }
}

impl Move<'_> {
    /// Walks the bucket from its checkpoint to its end.
    pub(super) async fn pass(&self, mode: Mode, ledger: &mut Ledger) -> Result<Pass, Stop> {
        let Task { context, tracker, .. } = self.task;
        let stage = match mode {
            Mode::Copy => Stage::Copy,
            Mode::Cutover => Stage::Cutover,
            Mode::Inspect | Mode::Drain => Stage::Drain,
        };
        // Cutover's records are numbered in key order, so with a report it walks one range.
        let in_order = mode == Mode::Cutover && self.report.is_some();
        let whole = tracker.read(|status| ranges::between(if in_order { &[] } else { &status.cuts }));
        let begun = |pass: &Pass| pass.stage == stage && !pass.left.is_empty() && pass.left != whole;
        let mut pass = match tracker.read(|status| status.pass.clone()).filter(begun) {
            // Only a pass that ran in one piece can show that nothing changes.
            Some(pass) => Pass { tally: Tally { changed_keys: pass.tally.changed_keys.max(1), ..pass.tally }, ..pass },
            None => Pass { stage, start_time: context.control.now(), left: whole, tally: Tally::default() },
        };
        tracker.update(|status| status.pass = Some(pass.clone()));
        if stage < Stage::Drain {
            tracker.quiet(&context.halt).await?;
            self.abort_own_uploads().await?;
            self.finish_expiry_records().await?;
        }
        let (mut parts, mut ahead) = (0, None);
        loop {
            if self.answer(mode, ledger).await? {
                pass.tally.changed_keys += 1;
                // An answered key can lie anywhere in the bucket, and its write may still be on the way.
                ahead = None;
                tracker.quiet(&context.halt).await?;
            }
            let pages = match ahead.filter(Pages::is_fresh) {
                Some(pages) => pages,
                None => self.pages(mode, &pass.left).await?,
            };
            let rest = ranges::left(&pages.listed, None);
            let work = async {
                let records = self.turn(mode, pages, &mut pass, ledger).await?;
                if in_order && pass.tally.changed_keys == 0 {
                    parts = self.record_copies(parts, records, rest.is_empty()).await?;
                }
                pass.left.clone_from(&rest);
                tracker.update(|status| status.pass = (!rest.is_empty()).then(|| pass.clone()));
                Ok(())
            };
            ahead = self.list_during(mode, &rest, work).await?;
            if rest.is_empty() {
                tracker.update(|status| status.retries.clear());
                return Ok(pass);
            }
            // An answer that cannot be read now is taken up at the next page.
            drop(context.halt.race(ledger.refresh()).await?);
        }
    }

    /// Handles these pages' keys, with a checkpoint after each batch. Gives Cutover's records of them.
    async fn turn(&self, mode: Mode, pages: Pages, pass: &mut Pass, ledger: &mut Ledger) -> Result<Vec<Record>, Stop> {
        let mut records = Vec::new();
        for batch in self.batches(pages.looks) {
            // A joint page is not in key order, so it has no checkpoint inside it.
            let last = batch.last().filter(|_| mode != Mode::Cutover).map(|look| look.key().to_owned());
            let handled = self.batch(mode, batch, ledger).await?;
            pass.tally.add(handled.tally);
            records.extend(handled.records);
            if last.is_some() {
                pass.left = ranges::left(&pages.listed, last.as_deref());
                self.task.tracker.update(|status| status.pass = Some(pass.clone()));
            }
        }
        Ok(records)
    }

    fn batches(&self, looks: Vec<Look>) -> Vec<Vec<Look>> {
        let mut batches: Vec<Vec<Look>> = Vec::new();
        let mut bytes = 0;
        for look in looks {
            let size: u64 = look.source.entries.iter().map(|entry| entry.size).sum();
            match batches.last_mut().filter(|batch| bytes < BATCH_BYTES || batch.len() < self.to().concurrency()) {
                Some(batch) => {
                    batch.push(look);
                    bytes += size;
                }
                None => {
                    batches.push(vec![look]);
                    bytes = size;
                }
            }
        }
        batches
    }

    /// Returns once every key is handled, deferred or has a blocker.
    async fn batch(&self, mode: Mode, looks: Vec<Look>, ledger: &mut Ledger) -> Result<Handled, Stop> {
        stop_if_full(ledger)?;
        let set_aside: BTreeSet<_> = ledger.unresolved().filter_map(|blocker| blocker.spec.key.clone()).collect();
        let (skipped, looks): (Vec<_>, Vec<_>) = looks.into_iter().partition(|look| set_aside.contains(look.key()));
        let mut handled = Handled::default();
        for look in skipped {
            handled.tally.add(Tally {
                skipped_keys: 1,
                retained_versions: Tally::of(&look.source).versions,
                ..Tally::default()
            });
        }
        let keys: Vec<_> = looks.iter().map(|look| look.key().to_owned()).collect();
        let mut troubled = Vec::new();
        for (key, outcome) in keys.into_iter().zip(self.work(mode, looks).await?) {
            match outcome {
                Ok(done) => handled.add(done),
                Err(Trouble::Abort(error)) => return Err(error.into()),
                // A listing is never the last word: whatever went wrong, the key gets an exact look.
                Err(_) => troubled.push(key),
            }
        }
        for keys in troubled.chunks(RETRY_BATCH) {
            handled.add(self.persist(mode, keys.to_vec(), ledger).await?);
        }
        Ok(handled)
    }

    /// Holds the walk at these keys, within the retry budget.
    async fn persist(&self, mode: Mode, mut keys: Vec<String>, ledger: &mut Ledger) -> Result<Handled, Stop> {
        let Task { context, job, tracker } = self.task;
        let shown = tracker.read(|status| (status.phase, status.health()));
        let mut handled = Handled::default();
        let mut failed_once = false;
        while !keys.is_empty() {
            let mut wait = Duration::ZERO;
            for (key, outcome) in self.attempt(mode, std::mem::take(&mut keys), &BTreeSet::new()).await? {
                let snag = match outcome {
                    Ok(done) => {
                        handled.add(done);
                        None
                    }
                    Err(Setback { snag, passing: true }) => {
                        let budget = &job.spec.retry_budget;
                        let now = context.control.now();
                        if let Some(backoff) = tracker
                            .update(|status| retry::charge(&mut status.retries, Stream::Migration, &key, budget, now))
                        {
                            let message = format!("Retrying key {key:?}: {}.", snag.last_error);
                            tracker.show(shown.0, &Health::new(State::Reconciling, "Retrying", message));
                            (wait, failed_once) = (wait.max(backoff), true);
                            keys.push(key);
                            continue;
                        }
                        Some(snag)
                    }
                    Err(Setback { snag, passing: false }) => Some(snag),
                };
                if let Some(snag) = snag {
                    tracker.update(|status| status.copied = false);
                    stop_if_full(ledger)?;
                    ledger.raise(snag.failure(&key)).await?;
                    handled.tally.skipped_keys += 1;
                }
                tracker.update(|status| retry::clear(&mut status.retries, Stream::Migration, &key));
            }
            context.halt.sleep(wait).await?;
        }
        if failed_once {
            // A failed attempt may have changed the key before it failed.
            handled.tally.changed_keys += 1;
            tracker.show(shown.0, &shown.1);
        }
        if let Some(health) = blocked_health(ledger) {
            tracker.show(shown.0, &health);
        }
        Ok(handled)
    }

    /// Tries the keys whose blockers a person has answered. Returns whether there were any.
    pub(super) async fn answer(&self, mode: Mode, ledger: &mut Ledger) -> Result<bool, Stop> {
        let answered = ledger.unresolved().filter(|blocker| blocker.is_answered());
        let mut answered: Vec<_> =
            answered.filter_map(|blocker| Some((blocker.spec.key.clone()?, blocker.clone()))).collect();
        // An attempt for one of a key's blockers can open another of them again, which spends that one's answer.
        // Only a conflict's answer changes what is attempted, so those go first.
        answered.sort_by_key(|(_, blocker)| blocker.spec.reason != Reason::TargetConflict);
        for (key, blocker) in &answered {
            let (name, resume) = (blocker.name_any(), blocker.resolution() == Resolution::Resume);
            if !ledger.unresolved().any(|live| live.name_any() == name && live.is_answered()) {
                continue;
            }
            // A key can have a blocker for each reason, and a quarantine in any of them holds.
            if ledger.is_quarantined(key) {
                ledger.resolve(&name).await?;
                continue;
            }
            let resumed =
                (resume && blocker.spec.reason == Reason::TargetConflict).then(|| key.clone()).into_iter().collect();
            match self.attempt(mode, vec![key.clone()], &resumed).await?.remove(key) {
                Some(Err(Setback { snag, passing: false })) => {
                    if ledger.raise(snag.failure(key)).await? != name {
                        ledger.resolve(&name).await?;
                    }
                }
                // Resume starts a new budget, which the next pass spends; but a conflict's answer must not be forgotten.
                Some(Err(Setback { snag, passing: true })) if !resume || !resumed.is_empty() => {
                    ledger.retry_failed(&name, &snag.last_error).await?
                }
                _ => ledger.resolve(&name).await?,
            }
        }
        Ok(!answered.is_empty())
    }

    /// One attempt at each key, on exact looks.
    async fn attempt(
        &self,
        mode: Mode,
        mut keys: Vec<String>,
        resumed: &BTreeSet<String>,
    ) -> Result<BTreeMap<String, Result<Handled, Setback>>, TaskError> {
        let mut results = BTreeMap::new();
        for round in 1..=MAX_STALE_LOOKS {
            if keys.is_empty() {
                break;
            }
            if matches!(mode, Mode::Copy | Mode::Cutover) || !resumed.is_empty() {
                self.task.tracker.quiet(&self.task.context.halt).await?;
                self.abort_own_uploads().await?;
            }
            let (mut looks, mut outcomes) = (Vec::new(), Vec::new());
            for (key, look) in keys.iter().zip(self.each(keys.len(), |index| self.look(&keys[index])).await) {
                match look {
                    Ok(look) => looks.push(Look { resumed: resumed.contains(key), ..look }),
                    Err(trouble) => outcomes.push((key.clone(), Err(trouble))),
                }
            }
            let looked: Vec<_> = looks.iter().map(|look| look.key().to_owned()).collect();
            outcomes.extend(looked.into_iter().zip(self.work(mode, looks).await?));
            keys.clear();
            for (key, outcome) in outcomes {
                let deferred = |why: String| {
                    Ok(Tally {
                        deferred_keys: 1,
                        deferred_because: Some(format!("Key {key:?}: {why}")),
                        ..Tally::default()
                    }
                    .into())
                };
                let result = match outcome {
                    // An earlier round may have changed the key before it found its look stale.
                    Ok(mut done) => {
                        done.tally.changed_keys += i64::from(round > 1);
                        Ok(done)
                    }
                    Err(Trouble::Abort(error)) => return Err(error),
                    Err(Trouble::Stale(_)) if round < MAX_STALE_LOOKS => {
                        keys.push(key);
                        continue;
                    }
                    // Clients are still writing in Copy, and the next pass comes anyway.
                    Err(Trouble::Stale(why)) if mode == Mode::Copy => deferred(why),
                    Err(Trouble::Stale(why)) => Err(Setback { snag: Trouble::kept_failing(None, why), passing: true }),
                    Err(Trouble::Deferred(why)) => deferred(why),
                    Err(Trouble::Passing(snag)) => Err(Setback { snag, passing: true }),
                    Err(Trouble::Blocked(snag)) => Err(Setback { snag, passing: false }),
                };
                results.insert(key, result);
            }
        }
        self.abort_own_uploads().await?;
        Ok(results)
    }

    /// One outcome for each look, in their order.
    async fn work(&self, mode: Mode, looks: Vec<Look>) -> Result<Vec<Outcome>, TaskError> {
        match mode {
            Mode::Copy => self.copy_batch(looks).await,
            Mode::Cutover => self.cutover_batch(looks).await,
            Mode::Inspect | Mode::Drain => self.drain_batch(looks, mode == Mode::Drain).await,
        }
    }
}

struct Setback {
    snag: Box<Snag>,
    passing: bool,
}

fn stop_if_full(ledger: &Ledger) -> Result<(), Stop> {
    if ledger.open().count() >= MAX_OPEN_BLOCKERS { blocked(ledger) } else { Ok(()) }
}
