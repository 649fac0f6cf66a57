//! Scans and expires the ranges that another replica has lent, until a key fails or its share of the guard is spent.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use tracing::{Instrument, info, info_span};

use super::Options;
use super::bucket::BucketView;
use super::error::TurnError;
use super::guard::Guard;
use super::ledger::Ledger;
use super::loans::{Order, Report, basis_of};
use super::pages::Pages;
use super::schedule::{ScanSchedule, earliest};
use super::sender::Sender;
use super::task::Task;
use super::visit::Visitor;
use crate::api::policy::PolicySpec;
use crate::api::policy_status::{ActionStatus, Backlog, Clearance, PolicyStatus, ScanProgress};
use crate::core::lifecycle::{Permits, Policy};
use crate::engine::FenceError;
use crate::engine::control::{Borrowed, Context, Health, StatusSink};
use crate::engine::deleter::Pool;
use crate::engine::sharing::Reporter;
use crate::engine::supervisor::TaskFailure;
use crate::engine::walk::Walk;

/// Bounds on the keys of each of Pending's lists that go to the lender, which must fit a Lease's annotations.
const REPORTED_KEYS: usize = 1000;
const REPORTED_BYTES: usize = 64 << 10;
const TIME_BYTES: usize = 32;
const RETRY: Duration = Duration::from_secs(1);

/// `status` is the lender's, as it is stored.
pub async fn help(context: Context, spec: PolicySpec, status: PolicyStatus, store: Pool) -> Result<(), TaskFailure> {
    let loan = context.sharing.loan().cloned().ok_or(TaskFailure::Behind)?;
    let order: Order = serde_json::from_str(loan.order()).map_err(|_| TaskFailure::Behind)?;
    let policy = Policy::compile(&spec).map_err(|_| TaskFailure::Behind)?.with_cutover(status.cutover_time);
    let generation = context.fence.subject.as_ref().map_or(0, |(_, generation)| *generation);
    let (store, now) = (store.until(context.cancel.clone()), context.control.now());
    let span = info_span!("expiry", policy = context.resource(), pool = store.name(), bucket = spec.bucket);
    let sender = &mut Sender::new(Options::default().executor(&context, &store, &spec, generation));
    let schedule = schedule(&spec, policy, status, generation, &order);
    let bucket = BucketView::new(store, spec.bucket.clone(), now);
    let task = &mut Task::new(context, spec, bucket, schedule);
    task.pending.set_room(REPORTED_KEYS);
    let sink = Reporter::sink(&loan, Report::clone);
    let working = async {
        let (guard, mut report) = (&mut Guard::default(), Report { left: order.left.clone(), ..Report::default() });
        let ended = scan(&mut Visitor { task, guard, sender }, &order, &*loan, &mut report, &*sink).await;
        sink.publish(with_deeds(report, task), Health::starting());
        // No later look can find a loss again, so the helper stays until its blocker is stored.
        while sender.report_losses(&mut task.blockers).await.is_err()
            && task.context.cancel.lease_alone().sleep(RETRY).await.is_ok()
        {
            drop(task.blockers.refresh().await);
        }
        info!(early = ?ended.err(), "ranges returned");
    };
    sink.drive(Box::pin(working.instrument(span))).await
}

fn schedule(spec: &PolicySpec, policy: Policy, status: PolicyStatus, generation: i64, order: &Order) -> ScanSchedule {
    let (scan, held_as_unconditional) = (Some(ScanProgress::default()), Backlog::default());
    let mut schedule =
        ScanSchedule::new(spec, policy, PolicyStatus { scan, held_as_unconditional, ..status }, generation);
    for (at, action) in schedule.actions.iter_mut().enumerate() {
        (action.status, action.log.follows) = (ActionStatus::default(), order.logged.contains(&at));
    }
    let cleared = order.cleared.iter().filter_map(|rule| rule.parse().ok()).collect();
    let mut permits = Permits { cleared, ..Permits::default() };
    for (terms, share) in &order.terms {
        let Ok(rule) = terms.rule_hash.parse() else { continue };
        permits.terms.insert(rule, Clearance { expired: 0, expired_since_time: None, ..terms.clone() });
        let whole = permits.room(rule, &spec.guard, terms.count_time).unwrap_or_default();
        permits.reserved.insert(rule, whole - share);
    }
    schedule.set_permits(permits);
    schedule
}

async fn scan(
    visitor: &mut Visitor<'_>,
    order: &Order,
    loan: &dyn Borrowed,
    report: &mut Report,
    sink: &dyn StatusSink<Report>,
) -> Result<(), TurnError> {
    let pages = &mut Pages::new(Walk::new(order.prefixes.clone()).only(&order.left));
    let context = visitor.task.context.clone();
    while !pages.walk().is_done() && !loan.is_wanted() {
        let _turn = context.cancel.race(context.control.admit()).await?;
        visitor.refresh_bucket().await?;
        if basis_of(visitor.task) != order.basis {
            return Err(FenceError::Changed.into());
        }
        let mut ledger = Ledger { pages, progress: &mut report.progress, next_due: &mut report.next_due };
        let batch = ledger.visit(visitor).await?;
        if !batch.visited.failed.is_empty() {
            return Ok(());
        }
        ledger.pass(batch, &[]);
        (report.progress.checkpoint, report.progress.left, report.left) = (None, Vec::new(), pages.walk().left());
        sink.publish(with_deeds(report.clone(), visitor.task), Health::starting());
    }
    if pages.walk().is_done() {
        report.left.clear();
    }
    Ok(())
}

fn with_deeds(report: Report, Task { schedule, pending, .. }: &Task) -> Report {
    let position: BTreeMap<_, _> = schedule.actions.iter().enumerate().map(|(at, it)| (it.rule.id(), at)).collect();
    let mut actions: Vec<_> = schedule.actions.iter().map(|action| (action.status.clone(), action.reach)).collect();
    let mut keys = BTreeSet::new();
    for (list, is_hint) in [(&pending.keys, false), (&pending.hints, true)] {
        let soonest: BTreeSet<_> = list.all().map(|(key, time, action)| (time, key, position[&action])).collect();
        let mut bytes = 0;
        for (time, key, at) in soonest {
            bytes += key.weight() + TIME_BYTES;
            if bytes <= REPORTED_BYTES {
                keys.insert((time, key.key.clone(), at, is_hint));
            } else if !is_hint {
                actions[at].1 = earliest([actions[at].1, Some(time)]);
            }
        }
    }
    Report {
        actions: actions.into_iter().enumerate().filter(|(_, action)| *action != Default::default()).collect(),
        pending: keys,
        spent: schedule.permits.spent.iter().map(|(rule, spent)| (rule.to_string(), *spent)).collect(),
        ..report
    }
}
