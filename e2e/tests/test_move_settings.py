"""The bucket settings that a move carries, and the finding that stops Cutover where it cannot."""

import base64
import hashlib
import json
import zlib
from urllib.error import HTTPError
from urllib.request import Request, urlopen

import pytest

from harness.moving import accepting, finding, findings


def encrypt_by_default(bucket, **default):
    rules = {"Rules": [{"ApplyServerSideEncryptionByDefault": default}]}
    bucket.s3.put_bucket_encryption(Bucket=bucket.name, ServerSideEncryptionConfiguration=rules)


def test_new_writes_on_the_target_are_locked_and_encrypted_as_on_the_source(route, kms_minio, seaweedfs):
    for old, new in [(kms_minio, seaweedfs), (seaweedfs, kms_minio)]:
        source = old.bucket(lock=True)
        source.put("before")
        default = {"ObjectLockEnabled": "Enabled", "Rule": {"DefaultRetention": {"Mode": "GOVERNANCE", "Days": 2}}}
        old.s3.put_object_lock_configuration(Bucket=source.name, ObjectLockConfiguration=default)
        encrypt_by_default(source, SSEAlgorithm="AES256")
        source.put("protected")
        r = route(source, new)
        move = r.reach("Copy")
        source.put("caught-up")
        r.advance(move, "Cutover")
        r.target.put("after")
        for key in ("protected", "caught-up", "after"):
            head = r.target.head(key)
            assert (head.get("ObjectLockMode"), head.get("ServerSideEncryption")) == ("GOVERNANCE", "AES256"), key
            assert r.target.get(key) == b"v1"
        assert "ObjectLockMode" not in r.target.head("before")
        assert "BucketProtectionNotCopied" not in findings(move.status)
        move.patch(stage="Drain")
        move.wait_phase("Retained")


def test_a_protection_that_is_not_carried_stops_cutover_and_plan_says_so(route, kms_minio, minio2):
    source = kms_minio.bucket()
    source.put("a")
    encrypt_by_default(source, SSEAlgorithm="AES256")
    kms_minio.mc("anonymous", "set", "download", f"store/{source.name}")
    r = route(source, minio2)
    move = r.reach("Plan", bucketConfig=["Tags"])
    assert "Cutover is stopped by BucketProtectionNotCopied" in move.condition()["message"]
    foreseen = finding(move, "BucketProtectionNotCopied")["message"]
    assert "has no KMS" in foreseen
    assert "Add Policy to spec.bucketConfig" in foreseen
    move.patch(stage="Cutover", bucketConfig=["Policy"])
    move.wait_condition("Stalled", reason="FindingsNotAccepted")
    assert "policy" not in finding(move, "BucketProtectionNotCopied")["message"]
    move.patch(acceptFindings=accepting("BucketProtectionNotCopied"))
    move.wait_phase("CutOver")


def anonymous_access(bucket):
    """The status of each of a visitor's requests."""

    def status(method, path):
        url = f"{bucket.store.endpoint}/{bucket.name}{path}"
        try:
            with urlopen(Request(url, data=b"v1" if method == "PUT" else None, method=method), timeout=30) as reply:
                return reply.status
        except HTTPError as error:
            return error.code

    requests = [
        "GET /site/index.html",
        "GET /private",
        "GET ?list-type=2",
        "GET ?list-type=2&prefix=site",
        "PUT /site/new",
        "DELETE /site/new",
    ]
    return {request: status(*request.split()) for request in requests}


def test_minios_canned_policies_give_the_same_access_on_seaweedfs_and_back(route, minio, minio2, seaweedfs):
    for canned, prefix in [("download", ""), ("public", ""), ("download", "/site")]:
        source = minio.bucket()
        source.fill(["site/index.html", "private"])
        minio.mc("anonymous", "set", canned, f"store/{source.name}{prefix}")
        access = anonymous_access(source)
        assert access["GET /site/index.html"] == 200
        r = route(source, seaweedfs)
        move = r.reach("Cutover")
        assert ("AnonymousWrites" in findings(move.status)) == (canned == "public")
        # This gateway has no identity named anonymous.
        refused = {"PUT /site/new": 403, "DELETE /site/new": 403}
        assert anonymous_access(r.target) == access | refused, (canned, prefix)
        assert not findings(move.status) & {"BucketConfigNotCopied", "BucketProtectionNotCopied"}

    carried = seaweedfs.s3.get_bucket_policy(Bucket=r.target.name)["Policy"]
    source = seaweedfs.bucket()
    source.fill(["site/index.html", "private"])
    seaweedfs.s3.put_bucket_policy(Bucket=source.name, Policy=carried.replace(r.target.name, source.name))
    r = route(source, minio2)
    r.reach("Cutover", bucketConfig=["Policy"])
    assert anonymous_access(r.target) == access


