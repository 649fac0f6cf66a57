//! A deterministic simulation: takes a seed, runs the real supervisor and tasks over in-memory stores and an in-memory cluster
//! under faults, and gives the first promise that was broken. See docs/design/simulation.md.

mod check;
mod clients;
mod cluster;
mod control;
pub mod dice;
mod director;
mod faults;
mod order;
mod people;
mod replica;
mod rules;
mod sabotage;
mod scale;
mod scenario;
mod switching;
mod tasks;
mod tests;
mod world;

pub use self::sabotage::Sabotage;
use self::world::{Counts, Detail, World};

pub struct Run {
    pub violation: Option<check::Violation>,
    pub counts: Counts,
    pub trace: Vec<String>,
}

fn run(seed: u64, detail: Detail) -> Run {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
    runtime.block_on(async {
        let world = World::new(seed, detail);
        director::direct(&world).await;
        world.finish()
    })
}
