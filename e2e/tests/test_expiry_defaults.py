"""What a policy does unasked: the guard on later waves, ages after a move, and the advice in its status."""

import hashlib
import re
from datetime import UTC, datetime, timedelta

import yaml

from harness.namespace import PAST, rule
from harness.process import wait_until
from harness.proxy import LISTINGS


def test_the_guard_judges_a_rule_that_is_dated_tomorrow(ns, minio):
    bucket, date = minio.bucket(versioned=True), f"{datetime.now(UTC) + timedelta(days=2):%F}"
    bucket.fill(["a", "b", "c"])
    policy = ns.policy(ns.pool(minio), bucket, rule(expiration={"date": date}), guard={"maxPercent": 10})
    assert f"3 of the bucket's 3 versions by {date}" in policy.wait_blocker(reason="GuardExceeded").status["message"]


def test_the_guard_holds_a_bulk_load_when_it_comes_of_age(ns, minio):
    bucket, keys = minio.bucket(versioned=True), ["a", "b", "c", "d"]
    policy = ns.policy(ns.pool(minio), bucket, rule(expiration={"days": 1}), guard={"maxVersions": 3})
    policy.scan()
    with bucket.backdated(datetime.now(UTC) - timedelta(days=3)):
        bucket.fill(keys)
    policy.scan()
    assert bucket.shapes() == dict.fromkeys(keys, "v1")
    policy.wait_blocker(reason="GuardExceeded").resolve("Resume")
    bucket.wait_shapes(dict.fromkeys(keys, "v1,M"))


def test_the_guards_count_goes_on_from_its_checkpoint(ns, minio, start_proxy, operator):
    bucket, proxy = minio.bucket(versioned=True), start_proxy(minio)
    keys = [f"k{number:04}" for number in range(1001)]
    bucket.fill(keys)
    held = proxy.on(*LISTINGS, where=lambda request: "key-marker" in request.query).hold()
    policy = ns.policy(ns.pool(proxy), bucket, rule(expiration=PAST))
    status = policy.wait(lambda status: status["scan"]["count"]["checkpoint"], "the count's checkpoint")
    operator.stop()
    before = len(proxy.seen(*LISTINGS, bucket=bucket.name))
    operator.start()
    held.release()
    policy.wait_condition("Ready")
    resumed = proxy.seen(*LISTINGS, bucket=bucket.name)[before]
    assert resumed.query["key-marker"] == status["scan"]["count"]["checkpoint"]
    assert bucket.shapes() == dict.fromkeys(keys, "v1,M")


def test_ages_from_before_the_cutover_are_kept_and_a_later_stamp_is_ignored(ns, seaweedfs):
    bucket = seaweedfs.bucket()

    def stamped(key):
        stamp = f"v1;m;{hashlib.sha256(key.encode()).hexdigest()[:32]};2020-01-01T00:00:00Z;id"
        bucket.put(key, Metadata={"sluice-origin": stamp})
        return bucket.history(key)[-1].time

    cutover = stamped("copy") + timedelta(seconds=1)
    tags = [{"Key": "sluice.dev/cutover", "Value": f"{cutover:%FT%TZ}"}]
    seaweedfs.s3.put_bucket_tagging(Bucket=bucket.name, Tagging={"TagSet": tags})
    wait_until(lambda: stamped("forged") >= cutover, "the store's clock to pass the cutover")
    ns.policy(ns.pool(seaweedfs), bucket, rule(expiration={"days": 30})).scan()
    assert bucket.keys() == ["forged"]


def test_keys_that_may_not_read_the_bucket_stall_the_policy(ns, minio, start_proxy):
    bucket, proxy = minio.bucket(versioned=True), start_proxy(minio)
    proxy.on(bucket=bucket.name).fail(403, "AccessDenied")
    policy = ns.policy(ns.pool(proxy), bucket, rule(expiration=PAST))
    assert bucket.name in policy.wait_condition("Stalled", "True", "AccessDenied")["message"]


def test_the_advice_for_an_unversioned_minio_bucket_frees_the_space(ns, minio):
    bucket = minio.bucket()
    with bucket.backdated(datetime.now(UTC) - timedelta(days=9)):
        bucket.put("a")
    expire = rule(expiration={"days": 1})
    policy = ns.policy(ns.pool(minio), bucket, expire)
    message = policy.wait_condition("Stalled", "True", "UnconditionalDelete")["message"]
    [addition] = re.findall("`(.*?)`", message)
    assert "switch versioning on" in message

    bucket.set_versioning("Enabled")
    policy.patch(scanInterval="1h")
    assert "only adds delete markers" in policy.wait_condition("Ready", "True", "Active")["message"]
    # The advised day cannot be waited for, so the marker is given an earlier time.
    bucket.delete("a", bucket.history("a")[-1].version_id)
    with bucket.backdated(datetime.now(UTC) - timedelta(days=3)):
        bucket.delete("a")
    policy.patch(rules=[expire | yaml.safe_load(addition)])
    bucket.wait_shapes({})
    assert "markers" not in policy.wait_condition("Ready", "True", "Active")["message"]
