//! Writes to the source after cutover.

use super::*;
use crate::core::migration::claim::{Side, State};
use crate::core::migration::drain::Place;
use crate::core::migration::pairing::Switched;

#[tokio::test(start_paused = true)]
async fn a_late_write_stays_on_the_source_until_resume_copies_it() {
    for (from, to) in [(MinIO, SeaweedFS), (SeaweedFS, MinIO)] {
        for (versioning, whole) in [(Versioning::Enabled, "v1,v2"), (Versioning::Unversioned, "v2")] {
            let mut rig = Rig::new(from, to);
            rig.source.configure(B, |bucket| bucket.versioning = versioning);
            ["a", "late"].into_iter().for_each(|key| rig.source.write_shape(B, key, "v1"));
            assert_eq!(rig.go(Stage::Cutover).await, MovePhase::CutOver);
            rig.source.write(B, "late", "v2");
            assert_eq!((rig.go(Stage::Drain).await, rig.status().copied), (MovePhase::Blocked, false));
            let blocker = rig.blocker(BlockerReason::TargetConflict, Some("late"));
            assert_eq!([shapes(&rig.source), shapes(&rig.target)], [&format!("late={whole}"), "a=v1 late=v1"]);
            assert_eq!(rig.answer(&blocker, Resolution::Resume).await, MovePhase::Complete);
            assert_eq!(shapes(&rig.target), format!("a=v1 late={whole}"));
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_pass_stops_at_twenty_open_blockers() {
    let mut rig = Rig::new(MinIO, MinIO);
    assert_eq!(rig.go(Stage::Cutover).await, MovePhase::CutOver);
    (0..25).for_each(|number| rig.source.write_shape(B, &format!("k{number:02}"), "v1"));
    assert_eq!(rig.go(Stage::Drain).await, MovePhase::Blocked);
    assert_eq!((rig.plane.open_blockers().len(), rig.status().copied), (20, false));
}

#[tokio::test(start_paused = true)]
async fn a_damaged_copy_that_a_person_deletes_is_no_clients_delete_to_a_move_made_anew() {
    let mut rig = Rig::new(MinIO, SeaweedFS);
    ["a", "b"].into_iter().for_each(|key| rig.source.write_shape(B, key, "v1"));
    rig.go(Stage::Cutover).await;
    fail(&rig.target, Op::Read, &["a"], Fault::FlipBit);
    rig.go(Stage::Drain).await;
    rig.blocker(BlockerReason::VerificationFailed, Some("a"));
    rig.cancel.cancel();
    rig.target.clear_hooks();
    rig.target.delete_version(B, "a", &rig.target.entries(B, "a")[0].entry.id).unwrap();

    rig.plane = Plane::new(&rig.source);
    rig.plane.records.lock().status = BucketStatus::new(B, B);
    assert_eq!((rig.go(Stage::Drain).await, shapes(&rig.source)), (MovePhase::Blocked, "a=v1".into()));
    let blocker = rig.blocker(BlockerReason::TargetConflict, Some("a"));
    assert_eq!(rig.answer(&blocker, Resolution::Resume).await, MovePhase::Complete);
    assert_eq!(shapes(&rig.target), "a=v1 b=v1");
}

#[tokio::test(start_paused = true)]
async fn copies_keep_their_ages_when_status_is_lost_between_cutovers_two_tags() {
    let mut rig = Rig::new(MinIO, SeaweedFS);
    rig.source.write_shape(B, "a", "v1");
    rig.go(Stage::Copy).await;
    fail(&rig.target, Op::PutBucketTags, &[""], Fault::Fail(ErrorKind::Unavailable));
    assert_ne!(rig.go(Stage::Cutover).await, MovePhase::CutOver);
    rig.cancel.cancel();
    rig.target.clear_hooks();

    rig.plane = Plane::new(&rig.source);
    rig.plane.records.lock().status = BucketStatus::new(B, B);
    assert_eq!(rig.go(Stage::Drain).await, MovePhase::Complete);
    let cutover = crate::core::migration::claim::cutover_time(&rig.target.tags_of(B));
    assert!(cutover > Some(rig.target.get(B, "a").unwrap().entry.time), "{cutover:?}");
}

#[tokio::test(start_paused = true)]
async fn a_late_write_is_not_carried_above_a_version_that_a_client_restored_by_copying() {
    let mut rig = Rig::new(MinIO, SeaweedFS);
    rig.source.write_shape(B, "a", "v1");
    rig.go(Stage::Cutover).await;
    let copy = rig.target.get(B, "a").unwrap();
    rig.target.write_with(B, "a", &[copy.body], (*copy.entry.attributes.unwrap()).clone()).unwrap();
    rig.target.delete_version(B, "a", &copy.entry.id).unwrap();
    rig.source.write(B, "a", "v2");
    rig.go(Stage::Drain).await;
    let blocker = rig.blocker(BlockerReason::TargetConflict, Some("a"));
    assert_eq!(rig.answer(&blocker, Resolution::Resume).await, MovePhase::Blocked);
    assert_eq!([shapes(&rig.source), shapes(&rig.target)], ["a=v1,v2", "a=v1"]);
}

#[tokio::test(start_paused = true)]
async fn a_backdated_write_is_kept_although_another_old_version_has_gone_in_its_place() {
    let mut rig = Rig::new(MinIO, SeaweedFS);
    ["a", "b"].into_iter().for_each(|key| rig.source.write_shape(B, key, "v1"));
    let then = rig.source.entries(B, "a")[0].entry.time;
    rig.go(Stage::Cutover).await;
    fail(&rig.target, Op::Read, &["b"], Fault::Fail(ErrorKind::AccessDenied));
    rig.go(Stage::Drain).await;
    let denied = rig.blocker(BlockerReason::AccessDenied, Some("b"));
    rig.source.delete_version(B, "b", &rig.source.entries(B, "b")[0].entry.id).unwrap();
    let now = rig.source.time();
    rig.source.set_time(then);
    rig.source.write(B, "backdated", "v1");
    rig.source.set_time(now);
    assert_eq!(rig.answer(&denied, Resolution::Retry).await, MovePhase::Blocked);
    rig.blocker(BlockerReason::TargetConflict, Some("backdated"));
    assert_eq!(shapes(&rig.source), "backdated=v1");
}

#[tokio::test(start_paused = true)]
async fn a_late_delete_is_not_taken_for_an_older_marker_on_the_target() {
    let mut rig = Rig::new(MinIO, SeaweedFS);
    rig.source.write_shape(B, "a", "v1,M,v2");
    rig.go(Stage::Cutover).await;
    rig.source.entries(B, "a").iter().for_each(|old| rig.source.delete_version(B, "a", &old.entry.id).unwrap());
    rig.source.write_shape(B, "a", "v3,M");
    rig.source.delete_version(B, "a", &rig.source.entries(B, "a")[0].entry.id).unwrap();
    assert_eq!((rig.go(Stage::Drain).await, shapes(&rig.source)), (MovePhase::Blocked, "a=M".into()));
    rig.blocker(BlockerReason::TargetConflict, Some("a"));
}

#[tokio::test(start_paused = true)]
async fn a_late_tag_edit_asks_a_person_however_many_edits_cutover_carried() {
    let (mut rig, keys) = (Rig::new(MinIO, MinIO), (0..40).map(|number| format!("k{number:02}")));
    let set_tags = |store: &Memory, key: &str, tags: &[(String, String)]| {
        let id = store.entries(B, key).remove(0).entry.id;
        store.edit(B, key, &id, |own| own.tags = tags.iter().cloned().collect()).unwrap();
    };
    keys.clone().for_each(|key| rig.source.write_shape(B, &key, "v1"));
    rig.go(Stage::Copy).await;
    keys.for_each(|key| set_tags(&rig.source, &key, &[("expire".into(), "yes".into())]));
    rig.go(Stage::Cutover).await;
    set_tags(&rig.source, "k39", &[]);
    assert_eq!((rig.go(Stage::Drain).await, shapes(&rig.source)), (MovePhase::Blocked, "k39=v1".into()));
    rig.blocker(BlockerReason::TargetConflict, Some("k39"));
}

#[tokio::test(start_paused = true)]
async fn a_late_entry_in_the_null_slot_warns_that_resume_may_undo_a_clients_change() {
    let mut rig = Rig::new(MinIO, SeaweedFS);
    rig.source.write_shape(B, "a", "v1");
    rig.source.configure(B, |bucket| bucket.versioning = Versioning::Suspended);
    rig.source.write(B, "a", "v2");
    rig.go(Stage::Cutover).await;
    rig.target.delete_version(B, "a", &rig.target.entries(B, "a")[1].entry.id).unwrap();
    rig.source.delete(B, "a").unwrap();
    rig.go(Stage::Drain).await;
    let message = rig.blocker(BlockerReason::TargetConflict, Some("a")).status.unwrap().message;
    assert!(message.contains(pair::MAY_UNDO), "{message}");
}

#[tokio::test(start_paused = true)]
async fn what_is_written_back_to_the_source_is_newer_than_cutovers_record() {
    let mut rig = Rig::new(MinIO, MinIO);
    rig.target.make_bucket(B, Versioning::Enabled);
    rig.target.write_shape(B, "back", "v1");
    sleep(Duration::from_secs(60)).await;
    rig.source.write_shape(B, "a", "v1");
    assert_eq!(rig.go(Stage::Cutover).await, MovePhase::CutOver);

    let (context, job) = rig.job(Stage::Cutover);
    let buckets = [job.source.bucket(B).await.unwrap(), job.target.bucket(B).await.unwrap()];
    let task = Task::new(context, job, rig.plane.clone());
    let there = Route::new(&task, ("move", State::CutOver), buckets, [None, None], None);
    let back = there.leading_from(Side::Target, Some(Switched::default()));
    let KeyPair { mut source, target, .. } = back.read_pair("back").await.ok().unwrap();
    read_attributes(back.from, &back.source, &mut source, 0).await.ok().unwrap();
    copier::transfer(&back, &source, &[(0, Place::OnTop)], &target, None).await.ok().unwrap();

    let [recorded, written] = ["a", "back"].map(|key| rig.source.entries(B, key)[0].entry.time);
    assert!(source.entries[0].time < recorded && recorded < written, "{recorded} {written}");
}
