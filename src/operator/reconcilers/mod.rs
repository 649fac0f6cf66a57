//! One controller for each kind. A reconciler declares the work that its resource wants, and sums up status.
//!
//! Every replica runs them all, and the supervisor decides where the work runs. Only the leader writes from here.
//! As in controller-runtime, a reconciler gets a name, and is also called once its resource is gone.

mod binding;
mod blocker;
mod bucket_move;
mod decommission;
mod desired;
mod discovery;
mod last_look;
mod policy;
mod policy_set;
mod pool;
mod rebalance;

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::stream::{self, BoxStream};
use futures::{Stream, StreamExt};
use jiff::Timestamp;
use kube::api::ObjectMeta;
use kube::core::{PartialObjectMeta, PartialObjectMetaExt};
use kube::runtime::controller::{Action, Config, Controller};
use kube::runtime::reflector::{self, ObjectRef};
use kube::runtime::watcher::Event;
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::task::JoinSet;

use super::Operator;
use super::cache::{Cache, Name, name_of};
use super::cluster::{ApiError, Kind, Seen};
use super::status::StatusWriter;
use crate::cancel::Cancellation;

const RECONCILES_AT_ONCE: u16 = 16;
const RETRY_WAIT: Duration = Duration::from_secs(2);
/// A write that lost a race is tried again as soon as the cache can have caught up.
const CONFLICT_WAIT: Duration = Duration::from_millis(250);

type Reconciled = Result<Action, ApiError>;

/// What the reconcilers share.
pub struct Context {
    operator: Arc<Operator>,
    declared: desired::Declared,
    listings: discovery::Listings,
}

impl Context {
    /// `Some` on the leader.
    fn term(&self) -> Option<Cancellation> {
        self.operator.supervisor.leadership().borrow().clone()
    }

    /// `None` if the resource is gone, or does not decode, which the leader then shows.
    async fn validate<K: Kind>(&self, seen: Option<Seen<K>>) -> Result<Option<Arc<K>>, ApiError> {
        if let (Some(Err(undecodable)), Some(term)) = (&seen, self.term()) {
            let writer = StatusWriter::new::<K>(&self.operator, &term, &undecodable.object.metadata);
            writer.show_undecodable(undecodable).await?;
        }
        Ok(seen.and_then(Result::ok))
    }
}

/// Says what wakes each reconciler, beside a change to its own resource.
pub fn start(tasks: &mut JoinSet<()>, operator: &Arc<Operator>) {
    let context =
        Arc::new(Context { operator: operator.clone(), declared: Default::default(), listings: Default::default() });
    let (caches, none) = (&operator.caches, || stream::empty().boxed());
    let (pools, leader) = (|| pool_changes(operator), || changes(operator.supervisor.leadership()));
    let both = || stream::select(pools(), leader()).boxed();
    let owners = caches.bucket_moves.changes().flat_map(|change| stream::iter(decommission::woken_by(&change)));
    let rebalances = caches.moves.changes().flat_map(|change| stream::iter(rebalance::woken_by(&change)));
    let listed = stream::select(both(), changes(operator.selections.subscribe()));
    let shared = operator.clone();
    let buckets = caches.moves.changes().flat_map(move |change| stream::iter(bucket_move::woken_by(&shared, &change)));

    tasks.spawn(control(&context, &caches.pools, none(), both(), pool::reconcile));
    tasks.spawn(control(&context, &caches.policies, none(), both(), policy::reconcile));
    tasks.spawn(control(&context, &caches.policy_sets, none(), listed.boxed(), policy_set::reconcile));
    tasks.spawn(control(&context, &caches.moves, owners.boxed(), both(), decommission::reconcile));
    tasks.spawn(control(&context, &caches.bucket_moves, buckets.boxed(), pools(), bucket_move::reconcile));
    tasks.spawn(control(&context, &caches.rebalances, rebalances.boxed(), both(), rebalance::reconcile));
    tasks.spawn(control(&context, &caches.blockers, none(), leader(), blocker::reconcile));
    let shared = operator.clone();
    tasks.spawn(caches.leases.changes().map(move |_| shared.supervisor.wake()).collect::<()>());
}

