//! Makes each write expire by itself, so that one held up on the way cannot land after we have given up on it.
//!
//! A store refuses a request that was signed longer ago than its skew window. So a write is signed as if nearly
//! all of that window had passed, by a clock that is never ahead of the store's.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use jiff::Timestamp;
use parking_lot::Mutex;
use tokio::time::Instant;

use super::S3;
use super::exchange::{Call, Reply};
use crate::store::flavor::{self, BODY_RATE, SKEW_WINDOW};
use crate::store::{Limiter, Limits, Result};

/// The store's Date and a signature's time are both cut to whole seconds.
const ROUNDING: Duration = Duration::from_secs(2);
/// A refusal this long before the end of a write's life is not explained by rounding and travel.
const MARGIN: Duration = Duration::from_secs(5);
/// A window that looks narrow may be a clock that is off, and that can be set right.
const WINDOW_LIFE: Duration = Duration::from_secs(600);

#[derive(Default)]
pub struct Lifetimes {
    /// A window below S3's, and when it was measured.
    narrow: Mutex<Option<(Duration, Instant)>>,
    measuring: tokio::sync::Mutex<()>,
    /// The most microseconds that a KiB has taken to leave, in a body that was late. Zero until one is.
    slowest: AtomicU64,
}

/// How one write was signed.
pub struct Lease {
    pub signed_at: Timestamp,
    size: u64,
    lifetime: Duration,
    pub sent: Instant,
}

impl S3 {
    pub(super) fn lifetime(&self, size: u64) -> Duration {
        let seen = 1_024_000_000_u64.checked_div(self.learnt.lifetimes.slowest.load(Relaxed) * 2);
        let rate = [seen, self.limiter.bytes_per_second_each()].into_iter().flatten().fold(BODY_RATE, u64::min);
        flavor::write_lifetime(size, rate)
    }

    /// `None` for a store whose answers carry no Date.
    pub(super) async fn lease(&self, size: u64) -> Result<Option<Lease>> {
        let (clock, narrow) = (&self.learnt.clock, &self.learnt.lifetimes.narrow);
        if clock.is_stale() {
            let reply = Box::pin(self.knock(None)).await?;
            if clock.is_stale() {
                return Err(reply.checked(self.identified)?.garbled());
            }
        }
        if narrow.lock().is_some_and(|(_, measured)| measured.elapsed() >= WINDOW_LIFE) {
            Box::pin(self.measure_window()).await?;
        }
        let (window, lifetime) = (narrow.lock().map_or(SKEW_WINDOW, |(window, _)| window), self.lifetime(size));
        let signed_at = self.ago(window.saturating_sub(lifetime));
        Ok(signed_at.map(|signed_at| Lease { signed_at, size, lifetime, sent: Instant::now() }))
    }

    /// Learns from a write that was refused for its time, so that the next attempt is not refused too.
    /// `leaving` is how long its body took to leave.
    pub(super) async fn outlived(&self, lease: &Lease, leaving: Duration) {
        if lease.sent.elapsed() + MARGIN < lease.lifetime {
            // After a failure here, the next refusal starts it again.
            self.measure_window().await.ok();
        }
        if leaving * 2 > lease.lifetime {
            let pace = leaving.as_micros() as u64 / lease.size.div_ceil(1024).max(1);
            self.learnt.lifetimes.slowest.fetch_max(pace, Relaxed);
        }
    }

    fn ago(&self, age: Duration) -> Option<Timestamp> {
        self.learnt.clock.now()?.checked_sub(age).ok()
    }

    /// Finds by bisection, with reads, how old a signature the store takes. It errs upwards, which shortens lifetimes.
    async fn measure_window(&self) -> Result<()> {
        let (lifetimes, wanted) = (&self.learnt.lifetimes, Instant::now());
        let _alone = self.cancel.race(lifetimes.measuring.lock()).await?;
        if lifetimes.narrow.lock().is_some_and(|(_, measured)| measured >= wanted) {
            return Ok(());
        }
        let takes = async |age: Duration| {
            let reply = self.knock(self.ago(age)).await?;
            match reply.status {
                429 | 500.. => reply.checked(self.identified).map(|_| true),
                _ => Ok(!reply.is_skewed()),
            }
        };
        let (mut taken, mut refused) = (Duration::ZERO, SKEW_WINDOW - MARGIN);
        if takes(refused).await? {
            *lifetimes.narrow.lock() = None;
            return Ok(());
        }
        while refused - taken > Duration::from_secs(1) {
            let middle = (taken + refused) / 2;
            *(if takes(middle).await? { &mut taken } else { &mut refused }) = middle;
        }
        *lifetimes.narrow.lock() = Some((refused + ROUNDING, Instant::now()));
        Ok(())
    }

    /// A cheap read, whose answer has a Date even if it is a refusal. The caller holds one of the pool's slots.
    async fn knock(&self, signed_at: Option<Timestamp>) -> Result<Reply> {
        let (store, mut call) =
            (Self { limiter: Limiter::new(Limits::default()), ..self.clone() }, Call::read("ListBuckets"));
        call.extras.signed_at = signed_at;
        store.ask(call, store.sdk.list_buckets().max_buckets(1).send()).await
    }
}
