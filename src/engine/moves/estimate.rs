//! How long writers will wait for Cutover, where no rehearsal tells.

use crate::api::Span;
use crate::api::decommission::BucketStatus;

/// What a stop takes apart from its pass: the spec's way to the task, and the waits before the claim.
pub const LEAST_STOP: u64 = 2;
/// Of a move's buckets, about this many begin and end in a second.
const BUCKETS_A_SECOND: u64 = 10;
/// Stands in until a read has been timed.
pub const USUAL_READ: f64 = 0.001;

/// For a bucket of one page, which is not worth a rehearsal.
pub fn stop_of_few(versions: i64) -> Span {
    Span::from_secs(LEAST_STOP + (2.0 * USUAL_READ * versions as f64).round() as u64)
}

/// `None` while a bucket that is in Copy has no estimate, or none is. They share the pools, so their work adds up.
pub fn joint_stop(buckets: &[BucketStatus]) -> Option<Span> {
    let waiting = buckets.iter().filter(|bucket| bucket.last_pass.is_some() && bucket.cutover_time.is_none());
    let work = waiting.map(|bucket| Some(bucket.estimated_stop?.duration().as_secs().saturating_sub(LEAST_STOP)));
    let work = work.collect::<Option<Vec<_>>>().filter(|work| !work.is_empty())?;
    Some(Span::from_secs(LEAST_STOP + work.iter().sum::<u64>() + work.len() as u64 / BUCKETS_A_SECOND))
}
