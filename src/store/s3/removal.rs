//! Deletes: removing entries by id and hiding versions under markers, in batches where a batch can say all that is needed.

use std::collections::BTreeMap;

use aws_sdk_s3::types::{Delete, ObjectIdentifier};
use futures::future::{BoxFuture, FutureExt};
use futures::{StreamExt, stream};
use jiff::Timestamp;

use super::attributes::from_headers;
use super::client::sdk_key;
use super::exchange::Call;
use super::failure::{Refusal, rejected};
use super::{S3, minio};
use crate::api::Flavor;
use crate::core::history::{NULL_ID, Versioning};
use crate::store::{Bucket, ErrorKind, Hiding, MAX_BATCH, Removal, Replica, Result, StoreError, flavor};

/// Stores work through a batch one entry at a time, so many short batches at once finish sooner.
const BATCHES_AT_ONCE: usize = 16;
const SMALLEST_BATCH: usize = 50;

#[derive(Default)]
struct Deletion<'a> {
    index: usize,
    key: &'a str,
    id: Option<String>,
    if_match: Option<String>,
    marker_time: Option<Timestamp>,
    spare_replica: bool,
    /// While versioning is on, MinIO answers a single DELETE of a `null` marker by moving it to the top of its history.
    prefers_batch: bool,
}

impl Deletion<'_> {
    /// A batch ignores MinIO's headers, and names odd keys wrongly or not at all.
    fn fits_batch(&self) -> bool {
        let plain_key = flavor::fits_xml(self.key) && !self.key.ends_with('/') && self.key.trim() == self.key;
        plain_key && self.marker_time.is_none() && !self.spare_replica
    }
}

type Outcomes = Vec<(usize, Result<()>)>;

impl S3 {
    pub(super) async fn remove_entries(
        &self,
        bucket: &Bucket,
        removals: &[Removal],
        replica: Replica,
    ) -> Vec<Result<()>> {
        let conditional = flavor::capabilities(self.flavor).conditional_delete;
        // AWS judges If-Match on the current version alone, and there `null` cannot change while versioning is on.
        let conditional = conditional && (self.flavor != Flavor::Aws || bucket.versioning != Versioning::Enabled);
        let deletions = removals.iter().map(|removal| {
            let guarded =
                conditional && removal.id == NULL_ID && !removal.etag.is_empty() && !self.is_folder(&removal.key);
            let versioned = flavor::versioning(self.flavor, bucket, &removal.key) == Versioning::Enabled;
            let is_null_marker = removal.id == NULL_ID && removal.etag.is_empty();
            let deletion = Deletion {
                key: self.exact(&removal.key)?,
                id: self.version_id(bucket, &removal.id)?,
                if_match: guarded.then(|| format!("\"{}\"", removal.etag)),
                spare_replica: replica == Replica::Spared && bucket.replicates && self.flavor == Flavor::MinIO,
                // A proxy can make MinIO look like another store.
                prefers_batch: is_null_marker && versioned && self.flavor != Flavor::SeaweedFS,
                ..Deletion::default()
            };
            if self.flavor == Flavor::MinIO && deletion.prefers_batch && !deletion.fits_batch() {
                let lack = if deletion.spare_replica { "spare the replica" } else { "name this key" };
                return Err(rejected(format!(
                    "MinIO removes a null delete marker only in a DeleteObjects request, which cannot {lack}. \
                     Do not send a single DELETE for it while versioning is on: that hides the key's current version"
                )));
            }
            Ok(deletion)
        });
        let outcomes = self.delete_all(bucket, deletions.collect()).await;
        let reviews: Vec<_> =
            removals.iter().zip(outcomes).map(|(removal, outcome)| self.review(bucket, removal, outcome)).collect();
        stream::iter(reviews).buffered(self.fan_out()).collect().await
    }

    /// On SeaweedFS such a key is a directory, which has no bytes and no ETag to compare.
    pub(super) fn is_folder(&self, key: &str) -> bool {
        self.flavor == Flavor::SeaweedFS && key.ends_with('/')
    }

    async fn review(&self, bucket: &Bucket, removal: &Removal, outcome: Result<()>) -> Result<()> {
        let Err(error) = outcome else { return Ok(()) };
        match error.kind {
            ErrorKind::NotFound => Ok(()),
            // A condition also fails on an entry that is gone.
            ErrorKind::PreconditionFailed => {
                self.head(bucket, &removal.key, Some(&removal.id)).await?.map_or(Ok(()), |_| Err(error))
            }
            _ => Err(self.blame_lock(bucket, &removal.key, &removal.id, error).await),
        }
    }

    /// All but MinIO refuse a locked version with the same 403 as a missing permission. The version itself tells.
    pub(super) async fn blame_lock(&self, bucket: &Bucket, key: &str, id: &str, error: StoreError) -> StoreError {
        if error.kind != ErrorKind::AccessDenied
            || self.flavor == Flavor::MinIO
            || bucket.versioning == Versioning::Unversioned
        {
            return error;
        }
        let reply = match self.ask_head(bucket, key, Some(id)).await.and_then(|reply| reply.checked(self.identified)) {
            Ok(reply) => reply,
            Err(failure) if failure.is_transient() => return failure,
            Err(_) => return error,
        };
        // A lock that ended since the refusal was still its cause.
        let then = reply.date("date").and_then(|now| now.checked_sub(flavor::WRITE_TIMEOUT).ok()).unwrap_or_default();
        let locks = reply.headers.iter_bytes().filter(|(name, _)| name.starts_with("x-amz-object-lock-"));
        match from_headers(locks) {
            Ok(attributes) if attributes.locked_at(then) => {
                StoreError::new(ErrorKind::Locked, "the version is under retention or a legal hold")
            }
            _ => error,
        }
    }

