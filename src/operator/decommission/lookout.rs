//! The leader's watch over the source buckets that a move has completed: counts what is written there, and only reads.

use std::sync::Arc;
use std::time::Duration;

use kube::ResourceExt;
use kube::api::DynamicObject;

use super::record::{is_complete, spec_of, sum_up};
use crate::api::decommission::{BucketStatus, DecommissionStatus, PoolDecommission};
use crate::core::migration::claim::{Claim, Side};
use crate::engine::control::{Health, State};
use crate::operator::agenda::{Generation, Pause, World};
use crate::operator::cache::{decoded, name_of};
use crate::operator::cluster::ApiError;
use crate::operator::crew::{JobError, Shift};
use crate::operator::pools::Link;
use crate::operator::status::StatusWriter;
use crate::store::{self, ErrorKind, KeyRange, Store};

const SHORTEST_GAP: Duration = Duration::from_secs(1);
const LONGEST_GAP: Duration = Duration::from_secs(60);
/// So that a move of 500 buckets asks no more of the store in a second than one of four.
const GAP_BETWEEN_BUCKETS: Duration = Duration::from_millis(250);
/// A page can be empty and still not be the last.
const MAX_PAGES: usize = 8;

#[derive(Clone, PartialEq)]
pub struct Lookout {
    of: Generation<PoolDecommission>,
    /// `None` if the pool is deleted or switched off, which is how a move is meant to end.
    source: Option<Link>,
}

fn completed(of: &PoolDecommission) -> impl Iterator<Item = &BucketStatus> {
    of.status.iter().flat_map(|status| &status.buckets).filter(|entry| is_complete(entry))
}

impl Lookout {
    pub fn new(world: &World, of: &Arc<PoolDecommission>) -> Option<Self> {
        completed(of).next()?;
        let (namespace, pool) = (of.namespace().unwrap_or_default(), &of.spec.source_pool_ref.name);
        let answers = |link: &Link| world.probed.get(&link.pool).is_some_and(|it| it.health.state == State::Ready);
        let source = match world.link(&namespace, pool) {
            Err(Pause::Probing) => return None,
            link => link.ok().filter(answers),
        };
        let has_work = match source {
            Some(_) => !of.spec.suspend && world.open(&namespace, &[pool]).is_ok(),
            None => completed(of).any(|entry| entry.late_writes > 0),
        };
        has_work.then(|| Self { of: Generation(of.clone()), source })
    }

    pub async fn run(&self, shift: &Shift) -> Result<(), JobError> {
        let writer = StatusWriter::new::<PoolDecommission>(shift, &self.of.metadata);
        let Some(link) = &self.source else { return Ok(record(&writer, |_| true, 0).await?) };
        let source = link.store.until(shift.cancel.clone()).bare_if(true);
        loop {
            shift.cancel.sleep(self.of.spec.catch_up_interval.duration().clamp(SHORTEST_GAP, LONGEST_GAP)).await?;
            let latest = shift.operator.caches.moves.borrow().get(&name_of(&self.of.metadata)).cloned();
            let Some(Ok(latest)) = latest else { return Err(JobError::Behind) };
            for entry in completed(&latest) {
                let count = match self.late_writes(shift, source.as_ref(), entry).await {
                    Ok(count) => count,
                    // The pool's probe tells a store that is off from one that failed once.
                    Err(error) if error.is_transient() => {
                        link.heed(&Health::new(State::Reconciling, error.reason(), ""));
                        entry.late_writes
                    }
                    Err(_) => 0,
                };
                if count != entry.late_writes {
                    record(&writer, |name| name == entry.name, count).await?;
                }
                shift.cancel.sleep(GAP_BETWEEN_BUCKETS).await?;
            }
        }
    }

    async fn late_writes(&self, shift: &Shift, source: &dyn Store, entry: &BucketStatus) -> store::Result<i64> {
        let count = first_entries(source, &entry.name).await?;
        // Asked after the listing: another move claims a bucket before it writes there.
        Ok(if count > 0 && self.is_still_ours(shift, source, entry).await? { count } else { 0 })
    }

    /// Not once it is released, made anew, or taken by another move.
    async fn is_still_ours(&self, shift: &Shift, source: &dyn Store, entry: &BucketStatus) -> store::Result<bool> {
        let own = entry.claim.as_deref().and_then(Claim::parse).map(|claim| (claim.id, Side::Source));
        match source.bucket_tags(&entry.name).await {
            Ok(tags) => Ok(Claim::read(&tags).ok().flatten().is_some_and(|tag| Some((tag.id, tag.side)) == own)),
            Err(error) if error.kind == ErrorKind::NotImplemented => {
                Ok(!decoded(&shift.operator.caches.moves.borrow()).any(|other| self.is_refilled_by(other, &entry.name)))
            }
            Err(error) => Err(error),
        }
    }

    fn is_refilled_by(&self, other: &PoolDecommission, bucket: &str) -> bool {
        let mut entries = other.status.iter().flat_map(|status| &status.buckets);
        other.namespace() == self.of.namespace()
            && other.spec.target_pool_ref == self.of.spec.source_pool_ref
            && other.creation_timestamp() >= self.of.creation_timestamp()
            && entries.any(|entry| entry.target_name == bucket && entry.claim.is_some())
    }
}

/// The versions and markers on the first page that has any.
async fn first_entries(source: &dyn Store, name: &str) -> store::Result<i64> {
    let (bucket, mut range) = (source.bucket(name).await?, KeyRange::default());
    for _ in 0..MAX_PAGES {
        let page = source.list(&bucket, &range).await?;
        let count: usize = page.histories.iter().map(|history| history.entries.len()).sum();
        if count > 0 || page.next.is_none() {
            return Ok(count.try_into().unwrap_or(i64::MAX));
        }
        range.after = page.next;
    }
    Ok(0)
}

async fn record(writer: &StatusWriter, concerns: impl Fn(&str) -> bool, count: i64) -> Result<(), ApiError> {
    writer.read().await?;
    let edit = |object: &DynamicObject, status: &mut DecommissionStatus| {
        for entry in status.buckets.iter_mut().filter(|entry| is_complete(entry) && concerns(&entry.name)) {
            entry.late_writes = count;
        }
        sum_up(object, &spec_of(object)?, status, None);
        Ok(())
    };
    writer.update(edit).await
}
