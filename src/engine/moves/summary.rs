//! Sums the buckets of a move into its phase, progress and conditions.

use std::collections::BTreeMap;

use super::estimate;
use crate::api::PolicyVersion;
use crate::api::decommission::{
    BucketState, BucketStatus, DecommissionSpec, DecommissionStatus, Finding, FindingName, LastPass, MovePhase,
    PlanCounts, Progress, Stage,
};
use crate::api::reason::Reason;
use crate::api::switch::{CutoverMode, SwitchStatus};
use crate::core::migration::claim::{self, Claim, Side};
use crate::engine::control::{Health, State};

pub const MAX_LISTED_BUCKETS: usize = 50;
const MAX_FINDINGS: usize = 100;
/// How many buckets a message names.
const NAMED_BUCKETS: usize = 3;
const MAX_POLICIES: usize = 200;
/// Handling one version costs about as much as moving this many bytes.
const VERSION_WEIGHT: f64 = 256.0 * 1024.0;

/// A condition is true when its state is `Ready`.
pub struct Summary {
    pub health: Health,
    pub copied: Health,
    pub drained: Health,
}

impl BucketStatus {
    pub fn set_health(&mut self, health: &Health) {
        self.state = match health.state {
            State::Ready => BucketState::Ready,
            State::Reconciling => BucketState::Reconciling,
            State::Stalled => BucketState::Stalled,
        };
        self.reason = health.reason.to_string();
        self.message.clone_from(&health.message);
    }

    pub fn health(&self) -> Health {
        let state = match self.state {
            BucketState::Ready => State::Ready,
            BucketState::Reconciling => State::Reconciling,
            BucketState::Stalled => State::Stalled,
        };
        match self.reason.parse() {
            Ok(reason) => Health::new(state, reason, &self.message),
            Err(_) => Health::new(State::Reconciling, Reason::Pending, "Waiting for a replica to take the bucket."),
        }
    }
}

/// The bucket's findings that still stand in the way of a stage.
pub(super) fn outstanding<'a>(
    spec: &'a DecommissionSpec,
    bucket: &'a BucketStatus,
) -> impl Iterator<Item = &'a Finding> {
    let cut_over =
        bucket.claim.as_deref().and_then(Claim::parse).is_some_and(|claim| claim.state > claim::State::Copying);
    bucket.findings.iter().filter(move |&&Finding { name, stops, .. }| {
        let accepted = spec.accepts(name, &bucket.name) || bucket.accepted_findings.contains(&name);
        let behind = match stops {
            None => true,
            // The follower keeps these true, also for the way back.
            Some(Stage::Cutover) if name.is_of_clients() => spec.mode() == CutoverMode::Stopped,
            // A pass that copied every key has met none that stops it.
            Some(Stage::Cutover) => {
                cut_over || (name.is_of_keys() && bucket.copied && spec.stage_of(&bucket.name) > Stage::Plan)
            }
            Some(_) => bucket.phase == MovePhase::Complete,
        };
        !(behind || (accepted && name.can_be_accepted()))
    })
}

/// Names each of these findings with the stage that it stops and, if asked, its buckets.
pub(super) fn advice<'a>(findings: impl Iterator<Item = &'a Finding>, with_buckets: bool) -> Option<String> {
    let mut stages: BTreeMap<Stage, BTreeMap<FindingName, Vec<&str>>> = BTreeMap::new();
    for finding in findings {
        stages.entry(finding.stops?).or_default().entry(finding.name).or_default().push(&finding.bucket);
    }
    let mut text = String::new();
    for (stage, names) in &stages {
        let names = names.iter().map(|(name, buckets)| match with_buckets {
            true => format!("{name:?} ({})", some_of(buckets)),
            false => format!("{name:?}"),
        });
        text += &format!("{stage:?} is stopped by {}. ", names.collect::<Vec<_>>().join(", "));
    }
    let acceptable = stages.values().flat_map(BTreeMap::keys).all(|name| name.can_be_accepted());
    let unless = if acceptable { "" } else { " where its message offers that" };
    (!text.is_empty())
        .then(|| format!("{text}Read status.findings, then fix each or list it in spec.acceptFindings{unless}."))
}

