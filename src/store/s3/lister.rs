//! Whole histories for a range, for one key and for a batch of keys, and unfinished uploads.

use async_trait::async_trait;
use futures::stream::BoxStream;

use super::S3;
use super::protocol::pages::FIRST_LOOK;
use super::protocol::rows::just_before;
use super::protocol::upload_tags;
use crate::core::history::{Doubt, Entry, History, Versioning};
use crate::store::{Bucket, Change, Fingerprint, KeyRange, Lister, Page, Result, UploadPage};

/// A page costs about as much as this many looks at single keys.
const KEYS_WORTH_A_PAGE: usize = 4;
const ENTRIES_PER_KEY: usize = 4;
/// Enough entries to show that a range has no more.
const GLANCE: usize = 16;

fn shared_prefix<'a>(first: &'a str, last: &str) -> &'a str {
    let differs = first.char_indices().zip(last.chars()).find(|((_, one), other)| one != other);
    &first[..differs.map_or(first.len().min(last.len()), |((at, _), _)| at)]
}

#[async_trait]
impl Lister for S3 {
    fn versioning(&self, bucket: &Bucket, key: &str) -> Versioning {
        self.view.dialect.versioning(bucket, key)
    }

    async fn list(&self, bucket: &Bucket, range: &KeyRange) -> Result<Page> {
        self.vendor.page(&self.view, bucket, range, self.view.page_size).await
    }

    async fn list_sparse(&self, bucket: &Bucket, range: &KeyRange) -> Result<Page> {
        let page = self.vendor.page(&self.view, bucket, range, GLANCE.min(self.view.page_size)).await?;
        if page.next.is_none() { Ok(page) } else { self.list(bucket, range).await }
    }

    async fn history(&self, bucket: &Bucket, key: &str) -> Result<History> {
        let Self { view, vendor, .. } = self;
        let mut history = vendor.listed_history(view, bucket, key).await?;
        if (view.dialect.may_be_unlisted)(key)
            && history.entries.is_empty()
            && history.free_versions == 0
            && !view.dialect.is_aliased(key)
            && let Some(current) = self.head(bucket, key, None).await?
        {
            // It may simply have been written since the listing.
            history = vendor.listed_history(view, bucket, key).await?;
            if history.entries.is_empty() {
                (history.entries, history.doubt) = (vec![current], Some(Doubt::Unlisted));
            }
        }
        Ok(history)
    }

    /// Lists ranges for as long as that pays, and looks at keys singly, in ever longer runs, where it does not.
    async fn histories(&self, bucket: &Bucket, keys: &[String]) -> Result<Vec<History>> {
        let Self { view, vendor, .. } = self;
        let mut found: Vec<History> = Vec::with_capacity(keys.len());
        let (mut singly, mut run) = (!keys.is_sorted(), KEYS_WORTH_A_PAGE * 4);
        while let rest @ [first, ..] = &keys[found.len()..] {
            if singly || rest.len() < KEYS_WORTH_A_PAGE || view.dialect.is_aliased(first) {
                let count = if singly { run.min(rest.len()) } else { 1.max(rest.len() % KEYS_WORTH_A_PAGE) };
                let looks = rest[..count].iter().map(|key| vendor.listed_history(view, bucket, key)).collect();
                found.extend(view.client.gather(looks).await?);
                (singly, run) = (!keys.is_sorted(), run.saturating_mul(4));
                continue;
            }
            let through = rest.last().cloned();
            let prefix = shared_prefix(first, through.as_deref().unwrap_or_default()).to_owned();
            let range = KeyRange { prefix, after: just_before(first), through };
            let limit = (rest.len() * ENTRIES_PER_KEY).max(FIRST_LOOK).min(view.page_size);
            let page = vendor.page(view, bucket, &range, limit).await?;
            let covered = rest.partition_point(|key| page.next.as_ref().is_none_or(|next| key <= next));
            found.extend(rest[..covered].iter().map(|key| {
                match page.histories.binary_search_by(|history| history.key.cmp(key)) {
                    Ok(index) => page.histories[index].clone(),
                    Err(_) => view.empty_history(bucket, key),
                }
            }));
            singly = covered < KEYS_WORTH_A_PAGE;
        }
        Ok(found)
    }

    async fn can_find_hiding_keys(&self, bucket: &str) -> Result<bool> {
        self.vendor.can_find_hiding_keys(&self.view, bucket).await
    }

    async fn lists_all_tags(&self, bucket: &str) -> Result<bool> {
        self.vendor.lists_all_tags(&self.view, bucket).await
    }

    async fn hiding_keys(&self, bucket: &Bucket, keys: &[String]) -> Result<Option<Vec<String>>> {
        self.vendor.hiding_keys(&self.view, bucket, keys).await
    }

    async fn uploads(&self, bucket: &Bucket, key: Option<&str>, page: Option<&str>) -> Result<UploadPage> {
        let Self { view, vendor, first_seen, .. } = self;
        if key.is_some_and(|key| view.dialect.is_aliased(key)) {
            return Ok(UploadPage::default());
        }
        let UploadPage { mut uploads, next } = vendor.uploads(view, bucket, key, page).await?;
        uploads.retain(|upload| view.dialect.has_bucket_tags || !upload.key.starts_with(upload_tags::FOLDER));
        let dating = uploads.into_iter().map(|upload| first_seen.dated(&view.client, bucket, upload)).collect();
        Ok(UploadPage { uploads: view.client.gather(dating).await?.into_iter().flatten().collect(), next })
    }

    async fn purges_pending(&self, bucket: &Bucket) -> Result<bool> {
        self.vendor.purges_pending(&self.view, bucket).await
    }

    async fn fingerprint(&self, bucket: &Bucket, key: &str, entry: &Entry) -> Result<Option<Fingerprint>> {
        self.vendor.fingerprint(&self.view, bucket, key, entry).await
    }

    fn hints(&self, bucket: &str) -> Option<BoxStream<'static, Result<Change>>> {
        self.vendor.hints(&self.view, bucket)
    }
}
