//! Runs the move's task as a supervisor would: again after an edit, and under a new Lease after a kill.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use tokio::sync::Notify;
use tokio::task::JoinHandle;

use super::replica::{Network, book, target};
use super::{BUCKET, World};
use crate::api::decommission::{BucketStatus, DecommissionSpec};
use crate::api::switch::Side;
use crate::cancel::Cancellation;
use crate::engine::control::{Context, ControlError, Health, StatusSink};
use crate::engine::deleter::Pool;
use crate::engine::expiry::SourcePolicies;
use crate::engine::moves;
use crate::engine::plane::Plane;
use crate::engine::routing::{Fleet, Gateways};
use crate::sim::scale::Synthetic;
use crate::store::memory::EPOCH;

/// Until another replica takes a Lease over.
const TAKEOVER: Duration = Duration::from_secs(15);

/// What is only published is lost with the process.
struct Status {
    world: Arc<World>,
    plane: Arc<Plane<BucketStatus>>,
    published: parking_lot::Mutex<BucketStatus>,
    lease: Cancellation,
}

#[async_trait]
impl StatusSink<BucketStatus> for Status {
    fn publish(&self, status: BucketStatus, _: Health) {
        let mut published = self.published.lock();
        if (published.phase, &published.message) != (status.phase, &status.message) {
            self.world.note(|| format!("{:?}: {}", status.phase, status.message));
        }
        *published = status;
    }

    async fn save(&self, status: BucketStatus, health: Health) -> Result<(), ControlError> {
        self.lease.check().map_err(|error| ControlError::Unavailable(error.to_string()))?;
        self.publish(status.clone(), health.clone());
        self.plane.save(status, health).await
    }
}

pub struct Operator {
    world: Arc<World>,
    pub plane: Arc<Plane<BucketStatus>>,
    pub on_order: Arc<Notify>,
    /// What each side has beside the clients' keys.
    pub bulk: Option<[Synthetic; 2]>,
    spec: DecommissionSpec,
    /// Of the Lease: its cancellation fires when that is lost.
    context: Context,
    running: Option<(Cancellation, Arc<Status>, JoinHandle<()>)>,
}

impl Operator {
    pub fn new(world: &Arc<World>, spec: DecommissionSpec) -> Self {
        let plane = Plane::new(world.store(Side::Source));
        plane.records.lock().status = BucketStatus::new(BUCKET, BUCKET);
        let context = plane.context(Cancellation::default());
        Self { world: world.clone(), plane, on_order: Arc::default(), bulk: None, spec, context, running: None }
    }

    pub fn status(&self) -> BucketStatus {
        self.running
            .as_ref()
            .map_or_else(|| self.plane.records.lock().status.clone(), |(_, it, _)| it.published.lock().clone())
    }

    pub async fn edit(&mut self, edit: impl FnOnce(&mut DecommissionSpec)) {
        if let Some((cancel, status, task)) = self.running.take() {
            cancel.cancel();
            task.await.expect("the task does not panic");
            self.plane.records.lock().status = status.published.lock().clone();
        }
        edit(&mut self.spec);
        self.world.note(|| format!("the spec has {:?}, and rolls back {:?}", self.spec.stage, self.spec.roll_back));
        self.start();
    }

    /// The task runs on, as a process that was paused would, and finds that it may send nothing more.
    pub async fn kill(&mut self) {
        if let Some((_, status, _)) = self.running.take().filter(|_| self.world.dice.percent(50)) {
            self.plane.records.lock().status = status.published.lock().clone();
        }
        self.context.cancel.cancel();
        tokio::time::sleep(TAKEOVER).await;
        self.context = self.plane.context(Cancellation::default());
        self.context.common.in_doubt.mark();
        self.start();
    }

    fn start(&mut self) {
        let (world, lease) = (&self.world, &self.context.cancel);
        let context = Context { cancel: lease.child(), ..self.context.clone() };
        let sides = [Side::Source, Side::Target];
        let store = |side: Side| match (&self.bulk, world.store(side).store()) {
            (Some(bulk), store) => Arc::new(bulk[side as usize].beside(store)),
            (None, store) => store,
        };
        let [source, to] = sides.map(|side| Pool::new(store(side)).until(context.cancel.clone()));
        let network = Network { world: Arc::downgrade(world), process: lease.clone(), on_order: self.on_order.clone() };
        let gateways = Gateways {
            books: sides.map(|side| book(world, side, "sluice", lease)),
            target: target(),
            regions: Default::default(),
            fleet: Fleet::new(Arc::new(network)),
        };
        let stored = self.plane.records.lock().status.clone();
        let job = moves::Job {
            spec: self.spec.clone(),
            created: EPOCH,
            status: stored.clone(),
            expiry: Arc::new(SourcePolicies::new(&context, source.clone(), Vec::new(), &Default::default())),
            source,
            target: to,
            report: None,
            tiers: Vec::new(),
            moved_buckets: [BUCKET.into()].into(),
            target_names: Default::default(),
            target_has_policy: false,
            buffers: Default::default(),
            gateways: Some(gateways),
        };
        let status = Arc::new(Status {
            world: world.clone(),
            plane: self.plane.clone(),
            published: stored.into(),
            lease: lease.clone(),
        });
        self.running = Some((context.cancel.clone(), status.clone(), tokio::spawn(moves::run(context, job, status))));
    }
}
