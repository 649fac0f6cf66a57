//! A lost log: one blocker for each filer, and a fresh start when a person resumes it.

use kube::ResourceExt;

use super::LogSource;
use super::reader::{Cursor, Reader};
use crate::api::blocker::{BlockerReason, BlockerSpec, LifecycleBlocker, Resolution};
use crate::engine::blockers::{Blockers, Failure};
use crate::engine::control::ControlError;
use crate::engine::expiry::task::Task;

/// Opens the filer's blocker if the cursor is lost.
pub async fn raise(cursor: &Cursor, blockers: &mut Blockers) -> Result<(), ControlError> {
    let Some(cause) = &cursor.lost else { return Ok(()) };
    let filer = Some(cursor.filer.clone());
    if blockers.open().any(|open| open.spec.reason == BlockerReason::LostLog && open.spec.filer == filer) {
        return Ok(());
    }
    let spec = BlockerSpec {
        stream: cursor.track.stream,
        reason: BlockerReason::LostLog,
        filer,
        delay: Some(cursor.track.delay),
        position: Some(cursor.position),
        ..BlockerSpec::default()
    };
    let message = format!(
        "Part of the change log of filer {} is lost: {cause}. Scans find what is due meanwhile, so expiry \
                 goes on at a higher cost. Set resolution to Resume to scan once and follow the log afresh.",
        cursor.filer
    );
    let salt = cursor.position.to_string();
    blockers.raise(Failure { spec, salt, message, last_error: cause.clone() }).await.map(drop)
}

/// `source` is `None` if the pool no longer names its filers.
pub async fn answer_lost(
    source: &mut Option<LogSource>,
    task: &mut Task,
    blocker: &LifecycleBlocker,
) -> Result<(), ControlError> {
    let is_lost =
        |reader: &Reader| reader.cursor.lost.is_some() && blocker.spec.filer.as_ref() == Some(&reader.cursor.filer);
    let still_lost = source.iter().flat_map(|source| &source.readers).any(is_lost);
    match blocker.resolution() {
        Resolution::Retry if still_lost => {
            let answer = "lost events cannot be read again; set resolution to Resume";
            return task.blockers.retry_failed(&blocker.name_any(), answer).await;
        }
        Resolution::Retry | Resolution::Resume => {}
        Resolution::Pending | Resolution::Quarantine => return Ok(()),
    }
    if let Some(source) = source {
        let (filers, now) = (source.log.filers(), task.bucket.now);
        let lost: Vec<_> = source.readers.extract_if(.., |reader| is_lost(reader)).collect();
        for Reader { cursor, interest, .. } in lost {
            source.scan_for(cursor.track, &mut task.schedule, now);
            if filers.contains(&cursor.filer) {
                source.readers.push(Reader::fresh(cursor.track, &cursor.filer, &interest, now));
            }
        }
        source.save(task, true).await?;
    }
    task.blockers.resolve(&blocker.name_any()).await
}
