"""`e2e/run bench`: measurements on real servers, with a release build unless SLUICE_BIN names a binary."""

import sys
from collections.abc import Callable
from pathlib import Path

from .. import ROOT, build
from ..process import running
from . import buckets, change_log, gateway, memory, policies, replicas, takeover
from .races import RACES


def synthetic(_: Path) -> bool:
    command = ["cargo", "test", "--locked", "--release", "ten_million", "--", "--ignored", "--nocapture"]
    with running(command, cwd=ROOT) as cargo:
        return cargo.wait() == 0


# Each prints its figures, and returns whether they reach its target.
BENCHMARKS: dict[str, Callable[[Path], bool]] = {
    **{name: race.measure for name, race in RACES.items()},
    "memory": memory.measure,
    "synthetic": synthetic,
    "replicas": replicas.measure,
    "takeover": takeover.measure,
    "policies": policies.measure,
    "buckets": buckets.measure,
    "gateway": gateway.cost,
    "switch": gateway.hold,
    "change-log": change_log.measure,
}


def bench(names: list[str]) -> int:
    if unknown := set(names) - set(BENCHMARKS):
        sys.exit(f"e2e/run: no benchmark named {', '.join(sorted(unknown))}; there are {', '.join(BENCHMARKS)}")
    binary = build.binary(release=True)
    reached = [BENCHMARKS[name](binary) for name in names or BENCHMARKS]
    return 0 if all(reached) else 1
