//! Holds what Sluice sends against what the cluster shows, and the other way round: promises 4, 5 and 6, and the guard.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::ending::is_given_up;
use super::oracle::{self, Deed, Key};
use super::{Cause, Checker, Policies, Promise, Request, Role, Violation, live_policies, number, shape};
use crate::api::blocker::{BlockerReason, LifecycleBlocker, Phase, Resolution};
use crate::api::decommission::{BucketStatus, FindingName, MovePhase, Stage};
use crate::api::{KeySpan, names};
use crate::core::migration::claim::CLAIM_TAG;
use crate::engine::supervisor::RangeLease;
use crate::sim::people;
use crate::sim::rules::{Kind, Policy, Rule};
use crate::sim::scenario::{HIDING_KEY, NESTED_KEY, RESERVED_KEY};
use crate::sim::world::{BUCKET, Side, World};
use crate::store::memory::{Call, Op};

/// `is_new` is false for the later items of a batch, which were sent with its first.
pub(super) fn judge_sending(
    world: &World,
    checker: &Checker,
    side: Side,
    call: &Call,
    request: &Request,
    is_new: bool,
) -> Result<(), Violation> {
    let (actor, cluster, store) = (&checker.actors[call.actor], world.cluster.lock(), world.store(side));
    let (role, uid) = (actor.order.role, &actor.order.subject.uid);
    let broken = |promise: Promise, what: &str| {
        Err(promise.broken(format!("{} sends {:?} for {}/{} {what}", call.actor, call.op, side.pool(), call.key)))
    };
    if let Some(loan) = &actor.loan {
        world.count(match (role, call.op) {
            (Role::Policy, _) => "helpers' writes for a policy",
            (Role::Move, Op::Remove) => "helpers' removals in Drain",
            (Role::Move, _) => "helpers' writes in Copy",
        });
        let is_its = |(range, spans): &(RangeLease, Vec<KeySpan>)| {
            range.name == *loan && (call.key.is_empty() || spans.iter().any(|span| span.holds(call.key)))
        };
        if is_new && !cluster.lent(names::ORDER).iter().any(is_its) {
            return broken(Promise::OneReplicaAtATime, "without the Lease of that range");
        }
    } else if is_new && cluster.holder(actor.order.side) != Some(actor.replica) {
        return broken(Promise::OneReplicaAtATime, "without the bucket's Lease");
    }
    // Only a move's helpers copy beside the policies' deletes.
    let is_anothers = |(range, spans): &(RangeLease, Vec<KeySpan>)| {
        let is_of_move = cluster.moving.as_ref().is_some_and(|it| it.subject.name == range.task);
        range.bucket == actor.order.side.bucket()
            && Some(&range.name) != actor.loan.as_ref()
            && (role == Role::Move || !is_of_move)
            && spans.iter().any(|span| span.holds(call.key))
    };
    let is_of_upload = role == Role::Policy && call.op == Op::AbortUpload;
    if is_new && !call.key.is_empty() && !is_of_upload && cluster.lent(names::REPORT).iter().any(is_anothers) {
        return broken(Promise::OneReplicaAtATime, "while a helper has that key");
    }
    let moving = cluster.moving.as_ref().filter(|moving| moving.status.observed_generation == moving.generation);
    if role == Role::Move && moving.is_some_and(|it| it.subject.uid == *uid && it.generation != actor.order.generation)
    {
        return broken(Promise::PolicyChangeStopsWork, "under a spec that status shows as replaced");
    }
    if !matches!(call.op, Op::Remove | Op::Hide | Op::AbortUpload) || (role, side) == (Role::Move, Side::Target) {
        return Ok(());
    }
    if call.op == Op::AbortUpload {
        let upload = store.open_uploads(BUCKET).into_iter().find(|upload| upload.key == call.key);
        let is_due = |initiated| match role {
            Role::Move => request.after_cutover,
            Role::Policy => (request.policies.iter())
                .any(|it| it.0 == *uid && oracle::allows_abort(&it.1, call.key, initiated, store.time())),
        };
        // The target can hold several uploads of one key, and the call does not say which is meant.
        if side == Side::Source && !upload.and_then(|upload| upload.initiated).is_none_or(is_due) {
            return broken(Promise::OnlyWhatIsDue, "before it is due");
        }
        return Ok(());
    }
    let is_quarantine = |blocker: &LifecycleBlocker| {
        (blocker.phase(), blocker.resolution()) == (Phase::Quarantined, Resolution::Quarantine)
            && blocker.spec.key.as_deref() == Some(call.key)
    };
    if cluster.blockers_of(uid).any(is_quarantine) {
        return broken(Promise::NothingIsDropped, "although it is quarantined");
    }
    if !is_new {
        return Ok(());
    }
    for version in actor.fence.policies.iter().filter(|version| role == Role::Move || version.uid == *uid) {
        let live = cluster.policies.iter().find(|policy| policy.subject.uid == version.uid);
        if live.is_some_and(|policy| policy.status.observed_generation > version.generation) {
            return broken(Promise::PolicyChangeStopsWork, "under a policy that status shows as replaced");
        }
    }
    let stops = |blocker: &LifecycleBlocker| {
        (blocker.spec.reason, blocker.phase(), blocker.resolution())
            == (BlockerReason::PolicyChanged, Phase::Open, Resolution::Pending)
    };
    let stopped =
        moving.is_some_and(|it| it.spec.stage > Stage::Plan && cluster.blockers_of(&it.subject.uid).any(stops));
    // A new policy that is already running stops once the supervisor's cache shows the hold.
    let cache_lag = Duration::from_millis(world.scenario.weather.cache_lag);
    let is_unaware = role == Role::Policy && checker.stopped_at.is_some_and(|at| at.elapsed() <= cache_lag);
    if side == Side::Source && stopped && !is_unaware {
        return broken(Promise::PolicyChangeStopsWork, "while a PolicyChanged blocker is open");
    }
    let claim = store.tags_of(BUCKET).remove(CLAIM_TAG).unwrap_or_default();
    if side == Side::Target && claim.ends_with("cutover") {
        return broken(Promise::ReadsDoNotChange, "while the move holds the target's policies");
    }
    Ok(())
}

