//! Stores the records of one batch in an object, and their endings in another. It finds a key's again.
//!
//! A name holds the batch's time and its first and last key, so a search reads only the objects that can have a match.

use std::collections::BTreeMap;

use md5::{Digest, Md5};

use super::Shelf;
use crate::core::undo::{Ending, FORMAT, Record};
use crate::engine::bytes::VersionBytes;
use crate::engine::walk::Walk;
use crate::engine::{concurrently, jsonl};
use crate::store::{self, StoreError};

pub const AUDIT: &str = "audit/";
const RECORDS: &str = ".jsonl";
const ENDINGS: &str = ".outcomes.jsonl";
/// Twice this in hexadecimal, and the rest of a name, fit the 255 bytes that some stores allow between slashes.
const NAMED_BYTES: usize = 48;

fn named(key: &str) -> String {
    hex::encode(&key.as_bytes()[..key.len().min(NAMED_BYTES)])
}

/// Gives the name under which `end` takes their endings.
pub(super) async fn append(shelf: &Shelf<'_>, folder: &str, records: &[Record]) -> store::Result<String> {
    let (keys, lines) = (records.iter().map(|record| record.key.as_str()), jsonl::encode(records));
    let [first, last] = [keys.clone().min(), keys.max()].map(|key| named(key.unwrap_or_default()));
    let time = records.first().map(|record| record.time).unwrap_or_default().strftime("%Y%m%dT%H%M%S%3fZ");
    let digest = hex::encode(&Md5::digest(&lines)[..4]);
    let name = format!("{}{folder}{time}-{first}-{last}-{digest}", shelf.place.folder);
    jsonl::put(shelf.pool.as_ref(), &shelf.bucket, &format!("{name}{RECORDS}"), lines).await.map(|_| name)
}

/// One for each record, in their order.
pub(super) async fn end(shelf: &Shelf<'_>, name: &str, endings: &[Ending]) -> store::Result<()> {
    jsonl::put(shelf.pool.as_ref(), &shelf.bucket, &format!("{name}{ENDINGS}"), jsonl::encode(endings)).await.map(drop)
}

/// False also for an object that is not ours.
pub(super) fn may_have(object: &str, prefix: &str) -> bool {
    let (name, prefix) = (object.rsplit('/').next().unwrap_or_default(), named(prefix));
    let [_, first, last, _] = name.split('-').collect::<Vec<_>>()[..] else { return false };
    name.ends_with(RECORDS) && *last >= *prefix && (*first <= *prefix || first.starts_with(&prefix))
}

pub(super) async fn find(
    shelf: &Shelf<'_>,
    folder: &str,
    prefix: &str,
    wanted: &impl Fn(&str) -> bool,
) -> store::Result<Vec<Record>> {
    let (store, bucket) = (&*shelf.pool.bare_if(true), &shelf.bucket);
    let (mut walk, mut objects) = (Walk::new(vec![format!("{}{folder}", shelf.place.folder)]), BTreeMap::new());
    while !walk.is_done() {
        let (histories, rest) = walk.page(store, bucket).await?;
        for mut history in histories.into_iter().filter(|history| may_have(&history.key, prefix)) {
            objects.extend(history.entries.pop().filter(|it| !it.is_marker()).map(|version| (history.key, version)));
        }
        walk = rest;
    }
    let read = async |key: &String| {
        let mut records: Vec<Record> = jsonl::read(VersionBytes { store, bucket, key, version: &objects[key] }).await?;
        jsonl::check_formats(records.iter().map(|record| record.format), FORMAT)?;
        let is_wanted = |record: &Record| record.key.starts_with(prefix) && wanted(&record.key);
        let endings = objects.get_key_value(&format!("{}{ENDINGS}", key.trim_end_matches(RECORDS)));
        if let Some((key, version)) = endings.filter(|_| records.iter().any(is_wanted)) {
            let endings: Vec<Ending> = jsonl::read(VersionBytes { store, bucket, key, version }).await?;
            records.iter_mut().zip(endings).for_each(|(record, ending)| record.ending = Some(ending));
        }
        records.retain(is_wanted);
        Ok(records)
    };
    let names: Vec<_> = objects.keys().filter(|key| !key.ends_with(ENDINGS)).collect();
    let found = concurrently(names.iter(), store.concurrency(), |key| read(key)).await;
    let located = names.iter().zip(found).map(|(key, records)| {
        records.map_err(|error: StoreError| StoreError { detail: format!("{key:?}: {}", error.detail), ..error })
    });
    Ok(located.collect::<store::Result<Vec<_>>>()?.concat())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_never_rules_out_a_key_that_its_object_has() {
        let long = "x".repeat(NAMED_BYTES);
        let keys = ["a", "a/b", "ab", "b", "ü", &long, &format!("{long}a"), &format!("{long}b/c")].map(String::from);
        for (first, last) in keys.iter().flat_map(|first| keys.iter().map(move |last| (first, last))) {
            let name = format!("my-bucket/audit/20270131T000000000Z-{}-{}-00.jsonl", named(first), named(last));
            for key in keys.iter().filter(|key| (first..=last).contains(key)) {
                let prefixes = key.char_indices().map(|(at, _)| &key[..at]).chain([key.as_str()]);
                assert!(prefixes.into_iter().all(|prefix| may_have(&name, prefix)), "{first} {last} {key}");
            }
        }
        let name = format!("20270131T000000000Z-{}-{}-00.jsonl", named("b/1"), named("b/5"));
        assert_eq!(["a", "b/0", "b/6", "c"].map(|prefix| may_have(&name, prefix)), [false; 4]);
    }
}
