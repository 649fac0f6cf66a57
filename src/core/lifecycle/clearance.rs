//! The guard's judgement: takes a count of what a rule has due, and says whether and for how long it may delete.
//!
//! A count holds only under the fields outside the rules that it was made with.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use jiff::Timestamp;
use sha2::{Digest, Sha256};

use super::timing::{DAY, next_midnight};
use super::{ActionKind, Policy, RuleHash, Timing, later};
use crate::api::policy::{Guard, PolicySpec};
use crate::api::policy_status::{Clearance, CountProgress, MAX_WAVES, PolicyStatus, RuleTally};

const WEEK: Duration = DAY.saturating_mul(7);
/// An approval that no count has used for this long is void. A monthly load keeps its own.
const DISUSE: Duration = DAY.saturating_mul(32);
/// A Resume allows waves of up to this many times the one that was asked about.
const HEADROOM: i64 = 2;
/// A clearance lasts at least as long as its count took, up to this.
const MAX_RESPITE: Duration = Duration::from_secs(60);

/// A stored hash of what changes a rule's reach without changing the rule. It is empty while none of that is set.
pub fn guard_scope(spec: &PolicySpec, cutover: Option<Timestamp>) -> String {
    let origin_before = spec.use_origin_time_before.or(cutover);
    if spec.exclude.is_empty() && origin_before.is_none() {
        return String::new();
    }
    let exclusions: BTreeSet<_> = spec.exclude.iter().map(|item| (&item.glob, &item.tags)).collect();
    hex::encode(&Sha256::digest(serde_json::json!([exclusions, origin_before]).to_string())[..8])
}

/// How one rule's entries come due, which sets what counts as one wave.
#[derive(Clone, Copy, Debug)]
pub struct Pace {
    /// What falls due within this time belongs to the wave that is due now. Zero where waves come at midnight.
    pub ahead: Duration,
    pub date: Option<Timestamp>,
    /// The shortest of its ages.
    age: Option<Duration>,
}

impl Pace {
    pub fn of(rule: &Policy) -> Self {
        let timings = || rule.enabled().filter(|it| it.kind != ActionKind::AbortMultipartUpload).map(|it| it.timing);
        let ahead = timings().filter_map(|timing| match timing {
            Timing::Days(_) => Some(Duration::ZERO),
            timing => timing.age().map(|age| (age / 2).min(DAY)),
        });
        Self {
            ahead: ahead.min().unwrap_or_default(),
            date: timings().find_map(|timing| if let Timing::Date(date) = timing { Some(date) } else { None }),
            age: timings().filter_map(Timing::age).min(),
        }
    }

    /// When the first of the later waves begins, and how long each lasts.
    fn waves(self, start: Timestamp) -> (Timestamp, Duration) {
        if self.ahead.is_zero() { (next_midnight(start), DAY) } else { (later(start, self.ahead), self.ahead) }
    }

    /// Which of the later waves a due time is in, for a count that began at `start`. The last takes all the rest.
    pub fn wave_of(self, due: Timestamp, start: Timestamp) -> usize {
        let (first, width) = self.waves(start);
        let index = due.duration_since(first).as_millis().max(0).unsigned_abs() / width.as_millis().max(1);
        usize::try_from(index).unwrap_or(usize::MAX).min(MAX_WAVES - 1)
    }

    /// When the rule must be counted again.
    fn lapse(self, tally: &RuleTally, limit: i64, start: Timestamp, now: Timestamp) -> Option<Timestamp> {
        let (first, width) = self.waves(start);
        // A wave that is not tied to midnight can straddle two.
        let next = |at: usize| tally.waves.get(at + 1).copied().filter(|_| !self.ahead.is_zero()).unwrap_or_default();
        let large = tally.waves.iter().enumerate().position(|(at, wave)| *wave > 0 && wave + next(at) > limit);
        let times = [
            large.map(|at| later(first, width * at as u32)),
            self.age.map(|age| later(start, age.max(WEEK))),
            self.date.filter(|date| *date > start),
        ];
        let respite = now.duration_since(start).unsigned_abs().min(MAX_RESPITE);
        times.into_iter().flatten().min().map(|time| time.max(later(now, respite)))
    }

    /// What the rule has already taken of the wave that is due now.
    fn taken(self, clearance: &Clearance, now: Timestamp) -> i64 {
        let in_wave = |since| self.age.is_some() && (self.ahead.is_zero() || now <= later(since, self.ahead));
        if clearance.expired_since_time.is_some_and(in_wave) { expired_today(clearance, now) } else { 0 }
    }
}

fn expired_today(clearance: &Clearance, now: Timestamp) -> i64 {
    if clearance.expired_since_time.is_some_and(|since| now < next_midnight(since)) { clearance.expired } else { 0 }
}

/// The most that the guard lets a rule take at once from a bucket of this many versions.
fn limit(guard: &Guard, versions: i64) -> i64 {
    let share = guard.max_percent.map(|percent| versions.saturating_mul(percent.into()) / 100);
    share.map_or(guard.max_versions, |share| share.min(guard.max_versions))
}

/// Which rules may delete, and on what terms.
#[derive(Clone, Debug, Default)]
pub struct Permits {
    pub cleared: BTreeSet<RuleHash>,
    /// For a rule that is not cleared, the terms that a Resume would give it.
    pub terms: BTreeMap<RuleHash, Clearance>,
    /// The versions of each rule's allowance that are other replicas' to take.
    pub reserved: BTreeMap<RuleHash, i64>,
    /// The versions that each rule has taken under these permits, on any day.
    pub spent: BTreeMap<RuleHash, i64>,
}

