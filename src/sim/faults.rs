//! Takes each call to a store or to the API server, and decides what goes wrong with it.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::check::{self, Promise};
use super::world::{BUCKET, Detail, Side, World, note};
use super::{Sabotage, clients};
use crate::core::migration::claim::VERIFIED_TAG;
use crate::engine::api_error::ApiError;
use crate::store::ErrorKind;
use crate::store::memory::{Call, Fault, Op, Phase};

/// Some fifty times what a run takes. More means a loop that never rests.
const MAX_CALLS: u64 = 100_000;

#[derive(Default)]
pub struct Faults {
    /// Nothing goes wrong any more.
    pub calm: bool,
    /// The next event comes in the middle of the call that takes this to zero.
    pub calls_to_cue: u64,
    /// The event will be a crash, which should also leave writes on their way.
    pub crash_is_next: bool,
    /// Until when the source, the target and the API server are down.
    pub outages: [Option<Instant>; 3],
    /// The source refuses to delete these keys until someone fixes that.
    pub denied: BTreeSet<&'static str>,
    /// When the last request that is held up on its way reaches its store.
    pub last_arrival: Option<Instant>,
    /// Two flips of one bit look like stored damage, so each key gets one on each store.
    flipped: BTreeSet<(Option<Side>, String)>,
    /// When each replica's last write reaches its store.
    writing: BTreeMap<u64, Instant>,
    calls: u64,
}

/// A store refuses a write that arrives later than this.
pub const WRITE_TIMEOUT: Duration = Duration::from_secs(15);
pub const API_SERVER: usize = 2;

impl Faults {
    pub fn is_writing(&self, replica: u64) -> bool {
        self.writing.get(&replica).is_some_and(|until| *until >= Instant::now())
    }

    fn hold_up(&mut self, delay: Duration) -> Fault {
        self.last_arrival = self.last_arrival.max(Some(Instant::now() + delay));
        Fault::Late(delay)
    }

    fn is_down(&self, part: usize) -> bool {
        self.outages[part].is_some_and(|until| until > Instant::now())
    }

    /// Counts a call, and tells whether the next event falls in it.
    fn tick(&mut self, world: &World) -> bool {
        self.calls += 1;
        if self.calls == MAX_CALLS {
            world.fail(Promise::Finishes.broken("the tasks never rest"));
        }
        let cued = self.calls_to_cue == 1;
        self.calls_to_cue = self.calls_to_cue.saturating_sub(1);
        if cued {
            world.cue.notify_one();
        }
        cued
    }
}

const MOMENT: Duration = Duration::from_millis(1);

/// `side` is `None` for the store that takes the report.
pub fn on_call(world: &World, side: Option<Side>, call: &Call) -> Fault {
    let (fault, name) = match call.phase {
        Phase::Before => before(world, side, call),
        Phase::After => after(world, call),
    };
    let Call { actor, op, key, phase, .. } = call;
    let pool = side.map_or("reports", Side::pool);
    if let Some(name) = name {
        world.count(name);
        note!(world, "  {name}: {actor} {op:?} {pool}/{key} {fault:?}");
    } else if world.detail == Detail::Calls && *phase == Phase::After {
        note!(world, "    {actor} {op:?} {pool}/{key}");
    }
    if let (Phase::Before, Fault::Delay(delay), true) = (phase, fault, op.is_write()) {
        let replica = check::replica_of(world, actor);
        let mut faults = world.faults.lock();
        let until = faults.writing.entry(replica).or_insert_with(Instant::now);
        *until = (*until).max(Instant::now() + delay);
    }
    let Some(side) = side else { return fault };
    check::on_call(world, side, call, fault);
    if Sabotage::LoseTheRecord.is_on() && (side, *op) == (Side::Source, Op::BucketTags) {
        let mut tags = world.store(side).tags_of(BUCKET);
        tags.remove(VERIFIED_TAG);
        world.store(side).set_tags_of(BUCKET, tags);
    }
    let races = *phase == Phase::Before && (op.is_write() || *op == Op::Read) && !key.is_empty();
    if races && world.dice.below(1000) < world.scenario.weather.races && !world.faults.lock().calm {
        clients::race(world, side, key);
    } else if races && world.scenario.restores && !world.faults.lock().calm && world.dice.percent(25) {
        clients::undelete(world, side, key);
    }
    fault
}

