//! Pure: chooses whole buckets to move so that pools end up about equally full, moving few bytes.
//!
//! Each pool has a band around the overall used/capacity. A plan is judged first by the bytes that it leaves outside
//! the bands, then by the bytes that it moves. The exact problem is bin packing, so this is greedy with a local search.

use std::cmp::Reverse;
use std::collections::BTreeSet;

pub const MAX_MOVES: usize = 100;
const MAX_REFINEMENTS: usize = 4 * MAX_MOVES;

#[derive(Clone, Debug)]
pub struct Pool {
    pub capacity: u64,
    pub buckets: Vec<Bucket>,
}

#[derive(Clone, Debug)]
pub struct Bucket {
    pub name: String,
    pub bytes: u64,
    pub movable: bool,
}

impl Pool {
    pub fn used(&self) -> u64 {
        self.buckets.iter().fold(0, |sum, bucket| sum.saturating_add(bucket.bytes))
    }
}

/// `from` and `to` are indices into the pools.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Move<'a> {
    pub bucket: &'a str,
    pub bytes: u64,
    pub from: usize,
    pub to: usize,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Plan<'a> {
    pub moves: Vec<Move<'a>>,
    /// Each pool's bytes after the moves.
    pub used: Vec<u64>,
    pub within_tolerance: bool,
    /// Buckets, with their pool, that have a namesake on every pool that could take them.
    pub name_taken: Vec<(usize, &'a str)>,
}

#[derive(Clone, Copy)]
struct Band {
    low: u64,
    even: u64,
    high: u64,
}

impl Band {
    fn outside(self, used: u64) -> i128 {
        i128::from(self.low.saturating_sub(used).max(used.saturating_sub(self.high)))
    }
}

fn bands(pools: &[Pool], tolerance_percent: u32) -> Vec<Band> {
    let total = |of: fn(&Pool) -> u64| u128::from(pools.iter().map(of).fold(0, u64::saturating_add));
    let used = total(Pool::used);
    let capacity = pools.iter().map(|pool| u128::from(pool.capacity)).sum::<u128>().max(1);
    let narrow = |bytes: u128| u64::try_from(bytes).unwrap_or(u64::MAX);
    let band = |pool: &Pool| {
        let share = u128::from(pool.capacity) * used;
        let (even, slack) =
            (narrow(share / capacity), narrow(u128::from(pool.capacity) * u128::from(tolerance_percent) / 100));
        Band { low: even.saturating_sub(slack), even, high: narrow(share.div_ceil(capacity)).saturating_add(slack) }
    };
    pools.iter().map(band).collect()
}

/// Buckets go only from pools above the overall level to pools below it, and never fill one past its band or capacity.
pub fn plan(pools: &[Pool], tolerance_percent: u32) -> Plan<'_> {
    let bands = bands(pools, tolerance_percent);
    let start = Draft {
        pools,
        bands: &bands,
        used: pools.iter().map(Pool::used).collect(),
        moves: Vec::new(),
        taken: BTreeSet::new(),
    };
    let takers: Vec<_> = (0..pools.len()).filter(|pool| start.used[*pool] < bands[*pool].even).collect();
    let names: BTreeSet<_> =
        takers.iter().flat_map(|to| pools[*to].buckets.iter().map(|bucket| (*to, bucket.name.as_str()))).collect();

    let (mut options, mut name_taken) = (Vec::new(), Vec::new());
    for (from, pool) in pools.iter().enumerate().filter(|(from, _)| start.used[*from] > bands[*from].even) {
        for Bucket { name, bytes, .. } in pool.buckets.iter().filter(|bucket| bucket.movable && bucket.bytes > 0) {
            let before = options.len();
            let free = takers.iter().filter(|to| !names.contains(&(**to, name.as_str())));
            options.extend(free.map(|to| Move { bucket: name, bytes: *bytes, from, to: *to }));
            if options.len() == before && !takers.is_empty() {
                name_taken.push((from, name.as_str()));
            }
        }
    }

    // Thrift can spend every move on small buckets, and haste can overshoot, so both are tried.
    let [thrifty, hasty] = [true, false].map(|thrifty| start.clone().search(&options, thrifty));
    let mut best = std::cmp::min_by_key(thrifty, hasty, |draft| (draft.score(), draft.moves.len()));
    best.moves.sort_by_key(|one| (Reverse(one.bytes), one.from, one.bucket));
    Plan { within_tolerance: best.score().0 == 0, moves: best.moves, used: best.used, name_taken }
}

