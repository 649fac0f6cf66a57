"""Moves of odd buckets and keys, the ages that copies keep, and the report."""

from datetime import UTC, datetime, timedelta

from harness.moving import either_host, findings, records
from harness.namespace import rule
from harness.proxy import DELETES


def test_null_versions_and_suspended_versioning_keep_their_order(route, every_way):
    source = every_way[0].bucket()
    source.fill(["under", "hidden", "alone"], "null")
    source.set_versioning("Enabled")
    source.write("under", "v1")
    source.write("hidden", "M")
    source.write("over", "v1")
    source.set_versioning("Suspended")
    source.write("over", "null")
    r = route(source, every_way[1])
    assert "EnablesVersioning" in findings(r.reach("Drain").status)
    assert r.target.shapes() == {"under": "null,v1", "hidden": "null,M", "alone": "null", "over": "v1,null"}
    assert [r.target.get(key) for key in ("under", "hidden", "over")] == [b"v1", None, b"null"]
    assert source.keys() == []


def test_a_key_deleted_while_versioning_was_suspended_is_drained(route, across):
    source = across[0].bucket(versioned=True)
    source.put("a", "v1")
    source.set_versioning("Suspended")
    source.write("a", "M")
    r = route(source, across[1])
    r.reach("Drain")
    assert (r.target.shapes(), source.keys()) == ({"a": "v1,M"}, [])


def assert_a_straggler_survives(r, skip=0):
    """Drains, and writes key `a` while a delete is held, after letting `skip` deletes by."""
    held = r.source_proxy.on(*DELETES, skip=skip).hold()
    move = r.move("Drain")
    held.wait()
    r.source.put("a", "straggler")
    held.release()
    move.wait_blocker(reason="TargetConflict", key="a")
    assert r.source.get("a") == b"straggler"


@either_host
def test_a_stragglers_write_to_an_unversioned_source_survives_the_removal(route, across):
    source = across[0].bucket()
    source.put("a")
    r = route(source, across[1], proxied=True)
    assert_a_straggler_survives(r)


def test_a_stragglers_write_survives_the_removal_of_a_null_marker_on_a_store_with_conditions(route, minio, minio2):
    """MinIO stands in for AWS: both give a marker the null id, and no condition can guard its removal."""
    source = minio.bucket(versioned=True)
    source.put("a")
    source.set_versioning("Suspended")
    source.write("a", "M")
    r = route(source, minio2, proxied=True)
    r.old = r.ns.pool(r.source_proxy, flavor="AWS")
    assert_a_straggler_survives(r, skip=1)


def test_keys_that_minio_never_versions_need_a_persons_word(route, minio, minio2):
    source = minio.bucket()
    minio.mc("version", "enable", f"store/{source.name}", "--excluded-prefixes", "tmp/*")
    source.fill(["tmp/a", "kept"], "v1,v2")
    r = route(source, minio2)
    move = r.move("Drain")
    assert "UnconditionalDelete" in findings(move.wait_phase("Blocked"))
    move.patch(acceptFindings=[{"name": "UnconditionalDelete", "bucket": "*"}])
    move.wait_phase("Complete")
    assert (source.keys(), r.target.shapes()) == ([], {"tmp/a": "v2", "kept": "v1,v2"})


def test_folder_markers_move_with_their_children(route, every_way):
    for versioned in (True, False):
        source = every_way[0].bucket(versioned=versioned)
        for key, body in {"d/": "", "d/x": "v1", "empty/": ""}.items():
            source.put(key, body)
        r = route(source, every_way[1])
        r.reach("Drain")
        assert (source.keys(), r.target.shapes()) == ([], {"d/": "", "d/x": "v1", "empty/": ""})


def test_uploads_from_before_cutover_are_aborted_and_audited(route, across, operator):
    source, other = across[0].bucket(versioned=True), across[0].bucket()
    upload = source.start_upload("left")
    other.start_upload("theirs")
    route(source, across[1]).reach("Drain")
    assert (source.uploads(), other.uploads()) == ([], ["theirs"])
    assert [line["uploadId"] for line in operator.audit(audit="AbortUpload")] == [upload]


@either_host
def test_a_key_that_the_target_would_rename_is_rejected_and_its_double_is_intact(route, minio, seaweedfs):
    source = minio.bucket(versioned=True)
    source.write("a\\b", "back,M")
    source.write("a/b", "forward")
    r = route(source, seaweedfs)
    move = r.move("Drain")
    blocker = move.wait_blocker(reason="Rejected", key="a\\b")
    move.wait_phase("Blocked")
    blocker.resolve("Quarantine", "nothing reads it")
    move.wait_phase("Retained")
    assert (source.shapes(), r.target.shapes()) == ({"a\\b": "back,M"}, {"a/b": "forward"})


