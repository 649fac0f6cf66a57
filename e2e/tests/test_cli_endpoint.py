"""The flags that say how to reach `--endpoint`."""

import json
import ssl

import trustme

from harness.cluster import API_VERSION
from harness.commands import Commands
from harness.image import Image
from harness.namespace import PAST, rule
from harness.process import run
from harness.stores import MinIO

PLAN = ("plan", "-f", "-")
ONE_IS_DUE = "Due: delete 1 version (2 B)."


def policy_for_one_object(store):
    bucket = store.bucket()
    bucket.put("a")
    spec = {"poolRef": {"name": "old"}, "bucket": bucket.name, "rules": [rule(expiration=PAST)]}
    manifest = {"apiVersion": API_VERSION, "kind": "LifecyclePolicy", "metadata": {"name": "p"}, "spec": spec}
    return bucket, json.dumps(manifest)


def test_ca_bundle_names_the_certificates_to_trust(cli, minio, start_proxy, tmp_path):
    authority, tls = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    right, wrong, junk = (tmp_path / name for name in ("right.pem", "wrong.pem", "junk.pem"))
    authority.cert_pem.write_to_path(right)
    trustme.CA().cert_pem.write_to_path(wrong)
    junk.write_text("not a certificate")
    (_, policy), cli = policy_for_one_object(minio), cli.direct(start_proxy(minio, tls))

    assert ONE_IS_DUE in cli(*PLAN, "--ca-bundle", right, stdin=policy).stdout
    by_variable = Commands(cli.binary, cli.flags, cli.env | {"AWS_CA_BUNDLE": str(right)})
    assert ONE_IS_DUE in by_variable(*PLAN, stdin=policy).stdout
    assert "certificate" in cli.error(*PLAN, stdin=policy)
    assert "certificate" in by_variable.error(*PLAN, "--ca-bundle", wrong, stdin=policy)
    assert "not a list of PEM certificates" in cli.error(*PLAN, "--ca-bundle", junk, stdin=policy)
    assert "absent.pem" in cli.error(*PLAN, "--ca-bundle", tmp_path / "absent.pem", stdin=policy)


def test_flavor_overrides_the_server_header(cli, minio):
    (_, policy), cli = policy_for_one_object(minio), cli.direct(minio)
    # MinIO ignores conditions on a delete, and AWS honours them.
    note = "allowUnconditionalDelete"
    assert note in cli(*PLAN, stdin=policy).stdout
    as_aws = cli(*PLAN, "--flavor", "AWS", stdin=policy).stdout
    assert ONE_IS_DUE in as_aws and note not in as_aws
    assert "SeaweedFS" in cli.error(*PLAN, "--flavor", "Swift", stdin=policy, code=2)


def test_virtual_host_puts_the_bucket_in_the_host_name(cli, start_store, start_proxy, tmp_path):
    store = start_store(MinIO(MINIO_DOMAIN="store.test"))
    (bucket, policy), proxy = policy_for_one_object(store), start_proxy(store)
    image = Image(cli.binary, tmp_path / "root", "store.test", f"{bucket.name}.store.test")
    endpoint = proxy.endpoint.replace("127.0.0.1", "store.test")

    def hosts(*flags):
        proxy.requests.clear()
        command = [*image.enter(cli.direct(store).env), "/sluice", *PLAN, "--endpoint", endpoint, *flags]
        assert ONE_IS_DUE in run(*command, stdin=policy).stdout
        return {request.headers["host"].split(":")[0] for request in proxy.requests if "versions" in request.query}

    assert (hosts(), hosts("--virtual-host")) == ({"store.test"}, {f"{bucket.name}.store.test"})
