//! Metrics that repeat what the resources' status says.

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use kube::ResourceExt;
use kube::api::ObjectMeta;

use super::Sample::{Counter, Gauge};
use super::{Labels, Scrape, with};
use crate::api::blocker::{LifecycleBlocker, Phase};
use crate::api::decommission::DecommissionStatus;
use crate::api::policy_set::PolicySetStatus;
use crate::api::policy_status::PolicyStatus;
use crate::api::reason::Reason;
use crate::engine::control::{Health, State};
use crate::operator::cache::{Table, name_of};
use crate::operator::caches::Caches;
use crate::operator::cluster::{Kind, metadata};
use crate::operator::conditions;

pub fn gather(caches: &Caches, scrape: &mut Scrape) {
    states(scrape, &caches.pools.read(), |pool| Some(&pool.status.as_ref()?.conditions));
    states(scrape, &caches.policies.read(), |policy| Some(&policy.status.as_ref()?.conditions));
    states(scrape, &caches.policy_sets.read(), |set| Some(&set.status.as_ref()?.conditions));
    states(scrape, &caches.moves.read(), |one| Some(&one.status.as_ref()?.conditions));
    states(scrape, &caches.rebalances.read(), |rebalance| Some(&rebalance.status.as_ref()?.conditions));
    let now = Timestamp::now();
    for one in caches.policies.read().decoded() {
        one.status.iter().for_each(|status| policy(scrape, &labels(&one.metadata), status, now));
    }
    for one in caches.policy_sets.read().decoded() {
        one.status.iter().for_each(|status| policy_set(scrape, &labels(&one.metadata), status));
    }
    for one in caches.moves.read().decoded() {
        one.status.iter().for_each(|status| decommission(scrape, &labels(&one.metadata), status));
    }
    caches.blockers.read().decoded().for_each(|one| blocker(scrape, one));
}

fn labels(metadata: &ObjectMeta) -> Labels {
    let (namespace, name) = name_of(metadata);
    vec![("namespace", namespace), ("name", name)]
}

fn states<K: Kind>(scrape: &mut Scrape, table: &Table<K>, conditions_of: fn(&K) -> Option<&Vec<Condition>>) {
    for seen in table.all() {
        let health = match seen {
            Ok(resource) => conditions_of(resource).and_then(|conditions| conditions::health(conditions)),
            Err(_) => Some(Health::new(State::Stalled, Reason::InvalidResource, "")),
        };
        let Health { state, reason, .. } =
            health.unwrap_or_else(|| Health::new(State::Reconciling, Reason::Pending, ""));
        let more = [("kind", &*K::kind(&())), ("state", &format!("{state:?}")), ("reason", &reason.to_string())];
        let help = "Always 1: whether a resource is Ready, Reconciling or Stalled, and why.";
        scrape.add("resource_state", help, with(&labels(metadata(seen)), &more), Gauge(1.0));
    }
}

fn policy(scrape: &mut Scrape, labels: &Labels, status: &PolicyStatus, now: Timestamp) {
    let age = |since: Option<Timestamp>| since.map_or(0, |since| now.duration_since(since).as_secs().max(0));
    let mut gauge = |name, help, value: i64| scrape.add(name, help, labels.clone(), Gauge(value as f64));
    gauge("policy_backlog_versions", "Versions and markers that are due and still there.", status.backlog.versions);
    gauge("policy_backlog_bytes", "Their size.", status.backlog.bytes);
    let help = "How long the most overdue of them has been due.";
    gauge("policy_overdue_seconds", help, age(status.backlog.oldest_due_time));
    let help = "How late the slowest stream of the change log is.";
    gauge("policy_stream_lag_seconds", help, age(status.lagging_since_time));
    if let Some(scan) = &status.last_scan {
        let help = "When the last complete scan ended.";
        gauge("policy_last_scan_timestamp_seconds", help, scan.completion_time.as_second());
    }
    for action in &status.actions {
        if let Some(reason) = action.degraded_reason {
            let labels = with(labels, &[("reason", &format!("{reason:?}"))]);
            scrape.add("policy_degraded_actions", "Actions that are degraded.", labels, Gauge(1.0));
        }
        let labels = with(labels, &[("rule", &action.rule_id), ("action", &format!("{:?}", action.action_kind))]);
        for (outcome, count) in [
            ("Expired", action.expired),
            ("SkippedObjectLock", action.skipped_object_lock),
            ("SkippedReplication", action.skipped_replication),
            ("Error", action.errors),
        ] {
            let labels = with(&labels, &[("outcome", outcome)]);
            scrape.add("policy_outcomes", "What became of due actions.", labels, Counter(count as f64));
        }
        let help = "The size of what has expired.";
        scrape.add("policy_expired_bytes", help, labels, Counter(action.expired_bytes as f64));
    }
}

