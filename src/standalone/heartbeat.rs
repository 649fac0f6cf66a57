//! Takes a set of source buckets for this process, and keeps them for as long as its heartbeat is written in time.
//!
//! A process writes its heartbeat and then lists the others. So of two that start together, at least one sees the
//! other, and withdraws.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

use jiff::Timestamp;
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::task::AbortOnDropHandle;

use crate::cancel::Cancellation;
use crate::core::routing::heartbeat::{Heartbeat, TAKEOVER};
use crate::engine::routing::Book;
use crate::store::{self, StoreError};

const BEAT_GAP: Duration = Duration::from_secs(2);
/// A process stops sending this long after its last heartbeat, which leaves room for stores' clocks to differ.
const HOLDS_FOR: Duration = Duration::from_secs(10);
const LOOK_GAP: Duration = Duration::from_millis(500);

#[derive(Debug, thiserror::Error)]
pub enum Refusal {
    #[error("another `sluice move` is running on these buckets, as {0:?}")]
    Taken(String),
    #[error("cannot keep a heartbeat in the source: {0}")]
    Store(#[from] StoreError),
}

pub struct Lease {
    /// It fires once the heartbeat is overdue.
    pub held: Cancellation,
    /// The last process did not end in order, so its writes may still land.
    pub was_taken_over: bool,
    book: Book,
    own: Heartbeat,
    beating: AbortOnDropHandle<()>,
}

impl Lease {
    /// `seat` is the state folder's. There must be at least one bucket.
    pub async fn acquire(book: &Book, seat: &str, buckets: &[String]) -> Result<Self, Refusal> {
        let name = format!("process {} on {}", std::process::id(), gethostname::gethostname().to_string_lossy());
        loop {
            let ended = wait_for_silence(book, seat, buckets).await?;
            let uuid = uuid::Uuid::new_v4();
            let (id, seat, time) = (uuid.simple().to_string(), seat.to_owned(), Timestamp::UNIX_EPOCH);
            let mut own = Heartbeat { id: id.clone(), name: name.clone(), seat, buckets: buckets.to_vec(), time };
            let (deadline, watched) = watch::channel(beat(book, &mut own).await? + HOLDS_FOR);
            let is_alone = |other: &Heartbeat| other.id == id || ended.iter().any(|it| it.id == other.id);
            if !book.heartbeats(buckets).await?.iter().all(is_alone) {
                book.forget_heartbeat(&id).await?;
                sleep(LOOK_GAP * u32::from(uuid.as_bytes()[0]) / 128).await;
                continue;
            }
            // Only now, since whoever gets the buckets must learn that their last process has died.
            let was_taken_over = !ended.is_empty();
            for mut other in ended {
                other.buckets.retain(|name| !buckets.contains(name));
                end(book, other).await?;
            }
            let held = Cancellation::with_deadline(watched);
            let beating =
                AbortOnDropHandle::new(tokio::spawn(keep_beating(book.clone(), own.clone(), deadline, held.clone())));
            return Ok(Self { held, was_taken_over, book: book.clone(), own, beating });
        }
    }

    /// The buckets where the last process's writes may still land.
    pub fn warned_of(&self) -> Vec<String> {
        self.own.buckets.iter().filter(|_| self.was_taken_over).cloned().collect()
    }

