"""Whole moves: what arrives on the target, and what leaves the source."""

import gzip
import hashlib
import random
import time
from datetime import datetime

import pytest

from harness.bucket import Bucket
from harness.moving import CLAIM_TAG, STAMP, bucket_tags, carried, either_host, findings, set_bucket_tags, writes
from harness.namespace import rule
from harness.proxy import DELETES
from harness.stores import MinIO, unique

MIB = 1 << 20
SHAPES = {"a": "v1,M", "b": "v1,M,v2", "c": "M", "d": "v1,M,M", "e": "v1,v2,v3", "f": "v1,v1"}
ODD_KEYS = ["sp ace", "pl+us", "per%20cent", "ünï/çödé", "q?x=1&y#z", "<a>&\"'", "line\nbreak", "trail ", "dir/sub/x"]


def identities(histories):
    """To the second: entries that share one on SeaweedFS are set a millisecond apart, to keep their order."""
    return {
        key: [(entry.version_id.replace("-", ""), int(entry.time.timestamp())) for entry in entries]
        for key, entries in histories.items()
    }


@either_host
def test_histories_arrive_whole_and_the_source_ends_empty(route, every_way, host):
    source = every_way[0].bucket(versioned=True)
    expected = SHAPES | dict.fromkeys(ODD_KEYS, "v1,v2")
    for key, shape in expected.items():
        source.write(key, shape)
    before = source.histories()
    r = route(source, every_way[1])
    move = r.reach("Drain")
    assert r.target.shapes() == expected
    assert source.keys() == []
    assert [r.target.get(key) for key in "abcd"] == [None, b"v2", None, None]
    assert [move.condition(name)["status"] for name in ("Ready", "Copied", "Drained")] == ["True"] * 3
    versions = sum(not entry.is_marker for history in before.values() for entry in history)
    wanted = {"totalVersions": versions, "copiedVersions": versions, "removedVersions": versions, "percent": 100}
    assert wanted.items() <= move.status["progress"].items()
    removed = host.audit(audit="RemoveFromSource", source="decommission")
    entries = [(key, entry.version_id) for key, history in before.items() for entry in history]
    assert sorted((line["key"], line["versionId"]) for line in removed) == sorted(entries)
    if every_way[0].flavor == every_way[1].flavor == "MinIO":
        assert r.target.histories() == before
    elif every_way[1].flavor == "MinIO":
        assert identities(r.target.histories()) == identities(before)


@either_host
@pytest.mark.parametrize("verify", ["ReadBack", "Checksum"])
def test_bytes_parts_and_attributes_are_kept(route, across, verify):
    source = across[0].bucket(versioned=verify == "ReadBack")
    noise = random.Random(1).randbytes
    options = {
        "ContentType": "application/x-report",
        "ContentLanguage": "de",
        "ContentDisposition": 'attachment; filename="a b.txt"',
        "CacheControl": "max-age=60",
        "Metadata": {"owner": "a b;c=d", "mixed-case": "=?UTF-8?B?w6k=?="},
    }
    source.put("plain", b"x", tags={"tier": "a b+c", "n": "007"}, **options)
    source.put("empty", b"", ContentType="text/plain")
    source.put("zipped", gzip.compress(b"text" * 1000), ContentEncoding="gzip", ContentType="text/plain")
    source.put("streamed", noise(9 * MIB), **options)
    source.put_multipart("parts", [noise(5 * MIB), noise(5 * MIB), noise(2 * MIB)], Tagging="a=b", **options)
    source.put_multipart("one-part", [noise(100)], **options)

    def snapshot(bucket):
        return {key: (hashlib.md5(bucket.get(key)).digest(), carried(bucket, key)) for key in bucket.histories()}

    before = snapshot(source)
    r = route(source, across[1])
    r.reach("Drain", verify=verify)
    assert snapshot(r.target) == before
    assert before["parts"][1]["ETag"].endswith('-3"')
    assert source.keys() == r.target.uploads() == []


