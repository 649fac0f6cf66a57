"""What turns up on a move's source when nobody is looking any more: a new bucket, or a forgotten writer."""

import pytest

from harness.bucket import Bucket
from harness.moving import CLAIM_TAG, bucket_tags, set_bucket_tags, writes
from harness.process import wait_until
from harness.stores import MinIO


def entry(status, name):
    return {bucket["name"]: bucket for bucket in status["buckets"]}[name]


@pytest.mark.slow
def test_a_bucket_made_after_drain_was_asked_for_is_only_copied_until_it_is_accepted(ns, start_store):
    old, new = start_store(MinIO()), start_store(MinIO())
    Bucket(new, "ready-probe").delete("probe")
    old.bucket(lock=True).put("held", ObjectLockLegalHoldStatus="ON")
    pools = ns.pool(old), ns.pool(new)
    move = ns.move(*pools, [], allBuckets=True, stage="Drain")
    move.wait_phase("Retained")

    def is_held_back(move):
        def has_stopped(status):
            found = entry(status, "late")
            return found["state"] != "Reconciling" and (found["copied"] or found["phase"] == "Complete")

        found = entry(move.wait(has_stopped, "the bucket to go as far as it may"), "late")
        assert (late.shapes(), Bucket(new, "late").shapes()) == ({"a": "v1"}, {"a": "v1"})
        assert found["claim"].endswith(":copying")
        return "LateBucket" in move.wait_condition("Stalled")["message"]

    late = old.bucket("late", versioned=True)
    late.put("a")
    # An edit brings the next listing of the pool forward.
    move.patch(catchUpInterval="1m")
    assert is_held_back(move)
    move.delete()
    restored = ns.move(*pools, [], allBuckets=True, stage="Drain")
    assert is_held_back(restored)

    restored.patch(acceptFindings=[{"name": "LateBucket", "bucket": "late"}])
    restored.wait_phase("Retained")
    assert (late.shapes(), Bucket(new, "late").shapes()) == ({}, {"a": "v1"})


def test_a_write_after_complete_shows_until_the_source_is_switched_off_or_taken_by_another_move(
    ns, cli, operator, minio, minio2, start_proxy
):
    bucket, proxy, cli = minio.bucket(versioned=True), start_proxy(minio), cli.within(ns)
    bucket.put("a")
    pools = ns.pool(proxy), ns.pool(minio2)
    move = ns.move(*pools, [bucket], stage="Drain", catchUpInterval="1s")
    move.wait_phase("Complete")
    since = len(proxy.requests)

    def shows(count):
        status = move.wait(lambda status: status["buckets"][0].get("lateWrites", 0) == count, f"{count} late writes")
        assert (status["phase"], move.condition("Drained")["status"]) == ("Complete", str(not count))
        series = f'sluice_move_late_writes{{namespace="{ns.name}",name="{move.name}"}} {count}'
        wait_until(lambda: series in operator.get("/metrics")[1], series)
        assert cli.json("status")["moves"][0]["lateWrites"] == count

    bucket.write("forgotten", "v1,M")
    shows(2)
    assert bucket.name in cli("status").stdout

    off = proxy.on().reset()
    shows(0)
    off.release()
    shows(2)
    tags = bucket_tags(bucket)
    set_bucket_tags(bucket, {CLAIM_TAG: "back:target:copying"})
    shows(0)
    assert (bucket.shapes(), writes(proxy, since)) == ({"forgotten": "v1,M"}, [])

    set_bucket_tags(bucket, tags)
    move.delete()
    ns.move(*pools, [bucket], stage="Drain").wait_blocker(key="forgotten")
