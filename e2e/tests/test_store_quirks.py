"""What a store does behind its answers: late writes, other names, hidden tags and locks, and odd keys and headers."""

import http.client
from contextlib import closing
from datetime import UTC, datetime, timedelta

from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials

from harness.moving import carried
from harness.namespace import rule
from harness.process import wait_until
from harness.proxy import Reply

WRITE_LIFETIME = 15


def put_raw(bucket, path, headers=None):
    """A PUT whose path and headers go as they are. The headers are not signed."""
    store, path = bucket.store, f"/{bucket.name}/{path}"
    request = AWSRequest("PUT", store.endpoint + path, data=b"v1")
    S3SigV4Auth(Credentials(store.root.access_key, store.root.secret_key), "s3", "us-east-1").add_auth(request)
    with closing(http.client.HTTPConnection("127.0.0.1", store.port, timeout=60)) as connection:
        connection.request("PUT", path, b"v1", {**request.headers, **(headers or {})})
        assert connection.getresponse().status == 200


def test_a_write_that_is_delivered_after_its_lifetime_is_refused(route, minio, minio2, seaweedfs):
    late, moves = [], []
    for target in (minio2, seaweedfs):
        for op in ("PutObject", "DeleteObject", "CompleteMultipartUpload"):
            source = minio.bucket(versioned=True)
            if op == "CompleteMultipartUpload":
                source.put_multipart("k", [b"v1"])
            else:
                source.write("k", "v1,M")
            r = route(source, target, proxied=True)
            late.append(r.target_proxy.on(op, times=1).fail_and_deliver(WRITE_LIFETIME + 1))
            moves.append((r, r.move("Copy")))
    wait_until(lambda: all(held.late for held in late), "the stores to get the late writes")
    answers = [(held.late[0].status, b"RequestTimeTooSkewed" in held.late[0].body) for held in late]
    assert answers == [(403, True)] * 6
    for r, move in moves:
        move.wait_phase("InSync")
        assert r.target.shapes() == r.source.shapes()


def test_a_folder_object_that_seaweedfs_takes_and_forgets_is_copied_again(route, minio, seaweedfs):
    source = minio.bucket(versioned=True)
    r = route(source, seaweedfs, proxied=True)

    def write(folder):
        source.put(folder, "")
        source.put(f"{folder}k", "v1")
        taken = Reply(200, [("ETag", source.head(folder)["ETag"])], b"")
        r.target_proxy.on("PutObject", key=folder, times=1).handle(lambda *_: taken)

    write("in-copy/")
    move = r.reach("Copy")
    write("in-cutover/")
    expected = source.shapes()
    r.advance(move, "Cutover")
    assert r.target.shapes() == expected
    assert [len(r.target_proxy.seen("PutObject", key=key)) for key in ("in-copy/", "in-cutover/")] == [2, 2]


def test_a_store_is_known_whatever_its_server_header_says(ns, minio, seaweedfs, start_proxy):
    pools = []
    for store, user in ((minio, minio.root), (minio, minio.user("read")), (seaweedfs, seaweedfs.root)):
        proxy = start_proxy(store)
        proxy.on().rename_server("nginx")
        pools.append(ns.pool(proxy, user=user))
    for pool in pools:
        pool.wait_condition("Ready")
    assert [pool.status["flavor"] for pool in pools] == ["MinIO", "MinIO", "SeaweedFS"]


def test_tags_that_may_not_be_read_still_protect(ns, minio):
    bucket = minio.bucket(versioned=True)
    bucket.put("open/plain")
    bucket.put("secret/kept", tags={"keep": "yes"})
    pool = ns.pool(minio, user=minio.user_denied(bucket, "secret/", "s3:GetObjectTagging"))
    policy = ns.policy(pool, bucket, rule(expiration={"date": "2020-01-01"}), exclude=[{"tags": {"keep": "yes"}}])
    wait_until(lambda: policy.blockers() or bucket.get("secret/kept") is None, "a verdict on the tagged key")
    bucket.wait_shapes({"open/plain": "v1,M", "secret/kept": "v1"})
    policy.wait_blocker(reason="AccessDenied", key="secret/kept")


