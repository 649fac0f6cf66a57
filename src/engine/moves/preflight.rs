//! The Plan stage. It only reads: counts what a move would do, names what it cannot keep, and stops a stage for that.

mod census;
mod count;
mod findings;
#[cfg(test)]
mod tests;

use super::summary::{advice, outstanding};
use super::{RECHECK, Stop, Task};
use crate::api::decommission::{BucketStatus, Finding, FindingName, MovePhase, Pass, PlanCounts, Stage};
use crate::api::reason::Reason;
use crate::core::history::History;
use crate::store::Bucket;

/// The two buckets as preflight found them.
pub struct Survey<'a> {
    pub source: &'a Bucket,
    pub target: Option<&'a Bucket>,
    pub native_rules: &'a [Option<String>; 2],
    pub has_tags: bool,
    /// The target is not yet the clients'.
    pub before_cutover: bool,
    /// A pool that cannot be asked for hidden keys.
    pub blind_pool: Option<&'a str>,
}

/// An empty `dir/`, whose loss to a racing write of the same thing loses nothing.
pub fn is_folder_marker(history: &History) -> bool {
    history.key.ends_with('/') && history.entries.iter().all(|entry| entry.size == 0)
}

/// Whether the walk notes this finding, or it tells of a change that has since been made. A fresh look would lose it.
fn lasts(name: FindingName) -> bool {
    use FindingName::*;
    name.is_of_keys()
        || matches!(name, BucketConfigNotCopied | EnablesVersioning | ContentTypeReset | TargetDiffers | TargetOnlyKeys)
}

fn put(status: &mut BucketStatus, name: FindingName, stops: Option<Stage>, message: String) {
    status.findings.retain(|finding| finding.name != name);
    status.findings.push(Finding { name, bucket: status.name.clone(), message, stops });
    status.findings.sort_by_key(|finding| finding.name);
}

impl Task {
    /// Counts if that is owed, and notes the findings. It ends the step at Plan, or if a finding stops the copy.
    pub(super) async fn preflight(&self, survey: &Survey<'_>) -> Result<(), Stop> {
        let (tracker, stage) = (&self.tracker, self.job.spec.stage);
        let planning = stage == Stage::Plan && survey.before_cutover;
        let generation = self.context.fence.subject.as_ref().map_or(0, |subject| subject.1);
        let from = self.job.source.capabilities();
        let sees_all = u8::from(from.lists_every_key);
        let planned_for = Some(format!("{}-{generation}-{sees_all}", self.fence_hash(survey.native_rules)));
        if tracker.read(|status| status.plan.is_none() || (planning && status.planned_for != planned_for)) {
            let pass = Pass { stage: Stage::Plan, start_time: self.context.control.now(), ..Pass::default() };
            tracker.update(|status| {
                (status.plan, status.planned_for, status.pass) = (Some(PlanCounts::default()), planned_for, Some(pass));
                status.findings.retain(|finding| !finding.name.is_of_keys());
            });
        }
        if tracker.read(|status| status.pass.as_ref().is_some_and(|pass| pass.stage == Stage::Plan)) {
            self.count(survey).await?;
        }
        // Once the walk has begun, `fit_target` sees to this at each step.
        if planning || (survey.before_cutover && tracker.read(|status| status.claim.is_none())) {
            self.foresee_protections(survey.source, survey.target).await?;
        }
        tracker.update(|status| {
            status.found_late &= stage >= Stage::Cutover;
            let claimed = status.claim.is_some();
            status.findings.retain(|finding| {
                (claimed && lasts(finding.name))
                    || matches!(finding.name, FindingName::BucketProtectionNotCopied | FindingName::AnonymousWrites)
            });
            // After a whole pass, the walk knows the keys better than the count does.
            let walked = !planning && status.last_pass.is_some();
            for (name, stops, message) in self.findings(survey, status) {
                if !(walked && name.is_of_keys()) {
                    put(status, name, stops, message);
                }
            }
        });
        if planning {
            let message = tracker.read(|status| advice(outstanding(&self.job.spec, status), false));
            let message = message.as_deref().unwrap_or("Nothing stops the move. Set spec.stage to Copy to begin.");
            return Err(Stop::reached(MovePhase::Planned, message, RECHECK * 20));
        }
        self.may_begin(Stage::Copy)
    }

    /// Ends the step if a finding about the whole bucket, which nobody has accepted, stops this stage.
    pub(super) fn may_begin(&self, stage: Stage) -> Result<(), Stop> {
        let advice = self
            .tracker
            .read(|status| advice(outstanding(&self.job.spec, status).filter(|finding| finding.bars(stage)), false));
        advice.map_or(Ok(()), |advice| Err(Stop::stalled(Reason::FindingsNotAccepted, advice)))
    }

    /// Notes a finding that only informs.
    pub(super) fn note(&self, name: FindingName, message: String) {
        self.tracker.update(|status| put(status, name, None, message));
    }

    pub(super) fn note_stopping(&self, name: FindingName, stage: Stage, message: String) {
        self.tracker.update(|status| put(status, name, Some(stage), message));
    }

    pub(super) fn forget(&self, name: FindingName) {
        self.tracker.update(|status| status.findings.retain(|finding| finding.name != name));
    }
}
