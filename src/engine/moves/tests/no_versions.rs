//! Moves to a store that has no versions.

use super::*;
use crate::api::decommission::{AcceptedFinding, FindingName};

const HISTORIES: [(&str, &str); 4] = [("deleted", "v1,M"), ("many", "v1,M,v2"), ("marker", "M"), ("one", "v1")];
const KEPT: &str = "deleted=v1,M many=v1,M,v2 marker=M";

fn rig_with(histories: &[(&str, &str)]) -> Rig {
    let mut rig = Rig::new(SeaweedFS, Flavor::Garage);
    histories.iter().for_each(|(key, shape)| rig.source.write_shape(B, key, shape));
    rig.spec.accept_findings = vec![AcceptedFinding { name: FindingName::HistoryNotSupported, bucket: "*".into() }];
    rig
}

fn delete_newest(store: &Memory, key: &str) {
    store.delete_version(B, key, &store.entries(B, key).pop().unwrap().entry.id).unwrap();
}

#[tokio::test(start_paused = true)]
async fn current_objects_are_copied_and_a_key_with_a_history_stays_whole() {
    let mut rig = rig_with(&HISTORIES);
    let accepted = std::mem::take(&mut rig.spec.accept_findings);
    assert_eq!((rig.go(Stage::Drain).await, rig.target.has_bucket(B)), (MovePhase::Blocked, false));
    let plan = rig.status().plan.unwrap();
    assert_eq!((plan.copy_versions, plan.retain_versions), (2, 3));
    let finding = rig.status().findings.into_iter().find(|it| it.name == FindingName::HistoryNotSupported).unwrap();
    assert!(finding.message.contains("6 versions and markers"), "{}", finding.message);

    rig.spec.accept_findings = accepted;
    assert_eq!((rig.go(Stage::Drain).await, rig.plane.open_blockers()), (MovePhase::Retained, vec![]));
    assert_eq!([shapes(&rig.source), shapes(&rig.target)], [KEPT, "many=v2 one=v1"]);
    assert_eq!(rig.status().progress.unwrap().retained_versions, 3);

    for key in ["deleted", "many", "marker"] {
        let gone = rig.source.entries(B, key).into_iter().filter(|it| it.body != "v2");
        gone.for_each(|old| rig.source.delete_version(B, key, &old.entry.id).unwrap());
    }
    assert_eq!(rig.go(Stage::Drain).await, MovePhase::Complete);
    assert_eq!([shapes(&rig.source), shapes(&rig.target)], ["", "many=v2 one=v1"]);
}

#[tokio::test(start_paused = true)]
async fn cutover_follows_what_clients_did_during_the_copy() {
    let mut rig = rig_with(&[("deleted", "v1"), ("replaced", "v1"), ("restored", "v1,M")]);
    assert_eq!(rig.go(Stage::Copy).await, MovePhase::InSync);
    rig.source.write(B, "replaced", "v2");
    delete_newest(&rig.source, "restored");
    rig.source.delete(B, "deleted").unwrap();
    assert_eq!((rig.go(Stage::Cutover).await, rig.status().late_writes), (MovePhase::CutOver, 0));
    assert_eq!(shapes(&rig.target), "replaced=v2 restored=v1");
}

#[tokio::test(start_paused = true)]
async fn a_version_that_was_never_copied_stays_when_it_becomes_its_keys_only_one() {
    for (count, stage) in [(1, Stage::Cutover), (1, Stage::Drain), (40, Stage::Cutover), (40, Stage::Drain)] {
        let keys: Vec<_> = (0..count).map(|number| format!("k{number:02}")).collect();
        let mut rig = rig_with(&keys.iter().map(|key| (key.as_str(), "v1,v2")).collect::<Vec<_>>());
        rig.go(stage).await;
        keys.iter().for_each(|key| delete_newest(&rig.source, key));
        assert_eq!(rig.go(Stage::Drain).await, MovePhase::Blocked);
        assert!(keys.iter().all(|key| rig.source.shape(B, key) == "v1" && rig.target.shape(B, key) == "v2"));
        assert!(rig.plane.open_blockers().iter().all(|blocker| blocker.spec.key.is_some()));
    }
}

#[tokio::test(start_paused = true)]
async fn clients_may_change_the_target_after_cutover() {
    let mut rig = rig_with(&HISTORIES);
    rig.go(Stage::Cutover).await;
    ["many", "one", "deleted"].into_iter().for_each(|key| drop(rig.target.write(B, key, "new")));
    assert_eq!((rig.go(Stage::Drain).await, rig.plane.open_blockers()), (MovePhase::Retained, vec![]));
    assert_eq!([shapes(&rig.source), shapes(&rig.target)], [KEPT, "deleted=new many=new one=new"]);
}

#[tokio::test(start_paused = true)]
async fn a_late_write_or_delete_asks_a_person() {
    let mut rig = rig_with(&[("a", "v1"), ("b", "v1")]);
    rig.go(Stage::Cutover).await;
    rig.source.write(B, "a", "v2");
    assert_eq!((rig.go(Stage::Drain).await, shapes(&rig.target)), (MovePhase::Blocked, "a=v1 b=v1".into()));
    let blocker = rig.blocker(BlockerReason::TargetConflict, Some("a"));
    assert_eq!(rig.answer(&blocker, Resolution::Resume).await, MovePhase::Retained);
    assert_eq!([shapes(&rig.source), shapes(&rig.target)], ["a=v1,v2", "a=v2 b=v1"]);

    let mut rig = rig_with(&[("a", "v1")]);
    rig.go(Stage::Cutover).await;
    rig.source.delete(B, "a").unwrap();
    assert_eq!((rig.go(Stage::Drain).await, shapes(&rig.target)), (MovePhase::Blocked, "a=v1".into()));
    let blocker = rig.blocker(BlockerReason::TargetConflict, Some("a"));
    rig.target.delete(B, "a").unwrap();
    assert_eq!(rig.answer(&blocker, Resolution::Retry).await, MovePhase::Retained);
    assert_eq!(shapes(&rig.source), "a=v1,M");
}

#[tokio::test(start_paused = true)]
async fn a_target_that_has_lost_its_objects_stops_drain_though_most_keys_have_a_history() {
    let keys: Vec<_> = (0..100).map(|number| format!("k{number:02}")).collect();
    let shape = |index: usize| if index < 70 { "v1,v2" } else { "v1" };
    let mut rig = rig_with(&keys.iter().enumerate().map(|(index, key)| (&**key, shape(index))).collect::<Vec<_>>());
    rig.go(Stage::Cutover).await;
    let before = shapes(&rig.source);
    keys.iter().for_each(|key| rig.target.delete(B, key).unwrap());
    assert_eq!((rig.go(Stage::Drain).await, shapes(&rig.source)), (MovePhase::Blocked, before));
    rig.blocker(BlockerReason::TargetConflict, None);
}

#[tokio::test(start_paused = true)]
async fn a_retained_move_does_not_read_its_copies_again() {
    let mut rig = rig_with(&HISTORIES);
    assert_eq!(rig.go(Stage::Drain).await, MovePhase::Retained);
    let reads = rig.target.calls(Op::Read);
    assert_eq!((rig.go(Stage::Drain).await, rig.target.calls(Op::Read)), (MovePhase::Retained, reads));
}
