//! The rule hash: takes a rule's filter and actions, and gives the eight bytes that its state is kept under.
//!
//! This is a stored format. A change makes every rule look new, so a future field must add nothing while it is unset.

use std::fmt;
use std::str::FromStr;

use sha2::{Digest, Sha256};

use super::clause::{Clause, Filter, Retain};
use super::{ActionKind, Timing};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct RuleHash(pub [u8; 8]);

impl RuleHash {
    pub(super) fn of(filter: &Filter, clauses: &[Clause]) -> Self {
        let mut digest = Sha256::new();
        let mut field = |name: &str, value: &dyn fmt::Display| {
            let value = value.to_string();
            digest.update(format!("{name}:{}:{value};", value.len()));
        };
        field("prefix", &filter.prefix);
        for (name, value) in &filter.tags {
            field("tag", name);
            field("value", value);
        }
        for (name, bound) in [("larger", filter.larger_than), ("smaller", filter.smaller_than)] {
            if let Some(bound) = bound {
                field(name, &bound);
            }
        }
        for clause in clauses {
            field("action", &number(clause.kind));
            match clause.timing {
                Timing::Days(days) => field("days", &days),
                Timing::After(age) => field("after", &age.as_secs()),
                Timing::Date(date) => field("date", &date.as_second()),
                Timing::AtOnce => {}
            }
            if clause.keep > 0 {
                field("keep", &clause.keep);
            }
            match &clause.retain {
                Some(Retain::Bytes(limit)) => field("maxSize", limit),
                Some(Retain::Counts(counts)) => {
                    field("keepLast", &counts.last);
                    counts.periods.iter().for_each(|(period, count)| field(period.field(), count));
                    field("timeZone", &counts.zone.iana_name().unwrap_or_default());
                }
                None => {}
            }
        }
        let mut bytes = [0; 8];
        bytes.copy_from_slice(&digest.finalize()[..8]);
        Self(bytes)
    }
}

/// Spelt out, so that renaming or reordering the kinds leaves stored hashes alone.
fn number(kind: ActionKind) -> u8 {
    match kind {
        ActionKind::ExpirationDays => 1,
        ActionKind::ExpirationDate => 2,
        ActionKind::NoncurrentDays => 3,
        ActionKind::NewerNoncurrent => 4,
        ActionKind::AbortMultipartUpload => 5,
        ActionKind::ExpiredDeleteMarker => 6,
        ActionKind::ExpirationAllVersions => 7,
        ActionKind::DeleteMarkerAllVersions => 8,
        ActionKind::SizeLimit => 9,
        ActionKind::Thinning => 10,
        ActionKind::ThinningVersions => 11,
        ActionKind::ThinningFolders => 12,
    }
}

impl fmt::Display for RuleHash {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(&hex::encode(self.0))
    }
}

impl FromStr for RuleHash {
    type Err = hex::FromHexError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        hex::FromHex::from_hex(text).map(Self)
    }
}
