//! Keeps Cutover from finishing while either pool holds keys that no listing shows.

use std::collections::BTreeSet;

use futures::FutureExt;
use futures::future::try_join_all;

use crate::api::Flavor;
use crate::api::blocker::BlockerReason;
use crate::api::decommission::{FindingName, Stage};
use crate::core::history::{History, NULL_ID};
use crate::core::migration::ranges;
use crate::engine::TaskError;
use crate::engine::moves::{Cause, KeyError, KeyPair, Route, Task, histories};
use crate::store::{self, Bucket, Store};

/// The finding for a pool that cannot be asked for hidden keys.
pub fn cannot_look(pool: &str) -> String {
    format!(
        "MinIO does not list a/b while a key a has any version or marker, and pool {pool} cannot be asked whether it \
         hides such keys. Grant its keys admin:InspectData, which is part of admin:*. Or accept that any on the source reach the target only in \
         Drain, and that any on the target stay although the source has deleted them."
    )
}

/// The first of the two pools that cannot be asked for hidden keys, unless a person has accepted that.
pub async fn blind_pool(task: &Task) -> store::Result<Option<&str>> {
    let job = &task.job;
    if task.accepts(FindingName::UnlistableKeys) {
        return Ok(None);
    }
    let (source, target) = tokio::try_join!(
        biased;
        job.source.can_find_hiding_keys(&job.status.name),
        job.target.can_find_hiding_keys(&job.status.target_name),
    )?;
    Ok([(source, &job.source), (target, &job.target)].into_iter().find(|(can, _)| !can).map(|(_, store)| store.name()))
}

/// The keys that hide others on either pool, each with what it holds Cutover up with.
/// They must come from a page of each range: MinIO goes through all that lies between keys that are asked about together.
pub async fn hiding_keys(route: &Route<'_>, pairs: &[KeyPair]) -> Result<Vec<(usize, KeyError)>, TaskError> {
    let held = |finding, side: fn(&KeyPair) -> &History| {
        let histories = if route.accepts(finding) { &[] } else { pairs }.iter().map(side);
        let held = histories.filter(|history| !history.entries.is_empty() || history.free_versions > 0);
        held.map(|history| history.key.clone()).collect()
    };
    let (on_source, on_target) = tokio::join!(
        biased;
        hiding_on(route.task, route.from, &route.source, held(FindingName::UnlistableKeys, |pair| &pair.source)),
        hiding_on(route.task, route.to, &route.target, held(FindingName::UnlistableOnTarget, |pair| &pair.target))
    );
    let (on_source, on_target) = (on_source?, on_target?);
    let error = |pair: &KeyPair| match [&on_source, &on_target].map(|keys| keys.contains(&pair.source.key)) {
        [true, _] => Some(hides_keys(route.from.name(), pair)),
        [_, true] => Some(KeyError::Common(Cause::Difference(FindingName::UnlistableOnTarget), String::new())),
        _ => None,
    };
    Ok(pairs.iter().enumerate().filter_map(|(index, pair)| Some((index, error(pair)?))).collect())
}

/// Whether making these keys equal may have changed what the target lists of others. The pairs are from before that.
pub async fn may_have_hidden_others(route: &Route<'_>, changed: &[&KeyPair]) -> Result<bool, TaskError> {
    let new_keys = changed.iter().filter(|pair| pair.is_new()).map(|pair| pair.key());
    if route.terms.target == Flavor::SeaweedFS {
        // There `a/b` turns an unversioned `a` into a folder, and the `null` version of `a` takes `a/` along.
        let above = new_keys.flat_map(|key| key.match_indices('/').map(|(at, _)| key[..at].to_owned()));
        let had_null = changed.iter().filter(|pair| pair.target.entry(NULL_ID).is_some() && !pair.key().ends_with('/'));
        let related = above.filter(|key| !key.is_empty()).chain(had_null.map(|pair| format!("{}/", pair.key())));
        let related = Vec::from_iter(related.collect::<BTreeSet<_>>());
        let found = route.task.with_retries(|| histories(route.from, &route.source, &related)).await?;
        return Ok(found.iter().any(|history| !history.entries.is_empty()));
    }
    let is_blind = route.accepts(FindingName::UnlistableKeys) || route.accepts(FindingName::UnlistableOnTarget);
    let new_keys = new_keys.map(str::to_owned).collect();
    Ok((is_blind && route.terms.target == Flavor::MinIO)
        || !hiding_on(route.task, route.to, &route.target, new_keys).await?.is_empty())
}

async fn hiding_on(
    task: &Task,
    store: &dyn Store,
    bucket: &Bucket,
    keys: Vec<String>,
) -> Result<Vec<String>, TaskError> {
    let cuts = task.tracker.read(|status| ranges::fewer(&status.cuts, ranges::MAX_RANGES));
    let pages = keys.chunk_by(|one, next| ranges::number(&cuts, one) == ranges::number(&cuts, next));
    let asking: Vec<_> = pages.map(|keys| task.with_retries(move || store.hiding_keys(bucket, keys)).boxed()).collect();
    let found = try_join_all(asking).await?;
    if found.contains(&None) {
        task.tracker.note_stopping(FindingName::UnlistableKeys, Stage::Cutover, cannot_look(store.name()));
    }
    Ok(found.into_iter().flatten().flatten().collect())
}

fn hides_keys(pool: &str, pair: &KeyPair) -> KeyError {
    let key = pair.key();
    if pair.source.entries.is_empty() {
        return KeyError::Deferred(format!(
            "the source lists no key under {key:?} until it has deleted that key's transitioned data from its tier."
        ));
    }
    let message = format!(
        "While {key:?} has any version or marker, pool {pool} does not list the keys under {:?}, so the target lacks them. \
             Save what you need of {key:?} and delete all of its entries from the source by id; the blocker then closes by \
             itself. Or list UnlistableKeys in spec.acceptFindings, and they reach the target only in Drain. Resume and Retry \
             only look again. Quarantine also leaves those keys behind.",
        format!("{key}/")
    );
    KeyError::blocked(BlockerReason::TargetConflict, "", message)
}
