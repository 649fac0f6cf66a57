//! Keeps Cutover from finishing while the source holds keys that no listing shows.

use super::Move;
use super::look::Look;
use super::preflight::may_hide_a_folder;
use super::trouble::Trouble;
use crate::api::blocker::Reason;
use crate::api::decommission::{FindingName, Stage};
use crate::tasks::TaskError;

impl Move<'_> {
    /// Those of these source keys that hide others, in order.
    pub(super) async fn hiding_keys(&self, looks: &[Look]) -> Result<Vec<String>, TaskError> {
        if self.task.accepts(FindingName::UnlistableKeys) {
            return Ok(Vec::new());
        }
        let held = looks.iter().filter(|look| !look.source.entries.is_empty() || look.source.free_versions > 0);
        let keys: Vec<_> = held.map(|look| look.key().to_owned()).collect();
        let found = self.task.patiently(|| self.from().hiding_keys(&self.source, &keys)).await?;
        if let (None, Some(look)) = (&found, looks.iter().find(|look| may_hide_a_folder(&look.source))) {
            let message = format!(
                "The source has deleted keys such as {:?}, and MinIO lists no key under a folder of the same name. Grant the \
                 pool's keys admin:InspectData so that Sluice can look for them, or accept that any reach the target only in Drain.",
                look.key()
            );
            self.task.note_stopping(FindingName::UnlistableKeys, Stage::Cutover, message);
        }
        Ok(found.unwrap_or_default())
    }

    /// Lets Cutover try again once the source can be asked for hidden keys.
    pub(super) async fn review_hidden_keys(&self) -> Result<(), TaskError> {
        let is_ours = |finding: &crate::api::decommission::Finding| {
            finding.name == FindingName::UnlistableKeys && finding.stops.is_some()
        };
        if self.from().capabilities().lists_every_key
            && self.task.tracker.read(|status| status.findings.iter().any(is_ours))
            && self.from().hiding_keys(&self.source, std::slice::from_ref(&self.id)).await?.is_some()
        {
            self.task.forget(FindingName::UnlistableKeys);
        }
        Ok(())
    }

    pub(super) fn hides_keys(&self, look: &Look) -> Trouble {
        let key = look.key();
        if look.source.entries.is_empty() {
            return Trouble::Deferred(format!(
                "the source lists no key under {key:?} until it has deleted that key's transitioned data from its tier."
            ));
        }
        let message = format!(
            "While {key:?} has any version or marker, pool {} does not list the keys under {:?}, so the target lacks them. \
             Save what you need of {key:?} and delete all of its entries from the source by id; the blocker then closes by \
             itself. Or list UnlistableKeys in spec.acceptFindings, and they reach the target only in Drain. Resume and Retry \
             only look again. Quarantine also leaves those keys behind.",
            self.from().name(),
            format!("{key}/")
        );
        Trouble::blocked(Reason::TargetConflict, "", message)
    }
}
