//! Keeps Cutover from finishing while either pool holds keys that no listing shows.

use crate::api::blocker::BlockerReason;
use crate::api::decommission::{FindingName, Stage};
use crate::core::history::History;
use crate::engine::TaskError;
use crate::engine::moves::{Cause, KeyError, KeyPair, Route, Task};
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
    for (store, bucket) in [(&job.source, &job.status.name), (&job.target, &job.status.target_name)] {
        if !store.can_find_hiding_keys(bucket).await? {
            return Ok(Some(store.name()));
        }
    }
    Ok(None)
}

/// The keys that hide others on either pool, each with what it holds Cutover up with.
pub async fn hiding_keys(route: &Route<'_>, pairs: &[KeyPair]) -> Result<Vec<(usize, KeyError)>, TaskError> {
    let unless = |finding| if route.accepts(finding) { &[] } else { pairs };
    let sources = unless(FindingName::UnlistableKeys).iter().map(|pair| &pair.source).collect();
    let targets = unless(FindingName::UnlistableOnTarget).iter().map(|pair| &pair.target).collect();
    let (on_source, on_target) = tokio::join!(
        biased;
        hiding_on(route.task, route.from, &route.source, sources),
        hiding_on(route.task, route.to, &route.target, targets)
    );
    let (on_source, on_target) = (on_source?, on_target?);
    let error = |pair: &KeyPair| match [&on_source, &on_target].map(|keys| keys.contains(&pair.source.key)) {
        [true, _] => Some(hides_keys(route.from.name(), pair)),
        [_, true] => Some(KeyError::Common(Cause::Difference(FindingName::UnlistableOnTarget), String::new())),
        _ => None,
    };
    Ok(pairs.iter().enumerate().filter_map(|(index, pair)| Some((index, error(pair)?))).collect())
}

async fn hiding_on(
    task: &Task,
    store: &dyn Store,
    bucket: &Bucket,
    histories: Vec<&History>,
) -> Result<Vec<String>, TaskError> {
    let held = histories.into_iter().filter(|history| !history.entries.is_empty() || history.free_versions > 0);
    let keys: Vec<_> = held.map(|history| history.key.clone()).collect();
    if keys.is_empty() {
        return Ok(keys);
    }
    let found = task.with_retries(|| store.hiding_keys(bucket, &keys)).await?;
    if found.is_none() {
        task.tracker.note_stopping(FindingName::UnlistableKeys, Stage::Cutover, cannot_look(store.name()));
    }
    Ok(found.unwrap_or_default())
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
