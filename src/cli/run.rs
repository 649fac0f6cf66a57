//! `sluice run`: sets up logs, signals and the client, and runs the operator.

use std::net::SocketAddr;

use anyhow::{Context, ensure};
use globset::{Glob, GlobBuilder, GlobSet};
use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};
use tracing_subscriber::EnvFilter;

use super::cluster::resource_name;
use crate::api::Span;
use crate::cancel::Cancellation;
use crate::operator::{self, Settings};
use crate::store::s3::PodIdentity;

pub const SERVER_LOG_FILTER: &str = "error,sluice=info";
/// These hold at any level, unless RUST_LOG names the crate. The Kubernetes client's warnings can quote a response,
/// which may be a Secret, and the AWS SDK traces session tokens.
const QUIET_CRATES: &str = "kube_client=error,aws_=off";

#[derive(clap::Args)]
pub struct Args {
    /// Where to serve /healthz, /readyz and /metrics
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:8080")]
    http_address: SocketAddr,
    /// Watch only this namespace [default: all]
    #[arg(long, short, value_name = "NS", value_parser = resource_name)]
    namespace: Option<String>,
    /// Connect only to endpoints that match, such as 'https://*.example.com'; may be repeated [default: any]
    #[arg(long, value_name = "GLOB", value_parser = endpoint_glob)]
    allow_endpoint: Vec<Glob>,
    /// Let pools with credentials.podIdentity use this pod's cloud identity
    #[arg(long)]
    allow_pod_identity: bool,
    /// How long a silent replica keeps its buckets
    #[arg(long, value_name = "DURATION", default_value = "15s", value_parser = lease_duration)]
    lease_duration: Span,
    /// Let idle replicas help with a bucket that has more versions than this
    #[arg(long, value_name = "VERSIONS", default_value_t = 25_000)]
    share_above: u64,
}

pub(super) fn endpoint_glob(text: &str) -> Result<Glob, globset::Error> {
    GlobBuilder::new(text.trim_end_matches('/')).case_insensitive(true).build()
}

fn lease_duration(text: &str) -> anyhow::Result<Span> {
    let span = text.parse()?;
    ensure!((Span::from_secs(2)..=Span::from_secs(3600)).contains(&span), "it must be from 2s to 1h");
    Ok(span)
}

/// Sets up logs, and returns a cancellation that SIGTERM or SIGINT sets.
pub fn start_process(usual_filter: &str) -> anyhow::Result<Cancellation> {
    let asked = std::env::var(EnvFilter::DEFAULT_ENV).ok().filter(|asked| EnvFilter::try_new(asked).is_ok());
    let filter = EnvFilter::new(format!("{QUIET_CRATES},{}", asked.as_deref().unwrap_or(usual_filter)));
    // Standard output is for audit lines.
    tracing_subscriber::fmt()
        .json()
        .flatten_event(true)
        .with_span_list(false)
        .with_env_filter(filter)
        .with_writer(std::io::stderr)
        .init();
    std::panic::set_hook(Box::new(|panic| tracing::error!("{panic}")));

    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let stop = Cancellation::default();
    let signalled = stop.clone();
    tokio::spawn(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
        tracing::info!("stopping");
        signalled.cancel();
    });
    Ok(stop)
}

pub async fn cluster_config() -> anyhow::Result<kube::Config> {
    let mut config = kube::Config::infer().await.context("found no cluster; set KUBECONFIG, or run in a pod")?;
    // Each caller retries in its own way, and a Lease's renewal must not be sent again late.
    config.default_retry = false;
    Ok(config)
}

pub async fn client() -> anyhow::Result<kube::Client> {
    kube::Client::try_from(cluster_config().await?).context("cannot use the kubeconfig")
}

pub async fn listen(address: SocketAddr, flag: &str) -> anyhow::Result<TcpListener> {
    TcpListener::bind(address).await.with_context(|| format!("cannot listen on {address}; choose another with {flag}"))
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    let stop = start_process(SERVER_LOG_FILTER)?;
    let client = client().await?;
    let variable = |name| std::env::var(name).ok().filter(|value| !value.is_empty());
    let settings = Settings {
        replica: variable("POD_NAME").unwrap_or_else(|| format!("sluice-{}", std::process::id())),
        own_namespace: variable("POD_NAMESPACE").unwrap_or_else(|| client.default_namespace().to_owned()),
        service_account: variable("POD_SERVICE_ACCOUNT"),
        watched_namespace: args.namespace,
        allowed_endpoints: GlobSet::new(args.allow_endpoint)?,
        pod_identity: args.allow_pod_identity.then(PodIdentity::from_environment),
        lease_duration: args.lease_duration.duration(),
        share_above: args.share_above.try_into().unwrap_or(i64::MAX),
    };
    let listener = listen(args.http_address, "--http-address").await?;
    tracing::info!(version = env!("CARGO_PKG_VERSION"), address = %listener.local_addr()?, "starting");
    Ok(operator::run(client, settings, listener, stop).await?)
}
