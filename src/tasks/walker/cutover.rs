//! The Cutover stage for a batch of keys: makes the target equal to the source, tags, locks and deletions included.

use jiff::{SignedDuration, Timestamp};

use super::Move;
use super::edits::MAX_CARRIED_EDITS;
use super::look::{Look, read_attributes, target_history};
use super::pass::{Handled, Outcome};
use super::transfer::{CLOCK_SLACK, Carriage};
use super::trouble::{During, Trouble};
use crate::api::blocker::Reason;
use crate::api::decommission::Tally;
use crate::history::{Doubt, Entry, History};
use crate::migration::editable::Edit;
use crate::migration::record::{self, Record};
use crate::migration::sync::SyncPlan;
use crate::migration::verified::Verified;
use crate::tasks::TaskError;

/// A copy's retention can outlast its source's by a rounding, and by what the two clocks differ.
const SOON: SignedDuration = SignedDuration::from_mins(5);

/// What a pass that changes nothing has seen of the keys that are equal on both sides.
#[derive(Debug, Default)]
pub struct Evidence {
    pub verified: Verified,
    /// By the target's clock.
    pub newest_copy: Option<Timestamp>,
    pub carried_edits: Vec<String>,
}

impl Evidence {
    pub fn add(&mut self, other: Self) {
        self.verified.join(&other.verified);
        self.newest_copy = self.newest_copy.max(other.newest_copy);
        self.carried_edits.extend(other.carried_edits);
        self.carried_edits.truncate(MAX_CARRIED_EDITS);
    }
}

/// A key that needs work, on an exact look.
struct Job {
    look: Look,
    plan: SyncPlan,
}

enum Need {
    Nothing(Box<Handled>),
    Work(Box<Job>),
}

