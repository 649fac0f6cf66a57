//! A MinIO-like bucket of any size, at one bit for each version: all else about a version follows from its number.
//!
//! It panics on a copy that is wrong, repeated or out of order, and on the removal of a version that has no copy.
//! Keys that begin with a letter are clients' own, and an in-memory store has those.

use std::ops::Range;
use std::sync::{Arc, OnceLock};

use async_trait::async_trait;
use bytes::Bytes;
use futures::StreamExt;
use jiff::{SignedDuration, Timestamp};
use md5::Digest;
use parking_lot::Mutex;

use crate::api::Flavor;
use crate::cancel::Cancellation;
use crate::core::history::*;
use crate::core::migration::editable::Editable;
use crate::core::migration::stamp::{Fingerprint, Original, STAMP_NAME, Stamp};
use crate::store::memory::{EPOCH, Memory};
use crate::store::*;

pub const BUCKET: &str = "large";
const CONCURRENCY: usize = 32;
/// So that work which grows with the bucket shows in simulated time.
const PAGE_TIME: std::time::Duration = std::time::Duration::from_millis(20);

#[derive(Clone)]
pub struct Synthetic {
    /// Holds the bucket's settings and tags, and the clients' keys.
    settings: Arc<dyn Backend>,
    keys: usize,
    depth: usize,
    held: Arc<Mutex<Vec<u64>>>,
    /// On a source: the store that must have a version before it may go.
    copies: Option<Box<Self>>,
    /// On a target: the move that its first copy came from.
    move_id: Arc<OnceLock<String>>,
}

fn key_of(number: usize) -> String {
    format!("{number:010}")
}

fn is_clients(key: &str) -> bool {
    key.starts_with(char::is_alphabetic)
}

fn body_of(number: usize) -> Bytes {
    number.to_string().into()
}

fn number_of(id: &str) -> usize {
    uuid::Uuid::parse_str(id).expect("an id of ours").as_u128() as usize - 1
}

impl Synthetic {
    pub fn empty(name: &str, keys: usize, depth: usize) -> Self {
        let memory = Memory::new(name, Flavor::MinIO);
        memory.make_bucket(BUCKET, Versioning::Enabled);
        let held = Arc::new(Mutex::new(vec![0; (keys * depth).div_ceil(64)]));
        Self { settings: memory.store(), keys, depth, held, copies: None, move_id: Arc::default() }
    }

    pub fn full(name: &str, keys: usize, depth: usize, copies: Option<&Self>) -> Self {
        let store = Self { copies: copies.cloned().map(Box::new), ..Self::empty(name, keys, depth) };
        (0..keys * depth).for_each(|number| store.set(number, true));
        store
    }

    /// The same versions, beside what this store has.
    pub fn beside(&self, store: Arc<dyn Backend>) -> Self {
        Self { settings: store, ..self.clone() }
    }

    pub fn versions(&self) -> usize {
        self.held.lock().iter().map(|bits| bits.count_ones() as usize).sum()
    }

    fn has(&self, number: usize) -> bool {
        self.held.lock()[number / 64] >> (number % 64) & 1 == 1
    }

    fn set(&self, number: usize, held: bool) {
        assert_ne!(self.has(number), held, "version {number} is written or removed twice");
        self.held.lock()[number / 64] ^= 1 << (number % 64);
    }

    fn version(&self, key: &str, number: usize) -> Entry {
        let (body, mut attributes) = (body_of(number), Attributes::default());
        attributes.headers.insert("content-type".into(), "text/plain".into());
        let md5 = md5::Md5::digest(&body);
        let entry = Entry {
            id: uuid::Uuid::from_u128(number as u128 + 1).to_string(),
            time: EPOCH - SignedDuration::from_hours(1000) + SignedDuration::from_secs((number % self.depth) as i64),
            size: body.len() as u64,
            etag: hex::encode(md5),
            ..Entry::default()
        };
        if let Some(move_id) = self.move_id.get().cloned() {
            let fingerprint = Fingerprint::of(key, &entry);
            let stamp = Stamp { move_id, fingerprint, first_written: entry.time, source_id: entry.id.clone() };
            let original = Original { size: entry.size, md5: Some(md5.into()), editable: Editable::of(&attributes) };
            attributes.metadata.insert(STAMP_NAME.into(), stamp.with(original));
        }
        Entry { attributes: Some(Arc::new(attributes)), ..entry }
    }

    fn look(&self, key: &str) -> History {
        let first = key.parse::<usize>().expect("a key of ours") * self.depth;
        let held = (first..first + self.depth).filter(|number| self.has(*number));
        History {
            entries: held.map(|number| self.version(key, number)).collect(),
            ..History::empty(key, Versioning::Enabled)
        }
    }

