//! What a policy knows of its own work: takes the last status, says when to scan, and gives the next status.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;

use super::log::Standing;
use crate::api::Span;
use crate::api::policy::PolicySpec;
use crate::api::policy_status::{ActionStatus, DegradedReason, MAX_ACTIONS, Mode, PolicyStatus};
use crate::core::lifecycle::{ActionId, ActionKind, DAY, Permits, Policy, RuleAction, Timing, guard_scope, later};

/// Bounds on the gap between the scans that catch what a change log lost.
const MIN_SAFETY_GAP: Duration = DAY.saturating_mul(7);
const MAX_SAFETY_GAP: Duration = DAY.saturating_mul(30);

pub struct ActionState {
    pub rule: Arc<RuleAction>,
    pub status: ActionStatus,
    /// Something falls due at this time whose key Pending does not hold.
    pub reach: Option<Timestamp>,
    /// Pending had no room for one of its keys.
    pub overflowed: bool,
    pub log: Standing,
}

impl ActionState {
    pub fn is_event_driven(&self) -> bool {
        self.log.follows && !self.overflowed
    }
}

pub struct Book {
    /// All but `actions`, `cleared_rules` and `clearances`, which `render` fills in.
    pub status: PolicyStatus,
    pub permits: Permits,
    pub generation: i64,
    /// In the order of the rules.
    pub actions: Vec<ActionState>,
    index: BTreeMap<ActionId, usize>,
    dry_run: bool,
    scan_interval: Option<Duration>,
}

impl Book {
    pub fn new(spec: &PolicySpec, policy: &Policy, mut status: PolicyStatus, generation: i64) -> Self {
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
                let follows = last.mode == Mode::EventDriven;
                let status = ActionStatus {
                    rule_id: rule.rule_id.clone(),
                    rule_hash: rule.hash.to_string(),
                    action_kind: rule.kind,
                    bootstrap_complete: last.bootstrap_complete && active,
                    ..last
                };
                ActionState {
                    rule: rule.clone(),
                    status,
                    reach: None,
                    overflowed: false,
                    log: Standing { follows, degraded: None },
                }
            })
            .collect();
        let index = actions.iter().enumerate().map(|(at, action)| (action.rule.id(), at)).collect();
        let scan_interval = spec.scan_interval.map(Span::duration);
        Self { status, permits, generation, actions, index, dry_run: spec.dry_run, scan_interval }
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

    /// Pending is not in status, so after a restart only a scan can find what it held.
    pub fn forget_pending(&mut self) {
        let due = self.status.next_due_time.filter(|_| !self.dry_run);
        self.actions.iter_mut().for_each(|action| action.reach = due);
    }

    /// Asks for a complete scan, from the start.
    pub fn owe_scan(&mut self) {
        self.status.scanned_generation = None;
        self.status.scan = None;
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
            _ if !action.is_event_driven() || action.rule.kind == ActionKind::AbortMultipartUpload => DAY,
            age => age.unwrap_or_default().clamp(MIN_SAFETY_GAP, MAX_SAFETY_GAP),
        });
        let by_rule = match action.rule.timing {
            _ if action.is_event_driven() => None,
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
