"""One namespace of a cluster: applies resources, edits them as a user would, and waits on their status."""

import contextlib
import json
import shlex
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import yaml

from . import editor
from .bucket import Bucket
from .cluster import API_VERSION, ApiError, Cluster, Json
from .process import PATIENCE, scratch, wait_until
from .proxy import Proxy
from .stores import Store, User, unique

Blocker = TypeVar("Blocker")
REQUESTED_AT = "sluice.dev/requested-at"
# Timings for rules. Under PAST everything is due at once, and the operator scans again only when asked.
SOON = {"after": "1s"}
PAST = {"date": "2020-01-01"}


def condition_of(resource: Json, type_: str) -> Json:
    """A condition, or {} if the resource does not have it."""
    return next((c for c in resource.get("status", {}).get("conditions", []) if c["type"] == type_), {})


def rule(id: str = "rule", prefix: str = "", filter: Json | None = None, **actions: object) -> Json:
    """A lifecycle rule: `rule(prefix="tmp/", expiration={"after": "1s"})`."""
    return {"id": id, "filter": {"prefix": prefix, **(filter or {})}, **actions}


class Watched(Generic[Blocker]):
    """What has a spec, a status and blockers, in the form of a resource's."""

    kind: str
    name: str

    def get(self) -> Json:
        raise NotImplementedError

    def find(self) -> Json | None:
        return self.get()

    def patch(self, **spec: object) -> Json:
        raise NotImplementedError

    def blockers(self, phase: str | None = "Open", **spec: object) -> Sequence[Blocker]:
        raise NotImplementedError

    @property
    def spec(self) -> Json:
        return dict(self.get()["spec"])

    @property
    def status(self) -> Json:
        return dict(self.get().get("status", {}))

    def condition(self, type_: str = "Ready") -> Json:
        return condition_of(self.get(), type_)

    def wait(self, holds: Callable[[Json], object], what: str = "a change", timeout: float = PATIENCE) -> Json:
        """Returns the status once it is of the current generation and `holds(status)`. A missing field is false."""
        __tracebackhide__ = True

        def probe() -> Json | None:
            resource = self.find()
            if not resource:
                return None
            status, generation = resource.get("status", {}), resource["metadata"].get("generation")
            # A blocker has no observedGeneration.
            current = status.get("observedGeneration", generation) == generation
            with contextlib.suppress(KeyError, IndexError):
                return status if current and holds(status) else None
            return None

        def explain() -> str:
            return yaml.safe_dump({"status": (self.find() or {}).get("status")}, sort_keys=False)

        return wait_until(probe, f"{what} on {self.kind}/{self.name}", timeout, explain)

    def wait_condition(
        self, type_: str = "Ready", status: str = "True", reason: str | None = None, timeout: float = PATIENCE
    ) -> Json:
        """Returns the condition."""
        __tracebackhide__ = True
        wanted = {"status": status} | ({"reason": reason} if reason else {})

        def pick(found: Json) -> Json:
            return condition_of({"status": found}, type_)

        return pick(self.wait(lambda found: wanted.items() <= pick(found).items(), f"{type_} {wanted}", timeout))

    def wait_phase(self, phase: str, timeout: float = PATIENCE) -> Json:
        __tracebackhide__ = True
        return self.wait(lambda status: status["phase"] == phase, f"phase {phase}", timeout)

    def wait_blocker(self, timeout: float = PATIENCE, **spec: Any) -> Blocker:
        __tracebackhide__ = True
        return wait_until(lambda: self.blockers(**spec), f"a blocker {spec} of {self.kind}/{self.name}", timeout)[0]


