//! Cuts a bucket into key ranges that are walked side by side, and says what is left of each.

use std::collections::{BTreeMap, BTreeSet};

use crate::api::KeySpan;

/// The ranges of a pass that lists ahead. It holds two pages of each, so this sets its memory.
pub const RANGES: usize = 3;
/// The same for a pass that writers wait for, which holds one page of each.
pub const MAX_RANGES: usize = 4 * RANGES;
/// The most pieces that Plan cuts a bucket into, for replicas to share.
const MAX_PIECES: usize = 8 * MAX_RANGES;
/// A range's last page is partly wasted, so no more ranges are cut than have this many.
const PAGES_IN_RANGE: usize = 4;
const MAX_SAMPLES: usize = 32 * MAX_PIECES;
/// Any text will do as a cut, and short ones keep status small.
const MAX_CUT_BYTES: usize = 128;

/// Takes the keys at which a listing's pages end, in any order and in bounded memory, and gives cuts that part it evenly.
#[derive(Default)]
pub struct Sampler {
    /// Those with the lowest lots.
    samples: BTreeMap<u64, String>,
    pages: u64,
}

impl Sampler {
    pub fn add(&mut self, page_end: &str) {
        self.pages += 1;
        // Multiples of the golden ratio spread evenly over each range, however many take turns.
        let lot = self.pages.wrapping_mul(0x9e37_79b9_7f4a_7c15);
        self.samples.insert(lot, page_end[..page_end.floor_char_boundary(MAX_CUT_BYTES)].to_owned());
        if self.samples.len() > MAX_SAMPLES {
            self.samples.pop_last();
        }
    }

    pub fn cuts(&self) -> Vec<String> {
        let mut samples: Vec<_> = self.samples.values().cloned().collect();
        samples.sort();
        let most = (samples.len() + 1) / PAGES_IN_RANGE;
        let unit = if most >= MAX_RANGES { MAX_RANGES } else { RANGES };
        fewer(&samples, (most / unit * unit).clamp(RANGES, MAX_PIECES))
    }
}

/// The cuts that part the bucket evenly into up to so many ranges.
pub fn fewer(cuts: &[String], ranges: usize) -> Vec<String> {
    let at = |part: usize| cuts.get((part * (cuts.len() + 1) / ranges).checked_sub(1)?);
    let mut even: Vec<_> = (1..ranges).filter_map(at).filter(|cut| !cut.is_empty()).cloned().collect();
    even.sort();
    even.dedup();
    even
}

/// Up to so many ranges in key order that hold every key exactly once, whatever the cuts are.
pub fn between(cuts: &[String], ranges: usize) -> Vec<KeySpan> {
    pieces(&KeySpan::default(), &fewer(cuts, ranges))
}

/// A range in key order, parted at the cuts that lie inside it.
pub fn pieces(range: &KeySpan, cuts: &[String]) -> Vec<KeySpan> {
    let inside: BTreeSet<_> =
        cuts.iter().filter(|cut| range.holds(cut) && range.through.as_ref() != Some(cut)).collect();
    let inside = inside.iter().map(|cut| Some(String::clone(cut)));
    let (starts, ends) =
        ([range.after.clone()].into_iter().chain(inside.clone()), inside.chain([range.through.clone()]));
    starts.zip(ends).map(|(after, through)| KeySpan { after, through }).collect()
}

/// Which of all the ranges has the key.
pub fn number(cuts: &[String], key: &str) -> usize {
    cuts.partition_point(|cut| cut.as_str() < key)
}

/// What is left of these ranges, each listed up to its page's end, once all that was listed up to `done` is handled.
/// An end of `None` is the range's own, and a `done` of `None` is everything listed.
pub fn left(listed: &[(KeySpan, Option<String>)], done: Option<&str>) -> Vec<KeySpan> {
    let rest = |(range, end): &(KeySpan, Option<String>)| {
        let listed_through = end.as_deref().or(range.through.as_deref());
        let after = match done.filter(|done| listed_through.is_none_or(|through| *done < through)) {
            Some(done) => range.after.as_deref().max(Some(done))?,
            None => end.as_deref()?,
        };
        Some(KeySpan { after: Some(after.to_owned()), through: range.through.clone() })
    };
    listed.iter().filter_map(rest).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn cuts_of(pages: usize) -> Vec<usize> {
        let mut sampler = Sampler::default();
        (1..pages).for_each(|page| sampler.add(&format!("{page:07}")));
        ends(&between(&sampler.cuts(), RANGES))
    }

    fn ends(ranges: &[KeySpan]) -> Vec<usize> {
        ranges.iter().filter_map(|range| range.through.as_ref()?.parse().ok()).collect()
    }

    #[test]
    fn a_long_listing_has_more_cuts_for_the_stop() {
        for (pages, gap) in [(23, 7), (24, 4), (48, 4), (120, 10)] {
            let mut sampler = Sampler::default();
            (1..pages).for_each(|page| sampler.add(&format!("{page:07}")));
            let ends = ends(&between(&sampler.cuts(), MAX_RANGES));
            assert_eq!((ends.len(), ends[0]), (pages / gap - 1, gap), "{pages} pages");
        }
    }

    #[test]
    fn cuts_part_a_listing_of_any_length_evenly() {
        assert_eq!([1, 2, 3, 4, 12].map(cuts_of), [vec![], vec![1], vec![1, 2], vec![1, 2], vec![4, 8]]);
        for (cut, part) in cuts_of(1_000_000).into_iter().zip(1..) {
            assert!(cut.abs_diff(part * 333_333) < 20_000, "{cut}");
        }
    }

    #[test]
    fn long_keys_give_short_cuts() {
        let mut sampler = Sampler::default();
        (0..9).for_each(|page| sampler.add(&format!("x{}{page}", "é".repeat(500))));
        assert_eq!(sampler.cuts(), [format!("x{}", "é".repeat(63))]);
    }

    #[test]
    fn pages_of_ranges_that_are_listed_side_by_side_give_even_pieces() {
        let mut sampler = Sampler::default();
        (0..96_000).for_each(|page| sampler.add(&format!("{:07}", page % 32 * 3000 + page / 32)));
        let cuts = sampler.cuts();
        assert_eq!((cuts.len(), sampler.samples.len() <= MAX_SAMPLES), (MAX_PIECES - 1, true));
        for (end, part) in ends(&pieces(&KeySpan::default(), &cuts)).into_iter().zip(1..) {
            assert!(end.abs_diff(part * 1000) < 500, "{end}");
        }
    }

    #[test]
    fn exactly_the_keys_that_were_not_handled_are_left() {
        let keys: Vec<String> = ('a'..='l').map(String::from).collect();
        let ranges = between(&["h", "", "d", "d"].map(String::from), MAX_RANGES);
        for ends in 0..4_usize.pow(3) {
            // A page ends at the range's first, second or third key, or covers all four.
            let end = |at: usize| {
                Some(ends / 4_usize.pow(at as u32) % 4).filter(|n| *n < 3).map(|n| keys[at * 4 + n].clone())
            };
            let listed: Vec<_> = ranges.iter().enumerate().map(|(at, range)| (range.clone(), end(at))).collect();
            for done in keys.iter().map(|key| Some(key.as_str())).chain([None]) {
                for (at, key) in keys.iter().enumerate() {
                    let handled = end(at / 4).is_none_or(|end| *key <= end) && done.is_none_or(|done| **key <= *done);
                    let holders = left(&listed, done).iter().filter(|range| range.holds(key)).count();
                    assert_eq!(holders, usize::from(!handled), "{key} in {listed:?} after {done:?}");
                }
            }
        }
    }
}
