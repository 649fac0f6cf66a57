//! The settings that are copied as they are, such as tags and CORS, and those that are only named.

use futures::future::{OptionFuture, join_all};

use super::{Fitting, unless_refused};
use crate::api::Flavor;
use crate::api::decommission::{BucketSetting, FindingName, Stage};
use crate::core::access::acl::{self, Acl};
use crate::core::history::Tags;
use crate::engine::moves::Stop;
use crate::store::{self, BucketConfig, ErrorKind, Quota, StoreError};

/// Each with its name in `bucketConfig`, if it can be carried. The others name things that belong to the source's store.
const DOCUMENTS: [(BucketConfig, Option<BucketSetting>); 13] = [
    (BucketConfig::PublicAccessBlock, None),
    (BucketConfig::Cors, Some(BucketSetting::Cors)),
    (BucketConfig::Website, Some(BucketSetting::Website)),
    (BucketConfig::Quota, Some(BucketSetting::Quota)),
    (BucketConfig::Acl, Some(BucketSetting::Acl)),
    (BucketConfig::Notification, None),
    (BucketConfig::Logging, None),
    (BucketConfig::RequestPayment, None),
    (BucketConfig::Accelerate, None),
    (BucketConfig::Inventory, None),
    (BucketConfig::Analytics, None),
    (BucketConfig::Metrics, None),
    (BucketConfig::IntelligentTiering, None),
];

/// Whether the source has a public access block, or may have. What is public on paper is then not public in fact.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Blocked(pub bool);

/// Also gives a sentence on each setting that is left behind.
pub async fn carry(fitting: Fitting<'_>) -> Result<(Vec<String>, Blocked), Stop> {
    let (job, mut left) = (&fitting.task.job, Vec::new());
    let has = job.source.capabilities();
    let read = DOCUMENTS.map(|(which, _)| async move {
        if has.may_have(which) { job.source.bucket_config(&fitting.source.name, which).await } else { Ok(None) }
    });
    let wants_tags = fitting.writes || !job.spec.carries(BucketSetting::Tags);
    let tags = OptionFuture::from(wants_tags.then(|| job.source.bucket_tags(&fitting.source.name)));
    let (found, tags) = tokio::join!(biased; join_all(read), tags);
    let blocked = Blocked(found[0] != Ok(None));
    for ((which, setting), found) in DOCUMENTS.into_iter().zip(found) {
        let mut note = |why: String| left.push(format!("{which:?}: {why}."));
        // SeaweedFS tells of a quota only through its filer, and a move from it with none has a finding that says so.
        let found = found.or_else(|error| if error.kind == ErrorKind::NotImplemented { Ok(None) } else { Err(error) });
        // A setting that is only named must not hold the move up.
        let is_needed = match which {
            BucketConfig::PublicAccessBlock => {
                job.spec.carries(BucketSetting::Policy) || job.spec.carries(BucketSetting::Acl)
            }
            _ => setting.is_some_and(|setting| job.spec.carries(setting)),
        };
        let for_good = |error: StoreError| {
            if is_needed || error.kind == ErrorKind::Cancelled {
                error
            } else {
                StoreError { kind: ErrorKind::Rejected, ..error }
            }
        };
        let Some(found) =
            unless_refused(found.map_err(for_good), |why| note(format!("the source's cannot be read: {why}")))?
        else {
            continue;
        };
        match (setting.filter(|setting| job.spec.carries(*setting)), found) {
            (Some(setting), found) => {
                let wanted = found.and_then(|document| for_target(fitting, which, document, blocked, &mut note));
                copy(fitting, setting, which, wanted, &mut note).await?;
            }
            (None, Some(_)) if setting.is_some() => note("it is not in spec.bucketConfig".into()),
            (None, Some(_)) => note("the source has one, and Sluice does not carry it".into()),
            (None, None) => {}
        }
    }
    if let Some(tags) = tags {
        let mut note = |why: String| left.push(format!("Tags: {why}."));
        let copied = copy_tags(fitting, tags).await;
        unless_refused(copied, &mut note)?.flatten().map(str::to_owned).into_iter().for_each(note);
    }
    Ok((left, blocked))
}

