//! The scan: counts for the guard if a rule is new, then lists the rules' prefixes and uploads, a page in each turn.

use std::collections::BTreeSet;
use std::time::Duration;

use jiff::Timestamp;
use tokio::sync::watch;

use super::bucket::BucketView;
use super::census::Count;
use super::error::TurnError;
use super::guard;
use super::holds::{Positions, StreamId};
use super::ledger::Ledger;
use super::loans::Loans;
use super::pages::{Listed, Pages};
use super::pending::KeyRef;
use super::schedule::{ScanSchedule, Unscanned, earliest};
use super::task::Task;
use super::visit::Visitor;
use crate::api::policy_status::{Backlog, ScanProgress, ScanSummary};
use crate::cancel::Cancelled;
use crate::core::lifecycle::{ActionId, ActionKind, RuleAction, later};
use crate::engine::executor::Ranking;
use crate::engine::sharing::LOOK_GAP;
use crate::engine::walk::Walk;
use crate::store::{ErrorKind, StoreError};

/// The least time between two routine scans.
const MIN_REST: Duration = Duration::from_secs(1);
/// A dry run never shrinks its work, so it rests this many times as long as it scanned.
const DRY_RUN_REST: u32 = 9;
/// The most pages of unfinished uploads in one scan.
const MAX_UPLOAD_PAGES: usize = 100_000;

pub struct Scanner {
    /// The annotation that asks for a scan.
    pub requested_at: watch::Receiver<String>,
    /// It is void once status records no scan.
    scan: Option<Scan>,
    /// No routine scan begins before this.
    rest_until: Timestamp,
    loans: Loans,
    /// A change log passes over what is written during a count, and leaves it to a listing that comes later.
    has_log: bool,
}

impl Scanner {
    pub fn new(requested_at: watch::Receiver<String>, has_log: bool) -> Self {
        Self { requested_at, scan: None, rest_until: Timestamp::MIN, loans: Loans::default(), has_log }
    }

    /// When the scan next has something to do.
    pub fn next_work(&self, task: &Task) -> Option<Timestamp> {
        let schedule = &task.schedule;
        if task.is_held(&StreamId::SCAN) {
            return None;
        }
        if self.only_waits() {
            return Some(later(task.bucket.now, LOOK_GAP));
        }
        if schedule.status.scan.is_some() || !schedule.is_scanned() || self.is_requested(schedule) {
            return Some(Timestamp::MIN);
        }
        let routine = earliest(schedule.actions.iter().map(|action| schedule.next_scan(action)));
        routine.map(|time| time.max(self.rest_until))
    }

    /// Whether all that is left of the scan is lent.
    fn only_waits(&self) -> bool {
        !self.loans.is_empty()
            && matches!(&self.scan, Some(Scan { phase: Phase::Keys(pages), .. }) if pages.walk().is_done())
    }

    /// Frees the pages that were listed ahead.
    pub fn drop_read_ahead(&mut self) {
        match self.scan.as_mut().map(|scan| &mut scan.phase) {
            Some(Phase::Keys(pages)) => pages.drop_ahead(),
            Some(Phase::Count(count)) => drop(count.take_pages()),
            _ => {}
        }
    }

    pub fn has_lent(&self) -> bool {
        !self.loans.is_empty()
    }

    /// Has every helper stop, and goes on with its ranges if the scan still stands.
    pub async fn take_back(&mut self, task: &mut Task) -> Result<(), Cancelled> {
        self.follow(&task.schedule);
        let Some(Scan { phase: Phase::Keys(pages), progress, next_due, .. }) = &mut self.scan else {
            return self.loans.take_back(task, None).await;
        };
        self.loans.take_back(task, Some(Ledger { pages, progress, next_due })).await?;
        if !task.is_held(&StreamId::SCAN) {
            task.schedule.status.scan = Some(progress.clone());
        }
        Ok(())
    }

    fn is_requested(&self, schedule: &ScanSchedule) -> bool {
        let requested = self.requested_at.borrow();
        !requested.is_empty() && *requested != schedule.status.last_handled_requested_at
    }

    /// Drops a scan that the schedule has ended.
    pub fn follow(&mut self, schedule: &ScanSchedule) {
        self.scan.take_if(|_| schedule.status.scan.is_none());
    }

    pub async fn turn(&mut self, visitor: &mut Visitor<'_>) -> Result<(), TurnError> {
        if self.next_work(visitor.task).is_none_or(|time| time > visitor.task.bucket.now && !self.only_waits()) {
            return Ok(());
        }
        visitor.refresh_bucket().await?;
        self.follow(&visitor.task.schedule);
        if self.scan.is_none() {
            self.loans.take_back(visitor.task, None).await?;
        }
        let mut scan = self.scan.take().unwrap_or_else(|| self.begin(visitor.task));
        visitor.task.schedule.unscanned = Unscanned::default();
        let step = scan.step(visitor, &mut self.loans).await;
        let task = &mut *visitor.task;
        if matches!(step, Ok(true)) {
            self.finish(task, scan);
        } else if task.schedule.status.scan.is_some() {
            if !task.is_held(&StreamId::SCAN) || scan.progress.count.is_some() {
                task.schedule.status.scan = Some(scan.progress.clone());
            }
            task.schedule.unscanned = scan.unscanned();
            self.scan = Some(scan);
        }
        step.map(drop)
    }

