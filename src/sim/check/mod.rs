//! The checkers. They watch every call, every change to a store and every write to the cluster, and share no logic
//! with the tasks. This file keeps the record; the others judge it.

mod changes;
mod cluster;
mod ending;
mod oracle;
mod reads;
mod retention;
pub mod safekeeping;
mod undeletes;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use jiff::Timestamp;
use tokio::time::Instant;

pub use self::changes::on_mutation;
pub use self::cluster::{on_answer, on_blocker, on_phase, on_policy};
pub use self::ending::{at_the_end, has_cut_over, unfinished};
use super::Sabotage;
use super::order::{Order, Role};
use super::rules::{Policy, Rule};
use super::world::{BUCKET, REPORTS, Side, World, note};
use crate::api::Flavor;
use crate::core::history::Versioning;
use crate::engine::audit::Act;
use crate::engine::control::Fence;
use crate::store::memory::{Call, Fault, Op, Phase, Reach, Stored};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Promise {
    OnlyWhatIsDue = 1,
    OnlyWhatIsCopied,
    ReadsDoNotChange,
    PolicyChangeStopsWork,
    NothingIsDropped,
    CompleteMeansEmpty,
    StepsCanBeRepeated,
    /// Only the holder of its Lease writes to a bucket.
    OneReplicaAtATime,
    /// Once faults stop, the work ends, and a transient error needs no person.
    Finishes,
    /// Through a gateway, each key reads as it would on one store.
    OneRegister,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Violation {
    pub promise: Promise,
    pub what: String,
}

impl Promise {
    pub fn broken(self, what: impl Into<String>) -> Violation {
        Violation { promise: self, what: what.into() }
    }
}

impl fmt::Display for Violation {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{:?}: {}", self.promise, self.what)
    }
}

/// The bytes tell which write this is, since a client may write other bytes under the same metadata.
pub fn body_of(key: &str, number: u64) -> Bytes {
    if key.ends_with('/') { Bytes::new() } else { format!("v{number:06}").repeat(1 + number as usize % 3).into() }
}

/// `None` for a marker.
pub fn number(stored: &Stored) -> Option<u64> {
    // A folder has its type alone.
    let in_type = || stored.entry.attributes.as_ref()?.headers.get("content-type")?.strip_prefix("text/");
    stored.body.get(1..7).and_then(|digits| str::from_utf8(digits).ok()).or_else(in_type)?.parse().ok()
}

fn name(stored: &Stored) -> String {
    number(stored).map_or("M".into(), |it| format!("v{it}")) + if stored.entry.is_null() { "(null)" } else { "" }
}

fn shape(entries: &[Stored]) -> String {
    format!("[{}]", entries.iter().map(name).collect::<Vec<_>>().join(","))
}

/// Whether both are the same write to one store. The null id is reused.
fn same(one: &Stored, other: &Stored) -> bool {
    (&one.entry.id, one.entry.time, number(one)) == (&other.entry.id, other.entry.time, number(other))
}

/// Something that has befallen a key. Each excuses only what it can explain, and a client's own work is none.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Cause {
    /// The source changed after its writers were told to stop.
    Straggler,
    /// Someone wrote to the target before it was the clients'.
    Intruder,
    /// A mirror tool filled the target.
    Mirror,
    Rot,
    /// SeaweedFS serves another version than its newest.
    Confused(Side),
    /// A store may leave the key out of listings, or cannot hold it.
    OddKey,
    Quarantine,
    /// A race that the store has no condition against.
    Window,
}

/// A key's state, from one step until the next `Moment`.
struct Moment {
    step: u64,
    at: Instant,
    entries: Vec<Stored>,
    versioning: Versioning,
    by_client: bool,
}

/// Policies by uid.
type Policies = Vec<(String, Arc<Policy>)>;

/// One run of one task.
struct Actor {
    replica: u64,
    order: Order,
    /// The name of a helper's Lease.
    loan: Option<String>,
    fence: Fence,
    started: u64,
    /// Its listings: of which side, of what, and at which step.
    listings: Vec<(Side, Arc<Reach>, u64)>,
    /// The step of its last read of the fence, and the policies then.
    fenced: (u64, Policies),
    /// The batch of deletes that it is sending, and when an item of it last moved.
    batch: Option<(Instant, Arc<Request>)>,
    /// Its writes that can still land: until when, and on which side and key.
    sent: Vec<(Instant, Side, String, Arc<Request>)>,
    /// Removals and markers that took effect, less audit lines, for each key.
    unaudited: BTreeMap<String, i64>,
    /// Intent lines, less the acts that have taken effect, for each key.
    intended: BTreeMap<String, i64>,
}

