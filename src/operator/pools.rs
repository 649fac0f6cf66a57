//! Keeps a connection to each StoragePool. Secrets cannot be watched with `get` alone, so they are polled.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use kube::ResourceExt;
use tokio::sync::{Notify, watch};
use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;

use super::Operator;
use super::cache::{Name, name_of};
use super::connection::{ConnectionError, resolve};
use super::options::Extras;
use crate::api::pool::{self, StoragePool};
use crate::api::reason::Reason;
use crate::engine::control::{Health, State};
use crate::engine::deleter::Pool;
use crate::engine::executor::grpc::Remote;
use crate::engine::retry::backoff;
use crate::store::s3::{Connection, connect};
use crate::store::{ChangeLog, ErrorKind, Limiter, Limits, StoreError};

const SECRET_GAP: Duration = Duration::from_secs(15);
const PROBE_GAP: Duration = Duration::from_secs(60);
/// While the pool is not Ready.
const LONGEST_RETRY_GAP: Duration = Duration::from_secs(8);
const SHORTEST_GAP: Duration = Duration::from_secs(1);
const PROBE_TIMEOUT: Duration = Duration::from_secs(20);

/// A connected pool. Two are equal only if they are the same connection.
#[derive(Clone)]
pub struct Link {
    pub pool: Name,
    pub uid: String,
    pub store: Pool,
    pub executor: Option<Remote>,
    pub change_log: Option<Arc<dyn ChangeLog>>,
    suspicion: Arc<Notify>,
}

impl PartialEq for Link {
    fn eq(&self, other: &Self) -> bool {
        self.store == other.store
    }
}

impl Link {
    /// Asks for an early probe if a task's health suggests that the pool's keys or endpoint have stopped working.
    pub fn heed(&self, health: &Health) {
        use Reason::{AccessDenied, EndpointUnreachable, InvalidCredentials, NotS3};
        if matches!(health.reason, InvalidCredentials | AccessDenied | EndpointUnreachable | NotS3) {
            self.suspicion.notify_one();
        }
    }
}

/// The outcome of the last probe.
#[derive(Clone, PartialEq)]
pub struct Probed {
    pub uid: String,
    pub generation: i64,
    pub health: Health,
    /// Kept through an outage of the store, which tasks ride out on their retry budgets.
    pub link: Option<Link>,
}

#[derive(Default)]
pub struct Pools {
    pub probed: watch::Sender<BTreeMap<Name, Probed>>,
    tended: parking_lot::Mutex<BTreeMap<Name, Tended>>,
}

struct Tended {
    prober: AbortOnDropHandle<()>,
    edits: watch::Sender<Arc<StoragePool>>,
    limiter: Arc<Limiter>,
    /// What the limiter was last given.
    limits: Limits,
}

impl Pools {
    pub fn limiters(&self) -> Vec<(Name, Arc<Limiter>)> {
        self.tended.lock().iter().map(|(name, tended)| (name.clone(), tended.limiter.clone())).collect()
    }

    /// Gives this replica its part of each pool's limits. `replicas` says how many work on a pool.
    pub fn divide_limits(&self, replicas: impl Fn(&Name) -> usize) {
        for (name, Tended { edits, limiter, limits, .. }) in self.tended.lock().iter_mut() {
            let part = divide(edits.borrow().spec.limits.as_ref(), replicas(name));
            if part != std::mem::replace(limits, part) {
                limiter.set(part);
            }
        }
    }

    /// Keeps one prober running for the pool, and none once it is gone.
    pub fn tend(&self, operator: &Arc<Operator>, name: &Name, pool: Option<&Arc<StoragePool>>) {
        let mut tended = self.tended.lock();
        let is_alive =
            |own: &Tended, pool: &StoragePool| own.edits.borrow().uid() == pool.uid() && !own.prober.is_finished();
        if let Some((own, pool)) = tended.get(name).zip(pool).filter(|(own, pool)| is_alive(own, pool)) {
            if own.edits.borrow().metadata.generation != pool.metadata.generation {
                own.edits.send_replace(pool.clone());
            }
            return;
        }
        tended.remove(name);
        self.probed.send_if_modified(|probed| probed.remove(name).is_some());
        let Some(pool) = pool else { return };
        let limits = divide(pool.spec.limits.as_ref(), 1);
        let (limiter, (edits, edited)) = (Limiter::new(limits), watch::channel(pool.clone()));
        let prober =
            Prober { operator: operator.clone(), limiter: limiter.clone(), suspicion: Arc::default(), connected: None };
        let prober = AbortOnDropHandle::new(tokio::spawn(prober.run(edited)));
        tended.insert(name.clone(), Tended { prober, edits, limiter, limits });
    }
}

pub fn divide(limits: Option<&pool::Limits>, replicas: usize) -> Limits {
    let (limits, replicas) = (limits.cloned().unwrap_or_default(), u32::try_from(replicas).unwrap_or(u32::MAX).max(1));
    let concurrency = limits.concurrency.map(|whole| (whole.unsigned_abs() / replicas).max(1) as usize);
    Limits {
        concurrency: concurrency.unwrap_or(Limits::default().concurrency),
        requests_per_second: limits.requests_per_second.map(|whole| f64::from(whole) / f64::from(replicas)),
        bytes_per_second: limits.bytes_per_second.map(|whole| (whole.0 / u64::from(replicas)).max(1)),
    }
}

