//! The guard's count of what rules would expire, now and later. It only reads, a page at a time.

use std::collections::BTreeMap;
use std::ops::Range;

use jiff::Timestamp;

use super::pages::Listed;
use crate::api::policy::Guard;
use crate::api::policy_status::{Backlog, Clearance, CountProgress, RuleTally};
use crate::core::history::{History, entries_in};
use crate::core::lifecycle::{Action, ActionKind, Newest, Pace, Permits, Policy, RuleHash, Verdict, Why, later};
use crate::engine::executor::Judge;
use crate::engine::walk::Walk;
use crate::store::{self, Bucket, Store};

/// The scan that follows a count of no more entries than this needs no listing of its own.
const MOST_KEPT: i64 = 16_000;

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

/// How many versions an action takes out of its rule's allowance. Markers hold no data, and follow their versions.
pub fn toll(history: &History, action: &Action) -> i64 {
    count(history.entries[action.entries.clone()].iter().filter(|entry| !entry.is_marker()).count())
}

/// One rule, as if it were the only one.
struct Counted {
    hash: RuleHash,
    rule_id: String,
    prefix: String,
    pace: Pace,
    dated: Policy,
    others: Policy,
}

/// The guard's answer for one rule.
pub struct Ruling {
    pub hash: RuleHash,
    pub rule_id: String,
    pub due: Backlog,
    pub terms: Clearance,
    /// The limit that it goes past, in words.
    pub excess: Option<String>,
}

pub struct Count {
    pub progress: CountProgress,
    /// In the order of `progress.rules`.
    rules: Vec<Counted>,
    guard: Guard,
    walk: Walk,
    /// Its pages, while they are all of the listing and few enough to keep for the scan.
    kept: Option<Listed>,
}

impl Count {
    /// Counts the enabled rules that `wanted` picks. `None` if there are none.
    pub fn new(policy: &Policy, guard: &Guard, now: Timestamp, wanted: impl Fn(RuleHash) -> bool) -> Option<Self> {
        let chosen = policy.only(|action| action.enabled && wanted(action.hash));
        let by_hash: BTreeMap<_, _> = chosen.actions().iter().map(|action| (action.hash, action)).collect();
        let rules: Vec<_> = (by_hash.into_iter())
            .map(|(hash, action)| {
                let alone = chosen.only(|other| other.hash == hash);
                Counted {
                    hash,
                    rule_id: action.rule_id.clone(),
                    prefix: action.filter.prefix.clone(),
                    pace: Pace::of(&alone),
                    dated: alone.only(|action| action.kind == ActionKind::ExpirationDate),
                    others: alone.only(|action| action.kind != ActionKind::ExpirationDate),
                }
            })
            .collect();
        let mut prefixes = chosen.prefixes();
        if guard.max_percent.is_some() && !prefixes.is_empty() {
            prefixes = vec![String::new()];
        }
        let tallies = rules.iter().map(|rule| RuleTally { rule_hash: rule.hash.to_string(), ..RuleTally::default() });
        let progress = CountProgress { start_time: now, rules: tallies.collect(), ..CountProgress::default() };
        (!rules.is_empty()).then(|| Self {
            progress,
            rules,
            guard: guard.clone(),
            walk: Walk::new(prefixes),
            kept: None,
        })
    }

    /// Goes on from a stored count, if that was of the same rules.
    pub fn resume(mut self, stored: Option<&CountProgress>) -> Self {
        let hashes = |count: &CountProgress| count.rules.iter().map(|rule| rule.rule_hash.clone()).collect::<Vec<_>>();
        if let Some(stored) = stored.filter(|stored| hashes(stored) == hashes(&self.progress)) {
            self.walk = self.walk.resume(stored.checkpoint.as_ref(), &stored.left);
            self.progress = stored.clone();
        }
        self
    }

    /// Keeps its pages from now on, if it is at its start.
    pub(super) fn keep_pages(&mut self, bucket: &Bucket) {
        let is_unbegun = self.progress.checkpoint.is_none() && self.progress.left.is_empty();
        self.kept = is_unbegun.then(|| Listed::new(bucket, self.is_bare()));
    }

    pub(super) fn take_pages(&mut self) -> Option<Listed> {
        self.kept.take()
    }

    fn is_bare(&self) -> bool {
        !self.rules.iter().any(|rule| rule.dated.reads_attributes() || rule.others.reads_attributes())
    }

    /// Lists up to `room` pages at once. Returns whether the listing is complete.
    pub async fn step(
        &mut self,
        store: &dyn Store,
        bucket: &Bucket,
        newest: Option<&Newest>,
        room: usize,
    ) -> store::Result<bool> {
        for mut step in self.walk.round(store.bare_if(self.is_bare()).as_ref(), bucket, room).await? {
            let (now, mut tallies) = (store.now(&bucket.name).await?, self.progress.rules.clone());
            for (rule, tally) in self.rules.iter().zip(&mut tallies) {
                let range = under(&step.histories, &rule.prefix);
                let matching = &mut step.histories[range];
                let times = [rule.pace.date.map_or(now, |date| date.max(now)), later(now, rule.pace.ahead)];
                for (policy, at) in [&rule.dated, &rule.others].into_iter().zip(times) {
                    if policy.actions().is_empty() || matching.is_empty() {
                        continue;
                    }
                    let verdicts =
                        Judge::new(store, bucket, at, newest).provisional().verdicts(policy, matching).await?;
                    for (history, (verdict, _)) in matching.iter().zip(verdicts) {
                        self.tally(tally, rule.pace, (history, &verdict), now);
                    }
                }
            }
            self.progress.rules = tallies;
            self.progress.versions += entries_in(&step.histories);
            (self.progress.checkpoint, self.progress.left) = step.rest.place(&[]);
            self.walk = step.rest.clone();
            self.kept.take_if(|_| self.progress.versions > MOST_KEPT);
            self.kept.iter_mut().zip([step]).for_each(|(kept, step)| kept.steps.push_back(step));
        }
        Ok(self.walk.is_done())
    }

    fn tally(&self, tally: &mut RuleTally, pace: Pace, (history, verdict): (&History, &Verdict), now: Timestamp) {
        for action in &verdict.actions {
            let weight = weigh(history, action);
            if action.due <= now { tally.due += weight } else { tally.soon += weight.versions }
        }
        // What cannot be read now may be deleted a moment later, so it counts.
        tally.due.versions += count(verdict.unread.len());
        for stay in &verdict.stays {
            if let Why::NotDue { due, .. } = stay.why {
                let wave = pace.wave_of(due, self.progress.start_time);
                tally.waves.resize(tally.waves.len().max(wave + 1), 0);
                tally.waves[wave] += 1;
            }
        }
    }

    /// For a count that is complete.
    pub fn rulings(&self, permits: &Permits, now: Timestamp) -> Vec<Ruling> {
        let ruling = |(rule, tally): (&Counted, &RuleTally)| {
            let (terms, excess) = permits.judge((rule.hash, rule.pace), (tally, &self.progress), &self.guard, now);
            Ruling { hash: rule.hash, rule_id: rule.rule_id.clone(), due: tally.due, terms, excess }
        };
        self.rules.iter().zip(&self.progress.rules).map(ruling).collect()
    }
}
