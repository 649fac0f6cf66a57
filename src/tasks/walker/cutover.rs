//! The Cutover stage for a batch of keys: makes the target equal to the source, tags, locks and deletions included.
//!
//! This is the only code that removes anything from a target.

use jiff::{SignedDuration, Timestamp};

use super::Move;
use super::look::{Look, read_attributes, target_history};
use super::pass::{Handled, Outcome};
use super::transfer::Carriage;
use super::trouble::{During, Trouble};
use crate::api::blocker::Reason;
use crate::api::decommission::Tally;
use crate::history::{Doubt, Entry, History, Retention, Tags};
use crate::migration::pairing::{Pairing, difference};
use crate::migration::record::{self, Record};
use crate::migration::stamp::Stamp;
use crate::migration::sync::SyncPlan;
use crate::store::{Removal, Replica};
use crate::tasks::TaskError;

/// A copy's retention can outlast its source's by a rounding, and by what the two clocks differ.
const SOON: SignedDuration = SignedDuration::from_mins(5);

enum Edit<'a> {
    Tags(&'a Tags),
    Retention(Retention),
    LegalHold(bool),
}

/// A key that needs work, on an exact look.
struct Job {
    look: Look,
    plan: SyncPlan,
}

enum Need {
    Nothing(Handled),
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
        let needs = self.each(looks.len(), |index| self.assess(looks[index].clone(), now)).await;
        let jobs: Vec<&Job> =
            needs.iter().filter_map(|need| if let Ok(Need::Work(job)) = need { Some(&**job) } else { None }).collect();
        let mut results = Vec::new();
        if !jobs.is_empty() {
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
            Need::Nothing(handled) => Ok(handled),
            Need::Work(_) => results.next().unwrap_or_else(|| Err(Trouble::Stale("the key was passed over".into()))),
        };
        Ok(needs.into_iter().map(outcome).collect())
    }

    async fn assess(&self, mut look: Look, now: Timestamp) -> Result<Need, Trouble> {
        if look.source.doubt == Some(Doubt::Unlisted) && look.certain().is_err() {
            // Its copies date from when it was listed. Drain takes it up once it shows again.
            read_attributes(self.to(), &self.target, &mut look.target, 0).await?;
            let top = look.target.entries.len().checked_sub(1);
            let reads_alike = match (look.source.current(), look.target.current()) {
                (Some(ours), Some(theirs)) if ours.is_marker() => theirs.is_marker(),
                (Some(ours), _) => top.is_some() && Pairing::new(&look.target, self.terms()).copy_of(ours) == top,
                (None, _) => false,
            };
            if reads_alike {
                return Ok(Need::Nothing(Tally::of(&look.source).into()));
            }
        }
        look.certain()?;
        self.read_all_attributes(&mut look).await?;
        let plan = self.plan(&look)?;
        if plan.is_settled(&look.source) && self.edits(&look, &plan, now).is_empty() {
            let source = self.task.context.source;
            let pairs = look.source.entries.iter().zip(&plan.copies).filter(|_| self.report.is_some());
            let record = |(entry, &copy): (&Entry, &usize)| {
                Record::new(record::Outcome::Copied, source, look.key(), entry, Some(&look.target.entries[copy]))
            };
            return Ok(Need::Nothing(Handled { tally: Tally::of(&look.source), records: pairs.map(record).collect() }));
        }
        if !look.exact {
            return Err(Trouble::Stale("the key differs between the pools".into()));
        }
        for extra in plan.extras.iter().map(|&position| &look.target.entries[position]) {
            self.confirm_spare(&look, extra, now).await?;
        }
        Ok(Need::Work(Box::new(Job { look, plan })))
    }

    /// A copy may go if its source version is still there to be copied again, or answers 404. A listing that lacks it is not enough.
    async fn confirm_spare(&self, look: &Look, copy: &Entry, now: Timestamp) -> Result<(), Trouble> {
        let Some(stamp) = Stamp::on(look.key(), copy) else { return Ok(()) };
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
            return Err(Trouble::blocked(Reason::Rejected, &stamp.source_id, message));
        }
        if look.source.entry(&stamp.source_id).is_some() {
            return Ok(());
        }
        let asked = self.from().entry(&self.source, look.key(), &stamp.source_id).await;
        match asked.during(self.from(), "say whether this version is gone", &stamp.source_id)? {
            None => Ok(()),
            Some(_) => {
                Err(Trouble::Stale(format!("the source serves version {:?} and does not list it", stamp.source_id)))
            }
        }
    }

    /// The tag and lock edits that the copies lack. Retention is only ever made stronger.
    fn edits<'a>(&self, look: &'a Look, plan: &SyncPlan, now: Timestamp) -> Vec<(&'a Entry, Edit<'a>)> {
        let mut edits = Vec::new();
        for (version, copy) in
            look.source.entries.iter().zip(plan.copies.iter().map(|&position| &look.target.entries[position]))
        {
            let (Some(ours), Some(theirs)) = (&version.attributes, &copy.attributes) else { continue };
            if ours.tags != theirs.tags {
                edits.push((copy, Edit::Tags(&ours.tags)));
            }
            if !self.target.object_lock {
                continue;
            }
            if let Some(wanted) = self.retention_to_carry(ours, now) {
                let held = theirs.retention_at(now);
                let needed = held.map_or(wanted, |held| Retention {
                    mode: held.mode.max(wanted.mode),
                    until: held.until.max(wanted.until),
                });
                edits.extend((held != Some(needed)).then_some((copy, Edit::Retention(needed))));
            }
            if ours.legal_hold != theirs.legal_hold {
                edits.push((copy, Edit::LegalHold(ours.legal_hold)));
            }
        }
        edits
    }

    async fn add(&self, Job { look, plan }: &Job, now: Timestamp) -> Result<Tally, Trouble> {
        let (to, bucket, key) = (self.to(), &self.target, look.key());
        for (copy, edit) in self.edits(look, plan, now) {
            let edited = match edit {
                Edit::Tags(tags) => to.put_tags(bucket, key, &copy.id, tags).await,
                Edit::Retention(retention) => to.put_retention(bucket, key, &copy.id, retention).await,
                Edit::LegalHold(on) => to.put_legal_hold(bucket, key, &copy.id, on).await,
            };
            self.wrote(edited).during(to, "bring a copy's tags or lock up to date", &copy.id)?;
        }
        match plan.rebuild {
            true => Ok(Tally::default()),
            false => self.append(&look.source, plan.copies.len(), look.target.clone(), Carriage::Single).await,
        }
    }

    /// Removes the extras, oldest first and one at a time, and reads the key back.
    async fn trim(&self, Job { look, plan }: &Job, mut tally: Tally, now: Timestamp) -> Outcome {
        let (to, key) = (self.to(), look.key());
        for extra in plan.extras.iter().map(|&position| &look.target.entries[position]) {
            if extra.attributes.as_ref().is_some_and(|attributes| attributes.legal_hold) {
                let released = to.put_legal_hold(&self.target, key, &extra.id, false).await;
                self.wrote(released).during(to, "release a spare copy's legal hold", &extra.id)?;
            }
            let removal = Removal { key: key.to_owned(), id: extra.id.clone(), etag: extra.etag.clone() };
            for result in to.remove(&self.target, &[removal], Replica::Follows).await {
                self.audit_removal("RemoveFromTarget", (to, &self.target), key, extra, &result);
                self.wrote(result).during(to, "remove a copy that the source no longer has", &extra.id)?;
            }
        }
        if plan.rebuild {
            tally.add(
                self.append(&look.source, 0, History::empty(key, look.target.versioning), Carriage::Single).await?,
            );
        }
        let mut after = Look { target: target_history(self.to(), &self.target, &look.source).await?, ..look.clone() };
        after.certain()?;
        read_attributes(to, &self.target, &mut after.target, 0).await?;
        let plan = self.plan(&after)?;
        if !plan.is_settled(&after.source) || !self.edits(&after, &plan, now).is_empty() {
            let pairing = Pairing::new(&after.target, self.terms());
            let differs =
                |version: &Entry| difference(version, &after.target.entries[pairing.copy_of(version)?], self.terms());
            let what = after.source.entries.iter().find_map(differs).unwrap_or_else(|| "order, tags or lock".into());
            let id = after.source.current().map_or("", |entry| &entry.id);
            return Err(Trouble::garbled(id, format!("read back from pool {}, it differs in its {what}", to.name())));
        }
        tally.add(Tally { changed_keys: 1, ..Tally::of(&look.source) });
        Ok(tally.into())
    }
}
