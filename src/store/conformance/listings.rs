//! What `list`, `history`, `histories` and `uploads` must give.

use std::collections::BTreeMap;

use futures::{StreamExt, stream};
use md5::Digest;

use super::*;
use crate::store::Page;

/// Names whose byte order differs from a walk of directories, and text that URLs and XML must escape.
#[rustfmt::skip]
const TRICKY: [&str; 40] = [
    "a b", "a b/c", "a!/x", "a-b", "a-b.c/d", "a-c/d/e", "a-c/d-e", "a.b", "a/", "a/1", "a/2", "a/3", "a/4", "a0",
    "b", "b-1", "b-1-1", "b-2", "b-3", "b.jpg", "b.jpg.bak", "b.version", "b.zip", "ba",
    "d/e/f/1", "d/e/f/2", "d/e/f.1", "d/e-1", "d/e.f/g", "d.txt",
    "k[minio_cache:v2,return:]", "line\nbreak\r", "plus+ %2F%", "q?x=1&y#z", "quote'\"<b>&amp;", "space ", "z..z", "é", "日本/語", "😀",
];

fn ids(histories: &[History]) -> Vec<(String, Vec<String>)> {
    let of = |history: &History| history.entries.iter().map(|entry| entry.id.clone()).collect();
    histories
        .iter()
        .inspect(|history| assert_eq!(history.doubt, None))
        .map(|history| (history.key.clone(), of(history)))
        .collect()
}

async fn fill(
    subject: &Subject,
    bucket: &Bucket,
    keys: &[&str],
    shape: fn(usize) -> &'static str,
) -> BTreeMap<String, Vec<String>> {
    let mut written = BTreeMap::new();
    // SeaweedFS can forget a folder object that is written together with the first key below it.
    for folder in keys.iter().filter(|key| key.ends_with('/')) {
        written.insert((*folder).to_owned(), subject.write(bucket, folder, "").await);
    }
    let others = keys.iter().enumerate().filter(|(_, key)| !key.ends_with('/'));
    let writes =
        others.map(|(index, key)| async move { ((*key).to_owned(), subject.write(bucket, key, shape(index)).await) });
    written.extend(stream::iter(writes).buffered(8).collect::<Vec<_>>().await);
    written
}

pub async fn histories_keep_their_order_within_one_second(subject: &Subject) {
    let bucket = subject.bucket(Versioning::Enabled).await;
    for (key, shape) in [("a", "v1,M,v2,M,v3"), ("b", "M"), ("c", "v1,M,M"), ("d", "v1,M")] {
        let written = subject.write(&bucket, key, shape).await;
        let kept = if subject.store.capabilities().repeats_markers { shape } else { &shape.replace("M,M", "M") };
        assert_eq!(subject.shape(&bucket, key).await, kept);
        for (id, listed) in written.iter().zip(subject.entries(&bucket, key).await) {
            let asked = subject.store.entry(&bucket, key, id).await.unwrap().unwrap();
            assert_eq!(
                (&asked.id, asked.kind, asked.size, &asked.etag),
                (&listed.id, listed.kind, listed.size, &listed.etag)
            );
            // On Ceph a time that happens to have no milliseconds is taken for a whole second.
            if subject.flavor() != Flavor::Ceph || listed.time.subsec_nanosecond() > 0 {
                assert_eq!(listed.whole_seconds, !matches!(subject.flavor(), Flavor::MinIO | Flavor::Ceph));
            }
        }
    }
    let foreign = &subject.entries(&bucket, "a").await[0].id;
    assert_eq!(subject.store.entry(&bucket, "b", foreign).await.unwrap(), None);
    assert_eq!(subject.store.entry(&bucket, "a", "not-an-id").await.unwrap(), None);
    assert_eq!(subject.entries(&bucket, "absent/key").await, []);
}

