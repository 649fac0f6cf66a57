//! Changes on the source after cutover. Each asks a person, and says what the answers would do to its key.
//!
//! Carrying one over is the only write to a target that is the clients'.

use jiff::Timestamp;

use crate::api::blocker::BlockerReason;
use crate::core::history::{Entry, History, Versioning};
use crate::core::migration::drain::{Place, find_copies, first_of_clients, place_missing};
use crate::core::migration::editable::{Edit, Editable};
use crate::engine::deleter::Fenced;
use crate::engine::moves::copier::describe::describe;
use crate::engine::moves::copier::edits;
use crate::engine::moves::pair::{Consent, MAY_UNDO};
use crate::engine::moves::{Cause, During, KeyError, KeyPair, Route, copier, fence, reader, target_history};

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

    pub fn conflict(&self, source: &History, pool: &str) -> KeyError {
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
            Some(_) if self.may_undo => format!("{MAY_UNDO}: {effect}."),
            Some(_) => format!("Set resolution to Resume to carry it over: {effect}."),
        };
        let message = format!(
            "{what}, so the key stays there and pool {pool} is not touched. {advice} Retry only looks again. To drop the \
             change, save what you need and {unwanted} on the source; the blocker then closes by itself."
        );
        KeyError::blocked(BlockerReason::TargetConflict, &entry.id, message)
    }
}

/// A late delete that a target with no versions could only take by losing its object.
pub fn delete_with_no_marker(marker: &Entry, pool: &str) -> KeyError {
    let message = format!(
        "This delete marker was written to the source after cutover, and pool {pool} has no markers, so its clients \
         still read the key. Resume changes nothing. Delete the key there, or the marker by its id on the source; the \
         blocker then closes by itself."
    );
    KeyError::blocked(BlockerReason::TargetConflict, &marker.id, message)
}

/// `late` are the positions of the source entries that Cutover never saw. `None` if the source has gained nothing.
pub fn changes(
    route: &Route<'_>,
    pair: &KeyPair,
    copies: &[Option<usize>],
    late: &[usize],
    is_old: impl Fn(&Entry) -> bool,
    now: Timestamp,
) -> Option<LateChanges> {
    let (key, mut edits, mut may_undo) = (pair.key(), Vec::new(), false);
    for (index, position) in copies.iter().enumerate().filter_map(|(index, copy)| Some((index, (*copy)?))) {
        let (version, copy) = (&pair.source.entries[index], &pair.target.entries[position]);
        let (Some(ours), Some(theirs)) = (&version.attributes, &copy.attributes) else { continue };
        for edit in edits::lacking(route, key, version, copy, now) {
            let is_unsure = matches!(edit, Edit::Tags(_)) && edits::may_be_unlisted(route, key, version);
            let baseline = edits::baseline(route, key, version, copy).filter(|_| !is_unsure);
            // With no baseline, whatever the source has and the copy lacks may be either side's doing.
            if is_unsure || baseline.unwrap_or_default().is_behind(Editable::of(ours), &edit) {
                let is_untouched = |baseline: Editable| baseline.has_same_tags(Editable::of(theirs));
                may_undo |= baseline.is_none_or(|baseline| matches!(edit, Edit::Tags(_)) && !is_untouched(baseline));
                edits.push((index, position, edit));
            }
        }
    }
    let first = late.first().copied().or(edits.first().map(|(index, ..)| *index))?;
    let mut places = Some(Vec::new());
    if !late.is_empty() {
        let pairing = route.pairing(pair);
        // A client that restores a version by copying it leaves what passes for its copy.
        let is_restored = |(version, at): &(&Entry, usize)| {
            let held = &pair.target.entries[*at];
            !version.is_marker() && is_old(version) && pairing.terms.may_be_clients(key, version, held)
        };
        let mut held = pair.source.entries.iter().zip(copies).filter_map(|(version, at)| Some((version, (*at)?)));
        let restored = held.find(is_restored).map(|(_, at)| at);
        let below = first_of_clients(copies, &pairing).into_iter().chain(restored).min();
        places = place_missing(late, copies, &pairing, below);
        places.take_if(|_| pair.has_muddled_target());
        // What a client removes leaves nothing behind to stay under.
        let is_emptied = pair.target.versioning != Versioning::Enabled && pair.target.entries.is_empty();
        let lost_copies = copies.iter().filter(|copy| copy.is_none()).count() > late.len();
        let is_on_top = places.iter().flatten().any(|(_, place)| *place == Place::OnTop);
        // Once the source's own entries are drained, nothing shows whether a client has removed the newest copy.
        let is_versioned = pair.target.versioning == Versioning::Enabled;
        let mut held = pair.source.entries.iter().zip(copies);
        let has_copied_version = held.any(|(entry, copy)| !entry.is_marker() && copy.is_some());
        let is_drained = is_versioned && !pair.target.entries.is_empty() && !has_copied_version;
        // A late `null` entry may have replaced one whose copy a client has removed.
        let took_slot =
            is_versioned && !pair.target.entries.is_empty() && late.iter().any(|&at| pair.source.entries[at].is_null());
        let is_unguarded = !is_versioned && !route.to.capabilities().conditional_write;
        may_undo |= is_on_top && (is_emptied || lost_copies || is_drained || took_slot || is_unguarded);
    }
    let objection = late.iter().chain(edits.iter().map(|(index, ..)| index)).find_map(|&index| {
        let entry = &pair.source.entries[index];
        match describe(route, key, entry, now) {
            Ok((_, objection)) => objection,
            Err(KeyError::Common(Cause::Difference(finding), _)) => {
                Some(format!("spec.acceptFindings lacks {finding:?}"))
            }
            Err(_) => Some("the version cannot be read".to_owned()),
        }
    });
    Some(LateChanges { first, places, edits, may_undo, objection })
}

