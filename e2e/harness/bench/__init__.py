"""`e2e/run bench`: measurements on real servers, with a release build unless SLUICE_BIN names a binary."""

import sys
from collections.abc import Callable
from pathlib import Path

from .. import ROOT, build
from ..process import running
from . import (
    buckets,
    change_log,
    gateway,
    memory,
    policies,
    policy_set,
    replicas,
    resume,
    small_buckets,
    stop,
    takeover,
)
from .races import RACES


def in_process(test: str) -> bool:
    command = ["cargo", "test", "--locked", "--release", test, "--", "--ignored", "--nocapture"]
    with running(command, cwd=ROOT) as cargo:
        return cargo.wait() == 0


# Each prints its figures, and returns whether they reach its target.
BENCHMARKS: dict[str, Callable[[Path], bool]] = {
    **{name: race.measure for name, race in RACES.items()},
    "memory": memory.measure,
    "synthetic": lambda _: in_process("ten_million"),
    "replicas": replicas.MANY_BUCKETS.measure,
    "ranges": replicas.ONE_BUCKET.measure,
    "listing": lambda _: in_process("listings_of_10_million"),
    "resume": resume.measure,
    "small-buckets": small_buckets.measure,
    "takeover": takeover.measure,
    "policies": policies.measure,
    "policy-set": policy_set.measure,
    "buckets": buckets.measure,
    "stop": stop.measure,
    "gateway": gateway.cost,
    "switch": gateway.hold,
    "synthetic-switch": lambda _: in_process("the_hold_does_not_grow"),
    "change-log": change_log.measure,
}


def bench(names: list[str]) -> int:
    if unknown := set(names) - set(BENCHMARKS):
        sys.exit(f"e2e/run: no benchmark named {', '.join(sorted(unknown))}; there are {', '.join(BENCHMARKS)}")
    binary = build.binary(release=True)
    reached = [BENCHMARKS[name](binary) for name in names or BENCHMARKS]
    return 0 if all(reached) else 1
