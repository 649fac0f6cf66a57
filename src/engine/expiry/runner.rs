//! The task's loop: gives each stream a turn, reports, and sleeps until something is due.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use futures::future::OptionFuture;
use jiff::Timestamp;
use tokio::sync::watch;
use tokio::time::Instant;

use super::Job;
use super::book::{Book, earliest};
use super::census::Count;
use super::feed::Feed;
use super::holds::{Hold, Lane};
use super::log::Streams;
use super::pending::Pending;
use super::scan::Scan;
use crate::api::blocker::{BlockerReason, Stream};
use crate::api::policy::PolicySpec;
use crate::api::policy_status::{Backlog, PolicyStatus};
use crate::cancel::Cancelled;
use crate::core::lifecycle::{Permits, Policy, RuleHash, guard_scope};
use crate::engine::TaskError;
use crate::engine::blockers::{Blockers, Failure};
use crate::engine::control::{Context, ControlError, StatusSink, Turn};
use crate::engine::deleter::Pool;
use crate::engine::executor::{Executor, Interruption, Marks, Ranking};
use crate::engine::retry::backoff;
use crate::store::{Bucket, MAX_BATCH, Store, StoreError};

/// The longest wait after trouble with the store or the API server.
const MAX_TROUBLE_WAIT: Duration = Duration::from_secs(15);
/// How often a move's claim is read while it holds the policy.
const HELD_POLL: Duration = Duration::from_secs(5);
/// How long the bucket's settings are used before they are read again. The executor checks them before it deletes.
const BUCKET_LIFE: Duration = Duration::from_secs(30);
/// The shortest sleep, which also gathers keys that fall due close together into one batch.
const MIN_SLEEP: Duration = Duration::from_millis(200);
/// Sleeps are by our clock and due times by the store's, so the two are compared this often.
const MAX_SLEEP: Duration = Duration::from_secs(3600);
/// A page that was listed ahead is dropped once the task has waited this long for a turn.
const SHORT_WAIT: Duration = Duration::from_secs(1);

/// Why a turn ended early.
#[derive(Debug)]
pub enum Trouble {
    Task(TaskError),
    HeldByMove(String),
    BucketChanged,
    Executor(String),
    /// No fault: the guard counts before anything more is deleted.
    Recount,
}

impl<E: Into<TaskError>> From<E> for Trouble {
    fn from(error: E) -> Self {
        Self::Task(error.into())
    }
}

impl Trouble {
    pub fn of(interruption: Interruption) -> Self {
        match interruption {
            Interruption::Store(error) => error.into(),
            Interruption::Fence(error) => error.into(),
            Interruption::BucketChanged => Self::BucketChanged,
            Interruption::Executor(detail) => Self::Executor(detail),
        }
    }
}

pub struct Runner {
    pub context: Context,
    pub spec: PolicySpec,
    pub store: Pool,
    pub executor: Box<dyn Executor>,
    pub sink: Arc<dyn StatusSink<PolicyStatus>>,
    pub requested_at: watch::Receiver<String>,
    /// Every action of the spec.
    pub policy: Policy,
    /// Those that may act.
    pub active: Policy,
    pub book: Book,
    pub blockers: Blockers,
    pub bucket: Bucket,
    /// The store's clock at the latest look.
    pub now: Timestamp,
    pub ranking: Ranking,
    pub scan: Option<Scan>,
    pub recount: Option<Count>,
    /// The rules that were just counted. Each may send one batch whatever its terms, so a count leads to some work.
    pub just_counted: BTreeSet<RuleHash>,
    pub unreported: Vec<Failure>,
    /// No routine scan begins before this.
    pub rest_until: Timestamp,
    pub pending: Pending,
    /// Keys worth an early look, which a scan finds anyway if they are dropped.
    pub hints: Pending,
    pub holds: BTreeMap<Lane, Hold>,
    pub streams: Option<Streams>,
    pub feed: Option<Feed>,
    /// The keys of the batch in hand whose tags or lock were edited.
    pub edited: BTreeSet<String>,
    /// What keeps the task from working, and how many turns in a row it has.
    pub trouble: Option<(Trouble, i32)>,
    bucket_read_at: Option<Instant>,
    ledger_is_stale: bool,
    /// The spec has changed since the open blockers' keys were last judged.
    pub blockers_are_old: bool,
    /// The key that is being tried although it has a blocker.
    pub on_trial: Option<String>,
}

