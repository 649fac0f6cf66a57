//! The people who run the cluster: they edit policies, lead the move from stage to stage, and answer blockers.

use std::sync::Arc;

use kube::ResourceExt;

use super::cluster::{MoveResource, PolicyResource};
use super::rules::Policy;
use super::scenario::MIDNIGHT;
use super::world::{BUCKET, Side, World, note};
use super::{check, clients};
use crate::api::blocker::{BlockerReason, LifecycleBlocker, Phase, Resolution, SubjectRef};
use crate::api::decommission::{AcceptedFinding, BucketStatus, DecommissionSpec, FindingName};
use crate::api::policy_status::PolicyStatus;
use crate::core::lifecycle::is_shield;
use crate::core::migration::claim::CLAIM_TAG;

fn subject(world: &World, kind: &str, name: &str) -> SubjectRef {
    SubjectRef { kind: kind.into(), name: name.into(), uid: format!("uid-{}", world.serial()) }
}

/// Creates the policy, or edits the one of that name.
pub fn apply_policy(world: &World, name: &str, meaning: Policy) {
    note!(world, "person applies policy {name}: {meaning:?}");
    let (spec, meaning) = (Arc::new(meaning.spec(&world.scenario)), Arc::new(meaning));
    let uid = world.edit_cluster(|cluster| {
        let at =
            cluster.policies.binary_search_by(|policy| policy.subject.name.as_str().cmp(name)).unwrap_or_else(|at| {
                let (subject, status) = (subject(world, "LifecyclePolicy", name), Arc::new(PolicyStatus::default()));
                let (meaning, spec) = (meaning.clone(), spec.clone());
                cluster
                    .policies
                    .insert(at, PolicyResource { subject, generation: 0, meaning, spec, status, bookmark: None });
                at
            });
        let policy = &mut cluster.policies[at];
        (policy.generation, policy.spec, policy.meaning) = (policy.generation + 1, spec, meaning.clone());
        policy.subject.uid.clone()
    });
    check::on_policy(world, &uid, &meaning);
}

pub fn change_a_policy(world: &World) {
    let dice = &world.dice;
    let name = dice.pick(&["first", "first", "second"]);
    let old = world.cluster.lock().policies.iter().find(|policy| policy.subject.name == name).cloned();
    let Some(old) = old else { return apply_policy(world, name, Policy::draw(dice, Side::Source, MIDNIGHT)) };
    if dice.percent(75) {
        return apply_policy(world, name, old.meaning.edited(dice, MIDNIGHT));
    }
    note!(world, "person deletes policy {name}");
    world.edit_cluster(|cluster| {
        cluster.policies.retain(|policy| policy.subject != old.subject);
        cluster.drop_blockers_of(&old.subject.uid);
    });
    if dice.percent(50) {
        apply_policy(world, name, (*old.meaning).clone());
    }
}

/// Replaces the move, if there is one, by a new resource with no status.
pub fn create_move(world: &World, spec: DecommissionSpec) {
    let DecommissionSpec { stage, on_policy_change, on_target_change, settle_time, .. } = &spec;
    note!(world, "person creates the move at {stage:?}, {on_policy_change:?}, {on_target_change:?}, {settle_time}");
    world.accepted.lock().extend(spec.accept_findings.iter().map(|finding| finding.name));
    let moving = MoveResource {
        subject: subject(world, "PoolDecommission", "move"),
        generation: 1,
        created: world.operator_time(),
        spec,
        status: BucketStatus::new(BUCKET, BUCKET),
    };
    world.edit_cluster(|cluster| {
        if let Some(old) = cluster.moving.replace(moving) {
            cluster.drop_blockers_of(&old.subject.uid);
        }
    });
}

pub fn edit_move(world: &World, edit: impl FnOnce(&mut DecommissionSpec)) {
    world.edit_cluster(|cluster| {
        let Some(moving) = &mut cluster.moving else { return };
        let before = moving.spec.clone();
        edit(&mut moving.spec);
        if moving.spec != before {
            moving.generation += 1;
            note!(world, "person sets stage {:?}, suspend {}", moving.spec.stage, moving.spec.suspend);
        }
    });
}