@pytest.mark.slow_cases("seaweedfs-to-minio")
def test_a_drain_under_a_due_expiration_keeps_all_600_versions(ns, route, across):
    source = across[0].bucket(versioned=True)
    keys = [f"k{n:03}" for n in range(200)]
    source.fill(keys, "v1,v2,v3")
    r = route(source, across[1])
    ns.policy(r.old, source, rule(expiration={"date": "2020-01-01"}))
    r.reach("Drain")
    assert r.target.shapes() == dict.fromkeys(keys, "v1,v2,v3,M")
    assert source.keys() == []


def test_what_is_due_is_expired_and_what_is_spared_is_moved(ns, route, minio, minio2):
    source = minio.bucket(versioned=True)
    source.fill(["due/a", "due/b.keep", "dry/a", "off/a", "guard/a"], "v1,v2,v3")
    r = route(source, minio2)
    trim = {"noncurrentVersionExpiration": {"newerNoncurrentVersions": 1}}
    ns.policy(r.old, source, rule(prefix="due/", **trim), exclude=[{"glob": "**/*.keep"}])
    ns.policy(r.old, source, rule(prefix="dry/", **trim), dryRun=True)
    ns.policy(r.old, source, rule(prefix="off/", **trim), suspend=True)
    ns.policy(r.old, source, rule(prefix="guard/", **trim), guard={"maxPercent": 1})
    r.reach("Drain")
    spared = dict.fromkeys(["due/b.keep", "dry/a", "off/a", "guard/a"], "v1,v2,v3")
    assert r.target.shapes() == {"due/a": "v2,v3"} | spared


def test_no_deleted_key_is_ever_readable_on_the_source(route, across):
    source = across[0].bucket(versioned=True)
    for key, shape in SHAPES.items():
        source.write(key, shape)
    r = route(source, across[1], proxied=True)
    seen = []

    def watch(_, forward):
        reply = forward()
        seen.extend((key, source.get(key)) for key in SHAPES)
        return reply

    r.source_proxy.on(*DELETES).handle(watch)
    r.reach("Drain")
    allowed = {(key, None) for key in SHAPES} | {("b", b"v2"), ("e", b"v3"), ("f", b"v1")}
    assert len(seen) > len(SHAPES)
    assert set(seen) <= allowed


@pytest.mark.slow_cases("seaweedfs-to-minio")
def test_the_same_move_three_times_leaves_the_target_alone(route, across):
    source = across[0].bucket(versioned=True)
    for key, shape in SHAPES.items():
        source.write(key, shape)
    r = route(source, across[1], proxied=True)
    r.reach("Copy").delete()
    copied, mark = r.target.histories(), len(r.target_proxy.requests)
    for _ in range(2):
        r.reach("Drain").delete()
    assert r.target.histories() == copied
    assert writes(r.target_proxy, mark) == []


def test_plan_counts_and_changes_nothing(ns, route, minio, seaweedfs):
    source = minio.bucket(versioned=True)
    source.write("a", "v1,v2,M")
    source.write("b", "v1")
    source.start_upload("unfinished")
    r = route(source, seaweedfs, proxied=True)
    ns.policy(r.old, source, rule(expiration={"days": 30}))
    status = r.reach("Plan").status
    assert {"copyVersions": 3, "copyBytes": 6, "expireVersions": 0, "uploads": 1}.items() <= status["plan"].items()
    assert findings(status) == {"VersionIdsChange", "NoTargetPolicy", "UnfinishedUploads"}
    assert {request.method for request in r.source_proxy.requests + r.target_proxy.requests} <= {"GET", "HEAD"}
    assert not r.target.exists()


