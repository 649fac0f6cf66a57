//! What writes must keep, and what they must refuse.

use futures::{StreamExt, stream};
use jiff::Timestamp;
use md5::Digest;

use super::*;
use crate::core::migration::encoded_word::decode_words;

fn map<M: FromIterator<(String, String)>>(pairs: &[(&str, &str)]) -> M {
    pairs.iter().map(|(name, value)| ((*name).to_owned(), (*value).to_owned())).collect()
}

/// A store with no versions has no tags either.
fn tags(subject: &Subject, pairs: &[(&str, &str)]) -> Tags {
    map(if subject.has_versions() { pairs } else { &[] })
}

/// The attributes as they are read, with the encoded words in which Ceph gives `written`'s metadata undone.
async fn read_back(subject: &Subject, bucket: &Bucket, write: &Write, id: &str) -> Attributes {
    let mut read = subject.attributes(bucket, &write.key, id).await;
    for (name, value) in read.metadata.iter_mut().filter(|_| subject.flavor() == Flavor::Ceph) {
        if write.attributes.metadata.get(name) != Some(value) {
            *value = decode_words(value).unwrap();
        }
    }
    read
}

fn streamed(size: u64, chunks: Vec<Result<Bytes>>) -> Body {
    Body::new(Content::Streamed { size, stream: stream::iter(chunks).boxed() }, None)
}

fn identity(seconds: i64) -> Identity {
    Identity { id: uuid::Uuid::new_v4().to_string(), time: Timestamp::constant(1_700_000_000 + seconds, 123_000_000) }
}

async fn upload(subject: &Subject, bucket: &Bucket, write: &Write, bodies: &[Vec<u8>]) -> Result<Written> {
    let (upload, mut parts) = (subject.store.create_upload(bucket, write).await?, Vec::new());
    for (number, body) in (1..).zip(bodies) {
        parts.push(Part {
            checksum: None,
            number,
            etag: subject.store.put_part(bucket, &upload, number, whole(body.clone())).await?.etag,
        });
    }
    subject.store.complete_upload(bucket, write, &upload, &parts).await
}

pub async fn buckets_keep_their_settings_tags_and_documents(subject: &Subject) {
    let (store, bucket) = (&subject.store, subject.bucket(Versioning::Unversioned).await);
    let name = bucket.name.as_str();
    assert_eq!(bucket, Bucket { name: name.to_owned(), ..Bucket::default() });
    store.create_bucket(name, false).await.unwrap();
    assert!(store.bucket_names().await.unwrap().contains(&bucket.name));
    let locked = subject.locked_bucket().await;
    assert!(locked.object_lock);
    assert!(!store.purges_pending(&bucket).await.unwrap());

    let missing = Bucket { name: "no-such-bucket".to_owned(), ..Bucket::default() };
    assert_eq!(kind(store.bucket(&missing.name).await), Some(ErrorKind::NoSuchBucket));
    for versioning in [Versioning::Unversioned, Versioning::Enabled, Versioning::Suspended] {
        let expecting = |of: &Bucket| Bucket { name: of.name.clone(), versioning, ..Bucket::default() };
        for found in [&bucket, &locked] {
            assert_eq!(store.bucket_expecting(&expecting(found)).await.as_ref(), Ok(found));
        }
        assert_eq!(kind(store.bucket_expecting(&expecting(&missing)).await), Some(ErrorKind::NoSuchBucket));
    }
    assert_eq!(kind(store.bucket_tags(&missing.name).await), Some(ErrorKind::NoSuchBucket));
    assert_eq!(kind(store.list(&missing, &KeyRange::default()).await), Some(ErrorKind::NoSuchBucket));
    assert_eq!(kind(store.history(&missing, "k").await), Some(ErrorKind::NoSuchBucket));

    for tags in [map(&[("sluice.dev/move", "id:source:copying"), ("team", "a b")]), map(&[("x", "")]), map(&[])] {
        store.put_bucket_tags(name, &tags).await.unwrap();
        assert_eq!(store.bucket_tags(name).await.unwrap(), tags);
    }
    for which in [BucketConfig::Lifecycle, BucketConfig::Cors, BucketConfig::Policy] {
        assert_eq!(store.bucket_config(name, which).await.unwrap(), None);
    }
    let statement = r#""Effect":"Allow","Principal":"*","Action":["s3:GetObject"]"#;
    let policy = format!(
        r#"{{"Version":"2012-10-17","Statement":[{{{statement},"Resource":["arn:aws:s3:::{name}/open/*"]}}]}}"#
    );
    store.put_bucket_config(name, BucketConfig::Policy, &policy).await.unwrap();
    assert!(store.bucket_config(name, BucketConfig::Policy).await.unwrap().unwrap().contains("/open/*"));
    let rule = "<AllowedMethod>GET</AllowedMethod><AllowedOrigin>https://example.com</AllowedOrigin>";
    let cors = format!("<CORSConfiguration><CORSRule>{rule}</CORSRule></CORSConfiguration>");
    match store.put_bucket_config(name, BucketConfig::Cors, &cors).await {
        Ok(()) => {
            assert!(store.bucket_config(name, BucketConfig::Cors).await.unwrap().unwrap().contains("example.com"))
        }
        Err(error) => assert_eq!((subject.flavor(), error.kind), (Flavor::MinIO, ErrorKind::NotImplemented)),
    }
    assert_eq!(kind(store.put_bucket_config(name, BucketConfig::Lifecycle, "<x/>").await), Some(ErrorKind::Rejected));
}

