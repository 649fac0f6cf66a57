//! What a move and a gateway share: the routes and registrations in the stores (`book`), the way to the replicas
//! (`fleet`), and what they have reported (`journal`).

mod book;
mod fleet;
mod journal;

use std::sync::Arc;

pub use self::book::{Book, Shelf};
pub use self::fleet::{Dialer, Fleet, Silence};
pub use self::journal::{Journal, SharedJournal};
use crate::core::routing::Address;

/// How a move reaches the gateway of its source pool.
#[derive(Clone)]
pub struct Gateways {
    /// The source's, and the target's.
    pub books: [Book; 2],
    pub target: Address,
    /// The source's, and the target's.
    pub regions: [String; 2],
    pub fleet: Arc<Fleet>,
}
