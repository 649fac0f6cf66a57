"""A source bucket and its target, each behind a proxy if asked, for tests of moves."""

import base64
import json
from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar

import pytest

from .bucket import Bucket
from .cluster import Json
from .namespace import Namespace, Resource, Watched
from .operator import Operator
from .proxy import Proxy, Request
from .standalone import LocalMove, Standalone, between
from .stores import MinIO, SeaweedFS, Store, unique

STAMP = "sluice-origin"
CLAIM_TAG = "sluice.dev/move"
Move = TypeVar("Move", bound=Watched[Any])
# The test runs twice: with the operator as its `host`, and with `sluice move`.
either_host = pytest.mark.parametrize("host", ["operator", "standalone"], indirect=True)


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


class Route(Generic[Move]):
    def __init__(self, source: Bucket, to: Store, proxy: Callable[[Store], Proxy] | None, filer: bool) -> None:
        """With `filer`, the filers of SeaweedFS stores are named."""
        self.source, self.target = source, Bucket(to, source.name + ("-new" if to is source.store else ""))
        # A SeaweedFS gateway does not list every key, which stops Cutover. Clear this to see that.
        self.accepted = ["UnlistableKeys"] if isinstance(source.store, SeaweedFS) and not filer else []
        self._ends: tuple[Store | Proxy, Store | Proxy] = (source.store, to)
        if proxy:
            self._ends = self.source_proxy, self.target_proxy = proxy(source.store), proxy(to)

    def _begin(self, spec: Json) -> Move:
        raise NotImplementedError

    def move(self, stage: str, accept: str = "", **spec: Any) -> Move:
        """`accept` names findings, with spaces between them."""
        spec["buckets"] = [{"name": self.source.name, "targetName": self.target.name}]
        spec["acceptFindings"] = accepting(" ".join([accept, *self.accepted]))
        return self._begin({"stage": stage, "settleTime": "1s"} | spec)

    def reach(self, stage: str, **spec: Any) -> Move:
        __tracebackhide__ = True
        return self.advance(self.move(stage, **spec), stage)

    def advance(self, move: Move, stage: str) -> Move:
        __tracebackhide__ = True
        move.patch(stage=stage)
        move.wait_phase({"Plan": "Planned", "Copy": "InSync", "Cutover": "CutOver", "Drain": "Complete"}[stage])
        return move

    def report(self) -> tuple[Bucket, Json]:
        """A new bucket for the report, and the `report` field that names it."""
        bucket = self.target.store.bucket()
        return bucket, {"bucket": bucket.name, "prefix": "reports/"}


class ClusterRoute(Route[Resource]):
    def __init__(
        self, ns: Namespace, source: Bucket, to: Store, proxy: Callable[[Store], Proxy] | None, filer: bool = False
    ) -> None:
        super().__init__(source, to, proxy, filer)
        self.ns = ns
        self.old = ns.pool(self._ends[0], **(_filer_of(source.store) if filer else {}))
        self.new = ns.pool(self._ends[1], **(_filer_of(to) if filer else {}))

    def _begin(self, spec: Json) -> Resource:
        pools = {"sourcePoolRef": self.old.ref, "targetPoolRef": self.new.ref}
        return self.ns.create("PoolDecommission", unique("move"), **(pools | spec))

    def report(self) -> tuple[Bucket, Json]:
        bucket, location = super().report()
        return bucket, location | {"poolRef": self.new.ref}


class LocalRoute(Route[LocalMove]):
    def __init__(self, process: Standalone, source: Bucket, to: Store, proxy: Callable[[Store], Proxy] | None) -> None:
        super().__init__(source, to, proxy, filer=False)
        self.process = process

    def _begin(self, spec: Json) -> LocalMove:
        return LocalMove(self.process, between(*self._ends), spec)


@pytest.fixture
def host(request: pytest.FixtureRequest) -> Operator | Standalone:
    """The process that runs a route's moves."""
    found: Operator | Standalone = request.getfixturevalue(getattr(request, "param", "operator"))
    return found


@pytest.fixture
def route(
    request: pytest.FixtureRequest, host: Operator | Standalone, start_proxy: Callable[[Store], Proxy]
) -> Callable[..., Route[Any]]:
    if isinstance(host, Standalone):
        return lambda source, to, proxied=False: LocalRoute(host, source, to, start_proxy if proxied else None)
    ns = request.getfixturevalue("ns")
    return lambda source, to, proxied=False, filer=False: ClusterRoute(
        ns, source, to, start_proxy if proxied else None, filer
    )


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
