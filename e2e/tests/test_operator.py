"""The operator as a Kubernetes citizen: Leases, limits, probes, shutdown, Events and kubectl's tables."""

import json
import os
import re
import signal
import threading
import time

from harness import ROOT
from harness.cluster import SYSTEM_NAMESPACE
from harness.namespace import PAST, SOON, rule
from harness.process import PATIENCE, free_port, run, stays, wait_until
from harness.proxy import DELETES, LISTINGS

EXPIRE = rule(expiration=PAST)
SHORT_LEASE = "--lease-duration=5s"
# Longer than any wait, so a handover inside a wait cannot be a Lease that ran out.
LONG_LEASE = "--lease-duration=10m"


def holders(cluster):
    """The pod that holds each bucket's Lease, by bucket name."""
    path = cluster.path("Lease", SYSTEM_NAMESPACE) + "?labelSelector=sluice.dev/lease=bucket"
    return {
        lease["metadata"]["annotations"]["sluice.dev/bucket"].rpartition("/")[2]: holder.partition("_")[0]
        for lease in cluster.request("GET", path)["items"]
        if (holder := lease["spec"].get("holderIdentity"))
    }


def table(ns, *args):
    header, *rows = ns.kubectl("get", *args).stdout.splitlines()
    columns = [(match[0].strip(), match.start(), match.end()) for match in re.finditer(r"\S.*?(\s{2,}|$)", header)]
    columns[-1] = (*columns[-1][:2], None)
    return [{name: row[start:end].strip() for name, start, end in columns} for row in rows]


def test_two_replicas_share_buckets_and_each_key_is_expired_once(bare_ns, cluster, start_operator, minio):
    replicas, pool = [start_operator(), start_operator()], bare_ns.pool(minio)
    buckets = [minio.bucket(versioned=True) for _ in range(4)]
    for bucket in buckets:
        bucket.fill("abc")
    policies = [bare_ns.policy(pool, bucket, EXPIRE) for bucket in buckets]
    even = sorted([replica.pod_name for replica in replicas] * 2)
    wait_until(lambda: sorted(holders(cluster).values()) == even, "two buckets each", explain=lambda: holders(cluster))
    for policy in policies:
        policy.scan()
    assert [bucket.shapes() for bucket in buckets] == [dict.fromkeys("abc", "v1,M")] * 4
    acts = sorted((line["bucket"], line["key"]) for replica in replicas for line in replica.audit())
    assert acts == sorted((bucket.name, key) for bucket in buckets for key in "abc")


def test_a_standby_is_ready_and_takes_over_from_a_killed_holder(bare_ns, cluster, start_operator, minio):
    first, bucket = start_operator(SHORT_LEASE), minio.bucket(versioned=True)
    bare_ns.policy(bare_ns.pool(minio), bucket, rule(expiration=SOON)).wait_condition("Ready")
    replicas = {replica.pod_name: replica for replica in (first, start_operator(SHORT_LEASE))}
    holder = wait_until(lambda: holders(cluster).get(bucket.name), "a holder")
    replicas.pop(holder).kill()
    (standby,) = replicas.values()
    assert standby.get("/readyz")[0] == 200
    bucket.put("a")
    wait_until(standby.audit, "the standby to act")
    assert (bucket.shapes(), holders(cluster)) == ({"a": "v1,M"}, {bucket.name: standby.pod_name})


def test_a_holder_that_was_paused_past_its_lease_deletes_nothing_on_waking(
    bare_ns, cluster, start_operator, minio, start_proxy
):
    first, bucket, proxy = start_operator(SHORT_LEASE), minio.bucket(versioned=True), start_proxy(minio)
    policy = bare_ns.policy(bare_ns.pool(proxy), bucket, EXPIRE)
    policy.scan()
    bucket.put("a")
    # The second listing is the re-read just before the delete.
    held = proxy.on(*LISTINGS, skip=1, times=1).hold_reply()
    policy.request_scan()
    held.wait()
    first.pause()
    held.release()
    second = start_operator(SHORT_LEASE)
    wait_until(second.audit, "the second replica to act")
    first.resume()
    stays(lambda: len(proxy.seen(*DELETES)) == 1, "one delete was sent")
    assert (first.audit(), bucket.shapes()) == ([], {"a": "v1,M"})
    wait_until(first.is_ready, "the first replica to be a standby")


