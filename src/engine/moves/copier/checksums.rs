//! Which additional checksums go with a copy.

use crate::api::Flavor;
use crate::api::decommission::FindingName;
use crate::core::history::Entry;
use crate::core::migration::etag::{self, Proof};
use crate::engine::bytes::VersionBytes;
use crate::engine::moves::Route;
use crate::store::{self, Checksum};

/// Later releases of SeaweedFS and Ceph keep them, and earlier ones take no notice. An unknown store might refuse them.
pub fn may_carry(route: &Route<'_>, version: &Entry) -> bool {
    let are_known = [route.from, route.to].iter().all(|store| store.capabilities().keeps_checksums);
    // Only the read of its bytes gives a version's for nothing.
    route.terms.target != Flavor::Generic && (are_known || version.size > 0)
}

/// The checksum to begin an upload with. The target wants each part's with that part, so the source must tell them.
pub async fn of_upload(route: &Route<'_>, reader: VersionBytes<'_>, parts: usize) -> store::Result<Option<Checksum>> {
    let Some(whole) = (if may_carry(route, reader.version) { reader.checksum(None).await? } else { None }) else {
        return Ok(None);
    };
    let has_its_parts = etag::shape(&reader.version.etag) == Proof::Parts(parts)
        && reader.parts().await?.is_some_and(|own| own.len() == parts);
    let first = if has_its_parts { reader.checksum(Some(1)).await? } else { None };
    if first.is_some_and(|first| !first.is_composite && (parts == 1 || first.value != whole.value)) {
        return Ok(Some(whole));
    }
    note_loss(route, reader.key);
    Ok(None)
}

pub fn note_loss(route: &Route<'_>, key: &str) {
    let name = FindingName::ChecksumsNotCopied;
    if !route.tracker.read(|status| status.findings.iter().any(|finding| finding.name == name)) {
        route.tracker.note(name, format!("Some copies lack their additional checksums, such as that of key {key:?}."));
    }
}
