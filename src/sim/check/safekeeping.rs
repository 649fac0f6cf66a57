//! An entry that a rule removes has its record in the audit log, and a version its bytes in the archive, at that moment.

use super::{Promise, Violation, name};
use crate::core::undo::Record;
use crate::sim::world::{REPORTS, World};
use crate::store::memory::Stored;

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
