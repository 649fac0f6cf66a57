//! The buckets' users. They work on the source until Cutover is asked for and on the target once it shows,
//! apart from stragglers and intruders, who do not keep to that.

use std::time::Duration;

use bytes::Bytes;
use jiff::Timestamp;
use md5::{Digest, Md5};

use super::Sabotage;
use super::check::{self, Cause, body_of};
use super::rules::{FILTER_TAG, SPARE_TAG};
use super::scenario::FOLDER_KEY;
use super::world::{BUCKET, Side, World, note};
use crate::api::Flavor;
use crate::core::history::{Attributes, Retention, RetentionMode, Tags};
use crate::store::memory::Stored;

fn tags(world: &World) -> Tags {
    let chosen = [(FILTER_TAG, 45), (SPARE_TAG, 12)].into_iter().filter(|(_, chance)| world.dice.percent(*chance));
    chosen.map(|(name, _)| (name.to_owned(), "yes".to_owned())).collect()
}

fn retention(world: &World, from: Timestamp) -> Retention {
    let mode = world.dice.pick(&[RetentionMode::Governance, RetentionMode::Compliance]);
    Retention { mode, until: from + Duration::from_secs(world.dice.within(5..=200)) }
}

/// Every write has a number of its own, in its metadata, its type and its bytes.
fn put(world: &World, side: Side, key: &str, locks_from: Timestamp) {
    let (dice, store, number) = (&world.dice, world.store(side), world.serial());
    let locks = world.scenario.locks;
    let attributes = Attributes {
        metadata: [("number".to_owned(), number.to_string())].into_iter().collect(),
        headers: [("content-type".to_owned(), format!("text/{number}"))].into_iter().collect(),
        tags: tags(world),
        retention: (locks && dice.percent(25)).then(|| retention(world, locks_from)),
        legal_hold: locks && dice.percent(8),
        ..Attributes::default()
    };
    // SeaweedFS cannot hold a folder that has more than a type.
    let bare = Attributes { headers: attributes.headers.clone(), ..Attributes::default() };
    let attributes = if key == FOLDER_KEY { bare } else { attributes };
    let body = body_of(key, number);
    let shape = if body.is_empty() { 9 } else { dice.below(10) };
    let parts: Vec<Bytes> = if shape == 0 { vec![body.slice(..3), body.slice(3..)] } else { vec![body.clone()] };
    let Ok(entry) = store.write_with(BUCKET, key, &parts, attributes) else { return };
    // Only an upload of one part is small enough to be copied as an upload.
    if shape == 1 || shape == 2 {
        store.tamper(BUCKET, key, &entry.id, |stored| {
            stored.entry.etag = format!("{}-1", hex::encode(Md5::digest(Md5::digest(&body))));
            stored.part_sizes = vec![entry.size];
        });
    }
    if side == Side::Source && world.scenario.tiered && !body.is_empty() && dice.percent(40) {
        store.transition(BUCKET, key, &entry.id, "COLD");
    }
}

pub fn write_the_past(world: &World, first: bool, start: Timestamp) {
    let (dice, source) = (&world.dice, world.store(Side::Source));
    let key = dice.pick(&world.scenario.keys);
    match dice.below(10) {
        0 | 1 if first => put(world, Side::Source, FOLDER_KEY, start),
        0 | 1 if !source.entries(BUCKET, key).is_empty() => drop(source.delete(BUCKET, key)),
        2 => start_upload(world, key),
        3..=6 if world.scenario.restores => {
            put(world, Side::Source, key, start);
            source.set_time(source.time() + dice.millis(0..=3));
            drop(source.delete(BUCKET, key));
        }
        _ => put(world, Side::Source, key, start),
    }
}

fn start_upload(world: &World, key: &'static str) {
    if world.checker.lock().uploaded.insert(key) {
        note!(world, "client begins an upload of {key}");
        world.store(Side::Source).start_upload(BUCKET, key);
    }
}

/// Takes away one entry by its id.
pub fn remove(world: &World, side: Side, key: &str, id: &str) {
    let store = world.store(side);
    let kept = store.entries(BUCKET, key).into_iter().rfind(|stored| stored.entry.id != id);
    if store.delete_version(BUCKET, key, id).is_ok()
        && world.flavor(side) == Flavor::SeaweedFS
        && store.get(BUCKET, key) != kept.filter(|top| !top.entry.is_marker())
    {
        check::disturb(world, key, Cause::Confused(side));
    }
}

/// Removes the marker on top, if there is one and this bucket is the clients'.
pub fn undelete(world: &World, side: Side, key: &str) {
    let is_theirs = world.checker.lock().clients == Some(side);
    let top = is_theirs.then(|| world.store(side).entries(BUCKET, key).pop()).flatten();
    if let Some(marker) = top.filter(|top| top.entry.is_marker()) {
        world.count("client undeletes");
        remove(world, side, key, &marker.entry.id);
    }
}

fn retag(world: &World, side: Side, key: &str, id: &str) {
    let tags = tags(world);
    let _ = world.store(side).edit(BUCKET, key, id, |attributes| attributes.tags = tags);
}

fn lock(world: &World, side: Side, key: &str, id: &str) {
    let (longer, hold) = (retention(world, world.store(side).time()), world.dice.percent(30));
    let _ = world.store(side).edit(BUCKET, key, id, |attributes| match attributes.retention {
        _ if hold => attributes.legal_hold ^= true,
        Some(held) => attributes.retention = Some(Retention { until: held.until.max(longer.until), ..held }),
        None => attributes.retention = Some(longer),
    });
}

