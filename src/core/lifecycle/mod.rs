//! The meaning of a policy: takes its spec, one key's history and the time, and gives what is due.
//!
//! Nothing here reads a clock or talks to a server.

mod calendar;
mod clause;
mod clearance;
mod evaluate;
mod exclude;
mod forecast;
mod hash;
pub mod native;
mod newest;
mod policy;
mod rule;
mod shield;
mod size_limit;
#[cfg(test)]
pub mod tests;
mod thinning;
mod timing;
mod validate;
mod verdict;

pub use self::clearance::{Pace, Permits, guard_scope};
pub use self::evaluate::Circumstances;
pub use self::forecast::Forecast;
pub use self::hash::RuleHash;
pub use self::newest::{Newest, NewestCollector};
pub use self::policy::{Policy, first_written, outermost};
pub use self::rule::{ActionId, RuleAction};
pub use self::shield::{is_shield, is_shield_id, shield_id};
pub use self::size_limit::{Gauge, Reading, Usage};
pub use self::thinning::BackupCollector;
pub use self::timing::{DAY, Timing, later};
pub use self::validate::Invalid;
pub use self::verdict::{Action, Op, Stay, UploadVerdict, Verdict, Why};
pub use crate::api::policy_status::ActionKind;
