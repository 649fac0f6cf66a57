//! `sluice plan`: takes policies from a file, and shows what they would expire. It only reads.

pub mod manifest;
mod report;
mod set;
mod survey;
mod text;

use std::path::PathBuf;

use anyhow::{Context, anyhow, ensure};
use futures::future::OptionFuture;
use jiff::Timestamp;
use jiff::civil::Date;
use jiff::tz::TimeZone;
use serde_json::json;

pub use self::manifest::Manifest;
use self::manifest::Manifests;
use self::report::{Comparison, Report};
pub use self::set::SetManifest;
use self::survey::Survey;
use super::output::{OutputArgs, plural};
use super::pool::{PoolArgs, patiently};
use super::{CheckFailed, input};
use crate::api::Span;
use crate::api::policy::{LifecyclePolicy, PolicySpec};
use crate::engine::deleter::Pool;
use crate::engine::executor::Marks;
use crate::operator::claims;
use crate::store::ErrorKind;

#[derive(clap::Args)]
pub struct Args {
    /// Manifests with one or more LifecyclePolicies or LifecyclePolicySets, up to 4 MiB; `-` is standard input
    #[arg(short, long, value_name = "FILE")]
    filename: PathBuf,
    /// Plan for this time: 2027-01-31, 2027-01-31T12:00:00Z, or +30d [default: the store's now]
    #[arg(long, value_name = "TIME", value_parser = When::parse)]
    at: Option<When>,
    /// Compare each policy with the one of its name in the cluster
    #[arg(long, conflicts_with = "against")]
    compare: bool,
    /// Compare each policy with the one of its name in this file
    #[arg(long, value_name = "FILE")]
    against: Option<PathBuf>,
    /// Exit with 3 if a policy makes more versions due than this: a count, or a share of those listed, such as 5%.
    /// Each later day is judged in the same way. In a comparison, only those that are newly due, or due sooner, count
    #[arg(long, value_name = "LIMIT", value_parser = Threshold::parse)]
    fail_above: Option<Threshold>,
    /// How many keys to show for each action
    #[arg(long, value_name = "N", default_value_t = 3, value_parser = clap::value_parser!(u16).range(..=1000))]
    samples: u16,
    #[command(flatten)]
    output: OutputArgs,
    #[command(flatten)]
    access: PoolArgs,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum When {
    At(Timestamp),
    In(Span),
}

impl When {
    pub fn parse(text: &str) -> anyhow::Result<Self> {
        if let Some(span) = text.strip_prefix('+') {
            return Ok(Self::In(span.parse()?));
        }
        let date = text.parse::<Date>().ok().filter(|date| date.to_string() == text);
        let time = date.map_or_else(|| text.parse(), |date| Ok(date.to_zoned(TimeZone::UTC)?.timestamp()));
        time.ok()
            .map(Self::At)
            .context("write a UTC date (2027-01-31), a time with its zone (2027-01-31T12:00:00Z), or +30d")
    }

    pub fn resolve(when: Option<Self>, now: Timestamp) -> anyhow::Result<Timestamp> {
        match when {
            None => Ok(now),
            Some(Self::At(time)) => Ok(time),
            Some(Self::In(span)) => now.checked_add(span.duration()).ok().context("--at is too far ahead"),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, strum::Display)]
enum Threshold {
    #[strum(to_string = "{0}")]
    Versions(u64),
    #[strum(to_string = "{0}%")]
    Percent(f64),
}

impl Threshold {
    fn parse(text: &str) -> anyhow::Result<Self> {
        let threshold = match text.strip_suffix('%') {
            Some(percent) => percent.parse().ok().filter(|percent| (0.0..=100.0).contains(percent)).map(Self::Percent),
            None => text.parse().ok().map(Self::Versions),
        };
        threshold.context("write a count such as 1000, or a share from 0% to 100%")
    }

