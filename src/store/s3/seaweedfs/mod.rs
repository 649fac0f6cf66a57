//! SeaweedFS's quirks: turns what it lists into true histories, with right ETags and the right current entry.

mod cause;
mod join;
mod listing;
mod order;
mod record;
mod tree;
mod walk;

use std::time::Duration;

use futures::{StreamExt, TryStreamExt, stream};
use jiff::SignedDuration;

pub use self::order::steady_time;
use self::order::{Current, Fit};
pub use self::tree::Shortcut;
use super::exchange::Reply;
use super::failure::optional;
use super::listing::{Keys, Listed};
use super::rows::Row;
use super::{S3, writes};
use crate::core::history::{Doubt, Entry, History, NULL_ID, Versioning};
use crate::store::{Bucket, ErrorKind, Result, StoreError, flavor};

/// A write creates its version and then moves the pointer. For this long, a mismatch may be a write under way.
const SETTLING: SignedDuration = SignedDuration::from_secs(2);
/// Together they outlast `SETTLING` and the rounding of two times, with room to spare.
const SETTLING_WAITS_MS: [u64; 9] = [0, 50, 150, 400, 800, 1000, 1000, 1500, 0];
const FOLDER_TYPE: &str = "httpd/unix-directory";

fn doubt(why: &str) -> Option<Doubt> {
    Some(Doubt::Inconsistent(why.to_owned()))
}

impl S3 {
    /// Whether a HEAD has described a directory, and not the object that was asked for.
    pub(super) async fn is_directory(&self, bucket: &Bucket, key: &str, reply: &Reply) -> Result<bool> {
        let (etag, kind) = (reply.header("etag").unwrap_or_default().trim_matches('"'), reply.header("content-type"));
        let no_digest = reply.header("content-length") == Some("0") && (etag.is_empty() || etag.ends_with("-0"));
        let id = reply.header("x-amz-version-id");
        if key.ends_with('/') {
            return Ok(no_digest && kind == Some("application/octet-stream"));
        }
        if no_digest && id == Some(NULL_ID) {
            return Ok(true);
        }
        if kind != Some(FOLDER_TYPE) || id.is_some_and(|id| id != NULL_ID) {
            return Ok(false);
        }
        // A client can give an object this type too. Only a directory also answers with a final `/`.
        let folder = self.ask_head(bucket, &format!("{key}/"), None).await?;
        Ok(optional(folder.checked(self.identified))?.is_some())
    }

    pub(super) async fn seaweedfs_keys(
        &self,
        bucket: &Bucket,
        prefix: &str,
        after: Option<&str>,
        limit: usize,
    ) -> Result<Keys> {
        match self.via_filer(bucket, |tree| tree.keys(prefix, after, limit)).await? {
            Some((keys, None)) if keys.is_empty() && prefix.is_empty() && after.is_none() => {
                self.confirm_empty(bucket, limit).await
            }
            Some(keys) => Ok(keys),
            None => self.join(bucket, prefix, after, self.gateway_keys(bucket, prefix, after, limit).await?).await,
        }
    }

    /// A filer of another cluster can have a bucket of the same name, so its word alone never makes a bucket empty.
    async fn confirm_empty(&self, bucket: &Bucket, limit: usize) -> Result<Keys> {
        let seen = self.join(bucket, "", None, self.gateway_keys(bucket, "", None, limit).await?).await?;
        let is_object = |listed: &&Listed| !listed.rows.is_empty() && !listed.key.ends_with('/');
        let Some(Listed { key, .. }) = seen.0.iter().find(is_object) else { return Ok((Vec::new(), None)) };
        // The key may have been written or deleted since the filer answered.
        let filed = self.via_filer(bucket, |tree| tree.key(key)).await?;
        if filed.is_some_and(|filed| filed.rows.is_empty()) && !self.gateway_key(bucket, key).await?.rows.is_empty() {
            let why = format!("the filer lists nothing where the S3 gateway lists objects; {}", tree::WRONG_FILER);
            return Err(StoreError::new(ErrorKind::Unavailable, why));
        }
        Ok(seen)
    }

    async fn seaweedfs_key(&self, bucket: &Bucket, key: &str) -> Result<Listed> {
        if let Some(listed) = self.via_filer(bucket, |tree| tree.key(key)).await? {
            return Ok(listed);
        }
        // A listing reads the key's whole directory. A HEAD with no version id in its answer proves a bucket never versioned.
        if bucket.versioning == Versioning::Unversioned && !key.ends_with('/') && !flavor::in_reserved_folder(key) {
            let reply = self.ask_head(bucket, key, None).await?;
            if reply.is_success() && reply.header("x-amz-version-id").is_none() {
                let row = self.entry_from_head(bucket, key, reply, None).await?.map(|entry| Row {
                    key: key.to_owned(),
                    entry,
                    latest: true,
                });
                return Ok(Listed { exact: true, ..Listed::new(key, Vec::from_iter(row)) });
            }
        }
        self.gateway_key(bucket, key).await
    }

    pub(super) async fn seaweedfs_history(&self, bucket: &Bucket, key: &str) -> Result<History> {
        self.true_history(bucket, self.seaweedfs_key(bucket, key).await?).await
    }

