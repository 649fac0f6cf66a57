//! Orders of events that are too rare to leave to the simulation.

use std::sync::atomic::{AtomicBool, Ordering};

use super::*;
use crate::api::Flavor;
use crate::api::blocker::Resolution;
use crate::api::decommission::Stage;
use crate::cancel::Cancellation;
use crate::core::history::Versioning;
use crate::core::migration::claim::{CUTOVER_TAG, VERIFIED_TAG};
use crate::core::migration::stamp::{STAMP_NAME, Stamp};
use crate::engine::deleter::Pool;
use crate::engine::expiry::SourcePolicies;
use crate::engine::plane::Plane;
use crate::store::ErrorKind;
use crate::store::memory::{EPOCH, Fault, Memory, Op};

const B: &str = "bucket";

fn start_copy(source: &Memory, target: &Memory) -> Arc<Plane<BucketStatus>> {
    start(source, target, Stage::Copy, BucketStatus::new(B, B), Cancellation::default())
}

fn start(
    source: &Memory,
    target: &Memory,
    stage: Stage,
    status: BucketStatus,
    cancel: Cancellation,
) -> Arc<Plane<BucketStatus>> {
    let plane = Plane::new(source);
    let context = plane.context(cancel);
    let job = Job {
        spec: DecommissionSpec { stage, ..DecommissionSpec::between("old", "new") },
        created: EPOCH,
        status,
        source: Pool::new(source.store()),
        target: Pool::new(target.store()),
        report: None,
        tiers: Vec::new(),
        moved_buckets: vec![B.into()],
        expiry: Arc::new(SourcePolicies::new(&context, Pool::new(source.store()), Vec::new(), &Default::default())),
        target_has_policy: false,
        buffers: Buffers::default(),
    };
    tokio::spawn(run(context, job, plane.clone()));
    plane
}

#[tokio::test(start_paused = true)]
async fn a_resumed_key_whose_write_lands_late_is_not_copied_twice() {
    let [source, target] = ["old", "new"].map(|name| Memory::new(name, Flavor::SeaweedFS));
    source.make_bucket(B, Versioning::Enabled);
    source.write_shape(B, "key", "v1,M");
    target.set_hook(|call| if call.op == Op::Put { Fault::Fail(ErrorKind::AccessDenied) } else { Fault::None });
    let plane = start_copy(&source, &target);
    tokio::time::sleep(Duration::from_secs(60)).await;
    let [blocker] = plane.open_blockers().try_into().unwrap();

    let first = AtomicBool::new(true);
    target.set_hook(move |call| match call.op == Op::Put && first.swap(false, Ordering::Relaxed) {
        true => Fault::Late(Duration::from_secs(10)),
        false => Fault::None,
    });
    plane.answer(&blocker, Resolution::Resume);
    tokio::time::sleep(Duration::from_secs(60)).await;
    assert_eq!(target.shape(B, "key"), "v1,M");
    assert_eq!(plane.records.lock().status.phase, MovePhase::InSync);
}

async fn a_while() {
    tokio::time::sleep(Duration::from_secs(300)).await;
}

async fn reach(source: &Memory, target: &Memory, stage: Stage, status: BucketStatus) -> BucketStatus {
    let cancel = Cancellation::default();
    let plane = start(source, target, stage, status, cancel.clone());
    a_while().await;
    cancel.cancel();
    assert_eq!(plane.open_blockers(), []);
    plane.records.lock().status.clone()
}

