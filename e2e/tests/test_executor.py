"""`sluice executor` as its callers meet it, through grpcurl."""

import base64
from datetime import UTC, datetime, timedelta

import pytest
import trustme

from harness.executor import METHOD, tls_files
from harness.namespace import PAST, rule
from harness.process import run, wait_until
from harness.proxy import DELETES

EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
KEEP_ONE = rule(noncurrentVersionExpiration={"newerNoncurrentVersions": 1})


class Desk:
    """An executor, and a policy that has passed its guard, with no operator left to race the test."""

    def __init__(self, ns, operator, start_executor, at, bucket, user):
        self.bucket, pool = bucket, ns.pool(at)
        self.executor = start_executor(pool.name, user)
        self.policy = ns.policy(pool, bucket, KEEP_ONE)
        self.hash = self.policy.scan()["actions"][0]["ruleHash"]
        operator.stop()

    def request(self, key, index=0, **changes):
        listed = self.bucket.store.s3.list_object_versions(Bucket=self.bucket.name, Prefix=key)["Versions"]
        version, metadata = listed[-1 - index], self.policy.get()["metadata"]
        return {
            "bucket": self.bucket.name,
            "object_path": key,
            "version_id": version["VersionId"],
            "rule_hash": base64.b64encode(bytes.fromhex(self.hash)).decode(),
            "action_kind": "NEWER_NONCURRENT",
            "expected_identity": {
                "mtime_ns": str((version["LastModified"] - EPOCH) // timedelta(microseconds=1) * 1000),
                "size": version["Size"],
                "etag": version["ETag"].strip('"'),
            },
            "engine_snapshot_id": metadata["generation"],
            "policy_namespace": metadata["namespace"],
            "policy_name": metadata["name"],
            "policy_uid": metadata["uid"],
        } | changes


@pytest.fixture
def open_desk(ns, operator, start_executor):
    def make(at, bucket, user=None):
        return Desk(ns, operator, start_executor, at, bucket, user or bucket.store.root)

    return make


def test_grpcurl_gets_each_of_the_five_outcomes(store, start_proxy, open_desk):
    bucket, proxy = store.bucket(lock=True), start_proxy(store)
    desk = open_desk(proxy, bucket)
    bucket.put("locked", ObjectLockLegalHoldStatus="ON")
    bucket.write("locked", "v2,v3")
    bucket.write("free", "v1,v2,v3")
    delete, request = desk.executor.delete, desk.request("free")

    assert delete(desk.request("locked"))[0] == "SKIPPED_OBJECT_LOCK"
    for fault, outcome in {(503, "SlowDown"): "RETRY_LATER", (403, "AccessDenied"): "BLOCKED"}.items():
        failing = proxy.on(*DELETES).fail(*fault)
        assert delete(request)[0] == outcome
        failing.release()
    assert delete(request) == ("DONE", "")
    assert delete(request) == ("NOOP_RESOLVED", "NOT_FOUND")
    assert bucket.shapes() == {"free": "v2,v3", "locked": "v1,v2,v3"}
    assert desk.executor.stdout_path.read_text().count('"audit":"DeleteVersion"') == 1


def test_the_executor_has_the_last_word(minio, open_desk):
    bucket = minio.bucket(versioned=True)
    desk = open_desk(minio, bucket)
    bucket.write("a", "v1,v2,v3")
    good = desk.request("a")
    refusals = [
        (desk.request("a", 1), "NOOP_RESOLVED", "NOT_DUE"),
        (desk.request("a", 2), "NOOP_RESOLVED", "NOT_DUE"),
        (good | {"expected_identity": good["expected_identity"] | {"size": 9}}, "NOOP_RESOLVED", "STALE_IDENTITY"),
        (good | {"engine_snapshot_id": 2}, "NOOP_RESOLVED", "STALE_POLICY"),
        (good | {"policy_uid": "another"}, "NOOP_RESOLVED", "STALE_POLICY"),
        (good | {"action_kind": "EXPIRATION_ALL_VERSIONS"}, "NOOP_RESOLVED", "STALE_POLICY"),
        (good | {"bucket": "another"}, "BLOCKED", "another bucket"),
        (good | {"policy_namespace": "another"}, "BLOCKED", "serves only"),
        (good | {"expected_identity": None}, "BLOCKED", "expected_identity"),
        (good | {"rule_hash": ""}, "BLOCKED", "rule_hash"),
        ({}, "BLOCKED", "malformed"),
    ]
    for request, outcome, cause in refusals:
        answer, reason = desk.executor.delete(request)
        assert answer == outcome and cause in reason, request
    assert "too large" in desk.executor.grpcurl(METHOD, request=good | {"stream_shard": "x" * 100_000})

    for switch in ({"dryRun": True}, {"dryRun": False, "suspend": True}):
        desk.policy.patch(**switch)
        assert desk.executor.delete(desk.request("a")) == ("NOOP_RESOLVED", "STALE_POLICY")
    desk.policy.patch(suspend=False)
    status = f"{desk.policy.path}/status"
    desk.policy.namespace.cluster.request(
        "PATCH", status, {"status": {"clearedRules": None}}, "application/merge-patch+json"
    )
    assert desk.executor.delete(desk.request("a")) == ("NOOP_RESOLVED", "STALE_POLICY")
    assert bucket.shapes() == {"a": "v1,v2,v3"}


def test_the_executor_obeys_quarantines_the_guard_and_the_endpoint_list(ns, minio, open_desk):
    bucket = minio.bucket(versioned=True)
    desk = open_desk(minio, bucket)
    bucket.write("a", "v1,v2,v3")
    request, metadata = desk.request("a"), desk.policy.get()["metadata"]
    named = {"name": metadata["name"], "uid": metadata["uid"]}
    about = {"subjectRef": named | {"kind": "LifecyclePolicy"}, "bucket": bucket.name, "stream": "Bootstrap"}

    quarantine = ns.create("LifecycleBlocker", "quarantine", reason="Rejected", key="a", **about)
    quarantine.merge({"status": {"phase": "Quarantined", "resolution": "Quarantine", "resolutionReason": "evidence"}})
    assert desk.executor.delete(request) == ("NOOP_RESOLVED", "QUARANTINED")
    quarantine.delete()

    policies = [named | {"generation": metadata["generation"]}]
    guard = ns.create(
        "LifecycleBlocker", "guard", reason="GuardExceeded", ruleHash=desk.hash, policies=policies, **about
    )
    assert desk.executor.delete(request) == ("NOOP_RESOLVED", "STALE_POLICY")
    guard.delete()

    def set_terms(**terms):
        patch = {"status": {"clearances": [{"ruleHash": desk.hash} | terms]}}
        ns.cluster.request("PATCH", f"{desk.policy.path}/status", patch, "application/merge-patch+json")

    set_terms(recountTime="2020-01-01T00:00:00Z")
    assert desk.executor.delete(request) == ("NOOP_RESOLVED", "STALE_POLICY")
    set_terms()

    def allowing(glob):
        desk.executor.command.append(f"--allow-endpoint={glob}")
        desk.executor.restart()
        return desk.executor.delete(request)

    outcome, reason = allowing("https://*.example.com")
    assert outcome == "RETRY_LATER" and "allowedEndpoints" in reason
    assert bucket.shapes() == {"a": "v1,v2,v3"}
    assert allowing(minio.endpoint) == ("DONE", "")

    desk.policy.patch(guard={"maxVersions": 0})
    bucket.write("a", "v4")
    assert desk.executor.delete(desk.request("a")) == ("NOOP_RESOLVED", "STALE_POLICY")


@pytest.mark.slow
def test_only_a_client_with_a_certificate_is_served_and_a_renewal_needs_no_restart(bare_ns, start_executor):
    executor = start_executor("pool")
    assert "SeaweedS3LifecycleInternal" in executor.grpcurl("list")
    assert '"SERVING"' in executor.grpcurl("grpc.health.v1.Health/Check")
    assert "SeaweedS3LifecycleInternal" not in executor.grpcurl("list", certificate=False)

    renewed = trustme.CA()
    executor.mount("client", tls_files(renewed) | {"ca.crt": executor.authority.cert_pem.bytes().decode()})
    assert "SeaweedS3LifecycleInternal" not in executor.grpcurl("list")
    executor.mount("tls", tls_files(renewed))
    executor.mount("client", tls_files(renewed))
    wait_until(lambda: "SeaweedS3LifecycleInternal" in executor.grpcurl("list"), "the new certificate")
    assert executor.stop() == 0


def test_the_executor_will_not_start_in_the_clear_beyond_loopback(sluice, tmp_path):
    refused = run(sluice, "executor", "--pool=p", f"--credentials={tmp_path}", "--listen=0.0.0.0:0", check=False)
    assert refused.returncode == 1 and "--tls" in refused.stderr


@pytest.mark.parametrize(
    "words", ["run -n a/b", "executor --pool=../p", "executor --pool=p -n A", "gateway --pool=a?b"]
)
def test_a_server_refuses_a_name_that_kubernetes_cannot_have(sluice, words):
    refused = run(sluice, *words.split(), check=False)
    assert refused.returncode == 2 and "is not a Kubernetes name" in refused.stderr


def test_an_executor_that_is_down_shows_in_status_and_opens_no_blocker(ns, minio, start_executor):
    bucket, executor = minio.bucket(versioned=True), start_executor("pool")
    bucket.put("a")
    executor.kill()
    pool = ns.pool(minio, "pool", executor=executor.spec)
    policy = ns.policy(pool, bucket, rule(expiration=PAST), retryBudget={"attempts": 1})
    assert executor.address in policy.wait_condition("Ready", "False", "ExecutorUnreachable")["message"]
    assert bucket.shapes() == {"a": "v1"}
    executor.start()
    bucket.wait_shapes({"a": "v1,M"})
    assert policy.wait_condition("Ready") and not policy.blockers()


def test_a_thousand_calls_become_a_few_delete_requests(ns, minio, start_proxy, start_executor):
    bucket, proxy = minio.bucket(), start_proxy(minio)
    bucket.fill([f"k{number}" for number in range(1000)])
    pool = ns.pool(proxy, "pool", minio.user("read"), executor=start_executor("pool").spec)
    ns.policy(pool, bucket, rule(expiration=PAST), allowUnconditionalDelete=True).scan()
    assert bucket.keys() == [] and len(proxy.seen(*DELETES)) <= 50
