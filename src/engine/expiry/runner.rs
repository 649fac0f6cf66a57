//! The task's loop: gives each stream a turn, reports, and sleeps until something is due.

use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use futures::future::OptionFuture;
use jiff::Timestamp;
use tokio::time::Instant;

use super::bucket::{BucketView, SETTINGS_LIFE};
use super::error::TurnError;
use super::feed::Feed;
use super::guard::Guard;
use super::holds::StreamId;
use super::log::LogSource;
use super::refusals::Refusals;
use super::scan::Scanner;
use super::schedule::{Coverage, ScanSchedule, earliest};
use super::sender::Sender;
use super::task::Task;
use super::visit::{Keys, Visitor};
use super::{Job, answers, health, status};
use crate::api::policy_status::PolicyStatus;
use crate::cancel::Cancelled;
use crate::core::lifecycle::Policy;
use crate::engine::control::{Context, ControlError, StatusSink, Turn};
use crate::engine::retry::backoff;

/// The longest wait after an error from the store or the API server.
const MAX_ERROR_WAIT: Duration = Duration::from_secs(15);
/// How often a move's claim is read while it holds the policy.
const HELD_POLL: Duration = Duration::from_secs(5);
/// A watch can miss a blocker that was deleted as soon as it was made.
const BLOCKER_POLL: Duration = Duration::from_secs(300);
/// The shortest sleep, which also gathers keys that fall due close together into one batch.
const MIN_SLEEP: Duration = Duration::from_millis(200);
/// Sleeps are by our clock and due times by the store's, so the two are compared this often.
const MAX_SLEEP: Duration = Duration::from_secs(3600);
/// A page that was listed ahead is dropped once the task has waited this long for a turn.
const SHORT_WAIT: Duration = Duration::from_secs(1);

pub struct Runner {
    task: Task,
    guard: Guard,
    sender: Sender,
    scanner: Scanner,
    log: Option<LogSource>,
    feed: Option<Feed>,
    blockers_are_stale: bool,
    /// The spec has changed since the open blockers' keys were last judged.
    is_edited: bool,
}

impl Runner {
    pub fn new(context: Context, job: Job, policy: Policy, sink: Arc<dyn StatusSink<PolicyStatus>>) -> Self {
        let Job { spec, status, store, requested_at, options } = job;
        let generation = context.fence.subject.as_ref().map_or(0, |(_, generation)| *generation);
        let (store, now) = (store.until(context.cancel.clone()), context.control.now());
        let log = options.change_log.clone().filter(|_| !spec.dry_run).map(|log| LogSource::new(log, &policy));
        let feed = Feed::new(&policy).filter(|_| !spec.dry_run);
        let mut schedule = ScanSchedule::new(&spec, policy, status, generation);
        schedule.start_task();
        if log.is_none() {
            schedule.set_coverage(now, |_| Coverage::default());
            schedule.status.lagging_since_time = None;
        }
        let bucket = BucketView::new(store.clone(), spec.bucket.clone(), now);
        let refusals = options.executor.is_some().then(Refusals::default);
        Self {
            guard: Guard::default(),
            sender: Sender::new(options.executor(&context, &store, &spec, generation)),
            scanner: Scanner::new(requested_at, log.is_some()),
            log,
            feed,
            blockers_are_stale: true,
            is_edited: schedule.is_unbegun(),
            task: Task { sink, refusals, ..Task::new(context, spec, bucket, schedule) },
        }
    }

    pub async fn run(mut self) {
        while self.cycle().await.is_ok() {}
        // It fails only with the Lease lost, and then no status is written.
        let _ = self.scanner.take_back(&mut self.task).await;
        // Counts what the last batch did. Before the first report there is nothing new to say.
        if self.task.bucket.read_at.is_some() && self.save_bookmark(true).await.is_ok() {
            status::publish(&mut self.task);
        }
    }

    async fn cycle(&mut self) -> Result<(), Cancelled> {
        let turn = self.turn().await;
        self.task.context.cancel.check()?;
        match turn {
            Ok(()) => self.rest().await,
            Err(error) => self.back_off(error).await,
        }
    }

    async fn turn(&mut self) -> Result<(), TurnError> {
        let Self { task, guard, sender, .. } = self;
        task.context.cancel.check()?;
        if task.context.control.blockers_changed().now_or_never().is_some() || self.blockers_are_stale {
            task.blockers.refresh().await?;
            self.blockers_are_stale = false;
        }
        task.pending.set_room(task.context.control.room_for_keys());
        let starting = task.bucket.read_at.is_none();
        if starting || health::needs_unconditional(task) {
            Visitor { task, guard, sender }.refresh_bucket().await?;
        }
        task.bucket.read_clock().await?;
        if let Some(log) = &mut self.log {
            log.load(task).await?;
        }
        if starting && task.failing.is_none() {
            status::publish(task);
        }
        sender.report_losses(&mut task.blockers).await?;
        let worked = self.work().await;
        self.stop_helpers(worked.is_err()).await?;
        match worked {
            Ok(()) | Err(TurnError::Recount) => {}
            Err(error) => return Err(error),
        }
        self.task.bucket.read_clock().await?;
        // Status must not show a scan as further on than the stored Pending is.
        let stored = self.save_bookmark(false).await?;
        self.task.failing = None;
        if stored {
            status::publish(&mut self.task);
        }
        Ok(())
    }

