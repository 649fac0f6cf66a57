//! Switches a synthetic bucket of any size under steady writes, to show that the hold does not depend on that size.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use tokio::time::{interval, sleep};

use super::clients::{self, Act};
use super::operator::Operator;
use super::register::bodies;
use super::replica::Replica;
use super::{BUCKET, World};
use crate::api::Flavor;
use crate::api::decommission::{DecommissionSpec, MovePhase, Stage};
use crate::api::switch::{CutoverMode, CutoverSpec};
use crate::core::history::Versioning;
use crate::sim::dice::Dice;
use crate::sim::scale::Synthetic;
use crate::sim::world::Detail;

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

/// The longest hold, in simulated milliseconds.
async fn switch(versions: usize) -> i64 {
    let world = World::of(Dice::new(0), [Flavor::MinIO; 2], true, Detail::Nothing);
    world.has_faults.store(false, Ordering::Relaxed);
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
    operator.status().switch.expect("it has switched").longest_hold_milliseconds
}

#[tokio::test(start_paused = true)]
async fn a_bucket_of_many_pages_is_switched_under_steady_writes() {
    assert!((1..1000).contains(&switch(5000).await));
}

/// `e2e/run bench synthetic-switch` runs this.
#[test]
#[ignore = "a benchmark"]
fn the_hold_does_not_grow_with_the_bucket() {
    for versions in [10_000, 200_000, 10_000_000] {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
        let hold = runtime.block_on(switch(versions));
        println!("{versions} versions: longest hold {hold} ms");
        assert!(hold < 1000);
    }
}