/// Notes, for each new rule of a guarded policy, the keys that any count must find due.
pub fn on_policy(world: &World, uid: &str, policy: &Policy) {
    let checker = &mut *world.checker.lock();
    let now = world.store(policy.side).time();
    for (rule, _) in policy.rules.iter().filter(|_| policy.guard.is_some()) {
        let known = (uid.to_owned(), *rule);
        if checker.known_rules.contains(&known) {
            continue;
        }
        checker.known_rules.push(known);
        // Exclusions can be edited, so the keys that any of them could spare are left out.
        let cautious = Policy { spares_folder: true, spares_tag: true, ..policy.clone() };
        let keys =
            checker.past.iter().filter(|((side, _), _)| *side == policy.side).filter_map(|((_, name), moments)| {
                let moment = moments.last()?;
                let key = Key { name, entries: &moment.entries, versioning: moment.versioning, now, origins: &[] };
                let is_version = |deed| !matches!(deed, Deed::Remove(at) if key.entries[at].entry.is_marker());
                key.deeds().any(|deed| is_version(deed) && key.allows(&cautious, rule, deed, &[])).then(|| name.clone())
            });
        if rule.kind != Kind::Uploads && !world.scenario.replicates {
            checker.guarded.push((uid.to_owned(), *rule, world.serial(), keys.collect()));
        }
    }
}

/// Whether more keys than the guard allows have been due and untouched since the rule appeared, so that any count saw them.
pub(super) fn is_held_by_guard(world: &World, checker: &Checker, side: Side, uid: &str, rule: &Rule) -> bool {
    let Some((.., step, keys)) = checker.guarded.iter().find(|it| it.0 == uid && it.1 == *rule) else { return false };
    let untouched = keys.iter().filter(|key| checker.since(side, key, *step).len() == 1 && !checker.is_disturbed(key));
    let limit = world.cluster.lock().policy(uid).and_then(|policy| policy.meaning.guard);
    limit.is_some_and(|limit| untouched.count() > limit)
}

pub fn on_answer(world: &World, blocker: &LifecycleBlocker, resolution: Resolution) {
    let (checker, spec) = (&mut *world.checker.lock(), &blocker.spec);
    spec.key.iter().for_each(|key| *checker.answers.entry(key.clone()).or_default() += 1);
    match (resolution, spec.reason) {
        (Resolution::Quarantine, _) => spec.key.iter().for_each(|key| checker.befall(key, Cause::Quarantine)),
        (Resolution::Resume, BlockerReason::TargetConflict) => {
            checker.resumed.extend(spec.key.clone());
            checker.overruled.extend(spec.key.clone().filter(|_| !people::advises_resume(blocker)));
        }
        (Resolution::Resume, BlockerReason::Rejected) if spec.key.is_none() => {
            world.accepted.lock().extend([FindingName::UnlistableOnTarget]);
        }
        (Resolution::Resume, BlockerReason::GuardExceeded) => checker.guarded.retain(|it| it.0 != spec.subject_ref.uid),
        _ => {}
    }
}

