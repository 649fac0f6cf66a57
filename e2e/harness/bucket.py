"""Writes histories into a bucket and reads them back with boto3, independently of the operator's S3 code.

A shape is a history, oldest first: `v1,M,v2`. `M` is a delete marker, and any other word is a version with that body.
"""

import contextlib
import hashlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import datetime
from typing import TYPE_CHECKING, Any, TypeVar
from urllib.parse import unquote_plus, urlencode
from xml.etree import ElementTree

from botocore.exceptions import ClientError

from .process import PATIENCE, wait_until

if TYPE_CHECKING:
    from .stores import Store

T = TypeVar("T")
R = TypeVar("R")

MAX_PAGES = 10_000
MAX_WORD = 32
ATTRIBUTES = (
    *("ETag", "ContentLength", "ContentType", "ContentEncoding", "ContentLanguage", "ContentDisposition"),
    *("CacheControl", "ExpiresString", "Metadata"),
    *("ObjectLockMode", "ObjectLockRetainUntilDate", "ObjectLockLegalHoldStatus"),
)


@dataclass(frozen=True)
class Entry:
    key: str
    version_id: str
    is_marker: bool
    # MinIO's record of tier clean-up still owed, which it lists as a marker.
    is_free: bool
    time: datetime
    size: int
    etag: str = ""


def in_parallel(work: Callable[[T], R], items: Iterable[T]) -> list[R]:
    with ThreadPoolExecutor(4) as pool:
        return list(pool.map(work, items))


def _is_absent(error: ClientError) -> bool:
    return bool(error.response["ResponseMetadata"]["HTTPStatusCode"] == 404)


def _keep_document(http_response: Any, parsed: dict[str, Any], **_: Any) -> None:
    parsed["Document"] = http_response.content


