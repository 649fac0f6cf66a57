//! `archive` and `auditLog`.

use super::*;
use crate::core::undo::Fate;

const COLD: &str = "poolRef: {name: cold}, bucket: cold";

fn with_cold(mut rig: Rig) -> (Rig, Memory) {
    let cold = Memory::new("cold", Flavor::MinIO);
    cold.make_bucket("cold", Versioning::Unversioned);
    rig.other_pools.insert("cold".into(), Pool::new(cold.store()));
    (rig, cold)
}

fn archiving(keep_for: &str) -> String {
    format!("archive: {{{COLD}, {keep_for}}}, {}", rule("expiration: {after: 1m}"))
}

fn copies(cold: &Memory) -> Vec<String> {
    let copies = cold.contents("cold").into_keys().filter(|key| key.contains("/objects/"));
    copies.map(|key| key.split('_').next().unwrap().splitn(4, '/').last().unwrap().to_owned()).collect()
}

#[tokio::test(start_paused = true)]
async fn nothing_goes_while_the_archive_or_the_log_is_down() {
    for (field, reason) in [("archive", "ArchiveUnavailable"), ("auditLog", "AuditLogUnavailable")] {
        for (kind, state) in [(ErrorKind::Unavailable, "Reconciling"), (ErrorKind::AccessDenied, "Stalled")] {
            let (mut rig, cold) = with_cold(Rig::plain());
            rig.write("a");
            cold.set_hook(move |call| if call.op.is_write() { Fault::Fail(kind) } else { Fault::None });
            rig.apply(&format!("{field}: {{{COLD}}}, {}", rule("expiration: {after: 1m}"))).await;
            pass("10m").await;
            assert_eq!((rig.state(), rig.open_blockers().len()), ((1, format!("{state}/{reason}")), 0));
            cold.clear_hooks();
            pass("1m").await;
            assert_eq!(rig.state(), (0, "Ready/Active".into()));
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_host_that_lacks_the_archives_pool_deletes_nothing() {
    let mut rig = Rig::plain();
    rig.write("a");
    rig.apply(&archiving("")).await;
    pass("10m").await;
    assert_eq!(rig.state(), (1, "Stalled/ArchiveUnavailable".into()));
    assert_eq!(rig.expire_first(&[archiving("")]).await, 0);
}

#[tokio::test(start_paused = true)]
async fn a_copy_is_kept_for_the_longer_of_its_own_term_and_todays() {
    let (mut rig, cold) = with_cold(Rig::plain());
    let name = rig.plane.context(Cancellation::default()).subject.name;
    cold.write("cold", &format!("bucket/objects/{name}/keep-me/x"), "v");
    cold.write("cold", "bucket/objects/zz-another/keep-1s/y", "v");
    for (key, keep_for) in [("a", ""), ("b", "keepFor: 10d"), ("c", "keepFor: 1d"), ("d", "keepFor: 3d")] {
        rig.write(key);
        rig.apply(&archiving(keep_for)).await;
        pass("1h").await;
    }
    pass("2d").await;
    assert_eq!(copies(&cold), ["forever/a", "keep-10d/b", "keep-1d/c", "keep-3d/d", "keep-me/x", "keep-1s/y"]);
    pass("2d").await;
    assert_eq!(copies(&cold), ["forever/a", "keep-10d/b", "keep-me/x", "keep-1s/y"]);
    rig.apply(&format!("dryRun: true, {}", archiving("keepFor: 1d"))).await;
    pass("7d").await;
    assert_eq!(copies(&cold).len(), 4);
    rig.apply(&archiving("keepFor: 1d")).await;
    pass("1m").await;
    assert_eq!(copies(&cold), ["forever/a", "keep-me/x", "keep-1s/y"]);
    assert_eq!(cold.contents("cold").len(), 5);
}

#[tokio::test(start_paused = true)]
async fn a_marker_that_takes_the_null_versions_place_waits_for_its_copy() {
    let (mut rig, cold) = with_cold(Rig::new(Flavor::SeaweedFS, Versioning::Suspended));
    rig.write("a");
    rig.apply(&format!("allowUnconditionalDelete: true, {}", archiving(""))).await;
    pass("2m").await;
    assert_eq!((rig.store.get(B, "a").is_none(), copies(&cold)), (true, vec!["forever/a".into()]));
}

#[tokio::test(start_paused = true)]
async fn what_has_come_out_of_the_archive_is_not_fed_back() {
    let (mut rig, cold) = with_cold(Rig::plain());
    rig.write("cold/objects/back/forever/bucket/objects/there/forever/a");
    rig.apply(&archiving("")).await;
    pass("2m").await;
    assert_eq!((rig.state(), copies(&cold).len()), ((1, "Stalled/Rejected".into()), 0));
    assert!(rig.blocker().status.unwrap().message.contains("feed into itself"));
}

#[tokio::test(start_paused = true)]
async fn a_delete_that_a_write_stops_is_recorded_as_skipped() {
    let (mut rig, _cold) = with_cold(Rig::plain());
    rig.write("a b");
    rig.before(Op::Remove, |store| drop(store.write(B, "a", "new")));
    rig.apply(&format!("auditLog: {{{COLD}}}, {}", rule("expiration: {after: 1h}"))).await;
    pass("90m").await;
    let places = Places::new(&rig.spec, &Pool::new(rig.store.store()), &rig.other_pools);
    let records = places.records("", |_| true).await.unwrap();
    let fates: Vec<_> = records.values().flatten().map(|record| (record.key.as_str(), record.fate())).collect();
    assert_eq!((rig.keys(), fates), ("a".into(), vec![("a", Fate::Skipped), ("b", Fate::Done)]));
}
