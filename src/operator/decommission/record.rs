//! Writes a move's status. Its buckets may be held by several replicas, so each write changes only its own part
//! and sums the whole again.

use async_trait::async_trait;
use jiff::Timestamp;
use kube::api::DynamicObject;
use serde::Deserialize;

use super::enrolment::{enrol_found, enrol_named};
use crate::api::decommission::{BucketStatus, DecommissionSpec, DecommissionStatus, MovePhase};
use crate::api::reason::Reason;
use crate::engine::control::{Health, State};
use crate::engine::deleter::Pool;
use crate::engine::moves::summary::summarize;
use crate::operator::cluster::ApiError;
use crate::operator::conditions;
use crate::operator::pools::Link;
use crate::operator::sink::Record;
use crate::operator::status::{StatusWriter, status_of};
use crate::store::{ErrorKind, KeyRange, Store, StoreError};

pub struct Recorder {
    pub writer: StatusWriter,
    pub generation: i64,
    /// As the job read it. An entry that has been marked since is of a new bucket with the same name.
    pub found_late: bool,
    pub links: Vec<Link>,
    /// `None` for a bucket that gets no walker.
    pub source: Option<Pool>,
}

/// A fresh look at the whole source, which a move needs before it may be Complete.
#[derive(Default)]
struct LastLook {
    /// The pool's buckets, if the move takes them all.
    found: Vec<String>,
    /// Buckets that were written to after they were Complete.
    refilled: Vec<String>,
}

#[async_trait]
impl Record for Recorder {
    type Status = BucketStatus;

    async fn record(&self, entry: &BucketStatus, _: &Health) -> Result<(), ApiError> {
        self.links.iter().for_each(|link| link.heed(&entry.health()));
        match (self.write(entry, None).await, &self.source) {
            (Err(ApiError::Skipped(_)), Some(source)) => {
                let object = self.writer.read().await?;
                let look = last_look(source.as_ref(), &spec_of(&object)?, &status_of(&object)?, entry).await;
                self.write(entry, Some(&look.map_err(unlisted)?)).await
            }
            (written, _) => written,
        }
    }
}

impl Recorder {
    /// `Skipped` if it would complete the move with no `look`.
    async fn write(&self, entry: &BucketStatus, look: Option<&LastLook>) -> Result<(), ApiError> {
        let edit = |object: &DynamicObject, status: &mut DecommissionStatus| {
            let spec = spec_of(object)?;
            enrol_named(&spec, status);
            if let Some(look) = look.filter(|_| spec.all_buckets) {
                enrol_found(&spec, status, &look.found, &[]);
            }
            let own = status.buckets.iter_mut().find(|known| known.name == entry.name);
            let own = own.filter(|own| self.found_late || !own.found_late).ok_or(ApiError::Gone)?;
            *own = BucketStatus { observed_generation: self.generation, ..entry.clone() };
            match look {
                Some(look) => {
                    status.buckets.iter_mut().filter(|one| look.refilled.contains(&one.name)).for_each(reopen)
                }
                None if status.phase != MovePhase::Complete && status.buckets.iter().all(is_complete) => {
                    return Err(ApiError::Skipped("the source needs a last look".into()));
                }
                None => {}
            }
            sum_up(object, &spec, status, None);
            Ok(())
        };
        self.writer.update(edit).await
    }
}

pub fn is_complete(entry: &BucketStatus) -> bool {
    entry.phase == MovePhase::Complete
}

/// Gives a Complete bucket its walker back.
pub fn reopen(entry: &mut BucketStatus) {
    if is_complete(entry) {
        (entry.phase, entry.copied, entry.late_writes) = (MovePhase::Draining, false, 0);
        entry.set_health(&Health::new(State::Reconciling, Reason::Draining, "The bucket is being looked at again."));
    }
}

/// `own` has only just been seen empty by its walker.
async fn last_look(
    source: &dyn Store,
    spec: &DecommissionSpec,
    status: &DecommissionStatus,
    own: &BucketStatus,
) -> Result<LastLook, StoreError> {
    let mut look = LastLook::default();
    if spec.all_buckets {
        look.found = source.bucket_names().await?;
    }
    for other in status.buckets.iter().filter(|other| other.name != own.name) {
        match is_empty(source, &other.name).await {
            Ok(false) => look.refilled.push(other.name.clone()),
            Err(error) if error.kind != ErrorKind::NoSuchBucket => return Err(error),
            _ => {}
        }
    }
    Ok(look)
}

async fn is_empty(source: &dyn Store, name: &str) -> Result<bool, StoreError> {
    let bucket = source.bucket(name).await?;
    let page = source.list(&bucket, &KeyRange::default()).await?;
    Ok(page.histories.is_empty()
        && page.next.is_none()
        && source.uploads(&bucket, None, None).await?.uploads.is_empty())
}

fn unlisted(error: StoreError) -> ApiError {
    match error.kind {
        ErrorKind::Cancelled => ApiError::LeaseLost,
        _ => ApiError::Skipped(format!("cannot take a last look at the source: {error}")),
    }
}

pub fn spec_of(object: &DynamicObject) -> Result<DecommissionSpec, ApiError> {
    Ok(DecommissionSpec::deserialize(&object.data["spec"])?)
}

/// `trouble` takes the place of the buckets' own health.
pub fn sum_up(
    object: &DynamicObject,
    spec: &DecommissionSpec,
    status: &mut DecommissionStatus,
    trouble: Option<&Health>,
) {
    let summary = summarize(spec, object.metadata.generation.unwrap_or_default(), status);
    let (generation, now) = (status.observed_generation, Timestamp::now());
    conditions::show(&mut status.conditions, trouble.unwrap_or(&summary.health), generation, now);
    for (type_, health) in [("Copied", summary.copied), ("Drained", summary.drained)] {
        conditions::set(&mut status.conditions, type_, health.state == State::Ready, &health, generation, now);
    }
}
