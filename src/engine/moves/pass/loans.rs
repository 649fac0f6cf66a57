//! Lends pieces of a pass to other replicas, and adds what they report to the pass and to status.

use serde::{Deserialize, Serialize};
use tracing::info;

use super::PassRunner;
use crate::api::KeySpan;
use crate::api::decommission::{BucketStatus, Finding, Pass, Progress, SourceCheck, Stage, Tally};
use crate::core::migration::ranges::{self, RANGES};
use crate::core::migration::verified::CutoverRecord;
use crate::engine::TaskError;
use crate::engine::blockers::Blockers;
use crate::engine::control::{Lender, Loan, Standing};
use crate::engine::moves::copier::uploads;
use crate::engine::moves::tracker::put_finding;
use crate::engine::moves::{Route, Task};
use crate::engine::sharing::{Lending, Lent, basis};
use crate::engine::transfer::MAX_PUT;

#[derive(Serialize, Deserialize)]
pub struct Order {
    pub basis: String,
    pub stage: Stage,
    pub left: Vec<KeySpan>,
}

pub fn basis_of(Route { task, source, target, native_rules, state, terms, .. }: &Route<'_>) -> String {
    basis((&task.context.fence, source, target, native_rules, state, terms))
}

/// As of the helper's last report.
#[derive(Default)]
struct Work {
    left: Vec<KeySpan>,
    tally: Tally,
    report: BucketStatus,
}

/// One pass's loans. The pass itself has only the ranges that are not lent, and the tally of those that are back.
pub struct Loans<'a> {
    runner: &'a PassRunner<'a>,
    lender: Option<&'a dyn Lender>,
    lending: Lending<Work>,
}

impl<'a> Loans<'a> {
    pub fn new(runner: &'a PassRunner<'a>) -> Self {
        let lender = runner.route.task.context.sharing.lender().filter(|_| runner.handler.may_lend());
        Self { runner, lender: lender.map(AsRef::as_ref), lending: Lending::default() }
    }

    pub fn is_empty(&self) -> bool {
        self.lending.out.is_empty()
    }

    /// The whole pass, for whoever has to go on with it.
    pub fn checkpoint(&self, own: &Pass) -> Pass {
        let mut pass = own.clone();
        for Work { left, tally, .. } in self.lending.out.iter().map(|lent| &lent.work) {
            pass.left.extend_from_slice(left);
            pass.tally.add(tally.clone());
        }
        pass.left.sort();
        pass
    }

    /// Between two pages: reads the reports, takes what is returned, and lends to those that are free.
    pub async fn tend(&mut self, pass: &mut Pass, blockers: &Blockers) -> Result<(), TaskError> {
        let Some(lender) = self.lender else { return Ok(()) };
        let had = self.lending.out.len();
        // A blocker that comes late, as from a backup, must not have its key worked on in two places.
        if self
            .lending
            .out
            .iter()
            .flat_map(|lent| &lent.work.left)
            .any(|span| blockers.keys().any(|key| span.holds(key)))
        {
            self.take_back(pass).await?;
        }
        if !self.lending.out.is_empty() && self.lending.takes_look() {
            if pass.left.is_empty() {
                self.want_more();
            }
            for (at, loan) in self.lending.look(lender).await {
                self.note(at, &loan, pass).await?;
            }
        }
        if self.lending.out.len() < had {
            self.runner.route.tracker.quiet().await?;
            uploads::abort_spent(self.runner.route, pass.stage).await?;
        }
        self.lend(lender, pass, blockers).await
    }

    /// For a pass that ends early.
    pub async fn take_back(&mut self, pass: &mut Pass) -> Result<(), TaskError> {
        let Some(lender) = self.lender else { return Ok(()) };
        // It goes on after a failure, since only this counts what a helper has done since the last look.
        let mut noted = Ok(());
        for (at, loan) in self.lending.take_back(lender).await {
            noted = noted.and(self.note(at, &loan?, pass).await);
        }
        noted
    }

