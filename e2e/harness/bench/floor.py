"""The floor of a job: the fewest requests that it takes, signed beforehand and sent by a bare client."""

import asyncio
import base64
import hashlib
import time
from collections.abc import Iterator
from urllib.parse import quote, urlsplit

from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials

from ..bucket import Bucket
from ..stores import Store
from .contenders import Contender, Course
from .meter import Cost, metered

AT_ONCE = 32
PAGE = 1000
# Stores go through a batch one key at a time, so short batches side by side end sooner.
BATCH = 100
# The port to send it to, and the whole request.
Raw = tuple[int, bytes]
Connections = dict[int, tuple[asyncio.StreamReader, asyncio.StreamWriter]]


class _Signer(S3SigV4Auth):  # type: ignore[misc]
    def payload(self, request: AWSRequest) -> str:
        return "UNSIGNED-PAYLOAD"


def _raw(method: str, bucket: Bucket, path: str, body: bytes = b"") -> Raw:
    url = f"{bucket.store.endpoint}/{bucket.name}{path}"
    digest = {"Content-MD5": base64.b64encode(hashlib.md5(body).digest()).decode()} if body else {}
    request = AWSRequest(method, url, {"Host": urlsplit(url).netloc, **digest})
    _Signer(Credentials(Store.root.access_key, Store.root.secret_key), "s3", "us-east-1").add_auth(request)
    headers = "".join(
        f"{name}: {value}\r\n" for name, value in [*request.headers.items(), ("Content-Length", len(body))]
    )
    return bucket.store.port, f"{method} /{bucket.name}{path} HTTP/1.1\r\n{headers}\r\n".encode() + body


def _listing(bucket: Bucket, keys: list[str]) -> list[Raw]:
    starts = ["", *keys[PAGE - 1 : -1 : PAGE]]
    return [_raw("GET", bucket, f"?list-type=2&start-after={quote(start, safe='')}") for start in starts]


def _deletes(bucket: Bucket, keys: list[str]) -> list[list[Raw]]:
    batches = (
        "".join(f"<Object><Key>{key}</Key></Object>" for key in keys[at : at + BATCH])
        for at in range(0, len(keys), BATCH)
    )
    return [
        [_raw("POST", bucket, "?delete=", f"<Delete><Quiet>true</Quiet>{batch}</Delete>".encode())] for batch in batches
    ]


async def _exchange(connections: Connections, port: int, request: bytes) -> None:
    if port not in connections:
        connections[port] = await asyncio.open_connection("127.0.0.1", port)
    reader, writer = connections[port]
    writer.write(request)
    head = (await reader.readuntil(b"\r\n\r\n")).lower()
    assert head.startswith(b"http/1.1 200"), head
    if length := head.partition(b"\r\ncontent-length: ")[2]:
        await reader.readexactly(int(length.partition(b"\r")[0]))
        return
    while size := int(await reader.readline(), 16):
        await reader.readexactly(size + 2)
    await reader.readline()


async def _send(stages: list[list[list[Raw]]]) -> None:
    async def work(jobs: Iterator[list[Raw]]) -> None:
        connections: Connections = {}
        for job in jobs:
            for port, request in job:
                await _exchange(connections, port, request)
        for _, writer in connections.values():
            writer.close()

    for jobs in map(iter, stages):
        await asyncio.gather(*(work(jobs) for _ in range(AT_ONCE)))


def floor(*, copies: bool, deletes: bool) -> Contender:
    """One listing of the source, a GET and a PUT for each object that it copies, and then its deletes in batches."""

    def run(course: Course) -> Cost:
        source, keys = course.source, sorted(course.data.names)
        listing = [[page] for page in _listing(source, keys)]
        pairs = [
            [_raw("GET", source, f"/{key}"), _raw("PUT", course.target, f"/{key}", course.data.body(key, 0))]
            for key in course.data.names * copies
        ]
        stages = [listing + pairs, _deletes(source, keys) * deletes]
        with metered(course.stores) as cost:
            before = time.process_time()
            asyncio.run(_send(stages))
            cost.client_cpu = time.process_time() - before
        return cost

    return run
