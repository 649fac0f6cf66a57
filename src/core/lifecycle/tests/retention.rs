//! `thinning` and `sizeLimit`, over whole buckets.

use jiff::SignedDuration;

use super::*;
use crate::sim::dice::Dice;

/// Also gives how many listings the size limit took.
fn survey(policy: &Policy, bucket: &[History], bins: usize) -> (Newest, usize) {
    let (rule, mut newest, mut listings) = (&policy.actions()[0], Newest::default(), 0);
    if let Some(mut collector) = BackupCollector::new(policy, rule, time(LATER)) {
        bucket.iter().for_each(|history| collector.add(history));
        newest.backups.insert(rule.hash, collector.finish());
    }
    let mut next = Gauge::new(policy, rule, time(LATER)).map(|gauge| gauge.with_bins(bins));
    while let Some(mut gauge) = next.take() {
        listings += 1;
        bucket.iter().for_each(|history| gauge.add(history, &Verdict::default()));
        match gauge.finish() {
            Reading::Final(usage) => drop(newest.usages.insert(rule.hash, usage)),
            Reading::Again(closer) => next = Some(*closer),
        }
    }
    (newest, listings)
}

fn left_by(policy: &Policy, bucket: &[History], newest: &Newest) -> Vec<History> {
    let at = Circumstances { newest: Some(newest), ..Circumstances::at(time(LATER)) };
    let left = bucket.iter().map(|history| policy.evaluate(history, &at).applied_to(history, at.now));
    left.filter(|history| !history.entries.is_empty()).collect()
}

/// Such as `a=v1,v2 b=v1`.
fn left(policy: &Policy, bucket: &[History]) -> String {
    let left = left_by(policy, bucket, &survey(policy, bucket, 64).0);
    left.iter().map(|it| format!("{}={}", it.key, shape(it).replace(' ', ","))).collect::<Vec<_>>().join(" ")
}

fn object(key: &str, at: &str) -> History {
    history("v").named(key).written(0, &format!("{at}:00Z")).under(Versioning::Unversioned)
}

/// Of objects that are named by their times.
fn kept(counts: &str, times: &str) -> String {
    let bucket: Vec<_> = times.split(' ').map(|at| object(at, at)).collect();
    left(&rule(&format!("thinning: {{{counts}}}")), &bucket).replace("=v", "")
}

#[test]
fn thinning_counts_only_periods_that_have_a_backup() {
    let times = "2020-01-01T01:00 2021-05-05T01:00 2021-05-05T02:00 2023-09-09T01:00";
    assert_eq!(kept("keepDaily: 2", times), "2021-05-05T02:00 2023-09-09T01:00");
    assert_eq!(kept("keepLast: 3", times), "2021-05-05T01:00 2021-05-05T02:00 2023-09-09T01:00");
}

#[test]
fn a_count_that_is_not_used_up_keeps_the_oldest_backup() {
    let times = "2027-01-01T01:00 2027-01-02T01:00 2027-01-03T01:00";
    assert_eq!(kept("keepMonthly: 2", times), "2027-01-01T01:00 2027-01-03T01:00");
    assert_eq!(kept("keepMonthly: 1", times), "2027-01-03T01:00");
}

#[test]
fn periods_begin_in_the_time_zone_and_weeks_on_monday() {
    let times = "2027-01-03T12:00 2027-01-03T23:30 2027-01-04T12:00";
    assert_eq!(kept("keepWeekly: 2", times), "2027-01-03T23:30 2027-01-04T12:00");
    assert_eq!(kept("keepWeekly: 2, timeZone: Europe/Berlin", times), "2027-01-03T12:00 2027-01-04T12:00");
}

#[test]
fn a_backup_that_is_young_or_from_the_future_stays_and_takes_no_place() {
    let times = "2027-01-01T00:00 2027-01-02T00:00 2027-12-31T23:30 2040-01-01T00:00";
    assert_eq!(kept("keepLast: 1", times), "2027-12-31T23:30 2040-01-01T00:00");
    assert_eq!(kept("keepLast: 1, minAge: 1h", times), "2027-01-02T00:00 2027-12-31T23:30 2040-01-01T00:00");
}

#[test]
fn backups_of_one_time_stay_together() {
    let bucket = [object("a", "2027-01-01T00:00"), object("b", "2027-01-02T00:00"), object("c", "2027-01-02T00:00")];
    for counts in ["keepLast: 1", "keepDaily: 1"] {
        assert_eq!(left(&rule(&format!("thinning: {{{counts}}}")), &bucket), "b=v c=v");
    }
}

