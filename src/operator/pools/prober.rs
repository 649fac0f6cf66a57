//! Connects to one pool, and keeps checking it. Secrets cannot be watched with `get` alone, so they are polled.

use std::sync::Arc;
use std::time::Duration;

use kube::ResourceExt;
use tokio::sync::{Notify, watch};
use tokio::time::Instant;

use super::tryouts::Tryouts;
use super::{Link, Probed};
use crate::api::Flavor;
use crate::api::pool::StoragePool;
use crate::api::probe::Answers;
use crate::api::reason::Reason;
use crate::engine::control::{Health, State};
use crate::engine::deleter::Pool;
use crate::engine::retry::backoff;
use crate::operator::Operator;
use crate::operator::cache::name_of;
use crate::operator::connection::{ConnectionError, resolve};
use crate::operator::options::Extras;
use crate::store::s3::{Connection, connect};
use crate::store::{Backend, ErrorKind, Limiter, StoreError};

const SECRET_GAP: Duration = Duration::from_secs(15);
const PROBE_GAP: Duration = Duration::from_secs(60);
/// While the pool is not Ready.
const LONGEST_RETRY_GAP: Duration = Duration::from_secs(8);
const SHORTEST_GAP: Duration = Duration::from_secs(1);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(20);

type Settings = (Connection, Extras);

/// A link, and all that it was made from.
struct Connected {
    settings: Settings,
    flavor: Flavor,
    answers: Answers,
    link: Link,
}

pub struct Prober {
    operator: Arc<Operator>,
    limiter: Arc<Limiter>,
    suspicion: Arc<Notify>,
    connected: Option<Connected>,
    tryouts: Tryouts,
}

impl Prober {
    pub fn new(operator: &Arc<Operator>, limiter: &Arc<Limiter>) -> Self {
        let (suspicion, connected, tryouts) = Default::default();
        Self { operator: operator.clone(), limiter: limiter.clone(), suspicion, connected, tryouts }
    }

    pub async fn run(mut self, mut edits: watch::Receiver<Arc<StoragePool>>) {
        self.tryouts = Tryouts::after(&edits.borrow());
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

    async fn settings(&self, pool: &StoragePool) -> Result<Settings, ConnectionError> {
        self.operator.settings.allow(&pool.spec.endpoint)?;
        let extras = Extras::resolve(&self.operator, pool).await?;
        Ok((resolve(&self.operator.cluster, pool, self.operator.settings.own_credentials()).await?, extras))
    }

    /// `None` if nothing new was learnt.
    async fn check(&mut self, pool: &StoragePool, due: bool) -> Option<Health> {
        let settings = match self.settings(pool).await {
            Ok(settings) => settings,
            Err(error) if error.is_outage() => return None,
            Err(error) => {
                self.connected = None;
                return Some(error.health());
            }
        };
        self.connected.take_if(|connected| connected.settings != settings);
        if self.connected.is_some() && !due {
            return None;
        }
        Some(self.probe(pool, settings).await.unwrap_or_else(|error| {
            self.connected.take_if(|_| !error.is_transient());
            // A store that comes back may have been upgraded.
            self.tryouts.forget_when();
            let is_transient = matches!(error.kind, ErrorKind::Unreachable | ErrorKind::Unavailable);
            let state = if is_transient { State::Reconciling } else { State::Stalled };
            Health::new(state, error.reason(), format!("Cannot use {}: {error}", pool.spec.endpoint))
        }))
    }

    async fn connect(&self, connection: &Connection) -> Result<Arc<dyn Backend>, StoreError> {
        let (late, answers) = (format!("no answer in {CONNECT_TIMEOUT:?}"), self.tryouts.answers());
        let connecting = connect(connection.clone(), &answers, self.limiter.clone());
        let store = tokio::time::timeout(CONNECT_TIMEOUT, connecting).await;
        store.map_err(|_| StoreError::new(ErrorKind::Unreachable, late))?
    }

    async fn probe(&mut self, pool: &StoragePool, settings: Settings) -> Result<Health, StoreError> {
        let (connection, extras) = &settings;
        let mut store = self.connect(connection).await?;
        let flavor = store.capabilities().flavor;
        if self.tryouts.run_if_due(pool, connection, flavor).await {
            store = self.connect(connection).await?;
        }
        let answers = self.tryouts.answers();
        if let Some(why) = answers.hazard() {
            self.connected = None;
            let message = format!("Cannot use {}: {why}.", pool.spec.endpoint);
            return Ok(Health::new(State::Stalled, Reason::UnsafeStore, message));
        }
        // The link in use is kept if it is as good, because a new one restarts every task on the pool.
        self.connected.take_if(|connected| (connected.flavor, connected.answers) != (flavor, answers));
        if self.connected.is_none() {
            let link = Link {
                store: Pool::new(store),
                executor: extras.executor()?,
                change_log: extras.change_log(connection)?,
                pool: name_of(&pool.metadata),
                uid: pool.uid().unwrap_or_default(),
                suspicion: self.suspicion.clone(),
            };
            self.connected = Some(Connected { settings, flavor, answers, link });
        }
        let message = format!("The endpoint answers as {flavor} and takes the keys.");
        Ok(Health::new(State::Ready, Reason::Connected, message))
    }

    fn publish(&self, pool: &StoragePool, health: Health) {
        let new = Probed {
            uid: pool.uid().unwrap_or_default(),
            generation: pool.metadata.generation.unwrap_or_default(),
            health,
            link: self.connected.as_ref().map(|connected| connected.link.clone()),
            probe: self.tryouts.last().cloned(),
        };
        let name = name_of(&pool.metadata);
        self.operator.pools.probed.send_if_modified(|probed| probed.insert(name, new.clone()) != Some(new));
    }
}
