"""Each kind of action, the filters and the switches of a LifecyclePolicy, on both stores."""

from datetime import UTC, datetime, timedelta

import pytest

from harness.namespace import PAST, SOON, rule
from harness.process import stays, wait_until
from harness.proxy import DELETES, LISTINGS

# The rule's actions; each key's history before and after; the audit lines.
KINDS = {
    "ExpirationDays": (
        {"expiration": SOON},
        {"a": ("v1,v2", "v1,v2,M"), "deleted": ("v1,M", "v1,M"), "lone": ("M", "")},
        ["AddMarker a", "DeleteVersion lone"],
    ),
    "ExpirationDate": (
        {"expiration": PAST},
        {"a": ("v1,v2", "v1,v2,M"), "lone": ("M", "M")},
        ["AddMarker a"],
    ),
    "NoncurrentDays": (
        {"noncurrentVersionExpiration": SOON},
        {"a": ("v1,M,v2", "v2"), "deleted": ("v1,M", "M"), "only": ("v1", "v1")},
        ["DeleteVersion a", "DeleteVersion a", "DeleteVersion deleted"],
    ),
    "NewerNoncurrent": (
        {"noncurrentVersionExpiration": {"newerNoncurrentVersions": 2}},
        {"a": ("v1,M,v2,M,v3", "v2,M,v3"), "short": ("v1,v2,v3", "v1,v2,v3")},
        ["DeleteVersion a", "DeleteVersion a"],
    ),
    "ExpiredDeleteMarker": (
        {"expiration": {"expiredObjectDeleteMarker": True}},
        {"lone": ("M", ""), "covering": ("v1,M", "v1,M"), "two": ("M,M", "M,M"), "live": ("v1", "v1")},
        ["DeleteVersion lone"],
    ),
    "ExpirationAllVersions": (
        {"expiration": SOON | {"allVersions": True}},
        {"a": ("v1,M,v2", ""), "deleted": ("v1,M", "v1,M")},
        ["DeleteAllVersions a"] * 3,
    ),
    "DeleteMarkerAllVersions": (
        {"deleteMarkerExpiration": SOON},
        {"deleted": ("v1,v2,M", ""), "revived": ("v1,M,v2", "v1,M,v2")},
        ["DeleteAllVersions deleted"] * 3,
    ),
}


@pytest.mark.parametrize("kind", KINDS)
def test_an_action_takes_what_it_should_once_and_nothing_outside_its_prefix(ns, store, operator, kind):
    actions, keys, acts = KINDS[kind]
    bucket, expected = store.bucket(versioned=True), {}
    for key, (before, after) in keys.items():
        bucket.fill([f"in/{key}", f"out/{key}"], before)
        expected |= {f"out/{key}": before} | ({f"in/{key}": after} if after else {})
    pool = ns.pool(store)
    policy = ns.policy(pool, bucket, rule("the-rule", "in/", **actions))
    bucket.wait_shapes(expected)

    (action,) = policy.scan()["actions"]
    assert bucket.shapes() == expected
    assert policy.wait_condition("Ready")
    assert (action["ruleId"], action["actionKind"], action["bootstrapComplete"]) == ("the-rule", kind, True)
    assert (action["expired"], action["errors"]) == (len(acts), 0)
    resource = f"LifecyclePolicy/{ns.name}/{policy.name}"
    lines = operator.audit(source="lifecycle", resource=resource, pool=pool.name, bucket=bucket.name, ruleId="the-rule")
    assert sorted(f"{line['audit']} {line['key'].removeprefix('in/')}" for line in lines) == acts


def test_abandoned_uploads_are_aborted_by_prefix_and_in_their_own_bucket_alone(ns, store, operator):
    bucket, other = store.bucket(versioned=True), store.bucket()
    bucket.put("in/object")
    upload = bucket.start_upload("in/upload")
    bucket.start_upload("out/upload")
    other.start_upload("in/upload")
    other.start_upload("in/theirs")
    policy = ns.policy(ns.pool(store), bucket, rule(prefix="in/", abortIncompleteMultipartUpload=SOON))
    wait_until(lambda: bucket.uploads() == ["out/upload"], "the abort")
    (action,) = policy.scan()["actions"]
    assert (action["actionKind"], action["expired"]) == ("AbortMultipartUpload", 1)
    assert (other.uploads(), bucket.shapes()) == (["in/theirs", "in/upload"], {"in/object": "v1"})
    assert [(line["audit"], line["uploadId"]) for line in operator.audit()] == [("AbortUpload", upload)]


def test_expiration_leaves_uploads_alone_and_a_young_upload_stays(ns, store):
    bucket = store.bucket(versioned=True)
    bucket.start_upload("upload")
    bucket.put("object")
    actions = rule(expiration=PAST, abortIncompleteMultipartUpload={"daysAfterInitiation": 1})
    ns.policy(ns.pool(store), bucket, actions).scan()
    assert (bucket.shapes(), bucket.uploads()) == ({"object": "v1,M"}, ["upload"])


