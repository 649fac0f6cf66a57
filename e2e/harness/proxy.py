"""A reverse proxy on loopback that records S3 requests and applies faults to chosen ones.

It passes the Host header on unchanged, so signatures hold.
"""

import contextlib
import http.client
import re
import socket
import ssl
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, Self
from urllib.parse import parse_qsl, unquote
from xml.etree import ElementTree

from .process import PATIENCE, free_port, wait_until
from .stores import Store

DELETES = ("DeleteObject", "DeleteObjects", "AbortMultipartUpload")
LISTINGS = ("ListObjectVersions", "ListObjects")
ROUTE_BUCKET = "sluice-routes"
PROBE = re.compile(rb"sluice-probe-[0-9a-f]{8}-[0-9a-f]{8}(/|<|$)")
MAX_HOLD = 600
MAX_RECORDED_BODY = 1 << 20
CHUNK = 1 << 16
# (method, whether a key is named, query parameter): the first match names the operation.
OPERATIONS = {
    ("GET", False, "versions"): "ListObjectVersions",
    ("GET", False, "uploads"): "ListMultipartUploads",
    ("POST", False, "delete"): "DeleteObjects",
    ("POST", True, "uploads"): "CreateMultipartUpload",
    ("POST", True, "uploadId"): "CompleteMultipartUpload",
    ("PUT", True, "uploadId"): "UploadPart",
    ("GET", True, "uploadId"): "ListParts",
    ("DELETE", True, "uploadId"): "AbortMultipartUpload",
}
SUBRESOURCES = (
    *("tagging", "retention", "legal-hold", "attributes", "versioning", "object-lock", "lifecycle"),
    *("replication", "encryption", "policy", "cors", "location", "events"),
)


@dataclass
class Request:
    method: str
    bucket: str
    key: str
    query: dict[str, str]
    headers: dict[str, str]
    body: bytes = field(repr=False)
    # Monotonic times. `ended` and `status` stay None until the store or a fault answers.
    time: float
    ended: float | None = None
    status: int | None = None

    @property
    def op(self) -> str:
        """The S3 operation, such as PutObject, GetObjectTagging or GetBucketVersioning."""
        # MinIO keeps this name for its own APIs.
        if self.bucket == "minio":
            return "MinioAdmin"
        for (method, has_key, parameter), name in OPERATIONS.items():
            if (method, has_key) == (self.method, bool(self.key)) and parameter in self.query:
                return name
        if not self.bucket:
            return "ListBuckets"
        part = next((name.title().replace("-", "") for name in SUBRESOURCES if name in self.query), "")
        name = self.method.title() + ("Object" if self.key else "Bucket") + part
        return {"GetBucket": "ListObjects", "PutBucket": "CreateBucket"}.get(name, name)

    @property
    def keys(self) -> list[str]:
        """The key in the path, or those in the body of DeleteObjects."""
        if self.op == "DeleteObjects":
            return [node.text or "" for node in ElementTree.fromstring(self.body).findall(".//{*}Key")]
        return [self.key] if self.key and self.op != "MinioAdmin" else []


@dataclass
class Reply:
    status: int
    headers: list[tuple[str, str]]
    body: bytes


Forward = Callable[[], Reply]
# Returns the reply to send, or None to close the connection with none.
Handler = Callable[[Request, Forward], Reply | None]


def flip_bit(body: bytes) -> bytes:
    middle = len(body) // 2
    return body[:middle] + bytes([body[middle] ^ 1]) + body[middle + 1 :] if body else body


