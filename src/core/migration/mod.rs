//! Pure decisions for moves: which copy belongs to which version, and what a key needs next.

pub mod claim;
pub mod drain;
pub mod editable;
pub mod encoded_word;
pub mod encryption;
pub mod etag;
pub mod loss;
pub mod pairing;
pub mod ranges;
pub mod rebalance;
pub mod record;
pub mod stamp;
pub mod sync;
#[cfg(test)]
mod tests;
pub mod verified;
