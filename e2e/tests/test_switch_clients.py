"""Real clients, with their default retries, through a switch from MinIO to SeaweedFS and back."""

import os
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import boto3

from harness.bucket import Bucket
from harness.easing import Easing
from harness.gateway import PATIENT_CUTOVER
from harness.process import run, wait_until

SIZES = [2000, 300_000, 9 << 20]


def test_every_client_keeps_running_and_no_error_reaches_it(switch, minio, seaweedfs, tmp_path):
    s, name = switch(seaweedfs), minio.bucket().name
    gateways, root = [s.gateway(), s.gateway()], minio.root
    url, other_url = (gateway.endpoint for gateway in gateways)
    env = {
        "AWS_ACCESS_KEY_ID": root.access_key,
        "AWS_SECRET_ACCESS_KEY": root.secret_key,
        "AWS_REGION": "us-east-1",
        "MC_HOST_s3": gateways[1].mc_host,
        "RESTIC_PASSWORD": "test",
        "RESTIC_REPOSITORY": f"s3:{url}/{name}/restic",
        "RESTIC_CACHE_DIR": str(tmp_path / "cache"),
    }
    keys = {"aws_access_key_id": root.access_key, "aws_secret_access_key": root.secret_key}
    sdk = boto3.client("s3", "us-east-1", endpoint_url=other_url, **keys)
    remote = f":s3,provider=Other,env_auth,endpoint='{url}':{name}"

    def tool(*command):
        return run(*command, env=env).stdout

    def copier(*command, base=f"s3://{name}"):
        return lambda path, key: (
            tool(*command, path, f"{base}/{key}"),
            tool(*command, f"{base}/{key}", f"{path}.back"),
        )

    def restic(path, _):
        tool("restic", "backup", "--quiet", path)
        tool("restic", "restore", "--quiet", f"latest:{tmp_path}", "--target", tmp_path / "restored")
        (tmp_path / "restored" / path.name).rename(f"{path}.back")

    clients = {
        "boto3": lambda path, key: (sdk.upload_file(path, name, key), sdk.download_file(name, key, f"{path}.back")),
        "aws": copier("aws", "--endpoint-url", url, "s3", "cp", "--quiet"),
        "rclone": copier("rclone", "--config=", "copyto", "--ignore-times", base=remote),
        "mc": copier("mc", "--quiet", "cp", base=f"s3/{name}"),
        "s5cmd": copier("s5cmd", "--endpoint-url", other_url, "cp"),
        "restic": restic,
    }
    rounds, done, easing = Counter(), threading.Event(), Easing()

    def reach(phase, **spec):
        move.patch(**spec)
        with easing:
            move.wait_phase(phase)

    def keep_running(client):
        path = tmp_path / client
        while not done.wait(0.3 + easing.rest):
            path.write_bytes(body := os.urandom(SIZES[rounds[client] % len(SIZES)]))
            clients[client](path, f"{client}/{rounds[client] % 2}")
            assert path.with_suffix(".back").read_bytes() == body, client
            rounds[client] += 1

    def go_on(running, more):
        wanted = {client: rounds[client] + more for client in clients}
        wait_until(
            lambda: rounds >= Counter(wanted) or any(it.done() for it in running), "the clients", explain=rounds.copy
        )
        for ended in (it for it in running if it.done()):
            ended.result()

    def curl_works(on):
        (sent := tmp_path / "curl").write_bytes(body := os.urandom(100_000))
        curl = ["curl", "--silent", "--show-error", "--fail-with-body"]
        tool(*curl, "--upload-file", sent, gateways[0].presign("put_object", name, "presigned"))
        tool(*curl, "--output", tmp_path / "got", gateways[1].presign("get_object", name, "presigned"))
        form = gateways[0].s3.generate_presigned_post(name, "form/${filename}")
        fields = [part for field, value in form["fields"].items() for part in ("--form-string", f"{field}={value}")]
        tool(*curl, *fields, "--form", f"file=@{sent}", form["url"])
        assert (tmp_path / "got").read_bytes() == Bucket(on, name).get("form/curl") == body
        return body

    tool("restic", "init")
    with ThreadPoolExecutor(len(clients)) as pool:
        running = [pool.submit(keep_running, client) for client in clients]
        try:
            go_on(running, 1)
            move = s.move(Bucket(minio, name), stage="Plan", cutover=PATIENT_CUTOVER)
            reach("InSync", stage="Copy")
            curl_works(minio)
            reach("CutOver", stage="Cutover")
            go_on(running, len(SIZES))
            posted = curl_works(seaweedfs)
            reach("RolledBack", rollBack=[name])
            go_on(running, 2)
        finally:
            done.set()
    assert [it.result() for it in running] == [None] * len(clients)
    assert Bucket(minio, name).get("form/curl") == posted
    assert "no errors were found" in tool("restic", "check", "--read-data")
