//! What only a real store can show: its own quirks, its feeds, and listings of full size.

use std::collections::BTreeSet;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use futures::stream::BoxStream;
use futures::{StreamExt, stream};
use md5::Digest;
use tokio::time::timeout;

use super::*;
use crate::core::history::*;
use crate::store::conformance::{kind, list_all, plain, whole};
use crate::store::*;

const PATIENCE: Duration = Duration::from_secs(90);

async fn next<T>(items: &mut BoxStream<'static, Result<T>>) -> T {
    timeout(PATIENCE, items.next()).await.expect("an event comes").expect("the stream goes on").unwrap()
}

#[tokio::test]
async fn wrong_keys_are_named_as_such() {
    for store in ["SLUICE_TEST_MINIO", "SLUICE_TEST_SEAWEEDFS"] {
        for (id, secret) in [("nobody", "wrong-secret"), (&setting("SLUICE_TEST_ACCESS_KEY"), "wrong-secret")] {
            let connected = S3::connect(connection(&setting(store), id, secret), Limiter::new(Limits::default())).await;
            assert_eq!(kind(connected), Some(ErrorKind::InvalidCredentials));
        }
    }
}

#[tokio::test]
async fn copies_in_both_directions_share_one_slot() {
    let limiter = Limiter::new(Limits { concurrency: 1, ..Limits::default() });
    let mut sides = Vec::new();
    for real in [minio().await, seaweedfs().await] {
        let subject = Real(Arc::unwrap_or_clone(real.0.with(|view| view.client.limiter = limiter.clone()))).subject();
        let bucket = subject.bucket(Versioning::Enabled).await;
        subject.store.put(&bucket, &plain("big"), whole(vec![7; 12 << 20])).await.unwrap();
        sides.push((subject.entries(&bucket, "big").await.remove(0), subject, bucket));
    }
    let copy = async |from: usize| {
        let ((version, source, bucket), (_, target, other)) = (&sides[from], &sides[1 - from]);
        let stream = source.store.read(bucket, "big", version, None).await.unwrap();
        let body = Body::new(Content::Streamed { size: version.size, stream }, None);
        assert_eq!(target.store.put(other, &plain("copy"), body).await.unwrap().etag, version.etag);
    };
    timeout(PATIENCE, futures::future::join_all([0, 1, 0, 1].map(copy))).await.unwrap();
}

#[tokio::test]
async fn a_folder_of_over_a_page_hides_none_of_its_lookalikes() {
    for readers in [vec![minio().await], vec![seaweedfs().await, filer().await]] {
        let subject = readers[0].subject();
        let bucket = subject.bucket(Versioning::Unversioned).await;
        let many = |start: &'static str, count| (0..count).map(move |number| format!("{start}{number:04}"));
        let keys: Vec<_> = many("logs-old/", 100).chain(["logs.txt".to_owned()]).chain(many("logs/", 1100)).collect();
        stream::iter(&keys).for_each_concurrent(8, |key| async { drop(subject.write(&bucket, key, "x").await) }).await;
        for reader in &readers {
            let listed = list_all(&reader.0, &bucket, KeyRange::default()).await;
            assert!(listed.iter().map(|history| &history.key).eq(&keys));
        }
        let etag = hex::encode(md5::Md5::digest("x"));
        let removals: Vec<_> =
            keys.iter().map(|key| Removal { key: key.clone(), id: NULL_ID.into(), etag: etag.clone() }).collect();
        assert!(subject.store.remove(&bucket, &removals, Replica::Follows).await.iter().all(Result::is_ok));
        for reader in &readers {
            let page = reader.0.list(&bucket, &KeyRange::default()).await.unwrap();
            assert_eq!((page.histories, page.next), (vec![], None));
        }
    }
}

#[tokio::test]
async fn a_history_of_over_a_page_is_whole() {
    for readers in [vec![minio().await], vec![seaweedfs().await, filer().await]] {
        let subject = readers[0].subject();
        let bucket = subject.bucket(Versioning::Enabled).await;
        let ids = subject.write(&bucket, "k", &["v"; 1010].join(",")).await;
        subject.write(&bucket, "k-1", "v").await;
        for reader in &readers {
            let listed = list_all(&reader.0, &bucket, KeyRange::default()).await;
            assert!(listed.len() == 2 && listed[0].entries.iter().map(|entry| &entry.id).eq(&ids));
            assert_eq!(reader.0.history(&bucket, "k").await.unwrap(), listed[0]);
        }
    }
}

#[tokio::test]
async fn a_slow_write_that_ends_last_is_current() {
    for real in [minio().await, seaweedfs().await, filer().await] {
        let subject = real.subject();
        let (bucket, write) = (subject.bucket(Versioning::Enabled).await, plain("k"));
        subject.write(&bucket, "k", "first").await;
        let (overtaken, go_on) = tokio::sync::oneshot::channel();
        let rest = stream::once(go_on).map(|_| Ok("ow".into()));
        let slow = Body {
            checksum: None,
            content: Content::Streamed { size: 4, stream: stream::iter([Ok("sl".into())]).chain(rest).boxed() },
            md5: None,
        };
        let (written, ()) = tokio::join!(subject.store.put(&bucket, &write, slow), async {
            subject.next_second(&bucket).await;
            subject.write(&bucket, "k", "fast").await;
            overtaken.send(()).unwrap();
        });
        written.unwrap();
        assert_eq!(subject.shape(&bucket, "k").await, "first,fast,slow");
    }
}

