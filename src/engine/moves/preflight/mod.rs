//! The Plan stage. It only reads: counts what a move would do, names what it cannot keep, and stops a stage for that.

mod census;
mod count;
mod findings;
#[cfg(test)]
mod tests;

use tracing::{Instrument, info_span};

use super::fence::fence_hash;
use super::step::RECHECK;
use super::summary::{advice, outstanding};
use super::tracker::put_finding;
use super::{Step, Stop, Task, settings, switching};
use crate::api::decommission::{FindingName, MovePhase, Pass, PlanCounts, Stage};
use crate::api::switch::CutoverMode;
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

/// Whether a pass notes this finding, or it tells of a change that has since been made. A fresh survey would lose it.
fn lasts(name: FindingName) -> bool {
    use FindingName::*;
    name.is_of_keys()
        || name.is_of_clients()
        || matches!(
            name,
            ChecksumsNotCopied
                | ObjectAclsNotCopied
                | EnablesVersioning
                | ContentTypeReset
                | TargetDiffers
                | TargetOnlyKeys
        )
}

/// Counts if that is owed, and notes the findings. It gives the step's result at Plan, and fails if a finding stops Copy.
pub async fn preflight(task: &Task, survey: &Survey<'_>) -> Result<Option<Step>, Stop> {
    let (tracker, stage) = (&task.tracker, task.job.spec.stage);
    let planning = stage == Stage::Plan && survey.before_cutover;
    let generation = task.context.fence.subject.as_ref().map_or(0, |subject| subject.1);
    let from = task.job.source.capabilities();
    let sees_all = u8::from(from.lists_every_key);
    let planned_for = Some(format!("{}-{generation}-{sees_all}", fence_hash(&task.context.fence, survey.native_rules)));
    if tracker.read(|status| status.plan.is_none() || (planning && status.planned_for != planned_for)) {
        let pass = Pass { stage: Stage::Plan, start_time: task.context.control.now(), ..Pass::default() };
        tracker.update(|status| {
            (status.plan, status.planned_for, status.pass) = (Some(PlanCounts::default()), planned_for, Some(pass));
            status.findings.retain(|finding| !finding.name.is_of_keys());
        });
    }
    if tracker.read(|status| status.pass.as_ref().is_some_and(|pass| pass.stage == Stage::Plan)) {
        count::count(task, survey).instrument(info_span!("stage", stage = ?Stage::Plan)).await?;
    }
    // Once Copy has begun, `fit_target` sees to this at each step.
    if planning || (survey.before_cutover && tracker.read(|status| status.claim.is_none())) {
        settings::foresee(task, survey.source, survey.target).await?;
    }
    tracker.update(|status| {
        // A gateway has the writers of a late bucket too.
        status.found_late &= stage >= Stage::Cutover && task.job.spec.mode() != CutoverMode::Gateway;
        let claimed = status.claim.is_some();
        status.findings.retain(|finding| (claimed && lasts(finding.name)) || finding.name.is_of_settings());
        // A whole pass knows the keys better than the count does.
        let has_passed = !planning && status.last_pass.is_some();
        for (name, stops, message) in findings::findings(task, survey, status) {
            if !(has_passed && name.is_of_keys()) {
                put_finding(status, name, stops, message);
            }
        }
    });
    settings::foresee_rules(task, survey.native_rules, survey.before_cutover.then_some((survey.source, survey.target)));
    if survey.before_cutover {
        switching::foresee(task, survey.source, survey.target).await?;
    }
    if planning {
        let message = tracker.read(|status| advice(outstanding(&task.job.spec, status), false));
        let message = message.as_deref().unwrap_or("Nothing stops the move. Set spec.stage to Copy to begin.");
        return Ok(Some(Step::reached(MovePhase::Planned, message, RECHECK * 20)));
    }
    task.may_begin(Stage::Copy).map(|()| None)
}
