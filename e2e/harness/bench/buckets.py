"""A move of very many small buckets: its memory, and how the API server's writes grow with their number."""

import os
import time
from pathlib import Path

from ..bucket import Bucket, in_parallel
from ..cluster import Cluster
from ..namespace import Namespace
from ..operator import Operator
from ..stores import MinIO
from .contenders import reach
from .data import MIB

COUNTS = [int(count) for count in os.environ.get("SLUICE_BENCH_BUCKETS", "200,2000").split(",")]
MOST_MIB = 256
# The writes for each bucket may differ by this much between the smallest and the largest move.
MOST_GROWTH = 1.5


def _move(binary: Path, count: int) -> tuple[float, float]:
    """The operator's peak in MiB, and the writes for each bucket."""
    with Cluster() as cluster, MinIO() as old, MinIO() as new:
        cluster.install()
        ns = Namespace(cluster)
        buckets = in_parallel(lambda _: old.bucket(versioned=True), range(count))
        in_parallel(lambda bucket: bucket.write("key", "v1,v2"), buckets)
        with Operator(cluster, binary) as operator:
            pools = ns.pool(old), ns.pool(new)
            before, began = cluster.writes(), time.monotonic()
            reach(ns.move(*pools, buckets, stage="Drain", settleTime="0s"), "Complete")
            seconds, peak, writes = time.monotonic() - began, operator.peak_memory() / MIB, cluster.writes() - before
        shapes = in_parallel(lambda bucket: (bucket.shapes(), Bucket(new, bucket.name).shapes()), buckets)
        assert shapes == [({}, {"key": "v1,v2"})] * count
    print(f"{count} buckets: {seconds:.0f} s, {peak:.0f} MiB, {writes.total()} writes: {dict(writes)}", flush=True)
    return peak, writes.total() / count


def measure(binary: Path) -> bool:
    print("\nMove many buckets of two versions each", flush=True)
    peaks, writes = zip(*(_move(binary, count) for count in COUNTS), strict=True)
    return bool(max(peaks) <= MOST_MIB and writes[-1] <= MOST_GROWTH * writes[0])