def test_bucket_config_carries_a_policy_under_the_new_name(route, minio):
    source = minio.bucket()
    statement = {"Effect": "Allow", "Principal": {"AWS": ["*"]}, "Action": ["s3:GetObject"]}
    policy = {"Version": "2012-10-17", "Statement": [statement | {"Resource": [f"arn:aws:s3:::{source.name}/pub/*"]}]}
    minio.s3.put_bucket_policy(Bucket=source.name, Policy=json.dumps(policy))
    r = route(source, minio)
    assert "BucketConfigNotCopied" not in findings(r.reach("Cutover", bucketConfig=["Policy"]).status)
    assert f"arn:aws:s3:::{r.target.name}/pub/*" in minio.s3.get_bucket_policy(Bucket=r.target.name)["Policy"]


def test_bucket_config_carries_cors_or_says_that_it_cannot(route, seaweedfs, store):
    source = seaweedfs.bucket()
    cors = [{"AllowedMethods": ["GET"], "AllowedOrigins": ["https://app.example.com"], "MaxAgeSeconds": 60}]
    seaweedfs.s3.put_bucket_cors(Bucket=source.name, CORSConfiguration={"CORSRules": cors})
    r = route(source, store)
    found = findings(r.reach("Cutover", bucketConfig=["Cors"]).status)
    assert ("BucketConfigNotCopied" in found) == (store.flavor == "MinIO")
    if store is seaweedfs:
        assert store.s3.get_bucket_cors(Bucket=r.target.name)["CORSRules"] == cors


def test_what_the_source_makes_private_during_copy_is_private_after_cutover(route, minio, seaweedfs):
    source = minio.bucket()
    source.put("private")
    minio.mc("anonymous", "set", "download", f"store/{source.name}")
    r = route(source, seaweedfs)
    move = r.reach("Copy")
    assert anonymous_access(r.target)["GET /private"] == 200
    minio.mc("anonymous", "set", "none", f"store/{source.name}")
    r.advance(move, "Cutover")
    assert anonymous_access(r.target)["GET /private"] == 403


def test_nothing_is_copied_into_a_bucket_that_is_public_where_the_source_is_not(route, minio, minio2):
    source = minio.bucket()
    source.put("private")
    target = minio2.bucket(source.name)
    minio2.mc("anonymous", "set", "download", f"store/{target.name}")
    move = route(source, minio2).move("Copy")
    assert "TargetIsPublic" in move.wait_condition("Stalled", reason="FindingsNotAccepted")["message"]
    assert target.keys() == []


@pytest.mark.parametrize("target", ["minio2", "ceph", "garage", "seaweedfs"])
def test_lifecycle_rules_are_the_targets_own_once_the_source_is_empty_or_else_a_policy(
    request, route, host, minio, target
):
    new, source = request.getfixturevalue(target), minio.bucket()
    source.put("a")
    rules = [{"ID": "a&b", "Status": "Enabled", "Filter": {"Prefix": "tmp/"}, "Expiration": {"Days": 30}}]
    minio.s3.put_bucket_lifecycle_configuration(Bucket=source.name, LifecycleConfiguration={"Rules": rules})
    r = route(source, new)
    move = r.reach("Cutover", accept="NativeLifecycle")

    def own_rules():
        try:
            return new.s3.get_bucket_lifecycle_configuration(Bucket=source.name).get("Rules", [])
        except new.s3.exceptions.ClientError:
            return []

    assert own_rules() == []
    r.advance(move, "Drain")
    if target != "seaweedfs":
        assert [(it["ID"], it.get("Filter", it)["Prefix"], it["Expiration"]) for it in own_rules()] == [
            ("a&b", "tmp/", {"Days": 30})
        ]
        assert ("LifecycleNotCopied" in findings(move.status), len(host.audit(audit="PutLifecycle"))) == (False, 1)
        return
    assert (own_rules(), "status.lifecyclePolicy" in finding(move, "LifecycleNotCopied")["message"]) == ([], True)
    manifest = r.ns.list("BucketMove")[0]["status"]["lifecyclePolicy"]
    r.ns.apply(json.loads(manifest)).wait_condition("Ready")


