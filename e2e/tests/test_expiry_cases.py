"""Faults that other lifecycle engines shipped, each as a small input with its right result."""

import pytest

from harness.bucket import in_parallel
from harness.namespace import PAST, SOON, rule
from harness.process import stays, wait_until
from harness.proxy import DELETES, LISTINGS, Reply
from harness.stores import MinIO

KEEP_ONE = {"newerNoncurrentVersions": 1}


def hold_next_listing(policy, proxy):
    """Starts a scan, and returns once the store has made its listing and before the operator has it."""
    held = proxy.on(*LISTINGS, times=1).hold_reply()
    token = policy.request_scan()
    held.wait()
    return held, token


@pytest.mark.parametrize("change", ["lengthened", "suspended", "deleted"])
def test_nothing_listed_under_an_old_policy_is_deleted(ns, seaweedfs, start_proxy, change):
    bucket, proxy = seaweedfs.bucket(versioned=True), start_proxy(seaweedfs)
    pool = ns.pool(proxy)
    policy = ns.policy(pool, bucket, rule(expiration=PAST))
    policy.scan()
    bucket.put("a")
    held, _ = hold_next_listing(policy, proxy)
    lengthened = rule(expiration={"days": 30})
    if change == "deleted":
        policy.delete()
        policy = ns.policy(pool, bucket, lengthened)
    else:
        policy.patch(**({"suspend": True} if change == "suspended" else {"rules": [lengthened]}))
    held.release()
    policy.wait_condition("Ready")
    assert (proxy.seen(*DELETES), bucket.shapes()) == ([], {"a": "v1"})


def test_status_shows_a_new_generation_only_after_the_deletes_in_flight_have_ended(ns, minio, start_proxy):
    bucket, proxy = minio.bucket(versioned=True), start_proxy(minio)
    bucket.put("a")
    held = proxy.on(*DELETES).hold()
    policy = ns.policy(ns.pool(proxy), bucket, rule(expiration=PAST))
    held.wait()
    generation = policy.patch(rules=[rule(expiration={"days": 30})])["metadata"]["generation"]
    stays(lambda: policy.status["observedGeneration"] < generation, "status shows the old generation")
    held.release()
    policy.wait_condition("Ready")
    assert len(proxy.seen(*DELETES)) == 1


def test_a_whole_object_rule_takes_the_exact_key_alone(ns, store):
    bucket = store.bucket(versioned=True)
    bucket.write("a", "v1,v2", tags={"old": "true"})
    bucket.fill(["a/b", "ab"], "v1")
    bucket.put("a/", "")
    old = rule(filter={"tags": {"old": "true"}}, expiration=SOON | {"allVersions": True})
    policy = ns.policy(ns.pool(store), bucket, old)
    wait_until(lambda: not bucket.history("a"), "a to go")
    policy.scan()
    assert bucket.shapes() == {"a/": "", "a/b": "v1", "ab": "v1"}


def test_a_size_bound_of_zero_spares_empty_objects(ns, store):
    bucket = store.bucket()
    bucket.put("d/", "")
    bucket.put("d/empty", "")
    bucket.put("d/x", "x")
    not_empty = rule(filter={"objectSizeGreaterThan": 0}, expiration=PAST)
    ns.policy(ns.pool(store), bucket, not_empty, allowUnconditionalDelete=True).scan()
    assert bucket.shapes() == {"d/": "", "d/empty": ""}


def test_a_key_that_changes_after_the_listing_stays_readable(ns, store, start_proxy):
    bucket, proxy, tags = store.bucket(versioned=True), start_proxy(store), {"ttl": "0"}
    policy = ns.policy(ns.pool(proxy), bucket, rule(filter={"tags": tags}, expiration=PAST))
    policy.scan()
    bucket.fill(["overwritten", "untagged", "untouched"], tags=tags)
    held, token = hold_next_listing(policy, proxy)
    bucket.put("overwritten", "v2")
    bucket.set_tags("untagged", {})
    held.release()
    policy.wait_scan(token)
    assert bucket.shapes() == {"overwritten": "v1,v2", "untagged": "v1", "untouched": "v1,M"}


