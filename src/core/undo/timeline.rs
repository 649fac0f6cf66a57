//! Takes a key's live history and its records, and gives all the entries that it is known to have had.

use jiff::{SignedDuration, Timestamp};

use super::{Fate, Record};
use crate::core::history::{Entry, History};
use crate::core::lifecycle::is_shield;

/// What is known of a store's clock lags by up to this, and a store may list whole seconds.
const CLOCK_SLACK: SignedDuration = SignedDuration::from_secs(3);
/// No request of a batch lands this long after the batch was recorded.
const LONGEST_BATCH: SignedDuration = SignedDuration::from_mins(15);

#[derive(Debug)]
pub struct Item<'a> {
    pub entry: Entry,
    /// The record of its deletion; `None` while it exists.
    pub deleted: Option<&'a Record>,
    /// The records of the markers that rules have put on it.
    pub hidden: Vec<&'a Record>,
    pub is_rules_marker: bool,
}

pub struct Timeline<'a> {
    pub(super) live: &'a History,
    /// Oldest first. Of two with one time, the one that is gone is taken for the older.
    pub(super) items: Vec<Item<'a>>,
}

impl<'a> Timeline<'a> {
    /// `records` are the key's, oldest first.
    pub fn new(live: &'a History, records: &'a [Record]) -> Self {
        let item = |entry, deleted| Item { entry, deleted, hidden: Vec::new(), is_rules_marker: false };
        let sent = || records.iter().filter(|record| record.fate() != Fate::Skipped);
        let mut items: Vec<Item> = Vec::new();
        for (record, entry) in sent().filter(|it| !it.only_hides()).filter_map(|it| Some((it, it.entry()?))) {
            match items.iter_mut().find(|known| record.describes(&known.entry)) {
                _ if live.entries.iter().any(|entry| record.describes(entry)) => {}
                Some(known) if known.deleted.is_some_and(Record::is_restorable) && !record.is_restorable() => {}
                Some(known) => *known = item(entry, Some(record)),
                None => items.push(item(entry, Some(record))),
            }
        }
        items.extend(live.entries.iter().map(|entry| item(entry.clone(), None)));
        // A version that a rule hid, and that something with no record has destroyed since.
        for record in sent().filter(|record| record.only_hides() && record.fate() == Fate::Done) {
            if !items.iter().any(|known| record.describes(&known.entry)) {
                items.splice(..0, record.entry().map(|entry| item(entry, Some(record))));
            }
        }
        // A crash can leave one between a version and its marker. It is nobody's delete.
        items.retain(|item| !is_shield(&item.entry));
        items.sort_by_key(|item| item.entry.time);
        for record in sent().filter(|record| record.only_hides()) {
            let under = items.iter().position(|item| record.describes(&item.entry));
            let mut places = under.map_or(0..items.len(), |under| under + 1..items.len().min(under + 2));
            let marker = places.find(|at| is_marker_of(record, &items[*at].entry));
            marker.into_iter().for_each(|marker| items[marker].is_rules_marker = true);
            if let Some(under) = under.map(|under| &mut items[under])
                && (marker.is_some() || (under.deleted.is_some() && record.fate() == Fate::Done))
            {
                under.hidden.push(record);
            }
        }
        Self { live, items }
    }

    /// The records that tell of the key as it is now, oldest first: of what is gone, and of the markers that rules added.
    pub fn deeds(&self) -> Vec<&'a Record> {
        let deeds = self.items.iter().flat_map(|item| item.hidden.last().copied().into_iter().chain(item.deleted));
        let mut deeds: Vec<_> = deeds.collect();
        deeds.sort_by_key(|record| record.time);
        deeds.dedup();
        deeds
    }
}

fn is_marker_of(record: &Record, entry: &Entry) -> bool {
    let shifted = |time: Timestamp, by| time.checked_add(by).unwrap_or(time);
    let latest = match &record.ending {
        Some(ending) if ending.outcome == Fate::Done => shifted(ending.time, CLOCK_SLACK),
        _ => shifted(record.time, LONGEST_BATCH),
    };
    entry.is_marker() && (shifted(record.time, -CLOCK_SLACK)..=latest).contains(&entry.time)
}
