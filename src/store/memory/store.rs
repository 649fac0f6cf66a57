//! The `Store` trait over the in-memory buckets, with every call passing through the fault hook.

use std::ops::{Bound, Range};
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use jiff::Timestamp;

use super::bucket::{Shelf, is_minio_id, md5_hex};
use super::{Memory, Op, Reach, refusal};
use crate::api::Flavor;
use crate::cancel::Cancellation;
use crate::core::history::*;
use crate::store::s3::dialect;
use crate::store::*;

fn flipped(body: Bytes, flip: bool) -> Bytes {
    if !flip || body.is_empty() {
        return body;
    }
    let mut changed = body.to_vec();
    changed[body.len() / 2] ^= 1;
    changed.into()
}

/// The bytes as the store receives them.
fn received(body: Bytes, md5: Option<Md5>, flip: bool) -> Result<Bytes> {
    let body = flipped(body, flip);
    if md5.is_some_and(|md5| hex::encode(md5) != md5_hex(&body)) {
        Err(refusal(ErrorKind::BadDigest))
    } else {
        Ok(body)
    }
}

fn written(entry: Entry) -> Written {
    let encryption = entry.attributes.and_then(|attributes| attributes.encryption.clone());
    Written { id: entry.id, etag: entry.etag, encryption, has_checksum: false }
}

fn page(shelf: &Shelf, range: &KeyRange, size: usize) -> Page {
    let start = match &range.after {
        Some(after) if *after >= range.prefix => Bound::Excluded(after.as_str()),
        _ => Bound::Included(range.prefix.as_str()),
    };
    let inside = |key: &String| key.starts_with(&range.prefix) && range.through.as_ref().is_none_or(|last| key <= last);
    let (mut page, mut entries) = (Page::default(), 0);
    for (key, object) in shelf.objects.range::<str, _>((start, Bound::Unbounded)).take_while(|(key, _)| inside(key)) {
        if entries >= size {
            page.next = page.histories.last().map(|history| history.key.clone());
            break;
        }
        if shelf.is_listed(object) && !shelf.is_hidden(key) {
            entries += object.entries.len().max(1);
            page.histories.push(shelf.history(key));
        }
    }
    page
}

impl Memory {
    fn as_listed(&self, mut histories: Vec<History>) -> Vec<History> {
        if self.bare {
            histories.iter_mut().flat_map(|history| &mut history.entries).for_each(|entry| entry.attributes = None);
        }
        histories
    }

    /// A call on one bucket. `work` gets the key, and whether to flip a bit.
    async fn ask<T>(
        &self,
        (op, bucket, key): (Op, &str, &str),
        work: impl FnOnce(&mut Shelf, &str, bool) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let names = (bucket.to_owned(), key.to_owned());
        self.call((op, key), move |store, flip| store.with_shelf(&names.0, |shelf| work(shelf, &names.1, flip))).await
    }

    async fn gather(&self, body: Body) -> Result<(Bytes, Option<Md5>)> {
        match body.content {
            Content::Whole(whole) => {
                let digest = body.md5.unwrap_or_else(|| <md5::Md5 as md5::Digest>::digest(&whole).into());
                Ok((whole, Some(digest)))
            }
            Content::Streamed { size, stream } => {
                let whole = self.cancel.race(stream.try_collect::<Vec<_>>()).await??.concat();
                if whole.len() as u64 == size {
                    Ok((whole.into(), body.md5))
                } else {
                    Err(refusal(ErrorKind::Unreachable))
                }
            }
        }
    }

    fn check_encryption(&self, wanted: bool) -> Result<()> {
        let lacking = self.shared.state.lock().can_encrypt == Some(false);
        if wanted && lacking { Err(refusal(ErrorKind::EncryptionUnavailable)) } else { Ok(()) }
    }

    fn reaching(&self, reach: Reach) -> Self {
        Self { reach: Some(Arc::new(reach)), ..self.clone() }
    }

    /// A batch is one request: once it is sent, a cancellation no longer stops its items.
    fn sent(&self) -> Self {
        if self.cancel.check().is_ok() {
            Self { cancel: Cancellation::default(), ..self.clone() }
        } else {
            self.clone()
        }
    }

