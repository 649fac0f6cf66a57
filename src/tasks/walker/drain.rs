//! The Drain stage for a batch of keys: verify every copy, check the fence, then remove from the source, oldest first.

use jiff::Timestamp;

use super::Move;
use super::look::{Look, read_attributes, target_history};
use super::pass::Outcome;
use super::preflight::is_folder_marker;
use super::transfer::Carriage;
use super::trouble::{During, Trouble};
use super::verify::Cleared;
use crate::api::blocker::Reason;
use crate::api::decommission::{FindingName, Tally};
use crate::history::{Entry, History, Versioning};
use crate::migration::claim::State;
use crate::migration::drain::{find_copies, place_missing};
use crate::migration::pairing::Pairing;
use crate::migration::record::{self, Record};
use crate::store::{ErrorKind, MAX_BATCH, Removal, Replica};
use crate::tasks::TaskError;

/// A key whose every entry is accounted for.
struct Draining {
    source: History,
    /// The entries that go now, oldest first: all that lie below the first locked one.
    going: Vec<Cleared>,
    /// For entries whose fate Cutover's records do not tell.
    records: Vec<Record>,
    tally: Tally,
}

impl Draining {
    /// Whether the current entry must wait for a fresh look: others lie below it, or a later write could have taken its id.
    fn last_waits(&self) -> bool {
        !self.going.is_empty()
            && self.going.len() == self.source.entries.len()
            && (self.going.len() > 1 || self.source.versioning != Versioning::Enabled)
    }
}

