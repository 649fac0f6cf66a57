//! Validation, expansion and the rule hash.

use super::*;

fn hash(rule: &str) -> String {
    policy(&format!("rules: [{{{rule}}}]")).actions()[0].hash.to_string()
}

#[test]
fn stored_hashes_stay_the_same() {
    for (fields, stored) in [
        (
            "filter: {prefix: app/, tags: {tier: debug}, objectSizeGreaterThan: 1024, objectSizeLessThan: 1073741824},
             expiration: {days: 30}, noncurrentVersionExpiration: {noncurrentDays: 7, newerNoncurrentVersions: 3}",
            "b3a7552443877e7d",
        ),
        (
            "filter: {prefix: ''}, expiration: {date: '2027-01-01', keepNewestObjects: 2},
             noncurrentVersionExpiration: {newerNoncurrentVersions: 5}, abortIncompleteMultipartUpload: {after: 90s},
             deleteMarkerExpiration: {days: 14}",
            "00b4b5aeb611d2ba",
        ),
        ("filter: {prefix: ''}, expiration: {expiredObjectDeleteMarker: true}", "14121ed27d5dd00a"),
        ("filter: {prefix: ''}, expiration: {days: 1, allVersions: true}", "f0626b10fa141a8f"),
    ] {
        assert_eq!(hash(&format!("id: r, {fields}")), stored);
        assert_eq!(stored.parse::<RuleHash>().unwrap().to_string(), stored);
    }
}

#[test]
fn the_hash_ignores_id_status_and_spelling() {
    assert_eq!(
        hash("id: a, filter: {tags: {x: '1', y: '2'}}, expiration: {after: 90s}"),
        hash(
            "id: b, status: Disabled, expiration: {after: 1m30s, allVersions: false}, filter: {prefix: '', tags: {y: '2', x: '1'}}"
        ),
    );
}

#[test]
fn the_hash_tells_filters_and_ages_apart() {
    let hashes: std::collections::BTreeSet<_> = [
        ("prefix: ''", "days: 1"),
        ("prefix: ''", "after: 1d"),
        ("prefix: ''", "days: 1, keepNewestObjects: 1"),
        ("objectSizeGreaterThan: 0", "days: 1"),
        ("objectSizeLessThan: 0", "days: 1"),
        ("tags: {ab: c}", "days: 1"),
        ("tags: {a: bc}", "days: 1"),
    ]
    .map(|(filter, age)| hash(&format!("id: r, filter: {{{filter}}}, expiration: {{{age}}}")))
    .into();
    assert_eq!(hashes.len(), 7);
}

#[test]
fn rules_expand_into_the_eight_kinds() {
    let policy = policy(
        "rules: [
          {id: a, filter: {prefix: logs/app/}, expiration: {days: 9}, noncurrentVersionExpiration: {after: 1h}},
          {id: b, filter: {prefix: logs/}, expiration: {date: '2027-01-01'}, noncurrentVersionExpiration: {newerNoncurrentVersions: 1}},
          {id: c, filter: {prefix: ''}, abortIncompleteMultipartUpload: {daysAfterInitiation: 1}},
          {id: d, filter: {prefix: logs-old}, expiration: {expiredObjectDeleteMarker: true}},
          {id: e, status: Disabled, filter: {prefix: ''}, expiration: {after: 1s, allVersions: true}, deleteMarkerExpiration: {days: 1}}]",
    );
    let kinds: Vec<_> = policy.actions().iter().map(|action| action.kind.to_string()).collect();
    assert_eq!(
        kinds.join(" "),
        "ExpirationDays NoncurrentDays ExpirationDate NewerNoncurrent AbortMultipartUpload ExpiredDeleteMarker \
         ExpirationAllVersions DeleteMarkerAllVersions"
    );
    assert_eq!(policy.prefixes(), ["logs-old", "logs/"]);
    assert_eq!(policy.upload_prefixes(), [""]);
}

#[test]
fn twin_rules_share_the_action_of_the_first_that_is_enabled() {
    let twin = |head: &str| format!("{{{head}, filter: {{prefix: ''}}, expiration: {{days: 1}}}}");
    let policy = policy(&format!("rules: [{}, {}, {}]", twin("id: a, status: Disabled"), twin("id: b"), twin("id: c")));
    assert_eq!(policy.actions().iter().map(|action| &action.rule_id).collect::<Vec<_>>(), ["b"]);
}

fn refused_field(fields: &str) -> String {
    Policy::compile(&spec(fields)).unwrap_err().field
}

