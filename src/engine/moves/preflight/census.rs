//! Counts the versions that the target cannot hold exactly: from the listing where it shows that, else from a sample.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::atomic::{AtomicUsize, Ordering};

use super::Survey;
use crate::api::Flavor;
use crate::api::decommission::{BucketSetting, FindingName, PlanCounts, Stage};
use crate::core::access::acl;
use crate::core::history::{Attributes, Doubt, Encryption, Entry, History, Versioning};
use crate::core::migration::loss;
use crate::engine::concurrently;
use crate::engine::moves::{Job, histories};
use crate::engine::walk::Step;
use crate::store::{self, Bucket, Write, in_reserved_folder};

/// How many versions are asked for what no listing shows: at stage Plan, and on the way to a later stage
/// or where many buckets may each hold a sample.
const THOROUGH_SAMPLE: usize = 1000;
const QUICK_SAMPLE: usize = 64;
const MANY_BUCKETS: usize = 50;
/// After this many failed requests, the rest of a sample is left unread. Copy reports what is wrong.
const MAX_FAILURES: usize = 16;
const MAX_EXAMPLES: usize = 3;
const MAX_EXAMPLE_CHARS: usize = 100;
const ARCHIVE_CLASSES: [&str; 2] = ["GLACIER", "DEEP_ARCHIVE"];

/// Up to `room` versions, from all over the bucket: those with the lowest hashes.
struct Sample {
    room: usize,
    versions: BTreeMap<u64, (String, Entry)>,
}

impl Sample {
    fn of(room: usize) -> Self {
        Self { room, versions: BTreeMap::new() }
    }

    fn offer(&mut self, key: &str, version: &Entry) {
        let hash = BuildHasherDefault::<DefaultHasher>::default().hash_one((key, &version.id));
        if self.versions.len() < self.room || self.versions.last_key_value().is_some_and(|(last, _)| hash < *last) {
            self.versions.insert(hash, (key.to_owned(), Entry { attributes: None, ..version.clone() }));
            if self.versions.len() > self.room {
                self.versions.pop_last();
            }
        }
    }

    /// The answers that came, in key order.
    async fn ask<'a, T, F: Future<Output = store::Result<T>>>(
        &'a self,
        limit: usize,
        request: impl Fn(&'a str, &'a Entry) -> F,
    ) -> Vec<(&'a str, &'a Entry, T)> {
        let mut versions: Vec<_> = self.versions.values().collect();
        versions.sort_by_key(|(key, _)| key);
        let (versions, failures, request) = (&versions, &AtomicUsize::new(0), &request);
        let answers = concurrently(0..versions.len(), limit, |index| async move {
            let (key, version) = versions[index];
            if failures.load(Ordering::Relaxed) >= MAX_FAILURES {
                return None;
            }
            let answer = request(key, version).await;
            failures.fetch_add(answer.is_err().into(), Ordering::Relaxed);
            Some((key.as_str(), version, answer.ok()?))
        });
        answers.await.into_iter().flatten().collect()
    }
}

#[derive(Default)]
pub struct Look {
    /// `Census::stems` at the page's start, if it begins a range.
    stems: Vec<String>,
    /// Its keys that keep others out of the source's listings.
    hiding: Vec<String>,
}

pub struct Census<'a> {
    job: &'a Job,
    source: &'a Bucket,
    /// The target as it will be when it is written to.
    target: Bucket,
    flavors: (Flavor, Flavor),
    can_encrypt: Option<bool>,
    /// The keys so far that the latest one starts with. Only these can hide a later key on MinIO.
    stems: Vec<String>,
    /// The same for each range, by the key that its listing has reached.
    stems_at: BTreeMap<String, Vec<String>>,
    /// Versions that were listed without attributes. Folder objects are few and often odd, so they are sampled apart.
    unread: Sample,
    unread_folders: Sample,
    any: Sample,
}

