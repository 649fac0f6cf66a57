//! One pass over a bucket: pages, checkpoints, retries, and the blockers of single keys.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::Ordering;
use std::time::Duration;

use futures::FutureExt;
use kube::ResourceExt;

use super::causes::Cause;
use super::cutover::Evidence;
use super::late::Consent;
use super::look::Look;
use super::pages::Pages;
use super::stages::{blocked, blocked_health};
use super::trouble::{Snag, Trouble};
use super::{Move, Stop, Task};
use crate::api::blocker::Stream;
use crate::api::decommission::{Pass, Stage, Tally};
use crate::api::reason::Reason;
use crate::core::migration::ranges;
use crate::core::migration::record::Record;
use crate::engine::blockers::Blockers;
use crate::engine::control::{Health, State};
use crate::engine::{TaskError, retry};

/// The walk stops at this many open blockers: by then the cause is not the keys'.
const MAX_OPEN_BLOCKERS: usize = 20;
/// Keys that get a second look together.
const RETRY_BATCH: usize = 32;
/// A batch ends once it has this many bytes and enough keys to fill the pools, so that checkpoints keep coming.
const BATCH_BYTES: u64 = 1 << 30;
/// Fresh looks in a row at a key that keeps changing, before that counts as a failure.
const MAX_STALE_LOOKS: usize = 3;
/// Failures of a key in a row, before what it suspects is taken for the cause.
const FAILURES_TO_BLAME: usize = 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    Copy,
    Cutover,
    /// Drain's checks, with nothing removed.
    Inspect,
    /// Keys with a missing copy are counted, and stay.
    Drain,
    /// Drain of those keys too.
    Release,
}

/// What became of one key.
#[derive(Debug, Default)]
pub struct Handled {
    pub tally: Tally,
    /// Cutover's record of its copies.
    pub records: Vec<Record>,
    pub evidence: Option<Box<Evidence>>,
}

pub type Outcome = Result<Handled, Trouble>;

impl Handled {
    fn add(&mut self, other: Self) {
        self.tally.add(other.tally);
        self.records.extend(other.records);
        other.evidence.into_iter().for_each(|more| self.evidence.get_or_insert_default().add(*more));
    }
}

impl From<Tally> for Handled {
    fn from(tally: Tally) -> Self {
        Self { tally, ..Self::default() }
    }
}