/// A move at this stage as release 0.1.0 left it: v1 stamps, and no record of what Cutover verified.
async fn begun_by_the_first_release(stage: Stage) -> (Memory, Memory, BucketStatus) {
    let (source, target) = (Memory::new("old", Flavor::MinIO), Memory::new("new", Flavor::SeaweedFS));
    source.make_bucket(B, Versioning::Enabled);
    ["a", "b"].into_iter().for_each(|key| source.write_shape(B, key, "v1,M,v2"));
    let status = reach(&source, &target, stage, BucketStatus::new(B, B)).await;
    for (key, entries) in target.contents(B) {
        for copy in entries.iter().map(|stored| &stored.entry).filter(|entry| !entry.is_marker()) {
            let v1 = Stamp::on(&key, copy).unwrap().to_string();
            target.edit(B, &key, &copy.id, |own| drop(own.metadata.insert(STAMP_NAME.into(), v1))).unwrap();
        }
    }
    for store in [&source, &target] {
        let mut tags = store.tags_of(B);
        tags.retain(|name, _| name != VERIFIED_TAG && name != CUTOVER_TAG);
        store.set_tags_of(B, tags);
    }
    (source, target, BucketStatus { verified: None, adopted_time: None, ..status })
}

#[tokio::test(start_paused = true)]
async fn copies_with_v1_stamps_are_not_made_again() {
    for stage in [Stage::Copy, Stage::Cutover] {
        let (source, target, status) = begun_by_the_first_release(stage).await;
        let copies = target.contents(B);
        assert_eq!(reach(&source, &target, Stage::Drain, status).await.phase, MovePhase::Complete);
        assert_eq!((target.contents(B), source.contents(B).len()), (copies, 0));
    }
}

#[tokio::test(start_paused = true)]
async fn with_no_record_of_cutover_a_clients_delete_asks_once() {
    let (source, target, status) = begun_by_the_first_release(Stage::Cutover).await;
    target.delete_version(B, "a", &target.entries(B, "a")[0].entry.id).unwrap();
    let plane = start(&source, &target, Stage::Drain, status, Cancellation::default());
    a_while().await;
    let [blocker] = plane.open_blockers().try_into().unwrap();
    assert_eq!((&blocker.spec.key, source.shape(B, "a")), (&None, "v1,M,v2".into()));
    plane.answer(&blocker, Resolution::Resume);
    a_while().await;
    assert_eq!((plane.records.lock().status.phase, target.shape(B, "a")), (MovePhase::Complete, "M,v2".into()));
}

#[tokio::test(start_paused = true)]
async fn a_pool_that_cannot_be_asked_for_hidden_keys_stops_cutover_until_it_can() {
    for blind in 0..2 {
        let pools = ["old", "new"].map(|name| Memory::new(name, Flavor::MinIO));
        pools[0].make_bucket(B, Versioning::Enabled);
        pools[0].write(B, "report.pdf", "v1");
        pools[blind].set_may_inspect(false);
        let plane = start(&pools[0], &pools[1], Stage::Cutover, BucketStatus::new(B, B), Cancellation::default());
        a_while().await;
        assert_eq!(plane.records.lock().status.reason, "FindingsNotAccepted");
        pools[blind].set_may_inspect(true);
        a_while().await;
        assert_eq!(plane.records.lock().status.phase, MovePhase::CutOver);
    }
}

#[tokio::test(start_paused = true)]
async fn a_copy_that_seaweedfs_lists_and_does_not_serve_is_made_anew() {
    let (source, target) = (Memory::new("old", Flavor::MinIO), Memory::new("new", Flavor::SeaweedFS));
    source.make_bucket(B, Versioning::Enabled);
    source.write_shape(B, "a", "v1,v2");
    let status = reach(&source, &target, Stage::Copy, BucketStatus::new(B, B)).await;
    // Taking a current null version away leaves SeaweedFS with no current one.
    target.configure(B, |bucket| bucket.versioning = Versioning::Suspended);
    target.write(B, "a", "null");
    target.delete_version(B, "a", "null").unwrap();
    target.configure(B, |bucket| bucket.versioning = Versioning::Enabled);
    assert_eq!(target.get(B, "a"), None);
    assert_eq!(reach(&source, &target, Stage::Drain, status).await.phase, MovePhase::Complete);
    assert_eq!((target.shape(B, "a"), target.get(B, "a").unwrap().body), ("v1,v2".into(), "v2".into()));
}
