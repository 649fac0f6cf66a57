"""Small versions travel to MinIO in bundles, which keep every promise that single writes keep."""

import pytest

from harness.moving import carried
from harness.proxy import Reply

SHAPES = ["v1", "v1,v2,v3", "v1,M,v2", "v1,M"]
WRITTEN = {f"{number % 3}/k{number}": SHAPES[number % 4] for number in range(100)}
UNPACK = "x-amz-meta-snowball-auto-extract"


def is_bundle(request):
    return UNPACK in request.headers


def filled(store):
    source = store.bucket(versioned=True)
    for shape in SHAPES:
        keys = [key for key in WRITTEN if WRITTEN[key] == shape]
        source.fill(keys, shape, tags={"team": "a b"}, Metadata={"origin": "camera"}, ContentType="text/x-odd")
    return source


def test_bundles_keep_histories_and_attributes(route, store, minio2):
    r = route(filled(store), minio2, proxied=True)
    histories, attributes = r.source.histories(), carried(r.source, "1/k1")
    r.reach("Drain")
    assert (r.target.shapes(), carried(r.target, "1/k1"), r.source.keys()) == (WRITTEN, attributes, [])
    puts = r.target_proxy.seen("PutObject")
    assert puts and all(map(is_bundle, puts))
    if store.flavor == "MinIO":
        assert r.target.histories() == histories


def flip(at):
    def handler(request, forward):
        body = bytearray(request.body)
        body[at(body)] ^= 1
        request.body = bytes(body)
        return forward()

    return handler


FAULTS = {
    "a flipped bit": lambda rule: rule.handle(flip(lambda body: body.rindex(b"v1") + 1)),
    "a lost reply": lambda rule: rule.drop_reply(),
    "a refusal": lambda rule: rule.fail(403, "AccessDenied"),
    "an error inside a 200": lambda rule: rule.handle(
        lambda *_: Reply(200, [], b"<Error><Code>InternalError</Code></Error>")
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.slow_cases("a refusal", "an error inside a 200")
def test_a_bundle_that_fails_leaves_one_good_copy_of_each_version(route, minio, minio2, fault):
    r = route(filled(minio), minio2, proxied=True)
    rule = FAULTS[fault](r.target_proxy.on(where=is_bundle, times=1))
    move = r.reach("Copy")
    assert rule.hits
    assert (r.target.shapes(), move.blockers(phase=None)) == (WRITTEN, [])


@pytest.mark.slow
def test_a_proxy_that_never_lets_a_bundle_through_costs_only_time(route, minio, minio2):
    r = route(filled(minio), minio2, proxied=True)
    r.target_proxy.on(where=is_bundle).handle(lambda *_: Reply(403, [], b"<html>Blocked</html>"))
    move = r.reach("Copy")
    assert (r.target.shapes(), move.blockers(phase=None)) == (WRITTEN, [])


def test_a_version_that_minio_would_unpack_is_rejected(route, seaweedfs, minio):
    source = seaweedfs.bucket(versioned=True)
    source.put("archive.tar", Metadata={"snowball-auto-extract": "true"})
    r = route(source, minio)
    message = r.move("Copy").wait_blocker(reason="Rejected").status["message"]
    assert "unpack" in message and "ReservedMetadata" in message
    assert r.target.keys() == []


def test_a_store_that_is_wrongly_called_minio_keeps_no_bundle_and_loses_nothing(ns, minio, seaweedfs, start_proxy):
    source, proxy = minio.bucket(versioned=True), start_proxy(seaweedfs)
    source.fill(WRITTEN)
    target = seaweedfs.bucket(source.name, versioned=True)
    # SeaweedFS's own answer to this gives it away before anything is written.
    proxy.on("GetBucketReplication").fail(404, "ReplicationConfigurationNotFoundError")
    ns.move(ns.pool(minio), ns.pool(proxy, flavor="MinIO"), [source], stage="Copy").wait_phase("InSync")
    assert any(map(is_bundle, proxy.requests))
    assert target.shapes() == dict.fromkeys(WRITTEN, "v1")