def test_no_copy_is_made_without_tags_or_a_lock_that_may_not_be_read(route, minio, minio2):
    source = minio.bucket(lock=True)
    until = datetime.now(UTC) + timedelta(hours=1)
    source.put("open/plain")
    # An empty version's attributes never come from the listing.
    source.put("secret/held", "", ObjectLockLegalHoldStatus="ON")
    source.put("secret/retained", "", ObjectLockMode="GOVERNANCE", ObjectLockRetainUntilDate=until)
    source.put("secret/tagged", tags={"a": "b"})
    reads = ("s3:GetObjectTagging", "s3:GetObjectRetention", "s3:GetObjectLegalHold")
    r = route(source, minio2)
    r.old = r.ns.pool(minio, user=minio.user_denied(source, "secret/", *reads))
    move = r.move("Copy")
    wait_until(lambda: len(move.blockers(reason="AccessDenied")) == 3, "a blocker for each hidden key")
    r.target.wait_shapes({"open/plain": "v1"})


def test_a_version_that_has_gained_tags_that_may_not_be_read_is_not_drained(route, minio, seaweedfs):
    source = minio.bucket(versioned=True)
    source.fill(["open/plain", "secret/plain", "secret/tagged"])
    r = route(source, seaweedfs)
    r.old = r.ns.pool(minio, user=minio.user_denied(source, "secret/", "s3:GetObjectTagging"))
    move = r.reach("Copy")
    minio.s3.put_object_tagging(
        Bucket=source.name, Key="secret/tagged", Tagging={"TagSet": [{"Key": "a", "Value": "b"}]}
    )
    move.patch(stage="Drain")
    move.wait_blocker(reason="AccessDenied", key="secret/tagged")
    source.wait_shapes({"secret/tagged": "v1"})


def test_keys_in_reserved_folders_move_out_of_seaweedfs_and_back_through_its_filer(route, seaweedfs, minio):
    keys = ["app", "app.versions/1.0/app.jar", "site/.uploads/photo.jpg", ".uploads-2024/scan.pdf"]
    source = seaweedfs.bucket(versioned=True)
    source.fill(keys, "v1,v2")
    there = route(source, minio, filer=True)
    there.reach("Drain")
    assert there.target.shapes() == dict.fromkeys(keys, "v1,v2")
    assert [source.get(key) for key in keys] == [None] * 4
    other = minio.bucket(versioned=True)
    # SeaweedFS takes no first copy of `app` once there is a key under `app.versions/`.
    other.fill(keys[:1], "v1,v2")
    back = route(other, seaweedfs, filer=True)
    move = back.reach("Copy", accept="UnlistableOnTarget")
    other.fill(keys[1:], "v1,v2")
    move.patch(stage="Drain")
    move.wait_phase("Complete")
    assert [back.target.get(key) for key in keys] == [b"v2"] * 4


def test_odd_headers_and_keys_are_copied_exactly(route, every_way):
    source = every_way[0].bucket(versioned=True)
    values = {
        "tab": b"a\tb",
        "nbsp": "a\u00a0b".encode(),
        "wide": "a\u3000b".encode(),
        "latin": "caf\u00e9".encode("latin-1"),
    }
    for key, value in values.items():
        put_raw(source, key, {"x-amz-meta-note": value, "Content-Disposition": b"inline; filename=" + value})
    source.put(" ")
    source.put("typed", ContentType="httpd/unix-directory")
    before = {key: carried(source, key) for key in [*values, " ", "typed"]}
    r = route(source, every_way[1])
    r.reach("Drain")
    assert {key: carried(r.target, key) for key in before} == before
    assert source.keys() == []


def test_entries_that_seaweedfs_made_of_odd_paths_do_not_stop_the_bucket(route, seaweedfs, minio):
    moves = []
    for filer in (False, True):
        source = seaweedfs.bucket(versioned=True)
        for path in ("/lead", "a//b", "up/../x", "/", ".", "plain"):
            put_raw(source, path)
        r = route(source, minio, filer=filer)
        moves.append((r, r.move("Copy")))
    for r, move in moves:
        for key in ["x", ".", *([] if r.accepted else ["/"])]:
            move.wait_blocker(key=key)
        r.target.wait_shapes({"a/b": "v1", "lead": "v1", "plain": "v1"})


def test_a_quota_on_seaweedfs_is_named(route, minio, seaweedfs):
    source = minio.bucket(versioned=True)
    source.put("k")
    r = route(source, seaweedfs, filer=True)
    seaweedfs.bucket(source.name)
    # This is what s3.bucket.quota.enforce does to a bucket over its quota.
    seaweedfs.shell(f"fs.configure -locationPrefix=/buckets/{source.name}/ -readOnly -apply")
    assert "the bucket is read-only" in str(r.move("Copy").wait_blocker().get())
