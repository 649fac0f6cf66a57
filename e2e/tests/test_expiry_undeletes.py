"""Clients that undelete while noncurrent versions expire, and the record that a killed operator leaves."""

import pytest

from harness.bucket import in_parallel
from harness.namespace import PAST, SOON, rule
from harness.process import wait_until
from harness.proxy import DELETES

NONCURRENT = rule(noncurrentVersionExpiration=SOON)
LARGE = b"x" * (2**20 + 1)


@pytest.mark.parametrize("shape", ["v1,M", "v1,v2"])
def test_a_version_that_is_restored_after_the_last_look_stays(ns, store, start_proxy, shape):
    bucket, proxy = store.bucket(versioned=True), start_proxy(store)
    _, top = bucket.write("a", shape, tags={"kind": "report"}, ContentType="text/csv")
    held = proxy.on(*DELETES, times=1).hold()
    policy = ns.policy(ns.pool(proxy), bucket, NONCURRENT)
    held.wait()
    bucket.delete("a", top)
    assert bucket.get("a") == b"v1"
    held.release()
    policy.scan()
    assert bucket.shapes() == {"a": "v1"}
    assert (bucket.tags("a"), bucket.head("a")["ContentType"]) == ({"kind": "report"}, "text/csv")


def test_a_restore_script_loses_nothing_that_it_has_read(ns, store, start_proxy):
    bucket, proxy = store.bucket(versioned=True), start_proxy(store)
    keys = [f"k{number:03}" for number in range(120)]
    markers = dict(zip(keys, in_parallel(lambda key: bucket.write(key, "v1,M")[1], keys), strict=True))
    first = proxy.on(*DELETES).delay(0.5)
    policy = ns.policy(ns.pool(proxy), bucket, rule(noncurrentVersionExpiration={"after": "2s"}))
    first.wait()
    read = []
    for key in keys:
        bucket.delete(key, markers[key])
        read += [key] if bucket.get(key) else []
    policy.scan()
    assert read and [key for key in read if bucket.get(key) != b"v1"] == []
    assert set(bucket.shapes().values()) == {"v1"}


def test_an_undelete_of_a_large_version_that_is_overtaken_opens_a_blocker(ns, seaweedfs, start_proxy, operator):
    bucket, proxy = seaweedfs.bucket(versioned=True), start_proxy(seaweedfs)
    version, marker = bucket.put("a", LARGE), bucket.delete("a")
    held = proxy.on(*DELETES).hold()
    policy = ns.policy(ns.pool(proxy), bucket, NONCURRENT)
    held.wait()
    bucket.delete("a", marker)
    held.release()
    blocker = policy.wait_blocker(reason="UndeleteOvertaken", key="a", versionId=version)
    assert len(operator.audit(audit="Overtaken", versionId=version)) == 1
    blocker.resolve("Resume")
    policy.wait_condition("Ready")


def test_a_killed_operator_has_recorded_what_it_was_deleting(ns, seaweedfs, start_proxy, operator):
    bucket, proxy = seaweedfs.bucket(), start_proxy(seaweedfs)
    bucket.fill(["a", "b"])
    held = proxy.on(*DELETES).hold_reply()
    ns.policy(ns.pool(proxy), bucket, rule(expiration=PAST))
    held.wait()
    wait_until(lambda: bucket.keys() == [], "the store to delete")
    operator.kill()
    assert operator.audit(audit="DeleteObject") == []
    assert [line["key"] for line in operator.audit(audit="Intent", act="DeleteObject")] == ["a", "b"]
