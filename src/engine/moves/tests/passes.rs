//! Passes: their ranges and checkpoints, and what stops them.

use std::sync::atomic::AtomicUsize;

use super::*;
use crate::api::decommission::{AcceptedFinding, FindingName, Verify};
use crate::core::history::{Attributes, Retention, RetentionMode};
use crate::core::migration::claim::CLAIM_TAG;
use crate::store::memory::Phase;

#[tokio::test(start_paused = true)]
async fn ranges_are_listed_side_by_side_and_each_goes_on_from_its_checkpoint() {
    let mut rig = Rig::new(MinIO, MinIO);
    rig.source.set_page_size(10);
    (0..90).for_each(|number| rig.source.write_shape(B, &format!("k{number:02}"), &format!("v{number}")));
    let written = shapes(&rig.source);
    assert_eq!((rig.go(Stage::Plan).await, rig.status().cuts.len()), (MovePhase::Planned, 2));

    // The first round takes a page of each range, so the second is held at its first read.
    let (listed, reads) = (rig.source.calls(Op::List), AtomicUsize::new(0));
    rig.source.set_hook(move |call| match (call.phase, call.op) {
        (Phase::Before, Op::List) => Fault::Delay(Duration::from_secs(10)),
        (Phase::Before, Op::Read) if reads.fetch_add(1, Ordering::Relaxed) >= 30 => Fault::Delay(IDLE),
        _ => Fault::None,
    });
    rig.start(Stage::Drain).await;
    sleep(Duration::from_secs(5)).await;
    assert_eq!(rig.source.calls(Op::List) - listed, 3);
    rig.rest().await;
    let pass = rig.status().pass.unwrap();
    assert_eq!((pass.tally.versions, pass.left.iter().filter(|span| span.after.is_some()).count()), (30, 3));

    rig.source.clear_hooks();
    assert_eq!(rig.go(Stage::Drain).await, MovePhase::Complete);
    assert_eq!([shapes(&rig.source), shapes(&rig.target)], [String::new(), written]);
    assert_eq!(rig.status().last_pass.unwrap().start_time, pass.start_time);
}

#[tokio::test(start_paused = true)]
async fn a_bucket_that_has_outgrown_its_plan_is_paired_wherever_the_two_sides_pages_end() {
    for (source_page, target_page) in [(4, 9), (9, 4)] {
        let mut rig = Rig::new(MinIO, SeaweedFS);
        assert_eq!((rig.go(Stage::Plan).await, rig.status().cuts), (MovePhase::Planned, vec![]));
        rig.source.set_page_size(source_page);
        rig.target.set_page_size(target_page);
        rig.target.make_bucket(B, Versioning::Enabled);
        for number in 0..30 {
            let sides = [&rig.source, &rig.target].into_iter().take(1 + number % 2);
            sides.for_each(|side| drop(side.write(B, &format!("k{number:02}"), "v1")));
        }
        assert_eq!((rig.go(Stage::Copy).await, rig.plane.open_blockers()), (MovePhase::InSync, vec![]));
        assert_eq!(shapes(&rig.target), shapes(&rig.source));
        assert_eq!((rig.status().adopted_versions, rig.target.calls(Op::Put)), (15, 15));
        assert!(rig.status().findings.iter().all(|finding| finding.name != FindingName::TargetOnlyKeys));
    }
}

#[tokio::test(start_paused = true)]
async fn checksum_reads_no_copy_and_read_back_reads_each() {
    for (verify, reads) in [(Verify::Checksum, 0), (Verify::ReadBack, 3)] {
        let mut rig = Rig::new(MinIO, MinIO);
        rig.source.write_shape(B, "a", "v1,v2,v3");
        rig.spec.verify = verify;
        assert_eq!((rig.go(Stage::Drain).await, rig.target.calls(Op::Read)), (MovePhase::Complete, reads));
    }
}

#[tokio::test(start_paused = true)]
async fn a_copy_that_reads_back_wrong_keeps_its_source() {
    let mut rig = Rig::new(MinIO, MinIO);
    ["good", "rotten"].into_iter().for_each(|key| rig.source.write_shape(B, key, "v1,v2"));
    fail(&rig.target, Op::Read, &["rotten"], Fault::FlipBit);
    assert_eq!(rig.go(Stage::Drain).await, MovePhase::Blocked);
    assert!(rig.blocker(BlockerReason::VerificationFailed, Some("rotten")).status.unwrap().message.contains("bytes"));
    assert_eq!(shapes(&rig.source), "rotten=v1,v2");
}

#[tokio::test(start_paused = true)]
async fn the_retry_budget_survives_a_restart_and_ends_in_a_blocker() {
    let mut rig = Rig::new(MinIO, MinIO);
    ["a", "b"].into_iter().for_each(|key| rig.source.write_shape(B, key, "v1"));
    fail(&rig.source, Op::Read, &["a"], Fault::Fail(ErrorKind::Unavailable));
    rig.spec.retry_budget.attempts = 5;
    let mut retries = Vec::new();
    for _ in 0..2 {
        rig.start(Stage::Drain).await;
        sleep(Duration::from_secs(2)).await;
        retries.extend(rig.status().retries);
    }
    assert_eq!((retries[0].attempts, retries[1].attempts), (2, 3));
    assert_eq!(retries[0].first_seen_time, retries[1].first_seen_time);
    rig.rest().await;
    let blocker = rig.blocker(BlockerReason::RetryBudgetExhausted, Some("a"));
    let last_error = &blocker.status.as_ref().unwrap().last_error;
    assert!(last_error.starts_with("pool old could not read this version: "), "{last_error}");
    assert!(last_error.contains("Unavailable"), "{last_error}");
    rig.source.clear_hooks();
    assert_eq!(rig.answer(&blocker, Resolution::Resume).await, MovePhase::Complete);
    assert_eq!(shapes(&rig.target), "a=v1 b=v1");
}

