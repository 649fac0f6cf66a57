//! Findings on in-memory stores: what they say, and which stage they stop.

use std::time::Duration;

use bytes::Bytes;

use super::*;
use crate::api::Flavor::{self, Aws, Generic, MinIO, SeaweedFS};
use crate::api::KeySpan;
use crate::api::decommission::FindingName::*;
use crate::api::decommission::{AcceptedFinding, BucketState, BucketStatus, DecommissionSpec, DecommissionStatus};
use crate::cancel::Cancellation;
use crate::core::history::{Attributes, Encryption, Versioning};
use crate::engine::control::State;
use crate::engine::deleter::Pool;
use crate::engine::expiry::SourcePolicies;
use crate::engine::moves::summary::summarize;
use crate::engine::moves::{Buffers, Job, run};
use crate::engine::plane::Plane;
use crate::store::memory::{EPOCH, Fault, Memory, Op};
use crate::store::{BucketConfig, ErrorKind};

const B: &str = "bucket";

struct Pair {
    source: Memory,
    target: Memory,
    status: BucketStatus,
    buckets: usize,
}

fn spec(stage: Stage, accepted: &[FindingName]) -> DecommissionSpec {
    let accept_findings = accepted.iter().map(|&name| AcceptedFinding { name, bucket: "*".into() }).collect();
    DecommissionSpec { stage, accept_findings, ..DecommissionSpec::between("old", "new") }
}

impl Pair {
    fn new(from: Flavor, to: Flavor) -> Self {
        let (source, target) = (Memory::new("old", from), Memory::new("new", to));
        source.set_lists_every_key(true);
        source.make_bucket(B, Versioning::Enabled);
        source.write(B, "key", "v1");
        Self { source, target, status: BucketStatus::new(B, B), buckets: 1 }
    }

    /// Runs a new task from the stored status, until it has long been at rest.
    async fn go(&mut self, stage: Stage, accepted: &[FindingName]) -> MovePhase {
        let (plane, cancel) = (Plane::<BucketStatus>::new(&self.source), Cancellation::default());
        let context = plane.context(cancel);
        let expiry = SourcePolicies::new(&context, Pool::new(self.source.store()), Vec::new(), &Default::default());
        let job = Job {
            gateways: None,
            status: self.status.clone(),
            spec: spec(stage, accepted),
            moved_buckets: vec![B.to_owned(); self.buckets].into(),
            target_names: Default::default(),
            expiry: std::sync::Arc::new(expiry),
            source: Pool::new(self.source.store()),
            target: Pool::new(self.target.store()),
            created: EPOCH,
            buffers: Buffers::default(),
            target_has_policy: false,
            tiers: Vec::new(),
            report: None,
        };
        drop(tokio::time::timeout(Duration::from_secs(290), run(context, job, plane.clone())).await);
        self.status = plane.records.lock().status.clone();
        self.status.phase
    }

    fn finding(&self, name: FindingName) -> (Option<Stage>, &str) {
        let found = self.status.findings.iter().find(|finding| finding.name == name);
        found.map_or((None, ""), |finding| (finding.stops, &finding.message))
    }

    fn write(&self, key: &str, attributes: Attributes) {
        self.source.write_with(B, key, &[Bytes::from("v1")], attributes).unwrap();
    }
}

async fn configure(store: &Memory, which: BucketConfig, document: &str) {
    Pool::new(store.store()).put_bucket_config(B, which, document).await.unwrap();
}

async fn configuration(store: &Memory, which: BucketConfig) -> String {
    Pool::new(store.store()).bucket_config(B, which).await.unwrap().unwrap_or_default()
}

fn encrypting(algorithm: &str) -> String {
    let default = format!("<SSEAlgorithm>{algorithm}</SSEAlgorithm>");
    format!("<C><Rule><ApplyServerSideEncryptionByDefault>{default}</ApplyServerSideEncryptionByDefault></Rule></C>")
}

fn retaining(days: u32) -> String {
    format!("<C><Rule><DefaultRetention><Mode>COMPLIANCE</Mode><Days>{days}</Days></DefaultRetention></Rule></C>")
}

