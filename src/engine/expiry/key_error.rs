//! What can go wrong with one key, and what its blocker says.

use std::sync::Arc;

use jiff::Timestamp;

use super::bucket::BucketView;
use super::holds::StreamId;
use crate::api::blocker::{BlockerReason, BlockerSpec, Stream};
use crate::core::history::History;
use crate::core::lifecycle::{RuleAction, Verdict, Why};
use crate::engine::blockers::Failure;
use crate::engine::executor::{Order, Outcome, Target, Witness};

/// The most blockers that one batch opens for overtaken undeletes. The audit names them all.
const MAX_OVERTAKEN: usize = 20;

/// A key that must be tried again.
#[derive(Clone, Debug)]
pub struct KeyError {
    pub outcome: Outcome,
    /// `None` if it failed before any rule was found due.
    pub order: Option<(Target, Arc<RuleAction>)>,
    /// What a person can do, where the cause is not the store's refusal.
    pub advice: Option<String>,
}

impl KeyError {
    pub fn detail(&self) -> &str {
        match &self.outcome {
            Outcome::RetryLater(detail) | Outcome::Blocked { detail, .. } => detail,
            _ => "",
        }
    }

    pub fn blocker(&self, bucket: &BucketView, stream: &StreamId, key: &str, position: Option<Timestamp>) -> Failure {
        let (pool, bucket, error) = (bucket.store.name(), &bucket.name, self.detail());
        let (target, rule) = self.order.as_ref().map(|(target, rule)| (target, rule)).unzip();
        let (deed, permission) = match target {
            Some(Target::Entry { .. }) => (
                "expire this version, or to show it",
                "s3:DeleteObject, s3:DeleteObjectVersion, s3:GetObjectVersion and s3:GetObjectVersionTagging",
            ),
            Some(Target::Upload { .. }) => ("abort this upload", "s3:AbortMultipartUpload"),
            None => ("show this key's tags and lock", "s3:GetObjectVersion and s3:GetObjectVersionTagging"),
        };
        let (reason, what) = match self.outcome {
            _ if let Some(advice) = &self.advice => (BlockerReason::Rejected, advice.clone()),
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
            stream: stream.stream,
            filer: stream.filer.clone(),
            delay: stream.delay,
            position,
            reason,
            key: Some(key.to_owned()),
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
            stream.stream
        );
        Failure { spec, salt: String::new(), message, last_error: error.to_owned() }
    }
}

/// The blockers for those orders of a batch that took a version which a client had just made current.
pub fn losses<'a>(orders: impl Iterator<Item = (&'a Order, &'a RuleAction)>, outcomes: &[Outcome]) -> Vec<Failure> {
    let losses = orders.zip(outcomes).filter_map(|((order, rule), outcome)| match outcome {
        Outcome::Overtaken(why) => Some(overtaken(order, rule, why)),
        _ => None,
    });
    losses.take(MAX_OVERTAKEN).collect()
}

fn overtaken(order: &Order, rule: &RuleAction, why: &str) -> Failure {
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
pub fn shield_on_top(history: &History, verdict: &Verdict) -> Option<KeyError> {
    let Why::ShieldOnTop(rule) = &verdict.stays.last()?.why else { return None };
    let [version, shield] = history.entries.last_chunk()?;
    let advice = format!(
        "A client undeleted this key while a shield of Sluice's lay on it, so it still reads as deleted. The store does \
         not show whether it was deleted again since. To make the key readable, delete marker {:?} by its id. To keep \
         it deleted, delete version {:?} by its id. Do either",
        shield.id, version.id
    );
    let target = Target::Entry { id: shield.id.clone(), witness: Witness::of(shield) };
    let outcome = Outcome::refused("a shield that was left behind hides a version");
    Some(KeyError { outcome, order: Some((target, rule.clone())), advice: Some(advice) })
}
