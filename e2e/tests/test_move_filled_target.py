"""Targets that are not empty: filled by a mirroring tool, or the source of an earlier move."""

from datetime import UTC, datetime, timedelta

import pytest

from harness.moving import STAMP, findings, writes
from harness.proxy import DELETES

MIB = 1 << 20


def mirrored(route, source, to, versioned=False):
    r = route(source, to, proxied=True)
    to.bucket(r.target.name, versioned=versioned)
    source.store.mc("mirror", f"store/{source.name}", f"new/{r.target.name}", new=to)
    return r


@pytest.mark.slow_cases("seaweedfs-to-minio")
def test_what_a_mirror_copied_is_adopted_and_follows_the_source(route, across):
    source = across[0].bucket()
    source.fill(["same", "overwritten", "deleted", "differs"])
    source.put_multipart("parts", [b"p" * 5 * MIB, b"q"])
    r = mirrored(route, source, across[1])
    source.put("differs", "v2")
    move = r.move("Copy")
    move.wait(lambda status: status["phase"] in ("InSync", "Blocked") and status["lastPass"])
    assert [blocker.spec["key"] for blocker in move.blockers()] == ["differs"]
    assert {request.key for request in writes(r.target_proxy)} <= {"parts"}
    move.patch(acceptFindings=[*move.spec["acceptFindings"], {"name": "TargetDiffers", "bucket": "*"}])
    move.wait(lambda status: status["phase"] == "InSync" and status["buckets"][0]["adoptedTime"])
    move.patch(acceptFindings=move.spec["acceptFindings"][:-1])
    source.put("overwritten", "v2")
    source.delete("deleted")
    expected = source.shapes()
    r.advance(move, "Drain")
    assert (source.keys(), r.target.shapes()) == ([], expected)
    assert "same" not in {request.key for request in writes(r.target_proxy)}


def test_a_history_is_put_together_around_a_mirrored_current_version(route, across):
    source = across[0].bucket(versioned=True)
    source.write("a", "v1,M,v2")
    source.write("b", "v1")
    r = mirrored(route, source, across[1], versioned=True)
    move = r.move("Drain")
    move.wait(lambda status: status["phase"] in ("Complete", "Blocked"))
    assert (move.blockers(phase=None), r.target.shapes()) == ([], {"a": "v1,M,v2", "b": "v1"})


def test_a_mirrored_key_that_the_source_has_since_lost_stops_cutover(route, minio, minio2):
    source = minio.bucket()
    source.fill(["kept", "deleted"])
    r = mirrored(route, source, minio2)
    source.delete("deleted")
    move = r.move("Cutover", catchUpInterval="1s")
    assert "TargetOnlyKeys" in findings(move.wait_phase("Blocked"))
    assert r.target_proxy.seen(*DELETES) == []
    r.target.delete("deleted")
    move.wait_phase("CutOver")


def test_a_version_with_no_room_for_the_stamp_is_moved_without_it(route, seaweedfs, minio):
    source = seaweedfs.bucket()
    source.put("full", "v1", Metadata={"notes": "n" * 2000})
    r = route(source, minio)
    move = r.move("Copy")
    assert move.wait(lambda status: status["phase"] in ("InSync", "Blocked"))["phase"] == "InSync"
    source.put("full", "v2", Metadata={"notes": "m" * 2000})
    r.advance(move, "Drain")
    metadata = {name.lower(): text for name, text in r.target.head("full")["Metadata"].items()}
    assert (r.target.get("full"), metadata) == (b"v2", {"notes": "m" * 2000}) and STAMP not in metadata


def back(route, r):
    reverse = route(r.target, r.source.store)
    reverse.target = r.source
    return reverse


def test_an_unversioned_bucket_comes_back_with_one_entry_for_each_key(route, minio, seaweedfs):
    source = minio.bucket()
    source.fill(["a", "b"])
    r = route(source, seaweedfs)
    r.reach("Drain")
    assert source.s3.get_bucket_versioning(Bucket=source.name)["Status"] == "Suspended"
    reverse = back(route, r)
    move = reverse.reach("Copy")
    r.target.put("a", "v2")
    r.target.delete("b")
    reverse.advance(move, "Drain")
    source.put("a", "v3")
    assert source.shapes() == {"a": "v3"}


def test_a_bucket_with_locked_versions_comes_back(route, across):
    source = across[0].bucket(lock=True)
    lock = {"ObjectLockMode": "COMPLIANCE", "ObjectLockRetainUntilDate": datetime.now(UTC) + timedelta(hours=1)}
    source.put("a", "v1")
    source.put("a", "v2", **lock)
    source.write("a", "M,v3")
    source.put("b", "v1", **lock)
    r = route(source, across[1])
    out = r.move("Drain", catchUpInterval="1s")
    out.wait_phase("Retained")
    r.target.put("a", "v4")
    move = back(route, r).move("Drain")
    move.wait(lambda status: status["phase"] in ("Retained", "Blocked"))
    out.wait(lambda status: status["phase"] == "Blocked" or "Another move" in status["buckets"][0]["message"])
    assert out.blockers(phase=None) == move.blockers(phase=None) == []
    # SeaweedFS takes no version under one that it holds, and cannot give up a locked one.
    history = "v1,v2,M,v3,v4" if source.store.flavor == "MinIO" else "v2,v1,v2,M,v3,v4"
    assert source.shapes() == {"a": history, "b": "v1"}


@pytest.mark.parametrize("retained", [False, True])
def test_a_lock_edit_costs_a_seaweedfs_copy_its_type_only_where_it_cannot_be_made_anew(
    route, minio, seaweedfs, retained
):
    source = minio.bucket(lock=True)
    lock = {"ObjectLockMode": "GOVERNANCE", "ObjectLockRetainUntilDate": datetime.now(UTC) + timedelta(hours=1)}
    source.put("a", ContentType="text/x-report", **(lock if retained else {}))
    r = route(source, seaweedfs)
    move = r.reach("Copy")
    source.s3.put_object_legal_hold(Bucket=source.name, Key="a", LegalHold={"Status": "ON"})
    status, head = r.advance(move, "Cutover").status, r.target.head("a")
    assert (head["ObjectLockLegalHoldStatus"], r.target.shape("a")) == ("ON", "v1")
    assert (head["ContentType"] == "text/x-report", "ContentTypeReset" in findings(status)) == (not retained, retained)
