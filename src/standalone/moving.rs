//! Runs the tasks of one move's buckets, until each has reached its stage or needs a person.

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::{Context as _, bail};
use async_trait::async_trait;
use futures::FutureExt;
use jiff::Timestamp;
use tokio::task::JoinSet;

use super::blockers::BlockerFile;
use super::buckets;
pub use super::control::NAMESPACE;
use super::control::{LocalControl, Room};
use super::folder::{self, Begun, Folder};
pub use super::heartbeat::Lease;
use super::heartbeat::Refusal;
use super::sink::StatusFile;
use crate::api::Span;
use crate::api::blocker::SubjectRef;
use crate::api::decommission::{BucketStatus, DecommissionSpec, DecommissionStatus, MovePhase};
use crate::api::reason::Reason;
use crate::cancel::Cancellation;
use crate::core::migration::claim::{CLAIM_TAG, Claim};
use crate::core::routing::Address;
use crate::engine::audit::Source;
use crate::engine::bytes::Buffers;
use crate::engine::concurrently;
use crate::engine::control::Common;
use crate::engine::control::{Health, State, StatusSink};
use crate::engine::deleter::Pool;
use crate::engine::executor::tags_or_none;
use crate::engine::expiry::{Options, SourcePolicies};
use crate::engine::in_doubt::InDoubtWrites;
use crate::engine::moves::summary::{Summary, some_of, summarize};
use crate::engine::moves::{self, STANDALONE_KIND, is_refilled};
use crate::engine::routing::{Book, Fleet, Gateways};
use crate::engine::supervisor::TaskContext;
use crate::gateway::{Directory, HttpsDialer, PoolSettings};

const BUCKETS_AT_ONCE: usize = 4;
const POLL: Duration = Duration::from_millis(100);
/// Between attempts to get the buckets back, once the heartbeat has lapsed.
const RETRY_GAP: Duration = Duration::from_secs(2);

/// One of the two stores.
#[derive(Clone)]
pub struct End {
    pub store: Pool,
    pub settings: PoolSettings,
}

/// The source and the target, as a gateway in this process finds them.
#[derive(Clone)]
pub struct Ends(pub [End; 2]);

#[async_trait]
impl Directory for Ends {
    async fn pool(&self, name: &str) -> Result<PoolSettings, String> {
        let end = self.0.iter().find(|end| end.store.name() == name);
        end.map(|end| end.settings.clone()).ok_or_else(|| "it is neither --from nor --to".into())
    }

    async fn addresses(&self) -> Vec<Address> {
        self.0.iter().map(End::address).collect()
    }

    fn may_be_down(&self) -> bool {
        false
    }
}

impl End {
    fn address(&self) -> Address {
        Address { pool: self.store.name().to_owned(), endpoint: self.settings.endpoint.clone() }
    }
}

pub struct Move {
    pub folder: Folder,
    pub ends: Ends,
    spec: DecommissionSpec,
    /// Whether a bucket that is at rest is still looked after.
    keeps_going: bool,
    names: Arc<[String]>,
    target_names: Arc<BTreeMap<String, String>>,
    buckets: Vec<Arc<StatusFile<BucketStatus>>>,
    /// Sentences on the buckets that the source's endpoint does not reach.
    left_out: String,
    /// The buckets that have been made on the source while a run over all of them went on.
    newcomers: OnceLock<Vec<String>>,
    started: Timestamp,
    room: Room,
    buffers: Buffers,
    fleet: Arc<Fleet>,
}

