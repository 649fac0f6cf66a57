//! The operator: all that knows Kubernetes.
//!
//! `reconcilers` read the `caches` and declare work. The engine's supervisor runs that work as `tasks`, each under its
//! bucket's Lease, and `status` is the one exit for what they report.

mod authority;
mod cache;
mod caches;
pub mod claimed_bucket;
pub mod claims;
pub mod cluster;
mod conditions;
pub mod connection;
mod control;
mod cursors;
mod events;
pub mod gateways;
mod http;
mod leases;
mod live_spec;
mod metrics;
mod move_spec;
mod options;
pub mod policy_sets;
pub mod pools;
mod quarantines;
mod reconcilers;
mod shared;
mod startup;
mod status;
mod tasks;
mod turns;
mod windows;
mod world;

use std::sync::Arc;
use std::time::Duration;

use globset::GlobSet;
use kube::Client;
use tokio::net::TcpListener;
use tokio::task::JoinSet;

pub use self::authority::LiveAuthority;
use self::caches::Caches;
use self::cluster::Cluster;
pub use self::connection::Entries;
use self::events::Events;
use self::pools::Pools;
pub use self::startup::RunError;
use crate::cancel::Cancellation;
use crate::engine::bytes::Buffers;
use crate::engine::supervisor::{Membership, Supervisor};
use crate::store::s3::{IdentityError, PodIdentity};

/// Within the chart's termination grace period.
const SHUTDOWN_LIMIT: Duration = Duration::from_secs(50);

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
    pub share_above: i64,
}

/// What the reconcilers and the tasks share.
pub struct Operator {
    settings: Arc<Settings>,
    cluster: Cluster,
    caches: Caches,
    outlines: move_spec::Outlines,
    live_specs: live_spec::LiveSpecs,
    pools: Pools,
    selections: tasks::selection::Selections,
    supervisor: Supervisor<tasks::Task>,
    events: Events,
    audit: Arc<metrics::CountingAudit>,
    counters: metrics::Counters,
    buffers: Buffers,
    turns: turns::Turns,
    fleets: gateways::Fleets,
}

/// Runs until `stop` fires; then stops all work, checkpoints it and releases the Leases.
pub async fn run(
    client: Client,
    settings: Settings,
    listener: TcpListener,
    stop: Cancellation,
) -> Result<(), RunError> {
    let (mut background, started) = (JoinSet::new(), http::Started::default());
    let settings = Arc::new(settings);
    let cluster = Cluster::new(client).under(settings.clone());
    background.spawn(http::serve(listener, started.clone()));
    let Ok(caches) = stop.race(Caches::fill(&mut background, &cluster, &settings)).await else { return Ok(()) };
    let (caches, scope) = (caches?, settings.watched_namespace.clone());
    startup::check_selectors(&cluster, scope.as_deref()).await?;
    let Settings { lease_duration, share_above, .. } = *settings;
    let membership = Membership { replica: settings.replica.clone(), scope, lease_duration, share_above };
    let (outlines, live_specs, pools, selections, audit, buffers, turns) = Default::default();
    let (events, supervisor) =
        (Events::start(&mut background, cluster.clone(), &settings.replica), Supervisor::new(membership));
    let operator = Arc::new(Operator {
        fleets: gateways::Fleets::new(&cluster),
        settings,
        cluster,
        caches,
        outlines,
        live_specs,
        pools,
        selections,
        supervisor,
        events,
        audit,
        counters: metrics::Counters::new(<tasks::Task as strum::VariantNames>::VARIANTS),
        buffers,
        turns,
    });
    reconcilers::start(&mut background, &operator);
    let session = operator.supervisor.join(&operator).await;
    let session =
        session.map_err(|error| RunError::Lease { namespace: operator.settings.own_namespace.clone(), error })?;
    started.get_or_init(|| operator.clone());

    let overdue = async {
        stop.wait().await;
        tokio::time::sleep(SHUTDOWN_LIMIT).await;
    };
    tokio::select! {
        () = operator.supervisor.run(&operator, Some(session), &stop) => Ok(()),
        () = overdue => Err(RunError::SlowShutdown(SHUTDOWN_LIMIT)),
        _ = background.join_next() => Err(RunError::Crashed),
    }
}
