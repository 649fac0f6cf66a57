//! A walk over prefixes, a page at a time.

use std::collections::VecDeque;

use crate::core::history::History;
use crate::core::lifecycle::Policy;
use crate::store::{self, Bucket, ErrorKind, KeyRange, Store, StoreError};

/// Whether a verdict on this bucket's entries can turn on their attributes.
pub fn needs_attributes(bucket: &Bucket, policy: &Policy) -> bool {
    bucket.object_lock || policy.reads_attributes()
}

/// A place in the listing of sorted, disjoint prefixes.
#[derive(Clone, Debug, Default)]
pub struct Walk {
    prefixes: VecDeque<String>,
    /// Every key up to this one has been listed.
    pub after: Option<String>,
}

impl Walk {
    pub fn new(prefixes: Vec<String>, after: Option<String>) -> Self {
        let passed = |prefix: &String| after.as_ref().is_some_and(|key| key > prefix && !key.starts_with(prefix));
        Self { prefixes: prefixes.into_iter().filter(|prefix| !passed(prefix)).collect(), after }
    }

    /// The same walk, from a stored place.
    pub fn resume(self, after: Option<String>) -> Self {
        Self::new(self.prefixes.into(), after)
    }

    pub fn is_done(&self) -> bool {
        self.prefixes.is_empty()
    }

    /// The next page, and the place after it.
    pub async fn page(&self, store: &dyn Store, bucket: &Bucket) -> store::Result<(Vec<History>, Self)> {
        let mut rest = self.clone();
        let Some(prefix) = self.prefixes.front() else { return Ok((Vec::new(), rest)) };
        let after = self.after.clone().filter(|key| key.starts_with(prefix));
        let page =
            store.list(bucket, &KeyRange { prefix: prefix.clone(), after: after.clone(), through: None }).await?;
        if page.next.is_none() {
            rest.prefixes.pop_front();
        } else if page.next <= after {
            return Err(StoreError::new(ErrorKind::BadResponse, "the store's listing does not move on"));
        }
        rest.after = page.next.or_else(|| page.histories.last().map(|history| history.key.clone())).or(rest.after);
        Ok((page.histories, rest))
    }
}
