//! The requests that show what a store does, one function for each answer.

use std::sync::OnceLock;
use std::time::Duration;

use futures::future::{join_all, try_join_all};
use jiff::Timestamp;

use super::canary::{NO_SUCH_ETAG, delete_on_condition};
use super::place::Place;
use crate::api::Flavor;
use crate::api::probe::{Answer, Answers};
use crate::core::history::{Attributes, NULL_ID, Versioning};
use crate::store::s3::S3;
use crate::store::s3::protocol::buckets::read_versioning;
use crate::store::s3::protocol::deletes;
use crate::store::s3::protocol::rows::{self, Query};
use crate::store::{
    Body, Bucket, Buckets, Content, ErrorKind, Expect, Identity, KeyRange, Lister, Reader, Removal, Result, StoreError,
    Write, Writer, Written, stuck,
};

/// In byte order. A store that walks folders meets them in another.
const LISTED: [&str; 6] = ["list/a-b", "list/a.b", "list/a/1", "list/a/2", "list/b", "list/b-1"];
const LISTING_LAG: Duration = Duration::from_secs(3);
const SMALL_PAGES: [usize; 2] = [1, 2];
const LONG_AGO: Timestamp = Timestamp::constant(1_600_000_000, 0);

/// Whether the request failed in this way. Any other failure is passed on.
fn failed_with<T>(outcome: Result<T>, kind: ErrorKind) -> Result<bool> {
    outcome.map(|_| false).or_else(|error| if error.kind == kind { Ok(true) } else { Err(error) })
}

pub struct Checks<'a> {
    /// It sends every condition, whatever its kind is expected to do with them.
    store: S3,
    place: &'a Place,
    bucket: Bucket,
    /// The first refusal that has left an answer as it was.
    failure: OnceLock<StoreError>,
}

impl<'a> Checks<'a> {
    pub async fn run(store: &S3, place: &'a Place, answers: &mut Answers) -> Result<()> {
        let mut checks = Self { store: store.clone(), place, bucket: place.bucket.clone(), failure: OnceLock::new() };
        let dialect = &mut checks.store.view.dialect;
        dialect.delete_conditions = dialect.trusted_delete_conditions();
        let lists = checks.may_clean_up().await?;
        checks.note(&mut answers.conditional_put, checks.conditional_put().await)?;
        checks.note(&mut answers.checksums, checks.checksums().await)?;
        checks.note(&mut answers.metadata, checks.metadata().await)?;
        if checks.bucket.versioning == Versioning::Unversioned {
            checks.note(&mut answers.conditional_delete, checks.conditional_delete("plain").await)?;
            // A store that does not list versions could not be cleared of them.
            if !store.view.dialect.has_versions || !lists {
                answers.versions = Answer::Refused;
            // AWS may answer 404 for new objects in the 15 minutes after the switch.
            } else if place.is_own && store.view.dialect.flavor != Flavor::Aws {
                let switched = checks.enable_versioning().await;
                checks.note(&mut answers.versions, switched)?;
            }
        }
        if checks.bucket.versioning == Versioning::Enabled {
            checks.note(&mut answers.versions, checks.versions().await)?;
            checks.note(&mut answers.conditional_marker, checks.conditional_delete("versioned").await)?;
            checks.note(&mut answers.chosen_ids, checks.chosen_ids().await)?;
            if answers.versions == Answer::Supported && answers.chosen_ids != Answer::Differs {
                checks.note(&mut answers.repeated_markers, checks.repeated_markers().await)?;
            }
        }
        // Every write is awaited, so that none lands after the clean-up.
        let written = join_all(LISTED.map(|name| checks.put(checks.write(name), None))).await;
        written.into_iter().collect::<Result<Vec<_>>>()?;
        checks.note(&mut answers.listing, checks.listing().await)?;
        checks.note(&mut answers.key_order, checks.key_order().await)?;
        checks.note(&mut answers.paging, checks.paging().await)?;
        checks.failure.take().map_or(Ok(()), Err)
    }

