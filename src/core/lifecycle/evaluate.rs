//! The evaluator: takes one history and the time, and gives what is due and why the rest stays.
//!
//! It first finds what the rules say of each entry, and then lets exclusions, locks and replication hold that back.

mod ranked;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;

use super::timing::{Written, later};
use super::{Action, ActionKind, Newest, Op, Policy, RuleAction, Stay, Timing, Verdict, Why, is_shield};
use crate::core::history::{Entry, History, Versioning};

/// Retention includes its last instant, and some stores keep that time in whole seconds.
const AFTER_RETENTION: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug)]
pub struct Circumstances<'a> {
    /// By the store's clock.
    pub now: Timestamp,
    /// Tags are asked for if their entry could be due within this time. Further off, `next_due` assumes that they match.
    pub read_ahead: Duration,
    /// Whether the bucket has object lock. Without it and `replicates`, a due entry's attributes need not be read.
    pub object_lock: bool,
    pub replicates: bool,
    /// Without it, the rules that need a listing expire no version.
    pub newest: Option<&'a Newest>,
}

impl Policy {
    pub fn evaluate(&self, history: &History, at: &Circumstances) -> Verdict {
        let all_stay = |why: Why| Verdict {
            stays: (0..history.entries.len()).map(|entry| Stay { entry, why: why.clone() }).collect(),
            ..Verdict::default()
        };
        if history.doubt.is_some() {
            return all_stay(Why::Doubtful);
        }
        let rules: Vec<_> = self.for_key(&history.key).collect();
        if rules.is_empty() || history.entries.is_empty() {
            return all_stay(Why::NoRule);
        }
        // A shield that was left behind goes first. The rest is judged as it is without it.
        let on_entries = rules.iter().find(|rule| rule.kind != ActionKind::AbortMultipartUpload);
        if let Some((shield, rule)) = history.entries.iter().position(is_shield).zip(on_entries) {
            let mut verdict = all_stay(Why::Doubtful);
            let (rule, entries) = (Arc::clone(rule), shield..shield + 1);
            if entries.end == history.entries.len() && shield > 0 && !history.entries[shield - 1].is_marker() {
                verdict.stays[shield].why = Why::ShieldOnTop(rule);
            } else {
                verdict.stays.remove(shield);
                verdict.actions.push(Action { rule, op: Op::DeleteVersion, entries, due: at.now, judged: () });
            }
            return verdict;
        }
        let excluded = self.exclusions.spare(history);
        if excluded == Some(true) {
            return all_stay(Why::Excluded);
        }
        let written = history.entries.iter().map(|entry| self.written(&history.key, entry)).collect();
        let judge = Judge { policy: self, history, at, written, unread: BTreeSet::new(), next_due: None };
        judge.verdict(&rules, excluded.is_none())
    }
}

#[derive(Clone)]
enum Finding {
    Due(Arc<RuleAction>, Timestamp),
    Stays(Why),
}

impl Finding {
    const NO_RULE: Self = Self::Stays(Why::NoRule);
    const UNREAD: Self = Self::Stays(Why::Unread);

    fn may_be_due(&self) -> bool {
        matches!(self, Self::Due(..) | Self::Stays(Why::Unread))
    }

    /// The one that is nearer to taking the entry.
    fn or(self, other: Self) -> Self {
        if other.distance() < self.distance() { other } else { self }
    }

    fn distance(&self) -> (u8, Option<Timestamp>) {
        match self {
            Self::Due(_, due) => (0, Some(*due)),
            Self::Stays(Why::Locked { .. } | Why::ReplicationOwed(_)) => (1, None),
            Self::Stays(Why::Unread) => (2, None),
            Self::Stays(Why::TiedToHeld(_) | Why::CoversOlder(_)) => (3, None),
            Self::Stays(Why::NotDue { due, .. }) => (4, Some(*due)),
            Self::Stays(Why::TooFewNewer(_) | Why::AmongNewest(_) | Why::AwaitsListing(_)) => (5, None),
            Self::Stays(Why::KeptByThinning { .. } | Why::TooYoung(_) | Why::FolderSpared(_)) => (5, None),
            Self::Stays(Why::WithinLimit(_)) => (5, None),
            Self::Stays(Why::FilterMismatch(_)) => (6, None),
            Self::Stays(Why::NoRule | Why::Excluded | Why::Doubtful | Why::ShieldOnTop(_)) => (7, None),
        }
    }
}

struct Judge<'a> {
    policy: &'a Policy,
    history: &'a History,
    at: &'a Circumstances<'a>,
    /// For each entry. A stamp is checked once, however many rules look at it.
    written: Vec<Written>,
    unread: BTreeSet<usize>,
    next_due: Option<Timestamp>,
}

