//! Deletes: removing entries by id and hiding versions under markers, in batches where a batch can say all that is needed.

use std::collections::BTreeMap;
use std::fmt;

use futures::future::{BoxFuture, FutureExt};
use futures::{StreamExt, stream};
use http::Method;

use super::View;
use super::attributes::{time_header, written};
use crate::core::history::{NULL_ID, Versioning};
use crate::store::dialect::{DeleteConditions, NullMarkers, Replicas};
use crate::store::s3::client::{Request, Resource};
use crate::store::s3::failure::Refusal;
use crate::store::s3::xml::{Leaf, fits_xml};
use crate::store::{Bucket, ErrorKind, Hiding, MAX_BATCH, Removal, Replica, Result, Written, rejected};

/// Stores work through a batch one entry at a time, so many short batches at once finish sooner.
const BATCHES_AT_ONCE: usize = 16;
const SMALLEST_BATCH: usize = 50;

#[derive(Default)]
struct Deletion<'a> {
    index: usize,
    key: &'a str,
    id: Option<&'a str>,
    if_match: Option<String>,
    /// A vendor's header, which dates the marker or spares the replica.
    header: Option<(&'static str, String)>,
    /// It goes in a batch even if it is alone.
    prefers_batch: bool,
    /// From 4.29, SeaweedFS fails a single DELETE by id of a folder object that has children.
    is_directory: bool,
}

impl Deletion<'_> {
    /// A batch ignores a vendor's headers, and names odd keys wrongly or not at all.
    fn fits_batch(&self) -> bool {
        let plain_key =
            fits_xml(self.key) && (self.is_directory || !self.key.ends_with('/')) && self.key.trim() == self.key;
        plain_key && self.header.is_none()
    }
}

/// As a batch names it.
impl fmt::Display for Deletion<'_> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (key, id) = (Leaf("Key", Some(self.key)), Leaf("VersionId", self.id));
        write!(out, "<Object>{key}{id}{}</Object>", Leaf("ETag", self.if_match.as_deref()))
    }
}

type Outcomes = Vec<(usize, Result<()>)>;

/// Removes what Sluice itself has written, and gives the first failure. An entry that does not exist is none.
pub async fn clean_up(view: &View, bucket: &Bucket, removals: &[Removal]) -> Result<()> {
    remove(view, bucket, removals, Replica::Follows).await.into_iter().try_for_each(unless_gone)
}

/// One result for each removal, in their order, as the store gave it.
pub async fn remove(view: &View, bucket: &Bucket, removals: &[Removal], replica: Replica) -> Vec<Result<()>> {
    let dialect = &view.dialect;
    let conditional = match dialect.delete_conditions {
        DeleteConditions::Untrusted => false,
        // There `null` cannot change while versioning is on, and need not be current.
        DeleteConditions::OnCurrent => bucket.versioning != Versioning::Enabled,
        DeleteConditions::OnNamed => true,
    };
    let spared_by = match dialect.replicas {
        Replicas::SparedBy(header) if replica == Replica::Spared && bucket.replicates => Some(header),
        _ => None,
    };
    let deletions = removals.iter().map(|removal| {
        let is_directory = dialect.is_directory(&removal.key);
        let guarded = conditional && removal.id == NULL_ID && !removal.etag.is_empty() && !is_directory;
        let versioned = dialect.versioning(bucket, &removal.key) == Versioning::Enabled;
        let is_null_marker = removal.id == NULL_ID && removal.etag.is_empty();
        let deletion = Deletion {
            key: view.exact(&removal.key)?,
            id: view.version_id(bucket, &removal.id)?,
            if_match: guarded.then(|| format!("\"{}\"", removal.etag)),
            header: spared_by.map(|name| (name, "true".to_owned())),
            prefers_batch: is_directory || (is_null_marker && versioned && dialect.null_markers != NullMarkers::Absent),
            is_directory,
            ..Deletion::default()
        };
        if dialect.delete_conditions == DeleteConditions::OnCurrent && guarded && deletion.id.is_some() {
            return Err(rejected(
                "while versioning is suspended any write replaces the null version, and this store takes no condition \
                 on removing it, so such a write could be lost. Enable versioning on the bucket",
            ));
        }
        if dialect.null_markers == NullMarkers::BatchOnly && deletion.prefers_batch && !deletion.fits_batch() {
            let lack = if spared_by.is_some() { "spare the replica" } else { "name this key" };
            return Err(rejected(format!(
                "{:?} removes a null delete marker only in a DeleteObjects request, which cannot {lack}. \
                 Do not send a single DELETE for it while versioning is on: that hides the key's current version",
                dialect.flavor
            )));
        }
        Ok(deletion)
    });
    delete_all(view, bucket, deletions.collect()).await
}

pub fn unless_gone(outcome: Result<()>) -> Result<()> {
    outcome.or_else(|error| if error.kind == ErrorKind::NotFound { Ok(()) } else { Err(error) })
}

