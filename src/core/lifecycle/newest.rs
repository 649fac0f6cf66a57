//! `keepNewestObjects`: takes every history of a complete listing, and gives the time from which each rule spares.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, BinaryHeap};

use jiff::Timestamp;

use super::thinning::Backups;
use super::{ActionId, ActionKind, Policy, RuleAction, RuleHash, Usage};
use crate::core::history::History;

/// What listings showed of the newest objects, for each rule that keeps some of them. It is out of date once one of
/// those is deleted.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Newest {
    /// The write time of the last object that `keepNewestObjects` keeps, and the keys of them all. Objects that tie with
    /// it cannot be put in order, so they are kept too.
    objects: BTreeMap<RuleHash, (Timestamp, Vec<String>)>,
    pub backups: BTreeMap<RuleHash, Backups>,
    pub usages: BTreeMap<RuleHash, Usage>,
}

impl Newest {
    /// `None`: the listing was not made for this rule.
    pub(super) fn spares(&self, rule: &RuleAction, written: Timestamp) -> Option<bool> {
        self.objects.get(&rule.hash).map(|(oldest_kept, _)| written >= *oldest_kept)
    }

    /// The folder that takes its time from this key, if the action thins folders.
    pub fn folder_dated_by(&self, policy: &Policy, action: ActionId, key: &str) -> Option<String> {
        let rule = policy.for_key(key).find(|rule| rule.id() == action && rule.kind == ActionKind::ThinningFolders)?;
        let name = rule.folder_of(key)?;
        let (_, newest) = self.backups.get(&rule.hash)?.folder(name)?.newest.as_ref()?;
        (newest == key).then(|| name.to_owned())
    }

    /// The keys that this policy's `keepNewestObjects` rules keep, in byte order.
    pub fn kept_by(&self, policy: &Policy) -> Vec<String> {
        let kept = policy.enabled().filter_map(|rule| self.objects.get(&rule.hash)).flat_map(|(_, keys)| keys);
        kept.collect::<BTreeSet<_>>().into_iter().cloned().collect()
    }
}

/// Holds at most `keepNewestObjects` keys for each rule. An object that it cannot be sure of takes no place,
/// which only makes the rule keep more.
#[derive(Clone, Debug)]
pub struct NewestCollector {
    policy: Policy,
    times: BTreeMap<RuleHash, BinaryHeap<Reverse<(Timestamp, String)>>>,
}

impl Policy {
    /// `None` if no enabled rule has `keepNewestObjects`.
    pub fn newest_collector(&self) -> Option<NewestCollector> {
        let policy = self.only(|action| action.enabled && action.keeps_newest());
        (!policy.actions().is_empty()).then(|| NewestCollector { policy, times: BTreeMap::new() })
    }
}

impl NewestCollector {
    /// What the listing must cover.
    pub fn prefixes(&self) -> Vec<String> {
        self.policy.prefixes()
    }

    /// The entries whose attributes should be read before `add`.
    pub fn unread(&self, history: &History) -> Vec<usize> {
        let current = history.entries.len().saturating_sub(1)..history.entries.len();
        let rules = self.policy.for_key(&history.key).filter(|_| history.doubt.is_none());
        // The rules that want any read all want the same.
        let mut wanted = rules.map(|rule| self.policy.unread_to_rank(rule, history, current.clone()));
        wanted.find(|unread| !unread.is_empty()).unwrap_or_default()
    }

    /// A key that is added twice takes two places, so give each once.
    pub fn add(&mut self, history: &History) {
        let is_ranked = self.policy.concerns(&history.key) && self.policy.ranks(history);
        let Some(current) = history.current().filter(|_| is_ranked) else { return };
        for rule in self.policy.for_key(&history.key) {
            let Some(written) = self.policy.rank_of(rule, &history.key, current) else { continue };
            let times = self.times.entry(rule.hash).or_default();
            times.push(Reverse((written.listed, history.key.clone())));
            if times.len() > rule.keep {
                times.pop();
            }
        }
    }

    pub fn finish(self) -> Newest {
        let kept = |rule: &RuleAction| {
            let full = self.times.get(&rule.hash).filter(|times| times.len() == rule.keep);
            let oldest = full.and_then(BinaryHeap::peek).map_or(Timestamp::MIN, |Reverse((time, _))| *time);
            (oldest, full.into_iter().flatten().map(|Reverse((_, key))| key.clone()).collect())
        };
        Newest { objects: self.policy.enabled().map(|rule| (rule.hash, kept(rule))).collect(), ..Newest::default() }
    }
}
