//! Words the findings that follow from the two buckets' settings and from Plan's counts.

use super::Survey;
use crate::api::Flavor;
use crate::api::decommission::FindingName::{self, *};
use crate::api::decommission::{Affected, BucketStatus, PlanCounts, Stage};
use crate::core::history::Versioning;
use crate::core::migration::loss;
use crate::engine::moves::cutover::hidden::cannot_look;
use crate::engine::moves::{Job, Task};

/// A finding's name, the stage that it stops, and its message.
type Found = (FindingName, Option<Stage>, String);

pub fn findings(task: &Task, survey: &Survey<'_>, status: &BucketStatus) -> Vec<Found> {
    let counts = status.plan.clone().unwrap_or_default();
    let mut found = risks(&task.job, survey, &counts, status.found_late);
    found.extend(remarks(task, survey, &counts));
    found.extend(unlistable_keys(&task.job, survey, &counts));
    let others =
        counts.affected.iter().filter(|affected| !matches!(affected.name, UnlistableKeys | HistoryNotSupported));
    found.extend(others.map(|affected| counted(&task.job, affected, &counts)));
    found
}

/// What risks data or protection in the whole bucket.
fn risks(job: &Job, survey: &Survey<'_>, counts: &PlanCounts, found_late: bool) -> Vec<Found> {
    let Survey { source, target, native_rules, has_tags, before_cutover, .. } = *survey;
    let from = job.source.capabilities();
    let mut found = Vec::new();
    let mut stop = |name, stage, message: &str| found.push((name, Some(stage), message.to_owned()));
    if source.object_lock && target.is_some_and(|target| !target.object_lock) {
        let message =
            "The source has object lock and the target bucket has not. Copies would have no retention or legal hold.";
        stop(ObjectLockNotSupported, Stage::Copy, message);
    }
    if before_cutover && source.versioning != Versioning::Unversioned && !job.target.capabilities().has_versions {
        let affected = counts.affected.iter().find(|affected| affected.name == HistoryNotSupported);
        let (versions, examples) = affected.map_or((0, &[][..]), |affected| (affected.versions, &affected.examples));
        let message = format!(
            "The source is versioned, and the target store has no versions: an overwrite or a delete there is final. \
             Only current objects are copied. A key with older versions or a marker stays whole on the source, \
             and the move ends Retained. {versions} versions and markers are in such keys{}.",
            such_as(examples)
        );
        stop(HistoryNotSupported, Stage::Copy, &message);
    }
    if native_rules.iter().any(Option::is_some) {
        let whose = match native_rules {
            [Some(_), Some(_)] => "Both buckets have",
            [Some(_), None] => "The source has",
            [None, _] => "The target has",
        };
        let what = "a lifecycle configuration in the store, which can delete during the move.";
        let then = if native_rules[0].is_some() {
            " The source's becomes the target's once the move is Complete, unless LifecycleNotCopied says otherwise."
        } else {
            ""
        };
        stop(NativeLifecycle, Stage::Copy, &format!("{whose} {what}{then}"));
    }
    if source.replicates && from.spares_replica {
        let message = "The source replicates. Its replica keeps what is moved, and gets nothing from the target.";
        stop(SourceReplicates, Stage::Copy, message);
    } else if source.replicates {
        stop(SourceReplicates, Stage::Copy, "The source replicates. Its replica gets nothing from the target.");
        let message = "Sluice cannot keep its deletes from this store's replica, so Drain could empty that too. Turn the replication rule off first.";
        stop(ReplicaNotSpared, Stage::Drain, message);
    }
    if !from.conditional_delete && counts.unversioned_keys > 0 {
        let what = "stay unversioned on a store that ignores delete conditions. A write in the instant that one is removed would be lost.";
        stop(UnconditionalDelete, Stage::Copy, &format!("{} keys {what}", counts.unversioned_keys));
    }
    if source.mfa_delete {
        let message = "The source has MFA delete, so it refuses to remove any version. Its owner must turn that off before Drain.";
        stop(MfaDelete, Stage::Drain, message);
    }
    if !has_tags {
        let message = "A store has no bucket tags. Only this resource's status would know that cutover has happened.";
        stop(NoBucketTags, Stage::Copy, message);
    }
    if found_late && before_cutover {
        let message = "This bucket was found after spec.stage was set, so its writers may not have stopped. It is copied, and not cut over.";
        stop(LateBucket, Stage::Cutover, message);
    }
    found
}

