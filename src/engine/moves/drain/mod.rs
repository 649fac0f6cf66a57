//! The Drain stage: passes that verify and remove, until the source is empty or all that is left must stay.

pub mod completion;
mod handler;
mod late;
pub mod missing;
mod source_check;
mod verifier;
pub mod watch;

use std::sync::atomic::Ordering;

use tokio::time::Instant;

use self::completion::{draining, finish, first_page, retain};
use self::handler::DrainHandler;
use self::missing::Mode;
use self::verifier::Verifier;
use super::copier::uploads;
use super::pass::PassRunner;
use super::pass::answers::review_conflicts;
use super::step::{MIN_PAUSE, RECHECK, stop_if_blocked};
use super::{Route, Step, Stop, Task, fence};
use crate::api::decommission::{BucketStatus, FindingName, MovePhase, Pass, Tally};
use crate::api::reason::Reason;
use crate::core::history::Versioning;
use crate::engine::blockers::Blockers;
use crate::engine::deleter::Abandoned;
use crate::store::{self, ErrorKind};

pub async fn run(route: &mut Route<'_>, blockers: &mut Blockers) -> Result<Step, Stop> {
    let tracker = route.tracker;
    fence::enter(route, blockers).await?;
    if tracker.read(|status| status.phase != MovePhase::Retained) {
        tracker.working(MovePhase::Draining, "Verifying each copy and removing the source's.");
    }
    let began = Instant::now();
    let may_have_keys = settle(route, blockers.unresolved().next().is_some()).await?;
    let tally = if may_have_keys { drain_keys(route, blockers).await? } else { Some(Tally::default()) };
    let Some(tally) = tally else { return Ok(Step::Next) };
    uploads::abort_own(route).await?;
    tracker.update(|status| {
        status.copied = tally.skipped_keys + tally.deferred_keys + tally.missing_keys == 0;
        status.retained_until = tally.last_release_time;
        status.progress.get_or_insert_default().retained_versions = tally.retained_versions;
    });
    stop_if_blocked(blockers)?;
    if let Some(why) = &tally.deferred_because {
        return Ok(draining(Reason::WaitingForSource, why, RECHECK));
    }
    if tally.missing_keys > 0 {
        return Ok(draining(Reason::Draining, "More copies have been deleted on the target.", MIN_PAUSE));
    }
    let uploads = abort_old_uploads(route).await?;
    if tally.locked_keys + tally.skipped_keys + tally.history_keys > 0 {
        // A removal can bring a hidden key to light, so only a pass that removed nothing has seen all that stays.
        route.task.counts_alone.store(true, Ordering::Relaxed);
        return if tally.changed_keys > 0 { Ok(Step::Next) } else { retain(route, &tally, began.elapsed()).await };
    }
    if uploads > 0 {
        let message =
            format!("{uploads} uploads were begun on the source after cutover. Stop their writer and abort them.");
        return Ok(draining(Reason::UnfinishedUploads, message, RECHECK));
    }
    finish(route).await
}

/// A pass and, if it has counted copies that clients have deleted and they are not too many, another for their keys.
/// `None`: what it counted does not hold, and the next step counts again.
async fn drain_keys(route: &Route<'_>, blockers: &mut Blockers) -> Result<Option<Tally>, Stop> {
    let (tracker, verifier) = (route.tracker, &Verifier::new(route));
    let (missing, checker) = (&verifier.missing, &verifier.missing.checker);
    let handler = |mode| DrainHandler { route, verifier, mode };
    if tracker.read(|status| status.source_check.is_none()) {
        // AWS dates a version by when its upload began, so none that began before cutover may end after the check.
        abort_old_uploads(route).await?;
        checker.check(blockers).await?;
    }
    review_conflicts(&PassRunner { route, handler: &handler(Mode::Inspect) }, blockers).await?;
    let is_asked = missing.is_asked(blockers).await?;
    let set_aside = |blockers: &Blockers| blockers.keys().map(str::to_owned).collect::<Vec<_>>();
    let (before, is_resumed) = (set_aside(blockers), tracker.read(|status| status.pass.is_some()));
    let mode = if is_asked { Mode::Inspect } else { Mode::Drain };
    let mut tally = PassRunner { route, handler: &handler(mode) }.run(blockers).await?.tally;
    // A key that was put off, or that has only now got its blocker, is not in the counts.
    let is_counted = tally.deferred_keys == 0 && tally.causes.is_empty() && !missing.suspects_loss();
    let is_counted_elsewhere = missing.is_counted_elsewhere.load(Ordering::Relaxed);
    route.task.counts_alone.fetch_or(is_counted_elsewhere, Ordering::Relaxed);
    let is_whole = !is_resumed && !is_counted_elsewhere && set_aside(blockers) == before;
    if is_counted && !is_whole && tally.missing_keys > 0 {
        return Ok(None);
    }
    if missing.ask(&tally, blockers).await? {
        return Ok(Some(tally));
    }
    if is_asked {
        return Ok(None);
    }
    if is_counted && tally.missing_keys > 0 {
        checker.check_again().await?;
        let changed_before = tally.changed_keys;
        tally = PassRunner { route, handler: &handler(Mode::Release) }.run(blockers).await?.tally;
        tally.changed_keys += changed_before;
    }
    if tally.missing_keys == 0 {
        tracker.update(|status| status.unrecorded_accepted = false);
    }
    Ok(Some(tally))
}

