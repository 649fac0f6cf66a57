"""Clients are switched to the target through the gateway, and back."""

import json
import os
import socket
from urllib.parse import urlsplit

import pytest
from botocore.exceptions import ClientError

from harness.bucket import Bucket
from harness.cluster import ApiError
from harness.gateway import PATIENT_CUTOVER
from harness.moving import CLAIM_TAG, accepting, bucket_tags, finding, findings
from harness.namespace import SOON, rule
from harness.process import stays, wait_until
from harness.proxy import ROUTE_BUCKET
from harness.register import Call, Load, violations
from harness.stores import s3_client

PART = 5 << 20


def follows(move, clients="Source"):
    __tracebackhide__ = True
    return move.wait(
        lambda status: (status["switch"]["clients"], status["switch"]["lagKeys"]) == (clients, 0), "no lag"
    )


def refusal(call, **arguments):
    with pytest.raises(ClientError) as caught:
        call(**arguments)
    return caught.value.response["ResponseMetadata"]["HTTPHeaders"].get("x-sluice-refusal")


def test_the_checker_finds_a_lost_write_a_stale_read_and_a_delete_undone():
    put, newer, delete = Call("k", "a", 0, 1, True), Call("k", "b", 2, 3, True), Call("k", "", 2, 3, True)
    for writes, value, is_fine in [
        ([put], "", False),
        ([put, newer], "a", False),
        ([put, delete], "a", False),
        ([put, newer], "b", True),
    ]:
        assert (violations([*writes, Call("k", value, 4, 5, False)]) == []) == is_fine
    assert violations([put, newer, Call("k", "a", 2.5, 5, False)]) == []


@pytest.mark.parametrize(("versioned", "to"), [(True, "seaweedfs"), (False, "seaweedfs"), (True, "minio2")])
def test_clients_go_to_the_target_and_back_and_on_with_nothing_lost(request, switch, minio, operator, versioned, to):
    s, bucket = switch(request.getfixturevalue(to)), minio.bucket(versioned=versioned)
    gateways, target = [s.gateway(), s.gateway()], Bucket(s.target, bucket.name)
    through, shape = Bucket(gateways[0], bucket.name), "v1,M,v2" if versioned else "v2"
    for key in ("kept", "deleted", "tagged"):
        bucket.write(key, shape)
    ids = [entry.version_id for entry in bucket.history("kept")]
    with Load(gateways, bucket.name, writes_a_second=10) as load:
        move = s.move(bucket, stage="Copy", cutover=PATIENT_CUTOVER)
        with load.easing:
            move.wait_phase("InSync")
            move.patch(stage="Cutover")
            status = move.wait_phase("CutOver")
        assert (status["switch"]["clients"], status["switch"]["longestHoldMilliseconds"] > 0) == ("Target", True)
        through.write("new", shape)
        through.delete("deleted")
        through.set_tags("tagged", {"by": "client"})
        assert (target.shape("new"), target.get("deleted")) == (shape, None)
        with load.easing:
            wait_until(lambda: bucket.shape("new") == shape and bucket.get("deleted") is None, "the source to follow")
            move.patch(rollBack=[bucket.name])
            move.wait_phase("RolledBack")
        assert bucket.tags("tagged") == {"by": "client"}
        assert [entry.version_id for entry in bucket.history("kept")] == ids
        wait_until(lambda: bucket_tags(bucket)[CLAIM_TAG].endswith("copying"), "the claim to follow")
        through.write("back", shape)
        assert bucket.shape("back") == shape

        move.patch(rollBack=[], stage="Drain")
        with load.easing:
            move.wait_phase("Complete")
        wait_until(lambda: load.writes > 50, "enough writes to judge by")
    assert load.check() == []
    assert [error for error in load.errors if "Switched" not in error] == []
    assert (bucket.shapes(), [target.shape(key) for key in ("kept", "new", "back")]) == ({}, [shape] * 3)
    assert (target.tags("tagged"), move.blockers(None)) == ({"by": "client"}, [])