impl Runner {
    pub fn new(context: Context, job: Job, policy: Policy, sink: Arc<dyn StatusSink<PolicyStatus>>) -> Self {
        let Job { spec, status, store, requested_at, options } = job;
        let generation = context.fence.subject.as_ref().map_or(0, |(_, generation)| *generation);
        let store = store.until(context.cancel.clone());
        let mut book = Book::new(&spec, &policy, status, generation);
        book.forget_pending();
        book.status.scan.take_if(|scan| scan.generation != generation);
        if !book.is_scanned() && book.status.scan.is_none() {
            book.status.recount = None;
            book.status.held_by_guard = Backlog::default();
            book.status.held_as_unconditional = Backlog::default();
        }
        let change_log = options.change_log.clone().filter(|_| !spec.dry_run);
        let mut runner = Self {
            streams: change_log.map(|source| Streams::new(source, &policy)),
            feed: Feed::new(&policy).filter(|_| !spec.dry_run),
            edited: BTreeSet::new(),
            executor: options.executor(&context, &store, &spec, &context.subject, generation),
            blockers: Blockers::new(&context, store.name(), &spec.bucket),
            active: policy.only(|action| book.is_active(action)),
            blockers_are_old: !book.is_scanned() && book.status.scan.is_none(),
            bucket: Bucket::default(),
            now: context.control.now(),
            ranking: Ranking::default(),
            scan: None,
            recount: None,
            just_counted: BTreeSet::new(),
            unreported: Vec::new(),
            rest_until: Timestamp::MIN,
            pending: Pending::default(),
            hints: Pending::default(),
            holds: BTreeMap::new(),
            trouble: None,
            on_trial: None,
            bucket_read_at: None,
            ledger_is_stale: true,
            context,
            spec,
            store,
            sink,
            requested_at,
            policy,
            book,
        };
        if runner.streams.is_none() {
            runner.follow_or_scan();
        }
        runner
    }

    pub async fn run(mut self) {
        while self.cycle().await.is_ok() {}
        // Counts what the last batch did. Before the first report there is nothing new to say.
        if self.bucket_read_at.is_some() && self.save_bookmark(true).await.is_ok() {
            self.report();
        }
    }

    async fn cycle(&mut self) -> Result<(), Cancelled> {
        let turn = self.turn().await;
        self.context.cancel.check()?;
        let trouble = match turn {
            Ok(()) => {
                return self.rest().await;
            }
            Err(trouble) => trouble,
        };
        self.drop_read_ahead();
        let failures = self.trouble.as_ref().map_or(1, |(_, failures)| failures.saturating_add(1));
        let wait = match &trouble {
            Trouble::HeldByMove(_) => HELD_POLL,
            _ => backoff(failures).min(MAX_TROUBLE_WAIT),
        };
        tracing::info!(policy = %self.context.subject.name, ?trouble, "expiry waits");
        self.trouble = Some((trouble, failures));
        self.bucket_read_at = None;
        self.ledger_is_stale = true;
        if self.trouble_health().is_some() {
            // The trouble must show even if it is the bookmark that cannot be stored.
            drop(self.save_bookmark(true).await);
            self.report();
        }
        self.context.cancel.sleep(wait).await
    }

    async fn turn(&mut self) -> Result<(), Trouble> {
        self.context.cancel.check()?;
        if self.context.control.blockers_changed().now_or_never().is_some() || self.ledger_is_stale {
            self.blockers.refresh().await?;
            self.ledger_is_stale = false;
        }
        let room = Some(self.context.control.room_for_keys());
        (self.pending.room, self.hints.room) = (room, room);
        let starting = self.bucket_read_at.is_none();
        if starting {
            self.read_bucket().await?;
        }
        self.read_clock().await?;
        self.load_bookmark().await?;
        if starting && self.trouble.is_none() {
            self.report();
        }
        self.report_losses().await?;
        match self.work().await {
            Ok(()) | Err(Trouble::Recount) => {}
            Err(trouble) => return Err(trouble),
        }
        self.read_clock().await?;
        // Status must not show a scan as further on than the stored Pending is.
        let stored = self.save_bookmark(false).await?;
        self.trouble = None;
        if stored {
            self.report();
        }
        Ok(())
    }

    async fn work(&mut self) -> Result<(), Trouble> {
        let _turn = self.admission().await?;
        self.read_clock().await?;
        if self.recount_turn().await? {
            return Ok(());
        }
        self.take_answers().await?;
        // A Resume can clear a rule whose terms are not known.
        if self.recount_turn().await? {
            return Ok(());
        }
        self.retry_holds().await?;
        self.feed_turn();
        self.visit_pending().await?;
        self.log_turn().await?;
        self.scan_turn().await?;
        self.just_counted.clear();
        Ok(())
    }

