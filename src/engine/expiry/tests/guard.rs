use super::*;
use crate::core::migration::claim::CUTOVER_TAG;
use crate::core::migration::stamp::STAMP_NAME;

fn guarded(actions: &str) -> String {
    format!("guard: {{maxVersions: 10}}, {}", rule(actions))
}

/// Writes a key as a move does, for an original from a year before.
fn stamped(rig: &Rig, key: &str) {
    rig.write(key);
    let hash = hex::encode(<sha2::Sha256 as sha2::Digest>::digest(key));
    let stamp = format!("v1;m;{};2025-01-01T00:00:00Z;id", &hash[..32]);
    rig.edit(key, |attributes| drop(attributes.metadata.insert(STAMP_NAME.into(), stamp)));
}

fn held(left: usize) -> (usize, String) {
    (left, "Stalled/GuardExceeded".into())
}

fn active(left: usize) -> (usize, String) {
    (left, "Ready/Active".into())
}

#[tokio::test(start_paused = true)]
async fn a_rule_with_a_date_is_judged_at_once_by_what_it_takes_then() {
    let mut rig = Rig::plain();
    rig.fill(20);
    rig.apply(&format!("guard: {{maxPercent: 10}}, {}", rule("expiration: {date: '2026-03-01'}"))).await;
    assert_eq!(rig.state(), held(20));
    assert!(rig.blocker().status.unwrap().message.contains("20 of the bucket's 20 versions by 2026-03-01"));
    rig.answer(&rig.blocker(), Resolution::Resume).await;
    assert_eq!(rig.state(), active(20));
    pass("60d").await;
    assert_eq!(rig.state(), active(0));
}

