//! The checks of the CRD's schema, again, for specs that come from a file. Gives the first field that is wrong.

use std::collections::BTreeSet;
use std::fmt::Display;
use std::ops::RangeInclusive;
use std::sync::LazyLock;

use jiff::Timestamp;
use jiff::civil::Date;
use jiff::tz::TimeZone;
use regex_lite::Regex;

use super::calendar::periods;
use crate::api::Span;
use crate::api::policy::{
    self as api, Exclusion, Expiration, PolicyRule, PolicySpec, RuleFilter, Thinning, ThinningUnit,
};
use crate::api::safekeeping::{FEEDS_ITSELF, Location, MAX_PREFIX_CHARS};
use crate::core::history::Tags;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{field}: {problem}")]
pub struct Invalid {
    /// As kubectl names it, such as `spec.rules[2].expiration.days`.
    pub field: String,
    pub problem: String,
}

type Checked = Result<(), Invalid>;

static BUCKET: LazyLock<Regex> = LazyLock::new(|| constant_pattern(api::BUCKET_PATTERN));
static DATE: LazyLock<Regex> = LazyLock::new(|| constant_pattern(api::DATE_PATTERN));
static GLOB: LazyLock<Regex> = LazyLock::new(|| constant_pattern(api::GLOB_PATTERN));

fn constant_pattern(pattern: &str) -> Regex {
    Regex::new(pattern).expect("the schema's patterns are valid")
}

pub(super) fn parse_date(text: &str) -> Option<Timestamp> {
    let date: Date = text.get(..10).filter(|_| DATE.is_match(text))?.parse().ok()?;
    Some(date.to_zoned(TimeZone::UTC).ok()?.timestamp())
}

pub(super) fn parse_zone(name: Option<&str>) -> Option<TimeZone> {
    name.map_or(Some(TimeZone::UTC), |name| TimeZone::get(name).ok().filter(|zone| !zone.is_unknown()))
}

/// A place in the spec.
struct Field(String);

impl Field {
    fn at(&self, name: &str) -> Self {
        Self(format!("{}.{name}", self.0))
    }

    fn item(&self, index: usize) -> Self {
        Self(format!("{}[{index}]", self.0))
    }

    fn require(&self, holds: bool, problem: impl Display) -> Checked {
        if holds { Ok(()) } else { Err(Invalid { field: self.0.clone(), problem: problem.to_string() }) }
    }

    fn within(&self, value: Option<i32>, range: RangeInclusive<i32>) -> Checked {
        let holds = value.is_none_or(|value| range.contains(&value));
        self.require(holds, format_args!("must be from {} to {}", range.start(), range.end()))
    }

    fn not_negative(&self, value: Option<i64>) -> Checked {
        self.require(value.is_none_or(|value| value >= 0), "must not be negative")
    }

    fn length(&self, text: &str, range: RangeInclusive<usize>) -> Checked {
        let holds = range.contains(&text.chars().count());
        self.require(holds, format_args!("must have from {} to {} characters", range.start(), range.end()))
    }

    fn span(&self, span: Option<Span>) -> Checked {
        self.require(span.is_none_or(|span| !span.duration().is_zero()), "must be at least 1s")
    }

    fn tags(&self, tags: Option<&Tags>) -> Checked {
        let Some(tags) = tags else { return Ok(()) };
        self.require(
            (1..=api::MAX_TAGS).contains(&tags.len()),
            format_args!("must have from 1 to {} tags", api::MAX_TAGS),
        )?;
        tags.values().try_for_each(|value| self.length(value, 0..=api::MAX_TAG_VALUE_CHARS))
    }

    /// Checks a day count and the `after` beside it, and gives how many of the two are set.
    fn ages(&self, days_name: &str, days: Option<i32>, after: Option<Span>) -> Result<usize, Invalid> {
        self.at(days_name).within(days, 1..=api::MAX_DAYS)?;
        self.at("after").span(after)?;
        Ok(usize::from(days.is_some()) + usize::from(after.is_some()))
    }

