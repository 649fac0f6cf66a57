//! Takes the answers that people gave to a policy's blockers, and acts on each.

use jiff::Timestamp;
use kube::ResourceExt;

use super::error::TurnError;
use super::guard;
use super::holds::{Hold, StreamId};
use super::log::{self, LogSource};
use super::pending::KeyRef;
use super::task::Task;
use super::visit::{Keys, Visitor};
use crate::api::blocker::{BlockerReason, LifecycleBlocker, Resolution};
use crate::core::lifecycle::{UploadVerdict, Why};
use crate::engine::executor::{Judge, Local};
use crate::engine::retry;

/// `is_edited`: the spec has changed since the open blockers' keys were last judged.
pub async fn take(visitor: &mut Visitor<'_>, log: &mut Option<LogSource>, is_edited: bool) -> Result<(), TurnError> {
    for blocker in visitor.task.blockers.unresolved().cloned().collect::<Vec<_>>() {
        let task = &mut *visitor.task;
        let is_open = task.blockers.open().any(|open| open.metadata.name == blocker.metadata.name);
        match &blocker.spec.key {
            None if blocker.spec.reason == BlockerReason::GuardExceeded => guard::answer(task, &blocker).await?,
            None if blocker.spec.reason == BlockerReason::LostLog => log::answer_lost(log, task, &blocker).await?,
            Some(key) if blocker.is_answered() => answer_key(visitor, &blocker, key).await?,
            Some(key) if is_open && is_edited => resolve_if_moot(task, &blocker, key).await?,
            _ => {}
        }
    }
    guard::count_if_unasked(visitor.task);
    Ok(())
}

/// After an edit of the spec, no rule may want the key any more. This only reads: nobody has answered.
async fn resolve_if_moot(task: &mut Task, blocker: &LifecycleBlocker, key: &str) -> Result<(), TurnError> {
    // A reason marks a quarantine that was deleted and came back, and that is for a person to lift.
    let was_quarantined = blocker.status.as_ref().is_some_and(|status| !status.resolution_reason.is_empty());
    if was_quarantined || blocker.spec.reason == BlockerReason::UndeleteOvertaken {
        return Ok(());
    }
    let store = task.bucket.store.as_ref();
    let wanted = if blocker.spec.upload_id.is_some() {
        let uploads = Local::uploads_of(store, &task.bucket.settings, key).await?;
        let mut verdicts = uploads.iter().map(|upload| task.schedule.policy.evaluate_upload(upload, task.bucket.now));
        verdicts.any(|verdict| matches!(verdict, UploadVerdict::AbortUpload { .. }))
    } else {
        let mut histories = store.histories(&task.bucket.settings, &[key.to_owned()]).await?;
        let judge = Judge::new(store, &task.bucket.settings, task.bucket.now, None);
        let is_free = |why: &Why| {
            use Why::{Excluded, FilterMismatch, NoRule, NotDue, TooFewNewer};
            matches!(why, NoRule | Excluded | FilterMismatch(_) | NotDue { .. } | TooFewNewer(_))
        };
        judge.verdicts(&task.schedule.policy, &mut histories).await?.iter().any(|(verdict, error)| {
            error.is_some() || !verdict.actions.is_empty() || !verdict.stays.iter().all(|stay| is_free(&stay.why))
        })
    };
    if !wanted {
        task.blockers.resolve(&blocker.name_any()).await?;
    }
    Ok(())
}

async fn answer_key(visitor: &mut Visitor<'_>, blocker: &LifecycleBlocker, key: &str) -> Result<(), TurnError> {
    let (name, stream) = (blocker.name_any(), StreamId::named_by(&blocker.spec));
    let key = KeyRef { key: key.to_owned(), uploads: blocker.spec.upload_id.is_some() };
    if blocker.resolution() == Resolution::Resume {
        let Task { schedule, blockers, holds, bucket, .. } = &mut *visitor.task;
        retry::clear(&mut schedule.status.retries, stream.stream, &key.key);
        blockers.resolve(&name).await?;
        // The stream tries this key before anything else.
        let hold = holds.entry(stream).or_insert_with(|| Hold { since: bucket.now, ..Hold::default() });
        hold.keys.insert(key);
        hold.until = Timestamp::MIN;
        return Ok(());
    }
    let visited = visitor.look_at(&Keys::of([key].into())).await?;
    match visited.failed.values().next() {
        Some(error) => visitor.task.blockers.retry_failed(&name, error.detail()).await?,
        None => visitor.task.blockers.resolve(&name).await?,
    }
    Ok(())
}
