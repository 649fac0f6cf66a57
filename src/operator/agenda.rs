//! Pure: from the cached resources and the time, which jobs should run under each bucket's Lease and on the leader.
//!
//! A job holds all that it depends on, so a job that compares unequal must be stopped and started again.

use std::collections::BTreeMap;
use std::ops::Deref;
use std::sync::Arc;

use futures::FutureExt;
use futures::future::BoxFuture;
use jiff::Timestamp;
use kube::ResourceExt;

use super::cache::{Name, Table, name_of};
use super::cluster::{Kind, Seen, metadata};
use super::control::version_of;
use super::crew::{JobError, Shift};
use super::leases::BucketId;
use super::pools::{Link, Probed};
use super::windows::{Schedule, next_open};
use super::{decommission, duties, policy, rebalance};
use crate::api::decommission::PoolDecommission;
use crate::api::policy::LifecyclePolicy;
use crate::api::pool::StoragePool;
use crate::api::reason::Reason;
use crate::api::rebalance::PoolRebalance;
use crate::engine::control::{Fence, Health, State};

/// Jobs by `Kind/namespace/name`.
pub type Agenda = BTreeMap<String, Job>;

#[derive(Clone, PartialEq)]
pub enum Job {
    Policy(policy::Order),
    Move(Box<decommission::Order>),
    MoveBuckets(decommission::RollCall),
    Lookout(decommission::Lookout),
    Survey(rebalance::Survey),
    Follow(rebalance::Follow),
    Pool(duties::PoolReport),
    Invalid(duties::InvalidReport),
    SweepBlockers,
}

impl Job {
    /// Returns when it is cancelled or has nothing more to do.
    pub fn run<'a>(&'a self, shift: &'a Shift) -> BoxFuture<'a, Result<(), JobError>> {
        match self {
            Self::Policy(order) => order.run(shift).boxed(),
            Self::Move(order) => order.run(shift).boxed(),
            Self::MoveBuckets(roll_call) => roll_call.run(shift).boxed(),
            Self::Lookout(lookout) => lookout.run(shift).boxed(),
            Self::Survey(survey) => survey.run(shift).boxed(),
            Self::Follow(follow) => follow.run(shift).boxed(),
            Self::Pool(report) => report.run(shift).boxed(),
            Self::Invalid(report) => report.run(shift).boxed(),
            Self::SweepBlockers => duties::sweep_blockers(shift).boxed(),
        }
    }

    /// The pools whose limits it draws on.
    pub fn pools_in_use(&self) -> Vec<Name> {
        let links = match self {
            Self::Policy(order) => order.links(),
            Self::Move(order) => order.links(),
            Self::Survey(survey) => survey.links(),
            _ => Vec::new(),
        };
        links.into_iter().map(|link| link.pool.clone()).collect()
    }
}

/// A resource compared by uid and generation, so that a change to its status or labels restarts nothing.
#[derive(Clone)]
pub struct Generation<K>(pub Arc<K>);

impl<K: Kind> Generation<K> {
    pub fn number(&self) -> i64 {
        self.meta().generation.unwrap_or_default()
    }
}

impl<K: Kind> PartialEq for Generation<K> {
    fn eq(&self, other: &Self) -> bool {
        (&self.meta().uid, self.number()) == (&other.meta().uid, other.number())
    }
}

impl<K> Deref for Generation<K> {
    type Target = K;

    fn deref(&self) -> &K {
        &self.0
    }
}

/// Why a resource gets no task.
#[derive(Clone, Debug, PartialEq)]
pub enum Pause {
    /// This replica has not probed a pool yet. Status stays as it is, so that a restart makes nothing flap.
    Probing,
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

pub fn outside_window(until: Timestamp) -> String {
    format!("Outside the pool's windows. Work goes on at {until}.")
}

pub struct World<'a> {
    pub pools: &'a Table<StoragePool>,
    pub policies: &'a Table<LifecyclePolicy>,
    pub moves: &'a Table<PoolDecommission>,
    pub rebalances: &'a Table<PoolRebalance>,
    pub probed: &'a BTreeMap<Name, Probed>,
    pub now: Timestamp,
}

