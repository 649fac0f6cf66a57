//! The cluster as `sluice executor` sees it: one pool, reached with the executor's own keys, and its policies.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use globset::GlobSet;
use kube::{Client, ResourceExt};
use tokio::sync::Mutex;
use tokio::time::Instant;

use super::cluster::{ApiError, Cluster, Kind, is_live, metadata, subject_of, version_of};
use super::connection::{Entries, filer_addresses, refused, resolve_with};
use super::policy_sets::{Selector, set_of};
use super::pools::divide;
use super::{claims, quarantines};
use crate::api::blocker::{LifecycleBlocker, SubjectRef};
use crate::api::policy::{LifecyclePolicy, PolicySpec};
use crate::api::policy_set::LifecyclePolicySet;
use crate::api::pool::{ACCESS_KEY_ID_KEY, SECRET_ACCESS_KEY_KEY, StoragePool};
use crate::api::probe::Answers;
use crate::engine::deleter::Pool;
use crate::engine::executor::grpc::{Authority, Grant};
use crate::engine::supervisor::BucketId;
use crate::store::s3::{Connection, Credentials, connect};
use crate::store::{Limiter, Limits};

/// How long the pool and the keys are used before they are read again.
const POOL_LIFE: Duration = Duration::from_secs(15);

/// With the time at which the settings were read.
type Connected = ((Connection, Answers), Pool, Instant);

pub struct LiveAuthority {
    cluster: Cluster,
    namespace: String,
    pool: String,
    credentials: PathBuf,
    /// Empty allows any.
    allowed_endpoints: GlobSet,
    limiter: Arc<Limiter>,
    connected: Mutex<Option<Connected>>,
}

impl LiveAuthority {
    /// `credentials` is a folder with one file for each key, as a mounted Secret has. Fails if they cannot be read.
    pub fn new(
        client: Client,
        namespace: &str,
        pool: &str,
        credentials: PathBuf,
        allowed_endpoints: GlobSet,
    ) -> Result<Self, String> {
        let authority = Self {
            cluster: Cluster::new(client),
            namespace: namespace.to_owned(),
            pool: pool.to_owned(),
            credentials,
            allowed_endpoints,
            limiter: Limiter::new(Limits::default()),
            connected: Mutex::default(),
        };
        authority.keys().map(|_| authority)
    }

    fn keys(&self) -> Result<Credentials, String> {
        let keys = Entries::in_folder(&self.credentials)?.credentials(ACCESS_KEY_ID_KEY, SECRET_ACCESS_KEY_KEY);
        keys.map_err(|error| error.to_string())
    }

    async fn get<K: Kind>(&self, name: &str) -> Result<Option<K>, String> {
        let found = self.cluster.find::<K>(&self.namespace, name).await;
        let found = found.map_err(|error| format!("the executor cannot read {} {name}: {error}", K::kind(&())))?;
        Ok(found.filter(|resource| is_live(resource.meta())))
    }

    /// The pool, unless it would have the executor take its keys somewhere that is not allowed.
    async fn allowed_pool(&self) -> Result<StoragePool, String> {
        let pool: StoragePool = self.get(&self.pool).await?.ok_or("the executor's StoragePool does not exist")?;
        let mut addresses = filer_addresses(&pool).into_iter().chain([pool.spec.endpoint.clone()]);
        match addresses.find_map(|address| refused(&self.allowed_endpoints, &address)) {
            Some(address) => Err(format!(
                "the executor may not connect to {address}; add it to --allow-endpoint (the chart's allowedEndpoints)"
            )),
            None => Ok(pool),
        }
    }

