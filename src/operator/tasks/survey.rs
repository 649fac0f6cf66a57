//! Measures the pools, plans the moves, and fixes the plan in status.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::sync::Arc;

use futures::future::try_join_all;
use jiff::Timestamp;
use kube::ResourceExt;
use kube::api::ObjectMeta;

use super::measure::{Measured, Meter, measuring};
use crate::api::decommission::MovePhase;
use crate::api::names;
use crate::api::pool::Window;
use crate::api::reason::Reason;
use crate::api::rebalance::{PlannedMove, PoolRebalance, PoolUse, RebalanceStatus, SkipReason, SkippedBucket};
use crate::core::migration::rebalance::{self, Bucket, Pool};
use crate::engine::control::State;
use crate::engine::expiry::census::count;
use crate::engine::supervisor::{TaskContext, TaskFailure};
use crate::operator::Operator;
use crate::operator::caches::buckets_of;
use crate::operator::pools::Link;
use crate::operator::status::StatusWriter;
use crate::operator::windows::Schedule;
use crate::operator::world::{Pause, World, unfit};

const MAX_SKIPPED: usize = 200;

#[derive(Clone, PartialEq)]
struct Site {
    name: String,
    link: Link,
    capacity: u64,
    windows: Vec<Window>,
}

#[derive(Clone, PartialEq)]
pub struct SurveyTask {
    /// Without its status, labels and the like, so that a change to those restarts nothing.
    rebalance: PoolRebalance,
    sites: Result<Vec<Site>, Pause>,
}

impl SurveyTask {
    pub fn new(world: &World, of: &PoolRebalance) -> Self {
        let ObjectMeta { namespace, name, uid, generation, .. } = of.metadata.clone();
        let metadata = ObjectMeta { namespace, name, uid, generation, ..Default::default() };
        let rebalance = PoolRebalance { metadata, spec: of.spec.clone(), status: None };
        let namespace = rebalance.namespace().unwrap_or_default();
        let site = |name: &str| {
            let spec = &world.pool(&namespace, name)?.spec;
            let message = format!("StoragePool {name} has no spec.capacity. Set it.");
            let capacity = spec.capacity.ok_or(unfit(State::Stalled, Reason::NoCapacity, message))?;
            // The task waits for a window itself, so that it keeps what it has measured.
            if let Err(pause @ Pause::Unfit(_)) = world.open(&namespace, &[name]) {
                return Err(pause);
            }
            let link = world.link(&namespace, name)?;
            Ok(Site { name: name.into(), link, capacity: capacity.0, windows: spec.windows.clone() })
        };
        Self { sites: rebalance.spec.pool_refs.iter().map(|pool| site(&pool.name)).collect(), rebalance }
    }

    pub fn links(&self) -> Vec<&Link> {
        self.sites.iter().flatten().map(|site| &site.link).collect()
    }

    pub async fn run(&self, operator: &Arc<Operator>, task: &TaskContext) -> Result<(), TaskFailure> {
        let writer = StatusWriter::new::<PoolRebalance>(operator, &task.lease, &self.rebalance.metadata);
        let generation = self.rebalance.metadata.generation.unwrap_or_default();
        let sites = match &self.sites {
            Ok(sites) => sites,
            Err(Pause::Unfit(health)) => return Ok(writer.show(health, generation).await?),
            Err(_) => return Ok(()),
        };
        writer.show(&measuring(), generation).await?;
        let meter = |site: &Site| Meter {
            store: site.link.store.until(task.cancel.clone()),
            schedule: Schedule::new(&site.windows).unwrap_or_default(),
            cancel: &task.cancel,
            writer: &writer,
            generation,
        };
        let meters: Vec<_> = sites.iter().map(meter).collect();
        let measured = try_join_all(meters.iter().map(Meter::pool)).await?;
        // Thousands of buckets can take seconds, which must not hold up a Lease's renewal.
        let others = Others::read(operator, self);
        let planned = tokio::task::block_in_place(|| self.plan(sites, &measured, &others));
        let fix = |status: &mut RebalanceStatus| {
            if status.planned_time.is_none() {
                let (observed_generation, conditions) = (status.observed_generation, status.conditions.clone());
                *status = RebalanceStatus { observed_generation, conditions, ..planned.clone() };
            }
        };
        Ok(writer.update(fix).await?)
    }

    fn skip_reason(&self, pool: &str, bucket: &Measured, others: &Others) -> Option<SkipReason> {
        let place = (pool.to_owned(), bucket.name.clone());
        let reasons = [
            (self.rebalance.spec.exclude_buckets.contains(&bucket.name), SkipReason::Excluded),
            (bucket.transitioned, SkipReason::TransitionedVersions),
            (bucket.claimed || others.moving.contains(&place), SkipReason::InAnotherMove),
            (others.tiers.contains(&place), SkipReason::HoldsTier),
        ];
        reasons.into_iter().find_map(|(applies, reason)| applies.then_some(reason))
    }

