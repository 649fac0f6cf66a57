"""The binary takes up what 0.1.0 left, and finishes it. Each move is named after the state that it was left in."""

import pytest

from harness import bundles
from harness.bucket import Bucket
from harness.cluster import SYSTEM_NAMESPACE
from harness.moving import STAMP, carried, records, writes
from harness.namespace import Resource
from harness.proxy import DELETES, LISTINGS
from harness.released import Released
from harness.stores import MinIO

WRITTEN = {"a": "v1,v2", "b": "v1,M,v2", "c": "v1", "d": "v1,M"}
# Each moved bucket's source pool, target pool and histories.
MOVED = {
    **dict.fromkeys(["planned", "in-sync", "cut-over", "draining", "retained"], ("old", "new", WRITTEN)),
    **dict.fromkeys(["blocked", "unverified", "complete", "rebalanced"], ("old", "new", WRITTEN)),
    **dict.fromkeys(["whole-1", "whole-2"], ("whole", "new", WRITTEN)),
    "copying": ("old", "weed", WRITTEN),
    "cutting-over": ("old", "new", WRITTEN | {"a": "v2", "c": "v1,v2"}),
    "unversioned": ("old", "new", {"a": "v1", "b": "v2"}),
}
# The keys of the versions and markers that the targets lack.
NOT_YET_COPIED = {"up-planned": "aabbbcdd", "up-copying": "dd", "up-cutting-over": "c"}


@pytest.fixture
def old(bare_ns, minio, minio2, seaweedfs, start_store, start_proxy):
    # A move takes all of this store's buckets.
    whole = start_store(MinIO())
    Bucket(whole, "ready-probe").delete("probe")
    whole.s3.delete_bucket(Bucket="ready-probe")
    stores = {"old": minio, "new": minio2, "whole": whole, "weed": seaweedfs}
    return Released("0.1.0", bare_ns, {name: start_proxy(store) for name, store in stores.items()})


def handles(old, kind):
    return {name: Resource(old.ns, kind, name) for name in old.stored(kind)}


def blocker_of(old, subject):
    (blocker,) = (found for name, found in handles(old, "LifecycleBlocker").items() if name.startswith(f"{subject}-"))
    return blocker


def moves_go_on_as_far_as_their_stage(old):
    under_way = {"copying": "InSync", "cutting-over": "CutOver", "draining": "Complete"}
    stored = {name: move["status"]["phase"] for name, move in old.stored("PoolDecommission").items()}
    for name, phase in [*under_way.items(), *(stored | under_way).items()]:
        Resource(old.ns, "PoolDecommission", name).wait_phase(phase)
    assert not old.bucket("new", "up-planned").exists()


def the_scan_goes_on_from_its_checkpoint(old):
    scan = old.stored("LifecyclePolicy")["scanning"]["status"]["scan"]
    status = Resource(old.ns, "LifecyclePolicy", "scanning").wait_scan(scan["requestedAt"])
    assert (status["lastScan"]["startTime"], status["lastScan"]["versions"]) == (scan["startTime"], 4)
    listings = old.pools["old"].seen(*LISTINGS, bucket="up-scanning")
    starts = [max(listing.query.get(name, "") for name in ("key-marker", "prefix")) for listing in listings]
    # The guard counts each rule once after this upgrade, from the start of its prefix.
    assert scan["checkpoint"] in starts and sum(start < scan["checkpoint"] for start in starts) <= 1
    assert old.bucket("old", "up-scanning").shapes() == {"a/1": "v1", "a/2": "due,M", "b/1": "v1", "b/2": "due,M"}


def the_change_log_is_read_from_its_cursor(old):
    old.bucket("weed", "up-following").wait_shapes({"keep/a": "v1", "tmp/a": "v1,M"})
    (action,) = Resource(old.ns, "LifecyclePolicy", "following").status["actions"]
    (before,) = old.stored("LifecyclePolicy")["following"]["status"]["actions"]
    assert (action["mode"], action["lastScanTime"]) == ("EventDriven", before["lastScanTime"])


def the_quarantine_holds_and_comes_back_from_its_copy(old):
    policy, blocker = Resource(old.ns, "LifecyclePolicy", "quarantined"), blocker_of(old, "quarantined")
    policy.scan()
    assert blocker.status["phase"] == "Quarantined"
    # With no task running, nothing but the copy can bring it back.
    policy.patch(suspend=True)
    policy.wait_condition("Ready", "True", "Suspended")
    blocker.delete()
    policy.patch(suspend=False)
    blocker.wait_phase("Open")
    assert old.bucket("old", "up-quarantined").shapes() == {"a": "v1", "b": "v1,M"}
    blocker.resolve("Resume")
    old.bucket("old", "up-quarantined").wait_shapes({"a": "v1,M", "b": "v1,M"})