#[tokio::test(start_paused = true)]
async fn a_late_bucket_is_copied_and_waits_for_a_persons_word() {
    for by_stage in [false, true] {
        let mut pair = Pair::new(MinIO, MinIO);
        pair.status.found_late = true;
        assert_eq!(pair.go(Stage::Drain, &[]).await, MovePhase::Blocked);
        assert_eq!([pair.source.shape(B, "key"), pair.target.shape(B, "key")], ["v1", "v1"]);
        if by_stage {
            assert_eq!(pair.go(Stage::Copy, &[]).await, MovePhase::InSync);
        }
        assert_eq!(pair.go(Stage::Cutover, if by_stage { &[] } else { &[LateBucket] }).await, MovePhase::CutOver);
    }
}

#[tokio::test(start_paused = true)]
async fn a_replica_that_cannot_be_spared_stops_drain_alone() {
    let mut pair = Pair::new(Generic, MinIO);
    pair.source.configure(B, |bucket| bucket.replicates = true);
    assert_eq!(pair.go(Stage::Cutover, &[SourceReplicates]).await, MovePhase::CutOver);
    assert!(!pair.finding(SourceReplicates).1.contains("keeps"));
    assert_eq!(pair.go(Stage::Drain, &[SourceReplicates]).await, MovePhase::Blocked);
    assert!(pair.status.message.starts_with("Drain is stopped by ReplicaNotSpared."), "{}", pair.status.message);
    assert_eq!(pair.source.shape(B, "key"), "v1");
}

#[tokio::test(start_paused = true)]
async fn a_finding_that_stops_cutover_does_not_stop_a_move_that_is_past_it() {
    let mut pair = Pair::new(SeaweedFS, MinIO);
    pair.source.set_lists_every_key(false);
    assert_eq!(pair.go(Stage::Cutover, &[]).await, MovePhase::Blocked);
    assert_eq!(pair.go(Stage::Cutover, &[UnlistableKeys]).await, MovePhase::CutOver);
    assert_eq!(pair.go(Stage::Drain, &[]).await, MovePhase::Complete);
}

#[tokio::test(start_paused = true)]
async fn defaults_are_carried_at_cutover_and_no_sooner() {
    let mut pair = Pair::new(MinIO, SeaweedFS);
    pair.source.configure(B, |bucket| bucket.object_lock = true);
    configure(&pair.source, BucketConfig::ObjectLock, &retaining(7)).await;
    configure(&pair.source, BucketConfig::Encryption, &encrypting("AES256")).await;
    assert_eq!(pair.go(Stage::Copy, &[]).await, MovePhase::InSync);
    assert_eq!(configuration(&pair.target, BucketConfig::Encryption).await, "");
    assert_eq!(pair.go(Stage::Cutover, &[]).await, MovePhase::CutOver);
    assert!(configuration(&pair.target, BucketConfig::ObjectLock).await.contains("<Mode>COMPLIANCE</Mode><Days>7<"));
    assert!(configuration(&pair.target, BucketConfig::Encryption).await.contains("AES256"));
}

