//! One JSON line for each irreversible act: before its request, and again after the answer.

use std::io::{Stdout, Write};

use jiff::Timestamp;
use parking_lot::Mutex;
use serde::Serialize;

pub use crate::core::migration::record::Source;

#[derive(Clone, Debug, Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Act<'a> {
    /// Such as `DeleteVersion`, `AddMarker`, `RemoveFromSource` or `Quarantine`.
    pub audit: &'static str,
    pub source: Source,
    /// `Kind/namespace/name` of the resource that asked for it.
    pub resource: &'a str,
    pub pool: &'a str,
    pub bucket: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub key: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub version_id: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub upload_id: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub size: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rule_id: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<&'a str>,
}

pub trait Audit: Send + Sync {
    /// After the store has answered.
    fn record(&self, act: &Act<'_>);

    /// Before the request is sent, so that a process that dies waiting for the answer has left a record.
    fn intend(&self, _acts: &[Act<'_>]) {}
}

/// Writes to standard output, or to a file.
pub struct Lines<W>(pub Mutex<W>);

pub fn stdout() -> Lines<Stdout> {
    Lines(std::io::stdout().into())
}

#[derive(Serialize)]
struct Line<'a> {
    time: Timestamp,
    #[serde(flatten)]
    fields: Act<'a>,
    /// On an `Intent` line, what is about to be done.
    #[serde(skip_serializing_if = "Option::is_none")]
    act: Option<&'static str>,
}

impl<W: Write + Send> Audit for Lines<W> {
    fn record(&self, act: &Act<'_>) {
        self.print([Line { time: Timestamp::now(), fields: act.clone(), act: None }]);
    }

    fn intend(&self, acts: &[Act<'_>]) {
        let time = Timestamp::now();
        self.print(acts.iter().map(|act| Line { time, fields: Act { audit: "Intent", ..*act }, act: Some(act.audit) }));
    }
}

impl<W: Write> Lines<W> {
    /// All the lines go in one write.
    fn print<'a>(&self, lines: impl IntoIterator<Item = Line<'a>>) {
        let write = || {
            let mut text = Vec::new();
            for line in lines {
                serde_json::to_writer(&mut text, &line)?;
                text.push(b'\n');
            }
            self.0.lock().write_all(&text)
        };
        if let Err(error) = write() {
            tracing::error!(%error, "cannot write an audit line");
        }
    }
}
