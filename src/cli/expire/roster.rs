//! Takes a file's manifests, and gives the policies to run: its own, and those that its sets give their buckets.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::convert::Infallible;
use std::sync::Arc;

use tokio::sync::watch;

use crate::cli::output;
use crate::cli::plan::manifest::Manifests;
use crate::cli::plan::{Manifest, SetManifest};
use crate::operator::policy_sets::{LISTING_GAP, Selection};
use crate::standalone::Folder;
use crate::standalone::expiring::{Policies, Policy};
use crate::store::Store;

pub struct Roster<'a> {
    folder: &'a Folder,
    store: &'a dyn Store,
    own: Policies,
    /// Each with its policies by bucket.
    sets: Vec<(&'a SetManifest, BTreeMap<String, Arc<Policy>>)>,
}

impl<'a> Roster<'a> {
    pub async fn of(folder: &'a Folder, store: &'a dyn Store, manifests: &'a Manifests) -> anyhow::Result<Self> {
        let own = manifests.policies.iter().map(|manifest| apply(folder, manifest.clone()));
        let mut roster = Self { folder, store, own: own.collect::<anyhow::Result<_>>()?, sets: Vec::new() };
        for set in &manifests.sets {
            let mut members = BTreeMap::new();
            for bucket in set.buckets(store).await? {
                members.insert(bucket.clone(), apply(folder, set.policy_for(&bucket).try_into()?)?);
            }
            roster.sets.push((set, members));
        }
        Ok(roster)
    }

    pub fn policies(&self) -> Policies {
        self.own.iter().chain(self.sets.iter().flat_map(|(_, members)| members.values())).cloned().collect()
    }

    /// Lets buckets join and leave. What cannot be read changes nothing.
    pub async fn follow(mut self, policies: &watch::Sender<Policies>) -> anyhow::Result<Infallible> {
        loop {
            tokio::time::sleep(LISTING_GAP).await;
            for (set, members) in &mut self.sets {
                let Selection { matching, unread, .. } = match Selection::of(self.store, &set.selector).await {
                    Ok(selection) => selection,
                    Err(error) => {
                        output::warn(format_args!("set {}: cannot list the buckets: {error}", set.name));
                        continue;
                    }
                };
                if let Some((bucket, error)) = unread.first_key_value() {
                    output::warn(format_args!("set {}: cannot read the tags of bucket {bucket}: {error}", set.name));
                }
                members.retain(|bucket, _| matching.contains(bucket) || unread.contains_key(bucket));
                for bucket in matching {
                    if let Entry::Vacant(place) = members.entry(bucket) {
                        let policy = apply(self.folder, set.policy_for(place.key()).try_into()?)?;
                        place.insert(policy);
                    }
                }
            }
            policies.send_replace(self.policies());
        }
    }
}

fn apply(folder: &Folder, manifest: Manifest) -> anyhow::Result<Arc<Policy>> {
    Policy::apply(folder, &manifest.name, manifest.spec).map(Arc::new)
}