#[tokio::test(start_paused = true)]
async fn a_protection_that_cannot_be_carried_is_foreseen_and_stops_cutover() {
    for cause in ["KMS key", "no KMS", "COMPLIANCE for 1 days", "has another"] {
        let mut pair = Pair::new(MinIO, MinIO);
        match cause {
            "KMS key" => configure(&pair.source, BucketConfig::Encryption, &encrypting("aws:kms")).await,
            "no KMS" => {
                configure(&pair.source, BucketConfig::Encryption, &encrypting("AES256")).await;
                pair.target.set_can_encrypt(Some(false));
            }
            "has another" => {
                pair.target.make_bucket(B, Versioning::Enabled);
                configure(&pair.source, BucketConfig::Policy, r#"{"Statement": [{"Action": "s3:GetObject"}]}"#).await;
                configure(&pair.target, BucketConfig::Policy, r#"{"Statement": [{"Action": "s3:PutObject"}]}"#).await;
            }
            _ => {
                pair.source.configure(B, |bucket| bucket.object_lock = true);
                pair.target.make_locked_bucket(B);
                configure(&pair.source, BucketConfig::ObjectLock, &retaining(7)).await;
                configure(&pair.target, BucketConfig::ObjectLock, &retaining(1)).await;
            }
        }
        for (stage, phase) in [(Stage::Plan, MovePhase::Planned), (Stage::Cutover, MovePhase::Blocked)] {
            assert_eq!(pair.go(stage, &[]).await, phase, "{cause}");
            assert!(pair.status.message.starts_with("Cutover is stopped by BucketProtectionNotCopied."), "{cause}");
            assert!(pair.finding(BucketProtectionNotCopied).1.contains(cause), "{cause}");
        }
        assert_eq!(pair.go(Stage::Cutover, &[BucketProtectionNotCopied]).await, MovePhase::CutOver);
    }
}

#[tokio::test(start_paused = true)]
async fn a_refused_default_stops_cutover_until_the_target_takes_it() {
    let mut pair = Pair::new(MinIO, MinIO);
    configure(&pair.source, BucketConfig::Encryption, &encrypting("AES256")).await;
    let refusing = |op| if op == Op::PutBucketConfig { Fault::Fail(ErrorKind::AccessDenied) } else { Fault::None };
    pair.target.set_hook(move |call| refusing(call.op));
    assert_eq!(pair.go(Stage::Cutover, &[]).await, MovePhase::Blocked);
    pair.target.clear_hooks();
    assert_eq!(pair.go(Stage::Cutover, &[]).await, MovePhase::CutOver);
    assert_eq!(pair.finding(BucketProtectionNotCopied), (None, ""));
}

#[tokio::test(start_paused = true)]
async fn keys_below_another_key_are_counted_also_from_a_checkpoint() {
    let mut pair = Pair::new(SeaweedFS, MinIO);
    pair.source.set_page_size(2);
    pair.source.write_shape(B, "data", "v1,M");
    for key in ["data-old", "data.csv", "data/1", "data/deep/2", "database/3"] {
        pair.source.write(B, key, "v1");
    }
    for _ in 0..2 {
        pair.go(Stage::Plan, &[]).await;
        let (stops, message) = pair.finding(UnlistableOnTarget);
        assert_eq!(stops, Some(Stage::Cutover));
        assert!(message.starts_with(r#"2 versions (4 B), such as "data/1", "data/deep/2"."#), "{message}");
        let left = vec![KeySpan { after: Some("data.csv".into()), through: None }];
        (pair.status.plan, pair.status.pass) = (Some(PlanCounts::default()), Some(Pass { left, ..Pass::default() }));
    }
}

#[tokio::test(start_paused = true)]
async fn a_count_from_a_sample_says_so_and_its_requests_are_bounded() {
    let mut pair = Pair::new(Aws, MinIO);
    pair.target.set_can_encrypt(Some(false));
    for index in 0..1499 {
        pair.write(
            &format!("k{index}"),
            Attributes { encryption: Some(Encryption::StoreKey), ..Attributes::default() },
        );
    }
    pair.go(Stage::Plan, &[]).await;
    let (stops, message) = pair.finding(EncryptionNotSupported);
    assert!(stops == Some(Stage::Cutover) && message.contains("in a sample of 1000 out of 1500"), "{message}");
    assert!(pair.source.calls(Op::Entry) <= 2000);
}

#[tokio::test(start_paused = true)]
async fn in_a_move_of_many_buckets_the_sample_is_small_and_findings_are_whole() {
    let mut pair = Pair::new(Aws, MinIO);
    for index in 0..99 {
        let metadata = [("snowball-auto-extract".into(), "true".into())].into_iter().collect();
        pair.write(&format!("k{index}"), Attributes { metadata, ..Attributes::default() });
    }
    pair.buckets = 51;
    pair.go(Stage::Plan, &[]).await;
    let (stops, message) = pair.finding(ReservedMetadata);
    assert_eq!(stops, Some(Stage::Cutover));
    assert!(message.contains(r#"in a sample of 64 out of 100, such as "k"#), "{message}");
    assert!(message.ends_with("Accept this to copy them so."), "{message}");
}

#[tokio::test(start_paused = true)]
async fn mfa_delete_stops_drain_until_it_is_off() {
    let mut pair = Pair::new(Aws, MinIO);
    pair.source.configure(B, |bucket| bucket.mfa_delete = true);
    pair.go(Stage::Plan, &[]).await;
    assert_eq!(pair.finding(MfaDelete).0, Some(Stage::Drain));
    pair.go(Stage::Drain, &[]).await;
    assert_eq!([&pair.source, &pair.target].map(|store| store.shape(B, "key")), ["v1", "v1"]);
    pair.source.configure(B, |bucket| bucket.mfa_delete = false);
    assert_eq!(pair.go(Stage::Drain, &[]).await, MovePhase::Complete);
}

#[tokio::test(start_paused = true)]
async fn a_target_that_does_not_say_whether_it_encrypts_is_named_and_gets_no_default_once_that_is_accepted() {
    let mut pair = Pair::new(Aws, Generic);
    configure(&pair.source, BucketConfig::Encryption, &encrypting("AES256")).await;
    pair.write("secret", Attributes { encryption: Some(Encryption::StoreKey), ..Attributes::default() });
    pair.go(Stage::Plan, &[]).await;
    assert_eq!(pair.finding(EncryptionNotSupported).0, Some(Stage::Cutover));
    pair.go(Stage::Cutover, &[EncryptionNotSupported]).await;
    assert!(pair.finding(BucketProtectionNotCopied).1.contains("new writes would be in clear"));
    assert_eq!(configuration(&pair.target, BucketConfig::Encryption).await, "");
}

#[tokio::test(start_paused = true)]
async fn an_encrypted_folder_object_moves_to_a_store_that_keeps_it_as_a_directory() {
    let mut pair = Pair::new(Aws, SeaweedFS);
    let attributes = Attributes { encryption: Some(Encryption::StoreKey), ..Attributes::default() };
    pair.source.write_with(B, "dir/", &[Bytes::new()], attributes).unwrap();
    assert_eq!(pair.go(Stage::Drain, &[]).await, MovePhase::Complete);
    assert!(pair.target.get(B, "dir/").is_some());
}

fn at_rest(phase: MovePhase, message: &str) -> DecommissionStatus {
    let bucket = |name| BucketStatus {
        phase,
        state: BucketState::Ready,
        reason: format!("{phase:?}"),
        message: message.into(),
        ..BucketStatus::new(name, name)
    };
    DecommissionStatus { buckets: vec![bucket("a"), bucket("b")], ..DecommissionStatus::default() }
}

#[test]
fn the_summary_names_what_stops_any_bucket_until_it_is_accepted() {
    let mut status = at_rest(MovePhase::Planned, "Nothing stops the move.");
    put_finding(&mut status.buckets[1], NativeLifecycle, Some(Stage::Copy), String::new());
    put_finding(&mut status.buckets[1], KeysNotSupported, Some(Stage::Cutover), String::new());
    let mut message = |accepted| summarize(&spec(Stage::Plan, accepted), 0, &mut status).health.message;
    let both = message(&[]);
    assert!(both.starts_with("Copy is stopped by NativeLifecycle (b). Cutover is stopped by KeysNotSupported (b)."));
    assert!(!both.contains("Nothing stops"));
    assert!(message(&[NativeLifecycle, KeysNotSupported]).starts_with("Cutover is stopped by KeysNotSupported (b)."));

    let mut status = at_rest(MovePhase::InSync, "Stop the writers.");
    put_finding(&mut status.buckets[1], UnlistableKeys, Some(Stage::Cutover), String::new());
    let message = summarize(&spec(Stage::Copy, &[]), 0, &mut status).health.message;
    assert!(message.starts_with("Cutover is stopped by UnlistableKeys (b)."), "{message}");
}

#[test]
fn a_source_that_was_written_to_is_not_called_empty() {
    let mut status = at_rest(MovePhase::Complete, "The source is empty.");
    status.buckets[1].late_writes = 3;
    let summary = summarize(&spec(Stage::Drain, &[]), 0, &mut status);
    assert!(summary.drained.state != State::Ready && summary.drained.reason == crate::api::reason::Reason::LateWrites);
    assert!(summary.health.message.starts_with("The source got 3 writes after cutover, in b."));
    assert!(!summary.health.message.contains("empty"));
}