fn policy_set(scrape: &mut Scrape, labels: &Labels, status: &PolicySetStatus) {
    let known =
        [("Ready", status.ready_policies), ("Held", status.held_policies), ("Stalled", status.stalled_policies)];
    let rest = known.iter().fold(status.policies, |rest, (_, count)| rest.saturating_sub(*count));
    for (state, count) in known.into_iter().chain([("Reconciling", rest)]) {
        let labels = with(labels, &[("state", state)]);
        scrape.add("policy_set_policies", "The set's policies, one for each bucket.", labels, Gauge(count as f64));
    }
}

fn decommission(scrape: &mut Scrape, labels: &Labels, status: &DecommissionStatus) {
    let phase = with(labels, &[("phase", &format!("{:?}", status.phase))]);
    scrape.add("move_phase", "Always 1: the move's phase.", phase, Gauge(1.0));
    let mut gauge = |name, help, value: f64| scrape.add(name, help, labels.clone(), Gauge(value));
    let help = "Versions and markers written to the source after cutover, as of the last look.";
    gauge("move_late_writes", help, status.late_writes as f64);
    if let Some(pass) = &status.last_pass {
        let help = "When the last pass of Copy began: the target has what was written before then.";
        gauge("move_last_pass_timestamp_seconds", help, pass.start_time.as_second() as f64);
    }
    if let Some(switch) = &status.switch {
        if let Some(keys) = switch.lag_keys {
            gauge("move_lag_keys", "Keys that clients have changed and the other side has yet to follow.", keys as f64);
        }
        if let Some(seconds) = switch.lag_seconds {
            gauge("move_lag_seconds", "How long ago the first of them changed.", seconds as f64);
        }
        let help = "The longest that a switch has held writes.";
        gauge("move_longest_hold_seconds", help, switch.longest_hold_milliseconds as f64 / 1000.0);
    }
    let Some(progress) = &status.progress else { return };
    let help = "How much of the work up to the stage asked for is done.";
    gauge("move_progress_ratio", help, f64::from(progress.percent) / 100.0);
    for (state, versions, bytes) in [
        ("Total", progress.total_versions, Some(progress.total_bytes)),
        ("Copied", progress.copied_versions, Some(progress.copied_bytes)),
        ("Expired", progress.expired_versions, Some(progress.expired_bytes)),
        ("Removed", progress.removed_versions, Some(progress.removed_bytes)),
        ("Retained", progress.retained_versions, None),
    ] {
        let labels = with(labels, &[("state", state)]);
        scrape.add("move_versions", "The move's versions.", labels.clone(), Gauge(versions as f64));
        if let Some(bytes) = bytes {
            scrape.add("move_bytes", "The size of the move's versions.", labels, Gauge(bytes as f64));
        }
    }
}

fn blocker(scrape: &mut Scrape, blocker: &LifecycleBlocker) {
    if blocker.phase() != Phase::Resolved {
        let labels = vec![
            ("namespace", blocker.namespace().unwrap_or_default()),
            ("name", blocker.spec.subject_ref.name.clone()),
            ("kind", blocker.spec.subject_ref.kind.clone()),
            ("reason", format!("{:?}", blocker.spec.reason)),
            ("phase", format!("{:?}", blocker.phase())),
        ];
        scrape.add("blockers", "Open and quarantined blockers, by the resource that they hold.", labels, Gauge(1.0));
    }
}
