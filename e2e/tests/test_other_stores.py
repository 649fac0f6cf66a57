"""Ceph and Garage: as source, as target, and for expiry."""

import itertools

import pytest

from harness.moving import accepting, carried, finding, findings
from harness.namespace import PAST, rule
from harness.process import stays, wait_until

STORES = ["minio", "seaweedfs", "ceph", "garage"]
SMALL = [("ceph", "ceph", 30), ("garage", "garage", 30), ("ceph", "garage", 30), ("garage", "minio", 30)]
SEVERAL_PAGES = [pytest.param(*pair, 2100, marks=pytest.mark.slow) for pair in itertools.product(STORES, STORES)]
# Every one of the four stores can hold these.
AWKWARD = ["a b+c%20", "a-b/c", "a.b", "q?x=1&y#z", "quote'\"<b>&amp;", "_under", "space ", "日本/語", "😀"]
HEADERS = {"ContentType": "text/x-odd", "CacheControl": "max-age=60", "Metadata": {"owner": "a b", "empty-not": "1"}}
PART = b"p" * (5 << 20)


def reads(bucket):
    """Every history's bytes, and the headers of the awkward keys."""
    heads = {key: bucket.head(key) for key in AWKWARD}
    names = [*(name for name in HEADERS if name != "Metadata"), "ContentLength"]
    metadata = {key: {name.lower(): text for name, text in head["Metadata"].items()} for key, head in heads.items()}
    return bucket.shapes(), {
        key: ([head[name] for name in names], [metadata[key][name] for name in HEADERS["Metadata"]])
        for key, head in heads.items()
    }


