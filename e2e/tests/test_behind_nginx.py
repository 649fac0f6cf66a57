"""Each store behind nginx, which hides its `Server` header. No pool names its flavor."""

import pytest

from harness import conformance
from harness.nginx import Nginx

STORES = ["minio", "seaweedfs", "ceph", "garage"]
# A proxy that decoded the path and encoded it again would break the signature for these.
KEYS = ["a b+c%20", "q?x=1&y#z", "a/.b/c..", "日本/語"]


@pytest.mark.parametrize("name", STORES)
def test_a_store_is_known_and_a_bucket_moves(request, route, start_store, name):
    store = request.getfixturevalue(name)
    front, versioned = start_store(Nginx(store)), name != "garage"
    assert front.s3.list_buckets()["ResponseMetadata"]["HTTPHeaders"]["server"].startswith("nginx")
    source = front.bucket(versioned=versioned)
    source.fill(KEYS, "v1,M,v2" if versioned else "v1")
    source.put_multipart("parts", [b"p" * (5 << 20), b"end"])
    before = source.shapes()
    r = route(source, front)
    assert r.old.wait(lambda status: status["flavor"])["flavor"] == store.flavor
    r.reach("Drain", accept={"seaweedfs": "UnlistableKeys", "garage": "NoBucketTags UnconditionalDelete"}.get(name, ""))
    assert (r.target.shapes(), source.keys()) == (before, [])


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("name", STORES)
def test_the_conformance_suite_passes(request, start_store, name):
    conformance.check(start_store(Nginx(request.getfixturevalue(name))))
