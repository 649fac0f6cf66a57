use std::sync::atomic::{AtomicUsize, Ordering};

use super::*;
use crate::core::lifecycle::is_shield;
use crate::store::memory;

const NONCURRENT: &str = "noncurrentVersionExpiration: {noncurrentDays: 1}";
const LARGE: usize = (1 << 20) + 1;

/// Removes the key's newest entry that a client wrote, and says whether the client then reads a version.
fn undelete(store: &Memory, key: &str) -> bool {
    let top = store.entries(B, key).into_iter().rfind(|stored| !is_shield(&stored.entry)).unwrap();
    store.delete_version(B, key, &top.entry.id).unwrap();
    store.get(B, key).is_some()
}

#[tokio::test(start_paused = true)]
async fn a_version_that_a_client_restores_and_reads_at_any_moment_stays() {
    let stores = [(Flavor::MinIO, 1), (Flavor::MinIO, LARGE), (Flavor::SeaweedFS, 1), (Flavor::Aws, 0)];
    let rules = [(NONCURRENT, "M"), (NONCURRENT, "v2"), ("deleteMarkerExpiration: {days: 1}", "M")];
    for ((flavor, size), (actions, top)) in stores.into_iter().flat_map(|store| rules.map(|rule| (store, rule))) {
        let mut restored = 0;
        for moment in 0..48 {
            let mut rig = Rig::with_covered(flavor, "a", size, top).await;
            let (store, calls, read) = (rig.store.clone(), AtomicUsize::new(0), Arc::new(AtomicUsize::new(0)));
            let reads = read.clone();
            rig.store.set_hook(move |_| {
                if calls.fetch_add(1, Ordering::Relaxed) == moment && !store.entries(B, "a").is_empty() {
                    reads.store(undelete(&store, "a").into(), Ordering::Relaxed);
                }
                Fault::None
            });
            rig.apply(&rule(actions)).await;
            pass("5m").await;
            rig.stop().await;
            let case = format!("{flavor:?} {size} {actions} {top} {moment}");
            assert!(!rig.store.entries(B, "a").iter().any(|stored| is_shield(&stored.entry)), "{case}");
            assert!(rig.open_blockers().is_empty(), "{case}");
            if read.load(Ordering::Relaxed) > 0 {
                let kept = rig.store.get(B, "a").expect(&case);
                assert_eq!((kept.body.len(), kept.entry.attributes.unwrap().tags.len()), (size, 1), "{case}");
                restored += 1;
            }
        }
        assert!(restored > 0);
    }
}

#[tokio::test(start_paused = true)]
async fn a_delete_that_lands_late_is_waited_for() {
    for flavor in [Flavor::MinIO, Flavor::SeaweedFS] {
        let mut rig = Rig::with_covered(flavor, "a", 1, "M").await;
        let removals = AtomicUsize::new(0);
        rig.store.set_hook(move |call| match call.op {
            Op::Remove if removals.fetch_add(1, Ordering::Relaxed) == 0 => Fault::Late(Duration::from_secs(10)),
            _ => Fault::None,
        });
        rig.apply(&rule(NONCURRENT)).await;
        pass("5s").await;
        let read = undelete(&rig.store, "a");
        pass("1m").await;
        assert_eq!(
            (read, rig.store.shape(B, "a").as_str()),
            if flavor == Flavor::MinIO { (false, "") } else { (true, "x") }
        );
    }
}

#[tokio::test(start_paused = true)]
async fn an_undelete_that_cannot_be_saved_opens_a_blocker() {
    let mut rig = Rig::with_covered(Flavor::SeaweedFS, "a", LARGE, "M").await;
    let version = rig.store.entries(B, "a")[0].entry.id.clone();
    rig.before(Op::Remove, |store| assert!(undelete(store, "a")));
    rig.apply(&rule(NONCURRENT)).await;
    rig.apply(&format!("scanInterval: 1h, {}", rule(NONCURRENT))).await;
    let blocker = rig.blocker();
    assert_eq!(
        (blocker.spec.reason, blocker.spec.version_id.clone()),
        (BlockerReason::UndeleteOvertaken, Some(version))
    );
    assert_eq!(rig.plane.records.lock().audit, ["DeleteVersion a", "Overtaken a"]);
    rig.answer(&blocker, Resolution::Resume).await;
    assert_eq!(rig.health(), "Ready/Active");
}

#[tokio::test(start_paused = true)]
async fn a_client_that_removes_the_shield_too_is_reported() {
    let mut rig = Rig::with_covered(Flavor::MinIO, "a", 1, "M").await;
    rig.before(Op::Remove, |store| {
        for marker in &store.entries(B, "a")[1..] {
            store.delete_version(B, "a", &marker.entry.id).unwrap();
        }
    });
    rig.apply(&rule(NONCURRENT)).await;
    assert_eq!(rig.blocker().spec.reason, BlockerReason::UndeleteOvertaken);
}

#[tokio::test(start_paused = true)]
async fn the_executor_stands_back_for_as_long_as_undeletes_go_on() {
    let mut rig = Rig::with_covered(Flavor::SeaweedFS, "a b c d e", LARGE, "M").await;
    rig.store.set_page_size(2);
    rig.before(Op::Histories, |store| assert!(undelete(store, "a")));
    rig.apply(&rule(NONCURRENT)).await;
    for key in ["b", "c", "d"] {
        pass("25s").await;
        assert!(undelete(&rig.store, key), "{key}");
    }
    pass("2m").await;
    assert_eq!((rig.store.shape(B, "e").as_str(), rig.health()), ("M", "Ready/Active".into()));
}

