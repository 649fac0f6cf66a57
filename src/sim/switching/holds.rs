//! How long a switch holds steady writes: no longer for a large bucket, nor for a target that stalls.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use tokio::time::{interval, sleep};

use super::clients::{self, Act};
use super::operator::Operator;
use super::register::bodies;
use super::replica::{HOLDS_ORDERED, Replica};
use super::{BUCKET, World};
use crate::api::Flavor;
use crate::api::decommission::{DecommissionSpec, MovePhase, Stage};
use crate::api::switch::{CutoverMode, CutoverSpec, Side, SwitchStatus};
use crate::core::history::Versioning;
use crate::sim::dice::Dice;
use crate::sim::scale::Synthetic;
use crate::sim::world::Detail;
use crate::store::memory::{Fault, Phase};

const DEPTH: usize = 5;
const WRITES_A_SECOND: u32 = 200;
const LIVE_KEYS: u64 = 5000;

async fn write_on(world: Arc<World>) {
    let mut pace = interval(Duration::from_secs(1) / WRITES_A_SECOND);
    loop {
        pace.tick().await;
        let (world, replica) = (world.clone(), world.dice.pick(&world.replicas.lock()));
        let key = format!("live/{}", world.dice.below(LIVE_KEYS));
        tokio::spawn(async move { clients::write(&world, &replica, &key, Act::Put).await });
    }
}

async fn reach(operator: &mut Operator, stage: Stage, phase: MovePhase) {
    operator.edit(|spec| spec.stage = stage).await;
    for _ in 0..36_000 {
        sleep(Duration::from_millis(100)).await;
        if operator.status().phase == phase {
            return;
        }
    }
    panic!("it is not {phase:?}: {}", operator.status().message);
}

fn calm_world() -> Arc<World> {
    let world = World::of(Dice::new(0), [Flavor::MinIO; 2], true, Detail::Nothing);
    world.has_faults.store(false, Ordering::Relaxed);
    world
}

/// Its times are simulated.
async fn switch(world: Arc<World>, versions: usize) -> SwitchStatus {
    world.stores.iter().for_each(|store| store.set_page_size(1000));
    world.stores[1].make_bucket(BUCKET, Versioning::Enabled);
    let keys = versions / DEPTH;
    let (source, target) = (Synthetic::full("old", keys, DEPTH, None), Synthetic::empty("new", keys, DEPTH));
    let cutover = Some(CutoverSpec { mode: CutoverMode::Gateway, ..CutoverSpec::default() });
    let mut operator = Operator::new(&world, DecommissionSpec { cutover, ..DecommissionSpec::between("old", "new") });
    operator.bulk = Some([source, target.clone()]);
    (0..2).for_each(|_| Replica::start(&world));
    reach(&mut operator, Stage::Copy, MovePhase::InSync).await;

    let writer = tokio::spawn(write_on(world.clone()));
    sleep(Duration::from_secs(3)).await;
    reach(&mut operator, Stage::Cutover, MovePhase::CutOver).await;
    writer.abort();
    sleep(Duration::from_secs(5)).await;

    let register = world.register.lock();
    for key in register.keys() {
        assert_eq!(bodies(&world.stores[1].entries(BUCKET, &key)), register.state(&key).1, "{key}");
    }
    assert_eq!((target.versions(), operator.plane.open_blockers()), (versions, vec![]));
    world.stores.iter().for_each(|store| store.clear_hooks());
    operator.status().switch.expect("it has switched")
}

#[tokio::test(start_paused = true)]
async fn a_bucket_of_many_pages_is_switched_under_steady_writes() {
    assert!((1..1000).contains(&switch(calm_world(), 5000).await.longest_hold_milliseconds));
}

#[tokio::test(start_paused = true)]
async fn a_hold_that_a_stalled_target_outlasts_counts_only_until_the_replicas_end_it() {
    let world = calm_world();
    let (hooked, has_stalled) = (world.clone(), AtomicBool::new(false));
    world.store(Side::Target).set_hook(move |call| {
        let is_held = call.phase == Phase::Before && hooked.run.lock().counts.contains_key(HOLDS_ORDERED);
        match is_held && call.key.starts_with("live/") && !has_stalled.swap(true, Ordering::Relaxed) {
            true => Fault::Delay(Duration::from_secs(4)),
            false => hooked.fault(Side::Target, call),
        }
    });
    let status = switch(world, DEPTH).await;
    assert_eq!((status.given_up, status.longest_hold_milliseconds), (1, 1600));
}

/// `e2e/run bench synthetic-switch` runs this.
#[test]
#[ignore = "a benchmark"]
fn the_hold_does_not_grow_with_the_bucket() {
    for versions in [10_000, 200_000, 10_000_000] {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
        let hold = runtime.block_on(switch(calm_world(), versions)).longest_hold_milliseconds;
        println!("{versions} versions: longest hold {hold} ms");
        assert!(hold < 1000);
    }
}
