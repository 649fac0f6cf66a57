//! LifecyclePolicySet: one policy for many buckets.

use std::collections::BTreeMap;

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use kube::{CustomResource, KubeSchema};
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::policy::{Exclusion, Guard, MAX_TAG_VALUE_CHARS, MAX_TAGS, PolicyRule, PolicySpec};
use super::policy_status::Backlog;
use super::safekeeping::{Archive, AuditLog};
use super::{LocalRef, RetryBudget, Span};

/// The name is the value of a label on each of its policies.
pub const MAX_NAME_CHARS: usize = 63;
pub const MAX_PATTERNS: usize = 1000;
/// Classes and alternatives are refused: taken literally, they would exclude nothing and give no sign of it.
pub const NAME_PATTERN: &str = "^[A-Za-z0-9._*?-]{1,255}$";
/// The most buckets that each list in status names.
pub const MAX_LISTED: usize = 20;

/// Which buckets, and the policy that each gets.
#[derive(CustomResource, KubeSchema, Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[kube(
    group = "sluice.dev",
    version = "v1alpha1",
    kind = "LifecyclePolicySet",
    doc = "Expiry rules for many buckets of one pool. It owns a LifecyclePolicy for each. Deleting it deletes those and no data.",
    namespaced,
    status = "PolicySetStatus",
    derive = "PartialEq",
    category = "sluice",
    shortname = "lcps",
    validation = Rule::new("size(self.metadata.name) <= 63").message("the name must have at most 63 characters"),
    printcolumn(name = "Pool", type_ = "string", json_path = ".spec.poolRef.name"),
    printcolumn(name = "Policies", type_ = "integer", json_path = ".status.policies"),
    printcolumn(name = "Stalled", type_ = "integer", json_path = ".status.stalledPolicies"),
    printcolumn(name = "Ready", type_ = "string", json_path = ".status.conditions[?(@.type==\"Ready\")].status"),
    printcolumn(name = "Reason", type_ = "string", json_path = ".status.conditions[?(@.type==\"Ready\")].reason"),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp"),
    printcolumn(name = "Due", type_ = "integer", json_path = ".status.dueVersions", priority = "1"),
    printcolumn(
        name = "Message",
        type_ = "string",
        json_path = ".status.conditions[?(@.type==\"Ready\")].message",
        priority = "1"
    )
)]
#[serde(rename_all = "camelCase")]
pub struct PolicySetSpec {
    /// The StoragePool that holds the buckets. Immutable.
    #[x_kube(validation = Rule::new("self == oldSelf").message("poolRef is immutable"))]
    pub pool_ref: LocalRef,
    /// Which buckets get a policy; all that is given must match. Buckets that are made later join within a minute.
    pub selector: BucketSelector,
    /// A LifecyclePolicy's spec, without poolRef and bucket. Its guard counts each bucket on its own.
    #[schemars(schema_with = "template_schema")]
    pub template: PolicyTemplate,
}

#[derive(KubeSchema, Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[x_kube(validation = Rule::new("has(self.names) || has(self.tags)")
    .message("set names or tags; for every bucket write names: [\"*\"]"))]
#[serde(rename_all = "camelCase")]
pub struct BucketSelector {
    /// Buckets whose whole name matches one of these. The wildcards are `*` and `?`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = MAX_PATTERNS), inner(regex(pattern = NAME_PATTERN)))]
    pub names: Option<Vec<String>>,
    /// Buckets that are left out whatever else matches, written as in names.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = MAX_PATTERNS), inner(regex(pattern = NAME_PATTERN)))]
    pub exclude_names: Vec<String>,
    /// Buckets that have all these bucket tags.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(schema_with = "bucket_tags_schema")]
    pub tags: Option<BTreeMap<String, String>>,
}

/// The API server drops a tag that has no value, which would widen the selector. So a null is kept, to be refused.
fn bucket_tags_schema(_: &mut SchemaGenerator) -> Schema {
    json_schema!({
        "type": "object",
        "minProperties": 1,
        "maxProperties": MAX_TAGS,
        "additionalProperties": {"type": "string", "maxLength": MAX_TAG_VALUE_CHARS, "nullable": true},
        "x-kubernetes-validations": [{"rule": "self.all(key, type(self[key]) == string)", "message": "each tag needs a value"}],
    })
}

