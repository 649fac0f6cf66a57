//! What holds for any rules and any history.

use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;

use super::*;

const HOUR: i64 = 3600;

fn hour(hours: i64) -> Timestamp {
    time(WRITTEN) + jiff::SignedDuration::from_secs(hours * HOUR)
}

fn any_rule() -> impl Strategy<Value = String> {
    let filters = select(&["prefix: ''", "prefix: k", "prefix: other", "tags: {a: b}", "objectSizeGreaterThan: 0"][..]);
    let actions = select(
        &[
            "expiration: {days: 1}",
            "expiration: {after: 5h}",
            "expiration: {date: '2027-01-18'}",
            "expiration: {after: 30h, allVersions: true}",
            "expiration: {expiredObjectDeleteMarker: true}",
            "noncurrentVersionExpiration: {noncurrentDays: 1}",
            "noncurrentVersionExpiration: {after: 3h, newerNoncurrentVersions: 1}",
            "noncurrentVersionExpiration: {newerNoncurrentVersions: 2}",
            "deleteMarkerExpiration: {after: 20h}",
        ][..],
    );
    (filters, actions).prop_map(|(filter, action)| {
        let filter = if action.contains("Marker") && !filter.starts_with("prefix") { "prefix: ''" } else { filter };
        format!("filter: {{{filter}}}, {action}")
    })
}

fn any_policy() -> impl Strategy<Value = Policy> {
    let extras = select(&["", "exclude: [{tags: {hold: x}}]", "useOriginTimeBefore: '2027-01-16T00:00:00Z'"][..]);
    (prop::collection::vec(any_rule(), 1..5), extras).prop_map(|(rules, extra)| {
        let rules: Vec<_> = rules.iter().enumerate().map(|(n, rule)| format!("{{id: r{n}, {rule}}}")).collect();
        policy(&format!("rules: [{}], {extra}", rules.join(",")))
    })
}

fn any_history() -> impl Strategy<Value = History> {
    let versioning =
        select(&[Versioning::Enabled, Versioning::Enabled, Versioning::Suspended, Versioning::Unversioned][..]);
    (prop::collection::vec((0..12, 0..8i64), 1..7), 0..12usize, versioning).prop_map(|(draws, null, versioning)| {
        let name = |(index, (draw, _)): (usize, &(i32, i64))| match draw {
            0..3 => "M".to_owned(),
            _ if index == null => "null".to_owned(),
            _ => format!("v{index}"),
        };
        let names: Vec<_> = draws.iter().enumerate().map(name).collect();
        let (mut history, mut hours) = (history(&names.join(" ")).under(versioning), 0);
        for (index, (draw, gap)) in draws.into_iter().enumerate() {
            hours += gap;
            history = history.with(index, |entry| entry.time = hour(hours));
            history = match draw {
                3..6 => history.tagged(index, "a", "b"),
                6 => history.tagged(index, "hold", "x"),
                7 => history.retained(index, "2027-01-18T12:00:00Z"),
                8 => history.carrying(index, |attributes| attributes.replication_owed = true),
                9 => history.with(index, |entry| entry.size = 0),
                _ => history,
            };
        }
        history
    })
}

fn removed(verdict: &Verdict) -> Vec<usize> {
    verdict.actions.iter().flat_map(Action::removed).collect()
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 600, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn each_entry_is_in_one_action_or_stays(policy in any_policy(), history in any_history(), hours in 40..120i64) {
        let verdict = policy.evaluate(&history, &Circumstances::at(hour(hours)));
        let mut seen: Vec<_> = verdict.stays.iter().map(|stay| stay.entry).collect();
        for action in &verdict.actions {
            prop_assert!(action.due <= hour(hours));
            seen.extend(action.entries.clone().chain(action.removed().filter(|entry| !action.entries.contains(entry))));
        }
        seen.sort_unstable();
        prop_assert_eq!(seen, (0..history.entries.len()).collect::<Vec<_>>());
    }

    #[test]
    fn nothing_held_is_removed(policy in any_policy(), history in any_history(), hours in 40..120i64) {
        for index in removed(&policy.evaluate(&history, &Circumstances::at(hour(hours)))) {
            let attributes = history.entries[index].attributes.clone().unwrap_or_default();
            prop_assert!(!attributes.locked_at(hour(hours)) && !attributes.replication_owed);
        }
    }

    #[test]
    fn no_older_version_becomes_readable(policy in any_policy(), history in any_history(), hours in 40..120i64) {
        let left = policy.evaluate(&history, &Circumstances::at(hour(hours))).applied_to(&history, hour(hours));
        prop_assert!(left.current().is_none_or(|current| current.is_marker() || Some(current) == history.current()));
    }

    #[test]
    fn nothing_falls_due_before_next_due(policy in any_policy(), history in any_history(), hours in 40..70i64) {
        let verdict = policy.evaluate(&history, &Circumstances::at(hour(hours)));
        let just_before = verdict.next_due.unwrap_or(hour(9999)) - jiff::SignedDuration::from_secs(1);
        let then = policy.evaluate(&history, &Circumstances::at(just_before));
        prop_assert!(just_before >= hour(hours));
        prop_assert_eq!(then.applied_to(&history, just_before), verdict.applied_to(&history, just_before));
    }

    #[test]
    fn unread_attributes_only_keep_and_one_round_of_reads_settles_the_verdict(
        policy in any_policy(), history in any_history(), hours in 40..120i64
    ) {
        let at = Circumstances::at(hour(hours));
        let (known, mut listed) = (policy.evaluate(&history, &at), history.clone().unread());
        let first = policy.evaluate(&listed, &at);
        prop_assert!(removed(&first).iter().all(|index| removed(&known).contains(index)));
        for index in first.unread {
            listed.entries[index] = history.entries[index].clone();
        }
        let second = policy.evaluate(&listed, &at);
        prop_assert!(second.unread.is_empty());
        prop_assert_eq!(second.actions, known.actions);
    }
}
