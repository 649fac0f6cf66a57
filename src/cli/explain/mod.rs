//! `sluice explain`: takes a policy and a key, and shows for each entry when it goes or why it stays.
//! Policies add up, so the others on the bucket count too.

mod others;
mod past;

use std::cmp::Reverse;
use std::time::Duration;

use anyhow::{Context, ensure};
use jiff::Timestamp;
use kube::ResourceExt;
use serde::Serialize;

use super::cluster::Session;
use super::other_pools;
use super::output::{self, OutputArgs, printable, table};
use super::plan::{Manifest, When, archive_note};
use super::pool::{PoolArgs, patiently};
use crate::api::blocker::{LifecycleBlocker, Phase};
use crate::api::policy::LifecyclePolicy;
use crate::core::history::{Entry, History, Upload};
use crate::core::lifecycle::{Action, ActionKind, Op, Policy, RuleAction, UploadVerdict, Verdict, Why};
use crate::engine::executor::{Judge, Local, Marks, Ranking, is_unconditional};
use crate::store::{Bucket, Store};

#[derive(clap::Args)]
pub struct Args {
    /// The LifecyclePolicy's name
    policy: String,
    /// The whole key, without the bucket
    key: String,
    /// Judge at this time: 2027-01-31, 2027-01-31T12:00:00Z, or +30d [default: the store's now]
    #[arg(long, value_name = "TIME", value_parser = When::parse)]
    at: Option<When>,
    #[command(flatten)]
    output: OutputArgs,
    #[command(flatten)]
    pools: other_pools::Args,
    #[command(flatten)]
    access: PoolArgs,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Explanation {
    policy: String,
    bucket: String,
    key: String,
    at: Timestamp,
    versioning: String,
    /// False if a policy that may be on this bucket was left out; a note says why.
    counts_all_policies: bool,
    /// Oldest first, then unfinished uploads.
    entries: Vec<Line>,
    /// What rules have deleted or hidden, oldest first, if the policy has an archive or an audit log.
    deleted: Vec<past::Deed>,
    notes: Vec<String>,
}

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
struct Line {
    id: String,
    #[serde(rename = "type")]
    kind: &'static str,
    current: bool,
    time: Option<Timestamp>,
    size: Option<u64>,
    due: bool,
    due_time: Option<Timestamp>,
    /// The policy of the rule, if it is not the one that was asked about.
    policy: Option<String>,
    rule_id: Option<String>,
    action_kind: Option<ActionKind>,
    /// One word: the action if it is due, else why it stays.
    reason: &'static str,
    message: String,
    #[serde(skip)]
    is_for_good: bool,
}

impl Line {
    fn of(entry: &Entry) -> Self {
        let (kind, size) = if entry.is_marker() { ("marker", None) } else { ("version", Some(entry.size)) };
        Self { id: entry.id.clone(), kind, time: Some(entry.time), size, ..Self::default() }
    }

    fn by(&mut self, rule: &RuleAction) {
        (self.rule_id, self.action_kind) = (Some(rule.rule_id.clone()), Some(rule.kind));
    }

    fn goes(&mut self, rule: &RuleAction, due: Timestamp, reason: &'static str, effect: &str) {
        self.by(rule);
        (self.due, self.due_time, self.reason) = (true, Some(due), reason);
        self.message = format!("due since {due:.0}: {effect}");
    }

    fn stays(&mut self, why: &Why) {
        why.rule().into_iter().for_each(|rule| self.by(rule));
        if let Why::NotDue { due, .. } = why {
            self.due_time = Some(*due);
        }
        (self.reason, self.message) = (why.reason(), format!("stays: {why}"));
    }

    /// Of two policies' lines for one entry, the greater is what happens to it.
    fn weight(&self) -> impl Ord + use<> {
        (self.due, self.is_for_good, self.due_time.filter(|_| !self.due).map(Reverse))
    }
}

/// The key as it was read, once for all policies.
struct Reading<'a> {
    store: &'a dyn Store,
    bucket: &'a Bucket,
    at: Timestamp,
    /// When a move into the bucket was cut over. Older versions keep the ages that they came with.
    cutover: Option<Timestamp>,
    history: History,
    uploads: Vec<Upload>,
}

