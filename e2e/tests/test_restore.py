"""`archive`, `auditLog` and `sluice restore` on real stores."""

import json
import time
from datetime import UTC, datetime

import pytest
import yaml

from harness.cluster import API_VERSION
from harness.executor import ExecutorNamespace
from harness.namespace import PAST, rule
from harness.process import wait_until
from harness.proxy import DELETES
from harness.stores import Store

MIB = 1 << 20
DESCRIBED = {
    "ContentType": "text/x-odd",
    "CacheControl": "max-age=5",
    "ContentDisposition": 'attachment; filename="a b"',
    "Metadata": {"owner": "ops"},
    "tags": {"team": "web"},
}
# The last is too long to be part of its copy's name.
ODD_KEYS = ["data/a b+&%ü", "data/it's", "data/" + "x" * 230]
BAD = rule("bad", "data/", expiration=PAST, noncurrentVersionExpiration={"after": "1s"})
TIDY = rule("tidy", expiration={"expiredObjectDeleteMarker": True})


def fill(bucket):
    bucket.put("other")
    bucket.put("data/empty", b"")
    bucket.put_multipart("data/parts", [b"a" * 5 * MIB, b"b"], ContentType="a/b", Metadata={"parts": "2"})
    for key in ODD_KEYS:
        bucket.put(key, key, **DESCRIBED)
    return reads(bucket)


def reads(bucket):
    live = (key for key in bucket.histories() if bucket.head(key))
    return {key: (bucket.get(key), bucket.attributes(key)) for key in live}


def logged(bucket):
    names = (key for key in bucket.histories() if "/audit/" in key and not key.endswith(".outcomes.jsonl"))
    return [json.loads(line) for name in names for line in bucket.get(name).splitlines()]


def saved(folder, bucket, *rules, **spec):
    spec |= {"poolRef": {"name": "main"}, "bucket": bucket.name, "rules": list(rules)}
    manifest = {"apiVersion": API_VERSION, "kind": "LifecyclePolicy", "metadata": {"name": "data"}, "spec": spec}
    (folder / "policy.yaml").write_text(yaml.safe_dump(manifest))
    return folder / "policy.yaml"


def place(pool, bucket, **more):
    return {"poolRef": {"name": pool}, "bucket": bucket.name, **more}


@pytest.mark.parametrize(
    ("name", "cold_name", "versioned"),
    [
        ("minio", "seaweedfs", True),
        ("seaweedfs", "minio", False),
        pytest.param("seaweedfs", "minio", True, marks=pytest.mark.slow),
        pytest.param("minio", "garage", False, marks=pytest.mark.slow),
        pytest.param("ceph", "ceph", True, marks=pytest.mark.slow),
    ],
)
def test_a_bad_rule_is_undone_after_a_sigkill(request, standalone, start_proxy, tmp_path, name, cold_name, versioned):
    store, cold = request.getfixturevalue(name), request.getfixturevalue(cold_name)
    bucket, archive, log, proxy = store.bucket(versioned=versioned), cold.bucket(), cold.bucket(), start_proxy(store)
    before = fill(bucket)
    kept = {"archive": place("cold", archive, prefix="bin/"), "auditLog": place("cold", log)}
    file = saved(tmp_path, bucket, BAD, TIDY, allowUnconditionalDelete=True, **kept)
    standalone.env |= Store.root.variables("SLUICE_POOL_COLD")
    flags = ["-f", file, "--endpoint", proxy.endpoint, "--pool", f"cold={cold.endpoint}"]

    def destroys(_):
        return any("/objects/" in key for key in archive.histories())

    delete = proxy.on(*DELETES, where=destroys, times=1).hold_reply()
    standalone.begin("expire", *flags, "--no-probe", "--watch")
    delete.wait()
    standalone.kill()
    delete.release()
    standalone.launch()
    wait_until(lambda: list(bucket.histories()) == ["other"], "the prefix to be emptied")
    standalone.stop()

    destroyed = [line for line in logged(log) if "copy" in line]
    assert {line["key"] for line in destroyed} == set(before) - {"other"}
    assert {(line["ruleId"], line["generation"], "attributes" in line) for line in destroyed} == {("bad", 1, False)}
    restore = ["restore", "data", "--rule", "bad", *flags]
    preview = standalone.cli(*restore).stdout
    assert ("With --yes, this brings back 5 versions" in preview, "can take 5 keys" in preview) == (True, True)
    assert list(bucket.histories()) == ["other"]
    assert standalone.cli.json(*restore, "--yes")["versions"] == 5
    after = reads(bucket)
    if name == "ceph":  # It does not tell a version's parts, from which that ETag is made.
        del before["data/parts"][1]["ETag"], after["data/parts"][1]["ETag"]
    assert after == before
    assert standalone.cli.json(*restore, "--yes")["entries"] == []


