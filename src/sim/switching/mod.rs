//! A simulation of switches: clients write through the gateway's real switchboards and keepers while the real move
//! switches them back and forth, under kills, pauses, partitions and failing stores. See docs/design/simulation.md.

mod clients;
mod director;
mod holds;
mod operator;
mod register;
mod replica;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

use self::register::Register;
use self::replica::Replica;
use super::Run;
use super::check::{Promise, Violation};
use super::dice::Dice;
use super::tests::{replays, run_seeds};
use super::world::{Counts, Detail};
use crate::api::Flavor;
use crate::api::switch::Side;
use crate::core::history::Versioning;
use crate::store::ErrorKind;
use crate::store::memory::{Call, Fault, Memory, Op, Phase};

const BUCKET: &str = "bucket";

struct World {
    dice: Dice,
    stores: [Memory; 2],
    versioned: bool,
    replicas: Mutex<Vec<Arc<Replica>>>,
    register: Mutex<Register>,
    has_faults: AtomicBool,
    /// Clients are busy until then, and otherwise seldom call.
    rush: tokio::sync::watch::Sender<Instant>,
    began: Instant,
    detail: Detail,
    run: Mutex<Run>,
}

impl World {
    fn new(seed: u64, detail: Detail) -> Arc<Self> {
        let dice = Dice::new(seed);
        let flavors = [(); 2].map(|()| dice.pick(&[Flavor::MinIO, Flavor::SeaweedFS]));
        let versioned = dice.percent(50);
        Self::of(dice, flavors, versioned, detail)
    }

    fn of(dice: Dice, [from, to]: [Flavor; 2], versioned: bool, detail: Detail) -> Arc<Self> {
        let stores = [Memory::new("old", from), Memory::new("new", to)];
        stores[0].make_bucket(BUCKET, if versioned { Versioning::Enabled } else { Versioning::Unversioned });
        for store in &stores {
            store.set_lists_every_key(true);
            store.set_page_size(dice.pick(&[2, 5, 1000]));
        }
        stores[1].set_time(stores[1].time() + dice.millis(0..=1500));
        let world = Arc::new(Self {
            has_faults: dice.percent(85).into(),
            dice,
            stores,
            versioned,
            replicas: Mutex::default(),
            register: Mutex::default(),
            rush: tokio::sync::watch::Sender::new(Instant::now()),
            began: Instant::now(),
            detail,
            run: Mutex::new(Run { violation: None, counts: Counts::new(), trace: Vec::new() }),
        });
        for (store, side) in world.stores.iter().zip([Side::Source, Side::Target]) {
            let (hooked, observing) = (world.clone(), world.clone());
            store.set_hook(move |call| hooked.fault(side, call));
            store.set_observer(move |it| {
                observing.note(|| {
                    format!("{} on the {}: {:?} {} {:?}", it.actor, side.name(), it.effect, it.key, it.stored.body)
                });
            });
        }
        world.note(|| {
            format!("{:?}, versioned: {versioned}", world.stores.each_ref().map(|it| it.store().capabilities().flavor))
        });
        world
    }

    fn store(&self, side: Side) -> &Memory {
        &self.stores[side as usize]
    }

    fn note(&self, line: impl FnOnce() -> String) {
        if !matches!(self.detail, Detail::Nothing) {
            self.run.lock().trace.push(format!("{:9.3} {}", self.began.elapsed().as_secs_f64(), line()));
        }
    }

    fn count(&self, name: &'static str) {
        self.note(|| name.to_owned());
        *self.run.lock().counts.entry(name).or_default() += 1;
    }

    fn break_promise(&self, promise: Promise, what: String) {
        self.note(|| format!("BROKEN: {what}"));
        self.run.lock().violation.get_or_insert(promise.broken(what));
    }

    /// Whether a fault of this rarity comes now.
    fn strikes(&self, one_in: u64, name: &'static str) -> bool {
        let strikes = self.has_faults.load(Ordering::Relaxed) && self.dice.below(one_in) == 0;
        if strikes {
            self.count(name);
        }
        strikes
    }

    fn hurry(&self, time: Duration) {
        self.rush.send_replace(Instant::now() + time);
    }

    fn fault(&self, side: Side, call: &Call<'_>) -> Fault {
        if matches!(self.detail, Detail::Calls) && call.phase == Phase::Before {
            self.note(|| format!("{} asks the {}: {:?} {}", call.actor, side.name(), call.op, call.key));
        }
        let replica = self.replicas.lock().iter().find(|replica| replica.id == call.actor).cloned();
        let rarity = if call.op == Op::WriteDocument { 120 } else { 3000 };
        match (call.phase, replica) {
            _ if call.op == Op::Now => Fault::None,
            (_, Some(replica)) if !replica.pause().is_zero() && (call.phase == Phase::After || !call.op.is_write()) => {
                Fault::Delay(replica.pause())
            }
            (Phase::Before, _) if self.strikes(rarity, "fault: a store refuses") => Fault::Fail(ErrorKind::Unavailable),
            (Phase::Before, _) if call.op.is_write() && self.strikes(rarity.min(400), "fault: a write lands late") => {
                Fault::Late(self.dice.millis(1..=20_000))
            }
            (Phase::After, _) if self.strikes(rarity, "fault: a store's reply is lost") => {
                Fault::Fail(ErrorKind::Unreachable)
            }
            (Phase::Before, _) => Fault::Delay(self.dice.millis(1..=12)),
            (Phase::After, _) => Fault::None,
        }
    }
}

fn run(seed: u64, detail: Detail) -> Run {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
    runtime.block_on(async {
        let world = World::new(seed, detail);
        if let Err(Violation { promise, what }) = director::direct(&world).await {
            world.break_promise(promise, what);
        }
        world.stores.iter().for_each(Memory::clear_hooks);
        world.replicas.lock().clear();
        let empty = Run { violation: None, counts: Counts::new(), trace: Vec::new() };
        std::mem::replace(&mut *world.run.lock(), empty)
    })
}

#[test]
fn every_seed_of_switches_keeps_each_key_one_register() {
    run_seeds(0..300, run, "every_seed_of_switches");
}

#[test]
fn a_seed_of_switches_gives_the_same_trace_every_time() {
    replays(run);
}
