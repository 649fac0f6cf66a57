//! Does a part of another replica's pass, on the ranges that it has lent.

use tracing::{Instrument, info, info_span};

use super::copy::CopyHandler;
use super::drain;
use super::fence::native_rules;
use super::open::open_report;
use super::pass::PassRunner;
use super::pass::loans::{Order, basis_of};
use super::{Job, Route, Stop, Task};
use crate::api::decommission::{BucketStatus, Pass, Progress, SourceCheck, Stage};
use crate::core::migration::claim::Claim;
use crate::core::migration::verified::CutoverRecord;
use crate::engine::FenceError;
use crate::engine::control::Context;
use crate::engine::sharing::Reporter;
use crate::engine::supervisor::TaskFailure;

/// The job's status is the lender's, as stored after the offer was made.
pub async fn help(context: Context, mut job: Job) -> Result<(), TaskFailure> {
    let loan = context.sharing.loan().cloned().ok_or(TaskFailure::Behind)?;
    let order: Order = serde_json::from_str(loan.order()).map_err(|_| TaskFailure::Behind)?;
    if !job.status.lent.iter().any(|name| name == loan.name()) {
        return Err(TaskFailure::Behind);
    }
    job.status = with_own_accounts(job.status);
    let begun = job.status.clone();
    let sink = Reporter::sink(&loan, move |status| report(status, &begun));
    let span = info_span!("move", resource = context.resource(), bucket = job.status.name, stage = ?order.stage);
    let task = Task::new(context, job, sink.clone());
    let working = async {
        match Box::pin(work(&task, order)).await {
            Ok(pass) => pass.tally.log("ranges returned"),
            Err(Stop::Failed(error)) => info!(%error, "ranges returned early"),
            Err(_) => info!("ranges returned early"),
        }
    };
    sink.drive(working.instrument(span)).await
}

async fn work(task: &Task, Order { basis, stage, left }: Order) -> Result<Pass, Stop> {
    let Task { job, tracker, .. } = task;
    let claim = job.status.claim.as_deref().and_then(Claim::parse).ok_or(FenceError::Changed)?;
    let (source, target, report) = tokio::try_join!(
        biased;
        job.source.bucket(&job.status.name),
        job.target.bucket(&job.status.target_name),
        open_report(task, &claim.id),
    )?;
    let rules = native_rules(job, &source, &target).await?;
    let route = &Route::new(task, (&claim.id, claim.state), [source, target], rules, report);
    if basis_of(route) != basis {
        return Err(FenceError::Changed.into());
    }
    let pass = Pass { stage, left, ..Pass::default() };
    tracker.update(|status| status.pass = Some(pass.clone()));
    match stage {
        Stage::Copy => PassRunner { route, handler: &CopyHandler::new(route) }.help(pass).await,
        Stage::Drain => drain::help(route, pass).await,
        Stage::Plan | Stage::Cutover => Err(FenceError::Changed.into()),
    }
}

/// What the lender adds up begins at nothing.
fn with_own_accounts(status: BucketStatus) -> BucketStatus {
    let Progress { total_versions, expired_versions, .. } = status.progress.clone().unwrap_or_default();
    let nothing_removed = |check: SourceCheck| SourceCheck {
        left: check.left.as_ref().map(|_| CutoverRecord::default().to_string()),
        ..check
    };
    BucketStatus {
        progress: Some(Progress { total_versions, expired_versions, ..Progress::default() }),
        source_check: status.source_check.map(nothing_removed),
        pass: None,
        uploading: Vec::new(),
        quiet_time: None,
        write_lifetime_seconds: None,
        ..status
    }
}

/// What has come about since the helper began.
fn report(status: &BucketStatus, begun: &BucketStatus) -> BucketStatus {
    let inherited = begun.source_check.as_ref().map_or(&[][..], |check| &check.removing);
    let removals = |check: &SourceCheck| SourceCheck {
        left: check.left.clone(),
        removing: check.removing.iter().filter(|item| inherited.binary_search(item).is_err()).cloned().collect(),
        ..SourceCheck::default()
    };
    BucketStatus {
        pass: status.pass.clone(),
        progress: status.progress.clone(),
        findings: status.findings.iter().filter(|finding| !begun.findings.contains(finding)).cloned().collect(),
        source_check: status.source_check.as_ref().map(removals),
        uploading: status.uploading.clone(),
        quiet_time: status.quiet_time,
        write_lifetime_seconds: status.write_lifetime_seconds,
        ..BucketStatus::default()
    }
}
