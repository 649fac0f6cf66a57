//! Holds a bucket's status while it is being moved, and hands each change to the controller.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;
use tracing::{info, warn};

use super::{Job, summary};
use crate::api::decommission::{BucketState, BucketStatus, Finding, FindingName, MovePhase, Progress, Stage, Tally};
use crate::cancel::Cancelled;
use crate::engine::control::{Context, ControlError, Health, State, StatusSink};
use crate::store;

/// A rate over less time than this says little.
const SHORTEST_SAMPLE: Duration = Duration::from_secs(1);
const COUNT_GAP: Duration = Duration::from_millis(100);
const MAX_FINDING_BYTES: usize = 16 << 10;

pub struct Tracker {
    inner: Mutex<Inner>,
    sink: Arc<dyn StatusSink<BucketStatus>>,
    context: Context,
    stage: Stage,
    write_timeout: Duration,
    /// Held while a longer write lifetime is being stored.
    announcing: tokio::sync::Mutex<()>,
}

struct Inner {
    status: BucketStatus,
    /// When the running pass was taken up, and the progress then.
    baseline: Option<(Instant, Progress)>,
    /// When `count_one` last published.
    counted: Option<Instant>,
}

impl Tracker {
    pub fn new(context: &Context, job: &Job, sink: Arc<dyn StatusSink<BucketStatus>>) -> Self {
        let write_timeout = job.target.capabilities().write_timeout.max(job.source.capabilities().write_timeout);
        let mut status = job.status.clone();
        if status.quiet_time.is_some() {
            context.common.in_doubt.mark();
            status.quiet_time = context.control.now().checked_add(write_timeout).ok();
        }
        let inner = Mutex::new(Inner { status, baseline: None, counted: None });
        let (context, stage) = (context.clone(), job.spec.stage);
        Self { inner, sink, context, stage, write_timeout, announcing: Default::default() }
    }

    pub fn read<T>(&self, view: impl FnOnce(&BucketStatus) -> T) -> T {
        view(&self.inner.lock().status)
    }

    pub fn update<T>(&self, edit: impl FnOnce(&mut BucketStatus) -> T) -> T {
        let mut inner = self.inner.lock();
        let result = edit(&mut inner.status);
        self.estimate(&mut inner);
        self.sink.publish(inner.status.clone(), inner.status.health());
        result
    }

    pub fn count(&self, edit: impl FnOnce(&mut Progress)) {
        self.update(|status| edit(status.progress.get_or_insert_default()));
    }

    /// The same for each of many versions. It shows within a moment if more follow, and else with the next change.
    pub fn count_one(&self, edit: impl FnOnce(&mut Progress)) {
        let mut inner = self.inner.lock();
        edit(inner.status.progress.get_or_insert_default());
        if inner.counted.is_none_or(|time| time.elapsed() >= COUNT_GAP) {
            inner.counted = Some(Instant::now());
            drop(inner);
            self.update(|_| ());
        }
    }

    /// Returns once the status is stored.
    pub async fn save(&self) -> Result<(), ControlError> {
        let status = self.read(Clone::clone);
        let health = status.health();
        self.sink.save(status, health).await
    }

    /// A whole pass has seen every version, so it replaces the running counts, which drift with crashes and with clients' deletes.
    pub fn recount(&self, tally: &Tally) {
        if tally.deferred_keys + tally.skipped_keys == 0 {
            self.count(|progress| {
                (progress.copied_versions, progress.copied_bytes) = (tally.versions, tally.bytes);
                progress.total_versions = tally.versions + progress.expired_versions;
                progress.total_bytes = tally.bytes + progress.expired_bytes;
            });
        }
    }

    pub fn working(&self, phase: MovePhase, message: &str) {
        let progress = self.read(|status| status.progress.clone().unwrap_or_default());
        self.enter(phase, &Health::new(State::Reconciling, phase.into(), message), Some((Instant::now(), progress)));
    }

    pub fn rest(&self, phase: MovePhase, health: &Health) {
        self.enter(phase, health, None);
    }

    fn enter(&self, phase: MovePhase, health: &Health, baseline: Option<(Instant, Progress)>) {
        let (from, reason) = self.read(|status| (status.phase, status.health().reason));
        if from != phase || (phase == MovePhase::Blocked && reason != health.reason) {
            info!(?from, to = ?phase, reason = %health.reason, detail = ?health.message, "phase changed");
        }
        self.inner.lock().baseline = baseline;
        self.show(phase, health);
    }

    pub fn show(&self, phase: MovePhase, health: &Health) {
        self.update(|status| {
            status.phase = phase;
            status.set_health(health);
        });
    }

    /// Notes a finding that only informs.
    pub fn note(&self, name: FindingName, message: String) {
        self.update(|status| put_finding(status, name, None, message));
    }

    /// The same, unless it is noted already.
    pub fn note_once(&self, name: FindingName, message: impl ToString) {
        if !self.read(|status| status.findings.iter().any(|finding| finding.name == name)) {
            self.note(name, message.to_string());
        }
    }