/// `related` names the resources to reconcile for a change elsewhere, and `everything` asks for all.
fn control<K: Kind, F: Future<Output = Reconciled> + Send + 'static>(
    context: &Arc<Context>,
    cache: &Arc<Cache<K>>,
    related: BoxStream<'static, Name>,
    everything: BoxStream<'static, ()>,
    reconcile: fn(Name, Arc<Context>) -> F,
) -> impl Future<Output = ()> + use<K, F> {
    // The controller's store has names alone. The resources are in `cache`, which also keeps those that do not decode.
    let (store, mut names) = reflector::store::<PartialObjectMeta<K>>();
    names.apply_watcher_event(&Event::InitDone);
    let (names, cache) = (Arc::new(Mutex::new(names)), cache.clone());
    let added = names.clone();
    let own = cache.changes().map(move |change| {
        let (namespace, name) = change.name.clone();
        let stub =
            ObjectMeta { namespace: Some(namespace), name: Some(name), ..Default::default() }.into_request_partial();
        added.lock().apply_watcher_event(&Event::Apply(stub.clone()));
        Ok(stub)
    });
    let measured = move |stub: Arc<PartialObjectMeta<K>>, context: Arc<Context>| {
        let (name, names, cache, began) = (name_of(&stub.metadata), names.clone(), cache.clone(), Instant::now());
        async move {
            let was_gone = cache.get(&name).is_none();
            let outcome = reconcile(name.clone(), context.clone()).await;
            let is_failure = !matches!(outcome, Ok(_) | Err(ApiError::Conflict | ApiError::Gone | ApiError::LeaseLost));
            context.operator.counters.reconciled(&K::kind(&()), is_failure, began.elapsed());
            if let (Err(error), true) = (&outcome, is_failure) {
                tracing::warn!(kind = %K::kind(&()), namespace = name.0, name = name.1, %error, "cannot reconcile");
            }
            let mut names = names.lock();
            if was_gone && cache.get(&name).is_none() {
                names.apply_watcher_event(&Event::Delete(PartialObjectMeta::clone(&stub)));
            }
            outcome
        }
    };
    let retry =
        |_, error: &ApiError, _| Action::requeue(if *error == ApiError::Conflict { CONFLICT_WAIT } else { RETRY_WAIT });
    Controller::for_stream(own, store)
        .reconcile_on(related.map(|(namespace, name)| ObjectRef::new(&name).within(&namespace)))
        .reconcile_all_on(everything)
        .with_config(Config::default().concurrency(RECONCILES_AT_ONCE))
        .run(measured, retry, context.clone())
        .for_each(|_| std::future::ready(()))
}

fn changes<T: Send + Sync + 'static>(value: watch::Receiver<T>) -> BoxStream<'static, ()> {
    stream::unfold(value, async |mut value| value.changed().await.ok().map(|()| ((), value))).boxed()
}

/// A pool is edited or probed, or one of its windows may have opened or closed.
fn pool_changes(operator: &Arc<Operator>) -> BoxStream<'static, ()> {
    let edits = changes(operator.caches.pools.watch());
    stream::select_all([edits, changes(operator.pools.probed.subscribe()), minutes(operator.clone()).boxed()]).boxed()
}

/// Windows open and close on the minute.
fn minutes(operator: Arc<Operator>) -> impl Stream<Item = ()> {
    let each = stream::repeat(()).then(async |()| {
        let past = Duration::from_millis(Timestamp::now().as_millisecond().unsigned_abs() % 60_000);
        tokio::time::sleep(Duration::from_secs(60) - past).await;
    });
    each.filter(move |()| {
        std::future::ready(operator.caches.pools.read().decoded().any(|pool| !pool.spec.windows.is_empty()))
    })
}
