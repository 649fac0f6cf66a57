"""`e2e/run demo`: switches a running client from MinIO to SeaweedFS, and drains a bucket while its policy is edited."""

import contextlib
import random
import shlex
import shutil
import signal
import sys
import textwrap
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from . import ROOT, build
from .bucket import Bucket, in_parallel
from .cluster import SYSTEM_NAMESPACE, Cluster
from .gateway import Gateway
from .namespace import Namespace, Resource
from .operator import Operator
from .process import CommandFailed, scratch, wait_until
from .register import Load
from .stores import MinIO, SeaweedFS, Store

BUCKET = "logs"
KEYS_PER_PREFIX = 20
STAMP = "sluice-origin"
# A version's bytes and attributes, or None for a delete marker.
Contents = dict[str, list[tuple[bytes | None, dict[str, Any]] | None]]

POOL = """\
apiVersion: sluice.dev/v1alpha1
kind: StoragePool
metadata: {{name: {name}}}
spec:
  endpoint: {endpoint}
  credentials: {{secretRef: {{name: keys}}}}
"""
POLICY = f"""\
apiVersion: sluice.dev/v1alpha1
kind: LifecyclePolicy
metadata: {{name: logs}}
spec:
  poolRef: {{name: old}}
  bucket: {BUCKET}
  rules:
    - id: scratch
      filter: {{prefix: tmp/}}
      expiration: {{after: 1s}}
    - id: app-logs
      filter: {{prefix: app/}}
      expiration: {{days: 30}}
"""
MOVE = f"""\
apiVersion: sluice.dev/v1alpha1
kind: PoolDecommission
metadata: {{name: retire-old}}
spec:
  sourcePoolRef: {{name: old}}
  targetPoolRef: {{name: new}}
  buckets: [{{name: {BUCKET}}}]
  stage: Cutover
  settleTime: 1s
"""
SWITCH = """\
apiVersion: sluice.dev/v1alpha1
kind: PoolDecommission
metadata: {name: switch-uploads}
spec:
  sourcePoolRef: {name: old}
  targetPoolRef: {name: new}
  buckets: [{name: uploads}]
  stage: Cutover
  cutover: {mode: Gateway, maxHold: 10s}
  settleTime: 1s
"""


def say(text: str) -> None:
    styled = f"\033[1m{text}\033[0m" if sys.stdout.isatty() else text
    print(f"\n# {styled}", flush=True)


def show(text: str) -> None:
    print(text.rstrip("\n"), flush=True)


def read(bucket: Bucket) -> Contents:
    def version(key: str, version_id: str) -> tuple[bytes | None, dict[str, Any]]:
        attributes = bucket.attributes(key, version_id)
        attributes["Metadata"].pop(STAMP, None)
        return bucket.get(key, version_id), attributes

    histories = bucket.histories()
    entries = in_parallel(
        lambda history: [None if entry.is_marker else version(entry.key, entry.version_id) for entry in history],
        histories.values(),
    )
    return dict(zip(histories, entries, strict=True))


def tally(markers: Iterable[bool]) -> str:
    flags = list(markers)
    return f"{flags.count(False)} versions, {flags.count(True)} delete markers"


def held(bucket: Bucket) -> str:
    return tally(entry.is_marker for history in bucket.histories().values() for entry in history)


def seed(bucket: Bucket) -> None:
    def write(key: str) -> None:
        for number in range(3):
            body = random.Random(f"{key}{number}").randbytes(16 * 1024)
            bucket.put(key, body, {"team": "web"}, ContentType="text/plain", Metadata={"revision": str(number)})
            if key.startswith("revived/") and number == 0:
                bucket.delete(key)

    in_parallel(write, [f"{prefix}/{n:02}.log" for prefix in ("app", "revived", "tmp") for n in range(KEYS_PER_PREFIX)])


