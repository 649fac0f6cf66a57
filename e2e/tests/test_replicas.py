"""Several replicas: even shares, one move across them, limits that hold for all, and the load of many policies."""

import collections
import threading
import time

import pytest

from harness.bucket import Bucket, in_parallel
from harness.cluster import SYSTEM_NAMESPACE
from harness.namespace import condition_of, rule
from harness.process import wait_until
from harness.stores import MinIO

EXPIRE = rule(expiration={"after": "1s"})


def bucket_leases(cluster):
    return cluster.request("GET", cluster.path("Lease", SYSTEM_NAMESPACE) + "?labelSelector=sluice.dev/lease=bucket")


def wait_shares(cluster, replicas, each):
    def shares():
        holders = (lease["spec"].get("holderIdentity", "") for lease in bucket_leases(cluster)["items"])
        return collections.Counter(holder.partition("_")[0] for holder in holders)

    even = {replica.pod_name: each for replica in replicas}
    wait_until(lambda: shares() == even, f"{each} buckets each", explain=shares)


@pytest.mark.slow
def test_a_moves_buckets_go_to_new_replicas_and_come_back_from_one_that_dies(
    bare_ns, cluster, start_operator, minio, minio2
):
    replicas, buckets = [start_operator()], [minio.bucket(versioned=True) for _ in range(6)]
    for bucket in buckets:
        bucket.write("a", "v1,M,v2")
    move = bare_ns.move(bare_ns.pool(minio), bare_ns.pool(minio2), buckets, stage="Copy")
    wait_shares(cluster, replicas, 6)
    replicas += [start_operator(), start_operator()]
    wait_shares(cluster, replicas, 2)
    move.wait_phase("InSync")

    replicas.pop(0).kill()
    wait_shares(cluster, replicas, 3)
    move.patch(stage="Drain")
    status = move.wait_phase("Complete")
    assert [Bucket(minio2, bucket.name).shapes() for bucket in buckets] == [{"a": "v1,M,v2"}] * 6
    assert status["progress"]["removedVersions"] == 12
    removals = [len(replica.audit(audit="RemoveFromSource")) for replica in replicas]
    assert sum(removals) == 18 and min(removals) > 0
    wait_until(lambda: not bucket_leases(cluster)["items"], "the Leases to be removed")
    move.patch(catchUpInterval="1m")
    move.wait_phase("Complete")


def test_a_pools_concurrency_holds_across_replicas(bare_ns, cluster, start_operator, minio, start_proxy):
    replicas, proxy = [start_operator(), start_operator()], start_proxy(minio)
    pool, buckets = bare_ns.pool(proxy, limits={"concurrency": 4}), [minio.bucket(versioned=True) for _ in range(2)]
    policies = [bare_ns.policy(pool, bucket, EXPIRE) for bucket in buckets]
    wait_shares(cluster, replicas, 1)
    lock, running = threading.Lock(), [0]

    def count(_, forward):
        with lock:
            running.append(running[-1] + 1)
        time.sleep(0.1)
        reply = forward()
        with lock:
            running.append(running[-1] - 1)
        return reply

    proxy.on("DeleteObject").handle(count)
    listings = proxy.on("ListObjectVersions").hold()
    for bucket, policy in zip(buckets, policies, strict=True):
        bucket.fill(f"k{number}" for number in range(40))
        policy.request_scan()
    listings.release()
    wait_until(lambda: [len(replica.audit()) for replica in replicas] == [40, 40], "both replicas to finish")
    assert 2 <= max(running) <= 4


def test_work_goes_on_after_every_lease_is_deleted(ns, cluster, operator, minio):
    bucket = minio.bucket(versioned=True)
    policy = ns.policy(ns.pool(minio), bucket, EXPIRE)
    policy.wait_condition("Ready")
    for selector in ("?labelSelector=sluice.dev/lease=bucket", ""):
        cluster.request("DELETE", cluster.path("Lease", SYSTEM_NAMESPACE) + selector)
        wait_shares(cluster, [operator], 1)
    bucket.put("a")
    bucket.wait_shapes({"a": "v1,M"})


def test_a_second_move_of_one_bucket_waits_and_says_why(ns, minio, minio2):
    bucket, old, new = minio.bucket(versioned=True), ns.pool(minio), ns.pool(minio2)
    bucket.put("a")
    first = ns.move(old, new, [bucket], name="first")
    first.wait_phase("Planned")
    second = ns.move(old, new, [bucket], name="second", stage="Copy")
    assert "first" in second.wait_condition("Stalled", "True", "BucketInAnotherMove")["message"]
    assert not Bucket(minio2, bucket.name).exists()
    first.delete()
    second.wait_phase("InSync")


def test_a_write_to_a_bucket_that_was_complete_keeps_the_move_from_completing(ns, minio, minio2, start_proxy):
    early, late, proxy = minio.bucket(versioned=True), minio.bucket(versioned=True), start_proxy(minio)
    early.put("a")
    late.put("a")
    slow = proxy.on(bucket=late.name).fail()
    move = ns.move(ns.pool(proxy), ns.pool(minio2), [early, late], stage="Drain")
    move.wait(lambda status: status["buckets"][0]["phase"] == "Complete")
    early.put("forgotten")
    slow.release()
    blocker = move.wait_blocker(key="forgotten")
    assert move.condition("Drained")["status"] == "False"
    blocker.resolve("Resume")
    move.wait_phase("Complete")
    assert (early.keys(), Bucket(minio2, early.name).keys()) == ([], ["a", "forgotten"])


def test_all_buckets_takes_up_a_new_bucket_and_forgets_one_deleted_before_its_claim(ns, start_store):
    old, new = start_store(MinIO()), start_store(MinIO())
    old.bucket("junk")
    move = ns.move(ns.pool(old), ns.pool(new), [], allBuckets=True)
    move.wait_phase("Planned")
    old.s3.delete_bucket(Bucket="junk")
    old.bucket("late")
    move.patch(catchUpInterval="1m")
    move.wait(lambda status: {entry["name"] for entry in status["buckets"]} == {"ready-probe", "late"})
    move.wait_phase("Planned")


@pytest.mark.parametrize("count", [50, pytest.param(500, marks=pytest.mark.slow)])
def test_many_policies_become_ready_and_then_cost_no_writes_but_the_replicas_own(
    bare_ns, cluster, start_operator, start_store, count
):
    store = start_store(MinIO())
    pool, monthly = bare_ns.pool(store), rule(expiration={"days": 30})
    in_parallel(lambda _: bare_ns.policy(pool, store.bucket(versioned=True), monthly), range(count))
    began = time.monotonic()
    operator = start_operator()

    def all_ready():
        time.sleep(1)
        return all(condition_of(policy, "Ready").get("status") == "True" for policy in bare_ns.list("LifecyclePolicy"))

    wait_until(all_ready, "every policy to be Ready", timeout=400)
    print(f"Ready after {time.monotonic() - began:.0f} s, in {operator.peak_memory() >> 20} MiB")
    before, versions = cluster.writes(), bucket_leases(cluster)["items"]
    wait_until(lambda: cluster.writes()["leases"] >= before["leases"] + 5, "a few renewals")
    assert cluster.writes()["lifecyclepolicies"] == before["lifecyclepolicies"]
    assert (len(versions), bucket_leases(cluster)["items"]) == (count, versions)
    assert operator.stop() == 0
    assert not any(lease["spec"].get("holderIdentity") for lease in bucket_leases(cluster)["items"])