    fn take(&self, write: &Write, body: &[u8]) -> Written {
        let identity = write.identity.as_ref().expect("a copy keeps its identity");
        let stamp = Stamp::parse(write.attributes.metadata.get(STAMP_NAME).map_or("", String::as_str))
            .expect("a copy has a stamp");
        self.move_id.get_or_init(|| stamp.move_id);
        let number = number_of(&identity.id);
        let right = self.version(&write.key, number);
        assert_eq!((&write.key, body), (&key_of(number / self.depth), &body_of(number)[..]));
        assert_eq!((identity.time, Some(&write.attributes)), (right.time, right.attributes.as_deref()));
        assert!(number.is_multiple_of(self.depth) || self.has(number - 1), "version {number} is out of order");
        self.set(number, true);
        Written { id: right.id, etag: right.etag, ..Written::default() }
    }
}

fn unused<T>() -> Result<T> {
    panic!("a bucket of small, plain versions has no use for this call")
}

#[async_trait]
impl Store for Synthetic {
    fn name(&self) -> &str {
        self.settings.name()
    }

    fn capabilities(&self) -> Capabilities {
        self.settings.capabilities()
    }

    fn concurrency(&self) -> usize {
        CONCURRENCY
    }

    fn bare_if(&self, _: bool) -> Arc<dyn Store> {
        Arc::new(self.clone())
    }

    async fn now(&self, bucket: &str) -> Result<Timestamp> {
        self.settings.now(bucket).await
    }
}

#[async_trait]
impl Lister for Synthetic {
    fn versioning(&self, _: &Bucket, _: &str) -> Versioning {
        Versioning::Enabled
    }

    async fn list(&self, bucket: &Bucket, range: &KeyRange) -> Result<Page> {
        tokio::time::sleep(PAGE_TIME).await;
        let above = |key: &String| key.parse::<usize>().map_or(self.keys, |number| number + 1);
        let numbers = range.after.as_ref().map_or(0, above)..range.through.as_ref().map_or(self.keys, above);
        let (mut page, mut entries) = (Page::default(), 0);
        for history in numbers.map(|number| self.look(&key_of(number))).filter(|history| !history.entries.is_empty()) {
            if entries >= MAX_BATCH {
                page.next = page.histories.last().map(|history| history.key.clone());
                break;
            }
            entries += history.entries.len();
            page.histories.push(history);
        }
        if page.next.is_none() {
            let clients = self.settings.list(bucket, range).await?;
            page.histories.extend(clients.histories);
            page.next = clients.next;
        }
        Ok(page)
    }

    async fn history(&self, bucket: &Bucket, key: &str) -> Result<History> {
        if is_clients(key) { self.settings.history(bucket, key).await } else { Ok(self.look(key)) }
    }

    async fn histories(&self, bucket: &Bucket, keys: &[String]) -> Result<Vec<History>> {
        futures::future::try_join_all(keys.iter().map(|key| self.history(bucket, key))).await
    }

    async fn uploads(&self, bucket: &Bucket, key: Option<&str>, page: Option<&str>) -> Result<UploadPage> {
        self.settings.uploads(bucket, key, page).await
    }

    async fn purges_pending(&self, bucket: &Bucket) -> Result<bool> {
        self.settings.purges_pending(bucket).await
    }
}

#[async_trait]
impl Reader for Synthetic {
    async fn entry(&self, bucket: &Bucket, key: &str, id: &str) -> Result<Option<Entry>> {
        if is_clients(key) {
            return self.settings.entry(bucket, key, id).await;
        }
        Ok(self.has(number_of(id)).then(|| self.version(key, number_of(id))))
    }

    async fn read(&self, bucket: &Bucket, key: &str, version: &Entry, range: Option<Range<u64>>) -> Result<ByteStream> {
        if is_clients(key) {
            return self.settings.read(bucket, key, version, range).await;
        }
        assert!(self.has(number_of(&version.id)));
        Ok(futures::stream::iter([Ok(body_of(number_of(&version.id)))]).boxed())
    }

    async fn part_sizes(&self, _: &Bucket, _: &str, _: &Entry) -> Result<Option<Vec<u64>>> {
        unused()
    }
}

#[async_trait]
impl Writer for Synthetic {
    fn write_lifetime(&self, size: u64) -> std::time::Duration {
        self.settings.write_lifetime(size)
    }

    fn objection(&self, bucket: &Bucket, write: &Write, size: u64) -> Option<String> {
        self.settings.objection(bucket, write, size)
    }

    async fn put(&self, bucket: &Bucket, write: &Write, body: Body) -> Result<Written> {
        if is_clients(&write.key) {
            return self.settings.put(bucket, write, body).await;
        }
        let Content::Whole(body) = body.content else { return unused() };
        Ok(self.take(write, &body))
    }

