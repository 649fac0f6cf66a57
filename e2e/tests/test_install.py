"""The chart, the kustomization, the samples and the image's root filesystem."""

import re
import shlex
import shutil
import ssl

import pytest
import trustme
import yaml

from harness import CHART, ROOT
from harness.cluster import SYSTEM_NAMESPACE
from harness.image import Image
from harness.namespace import PAST, Namespace, rule
from harness.operator import Operator
from harness.process import run

EXPIRE = rule(expiration=PAST)


def render(*options):
    return [item for item in yaml.safe_load_all(run("helm", "template", "sluice", CHART, *options).stdout) if item]


def can(cluster, user, verb, resource, namespace):
    answer = cluster.tool("kubectl", "auth", "can-i", verb, resource, "--as", user, "-n", namespace, check=False)
    return {"yes": True, "no": False}[answer.stdout.split()[0]]


def expires_an_object(namespace, store):
    bucket = store.bucket(versioned=True)
    bucket.put("a")
    policy = namespace.policy(namespace.pool(store), bucket, EXPIRE)
    bucket.wait_shapes({"a": "v1,M"})
    return policy, bucket


@pytest.mark.parametrize(
    "value",
    [
        *("replicas=2", "image.repo=x", "leaseDuration=soon", "allowedEndpoints=https://x"),
        *("watchNamespace=Not_A_Name", "poolNamespaces={*}", "poolNamespaces={a},watchNamespace=b"),
    ],
)
def test_the_chart_refuses_a_wrong_value_by_name(value):
    refusal = run("helm", "template", CHART, "--set", value, check=False)
    assert refusal.returncode != 0
    assert value.split("=")[0].split(".")[-1] in refusal.stderr


def test_the_chart_carries_the_generated_crds_unchanged():
    generated = [yaml.safe_load(path.read_text()) for path in sorted((ROOT / "crds").iterdir())]
    carried = [item for item in render() if item["kind"] == "CustomResourceDefinition"]
    assert {crd["metadata"]["name"]: crd["spec"] for crd in carried} == {
        crd["metadata"]["name"]: crd["spec"] for crd in generated
    }


def test_pod_values_reach_the_pod():
    placement = {
        "imagePullSecrets": [{"name": "pull"}],
        "priorityClassName": "storage",
        "nodeSelector": {"disk": "true"},
        "tolerations": [{"operator": "Exists"}],
        "affinity": {"podAntiAffinity": {}},
    }
    values = placement | {"podLabels": {"team": "007"}, "podAnnotations": {"a": "b"}, "image": {"tag": "edge"}}
    rendered = run("helm", "template", CHART, "--values=-", "-s", "templates/deployment.yaml", stdin=yaml.dump(values))
    pod = yaml.safe_load(rendered.stdout)["spec"]["template"]
    assert placement.items() <= pod["spec"].items()
    assert (pod["metadata"]["labels"]["team"], pod["metadata"]["annotations"]) == ("007", {"a": "b"})
    assert pod["spec"]["containers"][0]["image"] == "sluice:edge"


def test_the_pods_identity_is_off_until_its_values_are_set():
    def identity(*options):
        items = {item["kind"]: item for item in render(*options)}
        args = items["Deployment"]["spec"]["template"]["spec"]["containers"][0]["args"]
        return "--allow-pod-identity" in args, items["ServiceAccount"]["metadata"].get("annotations")

    assert identity() == identity("--set=serviceAccount=null") == (False, None)
    values = ["--set=allowPodIdentity=true", r"--set=serviceAccount.annotations.eks\.amazonaws\.com/role-arn=role"]
    assert identity(*values) == (True, {"eks.amazonaws.com/role-arn": "role"})


def test_the_operator_cannot_list_secrets_or_edit_what_users_ask_for(cluster):
    account = f"system:serviceaccount:{SYSTEM_NAMESPACE}:sluice"
    assert can(cluster, account, "get", "secrets", "default")
    for verb, resource in [
        ("list", "secrets"),
        ("update", "lifecyclepolicysets"),
        ("update", "storagepools"),
        ("delete", "pooldecommissions"),
        ("create", "leases"),
    ]:
        assert not can(cluster, account, verb, resource, "default"), (verb, resource)
    rules = [rule for item in render() if item["kind"].endswith("Role") for rule in item["rules"]]
    assert "*" not in {word for rule in rules for words in rule.values() for word in words}