pub async fn tricky_keys_are_listed_whole_and_in_byte_order_at_any_page_size(subject: &Subject) {
    let bucket = subject.bucket(Versioning::Unversioned).await;
    // On MinIO `a b` would hide `a b/c`, and on SeaweedFS a file cannot also be a directory.
    let keys: Vec<_> = TRICKY.into_iter().filter(|key| *key != "a b").collect();
    let early: Vec<_> = keys.iter().copied().step_by(2).collect();
    let mut expected = fill(subject, &bucket, &early, |_| "old").await;
    let check = async |bucket: &Bucket, expected: &BTreeMap<String, Vec<String>>| {
        for size in [1, 2, 3, 5, 1000] {
            let listed = list_all(&*subject.backstage.with_page_size(size), bucket, KeyRange::default()).await;
            let listed = ids(&listed);
            assert_eq!(
                Vec::from_iter(listed.iter().map(|(key, _)| key)),
                Vec::from_iter(expected.keys()),
                "pages of {size}"
            );
            listed.iter().for_each(|(key, ids)| assert_eq!(*ids, expected[key], "{key:?} in pages of {size}"));
        }
    };
    check(&bucket, &expected).await;
    if !subject.has_versions() {
        return;
    }
    let bucket = subject.versioned(&bucket).await;
    let late: Vec<_> = keys.iter().copied().filter(|key| !key.ends_with('/') && *key != "a/2").collect();
    for (key, written) in fill(subject, &bucket, &late, |index| ["v1", "v1,v2,v3,v4", "v1,M"][index % 3]).await {
        expected.entry(key).or_default().extend(written);
    }
    check(&bucket, &expected).await;
    let paged = subject.backstage.with_page_size(2);
    for (key, written) in &expected {
        assert_eq!(ids(&[paged.history(&bucket, key).await.unwrap()]), [(key.clone(), written.clone())]);
    }
}

pub async fn ranges_have_exact_bounds(subject: &Subject) {
    let bucket = subject.bucket(Versioning::Enabled).await;
    let keys = &TRICKY[2..30];
    fill(subject, &bucket, keys, |_| "v1").await;
    for (prefix, after, through) in [
        ("", None, None),
        ("", Some("a!/x"), Some("a-a")),
        ("a", None, None),
        ("a-", None, None),
        ("a/", None, None),
        ("a/", Some("a"), Some("a/2")),
        ("b.", None, None),
        ("b", Some("b"), Some("b.jpg")),
        ("d/e", Some("d/e-0"), None),
        ("", Some("a-c/d"), Some("b-")),
        ("a", Some("c"), None),
        ("a//", None, None),
        ("/a", None, None),
        ("A", None, None),
    ] {
        let inside =
            |key: &&str| key.starts_with(prefix) && Some(*key) > after && through.is_none_or(|last| *key <= last);
        let mut expected: Vec<_> = keys.iter().copied().filter(inside).collect();
        expected.sort();
        let range = KeyRange { prefix: prefix.into(), after: after.map(Into::into), through: through.map(Into::into) };
        for size in [2, 1000] {
            let listed = list_all(&*subject.backstage.with_page_size(size), &bucket, range.clone()).await;
            assert_eq!(listed.iter().map(|history| &history.key).collect::<Vec<_>>(), expected, "{range:?} by {size}");
        }
        let Page { histories, next } = subject.store.list_sparse(&bucket, &range).await.unwrap();
        expected.retain(|key| next.as_deref().is_none_or(|next| *key <= next));
        assert_eq!(histories.iter().map(|history| &history.key).collect::<Vec<_>>(), expected, "{range:?} as sparse");
    }
}

pub async fn a_batch_of_histories_equals_each_alone(subject: &Subject) {
    let bucket = subject.bucket(Versioning::Enabled).await;
    let shape: fn(usize) -> _ = if subject.has_versions() { |index| ["v1", "v1,M"][index % 2] } else { |_| "v1" };
    let written = fill(subject, &bucket, &TRICKY[2..], shape).await;
    let mut all: Vec<String> =
        written.keys().cloned().chain(["", "a-absent", "b//c", "c\\d", "zz"].map(Into::into)).collect();
    all.sort();
    for (step, size) in [(1, 1000), (1, 7), (5, 3), (20, 1000)] {
        let keys: Vec<_> = all.iter().step_by(step).cloned().collect();
        let expected: Vec<_> =
            keys.iter().map(|key| (key.clone(), written.get(key).cloned().unwrap_or_default())).collect();
        assert_eq!(ids(&subject.backstage.with_page_size(size).histories(&bucket, &keys).await.unwrap()), expected);
    }
}

