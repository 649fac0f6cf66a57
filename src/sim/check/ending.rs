//! Judges whole buckets: at the moment of cutover, while the work runs out, and at the end.

use std::collections::BTreeSet;

use jiff::SignedDuration;

use super::oracle::{self, Deed, Key};
use super::retention::folder_of;
use super::{Cause, Promise, Violation, name, number, reads, shape, undeletes, versioning};
use crate::api::Flavor;
use crate::api::blocker::{LifecycleBlocker, Phase};
use crate::api::decommission::{FindingName, MovePhase};
use crate::core::history::{Entry, Versioning};
use crate::core::migration::claim::CLAIM_TAG;
use crate::sim::cluster::{Cluster, PolicyResource};
use crate::sim::rules::{Kind, Unit};
use crate::sim::scenario::{HIDING_KEY, NESTED_KEY, RESERVED_KEY};
use crate::sim::world::{BUCKET, REPORTS, Side, World, note};
use crate::store::memory::Stored;

/// Whether the source's tag has ever said so. The first time, the two buckets must be alike.
pub fn has_cut_over(world: &World) -> bool {
    if !world.scenario.moves || world.checker.lock().cutover.is_some() {
        return world.scenario.moves;
    }
    let source = world.store(Side::Source);
    if source.tags_of(BUCKET).get(CLAIM_TAG).is_none_or(|tag| tag.ends_with("copying")) {
        return false;
    }
    note!(world, "the source's tag says cutover");
    let checker = &mut *world.checker.lock();
    checker.cutover = Some(world.serial());
    let keys: BTreeSet<_> = checker.past.keys().map(|(_, key)| key.clone()).collect();
    for key in &keys {
        let [ours, theirs] = [Side::Source, Side::Target].map(|side| checker.entries(side, key));
        // A folder on SeaweedFS has no stamp, so the move never removes it.
        if key.ends_with('/') && world.flavor(Side::Target) == Flavor::SeaweedFS && ours.is_empty() {
            checker.accept_read(key, true);
            continue;
        }
        let alike =
            ours.len() == theirs.len() && ours.iter().zip(theirs).all(|(one, other)| is_alike(world, one, other));
        let explains = |cause: &Cause| *cause != Cause::Rot && (*cause != Cause::Mirror || ours.is_empty());
        if !alike && !checker.causes.get(key).is_some_and(|causes| causes.iter().any(explains)) {
            let what = format!("at cutover {key} is {} on the source and {} on the target", shape(ours), shape(theirs));
            world.fail(Promise::ReadsDoNotChange.broken(what + ", or their tags or locks differ"));
        }
        if let Err(violation) = reads::hand_over(world, checker, key) {
            world.fail(violation);
        }
    }
    true
}

fn is_alike(world: &World, version: &Stored, copy: &Stored) -> bool {
    let (Some(ours), Some(theirs)) = (&version.entry.attributes, &copy.entry.attributes) else {
        return version.entry.is_marker() && copy.entry.is_marker();
    };
    let nearly_over = world.store(Side::Target).time() + SignedDuration::from_secs(3);
    let is_kept = |wanted: crate::core::history::Retention| {
        wanted.until < nearly_over
            || theirs.retention.is_some_and(|it| it.until >= wanted.until && it.mode >= wanted.mode)
    };
    number(version) == number(copy)
        && (&ours.tags, ours.legal_hold) == (&theirs.tags, theirs.legal_hold)
        && ours.retention.is_none_or(is_kept)
}

fn is_quarantined(cluster: &Cluster, uid: &str, key: &str) -> bool {
    cluster.blockers_of(uid).any(|it| it.phase() == Phase::Quarantined && it.spec.key.as_deref() == Some(key))
}

/// MinIO does not list `b/x` while `b` exists, and SeaweedFS lists nothing in a folder that it takes for its own,
/// unless its filer is named.
pub(super) fn is_hidden(world: &World, side: Side, key: &str) -> bool {
    match world.flavor(side) {
        Flavor::MinIO => key == NESTED_KEY && !world.store(side).entries(BUCKET, HIDING_KEY).is_empty(),
        Flavor::SeaweedFS => key == RESERVED_KEY && (side == Side::Target || world.scenario.filers.is_empty()),
        Flavor::Aws | Flavor::Ceph | Flavor::Garage | Flavor::Generic => false,
    }
}

/// Whether the source does not list the key, and a person has accepted that such keys stay behind.
pub(super) fn is_given_up(world: &World, key: &str) -> bool {
    // A free version hides keys as any entry does.
    let may_be_hidden = key == NESTED_KEY && world.store(Side::Source).free_versions(BUCKET) > 0;
    (may_be_hidden || is_hidden(world, Side::Source, key))
        && world.accepted.lock().contains(&FindingName::UnlistableKeys)
}

