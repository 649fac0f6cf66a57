//! Where no probe has shown that a store heeds the conditions on deletes, this does, before the first one is relied on.
//!
//! It deletes keys that do not exist, on a condition that cannot hold. A store that heeds it refuses, and writes nothing.

use jiff::Timestamp;
use tokio::sync::OnceCell;

use super::place::fresh_name;
use crate::api::probe::{Answer, Answers};
use crate::core::history::{NULL_ID, Versioning};
use crate::store::dialect::DeleteConditions;
use crate::store::s3::S3;
use crate::store::s3::protocol::{View, deletes};
use crate::store::{Bucket, ErrorKind, Hiding, Lister, Removal, Replica, Result, StoreError, rejected};

pub const NO_SUCH_ETAG: &str = "00000000000000000000000000000000";
/// It leaves room for a fresh name in any store's longest segment.
const LONGEST_START: usize = 200;

/// Deletes these keys as expiry would, each if it has the ETag beside it.
pub async fn delete_on_condition(view: &View, bucket: &Bucket, objects: &[(String, String)]) -> Vec<Result<()>> {
    let objects = objects.iter().cloned();
    if bucket.versioning == Versioning::Unversioned {
        let removals: Vec<_> = objects.map(|(key, etag)| Removal { key, id: NULL_ID.to_owned(), etag }).collect();
        return deletes::remove(view, bucket, &removals, Replica::Follows).await;
    }
    let hidings: Vec<_> = objects.map(|(key, etag)| Hiding { key, etag, time: Timestamp::now() }).collect();
    deletes::hide(view, bucket, &hidings).await
}

/// Filled once the store is seen to heed them.
pub struct Canary(OnceCell<()>);

impl Canary {
    pub fn new(answers: &Answers) -> Self {
        let is_shown = [answers.conditional_delete, answers.conditional_marker].contains(&Answer::Supported);
        Self(OnceCell::new_with(is_shown.then_some(())))
    }

    /// `beside` is a key whose delete rests on its condition, if there is one. The pool's keys may delete what starts like it.
    pub async fn check(&self, store: &S3, bucket: &Bucket, beside: Option<&str>) -> Result<()> {
        let Some(beside) = beside.filter(|_| store.view.dialect.capabilities().conditional_delete) else {
            return Ok(());
        };
        let start = &beside[..beside.floor_char_boundary(LONGEST_START)];
        let tried = self.0.get_or_try_init(|| Box::pin(try_conditions(store, bucket, start))).await;
        // Whatever became of its own requests, the deletes that wait for it were not sent.
        tried.copied().map_err(|error| StoreError { outcome_unknown: false, ..error })
    }
}

async fn try_conditions(store: &S3, bucket: &Bucket, start: &str) -> Result<()> {
    let absent = [(); 3].map(|()| (format!("{start}{}", fresh_name()), NO_SUCH_ETAG.to_owned()));
    // Naming the `null` version can add no marker. And SeaweedFS takes 13 s to miss a key's current version.
    let names_null = store.view.dialect.delete_conditions == DeleteConditions::OnNamed;
    let asked =
        Bucket { versioning: if names_null { Versioning::Unversioned } else { bucket.versioning }, ..bucket.clone() };
    // The first key goes alone, and the other two in a batch.
    for group in [&absent[..1], &absent[1..]] {
        for outcome in delete_on_condition(&store.view, &asked, group).await {
            match outcome {
                Err(error) if matches!(error.kind, ErrorKind::PreconditionFailed | ErrorKind::NotFound) => {}
                Err(error) => return Err(error),
                Ok(()) => {
                    remove_markers(store, bucket, group).await?;
                    return Err(rejected(
                        "the store, or a proxy in front of it, ignores If-Match on a delete, so nothing is deleted. \
                         Let the pool's probe write (spec.scratch), and Sluice goes by what it finds",
                    ));
                }
            }
        }
    }
    Ok(())
}

async fn remove_markers(store: &S3, bucket: &Bucket, absent: &[(String, String)]) -> Result<()> {
    for (key, _) in absent {
        let entries = store.history(bucket, key).await?.entries.into_iter().filter(|entry| entry.is_marker());
        let removals: Vec<_> = entries.map(|it| Removal { key: key.clone(), id: it.id, etag: String::new() }).collect();
        deletes::clean_up(&store.view, bucket, &removals).await?;
    }
    Ok(())
}
