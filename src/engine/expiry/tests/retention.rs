//! `sizeLimit` and `thinning` at work.

use std::sync::atomic::AtomicUsize;

use super::*;

const FOLDERS: &str = "thinning: {keepDaily: 2, unit: Folders}";

impl Rig {
    async fn write_apart(&self, keys: &str, gap: &str) {
        for key in keys.split(' ') {
            self.write(key);
            pass(gap).await;
        }
    }

    fn size(&self) -> u64 {
        self.store.contents(B).values().flatten().map(|stored| stored.entry.size).sum()
    }

    fn shown_size(&self) -> (Option<i64>, Option<i64>) {
        let action = &self.status().actions[0];
        (action.size_bytes, action.max_size_bytes)
    }
}

#[tokio::test(start_paused = true)]
async fn under_steady_writes_a_bucket_stays_near_its_limit() {
    const LIMIT: u64 = 2000;
    const LARGEST: u64 = 40;
    for (flavor, versioning) in [(Flavor::MinIO, Versioning::Enabled), (Flavor::SeaweedFS, Versioning::Unversioned)] {
        let mut rig = Rig::new(flavor, versioning);
        rig.store.set_page_size(30);
        rig.apply(&format!("scanInterval: 10s, {}", rule(&format!("sizeLimit: {{maxSize: {LIMIT}}}")))).await;
        let (mut written, mut least) = (Vec::new(), LIMIT);
        for second in 0..400 {
            // Overwrites pile up where there are versions.
            let key = if versioning == Versioning::Enabled { second % 37 * (second % 5) } else { second * 7 % 400 };
            written.push(10 + second * 13 % (LARGEST - 9));
            rig.store.write(B, &format!("k{key}"), "x".repeat(written[written.len() - 1] as usize));
            pass("1s").await;
            // A store that lists whole seconds shows a write as settled up to two seconds late.
            let lately: u64 = written.iter().rev().take(12).sum();
            assert!(rig.size() <= LIMIT + lately, "{flavor} holds {} at {second}", rig.size());
            if written.iter().sum::<u64>() > LIMIT {
                least = least.min(rig.size());
            }
        }
        pass("30s").await;
        assert!(least.min(rig.size()) > LIMIT - LARGEST && rig.size() <= LIMIT, "{flavor}: {least}, {}", rig.size());
        assert_eq!(rig.shown_size(), (Some(rig.size().cast_signed()), Some(LIMIT.cast_signed())));
        assert!(!rig.shapes().contains('M'));
    }
}

#[tokio::test(start_paused = true)]
async fn status_shows_the_size_of_an_empty_prefix() {
    let mut rig = Rig::plain();
    rig.write_apart("a", "3s").await;
    rig.apply(&rule("sizeLimit: {maxSize: 1Ki}")).await;
    assert_eq!(rig.shown_size(), (Some(1), Some(1024)));
    rig.store.delete(B, "a").unwrap();
    pass("61m").await;
    assert_eq!(rig.shown_size(), (Some(0), Some(1024)));
}

#[tokio::test(start_paused = true)]
async fn a_size_limit_counts_on_the_room_that_other_rules_make() {
    for inner in ["expiration: {after: 1s}", "sizeLimit: {maxSize: 1}"] {
        let mut rig = Rig::plain();
        rig.write_apart("a b tmp/1 tmp/2 tmp/3", "3s").await;
        let outer = "{id: all, filter: {prefix: ''}, sizeLimit: {maxSize: 3}}";
        rig.apply(&format!("rules: [{outer}, {{id: tmp, filter: {{prefix: tmp/}}, {inner}}}]")).await;
        pass("1m").await;
        assert_eq!(rig.keys(), if inner.starts_with("size") { "a b tmp/3" } else { "a b" });
    }
}

#[tokio::test(start_paused = true)]
async fn nothing_goes_while_the_listing_fails_part_way() {
    for action in ["sizeLimit: {maxSize: 2}", "thinning: {keepLast: 2}"] {
        let mut rig = Rig::plain();
        rig.write_apart("a b c d e f", "3s").await;
        rig.store.set_page_size(4);
        let pages = AtomicUsize::new(0);
        rig.store.set_hook(move |call| {
            let fails = call.op == Op::List && pages.fetch_add(1, Ordering::Relaxed) % 2 == 1;
            if fails { Fault::Fail(ErrorKind::Unavailable) } else { Fault::None }
        });
        rig.apply(&rule(action)).await;
        pass("1m").await;
        assert_eq!(rig.keys(), "a b c d e f");
        rig.store.clear_hooks();
        pass("1m").await;
        assert_eq!(rig.keys(), "e f");
    }
}

