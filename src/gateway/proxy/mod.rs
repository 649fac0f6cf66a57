//! Serves one request: finds out what it is about, asks the switchboard where it goes, and passes it on.

mod bucket_list;
mod completion;
mod write;

use std::sync::Arc;
use std::time::Duration;

use http::request::Parts;
use http::{HeaderValue, Method, Request, StatusCode, header};
use hyper::body::Incoming;
use tokio::sync::Semaphore;

use self::bucket_list::without_route_buckets;
use super::access::{Peer, Policies};
use super::answer::{Answer, Fault, whole};
use super::body::Inflow;
use super::connections::relayed;
use super::hosts::Hosts;
use super::keeper::Keeper;
use super::links::{Link, Links};
use super::metrics::Metrics;
use super::request::{Kind, Operation};
use super::spanning::{Uploads, side_of_listing};
use super::switchboard::{Need, Place, Refusal, Switchboard};
use super::upstream::Failure;
use crate::api::Flavor;
use crate::api::pool::ROUTE_BUCKET;
use crate::api::switch::Side;

/// For the head of the answer to a read.
const PATIENCE: Duration = Duration::from_secs(300);
/// The same for a part of an upload, which a client may take long to send.
const PART_PATIENCE: Duration = Duration::from_secs(6 * 3600);
/// Of each bucket.
const MAX_ACCESS_KEYS: usize = 64;
const MAX_ACCESS_KEY_BYTES: usize = 256;

pub struct Proxy {
    pub board: Arc<Switchboard>,
    pub links: Arc<Links>,
    pub keeper: Keeper,
    pub metrics: Metrics,
    hosts: Hosts,
    policies: Policies,
    uploads: Uploads,
    /// In KiB, for the documents that are read whole.
    room: Semaphore,
}

/// One request, less its body.
struct Call {
    head: Parts,
    operation: Operation,
    peer: Peer,
    /// The host name, if the bucket's is in it.
    virtual_host: Option<String>,
}

impl Call {
    fn need(&self, side: Option<Side>) -> Need<'_> {
        let copies_from = self.operation.copies_from.as_ref().map(|(bucket, _)| bucket.as_str());
        Need { bucket: &self.operation.bucket, copies_from, side }
    }

    /// For the last attempt at sending it.
    fn take_head(&mut self, link: &Link) -> Parts {
        self.peer.introduce(&mut self.head.headers, link.flavor());
        std::mem::replace(&mut self.head, Request::new(()).into_parts().0)
    }
}

impl Proxy {
    pub fn new(board: Arc<Switchboard>, links: Arc<Links>, keeper: Keeper, domains: Vec<String>) -> Self {
        let (metrics, policies, uploads) = Default::default();
        let (hosts, room) = (Hosts::new(domains), Semaphore::new(write::ROOM_KIB));
        Self { board, links, keeper, metrics, hosts, policies, uploads, room }
    }

    pub async fn serve(&self, request: Request<Incoming>, peer: &Peer) -> Answer {
        let (head, body) = request.into_parts();
        let is_awaiting = head.headers.contains_key(header::EXPECT);
        self.pass_on(head, Inflow::new(body), peer).await.unwrap_or_else(|fault| {
            self.metrics.refused(fault);
            let mut answer = fault.answer();
            // Such a client may never send its body, and its next request would be taken for that.
            answer.headers_mut().extend(is_awaiting.then_some((header::CONNECTION, HeaderValue::from_static("close"))));
            answer
        })
    }

    async fn pass_on(&self, head: Parts, body: Inflow, peer: &Peer) -> Result<Answer, Fault> {
        let mut call = self.understand(head, peer).await?;
        let is_read = matches!(call.operation.kind, Kind::Read | Kind::Page(_) | Kind::Upload(_));
        let is_safe = call.head.method.is_safe();
        let (side, answer) = match is_read {
            true => self.read(&mut call, body).await?,
            false => Box::pin(self.write(&mut call, body)).await?,
        };
        self.metrics.answered(side, is_safe, answer.status());
        if answer.status() < StatusCode::BAD_REQUEST && !call.operation.bucket.is_empty() {
            self.note_usage(call, side).await;
        }
        Ok(answer)
    }

    async fn understand(&self, head: Parts, peer: &Peer) -> Result<Call, Fault> {
        let mut hosts = head.headers.get_all(header::HOST).iter();
        let host = hosts.next().map(|host| host.to_str()).transpose().map_err(|_| Fault::Malformed)?;
        if hosts.next().is_some() || head.method == Method::CONNECT || !head.uri.path().starts_with('/') {
            return Err(Fault::Malformed);
        }
        let host_bucket = match host {
            Some(host) => self.hosts.bucket_in(host, &self.links, &self.board).await?,
            None => None,
        };
        let operation = Operation::of(&head, host_bucket.as_deref());
        let is_reserved = |bucket: &str| {
            bucket.get(..ROUTE_BUCKET.len()).is_some_and(|start| start.eq_ignore_ascii_case(ROUTE_BUCKET))
        };
        if is_reserved(&operation.bucket)
            || operation.copies_from.as_ref().is_some_and(|(bucket, _)| is_reserved(bucket))
        {
            return Err(Fault::Reserved);
        }
        let virtual_host = host_bucket.and(host).map(str::to_owned);
        Ok(Call { peer: peer.clone(), head, operation, virtual_host })
    }

