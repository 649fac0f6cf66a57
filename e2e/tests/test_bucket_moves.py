"""Each bucket of a move has a BucketMove, and can go through the stages by itself."""

import pytest

from harness.bucket import Bucket
from harness.cluster import ApiError
from harness.namespace import Resource
from harness.process import stays, wait_until


def own(move, bucket):
    def found():
        return [one for one in move.namespace.list("BucketMove") if one["spec"]["bucket"] == bucket.name]

    [one] = wait_until(found, f"the BucketMove of {bucket.name}")
    return Resource(move.namespace, "BucketMove", one["metadata"]["name"])


def filled(store, count):
    buckets = [store.bucket(versioned=True) for _ in range(count)]
    for bucket in buckets:
        bucket.write("a", "v1,v2")
    return buckets


def test_buckets_go_through_the_stages_one_at_a_time(ns, minio, minio2):
    first, second = filled(minio, 2)
    move = ns.move(ns.pool(minio), ns.pool(minio2), [first, second], stage="Copy", catchUpInterval="1h")
    move.wait_phase("InSync")
    resting = own(move, second).get()
    assert resting["metadata"]["ownerReferences"][0]["uid"] == move.get()["metadata"]["uid"]

    move.patch(bucketStages=[{"name": first.name, "stage": "Drain"}])
    move.wait(lambda status: [entry["phase"] for entry in status["buckets"]] == ["Complete", "InSync"])
    assert (move.status["phase"], move.condition()["status"]) == ("InSync", "True")
    assert (first.shapes(), second.shapes()) == ({}, {"a": "v1,v2"})
    assert own(move, second).get() == resting

    table = ns.kubectl("get", "bucketmoves", f"--field-selector=spec.subjectRef.name={move.name}").stdout
    header, *rows = (line.split() for line in table.splitlines())
    assert header == ["NAME", "MOVE", "BUCKET", "STAGE", "PHASE", "PERCENT", "COPIED", "BEHIND", "LAG", "AGE"]
    assert {row[2]: row[3:8] for row in rows} == {
        first.name: ["Drain", "Complete", "100", "2", "2"],
        second.name: ["Copy", "InSync", "100", "2", "2"],
    }
    with pytest.raises(ApiError, match="immutable"):
        own(move, second).patch(bucket=first.name)

    move.patch(stage="Drain")
    move.wait_phase("Complete")
    assert Bucket(minio2, second.name).shapes() == {"a": "v1,v2"}


def test_a_misspelt_bucket_stage_lets_no_bucket_go_on(ns, minio, minio2):
    held, other = filled(minio, 2)
    misspelt = [{"name": held.name + "x", "stage": "Copy"}]
    move = ns.move(ns.pool(minio), ns.pool(minio2), [held, other], stage="Drain", bucketStages=misspelt)
    assert held.name + "x" in move.wait_condition("Stalled", reason="UnknownBucket")["message"]
    stays(lambda: not Bucket(minio2, held.name).exists(), "the target to stay untouched", seconds=1)

    move.patch(bucketStages=[{"name": held.name, "stage": "Copy"}])
    move.wait(lambda status: [entry["phase"] for entry in status["buckets"]] == ["InSync", "Complete"])
    assert (held.shapes(), other.shapes()) == ({"a": "v1,v2"}, {})


def test_a_deleted_bucket_move_comes_back_and_goes_on(ns, operator, minio, minio2):
    [bucket] = filled(minio, 1)
    move = ns.move(ns.pool(minio), ns.pool(minio2), [bucket], stage="Cutover")
    move.wait_phase("CutOver")
    before = own(move, bucket).get()
    own(move, bucket).delete()
    after = own(move, bucket).get()
    assert after["metadata"]["uid"] != before["metadata"]["uid"]
    assert after["status"]["cutoverTime"] == before["status"]["cutoverTime"]
    move.patch(stage="Drain")
    move.wait_phase("Complete")
    assert Bucket(minio2, bucket.name).shapes() == {"a": "v1,v2"}
    metrics = operator.get("/metrics")[1]
    for kind in ("StoragePool", "PoolDecommission", "BucketMove"):
        assert f'sluice_reconcile_duration_seconds_count{{kind="{kind}",result="Success"}}' in metrics


def test_status_lists_the_buckets_that_most_need_attention(ns, minio, minio2):
    buckets = [minio.bucket() for _ in range(51)]
    missing = Bucket(minio, "zz-missing")
    move = ns.move(ns.pool(minio), ns.pool(minio2), [*buckets, missing])

    def is_settled(status):
        return {entry["phase"] for entry in status["buckets"][1:]} == {"Planned"}

    status = move.wait(is_settled, "every other bucket to be Planned")
    assert (status["bucketCount"], len(status["buckets"]), len(ns.list("BucketMove"))) == (52, 50, 52)
    assert (status["buckets"][0]["name"], status["buckets"][0]["reason"]) == (missing.name, "BucketNotFound")
