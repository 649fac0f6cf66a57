"""How much sooner four replicas copy one bucket than one does, when requests are slow and each replica is capped."""

import contextlib
import time
from pathlib import Path

from ..bucket import Bucket
from ..cluster import Cluster
from ..namespace import Namespace
from ..operator import Operator
from .contenders import reach
from .data import KIB, MIB, Data
from .distance import Distance
from .meter import CountingMinIO

DATA = Data(48_000, 4 * KIB)
# Four replicas then copy at most 640 objects a second, which leaves two cores half idle.
DELAY, EACH = 0.1, 16
TARGET = 3.2


def _copy(binary: Path, replicas: int) -> float:
    with Cluster() as cluster, CountingMinIO() as old, CountingMinIO() as new, contextlib.ExitStack() as stack:
        cluster.install()
        bucket, ns = old.bucket(versioned=True), Namespace(cluster)
        DATA.fill(bucket)
        operators = [stack.enter_context(Operator(cluster, binary)) for _ in range(replicas)]
        ways = [stack.enter_context(Distance(store, DELAY)) for store in (old, new)]
        limits = {"concurrency": EACH * replicas}
        pools = [
            ns.pool(store, endpoint=way.endpoint, limits=limits) for store, way in zip((old, new), ways, strict=True)
        ]
        for pool in pools:
            pool.wait_condition("Ready")
        start = time.monotonic()
        reach(ns.move(pools[0], pools[1], [bucket], stage="Copy"), "InSync")
        seconds, peak = time.monotonic() - start, max(operator.peak_memory() for operator in operators) / MIB
        DATA.check(Bucket(new, bucket.name))
    print(
        f"{replicas} replicas: {DATA.versions} objects in {seconds:.1f} s, with at most {peak:.0f} MiB each", flush=True
    )
    return seconds


def measure(binary: Path) -> bool:
    four = _copy(binary, 4)
    ratio = _copy(binary, 1) / four
    print(f"Four over one: {ratio:.2f} (target {TARGET})")
    return ratio >= TARGET
