//! Lends ranges of a scan to other replicas, each with a share of what the guard allows, and adds up what they report.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::ledger::Ledger;
use super::pending::KeyRef;
use super::schedule::earliest;
use super::task::Task;
use crate::api::KeySpan;
use crate::api::policy_status::{ActionStatus, Backlog, Clearance, ScanProgress};
use crate::cancel::Cancelled;
use crate::core::lifecycle::{RuleHash, later};
use crate::engine::control::{Lender, Loan, Standing};
use crate::engine::sharing::{LOOK_GAP, Lending, Lent, basis};

/// No range is lent in which a key needs a look within this time.
const SOON: Duration = Duration::from_secs(60);

#[derive(Serialize, Deserialize)]
pub struct Order {
    pub basis: String,
    pub left: Vec<KeySpan>,
    pub prefixes: Vec<String>,
    pub cleared: Vec<String>,
    /// Each rule's terms, and how many versions the helper may take under them.
    pub terms: Vec<(Clearance, i64)>,
    /// The positions of the actions whose work the change log finds.
    pub logged: Vec<usize>,
}

/// All since the helper began.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Report {
    pub left: Vec<KeySpan>,
    pub progress: ScanProgress,
    pub next_due: Option<Timestamp>,
    /// By position: an action's counts, and when the first of its keys falls due that `pending` has no room for.
    pub actions: BTreeMap<usize, (ActionStatus, Option<Timestamp>)>,
    /// The keys that need a look soonest: when, for the action at which position, and whether it is only a hint.
    pub pending: BTreeSet<(Timestamp, String, usize, bool)>,
    /// By rule, the versions that it has taken of its share.
    pub spent: BTreeMap<String, i64>,
}

pub fn basis_of(Task { context, bucket, schedule, .. }: &Task) -> String {
    basis((&context.fence, &bucket.settings, schedule.status.cutover_time))
}

#[derive(Default)]
struct Work {
    shares: BTreeMap<RuleHash, i64>,
    last: Report,
}

#[derive(Default)]
pub struct Loans {
    lending: Lending<Work>,
}

/// Whether each key's fate is decided, and its delete is sent, with nothing but that key and the store.
fn is_lendable(task: &Task) -> bool {
    task.refusals.is_none() && task.spec.locations().next().is_none() && !task.schedule.policy.needs_listing()
}

impl Loans {
    pub fn is_empty(&self) -> bool {
        self.lending.out.is_empty()
    }

    /// Between two batches. `due` is what the guard's count has found.
    pub async fn tend(&mut self, task: &mut Task, ledger: &mut Ledger<'_>, due: i64) -> Result<(), Cancelled> {
        let Some(lender) = task.context.sharing.lender().cloned() else { return Ok(()) };
        if !self.lending.out.is_empty() && !self.lending.takes_look() {
            return Ok(());
        }
        let wanted = std::mem::take(&mut task.wanted_back);
        let is_wanted = |span: &KeySpan| wanted.iter().any(|wanted| span.meet(wanted).is_some());
        self.lending.want_back(|work| work.last.left.iter().any(is_wanted));
        if ledger.pages.walk().is_done() && !self.lending.out.iter().any(|lent| lent.is_wanted) {
            let settled = self.lending.out.iter_mut().filter(|lent| lent.offered.elapsed() >= LOOK_GAP);
            settled.min_by_key(|lent| lent.is_held).into_iter().for_each(|lent| lent.is_wanted = true);
        }
        let had = self.lending.out.len();
        for (at, loan) in self.lending.look(&*lender).await {
            self.note(at, &loan, &*lender, task, Some(ledger)).await;
        }
        // What has just come back gets a batch here first, which is where any key lies that its helper could not do.
        if self.lending.out.len() == had && self.lending.may_lend() && is_lendable(task) {
            let last = task.schedule.status.last_scan.as_ref().map_or(0, |scan| scan.versions);
            let free = lender.helpers(ledger.progress.versions.max(last).max(due)).saturating_sub(had);
            for parts in (2..=free + 1).rev() {
                self.lend(parts, &*lender, task, ledger).await;
            }
        }
        task.context.cancel.check()
    }

    /// With no ledger the scan has ended, and only what the helpers have deleted still counts.
    pub async fn take_back(&mut self, task: &mut Task, mut ledger: Option<Ledger<'_>>) -> Result<(), Cancelled> {
        let Some(lender) = task.context.sharing.lender().cloned() else { return Ok(()) };
        for (at, loan) in self.lending.take_back(&*lender).await {
            self.note(at, &loan?, &*lender, task, ledger.as_mut()).await;
        }
        Ok(())
    }

