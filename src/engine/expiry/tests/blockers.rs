use super::*;
use crate::api::blocker::Phase;

async fn refusing(keys: &'static str, kind: ErrorKind, fields: &str) -> Rig {
    let mut rig = Rig::plain();
    rig.write("a b c");
    rig.store.set_page_size(1);
    pass("3d").await;
    rig.refuse(keys, kind);
    rig.apply(&format!("{fields} {}", rule("expiration: {days: 1}"))).await;
    rig
}

#[tokio::test(start_paused = true)]
async fn a_refusal_holds_the_scan_at_its_key_across_a_restart_until_a_retry_succeeds() {
    let mut rig = refusing("b", ErrorKind::AccessDenied, "").await;
    assert_eq!(rig.status().backlog.versions, 1);
    rig.crash().await;
    pass("2d").await;
    let blocker = rig.blocker();
    assert_eq!((blocker.spec.reason, blocker.spec.stream), (BlockerReason::AccessDenied, Stream::Bootstrap));
    assert_eq!((rig.keys(), rig.health()), ("b c".into(), "Stalled/AccessDenied".into()));

    rig.answer(&blocker, Resolution::Retry).await;
    let status = rig.blocker().status.unwrap();
    assert_eq!((status.retry_count, status.resolution), (1, Resolution::Pending));
    rig.store.clear_hooks();
    rig.answer(&blocker, Resolution::Retry).await;
    assert_eq!((rig.keys(), rig.health()), ("".into(), "Ready/Active".into()));
}

#[tokio::test(start_paused = true)]
async fn a_blocked_key_is_still_backlog_after_a_restart_until_it_is_set_aside() {
    let mut rig = refusing("b", ErrorKind::AccessDenied, "").await;
    rig.crash().await;
    let (backlog, blocker) = (rig.status().backlog, rig.blocker());
    let since = blocker.status.as_ref().unwrap().first_seen_time.unwrap();
    assert_eq!((backlog.versions, backlog.oldest_due_time), (1, Some(since)));
    rig.answer(&blocker, Resolution::Quarantine).await;
    assert_eq!((rig.keys(), rig.status().backlog), ("b".into(), Default::default()));
}

#[tokio::test(start_paused = true)]
async fn a_quarantined_key_stays_until_a_resume_lifts_it() {
    let rig = refusing("b", ErrorKind::Rejected, "").await;
    let blocker = rig.blocker();
    rig.store.clear_hooks();
    rig.answer(&blocker, Resolution::Quarantine).await;
    pass("5d").await;
    assert_eq!((rig.keys(), rig.health()), ("b".into(), "Ready/Active".into()));
    rig.answer(&blocker, Resolution::Resume).await;
    assert_eq!(rig.keys(), "");
}

#[tokio::test(start_paused = true)]
async fn a_resume_that_fails_again_opens_the_same_blocker() {
    let rig = refusing("b", ErrorKind::AccessDenied, "").await;
    let blocker = rig.blocker();
    rig.answer(&blocker, Resolution::Resume).await;
    assert_eq!((rig.blocker().name_any(), rig.keys()), (blocker.name_any(), "b c".into()));
}

#[tokio::test(start_paused = true)]
async fn the_retry_budget_survives_restarts() {
    let mut rig = refusing("b", ErrorKind::Unavailable, "retryBudget: {attempts: 3},").await;
    rig.crash().await;
    assert_eq!((rig.status().retries[0].attempts, rig.open_blockers().len()), (2, 0));
    rig.crash().await;
    assert_eq!((rig.blocker().spec.reason, rig.status().retries), (BlockerReason::RetryBudgetExhausted, vec![]));
}

#[tokio::test(start_paused = true)]
async fn a_transient_error_needs_no_person() {
    let rig = refusing("b", ErrorKind::Unavailable, "").await;
    pass("1m").await;
    assert_eq!((rig.keys(), rig.health()), ("b c".into(), "Reconciling/Retrying".into()));
    rig.store.clear_hooks();
    pass("2m").await;
    assert_eq!((rig.keys(), rig.status().retries, rig.health()), ("".into(), vec![], "Ready/Active".into()));
}