    /// The guard comes first, then people's answers and held streams, then one batch from each key source.
    async fn work(&mut self) -> Result<(), TurnError> {
        let _turn = self.admission().await?;
        let Self { task, guard, sender, scanner, log, feed, is_edited, .. } = self;
        task.bucket.read_clock().await?;
        if guard.recount_turn(task).await? {
            return Ok(());
        }
        answers::take(&mut Visitor { task, guard, sender }, log, *is_edited).await?;
        *is_edited = false;
        scanner.follow(&task.schedule);
        // A Resume can clear a rule whose terms are not known.
        if guard.recount_turn(task).await? {
            return Ok(());
        }
        let visitor = &mut Visitor { task, guard, sender };
        visitor.retry_holds().await?;
        feed.take_if(|feed| !feed.turn(visitor.task));
        if !visitor.task.is_held(&StreamId::PENDING) {
            let due = visitor.task.pending.next_batch(visitor.task.bucket.now);
            visitor.visit(&StreamId::PENDING, Keys::of(due)).await?;
        }
        if let Some(log) = log {
            log.turn(visitor).await?;
        }
        scanner.turn(visitor).await?;
        guard.end_turn();
        Ok(())
    }

    /// Helpers go no further than the scan itself would: not during a count, and not while it fails or is held.
    async fn stop_helpers(&mut self, has_failed: bool) -> Result<(), Cancelled> {
        let Self { task, guard, scanner, .. } = self;
        let is_stopped = has_failed || task.schedule.status.scan.is_none() || task.is_held(&StreamId::SCAN);
        if scanner.has_lent() && (is_stopped || guard.wants_count()) {
            scanner.take_back(task).await?;
            guard.drop_count();
        }
        Ok(())
    }

    async fn admission(&mut self) -> Result<Option<Turn>, Cancelled> {
        let Context { control, cancel, .. } = self.task.context.clone();
        let mut asked = std::pin::pin!(cancel.race(control.admit()));
        if let Ok(turn) = tokio::time::timeout(SHORT_WAIT, &mut asked).await {
            return turn;
        }
        self.scanner.drop_read_ahead();
        asked.await
    }

    /// Returns whether what is stored is up to date.
    async fn save_bookmark(&mut self, at_once: bool) -> Result<bool, ControlError> {
        let Some(log) = &mut self.log else { return Ok(true) };
        log.save(&self.task, at_once).await
    }

    async fn back_off(&mut self, error: TurnError) -> Result<(), Cancelled> {
        self.scanner.drop_read_ahead();
        let failures = self.task.failing.as_ref().map_or(1, |(_, failures)| failures.saturating_add(1));
        let wait = match &error {
            TurnError::HeldByMove(_) => HELD_POLL,
            _ => backoff(failures).min(MAX_ERROR_WAIT),
        };
        tracing::info!(?error, "expiry waits");
        self.task.failing = Some((error, failures));
        self.task.bucket.read_at = None;
        self.blockers_are_stale = true;
        if health::of_failing(&self.task).is_some() {
            // The error must show even if it is the bookmark that cannot be stored.
            drop(self.save_bookmark(true).await);
            status::publish(&mut self.task);
        }
        self.task.context.cancel.sleep(wait).await
    }

    /// When there is next something to do, by the store's clock.
    fn next_work(&self) -> Option<Timestamp> {
        let task = &self.task;
        earliest([
            self.guard.has_work().then_some(Timestamp::MIN),
            task.retrying().map(|(_, hold)| hold.until).min(),
            task.pending.earliest().filter(|_| !task.is_held(&StreamId::PENDING)),
            self.log.as_ref().and_then(|log| log.next_work(task)),
            self.scanner.next_work(task),
        ])
    }

    async fn rest(&mut self) -> Result<(), Cancelled> {
        let wait = match self.next_work() {
            Some(time) if time <= self.task.bucket.now => {
                tokio::task::yield_now().await;
                return Ok(());
            }
            Some(time) => time.duration_since(self.task.bucket.now).unsigned_abs().clamp(MIN_SLEEP, MAX_SLEEP),
            None => MAX_SLEEP,
        };
        // Its own advice is to switch versioning on, so it looks whether that has been done.
        let wait = if health::needs_unconditional(&self.task) { wait.min(SETTINGS_LIFE) } else { wait };
        self.scanner.drop_read_ahead();
        let tick = self.log.as_ref().and_then(LogSource::next_tick);
        let wake = tick.into_iter().fold(Instant::now() + wait, Instant::min);
        let is_blocked = self.task.blockers.open().next().is_some();
        let events = OptionFuture::from(self.log.as_mut().map(LogSource::listen));
        let hints = OptionFuture::from(self.feed.as_mut().map(Feed::listen));
        tokio::select! {
            biased;
            () = self.task.context.cancel.wait() => return Err(Cancelled),
            () = self.task.context.control.blockers_changed() => self.blockers_are_stale = true,
            () = tokio::time::sleep(BLOCKER_POLL), if is_blocked => self.blockers_are_stale = true,
            Ok(()) = self.scanner.requested_at.changed() => {}
            Some(()) = events => {}
            Some(()) = hints => {}
            () = tokio::time::sleep_until(wake) => {}
        }
        Ok(())
    }
}