def test_following_costs_no_listing_and_takes_in_every_kind_of_write(switch, ns, minio, minio2, start_proxy):
    s, bucket = switch(proxy := start_proxy(minio2)), minio.bucket(versioned=True)
    through, target = Bucket(gateway := s.gateway(), bucket.name), Bucket(minio2, bucket.name)
    bucket.fill(["a", "b", "c", "d"], "v1,v2")
    policy = ns.policy(s.old, bucket, rule(prefix="tmp/", expiration=SOON))
    policy.wait_condition()
    move = s.move(bucket, stage="Copy", catchUpInterval="1s")
    follows(move)
    seen = len(proxy.requests)
    oldest = bucket.history("b")[0].version_id
    gateway.s3.delete_objects(Bucket=bucket.name, Delete={"Objects": [{"Key": "a"}, {"Key": "b", "VersionId": oldest}]})
    gateway.s3.copy_object(Bucket=bucket.name, Key="copy", CopySource=f"{bucket.name}/c")
    through.put("tmp/due", "v1")
    target.wait_shapes({"a": "v1,v2,M", "b": "v2", "c": "v1,v2", "d": "v1,v2", "copy": "v2", "tmp/due": "v1,M"})
    listings = [it for it in proxy.requests[seen:] if it.op == "ListObjectVersions"]
    assert listings
    assert [it.query for it in listings if not it.query.get("prefix")] == []
    # One glob for scattered keys would have MinIO go through the whole bucket.
    assert [it.query for it in proxy.requests[seen:] if it.op == "MinioAdmin"] == []
    move.patch(stage="Cutover")
    assert "DirectWriters" not in findings(move.wait_phase("CutOver"))


def test_a_key_that_hides_others_stops_a_switch_whenever_it_was_written(switch, minio, minio2):
    s, bucket = switch(minio2), minio.bucket(versioned=True)
    through, (oldest, _) = Bucket(s.gateway(), bucket.name), bucket.write("data/part", "v1,v2")
    move = s.move(bucket, stage="Copy")
    follows(move)
    through.put("data", "v1")
    wait_until(lambda: Bucket(minio2, bucket.name).get("data"), "the target to follow")
    through.delete("data/part", oldest)
    move.wait_blocker(reason="Rejected", key="data/part")
    move.patch(stage="Cutover")
    move.wait_blocker(reason="TargetConflict", key="data")
    assert move.status["switch"]["clients"] == "Source"


def test_a_writer_that_goes_round_the_gateway_stops_the_switch_and_a_later_one_is_kept(switch, minio, minio2):
    s, bucket = switch(minio2), minio.bucket()
    through = Bucket(s.gateway(), bucket.name)
    move = s.move(bucket, stage="Copy")
    follows(move)
    bucket.put("sneaked", "v1")
    move.patch(stage="Cutover")
    move.wait_condition("Stalled", "True", "FindingsNotAccepted")
    assert '"sneaked"' in finding(move, "DirectWriters")["message"]
    move.wait_phase("CutOver")

    through.put("both", "client")
    wait_until(lambda: bucket.get("both"), "the source to follow")
    bucket.put("straggler", "v1")
    move.patch(stage="Drain")
    move.wait_blocker(reason="TargetConflict", key="straggler")
    assert (bucket.get("straggler"), through.get("sneaked"), through.get("both")) == (b"v1", b"v1", b"client")


def test_what_the_target_has_lost_is_not_taken_from_the_source(switch, minio, minio2):
    s, bucket = switch(minio2), minio.bucket()
    s.gateway()
    bucket.fill("ab")
    move = s.move(bucket)
    follows(move, "Target")
    Bucket(minio2, bucket.name).delete("a")
    move.patch(rollBack=[bucket.name])
    move.wait_condition("Stalled", "True", "FindingsNotAccepted")
    assert ('"a"' in finding(move, "UnreportedDeletes")["message"], bucket.keys()) == (True, ["a", "b"])
    move.patch(acceptFindings=accepting("UnreportedDeletes DirectWriters"))
    move.wait_phase("RolledBack")
    assert bucket.keys() == ["b"]


