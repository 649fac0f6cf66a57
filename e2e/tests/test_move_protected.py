"""Moves of locked, tiered, replicated and encrypted buckets."""

from datetime import UTC, datetime, timedelta

import pytest

from harness.bucket import Bucket
from harness.moving import accepting, carried, finding, findings
from harness.namespace import rule
from harness.process import wait_until
from harness.stores import MinIO


def retention(mode, seconds):
    until = datetime.now(UTC).replace(microsecond=0) + timedelta(seconds=seconds)
    return {"ObjectLockMode": mode, "ObjectLockRetainUntilDate": until}


def hold(bucket, key, version, status):
    bucket.s3.put_object_legal_hold(Bucket=bucket.name, Key=key, VersionId=version, LegalHold={"Status": status})


def locks(bucket, key):
    versions = [entry.version_id for entry in bucket.history(key) if not entry.is_marker]
    return [{k: v for k, v in carried(bucket, key, id).items() if k.startswith("ObjectLock")} for id in versions]


def test_locked_versions_arrive_intact_and_stay_on_the_source(ns, route, across):
    source = across[0].bucket(lock=True)
    locked = {
        "compliance": retention("COMPLIANCE", 3600),
        "governance": retention("GOVERNANCE", 7200),
        "hold": {"ObjectLockLegalHoldStatus": "ON"},
    }
    for key, lock in locked.items():
        source.write(key, "v1,v2")
        source.put(key, "v3", **lock)
    source.write("free", "v1")
    r = route(source, across[1])
    ns.policy(r.old, source, rule(expiration={"date": "2020-01-01"}))
    move = r.move("Drain")
    status = move.wait_phase("Retained")
    assert r.target.shapes() == dict.fromkeys(locked, "v1,v2,v3,M") | {"free": "v1,M"}
    assert {key: locks(r.target, key) for key in locked} == {key: [{}, {}, lock] for key, lock in locked.items()}
    assert source.shapes() == dict.fromkeys(locked, "v3,M")
    assert [move.condition(name)["status"] for name in ("Ready", "Copied", "Drained")] == ["True", "True", "False"]
    assert status["plan"]["retainVersions"] == status["progress"]["retainedVersions"] == 3
    date = locked["governance"]["ObjectLockRetainUntilDate"].strftime("%Y-%m-%dT%H:%M:%SZ")
    assert date in move.condition()["message"]


def test_a_retained_move_finishes_by_itself_once_the_locks_are_gone(route, across):
    source = across[0].bucket(lock=True)
    held = source.put("held", ObjectLockLegalHoldStatus="ON")
    source.put("held", "v2")
    source.put("timed", **retention("COMPLIANCE", 15))
    r = route(source, across[1])
    move = r.move("Drain", catchUpInterval="1s")
    move.wait_phase("Retained")
    source.wait_shapes({"held": "v1,v2"})
    hold(source, "held", held, "OFF")
    move.wait_phase("Complete")
    assert r.target.shapes() == {"held": "v1,v2", "timed": "v1"}


def test_cutover_carries_lock_edits(route, across):
    source = across[0].bucket(lock=True)
    released = source.put("released", ObjectLockLegalHoldStatus="ON")
    dropped = source.put("dropped", ObjectLockLegalHoldStatus="ON")
    held, longer = source.put("held"), source.put("longer", **retention("GOVERNANCE", 3600))
    r = route(source, across[1])
    move = r.reach("Copy")
    hold(source, "released", released, "OFF")
    hold(source, "dropped", dropped, "OFF")
    source.delete("dropped", dropped)
    hold(source, "held", held, "ON")
    later = retention("GOVERNANCE", 7200)
    extension = {"Mode": "GOVERNANCE", "RetainUntilDate": later["ObjectLockRetainUntilDate"]}
    source.s3.put_object_retention(Bucket=source.name, Key="longer", VersionId=longer, Retention=extension)
    r.advance(move, "Cutover")
    expected = {"released": [{}], "held": [{"ObjectLockLegalHoldStatus": "ON"}], "longer": [later]}
    assert {key: locks(r.target, key) for key in r.target.histories()} == expected