impl<'a> Census<'a> {
    pub async fn begin(job: &'a Job, survey: &Survey<'a>) -> store::Result<Self> {
        let (source, thorough) = (survey.source, job.spec.stage == Stage::Plan);
        let mut target = survey.target.cloned().unwrap_or_default();
        if source.versioning != Versioning::Unversioned {
            target.versioning = Versioning::Enabled;
        }
        // Copy reads every version's attributes anyway.
        let any = if thorough && job.moved_buckets.len() <= MANY_BUCKETS { THOROUGH_SAMPLE } else { QUICK_SAMPLE };
        let unread = if thorough { any } else { 0 };
        Ok(Self {
            job,
            source,
            target,
            flavors: (job.source.capabilities().flavor, job.target.capabilities().flavor),
            // Beyond Plan, Copy is about to find out for certain.
            can_encrypt: if thorough { job.target.can_encrypt().await.unwrap_or_default() } else { Some(true) },
            stems: Vec::new(),
            stems_at: BTreeMap::new(),
            unread: Sample::of(unread),
            unread_folders: Sample::of(unread),
            any: Sample::of(any),
        })
    }

    /// The requests that a page takes. Beyond Plan, Cutover looks for hiding keys itself.
    pub async fn look(&self, page: &Step) -> store::Result<Look> {
        let (store, mut look) = (self.job.source.as_ref(), Look::default());
        let is_new = |after: &&String| self.target_hides_children() && !self.stems_at.contains_key(*after);
        if let Some(after) = page.after.as_ref().filter(is_new) {
            // A key's children come after it, and after its siblings that go on with a character below the slash.
            let ends = after.match_indices(|letter| letter <= '/').map(|(at, _)| at).chain([after.len()]);
            let stems: Vec<_> = ends.filter(|&end| end > 0).map(|end| after[..end].to_owned()).collect();
            let found = histories(store, self.source, &stems).await?.into_iter();
            look.stems.extend(found.filter(|history| !history.entries.is_empty()).map(|history| history.key));
        }
        if self.is_thorough() {
            let keys: Vec<_> = page.histories.iter().map(|history| history.key.clone()).collect();
            look.hiding = store.hiding_keys(self.source, &keys).await?.unwrap_or_default();
        }
        Ok(look)
    }

    /// Before a page's histories are added.
    pub fn enter(&mut self, page: &Step, Look { stems, hiding }: Look, counts: &mut PlanCounts) {
        self.stems = page.after.as_ref().and_then(|after| self.stems_at.remove(after)).unwrap_or(stems);
        for history in page.histories.iter().filter(|history| hiding.contains(&history.key)) {
            if let Some(current) = history.current() {
                tally([FindingName::UnlistableKeys], &history.key, current, counts);
            }
        }
    }

    /// After they are.
    pub fn leave(&mut self, page: &Step) {
        self.stems_at.extend(page.next.clone().map(|next| (next, std::mem::take(&mut self.stems))));
    }

    /// Whether it is worth a listing with attributes.
    pub fn is_thorough(&self) -> bool {
        self.unread.room > 0
    }

    /// A MinIO source hides the same keys as a MinIO target.
    fn target_hides_children(&self) -> bool {
        self.flavors.1 == Flavor::MinIO && self.flavors.0 != Flavor::MinIO
    }

    fn target_hides(&mut self, key: &str) -> bool {
        if !self.target_hides_children() {
            return self.flavors.1 == Flavor::SeaweedFS && in_reserved_folder(key);
        }
        self.stems.retain(|stem| key.starts_with(stem));
        let below = |stem: &String| key[stem.len()..].strip_prefix('/').is_some_and(|rest| !rest.is_empty());
        let hidden = self.stems.iter().any(below);
        self.stems.push(key.to_owned());
        hidden
    }

