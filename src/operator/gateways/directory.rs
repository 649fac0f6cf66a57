//! The StoragePools of one namespace, as a gateway needs them.

use async_trait::async_trait;
use kube::api::ListParams;
use kube::{Client, ResourceExt};

use crate::api::pool::StoragePool;
use crate::core::routing::Address;
use crate::gateway::{Directory, PoolSettings};
use crate::operator::cluster::{Cluster, decode};
use crate::operator::connection::{ConnectionError, resolve};
use crate::store::s3::{Connection, Credentials};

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
        let (connection, keys) = match resolved {
            Ok(
                ref connection @ Connection {
                    credentials: Credentials::Keys { ref access_key_id, ref secret_access_key, ref session_token },
                    ..
                },
            ) => (connection.clone(), (access_key_id.clone(), secret_access_key.clone(), session_token.clone())),
            Ok(_) | Err(ConnectionError::IdentityNotAllowed) => {
                return Err("a gateway needs the pool's keys in a Secret".into());
            }
            Err(error) => return Err(error.to_string().replace("The operator", "The gateway")),
        };
        let Connection { endpoint, region, virtual_host, flavor, ca_bundle, .. } = connection;
        let flavor = flavor.or(pool.status.and_then(|status| status.flavor));
        Ok(PoolSettings {
            endpoint,
            region,
            virtual_host,
            flavor,
            route_bucket: pool.spec.route_bucket,
            ca_bundle,
            keys,
        })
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