def test_the_targets_default_retention_does_not_lengthen_a_copys(route, across):
    source = across[0].bucket(lock=True)
    short = retention("GOVERNANCE", 3600)
    source.put("short", **short)
    source.put("none")
    r = route(source, across[1])
    across[1].bucket(r.target.name, lock=True)
    default = {"ObjectLockEnabled": "Enabled", "Rule": {"DefaultRetention": {"Mode": "COMPLIANCE", "Days": 365}}}
    r.target.s3.put_object_lock_configuration(Bucket=r.target.name, ObjectLockConfiguration=default)
    r.reach("Cutover")
    assert locks(r.target, "short") == [short]
    now = datetime.now(UTC)
    assert locks(r.target, "none")[0].get("ObjectLockRetainUntilDate", now) < now + timedelta(minutes=5)


@pytest.mark.slow
def test_transitioned_versions_move_and_the_drain_waits_for_the_tier(ns, route, start_store, minio2):
    hot, cold = start_store(MinIO(MINIO_SCANNER_SPEED="fastest")), start_store(MinIO())
    Bucket(hot, "ready-probe").delete("probe")
    hot.s3.delete_bucket(Bucket="ready-probe")
    tier, source = cold.bucket(), hot.bucket(versioned=True)
    keys = ["--access-key", cold.root.access_key, "--secret-key", cold.root.secret_key]
    hot.mc("ilm", "tier", "add", "minio", "store", "COLD", "--endpoint", cold.endpoint, "--bucket", tier.name, *keys)
    hot.mc("ilm", "rule", "add", f"store/{source.name}", "--transition-days", "0", "--transition-tier", "COLD")
    for word in ("v1", "v2"):
        source.put("a", word)
        wait_until(lambda: source.head("a").get("StorageClass") == "COLD", "the transition")
    r = route(source, minio2)
    r.old.patch(tiers=[{"poolRef": ns.pool(cold).ref, "bucket": tier.name}])

    cold.kill()
    move = r.move("Cutover", accept="NativeLifecycle", verify="Checksum")
    move.wait_condition("Ready", "False")
    cold.start()
    move.wait_phase("CutOver")
    assert r.target.shapes() == {"a": "v1,v2"}
    assert "StorageClass" not in r.target.head("a")
    assert finding(move, "StorageClassNotCopied")["message"].startswith("2 versions (4 B)")

    cold.kill()
    move.patch(stage="Drain")
    move.wait_condition("Ready", "False", "FreeVersionsRemain")
    assert set(source.shape("a").split(",")) == {"free"}
    cold.start()
    stray = tier.put("stray")
    move.wait_condition("Ready", "False", "TierNotEmpty", timeout=300)
    tier.delete("stray", stray)
    move.wait_phase("Complete")
    assert (source.keys(), tier.keys(), r.target.shapes()) == ([], [], {"a": "v1,v2"})


def test_an_archived_version_is_a_blocker_that_says_so(route, minio, minio2):
    source = minio.bucket(versioned=True)
    source.fill(["frozen", "warm"])
    r = route(source, minio2, proxied=True)
    archived = r.source_proxy.on("GetObject", key="frozen").fail(403, "InvalidObjectState")
    move = r.move("Drain")
    blocker = move.wait_blocker(reason="Rejected", key="frozen")
    assert "archived" in blocker.status["message"]
    archived.release()
    blocker.resolve("Retry")
    move.wait_phase("Complete")


def replicated(store, to):
    source, replica = store.bucket(versioned=True), to.bucket(versioned=True)
    remote = f"http://{to.root.access_key}:{to.root.secret_key}@127.0.0.1:{to.port}/{replica.name}"
    store.mc(
        "replicate", "add", f"store/{source.name}", "--remote-bucket", remote, "--replicate", "delete,delete-marker"
    )
    for key in ("expired", "moved"):
        source.write(key, "v1,v2,v3")
    replica.wait_shapes({"expired": "v1,v2,v3", "moved": "v1,v2,v3"})
    versions = [entry for history in source.histories().values() for entry in history]
    wait_until(
        lambda: all(source.head(e.key, e.version_id)["ReplicationStatus"] == "COMPLETED" for e in versions),
        "replication",
    )
    return source, replica


