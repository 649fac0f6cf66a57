//! Takes the task's state, and reports its status.

use jiff::{SignedDuration, Timestamp};

use super::census::count;
use super::health::health;
use super::holds::StreamId;
use super::schedule::earliest;
use super::task::Task;
use crate::api::blocker::BlockerReason;
use crate::api::policy_status::{Backlog, DegradedReason, PolicyStatus};
use crate::engine::control::{ControlError, Health};

/// What has been due for less than this is being dealt with, and is no backlog.
const GRACE: SignedDuration = SignedDuration::from_secs(10);

pub fn publish(task: &mut Task) {
    let (status, health) = summarize(task);
    task.sink.publish(status, health);
}

/// For what must be stored before the next step is taken.
pub async fn save(task: &mut Task) -> Result<(), ControlError> {
    let (status, health) = summarize(task);
    task.sink.save(status, health).await
}

fn summarize(task: &mut Task) -> (PolicyStatus, Health) {
    let blocked: Vec<_> = task.blockers.open().filter(|blocker| blocker.spec.key.is_some()).collect();
    let retried: Vec<_> = task.holds.values().filter_map(|hold| hold.action).collect();
    task.schedule.degrade(task.context.control.now(), |action| {
        let named = blocked.iter().any(|blocker| {
            blocker.spec.rule_hash.as_ref() == Some(&action.status.rule_hash)
                && blocker.spec.action_kind == Some(action.rule.kind.to_string())
        });
        let failing = (named || retried.contains(&action.rule.id())).then_some(DegradedReason::DeleteFailures);
        let full = (action.log.follows && action.overflowed).then_some(DegradedReason::PendingFull);
        // A reason that explains the mode comes first.
        action.log.degraded.filter(|_| !action.log.follows).or(full).or(failing).or(action.log.degraded)
    });

    let active = task.schedule.actions.iter().filter(|action| task.schedule.is_active(&action.rule));
    let unlisted = earliest(active.map(|action| action.reach));
    let held = earliest(task.holds.values().map(|hold| Some(hold.since)));
    let (stuck, late) = (stuck(task), late(task, unlisted));
    let status = &mut task.schedule.status;
    // A dry run keeps no list of keys, so its time stands until the next scan.
    if !task.spec.dry_run {
        status.next_due_time = earliest([task.pending.earliest(), unlisted, held]);
    }
    status.backlog = task.schedule.unscanned.counted;
    if status.backlog.is_empty() {
        status.backlog = stuck;
    }
    status.backlog += late;
    status.backlog += status.held_by_guard;
    status.backlog += status.held_as_unconditional;
    (task.schedule.render(), health(task))
}

/// What the held streams wait for. Of an earlier task's hold only the blocker is left, which counts as one version.
fn stuck(task: &Task) -> Backlog {
    let mut stuck = Backlog::default();
    task.holds.values().for_each(|hold| stuck += hold.backlog);
    for blocker in task.blockers.open().filter(|_| !task.spec.dry_run) {
        let spec = &blocker.spec;
        let is_due = spec.key.is_some() && spec.rule_hash.is_some() && spec.reason != BlockerReason::UndeleteOvertaken;
        if is_due && !task.holds.contains_key(&StreamId::named_by(spec)) {
            let oldest_due_time = blocker.status.as_ref().and_then(|status| status.first_seen_time);
            stuck += Backlog { versions: 1, bytes: 0, oldest_due_time };
        }
    }
    stuck
}

/// What the task has not kept up with. A key of Pending counts as one version, and so do all that it had no room for.
fn late(task: &Task, unlisted: Option<Timestamp>) -> Backlog {
    let Some(before) = task.bucket.now.checked_sub(GRACE).ok().filter(|_| !task.spec.dry_run) else {
        return Backlog::default();
    };
    let unlisted = earliest([unlisted, task.schedule.unscanned.owed_since]).filter(|time| *time <= before);
    Backlog {
        versions: count(task.pending.keys.due(before).count() + usize::from(unlisted.is_some())),
        bytes: 0,
        oldest_due_time: earliest([task.pending.keys.earliest().filter(|time| *time <= before), unlisted]),
    }
}
