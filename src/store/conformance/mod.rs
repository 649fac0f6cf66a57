//! One suite for the `Store` trait, run on every in-memory personality and on the real stores, so that they cannot drift.

mod deletes;
mod listings;
mod writes;

use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use futures::TryStreamExt;
use jiff::SignedDuration;

use super::memory::Memory;
use super::*;
use crate::api::Flavor;
use crate::core::history::*;

/// What a test needs beyond the trait: the acts of a store's other clients.
#[async_trait]
pub trait Backstage: Send + Sync {
    fn with_page_size(&self, entries: usize) -> Arc<dyn Backend>;
    async fn client_put(&self, bucket: &str, key: &str, body: &str);
    async fn client_delete(&self, bucket: &str, key: &str);
    async fn suspend_versioning(&self, bucket: &str);
    async fn retain_for_a_day_by_default(&self, bucket: &str);
}

pub struct Subject {
    pub store: Arc<dyn Backend>,
    pub backstage: Box<dyn Backstage>,
}

pub fn plain(key: &str) -> Write {
    Write {
        key: key.to_owned(),
        attributes: Attributes::default(),
        storage_class: None,
        identity: None,
        expect: Expect::Anything,
        checksum: None,
    }
}

pub fn whole(body: impl Into<Bytes>) -> Body {
    Body::new(Content::Whole(body.into()), None)
}

pub fn removal(key: &str, entry: &Entry) -> Removal {
    Removal { key: key.to_owned(), id: entry.id.clone(), etag: entry.etag.clone() }
}

pub fn kind<T>(result: Result<T>) -> Option<ErrorKind> {
    result.err().map(|error| error.kind)
}

pub async fn list_all(store: &dyn Store, bucket: &Bucket, mut range: KeyRange) -> Vec<History> {
    let mut all = Vec::new();
    for _ in 0..10_000 {
        let page = store.list(bucket, &range).await.unwrap();
        assert!(page.histories.iter().all(|history| page.next.as_ref().is_none_or(|next| history.key <= *next)));
        all.extend(page.histories);
        range.after = page.next;
        if range.after.is_none() {
            return all;
        }
    }
    panic!("the listing does not end");
}

impl Subject {
    pub fn flavor(&self) -> Flavor {
        self.store.capabilities().flavor
    }

    pub fn has_versions(&self) -> bool {
        self.store.capabilities().has_versions
    }

    /// The states that the store's buckets can be made in.
    pub fn versionings(&self) -> Vec<Versioning> {
        [Versioning::Unversioned].into_iter().chain(self.has_versions().then_some(Versioning::Enabled)).collect()
    }

    /// A store with no versions gives an unversioned one.
    pub async fn bucket(&self, versioning: Versioning) -> Bucket {
        self.new_bucket(if self.has_versions() { versioning } else { Versioning::Unversioned }, false).await
    }

    pub async fn locked_bucket(&self) -> Bucket {
        self.new_bucket(Versioning::Enabled, true).await
    }

    async fn new_bucket(&self, versioning: Versioning, lock: bool) -> Bucket {
        let name = format!("store-{}", uuid::Uuid::new_v4().simple());
        self.store.create_bucket(&name, lock).await.unwrap();
        let bucket = self.store.bucket(&name).await.unwrap();
        if versioning == Versioning::Enabled { self.versioned(&bucket).await } else { bucket }
    }

    pub async fn versioned(&self, bucket: &Bucket) -> Bucket {
        self.store.enable_versioning(bucket).await.unwrap();
        self.store.bucket(&bucket.name).await.unwrap()
    }

    /// Writes a history such as `v1,M,v2`, and gives the ids.
    pub async fn write(&self, bucket: &Bucket, key: &str, shape: &str) -> Vec<String> {
        let mut ids = Vec::new();
        for word in shape.split(',') {
            let written = match word {
                "M" => self.store.put_marker(bucket, key, None).await,
                body => self.store.put(bucket, &plain(key), whole(body.to_owned())).await,
            };
            ids.push(written.unwrap_or_else(|error| panic!("{key:?}: {error}")).id);
        }
        ids
    }

    pub async fn entries(&self, bucket: &Bucket, key: &str) -> Vec<Entry> {
        let history = self.store.history(bucket, key).await.unwrap();
        assert_eq!(history.doubt, None, "{key:?}");
        history.entries
    }

    pub async fn attributes(&self, bucket: &Bucket, key: &str, id: &str) -> Attributes {
        Arc::unwrap_or_clone(self.store.entry(bucket, key, id).await.unwrap().unwrap().attributes.unwrap())
    }

    pub async fn bytes(&self, bucket: &Bucket, key: &str, version: &Entry, range: Option<Range<u64>>) -> Vec<u8> {
        self.store.read(bucket, key, version, range).await.unwrap().try_collect::<Vec<_>>().await.unwrap().concat()
    }

    pub async fn shape(&self, bucket: &Bucket, key: &str) -> String {
        let mut words = Vec::new();
        for entry in self.entries(bucket, key).await {
            let body = if entry.is_marker() { b"M".to_vec() } else { self.bytes(bucket, key, &entry, None).await };
            words.push(String::from_utf8(body).unwrap());
        }
        words.join(",")
    }