/// UTF-8 text as a header's value.
fn as_bytes(text: &str) -> String {
    text.bytes().map(char::from).collect()
}

pub async fn headers_that_are_not_utf8_come_back_exactly(subject: &Subject) {
    let (bucket, mut write) = (subject.bucket(Versioning::Enabled).await, plain("k"));
    write.attributes.headers =
        map(&[("content-type", "text/plain"), ("content-disposition", "inline; filename=caf\u{e9}")]);
    write.attributes.metadata = map(&[("author", "Ren\u{e9}\u{a0}\u{ff}")]);
    let id = subject.store.put(&bucket, &write, whole("body")).await.unwrap().id;
    assert_eq!(read_back(subject, &bucket, &write, &id).await, write.attributes);
    let listed = subject.entries(&bucket, "k").await.remove(0);
    assert!(listed.attributes.is_none_or(|listed| *listed == write.attributes));
}

pub async fn a_key_of_one_space_and_an_object_typed_as_a_folder_are_ordinary(subject: &Subject) {
    for versioning in subject.versionings() {
        let bucket = subject.bucket(versioning).await;
        subject.write(&bucket, "real/", "").await;
        for (key, body) in [(" ", "body"), ("empty", ""), ("typed", "body")] {
            let mut write = plain(key);
            write.attributes.headers = map(&[("content-type", "httpd/unix-directory")]);
            write.expect = Expect::NoVersion;
            let id = subject.store.put(&bucket, &write, whole(body)).await.unwrap().id;
            assert_eq!(subject.shape(&bucket, key).await, body);
            assert_eq!(subject.attributes(&bucket, key, &id).await, write.attributes);
        }
        assert_eq!(subject.store.entry(&bucket, "real", NULL_ID).await, Ok(None));
        let listed = list_all(&*subject.backstage.with_page_size(2), &bucket, KeyRange::default()).await;
        let keys: Vec<_> = listed.iter().map(|history| history.key.clone()).collect();
        assert_eq!(keys, [" ", "empty", "real/", "typed"]);
        for history in subject.store.histories(&bucket, &keys).await.unwrap() {
            subject.remove(&bucket, &history.key, &history.entries[0]).await.unwrap();
        }
        assert_eq!(list_all(&*subject.store, &bucket, KeyRange::default()).await, []);
    }
}

