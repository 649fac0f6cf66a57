//! Cutover with the writers stopped: what it costs once Copy has rehearsed it, and what it must still notice.

use std::collections::BTreeSet;

use parking_lot::Mutex;

use super::*;
use crate::api::decommission::FindingName;
use crate::core::history::Tags;
use crate::core::migration::verified::CutoverRecord;
use crate::store::memory::Phase;

const KEYS: usize = 480;
const PAGE: usize = 10;

/// In sync, and rehearsed.
async fn copied(from: Flavor, to: Flavor, versioning: Versioning) -> Rig {
    let mut rig = Rig::new(from, to);
    rig.source.configure(B, |bucket| bucket.versioning = versioning);
    [&rig.source, &rig.target].into_iter().for_each(|store| store.set_page_size(PAGE));
    rig.target.set_lists_every_key(true);
    (0..KEYS).for_each(|number| drop(rig.source.write(B, &format!("k{number:03}"), "v1")));
    assert_eq!(rig.go(Stage::Copy).await, MovePhase::InSync);
    rig
}

/// The keys whose versions the store is asked for from now on.
fn watch_reads(store: &Memory) -> Arc<Mutex<BTreeSet<String>>> {
    let asked = Arc::new(Mutex::new(BTreeSet::new()));
    let noted = asked.clone();
    store.set_hook(move |call| {
        noted.lock().extend((call.op == Op::Entry).then(|| call.key.to_owned()));
        Fault::None
    });
    asked
}

fn tag(store: &Memory, key: &str, value: Option<&str>) {
    let tags: Tags = value.map(|value| ("state".to_owned(), value.to_owned())).into_iter().collect();
    store.edit(B, key, &store.get(B, key).unwrap().entry.id, |own| own.tags = tags).unwrap();
}

fn tags(store: &Memory, key: &str) -> Vec<String> {
    store.get(B, key).unwrap().entry.attributes.unwrap().tags.values().cloned().collect()
}

#[tokio::test(start_paused = true)]
async fn the_stop_lists_once_and_asks_only_about_the_changed_keys() {
    for versioning in [Versioning::Enabled, Versioning::Unversioned] {
        let mut rig = copied(MinIO, SeaweedFS, versioning).await;
        rig.source.write(B, "k007", "v2");
        rig.source.write(B, "new", "v1");
        rig.source.delete(B, "k100").unwrap();
        tag(&rig.source, "k200", Some("edited"));
        // A copy that has been lost since must not pass for one that a client deletes later.
        rig.target.delete_version(B, "k300", &rig.target.entries(B, "k300")[0].entry.id).unwrap();
        sleep(Duration::from_secs(2)).await;
        let (asked, listed) = (watch_reads(&rig.target), rig.target.calls(Op::List));
        assert_eq!(rig.go(Stage::Cutover).await, MovePhase::CutOver);

        assert_eq!(Vec::from_iter(asked.lock().clone()), ["k007", "k100", "k200", "k300", "new"]);
        assert!(rig.target.calls(Op::List) - listed < 3 * KEYS / PAGE / 2);
        assert_eq!((shapes(&rig.target), tags(&rig.target, "k200")), (shapes(&rig.source), vec!["edited".into()]));
        let mut record = CutoverRecord::default();
        for (key, entries) in rig.source.contents(B) {
            entries.iter().for_each(|stored| record.add(&key, &stored.entry));
        }
        assert_eq!((rig.status().verified, rig.status().carried_edits.len()), (Some(record.to_string()), 1));
        assert_eq!((rig.go(Stage::Drain).await, rig.plane.open_blockers()), (MovePhase::Complete, vec![]));
    }
}

#[tokio::test(start_paused = true)]
async fn with_no_rehearsal_in_memory_every_copy_is_verified() {
    let mut rig = copied(MinIO, SeaweedFS, Versioning::Enabled).await;
    rig.rehearsed = Arc::default();
    let asked = watch_reads(&rig.target);
    assert_eq!((rig.go(Stage::Cutover).await, asked.lock().len()), (MovePhase::CutOver, KEYS));
}

#[tokio::test(start_paused = true)]
async fn a_later_pass_of_copy_asks_about_no_version_again() {
    for from in [MinIO, SeaweedFS] {
        let rig = copied(from, SeaweedFS, Versioning::Enabled).await;
        let (asked, before) = (watch_reads(&rig.target), rig.status().last_pass);
        sleep(IDLE).await;
        assert_ne!(rig.status().last_pass, before);
        assert_eq!(asked.lock().len(), 0);
    }
}

#[tokio::test(start_paused = true)]
async fn an_edit_that_cutover_carried_and_the_source_took_back_is_taken_back_on_the_target() {
    let mut rig = copied(MinIO, SeaweedFS, Versioning::Enabled).await;
    tag(&rig.source, "k000", Some("for a while"));
    rig.source.write(B, "k479", "v2");
    fail(&rig.target, Op::Put, &["k479"], Fault::Fail(ErrorKind::AccessDenied));
    rig.go(Stage::Cutover).await;
    assert_eq!(tags(&rig.target, "k000"), ["for a while"]);
    tag(&rig.source, "k000", None);
    rig.target.clear_hooks();
    let blocker = rig.blocker(BlockerReason::AccessDenied, Some("k479"));
    assert_eq!(
        (rig.answer(&blocker, Resolution::Resume).await, tags(&rig.target, "k000")),
        (MovePhase::CutOver, vec![])
    );
}

