"""What stops a move: a policy change, a claim tag, a finding, `suspend`."""

import pytest

from harness.cluster import ApiError
from harness.moving import CLAIM_TAG, bucket_tags, findings, writes
from harness.namespace import rule
from harness.process import wait_until
from harness.proxy import DELETES

KEYS = [f"k{n}" for n in range(10)]
ALL = dict.fromkeys(KEYS, "v1,v2,v3")
NATIVE = {"Rules": [{"ID": "own", "Status": "Enabled", "Filter": {"Prefix": "none/"}, "Expiration": {"Days": 999}}]}


def filled(store):
    source = store.bucket(versioned=True)
    source.fill(KEYS, "v1,v2,v3")
    return source


def edit_in_the_middle_of_drain(ns, r, **spec):
    """Edits the policy between Drain's first deletes and its next."""
    policy = ns.policy(r.old, r.source, rule(expiration={"days": 30}))
    held = r.source_proxy.on(*DELETES).hold_reply()
    move = r.move("Drain", **spec)
    held.wait()
    policy.edit({"spec.rules.0.expiration.days": 60})
    held.release()
    return policy, move


def test_a_policy_edit_stops_drain_until_it_is_resumed(ns, route, minio, seaweedfs, operator):
    r = route(filled(minio), seaweedfs, proxied=True)
    policy, move = edit_in_the_middle_of_drain(ns, r)
    blocker = move.wait_blocker(reason="PolicyChanged")
    deletes = len(r.source_proxy.seen(*DELETES))
    move.wait_phase("Blocked")
    assert [entry["generation"] for entry in blocker.spec["policies"]] == [2]
    assert r.source.keys() == KEYS

    # Neither a restart, nor deleting the blocker, nor Retry approves anything.
    operator.restart()
    blocker.resolve("Retry")
    blocker.wait(lambda status: status["retryCount"] == 1 and status["resolution"] == "Pending")
    uid = blocker.get()["metadata"]["uid"]
    blocker.delete()
    wait_until(lambda: (blocker.find() or {}).get("metadata", {}).get("uid", uid) != uid, "the blocker to come back")

    # A later edit needs an approval of its own.
    policy.edit({"spec.rules.0.expiration.days": 90})
    blocker.wait_phase("Resolved")
    later = move.wait_blocker(reason="PolicyChanged")
    assert [entry["generation"] for entry in later.spec["policies"]] == [3]
    assert len(r.source_proxy.seen(*DELETES)) == deletes

    later.resolve("Resume")
    assert move.wait_phase("Complete")["policies"][0]["generation"] == 3
    later.wait_phase("Resolved")
    assert (r.target.shapes(), r.source.keys()) == (ALL, [])


def test_on_policy_change_restart_needs_no_person(ns, route, minio, minio2):
    r = route(filled(minio), minio2, proxied=True)
    _, move = edit_in_the_middle_of_drain(ns, r, onPolicyChange="Restart")
    assert move.wait_phase("Complete")["policies"][0]["generation"] == 2
    assert move.blockers(phase=None) == []
    assert r.target.shapes() == ALL


def test_an_edited_policy_deletes_nothing_while_the_move_waits_for_approval(ns, route, minio, minio2):
    r = route(filled(minio), minio2, proxied=True)
    policy = ns.policy(r.old, r.source, rule(expiration={"days": 30}))
    held = r.target_proxy.on("PutObject").hold_reply()
    move = r.move("Copy")
    held.wait()
    policy.patch(rules=[rule(expiration={"date": "2020-01-01"})])
    held.release()
    blocker = move.wait_blocker(reason="PolicyChanged")
    policy.wait_condition("Ready", "False", "HeldByMove")
    assert r.source_proxy.seen(*DELETES) == []
    blocker.resolve("Resume")
    r.source.wait_shapes(dict.fromkeys(KEYS, "v1,v2,v3,M"))


