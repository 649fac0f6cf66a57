//! Takes a set's policies, and gives its counts and its health.

use kube::ResourceExt;

use super::fleet::{Fleet, Listing, Member, Step, is_observed};
use crate::api::names;
use crate::api::policy_set::{LifecyclePolicySet, MAX_LISTED, PolicySetStatus, SparedBucket, UnreadyPolicy};
use crate::api::reason::Reason;
use crate::engine::control::{Health, State};
use crate::engine::moves::summary::some_of;
use crate::operator::conditions;
use crate::store::StoreError;

/// For a listing or a read of tags that failed.
pub fn unreadable(what: &str, error: &StoreError) -> Health {
    let state = if error.is_transient() { State::Reconciling } else { State::Stalled };
    Health::new(state, error.reason(), format!("Cannot {what}: {error}."))
}

fn health_of(member: &Member) -> Health {
    if member.step == Step::Yield {
        let message = "A policy of that name is not this set's. Delete it, or add the bucket to excludeNames.";
        return Health::new(State::Stalled, Reason::NotOwned, message);
    }
    let current = member.policy.as_ref().filter(|policy| member.step == Step::Keep && is_observed(policy));
    let shown = current.and_then(|policy| conditions::health(&policy.status.as_ref()?.conditions));
    shown.unwrap_or_else(|| Health::new(State::Reconciling, Reason::Pending, ""))
}

/// The status has no conditions and no generation.
pub fn sum_up(set: &LifecyclePolicySet, listing: &Listing, fleet: &Fleet) -> (PolicySetStatus, Health) {
    let (mut status, mut unready) = (PolicySetStatus::default(), Vec::new());
    for member in fleet.members.iter().filter(|member| member.step != Step::Delete) {
        let health = health_of(member);
        status.policies += 1;
        status.ready_policies += i64::from(health.state == State::Ready);
        status.held_policies += i64::from(health.reason == Reason::HeldByMove);
        status.stalled_policies += i64::from(health.state == State::Stalled);
        if let Some(own) = member.policy.as_ref().and_then(|policy| policy.status.as_ref()) {
            let (versions, bytes) = own.last_scan.as_ref().map_or((0, 0), |scan| (scan.due_versions, scan.due_bytes));
            status.due_versions = status.due_versions.saturating_add(versions);
            status.due_bytes = status.due_bytes.saturating_add(bytes);
            status.backlog += own.backlog;
            status.held_by_guard += own.held_by_guard;
        }
        unready.extend((health.state != State::Ready).then_some((member.bucket.as_str(), health)));
    }
    unready.sort_by_key(|(_, it)| (it.state != State::Stalled, !it.reason.is_fault(), it.reason == Reason::HeldByMove));
    let listed = |(bucket, health): &(&str, Health)| UnreadyPolicy {
        bucket: (*bucket).to_owned(),
        policy: names::set_policy(&set.name_any(), bucket),
        reason: health.reason.to_string(),
    };
    status.not_ready = unready.iter().take(MAX_LISTED).map(listed).collect();
    let skipped = fleet.skipped.iter().map(|(bucket, reason)| SparedBucket { bucket: bucket.clone(), reason: *reason });
    status.skipped = skipped.take(MAX_LISTED).collect();

    let of_policies = of_policies(set, &status, &unready, fleet);
    let health = match of_listing(listing) {
        // A fault that passes by itself does not hide one that needs a person.
        Some(own) if own.state == State::Stalled || of_policies.state != State::Stalled => own,
        _ => of_policies,
    };
    (status, health)
}

fn of_listing(listing: &Listing) -> Option<Health> {
    let (health, consequence) = match listing {
        Listing::Awaited => return Some(Health::starting()),
        Listing::Failed(health) => (health.clone(), "No bucket joins or leaves meanwhile."),
        Listing::Done(selection) => {
            let error = selection.unread.values().min_by_key(|error| error.is_transient())?;
            let buckets: Vec<_> = selection.unread.keys().map(String::as_str).collect();
            let health = unreadable(&format!("read the tags of {}", some_of(&buckets)), error);
            (health, "Such a bucket neither joins nor leaves. To do without it, add it to excludeNames.")
        }
    };
    Some(Health { message: format!("{} {consequence}", health.message), ..health })
}

fn of_policies(set: &LifecyclePolicySet, sum: &PolicySetStatus, unready: &[(&str, Health)], fleet: &Fleet) -> Health {
    let mut tally = format!("Policies that are Ready: {} of {}.", sum.ready_policies, sum.policies);
    if sum.held_policies > 0 {
        tally += &format!(" Held by moves: {}.", sum.held_policies);
    }
    let guarded = unready.iter().filter(|(_, health)| health.reason == Reason::GuardExceeded);
    let guarded: Vec<_> = guarded.map(|(bucket, _)| *bucket).collect();
    let (state, reason, detail) = match unready.iter().find(|(_, health)| health.reason != Reason::HeldByMove) {
        _ if !guarded.is_empty() => {
            let detail = format!(
                " The guard holds back {} versions in {}. If that is meant, run \
                 `sluice blockers resume -n {} --set {} --reason GuardExceeded`. If not, edit the set.",
                sum.held_by_guard.versions,
                some_of(&guarded),
                set.namespace().unwrap_or_default(),
                set.name_any()
            );
            (State::Stalled, Reason::GuardExceeded, detail)
        }
        Some((bucket, Health { state, reason, message })) => {
            let policy = names::set_policy(&set.name_any(), bucket);
            let own = match (state, reason) {
                (_, Reason::NotOwned) => Reason::NotOwned,
                (State::Stalled, _) => Reason::PolicyStalled,
                _ => Reason::WaitingForPolicies,
            };
            (*state, own, format!(" LifecyclePolicy {policy} of bucket {bucket} is {reason}. {message}"))
        }
        None if fleet.members.iter().any(Member::needs_write) => {
            (State::Reconciling, Reason::WaitingForPolicies, " Others are being deleted.".to_owned())
        }
        None if set.spec.template.suspend => (State::Ready, Reason::Suspended, " They are suspended.".to_owned()),
        None if sum.policies == 0 => (State::Ready, Reason::NoBuckets, " No bucket is selected.".to_owned()),
        None if set.spec.template.dry_run => {
            (State::Ready, Reason::DryRun, format!(" A dry run: {} versions would expire.", sum.due_versions))
        }
        None => (State::Ready, Reason::Active, String::new()),
    };
    Health::new(state, reason, (tally + &detail).trim_end())
}
