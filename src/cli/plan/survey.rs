//! Takes a policy and its store, reads the bucket a page at a time, and gives the report. It sends no write.

use std::collections::BTreeSet;

use anyhow::ensure;
use jiff::Timestamp;

use super::manifest::Manifest;
use super::report::{Report, date};
use crate::cli::output::{self, plural};
use crate::cli::pool::patiently;
use crate::core::history::History;
use crate::core::lifecycle::{Circumstances, DAY, Forecast, Newest, Permits, Policy, Timing, later, outermost};
use crate::engine::executor::{Judge, Ranking, is_unconditional, read_attributes};
use crate::engine::expiry::census::{Count, Ruling};
use crate::engine::walk::PAGES_AT_ONCE;
use crate::engine::walk::Walk;
use crate::store::{self, Bucket, Store};

/// What is read for one step of a forecast can change what the next step needs.
const MAX_READ_ROUNDS: usize = 8;
const MAX_UPLOAD_PAGES: usize = 100_000;

pub struct Survey<'a> {
    pub store: &'a dyn Store,
    pub bucket: &'a Bucket,
    pub now: Timestamp,
    pub manifest: &'a Manifest,
    /// What it is compared with, if that deletes anything.
    pub old: Option<&'a Manifest>,
    pub cutover: Option<Timestamp>,
    /// Follows each key until every rule has come due, which can be long after the report's end.
    pub finds_waves: bool,
}