/// Accepts the findings that stop the move, and tells whether there were any.
pub fn accept_findings(world: &World) -> bool {
    let status = world.cluster.lock().moving.as_ref().map(|moving| moving.status.clone());
    let Some(status) = status.filter(|status| status.reason == "FindingsNotAccepted") else { return false };
    let names = status.findings.iter().map(|finding| finding.name);
    let named: Vec<_> = names.filter(|name| status.message.contains(&format!("{name:?}"))).collect();
    accept(world, named);
    true
}

fn accept(world: &World, names: Vec<FindingName>) {
    note!(world, "person accepts {names:?}");
    world.accepted.lock().extend(&names);
    edit_move(world, |spec| {
        for finding in names.into_iter().map(|name| AcceptedFinding { name, bucket: "*".into() }) {
            if !spec.accept_findings.contains(&finding) {
                spec.accept_findings.push(finding);
            }
        }
    });
}

/// The blockers that wait for a person.
pub fn waiting(world: &World) -> Vec<LifecycleBlocker> {
    let waits =
        |blocker: &&LifecycleBlocker| (blocker.phase(), blocker.resolution()) == (Phase::Open, Resolution::Pending);
    world.cluster.lock().blockers.values().filter(waits).cloned().collect()
}

fn answer(world: &World, blocker: &LifecycleBlocker, resolution: Resolution) {
    note!(world, "person answers {} with {resolution:?}", blocker.name_any());
    world.count("blockers answered");
    check::on_answer(world, blocker, resolution);
    let mut edited = blocker.clone();
    edited.metadata.resource_version = Some(world.serial().to_string());
    let status = edited.status.get_or_insert_default();
    (status.resolution, status.resolution_reason) = (resolution, "simulated".into());
    world.edit_cluster(|cluster| cluster.blockers.insert(edited.name_any(), edited));
}

/// Any answer at all, to any blocker that is not resolved.
pub fn answer_at_random(world: &World) {
    let dice = &world.dice;
    let unresolved: Vec<_> =
        world.cluster.lock().blockers.values().filter(|blocker| blocker.phase() != Phase::Resolved).cloned().collect();
    let Some(blocker) = dice.any(&unresolved) else { return };
    match dice.below(10) {
        0 => {
            note!(world, "person deletes {}", blocker.name_any());
            world.edit_cluster(|cluster| cluster.blockers.remove(&blocker.name_any()));
        }
        _ if blocker.is_answered() => {}
        1 | 2 => answer(world, &blocker, Resolution::Quarantine),
        3 | 4 => answer(world, &blocker, Resolution::Retry),
        _ => answer(world, &blocker, Resolution::Resume),
    }
}

/// Resumes what can be resumed, and sets aside a key that someone has disturbed and that Resume did not help.
pub fn answer_with_care(world: &World) {
    for blocker in waiting(world) {
        if uncover_hidden_keys(world, &blocker) || lower_shield(world, &blocker) {
            continue;
        }
        let answers = blocker.spec.key.as_ref().and_then(|key| world.checker.lock().answers.get(key).copied());
        let tried = answers > Some(4) || blocker.status.as_ref().is_some_and(|status| status.retry_count > 0);
        let disturbed = blocker.spec.key.as_deref().is_some_and(|key| world.checker.lock().is_disturbed(key));
        let hopeless = tried && disturbed && blocker.spec.reason != BlockerReason::AccessDenied;
        answer(world, &blocker, if hopeless { Resolution::Quarantine } else { Resolution::Resume });
    }
}

fn message(blocker: &LifecycleBlocker) -> &str {
    blocker.status.as_ref().map_or("", |status| &status.message)
}

pub fn advises_resume(blocker: &LifecycleBlocker) -> bool {
    message(blocker).contains("Set resolution to Resume")
}

fn delete(world: &World, side: Side, key: &str, id: &str) {
    note!(world, "person deletes a version of {key}, as a blocker advises");
    world.checker.lock().person_acts = true;
    clients::remove(world, side, key, id);
    world.checker.lock().person_acts = false;
}

