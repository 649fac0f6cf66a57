//! Replication, tiers and limited keys, on MinIO servers that each test starts for itself so that it can stop them.

use std::process::Stdio;
use std::time::Duration;

use tempfile::TempDir;
use tokio::process::{Child, Command};

use super::*;
use crate::core::history::*;
use crate::store::conformance::{kind, list_all, plain, whole};
use crate::store::*;

const USER: &str = "test-root";
const PASSWORD: &str = "test-password";

async fn eventually<T>(what: &str, mut look: impl AsyncFnMut() -> Option<T>) -> T {
    for _ in 0..900 {
        if let Some(found) = look().await {
            return found;
        }
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
    panic!("waited in vain until {what}");
}

struct Server {
    process: Child,
    address: String,
    real: Real,
    folder: TempDir,
}

impl Server {
    async fn start() -> Self {
        let address = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().to_string();
        let folder = TempDir::new().unwrap();
        let process = (Command::new("minio").args(["server", "--address", &address, "--certs-dir", "certs", "data"]))
            .envs([("MINIO_ROOT_USER", USER), ("MINIO_ROOT_PASSWORD", PASSWORD), ("MINIO_CI_CD", "on")])
            .envs([("MINIO_UPDATE", "off"), ("MINIO_BROWSER", "off"), ("AWS_EC2_METADATA_DISABLED", "true")])
            .current_dir(&folder)
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .kill_on_drop(true)
            .spawn()
            .expect("minio is on PATH; run this with `e2e/run cargo test`");
        let connection = connection(&format!("http://{address}"), USER, PASSWORD);
        let connect = async || S3::connect(connection.clone(), Limiter::new(Limits::default())).await.ok();
        Self { real: Real(eventually("MinIO is up", connect).await), process, address, folder }
    }

    /// Runs `mc`, to which this server is `here`. Parts of a server come up after it first answers, so it tries again.
    async fn mc(&self, line: &str) {
        eventually(line, async || {
            let mut mc = Command::new("mc");
            mc.args(["--config-dir", "mc"]).args(line.split(' ')).current_dir(&self.folder);
            mc.env("MC_HOST_here", self.url()).env("MC_UPDATE", "off");
            mc.output().await.expect("mc is on PATH").status.success().then_some(())
        })
        .await;
    }

    fn url(&self) -> String {
        format!("http://{USER}:{PASSWORD}@{}", self.address)
    }
}

#[tokio::test]
async fn a_replica_follows_or_is_spared_and_purges_that_it_misses_are_pending() {
    let (source, mut replica) = tokio::join!(Server::start(), Server::start());
    let (ours, theirs) = (source.real.subject(), replica.real.subject());
    let (bucket, copy) = (ours.bucket(Versioning::Enabled).await, theirs.bucket(Versioning::Enabled).await);
    let remote = format!("--remote-bucket {}/{} --replicate delete,delete-marker", replica.url(), copy.name);
    source.mc(&format!("replicate add here/{} {remote}", bucket.name)).await;
    let bucket = ours.store.bucket(&bucket.name).await.unwrap();
    assert!(bucket.replicates);
    let mut removals = Vec::new();
    for (key, shape) in [("spared", "v1,v2"), ("follows", "v1"), ("late", "v1,v2")] {
        for id in ours.write(&bucket, key, shape).await {
            eventually("it is replicated", async || {
                (!ours.attributes(&bucket, key, &id).await.replication_owed).then_some(())
            })
            .await;
            removals.push(Removal { key: key.to_owned(), id, etag: String::new() });
        }
    }
    let remove = async |at: std::ops::Range<usize>, replica| {
        assert!(ours.store.remove(&bucket, &removals[at], replica).await.iter().all(Result::is_ok));
    };
    remove(0..2, Replica::Spared).await;
    remove(2..3, Replica::Follows).await;
    eventually("the replica is purged", async || theirs.entries(&copy, "follows").await.is_empty().then_some(())).await;
    assert_eq!(theirs.shape(&copy, "spared").await, "v1,v2");
    assert_eq!(ours.store.entry(&bucket, "spared", &removals[0].id).await.unwrap(), None);
    eventually("no purge is pending", async || (!ours.store.purges_pending(&bucket).await.unwrap()).then_some(()))
        .await;

    replica.process.kill().await.unwrap();
    remove(4..5, Replica::Follows).await;
    assert_eq!(ours.store.history(&bucket, "late").await.unwrap().doubt, Some(Doubt::PurgePending));
    remove(3..4, Replica::Follows).await;
    assert_eq!(list_all(&*ours.store, &bucket, KeyRange::default()).await, []);
    assert!(ours.store.purges_pending(&bucket).await.unwrap());
    let owed = ours.write(&bucket, "owed", "v1").await;
    assert!(ours.attributes(&bucket, "owed", &owed[0]).await.replication_owed);
    assert_eq!(ours.entries(&bucket, "owed").await[0].attributes, None);
}

#[tokio::test]
async fn a_free_version_is_no_marker_and_the_live_version_stays_current() {
    let (hot, mut cold) = tokio::join!(Server::start(), Server::start());
    let subject = hot.real.subject();
    let (bucket, tier) =
        (subject.bucket(Versioning::Enabled).await, cold.real.subject().bucket(Versioning::Unversioned).await);
    let keys = format!("--access-key {USER} --secret-key {PASSWORD}");
    hot.mc(&format!("ilm tier add minio here COLD --endpoint http://{} {keys} --bucket {}", cold.address, tier.name))
        .await;
    hot.mc(&format!("ilm rule add here/{} --transition-days 0 --transition-tier COLD", bucket.name)).await;
    for key in ["k", "k", "only"] {
        subject.write(&bucket, key, "body").await;
        let moved = async || subject.entries(&bucket, key).await.pop().unwrap().storage_class;
        assert_eq!(eventually("it is transitioned", moved).await, "COLD");
    }
    assert_eq!(subject.shape(&bucket, "k").await, "body,body");
    cold.process.kill().await.unwrap();
    let entries = subject.entries(&bucket, "k").await;
    assert_eq!(kind(subject.store.read(&bucket, "k", &entries[1], None).await), Some(ErrorKind::Unavailable));
    subject.remove(&bucket, "k", &entries[0]).await.unwrap();
    subject.remove(&bucket, "only", &subject.entries(&bucket, "only").await[0]).await.unwrap();
    let listed = list_all(&*subject.store, &bucket, KeyRange::default()).await;
    let facts: Vec<_> =
        listed.iter().map(|history| (&history.entries[..], history.free_versions, &history.doubt)).collect();
    assert_eq!(facts, [(&entries[1..], 1, &None), (&[], 1, &None)]);
}

#[tokio::test]
async fn keys_that_may_not_read_tags_never_see_a_version_as_untagged_and_cannot_delete() {
    let server = Server::start().await;
    let (subject, mut write) = (server.real.subject(), plain("tmp/k"));
    let bucket = subject.bucket(Versioning::Enabled).await;
    server.mc(&format!("version enable here/{} --excluded-prefixes tmp/", bucket.name)).await;
    let bucket = subject.versioned(&bucket).await;
    write.attributes.tags.insert("keep".to_owned(), "true".to_owned());
    assert_eq!(subject.store.put(&bucket, &write, whole("body")).await.unwrap().id, NULL_ID);

    let statement = r#"{"Effect":"Allow","Action":["s3:ListBucket","s3:GetObject"],"Resource":["arn:aws:s3:::*"]}"#;
    std::fs::write(
        server.folder.path().join("policy.json"),
        format!(r#"{{"Version":"2012-10-17","Statement":[{statement}]}}"#),
    )
    .unwrap();
    server.mc("admin policy create here limited policy.json").await;
    server.mc("admin user add here limited limited-password").await;
    server.mc("admin policy attach here limited --user limited").await;
    let limited =
        Real::connect(connection(&format!("http://{}", server.address), "limited", "limited-password")).await.subject();
    let history = limited.store.history(&bucket, "tmp/k").await.unwrap();
    assert_eq!((history.versioning, &history.entries[0].attributes), (Versioning::Unversioned, &None));
    assert_eq!(kind(limited.store.entry(&bucket, "tmp/k", NULL_ID).await), Some(ErrorKind::AccessDenied));
    assert_eq!(kind(limited.remove(&bucket, "tmp/k", &history.entries[0]).await), Some(ErrorKind::AccessDenied));
}
