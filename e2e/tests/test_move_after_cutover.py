"""After cutover the target is the clients', and a change on the source asks a person."""

from datetime import UTC, datetime, timedelta

import pytest

from harness.bucket import in_parallel
from harness.moving import STAMP, either_host, writes
from harness.namespace import rule
from harness.proxy import Reply

MIB = 1 << 20


def finish(move):
    """Drains, and fails at the first blocker."""
    move.patch(stage="Drain")
    status = move.wait(lambda status: status["phase"] in ("Complete", "Blocked"))
    assert [blocker.status["message"] for blocker in move.blockers(phase=None)] == []
    return status


@pytest.mark.parametrize("versioned", [True, False])
def test_what_clients_do_to_the_target_stands_and_opens_no_blocker(route, across, versioned):
    source = across[0].bucket(versioned=versioned)
    keys = ["deleted", "overwritten", "edited", "relabelled", "retagged", "purged", "restored", "undeleted"]
    source.fill(keys, "v0,v1", Metadata={"owner": "a"}, tags={"t": "1"})
    source.put_multipart("parts", [b"p" * 5 * MIB, b"q"])
    source.delete("undeleted")
    r = route(source, across[1], proxied=True)
    move = r.reach("Copy")
    source.set_tags("retagged", {"t": "2"})
    r.advance(move, "Cutover")
    target, s3 = r.target, r.target.s3
    target.delete("deleted")
    target.put("overwritten", "client")
    assert STAMP in {name.lower() for name in target.head("edited")["Metadata"]}
    target.put("edited", "v2", Metadata=target.head("edited")["Metadata"])
    target.put_multipart("parts", [b"r" * 5 * MIB, b"s"], Metadata=target.head("parts")["Metadata"])
    again = {"Metadata": target.head("relabelled")["Metadata"], "MetadataDirective": "REPLACE", "ContentType": "a/b"}
    s3.copy_object(Bucket=target.name, Key="relabelled", CopySource=f"{target.name}/relabelled", **again)
    s3.copy_object(Bucket=target.name, Key="copy", CopySource=f"{target.name}/retagged")
    target.set_tags("retagged", {"t": "3"})
    for entry in target.history("purged"):
        target.delete("purged", entry.version_id)
    if versioned:
        oldest = target.history("restored")[0].version_id
        again = {"Metadata": target.head("restored", oldest)["Metadata"], "MetadataDirective": "REPLACE"}
        again["CopySource"] = f"{target.name}/restored?versionId={oldest}"
        s3.copy_object(Bucket=target.name, Key="restored", **again)
        target.delete("restored", oldest)
        target.delete("undeleted", target.history("undeleted")[-1].version_id)
    left, mark = target.shapes(), len(r.target_proxy.requests)
    finish(move)
    assert (source.keys(), target.shapes(), writes(r.target_proxy, mark)) == ([], left, [])
    assert [target.get(key) for key in ("deleted", "edited", "purged")] == [None, b"v2", None]
    assert target.tags("retagged") == {"t": "3"}


def test_overwrites_of_many_keys_are_no_loss(route, minio, minio2):
    source, keys = minio.bucket(), [f"k{n:03}" for n in range(120)]
    source.fill(keys)
    r = route(source, minio2)
    move = r.reach("Cutover")
    r.target.fill(keys[:100], "client")
    assert finish(move)["progress"]["acceptedVersions"] == 100
    assert (source.keys(), r.target.shapes()) == ([], dict.fromkeys(keys, "v1") | dict.fromkeys(keys[:100], "client"))


@either_host
def test_copies_that_are_gone_in_bulk_stop_the_move_once_and_never_come_back(route, minio, minio2):
    source, keys = minio.bucket(), [f"k{n:02}" for n in range(40)]
    source.fill(keys)
    r = route(source, minio2)
    move = r.reach("Cutover")
    in_parallel(r.target.delete, keys[:30])
    move.patch(stage="Drain")
    move.wait_phase("Blocked")
    [blocker] = move.blockers()
    assert "key" not in blocker.spec and "30 versions" in blocker.status["message"]
    assert source.keys() == keys
    blocker.resolve("Resume")
    move.wait_phase("Complete")
    assert (source.keys(), r.target.keys(), len(move.blockers(phase=None))) == ([], keys[30:], 1)


