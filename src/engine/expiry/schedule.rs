//! What a policy knows of its own work: takes the last status, says when to scan, and gives the next status.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;

use super::census::count;
use crate::api::Span;
use crate::api::policy::PolicySpec;
use crate::api::policy_status::{ActionStatus, Backlog, DegradedReason, MAX_ACTIONS, Mode, PolicyStatus};
use crate::core::lifecycle::{ActionId, ActionKind, DAY, Permits, Policy, RuleAction, Timing, guard_scope, later};

/// Bounds on the gap between the scans that catch what a change log lost.
const MIN_SAFETY_GAP: Duration = DAY.saturating_mul(7);
const MAX_SAFETY_GAP: Duration = DAY.saturating_mul(30);
/// The gap between the scans of a size limit, which is passed by whatever is written in between.
const SIZE_LIMIT_GAP: Duration = Duration::from_secs(3600);

/// How well the change log serves one action.
#[derive(Clone, Copy, Default)]
pub struct Coverage {
    pub follows: bool,
    pub degraded: Option<DegradedReason>,
}

/// What the scan under way has yet to reach.
#[derive(Default)]
pub struct Unscanned {
    /// Of what the guard's count found.
    pub counted: Backlog,
    /// When the first key fell due that Pending had no room for.
    pub owed_since: Option<Timestamp>,
}

pub struct ActionState {
    pub rule: Arc<RuleAction>,
    pub status: ActionStatus,
    /// Something falls due at this time whose key Pending does not hold.
    pub reach: Option<Timestamp>,
    /// Pending had no room for one of its keys.
    pub overflowed: bool,
    pub log: Coverage,
}

impl ActionState {
    pub fn is_event_driven(&self) -> bool {
        self.log.follows && !self.overflowed
    }
}

pub struct ScanSchedule {
    /// All but `actions`, `cleared_rules` and `clearances`, which `render` fills in.
    pub status: PolicyStatus,
    /// Every action of the spec.
    pub policy: Policy,
    /// Those that may act.
    pub active: Policy,
    pub permits: Permits,
    pub unscanned: Unscanned,
    pub generation: i64,
    /// In the order of the rules.
    pub actions: Vec<ActionState>,
    index: BTreeMap<ActionId, usize>,
    pub dry_run: bool,
    scan_interval: Option<Duration>,
}

impl ScanSchedule {
    pub fn new(spec: &PolicySpec, policy: Policy, mut status: PolicyStatus, generation: i64) -> Self {
        let mut permits = Permits::of(spec, &status, status.cutover_time);
        status.cleared_under = guard_scope(spec, status.cutover_time);
        (status.cleared_rules, status.clearances) = (Vec::new(), Vec::new());
        let exists = |hash: &_| policy.actions().iter().any(|action| action.hash == *hash);
        permits.cleared.retain(exists);
        permits.terms.retain(|hash, _| exists(hash));
        let mut known: BTreeMap<_, _> =
            status.actions.drain(..).map(|action| ((action.rule_hash.clone(), action.action_kind), action)).collect();
        let scanned = status.last_scan.as_ref().filter(|_| status.scanned_generation == Some(generation));
        let actions: Vec<_> = (policy.actions().iter())
            .map(|rule| {
                let active = rule.enabled && (spec.dry_run || permits.cleared.contains(&rule.hash));
                // An action that did not fit in status was still part of the last complete scan.
                let unlisted = || {
                    let last_scan_time = scanned.filter(|_| active).map(|scan| scan.start_time);
                    ActionStatus { last_scan_time, bootstrap_complete: last_scan_time.is_some(), ..Default::default() }
                };
                let last = known.remove(&(rule.hash.to_string(), rule.kind)).unwrap_or_else(unlisted);
                let log = Coverage { follows: last.mode == Mode::EventDriven, degraded: None };
                let status = ActionStatus {
                    rule_id: rule.rule_id.clone(),
                    rule_hash: rule.hash.to_string(),
                    action_kind: rule.kind,
                    max_size_bytes: rule.max_bytes().map(count),
                    bootstrap_complete: last.bootstrap_complete && active,
                    ..last
                };
                ActionState { rule: rule.clone(), status, reach: None, overflowed: false, log }
            })
            .collect();
        let index = actions.iter().enumerate().map(|(at, action)| (action.rule.id(), at)).collect();
        let scan_interval = spec.scan_interval.map(Span::duration);
        let (active, unscanned, dry_run) = (policy.clone(), Unscanned::default(), spec.dry_run);
        let mut schedule =
            Self { status, policy, active, permits, unscanned, generation, actions, index, dry_run, scan_interval };
        schedule.activate();
        schedule
    }

    /// Returns the permits that these replace.
    pub fn set_permits(&mut self, permits: Permits) -> Permits {
        let before = std::mem::replace(&mut self.permits, permits);
        self.activate();
        before
    }

    fn activate(&mut self) {
        self.active = self.policy.only(|action| self.is_active(action));
    }

    /// Whether the action is judged: it is enabled, and has passed the guard or deletes nothing.
    pub fn is_active(&self, rule: &RuleAction) -> bool {
        rule.enabled && (self.dry_run || self.permits.cleared.contains(&rule.hash))
    }

    pub fn update(&mut self, id: ActionId, edit: impl FnOnce(&mut ActionState)) {
        if let Some(&at) = self.index.get(&id) {
            edit(&mut self.actions[at]);
        }
    }

