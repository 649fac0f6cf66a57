//! S3's lifecycle behaviour, and our choices where it is silent.

use super::*;
use crate::core::history::{Doubt, Upload};

const EXPIRE: &str = "expiration: {days: 1}";
const NONCURRENT: &str = "noncurrentVersionExpiration: {noncurrentDays: 1}";
const ALL_VERSIONS: &str = "expiration: {days: 1, allVersions: true}";
const TIDY: &str = "expiration: {expiredObjectDeleteMarker: true}";

#[test]
fn days_round_up_to_the_next_midnight() {
    for (written, days, due) in [
        ("2027-01-15T10:30:00Z", 3, "2027-01-19T00:00:00Z"),
        ("2027-01-15T00:00:00Z", 3, "2027-01-19T00:00:00Z"),
        ("2027-01-15T23:50:00Z", 1, "2027-01-17T00:00:00Z"),
        ("2027-01-15T23:59:59Z", 1, "2027-01-17T00:00:00Z"),
        ("2028-02-28T12:00:00Z", 1, "2028-03-01T00:00:00Z"),
    ] {
        for whole_seconds in [false, true] {
            let history = history("v1").written(0, written).with(0, |entry| entry.whole_seconds = whole_seconds);
            assert_eq!(first_due(&rule(&format!("expiration: {{days: {days}}}")), &history), due);
        }
    }
}

#[test]
fn after_is_exact_and_rounds_a_coarse_time_up() {
    let policy = rule("expiration: {after: 90s}");
    assert_eq!(first_due(&policy, &history("v1").written(0, "2027-01-15T10:30:00.25Z")), "2027-01-15T10:31:30.25Z");
    assert_eq!(first_due(&policy, &history("v1").with(0, |entry| entry.whole_seconds = true)), "2027-01-15T10:31:31Z");
}

#[test]
fn an_age_past_the_end_of_time_is_never_due() {
    let verdict = judge(&rule("expiration: {after: 999999999d}"), &history("v1"), LATER);
    assert_eq!((verdict.actions, verdict.next_due), (vec![], None));
}

#[test]
fn a_date_that_has_passed_also_takes_later_writes() {
    for date in ["2027-02-01", "2027-02-01T00:00:00Z", "2027-02-01T00:00:00.000Z", "2027-02-01T00:00:00+00:00"] {
        let policy = rule(&format!("expiration: {{date: '{date}'}}"));
        assert_eq!(first_due(&policy, &history("v1")), "2027-02-01T00:00:00Z");
        assert_eq!(judge(&policy, &history("v1").written(0, LATER), LATER).actions[0].due, time(LATER));
    }
}

#[test]
fn expiration_depends_on_versioning() {
    use Versioning::*;
    for (versioning, before, expected, permanent) in [
        (Unversioned, "null", "", true),
        (Enabled, "v1 v2", "v1 v2 M", false),
        (Enabled, "null", "null M", false),
        (Suspended, "v1", "v1 M", false),
        (Suspended, "null", "M", true),
        (Suspended, "null v1", "v1 M", true),
    ] {
        let history = history(before).under(versioning);
        assert_eq!(after(&rule(EXPIRE), &history, LATER), expected);
        assert_eq!(judge(&rule(EXPIRE), &history, LATER).actions[0].is_permanent(), permanent, "{before}");
    }
}

#[test]
fn a_second_pass_adds_no_second_marker() {
    assert_eq!(after(&rule(EXPIRE), &history("v1 v2 M"), LATER), "v1 v2 M");
}

#[test]
fn a_locked_version_can_be_hidden() {
    assert_eq!(after(&rule(EXPIRE), &history("v1 v2").retained(1, "2030-01-01T00:00:00Z"), LATER), "v1 v2 M");
}

#[test]
fn no_marker_destroys_a_null_version_that_is_held() {
    let history = history("null v1").under(Versioning::Suspended).carrying(0, |held| held.replication_owed = true);
    assert_eq!(after(&rule(EXPIRE), &history, LATER), "null v1");
}

#[test]
fn an_unversioned_delete_never_brings_back_an_older_version() {
    let verdict = judge(&rule(EXPIRE), &history("v1 null").under(Versioning::Unversioned), LATER);
    assert!(verdict.actions.is_empty() && matches!(verdict.stays[1].why, Why::CoversOlder { .. }));
}

