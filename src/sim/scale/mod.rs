//! The real tasks over buckets far larger than a test's store could hold, in a cluster where nothing happens.

mod store;

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Instant;

use async_trait::async_trait;
use jiff::Timestamp;
use tokio::sync::watch;

use self::store::BUCKET;
pub use self::store::Synthetic;
use crate::api::blocker::{LifecycleBlocker, SubjectRef};
use crate::api::decommission::{BucketStatus, DecommissionSpec, MovedBucket, Stage};
use crate::api::policy::PolicySpec;
use crate::cancel::Cancellation;
use crate::engine::audit::{Act, Audit, Source};
use crate::engine::control::{Context, Control, ControlError, Fence, Health, State, StatusSink};
use crate::engine::deleter::Pool;
use crate::engine::expiry::{self, SourcePolicies};
use crate::engine::moves;
use crate::store::memory::EPOCH;

/// Counts audit lines, and halts the task once it is Ready.
#[derive(Default)]
struct Still {
    cancel: Cancellation,
    audited: AtomicUsize,
}

#[async_trait]
impl Control for Still {
    fn now(&self) -> Timestamp {
        EPOCH
    }

    async fn fence(&self) -> Result<Fence, ControlError> {
        Ok(Fence::default())
    }

    async fn blockers(&self, _: &SubjectRef) -> Result<Vec<LifecycleBlocker>, ControlError> {
        Ok(Vec::new())
    }

    async fn write_blocker(&self, blocker: &LifecycleBlocker) -> Result<LifecycleBlocker, ControlError> {
        panic!("nothing needs a person: {:?}", blocker.status)
    }

    async fn blockers_changed(&self) {
        std::future::pending().await
    }
}

#[async_trait]
impl<S: Send + 'static> StatusSink<S> for Still {
    fn publish(&self, _: S, health: Health) {
        assert_ne!(health.state, State::Stalled, "{}", health.message);
        if health.state == State::Ready {
            self.cancel.cancel();
        }
    }

    async fn save(&self, status: S, health: Health) -> Result<(), ControlError> {
        self.publish(status, health);
        Ok(())
    }
}

impl Audit for Still {
    fn record(&self, _: &Act<'_>) {
        self.audited.fetch_add(1, Ordering::Relaxed);
    }
}

fn context(cluster: &Arc<Still>) -> Context {
    Context {
        sharing: Default::default(),
        namespace: "default".into(),
        subject: SubjectRef { kind: "Test".into(), name: "large".into(), uid: "uid".into() },
        source: Source::Decommission,
        fence: Fence::default(),
        control: cluster.clone(),
        audit: cluster.clone(),
        cancel: cluster.cancel.clone(),
        common: Default::default(),
    }
}

async fn drain(keys: usize, depth: usize) {
    let (cluster, target) = (Arc::default(), Synthetic::empty("new", keys, depth));
    let (context, source) = (context(&cluster), Arc::new(Synthetic::full("old", keys, depth, Some(&target))));
    let buckets = vec![MovedBucket { name: BUCKET.into(), target_name: None }];
    let job = moves::Job {
        gateways: None,
        spec: DecommissionSpec { stage: Stage::Drain, buckets, ..DecommissionSpec::between("old", "new") },
        created: EPOCH,
        status: BucketStatus::new(BUCKET, BUCKET),
        source: Pool::new(source.clone()),
        target: Pool::new(Arc::new(target.clone())),
        report: None,
        tiers: Vec::new(),
        moved_buckets: [BUCKET.into()].into(),
        target_names: Default::default(),
        expiry: Arc::new(SourcePolicies::new(&context, Pool::new(source.clone()), Vec::new(), &Default::default())),
        target_has_policy: false,
        buffers: crate::engine::bytes::Buffers::default(),
    };
    Box::pin(moves::run(context, job, cluster.clone())).await;
    let all = keys * depth;
    assert_eq!((source.versions(), target.versions(), cluster.audited.load(Ordering::Relaxed)), (0, all, all));
}

#[tokio::test(start_paused = true)]
async fn a_bucket_of_many_pages_is_drained_in_ranges_and_bundles() {
    drain(4000, 3).await;
}

#[tokio::test(start_paused = true)]
async fn a_key_of_100_000_versions_is_drained() {
    drain(1, 100_000).await;
}

/// Returns how many versions are left, and how many audit lines were written.
async fn expire(keys: usize, depth: usize, action: &str) -> (usize, usize) {
    let (cluster, store) = (Arc::default(), Arc::new(Synthetic::full("pool", keys, depth, None)));
    let fields = format!("guard: {{maxVersions: 10000000}}, rules: [{{id: r, filter: {{prefix: ''}}, {action}}}]");
    let (_annotation, requested_at) = watch::channel(String::new());
    let spec = PolicySpec { bucket: BUCKET.into(), ..crate::core::lifecycle::tests::spec(&fields) };
    let job = expiry::Job {
        spec,
        status: Default::default(),
        store: Pool::new(store.clone()),
        requested_at,
        options: Default::default(),
    };
    Box::pin(expiry::run(context(&cluster), job, cluster.clone())).await;
    (store.versions(), cluster.audited.load(Ordering::Relaxed))
}

#[tokio::test(start_paused = true)]
async fn a_key_of_100_000_versions_is_expired() {
    assert_eq!(expire(1, 100_000, "noncurrentVersionExpiration: {newerNoncurrentVersions: 2}").await, (3, 99_997));
}

/// Every key's first version has the same time. The limit leaves no room for those of the first tenth of the keys.
async fn limit_size(keys: usize, depth: usize) {
    let stays = |number: &usize| !number.is_multiple_of(depth) || number / depth >= keys / 10;
    let limit: usize = (0..keys * depth).filter(stays).map(|number| number.to_string().len()).sum();
    let left = expire(keys, depth, &format!("sizeLimit: {{maxSize: {limit}}}")).await;
    assert_eq!(left, (keys * depth - keys / 10, keys / 10));
}

#[tokio::test(start_paused = true)]
async fn a_size_limit_cuts_exactly_among_more_versions_than_it_remembers() {
    limit_size(6000, 3).await;
}

/// `e2e/run bench synthetic` runs this.
#[tokio::test(start_paused = true)]
#[ignore = "a benchmark"]
async fn ten_million_versions_are_drained() {
    measure(drain).await;
}

#[tokio::test(start_paused = true)]
#[ignore = "a benchmark"]
async fn a_size_limit_on_10_million_versions_takes_under_64_mib() {
    assert!(measure(limit_size).await < 64 * 1024);
}

/// Returns the process's peak memory in KiB.
async fn measure(work: impl AsyncFn(usize, usize)) -> u64 {
    let mut kib = 0;
    for keys in [20_000, 200_000, 2_000_000] {
        let began = Instant::now();
        work(keys, 5).await;
        let status = std::fs::read_to_string("/proc/self/status").expect("Linux");
        let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).expect("Linux").trim();
        println!("{} versions: {:.1} s, peak {peak}", keys * 5, began.elapsed().as_secs_f64());
        kib = peak.trim_end_matches(" kB").parse().expect("a number");
    }
    kib
}
