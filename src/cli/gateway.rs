//! `sluice gateway`: serves S3 in front of one pool, so that a move can switch its clients with no stop.

use std::net::{IpAddr, SocketAddr};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, anyhow, ensure};
use globset::{Glob, GlobSet};
use rustls::ServerConfig;
use sha2::{Digest, Sha256};
use tokio::sync::watch;

use super::cluster::resource_name;
use super::run::{SERVER_LOG_FILTER, cluster_config, endpoint_glob, listen, start_process};
use super::standalone::state_home;
use crate::api::Span;
use crate::core::routing::registration::{Pod, Registration};
use crate::gateway::{self, Listeners, Settings, Tls, tls_config};
use crate::operator::Entries;
use crate::operator::gateways::LiveDirectory;

/// How often the certificate is read, to notice a renewal.
const TLS_POLL: Duration = Duration::from_secs(15);

#[derive(clap::Args)]
pub struct Args {
    /// The StoragePool that clients use now
    #[arg(long, value_name = "NAME", value_parser = resource_name)]
    pool: String,
    /// The pool's namespace [default: the kubeconfig's, or the pod's]
    #[arg(long, short, value_name = "NS", value_parser = resource_name)]
    namespace: Option<String>,
    /// Where to serve clients
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:9000")]
    listen: SocketAddr,
    /// A folder with tls.crt and tls.key, to serve clients over HTTPS
    #[arg(long, value_name = "DIR")]
    tls: Option<PathBuf>,
    /// Serve plain HTTP beyond loopback even in front of an HTTPS pool, which then takes every client for encrypted
    #[arg(long, conflicts_with = "tls")]
    allow_plaintext: bool,
    /// Where to serve /healthz, /readyz and /metrics
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:8081")]
    http_address: SocketAddr,
    /// Where to take the operator's orders; port 0 is any free one
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:0")]
    control_address: SocketAddr,
    /// The IP address at which the operator reaches that port [default: that of --control-address]
    #[arg(long, value_name = "IP", env = "POD_IP")]
    advertise: Option<IpAddr>,
    /// A name that clients use, alone or after a bucket's, if the store does not tell; may be repeated
    #[arg(long, value_name = "HOST")]
    domain: Vec<String>,
    /// Connect only to endpoints that match, such as 'https://*.example.com'; may be repeated [default: any]
    #[arg(long, value_name = "GLOB", value_parser = endpoint_glob)]
    allow_endpoint: Vec<Glob>,
    /// Where to keep the pools' addresses and keys, for a restart with no API server [default: under ~/.local/state/sluice]
    #[arg(long, value_name = "DIR")]
    state_dir: Option<PathBuf>,
    /// How long to go on taking connections after SIGTERM, while a load balancer notices
    #[arg(long, value_name = "DURATION", default_value = "0s")]
    stop_delay: Span,
}

fn read_tls(folder: &Path) -> anyhow::Result<Arc<ServerConfig>> {
    let entries = Entries::in_folder(folder).map_err(|error| anyhow!(error))?;
    tls_config(entries.bytes("tls.crt")?, entries.bytes("tls.key")?).map_err(|error| anyhow!("--tls: {error}"))
}

pub fn follow_tls(folder: Option<PathBuf>) -> anyhow::Result<Tls> {
    let (sender, tls) = watch::channel(folder.as_deref().map(read_tls).transpose()?);
    tokio::spawn(async move {
        while let Some(folder) = &folder {
            tokio::time::sleep(TLS_POLL).await;
            match read_tls(folder) {
                Ok(read) => drop(sender.send(Some(read))),
                Err(error) => tracing::warn!(%error, "cannot read the certificate again"),
            }
        }
    });
    Ok(tls)
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    let own = args.control_address.ip();
    let advertised = args.advertise.filter(|_| !own.is_loopback()).unwrap_or(own);
    ensure!(!advertised.is_unspecified(), "give --advertise, the address at which the operator reaches this process");
    let may_use_https = args.tls.is_some() || args.allow_plaintext || args.listen.ip().is_loopback();
    let tls = follow_tls(args.tls)?;
    let stop = start_process(SERVER_LOG_FILTER)?;
    let config = cluster_config().await?;
    let namespace = args.namespace.unwrap_or_else(|| config.default_namespace.clone());
    let variable = |name| std::env::var(name).ok().filter(|value| !value.is_empty());
    let cluster = hex::encode(&Sha256::digest(config.cluster_url.to_string())[..6]);
    let own = || anyhow::Ok(state_home()?.join("gateway").join(format!("{cluster}_{namespace}_{}", args.pool)));
    let state_dir = args.state_dir.map_or_else(own, Ok)?;
    let listeners = Listeners {
        clients: listen(args.listen, "--listen").await?,
        control: listen(args.control_address, "--control-address").await?,
        http: listen(args.http_address, "--http-address").await?,
    };
    let (address, port) = (listeners.clients.local_addr()?, listeners.control.local_addr()?.port());
    let pod =
        || Some(Pod { namespace: variable("POD_NAMESPACE")?, name: variable("POD_NAME")?, uid: variable("POD_UID")? });
    let name =
        variable("POD_NAME").unwrap_or_else(|| format!("{}/{address}", gethostname::gethostname().to_string_lossy()));
    tracing::info!(version = env!("CARGO_PKG_VERSION"), %address, namespace, pool = args.pool, replica = name, "starting");
    let registration = Registration {
        name,
        address: SocketAddr::new(advertised, port).to_string(),
        pod: pod(),
        ..Registration::default()
    };
    let settings = Settings {
        directory: Box::new(LiveDirectory::new(config.try_into().context("cannot use the kubeconfig")?, &namespace)),
        namespace,
        pool: args.pool,
        state_dir,
        allowed_endpoints: GlobSet::new(args.allow_endpoint)?,
        domains: args.domain,
        may_use_https,
        tls,
        registration,
        stop_delay: args.stop_delay.duration(),
    };
    gateway::run(settings, listeners, stop).await.map_err(|error| anyhow!(error))
}
