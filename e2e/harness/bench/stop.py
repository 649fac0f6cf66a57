"""How long writers wait for Cutover with no gateway, beside what status had estimated."""

import os
import random
import time
from collections.abc import Callable
from pathlib import Path

from ..bucket import in_parallel
from ..cluster import Cluster
from ..namespace import Namespace
from ..operator import Operator
from .contenders import reach, watch
from .data import KIB, MIB, Data
from .meter import Counting, CountingMinIO, CountingSeaweedFS, metered

DATA = Data(int(os.environ.get("SLUICE_BENCH_VERSIONS", "50000")), 4 * KIB)
CHANGED = 100


def _stop(binary: Path, cluster: Cluster, target: Callable[[], Counting]) -> bool:
    with CountingMinIO() as old, target() as new, Operator(cluster, binary) as operator:
        ns, bucket = Namespace(cluster), old.bucket(versioned=True)
        DATA.fill(bucket)
        move = ns.move(ns.pool(old), ns.pool(new), [bucket], stage="Copy", catchUpInterval="1h")
        watch(move, lambda status: "estimatedStop" in status)
        estimate = move.status["estimatedStop"]
        in_parallel(lambda key: bucket.put(key, "new"), random.Random(0).sample(DATA.names, CHANGED))
        time.sleep(3)
        with metered([old, new]) as cost:
            move.patch(stage="Cutover")
            reach(move, "CutOver")
        peak = operator.peak_memory() / MIB
        ns.kubectl("delete", "pooldecommissions,storagepools", "--all")
    print(f"| {new.flavor} | {estimate} | {cost.seconds:.1f} | {cost.requests.total()} | {peak:.0f} |", flush=True)
    return cost.requests.total() < DATA.versions / 10


def measure(binary: Path) -> bool:
    print(f"\nStop for {DATA.versions} versions on MinIO, of which {CHANGED} keys have changed")
    print("| Target | Estimate | Seconds | Requests | Peak MiB |", flush=True)
    with Cluster() as cluster:
        cluster.install()
        return all([_stop(binary, cluster, target) for target in (CountingMinIO, CountingSeaweedFS)])
