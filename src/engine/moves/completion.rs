//! Drives Drain, and decides by fresh looks whether the source is empty.

use std::time::Duration;

use tokio::time::Instant;

use super::pass::Mode;
use super::stages::{BREATH, blocked};
use super::{IDLE, Move, RECHECK, Stop, Task};
use crate::api::Flavor;
use crate::api::decommission::{BucketStatus, FindingName, MovePhase, Pass, Tally};
use crate::api::reason::Reason;
use crate::core::history::Versioning;
use crate::core::migration::claim::State;
use crate::engine::blockers::Blockers;
use crate::engine::deleter::Abandoned;
use crate::engine::deleter::FenceCheck;
use crate::store::{self, Bucket, ErrorKind, KeyRange, Page, Store};

/// A retained bucket rests this many times as long as a look at it takes.
pub const REST_FACTOR: u32 = 10;

pub fn complete(status: &BucketStatus) -> Stop {
    let message = match status.progress.as_ref().map_or(0, |progress| progress.accepted_versions) {
        0 => "Every version is on the target, and the source is empty.".to_owned(),
        accepted => format!(
            "The source is empty. Every version is on the target but for {accepted} that clients deleted or replaced there."
        ),
    };
    Stop::reached(MovePhase::Complete, message, IDLE)
}

fn draining(reason: Reason, message: impl Into<String>, wait: Duration) -> Stop {
    Stop::waiting(MovePhase::Draining, reason, message, wait)
}

/// The first page with anything on it, or an empty one if the listing ends without.
async fn first_page(store: &dyn Store, bucket: &Bucket, prefix: &str) -> store::Result<Page> {
    let mut range = KeyRange { prefix: prefix.to_owned(), ..KeyRange::default() };
    loop {
        let page = store.list(bucket, &range).await?;
        if !page.histories.is_empty() || page.next.is_none() {
            return Ok(page);
        }
        range.after = page.next;
    }
}

