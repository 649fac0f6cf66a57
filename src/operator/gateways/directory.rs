//! The StoragePools of one namespace, as a gateway needs them.

use async_trait::async_trait;
use kube::api::ListParams;
use kube::{Client, ResourceExt};

use crate::api::pool::StoragePool;
use crate::core::routing::Address;
use crate::gateway::{Directory, PoolSettings};
use crate::operator::cluster::{Cluster, decode};
use crate::operator::connection::{ConnectionError, resolve};

const NEEDS_KEYS: &str = "a gateway needs the pool's keys in a Secret";

pub struct LiveDirectory {
    cluster: Cluster,
    namespace: String,
}

impl LiveDirectory {
    pub fn new(client: Client, namespace: &str) -> Self {
        Self { cluster: Cluster::new(client), namespace: namespace.to_owned() }
    }
}

#[async_trait]
impl Directory for LiveDirectory {
    async fn pool(&self, name: &str) -> Result<PoolSettings, String> {
        let found = self.cluster.call(self.cluster.api::<StoragePool>(&self.namespace).get_opt(name)).await;
        let mut pool = found.map_err(|error| error.to_string())?.ok_or("there is no such StoragePool")?;
        // A gateway asks no filer.
        pool.spec.change_log = None;
        let resolved = resolve(&self.cluster, &pool, async { Err(ConnectionError::IdentityNotAllowed) }).await;
        let mut connection = resolved.map_err(|error| match error {
            ConnectionError::IdentityNotAllowed => NEEDS_KEYS.to_owned(),
            error => error.to_string().replace("The operator", "The gateway"),
        })?;
        connection.flavor = connection.flavor.or(pool.status.and_then(|status| status.flavor));
        PoolSettings::of(connection, pool.spec.route_bucket).ok_or_else(|| NEEDS_KEYS.into())
    }

    async fn addresses(&self) -> Vec<Address> {
        let api = self.cluster.raw::<StoragePool>(Some(&self.namespace));
        let listed =
            self.cluster.call(api.list(&ListParams::default())).await.map(|list| list.items).unwrap_or_default();
        let address = |pool: std::sync::Arc<StoragePool>| Address {
            pool: pool.name_any(),
            endpoint: pool.spec.endpoint.trim_end_matches('/').into(),
        };
        listed.into_iter().filter_map(|object| decode::<StoragePool>(object).ok()).map(address).collect()
    }
}
