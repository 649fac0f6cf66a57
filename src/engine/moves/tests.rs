//! Whole moves on in-memory stores, with paused time. These are orders of events too rare to leave to the simulation.

mod claims;
mod late_writes;
mod no_versions;
mod passes;
mod stop;
mod uploads;

use std::sync::atomic::{AtomicBool, Ordering};

use tokio::time::sleep;

use super::*;
use crate::api::Flavor::{self, MinIO, SeaweedFS};
use crate::api::blocker::{BlockerReason, LifecycleBlocker, Resolution};
use crate::api::decommission::Stage;
use crate::cancel::Cancellation;
use crate::core::history::Versioning;
use crate::core::migration::claim::{CUTOVER_TAG, VERIFIED_TAG};
use crate::core::migration::stamp::{STAMP_NAME, Stamp};
use crate::engine::deleter::Pool;
use crate::engine::expiry::SourcePolicies;
use crate::engine::plane::Plane;
use crate::engine::rehearsed::SharedRehearsed;
use crate::store::ErrorKind;
use crate::store::memory::{EPOCH, Fault, Memory, Op};

const B: &str = "bucket";

/// One bucket on two stores, and the cluster that moves it.
struct Rig {
    source: Memory,
    target: Memory,
    spec: DecommissionSpec,
    plane: Arc<Plane<BucketStatus>>,
    cancel: Cancellation,
    /// It outlasts a task, as under one Lease.
    rehearsed: SharedRehearsed,
}

impl Rig {
    fn new(from: Flavor, to: Flavor) -> Self {
        let (source, target) = (Memory::new("old", from), Memory::new("new", to));
        source.set_lists_every_key(true);
        source.make_bucket(B, Versioning::Enabled);
        let plane = Plane::new(&source);
        plane.records.lock().status = BucketStatus::new(B, B);
        let (cancel, rehearsed) = Default::default();
        Self { source, target, spec: DecommissionSpec::between("old", "new"), plane, cancel, rehearsed }
    }

    /// Stops the task, and starts another from the stored status.
    async fn start(&mut self, stage: Stage) {
        std::mem::take(&mut self.cancel).cancel();
        sleep(Duration::from_millis(1)).await;
        let (context, job) = self.job(stage);
        tokio::spawn(run(context, job, self.plane.clone()));
    }

    fn job(&self, stage: Stage) -> (Context, Job) {
        let mut context = self.plane.context(self.cancel.clone());
        context.common.rehearsed = self.rehearsed.clone();
        let [source, target] = [&self.source, &self.target].map(|it| Pool::new(it.store()).until(self.cancel.clone()));
        let job = Job {
            gateways: None,
            spec: DecommissionSpec { stage, ..self.spec.clone() },
            created: EPOCH,
            status: self.status(),
            expiry: Arc::new(SourcePolicies::new(&context, source.clone(), Vec::new(), &Default::default())),
            source,
            target,
            report: None,
            tiers: Vec::new(),
            moved_buckets: [B.into()].into(),
            target_names: Default::default(),
            target_has_policy: false,
            buffers: Buffers::default(),
        };
        (context, job)
    }

    /// The phase, once the move has long been at rest.
    async fn rest(&self) -> MovePhase {
        sleep(Duration::from_secs(290)).await;
        self.status().phase
    }

    async fn go(&mut self, stage: Stage) -> MovePhase {
        self.start(stage).await;
        self.rest().await
    }

    async fn answer(&self, blocker: &LifecycleBlocker, resolution: Resolution) -> MovePhase {
        self.plane.answer(blocker, resolution);
        self.rest().await
    }

    fn status(&self) -> BucketStatus {
        self.plane.records.lock().status.clone()
    }

    /// The one open blocker, which must be of this kind.
    #[track_caller]
    fn blocker(&self, reason: BlockerReason, key: Option<&str>) -> LifecycleBlocker {
        let [blocker] = self.plane.open_blockers().try_into().unwrap();
        assert_eq!((blocker.spec.reason, blocker.spec.key.as_deref()), (reason, key));
        blocker
    }
}

/// Every history in the bucket, as in `a=v1,M b=v1`.
fn shapes(store: &Memory) -> String {
    let shape = |key: String| format!("{key}={}", store.shape(B, &key));
    store.contents(B).into_keys().map(shape).collect::<Vec<_>>().join(" ")
}

fn fail(store: &Memory, op: Op, keys: &'static [&str], fault: Fault) {
    store.set_hook(move |call| if call.op == op && keys.contains(&call.key) { fault } else { Fault::None });
}

#[tokio::test(start_paused = true)]
async fn a_resumed_key_whose_write_lands_late_is_not_copied_twice() {
    let mut rig = Rig::new(SeaweedFS, SeaweedFS);
    rig.source.write_shape(B, "key", "v1,M");
    fail(&rig.target, Op::Put, &["key"], Fault::Fail(ErrorKind::AccessDenied));
    rig.go(Stage::Copy).await;
    let blocker = rig.blocker(BlockerReason::AccessDenied, Some("key"));

    let first = AtomicBool::new(true);
    rig.target.set_hook(move |call| match call.op == Op::Put && first.swap(false, Ordering::Relaxed) {
        true => Fault::Late(Duration::from_secs(10)),
        false => Fault::None,
    });
    assert_eq!(rig.answer(&blocker, Resolution::Resume).await, MovePhase::InSync);
    assert_eq!(shapes(&rig.target), "key=v1,M");
}

