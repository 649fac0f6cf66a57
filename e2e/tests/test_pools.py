"""A pool's windows, rotated keys and certificates, and resources that the operator cannot read."""

import datetime
import ssl
from zoneinfo import ZoneInfo

import pytest
import trustme

from harness.bucket import Bucket
from harness.cluster import API_VERSION, ApiError
from harness.namespace import rule
from harness.process import wait_until
from harness.stores import unique

EXPIRE = rule(expiration={"after": "1s"})
# Far from UTC, with an odd offset and no change of the clocks.
ZONE = "Asia/Kathmandu"


def window(opens_in, closes_in):
    """A window that is these many minutes from the start of this one, and the moment that it opens."""
    now = datetime.datetime.now(ZoneInfo(ZONE)).replace(second=0, microsecond=0)
    opens, closes = (now + datetime.timedelta(minutes=minutes) for minutes in (opens_in, closes_in))
    days = ["Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun"]
    spec = {"days": [days[opens.weekday()]], "start": f"{opens:%H:%M}", "end": f"{closes:%H:%M}", "timeZone": ZONE}
    return [spec], f"{opens.astimezone(datetime.UTC):%Y-%m-%dT%H:%M:%SZ}"


def test_outside_a_window_nothing_runs_and_status_says_when_it_will(ns, minio, minio2, start_proxy):
    proxy, expiring, moving = start_proxy(minio), minio.bucket(versioned=True), minio.bucket(versioned=True)
    expiring.put("a")
    moving.put("a")
    closed, opens = window(120, 180)
    old, new = ns.pool(proxy, windows=closed), ns.pool(minio2)
    policy, move = ns.policy(old, expiring, EXPIRE), ns.move(old, new, [moving], stage="Copy")
    assert opens in policy.wait_condition("Ready", "True", "OutsideWindow")["message"]
    assert opens in move.wait_condition("Ready", "False", "OutsideWindow")["message"]
    assert {request.op for request in proxy.requests} == {"ListBuckets"}

    new.patch(windows=window(300, 360)[0])
    assert "never overlap" in move.wait_condition("Stalled", "True", "InvalidWindow")["message"]
    old.patch(windows=window(-60, 330)[0])
    expiring.wait_shapes({"a": "v1,M"})
    move.wait_condition("Ready", "False", "OutsideWindow")
    new.patch(windows=None)
    move.wait_phase("InSync")
    assert Bucket(minio2, moving.name).shapes() == {"a": "v1"}


@pytest.mark.slow
def test_windows_open_and_close_by_the_clock(ns, minio):
    # Both change at the next minute that is at least 20 s away.
    edge = 1 if datetime.datetime.now(datetime.UTC).second < 40 else 2
    opening, closing = window(edge, 60)[0], window(-60, edge)[0]
    early, late = minio.bucket(versioned=True), minio.bucket(versioned=True)
    late.put("a")
    ending = ns.policy(ns.pool(minio, windows=closing), early, EXPIRE)
    starting = ns.policy(ns.pool(minio, windows=opening), late, EXPIRE)
    ending.wait_condition("Ready", "True", "OutsideWindow")
    early.put("a")
    late.wait_shapes({"a": "v1,M"})
    starting.scan()
    assert early.shapes() == {"a": "v1"}


def test_rotated_keys_are_picked_up_with_no_edit_and_no_restart(ns, minio, start_proxy):
    proxy, bucket = start_proxy(minio), minio.bucket(versioned=True)
    first, second = minio.user("all"), minio.user("all")
    pool = ns.pool(proxy, user=first)
    policy = ns.policy(pool, bucket, EXPIRE)
    policy.wait_condition("Ready")

    minio.mc("admin", "user", "remove", "store", first.access_key)
    policy.request_scan()
    pool.wait_condition("Ready", "False", "InvalidCredentials")
    ns.secret(pool.name, second)
    bucket.put("a")
    bucket.wait_shapes({"a": "v1,M"})
    policy.wait_condition("Ready")
    assert policy.blockers() == []

    ns.secret(pool.name, minio.root)
    signed = f"Credential={minio.root.access_key}/"
    wait_until(lambda: proxy.seen(where=lambda request: signed in str(request.headers)), "a request with the new keys")


