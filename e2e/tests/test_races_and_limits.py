"""Writes that race deletes, and data at the limits of what S3 allows."""

import random
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness.bucket import in_parallel
from harness.namespace import PAST, SOON, rule
from harness.proxy import DELETES

RACES = 1000
KEYS = [f"{number % 20}/{number}" for number in range(RACES)]
# It spares "newer", so any loss of that is a lost race.
OLD = {"objectSizeLessThan": 4}


def race_expiry(ns, bucket, proxy, **actions):
    raced, chance = set(), random.Random(1)

    def overwrite(key):
        bucket.put(key, "newer")
        raced.add(key)

    def race(delete, forward):
        """The write starts once the operator is committed to the delete, and either may reach the store first."""
        with ThreadPoolExecutor(4) as writers:
            for key in delete.keys:
                writers.submit(overwrite, key)
            time.sleep(chance.random() * 0.01 * min(len(delete.keys), 100))
            return forward()

    proxy.on(*DELETES).handle(race)
    policy = ns.policy(ns.pool(proxy), bucket, rule(filter=OLD, **actions))
    policy.wait(lambda status: status["lastScan"] and len(raced) == RACES, "every race", 500)
    assert in_parallel(bucket.get, KEYS) == [b"newer"] * RACES


@pytest.mark.parametrize(("flavor", "versioned"), [("minio", True), ("seaweedfs", True), ("seaweedfs", False)])
@pytest.mark.slow_cases("seaweedfs-True")
def test_1000_overwrites_that_race_expiry_all_stay_readable(request, ns, start_proxy, flavor, versioned):
    store = request.getfixturevalue(flavor)
    bucket = store.bucket(versioned=versioned)
    bucket.fill(KEYS, "old")
    race_expiry(ns, bucket, start_proxy(store), expiration=PAST)


@pytest.mark.slow
def test_1000_overwrites_that_race_the_expiry_of_noncurrent_versions_on_ceph_all_stay_readable(ns, start_proxy, ceph):
    """A delete by version id is the only safe one that Ceph has."""
    bucket = ceph.bucket(versioned=True)
    bucket.fill(KEYS, "old,kept")
    # All are due by the first scan.
    time.sleep(3)
    race_expiry(ns, bucket, start_proxy(ceph), noncurrentVersionExpiration=SOON)
    bucket.wait_shapes(dict.fromkeys(KEYS, "kept,newer"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flavor", "versioned"), [("garage", False), ("ceph", True), ("ceph", False), ("minio", False)]
)
def test_1000_overwrites_meet_a_refusal_to_expire_where_no_delete_is_safe(request, ns, start_proxy, flavor, versioned):
    store = request.getfixturevalue(flavor)
    bucket, proxy = store.bucket(versioned=versioned), start_proxy(store)
    bucket.fill([*KEYS, "untouched"], "old")
    with ThreadPoolExecutor(1) as writer:
        overwrites = writer.submit(bucket.fill, KEYS, "newer")
        policy = ns.policy(ns.pool(proxy), bucket, rule(filter=OLD, expiration=PAST))
        assert "allowUnconditionalDelete" in policy.wait_condition("Stalled", reason="UnconditionalDelete")["message"]
        overwrites.result()
    assert (in_parallel(bucket.get, KEYS), bucket.get("untouched")) == ([b"newer"] * RACES, b"old")
    assert [sent.keys for sent in proxy.requests if sent.op in DELETES and sent.bucket == bucket.name] == []
    assert policy.condition()["status"] == "False"


def long_key(start):
    """1,024 bytes, in segments that both stores take."""
    key = (start + "/" + ("é" * 50 + "/") * 12).encode()[:1000].decode(errors="ignore")
    return key + "x" * (1024 - len(key.encode()))


HOSTILE = [long_key(text) for text in ("tab\tbell\r\n", "a..b/..c", "'\"`$(x)", "<Key>&amp;]]></Key>", "%2F%00+ ?#")]


def test_hostile_keys_of_1024_bytes_expire_and_move_under_their_own_names(ns, route, across, operator):
    source = across[0].bucket(versioned=True)
    source.fill(HOSTILE, "v1,v2,v3")
    r = route(source, across[1])
    ns.policy(r.old, source, rule(noncurrentVersionExpiration={"newerNoncurrentVersions": 1}))
    r.reach("Drain")
    assert (source.keys(), r.target.shapes()) == ([], dict.fromkeys(HOSTILE, "v2,v3"))
    assert sorted(line["key"] for line in operator.audit(audit="DeleteVersion")) == sorted(HOSTILE)


def test_a_key_that_xml_cannot_carry_moves_where_it_can_and_is_refused_where_it_cannot(route, minio, store):
    source = minio.bucket(versioned=True)
    source.write("control\x01\x1b[2J", "v1,v2")
    r = route(source, store)
    move = r.move("Drain")
    if store is minio:
        move.wait_phase("Complete")
        assert (
            source.s3.list_object_versions(Bucket=source.name).get("Versions"),
            r.target.get("control\x01\x1b[2J"),
        ) == (None, b"v2")
    else:
        assert move.wait_blocker(reason="Rejected").spec["key"] == "control\x01\x1b[2J"


@pytest.mark.slow
def test_a_policy_of_1000_rules_runs_them_all_with_a_bounded_status(ns, minio):
    bucket = minio.bucket(versioned=True)
    bucket.fill(["0/a", "500/a", "999/a", "1000/a"])
    policy = ns.policy(ns.pool(minio), bucket, *(rule(f"r{n}", f"{n}/", expiration=PAST) for n in range(1000)))
    bucket.wait_shapes({"0/a": "v1,M", "500/a": "v1,M", "999/a": "v1,M", "1000/a": "v1"}, timeout=500)
    policy.wait_condition("Ready")
    assert len(policy.status["actions"]) == 200