    pub(super) async fn hide_versions(&self, bucket: &Bucket, hidings: &[Hiding]) -> Vec<Result<()>> {
        let can = flavor::capabilities(self.flavor);
        let deletions = hidings.iter().map(|hiding| {
            if flavor::versioning(self.flavor, bucket, &hiding.key) == Versioning::Unversioned {
                return Err(rejected("the key is not versioned, so a marker would delete it"));
            }
            Ok(Deletion {
                key: self.exact(&hiding.key)?,
                if_match: can.conditional_delete.then(|| format!("\"{}\"", hiding.etag)),
                marker_time: can.backdated_marker.then_some(hiding.time),
                ..Deletion::default()
            })
        });
        self.delete_all(bucket, deletions.collect()).await
    }

    /// One key's deletions stay in order and never run at once, since SeaweedFS makes the loser wait for seconds.
    async fn delete_all(&self, bucket: &Bucket, deletions: Vec<Result<Deletion<'_>>>) -> Vec<Result<()>> {
        let size = deletions.len().div_ceil(BATCHES_AT_ONCE.min(self.fan_out())).clamp(SMALLEST_BATCH, MAX_BATCH);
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
                runs.push(self.delete_in_turn(bucket, of_key, 1).boxed());
                continue;
            }
            batch.append(&mut of_key);
            if batch.len() >= size {
                runs.push(self.delete_in_turn(bucket, std::mem::take(&mut batch), MAX_BATCH).boxed());
            }
        }
        runs.push(self.delete_in_turn(bucket, batch, MAX_BATCH).boxed());
        outcomes.extend(stream::iter(runs).buffer_unordered(self.fan_out()).concat().await);
        outcomes.sort_by_key(|(index, _)| *index);
        outcomes.into_iter().map(|(_, outcome)| outcome).collect()
    }

    async fn delete_in_turn(&self, bucket: &Bucket, deletions: Vec<Deletion<'_>>, size: usize) -> Outcomes {
        let mut outcomes = Vec::with_capacity(deletions.len());
        for batch in deletions.chunks(size) {
            match batch {
                [one] if !(one.prefers_batch && one.fits_batch()) => outcomes.push(self.delete_one(bucket, one).await),
                _ => match self.delete_batch(bucket, batch).await {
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

    async fn delete_one(&self, bucket: &Bucket, deletion: &Deletion<'_>) -> Result<()> {
        let mut call = Call::write("DeleteObject");
        if let Some(time) = deletion.marker_time {
            call = call.header(minio::SOURCE_TIME, minio::time_header(time));
        }
        if deletion.spare_replica {
            call = call.header(minio::NOT_REPLICATED, "true");
        }
        let request = self.sdk.delete_object().bucket(&bucket.name).key(sdk_key(deletion.key));
        let request = request.set_version_id(deletion.id.clone()).set_if_match(deletion.if_match.clone());
        let reply = self.send(call, request.send()).await?;
        if reply.body.is_empty() { Ok(()) } else { Err(reply.garbled()) }
    }

    async fn delete_batch(&self, bucket: &Bucket, batch: &[Deletion<'_>]) -> Result<Vec<Result<()>>> {
        let objects = batch.iter().map(|deletion| {
            let object = ObjectIdentifier::builder().key(deletion.key).set_version_id(deletion.id.clone());
            object.set_e_tag(deletion.if_match.clone()).build()
        });
        let delete = (objects.collect::<std::result::Result<_, _>>())
            .and_then(|objects| Delete::builder().set_objects(Some(objects)).quiet(true).build())
            .map_err(|_| rejected("the batch cannot be sent"))?;
        let call = Call::write("DeleteObjects");
        let call = if batch.len() >= SMALLEST_BATCH { call.long() } else { call };
        let reply = self.send(call, self.sdk.delete_objects().bucket(&bucket.name).delete(delete).send()).await?;
        let mut outcomes = vec![Ok(()); batch.len()];
        for failure in reply.xml("DeleteResult")?.all("Error") {
            let (key, id) = (failure.get("Key"), failure.get("VersionId"));
            // With no id the failure may be any of the key's, so none of them counts as done.
            let meant = |deletion: &Deletion| {
                key == Some(deletion.key) && (id.is_none() || deletion.id.is_none() || id == deletion.id.as_deref())
            };
            if !batch.iter().any(meant) {
                return Err(reply.garbled());
            }
            let error = Refusal::from_element(reply.status, failure).into_error("DeleteObjects", true);
            batch
                .iter()
                .zip(&mut outcomes)
                .filter(|(one, _)| meant(one))
                .for_each(|(_, outcome)| *outcome = Err(error.clone()));
        }
        Ok(outcomes)
    }
}