class Story:
    def __init__(self, cluster: Cluster, old: Store, new: Store) -> None:
        self.cluster, self.old, self.new = cluster, old, new
        self.ns = Namespace(cluster, "default")
        self.folder = scratch("demo")
        self.source, self.target = old.bucket(BUCKET, versioned=True), Bucket(new, BUCKET)
        self.policy = Resource(self.ns, "LifecyclePolicy", "logs")
        self.move = Resource(self.ns, "PoolDecommission", "retire-old")

    def shell(self, line: str, cwd: Path | None = None) -> None:
        show(f"$ {line}")
        show(self.cluster.tool(*shlex.split(line), cwd=cwd or self.folder).stdout)

    def apply(self, name: str, text: str) -> None:
        (self.folder / name).write_text(text)
        self.shell(f"cat {name}")
        self.shell(f"kubectl apply -f {name}")

    def edit(self, resource: Resource, field: str, value: object) -> None:
        show(f"$ kubectl edit {resource.kind.lower()} {resource.name}    # {field}: {value}")
        show(resource.edit({field: value}).stdout)

    def show_pools(self) -> None:
        show(f"old (MinIO):      {held(self.source)}\nnew (SeaweedFS):  {held(self.target)}")

    def install(self) -> None:
        say("Install the chart. This cluster runs no pods, so the operator is a process with the chart's account.")
        options = f"--namespace {SYSTEM_NAMESPACE} --create-namespace --set 'poolNamespaces={{default}}'"
        self.shell(f"helm install sluice charts/sluice {options}", ROOT)
        self.cluster.wait_for_crds()

    def connect(self) -> None:
        say("Name the two pools.")
        keys = Store.root.variables()
        (self.folder / "keys.env").write_text("".join(f"{name}={value}\n" for name, value in keys.items()))
        self.shell("kubectl create secret generic keys --from-env-file keys.env")
        pools = {"old": self.old, "new": self.new}
        self.apply("pools.yaml", "---\n".join(POOL.format(name=n, endpoint=s.endpoint) for n, s in pools.items()))
        for name in pools:
            Resource(self.ns, "StoragePool", name).wait_condition("Ready")
        self.shell("kubectl get storagepools")

    def switch(self, gateway: Gateway) -> None:
        say("Put the gateway in front of the old pool. A client writes, deletes and reads through it, and never stops.")
        show(f"$ sluice gateway --pool old --listen {gateway.endpoint.removeprefix('http://')} &")
        bucket, move = self.old.bucket("uploads"), Resource(self.ns, "PoolDecommission", "switch-uploads")

        def report(phase: str) -> None:
            with load.easing:
                status, before = move.wait_phase(phase)["switch"], load.writes
            wait_until(lambda: load.writes > before + 10, "the client")
            show(f"{phase}: the client is on the {status['clients'].lower()}, after {load.writes} writes.")
            show(f"The longest hold was {status['longestHoldMilliseconds']} ms.")

        with Load([gateway], bucket.name, sizes=[4096]) as load:
            self.apply("switch.yaml", SWITCH)
            report("CutOver")
            say("Change your mind. The old pool has followed every write, so the way back is as short.")
            self.edit(move, "spec.rollBack", [bucket.name])
            report("RolledBack")
            say("Switch again, and empty the old bucket.")
            self.shell(
                f"""kubectl patch move {move.name} --type merge -p '{{"spec":{{"rollBack":null,"stage":"Drain"}}}}'"""
            )
            report("Complete")
        stale = load.check()
        show(f"The client saw {len(load.errors)} errors, and {len(stale)} lost writes or stale reads.")
        assert not stale, stale
        self.shell(f"kubectl delete move {move.name}")

    def expire(self) -> None:
        say("Expire tmp/. The bucket is versioned, so each key gets a delete marker and keeps its versions.")
        self.apply("policy.yaml", POLICY)
        self.policy.wait(lambda status: sum(a["expired"] for a in status["actions"]) == KEYS_PER_PREFIX, "expiry")
        self.policy.wait_condition("Ready")
        self.shell("kubectl get lifecyclepolicies")
        show(f"old (MinIO):      {held(self.source)}")

    def copy(self) -> None:
        say("Copy the bucket with its whole history, and cut over.")
        self.apply("move.yaml", MOVE)
        self.move.wait_phase("CutOver")
        self.shell("kubectl get pooldecommissions")
        self.show_pools()

    def interrupt(self) -> None:
        say("Drain the old pool: read back each copy, then remove the original. Slowly, so that we can cut in.")
        self.shell("""kubectl patch storagepool new --type merge -p '{"spec":{"limits":{"bytesPerSecond":"16Ki"}}}'""")
        self.edit(self.move, "spec.stage", "Drain")
        self.move.wait(lambda status: status["buckets"][0]["pass"]["stage"] == "Drain", "the Drain pass")
        self.shell("kubectl get pooldecommissions")

        say("Someone edits the policy in the middle of the walk. The move stops, and the source is kept.")
        self.edit(self.policy, "spec.rules.1.expiration.days", 90)
        blocker = self.move.wait_blocker(reason="PolicyChanged")
        self.move.wait_phase("Blocked")
        self.shell("kubectl get pooldecommissions")
        self.shell("kubectl get lifecycleblockers")
        show(textwrap.fill(blocker.status["message"], 110))
        self.show_pools()

        say("The edit was meant, so lift the limit and resume.")
        self.shell("""kubectl patch storagepool new --type merge -p '{"spec":{"limits":null}}'""")
        self.edit(blocker, "status.resolution", "Resume")
        self.move.wait_phase("Complete")
        self.shell("kubectl get pooldecommissions")

    def compare(self, written: Contents) -> bool:
        say("Compare what was written with what the new pool holds: order, bytes, ETags, headers, metadata and tags.")
        expected = {key: [*entries, None] if key.startswith("tmp/") else entries for key, entries in written.items()}
        arrived = read(self.target)
        show(f"written:          {tally(entry is None for entries in written.values() for entry in entries)}")
        show(f"expiry added:     {KEYS_PER_PREFIX} delete markers")
        self.show_pools()
        differing = sorted(key for key in {*expected, *arrived} if expected.get(key) != arrived.get(key))
        left = self.source.keys()
        if differing or left:
            show(f"FAILED. Keys that differ: {differing}. Keys left on the old pool: {left}.")
            return False
        show(f"All {len(expected)} histories match, and the old pool is empty.")
        return True

    def invite(self, binary: Path, gateway: Gateway) -> None:
        say("Everything stays up until you press Ctrl-C. In another terminal:")
        tools = f"{binary.parent}:{Path(shutil.which('kubectl') or 'kubectl').parent}"
        show(f'export KUBECONFIG={shlex.quote(str(self.cluster.kubeconfig))} PATH={shlex.quote(tools)}:"$PATH"')
        for name, store in {"old": self.old, "new": self.new, "s3": gateway}.items():
            show(f"export MC_HOST_{name}={store.mc_host}")
        show(f"kubectl get sluice\nsluice status\nmc ls --versions --recursive new/{BUCKET}")


