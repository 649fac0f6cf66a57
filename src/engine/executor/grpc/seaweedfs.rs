//! Requests as SeaweedFS's own `LifecycleDelete` server reads them.

use super::pb::{self, ActionKind};
use crate::engine::executor::{Deed, Order};

/// Whether this is how that server refuses a malformed request.
pub fn refused(response: &pb::LifecycleDeleteResponse) -> bool {
    response.reason.starts_with("FATAL_EVENT_ERROR")
}

/// The server takes the action kind only to choose what it does, so the deed decides it and not the rule.
pub fn request(bucket: &str, order: &Order, deed: Deed<'_>) -> pb::LifecycleDeleteRequest {
    let key = order.key.clone();
    let (kind, object_path, id, fingerprint) = match deed {
        Deed::Expire(id, found) => (ActionKind::ExpirationDays, key, id.unwrap_or_default(), Some(found)),
        Deed::RemoveNoncurrent(id, found) => (ActionKind::NoncurrentDays, key, id, Some(found)),
        Deed::RemoveLastMarker(id, found) => (ActionKind::ExpiredDeleteMarker, key, id, Some(found)),
        Deed::Abort(id) => (ActionKind::AbortMpu, format!(".uploads/{id}"), "", None),
    };
    pb::LifecycleDeleteRequest {
        bucket: bucket.to_owned(),
        object_path,
        version_id: id.to_owned(),
        rule_hash: order.action.0.0.to_vec(),
        action_kind: kind.into(),
        expected_identity: fingerprint.map(|found| pb::EntryIdentity {
            mtime_ns: found.mtime_ns,
            size: found.size,
            head_fid: found.head_fid,
            extended_hash: found.extended_hash,
            etag: String::new(),
        }),
        ..Default::default()
    }
}
