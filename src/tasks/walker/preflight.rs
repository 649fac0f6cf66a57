//! The Plan stage. It only reads: counts what a move would do, and names what it cannot keep.

use std::collections::BTreeSet;

use super::look::read_attributes;
use super::trouble::Trouble;
use super::{RECHECK, Stop, Task, concurrently};
use crate::api::Flavor;
use crate::api::decommission::{Finding, FindingName, KeySpan, MovePhase, Pass, PlanCounts, Progress, Stage};
use crate::history::{History, Versioning};
use crate::migration::ranges::Sampler;
use crate::store::{Bucket, KeyRange};
use crate::tasks::TaskError;

/// Uploads are only counted for a finding, so the count may stop short.
const MAX_UPLOAD_PAGES: usize = 100;

/// The two buckets as preflight found them.
pub struct Survey<'a> {
    pub source: &'a Bucket,
    pub target: Option<&'a Bucket>,
    pub native_rules: &'a [Option<String>; 2],
    pub has_tags: bool,
    /// The target is not yet the clients'.
    pub before_cutover: bool,
}

/// An empty `dir/`, whose loss to a racing write of the same thing loses nothing.
pub fn is_folder_marker(history: &History) -> bool {
    history.key.ends_with('/') && history.entries.iter().all(|entry| entry.size == 0)
}

impl Task {
    /// Counts if that is owed, and notes the findings. It ends the step at Plan, or if a finding stops the copy.
    pub(super) async fn preflight(&self, survey: &Survey<'_>) -> Result<(), Stop> {
        let Survey { source, native_rules, before_cutover, .. } = *survey;
        let (tracker, stage) = (&self.tracker, self.job.spec.stage);
        let planned_for = Some(
            self.fence_hash(native_rules)
                + &format!("-{}", self.context.fence.subject.as_ref().map_or(0, |subject| subject.1)),
        );
        if tracker.read(|status| {
            status.plan.is_none() || (stage == Stage::Plan && before_cutover && status.planned_for != planned_for)
        }) {
            let pass = Pass { stage: Stage::Plan, start_time: self.context.control.now(), ..Pass::default() };
            tracker.update(|status| {
                (status.plan, status.planned_for, status.pass) = (Some(PlanCounts::default()), planned_for, Some(pass))
            });
        }
        if tracker.read(|status| status.pass.as_ref().is_some_and(|pass| pass.stage == Stage::Plan)) {
            self.count(source, before_cutover).await?;
        }
        if stage < Stage::Cutover {
            tracker.update(|status| status.found_late = false);
        }
        self.note_findings(survey);
        if stage == Stage::Plan && before_cutover {
            let message = self.advice(|_| true);
            let message = message.as_deref().unwrap_or("Nothing stops the move. Set spec.stage to Copy to begin.");
            return Err(Stop::reached(MovePhase::Planned, message, RECHECK * 20));
        }
        self.may_begin(Stage::Copy)
    }

    /// Ends the step if a finding that nobody has accepted stops this stage.
    pub(super) fn may_begin(&self, stage: Stage) -> Result<(), Stop> {
        let advice = self.advice(|finding| finding.stops == Some(stage) && !finding.name.is_of_keys());
        advice.map_or(Ok(()), |advice| Err(Stop::stalled("FindingsNotAccepted", advice)))
    }

    fn advice(&self, matters: impl Fn(&Finding) -> bool) -> Option<String> {
        let findings = self.tracker.read(|status| status.findings.clone());
        let stopping = findings
            .iter()
            .filter(|finding| finding.stops.is_some() && matters(finding))
            .map(|finding| finding.name)
            .filter(|name| !self.accepts(*name));
        let stopping: Vec<_> = stopping.map(|name| format!("{name:?}")).collect();
        (!stopping.is_empty()).then(|| {
            format!("Read status.findings, then fix {} or list each in spec.acceptFindings.", stopping.join(", "))
        })
    }

