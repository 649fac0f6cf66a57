"""The gateway: what it costs beside nginx as a plain proxy, and how long a switch holds writes."""

import contextlib
import os
import re
import statistics
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from ..bucket import Bucket
from ..cluster import Cluster
from ..gateway import Switch
from ..namespace import Namespace
from ..nginx import Nginx
from ..operator import Operator
from ..process import peak_memory, run, scratch
from ..register import Load
from ..stores import MinIO, Store
from .data import KIB, MIB, Data
from .meter import cpu_seconds
from .races import ROUNDS

MOST_RATIO = 1.2
MOST_MIB = 64
VERSIONS = [int(count) for count in os.environ.get("SLUICE_BENCH_VERSIONS", "10000,200000").split(",")]
WRITES_A_SECOND = int(os.environ.get("SLUICE_BENCH_WRITES", 200))
PATIENCE = 3600
# Both stores, the clients and Sluice share the cores, so the stores spend as little as they can on themselves.
SPARING = {"MINIO_SCANNER_SPEED": "slowest", "GOGC": "300"}
READS_FOR_A_WRITE = 0.25
# A larger bucket takes longer to switch. Over the same few keys, that would also make each history longer to follow.
VERSIONS_FOR_A_LIVE_KEY, FEWEST_LIVE_KEYS = 10, 5000
# Each switch has its check, which takes minutes under this load.
MOST_ROLLED_BACK = 10_000
REPORT = """
done = function(summary, latency)
  io.write(string.format("RESULT %d %d %d\\n", summary.requests, latency:percentile(50), summary.errors.status))
end
"""


@contextlib.contextmanager
def _switch(binary: Path) -> Iterator[Switch]:
    with Cluster() as cluster, MinIO(**SPARING) as old, MinIO(**SPARING) as new:
        cluster.install()
        with Operator(cluster, binary), contextlib.closing(Switch(Namespace(cluster), binary, old, new)) as switch:
            yield switch


def _wrk(at: Store, bucket: Bucket, method: str, size: int, connections: int, seconds: int) -> tuple[float, float]:
    """The median latency and this server's CPU for each request, in microseconds."""
    script = scratch("wrk") / "script.lua"
    script.write_text(REPORT + (f'wrk.method = "PUT"\nwrk.body = string.rep("x", {size})' if method == "PUT" else ""))
    url, before = at.presign(f"{method.lower()}_object", bucket.name, str(size)), cpu_seconds(at.pid)
    output = run("wrk", "-t1", f"-c{connections}", f"-d{seconds}s", "--timeout=30s", f"--script={script}", url).stdout
    requests, latency, errors = map(int, re.findall(r"RESULT (\d+) (\d+) (\d+)", output)[0])
    assert requests and not errors, output
    return latency, (cpu_seconds(at.pid) - before) * 1e6 / requests


def cost(binary: Path) -> bool:
    print("\nThe gateway beside nginx, one request at a time", flush=True)
    ratios = []
    with _switch(binary) as switch, Nginx(switch.source) as nginx:
        gateway, bucket = switch.gateway(), switch.source.bucket()
        switch.move(bucket, stage="Copy").wait_phase("InSync")
        # The replica goes on tracking, and no copy competes for the cores.
        switch.ns.kubectl("delete", "pooldecommissions", "--all")
        print("| Work | Direct, µs | Added by nginx | by the gateway | CPU of nginx, µs | of the gateway |")
        for size, method in [(size, method) for size in (4 * KIB, 128 * MIB) for method in ("PUT", "GET")]:
            runs: dict[Store, list[tuple[float, float]]] = defaultdict(list)
            for _ in range(3 * ROUNDS if size < MIB else ROUNDS):
                for at in (switch.source, nginx, gateway):
                    runs[at].append(_wrk(at, bucket, method, size, 1, 1 if size < MIB else 3))
            (direct, _), *proxied = (
                [statistics.median(each) for each in zip(*it, strict=True)] for it in runs.values()
            )
            added, cpu = [latency - direct for latency, _ in proxied], [spent for _, spent in proxied]
            print(
                f"| {method} {size} |",
                " | ".join(f"{figure:.0f}" for figure in (direct, *added, *cpu)),
                "|",
                flush=True,
            )
            ratios += [added[1] <= MOST_RATIO * max(added[0], 0), cpu[1] <= MOST_RATIO * cpu[0]]
        peaks = []
        for size, method in [(size, method) for size in (4 * KIB, MIB) for method in ("PUT", "GET")]:
            # A new process, since the writes that wrk leaves behind would count beside the next 500.
            gateway.restart()
            _wrk(gateway, bucket, method, size, 500, 5)
            peaks.append(peak_memory(gateway.pid) / MIB)
            print(f"Peak with 500 connections that {method} {size}: {peaks[-1]:.0f} MiB", flush=True)
        return all(ratios) and max(peaks) <= MOST_MIB


def _hold(binary: Path, versions: int) -> bool:
    with _switch(binary) as switch:
        bucket, gateways = switch.source.bucket(versioned=True), [switch.gateway(), switch.gateway()]
        Data(versions, 4 * KIB).fill(bucket)
        move = switch.move(bucket, stage="Copy")
        move.wait_phase("InSync", PATIENCE)
        sizes = [100, 4 * KIB, 4 * KIB, 64 * KIB]
        keys = max(FEWEST_LIVE_KEYS, versions // VERSIONS_FOR_A_LIVE_KEY)
        with Load(gateways, bucket.name, keys, 8, WRITES_A_SECOND, sizes, READS_FOR_A_WRITE) as load:
            began = time.monotonic()
            time.sleep(5)
            move.patch(stage="Cutover")
            status, there = move.wait_phase("CutOver", PATIENCE)["switch"], time.monotonic() - began
            if versions <= MOST_ROLLED_BACK:
                move.patch(rollBack=[bucket.name])
                status = move.wait_phase("RolledBack", PATIENCE)["switch"]
            seconds = time.monotonic() - began
        found = load.check()
    print(
        f"{versions} versions: {load.writes / seconds:.0f} writes a second, first switch after {there:.0f} s,",
        f"{status['switches']} in {seconds:.0f} s, longest hold {status['longestHoldMilliseconds']} ms, slowest write",
        f"{load.slowest_write * 1000:.0f} ms, {status.get('givenUp', 0)} given up, {len(load.errors)} errors to retry",
        f"{set(load.errors)}, {len(found)} violations {found[:3]}",
        flush=True,
    )
    return not found and status["longestHoldMilliseconds"] < 1000


def hold(binary: Path) -> bool:
    print("\nSwitch and roll back under load, through two replicas", flush=True)
    return all([_hold(binary, versions) for versions in VERSIONS])