def test_what_is_under_way_at_the_switch_ends_well(switch, minio, seaweedfs):
    s, bucket = switch(seaweedfs), minio.bucket(versioned=True)
    first, second = s.gateway().s3, s.gateway().s3
    gateway, target, at = s.gateways[0], Bucket(seaweedfs, bucket.name), {"Bucket": bucket.name}
    bucket.fill(keys := [f"{letter}{end}" for letter in "abc" for end in ("", ".txt", "0")])
    move = s.move(bucket, stage="Copy")
    follows(move)

    def begin(key):
        upload = at | {"Key": key, "UploadId": first.create_multipart_upload(**at, Key=key)["UploadId"]}
        return upload, [first.upload_part(**upload, PartNumber=1, Body=body)["ETag"]]

    def complete(upload, etags, **conditions):
        parts = [{"PartNumber": number, "ETag": etag} for number, etag in enumerate(etags, 1)]
        return second.complete_multipart_upload(**upload, MultipartUpload={"Parts": parts}, **conditions)

    body = os.urandom(PART)
    (upload, etags), beaten = begin("parts"), begin("beaten")
    pages = [first.list_objects_v2(**at, MaxKeys=1)], [first.list_objects(**at, MaxKeys=1)]
    url = urlsplit(gateway.presign("put_object", bucket.name, "slow"))
    with socket.create_connection(("127.0.0.1", gateway.port), timeout=60) as slow:
        head = f"PUT {url.path}?{url.query} HTTP/1.1\r\nHost: {url.netloc}\r\nContent-Length: 200000\r\n\r\n"
        slow.sendall(head.encode() + bytes(199_999))
        move.patch(stage="Drain")
        move.wait_condition("Ready", "False", "UploadsUnderWay")
        slow.sendall(b"x")
        assert slow.recv(12) == b"HTTP/1.1 503"
    assert (bucket.get("slow"), target.get("slow")) == (None, None)

    while token := pages[0][-1].get("NextContinuationToken"):
        pages[0].append(second.list_objects_v2(**at, MaxKeys=4, ContinuationToken=token))
    while pages[1][-1]["IsTruncated"]:
        pages[1].append(second.list_objects(**at, MaxKeys=4, Marker=pages[1][-1]["NextMarker"]))
    assert [[row["Key"] for page in kind for row in page.get("Contents", [])] for kind in pages] == [keys, keys]

    first.put_object(**at, Key="beaten", Body=b"first")
    assert refusal(complete, upload=beaten[0], etags=beaten[1], IfNoneMatch="*") == "PreconditionFailed"
    first.abort_multipart_upload(**beaten[0])
    done = complete(upload, [*etags, second.upload_part(**upload, PartNumber=2, Body=b"end")["ETag"]])
    assert target.get("parts", done["VersionId"]) == body + b"end"
    move.wait_phase("Complete")
    assert (target.get("beaten"), len(target.history("parts"))) == (b"first", 1)


def test_what_clients_rely_on_and_the_target_lacks_stops_the_switch(switch, minio, seaweedfs):
    s, bucket, user = switch(seaweedfs), minio.bucket(versioned=True), minio.user("all")
    client = s3_client(s.gateway().endpoint, user)
    made = client.put_object(Bucket=bucket.name, Key="k", Body=b"v1")
    client.get_object(Bucket=bucket.name, Key="k", VersionId=made["VersionId"])
    move = s.move(bucket)
    move.wait(
        lambda status: {"UnknownAccessKeys", "VersionIdsInUse"} <= findings(status) and status["phase"] == "Blocked"
    )
    assert user.access_key in finding(move, "UnknownAccessKeys")["message"]
    assert minio.root.access_key not in finding(move, "UnknownAccessKeys")["message"]
    move.patch(acceptFindings=accepting("VersionIdsInUse"))
    assert (
        "UnknownAccessKeys"
        in move.wait(lambda status: "Unknown" in status["switch"]["waitingBecause"])["switch"]["waitingBecause"]
    )
    seaweedfs.grant(user, "all")
    move.wait_phase("CutOver")
    assert client.get_object(Bucket=bucket.name, Key="k")["Body"].read() == b"v1"


