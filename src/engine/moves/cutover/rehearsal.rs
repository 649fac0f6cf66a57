//! Does during Copy's later passes what Cutover would do for each unchanged version, and estimates what is left for the stop.

use std::time::Duration;

use async_trait::async_trait;
use parking_lot::Mutex;
use tokio::time::Instant;

use super::handler::CutoverHandler;
use super::hidden::hiding_keys;
use super::recall::recall;
use crate::api::Span;
use crate::api::decommission::{Pass, Stage};
use crate::core::migration::ranges;
use crate::engine::TaskError;
use crate::engine::moves::estimate::{LEAST_STOP, USUAL_READ};
use crate::engine::moves::pass::{Handler, Outcome};
use crate::engine::moves::{KeyPair, Route};
use crate::engine::rehearsed::{Pace, Rehearsed, has_room};

/// A key that differs costs three listings and a copy or a removal.
const READS_FOR_A_CHANGE: f64 = 8.0;
/// Fewer reads say nothing of the pace.
const SAMPLE: usize = 64;

/// Stands for a run that has proved not to be plain, so that no later pass asks about it again.
fn failed(digest: u64) -> u64 {
    !digest
}

fn reads_of(pair: &KeyPair) -> usize {
    pair.source.unread_versions().count() + pair.target.unread_versions().count()
}

/// Frees the memory, once the copies may change with no word to this task.
pub fn forget(route: &Route<'_>) {
    *route.task.context.common.rehearsed.lock() = Rehearsed::default();
    route.tracker.update(|status| status.estimated_stop = None);
}

/// What the stop would have to do, as far as the pass has come.
#[derive(Default)]
struct Forecast {
    keys: usize,
    reads: usize,
    changes: usize,
    /// How much of the pass's time the stop will not spend again.
    spared: Duration,
    pace: Pace,
}

/// Copy's handler, with a rehearsal of each batch.
pub struct Rehearsal<'a> {
    route: &'a Route<'a>,
    copy: &'a dyn Handler,
    began: Instant,
    forecast: Mutex<Forecast>,
}

#[async_trait]
impl Handler for Rehearsal<'_> {
    fn stage(&self) -> Stage {
        self.copy.stage()
    }

    async fn begin(&self, pass: &Pass) -> Result<(), TaskError> {
        let versions = self.route.tracker.read(|status| status.progress.as_ref().map_or(0, |it| it.copied_versions));
        self.route.task.context.common.rehearsed.lock().begin_pass(usize::try_from(versions).unwrap_or_default());
        self.copy.begin(pass).await
    }

    async fn handle(&self, pairs: Vec<KeyPair>) -> Result<Vec<Outcome>, TaskError> {
        if pairs.first().is_some_and(|pair| !pair.exact) {
            let began = Instant::now();
            self.rehearse(&pairs).await?;
            self.forecast.lock().spared += began.elapsed();
        }
        self.copy.handle(pairs).await
    }
}

impl<'a> Rehearsal<'a> {
    /// For one pass.
    pub fn new(route: &'a Route<'a>, copy: &'a dyn Handler) -> Self {
        let pace = route.task.context.common.rehearsed.lock().pace.unwrap_or_default();
        Self { route, copy, began: Instant::now(), forecast: Mutex::new(Forecast { pace, ..Forecast::default() }) }
    }

    async fn rehearse(&self, pairs: &[KeyPair]) -> Result<(), TaskError> {
        let (route, rehearsed) = (self.route, &self.route.task.context.common.rehearsed);
        let (mut is_verified, mut runs) = recall(route, pairs);
        runs.retain(|(_, digest)| !rehearsed.lock().recalls(failed(*digest)) && has_room());
        let mut asked: Vec<_> = runs.iter().flat_map(|(run, _)| run).copied().collect();
        let pace = self.forecast.lock().pace;
        if asked.is_empty() && pace.read.is_none() {
            let is_like_most = |at: &usize| pairs[*at].has_same_shape() && (1..SAMPLE).contains(&reads_of(&pairs[*at]));
            let sample: Vec<_> =
                (0..pairs.len()).filter(|at| !is_verified[*at]).filter(is_like_most).take(SAMPLE).collect();
            asked.extend(sample.iter().filter(|_| sample.len() == SAMPLE));
        }
        let (cutover, began) = (CutoverHandler::new(route, None), Instant::now());
        let are_plain = route.each(0..asked.len(), |index| cutover.has_plain_copies(&pairs[asked[index]])).await;
        let reads: usize = asked.iter().map(|at| reads_of(&pairs[*at])).sum();
        let read = (reads >= SAMPLE).then(|| began.elapsed().as_secs_f64() / reads as f64).or(pace.read);
        let mut are_plain = are_plain.into_iter();
        for (run, digest) in runs {
            let verdicts: Vec<_> = are_plain.by_ref().take(run.len()).collect();
            if verdicts.contains(&Some(false)) {
                rehearsed.lock().remember(failed(digest));
            } else if !verdicts.contains(&None) {
                rehearsed.lock().remember(digest);
                run.into_iter().for_each(|at| is_verified[at] = true);
            }
        }
        let (mut inspection, began) = (pace.inspection, Instant::now());
        if inspection.is_none() && hiding_keys(route, pairs).await.is_ok() {
            inspection = Some(began.elapsed().as_secs_f64() / pairs.len() as f64);
        }
        let mut forecast = self.forecast.lock();
        (forecast.keys, forecast.pace) = (forecast.keys + pairs.len(), Pace { read, inspection });
        for (pair, _) in pairs.iter().zip(is_verified).filter(|(_, is_verified)| !is_verified) {
            forecast.reads += reads_of(pair);
            forecast.changes += usize::from(!pair.has_same_shape());
        }
        Ok(())
    }

    /// The estimate, once the pass has ended. The stop lists as this pass did, and meets about as many changes.
    pub fn conclude(&self, was_resumed: bool) -> Option<Span> {
        let Forecast { keys, reads, changes, spared, pace } = *self.forecast.lock();
        self.route.task.context.common.rehearsed.lock().end_pass(pace);
        let ranges = self.route.tracker.read(|status| ranges::between(&status.cuts, ranges::RANGES).len());
        let in_turn = if self.route.report.is_some() { ranges } else { 1 };
        let seconds = self.began.elapsed().saturating_sub(spared).as_secs_f64() * in_turn as f64
            + keys as f64 * pace.inspection.unwrap_or_default()
            + (reads as f64 + changes as f64 * READS_FOR_A_CHANGE) * pace.read.unwrap_or(USUAL_READ);
        (!was_resumed).then(|| Span::from_secs(LEAST_STOP + seconds.round() as u64))
    }
}
