//! Listings that a verdict rests on: a walk over prefixes, and the ranking that `keepNewestObjects` needs.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::read_attributes;
use crate::core::history::History;
use crate::core::lifecycle::{Newest, NewestCollector, Policy};
use crate::store::{self, Bucket, ErrorKind, KeyRange, MAX_BATCH, Store, StoreError};

/// A ranking is trusted for this long, or for `RANKING_FACTOR` times what it took to make.
const RANKING_LIFE: Duration = Duration::from_secs(5);
const RANKING_FACTOR: u32 = 4;

/// Whether a verdict on this bucket's entries can turn on their attributes.
pub fn needs_attributes(bucket: &Bucket, policy: &Policy) -> bool {
    bucket.object_lock || policy.reads_attributes()
}

/// A place in the listing of sorted, disjoint prefixes.
#[derive(Clone, Debug, Default)]
pub struct Walk {
    prefixes: VecDeque<String>,
    /// Every key up to this one has been listed.
    pub after: Option<String>,
}

impl Walk {
    pub fn new(prefixes: Vec<String>, after: Option<String>) -> Self {
        let passed = |prefix: &String| after.as_ref().is_some_and(|key| key > prefix && !key.starts_with(prefix));
        Self { prefixes: prefixes.into_iter().filter(|prefix| !passed(prefix)).collect(), after }
    }

    /// The same walk, from a stored place.
    pub fn resume(self, after: Option<String>) -> Self {
        Self::new(self.prefixes.into(), after)
    }

    pub fn is_done(&self) -> bool {
        self.prefixes.is_empty()
    }

    /// The next page, and the place after it.
    pub async fn page(&self, store: &dyn Store, bucket: &Bucket) -> store::Result<(Vec<History>, Self)> {
        let mut rest = self.clone();
        let Some(prefix) = self.prefixes.front() else { return Ok((Vec::new(), rest)) };
        let after = self.after.clone().filter(|key| key.starts_with(prefix));
        let page =
            store.list(bucket, &KeyRange { prefix: prefix.clone(), after: after.clone(), through: None }).await?;
        if page.next.is_none() {
            rest.prefixes.pop_front();
        } else if page.next <= after {
            return Err(StoreError::new(ErrorKind::BadResponse, "the store's listing does not move on"));
        }
        rest.after = page.next.or_else(|| page.histories.last().map(|history| history.key.clone())).or(rest.after);
        Ok((page.histories, rest))
    }
}

/// The newest objects of one policy's `keepNewestObjects` rules. It goes stale, since someone may delete them.
#[derive(Default)]
pub struct Ranking(Option<(Arc<Newest>, Instant)>);

impl Ranking {
    pub fn is_fresh(&self) -> bool {
        self.0.as_ref().is_some_and(|(_, stale_at)| Instant::now() < *stale_at)
    }

    /// Lists again unless the last ranking is fresh. `None` if no such rule concerns any of these histories.
    pub async fn for_histories(
        &mut self,
        policy: &Policy,
        store: &dyn Store,
        bucket: &Bucket,
        histories: &[History],
    ) -> store::Result<Option<Arc<Newest>>> {
        let ranked = policy.only(|action| action.keeps_newest());
        if !histories.iter().any(|history| ranked.concerns(&history.key)) {
            return Ok(None);
        }
        self.fresh(policy, store, bucket).await
    }

    /// Lists again unless the last ranking is fresh. `None` if the policy has no such rule.
    pub async fn fresh(
        &mut self,
        policy: &Policy,
        store: &dyn Store,
        bucket: &Bucket,
    ) -> store::Result<Option<Arc<Newest>>> {
        let began = Instant::now();
        if let Some((newest, _)) = self.0.as_ref().filter(|(_, stale_at)| began < *stale_at) {
            return Ok(Some(newest.clone()));
        }
        let Some(mut collector) = policy.newest_collector() else { return Ok(None) };
        let mut walk = Walk::new(collector.prefixes(), None);
        while !walk.is_done() {
            let (histories, rest) = walk.page(store, bucket).await?;
            rank(&mut collector, store, bucket, histories).await?;
            walk = rest;
        }
        let newest = Arc::new(collector.finish());
        self.0 = Some((newest.clone(), Instant::now() + RANKING_LIFE.max(began.elapsed() * RANKING_FACTOR)));
        Ok(Some(newest))
    }
}

/// Ranks again from a fresh look at the kept objects alone. A rule that has lost one of them then spares everything.
pub async fn confirm(
    newest: &Newest,
    policy: &Policy,
    store: &dyn Store,
    bucket: &Bucket,
) -> store::Result<Option<Newest>> {
    let Some(mut collector) = policy.newest_collector() else { return Ok(None) };
    let lister = store.bare_if(!policy.reads_attributes());
    for keys in newest.kept_by(policy).chunks(MAX_BATCH) {
        rank(&mut collector, store, bucket, lister.histories(bucket, keys).await?).await?;
    }
    Ok(Some(collector.finish()))
}

async fn rank(
    collector: &mut NewestCollector,
    store: &dyn Store,
    bucket: &Bucket,
    mut histories: Vec<History>,
) -> store::Result<()> {
    let unread = histories.iter().map(|history| collector.unread(history)).collect();
    // An object whose tags stay unread takes no place among the newest, which only spares more of the others.
    read_attributes(store, bucket, &mut histories, unread).await?;
    histories.iter().for_each(|history| collector.add(history));
    Ok(())
}
