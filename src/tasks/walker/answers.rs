//! Tries again the keys that have a blocker: those that a person has answered, and those whose cause may be gone.

use std::collections::BTreeMap;

use kube::ResourceExt;

use super::late::Consent;
use super::pass::{Mode, Setback};
use super::{Move, Stop};
use crate::api::blocker::{Reason, Resolution};
use crate::tasks::ledger::Ledger;

impl Move<'_> {
    /// Tries the keys whose blockers a person has answered. Returns whether there were any.
    pub(super) async fn answer(&self, mode: Mode, ledger: &mut Ledger) -> Result<bool, Stop> {
        let answered = ledger.unresolved().filter(|blocker| blocker.is_answered());
        let mut answered: Vec<_> =
            answered.filter_map(|blocker| Some((blocker.spec.key.clone()?, blocker.clone()))).collect();
        // An attempt for one of a key's blockers can open another of them again, which spends that one's answer.
        // Only a conflict's answer changes what is attempted, so those go first.
        answered.sort_by_key(|(_, blocker)| blocker.spec.reason != Reason::TargetConflict);
        for (key, blocker) in &answered {
            let (name, resume) = (blocker.name_any(), blocker.resolution() == Resolution::Resume);
            if !ledger.unresolved().any(|live| live.name_any() == name && live.is_answered()) {
                continue;
            }
            // A key can have a blocker for each reason, and a quarantine in any of them holds.
            if ledger.is_quarantined(key) {
                ledger.resolve(&name).await?;
                continue;
            }
            let consent = Consent::given_to(blocker);
            match self.attempt(mode, vec![key.clone()], consent).await?.remove(key) {
                Some(Err(Setback::Blocked(snag))) => {
                    if ledger.raise(snag.failure(key)).await? != name {
                        ledger.resolve(&name).await?;
                    }
                }
                // Resume starts a new budget, which the next pass spends; but a conflict's answer must not be forgotten.
                Some(Err(Setback::Passing(snag))) if !resume || consent != Consent::None => {
                    ledger.retry_failed(&name, &snag.last_error).await?
                }
                _ => ledger.resolve(&name).await?,
            }
        }
        Ok(!answered.is_empty())
    }

    /// Closes the open conflicts whose two sides no longer differ, and keeps the messages of the rest true.
    pub(super) async fn review(&self, mode: Mode, ledger: &mut Ledger) -> Result<(), Stop> {
        let mut conflicts = BTreeMap::new();
        for blocker in ledger.open().filter(|blocker| blocker.spec.reason == Reason::TargetConflict) {
            // A reason marks a quarantine that was deleted and came back, and that is for a person to lift.
            let is_untouched = blocker
                .status
                .as_ref()
                .is_some_and(|status| status.resolution == Resolution::Pending && status.resolution_reason.is_empty());
            let key = blocker.spec.key.clone().filter(|key| is_untouched && !ledger.is_quarantined(key));
            conflicts.extend(key.map(|key| (key, blocker.name_any())));
        }
        if conflicts.is_empty() {
            return Ok(());
        }
        for (key, outcome) in self.attempt(mode, conflicts.keys().cloned().collect(), Consent::None).await? {
            match outcome {
                Ok(handled) if handled.tally.deferred_keys == 0 => ledger.resolve(&conflicts[&key]).await?,
                // The next pass opens the blocker of what now holds the key up.
                Err(Setback::Common(..)) => ledger.resolve(&conflicts[&key]).await?,
                Err(Setback::Blocked(snag)) if snag.reason == Reason::TargetConflict => {
                    ledger.reword(snag.failure(&key)).await?
                }
                _ => {}
            }
        }
        Ok(())
    }
}
