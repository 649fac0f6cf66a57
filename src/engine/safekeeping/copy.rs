//! Copies one version under any name, reads the copy back, and leaves no upload open if it can help it.

use std::sync::LazyLock;

use async_trait::async_trait;
use parking_lot::Mutex;

use crate::api::decommission::Verify;
use crate::core::history::{Entry, Upload};
use crate::engine::bytes::{Buffers, ReadError, VersionBytes, same_bytes};
use crate::engine::deleter::{Deleter, FenceCheck, OwnCopy};
use crate::engine::transfer::{Sender, Transfer, TransferError};
use crate::engine::{FenceError, TaskError};
use crate::store::{ErrorKind, StoreError, Write};

static BUFFERS: LazyLock<Buffers> = LazyLock::new(Buffers::default);

#[derive(Debug, thiserror::Error)]
pub enum CopyError {
    #[error("cannot read it: {0}")]
    Source(StoreError),
    #[error("cannot write its copy: {0}")]
    Destination(StoreError),
    /// Another try may get it right.
    #[error("{0}")]
    Spoilt(String),
    #[error("{0}")]
    Impossible(&'static str),
}

impl From<TaskError> for CopyError {
    fn from(error: TaskError) -> Self {
        match error {
            TaskError::Store(error) => Self::Destination(error),
            TaskError::Fence(FenceError::Changed) => {
                Self::Impossible("the key or the bucket's settings have just changed, or a move has taken the bucket")
            }
            other => Self::Spoilt(other.to_string()),
        }
    }
}

struct Copier<'a> {
    open: Mutex<Option<Upload>>,
    last_look: Option<&'a dyn FenceCheck>,
}

#[async_trait]
impl Sender for Copier<'_> {
    async fn before_put(&self, _: u64) -> Result<(), TaskError> {
        self.before_completion().await
    }

    fn upload_began(&self, upload: &Upload) {
        *self.open.lock() = Some(upload.clone());
    }

    async fn before_completion(&self) -> Result<(), TaskError> {
        match self.last_look {
            Some(look) => look.check_fence().await,
            None => Ok(()),
        }
    }

    fn upload_completed(&self, _: &Upload) {
        *self.open.lock() = None;
    }
}

/// The version with its attributes as the store gives them when asked by id, which no listing is trusted for.
pub(super) async fn described(of: VersionBytes<'_>) -> Result<Entry, StoreError> {
    let live = of.store.entry(of.bucket, of.key, &of.version.id).await?;
    let attributes = live.filter(|live| !live.is_null() || live.etag == of.version.etag).and_then(|it| it.attributes);
    let changed = || StoreError::new(ErrorKind::PreconditionFailed, "it has been deleted or replaced");
    Ok(Entry { attributes: Some(attributes.ok_or_else(changed)?), ..of.version.clone() })
}

/// Gives the copy. The attributes of `from` must have been read. `last_look` is asked just before the
/// request that makes the copy.
pub(super) async fn verified(
    from: VersionBytes<'_>,
    to: Deleter<'_>,
    fence: &dyn FenceCheck,
    last_look: Option<&dyn FenceCheck>,
    write: &Write,
) -> Result<Entry, CopyError> {
    let (store, bucket, key, sender) =
        (to.pool.as_ref(), to.bucket, write.key.as_str(), &Copier { open: Mutex::default(), last_look });
    let sent = Transfer { from, to: store, bucket, buffers: &BUFFERS, sender }.send(write).await;
    let open = sender.open.lock().take();
    if let Some(upload) = open {
        discard(to, fence, OwnCopy::upload(&upload)).await;
    }
    let written = sent.map_err(|error| match error {
        TransferError::Request(error) => blame(error),
        TransferError::Write(error) => CopyError::Destination(error),
        TransferError::Corrupt(what) => CopyError::Spoilt(what),
        TransferError::Task(error) => error.into(),
    })?;
    let copy = store.entry(bucket, key, &written.id).await.map_err(CopyError::Destination)?;
    let copy = copy.ok_or_else(|| CopyError::Spoilt("its copy is gone".into()))?;
    match is_copy(from, VersionBytes { store, bucket, key, version: &copy }).await? {
        true => Ok(copy),
        false => Err(CopyError::Spoilt("its copy reads back with other bytes".into())),
    }
}

/// Takes away what a failed copy has left, if the fence and the store allow. The caller has its own error to give.
pub(super) async fn discard(on: Deleter<'_>, fence: &dyn FenceCheck, own: OwnCopy) {
    if let Ok(fenced) = on.fenced(fence).await {
        drop(fenced.delete_one(&own).await);
    }
}

pub(super) async fn is_copy(of: VersionBytes<'_>, copy: VersionBytes<'_>) -> Result<bool, CopyError> {
    same_bytes(of, copy, Verify::ReadBack).await.map_err(blame)
}

fn blame(ReadError { error, is_of_copy, .. }: ReadError) -> CopyError {
    if is_of_copy { CopyError::Destination(error) } else { CopyError::Source(error) }
}
