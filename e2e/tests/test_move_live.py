"""Moves beside clients: catching up, cutover, and conflicts."""

import random
import threading

import pytest

from harness.moving import either_host, records, writes
from harness.process import wait_until
from harness.proxy import DELETES


def test_a_write_before_cutover_is_moved_too_and_status_says_how_far_behind_the_pass_was(route, across):
    source = across[0].bucket(versioned=True)
    source.write("a", "v1")
    r = route(source, across[1], proxied=True)
    move = r.reach("Copy", catchUpInterval="1s")
    source.write("a", "M,v2")
    source.write("b", "v1")
    r.target.wait_shapes({"a": "v1,M,v2", "b": "v1"})
    copied = move.status["lastPass"]["completionTime"]
    idle = move.wait(lambda s: s["lastPass"]["behindVersions"] == 0 and s["lastPass"]["startTime"] > copied)
    marks = [len(proxy.requests) for proxy in (r.source_proxy, r.target_proxy)]
    move.wait(lambda status: status["lastPass"]["startTime"] > idle["lastPass"]["completionTime"])
    assert [q for q in r.source_proxy.requests[marks[0] :] + r.target_proxy.requests[marks[1] :] if q.keys] == []


def test_cutover_carries_deletions_and_tag_edits_and_copy_only_appends(route, across):
    source = across[0].bucket(versioned=True)
    shapes = {"newest": "v1,M,v2", "oldest": "v1,v2,v3", "middle": "v1,v2,v3", "undeleted": "v1,M", "gone": "v1,M"}
    ids = {key: source.write(key, shape, tags={"t": "1"}) for key, shape in (shapes | {"tags": "v1,v2"}).items()}
    r = route(source, across[1], proxied=True)
    move = r.reach("Copy", catchUpInterval="1s")
    for key, position in [("oldest", 0), ("middle", 1), ("undeleted", 1), ("gone", 0), ("gone", 1)]:
        source.delete(key, ids[key][position])
    expected = {"oldest": "v2,v3,v4", "middle": "v1,v3", "undeleted": "v1", "tags": "v1,v2", "newest": "v1,M,v2"}
    # On a SeaweedFS source, this delete would bring v1 back.
    if source.store.flavor == "MinIO":
        source.delete("newest", ids["newest"][2])
        expected["newest"] = "v1,M"
    source.set_tags("tags", {"t": "2"}, ids["tags"][0])
    source.set_tags("tags", {}, ids["tags"][1])
    source.put("oldest", "v4")
    wait_until(lambda: r.target.shape("oldest") == "v1,v2,v3,v4", "a catch-up pass")
    assert (
        r.target_proxy.seen(
            *DELETES, where=lambda q: "x-minio-source-deletemarker" not in q.headers and "versionId" in q.query
        )
        == []
    )
    r.advance(move, "Cutover")
    assert r.target.shapes() == expected
    assert {key: r.target.get(key) for key in ids} == {key: source.get(key) for key in ids}
    assert [r.target.tags("tags", entry.version_id) for entry in r.target.history("tags")] == [{"t": "2"}, {}]


@either_host
def test_cutover_carries_overwrites_and_deletions_on_unversioned_buckets(route, across):
    source = across[0].bucket()
    source.fill(["same", "overwritten", "deleted", "relabelled"])
    r = route(source, across[1])
    move = r.reach("Copy")
    source.put("overwritten", "v2")
    source.delete("deleted")
    source.put("relabelled", "v1", ContentType="text/x-new")
    r.advance(move, "Drain")
    assert r.target.shapes() == {"same": "v1", "overwritten": "v2", "relabelled": "v1"}
    assert r.target.head("relabelled")["ContentType"] == "text/x-new"
    assert "Status" not in r.target.s3.get_bucket_versioning(Bucket=r.target.name)


def test_a_copy_missing_from_under_later_ones_is_put_back_in_order(route, across):
    source = across[0].bucket(versioned=True)
    source.write("a", "v1,M,v2")
    r = route(source, across[1])
    move = r.reach("Copy")
    r.target.delete("a", r.target.history("a")[0].version_id)
    r.advance(move, "Cutover")
    assert r.target.shapes() == {"a": "v1,M,v2"}


