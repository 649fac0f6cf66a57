//! What the audit log and the archive say that rules have done to a key, and how to undo it.

use jiff::Timestamp;
use serde::Serialize;

use crate::cli::output::{self, table};
use crate::cli::pool::patiently;
use crate::core::history::History;
use crate::core::undo::{ArchivedCopy, Fate, Record, Timeline};
use crate::engine::deleter::{Deleter, Pool, Principal};
use crate::engine::safekeeping::{Places, Restorer};
use crate::store::{self, Bucket};

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Deed {
    time: Timestamp,
    act: String,
    /// False if the process ended, or the store failed, before the answer was recorded.
    confirmed: bool,
    resource: String,
    generation: i64,
    rule_id: String,
    version_id: Option<String>,
    is_marker: bool,
    size: u64,
    /// Only while the archive has it.
    copy: Option<ArchivedCopy>,
}

/// The deeds, oldest first, and the note on the way back.
pub async fn read(
    places: &Places,
    pool: &Pool,
    bucket: &Bucket,
    live: &History,
    policy: &str,
) -> store::Result<(Vec<Deed>, Option<String>)> {
    let mut records = patiently(|| places.records(&live.key, |key| key == live.key)).await?;
    let mut records = records.remove(&live.key).unwrap_or_default();
    let principal = &Principal::unrecorded();
    Restorer::new(Deleter { pool, bucket, principal }, places).await?.check_copies(&mut records).await?;
    let timeline = Timeline::new(live, &records);
    let command = format!("sluice restore {policy} --key='{}'", live.key.replace('\'', r"'\''"));
    let helps = |overwrite| !timeline.undo(|_| true, pool.capabilities().keeps_identity, overwrite).steps().is_empty();
    let is_lost = |record: &&Record| !record.only_hides() && !record.is_marker && !record.is_restorable();
    let note = match (helps(false), helps(true)) {
        (true, _) => Some(format!("To get it back: {command}")),
        (false, true) => Some(format!("To get it back over what a client has done since: {command} --overwrite")),
        _ => timeline.deeds().iter().any(is_lost).then(|| "The archive has no copy of what was deleted.".to_owned()),
    };
    let deed = |record: &Record| Deed {
        time: record.time,
        act: record.act.clone(),
        confirmed: record.fate() == Fate::Done,
        resource: record.resource.clone(),
        generation: record.generation,
        rule_id: record.rule_id.clone(),
        version_id: record.version_id.clone(),
        is_marker: record.is_marker,
        size: record.size,
        copy: record.copy.clone().filter(|_| record.is_restorable()),
    };
    Ok((timeline.deeds().into_iter().map(deed).collect(), note))
}

pub fn render(deeds: &[Deed]) -> String {
    let rows = deeds.iter().map(|deed| {
        let what = match (deed.act.as_str(), deed.is_marker, &deed.copy) {
            ("AddMarker", ..) => "hidden under a marker".to_owned(),
            (_, true, _) => "marker removed".to_owned(),
            (.., Some(copy)) => format!("deleted; archived as {}/{}", copy.bucket, copy.key),
            (.., None) => "deleted".to_owned(),
        };
        [
            deed.version_id.clone().unwrap_or_default(),
            format!("{:.0}", deed.time),
            output::bytes(deed.size),
            deed.rule_id.clone(),
            format!("{}, generation {}", deed.resource.rsplit('/').next().unwrap_or_default(), deed.generation),
            if deed.confirmed { what } else { format!("{what} (sent, and never confirmed)") },
        ]
    });
    table(["ID", "WENT", "SIZE", "RULE", "POLICY", "WHAT HAPPENED"], rows)
}
