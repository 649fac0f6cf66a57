//! LifecyclePolicy: the expiry rules of one bucket.
//!
//! `lifecycle::validate` repeats every check made here, for files that never met the API server.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
use kube::{CustomResource, KubeSchema};
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};

pub use super::common::BUCKET_PATTERN;
use super::common::at_least_a_second;
use super::policy_status::PolicyStatus;
use super::safekeeping::{Archive, AuditLog, Location, elsewhere};
use super::{ByteCount, LocalRef, RetryBudget, Span};

pub const MAX_RULES: usize = 1000;
pub const MAX_ID_CHARS: usize = 255;
pub const MAX_KEY_CHARS: usize = 1024;
pub const MAX_EXCLUSIONS: usize = 100;
pub const MAX_TAGS: usize = 10;
pub const MAX_TAG_VALUE_CHARS: usize = 256;
pub const MAX_DAYS: i32 = 1_000_000;
pub const MAX_NEWER_VERSIONS: i32 = 1_000_000;
/// A scan holds this many times in memory for the rule.
pub const MAX_NEWEST_OBJECTS: i32 = 10_000;
pub const MAX_ZONE_CHARS: usize = 64;

pub const NEEDS_ACTION: &str = "a rule needs an action: expiration, noncurrentVersionExpiration, \
    abortIncompleteMultipartUpload, deleteMarkerExpiration, sizeLimit or thinning";
pub const NEEDS_SLASH: &str =
    "must end in / for unit: Folders, or each whole tree that starts with it would count as one backup";
pub const NEEDS_COUNT: &str =
    "set at least one of keepLast, keepHourly, keepDaily, keepWeekly, keepMonthly and keepYearly";

/// Years before 1970 are left out: Go writes an unset date as 0001-01-01, which would expire everything.
pub const DATE_PATTERN: &str = r"^(19[7-9][0-9]|[2-8][0-9]{3})-[0-9]{2}-[0-9]{2}(T00:00:00(\.0{1,9})?(Z|[+-]00:00))?$";
/// Classes and alternatives are refused: taken literally, they would spare nothing and give no sign of it.
pub const GLOB_PATTERN: &str = r"^([^\\\[{]|\\[\\\[\]{}*?])+$";
pub const TIME_PATTERN: &str =
    r"^[1-8][0-9]{3}-[0-9]{2}-[0-9]{2}T[0-9]{2}:[0-9]{2}:[0-9]{2}(\.[0-9]{1,9})?(Z|[+-]([01][0-9]|2[0-3]):[0-5][0-9])$";