impl Permits {
    /// What still holds under this spec, of a status that may be of an earlier one.
    pub fn of(spec: &PolicySpec, status: &PolicyStatus, cutover: Option<Timestamp>) -> Self {
        if status.cleared_under != guard_scope(spec, cutover) {
            return Self::default();
        }
        let terms = status.clearances.iter().filter_map(|it| Some((it.rule_hash.parse().ok()?, it.clone())));
        let cleared = status.cleared_rules.iter().filter_map(|hash| hash.parse().ok());
        Self { cleared: cleared.collect(), terms: terms.collect(), ..Self::default() }
    }

    /// Whether the rule is cleared, but no count says on what terms.
    pub fn lacks_terms(&self, rule: RuleHash) -> bool {
        self.cleared.contains(&rule) && !self.terms.contains_key(&rule)
    }

    pub fn has_lapsed(&self, rule: RuleHash, now: Timestamp) -> bool {
        self.terms.get(&rule).and_then(|terms| terms.recount_time).is_some_and(|time| time <= now)
    }

    /// The rules that must be counted again before they take this many versions each.
    pub fn short_of(
        &self,
        wanted: impl IntoIterator<Item = (RuleHash, i64)>,
        guard: &Guard,
        now: Timestamp,
    ) -> BTreeSet<RuleHash> {
        let mut sums = BTreeMap::<_, i64>::new();
        wanted.into_iter().for_each(|(rule, versions)| *sums.entry(rule).or_default() += versions);
        sums.retain(|rule, versions| {
            self.has_lapsed(*rule, now)
                || (*versions > 0 && self.room(*rule, guard, now).is_some_and(|room| *versions > room))
        });
        sums.into_keys().collect()
    }

    /// How many more versions the rule may take here before it is counted again. `None` if it has no terms.
    pub fn room(&self, rule: RuleHash, guard: &Guard, now: Timestamp) -> Option<i64> {
        let (terms, reserved) = (self.terms.get(&rule)?, self.reserved.get(&rule).copied().unwrap_or_default());
        Some(limit(guard, terms.versions).max(terms.approved) - expired_today(terms, now) - reserved)
    }

    pub fn is_overspent(&self, rule: RuleHash, guard: &Guard, now: Timestamp) -> bool {
        self.terms.get(&rule).is_some_and(|it| expired_today(it, now) > limit(guard, it.versions).max(it.approved))
    }

    /// Takes up new terms, and keeps what was spent under those that are still the same count's.
    pub fn follow(&mut self, mut live: Self) {
        for (rule, terms) in &mut live.terms {
            if let Some(own) = self.terms.get(rule).filter(|own| own.count_time == terms.count_time) {
                (terms.expired, terms.expired_since_time) = (own.expired, own.expired_since_time);
            }
        }
        *self = live;
    }

    pub fn spend(&mut self, rule: RuleHash, versions: i64, now: Timestamp) {
        let Some(terms) = self.terms.get_mut(&rule).filter(|_| versions > 0) else { return };
        let before = expired_today(terms, now);
        if before == 0 {
            terms.expired_since_time = Some(now);
        }
        terms.expired = before.saturating_add(versions);
        *self.spent.entry(rule).or_default() += versions;
    }

    /// Judges a finished count. Returns the rule's new terms and, if they need a Resume, the limit that it goes past.
    pub fn judge(
        &self,
        (rule, pace): (RuleHash, Pace),
        (tally, count): (&RuleTally, &CountProgress),
        guard: &Guard,
        now: Timestamp,
    ) -> (Clearance, Option<String>) {
        let earlier = self.terms.get(&rule).filter(|_| self.cleared.contains(&rule));
        let taken = earlier.map_or(0, |terms| pace.taken(terms, now));
        let (wave, versions) = (taken + tally.due.versions + tally.soon, count.versions + taken);
        let plain = limit(guard, versions);
        let allowed = match earlier {
            Some(terms) if terms.recount_time.is_some_and(|time| later(time, DISUSE) < now) => 0,
            Some(terms) => terms.approved,
            None if self.cleared.contains(&rule) => tally.due.versions.saturating_mul(HEADROOM),
            None => 0,
        };
        let passes = wave <= plain.max(allowed);
        let largest = tally.waves.iter().take(MAX_WAVES - 1).copied().fold(wave, i64::max);
        let approved = match passes {
            false => wave.saturating_mul(HEADROOM),
            true if largest > plain => allowed.min(largest.saturating_mul(HEADROOM)),
            true => 0,
        };
        let lapse = pace.lapse(tally, plain.max(approved), count.start_time, now);
        // An approval is looked at again after a week, and ends when the waves are back under the guard's own limit.
        let review = (approved > 0 && pace.date.is_none_or(|date| date <= now)).then(|| later(now, WEEK));
        let recount_time = lapse.into_iter().chain(review).min();
        let terms = Clearance {
            rule_hash: rule.to_string(),
            count_time: count.start_time,
            versions,
            approved,
            recount_time,
            ..Clearance::default()
        };
        let when = pace.date.filter(|date| *date > now).map(|date| date.strftime(" by %F").to_string());
        let when = when.unwrap_or_default();
        let excess = match guard.max_percent {
            _ if allowed > plain => format!("{wave} versions{when}, and the last Resume allowed {allowed}"),
            Some(percent) if wave <= guard.max_versions => {
                format!("{wave} of the bucket's {versions} versions{when}, and guard.maxPercent is {percent}")
            }
            _ => format!("{wave} versions{when}, and guard.maxVersions is {}", guard.max_versions),
        };
        (terms, (!passes).then_some(excess))
    }
}
