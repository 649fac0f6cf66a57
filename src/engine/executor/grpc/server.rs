//! The `LifecycleDelete` server. It trusts no caller's verdict: it reads the policy itself, and runs the local executor.
//!
//! Calls for one policy that arrive together become one batch, so they share the re-read and the delete request.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use jiff::Timestamp;
use parking_lot::Mutex;
use tokio::net::TcpListener;
use tokio::sync::{Semaphore, oneshot};
use tonic::transport::server::TcpIncoming;
use tonic::transport::{Server, ServerTlsConfig};
use tonic::{Request, Response, Status};

use super::pb::seaweed_s3_lifecycle_internal_server::{SeaweedS3LifecycleInternal, SeaweedS3LifecycleInternalServer};
use super::wire::{self, PolicyRef};
use super::{MAX_MESSAGE_BYTES, Tls, TransportError, pb};
use crate::api::PolicyVersion;
use crate::api::blocker::LifecycleBlocker;
use crate::api::policy::PolicySpec;
use crate::api::policy_status::PolicyStatus;
use crate::cancel::Cancellation;
use crate::core::lifecycle::{ActionKind, Permits, Policy};
use crate::engine::audit::{Audit, Source};
use crate::engine::deleter::{FenceCheck, Pool, Principal};
use crate::engine::executor::{
    Batch, Executor, Interruption, Local, Marks, Noop, Order, Outcome, Ranking, Target, Undeletes,
};
use crate::engine::{FenceError, TaskError};
use crate::store::{MAX_BATCH, Store, StoreError};

/// How long a batch waits for more calls to join it.
const LINGER: Duration = Duration::from_millis(20);
/// How often a batch looks whether its callers are still there.
const HANG_UP_POLL: Duration = Duration::from_millis(100);
const MAX_CALLS: usize = 16 * MAX_BATCH;
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// Between pings, and for the answer to one: a caller that vanished is noticed within twice this.
const KEEPALIVE: Duration = Duration::from_secs(4);
/// For how long the server may go on sending after its caller has lost it.
pub(super) const HANG_UP_LIMIT: Duration = KEEPALIVE.saturating_mul(2).saturating_add(HANG_UP_POLL);

/// A policy as the API server has it now.
#[derive(Clone)]
pub struct Grant {
    pub uid: String,
    pub generation: i64,
    pub spec: PolicySpec,
    pub status: PolicyStatus,
    /// With the quarantines whose blocker was deleted.
    pub blockers: Vec<LifecycleBlocker>,
    /// Every policy that names the bucket, and the pool's uid.
    pub fence: (Vec<PolicyVersion>, String),
}

impl Grant {
    /// The actions that the guard lets delete now. It does not count uploads, so their clearance never lapses.
    fn allowed(&self, whole: &Policy, cutover: Option<Timestamp>, now: Timestamp) -> Policy {
        let permits = Permits::of(&self.spec, &self.status, cutover);
        let held: BTreeSet<_> = self.blockers.iter().filter_map(|it| it.held_rule(self.generation)).collect();
        whole.only(|action| {
            permits.cleared.contains(&action.hash)
                && !held.contains(action.hash.to_string().as_str())
                && (action.kind == ActionKind::AbortMultipartUpload || !permits.has_lapsed(action.hash, now))
        })
    }

    fn sets_aside(&self, key: &str) -> bool {
        self.blockers.iter().any(|blocker| blocker.held_key() == Some(key))
    }
}

/// All that the server knows of the cluster. An error is a transient error, in words.
#[async_trait]
pub trait Authority: Send + Sync {
    /// The namespace and name of the one pool that is served.
    fn pool(&self) -> (&str, &str);

    async fn store(&self) -> Result<Pool, String>;

    /// Read from the API server, never from a cache.
    async fn policy(&self, name: &str) -> Result<Option<Grant>, String>;
}