/// The bucket, its rules, and the safeties around them.
#[derive(CustomResource, KubeSchema, Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[kube(
    group = "sluice.dev",
    version = "v1alpha1",
    kind = "LifecyclePolicy",
    plural = "lifecyclepolicies",
    doc = "Expiry rules for one bucket. Several policies may name a bucket; they add up. Deleting a policy deletes no data.",
    namespaced,
    status = "PolicyStatus",
    derive = "PartialEq",
    category = "sluice",
    shortname = "lcp",
    selectable = ".spec.poolRef.name",
    selectable = ".spec.bucket",
    selectable = ".status.bucket",
    printcolumn(name = "Pool", type_ = "string", json_path = ".spec.poolRef.name"),
    printcolumn(name = "Bucket", type_ = "string", json_path = ".spec.bucket"),
    printcolumn(name = "Ready", type_ = "string", json_path = ".status.conditions[?(@.type==\"Ready\")].status"),
    printcolumn(name = "Reason", type_ = "string", json_path = ".status.conditions[?(@.type==\"Ready\")].reason"),
    printcolumn(name = "Last scan", type_ = "date", json_path = ".status.lastScan.completionTime"),
    printcolumn(name = "Next due", type_ = "string", json_path = ".status.nextDueTime"),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp"),
    printcolumn(name = "Due", type_ = "integer", json_path = ".status.lastScan.dueVersions", priority = "1"),
    printcolumn(
        name = "Message",
        type_ = "string",
        json_path = ".status.conditions[?(@.type==\"Ready\")].message",
        priority = "1"
    )
)]
#[x_kube(validation = Rule::new("has(self.bucket) != has(self.bucketClaimRef)").message("set exactly one of bucket and bucketClaimRef"))]
#[x_kube(validation = Rule::new("has(self.bucketClaimRef) == has(oldSelf.bucketClaimRef)").message("bucketClaimRef is immutable"))]
#[x_kube(validation = elsewhere("archive"))]
#[x_kube(validation = elsewhere("auditLog"))]
#[serde(rename_all = "camelCase")]
pub struct PolicySpec {
    /// The StoragePool that holds the bucket. Immutable.
    #[x_kube(validation = Rule::new("self == oldSelf").message("poolRef is immutable"))]
    pub pool_ref: LocalRef,
    /// The bucket's name. Immutable.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    #[schemars(length(max = 255), regex(pattern = BUCKET_PATTERN))]
    #[x_kube(validation = Rule::new("self == oldSelf").message("bucket is immutable"))]
    pub bucket: String,
    /// In place of bucket: an ObjectBucketClaim in this namespace, whose bucket is on the pool. Immutable.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[x_kube(validation = Rule::new("self == oldSelf").message("bucketClaimRef is immutable"))]
    pub bucket_claim_ref: Option<LocalRef>,
    /// Counts what is due in status, and deletes nothing.
    #[serde(default)]
    pub dry_run: bool,
    /// Stops all work for this policy.
    #[serde(default)]
    pub suspend: bool,
    /// Accepts deletes that the store cannot make conditional: unversioned and `null` objects on MinIO, and current
    /// objects on Generic stores. A write that lands between Sluice's last look and such a delete is lost.
    #[serde(default)]
    pub allow_unconditional_delete: bool,
    /// The longest gap between full scans, such as `6h`. Left out, it is 24h, or longer if the pool has a change log.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[x_kube(validation = at_least_a_second())]
    pub scan_interval: Option<Span>,
    /// How long a transient error is retried before it becomes a LifecycleBlocker.
    #[serde(default)]
    pub retry_budget: RetryBudget,
    /// A rule that would go past either limit in one wave, now or when that comes due, stops and opens a LifecycleBlocker.
    #[serde(default)]
    pub guard: Guard,
    /// Keys that this policy never touches, whatever its rules say. Matching one item is enough.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = MAX_EXCLUSIONS))]
    pub exclude: Vec<Exclusion>,
    /// Versions written before this time take their age from the origin stamp that a move gave them, so that ages carry
    /// over from the old pool. Left out, it is when the move cut over: any writer can forge a stamp, so later ones are ignored.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 40), regex(pattern = TIME_PATTERN))]
    pub use_origin_time_before: Option<Timestamp>,
    /// No version is destroyed until a verified copy of it is here. `sluice restore` brings it back.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub archive: Option<Archive>,
    /// Nothing is deleted until its record is stored here. `sluice explain` reads it for a key that is gone.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub audit_log: Option<AuditLog>,
    /// The rules. Their order does not matter: where they overlap, the earliest due time wins.
    #[schemars(length(min = 1, max = MAX_RULES))]
    #[schemars(extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["id"]))]
    pub rules: Vec<PolicyRule>,
}

impl PolicySpec {
    /// Those of its archive and its audit log.
    pub fn locations(&self) -> impl Iterator<Item = Location<'_>> {
        self.archive.iter().map(Archive::location).chain(self.audit_log.iter().map(AuditLog::location))
    }

    /// The pools of its locations, apart from its own.
    pub fn other_pools(&self) -> BTreeSet<&str> {
        self.locations().map(|location| location.pool).filter(|pool| *pool != self.pool_ref.name).collect()
    }

    /// The field that keeps the whole policy from deleting, if one is set.
    pub fn idle_because(&self) -> Option<&'static str> {
        self.suspend.then_some("suspend").or(self.dry_run.then_some("dryRun"))
    }
}

fn tags_schema(_: &mut SchemaGenerator) -> Schema {
    json_schema!({
        "type": "object",
        "minProperties": 1,
        "maxProperties": MAX_TAGS,
        "additionalProperties": {"type": "string", "maxLength": MAX_TAG_VALUE_CHARS},
    })
}