def open_blockers_keep_their_names_and_take_answers(old, faults):
    """A failure that recurs must find its blocker again, and open no other."""
    answers = {"denied": "Retry", "unverified": "Retry", "blocked": "Resume"}
    for subject in answers:
        blocker_of(old, subject).resolve("Retry")
    for subject in answers:
        status = blocker_of(old, subject).wait(lambda status: status["retryCount"] == 1, "the failed retry")
        assert (status["phase"], status["resolution"]) == ("Open", "Pending")
    assert old.pools["old"].seen(*DELETES, bucket="up-blocked") == []
    assert old.bucket("old", "up-unverified").shapes() == {"c": "v1"}
    for fault in faults:
        fault.release()
    for subject, answer in answers.items():
        blocker_of(old, subject).resolve(answer)
    old.bucket("old", "up-denied").wait_shapes({"a": "v1,M", "b": "v1,M"})


def buckets_keep_their_leases(old):
    def by_bucket(leases):
        named = ((lease["metadata"].get("annotations", {}), lease["metadata"]["name"]) for lease in leases)
        return {(annotations.get("sluice.dev/bucket"), name) for annotations, name in named}

    stored = by_bucket(old.stored("Lease").values())
    live = by_bucket(old.ns.cluster.request("GET", old.ns.cluster.path("Lease", SYSTEM_NAMESPACE))["items"])
    assert {lease for lease in live - stored if lease[0] in dict(stored)} == set()


def every_move_completes(old):
    retained = old.bucket("old", "up-retained")
    assert retained.shapes() == {"c": "v1"}
    retained.s3.put_object_legal_hold(Bucket=retained.name, Key="c", LegalHold={"Status": "OFF"})
    moves = handles(old, "PoolDecommission").values()
    for move in moves:
        move.patch(stage="Drain", settleTime="1s")
    for move in moves:
        progress = move.wait_phase("Complete")["progress"]
        buckets = {"in-sync": ["in-sync", "unversioned"], "whole": ["whole-1", "whole-2"]}.get(move.name)
        shapes = [MOVED[name][2] for name in buckets or [move.name.removeprefix("even-out-up-")]]
        versions = sum(shape.count("v") for histories in shapes for shape in histories.values())
        assert (move.name, progress["percent"], progress["copiedVersions"]) == (move.name, 100, versions)
        assert [move.condition(type_)["status"] for type_ in ("Ready", "Copied", "Drained")] == ["True"] * 3
    Resource(old.ns, "PoolRebalance", "even-out").wait_phase("Complete")
    for name, (source, target, histories) in MOVED.items():
        held = (old.bucket(source, f"up-{name}").keys(), old.bucket(target, f"up-{name}").shapes())
        assert (name, held) == (name, ([], histories))
    assert carried(old.bucket("new", "up-in-sync"), "c")["Tags"] == {"team": "red"}
    reported = [(record["key"], record["outcome"]) for record in records(old.bucket("new", "up-reports"))]
    assert reported == [(key, "copied") for key in "aabbbcdd"]


def nothing_was_copied_twice(old):
    """A copy to MinIO keeps its version id, so a second one would show in no history."""
    written = {}
    for request in [*writes(old.pools["new"]), *writes(old.pools["weed"])]:
        keys = [key for key, _ in bundles.members(request)] if bundles.UNPACK in request.headers else request.keys
        if request.bucket.removeprefix("up-") in MOVED:
            written.setdefault(request.bucket, []).extend(keys)
    assert {bucket: "".join(sorted(keys)) for bucket, keys in written.items()} == NOT_YET_COPIED
    assert old.bucket("weed", "up-copying").head("c")["Metadata"][STAMP].startswith("v1;")


def test_all_that_0_1_0_left_is_finished_with_nothing_copied_twice(old, start_operator):
    faults = [
        old.pools["old"].on(*DELETES, bucket="up-denied", key="a").fail(403, "AccessDenied"),
        old.pools["new"].on("GetObject", bucket="up-unverified", key="c").corrupt_reply(),
    ]
    old.bucket("weed", "up-following").put("tmp/a")
    start_operator()

    moves_go_on_as_far_as_their_stage(old)
    the_scan_goes_on_from_its_checkpoint(old)
    the_change_log_is_read_from_its_cursor(old)
    buckets_keep_their_leases(old)
    open_blockers_keep_their_names_and_take_answers(old, faults)
    the_quarantine_holds_and_comes_back_from_its_copy(old)
    every_move_completes(old)
    nothing_was_copied_twice(old)

    for blocker in handles(old, "LifecycleBlocker").values():
        blocker.wait_phase("Resolved")
    assert {found["metadata"]["name"] for found in old.ns.list("LifecycleBlocker")} == {*old.stored("LifecycleBlocker")}