    /// Takes a page's histories in key order, and counts those of their versions that are `copied`.
    pub fn add(&mut self, history: &History, copied: impl Fn(&Entry) -> bool, counts: &mut PlanCounts) {
        let (key, (from, to)) = (history.key.as_str(), self.flavors);
        let hidden = !history.entries.is_empty() && self.target_hides(key);
        let blank = Write::of(key);
        for version in history.versions().filter(|version| copied(version)) {
            let refused = self.job.target.objection(&self.target, &blank, version.size).is_some();
            let class = version.storage_class.as_deref();
            let kinds = [
                (refused, FindingName::KeysNotSupported),
                (hidden && !refused, FindingName::UnlistableOnTarget),
                (matches!(history.doubt, Some(Doubt::Inconsistent(_))), FindingName::DoubtfulKeys),
                (class.is_some_and(|class| !loss::keeps_class(from, to, class)), FindingName::StorageClassNotCopied),
                (
                    // The other stores serve any class at once. A proxy can make AWS look generic.
                    matches!(from, Flavor::Aws | Flavor::Generic)
                        && class.is_some_and(|class| ARCHIVE_CLASSES.contains(&class)),
                    FindingName::ArchivedVersions,
                ),
            ];
            tally(kinds.into_iter().filter_map(|(applies, kind)| applies.then_some(kind)), key, version, counts);
            self.any.offer(key, version);
            match &version.attributes {
                Some(attributes) => tally(self.losses(key, attributes), key, version, counts),
                None => {
                    counts.unread_versions += 1;
                    let sample = if key.ends_with('/') { &mut self.unread_folders } else { &mut self.unread };
                    sample.offer(key, version);
                }
            }
        }
    }

    /// Counts a key that stays on the source for its history.
    pub fn add_history(history: &History, counts: &mut PlanCounts) {
        history.entries.iter().for_each(|entry| tally([FindingName::HistoryNotSupported], &history.key, entry, counts));
        counts.retain_versions += history.versions().count() as i64;
    }

    /// Asks for the samples.
    pub async fn finish(self, counts: &mut PlanCounts) {
        let (store, bucket) = (self.job.source.as_ref(), self.source);
        for sample in [&self.unread_folders, &self.unread] {
            let read = sample.ask(store.concurrency(), |key, version| store.entry(bucket, key, &version.id));
            for (key, version, live) in read.await {
                if let Some(attributes) = live.and_then(|live| live.attributes) {
                    counts.unread_versions -= 1;
                    tally(self.losses(key, &attributes), key, version, counts);
                }
            }
        }
        let (from, to) = self.flavors;
        let drops_checksums = !self.job.target.capabilities().keeps_checksums;
        let terms = acl::Terms { from, to, blocks_public: false };
        let carries_acls = terms.carry_for_objects()
            && self.job.spec.carries(BucketSetting::Acl)
            && (from == to || to != Flavor::SeaweedFS);
        let read = self.any.ask(store.concurrency(), |key, version| async move {
            let checksum = if drops_checksums { store.checksum(bucket, key, version, None).await? } else { None };
            Ok((checksum, store.acl(bucket, key, &version.id).await?.unwrap_or_default()))
        });
        for (key, version, (checksum, acl)) in read.await {
            counts.sampled_versions += 1;
            let is_kept = acl.is_empty() || (carries_acls && terms.carried(&acl) == acl);
            let lost = [
                checksum.map(|_| FindingName::ChecksumsNotCopied),
                (!is_kept).then_some(FindingName::ObjectAclsNotCopied),
            ];
            tally(lost.into_iter().flatten(), key, version, counts);
        }
    }

    fn losses(&self, key: &str, attributes: &Attributes) -> Vec<FindingName> {
        let (_, mut kinds) = loss::fit(self.flavors.1, key, attributes);
        kinds.extend(loss::dashed(self.flavors.1, attributes).map(|_| FindingName::MetadataRenamed));
        kinds.extend(match (&attributes.encryption, self.can_encrypt) {
            (Some(Encryption::CustomerKey), _) => Some(FindingName::CustomerKeyEncryption),
            (Some(Encryption::Kms { .. }), Some(true)) => Some(FindingName::KmsKeyNotCopied),
            // SeaweedFS does not tell, and has a key of its own.
            (Some(Encryption::StoreKey), None) if self.flavors.1 == Flavor::SeaweedFS => None,
            (Some(_), Some(false) | None) => Some(FindingName::EncryptionNotSupported),
            _ => None,
        });
        kinds
    }
}

fn tally(kinds: impl IntoIterator<Item = FindingName>, key: &str, version: &Entry, counts: &mut PlanCounts) {
    for kind in kinds {
        let affected = counts.affected_by(kind);
        affected.versions += 1;
        affected.bytes += version.size.cast_signed();
        if affected.examples.len() < MAX_EXAMPLES {
            let example = key.chars().take(MAX_EXAMPLE_CHARS).collect();
            if !affected.examples.contains(&example) {
                affected.examples.push(example);
            }
        }
    }
}