pub fn some_of(buckets: &[&str]) -> String {
    match buckets.split_at_checked(NAMED_BUCKETS) {
        Some((named, rest)) if !rest.is_empty() => format!("{} and {} more", named.join(", "), rest.len()),
        _ => buckets.join(", "),
    }
}

fn late_writes<'a>(buckets: impl Iterator<Item = &'a BucketStatus>) -> Option<String> {
    let late: Vec<_> = buckets.filter(|bucket| bucket.late_writes > 0).collect();
    let writes: i64 = late.iter().map(|bucket| bucket.late_writes).sum();
    let names: Vec<_> = late.iter().map(|bucket| bucket.name.as_str()).collect();
    (writes > 0).then(|| {
        format!(
            "The source got {writes} writes after cutover, in {}. They are not on the target; find and stop their writer.",
            some_of(&names)
        )
    })
}

/// The health is one bucket's. This adds what a person must know of the others, and of the stages to come.
fn add_warnings(health: &mut Health, phase: MovePhase, spec: &DecommissionSpec, buckets: &[BucketStatus]) {
    let several = buckets.len() > 1;
    let findings = buckets.iter().flat_map(|bucket| outstanding(spec, bucket));
    if health.state == State::Ready
        && let Some(advice) = advice(findings, several)
    {
        health.message = match phase {
            MovePhase::Planned => advice,
            _ => format!("{advice} {}", health.message),
        };
    }
    match late_writes(buckets.iter()) {
        Some(late) if phase == MovePhase::Complete => health.message = late,
        Some(late) if several => health.message = format!("{late} {}", health.message),
        _ => {}
    }
}

/// Why the source bucket's policies must not run now, beyond what its claim tag says.
pub fn holds_policies(spec: &DecommissionSpec, bucket: &BucketStatus, live: &[PolicyVersion]) -> Option<String> {
    let is_copying =
        bucket.claim.as_deref().and_then(Claim::parse).is_some_and(|claim| claim.state == claim::State::Copying);
    if is_copying && bucket.switch.as_ref().is_some_and(|switch| switch.clients == Side::Target) {
        return Some("The bucket's clients have been switched to another pool.".into());
    }
    let walk = bucket.walk.as_ref().filter(|_| spec.stage > Stage::Plan)?;
    if walk.stopped || (!spec.suspend && bucket.policies != live) {
        return Some(
            "The bucket's policies changed in the middle of a move. They run again once the move is resumed.".into(),
        );
    }
    let cutting_over = spec.stage >= Stage::Cutover
        && !spec.rolls_back(&bucket.name)
        && bucket.last_pass.is_some()
        && !outstanding(spec, bucket).any(|finding| finding.bars(Stage::Cutover))
        && is_copying;
    cutting_over.then(|| "The bucket is being cut over to another pool.".into())
}

/// The sides whose policies wait as the claim tag would have them, where a store has no tags to say so.
pub fn holds_without_tags(bucket: &BucketStatus) -> impl Iterator<Item = Side> {
    let tagless = bucket.findings.iter().any(|finding| finding.name == FindingName::NoBucketTags);
    let claim = bucket.claim.as_deref().and_then(Claim::parse).filter(|_| tagless);
    [Side::Source, Side::Target]
        .into_iter()
        .filter(move |&side| claim.clone().is_some_and(|claim| Claim { side, ..claim }.holds_policies()))
}

/// The work done and the work in all, in bytes, up to `stage`.
pub(super) fn work(progress: &Progress, stage: Stage) -> (f64, f64) {
    let weigh = |versions: i64, bytes: i64| versions as f64 * VERSION_WEIGHT + bytes as f64;
    let copied = weigh(progress.copied_versions, progress.copied_bytes);
    let to_copy =
        weigh(progress.total_versions, progress.total_bytes) - weigh(progress.expired_versions, progress.expired_bytes);
    match stage {
        Stage::Drain => (copied + weigh(progress.removed_versions, progress.removed_bytes), 2.0 * to_copy),
        _ => (copied, to_copy),
    }
}