/// Serves until `stop` ends, and then until the calls under way are answered.
pub async fn serve(
    listener: TcpListener,
    tls: Option<&Tls>,
    authority: Arc<dyn Authority>,
    audit: Arc<dyn Audit>,
    stop: impl Future<Output = ()>,
) -> Result<(), TransportError> {
    let mut server = Server::builder()
        .max_concurrent_streams(u32::try_from(MAX_CALLS).ok())
        .http2_keepalive_interval(Some(KEEPALIVE))
        .http2_keepalive_timeout(Some(KEEPALIVE));
    if let Some((identity, ca)) = tls.map(Tls::parts) {
        let tls = ServerTlsConfig::new().identity(identity).client_ca_root(ca).timeout(HANDSHAKE_TIMEOUT);
        server = server.tls_config(tls)?;
    }
    let (reporter, health) = tonic_health::server::health_reporter();
    reporter.set_serving::<SeaweedS3LifecycleInternalServer<Service>>().await;
    let reflection = || {
        tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(pb::DESCRIPTORS)
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
    };
    let broken = |error: tonic_reflection::server::Error| TransportError(error.to_string());
    let desk = Desk {
        authority,
        audit,
        queues: Mutex::default(),
        rankings: Mutex::default(),
        buckets: Mutex::default(),
        calls: Semaphore::new(MAX_CALLS),
    };
    let service = SeaweedS3LifecycleInternalServer::new(Service(Arc::new(desk)));
    let router = server
        .add_service(health)
        .add_service(reflection().build_v1().map_err(broken)?)
        .add_service(reflection().build_v1alpha().map_err(broken)?)
        .add_service(service.max_decoding_message_size(MAX_MESSAGE_BYTES));
    Ok(router.serve_with_incoming_shutdown(TcpIncoming::from(listener).with_nodelay(Some(true)), stop).await?)
}

struct Service(Arc<Desk>);

#[async_trait]
impl SeaweedS3LifecycleInternal for Service {
    async fn lifecycle_delete(
        &self,
        request: Request<pb::LifecycleDeleteRequest>,
    ) -> Result<Response<pb::LifecycleDeleteResponse>, Status> {
        let outcome = match wire::order(request.into_inner()) {
            Ok((policy, order)) => self.0.clone().take(policy, order).await,
            Err(problem) => Outcome::refused(format!("malformed request: {problem}")),
        };
        Ok(Response::new(wire::response(&outcome)))
    }
}

struct Call {
    order: Order,
    reply: oneshot::Sender<Outcome>,
}

#[derive(Default)]
struct BucketState {
    undeletes: Arc<Undeletes>,
    /// By policy name. What this server has deleted counts against the guard's terms, whoever asked for it.
    permits: BTreeMap<String, Permits>,
}

struct Desk {
    authority: Arc<dyn Authority>,
    audit: Arc<dyn Audit>,
    /// A policy is listed for as long as a worker runs for it.
    queues: Mutex<BTreeMap<PolicyRef, Vec<Call>>>,
    rankings: Mutex<BTreeMap<PolicyRef, Ranking>>,
    /// Each is locked for a batch, so that two policies never work on one key at once.
    buckets: Mutex<BTreeMap<String, Arc<tokio::sync::Mutex<BucketState>>>>,
    calls: Semaphore,
}

impl Desk {
    async fn take(self: Arc<Self>, policy: PolicyRef, order: Order) -> Outcome {
        let Ok(_slot) = self.calls.try_acquire() else { return Outcome::RetryLater("the executor is busy".into()) };
        let (reply, answer) = oneshot::channel();
        let start_worker = || {
            // A task of its own, so that a delete is awaited and audited even if its caller hangs up.
            tokio::spawn(self.clone().work(policy.clone()));
            Vec::new()
        };
        self.queues.lock().entry(policy.clone()).or_insert_with(start_worker).push(Call { order, reply });
        answer.await.unwrap_or_else(|_| Outcome::RetryLater("the executor is stopping".into()))
    }

