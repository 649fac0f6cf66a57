"""LifecyclePolicySet: in the operator, behind an executor, and from a file."""

import pytest
import yaml
from test_executor import KEEP_ONE, Desk

from harness.bucket import Bucket
from harness.cluster import API_VERSION, SYSTEM_NAMESPACE, ApiError
from harness.namespace import PAST, Resource, rule
from harness.process import wait_until
from harness.stores import unique

EXPIRE = rule(expiration=PAST)
LABEL = "sluice.dev/policy-set"
KEPT, EXPIRED = {"a": "v1"}, {"a": "v1,M"}


class Fleet:
    """Buckets that share a prefix, each with one object."""

    def __init__(self, store):
        self.store, self.prefix = store, unique("f")
        self.names = {"names": [f"{self.prefix}-*"]}
        self.tagged = self.names | {"tags": {"team": "a"}}

    def add(self, suffix, team="a"):
        bucket = self.store.bucket(f"{self.prefix}-{suffix}", versioned=True)
        bucket.put("a")
        tag(bucket, team)
        return bucket


def tag(bucket, team):
    bucket.s3.put_bucket_tagging(Bucket=bucket.name, Tagging={"TagSet": [{"Key": "team", "Value": team}]})


def policies(ns):
    """By bucket."""
    return {one["spec"]["bucket"]: one for one in ns.list("LifecyclePolicy")}


def policy_of(ns, bucket):
    return Resource(ns, "LifecyclePolicy", policies(ns)[bucket.name]["metadata"]["name"])


def versions(ns):
    return {bucket: (one["metadata"]["uid"], one["metadata"]["generation"]) for bucket, one in policies(ns).items()}


def save(path, selector, *rules, **template):
    spec = {"poolRef": {"name": "main"}, "selector": selector, "template": {"rules": list(rules), **template}}
    manifest = {"apiVersion": API_VERSION, "kind": "LifecyclePolicySet", "metadata": {"name": "all"}, "spec": spec}
    path.write_text(yaml.safe_dump(manifest))
    return path


def test_buckets_join_and_leave_by_name_and_tag(ns, store):
    fleet = Fleet(store)
    first, other, legal = fleet.add("first"), fleet.add("other", team="b"), fleet.add("legal")
    owner = ns.policy_set(ns.pool(store), fleet.tagged | {"excludeNames": ["*-legal"]}, EXPIRE)
    first.wait_shapes(EXPIRED)
    (reference,) = policies(ns)[first.name]["metadata"]["ownerReferences"]
    assert (reference["uid"], reference["controller"]) == (owner.get()["metadata"]["uid"], True)

    tag(first, "b")
    second = fleet.add("second")
    owner.scan()
    second.wait_shapes(EXPIRED)
    owner.wait_condition("Ready", reason="Active")
    assert (list(policies(ns)), owner.status["readyPolicies"]) == ([second.name], 1)
    assert [bucket.shapes() for bucket in (first, other, legal)] == [EXPIRED, KEPT, KEPT]


def test_what_cannot_be_read_changes_nothing_and_an_edit_meanwhile_suspends(ns, minio, start_proxy):
    fleet, proxy = Fleet(minio), start_proxy(minio)
    bucket = fleet.add("one")
    owner = ns.policy_set(ns.pool(proxy), fleet.tagged, rule(prefix="none/", expiration=PAST))
    owner.wait_condition("Ready")
    before, late = versions(ns), fleet.add("late")
    for operation, fault, reason in [
        ("GetBucketTagging", (403, "AccessDenied"), "AccessDenied"),
        ("ListBuckets", (500, "InternalError"), "StoreUnavailable"),
    ]:
        failing = proxy.on(operation).fail(*fault)
        owner.scan()
        assert (owner.condition()["reason"], versions(ns)) == (reason, before)
        if operation != "ListBuckets":
            failing.release()

    tag(bucket, "b")
    owner.patch(template={"rules": [EXPIRE]})
    owner.wait_condition("Ready", "False")
    assert policy_of(ns, bucket).condition()["reason"] == "Suspended"
    failing.release()
    owner.scan()
    late.wait_shapes(EXPIRED)
    assert (list(policies(ns)), bucket.shapes()) == ([late.name], KEPT)


