//! `sluice blockers`: sets `status.resolution` on the blockers that are named or selected, as `kubectl edit` would.

use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};
use kube::ResourceExt;
use kube::api::{Patch, PatchParams};
use serde_json::json;

use super::cluster::ScopeArgs;
use super::input::variant;
use super::output::{self, OutputArgs};
use crate::api::blocker::{BlockerReason, LifecycleBlocker, Phase, Resolution};
use crate::api::names;
use crate::standalone::blockers::BlockerFile;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Try the failed work again now
    Retry(Args),
    /// Clear the blocker and go on from the same place; this approves a changed policy, and lifts a quarantine
    Resume(Args),
    /// Leave the key where it is, and go past it
    Quarantine {
        /// Why; it is kept in the blocker and audited
        #[arg(short, long, value_name = "TEXT")]
        message: String,
        #[command(flatten)]
        args: Args,
    },
}

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("which").required(true).multiple(true))]
pub struct Args {
    /// The blockers' names
    #[arg(value_name = "NAME", group = "which", conflicts_with_all = ["all", "policy", "set", "move", "bucket", "reason", "all_namespaces"])]
    names: Vec<String>,
    /// Select every open blocker
    #[arg(long, group = "which")]
    all: bool,
    /// Select the open blockers of this LifecyclePolicy
    #[arg(long, value_name = "NAME", group = "which", conflicts_with = "move")]
    policy: Option<String>,
    /// Select the open blockers of every policy of this LifecyclePolicySet
    #[arg(long, value_name = "NAME", group = "which", conflicts_with_all = ["policy", "move"])]
    set: Option<String>,
    /// Select the open blockers of this PoolDecommission
    #[arg(long, value_name = "NAME", group = "which")]
    r#move: Option<String>,
    /// Select the open blockers of this bucket
    #[arg(long, value_name = "NAME", group = "which")]
    bucket: Option<String>,
    /// Select the open blockers with this reason, such as AccessDenied
    #[arg(long, group = "which", value_parser = variant::<BlockerReason>)]
    reason: Option<BlockerReason>,
    /// Show which blockers would be changed, and change none
    #[arg(long)]
    dry_run: bool,
    /// The state folder of `sluice move` or `sluice expire`, in place of a cluster
    #[arg(long, value_name = "DIR", env = "SLUICE_STATE_DIR", conflicts_with = "move")]
    state_dir: Option<PathBuf>,
    #[command(flatten)]
    output: OutputArgs,
    #[command(flatten)]
    scope: ScopeArgs,
}

impl Args {
    fn selects(&self, blocker: &LifecycleBlocker) -> bool {
        let spec = &blocker.spec;
        let is_of = |kind: &str, name: &Option<String>| {
            name.as_ref().is_none_or(|name| spec.subject_ref.kind == kind && spec.subject_ref.name == *name)
        };
        blocker.phase() == Phase::Open
            && is_of("LifecyclePolicy", &self.policy)
            && is_of("LifecyclePolicy", &self.set.as_ref().map(|set| names::set_policy(set, &spec.bucket)))
            && is_of("PoolDecommission", &self.r#move)
            && self.bucket.as_ref().is_none_or(|bucket| *bucket == spec.bucket)
            && self.reason.is_none_or(|reason| reason == spec.reason)
    }
}

pub async fn run(command: &Command) -> anyhow::Result<()> {
    let (args, resolution, message) = match command {
        Command::Retry(args) => (args, Resolution::Retry, None),
        Command::Resume(args) => (args, Resolution::Resume, None),
        Command::Quarantine { message, args } => (args, Resolution::Quarantine, Some(message)),
    };
    ensure!(message.is_none_or(|message| !message.trim().is_empty()), "--message must say why");
    let (answer, mut changed) = (Answer { resolution, message }, Vec::new());
    let outcome = match &args.state_dir {
        Some(folder) => answer.in_folder(args, folder, &mut changed),
        None => answer.in_cluster(args, &mut changed).await,
    };
    if changed.is_empty() {
        return outcome;
    }
    let line = |blocker: &LifecycleBlocker| {
        let place = blocker.namespace().filter(|_| args.scope.all_namespaces).map(|it| it + "/").unwrap_or_default();
        format!("{place}{}: {resolution:?}{}\n", blocker.name_any(), if args.dry_run { " (dry run)" } else { "" })
    };
    let item = |it: &LifecycleBlocker| json!({"namespace": it.namespace().unwrap_or_default(), "name": it.name_any(), "resolution": resolution});
    let all = json!({"blockers": changed.iter().map(item).collect::<Vec<_>>(), "dryRun": args.dry_run});
    outcome.and(args.output.show(&all, |_| changed.iter().map(line).collect()))
}

struct Answer<'a> {
    resolution: Resolution,
    message: Option<&'a String>,
}

