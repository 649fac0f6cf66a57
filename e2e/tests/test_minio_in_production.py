"""MinIO with an erasure set, TLS, a KMS, compression and quotas.

Under these settings an ETag may not be the MD5 of the bytes, and what is stored has another size than what is read.
"""

import random
from pathlib import Path

import pytest
from botocore.exceptions import ClientError

from harness import conformance
from harness.moving import carried, finding
from harness.namespace import PAST, SOON, rule
from harness.process import wait_until
from harness.production import KMS_KEY, ProductionMinIO

TEXT = {"ContentType": "text/plain"}
LINES = b"".join(b"line %07d of a log\n" % (number % 1000) for number in range(260_000))
NOISE = random.Random(1).randbytes(300_000)
CUSTOMER_KEY = {"SSECustomerAlgorithm": "AES256", "SSECustomerKey": "k" * 32}
CIPHERS = [None, "AES256", "aws:kms"]


def trusting(store, *pools):
    data = {"ca.crt": Path(store.ca_file).read_text()}
    for pool in pools:
        manifest = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": pool.name}, "data": data}
        pool.patch(caBundle={"configMapRef": pool.namespace.apply(manifest).ref})
        pool.wait_condition("Ready")
    return pools[0]


@pytest.fixture
def tls_route(route):
    def make(source, to, cipher=None, versioned=True, **options):
        """With `cipher`, the target bucket exists and has that default."""
        r = route(source, to, **options)
        for store, pool in [(source.store, r.old), (to, r.new)]:
            if store.ca_file:
                trusting(store, pool)
        if cipher:
            encrypt_by_default(to.bucket(r.target.name, versioned=versioned), cipher)
        return r

    return make


def encrypt_by_default(bucket, cipher):
    if cipher:
        default = {"SSEAlgorithm": cipher} | ({"KMSMasterKeyID": KMS_KEY} if cipher == "aws:kms" else {})
        rules = {"Rules": [{"ApplyServerSideEncryptionByDefault": default}]}
        bucket.s3.put_bucket_encryption(Bucket=bucket.name, ServerSideEncryptionConfiguration=rules)
    return bucket


def fill(bucket):
    """MinIO compresses text of over 4 KiB, and keeps small versions inside their key's metadata file."""
    bucket.write("history", "v1,M,v2", tags={"team": "web"}, Metadata={"owner": "a b"})
    bucket.write("deleted", "v1,M")
    bucket.put("empty", b"")
    bucket.put("folder/", b"")
    bucket.put("noise", NOISE)
    bucket.put("inline", LINES[:20_000], **TEXT)
    bucket.put("whole", LINES[:900_000], **TEXT)
    bucket.put_multipart("parts", [LINES, LINES[:70_000]], **TEXT)
    bucket.put_multipart("one-part", [LINES[:70_000]], **TEXT)


def reads(bucket):
    """What a client sees of each version, with the count of its parts in place of its ETag."""
    versions = [entry for history in bucket.histories().values() for entry in history if not entry.is_marker]
    seen = [carried(bucket, entry.key, entry.version_id) for entry in versions]
    return bucket.shapes(), [it | {"ETag": it["ETag"].partition("-")[2]} for it in seen]


def identities(bucket):
    return {key: [(it.version_id, it.time, it.size) for it in history] for key, history in bucket.histories().items()}


def ciphers(bucket):
    versions = [entry for history in bucket.histories().values() for entry in history if entry.size]
    return {bucket.head(entry.key, entry.version_id).get("ServerSideEncryption") for entry in versions}


def drain(r, **spec):
    move = r.move("Drain", **spec)
    status = move.wait(lambda status: status["phase"] in ("Complete", "Blocked", "Retained"), "the move to end")
    assert (status["phase"], move.blockers(None), r.source.keys()) == ("Complete", [], [])


@pytest.mark.parametrize("cipher", [pytest.param(it, marks=[pytest.mark.slow] * (it != "aws:kms")) for it in CIPHERS])
def test_a_bucket_moves_with_its_ids_parts_and_encryption(tls_route, production, cipher):
    source = encrypt_by_default(production.bucket(versioned=True), cipher)
    fill(source)
    assert production.stored_bytes(source.name, "parts") < len(LINES) / 2, "it is compressed"
    before = reads(source), identities(source)
    # A move carries no default that names a KMS key.
    r = tls_route(source, production, cipher if cipher == "aws:kms" else None)
    drain(r)
    assert (reads(r.target), identities(r.target)) == before
    r.target.put("after")
    assert ciphers(r.target) == {cipher}