/// 100 is kept for a stage that is really reached.
pub(super) fn percent(work: (f64, f64), reached: bool) -> i32 {
    match work {
        _ if reached => 100,
        (done, total) if total > 0.0 => ((100.0 * done / total) as i32).clamp(0, 99),
        _ => 0,
    }
}

/// `status.buckets` must hold every bucket. Afterwards it may hold only those that most need attention.
pub fn summarize(spec: &DecommissionSpec, generation: i64, status: &mut DecommissionStatus) -> Summary {
    let buckets = &status.buckets;
    let complete = |bucket: &BucketStatus| bucket.phase == MovePhase::Complete;
    let seen = |bucket: &BucketStatus| if complete(bucket) { generation } else { bucket.observed_generation };
    let worst = buckets.iter().min_by_key(|bucket| (bucket.state, bucket.phase));
    let caught_up = buckets.iter().all(|bucket| seen(bucket) == generation);
    let mut phase = buckets.iter().map(|bucket| bucket.phase).min().unwrap_or_default();
    let mut health = match worst {
        None => Health::new(State::Reconciling, Reason::Pending, "There is no bucket to move yet."),
        Some(_) if spec.suspend && caught_up && phase != MovePhase::Complete => {
            phase = MovePhase::Suspended;
            Health::new(State::Stalled, Reason::Suspended, "spec.suspend is true; set it to false to go on.")
        }
        Some(bucket) if bucket.state == BucketState::Ready && !caught_up => {
            Health::new(State::Reconciling, Reason::Pending, "Waiting for every bucket to take up the new spec.")
        }
        Some(bucket) if buckets.len() == 1 => bucket.health(),
        Some(bucket) => {
            let Health { state, reason, message } = bucket.health();
            let alike = buckets.iter().filter(|other| other.reason == bucket.reason).count();
            let count = buckets.len();
            Health::new(state, reason, format!("{alike} of {count} buckets; {}: {message}", bucket.name))
        }
    };
    add_warnings(&mut health, phase, spec, buckets);
    let all = |test: &dyn Fn(&BucketStatus) -> bool, yes: (Reason, &str), no: (Reason, &str)| match buckets
        .iter()
        .filter(|bucket| !test(bucket))
        .count()
    {
        0 if !buckets.is_empty() => Health::new(State::Ready, yes.0, yes.1),
        left => Health::new(State::Reconciling, no.0, format!("{left} of {} buckets {}", buckets.len(), no.1)),
    };
    let copied = all(
        &|bucket| bucket.copied,
        (Reason::Copied, "All that the source held at the last look is on the target."),
        (Reason::NotCopied, "may hold something that is not on the target."),
    );
    let drained = match late_writes(buckets.iter().filter(|bucket| complete(bucket))) {
        Some(late) => Health::new(State::Stalled, Reason::LateWrites, late),
        None => all(
            &complete,
            (Reason::Drained, "The source holds nothing."),
            (Reason::NotDrained, "are not known to be empty."),
        ),
    };

    let mut findings = Vec::new();
    for bucket in buckets {
        let stopping: Vec<_> = outstanding(spec, bucket).map(|finding| finding.name).collect();
        findings.extend(bucket.findings.iter().map(|finding| (!stopping.contains(&finding.name), finding)));
    }
    findings.sort_by_key(|(settled, _)| *settled);
    status.findings = findings.into_iter().take(MAX_FINDINGS).map(|(_, finding)| finding.clone()).collect();
    status.policies = buckets.iter().flat_map(|bucket| bucket.policies.iter().cloned()).take(MAX_POLICIES).collect();
    status.plan = buckets.iter().filter_map(|bucket| bucket.plan.clone()).reduce(add_plans);
    status.switch = buckets.iter().any(|bucket| bucket.switch.is_some()).then(|| {
        let each = buckets.iter().map(|bucket| bucket.switch.clone().unwrap_or_default());
        each.fold(SwitchStatus { clients: Side::Target, ..SwitchStatus::default() }, SwitchStatus::join)
    });
    status.last_pass = buckets.iter().filter_map(|bucket| bucket.last_pass.clone()).reduce(add_passes);
    status.estimated_stop = estimate::joint_stop(buckets);
    status.progress =
        buckets.iter().filter_map(|bucket| bucket.progress.clone()).reduce(add_progress).map(|mut sum| {
            if spec.suspend {
                (sum.bytes_per_second, sum.estimated_completion_time) = (None, None);
            }
            let each = buckets.iter().filter_map(|one| Some(work(one.progress.as_ref()?, spec.stage_of(&one.name))));
            let all_begun = buckets.iter().all(|one| spec.stage_of(&one.name) > Stage::Plan);
            let whole = each.fold((0.0, 0.0), |sum, one| (sum.0 + one.0, sum.1 + one.1));
            sum.percent = percent(whole, health.state == State::Ready && all_begun);
            sum.rate = sum.bytes_per_second.map(|rate| format!("{:.1}/s", bytesize::ByteSize(rate.unsigned_abs())));
            sum
        });
    status.observed_generation = buckets.iter().map(seen).min().unwrap_or(generation);
    status.phase = phase;
    (status.late_writes, status.bucket_count) = (buckets.iter().map(|one| one.late_writes).sum(), buckets.len() as i64);
    if buckets.len() > MAX_LISTED_BUCKETS {
        status.buckets.sort_by_key(|bucket| (bucket.late_writes == 0, bucket.state, bucket.phase));
        status.buckets.truncate(MAX_LISTED_BUCKETS);
    }
    Summary { health, copied, drained }
}

