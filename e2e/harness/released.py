"""Loads the state that a released version left, as e2e/fixtures records it, into a cluster and stores.

A new API server assigns new uids, and the record's times are moved up to the present. So whatever the release derived
from either is derived again. The recipes for that are the stored format: each must give the value that was recorded,
and the binary under test has to agree with what it gives now.
"""

import hashlib
import json
import re
from collections.abc import Iterator, Mapping
from datetime import UTC, datetime, timedelta
from typing import Any
from urllib.parse import urlencode

import yaml

from . import E2E
from .bucket import Bucket
from .cluster import API_VERSION, SYSTEM_NAMESPACE, Json
from .filers import signature
from .moving import STAMP, set_bucket_tags
from .namespace import Namespace, Resource
from .proxy import Proxy
from .stores import MinIO, SeaweedFS, Store, s3_client

# The kinds whose uids others refer to.
OWNERS = ("StoragePool", "LifecyclePolicy", "PoolRebalance", "PoolDecommission")
API_VERSIONS = {"ConfigMap": "v1", "Lease": "coordination.k8s.io/v1"}
MINIO_DEFAULT_TYPE = "binary/octet-stream"
TO_THE_SECOND = re.compile(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d")


def _sha256(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def _hash_of_list(*items: object) -> str:
    return _sha256(json.dumps(items, separators=(",", ":")))


def _resource_name(text: str) -> str:
    return f"{re.sub('[^a-z0-9]', '-', text.lower())[:46].strip('-')}-{_sha256(text)[:16]}"


def _versions(policies: list[Json]) -> list[Json]:
    return [{field: policy[field] for field in ("name", "uid", "generation")} for policy in policies]


def _fence(state: Json, move: Json, policies: list[Json]) -> str:
    """For buckets that have no lifecycle configuration of their own."""
    pools = [_named(state, "StoragePool", move["spec"][side]["name"]) for side in ("sourcePoolRef", "targetPoolRef")]
    return _hash_of_list(_versions(policies), [pool["metadata"]["uid"] for pool in pools], [None, None])[:16]


def _blocker_name(state: Json, spec: Json) -> str:
    subject, policies, salt = spec["subjectRef"], _versions(spec.get("policies", [])), ""
    if spec["reason"] == "PolicyChanged":
        move = _named(state, subject["kind"], subject["name"])
        salt = f"{_fence(state, move, move['status']['policies'])}>{_fence(state, move, policies)}"
    fields = (spec.get(name) for name in ("bucket", "stream", "reason", "key", "uploadId", "filer", "delay"))
    return f"{subject['name']}-{_hash_of_list(subject['uid'], *fields, policies, salt)[:8]}"


def _fingerprint(copy: Json) -> str:
    _, _, _, written, source_id = copy["metadata"][STAMP].split(";")
    time = str(int(datetime.fromisoformat(written).timestamp())) if source_id == "null" else ""
    fields = (text.encode() for text in (copy["key"], source_id, time, hashlib.md5(copy["body"].encode()).hexdigest()))
    digest = hashlib.sha256(b"".join(len(field).to_bytes(8, "big") + field for field in fields))
    return _sha256(copy["key"])[:12] + digest.hexdigest()[:20]


def _named(state: Json, kind: str, name: str) -> Json:
    resources: list[Json] = state["resources"]
    return next(item for item in resources if (item["kind"], item["metadata"]["name"]) == (kind, name))


def _derived(state: Json) -> Iterator[str]:
    """Every name and hash that follows from the uids, the namespace and the times."""
    for item in state["resources"]:
        kind, metadata = item["kind"], item["metadata"]
        if kind == "PoolDecommission":
            for bucket in item["status"]["buckets"]:
                yield _fence(state, item, bucket.get("policies", []))
                if "claim" in bucket:
                    yield _sha256(f"{metadata['uid']}/{bucket['name']}")[:16]
        elif kind == "LifecycleBlocker":
            yield _blocker_name(state, item["spec"])
        elif kind == "ConfigMap" and "blocker.json" in item["data"]:
            spec = json.loads(item["data"]["blocker.json"])["spec"]
            yield _resource_name(f"sluice-quarantine/{_blocker_name(state, spec)}/{spec['subjectRef']['uid']}")
        elif kind == "ConfigMap":
            yield _resource_name("sluice-cursors/{name}/{uid}".format_map(metadata["ownerReferences"][0]))
        elif kind == "Lease":
            yield _resource_name(f"sluice/{metadata['annotations']['sluice.dev/bucket']}")
    for bucket in state["buckets"]:
        yield from (_fingerprint(entry) for entry in bucket["entries"] if STAMP in entry.get("metadata", {}))


def _replaced(value: Json, substitutes: Mapping[str, str]) -> Json:
    # The longest first, since a name can hold another name or a uid.
    pattern = "|".join(map(re.escape, sorted(substitutes, key=len, reverse=True)))
    return dict(json.loads(re.sub(pattern, lambda found: substitutes[found[0]], json.dumps(value))))


def _create_owner(ns: Namespace, item: Json) -> str:
    """Returns its uid. Only edits raise a generation, so `suspend` is switched until that is as recorded."""
    metadata = {name: value for name, value in item["metadata"].items() if name not in ("uid", "generation")}
    edits = [{"suspend": bool(left % 2)} for left in reversed(range(item["metadata"]["generation"]))]
    spec = item["spec"] | (edits[0] if edits[1:] else {})
    manifest = {"apiVersion": API_VERSION, "kind": item["kind"], "metadata": metadata, "spec": spec}
    created = ns.cluster.request("POST", ns.cluster.path(item["kind"], ns.name), manifest)
    for edit in edits[1:]:
        created = Resource(ns, item["kind"], metadata["name"]).patch(**edit)
    assert created["metadata"]["generation"] == item["metadata"]["generation"]
    return str(created["metadata"]["uid"])


def _store_resource(ns: Namespace, item: Json) -> None:
    cluster, kind = ns.cluster, item["kind"]
    if kind in OWNERS:
        path = cluster.path(kind, ns.name, item["metadata"]["name"]) + "/status"
        cluster.request("PATCH", path, {"status": item["status"]}, "application/merge-patch+json")
    else:
        path = cluster.path(kind, SYSTEM_NAMESPACE if kind == "Lease" else ns.name)
        cluster.request("POST", path, {"apiVersion": API_VERSIONS.get(kind, API_VERSION), **item})


def _fill(store: Store, buckets: list[Json]) -> None:
    """MinIO takes each entry's recorded id and time. SeaweedFS gives its own, to which no record refers."""
    client, entry = s3_client(store.endpoint, store.root), dict[str, Any]()

    def keep_identity(request: Any, **_: Any) -> None:
        request.headers["x-minio-source-mtime"] = entry["time"]
        if "body" not in entry:
            request.headers["x-minio-source-deletemarker"] = "true"
        if entry["id"] != "null":
            request.url += f"?versionId={entry['id']}"

    if isinstance(store, MinIO):
        client.meta.events.register("before-sign.s3", keep_identity)
    for recorded in buckets:
        bucket = store.bucket(recorded["name"], versioned=recorded["versioned"], lock=recorded["lock"])
        if recorded["tags"]:
            set_bucket_tags(bucket, recorded["tags"])
        for entry in recorded["entries"]:
            name = {"Bucket": bucket.name, "Key": entry["key"]}
            if "body" not in entry:
                client.delete_object(**name)
                continue
            options = {
                "ContentType": entry.get("contentType", MINIO_DEFAULT_TYPE),
                "Metadata": entry.get("metadata", {}),
            }
            tags = {"Tagging": urlencode(entry["tags"])} if "tags" in entry else {}
            client.put_object(**name, Body=entry["body"], **options, **tags)
            if entry.get("legalHold"):
                store.s3.put_object_legal_hold(**name, VersionId=entry["id"], LegalHold={"Status": "ON"})


class Released:
    """Make it while no operator runs. `pools` has a proxy for each recorded StoragePool, by name."""

    def __init__(self, version: str, ns: Namespace, pools: Mapping[str, Proxy]) -> None:
        self.ns, self.pools = ns, pools
        folder = E2E / "fixtures" / version
        recorded = yaml.safe_load((folder / "cluster.yaml").read_text())
        recorded["buckets"] = yaml.safe_load((folder / "stores.yaml").read_text())
        text = json.dumps(recorded)
        unknown = [value for value in _derived(recorded) if value not in text]
        assert not unknown, f"the recipes give values that {version} did not store: {unknown}"

        age = timedelta(seconds=int((datetime.now(UTC) - datetime.fromisoformat(recorded["stopped"])).total_seconds()))
        substitutes = {time: (datetime.fromisoformat(time) + age).isoformat() for time in TO_THE_SECOND.findall(text)}
        (filer,) = (proxy.store.filer for proxy in pools.values() if isinstance(proxy.store, SeaweedFS))
        substitutes[recorded["filer"]] = filer
        substitutes[str(recorded["filerSignature"])] = str(signature(filer))
        substitutes[recorded["namespace"] + "/"] = ns.name + "/"
        for item in recorded["resources"]:
            if item["kind"] == "StoragePool":
                substitutes[item["spec"]["endpoint"]] = pools[item["metadata"]["name"]].endpoint
                ns.secret(item["spec"]["credentials"]["secretRef"]["name"], Store.root)
            if item["kind"] in OWNERS:
                substitutes[item["metadata"]["uid"]] = _create_owner(ns, _replaced(item, substitutes))
        substitutes |= zip(_derived(recorded), _derived(_replaced(recorded, substitutes)), strict=True)

        self._state = _replaced(recorded, substitutes)
        for name, proxy in pools.items():
            _fill(proxy.store, [bucket for bucket in self._state["buckets"] if bucket["pool"] == name])
        for item in self._state["resources"]:
            _store_resource(ns, item)

    def stored(self, kind: str) -> dict[str, Json]:
        """The resources of a kind as they were loaded, by name."""
        return {item["metadata"]["name"]: item for item in self._state["resources"] if item["kind"] == kind}

    def bucket(self, pool: str, name: str) -> Bucket:
        return Bucket(self.pools[pool].store, name)
