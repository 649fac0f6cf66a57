//! Exclusions, `keepNewestObjects`, origin times, and which attributes a verdict asks for.

use std::time::Duration;

use super::*;
use crate::core::migration::stamp::{Fingerprint, STAMP_NAME, Stamp};

const EVERYTHING: &str =
    "rules: [{id: r, filter: {prefix: ''}, expiration: {days: 30}, noncurrentVersionExpiration: {noncurrentDays: 30}}]";
const KEEP_TWO: &str = "rules: [{id: r, filter: {prefix: db/}, expiration: {days: 1, keepNewestObjects: 2}}]";
const TRUST: &str = "useOriginTimeBefore: '2027-02-01T00:00:00Z'";

impl History {
    fn stamped(self, index: usize, first_written: &str) -> Self {
        let fingerprint = Fingerprint::of(&self.key, &self.entries[index]);
        let stamp =
            Stamp { move_id: "m".into(), fingerprint, first_written: time(first_written), source_id: "s".into() };
        self.carrying(index, |attributes| attributes.metadata.extend([(STAMP_NAME.to_owned(), stamp.to_string())]))
    }
}

fn plain_bucket(now: &str) -> Circumstances<'static> {
    Circumstances { object_lock: false, replicates: false, ..Circumstances::at(time(now)) }
}

#[test]
fn one_star_stops_at_a_slash_and_two_do_not() {
    for (glob, key, spared) in [
        ("*.keep", "a.keep", true),
        ("*.keep", "d/a.keep", false),
        ("*.keep", "a.keep.bak", false),
        ("*.keep", "akeep", false),
        ("**/*.keep", "a.keep", true),
        ("**/*.keep", "d/e/.keep", true),
        ("**/*.keep", "d\n/e\n.keep", true),
        ("logs/**.keep", "logs/d/a.keep", true),
        ("logs/**", "logs/", true),
        ("logs/**", "logs-old/a", false),
        ("a/**/b", "a/b", true),
        ("a/**/b", "a/xb", false),
        ("v?", "vé", true),
        ("v?", "v/", false),
        (r"\*\[1](+)", "*[1](+)", true),
        (r"\*", "a", false),
    ] {
        let policy = policy(&format!("exclude: [{{glob: '{glob}'}}], {EVERYTHING}"));
        assert_eq!(judge(&policy, &history("v1 v2").named(key), LATER).actions.is_empty(), spared, "{glob} {key}");
    }
}

#[test]
fn a_tag_on_any_version_excludes_the_whole_key() {
    let policy = policy(&format!("exclude: [{{tags: {{hold: 'true'}}}}], {EVERYTHING}"));
    for index in 0..3 {
        assert_eq!(after(&policy, &history("v1 v2 v3").tagged(index, "hold", "true"), LATER), "v1 v2 v3");
    }
    assert_eq!(after(&policy, &history("v1 v2").tagged(0, "hold", "false"), LATER), "v2 M");
}

#[test]
fn an_exclusion_with_a_glob_and_tags_needs_both() {
    let policy = policy(&format!("exclude: [{{glob: 'a*', tags: {{hold: 'true'}}}}], {EVERYTHING}"));
    assert_eq!(after(&policy, &history("v1").named("a").tagged(0, "hold", "true"), LATER), "v1");
    assert_eq!(after(&policy, &history("v1").named("b").tagged(0, "hold", "true"), LATER), "v1 M");
    assert_eq!(after(&policy, &history("v1").named("a"), LATER), "v1 M");
}

#[test]
fn unread_tags_count_as_excluded() {
    let policy = policy(&format!("exclude: [{{tags: {{hold: 'true'}}}}], {EVERYTHING}"));
    let history = history("v1 M v2").with(0, |entry| entry.attributes = None);
    let verdict = policy.evaluate(&history, &plain_bucket(LATER));
    assert_eq!((verdict.actions, verdict.unread), (vec![], vec![0]));
    assert!(policy.evaluate(&history, &plain_bucket(WRITTEN)).unread.is_empty());
}

#[test]
fn unread_tags_match_no_filter_and_are_asked_for_when_they_matter() {
    let (policy, history) = (filtered("tags: {a: b}", "expiration: {after: 1h}"), history("v1 v2").unread());
    let verdict = policy.evaluate(&history, &plain_bucket(LATER));
    assert_eq!((verdict.actions, verdict.unread), (vec![], vec![1]));
    let early = policy.evaluate(&history, &plain_bucket(WRITTEN));
    assert_eq!((early.unread, early.next_due), (vec![], Some(time("2027-01-15T11:30:00Z"))));
    let ahead = Circumstances { read_ahead: Duration::from_secs(3600), ..plain_bucket(WRITTEN) };
    assert_eq!(policy.evaluate(&history, &ahead).unread, [1]);
}

