//! Pure decisions: what is due, and what a key needs next. They take the time as an argument and hold no client.

pub mod access;
pub mod history;
pub mod lifecycle;
pub mod migration;
pub mod routing;
pub mod splitter;
pub mod undo;