#[test]
fn nothing_is_due_without_a_listing() {
    for action in ["thinning: {keepLast: 1}", "thinning: {keepLast: 1, unit: Folders}", "sizeLimit: {maxSize: 1}"] {
        let verdict = judge(&rule(action), &history("v1 v2").named("d/a"), LATER);
        assert_eq!((verdict.actions.len(), verdict.stays[1].why.reason()), (0, "AwaitsListing"));
    }
}

#[test]
fn a_folder_has_the_time_of_its_newest_object_and_stays_or_goes_whole() {
    let fields =
        "exclude: [{glob: '**/pin'}], rules: [{id: r, filter: {prefix: db/}, thinning: {keepLast: 1, unit: Folders}}]";
    let bucket = [
        object("db/1/a", "2027-01-01T00:00"),
        object("db/1/deep/b", "2027-01-03T00:00"),
        object("db/2/a", "2027-01-02T00:00"),
        object("db/2/b", "2027-01-04T00:00"),
        object("db/empty/", "2027-01-05T00:00").with(0, |entry| entry.size = 0),
        object("db/loose", "2027-01-01T00:00"),
        object("db/pinned/a", "2027-01-01T00:00"),
        object("db/pinned/pin", "2027-01-06T00:00"),
        object("db/unfinished/a", "2027-01-01T00:00"),
        object("db/unfinished/b", "2027-12-31T23:30"),
    ];
    let stay = "db/2/a db/2/b db/empty/ db/loose db/pinned/a db/pinned/pin db/unfinished/a db/unfinished/b";
    assert_eq!(left(&policy(fields), &bucket).replace("=v", ""), stay);
}

/// One entry a day.
fn daily(key: &str, shape: &str, first_day: usize) -> History {
    let dated = |history: History, at| history.written(at, &format!("2027-01-{:02}T00:00:00Z", first_day + at));
    (0..shape.split(' ').count()).fold(history(shape).named(key), dated)
}

#[test]
fn each_keys_versions_are_thinned_by_themselves() {
    let policy = rule("thinning: {keepLast: 2, unit: Versions}");
    let locked = daily("c", "v1 v2 v3 v4", 1).retained(0, "2030-01-01T00:00:00Z");
    let bucket = [daily("a", "v1 v2 M v3", 1), daily("b", "v1 v2 v3 M", 10), locked];
    assert_eq!(left(&policy, &bucket), "a=v2,M,v3 b=v2,v3,M c=v1,v3,v4");
}

#[test]
fn a_size_limit_counts_noncurrent_versions_and_leaves_no_marker() {
    let bucket = [daily("a", "v1 M v2", 1), daily("b", "v1 v2 M", 4), daily("c", "v1 v2", 7)];
    for (limit, expected) in [
        (6, "a=v1,M,v2 b=v1,v2,M c=v1,v2"),
        (5, "a=M,v2 b=v1,v2,M c=v1,v2"),
        (4, "b=v1,v2,M c=v1,v2"),
        (2, "b=M c=v1,v2"),
    ] {
        assert_eq!(left(&rule(&format!("sizeLimit: {{maxSize: {limit}}}")), &bucket), expected);
    }
}

#[test]
fn no_newer_version_goes_in_place_of_one_that_must_stay() {
    let locked = daily("a", "v1 v2", 1).retained(0, "2030-01-01T00:00:00Z");
    let unmatched = daily("b", "v1 v2", 3).with(0, |entry| entry.size = 50);
    let bucket = [locked, unmatched, daily("c", "v1", 5), daily("d", "v1 v2", 6), daily("spared", "v1 v2", 8)];
    let fields =
        "exclude: [{glob: spared}], rules: [{id: r, filter: {objectSizeLessThan: 9}, sizeLimit: {maxSize: 2}}]";
    assert_eq!(left(&policy(fields), &bucket), "a=v1,v2 b=v1,v2 d=v1,v2 spared=v1,v2");
}

#[test]
fn a_size_limit_leaves_the_newest_version_and_those_under_its_least_age() {
    let large = |key, at| object(key, at).with(0, |entry| entry.size = 9);
    let bucket = [large("a", "2027-01-01T00:00"), large("b", "2027-12-31T23:10"), large("c", "2027-12-31T23:20")];
    assert_eq!(left(&rule("sizeLimit: {maxSize: 1}"), &bucket), "c=v");
    assert_eq!(left(&rule("sizeLimit: {maxSize: 1, minAge: 1h}"), &bucket), "b=v c=v");
}