pub async fn carry(route: &Route<'_>, pair: &mut KeyPair, changes: LateChanges) -> Result<(), KeyError> {
    let target = fence::on_target(route).await?;
    for (index, position, edit) in &changes.edits {
        let (version, copy) = (&pair.source.entries[*index], &pair.target.entries[*position]);
        copier::edit(route, pair.key(), version, copy, edit).await?;
        if edits::resets_type(route, version, edit) {
            edits::note_type_reset(route, pair.key());
        }
    }
    let places = changes.places.unwrap_or_default();
    copier::transfer(route, &pair.source, &places, &pair.target, None).await?;
    let before = reread_target(route, pair).await?;
    if uncover(route, target, pair, &before, &places).await? {
        reread_target(route, pair).await?;
    }
    Ok(())
}

/// Gives the history that the pair had before.
async fn reread_target(route: &Route<'_>, pair: &mut KeyPair) -> Result<History, KeyError> {
    let fresh = target_history(route.to, &route.target, &pair.source).await?;
    let before = std::mem::replace(&mut pair.target, fresh);
    pair.certain_after_cutover()?;
    reader::read_all_attributes(route, pair).await?;
    Ok(before)
}

/// Not every write can carry a condition. Where ours has landed above one that a client made in that instant,
/// clients are given back what they read. Returns whether that was so.
async fn uncover(
    route: &Route<'_>,
    target: Fenced<'_>,
    pair: &KeyPair,
    before: &History,
    places: &[(usize, Place)],
) -> Result<bool, KeyError> {
    let (held, copies) = (&pair.target.entries, find_copies(&route.pairing(pair)));
    let ours: Vec<usize> = places.iter().filter_map(|(index, _)| copies[*index]).collect();
    let is_new = |entry: &Entry| before.entry(&entry.id).is_none();
    let theirs = (0..held.len()).rfind(|position| is_new(&held[*position]) && !ours.contains(position));
    let Some(theirs) = theirs.filter(|theirs| ours.last() > Some(theirs)) else { return Ok(false) };
    if held[theirs].is_marker() && !held[held.len() - 1].is_marker() {
        let marked = route.to.put_marker(&route.target, pair.key(), None).await;
        route.tracker.wrote(marked).during(route.to, "put a client's delete back on top", "")?;
    } else if !held[theirs].is_marker() {
        for &position in ours.iter().filter(|position| **position > theirs) {
            copier::remove_spare(route, target, pair, position).await?;
        }
    }
    Ok(true)
}