@pytest.mark.parametrize("replica_down", [False, True])
def test_a_replica_loses_expired_versions_and_keeps_moved_ones(ns, route, start_store, minio2, replica_down):
    old, mirror = start_store(MinIO(MINIO_SCANNER_SPEED="fastest")), start_store(MinIO())
    source, replica = replicated(old, mirror)
    r = route(source, minio2)
    move = r.move("Drain")
    assert "SourceReplicates" in findings(move.wait_phase("Blocked"))
    move.delete()
    if replica_down:
        mirror.kill()
    ns.policy(r.old, source, rule(prefix="expired", noncurrentVersionExpiration={"newerNoncurrentVersions": 1}))
    move = r.move("Drain", accept="SourceReplicates")
    if replica_down:
        move.wait_condition("Ready", "False", "PurgePending")
        mirror.start()
    move.wait_phase("Complete", timeout=300)
    kept = {"expired": "v2,v3", "moved": "v1,v2,v3"}
    assert (source.keys(), r.target.shapes(), replica.shapes()) == ([], kept, kept)


def test_a_marker_is_not_drained_before_the_replica_has_it(ns, route, start_store, minio2):
    old, mirror = start_store(MinIO(MINIO_SCANNER_SPEED="fastest")), start_store(MinIO())
    source, replica = replicated(old, mirror)
    mirror.kill()
    r = route(source, minio2)
    ns.policy(r.old, source, rule(prefix="expired", expiration={"after": "1s"})).wait_condition("Ready")
    source.wait_shapes({"expired": "v1,v2,v3,M", "moved": "v1,v2,v3"})
    move = r.move("Drain", accept="SourceReplicates")
    move.wait_condition("Ready", "False", "WaitingForSource")
    assert source.shapes() == {"expired": "v1,v2,v3,M"}
    mirror.start()
    move.wait_phase("Complete", timeout=300)
    assert replica.shapes() == r.target.shapes() == {"expired": "v1,v2,v3,M", "moved": "v1,v2,v3"}


def test_encryption_is_carried_and_never_dropped_without_a_persons_word(route, kms_minio, minio2):
    parts = [b"a" * (5 << 20), b"b"]
    source = kms_minio.bucket(versioned=True)
    source.put("s3", ServerSideEncryption="AES256")
    source.put("kms", ServerSideEncryption="aws:kms", SSEKMSKeyId="test")
    source.put_multipart("parts", parts, ServerSideEncryption="AES256")
    r = route(source, kms_minio)
    r.reach("Drain", verify="Checksum")
    assert [r.target.head(key)["ServerSideEncryption"] for key in ("s3", "kms", "parts")] == [
        "AES256",
        "aws:kms",
        "AES256",
    ]
    assert [r.target.get(key) for key in ("s3", "kms", "parts")] == [b"v1", b"v1", b"".join(parts)]

    source = kms_minio.bucket(versioned=True)
    source.put("a", ServerSideEncryption="AES256")
    r = route(source, minio2)
    move = r.move("Drain")
    assert "EncryptionNotSupported" in move.wait_blocker().status["message"]
    assert r.target.keys() == []
    move.patch(acceptFindings=accepting("EncryptionNotSupported"))
    move.wait_phase("Complete")
    assert r.target.shapes() == {"a": "v1"}


def test_a_version_under_a_clients_own_key_is_a_blocker_that_says_so(route, seaweedfs, minio):
    source = seaweedfs.bucket(versioned=True)
    source.put("secret", SSECustomerAlgorithm="AES256", SSECustomerKey="k" * 32)
    move = route(source, minio).move("Drain")
    assert "SSE-C" in move.wait_blocker(reason="Rejected", key="secret").status["message"]
    assert source.keys() == ["secret"]


def test_a_copy_that_the_target_shows_unencrypted_keeps_its_source(route, kms_minio):
    source = kms_minio.bucket(versioned=True)
    source.put("a", ServerSideEncryption="AES256")
    r = route(source, kms_minio, proxied=True)
    r.new.patch(flavor="Generic")

    def hide_encryption(_, forward):
        reply = forward()
        reply.headers = [(name, value) for name, value in reply.headers if "encryption" not in name.lower()]
        return reply

    r.target_proxy.on("HeadObject").handle(hide_encryption)
    blocker = r.move("Drain").wait_blocker(reason="VerificationFailed", key="a")
    assert "without the encryption" in blocker.status["message"]
    assert source.shapes() == {"a": "v1"}