@pytest.mark.parametrize(("flavor", "versioned"), [("minio", True), ("seaweedfs", True), ("seaweedfs", False)])
def test_a_write_that_overtakes_the_delete_stays_readable(request, ns, start_proxy, flavor, versioned):
    store = request.getfixturevalue(flavor)
    bucket, proxy, tags = store.bucket(versioned=versioned), start_proxy(store), {"ttl": "0"}
    bucket.put("a", tags=tags)
    held = proxy.on(*DELETES).hold()
    policy = ns.policy(ns.pool(proxy), bucket, rule(filter={"tags": tags}, expiration=PAST))
    held.wait()
    bucket.put("a", "v2")
    held.release()
    policy.scan()
    assert bucket.get("a") == b"v2"
    assert policy.wait_condition("Ready") and not policy.blockers()


def test_a_count_with_a_tag_filter_keeps_the_current_version_and_that_many_more(ns, store):
    bucket, tags = store.bucket(versioned=True), {"kind": "build"}
    bucket.write("a", "v1,v2,v3,v4,v5", tags=tags)
    keep_two = rule(filter={"tags": tags}, noncurrentVersionExpiration={"newerNoncurrentVersions": 2})
    ns.policy(ns.pool(store), bucket, keep_two).scan()
    assert bucket.shapes() == {"a": "v3,v4,v5"}


def test_a_deleted_key_is_never_readable_while_it_is_cleaned_up(ns, store, start_proxy):
    bucket, proxy, read = store.bucket(versioned=True), start_proxy(store), []
    bucket.write("a", "v1,M")

    def read_after(_, forward):
        reply = forward()
        read.append(bucket.get("a"))
        return reply

    proxy.on(*DELETES).handle(read_after)
    tidy = rule(expiration={"expiredObjectDeleteMarker": True}, noncurrentVersionExpiration=SOON)
    policy = ns.policy(ns.pool(proxy), bucket, tidy)
    bucket.wait_shapes({})
    policy.scan()
    assert len(read) >= 2 and set(read) == {None}


def test_every_key_is_judged_when_deletes_move_the_pages(ns, store):
    bucket = store.bucket(versioned=True)
    keys = [f"k{number:04}" for number in range(1001)]
    deep = "k0500-deep"
    # One writer for the deep key: the order of overlapping writes is not defined.
    in_parallel(lambda work: work(), [lambda: bucket.write(deep, ",".join(["v"] * 1100)), lambda: bucket.fill(keys)])
    newest = [entry.version_id for entry in bucket.history(deep)[-2:]]
    actions = (
        rule("count", noncurrentVersionExpiration=KEEP_ONE),
        rule("date", filter={"objectSizeGreaterThan": 1}, expiration=PAST),
    )
    status = ns.policy(ns.pool(store), bucket, *actions).scan(timeout=300)
    histories = bucket.histories()
    assert [entry.version_id for entry in histories.pop(deep)] == newest
    assert {key: [entry.is_marker for entry in history] for key, history in histories.items()} == {
        key: [False, True] for key in keys
    }
    assert {action["ruleId"]: action["expired"] for action in status["actions"]} == {"count": 1098, "date": 1001}


def test_a_listing_whose_cursor_does_not_move_is_an_error(ns, minio, start_proxy):
    bucket, proxy = minio.bucket(versioned=True), start_proxy(minio)
    bucket.put("a")
    stuck = b"<IsTruncated>true</IsTruncated><NextKeyMarker>a</NextKeyMarker>"
    page = b"<ListVersionsResult>" + stuck + b"</ListVersionsResult>"
    fault = proxy.on("ListObjectVersions").handle(lambda *_: Reply(200, [], page))
    policy = ns.policy(ns.pool(proxy), bucket, rule(expiration=PAST))
    policy.wait_condition("Ready", "False", "NotS3")
    assert len(fault.hits) < 50 and "lastScan" not in policy.status
    fault.release()
    bucket.wait_shapes({"a": "v1,M"})


def test_seaweedfs_keys_that_its_paged_listing_skips_are_expired_too(ns, seaweedfs):
    bucket = seaweedfs.bucket()
    bucket.fill([*(f"logs/{number:04}" for number in range(1100)), "logs-old/a", "logs.txt"])
    status = ns.policy(ns.pool(seaweedfs), bucket, rule(expiration=PAST)).scan(timeout=300)
    assert (bucket.keys(), status["actions"][0]["expired"]) == ([], 1102)


