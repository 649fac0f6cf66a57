//! Which edits of tags and locks a copy lacks, and what each version had when it was last carried.

use jiff::Timestamp;

use super::describe::retention_to_carry;
use crate::api::decommission::FindingName;
use crate::core::history::{Attributes, Entry};
use crate::core::migration::editable::{self, Edit, Editable};
use crate::core::migration::loss;
use crate::core::migration::stamp::Original;
use crate::core::migration::verified::Item;
use crate::engine::moves::Route;

/// Keeps status small. Past it, tags that differ between a version and its copy may be either side's doing.
pub const MAX_CARRIED_EDITS: usize = 32;

/// The edits that the copy lacks.
pub fn lacking(route: &Route<'_>, key: &str, version: &Entry, copy: &Entry, now: Timestamp) -> Vec<Edit> {
    let (Some(ours), Some(theirs)) = (&version.attributes, &copy.attributes) else { return Vec::new() };
    let plain = |own: &Attributes| own.retention.is_none() && !own.legal_hold;
    if ours.tags == theirs.tags && plain(ours) && plain(theirs) {
        return Vec::new();
    }
    let mut wanted = route.terms.carried(key, ours).into_owned();
    wanted.retention = retention_to_carry(route, &wanted, now);
    // A hold on a version that the move did not write is someone else's.
    wanted.legal_hold &= route.target.object_lock;
    wanted.legal_hold |= theirs.legal_hold && route.terms.stamp(key, copy).is_none();
    // An original does not lose the tags that its copy could never hold.
    if route.terms.switched.is_some() && loss::fit(route.terms.source, key, theirs).0.tags == wanted.tags {
        wanted.tags.clone_from(&theirs.tags);
    }
    editable::edits(&wanted, theirs, now)
}

/// Whether the target answers this edit by forgetting the version's content type.
pub fn resets_type(route: &Route<'_>, version: &Entry, edit: &Edit) -> bool {
    !matches!(edit, Edit::Tags(_) | Edit::Acl(_))
        && route.to.capabilities().types_drift_in(&route.target)
        && version.attributes.as_ref().is_some_and(|own| own.headers.contains_key("content-type"))
}

pub fn note_type_reset(route: &Route<'_>, key: &str) {
    let message = format!(
        "Pool {} forgets a version's Content-Type when its lock is edited. That has happened to copies that could not be \
             made anew, such as that of key {key:?}.",
        route.to.name()
    );
    route.tracker.note(FindingName::ContentTypeReset, message);
}

fn stamped_with(route: &Route<'_>, key: &str, copy: &Entry) -> Option<Editable> {
    route.terms.stamp(key, copy).and_then(|_| Original::on(copy)).map(|own| own.editable)
}

/// The item of `status.carriedEdits` for a version whose tags or lock are no longer those in its copy's stamp.
pub fn carried(route: &Route<'_>, key: &str, version: &Entry, copy: &Entry) -> Option<String> {
    let now = Editable::of(version.attributes.as_ref()?);
    (now != stamped_with(route, key, copy).unwrap_or_default()).then(|| format!("{}:{now}", Item::of(key, version)))
}

/// Whether Cutover may have edited this version's copy with no room left in status to say so.
pub fn may_be_unlisted(route: &Route<'_>, key: &str, version: &Entry) -> bool {
    let name = format!("{}:", Item::of(key, version));
    route.tracker.read(|status| {
        status.carried_edits.len() >= MAX_CARRIED_EDITS && !status.carried_edits.iter().any(|it| it.starts_with(&name))
    })
}

/// The version's tags and lock at cutover, if they are known.
pub fn baseline(route: &Route<'_>, key: &str, version: &Entry, copy: &Entry) -> Option<Editable> {
    let name = format!("{}:", Item::of(key, version));
    let parse = |item: &String| item.strip_prefix(&name)?.parse().ok();
    let stamped = || {
        stamped_with(route, key, copy).or_else(|| route.terms.switched.as_ref().and(stamped_with(route, key, version)))
    };
    route.tracker.read(|status| status.carried_edits.iter().find_map(parse)).or_else(stamped)
}
