//! A pool's limits: requests at once, requests a second and bytes a second, shared by all work on it.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::Instant;

use super::latency::Latency;
use super::level::Level;

/// A burst of throttled replies is one signal, so it halves the concurrency once.
const BACK_OFF_GAP: Duration = Duration::from_secs(1);
/// After that, quick replies do not raise it for this long.
const CAUTION: Duration = Duration::from_secs(60);
/// Unused rate is saved up for this long.
const BURST_SECONDS: f64 = 0.25;
const LONGEST_NAP_SECONDS: f64 = 60.0;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Limits {
    /// The most requests at once.
    pub concurrency: usize,
    /// How many it begins with. Only throttling takes it lower.
    pub initial: usize,
    pub requests_per_second: Option<f64>,
    pub bytes_per_second: Option<u64>,
}

impl Default for Limits {
    fn default() -> Self {
        Self { concurrency: 256, initial: 32, requests_per_second: None, bytes_per_second: None }
    }
}

impl Limits {
    /// What a person has chosen is used in full from the start.
    pub fn of(concurrency: Option<usize>) -> Self {
        concurrency.map_or_else(Self::default, |all| Self { concurrency: all, initial: all, ..Self::default() })
    }

    fn least(self) -> usize {
        self.initial.min(self.concurrency).max(1)
    }

    /// Under a bandwidth limit, more requests would only make each slower.
    fn most(self) -> usize {
        if self.bytes_per_second.is_some() { self.least() } else { self.concurrency.max(1) }
    }
}

#[derive(Debug)]
pub struct Limiter {
    /// Kept here because a pool keeps its limiter when its connection is renewed.
    pub latency: Latency,
    state: Mutex<State>,
    changed: Notify,
    /// Fair queues: only the first waiter in each watches the state.
    request_queue: tokio::sync::Mutex<()>,
    byte_queue: tokio::sync::Mutex<()>,
}

#[derive(Debug)]
struct State {
    limits: Limits,
    running: usize,
    /// The concurrency that the store has shown it can take, while that is not the initial one.
    window: Option<f64>,
    level: Level,
    backed_off: Option<Instant>,
    requests: Allowance,
    bytes: Allowance,
}

impl State {
    fn concurrency(&self) -> usize {
        self.window.map_or(self.limits.least(), |window| window as usize).clamp(1, self.limits.most())
    }
}

/// A token bucket that may run into debt, so that one charge can exceed the burst.
#[derive(Debug)]
struct Allowance {
    balance: f64,
    updated: Instant,
}

impl Allowance {
    /// Takes `amount`, or says how long until the debt is paid.
    fn take(&mut self, amount: f64, rate: Option<f64>) -> Result<(), Duration> {
        let elapsed = std::mem::replace(&mut self.updated, Instant::now()).elapsed();
        let Some(rate) = rate.filter(|rate| *rate > 0.0) else {
            self.balance = 0.0;
            return Ok(());
        };
        self.balance = (self.balance + elapsed.as_secs_f64() * rate).min(rate * BURST_SECONDS);
        if self.balance < 0.0 {
            return Err(Duration::from_secs_f64((-self.balance / rate).clamp(0.001, LONGEST_NAP_SECONDS)));
        }
        self.balance -= amount;
        Ok(())
    }
}

/// The right to run one request.
#[derive(Debug)]
pub struct Slot(Arc<Limiter>);

impl Drop for Slot {
    fn drop(&mut self) {
        self.0.state.lock().running -= 1;
        self.0.changed.notify_waiters();
    }
}

impl Limiter {
    pub fn new(limits: Limits) -> Arc<Self> {
        let empty = || Allowance { balance: 0.0, updated: Instant::now() };
        let (running, window, level, backed_off) = Default::default();
        let state = State { limits, running, window, level, backed_off, requests: empty(), bytes: empty() };
        Arc::new(Self {
            latency: Latency::default(),
            state: Mutex::new(state),
            changed: Notify::new(),
            request_queue: tokio::sync::Mutex::default(),
            byte_queue: tokio::sync::Mutex::default(),
        })
    }

    /// Applies to requests that are already waiting, too.
    pub fn set(&self, limits: Limits) {
        self.state.lock().limits = limits;
        self.changed.notify_waiters();
    }

    /// More than at first where that helps, and less while the store is throttling.
    pub fn concurrency(&self) -> usize {
        self.state.lock().concurrency()
    }

    /// The same, and never more than at first.
    pub(super) fn streams(&self) -> usize {
        let state = self.state.lock();
        state.concurrency().min(state.limits.least())
    }

    /// One request's share of the bandwidth limit while the most are running.
    pub(super) fn bytes_per_second_each(&self) -> Option<u64> {
        let limits = self.state.lock().limits;
        limits.bytes_per_second.map(|rate| rate / limits.most() as u64)
    }

