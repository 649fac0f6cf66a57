"""What Argo CD and Flux rely on: health read from real statuses, any order of applying, and upgrades."""

import json

import pytest
import yaml
from lupa.lua51 import LuaRuntime

from harness import CHART, ROOT
from harness.bucket import Bucket
from harness.cluster import API_VERSION
from harness.namespace import Resource, rule
from harness.process import run, wait_until

EXPIRE = rule(expiration={"after": "1s"})


@pytest.fixture
def argo_health(bare_ns):
    """Installs the checks as the docs say, and runs them as Argo CD does: in Lua 5.1, without its libraries."""
    head = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "argocd-cm"}}
    settings = bare_ns.apply(head | {"data": {"theirs": "kept"}})
    patch = run("kubectl", "kustomize", ROOT / "config/argocd").stdout
    bare_ns.kubectl("patch", "configmap", "argocd-cm", "--patch-file", "/dev/stdin", stdin=patch)
    scripts = settings.get()["data"]
    assert scripts["theirs"] == "kept"

    def health(resource):
        lua = LuaRuntime()
        lua.execute("string, math, io, os = nil")
        lua.globals().obj = lua.table_from(resource.get(), recursive=True)
        return lua.execute(scripts[f"resource.customizations.health.sluice.dev_{resource.kind}"]).status

    return health


def kstatus(resource):
    """How Flux judges a custom resource."""
    live = resource.get()
    true = {condition["type"] for condition in live["status"].get("conditions", []) if condition["status"] == "True"}
    if live["status"]["observedGeneration"] != live["metadata"]["generation"] or "Reconciling" in true:
        return "InProgress"
    return "Failed" if "Stalled" in true else "Current"


def test_argo_and_flux_read_each_state_rightly(bare_ns, start_operator, argo_health, minio, minio2):
    def verdicts(*resources):
        return {(argo_health(resource), kstatus(resource)) for resource in resources}

    bucket, guarded = minio.bucket(versioned=True), minio.bucket(versioned=True)
    guarded.put("a")
    old, new = bare_ns.pool(minio), bare_ns.pool(minio2)
    policy, move = bare_ns.policy(old, bucket, EXPIRE), bare_ns.move(old, new, [bucket])
    rebalance = bare_ns.create("PoolRebalance", "even-out", poolRefs=[old.ref, new.ref])
    assert verdicts(old, policy, move, rebalance) == {("Progressing", "InProgress")}

    operator = start_operator()
    for resource in (old, policy, move):
        resource.wait_condition("Ready")
    assert verdicts(old, policy, move) == {("Healthy", "Current")}
    rebalance.wait_condition("Stalled", "True", "NoCapacity")
    assert verdicts(rebalance) == {("Degraded", "Failed")}
    waiting = bare_ns.policy(Resource(bare_ns, "StoragePool", "absent"), bucket, EXPIRE)
    waiting.wait_condition("Ready", "False", "PoolNotFound")
    assert verdicts(waiting) == {("Progressing", "InProgress")}

    denied = bare_ns.policy(bare_ns.pool(minio, user=minio.user("no-delete", guarded)), guarded, EXPIRE)
    blocker = denied.wait_blocker()
    denied.wait_condition("Stalled")
    assert (verdicts(denied), argo_health(blocker)) == ({("Degraded", "Failed")}, "Degraded")
    blocker.resolve("Quarantine", "kept on purpose")
    blocker.wait_phase("Quarantined")
    assert argo_health(blocker) == "Suspended"

    for resource in (policy, move):
        resource.patch(suspend=True)
        resource.wait(lambda _, resource=resource: resource.condition()["reason"] == "Suspended")
    assert (verdicts(policy), verdicts(move)) == ({("Suspended", "Current")}, {("Suspended", "Failed")})
    operator.stop()
    policy.patch(suspend=False)
    assert verdicts(policy) == {("Progressing", "InProgress")}


