//! Whole keys and their histories from a store that lists in byte order, with each key's newest entry first.

use std::collections::BTreeSet;

use async_trait::async_trait;

use super::View;
use super::pages::{FIRST_LOOK, Keys, Listed, MAX_HISTORY, ending_at_last, group};
use super::rows::{Query, Rows};
use crate::core::history::{Doubt, History};
use crate::store::{Bucket, Result, stuck};

const MAX_RESTARTS: usize = 5;

/// Answers one query, in a vendor's own way.
#[async_trait]
pub trait RowSource: Sync {
    async fn rows(&self, view: &View, bucket: &Bucket, query: Query<'_>) -> Result<Rows>;
}

#[derive(Clone, Copy)]
pub struct Ordered<'a> {
    pub view: &'a View,
    pub bucket: &'a Bucket,
    pub source: &'a dyn RowSource,
}

impl Ordered<'_> {
    pub async fn rows(&self, query: Query<'_>) -> Result<Rows> {
        self.source.rows(self.view, self.bucket, query).await
    }

    /// Every key but the last of a truncated page is whole.
    pub async fn keys(&self, query: Query<'_>) -> Result<Keys> {
        let page = self.rows(query).await?;
        let mut keys = group(page.rows)?;
        let behind = |key: &str| Some(key) < query.after || (Some(key) == query.after && query.below.is_none());
        if keys.iter().any(|listed| !listed.key.starts_with(query.prefix) || behind(&listed.key)) {
            return Err(stuck());
        }
        if !page.truncated {
            return Ok((keys, None));
        }
        let last = keys.pop().ok_or_else(stuck)?;
        if keys.is_empty() {
            keys.push(self.rest_of_key(last).await?);
        }
        Ok(ending_at_last(keys))
    }

    async fn rest_of_key(&self, mut listed: Listed) -> Result<Listed> {
        let mut seen: BTreeSet<String> = listed.rows.iter().map(|row| row.entry.id.clone()).collect();
        let mut restarts = 0;
        while listed.rows.len() <= MAX_HISTORY {
            let (key, mut ids) = (listed.key.as_str(), listed.rows.iter().rev().map(|row| row.entry.id.as_str()));
            let query = Query::shallow(key, Some(key), self.view.page_size);
            let mut page = self.rows(Query { below: ids.next(), previous: ids.next(), ..query }).await?;
            let ended = !page.truncated || !page.folders.is_empty() || page.rows.iter().any(|row| row.key != key);
            page.rows.retain(|row| row.key == key);
            // MinIO starts the key again when the entry that we resume from has been deleted.
            if page.rows.iter().any(|row| row.latest || seen.contains(&row.entry.id)) {
                restarts += 1;
                if restarts > MAX_RESTARTS {
                    return Err(stuck());
                }
                seen.clear();
                listed.rows.clear();
            }
            seen.extend(page.rows.iter().map(|row| row.entry.id.clone()));
            listed.rows.append(&mut page.rows);
            if ended {
                return Ok(listed);
            }
        }
        Ok(listed.too_long())
    }

    pub async fn key(&self, key: &str) -> Result<Listed> {
        if self.view.dialect.is_aliased(key) {
            return Ok(Listed::new(key, Vec::new()));
        }
        let page = self.rows(Query::shallow(key, None, FIRST_LOOK.min(self.view.page_size))).await?;
        let more = page.truncated && page.folders.is_empty() && page.rows.iter().all(|row| row.key == key);
        let listed = Listed::new(key, page.rows.into_iter().filter(|row| row.key == key).collect());
        if more { self.rest_of_key(listed).await } else { Ok(listed) }
    }
}

/// `none_latest` is what it means when no row is the latest, if the vendor knows.
pub fn history(view: &View, bucket: &Bucket, listed: Listed, none_latest: Option<Doubt>) -> History {
    let mut history = view.empty_history(bucket, &listed.key);
    let ids: BTreeSet<_> = listed.rows.iter().map(|row| &row.entry.id).collect();
    let muddled = ids.len() < listed.rows.len() || listed.rows.iter().skip(1).any(|row| row.latest);
    let unclear = || Doubt::Inconsistent("the store's listing does not say which version is current".to_owned());
    history.doubt = listed.doubt.or(match listed.rows.first() {
        _ if muddled => Some(unclear()),
        Some(top) if !top.latest => Some(none_latest.unwrap_or_else(unclear)),
        _ => None,
    });
    // `extend` would leave room for four entries in every history, and most have one.
    history.entries = listed.rows.into_iter().rev().map(|row| row.entry).collect();
    history
}