def test_an_archive_that_is_down_stops_deletes_and_explain_shows_the_way_back(ns, cli, minio, minio2, start_proxy):
    bucket, archive, proxy = minio.bucket(versioned=True), minio2.bucket(), start_proxy(minio2)
    ids = bucket.write("a", "v1,v2")
    cold, main = ns.pool(proxy), ns.pool(minio)
    outage = proxy.on("PutObject", bucket=archive.name).fail(403, "AccessDenied")
    old = rule("old", noncurrentVersionExpiration={"after": "1s"})
    policy = ns.policy(main, bucket, old, archive=place(cold.name, archive))
    assert archive.name in policy.wait_condition("Stalled", "True", "ArchiveUnavailable")["message"]
    assert bucket.shape("a") == "v1,v2"
    outage.release()
    bucket.wait_shapes({"a": "v2"})

    commands = cli.within(ns)
    explained = commands.json("explain", policy.name, "a")
    [deed] = explained["deleted"]
    assert (deed["versionId"], deed["ruleId"], deed["generation"]) == (ids[0], "old", 1)
    assert archive.get(deed["copy"]["key"]) == b"v1"
    assert f"To get it back: sluice restore {policy.name} --key='a'" in explained["notes"]
    policy.patch(suspend=True)
    policy.wait_condition("Ready", "True", "Suspended")
    [warning] = commands.json("restore", policy.name, "--key", "a", "--yes")["warnings"]
    assert "can take 1 key of these again, 1 at once" in warning
    assert (bucket.shape("a"), bucket.get("a", ids[0])) == ("v1,v2", b"v1")
    own = policy.edit({"spec.archive": place(main.name, bucket)}, check=False)
    assert "feed it into itself" in own.stderr


def test_only_a_rules_markers_go_and_a_newer_write_is_covered_only_when_told(standalone, store, tmp_path):
    bucket, log = store.bucket(versioned=True), store.bucket()
    bucket.fill(["hidden", "rewritten"])
    bucket.write("deleted", "v1,M")
    flags = ["-f", saved(tmp_path, bucket, rule(expiration=PAST), auditLog=place("main", log))]
    flags += ["--endpoint", store.endpoint]
    standalone.cli("expire", *flags, "--no-probe")
    bucket.put("rewritten", "v2")
    restore = ["restore", "data", "--since", "1h", "--yes", *flags]
    assert "1 version cannot be brought back" in standalone.cli.error(*restore, code=3)
    assert bucket.shapes() == {"hidden": "v1", "rewritten": "v1,M,v2", "deleted": "v1,M"}
    standalone.cli(*restore, "--overwrite")
    assert bucket.shapes() == {"hidden": "v1", "rewritten": "v1,M,v2,v1", "deleted": "v1,M"}


def test_as_of_adds_versions_and_destroys_none(standalone, store, tmp_path):
    bucket = store.bucket(versioned=True)
    for key in ("p/changed", "p/deleted", "p/same", "q"):
        bucket.put(key, "v1", **DESCRIBED)
    before, then = reads(bucket), datetime.now(UTC).isoformat()
    time.sleep(1.1)  # Some stores list whole seconds.
    bucket.fill(["p/changed", "p/new", "q"], "v2")
    bucket.delete("p/deleted")
    file = saved(tmp_path, bucket, rule(prefix="tmp/", expiration=PAST))
    for _ in range(2):
        standalone.cli("restore", "data", "--prefix", "p/", "--as-of", then, "-yf", file, "--endpoint", store.endpoint)
        expected = {"p/changed": "v1,v2,v1", "p/deleted": "v1,M,v1", "p/new": "v2,M", "p/same": "v1", "q": "v1,v2"}
        assert bucket.shapes() == expected
    assert reads(bucket) | {"q": None} == before | {"q": None}


def test_a_set_archives_through_an_executor_and_keep_for_empties_the_archive(ns, start_executor, minio, minio2):
    bucket, archive = minio.bucket(versioned=True), minio2.bucket(versioned=True)
    bucket.write("a", "v1,v2")
    archive.put("theirs")
    template = {"rules": [rule(noncurrentVersionExpiration={"after": "1s"})]}
    template["archive"] = place(ns.pool(minio2).name, archive, keepFor="4s")
    pool = ExecutorNamespace(ns, start_executor).pool(minio)
    ns.create("LifecyclePolicySet", "all", poolRef=pool.ref, selector={"names": [bucket.name]}, template=template)
    wait_until(lambda: any("/keep-4s/a_" in key for key in archive.histories()), "the copy")
    bucket.wait_shapes({"a": "v2"})
    archive.wait_shapes({"theirs": "v1"})
