//! Makes each write expire by itself, so that one held up on the way cannot land after we have given up on it.
//!
//! A store refuses a request that was signed longer ago than its skew window. So a write is signed as if nearly
//! all of that window had passed, by a clock that is never ahead of the store's.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use jiff::Timestamp;
use parking_lot::Mutex;
use tokio::time::Instant;

use super::Client;
use super::reply::Reply;
use super::request::Request;
use crate::store::lifetime::{BODY_RATE, write_lifetime};
use crate::store::{Limiter, Result};

/// The store's Date and a signature's time are both cut to whole seconds.
const ROUNDING: Duration = Duration::from_secs(2);
/// A refusal this long before the end of a write's life is not explained by rounding and travel.
const MARGIN: Duration = Duration::from_secs(5);
/// A window that looks narrow may be a clock that is off, and that can be set right.
const WINDOW_LIFE: Duration = Duration::from_secs(600);

#[derive(Default)]
pub struct Lifetimes {
    /// A window below the dialect's, and when it was measured.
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

impl Lifetimes {
    pub fn of(&self, size: u64, limiter: &Limiter) -> Duration {
        let seen = 1_024_000_000_u64.checked_div(self.slowest.load(Relaxed) * 2);
        write_lifetime(size, [seen, limiter.bytes_per_second_each()].into_iter().flatten().fold(BODY_RATE, u64::min))
    }

    /// `None` for a store whose answers carry no Date.
    pub async fn lease(&self, client: &Client, size: u64) -> Result<Option<Lease>> {
        let clock = &client.shared.clock;
        if clock.is_stale() {
            let reply = Box::pin(knock(client, None)).await?;
            if clock.is_stale() {
                return reply.check().and(Err(reply.garbled()));
            }
        }
        if self.narrow.lock().is_some_and(|(_, measured)| measured.elapsed() >= WINDOW_LIFE) {
            Box::pin(self.measure_window(client)).await?;
        }
        let window = self.narrow.lock().map_or(client.skew_window, |(window, _)| window);
        let lifetime = self.of(size, &client.limiter);
        let signed_at = clock.ago(window.saturating_sub(lifetime));
        Ok(signed_at.map(|signed_at| Lease { signed_at, size, lifetime, sent: Instant::now() }))
    }

    /// Learns from a write that was refused for its time, so that the next attempt is not refused too.
    /// `leaving` is how long its body took to leave.
    pub async fn outlived(&self, client: &Client, lease: &Lease, leaving: Duration) {
        if lease.sent.elapsed() + MARGIN < lease.lifetime {
            // After a failure here, the next refusal starts it again.
            self.measure_window(client).await.ok();
        }
        if leaving * 2 > lease.lifetime {
            let pace = leaving.as_micros() as u64 / lease.size.div_ceil(1024).max(1);
            self.slowest.fetch_max(pace, Relaxed);
        }
    }

    /// Finds by bisection, with reads, how old a signature the store takes. It errs upwards, which shortens lifetimes.
    async fn measure_window(&self, client: &Client) -> Result<()> {
        let wanted = Instant::now();
        let _alone = client.cancel.race(self.measuring.lock()).await?;
        if self.narrow.lock().is_some_and(|(_, measured)| measured >= wanted) {
            return Ok(());
        }
        let takes = async |age: Duration| {
            let reply = knock(client, client.shared.clock.ago(age)).await?;
            match reply.status {
                429 | 500.. => reply.check().map(|()| true),
                _ => Ok(!reply.is_skewed()),
            }
        };
        let (mut taken, mut refused) = (Duration::ZERO, client.skew_window - MARGIN);
        if takes(refused).await? {
            *self.narrow.lock() = None;
            return Ok(());
        }
        while refused - taken > Duration::from_secs(1) {
            let middle = (taken + refused) / 2;
            *(if takes(middle).await? { &mut taken } else { &mut refused }) = middle;
        }
        *self.narrow.lock() = Some((refused + ROUNDING, Instant::now()));
        Ok(())
    }
}

/// A cheap read, whose answer has a Date even if it is a refusal. The caller holds one of the pool's slots.
async fn knock(client: &Client, signed_at: Option<Timestamp>) -> Result<Reply> {
    let mut request = Request::list_buckets(1);
    request.signed_at = signed_at;
    client.outside_limits().ask(request).await
}
