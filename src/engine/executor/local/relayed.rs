//! Deletes through SeaweedFS's own server. That compares an entry's fingerprint and knows no rule,
//! so the re-read, the verdict, the fence and the audit stay here.

use std::collections::BTreeMap;

use async_trait::async_trait;
use futures::{FutureExt, StreamExt, stream};

use super::{Local, Plan, Run, Step};
use crate::core::history::Versioning;
use crate::core::lifecycle::ActionKind;
use crate::engine::audit::Act;
use crate::engine::deleter::Due;
use crate::engine::executor::{Batch, Executed, Interruption, Noop, Order, Outcome, Target};
use crate::store::{ErrorKind, Fingerprint};

const NO_FILER: &str = "The pool's executor is SeaweedFS's own, which deletes only what it is given the filer's record \
                        of. Name the filer in the pool's spec.changeLog.filers";
const NOT_ATOMIC: &str = "The pool's executor is SeaweedFS's own, which checks an object and deletes it in two steps, so \
                          it could take a write or an undelete that lands between them. The safe way is `sluice \
                          executor`, or no executor. To accept that risk, set spec.allowUnconditionalDelete";
const NOT_ABLE: &str = "The pool's executor is SeaweedFS's own, which cannot carry out sizeLimit, or thinning of folders. \
                        Use `sluice executor` or no executor, or disable that rule";

