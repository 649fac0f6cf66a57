//! Switches that break the product on purpose, to show that the checkers can fail. Only test builds have them.

use std::cell::Cell;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sabotage {
    TreatAddMarkerAsGone,
    SkipTheFence,
    RemoveNewestFirst,
    SkipVerification,
    TrustACounterForComplete,
    CountAFreeVersionAsAMarker,
    /// The stores apply a write however late it arrives.
    IgnoreWriteExpiry,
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
