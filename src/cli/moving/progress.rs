//! Shows a move as it goes: bars on a terminal, and otherwise a line for each change.

use std::collections::BTreeMap;
use std::io::IsTerminal;
use std::time::Duration;

use indicatif::{HumanDuration, MultiProgress, ProgressBar, ProgressStyle};
use jiff::Timestamp;
use tokio::time::Instant;

use super::Args;
use super::report::Report;
use crate::api::decommission::{BucketState, BucketStatus, Progress};
use crate::cli::output::{self, bytes, printable};
use crate::cli::standalone::reworded;
use crate::engine::control::State;
use crate::standalone::moving::Move;

const REDRAW: Duration = Duration::from_millis(250);
/// Between lines that only give progress, where there is no terminal.
const LOG_GAP: Duration = Duration::from_secs(60);
const MAX_BARS: usize = 8;
const TEMPLATE: &str = "{prefix:20!} {bar:24} {pos:>3}% {wide_msg}";

/// If the command does not end by itself, each state of rest is shown as it comes.
pub async fn follow<T>(args: &Args, running: &Move, work: impl Future<Output = T>) -> T {
    let showing = async {
        let (mut bars, mut log, mut shown) = (Bars::default(), Log::default(), String::new());
        loop {
            tokio::time::sleep(REDRAW).await;
            let (status, summary) = running.summary();
            if std::io::stderr().is_terminal() {
                bars.draw(&status.buckets, status.progress.as_ref().filter(|_| status.bucket_count > 1));
            } else {
                log.note(&status.buckets);
            }
            let is_resting = summary.health.state != State::Reconciling;
            if args.keeps_going()
                && (is_resting || args.output.is_json())
                && let Ok(text) = Report::of(running).and_then(|report| report.text(args))
                && text != shown
            {
                // The move matters more than its reader.
                drop(bars.all.suspend(|| output::print(&text)));
                shown = text;
            }
        }
    };
    tokio::select! {
        outcome = work => outcome,
        never = showing => never,
    }
}

/// Such as `12.5 MiB/s, 3 minutes left`; `None` while no pass runs.
fn pace(progress: &Progress) -> Option<String> {
    let left = progress.estimated_completion_time?.duration_since(Timestamp::now()).try_into().unwrap_or_default();
    Some(format!("{}/s, {} left", bytes(progress.bytes_per_second?.unsigned_abs()), HumanDuration(left)))
}

fn doing(bucket: &BucketStatus) -> String {
    let pace = bucket.progress.as_ref().and_then(pace).map(|pace| format!(" ({pace})")).unwrap_or_default();
    printable(&format!("{:?}{pace}: {}", bucket.phase, reworded(&bucket.message)))
}

#[derive(Default)]
struct Bars {
    all: MultiProgress,
    each: Vec<ProgressBar>,
}

impl Bars {
    /// One for each bucket that is being worked on, under one for the whole move.
    fn draw(&mut self, buckets: &[BucketStatus], whole: Option<&Progress>) {
        let mut working: Vec<_> = buckets.iter().filter(|bucket| bucket.state == BucketState::Reconciling).collect();
        working.sort_by_key(|bucket| bucket.pass.is_none());
        let percent = |progress: Option<&Progress>| progress.map_or(0, |progress| progress.percent.unsigned_abs());
        let whole = whole.filter(|_| !working.is_empty());
        let whole = whole.map(|sum| ("all buckets".to_owned(), percent(Some(sum)), pace(sum).unwrap_or_default()));
        let each = working.iter().take(MAX_BARS).map(|it| (it.name.clone(), percent(it.progress.as_ref()), doing(it)));
        let rows: Vec<_> = whole.into_iter().chain(each).collect();
        self.resize(rows.len());
        for (bar, (name, percent, message)) in self.each.iter().zip(rows) {
            bar.set_prefix(name);
            bar.set_position(percent.into());
            bar.set_message(message);
        }
    }

    fn resize(&mut self, count: usize) {
        for bar in self.each.drain(count.min(self.each.len())..) {
            bar.finish_and_clear();
            self.all.remove(&bar);
        }
        let style = ProgressStyle::with_template(TEMPLATE).expect("the template is valid");
        self.each.resize_with(count, || self.all.add(ProgressBar::new(100).with_style(style.clone())));
    }
}

impl Drop for Bars {
    fn drop(&mut self) {
        self.resize(0);
    }
}

/// What each bucket was last said to be doing, and when.
#[derive(Default)]
struct Log(BTreeMap<String, (String, Instant)>);

impl Log {
    fn note(&mut self, buckets: &[BucketStatus]) {
        for bucket in buckets.iter().filter(|bucket| bucket.state == BucketState::Reconciling) {
            let is_known = |(reason, time): &(String, Instant)| *reason == bucket.reason && time.elapsed() < LOG_GAP;
            if bucket.reason != "Starting" && !self.0.get(&bucket.name).is_some_and(is_known) {
                let percent = bucket.progress.as_ref().map_or(0, |progress| progress.percent);
                output::note(format_args!("{}: {percent}% {}", bucket.name, doing(bucket)));
                self.0.insert(bucket.name.clone(), (bucket.reason.clone(), Instant::now()));
            }
        }
    }
}