@dataclass
class Resource(Watched["Resource"]):
    """A handle: every call reads the live resource."""

    namespace: "Namespace"
    kind: str
    name: str

    @property
    def path(self) -> str:
        return self.namespace.cluster.path(self.kind, self.namespace.name, self.name)

    @property
    def ref(self) -> Json:
        return {"name": self.name}

    def get(self) -> Json:
        return self.namespace.cluster.request("GET", self.path)

    def find(self) -> Json | None:
        try:
            return self.get()
        except ApiError as error:
            if error.status == 404:
                return None
            raise

    def merge(self, patch: Json) -> Json:
        path = f"{self.path}?fieldValidation=Strict"
        return self.namespace.cluster.request("PATCH", path, patch, "application/merge-patch+json")

    def patch(self, **spec: object) -> Json:
        return self.merge({"spec": spec})

    def edit(self, fields: Mapping[str, object], check: bool = True) -> subprocess.CompletedProcess[str]:
        """Runs the real `kubectl edit`, with an editor that sets dotted fields: `{"status.resolution": "Retry"}`."""
        script = scratch("editor") / "editor"
        command = shlex.join([sys.executable, "-P", editor.__file__, json.dumps(fields)])
        script.write_text(f'#!/bin/sh\nexec {command} "$1"\n')
        script.chmod(0o700)
        env = {"KUBE_EDITOR": str(script), "TMPDIR": str(script.parent)}
        return self.namespace.kubectl("edit", self.kind.lower(), self.name, env=env, check=check)

    def delete(self) -> None:
        self.namespace.cluster.request("DELETE", self.path)

    def request_scan(self) -> str:
        token = unique("scan")
        self.merge({"metadata": {"annotations": {REQUESTED_AT: token}}})
        return token

    def scan(self, timeout: float = PATIENCE) -> Json:
        """Asks a policy for a scan, or a set for a listing, and returns its status once that is over."""
        __tracebackhide__ = True
        return self.wait_scan(self.request_scan(), timeout)

    def wait_scan(self, token: str, timeout: float = PATIENCE) -> Json:
        __tracebackhide__ = True
        return self.wait(lambda status: status["lastHandledRequestedAt"] == token, "the requested scan", timeout)

    def blockers(self, phase: str | None = "Open", **spec: object) -> list["Resource"]:
        """This resource's blockers in a phase (None for any) whose spec has these fields."""
        return [
            Resource(self.namespace, "LifecycleBlocker", blocker["metadata"]["name"])
            for blocker in self.namespace.list("LifecycleBlocker")
            if {"kind": self.kind, "name": self.name}.items() <= blocker["spec"]["subjectRef"].items()
            and phase in (None, blocker.get("status", {}).get("phase"))
            and spec.items() <= blocker["spec"].items()
        ]

    def resolve(self, resolution: str, reason: str | None = None) -> subprocess.CompletedProcess[str]:
        """Answers a blocker through `kubectl edit`."""
        return self.edit({"status.resolution": resolution} | ({"status.resolutionReason": reason} if reason else {}))

    def events(self) -> list[Json]:
        subject = {"kind": self.kind, "name": self.name}
        return [event for event in self.namespace.list("Event") if subject.items() <= event["involvedObject"].items()]


class Namespace:
    def __init__(self, cluster: Cluster, name: str | None = None) -> None:
        self.cluster, self.name = cluster, name or unique("test")
        self.apply({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": self.name}})

    def apply(self, manifest: Json) -> Resource:
        """Applies on the server's side, refusing unknown fields. A refusal raises ApiError."""
        resource = Resource(self, manifest["kind"], manifest["metadata"]["name"])
        path = f"{resource.path}?fieldManager=e2e&force=true&fieldValidation=Strict"
        self.cluster.request("PATCH", path, manifest, "application/apply-patch+yaml")
        return resource

    def create(self, kind: str, name: str, /, **spec: object) -> Resource:
        return self.apply({"apiVersion": API_VERSION, "kind": kind, "metadata": {"name": name}, "spec": spec})

    def kubectl(self, *args: str, **options: Any) -> subprocess.CompletedProcess[str]:
        return self.cluster.tool("kubectl", "--namespace", self.name, *args, **options)

    def secret(self, name: str, data: User | Mapping[str, str]) -> Resource:
        if isinstance(data, User):
            data = data.variables()
        return self.apply({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name}, "stringData": data})

    def pool(self, at: Store | Proxy, name: str | None = None, user: User = Store.root, **spec: object) -> Resource:
        """A StoragePool, and its Secret under the same name. To save time, its probe writes only with `scratch={}`."""
        name = name or unique("pool")
        defaults = {"endpoint": at.endpoint, "credentials": {"secretRef": self.secret(name, user).ref}}
        return self.create("StoragePool", name, **(defaults | {"scratch": {"enabled": False}} | spec))

    def policy(self, pool: Resource, bucket: Bucket, *rules: Json, name: str | None = None, **spec: object) -> Resource:
        name = name or unique("policy")
        return self.create("LifecyclePolicy", name, poolRef=pool.ref, bucket=bucket.name, rules=rules, **spec)

    def policy_set(
        self, pool: Resource, selector: Json, *rules: Json, name: str | None = None, **template: object
    ) -> Resource:
        spec = {"poolRef": pool.ref, "selector": selector, "template": {"rules": rules, **template}}
        return self.create("LifecyclePolicySet", name or unique("set"), **spec)

    def move(
        self, source: Resource, target: Resource, buckets: Sequence[Bucket], /, name: str | None = None, **spec: object
    ) -> Resource:
        """A PoolDecommission. It waits 1 s for stragglers, unless `settleTime` is given."""
        defaults: Json = {"sourcePoolRef": source.ref, "targetPoolRef": target.ref, "settleTime": "1s"}
        if buckets:
            defaults["buckets"] = [{"name": bucket.name} for bucket in buckets]
        return self.create("PoolDecommission", name or unique("move"), **(defaults | spec))

    def describe(self) -> str:
        """Every Sluice resource here with its status, for a failed test's report."""
        found = {
            f"{kind}/{item['metadata']['name']}": {"spec": item["spec"], "status": item.get("status")}
            for kind in self.cluster.sluice_kinds()
            for item in self.list(kind)[:10]
        }
        return yaml.safe_dump(found, sort_keys=False, default_flow_style=None, width=160)

    def list(self, kind: str) -> list[Json]:
        return list(self.cluster.request("GET", self.cluster.path(kind, self.name))["items"])