def test_a_free_version_is_no_marker_and_the_live_version_stays_current(ns, start_store, minio2, operator):
    hot = start_store(MinIO(MINIO_SCANNER_SPEED="slowest"))
    bucket, tier, root = hot.bucket(versioned=True), minio2.bucket(), minio2.root
    keys = [f"--access-key={root.access_key}", f"--secret-key={root.secret_key}"]
    hot.mc(
        "ilm", "tier", "add", "minio", "store", "COLD", f"--endpoint={minio2.endpoint}", f"--bucket={tier.name}", *keys
    )
    hot.mc("ilm", "rule", "add", f"store/{bucket.name}", "--transition-days=0", "--transition-tier=COLD")
    old = bucket.put("a")
    wait_until(lambda: bucket.head("a").get("StorageClass") == "COLD", "the transition")
    hot.s3.delete_bucket_lifecycle(Bucket=bucket.name)
    bucket.put("a", "v2")

    tidy = rule(expiration={"expiredObjectDeleteMarker": True}, noncurrentVersionExpiration=SOON)
    policy = ns.policy(ns.pool(hot), bucket, tidy, rule("purge", deleteMarkerExpiration=SOON))
    wait_until(operator.audit, "the delete")
    assert "free" in bucket.shape("a").split(",")
    stays(lambda: bucket.get("a") == b"v2", "the live version is readable")
    policy.scan()
    assert [line["versionId"] for line in operator.audit()] == [old]


def test_one_bucket_that_hangs_holds_up_no_other(ns, minio, start_proxy):
    stuck, healthy, proxy = minio.bucket(versioned=True), minio.bucket(versioned=True), start_proxy(minio)
    pool = ns.pool(proxy)
    for bucket in (stuck, healthy):
        bucket.put("a")
    held = proxy.on(bucket=stuck.name).hold()
    ns.policy(pool, stuck, rule(expiration=PAST))
    held.wait()
    ns.policy(pool, healthy, rule(expiration=PAST)).wait_condition("Ready")
    assert (stuck.shapes(), healthy.shapes()) == ({"a": "v1"}, {"a": "v1,M"})
    held.release()
    stuck.wait_shapes({"a": "v1,M"})


def test_a_marker_whose_reply_was_lost_is_not_written_twice(ns, store, start_proxy):
    bucket, proxy = store.bucket(versioned=True), start_proxy(store)
    bucket.put("a")
    lost = proxy.on(*DELETES, times=1).drop_reply()
    policy = ns.policy(ns.pool(proxy), bucket, rule(expiration=PAST))
    lost.wait()
    policy.scan()
    assert (bucket.shapes(), policy.blockers()) == ({"a": "v1,M"}, [])


def test_a_scan_goes_on_from_its_checkpoint_after_a_kill(bare_ns, start_operator, minio, start_proxy):
    operator, bucket, proxy = start_operator("--lease-duration=5s"), minio.bucket(versioned=True), start_proxy(minio)
    # With the event feed, the writes below would be looked at outside the scan.
    proxy.on(where=lambda request: "events" in request.query).fail(501, "NotImplemented")
    policy = bare_ns.policy(bare_ns.pool(proxy), bucket, rule(filter={"objectSizeGreaterThan": 2}, expiration=PAST))
    policy.scan()
    bucket.fill(f"k{number:04}" for number in range(1100))
    bucket.fill(["a-due", "z-due"], "due")
    held = proxy.on("ListObjectVersions", where=lambda request: request.query.get("key-marker", "") > "k05").hold()
    token = policy.request_scan()
    checkpoint = policy.wait(lambda status: status["scan"]["checkpoint"] > "k05", "a checkpoint")["scan"]["checkpoint"]
    operator.kill()
    assert (bucket.shape("a-due"), bucket.shape("z-due")) == ("due,M", "due")

    held.release()
    proxy.requests.clear()
    operator.start()
    status = policy.wait_scan(token)
    assert (bucket.shape("a-due"), bucket.shape("z-due")) == ("due,M", "due,M")
    assert (status["lastScan"]["versions"], status["actions"][0]["expired"]) == (1102, 2)
    starts = [max(seen.query.get(name, "") for name in ("key-marker", "prefix")) for seen in proxy.seen(*LISTINGS)]
    assert min(starts) >= checkpoint
