//! Orders of events that are too rare to leave to the simulation.

use std::sync::atomic::{AtomicBool, Ordering};

use super::*;
use crate::api::Flavor;
use crate::api::blocker::Resolution;
use crate::api::decommission::Stage;
use crate::halt::Halt;
use crate::history::Versioning;
use crate::store::ErrorKind;
use crate::store::memory::{EPOCH, Fault, Memory, Op};
use crate::tasks::expiry::SourcePolicies;
use crate::tasks::plane::Plane;

const B: &str = "bucket";

fn start_copy(source: &Memory, target: &Memory) -> Arc<Plane<BucketStatus>> {
    let plane = Plane::new(source);
    let context = plane.context(Halt::default());
    let job = Job {
        spec: DecommissionSpec { stage: Stage::Copy, ..DecommissionSpec::between("old", "new") },
        created: EPOCH,
        status: BucketStatus::new(B, B),
        source: source.store(),
        target: target.store(),
        report: None,
        tiers: Vec::new(),
        moved_buckets: vec![B.into()],
        expiry: Arc::new(SourcePolicies::new(&context, source.store(), Vec::new(), &Default::default())),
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