/// Takes one of the two ways that a blocker names past a key that hides others. Neither needs an answer.
fn uncover_hidden_keys(world: &World, blocker: &LifecycleBlocker) -> bool {
    let names_both = message(blocker).contains("list UnlistableKeys in spec.acceptFindings");
    let Some(key) = blocker.spec.key.as_deref().filter(|_| names_both) else { return false };
    // The key may be in conflict on the target too, which only another look shows.
    if world.checker.lock().has_foreign_writes(key) && world.dice.percent(30) {
        return false;
    }
    if world.dice.percent(50) {
        accept(world, vec![FindingName::UnlistableKeys]);
    } else {
        check::disturb(world, key, check::Cause::Straggler);
        let entries = world.store(Side::Source).entries(BUCKET, key);
        entries.iter().for_each(|stored| delete(world, Side::Source, key, &stored.entry.id));
    }
    true
}

pub fn names_a_shield(blocker: &LifecycleBlocker) -> bool {
    message(blocker).contains("a shield of Sluice's")
}

/// Makes the key readable, as the client that undeleted it may have meant.
fn lower_shield(world: &World, blocker: &LifecycleBlocker) -> bool {
    let (Some(key), true) = (blocker.spec.key.as_deref(), names_a_shield(blocker)) else { return false };
    let side = world.cluster.lock().policy(&blocker.spec.subject_ref.uid).map(|policy| policy.meaning.side);
    let is_moves = blocker.spec.subject_ref.kind == "PoolDecommission";
    let Some(side) = side.or(is_moves.then_some(Side::Source)) else { return false };
    let shields = world.store(side).entries(BUCKET, key).into_iter().map(|stored| stored.entry);
    for shield in shields.filter(|entry| is_shield(entry) && message(blocker).contains(&entry.id)) {
        if world.checker.lock().clients != Some(side) {
            check::disturb(
                world,
                key,
                if side == Side::Source { check::Cause::Straggler } else { check::Cause::Intruder },
            );
        }
        delete(world, side, key, &shield.id);
    }
    world.count("shields lowered by a person");
    answer(world, blocker, Resolution::Retry);
    true
}

/// Does what each blocker's message says, with no thought. A key that this does not help is set aside.
pub fn follow_advice(world: &World) {
    for blocker in waiting(world) {
        if uncover_hidden_keys(world, &blocker) || lower_shield(world, &blocker) {
            continue;
        }
        let (text, spec) = (message(&blocker), &blocker.spec);
        let Some(key) = spec.key.as_deref().filter(|_| !advises_resume(&blocker)) else {
            answer(world, &blocker, Resolution::Resume);
            continue;
        };
        let tries = world.checker.lock().answers.get(key).copied().unwrap_or(0);
        if tries > 4 && world.checker.lock().is_disturbed(key) && spec.reason != BlockerReason::AccessDenied {
            answer(world, &blocker, Resolution::Quarantine);
            continue;
        }
        let delete = |side, id: &str| delete(world, side, key, id);
        if text.contains("delete it from the target") {
            let names = |word: &String| text.contains(&format!("{word:?}"));
            let mut held = world.store(Side::Target).entries(BUCKET, key).into_iter().map(|stored| stored.entry);
            let meant = held.find(|entry| names(&entry.id) && (!text.contains("ETag") || names(&entry.etag)));
            meant.inspect(|entry| delete(Side::Target, &entry.id));
        } else if text.contains("by its id on the source") && world.dice.percent(50) {
            spec.version_id.iter().for_each(|id| delete(Side::Source, id));
        }
        let resumes = text.contains("then set resolution to Resume");
        answer(world, &blocker, if resumes { Resolution::Resume } else { Resolution::Retry });
    }
}

/// `sluice release`, for the half claim that a resource left when it was deleted between its two tags.
pub fn release_half_claim(world: &World) {
    if !world.cluster.lock().moving.as_ref().is_some_and(is_refused) {
        return;
    }
    let stores = [Side::Source, Side::Target].map(|side| world.store(side));
    let claims =
        stores.map(|store| store.has_bucket(BUCKET).then(|| store.tags_of(BUCKET).remove(CLAIM_TAG)).flatten());
    if let [Some(claim), None] | [None, Some(claim)] = &claims
        && claim.ends_with("copying")
    {
        note!(world, "person releases {claim}");
        world.count("window: half a claim");
        let store = stores[usize::from(claims[0].is_none())];
        store.set_tags_of(BUCKET, store.tags_of(BUCKET).into_iter().filter(|(name, _)| name != CLAIM_TAG).collect());
    }
}

fn is_refused(moving: &MoveResource) -> bool {
    moving.status.reason == "BucketInAnotherMove"
}
