//! The resources. Their doc comments are the manual that `kubectl explain` shows.
//!
//! `selectable` fields let a task read its own bucket's policies and blockers live, without listing the namespace.
#![allow(clippy::duplicated_attributes, reason = "each printer column repeats `type_`")]

pub mod blocker;
pub mod bucket_move;
mod byte_count;
mod common;
pub mod decommission;
mod decommission_plan;
mod decommission_status;
pub mod names;
pub mod policy;
pub mod policy_set;
pub mod policy_status;
pub mod pool;
pub mod probe;
pub mod reason;
pub mod rebalance;
pub mod safekeeping;
pub mod switch;

pub use self::byte_count::ByteCount;
pub use self::common::*;