def test_a_clients_copy_of_a_stamped_object_is_not_taken_for_ours(route, minio, minio2):
    source = minio.bucket(versioned=True)
    source.write("a", "v1")
    r = route(source, minio2)
    move = r.reach("Copy")
    minio2.s3.copy_object(Bucket=r.target.name, Key="theirs", CopySource=f"{r.target.name}/a")
    r.advance(move, "Drain")
    assert r.target.shapes() == {"a": "v1", "theirs": "v1"}


@either_host
def test_an_unversioned_write_after_cutover_stays_on_the_source_until_resume_copies_it(route, across):
    source = across[0].bucket()
    source.fill(["a", "late"])
    r = route(source, across[1])
    move = r.reach("Cutover")
    source.put("late", "v2")
    move.patch(stage="Drain")
    blocker = move.wait_blocker(reason="TargetConflict", key="late")
    move.wait_phase("Blocked")
    assert (source.shapes(), r.target.get("late")) == ({"late": "v2"}, b"v1")
    assert move.condition("Copied")["status"] == "False"
    blocker.resolve("Resume")
    move.wait_phase("Complete")
    assert r.target.shapes() == {"a": "v1", "late": "v2"}


def test_resume_never_covers_a_clients_write(route, across):
    source = across[0].bucket(versioned=True)
    source.put("a")
    r = route(source, across[1])
    move = r.reach("Cutover")
    r.target.put("a", "client")
    source.put("a", "late")
    move.patch(stage="Drain")
    blocker = move.wait_blocker(reason="TargetConflict")
    assert ("Set resolution to Resume" in blocker.status["message"]) == (r.target.store.flavor == "MinIO")
    blocker.resolve("Resume")
    if r.target.store.flavor == "MinIO":
        move.wait_phase("Complete")
        assert r.target.shape("a") == "v1,late,client"
    else:
        blocker.wait(lambda status: status["retryCount"] == 1 and "Resume changes nothing" in status["message"])
        assert (source.shape("a"), r.target.shape("a")) == ("v1,late", "v1,client")
    assert r.target.get("a") == b"client"


@either_host
def test_a_late_write_that_is_quarantined_ends_in_retained(route, minio, seaweedfs, host):
    source = minio.bucket(versioned=True)
    source.fill(["a", "b"], "v1,v2")
    r = route(source, seaweedfs)
    move = r.reach("Cutover")
    source.put("b", "late")
    move.patch(stage="Drain")
    blocker = move.wait_blocker(reason="TargetConflict", key="b")
    blocker.resolve("Quarantine", "the owner will look")
    assert move.wait_phase("Retained")["progress"]["retainedVersions"] == 3
    assert [move.condition(name)["status"] for name in ("Ready", "Copied", "Drained")] == ["True", "False", "False"]
    assert source.shapes() == {"b": "v1,v2,late"}
    assert [line["reason"] for line in host.audit(audit="Quarantine", key="b")] == ["the owner will look"]


@either_host
def test_drain_lets_go_of_what_cutover_recorded_and_of_nothing_else(route, across):
    source = across[0].bucket()
    source.fill(["deleted", "replaced", "kept"])
    r = route(source, across[1], proxied=True)
    report, location = r.report()
    move = r.reach("Cutover", report=location)
    r.target.delete("deleted")
    r.target.put("replaced", "client")
    source.put("late")
    mark = len(r.target_proxy.requests)
    move.patch(stage="Drain")
    move.wait_blocker(reason="TargetConflict", key="late")
    move.wait_phase("Blocked")
    assert (source.keys(), r.target.shapes()) == (["late"], {"replaced": "client", "kept": "v1"})
    assert {request.bucket for request in writes(r.target_proxy, mark)} == {report.name}
    assert sorted(line["key"] for line in records(report) if line["outcome"] == "accepted") == ["deleted", "replaced"]


