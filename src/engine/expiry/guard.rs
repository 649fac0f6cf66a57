//! The guard at work: counts a rule again when a wave comes due, lets it go on or holds it, and takes the answer.

use std::collections::BTreeSet;

use jiff::Timestamp;
use kube::ResourceExt;

use super::census::{Count, Ruling};
use super::error::TurnError;
use super::schedule::ScanSchedule;
use super::status;
use super::task::Task;
use crate::api::PolicyVersion;
use crate::api::blocker::{BlockerReason, BlockerSpec, LifecycleBlocker, Resolution, Stream};
use crate::api::policy_status::Backlog;
use crate::core::lifecycle::{Permits, Policy, RuleHash, guard_scope};
use crate::engine::blockers::Failure;

/// The most rules that a GuardExceeded message describes.
const MAX_NAMED_RULES: usize = 5;

#[derive(Default)]
pub struct Guard {
    recount: Option<Count>,
    /// The rules that were just counted. Each may send one batch whatever its terms, so a count leads to some work.
    just_counted: BTreeSet<RuleHash>,
}

impl Guard {
    /// Whether it is counting, or the work that its count interrupted has yet to be taken up.
    pub fn has_work(&self) -> bool {
        self.recount.is_some() || !self.just_counted.is_empty()
    }

    pub fn wants_count(&self) -> bool {
        self.recount.is_some()
    }

    /// For a count that has not begun, when more of the rules' allowances may have come free.
    pub fn drop_count(&mut self) {
        self.recount = None;
    }

    /// For a turn that every key source has had its part in.
    pub fn end_turn(&mut self) {
        self.just_counted.clear();
    }

    /// Ends the count and the scan that are under way.
    pub fn start_over(&mut self, schedule: &mut ScanSchedule) {
        schedule.owe_scan();
        (self.recount, schedule.status.recount) = (None, None);
    }

    /// It changes what is due, so every rule is counted again.
    pub async fn adopt_cutover(&mut self, task: &mut Task, cutover: Option<Timestamp>) -> Result<(), TurnError> {
        let Task { spec, schedule, blockers, .. } = task;
        if let Some(policy) = Policy::compile(spec).ok().filter(|_| spec.use_origin_time_before.is_none()) {
            blockers.supersede(BlockerReason::GuardExceeded, None).await?;
            self.start_over(schedule);
            schedule.status.cleared_under = guard_scope(spec, cutover);
            schedule.policy = policy.with_cutover(cutover);
            schedule.set_permits(Permits::default());
        }
        schedule.status.cutover_time = cutover;
        Ok(())
    }

    /// Stops the turn for a count if the rules' terms do not cover these deletes.
    pub fn check_terms(
        &mut self,
        task: &Task,
        wanted: impl IntoIterator<Item = (RuleHash, i64)>,
    ) -> Result<(), TurnError> {
        let (permits, now) = (&task.schedule.permits, task.bucket.now);
        let short = permits.short_of(wanted, &task.spec.guard, now);
        if short.is_subset(&self.just_counted) {
            self.just_counted.retain(|rule| !short.contains(rule));
            return Ok(());
        }
        let lapsed = |rule| permits.cleared.contains(&rule) && permits.has_lapsed(rule, now);
        self.recount =
            Count::new(&task.schedule.policy, &task.spec.guard, now, |rule| short.contains(&rule) || lapsed(rule));
        Err(TurnError::Recount)
    }

    /// Counts some pages for the rules that need new terms. Returns whether there were any; nothing is deleted meanwhile.
    pub async fn recount_turn(&mut self, task: &mut Task) -> Result<bool, TurnError> {
        if self.recount.is_none() && !task.spec.dry_run {
            let (permits, stored) = (&task.schedule.permits, task.schedule.status.recount.as_ref());
            let was_counting = |rule: RuleHash| {
                stored.is_some_and(|count| count.rules.iter().any(|tally| tally.rule_hash == rule.to_string()))
            };
            let wanted = |rule| permits.lacks_terms(rule) || (permits.cleared.contains(&rule) && was_counting(rule));
            let needed =
                stored.is_some() || task.schedule.active.actions().iter().any(|it| permits.lacks_terms(it.hash));
            let count =
                needed.then(|| Count::new(&task.schedule.policy, &task.spec.guard, task.bucket.now, wanted)).flatten();
            self.recount = count.map(|count| count.resume(stored));
        }
        let Some(mut count) = self.recount.take() else {
            task.schedule.status.recount = None;
            return Ok(false);
        };
        task.schedule.status.recount = Some(count.progress.clone());
        if task.bucket.count_pages(&task.schedule.policy, &mut count, task.context.control.room_for_pages()).await? {
            let rulings = count.rulings(&task.schedule.permits, task.bucket.now);
            enact(task, &rulings, true).await?;
            task.schedule.status.recount = None;
            self.just_counted.extend(rulings.iter().map(|ruling| ruling.hash));
        } else {
            task.schedule.status.recount = Some(count.progress.clone());
            self.recount = Some(count);
        }
        Ok(true)
    }
}

fn questions(task: &Task) -> impl Iterator<Item = &LifecycleBlocker> {
    task.blockers.open().filter(|blocker| blocker.guards(task.schedule.generation))
}

/// Whether the blocker's message is about this rule. One that is not named after its rules is about them all.
fn asks_about(task: &Task, blocker: &LifecycleBlocker, rule: RuleHash) -> bool {
    match task.schedule.permits.terms.get(&rule) {
        Some(terms) => terms.blocker == blocker.name_any(),
        None => task.blockers.name(&Failure { spec: blocker.spec.clone(), ..Failure::default() }) == blocker.name_any(),
    }
}