/// Work that is still owed, if there is any.
pub fn unfinished(world: &World) -> Option<String> {
    let cluster = world.cluster.lock().clone();
    let is_suspended = |uid: &str| cluster.policies.iter().any(|it| it.subject.uid == uid && it.meaning.suspend);
    let mut blockers = cluster.blockers.values().filter(|blocker| !is_suspended(&blocker.spec.subject_ref.uid));
    // Nothing runs for a move that is complete, so a quarantine whose key has gone is only a record.
    let is_over =
        |uid: &str| cluster.moving.iter().any(|it| it.subject.uid == uid && it.status.phase == MovePhase::Complete);
    let awaits =
        |it: &&LifecycleBlocker| it.phase() == Phase::Open || (it.is_answered() && !is_over(&it.spec.subject_ref.uid));
    if let Some(blocker) = blockers.find(awaits) {
        return Some(format!("a blocker stays open: {:?} {:?}", blocker.spec, blocker.status));
    }
    if let Some(moving) = &cluster.moving {
        let (status, source) = (&moving.status, world.store(Side::Source));
        let stays = |(key, entries): &(String, Vec<Stored>)| {
            let held = entries[0].entry.attributes.as_ref().is_some_and(|attributes| attributes.legal_hold);
            held || is_quarantined(&cluster, &moving.subject.uid, key) || is_hidden(world, Side::Source, key)
        };
        let left: Vec<_> = source.contents(BUCKET).into_iter().collect();
        let set_aside = cluster.blockers_of(&moving.subject.uid).any(|blocker| blocker.phase() == Phase::Quarantined);
        let rests = status.phase == MovePhase::Retained && (set_aside || !left.is_empty()) && left.iter().all(stays);
        if status.phase != MovePhase::Complete && !rests {
            return Some(format!("the move stays {:?}/{}: {}", status.phase, status.reason, status.message));
        }
    }
    cluster.policies.iter().find_map(|policy| overdue(world, &cluster, policy))
}

fn hides_a_version(entries: &[Stored]) -> bool {
    entries
        .split_last()
        .is_some_and(|(top, below)| top.entry.is_marker() && below.iter().any(|it| !it.entry.is_marker()))
}

/// Something that the policy should have deleted.
fn overdue(world: &World, cluster: &Cluster, resource: &PolicyResource) -> Option<String> {
    let (policy, uid) = (&*resource.meaning, &resource.subject.uid);
    let (store, flavor) = (world.store(policy.side), world.flavor(policy.side));
    let (contents, now) = (store.contents(BUCKET), store.time());
    let origins = &world.checker.lock().origins.clone();
    let keys: Vec<_> = (contents.iter())
        .map(|(name, entries)| Key { name, entries, versioning: versioning(world, policy.side, name), now, origins })
        .collect();
    let set_aside = |key: &str| is_quarantined(cluster, uid, key);
    // SeaweedFS can leave a disturbed key in a state that Sluice refuses to judge.
    let is_doubtful = |key: &str| {
        (flavor == Flavor::SeaweedFS && world.checker.lock().is_disturbed(key)) || is_hidden(world, policy.side, key)
    };
    let (doubtful, rivals): (Vec<Key>, Vec<Key>) = keys.iter().partition(|key| is_doubtful(key.name));
    for key in keys.iter().filter(|key| !set_aside(key.name) && !is_doubtful(key.name)) {
        let is_safe = |deed| match (flavor, deed) {
            // Were the current entry removed by its id just then, what this marker hides would come back.
            (_, Deed::Remove(at)) if at + 2 == key.entries.len() && hides_a_version(&key.entries[..=at]) => false,
            _ if policy.allow_unconditional => true,
            _ if key.versioning == Versioning::Enabled => flavor != Flavor::Generic || deed != Deed::Hide,
            (Flavor::SeaweedFS | Flavor::Aws, _) => {
                !key.entries.iter().any(|it| it.entry.is_null() && it.entry.is_marker())
            }
            (_, Deed::Remove(_)) => !key.entries.iter().any(|it| it.entry.is_null()),
            (_, Deed::Hide) => false,
        };
        for rule in policy.acting() {
            let may_wait = match rule.kind {
                // It counts on the room that other rules make, even where they are held back.
                Kind::SizeLimit { .. } => policy.acting().count() > 1,
                Kind::Thinning(Unit::Folders, _) => {
                    doubtful.iter().any(|other| folder_of(rule, other.name) == folder_of(rule, key.name))
                }
                _ => false,
            };
            if may_wait {
                continue;
            }
            if let Some(deed) = key.deeds().find(|deed| is_safe(*deed) && key.allows(policy, rule, *deed, &rivals)) {
                return Some(format!("{deed:?} on {} {} stays due under {rule:?}", key.name, shape(key.entries)));
            }
        }
    }
    let mut uploads = store.open_uploads(BUCKET).into_iter().filter(|upload| !set_aside(&upload.key));
    let due = uploads.find(|it| it.initiated.is_some_and(|time| oracle::allows_abort(policy, &it.key, time, now)));
    due.map(|upload| format!("the upload of {} stays due", upload.key))
}