#[test]
fn a_version_that_is_written_during_the_listing_takes_no_room_yet() {
    let bucket = [object("a", "2027-01-01T00:00"), object("b", "2027-01-02T00:00"), object("copy", "2028-01-01T00:01")];
    assert_eq!(left(&rule("sizeLimit: {maxSize: 2}"), &bucket), "a=v b=v copy=v");
}

/// Its times are spread over seconds or years, so that few or many of them tie.
fn random_bucket(dice: &Dice) -> Vec<History> {
    let spread = dice.pick(&[1, 5, 100_000, 20_000_000]);
    let key = |number| {
        let mut history = history(dice.pick(&["v1", "v1", "v1 v2", "v1 M v2 v3"])).named(&format!("{number:04}"));
        let mut at = time(WRITTEN) + SignedDuration::from_secs(dice.below(spread).cast_signed());
        for entry in &mut history.entries {
            at += SignedDuration::from_secs(dice.below(2).cast_signed());
            (entry.time, entry.size) = (at, entry.size * (1 + dice.below(50)));
        }
        history
    };
    (0..300).map(key).collect()
}

fn versions(bucket: &[History]) -> Vec<(Timestamp, String, String, u64)> {
    let of = |it: &History| it.versions().map(|v| (v.time, it.key.clone(), v.id.clone(), v.size)).collect::<Vec<_>>();
    let mut all: Vec<_> = bucket.iter().flat_map(of).collect();
    all.sort();
    all
}

#[test]
fn a_size_limit_keeps_exactly_the_newest_versions_that_fit_however_few_its_bins() {
    let mut refined = 0;
    for seed in 0..40 {
        let dice = Dice::new(seed);
        let (bucket, limit) = (random_bucket(&dice), 50 + dice.below(14_000));
        let policy = rule(&format!("sizeLimit: {{maxSize: {limit}}}"));
        let mut fit = versions(&bucket);
        let mut size: u64 = fit.iter().map(|it| it.3).sum();
        fit.retain(|it| size <= limit || (size -= it.3, false).1);
        let (newest, listings) = survey(&policy, &bucket, 64);
        assert_eq!(versions(&left_by(&policy, &bucket, &newest)), fit, "seed {seed}");
        refined += usize::from(listings > 1);
        let coarse = versions(&left_by(&policy, &bucket, &survey(&policy, &bucket, 8).0));
        assert!(coarse.ends_with(&fit), "seed {seed}");
    }
    assert!(refined > 20);
}

#[test]
fn a_listing_that_misses_keys_takes_nothing_that_a_complete_one_keeps() {
    for seed in 0..20 {
        for action in ["sizeLimit: {maxSize: 4000}", "thinning: {keepLast: 2, keepDaily: 9, keepMonthly: 20}"] {
            let (dice, policy) = (Dice::new(seed), rule(action));
            let bucket = random_bucket(&dice);
            let partial: Vec<_> = bucket.iter().filter(|_| dice.percent(60)).cloned().collect();
            let readable = |listed: &[History]| {
                let mut left = left_by(&policy, &bucket, &survey(&policy, listed, 64).0);
                left.retain(|history| !history.current().is_some_and(Entry::is_marker));
                versions(&left)
            };
            let by_partial = readable(&partial);
            assert!(readable(&bucket).iter().all(|it| by_partial.binary_search(it).is_ok()), "seed {seed}: {action}");
        }
    }
}

#[test]
fn every_field_changes_the_rules_hash() {
    let actions = [
        "sizeLimit: {maxSize: 1}",
        "sizeLimit: {maxSize: 2}",
        "sizeLimit: {maxSize: 1, minAge: 1h}",
        "thinning: {keepLast: 1}",
        "thinning: {keepDaily: 1}",
        "thinning: {keepDaily: 2}",
        "thinning: {keepWeekly: 1}",
        "thinning: {keepDaily: 1, timeZone: Asia/Tokyo}",
        "thinning: {keepDaily: 1, minAge: 1h}",
        "thinning: {keepDaily: 1, unit: Versions}",
        "thinning: {keepDaily: 1, unit: Folders}",
    ];
    let hashes: std::collections::BTreeSet<_> = actions.iter().map(|it| rule(it).actions()[0].hash).collect();
    assert_eq!(hashes.len(), actions.len());
}

#[test]
fn an_unknown_time_zone_is_refused() {
    let spec = spec("rules: [{id: r, filter: {prefix: ''}, thinning: {keepDaily: 1, timeZone: Europe/Berln}}]");
    assert_eq!(Policy::compile(&spec).unwrap_err().field, "spec.rules[0].thinning.timeZone");
}
