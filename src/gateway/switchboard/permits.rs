//! What a request holds while a switch must reckon with it.

use std::sync::Arc;

use super::{Place, Switchboard};
use crate::api::switch::Side;
use crate::core::routing::protocol::Verdict;

pub struct Reading {
    pub side: Side,
    pub place: Place,
    pub(super) counted: Option<(Arc<Switchboard>, String)>,
}

impl Drop for Reading {
    fn drop(&mut self) {
        if let Some((board, bucket)) = &self.counted {
            board.state.lock().with_keys(bucket, |lane| lane.reads[self.side as usize] -= 1);
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    /// The store never got it, or plainly refused it.
    Refused,
    Answered,
    /// It may land yet.
    Unknown,
}

/// One that is dropped and not ended is in doubt.
pub struct Writing {
    pub side: Side,
    pub place: Place,
    pub(super) board: Arc<Switchboard>,
    pub(super) bucket: String,
    pub(super) serial: u64,
    pub(super) ending: Ending,
}

impl Writing {
    pub fn end(mut self, ending: Ending) {
        self.ending = ending;
    }
}

impl Drop for Writing {
    fn drop(&mut self) {
        let is_awaited = self.board.state.lock().with_keys(&self.bucket, |lane| {
            match (lane.writes.remove(&self.serial), self.ending) {
                (Some(effect), Ending::Answered) => lane.note(&effect),
                (Some(effect), Ending::Unknown) => lane.doubt(effect),
                _ => {}
            }
            lane.holds_writes()
        });
        if is_awaited {
            self.board.changed.notify_waiters();
        }
    }
}

/// For the completion of an upload on the side that the clients have left.
pub struct Ticket {
    pub place: Place,
    pub(super) board: Arc<Switchboard>,
    pub(super) bucket: String,
    pub(super) serial: u64,
}

impl Ticket {
    /// The move's next word.
    pub async fn verdict(&self) -> Verdict {
        loop {
            let changed = self.board.changed.notified();
            let given = self.board.state.lock().lane(&self.bucket).completions.get(&self.serial).cloned();
            match given {
                Some((completion, Some(Verdict::Proceed))) if completion.version_id.is_some() => {}
                Some((_, Some(verdict))) => return verdict,
                _ => {}
            }
            changed.await;
        }
    }

    pub fn made(&self, version_id: String) {
        if let Some((completion, _)) = self.board.state.lock().lane(&self.bucket).completions.get_mut(&self.serial) {
            completion.version_id = Some(version_id);
        }
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        self.board.state.lock().lane(&self.bucket).completions.remove(&self.serial);
    }
}