/// Limits on what one rule may take at once.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct Guard {
    /// The most versions that may be due.
    #[schemars(range(min = 0))]
    pub max_versions: i64,
    /// The most that may be due, as a percentage of all versions in the bucket. Left out, there is no such limit.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 0, max = 100))]
    pub max_percent: Option<i32>,
}

impl Default for Guard {
    fn default() -> Self {
        Self { max_versions: 100_000, max_percent: None }
    }
}

/// Keys to spare. With both fields set, a key must match both.
#[derive(KubeSchema, Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[x_kube(validation = Rule::new("has(self.glob) || has(self.tags)").message("an exclusion needs glob or tags"))]
pub struct Exclusion {
    /// A pattern for the whole key. `*` and `?` stop at `/`, `**` does not, and `**/` also matches nothing.
    /// Put a backslash before a literal `*`, `?`, `[`, `{` or backslash.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = MAX_KEY_CHARS), regex(pattern = GLOB_PATTERN))]
    pub glob: Option<String>,
    /// Spares the whole key if any one of its versions has all these tags, or has tags that cannot be read.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(schema_with = "tags_schema")]
    pub tags: Option<BTreeMap<String, String>>,
}

/// A filter, and what happens to the entries that match it.
#[derive(KubeSchema, Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[x_kube(validation = Rule::new("has(self.expiration) || has(self.noncurrentVersionExpiration) \
        || has(self.abortIncompleteMultipartUpload) || has(self.deleteMarkerExpiration) || has(self.sizeLimit) || has(self.thinning)")
    .message(NEEDS_ACTION))]
#[x_kube(validation = by_prefix_alone("has(self.thinning) && self.thinning.unit == 'Folders'", ".thinning.unit"))]
#[x_kube(validation = Rule::new("!has(self.thinning) || self.thinning.unit != 'Folders' || !has(self.filter.prefix) \
        || self.filter.prefix == '' || self.filter.prefix.endsWith('/')")
    .message(NEEDS_SLASH)
    .field_path(".filter.prefix"))]
#[x_kube(validation = by_prefix_alone("has(self.abortIncompleteMultipartUpload)", ".abortIncompleteMultipartUpload"))]
#[x_kube(validation = by_prefix_alone("has(self.deleteMarkerExpiration)", ".deleteMarkerExpiration"))]
#[x_kube(validation = by_prefix_alone(
    "self.?expiration.?expiredObjectDeleteMarker.orValue(false)",
    ".expiration.expiredObjectDeleteMarker"
))]
#[serde(rename_all = "camelCase")]
pub struct PolicyRule {
    /// The rule's name, unique in this policy. Renaming a rule keeps its state.
    #[schemars(length(min = 1, max = MAX_ID_CHARS))]
    pub id: String,
    /// Enabled or Disabled. A disabled rule does nothing.
    #[serde(default)]
    pub status: RuleStatus,
    /// What the rule applies to; every field given must match. The whole bucket has to be spelt out, as `prefix: ""`.
    pub filter: RuleFilter,
    /// Expires current versions. On a versioned bucket that adds a delete marker and keeps the data.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub expiration: Option<Expiration>,
    /// Deletes, for good, versions and markers that a later write has replaced.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub noncurrent_version_expiration: Option<NoncurrentExpiration>,
    /// Aborts multipart uploads that were never finished.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub abort_incomplete_multipart_upload: Option<AbortUploads>,
    /// Deletes a key's whole history, for good, once its current entry is a delete marker of this age.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub delete_marker_expiration: Option<MarkerExpiration>,
    /// Deletes the oldest versions, current or not, for good, until what matches fits.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub size_limit: Option<SizeLimit>,
    /// Keeps the newest backup of each hour, day, week, month or year, and expires the rest.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub thinning: Option<Thinning>,
}

impl PolicyRule {
    pub fn has_action(&self) -> bool {
        self.expiration.is_some()
            || self.noncurrent_version_expiration.is_some()
            || self.abort_incomplete_multipart_upload.is_some()
            || self.delete_marker_expiration.is_some()
            || self.size_limit.is_some()
            || self.thinning.is_some()
    }
}

