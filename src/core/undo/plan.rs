//! Takes a key's timeline, and gives the steps that undo what rules did to it, or that put it back as it was at a time.

use jiff::Timestamp;

use super::timeline::Item;
use super::{ArchivedCopy, Fate, Record, Timeline};
use crate::core::history::{Entry, EntryKind, History, Versioning};
use crate::core::lifecycle::is_shield;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Plan {
    steps: Vec<Step>,
    pub left: Vec<(Entry, Left)>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Step {
    Add(Addition),
    /// A marker that a rule added. Its id is never `null`, which a write could take.
    RemoveMarker(Entry),
    /// Above this version, in a versioned bucket.
    AddMarker(Entry),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Addition {
    pub version: Entry,
    /// `None` if the bucket still has the version.
    pub copy: Option<ArchivedCopy>,
    /// With its old id and time, and so under all that is newer. Else it goes on top.
    pub in_place: bool,
    /// No answer to the rule's delete was recorded, so a client may have deleted it.
    pub is_unconfirmed: bool,
}

/// Why a version is not brought back.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::IntoStaticStr, thiserror::Error)]
pub enum Left {
    #[error("the archive has no copy of it")]
    NotArchived,
    #[error("a client has written or deleted the key since; --overwrite covers that")]
    Newer,
    #[error("the key can hold one version, and gets a newer one")]
    NoRoom,
    #[error("versioning is off for this key, so a write would destroy what it holds")]
    Unversioned,
}

impl Plan {
    /// In the order to take them. Only a timeline can make any.
    pub fn steps(&self) -> &[Step] {
        &self.steps
    }

    /// The history that is left if every step succeeds at `now`.
    pub fn applied_to(&self, live: &History, now: Timestamp) -> History {
        let mut after = live.clone();
        for step in &self.steps {
            match step {
                Step::Add(Addition { version, in_place: true, .. }) => {
                    let at = after.entries.partition_point(|entry| entry.time <= version.time);
                    after.entries.insert(at, version.clone());
                }
                Step::Add(Addition { version, .. }) => {
                    after.entries.retain(|entry| live.versioning == Versioning::Enabled || !entry.is_null());
                    after.entries.push(Entry { id: format!("new-{}", version.id), time: now, ..version.clone() });
                }
                Step::RemoveMarker(marker) => after.entries.retain(|entry| entry.id != marker.id),
                Step::AddMarker(_) => {
                    after.entries.push(Entry { kind: EntryKind::Marker, time: now, ..Entry::default() });
                }
            }
        }
        after
    }

    fn add(&mut self, item: &Item<'_>, in_place: bool) {
        let copy = item.deleted.and_then(|record| record.copy.clone());
        let is_unconfirmed = item.deleted.is_some_and(|record| record.fate() != Fate::Done);
        self.steps.push(Step::Add(Addition { version: item.entry.clone(), copy, in_place, is_unconfirmed }));
    }

    fn leave(&mut self, item: &Item<'_>, why: Left) {
        self.left.push((item.entry.clone(), why));
    }
}

impl Item<'_> {
    fn can_be_read(&self) -> bool {
        self.deleted.is_none_or(Record::is_restorable)
    }

    /// Whether it is a client's doing that an older version must not cover.
    fn is_in_the_way(&self) -> bool {
        if self.entry.is_marker() { !self.is_rules_marker } else { self.deleted.is_none() }
    }
}

fn has_same_bytes(one: &Entry, other: &Entry) -> bool {
    !one.is_marker() && (one.kind, one.size, &one.etag) == (other.kind, other.size, &other.etag)
}

/// False unless the attributes of both have been read.
fn reads_the_same(one: &Entry, other: &Entry) -> bool {
    let both = one.attributes.as_ref().zip(other.attributes.as_ref());
    has_same_bytes(one, other)
        && both.is_some_and(|(a, b)| (&a.headers, &a.metadata, &a.tags) == (&b.headers, &b.metadata, &b.tags))
}

impl Timeline<'_> {
    /// Undoes the deeds whose records are chosen. `keeps_identity`: the store can put a version under newer ones.
    pub fn undo(&self, is_chosen: impl Fn(&Record) -> bool, keeps_identity: bool, overwrite: bool) -> Plan {
        let is_wanted = |item: &Item| item.deleted.iter().chain(&item.hidden).any(|record| is_chosen(record));
        let wanted =
            (0..self.items.len()).filter(|at| !self.items[*at].entry.is_marker() && is_wanted(&self.items[*at]));
        let (wanted, lost): (Vec<_>, Vec<_>) = wanted.partition(|at| self.items[*at].can_be_read());
        let mut plan = Plan::default();
        self.not_yet_back(&lost).into_iter().for_each(|at| plan.leave(&self.items[at], Left::NotArchived));
        let Some(&newest) = wanted.last() else { return plan };

        let is_versioned = self.live.versioning == Versioning::Enabled;
        let missing = self.not_yet_back(&wanted);
        let has_free_id = |at: &usize| match &self.items[*at].entry {
            entry if entry.is_null() => self.live.entry(&entry.id).is_none(),
            entry => uuid::Uuid::try_parse(&entry.id).is_ok_and(|id| id.to_string() == entry.id),
        };
        let mut may_place = keeps_identity && is_versioned && missing.iter().all(has_free_id);
        for &at in &missing {
            let (item, mut obstacles) = (&self.items[at], self.items[at + 1..].iter().filter(|it| it.is_in_the_way()));
            let is_clear = obstacles.clone().next().is_none();
            if may_place && (is_clear || obstacles.any(|it| it.deleted.is_none())) {
                plan.add(item, true);
            } else if !is_versioned && at != newest {
                plan.leave(item, Left::NoRoom);
            } else if is_clear && !is_versioned && !overwrite && self.live.versions().any(Entry::is_null) {
                plan.leave(item, Left::Unversioned);
            } else if is_clear || overwrite {
                plan.add(item, false);
                may_place = false;
            } else {
                plan.leave(item, Left::Newer);
            }
        }
        self.make_readable(&self.items[newest], overwrite, &mut plan);
        plan
    }

    /// Those of these items that are gone, unless a version with their bytes has been written since.
    fn not_yet_back(&self, wanted: &[usize]) -> Vec<usize> {
        let mut written: Vec<_> = self.live.versions().collect();
        let is_missing = |at: &usize| {
            let Item { entry, deleted: Some(record), .. } = &self.items[*at] else { return false };
            // Where a store does not tell a version's parts, its copy has another ETag.
            let is_alike =
                |it: &Entry| has_same_bytes(it, entry) || record.copy.iter().any(|copy| copy.etag == it.etag);
            let back = written.iter().position(|it| is_alike(it) && it.written_by() >= record.time);
            back.map(|back| written.remove(back)).is_none()
        };
        wanted.iter().copied().filter(is_missing).collect()
    }

    fn make_readable(&self, item: &Item<'_>, overwrite: bool, plan: &mut Plan) {
        let after = plan.applied_to(self.live, Timestamp::MAX);
        if after.current().is_some_and(|current| has_same_bytes(current, &item.entry)) {
            return;
        }
        let Some(at) = after.entries.iter().rposition(|entry| has_same_bytes(entry, &item.entry)) else { return };
        let above = &after.entries[at + 1..];
        let is_rules = |entry: &Entry| self.items.iter().any(|it| it.is_rules_marker && it.entry == *entry);
        let is_hidden = above.iter().all(|entry| is_shield(entry) || is_rules(entry));
        if is_hidden && !above.iter().any(Entry::is_null) {
            plan.steps.extend(above.iter().cloned().map(Step::RemoveMarker));
        } else if is_hidden || overwrite {
            plan.add(item, false);
        } else if item.deleted.is_none() {
            plan.leave(item, Left::Newer);
        }
    }

    /// Makes the key read as it did at `time`, and destroys nothing.
    pub fn as_of(&self, time: Timestamp) -> Plan {
        let then = self.items.iter().rfind(|item| item.entry.time <= time).filter(|item| !item.entry.is_marker());
        let (mut plan, is_versioned) = (Plan::default(), self.live.versioning == Versioning::Enabled);
        match (then, self.live.current().filter(|current| !current.is_marker())) {
            (None, None) => {}
            (Some(then), Some(now)) if then.entry == *now || reads_the_same(&then.entry, now) => {}
            (_, Some(now)) if !is_versioned => plan.left.push((now.clone(), Left::Unversioned)),
            (None, Some(now)) => plan.steps.push(Step::AddMarker(now.clone())),
            (Some(then), _) if then.can_be_read() => plan.add(then, false),
            (Some(then), _) => plan.leave(then, Left::NotArchived),
        }
        plan
    }
}