impl Move<'_> {
    pub(super) async fn drain_batch(&self, looks: Vec<Look>, remove: bool) -> Result<Vec<Outcome>, TaskError> {
        let context = &self.task.context;
        let _gate = context.halt.race(context.gate.lock()).await?;
        let now = self.from().now(&self.source.name).await?;
        let mut keys = self.each(looks.len(), |index| self.clear(looks[index].clone(), now)).await;
        drop(looks);
        if let Some(report) = &self.report {
            report.amend(keys.iter().flatten().flat_map(|key| key.records.iter().cloned()).collect()).await?;
        }
        #[cfg(test)]
        if remove && crate::simulation::Sabotage::RemoveNewestFirst.is_on() {
            self.remove_from_source(&mut keys, |key| &key.going[key.going.len().saturating_sub(1)..]).await?;
        }
        if remove {
            self.remove_from_source(&mut keys, |key| &key.going[..key.going.len() - usize::from(key.last_waits())])
                .await?;
            self.look_again(&mut keys).await?;
            self.remove_from_source(&mut keys, |key| &key.going[key.going.len() - usize::from(key.last_waits())..])
                .await?;
        }
        Ok(keys.into_iter().map(|key| Ok(key?.tally.into())).collect())
    }

    async fn clear(&self, mut look: Look, now: Timestamp) -> Result<Draining, Trouble> {
        look.certain()?;
        self.read_all_attributes(&mut look).await?;
        let attributes = |entry: &Entry| entry.attributes.clone().unwrap_or_default();
        if self.is_owed_to_replica(&look.source).await? {
            return Err(Trouble::Deferred("the source has not yet delivered it to its replica.".into()));
        }
        let late = if look.resumed { self.copy_missing(&mut look).await? } else { Vec::new() };
        let (source, key) = (&look.source, look.key());
        let copies = self.copies(&look)?;
        let first_locked = source.entries.iter().position(|entry| attributes(entry).locked_at(now));
        let (free, locked) = source.entries.split_at(first_locked.unwrap_or(source.entries.len()));
        let record = |outcome, entry, copy| Record::new(outcome, self.task.context.source, key, entry, copy);
        let (mut going, mut records) = (Vec::new(), Vec::new());
        for (index, (entry, copy)) in source.entries.iter().zip(copies).enumerate() {
            let goes = index < free.len();
            let cleared = match copy.map(|position| &look.target.entries[position]) {
                // What stays was verified on the way to Retained, and is verified again when it goes.
                Some(_) if !goes && self.state == State::Done && !late.contains(&index) => continue,
                Some(copy) => {
                    // Asking the report, and not our memory, also covers a late copy made before a crash.
                    if let Some(report) = self.report.as_ref().filter(|_| goes)
                        && !report.has_copy(key, entry).await.during(report.store(), "read the report", &entry.id)?
                    {
                        records.push(record(record::Outcome::Copied, entry, Some(copy)));
                    }
                    self.verify(key, entry, copy).await?
                }
                None => {
                    let cleared =
                        self.excuse(source, entry).await?.ok_or_else(|| self.conflict(entry, look.resumed))?;
                    if !look.exact {
                        return Err(Trouble::Stale("the listing shows no copy".into()));
                    }
                    records.extend(goes.then(|| record(record::Outcome::Accepted, entry, None)));
                    cleared
                }
            };
            going.extend(goes.then_some(cleared));
        }
        self.check_window(source, free)?;
        let releases =
            || locked.iter().filter_map(|entry| attributes(entry).retention_at(now)).map(|retention| retention.until);
        let tally = Tally {
            locked_keys: i64::from(!locked.is_empty()),
            retained_versions: locked.iter().filter(|entry| !entry.is_marker()).count() as i64,
            first_release_time: releases().min(),
            last_release_time: releases().max(),
            changed_keys: i64::from(!going.is_empty()),
            ..Tally::default()
        };
        Ok(Draining { source: look.source, going, records, tally })
    }

    /// A marker counts too: it is how a rule's delete reaches the replica. Versions' attributes must have been read.
    async fn is_owed_to_replica(&self, source: &History) -> Result<bool, Trouble> {
        let owed = |entry: &Entry| entry.attributes.as_ref().is_some_and(|attributes| attributes.replication_owed);
        if source.entries.iter().any(owed) {
            return Ok(true);
        }
        for marker in source.entries.iter().filter(|entry| self.source.replicates && entry.is_marker()) {
            let live = self.from().entry(&self.source, &source.key, &marker.id).await;
            if live.during(self.from(), "read this marker", &marker.id)?.as_ref().is_some_and(owed) {
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn copies(&self, look: &Look) -> Result<Vec<Option<usize>>, Trouble> {
        find_copies(&look.source, &Pairing::new(&look.target, self.terms())).map_err(|error| {
            let message = format!("The source is kept because {error}. Compare the two histories, mend the target, then set resolution to Retry.");
            Trouble::blocked(Reason::VerificationFailed, "", message)
        })
    }

    fn conflict(&self, entry: &Entry, resumed: bool) -> Trouble {
        let (what, pool) = (if entry.is_marker() { "marker" } else { "version" }, self.to().name());
        let advice = match resumed {
            false => {
                "It was written after cutover, or could not be listed before, or clients have replaced or deleted its copy. Set resolution to Resume to copy it."
            }
            true => {
                "It cannot be copied there without covering a later write. Save it if you need it, delete it from the source, then set resolution to Retry."
            }
        };
        Trouble::blocked(
            Reason::TargetConflict,
            &entry.id,
            format!("This {what} has no copy on pool {pool}, so the key stays on the source. {advice}"),
        )
    }

    /// The one write to a target after cutover. Returns the positions of the source entries that it copied.
    async fn copy_missing(&self, look: &mut Look) -> Result<Vec<usize>, Trouble> {
        // What clients have deleted from the target, and the spec lets go, must not come back.
        let (mut wanted, mut positions, mut copies) =
            (History::empty(look.key(), look.source.versioning), Vec::new(), Vec::new());
        for (index, (entry, copy)) in look.source.entries.iter().zip(self.copies(look)?).enumerate() {
            if copy.is_some() || self.excuse(&look.source, entry).await?.is_none() {
                wanted.entries.push(entry.clone());
                positions.push(index);
                copies.push(copy);
            }
        }
        let cutover = self.task.tracker.read(|status| status.cutover_time);
        let places = place_missing(&wanted, &copies, &Pairing::new(&look.target, self.terms()), cutover);
        let Some(places) = places.filter(|_| copies.contains(&None)) else { return Ok(Vec::new()) };
        self.confirm().await?;
        self.transfer(&wanted, &places, look.target.clone(), Carriage::Single).await?;
        look.target = target_history(self.to(), &self.target, &look.source).await?;
        look.certain()?;
        read_attributes(self.to(), &self.target, &mut look.target, 0).await?;
        Ok(places.into_iter().map(|(index, _)| positions[index]).collect())
    }

    /// With no condition, removing a `null` that can still be rewritten might take a straggler's write.
    fn check_window(&self, source: &History, going: &[Entry]) -> Result<(), Trouble> {
        let can = self.from().capabilities();
        let exposed = source.versioning != Versioning::Enabled && going.iter().any(|entry| can.exposes(entry));
        if !exposed || is_folder_marker(source) || self.task.accepts(FindingName::UnconditionalDelete) {
            return Ok(());
        }
        let message = format!(
            "This key is unversioned and pool {} takes no condition on its removal, so a write in that instant would be lost. \
             Make sure that nothing writes to the source, list UnconditionalDelete in spec.acceptFindings, then set resolution to Retry.",
            self.from().name()
        );
        Err(Trouble::blocked(Reason::Rejected, crate::history::NULL_ID, message))
    }

    /// Confirms that each waiting current entry is now its key's only one, and is still the one that was verified.
    async fn look_again(&self, keys: &mut [Result<Draining, Trouble>]) -> Result<(), TaskError> {
        let mut waiting: Vec<(String, usize)> = keys
            .iter()
            .enumerate()
            .filter_map(|(index, key)| {
                Some((key.as_ref().ok().filter(|key| key.last_waits())?.source.key.clone(), index))
            })
            .collect();
        waiting.sort();
        let bare = self.from().bare_if(true);
        for waiting in waiting.chunks(MAX_BATCH) {
            let names: Vec<_> = waiting.iter().map(|(name, _)| name.clone()).collect();
            for ((name, index), mut live) in waiting.iter().zip(bare.histories(&self.source, &names).await?) {
                let Ok(Draining { source, .. }) = &keys[*index] else { continue };
                if source.doubt.is_some() {
                    live = self.from().history(&self.source, name).await?;
                }
                let identity = |entry: &Entry| (entry.id.clone(), entry.kind, entry.time, entry.etag.clone());
                if live.doubt != source.doubt || !live.entries.iter().map(identity).eq(source.current().map(identity)) {
                    keys[*index] = Err(Trouble::Stale("the key changed while it was being drained".into()));
                }
            }
        }
        Ok(())
    }

    async fn remove_from_source(
        &self,
        keys: &mut [Result<Draining, Trouble>],
        pick: fn(&Draining) -> &[Cleared],
    ) -> Result<(), TaskError> {
        let mut queue: Vec<(usize, String, Cleared)> = Vec::new();
        for (index, key) in keys.iter().enumerate() {
            queue.extend(
                key.iter().flat_map(|key| {
                    pick(key).iter().map(move |cleared| (index, key.source.key.clone(), cleared.clone()))
                }),
            );
        }
        let from = self.from();
        for batch in queue.chunks(MAX_BATCH) {
            let batch: Vec<_> = batch.iter().filter(|(index, ..)| keys[*index].is_ok()).collect();
            let removal = |(_, key, cleared): &&(usize, String, Cleared)| Removal {
                key: key.clone(),
                id: cleared.entry().id.clone(),
                etag: cleared.entry().etag.clone(),
            };
            let removals: Vec<_> = batch.iter().map(removal).collect();
            self.confirm().await?;
            let (mut versions, mut bytes, mut accepted) = (0, 0, 0);
            for ((index, key, cleared), result) in
                batch.into_iter().zip(from.remove(&self.source, &removals, Replica::Spared).await)
            {
                let entry = cleared.entry();
                self.audit_removal("RemoveFromSource", (from, &self.source), key, entry, &result);
                let result = match result {
                    Err(error) if error.kind == ErrorKind::Locked => {
                        Err(Trouble::Stale(format!("the version is locked: {error}")))
                    }
                    result => result.during(from, "remove this version", &entry.id),
                };
                match result {
                    Ok(()) => {
                        versions += i64::from(!entry.is_marker());
                        bytes += entry.size.cast_signed();
                        accepted += i64::from(!entry.is_marker() && !cleared.has_copy());
                    }
                    Err(trouble) => keys[*index] = Err(trouble),
                }
            }
            self.task.tracker.count(|progress| {
                progress.removed_versions += versions;
                progress.removed_bytes += bytes;
                progress.accepted_versions += accepted;
            });
        }
        Ok(())
    }
}
