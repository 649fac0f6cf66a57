//! Bounds how many buckets a replica lists and works on at once, and with that its memory.

use std::sync::{Arc, Weak};

use strum::VariantArray;
use tokio::sync::Semaphore;

use super::shared::{Shared, get_or_make};
use crate::engine::control::Turn;

/// In each lane, the turns that go to any task, in order of asking.
const COMMON: usize = 7;
/// And those of which the tasks on one pool get only one, so that a pool that hangs leaves the others a turn.
const RESERVED: usize = 5;
/// The buckets of one pair of pools that a lane has in hand at once, with a turn or waiting for one.
const IN_HAND: usize = 256;

/// Each has turns of its own. A move waits for its bucket's policies at the bucket lock, and clients wait for a Cutover.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, VariantArray)]
pub enum Lane {
    Expiry,
    Move,
    Cutover,
}

#[derive(Clone)]
struct Permits {
    common: Arc<Semaphore>,
    reserved: Arc<Semaphore>,
}

impl Default for Permits {
    fn default() -> Self {
        Self { common: Arc::new(Semaphore::new(COMMON)), reserved: Arc::new(Semaphore::new(RESERVED)) }
    }
}

#[derive(Default)]
pub struct Turns {
    lanes: [Permits; Lane::VARIANTS.len()],
    shares: Shared<(Lane, String), Share>,
}

/// What the tasks on one pool have among them.
struct Share {
    /// The right to a reserved turn.
    reserved: Arc<Semaphore>,
    in_hand: Arc<Semaphore>,
}

impl Turns {
    /// `pools` names the pool of a policy, or the two of a move.
    pub fn queue(&self, lane: Lane, pools: String) -> Queue {
        let share = get_or_make(&self.shares, (lane, pools), || {
            let [reserved, in_hand] = [1, IN_HAND].map(|permits| Arc::new(Semaphore::new(permits)));
            Arc::new(Share { reserved, in_hand })
        });
        Queue { permits: self.lanes[lane as usize].clone(), share, held: Default::default() }
    }

    pub fn taken_in_all(&self) -> usize {
        Lane::VARIANTS.iter().map(|&lane| self.taken(lane)).sum()
    }

    pub fn taken(&self, lane: Lane) -> usize {
        let Permits { common, reserved } = &self.lanes[lane as usize];
        COMMON + RESERVED - common.available_permits() - reserved.available_permits()
    }
}

/// Where one task waits.
pub struct Queue {
    permits: Permits,
    share: Arc<Share>,
    held: tokio::sync::Mutex<Option<Weak<dyn Send + Sync>>>,
}

impl Queue {
    pub async fn take_up(&self) -> Turn {
        Arc::new(self.share.in_hand.clone().acquire_owned().await)
    }

    /// A task that has a turn gets that one again, so it never waits for itself.
    pub async fn turn(&self) -> Turn {
        let mut held = self.held.lock().await;
        if let Some(turn) = held.as_ref().and_then(Weak::upgrade) {
            return turn;
        }
        let Permits { common, reserved } = self.permits.clone();
        let own = async { (self.share.reserved.clone().acquire_owned().await, reserved.acquire_owned().await) };
        let turn: Turn = tokio::select! {
            biased;
            permits = own => Arc::new((permits, self.share.clone())),
            permit = common.acquire_owned() => Arc::new(permit),
        };
        *held = Some(Arc::downgrade(&turn));
        turn
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    /// The turns that `count` tasks get without waiting.
    fn ask(turns: &Turns, lane: Lane, count: usize, pool: impl Fn(usize) -> String) -> Vec<Turn> {
        let ask = |index| tokio::task::unconstrained(turns.queue(lane, pool(index)).turn()).now_or_never();
        (0..count).filter_map(ask).collect()
    }

    #[tokio::test]
    async fn hundreds_of_tasks_on_as_many_pools_get_a_bounded_number_of_turns() {
        let turns = Turns::default();
        let given = ask(&turns, Lane::Move, 300, |index| index.to_string());
        assert_eq!((given.len(), turns.taken(Lane::Move)), (COMMON + RESERVED, COMMON + RESERVED));
        drop(given);
        assert_eq!(turns.taken(Lane::Move), 0);
    }

    #[tokio::test]
    async fn a_move_of_thousands_has_few_buckets_in_hand_and_holds_up_no_other() {
        let turns = Turns::default();
        let [large, other] = ["large", "other"].map(|pools| turns.queue(Lane::Move, pools.into()));
        let take = |queue: &Queue| tokio::task::unconstrained(queue.take_up()).now_or_never();
        let mut in_hand: Vec<_> = (0..2000).filter_map(|_| take(&large)).collect();
        assert_eq!((in_hand.len(), take(&other).is_some()), (IN_HAND, true));
        in_hand.pop();
        assert!(take(&large).is_some());
    }

    #[tokio::test]
    async fn a_pool_that_hangs_leaves_turns_for_other_pools_and_other_lanes() {
        let turns = Turns::default();
        let hung = ask(&turns, Lane::Move, 300, |_| "down".into());
        assert_eq!(hung.len(), COMMON + 1);
        assert_eq!(ask(&turns, Lane::Move, 300, |_| "up".into()).len(), 1);
        assert_eq!(ask(&turns, Lane::Cutover, 300, |_| "down".into()).len(), COMMON + 1);
    }

    #[tokio::test]
    async fn a_task_shares_its_own_turn_and_then_goes_behind_those_that_wait() {
        let turns = Turns::default();
        let [first, second] = [(); 2].map(|()| turns.queue(Lane::Expiry, "pool".into()));
        let turn = first.turn().await;
        let _others = ask(&turns, Lane::Expiry, COMMON, |_| "pool".into());
        let mut waiting = Box::pin(second.turn());
        assert!((&mut waiting).now_or_never().is_none());
        assert!(first.turn().now_or_never().is_some());
        drop(turn);
        assert!(first.turn().now_or_never().is_none());
        assert!(waiting.now_or_never().is_some());
    }
}