    fn one_age(&self, days_name: &str, days: Option<i32>, after: Option<Span>) -> Checked {
        self.require(self.ages(days_name, days, after)? == 1, format_args!("set exactly one of {days_name} and after"))
    }
}

pub(super) fn validate(spec: &PolicySpec) -> Checked {
    let field = Field("spec".to_owned());
    field.at("poolRef.name").length(&spec.pool_ref.name, 1..=253)?;
    field.at("bucket").require(BUCKET.is_match(&spec.bucket), "is not a bucket name")?;
    field.at("scanInterval").span(spec.scan_interval)?;
    field.at("retryBudget.attempts").within(Some(spec.retry_budget.attempts), 1..=1_000_000)?;
    field.at("guard.maxVersions").not_negative(Some(spec.guard.max_versions))?;
    field.at("guard.maxPercent").within(spec.guard.max_percent, 0..=100)?;
    field.at("archive.keepFor").span(spec.archive.as_ref().and_then(|archive| archive.keep_for))?;
    for Location { field: name, pool, bucket, prefix } in spec.locations() {
        let field = field.at(name);
        field.at("poolRef.name").length(pool, 1..=253)?;
        field.at("bucket").require(BUCKET.is_match(bucket), "is not a bucket name")?;
        field.at("bucket").require(pool != spec.pool_ref.name || bucket != spec.bucket, FEEDS_ITSELF)?;
        field.at("prefix").length(prefix, 0..=MAX_PREFIX_CHARS)?;
    }

    let exclude = field.at("exclude");
    let most = api::MAX_EXCLUSIONS;
    exclude.require(spec.exclude.len() <= most, format_args!("must have at most {most} items"))?;
    for (index, item) in spec.exclude.iter().enumerate() {
        exclusion(&exclude.item(index), item)?;
    }

    let rules = field.at("rules");
    let most = api::MAX_RULES;
    rules.require((1..=most).contains(&spec.rules.len()), format_args!("must have from 1 to {most} rules"))?;
    let mut ids = BTreeSet::new();
    for (index, item) in spec.rules.iter().enumerate() {
        let field = rules.item(index);
        rule(&field, item)?;
        field.at("id").require(ids.insert(&item.id), format_args!("{:?} is used twice", item.id))?;
    }
    Ok(())
}

fn exclusion(field: &Field, item: &Exclusion) -> Checked {
    field.require(item.glob.is_some() || item.tags.is_some(), "an exclusion needs glob or tags")?;
    if let Some(glob) = &item.glob {
        let field = field.at("glob");
        field.length(glob, 1..=api::MAX_KEY_CHARS)?;
        field.require(
            GLOB.is_match(glob),
            "the wildcards are *, ** and ?; put a backslash before [, { or a backslash",
        )?;
    }
    field.at("tags").tags(item.tags.as_ref())
}