    /// A store may apply a batch in any order, so every other batch is applied backwards.
    fn batch_order(&self, length: usize) -> Vec<usize> {
        let mut state = self.shared.state.lock();
        state.serial += 1;
        if state.serial.is_multiple_of(2) { (0..length).collect() } else { (0..length).rev().collect() }
    }
}

#[async_trait]
impl Store for Memory {
    fn name(&self) -> &str {
        &self.name
    }

    fn capabilities(&self) -> Capabilities {
        Capabilities {
            lists_every_key: self.shared.state.lock().lists_every_key,
            ..dialect(self.flavor).capabilities()
        }
    }

    fn concurrency(&self) -> usize {
        self.shared.state.lock().concurrency
    }

    fn bare_if(&self, bare: bool) -> Arc<dyn Store> {
        Arc::new(Self { bare, ..self.clone() })
    }

    async fn now(&self, _: &str) -> Result<Timestamp> {
        self.call((Op::Now, ""), |store, _| Ok(store.time())).await
    }
}

#[async_trait]
impl Lister for Memory {
    fn versioning(&self, bucket: &Bucket, key: &str) -> Versioning {
        dialect(self.flavor).versioning(bucket, key)
    }

    async fn list(&self, bucket: &Bucket, range: &KeyRange) -> Result<Page> {
        let (range, size) = (range.clone(), self.shared.state.lock().page_size);
        let store = self.reaching(Reach::Range(range.clone()));
        let page = store.ask((Op::List, &bucket.name, ""), move |shelf, _, _| Ok(page(shelf, &range, size))).await?;
        Ok(Page { histories: self.as_listed(page.histories), ..page })
    }

    async fn history(&self, bucket: &Bucket, key: &str) -> Result<History> {
        self.ask((Op::History, &bucket.name, key), |shelf, key, _| {
            let mut history = shelf.history(key);
            let current =
                shelf.entries(key).last().filter(|top| shelf.flavor == Flavor::MinIO || !top.entry.is_marker());
            if let Some(current) = current.filter(|_| shelf.is_hidden(key)) {
                (history.entries, history.doubt) =
                    (vec![Entry { attributes: None, ..current.entry.clone() }], Some(Doubt::Unlisted));
            }
            Ok(history)
        })
        .await
    }

    async fn fingerprint(&self, bucket: &Bucket, key: &str, entry: &Entry) -> Result<Option<Fingerprint>> {
        if self.flavor != Flavor::SeaweedFS || !self.capabilities().lists_every_key {
            return Err(no_filer());
        }
        let history = self.history(bucket, key).await?;
        let live = history.entry(&entry.id).filter(|live| (live.time, &live.etag) == (entry.time, &entry.etag));
        Ok(live.map(|live| Fingerprint {
            mtime_ns: live.time.as_nanosecond() as i64,
            size: live.size.cast_signed(),
            head_fid: format!("1,{}", live.etag),
            extended_hash: live.id.clone().into_bytes(),
        }))
    }

    async fn histories(&self, bucket: &Bucket, keys: &[String]) -> Result<Vec<History>> {
        let keys = keys.to_vec();
        let store = self.reaching(Reach::Keys(keys.clone()));
        let histories = store.ask((Op::Histories, &bucket.name, ""), move |shelf, _, _| {
            Ok(keys.iter().map(|key| shelf.history(key)).collect())
        });
        Ok(self.as_listed(histories.await?))
    }

    async fn can_find_hiding_keys(&self, _bucket: &str) -> Result<bool> {
        Ok(self.flavor != Flavor::MinIO || self.shared.state.lock().may_inspect)
    }