#[test]
fn the_noncurrent_clock_starts_with_the_next_entry() {
    for shape in ["v1 v2", "v1 M", "M v2"] {
        let history = history(shape).written(1, "2027-06-01T08:00:00Z");
        assert_eq!(first_due(&rule(NONCURRENT), &history), "2027-06-03T00:00:00Z");
    }
}

#[test]
fn the_noncurrent_clock_never_starts_before_the_version_was_written() {
    let history = history("v1 M").written(0, "2027-06-01T08:00:00Z");
    assert_eq!(first_due(&rule(NONCURRENT), &history), "2027-06-03T00:00:00Z");
}

#[test]
fn noncurrent_entries_go_oldest_first() {
    let verdict = judge(&rule(NONCURRENT), &history("v1 M v2 v3"), LATER);
    let order: Vec<_> = verdict.actions.iter().map(|action| (action.op, action.entries.start)).collect();
    assert_eq!(order, [(Op::DeleteVersion, 0), (Op::DeleteVersion, 1), (Op::DeleteVersion, 2)]);
}

#[test]
fn a_count_and_an_age_must_both_be_met() {
    let policy = rule("noncurrentVersionExpiration: {noncurrentDays: 1, newerNoncurrentVersions: 5}");
    let history = history("v0 v1 v2 v3 v4 v5 v6 v7 v8 v9");
    assert_eq!(after(&policy, &history, WRITTEN), shape(&history));
    assert_eq!(after(&policy, &history, LATER), "v4 v5 v6 v7 v8 v9");
}

#[test]
fn a_count_alone_acts_at_once_and_counts_markers() {
    let policy = rule("noncurrentVersionExpiration: {newerNoncurrentVersions: 2}");
    let mut history = history("v1 M v2 M v3");
    history.entries.iter_mut().for_each(|entry| entry.whole_seconds = true);
    assert_eq!(after(&policy, &history, WRITTEN), "v2 M v3");
}

#[test]
fn a_version_is_overdue_only_since_the_count_let_it_go() {
    let policy = rule("noncurrentVersionExpiration: {noncurrentDays: 1, newerNoncurrentVersions: 1}");
    let history = history("v1 v2 v3").written(2, "2027-12-31T00:00:00Z");
    assert_eq!(judge(&policy, &history, LATER).actions[0].due, time("2027-12-31T00:00:00Z"));
}

#[test]
fn versions_count_whether_or_not_they_match_the_filter() {
    let policy = filtered("tags: {a: b}", "noncurrentVersionExpiration: {newerNoncurrentVersions: 2}");
    let all = (0..5).fold(history("v1 v2 v3 v4 v5"), |history, index| history.tagged(index, "a", "b"));
    assert_eq!(after(&policy, &all, LATER), "v3 v4 v5");
    assert_eq!(after(&policy, &history("v1 v2 v3 v4 v5").tagged(1, "a", "b"), LATER), "v1 v3 v4 v5");
}

#[test]
fn marker_clean_up_takes_only_a_lone_marker() {
    for (before, expected) in [("M", ""), ("M M", "M M"), ("v1 M", "v1 M"), ("v1", "v1")] {
        assert_eq!(after(&rule(TIDY), &history(before), WRITTEN), expected);
    }
}

#[test]
fn an_age_removes_a_lone_marker_and_a_date_does_not() {
    assert_eq!(first_due(&rule(EXPIRE), &history("M")), "2027-01-17T00:00:00Z");
    for actions in [EXPIRE, ALL_VERSIONS, "expiration: {after: 1h}"] {
        assert_eq!(after(&rule(actions), &history("M"), LATER), "");
    }
    assert_eq!(after(&rule("expiration: {date: '2027-01-01'}"), &history("M"), LATER), "M");
}

#[test]
fn a_marker_outlasts_the_version_below_it() {
    let policy = rule(&format!("{TIDY}, {NONCURRENT}"));
    assert_eq!(after(&policy, &history("v1 M"), LATER), "M");
    assert_eq!(after(&policy, &history("M"), LATER), "");
}

#[test]
fn an_old_marker_that_is_newly_alone_is_not_overdue() {
    for actions in [TIDY, EXPIRE] {
        assert_eq!(judge(&rule(actions), &history("M"), LATER).actions[0].due, time(LATER));
    }
}

