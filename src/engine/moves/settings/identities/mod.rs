//! Gives the target the source's users, service accounts and groups, and works out their rights in one bucket.
//!
//! Identities belong to the whole pool, so every bucket's task does this, and all but the first find nothing to write.

mod ledger;
mod remarks;

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;

use self::ledger::Ledger;
use self::remarks::Remarks;
use super::{Fitting, unless_refused};
use crate::api::Flavor;
use crate::api::decommission::{FindingName, Stage};
use crate::core::access::grants::{self, Grant, is_coarse_in};
use crate::core::access::mirror::{self, Mirror, Terms};
use crate::core::access::rights::Rights;
use crate::core::access::tenant::{Identity, Kind, Name, Tenant, user_for};
use crate::engine::moves::Stop;
use crate::store::{self, ErrorKind, StoreError};

/// A store replaces a user whole, so the tasks of one process take turns.
static TURN: tokio::sync::Mutex<()> = tokio::sync::Mutex::const_new(());

/// The keys' rights in one bucket of SeaweedFS or Ceph.
pub struct Grants {
    pub statements: Vec<Value>,
    /// By key: the actions that it has there, and those that it is to have. Only `statements` keep them in bounds.
    coarse: BTreeMap<String, [BTreeSet<String>; 2]>,
}

impl Grants {
    /// Before the statements are written.
    pub async fn narrow(&self, fitting: Fitting<'_>) -> Result<(), Stop> {
        self.put(fitting, |[present, wanted]| (!present.is_subset(wanted)).then(|| present & wanted)).await
    }

    /// After they are.
    pub async fn widen(&self, fitting: Fitting<'_>) -> Result<(), Stop> {
        self.put(fitting, |[present, wanted]| (!wanted.is_subset(present)).then(|| wanted.clone())).await
    }

    async fn put(
        &self,
        fitting: Fitting<'_>,
        next: fn(&[BTreeSet<String>; 2]) -> Option<BTreeSet<String>>,
    ) -> Result<(), Stop> {
        let (job, _turn) = (&fitting.task.job, fitting.task.context.cancel.race(TURN.lock()).await?);
        for (key, actions) in &self.coarse {
            if let Some(actions) = next(actions) {
                job.target.put_coarse_rights(key, &job.status.target_name, &actions).await?;
            }
        }
        Ok(())
    }

    pub fn note_refusal(&self, fitting: Fitting<'_>, why: &str) {
        let message = format!("The keys' rights go into the bucket policy, and {why}.");
        fitting.task.tracker.note_stopping(FindingName::IdentitiesNotCopied, Stage::Cutover, message);
    }
}

/// `None` if the bucket policy is to keep what it has for keys.
pub async fn carry(fitting: Fitting<'_>) -> Result<Option<Grants>, Stop> {
    let (task, mut remarks) = (fitting.task, Remarks::default());
    let mut grants = None;
    if !task.job.spec.identities.are_skipped() {
        let _turn = task.context.cancel.race(TURN.lock()).await?;
        let copied = copy(fitting, &mut remarks).await;
        grants =
            unless_refused(copied, |why| remarks.not_copied.push(format!("No identity is copied: {why}.")))?.flatten();
    }
    remarks.show(&task.tracker);
    Ok(grants)
}

fn on_pool(name: &str) -> impl Fn(StoreError) -> StoreError {
    move |error| StoreError { detail: format!("pool {name}: {error}"), ..error }
}

async fn copy(fitting: Fitting<'_>, remarks: &mut Remarks) -> store::Result<Option<Grants>> {
    let (task, job) = (fitting.task, &fitting.task.job);
    let (from, to) = (job.source.capabilities().flavor, job.target.capabilities().flavor);
    if from != Flavor::MinIO || !matches!(to, Flavor::MinIO | Flavor::SeaweedFS | Flavor::Ceph) {
        let why = format!("they go from MinIO to MinIO, SeaweedFS or Ceph, and this move is from {from} to {to}");
        return Err(StoreError::new(ErrorKind::NotImplemented, why));
    }
    let ledger = Ledger::open(fitting, &job.source.deployment().await.map_err(on_pool(job.source.name()))?).await?;
    let read_source = || async { job.source.tenant(&[]).await.map_err(on_pool(job.source.name())) };
    let source = read_source().await?;
    let keys: BTreeSet<_> =
        source.keys().map(|(name, _)| name).chain(&ledger.names).map(|name| name.1.clone()).collect();
    let keys: Vec<_> = keys.iter().map(String::as_str).collect();
    let mut target = job.target.tenant(&keys).await.map_err(on_pool(job.target.name()))?;
    let is_foreign = |name: &Name| !ledger.names.contains(name);
    let mut foreign: BTreeMap<_, _> =
        target.identities.clone().into_iter().filter(|(name, _)| is_foreign(name)).collect();
    for (name, _) in source.keys() {
        let name = if to == Flavor::MinIO { name.clone() } else { (Kind::User, name.1.clone()) };
        // It may be another user's, or in a file that only the store's gateway reads.
        if is_foreign(&name) && !foreign.contains_key(&name) && job.target.knows_key(&name.1).await? {
            foreign.insert(name, Identity::default());
        }
    }
    let mut others = if to == Flavor::MinIO { job.target.bucket_names().await? } else { Vec::new() };
    let moved: BTreeSet<_> = ledger.buckets.values().collect();
    others.retain(|name| !moved.contains(name));
    let terms = Terms {
        buckets: &ledger.buckets,
        others: (!task.accepts(FindingName::RightsOnOtherBuckets)).then_some(&others),
        foreign: &foreign,
        made: &ledger.names,
        target_knows_root: target.knows_root,
        now: task.context.control.now(),
    };
    let reflect = |source: &Tenant| {
        if to == Flavor::MinIO { mirror::as_they_are(source, &terms) } else { mirror::as_users(source, &terms) }
    };
    let mut mirror = reflect(&source);
    if !ledger.changes(&mirror, &target).is_empty() {
        // Another replica may have carried a change since the source was read. What is read after the target is no older.
        if read_source().await?.identities != source.identities {
            return Err(StoreError::new(
                ErrorKind::Unavailable,
                "the source's identities changed while they were read",
            ));
        }
    }
    write_all(&ledger, to == Flavor::MinIO, &source, &mut target, &mut mirror, remarks).await?;
    target.coarse.retain(|key, _| {
        let name = (Kind::User, key.clone());
        ledger.names.contains(&name) || mirror.wanted.contains_key(&name)
    });
    remarks.of_mirror(&source, &mirror, &fitting.source.name);
    if to == Flavor::MinIO {
        return Ok(None);
    }
    rights(fitting, &source, &target, &mirror, &ledger.buckets, remarks).await.map(Some)
}

