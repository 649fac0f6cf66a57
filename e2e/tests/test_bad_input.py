"""Each mistake gives Ready=False with its cause, deletes nothing, harms no neighbour, and heals once it is mended."""

import ssl

import pytest
import trustme

from harness.bucket import Bucket
from harness.namespace import PAST, rule
from harness.process import stays
from harness.proxy import Reply
from harness.stores import MinIO, User, unique

EXPIRE = rule(expiration=PAST)
WEB_PAGE = b"<!doctype html><html><body>private-page-text</body></html>"


@pytest.fixture
def heals(ns, minio, operator):
    def check(pool, bucket, reason, cause, fix):
        """`pool` is broken for `reason`, and its message names `cause`."""
        bucket.put("a")
        policy = ns.policy(pool, bucket, EXPIRE)
        for resource in (pool, policy) if pool.find() else (policy,):
            assert cause in resource.wait_condition("Ready", "False", reason)["message"]

        neighbour = minio.bucket(versioned=True)
        neighbour.put("a")
        ns.policy(ns.pool(minio), neighbour, EXPIRE)
        neighbour.wait_shapes({"a": "v1,M"})
        assert bucket.shapes() == {"a": "v1"}
        shown = ns.describe() + str(ns.list("Event")) + operator.log()

        fix()
        bucket.wait_shapes({"a": "v1,M"})
        for resource in (pool, policy):
            resource.wait_condition("Ready")
            assert [condition["type"] for condition in resource.status["conditions"]] == ["Ready"]
        assert policy.blockers(phase=None) == []
        return shown

    return check


def test_a_missing_pool(ns, minio, heals):
    pool = ns.pool(minio, "later")
    pool.delete()
    heals(pool, minio.bucket(versioned=True), "PoolNotFound", "later", lambda: ns.pool(minio, "later"))


def test_a_missing_secret(ns, minio, heals):
    pool = ns.pool(minio, credentials={"secretRef": {"name": "later"}})
    heals(pool, minio.bucket(versioned=True), "SecretNotFound", "later", lambda: ns.secret("later", minio.root))


def test_a_secret_with_other_entry_names(ns, minio, heals):
    secret = ns.secret("theirs", {"accesskey": minio.root.access_key, "secretkey": minio.root.secret_key})
    pool = ns.pool(minio, credentials={"secretRef": secret.ref})

    def fix():
        pool.patch(credentials={"accessKeyIdKey": "accesskey", "secretAccessKeyKey": "secretkey"})

    heals(pool, minio.bucket(versioned=True), "InvalidSecret", "AWS_ACCESS_KEY_ID", fix)


@pytest.mark.parametrize("wrong", ["id", "secret"])
def test_wrong_keys(ns, store, heals, wrong):
    user = User("nobody" if wrong == "id" else store.root.access_key, "a-mistyped-secret")
    pool = ns.pool(store, user=user)
    shown = heals(
        pool, store.bucket(versioned=True), "InvalidCredentials", "403", lambda: ns.secret(pool.name, store.root)
    )
    assert user.secret_key not in shown


def test_keys_saved_from_a_file_with_a_bom_and_a_line_end_work(ns, minio):
    saved = User(f"\ufeff{minio.root.access_key}\r\n", f"{minio.root.secret_key}\n")
    ns.pool(minio, user=saved).wait_condition("Ready")


@pytest.mark.parametrize(
    "reply",
    [Reply(200, [("Content-Type", "text/html")], WEB_PAGE), Reply(404, [], WEB_PAGE), Reply(200, [], b"")],
    ids=["web-page", "not-found", "empty"],
)
def test_an_endpoint_that_is_not_s3(ns, minio, start_proxy, heals, reply):
    proxy = start_proxy(minio)
    fault = proxy.on().handle(lambda *_: reply)
    shown = heals(ns.pool(proxy), minio.bucket(versioned=True), "NotS3", "S3", fault.release)
    assert "private-page-text" not in shown


def test_a_redirect_is_not_followed(ns, minio, start_proxy, heals):
    proxy, elsewhere = start_proxy(minio), start_proxy(minio)
    fault = proxy.on().handle(lambda *_: Reply(307, [("Location", elsewhere.endpoint)], b""))
    heals(ns.pool(proxy), minio.bucket(versioned=True), "NotS3", "redirect", fault.release)
    assert elsewhere.requests == []


def test_a_private_ca_that_the_pool_does_not_name(ns, minio, start_proxy, heals):
    authority, tls = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    data = {"ca.crt": authority.cert_pem.bytes().decode()}
    bundle = ns.apply({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "ca"}, "data": data})
    pool = ns.pool(start_proxy(minio, tls))

    def fix():
        pool.patch(caBundle={"configMapRef": bundle.ref})

    heals(pool, minio.bucket(versioned=True), "EndpointUnreachable", "certificate", fix)


def test_an_endpoint_that_is_down_at_first_or_goes_down_later(ns, start_store):
    store = start_store(MinIO())
    bucket = store.bucket(versioned=True)
    bucket.put("a")
    store.kill()
    pool = ns.pool(store)
    policy = ns.policy(pool, bucket, EXPIRE)
    for resource in (pool, policy):
        assert "refused" in resource.wait_condition("Ready", "False", "EndpointUnreachable")["message"]
    store.start()
    policy.wait_condition("Ready")

    bucket.put("b")
    store.kill()
    policy.request_scan()
    policy.wait_condition("Ready", "False", "EndpointUnreachable")
    store.start()
    bucket.wait_shapes({"a": "v1,M", "b": "v1,M"})
    policy.wait_condition("Ready")
    assert policy.blockers(phase=None) == []


def test_a_missing_bucket_is_not_created_and_is_found_when_it_comes(ns, store):
    bucket, pool = Bucket(store, unique("later")), ns.pool(store)
    policy = ns.policy(pool, bucket, rule(expiration={"after": "1s"}), allowUnconditionalDelete=True)
    assert bucket.name in policy.wait_condition("Ready", "False", "BucketNotFound")["message"]
    assert pool.wait_condition("Ready") and not bucket.exists()
    store.bucket(bucket.name).put("a")
    bucket.wait_shapes({})
    policy.wait_condition("Ready")


def test_deleting_a_pool_stops_its_policies_and_deletes_nothing(ns, minio):
    bucket, pool = minio.bucket(versioned=True), ns.pool(minio)
    policy = ns.policy(pool, bucket, EXPIRE)
    policy.wait_condition("Ready")
    pool.delete()
    policy.wait_condition("Ready", "False", "PoolNotFound")
    bucket.put("a")
    policy.request_scan()
    stays(lambda: bucket.shapes() == {"a": "v1"}, "nothing is deleted")


def test_an_unknown_time_zone(ns, minio, heals):
    def window(zone):
        return [{"start": "00:00", "end": "24:00", "timeZone": zone}]

    pool = ns.pool(minio, windows=window("Europe/Berlinn"))
    heals(pool, minio.bucket(versioned=True), "InvalidWindow", "Berlinn", lambda: pool.patch(windows=window("UTC")))
