//! Reconciles a PoolDecommission: keeps a BucketMove for each of its buckets, and sums them up in its status.

use std::sync::Arc;
use std::time::Duration;

use kube::ResourceExt;
use kube::runtime::controller::Action;
use tokio::sync::watch;

use super::discovery::{LISTING_GAP, keep_bucket_moves};
use super::last_look::reopen_refilled;
use super::{Context, Reconciled};
use crate::api::bucket_move::BucketMove;
use crate::api::decommission::{
    BucketState, BucketStatus, DecommissionStatus, Finding, MovePhase, PoolDecommission, Stage,
};
use crate::cancel::Cancellation;
use crate::core::migration::ranges::{self, MAX_RANGES};
use crate::engine::control::State;
use crate::engine::deleter::Pool;
use crate::engine::moves::Listing;
use crate::engine::moves::summary::{MAX_LISTED_BUCKETS, summarize};
use crate::operator::cache::{Change, Name, Table, name_of};
use crate::operator::caches::listed_in;
use crate::operator::cluster::{ApiError, Undecodable, bucket_moves_of, decode};
use crate::operator::conditions;
use crate::operator::move_spec::{MoveSpec, note_listed, was_listed};
use crate::operator::status::StatusWriter;
use crate::operator::tasks::Task;
use crate::operator::tasks::late_writes::LateWritesTask;
use crate::operator::world::{Pause, World, unfit};
use crate::store::StoreError;

const MAX_FINDING_BYTES: usize = 1500;

pub async fn reconcile(name: Name, context: Arc<Context>) -> Reconciled {
    let seen = context.operator.caches.moves.get(&name);
    declare_work(&context, &name, seen.as_ref().and_then(|seen| seen.as_ref().ok()));
    let Some((cached, term)) = context.validate(seen).await?.zip(context.term()) else {
        return Ok(Action::await_change());
    };

    let mut review = Review::begin(&context, term, &cached).await?;
    review.read_live_before_a_milestone().await?;
    review.find_buckets().await?;
    review.look_once_more_if_done().await?;
    review.sum_up().await?;

    let rest = rest_for(review.buckets.len());
    let at_work: Vec<_> =
        review.buckets.iter().filter(|one| is_at_work(one)).map(|one| name_of(&one.metadata)).collect();
    let looks_again = review.trouble.is_some() || (cached.spec.all_buckets && !review.was_complete());
    drop(review);
    let cache = context.operator.caches.bucket_moves.watch();
    drop(tokio::time::timeout(rest, work_ends(cache, &cached.uid().unwrap_or_default(), &at_work)).await);
    Ok(if looks_again { Action::requeue(LISTING_GAP) } else { Action::await_change() })
}

/// Each bucket's progress changes the sum, and a write of it costs in step with their number. So the reconciler rests
/// at most 50 ms for each further bucket up to 2 s, and 5 ms for each where that is longer.
fn rest_for(buckets: usize) -> Duration {
    let others = buckets.saturating_sub(1) as u64;
    Duration::from_millis((50 * others).min(2000).max(5 * others))
}

/// Returns only if the buckets that are `at_work` prove to be the move's last. That news does not wait out the rest.
async fn work_ends(mut cache: watch::Receiver<Table<BucketMove>>, uid: &str, at_work: &[Name]) {
    for name in at_work {
        drop(cache.wait_for(|table| matches!(table.get(name), Some(Ok(one)) if !is_at_work(one))).await);
    }
    if at_work.is_empty() || cache.borrow().under(uid).flatten().any(|one| is_at_work(one)) {
        std::future::pending::<()>().await;
    }
}

pub fn woken_by(change: &Change<BucketMove>) -> Option<Name> {
    change.sides().flatten().next().map(|one| (change.name.0.clone(), one.spec.subject_ref.name.clone()))
}

/// Its buckets' own work is declared by their BucketMoves. Until they exist, the policies of those in its status wait.
fn declare_work(context: &Context, name: &Name, of: Option<&Arc<PoolDecommission>>) {
    let operator = &context.operator;
    let listed = of.into_iter().flat_map(|of| listed_in(of)).flatten().collect();
    context.declared.update(operator, ("PoolDecommission", name.clone()), listed);
    let world = World::of(operator);
    let task = of.and_then(|of| LateWritesTask::new(&world, of)).map(Task::LateWrites);
    operator.supervisor.want_of_leader(format!("PoolDecommission/{}/{}/source", name.0, name.1), task);
    if of.is_none() {
        operator.outlines.keep_only(&world.moves);
    }
}

/// The leader's look at one move.
struct Review<'a> {
    context: &'a Context,
    term: Cancellation,
    writer: StatusWriter,
    /// As read live.
    of: Arc<PoolDecommission>,
    spec: MoveSpec,
    buckets: Vec<BucketMove>,
    /// What the listing left out, if this review has made one.
    left_out: Option<String>,
    /// Why the source could not be listed.
    trouble: Option<Pause>,
}