    async fn hiding_keys(&self, bucket: &Bucket, keys: &[String]) -> Result<Option<Vec<String>>> {
        if self.flavor != Flavor::MinIO {
            return Ok(Some(Vec::new()));
        }
        let (mut keys, allowed) = (keys.to_vec(), self.shared.state.lock().may_inspect);
        self.ask((Op::Bucket, &bucket.name, ""), move |shelf, _, _| {
            keys.retain(|key| {
                let folder = format!("{key}/");
                let above = shelf.objects.range::<str, _>((Bound::Excluded(folder.as_str()), Bound::Unbounded));
                above.take(1).any(|(below, _)| below.starts_with(&folder))
            });
            Ok(allowed.then_some(keys))
        })
        .await
    }

    async fn uploads(&self, bucket: &Bucket, key: Option<&str>, page: Option<&str>) -> Result<UploadPage> {
        let (after, size) = (page.map(str::to_owned), self.shared.state.lock().page_size);
        self.ask((Op::Uploads, &bucket.name, key.unwrap_or_default()), move |shelf, key, _| {
            let all = shelf.uploads.values().map(|unfinished| &unfinished.upload);
            let wanted =
                all.filter(|upload| (key.is_empty() || upload.key == key) && Some(&upload.id) > after.as_ref());
            let uploads: Vec<_> = wanted.take(size).cloned().collect();
            Ok(UploadPage { next: uploads.get(size - 1).map(|last| last.id.clone()), uploads })
        })
        .await
    }

    async fn purges_pending(&self, bucket: &Bucket) -> Result<bool> {
        self.ask((Op::PurgesPending, &bucket.name, ""), |shelf, _, _| Ok(!shelf.replica.purges.is_empty())).await
    }

    fn hints(&self, bucket: &str) -> Option<BoxStream<'static, Result<Change>>> {
        (self.flavor == Flavor::MinIO).then(|| self.listen(bucket))
    }
}

#[async_trait]
impl Reader for Memory {
    async fn entry(&self, bucket: &Bucket, key: &str, id: &str) -> Result<Option<Entry>> {
        let id = id.to_owned();
        self.ask((Op::Entry, &bucket.name, key), move |shelf, key, _| {
            Ok(shelf.find(key, &id).map(|stored| {
                let time = Timestamp::from_second(stored.entry.time.as_second()).unwrap();
                Entry { time, whole_seconds: true, ..stored.entry.clone() }
            }))
        })
        .await
    }

    async fn part_sizes(&self, bucket: &Bucket, key: &str, version: &Entry) -> Result<Option<Vec<u64>>> {
        let id = version.id.clone();
        self.ask((Op::PartSizes, &bucket.name, key), move |shelf, key, _| {
            Ok(shelf.find(key, &id).map(|stored| stored.part_sizes.clone()).filter(|sizes| !sizes.is_empty()))
        })
        .await
    }

    async fn read(&self, bucket: &Bucket, key: &str, version: &Entry, range: Option<Range<u64>>) -> Result<ByteStream> {
        let (id, etag, range) = (version.id.clone(), version.etag.clone(), range.unwrap_or(0..version.size));
        self.ask((Op::Read, &bucket.name, key), move |shelf, key, flip| {
            let stored = shelf.find(key, &id).ok_or_else(|| refusal(ErrorKind::NotFound))?;
            let sealed =
                stored.entry.attributes.as_ref().is_none_or(|found| found.encryption == Some(Encryption::CustomerKey));
            Err(refusal(match stored.entry.storage_class.as_deref() {
                _ if stored.entry.etag != etag => ErrorKind::PreconditionFailed,
                _ if sealed || range.end > stored.body.len() as u64 => ErrorKind::Rejected,
                Some("GLACIER" | "DEEP_ARCHIVE") => ErrorKind::Archived,
                Some(_) if shelf.tier_up_since.is_none() => ErrorKind::Unavailable,
                _ => {
                    let mut tail = flipped(stored.body.slice(range.start as usize..range.end as usize), flip);
                    let head = tail.split_to(tail.len() / 2);
                    return Ok(stream::iter([head, tail].into_iter().filter(|chunk| !chunk.is_empty()).map(Ok)).boxed());
                }
            }))
        })
        .await
    }
}

#[async_trait]
impl Writer for Memory {
    fn write_lifetime(&self, size: u64) -> Duration {
        lifetime::write_lifetime(size, lifetime::BODY_RATE)
    }