    /// The operator writes a set's policies, so they count only as far as the set, which it cannot write, says the same.
    async fn objection(&self, set: &str, policy: &PolicySpec) -> Result<Option<&'static str>, String> {
        let Some(set) = self.get::<LifecyclePolicySet>(set).await? else { return Ok(Some("its set does not exist")) };
        if set.spec.policy_for(&policy.bucket) != *policy {
            return Ok(Some("it differs from its set's template"));
        }
        let Ok(selector) = Selector::new(&set.spec.selection()) else {
            return Ok(Some("its set's selector is invalid"));
        };
        let is_selected = selector.matches(&*self.store().await?, &policy.bucket).await;
        let is_selected =
            is_selected.map_err(|error| format!("the executor cannot read the bucket's tags: {error}"))?;
        Ok((!is_selected).then_some("its set does not select its bucket"))
    }

    /// A quarantine whose blocker was deleted counts until the operator brings that back.
    async fn blockers(&self, subject: &SubjectRef, bucket: &BucketId) -> Result<Vec<LifecycleBlocker>, ApiError> {
        let mut blockers = self.cluster.blockers_of(&subject.uid, bucket).await?;
        let mut copies = quarantines::recall(&self.cluster, subject, bucket).await?;
        copies.retain(|copy| blockers.iter().all(|live| live.metadata.name != copy.metadata.name));
        blockers.extend(copies);
        Ok(blockers)
    }
}

#[async_trait]
impl Authority for LiveAuthority {
    fn pool(&self) -> (&str, &str) {
        (&self.namespace, &self.pool)
    }

    async fn store(&self) -> Result<Pool, String> {
        let mut connected = self.connected.lock().await;
        if let Some((_, store, _)) = connected.as_ref().filter(|(.., read_at)| read_at.elapsed() < POOL_LIFE) {
            return Ok(store.clone());
        }
        let pool = self.allowed_pool().await?;
        let connection = resolve_with(&self.cluster, &pool, self.keys()?).await.map_err(|error| error.to_string())?;
        self.limiter.set(divide(pool.spec.limits.as_ref(), 1));
        let settings = (connection, pool.answers());
        if let Some(why) = settings.1.hazard() {
            return Err(format!("the executor cannot use {}: {why}", pool.spec.endpoint));
        }
        let store = match connected.take().filter(|(known, ..)| *known == settings) {
            Some((_, store, _)) => store,
            None => connect(settings.0.clone(), &settings.1, self.limiter.clone())
                .await
                .map(Pool::new)
                .map_err(|error| format!("the executor cannot use {}: {error}", pool.spec.endpoint))?,
        };
        *connected = Some((settings, store.clone(), Instant::now()));
        Ok(store)
    }

    async fn policy(&self, name: &str) -> Result<Option<Grant>, String> {
        let Some(policy) = self.get::<LifecyclePolicy>(name).await? else { return Ok(None) };
        // Its bucket is from its status, which the operator writes.
        if let Some(claim) = &policy.spec.bucket_claim_ref {
            let claimed = claims::bucket_of(&self.cluster, &self.namespace, &claim.name).await;
            let claimed = claimed.map_err(|error| format!("the executor cannot read the policy's claim: {error}"))?;
            if claimed.as_ref() != Ok(&policy.spec.bucket) {
                tracing::warn!(
                    policy = name,
                    claim = claim.name,
                    "refused a policy: its claim does not have its bucket"
                );
                return Ok(None);
            }
        }
        // The server refuses a policy of another pool in any case.
        if let Some(set) = set_of(&policy.metadata).filter(|_| policy.spec.pool_ref.name == self.pool)
            && let Some(why) = self.objection(set, &policy.spec).await?
        {
            tracing::warn!(policy = name, set, "refused a policy: {why}");
            return Ok(None);
        }
        let subject = subject_of::<LifecyclePolicy>(&policy.metadata);
        let bucket = BucketId::new(&self.namespace, &self.pool, &policy.spec.bucket);
        let (blockers, policies, pool) =
            tokio::join!(self.blockers(&subject, &bucket), self.cluster.policies_of(&bucket), self.allowed_pool());
        let policies = policies.map(|all| all.iter().map(metadata).map(version_of).collect());
        let unreadable = |error| format!("the executor cannot list the bucket's policies and blockers: {error}");
        Ok(Some(Grant {
            uid: subject.uid,
            generation: policy.metadata.generation.unwrap_or_default(),
            spec: policy.spec,
            status: policy.status.unwrap_or_default(),
            blockers: blockers.map_err(unreadable)?,
            fence: (policies.map_err(unreadable)?, pool?.uid().unwrap_or_default()),
        }))
    }
}
