//! What holds up many keys at once gets one blocker, which names the cause and no key.

use kube::ResourceExt;

use crate::api::blocker::{BlockerReason, LifecycleBlocker, Resolution};
use crate::api::decommission::{FindingName, Tally};
use crate::core::migration::loss;
use crate::engine::blockers::{Blockers, Failure};
use crate::engine::moves::step::bucket_failure;
use crate::engine::moves::{Cause, KeyError, Route, Stop};

impl Cause {
    /// `example` is one of its keys.
    fn failure(self, pool: &str, example: &str, last_error: &str) -> Failure {
        let message = match self {
            Self::Full => format!(
                "Pool {pool} has no room: its quota is reached or its disks are full. Make room, and the move goes on by itself."
            ),
            Self::Encryption => format!(
                "Pool {pool} keeps refusing versions with server-side encryption, such as that of key {example:?}. It may have \
                 no KMS, or not the key. Set up encryption there, or give the target bucket a default KMS key, and the move \
                 goes on by itself. For the target store's own key, list KmsKeyNotCopied in spec.acceptFindings. To have them copied in \
                 clear, list EncryptionNotSupported."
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
        let failure = bucket_failure(BlockerReason::Rejected, &format!("{self:?}"), message);
        Failure { last_error: last_error.to_owned(), ..failure }
    }

    pub fn blocker(self, blockers: &Blockers) -> Option<&LifecycleBlocker> {
        let name = blockers.name(&self.failure("", "", ""));
        blockers.open().find(|blocker| blocker.name_any() == name)
    }
}

/// The cause that an error shares with other keys, and the store's words for it.
/// One that is only suspected counts if it has a blocker already, or the key `keeps_failing`.
pub fn common_cause(error: &KeyError, keeps_failing: bool, blockers: &Blockers) -> Option<(Cause, String)> {
    match error {
        KeyError::Common(cause, detail) => Some((*cause, detail.clone())),
        KeyError::Transient(failure) => {
            let cause = failure.suspect.filter(|cause| keeps_failing || cause.blocker(blockers).is_some())?;
            Some((cause, failure.last_error.clone()))
        }
        _ => None,
    }
}

/// Opens the cause's blocker, and gives the tally of one key that it holds up.
pub async fn hold_up(
    route: &Route<'_>,
    (cause, last_error): (Cause, String),
    key: &str,
    blockers: &mut Blockers,
) -> Result<Tally, Stop> {
    if let Cause::Difference(finding) = cause
        && let Some(blocker) = cause.blocker(blockers).filter(|blocker| blocker.resolution() == Resolution::Resume)
    {
        let name = blocker.name_any();
        route.tracker.update(|status| {
            status.accepted_findings.push(finding);
            // The pass begins again, for the keys that it has left behind.
            status.pass.iter_mut().for_each(|pass| pass.left.clear());
        });
        route.tracker.save().await?;
        blockers.resolve(&name).await?;
        return Err(Stop::TermsChanged);
    }
    route.tracker.update(|status| status.copied &= !route.is_before_cutover());
    let name = blockers.raise(cause.failure(route.to.name(), key, &last_error)).await?;
    Ok(Tally { causes: vec![name], skipped_keys: 1, ..Tally::default() })
}

/// A whole pass has ended, and the causes that it did not meet are gone.
pub async fn close_causes(tally: &Tally, blockers: &mut Blockers) -> Result<(), Stop> {
    let causes =
        blockers.open().filter(|blocker| blocker.spec.reason == BlockerReason::Rejected && blocker.spec.key.is_none());
    let gone: Vec<_> = causes.map(ResourceExt::name_any).filter(|name| !tally.causes.contains(name)).collect();
    for name in gone {
        blockers.resolve(&name).await?;
    }
    Ok(())
}