class Bucket:
    def __init__(self, store: "Store", name: str) -> None:
        self.store, self.name, self.s3 = store, name, store.s3
        # boto3 splits versions from markers, which loses their order.
        self.s3.meta.events.register("after-call.s3.ListObjectVersions", _keep_document, unique_id="document")

    def exists(self) -> bool:
        return self.name in [bucket["Name"] for bucket in self.s3.list_buckets()["Buckets"]]

    @contextlib.contextmanager
    def backdated(self, time: datetime) -> Iterator[None]:
        """Versions and markers written inside bear this time. MinIO only."""

        def stamp(request: Any, **_: Any) -> None:
            request.headers["x-minio-source-mtime"] = time.isoformat()

        self.s3.meta.events.register("before-sign.s3", stamp)
        try:
            yield
        finally:
            self.s3.meta.events.unregister("before-sign.s3", stamp)

    def set_versioning(self, status: str) -> None:
        self.s3.put_bucket_versioning(Bucket=self.name, VersioningConfiguration={"Status": status})

    def put(self, key: str, body: bytes | str = "v1", tags: Mapping[str, str] | None = None, **options: Any) -> str:
        """Returns the version id. `options` are boto3's, such as `Metadata` and `ObjectLockMode`."""
        if tags:
            options["Tagging"] = urlencode(tags)
        return str(self.s3.put_object(Bucket=self.name, Key=key, Body=body, **options).get("VersionId", "null"))

    def delete(self, key: str, version_id: str | None = None) -> str:
        return str(self.s3.delete_object(**self._name(key, version_id)).get("VersionId", "null"))

    def write(self, key: str, shape: str, **options: Any) -> list[str]:
        """Appends a shape to a key, and returns the version ids. `options` go to `put`."""
        return [self._mark(key) if word == "M" else self.put(key, word, **options) for word in shape.split(",")]

    def _mark(self, key: str) -> str:
        if self.store.flavor not in ("MinIO", "Ceph") or self.head(key):
            return self.delete(key)
        # These add no marker to a key that reads as deleted, so lay one over a version and take that away.
        filler = self.put(key, "filler")
        marker = self.delete(key)
        self.delete(key, filler)
        return marker

    def fill(self, keys: Iterable[str], shape: str = "v1", **options: Any) -> None:
        in_parallel(lambda key: self.write(key, shape, **options), keys)

    def start_upload(self, key: str, parts: Sequence[bytes] = (b"part",), **options: Any) -> str:
        """Leaves a multipart upload unfinished, and returns its id."""
        upload = str(self.s3.create_multipart_upload(Bucket=self.name, Key=key, **options)["UploadId"])
        for number, body in enumerate(parts, 1):
            self.s3.upload_part(Bucket=self.name, Key=key, UploadId=upload, PartNumber=number, Body=body)
        return upload

    def put_multipart(self, key: str, parts: Sequence[bytes], **options: Any) -> str:
        upload = {"Bucket": self.name, "Key": key, "UploadId": self.start_upload(key, parts, **options)}
        listed = [{"PartNumber": p["PartNumber"], "ETag": p["ETag"]} for p in self.s3.list_parts(**upload)["Parts"]]
        done = self.s3.complete_multipart_upload(**upload, MultipartUpload={"Parts": listed})
        return str(done.get("VersionId", "null"))

    def set_tags(self, key: str, tags: Mapping[str, str], version_id: str | None = None) -> None:
        if not tags:
            self.s3.delete_object_tagging(**self._name(key, version_id))
            return
        tag_set = [{"Key": name, "Value": value} for name, value in tags.items()]
        self.s3.put_object_tagging(**self._name(key, version_id), Tagging={"TagSet": tag_set})

    def _name(self, key: str, version_id: str | None) -> dict[str, str]:
        return {"Bucket": self.name, "Key": key} | ({"VersionId": version_id} if version_id else {})

    def get(self, key: str, version_id: str | None = None) -> bytes | None:
        """What a client reads; None for 404."""
        try:
            return bytes(self.s3.get_object(**self._name(key, version_id))["Body"].read())
        except ClientError as error:
            if _is_absent(error):
                return None
            raise

    def head(self, key: str, version_id: str | None = None) -> dict[str, Any] | None:
        try:
            return dict(self.s3.head_object(**self._name(key, version_id)))
        except ClientError as error:
            if _is_absent(error):
                return None
            raise

    def tags(self, key: str, version_id: str | None = None) -> dict[str, str]:
        return {tag["Key"]: tag["Value"] for tag in self.s3.get_object_tagging(**self._name(key, version_id))["TagSet"]}

    def attributes(self, key: str, version_id: str | None = None) -> dict[str, Any]:
        """A version's ETag, headers, metadata, lock and `Tags`, under boto3's names."""
        head = self.s3.head_object(**self._name(key, version_id))
        return {name: head[name] for name in ATTRIBUTES if name in head} | {"Tags": self.tags(key, version_id)}

    def uploads(self) -> list[str]:
        """The keys of unfinished uploads. MinIO lists those of all buckets, so each is checked."""

        def is_ours(upload: dict[str, str]) -> bool:
            try:
                self.s3.list_parts(Bucket=self.name, Key=upload["Key"], UploadId=upload["UploadId"])
            except ClientError as error:
                if _is_absent(error):
                    return False
                raise
            return True

        listed = self.s3.list_multipart_uploads(Bucket=self.name).get("Uploads", [])
        return sorted(upload["Key"] for upload in listed if is_ours(upload))

    def _list(self, prefix: str) -> tuple[dict[str, list[Entry]], bool]:
        """Each key's entries, oldest first, and whether they took more than one page."""
        found: dict[str, dict[str, Entry]] = defaultdict(dict)
        cursor: dict[str, str] = {}
        for _ in range(MAX_PAGES):
            page = self.s3.list_object_versions(Bucket=self.name, Prefix=prefix, **cursor)
            document = ElementTree.fromstring(page["Document"])
            for node in document:
                kind = node.tag.rpartition("}")[2]
                if kind in ("Version", "DeleteMarker"):
                    field = {child.tag.rpartition("}")[2]: child.text or "" for child in node}
                    entry = Entry(
                        key=unquote_plus(field["Key"]) if page.get("EncodingType") == "url" else field["Key"],
                        version_id=field.get("VersionId") or "null",
                        is_marker=kind == "DeleteMarker",
                        is_free=kind == "DeleteMarker" and field.get("StorageClass", "") not in ("", "STANDARD"),
                        time=datetime.fromisoformat(field["LastModified"]),
                        size=int(field.get("Size") or 0),
                        etag=field.get("ETag", "").strip('"'),
                    )
                    found[entry.key][entry.version_id] = entry
            if not page["IsTruncated"]:
                return {key: list(reversed(entries.values())) for key, entries in found.items()}, bool(cursor)
            cursor = {"KeyMarker": page["NextKeyMarker"], "VersionIdMarker": page.get("NextVersionIdMarker", "")}
        raise AssertionError(f"the listing of {self.name} does not end")

    def _objects(self, prefix: str) -> Iterator[Entry]:
        """What ListObjectsV2 shows, each as its key's null version."""
        for page in self.s3.get_paginator("list_objects_v2").paginate(Bucket=self.name, Prefix=prefix):
            for item in page.get("Contents", []):
                etag = item.get("ETag", "").strip('"')
                yield Entry(item["Key"], "null", False, False, item["LastModified"], item["Size"], etag)

    def histories(self, prefix: str = "") -> dict[str, list[Entry]]:
        """Each key's entries, oldest first."""
        if self.store.flavor == "Garage":
            return {entry.key: [entry] for entry in self._objects(prefix)}
        found, paged = self._list(prefix)
        if self.store.flavor == "SeaweedFS":
            # Its version listing skips keys that ListObjectsV2 shows: some folder objects, and others if it is paged.
            for entry in self._objects(prefix):
                key = entry.key
                if key not in found and key.endswith("/"):
                    found[key] = [entry]
                elif key not in found and paged:
                    found[key] = self._list(key)[0].get(key, [])
            for key, entries in found.items():
                # It lists a null version as the oldest, even when it is the current one.
                if len(entries) > 1 and entries[0].version_id == "null":
                    head = self.head(key)
                    if head and head.get("VersionId", "null") == "null":
                        entries.append(entries.pop(0))
        return dict(sorted(found.items()))

    def history(self, key: str) -> list[Entry]:
        return self.histories(key).get(key, [])

    def keys(self, prefix: str = "") -> list[str]:
        """Every key that has a version or a marker. Cheaper than `shapes`."""
        return list(self.histories(prefix))

    def _word(self, entry: Entry) -> str:
        if entry.is_marker:
            return "free" if entry.is_free else "M"
        body = self.get(entry.key, entry.version_id)
        if body is None:
            return "unreadable"
        if len(body) <= MAX_WORD and body.isascii():
            return body.decode()
        return f"sha256:{hashlib.sha256(body).hexdigest()[:16]}"

    def _shape(self, entries: list[Entry]) -> str:
        return ",".join(map(self._word, entries))

    def shape(self, key: str) -> str:
        """Reads every version's bytes. A long or binary body shows as its hash."""
        return self._shape(self.history(key))

    def shapes(self, prefix: str = "") -> dict[str, str]:
        histories = self.histories(prefix)
        return dict(zip(histories, in_parallel(self._shape, histories.values()), strict=True))

    def wait_shapes(self, expected: Mapping[str, str], timeout: float = PATIENCE) -> None:
        """Waits until the bucket holds exactly these keys and shapes."""
        __tracebackhide__ = True
        lengths = {key: shape.count(",") + 1 for key, shape in expected.items()}

        def arrived() -> bool:
            return {key: len(h) for key, h in self.histories().items()} == lengths and self.shapes() == expected

        def difference() -> str:
            held = self.shapes()
            wrong = [key for key in sorted({*held, *expected}) if held.get(key) != expected.get(key)]
            lines = [f"{key!r}: holds {held.get(key)!r}, expected {expected.get(key)!r}" for key in wrong[:20]]
            return "\n".join([f"{len(wrong)} keys differ", *lines])

        wait_until(arrived, f"the shapes in {self.name}", timeout, difference)