@pytest.mark.parametrize("cause", ["only the target has", "changed since cutover"])
def test_rules_that_would_delete_more_on_the_target_are_not_armed(route, minio, minio2, cause):
    def expire(prefix):
        rules = [{"ID": "r", "Status": "Enabled", "Filter": {"Prefix": prefix}, "Expiration": {"Days": 30}}]
        minio.s3.put_bucket_lifecycle_configuration(Bucket=source.name, LifecycleConfiguration={"Rules": rules})

    source = minio.bucket()
    source.put("a")
    expire("tmp/")
    if cause == "only the target has":
        minio2.bucket(source.name).put("tmp/theirs")
    r = route(source, minio2)
    move = r.reach("Cutover", accept="NativeLifecycle")
    if cause == "changed since cutover":
        expire("")
    r.advance(move, "Drain")
    assert cause in finding(move, "LifecycleNotCopied")["message"]
    assert "tmp/" in r.ns.list("BucketMove")[0]["status"]["lifecyclePolicy"]
    with pytest.raises(minio2.s3.exceptions.ClientError, match="NoSuchLifecycleConfiguration"):
        minio2.s3.get_bucket_lifecycle_configuration(Bucket=source.name)


def test_a_suspended_bucket_ends_suspended_with_its_quota_and_what_is_left_behind_is_named(route, minio, minio2, ceph):
    source = minio.bucket(versioned=True)
    source.write("a", "v1,v2")
    source.set_versioning("Suspended")
    minio.mc("quota", "set", f"store/{source.name}", "--size", "5MiB")
    r = route(source, minio2)
    move = r.reach("Plan", bucketConfig=["Versioning"])
    assert finding(move, "BucketConfigNotCopied")["message"] == "Quota: it is not in spec.bucketConfig."
    move.patch(bucketConfig=["Versioning", "Quota"])
    r.advance(move, "Drain")
    assert (minio2.s3.get_bucket_versioning(Bucket=source.name)["Status"], r.target.shapes()) == (
        "Suspended",
        {"a": "v1,v2"},
    )
    assert json.loads(minio2.mc("--json", "quota", "info", f"store/{source.name}"))["quota"] == 5 << 20

    source = ceph.bucket()
    ceph.s3.put_bucket_request_payment(Bucket=source.name, RequestPaymentConfiguration={"Payer": "Requester"})
    ceph.s3.put_bucket_acl(Bucket=source.name, ACL="public-read")
    said = finding(route(source, minio2).reach("Plan"), "BucketConfigNotCopied")["message"]
    assert ("Acl: " in said, "RequestPayment: " in said) == (True, True)


def test_acls_follow_between_stores_that_enforce_them_and_open_nothing_new(route, ceph, seaweedfs):
    source = ceph.bucket(versioned=True)
    source.fill(["site/index.html", "private"], ACL="public-read")
    ceph.s3.put_bucket_acl(Bucket=source.name, ACL="public-read")
    r = route(source, ceph)
    move = r.reach("Copy")
    assert anonymous_access(r.target)["GET /private"] == 200
    ceph.s3.put_object_acl(Bucket=source.name, Key="private", ACL="private")
    r.advance(move, "Cutover")
    assert anonymous_access(r.target) == anonymous_access(source)
    assert [
        anonymous_access(r.target)[request] for request in ("GET /site/index.html", "GET /private", "GET ?list-type=2")
    ] == [200, 403, 200]

    # SeaweedFS stores an object's ACL, and lets no visitor in for it.
    source = seaweedfs.bucket()
    source.put("private")
    seaweedfs.s3.put_object_acl(Bucket=source.name, Key="private", ACL="public-read")
    r = route(source, ceph)
    assert "ObjectAclsNotCopied" in findings(r.reach("Cutover").status)
    assert anonymous_access(r.target)["GET /private"] == anonymous_access(source)["GET /private"] == 403
    r = route(source := seaweedfs.bucket(), seaweedfs)
    source.put("public")
    seaweedfs.s3.put_object_acl(Bucket=source.name, Key="public", ACL="public-read")
    r.reach("Cutover")
    assert "AllUsers" in json.dumps(seaweedfs.s3.get_object_acl(Bucket=r.target.name, Key="public")["Grants"])


