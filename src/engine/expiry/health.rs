//! Takes the task's state, and gives its health: the one thing that a person most needs to know.

use kube::ResourceExt;

use super::error::TurnError;
use super::refusals::Refusals;
use super::task::Task;
use crate::api::reason::Reason;
use crate::core::history::Versioning;
use crate::core::lifecycle::{ActionKind, Policy, RuleAction};
use crate::core::migration::claim::CUTOVER_TAG;
use crate::engine::control::{ControlError, Health, State};
use crate::engine::{FenceError, TaskError};
use crate::store::ErrorKind;

/// A transient error shows in conditions only after this many turns in a row.
const PATIENCE: i32 = 3;
/// After this many, about five minutes, a bucket that is missing or does not answer as S3 is not about to.
const LONG_PATIENCE: i32 = 24;
const FREE_SPACE: &str = "add `noncurrentVersionExpiration: {noncurrentDays: 1}` beside its expiration";

pub fn held_by_move(name: &str) -> Health {
    let message = format!(
        "Move {name} holds this bucket's policies until it is Complete or Retained. \
         If it was abandoned, run `sluice release`."
    );
    Health::new(State::Reconciling, Reason::HeldByMove, message)
}

pub fn health(task: &Task) -> Health {
    if let Some(health) = of_failing(task) {
        return health;
    }
    if let Some(blocker) = task.blockers.open().next() {
        let message = blocker.status.as_ref().map_or("", |status| &status.message);
        let message = format!("LifecycleBlocker {} is open: {message}", blocker.name_any());
        return Health::new(State::Stalled, blocker.spec.reason.into(), message);
    }
    if !task.spec.dry_run && needs_unconditional(task) {
        return Health::new(State::Stalled, Reason::UnconditionalDelete, unconditional_advice(task));
    }
    if let Some(hold) = task.holds.values().find(|hold| hold.attempts >= PATIENCE) {
        return Health::new(State::Reconciling, Reason::Retrying, format!("Trying again after: {}", hold.error));
    }
    if let Some(message) = task.refusals.as_ref().and_then(Refusals::complaint) {
        return Health::new(State::Reconciling, Reason::ExecutorRefuses, message);
    }
    if !task.schedule.is_scanned() {
        return Health::new(State::Reconciling, Reason::Scanning, "The first scan under these rules is under way");
    }
    match &task.schedule.status.last_scan {
        Some(scan) if task.spec.dry_run => {
            let (versions, bytes) = (scan.due_versions, scan.due_bytes);
            let message = format!("{versions} versions ({bytes} bytes) are due; dryRun deletes nothing");
            Health::new(State::Ready, Reason::DryRun, message)
        }
        _ => Health::new(State::Ready, Reason::Active, active_message(task)),
    }
}

fn active_message(task: &Task) -> String {
    const ACTIVE: &str = "Objects expire as they fall due";
    match only_hides(&task.schedule.policy).filter(|_| task.bucket.settings.versioning == Versioning::Enabled) {
        Some(rule) => format!(
            "{ACTIVE}. The bucket is versioned, so rule {:?} only adds delete markers. To free the space, {FREE_SPACE}",
            rule.rule_id
        ),
        None => ACTIVE.to_owned(),
    }
}

/// An expiration under whose prefix no rule of this policy deletes noncurrent versions.
fn only_hides(policy: &Policy) -> Option<&RuleAction> {
    use ActionKind::{DeleteMarkerAllVersions, ExpirationDate, ExpirationDays, NoncurrentDays, SizeLimit};
    use ActionKind::{Thinning, ThinningFolders};
    let freeing: Vec<_> =
        policy.enabled().filter(|it| matches!(it.kind, NoncurrentDays | DeleteMarkerAllVersions | SizeLimit)).collect();
    let is_freed = |prefix: &str| freeing.iter().any(|other| prefix.starts_with(&other.filter.prefix));
    let mut hiding = policy
        .enabled()
        .filter(|action| matches!(action.kind, ExpirationDays | ExpirationDate | Thinning | ThinningFolders));
    hiding.find(|action| !is_freed(&action.filter.prefix)).map(AsRef::as_ref)
}

