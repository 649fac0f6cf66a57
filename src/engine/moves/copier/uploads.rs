//! The multipart uploads that a move opens on its target and does not complete.

use crate::api::decommission::{OwnUpload, Stage};
use crate::core::history::Upload;
use crate::engine::TaskError;
use crate::engine::deleter::OwnCopy;
use crate::engine::executor::Local;
use crate::engine::moves::{Route, fence};
use crate::engine::transfer::may_go_in_parts;
use crate::store::Write;

/// Whether an upload that is begun on the target shows on the source, so that the two are one bucket.
/// It is for stores that have no claim tag to tell that by. No client sees an object.
pub async fn show_on_source(route: &Route<'_>) -> Result<bool, TaskError> {
    let write = Write::of(&format!("sluice-probe-{}", route.terms.move_id));
    route.to.create_upload(&route.target, &write).await?;
    let on_source = Local::uploads_of(route.from, &route.source, &write.key).await;
    // With those of any attempt that was cut short.
    for upload in Local::uploads_of(route.to, &route.target, &write.key).await? {
        fence::unclaimed(route).await?.delete_one(&OwnCopy::upload(&upload)).await?;
    }
    Ok(!on_source?.is_empty())
}

/// Aborts the uploads that a failure or a crash left open. No transfer may be running.
pub async fn abort_own(route: &Route<'_>) -> Result<(), TaskError> {
    abort_unless(route, |_| false).await
}

/// The same in the middle of a pass. Copy keeps those that a transfer can go on with.
pub async fn abort_spent(route: &Route<'_>, stage: Stage) -> Result<(), TaskError> {
    abort_unless(route, |own| stage == Stage::Copy && own.id.is_some() && own.resumes.is_some()).await
}

async fn abort_unless(route: &Route<'_>, stays: impl Fn(&OwnUpload) -> bool) -> Result<(), TaskError> {
    let tracker = route.tracker;
    let (kept, going): (Vec<_>, Vec<_>) = tracker.read(|status| status.uploading.clone()).into_iter().partition(stays);
    for own in going {
        let key = &own.key;
        // One whose request got no answer can still come into being, so it is looked for again later.
        let is_certain = own.id.is_some() || tracker.is_quiet();
        // Without its id, an upload is known to be ours only if no client has used that side.
        let has_no_clients = route.is_before_cutover() && route.terms.switched.is_none();
        let is_kept = |upload: &Upload| kept.iter().any(|kept| kept.id.as_ref() == Some(&upload.id));
        let is_ours =
            |upload: &Upload| own.id.as_ref().map_or(has_no_clients && !is_kept(upload), |id| *id == upload.id);
        for upload in Local::uploads_of(route.to, &route.target, key).await?.into_iter().filter(is_ours) {
            fence::on_target(route).await?.delete_one(&OwnCopy::upload(&upload)).await?;
        }
        if is_certain {
            tracker.update(|status| status.uploading.retain(|other| *other != own));
        }
    }
    Ok(())
}

/// Before cutover: aborts the uploads that the move may have lost track of with its status. They are those
/// of keys that the source holds in parts, and one that is left open could still be completed by a late request.
pub async fn abort_lost(route: &Route<'_>) -> Result<(), TaskError> {
    let mut next = None;
    loop {
        let page = route.to.uploads(&route.target, None, next.as_deref()).await?;
        for upload in &page.uploads {
            let history = route.from.history(&route.source, &upload.key).await?;
            if history.entries.iter().any(may_go_in_parts) {
                fence::on_target(route).await?.delete_one(&OwnCopy::upload(upload)).await?;
            }
        }
        next = page.next;
        if next.is_none() {
            return Ok(());
        }
    }
}