/// The version under a marker has just been given its shield.
async fn shielded() -> Rig {
    let mut rig = Rig::with_covered(Flavor::MinIO, "a", 1, "M").await;
    rig.store.set_hook(|call| match (call.op, call.phase) {
        (Op::PutMarker, memory::Phase::After) => Fault::Delay(Duration::from_secs(5)),
        _ => Fault::None,
    });
    rig.apply(&rule(NONCURRENT)).await;
    assert_eq!(rig.store.shape(B, "a"), "x,M,M");
    rig
}

#[tokio::test(start_paused = true)]
async fn a_shield_that_a_crash_left_behind_goes() {
    let mut rig = shielded().await;
    rig.crash().await;
    pass("1m").await;
    assert_eq!((rig.store.shape(B, "a").as_str(), rig.health()), ("M", "Ready/Active".into()));
}

#[tokio::test(start_paused = true)]
async fn a_shield_that_an_undelete_left_on_top_waits_for_a_person() {
    for (removed, left) in [(1, "x"), (0, "")] {
        let mut rig = shielded().await;
        assert!(!undelete(&rig.store, "a"));
        rig.store.delete(B, "a").unwrap();
        rig.crash().await;
        pass("1h").await;
        let (blocker, id) = (rig.blocker(), rig.store.entries(B, "a")[removed].entry.id.clone());
        assert_eq!((blocker.spec.reason, rig.store.shape(B, "a").as_str()), (BlockerReason::Rejected, "x,M"));
        assert!(blocker.status.as_ref().unwrap().message.contains(&format!("{id:?} by its id")));
        rig.store.delete_version(B, "a", &id).unwrap();
        rig.answer(&blocker, Resolution::Retry).await;
        assert_eq!((rig.store.shape(B, "a").as_str(), rig.health()), (left, "Ready/Active".into()));
    }
}

#[tokio::test(start_paused = true)]
async fn a_marker_just_below_the_current_entry_stays_while_it_covers_a_version() {
    let mut rig = Rig::bare(Flavor::MinIO);
    rig.store.make_locked_bucket(B);
    rig.store.write_shape(B, "a", "v1");
    rig.edit("a", |attributes| attributes.legal_hold = true);
    rig.store.write_shape(B, "a", "M,v2");
    pass("3d").await;
    rig.apply(&rule(NONCURRENT)).await;
    pass("1m").await;
    assert_eq!(rig.store.shape(B, "a"), "v1,M,v2");
}

#[tokio::test(start_paused = true)]
async fn a_marker_stays_while_a_version_under_it_could_not_be_removed() {
    let mut rig = Rig::new(Flavor::Aws, Versioning::Enabled);
    rig.store.write_shape(B, "a", "v1,v2,M,M");
    pass("3d").await;
    let removals = AtomicUsize::new(0);
    rig.store.set_hook(move |call| {
        let is_first = call.op == Op::Remove && removals.fetch_add(1, Ordering::Relaxed) == 0;
        if is_first { Fault::Fail(ErrorKind::AccessDenied) } else { Fault::None }
    });
    rig.apply(&rule(NONCURRENT)).await;
    assert_eq!(rig.store.shape(B, "a"), "v1,M,M");
}

#[tokio::test(start_paused = true)]
async fn a_version_that_seaweedfs_revives_from_under_a_second_marker_is_put_back() {
    let mut rig = Rig::with_covered(Flavor::SeaweedFS, "a", 1, "M,M").await;
    rig.before(Op::Remove, |store| assert!(undelete(store, "a")));
    rig.apply(&rule("deleteMarkerExpiration: {days: 1}")).await;
    pass("1m").await;
    assert_eq!(rig.store.get(B, "a").map(|kept| kept.body.len()), Some(1));
}

#[tokio::test(start_paused = true)]
async fn a_write_before_the_last_look_can_spare_the_version_under_it() {
    let mut rig = Rig::with_covered(Flavor::SeaweedFS, "a", 1, "v2").await;
    rig.before(Op::Read, |store| {
        store.write(B, "a", "v3");
        store.edit(B, "a", &store.get(B, "a").unwrap().entry.id, tagged("keep")).unwrap();
    });
    rig.apply(&format!("exclude: [{{tags: {{keep: 'yes'}}}}], {}", rule(NONCURRENT))).await;
    pass("1m").await;
    assert_eq!(rig.store.shape(B, "a"), "x,v2,v3");
}

#[tokio::test(start_paused = true)]
async fn a_write_that_defeats_a_put_back_does_not_hide_the_loss() {
    let mut rig = Rig::with_covered(Flavor::MinIO, "a", 1, "v2").await;
    rig.store.configure(B, |bucket| bucket.versioning = Versioning::Suspended);
    rig.store.delete_version(B, "a", &rig.store.get(B, "a").unwrap().entry.id).unwrap();
    rig.store.write(B, "a", "null");
    pass("3d").await;
    let (store, puts) = (rig.store.clone(), AtomicUsize::new(0));
    rig.store.set_hook(move |call| match (call.op, call.phase) {
        (Op::Remove, memory::Phase::Before) => {
            assert!(undelete(&store, "a"));
            Fault::None
        }
        (Op::Put, memory::Phase::Before) if puts.fetch_add(1, Ordering::Relaxed) == 0 => {
            store.write(B, "a", "later");
            Fault::Fail(ErrorKind::Unavailable)
        }
        _ => Fault::None,
    });
    rig.apply(&rule(NONCURRENT)).await;
    pass("1m").await;
    assert_eq!(rig.blocker().spec.reason, BlockerReason::UndeleteOvertaken);
}