    async fn put_bundle(&self, _: &Bucket, versions: &[(Write, Bytes)]) -> Result<()> {
        versions.iter().rev().for_each(|(write, body)| drop(self.take(write, body)));
        Ok(())
    }

    async fn put_marker(&self, _: &Bucket, _: &str, _: Option<&Identity>) -> Result<Written> {
        unused()
    }

    async fn create_upload(&self, _: &Bucket, _: &Write) -> Result<Upload> {
        unused()
    }

    async fn put_part(&self, _: &Bucket, _: &Upload, _: i32, _: Body) -> Result<Written> {
        unused()
    }

    async fn complete_upload(&self, _: &Bucket, _: &Write, _: &Upload, _: &[Part]) -> Result<Written> {
        unused()
    }

    async fn put_tags(&self, _: &Bucket, _: &str, _: &str, _: &Tags) -> Result<()> {
        unused()
    }

    async fn put_retention(&self, _: &Bucket, _: &str, _: &str, _: Retention) -> Result<()> {
        unused()
    }

    async fn put_legal_hold(&self, _: &Bucket, _: &str, _: &str, _: bool) -> Result<()> {
        unused()
    }

    async fn put_marker_above(&self, bucket: &Bucket, version: Hiding) -> Result<()> {
        self.hide(bucket, &[version]).await.into_iter().collect()
    }

    fn fits_bundle(&self, bucket: &Bucket, write: &Write, size: u64) -> bool {
        !is_clients(&write.key) && self.settings.fits_bundle(bucket, write, size)
    }
}

#[async_trait]
impl Buckets for Synthetic {
    async fn bucket_names(&self) -> Result<Vec<String>> {
        self.settings.bucket_names().await
    }

    async fn bucket(&self, name: &str) -> Result<Bucket> {
        self.settings.bucket(name).await
    }

    async fn bucket_tags(&self, bucket: &str) -> Result<Tags> {
        self.settings.bucket_tags(bucket).await
    }

    async fn put_bucket_tags(&self, bucket: &str, tags: &Tags) -> Result<()> {
        self.settings.put_bucket_tags(bucket, tags).await
    }

    async fn bucket_config(&self, bucket: &str, which: BucketConfig) -> Result<Option<String>> {
        self.settings.bucket_config(bucket, which).await
    }

    async fn create_bucket(&self, _: &str, _: bool) -> Result<()> {
        unused()
    }

    async fn enable_versioning(&self, _: &Bucket) -> Result<()> {
        unused()
    }

    async fn put_bucket_config(&self, _: &str, _: BucketConfig, _: &str) -> Result<()> {
        unused()
    }
}

#[async_trait]
impl crate::store::Documents for Synthetic {
    async fn documents(&self, bucket: &str, prefix: &str) -> Result<Vec<(String, String)>> {
        self.settings.documents(bucket, prefix).await
    }

    async fn document(&self, bucket: &str, name: &str) -> Result<Option<Bytes>> {
        self.settings.document(bucket, name).await
    }

    async fn put_document(&self, bucket: &str, name: &str, document: Bytes) -> Result<()> {
        self.settings.put_document(bucket, name, document).await
    }

    async fn remove_document(&self, bucket: &str, name: &str) -> Result<()> {
        self.settings.remove_document(bucket, name).await
    }
}

impl crate::store::Identities for Synthetic {}

#[async_trait]
impl Remover for Synthetic {
    async fn remove(&self, _: &Bucket, removals: &[Removal], _: Replica) -> Vec<Result<()>> {
        for number in removals.iter().map(|removal| number_of(&removal.id)) {
            assert!(self.copies.as_ref().is_none_or(|copies| copies.has(number)), "version {number} has no copy");
            let is_current = (number + 1).is_multiple_of(self.depth);
            assert!(!is_current || self.depth == 1 || !self.has(number - 1), "version {number} uncovers another");
            self.set(number, false);
        }
        vec![Ok(()); removals.len()]
    }

    async fn abort_upload(&self, _: &Bucket, _: &Upload) -> Result<()> {
        unused()
    }

    async fn hide(&self, _: &Bucket, hidings: &[Hiding]) -> Vec<Result<()>> {
        hidings.iter().map(|_| unused()).collect()
    }
}

impl Backend for Synthetic {
    fn until(&self, cancel: Cancellation) -> Arc<dyn Backend> {
        Arc::new(Self { settings: self.settings.until(cancel), ..self.clone() })
    }

    fn strict(&self) -> Arc<dyn Backend> {
        Arc::new(self.clone())
    }
}