impl Move<'_> {
    /// Adds a page's copies to the report's first `parts` parts, and gives their new number. The `last` page ends them.
    pub(super) async fn record_copies(
        &self,
        mut parts: u64,
        mut records: Vec<Record>,
        last: bool,
    ) -> Result<u64, TaskError> {
        let Some(report) = &self.report else { return Ok(parts) };
        if !records.is_empty() {
            records.sort_by(|a, b| a.key.cmp(&b.key));
            self.task.patiently(|| report.record_copies(parts, &records)).await?;
            parts += 1;
        }
        if last {
            self.task.patiently(|| report.end_copies(parts)).await?;
            self.task.tracker.update(|status| status.report_parts = parts.cast_signed());
        }
        Ok(parts)
    }

    pub(super) async fn cutover_batch(&self, looks: Vec<Look>) -> Result<Vec<Outcome>, TaskError> {
        let now = self.to().now(&self.target.name).await?;
        let here = self.from().now(&self.source.name).await?;
        let assessing = self.each(looks.len(), |index| self.assess(looks[index].clone(), here, now));
        let (mut needs, hiding) = tokio::join!(biased; assessing, self.hiding_keys(&looks));
        for (index, trouble) in hiding? {
            // What hides keys on the target may be about to go, and the next pass then lists them.
            if !matches!((&trouble, &needs[index]), (Trouble::Common(..), Ok(Need::Work(_)) | Err(_))) {
                needs[index] = Err(trouble);
            }
        }
        let jobs: Vec<&Job> =
            needs.iter().filter_map(|need| if let Ok(Need::Work(job)) = need { Some(&**job) } else { None }).collect();
        let mut results = Vec::new();
        if !jobs.is_empty() {
            self.prepare_expiry().await?;
            self.confirm().await?;
            let added = self.each(jobs.len(), |index| self.add(jobs[index], now)).await;
            if jobs.iter().any(|job| !job.plan.extras.is_empty()) {
                self.confirm().await?;
            }
            let (jobs, added) = (&jobs, &added);
            results = self
                .each(jobs.len(), |index| async move { self.trim(jobs[index], added[index].clone()?, now).await })
                .await;
        }
        let mut results = results.into_iter();
        let outcome = |need| match need? {
            Need::Nothing(handled) => Ok(*handled),
            Need::Work(_) => results.next().unwrap_or_else(|| Err(Trouble::Stale("the key was passed over".into()))),
        };
        Ok(needs.into_iter().map(outcome).collect())
    }

    /// `here` is the source's time, and `now` the target's.
    async fn assess(&self, mut look: Look, here: Timestamp, now: Timestamp) -> Result<Need, Trouble> {
        if look.source.doubt == Some(Doubt::Unlisted) && look.certain().is_err() {
            // Its copies date from when it was listed. Drain takes it up once it shows again.
            read_attributes(self.to(), &self.target, &mut look.target, 0).await?;
            let top = look.target.entries.len().checked_sub(1);
            let reads_alike = match (look.source.current(), look.target.current()) {
                (Some(ours), Some(theirs)) if ours.is_marker() => theirs.is_marker(),
                (Some(ours), _) => top.is_some() && self.pairing(&look).copy_of(ours) == top,
                (None, _) => false,
            };
            if reads_alike {
                return Ok(Need::Nothing(Box::new(Tally::of(&look.source).into())));
            }
        }
        let is_torn = self.is_torn(&mut look).await?;
        if !is_torn {
            look.certain()?;
        }
        self.read_all_attributes(&mut look).await?;
        let mut plan = if is_torn { SyncPlan::rebuild(&look.source, &look.target) } else { self.plan(&look, now)? };
        let edits = self.pending_edits(&look, &plan, now);
        if plan.is_settled() && edits.is_empty() {
            return Ok(Need::Nothing(Box::new(self.witness(&look, &plan, here))));
        }
        if !look.exact {
            return Err(Trouble::Stale("the key differs between the pools".into()));
        }
        if edits.iter().any(|(version, _, edit)| self.resets_type(version, edit)) {
            let is_retained =
                |held: &Entry| held.attributes.as_ref().is_some_and(|own| own.retention_at(now).is_some());
            match look.target.entries.iter().any(is_retained) {
                true => self.note_type_reset(look.key()),
                false => plan = SyncPlan::rebuild(&look.source, &look.target),
            }
        }
        if plan.rebuild {
            // Nothing is removed that could not be written again.
            look.source.entries.iter().try_for_each(|entry| self.describe(look.key(), entry, now).map(drop))?;
        }
        for extra in plan.extras.iter().map(|&position| &look.target.entries[position]) {
            self.confirm_spare(&look, extra, now).await?;
        }
        Ok(Need::Work(Box::new(Job { look, plan })))
    }

    /// For a key that is equal on both sides.
    fn witness(&self, look: &Look, plan: &SyncPlan, here: Timestamp) -> Handled {
        let (key, source, mut evidence) = (look.key(), self.task.context.source, Evidence::default());
        let mut records = Vec::new();
        for (entry, copy) in look.source.entries.iter().zip(plan.copies.iter().map(|&at| &look.target.entries[at])) {
            // An entry that is dated in the future would make later writes look old.
            if entry.time.duration_since(here) <= CLOCK_SLACK {
                evidence.verified.add(key, entry);
            }
            evidence.newest_copy = evidence.newest_copy.max(Some(copy.written_by()));
            evidence.carried_edits.extend(self.carried_edit(key, entry, copy));
            if self.report.is_some() {
                records.push(Record::new(record::Outcome::Copied, source, key, entry, Some(copy)));
            }
        }
        Handled { tally: self.tally_before_cutover(look), records, evidence: Some(Box::new(evidence)) }
    }

    /// A copy may go if its source version is still there to be copied again, or answers 404. A listing that lacks it is not enough.
    async fn confirm_spare(&self, look: &Look, copy: &Entry, now: Timestamp) -> Result<(), Trouble> {
        let stamp = self.terms.stamp(look.key(), copy);
        if stamp.is_none() && copy.attributes.as_ref().is_some_and(|attributes| attributes.legal_hold) {
            let message = format!(
                "The target must lose its version {:?} to equal the source, and someone has put a legal hold on it. \
                 Release the hold, then set resolution to Retry.",
                copy.id
            );
            return Err(Trouble::blocked(Reason::Rejected, &copy.id, message));
        }
        if let Some(retention) = copy.attributes.as_ref().and_then(|attributes| attributes.retention_at(now)) {
            if retention.until.duration_since(now) < SOON {
                return Err(Trouble::Deferred(format!(
                    "a copy that must go is under retention until {}.",
                    retention.until
                )));
            }
            let message = format!(
                "The target must lose its copy {:?} to equal the source, and that copy is under retention until {}. \
                 Remove it, or wait until then, and set resolution to Retry.",
                copy.id, retention.until
            );
            let id = stamp.as_ref().map_or(&copy.id, |stamp| &stamp.source_id);
            return Err(Trouble::blocked(Reason::Rejected, id, message));
        }
        let Some(stamp) = stamp.filter(|stamp| look.source.entry(&stamp.source_id).is_none()) else { return Ok(()) };
        let asked = self.from().entry(&self.source, look.key(), &stamp.source_id).await;
        match asked.during(self.from(), "say whether this version is gone", &stamp.source_id)? {
            None => Ok(()),
            Some(_) => {
                Err(Trouble::Stale(format!("the source serves version {:?} and does not list it", stamp.source_id)))
            }
        }
    }

    /// The tag and lock edits that the copies lack, each with the version and its copy.
    fn pending_edits<'l>(&self, look: &'l Look, plan: &SyncPlan, now: Timestamp) -> Vec<(&'l Entry, &'l Entry, Edit)> {
        let pairs = look.source.entries.iter().zip(plan.copies.iter().map(|&position| &look.target.entries[position]));
        let each = |(version, copy)| {
            self.edits(look.key(), version, copy, now).into_iter().map(move |edit| (version, copy, edit))
        };
        pairs.flat_map(each).collect()
    }

    async fn add(&self, Job { look, plan }: &Job, now: Timestamp) -> Result<Tally, Trouble> {
        for (version, copy, edit) in self.pending_edits(look, plan, now) {
            self.edit(look, version, copy, &edit).await?;
        }
        match plan.rebuild {
            true => Ok(Tally::default()),
            false => self.transfer(&look.source, &plan.writes, look.target.clone(), Carriage::Single).await,
        }
    }

    /// Removes the extras, oldest first and one at a time, and reads the key back.
    async fn trim(&self, Job { look, plan }: &Job, mut tally: Tally, now: Timestamp) -> Outcome {
        let (to, key) = (self.to(), look.key());
        for &position in &plan.extras {
            self.remove_from_target(key, &look.target.entries[position]).await?;
        }
        if plan.rebuild {
            let emptied = History::empty(key, look.target.versioning);
            tally.add(self.transfer(&look.source, &plan.writes, emptied, Carriage::Single).await?);
        }
        let mut after = Look { target: target_history(to, &self.target, &look.source).await?, ..look.clone() };
        after.certain()?;
        self.read_all_attributes(&mut after).await?;
        let (plan, pairing) = (self.plan(&after, now)?, self.pairing(&after));
        // Putting a history under versions that the target had can leave their tags and locks for the next pass.
        let is_edited = !pairing.mirrored.is_empty() || self.pending_edits(&after, &plan, now).is_empty();
        if !plan.is_settled() || !is_edited {
            let differs =
                |version: &Entry| self.terms.difference(key, version, &after.target.entries[pairing.copy_of(version)?]);
            let what = after.source.entries.iter().find_map(differs).unwrap_or_else(|| "order, tags or lock".into());
            let id = after.source.current().map_or("", |entry| &entry.id);
            return Err(Trouble::garbled(id, format!("read back from pool {}, it differs in its {what}", to.name())));
        }
        tally.add(Tally { changed_keys: 1, ..Tally::of(&look.source) });
        Ok(tally.into())
    }
}
