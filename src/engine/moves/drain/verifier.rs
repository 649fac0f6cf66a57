//! Decides which of a key's source entries may go: those whose copies it has verified, and those that need none.

use jiff::Timestamp;

use super::late;
use super::missing::{MissingCopies, Mode};
use crate::api::blocker::BlockerReason;
use crate::api::decommission::{FindingName, Tally, Verify};
use crate::core::history::{Entry, History, NULL_ID, Versioning};
use crate::core::migration::claim::State;
use crate::core::migration::drain::{find_copies, first_of_clients};
use crate::core::migration::record::{self, Record};
use crate::engine::deleter::{Absence, Verified};
use crate::engine::moves::copier::describe::attributes_of;
use crate::engine::moves::pair::Consent;
use crate::engine::moves::{Cause, During, KeyError, KeyPair, Route, reader};
use crate::store::in_reserved_folder;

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
pub struct Draining {
    pub source: History,
    /// The entries that go now, oldest first: all that lie below the first locked one.
    pub going: Vec<Verified>,
    /// For entries whose fate Cutover's records do not tell.
    pub records: Vec<Record>,
    pub tally: Tally,
}

impl Draining {
    /// For a key whose history the target cannot hold.
    fn kept_whole(KeyPair { source, left_behind, .. }: KeyPair) -> Self {
        let versions = source.entries.iter().chain(&left_behind).filter(|entry| !entry.is_marker()).count();
        let tally = Tally { history_keys: 1, retained_versions: versions as i64, ..Tally::default() };
        Self { source, going: Vec::new(), records: Vec::new(), tally }
    }
}

pub struct Verifier<'a> {
    route: &'a Route<'a>,
    pub missing: MissingCopies<'a>,
}

impl<'a> Verifier<'a> {
    pub fn new(route: &'a Route<'a>) -> Self {
        Self { route, missing: MissingCopies::new(route) }
    }

