//! How Drain ends: Retained, or Complete once two fresh reads find the source empty.

use std::collections::HashSet;
use std::time::Duration;

use crate::api::Flavor;
use crate::api::decommission::{BucketStatus, MovePhase, Tally};
use crate::api::reason::Reason;
use crate::core::history::Versioning;
use crate::core::migration::claim::State;
use crate::engine::control::{self, Health};
use crate::engine::deleter::FenceCheck;
use crate::engine::moves::claim::Claimant;
use crate::engine::moves::step::{IDLE, MIN_PAUSE, RECHECK, REST_FACTOR};
use crate::engine::moves::{Job, Route, Step, Stop, Task, Tier, fence, settings};
use crate::store::{self, Bucket, ErrorKind, KeyRange, Page, Store, StoreError};

pub fn complete(status: &BucketStatus) -> Step {
    let message = match status.progress.as_ref().map_or(0, |progress| progress.accepted_versions) {
        0 => "Every version is on the target, and the source is empty.".to_owned(),
        accepted => format!(
            "The source is empty. Every version is on the target but for {accepted} that clients deleted or replaced there."
        ),
    };
    Step::reached(MovePhase::Complete, message, IDLE)
}

pub fn draining(reason: Reason, message: impl Into<String>, wait: Duration) -> Step {
    Step::waiting(MovePhase::Draining, reason, message, wait)
}

/// The first page with anything on it, or an empty one if the listing ends without.
pub async fn first_page(store: &dyn Store, bucket: &Bucket, prefix: &str) -> store::Result<Page> {
    let mut range = KeyRange { prefix: prefix.to_owned(), ..KeyRange::default() };
    loop {
        let page = store.list(bucket, &range).await?;
        if !page.histories.is_empty() || page.next.is_none() {
            return Ok(page);
        }
        range.after = page.next;
    }
}

/// For a bucket that was Complete: whether it has been written to since.
pub async fn is_refilled(source: &dyn Store, name: &str) -> store::Result<bool> {
    let look = async {
        let bucket = source.bucket(name).await?;
        let page = source.list(&bucket, &KeyRange::default()).await?;
        let is_listed = !page.histories.is_empty() || page.next.is_some();
        Ok(is_listed || !source.uploads(&bucket, None, None).await?.uploads.is_empty())
    };
    look.await.or_else(|error: StoreError| if error.kind == ErrorKind::NoSuchBucket { Ok(false) } else { Err(error) })
}

impl BucketStatus {
    /// Has a bucket that is Complete drained again.
    pub fn reopen(&mut self) {
        if self.phase == MovePhase::Complete {
            (self.phase, self.copied, self.late_writes) = (MovePhase::Draining, false, 0);
            let message = "The bucket is being looked at again.";
            self.set_health(&Health::new(control::State::Reconciling, Reason::Draining, message));
        }
    }
}

/// For a source of which the last pass has left nothing.
pub async fn finish(route: &Route<'_>) -> Result<Step, Stop> {
    let Task { context, job, tracker, .. } = route.task;
    if let Some(wait) = leftovers(route).await? {
        return Ok(wait);
    }
    let message = format!("The source is empty. It is looked at again after settleTime ({}).", job.spec.settle_time);
    tracker.rest(MovePhase::Draining, &Health::new(control::State::Reconciling, Reason::Settling, message));
    context.cancel.sleep(job.spec.settle_time.duration()).await?;
    if let Some(wait) = leftovers(route).await? {
        return Ok(wait);
    }
    end_claim(route).await?;
    if let Some(wait) = tier_leftovers(job).await? {
        return Ok(wait);
    }
    if tracker.read(|status| status.switched_versioning) && route.source.versioning == Versioning::Enabled {
        // So that a move back finds a bucket that keeps one entry for each key, as this one did.
        route.from.suspend_versioning(&route.source).await?;
    }
    Box::pin(settings::conclude(route)).await?;
    Ok(tracker.read(complete))
}