fn held_rules(task: &Task) -> impl Iterator<Item = RuleHash> {
    task.schedule.policy.enabled().filter(|action| !task.schedule.is_active(action)).map(|action| action.hash)
}

fn has_asked(task: &Task) -> bool {
    held_rules(task).all(|rule| questions(task).any(|blocker| asks_about(task, blocker, rule)))
}

/// Whether the guard has asked about every rule that it holds, and nobody has asked for a new count.
pub fn waits(task: &Task) -> bool {
    has_asked(task) && !questions(task).any(LifecycleBlocker::is_answered)
}

/// A guard's blocker that was deleted while no task ran comes back only by a count.
pub fn count_if_unasked(task: &mut Task) {
    if !has_asked(task) && task.schedule.status.scan.is_none() {
        task.schedule.owe_scan();
    }
}

/// Settles the count of every rule that is not cleared. Returns what those that passed have due.
pub async fn settle(task: &mut Task, count: &Count) -> Result<Backlog, TurnError> {
    let rulings = count.rulings(&task.schedule.permits, task.bucket.now);
    task.schedule.status.held_by_guard = Backlog::default();
    let open = enact(task, &rulings, false).await?;
    task.blockers.supersede(BlockerReason::GuardExceeded, open.as_deref()).await?;
    let mut passed = Backlog::default();
    rulings.iter().filter(|ruling| ruling.excess.is_none()).for_each(|ruling| passed += ruling.due);
    Ok(passed)
}

/// Lets the rules that passed act, and opens one blocker for the rest. Returns its name.
async fn enact(task: &mut Task, rulings: &[Ruling], again: bool) -> Result<Option<String>, TurnError> {
    let held: Vec<_> = rulings.iter().filter(|ruling| ruling.excess.is_some()).collect();
    let failure = failure_of(task, &held, again);
    let mut permits = task.schedule.permits.clone();
    for ruling in rulings {
        let mut terms = ruling.terms.clone();
        match failure.as_ref().filter(|_| ruling.excess.is_some()) {
            Some(failure) => {
                terms.blocker = task.blockers.name(failure);
                permits.cleared.remove(&ruling.hash);
            }
            None => drop(permits.cleared.insert(ruling.hash)),
        }
        permits.terms.insert(ruling.hash, terms);
    }
    permit(task, permits).await?;
    held.iter().for_each(|ruling| task.schedule.status.held_by_guard += ruling.due);
    let Some(failure) = failure else { return Ok(None) };
    Ok(Some(task.blockers.raise(failure).await?))
}

fn failure_of(task: &Task, held: &[&Ruling], again: bool) -> Option<Failure> {
    let (first, subject) = (held.first()?, &task.context.subject);
    let describe = |ruling: &&Ruling| {
        format!("Rule {:?} would expire {}.", ruling.rule_id, ruling.excess.as_deref().unwrap_or_default())
    };
    let mut found: Vec<_> = held.iter().take(MAX_NAMED_RULES).map(describe).collect();
    if held.len() > MAX_NAMED_RULES {
        found.push(format!("{} more rules go past the guard too.", held.len() - MAX_NAMED_RULES));
    }
    let version =
        PolicyVersion { name: subject.name.clone(), uid: subject.uid.clone(), generation: task.schedule.generation };
    let spec = BlockerSpec {
        stream: Stream::Bootstrap,
        reason: BlockerReason::GuardExceeded,
        rule_id: Some(first.rule_id.clone()),
        rule_hash: Some(first.hash.to_string()),
        policies: vec![version],
        ..BlockerSpec::default()
    };
    let message = format!(
        "{} {}; other rules go on. If it is meant, set resolution to Resume, which also allows later waves of up \
         to twice the size. If not, edit the policy. Retry counts again.",
        found.join(" "),
        if again { "Nothing more is deleted for that" } else { "Nothing was deleted for that" }
    );
    let salt = held.iter().map(|ruling| ruling.hash.to_string()).collect();
    Some(Failure { spec, salt, message, last_error: String::new() })
}

/// Stored before the rules act: a second count, after some deletes, would judge what is left.
async fn permit(task: &mut Task, permits: Permits) -> Result<(), TurnError> {
    let before = task.schedule.set_permits(permits);
    if let Err(error) = status::save(task).await {
        task.schedule.set_permits(before);
        return Err(error.into());
    }
    Ok(())
}

pub async fn answer(task: &mut Task, blocker: &LifecycleBlocker) -> Result<(), TurnError> {
    if held_rules(task).next().is_some() && blocker.guards(task.schedule.generation) {
        match blocker.resolution() {
            Resolution::Resume => resume_rules(task, blocker).await?,
            Resolution::Retry => {
                // The count answers the blocker when it ends.
                if task.schedule.status.scan.as_ref().is_none_or(|scan| scan.count.is_none()) {
                    task.schedule.owe_scan();
                }
                return Ok(());
            }
            Resolution::Pending | Resolution::Quarantine => return Ok(()),
        }
    }
    Ok(task.blockers.resolve(&blocker.name_any()).await?)
}

async fn resume_rules(task: &mut Task, blocker: &LifecycleBlocker) -> Result<(), TurnError> {
    let mut permits = task.schedule.permits.clone();
    for rule in held_rules(task).filter(|rule| asks_about(task, blocker, *rule)) {
        permits.cleared.insert(rule);
        if let Some(terms) = permits.terms.get_mut(&rule) {
            // However long the answer took, it holds for the count that follows.
            terms.recount_time = terms.recount_time.map(|time| time.max(task.bucket.now));
        }
    }
    task.schedule.owe_scan();
    if held_rules(task).all(|rule| permits.cleared.contains(&rule)) {
        task.schedule.status.held_by_guard = Backlog::default();
    }
    permit(task, permits).await
}