#[tokio::test(start_paused = true)]
async fn a_wave_is_held_when_it_comes_due_whether_it_was_loaded_before_the_count_or_after() {
    for actions in [
        "expiration: {days: 30}",
        "expiration: {days: 2}",
        "expiration: {after: 1h}",
        "expiration: {date: '2026-02-01'}",
    ] {
        for before in [true, false] {
            let mut rig = Rig::plain();
            rig.store.set_page_size(if before { 4 } else { 1000 });
            rig.load("bulk", if before { 30 } else { 0 });
            rig.apply(&guarded(actions)).await;
            rig.load("bulk", if before { 0 } else { 30 });
            pass("10m").await;
            rig.crash().await;
            pass("40d").await;
            assert_eq!(rig.state(), held(30), "{actions} {before}");
            rig.answer(&rig.blocker(), Resolution::Resume).await;
            assert_eq!(rig.state(), active(0), "{actions} {before}");
            rig.stop().await;
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_later_wave_does_not_hold_back_what_is_due_now() {
    let mut rig = Rig::plain();
    rig.load("old", 5);
    pass("20d").await;
    rig.load("bulk", 30);
    rig.apply(&guarded("expiration: {days: 10}")).await;
    pass("9d").await;
    assert_eq!(rig.state(), active(30));
}

#[tokio::test(start_paused = true)]
async fn a_steady_load_is_asked_about_once_and_a_far_larger_wave_again() {
    let mut rig = Rig::plain();
    rig.apply(&guarded("expiration: {days: 1}")).await;
    let mut questions = 0;
    for day in 0..40 {
        rig.load(&format!("day{day}"), 15 + day % 3);
        pass("1d").await;
        for blocker in rig.open_blockers() {
            questions += 1;
            rig.answer(&blocker, Resolution::Resume).await;
        }
    }
    pass("2d").await;
    assert_eq!((questions, rig.state()), (1, active(0)));
    rig.load("bulk", 100);
    pass("3d").await;
    assert_eq!(rig.state(), held(100));
}

#[tokio::test(start_paused = true)]
async fn a_trickle_that_adds_up_to_more_than_the_limit_needs_no_person() {
    let mut rig = Rig::plain();
    rig.apply(&guarded("expiration: {after: 10m}")).await;
    for minute in 0..120 {
        rig.write(&format!("k{minute}"));
        pass("1m").await;
    }
    pass("1h").await;
    assert_eq!(rig.state(), active(0));
}

#[tokio::test(start_paused = true)]
async fn a_resume_lets_only_the_rules_that_its_blocker_names_go_on() {
    let mut rig = Rig::plain();
    rig.load("a", 20);
    rig.load("b", 20);
    let rules =
        "[{id: a, filter: {prefix: a}, expiration: {days: 1}}, {id: b, filter: {prefix: b}, expiration: {days: 3}}]";
    rig.apply(&format!("guard: {{maxVersions: 10}}, rules: {rules}")).await;
    pass("3d").await;
    let first = rig.blocker();
    pass("2d").await;
    rig.answer(&first, Resolution::Resume).await;
    assert_eq!((rig.state(), rig.blocker().spec.rule_id), (held(20), Some("b".into())));
    rig.answer(&rig.blocker(), Resolution::Retry).await;
    assert_eq!(rig.state(), held(20));
}

#[tokio::test(start_paused = true)]
async fn a_resume_does_not_clear_a_rule_that_was_never_counted() {
    let mut rig = Rig::plain();
    rig.load("a", 20);
    rig.load("b", 20);
    pass("3d").await;
    let a = "guard: {maxVersions: 10}, rules: [{id: a, filter: {prefix: a}, expiration: {days: 1}}";
    rig.apply(&format!("{a}]")).await;
    rig.stop().await;
    rig.plane.answer(&rig.blocker(), Resolution::Resume);
    // The same generation, as when the blocker opens before the new rule's count has ended.
    rig.spec = crate::core::lifecycle::tests::spec(&format!(
        "{a}, {{id: b, filter: {{prefix: b}}, expiration: {{days: 1}}}}]"
    ));
    rig.start().await;
    assert_eq!((rig.state(), rig.blocker().spec.rule_id), (held(20), Some("b".into())));
}

#[tokio::test(start_paused = true)]
async fn a_monthly_load_is_asked_about_once() {
    let mut rig = Rig::plain();
    rig.apply(&guarded("expiration: {days: 3}")).await;
    for month in 0..3 {
        rig.fill(20);
        pass("30d").await;
        if month == 0 {
            rig.answer(&rig.blocker(), Resolution::Resume).await;
        }
        assert_eq!(rig.state(), active(0));
    }
}

#[tokio::test(start_paused = true)]
async fn a_rule_that_was_cleared_with_no_terms_takes_what_is_due_unasked() {
    let mut rig = Rig::plain();
    rig.apply(&guarded("expiration: {days: 1}")).await;
    rig.stop().await;
    rig.plane.records.lock().status.clearances.clear();
    rig.fill(50);
    pass("3d").await;
    rig.start().await;
    assert_eq!(rig.state(), active(0));
}

#[tokio::test(start_paused = true)]
async fn a_count_ends_although_the_task_restarts_more_often_than_it_takes() {
    for again in [false, true] {
        let mut rig = Rig::plain();
        let fields = rule("expiration: {days: 1}");
        if again {
            rig.apply(&fields).await;
            rig.stop().await;
        }
        rig.fill(40);
        pass("9d").await;
        rig.store.set_page_size(4);
        rig.store.set_hook(|call| if call.op == Op::List { Fault::Delay(Duration::from_secs(1)) } else { Fault::None });
        if again {
            rig.start().await
        } else {
            rig.apply(&fields).await
        }
        for _ in 0..20 {
            pass("5s").await;
            rig.crash().await;
        }
        assert_eq!(rig.keys(), "", "{again}");
    }
}

#[tokio::test(start_paused = true)]
async fn ages_carry_over_a_cutover_by_default_and_the_guard_counts_again() {
    let mut rig = Rig::plain();
    stamped(&rig, "a");
    stamped(&rig, "b");
    rig.apply(&format!("guard: {{maxVersions: 1}}, {}", rule("expiration: {days: 30}"))).await;
    pass("1m").await;
    rig.store.set_tags_of(B, [(CUTOVER_TAG.to_owned(), rig.store.time().to_string())].into());
    pass("1m").await;
    stamped(&rig, "forged");
    pass("1d").await;
    assert_eq!(rig.state(), held(3));
    rig.answer(&rig.blocker(), Resolution::Resume).await;
    assert_eq!(rig.keys(), "forged");
    let (status, _) = idle(&rig.spec, &rig.status(), &Idle::Suspended, rig.store.time());
    assert_eq!(status.cleared_rules.len(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_stamp_makes_nothing_due_once_the_cutover_tag_is_gone() {
    let mut rig = Rig::plain();
    stamped(&rig, "a");
    pass("1m").await;
    rig.store.set_tags_of(B, [(CUTOVER_TAG.to_owned(), rig.store.time().to_string())].into());
    rig.before(Op::Histories, |store| store.set_tags_of(B, Default::default()));
    rig.apply(&rule("expiration: {days: 30}")).await;
    pass("1m").await;
    assert_eq!((rig.state(), rig.status().cutover_time), (active(1), None));
}
