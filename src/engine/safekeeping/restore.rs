//! Takes the steps of one key's plan. Each write is on condition that the key is still as the plan saw it.

use async_trait::async_trait;

use super::copy::{self, described};
use super::{CopyError, Places, Shelf};
use crate::core::history::{Entry, History};
use crate::core::undo::{Addition, ArchivedCopy, KeptAttributes, Plan, Record, Step};
use crate::engine::bytes::VersionBytes;
use crate::engine::deleter::{Deleter, FenceCheck, Undoing};
use crate::engine::executor::Marks;
use crate::engine::transfer::expect_above;
use crate::engine::{FenceError, TaskError};
use crate::store::{self, Bucket, ErrorKind, Identity, StoreError, Write};

pub struct Restorer<'a> {
    /// Of the bucket that is restored.
    on: Deleter<'a>,
    archive: Option<Shelf<'a>>,
}

impl<'a> Restorer<'a> {
    pub async fn new(on: Deleter<'a>, places: &'a Places) -> store::Result<Self> {
        let Some(place) = &places.archive else { return Ok(Self { on, archive: None }) };
        Ok(Self { on, archive: Some(place.open().await.map_err(|error| place.locate(error))?) })
    }

    /// Takes the copy out of each record whose copy is gone or has changed.
    pub async fn check_copies(&self, records: &mut [Record]) -> store::Result<()> {
        for record in records.iter_mut().filter(|record| record.is_restorable()) {
            if let Some(copy) = &record.copy
                && self.find(copy).await?.is_none()
            {
                record.copy = None;
            }
        }
        Ok(())
    }

    async fn find(&self, copy: &ArchivedCopy) -> store::Result<Option<(&Shelf<'a>, Entry)>> {
        let Some(shelf) = self.archive.as_ref().filter(|it| copy.key.starts_with(&it.place.folder)) else {
            return Ok(None);
        };
        let history = shelf.pool.history(&shelf.bucket, &copy.key).await?;
        Ok(history
            .versions()
            .filter(|version| version.etag == copy.etag)
            .last()
            .map(|version| (shelf, version.clone())))
    }

    /// After an error, gives how many steps were taken.
    pub async fn take(&self, live: &History, plan: &Plan) -> Result<(), (usize, CopyError)> {
        let mut top = live.current().cloned();
        for (index, step) in plan.steps().iter().enumerate() {
            let taken = match step {
                Step::Add(addition) => self.add(live, addition, &mut top).await,
                Step::RemoveMarker(_) | Step::AddMarker(_) => self.mark(live, plan, index).await,
            };
            taken.map_err(|error| (index, error))?;
        }
        Ok(())
    }

    async fn add(&self, live: &History, addition: &Addition, top: &mut Option<Entry>) -> Result<(), CopyError> {
        let (Addition { version, copy, in_place, .. }, Deleter { pool, bucket, .. }) = (addition, self.on);
        let found;
        let mut from = VersionBytes { store: pool.as_ref(), bucket, key: &live.key, version };
        if let Some(copy) = copy {
            found = self.find(copy).await.map_err(CopyError::Source)?;
            let (shelf, version) = found.as_ref().ok_or(CopyError::Impossible("its copy has left the archive"))?;
            from = VersionBytes { store: shelf.pool.as_ref(), bucket: &shelf.bucket, key: &copy.key, version };
        }
        let source = described(from).await.map_err(CopyError::Source)?;
        let attributes = if copy.is_some() { &version.attributes } else { &source.attributes };
        let write = Write {
            // Without its lock, which was for the old version.
            attributes: KeptAttributes::of(&attributes.clone().unwrap_or_default()).to_attributes(),
            identity: in_place.then(|| Identity { id: version.id.clone(), time: version.time }),
            expect: expect_above(top.as_ref()),
            ..Write::of(&live.key)
        };
        if let Some(objection) = pool.objection(bucket, &write, version.size) {
            return Err(CopyError::Destination(StoreError::new(ErrorKind::Rejected, objection)));
        }
        let unmoved = Unmoved { restorer: self, key: &live.key, top: top.as_ref() };
        let last_look: &dyn FenceCheck = if *in_place { self } else { &unmoved };
        let to = Deleter { bucket: &Bucket { default_retention: false, ..bucket.clone() }, ..self.on };
        let written =
            copy::verified(VersionBytes { version: &source, ..from }, to, self, Some(last_look), &write).await?;
        if !in_place || top.as_ref().is_none_or(|top| top.time <= version.time) {
            *top = Some(Entry { time: if *in_place { version.time } else { written.time }, ..written });
        }
        Ok(())
    }

    async fn mark(&self, live: &History, plan: &Plan, step: usize) -> Result<(), CopyError> {
        // Taken before the last look, so that a marker sorts below any write that the look misses.
        let now = self.on.pool.now(&self.on.bucket.name).await.map_err(CopyError::Destination)?;
        let Some(proof) = Undoing::of(&live.key, plan, step, now) else { return Ok(()) };
        let unmoved = Unmoved { restorer: self, key: &live.key, top: live.current() };
        let fence: &dyn FenceCheck = if matches!(plan.steps()[step], Step::AddMarker(_)) { &unmoved } else { self };
        self.on.fenced(fence).await?.delete_one(&proof).await.map_err(CopyError::Destination)
    }
}

/// Not every store takes a condition on a write, and none takes one on a marker.
struct Unmoved<'a> {
    restorer: &'a Restorer<'a>,
    key: &'a str,
    top: Option<&'a Entry>,
}

#[async_trait]
impl FenceCheck for Unmoved<'_> {
    async fn check_fence(&self) -> Result<(), TaskError> {
        self.restorer.check_fence().await?;
        let Deleter { pool, bucket, .. } = self.restorer.on;
        let (live, identity) = (pool.history(bucket, self.key).await?, |it: &Entry| (it.id.clone(), it.etag.clone()));
        if live.current().map(identity) == self.top.map(identity) { Ok(()) } else { Err(FenceError::Changed.into()) }
    }
}

#[async_trait]
impl FenceCheck for Restorer<'_> {
    async fn check_fence(&self) -> Result<(), TaskError> {
        let Deleter { pool, bucket, .. } = self.on;
        let (settings, marks) = tokio::try_join!(pool.bucket(&bucket.name), Marks::read(pool.as_ref(), &bucket.name))?;
        if settings == *bucket && marks.holder.is_none() { Ok(()) } else { Err(FenceError::Changed.into()) }
    }
}
