//! Which grants a copy is to have. No listing shows an ACL, so between stores that have them each version is asked.

use crate::api::decommission::{BucketSetting, FindingName};
use crate::core::access::acl::{Acl, Terms};
use crate::core::history::Entry;
use crate::core::migration::editable::Edit;
use crate::engine::moves::{During, KeyError, KeyPair, Route};
use crate::store::{self, BucketConfig};

/// `None` if no object's ACL is carried between these buckets.
async fn terms(route: &Route<'_>) -> store::Result<Option<Terms>> {
    let mut terms = Terms { from: route.terms.source, to: route.terms.target, blocks_public: false };
    if !terms.carry_for_objects() || !route.task.job.spec.carries(BucketSetting::Acl) {
        return Ok(None);
    }
    for (store, bucket) in [(route.from, &route.source), (route.to, &route.target)] {
        // What cannot be read may be set.
        let may_have = async |which| match store.capabilities().may_have(which) {
            false => Ok(false),
            true => store
                .bucket_config(&bucket.name, which)
                .await
                .map(|found| found.is_some())
                .or_else(|error| if error.is_transient() { Err(error) } else { Ok(true) }),
        };
        if may_have(BucketConfig::OwnershipControls).await? {
            return Ok(None);
        }
        terms.blocks_public |= may_have(BucketConfig::PublicAccessBlock).await?;
    }
    Ok(Some(terms))
}

/// `None` if the copy's ACL is not to be touched.
pub async fn wanted(route: &Route<'_>, key: &str, version: &Entry) -> Result<Option<Acl>, KeyError> {
    let known = route.acl_terms.get_or_try_init(|| Box::pin(terms(route))).await;
    let Some(terms) = *known.during(route.from, "say whether ACLs count", "")? else { return Ok(None) };
    let acl = match route.from.acl(&route.source, key, &version.id).await {
        Err(error) if !error.is_transient() => {
            route.tracker.set(FindingName::ObjectAclsNotCopied, None, &[format!("Some ACLs cannot be read: {error}.")]);
            None
        }
        read => read.during(route.from, "read this version's ACL", &version.id)?,
    };
    let carried = acl.as_deref().map(|acl| terms.carried(acl));
    if carried != acl {
        let message = format_args!("Some copies lack grants in their ACLs, such as that of key {key:?}.");
        route.tracker.note_once(FindingName::ObjectAclsNotCopied, message);
    }
    Ok(carried)
}

/// The edits that a key's copies lack, each with the position of its version. Grants that no move carries are left alone.
pub async fn lacking(route: &Route<'_>, pair: &KeyPair, copies: &[usize]) -> Result<Vec<(usize, Edit)>, KeyError> {
    let mut edits = Vec::new();
    for (index, (version, &position)) in
        pair.source.entries.iter().zip(copies).enumerate().filter(|(_, it)| !it.0.is_marker())
    {
        let Some(mut acl) = wanted(route, pair.key(), version).await? else { continue };
        let (copy, terms) = (&pair.target.entries[position], route.acl_terms.get().copied().flatten());
        let present = match route.to.acl(&route.target, pair.key(), &copy.id).await {
            Err(error) if acl.is_empty() && !error.is_transient() => None,
            read => read.during(route.to, "read a copy's ACL", &copy.id)?,
        };
        let Some((present, terms)) = present.zip(terms) else { continue };
        let carried = terms.carried(&present);
        if carried != acl {
            acl.extend(present.into_iter().filter(|grant| !carried.contains(grant)));
            edits.push((index, Edit::Acl(acl)));
        }
    }
    Ok(edits)
}
