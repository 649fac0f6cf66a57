use super::*;
use crate::core::history::{Retention, RetentionMode};

#[tokio::test(start_paused = true)]
async fn an_object_goes_at_its_midnight_with_no_listing_and_no_status_write_before() {
    let mut rig = Rig::plain();
    rig.write("a");
    rig.apply(&format!("scanInterval: 30d, {}", rule("expiration: {days: 3}"))).await;
    let before = (rig.listings(), rig.plane.records.lock().status_writes);
    assert_eq!(rig.status().next_due_time, Some("2026-01-05T00:00:00Z".parse().unwrap()));
    assert_eq!(rig.status().last_scan.map(|scan| (scan.versions, scan.due_versions)), Some((1, 0)));
    pass("3d23h59m59s").await;
    assert_eq!((rig.keys(), (rig.listings(), rig.plane.records.lock().status_writes)), ("a".into(), before));
    pass("2s").await;
    assert_eq!((rig.keys(), rig.health()), ("".into(), "Ready/Active".into()));
}

#[tokio::test(start_paused = true)]
async fn an_object_written_after_the_scan_goes_on_time() {
    let mut rig = Rig::plain();
    rig.apply(&rule("expiration: {after: 90s}")).await;
    pass("1h7s").await;
    rig.write("a");
    pass("89s").await;
    assert_eq!(rig.keys(), "a");
    pass("3s").await;
    assert_eq!(rig.keys(), "");
}

#[tokio::test(start_paused = true)]
async fn a_short_rule_rescans_only_its_own_prefix() {
    let mut rig = Rig::plain();
    rig.fill(50);
    rig.apply("rules: [{id: a, filter: {prefix: ''}, expiration: {days: 9}}, {id: b, filter: {prefix: tmp/}, expiration: {after: 1m}}]").await;
    rig.write("tmp/a");
    pass("1h").await;
    assert_eq!((rig.store.contents(B).len(), rig.status().last_scan.unwrap().start_time), (50, memory::EPOCH));
    assert!(rig.status().actions[0].evaluated < 60);
}

#[tokio::test(start_paused = true)]
async fn a_restart_sends_no_listing_and_misses_no_due_time() {
    let mut rig = Rig::plain();
    rig.write("a");
    pass("5h").await;
    rig.apply(&rule("expiration: {after: 10h}")).await;
    let before = rig.listings();
    rig.crash().await;
    pass("4h59m").await;
    assert_eq!(rig.listings(), before);
    pass("1m2s").await;
    assert_eq!(rig.keys(), "");
}

#[tokio::test(start_paused = true)]
async fn a_scan_goes_on_from_its_checkpoint() {
    let mut rig = Rig::plain();
    rig.fill(100);
    rig.store.set_page_size(10);
    rig.store.set_hook(|call| if call.op == Op::List { Fault::Delay(Duration::from_millis(500)) } else { Fault::None });
    rig.apply(&rule("expiration: {days: 9}")).await;
    pass("1m").await;
    rig.requests.send_replace("now".into());
    tokio::time::sleep(Duration::from_millis(4500)).await;
    assert!(rig.status().scan.unwrap().checkpoint.is_some());
    let before = rig.listings();
    rig.crash().await;
    pass("1m").await;
    assert!(rig.listings() - before <= 8);
    assert_eq!(rig.status().last_scan.unwrap().versions, 100);
}

#[tokio::test(start_paused = true)]
async fn the_scan_of_a_small_bucket_takes_the_pages_of_the_guards_count() {
    let mut rig = Rig::plain();
    rig.fill(100);
    rig.apply(&rule("expiration: {days: 9}")).await;
    assert_eq!((rig.store.calls(Op::List), rig.status().last_scan.unwrap().versions), (1, 100));
}

#[tokio::test(start_paused = true)]
async fn keys_that_pending_has_no_room_for_go_on_time_too() {
    let mut rig = Rig::plain();
    rig.fill(pending::MAX_PENDING + 50);
    pass("5h").await;
    rig.apply(&rule("expiration: {after: 10h}")).await;
    pass("5h5s").await;
    assert_eq!(rig.keys(), "");
}

