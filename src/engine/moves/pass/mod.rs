//! One pass over a bucket: pages, batches and checkpoints. A `Handler` does what the stage calls for with each batch.

pub mod answers;
pub mod causes;
pub mod loans;
pub mod pages;
pub mod retrier;

use std::collections::BTreeSet;

use async_trait::async_trait;
use futures::FutureExt;
use futures::future::OptionFuture;
use kube::ResourceExt;
use tracing::{Instrument, info, info_span};

use self::answers::apply_answers;
use self::causes::{close_causes, common_cause, hold_up};
use self::loans::Loans;
use self::pages::Pages;
use self::retrier::{retry, stop_if_full};
use super::copier::uploads;
use super::step::stop_if_blocked;
use super::{Cause, KeyError, KeyPair, Route, Stop, Task};
use crate::api::KeySpan;
use crate::api::decommission::{Pass, Stage, Tally};
use crate::core::migration::ranges;
use crate::engine::TaskError;
use crate::engine::blockers::Blockers;
use crate::engine::sharing::LOOK_GAP;

/// Keys that are read again together.
const RETRY_BATCH: usize = 32;
/// A batch ends once it has this many bytes and enough keys to fill the pools, so that checkpoints keep coming.
const BATCH_BYTES: u64 = 1 << 30;

/// What became of one key.
pub type Outcome = Result<Tally, KeyError>;

/// A stage's share of a pass.
#[async_trait]
pub trait Handler: Sync {
    fn stage(&self) -> Stage;

    /// Before the first page, also of a pass that goes on from its checkpoint.
    async fn begin(&self, pass: &Pass) -> Result<(), TaskError>;

    /// One outcome for each pair, in their order.
    async fn handle(&self, pairs: Vec<KeyPair>) -> Result<Vec<Outcome>, TaskError>;

    /// Before each page's checkpoint, with the tally so far.
    async fn end_page(&self, _tally: &Tally, _is_last: bool) -> Result<(), TaskError> {
        Ok(())
    }

    /// How many ranges are walked side by side.
    fn ranges(&self) -> usize {
        ranges::RANGES
    }

    /// Whether other replicas may do some of the pass.
    fn may_lend(&self) -> bool {
        false
    }

    /// Takes the tally of ranges that one of them has returned.
    fn absorb(&self, _helpers: &Tally) {}

    /// Whether clients write to the source meanwhile, so that a key which keeps changing can wait.
    fn has_writers(&self) -> bool {
        self.stage() == Stage::Copy
    }

    /// Whether the pass ends after this page, wherever it is.
    fn must_stop(&self) -> bool {
        false
    }
}

pub struct PassRunner<'a> {
    pub route: &'a Route<'a>,
    pub handler: &'a dyn Handler,
}

