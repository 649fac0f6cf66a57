//! The connections to the source and to each target, with the settings that were last heard of for them.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use globset::GlobSet;
use jiff::Timestamp;
use parking_lot::RwLock;
use serde::{Deserialize, Serialize};
use tokio::sync::OnceCell;
use tracing::warn;

use super::keeper::Stores;
use super::state_dir::StateDir;
use super::switchboard::Place;
use super::upstream::Upstream;
use crate::api::Flavor;
use crate::api::probe::Answers;
use crate::core::routing::Address;
use crate::engine::deleter::Pool;
use crate::engine::routing::Book;
use crate::store::s3::{Connection, Credentials, connect};
use crate::store::{self, ErrorKind, Limiter, Limits, StoreError};

const READ_GAP: Duration = Duration::from_secs(15);
/// For the API server, before what was last heard is used instead.
const PATIENCE: Duration = Duration::from_secs(3);

/// It has no `Debug`, since it has the pool's keys.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct PoolSettings {
    pub endpoint: String,
    pub region: String,
    pub virtual_host: bool,
    pub flavor: Option<Flavor>,
    pub route_bucket: Option<String>,
    pub ca_bundle: Option<Vec<u8>>,
    /// The access key id, the secret and any session token.
    pub keys: (String, String, Option<String>),
}

impl PoolSettings {
    /// `None` unless the connection has keys of its own.
    pub fn of(connection: Connection, route_bucket: Option<String>) -> Option<Self> {
        let Connection { endpoint, region, virtual_host, flavor, ca_bundle, credentials, .. } = connection;
        let Credentials::Keys { access_key_id, secret_access_key, session_token } = credentials else { return None };
        let keys = (access_key_id, secret_access_key, session_token);
        Some(Self { endpoint, region, virtual_host, flavor, route_bucket, ca_bundle, keys })
    }
}

/// Where a host keeps its pools.
#[async_trait]
pub trait Directory: Send + Sync {
    /// The error is safe to show.
    async fn pool(&self, name: &str) -> Result<PoolSettings, String>;

    async fn addresses(&self) -> Vec<Address>;

    /// If not, the pools' keys need not be kept in the state folder.
    fn may_be_down(&self) -> bool {
        true
    }
}

pub struct Link {
    pub upstream: Upstream,
    name: String,
    /// An error if a route is all that is known of the pool. That is enough to serve its clients.
    settings: Result<PoolSettings, String>,
    store: OnceCell<Pool>,
}

fn unusable(why: impl Into<String>) -> StoreError {
    StoreError::new(ErrorKind::Rejected, why)
}

impl Link {
    /// For the gateway's own requests.
    pub async fn store(&self) -> store::Result<&Pool> {
        let opening = async || {
            let PoolSettings { endpoint, region, virtual_host, flavor, ca_bundle, keys, .. } =
                self.settings.clone().map_err(unusable)?;
            let credentials =
                Credentials::Keys { access_key_id: keys.0, secret_access_key: keys.1, session_token: keys.2 };
            let name = self.name.clone();
            let connection =
                Connection { name, endpoint, region, virtual_host, flavor, credentials, ca_bundle, filers: None };
            connect(connection, &Answers::default(), Limiter::new(Limits::default())).await.map(Pool::new)
        };
        self.store.get_or_try_init(opening).await
    }

    pub fn flavor(&self) -> Option<Flavor> {
        self.store.get().map(|store| store.capabilities().flavor).or_else(|| self.settings.as_ref().ok()?.flavor)
    }
}

pub struct Links {
    pub namespace: String,
    pub source: String,
    pub directory: Box<dyn Directory>,
    pub state_dir: StateDir,
    /// Empty allows any.
    pub allowed_endpoints: GlobSet,
    /// False if clients on a network use plain HTTP, which such a pool would take for HTTPS.
    pub may_use_https: bool,
    pub open: RwLock<BTreeMap<Place, Arc<Link>>>,
}

impl Links {
    pub fn known(&self, place: &Place) -> Option<Arc<Link>> {
        self.open.read().get(place).cloned()
    }

    pub async fn get(&self, place: &Place) -> store::Result<Arc<Link>> {
        match self.known(place) {
            Some(link) => Ok(link),
            None => self.renew(place).await,
        }
    }

