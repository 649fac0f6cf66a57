//! The scan: counts for the guard if a rule is new, then lists the rules' prefixes and uploads, a page in each turn.

use std::collections::BTreeSet;
use std::time::Duration;

use jiff::Timestamp;

use super::book::earliest;
use super::census::{Count, count};
use super::holds::Lane;
use super::pages::Pages;
use super::runner::{Runner, Trouble};
use crate::api::blocker::Stream;
use crate::api::policy_status::{Backlog, ScanProgress, ScanSummary};
use crate::core::lifecycle::{ActionId, ActionKind, RuleAction, later};
use crate::engine::executor::{Ranking, Walk, needs_attributes};
use crate::store::{ErrorKind, StoreError};

/// The least time between two routine scans.
const MIN_REST: Duration = Duration::from_secs(1);
/// A dry run never shrinks its work, so it rests this many times as long as it scanned.
const DRY_RUN_REST: u32 = 9;
/// The most pages of unfinished uploads in one scan.
const MAX_UPLOAD_PAGES: usize = 100_000;

pub struct Scan {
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

enum Phase {
    Count(Box<Count>),
    Keys(Pages),
    Uploads { page: Option<String>, pages: usize },
    Finish,
}

impl Scan {
    pub fn owed_since(&self) -> Option<Timestamp> {
        self.owed_since
    }

    /// What the count found and the scan has yet to reach.
    pub fn counted_ahead(&self) -> Backlog {
        let left = |all: i64, done: i64| all.saturating_sub(done).max(0);
        let (all, done) = (self.counted, self.progress.due);
        Backlog { versions: left(all.versions, done.versions), bytes: left(all.bytes, done.bytes), ..all }
    }
}

impl Runner {
    /// When the scan next has something to do.
    pub fn next_scan_work(&self) -> Option<Timestamp> {
        if self.is_held(&Lane::of(Stream::Bootstrap)) {
            return None;
        }
        if self.book.status.scan.is_some() || !self.book.is_scanned() || self.is_requested() {
            return Some(Timestamp::MIN);
        }
        let routine = earliest(self.book.actions.iter().map(|action| self.book.next_scan(action)));
        routine.map(|time| time.max(self.rest_until))
    }

    pub fn restart_scan(&mut self) {
        self.book.owe_scan();
        self.scan = None;
    }

    pub fn is_counting(&self) -> bool {
        self.book.status.scan.as_ref().is_some_and(|scan| scan.count.is_some())
    }

    /// Frees the page that was listed ahead.
    pub fn drop_read_ahead(&mut self) {
        if let Some(Scan { phase: Phase::Keys(pages), .. }) = &mut self.scan {
            pages.drop_ahead();
        }
    }

    fn is_requested(&self) -> bool {
        let requested = self.requested_at.borrow();
        !requested.is_empty() && *requested != self.book.status.last_handled_requested_at
    }

    pub async fn scan_turn(&mut self) -> Result<(), Trouble> {
        if self.next_scan_work().is_none_or(|time| time > self.now) {
            return Ok(());
        }
        self.freshen_bucket().await?;
        let mut scan = self.scan.take().unwrap_or_else(|| self.begin_scan());
        let step = self.step(&mut scan).await;
        let lane_is_free = !self.is_held(&Lane::of(Stream::Bootstrap));
        if matches!(step, Ok(true)) {
            self.finish_scan(scan);
        } else if self.book.status.scan.is_some() {
            if lane_is_free || scan.progress.count.is_some() {
                self.book.status.scan = Some(scan.progress.clone());
            }
            self.scan = Some(scan);
        }
        step.map(drop)
    }

    /// Takes up the scan that status records, or starts the one that is due.
    fn begin_scan(&mut self) -> Scan {
        let progress = self.book.status.scan.clone().unwrap_or_else(|| {
            let complete = self.spec.dry_run || self.is_requested() || self.book.next_complete_scan() <= self.now;
            let due = self
                .book
                .actions
                .iter()
                .filter(|action| !complete && self.book.next_scan(action).is_some_and(|time| time <= self.now));
            let rules: BTreeSet<_> = due.map(|action| action.status.rule_hash.clone()).collect();
            ScanProgress {
                generation: self.book.generation,
                start_time: self.now,
                requested_at: self.requested_at.borrow().clone(),
                rules: rules.into_iter().collect(),
                ..ScanProgress::default()
            }
        });
        self.ranking = Ranking::default();
        let mut scan = Scan {
            progress,
            phase: Phase::Finish,
            covers: BTreeSet::new(),
            counted: Backlog::default(),
            next_due: None,
            owed_since: None,
        };
        let needs_count = !self.spec.dry_run && scan.progress.checkpoint.is_none() && !self.guard_waits();
        let is_new = |rule| needs_count && !self.book.permits.cleared.contains(&rule);
        let stored = scan.progress.count.take();
        match Count::new(&self.policy, &self.spec.guard, self.now, is_new) {
            Some(count) => {
                let count = count.resume(stored.as_ref());
                scan.progress.rules.clear();
                scan.progress.count = Some(count.progress.clone());
                scan.phase = Phase::Count(Box::new(count));
            }
            None => self.begin_keys(&mut scan),
        }
        self.book.status.scan = Some(scan.progress.clone());
        scan
    }