#[derive(Default)]
pub struct Plan {
    pub buckets: BTreeMap<BucketId, Agenda>,
    /// For the leader.
    pub duties: Agenda,
}

/// Each bucket's policies, in order of name.
pub type Policies<'a> = BTreeMap<BucketId, Vec<&'a Seen<LifecyclePolicy>>>;

pub fn job_name<K: Kind>(seen: &Seen<K>) -> String {
    let (namespace, name) = name_of(metadata(seen));
    format!("{}/{namespace}/{name}", K::kind(&()))
}

pub fn plan(world: &World) -> Plan {
    let mut plan = Plan::default();
    let mut policies = Policies::new();
    for seen in world.policies.values() {
        policies.entry(policy::bucket_of(seen)).or_default().push(seen);
    }
    let holds = decommission::plan(world, &policies, &mut plan);
    for (bucket, group) in &policies {
        let jobs =
            group.iter().map(|seen| (job_name(seen), policy::job(world, bucket, seen, group, holds.get(bucket))));
        plan.buckets.entry(bucket.clone()).or_default().extend(jobs);
    }
    duties::plan(world, &mut plan.duties);
    rebalance::plan(world, &mut plan.duties);
    plan
}

pub fn fence<K: Kind>(subject: &Generation<K>, policies: &[&Seen<LifecyclePolicy>], pools: &[&Link]) -> Fence {
    Fence {
        policies: policies.iter().map(|seen| version_of(metadata(seen))).collect(),
        pools: pools.iter().map(|link| link.uid.clone()).collect(),
        subject: Some((subject.uid().unwrap_or_default(), subject.number())),
    }
}

fn unfit(state: State, reason: Reason, message: String) -> Pause {
    Pause::Unfit(Health::new(state, reason, message))
}

impl World<'_> {
    pub fn pool(&self, namespace: &str, name: &str) -> Result<&StoragePool, Pause> {
        match self.pools.get(&(namespace.into(), name.into())) {
            Some(Ok(pool)) => Ok(pool),
            Some(Err(_)) => Err(unfit(
                State::Stalled,
                Reason::InvalidPool,
                format!("StoragePool {name} cannot be read; its status says why."),
            )),
            None => Err(unfit(
                State::Reconciling,
                Reason::PoolNotFound,
                format!("StoragePool {name} does not exist. Create it in this namespace."),
            )),
        }
    }

    pub fn link(&self, namespace: &str, name: &str) -> Result<Link, Pause> {
        let pool = self.pool(namespace, name)?;
        let probed =
            self.probed.get(&name_of(&pool.metadata)).filter(|probed| Some(&probed.uid) == pool.metadata.uid.as_ref());
        let Probed { link, health, .. } = probed.ok_or(Pause::Probing)?;
        link.clone()
            .ok_or_else(|| unfit(health.state, health.reason, format!("StoragePool {name}: {}", health.message)))
    }

    /// Passes if a window of each of these pools is open now.
    pub fn open(&self, namespace: &str, pools: &[&str]) -> Result<(), Pause> {
        let schedule = |name: &&str| {
            Schedule::new(&self.pool(namespace, name)?.spec.windows)
                .map_err(|error| unfit(State::Stalled, Reason::InvalidWindow, format!("StoragePool {name}: {error}")))
        };
        match next_open(&pools.iter().map(schedule).collect::<Result<Vec<_>, _>>()?, self.now) {
            Some(time) if time == self.now => Ok(()),
            Some(until) => Err(Pause::OutsideWindow { until }),
            None => Err(unfit(
                State::Stalled,
                Reason::InvalidWindow,
                format!("The windows of {} never overlap.", pools.join(" and ")),
            )),
        }
    }
}