class Rule:
    """Chooses requests. Call one of its fault methods to arm it, and `release` to end it."""

    def __init__(self, matches: Callable[[Request], bool], skip: int, times: int | None) -> None:
        self.hits: list[Request] = []
        self.late: list[Reply] = []
        self._matches, self._skip, self._times = matches, skip, times
        self._handler: Handler | None = None
        self._released = threading.Event()
        self._after_reply = False

    def take(self, request: Request) -> Handler | None:
        if not self._handler or self._released.is_set() or len(self.hits) == self._times or not self._matches(request):
            return None
        if self._skip:
            self._skip -= 1
            return None
        self.hits.append(request)
        return self._handler

    def wait(self, count: int = 1, timeout: float = PATIENCE) -> Request:
        """Returns the `count`th request that the rule catches. For `hold_reply`, waits for the store to act too."""
        __tracebackhide__ = True

        def caught() -> bool:
            return len(self.hits) >= count and not (self._after_reply and self.hits[count - 1].status is None)

        wait_until(caught, f"the proxy to catch {count} requests", timeout)
        return self.hits[count - 1]

    def release(self) -> None:
        self._released.set()

    def handle(self, handler: Handler) -> Self:
        self._handler = handler
        return self

    def delay(self, seconds: float) -> Self:
        def handler(_: Request, forward: Forward) -> Reply:
            self._released.wait(seconds)
            return forward()

        return self.handle(handler)

    def hold(self) -> Self:
        """The store does not see the request until `release`."""
        return self.delay(MAX_HOLD)

    def hold_reply(self) -> Self:
        """The store acts, and the client hears nothing until `release`."""
        self._after_reply = True

        def handler(_: Request, forward: Forward) -> Reply:
            reply = forward()
            self._released.wait(MAX_HOLD)
            return reply

        return self.handle(handler)

    def fail(self, status: int = 500, code: str = "InternalError") -> Self:
        body = f"<Error><Code>{code}</Code><Message>injected by the proxy</Message></Error>".encode()
        return self.handle(lambda *_: Reply(status, [("Content-Type", "application/xml")], body))

    def fail_and_deliver(self, seconds: float) -> Self:
        """Answers 500 at once, and gives the store the request this much later. `late` then has the store's replies."""

        def handler(_: Request, forward: Forward) -> Reply:
            timer = threading.Timer(seconds, lambda: self.late.append(forward()))
            timer.daemon = True
            timer.start()
            return Reply(500, [], b"<Error><Code>InternalError</Code></Error>")

        return self.handle(handler)

    def rename_server(self, name: str) -> Self:
        def handler(_: Request, forward: Forward) -> Reply:
            reply = forward()
            headers = [pair for pair in reply.headers if pair[0].lower() != "server"]
            return Reply(reply.status, [*headers, ("Server", name)], reply.body)

        return self.handle(handler)

    def reset(self) -> Self:
        """The connection closes, and the store never sees the request."""
        return self.handle(lambda *_: None)

    def drop_reply(self) -> Self:
        """The store acts, and the connection closes with no reply."""

        def handler(_: Request, forward: Forward) -> None:
            forward()

        return self.handle(handler)

    def rewrite_reply(self, change: Callable[[bytes], bytes], keep_length: bool = False) -> Self:
        def handler(_: Request, forward: Forward) -> Reply:
            reply = forward()
            headers = [pair for pair in reply.headers if keep_length or pair[0].lower() != "content-length"]
            return Reply(reply.status, headers, change(reply.body))

        return self.handle(handler)

    def corrupt_reply(self) -> Self:
        return self.rewrite_reply(flip_bit, keep_length=True)

    def truncate_reply(self) -> Self:
        return self.rewrite_reply(lambda body: body[: len(body) // 2], keep_length=True)

    def corrupt_request(self) -> Self:
        def handler(request: Request, forward: Forward) -> Reply:
            request.body = flip_bit(request.body)
            return forward()

        return self.handle(handler)


def _matcher(
    ops: tuple[str, ...], bucket: str | None, key: str | None, where: Callable[[Request], object] | None
) -> Callable[[Request], bool]:
    return lambda request: bool(
        (not ops or request.op in ops)
        and bucket in (None, request.bucket)
        and (key is None or key in request.keys)
        and (where is None or where(request))
    )


class Proxy(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self, store: Store, tls: ssl.SSLContext | None = None) -> None:
        port = free_port()
        super().__init__(("127.0.0.1", port), _Connection)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True, do_handshake_on_connect=False)
        self.store = store
        self.endpoint = f"{'https' if tls else 'http'}://127.0.0.1:{port}"
        self.requests: list[Request] = []
        # Otherwise the requests with which Sluice tries the store out pass unrecorded, and meet no rule.
        self.sees_probes = False
        self.connections: set[socket.socket] = set()
        self._rules: list[Rule] = []
        self._lock = threading.Lock()
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def on(
        self,
        *ops: str,
        bucket: str | None = None,
        key: str | None = None,
        where: Callable[[Request], object] | None = None,
        skip: int = 0,
        times: int | None = None,
    ) -> Rule:
        """A rule for these operations, or for all. It lets `skip` matches by, then catches at most `times`."""
        matches, is_for_all = _matcher(ops, bucket, key, where), not (ops or where)
        # Every move looks for a route, and a rule for GetObject means the reads of objects.
        rule = Rule(lambda it: (is_for_all or it.bucket != ROUTE_BUCKET) and matches(it), skip, times)
        self._rules.append(rule)
        return rule

    def seen(
        self,
        *ops: str,
        bucket: str | None = None,
        key: str | None = None,
        where: Callable[[Request], object] | None = None,
    ) -> list[Request]:
        return list(filter(_matcher(ops, bucket, key, where), self.requests))

    def admit(self, request: Request) -> Handler | None:
        if not self.sees_probes and PROBE.search(f"{request.bucket}/{request.key}".encode() + request.body[:512]):
            return None
        with self._lock:
            self.requests.append(request)
            return next((handler for rule in self._rules if (handler := rule.take(request))), None)

    def close(self) -> None:
        self.shutdown()
        self.server_close()
        for connection in list(self.connections):
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
        for rule in self._rules:
            rule.release()


class _Connection(BaseHTTPRequestHandler):
    server: Proxy
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, format: str, *args: Any) -> None:
        pass

    def handle(self) -> None:
        self.server.connections.add(self.connection)
        # When either side goes away, so does the connection to the other.
        with contextlib.suppress(OSError, EOFError, http.client.HTTPException):
            super().handle()
        self.server.connections.discard(self.connection)

    def _read_exactly(self, length: int) -> bytes:
        body = self.rfile.read(length)
        if len(body) < length:
            raise EOFError
        return body

    def _read_body(self) -> bytes:
        if self.headers.get("Transfer-Encoding") != "chunked":
            return self._read_exactly(int(self.headers.get("Content-Length", 0)))
        body = bytearray()
        while line := self.rfile.readline():
            length = int(line.split(b";")[0], 16)
            body += self._read_exactly(length + 2)[:length]
            if not length:
                return bytes(body)
        raise EOFError

    def _relay(self) -> None:
        path, _, query = self.path.partition("?")
        bucket, _, key = path[1:].partition("/")
        headers = {name.lower(): value for name, value in self.headers.items()}
        parameters = dict(parse_qsl(query, keep_blank_values=True))
        request = Request(self.command, bucket, unquote(key), parameters, headers, self._read_body(), time.monotonic())
        handler = self.server.admit(request)
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.server.store.port, MAX_HOLD)) as upstream:
            if handler:
                self._send_reply(request, handler(request, lambda: self._buffer(self._forward(upstream, request))))
            else:
                self._stream(self._forward(upstream, request))
        if len(request.body) > MAX_RECORDED_BODY:
            request.body = b""

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = _relay

    def _forward(self, upstream: http.client.HTTPConnection, request: Request) -> http.client.HTTPResponse:
        upstream.putrequest(request.method, self.path, skip_host=True, skip_accept_encoding=True)
        for name, value in self.headers.items():
            if name.lower() != "transfer-encoding":
                upstream.putheader(name, value)
        if "transfer-encoding" in request.headers:
            upstream.putheader("Content-Length", str(len(request.body)))
        # A store that refuses a write may answer and close before it has read the body.
        with contextlib.suppress(BrokenPipeError, ConnectionResetError):
            upstream.endheaders(request.body)
        response = upstream.getresponse()
        request.status, request.ended = response.status, time.monotonic()
        return response

    @staticmethod
    def _buffer(response: http.client.HTTPResponse) -> Reply:
        headers = [pair for pair in response.getheaders() if pair[0].lower() != "transfer-encoding"]
        return Reply(response.status, headers, response.read())

    def _send_head(self, status: int, headers: list[tuple[str, str]]) -> None:
        self.send_response_only(status)
        for name, value in headers:
            self.send_header(name, value)
        self.end_headers()

    def _send_reply(self, request: Request, reply: Reply | None) -> None:
        request.ended = time.monotonic()
        if reply is None:
            self.close_connection = True
            return
        request.status = reply.status
        stated = next((int(value) for name, value in reply.headers if name.lower() == "content-length"), None)
        length = [("Content-Length", str(len(reply.body)))] if stated is None else []
        self._send_head(reply.status, reply.headers + length)
        if request.method != "HEAD":
            self.wfile.write(reply.body)
            self.close_connection |= stated not in (None, len(reply.body))

    def _stream(self, response: http.client.HTTPResponse) -> None:
        self._send_head(response.status, response.getheaders())
        chunked = response.chunked and self.command != "HEAD"
        while chunk := response.read1(CHUNK):
            self.wfile.write(b"%x\r\n%b\r\n" % (len(chunk), chunk) if chunked else chunk)
        if chunked:
            self.wfile.write(b"0\r\n\r\n")
        self.close_connection |= bool(response.length)