fn by_prefix_alone(action_is_set: &str, path: &str) -> kube::core::Rule {
    kube::core::Rule::new(format!(
        "!({action_is_set}) || !(has(self.filter.tags) || has(self.filter.objectSizeGreaterThan) || has(self.filter.objectSizeLessThan))"
    ))
    .message("cannot be used with a filter on tags or size; give it a rule of its own")
    .field_path(path)
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum RuleStatus {
    #[default]
    Enabled,
    Disabled,
}

#[derive(KubeSchema, Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[x_kube(validation = Rule::new("has(self.prefix) || has(self.tags) || has(self.objectSizeGreaterThan) || has(self.objectSizeLessThan)")
    .message("the filter is empty; for the whole bucket write prefix: \"\""))]
#[x_kube(validation = Rule::new("!has(self.objectSizeGreaterThan) || !has(self.objectSizeLessThan) \
        || self.objectSizeGreaterThan < self.objectSizeLessThan")
    .message("must be below objectSizeLessThan")
    .field_path(".objectSizeGreaterThan"))]
#[serde(rename_all = "camelCase")]
pub struct RuleFilter {
    /// Keys that start with this text. It is literal and case-sensitive.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = MAX_KEY_CHARS))]
    pub prefix: Option<String>,
    /// Versions that have all these tags. A delete marker has none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(schema_with = "tags_schema")]
    pub tags: Option<BTreeMap<String, String>>,
    /// Versions of more than this many bytes; 0 spares empty objects and markers.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 0))]
    pub object_size_greater_than: Option<i64>,
    /// Versions of fewer than this many bytes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 0))]
    pub object_size_less_than: Option<i64>,
}

#[derive(KubeSchema, Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[x_kube(validation = Rule::new("(has(self.days) ? 1 : 0) + (has(self.after) ? 1 : 0) + (has(self.date) ? 1 : 0) \
        + (self.?expiredObjectDeleteMarker.orValue(false) ? 1 : 0) == 1")
    .message("set exactly one of days, after, date and expiredObjectDeleteMarker: true"))]
#[x_kube(validation = Rule::new("!self.?allVersions.orValue(false) || has(self.days) || has(self.after)")
    .message("needs days or after")
    .field_path(".allVersions"))]
#[x_kube(validation = Rule::new("!has(self.keepNewestObjects) || has(self.days) || has(self.after) || has(self.date)")
    .message("needs days, after or date")
    .field_path(".keepNewestObjects"))]
#[serde(rename_all = "camelCase")]
pub struct Expiration {
    /// Due at the first midnight UTC that is more than this many days after the write.
    /// It also removes a marker of that age that is a key's only entry.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1, max = MAX_DAYS))]
    pub days: Option<i32>,
    /// In place of days: due exactly this long after the write, such as `90s` or `1d12h`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[x_kube(validation = at_least_a_second())]
    pub after: Option<Span>,
    /// A date such as `2027-01-01`, or its midnight UTC. From then on everything that matches is due, later writes included.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 40), regex(pattern = DATE_PATTERN))]
    #[x_kube(validation = Rule::new("size(self) >= 10 && !format.date().validate(self.substring(0, 10)).hasValue()")
        .message("must be a date, such as 2027-01-01"))]
    pub date: Option<String>,
    /// Removes a delete marker as soon as it is a key's only entry.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub expired_object_delete_marker: Option<bool>,
    /// When the current version is due, deletes the key's whole history for good and leaves no marker.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub all_versions: Option<bool>,
    /// Spares this many of the newest matching current objects from this rule, however old they are.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1, max = MAX_NEWEST_OBJECTS))]
    pub keep_newest_objects: Option<i32>,
}

#[derive(KubeSchema, Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[x_kube(validation = Rule::new("!has(self.noncurrentDays) || !has(self.after)").message("set only one of noncurrentDays and after"))]
#[x_kube(validation = Rule::new("has(self.noncurrentDays) || has(self.after) || has(self.newerNoncurrentVersions)")
    .message("set noncurrentDays, after or newerNoncurrentVersions"))]