def test_a_rotated_ca_bundle_is_picked_up_with_no_edit_and_no_restart(ns, minio, start_proxy):
    authority, tls = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    bucket = minio.bucket(versioned=True)
    bucket.put("a")
    bundle = ns.secret("ca", {"bundle.pem": trustme.CA().cert_pem.bytes().decode()})
    pool = ns.pool(start_proxy(minio, tls), caBundle={"secretRef": bundle.ref, "key": "bundle.pem"})
    ns.policy(pool, bucket, EXPIRE)
    assert "certificate" in pool.wait_condition("Ready", "False")["message"]
    ns.secret("ca", {"bundle.pem": authority.cert_pem.bytes().decode().replace("\n", "\r\n")})
    bucket.wait_shapes({"a": "v1,M"})


def test_a_resource_that_does_not_decode_says_so_and_stalls_nothing_else(bare_ns, cluster, start_operator, minio):
    ns, bucket = bare_ns, minio.bucket(versioned=True)
    bucket.put("a")
    # The schema lets both values in: too many bytes, and a time past the last that can be held.
    huge, pool = ns.pool(minio, capacity="9000Pi"), ns.pool(minio)
    unreadable = ns.policy(pool, bucket, EXPIRE)

    def set_time(time):
        patch = {"status": {"nextDueTime": time}}
        cluster.request("PATCH", f"{unreadable.path}/status", patch, "application/merge-patch+json")

    set_time("9999-12-31T23:59:59Z")
    start_operator()
    for resource in (huge, unreadable):
        resource.wait_condition("Stalled", "True", "InvalidResource")
    ns.policy(huge, bucket, EXPIRE).wait_condition("Stalled", "True", "InvalidPool")
    assert bucket.shapes() == {"a": "v1"}

    ns.policy(pool, bucket, EXPIRE)
    bucket.wait_shapes({"a": "v1,M"})
    huge.patch(capacity="9Pi")
    set_time(None)
    for resource in (huge, unreadable):
        resource.wait_condition("Ready")


def test_a_blocker_is_deleted_a_day_after_it_was_resolved_and_no_sooner(bare_ns, start_operator):
    def blocker(phase, hours):
        time = datetime.datetime.now(datetime.UTC) - datetime.timedelta(hours=hours)
        subject = {"kind": "LifecyclePolicy", "name": "logs", "uid": "none"}
        spec = {"subjectRef": subject, "stream": "Bootstrap", "reason": "Rejected", "bucket": "logs"}
        head = {"apiVersion": API_VERSION, "kind": "LifecycleBlocker", "metadata": {"name": unique(phase.lower())}}
        return bare_ns.apply(head | {"spec": spec, "status": {"phase": phase, "resolvedTime": time.isoformat()}})

    kept, old = [blocker("Open", 25), blocker("Quarantined", 25), blocker("Resolved", 23)], blocker("Resolved", 25)
    operator = start_operator()
    wait_until(lambda: old.find() is None, "the old blocker to go")
    assert operator.stop() == 0
    assert all(one.find() for one in kept)


@pytest.mark.parametrize(
    ("change", "field"),
    [
        ({"endpoint": "http://127.0.0.1:1/bucket"}, "endpoint"),
        ({"endpoint": "http://user:word@127.0.0.1:1"}, "endpoint"),
        ({"endpoint": "http://127.0.0.1:2"}, "endpoint is immutable"),
        ({"caBundle": {"key": "ca.crt"}}, "caBundle"),
        ({"limits": {"concurrency": 0}}, "limits.concurrency"),
        ({"limits": {"bytesPerSecond": "200MB"}}, "limits.bytesPerSecond"),
        ({"capacity": 0}, "capacity"),
        ({"windows": [{"start": "9:00", "end": "17:00"}]}, "start"),
        ({"windows": [{"start": "09:00", "end": "17:00", "days": []}]}, "days"),
    ],
)
def test_rejects_a_bad_pool_and_names_the_field(bare_ns, change, field):
    pool = bare_ns.create("StoragePool", "old", endpoint="http://127.0.0.1:1", credentials={"secretRef": {"name": "k"}})
    with pytest.raises(ApiError, match=field):
        pool.patch(**change)


def test_requests_are_signed_for_the_pools_region_and_carry_the_secrets_session_token(ns, minio, start_proxy):
    proxy = start_proxy(minio)
    keys = {"AWS_ACCESS_KEY_ID": "temporary", "AWS_SECRET_ACCESS_KEY": "unknown", "AWS_SESSION_TOKEN": "token"}
    ns.pool(proxy, region="eu-north-1", credentials={"secretRef": ns.secret("temporary", keys).ref})
    headers = wait_until(lambda: proxy.requests, "a probe")[0].headers
    assert "/eu-north-1/s3/" in headers["authorization"] and headers["x-amz-security-token"] == "token"