pub fn at_the_end(world: &World) {
    let verdict = undeletes::none_is_lost(world)
        .and_then(|()| reads::all_read_as_told(world))
        .and_then(|()| nothing_is_lost(world))
        .and_then(|()| all_is_audited(world));
    if let Err(violation) = verdict.and_then(|()| if world.scenario.moves { the_move_is_tidy(world) } else { Ok(()) }) {
        world.fail(violation);
    }
}

fn nothing_is_lost(world: &World) -> Result<(), Violation> {
    let checker = world.checker.lock();
    for ((_, key), moments) in &checker.past {
        let held = [Side::Source, Side::Target].into_iter().flat_map(|side| checker.entries(side, key));
        let held: BTreeSet<_> = held.filter_map(number).collect();
        let mut written = moments.iter().flat_map(|moment| &moment.entries).filter_map(number);
        if let Some(lost) = written.find(|it| !held.contains(it) && !checker.deleted.contains(&(key.clone(), *it))) {
            return Err(Promise::StepsCanBeRepeated.broken(format!("v{lost} of {key} is on neither pool")));
        }
    }
    Ok(())
}

fn all_is_audited(world: &World) -> Result<(), Violation> {
    for (actor, record) in world.checker.lock().actors.iter().filter(|(_, actor)| actor.replica != 0) {
        if let Some((key, _)) = record.unaudited.iter().find(|(_, missing)| **missing > 0) {
            return Err(Promise::NothingIsDropped.broken(format!("{actor} wrote no audit line for a delete of {key}")));
        }
    }
    Ok(())
}

fn the_move_is_tidy(world: &World) -> Result<(), Violation> {
    let (checker, source) = (world.checker.lock(), world.store(Side::Source));
    if let Some(upload) = world.store(Side::Target).open_uploads(BUCKET).first() {
        if !checker.status_was_lost && !checker.resumed.contains(&upload.key) {
            return Err(Promise::StepsCanBeRepeated.broken(format!("our upload of {} is left open", upload.key)));
        }
        world.count("window: an upload that status does not name");
    }
    let replica = source.replica(BUCKET);
    let report = world.reports.contents(REPORTS).into_iter().filter(|(name, _)| name.ends_with(".jsonl"));
    let text: Vec<u8> = report.flat_map(|(_, entries)| entries[0].body.to_vec()).collect();
    let records: Vec<serde_json::Value> = serde_json::Deserializer::from_slice(&text).into_iter().flatten().collect();
    let is_recorded = |key: &str, entry: &Entry| {
        records.iter().any(|it| it["key"] == key && it["versionId"] == *entry.id && it["hash"] == *entry.etag)
    };
    for (key, entries) in source.contents(BUCKET).iter().filter(|(key, _)| {
        !checker.resumed.contains(*key) && !checker.has(key, Cause::Quarantine) && !is_given_up(world, key)
    }) {
        let is_held = |stored: &&Stored| stored.entry.attributes.as_ref().is_some_and(|it| it.legal_hold);
        let copies = || checker.since(Side::Target, key, 0).iter().flat_map(|moment| &moment.entries);
        let is_lost = |version: &&Stored| {
            let of_it = || copies().filter(|copy| number(copy) == number(version));
            let is_wanted = |written| !checker.discarded.contains(&(key.clone(), written));
            of_it().next().is_some() && !of_it().any(|it| is_held(&it)) && number(version).is_some_and(is_wanted)
        };
        if let Some(version) = entries.iter().filter(is_held).find(is_lost) {
            let what = format!("the legal hold on {} of {key} never reaches its copy", name(version));
            return Err(Promise::NothingIsDropped.broken(what));
        }
    }
    for (key, stored, by_rule) in &checker.taken {
        let (what, entry) = (format!("{} of {key}", name(stored)), &stored.entry);
        // A marker that stands for an equal one on the target is no version, and has no record of its own.
        if world.scenario.reports && !entry.is_marker() && !is_recorded(key, entry) {
            return Err(Promise::StepsCanBeRepeated.broken(format!("the report has no record of {what}")));
        }
        if world.scenario.replicates
            && !entry.is_null()
            && replica.contains(&(key.clone(), entry.id.clone())) == *by_rule
        {
            return Err(Promise::OnlyWhatIsCopied.broken(format!("the replica is wrong about {what}")));
        }
    }
    Ok(())
}
