"""Eight varied buckets move to another store and back under default settings, while applications use them."""

import contextlib
import random
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import pytest

from harness.bucket import Bucket, in_parallel
from harness.moving import carried
from harness.process import wait_until

MIB = 1 << 20
KEYS = [f"k{n}" for n in range(8)]
ODD_KEYS = ["a b+c%20", "a-b", "a/b", "a/c/d.txt", "naïve/日本語", "q?x=1&y#z", "trailing ", "a.b"]
REQUESTS = ["read", "write", "rewrite", "copy", "retag", "delete", "undelete"]


def eight_buckets(store):
    """Each with the keys that its application changes."""
    plain, odd, described, empty = (store.bucket() for _ in range(4))
    versioned, suspended, large = (store.bucket(versioned=True) for _ in range(3))
    locked = store.bucket(lock=True)
    plain.fill(KEYS)
    for key, shape in zip(KEYS, ["v1,M,v2", "v1,M", "v1,v2,v3", "v1"] * 2, strict=True):
        versioned.write(key, shape)
    suspended.fill(KEYS[:6], "v1,v2")
    suspended.set_versioning("Suspended")
    suspended.fill(KEYS[4:], "v3")
    until = datetime.now(UTC).replace(microsecond=0) + timedelta(hours=1)
    locked.fill(KEYS[:2], ObjectLockMode="GOVERNANCE", ObjectLockRetainUntilDate=until)
    locked.put(KEYS[2], ObjectLockLegalHoldStatus="ON")
    locked.fill(KEYS[1:], "v2")
    large.put_multipart("parts", [random.Random(0).randbytes(5 * MIB), b"tail"])
    large.put_multipart(KEYS[0], [b"one part"])
    odd.fill(ODD_KEYS)
    for folder in ("a/", "hollow/"):
        odd.put(folder, "")
    described.fill(
        KEYS, tags={"team": "web"}, Metadata={"owner": "a b"}, ContentType="text/csv", CacheControl="max-age=60"
    )
    others = [plain, versioned, suspended, locked, large, described]
    return [*((bucket, KEYS) for bucket in others), (odd, ODD_KEYS), (empty, [])]


class Application:
    """The only user of one bucket. It remembers what it last left under each key."""

    def __init__(self, bucket, keys, seed):
        self.bucket, self.keys, self.random = bucket, keys, random.Random(seed)
        self.undeletes = bucket.s3.get_bucket_versioning(Bucket=bucket.name).get("Status") == "Enabled"
        self.left = {key: self.read(key) for key in {*keys, *bucket.keys()}}
        self.hidden = {}
        self.done = Counter()

    def read(self, key):
        body = self.bucket.get(key)
        if body is None or key.endswith("/"):
            return body
        attributes = carried(self.bucket, key)
        return body, {name: attributes.get(name) for name in ("ContentType", "CacheControl", "Metadata", "Tags")}

    def check(self):
        assert {key: self.read(key) for key in self.left} == self.left, self.bucket.name
        assert set(self.bucket.keys()) <= set(self.left)

    def request(self):
        bucket, kind = self.bucket, self.random.choice(REQUESTS)
        key, other = self.random.sample(self.keys, 2)
        was, body = self.left[key], f"request {self.done.total():05}".encode()
        assert self.read(key) == was, (bucket.name, key)
        if kind == "undelete" and was is None and self.undeletes and key in self.hidden:
            bucket.delete(key, bucket.history(key)[-1].version_id)
            self.left[key] = self.hidden.pop(key)
        elif kind in ("write", "undelete") or was is None:
            kind = "write"
            bucket.put(key, body, ContentType="text/plain", Metadata={"by": "application"})
            self.wrote(key, body)
        elif kind == "rewrite":
            head = bucket.head(key)
            bucket.put(key, body, ContentType=head["ContentType"], Metadata=head["Metadata"])
            self.wrote(key, body)
        elif kind == "copy":
            bucket.s3.copy_object(Bucket=bucket.name, Key=other, CopySource={"Bucket": bucket.name, "Key": key})
            self.wrote(other, was[0])
        elif kind == "retag":
            bucket.set_tags(key, {"seen": body.decode()})
            self.wrote(key, was[0])
        elif kind == "delete":
            bucket.delete(key)
            self.left[key], self.hidden[key] = None, was
        self.done[kind] += 1

    def wrote(self, key, body):
        self.left[key] = self.read(key)
        assert self.left[key][0] == body, (self.bucket.name, key)


@contextlib.contextmanager
def at_work(applications):
    """The applications run inside, and until each has made a few requests."""
    stop = threading.Event()

    def run(application):
        enough = application.done.total() + 8
        while not (stop.wait(0.2) and application.done.total() >= enough):
            application.request()

    with ThreadPoolExecutor(len(applications)) as pool:
        runs = [pool.submit(run, application) for application in applications if application.keys]
        try:
            yield
        finally:
            stop.set()
        for finished in runs:
            finished.result()


def move_under_load(ns, applications, pools, to):
    sources = [application.bucket for application in applications]

    def reach(stage, phase):
        move.patch(stage=stage)
        wait_until(lambda: ns.list("LifecycleBlocker") or move.status["phase"] == phase, phase)
        assert ns.list("LifecycleBlocker") == []
        return move.wait_phase(phase)

    with at_work(applications):
        move = ns.move(*pools, sources)
        move.wait_phase("Planned")
        reach("Copy", "InSync")
    reach("Cutover", "CutOver")
    for application in applications:
        application.bucket = Bucket(to, application.bucket.name)
    in_parallel(Application.check, applications)
    # Drain begins with copies that are already changed, and they go on changing under it.
    with at_work(applications):
        pass
    with at_work(applications):
        status = reach("Drain", "Retained")
    assert Counter(bucket["phase"] for bucket in status["buckets"]) == {"Complete": 7, "Retained": 1}
    assert sum(bool(source.keys()) for source in sources) == 1
    in_parallel(Application.check, applications)
    return move


@pytest.mark.slow
def test_eight_buckets_move_there_and_back_while_applications_use_them(ns, minio, seaweedfs):
    applications = [Application(bucket, keys, seed) for seed, (bucket, keys) in enumerate(eight_buckets(minio))]
    old, new = ns.pool(minio), ns.pool(seaweedfs, changeLog={"filers": [seaweedfs.filer]})
    move_under_load(ns, applications, (old, new), seaweedfs)
    move_under_load(ns, applications, (new, old), minio)
    assert set(sum((application.done for application in applications), Counter())) == set(REQUESTS)
    assert ns.list("LifecycleBlocker") == []
