//! The Copy stage for a batch of keys: expire what is due, then append what the target lacks.

use async_trait::async_trait;
use futures::FutureExt;
use jiff::Timestamp;

use crate::api::decommission::{Pass, Stage, Tally};
use crate::core::history::History;
use crate::core::migration::sync;
use crate::engine::bytes::SMALL;
use crate::engine::deleter::FenceCheck;
use crate::engine::moves::copier::bundler::{BUNDLE, Bundler};
use crate::engine::moves::expirer::Expirer;
use crate::engine::moves::pass::{Handler, Outcome};
use crate::engine::moves::{KeyError, KeyPair, Route, adoption, copier, read_attributes, reader};
use crate::engine::{TaskError, concurrently, concurrently_within};
use crate::store::MAX_BUNDLED_BYTES;

/// A key's versions go one after the other, so a longer history would wait for many bundles to fill.
const SHORT_HISTORY: usize = 16;
/// A batch is copied from this many places at once, since stores lock and throttle by folder.
const STRIPES: usize = 32;
const OUT_OF_ORDER: &str = "its copies must be put in order, which waits for Cutover.";

fn is_small(history: &History) -> bool {
    history.entries.len() <= SHORT_HISTORY && history.entries.iter().all(|entry| entry.size <= MAX_BUNDLED_BYTES)
}

pub struct CopyHandler<'a> {
    route: &'a Route<'a>,
    expirer: Expirer<'a>,
    bundler: Bundler,
}

#[async_trait]
impl Handler for CopyHandler<'_> {
    fn stage(&self) -> Stage {
        Stage::Copy
    }

    fn may_lend(&self) -> bool {
        true
    }

    async fn begin(&self, _: &Pass) -> Result<(), TaskError> {
        self.expirer.finish_records().await
    }

    async fn handle(&self, mut pairs: Vec<KeyPair>) -> Result<Vec<Outcome>, TaskError> {
        let (route, context, bundler) = (self.route, &self.route.task.context, &self.bundler);
        let now = route.target_now().await?;
        if let Some(all) = pairs.iter().map(|pair| self.plainly_in_sync(pair, now).map(Ok)).collect() {
            return Ok(all);
        }
        let _bucket_lock = context.cancel.race(context.common.bucket_lock.lock()).await?;
        let (expiring, fencing) = (self.expirer.expire(&mut pairs), route.check_fence());
        // Only policies can take long enough to leave the fence stale.
        let (expired, fenced) = match context.fence.policies.is_empty() {
            true => tokio::join!(biased; expiring, fencing),
            false => (expiring.await, fencing.await),
        };
        let held = &match expired {
            Ok(()) => None,
            Err(TaskError::Store(error)) => {
                Some(KeyError::from_store(error, route.from.name(), "expire what is due before the copy", None))
            }
            Err(error) => return Err(error),
        };
        fenced?;
        let copy = |(index, pair): (usize, KeyPair), bundler| async move {
            match held {
                Some(error) if pair.target.entries.is_empty() => (index, Err(error.clone())),
                _ => (index, Box::pin(self.copy_key(pair, bundler, now)).await),
            }
        };
        let stripe = pairs.len().div_ceil(STRIPES);
        let (mut small, large): (Vec<_>, Vec<_>) =
            pairs.into_iter().enumerate().partition(|(_, pair)| is_small(&pair.source));
        small.sort_by_cached_key(|(index, _)| index % stripe);
        // A small version is read and then written, so twice as many keys keep both pools busy.
        let bundling = self.should_bundle(&small).then_some(bundler);
        let at_once = || 2 * (route.concurrency() + bundling.map_or(0, |_| BUNDLE));
        bundler.expect(small.len());
        let mut outcomes =
            concurrently_within(small, at_once, |key| copy(key, bundling).inspect(|_| bundler.key_ended())).await;
        let (streamed, others): (Vec<_>, Vec<_>) =
            large.into_iter().partition(|(_, pair)| pair.source.entries.iter().any(|entry| entry.size > SMALL));
        outcomes.extend(route.each(others, |key| copy(key, None)).await);
        outcomes
            .extend(concurrently(streamed, route.from.streams().max(route.to.streams()), |key| copy(key, None)).await);
        outcomes.sort_by_key(|(index, _)| *index);
        Ok(outcomes.into_iter().map(|(_, outcome)| outcome).collect())
    }
}

