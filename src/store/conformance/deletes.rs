//! What `remove` and `hide` must delete, and what they must leave.

use super::*;

pub async fn a_batch_removes_exactly_what_it_names(subject: &Subject) {
    for versioning in subject.versionings() {
        let bucket = subject.bucket(versioning).await;
        let mut removals = Vec::new();
        for key in ["a", "control\u{1}", "line\r\n<&>", " spaces ", "é/+%20"] {
            subject.write(&bucket, key, "v1,v2").await;
            let etag = subject.store.put(&bucket, &plain(key), whole("v3")).await.unwrap();
            removals.push(Removal { key: key.to_owned(), id: etag.id, etag: etag.etag });
        }
        subject.write(&bucket, "ab", "kept").await;
        removals.push(Removal { key: "absent".to_owned(), ..removals[0].clone() });
        removals.push(Removal { key: "ab".to_owned(), id: String::new(), etag: String::new() });
        for _ in 0..2 {
            let outcomes: Vec<_> =
                subject.store.remove(&bucket, &removals, Replica::Spared).await.into_iter().map(kind).collect();
            assert_eq!(outcomes, [None, None, None, None, None, None, Some(ErrorKind::Rejected)]);
        }
        for Removal { key, id, .. } in &removals[..5] {
            assert_eq!(subject.store.entry(&bucket, key, id).await.unwrap(), None);
        }
        assert_eq!(subject.shape(&bucket, "a").await, if versioning == Versioning::Enabled { "v1,v2" } else { "" });
        assert_eq!(subject.shape(&bucket, "ab").await, "kept");
    }
}

pub async fn locked_versions_stay_and_say_so(subject: &Subject) {
    let (store, bucket) = (&subject.store, subject.locked_bucket().await);
    let ids = subject.write(&bucket, "k", "v1,v2,v3,v4,M").await;
    let before = subject.entries(&bucket, "k").await;
    subject.next_second(&bucket).await;
    let now = store.now(&bucket.name).await.unwrap();
    let lock = |mode, hours| Retention { mode, until: now + SignedDuration::from_hours(hours) };
    store.put_retention(&bucket, "k", &ids[0], lock(RetentionMode::Compliance, 2)).await.unwrap();
    store.put_retention(&bucket, "k", &ids[1], lock(RetentionMode::Governance, 2)).await.unwrap();
    store.put_legal_hold(&bucket, "k", &ids[2], true).await.unwrap();
    store.put_tags(&bucket, "k", &ids[2], &Tags::from([("a".to_owned(), "b".to_owned())])).await.unwrap();
    for id in &ids[1..3] {
        let kept = subject.attributes(&bucket, "k", id).await.headers
            == subject.attributes(&bucket, "k", &ids[3]).await.headers;
        assert_eq!(kept, !store.capabilities().types_drift_in(&bucket));
    }
    let locked = Some(ErrorKind::Locked);
    assert_eq!(kind(store.put_retention(&bucket, "k", &ids[1], lock(RetentionMode::Governance, 1)).await), locked);
    let place = |entries: &[Entry]| {
        entries.iter().map(|entry| (entry.id.clone(), entry.size, entry.etag.clone())).collect::<Vec<_>>()
    };
    assert_eq!(place(&subject.entries(&bucket, "k").await), place(&before));

    let removals: Vec<_> = before[..4].iter().map(|entry| removal("k", entry)).collect();
    let outcomes: Vec<_> = store.remove(&bucket, &removals, Replica::Follows).await.into_iter().map(kind).collect();
    assert_eq!(outcomes, [locked, locked, locked, None]);
    assert_eq!(kind(store.remove(&bucket, &removals[..1], Replica::Spared).await.remove(0)), locked);
    store.put_legal_hold(&bucket, "k", &ids[2], false).await.unwrap();
    subject.remove(&bucket, "k", &before[2]).await.unwrap();
    assert_eq!(subject.shape(&bucket, "k").await, "v1,v2,M");
}

pub async fn a_replaced_null_version_survives_where_conditions_work(subject: &Subject) {
    let bucket = subject.bucket(Versioning::Unversioned).await;
    let mut removals = Vec::new();
    for key in ["a", "b", "c"] {
        subject.write(&bucket, key, "old").await;
        removals.push(removal(key, &subject.entries(&bucket, key).await[0]));
        subject.write(&bucket, key, "new").await;
    }
    let guarded = subject.store.capabilities().conditional_delete;
    for batch in [&removals[..1], &removals[1..]] {
        for (one, outcome) in batch.iter().zip(subject.store.remove(&bucket, batch, Replica::Follows).await) {
            assert_eq!(kind(outcome), guarded.then_some(ErrorKind::PreconditionFailed));
            assert_eq!(subject.shape(&bucket, &one.key).await, if guarded { "new" } else { "" });
        }
    }
}