def test_a_lifecycle_configuration_in_the_store_is_a_finding_and_part_of_the_fence(route, minio, minio2):
    r = route(filled(minio), minio2, proxied=True)
    minio.s3.put_bucket_lifecycle_configuration(Bucket=r.source.name, LifecycleConfiguration=NATIVE)
    move = r.move("Drain")
    assert "NativeLifecycle" in move.wait_condition("Ready", "False", "FindingsNotAccepted")["message"]
    assert "NativeLifecycle" in findings(move.status)
    assert not r.target.exists()
    held = r.target_proxy.on("GetObject").hold()
    move.patch(acceptFindings=[{"name": "NativeLifecycle", "bucket": r.source.name}])
    held.wait()
    minio.s3.delete_bucket_lifecycle(Bucket=r.source.name)
    held.release()
    blocker = move.wait_blocker(reason="PolicyChanged")
    assert r.source.shapes() == ALL
    blocker.resolve("Resume")
    move.wait_phase("Complete")


def test_policies_are_held_on_the_target_and_from_cutover_on_the_source(ns, route, minio, minio2):
    r = route(filled(minio), minio2)
    move = r.reach("Cutover")
    expire = rule(expiration={"date": "2020-01-01"})
    policies = [ns.policy(r.old, r.source, expire), ns.policy(r.new, r.target, expire)]
    for policy in policies:
        policy.wait_condition("Ready", "False", "HeldByMove")
    assert r.source.shapes() == r.target.shapes() == ALL
    r.advance(move, "Drain")
    r.target.wait_shapes(dict.fromkeys(KEYS, "v1,v2,v3,M"))


def test_setting_the_stage_back_does_not_answer_a_policy_change(ns, route, minio, minio2):
    r = route(filled(minio), minio2, proxied=True)
    policy = ns.policy(r.old, r.source, rule(expiration={"days": 999}))
    move = r.reach("Copy")
    held = r.target_proxy.on("ListObjectVersions").hold()
    move.patch(stage="Cutover")
    held.wait()
    policy.patch(rules=[rule(expiration={"date": "2020-01-01"})])
    held.release()
    blocker = move.wait_blocker(reason="PolicyChanged")
    move.patch(stage="Copy")
    move.wait_condition("Ready", "False", "PolicyChanged")
    policy.wait_condition("Ready", "False", "HeldByMove")
    assert r.source.shapes() == ALL
    blocker.resolve("Resume")
    r.source.wait_shapes(dict.fromkeys(KEYS, "v1,v2,v3,M"))


def test_policies_are_held_as_well_where_buckets_have_no_tags(ns, route, minio, minio2):
    r = route(filled(minio), minio2, proxied=True)
    for proxy in (r.source_proxy, r.target_proxy):
        proxy.on(where=lambda request: request.op.endswith("BucketTagging")).fail(501, "NotImplemented")
    move = r.move("Cutover")
    assert "NoBucketTags" in move.wait_condition("Ready", "False", "FindingsNotAccepted")["message"]
    move.patch(acceptFindings=[{"name": "NoBucketTags", "bucket": "*"}])
    move.wait_phase("CutOver")
    expire = rule(expiration={"date": "2020-01-01"})
    for policy in [ns.policy(r.old, r.source, expire), ns.policy(r.new, r.target, expire)]:
        policy.wait_condition("Ready", "False", "HeldByMove")
    assert r.source.shapes() == r.target.shapes() == ALL
    r.advance(move, "Drain")
    r.target.wait_shapes(dict.fromkeys(KEYS, "v1,v2,v3,M"))


def test_a_resource_made_anew_at_copy_half_way_through_drain_leaves_the_target_alone(route, across):
    r = route(filled(across[0]), across[1], proxied=True)
    held = r.source_proxy.on(*DELETES).hold_reply()
    first = r.move("Drain")
    held.wait()
    first.delete()
    held.release()
    r.target.delete("k0")
    before, mark = r.target.histories(), len(r.target_proxy.requests)
    move = r.move("Copy")
    move.wait_phase("CutOver")
    assert r.source.keys() == KEYS
    r.advance(move, "Drain")
    assert writes(r.target_proxy, mark) == []
    assert r.target.histories() == before


