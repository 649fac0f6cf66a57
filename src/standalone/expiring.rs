//! Runs the tasks of a file's policies: for one scan, or until it is stopped.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

use super::blockers::BlockerFile;
pub use super::control::IsCurrent;
use super::control::{LocalControl, Room};
use super::folder::{self, Folder};
use super::sink::StatusFile;
use crate::api::blocker::SubjectRef;
use crate::api::policy::PolicySpec;
use crate::api::policy_status::PolicyStatus;
use crate::api::reason::Reason;
use crate::cancel::Cancellation;
use crate::engine::audit::Source;
use crate::engine::control::{Health, State, StatusSink};
use crate::engine::deleter::Pool;
use crate::engine::expiry::{self, Idle, Options};
use crate::engine::safekeeping::Pools;
use crate::engine::supervisor::TaskContext;

const TURNS_AT_ONCE: usize = 8;
const POLL: Duration = Duration::from_millis(100);
/// A task that has had nothing to do for this long is waiting for a person, or for something to fall due.
const REST: Duration = Duration::from_secs(1);

/// What the API server would have given the policy.
#[derive(Serialize, Deserialize)]
struct Applied {
    uid: String,
    generation: i64,
    spec: PolicySpec,
}

pub struct Policy {
    pub name: String,
    applied: Applied,
    blockers: BlockerFile,
    status: Arc<StatusFile<PolicyStatus>>,
}

impl Policy {
    /// A spec that differs from the last run's is a new generation, and one for another bucket is a new policy.
    pub fn apply(folder: &Folder, name: &str, spec: PolicySpec) -> anyhow::Result<Self> {
        let task = folder.of_task(&format!("{name}_{}", spec.bucket))?;
        let before = folder::read::<Applied>(&task.join("policy.json"))?;
        let applied = match before {
            Some(before) => {
                Applied { generation: before.generation + i64::from(before.spec != spec), uid: before.uid, spec }
            }
            None => Applied { uid: uuid::Uuid::new_v4().to_string(), generation: 1, spec },
        };
        folder::write(&task.join("policy.json"), &applied)?;
        let status = folder::read(&task.join("status.json"))?.unwrap_or_default();
        let (blockers, status) = (BlockerFile::of_task(&task), StatusFile::new(task.join("status.json"), status));
        Ok(Self { name: name.to_owned(), applied, blockers, status })
    }

    pub fn bucket(&self) -> &str {
        &self.applied.spec.bucket
    }

    pub fn uid(&self) -> &str {
        &self.applied.uid
    }

    pub fn latest(&self) -> (PolicyStatus, Health) {
        self.status.latest()
    }
}

/// What an operator would wait out, and one run ends at.
pub fn is_held_up(reason: Reason) -> bool {
    use Reason::{ArchiveUnavailable, AuditLogUnavailable, BucketNotFound, HeldByMove};
    matches!(reason, HeldByMove | BucketNotFound | ArchiveUnavailable | AuditLogUnavailable)
}

/// The policies that should run now. A set's come and go with its buckets.
pub type Policies = Vec<Arc<Policy>>;

pub struct Expiry<'a> {
    pub folder: &'a Folder,
    pub store: &'a Pool,
    pub other_pools: &'a Pools,
    /// Whether the file still says what it did when it was read.
    pub is_current: IsCurrent,
    pub keeps_going: bool,
}

struct Started {
    cancel: Cancellation,
    has_ended: bool,
    has_left: bool,
}

impl Expiry<'_> {
    /// Returns once each policy has had its scan or needs a person; or `cancel` has fired, and no request is on its way.
    pub async fn run(&self, mut wanted: watch::Receiver<Policies>, cancel: &Cancellation) -> anyhow::Result<()> {
        let (room, mut buckets) = (Room::for_turns(TURNS_AT_ONCE), BTreeMap::new());
        let (mut started, mut tasks) = (BTreeMap::<String, Started>::new(), FuturesUnordered::new());
        let mut policies = wanted.borrow_and_update().clone();
        let mut outcome = Ok(());
        loop {
            // One that has left and is back starts only once its last task has ended.
            let has_work = |policy: &&Arc<Policy>| !started.contains_key(&policy.name) && cancel.check().is_ok();
            for policy in policies.iter().filter(has_work).cloned().collect::<Vec<_>>() {
                // There is no Lease to lose, so what a task must finish after a stop is always finished.
                let new = || TaskContext { cancel: cancel.clone(), ..TaskContext::under(Cancellation::default()) };
                let task = buckets.entry(policy.bucket().to_owned()).or_insert_with(new).child();
                started.insert(
                    policy.name.clone(),
                    Started { cancel: task.cancel.clone(), has_ended: false, has_left: false },
                );
                let room = room.clone();
                tasks.push(async move { (self.expire(&policy, task, room).await, policy.name.clone()) });
            }
            if tasks.is_empty() && (!self.keeps_going || outcome.is_err() || cancel.check().is_err()) {
                return outcome;
            }
            tokio::select! {
                Some((ended, name)) = tasks.next() => {
                    outcome = outcome.and(ended);
                    started.entry(name).and_modify(|task| task.has_ended = true);
                }
                Ok(()) = wanted.changed() => {
                    policies = wanted.borrow_and_update().clone();
                    let names: BTreeSet<_> = policies.iter().map(|policy| &policy.name).collect();
                    for (_, task) in started.iter_mut().filter(|(name, _)| !names.contains(name)) {
                        task.has_left = true;
                        task.cancel.cancel();
                    }
                }
                () = cancel.wait(), if tasks.is_empty() => {}
            }
            started.retain(|_, task| !(task.has_left && task.has_ended));
        }
    }

    async fn expire(&self, policy: &Policy, task: TaskContext, room: Room) -> anyhow::Result<()> {
        let Policy { name, applied: Applied { uid, generation, spec }, blockers, status: file } = policy;
        if spec.suspend {
            let (status, health) = expiry::idle(spec, &file.latest().0, &Idle::Suspended, jiff::Timestamp::now());
            return Ok(file.save(status, health).await?);
        }
        let subject = SubjectRef { kind: "LifecyclePolicy".into(), name: name.clone(), uid: uid.clone() };
        let control = LocalControl::new(subject, *generation, blockers.clone(), room, self.is_current.clone());
        let context = control.context(self.folder, &task, Source::Lifecycle);
        let request = uuid::Uuid::new_v4().to_string();
        let (_requests, requested_at) = watch::channel(request.clone());
        let (status, store) = (file.latest().0, self.store.clone());
        let options = Options { other_pools: self.other_pools.clone(), ..Options::default() };
        let job = expiry::Job { spec: spec.clone(), status, store, requested_at, options };
        let sweeps = spec.archive.as_ref().is_some_and(|archive| archive.keep_for.is_some());
        let is_done = |status: &PolicyStatus, health: &Health| {
            let is_scanned = status.last_handled_requested_at == request;
            let is_held = health.state == State::Stalled || is_held_up(health.reason);
            let is_idle = control.at_rest().is_some_and(|time| time > REST);
            (is_scanned && health.state == State::Ready && (is_idle || (status.backlog.is_empty() && !sweeps)))
                || (is_held && is_idle)
        };
        let watching = async {
            while task.cancel.sleep(POLL).await.is_ok() {
                if !self.keeps_going && file.read(is_done) {
                    task.cancel.cancel();
                }
            }
        };
        let expiring = async {
            tokio::join!(biased; expiry::run(context, job, file.clone()).boxed(), watching);
        };
        file.drive(expiring).await
    }
}