impl Judge<'_> {
    fn verdict(mut self, rules: &[&Arc<RuleAction>], exclusion_is_unread: bool) -> Verdict {
        let (mut whole, mut each) = self.findings(rules);
        let may_be_due = whole.may_be_due() || each.iter().any(Finding::may_be_due);
        if exclusion_is_unread && (may_be_due || self.next_due.is_some_and(|due| self.is_near(due))) {
            self.unread.extend(self.history.unread_versions());
        }

        let top = each.len() - 1;
        let op = self.op_on_current();
        for (index, finding) in each.iter_mut().enumerate() {
            *finding = self.hold_back(finding.clone(), index, if index == top { op } else { Op::DeleteVersion });
        }
        if exclusion_is_unread {
            for finding in each.iter_mut().chain([&mut whole]).filter(|finding| finding.may_be_due()) {
                *finding = Finding::UNREAD;
            }
        }

        let whole = self.hold_back_whole(whole);
        if let Finding::Due(rule, due) = whole[top].clone() {
            return self.finish(
                vec![Action { rule, op: Op::DeleteAllVersions, entries: 0..top + 1, due, judged: () }],
                Vec::new(),
            );
        }
        // A marker added now would keep the rule for whole objects from ever matching.
        if whole[top].may_be_due() && matches!(op, Op::AddMarker { .. }) {
            each[top] = Finding::UNREAD;
        }

        // If a client removes the current entry, only this marker keeps the version below it deleted.
        if let [below @ .., Finding::Due(rule, _), _] = &each[..]
            && self.history.entries[top - 1].is_marker()
            && let Some(kept) = below.iter().rposition(|finding| !matches!(finding, Finding::Due(..)))
            && !self.history.entries[kept].is_marker()
        {
            each[top - 1] = Finding::Stays(Why::CoversOlder(rule.clone()));
        }

        let destroyed = match (op, &each[top]) {
            (Op::AddMarker { destroys }, Finding::Due(..)) => destroys.filter(|null| *null != top),
            _ => None,
        };
        let (mut actions, mut stays) = (Vec::new(), Vec::new());
        for (entry, (own, whole)) in each.into_iter().zip(whole).enumerate() {
            let op = if entry == top { op } else { Op::DeleteVersion };
            match own.or(whole) {
                _ if destroyed == Some(entry) => {}
                Finding::Due(rule, due) => {
                    actions.push(Action { rule, op, entries: entry..entry + 1, due, judged: () })
                }
                Finding::Stays(why) => stays.push(Stay { entry, why }),
            }
        }
        self.finish(actions, stays)
    }

    fn finish(self, actions: Vec<Action>, stays: Vec<Stay>) -> Verdict {
        Verdict { actions, stays, unread: self.unread.into_iter().collect(), next_due: self.next_due }
    }

    /// What the rules say of the history as a whole, and of each entry.
    fn findings(&mut self, rules: &[&Arc<RuleAction>]) -> (Finding, Vec<Finding>) {
        let top = self.history.entries.len() - 1;
        let is_marker = self.history.entries[top].is_marker();
        let is_lone_marker = is_marker && top == 0;
        let is_plain_object = !is_marker && top == 0 && self.history.versioning == Versioning::Unversioned;
        let (mut whole, mut each) = (Finding::NO_RULE, vec![Finding::NO_RULE; top + 1]);
        for rule in rules {
            let entries = match rule.kind {
                ActionKind::NoncurrentDays | ActionKind::NewerNoncurrent => 0..top,
                ActionKind::ExpirationDays if !is_marker || is_lone_marker => top..top + 1,
                ActionKind::ExpirationDate if !is_marker => top..top + 1,
                ActionKind::ExpiredDeleteMarker if is_lone_marker => top..top + 1,
                ActionKind::ExpirationAllVersions if is_lone_marker || is_plain_object => top..top + 1,
                ActionKind::ExpirationAllVersions | ActionKind::DeleteMarkerAllVersions => {
                    if is_marker == (rule.kind == ActionKind::DeleteMarkerAllVersions) {
                        whole = whole.or(self.find(rule, top));
                    }
                    continue;
                }
                _ if rule.retains() => {
                    self.find_ranked(rule, &mut whole, &mut each);
                    continue;
                }
                _ => continue,
            };
            for index in entries {
                let so_far = std::mem::replace(&mut each[index], Finding::NO_RULE);
                each[index] = so_far.or(self.find(rule, index));
            }
        }
        if is_lone_marker && let Finding::Due(_, due) = &mut each[top] {
            // However old it is, nothing shows for how long it has been alone.
            *due = self.at.now;
        }
        (whole, each)
    }

    /// What one rule says of one entry that is in the right place for it.
    fn find(&mut self, rule: &Arc<RuleAction>, index: usize) -> Finding {
        let entries = &self.history.entries;
        let (entry, top, now) = (&entries[index], entries.len() - 1, self.at.now);
        let matches = rule.filter.admits(entry);
        if matches == Some(false) {
            return Finding::Stays(Why::FilterMismatch(rule.clone()));
        }
        if index < top && top - index - 1 < rule.keep {
            return Finding::Stays(Why::TooFewNewer(rule.clone()));
        }

        // A noncurrent entry's clock starts with the next write, and never before its own.
        let clock = [index, top.min(index + 1)];
        let start = self.written[index].max(self.written[clock[1]]);
        let mut due = rule.timing.due(start, now);
        if index < top {
            due = due.max(entries[index + rule.keep + 1].time.min(now));
        }
        let is_ranked = rule.keeps_newest() && !entry.is_marker();
        let stamps_matter =
            if due > now { matches!(rule.timing, Timing::Days(_) | Timing::After(_)) } else { is_ranked };
        let mut is_unread = false;
        for stamped in clock.into_iter().filter(|at| stamps_matter && self.policy.stamp_is_unread(&entries[*at])) {
            self.unread.insert(stamped);
            is_unread = true;
        }
        if matches.is_none() && (is_unread || self.is_near(due)) {
            self.unread.insert(index);
            is_unread |= due <= now;
        }
        self.look_again_at(due);

        let rule = rule.clone();
        match self.at.newest.and_then(|newest| newest.spares(&rule, start.listed)) {
            _ if is_unread => Finding::UNREAD,
            _ if due > now => Finding::Stays(Why::NotDue { rule, due }),
            None if is_ranked => Finding::Stays(Why::AwaitsListing(rule)),
            Some(true) if is_ranked => Finding::Stays(Why::AmongNewest(rule)),
            _ => Finding::Due(rule, due),
        }
    }

    fn op_on_current(&self) -> Op {
        let entries = &self.history.entries;
        match self.history.versioning {
            _ if entries.last().is_some_and(Entry::is_marker) => Op::DeleteVersion,
            Versioning::Unversioned => Op::DeleteObject,
            Versioning::Enabled => Op::AddMarker { destroys: None },
            Versioning::Suspended => {
                Op::AddMarker { destroys: entries.iter().position(|entry| entry.is_null() && !entry.is_marker()) }
            }
        }
    }

    /// It also looks at what only may be due, so that one round of reads settles everything.
    fn hold_back(&mut self, finding: Finding, index: usize, op: Op) -> Finding {
        if !finding.may_be_due() {
            return finding;
        }
        let (own, other) = match op {
            Op::AddMarker { destroys } if destroys != Some(index) => {
                (self.hold(index, false), destroys.and_then(|null| self.hold(null, true)))
            }
            _ => (self.hold(index, true), None),
        };
        match (finding, own, other) {
            (Finding::Due(rule, _), Some(hold), _) => self.held(hold, rule),
            (Finding::Due(..), None, Some(Hold::Unread)) => Finding::UNREAD,
            (Finding::Due(rule, _), None, Some(hold)) => {
                self.held(hold, rule.clone());
                Finding::Stays(Why::TiedToHeld(rule))
            }
            (Finding::Due(rule, _), ..) if op == Op::DeleteObject && index > 0 => {
                Finding::Stays(Why::CoversOlder(rule))
            }
            (finding, ..) => finding,
        }
    }

    /// What a finding on the whole history means for each entry. They are due all together or not at all.
    fn hold_back_whole(&mut self, whole: Finding) -> Vec<Finding> {
        let length = self.history.entries.len();
        if !whole.may_be_due() {
            return vec![whole; length];
        }
        let holds: Vec<_> = (0..length).map(|index| self.hold(index, true)).collect();
        match &whole {
            _ if holds.contains(&Some(Hold::Unread)) => vec![Finding::UNREAD; length],
            Finding::Due(rule, _) if holds.iter().any(Option::is_some) => {
                let finding = |hold| match hold {
                    Some(hold) => self.held(hold, rule.clone()),
                    None => Finding::Stays(Why::TiedToHeld(rule.clone())),
                };
                holds.into_iter().map(finding).collect()
            }
            _ => vec![whole; length],
        }
    }

    /// A lock forbids deleting a version, but not putting a marker above it.
    fn hold(&mut self, index: usize, for_good: bool) -> Option<Hold> {
        let entry = &self.history.entries[index];
        if entry.is_unread() && (self.at.replicates || (for_good && self.at.object_lock)) {
            self.unread.insert(index);
            return Some(Hold::Unread);
        }
        let attributes = entry.attributes.as_ref()?;
        match attributes.retention_at(self.at.now) {
            _ if for_good && attributes.legal_hold => Some(Hold::Lock(None)),
            Some(retention) if for_good => Some(Hold::Lock(Some(retention.until))),
            _ => attributes.replication_owed.then_some(Hold::Replication),
        }
    }

    fn held(&mut self, hold: Hold, rule: Arc<RuleAction>) -> Finding {
        if let Hold::Lock(Some(until)) = hold {
            self.look_again_at(later(until, AFTER_RETENTION));
        }
        Finding::Stays(match hold {
            Hold::Unread => Why::Unread,
            Hold::Lock(until) => Why::Locked { rule, until },
            Hold::Replication => Why::ReplicationOwed(rule),
        })
    }

    fn is_near(&self, due: Timestamp) -> bool {
        due <= later(self.at.now, self.at.read_ahead)
    }

    fn look_again_at(&mut self, time: Timestamp) {
        if time > self.at.now && time < Timestamp::MAX {
            self.next_due = Some(self.next_due.map_or(time, |known| known.min(time)));
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Hold {
    Unread,
    /// Until when; `None` for a legal hold.
    Lock(Option<Timestamp>),
    Replication,
}
