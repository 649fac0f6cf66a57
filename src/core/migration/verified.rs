//! Cutover's record of the source entries whose copies it verified, small enough for one bucket tag.
//!
//! It holds their number, the newest one's time and a sketch of the set. The same record made of the source later
//! shows whether the entries up to that time are still exactly those and, if a few differ, which.
//! The sketch is an invertible Bloom lookup table.

use std::fmt;

use base64::prelude::{BASE64_STANDARD, Engine};
use jiff::Timestamp;
use sha2::{Digest, Sha256};

use super::stamp::Fingerprint;
use crate::core::history::Entry;

const ROWS: usize = 4;
const COLUMNS: usize = 7;
const CELL_BYTES: usize = 6;
/// Of an item's 48 bits, these are a checksum of the rest.
const CHECK_BITS: u32 = 12;

/// Stands for one source entry in a sketch.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Item(u64);

impl Item {
    pub fn of(key: &str, entry: &Entry) -> Self {
        let bytes = Fingerprint::of(key, entry).0.last_chunk().copied().unwrap_or_default();
        Self::named(u64::from_be_bytes(bytes) >> (64 - 8 * CELL_BYTES as u32 + CHECK_BITS))
    }

    /// Stands for a key as a whole.
    pub fn of_key(key: &str) -> Self {
        Self::of(key, &Entry::default())
    }

    fn named(name: u64) -> Self {
        let hash = Self::hash(name);
        Self(name << CHECK_BITS | u64::from(u16::from_be_bytes([hash[ROWS], hash[ROWS + 1]]) >> (16 - CHECK_BITS)))
    }

    fn hash(name: u64) -> [u8; 32] {
        Sha256::digest(name.to_be_bytes()).into()
    }

    /// Its cell in each row.
    fn cells(self) -> [usize; ROWS] {
        let hash = Self::hash(self.0 >> CHECK_BITS);
        std::array::from_fn(|row| row * COLUMNS + usize::from(hash[row]) % COLUMNS)
    }
}

impl fmt::Display for Item {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{:012x}", self.0)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct CutoverRecord {
    pub entries: i64,
    /// In whole milliseconds, rounded up.
    newest: i64,
    /// Each is the XOR of the items that fall in it.
    cells: [u64; ROWS * COLUMNS],
}

impl CutoverRecord {
    pub fn add(&mut self, key: &str, entry: &Entry) {
        self.add_item(Item::of(key, entry), entry.time);
    }

    /// The same for an entry of which only this much is at hand.
    pub fn add_item(&mut self, item: Item, time: Timestamp) {
        self.entries += 1;
        self.reach(&Entry { time, ..Entry::default() });
        self.toggle(item);
    }

    /// For an entry that Cutover has seen, with or without a copy: it is no late write.
    pub fn reach(&mut self, entry: &Entry) {
        let rounding = i64::from(entry.time.subsec_nanosecond() % 1_000_000 > 0);
        self.newest = self.newest.max(entry.time.as_millisecond() + rounding);
    }

    pub fn remove(&mut self, item: Item) {
        self.entries -= 1;
        self.toggle(item);
    }

    /// The two sets must share no entry.
    pub fn join(&mut self, other: &Self) {
        self.entries += other.entries;
        self.newest = self.newest.max(other.newest);
        self.cells.iter_mut().zip(other.cells).for_each(|(cell, more)| *cell ^= more);
    }

    fn toggle(&mut self, item: Item) {
        item.cells().into_iter().for_each(|at| self.cells[at] ^= item.0);
    }

    /// No later entry is in the set.
    pub fn newest(&self) -> Timestamp {
        Timestamp::from_millisecond(self.newest).unwrap_or(Timestamp::MIN)
    }

    /// The items that are in one set and not in the other. `None` if they are too many to tell: about ten can be.
    pub fn difference(&self, other: &Self) -> Option<Vec<Item>> {
        let mut rest = self.clone();
        rest.join(other);
        let mut items = Vec::new();
        while items.len() < rest.cells.len() {
            let is_alone = |(at, item): &(usize, Item)| {
                item.0 != 0 && *item == Item::named(item.0 >> CHECK_BITS) && item.cells().contains(at)
            };
            let Some((_, item)) = rest.cells.into_iter().map(Item).enumerate().find(is_alone) else { break };
            rest.toggle(item);
            items.push(item);
        }
        let adds_up = items.len() as u64 >= self.entries.abs_diff(other.entries);
        (adds_up && rest.cells.iter().all(|cell| *cell == 0)).then_some(items)
    }

    pub fn parse(text: &str) -> Option<Self> {
        let ["v1", entries, newest, sketch] = text.split(':').collect::<Vec<_>>()[..] else { return None };
        let bytes = BASE64_STANDARD.decode(sketch).ok().filter(|bytes| bytes.len() == ROWS * COLUMNS * CELL_BYTES)?;
        let cell =
            |at: usize| bytes[at * CELL_BYTES..][..CELL_BYTES].iter().fold(0, |sum, byte| sum << 8 | u64::from(*byte));
        Some(Self { entries: entries.parse().ok()?, newest: newest.parse().ok()?, cells: std::array::from_fn(cell) })
    }
}

impl fmt::Display for CutoverRecord {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let bytes: Vec<u8> = self.cells.iter().flat_map(|cell| cell.to_be_bytes()[8 - CELL_BYTES..].to_vec()).collect();
        write!(out, "v1:{}:{}:{}", self.entries, self.newest, BASE64_STANDARD.encode(bytes))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn entry(number: i64) -> Entry {
        Entry { id: number.to_string(), time: Timestamp::from_second(number).unwrap(), ..Entry::default() }
    }

    fn set(numbers: impl IntoIterator<Item = i64>) -> CutoverRecord {
        let mut set = CutoverRecord::default();
        numbers.into_iter().for_each(|number| set.add("key", &entry(number)));
        set
    }

    #[test]
    fn a_few_differences_are_named_and_many_never_pass_for_few() {
        let (all, mut named) = (set(0..300), 0);
        assert_eq!(all.difference(&set((0..300).rev())), Some(vec![]));
        for start in 0..100 {
            let changed = set((0..300).filter(|number| !(start..start + 3).contains(number)).chain([1000 + start]));
            let Some(items) = all.difference(&changed) else { continue };
            let expected = [start, start + 1, start + 2, 1000 + start].map(|number| Item::of("key", &entry(number)));
            assert!(items.len() == 4 && expected.iter().all(|item| items.contains(item)), "{start}");
            named += 1;
        }
        assert!(named >= 98, "{named}");
        assert!((0..100).all(|start| all.difference(&set(start + 40..start + 340)).is_none()));
    }

    #[test]
    fn it_is_a_stored_format_that_fits_a_tag() {
        let text = set([7]).to_string();
        assert_eq!((&text[..10], Item::of("key", &entry(7)).to_string().as_str()), ("v1:1:7000:", "e81736b4e1e2"));
        assert_eq!(CutoverRecord::parse(&text), Some(set([7])));
        let largest = CutoverRecord { entries: 99_999_999_999, ..set([4_000_000_000]) };
        assert!(largest.to_string().len() <= 256);
        assert_eq!([CutoverRecord::parse(&text[..100]), CutoverRecord::parse("v1:1:2:")], [None, None]);
    }
}