#[tokio::test]
async fn seaweedfs_keys_that_its_gateway_cannot_tell_truly_are_doubtful() {
    let (gateway, filer) = (seaweedfs().await, filer().await);
    let subject = gateway.subject();
    let bucket = subject.bucket(Versioning::Unversioned).await;
    for key in ["a", "a/b", "ctl\u{1}", "real\u{FFFD}", "lost"] {
        subject.write(&bucket, key, "body").await;
    }
    let bucket = subject.versioned(&bucket).await;
    subject.write(&bucket, "lost", "v1").await;
    gateway.suspend_versioning(&bucket.name).await;
    subject.write(&bucket, "lost", "n").await;
    subject.remove(&bucket, "lost", subject.entries(&bucket, "lost").await.last().unwrap()).await.unwrap();
    for (real, control) in [(gateway, ("ctl\u{FFFD}", true)), (filer, ("ctl\u{1}", false))] {
        let listed = list_all(&real.0, &bucket, KeyRange::default()).await;
        let doubts: Vec<_> = listed.iter().map(|history| (history.key.as_str(), history.doubt.is_some())).collect();
        assert_eq!(doubts, [("a/", true), ("a/b", false), control, ("lost", true), ("real\u{FFFD}", false)]);
    }
}

#[tokio::test]
async fn a_version_with_a_customer_key_says_so() {
    for real in [seaweedfs().await, filer().await] {
        let (subject, key) = (real.subject(), [7; 32]);
        let bucket = subject.bucket(Versioning::Enabled).await;
        let request = (put(&bucket.name, "k", "body")
            .header("x-amz-server-side-encryption-customer-algorithm", "AES256"))
        .header("x-amz-server-side-encryption-customer-key", &*BASE64_STANDARD.encode(key))
        .header("x-amz-server-side-encryption-customer-key-md5", &*BASE64_STANDARD.encode(md5::Md5::digest(key)));
        real.send(request).await;
        let listed = subject.entries(&bucket, "k").await.remove(0);
        assert_eq!(listed.attributes, None);
        assert_eq!(subject.attributes(&bucket, "k", &listed.id).await.encryption, Some(Encryption::CustomerKey));
    }
}

#[tokio::test]
async fn a_store_without_encryption_refuses_an_encrypted_write_every_time() {
    let (subject, mut write) = (minio().await.subject(), plain("k"));
    let bucket = subject.bucket(Versioning::Enabled).await;
    assert_eq!(subject.store.can_encrypt().await, Ok(Some(false)));
    write.attributes.encryption = Some(Encryption::StoreKey);
    for _ in 0..2 {
        let error = subject.store.put(&bucket, &write, whole("body")).await.unwrap_err();
        assert_eq!((error.kind, error.outcome_unknown), (ErrorKind::EncryptionUnavailable, false));
    }
}

#[tokio::test]
async fn seaweedfs_without_a_kms_is_found_out_and_takes_a_default_encryption() {
    let (subject, mut write) = (filer().await.subject(), plain("k"));
    let (store, bucket) = (&subject.store, subject.bucket(Versioning::Enabled).await);
    write.attributes.encryption = Some(Encryption::Kms { key_id: Some("key".to_owned()) });
    assert_eq!(kind(store.put(&bucket, &write, whole("body")).await), Some(ErrorKind::EncryptionUnavailable));
    assert_eq!(list_all(&**store, &bucket, KeyRange::default()).await, []);

    let rule =
        "<ApplyServerSideEncryptionByDefault><SSEAlgorithm>AES256</SSEAlgorithm></ApplyServerSideEncryptionByDefault>";
    let document =
        format!("<ServerSideEncryptionConfiguration><Rule>{rule}</Rule></ServerSideEncryptionConfiguration>");
    store.put_bucket_config(&bucket.name, BucketConfig::Encryption, &document).await.unwrap();
    assert!(store.bucket_config(&bucket.name, BucketConfig::Encryption).await.unwrap().unwrap().contains("AES256"));
}

#[tokio::test]
async fn a_checksum_and_a_grant_are_seen() {
    let checksum = ("x-amz-checksum-crc32", "26gLsg==");
    for (real, header, expected) in
        [(minio().await, checksum, (true, false)), (seaweedfs().await, ("x-amz-acl", "public-read"), (false, true))]
    {
        let subject = real.subject();
        let bucket = subject.bucket(Versioning::Enabled).await;
        subject.write(&bucket, "plain", "body").await;
        real.send(put(&bucket.name, "k", "body").header(header.0, header.1)).await;
        if expected.1 {
            real.send(put(&bucket.name, "k", "").flag("acl").header(header.0, header.1)).await;
        }
        for (key, expected) in [("plain", (false, false)), ("k", expected)] {
            let version = subject.entries(&bucket, key).await.remove(0);
            let checksum = subject.store.checksum(&bucket, key, &version, None).await.unwrap();
            let acl = subject.store.acl(&bucket, key, &version.id).await.unwrap().unwrap_or_default();
            assert_eq!((checksum.is_some(), !acl.is_empty()), expected, "{key}");
        }
    }
}