#[test]
fn locks_are_read_only_for_what_is_due_in_a_bucket_that_has_them() {
    let (policy, history) = (policy(EVERYTHING), history("v1 M v2").unread());
    assert!(judge(&policy, &history, WRITTEN).unread.is_empty());
    for (object_lock, replicates, unread, actions) in
        [(false, false, vec![], 3), (true, false, vec![0], 1), (false, true, vec![0, 2], 0)]
    {
        let verdict = policy.evaluate(&history, &Circumstances { object_lock, replicates, ..plain_bucket(LATER) });
        assert_eq!((verdict.unread, verdict.actions.len()), (unread, actions));
    }
}

fn backups(days: &[u8]) -> Vec<History> {
    let backup = |(n, day)| history("v1").named(&format!("db/{n}")).written(0, &format!("2027-01-{day:02}T00:00:00Z"));
    days.iter().enumerate().map(backup).collect()
}

fn survivors(policy: &Policy, histories: &[History]) -> Vec<String> {
    let mut collector = policy.newest_collector().unwrap();
    histories.iter().for_each(|history| collector.add(history));
    let newest = collector.finish();
    let at = Circumstances { newest: Some(&newest), ..plain_bucket(LATER) };
    let kept = histories.iter().filter(|history| policy.evaluate(history, &at).actions.is_empty());
    kept.map(|history| history.key.clone()).collect()
}

#[test]
fn the_newest_objects_are_kept_and_so_is_a_tie() {
    let policy = policy(KEEP_TWO);
    assert_eq!(survivors(&policy, &backups(&[3, 9, 1, 5])), ["db/1", "db/3"]);
    assert_eq!(survivors(&policy, &backups(&[5, 9, 1, 5])), ["db/0", "db/1", "db/3"]);
    assert_eq!(survivors(&policy, &backups(&[1])), ["db/0"]);
}

#[test]
fn only_readable_matching_objects_take_a_place_among_the_newest() {
    let policy = policy(&format!("exclude: [{{glob: db/README}}], {KEEP_TWO}"));
    let mut histories = backups(&[1, 2, 3]);
    histories.extend([history("v1 M").named("db/deleted"), history("v1").named("db/README"), history("v1")]);
    assert_eq!(survivors(&policy, &histories), ["db/1", "db/2", "db/deleted", "db/README", "key"]);
}

#[test]
fn the_newest_are_spared_from_that_rule_only() {
    let other = ", {id: s, filter: {prefix: db/1}, expiration: {days: 1}}]";
    assert_eq!(survivors(&policy(&KEEP_TWO.replace(']', other)), &backups(&[1, 2, 3])), ["db/2"]);
}

#[test]
fn nothing_expires_before_the_listing_is_complete() {
    let verdict = judge(&policy(KEEP_TWO), &backups(&[1])[0], LATER);
    assert!(verdict.actions.is_empty() && matches!(verdict.stays[0].why, Why::AwaitsListing { .. }));
}

#[test]
fn the_newest_are_ranked_by_origin_time() {
    let policy = policy(&format!("{TRUST}, {KEEP_TWO}"));
    let origins = ["2026-12-03T00:00:00Z", "2026-12-02T00:00:00Z", "2026-12-01T00:00:00Z"];
    let copies: Vec<_> = backups(&[1, 2, 3]).into_iter().zip(origins).map(|(copy, at)| copy.stamped(0, at)).collect();
    assert_eq!(survivors(&policy, &copies), ["db/0", "db/1"]);
    assert_eq!(policy.newest_collector().unwrap().unread(&copies[0].clone().unread()), [0]);
}

#[test]
fn a_moved_object_is_due_on_its_first_date() {
    let copy = history("v1").stamped(0, "2026-12-17T10:30:00Z");
    let trusting = policy(&format!("{TRUST}, {EVERYTHING}"));
    assert_eq!(first_due(&trusting, &copy), "2027-01-17T00:00:00Z");
    assert_eq!(judge(&trusting, &copy.clone().unread(), WRITTEN).unread, [0]);
    assert_eq!(first_due(&policy(EVERYTHING), &copy), "2027-02-15T00:00:00Z");
}

#[test]
fn a_noncurrent_clock_carries_over_from_the_next_versions_stamp() {
    let copies = history("v1 v2").stamped(0, "2026-01-01T00:00:00Z").stamped(1, "2026-12-20T00:00:00Z");
    let policy = policy(&format!("{TRUST}, {EVERYTHING}")).only(|action| action.kind == ActionKind::NoncurrentDays);
    assert_eq!(first_due(&policy, &copies), "2027-01-20T00:00:00Z");
}

#[test]
fn a_late_or_misplaced_stamp_is_ignored() {
    let policy = policy(&format!("{TRUST}, {EVERYTHING}"));
    let late = history("v1").written(0, "2027-02-01T00:00:00Z").stamped(0, "2020-01-01T00:00:00Z");
    assert_eq!(first_due(&policy, &late), "2027-03-04T00:00:00Z");
    let from_another_key = history("v1").stamped(0, "2020-01-01T00:00:00Z").named("other");
    assert_eq!(first_due(&policy, &from_another_key), "2027-02-15T00:00:00Z");
}
