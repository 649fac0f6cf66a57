//! Tries again the keys that have a blocker: those that a person has answered, and those whose cause may be gone.

use std::collections::BTreeMap;

use kube::ResourceExt;

use super::PassRunner;
use super::retrier::attempt;
use crate::api::blocker::{BlockerReason, LifecycleBlocker, Resolution};
use crate::engine::blockers::Blockers;
use crate::engine::moves::pair::{Consent, MAY_UNDO};
use crate::engine::moves::{KeyError, Stop};

fn consent_in(blocker: &LifecycleBlocker) -> Consent {
    if (blocker.spec.reason, blocker.resolution()) != (BlockerReason::TargetConflict, Resolution::Resume) {
        return Consent::None;
    }
    let was_warned = blocker.status.as_ref().is_some_and(|status| status.message.contains(MAY_UNDO));
    if was_warned { Consent::Overrule } else { Consent::Carry }
}

/// Tries the keys whose blockers a person has answered. Returns whether there were any.
pub async fn apply_answers(runner: &PassRunner<'_>, blockers: &mut Blockers) -> Result<bool, Stop> {
    let answered = blockers.unresolved().filter(|blocker| blocker.is_answered());
    let mut answered: Vec<_> =
        answered.filter_map(|blocker| Some((blocker.spec.key.clone()?, blocker.clone()))).collect();
    // An attempt for one of a key's blockers can open another of them again, which spends that one's answer.
    // Only a conflict's answer changes what is attempted, so those go first.
    answered.sort_by_key(|(_, blocker)| blocker.spec.reason != BlockerReason::TargetConflict);
    for (key, blocker) in &answered {
        let (name, resume) = (blocker.name_any(), blocker.resolution() == Resolution::Resume);
        if !blockers.unresolved().any(|live| live.name_any() == name && live.is_answered()) {
            continue;
        }
        // A key can have a blocker for each reason, and a quarantine in any of them holds.
        if blockers.is_quarantined(key) {
            blockers.resolve(&name).await?;
            continue;
        }
        let consent = consent_in(blocker);
        match attempt(runner, vec![key.clone()], consent).await?.remove(key) {
            Some(Err(KeyError::Blocked(failure))) => {
                if blockers.raise(failure.of_key(key)).await? != name {
                    blockers.resolve(&name).await?;
                }
            }
            // Resume starts a new budget, which the next pass spends; but a conflict's answer must not be forgotten.
            Some(Err(KeyError::Transient(failure))) if !resume || consent != Consent::None => {
                blockers.retry_failed(&name, &failure.last_error).await?
            }
            _ => blockers.resolve(&name).await?,
        }
    }
    Ok(!answered.is_empty())
}

/// Closes the open conflicts whose two sides no longer differ, and keeps the messages of the rest true.
pub async fn review_conflicts(runner: &PassRunner<'_>, blockers: &mut Blockers) -> Result<(), Stop> {
    let mut conflicts = BTreeMap::new();
    for blocker in blockers.open().filter(|blocker| blocker.spec.reason == BlockerReason::TargetConflict) {
        // A reason marks a quarantine that was deleted and came back, and that is for a person to lift.
        let is_untouched = blocker
            .status
            .as_ref()
            .is_some_and(|status| status.resolution == Resolution::Pending && status.resolution_reason.is_empty());
        let key = blocker.spec.key.clone().filter(|key| is_untouched && !blockers.is_quarantined(key));
        conflicts.extend(key.map(|key| (key, blocker.name_any())));
    }
    if conflicts.is_empty() {
        return Ok(());
    }
    for (key, outcome) in attempt(runner, conflicts.keys().cloned().collect(), Consent::None).await? {
        match outcome {
            Ok(tally) if tally.deferred_keys == 0 => blockers.resolve(&conflicts[&key]).await?,
            // The next pass opens the blocker of what now holds the key up.
            Err(KeyError::Common(..)) => blockers.resolve(&conflicts[&key]).await?,
            Err(KeyError::Blocked(failure)) if failure.reason == BlockerReason::TargetConflict => {
                blockers.reword(failure.of_key(&key)).await?
            }
            _ => {}
        }
    }
    Ok(())
}
