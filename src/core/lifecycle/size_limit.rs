//! `sizeLimit`: takes the histories under a rule's prefix, and gives the newest version that does not fit.
//!
//! A version does not fit if it and the versions newer than it are over the limit together. So one that a listing
//! misses can only make the rule keep more, and deleting what does not fit never moves the cut.
//!
//! Versions are summed in a bounded number of bins. Any one listing gives a cut that takes too little rather than too
//! much, and another, which spends its bins on the one that the limit fell in, gives a closer one.

use std::collections::BTreeMap;

use jiff::Timestamp;

use super::clause::Retain;
use super::{Policy, RuleAction, Verdict};
use crate::core::history::History;

const MAX_BINS: usize = 16_384;
/// Each listing narrows the cut down to one in some thousands of bins.
const MAX_LISTINGS: usize = 4;

/// A version's place among all that match: oldest first, then by key, then as in its history.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Place {
    time: Timestamp,
    key: String,
    position: usize,
    id: String,
}

/// What a listing showed of one rule's versions.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    /// The size of all that match and are not excluded.
    pub bytes: u64,
    /// This version and those before it do not fit.
    cut: Option<Place>,
    /// It stays even if it is over the limit alone, so that the rule never leaves nothing.
    newest: Option<Place>,
}

impl Usage {
    /// If the version does not fit: a time by which that was so. `time` is its first write.
    pub(super) fn over_since(&self, history: &History, index: usize, time: Timestamp) -> Option<Timestamp> {
        let (cut, newest) = self.cut.as_ref().zip(self.newest.as_ref())?;
        let is_over = if (time, &history.key) == (cut.time, &cut.key) {
            // Positions shift as versions go, so the cut's is looked up afresh.
            let at = history.entries.iter().position(|entry| entry.id == cut.id);
            at.is_some_and(|at| index < at || (index == at && cut != newest))
        } else {
            (time, &history.key) < (cut.time, &cut.key)
        };
        is_over.then_some(newest.time)
    }
}

/// Versions that are next to each other.
#[derive(Debug)]
struct Bin {
    first: Place,
    bytes: u64,
    is_single: bool,
}

impl Bin {
    fn absorb(&mut self, other: Self) {
        self.bytes = self.bytes.saturating_add(other.bytes);
        self.is_single = false;
        if other.first < self.first {
            self.first = other.first;
        }
    }
}

/// The bins of the versions before and after the focus.
const BEFORE: u128 = u128::MIN;
const AFTER: u128 = u128::MAX;

/// One listing. Takes histories in key order, each once.
pub struct Gauge<'a> {
    policy: &'a Policy,
    rule: &'a RuleAction,
    limit: u64,
    /// The store's time before the first listing. Later writes do not count, so all that does was there at one moment,
    /// and an object that is renamed meanwhile is not counted twice.
    began: Timestamp,
    listings: usize,
    max_bins: usize,
    /// From where and up to where versions are told apart.
    focus: (Option<Place>, Option<Place>),
    /// By a version's time and then its number in the listing, with the lowest `coarseness` bits cleared.
    bins: BTreeMap<u128, Bin>,
    coarseness: u32,
    counted: u64,
    usage: Usage,
}

pub enum Reading<'a> {
    Final(Usage),
    /// Another listing would give a closer cut.
    Again(Box<Gauge<'a>>),
}

impl<'a> Gauge<'a> {
    /// `None` unless the rule is a size limit.
    pub fn new(policy: &'a Policy, rule: &'a RuleAction, began: Timestamp) -> Option<Self> {
        let Some(Retain::Bytes(limit)) = rule.retain else { return None };
        Some(Self {
            policy,
            rule,
            limit,
            began,
            listings: 1,
            max_bins: MAX_BINS,
            focus: (None, None),
            bins: BTreeMap::new(),
            coarseness: 0,
            counted: 0,
            usage: Usage::default(),
        })
    }

    #[cfg(test)]
    pub(super) fn with_bins(self, max_bins: usize) -> Self {
        Self { max_bins, ..self }
    }

    /// The entries whose attributes should be read before `add`.
    pub fn unread(&self, history: &History) -> Vec<usize> {
        self.policy.unread_to_rank(self.rule, history, 0..history.entries.len())
    }

    /// `others` is the verdict of the policy's other rules. What they are about to delete needs no room.
    pub fn add(&mut self, history: &History, others: &Verdict) {
        if !self.policy.ranks(history) {
            return;
        }
        let mut is_leaving = vec![false; history.entries.len()];
        others.actions.iter().for_each(|action| is_leaving[action.removed()].fill(true));
        for (position, entry) in history.entries.iter().enumerate() {
            let Some(written) = self.policy.rank_of(self.rule, &history.key, entry) else { continue };
            self.usage.bytes = self.usage.bytes.saturating_add(entry.size);
            if !is_leaving[position] && entry.written_by() <= self.began {
                let place = Place { time: written.listed, key: history.key.clone(), position, id: entry.id.clone() };
                self.count(place, entry.size);
            }
        }
    }

    fn count(&mut self, place: Place, bytes: u64) {
        // An empty folder or `_SUCCESS` file must not pass for the one version that always stays.
        if bytes > 0 && self.usage.newest.as_ref().is_none_or(|newest| *newest < place) {
            self.usage.newest = Some(place.clone());
        }
        self.counted += 1;
        let slot = match &self.focus {
            (Some(from), _) if place < *from => BEFORE,
            (_, Some(until)) if place >= *until => AFTER,
            // Times have 70 bits, which leaves 56 for the number, and the top two to keep clear of the outer bins.
            _ => {
                let time = place.time.as_nanosecond().abs_diff(Timestamp::MIN.as_nanosecond());
                (1 << 126) | (time << 56) | u128::from(self.counted)
            }
        };
        self.put(slot, Bin { first: place, bytes, is_single: true });
        if self.bins.len() > self.max_bins {
            self.coarsen();
        }
    }

    fn put(&mut self, slot: u128, bin: Bin) {
        let slot = if slot == AFTER { slot } else { slot >> self.coarseness << self.coarseness };
        match self.bins.get_mut(&slot) {
            Some(known) => known.absorb(bin),
            None => drop(self.bins.insert(slot, bin)),
        }
    }

    /// Clears as few bits as it takes to merge half of the bins with a neighbour.
    fn coarsen(&mut self) {
        let neighbours = self.bins.keys().zip(self.bins.keys().skip(1));
        let mut bits: Vec<_> = neighbours.map(|(one, next)| u128::BITS - (one ^ next).leading_zeros()).collect();
        bits.sort_unstable();
        self.coarseness = bits[bits.len() / 2];
        for (slot, bin) in std::mem::take(&mut self.bins) {
            self.put(slot, bin);
        }
    }

    /// For a listing that is complete.
    pub fn finish(mut self) -> Reading<'a> {
        let (mut bytes, mut until) = (0_u64, None);
        while let Some((slot, bin)) = self.bins.pop_last() {
            bytes = bytes.saturating_add(bin.bytes);
            if bytes <= self.limit {
                until = Some(bin.first);
                continue;
            }
            // Outside the focus, the bucket has changed since the last listing, and would again before the next.
            if bin.is_single || [BEFORE, AFTER].contains(&slot) || self.listings == MAX_LISTINGS {
                self.usage.cut = Some(bin.first);
                break;
            }
            let (listings, focus) = (self.listings + 1, (Some(bin.first), until));
            let (bins, usage) = Default::default();
            return Reading::Again(Box::new(Self { listings, focus, bins, coarseness: 0, counted: 0, usage, ..self }));
        }
        Reading::Final(self.usage)
    }
}