    /// Follows edits of the pools and their Secrets. Never returns.
    pub async fn run(&self) {
        loop {
            tokio::time::sleep(READ_GAP).await;
            let places: Vec<_> = self.open.read().keys().cloned().collect();
            for place in places {
                drop(
                    self.renew(&place).await.inspect_err(|error| warn!(%error, "a pool's new settings cannot be used")),
                );
            }
        }
    }

    async fn renew(&self, place: &Place) -> store::Result<Arc<Link>> {
        let name = place.as_ref().map_or(&self.source, |address| &address.pool);
        // A pool that has been made anew for another store does not take the clients along.
        let fits = |settings: &PoolSettings| place.as_ref().is_none_or(|address| address.endpoint == settings.endpoint);
        let heard = tokio::time::timeout(PATIENCE, self.directory.pool(name)).await;
        let heard = heard.unwrap_or_else(|_| Err("the API server does not answer".into()));
        let heard = heard.and_then(|it| if fits(&it) { Ok(it) } else { Err("its endpoint is not the route's".into()) });
        let kept = self.state_dir.pool::<PoolSettings>(name).filter(fits);
        if let Some(settings) =
            heard.as_ref().ok().filter(|heard| kept.as_ref() != Some(heard) && self.directory.may_be_down())
            && let Err(error) = self.state_dir.keep_pool(name, settings)
        {
            warn!(pool = name, %error, "cannot keep the pool's settings, so a restart will need the API server");
        }
        let known = self.known(place);
        let in_use = known.as_ref().and_then(|link| link.settings.clone().ok());
        let settings = heard.or_else(|why| in_use.or(kept).ok_or(format!("pool {name}: {why}")));
        if let Some(link) = known.filter(|link| link.settings == settings) {
            return Ok(link);
        }
        let (endpoint, ca_bundle) = match (&settings, place) {
            (Ok(settings), _) => (&settings.endpoint, settings.ca_bundle.as_deref()),
            (Err(_), Some(address)) => (&address.endpoint, None),
            (Err(why), None) => return Err(unusable(why)),
        };
        if !self.allowed_endpoints.is_empty() && !self.allowed_endpoints.is_match(endpoint) {
            return Err(unusable(format!("the gateway may not connect to {endpoint:?}; add it to --allow-endpoint")));
        }
        let upstream = Upstream::new(endpoint, ca_bundle)?;
        if upstream.is_encrypted() && !self.may_use_https {
            return Err(unusable(format!(
                "pool {name} uses HTTPS and the gateway's clients do not, which would get round any user's policy that asks \
                 for it; give the gateway --tls, or --allow-plaintext"
            )));
        }
        let link = Arc::new(Link { upstream, name: name.clone(), settings, store: OnceCell::new() });
        self.open.write().insert(place.clone(), link.clone());
        Ok(link)
    }
}

#[async_trait]
impl Stores for Links {
    fn now(&self) -> Timestamp {
        Timestamp::now()
    }

    async fn book(&self, place: &Place) -> store::Result<Book> {
        let link = self.get(place).await?;
        let (store, settings) = (link.store().await?.clone(), link.settings.as_ref().ok());
        let bucket = settings.and_then(|settings| settings.route_bucket.as_deref());
        Ok(match place {
            None => Book::of_source(store, bucket),
            Some(_) => Book::of_target(store, bucket, &self.namespace, &self.source),
        })
    }

    async fn possible_targets(&self, widely: bool) -> Vec<Address> {
        let kept =
            |pool: String| Some(Address { endpoint: self.state_dir.pool::<PoolSettings>(&pool)?.endpoint, pool });
        let mut found: Vec<_> = self.state_dir.pools().into_iter().filter_map(kept).collect();
        if widely || !self.directory.may_be_down() {
            found.extend(tokio::time::timeout(PATIENCE, self.directory.addresses()).await.unwrap_or_default());
        }
        found.retain(|address| address.pool != self.source);
        found
    }

    fn killed(&self) -> Vec<String> {
        self.state_dir.killed()
    }

    fn buried(&self, id: &str) {
        self.state_dir.forget(id);
    }
}