pub async fn versioning_is_suspended_and_a_default_retention_is_carried(subject: &Subject) {
    let store = &subject.store;
    for (from, to) in [(Versioning::Unversioned, Versioning::Unversioned), (Versioning::Enabled, Versioning::Suspended)]
    {
        let bucket = subject.bucket(from).await;
        store.suspend_versioning(&bucket).await.unwrap();
        assert_eq!(store.bucket(&bucket.name).await.unwrap().versioning, to);
        for unset in [BucketConfig::Encryption, BucketConfig::ObjectLock] {
            assert_eq!(store.bucket_config(&bucket.name, unset).await, Ok(None));
        }
    }
    let rule = "<Rule><DefaultRetention><Mode>GOVERNANCE</Mode><Days>3</Days></DefaultRetention></Rule>";
    let mut document = format!(
        "<ObjectLockConfiguration><ObjectLockEnabled>Enabled</ObjectLockEnabled>{rule}</ObjectLockConfiguration>"
    );
    for _ in 0..2 {
        let name = subject.locked_bucket().await.name;
        store.put_bucket_config(&name, BucketConfig::ObjectLock, &document).await.unwrap();
        document = store.bucket_config(&name, BucketConfig::ObjectLock).await.unwrap().unwrap();
        assert!(store.bucket(&name).await.unwrap().default_retention && document.contains("<Days>3</Days>"));
    }
}

pub async fn attributes_and_bytes_come_back_exactly(subject: &Subject) {
    let attributes = Attributes {
        headers: map(&[
            ("content-type", "text/x-odd; charset=utf-8"),
            ("content-encoding", "gzip"),
            ("content-language", "de"),
            ("content-disposition", "attachment; filename=\"a b.txt\""),
            ("cache-control", "max-age=60, public"),
        ]),
        metadata: map(&[
            ("raw", &as_bytes("héllo  日本 <&>")),
            ("spaces", &as_bytes("a\tb\u{a0}c \u{3000}d\u{a0}")),
            ("encoded", "=?UTF-8?B?w6k=?="),
            (if subject.flavor() == Flavor::Ceph { "dot.dot" } else { "under_score.dot" }, "a,b"),
        ]),
        tags: tags(subject, &[("a b", "c+d=e/f"), ("empty", "")]),
        ..Attributes::default()
    };
    for versioning in subject.versionings() {
        let (bucket, body) = (subject.bucket(versioning).await, b"\x1f\x8b is not really gzip");
        let chunks = body.chunks(5).map(|chunk| Ok(Bytes::from(chunk))).collect();
        let write = Write { attributes: attributes.clone(), ..plain("k") };
        let written = subject.store.put(&bucket, &write, streamed(body.len() as u64, chunks)).await.unwrap();
        let listed = list_all(&*subject.store, &bucket, KeyRange::default()).await.remove(0).entries.remove(0);
        assert_eq!((&listed.id, &listed.etag), (&written.id, &hex::encode(md5::Md5::digest(body))));
        assert_eq!(read_back(subject, &bucket, &write, &written.id).await, attributes);
        assert_eq!(
            listed.attributes.as_deref().or((subject.flavor() != Flavor::MinIO).then_some(&attributes)),
            Some(&attributes)
        );
        assert_eq!(subject.bytes(&bucket, "k", &listed, None).await, body);
        assert_eq!(subject.bytes(&bucket, "k", &listed, Some(3..9)).await, body[3..9]);
        for tags in [map(&[("new", "1")]), map(&[])].into_iter().filter(|_| subject.has_versions()) {
            subject.store.put_tags(&bucket, "k", &written.id, &tags).await.unwrap();
            assert_eq!(
                read_back(subject, &bucket, &write, &written.id).await,
                Attributes { tags, ..attributes.clone() }
            );
        }
        if (subject.flavor(), versioning) != (Flavor::Ceph, Versioning::Unversioned) {
            assert_eq!(subject.entries(&bucket, "k").await[0].time, listed.time);
        }

        subject.store.put(&bucket, &plain("k"), streamed(0, vec![])).await.unwrap();
        let stale = kind(subject.store.read(&bucket, "k", &listed, None).await);
        assert_eq!(stale, (versioning == Versioning::Unversioned).then_some(ErrorKind::PreconditionFailed));
        assert_eq!(subject.bytes(&bucket, "k", subject.entries(&bucket, "k").await.last().unwrap(), None).await, b"");
    }
}

