//! Clients, and what a replica does with their requests, less the HTTP.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use tokio::time::{Instant, sleep, timeout};

use super::replica::Replica;
use super::{BUCKET, World};
use crate::api::switch::Side;
use crate::core::routing::protocol::{Change, Completion, Verdict};
use crate::gateway::switchboard::{Effect, Ending, Need};
use crate::sim::check::Promise;

pub const KEYS: [&str; 5] = ["a", "b", "c", "d/e", "f"];
const NEED: Need<'static> = Need { bucket: BUCKET, copies_from: None, side: None };

pub async fn call_on(world: Arc<World>) {
    let mut rush = world.rush.subscribe();
    loop {
        if Instant::now() < *rush.borrow_and_update() {
            sleep(world.dice.millis(1..=160)).await;
        } else {
            drop(timeout(world.dice.millis(500..=12_000), rush.changed()).await);
        }
        let open: Vec<_> = world.replicas.lock().iter().filter(|replica| replica.is_open()).cloned().collect();
        let Some(replica) = world.dice.any(&open) else { continue };
        let (world, serving) = (world.clone(), replica.clone());
        let request = replica.requests.spawn(async move { serving.life.race(serve(&world, &serving)).await });
        drop(timeout(Duration::from_secs(1), request).await);
    }
}

async fn serve(world: &Arc<World>, replica: &Replica) {
    replica.step(Duration::ZERO).await;
    // Those that follow one another meet on a key.
    let key = world.dice.pick(&KEYS[..world.dice.pick(&[1, 2, KEYS.len()])]);
    match world.dice.below(40) {
        0..18 => read(world, replica, key).await,
        18..31 => write(world, replica, key, Act::Put).await,
        31..36 => write(world, replica, key, Act::Delete).await,
        36..39 if world.versioned => write(world, replica, key, Act::DestroyOldest).await,
        39 => upload(world, replica).await,
        _ => write(world, replica, key, Act::Put).await,
    }
}

async fn read(world: &World, replica: &Replica, key: &str) {
    let position = world.register.lock().position(key);
    let Ok(reading) = replica.board.read(NEED).await else { return world.count("reads refused") };
    replica.step(world.dice.millis(0..=10)).await;
    let value = world.store(reading.side).get(BUCKET, key).map(|stored| stored.body);
    if !world.register.lock().had(key, position, &value) {
        let what = format!("{} reads {value:?} for {key} on the {}, which is stale", replica.id, reading.side.name());
        world.break_promise(Promise::OneRegister, what);
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Act {
    Put,
    Delete,
    /// Unless it is what clients read.
    DestroyOldest,
}

pub fn fresh_value(world: &World) -> Bytes {
    format!("v{}", world.dice.below(1 << 40)).into()
}

pub fn apply(world: &World, side: Side, key: &str, act: Act) {
    let (store, value) = (world.store(side), (act == Act::Put).then(|| fresh_value(world)));
    match (act, &value, &store.entries(BUCKET, key)[..]) {
        (Act::DestroyOldest, _, [oldest, _, ..]) if !oldest.entry.is_marker() => {
            store.delete_version(BUCKET, key, &oldest.entry.id).expect("nothing is locked");
            return world.register.lock().destroy(key, &oldest.body);
        }
        (Act::DestroyOldest, ..) => return,
        (_, Some(value), _) => drop(store.write(BUCKET, key, value.clone())),
        (_, None, _) => store.delete(BUCKET, key).expect("nothing is locked"),
    }
    world.register.lock().set(key, value, world.versioned);
}

pub async fn write(world: &Arc<World>, replica: &Replica, key: &str, act: Act) {
    let mut need = NEED;
    if world.dice.percent(10) {
        // A slow body, which is tied to the side where it began.
        need.side = replica.board.write(NEED, &Effect::Nothing).await.ok().map(|first| first.side);
        replica.step(world.dice.millis(1..=3000)).await;
    }
    let change = if act == Act::DestroyOldest { Change::Destroyed } else { Change::Written };
    let Ok(writing) = replica.board.write(need, &Effect::Keys([(key.to_owned(), change)].into())).await else {
        return world.count("writes refused");
    };
    replica.step(Duration::ZERO).await;
    let is_lost = world.strikes(150, "fault: a client's write gets no answer");
    let (side, delay, store) = (writing.side, world.dice.millis(0..=if is_lost { 14_000 } else { 25 }), world.clone());
    let key = key.to_owned();
    // Once it is sent, it lands even if the replica dies.
    let landing = tokio::spawn(async move {
        sleep(delay).await;
        apply(&store, side, &key, act);
    });
    if !is_lost {
        drop(landing.await);
        replica.step(world.dice.millis(0..=5)).await;
        writing.end(Ending::Answered);
    }
}

/// Under a key of its own, since a version that is carried over counts from some moment before its answer.
async fn upload(world: &World, replica: &Replica) {
    let Ok(side) = replica.board.write(NEED, &Effect::Nothing).await.map(|first| first.side) else { return };
    replica.step(world.dice.millis(100..=6000)).await;
    let key = format!("upload-{}", world.dice.below(1 << 30));
    let effect = Effect::Keys([(key.clone(), Change::Written)].into());
    if let Ok(writing) = replica.board.write(Need { side: Some(side), ..NEED }, &effect).await {
        apply(world, side, &key, Act::Put);
        return writing.end(Ending::Answered);
    }
    let Ok(Some(ticket)) =
        replica.board.complete(BUCKET, side, Completion { key: key.clone(), ..Completion::default() })
    else {
        return;
    };
    if timeout(Duration::from_secs(15), ticket.verdict()).await != Ok(Verdict::Proceed) {
        return;
    }
    let value = fresh_value(world);
    ticket.made(world.store(side).write(BUCKET, &key, value.clone()).id);
    if let Verdict::Carried(_) = ticket.verdict().await {
        world.count("uploads carried over");
        if world.store(side.other()).get(BUCKET, &key).is_none_or(|stored| stored.body != value) {
            world.break_promise(Promise::OneRegister, format!("{key} is answered, and the clients' side lacks it"));
        }
        world.register.lock().set(&key, Some(value), world.versioned);
    }
}
