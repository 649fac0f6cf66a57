"""`sluice expire`."""

import pytest
import yaml

from harness.cluster import API_VERSION
from harness.moving import either_host
from harness.namespace import PAST, SOON, rule
from harness.process import wait_until
from harness.proxy import DELETES


@pytest.fixture
def policy(tmp_path):
    """Saves a manifest, always under one name."""

    def save(bucket, *rules, **spec):
        spec |= {"poolRef": {"name": "main"}, "bucket": bucket.name, "rules": list(rules)}
        manifest = {"apiVersion": API_VERSION, "kind": "LifecyclePolicy", "metadata": {"name": "logs"}, "spec": spec}
        (tmp_path / "draft").write_text(yaml.safe_dump(manifest))
        return (tmp_path / "draft").replace(tmp_path / "policy.yaml")

    return save


def expire(file, at, *flags):
    return ["expire", "-f", file, "--endpoint", at.endpoint, "--no-probe", *flags]


def test_a_dry_run_counts_and_a_real_one_expires_and_audits(standalone, store, policy):
    bucket = store.bucket(versioned=True)
    bucket.fill(["tmp/a", "tmp/b.keep", "kept"])
    rules, spared = rule(prefix="tmp/", expiration=PAST), [{"glob": "**/*.keep"}]
    (row,) = standalone.cli.json(*expire(policy(bucket, rules, exclude=spared, dryRun=True), store))["policies"]
    assert (row["status"]["lastScan"]["dueVersions"], bucket.shape("tmp/a")) == (1, "v1")
    standalone.cli(*expire("-", store), stdin=policy(bucket, rules, exclude=spared).read_text())
    assert bucket.shapes() == {"tmp/a": "v1,M", "tmp/b.keep": "v1", "kept": "v1"}
    assert [(line["audit"], line["key"]) for line in standalone.audit()] == [("AddMarker", "tmp/a")]
    assert len(standalone.audit(audit="Intent")) == 1


def test_the_guard_holds_until_its_blocker_is_resumed(standalone, minio, policy):
    bucket, keys = minio.bucket(versioned=True), ["a", "b", "c"]
    bucket.fill(keys)
    command = expire(policy(bucket, rule(expiration=PAST), guard={"maxVersions": 2}), minio)
    for _ in range(2):
        held = standalone.cli(*command, check=False)
        assert (held.returncode, "GuardExceeded" in held.stdout, bucket.shapes()) == (
            3,
            True,
            dict.fromkeys(keys, "v1"),
        )
    standalone.cli("blockers", "resume", "--policy", "logs")
    standalone.cli(*command)
    assert bucket.shapes() == dict.fromkeys(keys, "v1,M")


def test_an_edit_of_the_file_stops_what_was_decided_under_the_old_one(standalone, minio, policy, start_proxy):
    bucket, proxy = minio.bucket(versioned=True), start_proxy(minio)
    bucket.fill(["a/1", "b/1"])
    listing = proxy.on("ListObjectVersions", times=1).hold_reply()
    standalone.begin(*expire(policy(bucket, rule(prefix="a/", expiration=PAST)), proxy, "--watch"))
    listing.wait()
    policy(bucket, rule(prefix="b/", expiration=SOON))
    listing.release()
    bucket.wait_shapes({"a/1": "v1", "b/1": "v1,M"})
    wait_until(lambda: [row["state"] for row in standalone.latest().get("policies", [])] == ["Ready"], "a report")
    assert (standalone.stop(), [request.keys for request in proxy.seen(*DELETES)]) == (0, [["b/1"]])


@either_host
def test_it_deletes_nothing_on_either_side_of_a_move(route, new_standalone, minio, minio2, policy):
    r = route(minio.bucket(versioned=True), minio2)
    r.source.put("a")
    r.reach("Copy")
    for bucket in (r.source, r.target):
        held = new_standalone().cli.json(*expire(policy(bucket, rule(expiration=PAST)), bucket.store), check=False)
        assert (held["policies"][0]["reason"], bucket.shapes()) == ("HeldByMove", {"a": "v1"})