    pub async fn remove(&self, bucket: &Bucket, key: &str, entry: &Entry) -> Result<()> {
        self.store.remove(bucket, &[removal(key, entry)], Replica::Follows).await.remove(0)
    }

    /// Waits until the store's clock is in a later second than every write so far.
    pub async fn next_second(&self, bucket: &Bucket) {
        let later = self.store.now(&bucket.name).await.unwrap().as_second() + 2;
        while self.store.now(&bucket.name).await.unwrap().as_second() < later {
            tokio::time::sleep(std::time::Duration::from_millis(100)).await;
        }
    }
}

#[async_trait]
impl Backstage for Memory {
    fn with_page_size(&self, entries: usize) -> Arc<dyn Backend> {
        self.set_page_size(entries);
        self.store()
    }

    async fn client_put(&self, bucket: &str, key: &str, body: &str) {
        self.write(bucket, key, body.to_owned());
    }

    async fn client_delete(&self, bucket: &str, key: &str) {
        self.delete(bucket, key).unwrap();
    }

    async fn suspend_versioning(&self, bucket: &str) {
        self.configure(bucket, |bucket| bucket.versioning = Versioning::Suspended);
    }

    async fn retain_for_a_day_by_default(&self, bucket: &str) {
        self.set_default_retention(bucket, RetentionMode::Compliance, SignedDuration::from_hours(24));
    }
}

fn in_memory(flavor: Flavor) -> Subject {
    let memory = Memory::new("memory", flavor);
    Subject { store: memory.store(), backstage: Box::new(memory) }
}

macro_rules! suite {
    (all: [$($all:tt)*] versioned: [$($versioned:tt)*] unversioned: [$($unversioned:tt)*]) => {
        suite!(@in_memory in_memory [MinIO SeaweedFS Ceph Aws Generic] $($all)* $($versioned)*);
        suite!(@in_memory unversioned_in_memory [Garage] $($all)* $($unversioned)*);

        mod real {
            suite!(@real minio $($all)* $($versioned)*);
            suite!(@real seaweedfs $($all)* $($versioned)*);
            suite!(@real filer $($all)* $($versioned)*);
            suite!(@real ceph $($all)* $($versioned)*);
            suite!(@real garage $($all)* $($unversioned)*);
        }
    };
    (@in_memory $name:ident [$($flavor:ident)*] $($file:ident :: $case:ident,)*) => {
        mod $name {
            use super::*;
            const FLAVORS: &[Flavor] = &[$(Flavor::$flavor),*];
            $(#[tokio::test(start_paused = true)]
            async fn $case() {
                for &flavor in FLAVORS {
                    println!("as {flavor:?}");
                    $file::$case(&in_memory(flavor)).await;
                }
            })*
        }
    };
    (@real $store:ident $($file:ident :: $case:ident,)*) => {
        mod $store {
            $(#[tokio::test]
            async fn $case() {
                super::super::$file::$case(&crate::store::s3::real::$store().await.subject()).await;
            })*
        }
    };
}

suite! {
    all: [
        listings::tricky_keys_are_listed_whole_and_in_byte_order_at_any_page_size,
        listings::ranges_have_exact_bounds,
        listings::dots_can_end_a_prefix_or_a_bound,
        listings::a_folder_is_listed_to_its_end_beside_many_lookalikes,
        listings::a_batch_of_histories_equals_each_alone,
        listings::a_hidden_key_is_found_by_name,
        listings::reserved_folders_are_listed_where_every_key_is,
        listings::uploads_are_those_of_one_bucket,
        writes::attributes_and_bytes_come_back_exactly,
        writes::a_key_of_one_space_and_an_object_typed_as_a_folder_are_ordinary,
        writes::an_expires_header_is_never_lost_to_a_listing,
        writes::parts_keep_their_sizes_and_etag,
        writes::a_bad_or_broken_body_stores_nothing,
        writes::a_write_is_refused_when_the_key_is_not_as_expected,
        writes::keys_that_the_store_would_rename_are_objected_to,
        writes::a_halted_store_sends_nothing,
        writes::every_bucket_holds_a_claim_that_no_listing_shows,
        deletes::a_batch_removes_exactly_what_it_names,
        deletes::a_replaced_null_version_survives_where_conditions_work,
        deletes::a_folder_object_goes_without_its_children,
    ]
    versioned: [
        listings::histories_keep_their_order_within_one_second,
        listings::null_versions_have_their_true_place_and_etag,
        listings::a_bare_listing_lacks_only_attributes,
        listings::keys_that_hide_others_are_named,
        listings::deleting_while_paging_skips_nothing,
        listings::the_last_entry_is_what_clients_read_after_the_current_one_is_removed,
        writes::buckets_keep_their_settings_tags_and_documents,
        writes::headers_that_are_not_utf8_come_back_exactly,
        writes::versioning_is_suspended_and_a_default_retention_is_carried,
        writes::a_copy_keeps_its_identity_where_the_store_can,
        writes::a_bundle_keeps_all_that_single_writes_keep,
        writes::a_marker_never_deletes_anything,
        writes::retention_is_kept_rounded_up_and_never_defaulted,
        deletes::locked_versions_stay_and_say_so,
        deletes::removing_a_marker_from_a_suspended_spell_hides_nothing,
        deletes::hiding_never_covers_a_later_write,
    ]
    unversioned: [
        writes::what_the_store_would_ignore_is_refused,
    ]
}
