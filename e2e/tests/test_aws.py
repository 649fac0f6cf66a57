"""Amazon S3 as its API reference describes it: moto, alone and behind a proxy that adds the rest."""

import copy
from datetime import UTC, datetime, timedelta

import pytest

from harness.aws import ENCRYPTION, KMS_KEY, OWN_KEYS, Amazon, Moto, as_word
from harness.moving import accepting, carried, finding
from harness.namespace import PAST, rule
from harness.stores import s3_client

TEXT = "Zürich 日本"
RAW = TEXT.encode().decode("latin-1")
IN_CLEAR = "EncryptionNotSupported BucketProtectionNotCopied"


@pytest.fixture(scope="module")
def moto():
    with Moto() as server:
        yield server


@pytest.fixture
def aws(moto):
    """moto as its clients and pools see it through the proxy, which is `aws.proxy`."""
    store = copy.copy(moto)
    store.proxy = Amazon(moto)
    store.endpoint = store.proxy.endpoint
    store.s3 = s3_client(store.endpoint, store.root)
    store.s3.list_buckets = moto.s3.list_buckets
    yield store
    store.proxy.close()


def put_raw_metadata(bucket, key):
    """boto3 refuses metadata that is not ASCII, and signs a header as UTF-8."""

    def add(request, **_):
        request.headers["x-amz-meta-town"] = TEXT

    def encode(request, **_):
        request.headers["x-amz-meta-town"] = TEXT.encode()

    events = bucket.s3.meta.events
    events.register("before-sign.s3.PutObject", add)
    events.register("before-send.s3.PutObject", encode)
    try:
        bucket.put(key)
    finally:
        events.unregister("before-sign.s3.PutObject", add)
        events.unregister("before-send.s3.PutObject", encode)


def test_a_bucket_moves_to_moto_and_expires_there(ns, route, minio, moto):
    source = minio.bucket()
    source.fill(["logs/a", "kept"], tags={"team": "web"})
    r = route(source, moto)
    r.new.patch(flavor="AWS")
    r.reach("Drain")
    assert (source.keys(), r.target.tags("kept")) == ([], {"team": "web"})
    ns.policy(r.new, r.target, rule(prefix="logs/", expiration=PAST))
    r.target.wait_shapes({"kept": "v1"})


def test_copies_take_the_target_buckets_key_and_their_metadata_keeps_its_text(route, kms_minio, aws):
    source = kms_minio.bucket(versioned=True)
    source.write("s3", "v1,M,v2", ServerSideEncryption="AES256")
    source.put("kms", ServerSideEncryption="aws:kms", SSEKMSKeyId="test")
    put_raw_metadata(source, "raw")
    before, key = source.shapes(), OWN_KEYS + "key/target"
    default = {"ApplyServerSideEncryptionByDefault": {"SSEAlgorithm": "aws:kms", "KMSMasterKeyID": key}}
    aws.bucket(source.name, versioned=True)
    aws.s3.put_bucket_encryption(Bucket=source.name, ServerSideEncryptionConfiguration={"Rules": [default]})
    r = route(source, aws)
    move = r.reach("Plan")
    assert finding(move, "KmsKeyNotCopied")["message"].startswith("1 version")
    r.advance(move, "Drain")
    assert (r.target.shapes(), source.keys()) == (before, [])
    assert [r.target.head(name)["SSEKMSKeyId"] for name in before] == [key] * 3
    assert carried(r.target, "raw")["Metadata"] == {"town": as_word(TEXT)}


@pytest.mark.parametrize("key", [OWN_KEYS + "key/source", None])
def test_a_copy_to_another_aws_pool_keeps_its_key_unless_another_is_accepted(route, aws, key):
    source = aws.bucket()
    source.put("k", ServerSideEncryption="aws:kms", SSEKMSKeyId=OWN_KEYS + "key/source")
    r = route(source, aws)
    r.reach("Drain", accept="" if key else "KmsKeyNotCopied")
    [write] = aws.proxy.seen("PutObject", bucket=r.target.name)
    assert (write.headers[ENCRYPTION], write.headers.get(KMS_KEY)) == ("aws:kms", key)


def test_a_bucket_leaves_for_a_store_with_no_kms_once_that_is_accepted(route, aws, minio):
    source = aws.bucket(versioned=True)
    source.write("k", "v1,M,v2", Metadata={"town": as_word(TEXT)})
    r = route(source, minio)
    move = r.reach("Plan")
    assert "AWS encrypts every new version" in finding(move, "EncryptionNotSupported")["message"]
    move.patch(stage="Drain")
    move.wait_blocker()
    assert r.target.keys() == []
    move.patch(acceptFindings=accepting(IN_CLEAR))
    move.wait_phase("Complete")
    assert (r.target.shapes(), source.keys()) == ({"k": "v1,M,v2"}, [])
    assert carried(r.target, "k")["Metadata"] == {"town": as_word(TEXT)}