def test_a_write_that_bears_an_old_time_is_not_taken_for_one_that_clients_deleted(route, minio, minio2):
    source = minio.bucket(versioned=True)
    source.fill(["deleted", "kept"])
    r = route(source, minio2)
    move = r.reach("Cutover", catchUpInterval="1s")
    r.target.delete("deleted", r.target.history("deleted")[0].version_id)
    with source.backdated(datetime.now(UTC) - timedelta(days=1)):
        source.put("backdated")
    move.wait(lambda status: status["buckets"][0]["lateWrites"] == 1)
    move.patch(stage="Drain")
    move.wait_phase("Blocked")
    assert ([blocker.spec["key"] for blocker in move.blockers()], source.keys()) == (["backdated"], ["backdated"])


@either_host
def test_a_forgotten_writer_shows_at_cutover_and_its_blocker_closes_once_the_write_is_gone(route, minio, seaweedfs):
    source = minio.bucket(versioned=True)
    source.put("a")
    r = route(source, seaweedfs)
    move = r.reach("Cutover", catchUpInterval="1s")
    late = source.put("a", "late")
    status = move.wait(lambda status: status["buckets"][0]["lateWrites"] == 1, "the late write to show")
    assert status["phase"] == "CutOver" and "since cutover" in move.condition()["message"]
    move.patch(stage="Drain")
    blocker = move.wait_blocker(reason="TargetConflict", key="a")
    source.delete("a", late)
    move.wait_phase("Complete")
    assert (blocker.status["phase"], r.target.shapes()) == ("Resolved", {"a": "v1"})


def test_tags_and_locks_that_are_edited_on_the_source_ask_and_are_carried(route, across):
    source = across[0].bucket(lock=True)
    source.fill(["tagged", "held", "both"])
    r = route(source, across[1])
    move = r.reach("Cutover")
    for key in ("tagged", "both"):
        source.set_tags(key, {"by": "straggler"})
    r.target.set_tags("both", {"by": "client"})
    source.s3.put_object_legal_hold(Bucket=source.name, Key="held", LegalHold={"Status": "ON"})
    move.patch(stage="Drain")
    move.wait(lambda status: status["phase"] in ("Blocked", "Retained"))
    blockers = {blocker.spec["key"]: blocker for blocker in move.blockers()}
    advised = {key: "Set resolution to Resume" in blocker.status["message"] for key, blocker in blockers.items()}
    assert advised == {"tagged": True, "held": True, "both": False}
    blockers["tagged"].resolve("Resume")
    blockers["held"].resolve("Resume")
    blockers["both"].resolve("Quarantine", "both sides changed")
    move.wait_phase("Retained")
    assert [r.target.tags(key) for key in ("tagged", "both")] == [{"by": "straggler"}, {"by": "client"}]
    assert r.target.head("held")["ObjectLockLegalHoldStatus"] == "ON"


def test_a_delete_on_a_retained_source_is_not_taken_for_its_policys(ns, route, minio, minio2):
    source = minio.bucket(lock=True)
    source.put("a", ObjectLockLegalHoldStatus="ON")
    r = route(source, minio2)
    ns.policy(r.old, source, rule(expiration={"days": 30}))
    move = r.move("Drain", catchUpInterval="1s")
    move.wait_phase("Retained")
    source.delete("a")
    blocker = move.wait_blocker(reason="TargetConflict", key="a")
    assert "see the key as deleted" in blocker.status["message"]
    blocker.resolve("Resume")
    r.target.wait_shapes({"a": "v1,M"})


def test_a_marker_that_arrives_after_cutover_hides_no_clients_write(route, minio, seaweedfs):
    source = minio.bucket(versioned=True)
    source.write("a", "v1,M")
    r = route(source, seaweedfs, proxied=True)
    held = []

    def fail_and_keep(_, forward):
        held.append(forward)
        return Reply(500, [], b"<Error><Code>InternalError</Code></Error>")

    r.target_proxy.on("DeleteObject", "DeleteObjects", key="a", times=1).handle(fail_and_keep)
    move = r.reach("Cutover")
    # The same bytes, so that no condition on the marker can tell.
    r.target.put("a", "v1")
    held[0]()
    finish(move)
    assert r.target.shape("a") == "v1,M,v1"
