//! The Drain stage for a batch of keys: verify every copy, check the fence, then remove from the source, oldest first.

use jiff::Timestamp;

use super::Move;
use super::causes::Cause;
use super::late::Consent;
use super::look::Look;
use super::pass::{Mode, Outcome};
use super::preflight::is_folder_marker;
use super::trouble::{During, Trouble};
use crate::api::blocker::BlockerReason;
use crate::api::decommission::{FindingName, Tally};
use crate::core::history::{Entry, History, Versioning};
use crate::core::migration::claim::State;
use crate::core::migration::drain::{find_copies, first_of_clients};
use crate::core::migration::record::{self, Record};
use crate::engine::TaskError;
use crate::engine::deleter::{Absence, Verified};
use crate::store::{ErrorKind, MAX_BATCH};

/// What the target has for each of a key's source entries.
struct Account {
    /// The position of its copy.
    copies: Vec<Option<usize>>,
    /// By position on the source, for each entry that has none.
    absent: Vec<(usize, Absence)>,
    /// For each entry whose copy was verified just now.
    verified: Vec<Option<Verified>>,
}

impl Account {
    fn those(&self, kind: Absence) -> Vec<usize> {
        self.absent.iter().filter(|(_, absence)| *absence == kind).map(|(index, _)| *index).collect()
    }
}

/// A key whose every entry is accounted for.
struct Draining {
    source: History,
    /// The entries that go now, oldest first: all that lie below the first locked one.
    going: Vec<Verified>,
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
    pub(super) async fn drain_batch(&self, mut looks: Vec<Look>, mode: Mode) -> Result<Vec<Outcome>, TaskError> {
        let context = &self.task.context;
        let _bucket_lock = context.cancel.race(context.bucket_lock.lock()).await?;
        let now = (self.from().now(&self.source.name).await?, self.to().now(&self.target.name).await?);
        if !self.from().lists_all_tags(&self.source.name).await? {
            looks.iter_mut().for_each(|look| look.source.distrust_untagged());
        }
        let mut keys = self.each(looks.len(), |index| self.clear(looks[index].clone(), now, mode)).await;
        drop(looks);
        let vanished = keys.iter().flatten().map(|key| key.tally.vanished_versions).sum();
        let remove = !self.suspects_loss(vanished) && mode != Mode::Inspect;
        if !remove {
            keys.iter_mut().flatten().for_each(|key| key.going.clear());
        } else if let Some(report) = &self.report {
            report.amend(keys.iter().flatten().flat_map(|key| key.records.iter().cloned()).collect()).await?;
        }
        if remove {
            self.remove_from_source(&mut keys, |key| &key.going[..key.going.len() - usize::from(key.last_waits())])
                .await?;
            self.look_again(&mut keys).await?;
            self.remove_from_source(&mut keys, |key| &key.going[key.going.len() - usize::from(key.last_waits())..])
                .await?;
        }
        let outcome = |Draining { source, going, tally, .. }| {
            let old_entries = self.count_old(&source.key, &source.entries[going.len()..]);
            Tally { changed_keys: i64::from(!going.is_empty()), old_entries, ..tally }.into()
        };
        Ok(keys.into_iter().map(|key| key.map(outcome)).collect())
    }

    /// The times are the source's and the target's.
    async fn clear(
        &self,
        mut look: Look,
        (now, there): (Timestamp, Timestamp),
        mode: Mode,
    ) -> Result<Draining, Trouble> {
        look.certain_after_cutover()?;
        self.read_all_attributes(&mut look).await?;
        let attributes = |entry: &Entry| entry.attributes.clone().unwrap_or_default();
        if self.is_owed_to_replica(&look.source).await? {
            return Err(Trouble::Deferred("the source has not yet delivered it to its replica.".into()));
        }
        let first_locked = look.source.entries.iter().position(|entry| attributes(entry).locked_at(now));
        let free = first_locked.unwrap_or(look.source.entries.len());
        let mut account = self.account(&look, free).await?;
        let late = |look: &Look, account: &Account| {
            self.late_changes(look, &account.copies, &account.those(Absence::Late), there)
        };
        if let Some(changes) = late(&look, &account).filter(|changes| changes.may_be_carried(look.consent)) {
            self.carry(&mut look, changes).await?;
            account = self.account(&look, free).await?;
        }
        if let Some(changes) = late(&look, &account) {
            return Err(changes.conflict(&look.source, self.to().name()));
        }
        if look.is_unlisted && !self.task.accepts(FindingName::UnlistableOnTarget) {
            return Err(Trouble::Common(Cause::Difference(FindingName::UnlistableOnTarget), String::new()));
        }
        let (source, key) = (&look.source, look.key());
        // Nothing goes on a listing's word that its copy is gone. It is enough for the count, unless it may hide the key.
        let may_be_hidden = self.terms.keeps_identity && key.contains('/') && look.target.entries.is_empty();
        let is_acted_on = mode == Mode::Release || account.absent.iter().any(|(_, why)| *why == Absence::Ruled);
        if !account.absent.is_empty() && !look.exact && (is_acted_on || may_be_hidden) {
            return Err(Trouble::Stale("the listing shows no copy".into()));
        }
        for &(index, absence) in account.absent.iter().filter(|(index, _)| *index < free) {
            let entry = &source.entries[index];
            let accepted = self.task.tracker.read(|status| status.unrecorded_accepted);
            let counted = self.count_as_missing(key, entry, mode);
            account.verified[index] = Verified::absent(key, entry, absence, counted, accepted);
        }
        let locked = &source.entries[free..];
        let releases =
            || locked.iter().filter_map(|entry| attributes(entry).retention_at(now)).map(|retention| retention.until);
        let mut tally = Tally {
            locked_keys: i64::from(!locked.is_empty()),
            retained_versions: locked.iter().filter(|entry| !entry.is_marker()).count() as i64,
            first_release_time: releases().min(),
            last_release_time: releases().max(),
            ..Tally::default()
        };
        if !account.absent.is_empty() && first_of_clients(&account.copies, &self.pairing(&look)).is_none() {
            let unexcused = account.absent.iter().filter(|(index, _)| account.verified[*index].is_none());
            tally.vanished_versions = unexcused.filter(|(index, _)| !source.entries[*index].is_marker()).count() as i64;
        }
        let Some(going) = account.verified[..free].iter().cloned().collect::<Option<Vec<_>>>() else {
            let unrecorded =
                account.those(Absence::Unrecorded).into_iter().filter(|index| *index < free).count() as i64;
            (tally.missing_keys, tally.unrecorded_entries) = (1, unrecorded);
            return Ok(Draining { source: look.source, going: Vec::new(), records: Vec::new(), tally });
        };
        self.check_window(source, &source.entries[..free])?;
        let records = self.drain_records(&look, &account.copies[..free]).await?;
        Ok(Draining { source: look.source, going, records, tally })
    }

