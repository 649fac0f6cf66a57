//! Takes the task's state, and gives the status and health to report.

use jiff::{SignedDuration, Timestamp};
use kube::ResourceExt;

use super::book::earliest;
use super::census::count;
use super::runner::{Runner, Trouble};
use super::scan::Scan;
use crate::api::policy_status::{Backlog, DegradedReason, PolicyStatus};
use crate::api::reason::Reason;
use crate::core::history::Versioning;
use crate::core::lifecycle::{ActionKind, RuleAction};
use crate::engine::FenceError;
use crate::engine::TaskError;
use crate::engine::control::{ControlError, Health, State};
use crate::store::ErrorKind;

/// A fault that can pass by itself shows in conditions only after this many turns in a row.
const PATIENCE: i32 = 3;
/// After this many, about five minutes, a bucket that is missing or does not answer as S3 is not about to.
const LONG_PATIENCE: i32 = 24;
/// What has been due for less than this is being dealt with, and is no backlog.
const GRACE: SignedDuration = SignedDuration::from_secs(10);
const FREE_SPACE: &str = "add `noncurrentVersionExpiration: {noncurrentDays: 1}` beside its expiration";

pub fn held_by_move(name: &str) -> Health {
    let message = format!(
        "Move {name} holds this bucket's policies until it is Complete or Retained. \
         If it was abandoned, run `sluice release`."
    );
    Health::new(State::Reconciling, Reason::HeldByMove, message)
}

impl Runner {
    pub fn account(&mut self) -> (PolicyStatus, Health) {
        let blocked: Vec<_> = self.blockers.open().filter(|blocker| blocker.spec.key.is_some()).collect();
        let retried: Vec<_> = self.holds.values().filter_map(|hold| hold.action).collect();
        self.book.degrade(self.context.control.now(), |action| {
            let named = blocked.iter().any(|blocker| {
                blocker.spec.rule_hash.as_ref() == Some(&action.status.rule_hash)
                    && blocker.spec.action_kind == Some(action.rule.kind.to_string())
            });
            let failing = (named || retried.contains(&action.rule.id())).then_some(DegradedReason::DeleteFailures);
            let full = (action.log.follows && action.overflowed).then_some(DegradedReason::PendingFull);
            // A reason that explains the mode comes first.
            action.log.degraded.filter(|_| !action.log.follows).or(full).or(failing).or(action.log.degraded)
        });

        let active = self.book.actions.iter().filter(|action| self.book.is_active(&action.rule));
        let unlisted = earliest(active.map(|action| action.reach));
        let held = earliest(self.holds.values().map(|hold| Some(hold.since)));
        let late = self.late(unlisted);
        let status = &mut self.book.status;
        // A dry run keeps no list of keys, so its time stands until the next scan.
        if !self.spec.dry_run {
            status.next_due_time = earliest([self.pending.earliest(), self.hints.earliest(), unlisted, held]);
        }
        status.backlog = self.scan.as_ref().map(|scan| scan.counted_ahead()).unwrap_or_default();
        if status.backlog.is_empty() {
            status.backlog = Default::default();
            self.holds.values().for_each(|hold| status.backlog += hold.backlog);
        }
        status.backlog += late;
        status.backlog += status.held_by_guard;
        status.backlog += status.held_as_unconditional;
        (self.book.render(), self.health())
    }

    /// What the task has not kept up with. A key of Pending counts as one version, and so do all that it had no room for.
    fn late(&self, unlisted: Option<Timestamp>) -> Backlog {
        let Some(before) = self.now.checked_sub(GRACE).ok().filter(|_| !self.spec.dry_run) else {
            return Backlog::default();
        };
        let unlisted =
            earliest([unlisted, self.scan.as_ref().and_then(Scan::owed_since)]).filter(|time| *time <= before);
        Backlog {
            versions: count(self.pending.due(before).count() + usize::from(unlisted.is_some())),
            bytes: 0,
            oldest_due_time: earliest([self.pending.earliest().filter(|time| *time <= before), unlisted]),
        }
    }

