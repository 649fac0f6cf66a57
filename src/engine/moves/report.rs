//! A move's report: JSON Lines objects under `<prefix><source bucket>/<move id>/`.
//!
//! A record is stored before the act that would make it unknowable, under a name that a repeat writes again.

use md5::{Digest, Md5};

use crate::api::decommission::ReportLocation;
use crate::core::history::Entry;
use crate::core::migration::record::{FORMAT, Record};
use crate::engine::bytes::VersionBytes;
use crate::engine::deleter::Pool;
use crate::engine::in_doubt::InDoubtWrites;
use crate::engine::jsonl::{self, encode};
use crate::store::{Bucket, KeyRange, Result, Store, StoreError};

/// Lists the entries that are about to be expired. It is not part of the report, and is empty at rest.
const INTENT: &str = "expiring.tmp";

pub struct Report {
    store: Pool,
    bucket: Bucket,
    folder: String,
    in_doubt: InDoubtWrites,
    /// The object of Cutover's records that was needed last. Drain asks in key order, so the next key is usually in it too.
    recent: tokio::sync::Mutex<Vec<Record>>,
}

pub fn copied_name(number: u64) -> String {
    format!("copied-{number:08}.jsonl")
}

/// The same records get the same name.
fn name_for(kind: &str, records: &[Record]) -> String {
    format!("{kind}-{}.jsonl", hex::encode(Md5::digest(encode(records))))
}

impl Report {
    pub async fn open(store: Pool, location: &ReportLocation, source_bucket: &str, move_id: &str) -> Result<Self> {
        let bucket = store.bucket(&location.bucket).await?;
        let folder = format!("{}{source_bucket}/{move_id}/", location.prefix);
        Ok(Self { store, bucket, folder, in_doubt: InDoubtWrites::default(), recent: tokio::sync::Mutex::default() })
    }

    /// Names are written again, so a write that may still land must be waited out like one to the target.
    pub fn marking(self, in_doubt: &InDoubtWrites) -> Self {
        Self { in_doubt: in_doubt.clone(), ..self }
    }

    pub fn store(&self) -> &dyn Store {
        self.store.as_ref()
    }

    /// Writes one object of Cutover's records. They are numbered from 0, in key order.
    pub async fn record_copies(&self, number: u64, records: &[Record]) -> Result<()> {
        self.write(&copied_name(number), records).await
    }

    /// Empties what an earlier, longer pass wrote past the first `count` objects: the last first, so that a crash leaves no gap.
    pub async fn end_copies(&self, count: u64) -> Result<()> {
        let mut end = count;
        while !self.copied(end).await?.is_empty() {
            end += 1;
        }
        for number in (count..end).rev() {
            self.record_copies(number, &[]).await?;
        }
        Ok(())
    }

    pub async fn intend(&self, records: &[Record]) -> Result<()> {
        self.write(INTENT, records).await
    }

    pub async fn intended(&self) -> Result<Vec<Record>> {
        self.read(INTENT).await
    }

    /// Records which of the intended entries did go.
    pub async fn fulfil(&self, intended: &[Record], expired: &[Record]) -> Result<()> {
        if !expired.is_empty() {
            self.write(&name_for("expired", intended), expired).await?;
        }
        self.write(INTENT, &[]).await
    }

    /// Records what Drain found that Cutover could not know.
    pub async fn amend(&self, records: Vec<Record>) -> Result<()> {
        if records.is_empty() { Ok(()) } else { self.write(&name_for("drained", &records), &records).await }
    }

    /// All that `amend` has recorded.
    pub async fn amendments(&self) -> Result<Vec<Record>> {
        let mut range = KeyRange { prefix: format!("{}drained-", self.folder), ..KeyRange::default() };
        let mut records = Vec::new();
        loop {
            let page = self.store.list(&self.bucket, &range).await?;
            for name in page.histories.iter().filter_map(|history| history.key.strip_prefix(&self.folder)) {
                records.extend(self.read(name).await?);
            }
            range.after = page.next;
            if range.after.is_none() {
                return Ok(records);
            }
        }
    }

    /// One object of Cutover's records; empty past the last.
    pub async fn copied(&self, number: u64) -> Result<Vec<Record>> {
        self.read(&copied_name(number)).await
    }

    /// Whether Cutover recorded a copy of this very entry.
    pub async fn has_copy(&self, key: &str, entry: &Entry) -> Result<bool> {
        let side = |records: &[Record]| match (records.first(), records.last()) {
            (Some(_), Some(last)) if last.key.as_str() < key => std::cmp::Ordering::Less,
            (Some(first), _) if first.key.as_str() <= key => std::cmp::Ordering::Equal,
            _ => std::cmp::Ordering::Greater,
        };
        let mut recent = self.recent.lock().await;
        // A binary search whose upper end is found by doubling.
        let (mut low, mut high): (u64, Option<u64>) = (0, None);
        while side(&recent).is_ne() {
            if high == Some(low) {
                return Ok(false);
            }
            let probe = high.map_or(low * 2, |high| low.midpoint(high));
            *recent = self.copied(probe).await?;
            if side(&recent).is_lt() { low = probe + 1 } else { high = Some(probe) }
        }
        Ok(recent.iter().any(|record| record.key == key && record.describes(entry)))
    }

    async fn write(&self, name: &str, records: &[Record]) -> Result<()> {
        let written = jsonl::put(self.store(), &self.bucket, &format!("{}{name}", self.folder), encode(records)).await;
        self.in_doubt.heed(&written);
        written.map(drop).map_err(|error| self.locate(name, error))
    }

    async fn read(&self, name: &str) -> Result<Vec<Record>> {
        let (store, bucket, key) = (self.store(), &self.bucket, &format!("{}{name}", self.folder));
        let read = async {
            let history = store.history(bucket, key).await?;
            let Some(version) = history.current() else { return Ok(Vec::new()) };
            let records: Vec<Record> = jsonl::read(VersionBytes { store, bucket, key, version }).await?;
            jsonl::check_formats(records.iter().map(|record| record.format), FORMAT).map(|()| records)
        };
        read.await.map_err(|error| self.locate(name, error))
    }

    fn locate(&self, name: &str, error: StoreError) -> StoreError {
        let place = format!("{}/{}/{}{name}", self.store.name(), self.bucket.name, self.folder);
        StoreError { detail: format!("report object {place:?}: {}", error.detail), ..error }
    }
}
