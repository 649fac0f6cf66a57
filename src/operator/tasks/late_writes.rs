//! The leader's watch over the source buckets that a move has completed: counts what is written there, and only reads.

use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::ResourceExt;

use crate::api::bucket_move::BucketMove;
use crate::api::decommission::{MovePhase, PoolDecommission};
use crate::core::history::entries_in;
use crate::core::migration::claim::{Claim, Side};
use crate::engine::control::{Health, State};
use crate::engine::supervisor::{TaskContext, TaskFailure};
use crate::operator::Operator;
use crate::operator::cache::Table;
use crate::operator::caches::{arriving_at, buckets_of};
use crate::operator::pools::Link;
use crate::operator::status::update_bucket;
use crate::operator::world::{Pause, World};
use crate::store::{self, ErrorKind, KeyRange, Store};

const SHORTEST_GAP: Duration = Duration::from_secs(1);
const LONGEST_GAP: Duration = Duration::from_secs(60);
/// So that a move of thousands of buckets asks no more of the store in a second than one of four.
const GAP_BETWEEN_BUCKETS: Duration = Duration::from_millis(250);
/// A page can be empty and still not be the last.
const MAX_PAGES: usize = 8;

#[derive(Clone, PartialEq)]
pub struct LateWritesTask {
    /// The move's.
    uid: String,
    created: Option<Time>,
    gap: Duration,
    /// `None` if the pool is deleted or switched off, which is how a move is meant to end.
    source: Option<Link>,
}

fn completed<'a>(all: &'a Table<BucketMove>, uid: &str) -> impl Iterator<Item = &'a Arc<BucketMove>> + use<'a> {
    all.under(uid).flatten().filter(|one| one.state().is_some_and(|entry| entry.phase == MovePhase::Complete))
}

impl LateWritesTask {
    pub fn new(world: &World, of: &PoolDecommission) -> Option<Self> {
        let uid = of.uid()?;
        completed(&world.bucket_moves, &uid).next()?;
        let (namespace, pool) = (of.namespace().unwrap_or_default(), &of.spec.source_pool_ref.name);
        let answers = |link: &Link| world.probed.get(&link.pool).is_some_and(|it| it.health.state == State::Ready);
        let source = match world.link(&namespace, pool) {
            Err(Pause::Starting) => return None,
            link => link.ok().filter(answers),
        };
        let has_work = match source {
            Some(_) => !of.spec.suspend && world.open(&namespace, &[pool]).is_ok(),
            None => completed(&world.bucket_moves, &uid).filter_map(|one| one.state()).any(|it| it.late_writes > 0),
        };
        let gap = of.spec.catch_up_interval.duration().clamp(SHORTEST_GAP, LONGEST_GAP);
        has_work.then(|| Self { uid, created: of.creation_timestamp(), gap, source })
    }

    pub async fn run(&self, operator: &Operator, task: &TaskContext) -> Result<(), TaskFailure> {
        let all = || -> Vec<_> { completed(&operator.caches.bucket_moves.read(), &self.uid).cloned().collect() };
        let Some(link) = &self.source else {
            for one in all() {
                record(operator, task, &one, 0).await?;
            }
            return Ok(());
        };
        let source = link.store.until(task.cancel.clone()).bare_if(true);
        loop {
            task.cancel.sleep(self.gap).await?;
            for one in all() {
                match self.late_writes(operator, source.as_ref(), &one).await {
                    // The pool's probe tells a store that is off from one that failed once.
                    Err(error) if error.is_transient() => {
                        link.heed(&Health::new(State::Reconciling, error.reason(), ""))
                    }
                    count => record(operator, task, &one, count.unwrap_or(0)).await?,
                }
                task.cancel.sleep(GAP_BETWEEN_BUCKETS).await?;
            }
        }
    }

    async fn late_writes(&self, operator: &Operator, source: &dyn Store, one: &BucketMove) -> store::Result<i64> {
        let count = first_entries(source, &one.spec.bucket).await?;
        // Asked after the listing: another move claims a bucket before it writes there.
        Ok(if count > 0 && self.is_still_ours(operator, source, one).await? { count } else { 0 })
    }

    /// Not once it is released, made anew, or taken by another move.
    async fn is_still_ours(&self, operator: &Operator, source: &dyn Store, one: &BucketMove) -> store::Result<bool> {
        let claim = |one: &BucketMove| Claim::parse(one.state()?.claim.as_deref()?);
        let own = claim(one).map(|claim| (claim.id, Side::Source));
        match source.bucket_tags(&one.spec.bucket).await {
            Ok(tags) => Ok(Claim::read(&tags).ok().flatten().is_some_and(|tag| Some((tag.id, tag.side)) == own)),
            Err(error) if error.kind == ErrorKind::NotImplemented => {
                let world = World::of(operator);
                let is_later = |of: &Arc<PoolDecommission>| of.creation_timestamp() >= self.created;
                let mut refills = world.bucket_moves.under(&arriving_at(&buckets_of(one)[0])).flatten();
                Ok(!refills.any(|other| claim(other).is_some() && world.owner_of(other).is_some_and(is_later)))
            }
            Err(error) => Err(error),
        }
    }
}

/// The versions and markers on the first page that has any.
async fn first_entries(source: &dyn Store, name: &str) -> store::Result<i64> {
    let (bucket, mut range) = (source.bucket(name).await?, KeyRange::default());
    for _ in 0..MAX_PAGES {
        let page = source.list(&bucket, &range).await?;
        let count = entries_in(&page.histories);
        if count > 0 || page.next.is_none() {
            return Ok(count);
        }
        range.after = page.next;
    }
    Ok(0)
}

async fn record(operator: &Operator, task: &TaskContext, one: &BucketMove, count: i64) -> Result<(), TaskFailure> {
    let mut known = one.clone();
    let written = update_bucket(&operator.cluster, &task.lease, &mut known, |status| {
        if status.bucket.phase == MovePhase::Complete {
            status.bucket.late_writes = count;
        }
    });
    Ok(written.await?)
}
