//! Expiry through a stand-in for SeaweedFS's own executor. It is reached over a socket, so the clock runs.

use std::sync::atomic::AtomicUsize;

use super::*;
use crate::engine::executor::grpc::stand_in::StandIn;

const EXPIRE: &str = "expiration: {days: 1}";

fn accepting(actions: &str) -> String {
    format!("allowUnconditionalDelete: true, {}", rule(actions))
}

impl Rig {
    /// Lets what has been written come of age.
    async fn through_seaweedfs(&mut self) -> (StandIn, AbortOnDropHandle<()>) {
        pass("3d").await;
        tokio::time::resume();
        self.store.set_lists_every_key(true);
        let (server, remote, serving) = StandIn::start(&self.store).await;
        self.executor = Some(remote);
        (server, serving)
    }

    async fn reaches(&self, shapes: &str, health: &str) {
        let now = || (self.shapes(), self.plane.records.lock().health.is_some());
        for _ in 0..1200 {
            if now() == (shapes.to_owned(), true) && self.health() == health {
                return;
            }
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
        assert_eq!((&*self.shapes(), &*self.health()), (shapes, health), "{}", self.message());
    }

    fn message(&self) -> String {
        self.plane.records.lock().health.clone().unwrap().message
    }
}

#[tokio::test(start_paused = true)]
async fn seaweedfs_carries_out_each_kind_of_action() {
    let mut rig = Rig::plain();
    rig.write("was-null");
    rig.store.configure(B, |bucket| bucket.versioning = Versioning::Enabled);
    pass("1m").await;
    for (key, shape) in [("current", "v1"), ("deleted", "v1,M,v2,M"), ("lone", "M"), ("was-null", "v2")] {
        rig.store.write_shape(B, key, shape);
    }
    rig.store.start_upload(B, "upload");
    let _server = rig.through_seaweedfs().await;
    let others =
        "noncurrentVersionExpiration: {noncurrentDays: 1}, abortIncompleteMultipartUpload: {daysAfterInitiation: 1}";
    rig.apply(&accepting(&format!("{EXPIRE}, {others}"))).await;
    rig.reaches("current=v1,M was-null=v2,M", "Ready/Active").await;
    assert_eq!(rig.store.open_uploads(B), []);
}

#[tokio::test(start_paused = true)]
async fn seaweedfs_is_asked_only_with_a_filer_and_once_the_race_is_accepted() {
    let mut rig = Rig::plain();
    rig.write("a");
    let _server = rig.through_seaweedfs().await;
    rig.apply(&rule(EXPIRE)).await;
    rig.reaches("a=v", "Stalled/ExecutorUnusable").await;
    assert!(rig.message().contains("allowUnconditionalDelete"));
    rig.stop().await;
    rig.plane.records.lock().health = None;
    rig.store.set_lists_every_key(false);
    rig.apply(&accepting(EXPIRE)).await;
    rig.reaches("a=v", "Stalled/ExecutorUnusable").await;
    assert!(rig.message().contains("spec.changeLog.filers"));
    rig.store.set_lists_every_key(true);
    rig.reaches("", "Ready/Active").await;
}

#[tokio::test(start_paused = true)]
async fn writes_that_overtake_the_orders_stay_readable_and_the_policy_stays_ready() {
    let mut rig = Rig::new(Flavor::SeaweedFS, Versioning::Enabled);
    rig.write("a b c d e");
    let (server, _serving) = rig.through_seaweedfs().await;
    let (store, calls) = (rig.store.clone(), Arc::new(AtomicUsize::new(0)));
    let counted = calls.clone();
    server.set_hook(move |key| {
        store.write(B, key, "new");
        counted.fetch_add(1, Ordering::Relaxed);
        false
    });
    rig.apply(&accepting(EXPIRE)).await;
    let shapes = "a=v,new b=v,new c=v,new d=v,new e=v,new";
    rig.reaches(shapes, "Ready/Active").await;
    pass("3s").await;
    assert_eq!((&*rig.shapes(), &*rig.health(), calls.load(Ordering::Relaxed)), (shapes, "Ready/Active", 5));
}

#[tokio::test(start_paused = true)]
async fn a_policy_is_not_ready_while_every_delete_is_refused() {
    let mut rig = Rig::plain();
    rig.write("a b");
    let (server, _serving) = rig.through_seaweedfs().await;
    server.set_hook(|_| true);
    rig.apply(&accepting(EXPIRE)).await;
    rig.reaches("a=v b=v", "Reconciling/ExecutorRefuses").await;
    assert!(rig.message().contains("key \"a\""));
    server.set_hook(|_| false);
    rig.reaches("", "Ready/Active").await;
}

#[tokio::test(start_paused = true)]
async fn a_policy_is_ready_again_once_nothing_that_was_refused_is_left() {
    let mut rig = Rig::plain();
    rig.write("a");
    let (server, _serving) = rig.through_seaweedfs().await;
    server.set_hook(|_| true);
    rig.apply(&accepting(EXPIRE)).await;
    rig.reaches("a=v", "Reconciling/ExecutorRefuses").await;
    rig.store.delete(B, "a").unwrap();
    rig.reaches("", "Ready/Active").await;
}

#[tokio::test(start_paused = true)]
async fn seaweedfs_is_not_asked_to_keep_a_size_limit() {
    let mut rig = Rig::plain();
    rig.write("a b");
    let _server = rig.through_seaweedfs().await;
    rig.apply(&accepting("sizeLimit: {maxSize: 1}")).await;
    rig.reaches("a=v b=v", "Stalled/ExecutorUnusable").await;
    assert!(rig.message().contains("cannot carry out sizeLimit"));
}
