"""Sluice beside its peers: each does the same work on fresh stores, in turn, and every result is checked."""

import contextlib
import os
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from ..cluster import Cluster
from . import contenders as of
from .contenders import RCLONE_LARGE, RCLONE_SMALL, Contender, Course
from .data import KIB, MIB, Data, check_gone
from .distance import Distance
from .floor import floor
from .meter import Cost, Counting, CountingMinIO, CountingSeaweedFS, UncountedCeph, UncountedGarage, median

ROUNDS = int(os.environ.get("SLUICE_BENCH_ROUNDS", 3))
SMALL = Data(10_000, 4 * KIB)


@dataclass(frozen=True)
class Target:
    """`ours` must be at least `least` times as good as the best of `theirs`, in this figure of `Cost`."""

    ours: str
    theirs: tuple[str, ...]
    least: float | None = None
    figure: str = "seconds"
    # It is also reached if `ours` takes no more than so many times as long as the floor.
    near_floor: float | None = None


@dataclass(frozen=True)
class Race:
    title: str
    data: Data
    contenders: dict[str, Contender]
    targets: tuple[Target, ...]
    # None where nothing is copied.
    target_store: Callable[[], Counting] | None = CountingMinIO
    versioned: bool = True
    empties_source: bool = False
    delay: float = 0

    def _run(self, name: str, cluster: Cluster, binary: Path) -> Cost:
        stores: list[Counting] = [CountingMinIO("fastest" if name == "MinIO scanner" else "slowest")]
        stores += [self.target_store()] if self.target_store else []
        with contextlib.ExitStack() as stack:
            for store in stores:
                stack.callback(shutil.rmtree, store.folder)
                stack.callback(store.close)
                store.launch()
            for store in stores:
                store.wait_ready()
            buckets = [store.bucket("race", versioned=self.versioned) for store in stores]
            self.data.fill(buckets[0])
            ways = [stack.enter_context(Distance(store, self.delay)) if self.delay else store for store in stores]
            course = Course(cluster, binary, stores, [way.endpoint for way in ways], buckets[0], buckets[-1], self.data)
            cost = self.contenders[name](course)
            if self.target_store:
                self.data.check(course.target)
            if self.empties_source:
                check_gone(course.source)
        return cost

    def _row(self, name: str, cost: Cost) -> str:
        each = cost.requests.total() / self.data.versions
        figures = f"{cost.seconds:.1f} | {cost.client_cpu:.1f} | {cost.server_cpu:.1f} | {cost.peak_mib:.0f}"
        return f"| {name} | {figures} | {each:.2f} |"

    def measure(self, binary: Path) -> bool:
        print(f"\n{self.title}", flush=True)
        runs: dict[str, list[Cost]] = {name: [] for name in self.contenders}
        with Cluster() as cluster:
            cluster.install()
            for _ in range(ROUNDS):
                for name, costs in runs.items():
                    costs.append(self._run(name, cluster, binary))
                    print(" ", self._row(name, costs[-1]), dict(costs[-1].requests.most_common(5)), flush=True)
        medians = {name: median(costs) for name, costs in runs.items()}
        print(f"| Median of {ROUNDS} | Seconds | Client CPU | Server CPU | Peak MiB | Requests for each |")
        print(*(self._row(name, cost) for name, cost in medians.items()), sep="\n")
        return all([_judge(target, medians) for target in self.targets])


def _judge(target: Target, medians: dict[str, Cost]) -> bool:
    best = min(target.theirs, key=lambda name: getattr(medians[name], target.figure))
    ratio: float = getattr(medians[best], target.figure) / getattr(medians[target.ours], target.figure)
    reached = target.least is None or ratio >= target.least
    if target.near_floor:
        over_floor = medians[target.ours].seconds / medians["floor"].seconds
        print(f"{target.ours} over the floor, seconds: {over_floor:.2f} (or at most {target.near_floor:.2f})")
        reached |= over_floor <= target.near_floor
    verdict = f" (target {target.least:.2f}: {'reached' if reached else 'MISSED'})" if target.least else ""
    print(f"{best} over {target.ours}, {target.figure}: {ratio:.2f}{verdict}", flush=True)
    return reached