@pytest.mark.parametrize(("old", "new", "entries"), SMALL + SEVERAL_PAGES)
@pytest.mark.slow_cases("ceph-ceph-30")
def test_a_bucket_reads_the_same_after_its_move(request, route, old, new, entries):
    old, new = request.getfixturevalue(old), request.getfixturevalue(new)
    versioned = old.flavor != "Garage"
    source = old.bucket(versioned=versioned)
    source.fill(AWKWARD, "v1,M,v2" if versioned else "v1", **HEADERS)
    keys = [f"many/{number:04}" for number in range(entries // 3 if versioned else entries)]
    source.fill(keys, "v1,v2,M" if versioned else "v1")
    source.put_multipart("parts", [PART, b"end"])
    source.start_upload("odd +%é upload")
    before = reads(source)
    r = route(source, new, filer=True)
    r.old.patch(scratch=None)
    r.new.patch(scratch=None)
    for pool in r.old, r.new:
        pool.wait(lambda status: status["probe"]["answers"]["listing"] == "Supported", "a probe")
    keeps_history = versioned and new.flavor == "Garage"
    accepted = ["HistoryNotSupported"] * keeps_history + ["UnconditionalDelete"] * (old.flavor == "Garage")
    move = r.reach("Plan")
    assert {it["name"] for it in move.status.get("findings", []) if "stops" in it} == set(accepted)
    move.patch(acceptFindings=accepting(" ".join(accepted)), stage="Drain")
    move.wait_phase("Retained" if keeps_history else "Complete", timeout=500)
    shapes, heads = before
    kept = {key: shape for key, shape in shapes.items() if keeps_history and "," in shape}
    current = {key: shape.rpartition(",")[2] for key, shape in shapes.items() if not shape.endswith("M")}
    assert (reads(r.target), source.shapes()) == ((current if keeps_history else shapes, heads), kept)
    assert ([it for it in source.uploads() if ".sluice.dev/tags/" not in str(it)], move.blockers(None)) == ([], [])


def test_ceph_takes_a_run_of_markers_as_one_and_odd_metadata_as_encoded_words(route, seaweedfs, ceph):
    source = seaweedfs.bucket(versioned=True)
    source.write("deleted-twice", "v1,M,M,v2,M,M")
    source.write("tagged", "v1,v2", tags={"team": "web"}, Metadata={"note": "a \t b"})
    r = route(source, ceph, filer=True)
    move = r.reach("Drain")
    assert r.target.shapes() == {"deleted-twice": "v1,M,v2,M", "tagged": "v1,v2"}
    kept = carried(r.target, "tagged")
    assert (kept["Tags"], kept["Metadata"]) == ({"team": "web"}, {"note": "=?UTF-8?Q?a =09 b?="})
    assert (source.keys(), move.blockers(None)) == ([], [])


def test_a_copy_in_parts_has_its_tags_and_lock_on_ceph(route, minio, ceph):
    source = minio.bucket(versioned=True, lock=True)
    source.put_multipart("parts", [PART, b"end"], Tagging="team=web", ObjectLockLegalHoldStatus="ON")
    r = route(source, ceph)
    r.reach("Copy")
    assert (r.target.tags("parts"), r.target.head("parts")["ObjectLockLegalHoldStatus"]) == ({"team": "web"}, "ON")


def test_a_ceph_that_renames_metadata_stops_cutover_until_that_is_accepted(route, minio, ceph):
    probe = ceph.bucket()
    probe.put("k", Metadata={"user_id": "7"})
    [name] = probe.head("k")["Metadata"]
    source = minio.bucket(versioned=True)
    source.write("k", "v1,v2", Metadata={"user_id": "7"})
    r = route(source, ceph)
    move = r.reach("Plan")
    assert finding(move, "MetadataRenamed")["message"].startswith("2 versions")
    move.patch(stage="Drain")
    if name == "user-id":
        blocker = move.wait_blocker()
        assert blocker.status["message"].startswith("MetadataRenamed") and source.shape("k") == "v1,v2"
        blocker.resolve("Resume")
    move.wait_phase("Complete")
    assert (r.target.shape("k"), carried(r.target, "k")["Metadata"]) == ("v1,v2", {name: "7"})


def test_what_garage_would_drop_without_a_word_stays_on_the_source(route, kms_minio, garage):
    source = kms_minio.bucket(versioned=True)
    source.put("plain")
    source.write("history", "v1,v2")
    source.put("tagged", tags={"a": "b"})
    source.put("secret", ServerSideEncryption="AES256")
    r = route(source, garage)
    move = r.move("Plan")
    move.wait_phase("Planned")
    assert findings(move.status) >= {"TagsNotSupported", "EncryptionNotSupported"}
    assert (
        '2 versions and markers are in such keys, such as "history"' in finding(move, "HistoryNotSupported")["message"]
    )
    move.patch(stage="Drain")
    move.wait_condition("Stalled", reason="FindingsNotAccepted")
    assert not r.target.exists()
    move.patch(acceptFindings=accepting("HistoryNotSupported"))
    wait_until(lambda: len(move.blockers()) == 2, "a blocker for the tags and one for the encryption")
    move.wait_phase("Blocked")
    assert r.target.shapes() == {"history": "v2", "plain": "v1"}
    assert source.shapes() == {"history": "v1,v2", "plain": "v1", "secret": "v1", "tagged": "v1"}


def test_one_garage_bucket_behind_two_urls_is_refused(ns, garage, start_proxy):
    source = garage.bucket()
    source.put("k")
    accepted = accepting("UnconditionalDelete")
    move = ns.move(ns.pool(garage), ns.pool(start_proxy(garage)), [source], stage="Drain", acceptFindings=accepted)
    move.wait_condition("Ready", "False", "SameBucket")
    move.patch(suspend=True)
    move.wait_phase("Suspended")
    assert source.shapes() == {"k": "v1"}


def test_garage_keeps_the_claim_for_a_move_that_is_made_anew_and_for_policies(ns, route, cli, garage):
    source = garage.bucket()
    source.fill(["a", "b"])
    r = route(source, garage)
    r.reach("Cutover", accept="UnconditionalDelete").delete()
    r.target.put("a", b"the client's")
    policy = ns.policy(r.old, source, rule(expiration=PAST), allowUnconditionalDelete=True)
    policy.wait_condition("Ready", "False", "HeldByMove")
    policy.delete()
    r.reach("Drain", accept="UnconditionalDelete")
    assert (source.keys(), r.target.keys(), r.target.get("a")) == ([], ["a", "b"], b"the client's")
    cli.within(ns)("release", "--pool", r.old.name, "--bucket", source.name)
    assert source.uploads() == []


@pytest.mark.slow
def test_ceph_expires_noncurrent_versions_of_many_pages_and_uploads_with_odd_keys(ns, ceph):
    bucket, keys = ceph.bucket(versioned=True), [f"logs/{number:04}" for number in range(340)]
    bucket.fill(keys, "v1,v2,v3")
    bucket.write("other", "v1,v2")
    bucket.start_upload("logs/odd +%é")
    actions = {"noncurrentVersionExpiration": {"after": "1s"}, "abortIncompleteMultipartUpload": {"after": "1s"}}
    policy = ns.policy(ns.pool(ceph), bucket, rule(prefix="logs/", **actions))
    bucket.wait_shapes(dict.fromkeys(keys, "v3") | {"other": "v1,v2"})
    wait_until(lambda: not bucket.uploads(), "the upload to be aborted")
    policy.wait_condition("Ready")


@pytest.mark.parametrize(("name", "versioned"), [("ceph", True), ("ceph", False), ("garage", False)])
def test_a_store_with_no_safe_delete_expires_no_current_object_unasked(request, ns, name, versioned):
    store = request.getfixturevalue(name)
    bucket = store.bucket(versioned=versioned)
    bucket.fill(["logs/a", "other"])
    policy = ns.policy(ns.pool(store), bucket, rule(prefix="logs/", expiration=PAST))
    assert "allowUnconditionalDelete" in policy.wait_condition("Stalled", reason="UnconditionalDelete")["message"]
    stays(lambda: bucket.shapes() == {"logs/a": "v1", "other": "v1"}, "nothing is deleted", 1)
    policy.patch(allowUnconditionalDelete=True)
    bucket.wait_shapes({"other": "v1"} | ({"logs/a": "v1,M"} if versioned else {}))