impl<'a> Review<'a> {
    async fn begin(context: &'a Context, term: Cancellation, cached: &PoolDecommission) -> Result<Self, ApiError> {
        let operator = &context.operator;
        let writer = StatusWriter::new::<PoolDecommission>(operator, &term, &cached.metadata);
        let of = decode::<PoolDecommission>(writer.read().await?).map_err(|_| ApiError::Conflict)?;
        let own: Vec<_> = operator.caches.bucket_moves.read().under(&of.uid().unwrap_or_default()).cloned().collect();
        let unreadable = |it: Arc<Undecodable>| {
            ApiError::Invalid(format!("BucketMove {} cannot be read; delete it: {}", it.object.name_any(), it.error))
        };
        let buckets =
            own.into_iter().map(|one| one.map(Arc::unwrap_or_clone).map_err(unreadable)).collect::<Result<_, _>>()?;
        Ok(Self { context, term, writer, spec: MoveSpec::of(&of.spec), of, buckets, left_out: None, trouble: None })
    }

    fn status(&self) -> DecommissionStatus {
        self.of.status.clone().unwrap_or_default()
    }

    fn was_complete(&self) -> bool {
        self.of.status.as_ref().is_some_and(|status| status.phase == MovePhase::Complete)
    }

    /// Whether every bucket is Complete, and the move has yet to be.
    fn is_done(&self) -> bool {
        !self.was_complete() && !self.buckets.is_empty() && self.buckets.iter().all(is_complete)
    }

    fn follows_spec(&self, one: &BucketMove) -> bool {
        let observed = one.status.as_ref().and_then(|status| status.observed_spec);
        is_complete(one) || observed == Some(self.spec.hash_for(&one.spec.bucket))
    }

    /// A new `observedGeneration` and Complete are promises, which a cache is not enough for.
    async fn read_live_before_a_milestone(&mut self) -> Result<(), ApiError> {
        let is_new = self.of.status.as_ref().map(|status| status.observed_generation) != self.of.metadata.generation;
        let is_taken_up = is_new && !self.buckets.is_empty() && self.buckets.iter().all(|one| self.follows_spec(one));
        if is_taken_up || self.is_done() {
            self.buckets = bucket_moves_of(&self.context.operator.cluster, &self.of.metadata).await?;
        }
        Ok(())
    }

    fn source(&self) -> Result<Pool, Pause> {
        let world = World::of(&self.context.operator);
        let link = world.link(&self.of.namespace().unwrap_or_default(), &self.of.spec.source_pool_ref.name)?;
        Ok(link.store.until(self.term.clone()))
    }

    async fn find_buckets(&mut self) -> Result<(), ApiError> {
        let (name, listings, status) = (name_of(&self.of.metadata), &self.context.listings, self.status());
        let is_due = self.is_done() || !was_listed(&status) || !listings.is_fresh(&name, &self.of);
        let mut listing = None;
        if self.of.spec.all_buckets && !self.was_complete() && is_due {
            let is_first_for_cutover = !was_listed(&status) && self.of.spec.stage >= Stage::Cutover;
            let list = async { Listing::of(&*self.source()?, is_first_for_cutover).await.map_err(unlisted) };
            match list.await {
                Ok(listed) => listing = Some(listed),
                Err(trouble) => self.trouble = Some(trouble),
            }
        }
        let cluster = &self.context.operator.cluster;
        if listing.is_some() {
            // A bucket that appeared after the stage was raised must not be judged by the stage before.
            let live = cluster.metadata::<PoolDecommission>(&name.0, &name.1).await?;
            if live.and_then(|live| live.generation) != self.of.metadata.generation {
                return Err(ApiError::Conflict);
            }
        }
        keep_bucket_moves(cluster, &self.term, &self.of, listing.as_ref(), &mut self.buckets).await?;
        self.left_out = listing.as_ref().map(Listing::left_out);
        listing.inspect(|_| listings.note(name, &self.of));
        Ok(())
    }

    async fn look_once_more_if_done(&mut self) -> Result<(), ApiError> {
        if self.is_done() && self.trouble.is_none() {
            let cluster = &self.context.operator.cluster;
            self.trouble = match self.source() {
                Ok(source) => {
                    reopen_refilled(cluster, &self.term, &*source, &mut self.buckets).await?.err().map(unlisted)
                }
                Err(pause) => Some(pause),
            };
        }
        Ok(())
    }