    pub(super) async fn admit(self: &Arc<Self>) -> Slot {
        let _turn = self.request_queue.lock().await;
        self.wait(|state| {
            if state.running >= state.concurrency() {
                state.level.was_full = true;
                return Err(Duration::from_secs_f64(LONGEST_NAP_SECONDS));
            }
            state.requests.take(1.0, state.limits.requests_per_second)?;
            state.running += 1;
            Ok(())
        })
        .await;
        Slot(self.clone())
    }

    pub(super) async fn pace(&self, bytes: usize) {
        if self.state.lock().limits.bytes_per_second.is_none() {
            return;
        }
        let _turn = self.byte_queue.lock().await;
        self.wait(|state| state.bytes.take(bytes as f64, state.limits.bytes_per_second.map(|rate| rate as f64))).await;
    }

    async fn wait(&self, mut attempt: impl FnMut(&mut State) -> Result<(), Duration>) {
        loop {
            let changed = self.changed.notified();
            let Err(nap) = attempt(&mut self.state.lock()) else { return };
            let _ = tokio::time::timeout(nap, changed).await;
        }
    }

    pub(super) fn back_off(&self) {
        let mut state = self.state.lock();
        if state.backed_off.is_none_or(|time| time.elapsed() >= BACK_OFF_GAP) {
            state.window = Some((state.concurrency() as f64 / 2.0).max(1.0));
            state.backed_off = Some(Instant::now());
        }
    }

    /// Takes a reply that is no throttling. After that, it allows one more request for each full round of them.
    pub(super) fn recover(&self, operation: &'static str, took: Duration) {
        let state = &mut *self.state.lock();
        let (now, least, most) = (state.concurrency(), state.limits.least(), state.limits.most());
        if now < least {
            state.window = state.window.map(|window| window + 1.0 / window).filter(|window| *window < least as f64);
        } else if let Some(factor) = state.level.observe(operation, took, now)
            && state.backed_off.is_none_or(|time| time.elapsed() >= CAUTION)
        {
            state.window = Some((now as f64 * factor).min(most as f64)).filter(|window| *window > least as f64);
        }
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_raised_limit_admits_a_waiting_request_at_once() {
        let limiter = Limiter::new(Limits { concurrency: 1, ..Limits::default() });
        let _first = limiter.admit().await;
        let mut second = Box::pin(limiter.admit());
        assert!((&mut second).now_or_never().is_none());
        limiter.set(Limits { concurrency: 2, ..Limits::default() });
        assert!(second.now_or_never().is_some());
    }

    #[tokio::test(start_paused = true)]
    async fn requests_and_bytes_keep_to_their_rates() {
        let limiter = Limiter::new(Limits {
            requests_per_second: Some(10.0),
            bytes_per_second: Some(1000),
            ..Limits::of(Some(4))
        });
        let start = Instant::now();
        for _ in 0..101 {
            limiter.admit().await;
        }
        assert_eq!(start.elapsed().as_secs(), 10);
        for _ in 0..3 {
            limiter.pace(10_000).await;
        }
        assert_eq!(start.elapsed().as_secs_f64().round(), 30.0);
    }

    #[tokio::test(start_paused = true)]
    async fn concurrency_halves_once_for_a_burst_of_throttling_and_recovers() {
        let limiter = Limiter::new(Limits::default());
        (0..20).for_each(|_| limiter.back_off());
        assert_eq!(limiter.concurrency(), 16);
        for _ in 0..10 {
            tokio::time::advance(BACK_OFF_GAP).await;
            limiter.back_off();
        }
        assert_eq!(limiter.concurrency(), 1);
        (0..600).for_each(|_| limiter.recover("GetObject", BACK_OFF_GAP));
        assert_eq!(limiter.concurrency(), 32);
    }

    /// The concurrency after 20,000 requests to a store that is this far away, and works on so many at once.
    async fn level(limits: Limits, distance: u64, workers: usize) -> usize {
        let (limiter, store) = (Limiter::new(limits), tokio::sync::Semaphore::new(workers));
        let client = async |_| {
            for _ in 0..50 {
                let (_slot, sent) = (limiter.admit().await, Instant::now());
                tokio::time::sleep(Duration::from_millis(distance)).await;
                let _worker = store.acquire().await;
                tokio::time::sleep(Duration::from_millis(2)).await;
                limiter.recover("GetObject", sent.elapsed());
            }
        };
        futures::future::join_all((0..400).map(client)).await;
        limiter.concurrency()
    }

    #[tokio::test(start_paused = true)]
    async fn concurrency_rises_until_the_store_is_busy_and_never_past_a_limit() {
        assert_eq!(level(Limits::default(), 50, 100).await, 256);
        assert!((100..=160).contains(&level(Limits::default(), 48, 4).await));
        assert!((32..=50).contains(&level(Limits::default(), 0, 2).await));
        assert_eq!(level(Limits::of(Some(40)), 50, 100).await, 40);
        assert_eq!(level(Limits { bytes_per_second: Some(1), ..Limits::default() }, 50, 100).await, 32);
    }
}
