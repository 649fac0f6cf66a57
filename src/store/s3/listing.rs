//! Whole histories from pages of rows: for a range, for one key, and for a batch of keys.

use std::collections::BTreeSet;

use futures::{StreamExt, TryStreamExt, stream};

use super::failure::bad_response;
use super::rows::{Query, Row, just_before, stuck};
use super::{S3, minio};
use crate::api::Flavor;
use crate::core::history::{Doubt, History};
use crate::store::{Bucket, KeyRange, Page, Result, flavor};

/// A longer history is cut to its newest entries and marked as doubtful.
pub const MAX_HISTORY: usize = 250_000;
const MAX_RESTARTS: usize = 5;
/// Most keys have few versions, and a longer page would only bring their neighbours.
const FIRST_LOOK: usize = 100;
/// A page costs about as much as this many looks at single keys.
const KEYS_WORTH_A_PAGE: usize = 4;
const ENTRIES_PER_KEY: usize = 4;

/// One key's rows, newest first as far as the store knows.
pub struct Listed {
    pub key: String,
    pub rows: Vec<Row>,
    pub doubt: Option<Doubt>,
    /// Its ETags need no second look.
    pub exact: bool,
}

impl Listed {
    pub fn new(key: &str, rows: Vec<Row>) -> Self {
        Self { key: key.to_owned(), rows, doubt: None, exact: false }
    }

    pub fn too_long(mut self) -> Self {
        self.doubt = Some(Doubt::Inconsistent(format!("the key has more than {MAX_HISTORY} versions")));
        self
    }
}

/// Whole keys in byte order, and the last one covered unless that is all of them.
pub type Keys = (Vec<Listed>, Option<String>);

pub fn ending_at_last(keys: Vec<Listed>) -> Keys {
    let next = keys.last().map(|listed| listed.key.clone());
    (keys, next)
}

/// Gathers runs of rows, which must come in byte order of their keys.
pub fn group(rows: Vec<Row>) -> Result<Vec<Listed>> {
    let mut keys: Vec<Listed> = Vec::new();
    for row in rows {
        match keys.last_mut() {
            Some(last) if last.key == row.key => last.rows.push(row),
            Some(last) if last.key > row.key => return Err(bad_response("the store lists keys out of order")),
            _ => keys.push(Listed::new(&row.key.clone(), vec![row])),
        }
    }
    Ok(keys)
}

fn shared_prefix<'a>(first: &'a str, last: &str) -> &'a str {
    let differs = first.char_indices().zip(last.chars()).find(|((_, one), other)| one != other);
    &first[..differs.map_or(first.len().min(last.len()), |((at, _), _)| at)]
}

impl S3 {
    pub(super) async fn page(&self, bucket: &Bucket, range: &KeyRange, limit: usize) -> Result<Page> {
        let askable = minio::askable(range).filter(|_| self.flavor == Flavor::MinIO);
        let range = askable.as_ref().unwrap_or(range);
        let (prefix, through) = (range.prefix.as_str(), range.through.as_deref());
        let after = range.after.as_deref().filter(|after| *after >= prefix && !after.is_empty());
        let past_prefix = after.is_some_and(|after| !after.starts_with(prefix));
        let impossible = !prefix.is_empty() && flavor::is_aliased(self.flavor, &format!("{prefix}x"));
        if past_prefix || impossible || through.is_some_and(|through| Some(through) <= after) {
            return Ok(Page::default());
        }
        let (mut keys, mut next) = match self.flavor {
            Flavor::SeaweedFS => self.seaweedfs_keys(bucket, prefix, after, limit).await?,
            Flavor::MinIO => self.minio_keys(bucket, range, after, limit).await?,
            _ => self.ordered_keys(bucket, Query { prefix, after, limit, ..Query::default() }).await?,
        };
        if next.is_some() && next.as_deref() <= after {
            return Err(stuck());
        }
        if let Some(through) = through {
            keys.retain(|listed| listed.key.as_str() <= through);
            next = next.filter(|next| next.as_str() < through);
        }
        Ok(Page { histories: self.settle(bucket, keys).await?, next })
    }