pub fn on_blocker(world: &World, old: Option<&LifecycleBlocker>, new: &LifecycleBlocker) {
    let (mut checker, spec) = (world.checker.lock(), &new.spec);
    let what = format!("{:?} blocker of {} for {:?}", spec.reason, spec.subject_ref.name, spec.key);
    let answer = old.map(LifecycleBlocker::resolution).unwrap_or_default();
    let is_moves_key = spec.key.is_some() && spec.subject_ref.kind == "PoolDecommission";
    let was_open = old.is_some_and(|old| old.phase() != Phase::Resolved);
    let key = spec.key.as_deref().unwrap_or_default();
    let is_set_aside = old.is_some_and(|old| old.phase() == Phase::Quarantined)
        && answer == Resolution::Quarantine
        && !checker.entries(Side::Source, key).is_empty();
    match new.phase() {
        Phase::Quarantined if answer != Resolution::Quarantine => {
            world.fail(Promise::NothingIsDropped.broken(format!("nobody quarantined the {what}")));
        }
        // An open one may close itself: the move cannot end with its key neither moved nor set aside.
        Phase::Resolved if is_moves_key && is_set_aside => {
            world.fail(Promise::NothingIsDropped.broken(format!("nobody lifted the quarantine of the {what}")));
        }
        Phase::Open if !was_open => {
            world.count("blockers opened");
            if spec.reason == BlockerReason::PolicyChanged {
                checker.stopped_at = Some(Instant::now());
            }
            let tight = world.scenario.attempts < 30;
            let any = |causes: &[Cause]| causes.iter().any(|cause| checker.has(key, *cause));
            let is_odd = any(&[Cause::OddKey, Cause::Confused(Side::Source), Cause::Window]);
            let is_foreign = any(&[Cause::Straggler, Cause::Intruder, Cause::Mirror, Cause::Quarantine]);
            let is_unexplained = |(hidden, policies): &(Option<u64>, Policies)| {
                let is_live =
                    |(_, then): &(String, _)| live_policies(world).iter().any(|(_, now)| Arc::ptr_eq(now, then));
                !policies.iter().all(is_live)
                    || !checker.entries(Side::Source, key).iter().any(|it| number(it) == *hidden)
            };
            let has_cause = match spec.reason {
                BlockerReason::PolicyChanged | BlockerReason::GuardExceeded => true,
                BlockerReason::LostLog => !world.scenario.sound_log,
                BlockerReason::AccessDenied => checker.denied.contains(key),
                BlockerReason::RetryBudgetExhausted => tight,
                BlockerReason::VerificationFailed => tight || is_odd || is_foreign || any(&[Cause::Rot]),
                BlockerReason::Rejected if people::names_a_shield(new) => checker.uncovered.contains(key),
                BlockerReason::Rejected if spec.subject_ref.kind == "LifecyclePolicy" => {
                    is_odd || any(&[Cause::Confused(Side::Target)])
                }
                BlockerReason::Rejected if spec.key.is_none() => {
                    checker.has(NESTED_KEY, Cause::OddKey) || checker.has(RESERVED_KEY, Cause::OddKey)
                }
                BlockerReason::TargetConflict if key == HIDING_KEY && checker.has(NESTED_KEY, Cause::OddKey) => true,
                // Once its rule or the version under it is gone, a rule's marker looks like a straggler's.
                BlockerReason::TargetConflict if checker.hidden_late.get(key).is_some_and(is_unexplained) => true,
                BlockerReason::UndeleteOvertaken => checker.uncovered.contains(key),
                // Copies are missing, and Drain cannot tell that clients removed them: they are many, or it lost its place.
                BlockerReason::TargetConflict if spec.key.is_none() => {
                    !checker.discarded.is_empty() && (checker.status_was_lost || checker.discarded.len() >= 10)
                }
                BlockerReason::TargetConflict | BlockerReason::Rejected => is_odd || is_foreign || any(&[Cause::Rot]),
            };
            if !has_cause {
                let message = new.status.as_ref().map_or("", |status| &status.message);
                world.fail(
                    Promise::Finishes
                        .broken(format!("a client's own work or a transient error needs a person: {what}: {message}")),
                );
            }
        }
        _ => {}
    }
}

/// A straggler's write after the last look is the one thing that a Complete source can hold.
pub fn on_phase(world: &World, actor: &str, status: &BucketStatus) {
    if status.phase != MovePhase::Complete {
        return;
    }
    let (checker, source) = (&mut *world.checker.lock(), world.store(Side::Source));
    checker.source_is_off = true;
    let broken = |what: String| world.fail(Promise::CompleteMeansEmpty.broken(what));
    for key in source.contents(BUCKET).keys() {
        let looked = checker.actors[actor].listed(Side::Source, Some(key));
        match checker.since(Side::Source, key, looked).iter().find(|moment| moment.entries.is_empty()) {
            Some(_) => world.count("window: a write after the last look"),
            None if is_given_up(world, key) => world.count("window: the finding UnlistableKeys"),
            None => broken(format!("the source still holds {key} {}", shape(&source.entries(BUCKET, key)))),
        }
    }
    if source.free_versions(BUCKET) > 0 && source.contents(BUCKET).is_empty() {
        broken("the source still has free versions".into());
    }
    if !source.open_uploads(BUCKET).is_empty() {
        broken("the source still has an upload".into());
    }
}
