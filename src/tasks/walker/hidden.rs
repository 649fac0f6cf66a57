//! Keeps Cutover from finishing while either pool holds keys that no listing shows.

use super::causes::Cause;
use super::look::Look;
use super::trouble::Trouble;
use super::{Move, Task};
use crate::api::blocker::Reason;
use crate::api::decommission::{FindingName, Stage};
use crate::history::History;
use crate::store::{self, Bucket, Store};
use crate::tasks::TaskError;

/// The finding for a pool that cannot be asked for hidden keys.
pub fn cannot_look(pool: &str) -> String {
    format!(
        "MinIO does not list a/b while a key a has any version or marker, and pool {pool} cannot be asked whether it \
         hides such keys. Grant its keys admin:InspectData, which is part of admin:*. Or accept that any on the source reach the target only in \
         Drain, and that any on the target stay although the source has deleted them."
    )
}

impl Task {
    /// The first of the two pools that cannot be asked for hidden keys, unless a person has accepted that.
    pub(super) async fn blind_pool(&self) -> store::Result<Option<&str>> {
        let job = &self.job;
        if self.accepts(FindingName::UnlistableKeys) {
            return Ok(None);
        }
        for (store, bucket) in [(&job.source, &job.status.name), (&job.target, &job.status.target_name)] {
            if !store.can_find_hiding_keys(bucket).await? {
                return Ok(Some(store.name()));
            }
        }
        Ok(None)
    }
}

impl Move<'_> {
    /// The keys that hide others on either pool, each with what it holds Cutover up with.
    pub(super) async fn hiding_keys(&self, looks: &[Look]) -> Result<Vec<(usize, Trouble)>, TaskError> {
        let unless = |finding| if self.task.accepts(finding) { &[] } else { looks };
        let sources = unless(FindingName::UnlistableKeys).iter().map(|look| &look.source).collect();
        let targets = unless(FindingName::UnlistableOnTarget).iter().map(|look| &look.target).collect();
        let (on_source, on_target) = tokio::join!(
            biased;
            self.hiding_on(self.from(), &self.source, sources),
            self.hiding_on(self.to(), &self.target, targets)
        );
        let (on_source, on_target) = (on_source?, on_target?);
        let trouble = |look: &Look| match [&on_source, &on_target].map(|keys| keys.contains(&look.source.key)) {
            [true, _] => Some(self.hides_keys(look)),
            [_, true] => Some(Trouble::Common(Cause::Difference(FindingName::UnlistableOnTarget), String::new())),
            _ => None,
        };
        Ok(looks.iter().enumerate().filter_map(|(index, look)| Some((index, trouble(look)?))).collect())
    }

    async fn hiding_on(
        &self,
        store: &dyn Store,
        bucket: &Bucket,
        histories: Vec<&History>,
    ) -> Result<Vec<String>, TaskError> {
        let held = histories.into_iter().filter(|history| !history.entries.is_empty() || history.free_versions > 0);
        let keys: Vec<_> = held.map(|history| history.key.clone()).collect();
        if keys.is_empty() {
            return Ok(keys);
        }
        let found = self.task.patiently(|| store.hiding_keys(bucket, &keys)).await?;
        if found.is_none() {
            self.task.note_stopping(FindingName::UnlistableKeys, Stage::Cutover, cannot_look(store.name()));
        }
        Ok(found.unwrap_or_default())
    }

    fn hides_keys(&self, look: &Look) -> Trouble {
        let key = look.key();
        if look.source.entries.is_empty() {
            return Trouble::Deferred(format!(
                "the source lists no key under {key:?} until it has deleted that key's transitioned data from its tier."
            ));
        }
        let message = format!(
            "While {key:?} has any version or marker, pool {} does not list the keys under {:?}, so the target lacks them. \
             Save what you need of {key:?} and delete all of its entries from the source by id; the blocker then closes by \
             itself. Or list UnlistableKeys in spec.acceptFindings, and they reach the target only in Drain. Resume and Retry \
             only look again. Quarantine also leaves those keys behind.",
            self.from().name(),
            format!("{key}/")
        );
        Trouble::blocked(Reason::TargetConflict, "", message)
    }
}