    pub fn follows_log(&self, id: ActionId) -> bool {
        self.index.get(&id).is_some_and(|at| self.actions[*at].log.follows)
    }

    /// Asks for a scan of the action's prefix by this time.
    pub fn scan_by(&mut self, id: ActionId, time: Timestamp) {
        self.update(id, |action| action.reach = earliest([action.reach, Some(time)]));
    }

    /// Says for each action whether the log finds its work.
    pub fn set_coverage(&mut self, now: Timestamp, coverage: impl Fn(ActionId) -> Coverage) {
        for action in &mut self.actions {
            let coverage = coverage(action.rule.id());
            // Keys that the log was to bring were never put in Pending.
            if action.log.follows && !coverage.follows {
                action.reach = earliest([action.reach, Some(now)]);
            }
            action.log = coverage;
        }
    }

    /// Drops what a new task cannot take over from the last one.
    pub fn start_task(&mut self) {
        // Pending is not in status, so only a scan can find what it held.
        let due = self.status.next_due_time.filter(|_| !self.dry_run);
        self.actions.iter_mut().for_each(|action| action.reach = due);
        self.status.scan.take_if(|scan| scan.generation != self.generation);
        if self.is_unbegun() {
            self.status.recount = None;
            self.status.held_by_guard = Backlog::default();
            self.status.held_as_unconditional = Backlog::default();
        }
    }

    /// Asks for a complete scan, from the start. One that is under way ends.
    pub fn owe_scan(&mut self) {
        self.status.scanned_generation = None;
        self.status.scan = None;
        self.unscanned = Unscanned::default();
    }

    /// Whether the first scan under these rules has yet to begin.
    pub fn is_unbegun(&self) -> bool {
        !self.is_scanned() && self.status.scan.is_none()
    }

    pub fn is_scanned(&self) -> bool {
        self.status.scanned_generation == Some(self.generation)
    }

    /// When every prefix must be scanned again.
    pub fn next_complete_scan(&self) -> Timestamp {
        let last = self.status.last_scan.as_ref().filter(|_| self.is_scanned());
        let usual = if self.actions.iter().any(ActionState::is_event_driven) { MAX_SAFETY_GAP } else { DAY };
        last.map_or(Timestamp::MIN, |scan| later(scan.start_time, self.scan_interval.unwrap_or(usual)))
    }

    /// When the action's prefix must be scanned again. `None` if the action is not active.
    pub fn next_scan(&self, action: &ActionState) -> Option<Timestamp> {
        if !self.is_active(&action.rule) {
            return None;
        }
        let Some(last) = action.status.last_scan_time.filter(|_| action.status.bootstrap_complete) else {
            return Some(Timestamp::MIN);
        };
        let gap = self.scan_interval.unwrap_or(match action.rule.timing.age() {
            _ if action.rule.kind == ActionKind::SizeLimit => SIZE_LIMIT_GAP,
            _ if !action.is_event_driven() || action.rule.kind == ActionKind::AbortMultipartUpload => DAY,
            age => age.unwrap_or_default().clamp(MIN_SAFETY_GAP, MAX_SAFETY_GAP),
        });
        let by_rule = match action.rule.timing {
            _ if action.is_event_driven() => None,
            // Its `minAge` says nothing of when a write makes other keys due.
            _ if action.rule.retains() && action.rule.needs_listing() => None,
            Timing::Date(date) => Some(date).filter(|date| *date > last),
            // Nothing that was written since the last scan began can be due sooner.
            timing => timing.runs_out(last),
        };
        earliest([by_rule, action.reach, Some(later(last, gap)), Some(self.next_complete_scan())])
    }

    /// Sets each action's reason for being degraded, keeping the time of one that has not changed.
    pub fn degrade(&mut self, now: Timestamp, reason: impl Fn(&ActionState) -> Option<DegradedReason>) {
        for action in &mut self.actions {
            let reason = reason(action);
            if action.status.degraded_reason != reason {
                action.status.degraded_reason = reason;
                action.status.degraded_since_time = reason.map(|_| now);
            }
        }
    }

    pub fn render(&self) -> PolicyStatus {
        let (degraded, healthy): (Vec<_>, Vec<_>) =
            self.actions.iter().partition(|action| action.status.degraded_reason.is_some());
        let actions = degraded.into_iter().chain(healthy).take(MAX_ACTIONS).map(|action| ActionStatus {
            mode: mode(action),
            next_safety_scan_time: self.next_scan(action).filter(|time| *time > Timestamp::MIN),
            ..action.status.clone()
        });
        PolicyStatus {
            actions: actions.collect(),
            cleared_rules: self.permits.cleared.iter().map(ToString::to_string).collect(),
            clearances: self.permits.terms.values().cloned().collect(),
            ..self.status.clone()
        }
    }
}

fn mode(action: &ActionState) -> Mode {
    match action.rule.timing {
        _ if !action.rule.enabled => Mode::Disabled,
        _ if !action.status.bootstrap_complete => Mode::PendingBootstrap,
        _ if action.is_event_driven() => Mode::EventDriven,
        Timing::Date(_) => Mode::ScanAtDate,
        _ => Mode::ScanOnly,
    }
}

pub fn earliest(times: impl IntoIterator<Item = Option<Timestamp>>) -> Option<Timestamp> {
    times.into_iter().flatten().min()
}