    /// The times are the source's and the target's.
    pub async fn verify_key(
        &self,
        mut pair: KeyPair,
        (now, there): (Timestamp, Timestamp),
        mode: Mode,
    ) -> Result<Draining, KeyError> {
        pair.certain_after_cutover()?;
        pair.narrow(self.route.to)?;
        if let Some(marker) = pair.left_behind.last().filter(|_| pair.source.entries.is_empty()) {
            // Once a move is Retained the source's policies run again.
            let is_late = !self.missing.checker.is_old(marker) && self.route.state != State::Done;
            return match is_late && !pair.target.entries.is_empty() {
                true => Err(late::delete_with_no_marker(marker, self.route.to.name())),
                false => Ok(Draining::kept_whole(pair)),
            };
        }
        reader::read_all_attributes(self.route, &mut pair).await?;
        if self.is_owed_to_replica(&pair.source).await? {
            return Err(KeyError::Deferred("the source has not yet delivered it to its replica.".into()));
        }
        let is_free = |entry: &&Entry| entry.attributes.as_ref().is_none_or(|own| !own.locked_at(now));
        let free = if pair.left_behind.is_empty() { pair.source.entries.iter().take_while(is_free).count() } else { 0 };
        let mut account = self.account(&pair, free).await?;
        let gained = |pair: &KeyPair, account: &Account| {
            let is_old = |entry: &Entry| self.missing.checker.is_old(entry);
            late::changes(self.route, pair, &account.copies, &account.those(Absence::Late), is_old, there)
        };
        let mut changes = gained(&pair, &account);
        if let Some(agreed) = changes.take_if(|changes| changes.may_be_carried(pair.consent)) {
            late::carry(self.route, &mut pair, agreed).await?;
            account = self.account(&pair, free).await?;
            changes = gained(&pair, &account);
        }
        if let Some(changes) = changes {
            return Err(changes.conflict(&pair.source, self.route.to.name()));
        }
        if !pair.left_behind.is_empty() {
            // Nothing of it goes, but its copy counts where many are gone.
            let is_gone = !account.absent.is_empty() && pair.target.entries.is_empty();
            let mut kept = Draining::kept_whole(pair);
            kept.tally.vanished_versions = is_gone.into();
            return Ok(kept);
        }
        let lacks = |entry: &Entry| entry.attributes.as_ref().is_some_and(|own| own.unserved_metadata);
        if pair.source.entries.iter().any(lacks) && !self.route.accepts(FindingName::UnreadableMetadata) {
            return Err(KeyError::Common(Cause::Difference(FindingName::UnreadableMetadata), String::new()));
        }
        if pair.is_unlisted && !self.route.accepts(FindingName::UnlistableOnTarget) {
            return Err(KeyError::Common(Cause::Difference(FindingName::UnlistableOnTarget), String::new()));
        }
        let (source, key) = (&pair.source, pair.key());
        // Nothing goes on a listing's word that its copy is gone. It is enough for the count, unless it may hide the key.
        let can_hide = (self.route.terms.keeps_identity && key.contains('/')) || in_reserved_folder(key);
        let may_be_hidden = can_hide && pair.target.entries.is_empty();
        let is_acted_on = mode == Mode::Release || account.absent.iter().any(|(_, why)| *why == Absence::Ruled);
        if !account.absent.is_empty() && !pair.exact && (is_acted_on || may_be_hidden) {
            return Err(KeyError::Stale("the listing shows no copy".into()));
        }
        for &(index, absence) in account.absent.iter().filter(|(index, _)| *index < free) {
            let entry = &source.entries[index];
            let accepted = self.route.tracker.read(|status| status.unrecorded_accepted);
            let counted = self.missing.count(key, entry, mode);
            account.verified[index] = Verified::absent(key, entry, absence, counted, accepted);
        }
        let locked = &source.entries[free..];
        let releases = || locked.iter().filter_map(|entry| Some(entry.attributes.as_ref()?.retention_at(now)?.until));
        let mut tally = Tally {
            locked_keys: i64::from(!locked.is_empty()),
            retained_versions: locked.iter().filter(|entry| !entry.is_marker()).count() as i64,
            first_release_time: releases().min(),
            last_release_time: releases().max(),
            ..Tally::default()
        };
        if !account.absent.is_empty() && first_of_clients(&account.copies, &self.route.pairing(&pair)).is_none() {
            let unexcused = account.absent.iter().filter(|(index, _)| account.verified[*index].is_none());
            tally.vanished_versions = unexcused.filter(|(index, _)| !source.entries[*index].is_marker()).count() as i64;
        }
        let Some(going) = account.verified.drain(..free).collect::<Option<Vec<_>>>() else {
            let unrecorded =
                account.those(Absence::Unrecorded).into_iter().filter(|index| *index < free).count() as i64;
            (tally.missing_keys, tally.unrecorded_entries) = (1, unrecorded);
            return Ok(Draining { source: pair.source, going: Vec::new(), records: Vec::new(), tally });
        };
        self.check_window(source, &source.entries[..free])?;
        let records = self.drain_records(&pair, &account.copies[..free]).await?;
        Ok(Draining { source: pair.source, going, records, tally })
    }

    /// Verifies the copies of the first `free` entries, and of those above them unless the move has done so before.
    async fn account(&self, pair: &KeyPair, free: usize) -> Result<Account, KeyError> {
        let mut account =
            Account { copies: find_copies(&self.route.pairing(pair)), absent: Vec::new(), verified: Vec::new() };
        for (index, entry) in pair.source.entries.iter().enumerate() {
            // What stays was verified on the way to Retained, and is verified again when it goes.
            let is_owed = index < free || self.route.state != State::Done || pair.consent != Consent::None;
            let mut verified = None;
            if let Some(position) = account.copies[index].filter(|_| is_owed) {
                verified = self.verify(pair.key(), entry, &pair.target.entries[position]).await?;
                account.copies[index].take_if(|_| verified.is_none());
            }
            if account.copies[index].is_none() {
                // Where the one object is still the copy of another version, no client has replaced this one's.
                let is_another_copy = |held: &Entry| {
                    self.route.terms.stamp(pair.key(), held).is_some_and(|stamp| stamp.source_id != entry.id)
                };
                let was_never_copied =
                    !self.route.to.capabilities().has_versions && pair.target.entries.iter().any(is_another_copy);
                let absence =
                    if was_never_copied { Absence::Late } else { self.missing.absence(&pair.source, index).await? };
                account.absent.push((index, absence));
            }
            account.verified.push(verified);
        }
        Ok(account)
    }

