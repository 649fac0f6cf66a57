//! Passes a write on, so that no switch can come between its last byte and its answer.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures::stream;
use http::{Response, StatusCode};
use http_body::Body as _;
use http_body_util::{BodyExt, StreamBody};
use parking_lot::Mutex;
use tokio::sync::{SemaphorePermit, mpsc};
use tokio::time::Instant;

use super::{Call, Proxy};
use crate::api::switch::Side;
use crate::core::routing::protocol::Change;
use crate::gateway::answer::{Answer, Fault, whole};
use crate::gateway::body::{Inflow, TAIL_BYTES};
use crate::gateway::connections::{Reply, relayed};
use crate::gateway::request::{Kind, bodies, effect_on};
use crate::gateway::switchboard::{Effect, Ending, Need, Writing};
use crate::gateway::upstream::Failure;

/// For all the documents that are held at once.
pub const ROOM_KIB: usize = 16 << 10;
/// Of a DeleteObjects or a CompleteMultipartUpload.
const MAX_DOCUMENT_BYTES: usize = 4 << 20;
/// A form's fields must come within this, or it counts as changing any key.
const FORM_START_BYTES: usize = 32 << 10;
const DOCUMENT_PATIENCE: Duration = Duration::from_secs(30);
/// For the head of the answer, once the store has the whole request. A copy of 5 GiB can take minutes.
const ANSWER_PATIENCE: Duration = Duration::from_secs(900);
/// Of an answer that the client has yet to read.
const MAX_PIECES: usize = 64;

/// What the body of a streamed write and its sender have in common.
enum Tail {
    Withheld,
    Sent(Writing),
    Cut(Fault),
}

impl Proxy {
    pub(super) async fn write(&self, call: &mut Call, mut body: Inflow) -> Result<(Side, Answer), Fault> {
        let mut room = Vec::new();
        let (effect, start) = match call.operation.kind.clone() {
            Kind::CompleteUpload(id) => {
                let (document, _room) = self.document(&mut body).await?;
                return self.complete(call, &id, document).await;
            }
            Kind::DeleteObjects => {
                let (document, held) = self.document(&mut body).await?;
                room = held;
                (bodies::deletes(&mut call.operation, &document), document)
            }
            Kind::Form => {
                let start = body.start(FORM_START_BYTES).await?;
                (bodies::form(&mut call.operation, &call.head.headers, start.clone()), start)
            }
            kind => {
                let is_large = body.unread().is_some_and(|unread| unread > TAIL_BYTES as u64);
                let start = if is_large { Bytes::new() } else { body.start(TAIL_BYTES).await? };
                (if let Kind::Write(effect) = kind { effect } else { Effect::Nothing }, start)
            }
        };
        let is_new_bucket = call.operation.kind == Kind::CreateBucket && !self.board.has_route(&call.operation.bucket);
        if is_new_bucket {
            Box::pin(self.keeper.review_the_rest()).await;
        }
        let (side, answer) = match body.has_ended() {
            true => self.send_whole(call, None, &effect, start).await?,
            false => self.send_streamed(call, &effect, body).await?,
        };
        drop(room);
        if effect == Effect::Settings {
            self.policies.forget(&self.board.view(&call.operation.bucket).place(side), &call.operation.bucket);
        }
        if let Some(target) =
            self.board.rest().filter(|_| is_new_bucket && side == Side::Target && answer.status().is_success())
            && !call.operation.bucket.is_empty()
        {
            Box::pin(self.keeper.pin(&call.operation.bucket, &target)).await;
        }
        Ok((side, answer))
    }

    async fn document(&self, body: &mut Inflow) -> Result<(Bytes, Vec<SemaphorePermit<'_>>), Fault> {
        if body.unread().is_some_and(|size| size > MAX_DOCUMENT_BYTES as u64) {
            return Err(Fault::TooLarge);
        }
        let reading = async {
            let (mut limit, mut room) = (TAIL_BYTES, Vec::new());
            loop {
                let document = body.start(limit).await?;
                match body.has_ended() {
                    true => return Ok((document, room)),
                    false if limit >= MAX_DOCUMENT_BYTES => return Err(Fault::TooLarge),
                    // Room is taken only by what has come, and as much again.
                    false => room.push(self.room.try_acquire_many((limit >> 10) as u32).map_err(|_| Fault::Busy)?),
                }
                limit *= 2;
            }
        };
        tokio::time::timeout(DOCUMENT_PATIENCE, reading).await.map_err(|_| Fault::IncompleteBody)?
    }

