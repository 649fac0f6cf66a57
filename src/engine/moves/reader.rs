//! Reads what a listing does not show of a key pair: attributes and, where ETags cannot tell, bytes.

use super::copier::describe::has_room_for_stamp;
use super::{KeyError, KeyPair, Route, read_attributes};
use crate::api::decommission::Verify;
use crate::core::history::Entry;
use crate::core::migration::pairing::Equal;
use crate::engine::bytes::same_bytes;
use crate::store::MAX_BATCH;

/// Before cutover: whether the target contradicts itself on a key of which it has only our copies. SeaweedFS does
/// if it dies between storing a version and making it current. Such a key is copied anew.
pub async fn is_torn(route: &Route<'_>, pair: &mut KeyPair) -> Result<bool, KeyError> {
    if !pair.has_muddled_target() || pair.source.doubt.is_some() || pair.target.entries.len() > MAX_BATCH {
        return Ok(false);
    }
    let is_read = read_attributes(route.to, &route.target, &mut pair.target, 0).await;
    if let Err(KeyError::Stale(_)) = is_read {
        return Ok(false);
    }
    is_read?;
    let is_ours = |held: &Entry| held.is_marker() || route.terms.stamp(pair.key(), held).is_some();
    Ok(pair.target.entries.iter().all(is_ours))
}

pub async fn read_all_attributes(route: &Route<'_>, pair: &mut KeyPair) -> Result<(), KeyError> {
    read_attributes(route.from, &route.source, &mut pair.source, 0).await?;
    read_attributes(route.to, &route.target, &mut pair.target, 0).await?;
    compare_unstamped(route, pair).await
}

/// Reads the versions that have no stamp and may hold a source version's bytes, where the ETags cannot tell.
async fn compare_unstamped(route: &Route<'_>, pair: &mut KeyPair) -> Result<(), KeyError> {
    let (key, pairing) = (pair.key(), route.pairing(pair));
    let mut equal = Vec::new();
    for &position in pairing.foreign.iter().chain(&pairing.mirrored) {
        let held = &pair.target.entries[position];
        let is_open = |version: &&Entry| {
            !version.is_marker()
                && version.attributes.is_some()
                && route.terms.same_bytes(version, held).is_none()
                && pairing.copy_of(version).is_none()
        };
        for version in pair.source.entries.iter().filter(is_open) {
            let stays = !has_room_for_stamp(route, key, version);
            let is_wanted = stays || (route.is_before_cutover() && pairing.foreign.contains(&position));
            let (ours, theirs) = (route.source_bytes(key, version), route.target_bytes(key, held));
            if is_wanted && same_bytes(ours, theirs, Verify::ReadBack).await? {
                equal.push(Equal { version_id: version.id.clone(), held_id: held.id.clone(), stays });
            }
        }
    }
    pair.equal = equal;
    Ok(())
}
