//! Reads what a listing does not show of a key pair: attributes and, where ETags cannot tell, bytes.

use super::Job;
use super::copier::describe::Describer;
use super::key_error::KeyError;
use super::pair::{KeyPair, read_attributes};
use super::route::Route;
use crate::api::decommission::Verify;
use crate::core::history::Entry;
use crate::core::migration::pairing::Equal;
use crate::engine::bytes::same_bytes;
use crate::store::MAX_BATCH;

#[derive(Clone, Copy)]
pub struct PairReader<'a> {
    route: &'a Route<'a>,
    describer: Describer<'a>,
}

impl<'a> PairReader<'a> {
    pub fn new(job: &'a Job, route: &'a Route<'a>) -> Self {
        Self { route, describer: Describer::new(job, route) }
    }

    /// Before cutover: whether the target contradicts itself on a key of which it has only our copies. SeaweedFS does
    /// if it dies between storing a version and making it current. Such a key is copied anew.
    pub async fn is_torn(&self, pair: &mut KeyPair) -> Result<bool, KeyError> {
        if !pair.has_muddled_target() || pair.source.doubt.is_some() || pair.target.entries.len() > MAX_BATCH {
            return Ok(false);
        }
        let is_read = read_attributes(self.route.to, &self.route.target, &mut pair.target, 0).await;
        if let Err(KeyError::Stale(_)) = is_read {
            return Ok(false);
        }
        is_read?;
        let is_ours = |held: &Entry| held.is_marker() || self.route.terms.stamp(pair.key(), held).is_some();
        Ok(pair.target.entries.iter().all(is_ours))
    }

    pub async fn read_all_attributes(&self, pair: &mut KeyPair) -> Result<(), KeyError> {
        read_attributes(self.route.from, &self.route.source, &mut pair.source, 0).await?;
        read_attributes(self.route.to, &self.route.target, &mut pair.target, 0).await?;
        self.compare_unstamped(pair).await
    }

    /// Reads the versions that have no stamp and may hold a source version's bytes, where the ETags cannot tell.
    async fn compare_unstamped(&self, pair: &mut KeyPair) -> Result<(), KeyError> {
        let (key, pairing) = (pair.key(), self.route.pairing(pair));
        let mut equal = Vec::new();
        for &position in pairing.foreign.iter().chain(&pairing.mirrored) {
            let held = &pair.target.entries[position];
            let is_open = |version: &&Entry| {
                !version.is_marker()
                    && version.attributes.is_some()
                    && self.route.terms.same_bytes(version, held).is_none()
                    && pairing.copy_of(version).is_none()
            };
            for version in pair.source.entries.iter().filter(is_open) {
                let stays = !self.describer.has_room_for_stamp(key, version);
                let is_wanted = stays || (self.route.is_before_cutover() && pairing.foreign.contains(&position));
                let (ours, theirs) = (self.route.source_bytes(key, version), self.route.target_bytes(key, held));
                if is_wanted && same_bytes(ours, theirs, Verify::ReadBack).await? {
                    equal.push(Equal { version_id: version.id.clone(), held_id: held.id.clone(), stays });
                }
            }
        }
        pair.equal = equal;
        Ok(())
    }
}