pub async fn an_expires_header_is_never_lost_to_a_listing(subject: &Subject) {
    let (bucket, mut write) = (subject.bucket(Versioning::Enabled).await, plain("k"));
    write.attributes.headers = map(&[("expires", "Fri, 01 Jan 2100 00:00:00 GMT"), ("content-type", "text/plain")]);
    let id = subject.store.put(&bucket, &write, whole("body")).await.unwrap().id;
    let mut listed = subject.entries(&bucket, "k").await.remove(0);
    if kind(subject.store.read(&bucket, "k", &listed, None).await) == Some(ErrorKind::PreconditionFailed) {
        listed = subject.entries(&bucket, "k").await.remove(0);
    }
    assert_eq!(subject.bytes(&bucket, "k", &listed, None).await, b"body");
    assert!(listed.attributes.is_none_or(|attributes| *attributes == write.attributes));
    assert_eq!(subject.attributes(&bucket, "k", &id).await, write.attributes);
}

pub async fn parts_keep_their_sizes_and_etag(subject: &Subject) {
    let bodies = [vec![1; 5 << 20], vec![2; (5 << 20) + 1], vec![3; 2 << 20]];
    for (versioning, bodies) in [
        (Versioning::Enabled, &bodies[..]),
        (Versioning::Unversioned, &bodies[1..]),
        (Versioning::Unversioned, &bodies[2..]),
    ] {
        let (bucket, mut write) = (subject.bucket(versioning).await, plain("big"));
        write.attributes.headers = map(&[("content-type", "image/png")]);
        (write.attributes.metadata, write.attributes.tags) =
            (map(&[("m", &as_bytes("é\t1"))]), tags(subject, &[("t", "1")]));
        let written = upload(subject, &bucket, &write, bodies).await.unwrap();
        let digests: Vec<u8> = bodies.iter().flat_map(md5::Md5::digest).collect();
        assert_eq!(written.etag, format!("{}-{}", hex::encode(md5::Md5::digest(digests)), bodies.len()));
        let listed = list_all(&*subject.store, &bucket, KeyRange::default()).await.remove(0).entries.remove(0);
        assert_eq!((&listed.id, &listed.etag), (&written.id, &written.etag));
        let sizes = bodies.iter().map(|body| body.len() as u64).collect();
        let told = subject.store.part_sizes(&bucket, "big", &listed).await.unwrap();
        assert!(told == Some(sizes) || (told.is_none() && subject.flavor() == Flavor::Ceph), "{told:?}");
        assert!(subject.bytes(&bucket, "big", &listed, None).await == bodies.concat());
        assert_eq!(read_back(subject, &bucket, &write, &written.id).await, write.attributes);
        assert_eq!(subject.store.uploads(&bucket, None, None).await.unwrap().uploads, []);
    }
}

pub async fn a_bad_or_broken_body_stores_nothing(subject: &Subject) {
    let bucket = subject.bucket(Versioning::Enabled).await;
    let (chunk, broken) =
        (|| Ok(Bytes::from(vec![7; 1000])), || Err(StoreError::new(ErrorKind::Archived, "the source failed")));
    for (body, expected) in [
        (Body { md5: Some([0; 16]), ..whole("body") }, Some(ErrorKind::BadDigest)),
        (streamed(2000, vec![chunk(), broken()]), Some(ErrorKind::Archived)),
        (streamed(2000, vec![chunk(), chunk(), broken()]), Some(ErrorKind::Archived)),
        (streamed(0, vec![broken()]), Some(ErrorKind::Archived)),
        (streamed(2000, vec![chunk()]), None),
        (streamed(1000, vec![chunk(), chunk()]), None),
    ] {
        let error = subject.store.put(&bucket, &plain("k"), body).await.unwrap_err();
        assert!(!error.outcome_unknown && expected.is_none_or(|kind| kind == error.kind), "{error:?}");
    }
    subject.write(&bucket, "k", "good").await;
    assert_eq!(subject.shape(&bucket, "k").await, "good");
}

