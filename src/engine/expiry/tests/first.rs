use super::*;

#[tokio::test(start_paused = true)]
async fn policies_add_up_and_a_marker_leaves_every_version_to_be_moved() {
    let rig = Rig::new(Flavor::MinIO, Versioning::Enabled);
    rig.store.write_shape(B, "a", "v1,v2,v3");
    pass("3d").await;
    let expire = rule("expiration: {days: 1}");
    let due = rig
        .expire_first(&[expire.clone(), expire, rule("noncurrentVersionExpiration: {newerNoncurrentVersions: 1}")])
        .await;
    assert_eq!((due, rig.store.shape(B, "a")), (2, "v2,v3,M".into()));
}

#[tokio::test(start_paused = true)]
async fn a_move_expires_nothing_that_a_safety_spares() {
    let spared = [
        (Flavor::SeaweedFS, "dryRun: true"),
        (Flavor::SeaweedFS, "suspend: true"),
        (Flavor::SeaweedFS, "exclude: [{glob: '*'}]"),
        (Flavor::SeaweedFS, "guard: {maxVersions: 1}"),
        (Flavor::MinIO, "allowUnconditionalDelete: false"),
    ];
    for (flavor, field) in spared {
        let rig = Rig::new(flavor, Versioning::Unversioned);
        rig.write("a b");
        pass("3d").await;
        let due = rig.expire_first(&[format!("{field}, {}", rule("expiration: {days: 1}"))]).await;
        assert_eq!((due, rig.keys()), (0, "a b".into()), "{field}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_move_leaves_a_key_that_its_policy_quarantined() {
    let mut rig = Rig::plain();
    rig.write("a b");
    pass("3d").await;
    rig.refuse("a b", ErrorKind::AccessDenied);
    rig.apply(&rule("expiration: {days: 1}")).await;
    rig.stop().await;
    rig.store.clear_hooks();
    rig.answer(&rig.blocker(), Resolution::Quarantine).await;
    rig.expire_first(&[rule("expiration: {days: 1}")]).await;
    assert_eq!(rig.keys(), "a");
}

#[tokio::test(start_paused = true)]
async fn what_a_failed_batch_deleted_counts_against_the_guard() {
    let rig = Rig::plain();
    rig.write("a b");
    pass("3d").await;
    let (context, store) = (rig.plane.context(Cancellation::default()), Pool::new(rig.store.store()));
    let fields = format!("guard: {{maxVersions: 2}}, {}", rule("expiration: {date: '2000-01-01'}"));
    let spec = crate::core::lifecycle::tests::spec(&fields);
    let source = SourcePolicy { subject: context.subject.clone(), generation: 1, spec, status: Default::default() };
    let first = SourcePolicies::new(&context, store.clone(), vec![source], &Options::default());
    let bucket = store.bucket(B).await.unwrap();
    first.prepare(&bucket).await.unwrap();
    let expire_all = async || {
        let page = store.list(&bucket, &Default::default()).await.unwrap();
        let due = first.due(&bucket, &page.histories).await.unwrap();
        assert_eq!(due.len(), 2);
        first.expire(&bucket, &due, &Open).await
    };
    rig.refuse("a", ErrorKind::Unavailable);
    assert!(expire_all().await.is_err());
    rig.store.clear_hooks();
    rig.write("c");
    assert_eq!((expire_all().await, rig.keys()), (Ok(Vec::new()), "a c".into()));
}

#[tokio::test(start_paused = true)]
async fn a_rules_marker_is_told_from_a_clients() {
    let rig = Rig::new(Flavor::MinIO, Versioning::Enabled);
    rig.write("a");
    let (context, store) = (rig.plane.context(Cancellation::default()), Pool::new(rig.store.store()));
    let spec = crate::core::lifecycle::tests::spec(&rule("expiration: {after: 1h}"));
    let source = SourcePolicy { subject: context.subject.clone(), generation: 1, spec, status: Default::default() };
    let first = SourcePolicies::new(&context, store.clone(), vec![source], &Options::default());
    let bucket = store.bucket(B).await.unwrap();
    let history = store.history(&bucket, "a").await.unwrap();
    for (minutes, due) in [(59, false), (61, true)] {
        let at = rig.store.time() + Duration::from_secs(60 * minutes);
        assert_eq!(first.would_hide(&bucket, &history, at).await, Ok(due));
    }
}
