"""Pools that use the pod's own cloud identity, against a stand-in for STS and the container endpoint."""

import contextlib
import json

import pytest

from harness.cluster import ApiError
from harness.commands import Commands
from harness.identity import Issuer
from harness.namespace import PAST, SOON, rule
from harness.process import wait_until

ALLOW = "--allow-pod-identity"
EXPIRE = rule(expiration=PAST)
both_ways = pytest.mark.parametrize("way", ["web-identity", "container"])


@pytest.fixture
def issuer(minio):
    with contextlib.closing(Issuer(minio)) as server:
        yield server


def identity_pool(ns, at, name="cloud", **spec):
    return ns.create("StoragePool", name, endpoint=at.endpoint, credentials={"podIdentity": True}, **spec)


def signed_by(proxy, access_key, *ops):
    return proxy.seen(*ops, where=lambda request: f"Credential={access_key}/" in request.headers["authorization"])


def leaks(ns, operator, issuer):
    shown = operator.log() + json.dumps([operator.audit(), ns.list("Event")]) + ns.describe()
    return [secret for secret in issuer.secrets if secret in shown]


@both_ways
@pytest.mark.slow_cases("container")
def test_keys_are_shared_by_pools_renewed_before_they_expire_and_never_shown(
    bare_ns, start_operator, minio, start_proxy, issuer, way
):
    issuer.life = 60
    operator = start_operator(ALLOW, env=issuer.env(way) | {"RUST_LOG": "trace"})
    proxy, bucket = start_proxy(minio), minio.bucket(versioned=True)
    pool = identity_pool(bare_ns, proxy)
    bare_ns.policy(pool, bucket, rule(expiration=SOON))
    identity_pool(bare_ns, minio, "second").wait_condition("Ready")
    issuer.rotate_token()

    first, second = wait_until(lambda: issuer.grants[1:] and issuer.grants[:2], "a renewal")
    assert first.time + issuer.life / 3 < second.time < first.expiry
    wait_until(lambda: signed_by(proxy, second.access_key), "a request with the new keys")
    bucket.put("a")
    bucket.wait_shapes({"a": "v1,M"})
    assert signed_by(proxy, first.access_key) and not signed_by(proxy, first.access_key, "DeleteObject")
    assert [event["reason"] for event in bare_ns.list("Event") if event["type"] != "Normal"] == []
    assert leaks(bare_ns, operator, issuer) == []


def test_it_is_used_only_if_the_operator_allows_it_and_the_pool_asks(
    bare_ns, start_operator, minio, start_proxy, issuer
):
    operator, proxy = start_operator(env=issuer.env("web-identity")), start_proxy(minio)
    asking = identity_pool(bare_ns, proxy)
    assert "allowPodIdentity" in asking.wait_condition("Stalled", "True", "PodIdentityNotAllowed")["message"]
    bare_ns.policy(asking, minio.bucket(), EXPIRE).wait_condition("Ready", "False", "PodIdentityNotAllowed")
    operator.stop()

    asking.patch(credentials={"podIdentity": None, "secretRef": {"name": "absent"}})
    start_operator(ALLOW, env=issuer.env("web-identity"))
    asking.wait_condition("Ready", "False", "SecretNotFound")
    assert (issuer.asked, proxy.requests) == (0, [])


def test_a_pod_with_no_identity_says_so_and_does_not_take_keys_from_variables(bare_ns, start_operator, cli, minio):
    start_operator(ALLOW, env=cli.direct(minio).env)
    stalled = identity_pool(bare_ns, minio).wait_condition("Stalled", "True", "PodIdentityMissing")
    assert "AWS_WEB_IDENTITY_TOKEN_FILE" in stalled["message"]


def test_a_refusal_shows_its_code_alone_and_passes_when_it_is_mended(bare_ns, start_operator, minio, issuer):
    issuer.refusal = (403, "AccessDenied")
    operator, bucket = start_operator(ALLOW, env=issuer.env("web-identity")), minio.bucket(versioned=True)
    bucket.put("a")
    pool = identity_pool(bare_ns, minio)
    bare_ns.policy(pool, bucket, EXPIRE)
    assert "STS answered AccessDenied" in pool.wait_condition("Stalled", "True", "PodIdentityRefused")["message"]
    issuer.refusal = None
    bucket.wait_shapes({"a": "v1,M"})
    assert leaks(bare_ns, operator, issuer) == []


@pytest.mark.slow
def test_work_stops_when_keys_cannot_be_renewed_and_goes_on_when_they_can(bare_ns, start_operator, minio, issuer):
    issuer.life = 10
    operator, bucket = start_operator(ALLOW, env=issuer.env("container")), minio.bucket(versioned=True)
    policy = bare_ns.policy(identity_pool(bare_ns, minio), bucket, rule(expiration=SOON))
    policy.wait_condition("Ready")
    issuer.refusal = (503, "ServiceUnavailable")
    policy.wait_condition("Reconciling", "True", "PodIdentityUnavailable")
    bucket.put("a")
    issuer.refusal = None
    bucket.wait_shapes({"a": "v1,M"})
    assert (policy.blockers(None), leaks(bare_ns, operator, issuer)) == ([], [])


def test_an_executor_deletes_with_its_own_keys(bare_ns, start_operator, start_executor, minio, start_proxy, issuer):
    proxy, bucket = start_proxy(minio), minio.bucket(versioned=True)
    bucket.put("a")
    start_operator(ALLOW, env=issuer.env("container"))
    bare_ns.policy(identity_pool(bare_ns, proxy, executor=start_executor("cloud").spec), bucket, EXPIRE)
    bucket.wait_shapes({"a": "v1,M"})
    assert proxy.seen("DeleteObject") == signed_by(proxy, minio.root.access_key, "DeleteObject") != []


@both_ways
def test_a_command_uses_the_callers_keys_or_else_its_own_pods_identity(cli, bare_ns, minio, start_proxy, issuer, way):
    proxy, bucket, cli = start_proxy(minio), minio.bucket(versioned=True), cli.within(bare_ns)
    bucket.put("a")
    explain = ("explain", bare_ns.policy(identity_pool(bare_ns, proxy), bucket, EXPIRE).name, "a")
    assert "set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY" in cli.error(*explain)

    in_pod = Commands(cli.binary, cli.flags, cli.env | issuer.env(way))
    with_keys = Commands(cli.binary, cli.flags, in_pod.env | cli.direct(minio).env)
    assert "due since" in with_keys(*explain).stdout and issuer.asked == 0
    assert "due since" in in_pod(*explain).stdout and signed_by(proxy, issuer.grants[0].access_key)

    issuer.close()
    assert "cannot be reached (connection refused)" in in_pod.error(*explain)
    issuer.token_file.unlink()
    assert "the token file cannot be read" in in_pod.error(*explain)


@pytest.mark.parametrize("credentials", [{}, {"podIdentity": False}, {"podIdentity": True, "secretRef": {"name": "k"}}])
def test_rejects_a_pool_without_exactly_one_source_of_keys(bare_ns, credentials):
    with pytest.raises(ApiError, match="exactly one of secretRef and podIdentity"):
        bare_ns.create("StoragePool", "old", endpoint="http://127.0.0.1:1", credentials=credentials)
