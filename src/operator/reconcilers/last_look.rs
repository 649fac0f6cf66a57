//! A fresh look at the whole source, which a move needs before it may be Complete.

use crate::api::bucket_move::BucketMove;
use crate::api::decommission::MovePhase;
use crate::api::reason::Reason;
use crate::cancel::Cancellation;
use crate::engine::control::{Health, State};
use crate::engine::moves::concurrently;
use crate::operator::cluster::{ApiError, Cluster};
use crate::operator::status::update_bucket;
use crate::store::{self, ErrorKind, KeyRange, Store, StoreError};

/// Gives each bucket that was written to after it was Complete its task back. The inner error is the store's.
pub async fn reopen_refilled(
    cluster: &Cluster,
    term: &Cancellation,
    source: &dyn Store,
    buckets: &mut [BucketMove],
) -> Result<store::Result<()>, ApiError> {
    let looks =
        concurrently(0..buckets.len(), source.concurrency(), |index| is_empty(source, &buckets[index].spec.bucket))
            .await;
    for (one, look) in buckets.iter_mut().zip(looks) {
        match look {
            Ok(false) => {}
            Err(error) if error.kind != ErrorKind::NoSuchBucket => return Ok(Err(error)),
            _ => continue,
        }
        update_bucket(cluster, term, one, |status| {
            let entry = &mut status.bucket;
            if entry.phase == MovePhase::Complete {
                (entry.phase, entry.copied, entry.late_writes) = (MovePhase::Draining, false, 0);
                let message = "The bucket is being looked at again.";
                entry.set_health(&Health::new(State::Reconciling, Reason::Draining, message));
            }
        })
        .await?;
    }
    Ok(Ok(()))
}

async fn is_empty(source: &dyn Store, name: &str) -> Result<bool, StoreError> {
    let bucket = source.bucket(name).await?;
    let page = source.list(&bucket, &KeyRange::default()).await?;
    Ok(page.histories.is_empty()
        && page.next.is_none()
        && source.uploads(&bucket, None, None).await?.uploads.is_empty())
}