/// One thing that the server can do.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Deed<'a> {
    /// Deletes the current version, or puts a marker on it. With no id, the server finds that version itself.
    Expire(Option<&'a str>, Fingerprint),
    RemoveNoncurrent(&'a str, Fingerprint),
    /// The server checks that the marker is all that is left.
    RemoveLastMarker(&'a str, Fingerprint),
    Abort(&'a str),
}

#[async_trait]
pub trait Relay: Send + Sync {
    async fn send(&self, order: &Order, deed: Deed<'_>) -> Result<Outcome, Interruption>;
}

/// The outcomes of one key's orders, and what cut off the rest.
type Settled = (Vec<(usize, Outcome)>, Option<Interruption>);

impl Local {
    pub async fn execute_through(&self, relay: &dyn Relay, batch: Batch<'_>) -> Executed {
        let mut run = Run { local: self, batch, outcomes: vec![None; batch.orders.len()] };
        let interruption = run.relay_all(relay).await.err();
        Executed::new(run.outcomes, interruption)
    }
}

impl Run<'_> {
    async fn relay_all(&mut self, relay: &dyn Relay) -> Result<(), Interruption> {
        let is_beyond_it =
            |order: &Order| matches!(order.action.1, ActionKind::SizeLimit | ActionKind::ThinningFolders);
        if self.batch.orders.iter().any(is_beyond_it) {
            return Err(Interruption::Unusable(NOT_ABLE.to_owned()));
        }
        let Some((Plan { hidings, removals, exposed, tops, aborts }, _)) = self.plan().await? else { return Ok(()) };
        let exposed = exposed.into_iter().map(|exposed| exposed.step);
        let mut keys: BTreeMap<_, Vec<Step>> = BTreeMap::new();
        for step in hidings.into_iter().chain(removals).chain(exposed).chain(tops) {
            keys.entry(self.key(step.order)).or_default().push(step);
        }
        if !keys.is_empty() && !self.local.allow_unconditional {
            return Err(Interruption::Unusable(NOT_ATOMIC.to_owned()));
        }
        self.batch.fence.check_fence().await?;
        let run = &*self;
        let entries = keys.into_values().map(|steps| run.relay_key(relay, steps).boxed());
        let uploads = aborts.iter().map(|(order, due)| run.relay_abort(relay, *order, due).boxed());
        let work: Vec<_> = entries.chain(uploads).collect();
        let settled: Vec<Settled> = stream::iter(work).buffered(run.store().concurrency().max(1)).collect().await;
        let mut first = None;
        for (outcomes, interruption) in settled {
            outcomes.into_iter().for_each(|(order, outcome)| self.outcomes[order] = Some(outcome));
            first = first.or(interruption);
        }
        first.map_or(Ok(()), Err)
    }

    /// Oldest first, one at a time. A marker stays if anything below it did, which it keeps deleted.
    async fn relay_key(&self, relay: &dyn Relay, mut steps: Vec<Step>) -> Settled {
        steps.sort_by_key(|step| step.at);
        let (mut outcomes, mut stayed) = (Vec::new(), Vec::new());
        for step in &steps {
            if stayed.contains(&step.order) {
                continue;
            }
            let outcome = if step.entry.is_marker() && !stayed.is_empty() {
                Outcome::NoopResolved(Noop::Changed)
            } else {
                match self.relay_step(relay, step).await {
                    Ok(outcome) => outcome,
                    Err(interruption) => return (outcomes, Some(interruption)),
                }
            };
            if outcome != Outcome::Done {
                stayed.push(step.order);
            }
            if outcome != Outcome::Done || step.last {
                outcomes.push((step.order, outcome));
            }
        }
        (outcomes, None)
    }

    async fn relay_step(&self, relay: &dyn Relay, step: &Step) -> Result<Outcome, Interruption> {
        let (bucket, order, entry) = (self.batch.bucket, &self.batch.orders[step.order], &step.entry);
        let is_current = step.last && !order.is_for_noncurrent();
        let expires = is_current && !entry.is_marker();
        // All that it can do to the current version of a versioned bucket is to put a marker on it.
        let only_hides = expires && bucket.versioning != Versioning::Unversioned;
        if only_hides && (self.deleter().act(&step.due).audit != "AddMarker" || order.key.ends_with('/')) {
            return Ok(Outcome::refused("SeaweedFS's own executor cannot delete a versioned bucket's current version"));
        }
        // In these two cases the server does not check which entry is current, so that is read as late as it can be.
        let named = expires && bucket.versioning == Versioning::Suspended;
        if named || (!is_current && entry.is_null()) {
            let history = self.store().history(bucket, &order.key).await?;
            if history.doubt.is_some() || history.current().is_some_and(|top| top.id == entry.id) != is_current {
                return Ok(Outcome::NoopResolved(Noop::Changed));
            }
        }
        let fingerprint = match self.store().fingerprint(bucket, &order.key, entry).await {
            Ok(Some(fingerprint)) => fingerprint,
            Ok(None) => return Ok(Outcome::NoopResolved(Noop::Changed)),
            Err(error) if error.kind == ErrorKind::NotImplemented => {
                return Err(Interruption::Unusable(NO_FILER.to_owned()));
            }
            Err(error) => return Err(error.into()),
        };
        let deed = match (expires, is_current) {
            // Given an id, it would compare that version and then hide whichever is current.
            (true, _) => Deed::Expire(named.then_some(entry.id.as_str()), fingerprint),
            (false, true) => Deed::RemoveLastMarker(&entry.id, fingerprint),
            (false, false) => Deed::RemoveNoncurrent(&entry.id, fingerprint),
        };
        self.audited(relay, order, &step.due, deed).await
    }

    async fn relay_abort(&self, relay: &dyn Relay, index: usize, due: &Due) -> Settled {
        let order = &self.batch.orders[index];
        let Target::Upload { id } = &order.target else { return Settled::default() };
        match self.audited(relay, order, due, Deed::Abort(id)).await {
            Ok(outcome) => (vec![(index, outcome)], None),
            Err(interruption) => (Vec::new(), Some(interruption)),
        }
    }

    async fn audited(
        &self,
        relay: &dyn Relay,
        order: &Order,
        due: &Due,
        deed: Deed<'_>,
    ) -> Result<Outcome, Interruption> {
        let (principal, act) = (&self.local.principal, self.deleter().act(due));
        principal.audit.intend(std::slice::from_ref(&act));
        let answer = relay.send(order, deed).await;
        match &answer {
            Ok(Outcome::Done) => principal.audit.record(&act),
            Ok(Outcome::RetryLater(_)) | Err(_) => {
                let reason = format!("{} was sent and may have taken effect", act.audit);
                principal.audit.record(&Act { audit: "Unconfirmed", reason: Some(&reason), ..act });
            }
            Ok(_) => {}
        }
        answer
    }
}
