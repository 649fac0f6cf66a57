//! The leader's jobs for a PoolRebalance: `survey` measures the pools and fixes the plan, then `follow` keeps its moves.

mod follow;
mod measure;
mod survey;

pub use self::follow::Follow;
pub use self::survey::Survey;
use super::agenda::{Agenda, Generation, Job, World, job_name};

pub fn plan(world: &World, duties: &mut Agenda) {
    for seen in world.rebalances.values() {
        let Ok(rebalance) = seen else { continue };
        let job = match rebalance.status.as_ref().filter(|status| status.planned_time.is_some()) {
            Some(status) => Job::Follow(Follow::new(world, Generation(rebalance.clone()), status)),
            None => Job::Survey(Survey::new(world, Generation(rebalance.clone()))),
        };
        duties.insert(job_name(seen), job);
    }
}
