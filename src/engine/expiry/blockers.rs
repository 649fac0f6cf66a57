//! A policy's blockers: what each says, and what a person's answer does.

use std::collections::BTreeSet;

use kube::ResourceExt;

use super::holds::Lane;
use super::pending::Spot;
use super::runner::{Runner, Trouble};
use super::visit::Failed;
use crate::api::blocker::{BlockerReason, BlockerSpec, LifecycleBlocker, Resolution, Stream};
use crate::core::history::History;
use crate::core::lifecycle::{RuleAction, UploadVerdict, Verdict, Why};
use crate::engine::blockers::Failure;
use crate::engine::executor::{Judge, Local, Order, Outcome, Target, Witness};
use crate::engine::retry;

/// The most blockers that one batch opens for overtaken undeletes. The audit names them all.
pub const MAX_OVERTAKEN: usize = 20;

/// The blocker for a version that a client had just made current when it was deleted.
pub fn overtaken(order: &Order, rule: &RuleAction, why: &str) -> Failure {
    let version_id = match &order.target {
        // An order for a whole history names its current entry.
        Target::Entry { id, .. } if order.is_for_noncurrent() => Some(id.clone()),
        _ => None,
    };
    let spec = BlockerSpec {
        stream: Stream::Pending,
        reason: BlockerReason::UndeleteOvertaken,
        key: Some(order.key.clone()),
        version_id,
        rule_id: Some(rule.rule_id.clone()),
        rule_hash: Some(rule.hash.to_string()),
        action_kind: Some(rule.kind.to_string()),
        ..BlockerSpec::default()
    };
    let message = format!(
        "A client removed the entry above a noncurrent version of this key just as rule {:?} deleted that version. \
         It was not put back: {why}. If the client was restoring it, restore it from a backup, and suspend the policy \
         until the undeletes are over. Then set resolution to Resume. Until then the Pending stream waits.",
        rule.rule_id
    );
    Failure { spec, salt: String::new(), message, last_error: String::new() }
}

/// The failure of a key whose current entry is a shield that was left behind.
pub fn shield_on_top(history: &History, verdict: &Verdict) -> Option<Failed> {
    let Why::ShieldOnTop { rule } = &verdict.stays.last()?.why else { return None };
    let [version, shield] = history.entries.last_chunk()?;
    let advice = format!(
        "A client undeleted this key while a shield of Sluice's lay on it, so it still reads as deleted. The store does \
         not show whether it was deleted again since. To make the key readable, delete marker {:?} by its id. To keep \
         it deleted, delete version {:?} by its id. Do either",
        shield.id, version.id
    );
    let target = Target::Entry { id: shield.id.clone(), witness: Witness::of(shield) };
    let outcome = Outcome::refused("a shield that was left behind hides a version");
    Some(Failed { outcome, order: Some((target, rule.clone())), advice: Some(advice) })
}

impl Runner {
    /// The keys that have a blocker. Only its answer brings such a key back.
    pub fn set_aside(&self) -> BTreeSet<String> {
        let keys = self.blockers.unresolved().filter_map(LifecycleBlocker::held_key).map(str::to_owned);
        keys.filter(|key| self.on_trial.as_ref() != Some(key)).collect()
    }

    pub fn key_failure(&self, lane: &Lane, spot: &Spot, failed: &Failed, error: &str) -> Failure {
        let (pool, bucket) = (self.store.name(), &self.spec.bucket);
        let (target, rule) = failed.order.as_ref().map(|(target, rule)| (target, rule)).unzip();
        let (deed, permission) = match target {
            Some(Target::Entry { .. }) => (
                "expire this version, or to show it",
                "s3:DeleteObject, s3:DeleteObjectVersion, s3:GetObjectVersion and s3:GetObjectVersionTagging",
            ),
            Some(Target::Upload { .. }) => ("abort this upload", "s3:AbortMultipartUpload"),
            None => ("show this key's tags and lock", "s3:GetObjectVersion and s3:GetObjectVersionTagging"),
        };
        let (reason, what) = match failed.outcome {
            _ if let Some(advice) = &failed.advice => (BlockerReason::Rejected, advice.clone()),
            Outcome::Blocked { denied: true, .. } => (
                BlockerReason::AccessDenied,
                format!("Pool {pool} refused to {deed}. Grant {permission} on {bucket}/*"),
            ),
            Outcome::Blocked { .. } => {
                (BlockerReason::Rejected, format!("Pool {pool} refused to {deed} ({error}). Remove the cause"))
            }
            _ => (
                BlockerReason::RetryBudgetExhausted,
                format!("Pool {pool} kept failing to {deed} until spec.retryBudget ran out ({error}). Fix the store"),
            ),
        };
        let mut spec = BlockerSpec {
            stream: lane.stream,
            filer: lane.filer.clone(),
            delay: lane.delay,
            position: self.streams.as_ref().and_then(|streams| streams.position(lane, &spot.key)),
            reason,
            key: Some(spot.key.clone()),
            rule_id: rule.map(|rule| rule.rule_id.clone()),
            rule_hash: rule.map(|rule| rule.hash.to_string()),
            action_kind: rule.map(|rule| rule.kind.to_string()),
            ..BlockerSpec::default()
        };
        match target {
            Some(Target::Entry { id, .. }) => spec.version_id = Some(id.clone()),
            Some(Target::Upload { id }) => spec.upload_id = Some(id.clone()),
            None => {}
        }
        let message = format!(
            "{what}, then set resolution to Retry. Quarantine leaves the key in place and goes past it. \
             Until then the {:?} stream waits here.",
            lane.stream
        );
        Failure { spec, salt: String::new(), message, last_error: error.to_owned() }
    }