pub async fn null_versions_have_their_true_place_and_etag(subject: &Subject) {
    let bucket = subject.bucket(Versioning::Unversioned).await;
    let bodies = [vec![], vec![1; 9 << 20], vec![2], vec![], vec![3; 70_000], vec![4]];
    for (index, body) in bodies.iter().enumerate() {
        subject.store.put(&bucket, &plain(&format!("k{index}")), whole(body.clone())).await.unwrap();
    }
    let etags: Vec<_> = bodies.iter().map(|body| hex::encode(md5::Md5::digest(body))).collect();
    let listed = list_all(&*subject.store, &bucket, KeyRange::default()).await;
    assert_eq!(listed.iter().map(|history| history.entries[0].etag.clone()).collect::<Vec<_>>(), etags);
    for history in &listed {
        assert_eq!(subject.entries(&bucket, &history.key).await, history.entries);
    }

    subject.write(&bucket, "old", "n").await;
    let bucket = subject.versioned(&bucket).await;
    subject.write(&bucket, "old", "v1,M").await;
    subject.write(&bucket, "k1", "v1").await;
    subject.write(&bucket, "new", "v1").await;
    assert_eq!(subject.entries(&bucket, "k1").await[0].etag, etags[1]);
    subject.next_second(&bucket).await;
    subject.backstage.suspend_versioning(&bucket.name).await;
    let bucket = subject.store.bucket(&bucket.name).await.unwrap();
    assert_eq!(subject.write(&bucket, "new", "n").await, [NULL_ID]);
    assert_eq!(
        (subject.shape(&bucket, "old").await, subject.shape(&bucket, "new").await),
        ("n,v1,M".into(), "v1,n".into())
    );
    let bucket = subject.versioned(&bucket).await;
    subject.write(&bucket, "new", "v2").await;
    assert_eq!(subject.shape(&bucket, "new").await, "v1,n,v2");
}

pub async fn a_bare_listing_lacks_only_attributes(subject: &Subject) {
    let bucket = subject.bucket(Versioning::Enabled).await;
    subject.write(&bucket, "a", "v1,M,v2").await;
    subject.write(&bucket, "b/c", "v1,M").await;
    let mut listings = Vec::new();
    for bare in [false, true] {
        let mut histories = list_all(subject.store.bare_if(bare).as_ref(), &bucket, KeyRange::default()).await;
        histories.iter_mut().flat_map(|history| &mut history.entries).for_each(|entry| entry.attributes = None);
        listings.push(histories);
    }
    assert_eq!((listings[0].len(), &listings[0]), (2, &listings[1]));
}

pub async fn a_hidden_key_is_found_by_name(subject: &Subject) {
    let bucket = subject.bucket(Versioning::Enabled).await;
    for key in ["a", "a/b", "x.versions/y"] {
        subject.backstage.client_put(&bucket.name, key, "body").await;
    }
    let listed = list_all(&*subject.store, &bucket, KeyRange::default()).await;
    for (key, hidden_by) in [("a/b", Flavor::MinIO), ("x.versions/y", Flavor::SeaweedFS)] {
        let (history, hidden) = (subject.store.history(&bucket, key).await.unwrap(), subject.flavor() == hidden_by);
        let hidden = hidden && (hidden_by == Flavor::MinIO || !subject.store.capabilities().lists_every_key);
        assert_eq!(subject.bytes(&bucket, key, &history.entries[0], None).await, b"body");
        let in_listing = listed.iter().any(|history| history.key == key);

        assert_eq!(in_listing, !hidden);
        assert_eq!(history.doubt, (!in_listing).then_some(Doubt::Unlisted));
    }
    subject.remove(&bucket, "a", &subject.entries(&bucket, "a").await[0]).await.unwrap();
    assert_eq!(subject.shape(&bucket, "a/b").await, "body");
}

pub async fn keys_that_hide_others_are_named(subject: &Subject) {
    let bucket = subject.bucket(Versioning::Enabled).await;
    let parents = ["da[*]", "data", "deep", "p/t.parquet"];
    for key in parents.into_iter().chain(["dawn", "date", "p/u.parquet"]) {
        subject.write(&bucket, key, "v1,M").await;
    }
    subject.store.put(&bucket, &plain("dart"), whole(vec![0; 300_000])).await.unwrap();
    for key in ["da[*]/x", "data/part-1", "deep/2024/01/x", "p/t.parquet/part-1", "dava/in-a-real-folder"] {
        subject.write(&bucket, key, "v1").await;
    }
    let listed = list_all(&*subject.store, &bucket, KeyRange::default()).await;
    let keys: Vec<_> = listed.into_iter().map(|history| history.key).collect();
    let expected = if subject.flavor() == Flavor::MinIO { &parents[..] } else { &[] };
    assert_eq!(subject.store.hiding_keys(&bucket, &keys).await.unwrap().unwrap(), expected);
}

