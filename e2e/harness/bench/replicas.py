"""How much sooner three replicas move twelve buckets than one, when requests are slow and each replica is capped."""

import contextlib
import time
from pathlib import Path

from ..bucket import Bucket
from ..cluster import Cluster
from ..namespace import Namespace
from ..operator import Operator
from .contenders import reach
from .data import KIB, Data
from .distance import Distance
from .meter import CountingMinIO

BUCKETS = 12
# More replicas do not shorten the round trips that start and end a bucket.
DATA = Data(2500, 4 * KIB)
# Three replicas then copy at most 240 objects a second, which leaves two cores half idle.
DELAY = 0.4
TARGET = 2.5


def _copy(binary: Path, replicas: int) -> float:
    with Cluster() as cluster, CountingMinIO() as old, CountingMinIO() as new, contextlib.ExitStack() as stack:
        cluster.install()
        buckets, ns = [old.bucket(versioned=True) for _ in range(BUCKETS)], Namespace(cluster)
        for bucket in buckets:
            DATA.fill(bucket)
        for _ in range(replicas):
            stack.enter_context(Operator(cluster, binary))
        ways, limits = (
            [stack.enter_context(Distance(store, DELAY)) for store in (old, new)],
            {"concurrency": 32 * replicas},
        )
        pools = [
            ns.pool(store, endpoint=way.endpoint, limits=limits) for store, way in zip((old, new), ways, strict=True)
        ]
        for pool in pools:
            pool.wait_condition("Ready")
        start = time.monotonic()
        reach(ns.move(pools[0], pools[1], buckets, stage="Copy"), "InSync")
        seconds = time.monotonic() - start
        for bucket in buckets:
            DATA.check(Bucket(new, bucket.name))
    print(f"{replicas} replicas: {BUCKETS} buckets of {DATA.versions} objects in {seconds:.1f} s", flush=True)
    return seconds


def measure(binary: Path) -> bool:
    ratio = _copy(binary, 1) / _copy(binary, 3)
    print(f"Three over one: {ratio:.2f} (target {TARGET})")
    return ratio >= TARGET
