//! `sluice executor`: serves LifecycleDelete in front of one pool.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, anyhow, ensure};
use globset::{Glob, GlobSet};

use super::cluster::resource_name;
use super::run::{SERVER_LOG_FILTER, client, endpoint_glob, listen, start_process};
use crate::engine::audit;
use crate::engine::executor::grpc::{Tls, serve};
use crate::operator::{Entries, LiveAuthority};

/// How often the certificates are read, to notice a renewal.
const TLS_POLL: Duration = Duration::from_secs(15);

#[derive(clap::Args)]
pub struct Args {
    /// The StoragePool to serve
    #[arg(long, value_name = "NAME", value_parser = resource_name)]
    pool: String,
    /// The pool's namespace [default: the kubeconfig's, or the pod's]
    #[arg(long, short, value_name = "NS", value_parser = resource_name)]
    namespace: Option<String>,
    /// A folder with the files AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and, if needed, AWS_SESSION_TOKEN
    #[arg(long, value_name = "DIR")]
    credentials: PathBuf,
    /// Connect only to endpoints that match, such as 'https://*.example.com'; may be repeated [default: any]
    #[arg(long, value_name = "GLOB", value_parser = endpoint_glob)]
    allow_endpoint: Vec<Glob>,
    /// Where to listen
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:9443")]
    listen: SocketAddr,
    /// A folder with tls.crt, tls.key, and the ca.crt that signs clients; required unless listening on loopback
    #[arg(long, value_name = "DIR")]
    tls: Option<PathBuf>,
}

fn read_tls(folder: Option<&Path>) -> anyhow::Result<Option<Tls>> {
    folder.map(|folder| Ok(Entries::in_folder(folder).map_err(|error| anyhow!(error))?.tls()?)).transpose()
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    ensure!(
        args.tls.is_some() || args.listen.ip().is_loopback(),
        "anyone who can reach {} could ask for deletes; give --tls, or listen on loopback",
        args.listen
    );
    let mut tls = read_tls(args.tls.as_deref())?;
    let stop = start_process(SERVER_LOG_FILTER)?;
    let client = client().await?;
    let namespace = args.namespace.unwrap_or_else(|| client.default_namespace().to_owned());
    let authority =
        LiveAuthority::new(client, &namespace, &args.pool, args.credentials, GlobSet::new(args.allow_endpoint)?);
    let authority = Arc::new(authority.map_err(|error| anyhow!(error))?);

    while stop.check().is_ok() {
        let listener = listen(args.listen, "--listen").await?;
        tracing::info!(address = %listener.local_addr()?, namespace, pool = args.pool, "serving LifecycleDelete");
        let in_use = tls.clone();
        let renewed_or_stopped = async {
            while tls == in_use && stop.sleep(TLS_POLL).await.is_ok() {
                match read_tls(args.tls.as_deref()) {
                    Ok(read) => tls = read,
                    Err(error) => tracing::warn!(%error, "cannot read the certificates again"),
                }
            }
        };
        serve(listener, in_use.as_ref(), authority.clone(), Arc::new(audit::stdout()), renewed_or_stopped)
            .await
            .context("cannot serve; check the files in --tls")?;
    }
    Ok(())
}
