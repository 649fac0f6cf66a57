//! Field types that several resources share.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub const BUCKET_PATTERN: &str = "^[A-Za-z0-9][A-Za-z0-9._-]{1,253}[A-Za-z0-9]$";

pub(super) fn at_least_a_second() -> kube::core::Rule {
    kube::core::Rule::new("self.matches('[1-9]')").message("must be at least 1s")
}

/// Names a resource in the same namespace.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct LocalRef {
    /// The resource's name.
    #[schemars(length(min = 1, max = 253))]
    pub name: String,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
pub struct KeySpan {
    /// The range begins above this key. Absent, it begins with the bucket.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub after: Option<String>,
    /// The range's last key. Absent, it ends with the bucket.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub through: Option<String>,
}

impl KeySpan {
    pub fn holds(&self, key: &str) -> bool {
        self.after.as_deref() < Some(key) && self.through.as_deref().is_none_or(|through| key <= through)
    }

    /// `None` if they share no key.
    pub fn meet(&self, other: &Self) -> Option<Self> {
        let (after, through) =
            (self.after.as_ref().max(other.after.as_ref()), self.through.iter().chain(&other.through).min());
        (through.is_none() || after < through).then(|| Self { after: after.cloned(), through: through.cloned() })
    }
}

/// The kind of store behind an endpoint.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema, strum::Display)]
pub enum Flavor {
    MinIO,
    SeaweedFS,
    #[serde(rename = "AWS")]
    #[strum(serialize = "AWS")]
    Aws,
    Ceph,
    Garage,
    Generic,
}

impl Flavor {
    /// Whether it judges `aws:SourceIp` by a proxy's `X-Forwarded-For`, with no setting.
    pub fn takes_forwarded_address(self) -> bool {
        matches!(self, Self::MinIO | Self::SeaweedFS)
    }
}

/// One generation of one LifecyclePolicy.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
pub struct PolicyVersion {
    /// The policy's name.
    #[schemars(length(max = 253))]
    pub name: String,
    /// The policy's uid.
    #[schemars(length(max = 64))]
    pub uid: String,
    /// The policy's generation.
    pub generation: i64,
}

/// How long a transient error is retried before it becomes a LifecycleBlocker.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct RetryBudget {
    /// The most attempts in a row.
    #[schemars(range(min = 1, max = 1_000_000))]
    pub attempts: i32,
    /// The longest time from the first failure, such as `4h`.
    pub max_age: Span,
}

impl Default for RetryBudget {
    fn default() -> Self {
        Self { attempts: 30, max_age: Span::from_secs(4 * 3600) }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
pub enum Stream {
    #[default]
    Bootstrap,
    Original,
    Predicate,
    Pending,
    Migration,
}

/// A failure that is being retried.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Retry {
    /// The stream that is held.
    pub stream: Stream,
    /// The key that failed; empty if the failure is not one key's.
    #[serde(default)]
    pub key: String,
    /// Failed attempts so far.
    pub attempts: i32,
    /// When the first attempt failed.
    pub first_seen_time: jiff::Timestamp,
}

const UNITS: [(char, u64); 4] = [('d', 86_400), ('h', 3600), ('m', 60), ('s', 1)];

/// A length of time in whole `d`, `h`, `m` and `s`, largest unit first, such as `90s` or `1d12h`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(try_from = "String", into = "String")]
#[schemars(inline, extend("minLength" = 2, "maxLength" = 40))]
#[schemars(extend("pattern" = "^([0-9]{1,9}d)?([0-9]{1,9}h)?([0-9]{1,9}m)?([0-9]{1,9}s)?$"))]
pub struct Span(u64);

impl Span {
    const MAX_DIGITS: usize = 9;

    pub const fn from_secs(seconds: u64) -> Self {
        Self(seconds)
    }

    pub const fn duration(self) -> Duration {
        Duration::from_secs(self.0)
    }
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0:?} is not a duration; write whole d, h, m and s, largest first, such as 90s or 1d12h")]
pub struct SpanError(String);

impl FromStr for Span {
    type Err = SpanError;

    fn from_str(text: &str) -> Result<Self, SpanError> {
        let (mut rest, mut seconds) = (text, 0);
        for (unit, length) in UNITS {
            if let Some((digits, tail)) = rest.split_once(unit)
                && digits.len() <= Self::MAX_DIGITS
                && digits.bytes().all(|byte| byte.is_ascii_digit())
                && let Ok(count) = digits.parse::<u64>()
            {
                seconds += count * length;
                rest = tail;
            }
        }
        if text.is_empty() || !rest.is_empty() {
            return Err(SpanError(text.to_owned()));
        }
        Ok(Self(seconds))
    }
}

impl fmt::Display for Span {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut rest = self.0;
        for (unit, length) in UNITS {
            if rest >= length || (self.0 == 0 && length == 1) {
                write!(out, "{}{unit}", rest / length)?;
                rest %= length;
            }
        }
        Ok(())
    }
}

impl TryFrom<String> for Span {
    type Error = SpanError;

    fn try_from(text: String) -> Result<Self, SpanError> {
        text.parse()
    }
}

impl From<Span> for String {
    fn from(span: Span) -> Self {
        span.to_string()
    }
}

/// For `observedGeneration`: Flux counts a resource with no status as healthy, so the schema supplies this.
pub fn never_observed() -> i64 {
    -1
}

pub fn is_zero(count: &i64) -> bool {
    *count == 0
}

#[cfg(test)]
mod tests {
    use proptest::test_runner::{Config, RngSeed};

    use super::*;

    #[test]
    fn spans_read_and_write_back() {
        for (text, seconds, shown) in
            [("0s", 0, "0s"), ("90s", 90, "1m30s"), ("1d12h", 129_600, "1d12h"), ("24h", 86_400, "1d")]
        {
            let span: Span = text.parse().unwrap();
            assert_eq!((span.duration().as_secs(), span.to_string().as_str()), (seconds, shown));
        }
    }

    proptest::proptest! {
        #![proptest_config(Config { cases: 1000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

        #[test]
        fn any_text_is_refused_or_means_the_same_when_written_back(text in "([0-9]{0,11}[dhmsw .+-]?){0,5}|\\PC{0,12}") {
            if let Ok(span) = text.parse::<Span>() {
                assert_eq!(span.to_string().parse::<Span>().unwrap(), span);
            }
        }
    }

    #[test]
    fn rejects_what_is_not_a_span() {
        for text in ["", "5", "s", "1.5h", "-1s", "+1s", "1s1m", "1h 5m", "5ms", "1234567890d", "1w"] {
            assert!(text.parse::<Span>().is_err(), "{text}");
        }
    }
}