/// For a source on which only keys that must stay are left. `took` is how long the step has taken.
pub async fn retain(route: &Route<'_>, tally: &Tally, took: Duration) -> Result<Step, Stop> {
    end_claim(route).await?;
    let mut message = format!("{} versions stay on the source:", tally.retained_versions);
    if tally.locked_keys > 0 {
        let until = tally.last_release_time.map_or("their legal holds are released".to_owned(), |time| {
            format!("{time}, or until any legal hold is released")
        });
        message += &format!(
            " {} keys are locked until {until}. They are on the target too, unless its clients have deleted them, and are removed once they are free.",
            tally.locked_keys
        );
    }
    if tally.history_keys > 0 {
        message += &format!(
            " {} keys have older versions or markers, which the target cannot hold. It has their current objects. \
             Expire the rest on the source, and the move completes.",
            tally.history_keys
        );
    }
    if route.from.capabilities().flavor == Flavor::MinIO {
        message += " MinIO does not list a/b while a stays, so any such key is not yet moved.";
    }
    if tally.skipped_keys > 0 {
        message += &format!(" {} keys are quarantined, and may not be on the target.", tally.skipped_keys);
    }
    let now = route.source_now().await?;
    let release = tally
        .first_release_time
        .map(|time| Duration::try_from(time.duration_since(now)).unwrap_or_default() + MIN_PAUSE);
    let wait = route.task.job.spec.catch_up_interval.duration().min(release.unwrap_or(Duration::MAX));
    Ok(Step::reached(MovePhase::Retained, message, wait.max(took * REST_FACTOR).max(MIN_PAUSE)))
}

async fn end_claim(route: &Route<'_>) -> Result<(), Stop> {
    route.check_fence().await?;
    Claimant::new(route.task).advance(&route.terms.move_id, State::Done).await?;
    fence::leave(route);
    Ok(())
}

/// What to wait for, unless the source holds nothing at all right now.
async fn leftovers(Route { from, source, .. }: &Route<'_>) -> store::Result<Option<Step>> {
    let page = first_page(*from, source, "").await?;
    if page.histories.iter().any(|history| !history.entries.is_empty()) {
        return Ok(Some(draining(Reason::Draining, "More has come to light on the source.", MIN_PAUSE)));
    }
    if !page.histories.is_empty() {
        let message = "The source still has free versions: it has yet to delete transitioned data from its tier. Check that the tier is up.";
        return Ok(Some(draining(Reason::FreeVersionsRemain, message, RECHECK)));
    }
    let uploads = from.uploads(source, None, None).await?;
    if !uploads.uploads.is_empty() || uploads.next.is_some() {
        return Ok(Some(draining(Reason::UnfinishedUploads, "The source still has unfinished uploads.", RECHECK)));
    }
    let message = "The source has yet to purge expired versions from its replica. Check that the replica is up.";
    Ok(from.purges_pending(source).await?.then(|| draining(Reason::PurgePending, message, RECHECK)))
}

/// Tiers are shared by all of a pool's buckets, so they count only when the whole pool is drained.
async fn tier_leftovers(job: &Job) -> store::Result<Option<Step>> {
    if job.tiers.is_empty() || !covers(&job.moved_buckets, &job.source.bucket_names().await?) {
        return Ok(None);
    }
    for Tier { store, bucket, prefix } in &job.tiers {
        if !first_page(store.as_ref(), &store.bucket(bucket).await?, prefix).await?.histories.is_empty() {
            let pool = store.name();
            let message =
                format!("The bucket is empty, but pool {pool} still holds transitioned data under {bucket}/{prefix}.");
            return Ok(Some(draining(Reason::TierNotEmpty, message, RECHECK)));
        }
    }
    Ok(None)
}

fn covers(moved: &[String], all: &[String]) -> bool {
    let moved: HashSet<_> = moved.iter().collect();
    all.iter().all(|name| moved.contains(name))
}
