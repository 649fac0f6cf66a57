//! Lists a pool, and gives the buckets that a selector matches. One whose tags cannot be read is neither in nor out.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::Selector;
use crate::engine::concurrently;
use crate::store::{self, ErrorKind, Store, StoreError};

/// Between listings, so that a new bucket has its policy within a minute.
pub const LISTING_GAP: Duration = Duration::from_secs(30);
const MAX_BUCKETS: usize = 10_000;
const READS_AT_ONCE: usize = 8;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Selection {
    pub matching: BTreeSet<String>,
    /// Their names match, and their tags are unknown.
    pub unread: BTreeMap<String, StoreError>,
    /// They match, and no policy can name them.
    pub misnamed: BTreeSet<String>,
}

impl Selection {
    pub async fn of(store: &dyn Store, selector: &Selector) -> store::Result<Self> {
        let mut names = store.bucket_names().await?;
        names.retain(|name| selector.matches_name(name));
        if names.len() > MAX_BUCKETS {
            return Err(StoreError::new(ErrorKind::Rejected, format!("more than {MAX_BUCKETS} buckets match by name")));
        }
        let answers = concurrently(0..names.len(), READS_AT_ONCE, |index| selector.matches(store, &names[index])).await;
        let mut selection = Self::default();
        for (name, answer) in names.into_iter().zip(answers) {
            match answer {
                Ok(false) => {}
                _ if !Selector::is_bucket_name(&name) => drop(selection.misnamed.insert(name)),
                Ok(true) => drop(selection.matching.insert(name)),
                Err(error) => drop(selection.unread.insert(name, error)),
            }
        }
        Ok(selection)
    }
}