impl Move {
    pub async fn new(
        folder: Folder,
        ends: Ends,
        mut spec: DecommissionSpec,
        keeps_going: bool,
    ) -> anyhow::Result<Arc<Self>> {
        let (starting, left_out) = buckets::starting(&folder, &*ends.0[0].store, &spec).await?;
        let names: Arc<[_]> = starting.iter().map(|bucket| bucket.name.clone()).collect();
        let target_names =
            Arc::new(starting.iter().map(|bucket| (bucket.name.clone(), bucket.target_name.clone())).collect());
        if let Some(name) = spec.roll_back.iter().find(|name| !names.contains(name)) {
            bail!("--roll-back names {name:?}, which is not a bucket of this move");
        }
        let stored = |status: BucketStatus| {
            let path = folder.status_of(&status.name)?;
            folder::write(&path, &status).map(|()| StatusFile::new(path, status))
        };
        let buckets = starting.into_iter().map(stored).collect::<anyhow::Result<_>>()?;
        if !keeps_going {
            spec.catch_up_interval = Span::from_secs(0);
        }
        let (room, fleet) = (Room::for_buckets(BUCKETS_AT_ONCE), Fleet::new(Arc::new(HttpsDialer::default())));
        let (started, (buffers, newcomers)) = (Timestamp::now(), Default::default());
        Ok(Arc::new(Self {
            folder,
            ends,
            spec,
            keeps_going,
            names,
            target_names,
            buckets,
            left_out,
            newcomers,
            started,
            room,
            buffers,
            fleet,
        }))
    }

    pub fn summary(&self) -> (DecommissionStatus, Summary) {
        let buckets = self.buckets.iter().map(|bucket| bucket.latest().0).collect();
        let mut status = DecommissionStatus { buckets, ..DecommissionStatus::default() };
        let mut summary = summarize(&self.spec, 0, &mut status);
        if let Some(names) = self.newcomers.get().filter(|_| summary.health.state == State::Ready) {
            let names = some_of(&names.iter().map(String::as_str).collect::<Vec<_>>());
            let message = format!("Made on the source since this run began: {names}. Run again to take them in.");
            let health = Health::new(State::Stalled, Reason::Pending, message);
            summary = Summary { health: health.clone(), copied: health.clone(), drained: health };
        }
        summary.health.message += &self.left_out;
        (status, summary)
    }

    /// Each bucket's name on the target, and the LifecyclePolicy that its rules come to, if it needs one.
    pub fn lifecycle_policies(&self) -> Vec<(String, String)> {
        let one =
            |status: &BucketStatus, _: &Health| Some((status.target_name.clone(), status.lifecycle_policy.clone()?));
        self.buckets.iter().filter_map(|bucket| bucket.read(one)).collect()
    }

    pub fn has_bucket(&self, name: &str) -> bool {
        self.names.iter().any(|own| own == name)
    }

    pub fn books(&self, lease: &Cancellation) -> [Book; 2] {
        let [from, to] = &self.ends.0;
        let store = |end: &End| end.store.until(lease.clone());
        [
            Book::of_source(store(from), from.settings.route_bucket.as_deref()),
            Book::of_target(store(to), to.settings.route_bucket.as_deref(), NAMESPACE, from.store.name()),
        ]
    }

    /// `None` for a plan of a move that has not begun, which only reads.
    pub async fn lease(&self, will_write: bool) -> anyhow::Result<Option<Lease>> {
        let source = &*self.ends.0[0].store;
        if !will_write {
            let tags =
                concurrently(0..self.names.len(), source.concurrency(), |at| tags_or_none(source, &self.names[at]));
            if !tags.await.iter().flatten().any(|tags| tags.contains_key(CLAIM_TAG)) {
                return Ok(None);
            }
        }
        let lease = self.acquire().await?;
        self.folder.begin(&Begun { route_bucket: self.ends.0[0].settings.route_bucket.clone() })?;
        Ok(Some(lease))
    }

    async fn acquire(&self) -> Result<Lease, Refusal> {
        Lease::acquire(&self.books(&Cancellation::default())[0], &self.folder.seat, &self.names).await
    }