    async fn work(self: Arc<Self>, policy: PolicyRef) {
        loop {
            tokio::time::sleep(LINGER).await;
            let Some(mut calls) = self.next_batch(&policy) else { return };
            calls.sort_by_cached_key(|call| match &call.order.target {
                Target::Entry { witness, .. } => (call.order.key.clone(), Some(witness.time)),
                Target::Upload { .. } => (call.order.key.clone(), None),
            });
            let mut ranking = self.rankings.lock().remove(&policy).unwrap_or_default();
            let outcomes = self.run(&policy, &calls, &mut ranking).await.unwrap_or_else(|all| vec![all; calls.len()]);
            self.rankings.lock().insert(policy.clone(), ranking);
            self.rankings.lock().retain(|_, ranking| ranking.is_fresh());
            for (call, outcome) in calls.into_iter().zip(outcomes) {
                drop(call.reply.send(outcome));
            }
        }
    }

    /// A repeat of an order waits for the next batch, where it finds the work done.
    fn next_batch(&self, policy: &PolicyRef) -> Option<Vec<Call>> {
        let mut queues = self.queues.lock();
        let queue = queues.get_mut(policy)?;
        queue.retain(|call| !call.reply.is_closed());
        if queue.is_empty() {
            queues.remove(policy);
            return None;
        }
        let mut seen = BTreeSet::new();
        let is_first = |call: &mut Call| {
            let (Target::Entry { id, .. } | Target::Upload { id }) = &call.order.target;
            seen.insert((call.order.key.clone(), id.clone()))
        };
        Some(queue.extract_if(.., is_first).take(MAX_BATCH).collect())
    }

    /// The error is the outcome of every call.
    async fn run(&self, asked: &PolicyRef, calls: &[Call], ranking: &mut Ranking) -> Result<Vec<Outcome>, Outcome> {
        const STALE: Outcome = Outcome::NoopResolved(Noop::PolicyChanged);
        let (namespace, pool) = self.authority.pool();
        let not_ours =
            || Outcome::refused(format!("this executor serves only the policies of pool {namespace}/{pool}"));
        if asked.namespace != namespace {
            return Err(not_ours());
        }
        let grant = self.current(asked).await.map_err(Outcome::RetryLater)?.ok_or(STALE)?;
        if grant.spec.pool_ref.name != pool {
            return Err(not_ours());
        }
        if grant.spec.bucket != asked.bucket {
            return Err(Outcome::refused("the policy is for another bucket"));
        }
        if grant.spec.dry_run || grant.spec.suspend {
            return Err(STALE);
        }
        let whole = Policy::compile(&grant.spec).map_err(|invalid| Outcome::refused(invalid.to_string()))?;

        let store = self.authority.store().await.map_err(Outcome::RetryLater)?;
        let later = |error: StoreError| Outcome::RetryLater(error.to_string());
        let bucket = store.bucket(&asked.bucket).await.map_err(later)?;
        let bucket_lock = self.buckets.lock().entry(asked.bucket.clone()).or_default().clone();
        let BucketState { undeletes, permits } = &mut *bucket_lock.lock().await;
        let cutover = Marks::read(store.as_ref(), &asked.bucket).await.map_err(later)?.cutover;
        let (whole, now) = (whole.with_cutover(cutover), store.now(&asked.bucket).await.map_err(later)?);
        let permits = permits.entry(asked.name.clone()).or_default();
        permits.follow(Permits::of(&grant.spec, &grant.status, cutover));
        let policy = grant.allowed(&whole, cutover, now);
        let policy = policy.only(|action| !permits.is_overspent(action.hash, &grant.spec.guard, now));
        let orders = calls.iter().map(|call| &call.order).filter(|order| !grant.sets_aside(&order.key));
        let orders: Vec<_> = orders.cloned().collect();
        let ranked = policy.only(|action| orders.iter().any(|order| order.action == action.id()));
        let newest =
            if ranked.needs_listing() { ranking.fresh(&whole, store.as_ref(), &bucket).await } else { Ok(None) };
        let newest = newest.map_err(later)?;
        let resource = format!("LifecyclePolicy/{namespace}/{}", asked.name);
        // Under a rate limit one round of deletes can outlast its caller's Lease.
        let cancel = Cancellation::default();
        let local = Local {
            store: store.until(cancel.clone()),
            principal: Principal {
                audit: self.audit.clone(),
                source: Source::Lifecycle,
                resource,
                in_doubt: Default::default(),
            },
            undeletes: undeletes.clone(),
            lease: Cancellation::default(),
            allow_unconditional: grant.spec.allow_unconditional_delete,
        };
        let fence = Fence { desk: self, asked, store: store.as_ref(), calls, grant: &grant, policy: &policy, now };
        let batch =
            Batch { bucket: &bucket, policy: &policy, newest: newest.as_deref(), orders: &orders, fence: &fence };
        let mut work = local.execute(batch);
        let executed = loop {
            match tokio::time::timeout(HANG_UP_POLL, &mut work).await {
                Ok(executed) => break executed,
                Err(_) if calls.iter().any(|call| call.reply.is_closed()) => cancel.cancel(),
                Err(_) => {}
            }
        };
        for (order, _) in orders.iter().zip(&executed.outcomes).filter(|(_, outcome)| **outcome == Outcome::Done) {
            let is_version = matches!(&order.target, Target::Entry { witness, .. } if !witness.etag.is_empty());
            permits.spend(order.action.0, is_version.into(), now);
        }
        let stale = executed.interruption == Some(Interruption::Fence(FenceError::Changed));
        let settle = |outcome| if stale && matches!(outcome, Outcome::RetryLater(_)) { STALE } else { outcome };
        let mut outcomes = executed.outcomes.into_iter().map(settle);
        let outcome = |call: &Call| if grant.sets_aside(&call.order.key) { None } else { outcomes.next() };
        Ok(calls.iter().map(outcome).map(|outcome| outcome.unwrap_or(Outcome::NoopResolved(Noop::SetAside))).collect())
    }

