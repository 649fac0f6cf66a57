//! One operator process: it holds Leases and keeps their jobs running as the controller does, and can crash or be paused.

use std::panic::AssertUnwindSafe;
use std::pin::pin;
use std::sync::Arc;
use std::task::{Poll, Waker};
use std::time::Duration;

use futures::FutureExt;
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::task::{AbortHandle, JoinHandle};
use tokio::time::{Instant, sleep, timeout_at};

use super::check::{self, Promise};
use super::cluster::Lease;
use super::faults::ask_api;
use super::jobs::{self, Order, Shift};
use super::world::{Side, World, note};
use crate::cancel::Cancellation;
use crate::engine::in_doubt::InDoubtWrites;

const LEASE_TIME: Duration = Duration::from_secs(15);
/// A holder stops this long after it sent its last successful renewal.
const TRUSTED_TIME: Duration = Duration::from_secs(10);
const RENEW_GAP: Duration = Duration::from_secs(4);
const SETTLE_TIME: Duration = Duration::from_secs(30);

pub struct Replica {
    pub world: Arc<World>,
    pub id: u64,
    /// Set by SIGTERM.
    leaving: Cancellation,
    threads: Mutex<Threads>,
}

#[derive(Default)]
struct Threads {
    all: Vec<AbortHandle>,
    paused: bool,
    asleep: Vec<Waker>,
}

impl Replica {
    pub fn start(world: &Arc<World>) -> Arc<Self> {
        let replica = Arc::new(Self {
            world: world.clone(),
            id: world.serial(),
            leaving: Cancellation::default(),
            threads: Mutex::default(),
        });
        note!(world, "replica r{} starts", replica.id);
        for side in [Side::Source].into_iter().chain(world.scenario.target_policy.then_some(Side::Target)) {
            replica.spawn(replica.clone().contend(side));
        }
        replica
    }

    pub fn crash(&self) {
        self.threads.lock().all.drain(..).for_each(|thread| thread.abort());
    }

    pub fn terminate(&self) {
        self.leaving.cancel();
    }

    /// As SIGSTOP does. It takes hold once the stores have the writes that are on their way.
    pub fn pause(self: &Arc<Self>, time: Duration) {
        self.threads.lock().paused = true;
        let replica = self.clone();
        tokio::spawn(async move {
            sleep(time).await;
            note!(replica.world, "replica r{} wakes", replica.id);
            let mut threads = replica.threads.lock();
            threads.paused = false;
            threads.asleep.drain(..).for_each(Waker::wake);
        });
    }

    fn spawn(self: &Arc<Self>, work: impl Future<Output = ()> + Send + 'static) -> JoinHandle<()> {
        let (replica, mut work) = (self.clone(), AssertUnwindSafe(Box::pin(work)).catch_unwind());
        let handle = tokio::spawn(std::future::poll_fn(move |context| {
            if replica.threads.lock().paused && !replica.world.faults.lock().is_writing(replica.id) {
                replica.threads.lock().asleep.push(context.waker().clone());
                return Poll::Pending;
            }
            work.poll_unpin(context).map(|outcome| {
                if outcome.is_err() {
                    replica.world.fail(Promise::Finishes.broken("a task panicked"));
                }
            })
        }));
        self.threads.lock().all.push(handle.abort_handle());
        handle
    }

    async fn contend(self: Arc<Self>, side: Side) {
        let world = &self.world;
        while self.leaving.check().is_ok() {
            let changed = world.cluster_changed.notified();
            let seen = world.cluster.lock().leases[side as usize];
            if let Lease::Held { until, .. } = seen
                && until > Instant::now()
            {
                drop(self.leaving.race(timeout_at(until, changed)).await);
                continue;
            }
            let sent = Instant::now();
            if self.write_lease(side, |lease| lease == seen, None).await {
                note!(world, "replica r{} takes the {side:?} Lease, which was {}", self.id, describe(seen));
                self.hold(side, sent, seen != Lease::Free).await;
            }
        }
    }

