//! What a policy keeps of what it deletes, and the way back.
//!
//! `keeper` stands in front of the executor: it has `archive` copy each version and `logbook` store its record, and
//! passes on only those orders. `sweeper` empties the archive, and `restore` carries out a plan of `core::undo`.

mod archive;
mod copy;
mod keeper;
mod logbook;
mod restore;
mod sweeper;

use std::collections::BTreeMap;

pub use self::copy::CopyError;
pub use self::keeper::Keeper;
pub use self::restore::Restorer;
pub use self::sweeper::sweep;
use super::deleter::Pool;
use crate::api::Span;
use crate::api::policy::PolicySpec;
use crate::api::safekeeping::Location;
use crate::core::undo::Record;
use crate::store::{self, Bucket, ErrorKind, StoreError};

/// The pools that a policy's `archive` and `auditLog` name, apart from its own.
pub type Pools = BTreeMap<String, Pool>;

/// Where one policy keeps things.
#[derive(Clone, Default)]
pub struct Places {
    /// The policy's.
    bucket: String,
    archive: Option<Place>,
    keep_for: Option<Span>,
    audit_log: Option<Place>,
}

#[derive(Clone)]
struct Place {
    pool_name: String,
    /// `None` if the host has not connected it. Then nothing is deleted.
    pool: Option<Pool>,
    bucket: String,
    /// What all of its keys start with.
    folder: String,
}

/// A place whose bucket has just been read.
struct Shelf<'a> {
    place: &'a Place,
    pool: &'a Pool,
    bucket: Bucket,
}

impl Places {
    pub fn new(spec: &PolicySpec, own: &Pool, others: &Pools) -> Self {
        let place = |Location { pool, bucket, prefix, .. }| Place {
            pool_name: String::from(pool),
            pool: if pool == spec.pool_ref.name { Some(own) } else { others.get(pool) }.cloned(),
            bucket: String::from(bucket),
            folder: format!("{prefix}{}/", spec.bucket),
        };
        Self {
            bucket: spec.bucket.clone(),
            archive: spec.archive.as_ref().map(|archive| place(archive.location())),
            keep_for: spec.archive.as_ref().and_then(|archive| archive.keep_for),
            audit_log: spec.audit_log.as_ref().map(|log| place(log.location())),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.archive.is_none() && self.audit_log.is_none()
    }

    /// The records of the keys that start with `prefix` and are `wanted`, by key and oldest first.
    pub async fn records(
        &self,
        prefix: &str,
        wanted: impl Fn(&str) -> bool,
    ) -> store::Result<BTreeMap<String, Vec<Record>>> {
        let mut by_key: BTreeMap<String, Vec<Record>> = BTreeMap::new();
        // The archive's have more in them, so they come first.
        for (place, folder) in [(&self.archive, archive::RECORDS), (&self.audit_log, logbook::AUDIT)] {
            let Some(place) = place else { continue };
            let found = async { logbook::find(&place.open().await?, folder, prefix, &wanted).await };
            let found = found.await.map_err(|error| place.locate(error))?;
            for record in found.into_iter().filter(|record| record.bucket == self.bucket) {
                let known = by_key.entry(record.key.clone()).or_default();
                let identity = |it: &Record| (it.time, it.act.clone(), it.version_id.clone(), it.upload_id.clone());
                match known.iter_mut().find(|it| it.time == record.time && identity(it) == identity(&record)) {
                    Some(twin) => twin.ending = twin.ending.take().or(record.ending),
                    None => known.push(record),
                }
            }
        }
        by_key.values_mut().for_each(|records| records.sort_by_key(|record| record.time));
        Ok(by_key)
    }
}

impl Place {
    fn pool(&self) -> store::Result<&Pool> {
        self.pool.as_ref().ok_or_else(|| StoreError::new(ErrorKind::Rejected, "the pool is not connected"))
    }

    async fn open(&self) -> store::Result<Shelf<'_>> {
        let pool = self.pool()?;
        // What is written there gets the bucket's default retention, as any client's write would.
        let bucket = Bucket { default_retention: false, ..pool.bucket(&self.bucket).await? };
        Ok(Shelf { place: self, pool, bucket })
    }

    /// Whether a key is one of this place's, or a copy of one, as its name shows.
    fn holds(&self, key: &str) -> bool {
        let below = |kind: &str| Some(key.split_once(&format!("{}{kind}", self.folder))?.1);
        let mut in_archive = [archive::OBJECTS, archive::RECORDS].into_iter().filter_map(below);
        in_archive.any(|rest| rest.split('/').nth(1).is_some_and(archive::is_term))
            || below(logbook::AUDIT).is_some_and(|name| logbook::may_have(name, ""))
    }

    fn locate(&self, error: StoreError) -> StoreError {
        StoreError { detail: format!("bucket {} on pool {}: {}", self.bucket, self.pool_name, error.detail), ..error }
    }
}