#[test]
fn a_marker_has_no_size_and_no_tags() {
    for (filter, expected) in
        [("tags: {a: b}", "M v1"), ("objectSizeGreaterThan: 0", "M v1"), ("objectSizeLessThan: 1", "v1")]
    {
        assert_eq!(after(&filtered(filter, NONCURRENT), &history("M v1"), LATER), expected);
    }
}

#[test]
fn all_versions_goes_by_a_current_version() {
    assert_eq!(after(&rule(ALL_VERSIONS), &history("v1 M v2"), LATER), "");
    assert_eq!(after(&rule(ALL_VERSIONS), &history("v1 v2").written(1, LATER), LATER), "v1 v2");
    assert_eq!(after(&rule(ALL_VERSIONS), &history("v1 M"), LATER), "v1 M");
    let policy = filtered("tags: {ttl: '3'}", ALL_VERSIONS);
    assert_eq!(after(&policy, &history("v1 M").tagged(0, "ttl", "90"), LATER), "v1 M");
    assert_eq!(after(&policy, &history("v1 v2").tagged(0, "ttl", "3"), LATER), "v1 v2");
}

#[test]
fn all_versions_on_an_unversioned_key_deletes_the_object() {
    let verdict = judge(&rule(ALL_VERSIONS), &history("null").under(Versioning::Unversioned), LATER);
    assert_eq!(verdict.actions[0].op, Op::DeleteObject);
}

#[test]
fn all_versions_judges_each_exact_key_by_itself() {
    let policy = filtered("prefix: a", ALL_VERSIONS);
    assert_eq!(after(&policy, &history("v1").named("a"), LATER), "");
    for key in ["a/b", "a/", "ab"] {
        assert_eq!(after(&policy, &history("v1").named(key).written(0, LATER), LATER), "v1");
    }
}

#[test]
fn marker_expiration_goes_by_a_current_marker() {
    let policy = rule("deleteMarkerExpiration: {days: 14}");
    assert_eq!(first_due(&policy, &history("v1 M").written(1, "2027-03-01T01:00:00Z")), "2027-03-16T00:00:00Z");
    for (before, expected) in [("v1 v2 M", ""), ("M M", ""), ("M v1", "M v1")] {
        assert_eq!(after(&policy, &history(before), LATER), expected);
    }
}

#[test]
fn one_locked_version_leaves_the_key_whole() {
    for (actions, shape) in [(ALL_VERSIONS, "v1 v2 v3"), ("deleteMarkerExpiration: {days: 1}", "v1 v2 M")] {
        let verdict = judge(&rule(actions), &history(shape).retained(1, "2030-01-01T00:00:00Z"), LATER);
        assert_eq!((verdict.actions.len(), verdict.held_by_lock()), (0, 1));
        assert_eq!(verdict.next_due, Some(time("2030-01-01T00:00:01Z")));
    }
}

#[test]
fn a_prefix_is_literal_and_case_sensitive() {
    for (prefix, key, matches) in [
        ("logs/", "logs/a", true),
        ("logs/", "Logs/a", false),
        ("logs/", "logs", false),
        ("logs/", "logs-old/a", false),
        ("logs/*", "logs/a", false),
        ("/logs", "logs", false),
        ("a", "é", false),
        ("é", "éa", true),
    ] {
        let verdict = judge(&filtered(&format!("prefix: '{prefix}'"), EXPIRE), &history("v1").named(key), LATER);
        assert_eq!(!verdict.actions.is_empty(), matches, "{prefix} {key}");
    }
}

#[test]
fn every_listed_tag_must_match() {
    let policy = filtered("tags: {a: '1', b: ''}", EXPIRE);
    let one = history("v1").tagged(0, "a", "1");
    assert_eq!(after(&policy, &one, LATER), "v1");
    assert_eq!(after(&policy, &one.clone().tagged(0, "b", "2"), LATER), "v1");
    assert_eq!(after(&policy, &one.tagged(0, "b", "").tagged(0, "c", "3"), LATER), "v1 M");
}

#[test]
fn size_bounds_are_exclusive_and_zero_is_a_value() {
    let policy = filtered("objectSizeGreaterThan: 0, objectSizeLessThan: 3", EXPIRE);
    for (size, expected) in [(0, "v1"), (1, "v1 M"), (2, "v1 M"), (3, "v1")] {
        assert_eq!(after(&policy, &history("v1").with(0, |entry| entry.size = size), LATER), expected);
    }
}