def test_sigterm_awaits_the_delete_in_flight_and_hands_over_at_once(
    bare_ns, cluster, start_operator, minio, start_proxy
):
    first, bucket, proxy = start_operator(LONG_LEASE), minio.bucket(versioned=True), start_proxy(minio)
    bucket.put("a")
    held = proxy.on(*DELETES).hold()
    policy = bare_ns.policy(bare_ns.pool(proxy), bucket, EXPIRE)
    held.wait()
    os.kill(first.pid, signal.SIGTERM)
    stays(lambda: first.is_running and bucket.name in holders(cluster), "it waits, and keeps the Lease", seconds=2)
    held.release()
    assert first.wait() == 0
    assert (holders(cluster), [line["audit"] for line in first.audit()]) == ({}, ["AddMarker"])

    bucket.put("b")
    start_operator(LONG_LEASE)
    assert policy.scan()["actions"][0]["expired"] == 2


def test_deleting_the_last_policy_frees_the_lease_and_leaves_the_data(ns, cluster, minio):
    bucket = minio.bucket(versioned=True)
    policy = ns.policy(ns.pool(minio), bucket, rule(expiration=SOON))
    policy.wait_condition("Ready")
    assert bucket.name in holders(cluster)
    policy.delete()
    wait_until(lambda: not holders(cluster) and not policy.find(), "the policy and its Lease to go")
    bucket.put("a")
    stays(lambda: bucket.shapes() == {"a": "v1"}, "nothing is deleted")


def test_with_the_api_server_down_it_stays_alive_deletes_nothing_and_recovers(bare_ns, cluster, start_operator, minio):
    operator, bucket = start_operator(SHORT_LEASE), minio.bucket(versioned=True)
    policy = bare_ns.policy(bare_ns.pool(minio), bucket, rule(expiration=SOON))
    policy.wait_condition("Ready")
    cluster.kill()
    bucket.put("a")
    stays(lambda: operator.get("/healthz")[0] == 200 and bucket.shapes() == {"a": "v1"}, "alive and idle", seconds=7)
    cluster.start()
    bucket.wait_shapes({"a": "v1,M"})
    policy.scan()


def test_concurrency_is_shared_by_a_pools_policies(ns, minio, start_proxy):
    proxy, lock, count = start_proxy(minio), threading.Lock(), {"now": 0, "peak": 0}

    def measure(_, forward):
        with lock:
            count["now"] += 1
            count["peak"] = max(count.values())
        time.sleep(0.02)
        reply = forward()
        with lock:
            count["now"] -= 1
        return reply

    # An event feed stays open, and takes no slot.
    proxy.on(where=lambda request: request.op != "GetBucketEvents").handle(measure)
    pool, buckets = ns.pool(proxy, limits={"concurrency": 3}), [minio.bucket(versioned=True) for _ in range(2)]
    keys = [f"k{number}" for number in range(30)]
    for bucket in buckets:
        bucket.fill(keys)
    for policy in [ns.policy(pool, bucket, EXPIRE) for bucket in buckets]:
        policy.wait_condition("Ready")
    assert [bucket.shapes() for bucket in buckets] == [dict.fromkeys(keys, "v1,M")] * 2
    assert count["peak"] == 3


def test_the_request_rate_is_kept_and_an_edit_applies_at_once(ns, minio, start_proxy):
    bucket, proxy, rate = minio.bucket(versioned=True), start_proxy(minio), 3
    # At this rate the whole job would outlast any wait.
    bucket.fill(f"k{number}" for number in range(400))
    began = time.monotonic()
    pool = ns.pool(proxy, limits={"requestsPerSecond": rate})
    policy = ns.policy(pool, bucket, EXPIRE)
    wait_until(lambda: len(proxy.seen(*DELETES)) >= 3, "three deletes")
    assert len(proxy.requests) <= rate * (time.monotonic() - began + 1)
    pool.patch(limits=None)
    policy.wait(lambda status: status["actions"][0]["expired"] == 400, "the rest")


