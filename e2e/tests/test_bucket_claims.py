"""A policy that names its bucket through an ObjectBucketClaim. The tests play the provisioner's part."""

import pytest
import yaml
from test_executor import KEEP_ONE, Desk

from harness.cluster import ApiError
from harness.namespace import PAST, Resource, rule
from harness.process import wait_until

EXPIRE = rule(expiration=PAST)
ANY_FIELDS = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
CRD = {
    "apiVersion": "apiextensions.k8s.io/v1",
    "kind": "CustomResourceDefinition",
    "metadata": {"name": "objectbucketclaims.objectbucket.io"},
    "spec": {
        "group": "objectbucket.io",
        "names": {"kind": "ObjectBucketClaim", "plural": "objectbucketclaims"},
        "scope": "Namespaced",
        "versions": [{"name": "v1alpha1", "served": True, "storage": True, "schema": ANY_FIELDS}],
    },
}


def provision(ns, bucket, phase="Bound", granted=None):
    """The claim `data`, and its ConfigMap, which has the bucket that was really granted."""
    ns.apply(CRD)
    metadata = {"name": "data"}
    ns.apply(
        {"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": {"BUCKET_NAME": granted or bucket.name}}
    )
    claim = {"apiVersion": "objectbucket.io/v1alpha1", "kind": "ObjectBucketClaim", "metadata": metadata}

    def applied():
        try:
            return ns.apply(claim | {"spec": {"bucketName": bucket.name}, "status": {"phase": phase}})
        except (ApiError, KeyError):
            return None

    return wait_until(applied, "the API server to serve claims")


def claiming(ns, pool, *rules):
    return ns.create("LifecyclePolicy", "claiming", poolRef=pool.ref, bucketClaimRef={"name": "data"}, rules=rules)


def look_again(policy):
    """Spares the wait for the next poll."""
    policy.request_scan()


def test_a_policy_works_on_its_claims_bucket_only_while_the_claim_has_it(ns, cli, minio, tmp_path):
    bucket, other, pool = minio.bucket(versioned=True), minio.bucket(versioned=True), ns.pool(minio)
    bucket.put("a")
    other.put("a")
    policy, cli = claiming(ns, pool, EXPIRE), cli.within(ns)
    for step, message in [
        (lambda: None, "does not exist"),
        (lambda: provision(ns, bucket, "Pending"), "is not Bound"),
        (lambda: provision(ns, other, granted=bucket.name), "does not confirm"),
    ]:
        step()
        look_again(policy)
        wait_until(lambda message=message: message in policy.condition().get("message", ""), message)
    claim = provision(ns, bucket)
    look_again(policy)
    bucket.wait_shapes({"a": "v1,M"})
    policy.wait_condition("Ready", reason="Active")
    assert policy.status["bucket"] == cli.json("status")["policies"][0]["bucket"] == bucket.name

    claim.delete()
    look_again(policy)
    policy.wait_condition("Ready", "False", "ClaimNotBound")
    bucket.put("b")
    provision(ns, other)
    look_again(policy)
    policy.wait_condition("Stalled", reason="ClaimChanged")
    assert (bucket.shape("b"), other.shapes()) == ("v1", {"a": "v1"})
    provision(ns, bucket)
    look_again(policy)
    bucket.wait_shapes({"a": "v1,M", "b": "v1,M"})
    policy.wait_condition("Ready", reason="Active")

    (file := tmp_path / "policy.yaml").write_text(yaml.safe_dump(policy.get()))
    assert cli.json("plan", "-f", file, "--compare")["policies"][0]["bucket"] == bucket.name
    assert "needs the operator" in cli.direct(minio).error("expire", "-f", file)
    idle = ns.policy(pool, bucket, rule(expiration={"days": 999}))
    assert bucket.name in cli("explain", policy.name, "a").stdout
    assert policy.name in cli("explain", idle.name, "a").stdout


def test_the_schema_takes_a_bucket_or_a_claim_and_no_change_of_either(bare_ns):
    pool = Resource(bare_ns, "StoragePool", "main")
    for fields in ({}, {"bucket": "logs", "bucketClaimRef": {"name": "data"}}):
        with pytest.raises(ApiError, match="exactly one of bucket and bucketClaimRef"):
            bare_ns.create("LifecyclePolicy", "wrong", poolRef=pool.ref, rules=[EXPIRE], **fields)
    policy = claiming(bare_ns, pool, EXPIRE)
    for change in ({"bucketClaimRef": {"name": "other"}}, {"bucketClaimRef": None, "bucket": "logs"}):
        with pytest.raises(ApiError, match="immutable"):
            policy.patch(**change)


class ClaimDesk(Desk):
    def __init__(self, ns, operator, start_executor, bucket):
        self.bucket, pool = bucket, ns.pool(bucket.store)
        provision(ns, bucket)
        self.executor, self.policy = start_executor(pool.name), claiming(ns, pool, KEEP_ONE)
        self.hash = self.policy.scan()["actions"][0]["ruleHash"]
        operator.stop()


@pytest.mark.slow
def test_an_executor_reads_the_claim_for_itself(ns, operator, start_executor, minio):
    desk = ClaimDesk(ns, operator, start_executor, minio.bucket(versioned=True))
    desk.bucket.write("a", "v1,v2,v3,v4")
    assert desk.executor.delete(desk.request("a")) == ("DONE", "")
    provision(ns, minio.bucket())
    assert desk.executor.delete(desk.request("a")) == ("NOOP_RESOLVED", "STALE_POLICY")
    assert desk.bucket.shape("a") == "v2,v3,v4"


@pytest.mark.slow
def test_a_move_holds_a_policy_that_names_a_claim(ns, minio, minio2):
    bucket, pool = minio.bucket(versioned=True), ns.pool(minio)
    bucket.put("kept")
    provision(ns, bucket)
    policy = claiming(ns, pool, rule(prefix="tmp/", expiration=PAST))
    policy.wait_condition("Ready")
    move = ns.move(pool, ns.pool(minio2), [bucket], stage="Cutover")
    move.wait_phase("CutOver")
    policy.wait_condition("Ready", "False", "HeldByMove")
    assert move.blockers() == []