fn unconditional_advice(task: &Task) -> String {
    let versioning_helps =
        task.bucket.store.capabilities().backdated_marker && task.bucket.settings.versioning != Versioning::Enabled;
    let safe_way = match only_hides(&task.schedule.policy) {
        _ if !versioning_helps => String::new(),
        Some(rule) => format!(
            " The safe way takes two steps: switch versioning on for the bucket, and for rule {:?} {FREE_SPACE}. \
                 With versioning alone it adds markers and frees nothing.",
            rule.rule_id
        ),
        None => " The safe way is to switch versioning on for the bucket; these rules then free the space.".into(),
    };
    format!(
        "Pool {} cannot make some of these deletes conditional, so one could take a write that lands in the same \
             instant, and they are not sent.{safe_way} To accept that risk, set spec.allowUnconditionalDelete.",
        task.bucket.store.name()
    )
}

/// `None` unless the task is failing, and has been for long enough to say so.
pub fn of_failing(task: &Task) -> Option<Health> {
    let (error, failures) = task.failing.as_ref()?;
    let (reason, message, is_transient) = match error {
        TurnError::HeldByMove(name) => return Some(held_by_move(name)),
        TurnError::Recount => return None,
        TurnError::Task(TaskError::Control(ControlError::Forbidden(message))) => {
            return Some(Health::new(State::Stalled, Reason::ConfigMapUnreadable, message));
        }
        TurnError::ExecutorUnusable(advice) => {
            return Some(Health::new(State::Stalled, Reason::ExecutorUnusable, advice));
        }
        TurnError::CutoverTagMissing(time) => {
            let message = format!(
                "The bucket has lost its tag {CUTOVER_TAG}={time}. Without it all that was moved here would seem to be of \
                 one day, and thinning or sizeLimit would take the wrong objects. Put the tag back, or set \
                 spec.useOriginTimeBefore to that time."
            );
            return Some(Health::new(State::Stalled, Reason::CutoverTagMissing, message));
        }
        TurnError::Unkept(reason, error) => {
            let message = format!("Nothing is deleted until this works: {error}");
            // The bucket may be part of the same apply.
            if !error.is_transient() && (error.kind != ErrorKind::NoSuchBucket || *failures >= LONG_PATIENCE) {
                return Some(Health::new(State::Stalled, *reason, message));
            }
            (*reason, message, error.is_transient())
        }
        TurnError::BucketChanged => (Reason::BucketChanged, "The bucket's settings keep changing".to_owned(), true),
        TurnError::Executor(detail) => (Reason::ExecutorUnreachable, format!("The {detail}"), true),
        TurnError::Task(TaskError::Store(error)) => {
            let message = format!("Bucket {} on pool {}: {error}", task.spec.bucket, task.bucket.store.name());
            let needs_person = match error.kind {
                // The bucket may be part of the same apply, and a proxy may be starting.
                ErrorKind::NoSuchBucket | ErrorKind::BadResponse => *failures >= LONG_PATIENCE,
                _ => !error.is_transient(),
            };
            if needs_person {
                return Some(Health::new(State::Stalled, error.reason(), message));
            }
            (error.reason(), message, error.is_transient())
        }
        TurnError::Task(error @ TaskError::Fence(FenceError::Changed)) => {
            (Reason::PolicyChanged, error.to_string(), true)
        }
        TurnError::Task(error) => (Reason::Retrying, error.to_string(), true),
    };
    (!is_transient || *failures >= PATIENCE).then(|| Health::new(State::Reconciling, reason, message))
}

/// Whether a delete that is due, or any that the bucket's settings foretell, would be unconditional.
pub fn needs_unconditional(task: &Task) -> bool {
    use ActionKind::{ExpirationAllVersions, ExpirationDate, ExpirationDays, SizeLimit, Thinning, ThinningFolders};
    let store = task.bucket.store.capabilities();
    let versioned = task.bucket.settings.versioning == Versioning::Enabled;
    let foretold = task.schedule.policy.enabled().any(|action| match action.kind {
        ExpirationDays | ExpirationDate | Thinning | ThinningFolders => !(versioned && store.backdated_marker),
        ExpirationAllVersions | SizeLimit => task.bucket.settings.versioning == Versioning::Unversioned,
        _ => false,
    });
    !task.spec.allow_unconditional_delete
        && ((foretold && !store.conditional_delete) || !task.schedule.status.held_as_unconditional.is_empty())
}