pub async fn a_write_is_refused_when_the_key_is_not_as_expected(subject: &Subject) {
    for versioning in subject.versionings() {
        let (checks_puts, checks_uploads) = match subject.flavor() {
            Flavor::Generic | Flavor::Garage => (false, false),
            Flavor::Ceph => (versioning == Versioning::Unversioned, false),
            Flavor::MinIO | Flavor::SeaweedFS | Flavor::Aws => (true, true),
        };
        let refused = checks_puts.then_some(ErrorKind::PreconditionFailed);
        let bucket = subject.bucket(versioning).await;
        let put = async |expect, body| subject.store.put(&bucket, &Write { expect, ..plain("k") }, whole(body)).await;
        let first = put(Expect::NoVersion, "v1").await.unwrap();
        put(Expect::Etag(first.etag.clone()), "v2").await.unwrap();
        assert_eq!(kind(put(Expect::Etag(first.etag), "v3").await), refused);
        assert_eq!(kind(put(Expect::NoVersion, "v3").await), refused);
        assert_eq!(
            kind(upload(subject, &bucket, &Write { expect: Expect::NoVersion, ..plain("k") }, &[vec![1]]).await),
            refused.filter(|_| checks_uploads)
        );
        subject.backstage.client_delete(&bucket.name, "k").await;
        put(Expect::NoVersion, "v4").await.unwrap();
    }
}

pub async fn a_copy_keeps_its_identity_where_the_store_can(subject: &Subject) {
    let (store, bucket) = (&subject.store, subject.bucket(Versioning::Enabled).await);
    let identities =
        [identity(0), Identity { id: NULL_ID.to_owned(), ..identity(1) }, identity(2), identity(3), identity(4)];
    let write = |index: usize| Write { identity: Some(identities[index].clone()), ..plain("k") };
    store.put_marker(&bucket, "k", Some(&identities[0])).await.unwrap();
    store.put(&bucket, &write(1), whole("v1")).await.unwrap();
    store.put(&bucket, &write(2), whole("v2")).await.unwrap();
    upload(subject, &bucket, &write(3), &[b"v3".to_vec()]).await.unwrap();
    store.put_marker(&bucket, "k", Some(&identities[4])).await.unwrap();
    if store.capabilities().keeps_identity {
        store.put_marker(&bucket, "k", Some(&identities[4])).await.unwrap();
        let refused = Some(ErrorKind::PreconditionFailed);
        assert_eq!(kind(store.put_marker(&bucket, "k", Some(&identities[2])).await), refused);
        for index in [1, 2] {
            assert_eq!(kind(store.put(&bucket, &write(index), whole("other")).await), refused);
        }
        assert_eq!(kind(upload(subject, &bucket, &write(3), &[b"other".to_vec()]).await), refused);
        let undashed = Write { identity: Some(Identity { id: "ab".repeat(16), ..identity(5) }), ..plain("k") };
        assert_eq!(kind(store.put(&bucket, &undashed, whole("other")).await), Some(ErrorKind::Rejected));
        let kept =
            subject.entries(&bucket, "k").await.into_iter().map(|entry| Identity { id: entry.id, time: entry.time });
        assert_eq!(kept.collect::<Vec<_>>(), identities);

        let unversioned = subject.bucket(Versioning::Unversioned).await;
        assert_eq!(store.put(&unversioned, &write(1), whole("v1")).await.unwrap().id, NULL_ID);
        assert_eq!(subject.entries(&unversioned, "k").await[0].time, identities[1].time);
    }
    assert_eq!(subject.shape(&bucket, "k").await, "M,v1,v2,v3,M");
}

