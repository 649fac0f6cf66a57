"""PoolRebalance: measuring, the fixed plan, and the moves that it owns."""

import pytest

from harness.bucket import Bucket
from harness.cluster import ApiError
from harness.namespace import Resource
from harness.process import wait_until
from harness.stores import MinIO


@pytest.fixture
def empty_minio(start_store):
    def start(**env):
        store = start_store(MinIO(**env))
        Bucket(store, "ready-probe").delete("probe")
        store.s3.delete_bucket(Bucket="ready-probe")
        return store

    return start


def fill(store, **kibibytes):
    """Each bucket's size is split over two versions of one key."""
    buckets = {name: store.bucket(name, versioned=True) for name in kibibytes}
    for name, bucket in buckets.items():
        for letter in "ab":
            bucket.put("key", letter * 512 * kibibytes[name])
    return buckets


def rebalance_of(ns, **spec):
    return ns.create("PoolRebalance", "even-out", poolRefs=[{"name": "old"}, {"name": "new"}], **spec)


def test_the_plan_is_fixed_and_its_moves_follow_the_stage_until_a_person_takes_them(ns, empty_minio, operator):
    old, new = empty_minio(), empty_minio()
    buckets = fill(old, reports=48, media=20, logs=12, small=2) | fill(new, other=10)
    ns.pool(old, "old", capacity="100Ki")
    ns.pool(new, "new", capacity="100Ki")
    old.mc("ilm", "rule", "add", "--expire-days", "365", "store/media")
    rebalance = rebalance_of(ns, excludeBuckets=["reports"])

    assert rebalance.wait_condition("Ready", "True", "Planned")["message"].endswith("accepted there: even-out-media.")
    status = rebalance.status
    assert status["pools"] == [
        {"name": "old", "usedBytes": 82 * 1024, "usedPercent": 82, "plannedPercent": 50},
        {"name": "new", "usedBytes": 10 * 1024, "usedPercent": 10, "plannedPercent": 42},
    ]
    planned = [(m["decommission"], m["bucket"], m["from"], m["to"], m["bytes"]) for m in status["moves"]]
    assert planned == [("even-out-media", "media", "old", "new", 20480), ("even-out-logs", "logs", "old", "new", 12288)]
    assert status["skipped"] == [{"bucket": "reports", "pool": "old", "reason": "Excluded"}]
    assert not Bucket(new, "media").exists()
    media, logs = (Resource(ns, "PoolDecommission", name) for name, *_ in planned)
    assert media.get()["metadata"]["ownerReferences"][0]["uid"] == rebalance.get()["metadata"]["uid"]

    media.patch(acceptFindings=[{"name": "NativeLifecycle", "bucket": "media"}])
    fill(old, late=90)
    operator.restart()
    rebalance.patch(stage="Copy")
    rebalance.wait_condition("Ready", "True", "StageReached")
    assert (rebalance.status["phase"], rebalance.status["pools"]) == ("Moving", status["pools"])
    assert [move.status["phase"] for move in (media, logs)] == ["InSync", "InSync"]

    written = buckets["media"].shapes()
    media.patch(stage="Cutover", settleTime="1s")
    rebalance.patch(stage="Plan")
    rebalance.wait_condition("Ready")
    assert (media.spec["stage"], logs.spec["stage"]) == ("Cutover", "Plan")

    for move in (media, logs):
        move.patch(stage="Drain", settleTime="1s")
    rebalance.wait_phase("Complete")
    assert (buckets["media"].keys(), Bucket(new, "media").shapes()) == ([], written)
    assert {line["source"] for line in operator.audit()} == {"rebalance"}

    media.delete()
    rebalance.patch(stage="Copy")
    rebalance.wait_phase("Complete")
    assert media.find() is None


