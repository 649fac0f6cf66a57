"""One large bucket: ranges that split as they are listed, replicas that share them, and uploads that go on."""

import os
import re

import pytest

from harness.bench.data import Data
from harness.bucket import Bucket
from harness.cluster import SYSTEM_NAMESPACE
from harness.namespace import PAST, rule
from harness.process import wait_until
from harness.proxy import LISTINGS

MIB = 1 << 20
SHARE = "--share-above=100"
ODD = ["a b", "a+b/c", "a.b/c", "a/.b", "a/b.c/d", "a/b0", "a/é/1", "a0", "z", "é/ü"]


def range_leases(cluster):
    path = cluster.path("Lease", SYSTEM_NAMESPACE)
    return cluster.request("GET", f"{path}?labelSelector=sluice.dev/lease=range")["items"]


def with_short_pages(proxy, size):
    """Cuts each listing after so many entries, as a store with a low limit would."""

    def cut(body):
        entries = list(re.finditer(rb"<(Version|DeleteMarker|Contents)>.*?</\1>", body, re.DOTALL))
        if len(entries) <= size:
            return body
        short = body[: entries[size - 1].end()] + body[entries[-1].end() :]
        return short.replace(b"<IsTruncated>false", b"<IsTruncated>true")

    # The executor's re-read asks for fewer.
    proxy.on(*LISTINGS, where=lambda request: int(request.query.get("max-keys", 0)) > 400).rewrite_reply(cut)


@pytest.mark.parametrize("name", ["minio", "ceph", "garage"])
def test_ranges_that_split_list_every_key_once(request, ns, start_proxy, name):
    store = request.getfixturevalue(name)
    bucket, proxy = store.bucket(), start_proxy(store)
    keys = [*ODD, *(f"a/logs/{number // 60}/{number // 6 % 10}-{number % 6}" for number in range(180))]
    bucket.fill(keys)
    with_short_pages(proxy, 4)
    policy = ns.policy(ns.pool(proxy), bucket, rule(expiration=PAST), dryRun=True)
    assert policy.wait(lambda status: status["lastScan"], "a scan")["lastScan"]["dueVersions"] == len(keys)
    starts = {seen.query.get("key-marker", seen.query.get("start-after")) for seen in proxy.seen(*LISTINGS)}
    assert {start for start in starts - set(keys) if start and re.fullmatch(r"a/logs/\d(/\d)?", start)}


def test_a_first_pass_does_not_list_the_copies_of_other_ranges(ns, minio, minio2, start_proxy):
    source, target = start_proxy(minio), start_proxy(minio2)
    bucket, data = minio.bucket(versioned=True), Data(120, 16)
    data.fill(bucket)
    with_short_pages(source, 20)
    ns.move(ns.pool(source), ns.pool(target), [bucket], stage="Copy").wait_phase("InSync")
    data.check(Bucket(minio2, bucket.name))
    last_write = max(seen.time for seen in target.seen("PutObject", bucket=bucket.name))
    listings = [seen for seen in target.seen("ListObjectVersions", bucket=bucket.name) if seen.time < last_write]
    assert len(listings) >= 6 and max(int(seen.query["max-keys"]) for seen in listings) <= 16


def test_an_idle_replica_copies_and_drains_ranges_of_anothers_bucket(
    bare_ns, cluster, start_operator, minio, minio2, start_proxy
):
    replicas, proxy = [start_operator(SHARE), start_operator(SHARE)], start_proxy(minio)
    bucket, data = minio.bucket(versioned=True), Data(300, 16)
    data.fill(bucket)
    proxy.on("GetObject").delay(0.2)
    with_short_pages(proxy, 6)
    move = bare_ns.move(bare_ns.pool(proxy), bare_ns.pool(minio2), [bucket], stage="Drain", settleTime="0s")
    progress = move.wait_phase("Complete")["progress"]
    data.check(Bucket(minio2, bucket.name))
    assert (progress["copiedVersions"], progress["removedVersions"], bucket.keys()) == (300, 300, [])
    assert len(proxy.seen("GetObject", bucket=bucket.name)) == 300
    removals = [len(replica.audit(audit="RemoveFromSource")) for replica in replicas]
    assert sum(removals) == 300 and min(removals) > 0
    assert not range_leases(cluster)