    pub async fn take_answers(&mut self) -> Result<(), Trouble> {
        for blocker in self.blockers.unresolved().cloned().collect::<Vec<_>>() {
            let is_open = self.blockers.open().any(|open| open.metadata.name == blocker.metadata.name);
            match &blocker.spec.key {
                None if blocker.spec.reason == BlockerReason::GuardExceeded => self.answer_guard(&blocker).await?,
                None if blocker.spec.reason == BlockerReason::LostLog => self.answer_lost_log(&blocker).await?,
                None => {}
                Some(key) if blocker.is_answered() => {
                    self.on_trial = Some(key.clone());
                    let answered = self.answer_key(&blocker, key).await;
                    self.on_trial = None;
                    answered?;
                }
                Some(key) if is_open && self.blockers_are_old => self.resolve_if_moot(&blocker, key).await?,
                Some(_) => {}
            }
        }
        self.blockers_are_old = false;
        self.count_if_unasked();
        Ok(())
    }

    /// After an edit of the spec, no rule may want the key any more. This only reads: nobody has answered.
    async fn resolve_if_moot(&mut self, blocker: &LifecycleBlocker, key: &str) -> Result<(), Trouble> {
        // A reason marks a quarantine that was deleted and came back, and that is for a person to lift.
        let was_quarantined = blocker.status.as_ref().is_some_and(|status| !status.resolution_reason.is_empty());
        if was_quarantined || blocker.spec.reason == BlockerReason::UndeleteOvertaken {
            return Ok(());
        }
        let store = self.store.as_ref();
        let wanted = if blocker.spec.upload_id.is_some() {
            let uploads = Local::uploads_of(store, &self.bucket, key).await?;
            let mut verdicts = uploads.iter().map(|upload| self.policy.evaluate_upload(upload, self.now));
            verdicts.any(|verdict| matches!(verdict, UploadVerdict::AbortUpload { .. }))
        } else {
            let mut histories = store.histories(&self.bucket, &[key.to_owned()]).await?;
            let judge = Judge::new(store, &self.bucket, self.now, None);
            let is_free = |why: &Why| {
                use Why::{Excluded, FilterMismatch, NoRule, NotDue, TooFewNewer};
                matches!(why, NoRule | Excluded | FilterMismatch { .. } | NotDue { .. } | TooFewNewer { .. })
            };
            judge.verdicts(&self.policy, &mut histories).await?.iter().any(|(verdict, error)| {
                error.is_some() || !verdict.actions.is_empty() || !verdict.stays.iter().all(|stay| is_free(&stay.why))
            })
        };
        if !wanted {
            self.blockers.resolve(&blocker.name_any()).await?;
        }
        Ok(())
    }

    async fn answer_key(&mut self, blocker: &LifecycleBlocker, key: &str) -> Result<(), Trouble> {
        let (name, lane) = (blocker.name_any(), Lane::named_by(&blocker.spec));
        let spot = Spot { key: key.to_owned(), uploads: blocker.spec.upload_id.is_some() };
        if blocker.resolution() == Resolution::Resume {
            retry::clear(&mut self.book.status.retries, lane.stream, key);
            self.blockers.resolve(&name).await?;
            self.hold_now(lane, spot);
            return Ok(());
        }
        match self.look_at([spot].into()).await?.failed.into_values().next().map(|failed| failed.outcome) {
            Some(Outcome::RetryLater(error) | Outcome::Blocked { detail: error, .. }) => {
                self.blockers.retry_failed(&name, &error).await?;
            }
            Some(_) => {}
            None => self.blockers.resolve(&name).await?,
        }
        Ok(())
    }
}
