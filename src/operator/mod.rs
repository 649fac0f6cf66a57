//! The operator. Caches feed a pure `agenda`; the `dispatcher` takes this replica's share of the buckets;
//! a `holder` for each keeps its jobs running; and `status` is the one exit for what they report.

mod access;
mod agenda;
mod authority;
mod cache;
pub mod cluster;
mod conditions;
pub mod connection;
mod control;
mod crew;
mod cursors;
mod decommission;
mod dispatcher;
mod duties;
mod events;
mod holder;
mod http;
mod leases;
mod metrics;
mod names;
mod options;
mod policy;
pub mod pools;
mod quarantines;
mod rebalance;
mod replicas;
mod sharing;
mod sink;
mod startup;
mod status;
mod turns;
mod windows;

use std::sync::Arc;
use std::time::Duration;

use globset::GlobSet;
use jiff::Timestamp;
use k8s_openapi::api::coordination::v1::Lease;
use kube::{Api, Client};
use tokio::net::TcpListener;
use tokio::task::JoinSet;

use self::agenda::{Plan, World};
pub use self::authority::LiveAuthority;
use self::cache::{Cache, Wake};
use self::cluster::{Cluster, Kind};
pub use self::connection::Entries;
use self::events::Events;
use self::pools::Pools;
use self::replicas::Session;
pub use self::startup::RunError;
use crate::api::blocker::LifecycleBlocker;
use crate::api::decommission::PoolDecommission;
use crate::api::policy::LifecyclePolicy;
use crate::api::pool::StoragePool;
use crate::api::rebalance::PoolRebalance;

use crate::cancel::Cancellation;
use crate::engine::bytes::Buffers;
use crate::store::s3::{IdentityError, PodIdentity};

/// Within the chart's termination grace period.
const SHUTDOWN_LIMIT: Duration = Duration::from_secs(50);
const REJOIN_WAIT: Duration = Duration::from_secs(1);

pub struct Settings {
    /// The pod's name.
    pub replica: String,
    /// Where the Leases are kept.
    pub own_namespace: String,
    /// The pod's ServiceAccount, for advice on granting it rights.
    pub service_account: Option<String>,
    /// `None` for all.
    pub watched_namespace: Option<String>,
    /// Empty allows any.
    pub allowed_endpoints: GlobSet,
    /// `None` unless pools may use it.
    pub pod_identity: Option<Result<PodIdentity, IdentityError>>,
    pub lease_duration: Duration,
}

/// What all jobs share.
pub struct Operator {
    settings: Settings,
    cluster: Cluster,
    caches: Caches,
    pools: Pools,
    events: Events,
    slots: status::Slots,
    audit: Arc<metrics::CountingAudit>,
    buffers: Buffers,
    turns: turns::Turns,
}

impl Operator {
    fn leases(&self) -> Api<Lease> {
        self.cluster.api(&self.settings.own_namespace)
    }

    fn plan(&self) -> Plan {
        agenda::plan(&World {
            pools: &self.caches.pools.borrow(),
            policies: &self.caches.policies.borrow(),
            moves: &self.caches.moves.borrow(),
            rebalances: &self.caches.rebalances.borrow(),
            probed: &self.pools.links().borrow(),
            now: Timestamp::now(),
        })
    }
}

#[derive(Clone)]
struct Caches {
    pools: Cache<StoragePool>,
    policies: Cache<LifecyclePolicy>,
    moves: Cache<PoolDecommission>,
    rebalances: Cache<PoolRebalance>,
    blockers: Cache<LifecycleBlocker>,
    /// Those of buckets only.
    leases: Cache<Lease>,
}