def test_an_unversioned_object_on_seaweedfs_goes_by_a_conditional_delete(ns, seaweedfs, start_proxy, operator):
    bucket, proxy = seaweedfs.bucket(), start_proxy(seaweedfs)
    bucket.put("a", "12345")
    etag = bucket.head("a")["ETag"].strip('"')
    status = ns.policy(ns.pool(proxy), bucket, rule(expiration=PAST)).scan()
    assert bucket.shapes() == {}
    (delete,) = proxy.seen(*DELETES)
    assert etag in delete.headers.get("if-match", delete.body.decode())
    assert [(line["audit"], line["size"]) for line in operator.audit()] == [("DeleteObject", 5)]
    assert status["actions"][0]["expiredBytes"] == 5


def test_an_unversioned_object_on_minio_stays_until_the_window_is_accepted(ns, minio):
    bucket = minio.bucket()
    bucket.put("a")
    policy = ns.policy(ns.pool(minio), bucket, rule(expiration=PAST))
    assert "allowUnconditionalDelete" in policy.wait_condition("Ready", "False", "UnconditionalDelete")["message"]
    assert bucket.shapes() == {"a": "v1"}
    policy.patch(allowUnconditionalDelete=True)
    bucket.wait_shapes({})
    policy.wait_condition("Ready")


def test_in_a_suspended_bucket_the_marker_destroys_the_null_version_alone(ns, store):
    bucket = store.bucket()
    bucket.put("under", "null")
    bucket.set_versioning("Enabled")
    bucket.fill(["under", "plain"])
    bucket.set_versioning("Suspended")
    bucket.put("null", "null")
    ns.policy(ns.pool(store), bucket, rule(expiration=PAST), allowUnconditionalDelete=True)
    bucket.wait_shapes({"null": "M", "plain": "v1,M", "under": "v1,M"})


def test_expiring_a_marker_from_a_suspended_spell_leaves_the_current_version_readable(ns, store):
    bucket = store.bucket(versioned=True)
    bucket.put("a", "v1")
    first = bucket.history("a")[0].version_id
    bucket.set_versioning("Suspended")
    bucket.write("a", "M")
    bucket.set_versioning("Enabled")
    bucket.put("a", "v2")
    # Alone, the marker is not removed in a batch with others.
    bucket.s3.delete_object(Bucket=bucket.name, Key="a", VersionId=first)
    ns.policy(ns.pool(store), bucket, rule(noncurrentVersionExpiration={"after": "1s"}))
    bucket.wait_shapes({"a": "v2"})


def test_a_key_is_visited_when_it_falls_due_and_not_before(ns, store, start_proxy):
    bucket, proxy = store.bucket(versioned=True), start_proxy(store)
    bucket.put("a")
    ns.policy(ns.pool(proxy), bucket, rule(expiration={"after": "8s"}))
    bucket.wait_shapes({"a": "v1,M"})
    version, marker = bucket.history("a")
    # On MinIO the marker is dated one tick before the look that found the key due.
    assert marker.time + timedelta(milliseconds=1) - version.time >= timedelta(seconds=8)
    assert len(proxy.seen(*DELETES)) == 1


def test_filters_match_a_literal_prefix_every_tag_and_exclusive_sizes(ns, store):
    bucket, tags = store.bucket(versioned=True), {"a": "yes", "b c": "007"}
    spared = {
        "P/case": ("abc", tags),
        "p/at-lower-bound": ("ab", tags),
        "p/at-upper-bound": ("abcd", tags),
        "p/one-tag": ("abc", {"a": "yes"}),
        "p/other-value": ("abc", {"a": "yes", "b c": "7"}),
        "p/untagged": ("abc", {}),
    }
    for key, (body, key_tags) in (spared | {"p/match": ("abc", tags | {"more": "x"})}).items():
        bucket.put(key, body, key_tags)
    narrow = {"tags": tags, "objectSizeGreaterThan": 2, "objectSizeLessThan": 4}
    ns.policy(ns.pool(store), bucket, rule(prefix="p/", filter=narrow, expiration=PAST)).scan()
    assert bucket.shapes() == {key: body for key, (body, _) in spared.items()} | {"p/match": "abc,M"}


def test_awkward_keys_expire_under_their_own_names(ns, store, operator):
    bucket = store.bucket(versioned=True)
    keys = ["a b", "a+b", "a%2Bb", "a&<b>\"'", "é/日本", "trailing ", "line\nbreak", "q?versionId=1#x"]
    bucket.fill(keys, "v1,v2")
    bucket.put("a", tags={"keep": "true"})
    actions = rule(expiration=PAST, noncurrentVersionExpiration=SOON)
    policy = ns.policy(ns.pool(store), bucket, actions, exclude=[{"tags": {"keep": "true"}}])
    bucket.wait_shapes(dict.fromkeys(keys, "M") | {"a": "v1"})
    policy.scan()
    assert sorted(line["key"] for line in operator.audit(audit="AddMarker")) == sorted(keys)