    fn check(self, report: &Report) -> Result<(), CheckFailed> {
        let (due, newly) = match &report.comparison {
            Some(comparison) => (comparison.newly_due.versions, "newly "),
            None => (report.due_versions, ""),
        };
        // What could not be judged may turn out to be due.
        let unjudged = report.kept.unread;
        let exceeds = |versions: u64| match self {
            Self::Versions(most) => versions > most,
            Self::Percent(most) => versions as f64 * 100.0 > report.listed.versions as f64 * most,
        };
        if !exceeds(due + unjudged) {
            let Some((date, wave)) = report.waves.iter().find(|(_, wave)| exceeds(**wave)) else { return Ok(()) };
            let (policy, wave) = (&report.policy, plural(*wave, "version"));
            return Err(CheckFailed(format!(
                "policy {policy} makes {wave} {newly}due on {date}, which is above {self}"
            )));
        }
        let perhaps = if unjudged > 0 { format!(" and {unjudged} could not be judged") } else { String::new() };
        let due = plural(due, "version");
        Err(CheckFailed(format!("policy {} makes {due} {newly}due{perhaps}, which is above {self}", report.policy)))
    }
}

pub async fn run(args: &Args) -> anyhow::Result<()> {
    let manifests = manifest::read(&args.filename)?;
    ensure!(!manifests.is_empty(), "{}: it has no LifecyclePolicy or LifecyclePolicySet", input::name(&args.filename));
    let earlier = args.against.as_deref().map(manifest::read).transpose()?.unwrap_or_default();
    let mut reports = Vec::new();
    for manifest in &manifests.policies {
        let report = async { plan(args, &with_bucket(args, manifest).await?, &earlier.policies, None).await }.await;
        reports.push(report.with_context(|| format!("policy {}", manifest.name))?);
    }
    for set in &manifests.sets {
        reports.extend(plan_set(args, set, &earlier).await?);
    }
    let as_text = |_: &_| reports.iter().map(text::render).collect::<Vec<_>>().join("\n---\n\n");
    let printed = args.output.show(&json!({"policies": reports}), as_text);
    // Checked first, so that a closed pipe cannot turn a failure into a success.
    if let Some(threshold) = args.fail_above {
        reports.iter().try_for_each(|report| threshold.check(report))?;
    }
    printed
}

/// Asks the cluster for the bucket of a policy that names a claim.
async fn with_bucket(args: &Args, manifest: &Manifest) -> anyhow::Result<Manifest> {
    let mut manifest = manifest.clone();
    if let Some(claim) = manifest.spec.bucket_claim_ref.as_ref().map(|claim| claim.name.clone()) {
        let session = args.access.session(manifest.namespace.as_deref()).await.context("a claim needs its cluster")?;
        let found = claims::bucket_of(&session.cluster, &session.namespace, &claim).await;
        let found = found.with_context(|| format!("cannot read ObjectBucketClaim {claim}"))?;
        manifest.spec.bucket = found.map_err(|why| anyhow!("ObjectBucketClaim {claim} {why}"))?;
    }
    Ok(manifest)
}

/// A report for each bucket that it selects.
async fn plan_set(args: &Args, set: &SetManifest, earlier: &Manifests) -> anyhow::Result<Vec<Report>> {
    let store = args.access.store(set.namespace.as_deref(), &set.spec.pool_ref.name).await;
    let store = store.with_context(|| format!("set {}", set.name))?;
    let before = earlier.sets.iter().find(|old| (&old.name, &old.namespace) == (&set.name, &set.namespace));
    let mut reports = Vec::new();
    for bucket in set.buckets(&*store).await? {
        let planning = async {
            let old = match before {
                Some(old) if patiently(|| old.selector.matches(&*store, &bucket)).await? => {
                    Some(old.policy_for(&bucket).try_into()?)
                }
                _ => None,
            };
            plan(args, &set.policy_for(&bucket).try_into()?, old.as_slice(), Some(store.clone())).await
        };
        reports.push(planning.await.with_context(|| format!("set {}, bucket {bucket}", set.name))?);
    }
    Ok(reports)
}

/// `store` is the policy's pool, if that is connected already.
async fn plan(args: &Args, manifest: &Manifest, earlier: &[Manifest], store: Option<Pool>) -> anyhow::Result<Report> {
    let spec = &manifest.spec;
    let (compared_with, old) = baseline(args, manifest, earlier).await?;
    let store = match store {
        Some(store) => store,
        None => args.access.store(manifest.namespace.as_deref(), &spec.pool_ref.name).await?,
    };
    let bucket = patiently(|| store.bucket(&spec.bucket)).await;
    let bucket = bucket.with_context(|| format!("cannot read bucket {}", spec.bucket))?;
    let now = patiently(|| store.now(&bucket.name)).await?;

    let marks = patiently(|| Marks::read(&*store, &bucket.name)).await;
    let (cutover, unread) = match marks {
        Ok(marks) => (marks.cutover, None),
        Err(error) if error.kind == ErrorKind::AccessDenied => (None, Some(error)),
        Err(error) => return Err(error).with_context(|| format!("cannot read the tags of bucket {}", spec.bucket)),
    };
    let with_cutover = |manifest: Manifest| Manifest { policy: manifest.policy.with_cutover(cutover), ..manifest };
    let (manifest, old) = (&with_cutover(manifest.clone()), old.map(with_cutover));

    let mut report = Report::new(manifest, When::resolve(args.at, now)?, args.samples.into());
    report.notes.extend(unread.map(|error| {
        format!("The bucket's tags cannot be read ({error}). If a move filled it, its objects are older than shown.")
    }));
    report.comparison = compared_with.map(|with| Comparison { with, ..Comparison::default() });
    let finds_waves = args.fail_above.is_some();
    let survey = Survey { store: &*store, bucket: &bucket, now, cutover, manifest, old: old.as_ref(), finds_waves };
    survey.run(&mut report).await.with_context(|| format!("cannot list bucket {}", spec.bucket))?;
    report.notes.extend(archive_note(spec));
    report.notes.extend(spec.idle_because().map(|field| format!("Nothing is deleted while spec.{field} is set.")));
    Ok(report)
}

pub fn archive_note(spec: &PolicySpec) -> Option<String> {
    let archive = spec.archive.as_ref()?;
    let term = archive.keep_for.map_or_else(|| "ever".to_owned(), |span| span.to_string());
    let (bucket, pool) = (&archive.bucket, &archive.pool_ref.name);
    Some(format!(
        "What this policy deletes for good is first copied to bucket {bucket} on pool {pool}, and kept there for {term}."
    ))
}

/// In a comparison: its title, and the earlier policy unless nothing is being deleted so far.
async fn baseline(
    args: &Args,
    new: &Manifest,
    earlier: &[Manifest],
) -> anyhow::Result<(Option<String>, Option<Manifest>)> {
    let (title, old) = if args.compare {
        let session = args.access.session(new.namespace.as_deref()).await?;
        let live = session.find::<LifecyclePolicy>(&new.name).await?;
        ("the live policy".to_owned(), live.map(Manifest::try_from).transpose().context("the live policy")?)
    } else if let Some(path) = &args.against {
        let old = earlier.iter().find(|old| (&old.name, &old.namespace) == (&new.name, &new.namespace));
        (
            format!("the policy in {}", input::name(path)),
            OptionFuture::from(old.map(|old| with_bucket(args, old))).await.transpose()?,
        )
    } else {
        return Ok((None, None));
    };
    let Some(old) = old else {
        return Ok((Some(format!("{title}, which does not exist")), None));
    };
    ensure!(
        (&old.spec.pool_ref, &old.spec.bucket) == (&new.spec.pool_ref, &new.spec.bucket),
        "{title} is for bucket {} on pool {}, and these cannot be changed",
        old.spec.bucket,
        old.spec.pool_ref.name
    );
    // Switching a policy on is the change that deletes, though no rule differs.
    Ok(match old.spec.idle_because().filter(|_| new.spec.idle_because().is_none()) {
        Some(field) => (Some(format!("{title}, which has {field} set")), None),
        None => (Some(title), Some(old)),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_time_is_a_date_an_instant_or_an_offset() {
        let now = "2027-01-01T06:00:00Z".parse().unwrap();
        for text in ["2027-01-31", "2027-01-31T01:00:00+01:00", "+29d18h"] {
            let time = When::resolve(When::parse(text).ok(), now).unwrap();
            assert_eq!(time.to_string(), "2027-01-31T00:00:00Z");
        }
    }

    #[test]
    fn rejects_a_time_or_a_limit_that_could_be_read_two_ways() {
        for text in ["2027-01-31T12:00:00", "01/02/2027", "30d", "+30"] {
            assert!(When::parse(text).is_err(), "{text}");
        }
        for text in ["1,000", "0.5", "-1", "101%", "NaN%"] {
            assert!(Threshold::parse(text).is_err(), "{text}");
        }
    }
}