    async fn can_encrypt(&self) -> Result<Option<bool>> {
        Ok(self.shared.state.lock().can_encrypt)
    }

    fn objection(&self, bucket: &Bucket, write: &Write, size: u64) -> Option<String> {
        dialect(self.flavor).objection(self.capabilities(), bucket, write, size)
    }

    async fn put(&self, bucket: &Bucket, write: &Write, body: Body) -> Result<Written> {
        self.check_encryption(write.attributes.encryption.is_some())?;
        let ((body, md5), owned) = (self.gather(body).await?, write.clone());
        self.ask((Op::Put, &bucket.name, &write.key), move |shelf, _, flip| {
            shelf.put(&owned, &[received(body, md5, flip)?], false).map(written)
        })
        .await
    }

    async fn put_bundle(&self, bucket: &Bucket, versions: &[(Write, Bytes)]) -> Result<()> {
        if !versions.iter().all(|(write, body)| self.fits_bundle(bucket, write, body.len() as u64)) {
            return Err(refusal(ErrorKind::Rejected));
        }
        self.cancel.check()?;
        let sent = self.sent();
        let members = versions.iter().map(|version| {
            let (write, body) = version.clone();
            sent.ask((Op::Put, &bucket.name, &version.0.key), move |shelf, _, flip| {
                if flip { Err(refusal(ErrorKind::BadDigest)) } else { shelf.unpack(&write, body).map(drop) }
            })
        });
        let results = futures::future::join_all(members).await;
        results.into_iter().collect::<Result<()>>().map_err(|error| StoreError { outcome_unknown: true, ..error })
    }

    async fn put_marker(&self, bucket: &Bucket, key: &str, identity: Option<&Identity>) -> Result<Written> {
        let identity = identity.filter(|_| self.flavor == Flavor::MinIO).cloned();
        self.ask((Op::PutMarker, &bucket.name, key), move |shelf, key, _| {
            let bad_id = identity.as_ref().is_some_and(|identity| !is_minio_id(&identity.id));
            if bad_id || shelf.versioning(key) != Versioning::Enabled || dialect(shelf.flavor).is_aliased(key) {
                return Err(refusal(ErrorKind::Rejected));
            }
            match identity.as_ref().and_then(|identity| shelf.find(key, &identity.id)) {
                Some(stored) if stored.entry.is_marker() => Ok(written(stored.entry.clone())),
                Some(_) => Err(refusal(ErrorKind::PreconditionFailed)),
                None => Ok(written(shelf.add_marker(key, identity.as_ref()))),
            }
        })
        .await
    }

    async fn create_upload(&self, bucket: &Bucket, write: &Write) -> Result<Upload> {
        self.check_encryption(write.attributes.encryption.is_some())?;
        let owned = write.clone();
        self.ask((Op::CreateUpload, &bucket.name, &write.key), |shelf, _, _| shelf.begin(owned)).await
    }

    async fn put_part(&self, bucket: &Bucket, upload: &Upload, number: i32, body: Body) -> Result<Written> {
        let ((body, md5), id) = (self.gather(body).await?, upload.id.clone());
        self.ask((Op::PutPart, &bucket.name, &upload.key), move |shelf, _, flip| {
            let unfinished = shelf.uploads.get_mut(&id).ok_or_else(|| refusal(ErrorKind::NotFound))?;
            let body = received(body, md5, flip)?;
            let etag = md5_hex(&body);
            unfinished.parts.insert(number, body);
            Ok(Written { id: NULL_ID.to_owned(), etag, ..Written::default() })
        })
        .await
    }

    async fn uploaded_parts(&self, bucket: &Bucket, upload: &Upload) -> Result<Option<Vec<(Part, u64)>>> {
        let id = upload.id.clone();
        self.ask((Op::Uploads, &bucket.name, &upload.key), move |shelf, _, _| {
            let part = |(&number, body): (&i32, &Bytes)| {
                (Part { number, etag: md5_hex(body), checksum: None }, body.len() as u64)
            };
            Ok(shelf.uploads.get(&id).map(|unfinished| unfinished.parts.iter().map(part).collect()))
        })
        .await
    }