    /// The way to the pool, if the request may go there.
    async fn link(&self, call: &Call, place: &Place) -> Result<Arc<Link>, Fault> {
        let link = match self.links.known(place) {
            Some(link) => link,
            None => Box::pin(self.links.get(place)).await.map_err(|_| Fault::StoreUnreachable)?,
        };
        let flavor =
            link.flavor().or_else(|| place.as_ref().and(self.board.view(&call.operation.bucket).target_flavor));
        if !matches!(flavor, Some(Flavor::MinIO | Flavor::Ceph | Flavor::Aws | Flavor::Garage))
            && call.operation.climbs()
        {
            return Err(Fault::Malformed);
        }
        let copied = call.operation.copies_from.iter().map(|(bucket, _)| bucket);
        for bucket in copied.chain([&call.operation.bucket]) {
            self.policies.check(&link, call.peer.misjudged_by(&link, flavor), place, bucket).await?;
        }
        Ok(link)
    }

    async fn read(&self, call: &mut Call, body: Inflow) -> Result<(Side, Answer), Fault> {
        let (operation, board) = (&call.operation, &self.board);
        let (side, lost) = match &operation.kind {
            Kind::Page(cursor) => (
                Box::pin(side_of_listing(&self.links, &board.view(&operation.bucket), operation, cursor)).await,
                Fault::ListingLost,
            ),
            Kind::Upload(_) if call.head.method == Method::PUT && board.is_fenced(&operation.bucket) => {
                return Err(Fault::Fenced);
            }
            Kind::Upload(id) => (Some(Box::pin(self.side_of_upload(operation, id)).await?), Fault::UploadLost),
            _ => (None, Fault::Switched),
        };
        let before = matches!(operation.kind, Kind::Page(_)).then(|| board.view(&operation.bucket).clients);
        let reading = board.read(call.need(side)).await;
        let reading = reading.map_err(|refusal| if refusal == Refusal::Switched { lost } else { refusal.into() })?;
        if side.is_none() && before.is_some_and(|before| reading.side != before) {
            return Err(Fault::Switched);
        }
        let link = self.link(call, &reading.place).await?;
        let (is_root, head) =
            (call.operation.bucket.is_empty() && call.head.method == Method::GET, call.take_head(&link));
        // The store may have closed an idle connection just now.
        let again = (head.method.is_safe() && body.has_ended()).then(|| head.clone());
        let patience = if body.has_ended() { PATIENCE } else { PART_PATIENCE };
        let sending = async {
            match (link.upstream.send(head, body.passed_on()).await, again) {
                (Err(Failure::NoAnswer), Some(head)) => link.upstream.send(head, whole("")).await,
                (sent, _) => sent,
            }
        };
        let sent =
            tokio::time::timeout(patience, sending).await.ok().and_then(Result::ok).ok_or(Fault::StoreUnreachable)?;
        Ok((reading.side, if is_root { Box::pin(without_route_buckets(sent)).await? } else { relayed(sent) }))
    }

    async fn side_of_upload(&self, operation: &Operation, id: &str) -> Result<Side, Fault> {
        // It waits for a route, if the replica has started in the middle of a switch.
        self.board.read(Need { bucket: &operation.bucket, ..Need::default() }).await?;
        let view = self.board.view(&operation.bucket);
        let side = self.uploads.side_of(&self.links, &view, operation, id).await.ok_or(Fault::StoreUnreachable)?;
        if side != view.clients {
            self.board.note_old_upload(&operation.bucket);
        }
        Ok(side)
    }

    /// What the store has taken, the other side must take too.
    async fn note_usage(&self, Call { operation, virtual_host, .. }: Call, side: Side) {
        let Operation { bucket, copies_from, names_version, signer, .. } = operation;
        let mut unserved = None;
        if let Some(host) = virtual_host {
            let view = self.board.view(&bucket);
            let is_unserved = view.target.is_some()
                && Box::pin(self.hosts.is_unserved(&self.links, &view.place(side.other()), &host)).await;
            unserved = Some(is_unserved.then_some(host));
        }
        self.board.note_usage(&bucket, |usage| {
            usage.version_ids |= names_version;
            unserved.into_iter().for_each(|host| usage.unserved_host = host);
            let signer = signer.filter(|(id, region)| id.len() + region.len() <= MAX_ACCESS_KEY_BYTES);
            usage.access_keys.extend(signer.filter(|_| usage.access_keys.len() < MAX_ACCESS_KEYS));
        });
        copies_from.into_iter().for_each(|(from, _)| self.board.note_copy(&from, &bucket));
    }
}
