//! `sluice blockers`: sets `status.resolution` on the blockers that are named or selected, as `kubectl edit` would.

use anyhow::{Context, bail, ensure};
use kube::ResourceExt;
use kube::api::{Patch, PatchParams};
use serde_json::json;

use super::cluster::{ScopeArgs, Session};
use super::input::variant;
use super::output::{self, OutputArgs};
use crate::api::blocker::{BlockerReason, LifecycleBlocker, Phase, Resolution};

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
    #[arg(value_name = "NAME", group = "which", conflicts_with_all = ["all", "policy", "move", "bucket", "reason", "all_namespaces"])]
    names: Vec<String>,
    /// Select every open blocker
    #[arg(long, group = "which")]
    all: bool,
    /// Select the open blockers of this LifecyclePolicy
    #[arg(long, value_name = "NAME", group = "which", conflicts_with = "move")]
    policy: Option<String>,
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
    let session = args.scope.cluster.connect().await?;
    let blockers = choose(args, &session, resolution).await?;

    let mut status = json!({"resolution": resolution});
    if let Some(message) = message {
        status["resolutionReason"] = message.as_str().into();
    }
    let options = PatchParams { dry_run: args.dry_run, ..PatchParams::default() };
    let (mut changed, mut text, mut outcome) = (Vec::new(), String::new(), Ok(()));
    for blocker in blockers {
        let (namespace, name) = (blocker.namespace().unwrap_or_default(), blocker.name_any());
        // The uid keeps the answer from reaching a later blocker of the same name.
        let patch = Patch::Merge(json!({"metadata": {"uid": blocker.uid()}, "status": status}));
        let api = session.cluster.api::<LifecycleBlocker>(&namespace);
        if let Err(error) = session.cluster.call(api.patch(&name, &options, &patch)).await {
            outcome = Err(error).context(format!("cannot change {name}"));
            break;
        }
        let place = if args.scope.all_namespaces { format!("{namespace}/") } else { String::new() };
        text += &format!("{place}{name}: {resolution:?}{}\n", if args.dry_run { " (dry run)" } else { "" });
        changed.push(json!({"namespace": namespace, "name": name, "resolution": resolution}));
    }
    outcome.and(args.output.show(&json!({"blockers": changed, "dryRun": args.dry_run}), |_| text))
}

/// Every name is checked before any blocker is changed.
async fn choose(args: &Args, session: &Session, resolution: Resolution) -> anyhow::Result<Vec<LifecycleBlocker>> {
    let objection = |blocker: &LifecycleBlocker| match blocker.phase() {
        Phase::Resolved => Some("is resolved already"),
        _ if resolution == Resolution::Quarantine && blocker.spec.key.is_none() => Some("names no key to quarantine"),
        _ => None,
    };
    let mut chosen = Vec::new();
    for name in &args.names {
        let blocker = session.get(name.rsplit('/').next().unwrap_or(name)).await?;
        if let Some(objection) = objection(&blocker) {
            bail!("blocker {name} {objection}");
        }
        chosen.push(blocker);
    }
    if args.names.is_empty() {
        for blocker in session.all(args.scope.all_namespaces).await?.into_iter().filter(|blocker| args.selects(blocker))
        {
            match objection(&blocker) {
                Some(objection) => output::warn(format_args!("blocker {} {objection}", blocker.name_any())),
                None => chosen.push(blocker),
            }
        }
        ensure!(!chosen.is_empty(), "no open blocker matches");
    }
    Ok(chosen)
}
