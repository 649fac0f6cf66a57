"""Sluice and its peers, each doing one piece of work on a course that is laid out afresh for it."""

import contextlib
import json
import os
import shutil
import subprocess
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from .. import CACHE
from ..bucket import Bucket
from ..cluster import Cluster, Json
from ..namespace import Namespace, Resource, rule
from ..operator import Operator
from ..process import peak_memory, running, scratch
from ..stores import Store
from .data import MIB, Data
from .meter import Cost, Counting, cpu_seconds, metered

PATIENCE = 3600
POLL = 0.1
RCLONE_SMALL = "-M --transfers 32 --checkers 32 --s3-no-head --s3-no-check-bucket --fast-list --use-server-modtime"
RCLONE_LARGE = f"{RCLONE_SMALL} --transfers 8 --s3-upload-cutoff 1G --multi-thread-streams 0"
S3SYNC = "1.62.4"
S3SYNC_SMALL = "--worker-size 32 --disable-payload-signing --disable-tagging --show-no-progress"


@dataclass
class Course:
    cluster: Cluster
    binary: Path
    stores: list[Counting]
    # As a client reaches the source and the target.
    endpoints: list[str]
    source: Bucket
    target: Bucket
    data: Data


Contender = Callable[[Course], Cost]


def poll(done: Callable[[], object]) -> None:
    deadline = time.monotonic() + PATIENCE
    while not done():
        assert time.monotonic() < deadline, "the run did not end"
        time.sleep(POLL)


def watch(resource: Resource, done: Callable[[Json], object]) -> None:
    """Polling the API server would take CPU from Sluice's runs alone."""
    ns = resource.namespace
    query = f"watch=true&timeoutSeconds={PATIENCE}&fieldSelector=metadata.name={resource.name}"
    with ns.cluster.stream(f"{ns.cluster.path(resource.kind, ns.name)}?{query}") as lines:
        reached = any(done(json.loads(line)["object"].get("status", {})) for line in lines)
    assert reached, f"the run did not end\n{resource.status}"


def reach(move: Resource, phase: str) -> None:
    def there(status: Json) -> bool:
        assert status.get("phase") != "Blocked", json.dumps(status, indent=1)
        return status.get("phase") == phase

    watch(move, there)


@contextlib.contextmanager
def _operating(course: Course) -> Iterator[tuple[Operator, Namespace, list[Resource]]]:
    ns = Namespace(course.cluster)
    with Operator(course.cluster, course.binary) as operator:
        pools = [ns.pool(store, endpoint=at) for store, at in zip(course.stores, course.endpoints, strict=True)]
        for pool in pools:
            pool.wait_condition("Ready")
        yield operator, ns, pools
        ns.kubectl("delete", "pooldecommissions,lifecyclepolicies,storagepools", "--all")
        operator.stop()


@contextlib.contextmanager
def _metered_operator(course: Course, operator: Operator) -> Iterator[Cost]:
    with metered(course.stores) as cost:
        before = cpu_seconds(operator.pid)
        yield cost
        cost.client_cpu, cost.peak_mib = cpu_seconds(operator.pid) - before, operator.peak_memory() / MIB


def sluice_move(stage: str, **spec: object) -> Contender:
    """Timed from the resource's creation until its status shows the stage's end, so every earlier stage counts."""

    def run(course: Course) -> Cost:
        with _operating(course) as (operator, ns, (old, new)), _metered_operator(course, operator) as cost:
            move = ns.move(old, new, [course.source], None, stage=stage, settleTime="0s", **spec)
            reach(move, "InSync" if stage == "Copy" else "Complete")
        return cost

    return run


def sluice_catch_up(course: Course) -> Cost:
    """One pass over a bucket that is in sync, from the edit that asks for it."""
    with _operating(course) as (operator, ns, (old, new)):
        move = ns.move(old, new, [course.source], stage="Copy", catchUpInterval="1h")
        watch(move, lambda status: "estimatedStop" in status)
        first = move.status["buckets"][0]["lastPass"]
        time.sleep(10)
        with _metered_operator(course, operator) as cost:
            move.patch(catchUpInterval="10s")
            watch(move, lambda status: status["buckets"][0]["lastPass"] != first)
    return cost


def sluice_expiry(course: Course) -> Cost:
    """Timed from the policy's creation, so the guard's count is part of it."""

    def scanned(status: Json) -> bool:
        return "lastScan" in status and not status.get("backlog")

    with _operating(course) as (operator, ns, pools), _metered_operator(course, operator) as cost:
        watch(ns.policy(pools[0], course.source, rule(expiration={"days": 1}), allowUnconditionalDelete=True), scanned)
    return cost