    /// Takes up the scan that status records, or starts the one that is due.
    fn begin(&self, task: &mut Task) -> Scan {
        let (schedule, now) = (&task.schedule, task.bucket.now);
        let progress = schedule.status.scan.clone().unwrap_or_else(|| {
            let complete = task.spec.dry_run || self.is_requested(schedule) || schedule.next_complete_scan() <= now;
            let is_due = |action: &&_| !complete && schedule.next_scan(action).is_some_and(|time| time <= now);
            let due = schedule.actions.iter().filter(is_due);
            let rules: BTreeSet<_> = due.map(|action| action.status.rule_hash.clone()).collect();
            ScanProgress {
                generation: schedule.generation,
                start_time: now,
                requested_at: self.requested_at.borrow().clone(),
                rules: rules.into_iter().collect(),
                ..ScanProgress::default()
            }
        });
        task.bucket.ranking = Ranking::default();
        let mut scan = Scan { progress, ..Scan::default() };
        let needs_count = !task.spec.dry_run && !has_begun(&scan.progress) && !guard::waits(task);
        let is_new = |rule| needs_count && !task.schedule.permits.cleared.contains(&rule);
        let stored = scan.progress.count.take();
        match Count::new(&task.schedule.policy, &task.spec.guard, task.bucket.now, is_new) {
            Some(count) => {
                let mut count = count.resume(stored.as_ref());
                if !self.has_log {
                    count.keep_pages(&task.bucket.settings);
                }
                scan.progress.rules.clear();
                scan.progress.count = Some(count.progress.clone());
                scan.phase = Phase::Count(Box::new(count));
            }
            None => drop(scan.begin_keys(task, None)),
        }
        let ScanProgress { checkpoint, rules, count, .. } = &scan.progress;
        tracing::info!(?checkpoint, complete = rules.is_empty(), counts_first = count.is_some(), "a scan begins");
        task.schedule.status.scan = Some(scan.progress.clone());
        scan
    }

    fn finish(&mut self, task: &mut Task, scan: Scan) {
        let Scan { progress, covers, next_due, .. } = scan;
        for id in &covers {
            task.schedule.update(*id, |action| {
                action.status.last_scan_time = Some(progress.start_time);
                action.status.bootstrap_complete = true;
            });
        }
        let took = task.bucket.now.duration_since(progress.start_time).unsigned_abs();
        let ScanProgress { versions, due, doubtful_keys, .. } = progress;
        tracing::info!(versions, due = due.versions, due_bytes = due.bytes, doubtful_keys, ?took, "a scan ends");
        let rest = if task.spec.dry_run { took.saturating_mul(DRY_RUN_REST) } else { Duration::ZERO };
        self.rest_until = later(task.bucket.now, rest.max(MIN_REST));
        let status = &mut task.schedule.status;
        status.scan = None;
        if covers.len() < task.schedule.active.actions().len() {
            return;
        }
        if task.spec.dry_run {
            status.next_due_time = next_due;
        }
        let is_held = |key: &KeyRef| task.holds.values().any(|hold| hold.keys.contains(key));
        status.retries.retain(|retry| KeyRef::both(&retry.key).iter().any(is_held));
        status.held_as_unconditional = progress.unconditional;
        status.scanned_generation = Some(progress.generation);
        if !progress.requested_at.is_empty() {
            status.last_handled_requested_at = progress.requested_at;
        }
        status.last_scan = Some(ScanSummary {
            start_time: progress.start_time,
            completion_time: task.context.control.now(),
            versions: progress.versions,
            due_versions: progress.due.versions,
            due_bytes: progress.due.bytes,
            doubtful_keys: progress.doubtful_keys,
        });
    }
}

fn has_begun(progress: &ScanProgress) -> bool {
    progress.checkpoint.is_some() || !progress.left.is_empty()
}

#[derive(Default)]
struct Scan {
    /// It is copied to status whenever no key before it is unresolved.
    progress: ScanProgress,
    phase: Phase,
    /// The actions whose whole prefix it lists.
    covers: BTreeSet<ActionId>,
    /// What the guard's count found under the rules that passed.
    counted: Backlog,
    next_due: Option<Timestamp>,
    /// When the first key fell due that Pending had no room for, and that this scan is to find.
    owed_since: Option<Timestamp>,
}