    fn plan(&self, sites: &[Site], measured: &[Vec<Measured>], others: &Others) -> RebalanceStatus {
        let pool = |(site, buckets): (&Site, &Vec<Measured>)| {
            let bucket = |one: &Measured| Bucket {
                name: one.name.clone(),
                bytes: one.bytes,
                movable: self.skip_reason(&site.name, one, others).is_none(),
            };
            Pool { capacity: site.capacity, buckets: buckets.iter().map(bucket).collect() }
        };
        let pools: Vec<_> = sites.iter().zip(measured).map(pool).collect();
        let plan = rebalance::plan(&pools, self.rebalance.spec.tolerance_percent.unsigned_abs());

        let (mut skipped, name_taken) = (Vec::new(), BTreeSet::from_iter(plan.name_taken));
        for (index, (site, buckets)) in sites.iter().zip(measured).enumerate() {
            for bucket in buckets {
                let taken = name_taken.contains(&(index, bucket.name.as_str())).then_some(SkipReason::NameTaken);
                if let Some(reason) = self.skip_reason(&site.name, bucket, others).or(taken) {
                    let entry = SkippedBucket { bucket: bucket.name.clone(), pool: site.name.clone(), reason };
                    skipped.push((bucket.bytes, entry));
                }
            }
        }
        skipped.sort_by_key(|(bytes, _)| Reverse(*bytes));

        let mut names = others.move_names.clone();
        let planned_move = |one: &rebalance::Move| PlannedMove {
            decommission: self.free_name(&sites[one.from].name, one.bucket, &mut names),
            bucket: one.bucket.into(),
            from: sites[one.from].name.clone(),
            to: sites[one.to].name.clone(),
            bytes: count(one.bytes),
            phase: MovePhase::Pending,
        };
        let pool_use = |((site, pool), planned): ((&Site, &Pool), u64)| PoolUse {
            name: site.name.clone(),
            used_bytes: count(pool.used()),
            used_percent: percent(pool.used(), pool.capacity),
            planned_percent: percent(planned, pool.capacity),
        };
        RebalanceStatus {
            planned_time: Some(Timestamp::now()),
            within_tolerance: Some(plan.within_tolerance),
            moves: plan.moves.iter().map(planned_move).collect(),
            pools: sites.iter().zip(&pools).zip(plan.used).map(pool_use).collect(),
            skipped: skipped.into_iter().take(MAX_SKIPPED).map(|(_, skipped)| skipped).collect(),
            ..RebalanceStatus::default()
        }
    }

    /// `rebalance-bucket`, if that is a short, plain name that no other move has.
    fn free_name(&self, pool: &str, bucket: &str, taken: &mut BTreeSet<String>) -> String {
        const MAX_LABEL: usize = 63;
        let name = format!("{}-{bucket}", self.rebalance.name_any());
        let plain =
            bucket.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-')) && !bucket.ends_with('-');
        if plain && name.len() <= MAX_LABEL && taken.insert(name.clone()) {
            return name;
        }
        names::derived(&format!("{name}/{pool}/{}", self.rebalance.uid().unwrap_or_default()))
    }
}

fn percent(used: u64, capacity: u64) -> i64 {
    count((u128::from(used) * 100 + u128::from(capacity) / 2) / u128::from(capacity.max(1)))
}

/// What else in the namespace has a stake in a bucket, by pool and bucket.
#[derive(Default)]
struct Others {
    moving: BTreeSet<(String, String)>,
    tiers: BTreeSet<(String, String)>,
    move_names: BTreeSet<String>,
}

impl Others {
    fn read(operator: &Operator, survey: &SurveyTask) -> Self {
        let (mut others, namespace, world) = (Self::default(), survey.rebalance.namespace(), World::of(operator));
        for other in world.moves.decoded().filter(|other| other.namespace() == namespace) {
            others.move_names.insert(other.name_any());
            if other.status.as_ref().is_some_and(|status| status.phase == MovePhase::Complete) {
                continue;
            }
            let (spec, found) = (&other.spec, world.bucket_moves.under(&other.uid().unwrap_or_default()).flatten());
            others.moving.extend(found.flat_map(|one| buckets_of(one)).map(|id| (id.pool, id.bucket)));
            for named in &spec.buckets {
                let sides = [(&spec.source_pool_ref, &*named.name), (&spec.target_pool_ref, named.target())];
                others.moving.extend(sides.map(|(pool, bucket)| (pool.name.clone(), bucket.to_owned())));
            }
            others.moving.extend(spec.report.clone().map(|report| (report.pool_ref.name, report.bucket)));
        }
        for pool in world.pools.decoded().filter(|pool| pool.namespace() == namespace) {
            others.tiers.extend(pool.spec.tiers.iter().map(|tier| (tier.pool_ref.name.clone(), tier.bucket.clone())));
        }
        others
    }
}
