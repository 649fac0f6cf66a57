//! Sluice's own bucket tags on a store that has none, kept in the names of uploads that are never completed.
//!
//! No client reads or lists them as objects, and any key that may write the bucket can make them. A set of tags is
//! cut into pieces named `.sluice.dev/tags/GENERATION/INDEX/COUNT/TEXT`, and the newest set that is whole counts.

use std::collections::BTreeMap;

use futures::future::try_join_all;
use jiff::Timestamp;

use super::attributes::{tags_from_query, tags_to_query};
use super::{View, uploads};
use crate::core::history::{Tags, Upload};
use crate::store::{Backend, Bucket, ErrorKind, MAX_BATCH, Result, StoreError, Write, bad_response};

pub const FOLDER: &str = ".sluice.dev/tags/";
const OWN_NAMES: &str = "sluice.dev/";
/// It leaves room for the rest of a name within Garage's 479 bytes.
const PIECE_BYTES: usize = 400;

/// The uploads of each generation, oldest first.
type Generations = BTreeMap<String, Vec<Upload>>;

fn unversioned(name: &str) -> Bucket {
    Bucket { name: name.to_owned(), ..Bucket::default() }
}

async fn list(view: &View, bucket: &Bucket) -> Result<Generations> {
    let page = uploads::under(view, bucket, Some(FOLDER), None, Some("url"), MAX_BATCH).await?;
    if page.next.is_some() {
        return Err(bad_response(format!("the bucket has too many uploads under {FOLDER}")));
    }
    let mut generations = Generations::new();
    for upload in page.uploads {
        if let Some((generation, _)) = upload.key.strip_prefix(FOLDER).and_then(|rest| rest.split_once('/')) {
            generations.entry(generation.to_owned()).or_default().push(upload);
        }
    }
    Ok(generations)
}

fn names(generation: &str, tags: &Tags) -> Vec<String> {
    let text = tags_to_query(tags);
    let pieces = text.as_bytes().chunks(PIECE_BYTES).map(String::from_utf8_lossy);
    let count = pieces.len();
    pieces.enumerate().map(|(index, piece)| format!("{FOLDER}{generation}/{index}/{count}/{piece}")).collect()
}

/// `None` while a piece is missing.
fn join<'a>(names: impl Iterator<Item = &'a str>) -> Option<Tags> {
    let (mut pieces, mut count) = (BTreeMap::<usize, &str>::new(), 0);
    for name in names {
        let [_, index, of, piece] = name.strip_prefix(FOLDER)?.split('/').collect::<Vec<_>>()[..] else { return None };
        pieces.insert(index.parse().ok()?, piece);
        count = of.parse().ok()?;
    }
    tags_from_query(&(0..count).map(|index| pieces.get(&index).copied()).collect::<Option<String>>()?)
}

pub async fn read(view: &View, bucket: &str) -> Result<Tags> {
    let generations = list(view, &unversioned(bucket)).await?;
    let whole = generations.values().rev().find_map(|uploads| join(uploads.iter().map(|it| it.key.as_str())));
    Ok(whole.unwrap_or_default())
}

pub async fn write(store: &dyn Backend, view: &View, bucket: &str, tags: &Tags) -> Result<()> {
    if !tags.keys().all(|name| name.starts_with(OWN_NAMES)) {
        return Err(StoreError::new(ErrorKind::NotImplemented, "the store has no bucket tags"));
    }
    let bucket = &unversioned(bucket);
    let before = list(view, bucket).await?;
    // By the clock, so that a write that failed and lands late stays below the next one.
    let last = before.keys().rev().find_map(|name| i64::from_str_radix(name.split_once('-')?.0, 16).ok());
    let number = Timestamp::now().as_millisecond().max(last.unwrap_or(0).saturating_add(1));
    let generation = format!("{number:016x}-{:08x}", uuid::Uuid::new_v4().as_fields().0);
    let writes: Vec<_> = names(&generation, tags).iter().map(|name| Write::of(name)).collect();
    let replace = async {
        try_join_all(writes.iter().map(|write| store.create_upload(bucket, write))).await?;
        // Oldest first, so that an older set never comes back.
        for upload in before.values().flatten() {
            store.abort_upload(bucket, upload).await?;
        }
        Ok(())
    };
    replace.await.map_err(|error: StoreError| StoreError { outcome_unknown: error.is_transient(), ..error })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tags_come_back_only_from_all_of_their_pieces() {
        let tags = Tags::from([("sluice.dev/a".into(), "é/+ %".repeat(50)), ("sluice.dev/b".into(), String::new())]);
        let names = names("1-2", &tags);
        assert!(names.len() > 2 && names.iter().all(|name| name.len() < 479));
        assert_eq!(join(names.iter().rev().chain(&names).map(String::as_str)), Some(tags));
        assert_eq!(join(names.iter().skip(1).map(String::as_str)), None);
    }
}