    pub fn note_stopping(&self, name: FindingName, stage: Stage, message: String) {
        self.update(|status| put_finding(status, name, Some(stage), message));
    }

    /// Makes these sentences the finding. With none, there is no finding.
    pub fn set(&self, name: FindingName, stops: Option<Stage>, sentences: &[String]) {
        let mut message = sentences.join(" ");
        let is_cut = message.len() > MAX_FINDING_BYTES;
        if is_cut {
            message.replace_range(message.floor_char_boundary(MAX_FINDING_BYTES).., "... The log has the rest.");
        }
        let is_shown = |status: &BucketStatus| match status.findings.iter().find(|it| it.name == name) {
            Some(shown) => shown.message == message && shown.stops == stops,
            None => sentences.is_empty(),
        };
        if self.read(is_shown) {
            return;
        }
        sentences.iter().filter(|_| is_cut).for_each(|sentence| warn!(finding = ?name, ?sentence, "a finding in full"));
        match sentences {
            [] => self.forget(name),
            _ => self.update(|status| put_finding(status, name, stops, message)),
        }
    }

    pub fn forget(&self, name: FindingName) {
        self.update(|status| status.findings.retain(|finding| finding.name != name));
    }

    /// How long after it was sent a write can still land.
    fn write_lifetime(&self) -> Duration {
        let seconds = self.read(|status| status.write_lifetime_seconds).unwrap_or_default();
        self.write_timeout.max(Duration::from_secs(seconds.into()))
    }

    /// Before a write that can land later than most. Whoever takes over after a crash must know of it.
    pub async fn expect_write(&self, lifetime: Duration) -> Result<(), ControlError> {
        if lifetime <= self.write_timeout {
            return Ok(());
        }
        let _turn = self.announcing.lock().await;
        if lifetime > self.write_lifetime() {
            let seconds = u32::try_from(lifetime.as_secs() + 1).ok();
            let before = self.update(|status| std::mem::replace(&mut status.write_lifetime_seconds, seconds));
            self.save().await.inspect_err(|_| self.update(|status| status.write_lifetime_seconds = before))?;
        }
        Ok(())
    }

    /// Notes that a write may still land.
    pub fn mark_in_doubt(&self) {
        self.context.common.in_doubt.mark();
        let until = self.context.control.now().checked_add(self.write_lifetime()).ok();
        self.update(|status| status.quiet_time = until);
    }

    /// Every write to the target passes its result through here.
    pub fn wrote<T>(&self, result: store::Result<T>) -> store::Result<T> {
        if result.as_ref().is_err_and(|error| error.outcome_unknown) {
            self.mark_in_doubt();
        }
        result
    }

    pub fn is_quiet(&self) -> bool {
        !self.context.common.in_doubt.within(self.write_lifetime())
    }

    /// Waits until every earlier write under the Lease has landed or never will. No transfer may be running.
    /// A read before then could lead to a duplicate, or miss a delete.
    pub async fn quiet(&self) -> Result<(), Cancelled> {
        if !self.is_quiet() {
            self.context.cancel.sleep(self.context.common.in_doubt.left_of(self.write_lifetime())).await?;
        }
        if self.read(|status| status.quiet_time.is_some() || status.write_lifetime_seconds.is_some()) {
            self.update(|status| (status.quiet_time, status.write_lifetime_seconds) = (None, None));
        }
        Ok(())
    }

    fn estimate(&self, inner: &mut Inner) {
        let reached = inner.status.state == BucketState::Ready && self.stage > Stage::Plan;
        let Some(progress) = &mut inner.status.progress else { return };
        progress.total_versions = progress.total_versions.max(progress.copied_versions + progress.expired_versions);
        progress.total_bytes = progress.total_bytes.max(progress.copied_bytes + progress.expired_bytes);
        let (done, total) = summary::work(progress, self.stage);
        progress.percent = summary::percent((done, total), reached);
        (progress.bytes_per_second, progress.estimated_completion_time) = (None, None);
        let Some((since, before)) = inner.baseline.as_ref().filter(|(since, _)| since.elapsed() >= SHORTEST_SAMPLE)
        else {
            return;
        };
        let seconds = since.elapsed().as_secs_f64();
        let pace = (done - summary::work(before, self.stage).0) / seconds;
        if pace > 0.0 {
            let bytes = progress.copied_bytes + progress.removed_bytes - before.copied_bytes - before.removed_bytes;
            progress.bytes_per_second = Some((bytes as f64 / seconds) as i64);
            let end = self.context.control.now().as_second().saturating_add(((total - done).max(0.0) / pace) as i64);
            progress.estimated_completion_time = jiff::Timestamp::from_second(end).ok();
        }
    }
}

pub fn put_finding(status: &mut BucketStatus, name: FindingName, stops: Option<Stage>, message: String) {
    status.findings.retain(|finding| finding.name != name);
    status.findings.push(Finding { name, bucket: status.name.clone(), message, stops });
    status.findings.sort_by_key(|finding| finding.name);
}
