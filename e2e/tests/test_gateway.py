"""The gateway as a pass-through, before any switch."""

import hashlib
import http.client
import json
import os
import socket
import ssl
from urllib.parse import urlsplit

import pytest
import trustme
import yaml
from botocore.exceptions import ClientError

from harness import CHART
from harness.bucket import Bucket
from harness.executor import tls_files
from harness.process import run, wait_until
from harness.proxy import ROUTE_BUCKET
from harness.stores import MinIO, User, s3_client

KEYS = ["plain", "a b+c&d=e?f#g%2F", "dir/ünï/日本", "x//y", "dots/./z"]


def raw(gateway, request):
    with socket.create_connection(("127.0.0.1", gateway.port), timeout=30) as connection:
        connection.sendall(request)
        reply = http.client.HTTPResponse(connection)
        reply.begin()
        return reply.status, reply.getheader("x-sluice-refusal")


def code(call, **arguments):
    try:
        call(**arguments)
    except ClientError as error:
        return error.response["Error"]["Code"]
    return None


def test_a_client_cannot_tell_it_from_the_store(switch, store, minio2):
    gateway, direct = switch(minio2, store).gateway(), store.bucket(versioned=True)
    through = Bucket(gateway, direct.name)
    for key in KEYS:
        put = {"Bucket": direct.name, "Key": key, "Body": b"x"}
        assert code(gateway.s3.put_object, **put) == code(store.s3.put_object, **put), key
    for size in (0, 1, 16_384, 16_385, 40_000, 9 << 20):
        body = os.urandom(size)
        gateway.s3.put_object(Bucket=direct.name, Key="sized", Body=body, Metadata={"Mixed-Case": "a  b"})
        assert (
            hashlib.md5(direct.get("sized")).digest()
            == hashlib.md5(through.get("sized")).digest()
            == hashlib.md5(body).digest()
        )
    assert through.attributes("sized") == direct.attributes("sized")
    listings = [at.s3.list_objects_v2(Bucket=direct.name)["Contents"] for at in (gateway, store)]
    assert listings[0] == listings[1]

    stranger = s3_client(gateway.endpoint, User(store.root.access_key, "wrong"))
    assert code(stranger.put_object, Bucket=direct.name, Key="k", Body=bytes(100_000)) == "SignatureDoesNotMatch"
    names = [{bucket["Name"] for bucket in at.s3.list_buckets()["Buckets"]} for at in (gateway, store)]
    assert names[0] == names[1] - {ROUTE_BUCKET} != names[1]
    assert code(gateway.s3.put_object, Bucket=ROUTE_BUCKET, Key="k", Body=bytes(100_000)) == "AccessDenied"
    assert code(gateway.s3.list_objects_v2, Bucket=ROUTE_BUCKET) == "AccessDenied"
    assert code(gateway.s3.copy_object, Bucket=direct.name, Key="k", CopySource=f"{ROUTE_BUCKET}/own") == "AccessDenied"

    # A body that ends early leaves nothing.
    url = urlsplit(gateway.presign("put_object", direct.name, "cut"))
    with socket.create_connection(("127.0.0.1", gateway.port)) as connection:
        head = f"PUT {url.path}?{url.query} HTTP/1.1\r\nHost: {url.netloc}\r\nContent-Length: 300000\r\n\r\n"
        connection.sendall(head.encode() + bytes(200_000))
    wait_until(lambda: gateway.metric("refusals_total", reason="IncompleteBody"), "the refusal")
    assert direct.get("cut") is None


def test_malformed_and_huge_requests_are_refused_and_none_reaches_another_host(switch, minio, minio2, start_proxy):
    gateway, bucket, bystander = switch(minio2).gateway(), minio.bucket(), start_proxy(minio2)
    host, elsewhere = f"Host: 127.0.0.1:{gateway.port}\r\n", bystander.endpoint.removeprefix("http://")
    for request, expected in [
        ("nonsense\r\n\r\n", (400, None)),
        (f"GET /{bucket.name} HTTP/1.1\r\n{host}X-Long: {'x' * 17_000}", (431, None)),
        (f"GET /{bucket.name} HTTP/1.1\r\n{host}{host}\r\n", (400, "Malformed")),
        (f"CONNECT {elsewhere} HTTP/1.1\r\n{host}\r\n", (400, "Malformed")),
        (f"POST /{bucket.name}?delete HTTP/1.1\r\n{host}Content-Length: 5000000\r\n\r\n", (400, "TooLarge")),
        (f"GET {bystander.endpoint}/{bucket.name}/k HTTP/1.1\r\nHost: {elsewhere}\r\n\r\n", (403, None)),
    ]:
        assert raw(gateway, request.encode()) == expected, request[:80]
    assert bystander.requests == []


def test_only_a_move_that_can_read_the_routes_gives_orders(switch, minio, minio2):
    switch(minio2).gateway()
    routes = Bucket(minio, ROUTE_BUCKET)
    (replica,) = (json.loads(routes.get(key)) for key in routes.keys())  # noqa: SIM118
    trusting = ssl.create_default_context(cadata=replica["certificate"])
    trusting.check_hostname = False
    for token, status in [("guess", 401), (replica["token"], 400)]:
        connection = http.client.HTTPSConnection(replica["address"], context=trusting)
        connection.request("POST", "/", "{}", {"Authorization": f"Bearer {token}"})
        assert connection.getresponse().status == status
        connection.close()


