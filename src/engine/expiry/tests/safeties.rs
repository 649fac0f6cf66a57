//! The guard, `exclude` and `keepNewestObjects`, by scan and by change log.

use super::*;

const PAST: &str = "date: '2020-01-01'";

fn by_scan_and_by_log() -> [Rig; 2] {
    let mut logged = Rig::new(Flavor::SeaweedFS, Versioning::Enabled);
    logged.use_filers(&["f1"], None);
    [Rig::new(Flavor::MinIO, Versioning::Enabled), logged]
}

#[tokio::test(start_paused = true)]
async fn the_guard_holds_only_the_rule_that_goes_past_it_and_shows_its_backlog() {
    for mut rig in by_scan_and_by_log() {
        rig.write("wide/a wide/b narrow/a");
        pass("3s").await;
        let rule = |id| format!("{{id: {id}, filter: {{prefix: {id}/}}, expiration: {{{PAST}}}}}");
        rig.apply(&format!("guard: {{maxPercent: 50}}, rules: [{}, {}]", rule("wide"), rule("narrow"))).await;
        let (status, blocker) = (rig.scan().await, rig.blocker());
        assert_eq!(
            (blocker.spec.reason, blocker.spec.rule_id.as_deref()),
            (BlockerReason::GuardExceeded, Some("wide"))
        );
        assert!(blocker.status.as_ref().unwrap().message.contains("2 of the bucket's 3 versions"));
        assert_eq!((status.backlog.versions, status.actions[0].mode), (2, Mode::PendingBootstrap));
        assert_eq!(rig.shapes(), "narrow/a=v,M wide/a=v wide/b=v");
        rig.answer(&blocker, Resolution::Resume).await;
        assert_eq!((rig.shapes(), rig.health()), ("narrow/a=v,M wide/a=v,M wide/b=v,M".into(), "Ready/Active".into()));
    }
}

#[tokio::test(start_paused = true)]
async fn excluded_keys_stay() {
    for mut rig in by_scan_and_by_log() {
        let exclude = "exclude: [{glob: '**/*.keep'}, {tags: {hold: 'yes'}}]";
        rig.apply(&format!("{exclude}, {}", rule("expiration: {after: 10s}"))).await;
        rig.write("a/b.keep held other");
        rig.edit("held", tagged("hold"));
        pass("2m").await;
        assert_eq!(rig.shapes(), "a/b.keep=v held=v other=v,M");
        rig.scan().await;
        assert_eq!(rig.shapes(), "a/b.keep=v held=v other=v,M");
    }
}

#[tokio::test(start_paused = true)]
async fn the_newest_objects_stay() {
    for mut rig in by_scan_and_by_log() {
        for key in ["old", "new"] {
            rig.write(key);
            pass("3s").await;
        }
        rig.apply(&rule(&format!("expiration: {{{PAST}, keepNewestObjects: 1}}"))).await;
        rig.scan().await;
        assert_eq!(rig.shapes(), "new=v old=v,M");
    }
}

#[tokio::test(start_paused = true)]
async fn a_marker_does_not_lend_a_whole_object_rule_a_match() {
    for mut rig in by_scan_and_by_log() {
        rig.write("deleted due");
        rig.edit("deleted", tagged("long"));
        rig.edit("due", tagged("short"));
        rig.store.write_shape(B, "deleted", "M");
        pass("3d").await;
        rig.apply("rules: [{id: r, filter: {tags: {short: 'yes'}}, expiration: {days: 1, allVersions: true}}]").await;
        rig.scan().await;
        assert_eq!(rig.shapes(), "deleted=v,M");
    }
}

#[tokio::test(start_paused = true)]
async fn a_policy_that_waits_for_a_safe_delete_goes_on_once_versioning_is_switched_on() {
    for restarts in [false, true] {
        let mut rig = Rig::with_due(Flavor::MinIO, Versioning::Unversioned, "v1").await;
        rig.apply(&rule("expiration: {days: 1}")).await;
        pass("10m").await;
        assert_eq!((&*rig.shapes(), &*rig.health()), ("a=v1", "Stalled/UnconditionalDelete"));
        rig.store.configure(B, |bucket| bucket.versioning = Versioning::Enabled);
        if restarts {
            rig.restart().await;
        }
        pass("1m").await;
        assert_eq!((&*rig.shapes(), &*rig.health()), ("a=v1,M", "Ready/Active"), "restarts: {restarts}");
    }
}