def test_a_bucket_is_in_one_move_at_a_time_until_it_is_released(ns, route, minio, minio2, cli):
    r = route(filled(minio), minio2)
    there = r.reach("Copy")
    back = ns.move(r.new, r.old, [r.target], stage="Drain")
    back.wait_condition("Ready", "False", "BucketInAnotherMove")
    back.delete()

    sluice = cli.within(ns)
    named = ["--pool", r.old.name, "--bucket", r.source.name]
    assert there.name in sluice.error("release", *named)
    assert "suspend it" in sluice.error("release", there.name)
    there.delete()
    assert "cleared" in sluice("release", *named).stdout
    assert CLAIM_TAG in bucket_tags(r.target)
    sluice("release", "--pool", r.new.name, "--bucket", r.target.name)
    assert bucket_tags(r.source) == bucket_tags(r.target) == {}
    assert r.source.shapes() == r.target.shapes() == ALL

    elsewhere = route(r.source, minio)
    move = elsewhere.reach("Cutover")
    move.patch(suspend=True)
    move.wait_phase("Suspended")
    sluice("release", move.name)
    assert bucket_tags(r.source) == bucket_tags(elsewhere.target) == {}


def test_one_bucket_behind_two_urls_is_refused(ns, minio, start_proxy):
    source = filled(minio)
    move = ns.move(ns.pool(minio), ns.pool(start_proxy(minio)), [source], stage="Drain")
    move.wait_condition("Ready", "False", "SameBucket")
    assert (source.shapes(), bucket_tags(source)) == (ALL, {})


def test_nothing_is_written_once_suspended_shows_and_resuming_finishes(route, minio, minio2, operator):
    r = route(filled(minio), minio2, proxied=True)
    slow = r.target_proxy.on("PutObject").delay(3)
    move = r.move("Drain")
    slow.wait()
    move.patch(suspend=True)
    move.wait_phase("Suspended")
    mark = len(r.target_proxy.requests)
    assert all(request.ended for request in writes(r.target_proxy))
    slow.release()
    operator.restart()
    move.patch(settleTime="2s")
    move.wait_phase("Suspended")
    assert writes(r.target_proxy, mark) == writes(r.source_proxy) == []
    move.patch(suspend=False)
    move.wait_phase("Complete")
    assert r.target.shapes() == ALL


BASE = {"sourcePoolRef": {"name": "old"}, "targetPoolRef": {"name": "new"}, "buckets": [{"name": "logs"}]}


@pytest.mark.parametrize(
    ("change", "field"),
    [
        ({"buckets": None}, "spec.buckets"),
        ({"buckets": []}, "spec.buckets"),
        ({"allBuckets": True}, "spec.buckets"),
        ({"buckets": [{"name": "a"}, {"name": "a"}]}, "buckets"),
        ({"buckets": [{"name": "a/b"}]}, "spec.buckets[0].name"),
        ({"targetPoolRef": {"name": "old"}}, "spec.targetPoolRef"),
        ({"report": {"poolRef": {"name": "old"}, "bucket": "logs"}}, "spec.report"),
        ({"stage": "drain"}, "spec.stage"),
        ({"settleTime": "1 minute"}, "spec.settleTime"),
        ({"acceptFindings": [{"name": "Everything", "bucket": "*"}]}, "spec.acceptFindings[0].name"),
    ],
)
def test_rejects_a_bad_move_and_names_the_field(bare_ns, change, field):
    spec = {name: value for name, value in (BASE | change).items() if value is not None}
    with pytest.raises(ApiError) as refusal:
        bare_ns.create("PoolDecommission", "bad", **spec)
    assert field in str(refusal.value)


def test_accepts_a_minimal_move_as_a_plan_whose_pools_and_buckets_are_fixed(bare_ns):
    move = bare_ns.create("PoolDecommission", "minimal", **BASE)
    assert {"stage": "Plan", "verify": "ReadBack", "settleTime": "1m"}.items() <= move.spec.items()
    for change in [
        {"sourcePoolRef": {"name": "other"}},
        {"targetPoolRef": {"name": "other"}},
        {"buckets": [{"name": "logs", "targetName": "other"}]},
        {"buckets": None, "allBuckets": True},
    ]:
        with pytest.raises(ApiError, match="immutable"):
            move.patch(**change)
