"""Expiry that follows SeaweedFS's change log, and MinIO's feed of hints."""

import json
import shutil

import pytest

from harness.bucket import Bucket
from harness.filers import SecondFiler, logged_events, require_tls
from harness.namespace import SOON, rule
from harness.process import wait_until
from harness.stores import SeaweedFS

# The Predicate stream reads a minute behind.
A_MINUTE_MORE = 180
FOLLOWS = ("EventDriven", None)


def modes(status):
    return [(action["mode"], action.get("degradedReason")) for action in status["actions"]]


def follow(ns, pool, bucket, *rules, **spec):
    policy = ns.policy(pool, bucket, *rules, **spec)
    policy.wait(lambda status: set(modes(status)) == {FOLLOWS}, "the bootstrap")
    return policy


def last_scans(policy):
    return [action["lastScanTime"] for action in policy.status["actions"]]


def bookmark(ns):
    (found,) = (found for found in ns.list("ConfigMap") if found["metadata"]["name"].startswith("sluice-cursors"))
    return found["metadata"], json.loads(found["data"]["bookmark.json"])


def test_every_kind_of_change_expires_with_no_scan_across_restarts(ns, seaweedfs, operator):
    bucket, ballast = seaweedfs.bucket(versioned=True), [f"ballast/{number}" for number in range(200)]
    bucket.fill([*ballast, "late"])
    bucket.write("lone/later", "v1,M")
    policy = follow(
        ns,
        ns.pool(seaweedfs, changeLog={"filers": [seaweedfs.filer]}),
        bucket,
        rule("new", "new/", expiration={"after": "3s"}),
        rule("replaced", "replaced/", noncurrentVersionExpiration={"after": "2s"}),
        rule("lone", "lone/", expiration={"expiredObjectDeleteMarker": True}),
        rule("uploads", abortIncompleteMultipartUpload={"after": "2s"}),
        rule("tags", filter={"tags": {"ttl": "0"}}, expiration=SOON),
    )
    scans = last_scans(policy)
    bucket.set_tags("late", {"ttl": "0"})
    bucket.delete("lone/later", bucket.history("lone/later")[0].version_id)
    expected = dict.fromkeys(ballast, "v1") | {"late": "v1,M"}
    for name, interrupt in {"stopped": operator.stop, "killed": operator.kill}.items():
        for moment in (f"before {name}", f"while {name}"):
            bucket.put(f"new/{moment}")
            bucket.write(f"replaced/{moment}", "v1,v2")
            bucket.write(f"lone/{moment}", "M")
            bucket.start_upload(f"upload/{moment}")
            expected |= {f"new/{moment}": "v1,M", f"replaced/{moment}": "v2"}
            if operator.is_running:
                interrupt()
        operator.start()
    wait_until(lambda: bucket.get("late") is None, "the late tag", A_MINUTE_MORE)
    bucket.wait_shapes(expected)
    wait_until(lambda: not bucket.uploads(), "the aborts")
    assert (last_scans(policy), set(modes(policy.status))) == (scans, {FOLLOWS})
    assert bookmark(ns)[0]["ownerReferences"][0]["name"] == policy.name


@pytest.mark.slow
def test_two_filers_are_both_followed_and_one_retires_quietly(ns, start_store):
    first = start_store(SeaweedFS())
    second = start_store(SecondFiler(first))
    bucket = first.bucket()
    elsewhere = Bucket(second, bucket.name)
    wait_until(elsewhere.exists, "the second filer to learn of the bucket")
    pool = ns.pool(first, changeLog={"filers": [first.filer, second.filer]})
    policy = follow(ns, pool, bucket, rule(expiration={"after": "10s"}))
    scans = last_scans(policy)
    bucket.put("by-first")
    elsewhere.put("by-second")
    policy.wait(lambda status: status["actions"][0]["expired"] == 2, "both to expire")
    assert bucket.keys() == [] and "by-second" in logged_events(second.filer, bucket.name)

    wait_until(lambda: all(cursor["atEnd"] for cursor in bookmark(ns)[1]["cursors"]), "the logs' ends", A_MINUTE_MORE)
    pool.patch(changeLog={"filers": [first.filer]})
    wait_until(lambda: bookmark(ns)[1]["retired"] == [second.filer], "the filer to retire")
    assert (modes(policy.status), policy.blockers(), last_scans(policy)) == ([FOLLOWS], [], scans)