#[tokio::test(start_paused = true)]
async fn a_dry_run_the_guard_and_a_move_delete_nothing() {
    for action in ["sizeLimit: {maxSize: 1}", "thinning: {keepLast: 1}", "thinning: {keepLast: 1, unit: Folders}"] {
        let mut rig = Rig::plain();
        rig.write_apart("1/a 2/a 3/a", "2h").await;
        assert_eq!(rig.expire_first(&[rule(action)]).await, 0);
        rig.apply(&format!("dryRun: true, {}", rule(action))).await;
        assert_eq!(rig.scan().await.last_scan.unwrap().due_versions, 2);
        rig.apply(&format!("guard: {{maxVersions: 1}}, {}", rule(action))).await;
        assert_eq!((rig.blocker().spec.reason, &*rig.keys()), (BlockerReason::GuardExceeded, "1/a 2/a 3/a"));
        rig.answer(&rig.blocker(), Resolution::Resume).await;
        assert_eq!(rig.keys(), "3/a");
    }
}

#[tokio::test(start_paused = true)]
async fn a_backup_stays_if_the_one_that_replaces_it_is_deleted_after_the_listing() {
    for action in ["thinning: {keepLast: 1}", "thinning: {keepLast: 1, unit: Folders}"] {
        let mut rig = Rig::plain();
        rig.write_apart("old/a new/a", "2h").await;
        // The guard has counted by now, and the fence lets the task's orders through.
        rig.before(Op::Histories, |store| store.delete(B, "new/a").unwrap());
        rig.apply(&rule(action)).await;
        pass("2d").await;
        assert_eq!(rig.keys(), "old/a");
    }
}

#[tokio::test(start_paused = true)]
async fn what_is_left_of_a_folder_never_takes_the_place_of_a_whole_one() {
    let mut rig = Rig::plain();
    rig.store.set_time("2027-03-01T20:00:00Z".parse().unwrap());
    // The second backup runs past midnight, so it is the third that replaces it.
    rig.write_apart("first/a second/z", "3h").await;
    rig.write_apart("second/a third/a", "3h").await;
    rig.refuse("second/z", ErrorKind::Unavailable);
    rig.apply(&rule(FOLDERS)).await;
    pass("1m").await;
    rig.crash().await;
    pass("1m").await;
    assert_eq!(rig.keys(), "first/a second/a second/z third/a");
    rig.store.clear_hooks();
    pass("2h").await;
    assert_eq!(rig.keys(), "first/a third/a");
}

#[tokio::test(start_paused = true)]
async fn versions_are_thinned_as_the_change_log_tells_of_them() {
    let rig = Rig::following(Versioning::Enabled, &rule("thinning: {keepLast: 2, unit: Versions}")).await;
    for version in ["v1", "v2", "v3", "v4"] {
        rig.store.write(B, "a", version);
        pass("1m").await;
    }
    assert_eq!((rig.shapes(), rig.modes()), ("a=v3,v4".into(), vec![(Mode::EventDriven, None)]));
}

#[tokio::test(start_paused = true)]
async fn a_bucket_that_loses_its_cutover_tag_is_not_thinned() {
    let mut rig = Rig::plain();
    let tags = [(crate::core::migration::claim::CUTOVER_TAG.to_owned(), rig.store.time().to_string())];
    rig.store.set_tags_of(B, tags.clone().into());
    rig.apply(&rule("thinning: {keepLast: 1}")).await;
    pass("1m").await;
    rig.store.set_tags_of(B, Default::default());
    for key in ["a", "b"] {
        rig.write(key);
        pass("2d").await;
    }
    assert_eq!(rig.state(), (2, "Stalled/CutoverTagMissing".into()));
    rig.store.set_tags_of(B, tags.into());
    pass("2d").await;
    assert_eq!(rig.keys(), "b");
}

#[tokio::test(start_paused = true)]
async fn what_is_empty_or_about_to_expire_takes_no_good_backups_place() {
    let clears = "{id: failed, filter: {objectSizeLessThan: 1}, expiration: {after: 1m}}";
    for (action, other, left) in
        [("thinning: {keepLast: 1}", clears, "good"), ("sizeLimit: {maxSize: 1}", "", "empty good")]
    {
        let mut rig = Rig::plain();
        for (key, body) in [("good", "data"), ("empty", "")] {
            rig.store.write(B, key, body);
            pass("1h").await;
        }
        rig.apply(&format!("rules: [{{id: r, filter: {{prefix: ''}}, {action}}}, {other}]")).await;
        pass("1h").await;
        assert_eq!(rig.keys(), left);
    }
}
