//! Measures a pool by listing every version of every bucket, inside the pool's windows and limits.

use std::time::Duration;

use futures::{StreamExt, TryStreamExt, stream};
use jiff::Timestamp;

use crate::api::Flavor;
use crate::api::reason::Reason;
use crate::cancel::Cancellation;
use crate::core::history::Entry;
use crate::core::migration::ranges::RANGES;
use crate::engine::control::{Health, State};
use crate::engine::deleter::Pool;
use crate::engine::executor::Marks;
use crate::engine::retry::backoff;
use crate::engine::supervisor::TaskFailure;
use crate::engine::walk::Walk;
use crate::operator::status::StatusWriter;
use crate::operator::windows::{Schedule, next_open};
use crate::operator::world::outside_window;
use crate::store::{self, ErrorKind, StoreError};

const MAX_BUCKETS: usize = 10_000;
const BUCKETS_AT_ONCE: usize = 4;
const LONGEST_RETRY_WAIT: Duration = Duration::from_secs(30);

pub fn measuring() -> Health {
    Health::new(State::Reconciling, Reason::Measuring, "Listing every bucket of the pools.")
}

#[derive(Default)]
pub struct Measured {
    pub name: String,
    pub bytes: u64,
    pub transitioned: bool,
    /// Its tag says that an unfinished move has it.
    pub claimed: bool,
}

pub struct Meter<'a> {
    pub store: Pool,
    pub schedule: Schedule,
    pub cancel: &'a Cancellation,
    pub writer: &'a StatusWriter,
    pub generation: i64,
}

impl Meter<'_> {
    pub async fn pool(&self) -> Result<Vec<Measured>, TaskFailure> {
        let names = self.patiently(|| async {
            let names = self.store.bucket_names().await?;
            if names.len() > MAX_BUCKETS {
                return Err(StoreError::new(ErrorKind::Rejected, format!("it has more than {MAX_BUCKETS} buckets")));
            }
            Ok(names)
        });
        let buckets = names.await?.unwrap_or_default().into_iter().map(|name| self.bucket(name));
        let measured: Vec<_> = stream::iter(buckets).buffered(BUCKETS_AT_ONCE).try_collect().await?;
        Ok(measured.into_iter().flatten().collect())
    }

    /// `None` if the bucket has been deleted.
    async fn bucket(&self, name: String) -> Result<Option<Measured>, TaskFailure> {
        let Some(bucket) = self.patiently(|| self.store.bucket(&name)).await? else { return Ok(None) };
        let marks = self.patiently(|| Marks::read(&*self.store, &name)).await?;
        let claimed = marks.is_some_and(|marks| marks.is_claimed());
        let mut measured = Measured { name, claimed, ..Measured::default() };
        let bare = self.store.bare_if(true);
        let (mut walk, flavor) = (Walk::of_bucket(), self.store.capabilities().flavor);
        while !walk.is_done() {
            let Some(mut steps) = self.patiently(|| walk.round(&*bare, &bucket, RANGES)).await? else {
                return Ok(None);
            };
            for history in steps.iter().flat_map(|step| &step.histories) {
                measured.transitioned |= history.free_versions > 0;
                for entry in &history.entries {
                    let away = is_transitioned(flavor, entry);
                    measured.transitioned |= away;
                    if !(away && flavor == Flavor::MinIO) {
                        measured.bytes = measured.bytes.saturating_add(entry.size);
                    }
                }
            }
            walk = steps.pop().map_or(walk, |step| step.rest);
        }
        Ok(Some(measured))
    }

    /// Tries until it works or the task is cancelled, showing why it waits. `None` if the bucket is gone.
    async fn patiently<T, F>(&self, call: impl Fn() -> F) -> Result<Option<T>, TaskFailure>
    where
        F: Future<Output = store::Result<T>>,
    {
        let (mut failures, mut waited) = (0_i32, false);
        loop {
            let now = Timestamp::now();
            let (health, wait) = match next_open(std::slice::from_ref(&self.schedule), now).filter(|open| *open > now) {
                Some(open) => (outside_window(open), open.duration_since(now).unsigned_abs()),
                None => match call().await {
                    Err(error) if error.kind != ErrorKind::NoSuchBucket => {
                        failures = failures.saturating_add(1);
                        let state = if error.is_transient() { State::Reconciling } else { State::Stalled };
                        let message = format!("Cannot measure StoragePool {}: {error}", self.store.name());
                        (Health::new(state, error.reason(), message), backoff(failures).min(LONGEST_RETRY_WAIT))
                    }
                    outcome => {
                        if waited {
                            self.writer.show(&measuring(), self.generation).await?;
                        }
                        return Ok(outcome.ok());
                    }
                },
            };
            self.cancel.check()?;
            self.writer.show(&health, self.generation).await?;
            self.cancel.sleep(wait).await?;
            waited = true;
        }
    }
}

/// MinIO gives a transitioned version its tier's name as its class. Elsewhere, only archive classes cannot be read.
fn is_transitioned(flavor: Flavor, entry: &Entry) -> bool {
    entry.storage_class.as_deref().is_some_and(|class| match flavor {
        Flavor::MinIO => class != "REDUCED_REDUNDANCY",
        _ => matches!(class, "GLACIER" | "DEEP_ARCHIVE"),
    })
}
