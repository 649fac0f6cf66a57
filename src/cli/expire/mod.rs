//! `sluice expire`: enforces the policies and sets in a file, with no cluster.

mod roster;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use serde::Serialize;
use tokio::sync::watch;

use self::roster::Roster;
use super::output::{self, OutputArgs, count, printable, table};
use super::plan::manifest::{self, Manifests};
use super::plan::{Manifest, SetManifest};
use super::remote::{self, Overrides};
use super::run::start_process;
use super::standalone::{self, Blocker, describe_blockers, reworded};
use super::{CheckFailed, input, other_pools};
use crate::api::names;
use crate::api::policy_status::PolicyStatus;
use crate::engine::control::State;
use crate::engine::safekeeping::Pools;
use crate::standalone::Folder;
use crate::standalone::expiring::{Expiry, IsCurrent, Policy, is_held_up};
use crate::store::s3::{Connection, Filers};

/// Between looks at the file. It is also the time that an editor gets to finish saving it.
const POLL: Duration = Duration::from_secs(1);

#[derive(clap::Args)]
pub struct Args {
    /// Manifests with one or more LifecyclePolicies or LifecyclePolicySets of one pool, up to 4 MiB; `-` is standard input
    #[arg(short, long, value_name = "FILE")]
    filename: PathBuf,
    /// The store: mc:ALIAS, rclone:REMOTE, aws:PROFILE, or a URL with AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY
    #[arg(long, value_name = "STORE")]
    endpoint: String,
    /// Keep running, expire objects as they fall due, and follow edits of the file
    #[arg(short, long)]
    watch: bool,
    /// The store's region [default: its own setting, or us-east-1]
    #[arg(long)]
    region: Option<String>,
    /// PEM certificates to trust for the store
    #[arg(long, value_name = "FILE")]
    ca_bundle: Option<PathBuf>,
    /// The gRPC address of a SeaweedFS filer, without which its listings can lack keys
    #[arg(long, value_name = "HOST:PORT")]
    filer: Option<String>,
    #[command(flatten)]
    pools: other_pools::Args,
    #[command(flatten)]
    common: standalone::Args,
    #[command(flatten)]
    output: OutputArgs,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Report {
    policies: Vec<Row>,
    blockers: Vec<Blocker>,
    state_dir: PathBuf,
}

#[derive(Serialize)]
struct Row {
    name: String,
    bucket: String,
    state: State,
    reason: String,
    message: String,
    status: PolicyStatus,
    #[serde(skip)]
    is_held: bool,
}

pub async fn run(args: &Args) -> anyhow::Result<()> {
    let stop = start_process(standalone::LOG_FILTER)?;
    let overrides = Overrides { region: args.region.as_deref(), ca_bundle: args.ca_bundle.as_deref() };
    let connection = remote::connection(&args.endpoint, "AWS", &overrides).context("--endpoint")?;
    let (mut manifests, mut is_current) = read(&args.filename)?;
    let folder = args.common.folder("expire", &format!("expiry on {}", connection.endpoint))?;
    let filers = args.filer.clone().map(|address| Filers { addresses: vec![address], tls: None });
    let will_write = args.watch || manifests.specs().iter().any(|spec| !spec.dry_run);
    let store = args.common.connect(Connection { filers, ..connection }, will_write).await?;
    let mut other_pools = Pools::new();
    loop {
        connect_other_pools(args, &manifests, &mut other_pools).await?;
        let roster = stop.race(Roster::of(&folder, &*store, &manifests)).await.context("stopped")??;
        let (policies, cancel) = (watch::Sender::new(roster.policies()), stop.child());
        let expiry = Expiry {
            folder: &folder,
            store: &store,
            other_pools: &other_pools,
            is_current: is_current.clone(),
            keeps_going: args.watch,
        };
        let expiring = async {
            let outcome = expiry.run(policies.subscribe(), &cancel).await;
            cancel.cancel();
            outcome
        };
        let watching = async {
            let mut shown = String::new();
            while cancel.sleep(POLL).await.is_ok() {
                if !is_current() {
                    cancel.cancel();
                } else if args.watch
                    && let Ok(text) = Report::of(&folder, &policies.borrow()).and_then(|report| report.text(args))
                    && text != shown
                {
                    drop(output::print(&text));
                    shown = text;
                }
            }
        };
        let following = async {
            let failure = cancel.race(roster.follow(&policies)).await.ok().and_then(Result::err);
            cancel.cancel();
            failure.map_or(Ok(()), Err)
        };
        let (expired, followed, ()) = tokio::join!(expiring, following, watching);
        expired.and(followed)?;
        if is_current() || stop.sleep(POLL).await.is_err() {
            return conclude(args, &Report::of(&folder, &policies.borrow())?, stop.check().is_err());
        }
        ensure!(args.watch, "{} has changed, so nothing more was deleted; run again", input::name(&args.filename));
        (manifests, is_current) = read(&args.filename)?;
    }
}

async fn connect_other_pools(args: &Args, manifests: &Manifests, pools: &mut Pools) -> anyhow::Result<()> {
    for spec in manifests.specs() {
        for name in spec.other_pools() {
            if !pools.contains_key(name) {
                let lacking = || format!("an archive or an audit log is on pool {name}; give --pool {name}=STORE");
                let connection = args.pools.connection(name)?.with_context(lacking)?;
                pools.insert(name.to_owned(), args.common.connect(connection, !spec.dry_run).await?);
            }
        }
    }
    Ok(())
}

/// A file is read again before each batch of deletes. A pipe cannot be, and cannot change.
fn read(path: &Path) -> anyhow::Result<(Manifests, IsCurrent)> {
    let text = input::read(path)?;
    let manifests = manifest::parse(&text).with_context(|| input::name(path))?;
    ensure!(!manifests.is_empty(), "{} has no LifecyclePolicy or LifecyclePolicySet", input::name(path));
    let Manifests { policies, sets } = &manifests;
    let mut pools: BTreeSet<_> = policies.iter().map(|it| (&it.namespace, &it.spec.pool_ref.name)).collect();
    pools.extend(sets.iter().map(|it| (&it.namespace, &it.spec.pool_ref.name)));
    ensure!(pools.len() == 1, "the policies name several pools or namespaces, and --endpoint is one store");
    let (mut of_policies, mut of_sets) = (BTreeSet::new(), BTreeSet::new());
    for Manifest { name, spec, .. } in policies {
        ensure!(spec.bucket_claim_ref.is_none(), "policy {name}: bucketClaimRef needs the operator; name the bucket");
        let is_a_sets = sets.iter().any(|set| names::set_policy(&set.name, &spec.bucket) == *name);
        ensure!(of_policies.insert(name) && !is_a_sets, "two policies have the name {name:?}");
    }
    for SetManifest { name, .. } in sets {
        ensure!(of_sets.insert(name), "two sets have the name {name:?}");
    }
    let file = Some(path.to_owned()).filter(|path| path != Path::new("-") && path.is_file());
    Ok((manifests, Arc::new(move || file.as_ref().is_none_or(|file| input::read(file).is_ok_and(|now| now == text)))))
}

fn conclude(args: &Args, report: &Report, was_stopped: bool) -> anyhow::Result<()> {
    // A closed pipe must not turn a failure into a success.
    let shown = output::print(&report.text(args)?);
    match report.policies.iter().filter(|policy| policy.is_held).count() {
        0 if was_stopped && !args.watch => bail!("stopped; the same command goes on from here"),
        0 => shown,
        held => Err(CheckFailed(format!("{held} of {} policies are held up", report.policies.len())).into()),
    }
}

impl Report {
    fn of(folder: &Folder, policies: &[Arc<Policy>]) -> anyhow::Result<Self> {
        let row = |policy: &Arc<Policy>| {
            let (status, health) = policy.latest();
            Row {
                name: policy.name.clone(),
                bucket: policy.bucket().to_owned(),
                state: health.state,
                reason: health.reason.to_string(),
                message: reworded(&health.message),
                status,
                is_held: health.state == State::Stalled || is_held_up(health.reason),
            }
        };
        let blockers = standalone::blockers(folder, |spec| policies.iter().any(|it| it.uid() == spec.subject_ref.uid))?;
        Ok(Self { policies: policies.iter().map(row).collect(), blockers, state_dir: folder.path.clone() })
    }

    fn text(&self, args: &Args) -> anyhow::Result<String> {
        if args.output.is_json() {
            return if args.watch { output::to_json_line(self) } else { output::to_json(self) };
        }
        let cells = |Row { name, bucket, reason, status, .. }: &Row| {
            let scan = status.last_scan.as_ref().map(|scan| [scan.versions, scan.due_versions]);
            let [listed, due] =
                scan.map_or_else(|| ["-", "-"].map(String::from), |scan| scan.map(|it| count(it.unsigned_abs())));
            [name.clone(), bucket.clone(), reason.clone(), listed, due, count(status.backlog.versions.unsigned_abs())]
        };
        let mut text =
            table(["POLICY", "BUCKET", "STATE", "LISTED", "WERE DUE", "LEFT"], self.policies.iter().map(cells));
        for policy in self.policies.iter().filter(|policy| !policy.message.starts_with("Blocker ")) {
            text += &format!("  {}: {}\n", policy.name, printable(&policy.message));
        }
        Ok(text + &describe_blockers(&self.blockers, &self.state_dir))
    }
}
