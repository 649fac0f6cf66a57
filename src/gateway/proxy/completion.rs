//! Completes an upload. One that began before a switch is completed where its parts are, and the client is answered
//! once the move has carried the version over.

use std::time::Duration;

use bytes::Bytes;
use futures::stream;
use http::{HeaderValue, Response, header};
use http_body::Frame;
use http_body_util::{BodyExt, Limited, StreamBody};
use tokio::time::{Instant, timeout};

use super::{Call, Proxy};
use crate::api::switch::Side;
use crate::core::history::NULL_ID;
use crate::core::routing::protocol::{Completion, Verdict};
use crate::gateway::answer::{Answer, Fault, whole};
use crate::gateway::switchboard::Ticket;
use crate::store::s3::Element;

const VERSION_ID: &str = "x-amz-version-id";
/// For the move's first word, and between the spaces that keep a client waiting for its last.
const PATIENCE: Duration = Duration::from_secs(15);
const LONGEST_WAIT: Duration = Duration::from_secs(6 * 3600);
const MAX_RESULT_BYTES: usize = 1 << 20;
/// Each is a switch between two looks at the route.
const ATTEMPTS: usize = 4;

fn outcome(verdict: Verdict) -> Result<String, Fault> {
    match verdict {
        Verdict::Carried(id) => Ok(id),
        Verdict::PreconditionFailed => Err(Fault::PreconditionFailed),
        Verdict::Proceed | Verdict::Failed => Err(Fault::UploadLost),
    }
}

impl Proxy {
    pub(super) async fn complete(&self, call: &mut Call, id: &str, document: Bytes) -> Result<(Side, Answer), Fault> {
        let side = self.side_of_upload(&call.operation, id).await?;
        let condition =
            |name| call.head.headers.get(name).map(|value: &HeaderValue| value.to_str().unwrap_or_default().to_owned());
        let (if_match, if_none_match) = (condition(header::IF_MATCH), condition(header::IF_NONE_MATCH).is_some());
        let completion = Completion { key: call.operation.key.clone(), if_match, if_none_match, version_id: None };
        for _ in 0..ATTEMPTS {
            match self.send_whole(call, Some(side), &Self::effect_of(call), document.clone()).await {
                Err(Fault::Switched) => {}
                sent => return sent,
            }
            let ticket =
                self.board.complete(&call.operation.bucket, side, completion.clone()).map_err(|_| Fault::UploadLost)?;
            if let Some(ticket) = ticket {
                return Ok((side, self.complete_elsewhere(call, ticket, document).await?));
            }
        }
        Err(Fault::Switched)
    }

    async fn complete_elsewhere(&self, call: &mut Call, ticket: Ticket, document: Bytes) -> Result<Answer, Fault> {
        let link = self.link(call, &ticket.place).await?;
        match timeout(PATIENCE, ticket.verdict()).await {
            Ok(Verdict::Proceed) => {}
            Ok(Verdict::PreconditionFailed) => return Err(Fault::PreconditionFailed),
            _ => return Err(Fault::MoveUnreachable),
        }
        let sent =
            link.upstream.send(call.take_head(&link), whole(document)).await.map_err(|_| Fault::StoreUnreachable)?;
        let (mut head, body) = sent.into_parts();
        let result =
            Limited::new(body, MAX_RESULT_BYTES).collect().await.map_err(|_| Fault::StoreUnreachable)?.to_bytes();
        head.headers.remove(header::TRANSFER_ENCODING);
        let parsed = Element::parse(&result).filter(|it| head.status.is_success() && it.name != "Error");
        let Some(parsed) = parsed else { return Ok(Response::from_parts(head, whole(result))) };
        let made = head.headers.remove(VERSION_ID).and_then(|id| Some(id.to_str().ok()?.to_owned()));
        let made = made.or_else(|| parsed.get("VersionId").map(str::to_owned)).filter(|id| !id.is_empty());
        ticket.made(made.unwrap_or_else(|| NULL_ID.to_owned()));
        if let Ok(verdict) = timeout(PATIENCE, ticket.verdict()).await {
            let id = Some(outcome(verdict)?).filter(|id| !id.is_empty() && id != NULL_ID);
            id.and_then(|id| id.try_into().ok()).into_iter().for_each(|id| drop(head.headers.insert(VERSION_ID, id)));
            return Ok(Response::from_parts(head, whole(result)));
        }
        // As S3 does with a slow completion: the head now, spaces, and then the result or an error.
        head.headers.remove(header::CONTENT_LENGTH);
        let end = result.windows(2).position(|pair| pair == b"?>").map_or(0, |at| at + 2);
        let (declaration, began) = (result.slice(..end), Instant::now());
        let rest = stream::unfold(Some((ticket, result.slice(end..))), move |waiting| async move {
            let (ticket, result) = waiting?;
            Some(match timeout(PATIENCE / 3, ticket.verdict()).await {
                Ok(verdict) => (outcome(verdict).map_or_else(|fault| fault.document().into(), |_| result), None),
                Err(_) if began.elapsed() > LONGEST_WAIT => (Fault::MoveUnreachable.document().into(), None),
                Err(_) => (Bytes::from_static(b" "), Some((ticket, result))),
            })
        });
        let pieces = futures::StreamExt::chain(stream::iter([declaration]), rest);
        let frames = futures::StreamExt::map(pieces, |piece| Ok(Frame::data(piece)));
        Ok(Response::from_parts(head, StreamBody::new(frames).boxed_unsync()))
    }
}