    async fn admission(&mut self) -> Result<Option<Turn>, Cancelled> {
        let Context { control, cancel, .. } = self.context.clone();
        let mut asked = std::pin::pin!(cancel.race(control.admit()));
        if let Ok(turn) = tokio::time::timeout(SHORT_WAIT, &mut asked).await {
            return turn;
        }
        self.drop_read_ahead();
        asked.await
    }

    pub async fn read_clock(&mut self) -> Result<(), StoreError> {
        self.now = self.store.now(&self.spec.bucket).await?;
        Ok(())
    }

    async fn read_bucket(&mut self) -> Result<(), Trouble> {
        self.bucket = self.store.bucket(&self.spec.bucket).await?;
        let marks = Marks::read(self.store.as_ref(), &self.spec.bucket).await?;
        if let Some(holder) = marks.holder {
            // The move writes and removes keys, so nothing that was known of the bucket outlasts it.
            self.restart_scan();
            (self.recount, self.book.status.recount) = (None, None);
            return Err(Trouble::HeldByMove(holder));
        }
        if marks.cutover != self.book.status.cutover_time {
            self.adopt_cutover(marks.cutover).await?;
        }
        self.bucket_read_at = Some(Instant::now());
        Ok(())
    }

    /// It changes what is due, so the guard counts every rule again.
    async fn adopt_cutover(&mut self, cutover: Option<Timestamp>) -> Result<(), Trouble> {
        if let Some(policy) = Policy::compile(&self.spec).ok().filter(|_| self.spec.use_origin_time_before.is_none()) {
            self.blockers.supersede(BlockerReason::GuardExceeded, None).await?;
            self.restart_scan();
            (self.recount, self.book.status.recount) = (None, None);
            (self.book.permits, self.book.status.cleared_under) =
                (Permits::default(), guard_scope(&self.spec, cutover));
            self.policy = policy.with_cutover(cutover);
            self.active = self.policy.only(|action| self.book.is_active(action));
        }
        self.book.status.cutover_time = cutover;
        Ok(())
    }

    pub async fn freshen_bucket(&mut self) -> Result<(), Trouble> {
        if self.bucket_read_at.is_none_or(|read_at| read_at.elapsed() >= BUCKET_LIFE) {
            self.read_bucket().await?;
        }
        Ok(())
    }

    async fn visit_pending(&mut self) -> Result<(), Trouble> {
        let lane = Lane::of(Stream::Pending);
        if self.spec.dry_run || self.is_held(&lane) {
            return Ok(());
        }
        let spots: Vec<_> =
            self.pending.due(self.now).chain(self.hints.due(self.now)).take(MAX_BATCH).cloned().collect();
        self.visit(&lane, spots).await
    }

    /// When there is next something to do, by the store's clock.
    fn next_work(&self) -> Option<Timestamp> {
        let pending = earliest([self.pending.earliest(), self.hints.earliest()]);
        let pending = pending.filter(|_| !self.spec.dry_run && !self.is_held(&Lane::of(Stream::Pending)));
        // The work that a count interrupted is taken up at once.
        let counting = (self.recount.is_some() || !self.just_counted.is_empty()).then_some(Timestamp::MIN);
        earliest([counting, pending, self.next_retry(), self.next_log_work(), self.next_scan_work()])
    }

    async fn rest(&mut self) -> Result<(), Cancelled> {
        let wait = match self.next_work() {
            Some(time) if time <= self.now => {
                tokio::task::yield_now().await;
                return Ok(());
            }
            Some(time) => time.duration_since(self.now).unsigned_abs().clamp(MIN_SLEEP, MAX_SLEEP),
            None => MAX_SLEEP,
        };
        self.drop_read_ahead();
        let tick = self.streams.as_ref().and_then(Streams::next_tick);
        let wake = tick.into_iter().fold(Instant::now() + wait, Instant::min);
        let events = OptionFuture::from(self.streams.as_mut().map(Streams::listen));
        let hints = OptionFuture::from(self.feed.as_mut().map(Feed::listen));
        tokio::select! {
            biased;
            () = self.context.cancel.wait() => return Err(Cancelled),
            () = self.context.control.blockers_changed() => self.ledger_is_stale = true,
            Ok(()) = self.requested_at.changed() => {}
            Some(()) = events => {}
            Some(()) = hints => {}
            () = tokio::time::sleep_until(wake) => {}
        }
        Ok(())
    }

    pub fn report(&mut self) {
        let (status, health) = self.account();
        self.sink.publish(status, health);
    }

    /// For what must be stored before the next step is taken.
    pub async fn save(&mut self) -> Result<(), ControlError> {
        let (status, health) = self.account();
        self.sink.save(status, health).await
    }
}
