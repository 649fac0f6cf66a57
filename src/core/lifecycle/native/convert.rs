//! Takes the tree of a lifecycle configuration, and gives rules that are never wider than its own, with warnings.

use std::collections::BTreeSet;
use std::str::FromStr;

use anyhow::{Context, anyhow, bail, ensure};
use jiff::Timestamp;
use jiff::civil::{Date, DateTime, Time};
use jiff::tz::TimeZone;

use super::tree::{Members, Node};
use crate::api::LocalRef;
use crate::api::policy::{
    AbortUploads, Expiration, MAX_RULES, MarkerExpiration, NoncurrentExpiration, PolicyRule, PolicySpec, RuleFilter,
    RuleStatus,
};
use crate::core::lifecycle::{Policy, RuleHash};

const RULES: [&str; 2] = ["Rule", "Rules"];
/// `mc ilm ls --json`, and the AWS CLI's `--cli-input-json`.
const WRAPPERS: [&str; 2] = ["Config", "LifecycleConfiguration"];
/// Facts about the request or the document. Other plain values at the top are passed over with a warning.
const EXTRAS: [&str; 8] = [
    "TransitionDefaultMinimumObjectSize",
    "ResponseMetadata",
    "Bucket",
    "ExpiryUpdatedAt",
    "UpdatedAt",
    "$metadata",
    "Status",
    "Target",
];
const TRANSITIONS: [&str; 4] =
    ["Transition", "Transitions", "NoncurrentVersionTransition", "NoncurrentVersionTransitions"];
const RULE_MEMBERS: [&str; 9] = [
    "ID",
    "Status",
    "Prefix",
    "Filter",
    "Expiration",
    "NoncurrentVersionExpiration",
    "AbortIncompleteMultipartUpload",
    "DelMarkerExpiration",
    "AllVersionsExpiration",
];
const CONDITIONS: [&str; 5] = ["Prefix", "Tag", "Tags", "ObjectSizeGreaterThan", "ObjectSizeLessThan"];
const TIDY: [&str; 2] = ["ExpiredObjectDeleteMarker", "DeleteMarker"];
const NEWER: [&str; 2] = ["NewerNoncurrentVersions", "MaxNoncurrentVersions"];
const ALL: &str = "ExpiredObjectAllVersions";
const OTHER_NAMES: [&str; 8] = ["And", "Key", "Value", "Days", "Date", "NoncurrentDays", "DaysAfterInitiation", ALL];

#[derive(Debug, Default)]
pub struct Imported {
    pub rules: Vec<PolicyRule>,
    pub warnings: Vec<String>,
}

pub fn convert(roots: Vec<Node>, now: Timestamp) -> anyhow::Result<Imported> {
    let (mut imported, root) = (Imported::default(), configuration(roots)?);
    let nodes = rule_nodes(&root, &mut imported.warnings)?;
    ensure!(!nodes.is_empty(), "it has no lifecycle rules");
    ensure!(nodes.len() <= MAX_RULES, "it has {} rules, over the limit of {MAX_RULES}", nodes.len());

    let mut ids = BTreeSet::new();
    for (index, node) in nodes.into_iter().enumerate() {
        let id = node.children.iter().find(|child| child.name == "ID").and_then(|id| id.text.as_deref());
        let name = match id.filter(|id| !id.is_empty()) {
            Some(id) => format!("rule {id:?}"),
            None => format!("rule number {}", index + 1),
        };
        let mut warnings = Vec::new();
        for mut rule in rules(node, now, &mut warnings).with_context(|| name.clone())? {
            let hash = check(&rule).with_context(|| name.clone())?;
            if rule.id.is_empty() {
                rule.id = format!("rule-{hash}");
                if ids.contains(&rule.id) {
                    rule.id = format!("{}-{}", rule.id, index + 1);
                }
            }
            ensure!(ids.insert(rule.id.clone()), "{name}: an earlier rule has the same ID");
            imported.rules.push(rule);
        }
        imported.warnings.extend(warnings.into_iter().map(|warning| format!("{name} {warning}")));
    }
    ensure!(ids.len() <= MAX_RULES, "it makes {} rules, over the limit of {MAX_RULES}", ids.len());
    Ok(imported)
}

