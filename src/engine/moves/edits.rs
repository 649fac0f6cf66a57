//! Carries edits of tags and locks to the copies, and knows what each version had when it was last carried.

use jiff::Timestamp;

use super::Move;
use super::look::Look;
use super::trouble::{During, Trouble};
use crate::core::history::Entry;
use crate::core::migration::editable::{self, Edit, Editable};
use crate::core::migration::stamp::Original;
use crate::core::migration::verified::Item;

/// Keeps status small. Past it, a client's edit of a copy that Cutover had edited too is a conflict.
pub const MAX_CARRIED_EDITS: usize = 32;

impl Move<'_> {
    /// The edits that the copy lacks.
    pub(super) fn edits(&self, key: &str, version: &Entry, copy: &Entry, now: Timestamp) -> Vec<Edit> {
        let (Some(ours), Some(theirs)) = (&version.attributes, &copy.attributes) else { return Vec::new() };
        let plain = |own: &crate::core::history::Attributes| own.retention.is_none() && !own.legal_hold;
        if ours.tags == theirs.tags && plain(ours) && plain(theirs) {
            return Vec::new();
        }
        let mut wanted = self.terms.carried(key, ours).into_owned();
        wanted.retention = self.retention_to_carry(&wanted, now);
        // A hold on a version that the move did not write is someone else's.
        wanted.legal_hold &= self.target.object_lock;
        wanted.legal_hold |= theirs.legal_hold && self.terms.stamp(key, copy).is_none();
        editable::edits(&wanted, theirs, now)
    }

    pub(super) async fn edit(&self, look: &Look, version: &Entry, copy: &Entry, edit: &Edit) -> Result<(), Trouble> {
        let (to, bucket, key) = (self.to(), &self.target, look.key());
        self.check_fit(key, version)?;
        let edited = match edit {
            Edit::Tags(tags) => to.put_tags(bucket, key, &copy.id, tags).await,
            Edit::Retention(retention) => to.put_retention(bucket, key, &copy.id, *retention).await,
            Edit::LegalHold(on) => to.put_legal_hold(bucket, key, &copy.id, *on).await,
        };
        self.wrote(edited).during(to, "bring a copy's tags or lock up to date", &copy.id)
    }

    /// Whether the target answers this edit by forgetting the version's content type.
    pub(super) fn resets_type(&self, version: &Entry, edit: &Edit) -> bool {
        !matches!(edit, Edit::Tags(_))
            && self.to().capabilities().types_drift_in(&self.target)
            && version.attributes.as_ref().is_some_and(|own| own.headers.contains_key("content-type"))
    }

    fn stamped_with(&self, key: &str, copy: &Entry) -> Option<Editable> {
        self.terms.stamp(key, copy).and_then(|_| Original::on(copy)).map(|own| own.editable)
    }

    /// The item of `status.carriedEdits` for a version whose tags or lock are no longer those in its copy's stamp.
    pub(super) fn carried_edit(&self, key: &str, version: &Entry, copy: &Entry) -> Option<String> {
        let now = Editable::of(version.attributes.as_ref()?);
        (now != self.stamped_with(key, copy).unwrap_or_default()).then(|| format!("{}:{now}", Item::of(key, version)))
    }

    /// The version's tags and lock at cutover, if they are known.
    pub(super) fn baseline(&self, key: &str, version: &Entry, copy: &Entry) -> Option<Editable> {
        let name = format!("{}:", Item::of(key, version));
        let carried = self
            .task
            .tracker
            .read(|status| status.carried_edits.iter().find_map(|item| item.strip_prefix(&name)?.parse().ok()));
        carried.or_else(|| self.stamped_with(key, copy))
    }
}
