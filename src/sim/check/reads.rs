//! Holds every key to what its clients were last told: promise 3. A client reads a key after each change that it makes.
//!
//! The clients' bucket is the source until the source's tag says cutover, and the target from then on.

use super::ending::{is_given_up, is_hidden};
use super::{Cause, Checker, Promise, Violation, number, same};
use crate::api::decommission::FindingName;
use crate::sim::scenario::HIDING_KEY;
use crate::sim::world::{Side, World};
use crate::store::memory::{Effect, Mutation, Stored};

/// What a GET gives: a write's number, or `None` for 404.
pub type Read = Option<u64>;

pub fn read(entries: &[Stored]) -> Read {
    entries.last().and_then(number)
}

fn show(read: Read) -> String {
    read.map_or("404".into(), |number| format!("v{number}"))
}

#[derive(Default)]
pub struct Told {
    pub read: Read,
    /// What the key read before each write that came after the writers were told to stop. Cutover may miss those.
    earlier: Vec<Read>,
    /// What the move last left the target reading.
    handed_over: Read,
}

impl Checker {
    pub(super) fn clients_side(&self) -> Side {
        if self.cutover.is_some() { Side::Target } else { Side::Source }
    }

    pub(super) fn told(&self, key: &str) -> Read {
        self.told.get(key).and_then(|told| told.read)
    }

    /// Whether what this history of the target reads is a client's doing.
    pub(super) fn is_clients_doing(&self, key: &str, entries: &[Stored]) -> bool {
        read(entries) != self.told.get(key).and_then(|told| told.handed_over)
            || entries.last().is_some_and(|top| self.theirs.iter().any(|theirs| same(theirs, top)))
    }

    /// Sluice has changed what the key reads, and was allowed to.
    pub(super) fn accept_read(&mut self, key: &str, by_move: bool) {
        let now = read(self.entries(self.clients_side(), key));
        let told = self.told.entry(key.to_owned()).or_default();
        told.read = now;
        if by_move {
            told.handed_over = now;
        }
    }
}

pub(super) fn on_clients_change(checker: &mut Checker, side: Side, mutation: &Mutation) {
    let Mutation { key, effect, stored, .. } = mutation;
    if side != checker.clients_side() || *effect == Effect::Edited {
        return;
    }
    let (now, on_time) = (read(checker.entries(side, key)), checker.clients == Some(side));
    // Removing an old version says nothing of what the key should read.
    let moments = checker.since(side, key, 0);
    let was_top = || moments.iter().rev().nth(1).and_then(|it| it.entries.last()).is_some_and(|top| same(top, stored));
    let was_read = number(stored).is_some_and(|written| checker.told(key) == Some(written));
    let removes_old = *effect == Effect::Removed && !was_top() && !was_read;
    if *effect == Effect::Removed {
        checker.uncovered.insert(key.clone());
    }
    if removes_old {
        return;
    }
    let told = checker.told.entry(key.clone()).or_default();
    match on_time {
        true => told.earlier.clear(),
        false => told.earlier.push(told.read),
    }
    told.read = now;
    if checker.person_acts {
        told.handed_over = now;
    }
}

/// Clients now read the target, and must find there what they left on the source.
pub(super) fn hand_over(world: &World, checker: &mut Checker, key: &str) -> Result<(), Violation> {
    let entries = checker.entries(Side::Target, key);
    let found = read(entries);
    let put_there = entries.last().is_some_and(|top| checker.theirs.iter().any(|theirs| same(theirs, top)));
    let is_mirrors = entries.last().is_some_and(|top| checker.mirrored.iter().any(|it| same(it, top)));
    let was_gone = checker.told.get(key).is_some_and(|told| told.earlier.contains(&None));
    let only_mirrored = checker.has(key, Cause::Mirror)
        && (checker.entries(Side::Source, key).is_empty()
            || (is_mirrors && was_gone && checker.has(key, Cause::Straggler)));
    let is_under_quarantine = is_hidden(world, Side::Source, key) && checker.has(HIDING_KEY, Cause::Quarantine);
    let left_behind = checker.has(key, Cause::Quarantine) || is_under_quarantine || is_given_up(world, key);
    let is_accepted = |finding| world.accepted.lock().contains(&finding);
    let stays_unseen = is_hidden(world, Side::Target, key)
        && (is_accepted(FindingName::UnlistableOnTarget) || is_accepted(FindingName::UnlistableKeys));
    let is_owed = checker.overtaken.iter().any(|it| it.key == key);
    let excused = is_owed || put_there || only_mirrored || left_behind || checker.has(key, Cause::Window);
    let excused = excused || (stays_unseen && checker.entries(Side::Source, key).is_empty());
    let told = checker.told.entry(key.to_owned()).or_default();
    let wanted = std::mem::replace(&mut told.read, found);
    told.handed_over = found;
    if found == wanted || told.earlier.contains(&found) || excused {
        return Ok(());
    }
    let what = format!("at cutover {key} reads {} on the target, and clients left it as {}", show(found), show(wanted));
    Err(Promise::ReadsDoNotChange.broken(what))
}

pub(super) fn all_read_as_told(world: &World) -> Result<(), Violation> {
    let checker = world.checker.lock();
    for (key, told) in &checker.told {
        let found = read(checker.entries(checker.clients_side(), key));
        if found != told.read {
            let what = format!("{key} ends as {}, and a client last read {}", show(found), show(told.read));
            return Err(Promise::ReadsDoNotChange.broken(what));
        }
    }
    Ok(())
}