impl PassRunner<'_> {
    /// Goes through the bucket from its checkpoint to its end.
    pub async fn run(&self, blockers: &mut Blockers) -> Result<Pass, Stop> {
        let Task { context, tracker, .. } = self.route.task;
        let (stage, whole) =
            (self.handler.stage(), tracker.read(|status| ranges::between(&status.cuts, self.handler.ranges())));
        let begun = |pass: &Pass| pass.stage == stage && !pass.left.is_empty() && pass.left != whole;
        let checkpoint = tracker.read(|status| status.pass.clone()).filter(begun);
        let resumed = checkpoint.is_some();
        let mut pass = match checkpoint {
            // Only a pass that ran in one piece can show that nothing changes.
            Some(pass) => Pass {
                tally: Tally { changed_keys: pass.tally.changed_keys.max(1), synced_keys: 0, ..pass.tally },
                ..pass
            },
            None => {
                let target_time = Some(self.route.target_now().await?);
                Pass { stage, start_time: context.control.now(), target_time, left: whole, tally: Tally::default() }
            }
        };
        let span = info_span!("pass", started = %pass.start_time);
        info!(parent: &span, resumed, ranges = pass.left.len(), "pass begins");
        self.whole(&mut pass, blockers).instrument(span.clone()).await?;
        span.in_scope(|| pass.tally.log("pass ends"));
        Ok(pass)
    }

    /// Goes through the ranges that another replica has lent, until it wants them back.
    pub async fn help(&self, mut pass: Pass) -> Result<Pass, Stop> {
        let Task { context, job, .. } = self.route.task;
        // No key with a blocker is lent.
        let mut none = Blockers::new(context, job.source.name(), &job.status.name);
        self.pages(&mut pass, &mut Loans::new(self), &mut none).await?;
        Ok(pass)
    }

    async fn whole(&self, pass: &mut Pass, blockers: &mut Blockers) -> Result<(), Stop> {
        let (tracker, mut loans) = (self.route.tracker, Loans::new(self));
        tracker.update(|status| status.pass = Some(pass.clone()));
        if pass.stage < Stage::Drain {
            tracker.quiet().await?;
            uploads::abort_spent(self.route, pass.stage).await?;
        }
        self.handler.begin(pass).await?;
        let ended = self.pages(pass, &mut loans, blockers).await;
        let taken_back = loans.take_back(pass).await;
        ended.and(taken_back.map_err(Stop::from))?;
        if pass.stage == Stage::Copy {
            // This is not worth the whole pass. What stays in status is aborted by the next, or by Cutover.
            drop(uploads::abort_own(self.route).await);
        }
        tracker.update(|status| status.pass = None);
        if self.handler.must_stop() {
            return Ok(());
        }
        tracker.update(|status| status.retries.clear());
        close_causes(&pass.tally, blockers).await
    }

    async fn pages(&self, pass: &mut Pass, loans: &mut Loans<'_>, blockers: &mut Blockers) -> Result<(), Stop> {
        let (Task { context, tracker, .. }, stage) = (self.route.task, pass.stage);
        let (mut ahead, loan) = (None::<Pages>, context.sharing.loan());
        loop {
            loans.tend(pass, blockers).await?;
            if self.handler.must_stop() || (pass.left.is_empty() && loans.is_empty()) {
                return Ok(());
            } else if pass.left.is_empty() {
                context.cancel.sleep(LOOK_GAP).await?;
                continue;
            }
            let mut admitted = context.control.admit();
            let _turn = match (&mut admitted).now_or_never() {
                Some(turn) => turn,
                None => {
                    ahead = None;
                    context.cancel.race(admitted).await?
                }
            };
            if tracker.is_quiet() {
                tracker.quiet().await?;
            }
            if apply_answers(self, blockers).await? {
                pass.tally.changed_keys += 1;
                // An answered key can lie anywhere in the bucket, and its write may still be on the way.
                ahead = None;
                tracker.quiet().await?;
            }
            let (now, waiting) = self.next_ranges(&pass.left);
            let pages = match ahead.filter(|pages| pages.is_fresh() && pages.are_of(&now)) {
                Some(pages) => pages,
                None => Pages::list(self.route, stage, &now).await?,
            };
            let (next, _) = self.next_ranges(&[ranges::left(&pages.listed, None), waiting.clone()].concat());
            // The work touches no key of the next pages, and a listing that fails never cuts it short.
            let listing = (next.len() <= ranges::RANGES).then(|| Pages::list(self.route, stage, &next));
            let listing = OptionFuture::from(listing).map(|pages| Ok(pages.and_then(Result::ok)));
            ahead = tokio::try_join!(biased; self.page(pages, &waiting, pass, loans, blockers), listing)?.1;
            match loan {
                Some(loan) if loan.is_wanted() => return Ok(()),
                // An answer that cannot be read now is taken up at the next page.
                None if !next.is_empty() => drop(context.cancel.race(blockers.refresh()).await?),
                _ => {}
            }
        }
    }

    /// The ranges that are walked next, in key order, and the others.
    fn next_ranges(&self, left: &[KeySpan]) -> (Vec<KeySpan>, Vec<KeySpan>) {
        let (next, waiting) = left.split_at(left.len().min(self.handler.ranges()));
        let mut next = next.to_vec();
        next.sort();
        (next, waiting.to_vec())
    }

    /// Handles these pages' keys, with a checkpoint after each batch. `waiting` are the pass's other ranges.
    async fn page(
        &self,
        Pages { pairs, listed, .. }: Pages,
        waiting: &[KeySpan],
        pass: &mut Pass,
        loans: &Loans<'_>,
        blockers: &mut Blockers,
    ) -> Result<(), Stop> {
        let checkpoint = |pass: &mut Pass, done: Option<&str>| {
            pass.left = [&ranges::left(&listed, done), waiting].concat();
            self.route.tracker.update(|status| status.pass = Some(loans.checkpoint(pass)));
        };
        for batch in batches(pairs, self.route.to.concurrency()) {
            // A pass of Cutover counts only if it runs in one piece.
            let last = batch.last().filter(|_| pass.stage != Stage::Cutover).map(|pair| pair.key().to_owned());
            pass.tally.add(self.batch(batch, blockers).await?);
            last.iter().for_each(|last| checkpoint(pass, Some(last)));
        }
        self.handler.end_page(&pass.tally, ranges::left(&listed, None).is_empty() && waiting.is_empty()).await?;
        checkpoint(pass, None);
        Ok(())
    }

    /// Returns once every key is handled, deferred or has a blocker.
    async fn batch(&self, mut pairs: Vec<KeyPair>, blockers: &mut Blockers) -> Result<Tally, Stop> {
        stop_if_full(blockers)?;
        let set_aside: BTreeSet<_> = blockers.keys().map(str::to_owned).collect();
        let mut tally = Tally::default();
        for KeyPair { source, .. } in pairs.extract_if(.., |pair| set_aside.contains(pair.key())) {
            tally.skipped_keys += 1;
            tally.retained_versions += Tally::of(&source).versions;
        }
        let keys: Vec<_> = pairs.iter().map(|pair| pair.key().to_owned()).collect();
        let mut failed = Vec::new();
        for (key, outcome) in keys.into_iter().zip(self.handler.handle(pairs).await?) {
            match outcome {
                Ok(done) => tally.add(done),
                Err(KeyError::Abort(error)) => return Err(error.into()),
                Err(_) if self.route.task.is_helper() => failed.push(key),
                Err(error) => match common_cause(&error, false, blockers) {
                    Some(cause) => tally.add(hold_up(self.route, cause, &key, blockers).await?),
                    // A listing is never the last word: whatever went wrong, the key is read by itself.
                    None => failed.push(key),
                },
            }
        }
        for keys in failed.chunks(RETRY_BATCH) {
            tally.add(retry(self, keys.to_vec(), blockers).await?);
        }
        if let Some(name) = Cause::Full.blocker(blockers).map(ResourceExt::name_any) {
            // No use in trying the other keys. The pass goes on from this batch.
            if tally.causes.contains(&name) {
                stop_if_blocked(blockers)?;
            }
            if tally.copied_versions > 0 {
                blockers.resolve(&name).await?;
            }
        }
        Ok(tally)
    }
}

fn batches(pairs: Vec<KeyPair>, least: usize) -> Vec<Vec<KeyPair>> {
    let (mut batches, mut batch, mut bytes) = (Vec::new(), Vec::new(), 0);
    for pair in pairs {
        bytes += pair.source.entries.iter().map(|entry| entry.size).sum::<u64>();
        batch.push(pair);
        if bytes >= BATCH_BYTES && batch.len() >= least {
            batches.push(std::mem::take(&mut batch));
            bytes = 0;
        }
    }
    batches.extend((!batch.is_empty()).then_some(batch));
    batches
}
