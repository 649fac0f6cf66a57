//! A `LifecycleDelete` server over the in-memory store, which answers as SeaweedFS 4.44's does.

use std::sync::Arc;

use parking_lot::Mutex;
use tokio::net::TcpListener;
use tokio_util::task::AbortOnDropHandle;
use tonic::transport::Server;
use tonic::transport::server::TcpIncoming;
use tonic::{Request, Response, Status};

use super::Remote;
use super::pb::seaweed_s3_lifecycle_internal_server::{SeaweedS3LifecycleInternal, SeaweedS3LifecycleInternalServer};
use super::pb::{self, ActionKind, LifecycleDeleteOutcome as Code};
use crate::store::memory::Memory;
use crate::store::{Buckets, Lister, Remover};

type Hook = Box<dyn Fn(&str) -> bool + Send>;

#[derive(Clone)]
pub struct StandIn {
    store: Memory,
    /// Runs when a request for a key arrives, and says whether to call its identity stale regardless.
    hook: Arc<Mutex<Hook>>,
}

impl StandIn {
    pub async fn start(store: &Memory) -> (Self, Remote, AbortOnDropHandle<()>) {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let remote = Remote::new(&format!("http://{}", listener.local_addr().unwrap()), None).unwrap();
        let this = Self { store: store.clone(), hook: Arc::new(Mutex::new(Box::new(|_| false))) };
        let router = Server::builder().add_service(SeaweedS3LifecycleInternalServer::new(this.clone()));
        let serving = tokio::spawn(async { router.serve_with_incoming(TcpIncoming::from(listener)).await.unwrap() });
        (this, remote, AbortOnDropHandle::new(serving))
    }

    pub fn set_hook(&self, hook: impl Fn(&str) -> bool + Send + 'static) {
        *self.hook.lock() = Box::new(hook);
    }

    async fn answer(&self, request: pb::LifecycleDeleteRequest) -> (Code, &'static str) {
        const FATAL: (Code, &str) = (Code::Blocked, "FATAL_EVENT_ERROR: malformed");
        let noop = |reason| (Code::NoopResolved, reason);
        let (store, name, key, id) = (&self.store, &*request.bucket, &*request.object_path, &*request.version_id);
        if name.is_empty() || key.is_empty() {
            return FATAL;
        }
        let bucket = store.bucket(name).await.unwrap();
        if request.action_kind() == ActionKind::AbortMpu {
            let Some(id) = key.strip_prefix(".uploads/") else { return FATAL };
            let Some(upload) = store.open_uploads(name).into_iter().find(|upload| upload.id == id) else {
                return noop("NOT_FOUND");
            };
            store.abort_upload(&bucket, &upload).await.unwrap();
            return (Code::Done, "");
        }
        let is_stale = self.hook.lock()(key);
        let history = store.history(&bucket, key).await.unwrap();
        let Some(entry) = (if id.is_empty() { history.current() } else { history.entry(id) }) else {
            return noop("NOT_FOUND");
        };
        let live = store.fingerprint(&bucket, key, entry).await.unwrap().unwrap();
        let differs = |sent: &pb::EntryIdentity| {
            (sent.mtime_ns, sent.size, &sent.head_fid, &sent.extended_hash)
                != (live.mtime_ns, live.size, &live.head_fid, &live.extended_hash)
        };
        if is_stale || request.expected_identity.as_ref().is_some_and(differs) {
            return noop("STALE_IDENTITY");
        }
        let is_latest = !entry.is_null() && history.current().is_some_and(|current| current.id == id);
        match request.action_kind() {
            ActionKind::ExpirationDays | ActionKind::ExpirationDate => store.delete(name, key).unwrap(),
            _ if id.is_empty() => return FATAL,
            ActionKind::NoncurrentDays | ActionKind::NewerNoncurrent if is_latest => return noop("VERSION_IS_LATEST"),
            ActionKind::ExpiredDeleteMarker if history.entries.len() > 1 => return noop("NOT_SOLE_SURVIVOR"),
            ActionKind::NoncurrentDays | ActionKind::NewerNoncurrent | ActionKind::ExpiredDeleteMarker => {
                store.delete_version(name, key, id).unwrap();
            }
            _ => return FATAL,
        }
        (Code::Done, "")
    }
}

#[tonic::async_trait]
impl SeaweedS3LifecycleInternal for StandIn {
    async fn lifecycle_delete(
        &self,
        request: Request<pb::LifecycleDeleteRequest>,
    ) -> Result<Response<pb::LifecycleDeleteResponse>, Status> {
        let (code, reason) = self.answer(request.into_inner()).await;
        Ok(Response::new(pb::LifecycleDeleteResponse { outcome: code.into(), reason: reason.to_owned() }))
    }
}
