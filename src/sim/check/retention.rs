//! The oracle for the rules that compare keys: `keepNewestObjects`, `thinning` and `sizeLimit`.
//!
//! `bucket` has every state that a key may have been seen in. More states only ever allow more.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;

use super::oracle::{Key, is_old};
use crate::sim::rules::{Keep, Policy, Rule};

pub struct Rivals<'a> {
    pub policy: &'a Policy,
    pub rule: &'a Rule,
    pub bucket: &'a [Key<'a>],
}

/// When it was first written, and whether that is known only to the second.
type Born = (Timestamp, bool);

pub fn folder_of<'k>(rule: &Rule, name: &'k str) -> Option<&'k str> {
    let (first, _) = name.strip_prefix(rule.prefix)?.split_once('/')?;
    Some(&name[..rule.prefix.len() + first.len()])
}

fn is_kept(keep: Keep, own: Timestamp, others: &[Timestamp]) -> bool {
    let newer: Vec<_> = others.iter().filter(|time| **time > own).collect();
    let is_oldest = others.iter().all(|time| *time >= own);
    let by_period = |(count, seconds): (usize, i64)| {
        let taken: BTreeSet<_> = newer.iter().map(|time| time.as_second() / seconds).collect();
        taken.len() < count && (is_oldest || !taken.contains(&(own.as_second() / seconds)))
    };
    newer.len() < keep.last || [(keep.hourly, 3600), (keep.daily, 86_400)].into_iter().any(by_period)
}

impl Rivals<'_> {
    fn counts(&self, key: &Key, at: usize) -> bool {
        let entry = &key.entries[at].entry;
        !entry.is_marker() && key.matches(self.rule, entry) && !key.is_spared(self.policy)
    }

    fn current(&self, key: &Key) -> Option<Born> {
        key.entries.len().checked_sub(1).filter(|top| self.counts(key, *top)).map(|top| key.born(top))
    }

    fn files(&self) -> impl Iterator<Item = &Key<'_>> {
        self.bucket.iter().filter(|key| !key.name.ends_with('/'))
    }

    /// How many keys have a current version that is newer than `time`.
    pub fn newer_than(&self, time: Timestamp) -> usize {
        let newer = self.bucket.iter().filter(|key| self.current(key).is_some_and(|(own, _)| own > time));
        newer.map(|key| key.name).collect::<BTreeSet<_>>().len()
    }

    fn is_thinned(&self, keep: Keep, own: Born, others: impl Iterator<Item = Born>, now: Timestamp) -> bool {
        let is_settled = |(time, whole_seconds): &Born| is_old(self.rule.age, *time, *whole_seconds, now);
        let others: Vec<_> = others.filter(is_settled).map(|(time, _)| time).collect();
        is_settled(&own) && !is_kept(keep, own.0, &others)
    }

    pub fn thins_object(&self, keep: Keep, key: &Key) -> bool {
        let others = self.files().filter_map(|other| self.current(other));
        self.current(key).is_some_and(|own| self.is_thinned(keep, own, others, key.now))
    }

    pub fn thins_version(&self, keep: Keep, key: &Key, at: usize) -> bool {
        let others = (0..key.entries.len()).filter(|other| self.counts(key, *other)).map(|other| key.born(other));
        // It was not the oldest when it was judged, if another rule has just taken an older one.
        let lately = self.bucket.iter().filter(|state| state.name == key.name);
        let older = lately.flat_map(|state| (0..state.entries.len()).map(move |other| (state, other)));
        let older = older.filter(|(state, other)| self.counts(state, *other)).map(|(state, other)| state.born(other));
        let others = others.chain(older.filter(|born| born.0 < key.born(at).0));
        self.counts(key, at) && self.is_thinned(keep, key.born(at), others, key.now)
    }

    /// The objects that can have been the newest of a folder that nothing spared.
    fn newest_in(&self, folder: &str) -> Vec<(Born, &str)> {
        let mut states = BTreeMap::<_, Vec<_>>::new();
        for key in self.files().filter(|key| folder_of(self.rule, key.name) == Some(folder)) {
            let is_absent = key.entries.last().is_none_or(|top| top.entry.is_marker());
            let state = self.current(key).map(|born| (born, key.name));
            states.entry(key.name).or_default().extend((is_absent || state.is_some()).then_some(state));
        }
        let can_lead = |it: &(Born, &str)| states.values().all(|states| states.iter().any(|other| *other <= Some(*it)));
        states.values().flatten().flatten().copied().filter(can_lead).collect()
    }

    /// A folder's newest object goes only after the others.
    pub fn thins_folder(&self, keep: Keep, key: &Key) -> bool {
        let (Some(folder), Some(own)) = (folder_of(self.rule, key.name), self.current(key)) else { return false };
        let folders: BTreeSet<_> = self.files().filter_map(|other| folder_of(self.rule, other.name)).collect();
        let others = || folders.iter().filter(|it| **it != folder).flat_map(|it| self.newest_in(it)).map(|it| it.0);
        let siblings =
            || self.files().filter(|it| it.name != key.name && folder_of(self.rule, it.name) == Some(folder));
        let is_alone = siblings().all(|one| siblings().any(|it| it.name == one.name && self.current(it).is_none()));
        self.newest_in(folder).into_iter().any(|newest| {
            let may_go = newest > (own, key.name) || (newest == (own, key.name) && is_alone);
            may_go && self.is_thinned(keep, newest.0, others(), key.now)
        })
    }

    /// Whether the version and the newer ones, of which there must be one, are over the limit together.
    pub fn is_oversize(&self, limit: u64, key: &Key, at: usize) -> bool {
        let (own, mut newer) = (&key.entries[at].entry, BTreeSet::new());
        for other in self.files() {
            let own_at = other.entries.iter().position(|it| other.name == key.name && it.entry.id == own.id);
            for (index, stored) in other.entries.iter().enumerate().filter(|(index, _)| self.counts(other, *index)) {
                if (other.born(index).0, other.name, Some(index)) > (key.born(at).0, key.name, own_at) {
                    let entry = &stored.entry;
                    newer.insert((other.name, &entry.id, entry.time, &entry.etag, entry.size));
                }
            }
        }
        self.counts(key, at) && !newer.is_empty() && newer.iter().map(|it| it.4).sum::<u64>() + own.size > limit
    }
}