#[test]
fn rejects_a_bad_rule_and_names_the_field() {
    const ALL: &str = "prefix: ''";
    const DAY: &str = "expiration: {days: 1}";
    for (filter, actions, field) in [
        (ALL, "", ""),
        ("", DAY, ".filter"),
        ("prefx: a", DAY, ".filter"),
        ("prefix: null", DAY, ".filter"),
        ("tags: {}", DAY, ".filter.tags"),
        ("objectSizeLessThan: -1", DAY, ".filter.objectSizeLessThan"),
        ("objectSizeGreaterThan: -1", DAY, ".filter.objectSizeGreaterThan"),
        ("objectSizeGreaterThan: 5, objectSizeLessThan: 5", DAY, ".filter.objectSizeGreaterThan"),
        (ALL, "expiration: {}", ".expiration"),
        (ALL, "expiration: {expiredObjectDeleteMarker: false}", ".expiration"),
        (ALL, "expiration: {days: 1, after: 1s}", ".expiration"),
        (ALL, "expiration: {days: 1, date: '2027-01-01'}", ".expiration"),
        (ALL, "expiration: {days: 1, expiredObjectDeleteMarker: true}", ".expiration"),
        (ALL, "expiration: {days: 0}", ".expiration.days"),
        (ALL, "expiration: {after: 0s}", ".expiration.after"),
        (ALL, "expiration: {date: '2027-01-01T12:00:00Z'}", ".expiration.date"),
        (ALL, "expiration: {date: '2027-01-01T00:00:00+01:00'}", ".expiration.date"),
        (ALL, "expiration: {date: '2027-02-30'}", ".expiration.date"),
        (ALL, "expiration: {date: '0001-01-01'}", ".expiration.date"),
        (ALL, "expiration: {date: '2027-01-01', allVersions: true}", ".expiration.allVersions"),
        (ALL, "expiration: {days: 1, keepNewestObjects: 0}", ".expiration.keepNewestObjects"),
        (ALL, "expiration: {expiredObjectDeleteMarker: true, keepNewestObjects: 1}", ".expiration.keepNewestObjects"),
        (ALL, "noncurrentVersionExpiration: {}", ".noncurrentVersionExpiration"),
        (ALL, "noncurrentVersionExpiration: {noncurrentDays: 1, after: 1s}", ".noncurrentVersionExpiration"),
        (
            ALL,
            "noncurrentVersionExpiration: {newerNoncurrentVersions: 0}",
            ".noncurrentVersionExpiration.newerNoncurrentVersions",
        ),
        (ALL, "abortIncompleteMultipartUpload: {}", ".abortIncompleteMultipartUpload"),
        (ALL, "deleteMarkerExpiration: {days: 1, after: 1s}", ".deleteMarkerExpiration"),
        ("tags: {a: b}", "abortIncompleteMultipartUpload: {after: 1s}", ".abortIncompleteMultipartUpload"),
        ("objectSizeGreaterThan: 0", "deleteMarkerExpiration: {days: 1}", ".deleteMarkerExpiration"),
        (
            "objectSizeLessThan: 9",
            "expiration: {expiredObjectDeleteMarker: true}",
            ".expiration.expiredObjectDeleteMarker",
        ),
    ] {
        let rules = format!("rules: [{{id: r, filter: {{{filter}}}, {actions}}}]");
        assert_eq!(refused_field(&rules), format!("spec.rules[0]{field}"), "{rules}");
    }
}

#[test]
fn rejects_a_bad_spec_and_names_the_field() {
    let rule = |id: &str| format!("{{id: '{id}', filter: {{prefix: ''}}, expiration: {{days: 1}}}}");
    let many = (0..=1000).map(|n| rule(&n.to_string())).collect::<Vec<_>>().join(",");
    for (rules, other, field) in [
        (String::new(), "", "rules"),
        (many, "", "rules"),
        (format!("{}, {}", rule("a"), rule("a")), "", "rules[1].id"),
        (rule(&"x".repeat(256)), "", "rules[0].id"),
        (rule("a"), "scanInterval: 0s", "scanInterval"),
        (rule("a"), "guard: {maxPercent: 101}", "guard.maxPercent"),
        (rule("a"), "exclude: [{}]", "exclude[0]"),
        (rule("a"), "exclude: [{glob: '*.{a,b}'}]", "exclude[0].glob"),
        (rule("a"), r"exclude: [{glob: 'dir\file'}]", "exclude[0].glob"),
    ] {
        assert_eq!(refused_field(&format!("rules: [{rules}], {other}")), format!("spec.{field}"));
    }
}
