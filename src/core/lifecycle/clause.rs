//! What a rule says, without its name: a filter, and a clause for each action. The rule hash is taken of these.

use super::calendar::Counts;
use super::{ActionKind, Timing};
use crate::api::policy::RuleFilter;
use crate::core::history::{Entry, Tags};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Filter {
    pub prefix: String,
    pub tags: Tags,
    pub larger_than: Option<u64>,
    pub smaller_than: Option<u64>,
}

impl Filter {
    pub(super) fn new(filter: &RuleFilter) -> Self {
        Self {
            prefix: filter.prefix.clone().unwrap_or_default(),
            tags: filter.tags.clone().unwrap_or_default(),
            larger_than: filter.object_size_greater_than.map(i64::unsigned_abs),
            smaller_than: filter.object_size_less_than.map(i64::unsigned_abs),
        }
    }

    /// Judges size and tags; the prefix is the key's business. `None`: it depends on tags that were not read.
    pub(super) fn admits(&self, entry: &Entry) -> Option<bool> {
        let size = if entry.is_marker() { 0 } else { entry.size };
        if self.larger_than.is_some_and(|bound| size <= bound) || self.smaller_than.is_some_and(|bound| size >= bound) {
            return Some(false);
        }
        has_tags(entry, &self.tags)
    }
}

/// `None`: the entry's tags were not read.
pub(super) fn has_tags(entry: &Entry, wanted: &Tags) -> Option<bool> {
    if wanted.is_empty() || entry.is_marker() {
        return Some(wanted.is_empty());
    }
    let tags = &entry.attributes.as_ref()?.tags;
    Some(wanted.iter().all(|(name, value)| tags.get(name) == Some(value)))
}

/// One action of a rule, before the rule's hash is known.
pub(super) struct Clause {
    pub kind: ActionKind,
    pub timing: Timing,
    pub keep: usize,
    pub retain: Option<Retain>,
}

/// What a size limit or a thinning rule leaves of the versions that match.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Retain {
    Bytes(u64),
    Counts(Counts),
}