@pytest.mark.parametrize(
    ("value", "namespaces"),
    [
        ("replicaCount=1", {"home"}),
        ("poolNamespaces={a,b}", {"a", "b"}),
        ("watchNamespace=a", {"a"}),
        ("watchNamespace=a,poolsInAllNamespaces=true", {"a"}),
        ("poolsInAllNamespaces=true", {"every"}),
    ],
)
def test_rights_on_secrets_and_config_maps_are_bound_only_where_the_values_say(value, namespaces):
    items = render("--namespace=home", f"--set={value}")
    roles = {
        item["metadata"]["name"]
        for item in items
        if any({"secrets", "configmaps"} & set(rule["resources"]) for rule in item.get("rules", []))
    }
    bindings = [item for item in items if item.get("roleRef", {}).get("name") in roles]
    assert {binding["metadata"].get("namespace", "every") for binding in bindings} == namespaces


def test_a_network_policy_closes_the_metrics_port_to_all_but_those_named():
    def rendered(*options):
        return {item["kind"]: item.get("spec") for item in render(*options)}

    default = rendered()
    policy, pod = default["NetworkPolicy"], default["Deployment"]["template"]
    assert policy["podSelector"]["matchLabels"].items() <= pod["metadata"]["labels"].items()
    [ingress] = policy["ingress"]
    assert [port["port"] for port in ingress["ports"]] == [pod["spec"]["containers"][0]["ports"][0]["name"]]
    assert [sorted(peer) for peer in ingress["from"]] == [["namespaceSelector", "podSelector"]]
    for nobody in ("--set-json=networkPolicy.scrapeFrom=[]", "--set=networkPolicy=null"):
        closed = rendered(nobody)["NetworkPolicy"]
        assert (closed["policyTypes"], closed.get("ingress")) == (["Ingress"], None)
    assert "NetworkPolicy" not in rendered("--set=networkPolicy.enabled=false")


def test_without_its_rights_in_a_namespace_the_operator_deletes_nothing_and_says_how_to_grant_them(
    cluster, new_namespace, sluice, minio
):
    home, ns, bucket = new_namespace(), new_namespace(), minio.bucket(versioned=True)
    release = f"sluice-{home.name}"
    cluster.tool("helm", "install", release, CHART, "--namespace", home.name, "--set=crds.install=false")
    account = f"system:serviceaccount:{home.name}:{release}"
    assert not can(cluster, account, "get", "secrets", "kube-system")
    assert not can(cluster, account, "update", "configmaps", "kube-system")
    bucket.put("a")
    pool = ns.pool(minio)
    policy = ns.policy(pool, bucket, EXPIRE)
    with Operator(cluster, sluice, deployment=release, namespace=home.name):
        assert "poolNamespaces" in pool.wait_condition("Stalled", "True", "SecretUnreadable")["message"]
        ns.kubectl("create", "role", "secrets", "--verb=get", "--resource=secrets")
        ns.kubectl("create", "rolebinding", "secrets", "--role=secrets", f"--user={account}")
        message = policy.wait_condition("Stalled", "True", "ConfigMapUnreadable")["message"]
        assert bucket.shapes() == {"a": "v1"}
        [command] = re.findall("`(kubectl .*)`", message)
        cluster.tool(*shlex.split(command))
        bucket.wait_shapes({"a": "v1,M"})


def test_only_admins_may_write_pools(bare_ns):
    tries = [("list", "lifecyclepolicies"), ("patch", "lifecycleblockers"), ("create", "storagepools")]
    rights = {}
    for role in ("viewer", "editor", "admin"):
        bare_ns.kubectl("create", "rolebinding", role, f"--clusterrole=sluice-{role}", f"--user={role}")
        rights[role] = [can(bare_ns.cluster, role, *attempt, bare_ns.name) for attempt in tries]
    assert rights == {"viewer": [True, False, False], "editor": [True, True, False], "admin": [True, True, True]}


def test_the_pod_passes_pod_security_restricted(bare_ns):
    bare_ns.kubectl("label", "namespace", bare_ns.name, "pod-security.kubernetes.io/enforce=restricted")
    bare_ns.kubectl("create", "serviceaccount", "sluice")
    template = next(item for item in render() if item["kind"] == "Deployment")["spec"]["template"]
    bare_ns.apply({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "ours"}, "spec": template["spec"]})
    plain = bare_ns.kubectl(
        "run", "plain", "--image=x", '--overrides={"spec":{"serviceAccountName":"sluice"}}', check=False
    )
    assert "violates PodSecurity" in plain.stderr


