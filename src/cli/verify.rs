//! `sluice verify`: compares a move's target with its source, or with its report.

use anyhow::{Context, anyhow, bail};
use serde::Serialize;

use super::CheckFailed;
use super::cluster::{ClusterArgs, Session};
use super::output::{self, OutputArgs, count, plural, printable};
use super::pool::connect;
use crate::api::decommission::{BucketStatus, DecommissionSpec, MovePhase, PoolDecommission, Stage, Verify};
use crate::core::migration::claim::{Claim, State};
use crate::engine::comparison::{Comparison, Extent, Findings};
use crate::engine::moves::report::{Report, copied_name};
use crate::engine::moves::terms;

#[derive(clap::Args)]
pub struct Args {
    /// The PoolDecommission
    #[arg(value_name = "MOVE")]
    name: String,
    /// Compare ETags where they prove the bytes, and read only the rest
    #[arg(long)]
    checksum: bool,
    #[command(flatten)]
    output: OutputArgs,
    #[command(flatten)]
    cluster: ClusterArgs,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Checked {
    bucket: String,
    compared_with: &'static str,
    #[serde(flatten)]
    findings: Findings,
}

pub async fn run(args: &Args) -> anyhow::Result<()> {
    let session = args.cluster.connect().await?;
    let resource: PoolDecommission = session.get(&args.name).await?;
    let buckets = session.buckets_of(&resource).await?;
    if buckets.is_empty() {
        bail!("move {} has not begun", args.name);
    }
    let how = if args.checksum { Verify::Checksum } else { Verify::ReadBack };
    let mut checked = Vec::new();
    for bucket in &buckets {
        let outcome = check(&session, &resource.spec, bucket, how).await;
        checked.push(outcome.with_context(|| format!("bucket {}", bucket.name))?);
    }
    let shown = args.output.show(&serde_json::json!({"buckets": checked}), |_| checked.iter().map(describe).collect());
    // A closed pipe must not turn a difference into a success.
    match checked.iter().map(|bucket| bucket.findings.different_keys).sum() {
        0 => shown,
        keys => Err(CheckFailed(format!("the target differs in {}", plural(keys, "key"))).into()),
    }
}

async fn check(
    session: &Session,
    spec: &DecommissionSpec,
    bucket: &BucketStatus,
    how: Verify,
) -> anyhow::Result<Checked> {
    let claim = bucket.claim.as_deref().and_then(Claim::parse).context("nothing has been copied yet")?;
    let removed = bucket.progress.as_ref().is_some_and(|progress| progress.removed_versions > 0);
    let draining = claim.state == State::Done
        || removed
        || (claim.state == State::CutOver && spec.stage_of(&bucket.name) == Stage::Drain);
    if bucket.phase == MovePhase::Complete && spec.report.is_none() {
        bail!("the source is drained and the move has no spec.report, so there is nothing to compare the target with");
    }
    let from = connect(session, &spec.source_pool_ref.name).await;
    let to = connect(session, &spec.target_pool_ref.name).await?;
    let bar = output::progress(&format!("Comparing {}", bucket.name), None);
    let target = to.bucket(&bucket.target_name).await?;
    // A drained pool may have been switched off, so the target stands in for it.
    let has_source = bucket.phase != MovePhase::Complete;
    let from = if has_source { from? } else { to.clone() };
    let source = if has_source { from.bucket(&bucket.name).await? } else { target.clone() };
    let terms = terms(&claim.id, (&*from, &source), (&*to, &target), spec, bucket);
    let progress = &|entries: usize| bar.inc(entries as u64);
    let comparison = Comparison { from: &*from, source, to: &*to, target, terms, how, progress };
    let mut findings = Findings::default();
    if has_source {
        let extent = match claim.state {
            _ if draining => Extent::Draining,
            State::Copying => Extent::Copying,
            _ => Extent::CutOver,
        };
        comparison.with_source(extent, &mut findings).await.map_err(|trouble| anyhow!("{trouble}"))?;
    }
    let location = spec.report.as_ref().filter(|_| draining);
    if let Some(location) = location {
        let store = connect(session, &location.pool_ref.name).await?;
        let report = Report::open(store, location, &bucket.name, &claim.id).await?;
        let parts = comparison.with_report(&report, &mut findings).await.map_err(|trouble| anyhow!("{trouble}"))?;
        if parts < bucket.report_parts.unsigned_abs() {
            bail!("the report is not whole: {} is missing or empty", copied_name(parts));
        }
        if parts == 0 && bucket.progress.as_ref().is_some_and(|progress| progress.copied_versions > 0) {
            bail!("the report has no records; it was deleted, or spec.report was set after Cutover");
        }
    }
    let compared_with = match (has_source, location) {
        (true, Some(_)) => "the source and the report",
        (true, None) => "the source",
        (false, _) => "the report",
    };
    Ok(Checked { bucket: bucket.name.clone(), compared_with, findings })
}

fn describe(Checked { bucket, compared_with, findings }: &Checked) -> String {
    let mut text = format!(
        "{bucket}: {} versions and markers compared with {compared_with}; {} different\n",
        count(findings.entries),
        plural(findings.different_keys, "key")
    );
    if findings.accepted_versions > 0 {
        text += &format!(
            "  {} went with no copy, which clients had deleted or replaced\n",
            plural(findings.accepted_versions, "version")
        );
    }
    for difference in &findings.differences {
        text += &format!("  {}: {}\n", printable(&difference.key), printable(&difference.problem));
    }
    text
}
