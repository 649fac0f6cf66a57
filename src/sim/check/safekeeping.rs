//! An entry that a rule removes has its record in the audit log, and a version its bytes in the archive, at that moment.
//! The archive is emptied no sooner than it should be, and a restore loses and covers nothing.

use jiff::SignedDuration;

use super::{Promise, Violation, name};
use crate::core::undo::{Addition, Record, Step, Timeline};
use crate::engine::deleter::{Deleter, Pool, Principal};
use crate::engine::safekeeping::{Places, Restorer};
use crate::sim::rules::Policy;
use crate::sim::scenario::MIDNIGHT;
use crate::sim::world::{BUCKET, REPORTS, Side, World};
use crate::store::memory::{Effect, Mutation, Stored};

pub const KEEP_FOR_MINUTES: i64 = 5;

pub fn on_archive_change(world: &World, Mutation { key, effect, stored, .. }: &Mutation) {
    // A copy that is written again replaces itself.
    if *effect != Effect::Removed || !world.scenario.archives() || world.reports.get(REPORTS, key).is_some() {
        return;
    }
    world.count("objects swept from the archive");
    let age = world.reports.time().duration_since(stored.entry.time);
    if !key.contains("/keep-") || age < SignedDuration::from_mins(KEEP_FOR_MINUTES) {
        world.fail(Promise::NothingIsDropped.broken(format!("{key} leaves the archive at the age of {age}")));
    }
}

/// Once all else has stopped, undoes whatever can be.
pub async fn restore_all(world: &World) -> Result<(), Violation> {
    let source = world.store(Side::Source);
    [source, &world.reports].into_iter().for_each(|store| store.clear_hooks());
    let spec = Policy::draw(&world.dice, Side::Source, MIDNIGHT).spec(&world.scenario);
    let (pool, principal) = (&Pool::new(source.store()), &Principal::unrecorded());
    let places = Places::new(&spec, pool, &[(REPORTS.to_owned(), Pool::new(world.reports.store()))].into());
    let bucket = &pool.bucket(BUCKET).await.unwrap();
    let restorer = Restorer::new(Deleter { pool, bucket, principal }, &places).await.unwrap();
    for (key, mut records) in places.records("", |_| true).await.unwrap() {
        restorer.check_copies(&mut records).await.unwrap();
        let (live, before) = (pool.history(bucket, &key).await.unwrap(), source.entries(BUCKET, &key));
        let plan = Timeline::new(&live, &records).undo(|_| true, pool.capabilities().keeps_identity, false);
        if live.doubt.is_some() || restorer.take(&live, &plan).await.is_err() {
            world.count("restores that a store refuses");
            continue;
        }
        let after = source.entries(BUCKET, &key);
        let mut wanted: Vec<_> = before.iter().filter(|it| !it.entry.is_marker()).map(|it| it.body.clone()).collect();
        let is_newest = |top: &&Stored| records.iter().all(|record| record.written < Some(top.entry.time));
        let current = before.last().filter(|top| !top.entry.is_marker()).filter(is_newest);
        for step in plan.steps() {
            world.count("steps of restores");
            if let Step::Add(Addition { copy: Some(copy), .. }) = step {
                wanted.push(world.reports.get(REPORTS, &copy.key).expect("the copy was just read").body);
            }
        }
        // A store keeps one version of a folder.
        let is_lost = !key.ends_with('/') && wanted.iter().any(|it| after.iter().all(|held| held.body != *it));
        if is_lost || current.is_some_and(|top| after.last().is_none_or(|now| now.entry.id != top.entry.id)) {
            return Err(
                Promise::ReadsDoNotChange.broken(format!("the restore of {key} loses or covers a version: {plan:?}"))
            );
        }
    }
    Ok(())
}

pub fn was_kept(world: &World, key: &str, stored: &Stored) -> Result<(), Violation> {
    let objects = world.reports.contents(REPORTS);
    let log = objects.iter().filter(|(name, _)| name.contains("/audit/") && !name.ends_with(".outcomes.jsonl"));
    let mut records = log.flat_map(|(_, entries)| {
        serde_json::Deserializer::from_slice(&entries[0].body).into_iter::<Record>().flatten()
    });
    let has_copy = |record: &Record| {
        let copy = record.copy.as_ref().and_then(|copy| objects.get(&copy.key));
        stored.entry.is_marker() || copy.is_some_and(|copy| copy[0].body == stored.body)
    };
    if records.any(|record| record.key == key && record.describes(&stored.entry) && has_copy(&record)) {
        world.count("entries archived and recorded");
        return Ok(());
    }
    Err(Promise::NothingIsDropped.broken(format!("{} of {key} goes with no copy or no record", name(stored))))
}
