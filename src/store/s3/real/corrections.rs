//! What Sluice corrects on Ceph and Garage, shown on the real stores.

use jiff::SignedDuration;

use super::*;
use crate::api::Flavor;
use crate::core::history::Versioning;
use crate::store::conformance::{kind, list_all, plain, whole};
use crate::store::s3::protocol::ordered::Ordered;
use crate::store::s3::protocol::rows::Query;
use crate::store::s3::vendor::ceph::Listing;
use crate::store::{ErrorKind, KeyRange, Store};

#[tokio::test]
async fn each_store_is_known_by_its_answers_and_takes_no_wrong_keys() {
    let (id, secret) = (setting("SLUICE_TEST_ACCESS_KEY"), setting("SLUICE_TEST_SECRET_KEY"));
    for (name, flavor) in
        [("MINIO", Flavor::MinIO), ("SEAWEEDFS", Flavor::SeaweedFS), ("CEPH", Flavor::Ceph), ("GARAGE", Flavor::Garage)]
    {
        let endpoint = setting(&format!("SLUICE_TEST_{name}"));
        let connect = |id, secret| S3::connect(connection(&endpoint, id, secret), Limiter::new(Limits::default()));
        assert_eq!(connect(&id, &secret).await.unwrap().capabilities().flavor, flavor);
        for (id, secret) in [(&*id, "wrong"), ("GK000000000000000000000000", &*secret)] {
            assert_eq!(kind(connect(id, secret).await), Some(ErrorKind::InvalidCredentials), "{name}");
        }
    }
}

#[tokio::test]
async fn ceph_starts_a_key_afresh_if_the_entry_to_resume_from_is_gone() {
    let real = ceph().await;
    let subject = real.subject();
    let bucket = subject.bucket(Versioning::Enabled).await;
    let ids = subject.write(&bucket, "k", "v1,v2,v3,v4").await;
    subject.write(&bucket, "l", "v1").await;
    let below_v3 = async || {
        let query = Query { below: Some(&ids[2]), previous: Some(&ids[3]), ..Query::shallow("k", Some("k"), 10) };
        let page = Ordered { view: &real.0.view, bucket: &bucket, source: &Listing }.rows(query).await.unwrap();
        page.rows.into_iter().map(|row| (row.entry.id, row.latest)).collect::<Vec<_>>()
    };
    let row = |index: usize, latest| (ids[index].clone(), latest);
    assert_eq!(below_v3().await, [row(1, false), row(0, false)]);
    subject.remove(&bucket, "k", &subject.entries(&bucket, "k").await[2]).await.unwrap();
    assert_eq!(below_v3().await, [row(3, true), row(1, false), row(0, false)]);
}

#[tokio::test]
async fn ceph_lists_the_key_that_comes_straight_after_a_long_history() {
    let subject = ceph().await.subject();
    let bucket = subject.bucket(Versioning::Unversioned).await;
    subject.write(&bucket, "k\u{1}", "n").await;
    let bucket = subject.versioned(&bucket).await;
    subject.write(&bucket, "k", "v1,v2,v3,v4,v5").await;
    for size in [1, 2, 5] {
        let listed = list_all(&*subject.backstage.with_page_size(size), &bucket, KeyRange::default()).await;
        let lengths: Vec<_> = listed.iter().map(|history| (&*history.key, history.entries.len())).collect();
        assert_eq!(lengths, [("k", 5), ("k\u{1}", 1)], "pages of {size}");
    }
}

/// A write is signed as if all but 15 s of the window had passed, so the window must be the store's own.
#[tokio::test]
async fn a_signature_is_taken_until_the_end_of_the_dialects_window_and_no_longer() {
    for real in [ceph().await, garage().await] {
        let (subject, client) = (real.subject(), &real.0.view.client);
        let bucket = subject.bucket(Versioning::Unversioned).await;
        subject.store.put(&bucket, &plain("k"), whole("v1")).await.unwrap();
        let end = subject.store.now(&bucket.name).await.unwrap() - client.skew_window;
        for (seconds, refusal) in [(60, None), (-5, Some(ErrorKind::Unavailable))] {
            let request = put(&bucket.name, "k", "late").lasting().signed_at(end + SignedDuration::from_secs(seconds));
            assert_eq!(kind(client.send(request).await), refusal);
        }
    }
}