@pytest.mark.parametrize("is_killed", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_an_idle_replica_expires_ranges_of_anothers_bucket(
    bare_ns, cluster, start_operator, minio, start_proxy, is_killed
):
    replicas = [start_operator(SHARE, "--lease-duration=5s") for _ in range(2)]
    bucket, proxy = minio.bucket(), start_proxy(minio)
    bucket.fill(f"k{number:04}" for number in range(400))
    bucket.put("k0399", "spared")
    with_short_pages(proxy, 5)
    proxy.on("DeleteObjects").delay(0.1)
    small = rule(filter={"objectSizeLessThan": 3}, expiration=PAST)
    pool = bare_ns.pool(proxy)
    policy = bare_ns.policy(pool, bucket, small, allowUnconditionalDelete=True)
    wait_until(lambda: all(replica.audit() for replica in replicas), "both replicas to delete")
    if is_killed:
        holder = range_leases(cluster)[0]["spec"]["holderIdentity"]
        next(replica for replica in replicas if holder.startswith(replica.pod_name)).kill()
    status = policy.wait(lambda status: status["lastScan"], "the scan")
    assert bucket.keys() == ["k0399"]
    assert is_killed or (status["lastScan"]["versions"], status["actions"][0]["expired"]) == (400, 399)
    wait_until(lambda: not range_leases(cluster), "the Leases to be removed")


@pytest.mark.parametrize(
    "name", ["seaweedfs", *(pytest.param(name, marks=pytest.mark.slow) for name in ("minio2", "ceph", "garage"))]
)
def test_an_upload_goes_on_from_its_parts_after_a_pause(request, ns, minio, start_proxy, name):
    store, bucket = request.getfixturevalue(name), minio.bucket()
    proxy, parts = start_proxy(store), [os.urandom(5 * MIB) for _ in range(13)]
    bucket.put_multipart("large", parts)
    source = start_proxy(minio)
    held = source.on("GetObject", where=lambda seen: "range" in seen.headers, skip=9).hold()
    move = ns.move(ns.pool(source), ns.pool(proxy), [bucket], stage="Copy")
    wait_until(lambda: [seen.status for seen in proxy.seen("UploadPart")] == [200] * 9, "nine parts")
    move.patch(suspend=True)
    move.wait_phase("Suspended")
    held.release()
    move.patch(suspend=False)
    move.wait_phase("InSync")
    copy = Bucket(store, bucket.name)
    assert (copy.get("large") == b"".join(parts), copy.head("large")["ETag"]) == (True, bucket.head("large")["ETag"])
    assert (len(proxy.seen("UploadPart", key="large")), "large" in copy.uploads()) == (13, False)


@pytest.mark.parametrize("name", ["minio", "seaweedfs", "garage"])
def test_parts_are_copied_by_the_server_where_both_pools_are_one(request, ns, start_proxy, name):
    store, key = request.getfixturevalue(name), "a b/é+?%"
    bucket, proxy = store.bucket(versioned=name != "garage"), start_proxy(store)
    parts, copy = [os.urandom(5 * MIB), b"end"], Bucket(store, f"{bucket.name}-copy")
    bucket.put_multipart(key, parts)
    if name != "garage":
        bucket.put(key, "newer")
    move = ns.move(
        ns.pool(proxy, "old"),
        ns.pool(proxy, "new"),
        [],
        stage="Copy",
        buckets=[{"name": bucket.name, "targetName": copy.name}],
        acceptFindings=[{"name": "UnconditionalDelete", "bucket": bucket.name}],
    )
    move.wait_phase("InSync")
    assert (copy.head(key)["ETag"], copy.get(key) == bucket.get(key)) == (bucket.head(key)["ETag"], True)
    assert [entry.etag for entry in copy.history(key)] == [entry.etag for entry in bucket.history(key)]
    assert ["x-amz-copy-source" in seen.headers for seen in proxy.seen("UploadPart")] == [True, True]
