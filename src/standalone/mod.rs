//! The engine's host with no cluster. A local folder has what the operator keeps in resources, and a heartbeat in the
//! source stands for its Leases. See docs/design/standalone.md.

pub mod blockers;
mod buckets;
mod control;
pub mod expiring;
mod folder;
mod heartbeat;
pub mod moving;
mod sink;

pub use self::folder::Folder;
