//! Changes on the source after cutover. Each asks a person, and says what the answers would do to its key.
//!
//! Carrying one over is the only write to a target that is the clients'.

use jiff::Timestamp;

use super::Move;
use super::causes::Cause;
use super::look::{Look, target_history};
use super::transfer::Carriage;
use super::trouble::{During, Trouble};
use crate::api::blocker::{BlockerReason, LifecycleBlocker, Resolution};
use crate::api::decommission::FindingName;
use crate::core::history::{Entry, History, Versioning};
use crate::core::migration::drain::{Place, find_copies, first_of_clients, place_missing};
use crate::core::migration::editable::{Edit, Editable};
use crate::engine::deleter::Fenced;

const RISK: &str = "Resume may undo what a client did on the target";

/// What a person has agreed to by answering a key's conflict.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Consent {
    #[default]
    None,
    /// To carry the source's change, if that undoes nothing.
    Carry,
    /// To carry it, having been told that it may undo a client's change.
    Overrule,
}

impl Consent {
    pub fn given_to(blocker: &LifecycleBlocker) -> Self {
        if (blocker.spec.reason, blocker.resolution()) != (BlockerReason::TargetConflict, Resolution::Resume) {
            return Self::None;
        }
        let was_warned = blocker.status.as_ref().is_some_and(|status| status.message.contains(RISK));
        if was_warned { Self::Overrule } else { Self::Carry }
    }
}

/// What the source has gained since cutover, under one key.
pub struct LateChanges {
    /// The position on the source of the first entry concerned.
    first: usize,
    /// The source entries to write; `None` if they could only go above a client's write.
    places: Option<Vec<(usize, Place)>>,
    /// Each with the positions of the version and of its copy.
    edits: Vec<(usize, usize, Edit)>,
    may_undo: bool,
    /// Why the target would not take it.
    objection: Option<String>,
}

impl LateChanges {
    pub fn may_be_carried(&self, consent: Consent) -> bool {
        self.places.is_some()
            && self.objection.is_none()
            && (consent == Consent::Overrule || (consent == Consent::Carry && !self.may_undo))
    }

    pub fn conflict(&self, source: &History, pool: &str) -> Trouble {
        let entry = &source.entries[self.first];
        let is_edit = self.places.as_ref().is_some_and(Vec::is_empty);
        let (what, unwanted) = match (is_edit, entry.is_marker()) {
            (true, _) => (
                "This version has tags or a lock that its copy lacks, and may have got them after cutover",
                "make them equal",
            ),
            (_, true) => ("This delete marker was written to the source after cutover", "delete the marker by its id"),
            _ => (
                "This version was written to the source after cutover, could not be listed before, or has lost a damaged copy",
                "delete the version by its id",
            ),
        };
        let effect = match self.places.as_deref().map(<[_]>::last) {
            Some(None) => "the copy gets the source's tags and lock",
            Some(Some((_, Place::At(_)))) => "it is copied under what clients read now, which stays as it is",
            Some(Some((top, _))) if source.entries[*top].is_marker() => "clients then see the key as deleted",
            _ => "clients then read the source's newest version",
        };
        let advice = match self.places {
            _ if let Some(objection) = &self.objection => format!("Resume changes nothing, since {objection}."),
            None => "Resume changes nothing, since a copy would cover a client's write or delete.".to_owned(),
            Some(_) if self.may_undo => format!("{RISK}: {effect}."),
            Some(_) => format!("Set resolution to Resume to carry it over: {effect}."),
        };
        let message = format!(
            "{what}, so the key stays there and pool {pool} is not touched. {advice} Retry only looks again. To drop the \
             change, save what you need and {unwanted} on the source; the blocker then closes by itself."
        );
        Trouble::blocked(BlockerReason::TargetConflict, &entry.id, message)
    }
}

