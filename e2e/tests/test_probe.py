"""A pool tries its store out, and goes by the answers. `sluice check` does the same."""

import pytest

from harness import store_table
from harness.bucket import Bucket
from harness.namespace import PAST, rule
from harness.process import stays
from harness.proxy import Reply
from harness.stores import User

STORES = ["minio", "seaweedfs", "ceph", "garage"]
ABANDONED = "sluice-probe-60000000-0123abcd"


def scratch_buckets(store):
    return [it["Name"] for it in store.s3.list_buckets()["Buckets"] if it["Name"].startswith("sluice-probe-")]


def probe_of(pool):
    return pool.wait(lambda status: status["probe"], "a probe")["probe"]


def ignoring_delete_conditions(start_proxy, store):
    def delete(request, _):
        by_id = "versionId" in request.query or b"<VersionId>" in request.body
        for key in request.keys:
            Bucket(store, request.bucket).delete(key, "null" if by_id else None)
        return Reply(204, [], b"") if request.op == "DeleteObject" else Reply(200, [], b"<DeleteResult/>")

    proxy = start_proxy(store)
    proxy.sees_probes = True
    conditional = lambda request: "if-match" in request.headers or b"<ETag>" in request.body  # noqa: E731
    proxy.on("DeleteObject", "DeleteObjects", where=conditional).handle(delete)
    return proxy


def test_the_table_of_stores_is_what_check_finds_and_nothing_is_left_behind(request, cli):
    stores = [request.getfixturevalue(name) for name in STORES]
    assert store_table.page(cli, stores) == store_table.PAGE.read_text(), "run: e2e/run generate stores"
    assert [scratch_buckets(store) for store in stores] == [[]] * len(stores)


def test_a_pool_shows_what_check_finds_and_sweeps_up_after_a_crash(ns, cli, store):
    store.bucket(ABANDONED, versioned=True).write(f"{ABANDONED}/put", "v1,M")
    pool = ns.pool(store, scratch={})
    probe = probe_of(pool)
    assert ("message" in probe, "Unknown" in probe["answers"].values(), scratch_buckets(store)) == (False, False, [])
    assert probe["answers"] == cli.within(ns).json("check", pool.name)["answers"]
    assert "Expiry spares a racing write" in cli.direct(store)("check").stdout


def test_a_bucket_that_holds_anything_else_is_never_deleted(cli, seaweedfs):
    bucket = seaweedfs.bucket(ABANDONED)
    bucket.put("mine")
    cli.direct(seaweedfs)("check")
    assert bucket.keys() == ["mine"]
    seaweedfs.s3.delete_bucket(Bucket=ABANDONED)


@pytest.mark.parametrize("name", STORES)
def test_wrong_keys_are_never_ready(request, ns, cli, name):
    store = request.getfixturevalue(name)
    for user in User(store.root.access_key, "wrong"), User("GK" + "6" * 24, store.root.secret_key):
        ns.pool(store, user=user, scratch={}).wait_condition("Stalled", reason="InvalidCredentials")
        assert "does not accept the pool's keys" in cli.direct(store, user).error("check")


def test_read_only_keys_are_ready_and_their_answers_unknown(ns, cli, store, start_proxy):
    pool = ns.pool(store, user=store.reader, scratch={})
    pool.wait_condition("Ready")
    probe = probe_of(pool)
    assert (set(probe["answers"].values()), "cannot make a scratch bucket" in probe["message"]) == ({"Unknown"}, True)

    proxy = start_proxy(store)
    proxy.sees_probes = True
    report = cli.direct(proxy).json("check", "--read-only")
    assert {it["holds"] for it in report["promises"]} == {"expected", "no"}
    assert {request.method for request in proxy.requests} == {"GET"}


def test_a_named_scratch_keeps_all_else_and_is_never_one_under_default_retention(ns, minio):
    bucket = minio.bucket(versioned=True)
    kept = {"other": "v1", "tmp/sluice-probe-notes/a": "v1"}
    bucket.fill([*kept, f"tmp/{ABANDONED}/put"])
    probe = probe_of(ns.pool(minio, scratch={"bucket": bucket.name, "prefix": "tmp/"}))
    assert (probe["answers"]["chosenIds"], probe["answers"]["conditionalDelete"]) == ("Supported", "Unknown")
    assert bucket.shapes() == kept

    locked = minio.bucket(lock=True)
    default = {"ObjectLockEnabled": "Enabled", "Rule": {"DefaultRetention": {"Mode": "COMPLIANCE", "Days": 1}}}
    minio.s3.put_object_lock_configuration(Bucket=locked.name, ObjectLockConfiguration=default)
    assert "default retention" in probe_of(ns.pool(minio, scratch={"bucket": locked.name}))["message"]
    assert locked.shapes() == {}