fn before(world: &World, side: Option<Side>, call: &Call) -> (Fault, Option<&'static str>) {
    let (dice, weather, faults) = (&world.dice, &world.scenario.weather, &mut *world.faults.lock());
    let (cued, writes) = (faults.tick(world), call.op.is_write());
    let befalls = |rate| dice.below(1000) < rate;
    let deletes = matches!(call.op, Op::Remove | Op::Hide);
    let (fault, name) = if Sabotage::PutNothingBack.is_on() && call.op == Op::Put && side == Some(Side::Source) {
        return (Fault::Fail(ErrorKind::Rejected), None);
    } else if Sabotage::IgnoreWriteExpiry.is_on() && call.op == Op::PutMarker && dice.percent(50) {
        return (faults.hold_up(Duration::from_secs(120)), None);
    } else if faults.calm {
        return (Fault::None, None);
    } else if side.is_some_and(|side| faults.is_down(side as usize)) {
        (Fault::Fail(ErrorKind::Unreachable), "fault: store is down")
    } else if deletes && side == Some(Side::Source) && faults.denied.contains(call.key) {
        (Fault::Fail(ErrorKind::AccessDenied), "fault: access denied")
    } else if writes && (befalls(weather.late) || (cued && faults.crash_is_next && dice.percent(50))) {
        let delay = dice.millis(1..=dice.pick(&[15_000, 15_000, 15_000, 60_000, 300_000]));
        (faults.hold_up(delay), "fault: late write")
    } else if cued {
        return (Fault::Delay(MOMENT), None);
    } else if befalls(weather.errors) {
        let kind = dice.pick(&[ErrorKind::Unavailable, ErrorKind::Unreachable, ErrorKind::BadResponse]);
        (Fault::Fail(kind), "fault: store error")
    } else if writes && befalls(weather.lost / 2) {
        (Fault::LoseRequest, "fault: lost request")
    } else if befalls(weather.stalls) {
        // The items of a batch take their turns, and the whole must stay within the write timeout.
        (Fault::Delay(dice.millis(200..=if deletes { 1500 } else { 9000 })), "fault: stall")
    } else if matches!(call.op, Op::Read | Op::Put | Op::PutPart)
        && befalls(weather.flips)
        && faults.flipped.insert((side, call.key.to_owned()))
    {
        (Fault::FlipBit, "fault: flipped bit")
    } else {
        return (if writes || dice.percent(25) { Fault::Delay(dice.millis(1..=60)) } else { Fault::None }, None);
    };
    (fault, Some(name))
}

fn after(world: &World, call: &Call) -> (Fault, Option<&'static str>) {
    let faults = &mut *world.faults.lock();
    let cued = call.op.is_write() && faults.tick(world);
    match call.op {
        op if op.is_write() && !faults.calm && world.dice.below(1000) < world.scenario.weather.lost => {
            (Fault::Fail(ErrorKind::Unreachable), Some("fault: lost reply"))
        }
        // Once a batch has arrived, nothing that befalls its sender holds up its later items.
        Op::Remove | Op::Hide => (Fault::None, None),
        // An answer always comes later than the time that it gives.
        op if cued || op == Op::Now => (Fault::Delay(MOMENT), None),
        _ => (Fault::None, None),
    }
}

/// One request to the API server. After an error, `work` may or may not have been done.
pub async fn ask_api<T>(world: &World, work: impl FnOnce() -> T) -> Result<T, ApiError> {
    let (dice, weather) = (&world.dice, &world.scenario.weather);
    let (calm, down, cued) = {
        let faults = &mut *world.faults.lock();
        (faults.calm, faults.is_down(API_SERVER), faults.tick(world))
    };
    let fail = |name| {
        world.count(name);
        note!(world, "  {name}");
        Err(ApiError::Unavailable("injected".into()))
    };
    let befalls = || !calm && dice.below(1000) < weather.api_errors;
    // An event falls before the request arrives, or between that and the reply.
    let result = if cued && dice.percent(50) {
        let result = work();
        sleep(MOMENT).await;
        result
    } else {
        sleep(dice.millis(if down { 500..=2000 } else { 1..=30 })).await;
        if down || befalls() {
            return fail("fault: API error");
        }
        work()
    };
    if befalls() { fail("fault: lost API reply") } else { Ok(result) }
}