def test_a_version_with_no_room_for_the_stamp_moves_between_minios(route, minio, minio2):
    source = minio.bucket(versioned=True)
    source.put("full", Metadata={"m": "x" * 2000})
    r = route(source, minio2)
    r.reach("Drain")
    assert (source.keys(), r.target.head("full")["Metadata"]) == ([], {"m": "x" * 2000})


def test_a_key_that_minio_hides_keeps_the_move_from_completing_until_it_has_arrived(route, minio, store):
    source = minio.bucket(versioned=True)
    source.write("a/b", "v1,v2")
    source.write("a", "v1")
    r = route(source, store)
    move = r.move("Drain", accept="UnlistableKeys")
    move.wait_blocker(reason="TargetConflict", key="a/b").resolve("Resume")
    move.wait_phase("Complete")
    assert (source.keys(), r.target.get("a"), r.target.get("a/b")) == ([], b"v1", b"v2")
    r.target.delete("a", r.target.history("a")[0].version_id)
    assert r.target.shapes() == {"a/b": "v1,v2"}


def test_a_key_that_the_target_hides_is_copied_once_and_verified(route, seaweedfs, minio):
    source = seaweedfs.bucket(versioned=True)
    source.write("a", "v1")
    source.write("a/b", "v1,M,v2")
    r = route(source, minio)
    r.reach("Drain", accept="UnlistableOnTarget")
    r.target.delete("a", r.target.history("a")[0].version_id)
    assert (source.keys(), r.target.shapes()) == ([], {"a/b": "v1,M,v2"})


def test_a_29_day_old_object_is_still_due_on_its_first_date(ns, route, minio, seaweedfs):
    source, now = minio.bucket(versioned=True), datetime.now(UTC)

    def backdate(request, **_):
        days = int(request.url.rpartition("/")[2])
        request.headers["x-minio-source-mtime"] = (now - timedelta(days=days)).isoformat()

    minio.s3.meta.events.register("before-sign.s3.PutObject", backdate)
    try:
        source.fill(["29", "40"])
    finally:
        minio.s3.meta.events.unregister("before-sign.s3.PutObject", backdate)
    r = route(source, seaweedfs)
    r.reach("Drain")
    trusted = (now + timedelta(days=1)).strftime("%Y-%m-%dT%H:%M:%SZ")
    policy = ns.policy(r.new, r.target, rule(expiration={"days": 30}), useOriginTimeBefore=trusted)
    r.target.wait_shapes({"29": "v1", "40": "v1,M"})
    first_date = (now + timedelta(days=2)).strftime("%Y-%m-%dT00:00:00Z")
    policy.wait(lambda status: status["nextDueTime"] == first_date, f"nextDueTime {first_date}")


def test_the_report_has_one_record_for_each_entry_and_a_crash_loses_none(ns, route, minio, seaweedfs, operator):
    source = minio.bucket(versioned=True)
    ids = source.write("a", "v1,v2,v3") + source.write('b "quoted"\n', "v1,M")
    r = route(source, seaweedfs, proxied=True)
    report, location = r.report()
    # The policy's own scan is kept waiting, so that it is the move that expires v1.
    trim = rule("trim", prefix="a", noncurrentVersionExpiration={"newerNoncurrentVersions": 1})
    scan = r.source_proxy.on("ListObjectVersions", where=lambda q: q.query.get("prefix") == "a", times=1).hold()
    ns.policy(r.old, source, trim)
    scan.wait()
    expiry = r.source_proxy.on(*DELETES).hold_reply()
    move = r.move("Drain", report=location)
    expiry.wait()
    operator.kill()
    expiry.release()
    operator.start()
    move.wait_phase("Complete")
    lines = sorted(records(report), key=lambda line: ids.index(line["versionId"]))
    assert [line["versionId"] for line in lines] == ids
    assert [(line["outcome"], line.get("rule")) for line in lines] == [("expired", "trim")] + [("copied", None)] * 4
    copies = [entry.version_id for history in r.target.histories().values() for entry in history]
    assert [line["targetVersionId"] for line in lines[1:]] == copies
    assert {(line["format"], line["source"]) for line in lines} == {(1, "decommission")}
    assert (lines[2]["size"], f'"{lines[2]["hash"]}"') == (2, r.target.head("a")["ETag"])