impl Reading<'_> {
    /// One line for each entry and upload, and what keeps the policy from deleting them.
    async fn judge(&self, manifest: &Manifest) -> anyhow::Result<(Vec<Line>, Vec<String>)> {
        let Self { store, bucket, at, .. } = *self;
        let policy = &manifest.policy.clone().with_cutover(self.cutover);
        let applies = |action: &RuleAction| self.history.key.starts_with(&action.filter.prefix);
        // What other rules delete from other keys makes room under a size limit.
        let is_limited = policy.enabled().any(|action| applies(action) && action.kind == ActionKind::SizeLimit);
        let relevant = policy.only(|action| is_limited || applies(action));
        let ranking = patiently(async || Ranking::default().fresh(&relevant, store, bucket).await).await?;
        let mut judge = Judge::new(store, bucket, at, ranking.as_deref());
        judge.at.read_ahead = Duration::MAX;
        let mut histories = [self.history.clone()];
        let (verdict, error) = judge.verdicts(policy, &mut histories).await?.pop().unwrap_or_default();
        let [history] = histories;
        let mut entries = lines(&history, &verdict);
        entries.extend(self.uploads.iter().map(|upload| upload_line(upload, policy, at)));

        let mut notes = Vec::from_iter(error.map(|error| format!("Some attributes could not be read: {error}")));
        let is_unsafe = |action| is_unconditional(store.capabilities(), &history, action);
        if !manifest.spec.allow_unconditional_delete && verdict.actions.iter().any(is_unsafe) {
            notes.push(
                "The store cannot make this delete conditional, so it waits for spec.allowUnconditionalDelete.".into(),
            );
        }
        Ok((entries, notes))
    }

    /// Lays another policy's lines over those that it outweighs, and gives the notes on it.
    async fn add(&self, entries: &mut [Line], other: &Manifest, own_is_idle: bool) -> anyhow::Result<Vec<String>> {
        let name = &other.name;
        if let Some(field) = other.spec.idle_because() {
            return Ok(vec![format!(
                "Policy {name} also has a rule for this key, and waits while its spec.{field} is set."
            )]);
        }
        let (lines, notes) = self.judge(other).await.with_context(|| format!("policy {name}"))?;
        for (known, line) in entries.iter_mut().zip(lines) {
            let acts_alone = own_is_idle && line.due && known.policy.is_none();
            if acts_alone || line.weight() > known.weight() {
                *known = Line { policy: Some(name.clone()), ..line };
            }
        }
        let notes = notes.into_iter().map(|note| format!("Policy {name}: {note}"));
        Ok([format!("Policy {name} also has a rule for this key; policies add up.")].into_iter().chain(notes).collect())
    }
}

pub async fn run(args: &Args) -> anyhow::Result<()> {
    ensure!(!args.key.is_empty(), "the key is empty");
    let session = args.access.session(None).await?;
    let resource: LifecyclePolicy = session.get(&args.policy).await?;
    let (spec, own) = (&resource.spec, Manifest::try_from(resource.clone())?);
    let pool = args.access.store(None, &spec.pool_ref.name).await?;
    let store = &*pool;
    let bucket = store.bucket(&spec.bucket).await.with_context(|| format!("cannot read bucket {}", spec.bucket))?;
    let at = When::resolve(args.at, store.now(&bucket.name).await?)?;

    let progress = output::progress("reading", None);
    let others = others::find(&session, &resource, &args.key).await;
    let history = patiently(|| store.history(&bucket, &args.key)).await.context("cannot read the key")?;
    let uploads = if others.found.iter().chain([&own]).any(|one| covers_uploads(&one.policy, &args.key)) {
        patiently(|| Local::uploads_of(store, &bucket, &args.key)).await?
    } else {
        Vec::new()
    };
    let cutover = patiently(|| Marks::read(store, &bucket.name)).await?.cutover;
    let reading = Reading { store, bucket: &bucket, at, cutover, history, uploads };
    let (mut entries, own_notes) = reading.judge(&own).await?;
    let past = async {
        let places = args.pools.places(&args.access, None, spec, &pool).await?;
        anyhow::Ok(past::read(&places, &pool, &bucket, &reading.history, &args.policy).await?)
    };
    let (deleted, way_back) = match past.await.context("cannot read the records of what was deleted") {
        Err(error) if !entries.is_empty() => (Vec::new(), Some(format!("Sluice {error:#}"))),
        past => past?,
    };
    let unrecorded = if spec.locations().next().is_some() { ", and no record says that a rule deleted it" } else { "" };
    ensure!(
        !entries.is_empty() || !deleted.is_empty(),
        "bucket {} has nothing under the key {:?}{unrecorded}",
        bucket.name,
        args.key
    );

    let doubt = reading.history.doubt.iter().map(|doubt| format!("Nothing is deleted from this key, because {doubt}."));
    let mut notes: Vec<_> = doubt.chain(way_back).chain(own_notes).chain(policy_notes(&resource)).collect();
    notes.extend(archive_note(spec).filter(|_| !entries.is_empty()));
    let blockers = add_blocker_notes(&mut notes, &session, &resource, &args.key).await;
    for other in &others.found {
        notes.extend(reading.add(&mut entries, other, spec.idle_because().is_some()).await?);
    }
    drop(progress);
    if let Err(error) = blockers {
        output::warn(format_args!("{error:#}"));
    }
    let counts_all_policies = others.gaps.is_empty();
    notes.extend(others.gaps);

    let (policy, key, versioning) =
        (args.policy.clone(), args.key.clone(), format!("{:?}", reading.history.versioning));
    let bucket = bucket.name.clone();
    args.output.show(
        &Explanation { policy, bucket, key, at, versioning, counts_all_policies, entries, deleted, notes },
        render,
    )
}