    /// For when every task has ended. The heartbeat stays, as a warning to the next process, for the buckets where a
    /// write may still land; and for all of them if it has lapsed.
    pub async fn release(self, in_doubt: Vec<String>) {
        if self.held.check().is_ok() {
            self.held.cancel();
            drop(timeout(HOLDS_FOR, self.beating).await);
            drop(timeout(BEAT_GAP, end(&self.book, Heartbeat { buckets: in_doubt, ..self.own })).await);
        }
    }
}

/// Nobody waits for it any more, and whoever takes one of its buckets allows for writes that are on their way.
async fn end(book: &Book, heartbeat: Heartbeat) -> store::Result<()> {
    match heartbeat.buckets.is_empty() {
        true => book.forget_heartbeat(&heartbeat.id).await,
        false => book.beat(&Heartbeat { time: Timestamp::UNIX_EPOCH, ..heartbeat }).await,
    }
}

/// Returns once every heartbeat on these buckets has ended. Fails as soon as one is seen to go on.
async fn wait_for_silence(book: &Book, seat: &str, buckets: &[String]) -> Result<Vec<Heartbeat>, Refusal> {
    let mut first_seen = BTreeMap::new();
    loop {
        let now = book.store.now(&buckets[0]).await?;
        let (others, mut are_silent) = (book.heartbeats(buckets).await?, true);
        for other in others.iter().filter(|other| other.seat != seat && other.is_live(now)) {
            let (time, since) = *first_seen.entry(other.id.clone()).or_insert((other.time, Instant::now()));
            if time != other.time {
                return Err(Refusal::Taken(other.name.clone()));
            }
            // It may be dated in the future.
            are_silent &= since.elapsed() > TAKEOVER.unsigned_abs();
        }
        if are_silent {
            return Ok(others);
        }
        sleep(LOOK_GAP).await;
    }
}

/// Gives a time at which it had not yet been written.
async fn beat(book: &Book, own: &mut Heartbeat) -> store::Result<Instant> {
    let asked = Instant::now();
    own.time = book.store.now(&own.buckets[0]).await?;
    book.beat(own).await.map(|()| asked)
}

async fn keep_beating(book: Book, mut own: Heartbeat, deadline: watch::Sender<Instant>, held: Cancellation) {
    let mut written = SystemTime::now();
    while held.sleep(BEAT_GAP).await.is_ok() {
        // The other clock stands still while the machine sleeps.
        if written.elapsed().is_ok_and(|gap| gap > HOLDS_FOR) {
            return held.cancel();
        }
        if let Ok(Ok(asked)) = timeout(2 * BEAT_GAP, beat(&book, &mut own)).await
            && held.check().is_ok()
        {
            written = SystemTime::now();
            deadline.send_replace(asked + HOLDS_FOR);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::api::Flavor;
    use crate::engine::deleter::Pool;
    use crate::store::ErrorKind;
    use crate::store::memory::{Fault, Memory, Op, Phase};

    async fn acquire(store: &Memory, seat: &str, buckets: &[&str]) -> Result<Lease, Refusal> {
        let buckets: Vec<_> = buckets.iter().map(ToString::to_string).collect();
        Lease::acquire(&Book::of_source(Pool::new(store.store_for(seat)), None), seat, &buckets).await
    }

    #[tokio::test(start_paused = true)]
    async fn of_two_that_start_together_one_goes_on() {
        for delay in 0..40 {
            let store = Memory::new("old", Flavor::MinIO);
            store.set_hook(move |call| match call.phase {
                Phase::Before => Fault::Delay(Duration::from_millis(if call.actor == "a" { 10 } else { delay })),
                Phase::After => Fault::None,
            });
            let (one, other) = tokio::join!(acquire(&store, "a", &["x", "y"]), acquire(&store, "b", &["y", "z"]));
            assert_ne!(one.is_ok(), other.is_ok(), "{delay}");
            assert!(acquire(&store, "c", &["apart"]).await.is_ok());
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_process_that_cannot_write_stops_before_another_takes_over() {
        let store = Memory::new("old", Flavor::MinIO);
        let first = acquire(&store, "a", &["x"]).await.unwrap();
        sleep(Duration::from_secs(61)).await;
        assert!(first.held.check().is_ok() && !first.was_taken_over);
        store.set_hook(|call| match (call.actor, call.op) {
            ("a", Op::WriteDocument) => Fault::Fail(ErrorKind::Unreachable),
            _ => Fault::None,
        });
        let began = Instant::now();
        let second = acquire(&store, "b", &["x"]).await.unwrap();
        assert!(first.held.check().is_err() && second.was_taken_over);
        assert!((12..16).contains(&began.elapsed().as_secs()), "{:?}", began.elapsed());
    }

    #[tokio::test(start_paused = true)]
    async fn nobody_waits_after_a_release_or_with_the_dead_processs_own_folder() {
        let (store, began) = (Memory::new("old", Flavor::MinIO), Instant::now());
        drop(acquire(&store, "a", &["x", "y"]).await.unwrap());
        // Each is the folder, the bucket, whether a write may be on its way, and whether one still is at the end.
        let runs = [("a", "x", true, true), ("b", "x", true, false), ("a", "x", false, false), ("b", "y", true, false)];
        for (seat, bucket, is_warned, is_in_doubt) in runs {
            let lease = acquire(&store, seat, &[bucket]).await.unwrap();
            assert_eq!(lease.was_taken_over, is_warned, "{seat} {bucket}");
            lease.release(Vec::from_iter(is_in_doubt.then(|| bucket.to_owned()))).await;
        }
        assert!(began.elapsed() < Duration::from_secs(1));
    }
}