pub async fn hide(view: &View, bucket: &Bucket, hidings: &[Hiding]) -> Vec<Result<()>> {
    let (dialect, can) = (&view.dialect, view.dialect.capabilities());
    let deletions = hidings.iter().map(|hiding| {
        if dialect.versioning(bucket, &hiding.key) == Versioning::Unversioned {
            return Err(rejected("the key is not versioned, so a marker would delete it"));
        }
        Ok(Deletion {
            key: view.exact(&hiding.key)?,
            if_match: can.conditional_delete.then(|| format!("\"{}\"", hiding.etag)),
            header: dialect.identities.as_ref().map(|identities| (identities.time_header, time_header(hiding.time))),
            ..Deletion::default()
        })
    });
    delete_all(view, bucket, deletions.collect()).await
}

/// Puts a marker on top of a key that is known to be versioned.
pub async fn put_marker(view: &View, bucket: &Bucket, key: &str) -> Result<Written> {
    let reply = view.client.send(view.request("DeleteObject", Method::DELETE, bucket, key, None)?).await?;
    written(&view.dialect, &reply, Some(""))
}

/// One key's deletions stay in order and never run at once, since SeaweedFS makes the loser wait for seconds.
async fn delete_all(view: &View, bucket: &Bucket, deletions: Vec<Result<Deletion<'_>>>) -> Vec<Result<()>> {
    let size = deletions.len().div_ceil(BATCHES_AT_ONCE.min(view.client.fan_out())).clamp(SMALLEST_BATCH, MAX_BATCH);
    let (mut outcomes, mut by_key) = (Outcomes::new(), BTreeMap::<_, Vec<_>>::new());
    for (index, deletion) in deletions.into_iter().enumerate() {
        match deletion {
            Ok(deletion) => by_key.entry(deletion.key).or_default().push(Deletion { index, ..deletion }),
            Err(error) => outcomes.push((index, Err(error))),
        }
    }
    let (mut runs, mut batch) = (Vec::<BoxFuture<Outcomes>>::new(), Vec::new());
    for mut of_key in by_key.into_values() {
        if !of_key.iter().all(Deletion::fits_batch) {
            runs.push(delete_in_turn(view, bucket, of_key, 1).boxed());
            continue;
        }
        batch.append(&mut of_key);
        if batch.len() >= size {
            runs.push(delete_in_turn(view, bucket, std::mem::take(&mut batch), MAX_BATCH).boxed());
        }
    }
    runs.push(delete_in_turn(view, bucket, batch, MAX_BATCH).boxed());
    outcomes.extend(stream::iter(runs).buffer_unordered(view.client.fan_out()).concat().await);
    outcomes.sort_by_key(|(index, _)| *index);
    outcomes.into_iter().map(|(_, outcome)| outcome).collect()
}

async fn delete_in_turn(view: &View, bucket: &Bucket, deletions: Vec<Deletion<'_>>, size: usize) -> Outcomes {
    let mut outcomes = Vec::with_capacity(deletions.len());
    for batch in deletions.chunks(size) {
        match batch {
            [one] if !(one.prefers_batch && one.fits_batch()) => outcomes.push(delete_one(view, bucket, one).await),
            _ => match delete_batch(view, bucket, batch).await {
                Ok(each) => outcomes.extend(each),
                Err(mut error) => {
                    // "Not found" of the whole request says nothing about its entries.
                    if error.kind == ErrorKind::NotFound {
                        error.kind = ErrorKind::BadResponse;
                    }
                    outcomes.extend(batch.iter().map(|_| Err(error.clone())));
                }
            },
        }
    }
    deletions.iter().map(|deletion| deletion.index).zip(outcomes).collect()
}

async fn delete_one(view: &View, bucket: &Bucket, deletion: &Deletion<'_>) -> Result<()> {
    let mut request = (view.request("DeleteObject", Method::DELETE, bucket, deletion.key, None)?)
        .query("versionId", deletion.id)
        .header("if-match", deletion.if_match.as_deref());
    if let Some((name, value)) = &deletion.header {
        request = request.header(name, value.as_str());
    }
    let reply = view.client.send(request).await?;
    if reply.body.is_empty() { Ok(()) } else { Err(reply.garbled()) }
}

async fn delete_batch(view: &View, bucket: &Bucket, batch: &[Deletion<'_>]) -> Result<Vec<Result<()>>> {
    let objects: String = batch.iter().map(Deletion::to_string).collect();
    let request = (Request::new("DeleteObjects", Method::POST, Resource::Bucket(&bucket.name)).flag("delete"))
        .xml("Delete", &(objects + "<Quiet>true</Quiet>"));
    let reply = view.client.send(if batch.len() >= SMALLEST_BATCH { request.long() } else { request }).await?;
    let mut outcomes = vec![Ok(()); batch.len()];
    for failure in reply.xml("DeleteResult")?.all("Error") {
        let (key, id) = (failure.get("Key"), failure.get("VersionId"));
        // With no id the failure may be any of the key's, so none of them counts as done.
        let meant = |deletion: &Deletion| {
            key == Some(deletion.key) && (id.is_none() || deletion.id.is_none() || id == deletion.id)
        };
        if !batch.iter().any(meant) {
            return Err(reply.garbled());
        }
        let error = Refusal::from_element(reply.status, failure).into_error("DeleteObjects", true);
        for (_, outcome) in batch.iter().zip(&mut outcomes).filter(|(one, _)| meant(one)) {
            *outcome = Err(error.clone());
        }
    }
    Ok(outcomes)
}
