//! The real task over the in-memory store and a cluster in memory, on a paused clock.

mod blockers;
mod first;
mod guard;
mod log;
mod races;
mod remote;
mod retention;
mod safekeeping;
mod safeties;
mod schedule;
mod undeletes;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use async_trait::async_trait;
use jiff::Timestamp;
use kube::ResourceExt;
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;

use super::*;
use crate::api::blocker::{BlockerReason, LifecycleBlocker, Resolution, Stream};
use crate::api::policy_status::Mode;
use crate::api::{Flavor, Span};
use crate::cancel::Cancellation;
use crate::core::history::{Attributes, Versioning};
use crate::engine::TaskError;
use crate::engine::deleter::{FenceCheck, Pool};
use crate::engine::expiry_first::ExpiryFirst;
use crate::engine::plane::Plane;
use crate::store::memory::{self, Fault, Memory, Op};
use crate::store::{ChangeLog, ErrorKind};

const B: &str = "bucket";

/// A fence that lets everything through.
struct Open;

#[async_trait]
impl FenceCheck for Open {
    async fn check_fence(&self) -> Result<(), TaskError> {
        Ok(())
    }
}

struct Rig {
    store: Memory,
    plane: Arc<Plane<PolicyStatus>>,
    spec: PolicySpec,
    log: Option<Arc<dyn ChangeLog>>,
    executor: Option<Remote>,
    other_pools: Pools,
    requests: watch::Sender<String>,
    /// It ends with the rig, or it would run on through the days that the next case lets pass.
    task: Option<(Cancellation, AbortOnDropHandle<()>)>,
}

async fn pass(time: &str) {
    tokio::time::sleep(time.parse::<Span>().unwrap().duration()).await;
}

/// One rule with these actions, for the whole bucket.
fn rule(actions: &str) -> String {
    format!("rules: [{{id: r, filter: {{prefix: ''}}, {actions}}}]")
}

fn tagged(name: &str) -> impl FnOnce(&mut Attributes) {
    move |attributes| drop(attributes.tags.insert(name.to_owned(), "yes".to_owned()))
}

impl Rig {
    fn new(flavor: Flavor, versioning: Versioning) -> Self {
        let rig = Self::bare(flavor);
        rig.store.make_bucket(B, versioning);
        rig
    }

    fn bare(flavor: Flavor) -> Self {
        let store = Memory::new("pool", flavor);
        let plane = Plane::new(&store);
        Self {
            store,
            plane,
            spec: PolicySpec::default(),
            log: None,
            executor: None,
            other_pools: Pools::new(),
            requests: watch::Sender::default(),
            task: None,
        }
    }

    /// A bucket from which expired objects simply vanish.
    fn plain() -> Self {
        Self::new(Flavor::SeaweedFS, Versioning::Unversioned)
    }

    /// Creates or edits the policy, and lets it run for a moment.
    async fn apply(&mut self, fields: &str) {
        self.stop().await;
        self.spec = crate::core::lifecycle::tests::spec(fields);
        self.plane.records.lock().generation += 1;
        self.start().await;
    }

    async fn start(&mut self) {
        let cancel = Cancellation::default();
        let change_log = self.log.clone().map(|log| Logged { log, cursors: self.plane.clone() });
        let job = Job {
            spec: self.spec.clone(),
            status: self.status(),
            store: Pool::new(self.store.store()),
            requested_at: self.requests.subscribe(),
            options: Options { executor: self.executor.clone(), change_log, other_pools: self.other_pools.clone() },
        };
        let task = tokio::spawn(run(self.plane.context(cancel.clone()), job, self.plane.clone()));
        self.task = Some((cancel, AbortOnDropHandle::new(task)));
        tokio::time::sleep(Duration::from_millis(10)).await;
    }

    async fn stop(&mut self) {
        if let Some((cancel, task)) = self.task.take() {
            cancel.cancel();
            task.await.unwrap();
        }
    }

    async fn restart(&mut self) {
        self.stop().await;
        self.start().await;
    }

    /// Asks for a scan, and gives the status after it.
    async fn scan(&self) -> PolicyStatus {
        let request = self.store.time().to_string();
        self.requests.send_replace(request.clone());
        pass("3s").await;
        assert_eq!(self.status().last_handled_requested_at, request);
        self.status()
    }

    /// Kills the task with no last word, and starts another.
    async fn crash(&mut self) {
        let (_, task) = self.task.take().unwrap();
        task.abort();
        assert!(task.await.unwrap_err().is_cancelled());
        self.start().await;
    }

    fn write(&self, keys: &str) {
        keys.split(' ').for_each(|key| drop(self.store.write(B, key, "v")));
    }

    fn fill(&self, count: usize) {
        (0..count).for_each(|number| self.write(&format!("k{number:05}")));
    }

    fn edit(&self, key: &str, change: impl FnOnce(&mut Attributes)) {
        self.store.edit(B, key, &self.store.get(B, key).unwrap().entry.id, change).unwrap();
    }

