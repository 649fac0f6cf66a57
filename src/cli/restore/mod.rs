//! `sluice restore`: undoes what a policy's rules did, or puts a prefix back as it was at a time. It previews unless told.

mod policies;
mod report;

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::{Context, ensure};
use jiff::Timestamp;

use self::policies::Policies;
use self::report::{Report, Row};
use super::output::{self, OutputArgs, plural};
use super::plan::When;
use super::pool::{PoolArgs, patiently};
use super::{CheckFailed, other_pools};
use crate::api::Span;
use crate::core::history::{History, Versioning};
use crate::core::undo::{Plan, Record, Timeline};
use crate::engine::concurrently;
use crate::engine::deleter::{Deleter, Principal};
use crate::engine::executor::{Judge, Marks, read_attributes};
use crate::engine::safekeeping::Restorer;
use crate::engine::walk::Walk;
use crate::store::{self, MAX_BATCH};

#[derive(clap::Args)]
#[group(id = "selection", required = true, multiple = true, args = ["key", "prefix", "rule", "since", "until"])]
pub struct Args {
    /// The LifecyclePolicy's name
    policy: String,
    /// Take the policy from this file, and not from the cluster
    #[arg(short, long, value_name = "FILE")]
    filename: Option<PathBuf>,
    /// The bucket, where the file has a LifecyclePolicySet of that name or the policy names a claim
    #[arg(long, value_name = "NAME", requires = "filename")]
    bucket: Option<String>,
    /// Only this key
    #[arg(long, conflicts_with = "prefix", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    key: Option<String>,
    /// Only the keys that start with this; '' is the whole bucket
    #[arg(long)]
    prefix: Option<String>,
    /// Only what this rule deleted or hid
    #[arg(long, value_name = "ID")]
    rule: Option<String>,
    /// Only what went at or after this time: 2027-01-31, 2027-01-31T12:00:00Z, or 2h for two hours ago
    #[arg(long, value_name = "TIME", value_parser = Past::parse)]
    since: Option<Past>,
    /// Only what went at or before this time
    #[arg(long, value_name = "TIME", value_parser = Past::parse)]
    until: Option<Past>,
    /// Make the keys of a versioned bucket read as they did at this time, whoever has changed them. It only adds
    /// versions and markers
    #[arg(long, value_name = "TIME", value_parser = Past::parse, conflicts_with_all = ["rule", "since", "until", "overwrite"])]
    as_of: Option<Past>,
    /// Also cover what clients have written or deleted since. Where versioning is off, that destroys their write
    #[arg(long)]
    overwrite: bool,
    /// Do it. Without this, it only shows what it would do
    #[arg(short, long)]
    yes: bool,
    #[command(flatten)]
    output: OutputArgs,
    #[command(flatten)]
    pools: other_pools::Args,
    #[command(flatten)]
    access: PoolArgs,
}

#[derive(Clone, Copy)]
enum Past {
    At(Timestamp),
    Ago(Span),
}

impl Past {
    fn parse(text: &str) -> anyhow::Result<Self> {
        match (text.parse(), When::parse(text)) {
            (Ok(span), _) => Ok(Self::Ago(span)),
            (_, Ok(When::At(time))) => Ok(Self::At(time)),
            _ => anyhow::bail!("write a UTC date (2027-01-31), a time with its zone (2027-01-31T12:00:00Z), or 2h"),
        }
    }

    fn resolve(self, now: Timestamp) -> Timestamp {
        match self {
            Self::At(time) => time,
            Self::Ago(span) => now.checked_sub(span.duration()).unwrap_or(Timestamp::MIN),
        }
    }
}

struct Run<'a> {
    args: &'a Args,
    on: Deleter<'a>,
    restorer: Restorer<'a>,
    policies: &'a Policies,
    now: Timestamp,
}

