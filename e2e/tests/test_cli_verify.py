"""`sluice verify`."""

import json

import pytest

from harness.bench.data import Data

DIFFERENT = 3


def test_verify_compares_with_the_source_and_then_with_the_report(ns, route, across, cli):
    sluice = cli.within(ns)
    source = across[0].bucket(versioned=True)
    source.write("a", "v1,M,v2")
    gone = source.put("gone")
    r = route(source, across[1])
    move = r.reach("Copy", report=r.report()[1])
    assert "4 versions and markers compared with the source; 0 keys different" in sluice("verify", move.name).stdout

    source.put("new\u009b")
    source.delete("gone", gone)
    done = sluice("verify", move.name, check=False)
    assert done.returncode == DIFFERENT
    assert "gone: the target has a copy of a key that the source no longer has" in done.stdout
    assert "new\\u{9b}: " in done.stdout

    r.advance(move, "Drain")
    [bucket] = sluice.json("verify", move.name)["buckets"]
    assert (bucket["comparedWith"], bucket["entries"], bucket["differentKeys"]) == ("the report", 4, 0)
    r.target.delete("a", r.target.history("a")[0].version_id)
    assert "differs in 1 key" in sluice.error("verify", move.name, code=DIFFERENT)


def test_verify_reads_the_bytes_and_says_when_it_has_nothing_to_go_by(ns, route, minio, minio2, cli):
    sluice = cli.within(ns)
    source = minio.bucket(versioned=True)
    source.put("a")
    r = route(source, minio2, proxied=True)
    move = r.reach("Plan")
    assert "nothing has been copied" in sluice.error("verify", move.name)
    r.advance(move, "Cutover")
    rot = r.target_proxy.on("GetObject").corrupt_reply()
    assert "differs in its bytes" in sluice("verify", move.name, check=False).stdout
    assert sluice("verify", move.name, "--checksum").returncode == 0
    rot.release()
    r.advance(move, "Drain")
    assert "no spec.report" in sluice.error("verify", move.name)


def test_verify_sees_what_was_added_to_a_copy_and_a_lock_that_it_lacks(ns, route, minio, minio2, cli):
    source = minio.bucket(lock=True)
    source.fill(["covered", "held", "overwritten", "same"])
    r = route(source, minio2)
    move = r.reach("Copy")
    r.target.delete("covered")
    r.target.put("overwritten", "theirs")
    source.s3.put_object_legal_hold(Bucket=source.name, Key="held", LegalHold={"Status": "ON"})
    done = cli.within(ns)("verify", move.name, "-o", "json", check=False)
    problems = {found["key"]: found["problem"] for found in json.loads(done.stdout)["buckets"][0]["differences"]}
    assert (done.returncode, sorted(problems)) == (DIFFERENT, ["covered", "held", "overwritten"])
    assert problems["held"].endswith("differs in its lock")


@pytest.mark.slow
def test_verify_refuses_a_report_that_has_lost_a_part(ns, route, minio, minio2, cli):
    source = minio.bucket(versioned=True)
    Data(1200, 1).fill(source)
    r = route(source, minio2)
    report, location = r.report()
    move = r.reach("Drain", report=location)
    last = max(key for key in report.keys() if "/copied-" in key and report.get(key))  # noqa: SIM118
    report.delete(last)
    name = last.rpartition("/")[2]
    assert name != "copied-00000000.jsonl"
    assert f"{name} is missing" in cli.within(ns).error("verify", move.name, "--checksum")