def test_a_target_that_ignores_encryption_is_found_out_in_copy(route, kms_minio, moto):
    source = kms_minio.bucket(versioned=True)
    source.put("k", ServerSideEncryption="AES256")
    r = route(source, moto, proxied=True)

    def hide_encryption(_, forward):
        reply = forward()
        reply.headers = [(name, value) for name, value in reply.headers if "encryption" not in name.lower()]
        return reply

    r.target_proxy.on("PutObject", "HeadObject").handle(hide_encryption)
    move = r.reach("Copy")
    assert "holds copies in clear" in finding(move, "EncryptionNotSupported")["message"]
    assert "Drain is stopped by EncryptionNotSupported" in move.condition()["message"]


def test_metadata_that_minio_lists_raw_and_serves_as_words_is_copied_as_served(route, minio, minio2):
    source = minio.bucket(versioned=True)
    put_raw_metadata(source, "k")
    r, word = route(source, minio2, proxied=True), "=?UTF-8?q?Z=C3=BCrich_=E6=97=A5=E6=9C=AC?="

    def encode(_, forward):
        reply = forward()
        reply.headers = [(name, word if value == RAW else value) for name, value in reply.headers]
        return reply

    r.source_proxy.on("HeadObject", "GetObject").handle(encode)
    r.reach("Drain")
    assert (carried(r.target, "k")["Metadata"], source.keys()) == ({"town": word}, [])


def test_every_write_under_object_lock_has_its_md5(route, minio, aws):
    source, parts = minio.bucket(lock=True), [b"p" * (17 << 20), b"end"]
    lock = {"ObjectLockMode": "GOVERNANCE", "ObjectLockRetainUntilDate": datetime.now(UTC) + timedelta(hours=1)}
    source.put_multipart("parts", parts, **lock)
    source.put("whole", parts[0], ChecksumAlgorithm="CRC32", **lock)
    r = route(source, aws)
    r.reach("Copy")
    assert r.target.shapes() == source.shapes()
    assert ["content-md5" in write.headers for write in aws.proxy.seen("PutObject", "UploadPart")] == [True] * 3


def test_all_buckets_takes_the_pools_region_and_a_bucket_of_another_says_where_it_is(ns, aws, moto, minio):
    here, there = aws.bucket(), aws.bucket()
    aws.proxy.regions = {it["Name"]: "eu-west-1" for it in moto.s3.list_buckets()["Buckets"] if it["Name"] != here.name}
    old = ns.pool(aws)
    move = ns.move(old, ns.pool(minio), [], allBuckets=True)
    assert [bucket["name"] for bucket in move.wait_phase("Planned")["buckets"]] == [here.name]
    assert "does not reach eu-west-1" in move.wait_condition("BucketsListed")["message"]
    policy = ns.policy(old, there, rule(expiration=PAST))
    assert "is in region eu-west-1" in policy.wait_condition("Stalled")["message"]


def test_archived_versions_and_mfa_delete_are_named_by_plan_and_the_data_stays(route, aws, minio):
    source = aws.bucket(versioned=True)
    source.put("cold", StorageClass="DEEP_ARCHIVE")
    source.put("warm")
    aws.proxy.mfa_delete.add(source.name)
    r = route(source, minio)
    move = r.reach("Plan", accept=IN_CLEAR)
    assert [finding(move, name)["stops"] for name in ("ArchivedVersions", "MfaDelete")] == ["Cutover", "Drain"]
    move.patch(stage="Drain")
    assert "archived" in move.wait_blocker(key="cold").status["message"]
    r.target.wait_shapes({"warm": "v1"})
    assert source.keys() == ["cold", "warm"]


def test_a_noncurrent_null_version_stays_until_versioning_is_enabled(ns, aws):
    bucket = aws.bucket()
    bucket.put("null", "v1")
    bucket.set_versioning("Enabled")
    bucket.put("null", "v2")
    bucket.write("other", "v1,v2")
    aws.proxy.suspended.add(bucket.name)
    policy = ns.policy(ns.pool(aws), bucket, rule(noncurrentVersionExpiration={"after": "1s"}))
    blocker = policy.wait_blocker(key="null")
    assert "Enable versioning" in blocker.status["lastError"]
    bucket.wait_shapes({"null": "v1,v2", "other": "v2"})
    aws.proxy.suspended.clear()
    blocker.resolve("Retry")
    bucket.wait_shapes({"null": "v2", "other": "v2"})