def test_one_answer_approves_the_guard_for_a_set_and_for_no_other_policy(ns, cli, operator, minio):
    fleet, pool, cli = Fleet(minio), ns.pool(minio), cli.within(ns)
    buckets, apart = [fleet.add(name) for name in "xyz"], Fleet(minio).add("apart")
    owner = ns.policy_set(pool, fleet.names, EXPIRE, guard={"maxVersions": 0})
    own = ns.policy(pool, apart, EXPIRE, guard={"maxVersions": 0})
    status = owner.wait(lambda status: status["stalledPolicies"] == status["heldByGuard"]["versions"] == 3)
    assert [(one["bucket"], one["reason"]) for one in status["notReady"]] == [
        (b.name, "GuardExceeded") for b in buckets
    ]
    assert [bucket.shapes() for bucket in buckets] == [KEPT] * 3
    series = f'sluice_policy_set_policies{{namespace="{ns.name}",name="{owner.name}",state="Stalled"}} 3'
    wait_until(lambda: series in operator.get("/metrics")[1], "the set's metric")

    blocker, command = own.wait_blocker(), owner.condition("Stalled")["message"].split("`")[1].split()
    cli(*(word for word in command[1:] if word not in ("-n", ns.name)))
    owner.wait_condition("Ready")
    assert [bucket.shapes() for bucket in buckets] == [EXPIRED] * 3
    assert (blocker.status["resolution"], apart.shapes()) == ("Pending", KEPT)
    shown = cli("status").stdout
    assert [name in shown for name in (owner.name, own.name, policy_of(ns, buckets[0]).name)] == [True, True, False]


@pytest.mark.slow
def test_a_set_repairs_its_own_policies_and_spares_tiers_and_other_peoples_policies(ns, minio):
    fleet, pool = Fleet(minio), ns.pool(minio)
    edited, taken, tier = fleet.add("edited"), fleet.add("taken"), fleet.add("tier")
    ns.pool(minio, tiers=[{"poolRef": pool.ref, "bucket": tier.name}])
    owner = ns.policy_set(pool, fleet.names, EXPIRE, dryRun=True)
    owner.wait_condition("Ready", reason="DryRun")
    assert (owner.status["dueVersions"], owner.status["skipped"]) == (2, [{"bucket": tier.name, "reason": "HoldsTier"}])

    policy_of(ns, edited).patch(scanInterval="1h")
    foreign = policy_of(ns, taken)
    foreign.merge({"metadata": {"labels": None, "ownerReferences": None}, "spec": {"scanInterval": "1h"}})
    owner.wait_condition("Stalled", reason="NotOwned")
    wait_until(lambda: "scanInterval" not in policy_of(ns, edited).spec, "the edit to be undone")
    owner.patch(selector={"excludeNames": [edited.name, taken.name]})
    owner.wait_condition("Ready", reason="NoBuckets")
    assert (list(policies(ns)), foreign.spec["scanInterval"]) == ([taken.name], "1h")
    assert [bucket.shapes() for bucket in (edited, taken, tier)] == [KEPT] * 3