impl Caches {
    async fn fill(tasks: &mut JoinSet<()>, cluster: &Cluster, settings: &Settings) -> Result<Self, RunError> {
        let mut filler = Filler { tasks, cluster, namespace: settings.watched_namespace.as_deref(), labels: None };
        let buckets = format!("{}=bucket", names::LEASE);
        Ok(Self {
            pools: filler.fill(Wake::NotForStatus).await?,
            policies: filler.fill(Wake::NotForStatus).await?,
            moves: filler.fill(Wake::Always).await?,
            rebalances: filler.fill(Wake::Always).await?,
            blockers: filler.fill(Wake::Always).await?,
            leases: Filler { namespace: Some(&settings.own_namespace), labels: Some(&buckets), ..filler }
                .fill(Wake::Always)
                .await?,
        })
    }

    /// Returns when something that the agenda depends on has changed.
    async fn changed(&mut self) {
        tokio::select! {
            Ok(()) = self.pools.changed() => {}
            Ok(()) = self.policies.changed() => {}
            Ok(()) = self.moves.changed() => {}
            Ok(()) = self.rebalances.changed() => {}
            Ok(()) = self.leases.changed() => {}
            else => std::future::pending().await,
        }
    }
}

struct Filler<'a> {
    tasks: &'a mut JoinSet<()>,
    cluster: &'a Cluster,
    namespace: Option<&'a str>,
    labels: Option<&'a str>,
}

impl Filler<'_> {
    async fn fill<K: Kind>(&mut self, wake: Wake) -> Result<Cache<K>, RunError> {
        startup::check_listable::<K>(self.cluster, self.namespace).await?;
        let mut cache = cache::start(self.tasks, self.cluster.raw::<K>(self.namespace), self.labels, wake);
        cache.changed().await.map_err(|_| RunError::Crashed)?;
        Ok(cache)
    }
}

/// Runs until `stop` is set; then stops all work, checkpoints it and releases the Leases.
pub async fn run(
    client: Client,
    settings: Settings,
    listener: TcpListener,
    stop: Cancellation,
) -> Result<(), RunError> {
    let (mut background, started) = (JoinSet::new(), http::Started::default());
    let cluster = Cluster::new(client).under(access::Account::of(&settings));
    background.spawn(http::serve(listener, started.clone()));
    let Ok(caches) = stop.race(Caches::fill(&mut background, &cluster, &settings)).await else { return Ok(()) };
    let operator = Arc::new(Operator {
        caches: caches?,
        events: Events::start(&mut background, cluster.clone(), &settings.replica),
        pools: Pools::default(),
        slots: Default::default(),
        audit: Arc::default(),
        buffers: Buffers::default(),
        turns: Default::default(),
        settings,
        cluster,
    });
    startup::check_selectors(&operator).await?;
    background.spawn(pools::tend(operator.clone()));
    let session = Session::open(operator.leases(), &operator.settings).await;
    let session =
        session.map_err(|error| RunError::Lease { namespace: operator.settings.own_namespace.clone(), error })?;
    started.get_or_init(|| operator.clone());

    let overdue = async {
        stop.wait().await;
        tokio::time::sleep(SHUTDOWN_LIMIT).await;
    };
    tokio::select! {
        () = serve(&operator, session, &stop) => Ok(()),
        () = overdue => Err(RunError::SlowShutdown(SHUTDOWN_LIMIT)),
        _ = background.join_next() => Err(RunError::Crashed),
    }
}

async fn serve(operator: &Arc<Operator>, mut session: Session, stop: &Cancellation) {
    loop {
        tracing::info!(identity = session.identity, "started");
        let released_all = dispatcher::dispatch(operator, &session, stop).await;
        session.close(released_all).await;
        if stop.check().is_ok() {
            tracing::warn!("this replica's Lease ran out, so it stopped all work; joining again");
        }
        session = loop {
            if stop.sleep(REJOIN_WAIT).await.is_err() {
                return;
            }
            match Session::open(operator.leases(), &operator.settings).await {
                Ok(session) => break session,
                Err(error) => tracing::warn!(%error, "cannot create this replica's Lease"),
            }
        };
    }
}