def test_policies_on_one_bucket_add_up_and_a_longer_rule_protects_nothing(ns, minio):
    bucket, pool = minio.bucket(versioned=True), ns.pool(minio)
    bucket.fill(["a/long/x", "b/x", "c/x", "d/x"])
    ns.policy(pool, bucket, rule("all", "a/", expiration=PAST), rule("long", "a/long/", expiration={"days": 365}))
    other = ns.policy(
        pool, bucket, rule("on", "b/", expiration=PAST), rule("off", "c/", expiration=PAST, status="Disabled")
    )
    expected = {"a/long/x": "v1,M", "b/x": "v1,M", "c/x": "v1", "d/x": "v1"}
    bucket.wait_shapes(expected)
    modes = {action["ruleId"]: action["mode"] for action in other.scan()["actions"]}
    assert (modes["off"], bucket.shapes()) == ("Disabled", expected)


def test_a_dry_run_counts_and_writes_nothing_until_it_is_switched_off(ns, minio, start_proxy, operator):
    bucket, proxy = minio.bucket(versioned=True), start_proxy(minio)
    bucket.write("a", "four,four,v3")
    bucket.write("b", "v1")
    keep_one = rule(noncurrentVersionExpiration={"newerNoncurrentVersions": 1})
    policy = ns.policy(ns.pool(proxy), bucket, keep_one, dryRun=True)
    scan = policy.scan()["lastScan"]
    assert (scan["versions"], scan["dueVersions"], scan["dueBytes"]) == (4, 1, 4)
    policy.wait_condition("Ready", "True", "DryRun")
    assert ({request.method for request in proxy.requests} - {"GET", "HEAD"}, operator.audit()) == (set(), [])
    policy.patch(dryRun=False)
    bucket.wait_shapes({"a": "four,v3", "b": "v1"})


def test_a_suspended_policy_sends_nothing_and_resuming_catches_up(ns, minio, start_proxy):
    bucket, proxy = minio.bucket(versioned=True), start_proxy(minio)
    policy = ns.policy(ns.pool(proxy), bucket, rule(expiration=SOON))
    policy.scan()
    policy.patch(suspend=True)
    policy.wait_condition("Ready", "True", "Suspended")
    sent = len(proxy.seen(*LISTINGS, *DELETES))
    bucket.put("a")
    stays(lambda: len(proxy.seen(*LISTINGS, *DELETES)) == sent, "nothing is sent")
    policy.patch(suspend=False)
    bucket.wait_shapes({"a": "v1,M"})


def test_locked_versions_are_skipped_and_counted_and_governance_is_not_bypassed(ns, store, start_proxy):
    bucket, proxy = store.bucket(lock=True), start_proxy(store)
    until = datetime.now(UTC) + timedelta(days=1)
    locks = {
        "compliance": {"ObjectLockMode": "COMPLIANCE", "ObjectLockRetainUntilDate": until},
        "governance": {"ObjectLockMode": "GOVERNANCE", "ObjectLockRetainUntilDate": until},
        "hold": {"ObjectLockLegalHoldStatus": "ON"},
        "free": {},
    }
    for key, lock in locks.items():
        bucket.put(key, **lock)
        bucket.fill([key], "v2,v3")
    policy = ns.policy(ns.pool(proxy), bucket, rule(noncurrentVersionExpiration={"newerNoncurrentVersions": 1}))
    (action,) = policy.wait(lambda status: status["lastScan"])["actions"]
    assert bucket.shapes() == dict.fromkeys(locks, "v1,v2,v3") | {"free": "v2,v3"}
    assert (action["expired"], action["skippedObjectLock"], action["errors"]) == (1, 3, 0)
    assert policy.wait_condition("Ready") and not policy.blockers()
    assert not proxy.seen(where=lambda request: "x-amz-bypass-governance-retention" in request.headers)


def test_a_locked_version_gets_its_marker_and_goes_by_itself_when_retention_ends(ns, store):
    bucket = store.bucket(lock=True)
    bucket.put("warm-up")
    until = (datetime.now(UTC) + timedelta(seconds=12)).replace(microsecond=0)
    bucket.put("locked", ObjectLockMode="COMPLIANCE", ObjectLockRetainUntilDate=until)
    policy = ns.policy(ns.pool(store), bucket, rule(prefix="locked", expiration=PAST, noncurrentVersionExpiration=SOON))
    bucket.wait_shapes({"locked": "M", "warm-up": "v1"})
    assert [action["errors"] for action in policy.scan()["actions"]] == [0, 0]


def test_one_locked_version_leaves_the_whole_key_to_an_all_versions_rule(ns, store):
    bucket = store.bucket(lock=True)
    bucket.fill(["held", "free"])
    bucket.put("held", "v2", ObjectLockLegalHoldStatus="ON")
    bucket.fill(["held", "free"], "v3")
    policy = ns.policy(ns.pool(store), bucket, rule(expiration=SOON | {"allVersions": True}))
    policy.wait(lambda status: status["actions"][0]["skippedObjectLock"])
    bucket.wait_shapes({"held": "v1,v2,v3"})