#[tokio::test(start_paused = true)]
async fn a_blocker_ends_with_the_rule_that_caused_it() {
    let mut rig = refusing("b", ErrorKind::AccessDenied, "").await;
    rig.apply(&rule("expiration: {days: 99}")).await;
    assert_eq!((rig.keys(), rig.health()), ("b c".into(), "Ready/Active".into()));
}

#[tokio::test(start_paused = true)]
async fn a_missing_bucket_or_a_store_that_is_down_shows_and_recovers_with_no_blocker() {
    let mut rig = Rig::bare(Flavor::SeaweedFS);
    rig.apply(&rule("expiration: {after: 1m}")).await;
    assert_eq!(rig.health(), "Reconciling/BucketNotFound");
    pass("6m").await;
    assert_eq!(rig.health(), "Stalled/BucketNotFound");
    rig.store.make_bucket(B, Versioning::Unversioned);
    rig.write("a");
    rig.store.set_hook(|_| Fault::Fail(ErrorKind::Unreachable));
    pass("9h").await;
    assert_eq!((rig.health(), rig.open_blockers().len()), ("Reconciling/EndpointUnreachable".into(), 0));
    rig.store.clear_hooks();
    pass("16s").await;
    assert_eq!((rig.keys(), rig.health()), ("".into(), "Ready/Active".into()));
}

#[tokio::test(start_paused = true)]
async fn tags_that_cannot_be_read_keep_the_key_and_are_tried_again() {
    let mut rig = Rig::plain();
    rig.write("a");
    pass("3d").await;
    rig.store.set_hook(|call| if call.op == Op::Entry { Fault::Fail(ErrorKind::Unavailable) } else { Fault::None });
    rig.apply(&format!("exclude: [{{tags: {{hold: 'yes'}}}}], {}", rule("expiration: {days: 1}"))).await;
    assert_eq!((rig.keys(), rig.status().retries.len()), ("a".into(), 1));
    rig.store.clear_hooks();
    pass("2s").await;
    assert_eq!(rig.keys(), "");
}

#[tokio::test(start_paused = true)]
async fn tags_that_the_keys_may_not_read_keep_the_key_although_the_listing_shows_none() {
    let mut rig = Rig::new(Flavor::MinIO, Versioning::Enabled);
    rig.write("a");
    pass("3d").await;
    rig.store.set_hook(|call| if call.op == Op::Entry { Fault::Fail(ErrorKind::AccessDenied) } else { Fault::None });
    rig.apply(&format!("exclude: [{{tags: {{hold: 'yes'}}}}], {}", rule("expiration: {days: 1}"))).await;
    assert_eq!((rig.store.shape(B, "a"), rig.health()), ("v".into(), "Stalled/AccessDenied".into()));
    assert!(rig.blocker().status.unwrap().message.contains("s3:GetObjectVersionTagging"));
}

const WIDE_AND_NARROW: &str = "rules: [{id: wide, filter: {prefix: k}, expiration: {days: 1}},
    {id: twin, filter: {prefix: k0}, expiration: {days: 2}}, {id: narrow, filter: {prefix: n}, expiration: {days: 1}}]";

async fn guarded(guard: &str) -> Rig {
    let mut rig = Rig::plain();
    rig.fill(10);
    rig.write("n other");
    pass("5d").await;
    rig.apply(&format!("guard: {{{guard}}}, {WIDE_AND_NARROW}")).await;
    rig
}

#[tokio::test(start_paused = true)]
async fn the_guard_holds_each_rule_that_goes_past_it_until_a_resume() {
    for guard in ["maxVersions: 9", "maxPercent: 83"] {
        let mut rig = guarded(guard).await;
        rig.crash().await;
        pass("3d").await;
        assert_eq!((rig.store.contents(B).len(), rig.health()), (11, "Stalled/GuardExceeded".into()));
        rig.answer(&rig.blocker(), Resolution::Retry).await;
        assert_eq!((rig.store.contents(B).len(), rig.blocker().status.unwrap().retry_count), (11, 1));
        rig.answer(&rig.blocker(), Resolution::Resume).await;
        assert_eq!((rig.keys(), rig.health()), ("other".into(), "Ready/Active".into()));
    }
}

