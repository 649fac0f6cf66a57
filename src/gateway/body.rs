//! A client's body on its way to the store. A store cannot apply a write without its last bytes, so those are kept
//! back until the switchboard lets the write through. A slow client therefore never lengthens a hold.

use std::collections::VecDeque;
use std::time::Duration;

use bytes::{Bytes, BytesMut};
use futures::stream;
use http_body::{Body as _, Frame};
use http_body_util::{BodyExt, StreamBody};
use hyper::body::Incoming;

use super::answer::{Body, Fault, whole};
use super::crowding::Uploading;

/// More than any trailer that follows an object's own bytes.
pub const TAIL_BYTES: usize = 16 << 10;
/// Between two pieces of a body.
const PATIENCE: Duration = Duration::from_secs(60);
/// A client that is still sending would miss an answer, so the rest of its body is read for this long.
const LINGER: Duration = Duration::from_secs(30);

pub struct Inflow {
    /// What has been read and not passed on.
    held: VecDeque<Bytes>,
    held_bytes: usize,
    rest: Option<Incoming>,
}

impl Drop for Inflow {
    fn drop(&mut self) {
        if let Some((mut rest, runtime)) = self.rest.take().zip(tokio::runtime::Handle::try_current().ok()) {
            runtime.spawn(tokio::time::timeout(LINGER, async move { while let Some(Ok(_)) = rest.frame().await {} }));
        }
    }
}

impl Inflow {
    pub fn new(body: Incoming) -> Self {
        Self { held: VecDeque::new(), held_bytes: 0, rest: Some(body).filter(|body| !body.is_end_stream()) }
    }

    pub fn has_ended(&self) -> bool {
        self.rest.is_none()
    }

    /// How many bytes have yet to be read, if the client has said.
    pub fn unread(&self) -> Option<u64> {
        self.rest.as_ref().map_or(Some(0), |rest| rest.size_hint().exact())
    }

    async fn read(&mut self) -> Result<(), Fault> {
        let Some(mut rest) = self.rest.take() else { return Ok(()) };
        let frame = tokio::time::timeout(PATIENCE, rest.frame()).await.map_err(|_| Fault::IncompleteBody)?;
        if let Some(frame) = frame.transpose().map_err(|_| Fault::IncompleteBody)? {
            let data = frame.into_data().unwrap_or_default();
            self.held_bytes += data.len();
            self.held.push_back(data);
            self.rest = Some(rest).filter(|rest| !rest.is_end_stream());
        }
        Ok(())
    }

    /// Reads until it has ended or more than this is held, and gives all that is.
    pub async fn start(&mut self, limit: usize) -> Result<Bytes, Fault> {
        let mut start = BytesMut::new();
        while self.held_bytes <= limit && !self.has_ended() {
            self.read().await?;
            // Each piece keeps a whole buffer alive, however small it is.
            if !(self.has_ended() && start.is_empty() && self.held.len() == 1) {
                self.held.drain(..).for_each(|piece| start.extend_from_slice(&piece));
            }
        }
        if !start.is_empty() {
            self.held.push_front(start.freeze());
        }
        Ok(self.held.front().cloned().unwrap_or_default())
    }

    /// The next piece that can go before the tail. `None` once only the tail is left.
    async fn piece(&mut self) -> Result<Option<Bytes>, Fault> {
        loop {
            let coming = self.unread().unwrap_or(0).min(TAIL_BYTES as u64) as usize;
            let spare = (self.held_bytes + coming).saturating_sub(TAIL_BYTES).min(self.held_bytes);
            if let Some(mut piece) = self.held.pop_front_if(|_| spare > 0) {
                if piece.len() > spare {
                    self.held.push_front(piece.split_off(spare));
                }
                self.held_bytes -= piece.len();
                return Ok(Some(piece));
            }
            if self.has_ended() {
                return Ok(None);
            }
            if self.held.len() > 1 {
                self.held = [self.held.make_contiguous().concat().into()].into();
            }
            self.read().await?;
        }
    }

    /// As it comes, for a request that no hold concerns.
    pub fn passed_on(self) -> Body {
        if self.has_ended() && self.held_bytes == 0 { whole("") } else { self.gated(async { Ok(()) }, |_| ()) }
    }

    /// The tail follows once `gate` has opened. `failed` is told why, if the body is cut short.
    pub fn gated(
        self,
        gate: impl Future<Output = Result<(), Fault>> + Send + 'static,
        failed: impl Fn(Fault) + Send + 'static,
    ) -> Body {
        let rest = Some((Box::pin(gate), Uploading::begin()));
        let pieces = stream::try_unfold((self, rest), async |(mut inflow, rest)| {
            let Some((gate, uploading)) = rest else { return Ok(None) };
            if let Some(piece) = inflow.piece().await? {
                return Ok(Some((Frame::data(piece), (inflow, Some((gate, uploading))))));
            }
            gate.await?;
            Ok(Some((Frame::data(inflow.held.make_contiguous().concat().into()), (inflow, None))))
        });
        let cut = move |fault: Fault| {
            failed(fault);
            fault
        };
        StreamBody::new(pieces).map_err(cut).boxed_unsync()
    }
}
