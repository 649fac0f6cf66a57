//! Which source entries have a copy among whatever else the target holds, and where one that has none could still go.

use jiff::{SignedDuration, Timestamp};

use super::pairing::Pairing;
use crate::core::history::Versioning;

/// The least gap between two entries that a listing can show.
pub const TICK: SignedDuration = SignedDuration::from_millis(1);

/// For each source entry, the position of its copy. They are in order; clients' writes may lie between and above them.
pub fn find_copies(pairing: &Pairing<'_>) -> Vec<Option<usize>> {
    let (entries, held) = (&pairing.source.entries, &pairing.target.entries);
    let mut copies = vec![None; entries.len()];
    let mut fill = |find: &dyn Fn(usize, std::ops::Range<usize>) -> Option<usize>| {
        let mut floor = 0;
        for (index, ceiling) in ceilings(&copies, held.len()).into_iter().enumerate() {
            copies[index] = copies[index].or_else(|| find(index, floor..ceiling));
            floor = copies[index].map_or(floor, |position| position + 1);
        }
    };
    let tied: Vec<_> = entries.iter().map(|entry| pairing.true_copy_of(entry)).collect();
    // A client that restores a version by copying it puts its stamp above later ones.
    fill(&|index, room| tied[index].filter(|at| room.contains(at) && !pairing.terms.is_after_cutover(&held[*at])));
    fill(&|index, room| tied[index].filter(|at| room.contains(at)));
    let is_late = |index: usize| pairing.terms.is_late(&entries[index]);
    let needs_its_own = |index: usize| !pairing.is_repeated_marker(index) || is_late(index);
    fill(&|index, room| pairing.twin_of(&entries[index], room).filter(|_| needs_its_own(index)));
    for index in (1..entries.len()).filter(|&index| pairing.is_repeated_marker(index)) {
        // A late delete has reached the target only if the key reads as deleted there.
        copies[index] = copies[index].or(copies[index - 1].filter(|at| !is_late(index) || at + 1 == held.len()));
    }
    copies
}

/// For each entry, the position of the nearest copy at or above it, or `top`.
fn ceilings(copies: &[Option<usize>], top: usize) -> Vec<usize> {
    let downwards = copies.iter().rev().scan(top, |ceiling, copy| {
        *ceiling = copy.unwrap_or(*ceiling);
        Some(*ceiling)
    });
    let mut ceilings: Vec<_> = downwards.collect();
    ceilings.reverse();
    ceilings
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    OnTop,
    /// At this time, below entries that are there already.
    At(Timestamp),
}

/// After cutover: the position of the oldest entry that is, or may be, a client's write or delete.
pub fn first_of_clients(copies: &[Option<usize>], pairing: &Pairing<'_>) -> Option<usize> {
    let (held, terms) = (&pairing.target.entries, pairing.terms);
    let matched: Vec<usize> = copies.iter().flatten().copied().collect();
    let top_copy = matched.iter().rfind(|&&position| pairing.by_id || !held[position].is_marker());
    (0..held.len()).find(|position| {
        let (entry, is_matched) = (&held[*position], matched.binary_search(position).is_ok());
        // A marker with no id of ours may be a client's even where it stands for one of the source's.
        let is_ours = is_matched && Some(position) <= top_copy;
        pairing.foreign.contains(position)
            || (!is_ours && (terms.cutover_time.is_none() || terms.is_after_cutover(entry)))
    })
}

/// Where the source entries at the positions `wanted` can be written, oldest first, so that each keeps its place and
/// stays under the target's entry at `below`. `None` if the target leaves no such room.
pub fn place_missing(
    wanted: &[usize],
    copies: &[Option<usize>],
    pairing: &Pairing<'_>,
    below: Option<usize>,
) -> Option<Vec<(usize, Place)>> {
    let (entries, held) = (&pairing.source.entries, &pairing.target.entries);
    if pairing.target.versioning != Versioning::Enabled {
        let fits =
            below.is_none() && matches!(wanted, [only] if only + 1 == entries.len() && !entries[*only].is_marker());
        return fits.then(|| vec![(entries.len() - 1, Place::OnTop)]);
    }
    let ceilings = ceilings(copies, held.len());
    let mut places = Vec::new();
    let mut above: Option<(usize, Timestamp)> = None;
    for &index in wanted.iter().rev() {
        let (entry, ceiling) = (&entries[index], ceilings[index].min(below.unwrap_or(held.len())));
        if pairing.holder_of_id(entry).is_some() || (ceiling < held.len() && !pairing.by_id) {
            return None;
        }
        if ceiling == held.len() {
            places.push((index, Place::OnTop));
            continue;
        }
        let limit = above.filter(|&(under, _)| under == ceiling).map_or(held[ceiling].time, |(_, time)| time);
        // A store with whole seconds can date an entry before the copy of the one below it. Those between need room too.
        let floor = (0..index).rev().find_map(|at| Some((at, held[copies[at]?].time)));
        let least = floor.map_or(Ok(entry.time), |(at, time)| {
            time.checked_add(TICK * wanted.iter().filter(|&&other| at < other && other <= index).count() as i32)
        });
        let time = entry.time.max(least.ok()?).min(limit.checked_sub(TICK).ok()?);
        if floor.is_some_and(|(_, floor)| floor >= time) {
            return None;
        }
        above = Some((ceiling, time));
        places.push((index, Place::At(time)));
    }
    places.reverse();
    Some(places)
}