    /// Offers one in so many parts of the ranges that are left here, and of each rule's allowance.
    async fn lend(&mut self, parts: usize, lender: &dyn Lender, task: &mut Task, ledger: &mut Ledger<'_>) {
        let held = task.holds.values().flat_map(|hold| &hold.keys).map(|key| &*key.key);
        let soon = task.pending.keys.due(later(task.bucket.now, SOON)).map(|key| &*key.key);
        let (own_keys, mut walk): (Vec<_>, _) =
            (task.blockers.keys().chain(held).chain(soon).collect(), ledger.pages.walk().clone());
        let left = walk.give_up(parts, |span| !own_keys.iter().any(|key| span.holds(key)));
        if left.is_empty() {
            return;
        }
        *ledger.pages.walk_mut() = walk;
        let (permits, actions) = (&task.schedule.permits, task.schedule.actions.iter().enumerate());
        let share =
            |rule| permits.room(rule, &task.spec.guard, task.bucket.now).unwrap_or_default().max(0) / parts as i64;
        let shares: BTreeMap<_, _> = permits.terms.keys().map(|rule| (*rule, share(*rule))).collect();
        let order = Order {
            basis: basis_of(task),
            left: left.clone(),
            prefixes: ledger.pages.walk().prefixes(),
            cleared: permits.cleared.iter().map(ToString::to_string).collect(),
            terms: permits.terms.values().cloned().zip(shares.values().copied()).collect(),
            logged: actions.filter(|(_, action)| action.log.follows).map(|(at, _)| at).collect(),
        };
        let (name, last) = (lender.new_name(), Report { left, ..Report::default() });
        tracing::info!(lease = name, "ranges offered");
        self.lending.offer(lender, name, serde_json::json!(order).to_string(), Work { shares, last }).await;
        self.account(task);
    }

    async fn note(
        &mut self,
        at: usize,
        loan: &Loan,
        lender: &dyn Lender,
        task: &mut Task,
        mut ledger: Option<&mut Ledger<'_>>,
    ) {
        let lent = &mut self.lending.out[at].work;
        if let Some(report) = loan.report::<Report>() {
            let before = std::mem::replace(&mut lent.last, report);
            add_deeds(task, &before, &lent.last);
            if let Some(ledger) = &mut ledger {
                ledger.add(&gain(&before.progress, &lent.last.progress));
                *ledger.next_due = earliest([*ledger.next_due, lent.last.next_due]);
            }
        }
        if loan.standing == Standing::Returned {
            let is_done = lent.last.left.is_empty();
            let Lent { name, work: Work { last, .. }, .. } = self.lending.close(at, is_done);
            if let Some(ledger) = ledger.as_mut().filter(|_| !is_done) {
                ledger.pages.walk_mut().add(&last.left);
            }
            lender.forget(&name).await;
        }
        self.account(task);
        ledger.into_iter().for_each(|ledger| ledger.mark(&task.lent));
    }

    fn account(&self, task: &mut Task) {
        task.lent = self.lending.out.iter().flat_map(|lent| lent.work.last.left.clone()).collect();
        let reserved = &mut task.schedule.permits.reserved;
        reserved.clear();
        for Work { shares, last } in self.lending.out.iter().map(|lent| &lent.work) {
            for (rule, share) in shares {
                let spent = last.spent.get(&rule.to_string()).copied().unwrap_or_default();
                *reserved.entry(*rule).or_default() += (share - spent).max(0);
            }
        }
    }
}

fn gain(before: &ScanProgress, now: &ScanProgress) -> ScanProgress {
    let less = |now: Backlog, before: Backlog| Backlog {
        versions: now.versions - before.versions,
        bytes: now.bytes - before.bytes,
        ..now
    };
    ScanProgress {
        versions: now.versions - before.versions,
        due: less(now.due, before.due),
        unconditional: less(now.unconditional, before.unconditional),
        doubtful_keys: now.doubtful_keys - before.doubtful_keys,
        ..ScanProgress::default()
    }
}

fn add_deeds(task: &mut Task, before: &Report, now: &Report) {
    for (time, key, at, is_hint) in now.pending.difference(&before.pending) {
        let Some(action) = task.schedule.actions.get(*at).map(|action| action.rule.id()) else { continue };
        let key = KeyRef::history(key);
        if *is_hint { task.hint(key, *time, action) } else { task.look_again(key, *time, action) }
    }
    let Task { schedule, bucket, .. } = task;
    for (at, (counts, reach)) in &now.actions {
        let Some(action) = schedule.actions.get_mut(*at) else { continue };
        let (status, old) =
            (&mut action.status, before.actions.get(at).map(|(old, _)| old.clone()).unwrap_or_default());
        status.evaluated += counts.evaluated - old.evaluated;
        status.expired += counts.expired - old.expired;
        status.expired_bytes = status.expired_bytes.saturating_add(counts.expired_bytes - old.expired_bytes);
        status.skipped_object_lock += counts.skipped_object_lock - old.skipped_object_lock;
        status.skipped_replication += counts.skipped_replication - old.skipped_replication;
        status.errors += counts.errors - old.errors;
        action.reach = earliest([action.reach, *reach]);
    }
    for (rule, spent) in &now.spent {
        if let Ok(hash) = rule.parse() {
            schedule.permits.spend(hash, spent - before.spent.get(rule).copied().unwrap_or_default(), bucket.now);
        }
    }
}