    /// Goes on from its checkpoint, if status has one.
    pub(super) async fn count(&self, source: &Bucket, with_expiry: bool) -> Result<(), TaskError> {
        self.tracker.working(MovePhase::Planning, "Counting what the source holds.");
        let store = self.job.source.as_ref();
        if with_expiry {
            self.job.expiry.prepare(source).await?;
        }
        let once_versioned = Bucket { versioning: Versioning::Enabled, ..source.clone() };
        let (mut counts, pass) = self
            .tracker
            .read(|status| (status.plan.clone().unwrap_or_default(), status.pass.clone().unwrap_or_default()));
        let after = pass.left.first().and_then(|left| left.after.clone());
        let (mut range, mut sampler) = (KeyRange { after, ..KeyRange::default() }, Sampler::default());
        let lister = store.bare_if(!source.object_lock && (!with_expiry || self.context.fence.policies.is_empty()));
        loop {
            let page = lister.list(source, &range).await?;
            let due = if with_expiry { self.job.expiry.due(source, &page.histories).await? } else { Vec::new() };
            let expiring: BTreeSet<_> =
                due.iter().filter(|due| !due.hidden).map(|due| (&due.key, &due.entry.id)).collect();
            for history in &page.histories {
                for version in history.entries.iter().filter(|entry| !entry.is_marker()) {
                    let (versions, bytes) = match expiring.contains(&(&history.key, &version.id)) {
                        true => (&mut counts.expire_versions, &mut counts.expire_bytes),
                        false => (&mut counts.copy_versions, &mut counts.copy_bytes),
                    };
                    *versions += 1;
                    *bytes += version.size.cast_signed();
                }
                let stays_unversioned = store.versioning(&once_versioned, &history.key) != Versioning::Enabled;
                counts.unversioned_keys += i64::from(stays_unversioned && !is_folder_marker(history));
            }
            if source.object_lock {
                counts.retain_versions += self.count_retained(source, &page.histories).await?;
            }
            range.after = page.next;
            let Some(page_end) = &range.after else { break };
            sampler.add(page_end);
            self.tracker.update(|status| {
                status.plan = Some(counts.clone());
                status.pass =
                    Some(Pass { left: vec![KeySpan { after: range.after.clone(), through: None }], ..pass.clone() });
            });
        }
        let mut next = None;
        for _ in 0..MAX_UPLOAD_PAGES {
            let page = store.uploads(source, None, next.as_deref()).await?;
            counts.uploads += page.uploads.len() as i64;
            next = page.next;
            if next.is_none() {
                break;
            }
        }
        self.tracker.update(|status| {
            if status.claim.is_none() || status.progress.is_none() {
                let (total_versions, total_bytes) =
                    (counts.copy_versions + counts.expire_versions, counts.copy_bytes + counts.expire_bytes);
                status.progress = Some(Progress { total_versions, total_bytes, ..Progress::default() });
            }
            (status.plan, status.cuts, status.pass) = (Some(counts), sampler.cuts(), None);
        });
        Ok(())
    }

    async fn count_retained(&self, source: &Bucket, histories: &[History]) -> Result<i64, TaskError> {
        let store = self.job.source.as_ref();
        let now = store.now(&source.name).await?;
        let counted = concurrently(histories.len(), store.concurrency(), |index| async move {
            let mut history = histories[index].clone();
            match read_attributes(store, source, &mut history, 0).await {
                Err(Trouble::Abort(error)) => return Err(error),
                // What is wrong with one key is for Copy to report.
                Err(_) => return Ok(0),
                Ok(()) => {}
            }
            let kept = history
                .entries
                .iter()
                .skip_while(|entry| !entry.attributes.as_ref().is_some_and(|found| found.locked_at(now)));
            Ok(kept.filter(|entry| !entry.is_marker()).count() as i64)
        });
        counted.await.into_iter().sum()
    }

    fn note_findings(&self, survey: &Survey<'_>) {
        let counts = self.tracker.read(|status| status.plan.clone()).unwrap_or_default();
        let found = self.findings(survey, &counts);
        self.tracker.update(|status| {
            // These come from a write that failed, or tell of a change that has since been made.
            let lasting = [
                FindingName::BucketConfigNotCopied,
                FindingName::EncryptionNotSupported,
                FindingName::EnablesVersioning,
                FindingName::ContentTypeReset,
                FindingName::TargetDiffers,
                FindingName::TargetOnlyKeys,
            ];
            status.findings.retain(|finding| lasting.contains(&finding.name) && status.claim.is_some());
        });
        for (name, message) in found {
            let stage = match name {
                FindingName::LateBucket => Stage::Cutover,
                FindingName::ReplicaNotSpared => Stage::Drain,
                _ if name <= FindingName::NoBucketTags => Stage::Copy,
                _ => {
                    self.note(name, message);
                    continue;
                }
            };
            self.note_stopping(name, stage, message);
        }
    }

    /// Notes a finding that only informs.
    pub(super) fn note(&self, name: FindingName, message: String) {
        self.put(name, None, message);
    }

    pub(super) fn note_stopping(&self, name: FindingName, stage: Stage, message: String) {
        self.put(name, Some(stage), message);
    }

    pub(super) fn forget(&self, name: FindingName) {
        self.tracker.update(|status| status.findings.retain(|finding| finding.name != name));
    }

