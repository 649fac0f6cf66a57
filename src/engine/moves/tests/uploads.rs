//! Large multipart versions: what a later attempt takes over from an earlier one.

use std::sync::atomic::AtomicUsize;

use bytes::Bytes;

use super::*;
use crate::store::memory::Phase;

const PARTS: usize = 13;

/// A move that was stopped once ten parts had arrived.
async fn stopped_at_ten_parts() -> Rig {
    let mut rig = Rig::new(MinIO, SeaweedFS);
    write(&rig, 0);
    let sent = AtomicUsize::new(0);
    rig.source.set_hook(move |call| match (call.phase, call.op) {
        (Phase::Before, Op::Read) if sent.fetch_add(1, Ordering::Relaxed) >= 10 => Fault::Delay(IDLE),
        _ => Fault::None,
    });
    assert_eq!((rig.go(Stage::Copy).await, rig.target.calls(Op::PutPart)), (MovePhase::Copying, 10));
    rig.source.clear_hooks();
    rig
}

fn write(rig: &Rig, seed: u8) {
    let parts: Vec<Bytes> = (0..PARTS as u8).map(|number| vec![seed + number; 5 << 20].into()).collect();
    rig.source.write_with(B, "large", &parts, Default::default()).unwrap();
}

fn is_copied(rig: &Rig) -> bool {
    let etags = |store: &Memory| store.entries(B, "large").into_iter().map(|it| it.entry.etag).collect::<Vec<_>>();
    etags(&rig.source) == etags(&rig.target)
        && rig.target.open_uploads(B).is_empty()
        && rig.status().uploading.is_empty()
}

#[tokio::test(start_paused = true)]
async fn a_stopped_upload_goes_on_from_its_parts() {
    let mut rig = stopped_at_ten_parts().await;
    assert_eq!(rig.go(Stage::Copy).await, MovePhase::InSync);
    assert_eq!((rig.target.calls(Op::CreateUpload), rig.target.calls(Op::PutPart), is_copied(&rig)), (1, PARTS, true));
}

#[tokio::test(start_paused = true)]
async fn the_parts_of_a_version_that_has_gone_are_not_used_and_do_not_stay() {
    let mut rig = stopped_at_ten_parts().await;
    rig.source.delete_version(B, "large", &rig.source.entries(B, "large")[0].entry.id).unwrap();
    write(&rig, 100);
    assert_eq!(rig.go(Stage::Copy).await, MovePhase::InSync);
    assert_eq!((rig.target.calls(Op::PutPart), is_copied(&rig)), (10 + PARTS, true));
}

#[tokio::test(start_paused = true)]
async fn a_part_that_is_not_the_sources_is_sent_again() {
    let mut rig = stopped_at_ten_parts().await;
    let (store, upload) = (rig.target.store(), rig.target.open_uploads(B).remove(0));
    let other = crate::store::Body::new(crate::store::Content::Whole(vec![255; 5 << 20].into()), None);
    store.put_part(&store.bucket(B).await.unwrap(), &upload, 2, other).await.unwrap();
    assert_eq!((rig.go(Stage::Copy).await, is_copied(&rig)), (MovePhase::InSync, true));
}

#[tokio::test(start_paused = true)]
async fn an_upload_whose_completion_may_still_land_is_aborted_and_begun_anew() {
    let mut rig = Rig::new(MinIO, SeaweedFS);
    write(&rig, 0);
    let first = AtomicBool::new(true);
    rig.target.set_hook(move |call| match call.op == Op::CompleteUpload && first.swap(false, Ordering::Relaxed) {
        true => Fault::LoseRequest,
        false => Fault::None,
    });
    assert_eq!(rig.go(Stage::Copy).await, MovePhase::InSync);
    assert_eq!((rig.target.calls(Op::CreateUpload), rig.target.calls(Op::AbortUpload), is_copied(&rig)), (2, 1, true));
}