/// As much of a setting as means the same on the target.
fn for_target(
    fitting: Fitting<'_>,
    which: BucketConfig,
    document: String,
    blocked: Blocked,
    note: &mut impl FnMut(String),
) -> Option<String> {
    let [from, to] = [&fitting.task.job.source, &fitting.task.job.target].map(|store| store.capabilities());
    let mut lose = |why: &str| note(why.to_owned());
    match which {
        _ if !to.may_have(which) => lose("the target's store has no such setting"),
        BucketConfig::Website if to.flavor == Flavor::Garage && from.flavor != Flavor::Garage => {
            lose("Garage would serve every object to everyone");
        }
        BucketConfig::Acl => {
            let terms = acl::Terms { from: from.flavor, to: to.flavor, blocks_public: blocked.0 };
            let all: Acl = serde_json::from_str(&document).unwrap_or_default();
            let carried = if terms.carry_for_buckets() { terms.carried(&all) } else { Acl::new() };
            if carried != all {
                lose(&format!("{} of its grants would not mean the same on the target", all.len() - carried.len()));
            }
            return (!carried.is_empty()).then(|| serde_json::json!(carried).to_string());
        }
        BucketConfig::Quota if to.flavor != Flavor::Ceph => {
            let quota: Quota = serde_json::from_str(&document).unwrap_or_default();
            if quota.objects.is_some() {
                lose("the target's store cannot limit the number of objects");
            }
            return quota.bytes.map(|_| serde_json::json!(Quota { objects: None, ..quota }).to_string());
        }
        _ => return Some(document),
    }
    None
}

async fn copy(
    fitting: Fitting<'_>,
    setting: BucketSetting,
    which: BucketConfig,
    wanted: Option<String>,
    note: &mut impl FnMut(String),
) -> Result<(), Stop> {
    let (to, is_ours) = (&fitting.task.job.target, fitting.is_ours(setting));
    let Some(target) = fitting.target.filter(|_| wanted.is_some() || is_ours) else { return Ok(()) };
    let Some(present) = unless_refused(to.bucket_config(&target.name, which).await, &mut *note)? else { return Ok(()) };
    if present == wanted {
        return Ok(());
    } else if present.is_some() && !is_ours {
        note("the target has its own, which is left alone".into());
    } else if fitting.writes && (fitting.is_due || which != BucketConfig::Quota) {
        fitting.take(setting).await?;
        let written = match wanted {
            Some(document) => to.put_bucket_config(&target.name, which, &document).await,
            None => to.remove_bucket_config(&target.name, which).await,
        };
        unless_refused(written, note)?;
    }
    Ok(())
}

/// `read` is the source's tags. Gives why some are left behind, if they are.
async fn copy_tags(
    Fitting { task, target, .. }: Fitting<'_>,
    read: store::Result<Tags>,
) -> store::Result<Option<&'static str>> {
    let (job, mut tags) = (&task.job, read?);
    // AWS keeps the aws: prefix for itself.
    tags.retain(|name, _| !name.starts_with("sluice.dev/") && !name.starts_with("aws:"));
    let Some(target) = target.filter(|_| !tags.is_empty() && job.spec.carries(BucketSetting::Tags)) else {
        return Ok((!tags.is_empty()).then_some("they are not in spec.bucketConfig"));
    };
    let present = job.target.bucket_tags(&target.name).await?;
    let differs = tags.iter().any(|(name, value)| present.get(name).is_some_and(|theirs| theirs != value));
    tags.extend(present.clone());
    if tags != present {
        task.tracker.wrote(job.target.put_bucket_tags(&target.name, &tags).await)?;
    }
    Ok(differs.then_some("the target has other values for some, which are left alone"))
}

/// Notes whether the target would show the source's data to more people than the source does.
pub async fn check_privacy(fitting: Fitting<'_>, has_public_policy: bool) -> store::Result<()> {
    let (job, mut open) = (&fitting.task.job, Vec::from_iter(has_public_policy.then_some("policy")));
    if let Some(target) = fitting
        .target
        .filter(|_| job.target.capabilities().may_have(BucketConfig::Acl) && !fitting.is_ours(BucketSetting::Acl))
    {
        let theirs = unless_refused(job.target.bucket_config(&target.name, BucketConfig::Acl).await, drop)?.flatten();
        let acl: Acl = theirs.as_deref().and_then(|text| serde_json::from_str(text).ok()).unwrap_or_default();
        if acl.iter().any(acl::Grant::is_public) {
            let ours = unless_refused(job.source.bucket_config(&fitting.source.name, BucketConfig::Acl).await, drop)?
                .flatten();
            open.extend((ours != theirs).then_some("ACL"));
        }
    }
    let stops = if fitting.task.tracker.read(|status| status.claim.is_none()) { Stage::Copy } else { Stage::Cutover };
    let say = |what| {
        format!(
            "The target bucket's own {what} lets anyone in, and is not the source's. Copies would be open to them too."
        )
    };
    fitting.task.tracker.set(FindingName::TargetIsPublic, Some(stops), &Vec::from_iter(open.into_iter().map(say)));
    Ok(())
}
