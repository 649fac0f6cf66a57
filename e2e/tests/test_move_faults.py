"""Moves under faults: each ends with the target equal to what was written, and a transient error needs no person."""

import random

import pytest

from harness.moving import either_host
from harness.proxy import DELETES, Reply

MIB = 1 << 20
PARTS = [random.Random(n).randbytes(size) for n, size in enumerate([5 * MIB, 5 * MIB, 2 * MIB])]


def sample(store):
    source = store.bucket(versioned=True)
    for number, shape in enumerate(["v1,M,v2", "v1,M", "v1,v1", "v1,v2,v3"] * 2):
        source.write(f"k{number}", shape)
    source.put_multipart("parts", PARTS)
    source.put("streamed", PARTS[2])
    return source


def assert_moved(r, move, written, timeout=300):
    move.wait_phase("Complete", timeout)
    assert (r.target.shapes(), r.source.keys()) == (written, [])
    assert r.target.uploads() == move.blockers(phase=None) == []


@either_host
@pytest.mark.slow_cases("seaweedfs-to-minio-operator", "minio-to-seaweedfs-standalone")
def test_a_write_whose_reply_is_lost_leaves_exactly_one_copy(route, across):
    r = route(sample(across[0]), across[1], proxied=True)
    written = r.source.shapes()
    chosen = [("PutObject", "k2"), ("DeleteObject", "k1"), ("CompleteMultipartUpload", "parts")]
    rules = [r.target_proxy.on(op, key=key, times=1).drop_reply() for op, key in chosen]
    rules.append(r.source_proxy.on(*DELETES, times=1).drop_reply())
    assert_moved(r, r.move("Drain"), written)
    assert all(rule.hits for rule in rules)


@either_host
def test_a_write_that_lands_after_its_connection_broke_leaves_exactly_one_copy(route, minio, seaweedfs, host):
    r = route(sample(minio), seaweedfs, proxied=True)
    written = r.source.shapes()
    late = r.target_proxy.on("DeleteObject", key="k1", times=1).delay(6)
    move = r.move("Drain")
    late.wait()
    host.kill()
    host.start()
    assert_moved(r, move, written)


@pytest.mark.slow_cases("seaweedfs-to-minio")
def test_every_kind_of_passing_fault_on_both_pools_needs_no_person(route, across):
    r = route(sample(across[0]), across[1], proxied=True)
    written = r.source.shapes()
    inside_a_200 = Reply(200, [], b"<Error><Code>InternalError</Code></Error>")
    source, target = r.source_proxy, r.target_proxy
    rules = [
        source.on("ListObjectVersions", times=1).truncate_reply(),
        source.on("ListObjectVersions", skip=1, times=1).fail(503, "SlowDown"),
        source.on("GetObject", key="k0", times=2).corrupt_reply(),
        source.on("GetObject", key="k3", times=1).reset(),
        source.on("GetObject", key="streamed", times=1).truncate_reply(),
        source.on("GetObject", key="streamed", times=1).corrupt_reply(),
        source.on("DeleteObjects", times=1).handle(lambda *_: inside_a_200),
        target.on("ListObjectVersions", times=1).handle(lambda *_: inside_a_200),
        target.on("PutObject", key="k4", times=2).corrupt_request(),
        target.on("PutObject", key="k6", times=2).fail(503, "SlowDown"),
        target.on("UploadPart", times=1).corrupt_request(),
        target.on("CompleteMultipartUpload", times=1).handle(lambda *_: inside_a_200),
        target.on("GetObject", key="k7", times=1).corrupt_reply(),
        target.on("PutBucketTagging", skip=1, times=1).drop_reply(),
    ]
    assert_moved(r, r.move("Drain"), written)
    assert all(rule.hits for rule in rules)


def test_a_bit_that_flips_in_a_multipart_read_never_becomes_a_copy(route, across):
    source = across[0].bucket(versioned=True)
    source.put_multipart("parts", PARTS)
    r = route(source, across[1], proxied=True)
    flipping = r.source_proxy.on("GetObject").corrupt_reply()
    move = r.move("Drain", retryBudget={"attempts": 2})
    blocker = move.wait_blocker(reason="VerificationFailed", key="parts")
    move.wait_phase("Blocked")
    assert (source.keys(), r.target.keys(), r.target.uploads()) == (["parts"], [], [])
    flipping.release()
    blocker.resolve("Retry")
    move.wait_phase("Complete")
    assert r.target.get("parts") == b"".join(PARTS)


def test_keys_that_cannot_delete_open_a_blocker_and_keep_the_source(ns, store, minio2):
    source = store.bucket(versioned=True)
    source.write("a", "v1,v2")
    user = store.user("no-delete", source)
    accepted = [{"name": name, "bucket": "*"} for name in ("UnlistableKeys", "BucketProtectionNotCopied")]
    move = ns.move(ns.pool(store, user=user), ns.pool(minio2), [source], stage="Drain", acceptFindings=accepted)
    blocker = move.wait_blocker(reason="AccessDenied", key="a")
    assert source.shapes() == {"a": "v1,v2"}
    store.grant(user, "all")
    blocker.resolve("Retry")
    move.wait_phase("Complete")


@either_host
@pytest.mark.parametrize("to", ["minio2", "seaweedfs"])
@pytest.mark.slow_cases("seaweedfs-standalone", "minio2-operator")
def test_sigkill_at_each_kind_of_step_loses_and_duplicates_nothing(request, route, minio, to, host):
    r = route(sample(minio), request.getfixturevalue(to), proxied=True)
    written = r.source.shapes()
    steps = [
        r.target_proxy.on("UploadPart", times=1).hold_reply(),
        r.source_proxy.on("PutBucketTagging", skip=1, times=1).hold_reply(),
        r.source_proxy.on(*DELETES, times=1).hold_reply(),
    ]
    move = r.move("Drain")
    for step in steps:
        step.wait(timeout=200)
        host.kill()
        step.release()
        host.start()
    assert_moved(r, move, written)