impl Move<'_> {
    pub(super) async fn drain(&mut self, blockers: &mut Blockers) -> Result<(), Stop> {
        let Task { context, job, tracker, .. } = self.task;
        self.enter_walk(blockers).await?;
        if tracker.read(|status| status.phase != MovePhase::Retained) {
            tracker.working(MovePhase::Draining, "Verifying each copy and removing the source's.");
        }
        let began = Instant::now();
        let tally = if self.settle(blockers.unresolved().next().is_some()).await? {
            self.drain_keys(blockers).await?
        } else {
            Tally::default()
        };
        self.abort_own_uploads().await?;
        tracker.update(|status| {
            status.copied = tally.skipped_keys + tally.deferred_keys + tally.missing_keys == 0;
            status.retained_until = tally.last_release_time;
            status.progress.get_or_insert_default().retained_versions = tally.retained_versions;
        });
        blocked(blockers)?;
        if let Some(why) = &tally.deferred_because {
            return Err(draining(Reason::WaitingForSource, why, RECHECK));
        }
        if tally.missing_keys > 0 {
            return Err(draining(Reason::Draining, "More copies have been deleted on the target.", BREATH));
        }
        let uploads = self.abort_old_uploads().await?;
        if tally.locked_keys + tally.skipped_keys > 0 {
            // A removal can bring a hidden key to light, so only a pass that removed nothing has seen all that stays.
            if tally.changed_keys > 0 {
                return Ok(());
            }
            return Err(self.retain(&tally, began.elapsed()).await?);
        }
        if uploads > 0 {
            let message =
                format!("{uploads} uploads were begun on the source after cutover. Stop their writer and abort them.");
            return Err(draining(Reason::UnfinishedUploads, message, RECHECK));
        }
        self.look_empty().await?;
        let message =
            format!("The source is empty. It is looked at again after settleTime ({}).", job.spec.settle_time);
        tracker.rest(
            Some(MovePhase::Draining),
            &crate::engine::control::Health::new(crate::engine::control::State::Reconciling, Reason::Settling, message),
        );
        context.cancel.sleep(job.spec.settle_time.duration()).await?;
        self.look_empty().await?;
        self.check_fence().await?;
        self.task.advance(&self.id, State::Done).await?;
        self.task.end_walk();
        self.look_at_tiers().await?;
        if tracker.read(|status| status.switched_versioning) && self.source.versioning == Versioning::Enabled {
            // So that a move back finds a bucket that keeps one entry for each key, as this one did.
            self.from().suspend_versioning(&self.source).await?;
        }
        Err(tracker.read(complete))
    }

    /// A pass and, if it has counted copies that clients have deleted and they are not too many, another for their keys.
    async fn drain_keys(&self, blockers: &mut Blockers) -> Result<Tally, Stop> {
        if self.task.tracker.read(|status| status.source_check.is_none()) {
            // AWS dates a version by when its upload began, so none that began before cutover may end after the check.
            self.abort_old_uploads().await?;
            self.check_source(blockers).await?;
        }
        self.review(Mode::Inspect, blockers).await?;
        let is_asked = self.is_asked_about_missing(blockers).await?;
        let set_aside = |blockers: &Blockers| {
            blockers.unresolved().filter_map(|blocker| blocker.spec.key.clone()).collect::<Vec<_>>()
        };
        let (before, is_resumed) = (set_aside(blockers), self.task.tracker.read(|status| status.pass.is_some()));
        let (Pass { mut tally, .. }, _) =
            self.pass(if is_asked { Mode::Inspect } else { Mode::Drain }, blockers).await?;
        // A key that was put off, or that has only now got its blocker, is not in the counts.
        let is_counted = tally.deferred_keys == 0 && tally.causes.is_empty() && !self.suspects_loss(0);
        let is_whole = !is_resumed && set_aside(blockers) == before;
        if is_counted && if is_whole { !self.record_still_holds(&tally) } else { tally.missing_keys > 0 } {
            return Err(Stop::Again);
        }
        if self.ask_about_missing(&tally, blockers).await? {
            return Ok(tally);
        }
        if is_asked {
            return Err(Stop::Again);
        }
        if is_counted && tally.missing_keys > 0 {
            let changed_before = tally.changed_keys;
            (Pass { tally, .. }, _) = self.pass(Mode::Release, blockers).await?;
            tally.changed_keys += changed_before;
        }
        if tally.missing_keys == 0 {
            self.task.tracker.update(|status| status.unrecorded_accepted = false);
        }
        Ok(tally)
    }

    /// With versioning on, a straggler's write gets an id of its own, which removing `null` cannot take.
    /// A write begun before the switch still lands as `null`, hence the wait. Returns whether there may be keys to drain.
    async fn settle(&mut self, has_blockers: bool) -> Result<bool, Stop> {
        let Task { context, job, tracker, .. } = self.task;
        if tracker.read(|status| status.source_cutover_time.is_none()) {
            let now = self.from().now(&self.source.name).await?;
            tracker.update(|status| status.source_cutover_time = Some(now));
        }
        if !self.from().capabilities().can_expose(self.source.versioning) {
            return Ok(true);
        }
        if self.source.versioning != Versioning::Enabled {
            let page = first_page(self.from().bare_if(true).as_ref(), &self.source, "").await?;
            if page.histories.is_empty() && !has_blockers {
                return Ok(false);
            }
            tracker.update(|status| (status.settled, status.switched_versioning) = (false, true));
            tracker.save().await?;
            match self.from().enable_versioning(&self.source).await {
                Err(error)
                    if error.kind == ErrorKind::NotImplemented
                        && self.task.accepts(FindingName::UnconditionalDelete) => {}
                Err(error) if error.kind == ErrorKind::NotImplemented => {
                    let message = "The source store has neither versioning nor delete conditions. A write in the instant that a key is removed would be lost.";
                    self.task.note(FindingName::UnconditionalDelete, message.into());
                    return Err(Stop::refused(
                        Reason::FindingsNotAccepted,
                        format!("{message} List UnconditionalDelete in spec.acceptFindings to go on."),
                    ));
                }
                switched => switched?,
            }
            self.source = self.from().bucket(&self.source.name).await?;
        }
        // An adopted move cannot know when the switch was made, or whether.
        let maybe_switched = |status: &BucketStatus| {
            status.cutover_time.is_none()
                || status.findings.iter().any(|finding| finding.name == FindingName::EnablesVersioning)
        };
        if tracker.read(|status| !status.settled && maybe_switched(status)) {
            context.cancel.sleep(job.spec.settle_time.duration()).await?;
            tracker.update(|status| status.settled = true);
        }
        Ok(true)
    }

    /// Aborts the uploads begun before cutover, and returns how many later ones there are.
    async fn abort_old_uploads(&self) -> Result<usize, Stop> {
        let cutover = self.task.tracker.read(|status| status.source_cutover_time);
        let (mut later, mut next) = (0, None);
        loop {
            let page = self.from().uploads(&self.source, None, next.as_deref()).await?;
            let old: Vec<_> = page.uploads.iter().filter_map(|upload| Abandoned::upload(upload, cutover)).collect();
            later += page.uploads.len() - old.len();
            if !old.is_empty() {
                let aborted = self.fence_source().await?.delete(&old.iter().collect::<Vec<_>>()).await;
                aborted.into_iter().collect::<crate::store::Result<()>>()?;
            }
            next = page.next;
            if next.is_none() {
                return Ok(later);
            }
        }
    }

    async fn retain(&self, tally: &Tally, took: Duration) -> Result<Stop, Stop> {
        self.check_fence().await?;
        self.task.advance(&self.id, State::Done).await?;
        self.task.end_walk();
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
        if self.from().capabilities().flavor == Flavor::MinIO {
            message += " MinIO does not list a/b while a stays, so any such key is not yet moved.";
        }
        if tally.skipped_keys > 0 {
            message += &format!(" {} keys are quarantined, and may not be on the target.", tally.skipped_keys);
        }
        let now = self.from().now(&self.source.name).await?;
        let release = tally
            .first_release_time
            .map(|time| Duration::try_from(time.duration_since(now)).unwrap_or_default() + BREATH);
        let wait = self.task.job.spec.catch_up_interval.duration().min(release.unwrap_or(Duration::MAX));
        Ok(Stop::reached(MovePhase::Retained, message, wait.max(took * REST_FACTOR).max(BREATH)))
    }

    /// Succeeds only if the source holds nothing at all, by a look taken now.
    async fn look_empty(&self) -> Result<(), Stop> {
        let (from, bucket) = (self.from(), &self.source);
        let page = first_page(from, bucket, "").await?;
        if page.histories.iter().any(|history| !history.entries.is_empty()) {
            return Err(draining(Reason::Draining, "More has come to light on the source.", BREATH));
        }
        if !page.histories.is_empty() {
            let message = "The source still has free versions: it has yet to delete transitioned data from its tier. Check that the tier is up.";
            return Err(draining(Reason::FreeVersionsRemain, message, RECHECK));
        }
        let uploads = from.uploads(bucket, None, None).await?;
        if !uploads.uploads.is_empty() || uploads.next.is_some() {
            return Err(draining(Reason::UnfinishedUploads, "The source still has unfinished uploads.", RECHECK));
        }
        if from.purges_pending(bucket).await? {
            return Err(draining(
                Reason::PurgePending,
                "The source has yet to purge expired versions from its replica. Check that the replica is up.",
                RECHECK,
            ));
        }
        Ok(())
    }

    /// Tiers are shared by all of a pool's buckets, so they count only when the whole pool is drained.
    async fn look_at_tiers(&self) -> Result<(), Stop> {
        let job = &self.task.job;
        if job.tiers.is_empty()
            || self.from().bucket_names().await?.iter().any(|name| !job.moved_buckets.contains(name))
        {
            return Ok(());
        }
        for tier in &job.tiers {
            let bucket = tier.store.bucket(&tier.bucket).await?;
            if !first_page(tier.store.as_ref(), &bucket, &tier.prefix).await?.histories.is_empty() {
                let message = format!(
                    "The bucket is empty, but pool {} still holds transitioned data under {}/{}.",
                    tier.store.name(),
                    tier.bucket,
                    tier.prefix
                );
                return Err(draining(Reason::TierNotEmpty, message, RECHECK));
            }
        }
        Ok(())
    }
}