impl Survey<'_> {
    pub async fn run(&self, report: &mut Report) -> anyhow::Result<()> {
        let (store, bucket, policy) = (self.store, self.bucket, &self.manifest.policy);
        let nothing = policy.only(|_| false);
        let old_policy = self.old.map_or(&nothing, |old| &old.policy);

        let last_scan = self.old.and_then(|old| old.status.last_scan.as_ref());
        let expected = last_scan.map(|scan| scan.versions.unsigned_abs());
        let progress = output::progress(&format!("reading {}", bucket.name), expected);
        let mut lister = Ranking::default();
        let ranking = patiently(async || lister.fresh(policy, store, bucket).await).await?;
        report.add_sizes(lister.take_sizes());
        let old_ranking = patiently(async || Ranking::default().fresh(old_policy, store, bucket).await).await?;
        let (start, old_start) =
            (self.start(ranking.as_deref(), report.at), self.start(old_ranking.as_deref(), report.at));

        let mut unconditional = 0;
        let mut walk = Walk::new(outermost([policy.prefixes(), old_policy.prefixes()].concat()));
        while !walk.is_done() {
            let (mut histories, rest) = patiently(|| walk.page(store, bucket)).await?;
            let after = self.forecasts(policy, &mut histories, &start, (report.at, report.end)).await?;
            let before = self.forecasts(old_policy, &mut histories, &old_start, (report.at, report.end)).await?;
            if self.finds_waves {
                let times = (report.at, last_wave(policy, report.at));
                let after = self.forecasts(policy, &mut histories, &start, times).await?;
                let before = self.forecasts(old_policy, &mut histories, &old_start, times).await?;
                for ((history, before), after) in histories.iter().zip(before).zip(after) {
                    report.add_waves(history, &before, &after);
                }
            }
            for ((history, before), after) in histories.iter().zip(before).zip(after) {
                report.add(history, &after);
                report.compare(history, &before, &after);
                progress.inc(history.entries.len() as u64);
                if !after.events.is_empty() && !self.manifest.spec.allow_unconditional_delete {
                    let actions = policy.evaluate(history, &Circumstances { now: report.end, ..start }).actions;
                    unconditional +=
                        u64::from(actions.iter().any(|action| is_unconditional(store.capabilities(), history, action)));
                }
            }
            walk = rest;
        }
        self.uploads(report).await?;

        if unconditional > 0 {
            report.notes.push(format!(
                "This store cannot delete {} safely against a racing write. They wait for spec.allowUnconditionalDelete.",
                plural(unconditional, "key")
            ));
        }
        Ok(self.guard(&start, report).await?)
    }

    fn start<'a>(&'a self, newest: Option<&'a Newest>, at: Timestamp) -> Circumstances<'a> {
        Judge::new(self.store, self.bucket, self.now.min(at), newest).at
    }

    async fn forecasts(
        &self,
        policy: &Policy,
        histories: &mut [History],
        start: &Circumstances<'_>,
        (interest, end): (Timestamp, Timestamp),
    ) -> store::Result<Vec<Forecast>> {
        let forecast = |history: &History| policy.forecast(history, start, interest, end);
        let mut forecasts: Vec<_> = histories.iter().map(forecast).collect();
        let mut asked = vec![BTreeSet::new(); histories.len()];
        for _ in 0..MAX_READ_ROUNDS {
            let unread: Vec<Vec<usize>> = forecasts
                .iter()
                .zip(&mut asked)
                .map(|(forecast, asked)| forecast.unread.iter().copied().filter(|entry| asked.insert(*entry)).collect())
                .collect();
            if unread.iter().all(Vec::is_empty) {
                break;
            }
            patiently(async || {
                let errors = read_attributes(self.store, self.bucket, histories, unread.clone()).await?;
                errors.into_values().find(|error| error.is_transient()).map_or(Ok(()), Err)
            })
            .await?;
            for index in (0..histories.len()).filter(|index| !unread[*index].is_empty()) {
                forecasts[index] = forecast(&histories[index]);
            }
        }
        Ok(forecasts)
    }

    async fn uploads(&self, report: &mut Report) -> anyhow::Result<()> {
        let policy = &self.manifest.policy;
        let (mut next, mut pages) = (None::<String>, 0);
        while !policy.upload_prefixes().is_empty() && (pages == 0 || next.is_some()) {
            let page = patiently(|| self.store.uploads(self.bucket, None, next.as_deref())).await?;
            for upload in &page.uploads {
                report.add_upload(&upload.key, policy.evaluate_upload(upload, report.at));
            }
            pages += 1;
            ensure!(
                page.next.is_none() || (page.next != next && pages < MAX_UPLOAD_PAGES),
                "the listing of uploads does not end"
            );
            next = page.next;
        }
        Ok(())
    }

    /// Makes the operator's own count, which takes another listing, if the guard could stop anything.
    async fn guard(&self, start: &Circumstances<'_>, report: &mut Report) -> store::Result<()> {
        let guard = &self.manifest.spec.guard;
        let Manifest { spec, policy, .. } = self.manifest;
        let soon: u64 = report.upcoming.range(..=date(later(report.at, DAY))).map(|(_, tally)| tally.total()).sum();
        let due = report.due.total() + soon + report.kept.locked + report.kept.unreplicated + report.kept.unread;
        let is_dated = policy.actions().iter().any(|it| matches!(it.timing, Timing::Date(date) if date > report.at));
        if !is_dated && (due == 0 || (guard.max_percent.is_none() && due <= guard.max_versions.unsigned_abs())) {
            return Ok(());
        }
        let permits = self.old.map(|old| Permits::of(spec, &old.status, self.cutover)).unwrap_or_default();
        let is_new = |rule| !permits.cleared.contains(&rule);
        let Some(mut count) = Count::new(policy, guard, self.now, is_new) else { return Ok(()) };
        while !patiently(async || count.step(self.store, self.bucket, start.newest, PAGES_AT_ONCE).await).await? {}
        for Ruling { rule_id, excess, .. } in count.rulings(&permits, self.now) {
            let note = |excess| format!("If rule {rule_id} is new, the guard will stop it: it expires {excess}.");
            report.notes.extend(excess.map(note));
        }
        Ok(())
    }
}

/// By when every rule has come due for what exists at `at`.
fn last_wave(policy: &Policy, at: Timestamp) -> Timestamp {
    let due = policy.actions().iter().filter(|action| action.enabled).filter_map(|action| match action.timing {
        Timing::Date(date) => Some(date),
        timing => timing.runs_out(at),
    });
    later(due.fold(at, Timestamp::max), DAY)
}