pub async fn a_marker_never_deletes_anything(subject: &Subject) {
    let bucket = subject.bucket(Versioning::Unversioned).await;
    subject.write(&bucket, "k", "n").await;
    assert_eq!(kind(subject.store.put_marker(&bucket, "k", None).await), Some(ErrorKind::Rejected));
    let bucket = subject.versioned(&bucket).await;
    let null = Identity { id: NULL_ID.to_owned(), ..identity(0) };
    let written = subject.store.put_marker(&bucket, "k", Some(&null)).await;
    subject.backstage.suspend_versioning(&bucket.name).await;
    let bucket = subject.store.bucket(&bucket.name).await.unwrap();
    assert_eq!(kind(subject.store.put_marker(&bucket, "k", None).await), Some(ErrorKind::Rejected));
    assert_eq!(subject.shape(&bucket, "k").await, if written.is_ok() { "n,M" } else { "n" });
}

pub async fn retention_is_kept_rounded_up_and_never_defaulted(subject: &Subject) {
    let (store, bucket) = (&subject.store, subject.locked_bucket().await);
    subject.backstage.retain_for_a_day_by_default(&bucket.name).await;
    let bucket = store.bucket(&bucket.name).await.unwrap();
    assert!(bucket.default_retention);
    let now = store.now(&bucket.name).await.unwrap();
    let until = |seconds| Timestamp::new(now.as_second() + seconds, 123_456_789).unwrap();
    for (seconds, legal_hold, multipart) in [
        (None, false, false),
        (None, true, false),
        (None, false, true),
        (Some(-60), false, false),
        (Some(600), false, false),
        (Some(600), true, true),
    ] {
        let retention = seconds.map(|seconds| Retention { mode: RetentionMode::Compliance, until: until(seconds) });
        let write = Write { attributes: Attributes { retention, legal_hold, ..Attributes::default() }, ..plain("k") };
        let written = match multipart {
            true => upload(subject, &bucket, &write, &[vec![1]]).await,
            false => store.put(&bucket, &write, whole("body")).await,
        };
        let kept = subject.attributes(&bucket, "k", &written.unwrap().id).await;
        assert_eq!(kept.legal_hold, legal_hold);
        match retention.filter(|retention| retention.until > now).zip(kept.retention) {
            // Ceph 16 gives an upload the bucket's default, and no edit can take that off.
            _ if multipart
                && subject.flavor() == Flavor::Ceph
                && kept.retention.is_some_and(|it| it.until > until(601)) => {}
            Some((asked, kept)) => assert!(kept.mode == asked.mode && (asked.until..until(601)).contains(&kept.until)),
            None => assert_eq!((kept.retention, seconds > Some(0)), (None, false)),
        }
        let listed = subject.entries(&bucket, "k").await.pop().unwrap();
        assert!(listed.attributes.is_none_or(|listed| *listed == kept));
    }
}

pub async fn keys_that_the_store_would_rename_are_objected_to(subject: &Subject) {
    let bucket = subject.bucket(Versioning::Enabled).await;
    let long = [
        "x".repeat(246),
        "x".repeat(255),
        "x".repeat(256),
        format!("{}abcd", "123456789/".repeat(102)),
        "x/".repeat(512) + "x",
    ];
    let odd =
        ["a/b", "a\\b", "a//b", "/a/b", "q/../a/b", "./a/b", "folder/", ".uploads/y", "ctl\u{1}", "tab\t", "\u{FFFD}"];
    let mut accepted = Vec::new();
    for key in odd.into_iter().chain(long.iter().map(String::as_str)) {
        if subject.store.objection(&bucket, &plain(key), 4).is_none() {
            subject.write(&bucket, key, "body").await;
            accepted.push(key);
        }
    }
    accepted.sort();
    assert!(accepted.len() >= 4);
    let listed = list_all(&*subject.store, &bucket, KeyRange::default()).await;
    assert_eq!(listed.iter().map(|history| &history.key).collect::<Vec<_>>(), accepted);
    for history in listed {
        assert_eq!(subject.shape(&bucket, &history.key).await, "body");
    }
}

