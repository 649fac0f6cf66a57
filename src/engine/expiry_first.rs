//! What a move asks of the source bucket's policies before it copies a key.

use async_trait::async_trait;
use jiff::Timestamp;

use super::TaskError;
use crate::core::history::{Entry, History};
use crate::engine::deleter::FenceCheck;
use crate::store::Bucket;

/// An entry that a rule removes for good or, if `hidden`, puts a marker above.
#[derive(Clone, Debug, PartialEq)]
pub struct DueEntry {
    pub key: String,
    pub entry: Entry,
    pub rule_id: String,
    pub hidden: bool,
}

#[async_trait]
pub trait ExpiryFirst: Send + Sync {
    /// Called once in a pass, before `due`: settles guards, `keepNewestObjects` and quarantines. It only reads.
    async fn prepare(&self, bucket: &Bucket) -> Result<(), TaskError>;

    /// What is due in these histories and is not spared. It only reads.
    async fn due(&self, bucket: &Bucket, histories: &[History]) -> Result<Vec<DueEntry>, TaskError>;

    /// Runs these, and nothing else, through the executor, and returns those that were done.
    /// What the store refuses for good is left to be moved. The caller holds the bucket lock.
    async fn expire(
        &self,
        bucket: &Bucket,
        due: &[DueEntry],
        fence: &dyn FenceCheck,
    ) -> Result<Vec<DueEntry>, TaskError>;

    /// Whether a rule had a marker due on this history at that time. It tells a rule's marker from a client's delete:
    /// give the entries below the marker, and the latest time at which it can have been written. It only reads.
    async fn would_hide(&self, bucket: &Bucket, below: &History, at: Timestamp) -> Result<bool, TaskError>;

    /// When the version was first written: by its stamp if it is from before the source's own cutover, else by its own time, rounded up.
    fn first_written(&self, key: &str, version: &Entry) -> Timestamp;
}
