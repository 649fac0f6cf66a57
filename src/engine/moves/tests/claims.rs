//! Claims: what others do to the two buckets while a move is claiming them.

use std::sync::atomic::AtomicUsize;

use super::*;
use crate::core::history::Tags;
use crate::core::migration::claim::CLAIM_TAG;
use crate::core::routing::protocol::{Order, Report};
use crate::core::routing::registration::Registration;
use crate::engine::routing::{Book, Dialer, Fleet, Silence};
use crate::store::memory::Phase;

struct NoReplicas;

#[async_trait::async_trait]
impl Dialer for NoReplicas {
    async fn call(&self, _: &Registration, _: &Order, _: Duration) -> Result<Report, Silence> {
        Err(Silence::Dead)
    }
}

/// An operator's move, in which one side gets these tags during the slow look for heartbeats that precedes its claim.
async fn tagged_meanwhile(side: usize, tags: Tags) -> Rig {
    let rig = Rig::new(MinIO, MinIO);
    rig.source.write(B, "a", "v1");
    let looks = AtomicUsize::new(0);
    rig.source.set_hook(move |call| {
        let is_look = call.phase == Phase::Before && call.key.ends_with("heartbeats/");
        match is_look && looks.fetch_add(1, Ordering::Relaxed) == side {
            true => Fault::Delay(Duration::from_secs(10)),
            false => Fault::None,
        }
    });
    let (context, job) = rig.job(Stage::Copy);
    let books = [Book::of_source(job.source.clone(), None), Book::of_target(job.target.clone(), None, "ns", "old")];
    let (target, regions) = Default::default();
    let gateways = Some(Gateways { books, target, regions, fleet: Fleet::new(Arc::new(NoReplicas)) });
    tokio::spawn(run(context, Job { gateways, ..job }, rig.plane.clone()));
    sleep(Duration::from_secs(5)).await;
    let store = [&rig.source, &rig.target][side];
    assert_eq!(store.tags_of(B), Tags::new());
    store.set_tags_of(B, tags);
    rig.rest().await;
    rig
}

#[tokio::test(start_paused = true)]
async fn a_tag_that_is_set_while_a_claim_waits_is_kept() {
    for side in 0..2 {
        let rig = tagged_meanwhile(side, [("team".into(), "web".into())].into()).await;
        let tags = [&rig.source, &rig.target][side].tags_of(B);
        assert_eq!(rig.status().phase, MovePhase::InSync);
        assert_eq!(Vec::from_iter(tags.keys()), [CLAIM_TAG, "team"]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_bucket_that_another_move_takes_while_a_claim_waits_is_left_to_it() {
    for (side, claim) in ["other:source:copying", "other:target:copying"].into_iter().enumerate() {
        let theirs = Tags::from([(CLAIM_TAG.into(), claim.into())]);
        let rig = tagged_meanwhile(side, theirs.clone()).await;
        let tags = [&rig.source, &rig.target].map(|store| store.tags_of(B));
        assert_eq!([&tags[side], &tags[1 - side]], [&theirs, &Tags::new()]);
        assert_eq!((rig.status().reason.as_str(), shapes(&rig.target)), ("BucketInAnotherMove", String::new()));
    }
}