impl Actor {
    /// The step of its last listing of this key, or of anything. What changed after that, it cannot know.
    fn listed(&self, side: Side, key: Option<&str>) -> u64 {
        let covers = |reach: &Reach| key.is_none_or(|key| reach.covers(key));
        let last = self.listings.iter().rfind(|(on, reach, _)| *on == side && covers(reach));
        last.map_or(self.started, |(.., step)| *step)
    }

    /// The step of the listing of this key that lies so many before its last.
    fn listed_earlier(&self, side: Side, key: &str, back: usize) -> u64 {
        let mut listings = self.listings.iter().rev().filter(|(on, reach, _)| *on == side && reach.covers(key));
        listings.nth(back).map_or(self.started, |(.., step)| *step)
    }
}

/// What stood when a write was sent.
#[derive(Clone)]
struct Request {
    /// For each side, when the sender last listed the key.
    listed: [u64; 2],
    /// When it listed the key before that. Its last look before a removal need not read tags.
    described: u64,
    /// The earliest listing on which a rule can have judged it. Up to three looks follow that one.
    judged: u64,
    policies: Policies,
    after_cutover: bool,
}

#[derive(Default)]
pub struct Checker {
    /// Whose bucket the clients use; `None` while they are stopped.
    pub clients: Option<Side>,
    /// The move has shown Complete, and the old pool is switched off.
    pub source_is_off: bool,
    /// The keys that a client has begun an upload of. Each has one at most.
    pub uploaded: BTreeSet<&'static str>,
    /// The keys that Sluice has at some time had no right to delete.
    pub denied: BTreeSet<&'static str>,
    /// How often each key has been answered.
    pub answers: BTreeMap<String, u64>,
    /// The change under way is a person's, on a blocker's advice.
    pub person_acts: bool,
    /// The write under way gives an earlier time as its own.
    pub backdating: bool,
    backdated: Vec<Stored>,
    /// The keys that a rule has given a marker on the source after cutover, with the version under it and the policies.
    hidden_late: BTreeMap<String, (Option<u64>, Policies)>,
    /// When a PolicyChanged blocker last opened.
    stopped_at: Option<Instant>,
    past: BTreeMap<(Side, String), Vec<Moment>>,
    actors: BTreeMap<String, Actor>,
    told: BTreeMap<String, reads::Told>,
    causes: BTreeMap<String, BTreeSet<Cause>>,
    /// The keys whose conflicts a person has resumed.
    resumed: BTreeSet<String>,
    /// Those of them whose blocker did not advise it.
    overruled: BTreeSet<String>,
    /// What clients wrote to the target.
    theirs: Vec<Stored>,
    /// What a mirror tool wrote there.
    mirrored: Vec<Stored>,
    /// The copies made before cutover, each with the time of its source version.
    origins: Vec<(Stored, Timestamp)>,
    /// What stragglers wrote to the source after cutover.
    strays: Vec<Stored>,
    /// Versions that a client or a rule removed, by key and number.
    deleted: BTreeSet<(String, u64)>,
    /// Those that a client or a rule removed from the target after cutover.
    discarded: BTreeSet<(String, u64)>,
    /// Versions that a rule took just after a client had restored them, and that are not yet put back.
    overtaken: Vec<undeletes::Overtaken>,
    /// The keys of which a client has removed an entry by its id.
    uncovered: BTreeSet<String>,
    /// The keys that have got a version back, which is then a new one with the same bytes.
    put_back: Vec<(String, u64)>,
    /// When a replica crashed or lost its Lease, or a store went down.
    interruptions: Vec<Instant>,
    /// Each entry that the move took from the source, with its key and whether a rule allowed that.
    taken: Vec<(String, Stored, bool)>,
    /// Entries that are due as part of a whole history.
    condemned: Vec<Stored>,
    /// For a guarded policy's rules that nobody has approved, the step at which each appeared,
    /// and the keys that then had a version due.
    guarded: Vec<(String, Rule, u64, Vec<String>)>,
    /// The rules that each policy has ever had.
    known_rules: Vec<(String, Rule)>,
    /// The step at which the source's tag first said cutover.
    cutover: Option<u64>,
    /// Status was lost, and with it Drain's place and the names of the uploads that the move had open.
    status_was_lost: bool,
    /// That happened after cutover, when only status knew the edits that Cutover had carried.
    edits_were_lost: bool,
}