    fn put(&self, name: FindingName, stops: Option<Stage>, message: String) {
        self.tracker.update(|status| {
            status.findings.retain(|finding| finding.name != name);
            status.findings.push(Finding { name, bucket: status.name.clone(), message, stops });
            status.findings.sort_by_key(|finding| finding.name);
        });
    }

    fn findings(&self, survey: &Survey<'_>, counts: &PlanCounts) -> Vec<(FindingName, String)> {
        use FindingName::*;
        let Survey { source, target, native_rules, has_tags, before_cutover } = *survey;
        let (from, to) = (self.job.source.capabilities(), self.job.target.capabilities());
        let versioned = source.versioning != Versioning::Unversioned;
        let mut found = Vec::new();
        let mut find =
            |applies: bool, name: FindingName, message: &str| found.extend(applies.then(|| (name, message.to_owned())));
        find(
            source.object_lock && target.is_some_and(|target| !target.object_lock),
            ObjectLockNotSupported,
            "The source has object lock and the target bucket has not. Copies would have no retention or legal hold.",
        );
        let whose = match native_rules {
            [Some(_), Some(_)] => "Both buckets have",
            [Some(_), None] => "The source has",
            [None, _] => "The target has",
        };
        find(
            native_rules.iter().any(Option::is_some),
            NativeLifecycle,
            &format!(
                "{whose} a lifecycle configuration in the store, which can delete during the move. It is not copied."
            ),
        );
        find(
            source.replicates && !from.spares_replica,
            ReplicaNotSpared,
            "The source replicates, and Sluice cannot keep its deletes from the replica. Drain could empty the replica too. Turn the replication rule off first.",
        );
        find(
            before_cutover && self.tracker.read(|status| status.found_late),
            LateBucket,
            "This bucket was found after spec.stage was set, so its writers may not have stopped. It is copied, and not cut over.",
        );
        find(
            source.replicates,
            SourceReplicates,
            match from.spares_replica {
                true => "The source replicates. Its replica keeps what is moved, and gets nothing from the target.",
                false => "The source replicates. Its replica gets nothing from the target.",
            },
        );
        find(
            !from.conditional_delete && counts.unversioned_keys > 0,
            UnconditionalDelete,
            &format!(
                "{} keys stay unversioned on a store that ignores delete conditions. A write in the instant that one is removed would be lost.",
                counts.unversioned_keys
            ),
        );
        find(
            !has_tags,
            NoBucketTags,
            "A store has no bucket tags. Only this resource's status would know that cutover has happened.",
        );
        find(
            versioned && !(to.keeps_identity && from.flavor == Flavor::MinIO),
            VersionIdsChange,
            "Copies get new version ids. The report maps old ids to new ones.",
        );
        find(
            !self.context.fence.policies.is_empty() && !self.job.target_has_policy,
            NoTargetPolicy,
            "The source has a LifecyclePolicy and the target has none, so nothing would expire there.",
        );
        let on_source = source.versioning != Versioning::Enabled && from.can_expose(source.versioning);
        let on_target = before_cutover
            && match target {
                Some(target) => {
                    target.versioning != Versioning::Enabled
                        && (versioned || target.versioning == Versioning::Suspended)
                }
                None => source.versioning == Versioning::Suspended || !source.excluded_prefixes.is_empty(),
            };
        let changes = [
            (
                on_source,
                "Versioning is switched on for the source before Drain, so that a late write is never removed.",
            ),
            (on_target, "Versioning is switched on for the whole target bucket, so that it can hold histories."),
        ];
        let changes = sentences(&changes);
        find(!changes.is_empty(), EnablesVersioning, &changes);
        let hidden = [
            (
                from.flavor == Flavor::SeaweedFS,
                "SeaweedFS never lists keys under .uploads/ or *.versions/, so any there are not moved.",
            ),
            (
                from.flavor == Flavor::MinIO || to.flavor == Flavor::MinIO,
                "MinIO does not list a/b while an object a exists.",
            ),
            (
                from.flavor == Flavor::MinIO,
                "On the source, such a key shows up only in Drain, as a blocker that Resume copies.",
            ),
            (
                to.flavor == Flavor::MinIO,
                "On the target, its copy stays even if the key is deleted from the source before cutover.",
            ),
        ];
        let hidden = sentences(&hidden);
        find(!hidden.is_empty(), UnlistableKeys, &hidden);
        find(
            counts.uploads > 0,
            UnfinishedUploads,
            &format!("{} unfinished uploads are not moved. Drain aborts those begun before cutover.", counts.uploads),
        );
        found
    }
}

/// Joins those that apply.
fn sentences(all: &[(bool, &str)]) -> String {
    all.iter().filter(|(applies, _)| *applies).map(|(_, sentence)| *sentence).collect::<Vec<_>>().join(" ")
}
