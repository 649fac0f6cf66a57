//! `sluice status`: shows pools, sets, policies, moves, rebalances and unresolved blockers on one screen.

use std::io::IsTerminal;
use std::time::Duration;

use kube::ResourceExt;
use kube::api::DynamicObject;
use serde_json::{Map, Value, json};

use super::cluster::{ScopeArgs, Session};
use super::output::{self, OutputArgs, printable, table};
use crate::api::blocker::LifecycleBlocker;
use crate::api::decommission::PoolDecommission;
use crate::api::names;
use crate::api::policy::LifecyclePolicy;
use crate::api::policy_set::LifecyclePolicySet;
use crate::api::pool::StoragePool;
use crate::api::rebalance::PoolRebalance;
use crate::operator::claimed_bucket::with_claimed_bucket;

/// The operator writes progress no more often than this.
const WATCH_INTERVAL: Duration = Duration::from_secs(2);
const CLEAR_SCREEN: &str = "\x1b[H\x1b[2J";
const BAR_WIDTH: usize = 20;

#[derive(clap::Args)]
pub struct Args {
    /// Show it again whenever it changes
    #[arg(short, long)]
    watch: bool,
    #[command(flatten)]
    output: OutputArgs,
    #[command(flatten)]
    scope: ScopeArgs,
}