    /// `None`: it is no copy, but what a client wrote with the copy's metadata.
    async fn verify(&self, key: &str, entry: &Entry, copy: &Entry) -> Result<Option<Verified>, KeyError> {
        if !entry.is_marker() {
            attributes_of(entry).and(attributes_of(copy))?;
        }
        if entry.has_encrypted_bytes()
            && !copy.has_encrypted_bytes()
            && !self.route.accepts(FindingName::EncryptionNotSupported)
        {
            if self.route.terms.may_be_clients(key, entry, copy) && self.missing.checker.is_old(entry) {
                return Ok(None);
            }
            let message = format!(
                "Pool {} holds the copy {:?} without the encryption that was asked for, so the source is kept. To go on, \
                 list EncryptionNotSupported in spec.acceptFindings, then set resolution to Retry.",
                self.route.to.name(),
                copy.id
            );
            return Err(KeyError::blocked(BlockerReason::VerificationFailed, &entry.id, message));
        }
        let version = self.route.source_bytes(key, entry);
        let reread = self.route.target_bytes(key, copy);
        // The ETag of a store that does not check what it is sent may only repeat what it was told.
        let how =
            if self.route.to.capabilities().checks_md5 { self.route.task.job.spec.verify } else { Verify::ReadBack };
        let agree = || Verified::by(version, reread, how);
        // A bit can flip on the way here, so one bad reading is no reason to call a person.
        for _ in 0..2 {
            if let Some(verified) = agree().await? {
                return Ok(Some(verified));
            }
        }
        if copy.etag != entry.etag && self.route.terms.may_be_clients(key, entry, copy) {
            return Ok(None);
        }
        self.missing.distrust(key, entry).await?;
        let message = format!(
            "The copy {:?} on pool {} has other bytes than this version, so the source is kept. Set resolution to Retry to \
             check again. To replace the copy, delete it from the target if its ETag is still {:?}, Retry, and \
             Resume the conflict that then opens.",
            copy.id,
            self.route.to.name(),
            copy.etag
        );
        Err(KeyError::blocked(BlockerReason::VerificationFailed, &entry.id, message))
    }

    /// For the entries that go and whose fate Cutover's records do not tell.
    async fn drain_records(&self, pair: &KeyPair, copies: &[Option<usize>]) -> Result<Vec<Record>, KeyError> {
        let Some(report) = &self.route.report else { return Ok(Vec::new()) };
        let (key, mut records) = (pair.key(), Vec::new());
        for (entry, copy) in pair.source.entries.iter().zip(copies) {
            let copy = copy.map(|position| &pair.target.entries[position]);
            // Asking the report, and not our memory, also covers a late copy made before a crash.
            if copy.is_none()
                || !report.has_copy(key, entry).await.during(report.store(), "read the report", &entry.id)?
            {
                let outcome = copy.map_or(record::Outcome::Accepted, |_| record::Outcome::Copied);
                records.push(Record::new(outcome, self.route.task.context.source, key, entry, copy));
            }
        }
        Ok(records)
    }

    /// A marker counts too: it is how a rule's delete reaches the replica. Versions' attributes must have been read.
    async fn is_owed_to_replica(&self, source: &History) -> Result<bool, KeyError> {
        let owed = |entry: &Entry| entry.attributes.as_ref().is_some_and(|attributes| attributes.replication_owed);
        if source.entries.iter().any(owed) {
            return Ok(true);
        }
        for marker in source.entries.iter().filter(|entry| self.route.source.replicates && entry.is_marker()) {
            let live = self.route.from.entry(&self.route.source, &source.key, &marker.id).await;
            if live.during(self.route.from, "read this marker", &marker.id)?.as_ref().is_some_and(owed) {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// With no condition, removing a `null` that can still be rewritten might take a straggler's write.
    fn check_window(&self, source: &History, going: &[Entry]) -> Result<(), KeyError> {
        let can = self.route.from.capabilities();
        let exposed = source.versioning != Versioning::Enabled && going.iter().any(|entry| can.exposes(entry));
        if !exposed || source.is_folder_marker() || self.route.accepts(FindingName::UnconditionalDelete) {
            return Ok(());
        }
        let message = format!(
            "This key is unversioned and pool {} takes no condition on its removal, so a write in that instant would be lost. \
             Make sure that nothing writes to the source, list UnconditionalDelete in spec.acceptFindings, then set resolution to Retry.",
            self.route.from.name()
        );
        Err(KeyError::blocked(BlockerReason::Rejected, NULL_ID, message))
    }
}
