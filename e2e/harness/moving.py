"""A source bucket and its target, each behind a proxy if asked, for tests of moves."""

import base64
import json
from collections.abc import Callable, Iterator
from typing import Any

import pytest

from .bucket import Bucket
from .cluster import Json
from .namespace import Namespace, Resource
from .proxy import Proxy, Request
from .stores import MinIO, SeaweedFS, Store, unique

STAMP = "sluice-origin"
CLAIM_TAG = "sluice.dev/move"


def writes(proxy: Proxy, since: int = 0) -> list[Request]:
    """The requests that could change an object, from the `since`th request on."""
    return [request for request in proxy.requests[since:] if request.method not in ("GET", "HEAD") and request.keys]


def bucket_tags(bucket: Bucket) -> dict[str, str]:
    try:
        return {tag["Key"]: tag["Value"] for tag in bucket.s3.get_bucket_tagging(Bucket=bucket.name)["TagSet"]}
    except bucket.s3.exceptions.ClientError as error:
        if error.response["Error"]["Code"] != "NoSuchTagSet":
            raise
        return {}


def set_bucket_tags(bucket: Bucket, tags: dict[str, str]) -> None:
    tag_set = [{"Key": name, "Value": value} for name, value in tags.items()]
    bucket.s3.put_bucket_tagging(Bucket=bucket.name, Tagging={"TagSet": tag_set})


def carried(bucket: Bucket, key: str, version_id: str | None = None) -> dict[str, Any]:
    """A version's attributes, less what a move or a store adds of its own."""
    attributes = bucket.attributes(key, version_id)
    attributes["Metadata"] = {name.lower(): text for name, text in attributes["Metadata"].items()}
    attributes["Metadata"].pop(STAMP, None)
    if attributes.get("ObjectLockLegalHoldStatus") == "OFF":
        del attributes["ObjectLockLegalHoldStatus"]
    return attributes


def findings(status: Json) -> set[str]:
    return {finding["name"] for finding in status.get("findings", [])}


def finding(move: Resource, name: str) -> Json:
    found: dict[str, Json] = {finding["name"]: finding for finding in move.status.get("findings", [])}
    assert name in found
    return found[name]


def accepting(names: str) -> list[Json]:
    """`acceptFindings` for these findings, with spaces between them, in every bucket."""
    return [{"name": name, "bucket": "*"} for name in names.split()]


def records(report: Bucket) -> list[Json]:
    bodies = [report.get(key) or b"" for key in report.keys() if key.endswith(".jsonl")]  # noqa: SIM118
    return [json.loads(line) for body in bodies for line in body.splitlines()]


def _filer_of(store: Store) -> Json:
    return {"changeLog": {"filers": [store.filer]}} if isinstance(store, SeaweedFS) else {}


class Route:
    def __init__(
        self, ns: Namespace, source: Bucket, to: Store, proxy: Callable[[Store], Proxy] | None, filer: bool = False
    ) -> None:
        """With `filer`, the pools of SeaweedFS stores name their filer."""
        self.ns, self.source = ns, source
        # A SeaweedFS gateway does not list every key, which stops Cutover. Clear this to see that.
        self.accepted = ["UnlistableKeys"] if isinstance(source.store, SeaweedFS) and not filer else []
        self.target = Bucket(to, source.name + ("-new" if to is source.store else ""))
        if proxy:
            self.source_proxy, self.target_proxy = proxy(source.store), proxy(to)
        self.old = ns.pool(self.source_proxy if proxy else source.store, **(_filer_of(source.store) if filer else {}))
        self.new = ns.pool(self.target_proxy if proxy else to, **(_filer_of(to) if filer else {}))

    def move(self, stage: str, accept: str = "", **spec: Any) -> Resource:
        """`accept` names findings, with spaces between them."""
        spec["buckets"] = [{"name": self.source.name, "targetName": self.target.name}]
        spec["acceptFindings"] = accepting(" ".join([accept, *self.accepted]))
        defaults = {"sourcePoolRef": self.old.ref, "targetPoolRef": self.new.ref, "settleTime": "1s"}
        return self.ns.create("PoolDecommission", unique("move"), stage=stage, **(defaults | spec))

    def reach(self, stage: str, **spec: Any) -> Resource:
        __tracebackhide__ = True
        return self.advance(self.move(stage, **spec), stage)

    def advance(self, move: Resource, stage: str) -> Resource:
        __tracebackhide__ = True
        move.patch(stage=stage)
        move.wait_phase({"Plan": "Planned", "Copy": "InSync", "Cutover": "CutOver", "Drain": "Complete"}[stage])
        return move

    def report(self) -> tuple[Bucket, Json]:
        """A new bucket for the report, and the `report` field that names it."""
        bucket = self.target.store.bucket()
        return bucket, {"poolRef": self.new.ref, "bucket": bucket.name, "prefix": "reports/"}


@pytest.fixture
def route(ns: Namespace, start_proxy: Callable[[Store], Proxy]) -> Callable[..., Route]:
    return lambda source, to, proxied=False, filer=False: Route(ns, source, to, start_proxy if proxied else None, filer)


@pytest.fixture(scope="session")
def kms_minio() -> Iterator[MinIO]:
    """A MinIO that can encrypt, with the KMS key `test`."""
    store = MinIO(MINIO_KMS_SECRET_KEY="test:" + base64.b64encode(bytes(range(32))).decode())
    try:
        store.start()
        yield store
    finally:
        store.close()


def _stores(request: pytest.FixtureRequest) -> tuple[Store, Store]:
    source, target = request.param.split("-to-")
    return request.getfixturevalue(source), request.getfixturevalue(target)


every_way = pytest.fixture(
    params=["minio-to-minio2", "minio-to-seaweedfs", "seaweedfs-to-minio", "seaweedfs-to-seaweedfs"], name="every_way"
)(_stores)
across = pytest.fixture(params=["minio-to-seaweedfs", "seaweedfs-to-minio"], name="across")(_stores)