impl Answer<'_> {
    async fn in_cluster(&self, args: &Args, changed: &mut Vec<LifecycleBlocker>) -> anyhow::Result<()> {
        let session = args.scope.cluster.connect().await?;
        let mut found = if args.names.is_empty() { session.all(args.scope.all_namespaces).await? } else { Vec::new() };
        for name in &args.names {
            found.push(session.get(name.rsplit('/').next().unwrap_or(name)).await?);
        }
        let mut status = json!({"resolution": self.resolution});
        if let Some(message) = self.message {
            status["resolutionReason"] = message.as_str().into();
        }
        let options = PatchParams { dry_run: args.dry_run, ..PatchParams::default() };
        for blocker in self.choose(args, found, |blocker| blocker)? {
            // The uid keeps the answer from reaching a later blocker of the same name.
            let patch = Patch::Merge(json!({"metadata": {"uid": blocker.uid()}, "status": status}));
            let (api, name) =
                (session.cluster.api::<LifecycleBlocker>(&blocker.namespace().unwrap_or_default()), blocker.name_any());
            session.cluster.call(api.patch(&name, &options, &patch)).await.context(format!("cannot change {name}"))?;
            changed.push(blocker);
        }
        Ok(())
    }

    fn in_folder(&self, args: &Args, folder: &Path, changed: &mut Vec<LifecycleBlocker>) -> anyhow::Result<()> {
        let mut found = BlockerFile::all_in(folder)?;
        found.retain(|(_, blocker)| args.names.is_empty() || args.names.contains(&blocker.name_any()));
        if let Some(name) = args.names.iter().find(|name| !found.iter().any(|(_, it)| it.name_any() == **name)) {
            bail!("{} has no blocker {name}", folder.display());
        }
        for (file, mut blocker) in self.choose(args, found, |(_, blocker)| blocker)? {
            let status = blocker.status.get_or_insert_default();
            status.resolution = self.resolution;
            self.message.into_iter().for_each(|message| status.resolution_reason.clone_from(message));
            let is_answered = args.dry_run || file.write(blocker.clone())?.is_some();
            ensure!(is_answered, "blocker {} has just changed; read it again", blocker.name_any());
            changed.push(blocker);
        }
        Ok(())
    }

    /// Of those that were named, or else of all. Every name is checked before any blocker is changed.
    fn choose<T>(&self, args: &Args, found: Vec<T>, blocker: fn(&T) -> &LifecycleBlocker) -> anyhow::Result<Vec<T>> {
        let mut chosen = Vec::new();
        for one in found.into_iter().filter(|one| !args.names.is_empty() || args.selects(blocker(one))) {
            let objection = match blocker(&one) {
                it if it.phase() == Phase::Resolved => "is resolved already",
                it if self.resolution == Resolution::Quarantine && it.spec.key.is_none() => {
                    "names no key to quarantine"
                }
                _ => {
                    chosen.push(one);
                    continue;
                }
            };
            let objection = format!("blocker {} {objection}", blocker(&one).name_any());
            ensure!(args.names.is_empty(), objection);
            output::warn(objection);
        }
        ensure!(!chosen.is_empty(), "no open blocker matches");
        Ok(chosen)
    }
}