def test_an_idle_policy_sends_no_listing_and_writes_no_status(ns, minio, start_proxy):
    bucket, proxy = minio.bucket(versioned=True), start_proxy(minio)
    bucket.put("a")
    pool = ns.pool(proxy)
    policy = ns.policy(pool, bucket, rule(expiration={"days": 30}))
    policy.wait_condition("Ready")
    pool.wait_condition("Ready")

    def traces():
        return len(proxy.seen(*LISTINGS)), [
            resource.get()["metadata"]["resourceVersion"] for resource in (pool, policy)
        ]

    before = traces()
    stays(lambda: traces() == before, "nothing moves", seconds=6)


def test_a_new_resource_is_not_healthy_before_the_operator_has_seen_it(bare_ns, minio):
    pool = bare_ns.pool(minio)
    policy = bare_ns.policy(pool, minio.bucket(), EXPIRE)
    assert pool.status == policy.status == {"observedGeneration": -1}


def test_events_mark_transitions_and_never_objects(ns, minio):
    bucket = minio.bucket(versioned=True)
    bucket.fill(f"k{number}" for number in range(30))
    pool = ns.pool(minio)
    policy = ns.policy(pool, bucket, EXPIRE)
    policy.scan()
    policy.scan()
    pool.delete()

    def told():
        return [event["reason"] for event in policy.events() if event["reason"] != "Scanning"]

    wait_until(lambda: "PoolNotFound" in told(), "the Event", explain=told)
    assert told() == ["Active", "PoolNotFound"]
    assert "PoolNotFound" in ns.kubectl("describe", "lifecyclepolicy", policy.name).stdout.partition("Events:")[2]


def test_kubectl_shows_what_a_person_asks_first(ns, store):
    bucket = store.bucket(versioned=True)
    bucket.put("a")
    pool = ns.pool(store)
    policy = ns.policy(pool, bucket, rule(expiration={"days": 30}))
    resources = f"storagepool/{pool.name}", f"lifecyclepolicy/{policy.name}"
    ns.kubectl("wait", "--for=condition=Ready", f"--timeout={PATIENCE}s", *resources)
    (row,) = table(ns, "storagepools")
    assert {"ENDPOINT": store.endpoint, "FLAVOR": store.flavor, "READY": "True"}.items() <= row.items()
    (row,) = table(ns, "lifecyclepolicies", "--output=wide")
    assert {"POOL": pool.name, "BUCKET": bucket.name, "READY": "True", "DUE": "0"}.items() <= row.items()
    assert row["NEXT DUE"] == policy.status["nextDueTime"] and re.fullmatch(r"\d+s", row["LAST SCAN"])
    assert len(ns.kubectl("get", "sluice", "--output=name").stdout.split()) == 2
    assert ns.kubectl("get", "all", "--output=name").stdout == ""


def test_probes_answer_and_every_log_line_is_json(ns, operator, minio):
    bucket = minio.bucket(versioned=True)
    bucket.put("a")
    ns.policy(ns.pool(minio), bucket, EXPIRE).scan()
    assert [operator.get(path)[0] for path in ("/healthz", "/readyz", "/other")] == [200, 200, 404]
    assert operator.stop() == 0
    assert {json.loads(line)["level"] for line in operator.log().splitlines()} == {"INFO"}


def test_a_start_without_crds_says_how_to_install_them(empty_cluster, sluice):
    start = empty_cluster.tool(sluice, "run", f"--http-address=127.0.0.1:{free_port()}", check=False)
    assert start.returncode != 0 and "sluice crds | kubectl apply --server-side -f -" in start.stderr
    empty_cluster.tool("kubectl", "apply", "--server-side", "-f", "-", stdin=run(sluice, "crds").stdout)
    assert len(empty_cluster.sluice_kinds()) == len(list((ROOT / "crds").iterdir()))
