//! Sends one version for a move, and keeps in status what the move must know after a crash.

use async_trait::async_trait;

use super::bundler::Bundler;
use crate::api::blocker::BlockerReason;
use crate::api::decommission::{FindingName, OwnUpload};
use crate::core::history::{Entry, Upload};
use crate::engine::TaskError;
use crate::engine::moves::key_error::KeyFailure;
use crate::engine::moves::{Cause, KeyError, Route};
use crate::engine::transfer::{Sender, Transfer, TransferError};
use crate::store::{self, Body, Bucket, Content, ErrorKind, Identity, Store, StoreError, Write, Written};

pub async fn send(
    route: &Route<'_>,
    version: &Entry,
    write: &Write,
    above: Option<&Entry>,
    bundler: Option<&Bundler>,
) -> Result<Written, KeyError> {
    let (from, sender) =
        (route.source_bytes(&write.key, version), &MoveSender { route, bundler, above: above.map(|entry| &*entry.id) });
    let transfer = Transfer { from, to: route.to, bucket: &route.target, buffers: &route.task.job.buffers, sender };
    transfer.send(write).await.map_err(|error| match error {
        TransferError::Request(error) => error.into(),
        TransferError::Write(error) => refusal(route, error, write, version),
        TransferError::Corrupt(what) => KeyError::corrupt(&version.id, what),
        TransferError::Task(error) => error.into(),
    })
}

struct MoveSender<'a> {
    route: &'a Route<'a>,
    bundler: Option<&'a Bundler>,
    /// The id of the entry that the copy goes above.
    above: Option<&'a str>,
}

impl MoveSender<'_> {
    /// A store may date a version by when its upload began, so that must have been above the same entry.
    fn in_place(&self, copy: &str) -> String {
        format!("{copy}:{}", self.above.unwrap_or_default())
    }
}

#[async_trait]
impl Sender for MoveSender<'_> {
    async fn before_put(&self, size: u64) -> Result<(), TaskError> {
        Ok(self.route.tracker.expect_write(self.route.to.write_lifetime(size)).await?)
    }

    async fn put(&self, to: &dyn Store, bucket: &Bucket, write: &Write, body: Body) -> store::Result<Written> {
        let bundled = match (self.bundler, &body, &write.identity) {
            (
                Some(bundler),
                Body { content: Content::Whole(bytes), md5: Some(md5), checksum: None },
                Some(Identity { id, .. }),
            ) if bundler.works() && to.fits_bundle(bucket, write, bytes.len() as u64) => {
                Some((bundler, bytes.clone(), Written { id: id.clone(), etag: hex::encode(md5), ..Written::default() }))
            }
            _ => None,
        };
        match bundled {
            Some((bundler, bytes, written)) => bundler.put(to, bucket, write.clone(), bytes).await.map(|()| written),
            None => to.put(bucket, write, body).await,
        }
    }

    fn unfinished(&self, key: &str, copy: &str) -> Option<Upload> {
        let copy = Some(self.in_place(copy));
        self.route.tracker.read(|status| {
            let id = status
                .uploading
                .iter()
                .filter(|own| own.key == key && own.resumes == copy)
                .find_map(|own| own.id.clone())?;
            Some(Upload { key: key.to_owned(), id, initiated: None })
        })
    }

    /// Stored first, so that an upload left by a crash is found.
    async fn before_upload(&self, key: &str, copy: Option<&str>) -> Result<(), TaskError> {
        let resumes = copy.map(|copy| self.in_place(copy));
        self.route.tracker.update(|status| status.uploading.push(OwnUpload { key: key.to_owned(), id: None, resumes }));
        Ok(self.route.tracker.save().await?)
    }

    fn upload_began(&self, upload: &Upload) {
        self.route.tracker.update(|status| {
            let unnamed = status.uploading.iter_mut().rfind(|own| own.key == upload.key);
            unnamed.into_iter().for_each(|own| own.id = Some(upload.id.clone()));
        });
    }

    async fn seal(&self, upload: &Upload) -> Result<(), TaskError> {
        let was_open = self.route.tracker.update(|status| {
            status
                .uploading
                .iter_mut()
                .find(|own| own.id.as_ref() == Some(&upload.id))
                .and_then(|own| own.resumes.take())
        });
        if was_open.is_some() {
            self.route.tracker.save().await?;
        }
        Ok(())
    }

    fn upload_completed(&self, upload: &Upload) {
        self.route.tracker.update(|status| status.uploading.retain(|own| own.id.as_ref() != Some(&upload.id)));
    }

    fn checksum_lost(&self, key: &str) {
        let message = format_args!("Some copies lack their additional checksums, such as that of key {key:?}.");
        self.route.tracker.note_once(FindingName::ChecksumsNotCopied, message);
    }
}

/// What a failed write means for its key. A target that cannot encrypt is never sent the plain bytes without a
/// person's word.
fn refusal(route: &Route<'_>, error: StoreError, write: &Write, version: &Entry) -> KeyError {
    if error.outcome_unknown {
        route.tracker.mark_in_doubt();
    }
    if write.attributes.encryption.is_none() {
        return KeyError::from_store(error, route.to.name(), "write this version", Some(&version.id));
    }
    if matches!(error.kind, ErrorKind::NotImplemented | ErrorKind::EncryptionUnavailable) {
        return KeyError::Common(Cause::Encryption, error.detail);
    }
    // A store with no KMS may only say that it has failed.
    let suspect = (error.kind == ErrorKind::Unavailable && error.outcome_unknown).then_some(Cause::Encryption);
    match KeyError::from_store(error, route.to.name(), "write this encrypted version", Some(&version.id)) {
        KeyError::Transient(failure) => KeyError::Transient(Box::new(KeyFailure { suspect, ..*failure })),
        // Others call the request invalid.
        KeyError::Blocked(mut failure) if failure.reason == BlockerReason::Rejected => {
            failure.message +=
                " If it cannot encrypt, list EncryptionNotSupported in spec.acceptFindings for copies in clear.";
            KeyError::Blocked(failure)
        }
        error => error,
    }
}