/// One configuration in S3's own spelling, whether it was given as that or as its bare rules.
fn configuration(mut roots: Vec<Node>) -> anyhow::Result<Node> {
    let known = [&RULES[..], &WRAPPERS, &EXTRAS, &TRANSITIONS, &RULE_MEMBERS, &CONDITIONS, &TIDY, &NEWER, &OTHER_NAMES]
        .concat();
    roots.iter_mut().for_each(|root| root.respell(&known));
    let has = |root: &Node, names: &[&str]| root.children.iter().any(|child| names.contains(&child.name.as_str()));
    if roots.iter().any(|root| has(root, &RULES) || has(root, &WRAPPERS)) {
        ensure!(roots.len() == 1, "it holds more than one configuration; give that of one bucket");
    } else if roots.iter().any(|root| root.children.iter().any(|child| is_of_a_rule(&child.name))) {
        let mut root = Node::default();
        root.add("Rules", roots)?;
        return Ok(root);
    }
    Ok(roots.into_iter().next().unwrap_or_default())
}

fn is_of_a_rule(name: &str) -> bool {
    !EXTRAS.contains(&name) && [&RULE_MEMBERS[..], &TRANSITIONS, &CONDITIONS].concat().contains(&name)
}

fn rule_nodes<'a>(node: &'a Node, warnings: &mut Vec<String>) -> anyhow::Result<Vec<&'a Node>> {
    let mut rules = Vec::new();
    for child in &node.children {
        match child.name.as_str() {
            name if RULES.contains(&name) => rules.extend(Some(child).filter(|rule| !is_empty_list(rule))),
            name if WRAPPERS.contains(&name) => rules.extend(rule_nodes(child, warnings)?),
            name if EXTRAS.contains(&name) => {}
            // Passing over a condition that is indented too little would widen its rule.
            name if is_of_a_rule(name) && name != "ID" => bail!("{name} is outside any rule"),
            name if child.children.is_empty() => warnings.push(format!("{name} is outside any rule and is ignored")),
            name => bail!("{name} is unknown; rules belong under Rules in JSON, and in Rule elements in XML"),
        }
    }
    Ok(rules)
}

fn is_empty_list(node: &Node) -> bool {
    node.text.is_none() && node.children.is_empty()
}

/// Validates the rule by itself, so that a fault is told by the rule's name and not by its place in the output.
fn check(rule: &PolicyRule) -> anyhow::Result<RuleHash> {
    let id = if rule.id.is_empty() { "unnamed" } else { &rule.id };
    let spec = PolicySpec {
        pool_ref: LocalRef { name: "pool".to_owned() },
        bucket: "bucket".to_owned(),
        rules: vec![PolicyRule { id: id.to_owned(), ..rule.clone() }],
        ..PolicySpec::default()
    };
    let policy = Policy::compile(&spec)
        .map_err(|invalid| anyhow!("{}: {}", invalid.field.trim_start_matches("spec.rules[0]."), invalid.problem))?;
    Ok(policy.actions().first().map(|action| action.hash).unwrap_or_default())
}

/// None if it expires nothing, and two if it has more actions of a kind than one rule can hold.
fn rules(node: &Node, now: Timestamp, warnings: &mut Vec<String>) -> anyhow::Result<Vec<PolicyRule>> {
    let members = node.members(&[&RULE_MEMBERS[..], &TRANSITIONS].concat())?;
    let status = match members.literal("Status")?.trim() {
        word if word.eq_ignore_ascii_case("Enabled") => RuleStatus::Enabled,
        word if word.eq_ignore_ascii_case("Disabled") => RuleStatus::Disabled,
        "" => bail!("Status is missing; it must be Enabled or Disabled"),
        other => bail!("Status is {other:?}; it must be Enabled or Disabled"),
    };
    let days_of = |name, days| match members.one(&[name])? {
        Some(action) => number(action.members(&[days])?, &[days]),
        None => Ok(None),
    };
    let mut rule = PolicyRule {
        size_limit: None,
        thinning: None,
        id: members.literal("ID")?.to_owned(),
        status,
        filter: filter(members)?,
        expiration: expiration(members)?,
        noncurrent_version_expiration: noncurrent(members)?,
        abort_incomplete_multipart_upload: days_of("AbortIncompleteMultipartUpload", "DaysAfterInitiation")?
            .map(|days| AbortUploads { days_after_initiation: Some(days), after: None }),
        delete_marker_expiration: days_of("DelMarkerExpiration", "Days")?
            .map(|days| MarkerExpiration { days: Some(days), after: None }),
    };
    let second = members.one(&["AllVersionsExpiration"])?.map(|node| add_all_versions(&mut rule, node)).transpose()?;

    if !members.all(&TRANSITIONS).into_iter().all(Node::is_zero) {
        warnings.push("has a transition, which is not imported and stays with the store".to_owned());
    }
    if !rule.has_action() {
        warnings.push("expires nothing, and is left out".to_owned());
        return Ok(Vec::new());
    }
    warnings.extend(null_conditions(node).iter().map(|name| format!("has null for {name}, which sets no condition")));
    warnings.extend(cautions(&rule, now));
    Ok([rule].into_iter().chain(second.flatten()).collect())
}

