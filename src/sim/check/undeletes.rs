//! Judges what expiry does about undeletes: its shields, and the versions that it puts back. Promise 3.

use std::time::Duration;

use tokio::time::Instant;

use super::reads::read;
use super::{Cause, Checker, Promise, Violation, body_of, name, number};
use crate::api::Flavor;
use crate::sim::world::{Side, World, note};
use crate::store::memory::{Effect, Mutation};

/// Expiry tries to put a version back for less than this, and no pause or outage lasts longer.
const MENDING_TIME: Duration = Duration::from_secs(45);

/// A version that a rule took just after a client had restored and read it.
pub struct Overtaken {
    pub key: String,
    pub number: u64,
    pub at: Instant,
    /// An audit line says that it could not be put back.
    pub reported: bool,
}

/// A shield may hide a version only until it is taken away again, which the last look at every key checks.
pub(super) fn on_shield(world: &World, checker: &mut Checker, side: Side, mutation: &Mutation) {
    match mutation.effect {
        Effect::Added => world.count("shields raised"),
        // An undelete that landed under the shield takes effect now.
        _ if side == checker.clients_side() && checker.told(&mutation.key).is_none() => {
            checker.accept_read(&mutation.key, false);
        }
        _ => {}
    }
}

pub(super) fn on_put_back(
    world: &World,
    checker: &mut Checker,
    side: Side,
    mutation: &Mutation,
) -> Result<(), Violation> {
    let Mutation { actor, key, stored, .. } = mutation;
    let broken =
        |what| Err(Promise::ReadsDoNotChange.broken(format!("{actor} puts back {} of {key} {what}", name(stored))));
    let written = number(stored).unwrap_or_default();
    if stored.body != body_of(key, written) || !checker.deleted.contains(&(key.clone(), written)) {
        return broken("although the key has lost no such bytes");
    }
    let entries = &checker.entries(side, key).to_vec();
    if entries.iter().filter(|it| number(it) == Some(written)).count() > 1 {
        let below = checker.entries(side, key).iter().rev().nth(1);
        let was_on_its_way = checker.actors[&**actor].sent.iter().any(|(until, on, at, request)| {
            let seen = || &checker.since(side, key, request.listed[side as usize])[0].entries;
            *until >= Instant::now() && (*on, at) == (side, key) && seen().iter().all(|it| number(it) != Some(written))
        });
        world.count(match world.flavor(side) {
            Flavor::Generic => "window: a write races a copy that takes no condition",
            _ if was_on_its_way && below.is_some_and(|it| it.entry.is_marker()) => {
                "window: a put-back arrives after the next delete"
            }
            _ => return broken("twice"),
        });
        checker.befall(key, Cause::Window);
    }
    let covered = entries.iter().rev().nth(1).filter(|_| read(entries) == Some(written));
    let is_newer = covered.and_then(number).is_some_and(|below| below > written);
    if is_newer && world.flavor(side) != Flavor::Generic {
        return broken("above a later write");
    }
    let owed = checker.overtaken.extract_if(.., |it| (&it.key, it.number) == (key, written)).count() > 0;
    let outcome = match (is_newer, owed) {
        (true, _) => "window: a write races a copy that takes no condition",
        (_, true) => "versions put back",
        _ => "versions put back for an undelete that came just too late",
    };
    checker.put_back.push((key.clone(), written));
    note!(world, "{outcome}");
    world.count(outcome);
    if side == checker.clients_side() {
        checker.accept_read(key, false);
    }
    Ok(())
}

/// A version that was held only in memory may stay lost if Sluice says so, or if it was stopped or cut off just then.
pub(super) fn none_is_lost(world: &World) -> Result<(), Violation> {
    let checker = &mut *world.checker.lock();
    for Overtaken { key, number, at, reported } in std::mem::take(&mut checker.overtaken) {
        let is_near = |time: &Instant| *time + MENDING_TIME >= at && *time <= at + MENDING_TIME;
        world.count(match reported {
            true => "window: an overtaken undelete is reported",
            false if checker.interruptions.iter().any(is_near) => "window: stopped while holding a copy",
            false => {
                let what = format!("v{number} of {key} is lost, which a client restored and read");
                return Err(Promise::ReadsDoNotChange.broken(what));
            }
        });
        checker.befall(&key, Cause::Window);
        checker.accept_read(&key, false);
    }
    Ok(())
}