def demo(args: list[str]) -> int:
    if args not in ([], ["--keep"]):
        sys.exit("usage: e2e/run demo [--keep]")
    binary = build.binary()
    say("Starting etcd, kube-apiserver, MinIO and SeaweedFS on loopback.")
    with contextlib.ExitStack() as stack:
        # SeaweedFS takes longest, so it starts beside the rest.
        new = stack.enter_context(contextlib.closing(SeaweedFS()))
        new.launch()
        old, cluster = stack.enter_context(MinIO()), stack.enter_context(Cluster())
        story = Story(cluster, old, new)
        seed(story.source)
        written = read(story.source)
        show(f"Bucket {BUCKET} on MinIO holds {held(story.source)}.")
        new.wait_ready()
        story.install()
        operator = stack.enter_context(Operator(cluster, binary))
        try:
            story.connect()
            gateway = stack.enter_context(Gateway(story.ns, binary, Resource(story.ns, "StoragePool", "old")))
            story.switch(gateway)
            story.expire()
            story.copy()
            story.interrupt()
        except (AssertionError, CommandFailed) as error:
            sys.exit(f"The demo failed: {error}\nThe operator's log ends:\n{operator.log_tail()}")
        if not story.compare(written):
            return 1
        if args:
            with contextlib.suppress(KeyboardInterrupt):
                story.invite(binary, gateway)
                show(f"tail -f {operator.log_path} {operator.stdout_path}")
                signal.pause()
    return 0