/// MinIO's newer name for `ExpiredObjectAllVersions` and, with `DeleteMarker`, for `DelMarkerExpiration`.
/// If the rule has that action already, this one gets a rule of its own.
fn add_all_versions(rule: &mut PolicyRule, node: &Node) -> anyhow::Result<Option<PolicyRule>> {
    let members = node.members(&["Days", "DeleteMarker"])?;
    let (days @ Some(_), of_markers) = (number(members, &["Days"])?, flag(members, &["DeleteMarker"])?.is_some())
    else {
        return Ok(None);
    };
    let is_taken = if of_markers { rule.delete_marker_expiration.is_some() } else { rule.expiration.is_some() };
    let mut second = is_taken.then(|| PolicyRule {
        id: if rule.id.is_empty() { String::new() } else { format!("{}-all-versions", rule.id) },
        expiration: None,
        noncurrent_version_expiration: None,
        abort_incomplete_multipart_upload: None,
        delete_marker_expiration: None,
        ..rule.clone()
    });
    let holder = second.as_mut().unwrap_or(rule);
    if of_markers {
        holder.delete_marker_expiration = Some(MarkerExpiration { days, after: None });
    } else {
        holder.expiration = Some(Expiration { days, all_versions: Some(true), ..Expiration::default() });
    }
    Ok(second)
}

/// A template whose variable was unset leaves these. Go writes null for an empty list of tags, so that one is no sign.
fn null_conditions(node: &Node) -> Vec<&String> {
    let own = node.nulls.iter().filter(|name| *name != "Tags" && CONDITIONS.contains(&name.as_str()));
    own.chain(node.children.iter().flat_map(null_conditions)).collect()
}

/// What is imported faithfully, but may not be what its author meant.
fn cautions(rule: &PolicyRule, now: Timestamp) -> Vec<String> {
    let prefix = rule.filter.prefix.as_deref().unwrap_or_default();
    let date = rule.expiration.as_ref().and_then(|expiration| expiration.date.as_deref()?.parse::<Date>().ok());
    let mut cautions = Vec::new();
    if rule.filter == whole_bucket() {
        cautions.push("applies to the whole bucket".to_owned());
    }
    if prefix.starts_with('/') || prefix.contains('*') || prefix != prefix.trim() {
        cautions
            .push(format!("has the prefix {prefix:?}, which is taken literally: keys must start with exactly that"));
    }
    if rule.filter.object_size_less_than == Some(0) {
        cautions.push("has an ObjectSizeLessThan of 0, so it matches nothing".to_owned());
    }
    if let Some(date) = date.filter(|date| *date <= TimeZone::UTC.to_datetime(now).date()) {
        cautions.push(format!("has the date {date}, which has passed: all that it matches is due at once"));
    }
    cautions
}

fn whole_bucket() -> RuleFilter {
    RuleFilter { prefix: Some(String::new()), ..RuleFilter::default() }
}