    /// Returns once nothing is left to do, or `stop` has fired and no request is on its way.
    pub async fn run(self: &Arc<Self>, lease: Option<Lease>, stop: &Cancellation) -> anyhow::Result<()> {
        let Some(mut lease) = lease else { return self.work(None, &[], stop).await };
        loop {
            let doubts: Vec<_> = self.names.iter().map(|_| InDoubtWrites::default()).collect();
            doubts.iter().filter(|_| lease.was_taken_over).for_each(InDoubtWrites::mark);
            let outcome = self.work(Some(&lease), &doubts, stop).await;
            if lease.held.check().is_ok() || stop.check().is_err() {
                lease.release(self.in_doubt(&doubts)).await;
                return outcome;
            }
            self.show_all("The heartbeat could not be written to the source in time. The move goes on once it can.");
            lease = loop {
                match stop.race(self.acquire()).await {
                    Ok(Err(Refusal::Store(error))) if error.is_transient() => drop(stop.sleep(RETRY_GAP).await),
                    Ok(acquired) => break acquired?,
                    Err(_) => return Ok(()),
                }
            };
        }
    }

    /// The buckets where a write may still land.
    fn in_doubt(&self, doubts: &[InDoubtWrites]) -> Vec<String> {
        let [from, to] = self.ends.0.each_ref().map(|end| end.store.capabilities().write_timeout);
        let name_if_so = |(bucket, doubt): (&Arc<StatusFile<BucketStatus>>, &InDoubtWrites)| {
            bucket.read(|status, _| {
                let longest = Duration::from_secs(status.write_lifetime_seconds.unwrap_or_default().into());
                doubt.within(longest.max(from).max(to)).then(|| status.name.clone())
            })
        };
        self.buckets.iter().zip(doubts).filter_map(name_if_so).collect()
    }

    fn show_all(&self, message: &str) {
        for bucket in &self.buckets {
            let (mut status, health) = (bucket.latest().0, Health::new(State::Reconciling, Reason::Retrying, message));
            if status.phase != MovePhase::Complete {
                status.set_health(&health);
                bucket.publish(status, health);
            }
        }
    }

    async fn work(
        self: &Arc<Self>,
        lease: Option<&Lease>,
        doubts: &[InDoubtWrites],
        stop: &Cancellation,
    ) -> anyhow::Result<()> {
        let held = lease.map(|lease| lease.held.clone()).unwrap_or_default();
        let (cancel, mut due) = (held.child(), Vec::from_iter(0..self.buckets.len()));
        let working = async {
            while !due.is_empty() {
                let mut tasks = JoinSet::new();
                for index in due {
                    let in_doubt = doubts.get(index).cloned().unwrap_or_default();
                    let common = Common { in_doubt, ..Common::default() };
                    let task = TaskContext { cancel: cancel.child(), common, ..TaskContext::under(held.clone()) };
                    tasks.spawn(self.clone().move_bucket(index, task, lease.is_some()));
                }
                let mut outcome = Ok(());
                while let Some(ended) = tasks.join_next().await {
                    outcome =
                        outcome.and(ended.map_err(anyhow::Error::from).flatten()).inspect_err(|_| cancel.cancel());
                }
                outcome?;
                let Ok(refilled) = cancel.race(self.reopen_refilled()).await else { break };
                due = refilled?;
            }
            cancel.race(self.look_for_newcomers()).await.unwrap_or(Ok(()))
        };
        let stopping = stop.wait().then(|()| {
            cancel.cancel();
            std::future::pending()
        });
        tokio::select! {
            outcome = working => outcome,
            outcome = stopping => outcome,
        }
    }

    async fn look_for_newcomers(&self) -> anyhow::Result<()> {
        if self.spec.all_buckets {
            let mut names = self.ends.0[0].store.bucket_names().await.context("cannot list the source's buckets")?;
            names.retain(|name| !self.has_bucket(name));
            if !names.is_empty() {
                drop(self.newcomers.set(names));
            }
        }
        Ok(())
    }