def test_a_store_that_ignores_delete_conditions_expires_nothing_unasked(ns, seaweedfs, start_proxy):
    bucket = seaweedfs.bucket()
    bucket.put("k")
    pool = ns.pool(ignoring_delete_conditions(start_proxy, seaweedfs), scratch={})
    ns.policy(pool, bucket, rule(expiration=PAST)).wait_condition("Stalled", reason="UnconditionalDelete")
    assert (pool.status["flavor"], probe_of(pool)["answers"]["conditionalDelete"]) == ("SeaweedFS", "Differs")
    stays(lambda: bucket.keys() == ["k"], "nothing is deleted", 1)


@pytest.mark.parametrize("versioned", [False, True])
def test_with_no_probe_such_a_store_is_found_out_before_the_first_delete(ns, seaweedfs, start_proxy, versioned):
    bucket = seaweedfs.bucket(versioned=versioned)
    bucket.write("logs/k", "v1")
    pool = ns.pool(ignoring_delete_conditions(start_proxy, seaweedfs), scratch={"enabled": False})
    assert "ignores If-Match" in str(ns.policy(pool, bucket, rule(expiration=PAST)).wait_blocker().status)
    assert bucket.shapes() == {"logs/k": "v1"}


def test_a_store_that_repeats_a_page_is_not_used(ns, cli, minio, start_proxy):
    proxy, first = start_proxy(minio), {}

    def repeat(request, forward):
        place = request.bucket, request.query.get("prefix"), request.query.get("max-keys")
        if "key-marker" not in request.query or place not in first:
            first[place] = forward()
        return first[place]

    proxy.sees_probes = True
    proxy.on("ListObjectVersions").handle(repeat)
    assert "listings" in ns.pool(proxy, scratch={}).wait_condition("Stalled", reason="UnsafeStore")["message"]
    assert "listings" in cli.direct(proxy).error("check", code=3)
    assert scratch_buckets(minio) == []


def test_a_minio_whose_headers_do_not_arrive_is_not_used(ns, minio, start_proxy):
    def put(request, _):
        written = minio.s3.put_object(Bucket=request.bucket, Key=request.key, Body=request.body)
        return Reply(200, [("ETag", written["ETag"]), ("x-amz-version-id", written["VersionId"])], b"")

    proxy = start_proxy(minio)
    proxy.sees_probes = True
    proxy.on("PutObject", where=lambda request: "x-minio-source-mtime" in request.headers).handle(put)
    assert "x-minio-*" in ns.pool(proxy, scratch={}).wait_condition("Stalled", reason="UnsafeStore")["message"]


def test_a_store_that_answers_501_to_conditional_writes_is_sent_none(ns, minio, seaweedfs, start_proxy):
    source, proxy = minio.bucket(versioned=True), start_proxy(seaweedfs)
    source.write("k", "v1,v2,M")
    proxy.sees_probes = True
    proxy.on("PutObject", where=lambda it: {"if-match", "if-none-match"} & set(it.headers)).fail(501, "NotImplemented")
    new = ns.pool(proxy, scratch={})
    ns.move(ns.pool(minio), new, [source], stage="Drain").wait_phase("Complete")
    assert probe_of(new)["answers"]["conditionalPut"] == "Refused"
    assert Bucket(seaweedfs, source.name).shapes() == {"k": "v1,v2,M"}


def test_an_unsafe_store_stays_so_through_a_restart_whose_probe_fails(ns, operator, seaweedfs, start_proxy):
    proxy = start_proxy(seaweedfs)
    pool = ns.pool(proxy, flavor="Generic", scratch={})
    assert "name its flavor" in pool.wait_condition("Stalled", reason="UnsafeStore")["message"]
    proxy.sees_probes = True
    proxy.on("CreateBucket").fail(503, "SlowDown")
    operator.kill()
    operator.start()
    pool.wait(lambda status: "503" in status["probe"]["message"], "a probe that fails")
    assert pool.condition("Stalled")["reason"] == "UnsafeStore"