impl Checker {
    pub fn is_disturbed(&self, key: &str) -> bool {
        self.causes.contains_key(key)
    }

    pub fn has_foreign_writes(&self, key: &str) -> bool {
        self.has(key, Cause::Intruder) || self.has(key, Cause::Mirror)
    }

    fn has(&self, key: &str, cause: Cause) -> bool {
        self.causes.get(key).is_some_and(|causes| causes.contains(&cause))
    }

    fn befall(&mut self, key: &str, cause: Cause) {
        self.causes.entry(key.to_owned()).or_default().insert(cause);
    }

    /// As last recorded, since the caller may be in the middle of a change.
    fn entries(&self, side: Side, key: &str) -> &[Stored] {
        self.since(side, key, u64::MAX).first().map_or(&[], |moment| &moment.entries)
    }

    /// Whether this side has ever had that write under this key.
    fn has_held(&self, side: Side, key: &str, written: u64) -> bool {
        self.since(side, key, 0).iter().flat_map(|moment| &moment.entries).any(|it| number(it) == Some(written))
    }

    /// Every state that the key has had from this step on. The last is the present one.
    fn since(&self, side: Side, key: &str, step: u64) -> &[Moment] {
        let moments = self.past.get(&(side, key.to_owned())).map_or(&[][..], Vec::as_slice);
        &moments[moments.iter().rposition(|moment| moment.step <= step).unwrap_or(0)..]
    }

    fn remember(&mut self, world: &World, side: Side, key: &str, by_client: bool) {
        let (entries, versioning) = (world.store(side).entries(BUCKET, key), versioning(world, side, key));
        let moment = |step, entries| Moment { step, at: Instant::now(), entries, versioning, by_client };
        let moments = self.past.entry((side, key.to_owned())).or_insert_with(|| vec![moment(0, Vec::new())]);
        // An overwrite is one change, told as two.
        if moments.last().is_some_and(|last| last.entries != entries || last.versioning != versioning) {
            moments.push(moment(world.serial(), entries));
        }
    }
}

fn versioning(world: &World, side: Side, key: &str) -> Versioning {
    let bucket = world.store(side).configure(BUCKET, |_| {});
    let folder = key.ends_with('/') && matches!(world.flavor(side), Flavor::MinIO | Flavor::SeaweedFS);
    let excluded = bucket.excluded_prefixes.iter().any(|prefix| key.starts_with(prefix));
    if folder || excluded { Versioning::Unversioned } else { bucket.versioning }
}

fn live_policies(world: &World) -> Policies {
    world.cluster.lock().policies.iter().map(|policy| (policy.subject.uid.clone(), policy.meaning.clone())).collect()
}

/// For a change that the store reports no mutation for.
pub fn look(world: &World, side: Side, key: &str) {
    world.checker.lock().remember(world, side, key, false);
}

/// For a change to the source bucket as a whole.
pub fn look_at_source(world: &World) {
    world.store(Side::Source).contents(BUCKET).keys().for_each(|key| look(world, Side::Source, key));
}

pub fn disturb(world: &World, key: &str, cause: Cause) {
    note!(world, "key {key} may need a person: {cause:?}");
    world.checker.lock().befall(key, cause);
}

pub fn on_start(world: &World, actor: &str, replica: u64, order: &Order, fence: &Fence) {
    let started = Actor {
        replica,
        order: order.clone(),
        loan: None,
        fence: fence.clone(),
        started: world.serial(),
        listings: Vec::new(),
        fenced: (0, Vec::new()),
        batch: None,
        sent: Vec::new(),
        unaudited: BTreeMap::new(),
        intended: BTreeMap::new(),
    };
    world.checker.lock().actors.insert(actor.to_owned(), started);
}

pub fn on_help(world: &World, actor: &str, lease: &str) {
    world.checker.lock().actors.get_mut(actor).unwrap().loan = Some(lease.to_owned());
}