#[derive(Clone)]
struct Draft<'a, 'b> {
    pools: &'a [Pool],
    bands: &'b [Band],
    used: Vec<u64>,
    moves: Vec<Move<'a>>,
    /// Each move's bucket name, on both of its pools.
    taken: BTreeSet<(usize, &'a str)>,
}

impl<'a> Draft<'a, '_> {
    /// The bytes outside the bands, and the bytes moved.
    fn score(&self) -> (i128, i128) {
        let outside = self.bands.iter().zip(&self.used).map(|(band, used)| band.outside(*used)).sum();
        (outside, self.moves.iter().map(|one| i128::from(one.bytes)).sum())
    }

    /// How many bytes the move would bring inside the bands; `None` if it is not allowed or does not help.
    fn gain(&self, one: &Move) -> Option<i128> {
        let (from, to) = (self.bands[one.from], self.bands[one.to]);
        let (left, filled) = (self.used[one.from].checked_sub(one.bytes)?, self.used[one.to].checked_add(one.bytes)?);
        let gain =
            from.outside(self.used[one.from]) + to.outside(self.used[one.to]) - from.outside(left) - to.outside(filled);
        let fits = gain > 0 && filled <= to.high.min(self.pools[one.to].capacity);
        (fits && !self.taken.contains(&(one.from, one.bucket)) && !self.taken.contains(&(one.to, one.bucket)))
            .then_some(gain)
    }

    fn add(&mut self, one: Move<'a>) {
        self.used[one.from] -= one.bytes;
        self.used[one.to] += one.bytes;
        self.taken.extend([(one.from, one.bucket), (one.to, one.bucket)]);
        self.moves.push(one);
    }

    fn without(&self, index: usize) -> Self {
        let mut rest = self.clone();
        let one = rest.moves.remove(index);
        rest.used[one.from] += one.bytes;
        rest.used[one.to] -= one.bytes;
        rest.taken.retain(|(pool, name)| *name != one.bucket || ![one.from, one.to].contains(pool));
        rest
    }

    /// The move that gains most for each byte if `thrifty`, and otherwise most in all.
    fn best(&self, options: &[Move<'a>], thrifty: bool) -> Option<Move<'a>> {
        const PRECISION: i128 = 1 << 20;
        let rank = |(one, gain): &(&Move, i128)| {
            let for_each_byte = if thrifty { gain * PRECISION / i128::from(one.bytes) } else { 0 };
            (Reverse(for_each_byte), Reverse(*gain), one.bytes)
        };
        options.iter().filter_map(|one| Some((one, self.gain(one)?))).min_by_key(rank).map(|(one, _)| *one)
    }

    fn search(mut self, options: &[Move<'a>], thrifty: bool) -> Self {
        for _ in 0..MAX_REFINEMENTS {
            while let Some(one) = self.best(options, thrifty).filter(|_| self.moves.len() < MAX_MOVES) {
                self.add(one);
            }
            // Drops one move, or puts a better one in its place.
            let mut changed = (0..self.moves.len()).map(|index| {
                let mut rest = self.without(index);
                if rest.score() > self.score()
                    && let Some(one) = rest.best(options, false)
                {
                    rest.add(one);
                }
                rest
            });
            match changed.find(|changed| changed.score() < self.score()) {
                Some(better) => self = better,
                None => break,
            }
        }
        self
    }
}

#[cfg(test)]
mod tests;