def test_tls_on_both_sides_and_no_policy_is_fooled_by_the_gateways_connection(
    switch, production, minio2, bare_ns, tmp_path
):
    authority = trustme.CA()
    for name, text in tls_files(authority).items():
        (tmp_path / name).write_text(text)
    with open(production.ca_file) as file:
        bundle = bare_ns.secret("ca", {"ca.crt": file.read()})
    s = switch(minio2, production, caBundle={"secretRef": bundle.ref})
    plain, secure = s.gateway(), s.gateway(f"--tls={tmp_path}")
    secure_client = s3_client(f"https://127.0.0.1:{secure.port}", production.root, str(tmp_path / "ca.crt"))
    free, guarded, local, remote = (production.bucket() for _ in range(4))
    for bucket, condition in [
        (guarded, {"Bool": {"aws:SecureTransport": "true"}}),
        (local, {"IpAddress": {"aws:SourceIp": "127.0.0.1/32"}}),
        (remote, {"IpAddress": {"aws:SourceIp": "127.0.0.2/32"}}),
    ]:
        allow = {
            "Effect": "Allow",
            "Principal": "*",
            "Action": "s3:GetObject",
            "Resource": f"arn:aws:s3:::{bucket.name}/*",
        }
        policy = {"Version": "2012-10-17", "Statement": [allow | {"Condition": condition}]}
        production.s3.put_bucket_policy(Bucket=bucket.name, Policy=json.dumps(policy))
    for bucket in (free, guarded, local, remote):
        secure_client.put_object(Bucket=bucket.name, Key="k", Body=b"v")
    assert Bucket(plain, free.name).get("k") == b"v"

    def anonymously(bucket):
        connection = http.client.HTTPConnection("127.0.0.1", plain.port, source_address=("127.0.0.2", 0))
        connection.request("GET", f"/{bucket.name}/k")
        status = connection.getresponse().status
        connection.close()
        return status

    assert [anonymously(bucket) for bucket in (guarded, local, remote)] == [403, 403, 200]


def test_a_bucket_in_the_host_name_is_switched_like_any_other(switch, start_store, minio2):
    source, target = (start_store(MinIO(MINIO_DOMAIN="s3.test")) for _ in range(2))
    s, bucket = switch(target, source), source.bucket("logs")
    gateway = s.gateway()
    anyone = {
        "Effect": "Allow",
        "Principal": "*",
        "Action": ["s3:GetObject", "s3:PutObject"],
        "Resource": "arn:aws:s3:::logs/*",
    }
    source.s3.put_bucket_policy(Bucket="logs", Policy=json.dumps({"Version": "2012-10-17", "Statement": [anyone]}))

    def put(host, path):
        return raw(gateway, f"PUT {path} HTTP/1.1\r\nHost: {host}\r\nContent-Length: 1\r\n\r\nv".encode())[0]

    move = s.move(bucket, stage="Copy", bucketConfig=["Policy"])
    move.wait(lambda status: status["switch"]["lagKeys"] == 0)
    assert (put("logs.s3.test", "/other/before"), put("s3.test", "/logs/by-path")) == (200, 200)
    Bucket(target, "logs").wait_shapes({"other/before": "v", "by-path": "v"})
    move.patch(stage="Cutover")
    move.wait_phase("CutOver")
    assert put("logs.s3.test", "/after") == 200
    assert (Bucket(target, "logs").get("after"), gateway.metric("requests_total", side="target", kind="write")) == (
        b"v",
        1,
    )


def test_the_chart_deploys_it_with_a_budget_and_can_close_the_store_to_others(bare_ns):
    policy = {"storeSelector": {"matchLabels": {"app": "minio"}}, "alsoFrom": [{"ipBlock": {"cidr": "10.0.0.0/24"}}]}
    values = [
        {
            "name": "s3",
            "namespace": bare_ns.name,
            "pool": "old",
            "replicas": 3,
            "tlsSecret": "tls",
            "networkPolicy": policy,
        }
    ]
    rendered = run(
        "helm",
        "template",
        "sluice",
        CHART,
        "-s",
        "templates/gateways.yaml",
        f"--set-json=gateways={json.dumps(values)}",
    ).stdout
    bare_ns.kubectl("label", "namespace", bare_ns.name, "pod-security.kubernetes.io/warn=restricted")
    assert bare_ns.kubectl("apply", "--filename=-", stdin=rendered).stderr == ""
    made = {(found["kind"], found["metadata"]["name"]): found for found in yaml.safe_load_all(rendered)}
    deployment = made["Deployment", "sluice-gateway-s3"]["spec"]
    labels = deployment["template"]["metadata"]["labels"].items()
    assert deployment["replicas"] == 3
    assert made["Service", "s3"]["spec"]["selector"].items() <= labels
    assert made["PodDisruptionBudget", "sluice-gateway-s3"]["spec"]["selector"]["matchLabels"].items() <= labels
    peers = made["NetworkPolicy", "sluice-gateway-s3"]["spec"]["ingress"][0]["from"]
    assert (len(peers), peers[1]["podSelector"]["matchLabels"].items() <= labels) == (4, True)


@pytest.mark.parametrize(
    ("flags", "advice"), [(["--control-address=0.0.0.0:0"], "--advertise"), (["--tls=/nowhere"], "/nowhere")]
)
def test_a_start_that_cannot_work_says_why(cli, flags, advice):
    assert advice in cli.error("gateway", "--pool", "old", *flags)