    /// Writes `parting`, or else this replica's name, if the Lease is as `expected`.
    async fn write_lease(&self, side: Side, expected: impl Fn(Lease) -> bool, parting: Option<Lease>) -> bool {
        let write = || {
            let lease = &mut self.world.cluster.lock().leases[side as usize];
            let ours = Lease::Held { by: self.id, until: Instant::now() + LEASE_TIME };
            expected(*lease).then(|| *lease = parting.unwrap_or(ours)).is_some()
        };
        ask_api(&self.world, write).await.unwrap_or(false)
    }

    async fn hold(self: &Arc<Self>, side: Side, claimed: Instant, took_over: bool) {
        let (renewals, deadline) = watch::channel(claimed + TRUSTED_TIME);
        let lease = Cancellation::with_deadline(deadline);
        let in_doubt = InDoubtWrites::default();
        if took_over {
            in_doubt.mark();
        }
        let shift = Shift { replica: self.clone(), side, lease: lease.clone(), bucket_lock: Arc::default(), in_doubt };
        let is_ours = |lease| matches!(lease, Lease::Held { by, .. } if by == self.id);
        let renew = async {
            let mut gap = RENEW_GAP;
            loop {
                sleep(gap).await;
                let sent = Instant::now();
                let renewed = lease.check().is_ok() && self.write_lease(side, is_ours, None).await;
                if renewed && lease.check().is_ok() {
                    renewals.send_replace(sent + TRUSTED_TIME);
                }
                gap = if renewed { RENEW_GAP } else { Duration::from_secs(1) };
            }
        };
        let _ends_with_the_process = SetOnDrop(lease.clone());
        tokio::select! {
            biased;
            () = self.work(&shift) => {}
            () = renew => {}
        }
        if lease.check().is_ok() {
            let settled = !shift.in_doubt.within(SETTLE_TIME);
            self.write_lease(side, is_ours, Some(if settled { Lease::Free } else { Lease::InDoubtWrites })).await;
            self.world.cluster_changed.notify_waiters();
        } else {
            note!(self.world, "replica r{} has lost the {side:?} Lease", self.id);
            self.world.count("Leases lost");
            check::on_interruption(&self.world);
        }
    }

    /// Nothing starts, and so no status shows a new generation, until every outdated job has ended.
    async fn work(self: &Arc<Self>, shift: &Shift) {
        let world = &self.world;
        let mut running: Vec<(Order, Cancellation, JoinHandle<()>)> = Vec::new();
        loop {
            let mut changed = pin!(world.cluster_changed.notified());
            changed.as_mut().enable();
            let ending = self.leaving.check().and(shift.lease.check()).is_err();
            let agenda = if ending { Vec::new() } else { jobs::agenda(&world.cluster.lock(), shift.side) };
            let stale: Vec<_> = running.extract_if(.., |(order, ..)| !agenda.contains(order)).collect();
            stale.iter().for_each(|(_, cancel, _)| cancel.cancel());
            if !stale.is_empty() {
                futures::future::join_all(stale.into_iter().map(|(.., handle)| handle)).await;
                continue;
            }
            if ending {
                return;
            }
            for order in agenda {
                if running.iter().all(|(started, ..)| *started != order) {
                    let cancel = shift.lease.child();
                    let handle = self.spawn(jobs::supervise(order.clone(), shift.clone(), cancel.clone()));
                    running.push((order, cancel, handle));
                }
            }
            let cache_catches_up = async {
                changed.await;
                sleep(world.dice.millis(1..=world.scenario.weather.cache_lag)).await;
            };
            let _ = self.leaving.race(shift.lease.race(cache_catches_up)).await;
        }
    }
}

/// A crash must also end whatever a task has spawned.
struct SetOnDrop(Cancellation);

impl Drop for SetOnDrop {
    fn drop(&mut self) {
        self.0.cancel();
    }
}

fn describe(lease: Lease) -> String {
    match lease {
        Lease::Held { by, .. } => format!("r{by}'s"),
        other => format!("{other:?}"),
    }
}