    /// Keeps the answer, of which 501 is one. Any other failure leaves what was known, and one that may pass ends the checks.
    fn note(&self, slot: &mut Answer, answer: Result<Answer>) -> Result<()> {
        match answer {
            Ok(answer) => *slot = answer,
            Err(error) if error.kind == ErrorKind::NotImplemented => *slot = Answer::Refused,
            Err(error) if error.is_transient() => return Err(error),
            Err(error) => drop(self.failure.set(error)),
        }
        Ok(())
    }

    fn write(&self, name: &str) -> Write {
        Write::of(&self.place.new_key(name))
    }

    async fn put(&self, write: Write, md5: Option<[u8; 16]>) -> Result<Written> {
        let content = Content::Whole(uuid::Uuid::new_v4().to_string().into());
        self.store.put(&self.bucket, &write, Body::new(content, md5)).await
    }

    /// Keys that cannot find and remove what they write must write nothing. False if the store has no such listing.
    async fn may_clean_up(&self) -> Result<bool> {
        let absent = Removal { key: self.place.key("absent"), id: NULL_ID.to_owned(), etag: String::new() };
        deletes::clean_up(&self.store.view, &self.bucket, &[absent]).await?;
        Ok(!failed_with(self.keys(usize::MAX).await, ErrorKind::NotImplemented)?)
    }

    async fn enable_versioning(&mut self) -> Result<Answer> {
        self.store.enable_versioning(&self.bucket).await?;
        self.bucket = read_versioning(&self.store.view, &self.bucket.name).await?;
        Ok(if self.bucket.versioning == Versioning::Enabled { Answer::Unknown } else { Answer::Refused })
    }

    async fn conditional_put(&self) -> Result<Answer> {
        let expecting = |expect| Write { expect, ..self.write("put") };
        let is_refused =
            async |expect| failed_with(self.put(expecting(expect), None).await, ErrorKind::PreconditionFailed);
        let first = self.put(expecting(Expect::NoVersion), None).await?;
        if is_refused(Expect::Etag(first.etag)).await? {
            return Ok(Answer::Refused);
        }
        Ok(Answer::of(is_refused(Expect::NoVersion).await? && is_refused(Expect::Etag(NO_SUCH_ETAG.into())).await?))
    }

    async fn checksums(&self) -> Result<Answer> {
        match self.put(self.write("checksum"), Some([0; 16])).await {
            Err(error) if matches!(error.kind, ErrorKind::BadDigest | ErrorKind::Rejected) => Ok(Answer::Supported),
            written => written.map(|_| Answer::Differs),
        }
    }

    async fn metadata(&self) -> Result<Answer> {
        let metadata = [("under_score", "Mixed Case"), ("with-dash", "a=b, c")].map(|(a, b)| (a.into(), b.into()));
        let attributes = Attributes { metadata: metadata.into_iter().collect(), ..Attributes::default() };
        let write = Write { attributes, ..self.write("metadata") };
        let id = self.put(write.clone(), None).await?.id;
        let read = self.store.entry(&self.bucket, &write.key, &id).await?.and_then(|entry| entry.attributes);
        Ok(Answer::of(read.is_some_and(|read| read.metadata == write.attributes.metadata)))
    }

    /// The first key goes alone, and the other two in a batch.
    async fn conditional_delete(&self, folder: &str) -> Result<Answer> {
        let mut objects = Vec::new();
        for write in ["1", "2", "3"].map(|name| self.write(&format!("{folder}/{name}"))) {
            objects.push((write.key.clone(), self.put(write, None).await?.etag));
        }
        let others: Vec<_> = objects.iter().map(|(key, _)| (key.clone(), NO_SUCH_ETAG.to_owned())).collect();
        for (named, stays) in [(&others, true), (&objects, false)] {
            for group in [&named[..1], &named[1..]] {
                let outcomes = delete_on_condition(&self.store.view, &self.bucket, group).await;
                for ((key, _), outcome) in group.iter().zip(outcomes) {
                    let was_refused = failed_with(outcome, ErrorKind::PreconditionFailed)?;
                    let is_served = self.store.head(&self.bucket, key, None).await?.is_some_and(|it| !it.is_marker());
                    if (was_refused, is_served) != (stays, stays) {
                        return Ok(if stays { Answer::Differs } else { Answer::Refused });
                    }
                }
            }
        }
        Ok(Answer::Supported)
    }

