//! The Copy stage for a batch of keys: expire what is due, then append what the target lacks.

use std::collections::BTreeSet;

use futures::FutureExt;
use jiff::Timestamp;

use super::bundler::BUNDLE;
use super::look::{Look, read_attributes};
use super::pass::Outcome;
use super::transfer::Carriage;
use super::trouble::Trouble;
use super::{Move, concurrently};
use crate::api::blocker::BlockerReason;
use crate::api::decommission::Tally;
use crate::core::history::{Entry, History};
use crate::core::migration::record::{self, Record};
use crate::core::migration::sync::{self, Conflict, SyncPlan};
use crate::engine::TaskError;
use crate::engine::deleter::FenceCheck;
use crate::engine::expiry_first::Due;
use crate::store::{MAX_BATCH, MAX_BUNDLED_BYTES};

/// A key's versions go one after the other, so a longer history would wait for many bundles to fill.
const SHORT_HISTORY: usize = 16;
/// A batch is copied from this many places at once, since stores lock and throttle by folder.
const STRANDS: usize = 32;
const OUT_OF_ORDER: &str = "its copies must be put in order, which waits for Cutover.";

fn is_small(history: &History) -> bool {
    history.entries.len() <= SHORT_HISTORY && history.entries.iter().all(|entry| entry.size <= MAX_BUNDLED_BYTES)
}

