//! How long after it is sent a write can still land.

use std::time::Duration;

/// How long a reply to a write is awaited once its body is sent.
pub const WRITE_TIMEOUT: Duration = Duration::from_secs(15);
/// S3 refuses a request that was signed longer ago than this.
pub const SKEW_WINDOW: Duration = Duration::from_secs(15 * 60);
/// One body is taken to move at least this many bytes a second, unless a limit or experience says less.
pub const BODY_RATE: u64 = 1 << 20;

/// A proxy that buffers a request passes it on only once it has the body, which is given the time that it takes at this rate.
pub fn write_lifetime(size: u64, bytes_per_second: u64) -> Duration {
    WRITE_TIMEOUT.saturating_add(Duration::from_secs(size / bytes_per_second.max(1))).min(SKEW_WINDOW)
}