/// What only informs.
fn remarks(Task { context, job, .. }: &Task, survey: &Survey<'_>, counts: &PlanCounts) -> Vec<Found> {
    let Survey { source, target, before_cutover, .. } = *survey;
    let (from, to) = (job.source.capabilities(), job.target.capabilities());
    let mut found = Vec::new();
    let mut note = |name, message: &str| found.push((name, None, message.to_owned()));
    let versioned = source.versioning != Versioning::Unversioned;
    if versioned && to.has_versions && !(to.keeps_identity && from.flavor == Flavor::MinIO) {
        note(VersionIdsChange, "Copies get new version ids. The report maps old ids to new ones.");
    }
    if !context.fence.policies.is_empty() && !job.target_has_policy {
        let message = "The source has a LifecyclePolicy and the target has none, so nothing would expire there.";
        note(NoTargetPolicy, message);
    }
    let mut switches = Vec::new();
    if source.versioning != Versioning::Enabled && from.has_versions && from.can_expose(source.versioning) {
        switches.push("Versioning is switched on for the source before Drain, so that a late write is never removed. It ends Suspended.");
    }
    let target_lacks_versioning = match target {
        Some(target) => versioned && target.versioning != Versioning::Enabled,
        None => source.versioning == Versioning::Suspended || !source.excluded_prefixes.is_empty(),
    };
    if before_cutover && target_lacks_versioning && to.has_versions {
        switches.push("Versioning is switched on for the whole target bucket, so that it can hold histories.");
    }
    if !switches.is_empty() {
        note(EnablesVersioning, &switches.join(" "));
    }
    if from.flavor == Flavor::SeaweedFS && to.flavor != Flavor::SeaweedFS {
        let message = "SeaweedFS rewrites keys: back\\slash is listed and moved as back/slash, and the target answers 404 for back\\slash. \
             The same goes for //, a leading / and the segments . and .., which the target may refuse with 400. \
             No listing shows whether clients use such names.";
        note(KeysRewritten, message);
    }
    if before_cutover && !source.mfa_delete && target.is_some_and(|target| target.mfa_delete) {
        note(MfaDelete, "The target has MFA delete. A key gets a blocker if Cutover has to remove a copy of it.");
    }
    if counts.uploads > 0 {
        let what = "unfinished uploads are not moved. Drain aborts those begun before cutover.";
        note(UnfinishedUploads, &format!("{} {what}", counts.uploads));
    }
    found
}

fn unlistable_keys(job: &Job, survey: &Survey<'_>, counts: &PlanCounts) -> Option<Found> {
    let unlisted = (!job.source.capabilities().lists_every_key).then(|| {
        "The SeaweedFS gateway never lists keys under .uploads*/ or *.versions/, nor what it fails to read, \
             so any such key would stay behind, as would the bucket's quota and ACL. Name the filer in the source pool's spec.changeLog to move them."
            .to_owned()
    });
    let blind: Vec<_> = unlisted.into_iter().chain(survey.blind_pool.map(cannot_look)).collect();
    if !blind.is_empty() {
        return Some((UnlistableKeys, Some(Stage::Cutover), blind.join(" ")));
    }
    let hiding = counts.affected.iter().find(|affected| affected.name == UnlistableKeys)?;
    let message = format!(
        "Keys that hide those under them from MinIO's listings: {}{}. Delete all their entries by id, or accept that \
             hidden keys reach the target only in Drain.",
        hiding.versions,
        such_as(&hiding.examples)
    );
    // The count may be old by the time of Cutover, which looks again and stops by it
    Some((UnlistableKeys, (job.spec.stage == Stage::Plan).then_some(Stage::Cutover), message))
}