def test_copies_are_stamped_and_buckets_are_claimed_beside_their_own_tags(route, across):
    source = across[0].bucket(versioned=True)
    version = source.put("a")
    set_bucket_tags(source, {"team": "storage"})
    r = route(source, across[1])
    move = r.reach("Copy")
    move_id = bucket_tags(source)[CLAIM_TAG].split(":")[0]
    for stage, state in [("Copy", "copying"), ("Cutover", "cutover"), ("Drain", "done")]:
        r.advance(move, stage)
        here, there = bucket_tags(source), bucket_tags(r.target)
        assert ("sluice.dev/verified" in here) == (stage != "Copy")
        assert ("sluice.dev/cutover" in there) == (stage != "Copy" and across[1].flavor != "MinIO")
        here.pop("sluice.dev/verified", None)
        there.pop("sluice.dev/cutover", None)
        assert here == {"team": "storage", CLAIM_TAG: f"{move_id}:source:{state}"}
        assert there == {"team": "storage", CLAIM_TAG: f"{move_id}:target:{state}"}
    metadata = {name.lower(): text for name, text in r.target.head("a")["Metadata"].items()}
    format_, stamped_id, _, _, source_id, size, md5, _ = metadata[STAMP].split(";")
    assert (format_, stamped_id, source_id, size, md5) == ("v2", move_id, version, "2", hashlib.md5(b"v1").hexdigest())


@pytest.mark.slow_cases("seaweedfs-to-minio")
def test_a_bucket_of_several_pages_loses_no_key(route, across):
    source = across[0].bucket(versioned=True)
    keys = [f"logs/{n:04}" for n in range(1100)] + ["logs-old/a", "logs.txt"]
    source.fill(keys)
    r = route(source, across[1], proxied=across[0].flavor == "MinIO")
    if across[0].flavor == "MinIO":
        # Plan goes on from its checkpoint.
        r.source_proxy.on("ListObjectVersions", where=lambda q: q.query.get("key-marker"), times=1).fail()
    status = r.move("Drain", verify="Checksum", report=r.report()[1]).wait_phase("Complete", timeout=400)
    assert status["plan"]["copyVersions"] == len(keys)
    assert {key: len(history) for key, history in r.target.histories().items()} == dict.fromkeys(keys, 1)
    assert source.keys() == []


def test_a_move_keeps_to_the_pools_bytes_per_second_and_shows_its_rate_and_end(route, minio, minio2):
    source = minio.bucket(versioned=True)
    for number in range(40):
        source.put(f"k{number}", bytes(100_000))
    r = route(source, minio2)
    r.new.patch(limits={"bytesPerSecond": "400k"})
    r.new.wait_condition("Ready")
    start, move = time.time(), r.move("Copy")
    progress = move.wait(lambda status: status["progress"]["rate"], "a rate")["progress"]
    assert 0 < progress["bytesPerSecond"] < 1_600_000 and progress["rate"].endswith("iB/s")
    assert datetime.fromisoformat(progress["estimatedCompletionTime"]).timestamp() > start
    assert "rate" not in move.wait_phase("InSync")["progress"]
    assert time.time() - start > 5


def test_all_buckets_moves_each_and_kubectl_shows_progress(ns, start_store):

    old, new = start_store(MinIO()), start_store(MinIO())
    Bucket(new, "ready-probe").delete("probe")
    sources = [old.bucket(versioned=versioned) for versioned in (True, False)]
    for source in sources:
        source.put("a")
    move = ns.move(ns.pool(old), ns.pool(new, name="new"), [], allBuckets=True, stage="Drain")
    status = move.wait_phase("Complete")
    assert {bucket["name"] for bucket in status["buckets"]} == {"ready-probe", *(source.name for source in sources)}
    assert [Bucket(old, bucket["name"]).keys() for bucket in status["buckets"]] == [[]] * 3
    header, row = (line.split() for line in ns.kubectl("get", "pooldecommission").stdout.splitlines())
    assert header[3:10] == ["STAGE", "PHASE", "PERCENT", "COPIED", "TOTAL", "RATE", "ETA"]
    assert row[2:8] == ["new", "Drain", "Complete", "100", "3", "3"]


def test_a_missing_source_bucket_is_named_and_the_move_goes_on_once_it_exists(ns, route, minio, minio2):

    source = Bucket(minio, unique("late"))
    move = route(source, minio2).move("Copy")
    assert source.name in move.wait_condition("Ready", "False", "BucketNotFound")["message"]
    minio.bucket(source.name)
    move.wait_phase("InSync")