def test_a_renamed_bucket_is_offered_the_fence_which_loses_no_write(switch, minio, garage):
    s, bucket = switch(garage), minio.bucket()
    through, target = Bucket(gateway := s.gateway(), bucket.name), Bucket(garage, f"{bucket.name}-new")
    move = s.move(stage="Plan", buckets=[{"name": bucket.name, "targetName": target.name}])
    move.wait_phase("Planned")
    assert "Fence" in finding(move, "BucketRenamed")["message"]
    move.patch(stage="Cutover", cutover={"mode": "Fence"})
    written = []

    def is_refused():
        try:
            through.put(key := f"k{len(written):04}", "v1")
        except ClientError as error:
            return error.response["Error"]
        written.append(key)
        return None

    assert "has moved to another pool" in wait_until(is_refused, "the fence")["Message"]
    move.wait_phase("CutOver")
    assert (target.keys(), through.get(written[0])) == (written, b"v1")
    target.delete(written[0])
    move.patch(stage="Drain")
    move.wait_phase("Complete")
    assert refusal(gateway.s3.get_object, Bucket=bucket.name, Key=written[0]) == "Fenced"


def test_buckets_that_clients_copy_between_switch_together(switch, minio, minio2):
    s, one, other, apart = switch(minio2), *(minio.bucket() for _ in range(3))
    s3 = s.gateway().s3
    for bucket in (one, apart):
        bucket.put("k", "v1")
    s3.copy_object(Bucket=other.name, Key="k", CopySource=f"{one.name}/k")
    move = s.move(one, other, bucketStages=[{"name": other.name, "stage": "Copy"}])
    move.wait(lambda status: other.name in status["switch"]["waitingBecause"])
    stays(lambda: move.status["switch"].get("switches", 0) == 0, "both to wait")
    move.patch(bucketStages=[])
    move.wait_phase("CutOver")
    s3.copy_object(Bucket=other.name, Key="again", CopySource=f"{one.name}/k")
    assert refusal(s3.copy_object, Bucket=one.name, Key="k2", CopySource=f"{apart.name}/k") == "OtherSide"


def test_a_way_back_is_refused_where_there_is_none(switch, minio, minio2):
    s, bucket = switch(minio2), minio.bucket(lock=True)
    with pytest.raises(ApiError, match=r"rollBack needs cutover\.mode"):
        s.move(bucket, mode="Stopped", rollBack=[bucket.name])
    bucket.put("held", "v1", ObjectLockLegalHoldStatus="ON")
    move = s.move(bucket, stage="Drain", cutover={"mode": "Gateway", "maxHold": "1500ms"})
    assert "no gateway" in move.wait_condition("Ready", "False", "WaitingForGateway")["message"]
    s.gateway()
    move.wait_phase("Retained")
    move.patch(rollBack=[bucket.name])
    move.wait_condition("Stalled", "True", "CannotRollBack")


def test_a_route_is_dropped_on_both_pools_and_only_once_the_move_has_ended(switch, minio, minio2, bare_ns, cli):
    s, bucket = switch(minio2), minio.bucket()
    through, cli = Bucket(s.gateway(), bucket.name), cli.within(bare_ns)
    release = ("release", "--pool", "old", "--bucket", bucket.name, "--route")
    bucket.put("k", "v1")
    move = s.move(bucket, stage="Drain", settleTime="1h")
    move.wait_phase("Draining")
    move.patch(suspend=True)
    move.wait_phase("Suspended")
    assert "partly drained" in cli.error(*release)
    move.patch(suspend=False, settleTime="1s")
    move.wait_phase("Complete")
    assert through.keys() == ["k"]
    cli(*release)
    wait_until(lambda: through.keys() == [], "the gateway to serve the source")
    copy = Bucket(minio2, ROUTE_BUCKET).get(f"from/{bare_ns.name}/old/routes/{bucket.name}")
    assert json.loads(copy)["clients"] == "Source"
    with pytest.raises(ApiError, match="only on AWS"):
        s.old.patch(routeBucket="sluice-routes-other")


def test_the_policies_of_a_bucket_that_was_rolled_back_run_again(switch, ns, minio, minio2):
    s, bucket = switch(minio2), minio.bucket(versioned=True)
    through = Bucket(s.gateway(), bucket.name)
    ns.policy(s.old, bucket, rule(prefix="tmp/", expiration=SOON)).wait_condition()
    move = s.move(bucket)
    move.wait_phase("CutOver")
    through.fill(["kept", "tmp/due"])
    move.patch(rollBack=[bucket.name])
    move.wait_phase("RolledBack")
    Bucket(minio2, bucket.name).wait_shapes({"kept": "v1", "tmp/due": "v1,M"})
    assert through.get("tmp/due") is None