#[tokio::test(start_paused = true)]
async fn a_writer_that_has_not_stopped_keeps_cutover_from_ending() {
    // The pass leaves these keys behind at once, and none is dated after it began when it is listed.
    let writers: [fn(&Memory, usize); 3] = [
        |source, number| drop(source.write(B, "k000", number.to_string())),
        |source, number| drop(source.write(B, &format!("k000-{number:04}"), "v1")),
        |source, number| source.delete(B, &format!("k{number:03}")).unwrap(),
    ];
    for write in writers {
        let mut rig = copied(MinIO, MinIO, Versioning::Unversioned).await;
        let source = rig.source.clone();
        let writer = tokio::spawn(async move {
            for number in 0..35 {
                write(&source, number);
                sleep(Duration::from_millis(700)).await;
            }
        });
        sleep(Duration::from_millis(1300)).await;
        rig.start(Stage::Cutover).await;
        writer.await.unwrap();
        assert_eq!(rig.status().phase, MovePhase::CuttingOver);
        assert_eq!((rig.rest().await, shapes(&rig.target)), (MovePhase::CutOver, shapes(&rig.source)));
    }
}

#[tokio::test(start_paused = true)]
async fn a_last_copy_that_hides_another_on_the_target_is_still_found() {
    for (early, late) in [("k005/part", "k005x"), ("k0055/part", "k0055")] {
        let mut rig = copied(SeaweedFS, MinIO, Versioning::Enabled).await;
        rig.source.write(B, "k0055/part", "v1");
        sleep(IDLE).await;
        [early, late].into_iter().for_each(|key| drop(rig.source.write(B, key, "v1")));
        assert_eq!(rig.go(Stage::Cutover).await, MovePhase::Blocked);
        let message = rig.blocker(BlockerReason::Rejected, None).status.unwrap().message;
        assert!(message.starts_with(&format!("{:?}", FindingName::UnlistableOnTarget)), "{message}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_last_copy_that_may_turn_another_into_a_folder_costs_a_second_pass() {
    for (key, passes) in [("k005x/part", 1), ("k005/part", 2)] {
        let mut rig = copied(Flavor::Aws, SeaweedFS, Versioning::Unversioned).await;
        rig.source.write(B, key, "v1");
        sleep(Duration::from_secs(2)).await;
        let listed = rig.target.calls(Op::List);
        rig.go(Stage::Cutover).await;
        assert_eq!((rig.target.calls(Op::List) - listed) / (KEYS / PAGE), passes, "{key}");
    }
}

#[tokio::test(start_paused = true)]
async fn copies_that_another_tool_made_are_not_rehearsed_at_every_pass() {
    let mut rig = Rig::new(MinIO, SeaweedFS);
    rig.source.set_page_size(PAGE);
    rig.target.make_bucket(B, Versioning::Enabled);
    for store in [&rig.source, &rig.target] {
        (0..5 * PAGE).for_each(|number| drop(store.write(B, &format!("k{number:03}"), "v1")));
    }
    assert_eq!(rig.go(Stage::Copy).await, MovePhase::InSync);
    let asked = watch_reads(&rig.target);
    sleep(IDLE).await;
    assert_eq!((asked.lock().len(), rig.status().adopted_versions), (0, 50));
}

#[tokio::test(start_paused = true)]
async fn the_stop_is_spread_over_twelve_ranges_and_takes_no_longer_than_was_estimated() {
    for from in [MinIO, SeaweedFS] {
        let mut rig = copied(from, SeaweedFS, Versioning::Enabled).await;
        let slowly = |call: &crate::store::memory::Call<'_>| match (call.phase, call.op) {
            (Phase::Before, Op::List) => Fault::Delay(Duration::from_secs(2)),
            _ => Fault::None,
        };
        [&rig.source, &rig.target].into_iter().for_each(|store| store.set_hook(slowly));
        sleep(IDLE).await;
        let (estimate, listed) = (rig.status().estimated_stop.unwrap(), rig.source.calls(Op::List));
        assert!(rig.status().message.contains(&format!("about {estimate}")), "{}", rig.status().message);
        rig.start(Stage::Cutover).await;
        sleep(Duration::from_secs(1)).await;
        assert_eq!(rig.source.calls(Op::List) - listed, 12);
        sleep(estimate.duration() / 5).await;
        assert_eq!(rig.status().phase, MovePhase::CuttingOver);
        sleep(estimate.duration() / 2).await;
        assert_eq!((rig.status().phase, rig.status().estimated_stop), (MovePhase::CutOver, None));
    }
}
