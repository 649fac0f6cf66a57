use DegradedReason::{DeleteFailures, LagHigh, LostLog, PendingFull, RetentionBelowHorizon};

use super::*;

const FOLLOWS: (Mode, Option<DegradedReason>) = (Mode::EventDriven, None);
const BY_TAG: &str = "rules: [{id: r, filter: {tags: {old: 'yes'}}, expiration: {after: 1h}}]";

#[tokio::test(start_paused = true)]
async fn every_kind_of_change_expires_with_no_listing_across_crashes() {
    let fields = "rules: [
        {id: new, filter: {prefix: new}, expiration: {after: 1h}},
        {id: days, filter: {prefix: days}, expiration: {days: 1}},
        {id: old, filter: {prefix: old}, noncurrentVersionExpiration: {after: 2h, newerNoncurrentVersions: 1}},
        {id: lone, filter: {prefix: lone}, expiration: {expiredObjectDeleteMarker: true}},
        {id: tag, filter: {tags: {old: 'yes'}}, expiration: {after: 3h}},
        {id: up, filter: {prefix: up}, abortIncompleteMultipartUpload: {after: 1h}}]";
    let mut rig = Rig::following(Versioning::Enabled, fields).await;
    assert_eq!(rig.modes(), [FOLLOWS; 6]);
    let before = rig.listings();
    rig.write("new days late early lone");
    rig.store.write_shape(B, "old", "v1,v2");
    rig.store.start_upload(B, "up");
    rig.store.write_shape(B, "lone", "M");
    for hour in 0..50 {
        pass("1h").await;
        match hour {
            0 => rig.edit("early", tagged("old")),
            1 => assert_eq!((rig.store.shape(B, "new"), rig.store.open_uploads(B)), ("v,M".into(), vec![])),
            5 => rig.edit("late", tagged("old")),
            6 => rig.store.write_shape(B, "old", "v3"),
            7 => rig.store.delete_version(B, "lone", &rig.store.entries(B, "lone")[0].entry.id).unwrap(),
            _ => {}
        }
        rig.crash().await;
    }
    let shapes = ["days", "early", "late", "old", "lone"].map(|key| rig.store.shape(B, key));
    assert_eq!((shapes, rig.listings()), (["v,M", "v,M", "v,M", "v2,v3", ""].map(String::from), before));
}

#[tokio::test(start_paused = true)]
async fn objects_from_before_the_bootstrap_go_on_time_however_many() {
    let mut rig = Rig::plain();
    rig.use_filers(&["f1"], None);
    rig.fill(pending::MAX_PENDING + 50);
    pass("30m").await;
    rig.apply(&rule("expiration: {after: 1h}")).await;
    pass("3s").await;
    let before = rig.listings();
    rig.crash().await;
    pass("30m").await;
    assert_eq!((rig.keys(), rig.listings(), rig.modes()), ("".into(), before, vec![FOLLOWS]));
}

#[tokio::test(start_paused = true)]
async fn an_idle_policy_writes_nothing() {
    let rig = Rig::following(Versioning::Enabled, &rule("expiration: {after: 1m}")).await;
    pass("1m").await;
    let seen = || (rig.listings(), rig.bookmark(), rig.plane.records.lock().status_writes);
    let before = seen();
    pass("6d").await;
    assert_eq!(seen(), before);
}

#[tokio::test(start_paused = true)]
async fn the_safety_scan_finds_what_the_log_lost_with_no_sign() {
    let mut rig = Rig::following(Versioning::Unversioned, &rule("expiration: {after: 1h}")).await;
    rig.stop().await;
    rig.write("a b");
    ["f1", "f2"].iter().for_each(|filer| rig.store.lose_events(filer, memory::EPOCH));
    rig.start().await;
    pass("6d23h").await;
    assert_eq!(rig.keys(), "a b");
    pass("1h").await;
    assert_eq!((rig.keys(), rig.modes()), ("".into(), vec![FOLLOWS]));
}

