//! Plan's pass over the source: counts what would be copied, expired and retained.

use std::collections::BTreeSet;

use futures::FutureExt;
use futures::future::OptionFuture;
use tracing::info;

use super::Survey;
use super::census::Census;
use crate::api::decommission::{MovePhase, Pass, Progress};
use crate::core::history::{Entry, History, Versioning};
use crate::core::migration::ranges::Sampler;
use crate::engine::moves::{KeyError, Task, read_attributes};
use crate::engine::walk::Walk;
use crate::engine::{TaskError, concurrently};
use crate::store::{self, Bucket, Store};

/// Uploads are only counted for a finding, so the count may stop short.
const MAX_UPLOAD_PAGES: usize = 100;

/// Goes on from its checkpoint, if status has one.
pub async fn count(task: &Task, survey: &Survey<'_>) -> Result<(), TaskError> {
    let Task { context, job, tracker, .. } = task;
    let (source, with_expiry) = (survey.source, survey.before_cutover);
    tracker.working(MovePhase::Planning, "Counting what the source holds.");
    let (store, holds_histories) = (job.source.as_ref(), job.target.capabilities().has_versions);
    let has_policies = with_expiry && !context.fence.policies.is_empty();
    if has_policies {
        job.expiry.prepare(source).await?;
    }
    let once_versioned = Bucket { versioning: Versioning::Enabled, ..source.clone() };
    let (mut counts, pass) =
        tracker.read(|status| (status.plan.clone().unwrap_or_default(), status.pass.clone().unwrap_or_default()));
    let (mut walk, mut sampler) = (Walk::of_bucket().resume(None, &pass.left), Sampler::default());
    let mut census = Census::begin(job, survey).await?;
    let lister = store.bare_if(!(source.object_lock || has_policies || census.is_thorough()));
    let mut counting_uploads = Some(count_uploads(store, source).boxed());
    while !walk.is_done() {
        let _turn = context.cancel.race(context.control.admit()).await?;
        let round = walk.round(&*lister, source, context.control.room_for_pages());
        let (steps, uploads) = tokio::join!(biased; round, OptionFuture::from(counting_uploads.take()));
        let steps = steps?;
        if let Some(uploads) = uploads {
            counts.uploads = uploads?;
        }
        let look = |at: usize| {
            let (page, census) = (&steps[at], &census);
            async move {
                let due = if has_policies { job.expiry.due(source, &page.histories).await? } else { Vec::new() };
                Ok::<_, TaskError>((due, census.look(page).await?))
            }
        };
        let looks: Vec<_> = concurrently(0..steps.len(), steps.len(), look).await;
        for (page, looked) in steps.into_iter().zip(looks) {
            let (due, look) = looked?;
            census.enter(&page, look, &mut counts);
            let expiring: BTreeSet<_> =
                due.iter().filter(|due| !due.hidden).map(|due| (&due.key, &due.entry.id)).collect();
            for history in &page.histories {
                let expires = |entry: &Entry| expiring.contains(&(&history.key, &entry.id));
                let kept = (!holds_histories).then(|| {
                    let entries = history.entries.iter().filter(|entry| !expires(entry)).cloned().collect();
                    History { entries, ..History::empty(&history.key, history.versioning) }
                });
                let kept =
                    kept.filter(History::is_more_than_an_object).inspect(|kept| Census::add_history(kept, &mut counts));
                let is_copied =
                    |version: &Entry| kept.as_ref().map_or(!expires(version), |kept| kept.current() == Some(version));
                for version in history.versions() {
                    let (versions, bytes) = match version {
                        _ if expires(version) => (&mut counts.expire_versions, &mut counts.expire_bytes),
                        _ if is_copied(version) => (&mut counts.copy_versions, &mut counts.copy_bytes),
                        _ => continue,
                    };
                    *versions += 1;
                    *bytes += version.size.cast_signed();
                }
                census.add(history, is_copied, &mut counts);
                let stays_unversioned = store.versioning(&once_versioned, &history.key) != Versioning::Enabled;
                counts.unversioned_keys += i64::from(stays_unversioned && !history.is_folder_marker());
            }
            census.leave(&page);
            if source.object_lock {
                let uncounted = page.histories.iter().filter(|it| holds_histories || !it.is_more_than_an_object());
                counts.retain_versions += count_retained(store, source, &uncounted.collect::<Vec<_>>()).await?;
            }
            let last = page.histories.last().map(|history| &history.key).filter(|_| !page.rest.is_done());
            page.next.as_ref().or(last).into_iter().for_each(|end| sampler.add(end));
            walk = page.rest;
        }
        if !walk.is_done() {
            tracker.update(|status| {
                (status.plan, status.pass) = (Some(counts.clone()), Some(Pass { left: walk.left(), ..pass.clone() }));
            });
        }
    }
    let _turn = context.cancel.race(context.control.admit()).await?;
    census.finish(&mut counts).await;
    context.cancel.check()?;
    info!(copy = counts.copy_versions, expire = counts.expire_versions, bytes = counts.copy_bytes, "counted");
    tracker.update(|status| {
        if status.claim.is_none() || status.progress.is_none() {
            let (total_versions, total_bytes) =
                (counts.copy_versions + counts.expire_versions, counts.copy_bytes + counts.expire_bytes);
            status.progress = Some(Progress { total_versions, total_bytes, ..Progress::default() });
        }
        (status.plan, status.cuts, status.pass) = (Some(counts), sampler.cuts(), None);
    });
    Ok(())
}

async fn count_uploads(store: &dyn Store, source: &Bucket) -> store::Result<i64> {
    let (mut count, mut next) = (0, None);
    for _ in 0..MAX_UPLOAD_PAGES {
        let page = store.uploads(source, None, next.as_deref()).await?;
        (count, next) = (count + page.uploads.len() as i64, page.next);
        if next.is_none() {
            break;
        }
    }
    Ok(count)
}

async fn count_retained(store: &dyn Store, source: &Bucket, histories: &[&History]) -> Result<i64, TaskError> {
    let now = store.now(&source.name).await?;
    let counted = concurrently(0..histories.len(), store.concurrency(), |index| async move {
        let mut history = histories[index].clone();
        match read_attributes(store, source, &mut history, 0).await {
            Err(KeyError::Abort(error)) => return Err(error),
            // What is wrong with one key is for Copy to report.
            Err(_) => return Ok(0),
            Ok(()) => {}
        }
        let is_free = |entry: &&Entry| entry.attributes.as_ref().is_none_or(|own| !own.locked_at(now));
        let kept = history.entries.iter().skip_while(is_free);
        Ok(kept.filter(|entry| !entry.is_marker()).count() as i64)
    });
    counted.await.into_iter().sum()
}