/// Every condition holds, wherever in the rule it is written.
fn filter(rule: Members) -> anyhow::Result<RuleFilter> {
    let mut conditions = rule.all(&["Prefix"]);
    if let Some(filter) = rule.one(&["Filter"])? {
        let members = filter.members(&[&CONDITIONS[..], &["And"]].concat())?;
        conditions.extend(members.all(&CONDITIONS));
        for and in members.all(&["And"]) {
            conditions.extend(and.members(&CONDITIONS)?.all(&CONDITIONS));
        }
    }
    let mut filter = RuleFilter::default();
    for condition in conditions {
        narrow(&mut filter, condition)?;
    }
    Ok(if filter == RuleFilter::default() { whole_bucket() } else { filter })
}

fn narrow(filter: &mut RuleFilter, condition: &Node) -> anyhow::Result<()> {
    match condition.name.as_str() {
        "Prefix" => {
            let (known, new) = (filter.prefix.as_deref().unwrap_or_default(), condition.literal()?);
            if !known.starts_with(new) {
                ensure!(new.starts_with(known), "no key can have both its prefixes, {known:?} and {new:?}");
                filter.prefix = Some(new.to_owned());
            }
        }
        "ObjectSizeGreaterThan" => {
            filter.object_size_greater_than = filter.object_size_greater_than.max(Some(whole_number(condition)?));
        }
        "ObjectSizeLessThan" => {
            let bound = whole_number(condition)?;
            filter.object_size_less_than = Some(filter.object_size_less_than.unwrap_or(bound).min(bound));
        }
        _ => {
            let tag = condition.members(&["Key", "Value"])?;
            let (key, value) = (tag.literal("Key")?, tag.literal("Value")?);
            if key.is_empty() {
                ensure!(value.is_empty(), "a Tag has the Value {value:?} and no Key");
            } else if let Some(other) = filter.tags.get_or_insert_default().insert(key.to_owned(), value.to_owned()) {
                ensure!(other == value, "no object can have the tag {key:?} with both {other:?} and {value:?}");
            }
        }
    }
    Ok(())
}

fn expiration(rule: Members) -> anyhow::Result<Option<Expiration>> {
    let Some(node) = rule.one(&["Expiration"])? else { return Ok(None) };
    let members = node.members(&["Days", "Date", TIDY[0], TIDY[1], ALL])?;
    let expiration = Expiration {
        days: number(members, &["Days"])?,
        date: members.set(&["Date"])?.map(date).transpose()?,
        expired_object_delete_marker: flag(members, &TIDY)?,
        all_versions: flag(members, &[ALL])?,
        ..Expiration::default()
    };
    Ok(Some(expiration).filter(|expiration| *expiration != Expiration::default()))
}

fn noncurrent(rule: Members) -> anyhow::Result<Option<NoncurrentExpiration>> {
    let Some(node) = rule.one(&["NoncurrentVersionExpiration"])? else { return Ok(None) };
    let members = node.members(&["NoncurrentDays", NEWER[0], NEWER[1]])?;
    let action = NoncurrentExpiration {
        noncurrent_days: number(members, &["NoncurrentDays"])?,
        newer_noncurrent_versions: number(members, &NEWER)?,
        after: None,
    };
    Ok(Some(action).filter(|action| *action != NoncurrentExpiration::default()))
}

fn number(members: Members, names: &[&str]) -> anyhow::Result<Option<i32>> {
    members.set(names)?.map(whole_number).transpose()
}

fn whole_number<T: FromStr>(node: &Node) -> anyhow::Result<T> {
    let text = node.number()?;
    let number = text.parse().ok().filter(|_| !text.starts_with('-'));
    number.with_context(|| format!("{} is {text:?}, which is not a whole number in range", node.name))
}

fn flag(members: Members, names: &[&str]) -> anyhow::Result<Option<bool>> {
    let Some(node) = members.set(names)? else { return Ok(None) };
    let text = node.literal()?.trim();
    ensure!(text == "1" || text.eq_ignore_ascii_case("true"), "{} is {text:?}; it must be true or false", node.name);
    Ok(Some(true))
}

fn date(node: &Node) -> anyhow::Result<String> {
    let text = node.literal()?.trim();
    let utc = text.parse().map(|time| TimeZone::UTC.to_datetime(time)).or_else(|_| text.parse::<DateTime>());
    let utc = utc.ok().with_context(|| format!("Date is {text:?}; write it as 2027-01-31"))?;
    ensure!(utc.time() == Time::midnight(), "Date is {text:?}, which is not midnight UTC");
    Ok(utc.date().to_string())
}
