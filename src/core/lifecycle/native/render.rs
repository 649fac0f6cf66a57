//! Writes rules as a store's own configuration, if that store is known to enforce every part of them.
//!
//! A store passes over an element that it does not know, and a rule without its filter or its count deletes more.

use std::fmt::Display;

use quick_xml::escape::escape;

use crate::api::Flavor::{self, Aws, Ceph, Garage, MinIO};
use crate::api::policy::{PolicyRule, RuleFilter};

/// The rules inside a `LifecycleConfiguration`, or what the store lacks.
pub fn rules_for(store: Flavor, rules: &[PolicyRule]) -> Result<String, String> {
    rules
        .iter()
        .map(|rule| {
            one(store, rule).map_err(|what| format!("{store} is not known to enforce {what}, as in rule {:?}", rule.id))
        })
        .collect()
}

fn leaf(name: &str, text: Option<impl Display>) -> String {
    text.map(|text| format!("<{name}>{}</{name}>", escape(text.to_string()).replace('\r', "&#xD;"))).unwrap_or_default()
}

fn group(name: &str, children: String) -> String {
    if children.is_empty() { children } else { format!("<{name}>{children}</{name}>") }
}

fn one(store: Flavor, rule: &PolicyRule) -> Result<String, &'static str> {
    let RuleFilter { prefix, tags, object_size_greater_than: above, object_size_less_than: below } = &rule.filter;
    let (current, noncurrent) =
        (rule.expiration.clone().unwrap_or_default(), rule.noncurrent_version_expiration.clone().unwrap_or_default());
    let (uploads, markers) = (
        rule.abort_incomplete_multipart_upload.clone().unwrap_or_default(),
        rule.delete_marker_expiration.clone().unwrap_or_default(),
    );
    let (tags, has_count) = (tags.clone().unwrap_or_default(), noncurrent.newer_noncurrent_versions.is_some());
    let features: [(bool, &[Flavor], &str); 10] = [
        (true, &[MinIO, Aws, Ceph, Garage], "a lifecycle rule"),
        (
            [current.after, noncurrent.after, uploads.after, markers.after].iter().any(Option::is_some),
            &[],
            "an age that is not in days",
        ),
        (!tags.is_empty(), &[MinIO, Aws, Ceph], "a filter on a tag"),
        (tags.len() > 1, &[MinIO, Aws], "a filter on several tags"),
        (above.is_some() || below.is_some(), &[MinIO, Aws, Garage], "a filter on size"),
        // MinIO takes a limit of 0 for none.
        ([above, below].contains(&&Some(0)), &[Aws], "a size of 0"),
        (
            rule.noncurrent_version_expiration.is_some() || current.expired_object_delete_marker.is_some(),
            &[MinIO, Aws, Ceph],
            "a rule about versions",
        ),
        (has_count, &[MinIO, Aws], "a count of versions"),
        (has_count && noncurrent.noncurrent_days.is_none(), &[MinIO], "a count of versions with no age"),
        (current.all_versions == Some(true) || markers.days.is_some(), &[MinIO], "the expiry of whole histories"),
    ];
    if let Some((_, _, what)) = features.iter().find(|(is_used, stores, _)| *is_used && !stores.contains(&store)) {
        return Err(what);
    }
    let tag = |(key, value)| group("Tag", leaf("Key", Some(key)) + &leaf("Value", Some(value)));
    let mut tests = vec![leaf("Prefix", prefix.as_ref().filter(|prefix| !prefix.is_empty()))];
    tests.extend(
        tags.iter().map(tag).chain([leaf("ObjectSizeGreaterThan", *above), leaf("ObjectSizeLessThan", *below)]),
    );
    tests.retain(|test| !test.is_empty());
    let filter = match &tests[..] {
        [] => leaf("Prefix", Some("")),
        [only] => only.clone(),
        several => group("And", several.concat()),
    };
    let expiration = [
        leaf("Days", current.days),
        leaf("Date", current.date.as_ref().and_then(|date| date.get(..10)).map(|day| format!("{day}T00:00:00Z"))),
        leaf("ExpiredObjectDeleteMarker", current.expired_object_delete_marker.filter(|on| *on)),
        leaf("ExpiredObjectAllVersions", current.all_versions.filter(|on| *on)),
    ];
    let of_versions = leaf("NoncurrentDays", noncurrent.noncurrent_days)
        + &leaf("NewerNoncurrentVersions", noncurrent.newer_noncurrent_versions);
    let actions = [
        group("Expiration", expiration.concat()),
        group("NoncurrentVersionExpiration", of_versions),
        // MinIO has no such action, and aborts every upload after a day.
        group(
            "AbortIncompleteMultipartUpload",
            leaf("DaysAfterInitiation", uploads.days_after_initiation.filter(|_| store != MinIO)),
        ),
        group("DelMarkerExpiration", leaf("Days", markers.days)),
    ];
    let head =
        leaf("ID", Some(&rule.id)) + &group("Filter", filter) + &leaf("Status", Some(format!("{:?}", rule.status)));
    Ok(match actions.concat() {
        actions if actions.is_empty() => actions,
        actions => group("Rule", head + &actions),
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::core::lifecycle::native::{convert::convert, tree};
    use crate::core::lifecycle::tests::time;

    fn rules(yaml: &str) -> Vec<PolicyRule> {
        serde_yaml::from_str(&format!("[{{id: 'a<b', {yaml}}}]")).unwrap()
    }

    #[test]
    fn a_store_gets_only_the_rules_that_it_enforces_and_they_read_back_the_same() {
        for (rule, stores) in [
            ("filter: {prefix: ''}, expiration: {days: 3}", &[MinIO, Aws, Ceph, Garage][..]),
            (
                "filter: {prefix: ' a&/', objectSizeGreaterThan: 5}, expiration: {date: '2031-01-01'}",
                &[MinIO, Aws, Garage],
            ),
            ("filter: {tags: {a: b}}, noncurrentVersionExpiration: {noncurrentDays: 3}", &[MinIO, Aws, Ceph]),
            (
                "filter: {prefix: a}, noncurrentVersionExpiration: {noncurrentDays: 3, newerNoncurrentVersions: 2}",
                &[MinIO, Aws],
            ),
            ("filter: {prefix: a}, expiration: {days: 3, allVersions: true}", &[MinIO]),
        ] {
            for store in [MinIO, Aws, Ceph, Garage, Flavor::SeaweedFS, Flavor::Generic] {
                let written = rules_for(store, &rules(rule));
                assert_eq!(written.is_ok(), stores.contains(&store), "{rule} on {store}");
                if let Ok(written) = written {
                    let read = tree::xml(&group("LifecycleConfiguration", written)).unwrap();
                    assert_eq!(convert(vec![read], time("2030-01-01T00:00:00Z")).unwrap().rules, rules(rule));
                }
            }
        }
    }
}
