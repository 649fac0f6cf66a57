//! Says how to give the operator its rights on the Secrets and ConfigMaps of a namespace.

use super::Settings;

/// The ServiceAccount that the chart runs the operator under, as far as the pod was told.
pub struct Account {
    name: Option<String>,
    namespace: String,
    /// The chart made Roles in place of ClusterRoles.
    namespaced: bool,
}

impl Account {
    pub fn of(settings: &Settings) -> Self {
        Self {
            name: settings.service_account.clone(),
            namespace: settings.own_namespace.clone(),
            namespaced: settings.watched_namespace.is_some(),
        }
    }

    pub fn how_to_grant(&self, namespace: &str) -> String {
        let Some(name) = &self.name else {
            return format!(
                "Let the operator get Secrets, and get, list, create, update and delete ConfigMaps, in namespace {namespace}"
            );
        };
        let (value, role) = if self.namespaced {
            ("Upgrade the release".to_owned(), "role")
        } else {
            (format!("Add {namespace} to the chart's poolNamespaces"), "clusterrole")
        };
        format!(
            "{value}, or run `kubectl create rolebinding {name}-pool-access --namespace={namespace} \
             --{role}={name}-pools --serviceaccount={}:{name}`",
            self.namespace
        )
    }
}