pub async fn a_halted_store_sends_nothing(subject: &Subject) {
    let (bucket, cancel) = (subject.bucket(Versioning::Enabled).await, Cancellation::default());
    let store = subject.store.until(cancel.clone());
    store.put(&bucket, &plain("k"), whole("v1")).await.unwrap();
    let entry = subject.entries(&bucket, "k").await.remove(0);
    cancel.cancel();
    let cancelled = StoreError::from(crate::cancel::Cancelled);
    assert_eq!(store.put(&bucket, &plain("k"), whole("v2")).await, Err(cancelled.clone()));
    assert_eq!(store.history(&bucket, "k").await, Err(cancelled.clone()));
    assert_eq!(store.remove(&bucket, &[removal("k", &entry)], Replica::Follows).await, [Err(cancelled)]);
    assert_eq!(subject.shape(&bucket, "k").await, "v1");
}

pub async fn a_bundle_keeps_all_that_single_writes_keep(subject: &Subject) {
    let (store, bundled, single) =
        (&subject.store, subject.bucket(Versioning::Enabled).await, subject.bucket(Versioning::Enabled).await);
    let rich = Attributes {
        headers: map(&[
            ("content-type", "text/x-odd; charset=utf-8"),
            ("content-encoding", "gzip"),
            ("content-language", "de"),
            ("content-disposition", "attachment; filename=\"a b.txt\""),
            ("cache-control", "max-age=60, public"),
            ("expires", "Wed, 21 Oct 2099 07:28:00 GMT"),
        ]),
        metadata: map(&[
            ("raw", &as_bytes("héllo \t日本\u{a0}<&>")),
            ("under_score.dot", "a,b=c"),
            ("path", "../other"),
        ]),
        tags: map(&[("a b", "c+d=e/f"), ("empty", "")]),
        ..Attributes::default()
    };
    let long = format!("{}end", format!("{}/", "é".repeat(50)).repeat(10));
    let keys = ["plain", " ", "a b+c%20=?#", " padded ", "back\\slash", "日本/語", "a..b/..c", &long];
    let sizes = [0, 1, 511, 512, 513, 4096, MAX_BUNDLED_BYTES as usize];
    let versions: Vec<_> = (keys.into_iter().zip(sizes).enumerate())
        .map(|(at, (key, size))| {
            let attributes = if at % 2 == 1 { rich.clone() } else { Attributes::default() };
            let write = Write { attributes, identity: Some(identity(at as i64)), ..plain(key) };
            (write, (0..size).map(|byte| (byte * byte / 7) as u8).collect::<Bytes>())
        })
        .collect();
    if subject.flavor() != Flavor::MinIO {
        assert_eq!(kind(store.put_bundle(&bundled, &versions).await), Some(ErrorKind::Rejected));
        return assert_eq!(list_all(&**store, &bundled, KeyRange::default()).await, []);
    }
    // A repeat changes nothing.
    for _ in 0..2 {
        store.put_bundle(&bundled, &versions).await.unwrap();
    }
    for (write, body) in &versions {
        let id = store.put(&single, write, whole(body.clone())).await.unwrap().id;
        let found = store.entry(&bundled, &write.key, &id).await.unwrap();
        assert_eq!(found, store.entry(&single, &write.key, &id).await.unwrap());
        assert_eq!(subject.bytes(&bundled, &write.key, &found.unwrap(), None).await, *body);
    }
    let listed = list_all(&**store, &bundled, KeyRange::default()).await;
    assert_eq!(listed, list_all(&**store, &single, KeyRange::default()).await);

    let (write, locked, unversioned) =
        (&versions[0].0, subject.locked_bucket().await, subject.bucket(Versioning::Unversioned).await);
    let encrypted = Attributes { encryption: Some(Encryption::StoreKey), ..Attributes::default() };
    for (bucket, write) in [
        (&locked, write.clone()),
        (&unversioned, write.clone()),
        (&bundled, Write { key: "folder/".into(), ..write.clone() }),
        (&bundled, Write { key: "a/../b".into(), ..write.clone() }),
        (&bundled, Write { attributes: encrypted, ..write.clone() }),
        (&bundled, Write { identity: Some(Identity { id: NULL_ID.into(), ..identity(0) }), ..write.clone() }),
    ] {
        assert_eq!(kind(store.put_bundle(bucket, &[(write, Bytes::new())]).await), Some(ErrorKind::Rejected));
    }
}