#[tokio::test(start_paused = true)]
async fn siblings_degrade_apart_when_the_log_is_too_short_for_one() {
    let mut rig = Rig::new(Flavor::SeaweedFS, Versioning::Enabled);
    rig.use_filers(&["f1"], Some("7d"));
    let dated = "{id: d, filter: {prefix: d}, expiration: {date: '2027-01-01'}}";
    let both = "{id: r, filter: {prefix: r}, expiration: {days: 30}, noncurrentVersionExpiration: {noncurrentDays: 2}}";
    rig.apply(&format!("rules: [{both}, {dated}]")).await;
    pass("20d").await;
    rig.crash().await;
    assert_eq!(rig.modes(), [(Mode::ScanOnly, Some(RetentionBelowHorizon)), FOLLOWS, (Mode::ScanAtDate, None)]);
}

#[tokio::test(start_paused = true)]
async fn a_lost_log_opens_a_blocker_while_scans_carry_on_and_a_resume_starts_afresh() {
    for cause in ["replaced", "trimmed", "removed"] {
        let mut rig = Rig::following(Versioning::Unversioned, &rule("expiration: {after: 1h}")).await;
        rig.write("a b");
        pass("10s").await;
        rig.stop().await;
        match cause {
            "replaced" => rig.store.replace_log("f2"),
            "removed" => {
                rig.store.set_filer_down("f2", true);
                rig.use_filers(&["f1"], None);
            }
            _ => {
                rig.use_filers(&["f1", "f2"], Some("1d"));
                pass("2d").await;
            }
        }
        rig.start().await;
        pass("1h").await;
        assert_eq!((rig.keys(), rig.modes()), ("".into(), vec![(Mode::ScanOnly, Some(LostLog))]), "{cause}");
        assert_eq!(rig.health(), "Stalled/LostLog");
        for blocker in rig.open_blockers() {
            rig.answer(&blocker, Resolution::Resume).await;
        }
        let before = rig.listings();
        rig.write("c d");
        pass("1h3s").await;
        assert_eq!((rig.keys(), rig.modes(), rig.listings()), ("".into(), vec![FOLLOWS], before), "{cause}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_filer_read_to_its_end_retires_quietly() {
    let mut rig = Rig::following(Versioning::Unversioned, &rule("expiration: {after: 1h}")).await;
    rig.write("a b");
    pass("2h").await;
    rig.use_filers(&["f1"], None);
    rig.crash().await;
    pass("3s").await;
    assert_eq!((rig.modes(), &rig.bookmark()["retired"][0]), (vec![FOLLOWS], &"f2".into()));
}

#[tokio::test(start_paused = true)]
async fn a_lost_bookmark_only_forces_a_scan() {
    let mut rig = Rig::following(Versioning::Unversioned, &rule("expiration: {after: 1h}")).await;
    rig.stop().await;
    rig.write("a");
    pass("5h").await;
    rig.plane.records.lock().bookmark = Some("not JSON".into());
    rig.start().await;
    pass("3s").await;
    assert_eq!((rig.keys(), rig.modes(), rig.health()), ("".into(), vec![FOLLOWS], "Ready/Active".into()));
}

#[tokio::test(start_paused = true)]
async fn scans_stand_in_while_a_filer_is_down() {
    let rig = Rig::following(Versioning::Unversioned, &rule("expiration: {after: 1h}")).await;
    rig.store.set_filer_down("f2", true);
    pass("2m").await;
    assert_eq!(rig.modes(), [(Mode::ScanOnly, Some(LagHigh))]);
    assert!(rig.status().lagging_since_time.is_some());
    rig.store.set_filer_down("f2", false);
    pass("30s").await;
    assert_eq!((rig.modes(), rig.status().lagging_since_time), (vec![FOLLOWS], None));
}

#[tokio::test(start_paused = true)]
async fn too_many_late_tags_fill_pending_and_a_scan_takes_over() {
    let rig = Rig::following(Versioning::Unversioned, BY_TAG).await;
    rig.fill(pending::MAX_PENDING + 50);
    rig.store.contents(B).keys().for_each(|key| rig.edit(key, tagged("old")));
    pass("2m").await;
    assert_eq!(rig.modes(), [(Mode::ScanOnly, Some(PendingFull))]);
    pass("1h").await;
    assert_eq!((rig.keys(), rig.modes()), ("".into(), vec![FOLLOWS]));
}

#[tokio::test(start_paused = true)]
async fn a_blocked_stream_holds_its_cursor_while_the_others_go_on() {
    let fields = "rules: [{id: a, filter: {prefix: a}, expiration: {after: 1h}}, {id: b, filter: {prefix: b}, expiration: {after: 2h}}]";
    let mut rig = Rig::plain();
    rig.use_filers(&["f1"], None);
    rig.apply(fields).await;
    rig.refuse("a1", ErrorKind::AccessDenied);
    let written = rig.store.time();
    rig.write("a1");
    pass("1m").await;
    rig.write("a2 b");
    pass("3h").await;
    rig.crash().await;
    pass("5s").await;
    let blocker = rig.blocker();
    let spec = &blocker.spec;
    assert_eq!((spec.stream, spec.filer.as_deref(), spec.position), (Stream::Original, Some("f1"), Some(written)));
    assert_eq!((spec.delay, rig.keys()), (Some(Span::from_secs(3600)), "a1 a2".into()));
    assert!(rig.cursor("f1", "1h") < written && rig.cursor("f1", "2h") > written);
    assert_eq!(rig.modes(), [(Mode::EventDriven, Some(DeleteFailures)), FOLLOWS]);
    rig.answer(&blocker, Resolution::Quarantine).await;
    assert!(rig.keys() == "a1" && rig.cursor("f1", "1h") > written);
}

#[tokio::test(start_paused = true)]
async fn the_predicate_and_pending_streams_block_too() {
    for (tagged_after, stream) in [("2h", Stream::Predicate), ("1m", Stream::Pending)] {
        let mut rig = Rig::following(Versioning::Unversioned, BY_TAG).await;
        rig.write("a");
        rig.refuse("a", ErrorKind::AccessDenied);
        pass(tagged_after).await;
        rig.edit("a", tagged("old"));
        pass("2m").await;
        rig.crash().await;
        pass("1h").await;
        assert_eq!(rig.blocker().spec.stream, stream);
        rig.store.clear_hooks();
        rig.answer(&rig.blocker(), Resolution::Retry).await;
        assert_eq!((rig.keys(), rig.health()), ("".into(), "Ready/Active".into()));
    }
}

#[tokio::test(start_paused = true)]
async fn editing_one_rule_leaves_the_others_state_alone() {
    let fields = |prefix| {
        format!(
            "rules: [{{id: a, filter: {{prefix: a}}, expiration: {{after: 1h}}}}, {{id: b, filter: {{prefix: {prefix}}}, expiration: {{after: 2h}}}}]"
        )
    };
    let mut rig = Rig::following(Versioning::Unversioned, &fields("b")).await;
    rig.write("a c");
    pass("90m").await;
    let before = (rig.cursor("f1", "1h"), rig.cursor("f2", "1h"));
    rig.apply(&fields("c")).await;
    pass("3s").await;
    assert_eq!(((rig.cursor("f1", "1h"), rig.cursor("f2", "1h")), rig.status().actions[0].expired), (before, 1));
    rig.crash().await;
    pass("30m").await;
    assert_eq!((rig.keys(), rig.modes()), ("".into(), vec![FOLLOWS; 2]));
}

#[tokio::test(start_paused = true)]
async fn a_retry_frees_a_blocked_stream_and_the_keys_behind_it() {
    let mut rig = Rig::plain();
    rig.use_filers(&["f1"], None);
    rig.apply(&rule("expiration: {after: 1h}")).await;
    rig.refuse("stuck", ErrorKind::AccessDenied);
    rig.write("stuck");
    pass("61m").await;
    rig.write("behind");
    pass("2h").await;
    let blocker = rig.blocker();
    assert_eq!((blocker.spec.stream, blocker.spec.key.as_deref()), (Stream::Original, Some("stuck")));
    assert_eq!(rig.keys(), "behind stuck");
    rig.store.clear_hooks();
    rig.answer(&blocker, Resolution::Retry).await;
    assert_eq!(rig.keys(), "");
}

#[tokio::test(start_paused = true)]
async fn a_blocker_that_follows_retries_still_names_its_place_in_the_log() {
    let rig = Rig::following(
        Versioning::Unversioned,
        &format!("retryBudget: {{attempts: 3}}, {}", rule("expiration: {after: 1h}")),
    )
    .await;
    rig.refuse("a", ErrorKind::Unavailable);
    let written = rig.store.time();
    rig.write("a");
    pass("2h").await;
    assert_eq!(
        (rig.blocker().spec.reason, rig.blocker().spec.position),
        (BlockerReason::RetryBudgetExhausted, Some(written))
    );
}
