//! Takes YAML or JSON manifests, and gives the policies and sets among them, read as strictly as `kubectl apply` does.

use std::path::Path;

use anyhow::{Context, anyhow, bail, ensure};
use kube::{Resource, ResourceExt};
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::SetManifest;
use crate::api::policy::{LifecyclePolicy, PolicySpec};
use crate::api::policy_set::LifecyclePolicySet;
use crate::api::policy_status::PolicyStatus;
use crate::cli::{crds, input};
use crate::core::lifecycle::Policy;

#[derive(Clone)]
pub struct Manifest {
    pub name: String,
    pub namespace: Option<String>,
    pub spec: PolicySpec,
    pub policy: Policy,
    /// Empty unless the policy is from the cluster.
    pub status: PolicyStatus,
}

impl TryFrom<LifecyclePolicy> for Manifest {
    type Error = anyhow::Error;

    fn try_from(resource: LifecyclePolicy) -> anyhow::Result<Self> {
        if let Some(claim) = resource.spec.bucket_claim_ref.as_ref().filter(|_| resource.spec.bucket.is_empty()) {
            bail!("it is not bound to the bucket of ObjectBucketClaim {}; its status says why", claim.name);
        }
        Ok(Self {
            name: resource.name_any(),
            namespace: resource.namespace(),
            policy: Policy::compile(&resource.spec)?,
            spec: resource.spec,
            status: resource.status.unwrap_or_default(),
        })
    }
}

impl Manifest {
    /// One that names a claim has no bucket until a cluster has been asked.
    fn of_file(name: &str, spec: PolicySpec) -> anyhow::Result<Self> {
        ensure!(
            spec.bucket.is_empty() == spec.bucket_claim_ref.is_some(),
            "spec: set exactly one of bucket and bucketClaimRef"
        );
        let bucket = if spec.bucket.is_empty() { "any".to_owned() } else { spec.bucket.clone() };
        let checked = Self::try_from(LifecyclePolicy::new(name, PolicySpec { bucket, ..spec.clone() }))?;
        Ok(Self { spec, ..checked })
    }
}

#[derive(Default)]
pub struct Manifests {
    pub policies: Vec<Manifest>,
    pub sets: Vec<SetManifest>,
}

impl Manifests {
    /// Each policy's, and each set's template with no bucket.
    pub fn specs(&self) -> Vec<PolicySpec> {
        let templates = self.sets.iter().map(|set| set.spec.policy_for(""));
        self.policies.iter().map(|policy| policy.spec.clone()).chain(templates).collect()
    }

    pub fn is_empty(&self) -> bool {
        self.policies.is_empty() && self.sets.is_empty()
    }
}

pub fn read(path: &Path) -> anyhow::Result<Manifests> {
    parse(&input::read(path)?).with_context(|| input::name(path))
}

fn documents(text: &str) -> anyhow::Result<Vec<Value>> {
    // YAML limits the length of a key, and JSON does not.
    if let Ok(documents) = serde_json::Deserializer::from_str(text).into_iter().collect() {
        return Ok(documents);
    }
    // This reader takes `yes` and `010` as kubectl does. A snippet could quote a Secret in the same file.
    let options = serde_saphyr::options! { legacy_octal_numbers: true, with_snippet: false };
    serde_saphyr::from_multiple_with_options(text, options)
        .map_err(|error| anyhow!("it is not valid YAML: {}", error.without_snippet()))
}