fn rule(field: &Field, rule: &PolicyRule) -> Checked {
    field.at("id").length(&rule.id, 1..=api::MAX_ID_CHARS)?;
    let by_prefix_alone = filter(&field.at("filter"), &rule.filter)?;
    let prefix_only = |field: &Field| {
        field.require(by_prefix_alone, "cannot be used with a filter on tags or size; give it a rule of its own")
    };
    field.require(rule.has_action(), api::NEEDS_ACTION)?;
    if let Some(spec) = &rule.expiration {
        expiration(&field.at("expiration"), spec)?;
        if spec.expired_object_delete_marker == Some(true) {
            prefix_only(&field.at("expiration.expiredObjectDeleteMarker"))?;
        }
    }
    if let Some(spec) = &rule.noncurrent_version_expiration {
        let field = field.at("noncurrentVersionExpiration");
        let ages = field.ages("noncurrentDays", spec.noncurrent_days, spec.after)?;
        let count = spec.newer_noncurrent_versions;
        field.at("newerNoncurrentVersions").within(count, 1..=api::MAX_NEWER_VERSIONS)?;
        field.require(ages <= 1, "set only one of noncurrentDays and after")?;
        field.require(ages == 1 || count.is_some(), "set noncurrentDays, after or newerNoncurrentVersions")?;
    }
    if let Some(spec) = &rule.abort_incomplete_multipart_upload {
        let field = field.at("abortIncompleteMultipartUpload");
        field.one_age("daysAfterInitiation", spec.days_after_initiation, spec.after)?;
        prefix_only(&field)?;
    }
    if let Some(spec) = &rule.delete_marker_expiration {
        let field = field.at("deleteMarkerExpiration");
        field.one_age("days", spec.days, spec.after)?;
        prefix_only(&field)?;
    }
    if let Some(spec) = &rule.size_limit {
        field.at("sizeLimit.minAge").span(spec.min_age)?;
    }
    if let Some(spec) = &rule.thinning {
        thinning(&field.at("thinning"), spec)?;
        if spec.unit == ThinningUnit::Folders {
            prefix_only(&field.at("thinning.unit"))?;
            let is_folder = rule.filter.prefix.as_ref().is_none_or(|prefix| prefix.is_empty() || prefix.ends_with('/'));
            field.at("filter.prefix").require(is_folder, api::NEEDS_SLASH)?;
        }
    }
    Ok(())
}

fn thinning(field: &Field, spec: &Thinning) -> Checked {
    let mut counts = vec![("keepLast", spec.keep_last)];
    counts.extend(periods(spec).map(|(period, count)| (period.field(), count)));
    counts.iter().try_for_each(|(name, count)| field.at(name).within(*count, 1..=api::MAX_NEWEST_OBJECTS))?;
    field.require(counts.iter().any(|(_, count)| count.is_some()), api::NEEDS_COUNT)?;
    field.at("minAge").span(spec.min_age)?;
    let is_known = parse_zone(spec.time_zone.as_deref()).is_some();
    field.at("timeZone").require(is_known, "must be an IANA time zone, such as Europe/Berlin")
}

/// Gives whether the filter goes by prefix alone.
fn filter(field: &Field, filter: &RuleFilter) -> Result<bool, Invalid> {
    let RuleFilter { prefix, tags, object_size_greater_than: lower, object_size_less_than: upper } = filter;
    let by_prefix_alone = tags.is_none() && lower.is_none() && upper.is_none();
    field.require(
        prefix.is_some() || !by_prefix_alone,
        "the filter is empty; for the whole bucket write prefix: \"\"",
    )?;
    field.at("prefix").length(prefix.as_deref().unwrap_or_default(), 0..=api::MAX_KEY_CHARS)?;
    field.at("tags").tags(tags.as_ref())?;
    field.at("objectSizeLessThan").not_negative(*upper)?;
    let field = field.at("objectSizeGreaterThan");
    field.not_negative(*lower)?;
    field.require(lower.zip(*upper).is_none_or(|(lower, upper)| lower < upper), "must be below objectSizeLessThan")?;
    Ok(by_prefix_alone)
}

fn expiration(field: &Field, spec: &Expiration) -> Checked {
    let ages = field.ages("days", spec.days, spec.after)?;
    let date_is_valid = spec.date.as_deref().is_none_or(|date| parse_date(date).is_some());
    field.at("date").require(date_is_valid, "must be a date from 1970 on, such as 2027-01-01, or its midnight UTC")?;
    let times = ages + usize::from(spec.date.is_some());
    field.require(
        times + usize::from(spec.expired_object_delete_marker == Some(true)) == 1,
        "set exactly one of days, after, date and expiredObjectDeleteMarker: true",
    )?;
    field.at("allVersions").require(spec.all_versions != Some(true) || ages == 1, "needs days or after")?;
    let field = field.at("keepNewestObjects");
    field.within(spec.keep_newest_objects, 1..=api::MAX_NEWEST_OBJECTS)?;
    field.require(spec.keep_newest_objects.is_none() || times == 1, "needs days, after or date")
}
