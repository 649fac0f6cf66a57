//! All that the parts of one run share: the dice, the stores, the cluster, the checker and the trace.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use jiff::{SignedDuration, Timestamp};
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::Instant;

use super::check::{Checker, Violation};
use super::cluster::Cluster;
use super::dice::Dice;
use super::faults::{self, Faults};
use super::scenario::{MIDNIGHT, Scenario};
use super::{Run, check};
use crate::api::Flavor;
use crate::api::decommission::FindingName;
use crate::engine::supervisor::BucketId;
use crate::store::memory::Memory;

pub const BUCKET: &str = "data";
pub const REPORTS: &str = "reports";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Side {
    Source,
    Target,
}

impl Side {
    pub fn pool(self) -> &'static str {
        ["old", "new"][self as usize]
    }

    pub fn bucket(self) -> BucketId {
        BucketId::new("default", self.pool(), BUCKET)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Detail {
    Nothing,
    Events,
    Calls,
}

/// How often each thing happened, by name.
pub type Counts = BTreeMap<&'static str, u64>;

pub struct World {
    pub dice: Dice,
    pub scenario: Scenario,
    stores: [Memory; 2],
    pub reports: Memory,
    pub cluster: Mutex<Cluster>,
    /// Wakes its waiters in order, which a `watch` channel does not.
    pub cluster_changed: Notify,
    pub checker: Mutex<Checker>,
    pub faults: Mutex<Faults>,
    /// The findings that a person has at some time accepted.
    pub accepted: Mutex<Vec<FindingName>>,
    /// Brings on the next event in the middle of a call, or ends the run.
    pub cue: Notify,
    pub detail: Detail,
    started: Instant,
    operator_start: Timestamp,
    serial: AtomicU64,
    counts: Mutex<Counts>,
    trace: Mutex<Vec<String>>,
    violation: Mutex<Option<Violation>>,
}

/// Adds a line to the trace. Its arguments are evaluated only if there is one, so they must not roll the dice.
macro_rules! note {
    ($world:expr, $($text:tt)*) => {
        if $world.detail > $crate::sim::world::Detail::Nothing {
            $world.write_line(format!($($text)*));
        }
    };
}
pub(super) use note;

impl World {
    pub fn new(seed: u64, detail: Detail) -> Arc<Self> {
        let dice = Dice::new(seed);
        let scenario = Scenario::draw(&dice);
        let world = Arc::new(Self {
            stores: [Side::Source, Side::Target].map(|side| Memory::new(side.pool(), scenario.flavors[side as usize])),
            reports: Memory::new(REPORTS, Flavor::Aws),
            operator_start: MIDNIGHT + SignedDuration::from_hours(dice.pick(&[0, 0, 72, -72])),
            cluster: Mutex::default(),
            cluster_changed: Notify::new(),
            checker: Mutex::default(),
            faults: Mutex::default(),
            accepted: Mutex::default(),
            cue: Notify::new(),
            started: Instant::now(),
            serial: AtomicU64::new(1),
            counts: Mutex::default(),
            trace: Mutex::default(),
            violation: Mutex::default(),
            dice,
            scenario,
            detail,
        });
        note!(world, "{:?}", world.scenario);
        for side in [Side::Source, Side::Target] {
            let (hooked, observed) = (world.clone(), world.clone());
            world.store(side).set_hook(move |call| faults::on_call(&hooked, Some(side), call));
            world.store(side).set_observer(move |mutation| check::on_mutation(&observed, side, mutation));
        }
        let hooked = world.clone();
        world.reports.set_hook(move |call| faults::on_call(&hooked, None, call));
        let observed = world.clone();
        world.reports.set_observer(move |mutation| check::safekeeping::on_archive_change(&observed, mutation));
        world
    }

    pub fn finish(&self) -> Run {
        self.stores.iter().chain([&self.reports]).for_each(Memory::clear_hooks);
        Run {
            violation: self.violation.lock().take(),
            counts: std::mem::take(&mut self.counts.lock()),
            trace: std::mem::take(&mut self.trace.lock()),
        }
    }

    pub fn store(&self, side: Side) -> &Memory {
        &self.stores[side as usize]
    }

    pub fn flavor(&self, side: Side) -> Flavor {
        self.scenario.flavors[side as usize]
    }

    /// It can be days off the stores' clocks.
    pub fn operator_time(&self) -> Timestamp {
        self.operator_start + self.started.elapsed()
    }

    /// Never the same twice, and always larger than before, so it also puts events in order.
    pub fn serial(&self) -> u64 {
        self.serial.fetch_add(1, Ordering::Relaxed)
    }

    pub fn edit_cluster<T>(&self, edit: impl FnOnce(&mut Cluster) -> T) -> T {
        let result = edit(&mut self.cluster.lock());
        self.cluster_changed.notify_waiters();
        result
    }

    pub fn count(&self, what: &'static str) {
        *self.counts.lock().entry(what).or_default() += 1;
    }

    pub fn write_line(&self, text: String) {
        if !self.has_failed() {
            self.trace.lock().push(format!("{:9.3} {text}", self.started.elapsed().as_secs_f64()));
        }
    }

    /// The first violation ends the run.
    pub fn fail(&self, violation: Violation) {
        note!(self, "VIOLATION {violation}");
        self.violation.lock().get_or_insert(violation);
        self.cue.notify_one();
    }

    pub fn has_failed(&self) -> bool {
        self.violation.lock().is_some()
    }
}
