//! Rows gathered by key, and a page of such keys held to its range.

use super::View;
use super::rows::Row;
use crate::core::history::Doubt;
use crate::store::{KeyRange, Result, bad_response, stuck};

/// A longer history is cut to its newest entries and marked as doubtful.
pub const MAX_HISTORY: usize = 250_000;
/// Most keys have few versions, and a longer page would only bring their neighbours.
pub const FIRST_LOOK: usize = 100;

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

/// The first keys of `range`. `list` is given the key to start after, if that lies inside the prefix.
pub async fn within<'a, F: Future<Output = Result<Keys>>>(
    view: &View,
    range: &'a KeyRange,
    list: impl FnOnce(Option<&'a str>) -> F,
) -> Result<Keys> {
    let (prefix, through) = (range.prefix.as_str(), range.through.as_deref());
    let after = range.after.as_deref().filter(|after| *after >= prefix && !after.is_empty());
    let past_prefix = after.is_some_and(|after| !after.starts_with(prefix));
    let impossible = !prefix.is_empty() && view.dialect.is_aliased(&format!("{prefix}x"));
    if past_prefix || impossible || through.is_some_and(|through| Some(through) <= after) {
        return Ok(Keys::default());
    }
    let (mut keys, mut next) = list(after).await?;
    if next.is_some() && next.as_deref() <= after {
        return Err(stuck());
    }
    if let Some(through) = through {
        keys.retain(|listed| listed.key.as_str() <= through);
        next = next.filter(|next| next.as_str() < through);
    }
    Ok((keys, next))
}