#[serde(rename_all = "camelCase")]
pub struct NoncurrentExpiration {
    /// Due at the first midnight UTC that is more than this many days after the next entry was written.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1, max = MAX_DAYS))]
    pub noncurrent_days: Option<i32>,
    /// In place of noncurrentDays: due exactly this long after the next entry was written.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[x_kube(validation = at_least_a_second())]
    pub after: Option<Span>,
    /// Keeps this many of the newest noncurrent entries, markers included. With no age, the rest go at once.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1, max = MAX_NEWER_VERSIONS))]
    pub newer_noncurrent_versions: Option<i32>,
}

#[derive(KubeSchema, Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[x_kube(validation = Rule::new("has(self.daysAfterInitiation) != has(self.after)").message("set exactly one of daysAfterInitiation and after"))]
#[serde(rename_all = "camelCase")]
pub struct AbortUploads {
    /// Due at the first midnight UTC that is more than this many days after the upload began.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1, max = MAX_DAYS))]
    pub days_after_initiation: Option<i32>,
    /// In place of daysAfterInitiation: due exactly this long after the upload began.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[x_kube(validation = at_least_a_second())]
    pub after: Option<Span>,
}

#[derive(KubeSchema, Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[x_kube(validation = Rule::new("has(self.days) != has(self.after)").message("set exactly one of days and after"))]
pub struct MarkerExpiration {
    /// Due at the first midnight UTC that is more than this many days after the marker was written.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1, max = MAX_DAYS))]
    pub days: Option<i32>,
    /// In place of days: due exactly this long after the marker was written.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[x_kube(validation = at_least_a_second())]
    pub after: Option<Span>,
}

#[derive(KubeSchema, Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct SizeLimit {
    /// The most that the matching versions may hold, such as `500Gi`. Noncurrent versions count, and excluded keys do not.
    pub max_size: ByteCount,
    /// Versions younger than this stay, even over the limit.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[x_kube(validation = at_least_a_second())]
    pub min_age: Option<Span>,
}

/// Only periods that have a backup count, and a backup stays if any one count keeps it.
#[derive(KubeSchema, Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[x_kube(validation = Rule::new("has(self.keepLast) || has(self.keepHourly) || has(self.keepDaily) \
        || has(self.keepWeekly) || has(self.keepMonthly) || has(self.keepYearly)")
    .message(NEEDS_COUNT))]
#[serde(rename_all = "camelCase")]
pub struct Thinning {
    /// Keeps this many of the newest backups.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1, max = MAX_NEWEST_OBJECTS))]
    pub keep_last: Option<i32>,
    /// Keeps the newest backup in each of this many hours that have one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1, max = MAX_NEWEST_OBJECTS))]
    pub keep_hourly: Option<i32>,
    /// Keeps the newest backup in each of this many days that have one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1, max = MAX_NEWEST_OBJECTS))]
    pub keep_daily: Option<i32>,
    /// Keeps the newest backup in each of this many weeks that have one. A week begins on Monday.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1, max = MAX_NEWEST_OBJECTS))]
    pub keep_weekly: Option<i32>,
    /// Keeps the newest backup in each of this many months that have one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1, max = MAX_NEWEST_OBJECTS))]
    pub keep_monthly: Option<i32>,
    /// Keeps the newest backup in each of this many years that have one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1, max = MAX_NEWEST_OBJECTS))]
    pub keep_yearly: Option<i32>,
    /// The IANA time zone in which periods begin, such as `Europe/Berlin`. Left out, it is UTC.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = MAX_ZONE_CHARS))]
    pub time_zone: Option<String>,
    /// What one backup is. Objects: each current object. Versions: each version, with every key thinned by itself.
    /// Folders: each folder directly under the prefix, which stays or goes whole.
    #[serde(default)]
    pub unit: ThinningUnit,
    /// A backup younger than this stays and is not counted, since it may be unfinished. For Folders it defaults to 1h.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[x_kube(validation = at_least_a_second())]
    pub min_age: Option<Span>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum ThinningUnit {
    #[default]
    Objects,
    Versions,
    Folders,
}