    async fn versions(&self) -> Result<Answer> {
        let first = self.put(self.write("versions"), None).await?;
        let second = self.put(self.write("versions"), None).await?;
        let kept = self.store.head(&self.bucket, &self.place.key("versions"), Some(&first.id)).await?;
        Ok(Answer::of(first.id != second.id && kept.is_some_and(|kept| kept.etag == first.etag)))
    }

    async fn repeated_markers(&self) -> Result<Answer> {
        let key = self.place.key("versions");
        for _ in 0..2 {
            self.store.put_marker(&self.bucket, &key, None).await?;
        }
        let entries = self.store.history(&self.bucket, &key).await?.entries;
        Ok(Answer::of(entries.iter().filter(|entry| entry.is_marker()).count() == 2))
    }

    async fn chosen_ids(&self) -> Result<Answer> {
        if self.store.view.dialect.identities.is_none() {
            return Ok(Answer::Refused);
        }
        let identity = Identity { id: uuid::Uuid::new_v4().to_string(), time: LONG_AGO };
        self.put(Write { identity: Some(identity.clone()), ..self.write("identity") }, None).await?;
        let kept = self.store.head(&self.bucket, &self.place.key("identity"), None).await?;
        Ok(Answer::of(kept.is_some_and(|kept| (kept.id, kept.time) == (identity.id, identity.time))))
    }

    fn listed(&self) -> [String; LISTED.len()] {
        LISTED.map(|name| self.place.key(name))
    }

    /// By Sluice's own listing, in pages of at most this size.
    async fn keys(&self, page_size: usize) -> Result<Vec<String>> {
        let store = self.store.with(|view| view.page_size = view.page_size.min(page_size));
        let (mut range, mut keys) = (KeyRange { prefix: self.place.key("list/"), ..KeyRange::default() }, Vec::new());
        for _ in 0..=2 * LISTED.len() {
            let page = store.list(&self.bucket, &range).await?;
            keys.extend(page.histories.into_iter().map(|history| history.key));
            range.after = page.next;
            if range.after.is_none() {
                return Ok(keys);
            }
        }
        Err(stuck())
    }

    async fn listing(&self) -> Result<Answer> {
        // A store that lists a new key a moment late has not lost it.
        if self.keys(usize::MAX).await? != self.listed() {
            tokio::time::sleep(LISTING_LAG).await;
        }
        match try_join_all(SMALL_PAGES.map(|size| self.keys(size))).await {
            Err(error) if error == stuck() => Ok(Answer::Differs),
            listings => Ok(Answer::of(listings?.iter().all(|keys| *keys == self.listed()))),
        }
    }

    /// As the store itself gives them.
    async fn raw_keys(&self, after: Option<&str>, limit: usize) -> Result<Vec<String>> {
        let query = Query { prefix: &self.place.key("list/"), after, limit, ..Query::default() };
        let page = rows::list(&self.store.view, &self.bucket, query).await?;
        Ok(page.rows.into_iter().map(|row| row.key).collect())
    }

    async fn key_order(&self) -> Result<Answer> {
        Ok(Answer::of(self.raw_keys(None, self.store.view.page_size).await? == self.listed()))
    }

    async fn paging(&self) -> Result<Answer> {
        let keys = self.listed();
        let markers = [None].into_iter().chain(keys.iter().map(|key| Some(key.as_str())));
        let pages = try_join_all(markers.map(|after| self.raw_keys(after, 1))).await?;
        Ok(Answer::of(pages.concat() == keys))
    }
}