def test_resume_copies_the_late_write_and_not_what_a_client_purged(route, minio, minio2, cli):
    source = minio.bucket(versioned=True)
    purged = source.write("a", "v1,v2")[0]
    r = route(source, minio2)
    report, location = r.report()
    move = r.reach("Cutover", report=location)
    r.target.delete("a", purged)
    late = source.put("a", "late")
    move.patch(stage="Drain")
    move.wait_blocker(reason="TargetConflict").resolve("Resume")
    move.wait_phase("Complete")
    assert r.target.shapes() == {"a": "v2,late"}
    assert move.status["progress"]["acceptedVersions"] == 1 and "but for 1 that" in move.condition()["message"]
    assert "1 version went with no copy" in cli.within(r.ns)("verify", move.name).stdout
    assert [line["outcome"] for line in records(report) if line["versionId"] == late] == ["copied"]


class Client:
    """Writes, overwrites, retags and deletes, and remembers what it was told."""

    def __init__(self, versioned):
        self.versioned, self.random, self.count = versioned, random.Random(7), 0
        self.shapes, self.tags = {}, {}

    def act(self, bucket):
        self.count += 1
        key, choice = f"k{self.random.randrange(30)}", self.random.random()
        words = self.shapes.setdefault(key, [])
        if not words or words[-1] == "M" or choice < 0.5:
            bucket.put(key, f"w{self.count}")
            self.shapes[key], self.tags[key] = [*(words if self.versioned else []), f"w{self.count}"], {}
        elif choice < 0.75:
            self.tags[key] = {"n": str(self.count)}
            bucket.set_tags(key, self.tags[key])
        else:
            bucket.delete(key)
            self.shapes[key] = [*words, "M"] if self.versioned else []
            del self.tags[key]

    def works_during(self, bucket, wait):
        stop, errors = threading.Event(), []

        def work():
            try:
                for _ in range(5000):
                    if stop.wait(0.02):
                        return
                    self.act(bucket)
            except Exception as error:
                errors.append(error)

        thread = threading.Thread(target=work)
        thread.start()
        try:
            wait()
        finally:
            stop.set()
            thread.join()
        assert errors == []

    def check(self, bucket):
        assert bucket.shapes() == {key: ",".join(words) for key, words in self.shapes.items() if words}
        current = {key: words[-1].encode() if key in self.tags else None for key, words in self.shapes.items()}
        assert {key: bucket.get(key) for key in self.shapes} == current
        assert {key: bucket.tags(key) for key in self.tags} == self.tags


@pytest.mark.parametrize("versioned", [True, False])
@pytest.mark.slow_cases("seaweedfs-to-minio-True", "minio-to-seaweedfs-False")
def test_a_client_that_works_all_through_the_move_loses_nothing(route, across, versioned):
    source, client = across[0].bucket(versioned=versioned), Client(versioned)
    for _ in range(60):
        client.act(source)
    r = route(source, across[1])
    move = r.move("Copy", catchUpInterval="1s")

    def three_passes():
        seen = set()
        move.wait(lambda status: seen.add(status["lastPass"]["startTime"]) or len(seen) >= 3, timeout=200)

    client.works_during(source, three_passes)
    r.advance(move, "Cutover")
    client.check(r.target)
    client.works_during(r.target, lambda: r.advance(move, "Drain"))
    client.check(r.target)
    assert source.keys() == move.blockers(phase=None) == []


def test_cutover_stops_at_a_deleted_key_that_hides_others_and_goes_on_once_it_is_gone(route, minio, seaweedfs, cli):
    source, parts = minio.bucket(versioned=True), [f"data/part-{n}" for n in range(5)]
    entries = source.write("data", "v1,M")
    source.fill([*parts, "other"])
    r = route(source, seaweedfs)
    move = r.move("Cutover")
    assert move.wait(lambda status: status["phase"] in ("Blocked", "CutOver"))["phase"] == "Blocked"
    assert [blocker.spec["key"] for blocker in move.blockers()] == ["data"]
    assert "hides" in cli.within(r.ns)("verify", move.name, check=False).stdout
    for entry in entries:
        source.delete("data", entry)
    move.wait_phase("CutOver")
    assert r.target.shapes() == dict.fromkeys([*parts, "other"], "v1")
