//! What `move` and `expire` share: their state folder, their stores, and how they show blockers.

use std::path::{Path, PathBuf};

use anyhow::Context;
use kube::ResourceExt;
use serde::Serialize;
use sha2::{Digest, Sha256};

use super::output::{self, printable};
use crate::api::blocker::{BlockerReason, BlockerSpec, LifecycleBlocker, Phase, Resolution};
use crate::api::probe::{Answers, Probe, Scratch};
use crate::engine::deleter::Pool;
use crate::standalone::Folder;
use crate::standalone::blockers::BlockerFile;
use crate::store::s3::{self, Connection};
use crate::store::{Limiter, Limits};

/// The screen has the warnings, and JSON lines would tear it.
pub const LOG_FILTER: &str = "error";

/// The engine's messages name a resource's fields, and these commands have flags.
const WORDING: [(&str, &str); 28] = [
    ("set spec.identities to Copy", "give --identities"),
    ("the LifecyclePolicy in status.lifecyclePolicy", "the state folder's lifecycle/BUCKET.yaml with `sluice expire`"),
    ("the pool names no SeaweedFS filer", "its filer is not named; give --to-filer or --from-filer"),
    ("The log has the rest", "RUST_LOG=warn shows the rest"),
    ("spec.stage to Plan", "--stage plan"),
    ("spec.stage to Copy", "--stage copy"),
    ("spec.stage to Cutover", "--stage cutover"),
    ("spec.stage to Drain", "--stage drain"),
    ("spec.stage", "--stage"),
    ("spec.acceptFindings", "--accept"),
    ("spec.rollBack", "--roll-back"),
    ("spec.bucketConfig", "--bucket-config"),
    ("spec.routeBucket", "--route-bucket"),
    ("the first of spec.changeLog.filers", "the filer that is named"),
    ("in the source pool's spec.changeLog", "with --from-filer"),
    ("run `sluice release`", "run `sluice move --release` (for an operator's move, `sluice release`)"),
    ("Set resolution to Retry", "Answer with `sluice blockers retry`"),
    ("settleTime", "--settle-time"),
    ("Read status.findings", "Read the findings"),
    ("set resolution to Retry", "answer with `sluice blockers retry`"),
    ("set resolution to Resume", "answer with `sluice blockers resume`"),
    ("Set resolution to Resume", "Answer with `sluice blockers resume`"),
    ("`kubectl edit lifecycleblocker ", "the blocker `"),
    ("LifecycleBlocker ", "Blocker "),
    ("delete the PoolDecommission", "run with --release"),
    ("Delete this PoolDecommission", "Give this move up"),
    ("with `sluice release`", "with `sluice move --release`, or an operator's with `sluice release`"),
    (" in lastError", " below"),
];

pub fn reworded(message: &str) -> String {
    WORDING.iter().fold(message.to_owned(), |message, (theirs, ours)| message.replace(theirs, ours))
}

#[derive(clap::Args)]
pub struct Args {
    /// Where to keep checkpoints, blockers and the audit log [default: under ~/.local/state/sluice]
    #[arg(long, value_name = "DIR", env = "SLUICE_STATE_DIR")]
    state_dir: Option<PathBuf>,
    /// The most requests at once to each store [default: from 32 to 256, as many as help]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=1024))]
    concurrency: Option<u16>,
    /// Go by the kind of each store, and do not try it out in a scratch bucket first
    #[arg(long)]
    no_probe: bool,
}

/// Where programs keep state that is not worth a backup.
pub fn state_home() -> anyhow::Result<PathBuf> {
    let named = std::env::var_os("XDG_STATE_HOME").filter(|home| !home.is_empty()).map(PathBuf::from);
    let home = named.or_else(|| Some(std::env::home_dir()?.join(".local/state")));
    Ok(home.context("there is no home folder; give --state-dir")?.join("sluice"))
}

impl Args {
    /// The same `job` gives the same folder.
    pub fn folder(&self, command: &str, job: &str) -> anyhow::Result<Folder> {
        let own = || anyhow::Ok(state_home()?.join(command).join(hex::encode(&Sha256::digest(job)[..6])));
        Folder::open(&self.state_dir.clone().map_or_else(own, Ok)?, job)
    }

    /// A store that may be written to is probed first, as an operator would.
    pub async fn connect(&self, connection: Connection, will_write: bool) -> anyhow::Result<Pool> {
        let scratch = Scratch { enabled: Some(will_write && !self.no_probe), ..Scratch::default() };
        let place = format!("cannot use {}", connection.endpoint);
        let mut probed = s3::probe(connection.clone(), &scratch, Answers::default()).await;
        if probed.was_cut_short {
            probed = s3::probe(connection.clone(), &scratch, probed.probe.answers).await;
        }
        let Probe { answers, message, .. } = probed.probe;
        anyhow::ensure!(!probed.was_cut_short, "{place}: {message}");
        if scratch.enabled == Some(true) && !message.is_empty() {
            output::warn(format_args!("{} was not tried out, so its kind decides: {message}", connection.endpoint));
        }
        if let Some(why) = answers.hazard() {
            anyhow::bail!("{place}: {why}");
        }
        let limiter = Limiter::new(Limits::of(self.concurrency.map(usize::from)));
        s3::connect(connection, &answers, limiter).await.map(Pool::new).context(place)
    }
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Blocker {
    name: String,
    phase: Phase,
    reason: BlockerReason,
    bucket: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    key: Option<String>,
    resolution: Resolution,
    retry_count: i32,
    message: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    last_error: String,
}

/// The open and the quarantined ones.
pub fn blockers(folder: &Folder, is_ours: impl Fn(&BlockerSpec) -> bool) -> anyhow::Result<Vec<Blocker>> {
    let shown = |blocker: LifecycleBlocker| {
        let (name, status) = (blocker.name_any(), blocker.status.unwrap_or_default());
        Blocker {
            name,
            phase: status.phase,
            reason: blocker.spec.reason,
            bucket: blocker.spec.bucket,
            key: blocker.spec.key,
            resolution: status.resolution,
            retry_count: status.retry_count,
            message: reworded(&status.message),
            last_error: status.last_error,
        }
    };
    let all = BlockerFile::all_in(&folder.path)?.into_iter().map(|(_, blocker)| blocker);
    Ok(all.filter(|blocker| blocker.phase() != Phase::Resolved && is_ours(&blocker.spec)).map(shown).collect())
}

pub fn describe_blockers(blockers: &[Blocker], folder: &Path) -> String {
    let mut text = String::new();
    for Blocker { name, phase, reason, bucket, key, message, last_error, .. } in blockers {
        let key = key.as_ref().map(|key| format!(", key {key:?}")).unwrap_or_default();
        text += &format!("\n{}\n", printable(&format!("Blocker {name} ({phase:?}, {reason:?}): bucket {bucket}{key}")));
        for line in [message, last_error].into_iter().filter(|line| !line.is_empty()) {
            text += &format!("  {}\n", printable(line));
        }
    }
    if !blockers.is_empty() {
        text += &format!("\nTo answer: sluice blockers retry|resume|quarantine NAME --state-dir {folder:?}\n");
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn advice_names_flags_and_no_resource() {
        assert_eq!(
            reworded("Set spec.stage to Drain. See `kubectl edit lifecycleblocker a`. List it in spec.acceptFindings."),
            "Set --stage drain. See the blocker `a`. List it in --accept."
        );
    }
}