def _peer_environment(course: Course) -> dict[str, str]:
    env, root = {"RCLONE_CONFIG": os.devnull, "AWS_REGION": "us-east-1", **Store.root.variables()}, Store.root
    for name, store, endpoint in zip(("old", "new"), course.stores, course.endpoints, strict=False):
        env[f"MC_HOST_{name}"] = endpoint.replace("//", f"//{root.access_key}:{root.secret_key}@")
        remote = {
            "TYPE": "s3",
            "PROVIDER": {"MinIO": "Minio", "Garage": "Other"}.get(store.flavor, store.flavor),
            "ENDPOINT": endpoint,
        }
        remote |= {"ACCESS_KEY_ID": root.access_key, "SECRET_ACCESS_KEY": root.secret_key, "REGION": "us-east-1"}
        env |= {f"RCLONE_CONFIG_{name.upper()}_{option}": value for option, value in remote.items()}
    return env


def _sample_peak(pid: int, cost: Cost, ended: threading.Event) -> None:
    """The peak that `wait4` gives is never less than this process's own size, which a child inherits."""
    with contextlib.suppress(OSError, IndexError):
        while not ended.wait(POLL):
            cost.peak_mib = max(cost.peak_mib, peak_memory(pid) / MIB)


def run_peer(course: Course, words: list[str], cost: Cost) -> None:
    log = scratch("peer") / "log"
    with log.open("w") as out, running(words, _peer_environment(course), stdout=out, stderr=subprocess.STDOUT) as child:
        watchdog, ended = threading.Timer(PATIENCE, child.kill), threading.Event()
        watchdog.start()
        threading.Thread(target=_sample_peak, args=(child.pid, cost, ended)).start()
        try:
            _, status, usage = os.wait4(child.pid, 0)
        finally:
            watchdog.cancel()
            ended.set()
    assert status == 0, f"{words} failed:\n{log.read_text()[-2000:]}"
    cost.client_cpu += usage.ru_utime + usage.ru_stime


def peer(command: str) -> Contender:
    """`{bucket}` in the command is the bucket's name on both stores, which are `old` and `new`."""

    def run(course: Course) -> Cost:
        with metered(course.stores) as cost:
            run_peer(course, command.format(bucket=course.source.name).split(), cost)
        return cost

    return run


def s5cmd(*commands: str) -> Contender:
    """It takes one endpoint, so a copy to another store goes through `{folder}`. The second command is the target's."""

    def run(course: Course) -> Cost:
        folder = scratch("s5cmd")
        with metered(course.stores) as cost:
            for command, endpoint in zip(commands, course.endpoints, strict=True):
                words = command.format(bucket=course.source.name, folder=folder).split()
                run_peer(
                    course, ["s5cmd", "--log=error", "--numworkers=32", f"--endpoint-url={endpoint}", *words], cost
                )
        shutil.rmtree(folder)
        return cost

    return run


def _s3sync_program() -> str:
    """The one on PATH, or else the crate's, which takes about ten minutes to build the first time."""
    root = CACHE / f"s3sync-{S3SYNC}"
    if not (program := shutil.which("s3sync") or shutil.which("s3sync", path=root / "bin")):
        options = ["--locked", "--no-default-features", f"--version={S3SYNC}", f"--root={root}"]
        with running(["cargo", "install", "s3sync", *options]) as cargo:
            assert cargo.wait() == 0, "s3sync could not be installed"
    return program or str(root / "bin/s3sync")


def s3sync(options: str = "") -> Contender:
    def run(course: Course) -> Cost:
        words, root = [_s3sync_program(), *S3SYNC_SMALL.split(), *options.split()], Store.root
        for side, endpoint in zip(("source", "target"), course.endpoints, strict=True):
            keys = [f"--{side}-access-key={root.access_key}", f"--{side}-secret-access-key={root.secret_key}"]
            words += [
                f"--{side}-endpoint-url={endpoint}",
                f"--{side}-force-path-style",
                f"--{side}-region=us-east-1",
                *keys,
            ]
        with metered(course.stores) as cost:
            run_peer(course, [*words, *[f"s3://{course.source.name}"] * 2], cost)
        return cost

    return run


def mc_batch(course: Course) -> Cost:
    keys = {"accessKey": Store.root.access_key, "secretKey": Store.root.secret_key}
    side = {"type": "minio", "bucket": course.source.name}
    target = side | {"endpoint": course.endpoints[1], "credentials": keys}
    job = scratch("batch") / "job.yaml"
    job.write_text(json.dumps({"replicate": {"apiVersion": "v1", "source": side, "target": target}}))
    old = course.stores[0]
    with metered(course.stores) as cost:
        started = json.loads(old.mc("--json", "batch", "start", "store", str(job)))
        # It follows the job, and ends with it.
        run_peer(course, ["mc", "--json", "batch", "status", "old", started["result"]["id"]], cost)
    return cost


def minio_scanner(course: Course) -> Cost:
    """Watches the data folder, since a listing would make MinIO expire what it lists."""
    bucket, folder = course.source, course.stores[0].folder / "data" / course.source.name
    expire = {"ID": "all", "Status": "Enabled", "Filter": {"Prefix": ""}, "Expiration": {"Days": 1}}
    with metered(course.stores) as cost:
        bucket.s3.put_bucket_lifecycle_configuration(Bucket=bucket.name, LifecycleConfiguration={"Rules": [expire]})
        poll(lambda: not any("xl.meta" in files for _, _, files in os.walk(folder)))
    return cost
