"""The bucket settings that a move carries, and the finding that stops Cutover where it cannot."""

import json
from urllib.error import HTTPError
from urllib.request import Request, urlopen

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
    move = r.reach("Plan")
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

    requests = ["GET /site/index.html", "GET /private", "GET ?list-type=2", "PUT /site/new", "DELETE /site/new"]
    return {request: status(*request.split()) for request in requests}


def test_minios_canned_policies_give_the_same_access_on_seaweedfs_and_back(route, minio, minio2, seaweedfs):
    for canned, prefix in [("download", ""), ("public", ""), ("download", "/site")]:
        source = minio.bucket()
        source.fill(["site/index.html", "private"])
        minio.mc("anonymous", "set", canned, f"store/{source.name}{prefix}")
        access = anonymous_access(source)
        assert access["GET /site/index.html"] == 200
        r = route(source, seaweedfs)
        move = r.reach("Cutover", bucketConfig=["Policy"])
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
