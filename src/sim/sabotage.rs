//! Switches that break a store or a client on purpose, to show that the checkers can fail. e2e/mutations breaks the product.

use std::cell::Cell;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sabotage {
    CountAFreeVersionAsAMarker,
    /// The stores apply a write however late it arrives.
    IgnoreWriteExpiry,
    /// Expiry's writes are refused, and its word of that is not heard.
    PutNothingBack,
    /// The source loses Cutover's record of what it verified.
    LoseTheRecord,
    /// A client's other bytes get the ETag of the copy that they replace, so its stamp seems to fit them.
    ReuseTheEtag,
}

thread_local! {
    // A run stays on one thread, so other tests are not affected.
    static ACTIVE: Cell<Option<Sabotage>> = const { Cell::new(None) };
}

impl Sabotage {
    pub fn is_on(self) -> bool {
        ACTIVE.get() == Some(self)
    }

    pub(super) fn during<T>(self, work: impl FnOnce() -> T) -> T {
        ACTIVE.set(Some(self));
        let result = work();
        ACTIVE.set(None);
        result
    }
}
