"""Clients that write and read through gateways, and a checker that holds each key to one register.

A read must give the value of a write that began before it ended, and that no other write lies wholly between.
"""

import http.client
import math
import random
import threading
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self
from urllib.parse import urlsplit

from .easing import Easing
from .stores import Store

ABSENT = ""
PREFIX_BYTES = 24
KEYS_IN_FOLDER = 100


@dataclass
class Call:
    key: str
    # The start of the body, which no other write has.
    value: str
    began: float
    # Infinity for a write that was not acknowledged, which may land at any time or never.
    ended: float
    is_write: bool


def violations(calls: Sequence[Call]) -> list[str]:
    by_key: dict[str, list[Call]] = defaultdict(list)
    for call in calls:
        by_key[call.key].append(call)
    found = []
    for key, own in by_key.items():
        writes = [Call(key, ABSENT, -math.inf, -math.inf, True), *(call for call in own if call.is_write)]
        for read in (call for call in own if not call.is_write):
            settled = max(write.began for write in writes if write.ended < read.began)
            possible = [write.value for write in writes if write.began < read.ended and write.ended >= settled]
            if read.value not in possible:
                found.append(f"{key} read as {read.value!r} at {read.began:.3f}, and could be only {possible}")
    return found


class Load:
    """Each thread writes, deletes and reads at random. Every URL is signed once, to leave the CPU to the servers."""

    def __init__(
        self,
        gateways: Sequence[Store],
        bucket: str,
        keys: int = 40,
        threads: int = 3,
        writes_a_second: float = 20,
        sizes: Sequence[int] = (100, 4096, 40_000),
        reads_for_a_write: float = 1,
    ) -> None:
        self.calls: list[Call] = []
        # What went wrong with a request, which an SDK would have tried again.
        self.errors: list[str] = []
        self.slowest_write = 0.0
        self.easing = Easing()
        self._keys = [f"live/{index // KEYS_IN_FOLDER:02}/{index:04}" for index in range(keys)]
        self._sizes, self._gap, self._reads = sizes, threads / writes_a_second, reads_for_a_write
        self._ports = [gateway.port for gateway in gateways]
        self._paths = {
            (gateway.port, method, key): "?".join(urlsplit(url)[2:4])
            for gateway in gateways
            for method in ("GET", "PUT", "DELETE")
            for key in self._keys
            for url in [gateway.presign(f"{method.lower()}_object", bucket, key)]
        }
        self._stop = threading.Event()
        self._threads = [threading.Thread(target=self._run, args=[index]) for index in range(threads)]

    def __enter__(self) -> Self:
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop.set()
        for thread in self._threads:
            thread.join()

    @property
    def writes(self) -> int:
        return sum(call.is_write and call.ended < math.inf for call in self.calls)

    def _call(self, connection: http.client.HTTPConnection, method: str, key: str, body: bytes | None = None) -> None:
        call = Call(key, (body or b"")[:PREFIX_BYTES].decode(), time.monotonic(), math.inf, method != "GET")
        try:
            connection.request(method, self._paths[connection.port, method, key], body)
            reply = connection.getresponse()
            answer = reply.read()
            if reply.status >= 300 and not (reply.status == 404 and b"NoSuchKey" in answer):
                raise http.client.HTTPException(
                    f"{reply.status} {reply.getheader('x-sluice-refusal') or answer[:200]!r}"
                )
            call.ended = time.monotonic()
            if call.is_write:
                self.slowest_write = max(self.slowest_write, call.ended - call.began)
            elif reply.status == 200:
                call.value = answer[:PREFIX_BYTES].decode()
                call.value += "" if len(answer) == int(call.value.split()[1]) else " cut short"
        except (OSError, http.client.HTTPException) as error:
            connection.close()
            self.errors.append(f"{method} {error!r}")
        if call.is_write or call.ended < math.inf:
            self.calls.append(call)

    def _run(self, seed: int) -> None:
        dice, due = random.Random(seed), time.monotonic()
        connections = [http.client.HTTPConnection("127.0.0.1", port, timeout=60) for port in self._ports]
        while not self._stop.wait(max(0, due - time.monotonic())):
            due = max(due + self._gap + self.easing.rest, time.monotonic() - 1)
            key, size = dice.choice(self._keys), dice.choice(self._sizes)
            body = f"{dice.getrandbits(48):012x} {size} ".encode().ljust(size) if dice.random() < 0.85 else None
            self._call(dice.choice(connections), "PUT" if body else "DELETE", key, body)
            if dice.random() < self._reads:
                self._call(dice.choice(connections), "GET", key if dice.random() < 0.7 else dice.choice(self._keys))
        for connection in connections:
            connection.close()

    def check(self) -> list[str]:
        """Reads every key once more, and returns what one store could not have done."""
        connection, errors = http.client.HTTPConnection("127.0.0.1", self._ports[0], timeout=60), len(self.errors)
        for key in self._keys:
            self._call(connection, "GET", key)
        connection.close()
        return violations(self.calls) + self.errors[errors:]
