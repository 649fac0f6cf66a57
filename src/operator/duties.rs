//! The leader's small jobs: pools' status, resources that do not decode, and old blockers.

use std::sync::Arc;
use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
use kube::ResourceExt;
use kube::api::{DeleteParams, ObjectMeta, Preconditions};

use super::agenda::{Agenda, Generation, Job, World, job_name};
use super::cache::{Table, decoded};
use super::cluster::{ApiError, Kind, Undecodable};
use super::conditions;
use super::crew::{JobError, Shift};
use super::status::StatusWriter;
use super::windows::Schedule;
use crate::api::Flavor;
use crate::api::blocker::{LifecycleBlocker, Phase};
use crate::api::pool::{PoolStatus, StoragePool};
use crate::api::reason::Reason;
use crate::engine::control::{Health, State};

const KEEP_RESOLVED: SignedDuration = SignedDuration::from_hours(24);
const SWEEP_GAP: Duration = Duration::from_secs(60);

pub fn plan(world: &World, duties: &mut Agenda) {
    duties.insert("blockers".into(), Job::SweepBlockers);
    for (name, seen) in world.pools {
        if let (Ok(pool), Some(probed)) = (seen, world.probed.get(name))
            && (Some(&probed.uid), Some(probed.generation)) == (pool.metadata.uid.as_ref(), pool.metadata.generation)
        {
            let health = match Schedule::new(&pool.spec.windows) {
                Ok(_) => probed.health.clone(),
                Err(error) => Health::new(State::Stalled, Reason::InvalidWindow, error.to_string()),
            };
            let report = PoolReport { pool: Generation(pool.clone()), health, flavor: probed.flavor() };
            duties.insert(job_name(seen), Job::Pool(report));
        }
    }
    report_invalid(world.pools, duties);
    report_invalid(world.moves, duties);
    report_invalid(world.rebalances, duties);
}

fn report_invalid<K: Kind>(table: &Table<K>, duties: &mut Agenda) {
    for seen in table.values() {
        if let Err(undecodable) = seen {
            duties.insert(job_name(seen), Job::Invalid(InvalidReport::new::<K>(undecodable)));
        }
    }
}

#[derive(Clone, PartialEq)]
pub struct PoolReport {
    pool: Generation<StoragePool>,
    health: Health,
    flavor: Option<Flavor>,
}

impl PoolReport {
    pub async fn run(&self, shift: &Shift) -> Result<(), JobError> {
        let generation = self.pool.number();
        let edit = |_: &_, status: &mut PoolStatus| {
            if status.observed_generation <= generation {
                status.observed_generation = generation;
                status.flavor = self.flavor.or(status.flavor);
                conditions::show(&mut status.conditions, &self.health, generation, Timestamp::now());
            }
            Ok(())
        };
        Ok(StatusWriter::new::<StoragePool>(shift, &self.pool.metadata).update(edit).await?)
    }
}

#[derive(Clone)]
pub struct InvalidReport {
    resource: Arc<Undecodable>,
    writer: fn(&Shift, &ObjectMeta) -> StatusWriter,
}

impl PartialEq for InvalidReport {
    fn eq(&self, other: &Self) -> bool {
        let (one, other) = (&self.resource.object.metadata, &other.resource.object.metadata);
        (&one.uid, one.generation) == (&other.uid, other.generation)
    }
}

impl InvalidReport {
    pub fn new<K: Kind>(resource: &Arc<Undecodable>) -> Self {
        Self { resource: resource.clone(), writer: StatusWriter::new::<K> }
    }

    pub async fn run(&self, shift: &Shift) -> Result<(), JobError> {
        let Undecodable { object, error } = &*self.resource;
        let message = format!("Sluice cannot read this resource, so it does nothing for it: {error}");
        let health = Health::new(State::Stalled, Reason::InvalidResource, message);
        let writer = (self.writer)(shift, &object.metadata);
        Ok(writer.show(&health, object.metadata.generation.unwrap_or_default()).await?)
    }
}

/// Deletes blockers a day after they were resolved, unless they have changed since they were seen.
pub async fn sweep_blockers(shift: &Shift) -> Result<(), JobError> {
    let cluster = &shift.operator.cluster;
    loop {
        let now = Timestamp::now();
        let is_old = |blocker: &&Arc<LifecycleBlocker>| {
            let resolved = blocker.status.as_ref().and_then(|status| status.resolved_time);
            blocker.phase() == Phase::Resolved && resolved.is_some_and(|time| now.duration_since(time) >= KEEP_RESOLVED)
        };
        let old: Vec<_> = decoded(&shift.operator.caches.blockers.borrow()).filter(is_old).cloned().collect();
        for blocker in old {
            let api = cluster.api::<LifecycleBlocker>(&blocker.namespace().unwrap_or_default());
            let unchanged = Preconditions { resource_version: blocker.resource_version(), uid: blocker.uid() };
            let (name, params) = (blocker.name_any(), DeleteParams::default().preconditions(unchanged));
            match shift.cancel.race(cluster.call(api.delete(&name, &params))).await {
                Err(_) => return Ok(()),
                Ok(Ok(_) | Err(ApiError::Conflict | ApiError::Gone)) => {}
                Ok(Err(error)) => tracing::warn!(blocker = name, %error, "cannot delete a resolved blocker"),
            }
        }
        if shift.cancel.sleep(SWEEP_GAP).await.is_err() {
            return Ok(());
        }
    }
}
