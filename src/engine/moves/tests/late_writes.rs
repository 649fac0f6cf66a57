//! Writes to the source after cutover.

use super::*;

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