def test_a_namespaced_release_works_in_its_namespace_alone_and_on_allowed_endpoints_alone(
    cluster, new_namespace, start_operator, minio, start_proxy
):
    home, watched, other = new_namespace(), new_namespace(), new_namespace()
    values = ["crds.install=false", f"watchNamespace={watched.name}", f"allowedEndpoints={{{minio.endpoint}}}"]
    options = [f"--set={value}" for value in values]
    assert not [item["kind"] for item in render(*options) if item["kind"].startswith("Cluster")]
    cluster.install(*options, namespace=home.name)
    start_operator(namespace=home.name)

    elsewhere, proxy = other.pool(minio), start_proxy(minio)
    assert proxy.endpoint in watched.pool(proxy).wait_condition("Ready", "False")["message"]
    expires_an_object(watched, minio)
    assert (elsewhere.condition(), proxy.requests) == ({}, [])
    assert not can(cluster, f"system:serviceaccount:{home.name}:sluice", "get", "secrets", other.name)


def test_the_packaged_chart_runs_and_uninstalling_it_leaves_resources_and_data(empty_cluster, sluice, minio, tmp_path):
    run("helm", "package", CHART, "--destination", tmp_path)
    (archive,) = tmp_path.glob("*.tgz")
    helm = ("helm", "--namespace", SYSTEM_NAMESPACE)
    empty_cluster.tool(*helm, "install", "sluice", archive, "--create-namespace")
    empty_cluster.wait_for_crds()
    with Operator(empty_cluster, sluice):
        policy, bucket = expires_an_object(Namespace(empty_cluster, SYSTEM_NAMESPACE), minio)
        empty_cluster.tool(*helm, "upgrade", "sluice", archive, "--reset-then-reuse-values")
    empty_cluster.tool(*helm, "uninstall", "sluice")
    assert "deletionTimestamp" not in policy.get()["metadata"]
    assert bucket.shapes() == {"a": "v1,M"}


def test_the_kustomization_installs_a_working_operator(empty_cluster, sluice, minio):
    empty_cluster.tool("kubectl", "apply", "--server-side", "-f", ROOT / "crds")
    assert empty_cluster.tool("kubectl", "apply", "-k", ROOT / "config/default").stderr == ""
    again = empty_cluster.tool("kubectl", "apply", "-k", ROOT / "config/default").stdout.splitlines()
    assert [line for line in again if not line.endswith(" unchanged")] == []
    empty_cluster.wait_for_crds()
    with Operator(empty_cluster, sluice):
        ns = Namespace(empty_cluster)
        ns.kubectl("apply", "-f", ROOT / "config/samples/access.yaml")
        expires_an_object(ns, minio)


def test_the_samples_become_ready_and_write_nothing(ns, start_proxy, minio, minio2):
    bucket = minio.bucket(versioned=True)
    bucket.write("tmp/a", "M")
    proxies = {"old": start_proxy(minio), "new": start_proxy(minio2)}
    samples = run("kubectl", "kustomize", ROOT / "config/samples").stdout.replace(
        "bucket: logs", f"bucket: {bucket.name}"
    )
    samples = list(yaml.safe_load_all(samples))
    for sample in samples:
        name, spec = sample["metadata"]["name"], sample.get("spec")
        if sample["kind"] == "StoragePool":
            spec["endpoint"] = proxies[name].endpoint
            ns.secret(spec["credentials"]["secretRef"]["name"], minio.root)
        if sample["kind"] == "PoolDecommission":
            spec["buckets"] = [{"name": bucket.name}]
    for resource in [ns.apply(sample) for sample in samples]:
        if resource.kind != "RoleBinding":
            resource.wait_condition("Ready")
    assert {request.method for proxy in proxies.values() for request in proxy.requests} <= {"GET", "HEAD"}


def test_the_images_root_filesystem_resolves_names_trusts_its_cas_and_knows_time_zones(
    bare_ns, sluice, minio, start_proxy, tmp_path
):
    image = Image(sluice, tmp_path / "root", "store.test")
    authority, tls = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("store.test").configure_cert(tls)
    authority.cert_pem.write_to_path(image.root / "etc/ssl/certs/ca-certificates.crt", append=True)
    operator = Operator(bare_ns.cluster, "/sluice")
    shutil.copy(operator.kubeconfig, image.root / "kubeconfig")
    operator.command = [*image.enter(operator.env | {"KUBECONFIG": "/kubeconfig"}), *operator.command]

    bucket, proxy = minio.bucket(versioned=True), start_proxy(minio, tls)
    bucket.put("a")
    always = [{"start": "00:00", "end": "24:00", "timeZone": "Europe/Berlin"}]
    with operator:
        pool = bare_ns.pool(proxy, endpoint=proxy.endpoint.replace("127.0.0.1", "store.test"), windows=always)
        pool.wait_condition("Ready")
        bare_ns.policy(pool, bucket, EXPIRE)
        bucket.wait_shapes({"a": "v1,M"})
    shutil.rmtree(image.root)