/// A helper's part of a pass. It removes only the keys whose copies are all there.
pub async fn help(route: &Route<'_>, pass: Pass) -> Result<Pass, Stop> {
    let handler = &DrainHandler { route, verifier: &Verifier::new(route), mode: Mode::Drain };
    PassRunner { route, handler }.help(pass).await
}

/// With versioning on, a straggler's write gets an id of its own, which removing `null` cannot take.
/// A write begun before the switch still lands as `null`, hence the wait. Returns whether there may be keys to drain.
async fn settle(route: &mut Route<'_>, has_blockers: bool) -> Result<bool, Stop> {
    let Task { context, job, tracker, .. } = route.task;
    if tracker.read(|status| status.source_cutover_time.is_none()) {
        let now = route.source_now().await?;
        tracker.update(|status| status.source_cutover_time = Some(now));
    }
    if !route.from.capabilities().can_expose(route.source.versioning) {
        return Ok(true);
    }
    if route.source.versioning != Versioning::Enabled {
        let page = first_page(route.from.bare_if(true).as_ref(), &route.source, "").await?;
        if page.histories.is_empty() && !has_blockers {
            return Ok(false);
        }
        tracker.update(|status| (status.settled, status.switched_versioning) = (false, true));
        tracker.save().await?;
        match route.from.enable_versioning(&route.source).await {
            Err(error)
                if error.kind == ErrorKind::NotImplemented && route.accepts(FindingName::UnconditionalDelete) => {}
            Err(error) if error.kind == ErrorKind::NotImplemented => {
                let message = "The source store has neither versioning nor delete conditions. A write in the instant that a key is removed would be lost.";
                tracker.note(FindingName::UnconditionalDelete, message.into());
                let advice = format!("{message} List UnconditionalDelete in spec.acceptFindings to go on.");
                return Err(Stop::refused(Reason::FindingsNotAccepted, advice));
            }
            switched => switched?,
        }
        route.source = route.from.bucket(&route.source.name).await?;
    }
    // An adopted move cannot know when the switch was made, or whether.
    let maybe_switched = |status: &BucketStatus| {
        status.cutover_time.is_none()
            || status.findings.iter().any(|finding| finding.name == FindingName::EnablesVersioning)
    };
    if tracker.read(|status| !status.settled && maybe_switched(status)) {
        context.cancel.sleep(job.spec.settle_time.duration()).await?;
        tracker.update(|status| status.settled = true);
    }
    Ok(true)
}

/// Aborts the uploads begun before cutover, and returns how many later ones there are.
async fn abort_old_uploads(route: &Route<'_>) -> Result<usize, Stop> {
    let cutover = route.tracker.read(|status| status.source_cutover_time);
    let (mut later, mut next) = (0, None);
    loop {
        let page = route.from.uploads(&route.source, None, next.as_deref()).await?;
        let old: Vec<_> = page.uploads.iter().filter_map(|upload| Abandoned::upload(upload, cutover)).collect();
        later += page.uploads.len() - old.len();
        if !old.is_empty() {
            let aborted = fence::on_source(route).await?.delete(&old.iter().collect::<Vec<_>>()).await;
            aborted.into_iter().collect::<store::Result<()>>()?;
        }
        next = page.next;
        if next.is_none() {
            return Ok(later);
        }
    }
}