/// The fields of `PolicySpec` that do not name the bucket. Their schema and manual are taken from there.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct PolicyTemplate {
    #[serde(default)]
    pub dry_run: bool,
    #[serde(default)]
    pub suspend: bool,
    #[serde(default)]
    pub allow_unconditional_delete: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub scan_interval: Option<Span>,
    #[serde(default)]
    pub retry_budget: RetryBudget,
    #[serde(default)]
    pub guard: Guard,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub exclude: Vec<Exclusion>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub use_origin_time_before: Option<Timestamp>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub archive: Option<Archive>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub audit_log: Option<AuditLog>,
    pub rules: Vec<PolicyRule>,
}

fn template_schema(generator: &mut SchemaGenerator) -> Schema {
    let (mut schema, own) = (PolicySpec::json_schema(generator), ["poolRef", "bucket", "bucketClaimRef"]);
    if let Some(Value::Object(fields)) = schema.get_mut("properties") {
        fields.retain(|name, _| !own.contains(&name.as_str()));
    }
    if let Some(Value::Array(rules)) = schema.get_mut("x-kubernetes-validations") {
        rules.retain(|rule| !rule["rule"].as_str().is_some_and(|rule| own.iter().any(|own| rule.contains(own))));
    }
    if let Some(Value::Array(required)) = schema.get_mut("required") {
        required.retain(|name| own.iter().all(|own| name != own));
    }
    schema
}

impl PolicySetSpec {
    /// The selector, which also leaves out the set's own archive and audit log.
    pub fn selection(&self) -> BucketSelector {
        let (mut selector, policy) = (self.selector.clone(), self.policy_for(""));
        let own = policy.locations().filter(|location| location.pool == self.pool_ref.name);
        selector.exclude_names.extend(own.map(|location| location.bucket.to_owned()));
        selector
    }

    /// The spec of the policy that it gives a bucket.
    pub fn policy_for(&self, bucket: &str) -> PolicySpec {
        let template = self.template.clone();
        PolicySpec {
            pool_ref: self.pool_ref.clone(),
            bucket: bucket.to_owned(),
            bucket_claim_ref: None,
            dry_run: template.dry_run,
            suspend: template.suspend,
            allow_unconditional_delete: template.allow_unconditional_delete,
            scan_interval: template.scan_interval,
            retry_budget: template.retry_budget,
            guard: template.guard,
            exclude: template.exclude,
            use_origin_time_before: template.use_origin_time_before,
            archive: template.archive,
            audit_log: template.audit_log,
            rules: template.rules,
        }
    }
}

/// The sum of its policies. The operator writes it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[schemars(extend("default" = {"observedGeneration": -1}))]
#[serde(rename_all = "camelCase", default)]
pub struct PolicySetStatus {
    /// The generation that is in force in every one of its policies.
    #[serde(default = "super::never_observed")]
    pub observed_generation: i64,
    /// Ready, and Reconciling or Stalled while they are true.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schemars(extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["type"]))]
    pub conditions: Vec<Condition>,
    /// The policies that it has or is about to create: one for each bucket.
    pub policies: i64,
    /// Those that are Ready.
    pub ready_policies: i64,
    /// Those that a move holds. They do not keep the set from being Ready.
    pub held_policies: i64,
    /// Those that need a person.
    pub stalled_policies: i64,
    /// The versions and markers that were due in each policy's last scan. In a dry run, they are what would go.
    pub due_versions: i64,
    /// Their size.
    pub due_bytes: i64,
    /// The sum of the policies' backlogs.
    #[serde(skip_serializing_if = "Backlog::is_empty")]
    pub backlog: Backlog,
    /// The part of that which their guards hold back.
    #[serde(skip_serializing_if = "Backlog::is_empty")]
    pub held_by_guard: Backlog,
    /// Up to 20 policies that are not Ready, the stalled ones first.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub not_ready: Vec<UnreadyPolicy>,
    /// Up to 20 buckets that match and get no policy.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub skipped: Vec<SparedBucket>,
    /// The value of the annotation `sluice.dev/requested-at` for which the buckets were last listed.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub last_handled_requested_at: String,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct UnreadyPolicy {
    /// The bucket.
    pub bucket: String,
    /// Its LifecyclePolicy.
    pub policy: String,
    /// The reason of that policy's Ready condition.
    pub reason: String,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct SparedBucket {
    /// The bucket.
    pub bucket: String,
    /// Why it gets no policy.
    pub reason: SpareReason,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum SpareReason {
    HoldsTier,
    HoldsReport,
    HoldsArchive,
    InvalidName,
}