    /// Asks for an offer that nobody has taken, or else for the largest loan with pieces that are not yet begun.
    fn want_more(&mut self) {
        let cuts = self.runner.route.tracker.read(|status| status.cuts.clone());
        let pieces =
            |lent: &Lent<Work>| lent.work.left.iter().map(|span| ranges::pieces(span, &cuts).len()).sum::<usize>();
        if !self.lending.out.iter().any(|lent| lent.is_wanted) {
            let spare = self.lending.out.iter_mut().filter(|lent| !lent.is_held || pieces(lent) > RANGES);
            spare.max_by_key(|lent| (!lent.is_held, pieces(lent))).into_iter().for_each(|lent| lent.is_wanted = true);
        }
    }

    async fn note(&mut self, at: usize, loan: &Loan, pass: &mut Pass) -> Result<(), TaskError> {
        let (task, lent) = (self.runner.route.task, &mut self.lending.out[at].work);
        if let Some(report) = loan.report() {
            let before = std::mem::replace(&mut lent.report, report).progress.unwrap_or_default();
            task.tracker
                .count(|progress| add_gain(progress, &before, lent.report.progress.as_ref().unwrap_or(&before)));
        }
        if let Some(Pass { left, tally, .. }) = lent.report.pass.clone() {
            (lent.left, lent.tally) = (left, tally);
        }
        if loan.standing != Standing::Returned {
            task.tracker.update(|status| status.pass = Some(self.checkpoint(pass)));
            return Ok(());
        }
        let is_done = lent.left.is_empty();
        let Lent { name, work: Work { left, mut tally, report }, .. } = self.lending.close(at, is_done);
        if !is_done {
            // It may have changed keys that it has not counted.
            tally.changed_keys += 1;
        }
        self.runner.handler.absorb(&tally);
        pass.tally.add(tally);
        // They come first, since the keys that a helper could not do lie at their start.
        pass.left.splice(..0, left);
        task.tracker.update(|status| status.pass = Some(self.checkpoint(pass)));
        collect(task, &name, loan, report).await
    }

    async fn lend(&mut self, lender: &dyn Lender, pass: &mut Pass, blockers: &Blockers) -> Result<(), TaskError> {
        let (route, tracker) = (self.runner.route, self.runner.route.tracker);
        let versions =
            tracker.read(|status| status.progress.as_ref().map_or(0, |it| it.total_versions - it.removed_versions));
        let free = lender.helpers(versions).saturating_sub(self.lending.out.len());
        if free == 0 || !self.lending.may_lend() || !tracker.is_quiet() {
            return Ok(());
        }
        let (kept, spare) = tracker.read(|status| {
            let own_keys: Vec<_> = blockers.keys().chain(status.uploading.iter().map(|upload| &*upload.key)).collect();
            deal(&pass.left, &status.cuts, free, |piece| !own_keys.iter().any(|key| piece.holds(key)))
        });
        if spare.is_empty() {
            return Ok(());
        }
        let names: Vec<_> = spare.iter().map(|_| lender.new_name()).collect();
        tracker.update(|status| status.lent.extend_from_slice(&names));
        tracker.save().await?;
        pass.left = kept;
        info!(helpers = names.len(), "ranges offered");
        let basis = basis_of(route);
        for (name, left) in names.into_iter().zip(spare) {
            let order = serde_json::json!(Order { basis: basis.clone(), stage: pass.stage, left: left.clone() });
            self.lending.offer(lender, name, order.to_string(), Work { left, ..Work::default() }).await;
        }
        Ok(())
    }
}

