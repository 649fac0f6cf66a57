"""guard, exclude and keepNewestObjects, through the executor and in a move, and exclude by a real change log."""

import pytest

from harness.bucket import Bucket
from harness.executor import ExecutorNamespace
from harness.namespace import PAST, SOON, rule
from harness.process import wait_until


@pytest.fixture(params=["executor"])
def setting(request, ns, start_executor):
    """A versioned bucket and its pool."""
    store = request.getfixturevalue("seaweedfs" if request.param == "change-log" else "minio")
    spec = {"changeLog": {"filers": [store.filer]}} if request.param == "change-log" else {}
    maker = ExecutorNamespace(ns, start_executor) if request.param == "executor" else ns
    return store.bucket(versioned=True), maker.pool(store, **spec)


def test_the_guard_holds_the_rule_that_goes_past_it_until_a_resume(ns, setting):
    bucket, pool = setting
    bucket.fill(["wide/a", "wide/b", "narrow/a"])
    rules = [rule(name, f"{name}/", expiration=PAST) for name in ("wide", "narrow")]
    policy = ns.policy(pool, bucket, *rules, guard={"maxPercent": 50})
    blocker = policy.wait_blocker(reason="GuardExceeded", ruleId="wide")
    assert "2 of the bucket's 3 versions" in blocker.status["message"]
    assert policy.scan()["backlog"]["versions"] == 2
    assert policy.status["actions"][0]["mode"] == "PendingBootstrap"
    assert bucket.shapes() == {"wide/a": "v1", "wide/b": "v1", "narrow/a": "v1,M"}
    blocker.resolve("Resume")
    bucket.wait_shapes({"wide/a": "v1,M", "wide/b": "v1,M", "narrow/a": "v1,M"})
    policy.wait_condition("Ready")


@pytest.mark.parametrize("setting", ["change-log", "executor"], indirect=True)
def test_excluded_keys_stay(ns, setting):
    bucket, pool = setting
    policy = ns.policy(pool, bucket, rule(expiration=SOON), exclude=[{"glob": "**/*.keep"}, {"tags": {"hold": "true"}}])
    policy.scan()
    bucket.put("a/b.keep")
    bucket.put("held", tags={"hold": "true"})
    bucket.put("other")
    expected = {"a/b.keep": "v1", "held": "v1", "other": "v1,M"}
    bucket.wait_shapes(expected)
    policy.scan()
    assert bucket.shapes() == expected


def test_the_newest_objects_stay(ns, setting):
    bucket, pool = setting
    bucket.put("old")

    def written_later():
        bucket.put("new")
        return bucket.history("new")[-1].time > bucket.history("old")[0].time

    wait_until(written_later, "the store's clock to move on")
    ns.policy(pool, bucket, rule(expiration=PAST | {"keepNewestObjects": 1})).scan()
    assert (bucket.get("old"), bucket.get("new")) == (None, b"v1")


def test_a_move_carries_what_the_guard_holds(ns, minio, minio2):
    bucket, source = minio.bucket(versioned=True), ns.pool(minio)
    bucket.write("a", "v1,v2,v3,v4")
    keep_one = rule(noncurrentVersionExpiration={"newerNoncurrentVersions": 1})
    ns.policy(source, bucket, keep_one, guard={"maxVersions": 1})
    ns.move(source, ns.pool(minio2), [bucket], stage="Drain").wait_phase("Complete")
    assert Bucket(minio2, bucket.name).shapes() == {"a": "v1,v2,v3,v4"}
