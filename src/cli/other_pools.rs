//! `--pool NAME=STORE`: where a pool that a policy names is, with no cluster to ask.

use anyhow::Context;

use super::pool::{self, PoolArgs};
use super::remote::{self, Overrides};
use crate::api::policy::PolicySpec;
use crate::engine::deleter::Pool;
use crate::engine::safekeeping::{Places, Pools};
use crate::store::s3::Connection;

#[derive(clap::Args)]
pub struct Args {
    /// Where the pool of an archive or an audit log is: mc:ALIAS, rclone:REMOTE, aws:PROFILE, or a URL with
    /// SLUICE_POOL_<NAME>_ACCESS_KEY_ID and SLUICE_POOL_<NAME>_SECRET_ACCESS_KEY. May be repeated
    #[arg(long = "pool", value_name = "NAME=STORE")]
    pools: Vec<String>,
}

impl Args {
    /// `None` if no flag names the pool.
    pub fn connection(&self, name: &str) -> anyhow::Result<Option<Connection>> {
        // The value is never shown, since a URL could have keys in it.
        let given = self.pools.iter().map(|given| given.split_once('=').context("--pool must be NAME=STORE"));
        let given = given.collect::<anyhow::Result<Vec<_>>>()?;
        let Some((_, store)) = given.into_iter().rfind(|(given, _)| *given == name) else { return Ok(None) };
        let variables = format!("SLUICE_POOL_{}", name.to_ascii_uppercase().replace(['-', '.'], "_"));
        let connection = remote::connection(store, &variables, &Overrides::default());
        Ok(Some(Connection { name: name.to_owned(), ..connection.with_context(|| format!("--pool {name}"))? }))
    }

    /// `None` if no flag names the pool.
    pub async fn store(&self, name: &str) -> anyhow::Result<Option<Pool>> {
        let Some(connection) = self.connection(name)? else { return Ok(None) };
        pool::open(connection, None).await.with_context(|| format!("--pool {name}")).map(Some)
    }

    /// A pool that no flag names is looked up in the cluster.
    pub async fn places(
        &self,
        access: &PoolArgs,
        namespace: Option<&str>,
        spec: &PolicySpec,
        own: &Pool,
    ) -> anyhow::Result<Places> {
        let mut pools = Pools::new();
        for name in spec.other_pools() {
            let store = match self.store(name).await? {
                Some(store) => store,
                None => {
                    let lacking = || format!("give --pool {name}=STORE, or a cluster that has the pool");
                    pool::connect(&access.session(namespace).await.with_context(lacking)?, name).await?
                }
            };
            pools.insert(name.to_owned(), store);
        }
        Ok(Places::new(spec, own, &pools))
    }
}