    /// Complete means that the source is empty now, and not that it once was.
    async fn reopen_refilled(&self) -> anyhow::Result<Vec<usize>> {
        let source = &*self.ends.0[0].store;
        let is_complete = |at: &usize| self.buckets[*at].read(|status, _| status.phase == MovePhase::Complete);
        let complete: Vec<_> = (0..self.buckets.len()).filter(is_complete).collect();
        let looks =
            concurrently(complete.clone(), source.concurrency(), |at| is_refilled(source, &self.names[at])).await;
        let mut refilled = Vec::new();
        for (at, look) in complete.into_iter().zip(looks) {
            if look.context("cannot look at the source once more")? {
                let mut status = self.buckets[at].latest().0;
                status.reopen();
                self.buckets[at].save(status.clone(), status.health()).await?;
                refilled.push(at);
            }
        }
        Ok(refilled)
    }

    async fn move_bucket(self: Arc<Self>, index: usize, task: TaskContext, may_write: bool) -> anyhow::Result<()> {
        let (file, Folder { identity, .. }) = (&self.buckets[index], &self.folder);
        let subject = SubjectRef { kind: STANDALONE_KIND.into(), name: "move".into(), uid: identity.uid.clone() };
        let blockers = BlockerFile::of_task(&self.folder.of_task(&self.names[index])?);
        // Each run is a new generation, so that Plan counts again.
        let generation = self.started.as_millisecond();
        let control = LocalControl::new(subject, generation, blockers, self.room.clone(), Arc::new(|| true));
        let context = control.context(&self.folder, &task, Source::Decommission);
        let [source, target] = self.ends.0.each_ref().map(|end| end.store.until(task.cancel.clone()));
        let gateways = may_write.then(|| Gateways {
            books: self.books(&task.lease),
            target: self.ends.0[1].address(),
            regions: self.ends.0.each_ref().map(|end| end.settings.region.clone()),
            fleet: self.fleet.clone(),
        });
        let job = moves::Job {
            spec: self.spec.clone(),
            created: identity.created,
            status: file.latest().0,
            expiry: Arc::new(SourcePolicies::new(&context, source.clone(), Vec::new(), &Options::default())),
            report: self.spec.report.is_some().then(|| target.clone()),
            source,
            target,
            tiers: Vec::new(),
            moved_buckets: self.names.clone(),
            target_names: self.target_names.clone(),
            target_has_policy: false,
            buffers: self.buffers.clone(),
            gateways,
        };
        // It runs in the move's own task, so it never looks between the end of a step and that step's status.
        let watching = async {
            while task.cancel.sleep(POLL).await.is_ok() {
                if control.at_rest().is_some() && file.read(|status, _| self.is_done(status)) {
                    task.cancel.cancel();
                }
            }
        };
        let moving = async {
            tokio::join!(biased; moves::run(context, job, file.clone()).boxed(), watching);
        };
        file.drive(moving).await
    }

    fn is_done(&self, status: &BucketStatus) -> bool {
        let has_caught_up = status.phase != MovePhase::InSync
            || status.switch.is_some()
            || status.last_pass.as_ref().is_some_and(|pass| pass.completion_time >= self.started);
        let Health { state, reason, .. } = status.health();
        match state {
            _ if self.keeps_going => status.phase == MovePhase::Complete,
            State::Ready => has_caught_up,
            State::Stalled => true,
            // Time cures neither: this run has no gateway.
            State::Reconciling => matches!(reason, Reason::UnfinishedUploads | Reason::WaitingForGateway),
        }
    }

    /// The id of each bucket's move, with its name on the source and on the target.
    pub fn claims(&self) -> Vec<(String, [String; 2])> {
        let claim = |status: &BucketStatus, _: &Health| {
            let id = Claim::parse(status.claim.as_deref()?)?.id;
            Some((id, [status.name.clone(), status.target_name.clone()]))
        };
        self.buckets.iter().filter_map(|bucket| bucket.read(claim)).collect()
    }

    /// For a bucket whose claims are released: the next move of it begins anew.
    pub fn forget(&self, bucket: &str) -> anyhow::Result<()> {
        Ok(std::fs::remove_dir_all(self.folder.of_task(bucket)?)?)
    }
}