pub async fn removing_a_marker_from_a_suspended_spell_hides_nothing(subject: &Subject) {
    let (bucket, keys) = (subject.bucket(Versioning::Enabled).await, ["below", "top", "together", " spaces "]);
    for key in keys {
        subject.write(&bucket, key, "v1").await;
    }
    subject.backstage.suspend_versioning(&bucket.name).await;
    for key in keys {
        subject.backstage.client_delete(&bucket.name, key).await;
    }
    let bucket = subject.versioned(&bucket).await;
    for (key, above, going, left) in
        [("below", "v2", 1..2, "v1,v2"), ("top", "", 1..2, "v1"), ("together", "v2", 0..2, "v2")]
    {
        if !above.is_empty() {
            subject.write(&bucket, key, above).await;
        }
        let removals: Vec<_> = subject.entries(&bucket, key).await[going].iter().map(|it| removal(key, it)).collect();
        for _ in 0..2 {
            assert!(subject.store.remove(&bucket, &removals, Replica::Follows).await.iter().all(Result::is_ok));
            assert_eq!(subject.shape(&bucket, key).await, left, "{key}");
        }
    }
    // A store that cannot remove it safely may refuse.
    let odd = keys[3];
    subject.write(&bucket, odd, "v2").await;
    let outcome = kind(subject.remove(&bucket, odd, &subject.entries(&bucket, odd).await[1]).await);
    let left = subject.shape(&bucket, odd).await;
    assert!(matches!((outcome, left.as_str()), (None, "v1,v2") | (Some(ErrorKind::Rejected), "v1,M,v2")), "{left}");
}

pub async fn hiding_never_covers_a_later_write(subject: &Subject) {
    let (bucket, can) = (subject.bucket(Versioning::Enabled).await, subject.store.capabilities());
    let mut hidings = Vec::new();
    for key in ["quiet", "raced"] {
        subject.write(&bucket, key, "v1").await;
        let version = subject.entries(&bucket, key).await.remove(0);
        hidings.push(Hiding {
            key: key.to_owned(),
            etag: version.etag,
            time: version.time + SignedDuration::from_millis(1),
        });
    }
    subject.next_second(&bucket).await;
    subject.write(&bucket, "raced", "v2").await;
    let outcomes: Vec<_> = subject.store.hide(&bucket, &hidings).await.into_iter().map(kind).collect();
    assert_eq!(outcomes, [None, can.conditional_delete.then_some(ErrorKind::PreconditionFailed)]);
    assert_eq!(subject.shape(&bucket, "quiet").await, "v1,M");
    let raced = if can.conditional_delete {
        "v1,v2"
    } else if can.backdated_marker {
        "v1,M,v2"
    } else {
        "v1,v2,M"
    };
    assert_eq!(subject.shape(&bucket, "raced").await, raced);

    let unversioned = subject.bucket(Versioning::Unversioned).await;
    subject.write(&unversioned, "quiet", "v1").await;
    assert_eq!(kind(subject.store.hide(&unversioned, &hidings[..1]).await.remove(0)), Some(ErrorKind::Rejected));
    assert_eq!(subject.shape(&unversioned, "quiet").await, "v1");
}

pub async fn a_folder_object_goes_without_its_children(subject: &Subject) {
    for versioning in subject.versionings() {
        let bucket = subject.bucket(versioning).await;
        let mut write = plain("d/");
        write.attributes.metadata.insert("note".to_owned(), "kept".to_owned());
        let id = subject.store.put(&bucket, &write, whole("")).await.unwrap().id;
        assert_eq!(
            subject.attributes(&bucket, "d/", &id).await.metadata.is_empty(),
            subject.flavor() == Flavor::SeaweedFS
        );
        subject.write(&bucket, "d/x", "1").await;
        let folder = subject.entries(&bucket, "d/").await.remove(0);
        assert_eq!(folder.is_null(), subject.store.versioning(&bucket, "d/") == Versioning::Unversioned);
        let asked = subject.store.entry(&bucket, "d/", &folder.id).await.unwrap().unwrap();
        assert_eq!((asked.size, &asked.etag), (0, &folder.etag));
        assert_eq!(subject.bytes(&bucket, "d/", &folder, None).await, b"");
        assert_eq!(subject.entries(&bucket, "d").await, []);
        assert_eq!(subject.store.entry(&bucket, "d", NULL_ID).await.unwrap(), None);
        subject.remove(&bucket, "d/", &folder).await.unwrap();
        assert_eq!(subject.store.entry(&bucket, "d/", &folder.id).await.unwrap(), None);
        let listed = list_all(&*subject.store, &bucket, KeyRange::default()).await;
        assert_eq!(listed.iter().map(|history| &history.key).collect::<Vec<_>>(), ["d/x"]);
    }
}