def crc(width, polynomial, body):
    """A reflected CRC, as S3 gives it."""
    value = mask = (1 << width) - 1
    for byte in body:
        value ^= byte
        for _ in range(8):
            value = (value >> 1) ^ (polynomial if value & 1 else 0)
    return (value ^ mask).to_bytes(width // 8)


DIGESTS = {
    "CRC32": lambda body: zlib.crc32(body).to_bytes(4),
    "CRC32C": lambda body: crc(32, 0x82F63B78, body),
    "CRC64NVME": lambda body: crc(64, 0x9A6C9329AC4BC9B5, body),
    "SHA1": lambda body: hashlib.sha1(body).digest(),
    "SHA256": lambda body: hashlib.sha256(body).digest(),
}


@pytest.mark.parametrize("target", ["minio2", "garage"])
def test_additional_checksums_are_kept(request, route, minio, target):
    def summed(algorithm, body):
        return {f"Checksum{algorithm}": base64.b64encode(DIGESTS[algorithm](body)).decode()}

    source = minio.bucket(versioned=target == "minio2")
    # Enough for bundles, which cannot carry one.
    source.fill([f"small/{number}" for number in range(80)], **summed("CRC32", b"v1"))
    for algorithm in DIGESTS:
        source.put(algorithm, "body", **summed(algorithm, b"body"))
    source.put("empty", "", **summed("SHA256", b""))
    source.put("streamed", large := b"a" * (5 << 20), **summed("SHA1", large))
    for key, algorithm in [("COMPOSITE", "SHA256"), ("FULL_OBJECT", "CRC32")]:
        upload = {"Bucket": source.name, "Key": key}
        upload["UploadId"] = minio.s3.create_multipart_upload(**upload, ChecksumAlgorithm=algorithm, ChecksumType=key)[
            "UploadId"
        ]
        parts = [{"PartNumber": number, **summed(algorithm, body)} for number, body in [(1, large), (2, b"b")]]
        for part, body in zip(parts, [large, b"b"], strict=True):
            part["ETag"] = minio.s3.upload_part(**upload, **part, Body=body)["ETag"]
        whole = summed(algorithm, large + b"b") if key == "FULL_OBJECT" else {}
        minio.s3.complete_multipart_upload(**upload, MultipartUpload={"Parts": parts}, ChecksumType=key, **whole)

    def checksums(bucket):
        keys = [*DIGESTS, "empty", "streamed", "COMPOSITE", "FULL_OBJECT", "small/0", "small/79"]
        heads = {key: bucket.s3.head_object(Bucket=bucket.name, Key=key, ChecksumMode="ENABLED") for key in keys}
        return {
            key: [head.get(f"Checksum{algorithm}", "").split("-")[0] for algorithm in DIGESTS]
            for key, head in heads.items()
        }

    wanted, r = checksums(source), route(source, request.getfixturevalue(target))
    assert all(any(values) for values in wanted.values())
    assert "ChecksumsNotCopied" not in findings(r.reach("Drain").status)
    assert checksums(r.target) == wanted


def test_a_key_gets_the_name_of_a_folder_on_seaweedfs_where_that_can_be(route, ceph, seaweedfs):
    for versioned in (True, False):
        source = ceph.bucket(versioned=versioned)
        source.put("data/part")
        r = route(source, seaweedfs, filer=True)
        move = r.reach("Copy")
        source.put("data", "file")
        move.patch(stage="Cutover")
        if versioned:
            move.wait_phase("CutOver")
            assert r.target.shapes() == {"data": "file", "data/part": "v1"}
        else:
            assert "name of a folder" in json.dumps(move.wait_blocker(key="data").status)