impl Move<'_> {
    /// `late` are the positions of the source entries that Cutover never saw. `None` if the source has gained nothing.
    pub(super) fn late_changes(
        &self,
        look: &Look,
        copies: &[Option<usize>],
        late: &[usize],
        now: Timestamp,
    ) -> Option<LateChanges> {
        let (key, mut edits, mut may_undo) = (look.key(), Vec::new(), false);
        for (index, position) in copies.iter().enumerate().filter_map(|(index, copy)| Some((index, (*copy)?))) {
            let (version, copy) = (&look.source.entries[index], &look.target.entries[position]);
            let (Some(ours), Some(theirs)) = (&version.attributes, &copy.attributes) else { continue };
            for edit in self.edits(key, version, copy, now) {
                let baseline = self.baseline(key, version, copy);
                // With no baseline, whatever the source has and the copy lacks may be either side's doing.
                if baseline.unwrap_or_default().is_behind(Editable::of(ours), &edit) {
                    let is_untouched = |baseline: Editable| baseline.has_same_tags(Editable::of(theirs));
                    may_undo |=
                        baseline.is_none_or(|baseline| matches!(edit, Edit::Tags(_)) && !is_untouched(baseline));
                    edits.push((index, position, edit));
                }
            }
        }
        let first = late.first().copied().or(edits.first().map(|(index, ..)| *index))?;
        let mut places = Some(Vec::new());
        if !late.is_empty() {
            let pairing = self.pairing(look);
            places = place_missing(late, copies, &pairing, first_of_clients(copies, &pairing));
            places.take_if(|_| look.has_muddled_target());
            // What a client removes leaves nothing behind to stay under.
            let is_emptied = look.target.versioning != Versioning::Enabled && look.target.entries.is_empty();
            let lost_copies = copies.iter().filter(|copy| copy.is_none()).count() > late.len();
            let is_on_top = places.iter().flatten().any(|(_, place)| *place == Place::OnTop);
            // Once the source's own entries are drained, nothing shows whether a client has removed the newest copy.
            let is_versioned = look.target.versioning == Versioning::Enabled;
            let is_drained = is_versioned && !look.target.entries.is_empty() && copies.iter().all(Option::is_none);
            may_undo |= is_on_top && (is_emptied || lost_copies || is_drained);
        }
        let objection = late.iter().chain(edits.iter().map(|(index, ..)| index)).find_map(|&index| {
            let entry = &look.source.entries[index];
            match self.describe(key, entry, now) {
                Ok(write) => self.to().objection(&self.target, &write, entry.size),
                Err(Trouble::Common(Cause::Difference(finding), _)) => {
                    Some(format!("spec.acceptFindings lacks {finding:?}"))
                }
                Err(_) => Some("the version cannot be read".to_owned()),
            }
        });
        Some(LateChanges { first, places, edits, may_undo, objection })
    }

    pub(super) async fn carry(&self, look: &mut Look, changes: LateChanges) -> Result<(), Trouble> {
        let target = self.fence_target().await?;
        for (index, position, edit) in &changes.edits {
            let (version, copy) = (&look.source.entries[*index], &look.target.entries[*position]);
            self.edit(look, version, copy, edit).await?;
            if self.resets_type(version, edit) {
                self.note_type_reset(look.key());
            }
        }
        let places = changes.places.unwrap_or_default();
        self.transfer(&look.source, &places, look.target.clone(), Carriage::Single).await?;
        let before = self.look_at_target(look).await?;
        if self.uncover(target, look, &before, &places).await? {
            self.look_at_target(look).await?;
        }
        Ok(())
    }

    pub(super) fn note_type_reset(&self, key: &str) {
        let message = format!(
            "Pool {} forgets a version's Content-Type when its lock is edited. That has happened to copies that could not be \
             made anew, such as that of key {key:?}.",
            self.to().name()
        );
        self.task.note(FindingName::ContentTypeReset, message);
    }

    /// Gives the history that the look had before.
    async fn look_at_target(&self, look: &mut Look) -> Result<History, Trouble> {
        let fresh = target_history(self.to(), &self.target, &look.source).await?;
        let before = std::mem::replace(&mut look.target, fresh);
        look.certain_after_cutover()?;
        self.read_all_attributes(look).await?;
        Ok(before)
    }

    /// Not every write can carry a condition. Where ours has landed above one that a client made in that instant,
    /// clients are given back what they read. Returns whether that was so.
    async fn uncover(
        &self,
        target: Fenced<'_>,
        look: &Look,
        before: &History,
        places: &[(usize, Place)],
    ) -> Result<bool, Trouble> {
        let (held, copies) = (&look.target.entries, find_copies(&self.pairing(look)));
        let ours: Vec<usize> = places.iter().filter_map(|(index, _)| copies[*index]).collect();
        let is_new = |entry: &Entry| before.entry(&entry.id).is_none();
        let theirs = (0..held.len()).rfind(|position| is_new(&held[*position]) && !ours.contains(position));
        let Some(theirs) = theirs.filter(|theirs| ours.last() > Some(theirs)) else { return Ok(false) };
        if held[theirs].is_marker() && !held[held.len() - 1].is_marker() {
            let marked = self.to().put_marker(&self.target, look.key(), None).await;
            self.wrote(marked).during(self.to(), "put a client's delete back on top", "")?;
        } else if !held[theirs].is_marker() {
            for &position in ours.iter().filter(|position| **position > theirs) {
                self.remove_from_target(target, look, position).await?;
            }
        }
        Ok(true)
    }
}
