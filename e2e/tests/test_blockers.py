"""A policy's failures become blockers, and a plain `kubectl edit` answers them."""

from types import SimpleNamespace

import pytest

from harness.namespace import PAST, rule
from harness.process import wait_until
from harness.proxy import DELETES


@pytest.fixture
def deny(ns):
    """Opens a blocker with keys that can list and not delete."""

    def open_blocker(store):
        bucket = store.bucket(versioned=True)
        versions = bucket.write("a", "v1,v2,v3")
        user = store.user("no-delete", bucket)
        keep_one = rule("keep-one", noncurrentVersionExpiration={"newerNoncurrentVersions": 1})
        policy = ns.policy(ns.pool(store, user=user), bucket, keep_one)
        return SimpleNamespace(
            bucket=bucket, oldest=versions[0], user=user, policy=policy, blocker=policy.wait_blocker()
        )

    return open_blocker


def test_keys_that_cannot_delete_open_a_blocker_that_retry_resolves_once_they_can(deny, store):
    case = deny(store)
    spec, status = case.blocker.spec, case.blocker.status
    assert {
        "reason": "AccessDenied",
        "bucket": case.bucket.name,
        "key": "a",
        "versionId": case.oldest,
        "ruleId": "keep-one",
        "actionKind": "NewerNoncurrent",
    }.items() <= spec.items()
    assert (status["resolution"], status["retryCount"]) == ("Pending", 0)
    assert "AccessDenied" in status["lastError"]
    assert "s3:DeleteObjectVersion" in status["message"] and "Retry" in status["message"]
    assert case.blocker.name in case.policy.wait_condition("Ready", "False", "AccessDenied")["message"]
    assert case.policy.condition("Stalled")["status"] == "True"
    assert case.policy.status["actions"][0]["degradedReason"] == "DeleteFailures"

    assert "edited" in case.blocker.resolve("Retry").stdout
    status = case.blocker.wait(lambda status: status["retryCount"] == 1, "the failed retry")
    assert (status["phase"], status["resolution"]) == ("Open", "Pending")
    assert case.bucket.shapes() == {"a": "v1,v2,v3"}

    store.grant(case.user, "all")
    case.blocker.resolve("Retry")
    case.blocker.wait_phase("Resolved")
    case.policy.wait_condition("Ready")
    assert (case.bucket.shapes(), case.policy.condition("Stalled")) == ({"a": "v2,v3"}, {})
    assert len(case.policy.blockers(phase=None)) == 1


def test_quarantine_needs_a_reason_is_audited_and_lasts_until_resume(ns, minio, start_proxy, operator):
    bucket, proxy = minio.bucket(versioned=True), start_proxy(minio)
    bucket.fill(["a", "b"])
    refusal = proxy.on(*DELETES, key="a").fail(403, "AccessDenied")
    policy = ns.policy(ns.pool(proxy), bucket, rule(expiration=PAST))
    blocker = policy.wait_blocker(key="a")
    refused = blocker.edit({"status.resolution": "Quarantine"}, check=False)
    assert refused.returncode != 0 and "resolutionReason" in refused.stderr

    blocker.resolve("Quarantine", "kept for the auditors")
    blocker.wait_phase("Quarantined")
    policy.wait_condition("Ready")
    assert [(line["key"], line["reason"]) for line in operator.audit(audit="Quarantine")] == [
        ("a", "kept for the auditors")
    ]

    refusal.release()
    bucket.put("c")
    operator.restart()
    policy.scan()
    assert bucket.shapes() == {"a": "v1", "b": "v1,M", "c": "v1,M"}

    blocker.resolve("Resume")
    bucket.wait_shapes(dict.fromkeys("abc", "v1,M"))
    blocker.wait_phase("Resolved")


@pytest.mark.parametrize(("phase", "operator_is"), [("Open", "up"), ("Quarantined", "down")])
def test_a_deleted_blocker_comes_back_open(deny, minio, operator, phase, operator_is):
    case = deny(minio)
    if phase == "Quarantined":
        case.blocker.resolve("Quarantine", "later")
        case.blocker.wait_phase(phase)
        case.policy.wait_condition("Ready")
    if operator_is == "down":
        operator.stop()
    case.blocker.delete()
    if operator_is == "down":
        operator.start()
    assert case.policy.wait_blocker(key="a").status["resolution"] == "Pending"
    case.policy.wait_condition("Ready", "False", "AccessDenied")
    assert len(case.policy.blockers(phase=None)) == 1


def test_deleting_a_quarantine_while_no_task_runs_does_not_give_up_its_key(deny, ns, minio):
    case = deny(minio)
    case.blocker.resolve("Quarantine", "later")
    case.blocker.wait_phase("Quarantined")
    case.policy.patch(suspend=True)
    case.policy.wait_condition("Ready", "True", "Suspended")
    minio.grant(case.user, "all")
    kept = case.bucket.shapes()
    case.blocker.delete()
    case.policy.patch(suspend=False)
    case.policy.wait_condition("Stalled", "True", "AccessDenied")
    assert case.bucket.shapes() == kept
    case.blocker.resolve("Resume")
    case.bucket.wait_shapes({"a": "v2,v3"})
    wait_until(lambda: not ns.list("ConfigMap"), "the copy of the quarantine to go")


def test_a_transient_error_needs_no_person(ns, minio, start_proxy):
    bucket, proxy = minio.bucket(versioned=True), start_proxy(minio)
    bucket.put("a")
    proxy.on(*DELETES, times=1).fail(500, "InternalError")
    proxy.on(*DELETES, times=1).fail(503, "SlowDown")
    policy = ns.policy(ns.pool(proxy), bucket, rule(expiration=PAST))
    bucket.wait_shapes({"a": "v1,M"})
    status = policy.scan()
    assert (status["actions"][0]["errors"], status.get("retries"), policy.blockers(phase=None)) == (2, None, [])


def test_a_lasting_fault_becomes_a_blocker_when_the_budget_is_spent(ns, minio, start_proxy):
    bucket, proxy = minio.bucket(versioned=True), start_proxy(minio)
    bucket.put("a")
    fault = proxy.on(*DELETES).fail(500, "InternalError")
    policy = ns.policy(ns.pool(proxy), bucket, rule(expiration=PAST), retryBudget={"attempts": 3})
    blocker = policy.wait_blocker(reason="RetryBudgetExhausted", key="a")
    assert "500" in blocker.status["lastError"] and "injected" not in str(blocker.status)
    policy.wait_condition("Ready", "False", "RetryBudgetExhausted")
    first, _, third = (request.time for request in fault.hits)
    assert third - first >= 1.5

    fault.release()
    blocker.resolve("Resume")
    bucket.wait_shapes({"a": "v1,M"})
    assert "retries" not in policy.scan()


def test_a_blocker_shows_in_events_and_in_kubectl_get(deny, ns, minio):
    case = deny(minio)
    (event,) = wait_until(lambda: [e for e in case.policy.events() if e["reason"] == "BlockerOpened"], "the Event")
    assert event["type"] == "Warning" and case.blocker.name in event["message"]
    header, row = (line.split() for line in ns.kubectl("get", "lifecycleblockers").stdout.splitlines())
    assert {"PHASE": "Open", "REASON": "AccessDenied", "SUBJECT": case.policy.name, "KEY": "a"}.items() <= dict(
        zip(header, row, strict=True)
    ).items()