#[derive(Default)]
enum Phase {
    Count(Box<Count>),
    Keys(Pages),
    Uploads {
        page: Option<String>,
        pages: usize,
    },
    #[default]
    Finish,
}

impl Scan {
    fn unscanned(&self) -> Unscanned {
        let left = |all: i64, done: i64| all.saturating_sub(done).max(0);
        let (all, done) = (self.counted, self.progress.due);
        let counted =
            Backlog { versions: left(all.versions, done.versions), bytes: left(all.bytes, done.bytes), ..all };
        Unscanned { counted, owed_since: self.owed_since }
    }

    /// Returns whether it begins with the pages that were `counted`.
    fn begin_keys(&mut self, task: &mut Task, counted: Option<Listed>) -> bool {
        let rules: BTreeSet<_> = self.progress.rules.iter().collect();
        let wanted = task.schedule.active.only(|action| rules.is_empty() || rules.contains(&action.hash.to_string()));
        let (prefixes, uploads) = (wanted.prefixes(), !wanted.upload_prefixes().is_empty());
        let covered = |action: &RuleAction| match action.kind {
            ActionKind::AbortMultipartUpload => uploads,
            _ => prefixes.iter().any(|prefix| action.filter.prefix.starts_with(prefix)),
        };
        self.covers =
            task.schedule.active.actions().iter().filter(|action| covered(action)).map(|action| action.id()).collect();
        if !has_begun(&self.progress) {
            let covered = task.schedule.actions.iter().filter(|action| self.covers.contains(&action.rule.id()));
            self.owed_since = earliest(covered.map(|action| action.reach)).filter(|time| *time <= task.bucket.now);
            self.covers
                .iter()
                .for_each(|id| task.schedule.update(*id, |action| (action.reach, action.overflowed) = (None, false)));
        }
        let walk = Walk::new(prefixes).resume(self.progress.checkpoint.as_ref(), &self.progress.left);
        let mut pages = Pages::new(walk);
        let is_listed = counted.is_some_and(|counted| pages.begin_with(counted));
        self.phase = Phase::Keys(pages);
        is_listed
    }

    /// Returns whether the scan is complete. After an error the same step is taken again.
    async fn step(&mut self, visitor: &mut Visitor<'_>, loans: &mut Loans) -> Result<bool, TurnError> {
        let task = &mut *visitor.task;
        match &mut self.phase {
            Phase::Count(count) => {
                let complete = task
                    .bucket
                    .count_pages(&task.schedule.policy, count, task.context.control.room_for_pages())
                    .await?;
                task.note_sizes();
                self.progress.count = Some(count.progress.clone());
                if complete {
                    self.counted = guard::settle(task, count).await?;
                    task.bucket.read_clock().await?;
                    self.progress.count = None;
                    let counted = count.take_pages();
                    // A scan has seen all that was written before its first listing.
                    if !self.begin_keys(task, counted) {
                        self.progress.start_time = task.bucket.now;
                    }
                }
            }
            Phase::Keys(pages) if pages.walk().is_done() && loans.is_empty() => {
                let uploads = self.covers.iter().any(|(_, kind)| *kind == ActionKind::AbortMultipartUpload);
                self.phase = if uploads { Phase::Uploads { page: None, pages: 0 } } else { Phase::Finish };
            }
            Phase::Keys(pages) => {
                // An empty prefix has a size too, though it has no key to ask for a ranking.
                if !has_begun(&self.progress) && self.covers.iter().any(|(_, kind)| *kind == ActionKind::SizeLimit) {
                    let BucketView { ranking, store, settings, .. } = &mut task.bucket;
                    ranking.fresh(&task.schedule.policy, store.as_ref(), settings).await?;
                }
                let mut ledger = Ledger { pages, progress: &mut self.progress, next_due: &mut self.next_due };
                loans.tend(task, &mut ledger, self.counted.versions).await?;
                if !ledger.pages.walk().is_done() {
                    let batch = ledger.visit(visitor).await?;
                    visitor.conclude(&StreamId::SCAN, &batch.visited, Positions::new()).await?;
                    ledger.pass(batch, &visitor.task.lent);
                }
            }
            Phase::Uploads { page, pages } => {
                let listing = task.bucket.store.uploads(&task.bucket.settings, None, page.as_deref()).await?;
                if listing.next.is_some() && (listing.next == *page || *pages >= MAX_UPLOAD_PAGES) {
                    return Err(StoreError::new(ErrorKind::BadResponse, "the listing of uploads does not end").into());
                }
                let visited = visitor.abort(listing.uploads).await?;
                visitor.conclude(&StreamId::SCAN, &visited, Positions::new()).await?;
                self.next_due = earliest([self.next_due, visited.next_due]);
                self.phase = match listing.next {
                    Some(next) => Phase::Uploads { page: Some(next), pages: *pages + 1 },
                    None => Phase::Finish,
                };
            }
            Phase::Finish => return Ok(true),
        }
        Ok(false)
    }
}
