//! `sluice check`: tries a store out, and says what Sluice can and cannot promise there.

use anyhow::Context;
use serde::Serialize;

use super::CheckFailed;
use super::output::{OutputArgs, printable, table};
use super::pool::PoolArgs;
use crate::api::Flavor;
use crate::api::probe::{Answer, Answers, Scratch};
use crate::store::{Capabilities, Limiter, Limits, s3};

#[derive(clap::Args)]
pub struct Args {
    /// A StoragePool, which also says where to write
    #[arg(value_name = "POOL", required_unless_present = "endpoint")]
    name: Option<String>,
    /// Write in this bucket [default: in a new one, which is then deleted]
    #[arg(long, value_name = "BUCKET")]
    scratch_bucket: Option<String>,
    /// Write under this prefix of that bucket
    #[arg(long, value_name = "PREFIX", requires = "scratch_bucket")]
    scratch_prefix: Option<String>,
    /// Write nothing, and go by the kind of store
    #[arg(long, conflicts_with = "scratch_bucket")]
    read_only: bool,
    #[command(flatten)]
    output: OutputArgs,
    #[command(flatten)]
    pool: PoolArgs,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Report {
    flavor: Flavor,
    answers: Answers,
    /// Why answers are Unknown.
    #[serde(skip_serializing_if = "String::is_empty")]
    message: String,
    promises: Vec<Promise>,
}

#[derive(Serialize)]
struct Promise {
    promise: &'static str,
    holds: Holds,
    /// What Sluice does where it does not hold.
    #[serde(skip_serializing_if = "Option::is_none")]
    otherwise: Option<&'static str>,
}

#[derive(Clone, Copy, Serialize, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
enum Holds {
    Yes,
    No,
    /// Stores of this kind do it, and this one could not be tried.
    Expected,
}

/// Each with whether Sluice relies on it, the answer that shows it, and what happens without.
fn promises(can: Capabilities, answers: &Answers) -> Vec<Promise> {
    let unless_allowed = "waits for allowUnconditionalDelete";
    let spares_current = if can.backdated_marker { answers.chosen_ids } else { answers.conditional_marker };
    let drain_spares = if can.has_versions { answers.versions } else { answers.conditional_delete };
    let has_versions = can.has_versions && !answers.versions.fails();
    let all = [
        ("Listings have every key", can.lists_every_key, answers.listing, "name the filer, or accept UnlistableKeys"),
        ("Old versions expire by id", has_versions, answers.versions, "there are none"),
        (
            "Expiry spares a racing write, with versioning on",
            has_versions && (can.conditional_delete || can.backdated_marker),
            spares_current,
            if has_versions { unless_allowed } else { "there is no versioning" },
        ),
        (
            "Expiry spares a racing write, with versioning off",
            can.conditional_delete,
            answers.conditional_delete,
            unless_allowed,
        ),
        (
            "Drain spares a late write",
            has_versions || can.conditional_delete,
            drain_spares,
            "waits for the finding UnconditionalDelete",
        ),
        ("Copies keep whole histories", has_versions, answers.versions, "keys with a history stay on the source"),
        ("Copies keep a run of markers", can.repeats_markers, answers.repeated_markers, "they become one, or none"),
        ("Copies keep their ids and times", can.keeps_identity, answers.chosen_ids, "a stamp keeps their ages"),
        ("Copies keep their metadata", !answers.metadata.fails(), answers.metadata, "Cutover stops at a difference"),
        ("The store checks each copy's MD5", can.checks_md5, answers.checksums, "Drain reads every copy back"),
    ];
    let promise = |(promise, holds, answer, otherwise): (_, bool, Answer, _)| match answer {
        _ if !holds => Promise { promise, holds: Holds::No, otherwise: Some(otherwise) },
        Answer::Unknown => Promise { promise, holds: Holds::Expected, otherwise: None },
        _ => Promise { promise, holds: Holds::Yes, otherwise: None },
    };
    all.into_iter().map(promise).collect()
}

fn as_text(report: &Report) -> String {
    let word = |value: &serde_json::Value| value.as_str().unwrap_or_default().to_owned();
    let mut text = format!("The endpoint answers as {}.\n\n", report.flavor);
    let answers = serde_json::json!(report.answers);
    text += &table(
        ["TRIED", "ANSWER"],
        answers.as_object().into_iter().flatten().map(|(name, answer)| [name.clone(), word(answer)]),
    );
    if !report.message.is_empty() {
        text += &format!("\nNote: {}.\n", printable(&report.message));
    }
    if !report.promises.is_empty() {
        let row = |it: &Promise| [it.promise.to_owned(), it.holds.to_string(), it.otherwise.unwrap_or("").to_owned()];
        text += &format!("\n{}", table(["PROMISE", "HOLDS", "OTHERWISE"], report.promises.iter().map(row)));
    }
    text
}

pub async fn run(args: &Args) -> anyhow::Result<()> {
    let (connection, resource) = args.pool.connection(None, args.name.as_deref().unwrap_or("check")).await?;
    let scratch = match (&args.scratch_bucket, args.read_only) {
        (None, false) => resource.and_then(|pool| pool.spec.scratch).unwrap_or_default(),
        (bucket, read_only) => Scratch {
            enabled: Some(!read_only),
            bucket: bucket.clone(),
            prefix: args.scratch_prefix.clone().unwrap_or_default(),
        },
    };
    let probe = s3::probe(connection.clone(), &scratch, Answers::default()).await.probe;
    let store = s3::connect(connection, &probe.answers, Limiter::new(Limits::default())).await;
    let (can, hazard) = (store.context("cannot use the store")?.capabilities(), probe.answers.hazard());
    let promises = if hazard.is_some() { Vec::new() } else { promises(can, &probe.answers) };
    args.output
        .show(&Report { flavor: can.flavor, answers: probe.answers, message: probe.message, promises }, as_text)?;
    hazard.map_or(Ok(()), |why| Err(CheckFailed(format!("Sluice does not work on this store: {why}")).into()))
}