#[tokio::test(start_paused = true)]
async fn someone_elses_keys_on_the_target_are_untouched_and_block_only_their_own_key() {
    for (from, to) in [(MinIO, SeaweedFS), (SeaweedFS, MinIO)] {
        let mut rig = Rig::new(from, to);
        ["a", "clash"].into_iter().for_each(|key| rig.source.write_shape(B, key, "v1,v2"));
        rig.target.make_bucket(B, Versioning::Enabled);
        let [_, theirs] = ["ab", "clash"].map(|key| rig.target.write(B, key, "theirs"));
        assert_eq!(rig.go(Stage::Drain).await, MovePhase::Blocked);
        assert_eq!(shapes(&rig.target), "a=v1,v2 ab=theirs clash=theirs");
        let blocker = || rig.blocker(BlockerReason::TargetConflict, Some("clash"));
        rig.answer(&blocker(), Resolution::Resume).await;
        let status = blocker().status.unwrap();
        assert_eq!((status.resolution, status.retry_count), (Resolution::Pending, 1));
        assert_eq!(shapes(&rig.source), "a=v1,v2 clash=v1,v2");
        rig.target.delete_version(B, "clash", &theirs.id).unwrap();
        assert_eq!(rig.rest().await, MovePhase::Complete);
        assert_eq!(shapes(&rig.target), "a=v1,v2 ab=theirs clash=v1,v2");
    }
}

#[tokio::test(start_paused = true)]
async fn a_missing_claim_tag_blocks_the_move_and_resume_writes_it_again() {
    let mut rig = Rig::new(MinIO, MinIO);
    rig.source.write_shape(B, "a", "v1,v2,v3");
    rig.go(Stage::Cutover).await;
    let done = (CLAIM_TAG.to_owned(), rig.target.tags_of(B)[CLAIM_TAG].replace("cutover", "done"));
    let theirs = ("managed-by".to_owned(), "terraform".to_owned());
    rig.target.set_tags_of(B, [theirs.clone()].into());
    rig.go(Stage::Drain).await;
    let blocker = rig.blocker(BlockerReason::TargetConflict, None);
    assert!(blocker.status.as_ref().unwrap().message.contains(CLAIM_TAG));
    assert_eq!(shapes(&rig.source), "a=v1,v2,v3");
    assert_eq!(rig.answer(&blocker, Resolution::Resume).await, MovePhase::Complete);
    assert_eq!(rig.target.tags_of(B), [theirs, done].into());
}

#[tokio::test(start_paused = true)]
async fn a_target_without_object_lock_stops_the_move_until_that_is_accepted() {
    let (mut rig, name) = (Rig::new(MinIO, MinIO), FindingName::ObjectLockNotSupported);
    rig.source.configure(B, |bucket| bucket.object_lock = true);
    let retention = Some(Retention { mode: RetentionMode::Governance, until: rig.source.time() + IDLE });
    rig.source.write_with(B, "a", &["v1".into()], Attributes { retention, ..Attributes::default() }).unwrap();
    rig.target.make_bucket(B, Versioning::Unversioned);
    assert_eq!((rig.go(Stage::Drain).await, shapes(&rig.target)), (MovePhase::Blocked, String::new()));
    assert!(rig.status().findings.iter().any(|finding| finding.name == name));
    rig.spec.accept_findings.push(AcceptedFinding { name, bucket: B.into() });
    assert_eq!(rig.go(Stage::Drain).await, MovePhase::Retained);
    assert_eq!([shapes(&rig.source), shapes(&rig.target)], ["a=v1", "a=v1"]);
}

#[tokio::test(start_paused = true)]
async fn a_shield_that_hides_a_restored_version_is_not_copied() {
    let mut rig = Rig::new(MinIO, SeaweedFS);
    rig.source.write_shape(B, "a", "v1,M");
    let [version, marker] = rig.source.entries(B, "a").try_into().unwrap();
    let id = crate::core::lifecycle::shield_id(&version.entry, EPOCH);
    rig.source.tamper(B, "a", &marker.entry.id, |marker| marker.entry.id = id.clone());
    assert_eq!((rig.go(Stage::Drain).await, shapes(&rig.target)), (MovePhase::Blocked, String::new()));
    let blocker = rig.blocker(BlockerReason::Rejected, Some("a"));
    rig.source.delete_version(B, "a", &id).unwrap();
    assert_eq!(
        (rig.answer(&blocker, Resolution::Retry).await, shapes(&rig.target)),
        (MovePhase::Complete, "a=v1".into())
    );
}

#[tokio::test(start_paused = true)]
async fn a_version_with_metadata_that_its_store_does_not_serve_stays_until_that_is_accepted() {
    let mut rig = Rig::new(Flavor::Aws, MinIO);
    rig.source
        .write_with(B, "k", &["v1".into()], Attributes { unserved_metadata: true, ..Attributes::default() })
        .unwrap();
    assert_eq!((rig.go(Stage::Drain).await, shapes(&rig.source)), (MovePhase::Blocked, "k=v1".into()));
    rig.spec.accept_findings = vec![AcceptedFinding { name: FindingName::UnreadableMetadata, bucket: "*".into() }];
    assert_eq!((rig.go(Stage::Drain).await, shapes(&rig.target)), (MovePhase::Complete, "k=v1".into()));
}