/// Parts the ranges evenly between the lender and up to so many helpers. The lender keeps the pieces that it is at.
fn deal(
    own: &[KeySpan],
    cuts: &[String],
    helpers: usize,
    may_lend: impl Fn(&KeySpan) -> bool,
) -> (Vec<KeySpan>, Vec<Vec<KeySpan>>) {
    let mut pieces = Vec::new();
    for (index, span) in own.iter().enumerate() {
        pieces
            .extend(ranges::pieces(span, cuts).into_iter().enumerate().map(|(at, it)| (at > 0 || index >= RANGES, it)));
    }
    pieces.sort();
    let mut kept: Vec<_> = pieces.into_iter().map(|(_, piece)| piece).collect();
    let spare: Vec<_> = kept.extract_if(kept.len().div_ceil(helpers + 1).., |piece| may_lend(piece)).collect();
    let share = |helper: usize| {
        let mut share = spare[helper * spare.len() / helpers..(helper + 1) * spare.len() / helpers].to_vec();
        share.sort();
        share
    };
    (kept, (0..helpers).map(share).filter(|share| !share.is_empty()).collect())
}

fn add_gain(progress: &mut Progress, before: &Progress, now: &Progress) {
    progress.copied_versions += now.copied_versions - before.copied_versions;
    progress.copied_bytes += now.copied_bytes - before.copied_bytes;
    progress.removed_versions += now.removed_versions - before.removed_versions;
    progress.removed_bytes += now.removed_bytes - before.removed_bytes;
}

/// At the start of a step: takes in what an earlier pass, or an earlier holder, had lent.
pub async fn collect_leftovers(task: &Task) -> Result<(), TaskError> {
    let Some(lender) = task.context.sharing.lender() else { return Ok(()) };
    for name in task.tracker.read(|status| status.lent.clone()) {
        let loan = lender.take_back(&name).await?;
        collect(task, &name, &loan, loan.report().unwrap_or_default()).await?;
    }
    Ok(())
}

/// Takes in what must be known of a returned loan after a crash, in the write of status that drops its name.
async fn collect(task: &Task, name: &str, loan: &Loan, report: BucketStatus) -> Result<(), TaskError> {
    let BucketStatus { findings, source_check, uploading, quiet_time, write_lifetime_seconds, .. } = report;
    let longest = u32::try_from(task.job.target.write_lifetime(MAX_PUT).as_secs()).ok().filter(|_| loan.is_lost);
    task.tracker.update(|status| {
        status.lent.retain(|lent| lent != name);
        status.uploading.extend(uploading);
        status.write_lifetime_seconds = status.write_lifetime_seconds.max(write_lifetime_seconds).max(longest);
        for Finding { name, stops, message, .. } in findings {
            put_finding(status, name, stops, message);
        }
        if let (Some(check), Some(SourceCheck { left, removing, .. })) = (&mut status.source_check, source_check) {
            let [own, removed] = [&check.left, &left].map(|text| text.as_deref().and_then(CutoverRecord::parse));
            if let (Some(mut own), Some(removed)) = (own, removed) {
                own.join(&removed);
                check.left = Some(own.to_string());
            }
            check.removing.extend(removing);
            check.removing.sort();
        }
    });
    if loan.is_in_doubt || quiet_time.is_some() {
        task.tracker.mark_in_doubt();
    }
    task.tracker.save().await?;
    if let Some(lender) = task.context.sharing.lender() {
        lender.forget(name).await;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_piece_goes_to_one_replica_and_the_lender_keeps_its_place_and_its_blocked_keys() {
        let cuts: Vec<_> = ('b'..='l').map(String::from).collect();
        let (kept, lent) = deal(&ranges::between(&cuts, RANGES), &cuts, 3, |piece| !piece.holds("kk"));
        let starts =
            |spans: &Vec<KeySpan>| spans.iter().map(|it| it.after.as_deref().unwrap_or("-")).collect::<String>();
        assert_eq!(starts(&kept), "-eik");
        assert_eq!(lent.iter().map(starts).collect::<Vec<_>>(), ["bc", "dfg", "hjl"]);
    }
}
