//! How a move reaches the deleter of each of its two buckets.

use super::Move;
use super::look::Look;
use super::trouble::{During, Trouble};
use crate::engine::TaskError;
use crate::engine::deleter::{Deleter, Fenced, OwnCopy};

impl Move<'_> {
    pub(super) async fn fence_source(&self) -> Result<Fenced<'_>, TaskError> {
        Deleter { pool: &self.task.job.source, bucket: &self.source, principal: &self.task.principal }
            .fenced(self)
            .await
    }

    pub(super) async fn fence_target(&self) -> Result<Fenced<'_>, TaskError> {
        Deleter { pool: &self.task.job.target, bucket: &self.target, principal: &self.task.principal }
            .fenced(self)
            .await
    }

    /// For a marker, or a copy that the source has no use for.
    pub(super) async fn remove_from_target(
        &self,
        target: Fenced<'_>,
        look: &Look,
        position: usize,
    ) -> Result<(), Trouble> {
        let (to, spare) = (self.to(), &look.target.entries[position]);
        let own = OwnCopy::at(&self.pairing(look), position);
        let own = own.ok_or_else(|| Trouble::Stale(format!("the target's version {:?} is not a copy", spare.id)))?;
        if spare.attributes.as_ref().is_some_and(|attributes| attributes.legal_hold) {
            let released = to.put_legal_hold(&self.target, look.key(), &spare.id, false).await;
            self.wrote(released).during(to, "release a spare copy's legal hold", &spare.id)?;
        }
        self.wrote(target.delete_one(&own).await).during(to, "remove a spare copy", &spare.id)
    }
}
