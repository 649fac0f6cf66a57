//! Who may do what on one store, and how to say the same, or less, on another. See docs/design/access.md.

pub mod acl;
pub mod bucket_policy;
pub mod grants;
pub mod mirror;
mod operation;
mod pattern;
pub mod rights;
mod statement;
pub mod tenant;
#[cfg(test)]
mod tests;
