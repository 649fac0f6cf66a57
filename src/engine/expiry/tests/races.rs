use super::*;
use crate::core::migration::claim::CLAIM_TAG;
use crate::engine::plane::Records;

#[tokio::test(start_paused = true)]
async fn a_write_that_races_the_re_read_or_the_delete_stays_readable() {
    let buckets = [
        (Flavor::MinIO, Versioning::Enabled, Op::Hide),
        (Flavor::SeaweedFS, Versioning::Enabled, Op::Hide),
        (Flavor::SeaweedFS, Versioning::Unversioned, Op::Remove),
    ];
    for (flavor, versioning, delete) in buckets {
        for op in [Op::Histories, delete] {
            let mut rig = Rig::with_due(flavor, versioning, "old").await;
            rig.before(op, |store| drop(store.write(B, "a", "new")));
            rig.apply(&rule("expiration: {days: 1}")).await;
            pass("1h").await;
            assert_eq!(rig.store.get(B, "a").unwrap().body, "new", "{flavor:?} {op:?}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_whole_history_goes_oldest_first_and_its_top_stays_while_anything_is_below() {
    let mut rig = Rig::with_due(Flavor::SeaweedFS, Versioning::Enabled, "v1,v2,M").await;
    let refused = AtomicBool::new(false);
    rig.store.set_hook(move |call| match call.op {
        Op::Remove if !refused.swap(true, Ordering::Relaxed) => Fault::Fail(ErrorKind::AccessDenied),
        _ => Fault::None,
    });
    rig.apply(&rule("deleteMarkerExpiration: {days: 1}")).await;
    assert_eq!(rig.store.shape(B, "a"), "v1,v2,M");
    rig.answer(&rig.blocker(), Resolution::Retry).await;
    assert_eq!(rig.keys(), "");
}

#[tokio::test(start_paused = true)]
async fn a_top_that_is_excluded_while_the_entries_below_it_go_is_kept() {
    let mut rig = Rig::with_due(Flavor::MinIO, Versioning::Enabled, "v1,v2").await;
    rig.before(Op::Remove, |store| {
        let top = store.get(B, "a").unwrap().entry.id;
        store.edit(B, "a", &top, |attributes| drop(attributes.tags.insert("keep".into(), "yes".into()))).unwrap();
    });
    rig.apply(&format!("exclude: [{{tags: {{keep: 'yes'}}}}], {}", rule("expiration: {days: 1, allVersions: true}")))
        .await;
    pass("1h").await;
    assert_eq!(rig.store.shape(B, "a"), "v2");
}

#[tokio::test(start_paused = true)]
async fn nothing_is_deleted_once_the_fence_differs_or_cannot_be_read() {
    let changes: [fn(&mut Records<PolicyStatus>); 2] =
        [|records| records.generation += 1, |records| records.fence_is_down = true];
    for change in changes {
        let mut rig = Rig::with_due(Flavor::SeaweedFS, Versioning::Unversioned, "v").await;
        let plane = rig.plane.clone();
        rig.before(Op::Histories, move |_| change(&mut plane.records.lock()));
        rig.apply(&rule("expiration: {days: 1}")).await;
        pass("1h").await;
        assert!(rig.keys() == "a" && rig.health().starts_with("Reconciling") && rig.open_blockers().is_empty());
    }
}

#[tokio::test(start_paused = true)]
async fn versioning_suspended_after_the_listing_stops_an_unconditional_marker() {
    let mut rig = Rig::with_due(Flavor::MinIO, Versioning::Enabled, "v").await;
    rig.before(Op::Histories, |store| drop(store.configure(B, |bucket| bucket.versioning = Versioning::Suspended)));
    rig.apply(&rule("expiration: {days: 1}")).await;
    pass("1m").await;
    assert_eq!((rig.store.shape(B, "a"), rig.health()), ("v".into(), "Stalled/UnconditionalDelete".into()));
}

#[tokio::test(start_paused = true)]
async fn a_claim_holds_the_policy_until_it_is_lifted() {
    let mut rig = Rig::with_due(Flavor::SeaweedFS, Versioning::Unversioned, "v").await;
    let claim = |state: &str| [(CLAIM_TAG.to_owned(), format!("m:source:{state}"))].into();
    rig.before(Op::Histories, move |store| store.set_tags_of(B, claim("cutover")));
    rig.apply(&rule("expiration: {days: 1}")).await;
    pass("1h").await;
    assert_eq!((rig.keys(), rig.health()), ("a".into(), "Reconciling/HeldByMove".into()));
    rig.store.set_tags_of(B, claim("done"));
    pass("6s").await;
    assert_eq!((rig.keys(), rig.health()), ("".into(), "Ready/Active".into()));
}

#[tokio::test(start_paused = true)]
async fn an_unconditional_delete_waits_for_consent_key_by_key() {
    let mut rig = Rig::with_due(Flavor::MinIO, Versioning::Enabled, "v").await;
    rig.write("folder/");
    pass("3d").await;
    rig.apply(&rule("expiration: {days: 1}")).await;
    assert_eq!((rig.store.shape(B, "a"), rig.store.shape(B, "folder/")), ("v,M".into(), "v".into()));
    assert_eq!((rig.health(), rig.status().backlog.versions), ("Stalled/UnconditionalDelete".into(), 1));
    rig.apply(&format!("allowUnconditionalDelete: true, {}", rule("expiration: {days: 1}"))).await;
    assert_eq!((rig.keys(), rig.health(), rig.status().backlog.versions), ("a".into(), "Ready/Active".into(), 0));
}

#[tokio::test(start_paused = true)]
async fn a_lost_reply_makes_one_marker_and_is_audited() {
    for flavor in [Flavor::MinIO, Flavor::SeaweedFS] {
        let mut rig = Rig::with_due(flavor, Versioning::Enabled, "v").await;
        rig.store.set_hook(|call| match (call.op, call.phase) {
            (Op::Hide, memory::Phase::After) => Fault::Fail(ErrorKind::Unreachable),
            _ => Fault::None,
        });
        rig.apply(&rule("expiration: {days: 1}")).await;
        pass("1m").await;
        assert_eq!((rig.store.shape(B, "a"), rig.health()), ("v,M".into(), "Ready/Active".into()));
        assert_eq!(rig.plane.records.lock().audit, ["Unconfirmed a"]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_lock_that_stops_a_whole_object_rule_does_not_stop_the_others() {
    let mut rig = Rig::bare(Flavor::SeaweedFS);
    rig.store.make_locked_bucket(B);
    rig.store.write_shape(B, "a", "v1,v2");
    rig.edit("a", |attributes| attributes.legal_hold = true);
    pass("3d").await;
    rig.apply(&rule("expiration: {days: 1, allVersions: true}, noncurrentVersionExpiration: {noncurrentDays: 1}"))
        .await;
    assert_eq!(rig.store.shape(B, "a"), "v2");
}

#[tokio::test(start_paused = true)]
async fn one_of_the_newest_that_is_deleted_after_the_ranking_is_made_up_for() {
    let mut rig = Rig::plain();
    for key in ["a", "b", "c", "d"] {
        rig.write(key);
        pass("1d").await;
    }
    rig.before(Op::Histories, |store| store.delete(B, "d").unwrap());
    rig.apply(&rule("expiration: {after: 1h, keepNewestObjects: 2}")).await;
    pass("2h").await;
    assert_eq!(rig.keys(), "b c");
}
