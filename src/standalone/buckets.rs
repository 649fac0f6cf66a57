//! Which buckets a run has, and the status that each begins with.

use std::collections::BTreeSet;

use anyhow::{Context, bail, ensure};

use super::folder::{self, Folder};
use crate::api::decommission::{BucketStatus, DecommissionSpec, MovePhase, MovedBucket, Stage};
use crate::engine::control::Health;
use crate::engine::moves::Listing;
use crate::store::Store;

/// The buckets that nobody had in view when they stopped the writers. It is written at the first listing.
const LATE: &str = "late.json";

/// With no buckets in the spec, they are all of the source's. Also gives a sentence on any that are out of reach.
pub async fn starting(
    folder: &Folder,
    source: &dyn Store,
    spec: &DecommissionSpec,
) -> anyhow::Result<(Vec<BucketStatus>, String)> {
    let stored = |name: &str| folder::read::<BucketStatus>(&folder.status_of(name)?);
    if !spec.all_buckets {
        let named = spec.buckets.iter().map(|bucket| resumed(stored(&bucket.name)?, bucket, false));
        return Ok((named.collect::<anyhow::Result<_>>()?, String::new()));
    }
    let before = folder::read::<BTreeSet<String>>(&folder.path.join(LATE))?;
    let listing = Listing::of(source, before.is_none()).await.context("cannot list the source's buckets")?;
    ensure!(!listing.names.is_empty(), "the source has no buckets.{}", listing.left_out());
    let cuts_over = spec.stage >= Stage::Cutover;
    let mut late = before.clone().unwrap_or_else(|| listing.held_back.iter().cloned().collect());
    // To go back to Copy is to have them all in view, and a plan changes nothing.
    late.retain(|_| spec.stage != Stage::Copy);
    let mut buckets = Vec::new();
    for name in &listing.names {
        let status = stored(name)?;
        if cuts_over && before.is_some() && status.is_none() {
            late.insert(name.clone());
        }
        let status = resumed(status, &MovedBucket { name: name.clone(), target_name: None }, true)?;
        buckets.push(BucketStatus { found_late: cuts_over && late.contains(name), ..status });
    }
    folder::write(&folder.path.join(LATE), &late)?;
    Ok((buckets, listing.left_out()))
}

/// A bucket that an earlier run has renamed keeps that name in a run over all buckets.
fn resumed(stored: Option<BucketStatus>, bucket: &MovedBucket, is_listed: bool) -> anyhow::Result<BucketStatus> {
    let fits = |status: &BucketStatus| status.name == bucket.name && status.target_name == bucket.target();
    let mut status = match stored {
        Some(status) if fits(&status) || (is_listed && status.name == bucket.name && status.claim.is_some()) => status,
        Some(BucketStatus { name, target_name, claim: Some(_), .. }) => {
            bail!("the state folder has a move of {name} to {target_name}; give --bucket {name}={target_name}")
        }
        _ => BucketStatus::new(&bucket.name, bucket.target()),
    };
    if status.phase != MovePhase::Complete {
        status.set_health(&Health { message: "Starting.".into(), ..Health::starting() });
    }
    Ok(BucketStatus { found_late: false, ..status })
}