struct Prober {
    operator: Arc<Operator>,
    limiter: Arc<Limiter>,
    suspicion: Arc<Notify>,
    connected: Option<((Connection, Extras), Link)>,
}

impl Prober {
    async fn run(mut self, mut edits: watch::Receiver<Arc<StoragePool>>) {
        let (mut failures, mut due) = (0_i32, Instant::now());
        loop {
            let pool = edits.borrow_and_update().clone();
            if let Some(health) = self.check(&pool, Instant::now() >= due).await {
                failures = if health.state == State::Ready { 0 } else { failures.saturating_add(1) };
                due = Instant::now() + if failures == 0 { PROBE_GAP } else { Duration::ZERO };
                self.publish(&pool, health);
            }
            let gap = if failures == 0 && self.connected.is_some() {
                SECRET_GAP
            } else {
                backoff(failures).min(LONGEST_RETRY_GAP)
            };
            let suspected = async {
                self.suspicion.notified().await;
                tokio::time::sleep(SHORTEST_GAP).await;
            };
            tokio::select! {
                Ok(()) = edits.changed() => due = Instant::now(),
                () = suspected, if failures == 0 => due = Instant::now(),
                () = tokio::time::sleep(gap) => {}
            }
        }
    }

    async fn settings(&self, pool: &StoragePool) -> Result<(Connection, Extras), ConnectionError> {
        self.operator.settings.allow(&pool.spec.endpoint)?;
        let extras = Extras::resolve(&self.operator, pool).await?;
        Ok((resolve(&self.operator.cluster, pool, self.operator.settings.own_credentials()).await?, extras))
    }

    /// `None` if nothing new was learnt.
    async fn check(&mut self, pool: &StoragePool, due: bool) -> Option<Health> {
        let connection = match self.settings(pool).await {
            Ok(connection) => connection,
            Err(error) if error.is_outage() => return None,
            Err(error) => {
                self.connected = None;
                return Some(error.health());
            }
        };
        self.connected.take_if(|(known, _)| *known != connection);
        if self.connected.is_some() && !due {
            return None;
        }
        Some(match self.probe(pool, connection).await {
            Ok(flavor) => Health::new(
                State::Ready,
                Reason::Connected,
                format!("The endpoint answers as {flavor} and takes the keys."),
            ),
            Err(error) => {
                self.connected.take_if(|_| !error.is_transient());
                let is_transient = matches!(error.kind, ErrorKind::Unreachable | ErrorKind::Unavailable);
                let state = if is_transient { State::Reconciling } else { State::Stalled };
                Health::new(state, error.reason(), format!("Cannot use {}: {error}", pool.spec.endpoint))
            }
        })
    }

    async fn probe(&mut self, pool: &StoragePool, settings: (Connection, Extras)) -> Result<String, StoreError> {
        let (connection, extras) = &settings;
        let late = |_| StoreError::new(ErrorKind::Unreachable, format!("no answer in {PROBE_TIMEOUT:?}"));
        let connecting = tokio::time::timeout(PROBE_TIMEOUT, connect(connection.clone(), self.limiter.clone()));
        let store = connecting.await.map_err(late)??;
        let flavor = store.capabilities().flavor;
        // The link in use is kept if it is as good, because a new one restarts every task on the pool.
        self.connected.take_if(|(_, link)| link.store.capabilities().flavor != flavor);
        if self.connected.is_none() {
            let link = Link {
                store: Pool::new(store),
                executor: extras.executor()?,
                change_log: extras.change_log(connection)?,
                pool: name_of(&pool.metadata),
                uid: pool.uid().unwrap_or_default(),
                suspicion: self.suspicion.clone(),
            };
            self.connected = Some((settings, link));
        }
        Ok(serde_json::json!(flavor).as_str().unwrap_or_default().into())
    }

    fn publish(&self, pool: &StoragePool, health: Health) {
        let new = Probed {
            uid: pool.uid().unwrap_or_default(),
            generation: pool.metadata.generation.unwrap_or_default(),
            health,
            link: self.connected.as_ref().map(|(_, link)| link.clone()),
        };
        let name = name_of(&pool.metadata);
        self.operator.pools.probed.send_if_modified(|probed| probed.insert(name, new.clone()) != Some(new));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::api::ByteCount;

    #[test]
    fn the_replicas_parts_add_up_to_no_more_than_the_limits() {
        let whole =
            pool::Limits { concurrency: Some(8), requests_per_second: Some(3), bytes_per_second: Some(ByteCount(100)) };
        let part = Limits { concurrency: 2, requests_per_second: Some(1.0), bytes_per_second: Some(33) };
        assert_eq!(divide(Some(&whole), 3), part);
        assert_eq!(divide(Some(&whole), 9).concurrency, 1);
        assert_eq!(divide(None, 3), Limits::default());
    }
}