@pytest.mark.slow
def test_a_deleted_move_comes_back_and_deleting_the_rebalance_deletes_no_data(ns, empty_minio, operator, cluster):
    old, new = empty_minio(), empty_minio()
    buckets = fill(old, **{"dotted.name": 40, "stays": 42})
    ns.pool(old, "old", capacity="100Ki")
    ns.pool(new, "new", capacity="100Ki")
    rebalance = rebalance_of(ns, stage="Copy")
    rebalance.wait_condition("Ready", "True", "StageReached")
    move = Resource(ns, "PoolDecommission", rebalance.status["moves"][0]["decommission"])
    uid = move.get()["metadata"]["uid"]
    move.delete()
    wait_until(lambda: (found := move.find()) and found["metadata"]["uid"] != uid, "the move to come back")
    move.wait_phase("InSync")

    # This cluster collects no garbage, so the test deletes what the rebalance owns.
    written = buckets["dotted.name"].shapes()
    rebalance.delete()
    move.delete()
    wait_until(lambda: len(cluster.request("GET", cluster.path("Lease", "sluice-system"))["items"]) == 1, "the release")
    assert (buckets["dotted.name"].shapes(), Bucket(new, "dotted.name").shapes()) == (written, written)
    assert operator.audit() == []

    again = rebalance_of(ns).wait(lambda status: status["plannedTime"])
    assert again["skipped"] == [{"bucket": "dotted.name", "pool": p, "reason": "InAnotherMove"} for p in ("old", "new")]


def test_buckets_that_cannot_move_are_skipped_and_named(ns, empty_minio, minio2):
    old, new, tier = empty_minio(MINIO_SCANNER_SPEED="fastest"), empty_minio(), minio2.bucket()
    fill(old, twin=30, cold=20, busy=10)
    fill(new, twin=2)
    keys = ["--access-key", minio2.root.access_key, "--secret-key", minio2.root.secret_key]
    old.mc("ilm", "tier", "add", "minio", "store", "COLD", "--endpoint", minio2.endpoint, "--bucket", tier.name, *keys)
    archive = old.bucket("archive", versioned=True)
    old.mc("ilm", "rule", "add", "store/archive", "--transition-days", "0", "--transition-tier", "COLD")
    archive.put("key", "a" * 20480)
    wait_until(lambda: archive.head("key").get("StorageClass") == "COLD", "the transition")
    source = ns.pool(old, "old", capacity="100Ki")
    target = ns.pool(new, "new", capacity="100Ki", tiers=[{"poolRef": source.ref, "bucket": "cold"}])
    ns.move(source, target, [Bucket(old, "busy")]).wait_phase("Planned")

    rebalance = rebalance_of(ns)
    assert "tolerance" in rebalance.wait_condition("Ready", "True", "NothingToMove")["message"]
    status = rebalance.status
    assert {skipped["bucket"]: skipped["reason"] for skipped in status["skipped"]} == {
        "twin": "NameTaken",
        "cold": "HoldsTier",
        "busy": "InAnotherMove",
        "archive": "TransitionedVersions",
    }
    assert (status["withinTolerance"], status["pools"][0]["usedPercent"]) == (False, 60)


def test_it_waits_for_its_pools_and_their_capacity_and_rides_out_faults(ns, empty_minio, start_proxy):
    old, new = empty_minio(), empty_minio()
    fill(old, one=10)
    fill(new, two=10)
    proxy = start_proxy(old)
    fault = proxy.on("ListObjectVersions").fail()
    rebalance = rebalance_of(ns)
    rebalance.wait_condition("Ready", "False", "PoolNotFound")
    ns.pool(proxy, "old", capacity="100Ki")
    pool = ns.pool(new, "new")
    assert "new" in rebalance.wait_condition("Stalled", "True", "NoCapacity")["message"]
    pool.patch(capacity=102400)
    rebalance.wait_condition("Ready", "False", "StoreUnavailable")
    fault.release()
    rebalance.wait_condition("Ready", "True", "NothingToMove")
    assert (rebalance.status["phase"], rebalance.status["withinTolerance"]) == ("Complete", True)


@pytest.mark.parametrize(
    "change",
    [
        {"poolRefs": [{"name": "old"}, {"name": "third"}]},
        {"tolerancePercent": 10},
        {"excludeBuckets": ["logs"]},
        {"stage": "Drain"},
    ],
    ids=lambda change: next(iter(change)),
)
def test_rejects_a_change_to_the_plan_and_a_later_stage(bare_ns, change):
    with pytest.raises(ApiError, match=f"spec.{next(iter(change))}"):
        rebalance_of(bare_ns).patch(**change)
