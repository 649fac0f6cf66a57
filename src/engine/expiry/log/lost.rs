//! A lost log: one blocker for each filer, and a fresh start when a person resumes it.

use kube::ResourceExt;

use super::reader::Reader;
use crate::api::blocker::{BlockerReason, BlockerSpec, LifecycleBlocker, Resolution};
use crate::engine::blockers::Failure;
use crate::engine::expiry::runner::{Runner, Trouble};

impl Runner {
    pub(super) async fn raise_lost_logs(&mut self) -> Result<(), Trouble> {
        let cursors = self.streams.iter().flat_map(|streams| &streams.readers).map(|reader| &reader.cursor);
        for cursor in cursors.filter(|cursor| cursor.lost.is_some()).cloned().collect::<Vec<_>>() {
            let Some(cause) = &cursor.lost else { continue };
            let filer = Some(cursor.filer.clone());
            if self.blockers.open().any(|open| open.spec.reason == BlockerReason::LostLog && open.spec.filer == filer) {
                continue;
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
            self.blockers.raise(Failure { spec, salt, message, last_error: cause.clone() }).await?;
        }
        Ok(())
    }

    pub async fn answer_lost_log(&mut self, blocker: &LifecycleBlocker) -> Result<(), Trouble> {
        let is_lost =
            |reader: &Reader| reader.cursor.lost.is_some() && blocker.spec.filer.as_ref() == Some(&reader.cursor.filer);
        let still_lost = self.streams.iter().flat_map(|streams| &streams.readers).any(is_lost);
        match blocker.resolution() {
            Resolution::Retry if still_lost => {
                let answer = "lost events cannot be read again; set resolution to Resume";
                return Ok(self.blockers.retry_failed(&blocker.name_any(), answer).await?);
            }
            Resolution::Retry | Resolution::Resume => {}
            Resolution::Pending | Resolution::Quarantine => return Ok(()),
        }
        if let Some(streams) = &mut self.streams {
            let filers = streams.source.log.filers();
            let lost: Vec<_> = streams.readers.extract_if(.., |reader| is_lost(reader)).collect();
            for Reader { cursor, interest, .. } in lost {
                for (action, _) in streams.routes.tracks_of.iter().filter(|(_, tracks)| tracks.contains(&cursor.track))
                {
                    self.book.scan_by(*action, self.now);
                }
                if filers.contains(&cursor.filer) {
                    streams.readers.push(Reader::fresh(cursor.track, &cursor.filer, &interest, self.now));
                }
            }
        }
        self.save_bookmark(true).await?;
        Ok(self.blockers.resolve(&blocker.name_any()).await?)
    }
}