    /// It waits out a hold, and then goes to whichever side is the clients'; with a `side`, only to that.
    pub(super) async fn send_whole(
        &self,
        call: &mut Call,
        side: Option<Side>,
        effect: &Effect,
        body: Bytes,
    ) -> Result<(Side, Answer), Fault> {
        let began = Instant::now();
        let writing = self.board.write(call.need(side), effect).await;
        self.metrics.waited(began.elapsed());
        let writing = writing?;
        match self.link(call, &writing.place).await {
            Ok(link) => {
                let sent =
                    tokio::time::timeout(ANSWER_PATIENCE, link.upstream.send(call.take_head(&link), whole(body)));
                conclude(writing, sent.await.unwrap_or(Err(Failure::NoAnswer)))
            }
            Err(fault) => {
                writing.end(Ending::Refused);
                Err(fault)
            }
        }
    }

    async fn send_streamed(&self, call: &mut Call, effect: &Effect, body: Inflow) -> Result<(Side, Answer), Fault> {
        let began = Instant::now();
        let first = self.board.write(call.need(None), &Effect::Nothing).await?;
        self.metrics.waited(began.elapsed());
        let (side, place) = (first.side, first.place.clone());
        drop(first);
        let link = self.link(call, &place).await?;
        let tail = Arc::new(Mutex::new(Tail::Withheld));
        let (board, bucket, own, shared) =
            (self.board.clone(), call.operation.bucket.clone(), effect.clone(), tail.clone());
        let gate = async move {
            let writing = board.write(Need { bucket: &bucket, side: Some(side), copies_from: None }, &own).await?;
            let mut tail = shared.lock();
            if let Tail::Cut(fault) = *tail {
                writing.end(Ending::Refused);
                return Err(fault);
            }
            *tail = Tail::Sent(writing);
            Ok(())
        };
        let shared = tail.clone();
        let body = body.gated(gate, move |fault| *shared.lock() = Tail::Cut(fault));
        let overdue = async {
            while !matches!(*tail.lock(), Tail::Sent(_)) {
                tokio::time::sleep(ANSWER_PATIENCE).await;
            }
            tokio::time::sleep(ANSWER_PATIENCE).await;
        };
        let sent = tokio::select! {
            biased;
            sent = link.upstream.send(call.take_head(&link), body) => sent,
            () = overdue => Err(Failure::NoAnswer),
        };
        let tail = std::mem::replace(&mut *tail.lock(), Tail::Cut(Fault::StoreUnreachable));
        match (tail, sent) {
            (Tail::Sent(writing), sent) => conclude(writing, sent),
            (Tail::Cut(fault), _) => Err(fault),
            (Tail::Withheld, Err(_)) => Err(Fault::StoreUnreachable),
            (Tail::Withheld, Ok(answer)) if answer.status() >= StatusCode::BAD_REQUEST => Ok((side, relayed(answer))),
            // The store has taken it without its end. The client hears so only if that side is still the clients'.
            (Tail::Withheld, sent) => conclude(self.board.write(call.need(Some(side)), effect).await?, sent),
        }
    }

    pub(super) fn effect_of(call: &Call) -> Effect {
        effect_on([(call.operation.key.as_str(), Change::Written)])
    }
}

/// Ends the write when the store has finished with it, whether or not the client is still there.
fn conclude(writing: Writing, sent: Result<Response<Reply>, Failure>) -> Result<(Side, Answer), Fault> {
    let side = writing.side;
    let answer = match sent {
        Ok(answer) => answer,
        Err(failure) => {
            writing.end(if failure == Failure::NotSent { Ending::Refused } else { Ending::Unknown });
            return Err(Fault::StoreUnreachable);
        }
    };
    let ending = match answer.status().as_u16() {
        400..500 => Ending::Refused,
        // A proxy in front of the store has given up on it.
        502 | 504 => Ending::Unknown,
        _ => Ending::Answered,
    };
    if ending != Ending::Answered || answer.body().size_hint().exact().is_some() {
        writing.end(ending);
        return Ok((side, relayed(answer)));
    }
    // A store sends the head of a copy's or a completion's answer while it is still at work.
    let ((head, mut body), (sender, mut pieces)) = (answer.into_parts(), mpsc::channel(MAX_PIECES));
    tokio::spawn(async move {
        while let Some(piece) = body.frame().await {
            let has_failed = piece.is_err();
            drop(sender.send(piece).await);
            if has_failed {
                return;
            }
        }
        writing.end(Ending::Answered);
    });
    let body = StreamBody::new(stream::poll_fn(move |context| pieces.poll_recv(context)));
    Ok((side, Response::from_parts(head, body.boxed_unsync())))
}
