//! Says what a rule allows, straight from the documented semantics. It shares no code with the evaluator.

use jiff::{SignedDuration, Timestamp};

use super::retention::Rivals;
use super::same;
use crate::core::history::{Attributes, Entry, Versioning};
use crate::sim::rules::{Age, FILTER_TAG, Kind, Policy, Rule, SPARE_TAG, SPARED_FOLDER, Unit};
use crate::store::memory::Stored;

const DAY: i64 = 86_400;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Deed {
    /// The entry at this position goes for good.
    Remove(usize),
    /// A marker goes above the current version.
    Hide,
}

/// One key as it stands at one time.
#[derive(Clone, Copy)]
pub struct Key<'a> {
    pub name: &'a str,
    pub entries: &'a [Stored],
    pub versioning: Versioning,
    pub now: Timestamp,
    /// The copies that keep their age, each with the time of its source version.
    pub origins: &'a [(Stored, Timestamp)],
}

fn has(entry: &Entry, test: impl Fn(&Attributes) -> bool) -> bool {
    entry.attributes.as_deref().is_some_and(test)
}

pub fn is_locked(entry: &Entry, now: Timestamp) -> bool {
    has(entry, |it| it.legal_hold || it.retention.is_some_and(|retention| retention.until >= now))
}

pub fn is_old(age: Age, written: Timestamp, whole_seconds: bool, now: Timestamp) -> bool {
    match age {
        Age::Days(days) => now.as_second() / DAY > written.as_second() / DAY + days,
        Age::Seconds(seconds) => now >= written + SignedDuration::from_secs(seconds + i64::from(whole_seconds)),
        Age::Date(date) => now >= date,
        Age::Any => true,
    }
}

impl Key<'_> {
    /// When the entry's age begins, and whether that is known only to the second.
    pub(super) fn born(&self, at: usize) -> (Timestamp, bool) {
        let stored = &self.entries[at];
        let origin = self.origins.iter().find(|(copy, time)| same(copy, stored) && *time <= stored.entry.time);
        origin.map_or((stored.entry.time, stored.entry.whole_seconds), |(_, time)| (*time, false))
    }

    pub(super) fn is_spared(&self, policy: &Policy) -> bool {
        (policy.spares_folder && self.name.starts_with(SPARED_FOLDER))
            || (policy.spares_tag && self.entries.iter().any(|it| has(&it.entry, |it| it.tags.contains_key(SPARE_TAG))))
    }

    pub(super) fn matches(&self, rule: &Rule, entry: &Entry) -> bool {
        self.name.starts_with(rule.prefix)
            && (!rule.tagged || has(entry, |it| it.tags.contains_key(FILTER_TAG)))
            && rule.larger_than.is_none_or(|bound| entry.size > bound)
    }

    /// `bucket` has the states of all keys, for the rules that compare them.
    pub fn allows(&self, policy: &Policy, rule: &Rule, deed: Deed, bucket: &[Key]) -> bool {
        let rivals = Rivals { policy, rule, bucket };
        let Some(top_at) = self.entries.len().checked_sub(1).filter(|_| !self.is_spared(policy)) else { return false };
        let entry = |at: usize| &self.entries[at].entry;
        let aged = |at: usize| is_old(rule.age, self.born(at).0, self.born(at).1, self.now);
        let owed = |at: usize| !entry(at).is_marker() && has(entry(at), |it| it.replication_owed);
        let free = |at: usize| !is_locked(entry(at), self.now) && !owed(at);
        let (top, top_is_due) = (entry(top_at), self.matches(rule, entry(top_at)) && aged(top_at));
        let lone_marker = top_at == 0 && top.is_marker();
        let expires = match (self.versioning, deed) {
            _ if top.is_marker() => false,
            (Versioning::Unversioned, Deed::Remove(at)) => at == top_at && free(at),
            (Versioning::Suspended, Deed::Remove(at)) => entry(at).is_null() && free(at),
            (Versioning::Enabled | Versioning::Suspended, Deed::Hide) => !owed(top_at),
            _ => false,
        };
        match (rule.kind, deed) {
            (Kind::SizeLimit { .. } | Kind::Thinning(..), _) if self.name.ends_with('/') => false,
            (Kind::SizeLimit { bytes }, Deed::Remove(at)) => {
                let goes = |at: usize| rivals.is_oversize(bytes, self, at) && aged(at) && free(at);
                let goes_whole = || goes(top_at) && (0..top_at).all(|at| entry(at).is_marker() || goes(at));
                (at < top_at && goes(at)) || goes_whole()
            }
            (Kind::Thinning(Unit::Objects, keep), _) => expires && rivals.thins_object(keep, self),
            (Kind::Thinning(Unit::Folders, keep), _) => expires && rivals.thins_folder(keep, self),
            (Kind::Thinning(Unit::Versions, keep), Deed::Remove(at)) => {
                at < top_at && free(at) && rivals.thins_version(keep, self, at)
            }
            (Kind::Current { .. } | Kind::AllVersions | Kind::LoneMarker, Deed::Remove(_)) if lone_marker => {
                top_is_due && !matches!(rule.age, Age::Date(_))
            }
            (Kind::Current { keep_newest }, _) => {
                expires && top_is_due && (keep_newest == 0 || rivals.newer_than(self.born(top_at).0) >= keep_newest)
            }
            (Kind::AllVersions | Kind::UnderMarker, Deed::Remove(_)) => {
                top.is_marker() == (rule.kind == Kind::UnderMarker) && top_is_due && (0..=top_at).all(free)
            }
            (Kind::Noncurrent { keep }, Deed::Remove(at)) => {
                at + keep < top_at && self.matches(rule, entry(at)) && aged(at) && aged(at + 1) && free(at)
            }
            _ => false,
        }
    }

    pub fn deeds(&self) -> impl Iterator<Item = Deed> + use<> {
        (0..self.entries.len()).map(Deed::Remove).chain([Deed::Hide])
    }
}

pub fn allows_abort(policy: &Policy, key: &str, initiated: Timestamp, now: Timestamp) -> bool {
    let applies = |rule: &Rule| rule.kind == Kind::Uploads && key.starts_with(rule.prefix);
    !(policy.spares_folder && key.starts_with(SPARED_FOLDER))
        && policy.acting().any(|rule| applies(rule) && is_old(rule.age, initiated, false, now))
}
