//! The resources. Their doc comments are the manual that `kubectl explain` shows.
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
pub mod policy_status;
pub mod pool;
pub mod reason;
pub mod rebalance;

pub use self::byte_count::ByteCount;
pub use self::common::*;
