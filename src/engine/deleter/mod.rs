//! The only code that can send a request that destroys. It needs a proof, checks the fence, and writes the audit.
//!
//! Every other part of the engine holds a `Pool`, which has no such request, so a delete that leaves out a step
//! does not compile.

mod proof;

use std::ops::Deref;
use std::sync::Arc;

use async_trait::async_trait;
use futures::future::join_all;

pub use self::proof::{Abandoned, Absence, Due, OwnCopy, Shield, SourceRules, Undoing, Verified};
use self::proof::{Proof, Request, Warrant};
use super::TaskError;
use super::audit::{Act, Audit, Lines, Source};
use super::in_doubt::InDoubtWrites;
use crate::cancel::Cancellation;
use crate::store::{self, Backend, Bucket, Replica, Store};

/// A connected store. It derefs to all that the store does but destroy.
#[derive(Clone)]
pub struct Pool(Arc<dyn Backend>);

impl Pool {
    pub fn new(backend: Arc<dyn Backend>) -> Self {
        Self(backend)
    }

    /// The same store for one task. Once `cancel` fires it sends nothing more.
    pub fn until(&self, cancel: Cancellation) -> Self {
        Self(self.0.until(cancel))
    }

    /// The same store, which fails where a named filer does.
    pub fn strict(&self) -> Self {
        Self(self.0.strict())
    }
}

impl Deref for Pool {
    type Target = dyn Store;

    fn deref(&self) -> &Self::Target {
        self.0.as_ref()
    }
}

impl AsRef<dyn Store> for Pool {
    fn as_ref(&self) -> &(dyn Store + 'static) {
        &**self
    }
}

/// Two are equal only if they are the same connection.
impl PartialEq for Pool {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

/// Asked after the last look and before each batch of deletes. Any error means that nothing more is deleted.
#[async_trait]
pub trait FenceCheck: Send + Sync {
    async fn check_fence(&self) -> Result<(), TaskError>;
}

/// On whose behalf deletes are sent, and where they are recorded.
#[derive(Clone)]
pub struct Principal {
    pub audit: Arc<dyn Audit>,
    pub source: Source,
    /// `Kind/namespace/name`.
    pub resource: String,
    pub in_doubt: InDoubtWrites,
}

impl Principal {
    /// For a command whose own output names each of its acts.
    pub fn unrecorded() -> Self {
        let (audit, in_doubt) = (Arc::new(Lines(std::io::sink().into())), InDoubtWrites::default());
        Self { audit, source: Source::Lifecycle, resource: String::new(), in_doubt }
    }
}

#[derive(Clone, Copy)]
pub struct Deleter<'a> {
    pub pool: &'a Pool,
    pub bucket: &'a Bucket,
    pub principal: &'a Principal,
}

/// A deleter whose fence has just been checked. It is for one batch.
#[derive(Clone, Copy)]
pub struct Fenced<'a>(Deleter<'a>);

impl<'a> Deleter<'a> {
    pub async fn fenced(self, fence: &dyn FenceCheck) -> Result<Fenced<'a>, TaskError> {
        fence.check_fence().await.map(|()| Fenced(self))
    }

    /// A shield is ours and holds no data, so it needs no fence and gets no audit line. It must go even after an order to stop.
    pub async fn lower(self, shields: &[Shield]) -> Vec<store::Result<()>> {
        let removals: Vec<_> = shields.iter().map(Shield::removal).collect();
        let results = self.pool.0.remove(self.bucket, &removals, Replica::Spared).await;
        results.iter().for_each(|result| self.principal.in_doubt.heed(result));
        results
    }

    /// The audit line that names what a proof is for.
    pub fn act(self, proof: &'a impl Proof) -> Act<'a> {
        let (Warrant { audit, request, size, rule_id }, principal) = (proof.warrant(), self.principal);
        let (key, version_id, upload_id) = match request {
            Request::Remove(removal, _) => (Some(&*removal.key), Some(&*removal.id), None),
            Request::Hide(hiding, id) => (Some(&*hiding.key), Some(&**id), None),
            Request::Abort(upload) => (Some(&*upload.key), None, Some(&*upload.id)),
            Request::Arm(_) => (None, None, None),
        };
        Act {
            audit,
            source: principal.source,
            resource: &principal.resource,
            pool: self.pool.name(),
            bucket: &self.bucket.name,
            key,
            version_id,
            upload_id,
            size: *size,
            rule_id: rule_id.as_deref(),
            reason: None,
        }
    }
}

impl Fenced<'_> {
    /// One result for each proof, in their order. They may be applied in any order.
    pub async fn delete(self, proofs: &[&impl Proof]) -> Vec<store::Result<()>> {
        let acts: Vec<_> = proofs.iter().map(|&proof| self.0.act(proof)).collect();
        self.0.principal.audit.intend(&acts);
        let requests: Vec<_> = proofs.iter().map(|proof| &proof.warrant().request).collect();
        let mut results = Vec::with_capacity(requests.len());
        for alike in requests.chunk_by(|one, other| one.goes_with(other)) {
            results.extend(self.send(alike).await);
        }
        acts.into_iter().zip(&results).for_each(|(act, result)| self.record(act, result));
        results
    }

    pub async fn delete_one(self, proof: &impl Proof) -> store::Result<()> {
        self.delete(&[proof]).await.into_iter().collect()
    }

    async fn send(self, alike: &[&Request]) -> Vec<store::Result<()>> {
        let (Deleter { pool: Pool(store), bucket, .. }, mut replica) = (self.0, Replica::Follows);
        let (mut removals, mut hidings, mut singles) = (Vec::new(), Vec::new(), Vec::new());
        for request in alike {
            match request {
                Request::Remove(removal, of_replica) => {
                    removals.push(removal.clone());
                    replica = *of_replica;
                }
                Request::Hide(hiding, _) => hidings.push(hiding.clone()),
                Request::Abort(upload) => singles.push(store.abort_upload(bucket, upload)),
                Request::Arm(rules) => singles.push(store.put_lifecycle(bucket, rules)),
            }
        }
        match alike[0] {
            Request::Remove(..) => store.remove(bucket, &removals, replica).await,
            Request::Hide(..) => store.hide(bucket, &hidings).await,
            Request::Abort(_) | Request::Arm(_) => join_all(singles).await,
        }
    }

    /// A request whose reply was lost may have taken effect. The next look then finds nothing, and this line is the only record.
    fn record(self, act: Act<'_>, result: &store::Result<()>) {
        let Principal { audit, source, in_doubt, .. } = self.0.principal;
        in_doubt.heed(result);
        match result {
            Ok(()) => audit.record(&act),
            Err(error) if error.outcome_unknown && *source == Source::Lifecycle => {
                let reason = format!("{} was sent and may have taken effect: {error}", act.audit);
                audit.record(&Act { audit: "Unconfirmed", reason: Some(&reason), ..act });
            }
            Err(error) if error.outcome_unknown => audit.record(&Act { reason: Some("unconfirmed"), ..act }),
            Err(_) => {}
        }
    }
}
