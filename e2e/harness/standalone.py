"""`sluice move` and `sluice expire`, which need no cluster."""

import json
import os
import re
from pathlib import Path
from typing import Any

from .cluster import Json
from .commands import Commands
from .namespace import Watched
from .operator import audit_lines
from .process import Server, run
from .proxy import Proxy
from .stores import Store, unique

NO_CLUSTER = {"KUBECONFIG": os.devnull}
KEYS = NO_CLUSTER | Store.root.variables("SLUICE_FROM") | Store.root.variables("SLUICE_TO") | Store.root.variables()


def between(source: Store | Proxy, target: Store | Proxy) -> list[str]:
    return ["--from", source.endpoint, "--to", target.endpoint]


class Standalone(Server):
    """A state folder, and the process that runs with it."""

    def __init__(self, binary: Path) -> None:
        super().__init__("standalone")
        self.binary, self.state_dir, self.stdout_path = binary, self.folder / "state", self.folder / "out"
        self.env = KEYS | {"SLUICE_STATE_DIR": str(self.state_dir)}
        # Runs a command to its end, with the same folder.
        self.cli = Commands(binary, env=self.env)

    def begin(self, *args: str | Path) -> None:
        self.command = [self.binary, *args, "-o", "json"]
        self.launch()

    def launch(self) -> None:
        if self.stdout_path.exists():
            # The check for secrets reads it too.
            self.stdout_path.rename(self.folder / unique("earlier"))
        super().launch()

    def is_ready(self) -> bool:
        return True

    def latest(self) -> Json:
        """What it has last printed with `--watch`, or {}."""
        *lines, _ = self.stdout_path.read_bytes().split(b"\n")
        return dict(json.loads(lines[-1])) if lines else {}

    def audit(self, **wanted: object) -> list[Json]:
        return audit_lines(self.state_dir / "audit.jsonl", wanted)

    def all_text(self) -> str:
        """What it has printed and stored."""
        return "".join(file.read_text(errors="replace") for file in self.folder.rglob("*") if file.is_file())


def _flags(spec: Json) -> list[str]:
    """Those that stand for a PoolDecommission's fields. A field with no flag is a usage error."""
    flags = []
    for name, value in spec.items():
        if name == "buckets":
            flags += [f"--bucket={bucket['name']}={bucket['targetName']}" for bucket in value]
        elif name == "acceptFindings":
            flags += [f"--accept={finding['name']}={finding['bucket']}" for finding in value]
        elif name == "report":
            flags.append(f"--report={value['bucket']}/{value['prefix']}")
        else:
            flags.append(re.sub(r"(?<=[a-z])(?=[A-Z])", "-", f"--{name}={value}").lower())
    return flags


class LocalMove(Watched["LocalBlocker"]):
    """`sluice move --watch`, to a test a PoolDecommission. An edit stops it, and starts it with other flags."""

    kind, name = "Move", "move"

    def __init__(self, process: Standalone, stores: list[str], spec: Json) -> None:
        self.process, self._stores, self._spec = process, stores, dict[str, Any]()
        self.patch(**spec)

    def patch(self, **spec: object) -> Json:
        if self._spec | spec != self._spec:
            self._spec |= spec
            if self.process.is_running:
                self.process.stop()
            self.process.begin("move", "--watch", "--no-probe", *self._stores, *_flags(self._spec))
        return self._spec

    def get(self) -> Json:
        report = self.process.latest()
        if report.get("reason", "Starting") == "Starting":
            return {"metadata": {}, "spec": self._spec}
        truths = {"Ready": report["state"] == "Ready", "Stalled": report["state"] == "Stalled"}
        truths |= {"Copied": report["copied"], "Drained": report["drained"]}
        why = {"reason": report["reason"], "message": report["message"]}
        conditions = [{"type": type_, "status": str(truth), **why} for type_, truth in truths.items()]
        report.pop("observedGeneration", None)
        return {"metadata": {}, "spec": self._spec, "status": report | {"conditions": conditions}}

    def blockers(self, phase: str | None = "Open", **spec: object) -> list["LocalBlocker"]:
        return [
            LocalBlocker(self.process, blocker["metadata"]["name"])
            for blocker in _stored_blockers(self.process)
            if phase in (None, blocker["status"]["phase"]) and spec.items() <= blocker["spec"].items()
        ]


def _stored_blockers(process: Standalone) -> list[Json]:
    return [one for file in process.state_dir.glob("tasks/*/blockers.json") for one in json.loads(file.read_bytes())]


class LocalBlocker(Watched[None]):
    kind = "LifecycleBlocker"

    def __init__(self, process: Standalone, name: str) -> None:
        self.process, self.name = process, name

    def get(self) -> Json:
        return next(one for one in _stored_blockers(self.process) if one["metadata"]["name"] == self.name)

    def resolve(self, resolution: str, reason: str | None = None) -> None:
        why = ["--message", reason] if reason else []
        run(self.process.binary, "blockers", resolution.lower(), self.name, *why, env=self.process.env)