    async fn sum_up(&self) -> Result<(), ApiError> {
        let (spec, generation) = (&self.of.spec, self.of.metadata.generation.unwrap_or_default());
        // While buckets are at work, their own tasks report what is wrong.
        match self.trouble.as_ref().filter(|_| self.buckets.is_empty() || self.is_done()) {
            Some(Pause::Unfit(health)) => return self.writer.show(health, generation).await,
            Some(_) => return Ok(()),
            None if spec.all_buckets && self.trouble.is_some() && !was_listed(&self.status()) => return Ok(()),
            None => {}
        }
        self.writer
            .update(|status: &mut DecommissionStatus| {
                let behind = status.observed_generation.clamp(0, generation - 1);
                let entry = |one: &BucketMove| {
                    let observed_generation = if self.follows_spec(one) { generation } else { behind };
                    Some(BucketStatus { observed_generation, ..abridged(one.state()?) })
                };
                status.buckets = self.buckets.iter().filter_map(entry).collect();
                let place = |entry: &BucketStatus| {
                    spec.buckets.iter().take(MAX_LISTED_BUCKETS).position(|named| named.name == entry.name)
                };
                status.buckets.sort_by_cached_key(|entry| (place(entry), entry.name.clone()));
                if let Some(left_out) = &self.left_out {
                    note_listed(status, left_out);
                }
                let summary = summarize(spec, generation, status);
                let (observed, all) = (status.observed_generation, &mut status.conditions);
                conditions::show(all, &summary.health, observed);
                for (type_, health) in [("Copied", summary.copied), ("Drained", summary.drained)] {
                    conditions::set(all, type_, health.state == State::Ready, &health, observed);
                }
            })
            .await
    }
}

/// Without what would make the sum of many too large to store.
fn abridged(entry: &BucketStatus) -> BucketStatus {
    let mut entry =
        BucketStatus { lifecycle_policy: None, cuts: ranges::fewer(&entry.cuts, MAX_RANGES), ..entry.clone() };
    // A BucketMove that is made anew goes on from this, so no key that is left may drop out.
    for pass in entry.pass.iter_mut().filter(|pass| pass.left.len() > MAX_RANGES) {
        pass.left.truncate(MAX_RANGES);
        pass.left[MAX_RANGES - 1].through = None;
    }
    for Finding { message, .. } in entry.findings.iter_mut().filter(|finding| finding.message.len() > MAX_FINDING_BYTES)
    {
        message.replace_range(
            message.floor_char_boundary(MAX_FINDING_BYTES)..,
            "... The bucket's BucketMove has the rest.",
        );
    }
    entry
}

fn is_at_work(one: &BucketMove) -> bool {
    one.state().is_none_or(|entry| entry.state == BucketState::Reconciling)
}

fn is_complete(one: &BucketMove) -> bool {
    one.state().is_some_and(|entry| entry.phase == MovePhase::Complete)
}

fn unlisted(error: StoreError) -> Pause {
    let state = if error.is_transient() { State::Reconciling } else { State::Stalled };
    unfit(state, error.reason(), format!("Cannot list the source pool's buckets: {error}"))
}

#[cfg(test)]
mod tests {
    use BucketState::{Ready, Reconciling, Stalled};
    use futures::FutureExt;

    use super::*;
    use crate::api::KeySpan;
    use crate::api::bucket_move::{BucketMoveSpec, BucketMoveStatus};
    use crate::api::decommission::Pass;

    fn table(states: &[BucketState]) -> Table<BucketMove> {
        let one = |(at, &state): (usize, &BucketState)| {
            let (subject_ref, source_pool, bucket, target_pool, target_name) = Default::default();
            let spec = BucketMoveSpec { subject_ref, source_pool, bucket, target_pool, target_name };
            let bucket = BucketStatus { state, ..BucketStatus::default() };
            let status = Some(BucketMoveStatus { bucket, ..BucketMoveStatus::default() });
            BucketMove { status, ..BucketMove::new(&at.to_string(), spec) }
        };
        Table::of("uid", states.iter().enumerate().map(one))
    }

    #[test]
    fn only_the_end_of_the_last_buckets_work_cuts_the_rest_short() {
        for (at_work, later, is_news) in [
            (&["0", "1"][..], &[Ready, Stalled][..], true),
            (&["0", "1"], &[Ready, Reconciling], false),
            (&["0", "1"], &[Ready], false),
            (&["0"], &[Ready, Reconciling], false),
            (&[], &[Ready, Ready], false),
        ] {
            let at_work: Vec<Name> = at_work.iter().map(|name| (String::new(), name.to_string())).collect();
            let (changes, cache) = watch::channel(table(&[]));
            let mut ending = Box::pin(work_ends(cache, "uid", &at_work));
            assert_eq!((&mut ending).now_or_never(), None);
            changes.send_replace(table(later));
            assert_eq!(ending.now_or_never().is_some(), is_news, "{at_work:?}, and then {later:?}");
        }
    }

    #[test]
    fn an_abridged_checkpoint_still_holds_every_key_that_is_left() {
        let span = |at: usize| KeySpan { after: Some(format!("{at:02}a")), through: Some(format!("{at:02}c")) };
        let pass = Some(Pass { left: (0..40).map(span).collect(), ..Pass::default() });
        let left = abridged(&BucketStatus { pass, ..BucketStatus::default() }).pass.unwrap().left;
        assert_eq!(left.len(), MAX_RANGES);
        assert!((0..40).all(|at| left.iter().any(|span| span.holds(&format!("{at:02}b")))));
    }
}