def test_the_schema_refuses_a_selector_that_could_take_too_much(bare_ns):
    pool = Resource(bare_ns, "StoragePool", "main")
    for selector, message in [
        ({}, "set names or tags"),
        ({"excludeNames": ["legal"]}, "set names or tags"),
        ({"names": []}, "at least 1"),
        ({"tags": {}}, "at least 1"),
        ({"tags": {"team": "a", "expire": None}}, "selector.tags"),
        ({"names": ["*"], "excludeNames": ["legal-[0-9]"]}, "should match"),
    ]:
        with pytest.raises(ApiError, match=message):
            bare_ns.policy_set(pool, selector, EXPIRE)
    with pytest.raises(ApiError, match="a rule needs an action"):
        bare_ns.policy_set(pool, {"names": ["*"]}, rule())
    with pytest.raises(ApiError, match="at most 63"):
        bare_ns.policy_set(pool, {"names": ["*"]}, EXPIRE, name="a" * 64)
    owner = bare_ns.policy_set(pool, {"tags": {"team": "a"}}, EXPIRE, name="a" * 63)
    with pytest.raises(ApiError, match="immutable"):
        owner.patch(poolRef={"name": "other"})


class SetDesk(Desk):
    def __init__(self, ns, operator, start_executor, fleet):
        self.bucket, pool = fleet.add("one"), ns.pool(fleet.store)
        self.executor, self.owner = start_executor(pool.name), ns.policy_set(pool, fleet.tagged, KEEP_ONE)
        self.owner.wait_condition("Ready")
        self.policy = policy_of(ns, self.bucket)
        self.hash = self.policy.status["actions"][0]["ruleHash"]
        operator.stop()


def test_an_executor_obeys_a_sets_policy_only_as_far_as_the_set_says_the_same(ns, operator, start_executor, minio):
    desk = SetDesk(ns, operator, start_executor, Fleet(minio))
    owner, bucket = desk.owner, desk.bucket
    bucket.write("b", "v1,v2,v3,v4")

    def is_refused():
        return desk.executor.delete(desk.request("b")) == ("NOOP_RESOLVED", "STALE_POLICY")

    for part, field, value in [("template", "exclude", [{"glob": "b"}]), ("selector", "excludeNames", [bucket.name])]:
        owner.patch(**{part: {field: value}})
        assert is_refused()
        owner.patch(**{part: {field: None}})
    tag(bucket, "b")
    assert is_refused()
    tag(bucket, "a")
    assert desk.executor.delete(desk.request("b")) == ("DONE", "")
    owner.delete()
    assert is_refused()
    assert bucket.shape("b") == "v2,v3,v4"


def test_the_operators_account_can_write_only_policies_that_name_a_set(bare_ns, minio):
    own = bare_ns.policy(Resource(bare_ns, "StoragePool", "main"), minio.bucket(), EXPIRE)
    new = {"apiVersion": API_VERSION, "kind": "LifecyclePolicy", "spec": own.spec}

    def refusal(verb, manifest):
        account = f"--as=system:serviceaccount:{SYSTEM_NAMESPACE}:sluice"
        wait = ["--wait=false"] if verb == "delete" else []
        return bare_ns.kubectl(verb, "--filename=-", account, *wait, stdin=yaml.safe_dump(manifest), check=False).stderr

    labelled, plain = (new | {"metadata": {"name": "new", "labels": labels}} for labels in ({LABEL: "all"}, {}))
    claimed = own.get()
    claimed["metadata"]["labels"] = {LABEL: "all"}
    assert LABEL in refusal("create", plain)
    assert refusal("create", labelled) == ""
    for verb, manifest in [("replace", plain), ("replace", claimed), ("delete", claimed)]:
        assert LABEL in refusal(verb, manifest)


