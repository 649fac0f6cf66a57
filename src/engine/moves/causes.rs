//! What holds up many keys at once gets one blocker, which names the cause and no key.

use kube::ResourceExt;

use super::{Move, Stop};
use crate::api::blocker::{BlockerReason, BlockerSpec, LifecycleBlocker, Resolution, Stream};
use crate::api::decommission::{FindingName, Tally};
use crate::core::migration::loss;
use crate::engine::blockers::{Blockers, Failure};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    /// The target has no room.
    Full,
    /// The target does not take encrypted versions.
    Encryption,
    /// The keys can be moved only with this difference, which Resume accepts.
    Difference(FindingName),
}

impl Cause {
    /// `example` is one of its keys.
    fn failure(self, pool: &str, example: &str, last_error: &str) -> Failure {
        let message = match self {
            Self::Full => format!(
                "Pool {pool} has no room: its quota is reached or its disks are full. Make room, and the move goes on by itself."
            ),
            Self::Encryption => format!(
                "Pool {pool} keeps refusing versions with server-side encryption, such as that of key {example:?}. It may have \
                 no KMS, or not the key. Set up encryption there, and the move goes on by itself. To have them copied in \
                 clear, list EncryptionNotSupported in spec.acceptFindings."
            ),
            Self::Difference(FindingName::UnlistableOnTarget) => format!(
                "UnlistableOnTarget: pool {pool} serves some copies that it leaves out of its listings, at or under keys \
                 such as {example:?}. They cannot be compared with the source, so one whose key was deleted there may have \
                 stayed. These keys do not leave the source. Resume accepts that, and the move goes on."
            ),
            Self::Difference(finding) => format!(
                "{finding:?}: pool {pool} cannot hold some keys as they are, such as {example:?}. {} Set resolution to Resume \
                 to copy them all with that difference, or change them on the source.",
                loss::explain(finding)
            ),
        };
        let spec = BlockerSpec { stream: Stream::Migration, reason: BlockerReason::Rejected, ..BlockerSpec::default() };
        Failure { spec, salt: format!("{self:?}"), message, last_error: last_error.to_owned() }
    }

    pub fn blocker(self, blockers: &Blockers) -> Option<&LifecycleBlocker> {
        let name = blockers.name(&self.failure("", "", ""));
        blockers.open().find(|blocker| blocker.name_any() == name)
    }
}

impl Move<'_> {
    /// Opens the cause's blocker, and gives the tally of one key that it holds up.
    pub(super) async fn hold_up(
        &self,
        cause: Cause,
        key: &str,
        last_error: &str,
        blockers: &mut Blockers,
    ) -> Result<Tally, Stop> {
        let held = Tally { skipped_keys: 1, ..Tally::default() };
        if let Cause::Difference(finding) = cause
            && let Some(blocker) = cause.blocker(blockers).filter(|blocker| blocker.resolution() == Resolution::Resume)
        {
            let name = blocker.name_any();
            self.task.tracker.update(|status| {
                status.accepted_findings.push(finding);
                // The pass begins again, for the keys that it has left behind.
                status.pass.iter_mut().for_each(|pass| pass.left.clear());
            });
            self.task.tracker.save().await?;
            blockers.resolve(&name).await?;
            // The next step takes the keys up, under terms that have the finding.
            return Err(Stop::Again);
        }
        self.task.tracker.update(|status| status.copied &= !self.is_before_cutover());
        let name = blockers.raise(cause.failure(self.to().name(), key, last_error)).await?;
        Ok(Tally { causes: vec![name], ..held })
    }

    /// A whole pass has ended, and the causes that it did not meet are gone.
    pub(super) async fn close_causes(&self, tally: &Tally, blockers: &mut Blockers) -> Result<(), Stop> {
        let causes = blockers
            .open()
            .filter(|blocker| blocker.spec.reason == BlockerReason::Rejected && blocker.spec.key.is_none());
        let gone: Vec<_> = causes.map(ResourceExt::name_any).filter(|name| !tally.causes.contains(name)).collect();
        for name in gone {
            blockers.resolve(&name).await?;
        }
        Ok(())
    }
}
