//! Takes a pool's name, or `--endpoint` and the AWS key variables, and gives the store.

use std::path::PathBuf;

use anyhow::{Context, anyhow};

use super::cluster::{ClusterArgs, Session};
use super::{input, keys};
use crate::api::Flavor;
use crate::engine::deleter::Pool;
use crate::engine::retry::backoff;
use crate::store::s3::{self, Connection};
use crate::store::{self, Limiter, Limits};

/// Someone is waiting, so a fault that lasts is reported within seconds.
const MAX_ATTEMPTS: i32 = 4;

#[derive(clap::Args)]
#[command(next_help_heading = "Without the pool's resource")]
pub struct PoolArgs {
    /// Connect to this S3 endpoint, with AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and AWS_SESSION_TOKEN
    #[arg(long, value_name = "URL")]
    endpoint: Option<String>,
    /// The endpoint's region
    #[arg(long, env = "AWS_REGION", default_value = "us-east-1")]
    region: String,
    /// PEM certificates to trust for the endpoint
    #[arg(long, env = "AWS_CA_BUNDLE", value_name = "FILE")]
    ca_bundle: Option<PathBuf>,
    /// Put the bucket's name in the host name
    #[arg(long, requires = "endpoint")]
    virtual_host: bool,
    /// MinIO, SeaweedFS, AWS or Generic [default: by the Server header]
    #[arg(long, requires = "endpoint", value_parser = flavor)]
    flavor: Option<Flavor>,
    #[command(flatten)]
    pub cluster: ClusterArgs,
}

fn flavor(text: &str) -> serde_json::Result<Flavor> {
    serde_json::from_value(text.into())
}

impl PoolArgs {
    /// `namespace` is the one that a manifest names, if any.
    pub async fn session(&self, namespace: Option<&str>) -> anyhow::Result<Session> {
        let mut cluster = self.cluster.clone();
        if let Some(named) = namespace {
            let given = cluster.namespace.replace(super::cluster::resource_name(named)?);
            anyhow::ensure!(
                given.is_none_or(|given| given == named),
                "the manifest's namespace is {named}; leave out -n"
            );
        }
        cluster.connect().await
    }

    /// A pool's Secret is never sent to `--endpoint`.
    pub async fn store(&self, namespace: Option<&str>, pool: &str) -> anyhow::Result<Pool> {
        let Some(endpoint) = &self.endpoint else {
            let session = self.session(namespace).await.context("give --endpoint, or a cluster that has the pool")?;
            return session.store(pool).await;
        };
        let connection = Connection {
            name: pool.to_owned(),
            endpoint: endpoint.trim_end_matches('/').to_owned(),
            region: self.region.clone(),
            virtual_host: self.virtual_host,
            flavor: self.flavor,
            credentials: keys::from_variables().map_err(|name| anyhow!("--endpoint needs the variable {name}"))?,
            ca_bundle: self.ca_bundle.as_deref().map(input::read).transpose()?.map(String::into_bytes),
            filers: None,
        };
        s3::connect(connection, Limiter::new(Limits::default())).await.map(Pool::new).context("cannot use --endpoint")
    }
}

/// Repeats a read after a transient error, so that one 503 does not end a long listing.
pub async fn patiently<T>(mut read: impl AsyncFnMut() -> store::Result<T>) -> store::Result<T> {
    for attempts in 1..MAX_ATTEMPTS {
        match read().await {
            Err(error) if error.is_transient() => tokio::time::sleep(backoff(attempts)).await,
            outcome => return outcome,
        }
    }
    read().await
}