def test_plan_and_expire_take_a_set_from_a_file(standalone, cli, minio, start_proxy, tmp_path):
    fleet, proxy = Fleet(minio), start_proxy(minio)
    buckets, other = [fleet.add("x"), fleet.add("y")], fleet.add("z", team="b")
    file = save(tmp_path / "set.yaml", fleet.tagged, EXPIRE, guard={"maxVersions": 0})
    old = save(tmp_path / "old.yaml", {"names": [buckets[0].name]}, EXPIRE)
    plans = cli.direct(minio).json("plan", "-f", file, "--against", old)["policies"]
    assert [(plan["bucket"], plan["dueVersions"], plan["comparison"]["newlyDue"]["versions"]) for plan in plans] == [
        (buckets[0].name, 1, 0),
        (buckets[1].name, 1, 1),
    ]

    expire = ["expire", "-f", file, "--endpoint", proxy.endpoint, "--no-probe"]
    denied = proxy.on("GetBucketTagging", bucket=other.name).fail(403, "AccessDenied")
    assert f"cannot read the tags of bucket {other.name}" in standalone.cli.error(*expire)
    denied.release()
    assert "2 of 2 policies are held up" in standalone.cli.error(*expire, code=3)
    assert [bucket.shapes() for bucket in buckets] == [KEPT] * 2
    standalone.cli("blockers", "resume", "--set", "all")
    standalone.cli(*expire)
    assert [bucket.shapes() for bucket in (*buckets, other)] == [EXPIRED, EXPIRED, KEPT]


@pytest.mark.slow
def test_a_new_bucket_joins_within_a_minute_unasked(ns, minio):
    fleet = Fleet(minio)
    ns.policy_set(ns.pool(minio), fleet.tagged, EXPIRE).wait_condition("Ready", reason="NoBuckets")
    fleet.add("new").wait_shapes(EXPIRED, timeout=60)


@pytest.mark.slow
def test_expire_with_watch_lets_buckets_join_and_leave(standalone, minio, start_proxy, tmp_path):
    fleet, proxy = Fleet(minio), start_proxy(minio)
    leaves, stays = fleet.add("leaves"), fleet.add("stays")
    file = save(tmp_path / "set.yaml", fleet.tagged, EXPIRE, scanInterval="1s")
    standalone.begin("expire", "-f", file, "--endpoint", proxy.endpoint, "--no-probe", "--watch")
    leaves.wait_shapes(EXPIRED)
    tag(leaves, "b")
    joins = fleet.add("joins")
    joins.wait_shapes(EXPIRED, timeout=60)
    leaves.put("b")
    for key in "bc":
        stays.put(key)
        wait_until(lambda key=key: stays.shape(key) == "v1,M", "another scan")
    assert [row["bucket"] for row in standalone.latest()["policies"]] == [joins.name, stays.name]
    assert (standalone.stop(), leaves.shape("b")) == (0, "v1")


@pytest.mark.slow
def test_a_moves_target_joins_and_is_held_while_the_set_stays_ready(ns, minio, minio2):
    fleet, target = Fleet(minio), ns.pool(minio2)
    source, owner = fleet.add("moved"), ns.policy_set(target, fleet.names, EXPIRE)
    ns.move(ns.pool(minio), target, [source], stage="Copy").wait_phase("InSync")
    owner.scan()
    owner.wait(lambda status: status["heldPolicies"] == 1)
    assert (owner.condition()["status"], Bucket(minio2, source.name).shapes()) == ("True", KEPT)


@pytest.mark.slow
def test_a_set_that_cannot_be_read_suspends_its_policies(ns, minio):
    fleet = Fleet(minio)
    bucket, owner = fleet.add("one"), ns.policy_set(ns.pool(minio), fleet.names, EXPIRE)
    owner.wait_condition("Ready")

    def set_backlog(backlog):
        patch = {"status": {"backlog": backlog}}
        ns.cluster.request("PATCH", f"{owner.path}/status", patch, "application/merge-patch+json")

    # The schema lets in a time past the last that can be held.
    set_backlog({"versions": 1, "bytes": 1, "oldestDueTime": "9999-12-31T23:59:59Z"})
    owner.wait_condition("Stalled", reason="InvalidResource")
    assert policy_of(ns, bucket).condition()["reason"] == "Suspended"
    set_backlog(None)
    owner.wait_condition("Ready")
    assert policy_of(ns, bucket).condition()["reason"] == "Active"
