//! One pass over a bucket: pages, batches and checkpoints. A `Handler` does what the stage calls for with each batch.

pub mod answers;
pub mod causes;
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
use self::pages::Pages;
use self::retrier::{retry, stop_if_full};
use super::copier::uploads;
use super::step::stop_if_blocked;
use super::{Cause, KeyError, KeyPair, Route, Stop, Task};
use crate::api::decommission::{KeySpan, Pass, Stage, Tally};
use crate::core::migration::ranges;
use crate::engine::TaskError;
use crate::engine::blockers::Blockers;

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

    /// The ranges that are walked side by side.
    fn ranges(&self, cuts: &[String]) -> Vec<KeySpan> {
        ranges::between(cuts)
    }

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
        let (stage, whole) = (self.handler.stage(), tracker.read(|status| self.handler.ranges(&status.cuts)));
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
        self.pages(&mut pass, blockers).instrument(span.clone()).await?;
        span.in_scope(|| pass.tally.log("pass ends"));
        Ok(pass)
    }

    async fn pages(&self, pass: &mut Pass, blockers: &mut Blockers) -> Result<(), Stop> {
        let (Task { context, tracker, .. }, stage) = (self.route.task, pass.stage);
        tracker.update(|status| status.pass = Some(pass.clone()));
        if stage < Stage::Drain {
            tracker.quiet().await?;
            uploads::abort_own(self.route).await?;
        }
        self.handler.begin(pass).await?;
        let mut ahead = None;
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
                tracker.quiet().await?;
            }
            if apply_answers(self, blockers).await? {
                pass.tally.changed_keys += 1;
                // An answered key can lie anywhere in the bucket, and its write may still be on the way.
                ahead = None;
                tracker.quiet().await?;
            }
            let pages = match ahead.filter(Pages::is_fresh) {
                Some(pages) => pages,
                None => Pages::list(self.route, stage, &pass.left).await?,
            };
            let rest = ranges::left(&pages.listed, None);
            // The work touches no key of the next pages, and a listing that fails never cuts it short.
            let listing = (rest.len() <= ranges::RANGES).then(|| Pages::list(self.route, stage, &rest));
            let listing = OptionFuture::from(listing).map(|pages| Ok(pages.and_then(Result::ok)));
            ahead = tokio::try_join!(biased; self.page(pages, &rest, pass, blockers), listing)?.1;
            if self.handler.must_stop() {
                tracker.update(|status| status.pass = None);
                return Ok(());
            }
            if rest.is_empty() {
                tracker.update(|status| status.retries.clear());
                return close_causes(&pass.tally, blockers).await;
            }
            // An answer that cannot be read now is taken up at the next page.
            drop(context.cancel.race(blockers.refresh()).await?);
        }
    }

    /// Handles these pages' keys, with a checkpoint after each batch. `rest` is what is then left of the bucket.
    async fn page(&self, pages: Pages, rest: &[KeySpan], pass: &mut Pass, blockers: &mut Blockers) -> Result<(), Stop> {
        let tracker = self.route.tracker;
        for batch in batches(pages.pairs, self.route.to.concurrency()) {
            // A pass of Cutover counts only if it runs in one piece.
            let last = batch.last().filter(|_| pass.stage != Stage::Cutover).map(|pair| pair.key().to_owned());
            pass.tally.add(self.batch(batch, blockers).await?);
            if last.is_some() {
                pass.left = ranges::left(&pages.listed, last.as_deref());
                tracker.update(|status| status.pass = Some(pass.clone()));
            }
        }
        self.handler.end_page(&pass.tally, rest.is_empty()).await?;
        pass.left = rest.to_vec();
        tracker.update(|status| status.pass = (!rest.is_empty()).then(|| pass.clone()));
        Ok(())
    }

    /// Returns once every key is handled, deferred or has a blocker.
    async fn batch(&self, mut pairs: Vec<KeyPair>, blockers: &mut Blockers) -> Result<Tally, Stop> {
        stop_if_full(blockers)?;
        let set_aside: BTreeSet<_> = blockers.unresolved().filter_map(|blocker| blocker.spec.key.clone()).collect();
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
    let mut batches: Vec<Vec<KeyPair>> = Vec::new();
    let mut bytes = 0;
    for pair in pairs {
        let size: u64 = pair.source.entries.iter().map(|entry| entry.size).sum();
        match batches.last_mut().filter(|batch| bytes < BATCH_BYTES || batch.len() < least) {
            Some(batch) => {
                batch.push(pair);
                bytes += size;
            }
            None => {
                batches.push(vec![pair]);
                bytes = size;
            }
        }
    }
    batches
}