pub async fn reserved_folders_are_listed_where_every_key_is(subject: &Subject) {
    let mut keys = vec![
        ".uploads-2024/scan.pdf",
        ".uploads/y",
        "app-1",
        "app.versions-1",
        "app.versions/1.0/app.jar",
        "app.versions/b.versions/c",
        "app.versions/v_1",
        "app.versions/z",
        "app.w",
        "site/.uploads/photo.jpg",
    ];
    let all = subject.store.capabilities().lists_every_key;
    let objection = subject.store.objection(&Bucket::default(), &plain("app.versions/z"), 1);
    assert_eq!(objection.is_none(), all);
    if !all {
        return;
    }
    keys.extend(["app", "e.versions/"]);
    keys.sort();
    for versioning in subject.versionings() {
        let bucket = subject.bucket(versioning).await;
        let shape = |key: &str| match key.ends_with('/') {
            true => "",
            false if versioning == Versioning::Enabled => "v1,v2",
            false => "v1",
        };
        for key in &keys {
            subject.write(&bucket, key, shape(key)).await;
        }
        let upload = subject.store.create_upload(&bucket, &plain("unfinished")).await.unwrap();
        subject.store.put_part(&bucket, &upload, 1, whole("part")).await.unwrap();
        for (size, prefix) in [(1, ""), (2, ""), (3, ""), (1000, ""), (2, "app.v"), (1000, "app.versions/")] {
            let range = KeyRange { prefix: prefix.to_owned(), ..KeyRange::default() };
            let listed = list_all(&*subject.backstage.with_page_size(size), &bucket, range).await;
            let expected: Vec<_> = keys.iter().filter(|key| key.starts_with(prefix)).collect();
            assert_eq!(listed.iter().map(|history| &history.key).collect::<Vec<_>>(), expected, "{size} {prefix}");
        }
        // Nested keys outlive the key whose versions lie beside them.
        for key in &keys {
            assert_eq!(subject.shape(&bucket, key).await, shape(key), "{key}");
            for entry in subject.entries(&bucket, key).await {
                subject.remove(&bucket, key, &entry).await.unwrap();
            }
        }
        assert_eq!(list_all(&*subject.store, &bucket, KeyRange::default()).await, []);
    }
}

pub async fn deleting_while_paging_skips_nothing(subject: &Subject) {
    let bucket = subject.bucket(Versioning::Enabled).await;
    let mut expected = fill(subject, &bucket, &TRICKY[2..24], |_| "v1,v2").await;
    expected.insert("b-15".to_owned(), subject.write(&bucket, "b-15", &["v"; 25].join(",")).await);
    let (store, mut range, mut seen) = (subject.backstage.with_page_size(10), KeyRange::default(), Vec::new());
    loop {
        let page = store.list(&bucket, &range).await.unwrap();
        let removals: Vec<_> = (page.histories.iter())
            .flat_map(|history| history.entries.iter().map(|entry| removal(&history.key, entry)))
            .collect();
        assert_eq!(store.remove(&bucket, &removals, Replica::Follows).await, vec![Ok(()); removals.len()]);
        seen.extend(page.histories);
        range.after = page.next;
        if range.after.is_none() {
            break;
        }
    }
    assert_eq!(ids(&seen), Vec::from_iter(expected));
    assert_eq!(list_all(&*store, &bucket, KeyRange::default()).await, []);
}

pub async fn the_last_entry_is_what_clients_read_after_the_current_one_is_removed(subject: &Subject) {
    let bucket = subject.bucket(Versioning::Enabled).await;
    subject.write(&bucket, "k", "v1,M,v2").await;
    subject.remove(&bucket, "k", &subject.entries(&bucket, "k").await[2]).await.unwrap();
    let expected = if subject.flavor() == Flavor::SeaweedFS { "M,v1" } else { "v1,M" };
    assert_eq!(subject.shape(&bucket, "k").await, expected);
}