@pytest.mark.parametrize("order", ["0123456", "6543210", "5031642"])
@pytest.mark.slow_cases("0123456")
def test_applying_in_any_order_converges_and_applying_again_changes_nothing(ns, operator, minio, minio2, order):
    expiring, moving = minio.bucket(versioned=True), minio.bucket(versioned=True)
    expiring.put("a")
    moving.write("a", "v1,M,v2")

    def manifest(kind, name, **body):
        return {
            "apiVersion": "v1" if kind == "Secret" else API_VERSION,
            "kind": kind,
            "metadata": {"name": name},
        } | body

    def pool(name, store):
        keys = {"AWS_ACCESS_KEY_ID": store.root.access_key, "AWS_SECRET_ACCESS_KEY": store.root.secret_key}
        spec = {"endpoint": store.endpoint, "credentials": {"secretRef": {"name": name}}}
        return [manifest("Secret", name, stringData=keys), manifest("StoragePool", name, spec=spec)]

    def policy(pool, bucket, rule, **spec):
        spec |= {"poolRef": {"name": pool}, "bucket": bucket, "rules": [rule]}
        return manifest("LifecyclePolicy", pool, spec=spec)

    move = {"sourcePoolRef": {"name": "old"}, "targetPoolRef": {"name": "new"}, "buckets": [{"name": moving.name}]}
    manifests = [
        *pool("old", minio),
        *pool("new", minio2),
        policy("old", expiring.name, EXPIRE),
        policy("new", moving.name, rule(expiration={"days": 30})),
        manifest("PoolDecommission", "move", spec=move | {"stage": "Drain", "settleTime": "1s"}),
    ]
    resources = []
    for index in order:
        resources.append(ns.apply(manifests[int(index)]))
        if resources[-1].kind != "Secret":
            resources[-1].wait(lambda status: status["conditions"], "a first status")
    ours = [resource for resource in resources if resource.kind != "Secret"]
    expiring.wait_shapes({"a": "v1,M"})
    for resource in ours:
        resource.wait_condition("Ready")
    assert (moving.keys(), Bucket(minio2, moving.name).shapes()) == ([], {"a": "v1,M,v2"})

    def state():
        return [(resource.get()["metadata"]["generation"], resource.condition()) for resource in ours], operator.audit()

    before, everything = state(), yaml.safe_dump_all(manifests)
    ns.kubectl("apply", "--server-side", "--field-manager=e2e", "-f", "-", stdin=everything)
    ns.kubectl("diff", "--server-side", "--field-manager=e2e", "-f", "-", stdin=everything)
    Resource(ns, "LifecyclePolicy", "old").scan()
    assert state() == before
    assert ns.list("LifecycleBlocker") == []


@pytest.mark.slow
def test_a_helm_upgrade_in_the_middle_of_a_move_loses_nothing(
    request, bare_ns, cluster, start_operator, minio, seaweedfs, start_proxy
):
    old_pod, bucket, proxy = start_operator(), minio.bucket(versioned=True), start_proxy(seaweedfs)
    keys = [f"k{number:02}" for number in range(40)]
    bucket.fill(keys, "v1,M,v2")
    slow = proxy.on("PutObject").delay(1)
    target = bare_ns.pool(proxy, limits={"concurrency": 2})
    move = bare_ns.move(bare_ns.pool(minio), target, [bucket], stage="Drain")
    slow.wait(3)

    request.addfinalizer(lambda: cluster.install("--reset-values"))
    cluster.install("--set=leaseDuration=20s,shareAbove=2000000")
    # A rolling update, by hand: the new pod is ready before the old one is told to stop.
    new_pod = start_operator()
    assert {"--lease-duration=20s", "--share-above=2000000"} <= set(new_pod.command)
    assert old_pod.stop() == 0
    assert move.status["phase"] == "Copying"
    slow.release()
    move.wait_phase("Complete")
    assert (bucket.keys(), Bucket(seaweedfs, bucket.name).shapes()) == ([], dict.fromkeys(keys, "v1,M,v2"))
    assert (len(proxy.seen("PutObject")), move.blockers(phase=None)) == (80, [])
    wait_until(lambda: '"took_over":false' in new_pod.log(), "a clean hand-over")


def test_the_examples_name_paths_values_and_images_that_exist():
    chart, resources = yaml.safe_load_all((ROOT / "config/argocd/applications.yaml").read_text())
    assert ROOT / chart["spec"]["source"]["path"] == CHART
    values = json.dumps(chart["spec"]["source"]["helm"]["valuesObject"])
    assert "registry.example.com/sluice" in run("helm", "template", CHART, "--values", "-", stdin=values).stdout
    _, operator, synced = yaml.safe_load_all((ROOT / "config/flux/sync.yaml").read_text())
    built = run("kubectl", "kustomize", ROOT / operator["spec"]["path"]).stdout
    assert f"image: {operator['spec']['images'][0]['name']}:" in built
    for path in (resources["spec"]["source"]["path"], synced["spec"]["path"]):
        assert "kind: StoragePool" in run("kubectl", "kustomize", ROOT / path).stdout