pub async fn what_the_store_would_ignore_is_refused(subject: &Subject) {
    let (store, bucket) = (&subject.store, subject.bucket(Versioning::Unversioned).await);
    let with = |attributes| Write { attributes, ..plain("k") };
    assert_eq!(subject.write(&bucket, "k", "v1").await, [NULL_ID]);

    let encrypted = with(Attributes { encryption: Some(Encryption::StoreKey), ..Attributes::default() });
    assert_eq!(kind(store.put(&bucket, &encrypted, whole("secret")).await), Some(ErrorKind::EncryptionUnavailable));
    assert_eq!(kind(store.create_upload(&bucket, &encrypted).await), Some(ErrorKind::EncryptionUnavailable));
    let tagged = with(Attributes { tags: map(&[("a", "b")]), ..Attributes::default() });
    assert!(store.objection(&bucket, &tagged, 1).is_some());
    assert_eq!(kind(store.put_marker(&bucket, "k", None).await), Some(ErrorKind::Rejected));
    let other = Entry { id: "another".to_owned(), ..Entry::default() };
    assert_eq!(store.entry(&bucket, "k", &other.id).await, Ok(None));
    assert_eq!(kind(subject.remove(&bucket, "k", &other).await), Some(ErrorKind::Rejected));
    assert_eq!(subject.shape(&bucket, "k").await, "v1");

    store.create_bucket(&format!("{}-lock", bucket.name), true).await.unwrap();
    assert!(!store.bucket(&format!("{}-lock", bucket.name)).await.unwrap().object_lock);
    assert_eq!(kind(store.enable_versioning(&bucket).await), Some(ErrorKind::NotImplemented));
    assert_eq!(kind(store.put_bucket_tags(&bucket.name, &map(&[("a", "b")])).await), Some(ErrorKind::NotImplemented));
    for unset in [BucketConfig::Lifecycle, BucketConfig::Cors, BucketConfig::Policy, BucketConfig::Encryption] {
        assert_eq!(store.bucket_config(&bucket.name, unset).await, Ok(None));
    }
}

pub async fn every_bucket_holds_a_claim_that_no_listing_shows(subject: &Subject) {
    let (store, bucket) = (&subject.store, subject.bucket(Versioning::Unversioned).await);
    let long = "Ab+/=:".repeat(40);
    let claimed: Tags = map(&[("sluice.dev/move", "a1:source:copying")]);
    let cut_over = map(&[("sluice.dev/move", "a1:source:cutover"), ("sluice.dev/verified", &long)]);
    for tags in [map(&[]), claimed.clone(), cut_over, claimed, map(&[])] {
        store.put_bucket_tags(&bucket.name, &tags).await.unwrap();
        assert_eq!(store.existing_bucket_tags(&bucket.name).await.as_ref(), Ok(&tags));
        assert_eq!(store.bucket_tags(&bucket.name).await, Ok(tags));
        assert_eq!(store.uploads(&bucket, None, None).await.unwrap().uploads, []);
        assert_eq!(list_all(&**store, &bucket, KeyRange::default()).await, []);
    }
}