pub async fn uploads_are_those_of_one_bucket(subject: &Subject) {
    let (ours, theirs) = (subject.bucket(Versioning::Enabled).await, subject.bucket(Versioning::Unversioned).await);
    let (store, before) = (subject.backstage.with_page_size(2), subject.store.now(&ours.name).await.unwrap());
    let mut begun = BTreeMap::new();
    for key in ["a", "a", "ab", "dir/+ é&", "z"] {
        let upload = store.create_upload(&ours, &plain(key)).await.unwrap();
        begun.insert(upload.id.clone(), upload);
    }
    let first = begun.values().next().unwrap().clone();
    store.put_part(&ours, &first, 1, whole("part")).await.unwrap();
    let foreign = [
        store.create_upload(&theirs, &plain("a")).await.unwrap(),
        store.create_upload(&theirs, &plain("b")).await.unwrap(),
    ];
    let list = async |bucket, key| {
        let mut page = store.uploads(bucket, key, None).await.unwrap();
        while let Some(next) = page.next.take() {
            let more = store.uploads(bucket, key, Some(&next)).await.unwrap();
            page = UploadPage { uploads: [page.uploads, more.uploads].concat(), ..more };
        }
        page.uploads
    };
    let listed = list(&ours, None).await;
    assert_eq!((listed.len(), list(&ours, Some("a")).await.len()), (begun.len(), 2));
    for upload in listed {
        assert_eq!(begun[&upload.id].key, upload.key);
        assert!(upload.initiated.unwrap().as_second() >= before.as_second());
        store.abort_upload(&ours, &upload).await.unwrap();
    }
    store.abort_upload(&ours, &first).await.unwrap();
    assert_eq!((list(&ours, None).await.len(), list(&theirs, None).await.len()), (0, foreign.len()));
}

pub async fn a_folder_is_listed_to_its_end_beside_many_lookalikes(subject: &Subject) {
    let bucket = subject.bucket(Versioning::Unversioned).await;
    let many = |start: &'static str| (0..30).map(move |number| format!("{start}{number:02}"));
    let rest =
        ["logs.txt", "logs0", "logs/10/", "logs/e/", "logs-old/05/", "logs-x/", "m/", "m-1", "m-2/", "m/n/", "z/"];
    let mut keys: Vec<_> = many("logs/k").chain(many("logs-old/k")).chain(rest.map(String::from)).collect();
    for key in &keys {
        // SeaweedFS leaves a folder object with a content type out of its version listings.
        let mut write = plain(key);
        write.attributes.headers.insert("content-type".to_owned(), "application/x-directory".to_owned());
        subject.store.put(&bucket, &write, whole("")).await.unwrap();
    }
    keys.sort();
    for size in [2, 7, 1000] {
        let listed = list_all(&*subject.backstage.with_page_size(size), &bucket, KeyRange::default()).await;
        assert_eq!(listed.iter().map(|history| history.key.clone()).collect::<Vec<_>>(), keys, "pages of {size}");
    }
    assert_eq!(subject.entries(&bucket, "m/").await.len(), 1);
}

pub async fn dots_can_end_a_prefix_or_a_bound(subject: &Subject) {
    let bucket = subject.bucket(Versioning::Enabled).await;
    let keys = [".a", ".b", "d/-", "d/..x", "d/.a", "d/.b", "d/.c", "d/a", "e"].map(String::from);
    for key in &keys {
        subject.write(&bucket, key, "v").await;
    }
    for dots in [".", "..", "d/.", "d/.."].map(String::from) {
        let under = KeyRange { prefix: dots.clone(), ..KeyRange::default() };
        let above = KeyRange { after: Some(dots), ..KeyRange::default() };
        for range in [under, above] {
            let wanted = keys.iter().filter(|key| key.starts_with(&range.prefix) && Some(*key) > range.after.as_ref());
            let listed = list_all(&*subject.store, &bucket, range.clone()).await;
            assert_eq!(listed.iter().map(|history| &history.key).collect::<Vec<_>>(), wanted.collect::<Vec<_>>());
        }
    }
    let batch = subject.store.histories(&bucket, &keys[3..7]).await.unwrap();
    assert_eq!(batch.iter().map(|history| history.entries.len()).collect::<Vec<_>>(), [1; 4]);
}
