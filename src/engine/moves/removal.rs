//! The requests by which a move destroys something, each audited before it is sent and when it is answered.

use super::Move;
use super::trouble::{During, Trouble};
use crate::core::history::{Entry, Upload};
use crate::engine::audit::Act;
use crate::store::{self, Bucket, Removal, Replica, Store};

impl Move<'_> {
    /// Sends `request`, which answers for each of `acts`. One whose reply was lost may have happened, so it gets a line too.
    async fn audited(
        &self,
        (store, bucket): (&dyn Store, &Bucket),
        acts: Vec<Act<'_>>,
        request: impl Future<Output = Vec<store::Result<()>>>,
    ) -> Vec<store::Result<()>> {
        let (context, resource) = (&self.task.context, self.task.context.resource());
        let (source, pool, bucket) = (context.source, store.name(), bucket.name.as_str());
        let acts: Vec<_> =
            acts.into_iter().map(|act| Act { source, resource: &resource, pool, bucket, ..act }).collect();
        context.audit.intend(&acts);
        let results = request.await;
        for (act, result) in acts.into_iter().zip(&results) {
            match result {
                Ok(()) => context.audit.record(&act),
                Err(error) if error.outcome_unknown => {
                    context.audit.record(&Act { reason: Some("unconfirmed"), ..act })
                }
                Err(_) => {}
            }
        }
        results
    }

    /// One result for each key and entry.
    pub(super) async fn remove(
        &self,
        audit: &'static str,
        (store, bucket): (&dyn Store, &Bucket),
        entries: &[(&str, &Entry)],
        replica: Replica,
    ) -> Vec<store::Result<()>> {
        let (acts, removals): (Vec<_>, Vec<_>) = (entries.iter())
            .map(|&(key, entry)| {
                let (version_id, size) = (Some(entry.id.as_str()), Some(entry.size));
                let removal = Removal { key: key.to_owned(), id: entry.id.clone(), etag: entry.etag.clone() };
                (Act { audit, key: Some(key), version_id, size, ..Act::default() }, removal)
            })
            .unzip();
        self.audited((store, bucket), acts, store.remove(bucket, &removals, replica)).await
    }

    /// Only for markers, and for copies that the source has no use for.
    pub(super) async fn remove_from_target(&self, key: &str, spare: &Entry) -> Result<(), Trouble> {
        let to = self.to();
        if spare.attributes.as_ref().is_some_and(|attributes| attributes.legal_hold) {
            let released = to.put_legal_hold(&self.target, key, &spare.id, false).await;
            self.wrote(released).during(to, "release a spare copy's legal hold", &spare.id)?;
        }
        let removed = self.remove("RemoveFromTarget", (to, &self.target), &[(key, spare)], Replica::Follows).await;
        self.wrote(removed.into_iter().collect()).during(to, "remove a spare copy", &spare.id)
    }

    pub(super) async fn abort(&self, (store, bucket): (&dyn Store, &Bucket), upload: &Upload) -> store::Result<()> {
        let act = Act { audit: "AbortUpload", key: Some(&upload.key), upload_id: Some(&upload.id), ..Act::default() };
        let request = async { vec![store.abort_upload(bucket, upload).await] };
        self.audited((store, bucket), vec![act], request).await.into_iter().collect()
    }
}