/// A key gets its secret only if all that restricts it is there.
async fn write_all(
    ledger: &Ledger<'_>,
    is_to_minio: bool,
    source: &Tenant,
    target: &mut Tenant,
    mirror: &mut Mirror,
    remarks: &mut Remarks,
) -> store::Result<()> {
    let (mut failed, changes) = (BTreeSet::new(), ledger.changes(mirror, target));
    let changes = if is_to_minio { mirror::in_safe_order(changes, mirror, target) } else { changes };
    for (name, wanted) in changes {
        let present = target.identities.get(&name);
        let is_key = matches!(name.0, Kind::User | Kind::ServiceAccount) && !wanted.is_disabled;
        let refusal = match source.sources_of(&name).iter().find(|it| is_key && failed.contains(*it)) {
            _ if present == Some(&wanted) => continue,
            Some((kind, other)) => Err(format!("the {kind} {other:?} is not")),
            None => match ledger.write(&name, &wanted, present).await {
                Err(error) if error.is_transient() => return Err(error),
                written => written
                    .map_err(|error| error.to_string())
                    .and_then(|left| left.map_or(Ok(()), |why| Err(why.to_owned()))),
            },
        };
        match refusal {
            Ok(()) => drop(target.identities.insert(name, wanted)),
            Err(why) => {
                remarks.not_copied.push(format!("The {} {:?} is not copied as it now is: {why}.", name.0, name.1));
                mirror.wanted.retain(|other, _| *other != name || present.is_some());
                failed.insert(name);
            }
        }
    }
    Ok(())
}

async fn rights(
    fitting: Fitting<'_>,
    source: &Tenant,
    target: &Tenant,
    mirror: &Mirror,
    buckets: &BTreeMap<String, String>,
    remarks: &mut Remarks,
) -> store::Result<Grants> {
    let (place, bucket) = (fitting.place(), &fitting.source.name);
    let (mut users, mut coarse) = (Vec::new(), BTreeMap::<_, [BTreeSet<_>; 2]>::new());
    for (key, actions) in &target.coarse {
        coarse.entry(key.clone()).or_default()[0] =
            actions.iter().filter(|it| is_coarse_in(it, place.bucket)).cloned().collect();
    }
    for (name, key) in source.keys().filter(|(name, _)| mirror.wanted.contains_key(&(Kind::User, name.1.clone()))) {
        let caller = source.caller(name);
        let rights = Rights::of(&caller, bucket);
        let nearest_first =
            buckets.get_key_value(bucket).into_iter().chain(buckets.iter().filter(|(from, _)| *from != bucket));
        let readable = nearest_first.map(|(from, to)| (to.clone(), Rights::to_read(&caller, from)));
        let grant = Grant::of(place, &rights, readable).for_key(place, &rights, key.expiry);
        remarks.of_key(source, name, &grant);
        coarse.entry(name.1.clone()).or_default()[1].clone_from(&grant.coarse);
        users.push((user_for(&name.1), grant));
    }
    let mut statements = grants::for_users(place.store, users.iter().map(|(user, grant)| (user.clone(), grant)));
    if place.store == Flavor::Ceph && fitting.target.is_some() && !statements.is_empty() {
        let owner = fitting
            .task
            .job
            .target
            .owner(place.bucket)
            .await?
            .filter(|owner| !owner.is_empty() && !owner.contains('$'));
        let unfit = || {
            StoreError::new(ErrorKind::NotImplemented, "the target bucket's owner is not known, or is in a Ceph tenant")
        };
        users.push((owner.ok_or_else(unfit)?, Grant::for_owner(place)));
        statements = grants::for_users(place.store, users.iter().map(|(user, grant)| (user.clone(), grant)));
    }
    Ok(Grants { statements, coarse })
}
