//! A replica of the gateway, and the network between it and the move.

use std::sync::{Arc, Weak};
use std::time::Duration;

use async_trait::async_trait;
use jiff::Timestamp;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};
use tokio_util::task::TaskTracker;

use super::World;
use crate::api::switch::Side;
use crate::cancel::Cancellation;
use crate::core::routing::protocol::{Order, Report, Step};
use crate::core::routing::registration::Registration;
use crate::core::routing::{Address, SwitchState};
use crate::engine::deleter::Pool;
use crate::engine::routing::{Book, Dialer, Silence};
use crate::gateway::keeper::{Keeper, Stores};
use crate::gateway::switchboard::{Place, Switchboard};
use crate::store;

pub const HOLDS_ORDERED: &str = "holds ordered";

pub struct Replica {
    pub id: String,
    pub board: Arc<Switchboard>,
    /// Fires when the process ends.
    pub life: Cancellation,
    /// Fires when it takes no more requests.
    pub closing: Cancellation,
    pub requests: TaskTracker,
    paused_until: Mutex<Instant>,
    /// It serves clients, and the move cannot reach it.
    cut_off_until: Mutex<Instant>,
}

pub fn book(world: &World, side: Side, actor: &str, cancel: &Cancellation) -> Book {
    let store = Pool::new(world.store(side).store_for(actor)).until(cancel.clone());
    if side == Side::Source { Book::of_source(store, None) } else { Book::of_target(store, None, "test", "old") }
}

pub fn target() -> Address {
    Address { pool: "new".into(), endpoint: "new".into() }
}

struct Host(Arc<World>, Arc<Replica>);

#[async_trait]
impl Stores for Host {
    fn now(&self) -> Timestamp {
        self.0.store(Side::Source).time()
    }

    async fn book(&self, place: &Place) -> store::Result<Book> {
        Ok(book(&self.0, if place.is_some() { Side::Target } else { Side::Source }, &self.1.id, &self.1.life))
    }

    async fn possible_targets(&self, widely: bool) -> Vec<Address> {
        widely.then(target).into_iter().collect()
    }

    fn killed(&self) -> Vec<String> {
        Vec::new()
    }

    fn buried(&self, _: &str) {}
}

impl Replica {
    pub fn start(world: &Arc<World>) {
        let (board, life, closing, requests) = Default::default();
        let (id, [paused_until, cut_off_until]) =
            (format!("g{}", world.replicas.lock().len()), [(); 2].map(|()| Instant::now().into()));
        let replica = Arc::new(Self { id: id.clone(), board, life, closing, requests, paused_until, cut_off_until });
        world.note(|| format!("{id} starts"));
        world.replicas.lock().push(replica.clone());
        let registration = Registration { name: id.clone(), id, ..Registration::default() };
        let keeper = Keeper::new(replica.board.clone(), Arc::new(Host(world.clone(), replica.clone())), registration);
        tokio::spawn(async move {
            let drained = async {
                replica.closing.wait().await;
                replica.requests.close();
                replica.requests.wait().await;
            };
            let running = async {
                tokio::select! {
                    biased;
                    () = drained => {}
                    () = keeper.run() => {}
                }
                keeper.hand_over().await;
            };
            let _ = replica.life.race(running).await;
            replica.life.cancel();
        });
    }

    pub fn pause(&self) -> Duration {
        self.paused_until.lock().saturating_duration_since(Instant::now())
    }

    pub fn pause_for(&self, time: Duration) {
        *self.paused_until.lock() = Instant::now() + time;
    }

    pub fn cut_off_for(&self, time: Duration) {
        *self.cut_off_until.lock() = Instant::now() + time;
    }

    /// A step of its own, which takes this long unless it is paused.
    pub async fn step(&self, time: Duration) {
        sleep(time).await;
        while !self.pause().is_zero() {
            sleep(self.pause()).await;
        }
    }

    pub fn is_open(&self) -> bool {
        self.life.check().is_ok() && self.closing.check().is_ok()
    }
}

pub struct Network {
    pub world: Weak<World>,
    /// Nothing is sent once it has fired.
    pub process: Cancellation,
    /// Told of each order, so that faults can come in the middle of a switch.
    pub on_order: Arc<tokio::sync::Notify>,
}

#[async_trait]
impl Dialer for Network {
    async fn call(&self, registration: &Registration, order: &Order, patience: Duration) -> Result<Report, Silence> {
        let silent = || Silence::Unanswered("no answer".into());
        let world = self.world.upgrade().filter(|_| self.process.check().is_ok()).ok_or_else(silent)?;
        let replica = world.replicas.lock().iter().find(|it| it.id == registration.id).cloned().ok_or_else(silent)?;
        let is_switching = order.routing.state != SwitchState::Settled;
        if is_switching {
            world.note(|| {
                format!("to {}: {:?} {:?} {}", replica.id, order.step, order.routing.state, order.routing.revision)
            });
            world.hurry(Duration::from_millis(500));
            if matches!(order.step, Step::Hold(_)) {
                world.count(HOLDS_ORDERED);
            }
            if order.step != Step::Report || world.dice.percent(30) {
                self.on_order.notify_waiters();
            }
        }
        let rarity = if is_switching { 60 } else { 400 };
        let is_cut_off = Instant::now() < *replica.cut_off_until.lock();
        let delay = match world.strikes(rarity, "fault: an order is late") {
            true => world.dice.millis(100..=40_000),
            false => {
                let longest = world.dice.pick(&[3, 3, 80]);
                world.dice.millis(1..=longest)
            }
        };
        let (order, loses_reply) = (order.clone(), world.strikes(rarity, "fault: a report is lost"));
        // It arrives whether or not the move still waits.
        let delivery = tokio::spawn(async move {
            replica.step(delay).await;
            match replica
                .life
                .race(async { if is_cut_off { None } else { Some(replica.board.obey(&order).await) } })
                .await
            {
                Err(_) if !is_cut_off => Some(Err(Silence::Dead)),
                Ok(Some(report)) if !loses_reply => {
                    replica.step(Duration::from_millis(1)).await;
                    Some(Ok(report))
                }
                _ => None,
            }
        });
        let answer = async {
            match delivery.await {
                Ok(Some(answer)) => answer,
                _ => std::future::pending().await,
            }
        };
        tokio::time::timeout(patience, answer).await.unwrap_or_else(|_| Err(silent()))
    }
}
