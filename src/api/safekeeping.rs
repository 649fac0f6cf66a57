//! Where a policy keeps what it destroys, and its record of that.

use kube::KubeSchema;
use serde::{Deserialize, Serialize};

use super::common::{BUCKET_PATTERN, at_least_a_second};
use super::{LocalRef, Span};

/// It leaves room in a key's 1,024 bytes for the names of records.
pub const MAX_PREFIX_CHARS: usize = 128;

#[derive(KubeSchema, Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Archive {
    /// The StoragePool that holds the archive. It may be the policy's own.
    pub pool_ref: LocalRef,
    /// A bucket that exists on that pool, other than the policy's.
    #[schemars(length(max = 255), regex(pattern = BUCKET_PATTERN))]
    pub bucket: String,
    /// What the archive's keys start with. The name of the policy's bucket follows it.
    #[serde(default)]
    #[schemars(length(max = MAX_PREFIX_CHARS))]
    pub prefix: String,
    /// How long each copy is kept, such as `30d`. Left out, for ever. Shortening it affects only later copies.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[x_kube(validation = at_least_a_second())]
    pub keep_for: Option<Span>,
}

#[derive(KubeSchema, Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct AuditLog {
    /// The StoragePool that holds the log. It may be the policy's own.
    pub pool_ref: LocalRef,
    /// A bucket that exists on that pool, other than the policy's.
    #[schemars(length(max = 255), regex(pattern = BUCKET_PATTERN))]
    pub bucket: String,
    /// What the log's keys start with. The name of the policy's bucket follows it.
    #[serde(default)]
    #[schemars(length(max = MAX_PREFIX_CHARS))]
    pub prefix: String,
}

/// What an archive and an audit log have in common.
#[derive(Clone, Copy, Debug)]
pub struct Location<'a> {
    /// The name of its field in the spec.
    pub field: &'static str,
    pub pool: &'a str,
    pub bucket: &'a str,
    pub prefix: &'a str,
}

impl Archive {
    pub fn location(&self) -> Location<'_> {
        Location { field: "archive", pool: &self.pool_ref.name, bucket: &self.bucket, prefix: &self.prefix }
    }
}

impl AuditLog {
    pub fn location(&self) -> Location<'_> {
        Location { field: "auditLog", pool: &self.pool_ref.name, bucket: &self.bucket, prefix: &self.prefix }
    }
}

/// The schema's check that `field` names another bucket than the policy's.
pub(super) fn elsewhere(field: &str) -> kube::core::Rule {
    let is_own =
        format!("self.{field}.poolRef.name == self.poolRef.name && self.{field}.bucket == self.?bucket.orValue('')");
    kube::core::Rule::new(format!("!has(self.{field}) || !({is_own})"))
        .message(FEEDS_ITSELF)
        .field_path(format!(".{field}.bucket"))
}

pub const FEEDS_ITSELF: &str = "must not be the policy's own bucket, whose rules would feed it into itself";
