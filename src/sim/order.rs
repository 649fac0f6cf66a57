//! What the simulation asks the supervisor to run.

use super::world::Side;
use crate::api::blocker::SubjectRef;
use crate::api::decommission::OnTargetChange;
use crate::engine::control::Fence;
use crate::engine::expiry::Idle;
use crate::engine::supervisor::{PoolName, Task};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Policy,
    Move,
}

/// A task is started anew when its order changes.
#[derive(Clone, PartialEq)]
pub struct Order {
    pub subject: SubjectRef,
    pub generation: i64,
    pub role: Role,
    pub side: Side,
    pub on_target_change: OnTargetChange,
    pub work: Result<Fence, Idle>,
}

impl Task for Order {
    fn is_move(&self) -> bool {
        self.role == Role::Move
    }

    fn pools(&self) -> Vec<&PoolName> {
        Vec::new()
    }
}