@pytest.mark.parametrize("cipher", [pytest.param(it, marks=[pytest.mark.slow] * (it != "aws:kms")) for it in CIPHERS])
def test_bundled_and_single_copies_take_the_targets_default_encryption(tls_route, operator, minio, production, cipher):
    source = minio.bucket(versioned=True)
    fill(source)
    for number in range(12):
        source.put(f"small/{number}", LINES[: 5000 + number], **TEXT)
    before = reads(source), identities(source)
    r = tls_route(source, production, cipher)
    r.new.patch(limits={"concurrency": 2})
    drain(r)
    assert (reads(r.target), identities(r.target), ciphers(r.target)) == (*before, {cipher})
    bundles = [line for line in operator.get("/metrics")[1].splitlines() if "PutObjectExtract" in line]
    assert bundles and all('code="2xx"' in line for line in bundles)


@pytest.mark.slow
@pytest.mark.parametrize("cipher", CIPHERS)
@pytest.mark.parametrize("to", ["minio", "seaweedfs", "ceph"])
def test_a_store_with_no_kms_gets_the_plain_bytes_once_that_is_accepted(request, tls_route, production, to, cipher):
    source = encrypt_by_default(production.bucket(versioned=True), cipher)
    fill(source)
    before = reads(source)
    r = tls_route(source, request.getfixturevalue(to), filer=True)
    drain(r, accept="EncryptionNotSupported BucketProtectionNotCopied" if cipher else "")
    assert reads(r.target) == before


@pytest.mark.slow
@pytest.mark.parametrize("cipher", CIPHERS)
def test_an_unversioned_bucket_moves_with_what_is_overwritten_meanwhile(tls_route, production, cipher):
    source = encrypt_by_default(production.bucket(), cipher)
    fill(source)
    r = tls_route(source, production, cipher, versioned=False)
    move = r.reach("Copy", accept="UnconditionalDelete")
    for key in ("history", "whole", "parts"):
        source.put(key, LINES[:30_000], **TEXT)
    source.put_multipart("inline", [LINES, b"end"], **TEXT)
    before = reads(source)
    r.advance(move, "Drain")
    assert (reads(r.target), ciphers(r.target), source.keys()) == (before, {cipher}, [])


@pytest.mark.parametrize("cipher", ["AES256", pytest.param("aws:kms", marks=pytest.mark.slow)])
def test_encrypted_folder_objects_move_and_expire_though_a_head_gives_a_sealed_etag(ns, tls_route, production, cipher):
    source = encrypt_by_default(production.bucket(versioned=True), cipher)
    source.fill(["empty/", "expired/"], "")
    source.put("full/", "v1")
    r = tls_route(source, production, cipher)
    policy = ns.policy(r.old, source, rule(prefix="expired/", expiration=PAST), allowUnconditionalDelete=True)
    wait_until(lambda: "expired/" not in source.keys(), "the folder object to expire")  # noqa: SIM118
    policy.delete()
    move = r.reach("Copy", accept="UnconditionalDelete")
    source.put("full/", "v2")
    r.advance(move, "Drain")
    assert (r.target.shapes(), source.keys()) == ({"empty/": "", "full/": "v2"}, [])
    assert ciphers(r.target) == {cipher}