fn add_plans(a: PlanCounts, b: PlanCounts) -> PlanCounts {
    let mut sum = PlanCounts {
        copy_versions: a.copy_versions + b.copy_versions,
        copy_bytes: a.copy_bytes + b.copy_bytes,
        expire_versions: a.expire_versions + b.expire_versions,
        expire_bytes: a.expire_bytes + b.expire_bytes,
        retain_versions: a.retain_versions + b.retain_versions,
        unversioned_keys: a.unversioned_keys + b.unversioned_keys,
        uploads: a.uploads + b.uploads,
        affected: Vec::new(),
        unread_versions: a.unread_versions + b.unread_versions,
        sampled_versions: a.sampled_versions + b.sampled_versions,
    };
    for affected in a.affected.iter().chain(&b.affected) {
        let total = sum.affected_by(affected.name);
        total.versions += affected.versions;
        total.bytes += affected.bytes;
    }
    sum
}

fn add_passes(a: LastPass, b: LastPass) -> LastPass {
    LastPass {
        start_time: a.start_time.min(b.start_time),
        completion_time: a.completion_time.max(b.completion_time),
        behind_versions: a.behind_versions + b.behind_versions,
        behind_bytes: a.behind_bytes + b.behind_bytes,
        deferred_keys: a.deferred_keys + b.deferred_keys,
    }
}

fn add_progress(a: Progress, b: Progress) -> Progress {
    Progress {
        total_versions: a.total_versions + b.total_versions,
        total_bytes: a.total_bytes + b.total_bytes,
        copied_versions: a.copied_versions + b.copied_versions,
        copied_bytes: a.copied_bytes + b.copied_bytes,
        expired_versions: a.expired_versions + b.expired_versions,
        expired_bytes: a.expired_bytes + b.expired_bytes,
        removed_versions: a.removed_versions + b.removed_versions,
        removed_bytes: a.removed_bytes + b.removed_bytes,
        accepted_versions: a.accepted_versions + b.accepted_versions,
        retained_versions: a.retained_versions + b.retained_versions,
        bytes_per_second: a.bytes_per_second.into_iter().chain(b.bytes_per_second).reduce(|a, b| a + b),
        estimated_completion_time: a.estimated_completion_time.max(b.estimated_completion_time),
        ..Progress::default()
    }
}