fn lines(history: &History, verdict: &Verdict) -> Vec<Line> {
    let mut lines: Vec<_> = history.entries.iter().map(Line::of).collect();
    lines.last_mut().into_iter().for_each(|line| line.current = true);
    verdict.stays.iter().for_each(|stay| lines[stay.entry].stays(&stay.why));
    for action @ Action { rule, op, entries, due, .. } in &verdict.actions {
        let (reason, effect) = match op {
            Op::AddMarker { .. } => ("AddMarker", "the new marker destroys it, since versioning is suspended"),
            Op::DeleteVersion => ("DeleteVersion", "to be deleted for good"),
            Op::DeleteObject => ("DeleteObject", "to be deleted for good"),
            Op::DeleteAllVersions => ("DeleteAllVersions", "to be deleted for good, with the whole history"),
        };
        lines[entries.clone()].iter_mut().for_each(|line| line.goes(rule, *due, reason, "to be hidden under a marker"));
        for line in &mut lines[action.removed()] {
            line.goes(rule, *due, reason, effect);
            line.is_for_good = true;
        }
    }
    lines
}

fn covers_uploads(policy: &Policy, key: &str) -> bool {
    policy.upload_prefixes().iter().any(|prefix| key.starts_with(prefix))
}

fn upload_line(upload: &Upload, policy: &Policy, at: Timestamp) -> Line {
    let mut line = Line { id: upload.id.clone(), kind: "upload", time: upload.initiated, ..Line::default() };
    match policy.evaluate_upload(upload, at) {
        UploadVerdict::AbortUpload { rule, due } => line.goes(&rule, due, "AbortUpload", "to be aborted"),
        UploadVerdict::NotDue { rule, due } => line.stays(&Why::NotDue { rule, due }),
        UploadVerdict::Stays if !covers_uploads(policy, &upload.key) => line.stays(&Why::NoRule),
        UploadVerdict::Stays if upload.initiated.is_some() => line.stays(&Why::Excluded),
        UploadVerdict::Stays => {
            (line.reason, line.message) = ("Unread", "stays: the store does not say when it began".into())
        }
    }
    line
}

/// What keeps the operator from acting on what is due.
fn policy_notes(resource: &LifecyclePolicy) -> Vec<String> {
    let idle = resource.spec.idle_because();
    let mut notes = Vec::from_iter(idle.map(|field| format!("This policy deletes nothing while spec.{field} is set.")));
    let status =
        resource.status.as_ref().filter(|status| Some(status.observed_generation) == resource.metadata.generation);
    match status.and_then(|status| status.conditions.iter().find(|condition| condition.type_ == "Ready")) {
        None => notes.push("The operator has not taken up this version of the policy. Is it running?".to_owned()),
        Some(ready) if ready.status != "True" || ready.reason == "OutsideWindow" => {
            notes.push(format!("The policy's state is {}: {}", ready.reason, ready.message));
        }
        Some(_) => {}
    }
    notes
}

async fn add_blocker_notes(
    notes: &mut Vec<String>,
    session: &Session,
    resource: &LifecyclePolicy,
    key: &str,
) -> anyhow::Result<()> {
    for blocker in session.all::<LifecycleBlocker>(false).await? {
        if Some(&blocker.spec.subject_ref.uid) != resource.metadata.uid.as_ref() {
            continue;
        }
        let (name, reason) = (blocker.name_any(), blocker.spec.reason);
        match blocker.phase() {
            Phase::Open if notes.iter().any(|note| note.contains(&name)) => {}
            Phase::Open => {
                notes.push(format!("Blocker {name} ({reason:?}) is open, and holds some of this policy's work."))
            }
            Phase::Quarantined if blocker.spec.key.as_deref() == Some(key) => {
                notes.push(format!(
                    "Blocker {name} quarantines this key. Lift that with: sluice blockers resume {name}"
                ));
            }
            Phase::Quarantined | Phase::Resolved => {}
        }
    }
    Ok(())
}

fn render(explanation: &Explanation) -> String {
    let Explanation { policy, bucket, key, at, versioning, entries, deleted, notes, .. } = explanation;
    let title = format!("Key {key} in bucket {bucket} (versioning: {versioning}), under policy {policy}, at {at:.0}");
    let or_dash = |cell: Option<String>| cell.unwrap_or_else(|| "-".to_owned());
    let rows = entries.iter().map(|line| {
        [
            line.id.clone(),
            format!("{}{}", if line.current { "current " } else { "" }, line.kind),
            or_dash(line.time.map(|time| format!("{time:.0}"))),
            or_dash(line.size.map(output::bytes)),
            or_dash(line.rule_id.clone()),
            line.policy.as_ref().map_or(line.message.clone(), |other| format!("{} (policy {other})", line.message)),
        ]
    });
    let present = (!entries.is_empty()).then(|| table(["ID", "TYPE", "WRITTEN", "SIZE", "RULE", "VERDICT"], rows));
    let past = (!deleted.is_empty()).then(|| past::render(deleted));
    let table = present.into_iter().chain(past).collect::<Vec<_>>().join("\n");
    let notes: String = notes.iter().map(|note| format!("Note: {}\n", printable(note))).collect();
    let gap = if notes.is_empty() { "" } else { "\n" };
    format!("{}\n\n{table}{gap}{notes}", printable(&title))
}
