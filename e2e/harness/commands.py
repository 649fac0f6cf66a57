"""Runs the `sluice` commands as a user would."""

import json
import subprocess
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from .cluster import Json
from .namespace import Namespace
from .process import run
from .proxy import Proxy
from .stores import Store, User


@dataclass(frozen=True)
class Commands:
    """`cli("status")` gives the finished process, and `cli.json("status")` what it prints with `-o json`."""

    binary: Path
    flags: tuple[str, ...] = ()
    env: dict[str, str] = field(default_factory=dict)

    def within(self, namespace: Namespace) -> "Commands":
        return Commands(self.binary, ("-n", namespace.name), {"KUBECONFIG": str(namespace.cluster.kubeconfig)})

    def direct(self, at: Store | Proxy, user: User = Store.root) -> "Commands":
        """With no cluster."""
        keys = user.variables()
        return Commands(self.binary, ("--endpoint", at.endpoint), keys)

    def __call__(self, *args: str | Path, **options: Any) -> subprocess.CompletedProcess[str]:
        return run(self.binary, *args, *self.flags, env=self.env, **options)

    def json(self, *args: str | Path, **options: Any) -> Json:
        return dict(json.loads(self(*args, "-o", "json", **options).stdout))

    def error(self, *args: str | Path, code: int = 1, **options: Any) -> str:
        """What a command that must fail says."""
        done = self(*args, check=False, **options)
        assert done.returncode == code, f"exited with {done.returncode}:\n{done.stdout}{done.stderr}"
        return done.stderr