impl Move<'_> {
    /// Walks the bucket from its checkpoint to its end, or until Drain suspects that the target has lost data.
    pub(super) async fn pass(&self, mode: Mode, blockers: &mut Blockers) -> Result<(Pass, Evidence), Stop> {
        let Task { context, tracker, .. } = self.task;
        let stage = match mode {
            Mode::Copy => Stage::Copy,
            Mode::Cutover => Stage::Cutover,
            Mode::Inspect | Mode::Drain | Mode::Release => Stage::Drain,
        };
        // Cutover's records are numbered in key order, so with a report it walks one range.
        let in_order = mode == Mode::Cutover && self.report.is_some();
        let whole = tracker.read(|status| ranges::between(if in_order { &[] } else { &status.cuts }));
        let begun = |pass: &Pass| pass.stage == stage && !pass.left.is_empty() && pass.left != whole;
        let mut pass = match tracker.read(|status| status.pass.clone()).filter(begun) {
            // Only a pass that ran in one piece can show that nothing changes.
            Some(pass) => Pass { tally: Tally { changed_keys: pass.tally.changed_keys.max(1), ..pass.tally }, ..pass },
            None => {
                let target_time = Some(self.to().now(&self.target.name).await?);
                Pass { stage, start_time: context.control.now(), target_time, left: whole, tally: Tally::default() }
            }
        };
        self.vanished.store(pass.tally.vanished_versions, Ordering::Relaxed);
        tracker.update(|status| status.pass = Some(pass.clone()));
        if stage < Stage::Drain {
            tracker.quiet(&context.cancel).await?;
            self.abort_own_uploads().await?;
            self.finish_expiry_records().await?;
        }
        let (mut parts, mut ahead, mut evidence) = (0, None, Evidence::default());
        loop {
            let mut admitted = context.control.admit();
            let _turn = match (&mut admitted).now_or_never() {
                Some(turn) => turn,
                None => {
                    ahead = None;
                    context.cancel.race(admitted).await?
                }
            };
            if tracker.is_quiet() {
                tracker.quiet(&context.cancel).await?;
            }
            if self.answer(mode, blockers).await? {
                pass.tally.changed_keys += 1;
                // An answered key can lie anywhere in the bucket, and its write may still be on the way.
                ahead = None;
                tracker.quiet(&context.cancel).await?;
            }
            let pages = match ahead.filter(Pages::is_fresh) {
                Some(pages) => pages,
                None => self.pages(mode, &pass.left).await?,
            };
            let rest = ranges::left(&pages.listed, None);
            let work = async {
                let Handled { records, evidence: seen, .. } = self.turn(mode, pages, &mut pass, blockers).await?;
                seen.into_iter().for_each(|seen| evidence.add(*seen));
                if in_order && pass.tally.changed_keys == 0 {
                    parts = self.record_copies(parts, records, rest.is_empty()).await?;
                }
                pass.left.clone_from(&rest);
                tracker.update(|status| status.pass = (!rest.is_empty()).then(|| pass.clone()));
                Ok(())
            };
            ahead = self.list_during(mode, &rest, work).await?;
            if stage == Stage::Drain && self.suspects_loss(0) {
                tracker.update(|status| status.pass = None);
                return Ok((pass, evidence));
            }
            if rest.is_empty() {
                tracker.update(|status| status.retries.clear());
                self.close_causes(&pass.tally, blockers).await?;
                return Ok((pass, evidence));
            }
            // An answer that cannot be read now is taken up at the next page.
            drop(context.cancel.race(blockers.refresh()).await?);
        }
    }

    /// Handles these pages' keys, with a checkpoint after each batch. Gives what Cutover has seen of them.
    async fn turn(&self, mode: Mode, pages: Pages, pass: &mut Pass, blockers: &mut Blockers) -> Result<Handled, Stop> {
        let mut seen = Handled::default();
        for batch in self.batches(pages.looks) {
            // A pass of Cutover counts only if it runs in one piece.
            let last = batch.last().filter(|_| mode != Mode::Cutover).map(|look| look.key().to_owned());
            let mut handled = self.batch(mode, batch, blockers).await?;
            pass.tally.add(std::mem::take(&mut handled.tally));
            seen.add(handled);
            if last.is_some() {
                pass.left = ranges::left(&pages.listed, last.as_deref());
                self.task.tracker.update(|status| status.pass = Some(pass.clone()));
            }
        }
        Ok(seen)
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
    async fn batch(&self, mode: Mode, looks: Vec<Look>, blockers: &mut Blockers) -> Result<Handled, Stop> {
        stop_if_full(blockers)?;
        let set_aside: BTreeSet<_> = blockers.unresolved().filter_map(|blocker| blocker.spec.key.clone()).collect();
        let (skipped, looks): (Vec<_>, Vec<_>) = looks.into_iter().partition(|look| set_aside.contains(look.key()));
        let mut handled = Handled::default();
        for look in skipped {
            handled.tally.add(Tally {
                skipped_keys: 1,
                retained_versions: Tally::of(&look.source).versions,
                old_entries: self.count_old(look.key(), &look.source.entries),
                ..Tally::default()
            });
        }
        let keys: Vec<_> = looks.iter().map(|look| look.key().to_owned()).collect();
        let mut troubled = Vec::new();
        for (key, outcome) in keys.into_iter().zip(self.work(mode, looks).await?) {
            match outcome {
                Ok(done) => handled.add(done),
                Err(Trouble::Abort(error)) => return Err(error.into()),
                Err(Trouble::Common(cause, error)) => {
                    handled.add(self.hold_up(cause, &key, &error, blockers).await?.into())
                }
                Err(Trouble::Passing(snag))
                    if let Some(cause) = snag.suspect.filter(|it| it.blocker(blockers).is_some()) =>
                {
                    handled.add(self.hold_up(cause, &key, &snag.last_error, blockers).await?.into());
                }
                // A listing is never the last word: whatever went wrong, the key gets an exact look.
                Err(_) => troubled.push(key),
            }
        }
        for keys in troubled.chunks(RETRY_BATCH) {
            handled.add(self.persist(mode, keys.to_vec(), blockers).await?);
        }
        if let Some(name) = Cause::Full.blocker(blockers).map(ResourceExt::name_any) {
            // No use in trying the other keys. The pass goes on from this batch.
            if handled.tally.causes.contains(&name) {
                blocked(blockers)?;
            }
            if handled.tally.copied_versions > 0 {
                blockers.resolve(&name).await?;
            }
        }
        Ok(handled)
    }

    /// Holds the walk at these keys, within the retry budget.
    async fn persist(&self, mode: Mode, mut keys: Vec<String>, blockers: &mut Blockers) -> Result<Handled, Stop> {
        let Task { context, job, tracker, .. } = self.task;
        let shown = tracker.read(|status| (status.phase, status.health()));
        let mut handled = Handled::default();
        let (mut failed_once, mut rounds) = (false, 0);
        while !keys.is_empty() {
            rounds += 1;
            let mut wait = Duration::ZERO;
            for (key, outcome) in self.attempt(mode, std::mem::take(&mut keys), Consent::None).await? {
                let snag = match outcome {
                    Ok(done) => {
                        handled.add(done);
                        None
                    }
                    Err(Setback::Common(cause, error)) => {
                        handled.add(self.hold_up(cause, &key, &error, blockers).await?.into());
                        None
                    }
                    Err(Setback::Passing(snag))
                        if let Some(cause) =
                            snag.suspect.filter(|it| rounds >= FAILURES_TO_BLAME || it.blocker(blockers).is_some()) =>
                    {
                        handled.add(self.hold_up(cause, &key, &snag.last_error, blockers).await?.into());
                        None
                    }
                    Err(Setback::Passing(snag)) => {
                        let budget = &job.spec.retry_budget;
                        let now = context.control.now();
                        if let Some(backoff) = tracker
                            .update(|status| retry::charge(&mut status.retries, Stream::Migration, &key, budget, now))
                        {
                            let message = format!("Retrying key {key:?}: {}.", snag.last_error);
                            tracker.show(shown.0, &Health::new(State::Reconciling, Reason::Retrying, message));
                            (wait, failed_once) = (wait.max(backoff), true);
                            keys.push(key);
                            continue;
                        }
                        Some(snag)
                    }
                    Err(Setback::Blocked(snag)) => Some(snag),
                };
                if let Some(snag) = snag {
                    tracker.update(|status| status.copied = false);
                    stop_if_full(blockers)?;
                    blockers.raise(snag.failure(&key)).await?;
                    handled.tally.skipped_keys += 1;
                }
                tracker.update(|status| retry::clear(&mut status.retries, Stream::Migration, &key));
            }
            context.cancel.sleep(wait).await?;
        }
        if failed_once {
            // A failed attempt may have changed the key before it failed.
            handled.tally.changed_keys += 1;
            tracker.show(shown.0, &shown.1);
        }
        if let Some(health) = blocked_health(blockers) {
            tracker.show(shown.0, &health);
        }
        Ok(handled)
    }

    /// One attempt at each key, on exact looks.
    pub(super) async fn attempt(
        &self,
        mode: Mode,
        mut keys: Vec<String>,
        consent: Consent,
    ) -> Result<BTreeMap<String, Result<Handled, Setback>>, TaskError> {
        let (mut results, mut sources, mut busy) = (BTreeMap::new(), BTreeMap::new(), BTreeSet::new());
        for round in 1..=MAX_STALE_LOOKS {
            if keys.is_empty() {
                break;
            }
            if matches!(mode, Mode::Copy | Mode::Cutover) || consent != Consent::None {
                self.task.tracker.quiet(&self.task.context.cancel).await?;
                self.abort_own_uploads().await?;
            }
            let (mut looks, mut outcomes) = (Vec::new(), Vec::new());
            for (key, look) in keys.iter().zip(self.each(keys.len(), |index| self.look(&keys[index])).await) {
                match look {
                    Ok(look) => {
                        let entries = &look.source.entries;
                        let seen =
                            (entries.len(), entries.last().map(|top| (top.id.clone(), top.etag.clone(), top.time)));
                        if sources.insert(key.clone(), seen.clone()).is_some_and(|before| before != seen) {
                            busy.insert(key.clone());
                        }
                        looks.push(Look { consent, ..look });
                    }
                    Err(trouble) => outcomes.push((key.clone(), Err(trouble))),
                }
            }
            let looked: Vec<_> = looks.iter().map(|look| look.key().to_owned()).collect();
            outcomes.extend(looked.into_iter().zip(self.work(mode, looks).await?));
            keys.clear();
            for (key, outcome) in outcomes {
                let deferred = |why: String, waits: bool| {
                    Ok(Tally {
                        waiting_keys: waits.into(),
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
                    Err(Trouble::Stale(why)) if mode == Mode::Copy && busy.contains(&key) => deferred(why, false),
                    Err(Trouble::Stale(why)) => Err(Setback::Passing(Trouble::kept_failing(None, why))),
                    Err(Trouble::Behind(why)) => deferred(why, false),
                    Err(Trouble::Deferred(why)) => deferred(why, true),
                    Err(Trouble::Common(cause, error)) => Err(Setback::Common(cause, error)),
                    Err(Trouble::Passing(snag)) => Err(Setback::Passing(snag)),
                    Err(Trouble::Blocked(snag)) => Err(Setback::Blocked(snag)),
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
            Mode::Inspect | Mode::Drain | Mode::Release => self.drain_batch(looks, mode).await,
        }
    }
}

pub enum Setback {
    Passing(Box<Snag>),
    Blocked(Box<Snag>),
    Common(Cause, String),
}

fn stop_if_full(blockers: &Blockers) -> Result<(), Stop> {
    if blockers.open().count() >= MAX_OPEN_BLOCKERS { blocked(blockers) } else { Ok(()) }
}