    /// Verifies the copies of the first `free` entries, and of those above them unless the move has done so before.
    async fn account(&self, look: &Look, free: usize) -> Result<Account, Trouble> {
        let mut account =
            Account { copies: find_copies(&self.pairing(look)), absent: Vec::new(), verified: Vec::new() };
        for (index, entry) in look.source.entries.iter().enumerate() {
            // What stays was verified on the way to Retained, and is verified again when it goes.
            let is_owed = index < free || self.state != State::Done || look.consent != Consent::None;
            let mut verified = None;
            if let Some(position) = account.copies[index].filter(|_| is_owed) {
                verified = self.verify(look.key(), entry, &look.target.entries[position]).await?;
                account.copies[index].take_if(|_| verified.is_none());
            }
            if account.copies[index].is_none() {
                account.absent.push((index, self.absence(&look.source, index).await?));
            }
            account.verified.push(verified);
        }
        Ok(account)
    }

    /// For the entries that go and whose fate Cutover's records do not tell.
    async fn drain_records(&self, look: &Look, copies: &[Option<usize>]) -> Result<Vec<Record>, Trouble> {
        let Some(report) = &self.report else { return Ok(Vec::new()) };
        let (key, mut records) = (look.key(), Vec::new());
        for (entry, copy) in look.source.entries.iter().zip(copies) {
            let copy = copy.map(|position| &look.target.entries[position]);
            // Asking the report, and not our memory, also covers a late copy made before a crash.
            if copy.is_none()
                || !report.has_copy(key, entry).await.during(report.store(), "read the report", &entry.id)?
            {
                let outcome = copy.map_or(record::Outcome::Accepted, |_| record::Outcome::Copied);
                records.push(Record::new(outcome, self.task.context.source, key, entry, copy));
            }
        }
        Ok(records)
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
        Err(Trouble::blocked(BlockerReason::Rejected, crate::core::history::NULL_ID, message))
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
        pick: fn(&Draining) -> &[Verified],
    ) -> Result<(), TaskError> {
        let mut queue: Vec<(usize, String, Verified)> = Vec::new();
        for (index, key) in keys.iter().enumerate() {
            queue.extend(key.iter().flat_map(|key| {
                pick(key).iter().map(move |verified| (index, key.source.key.clone(), verified.clone()))
            }));
        }
        let from = self.from();
        for batch in queue.chunks(MAX_BATCH) {
            let batch: Vec<_> = batch.iter().filter(|(index, ..)| keys[*index].is_ok()).collect();
            let entries: Vec<_> = batch.iter().map(|(_, key, verified)| (key.as_str(), verified.entry())).collect();
            self.expect_removal(&entries).await?;
            let proofs: Vec<_> = batch.iter().map(|(.., verified)| verified).collect();
            let results = self.fence_source().await?.delete(&proofs).await;
            let gone = entries.iter().zip(&results).filter(|(_, result)| result.is_ok()).map(|(entry, _)| *entry);
            self.confirm_removal(&gone.collect::<Vec<_>>());
            let (mut versions, mut bytes, mut accepted) = (0, 0, 0);
            for ((index, _, verified), result) in batch.into_iter().zip(results) {
                let entry = verified.entry();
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
                        accepted += i64::from(!entry.is_marker() && !verified.has_copy());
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