    fn health(&self) -> Health {
        if let Some(health) = self.trouble_health() {
            return health;
        }
        if let Some(blocker) = self.blockers.open().next() {
            let message = blocker.status.as_ref().map_or("", |status| &status.message);
            let message = format!("LifecycleBlocker {} is open: {message}", blocker.name_any());
            return Health::new(State::Stalled, blocker.spec.reason.into(), message);
        }
        if !self.spec.dry_run && self.needs_unconditional() {
            return Health::new(State::Stalled, Reason::UnconditionalDelete, self.unconditional_advice());
        }
        if let Some(hold) = self.holds.values().find(|hold| hold.attempts >= PATIENCE) {
            return Health::new(State::Reconciling, Reason::Retrying, format!("Trying again after: {}", hold.error));
        }
        if !self.book.is_scanned() {
            return Health::new(State::Reconciling, Reason::Scanning, "The first scan under these rules is under way");
        }
        match &self.book.status.last_scan {
            Some(scan) if self.spec.dry_run => {
                let (versions, bytes) = (scan.due_versions, scan.due_bytes);
                let message = format!("{versions} versions ({bytes} bytes) are due; dryRun deletes nothing");
                Health::new(State::Ready, Reason::DryRun, message)
            }
            _ => Health::new(State::Ready, Reason::Active, self.active_message()),
        }
    }

    fn active_message(&self) -> String {
        const ACTIVE: &str = "Objects expire as they fall due";
        match self.only_hides().filter(|_| self.bucket.versioning == Versioning::Enabled) {
            Some(rule) => format!(
                "{ACTIVE}. The bucket is versioned, so rule {:?} only adds delete markers. To free the space, {FREE_SPACE}",
                rule.rule_id
            ),
            None => ACTIVE.to_owned(),
        }
    }

    /// An expiration under whose prefix no rule of this policy deletes noncurrent versions.
    fn only_hides(&self) -> Option<&RuleAction> {
        use ActionKind::{DeleteMarkerAllVersions, ExpirationDate, ExpirationDays, NoncurrentDays};
        let enabled = || self.policy.actions().iter().filter(|action| action.enabled);
        let freeing: Vec<_> =
            enabled().filter(|it| matches!(it.kind, NoncurrentDays | DeleteMarkerAllVersions)).collect();
        let is_freed = |prefix: &str| freeing.iter().any(|other| prefix.starts_with(&other.filter.prefix));
        let mut hiding = enabled().filter(|action| matches!(action.kind, ExpirationDays | ExpirationDate));
        hiding.find(|action| !is_freed(&action.filter.prefix)).map(AsRef::as_ref)
    }

    fn unconditional_advice(&self) -> String {
        let versioning_helps =
            self.store.capabilities().backdated_marker && self.bucket.versioning != Versioning::Enabled;
        let safe_way = match self.only_hides() {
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
            self.store.name()
        )
    }

    pub fn trouble_health(&self) -> Option<Health> {
        let (trouble, failures) = self.trouble.as_ref()?;
        let (reason, message, passes) = match trouble {
            Trouble::HeldByMove(name) => return Some(held_by_move(name)),
            Trouble::Recount => return None,
            Trouble::Task(TaskError::Control(ControlError::Forbidden(message))) => {
                return Some(Health::new(State::Stalled, Reason::ConfigMapUnreadable, message));
            }
            Trouble::BucketChanged => (Reason::BucketChanged, "The bucket's settings keep changing".to_owned(), true),
            Trouble::Executor(detail) => (Reason::ExecutorUnreachable, format!("The {detail}"), true),
            Trouble::Task(TaskError::Store(error)) => {
                let message = format!("Bucket {} on pool {}: {error}", self.spec.bucket, self.store.name());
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
            Trouble::Task(error @ TaskError::Fence(FenceError::Changed)) => {
                (Reason::PolicyChanged, error.to_string(), true)
            }
            Trouble::Task(error) => (Reason::Retrying, error.to_string(), true),
        };
        (!passes || *failures >= PATIENCE).then(|| Health::new(State::Reconciling, reason, message))
    }

    /// Whether a delete that is due, or any that the bucket's settings foretell, would be unconditional.
    fn needs_unconditional(&self) -> bool {
        use ActionKind::{ExpirationAllVersions, ExpirationDate, ExpirationDays};
        let store = self.store.capabilities();
        let versioned = self.bucket.versioning == Versioning::Enabled;
        let foretold = self.policy.actions().iter().filter(|action| action.enabled).any(|action| match action.kind {
            ExpirationDays | ExpirationDate => !(versioned && store.backdated_marker),
            ExpirationAllVersions => self.bucket.versioning == Versioning::Unversioned,
            _ => false,
        });
        !self.spec.allow_unconditional_delete
            && ((foretold && !store.conditional_delete) || !self.book.status.held_as_unconditional.is_empty())
    }
}