pub async fn run(args: &Args) -> anyhow::Result<()> {
    let policies = &Policies::find(args).await?;
    let (spec, namespace) = (&policies.own.spec, policies.own.namespace.as_deref());
    let pool = &match args.pools.store(&spec.pool_ref.name).await? {
        Some(store) => store,
        None => args.access.store(namespace, &spec.pool_ref.name).await?,
    };
    let places = &args.pools.places(&args.access, namespace, spec, pool).await?;
    let bucket = &pool.bucket(&spec.bucket).await.with_context(|| format!("cannot read bucket {}", spec.bucket))?;
    ensure!(
        args.as_of.is_some() || !places.is_empty(),
        "policy {} has no archive and no auditLog, so nothing records what it deleted; on a versioned bucket, use --as-of",
        args.policy
    );
    ensure!(
        args.as_of.is_none() || bucket.versioning == Versioning::Enabled,
        "--as-of needs versioning, which bucket {} does not have on",
        bucket.name
    );
    if let Some(name) = patiently(|| Marks::read(pool.as_ref(), &bucket.name)).await?.holder {
        anyhow::bail!(
            "move {name} holds bucket {}; restore on the pool that clients use once it has ended",
            bucket.name
        );
    }

    let progress = output::progress(if args.yes { "restoring" } else { "reading" }, None);
    let prefix = args.key.as_deref().or(args.prefix.as_deref()).unwrap_or_default();
    let is_wanted = |key: &str| args.key.as_ref().is_none_or(|only| only == key);
    let mut records = patiently(|| places.records(prefix, is_wanted)).await.context("cannot read the records")?;
    let principal = &Principal::unrecorded();
    let on = Deleter { pool, bucket, principal };
    let run =
        Run { args, on, restorer: Restorer::new(on, places).await?, policies, now: pool.now(&bucket.name).await? };
    let mut report = Report::new(args, &bucket.name);
    if args.as_of.is_none() {
        records.retain(|_, records| records.iter().any(|record| run.is_chosen(record)));
    } else if let Some(key) = &args.key {
        records.entry(key.clone()).or_default();
    } else {
        let mut walk = Walk::new(vec![prefix.to_owned()]);
        while !walk.is_done() {
            let (histories, rest) =
                patiently(|| walk.page(pool.as_ref(), bucket)).await.context("cannot list the bucket")?;
            progress.inc(histories.len() as u64);
            run.restore(histories, &mut records, &mut report).await;
            walk = rest;
        }
    }
    for keys in records.keys().cloned().collect::<Vec<_>>().chunks(MAX_BATCH) {
        let histories = patiently(|| pool.histories(bucket, keys)).await.context("cannot list the bucket")?;
        run.restore(histories, &mut records, &mut report).await;
        progress.inc(keys.len() as u64);
    }
    drop(progress);

    report.conclude();
    // A closed pipe must not turn a failure into a success.
    let shown = args.output.show(&report, Report::text);
    ensure!(report.failed == 0, "{} failed; run it again to see what is left", plural(report.failed, "step"));
    match report.left {
        0 => shown,
        left => Err(CheckFailed(format!("{} cannot be brought back", plural(left, "version"))).into()),
    }
}

impl Run<'_> {
    fn is_chosen(&self, record: &Record) -> bool {
        let Args { rule, since, until, .. } = self.args;
        rule.as_ref().is_none_or(|rule| *rule == record.rule_id)
            && since.is_none_or(|since| record.time >= since.resolve(self.now))
            && until.is_none_or(|until| record.time <= until.resolve(self.now))
    }

    /// Takes the keys' records out of `records`.
    async fn restore(&self, histories: Vec<History>, records: &mut BTreeMap<String, Vec<Record>>, report: &mut Report) {
        let keys: Vec<_> = histories.into_iter().map(|it| (records.remove(&it.key).unwrap_or_default(), it)).collect();
        let done = concurrently(keys, self.on.pool.concurrency(), |(records, live)| self.restore_key(live, records));
        done.await.into_iter().for_each(|(rows, takers)| report.add(rows, takers));
    }

    /// Gives the key's rows, and the policies that would take it again, each with whether it would at once.
    async fn restore_key(&self, mut live: History, mut records: Vec<Record>) -> (Vec<Row>, Vec<(String, bool)>) {
        let plan = match (patiently(async || self.plan(&mut live, &mut records).await).await, &live.doubt) {
            (Ok(plan), Some(doubt)) if !plan.steps().is_empty() => {
                return (vec![Row::failed(&live.key, doubt)], Vec::new());
            }
            (Ok(plan), _) => plan,
            (Err(error), _) => return (vec![Row::failed(&live.key, &error)], Vec::new()),
        };
        let failure = if self.args.yes { self.restorer.take(&live, &plan).await.err() } else { None };
        let at = Judge::new(self.on.pool.as_ref(), self.on.bucket, self.now, None).provisional().at;
        let after = (!plan.steps().is_empty()).then(|| plan.applied_to(&live, self.now));
        (Row::all(&live, &plan, failure), after.map(|after| self.policies.taking(&after, &at)).unwrap_or_default())
    }

    async fn plan(&self, live: &mut History, records: &mut [Record]) -> store::Result<Plan> {
        let Deleter { pool, bucket, .. } = self.on;
        self.restorer.check_copies(records).await?;
        let Some(time) = self.args.as_of.map(|time| time.resolve(self.now)) else {
            let (timeline, keeps_identity) = (Timeline::new(live, records), pool.capabilities().keeps_identity);
            return Ok(timeline.undo(|record| self.is_chosen(record), keeps_identity, self.args.overwrite));
        };
        // A newer version with the same bytes may have the same attributes too, as after an earlier run.
        if let Some(current) = live.current().filter(|current| current.time > time) {
            let alike = live.unread_versions().filter(|at| live.entries[*at].etag == current.etag).collect();
            let errors = read_attributes(pool.as_ref(), bucket, std::slice::from_mut(live), vec![alike]).await?;
            errors.into_values().next().map_or(Ok(()), Err)?;
        }
        Ok(Timeline::new(live, records).as_of(time))
    }
}
