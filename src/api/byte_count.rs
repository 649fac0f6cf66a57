//! A positive number of bytes, written as Kubernetes writes quantities.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

/// A whole number, or a number with a suffix such as `200Mi`, `1.5Ti` or `40T`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(try_from = "Value")]
#[schemars(inline, with = "serde_json::Value")]
#[schemars(extend("x-kubernetes-int-or-string" = true, "minimum" = 1, "maxLength" = 24))]
#[schemars(extend("pattern" = r"^([1-9][0-9]{0,17}(\.[0-9]{1,3})?|0\.[0-9]{0,2}[1-9]0{0,2})([KMGTP]i|[kMGTP])?$"))]
pub struct ByteCount(pub u64);

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("a byte count is a positive number with an optional suffix, such as 200Mi, 1.5Ti or 40T, below 8Ei")]
pub struct ByteCountError;

fn parse(text: &str) -> Option<u64> {
    let (number, suffix) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let power = |suffixes: [&str; 6]| (0..).zip(suffixes).find_map(|(power, known)| (known == suffix).then_some(power));
    let unit = match power(["", "k", "M", "G", "T", "P"]) {
        Some(power) => 1000_u128.pow(power),
        None => 1024_u128.pow(power(["", "Ki", "Mi", "Gi", "Ti", "Pi"])?),
    };
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    let digits: u128 = format!("{whole}{fraction}").parse().ok()?;
    let scale = 10_u128.checked_pow(fraction.len().try_into().ok()?)?;
    digits.checked_mul(unit)?.div_ceil(scale).try_into().ok()
}

impl TryFrom<Value> for ByteCount {
    type Error = ByteCountError;

    fn try_from(written: Value) -> Result<Self, ByteCountError> {
        let bytes = written.as_u64().or_else(|| parse(written.as_str()?));
        bytes.filter(|bytes| i64::try_from(*bytes).is_ok_and(i64::is_positive)).map(Self).ok_or(ByteCountError)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn reads_numbers_and_both_kinds_of_suffix() {
        for (written, bytes) in [
            (json!(7), 7),
            (json!("7"), 7),
            (json!("200Mi"), 200 << 20),
            (json!("1.5Ti"), 3 << 39),
            (json!("2k"), 2000),
        ] {
            assert_eq!(from_value::<ByteCount>(written).unwrap(), ByteCount(bytes));
        }
    }

    #[test]
    fn rejects_what_is_not_a_positive_byte_count() {
        for written in [json!(0), json!(-1), json!(""), json!("0Mi"), json!("5m"), json!("5MB"), json!("9000Pi")] {
            assert!(from_value::<ByteCount>(written.clone()).is_err(), "{written}");
        }
    }
}