/// Writes to the target under a version's headers, metadata and tags, and so under its stamp.
fn write_like(world: &World, key: &str, model: &Stored, body: Bytes) {
    let Some(attributes) = model.entry.attributes.as_deref() else { return };
    world.count("client writes with a copy's metadata");
    let attributes = Attributes { retention: None, legal_hold: false, ..attributes.clone() };
    let target = world.store(Side::Target);
    if let Ok(entry) = target.write_with(BUCKET, key, &[body], attributes)
        && Sabotage::ReuseTheEtag.is_on()
    {
        target.tamper(BUCKET, key, &entry.id, |stored| stored.entry.etag.clone_from(&model.entry.etag));
    }
}

/// A request that the store refuses changes nothing, and the client lets it go.
fn act(world: &World, side: Side, key: &'static str) {
    let (dice, store) = (&world.dice, world.store(side));
    if !store.has_bucket(BUCKET) {
        return;
    }
    world.count("client requests");
    let entries = store.entries(BUCKET, key);
    let (Some(chosen), Some(top)) = (dice.any(&entries), entries.last()) else {
        return put(world, side, key, store.time());
    };
    if top.entry.is_marker() && dice.percent(35) {
        return undelete(world, side, key);
    }
    match dice.below(if side == Side::Target { 16 } else { 12 }) {
        _ if side == Side::Target && Sabotage::ReuseTheEtag.is_on() => {
            let same_size = (0..3).map(|_| body_of(key, world.serial())).find(|body| body.len() == top.body.len());
            same_size.into_iter().for_each(|body| write_like(world, key, top, body));
        }
        0 | 1 | 8 => drop(store.delete(BUCKET, key)),
        2 | 3 => remove(world, side, key, &chosen.entry.id),
        4 | 5 => retag(world, side, key, &chosen.entry.id),
        6 if world.scenario.locks => lock(world, side, key, &chosen.entry.id),
        7 if side == Side::Source && world.checker.lock().clients == Some(side) => start_upload(world, key),
        12 | 13 => write_like(world, key, top, body_of(key, world.serial())),
        // If-Match cannot tell the same bytes apart, so CopyObject keeps out of a policy's way.
        14 | 15 if !world.scenario.target_policy && !chosen.entry.is_marker() => {
            let to = if dice.percent(50) { key } else { dice.pick(&world.scenario.keys) };
            write_like(world, to, &chosen, chosen.body.clone());
        }
        _ => put(world, side, key, store.time()),
    }
}

/// A request to whichever bucket is the clients' now.
pub fn work(world: &World) {
    let side = world.checker.lock().clients;
    if let Some(side) = side {
        act(world, side, world.dice.pick(&world.scenario.keys));
    }
}

/// A request for the very key that Sluice is working on.
pub fn race(world: &World, side: Side, key: &str) {
    let Some(&key) = world.scenario.keys.iter().find(|known| **known == key) else { return };
    let clients = world.checker.lock().clients;
    match clients {
        _ if clients != Some(Side::Source) && side == Side::Source && world.dice.percent(25) => straggle(world, key),
        Some(side) => act(world, side, key),
        None => return,
    }
    world.count("fault: racing client");
}

/// A client that goes on changing the source after it was told to stop.
pub fn straggle(world: &World, key: &'static str) {
    if world.checker.lock().clients == Some(Side::Source) || world.checker.lock().source_is_off {
        return;
    }
    check::disturb(world, key, Cause::Straggler);
    let (dice, source) = (&world.dice, world.store(Side::Source));
    let (chosen, now) = (dice.any(&source.entries(BUCKET, key)).map(|stored| stored.entry.id), source.time());
    match (dice.below(10), chosen) {
        (0 | 1, _) => drop(source.delete(BUCKET, key)),
        (2 | 3, Some(id)) => retag(world, Side::Source, key, &id),
        (4 | 5, Some(id)) if world.scenario.locks => lock(world, Side::Source, key, &id),
        // MinIO takes a write's time from the writer, as replication and mirror tools give it.
        (6 | 7, _) if world.flavor(Side::Source) == Flavor::MinIO => {
            source.set_time(now - dice.millis(1..=dice.pick(&[100_000, 600_000_000])));
            world.checker.lock().backdating = true;
            put(world, Side::Source, key, now);
            world.checker.lock().backdating = false;
            source.set_time(now);
        }
        _ => put(world, Side::Source, key, now),
    }
}

/// Copies most current objects to the target as `mc mirror` does: bytes, headers and metadata, with no stamp.
pub fn mirror(world: &World) {
    let source = world.store(Side::Source);
    for key in world.scenario.keys.iter().filter(|_| world.dice.percent(80)) {
        let Some(Stored { entry, body, .. }) = source.get(BUCKET, key) else { continue };
        let Attributes { headers, metadata, .. } = entry.attributes.as_deref().cloned().unwrap_or_default();
        check::disturb(world, key, Cause::Mirror);
        let attributes = Attributes { headers, metadata, ..Attributes::default() };
        let _ = world.store(Side::Target).write_with(BUCKET, key, &[body], attributes);
    }
}

/// Someone who writes to the target before it is the clients'.
pub fn intrude(world: &World, key: &'static str) {
    let target = world.store(Side::Target);
    if target.has_bucket(BUCKET) && world.checker.lock().clients != Some(Side::Target) {
        check::disturb(world, key, Cause::Intruder);
        put(world, Side::Target, key, target.time());
    }
}
