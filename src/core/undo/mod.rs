//! The record of what rules have deleted, and what it takes to undo that.

mod plan;
mod record;
#[cfg(test)]
mod tests;
mod timeline;

pub use self::plan::{Addition, Plan, Step};
pub use self::record::{ArchivedCopy, Ending, FORMAT, Fate, KeptAttributes, Record};
pub use self::timeline::Timeline;
