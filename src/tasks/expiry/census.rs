//! The guard's count of what new rules would expire. It only reads, a page at a time.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use crate::api::policy::Guard;
use crate::api::policy_status::Backlog;
use crate::executor::{Judge, Walk};
use crate::history::History;
use crate::lifecycle::{Action, Newest, Policy, RuleHash};
use crate::store::{self, Bucket, Store};

/// Which of these sorted histories start with `prefix`.
pub fn under(histories: &[History], prefix: &str) -> Range<usize> {
    let start = histories.partition_point(|history| history.key.as_str() < prefix);
    start..start + histories[start..].partition_point(|history| history.key.starts_with(prefix))
}

/// The entries that an action expires.
pub fn weigh(history: &History, action: &Action) -> Backlog {
    let entries = &history.entries[action.entries.clone()];
    let bytes = entries.iter().fold(0_u64, |sum, entry| sum.saturating_add(entry.size));
    Backlog { versions: count(entries.len()), bytes: count(bytes), oldest_due_time: Some(action.due) }
}

pub fn count(number: impl TryInto<i64>) -> i64 {
    number.try_into().unwrap_or(i64::MAX)
}

/// What one rule would expire if it were the only one.
pub struct RuleCount {
    pub rule_id: String,
    pub due: Backlog,
    prefix: String,
    alone: Policy,
}

/// The guard's count of what new rules would expire.
pub struct Count {
    pub rules: BTreeMap<RuleHash, RuleCount>,
    /// All that was listed; the whole bucket if the guard has a percentage.
    pub versions: i64,
    guard: Guard,
    walk: Walk,
}

impl Count {
    /// Counts the enabled rules that are not in `cleared`. `None` if there are none.
    pub fn new(policy: &Policy, cleared: &BTreeSet<RuleHash>, guard: &Guard) -> Option<Self> {
        let new = policy.only(|action| action.enabled && !cleared.contains(&action.hash));
        let mut rules = BTreeMap::new();
        for action in new.actions() {
            rules.entry(action.hash).or_insert_with(|| RuleCount {
                rule_id: action.rule_id.clone(),
                due: Backlog::default(),
                prefix: action.filter.prefix.clone(),
                alone: new.only(|other| other.hash == action.hash),
            });
        }
        let mut prefixes = new.prefixes();
        if guard.max_percent.is_some() && !prefixes.is_empty() {
            prefixes = vec![String::new()];
        }
        let walk = Walk::new(prefixes, None);
        (!rules.is_empty()).then(|| Self { rules, versions: 0, guard: guard.clone(), walk })
    }

    /// Returns whether the listing is complete.
    pub async fn step(&mut self, store: &dyn Store, bucket: &Bucket, newest: Option<&Newest>) -> store::Result<bool> {
        let bare = !self.rules.values().any(|rule| rule.alone.reads_attributes());
        let (mut histories, rest) = self.walk.page(store.bare_if(bare).as_ref(), bucket).await?;
        let judge = Judge::new(store, bucket, store.now(&bucket.name).await?, newest).provisional();
        let mut found = Vec::new();
        for rule in self.rules.values() {
            let range = under(&histories, &rule.prefix);
            let matching = &mut histories[range];
            let verdicts = judge.verdicts(&rule.alone, matching).await?;
            let mut due = Backlog::default();
            for (history, (verdict, _)) in matching.iter().zip(verdicts) {
                verdict.actions.iter().for_each(|action| due += weigh(history, action));
                // What cannot be read now may be deleted a moment later, so it counts.
                due.versions += count(verdict.unread.len());
            }
            found.push(due);
        }
        self.rules.values_mut().zip(found).for_each(|(rule, due)| rule.due += due);
        self.versions += count(histories.iter().map(|history| history.entries.len()).sum::<usize>());
        self.walk = rest;
        Ok(self.walk.is_done())
    }

    /// The limit that the rule goes past, in words.
    pub fn excess(&self, rule: &RuleCount) -> Option<String> {
        let (due, all) = (rule.due.versions, self.versions);
        if due > self.guard.max_versions {
            return Some(format!("{due} versions, and guard.maxVersions is {}", self.guard.max_versions));
        }
        let percent = self.guard.max_percent?;
        (i128::from(due) * 100 > i128::from(all) * i128::from(percent))
            .then(|| format!("{due} of the bucket's {all} versions, and guard.maxPercent is {percent}"))
    }

    pub fn passed(&self) -> impl Iterator<Item = RuleHash> {
        self.rules.iter().filter(|(_, rule)| self.excess(rule).is_none()).map(|(hash, _)| *hash)
    }
}