fn counted(job: &Job, affected: &Affected, counts: &PlanCounts) -> Found {
    let Affected { name, versions, bytes, examples } = affected;
    let (stops, explanation) = meaning(*name, job.target.capabilities().flavor);
    let unseen = match name {
        ChecksumsNotCopied | ObjectAclsNotCopied => counts.copy_versions - counts.sampled_versions,
        KeysNotSupported | UnlistableOnTarget | DoubtfulKeys | StorageClassNotCopied | ArchivedVersions => 0,
        _ => counts.unread_versions,
    };
    let plural = if *versions == 1 { "" } else { "s" };
    let mut message = format!("{versions} version{plural} ({})", bytesize::ByteSize(bytes.unsigned_abs()));
    if unseen > 0 {
        message += &format!(" in a sample of {} out of {}", counts.copy_versions - unseen, counts.copy_versions);
    }
    message += &format!("{}. {explanation}", such_as(examples));
    if *name == EncryptionNotSupported && job.source.capabilities().flavor == Flavor::Aws {
        message += " AWS encrypts every new version, whether or not its writer asks.";
    }
    (*name, stops, message)
}

/// The stage that a counted finding stops, and what it means.
fn meaning(name: FindingName, target: Flavor) -> (Option<Stage>, String) {
    let (stops, explanation) = match name {
        MetadataRenamed => (
            None,
            "Ceph 16 puts - for _ in the names of their metadata. If the target does, Cutover stops until this is accepted.",
        ),
        ChecksumsNotCopied => {
            (None, "The target's store is not known to keep additional checksums, such as CRC32 or SHA-256.")
        }
        KmsKeyNotCopied => (
            None,
            "Copies get the target bucket's default KMS key. With none they get the target store's; between stores of one \
             kind they keep their own key until this is accepted.",
        ),
        ObjectAclsNotCopied => {
            (None, "Their ACLs have grants that are not carried, or that the target's store does not enforce.")
        }
        StorageClassNotCopied => (
            None,
            "They have another storage class or lie in a tier. Copies are written in the target's standard class, and need room there.",
        ),
        UnlistableOnTarget if target == Flavor::MinIO => (
            Some(Stage::Cutover),
            "The target would serve these keys and not list them, as MinIO hides a/b while an object a exists. Such a \
             copy also stays if its key is deleted from the source before cutover.",
        ),
        UnlistableOnTarget => (
            Some(Stage::Drain),
            "The target would serve these keys and not list them, as SeaweedFS hides .uploads*/ and *.versions/. \
             They stay on the source until this is accepted.",
        ),
        EncryptionNotSupported => (
            Some(Stage::Cutover),
            "They have server-side encryption, and the target has no KMS or does not say. If it has none, set one up \
             or accept this. Every copy is then in clear, unless the target bucket encrypts by default.",
        ),
        KeysNotSupported => (
            Some(Stage::Cutover),
            "The target would refuse these keys, rename them or drop their bytes. Rename them on the source, or quarantine them.",
        ),
        CustomerKeyEncryption => (
            Some(Stage::Cutover),
            "Only their client has the key (SSE-C), so they cannot be read. Have it copy them and delete them from the source.",
        ),
        DoubtfulKeys => (
            Some(Stage::Cutover),
            "The source's answers about these keys contradict each other. Copy opens a blocker for each, which says how.",
        ),
        ArchivedVersions => (
            Some(Stage::Cutover),
            "They are archived, and cannot be read until they are restored. Until then they stay on the source.",
        ),
        kind => return (Some(Stage::Cutover), format!("{} Accept this to copy them so.", loss::explain(kind))),
    };
    (stops, explanation.to_owned())
}

fn such_as(examples: &[String]) -> String {
    if examples.is_empty() { String::new() } else { format!(", such as \"{}\"", examples.join("\", \"")) }
}
