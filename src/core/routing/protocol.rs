//! A move's order to one replica of the gateway about one bucket, and the replica's report.
//!
//! An order can come late or twice. Each carries the route that it belongs to, and one for an older route does nothing.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::Routing;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Order {
    pub bucket: String,
    pub routing: Routing,
    pub step: Step,
    /// The last report that arrived, whose keys the replica may forget.
    pub received: u64,
    /// Only other buckets keep this one from switching.
    pub is_ready: bool,
    /// By ticket.
    pub verdicts: BTreeMap<u64, Verdict>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Step {
    #[default]
    Report,
    /// Queue new writes for this many milliseconds, and report once those in flight have ended.
    Hold(u64),
    /// If nothing is left to report, go on holding until the route says what has been decided.
    Prepare,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Report {
    pub serial: u64,
    /// Of the route that the replica follows.
    pub revision: u64,
    pub switches: u64,
    pub gate: Gate,
    /// The keys whose writes have ended, each with how many milliseconds ago the first did.
    pub changes: Vec<(String, Change, u64)>,
    /// How many more there are.
    pub backlog: usize,
    /// The keys of the writes that may yet land.
    pub in_flight: BTreeSet<String>,
    /// No write may yet land.
    pub is_quiet: bool,
    /// A write got no answer, so holding would not help.
    pub is_in_doubt: bool,
    /// Requests that the side which the clients left has yet to answer.
    pub stragglers: usize,
    /// How often the replica has lost track of which keys changed.
    pub losses: u64,
    /// How often the bucket's settings have been written since the last switch.
    pub settings_writes: u64,
    pub usage: Usage,
    /// The buckets that clients copy to or from and that are on this one's side, with whether each is ready to switch.
    pub partners: BTreeMap<String, bool>,
    pub completions: BTreeMap<u64, Completion>,
    /// Milliseconds since a client worked on an upload from before the switch.
    pub old_upload_age: Option<u64>,
    /// Why the replica could not send clients to the target.
    pub obstacle: Option<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Gate {
    #[default]
    Open,
    Held,
    Prepared,
    /// The replica started in the middle of a switch, and serves nothing until it is decided.
    Undecided,
}

/// What may have become of a key, from the least that can be lost to the most.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Change {
    /// A pass found it to differ.
    Unreported,
    Written,
    /// A version was deleted by its id.
    Destroyed,
}

/// What the clients of a bucket rely on, as seen in the requests that the store took.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Usage {
    /// Each access key id, with the region that it signs for.
    pub access_keys: BTreeMap<String, String>,
    pub version_ids: bool,
    /// A host name in which one pool finds the bucket's name and the other does not.
    pub unserved_host: Option<String>,
}

/// A client's wish to complete an upload that it began on the other side.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Completion {
    pub key: String,
    pub if_match: Option<String>,
    pub if_none_match: bool,
    /// The id of the version that it has made there.
    pub version_id: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Verdict {
    /// The move leaves the key alone until the upload is complete.
    Proceed,
    /// The clients' side has it, with this version id.
    Carried(String),
    PreconditionFailed,
    Failed,
}

impl Completion {
    /// `current` is the ETag of what clients read.
    pub fn may_replace(&self, current: Option<&str>) -> bool {
        let matches = |wanted: &str| current.is_some_and(|etag| wanted == "*" || wanted.trim_matches('"') == etag);
        !(self.if_none_match && current.is_some()) && self.if_match.as_deref().is_none_or(matches)
    }
}
