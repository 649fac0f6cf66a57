//! Words the findings about identities. They name access keys and statements, and never a secret.

use std::collections::{BTreeMap, BTreeSet};

use crate::api::decommission::{FindingName, Stage};
use crate::core::access::grants::Grant;
use crate::core::access::mirror::{Mirror, Withheld};
use crate::core::access::rights::Gap;
use crate::core::access::tenant::{Name, Tenant};
use crate::engine::moves::Tracker;

#[derive(Default)]
pub struct Remarks {
    pub not_copied: Vec<String>,
    reaching: Vec<String>,
    /// With the keys that each concerns.
    gaps: BTreeMap<Gap, BTreeSet<String>>,
}

fn keys(names: &BTreeSet<String>) -> String {
    let quoted: Vec<_> = names.iter().map(|name| format!("{name:?}")).collect();
    format!("{} {}", if names.len() == 1 { "Key" } else { "Keys" }, quoted.join(", "))
}

impl Remarks {
    pub fn of_mirror(&mut self, source: &Tenant, mirror: &Mirror, bucket: &str) {
        let mut by_cause = BTreeMap::<_, BTreeSet<_>>::new();
        mirror.withheld.iter().for_each(|(key, why)| _ = by_cause.entry(why).or_default().insert(key.clone()));
        for (why, names) in by_cause {
            let (list, why) = match why {
                Withheld::Orphan(user) => (
                    &mut self.not_copied,
                    format!(
                        "the user {user:?} is from LDAP or OpenID, or is the root user and the source pool has other keys"
                    ),
                ),
                Withheld::NoRoot => (
                    &mut self.not_copied,
                    "they are the root user's, and the target pool has other keys than its root's".to_owned(),
                ),
                Withheld::Taken((kind, name)) => (
                    &mut self.not_copied,
                    format!("the target has another {kind} {name:?}, which is left alone, or takes any key"),
                ),
                Withheld::Reaches(other) => (
                    &mut self.reaching,
                    format!(
                        "the same rights would reach into the target's bucket {other}. Accept this to copy them so"
                    ),
                ),
            };
            list.push(format!("{}: not copied, since {why}.", keys(&names)));
        }
        let say = |(key, bucket)| {
            format!(
                "Key {key:?}: its rights on the source would reach into the target's bucket {bucket}, so changes to it wait. Accept this to copy them."
            )
        };
        self.reaching.extend(mirror.reaching.iter().map(say));
        if source.has_federated_users {
            self.not_copied.push("Users from LDAP or OpenID have policies on the source, and are not copied.".into());
        }
        for (key, _) in mirror.left_behind.iter().filter(|(_, from)| from == bucket) {
            self.add(key, "its policies".into(), "a pattern matches the bucket's old name and not its new one", true);
        }
    }

    pub fn of_key(&mut self, source: &Tenant, name: &Name, grant: &Grant) {
        grant.gaps.iter().for_each(|gap| self.add(&name.1, gap.origin.clone(), &gap.why, gap.is_of_data));
        for origin in source.caller(name).administration() {
            self.add(&name.1, origin.to_owned(), "rights over the server cannot be granted", false);
        }
        if let Some(group) = source.disabled_group_of(name) {
            self.add(
                &name.1,
                format!("group {group:?}"),
                "MinIO gives the members of a disabled group no rights at all",
                false,
            );
        }
    }

    fn add(&mut self, key: &str, origin: String, why: &str, is_of_data: bool) {
        self.gaps.entry(Gap { origin, why: why.to_owned(), is_of_data }).or_default().insert(key.to_owned());
    }

    pub fn show(&self, tracker: &Tracker) {
        let of = |is_of_data: bool| -> Vec<_> {
            let gaps = self.gaps.iter().filter(|(gap, _)| gap.is_of_data == is_of_data);
            gaps.map(|(gap, names)| format!("{}, in {}: {}.", keys(names), gap.origin, gap.why)).collect()
        };
        tracker.set(FindingName::IdentitiesNotCopied, Some(Stage::Cutover), &self.not_copied);
        tracker.set(FindingName::RightsOnOtherBuckets, Some(Stage::Cutover), &self.reaching);
        tracker.set(FindingName::RightsNotCopied, Some(Stage::Cutover), &of(true));
        tracker.set(FindingName::AdminRightsNotCopied, None, &of(false));
    }
}