/// A move at this stage as release 0.1.0 left it: v1 stamps, and no record of what Cutover verified.
async fn begun_by_the_first_release(stage: Stage) -> Rig {
    let mut rig = Rig::new(MinIO, SeaweedFS);
    ["a", "b"].into_iter().for_each(|key| rig.source.write_shape(B, key, "v1,M,v2"));
    rig.go(stage).await;
    assert_eq!(rig.plane.open_blockers(), []);
    rig.cancel.cancel();
    for (key, entries) in rig.target.contents(B) {
        for copy in entries.iter().map(|stored| &stored.entry).filter(|entry| !entry.is_marker()) {
            let v1 = Stamp::on(&key, copy).unwrap().to_string();
            rig.target.edit(B, &key, &copy.id, |own| drop(own.metadata.insert(STAMP_NAME.into(), v1))).unwrap();
        }
    }
    for store in [&rig.source, &rig.target] {
        let mut tags = store.tags_of(B);
        tags.retain(|name, _| name != VERIFIED_TAG && name != CUTOVER_TAG);
        store.set_tags_of(B, tags);
    }
    let status = BucketStatus { verified: None, adopted_time: None, ..rig.status() };
    rig.plane.records.lock().status = status;
    rig
}

#[tokio::test(start_paused = true)]
async fn copies_with_v1_stamps_are_not_made_again() {
    for stage in [Stage::Copy, Stage::Cutover] {
        let mut rig = begun_by_the_first_release(stage).await;
        let copies = rig.target.contents(B);
        assert_eq!((rig.go(Stage::Drain).await, rig.plane.open_blockers()), (MovePhase::Complete, vec![]));
        assert_eq!((rig.target.contents(B), rig.source.contents(B).len()), (copies, 0));
    }
}

#[tokio::test(start_paused = true)]
async fn with_no_record_of_cutover_a_clients_delete_asks_once() {
    let mut rig = begun_by_the_first_release(Stage::Cutover).await;
    rig.target.delete_version(B, "a", &rig.target.entries(B, "a")[0].entry.id).unwrap();
    rig.go(Stage::Drain).await;
    let blocker = rig.blocker(BlockerReason::TargetConflict, None);
    assert_eq!(rig.source.shape(B, "a"), "v1,M,v2");
    assert_eq!(rig.answer(&blocker, Resolution::Resume).await, MovePhase::Complete);
    assert_eq!(rig.target.shape(B, "a"), "M,v2");
}

#[tokio::test(start_paused = true)]
async fn a_damaged_copy_found_before_drain_does_not_let_an_uncopied_key_pass_for_a_clients_delete() {
    let mut rig = Rig::new(MinIO, MinIO);
    rig.source.write(B, "damaged", "v1");
    rig.go(Stage::Copy).await;
    rig.source.write(B, "damaged", "v2");
    rig.source.write(B, "uncopied", "v1");
    // Cutover verifies this later write, so the others are older than its record.
    sleep(Duration::from_secs(1)).await;
    rig.source.write(B, "later", "v1");
    fail(&rig.target, Op::Put, &["damaged", "uncopied"], Fault::Fail(ErrorKind::AccessDenied));
    rig.go(Stage::Cutover).await;
    let blockers = rig.plane.open_blockers();
    blockers.iter().for_each(|blocker| rig.plane.answer(blocker, Resolution::Quarantine));
    assert_eq!((blockers.len(), rig.rest().await), (2, MovePhase::CutOver));

    fail(&rig.target, Op::Read, &["damaged"], Fault::FlipBit);
    blockers.iter().for_each(|blocker| rig.plane.answer(blocker, Resolution::Retry));
    rig.rest().await;
    let damaged = rig.blocker(BlockerReason::VerificationFailed, Some("damaged"));
    rig.answer(&damaged, Resolution::Quarantine).await;
    rig.go(Stage::Drain).await;
    let [blocker] = rig.plane.open_blockers().try_into().unwrap();
    rig.answer(&blocker, Resolution::Resume).await;
    assert_eq!((rig.target.shape(B, "uncopied"), blocker.spec.key), ("v1".into(), Some("uncopied".into())));
}

#[tokio::test(start_paused = true)]
async fn a_pool_that_cannot_be_asked_for_hidden_keys_stops_cutover_until_it_can() {
    for side in 0..2 {
        let mut rig = Rig::new(MinIO, MinIO);
        rig.source.write(B, "report.pdf", "v1");
        let blind = [&rig.source, &rig.target][side].clone();
        blind.set_may_inspect(false);
        rig.go(Stage::Cutover).await;
        assert_eq!(rig.status().reason, "FindingsNotAccepted");
        blind.set_may_inspect(true);
        assert_eq!(rig.rest().await, MovePhase::CutOver);
    }
}

#[tokio::test(start_paused = true)]
async fn a_copy_that_seaweedfs_lists_and_does_not_serve_is_made_anew() {
    let mut rig = Rig::new(MinIO, SeaweedFS);
    rig.source.write_shape(B, "a", "v1,v2");
    assert_eq!((rig.go(Stage::Copy).await, rig.plane.open_blockers()), (MovePhase::InSync, vec![]));
    // Taking a current null version away leaves SeaweedFS with no current one.
    let target = rig.target.clone();
    target.configure(B, |bucket| bucket.versioning = Versioning::Suspended);
    target.write(B, "a", "null");
    target.delete_version(B, "a", "null").unwrap();
    target.configure(B, |bucket| bucket.versioning = Versioning::Enabled);
    assert_eq!(target.get(B, "a"), None);
    assert_eq!((rig.go(Stage::Drain).await, rig.plane.open_blockers()), (MovePhase::Complete, vec![]));
    assert_eq!((target.shape(B, "a"), target.get(B, "a").unwrap().body), ("v1,v2".into(), "v2".into()));
}
