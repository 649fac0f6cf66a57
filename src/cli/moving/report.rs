//! Where a move stands, as JSON and as text.

use std::path::PathBuf;

use serde::Serialize;

use super::Args;
use crate::api::decommission::{BucketStatus, DecommissionStatus, MovePhase};
use crate::cli::output::{self, bytes, count, printable, table};
use crate::cli::standalone::{self, Blocker, describe_blockers, reworded};
use crate::engine::control::State;
use crate::standalone::moving::Move;

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Report {
    pub state: State,
    reason: String,
    message: String,
    /// All that the source held at the last look is on the target.
    copied: bool,
    /// The source holds nothing.
    drained: bool,
    #[serde(flatten)]
    pub status: DecommissionStatus,
    blockers: Vec<Blocker>,
    state_dir: PathBuf,
}

impl Report {
    pub fn of(running: &Move) -> anyhow::Result<Self> {
        let (mut status, summary) = running.summary();
        for bucket in &mut status.buckets {
            bucket.message = reworded(&bucket.message);
            bucket.findings.iter_mut().for_each(|finding| finding.message = reworded(&finding.message));
        }
        status.findings.iter_mut().for_each(|finding| finding.message = reworded(&finding.message));
        Ok(Self {
            state: summary.health.state,
            reason: summary.health.reason.to_string(),
            message: reworded(&summary.health.message),
            copied: summary.copied.state == State::Ready,
            drained: summary.drained.state == State::Ready,
            status,
            blockers: standalone::blockers(&running.folder, |spec| running.has_bucket(&spec.bucket))?,
            state_dir: running.folder.path.clone(),
        })
    }

    pub fn text(&self, args: &Args) -> anyhow::Result<String> {
        if args.output.is_json() {
            return if args.keeps_going() { output::to_json_line(self) } else { output::to_json(self) };
        }
        let DecommissionStatus { buckets, findings, bucket_count, phase, .. } = &self.status;
        let mut text = table(["BUCKET", "PHASE", "VERSIONS", "SIZE", "COPIED", "REMOVED"], buckets.iter().map(row));
        if *bucket_count > buckets.len() as i64 {
            text += &format!("and {} more\n", bucket_count - buckets.len() as i64);
        }
        for finding in findings.iter().filter(|finding| *phase != MovePhase::Complete || finding.name.is_of_settings())
        {
            let effect = finding.stops.map_or("informs".to_owned(), |stage| format!("stops {stage:?} unless accepted"));
            let head = format!("Finding {:?} ({effect}): bucket {}", finding.name, finding.bucket);
            text += &format!("\n{}\n  {}\n", printable(&head), printable(&finding.message));
        }
        if buckets.iter().any(|bucket| bucket.lifecycle_policy.is_some() && bucket.lifecycle_to_carry.is_none()) {
            text += &format!(
                "\nThe source's lifecycle rules, as policies for `sluice expire`: {:?}\n",
                self.state_dir.join("lifecycle")
            );
        }
        text += &describe_blockers(&self.blockers, &self.state_dir);
        Ok(text + &format!("\n{phase:?}: {}\n", printable(&self.message)))
    }
}

fn row(bucket: &BucketStatus) -> [String; 6] {
    let (progress, name) = (bucket.progress.clone().unwrap_or_default(), &bucket.name);
    let number = |number: i64| count(number.unsigned_abs());
    [
        if *name == bucket.target_name { name.clone() } else { format!("{name} -> {}", bucket.target_name) },
        format!("{:?}", bucket.phase),
        number(progress.total_versions),
        bytes(progress.total_bytes.unsigned_abs()),
        number(progress.copied_versions),
        number(progress.removed_versions),
    ]
}