    /// A HEAD cannot tell a marker from nothing.
    pub(super) async fn seaweedfs_marker(&self, bucket: &Bucket, key: &str, id: &str) -> Result<Option<Entry>> {
        let listed = self.seaweedfs_key(bucket, key).await?;
        match listed.rows.into_iter().map(|row| row.entry).find(|entry| entry.id == id) {
            Some(entry) if !entry.is_marker() => {
                Err(StoreError::new(ErrorKind::Unavailable, "the store lists a version that it does not serve"))
            }
            found => Ok(found.map(|marker| Entry { time: steady_time(bucket, &marker), ..marker })),
        }
    }

    pub(super) async fn seaweedfs_histories(&self, bucket: &Bucket, keys: Vec<Listed>) -> Result<Vec<History>> {
        let work: Vec<_> = keys.into_iter().map(|listed| Box::pin(self.true_history(bucket, listed))).collect();
        let mut histories: Vec<_> = stream::iter(work).buffered(self.fan_out()).try_collect().await?;
        histories.retain(|history| !history.entries.is_empty());
        Ok(histories)
    }

    async fn true_history(&self, bucket: &Bucket, mut listed: Listed) -> Result<History> {
        let key = listed.key.clone();
        let mut history = History::empty(&key, flavor::versioning(self.flavor, bucket, &key));
        if self.is_misnamed(bucket, &listed).await? {
            history.entries = order::arrange(bucket, listed.rows, &Current::Nothing).0;
            history.doubt =
                doubt("the key has characters that SeaweedFS cannot list or address, so its real name is unknown");
            return Ok(history);
        }
        for (round, wait) in SETTLING_WAITS_MS.into_iter().enumerate() {
            if !listed.exact {
                Box::pin(self.correct_etags(bucket, &mut listed)).await?;
            }
            let folder = listed.rows.iter().find(|row| row.entry.is_null()).filter(|_| key.ends_with('/'));
            history.doubt = listed.doubt.or(folder.filter(|row| row.entry.size > 0).and(doubt(
                "an object has become a directory because keys were written below its name; GET serves it without the final /",
            )));
            let current = match order::current(&listed.rows) {
                // A folder object is served whatever markers lie above it.
                _ if folder.is_some() => Current::Id(NULL_ID.to_owned()),
                Some(current) => current,
                None => self.head(bucket, &key, None).await?.map_or(Current::Nothing, |entry| Current::Id(entry.id)),
            };
            let fit;
            (history.entries, fit) = order::arrange(bucket, listed.rows, &current);
            for entry in &mut history.entries {
                writes::hide_stand_in(self.flavor, bucket, entry);
            }
            let Some(newest) = history.entries.iter().map(Entry::written_by).max().filter(|_| fit != Fit::Plain) else {
                return Ok(history);
            };
            // The first look may be old by now, so it never counts as settled.
            if round > 0 && self.read_clock(&bucket.name).await?.duration_since(newest) >= SETTLING {
                if fit == Fit::Reordered {
                    return Ok(history);
                }
                break;
            }
            self.cancel.sleep(Duration::from_millis(wait)).await?;
            listed = Box::pin(self.seaweedfs_key(bucket, &key)).await?;
        }
        history.doubt = doubt("the version that SeaweedFS serves is not the newest that it lists");
        Ok(history)
    }

    /// The gateway lists a character that XML cannot carry as U+FFFD. A key that really has one answers to its name.
    async fn is_misnamed(&self, bucket: &Bucket, listed: &Listed) -> Result<bool> {
        if !listed.key.contains(char::REPLACEMENT_CHARACTER) {
            return Ok(flavor::is_aliased(self.flavor, &listed.key));
        }
        Ok(Box::pin(self.seaweedfs_key(bucket, &listed.key)).await?.rows.len() != listed.rows.len())
    }

    /// ListObjectVersions makes up the ETag of a `null` version from its chunks, and may lack a folder object.
    async fn correct_etags(&self, bucket: &Bucket, listed: &mut Listed) -> Result<()> {
        let key = listed.key.clone();
        if key.ends_with('/') && !flavor::in_reserved_folder(&key) {
            listed.rows.retain(|row| !row.entry.is_null());
            listed.rows.extend(self.head(bucket, &key, None).await?.map(|entry| Row { key, entry, latest: true }));
            return Ok(());
        }
        let mut gone = Vec::new();
        for Row { entry, .. } in &mut listed.rows {
            if entry.is_marker() || !(entry.is_null() || entry.etag.is_empty()) {
                continue;
            }
            match self.head(bucket, &key, Some(&entry.id)).await {
                Ok(Some(found)) => *entry = found,
                // SeaweedFS will not describe some empty objects that it lists.
                Ok(None) if entry.size == 0 => {}
                Ok(None) => gone.push(entry.id.clone()),
                // SSE-C: the listed ETag is all there is.
                Err(error) if error.kind == ErrorKind::Rejected => {}
                Err(error) => return Err(error),
            }
        }
        listed.rows.retain(|row| !gone.contains(&row.entry.id));
        Ok(())
    }
}
