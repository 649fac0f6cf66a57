//! A moment's view of the cached resources and the pools' connections, from which reconcilers decide what should run.

use std::collections::BTreeMap;
use std::sync::Arc;

use jiff::Timestamp;
use tokio::sync::watch::Ref;

use super::Operator;
use super::cache::{Name, Table, name_of};
use super::move_spec::{Outline, Outlines};
use super::pools::{Link, Probed};
use super::windows::{Schedule, next_open};
use crate::api::bucket_move::BucketMove;
use crate::api::decommission::PoolDecommission;
use crate::api::policy::LifecyclePolicy;
use crate::api::pool::StoragePool;
use crate::api::reason::Reason;
use crate::engine::control::{Health, State};

/// Why a resource gets no task.
#[derive(Clone, Debug, PartialEq)]
pub enum Pause {
    /// This replica has yet to probe a pool, or a move to get its buckets. Status stays as it is, so that nothing flaps.
    Starting,
    Suspended,
    OutsideWindow {
        until: Timestamp,
    },
    HeldByMove {
        by: String,
        message: String,
    },
    Unfit(Health),
}

pub fn outside_window(until: Timestamp) -> Health {
    let message = format!("Outside the pool's windows. Work goes on at {until}.");
    Health::new(State::Reconciling, Reason::OutsideWindow, message)
}

/// It holds the caches still, so it must not be held across an await.
pub struct World<'a> {
    pub pools: Ref<'a, Table<StoragePool>>,
    pub policies: Ref<'a, Table<LifecyclePolicy>>,
    pub moves: Ref<'a, Table<PoolDecommission>>,
    pub bucket_moves: Ref<'a, Table<BucketMove>>,
    pub probed: Ref<'a, BTreeMap<Name, Probed>>,
    outlines: &'a Outlines,
    now: Timestamp,
}

pub fn unfit(state: State, reason: Reason, message: String) -> Pause {
    Pause::Unfit(Health::new(state, reason, message))
}

impl<'a> World<'a> {
    pub fn of(operator: &'a Operator) -> Self {
        let caches = &operator.caches;
        Self {
            pools: caches.pools.read(),
            policies: caches.policies.read(),
            moves: caches.moves.read(),
            bucket_moves: caches.bucket_moves.read(),
            probed: operator.pools.probed.borrow(),
            outlines: &operator.outlines,
            now: Timestamp::now(),
        }
    }

    /// `None` once it is deleted, and while it cannot be read.
    pub fn owner_of(&self, one: &BucketMove) -> Option<&Arc<PoolDecommission>> {
        let owner = &one.spec.subject_ref;
        let of = self.moves.get(&(name_of(&one.metadata).0, owner.name.clone()))?.as_ref().ok()?;
        Some(of).filter(|of| of.metadata.uid.as_ref() == Some(&owner.uid))
    }

    pub fn outline(&self, of: &PoolDecommission) -> Option<Arc<Outline>> {
        self.outlines.get(of, &self.bucket_moves)
    }

    pub fn pool(&self, namespace: &str, name: &str) -> Result<&StoragePool, Pause> {
        let (state, reason, problem) = match self.pools.get(&(namespace.into(), name.into())) {
            Some(Ok(pool)) => return Ok(pool),
            Some(Err(_)) => (State::Stalled, Reason::InvalidPool, "cannot be read; its status says why"),
            None => (State::Reconciling, Reason::PoolNotFound, "does not exist. Create it in this namespace"),
        };
        Err(unfit(state, reason, format!("StoragePool {name} {problem}.")))
    }

    pub fn link(&self, namespace: &str, name: &str) -> Result<Link, Pause> {
        let pool = self.pool(namespace, name)?;
        let probed =
            self.probed.get(&name_of(&pool.metadata)).filter(|probed| Some(&probed.uid) == pool.metadata.uid.as_ref());
        let Probed { link, health, .. } = probed.ok_or(Pause::Starting)?;
        link.clone()
            .ok_or_else(|| unfit(health.state, health.reason, format!("StoragePool {name}: {}", health.message)))
    }

    /// Passes if a window of each of these pools is open now.
    pub fn open(&self, namespace: &str, pools: &[&str]) -> Result<(), Pause> {
        let invalid = |message| unfit(State::Stalled, Reason::InvalidWindow, message);
        let schedule = |name: &&str| {
            let windows = &self.pool(namespace, name)?.spec.windows;
            Schedule::new(windows).map_err(|error| invalid(format!("StoragePool {name}: {error}")))
        };
        match next_open(&pools.iter().map(schedule).collect::<Result<Vec<_>, _>>()?, self.now) {
            Some(time) if time == self.now => Ok(()),
            Some(until) => Err(Pause::OutsideWindow { until }),
            None => Err(invalid(format!("The windows of {} never overlap.", pools.join(" and ")))),
        }
    }
}