pub fn parse(text: &str) -> anyhow::Result<Manifests> {
    let documents = documents(text)?;
    let resources = documents.iter().flat_map(|document| match document["items"].as_array() {
        Some(items) => items.as_slice(),
        None => std::slice::from_ref(document),
    });
    let mut manifests = Manifests::default();
    for resource in resources.filter(|resource| !resource.is_null()) {
        let kind = resource["kind"].as_str().context(
            "it has a document with no kind; to make a LifecyclePolicy of an S3 configuration, use `sluice import`",
        )?;
        // Passing over a misspelt kind would leave a policy out of the plan with no sign.
        let is_ours = resource["apiVersion"].as_str().is_some_and(|version| version.starts_with("sluice.dev/"));
        let is_known = || crds::definitions().iter().any(|crd| crd.spec.names.kind == kind);
        ensure!(kind == LifecyclePolicy::kind(&()) || !is_ours || is_known(), "sluice.dev has no kind {kind:?}");
        let name = resource["metadata"]["name"].as_str().with_context(|| format!("a {kind} has no metadata.name"));
        let namespace = resource["metadata"]["namespace"].as_str().map(str::to_owned);
        if kind == LifecyclePolicy::kind(&()) {
            let name = name?;
            let policy = decode(resource).and_then(|spec| Manifest::of_file(name, spec));
            manifests.policies.push(Manifest { namespace, ..policy.with_context(|| format!("policy {name}"))? });
        } else if kind == LifecyclePolicySet::kind(&()) {
            let name = name?;
            let set = decode(resource).and_then(|spec| SetManifest::new(name, namespace, spec));
            manifests.sets.push(set.with_context(|| format!("set {name}"))?);
        }
    }
    for location in manifests.specs().iter().flat_map(PolicySpec::locations) {
        for set in manifests.sets.iter_mut().filter(|set| set.spec.pool_ref.name == location.pool) {
            set.selector.leave_out(location.bucket);
        }
    }
    Ok(manifests)
}

fn decode<Spec: DeserializeOwned>(resource: &Value) -> anyhow::Result<Spec> {
    let version = LifecyclePolicy::api_version(&());
    ensure!(resource["apiVersion"] == *version, "apiVersion must be {version}");
    let known = ["apiVersion", "kind", "metadata", "spec", "status"];
    let mut fields = resource.as_object().into_iter().flat_map(|fields| fields.keys());
    if let Some(stray) = fields.find(|field| !known.contains(&field.as_str())) {
        bail!("{stray}: unknown field; is it indented too little?");
    }
    let mut unknown = None;
    let mut note = |path: serde_ignored::Path| _ = unknown.get_or_insert_with(|| spell(&path));
    let fields = without_nulls(&resource["spec"]);
    let decoded = serde_path_to_error::deserialize(serde_ignored::Deserializer::new(&fields, &mut note));
    if let Some(field) = unknown {
        bail!("{field}: unknown field");
    }
    decoded.map_err(|error| anyhow!("{}: {}", format!("spec.{}", error.path()).trim_end_matches('.'), error.inner()))
}

/// The API server treats a null field as one that is left out. A tag with no value stays, to be refused:
/// dropping it would widen the filter.
fn without_nulls(value: &Value) -> Value {
    let field = |(name, value): (&String, &Value)| {
        (name.clone(), if name == "tags" { value.clone() } else { without_nulls(value) })
    };
    match value {
        Value::Object(fields) => fields.iter().filter(|(_, value)| !value.is_null()).map(field).collect(),
        Value::Array(items) => items.iter().map(without_nulls).collect(),
        other => other.clone(),
    }
}