    /// For stores that list in byte order: every key but the last of a truncated page is whole.
    pub(super) async fn ordered_keys(&self, bucket: &Bucket, query: Query<'_>) -> Result<Keys> {
        let page = self.rows(bucket, query).await?;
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
            keys.push(self.rest_of_key(bucket, last).await?);
        }
        Ok(ending_at_last(keys))
    }

    async fn rest_of_key(&self, bucket: &Bucket, mut listed: Listed) -> Result<Listed> {
        let mut seen: BTreeSet<String> = listed.rows.iter().map(|row| row.entry.id.clone()).collect();
        let mut restarts = 0;
        while listed.rows.len() <= MAX_HISTORY {
            let (key, below) = (listed.key.as_str(), listed.rows.last().map(|row| row.entry.id.as_str()));
            let query = Query { prefix: key, after: Some(key), below, delimiter: Some('/'), limit: self.page_size };
            let mut page = self.rows(bucket, query).await?;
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

    async fn settle(&self, bucket: &Bucket, keys: Vec<Listed>) -> Result<Vec<History>> {
        if self.flavor == Flavor::SeaweedFS {
            return self.seaweedfs_histories(bucket, keys).await;
        }
        Ok(keys.into_iter().map(|listed| self.ordered_history(bucket, listed)).collect())
    }

    fn ordered_history(&self, bucket: &Bucket, listed: Listed) -> History {
        let mut history = History::empty(&listed.key, flavor::versioning(self.flavor, bucket, &listed.key));
        let minio = self.flavor == Flavor::MinIO;
        let ids: BTreeSet<_> = listed.rows.iter().map(|row| &row.entry.id).collect();
        let muddled = ids.len() < listed.rows.len() || listed.rows.iter().skip(1).any(|row| row.latest);
        history.doubt = listed.doubt.or(match listed.rows.first() {
            Some(top) if minio && !muddled && !top.latest => Some(Doubt::PurgePending),
            Some(top) if muddled || !top.latest => {
                Some(Doubt::Inconsistent("the store's listing does not say which version is current".to_owned()))
            }
            _ => None,
        });
        for row in listed.rows.into_iter().rev() {
            if minio && minio::is_free_version(&row.entry) {
                history.free_versions += 1;
            } else {
                history.entries.push(row.entry);
            }
        }
        history
    }

    /// One key as listings show it.
    pub(super) async fn listed_history(&self, bucket: &Bucket, key: &str) -> Result<History> {
        if flavor::is_aliased(self.flavor, key) {
            let mut listed = None;
            // SeaweedFS keeps and lists these, though no request reaches them for certain.
            if self.flavor == Flavor::SeaweedFS
                && matches!(key.trim_end_matches('/').rsplit('/').next(), Some("" | "." | ".."))
            {
                let range = KeyRange { prefix: String::new(), after: just_before(key), through: Some(key.to_owned()) };
                listed = Box::pin(self.page(bucket, &range, FIRST_LOOK))
                    .await?
                    .histories
                    .pop()
                    .filter(|last| last.key == key);
            }
            return Ok(listed.unwrap_or_else(|| History::empty(key, flavor::versioning(self.flavor, bucket, key))));
        }
        if self.flavor == Flavor::SeaweedFS {
            return self.seaweedfs_history(bucket, key).await;
        }
        let query =
            Query { prefix: key, delimiter: Some('/'), limit: FIRST_LOOK.min(self.page_size), ..Query::default() };
        let page = self.rows(bucket, query).await?;
        let more = page.truncated && page.folders.is_empty() && page.rows.iter().all(|row| row.key == key);
        let mut listed = Listed::new(key, page.rows.into_iter().filter(|row| row.key == key).collect());
        if more {
            listed = self.rest_of_key(bucket, listed).await?;
        }
        Ok(self.ordered_history(bucket, listed))
    }

    pub(super) async fn find_history(&self, bucket: &Bucket, key: &str) -> Result<History> {
        let mut history = self.listed_history(bucket, key).await?;
        let may_hide = match self.flavor {
            Flavor::MinIO => key.trim_end_matches('/').contains('/'),
            Flavor::SeaweedFS => flavor::in_reserved_folder(key),
            Flavor::Aws | Flavor::Generic => false,
        };
        if may_hide
            && history.entries.is_empty()
            && history.free_versions == 0
            && !flavor::is_aliased(self.flavor, key)
            && let Some(current) = self.head(bucket, key, None).await?
        {
            // It may simply have been written since the listing.
            history = self.listed_history(bucket, key).await?;
            if history.entries.is_empty() {
                (history.entries, history.doubt) = (vec![current], Some(Doubt::Unlisted));
            }
        }
        Ok(history)
    }

    /// Lists ranges for as long as that pays, and looks at keys singly, in ever longer runs, where it does not.
    pub(super) async fn list_histories(&self, bucket: &Bucket, keys: &[String]) -> Result<Vec<History>> {
        let mut found: Vec<History> = Vec::with_capacity(keys.len());
        let (mut singly, mut run) = (!keys.is_sorted(), KEYS_WORTH_A_PAGE * 4);
        while let rest @ [first, ..] = &keys[found.len()..] {
            if singly || rest.len() < KEYS_WORTH_A_PAGE || flavor::is_aliased(self.flavor, first) {
                let count = if singly { run.min(rest.len()) } else { 1.max(rest.len() % KEYS_WORTH_A_PAGE) };
                let looks: Vec<_> = rest[..count].iter().map(|key| self.listed_history(bucket, key)).collect();
                found.extend(stream::iter(looks).buffered(self.fan_out()).try_collect::<Vec<_>>().await?);
                (singly, run) = (!keys.is_sorted(), run.saturating_mul(4));
                continue;
            }
            let through = rest.last().cloned();
            let prefix = shared_prefix(first, through.as_deref().unwrap_or_default()).to_owned();
            let range = KeyRange { prefix, after: just_before(first), through };
            let limit = (rest.len() * ENTRIES_PER_KEY).max(FIRST_LOOK).min(self.page_size);
            let page = self.page(bucket, &range, limit).await?;
            let covered = rest.partition_point(|key| page.next.as_ref().is_none_or(|next| key <= next));
            found.extend(rest[..covered].iter().map(|key| {
                match page.histories.binary_search_by(|history| history.key.cmp(key)) {
                    Ok(index) => page.histories[index].clone(),
                    Err(_) => History::empty(key, flavor::versioning(self.flavor, bucket, key)),
                }
            }));
            singly = covered < KEYS_WORTH_A_PAGE;
        }
        Ok(found)
    }
}