@pytest.mark.slow
def test_the_safety_scan_finds_what_a_killed_filer_lost(ns, start_store, operator):
    store = start_store(SeaweedFS())
    bucket = store.bucket()
    pool = ns.pool(store, changeLog={"filers": [store.filer]})
    policy = follow(ns, pool, bucket, rule(expiration=SOON), scanInterval="45s")
    operator.stop()
    # The filer writes its log out once a minute, which may fall between the write and the kill.
    for key in ("a", "b", "c"):
        bucket.put(f"lost-{key}")
        store.kill()
        store.start()
        if f"lost-{key}" not in logged_events(store.filer, bucket.name):
            break
    else:
        pytest.fail("the filer lost no event")
    assert bucket.get(f"lost-{key}")
    operator.start()
    status = policy.wait(lambda status: status["lastScan"]["dueVersions"], "the safety scan", A_MINUTE_MORE)
    assert (bucket.keys(), modes(status), policy.blockers()) == ([], [FOLLOWS], [])


@pytest.mark.slow
def test_a_replaced_filer_is_a_lost_log_until_a_resume(ns, start_store):
    store = start_store(SeaweedFS())
    bucket = store.bucket()
    policy = follow(ns, ns.pool(store, changeLog={"filers": [store.filer]}), bucket, rule(expiration=SOON))
    wait_until(lambda: all("signature" in cursor for cursor in bookmark(ns)[1]["cursors"]), "the filer's signature")
    store.kill()
    shutil.rmtree(store.folder / "data")
    (store.folder / "data").mkdir()
    store.start()
    store.bucket(bucket.name).put("by-scan")
    blocker = policy.wait_blocker(reason="LostLog", filer=store.filer)
    policy.wait(lambda status: modes(status) == [("ScanOnly", "LostLog")])
    bucket.wait_shapes({})

    blocker.resolve("Resume")
    policy.wait(lambda status: modes(status) == [FOLLOWS])
    policy.scan()
    scans = last_scans(policy)
    bucket.put("by-log")
    bucket.wait_shapes({})
    assert policy.wait_condition("Ready") and last_scans(policy) == scans


@pytest.mark.slow
def test_a_log_that_is_too_short_for_one_action_leaves_its_sibling_alone(ns, seaweedfs):
    pool = ns.pool(seaweedfs, changeLog={"filers": [seaweedfs.filer], "retention": "7d"})
    both = rule(expiration={"days": 30}, noncurrentVersionExpiration={"noncurrentDays": 1})
    status = ns.policy(pool, seaweedfs.bucket(versioned=True), both).scan()
    assert modes(status) == [("ScanOnly", "RetentionBelowHorizon"), FOLLOWS]


@pytest.mark.slow
def test_filers_are_read_over_mutual_tls(ns, start_store):
    store = SeaweedFS()
    client = ns.secret("filer-client", require_tls(store))
    bucket = start_store(store).bucket()
    pool = ns.pool(store, changeLog={"filers": [store.filer], "tlsSecretRef": client.ref})
    policy = follow(ns, pool, bucket, rule(expiration=SOON))
    scans = last_scans(policy)
    bucket.put("a")
    bucket.wait_shapes({})
    assert last_scans(policy) == scans


def test_minios_feed_expires_between_scans_and_the_mode_stays_scan_only(ns, minio):
    bucket = minio.bucket(versioned=True)
    policy = ns.policy(ns.pool(minio), bucket, rule(noncurrentVersionExpiration={"newerNoncurrentVersions": 1}))
    policy.scan()
    scans = last_scans(policy)
    bucket.write("a b/é+", "v1,v2,v3")
    bucket.wait_shapes({"a b/é+": "v2,v3"})
    assert (last_scans(policy), modes(policy.status)) == (scans, [("ScanOnly", None)])


def test_a_filer_of_another_cluster_never_makes_a_full_source_look_drained(ns, seaweedfs, minio, start_store):
    source, other = seaweedfs.bucket(versioned=True), start_store(SeaweedFS())
    source.put("a")
    other.bucket(source.name, versioned=True)
    old = ns.pool(seaweedfs, changeLog={"filers": [other.filer]})
    move = ns.move(old, ns.pool(minio), [source], stage="Drain")
    move.wait(lambda status: "spec.changeLog.filers" in status["buckets"][0]["message"], "the cause")
    assert (move.condition("Drained")["status"], source.shapes()) == ("False", {"a": "v1"})
    old.patch(changeLog={"filers": [seaweedfs.filer]})
    move.wait_phase("Complete")
    assert Bucket(minio, source.name).shapes() == {"a": "v1"}
