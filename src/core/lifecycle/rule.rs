//! Expansion: takes one valid rule, and gives one action for each kind that it has.

use super::clause::{Clause, Filter};
use super::timing::Timing;
use super::validate::parse_date;
use super::{ActionKind, RuleHash};
use crate::api::Span;
use crate::api::policy::{Expiration, PolicyRule, RuleStatus};

/// What an action's state is kept under.
pub type ActionId = (RuleHash, ActionKind);

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RuleAction {
    pub rule_id: String,
    pub hash: RuleHash,
    pub kind: ActionKind,
    pub enabled: bool,
    pub filter: Filter,
    pub timing: Timing,
    /// How many of the newest are spared: objects for an expiration, noncurrent entries for a noncurrent action.
    pub keep: usize,
}

impl RuleAction {
    pub fn id(&self) -> ActionId {
        (self.hash, self.kind)
    }

    pub fn filters_on_tags(&self) -> bool {
        !self.filter.tags.is_empty()
    }

    /// Whether it has `keepNewestObjects`.
    pub fn keeps_newest(&self) -> bool {
        self.keep > 0 && !matches!(self.kind, ActionKind::NoncurrentDays | ActionKind::NewerNoncurrent)
    }
}

pub(super) fn expand(rule: &PolicyRule) -> Vec<RuleAction> {
    let filter = Filter::new(&rule.filter);
    let clauses = clauses(rule);
    let hash = RuleHash::of(&filter, &clauses);
    let action = |Clause { kind, timing, keep }| RuleAction {
        rule_id: rule.id.clone(),
        hash,
        kind,
        enabled: rule.status == RuleStatus::Enabled,
        filter: filter.clone(),
        timing,
        keep,
    };
    clauses.into_iter().map(action).collect()
}

fn clauses(rule: &PolicyRule) -> Vec<Clause> {
    let noncurrent = rule.noncurrent_version_expiration.as_ref().map(|spec| {
        let keep = count(spec.newer_noncurrent_versions);
        match age(spec.noncurrent_days, spec.after) {
            Some(timing) => Clause { kind: ActionKind::NoncurrentDays, timing, keep },
            None => Clause { kind: ActionKind::NewerNoncurrent, timing: Timing::AtOnce, keep },
        }
    });
    let aged = |kind, days, after| age(days, after).map(|timing| Clause { kind, timing, keep: 0 });
    let uploads = rule.abort_incomplete_multipart_upload.as_ref();
    let markers = rule.delete_marker_expiration.as_ref();
    [
        rule.expiration.as_ref().and_then(expiration),
        noncurrent,
        uploads.and_then(|spec| aged(ActionKind::AbortMultipartUpload, spec.days_after_initiation, spec.after)),
        markers.and_then(|spec| aged(ActionKind::DeleteMarkerAllVersions, spec.days, spec.after)),
    ]
    .into_iter()
    .flatten()
    .collect()
}

fn expiration(spec: &Expiration) -> Option<Clause> {
    let (kind, timing) = match (age(spec.days, spec.after), &spec.date) {
        (Some(age), _) if spec.all_versions == Some(true) => (ActionKind::ExpirationAllVersions, age),
        (Some(age), _) => (ActionKind::ExpirationDays, age),
        (None, Some(date)) => (ActionKind::ExpirationDate, Timing::Date(parse_date(date)?)),
        (None, None) => (ActionKind::ExpiredDeleteMarker, Timing::AtOnce),
    };
    Some(Clause { kind, timing, keep: count(spec.keep_newest_objects) })
}

fn age(days: Option<i32>, after: Option<Span>) -> Option<Timing> {
    days.map(|days| Timing::Days(days.unsigned_abs())).or(after.map(|after| Timing::After(after.duration())))
}

fn count(field: Option<i32>) -> usize {
    field.map_or(0, |count| count.unsigned_abs() as usize)
}
