//! Expansion: takes one valid rule, and gives one action for each kind that it has.

use super::calendar::{Counts, periods};
use super::clause::{Clause, Filter, Retain};
use super::timing::Timing;
use super::validate::{parse_date, parse_zone};
use super::{ActionKind, RuleHash};
use crate::api::Span;
use crate::api::policy::{Expiration, PolicyRule, RuleStatus, SizeLimit, Thinning, ThinningUnit};

/// Nothing shows that a folder is finished but that it is no longer written to.
const FOLDER_MIN_AGE: Span = Span::from_secs(3600);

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
    pub retain: Option<Retain>,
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

    /// Whether its verdict on a key turns on the other keys under its prefix.
    pub fn needs_listing(&self) -> bool {
        self.keeps_newest()
            || matches!(self.kind, ActionKind::SizeLimit | ActionKind::Thinning | ActionKind::ThinningFolders)
    }

    /// Whether it is a `sizeLimit` or a `thinning`.
    pub fn retains(&self) -> bool {
        self.retain.is_some()
    }

    pub fn max_bytes(&self) -> Option<u64> {
        if let Some(Retain::Bytes(limit)) = self.retain { Some(limit) } else { None }
    }
}

pub(super) fn expand(rule: &PolicyRule) -> Vec<RuleAction> {
    let filter = Filter::new(&rule.filter);
    let clauses = clauses(rule);
    let hash = RuleHash::of(&filter, &clauses);
    let action = |Clause { kind, timing, keep, retain }| RuleAction {
        rule_id: rule.id.clone(),
        hash,
        kind,
        enabled: rule.status == RuleStatus::Enabled,
        filter: filter.clone(),
        timing,
        keep,
        retain,
    };
    clauses.into_iter().map(action).collect()
}

fn clauses(rule: &PolicyRule) -> Vec<Clause> {
    let noncurrent = rule.noncurrent_version_expiration.as_ref().map(|spec| {
        let keep = count(spec.newer_noncurrent_versions);
        match age(spec.noncurrent_days, spec.after) {
            Some(timing) => Clause { kind: ActionKind::NoncurrentDays, timing, keep, retain: None },
            None => Clause { kind: ActionKind::NewerNoncurrent, timing: Timing::AtOnce, keep, retain: None },
        }
    });
    let aged = |kind, days, after| age(days, after).map(|timing| Clause { kind, timing, keep: 0, retain: None });
    let uploads = rule.abort_incomplete_multipart_upload.as_ref();
    let markers = rule.delete_marker_expiration.as_ref();
    [
        rule.expiration.as_ref().and_then(expiration),
        noncurrent,
        uploads.and_then(|spec| aged(ActionKind::AbortMultipartUpload, spec.days_after_initiation, spec.after)),
        markers.and_then(|spec| aged(ActionKind::DeleteMarkerAllVersions, spec.days, spec.after)),
        rule.size_limit.as_ref().map(size_limit),
        rule.thinning.as_ref().and_then(thinning),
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
    Some(Clause { kind, timing, keep: count(spec.keep_newest_objects), retain: None })
}

fn size_limit(spec: &SizeLimit) -> Clause {
    retaining(ActionKind::SizeLimit, spec.min_age, Retain::Bytes(spec.max_size.0))
}

fn thinning(spec: &Thinning) -> Option<Clause> {
    let (kind, min_age) = match spec.unit {
        ThinningUnit::Objects => (ActionKind::Thinning, spec.min_age),
        ThinningUnit::Versions => (ActionKind::ThinningVersions, spec.min_age),
        ThinningUnit::Folders => (ActionKind::ThinningFolders, spec.min_age.or(Some(FOLDER_MIN_AGE))),
    };
    let periods = periods(spec).into_iter().map(|(period, field)| (period, count(field)));
    let counts = Counts {
        last: count(spec.keep_last),
        periods: periods.filter(|(_, count)| *count > 0).collect(),
        zone: parse_zone(spec.time_zone.as_deref())?,
    };
    Some(retaining(kind, min_age, Retain::Counts(counts)))
}

fn retaining(kind: ActionKind, min_age: Option<Span>, retain: Retain) -> Clause {
    Clause { kind, timing: age(None, min_age).unwrap_or(Timing::AtOnce), keep: 0, retain: Some(retain) }
}

fn age(days: Option<i32>, after: Option<Span>) -> Option<Timing> {
    days.map(|days| Timing::Days(days.unsigned_abs())).or(after.map(|after| Timing::After(after.duration())))
}

fn count(field: Option<i32>) -> usize {
    field.map_or(0, |count| count.unsigned_abs() as usize)
}