    fn begin_keys(&mut self, scan: &mut Scan) {
        let rules: BTreeSet<_> = scan.progress.rules.iter().collect();
        let wanted = self.active.only(|action| rules.is_empty() || rules.contains(&action.hash.to_string()));
        let (prefixes, uploads) = (wanted.prefixes(), !wanted.upload_prefixes().is_empty());
        let covered = |action: &RuleAction| match action.kind {
            ActionKind::AbortMultipartUpload => uploads,
            _ => prefixes.iter().any(|prefix| action.filter.prefix.starts_with(prefix)),
        };
        scan.covers = self.active.actions().iter().filter(|action| covered(action)).map(|action| action.id()).collect();
        if scan.progress.checkpoint.is_none() {
            let covered = self.book.actions.iter().filter(|action| scan.covers.contains(&action.rule.id()));
            scan.owed_since = earliest(covered.map(|action| action.reach)).filter(|time| *time <= self.now);
            scan.covers
                .iter()
                .for_each(|id| self.book.update(*id, |action| (action.reach, action.overflowed) = (None, false)));
        }
        scan.phase = Phase::Keys(Pages::new(Walk::new(prefixes, scan.progress.checkpoint.clone())));
    }

    /// Returns whether the scan is complete. After an error the same step is taken again.
    async fn step(&mut self, scan: &mut Scan) -> Result<bool, Trouble> {
        let (store, lane) = (self.store.clone(), Lane::of(Stream::Bootstrap));
        match &mut scan.phase {
            Phase::Count(count) => {
                let complete = self.count_page(count).await?;
                scan.progress.count = Some(count.progress.clone());
                if complete {
                    scan.counted = self.settle_guard(count).await?;
                    self.read_clock().await?;
                    scan.progress.count = None;
                    scan.progress.start_time = self.now;
                    self.begin_keys(scan);
                }
            }
            Phase::Keys(pages) if pages.is_done() => {
                let uploads = scan.covers.iter().any(|(_, kind)| *kind == ActionKind::AbortMultipartUpload);
                scan.phase = if uploads { Phase::Uploads { page: None, pages: 0 } } else { Phase::Finish };
            }
            Phase::Keys(pages) => {
                let bare = !needs_attributes(&self.bucket, &self.policy);
                let (histories, rest) = pages.next(&store.bare_if(bare), &self.bucket).await?;
                let listed = count(histories.iter().map(|history| history.entries.len()).sum::<usize>());
                let findings = self.expire(histories, Duration::ZERO).await?;
                self.conclude(&lane, &findings).await?;
                let progress = &mut scan.progress;
                progress.versions += listed;
                progress.due += findings.due;
                progress.unconditional += findings.unconditional;
                progress.doubtful_keys += findings.doubtful;
                progress.checkpoint.clone_from(rest.after());
                scan.next_due = earliest([scan.next_due, findings.next_due]);
                *pages = rest;
            }
            Phase::Uploads { page, pages } => {
                let listing = store.uploads(&self.bucket, None, page.as_deref()).await?;
                if listing.next.is_some() && (listing.next == *page || *pages >= MAX_UPLOAD_PAGES) {
                    return Err(StoreError::new(ErrorKind::BadResponse, "the listing of uploads does not end").into());
                }
                let findings = self.abort(listing.uploads).await?;
                self.conclude(&lane, &findings).await?;
                scan.next_due = earliest([scan.next_due, findings.next_due]);
                scan.phase = match listing.next {
                    Some(next) => Phase::Uploads { page: Some(next), pages: *pages + 1 },
                    None => Phase::Finish,
                };
            }
            Phase::Finish => return Ok(true),
        }
        Ok(false)
    }

    fn finish_scan(&mut self, scan: Scan) {
        let Scan { progress, covers, next_due, .. } = scan;
        for id in &covers {
            self.book.update(*id, |action| {
                action.status.last_scan_time = Some(progress.start_time);
                action.status.bootstrap_complete = true;
            });
        }
        let took = self.now.duration_since(progress.start_time).unsigned_abs();
        let rest = if self.spec.dry_run { took.saturating_mul(DRY_RUN_REST) } else { Duration::ZERO };
        self.rest_until = later(self.now, rest.max(MIN_REST));
        let status = &mut self.book.status;
        status.scan = None;
        if covers.len() < self.active.actions().len() {
            return;
        }
        if self.spec.dry_run {
            status.next_due_time = next_due;
        }
        status.retries.retain(|retry| self.holds.values().any(|hold| hold.has(&retry.key)));
        status.held_as_unconditional = progress.unconditional;
        status.scanned_generation = Some(progress.generation);
        if !progress.requested_at.is_empty() {
            status.last_handled_requested_at = progress.requested_at;
        }
        status.last_scan = Some(ScanSummary {
            start_time: progress.start_time,
            completion_time: self.context.control.now(),
            versions: progress.versions,
            due_versions: progress.due.versions,
            due_bytes: progress.due.bytes,
            doubtful_keys: progress.doubtful_keys,
        });
    }
}