PEERS = {
    "rclone copy": of.peer(f"rclone copy {RCLONE_SMALL} old:{{bucket}} new:{{bucket}}"),
    "mc mirror": of.peer("mc --quiet mirror old/{bucket} new/{bucket}"),
    "s5cmd cp": of.s5cmd("cp s3://{bucket}/* {folder}/", "cp {folder}/ s3://{bucket}/"),
    "s3sync": of.s3sync(),
}
COPIERS = {"Sluice": of.sluice_move("Copy"), **PEERS}
WITH_FLOOR = COPIERS | {"floor": floor(copies=True, deletes=False)}
MOVERS = {
    "Sluice, Checksum": of.sluice_move("Drain", verify="Checksum"),
    "Sluice, ReadBack": of.sluice_move("Drain", verify="ReadBack"),
    "rclone move": of.peer(f"rclone move {RCLONE_SMALL} old:{{bucket}} new:{{bucket}}"),
    "floor": floor(copies=True, deletes=True),
}


def _copy_to(name: str, store: Callable[[], Counting], versioned: bool = True) -> Race:
    target = Target("Sluice", tuple(PEERS), 1.2, near_floor=1.1)
    return Race(f"Copy 10,000 objects of 4 KiB to {name}", SMALL, WITH_FLOOR, (target,), store, versioned)


RACES = {
    "copy": Race(
        "Copy 10,000 objects of 4 KiB",
        SMALL,
        WITH_FLOOR,
        (
            Target("Sluice", tuple(PEERS), 1.5),
            Target("Sluice", ("rclone copy",), 5, "client_cpu"),
            Target("Sluice", tuple(PEERS), 1, "client_cpu"),
        ),
    ),
    "drain": Race(
        "Move 10,000 objects of 4 KiB",
        SMALL,
        MOVERS,
        (Target("Sluice, Checksum", ("rclone move",), 1.25), Target("Sluice, ReadBack", ("rclone move",), 1.25)),
        empties_source=True,
    ),
    "versions": Race(
        "Copy 2,000 keys of 5 versions",
        Data(2000, 4 * KIB, 5),
        {"Sluice": COPIERS["Sluice"], "mc batch replicate": of.mc_batch, "s3sync": of.s3sync("--enable-versioning")},
        (Target("Sluice", ("mc batch replicate",)),),
    ),
    "large": Race(
        "Copy 8 objects of 128 MiB",
        Data(8, 128 * MIB),
        {
            "Sluice": COPIERS["Sluice"],
            "rclone copy": of.peer(f"rclone copy {RCLONE_LARGE} old:{{bucket}} new:{{bucket}}"),
        },
        (Target("Sluice", ("rclone copy",), 1),),
    ),
    "catch-up": Race("Catch up on 10,000 unchanged objects", SMALL, {"Sluice": of.sluice_catch_up}, ()),
    "expire": Race(
        "Expire 10,000 objects",
        SMALL,
        {
            "Sluice": of.sluice_expiry,
            "mc rm": of.peer("mc --quiet rm --recursive --force old/{bucket}"),
            "s5cmd rm": of.s5cmd("rm s3://{bucket}/*"),
            "MinIO scanner": of.minio_scanner,
            "floor": floor(copies=False, deletes=True),
        },
        (Target("Sluice", ("mc rm",), 1), Target("Sluice", ("MinIO scanner",), 3)),
        target_store=None,
        versioned=False,
        empties_source=True,
    ),
    "seaweedfs": _copy_to("SeaweedFS", CountingSeaweedFS),
    "ceph": _copy_to("Ceph", UncountedCeph),
    "garage": _copy_to("Garage", UncountedGarage, versioned=False),
    "distance": Race(
        "Copy 10,000 objects of 4 KiB, with 20 ms added to each request",
        SMALL,
        COPIERS,
        (Target("Sluice", tuple(PEERS)),),
        delay=0.02,
    ),
}