#[tokio::test(start_paused = true)]
async fn a_rule_at_the_guards_limit_passes_and_an_edit_of_the_guard_judges_its_next_wave() {
    let mut rig = guarded("maxVersions: 10, maxPercent: 84").await;
    assert_eq!(rig.keys(), "other");
    rig.stop().await;
    rig.fill(5);
    pass("5d").await;
    rig.apply(&format!("guard: {{maxVersions: 1}}, {WIDE_AND_NARROW}")).await;
    assert_eq!((rig.store.contents(B).len(), rig.health()), (6, "Stalled/GuardExceeded".into()));
}

#[tokio::test(start_paused = true)]
async fn a_resume_approves_no_later_generation() {
    let mut rig = guarded("maxVersions: 9").await;
    rig.stop().await;
    let first = rig.blocker();
    rig.answer(&first, Resolution::Resume).await;
    rig.apply(&format!("guard: {{maxVersions: 9}}, {}", rule("expiration: {days: 1}"))).await;
    assert!(rig.store.contents(B).len() == 11 && rig.blocker().name_any() != first.name_any());
}

#[tokio::test(start_paused = true)]
async fn an_edit_does_not_answer_a_blocker_whose_key_is_still_due() {
    let mut rig = refusing("b", ErrorKind::AccessDenied, "").await;
    rig.store.clear_hooks();
    rig.apply(&format!("scanInterval: 1h, {}", rule("expiration: {days: 1}"))).await;
    pass("2h").await;
    assert_eq!((rig.keys(), rig.health()), ("b c".into(), "Stalled/AccessDenied".into()));
}

#[tokio::test(start_paused = true)]
async fn the_guards_blocker_comes_back_if_it_was_deleted_while_no_task_ran() {
    let mut rig = guarded("maxVersions: 0").await;
    rig.stop().await;
    rig.plane.records.lock().blockers.clear();
    rig.start().await;
    assert_eq!((rig.store.contents(B).len(), rig.health()), (12, "Stalled/GuardExceeded".into()));
}

#[tokio::test(start_paused = true)]
async fn dropping_an_exclusion_has_the_guard_count_again() {
    let mut rig = Rig::plain();
    rig.write("kept/a kept/b kept/c other");
    pass("3d").await;
    let policy = |more| format!("guard: {{maxVersions: 2}}, {more} {}", rule("expiration: {days: 1}"));
    rig.apply(&policy("exclude: [{glob: 'kept/*'}],")).await;
    assert_eq!(rig.keys(), "kept/a kept/b kept/c");
    rig.apply(&policy("")).await;
    pass("1m").await;
    assert_eq!(
        (rig.keys().as_str(), rig.blocker().spec.reason),
        ("kept/a kept/b kept/c", BlockerReason::GuardExceeded)
    );
    rig.answer(&rig.blocker(), Resolution::Resume).await;
    assert_eq!(rig.keys(), "");
}

#[tokio::test(start_paused = true)]
async fn a_retry_of_another_blocker_does_not_lift_a_quarantine() {
    let rig = refusing("b", ErrorKind::AccessDenied, "").await;
    let (first, mut second) = (rig.blocker(), rig.blocker());
    second.metadata.name = Some("second".into());
    second.spec.stream = Stream::Pending;
    rig.plane.records.lock().blockers.insert(second.name_any(), second.clone());
    rig.store.clear_hooks();
    rig.answer(&first, Resolution::Quarantine).await;
    rig.answer(&second, Resolution::Retry).await;
    assert_eq!((rig.keys(), rig.health()), ("b".into(), "Ready/Active".into()));
}

/// The oldest of three versions is due, and its delete has been refused.
async fn denied() -> Rig {
    let mut rig = Rig::new(Flavor::MinIO, Versioning::Enabled);
    rig.store.write_shape(B, "a", "v1,v2,v3");
    rig.refuse("a", ErrorKind::AccessDenied);
    rig.apply(&rule("noncurrentVersionExpiration: {newerNoncurrentVersions: 1}")).await;
    rig
}

