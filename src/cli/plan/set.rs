//! Takes a LifecyclePolicySet from a file, and gives its buckets and the policy of each.

use anyhow::{Context, bail, ensure};

use crate::api::names;
use crate::api::policy::LifecyclePolicy;
use crate::api::policy_set::{MAX_NAME_CHARS, PolicySetSpec};
use crate::cli::cluster::resource_name;
use crate::cli::output;
use crate::cli::pool::patiently;
use crate::core::lifecycle::Policy;
use crate::operator::policy_sets::{Selection, Selector};
use crate::store::Store;

pub struct SetManifest {
    pub name: String,
    pub namespace: Option<String>,
    pub spec: PolicySetSpec,
    pub selector: Selector,
}

impl SetManifest {
    pub(super) fn new(name: &str, namespace: Option<String>, spec: PolicySetSpec) -> anyhow::Result<Self> {
        ensure!(resource_name(name)?.len() <= MAX_NAME_CHARS, "the name must have at most {MAX_NAME_CHARS} characters");
        if let Err(invalid) = Policy::compile(&spec.policy_for("any")) {
            let place = if invalid.field.starts_with("spec.poolRef") { "spec" } else { "spec.template" };
            bail!("{}", invalid.to_string().replacen("spec", place, 1));
        }
        Ok(Self { name: name.to_owned(), namespace, selector: Selector::new(&spec.selection())?, spec })
    }

    /// The policy that the operator would give this bucket.
    pub fn policy_for(&self, bucket: &str) -> LifecyclePolicy {
        let mut policy = LifecyclePolicy::new(&names::set_policy(&self.name, bucket), self.spec.policy_for(bucket));
        policy.metadata.namespace.clone_from(&self.namespace);
        policy
    }

    /// The buckets that match now. It fails unless that is known of each.
    pub async fn buckets(&self, store: &dyn Store) -> anyhow::Result<Vec<String>> {
        let listed = patiently(|| Selection::of(store, &self.selector)).await;
        let mut selection = listed.with_context(|| format!("set {}: cannot list the buckets", self.name))?;
        for bucket in selection.unread.into_keys() {
            let matches = patiently(|| self.selector.matches(store, &bucket)).await;
            if matches.with_context(|| format!("set {}: cannot read the tags of bucket {bucket}", self.name))? {
                selection.matching.insert(bucket);
            }
        }
        for bucket in &selection.misnamed {
            output::warn(format_args!("set {} leaves out {bucket:?}, which no policy can name", self.name));
        }
        if selection.matching.is_empty() {
            output::warn(format_args!("set {} selects no bucket", self.name));
        }
        Ok(selection.matching.into_iter().collect())
    }
}