    /// The policy, if it is still the generation that was asked for.
    async fn current(&self, asked: &PolicyRef) -> Result<Option<Grant>, String> {
        let grant = self.authority.policy(&asked.name).await?;
        Ok(grant.filter(|grant| grant.uid == asked.uid && grant.generation == asked.generation))
    }
}

struct Fence<'a> {
    desk: &'a Desk,
    asked: &'a PolicyRef,
    store: &'a dyn Store,
    calls: &'a [Call],
    /// What the batch was decided by, and when.
    grant: &'a Grant,
    policy: &'a Policy,
    now: Timestamp,
}

#[async_trait]
impl FenceCheck for Fence<'_> {
    async fn check_fence(&self) -> Result<(), TaskError> {
        let marks = Marks::read(self.store, &self.asked.bucket).await;
        let marks = marks.map_err(|error| FenceError::Unreadable(error.to_string()))?;
        let live = self.desk.current(self.asked).await.map_err(FenceError::Unreadable)?.ok_or(FenceError::Changed)?;
        let allowed = live.allowed(self.policy, marks.cutover, self.now);
        let is_newly_aside = |call: &Call| live.sets_aside(&call.order.key) && !self.grant.sets_aside(&call.order.key);
        if marks.holder.is_some()
            || live.fence != self.grant.fence
            || allowed.actions().len() < self.policy.actions().len()
            || self.calls.iter().any(is_newly_aside)
        {
            return Err(FenceError::Changed.into());
        }
        // A caller that has gone may have lost its Lease.
        if self.calls.iter().any(|call| call.reply.is_closed()) {
            return Err(FenceError::Unreadable("a caller hung up".into()).into());
        }
        Ok(())
    }
}
