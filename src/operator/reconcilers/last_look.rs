//! A fresh look at the whole source, which a move needs before it may be Complete.

use crate::api::bucket_move::BucketMove;
use crate::cancel::Cancellation;
use crate::engine::concurrently;
use crate::engine::moves::is_refilled;
use crate::operator::cluster::{ApiError, Cluster};
use crate::operator::status::update_bucket;
use crate::store::{self, Store};

/// Gives each bucket that was written to after it was Complete its task back. The inner error is the store's.
pub async fn reopen_refilled(
    cluster: &Cluster,
    term: &Cancellation,
    source: &dyn Store,
    buckets: &mut [BucketMove],
) -> Result<store::Result<()>, ApiError> {
    let looks =
        concurrently(0..buckets.len(), source.concurrency(), |index| is_refilled(source, &buckets[index].spec.bucket))
            .await;
    for (one, look) in buckets.iter_mut().zip(looks) {
        match look {
            Ok(true) => update_bucket(cluster, term, one, |status| status.bucket.reopen()).await?,
            Ok(false) => {}
            Err(error) => return Ok(Err(error)),
        }
    }
    Ok(Ok(()))
}