#[test]
fn the_earliest_rule_wins_and_a_narrower_one_protects_nothing() {
    let policy = policy(
        "rules: [{id: long, filter: {prefix: k}, expiration: {days: 900}}, {id: short, filter: {prefix: ''}, expiration: {days: 1}},
                 {id: off, status: Disabled, filter: {prefix: ''}, expiration: {after: 1s}}]",
    );
    assert_eq!(first_due(&policy, &history("v1")), "2027-01-17T00:00:00Z");
    assert_eq!(judge(&policy, &history("v1"), "2040-01-01T00:00:00Z").actions[0].rule.rule_id, "short");
}

#[test]
fn permanent_deletion_beats_adding_a_marker() {
    let policy = policy(&format!(
        "rules: [{{id: hide, filter: {{prefix: ''}}, expiration: {{after: 1s}}}}, {{id: all, filter: {{prefix: ''}}, {ALL_VERSIONS}}}]"
    ));
    assert_eq!(after(&policy, &history("v1 v2"), LATER), "");
}

#[test]
fn a_locked_version_stays_until_its_retention_ends() {
    let history = history("v1 v2 v3 v4").retained(0, LATER).carrying(1, |held| held.legal_hold = true);
    let verdict = judge(&rule(NONCURRENT), &history, LATER);
    assert_eq!((verdict.held_by_lock(), verdict.next_due), (2, Some(time("2028-01-01T00:00:01Z"))));
    assert_eq!(after(&rule(NONCURRENT), &history, LATER), "v1 v2 v4");
    assert_eq!(after(&rule(NONCURRENT), &history, "2028-01-01T00:00:01Z"), "v2 v4");
}

#[test]
fn a_version_that_is_not_replicated_yet_is_left_alone() {
    let history =
        history("v1 v2").carrying(0, |a| a.replication_owed = true).carrying(1, |a| a.replication_owed = true);
    let verdict = judge(&rule(&format!("{EXPIRE}, {NONCURRENT}")), &history, LATER);
    assert_eq!((verdict.actions.len(), verdict.held_by_replication()), (0, 2));
}

#[test]
fn a_doubtful_history_yields_nothing() {
    let history = History { doubt: Some(Doubt::PurgePending), ..history("v1 v2") };
    assert_eq!(after(&rule(&format!("{ALL_VERSIONS}, {NONCURRENT}")), &history, LATER), "v1 v2");
}

#[test]
fn a_free_version_is_no_marker() {
    let history = History { free_versions: 1, ..history("v1") };
    assert_eq!(after(&rule(&format!("{TIDY}, {NONCURRENT}")), &history, LATER), "v1");
}

#[test]
fn uploads_go_by_prefix_and_initiation_alone() {
    let policy = policy(
        "exclude: [{glob: '**.keep'}, {tags: {a: b}}],
         rules: [{id: all, filter: {prefix: ''}, expiration: {days: 1}},
                 {id: up, filter: {prefix: tmp/}, abortIncompleteMultipartUpload: {daysAfterInitiation: 7}}]",
    );
    let judge = |key: &str, initiated: Option<&str>, now| {
        policy.evaluate_upload(&Upload { key: key.into(), id: "u".into(), initiated: initiated.map(time) }, time(now))
    };
    let (rule, due) = (policy.actions()[1].clone(), time("2027-01-23T00:00:00Z"));
    assert_eq!(judge("tmp/a", Some(WRITTEN), WRITTEN), UploadVerdict::NotDue { rule: rule.clone(), due });
    assert_eq!(judge("tmp/a", Some(WRITTEN), LATER), UploadVerdict::AbortUpload { rule, due });
    for (key, initiated) in [("other", Some(WRITTEN)), ("tmp/a.keep", Some(WRITTEN)), ("tmp/a", None)] {
        assert_eq!(judge(key, initiated, LATER), UploadVerdict::Stays);
    }
}

#[test]
fn a_thousand_rules_judge_a_key_of_a_hundred_thousand_versions() {
    let rules: Vec<_> = (0..1000)
        .map(|n| {
            format!(
                "{{id: r{n}, filter: {{prefix: 'p{n}/'}}, noncurrentVersionExpiration: {{newerNoncurrentVersions: 5}}}}"
            )
        })
        .collect();
    let policy = policy(&format!("exclude: [{{tags: {{a: b}}}}], rules: [{}]", rules.join(",")));
    let history = history(&"v ".repeat(100_000)).named("p999/key");
    assert_eq!(after(&policy, &history, LATER), "v v v v v v");
}
