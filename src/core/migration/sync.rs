//! Before cutover: what one key on the target needs, to equal the source.

use jiff::Timestamp;

use super::drain::{Place, find_copies, place_missing};
use super::pairing::Pairing;
use crate::core::history::{History, Versioning};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Conflict {
    /// The target holds a version, with this id, that the move did not write and whose bytes the source does not have.
    ForeignWrite(String),
    /// The target keeps one version of this key, and the source has a history.
    CannotHold,
}

/// Positions count from the oldest entry.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct SyncPlan {
    /// The position on the target of the copy of each of the source's first entries.
    pub copies: Vec<usize>,
    /// The source entries to write, oldest first.
    pub writes: Vec<(usize, Place)>,
    /// Target entries to remove, oldest first: markers, and copies that the source has no use for.
    pub extras: Vec<usize>,
    /// The extras must go before anything is written, which only Cutover may do.
    pub rebuild: bool,
}

impl SyncPlan {
    /// Removes all that the target has of the key, and copies it anew.
    pub fn rebuild(source: &History, target: &History) -> Self {
        let (writes, extras) = (appended(source, 0), (0..target.entries.len()).collect());
        Self { copies: Vec::new(), writes, extras, rebuild: true }
    }

    pub fn is_settled(&self) -> bool {
        self.writes.is_empty() && self.extras.is_empty()
    }
}

fn appended(source: &History, first: usize) -> Vec<(usize, Place)> {
    (first..source.entries.len()).map(|index| (index, Place::OnTop)).collect()
}

/// Appending first and removing after never leaves a marker to be uncovered, which SeaweedFS gets wrong.
/// `now` is the target's time.
pub fn plan(pairing: &Pairing<'_>, now: Timestamp) -> Result<SyncPlan, Conflict> {
    let Pairing { source, target, .. } = *pairing;
    if let Some(&position) = pairing.foreign.first() {
        let none_of_ours = source.entries.is_empty() && !pairing.has_copies();
        return if none_of_ours {
            Ok(SyncPlan::default())
        } else {
            Err(Conflict::ForeignWrite(target.entries[position].id.clone()))
        };
    }
    let copies = copied_prefix(pairing);
    let missing = &source.entries[copies.len()..];
    if target.versioning != Versioning::Enabled && !missing.is_empty() {
        // The one write replaces whatever stale copy is there.
        return match source.entries.as_slice() {
            [only] if !only.is_marker() => Ok(SyncPlan { writes: appended(source, 0), ..SyncPlan::default() }),
            _ => Err(Conflict::CannotHold),
        };
    }
    let (mut kept, mut writes) = (copies.clone(), appended(source, copies.len()));
    if let Some(around) = around_twins(pairing).filter(|_| !missing.is_empty()) {
        (kept, writes) = around;
    } else if missing.iter().any(|entry| pairing.copy_of(entry).or(pairing.holder_of_id(entry)).is_some()) {
        return Ok(SyncPlan::rebuild(source, target));
    }
    // A move back finds the locked versions that the move out had to leave. Under the copies they do no harm.
    let is_left_over = |position: &usize| {
        let held = &target.entries[*position];
        held.attributes.as_ref().is_some_and(|attributes| attributes.locked_at(now))
            && pairing.mirrored.contains(position)
            && (!writes.is_empty() || Some(position) < kept.last())
            && source.entries.iter().any(|entry| pairing.terms.same_bytes(entry, held) == Some(true))
    };
    let extras = (0..target.entries.len()).filter(|at| kept.binary_search(at).is_err() && !is_left_over(at)).collect();
    Ok(SyncPlan { copies, writes, extras, rebuild: false })
}

/// The positions that stay, and the writes.
type Around = (Vec<usize>, Vec<(usize, Place)>);

/// A target that takes times from the writer can be given a history under the versions that it holds already.
fn around_twins(pairing: &Pairing<'_>) -> Option<Around> {
    if !pairing.by_id || pairing.mirrored.is_empty() {
        return None;
    }
    let copies = find_copies(pairing);
    let wanted: Vec<_> = (0..copies.len()).filter(|&index| copies[index].is_none()).collect();
    let is_misplaced = |&index: &usize| pairing.copy_of(&pairing.source.entries[index]).is_some();
    let places = place_missing(&wanted, &copies, pairing, None).filter(|_| !wanted.iter().any(is_misplaced))?;
    Some((copies.into_iter().flatten().collect(), places))
}

/// The copies of as many of the source's oldest entries as the target holds in the right order.
fn copied_prefix(pairing: &Pairing<'_>) -> Vec<usize> {
    let (entries, top) = (&pairing.source.entries, pairing.target.entries.len());
    let mut copies: Vec<usize> = Vec::new();
    for (index, entry) in entries.iter().enumerate() {
        if pairing.is_repeated_marker(index) {
            copies.extend(copies.last().copied());
            continue;
        }
        let floor = copies.last().map_or(0, |below| below + 1);
        // A current marker counts only on top: one further down would have to be uncovered.
        let is_current = (index + 1..entries.len()).all(|above| pairing.is_repeated_marker(above));
        let lowest = if entry.is_marker() && is_current { top.saturating_sub(1) } else { floor };
        let found = pairing.true_copy_of(entry).or_else(|| pairing.twin_of(entry, lowest..top));
        match found.filter(|&position| position >= floor) {
            Some(position) => copies.push(position),
            None => break,
        }
    }
    copies
}

/// Whether the two listings alone show the same history. It lets a catch-up pass skip reading stamps; Cutover reads them.
pub fn look_alike(source: &History, target: &History) -> bool {
    source.entries.len() == target.entries.len()
        && source
            .entries
            .iter()
            .zip(&target.entries)
            .all(|(a, b)| (a.kind, a.size, &a.etag) == (b.kind, b.size, &b.etag))
}