    /// Makes the deletes of these keys fail.
    fn refuse(&self, keys: &'static str, kind: ErrorKind) {
        self.store.set_hook(move |call| {
            let refused = call.op.is_write() && keys.split(' ').any(|key| key == call.key);
            if refused { Fault::Fail(kind) } else { Fault::None }
        });
    }

    fn keys(&self) -> String {
        self.store.contents(B).into_keys().collect::<Vec<_>>().join(" ")
    }

    /// Such as `a=v1,M b=v1`.
    fn shapes(&self) -> String {
        let shapes = self.store.contents(B).into_keys().map(|key| format!("{key}={}", self.store.shape(B, &key)));
        shapes.collect::<Vec<_>>().join(" ")
    }

    fn listings(&self) -> usize {
        self.store.calls(Op::List)
    }

    fn status(&self) -> PolicyStatus {
        self.plane.records.lock().status.clone()
    }

    fn modes(&self) -> Vec<(Mode, Option<DegradedReason>)> {
        self.status().actions.iter().map(|action| (action.mode, action.degraded_reason)).collect()
    }

    /// Such as `Ready/Active`.
    fn health(&self) -> String {
        let health = self.plane.records.lock().health.clone().unwrap();
        format!("{:?}/{}", health.state, health.reason)
    }

    fn open_blockers(&self) -> Vec<LifecycleBlocker> {
        self.plane.open_blockers()
    }

    fn blocker(&self) -> LifecycleBlocker {
        let [blocker] = self.open_blockers().try_into().unwrap();
        blocker
    }

    async fn answer(&self, blocker: &LifecycleBlocker, resolution: Resolution) {
        self.plane.answer(blocker, resolution);
        pass("3s").await;
    }

    /// Does what a move does before it copies, under policies whose tasks have not run. Returns how many entries were due.
    async fn expire_first(&self, policies: &[String]) -> usize {
        let (context, store) = (self.plane.context(Cancellation::default()), Pool::new(self.store.store()));
        let source = |fields: &String| SourcePolicy {
            subject: context.subject.clone(),
            generation: 1,
            spec: crate::core::lifecycle::tests::spec(fields),
            status: PolicyStatus::default(),
        };
        let first =
            SourcePolicies::new(&context, store.clone(), policies.iter().map(source).collect(), &Options::default());
        let bucket = store.bucket(B).await.unwrap();
        first.prepare(&bucket).await.unwrap();
        let page = store.list(&bucket, &Default::default()).await.unwrap();
        let due = first.due(&bucket, &page.histories).await.unwrap();
        assert_eq!(first.expire(&bucket, &due, &Open).await.unwrap().len(), due.len());
        due.len()
    }

    async fn following(versioning: Versioning, fields: &str) -> Self {
        let mut rig = Self::new(Flavor::SeaweedFS, versioning);
        rig.use_filers(&["f1", "f2"], None);
        rig.apply(fields).await;
        pass("3s").await;
        rig
    }

    fn use_filers(&mut self, filers: &[&str], retention: Option<&str>) {
        self.log = Some(self.store.change_log(filers, retention.map(|time| time.parse::<Span>().unwrap().duration())));
    }

    fn bookmark(&self) -> serde_json::Value {
        serde_json::from_str(self.plane.records.lock().bookmark.as_ref().unwrap()).unwrap()
    }

    fn cursor(&self, filer: &str, delay: &str) -> Timestamp {
        let bookmark = self.bookmark();
        let mut cursors = bookmark["cursors"].as_array().unwrap().iter();
        let cursor = cursors.find(|cursor| cursor["filer"] == filer && cursor["delay"] == delay).unwrap();
        cursor["position"].as_str().unwrap().parse().unwrap()
    }

    fn load(&self, name: &str, count: usize) {
        (0..count).for_each(|number| self.write(&format!("{name}/{number}")));
    }

    fn state(&self) -> (usize, String) {
        (self.store.contents(B).len(), self.health())
    }

    /// Does `deed` once, just before the store acts on the first such call.
    fn before(&self, op: Op, deed: impl Fn(&Memory) + Send + Sync + 'static) {
        let (store, done) = (self.store.clone(), AtomicBool::new(false));
        self.store.set_hook(move |call| {
            if call.op == op && !done.swap(true, Ordering::Relaxed) {
                deed(&store);
            }
            Fault::None
        });
    }

    async fn with_due(flavor: Flavor, versioning: Versioning, shape: &str) -> Self {
        let rig = Self::new(flavor, versioning);
        rig.store.write_shape(B, "a", shape);
        pass("3d").await;
        rig
    }

    /// Each key is a tagged version of this size under `top`, and due.
    async fn with_covered(flavor: Flavor, keys: &str, size: usize, top: &str) -> Self {
        let rig = Self::new(flavor, Versioning::Enabled);
        for key in keys.split(' ') {
            rig.store.write(B, key, "x".repeat(size));
            rig.edit(key, tagged("kind"));
        }
        pass("1m").await;
        keys.split(' ').for_each(|key| rig.store.write_shape(B, key, top));
        pass("3d").await;
        rig
    }
}
