//! How a move's clients change sides, and how that stands.

use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::is_zero;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct CutoverSpec {
    /// Stopped: you stop the writers. Gateway: the source pool's gateway switches its clients to the target.
    /// Fence: it refuses their writes from the instant that the target has them all.
    pub mode: CutoverMode,
    /// A switch that would hold writes for longer is given up, and tried again.
    pub max_hold: MaxHold,
}

/// A short time in whole `s` or `ms`, such as `2s` or `500ms`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(try_from = "String", into = "String")]
#[schemars(inline, extend("maxLength" = 7, "pattern" = Self::PATTERN))]
pub struct MaxHold(pub Duration);

impl MaxHold {
    pub const PATTERN: &str = "^([1-9][0-9]{0,2}s|[1-9][0-9]{0,4}ms)$";
}

impl Default for MaxHold {
    fn default() -> Self {
        Self(Duration::from_secs(2))
    }
}

impl TryFrom<String> for MaxHold {
    type Error = jiff::Error;

    fn try_from(text: String) -> Result<Self, jiff::Error> {
        Ok(Self(text.parse::<SignedDuration>()?.try_into()?))
    }
}

impl From<MaxHold> for String {
    fn from(MaxHold(time): MaxHold) -> Self {
        if time.subsec_millis() == 0 { format!("{}s", time.as_secs()) } else { format!("{}ms", time.as_millis()) }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum CutoverMode {
    #[default]
    Stopped,
    Gateway,
    Fence,
}

/// One of a move's two pools.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
pub enum Side {
    #[default]
    Source,
    Target,
}

impl Side {
    pub fn other(self) -> Self {
        if self == Self::Source { Self::Target } else { Self::Source }
    }

    /// As messages, metrics and tags have it.
    pub fn name(self) -> &'static str {
        if self == Self::Source { "source" } else { "target" }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct SwitchStatus {
    /// The side that is the clients'. Of several buckets, Target once all are.
    pub clients: Side,
    /// How often the clients have changed sides.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub switches: i64,
    /// The keys that clients have changed and the other side has yet to follow. Absent while that is not known.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub lag_keys: Option<i64>,
    /// How long ago the first of them changed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub lag_seconds: Option<i64>,
    /// The longest that a switch has held writes, whether or not it was given up.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub longest_hold_milliseconds: i64,
    /// How many switches were given up.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub given_up: i64,
    /// When the clients last changed sides.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub switch_time: Option<Timestamp>,
    /// Why the switch that the spec asks for has not happened yet.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub waiting_because: Option<String>,
    /// The gateway's replicas that track the bucket.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub replicas: Vec<String>,
    /// Digests of the versions that uploads from before the last switch made on the other side, and that were carried over.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub carried_uploads: Vec<String>,
}

impl SwitchStatus {
    /// For the sum of a move's buckets.
    pub fn join(self, other: Self) -> Self {
        Self {
            clients: self.clients.min(other.clients),
            switches: self.switches + other.switches,
            lag_keys: self.lag_keys.into_iter().chain(other.lag_keys).reduce(|one, other| one + other),
            lag_seconds: self.lag_seconds.max(other.lag_seconds),
            longest_hold_milliseconds: self.longest_hold_milliseconds.max(other.longest_hold_milliseconds),
            given_up: self.given_up + other.given_up,
            switch_time: self.switch_time.max(other.switch_time),
            waiting_because: self.waiting_because.or(other.waiting_because),
            replicas: if self.replicas.is_empty() { other.replicas } else { self.replicas },
            carried_uploads: Vec::new(),
        }
    }
}