pub fn on_fence_read(world: &World, actor: &str) {
    world.checker.lock().actors.get_mut(actor).unwrap().fenced = (world.serial(), live_policies(world));
}

/// A replica that dies leaves its intent lines without their outcomes. `None` stands for all of them.
pub fn on_crash(world: &World, replica: Option<u64>) {
    on_interruption(world);
    for actor in world.checker.lock().actors.values_mut().filter(|actor| replica.is_none_or(|id| id == actor.replica)) {
        actor.replica = 0;
    }
}

pub fn on_interruption(world: &World) {
    world.checker.lock().interruptions.push(Instant::now());
}

pub fn on_status_lost(world: &World) {
    let is_cut_over = has_cut_over(world);
    let mut checker = world.checker.lock();
    checker.status_was_lost = true;
    checker.edits_were_lost |= is_cut_over;
}

/// The key, if the line is about a removal or a marker.
fn deletes<'a>(act: &Act<'a>) -> Option<&'a str> {
    act.key.filter(|_| {
        act.pool != REPORTS && act.upload_id.is_none() && !matches!(act.audit, "Quarantine" | "PutBack" | "Overtaken")
    })
}

pub fn on_intent(world: &World, actor: &str, act: &Act<'_>) {
    if let Some(key) = deletes(act) {
        *world.checker.lock().actors.get_mut(actor).unwrap().intended.entry(key.to_owned()).or_default() += 1;
    }
}

pub fn on_audit(world: &World, actor: &str, act: &Act<'_>) {
    let checker = &mut *world.checker.lock();
    if let Some(key) = deletes(act) {
        *checker.actors.get_mut(actor).unwrap().unaudited.entry(key.to_owned()).or_default() -= 1;
    }
    if act.audit == "Overtaken" && !Sabotage::PutNothingBack.is_on() {
        note!(world, "{actor} reports an overtaken undelete of {:?}: {:?}", act.key, act.reason);
        checker.overtaken.iter_mut().filter(|it| Some(&*it.key) == act.key).for_each(|it| it.reported = true);
    }
}

pub fn on_call(world: &World, side: Side, call: &Call, fault: Fault) {
    let (now, deletes) = (Instant::now(), matches!(call.op, Op::Remove | Op::Hide));
    let sends = call.phase == Phase::Before && call.op.is_write();
    let after_cutover = (sends || call.op == Op::PutBucketTags) && has_cut_over(world);
    let mut checker = world.checker.lock();
    if sends && deletes {
        // The bucket's versioning may have been switched on since the key last changed.
        checker.remember(world, side, call.key, false);
    }
    let actor = checker.actors.get_mut(call.actor).unwrap();
    match call.phase {
        Phase::After if let Some(reach) = call.reach => actor.listings.push((side, reach.clone(), world.serial())),
        Phase::After if deletes => actor.batch.iter_mut().for_each(|(moved, _)| *moved = now),
        Phase::Before if sends => {
            let batch = actor.batch.as_ref().filter(|(moved, _)| deletes && *moved == now).map(|(_, it)| it.clone());
            let is_new = batch.is_none();
            let request = batch.unwrap_or_else(|| {
                // A policy can change between the fence's read and the delete, but no earlier.
                let mut policies = live_policies(world);
                if actor.fenced.0 > actor.listed(side, None) {
                    policies.extend(actor.fenced.1.iter().cloned());
                }
                Arc::new(Request { listed: [0; 2], described: 0, judged: 0, policies, after_cutover })
            });
            let listed = [Side::Source, Side::Target].map(|side| actor.listed(side, Some(call.key)));
            let request = Arc::new(Request {
                listed,
                described: actor.listed_earlier(side, call.key, 1),
                judged: actor.listed_earlier(side, call.key, 3),
                ..Request::clone(&request)
            });
            if deletes {
                actor.batch = Some((now, request.clone()));
            }
            let flight = if let Fault::Delay(time) | Fault::Late(time) = fault { time } else { Duration::ZERO };
            actor.sent.retain(|(until, ..)| *until >= now);
            actor.sent.push((now + flight, side, call.key.to_owned(), request.clone()));
            if let Err(violation) = cluster::judge_sending(world, &checker, side, call, &request, is_new) {
                world.fail(violation);
            }
        }
        _ => {}
    }
}

pub fn replica_of(world: &World, actor: &str) -> u64 {
    world.checker.lock().actors[actor].replica
}