    async fn complete_upload(
        &self,
        bucket: &Bucket,
        write: &Write,
        upload: &Upload,
        parts: &[Part],
    ) -> Result<Written> {
        let (end, id, parts) = (write.clone(), upload.id.clone(), parts.to_vec());
        self.ask((Op::CompleteUpload, &bucket.name, &upload.key), move |shelf, _, _| {
            let unfinished = shelf.uploads.get(&id).ok_or_else(|| refusal(ErrorKind::NotFound))?;
            let body =
                |part: &Part| unfinished.parts.get(&part.number).filter(|body| md5_hex(body) == part.etag).cloned();
            let bodies = parts.iter().map(body).collect::<Option<Vec<_>>>().filter(|bodies| !bodies.is_empty());
            let write = Write { identity: end.identity, expect: end.expect, ..unfinished.write.clone() };
            let entry = shelf.put(&write, &bodies.ok_or_else(|| refusal(ErrorKind::Rejected))?, true)?;
            shelf.uploads.remove(&id);
            Ok(written(entry))
        })
        .await
    }

    async fn put_tags(&self, bucket: &Bucket, key: &str, id: &str, tags: &Tags) -> Result<()> {
        let (id, tags) = (id.to_owned(), tags.clone());
        self.ask((Op::PutTags, &bucket.name, key), move |shelf, key, _| shelf.tag(key, &id, tags)).await
    }

    async fn put_retention(&self, bucket: &Bucket, key: &str, id: &str, retention: Retention) -> Result<()> {
        let id = id.to_owned();
        self.ask((Op::PutRetention, &bucket.name, key), move |shelf, key, _| shelf.retain(key, &id, retention)).await
    }

    async fn put_legal_hold(&self, bucket: &Bucket, key: &str, id: &str, on: bool) -> Result<()> {
        let id = id.to_owned();
        self.ask((Op::PutLegalHold, &bucket.name, key), move |shelf, key, _| shelf.hold(key, &id, on)).await
    }

    async fn put_marker_above(&self, bucket: &Bucket, version: Hiding) -> Result<()> {
        self.hide(bucket, &[version]).await.into_iter().collect()
    }

    fn fits_bundle(&self, bucket: &Bucket, write: &Write, size: u64) -> bool {
        (dialect(self.flavor).fits_bundle)(bucket, write, size)
    }
}

#[async_trait]
impl Buckets for Memory {
    async fn bucket_names(&self) -> Result<Vec<String>> {
        self.call((Op::BucketNames, ""), |store, _| Ok(store.shared.state.lock().buckets.keys().cloned().collect()))
            .await
    }

    async fn bucket(&self, name: &str) -> Result<Bucket> {
        self.ask((Op::Bucket, name, ""), |shelf, _, _| Ok(shelf.settings.clone())).await
    }

    async fn create_bucket(&self, name: &str, object_lock: bool) -> Result<()> {
        let owned = name.to_owned();
        self.call((Op::CreateBucket, ""), move |store, _| {
            store.add_bucket(&owned, object_lock);
            Ok(())
        })
        .await
    }

    async fn enable_versioning(&self, bucket: &Bucket) -> Result<()> {
        self.ask((Op::EnableVersioning, &bucket.name, ""), |shelf, _, _| {
            if !dialect(shelf.flavor).has_versions {
                return Err(refusal(ErrorKind::NotImplemented));
            }
            shelf.settings.versioning = Versioning::Enabled;
            Ok(())
        })
        .await
    }

    async fn suspend_versioning(&self, bucket: &Bucket) -> Result<()> {
        self.ask((Op::EnableVersioning, &bucket.name, ""), |shelf, _, _| {
            if shelf.settings.object_lock || shelf.settings.replicates {
                return Err(refusal(ErrorKind::Rejected));
            }
            if shelf.settings.versioning == Versioning::Enabled {
                shelf.settings.versioning = Versioning::Suspended;
                shelf.settings.excluded_prefixes.clear();
            }
            Ok(())
        })
        .await
    }

