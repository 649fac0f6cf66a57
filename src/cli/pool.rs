//! Takes a pool's name, or `--endpoint` and the AWS key variables, and gives the store.

use std::path::PathBuf;

use anyhow::{Context, anyhow};

use super::cluster::{ClusterArgs, Session};
use super::input;
use super::remote::variable;
use crate::api::Flavor;
use crate::api::pool::{ACCESS_KEY_ID_KEY, SECRET_ACCESS_KEY_KEY, StoragePool};
use crate::engine::deleter::Pool;
use crate::engine::retry::backoff;
use crate::operator::{connection, pools};
use crate::store::s3::{self, Connection, Credentials, PodIdentity};
use crate::store::{self, Limiter};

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
    /// MinIO, SeaweedFS, Ceph, Garage, AWS or Generic [default: by how the store behaves]
    #[arg(long, requires = "endpoint", value_parser = input::variant::<Flavor>)]
    flavor: Option<Flavor>,
    #[command(flatten)]
    pub cluster: ClusterArgs,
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

    pub async fn store(&self, namespace: Option<&str>, pool: &str) -> anyhow::Result<Pool> {
        let (connection, resource) = self.connection(namespace, pool).await?;
        open(connection, resource.as_ref()).await
    }

    /// With the pool's resource, unless `--endpoint` is given. A pool's Secret is never sent to that.
    pub async fn connection(
        &self,
        namespace: Option<&str>,
        pool: &str,
    ) -> anyhow::Result<(Connection, Option<StoragePool>)> {
        let Some(endpoint) = &self.endpoint else {
            let session = self.session(namespace).await.context("give --endpoint, or a cluster that has the pool")?;
            let (connection, resource) = resolve(&session, pool).await?;
            return Ok((connection, Some(resource)));
        };
        let connection = Connection {
            name: pool.to_owned(),
            endpoint: endpoint.trim_end_matches('/').to_owned(),
            region: self.region.clone(),
            virtual_host: self.virtual_host,
            flavor: self.flavor,
            credentials: keys_from_variables().map_err(|name| anyhow!("--endpoint needs the variable {name}"))?,
            ca_bundle: self.ca_bundle.as_deref().map(input::read).transpose()?.map(String::into_bytes),
            filers: None,
        };
        Ok((connection, None))
    }
}

/// Connects from this machine, with the pool's Secret if it has one, and within its limits.
pub async fn connect(session: &Session, pool: &str) -> anyhow::Result<Pool> {
    let (connection, resource) = resolve(session, pool).await?;
    open(connection, Some(&resource)).await
}

async fn resolve(session: &Session, pool: &str) -> anyhow::Result<(Connection, StoragePool)> {
    let resource: StoragePool = session.get(pool).await?;
    let connection = connection::resolve(&session.cluster, &resource, own_keys()).await;
    Ok((connection.with_context(|| format!("pool {pool}"))?, resource))
}

/// It goes by what the operator's probe has found.
pub async fn open(connection: Connection, resource: Option<&StoragePool>) -> anyhow::Result<Pool> {
    let limits = pools::divide(resource.and_then(|pool| pool.spec.limits.as_ref()), 1);
    let place = match resource {
        Some(pool) => format!("pool {} at {} from this machine", connection.name, pool.spec.endpoint),
        None => "--endpoint".to_owned(),
    };
    let answers = resource.map(StoragePool::answers).unwrap_or_default();
    if let Some(why) = answers.hazard() {
        anyhow::bail!("cannot use {place}: {why}");
    }
    let store = s3::connect(connection, &answers, Limiter::new(limits)).await;
    store.map(Pool::new).with_context(|| format!("cannot use {place}"))
}

/// Fails with the name of a variable that is not set.
fn keys_from_variables() -> Result<Credentials, &'static str> {
    Ok(Credentials::Keys {
        access_key_id: variable(ACCESS_KEY_ID_KEY).ok_or(ACCESS_KEY_ID_KEY)?,
        secret_access_key: variable(SECRET_ACCESS_KEY_KEY).ok_or(SECRET_ACCESS_KEY_KEY)?,
        session_token: variable("AWS_SESSION_TOKEN"),
    })
}

/// For a pool that has no Secret: the key variables, or else the identity of the pod that the command runs in.
async fn own_keys() -> anyhow::Result<Credentials> {
    if let Ok(keys) = keys_from_variables() {
        return Ok(keys);
    }
    let identity = PodIdentity::from_environment().map_err(|_| {
        anyhow!("it uses the operator's own identity; set {ACCESS_KEY_ID_KEY} and {SECRET_ACCESS_KEY_KEY} to your keys")
    })?;
    Ok(identity.credentials().await?)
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