/// A heading, the name in JSON, where the value is in the resource, and how it is shown.
type Column = (&'static str, &'static str, &'static str, fn(&Value) -> String);

const READY: Column = ("READY", "ready", "/ready/status", plain);
const REASON: Column = ("REASON", "reason", "/ready/reason", plain);
const POOLS: &[Column] =
    &[("ENDPOINT", "endpoint", "/spec/endpoint", plain), ("FLAVOR", "flavor", "/status/flavor", plain), READY, REASON];
const SETS: &[Column] = &[
    ("POOL", "pool", "/spec/poolRef/name", plain),
    ("POLICIES", "policies", "/status/policies", plain),
    ("STALLED", "stalledPolicies", "/status/stalledPolicies", plain),
    READY,
    REASON,
    ("BACKLOG", "backlogVersions", "/status/backlog/versions", plain),
];
const POLICIES: &[Column] = &[
    ("POOL", "pool", "/spec/poolRef/name", plain),
    ("BUCKET", "bucket", "/spec/bucket", plain),
    READY,
    REASON,
    ("BACKLOG", "backlogVersions", "/status/backlog/versions", plain),
    ("LAST SCAN", "lastScanTime", "/status/lastScan/completionTime", time),
    ("NEXT DUE", "nextDueTime", "/status/nextDueTime", time),
];
const MOVES: &[Column] = &[
    ("FROM", "source", "/spec/sourcePoolRef/name", plain),
    ("TO", "target", "/spec/targetPoolRef/name", plain),
    ("STAGE", "stage", "/spec/stage", plain),
    ("PHASE", "phase", "/status/phase", plain),
    ("PROGRESS", "percent", "/status/progress/percent", bar),
    ("COPIED", "copiedBytes", "/status/progress/copiedBytes", bytes),
    ("RATE", "bytesPerSecond", "/status/progress/bytesPerSecond", |rate| bytes(rate) + "/s"),
    ("ENDS", "estimatedCompletionTime", "/status/progress/estimatedCompletionTime", time),
    ("LATE WRITES", "lateWrites", "/lateWrites", plain),
    ("STOP", "estimatedStop", "/status/estimatedStop", plain),
    ("CLIENTS", "clients", "/status/switch/clients", plain),
    ("LAG KEYS", "lagKeys", "/status/switch/lagKeys", plain),
];
const REBALANCES: &[Column] =
    &[("STAGE", "stage", "/spec/stage", plain), ("PHASE", "phase", "/status/phase", plain), READY, REASON];
const BLOCKERS: &[Column] = &[
    ("PHASE", "phase", "/status/phase", plain),
    ("REASON", "reason", "/spec/reason", plain),
    ("SUBJECT", "subject", "/spec/subjectRef/name", plain),
    ("BUCKET", "bucket", "/spec/bucket", plain),
    ("KEY", "key", "/spec/key", plain),
    ("RESOLUTION", "resolution", "/status/resolution", plain),
];

pub async fn run(args: &Args) -> anyhow::Result<()> {
    let session = args.scope.cluster.connect().await?;
    let mut shown = look(args, &session).await?;
    let redraws = args.watch && !args.output.is_json() && std::io::stdout().is_terminal();
    let (first, next) = if redraws { (CLEAR_SCREEN, CLEAR_SCREEN) } else { ("", "\n") };
    output::print(&format!("{first}{shown}"))?;
    if !args.watch {
        return Ok(());
    }
    loop {
        tokio::time::sleep(WATCH_INTERVAL).await;
        let latest = look(args, &session).await;
        let text = latest.as_ref().map_or_else(|error| format!("{error:#}"), Clone::clone);
        match latest {
            _ if text == shown => {}
            Ok(_) => output::print(&format!("{next}{text}"))?,
            Err(_) => output::warn(&text),
        }
        shown = text;
    }
}

async fn look(args: &Args, session: &Session) -> anyhow::Result<String> {
    let everywhere = args.scope.all_namespaces;
    let (pools, sets, mut policies, moves, rebalances, mut blockers) = tokio::try_join!(
        session.list::<StoragePool>(everywhere),
        session.list_if_known::<LifecyclePolicySet>(everywhere),
        session.list::<LifecyclePolicy>(everywhere),
        session.list::<PoolDecommission>(everywhere),
        session.list::<PoolRebalance>(everywhere),
        session.list::<LifecycleBlocker>(everywhere),
    )?;
    policies.retain(|policy| args.output.is_json() || !is_summed_up(policy, &sets));
    blockers.retain(|blocker| blocker.data["status"]["phase"] != "Resolved");
    let blocker_names: Vec<_> = blockers.iter().filter_map(|blocker| blocker.metadata.name.clone()).collect();
    let (mut all, mut shown) = (Map::new(), Vec::new());
    for (heading, name, columns, resources) in [
        ("POOL", "pools", POOLS, pools),
        ("SET", "policySets", SETS, sets),
        ("POLICY", "policies", POLICIES, policies),
        ("MOVE", "moves", MOVES, moves),
        ("REBALANCE", "rebalances", REBALANCES, rebalances),
        ("BLOCKER", "blockers", BLOCKERS, blockers),
    ] {
        let rows: Vec<_> = resources.into_iter().map(|resource| summary(resource, columns)).collect();
        if args.output.is_json() {
            all.insert(name.into(), rows.into());
        } else if !rows.is_empty() {
            let others = if name == "blockers" { &[][..] } else { &blocker_names };
            shown.push(render(heading, columns, &rows, everywhere, others));
        }
    }
    if args.output.is_json() {
        return output::to_json(&all);
    }
    if shown.is_empty() {
        let place = if everywhere { "any namespace".to_owned() } else { format!("namespace {}", session.namespace) };
        return Ok(format!("No Sluice resources in {place}.\n"));
    }
    Ok(shown.join("\n"))
}

/// A set's row stands for those of its policies that need nobody, which may be thousands.
fn is_summed_up(policy: &DynamicObject, sets: &[DynamicObject]) -> bool {
    let bucket = policy.data["spec"]["bucket"].as_str().unwrap_or_default();
    let is_its = |set: &DynamicObject| {
        set.namespace() == policy.namespace() && names::set_policy(&set.name_any(), bucket) == policy.name_any()
    };
    let mut conditions = policy.data["status"]["conditions"].as_array().into_iter().flatten();
    sets.iter().any(is_its) && conditions.all(|condition| condition["type"] != "Stalled")
}

fn summary(resource: DynamicObject, columns: &[Column]) -> Value {
    let DynamicObject { metadata, mut data, .. } = with_claimed_bucket(resource);
    let status = &data["status"];
    let condition = |name: &str| status["conditions"].as_array()?.iter().find(|condition| condition["type"] == name);
    // An old Ready says nothing about the spec as it is now.
    let is_stale = status["observedGeneration"].as_i64().is_some_and(|seen| Some(seen) != metadata.generation);
    let ready = match condition("Ready") {
        _ if is_stale => json!({"status": "Unknown", "reason": "NotObserved"}),
        ready => ready.cloned().unwrap_or_default(),
    };
    let late = late_writes(status);
    let message = match ready["status"].as_str() {
        Some("False") => ready["message"].clone(),
        _ if status["phase"] == "Open" => status["message"].clone(),
        _ if !late.is_empty() => {
            format!("Written to on the source after cutover: {late}. Those writes are not on the target.").into()
        }
        _ if status["findings"].as_array().into_iter().flatten().any(|finding| finding["stops"].is_string()) => {
            ready["message"].clone()
        }
        _ => Value::Null,
    };
    data["lateWrites"] = status["lateWrites"].as_i64().unwrap_or(0).into();
    data["ready"] = ready;
    let mut row = json!({"namespace": metadata.namespace, "name": metadata.name});
    for (_, name, pointer, _) in columns {
        row[name] = data.pointer(pointer).cloned().unwrap_or_default();
    }
    row["message"] = message;
    row
}

/// Each bucket of a move that has any, with their number.
fn late_writes(status: &Value) -> String {
    let late = |bucket: &Value| Some(format!("{} ({})", plain(&bucket["name"]), bucket["lateWrites"].as_i64()?));
    status["buckets"].as_array().into_iter().flatten().filter_map(late).collect::<Vec<_>>().join(", ")
}

/// A message that names one of `blockers` is left to that blocker's own row.
fn render(heading: &str, columns: &[Column], rows: &[Value], with_namespace: bool, blockers: &[String]) -> String {
    let name = |row: &Value| {
        if with_namespace {
            format!("{}/{}", plain(&row["namespace"]), plain(&row["name"]))
        } else {
            plain(&row["name"])
        }
    };
    let cells = rows.iter().map(|row| {
        let cell =
            move |(_, name, _, show): &Column| if row[name].is_null() { "-".to_owned() } else { show(&row[name]) };
        [name(row)].into_iter().chain(columns.iter().map(cell))
    });
    let mut text = table([heading].into_iter().chain(columns.iter().map(|column| column.0)), cells);
    for row in rows {
        if let Some(message) = row["message"].as_str().filter(|message| !message.is_empty())
            && !blockers.iter().any(|blocker| message.contains(blocker))
        {
            text += &format!("  {}: {}\n", name(row), printable(message));
        }
    }
    text
}

fn plain(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), str::to_owned)
}

fn time(value: &Value) -> String {
    plain(value).parse::<jiff::Timestamp>().map_or_else(|_| plain(value), |time| format!("{time:.0}"))
}

fn bytes(value: &Value) -> String {
    output::bytes(value.as_u64().unwrap_or_default())
}

fn bar(value: &Value) -> String {
    let percent = value.as_u64().unwrap_or_default();
    let filled = output::cells(percent, 100, BAR_WIDTH).min(BAR_WIDTH - usize::from(percent < 100));
    format!("{}{} {percent}%", "█".repeat(filled), "░".repeat(BAR_WIDTH - filled))
}