/// Of every blocker, resolved or not.
fn phases(rig: &Rig) -> Vec<Phase> {
    rig.plane.records.lock().blockers.values().map(LifecycleBlocker::phase).collect()
}

#[tokio::test(start_paused = true)]
async fn a_stream_waits_for_a_person_and_a_resume_goes_on_from_the_same_place() {
    let rig = denied().await;
    rig.store.clear_hooks();
    pass("2d").await;
    assert_eq!(rig.shapes(), "a=v1,v2,v3");
    rig.answer(&rig.blocker(), Resolution::Resume).await;
    assert_eq!((rig.shapes(), phases(&rig)), ("a=v2,v3".into(), vec![Phase::Resolved]));
    assert_eq!(rig.health(), "Ready/Active");
}

#[tokio::test(start_paused = true)]
async fn an_answer_orders_no_delete_that_is_no_longer_due() {
    let rig = denied().await;
    rig.store.delete_version(B, "a", &rig.store.get(B, "a").unwrap().entry.id).unwrap();
    rig.store.clear_hooks();
    rig.answer(&rig.blocker(), Resolution::Retry).await;
    rig.scan().await;
    assert_eq!((rig.shapes(), phases(&rig)), ("a=v1,v2".into(), vec![Phase::Resolved]));
}

#[tokio::test(start_paused = true)]
async fn an_answer_given_while_no_task_runs_is_taken_up() {
    let mut rig = denied().await;
    rig.stop().await;
    rig.store.clear_hooks();
    rig.answer(&rig.blocker(), Resolution::Retry).await;
    rig.start().await;
    assert_eq!((rig.shapes(), phases(&rig)), ("a=v2,v3".into(), vec![Phase::Resolved]));
}

#[tokio::test(start_paused = true)]
async fn a_deleted_quarantine_and_a_blocker_deleted_while_no_task_runs_come_back_open() {
    for is_quarantined in [true, false] {
        let mut rig = denied().await;
        if is_quarantined {
            rig.answer(&rig.blocker(), Resolution::Quarantine).await;
            assert_eq!((phases(&rig), rig.health()), (vec![Phase::Quarantined], "Ready/Active".into()));
        } else {
            rig.stop().await;
        }
        rig.plane.records.lock().blockers.clear();
        rig.plane.changed.notify_one();
        if !is_quarantined {
            rig.start().await;
        }
        pass("3s").await;
        let blocker = rig.blocker();
        assert_eq!((blocker.spec.key.as_deref(), blocker.resolution()), (Some("a"), Resolution::Pending));
        assert_eq!((phases(&rig), rig.health()), (vec![Phase::Open], "Stalled/AccessDenied".into()));
    }
}

#[tokio::test(start_paused = true)]
async fn a_lasting_error_becomes_a_blocker_when_the_budgets_age_is_reached() {
    let rig = refusing("b", ErrorKind::Unavailable, "retryBudget: {maxAge: 1m},").await;
    pass("59s").await;
    assert!(rig.open_blockers().is_empty());
    pass("3s").await;
    let blocker = rig.blocker();
    assert_eq!((blocker.spec.key.as_deref(), rig.health()), (Some("b"), "Stalled/RetryBudgetExhausted".into()));
    assert!(!blocker.status.as_ref().unwrap().last_error.is_empty());
    rig.store.clear_hooks();
    rig.answer(&blocker, Resolution::Resume).await;
    assert_eq!((rig.keys(), rig.scan().await.retries), ("".into(), vec![]));
}

#[tokio::test(start_paused = true)]
async fn a_restart_adds_no_attempt_to_the_retry_budget() {
    let mut rig = refusing("a", ErrorKind::Unavailable, "retryBudget: {attempts: 4},").await;
    pass("2s").await;
    assert_eq!(rig.status().retries[0].attempts, 2);
    rig.restart().await;
    pass("1h").await;
    assert_eq!((rig.blocker().spec.reason, rig.store.calls(Op::Remove)), (BlockerReason::RetryBudgetExhausted, 4));
}