fn spell(path: &serde_ignored::Path) -> String {
    use serde_ignored::Path;
    match path {
        Path::Root => "spec".to_owned(),
        Path::Seq { parent, index } => format!("{}[{index}]", spell(parent)),
        Path::Map { parent, key } => format!("{}.{key}", spell(parent)),
        Path::Some { parent } | Path::NewtypeStruct { parent } | Path::NewtypeVariant { parent } => spell(parent),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const POLICY: &str = "\
apiVersion: sluice.dev/v1alpha1
kind: LifecyclePolicy
metadata: {name: logs}
spec:
  poolRef: {name: old}
  bucket: logs
  dryRun: yes
  exclude:
  rules:
    - id: old
      filter: {prefix: app/, tags: {a: b}}
      expiration:
        date: 2027-01-01
";

    const POOL: &str = "{apiVersion: sluice.dev/v1alpha1, kind: StoragePool}";

    fn error(text: &str) -> String {
        format!("{:#}", parse(text).err().unwrap())
    }

    #[test]
    fn reads_policies_among_other_documents_and_in_lists() {
        let listed = format!("kind: List\nitems:\n- {}", POLICY.replace('\n', "\n  "));
        let found = parse(&format!(
            "---\n# none\n---\nkind: Secret\n---\n{POOL}\n---\n{}---\n{listed}",
            POLICY.replace('\n', "\r\n")
        ));
        let specs: Vec<_> = found.unwrap().policies.into_iter().map(|manifest| manifest.spec).collect();
        assert!(specs.len() == 2 && specs[0] == specs[1] && specs[0].dry_run);
    }

    #[test]
    fn rejects_what_kubectl_would_and_names_the_field() {
        for (right, wrong, message) in [
            ("prefix:", "prefx:", "policy logs: spec.rules[0].filter.prefx: unknown field"),
            ("date:", "dat:", "spec.rules[0].expiration.dat: unknown field"),
            ("  exclude:", "exclude: []\nother:", "exclude: unknown field"),
            ("a: b", "a: on", "spec.rules[0].filter.tags.a: invalid type: boolean"),
            ("a: b", "a: b, c: ", "spec.rules[0].filter.tags.c: invalid type: null"),
            ("  bucket: logs\n", "", "spec: set exactly one of bucket and bucketClaimRef"),
            ("  bucket: logs\n", "  bucket: logs\n  bucketClaimRef: {name: logs}\n", "spec: set exactly one of"),
            ("prefix: app/", "prefix: app/, prefix: ''", "duplicate"),
            ("kind: LifecyclePolicy", "kind: LifeCyclePolicy", "has no kind \"LifeCyclePolicy\""),
            ("v1alpha1", "v1", "apiVersion must be"),
            ("kind: LifecyclePolicy", "Rules: []", "sluice import"),
        ] {
            let error = error(&POLICY.replace(right, wrong));
            assert!(error.contains(message), "{error}");
        }
    }

    #[test]
    fn rejects_a_set_that_kubectl_would_and_names_the_field() {
        let set = "{apiVersion: sluice.dev/v1alpha1, kind: LifecyclePolicySet, metadata: {name: all}, spec: {
            poolRef: {name: old}, selector: {names: ['logs-*']},
            template: {rules: [{id: old, filter: {prefix: ''}, expiration: {days: 1}}]}}}";
        assert_eq!(parse(set).unwrap().sets[0].policy_for("logs-1").spec.bucket, "logs-1");
        for (right, wrong, message) in [
            ("days: 1", "days: 0", "set all: spec.template.rules[0].expiration.days: must be"),
            ("{rules:", "{bucket: logs, rules:", "spec.template.bucket: unknown field"),
            ("names:", "excludeNames:", "spec.selector: set names or tags"),
            ("names: ['logs-*']", "names: [], tags: {a: b}", "spec.selector.names: must have at least"),
            ("names: ['logs-*']", "names: ['*'], tags: {}", "spec.selector.tags: must have from 1"),
            ("names: ['logs-*']", "tags: {a: b, c: null}", "spec.selector.tags.c: invalid type: null"),
            ("'logs-*']", "'*'], excludeNames: ['a-[0-9]']", "spec.selector.excludeNames: \"a-[0-9]\" must be"),
            ("name: all", &format!("name: {}", "a".repeat(64)), "at most 63 characters"),
        ] {
            let error = error(&set.replace(right, wrong));
            assert!(error.contains(message), "{error}");
        }
    }

    #[test]
    fn an_error_does_not_quote_the_lines_around_it() {
        let error = error("kind: Secret\nstringData: {key: hidden}\n  broken: [\n");
        assert!(error.contains("line 3") && !error.contains("hidden"), "{error}");
    }
}