#[tokio::test(start_paused = true)]
async fn a_request_brings_a_scan_that_finds_a_late_tag() {
    let mut rig = Rig::plain();
    rig.write("a b");
    pass("3d").await;
    rig.apply("rules: [{id: r, filter: {tags: {old: 'yes'}}, expiration: {days: 1}}]").await;
    rig.edit("a", tagged("old"));
    rig.requests.send_replace("now".into());
    pass("1s").await;
    assert_eq!((rig.keys(), rig.status().last_handled_requested_at), ("b".into(), "now".into()));
}

#[tokio::test(start_paused = true)]
async fn one_delete_leads_to_the_next_until_the_key_is_empty() {
    for flavor in [Flavor::MinIO, Flavor::SeaweedFS] {
        let mut rig = Rig::new(flavor, Versioning::Enabled);
        rig.store.write_shape(B, "a", "v1,v2");
        rig.apply(&rule("expiration: {after: 1h}, noncurrentVersionExpiration: {after: 2h}")).await;
        for (wait, shape) in [("1h3s", "v1,v2,M"), ("1h", "v2,M"), ("1h3s", "")] {
            pass(wait).await;
            assert_eq!(rig.store.shape(B, "a"), shape);
        }
        assert_eq!(
            rig.plane.records.lock().audit,
            ["AddMarker a", "DeleteVersion a", "DeleteVersion a", "DeleteVersion a"]
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_locked_version_is_counted_and_goes_when_its_retention_ends() {
    for flavor in [Flavor::MinIO, Flavor::SeaweedFS] {
        let mut rig = Rig::bare(flavor);
        rig.store.make_locked_bucket(B);
        rig.store.write_shape(B, "a", "v1");
        let until = rig.store.time() + Duration::from_secs(3600);
        rig.edit("a", |attributes| attributes.retention = Some(Retention { mode: RetentionMode::Governance, until }));
        rig.store.write_shape(B, "a", "v2,v3");
        rig.apply(&rule("noncurrentVersionExpiration: {newerNoncurrentVersions: 1}")).await;
        pass("59m").await;
        assert_eq!((rig.store.shape(B, "a").as_str(), rig.status().actions[0].skipped_object_lock), ("v1,v2,v3", 1));
        pass("1m3s").await;
        assert_eq!(rig.store.shape(B, "a"), "v2,v3");
    }
}

#[tokio::test(start_paused = true)]
async fn a_version_waits_for_its_replica() {
    let mut rig = Rig::new(Flavor::MinIO, Versioning::Enabled);
    rig.store.configure(B, |bucket| bucket.replicates = true);
    rig.store.set_replica_down(B, true);
    rig.store.write_shape(B, "a", "v1,v2,v3");
    rig.apply(&rule("noncurrentVersionExpiration: {newerNoncurrentVersions: 1}")).await;
    pass("1m").await;
    assert!(rig.store.shape(B, "a") == "v1,v2,v3" && rig.status().actions[0].skipped_replication > 0);
    rig.store.set_replica_down(B, false);
    pass("1m").await;
    assert_eq!(rig.store.shape(B, "a"), "v2,v3");
}

#[tokio::test(start_paused = true)]
async fn a_dry_run_counts_and_deletes_nothing() {
    let mut rig = Rig::plain();
    rig.fill(5);
    pass("3d").await;
    rig.apply(&format!("dryRun: true, {}", rule("expiration: {days: 1}"))).await;
    let status = rig.status();
    assert_eq!((status.last_scan.unwrap().due_versions, status.cleared_rules.len()), (5, 0));
    assert_eq!((rig.store.contents(B).len(), rig.health()), (5, "Ready/DryRun".into()));
}

#[tokio::test(start_paused = true)]
async fn the_newest_objects_stay_even_if_newer_ones_were_deleted_since_the_scan() {
    let mut rig = Rig::plain();
    for key in ["a", "b", "c", "d"] {
        rig.write(key);
        pass("1m").await;
    }
    rig.apply(&rule("expiration: {after: 1h, keepNewestObjects: 2}")).await;
    rig.store.delete(B, "d").unwrap();
    pass("3h").await;
    assert_eq!(rig.keys(), "b c");
}

#[tokio::test(start_paused = true)]
async fn minios_feed_brings_a_count_rule_forward_with_no_scan() {
    let mut rig = Rig::new(Flavor::MinIO, Versioning::Enabled);
    rig.apply(&rule("noncurrentVersionExpiration: {newerNoncurrentVersions: 1}")).await;
    let before = rig.listings();
    rig.store.write_shape(B, "a", "v1,v2,v3");
    pass("3s").await;
    assert_eq!((rig.store.shape(B, "a"), rig.listings()), ("v2,v3".into(), before));
    assert_eq!(rig.modes(), [(Mode::ScanOnly, None)]);
}

#[tokio::test(start_paused = true)]
async fn status_keeps_200_actions_with_the_degraded_first_and_the_rest_need_no_rescan() {
    let mut rig = Rig::plain();
    let rules: Vec<_> =
        (0..201).map(|n| format!("{{id: r{n}, filter: {{prefix: p{n}/}}, expiration: {{days: 1}}}}")).collect();
    rig.write("p200/a");
    rig.apply(&format!("rules: [{}]", rules.join(","))).await;
    let before = rig.listings();
    rig.crash().await;
    assert_eq!(rig.listings(), before);
    rig.refuse("p200/a", ErrorKind::AccessDenied);
    pass("2d1m").await;
    let actions = rig.status().actions;
    assert_eq!((actions.len(), actions[0].rule_id.as_str()), (200, "r200"));
    assert_eq!(actions[0].degraded_reason, Some(DegradedReason::DeleteFailures));
}

#[tokio::test(start_paused = true)]
async fn a_suspended_policy_shows_as_paused_and_keeps_its_state() {
    let mut rig = Rig::plain();
    rig.write("a");
    rig.apply("rules: [{id: a, filter: {prefix: ''}, expiration: {after: 1s}}, {id: b, status: Disabled, filter: {prefix: b}, expiration: {days: 1}}]").await;
    pass("5s").await;
    let (status, health) = idle(&rig.spec, &rig.status(), &Idle::Suspended, rig.store.time());
    let shown: Vec<_> =
        status.actions.iter().map(|action| (action.mode, action.degraded_reason, action.expired)).collect();
    assert_eq!(shown, [(Mode::ScanOnly, Some(DegradedReason::OperatorPaused), 1), (Mode::Disabled, None, 0)]);
    assert_eq!((&*health.reason.to_string(), status.cleared_rules), ("Suspended", rig.status().cleared_rules));
}

#[tokio::test(start_paused = true)]
async fn keys_that_a_slow_store_leaves_overdue_are_backlog() {
    let mut rig = Rig::plain();
    rig.fill(2500);
    rig.apply(&format!("scanInterval: 30d, {}", rule("expiration: {days: 1}"))).await;
    rig.store.set_hook(|call| match (call.op, call.phase) {
        (Op::Histories, memory::Phase::Before) => Fault::Delay(Duration::from_secs(300)),
        _ => Fault::None,
    });
    pass("2d16m").await;
    let backlog = rig.status().backlog;
    let left = rig.store.contents(B).len() as i64;
    assert!(left > 0 && backlog.versions >= left, "{backlog:?} with {left} left");
    assert_eq!(backlog.oldest_due_time, Some("2026-01-03T00:00:00Z".parse().unwrap()));
    pass("2h").await;
    assert_eq!((rig.keys(), rig.status().backlog), ("".into(), Default::default()));
}

#[tokio::test(start_paused = true)]
async fn a_day_ends_at_midnight_utc_whatever_the_hour_of_the_write() {
    let mut rig = Rig::new(Flavor::MinIO, Versioning::Enabled);
    pass("23h50m").await;
    rig.write("late");
    pass("10m").await;
    rig.write("on-the-stroke");
    pass("1d9h").await;
    rig.apply(&rule("expiration: {days: 1}")).await;
    assert_eq!(rig.shapes(), "late=v,M on-the-stroke=v");
    assert_eq!(rig.status().next_due_time, Some("2026-01-04T00:00:00Z".parse().unwrap()));
}

#[tokio::test(start_paused = true)]
async fn the_scan_interval_catches_a_tag_that_was_added_later() {
    let mut rig = Rig::plain();
    rig.write("a");
    rig.apply("scanInterval: 1h, rules: [{id: r, filter: {tags: {old: 'yes'}}, expiration: {date: '2020-01-01'}}]")
        .await;
    rig.edit("a", tagged("old"));
    pass("59m").await;
    assert_eq!(rig.keys(), "a");
    pass("2m").await;
    assert_eq!(rig.keys(), "");
}

#[tokio::test(start_paused = true)]
async fn renaming_and_reordering_rules_keeps_their_state_and_editing_one_resets_it_alone() {
    let mut rig = Rig::plain();
    rig.write("a b");
    pass("3d").await;
    let rule = |id, prefix, days| format!("{{id: {id}, filter: {{prefix: {prefix}}}, expiration: {{days: {days}}}}}");
    let state = |rig: &Rig, id| {
        let action = rig.status().actions.into_iter().find(|action| action.rule_id == id).unwrap();
        (action.rule_hash, action.expired)
    };
    rig.apply(&format!("rules: [{}, {}]", rule("a", "a", 1), rule("b", "b", 1))).await;
    let (a, b) = (state(&rig, "a"), state(&rig, "b"));
    rig.apply(&format!("rules: [{}, {}]", rule("b", "b", 9), rule("renamed", "a", 1))).await;
    let edited = state(&rig, "b");
    assert_eq!((a.1, b.1, edited.1), (1, 1, 0));
    assert_eq!(state(&rig, "renamed"), a);
    assert_ne!(edited.0, b.0);
}

#[tokio::test(start_paused = true)]
async fn a_scan_that_was_stopped_lists_nothing_before_its_checkpoint_and_counts_each_key_once() {
    let mut rig = Rig::plain();
    rig.store.set_page_size(10);
    rig.apply("rules: [{id: r, filter: {objectSizeGreaterThan: 2}, expiration: {date: '2020-01-01'}}]").await;
    rig.fill(50);
    ["a-due", "z-due"].iter().for_each(|key| rig.store.write_shape(B, key, "due"));
    rig.store.set_hook(|call| if call.op == Op::List { Fault::Delay(Duration::from_millis(500)) } else { Fault::None });
    rig.requests.send_replace("now".into());
    pass("3s").await;
    rig.stop().await;
    let checkpoint = rig.status().scan.unwrap().checkpoint.unwrap();
    assert_eq!(["a-due", "z-due"].map(|key| rig.store.shape(B, key)), ["", "due"]);

    rig.store.set_hook(move |call| {
        let lists_again = call.op == Op::List && call.reach.is_some_and(|reach| reach.covers(&checkpoint));
        if lists_again { Fault::Fail(ErrorKind::AccessDenied) } else { Fault::None }
    });
    rig.start().await;
    let status = rig.status();
    assert_eq!((status.last_scan.unwrap().versions, status.actions[0].expired), (52, 2));
    assert_eq!((rig.store.shape(B, "z-due").as_str(), status.last_handled_requested_at.as_str()), ("", "now"));
}

#[tokio::test(start_paused = true)]
async fn a_history_that_spans_several_pages_is_judged_whole_while_deletes_move_the_pages() {
    for flavor in [Flavor::MinIO, Flavor::SeaweedFS] {
        let mut rig = Rig::new(flavor, Versioning::Enabled);
        rig.store.set_page_size(10);
        (0..11).for_each(|number| rig.store.write_shape(B, &format!("k{number:02}"), "v1"));
        rig.store.write_shape(B, "k05-deep", &("v,".repeat(23) + "y,z"));
        pass("3s").await;
        rig.apply(
            "rules: [{id: count, filter: {prefix: ''}, noncurrentVersionExpiration: {newerNoncurrentVersions: 1}},
             {id: date, filter: {objectSizeGreaterThan: 1}, expiration: {date: '2020-01-01'}}]",
        )
        .await;
        assert_eq!((rig.store.shape(B, "k05-deep").as_str(), rig.shapes().matches("=v1,M").count()), ("y,z", 11));
        assert_eq!(rig.status().actions.iter().map(|action| action.expired).collect::<Vec<_>>(), [23, 11]);
    }
}

#[tokio::test(start_paused = true)]
async fn an_old_marker_that_was_left_alone_today_is_not_long_overdue() {
    let mut rig = Rig::new(Flavor::MinIO, Versioning::Enabled);
    rig.store.write_shape(B, "a", "v,M");
    pass("365d").await;
    let began = rig.store.time();
    rig.store.delete_version(B, "a", &rig.store.entries(B, "a")[0].entry.id).unwrap();
    rig.refuse("a", ErrorKind::AccessDenied);
    rig.apply(&rule("expiration: {expiredObjectDeleteMarker: true}")).await;
    assert!(rig.status().backlog.oldest_due_time.unwrap() > began - Duration::from_secs(60));
}