impl<'a> CopyHandler<'a> {
    pub fn new(route: &'a Route<'a>) -> Self {
        Self { route, expirer: Expirer::new(route), bundler: Bundler::default() }
    }

    /// Only the first pass bundles. A bundle takes no condition, so every later pass would write a copy
    /// that listings hide once more. A key that is retried goes singly, so that its error is its own.
    fn should_bundle(&self, small: &[(usize, KeyPair)]) -> bool {
        let new = small.iter().filter(|(_, pair)| !pair.exact && pair.target.entries.is_empty());
        self.route.terms.keeps_identity
            && self.route.tracker.read(|status| status.last_pass.is_none())
            && new.count() > 2 * self.route.to.concurrency().min(2 * BUNDLE)
    }

    /// The key's tally, if the listings alone show that the target needs nothing.
    fn plainly_in_sync(&self, pair: &KeyPair, now: Timestamp) -> Option<Tally> {
        if pair.is_new() {
            return None;
        }
        pair.certain().ok()?;
        let (pairing, versions) = (self.route.pairing(pair), || pair.target.versions());
        let stamps_listed = versions().all(|version| version.attributes.is_some());
        let (has_passed, has_adopted) =
            self.route.tracker.read(|status| (status.last_pass.is_some(), status.adopted_versions > 0));
        // Who wrote each version matters until a pass has shown that the target has nothing of its own.
        let is_settled = !has_adopted || self.route.terms.adopted_time.is_some();
        let needs_nothing = if pair.source.entries.is_empty() {
            stamps_listed || is_settled
        } else {
            // What the first pass finds on the target is looked at closely, so that Cutover has no surprises.
            let is_adopted = || versions().all(|version| self.route.terms.is_adopted(version));
            let is_known = if stamps_listed { is_adopted() } else { is_settled };
            (stamps_listed && self.route.plan(&pairing, now).is_ok_and(|plan| plan.writes.is_empty()))
                || (has_passed && is_known && !pair.exact && sync::look_alike(&pair.source, &pair.target))
        };
        needs_nothing.then(|| adoption::tally(&pairing))
    }

    async fn copy_key(&self, mut pair: KeyPair, bundler: Option<&Bundler>, now: Timestamp) -> Outcome {
        let route = self.route;
        pair.narrow(route.to)?;
        if let Some(tally) = self.plainly_in_sync(&pair, now) {
            return Ok(tally);
        }
        if reader::is_torn(route, &mut pair).await? {
            return Err(KeyError::Behind(OUT_OF_ORDER.into()));
        }
        pair.certain()?;
        read_attributes(route.to, &route.target, &mut pair.target, 0).await?;
        let mut pairing = route.pairing(&pair);
        if !pairing.foreign.is_empty() || !pairing.mirrored.is_empty() {
            reader::read_all_attributes(route, &mut pair).await?;
            pairing = route.pairing(&pair);
        }
        let mut tally = adoption::tally(&pairing);
        if pair.source.entries.is_empty() {
            return Ok(tally);
        }
        let plan = route.plan(&pairing, now)?;
        if plan.rebuild {
            return Err(KeyError::Behind(OUT_OF_ORDER.into()));
        }
        read_attributes(route.from, &route.source, &mut pair.source, plan.copies.len()).await?;
        tally.add(copier::transfer(route, &pair.source, &plan.writes, &pair.target, bundler).await?);
        Ok(tally)
    }
}
