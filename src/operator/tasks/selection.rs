//! The leader's watch over the buckets that a LifecyclePolicySet selects. It only reads, and leaves the writes to the reconciler.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use kube::ResourceExt;
use tokio::sync::watch;

use crate::api::policy_set::{BucketSelector, LifecyclePolicySet};
use crate::api::{PolicyVersion, names};
use crate::cancel::Cancellation;
use crate::engine::supervisor::{TaskContext, TaskFailure};
use crate::operator::Operator;
use crate::operator::cluster::version_of;
use crate::operator::policy_sets::fleet::Listing;
use crate::operator::policy_sets::summary::unreadable;
use crate::operator::policy_sets::{LISTING_GAP, Selection, Selector};
use crate::operator::pools::Link;

const RETRY_WAIT: Duration = Duration::from_secs(5);

/// By the set's uid: the latest listing, the task that made it, and what ends that task.
pub type Selections = watch::Sender<BTreeMap<String, (Arc<Listing>, SelectionTask, Cancellation)>>;

#[derive(Clone, PartialEq)]
pub struct SelectionTask {
    set: PolicyVersion,
    selector: BucketSelector,
    /// A new value starts the task again, and so lists at once.
    pub requested_at: String,
    pub link: Link,
}

impl SelectionTask {
    pub fn new(set: &LifecyclePolicySet, link: Link) -> Self {
        let requested_at = set.annotations().get(names::REQUESTED_AT).cloned().unwrap_or_default();
        Self { set: version_of(&set.metadata), selector: set.spec.selection(), requested_at, link }
    }

    /// What a task that has ended found, as in an earlier term, may be of any age.
    pub fn latest(&self, operator: &Operator) -> Arc<Listing> {
        match operator.selections.borrow().get(&self.set.uid) {
            Some((listing, task, cancel)) if task == self && cancel.check().is_ok() => listing.clone(),
            _ => Arc::new(Listing::Awaited),
        }
    }

    pub async fn run(&self, operator: &Operator, task: &TaskContext) -> Result<(), TaskFailure> {
        // The reconciler shows why it is invalid.
        let Ok(selector) = Selector::new(&self.selector) else { return Ok(()) };
        let store = self.link.store.until(task.cancel.clone());
        while let Ok(outcome) = task.cancel.race(Selection::of(&*store, &selector)).await {
            let (listing, wait) = match outcome {
                Ok(selection) => (Listing::Done(selection), LISTING_GAP),
                Err(error) => {
                    let health = unreadable(&format!("list the buckets of StoragePool {}", self.link.pool.1), &error);
                    self.link.heed(&health);
                    (Listing::Failed(health), RETRY_WAIT)
                }
            };
            let latest = (Arc::new(listing), self.clone(), task.cancel.clone());
            operator.selections.send_modify(|all| drop(all.insert(self.set.uid.clone(), latest)));
            if task.cancel.sleep(wait).await.is_err() {
                break;
            }
        }
        operator.selections.send_modify(|all| all.retain(|_, (.., cancel)| cancel.check().is_ok()));
        Ok(())
    }
}