#[tokio::test]
async fn the_gateway_lists_when_the_filer_does_not_answer() {
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let filers = Filers { addresses: vec![listener.local_addr().unwrap().to_string()], tls: None };
    let hanging_up = tokio::spawn(async move { while listener.accept().await.is_ok() {} });
    let connection = Connection { filers: Some(filers.clone()), ..as_root("SLUICE_TEST_SEAWEEDFS") };
    let store = S3::connect(connection, Limiter::new(Limits::default())).await.unwrap();
    let subject = seaweedfs().await.subject();
    let bucket = subject.bucket(Versioning::Enabled).await;
    subject.write(&bucket, "k", "v1,v2").await;
    assert_eq!(store.history(&bucket, "k").await.unwrap().entries.len(), 2);
    assert_eq!(kind(store.strict().history(&bucket, "k").await), Some(ErrorKind::Unreachable));
    let mut items =
        filer::change_log(&filers, None).unwrap().follow(&filers.addresses[0], &bucket.name, jiff::Timestamp::now());
    assert_eq!(kind(items.next().await.unwrap()), Some(ErrorKind::Unreachable));
    hanging_up.abort();
}

#[tokio::test]
async fn the_change_log_names_each_change_and_resumes_after_a_position() {
    let (subject, filers) = (filer().await.subject(), filers());
    let (start, tags) = (jiff::Timestamp::now(), Tags::from([("a".to_owned(), "b".to_owned())]));
    let (bucket, other) =
        (subject.bucket(Versioning::Unversioned).await, subject.bucket(Versioning::Unversioned).await);
    subject.write(&other, "foreign", "v").await;
    subject.write(&bucket, "dir/plain", "v1,v22").await;
    subject.store.put_tags(&bucket, "dir/plain", NULL_ID, &tags).await.unwrap();
    subject.write(&bucket, "folder/", "").await;
    let bucket = subject.versioned(&bucket).await;
    let ids = subject.write(&bucket, "dir/é k", "v1,M").await;
    subject.store.put_tags(&bucket, "dir/é k", &ids[0], &tags).await.unwrap();
    subject.remove(&bucket, "dir/é k", &subject.entries(&bucket, "dir/é k").await[0]).await.unwrap();
    let upload = subject.store.create_upload(&bucket, &plain("dir/up")).await.unwrap();
    subject.store.put_part(&bucket, &upload, 1, whole("part")).await.unwrap();
    subject.write(&bucket, "end", "v").await;

    let log = filer::change_log(&filers, None).unwrap();
    let read = async |after| {
        let (mut items, mut changes) = (log.follow(&filers.addresses[0], &bucket.name, after), Vec::new());
        assert!(matches!(next(&mut items).await, LogItem::Opened { signature } if signature != 0));
        loop {
            match next(&mut items).await {
                LogItem::Change { change, .. } if change.key == "end" => return changes,
                LogItem::Change { position, change } if position > after => changes.push((position, change)),
                _ => {}
            }
        }
    };
    let changes = read(start).await;
    use ChangeKind::{Edit, Removal, Upload, Write};
    let (null, versioned) = (
        [Write, Write, Edit].map(|kind| ("dir/plain", kind)),
        [Write, Write, Edit, Removal].map(|kind| ("dir/é k", kind)),
    );
    let expected = [&null[..], &[("folder/", Write)], &versioned, &[("dir/up", Upload)]].concat();
    assert_eq!(changes.iter().map(|(_, change)| (change.key.as_str(), change.kind)).collect::<Vec<_>>(), expected);
    assert_eq!(read(changes[3].0).await, changes[4..]);
}

#[tokio::test]
async fn minio_hints_name_the_keys_that_change() {
    let subject = minio().await.subject();
    let (bucket, key) = (subject.bucket(Versioning::Enabled).await, "dir/a b+%2Fé");
    let mut hints = subject.store.hints(&bucket.name).unwrap();
    // The feed has no replay, so something must be written until it is known to be open.
    let knocking = async {
        loop {
            subject.write(&bucket, "knock", "v").await;
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
    };
    tokio::select! { _ = next(&mut hints) => {}, () = knocking => {} }
    let ids = subject.write(&bucket, key, "v1").await;
    subject.store.put_tags(&bucket, key, &ids[0], &Tags::from([("a".to_owned(), "b".to_owned())])).await.unwrap();
    subject.remove(&bucket, key, &subject.entries(&bucket, key).await[0]).await.unwrap();
    let mut seen = BTreeSet::new();
    while seen.len() < 3 {
        let change = next(&mut hints).await;
        seen.extend((change.key != "knock").then(|| format!("{:?} {}", change.kind, change.key)));
    }
    assert!(seen.into_iter().eq(["Edit", "Removal", "Write"].map(|kind| format!("{kind} {key}"))));
}
