//! The leader's part of a move: finds the buckets of an `allBuckets` move, and keeps a finished move's status current.

use std::sync::Arc;
use std::time::Duration;

use kube::ResourceExt;
use kube::api::DynamicObject;

use super::enrolment::{enrol_found, held_back, was_listed};
use super::record::{is_complete, reopen, spec_of, sum_up};
use super::too_many_buckets;
use crate::api::decommission::{DecommissionStatus, MAX_BUCKETS, MovePhase, PoolDecommission, Stage};
use crate::api::reason::Reason;
use crate::engine::control::{Health, State};
use crate::operator::agenda::{Generation, Pause, World};
use crate::operator::crew::{JobError, Shift};
use crate::operator::pools::Link;
use crate::operator::status::{StatusWriter, status_of};
use crate::store::{self, Store};

const LOOK_GAP: Duration = Duration::from_secs(15);

#[derive(Clone, PartialEq)]
pub struct RollCall {
    of: Generation<PoolDecommission>,
    /// `None` once the move is Complete.
    source: Option<Result<Link, Pause>>,
}

impl RollCall {
    pub fn new(world: &World, of: &Arc<PoolDecommission>) -> Option<Self> {
        let source = match &of.status {
            Some(status) if status.phase == MovePhase::Complete => {
                (Some(status.observed_generation) != of.metadata.generation).then_some(None)?
            }
            _ => Some(
                of.spec
                    .all_buckets
                    .then(|| world.link(&of.namespace().unwrap_or_default(), &of.spec.source_pool_ref.name))?,
            ),
        };
        Some(Self { of: Generation(of.clone()), source })
    }

    pub async fn run(&self, shift: &Shift) -> Result<(), JobError> {
        let writer = StatusWriter::new::<PoolDecommission>(shift, &self.of.metadata);
        let mut is_first = !was_listed(&status_of(&writer.read().await?)?);
        loop {
            let found = match &self.source {
                None => Ok(Default::default()),
                Some(Ok(link)) => {
                    self.list(&*link.store.until(shift.cancel.clone()), is_first).await.map_err(|error| {
                        let state = if error.is_transient() { State::Reconciling } else { State::Stalled };
                        Health::new(state, error.reason(), format!("Cannot list the source pool's buckets: {error}"))
                    })
                }
                Some(Err(Pause::Unfit(health))) => Err(health.clone()),
                Some(Err(_)) => return Ok(()),
            };
            if shift.cancel.check().is_err() {
                return Ok(());
            }
            let edit = |object: &DynamicObject, status: &mut DecommissionStatus| {
                // The listing is judged by the stage that it was made under.
                if object.metadata.generation != Some(self.of.number()) {
                    return Ok(());
                }
                let spec = spec_of(object)?;
                // Once there are buckets, their own jobs report what is wrong.
                let trouble = match (&found, status.buckets.is_empty()) {
                    (Err(health), true) => Some(health.clone()),
                    (Ok((names, _)), true) if names.len() > MAX_BUCKETS => Some(too_many_buckets()),
                    (Ok((names, held_back)), _) if self.source.is_some() && status.phase != MovePhase::Complete => {
                        enrol_found(&spec, status, names, held_back);
                        forget_deleted(status, names);
                        None
                    }
                    _ => None,
                };
                sum_up(object, &spec, status, trouble.as_ref());
                Ok(())
            };
            writer.update(edit).await?;
            is_first &= found.is_err();
            if !matches!(self.source, Some(Ok(_))) || shift.cancel.sleep(LOOK_GAP).await.is_err() {
                return Ok(());
            }
        }
    }

    /// The pool's buckets, and those of them that an earlier resource had held back.
    async fn list(&self, source: &dyn Store, is_first: bool) -> store::Result<(Vec<String>, Vec<String>)> {
        let names = source.bucket_names().await?;
        let may_cut_over = is_first && self.of.spec.stage >= Stage::Cutover;
        let held_back = if may_cut_over { held_back(source, &names).await? } else { Vec::new() };
        Ok((names, held_back))
    }
}

/// Drops each bucket that was deleted before the move claimed it. `names` may be a moment old, so its walker must agree.
fn forget_deleted(status: &mut DecommissionStatus, names: &[String]) {
    let (before, missing) = (status.buckets.len(), Reason::BucketNotFound);
    status
        .buckets
        .retain(|entry| names.contains(&entry.name) || entry.claim.is_some() || entry.health().reason != missing);
    // Only a walker's report completes a move, because that brings the last look.
    if status.buckets.len() < before && status.buckets.iter().all(is_complete) {
        status.buckets.iter_mut().find(|entry| names.contains(&entry.name)).into_iter().for_each(reopen);
    }
}