def test_expiry_judges_the_size_that_a_client_reads_and_the_tags_of_encrypted_versions(ns, production):
    bucket = production.bucket(versioned=True)
    options = {cipher or "plain": {"ServerSideEncryption": cipher} if cipher else {} for cipher in CIPHERS}
    for name, encryption in (options | {"customer": CUSTOMER_KEY}).items():
        # Compression stores less than 10,000 bytes for the first, and encryption more for the second.
        bucket.put(f"size/{name}/over", LINES[:10_001], **TEXT, **encryption)
        bucket.put(f"size/{name}/under", NOISE[:10_000], **encryption)
        bucket.write(f"old/{name}", "v1,v2", **encryption)
        bucket.put(f"tag/{name}/scratch", tags={"kind": "scratch"}, **encryption)
        bucket.put(f"tag/{name}/kept", tags={"kind": "kept"}, **encryption)
    rules = [
        rule("size", "size/", {"objectSizeGreaterThan": 10_000}, expiration=PAST),
        rule("old", "old/", noncurrentVersionExpiration=SOON),
        rule("tag", "tag/", {"tags": {"kind": "scratch"}}, expiration=PAST),
    ]

    def markers():
        return {key: [entry.is_marker for entry in history] for key, history in bucket.histories().items()}

    expected = {key: [False, True] if key.endswith(("over", "scratch")) else [False] for key in markers()}
    policy = ns.policy(trusting(production, ns.pool(production)), bucket, *rules)
    wait_until(lambda: markers() == expected, "what is due to expire", explain=markers)
    assert (bucket.shape("old/aws:kms"), policy.blockers(None)) == ("v2", [])


def test_versions_under_a_clients_own_key_are_a_finding_and_stay(tls_route, production):
    source = production.bucket(versioned=True)
    source.put("plain")
    source.put("secret", **CUSTOMER_KEY)
    source.put("covered", **CUSTOMER_KEY)
    source.put("covered", "v2")
    before = source.histories()
    r = tls_route(source, production)
    move = r.reach("Plan")
    assert finding(move, "CustomerKeyEncryption")["message"].startswith("2 ")
    move.patch(stage="Drain")
    for key in ("secret", "covered"):
        assert "SSE-C" in move.wait_blocker(reason="Rejected", key=key).status["message"]
    move.wait_phase("Blocked")
    assert (source.histories(), r.target.shapes()) == (before, {"plain": "v1"})
    assert source.s3.get_object(Bucket=source.name, Key="secret", **CUSTOMER_KEY)["Body"].read() == b"v1"


@pytest.mark.slow
def test_a_kms_key_that_the_target_lacks_is_named_and_nothing_is_written_plain(tls_route, production, kms_minio):
    source = production.bucket(versioned=True)
    source.put("k", ServerSideEncryption="aws:kms", SSEKMSKeyId=KMS_KEY)
    r = tls_route(source, kms_minio)
    message = r.move("Drain").wait_blocker().status["message"]
    assert ("KMS" in message, source.shapes(), r.target.keys()) == (True, {"k": "v1"}, [])


@pytest.mark.slow
def test_a_key_that_another_hides_is_found_on_an_erasure_set(tls_route, production):
    source = production.bucket(versioned=True)
    source.put("large", NOISE * 4)
    source.put("data", NOISE)
    source.put("data/hidden")
    move = tls_route(source, production).reach("Plan")
    assert '1, such as "data".' in finding(move, "UnlistableKeys")["message"]


@pytest.mark.slow
def test_a_move_that_fills_a_quota_says_so_and_goes_on_once_it_is_raised(tls_route, minio, start_store):
    # MinIO holds a write against the usage that its scanner last counted.
    store = start_store(ProductionMinIO(MINIO_SCANNER_SPEED="fastest"))
    source = minio.bucket(versioned=True)
    for key in "abcd":
        source.put(key, NOISE)
    r = tls_route(source, store, "aws:kms")
    store.mc("quota", "set", f"store/{source.name}", "--size", "1MiB")
    move = r.move("Copy")
    wait_until(lambda: len(r.target.keys()) == 4, "the first copies")

    def is_full():
        try:
            r.target.delete("probe", r.target.put("probe"))
        except ClientError as error:
            return "Quota" in str(error)
        return False

    wait_until(is_full, "the scanner to count the copies")
    source.write("a", "M,v2")
    source.put_multipart("parts", [LINES, b"end"], **TEXT)
    before = reads(source)
    move.patch(stage="Drain")
    move.wait_phase("Blocked")
    [blocker] = move.blockers()
    assert "quota" in blocker.status["message"] and reads(source) == before
    store.mc("quota", "set", f"store/{source.name}", "--size", "1GiB")
    blocker.resolve("Retry")
    move.wait_phase("Complete")
    assert (reads(r.target), r.target.uploads(), source.keys()) == (before, [], [])


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_the_conformance_suite_passes(production):
    conformance.check(production)