    async fn bucket_tags(&self, bucket: &str) -> Result<Tags> {
        self.ask((Op::BucketTags, bucket, ""), |shelf, _, _| Ok(shelf.tags.clone())).await
    }

    async fn put_bucket_tags(&self, bucket: &str, tags: &Tags) -> Result<()> {
        let tags = tags.clone();
        self.ask((Op::PutBucketTags, bucket, ""), |shelf, _, _| {
            if !dialect(shelf.flavor).has_bucket_tags && !tags.keys().all(|name| name.starts_with("sluice.dev/")) {
                return Err(refusal(ErrorKind::NotImplemented));
            }
            shelf.tags = tags;
            Ok(())
        })
        .await
    }

    async fn bucket_config(&self, bucket: &str, which: BucketConfig) -> Result<Option<String>> {
        self.ask((Op::BucketConfig, bucket, ""), move |shelf, _, _| Ok(shelf.configs.get(&which).cloned())).await
    }

    async fn put_bucket_config(&self, bucket: &str, which: BucketConfig, document: &str) -> Result<()> {
        self.check_encryption(which == BucketConfig::Encryption)?;
        let document = document.to_owned();
        self.ask((Op::PutBucketConfig, bucket, ""), move |shelf, _, _| match which {
            BucketConfig::Lifecycle => Err(refusal(ErrorKind::Rejected)),
            BucketConfig::Cors if shelf.flavor == Flavor::MinIO => Err(refusal(ErrorKind::NotImplemented)),
            BucketConfig::ObjectLock if !shelf.settings.object_lock => Err(refusal(ErrorKind::Rejected)),
            _ => {
                if which == BucketConfig::ObjectLock {
                    shelf.settings.default_retention = document.contains("<DefaultRetention>");
                }
                shelf.configs.insert(which, document);
                Ok(())
            }
        })
        .await
    }
}

impl crate::store::Identities for Memory {}

#[async_trait]
impl Remover for Memory {
    async fn abort_upload(&self, bucket: &Bucket, upload: &Upload) -> Result<()> {
        let id = upload.id.clone();
        self.ask((Op::AbortUpload, &bucket.name, &upload.key), move |shelf, _, _| {
            shelf.uploads.remove(&id);
            Ok(())
        })
        .await
    }

    async fn remove(&self, bucket: &Bucket, removals: &[Removal], replica: Replica) -> Vec<Result<()>> {
        let (store, mut outcomes) = (self.sent(), vec![Ok(()); removals.len()]);
        for index in self.batch_order(removals.len()) {
            let (removal, names) = (removals[index].clone(), (Op::Remove, &*bucket.name, &*removals[index].key));
            outcomes[index] = store.ask(names, move |shelf, _, _| shelf.remove(&removal, replica)).await;
        }
        outcomes
    }

    async fn hide(&self, bucket: &Bucket, hidings: &[Hiding]) -> Vec<Result<()>> {
        let (can, mut outcomes) = (self.capabilities(), vec![Ok(()); hidings.len()]);
        // Backdated markers are single requests.
        let store = if can.backdated_marker { self.clone() } else { self.sent() };
        for index in self.batch_order(hidings.len()) {
            let Hiding { key, etag, time } = hidings[index].clone();
            let versioned = self.versioning(bucket, &key) != Versioning::Unversioned;
            let hiding = store.ask((Op::Hide, &bucket.name, &key), move |shelf, key, _| {
                if !versioned {
                    return Err(refusal(ErrorKind::Rejected));
                }
                if can.conditional_delete && shelf.served(key).is_none_or(|current| current.entry.etag != etag) {
                    return Err(refusal(ErrorKind::PreconditionFailed));
                }
                shelf.delete(key, Some(time))
            });
            outcomes[index] = hiding.await;
        }
        outcomes
    }
}

impl Backend for Memory {
    fn until(&self, cancel: Cancellation) -> Arc<dyn Backend> {
        Arc::new(Self { cancel, ..self.clone() })
    }

    fn strict(&self) -> Arc<dyn Backend> {
        Arc::new(self.clone())
    }
}