impl Move<'_> {
    pub(super) async fn copy_batch(&self, mut looks: Vec<Look>) -> Result<Vec<Outcome>, TaskError> {
        let now = self.to().now(&self.target.name).await?;
        if let Some(all) = looks.iter().map(|look| self.plainly_in_sync(look, now)).collect::<Option<Vec<_>>>() {
            return Ok(all.into_iter().map(|tally| Ok(tally.into())).collect());
        }
        let context = &self.task.context;
        let _bucket_lock = context.cancel.race(context.bucket_lock.lock()).await?;
        let is_new = |look: &Look| look.target.entries.is_empty();
        let held = match self.expire_first(&mut looks).await {
            Ok(()) => None,
            Err(TaskError::Store(error)) => {
                Some(Trouble::from_store(error, self.from().name(), "expire what is due before the copy", None))
            }
            Err(error) => return Err(error),
        };
        self.check_fence().await?;
        let (looks, held) = (&looks, &held);
        let copy = |index: usize, carriage| async move {
            let outcome = match held {
                Some(trouble) if is_new(&looks[index]) => Err(trouble.clone()),
                _ => Box::pin(self.copy_key(looks[index].clone(), carriage, now)).await,
            };
            (index, outcome)
        };
        let (mut small, large): (Vec<_>, Vec<_>) = (0..looks.len()).partition(|&index| is_small(&looks[index].source));
        small.sort_by_key(|index| index % looks.len().div_ceil(STRANDS));
        // A small version is read and then written, so twice as many keys keep both pools busy.
        let (carriage, at_once) = match self.should_bundle(small.iter().map(|&index| &looks[index])) {
            true => (Carriage::Bundled, 2 * (self.concurrency() + BUNDLE)),
            false => (Carriage::Single, 2 * self.concurrency()),
        };
        self.bundler.expect(small.len());
        let copy_small = |at: usize| copy(small[at], carriage).inspect(|_| self.bundler.key_ended());
        let mut outcomes = concurrently(small.len(), at_once, copy_small).await;
        outcomes.extend(self.each(large.len(), |at| copy(large[at], Carriage::Single)).await);
        outcomes.sort_by_key(|(index, _)| *index);
        Ok(outcomes.into_iter().map(|(_, outcome)| outcome).collect())
    }

    /// Only the first pass bundles. A bundle takes no condition, so every later pass would write a copy
    /// that listings hide once more. A second look at a key is made singly, so that its fault is its own.
    fn should_bundle<'l>(&self, small: impl Iterator<Item = &'l Look>) -> bool {
        let new = small.filter(|look| !look.exact && look.target.entries.is_empty());
        self.terms.keeps_identity
            && self.task.tracker.read(|status| status.last_pass.is_none())
            && new.count() > 2 * self.to().concurrency()
    }

    /// The key's tally, if the listings alone show that the target needs nothing.
    fn plainly_in_sync(&self, look: &Look, now: Timestamp) -> Option<Tally> {
        if look.is_new() {
            return None;
        }
        look.certain().ok()?;
        let versions = || look.target.versions();
        let stamps_listed = versions().all(|version| version.attributes.is_some());
        let (walked_before, has_adopted) =
            self.task.tracker.read(|status| (status.last_pass.is_some(), status.adopted_versions > 0));
        // Who wrote each version matters until a pass has shown that the target has nothing of its own.
        let is_settled = !has_adopted || self.terms.adopted_time.is_some();
        let needs_nothing = if look.source.entries.is_empty() {
            stamps_listed || is_settled
        } else {
            // What the first pass finds on the target is looked at closely, so that Cutover has no surprises.
            let is_adopted = || versions().all(|version| self.terms.is_adopted(version));
            let is_known = if stamps_listed { is_adopted() } else { is_settled };
            (stamps_listed && self.plan(look, now).is_ok_and(|plan| plan.writes.is_empty()))
                || (walked_before && is_known && !look.exact && sync::look_alike(&look.source, &look.target))
        };
        needs_nothing.then(|| self.tally_before_cutover(look))
    }

    pub(super) fn tally_before_cutover(&self, look: &Look) -> Tally {
        let mut tally = Tally::of(&look.source);
        tally.add(self.provenance(look));
        tally
    }

    /// Once for each pass. It also reads whether the source's own ages are in stamps, which the copies then take over.
    pub(super) async fn prepare_expiry(&self) -> Result<(), TaskError> {
        self.expiry_prepared.get_or_try_init(|| self.task.job.expiry.prepare(&self.source)).await.copied()
    }

    /// Runs what is due on the keys that the target has nothing of, and lists them again.
    async fn expire_first(&self, looks: &mut [Look]) -> Result<(), TaskError> {
        let expiry = &self.task.job.expiry;
        let new = looks.iter().filter(|look| look.is_new());
        self.prepare_expiry().await?;
        let has_policies = !self.task.context.fence.policies.is_empty();
        let mut new: Vec<History> = new.filter(|_| has_policies).map(|look| look.source.clone()).collect();
        if new.is_empty() {
            return Ok(());
        }
        new.sort_by(|a, b| a.key.cmp(&b.key));
        let due = expiry.due(&self.source, &new).await?;
        if due.is_empty() {
            return Ok(());
        }
        let records = |due: &[Due]| -> Vec<Record> {
            let record =
                |due: &Due| Record::new(record::Outcome::Expired, self.task.context.source, &due.key, &due.entry, None);
            due.iter()
                .filter(|due| !due.hidden)
                .map(|due| Record { rule: Some(due.rule_id.clone()), ..record(due) })
                .collect()
        };
        let intended = records(&due);
        let report = self.report.as_ref().filter(|_| !intended.is_empty());
        if let Some(report) = report {
            self.finish_expiry_records().await?;
            report.intend(&intended).await?;
        }
        let expired = records(&expiry.expire(&self.source, &due, self).await?);
        self.task.tracker.count(|progress| {
            progress.expired_versions += expired.iter().filter(|record| !record.marker).count() as i64;
            progress.expired_bytes += expired.iter().map(|record| record.size.cast_signed()).sum::<i64>();
        });
        match report {
            Some(report) if expired.len() == intended.len() => report.fulfil(&intended, &expired).await?,
            // A racing write can stop the delete of a whole history after its older entries have gone.
            Some(_) => self.finish_expiry_records().await?,
            None => {}
        }
        let keys: Vec<String> = due.into_iter().map(|due| due.key).collect::<BTreeSet<_>>().into_iter().collect();
        let mut fresh = Vec::new();
        for keys in keys.chunks(MAX_BATCH) {
            fresh.extend(self.from().histories(&self.source, keys).await?);
        }
        for look in looks {
            if let Ok(index) = keys.binary_search(&look.source.key) {
                look.source = std::mem::take(&mut fresh[index]);
            }
        }
        Ok(())
    }

    /// Writes the records of an expiry that was cut short, for the entries that did go.
    pub(super) async fn finish_expiry_records(&self) -> Result<(), TaskError> {
        let Some(report) = &self.report else { return Ok(()) };
        let intended = report.intended().await?;
        if intended.is_empty() {
            return Ok(());
        }
        let live = self
            .each(intended.len(), |index| {
                self.from().entry(&self.source, &intended[index].key, &intended[index].version_id)
            })
            .await;
        let mut expired = Vec::new();
        for (record, live) in intended.iter().zip(live) {
            let is_replaced = |live: Entry| {
                live.is_marker() != record.marker
                    || (live.is_null() && !live.etag.is_empty() && live.etag != record.hash)
            };
            if live?.is_none_or(is_replaced) {
                expired.push(record.clone());
            }
        }
        Ok(report.fulfil(&intended, &expired).await?)
    }

    async fn copy_key(&self, mut look: Look, carriage: Carriage, now: Timestamp) -> Outcome {
        if let Some(tally) = self.plainly_in_sync(&look, now) {
            return Ok(tally.into());
        }
        if self.is_torn(&mut look).await? {
            return Err(Trouble::Behind(OUT_OF_ORDER.into()));
        }
        look.certain()?;
        read_attributes(self.to(), &self.target, &mut look.target, 0).await?;
        let pairing = self.pairing(&look);
        if !pairing.foreign.is_empty() || !pairing.mirrored.is_empty() {
            self.read_all_attributes(&mut look).await?;
        }
        let mut tally = self.tally_before_cutover(&look);
        if look.source.entries.is_empty() {
            return Ok(tally.into());
        }
        let plan = self.plan(&look, now)?;
        if plan.rebuild {
            return Err(Trouble::Behind(OUT_OF_ORDER.into()));
        }
        read_attributes(self.from(), &self.source, &mut look.source, plan.copies.len()).await?;
        tally.add(self.transfer(&look.source, &plan.writes, look.target, carriage).await?);
        Ok(tally.into())
    }

    /// `now` is the target's time.
    pub(super) fn plan(&self, look: &Look, now: Timestamp) -> Result<SyncPlan, Trouble> {
        let pool = self.to().name();
        sync::plan(&self.pairing(look), now).map_err(|conflict| match conflict {
            Conflict::ForeignWrite(id) => Trouble::blocked(
                BlockerReason::TargetConflict,
                &id,
                format!(
                    "Pool {pool} holds version {id:?} of this key, which this move did not write and whose bytes the source \
                     does not have. Neither side is touched. Save that version if you need it and delete it from the target; \
                     the blocker then closes by itself. To have the source replace all such versions for good, list \
                     TargetDiffers in spec.acceptFindings. Resume and Retry only look again."
                ),
            ),
            Conflict::CannotHold => Trouble::blocked(
                BlockerReason::Rejected,
                "",
                format!(
                    "Pool {pool} keeps only one version of this key, and the source has a history. \
                     Let the target version the key, or trim the history to one version, then set resolution to Retry."
                ),
            ),
        })
    }
}
